"""Fitted values against linear-quadratic fits, and against a grid on separable problems."""

import warnings
from functools import cache

import numpy as np
import pytest
from continuous_models import (
    NONLINEAR_THETA,
    compute_nonlinear_features,
    get_functions,
    make_chain_models,
    make_nonlinear_model,
    simulate_nonlinear_episodes,
    step_nonlinear,
)
from numpy.testing import assert_allclose
from round_trip import assert_round_trip

import fastirl
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.spaces import Box


def make_embedded_problem(**options):
    """Return the nonlinear model with four more coordinates that do not affect its reward."""

    def step(states, actions, rng):
        return np.hstack([step_nonlinear(states[:, :1], actions, rng), 0.8 * states[:, :0:-1]])

    data = simulate_nonlinear_episodes(300)
    states = np.pad(data.states, [(0, 0), (0, 0), (0, 4)])
    states[:, 0, 1:] = np.random.default_rng(0).uniform(-1, 1, (300, 4))
    for index in range(4):
        states[:, index + 1, 1:] = 0.8 * states[:, index, :0:-1]
    options = {"step": step, "state_bounds": ([-1] * 5, [1] * 5), "start": None} | options
    return make_nonlinear_model(**options), fastirl.Demonstrations(states, data.actions)


@cache
def fit_on_grid(method):
    model = make_nonlinear_model(resolution=129)
    return fastirl.fit(model, simulate_nonlinear_episodes(300), method=method)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize(("dimension", "control_count"), [(8, 1), (5, 4)])
def test_fit_matches_linear_quadratic_fit(dimension, control_count, method, tmp_path):
    model, exact_model = make_chain_models(dimension, control_count)
    data = exact_model.solve([0.4, 0.5]).simulate(80, seed=0)
    exact_model = fastirl.LinearQuadratic.from_definition(
        exact_model.definition() | {"start": None}
    )
    actual, expected = (fastirl.fit(one, data, method=method) for one in (model, exact_model))
    assert np.abs((actual.theta - expected.theta) / expected.se).max() < 0.02
    assert_allclose(actual.error_parts.sampling, expected.se, rtol=0.01)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.02)
    if method == "mle":
        assert_round_trip(actual, tmp_path, **get_functions(model))


@pytest.mark.parametrize("control_count", [1, 4])
def test_solution_without_episodes_matches_linear_quadratic_solution(control_count):
    model, exact_model = make_chain_models(5, control_count)
    state = np.linspace(-1, 1, 5)
    model = fastirl.Continuous.from_definition(model.definition() | {"start": state})
    actual, expected = model.solve([0.4, 0.5]), exact_model.solve([0.4, 0.5]).policy
    mean = expected.gain[0] @ state
    assert_allclose(actual.mean_action(state)[0], mean, atol=2e-3)
    assert_allclose(fastirl.Policy(actual, greedy=True)(state, 0), mean, atol=0.01)
    actions = actual.simulate(2000, seed=0, steps=1).actions[:, 0]
    assert_allclose(actions.mean(axis=0), mean, atol=0.07)
    assert_allclose(actions.var(axis=0), expected.covariance[0].diagonal(), rtol=0.1)


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_nonlinear_fit_matches_grid_within_the_tolerance(method, tmp_path):
    model, data = make_embedded_problem()
    actual, expected = fastirl.fit(model, data, method=method), fit_on_grid(method)
    assert len(actual.model.mesh.states.cosine_terms)
    assert np.abs((actual.theta - expected.theta) / expected.se).max() < 0.25
    assert_allclose(actual.se, expected.se, rtol=0.1)
    assert_round_trip(actual, tmp_path, **get_functions(model))


def test_terminating_stationary_fit_matches_grid():
    options = {"horizon": None, "discount": 0.7, "terminal": lambda x: x[:, 0] > 0.4}
    grid_model = make_nonlinear_model(resolution=65, **options)
    data = grid_model.solve(NONLINEAR_THETA).simulate(100, seed=0, steps=6)
    states = [np.pad(path, [(0, 0), (0, 4)]) for path in data.states]
    embedded_data = fastirl.Demonstrations(states, data.actions)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        actual = fastirl.fit(make_embedded_problem(budget=3e8, **options)[0], embedded_data)
        expected = fastirl.fit(grid_model, data)
    assert (np.abs(actual.theta - expected.theta) < 0.3 * actual.se).all()
    assert (actual.se < 1.5 * expected.se).all()


def test_residuals_estimate_the_bias_of_a_quadratic_basis():
    with pytest.warns(fastirl.FitWarning, match="budget ran out"):
        actual = fastirl.fit(*make_embedded_problem(budget=2e6))
    expected = fit_on_grid("mle")
    bias = np.abs(actual.theta - expected.theta)
    assert not len(actual.model.mesh.states.cosine_terms)
    assert (bias > expected.se).any()
    assert (bias < 1.96 * actual.error_parts.approximation + 0.25 * expected.se).all()


def test_large_residuals_give_unbounded_intervals():
    def compute_features(states, actions):
        return compute_nonlinear_features(states, actions) | {"ripple": np.cos(12 * states[:, 0])}

    model, data = make_embedded_problem(features=compute_features, budget=2e6)
    with pytest.warns(fastirl.FitWarning, match="Bellman residuals of the fitted values"):
        fit = fastirl.fit(model, data, fixed={"ripple": 3 * NONLINEAR_THETA[0]})
    assert np.isinf(fit.conf_int().loc["position"]).all()


def test_constant_feature_is_unidentified():
    def compute_features(states, actions):
        return compute_nonlinear_features(states, actions) | {"constant": 1.0}

    fit = fastirl.fit(*make_embedded_problem(features=compute_features))
    assert np.isinf(fit.se).tolist() == [False, False, False, True]


def test_selection_finds_an_interaction_of_high_frequency():
    points = np.random.default_rng(0).uniform(0, 1, (500, 6))
    nodes = RegressionNodes(points, Box(np.zeros(6), np.ones(6)), np.zeros((0, 3), int))

    def compute_target(states):
        return np.cos(2 * np.pi * states[:, 1]) * np.cos(np.pi * states[:, 4]) + states[:, 0] ** 2

    nodes = nodes.select_terms(compute_target(points)[:, None], 20)
    states = np.random.default_rng(1).uniform(0, 1, (50, 6))
    fitted = nodes.evaluate(states) @ nodes.projection @ compute_target(points)
    assert_allclose(fitted, compute_target(states), atol=1e-3)
