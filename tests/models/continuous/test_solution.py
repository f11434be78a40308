"""Continuous solutions against linear-quadratic solutions, quadrature and enumeration."""

import numpy as np
import pytest
from continuous_models import (
    INITIAL_STATE,
    LINEAR_THETA,
    NONLINEAR_THETA,
    compute_nonlinear_features,
    make_exact_model,
    make_linear_model,
    make_nonlinear_model,
)
from numpy.testing import assert_allclose
from scipy import stats

import fastirl


def test_solution_and_divergences_match_linear_quadratic_model():
    actual = make_linear_model().solve(LINEAR_THETA)
    expected = make_exact_model().solve(LINEAR_THETA)
    assert actual.objective == pytest.approx(expected.objective, abs=0.01)
    assert_allclose(actual.gradient, expected.gradient, rtol=0.005)
    assert_allclose(actual.hessian, expected.hessian, rtol=0.02, atol=0.01)
    policy = expected.policy
    mean = policy.gain[2] @ INITIAL_STATE + policy.intercept[2]
    assert_allclose(actual.mean_action(INITIAL_STATE, step=2)[0], mean, atol=1e-3)
    density = stats.norm(mean, np.sqrt(policy.covariance[2, 0, 0])).pdf([0.3, -1.0, 11.0])
    assert_allclose(actual.density(INITIAL_STATE, [0.3, -1.0, 11.0], step=2), density, atol=1e-3)
    actual_divergences, expected_divergences = (
        fastirl.compare(model, LINEAR_THETA, [0.6, 0.3, 1.5])
        for model in (make_linear_model(), make_exact_model())
    )
    for name in ("kl", "reverse_kl", "hellinger"):
        assert getattr(actual_divergences, name) == pytest.approx(
            getattr(expected_divergences, name), rel=0.01
        )


def test_two_step_value_matches_nested_quadrature():
    actions, action_weights = np.polynomial.legendre.leggauss(40)
    noise, noise_weights = np.polynomial.hermite_e.hermegauss(30)

    def compute_state_reward(x):
        return NONLINEAR_THETA[0] * x + NONLINEAR_THETA[2] * np.cos(4 * x)

    action_rewards = NONLINEAR_THETA[1] * actions**2
    next_states = np.tanh(0.3 + 0.6 * actions[:, None] + 0.2 * noise)
    final_values = compute_state_reward(next_states) + np.log(
        action_weights @ np.exp(action_rewards)
    )
    expected = compute_state_reward(0.3) + np.log(
        action_weights @ np.exp(action_rewards + final_values @ noise_weights / noise_weights.sum())
    )
    assert make_nonlinear_model(horizon=2).solve(NONLINEAR_THETA).value(0.3) == pytest.approx(
        expected, abs=1e-3
    )


def test_simulated_actions_follow_density_within_cells():
    solution = make_linear_model().solve(LINEAR_THETA)
    policy = make_exact_model().solve(LINEAR_THETA).policy
    actions = solution.simulate(20_000, seed=0, steps=1).actions.ravel()
    mean = policy.gain[0] @ INITIAL_STATE + policy.intercept[0]
    standard_deviation = np.sqrt(policy.covariance[0, 0, 0])
    assert stats.kstest(actions, stats.norm(mean[0], standard_deviation).cdf).pvalue > 0.01
    assert actions.std() == pytest.approx(standard_deviation, rel=0.012)


def test_deterministic_model_with_discrete_actions_matches_enumeration():
    action_set = np.array([-1, 0, 2])
    model = make_nonlinear_model(
        step=lambda x, u, rng: np.sin(x + u), action_bounds=None, actions=action_set
    )
    states, returns = np.array([[-0.5]]), np.zeros(1)
    for _ in range(4):
        actions, states = np.tile(action_set, len(states))[:, None], states.repeat(3, axis=0)
        returns = returns.repeat(3) + NONLINEAR_THETA @ list(
            compute_nonlinear_features(states, actions).values()
        )
        states = np.sin(states + actions)
    solution = model.solve(NONLINEAR_THETA)
    assert solution.objective == pytest.approx(np.logaddexp.reduce(returns), abs=0.005)
    fit = fastirl.fit(model, solution.simulate(500, seed=0))
    assert (np.abs(fit.theta - NONLINEAR_THETA) < 3 * fit.se).all()


def test_terminal_states_have_value_zero():
    model = make_nonlinear_model(terminal=lambda states: states[:, 0] > 0.5, resolution=17)
    values = model.solve([1, -1, 0.5]).value([0.4, 0.6])
    assert values[0] > 0
    assert values[1] == 0
