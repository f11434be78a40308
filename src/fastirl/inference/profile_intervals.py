"""Confidence intervals for single coefficients that invert the scaled likelihood ratio.

For the objective f with its minimum at theta_hat, the profile of coefficient j and its root are

    p(t) = min of f(theta) subject to theta_j = theta_hat_j + t,    r(t) = sqrt(2 (p(t) - p(0))).

With the variance v that the inverse Hessian gives and the reported standard error s, the interval
is the range of t around 0 in which r(t) <= q * s / sqrt(v), for the critical value q. The factor
s / sqrt(v) makes it as robust as s. If f is quadratic, then r(t) = |t| / sqrt(v), and this is the
Wald interval.

Each limit is found by Newton's method on r, safeguarded by bisection. By the envelope theorem,
p'(t) is the derivative of f along any direction that changes theta_j at a unit rate, and
keeps the other coefficients at their active bounds. The interval ends at the coefficient's bounds.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastirl.base.loss import MAX_DENSE_PARAMETERS, AffineLoss
from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import factorize_inverse_hessian
from fastirl.inference.intervals import DEFAULT_LEVEL, compute_critical_value, compute_p_value
from fastirl.inference.score_intervals import ScoreInterval
from fastirl.optimize.newton import minimize
from fastirl.optimize.objective import Coordinates, Iterate, Objective
from fastirl.optimize.step_solvers import DenseStepSolver
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError, InputError

# The objective is far from quadratic if r, at a Wald limit, is off by more than this factor.
_MAX_ROOT_RATIO = 1.25
# That takes a change of about one nat in a reward, so a much smaller change is not evaluated.
_NEGLIGIBLE_REWARD_CHANGE = 0.3
# A limit beyond this many Wald half-widths is infinite.
_MAX_HALF_WIDTHS = 1e3
_MAX_GROWTH_FACTOR = 4.0
# Relative to t. A Newton step that is this short leaves an error of about its square.
_NEWTON_TOLERANCE = 3e-3
_MAX_ITERATIONS = 40


def compute_profile_limits(
    estimate: Estimate,
    errors: Floats,
    critical_value: float,
    on_coefficient: Callable[[], object],
) -> Floats:
    """Return the profile interval of each coefficient.

    Parameters
    ----------
    estimate : Estimate
    errors : (d,) array
        The standard errors. The limits are NaN unless the error is positive and finite.
    critical_value : float
    on_coefficient : callable
        Called without arguments after each interval.

    Returns
    -------
    (d, 2) array
        The lower and upper limits. Either can be infinite.
    """
    limits = np.full((len(errors), 2), np.nan)
    for index, profile in _build_profiles(estimate, errors).items():
        limits[index] = profile.find_limits(critical_value)
        on_coefficient()
    return limits


def compute_default_profiles(
    estimate: Estimate,
    errors: Floats,
    degrees_of_freedom: float,
    on_coefficient: Callable[[], object],
) -> Floats:
    """Profile the coefficients over whose 95% Wald interval the objective is far from quadratic.

    Parameters
    ----------
    estimate, errors, on_coefficient
        As for `compute_profile_limits`.
    degrees_of_freedom : float
        Those of `errors`.

    Returns
    -------
    (d, 3) array
        The lower and upper 95% limits, and the p-value for a true value of 0. All are NaN for the
        other coefficients, and for a problem that is too wide for dense steps.
    """
    results = np.full((len(errors), 3), np.nan)
    if len(errors) > MAX_DENSE_PARAMETERS or estimate.status == "boundary":
        return results
    critical_value = compute_critical_value(DEFAULT_LEVEL, degrees_of_freedom)
    for index, profile in _build_profiles(estimate, errors).items():
        if profile.is_non_quadratic(critical_value):
            limits = profile.find_limits(critical_value)
            results[index] = *limits, profile.compute_p_value(degrees_of_freedom)
            on_coefficient()
    return results


def has_non_quadratic_profile(estimate: Estimate, errors: Floats, critical_value: float) -> bool:
    """Return whether the objective is far from quadratic over any coefficient's Wald interval."""
    profiles = _build_profiles(estimate, errors).values()
    return any(profile.is_non_quadratic(critical_value) for profile in profiles)


