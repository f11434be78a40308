"""The Newton loop with both step solvers, on functions with known minimizers."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from fastirl.base.loss import Evaluation, Loss, LossInfo
from fastirl.optimize.line_search import search_line
from fastirl.optimize.newton import Termination, minimize, minimize_by_multiplier_search
from fastirl.optimize.objective import Coordinates, Objective, build_scaled_objective
from fastirl.optimize.step_solvers import ConjugateGradientStepSolver, DenseStepSolver, update_bfgs
from fastirl.optimize.subspace import Subspace
from fastirl.utils.exceptions import FitError

with_each_solver = pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "cg"])


@dataclass
class FunctionLoss(Loss):
    """A loss from a function that returns the value, the gradient and the Hessian."""

    function: object
    is_convex: bool = True
    parameter_count = None

    @property
    def info(self):
        return LossInfo(100.0, 1.0, self.is_convex, hessian_cost=2.0)

    def evaluate(self, theta):
        return FunctionEvaluation(*self.function(theta))


class FunctionEvaluation(Evaluation):
    def __init__(self, value, gradient, hessian):
        self.value, self.rounding_error, self.derivatives = value, 1e-14, (gradient, hessian)

    def compute_gradient(self):
        return self.derivatives[0]

    def compute_hessian(self):
        return self.derivatives[1]

    def compute_information(self):
        eigenvalues, eigenvectors = np.linalg.eigh(self.hessian)
        return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T

    def compute_scores(self, groups, *, with_information):
        raise NotImplementedError


def build_solver_inputs(loss, size, is_dense, l2_weight=0.0):
    if is_dense:
        objective = Objective(Coordinates(loss, np.eye(size), np.eye(size)), l2_weight, None)
        return objective, DenseStepSolver()
    scales, no_directions = np.ones(size), np.zeros((size, 0))
    subspace = Subspace(scales, np.ones(size, bool), no_directions, no_directions)
    return build_scaled_objective(loss, scales, l2_weight), ConjugateGradientStepSolver(subspace)


def run_solver(loss, start, is_dense, **options):
    objective, step_solver = build_solver_inputs(loss, len(start), is_dense)
    return minimize(objective, np.array(start, float), step_solver, **options)


HESSIAN, LINEAR_TERM = np.array([[3.0, 1.0], [1.0, 0.5]]), np.array([1.0, -2.0])
QUADRATIC = FunctionLoss(
    lambda x: (x @ HESSIAN @ x / 2 - LINEAR_TERM @ x, HESSIAN @ x - LINEAR_TERM, HESSIAN)
)
ROSENBROCK = FunctionLoss(
    lambda x: (optimize.rosen(x), optimize.rosen_der(x), optimize.rosen_hess(x)), is_convex=False
)
# -x on its domain x < 1.
TRUNCATED_LINE = FunctionLoss(
    lambda x: (-x[0] if x[0] < 1 else np.inf, -np.ones(1), np.zeros((1, 1)))
)


@with_each_solver
@pytest.mark.parametrize("l2_weight", [0.0, 2.0])
def test_minimize_solves_penalized_quadratic(is_dense, l2_weight):
    objective, step_solver = build_solver_inputs(QUADRATIC, 2, is_dense, l2_weight)
    result = minimize(objective, np.zeros(2), step_solver)
    assert result.termination is Termination.CONVERGED
    assert not result.zero_curvature_directions.size and not result.is_diverging.any()
    expected = np.linalg.solve(HESSIAN + l2_weight * np.eye(2), LINEAR_TERM)
    assert_allclose(result.theta, expected, atol=1e-6)


@with_each_solver
def test_minimize_reports_each_iterate_of_rosenbrock(is_dense):
    values = []
    result = run_solver(
        ROSENBROCK, [-1.2, 1], is_dense, callback=lambda iterate: values.append(iterate.value)
    )
    assert_allclose(result.theta, [1, 1], atol=1e-5)
    assert result.objective_values == (pytest.approx(24.2), *values)
    assert (np.diff(result.objective_values) <= 1e-14).all()


@with_each_solver
def test_minimize_stops_at_iteration_limit(is_dense):
    result = run_solver(ROSENBROCK, [-1.2, 1], is_dense, max_iterations=3)
    assert result.termination is Termination.NOT_CONVERGED
    assert len(result.objective_values) == 4


@with_each_solver
def test_minimize_satisfies_optimality_conditions_of_norm_constraint(is_dense):
    objective, step_solver = build_solver_inputs(QUADRATIC, 2, is_dense)
    if is_dense:
        result = minimize(replace(objective, radius=0.5), np.zeros(2), step_solver)
    else:
        result = minimize_by_multiplier_search(objective.evaluate(np.zeros(2)), 0.5, step_solver)
    assert np.linalg.norm(result.theta) == pytest.approx(0.5)
    assert result.multiplier > 0
    gradient = HESSIAN @ result.theta - LINEAR_TERM
    assert_allclose(gradient, -result.multiplier * result.theta, atol=1e-5)


@with_each_solver
def test_minimize_detects_objective_without_lower_bound(is_dense):
    loss = FunctionLoss(lambda x: (-x[0], -np.ones(1), np.zeros((1, 1))))
    result = run_solver(loss, [0], is_dense, may_be_unbounded=True)
    assert result.termination is Termination.UNBOUNDED_BELOW


@with_each_solver
def test_minimize_detects_domain_boundary(is_dense):
    result = run_solver(TRUNCATED_LINE, [0], is_dense)
    assert result.termination is Termination.DOMAIN_BOUNDARY
    assert result.theta[0] == pytest.approx(1, abs=1e-6)


@with_each_solver
def test_minimize_identifies_coefficient_that_diverges(is_dense):
    def evaluate(x):
        tail = np.exp(-x[1])
        return x[0] ** 2 / 2 + tail, np.array([x[0], -tail]), np.diag([1, tail])

    result = run_solver(FunctionLoss(evaluate), [1, 0], is_dense)
    assert result.termination is Termination.CONVERGED
    if is_dense:
        assert_allclose(np.abs(result.zero_curvature_directions), [[0], [1]], atol=1e-9)
    else:
        assert result.is_diverging.tolist() == [False, True]


def test_dense_solver_leaves_saddle_point():
    loss = FunctionLoss(lambda x: (np.cos(x[0]), -np.sin(x), -np.diag(np.cos(x))), is_convex=False)
    assert run_solver(loss, [0], True).value == pytest.approx(-1)


def test_dense_solver_returns_overflow_as_error():
    loss = FunctionLoss(lambda x: (0.0, np.full(1, np.inf), np.eye(1)))
    result = run_solver(loss, [0], True)
    assert result.termination is Termination.NOT_CONVERGED
    assert isinstance(result.error, FitError) and "overflowed" in str(result.error)


def test_search_line_halves_step_outside_domain():
    objective, _ = build_solver_inputs(TRUNCATED_LINE, 1, True)
    search = search_line(objective.evaluate(np.zeros(1)), np.array([3.0]))
    assert (search.step_size, search.hit_domain_boundary) == (0.25, True)


def test_update_bfgs_satisfies_secant_equation_if_curvature_is_positive():
    step, gradient_change = np.array([1.0, 2.0]), np.array([0.5, 3.0])
    assert_allclose(update_bfgs(HESSIAN, step, gradient_change) @ step, gradient_change)
    assert update_bfgs(HESSIAN, step, -gradient_change) is HESSIAN
