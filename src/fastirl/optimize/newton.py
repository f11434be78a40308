"""The damped Newton loop.

Each iteration

1. solves (B + damping * I) p = -gradient with a `StepSolver`, and tests for convergence;
2. runs an Armijo line search along p, in which an infinite value rejects a trial point;
3. multiplies the damping by 5 after backtracking, by 0.1 after a step that matches the quadratic
   model, and by 0.5 otherwise, as in the Levenberg-Marquardt method. A damping of 0 stays 0.

Reference: Nocedal and Wright (2006), Numerical Optimization, 2nd edition, sections 3.4 and 10.3.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

import numpy as np
lazy from scipy.optimize import brentq

from fastirl.optimize.feasibility import find_feasible_start
from fastirl.optimize.line_search import search_line
from fastirl.optimize.objective import Iterate, Objective
from fastirl.optimize.step_solvers import (
    ConjugateGradientStepSolver,
    FinalStep,
    NewtonState,
    StepSolver,
    find_diverging_coefficients,
)
from fastirl.optimize.subspace import Subspace
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError

type Callback = Callable[[Iterate], object]


class Termination(Enum):
    """Why a run stopped."""

    CONVERGED = auto()
    """The objective has a minimum here, or approaches an infimum as coefficients diverge."""
    UNBOUNDED_BELOW = auto()
    """The objective decreases without bound."""
    DOMAIN_BOUNDARY = auto()
    """The objective decreases up to the boundary of the region where it is finite."""
    NOT_CONVERGED = auto()
    """The iteration limit was reached, or no step decreased the objective."""


@dataclass(frozen=True)
class OptimizeResult:
    """Where a run stopped, and why."""

    z: Floats
    """(n,): the solution."""
    last_iterate: Iterate
    """The last point that was evaluated, at most one negligible step from `z`."""
    termination: Termination
    objective_values: tuple[float, ...]
    """The objective at each iterate, in nats."""
    multiplier: float
    """The Lagrange multiplier of the norm constraint; positive if the constraint is active."""
    zero_curvature_directions: Floats
    """(n, k): orthonormal, in z; all directions unless converged. Empty if matrix-free."""
    is_diverging: Bools
    """(d,): the coefficients that were seen to be still growing; all unless converged."""
    subspace: Subspace | None = None
    """The subspace that a matrix-free run was restricted to."""
    error: FitError | None = None
    """The numerical failure, if that is why the run did not converge."""

    @property
    def objective(self) -> Objective:
        return self.last_iterate.objective

    @property
    def value(self) -> float:
        """The objective at `last_iterate`, in nats."""
        return self.last_iterate.value

    @property
    def theta(self) -> Floats:
        """(d,): the solution in the units of the parameters."""
        if self.subspace is None:
            return self.objective.to_theta @ self.z
        return self.subspace.to_min_norm_theta(self.z)

    @property
    def is_matrix_free(self) -> bool:
        return self.subspace is not None


def minimize(
    objective: Objective,
    start: Floats | Iterate,
    step_solver: StepSolver,
    callback: Callback | None = None,
    *,
    may_be_unbounded: bool = False,
    max_iterations: int = TOLERANCES.max_iterations,
) -> OptimizeResult:
    """Find a local minimum of an objective, or detect that there is none.

    Parameters
    ----------
    objective : Objective
    start : (n,) array or Iterate
        Any z, or an iterate of `objective` with a finite value.
    step_solver : StepSolver
    callback : callable, optional
        Called with each new iterate.
    may_be_unbounded : bool
        Test for an objective with no lower bound, which costs extra evaluations.
    max_iterations : int

    Returns
    -------
    OptimizeResult
        A failure to converge is reported in `termination`, and is not raised.

    Raises
    ------
    InputError
        If the objective is infinite everywhere.
    """
    decision_count, damping = objective.decision_count, step_solver.reset(objective)
    state = NewtonState(
        start if isinstance(start, Iterate) else find_feasible_start(objective, start),
        [],
        damping,
        TOLERANCES.min_damping * min(decision_count, 1.0) if damping else 0.0,
        min(TOLERANCES.negligible_decrease * decision_count, TOLERANCES.max_negligible_decrease),
    )
    state.objective_values.append(state.iterate.value)
    error = None
    try:
        outcome = _run_iterations(state, step_solver, callback, may_be_unbounded, max_iterations)
    except FitError as caught:
        outcome, error = Termination.NOT_CONVERGED, caught.with_traceback(None)

    iterate, parameter_count = state.iterate, objective.coordinates.basis.shape[0]
    termination = outcome if isinstance(outcome, Termination) else Termination.CONVERGED
    if isinstance(outcome, Termination):
        size = len(iterate.z)
        outcome = FinalStep(0.0, 0.0, np.eye(size, size if step_solver.subspace is None else 0))
    is_diverging = outcome.is_diverging
    if is_diverging is None:
        is_diverging = np.full(parameter_count, termination is not Termination.CONVERGED)
    return OptimizeResult(
        iterate.z if isinstance(outcome.direction, float) else iterate.z + outcome.direction,
        iterate,
        termination,
        tuple(state.objective_values),
        outcome.multiplier,
        outcome.zero_curvature_directions,
        is_diverging,
        step_solver.subspace,
        error,
    )


def _run_iterations(
    state: NewtonState,
    step_solver: StepSolver,
    callback: Callback | None,
    may_be_unbounded: bool,
    max_iterations: int,
) -> FinalStep | Termination:
    """Advance `state`. Return the final step if the run converges, and otherwise the cause."""
    if not len(state.iterate.z):
        return Termination.CONVERGED
    halfway_z = state.iterate.z
    for iteration in range(max_iterations):
        proposal = step_solver.propose_step(state)
        if may_be_unbounded and step_solver.is_unbounded_below(state.iterate, proposal):
            return Termination.UNBOUNDED_BELOW
        state.stall_count = state.stall_count + 1 if proposal.is_stalled else 0
        is_stationary = (
            proposal.is_converged or state.stall_count > TOLERANCES.max_stalled_iterations
        )
        if is_stationary and (final_step := step_solver.confirm_optimum(proposal)):
            return final_step

        step = step_solver.safeguard_step(proposal, is_stationary)
        search = search_line(state.iterate, step.direction)
        decrease = state.iterate.value - search.iterate.value
        if search.hit_domain_boundary and decrease < state.negligible_decrease:
            return Termination.DOMAIN_BOUNDARY
        if not search.step_size and proposal.is_exact and not state.damping:
            return Termination.NOT_CONVERGED  # the next iteration would repeat this one

        if callback:
            callback(search.iterate)
        step_solver.record_search(proposal, step, search)
        # The quadratic model predicts a decrease of half the squared decrement.
        matches_model = decrease > 0.45 * step.newton_decrement_squared or state.stall_count
        factor = 5 if search.step_size < 1 else 0.1 if matches_model else 0.5
        state.damping = max(state.damping * factor, state.min_damping)
        state.iterate = search.iterate
        state.objective_values.append(state.iterate.value)
        if iteration == max_iterations // 2:
            halfway_z = state.iterate.z
    # With damping, coefficients that grew by over a nat in the second half count as diverging.
    growth = np.maximum(np.abs(state.iterate.z) - np.abs(halfway_z), 0.0)
    if state.damping and growth.max() > 1:
        return FinalStep(0.0, 0.0, np.zeros((len(growth), 0)), find_diverging_coefficients(growth))
    return Termination.NOT_CONVERGED


def minimize_by_multiplier_search(
    start: Iterate,
    radius: float,
    step_solver: ConjugateGradientStepSolver,
    callback: Callback | None = None,
) -> OptimizeResult:
    """Minimize subject to |theta| <= radius, which conjugate gradients cannot enforce.

    The Lagrange multiplier is the extra L2 weight whose unconstrained minimizer has norm `radius`.
    It is found by Brent's method on its logarithm.

    Parameters
    ----------
    start : Iterate
        A finite iterate of an objective from `build_scaled_objective`.
    radius : float
        In the units of theta.
    step_solver : ConjugateGradientStepSolver
    callback : callable, optional
        Called with each new iterate. Its value includes the extra L2 weight.

    Returns
    -------
    OptimizeResult
        If the objective has an infimum but no minimum, the solution may be in the interior.
    """
    objective, z = start.objective, start.z
    closest: tuple[float, OptimizeResult] | None = None

    @cache  # a second solve could round to the other sign and invalidate the bracket
    def compute_violation(log_multiplier: float) -> float:
        nonlocal z, closest
        multiplier = float(np.exp(log_multiplier))
        penalized = replace(objective, l2_weight=objective.l2_weight + multiplier)
        result = minimize(penalized, z, step_solver, callback)
        if result.error:
            raise result.error
        z, violation = result.z, float(np.linalg.norm(result.theta) / radius - 1)
        if closest is None or abs(violation) < abs(closest[0]):
            closest = violation, replace(result, multiplier=multiplier)
        return violation

    gradient_norm = np.linalg.norm(start.gradient * step_solver.feature_scales)
    log_multiplier = np.log(gradient_norm / radius + 1e-9)
    stride = 3.0 if compute_violation(log_multiplier) > 0 else -3.0
    min_log_multiplier = log_multiplier - 30
    while compute_violation(log_multiplier + stride) * stride > 0:
        if (log_multiplier := log_multiplier + stride) < min_log_multiplier:
            return minimize(objective, z, step_solver, callback)
    brentq(compute_violation, log_multiplier, log_multiplier + stride, xtol=1e-9)
    assert closest is not None
    result = closest[1]
    return replace(result, z=result.z * (radius / np.linalg.norm(result.theta)))
