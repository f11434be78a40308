"""`estimate_parameters`, and the `Estimate` that it returns.

An estimate is available both as theta, of length d, and in whitened coordinates z, of length n
(see `coordinates`). Those take (d, d) matrices, so after a matrix-free fit or a load from a file
they are built on first access.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, override

import numpy as np

from fastirl.base.coarsening import Coarsening
from fastirl.base.error_sources import NoiseProbing
from fastirl.base.fitted_basis import fit_basis
from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import RankAnalysis
from fastirl.estimation.attenuation import (
    MAX_CORRECTED_PARAMETERS,
    AttenuationCorrection,
    CorrectedIterate,
    correct_attenuation,
)
from fastirl.estimation.checkpoint import Checkpoint
from fastirl.estimation.coordinates import build_objective, to_whitened_result
from fastirl.estimation.identification import (
    Status,
    classify_optimum,
    with_diverging_directions,
    with_local_null_directions,
)
from fastirl.estimation.problem import Problem
from fastirl.estimation.restarts import RESTART_RULES
from fastirl.estimation.search import Search
from fastirl.numerics import null_space
from fastirl.optimize.inequalities import ACTIVE_SLACK
from fastirl.optimize.newton import OptimizeResult, Termination
from fastirl.optimize.objective import Iterate, Objective, build_scaled_objective
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError, InputError
lazy from fastirl.estimation.type_search import LocalOptimum, search_types
lazy from fastirl.estimation.type_status import classify_degeneracy

# With this many decisions per coefficient, a step of this many standard errors leaves about five
# digits of the standard errors unchanged.
MIN_DECISIONS_FOR_REUSE, MAX_DISTANCE_FOR_REUSE = 1000, 2e-3
# A direction of unit length in z leaves the discount unchanged if it moves it by less.
_MIN_DISCOUNT_COMPONENT = 1e-6


@dataclass(frozen=True)
class EstimateRecord:
    """An estimate without solver coordinates, which may differ between machines and releases.

    The fields are those of `Estimate` and `OptimizeResult`, with directions in the units of theta.
    """

    theta: Floats
    status: Status
    termination: Termination
    zero_curvature_directions: Floats
    multiplier: float
    objective_values: tuple[float, ...]
    correction: AttenuationCorrection | None = None


class _ConstrainedIterate(Iterate):
    """A constrained optimum, where the Hessian need not be positive across the constraints."""

    @cached_property
    @override
    def hessian(self) -> Floats:
        hessian, information = super().hessian, self.information
        is_regular = np.linalg.eigvalsh(hessian - information / 2)[0] > -1e-9
        # The curvature along the discount is then noisy too.
        return hessian if is_regular and self.objective.norm_size is None else information


@dataclass(frozen=True)
class Estimate:
    """The solution of a problem."""

    problem: Problem
    status: Status
    solver_result: OptimizeResult
    """In the coordinates that the solver used. Accessing it forms no (d, d) matrix."""
    solver_rank_analysis: RankAnalysis | None = None
    """None unless `solver_result` is in whitened coordinates."""
    restart_names: tuple[str, ...] = ()
    """The rule behind each restart, in order."""
    correction: AttenuationCorrection | None = None
    """If not None, theta is corrected for estimated dynamics and does not minimize the loss."""
    is_restricted: bool = False
    """Whether theta is the optimum under restrictions that `problem` lacks, for a score test."""
    local_optima: tuple[LocalOptimum, ...] = ()
    """Those that the search of a mixture found, best first."""

    @property
    def has_uncorrected_attenuation(self) -> bool:
        """Whether the dynamics are noisy, but the fit has too many coefficients to correct."""
        return len(self.theta) > MAX_CORRECTED_PARAMETERS and _may_be_attenuated(self)

    @property
    def termination(self) -> Termination:
        return self.solver_result.termination

    @property
    def objective_values(self) -> tuple[float, ...]:
        """The objective at each iterate, in nats."""
        return self.solver_result.objective_values

    @cached_property
    def theta(self) -> Floats:
        """(d,): the parameters of minimum norm among those with the fitted policy."""
        is_whitened = self.solver_rank_analysis is not None
        theta = self.to_theta @ self.optimum.z if is_whitened else self.solver_result.theta
        if substitution := self.problem.substitution:
            theta = substitution.apply(theta)
        if self.problem.has_bounds and is_whitened:
            # A coefficient at a bound equals it exactly.
            tolerances = ACTIVE_SLACK * np.linalg.norm(self.to_theta, axis=1)
            for limits, sign in zip(self.problem.limits.T, (1, -1), strict=True):
                theta = np.where(sign * (theta - limits) < tolerances, limits, theta)
        return theta

    @cached_property
    def is_at_bound(self) -> Bools:
        """(d,): whether each coefficient equals one of its bounds."""
        if not self.problem.has_bounds:
            return np.zeros(len(self.theta), bool)
        return (self.theta[:, None] == self.problem.limits).any(axis=1)

    @cached_property
    def reward_estimate(self) -> Estimate:
        """This estimate for the model at the estimated discount, which is not part of its theta."""
        if not self.problem.estimates_discount:
            return self
        record = self.to_record()
        directions = record.zero_curvature_directions
        if np.abs(directions[-1]).max(initial=0.0) > _MIN_DISCOUNT_COMPONENT:
            directions = directions @ null_space.compute_orthogonal_complement(directions[-1:].T)
        record = replace(
            record,
            theta=self.theta[:-1],
            status=self.status if directions.size else "converged",
            zero_curvature_directions=directions[:-1],
            correction=None,
        )
        return Estimate.from_record(self.problem.at_discount(float(self.theta[-1])), record)

    @cached_property
    def loss(self) -> float:
        """The total loss at the estimate, in nats and without the penalty."""
        if self.solver_rank_analysis is None:
            return self.solver_result.last_iterate.evaluation.value
        return self.iterate.evaluation.value

    @property
    def rank_analysis(self) -> RankAnalysis:
        return self._whitened[0]

    @property
    def optimum(self) -> OptimizeResult:
        """The solver's result in whitened coordinates."""
        return self._whitened[1]

    @property
    def objective(self) -> Objective:
        """The objective in whitened coordinates."""
        return self.optimum.objective

    @cached_property
    def to_theta(self) -> Floats:
        """(d, n): the map from z to the theta of minimum norm with the same policy."""
        null_basis = null_space.orthonormalize_columns(self.rank_analysis.null_space)
        return self.objective.to_theta - null_basis @ (null_basis.T @ self.objective.to_theta)

    @cached_property
    def iterate(self) -> Iterate:
        """The objective at the estimate. Its Hessian includes any `correction`."""
        last_iterate, z = self.optimum.last_iterate, self.optimum.z
        iterate = last_iterate if last_iterate.z is z else self.objective.evaluate(z)
        if self.correction is None:
            return iterate
        return CorrectedIterate(iterate.objective, z, iterate.evaluation, self.correction)

    @cached_property
    def covariance_iterate(self) -> Iterate:
        """`iterate` or, in a large sample, the solver's last iterate if that is close enough."""
        if (self.is_restricted or self.is_at_bound.any()) and self.correction is None:
            return _ConstrainedIterate(self.objective, self.iterate.z, self.iterate.evaluation)
        last_iterate, z = self.optimum.last_iterate, self.optimum.z
        is_large = self.objective.decision_count >= MIN_DECISIONS_FOR_REUSE * max(len(z), 10)
        is_close = is_large and np.linalg.norm(z - last_iterate.z) <= MAX_DISTANCE_FOR_REUSE
        # The curvature in the discount changes too quickly to reuse.
        if is_close and self.correction is None and not self.problem.estimates_discount:
            return last_iterate
        return self.iterate

    def to_record(self) -> EstimateRecord:
        """Return what a file must hold for `from_record`."""
        optimum = self.optimum
        return EstimateRecord(
            self.theta,
            self.status,
            optimum.termination,
            self.objective.to_theta @ optimum.zero_curvature_directions,
            optimum.multiplier,
            optimum.objective_values,
            self.correction,
        )

    @classmethod
    def from_record(cls, problem: Problem, record: EstimateRecord) -> Self:
        """Restore an estimate without running the solver.

        Parameters
        ----------
        problem : Problem
        record : EstimateRecord

        Returns
        -------
        Estimate

        Raises
        ------
        InputError
            If the record, or the loss at its theta, is not finite.
        """
        theta, directions = record.theta, record.zero_curvature_directions
        if not (np.isfinite(theta).all() and np.isfinite(directions).all()):
            raise InputError("The saved estimate is not finite.")
        if not record.objective_values:
            raise InputError("The saved estimate has no objective values.")
        loss = problem.build_loss(theta)
        l2_weight = problem.compute_l2_weight(loss)
        result = OptimizeResult(
            theta,
            build_scaled_objective(loss, np.ones(len(theta)), l2_weight).evaluate(theta),
            record.termination,
            record.objective_values,
            record.multiplier,
            directions,
            is_diverging=np.zeros(len(theta), bool),
        )
        estimate = cls(problem, record.status, result, correction=record.correction)
        # Whitening a matrix-free problem is slow, so it is left until it is needed.
        if not (
            result.value < np.inf and (loss.info.is_matrix_free or estimate.optimum.value < np.inf)
        ):
            raise InputError("The value function is infinite at the saved theta.")
        return estimate

    @cached_property
    def _whitened(self) -> tuple[RankAnalysis, OptimizeResult]:
        result = self.solver_result
        if self.solver_rank_analysis is not None:
            return self.solver_rank_analysis, result
        rank_analysis, objective = build_objective(self.problem, result.objective.coordinates.loss)
        optimum = to_whitened_result(result, rank_analysis, objective)
        if result.is_matrix_free and result.termination is Termination.CONVERGED:
            if rank_analysis.local_nullity and self.status != "unbounded":
                optimum = with_local_null_directions(optimum, rank_analysis.local_nullity)
            elif result.is_diverging.any():
                optimum = with_diverging_directions(optimum, rank_analysis)
        return rank_analysis, optimum


