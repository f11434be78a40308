"""The search for the discount and the coefficients that maximize the likelihood.

Newton's method runs on both from the fit at the model's discount. The profile likelihood

    l(discount) = max over theta of the log-likelihood

can be flat or have several maxima, so unless that run ends at a well-determined interior optimum,
the profile is also scanned on a grid.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
lazy from scipy.optimize import minimize_scalar

from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.estimation.checkpoint import Checkpoint
from fastirl.estimation.estimate import Estimate, apply_attenuation_correction, estimate_parameters
from fastirl.estimation.problem import Problem
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError, InputError
lazy from fastirl.estimation.type_order import refine_local_optima

DEFAULT_DISCOUNTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999)
RELATIVE_TOLERANCE = 1e-4
"""The accuracy of a search between grid points, relative to their spacing."""
_SCAN_DISCOUNTS = (0.3, 0.6, 0.8, 0.9, 0.97, 0.995)
# The range ends this far from 0 or 1, if the model is invalid or loses rank there.
_LOWER_MARGIN, _UPPER_MARGIN = 1e-3, 1e-4
# The profile is scanned if the model-based standard error of the discount exceeds this.
_MAX_ERROR_WITHOUT_SCAN = 0.05
# In nats: a smaller gain is neither a better optimum nor a reason to repeat the global search.
_MIN_GAIN, _MIN_GAIN_FOR_NEW_SEARCH = 1e-4, 3.0


def find_estimate(
    problem: Problem,
    *,
    initial_theta: Floats | None = None,
    on_step: Callable[[], object] = lambda: None,
    checkpoint: Checkpoint | None = None,
) -> Estimate:
    """Call `estimate_parameters` or, without a warm start, search for an estimated discount."""
    if not problem.estimates_discount or initial_theta is not None:
        # A checkpoint holds the coefficients at the model's own discount.
        checkpoint = None if problem.estimates_discount else checkpoint
        return estimate_parameters(
            problem, initial_theta=initial_theta, on_step=on_step, checkpoint=checkpoint
        )
    problem = limit_discount(problem)
    plain = problem.without_correction()
    lower, upper = _get_discount_range(problem)
    start = float(np.clip(problem.model.tags.discount or 0.0, lower, upper))
    first = estimate_parameters(plain.at_discount(start), on_step=on_step, checkpoint=checkpoint)
    profile, best, searched = DiscountProfiler(first, on_step), None, first

    def refine(discount: float, estimate: Estimate) -> Estimate:
        theta = np.append(estimate.theta, discount)
        return estimate_parameters(plain, initial_theta=theta, on_step=on_step)

    with suppress(FitError):
        best = refine(start, first)
    if best:
        discount, gain = float(best.theta[-1]), first.optimum.value - best.optimum.value
        if gain > _MIN_GAIN_FOR_NEW_SEARCH:
            with suppress(FitError):
                other = estimate_parameters(plain.at_discount(discount), on_step=on_step)
                if other.optimum.value < best.optimum.value - _MIN_GAIN:
                    best, searched = refine(discount, other), other
    if lower < upper and not (best and _is_well_determined(best)):
        grid = sorted({lower, upper, *(x for x in _SCAN_DISCOUNTS if lower < x < upper)})
        values = profile.compute_log_likelihoods(grid)
        if best is None or values.max() > _MIN_GAIN - best.optimum.value:
            discount = profile.find_maximizers(grid)[0]
            best = refine(discount, profile.fit_at_discount(discount))
    best = best or refine(start, first)
    if searched.local_optima:
        best = refine_local_optima(best, searched)
    return apply_attenuation_correction(replace(best, problem=problem))


def limit_discount(problem: Problem) -> Problem:
    """Return the problem with the discount bounded to where the model is regular."""
    constraints = problem.constraints
    if DISCOUNT_NAME in constraints.fixed:
        return problem
    lower, upper = _get_discount_range(problem)

    def compute_rank(discount: float) -> int:
        try:
            loss = problem.at_discount(discount).build_loss()
            return len(loss.analyze_rank().information_factor)
        except InputError:
            if discount < 1:
                raise
            return -1

    # Near an end at which a feature has no effect, its coefficient can diverge.
    rank = compute_rank(0.5) if lower == 0 or upper == 1 else 0
    if lower == 0 and compute_rank(0.0) < rank:
        lower = min(_LOWER_MARGIN, upper / 2)
    if upper == 1 and compute_rank(1.0) < rank:
        discount = problem.model.tags.discount or 0.0
        upper = max(1 - _UPPER_MARGIN, (1 + lower) / 2, discount if discount < 1 else 0.0)
    bounds = frozendict({**constraints.bounds, DISCOUNT_NAME: (lower, upper)})
    model = problem.model
    if not model.tags.discount:  # at 0, the model may disregard its estimated transitions
        model = problem.at_discount(max(lower, min(_LOWER_MARGIN, upper))).model
    return replace(problem, model=model, constraints=replace(constraints, bounds=bounds))


class DiscountProfiler:
    """Refits a problem at any discount, with a warm start from the nearest earlier fit."""

    def __init__(self, estimate: Estimate, on_fit: Callable[[], object]) -> None:
        self.problem, self.on_fit = estimate.problem, on_fit
        # The profile must be continuous, so it is corrected at every discount or at none.
        if estimate.correction:
            options = replace(self.problem.attenuation, min_effect=0.0)
            self.problem = replace(self.problem, attenuation=options)
        self.log_likelihoods: dict[float, float] = {}
        self._initial_thetas: dict[float, Floats | None] = {}
        self._record_estimate(self.problem.model.tags.discount or 0.0, estimate)

    def fit_at_discount(self, discount: float) -> Estimate:
        """Return the estimate at `discount`, and record its log-likelihood."""
        problem = self.problem.at_discount(discount)
        nearest = min(self._initial_thetas, key=lambda other: abs(other - discount))
        initial_theta = self._initial_thetas[nearest]
        try:
            estimate = estimate_parameters(problem, initial_theta=initial_theta)
        except FitError:
            estimate = None
        # The optimum at one discount can be a poor start at the next.
        if estimate is None or (initial_theta is not None and estimate.status == "unbounded"):
            estimate = estimate_parameters(problem)
        self._record_estimate(discount, estimate)
        self.on_fit()
        return estimate

    def compute_log_likelihood(self, discount: float) -> float:
        """Return the profile at `discount`, less any penalty, in nats."""
        if discount not in self.log_likelihoods:
            self.fit_at_discount(discount)
        return self.log_likelihoods[discount]

    def compute_log_likelihoods(self, grid: list[float]) -> Floats:
        """Return the profile on a grid; -inf where no fit exists."""
        start = self.problem.model.tags.discount or 0.0
        for discount in sorted(grid, key=lambda discount: abs(discount - start)):
            try:
                self.compute_log_likelihood(discount)
            except FitError, InputError:
                self.log_likelihoods[discount] = -np.inf
        return np.array([self.log_likelihoods[discount] for discount in grid])

    def find_maximizers(self, grid: list[float]) -> list[float]:
        """Return the local maximizers between the ends of a sorted grid, the best one first."""
        values = self.compute_log_likelihoods(grid)
        # Between grid points, the profile is assumed to rise by no more than the drop to the
        # lower neighbor.
        brackets = np.clip(np.arange(len(grid))[:, None] + [-1, 0, 1], 0, len(grid) - 1)
        brackets = brackets[(values == values[brackets].max(axis=1)) & (values > -np.inf)]
        may_be_global = 2 * values[brackets[:, 1]] - values[brackets].min(axis=1) >= values.max()
        maximizers = [
            self._maximize_in_bracket(*(grid[i] for i in bracket))
            for bracket in brackets[may_be_global]
        ]
        return sorted(maximizers, key=self.compute_log_likelihood, reverse=True)

    def _record_estimate(self, discount: float, estimate: Estimate) -> None:
        value = estimate.iterate.value
        if correction := estimate.correction:
            is_corrected = self.problem.attenuation.min_effect == 0
            value = correction.objective_value if is_corrected else correction.uncorrected_value
        self.log_likelihoods[discount] = -value
        self._initial_thetas[discount] = None if estimate.status == "unbounded" else estimate.theta

    def _maximize_in_bracket(self, low: float, middle: float, high: float) -> float:
        """Return the maximizer between `low` and `high`. `middle` is the best grid point."""
        profile = self.compute_log_likelihood
        inner_point = middle + 1e-3 * (low + high - 2 * middle)
        if middle in (low, high) and profile(inner_point) <= profile(middle):
            return middle
        result = minimize_scalar(
            lambda discount: -profile(float(discount)),
            bounds=(low, high),
            method="bounded",
            options={"xatol": RELATIVE_TOLERANCE * (high - low)},
        )
        return max(float(result.x), middle, key=profile)


def build_profiler(joint: Estimate) -> DiscountProfiler:
    """Return the profile through an estimate whose theta ends with the discount."""
    problem = joint.problem.at_discount(float(joint.theta[-1]))
    options = replace(problem.attenuation, min_effect=0.0)
    problem = (
        replace(problem, attenuation=options) if joint.correction else problem.without_correction()
    )
    return DiscountProfiler(
        estimate_parameters(problem, initial_theta=joint.theta[:-1]), lambda: None
    )


def _get_discount_range(problem: Problem) -> tuple[float, float]:
    if (value := problem.constraints.fixed.get(DISCOUNT_NAME)) is not None:
        return value, value
    lower, upper = problem.constraints.bounds.get(DISCOUNT_NAME, (0.0, 1.0))
    return max(lower, 0.0), min(upper, 1.0)


def _is_well_determined(estimate: Estimate) -> bool:
    """Return whether the discount has a small standard error at a strict minimum."""
    if estimate.status != "converged" or estimate.optimum.zero_curvature_directions.size:
        return False
    row, information = estimate.to_theta[-1], estimate.optimum.last_iterate.information
    variance = row @ np.linalg.lstsq(information, row)[0]
    return not estimate.is_at_bound[-1] and variance < _MAX_ERROR_WITHOUT_SCAN**2
