"""Two solvers for the Newton system (B + damping * I) p = -gradient.

B is the Hessian or, far from the optimum of a non-convex loss, the Fisher information.

`DenseStepSolver` works in whitened coordinates, with a trust region in place of the damping and
BFGS updates between exact Hessians. Its steps are invariant to linear maps of the features.

`ConjugateGradientStepSolver` works in z = theta * feature_scales, where a damping of 1 adds the
curvature of about one decision to each coefficient.

Reference: Nocedal and Wright (2006), Numerical Optimization, 2nd edition, section 6.1 (BFGS) and
section 7.1 (inexact Newton methods).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, override

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fastirl.base.loss import CurvatureOperator
from fastirl.numerics.conjugate_gradient import LinearMap, iter_conjugate_gradient
from fastirl.optimize.line_search import LineSearchResult
from fastirl.optimize.objective import Iterate, Objective
from fastirl.optimize.quadratic_model import QuadraticModel, Step
from fastirl.optimize.subspace import Subspace
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils import memory
from fastirl.utils.arrays import Bools, Floats

MAX_SCORING_STEPS = 8
MIN_CURVATURE_RATIO = 1e-8


@dataclass
class NewtonState:
    """The state of one run. `minimize` advances it and the step solver reads it."""

    iterate: Iterate
    objective_values: list[float]
    damping: float
    min_damping: float
    negligible_decrease: float
    stall_count: int = 0

    def is_negligible(self, decrease: float) -> bool:
        """Return whether a decrease of the objective, in nats, is too small to pursue."""
        return decrease < max(self.negligible_decrease, self.iterate.rounding_error)


class Proposal(NamedTuple):
    """A Newton step with the outcome of the convergence tests."""

    step: Step
    is_converged: bool
    is_stalled: bool
    """The predicted or recent decrease is negligible, although the step may be long."""
    is_exact: bool = True
    """B is not an approximation that the next iteration could improve on."""


class FinalStep(NamedTuple):
    """The last step of a run, which is not evaluated. See `OptimizeResult` for the fields."""

    direction: Floats | float
    multiplier: float
    zero_curvature_directions: Floats
    is_diverging: Bools | None = None


class StepSolver(ABC):
    """The stages of an iteration that depend on how the curvature is represented.

    `minimize` calls them in the order of their definition, and `reset` only once.
    """

    subspace: Subspace | None = None
    """The subspace that steps are restricted to. None in whitened coordinates."""

    @abstractmethod
    def reset(self, objective: Objective) -> float:
        """Discard the state of any earlier run, and return the initial damping."""

    @abstractmethod
    def propose_step(self, state: NewtonState) -> Proposal:
        """Choose B, solve for the Newton step and test it for convergence."""

    @abstractmethod
    def is_unbounded_below(self, iterate: Iterate, proposal: Proposal) -> bool:
        """Return whether the objective is very negative at a distant point along a ray."""

    @abstractmethod
    def confirm_optimum(self, proposal: Proposal) -> FinalStep | None:
        """After convergence or repeated stalls, return the final step, or None to continue."""

    def safeguard_step(self, proposal: Proposal, is_stationary: bool) -> Step:
        """Return the step to search along. `is_stationary` means that no optimum was confirmed."""
        return proposal.step

    @abstractmethod
    def record_search(self, proposal: Proposal, step: Step, search: LineSearchResult) -> None:
        """Record the outcome of the line search along `step`."""


class DenseStepSolver(StepSolver):
    """Trust-region steps from an eigendecomposition of B. Supports all constraints.

    Expects coordinates in which the reference information is the identity, so that a unit step is
    about one standard error. Up to `scoring_step_count` steps far from the optimum of a
    non-convex loss use the information in place of the Hessian.
    """

    def __init__(self, scoring_step_count: int = MAX_SCORING_STEPS) -> None:
        self._scoring_step_count = scoring_step_count

    @override
    def reset(self, objective: Objective) -> float:
        loss, decision_count = objective.coordinates.loss, objective.decision_count
        self._decision_count, self._hessian_cost = decision_count, loss.info.hessian_cost
        # The step after a converged one is about its square, so it is never computed.
        self._tolerance = TOLERANCES.dense_decrement * min(decision_count, 1e4)
        self._curvature: Floats = np.eye(len(objective.coordinates.whitening))
        self._curvature_age, self._previous_decrement = 0, math.inf
        self._scoring_steps_left = 0 if loss.info.is_convex else self._scoring_step_count
        self._trust_radius = 2.0 * math.sqrt(decision_count)
        return 0.0

    @override
    def propose_step(self, state: NewtonState) -> Proposal:
        if self._curvature_age and self._is_hessian_cheap:
            return self._solve_model(state, state.iterate.hessian)
        proposal = self._solve_model(state, self._curvature)
        decrement, age = proposal.step.newton_decrement_squared, self._curvature_age
        is_slow = decrement > 0.05 * self._previous_decrement
        needs_refresh = (
            proposal.is_converged
            or proposal.is_stalled
            or (is_slow and age >= min(self._hessian_cost / 2, 4))
            or (age > 0 and self._hessian_cost < 1)
            or not self._hessian_cost
        )
        if not needs_refresh:
            return Proposal(proposal.step, False, False, False)
        self._curvature_age = 0
        if self._scoring_steps_left and _is_far_from_optimum(decrement, self._decision_count):
            self._scoring_steps_left -= 1
            return Proposal(
                self._solve_model(state, state.iterate.information).step, False, False, False
            )
        return self._solve_model(state, state.iterate.hessian)

    @override
    def is_unbounded_below(self, iterate: Iterate, proposal: Proposal) -> bool:
        if not proposal.is_exact or self._model.eigenvalues[0] >= 1e-3:
            return False
        z, bounds = 1e6 * iterate.z, iterate.objective.bounds
        z = z if bounds is None else bounds.project(z)
        return _is_far_below(iterate, z, 100 * self._decision_count)

    @override
    def confirm_optimum(self, proposal: Proposal) -> FinalStep | None:
        step, eigenvalues = proposal.step, self._model.eigenvalues
        if eigenvalues[0] <= -TOLERANCES.zero_curvature and not step.multiplier:
            return None  # a saddle point
        if proposal.is_converged:
            direction, threshold = step.direction, TOLERANCES.rounding_curvature
        else:
            direction = step.direction if step.multiplier else 0.0
            threshold = TOLERANCES.zero_curvature
        eigenvectors = self._model.eigenvectors[:, np.abs(eigenvalues) < threshold]
        return FinalStep(direction, step.multiplier, eigenvectors)

    @override
    def safeguard_step(self, proposal: Proposal, is_stationary: bool) -> Step:
        model, step = self._model, proposal.step
        if is_stationary:
            return model.compute_negative_curvature_step(0.1 * math.sqrt(self._decision_count))
        if step.norm > self._trust_radius:
            return model.compute_trust_region_step(self._trust_radius)
        return step

    @override
    def record_search(self, proposal: Proposal, step: Step, search: LineSearchResult) -> None:
        previous, distance = self._model.iterate, search.step_size * step.norm
        if search.step_size == 1:
            self._trust_radius = max(self._trust_radius, 3 * distance)
            self._previous_decrement = proposal.step.newton_decrement_squared
        else:
            self._trust_radius, self._previous_decrement = distance or self._trust_radius, 0.0
        if not self._is_hessian_cheap:
            self._curvature = update_bfgs(
                self._model.compute_absolute_curvature(),
                search.iterate.z - previous.z,
                search.iterate.gradient - previous.gradient,
            )
        self._curvature_age += 1

    @property
    def _is_hessian_cheap(self) -> bool:
        """Whether every further step uses the exact Hessian, so that no approximation is needed."""
        return self._hessian_cost < 1 and not self._scoring_steps_left

    def _solve_model(self, state: NewtonState, curvature: Floats) -> Proposal:
        self._model = QuadraticModel(state.iterate, curvature)
        step, values = self._model.compute_step(), state.objective_values
        decrement = step.newton_decrement_squared
        recent_decrease = values[-10] - values[-1] if len(values) >= 10 else math.inf
        is_converged = max(step.norm**2, decrement) < self._tolerance
        return Proposal(step, is_converged, state.is_negligible(min(decrement, recent_decrease)))


class _LinearSolution(NamedTuple):
    direction: Floats
    is_positive_definite: bool
    is_accurate: bool


class ConjugateGradientStepSolver(StepSolver):
    """Inexact Newton steps from Hessian-vector products. Ignores `Objective.radius`.

    Expects the coordinates of `build_scaled_objective`. The preconditioner is diagonal until a
    solve is too slow, and then a Cholesky factor of the information. That is the only (d, d) matrix
    that this solver forms, unless the loss has no products of its own.

    Parameters
    ----------
    subspace : Subspace
        The complement of the null space to search in.
    """

    def __init__(self, subspace: Subspace) -> None:
        self.subspace = self._subspace = subspace
        self.feature_scales = subspace.feature_scales
        # Outlives `reset`, because a multiplier search solves a sequence of similar problems.
        self._cholesky_preconditioner: LinearMap | None = None

    @override
    def reset(self, objective: Objective) -> float:
        self._previous_decrement, self._previous_step_max = math.inf, 0.0
        self._weight_scale = min(objective.decision_count, 1.0)
        return 1.0

    @override
    def propose_step(self, state: NewtonState) -> Proposal:
        iterate, loss = state.iterate, state.iterate.objective.coordinates.loss
        is_far = _is_far_from_optimum(self._previous_decrement, loss.info.decision_count)
        operator = self._build_operator(iterate, use_information=is_far and not loss.info.is_convex)
        gradient = self._subspace.project_gradient(iterate.gradient)
        # The undamped step of a diagonal model shows how far a small gradient can lead.
        diagonal_step = gradient / (operator.diagonal + state.min_damping)
        diagonal_decrement = float(gradient @ diagonal_step)
        if len(state.objective_values) == 1:
            state.damping = min(max(diagonal_decrement, state.min_damping), state.damping)
        direction = np.zeros(len(gradient))
        if diagonal_decrement:
            direction = self._solve_system(state, operator, gradient)
        decrement = -float(gradient @ direction)
        tolerance = TOLERANCES.matrix_free_decrement * self._weight_scale
        largest_change = max(
            self._previous_step_max / 10, np.abs(direction).max(), np.abs(diagonal_step).max()
        )
        is_converged = (
            max(diagonal_decrement, decrement) < tolerance
            and largest_change < TOLERANCES.matrix_free_step
        )
        step = Step(direction, math.sqrt(direction @ direction), decrement)
        return Proposal(step, bool(is_converged), state.is_negligible(decrement))

    @override
    def is_unbounded_below(self, iterate: Iterate, proposal: Proposal) -> bool:
        direction, decrement = proposal.step.direction, proposal.step.newton_decrement_squared
        if decrement <= 0.5 * self._previous_decrement or np.abs(direction).max() < 3:
            return False
        return any(
            _is_far_below(iterate, iterate.z + 1e9 * (ray / np.abs(ray).max()), 1e6)
            for ray in (direction, iterate.z + direction)
        )

    @override
    def confirm_optimum(self, proposal: Proposal) -> FinalStep | None:
        step = proposal.step
        no_directions = np.zeros((len(step.direction), 0))
        if proposal.is_converged:
            accuracy = TOLERANCES.matrix_free_residual * self._weight_scale
            is_significant = step.newton_decrement_squared > 10 * accuracy
            return FinalStep(step.direction if is_significant else 0.0, 0.0, no_directions)
        if 0.01 < np.abs(step.direction).max() < 0.6 * self._previous_step_max:
            return None  # geometrically shrinking steps have a finite limit
        return FinalStep(0.0, 0.0, no_directions, find_diverging_coefficients(step.direction))

    @override
    def record_search(self, proposal: Proposal, step: Step, search: LineSearchResult) -> None:
        self._previous_decrement = step.newton_decrement_squared
        self._previous_step_max = float(np.abs(step.direction).max())

    def _build_operator(self, iterate: Iterate, *, use_information: bool) -> CurvatureOperator:
        """Return B in z, including the penalty."""
        scales = self.feature_scales
        penalty = iterate.objective.l2_weight / scales**2
        operator = iterate.evaluation.get_curvature_operator(
            "information" if use_information else "hessian"
        )
        return CurvatureOperator(
            lambda vector: operator.matvec(vector / scales) / scales + penalty * vector,
            operator.diagonal / scales**2 + penalty,
        )

    def _solve_system(
        self, state: NewtonState, operator: CurvatureOperator, gradient: Floats
    ) -> Floats:
        jacobi = partial(np.multiply, 1 / (operator.diagonal + state.damping))
        preconditioner = self._cholesky_preconditioner or jacobi
        solution = self._run_iterations(state, operator, gradient, preconditioner)
        if not solution.is_positive_definite:
            operator = self._build_operator(state.iterate, use_information=True)
            solution = self._run_iterations(state, operator, gradient, preconditioner)
        if not solution.is_accurate:
            self._cholesky_preconditioner = preconditioner = _factorize_information(state)
            solution = self._run_iterations(state, operator, gradient, preconditioner)
        return solution.direction

    def _run_iterations(
        self,
        state: NewtonState,
        operator: CurvatureOperator,
        gradient: Floats,
        preconditioner: LinearMap,
    ) -> _LinearSolution:
        subspace, damping = self._subspace, state.damping
        solutions = iter_conjugate_gradient(
            lambda vector: subspace.project_gradient(operator.matvec(vector) + damping * vector),
            -gradient,
            lambda vector: subspace.project_step(preconditioner(vector)),
        )
        direction, initial_residual = next(solutions)
        # The forcing term: about the relative error of the quadratic model itself.
        forcing = max(10 * initial_residual / state.iterate.objective.decision_count, 1e-6)
        tolerance = max(forcing * initial_residual, TOLERANCES.matrix_free_residual)
        tolerance = min(tolerance, 1e-2 * initial_residual)
        product_count, max_product_count = 0, estimate_matrix_cost(len(gradient))
        for direction, residual in islice(solutions, max_product_count):
            if residual <= tolerance:
                return _LinearSolution(direction, True, True)
            product_count += 1
        return _LinearSolution(direction, product_count == max_product_count, False)


def estimate_matrix_cost(parameter_count: int) -> int:
    """Return how many matrix-vector products cost about as much as forming the (d, d) matrix."""
    return 30 + parameter_count // 4


def find_diverging_coefficients(change: Floats) -> Bools:
    """Return which entries of a (d,) change in theta * feature_scales are substantial."""
    return np.abs(change) > max(0.1 * np.abs(change).max(), 0.01)


def update_bfgs(hessian: Floats, step: Floats, gradient_change: Floats) -> Floats:
    """Apply the BFGS update, which enforces `hessian @ step == gradient_change`.

    Parameters
    ----------
    hessian : (n, n) array
        Positive semidefinite.
    step, gradient_change : (n,) arrays

    Returns
    -------
    (n, n) array
        `hessian` itself if the curvature condition fails.
    """
    hessian_step = hessian @ step
    model_curvature, observed_curvature = step @ hessian_step, step @ gradient_change
    if not (model_curvature > 0 and observed_curvature > MIN_CURVATURE_RATIO * model_curvature):
        return hessian
    correction = gradient_change[:, None] * (gradient_change / observed_curvature)
    return hessian + correction - hessian_step[:, None] * (hessian_step / model_curvature)


def _is_far_from_optimum(newton_decrement_squared: float, decision_count: float) -> bool:
    """Return whether Fisher scoring is likely to be more reliable than a Newton step."""
    return newton_decrement_squared > 1e-3 * decision_count


def _is_far_below(iterate: Iterate, distant_z: Floats, margin: float) -> bool:
    """Return whether the value at `distant_z` is `margin` below both 0 and the current value."""
    distant = iterate.objective.evaluate(distant_z)
    return distant.value < min(iterate.value, 0.0) - margin - distant.rounding_error


def _factorize_information(state: NewtonState) -> LinearMap:
    """Return the inverse of the damped information, as a function of a vector."""
    size = len(state.iterate.z)
    purpose = f"Preconditioning {size:,} weakly identified coefficients"
    memory.check_memory(8 * 5 * size**2, purpose, "Set `penalty` above 0, or increase it.")
    matrix = np.array(state.iterate.information)
    matrix[np.diag_indices(size)] += state.damping + 1e-12 * matrix.diagonal().max()
    return partial(cho_solve, cho_factor(matrix, overwrite_a=True), check_finite=False)
