"""Predictions, counterfactuals and deployment of continuous fits."""

from functools import cache

import numpy as np
import pytest
from continuous_models import (
    NONLINEAR_THETA,
    compute_nonlinear_features,
    make_chain_models,
    make_nonlinear_model,
)
from numpy.testing import assert_allclose

import fastirl

DISCRETE_OPTIONS = {"action_bounds": None, "actions": [-1, 0, 1], "discount": 0.9}


@cache
def fit_model(is_discrete):
    model = make_nonlinear_model(resolution=33, **(DISCRETE_OPTIONS if is_discrete else {}))
    return fastirl.fit(model, model.solve(NONLINEAR_THETA).simulate(100, seed=0))


@pytest.mark.parametrize("is_discrete", [True, False])
def test_prediction_errors_match_finite_differences(is_discrete):
    fit = fit_model(is_discrete)
    state = fit.demonstrations.states[3, 2]

    def predict(theta):
        solution = fit.model.solve(theta)
        return (
            solution.density(state, 1, 2) if is_discrete else solution.mean_action(state, 2)
        ).item()

    row = fit.predict().query("episode == 3 and step == 2").iloc[-1]
    expected = fit.derived(predict).iloc[0]
    assert row["probability" if is_discrete else "mean_action"] == pytest.approx(expected.estimate)
    assert row.se == pytest.approx(expected.se, rel=1e-4)


def test_counterfactual_shares_match_simulation():
    fit = fit_model(True)
    result = fit.counterfactual(step=lambda x, u, rng: np.tanh(x - 0.3 * u), discount=0.5)
    actions = result.solution.simulate(5000, seed=0).actions[..., 0]
    weights = 0.5 ** np.arange(4)
    expected = [(actions == action).mean(axis=0) @ weights / weights.sum() for action in (-1, 0, 1)]
    assert_allclose(result.shares.after, expected, atol=0.015)
    assert np.abs(result.shares.change).max() > 0.05
    assert "welfare" in str(result).lower()


@pytest.mark.parametrize("dimension", [1, 4])
def test_counterfactual_matches_linear_quadratic_solution(dimension):
    model, exact_model = make_chain_models(dimension)
    fit = fastirl.fit(model, exact_model.solve([0.5, 0.5]).simulate(50, seed=0))
    changes, start = {"horizon": 6, "temperature": 1.5}, np.ones(dimension)
    result = fit.counterfactual(start=start, **changes)
    definition = make_chain_models(dimension, **changes)[1].definition()
    definition["start"] = start, np.zeros((dimension, dimension))
    expected = fastirl.LinearQuadratic.from_definition(definition).solve(fit.theta)
    assert result.welfare.estimate["after"] == pytest.approx(expected.objective, abs=0.02)
    assert_allclose(result.table("totals").after, expected.gradient, rtol=0.01)
    error = np.sqrt(expected.gradient @ fit.cov @ expected.gradient)
    assert result.welfare.se["after"] == pytest.approx(error, rel=0.01)


def test_counterfactual_refines_the_action_nodes_for_a_sharper_policy():
    fit = fit_model(False)
    theta = fit.theta * [1, 100, 1]
    expected = make_nonlinear_model(resolution=33).solve(theta).objective
    result = fit.counterfactual(theta=theta)
    assert result.welfare.estimate["after"] == pytest.approx(expected, abs=0.02)
    assert result.solution.objective == pytest.approx(expected, abs=0.02)


def test_counterfactual_intervals_include_the_approximation_error():
    # A given theta has no sampling error, so the interval is that of the approximation alone.
    theta = [1, -1, 3]
    expected = make_nonlinear_model(resolution=257, **DISCRETE_OPTIONS).solve(theta).objective
    after = fit_model(True).counterfactual(theta=theta).welfare.loc["after"]
    assert after.lower < expected < after.upper
    assert after.se == pytest.approx(abs(after.estimate - expected), rel=0.5)


def test_counterfactual_intervals_are_unbounded_if_the_mesh_misses_a_feature():
    def compute_features(states, actions):
        return compute_nonlinear_features(states, actions) | {"ripple": np.cos(90 * states[:, 0])}

    with pytest.warns(fastirl.FitWarning, match="unreliable"):
        result = fit_model(True).counterfactual(features=compute_features)
    assert np.isinf(result.welfare.se).tolist() == [False, True, True]
    assert np.isfinite(result.table("rewards").change_se).all()


def test_pooled_prediction_for_another_model_includes_the_approximation_error():
    single = fit_model(True)
    model = make_nonlinear_model(resolution=33, **DISCRETE_OPTIONS)
    pooled = fastirl.fit(fastirl.Pooled({"only": model}), {"only": single.demonstrations})
    other = make_nonlinear_model(
        step=lambda x, u, rng: np.tanh(x - u), resolution=33, **DISCRETE_OPTIONS
    )
    expected = single.counterfactual(model=other).welfare.se["after"]
    actual = pooled.predict("welfare", model=fastirl.Pooled({"only": other})).se[0]
    assert actual == pytest.approx(expected, rel=1e-6)


def test_share_errors_match_finite_differences():
    fit = fit_model(True)
    model = fit.model.with_observed_start(fit.demonstrations)
    expected = fit.derived(lambda theta: model.compute_outcomes(theta).compute_values("shares")[0])
    assert fit.predict("shares").se[0] == pytest.approx(expected.se.iloc[0], rel=1e-4)


def test_counterfactual_removes_an_action():
    policy = fit_model(True).counterfactual(actions=[0, 1]).policy
    assert (policy.query("action == -1").after == 0).all()
    assert_allclose(policy.groupby(["episode", "step"]).after.sum(), 1)


def test_counterfactual_rejects_an_unknown_change():
    with pytest.raises(fastirl.InputError, match="no change 'transitions'"):
        fit_model(True).counterfactual(transitions={})


def test_policy_and_reward_match_the_solution():
    fit, states = fit_model(True), np.full((4000, 1), 0.2)
    probabilities = fit.solution.density(0.2, [-1, 0, 1], step=1)
    actions = fastirl.Policy(fit, seed=0)(states, 1)
    assert_allclose(np.bincount(actions + 1) / 4000, probabilities, atol=0.025)
    assert fastirl.Reward(fit)([0.2], -1, 1) == pytest.approx(fit.theta @ [0.2, 1, np.cos(0.8)])
    with pytest.raises(fastirl.InputError, match=r"\[2\] is not in the model's `actions`"):
        fastirl.Reward(fit)([0.2], 2, 1)

    solution, grid = fit_model(False).solution, np.linspace(-1, 1, 1001)
    mode = fastirl.Policy(solution, greedy=True)([0.2], 1)
    assert mode == pytest.approx(grid[solution.density(0.2, grid, 1).argmax()], abs=0.003)