def estimate_parameters(
    problem: Problem,
    *,
    initial_theta: Floats | None = None,
    on_step: Callable[[], object] = lambda: None,
    checkpoint: Checkpoint | None = None,
) -> Estimate:
    """Minimize the objective of a problem and classify the result.

    Parameters
    ----------
    problem : Problem
    initial_theta : (d,) array, optional
        A start that is known to be near the optimum. No other start is then tried.
    on_step : callable, optional
        Called without arguments after each iteration.
    checkpoint : Checkpoint, optional
        Receives the iterates, and supplies the start if it holds one.

    Returns
    -------
    Estimate

    Raises
    ------
    InputError
        If the data are impossible under the model, or no theta has a finite value.
    FitError
        If no run converges.
    """
    if (fitted := fit_basis(problem.model, problem.demonstrations)) is not problem.model:
        problem = replace(problem, model=fitted)
    types, optima, values = problem.model.get_capability(LatentTypes), (), ()
    if types and initial_theta is None and len(types.pool.models) > 1:
        optima, values = search_types(problem, lambda one: estimate_parameters(one).theta, on_step)
        initial_theta = optima[0].theta
    if initial_theta is None:
        initial_theta = _compute_coarse_theta(problem, on_step)
    compute_minmax_theta = partial(_compute_minmax_theta, problem, on_step)
    loss = problem.build_loss(initial_theta)
    search = Search(problem, loss, initial_theta, on_step, checkpoint, compute_minmax_theta)
    result = search.find_optimum(RESTART_RULES)
    rank_analysis = None if result.is_matrix_free else search.rank_analysis
    if values:
        result = replace(result, objective_values=values[:-1] + result.objective_values)
    degenerate = classify_degeneracy(problem, result, search.rank_analysis) if types else None
    status, result = degenerate or classify_optimum(problem, result, rank_analysis)
    names = tuple(search.restart_names)
    estimate = Estimate(problem, status, result, rank_analysis, names, local_optima=optima)
    if (model := problem.monte_carlo_model) is not None:
        model.check_effective_sample_size(problem.demonstrations, estimate.theta)
    return apply_attenuation_correction(estimate)


