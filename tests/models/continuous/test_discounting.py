"""Discounts and terminal states, against exact solutions and finite differences."""

from functools import cache

import numpy as np
import pytest
from continuous_models import (
    NONLINEAR_THETA,
    compute_nonlinear_features,
    get_functions,
    make_chain_models,
    make_nonlinear_model,
)
from numpy.testing import assert_allclose
from round_trip import assert_round_trip
from scipy import stats

import fastirl
from fastirl.data.groups import Groups

TERMINATING_OPTIONS = {"horizon": None, "discount": 0.8, "terminal": lambda x: x[:, 0] > 0.4}


@cache
def simulate_terminating_episodes():
    model = make_nonlinear_model(resolution=65, **TERMINATING_OPTIONS)
    return model.solve(NONLINEAR_THETA).simulate(300, seed=0, steps=4)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("horizon", [4, None])
@pytest.mark.parametrize("dimension", [1, 4])
def test_discounted_fit_matches_linear_quadratic_fit(dimension, horizon, method):
    model, exact_model = make_chain_models(dimension, horizon=horizon, discount=0.8)
    start = {"start": None}
    data = exact_model.solve([0.5, 0.5]).simulate(60, seed=0, steps=3)
    exact_model = fastirl.LinearQuadratic.from_definition(exact_model.definition() | start)
    actual, expected = (fastirl.fit(one, data, method=method) for one in (model, exact_model))
    assert np.abs((actual.theta - expected.theta) / expected.se).max() < 0.1
    assert_allclose(actual.error_parts.sampling, expected.se, rtol=0.03)


@pytest.mark.parametrize("dimension", [1, 5])
def test_stationary_divergences_match_linear_quadratic_model(dimension):
    model, exact_model = make_chain_models(dimension, horizon=None, discount=0.8)
    start = np.ones(dimension)
    actual, expected = (
        fastirl.compare(
            type(one).from_definition(one.definition() | {"start": first}), [0.5, 0.5], [0.3, 0.7]
        )
        for one, first in ((model, start), (exact_model, (start, 0 * np.eye(dimension))))
    )
    assert_allclose([actual.kl, actual.reverse_kl], [expected.kl, expected.reverse_kl], rtol=0.01)


def test_estimated_discount_matches_linear_quadratic_fit():
    model, exact_model = make_chain_models(4, discount=0.7)
    data = exact_model.solve([0.8, 0.5]).simulate(150, seed=0)
    actual, expected = (
        fastirl.fit(one, data, estimate_discount=True) for one in (model, exact_model)
    )
    assert np.abs((actual.theta - expected.theta) / expected.se).max() < 0.1
    assert_allclose(actual.se, expected.se, rtol=0.03)


def test_terminating_value_matches_enumeration():
    action_set = np.array([-1, 0, 2])
    model = make_nonlinear_model(
        step=lambda x, u, rng: np.sin(x + u),
        action_bounds=None,
        actions=action_set,
        discount=0.9,
        terminal=lambda x: x[:, 0] > 0.7,
        resolution=2001,
    )

    def compute_value(state, step_count, theta):
        if state > 0.7 or not step_count:
            return 0.0
        features = compute_nonlinear_features(np.full((3, 1), state), action_set[:, None])
        next_values = [compute_value(np.sin(state + u), step_count - 1, theta) for u in action_set]
        return np.logaddexp.reduce(theta @ [*features.values()] + 0.9 * np.array(next_values))

    for theta in (NONLINEAR_THETA, np.zeros(3)):
        assert model.solve(theta).objective == pytest.approx(compute_value(-0.5, 4, theta), 1e-4)


def test_noisy_termination_has_its_exact_probability():
    model = make_nonlinear_model(
        step=lambda x, u, rng: u + rng.normal(0, 0.5, x.shape),
        features=lambda x, u: {"alive": 1.0},
        action_bounds=None,
        actions=np.linspace(-1, 1, 21),
        state_bounds=(-3, 3),
        horizon=2,
        terminal=lambda x: x[:, 0] > 0.3,
    )
    survival = stats.norm.cdf(0.3, np.linspace(-1, 1, 21), 0.5)
    expected = 1 + np.logaddexp.reduce(survival * (1 + np.log(21)))
    assert model.solve([1]).objective == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_terminating_fit_recovers_theta_and_is_saved(method, tmp_path):
    data = simulate_terminating_episodes()
    assert 0.1 < data.terminated.mean() < 0.9
    model = make_nonlinear_model(**TERMINATING_OPTIONS)
    fit = fastirl.fit(model, data, method=method)
    assert (np.abs(fit.theta - NONLINEAR_THETA) < 3 * fit.se).all()
    assert np.isfinite(fit.se).all()
    assert_round_trip(fit, tmp_path, **get_functions(model))


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("horizon", [3, None])
@pytest.mark.parametrize(("dimension", "control_count"), [(1, 1), (5, 1), (5, 3)])
def test_derivatives_match_finite_differences(dimension, control_count, horizon, method):
    model, exact_model = make_chain_models(dimension, control_count, horizon=horizon, discount=0.8)
    theta = np.array([0.3, 0.5])
    data = exact_model.solve(theta).simulate(40, seed=0, steps=2)
    if control_count == 1:
        terminal = {"terminal": lambda x: x[:, 0] > np.max(data.states[:, :-1, 0]), "budget": 1e7}
        model = fastirl.Continuous.from_definition(model.definition() | terminal)
    loss = model.build_loss(data, method)
    evaluation = loss.evaluate(theta)
    pairs = [(loss.evaluate(theta + h), loss.evaluate(theta - h)) for h in 1e-5 * np.eye(2)]
    assert_allclose(evaluation.gradient, [(a.value - b.value) / 2e-5 for a, b in pairs], atol=1e-5)
    assert_allclose(
        evaluation.hessian, [(a.gradient - b.gradient) / 2e-5 for a, b in pairs], rtol=1e-6
    )
    groups = Groups(np.arange(41), np.arange(40), np.zeros(40, int), data.lengths, data.weights)
    scores, grams = evaluation.compute_scores(groups, with_information=True)
    assert_allclose(scores.sum(axis=0), -evaluation.gradient, atol=1e-8)
    assert_allclose(grams.sum(axis=0), evaluation.information)


@pytest.mark.parametrize(
    ("options", "states", "terminated", "message"),
    [
        (TERMINATING_OPTIONS, [0, 0.7, 0], None, r"step 1, the state \[0.7\] is terminal"),
        (TERMINATING_OPTIONS, [0, 0, 0.1], [True], r"\[0.1\] ends an episode flagged"),
        ({}, [0, 0, 0.1], [True], "Give a `terminal` that includes it"),
        (TERMINATING_OPTIONS, [0, 0.2], None, "may or may not have ended"),
    ],
)
def test_fit_rejects_inconsistent_terminations(options, states, terminated, message):
    data = fastirl.Demonstrations([states], [[0.3, 0.3]], terminated=terminated)
    with pytest.raises(fastirl.InputError, match=message):
        fastirl.fit(make_nonlinear_model(**options), data, method="minmax")