def _build_profiles(
    estimate: Estimate, errors: Floats
) -> Mapping[int, _CoefficientProfile | ScoreInterval]:
    """Return the profile of each coefficient whose standard error is positive and finite."""
    indices = np.flatnonzero((errors > 0) & (errors < np.inf)).tolist()
    if not indices:
        return {}
    if correction := estimate.correction:  # it does not minimize the objective
        theta, terms, limits = estimate.theta, correction.variance_terms, estimate.problem.limits
        return {j: ScoreInterval(theta[j], errors[j], terms[j], limits[j]) for j in indices}
    factor = factorize_inverse_hessian(estimate)
    return {index: _CoefficientProfile(estimate, index, errors[index], factor) for index in indices}


class _CoefficientProfile:
    """The profile of one coefficient, as a function of its offset t from the estimate."""

    def __init__(self, estimate: Estimate, index: int, error: float, factor: Floats) -> None:
        self.estimate, self.error = estimate, error
        self.limits = estimate.problem.limits[index]
        self.coefficient, self.normal = estimate.theta[index], estimate.to_theta[index]
        projection = self.normal @ factor
        self.model_error = float(np.linalg.norm(projection))
        # The derivative of the constrained minimizer with respect to t, at t = 0.
        self.tangent = factor @ projection / self.model_error**2
        self.minimizers = {0.0: estimate.optimum.z}

    def is_non_quadratic(self, critical_value: float) -> bool:
        """Return whether r along the tangent is far from its quadratic value at a Wald limit."""
        estimate, half_width = self.estimate, critical_value * self.error
        objective, step = estimate.objective, half_width * self.tangent
        expected_root = half_width / self.model_error
        ends = estimate.optimum.z - step, estimate.optimum.z + step
        if objective.bounds is not None and not all(map(objective.bounds.is_feasible, ends)):
            return True
        scales = estimate.rank_analysis.get_feature_scales(objective.decision_count)
        # The mean change misses a rare feature, and the maximum ignores the horizon.
        mean_change = max(np.linalg.norm(step), expected_root) / math.sqrt(objective.decision_count)
        max_change = np.abs(estimate.to_theta @ step * scales).max()
        if max(mean_change, max_change) < _NEGLIGIBLE_REWARD_CHANGE:
            return False
        ratios = (self._compute_root(objective.evaluate(z)) / expected_root for z in ends)
        return not all(1 / _MAX_ROOT_RATIO < ratio < _MAX_ROOT_RATIO for ratio in ratios)

    def find_limits(self, critical_value: float) -> tuple[float, float]:
        """Return the lower and upper limits of the coefficient."""
        half_width = critical_value * self.error
        return self._find_limit(-half_width), self._find_limit(half_width)

    def compute_p_value(self, degrees_of_freedom: float) -> float:
        """Return the p-value of the scaled likelihood ratio for a coefficient of 0."""
        is_allowed = self.limits[0] <= 0 <= self.limits[1]
        try:
            iterate = self._minimize_at_offset(-self.coefficient) if is_allowed else None
        except FitError:  # as in `_find_limit`
            return compute_p_value(abs(self.coefficient), self.error, degrees_of_freedom)
        root = math.inf if iterate is None else self._compute_root(iterate)
        return compute_p_value(root, self.error / self.model_error, degrees_of_freedom)

    def _find_limit(self, wald_offset: float) -> float:
        """Return the limit on the side of `wald_offset`, which is the unit of the search."""
        threshold = abs(wald_offset) / self.model_error
        bound = float(self.limits[int(wald_offset > 0)])
        max_multiple = (bound - self.coefficient) / wald_offset
        if not max_multiple:
            return bound
        accepted, rejected, multiple = 0.0, math.inf, min(1.0, max_multiple)
        for _ in range(_MAX_ITERATIONS):
            try:
                iterate = self._minimize_at_offset(multiple * wald_offset)
            except FitError:  # an approximation diverges here, which rejects nothing
                return (
                    bound
                    if accepted >= 1
                    else self.coefficient + min(1, max_multiple) * wald_offset
                )
            root = math.inf if iterate is None else self._compute_root(iterate)
            if root > threshold:
                rejected = multiple
            elif (accepted := multiple) >= min(_MAX_HALF_WIDTHS, max_multiple):
                return bound
            step = math.inf
            if iterate is not None and root > 0:
                derivative = wald_offset * self._compute_derivative(iterate) / root
                step = (threshold - root) / derivative if derivative > 0 else math.inf
            if abs(step) < _NEWTON_TOLERANCE * multiple:
                return float(
                    np.clip(self.coefficient + (multiple + step) * wald_offset, *self.limits)
                )
            if rejected - accepted < _NEWTON_TOLERANCE**2 * multiple:
                break
            multiple = min(multiple + step, _MAX_GROWTH_FACTOR * multiple, max_multiple)
            if not accepted < multiple < rejected:
                multiple = (accepted + rejected) / 2
        return self.coefficient + rejected * wald_offset

    def _compute_derivative(self, minimizer: Iterate) -> float:
        """Return p'(t): the Lagrange multiplier of the constraint on the coefficient."""
        bounds, gradient = minimizer.objective.bounds, minimizer.gradient
        if bounds is None:
            return float(gradient @ self.tangent)
        normals = bounds.normals[bounds.find_active(minimizer.z)].T
        normals = normals[:, np.linalg.norm(self._nuisance_basis.T @ normals, axis=0) > 1e-9]
        return float(np.linalg.lstsq(np.column_stack([self.normal, normals]), gradient)[0][0])

    def _compute_root(self, iterate: Iterate) -> float:
        return math.sqrt(2 * max(iterate.value - self.estimate.covariance_iterate.value, 0.0))

    @cached_property
    def _nuisance_basis(self) -> Floats:
        """(n, n - 1): the orthonormal directions of z that leave the coefficient unchanged."""
        return np.linalg.qr(self.normal[:, None], mode="complete").Q[:, 1:]

    def _minimize_at_offset(self, offset: float) -> Iterate | None:
        """Return the constrained minimizer; None if the objective is infinite at this offset."""
        objective, basis = self.estimate.objective, self._nuisance_basis
        z = self._predict_minimizer(offset)
        if basis.size:
            try:
                result = minimize(
                    _restrict_objective(objective, z, basis),
                    np.zeros(basis.shape[1]),
                    DenseStepSolver(),
                    max_iterations=TOLERANCES.max_undamped_iterations,
                )
            except InputError:
                return None
            z = z + basis @ result.z
        iterate = objective.evaluate(z)
        if iterate.value == np.inf:
            return None
        self.minimizers[offset] = z
        return iterate

    def _predict_minimizer(self, offset: float) -> Floats:
        """Extend the line through the estimate and the nearest earlier minimizer to `offset`."""
        nearest = min(self.minimizers, key=lambda other: abs(other - offset))
        origin = self.minimizers[0.0]
        direction = (self.minimizers[nearest] - origin) / nearest if nearest else self.tangent
        return origin + offset * direction


def _restrict_objective(objective: Objective, origin: Floats, basis: Floats) -> Objective:
    """Return y -> objective(origin + basis @ y), up to a constant and without its radius."""
    coordinates, penalty_hessian = objective.coordinates, objective.penalty_hessian
    dimension, whitening = basis.shape[1], coordinates.whitening
    linear_term = (
        np.zeros(dimension) if penalty_hessian is None else -origin @ penalty_hessian @ basis
    )
    loss = AffineLoss(coordinates.loss, whitening @ origin, whitening @ basis, linear_term)
    restricted = Coordinates(loss, objective.to_theta @ basis, np.eye(dimension))
    bounds = objective.bounds and objective.bounds.restrict(origin, basis)
    return replace(objective, coordinates=restricted, radius=None, bounds=bounds)
