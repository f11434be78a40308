"""Linear-quadratic solutions against quadrature, SciPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quadratic_models import (
    compute_finite_differences,
    make_dense_model,
    parametrize_horizon,
)
from scipy.linalg import solve_discrete_are
from scipy.special import logsumexp
from scipy.stats import norm

import fastirl
from fastirl import LinearQuadratic

HERMITE_NODES, HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
HERMITE_WEIGHTS = HERMITE_WEIGHTS / HERMITE_WEIGHTS.sum()


def make_scalar_model():
    cross = [[0, 0.2, 0.3], [0.2, 0, -0.1], [0.3, -0.1, 0.5]]
    features = LinearQuadratic.costs(1, 1, target=[1]) | {"cross": cross}
    options = {"noise": 0.09, "drift": [0.2], "start": ([0.4], 0.25), "temperature": 0.6}
    return LinearQuadratic(0.9, 0.7, features, horizon=2, discount=0.8, **options)


def test_values_and_policy_match_bellman_quadrature():
    grid = np.linspace(-9, 9, 241)

    def compute_q_values(x, t):
        x, u = x[..., None], grid
        reward = -1.5 * (x - 1) ** 2 - 0.8 * u**2 + 0.7 * (0.4 * x * u + 0.6 * x - 0.2 * u + 0.5)
        if t == 1:
            return reward
        next_states = (0.9 * x + 0.7 * u + 0.2)[..., None] + 0.3 * HERMITE_NODES
        return reward + 0.8 * compute_values(next_states, 1) @ HERMITE_WEIGHTS

    def compute_values(x, t):
        return 0.6 * logsumexp(compute_q_values(x, t) / 0.6, axis=-1, b=grid[1] - grid[0])

    solution, x = make_scalar_model().solve([1.5, 0.8, 0.7]), np.array([-1.0, 0.3, 2.0])
    y, policy = np.column_stack([x, np.ones(3)]), solution.policy
    for t in range(2):
        assert_allclose(
            np.einsum("ia,ab,ib->i", y, solution.values[t], y), compute_values(x, t), rtol=1e-9
        )
        mean = policy.gain[t, 0] * x[:, None] + policy.intercept[t]
        density = norm.pdf(grid, mean, np.sqrt(policy.covariance[t, 0, 0]))
        assert_allclose(
            density,
            np.exp((compute_q_values(x, t) - compute_values(x, t)[:, None]) / 0.6),
            atol=1e-9,
        )
    # The value is quadratic, so two Gauss-Hermite nodes average it exactly.
    assert solution.objective == pytest.approx(
        compute_values(np.array([-0.1, 0.9]), 0).mean(), rel=1e-9
    )


def test_divergences_match_trajectory_quadrature():
    model, thetas = make_scalar_model(), ([1.5, 0.8, 0.7], [0.6, 1.3, -0.2])
    grid = np.linspace(-7, 7, 81)
    x0, u0, noise, u1 = np.ix_(0.4 + 0.5 * HERMITE_NODES, grid, 0.3 * HERMITE_NODES, grid)
    x1, width = 0.9 * x0 + 0.7 * u0 + 0.2 + noise, grid[1] - grid[0]

    def compute_log_densities(theta):
        policy = model.solve(theta).policy
        first, second = (
            norm.logpdf(u, policy.gain[t] * x + policy.intercept[t], policy.covariance[t] ** 0.5)
            for t, (x, u) in enumerate([(x0, u0), (x1, u1)])
        )
        return first, first + second

    def integrate_trajectories(function):
        """An episode terminates after one step with probability 0.2."""
        one_step, two_step = (
            function(a, b) for a, b in zip(*map(compute_log_densities, thetas), strict=True)
        )
        one_step = HERMITE_WEIGHTS @ one_step.sum(axis=(1, 2, 3)) * width
        return (
            0.2 * one_step
            + 0.8 * HERMITE_WEIGHTS @ two_step.sum(axis=(1, 3)) @ HERMITE_WEIGHTS * width**2
        )

    actual = fastirl.compare(model, *thetas)
    assert actual.kl == pytest.approx(
        integrate_trajectories(lambda a, b: np.exp(a) * (a - b)), rel=1e-7
    )
    assert actual.reverse_kl == pytest.approx(
        integrate_trajectories(lambda a, b: np.exp(b) * (b - a)), rel=1e-7
    )
    hellinger = integrate_trajectories(lambda a, b: (np.exp(a / 2) - np.exp(b / 2)) ** 2)
    assert actual.hellinger == pytest.approx(hellinger, rel=1e-7)


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.95, 0.9999])
def test_stationary_solution_matches_scipy_riccati_solver(discount):
    rng = np.random.default_rng(0)
    a, b, root = rng.normal(size=(4, 4)), rng.normal(size=(4, 2)), rng.normal(size=(6, 6))
    cost = root @ root.T
    model = LinearQuadratic(a, b, {"all": -np.pad(cost, (0, 1))}, discount=discount, temperature=2)
    a, b, q, r, s = a * discount**0.5, b * discount**0.5, cost[:4, :4], cost[4:, 4:], cost[:4, 4:]
    p = solve_discrete_are(a, b, q, r, s=s)
    solution = model.solve([1.0])
    assert_allclose(solution.values[:4, :4], -p, rtol=1e-8)
    assert_allclose(solution.policy.gain, -np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a + s.T))
    assert_allclose(solution.policy.covariance, np.linalg.inv(r + b.T @ p @ b))


def test_infinite_horizon_is_limit_of_finite_horizon():
    infinite_model, theta = make_dense_model(2, None)
    finite_model = infinite_model.changed(horizon=200)
    for name in ("objective", "gradient", "hessian"):
        assert_allclose(
            *(getattr(model.solve(theta), name) for model in (infinite_model, finite_model)),
            rtol=1e-9,
        )
    for other_theta in (theta * [1, 1.1, 1], theta * [3, 1, 0.2]):
        actual, expected = (
            fastirl.compare(model, theta, other_theta) for model in (infinite_model, finite_model)
        )
        assert_allclose([actual.kl, actual.hellinger], [expected.kl, expected.hellinger], rtol=1e-9)


@parametrize_horizon
def test_objective_derivatives_match_finite_differences_and_kl_is_bregman(horizon):
    model, theta = make_dense_model(0, horizon)
    solution, other_theta = model.solve(theta), theta * [1.4, 0.7, 1]
    assert_allclose(
        solution.gradient,
        compute_finite_differences(lambda t: model.solve(t).objective, theta),
        rtol=1e-7,
    )
    assert_allclose(
        solution.hessian,
        compute_finite_differences(lambda t: model.solve(t).gradient, theta),
        rtol=1e-6,
    )
    bregman_divergence = (
        model.solve(other_theta).objective
        - solution.objective
        - (other_theta - theta) @ solution.gradient
    )
    assert fastirl.compare(model, theta, other_theta).kl == pytest.approx(
        bregman_divergence / 0.7, rel=1e-9
    )


@parametrize_horizon
def test_simulated_moments_match_occupancy(horizon):
    model, theta = make_dense_model(3, horizon)
    solution, step_count = model.solve(theta), horizon or 50
    data = solution.simulate(4000, seed=0, steps=step_count)
    z = np.dstack([data.states[:, :step_count], data.actions, np.ones((4000, step_count))])
    products = np.einsum("t,eta,etb->eab", 0.8 ** np.arange(step_count), z, z)
    expected = solution.occupancy.sum(axis=0) if horizon else solution.occupancy
    assert (np.abs(products.mean(0) - expected) <= 4 * products.std(0) / 4000**0.5 + 1e-3).all()