def _may_be_attenuated(estimate: Estimate) -> bool:
    probing = estimate.problem.model.get_capability(NoiseProbing)
    is_converged = estimate.termination is Termination.CONVERGED
    return probing is not None and is_converged and not probing.is_noise_negligible


def apply_attenuation_correction(estimate: Estimate) -> Estimate:
    """Return the corrected estimate, or `estimate` if the correction does not apply."""
    problem = estimate.problem
    if not (problem.attenuation.is_enabled and _may_be_attenuated(estimate)):
        return estimate
    if len(problem.names) > MAX_CORRECTED_PARAMETERS:
        return estimate
    corrected = correct_attenuation(problem, estimate.optimum, estimate.rank_analysis)
    if corrected is None:
        return estimate
    return replace(
        estimate,
        solver_result=corrected[0],
        solver_rank_analysis=estimate.rank_analysis,
        correction=corrected[1],
    )


def _compute_coarse_theta(problem: Problem, on_step: Callable[[], object]) -> Floats | None:
    """Return the estimate from coarsened episodes, if there are any and they determine it."""
    coarsening = problem.model.get_capability(Coarsening)
    if coarsening is None or (data := coarsening.coarsen_episodes(problem.demonstrations)) is None:
        return None
    try:
        coarse_problem = replace(problem.without_correction(), demonstrations=data)
        estimate = estimate_parameters(coarse_problem, on_step=on_step)
    except InputError, FitError:  # the full problem raises any error that is real
        return None
    return None if estimate.status == "unbounded" else estimate.theta


def _compute_minmax_theta(problem: Problem, on_step: Callable[[], object]) -> Floats | None:
    try:
        minmax_problem = replace(problem.without_correction(), method="minmax")
        estimate = estimate_parameters(minmax_problem, on_step=on_step)
    except InputError, FitError:
        return None
    return None if estimate.status == "unbounded" else estimate.theta
