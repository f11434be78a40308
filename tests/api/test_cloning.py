"""Behavioral cloning."""

import numpy as np
import pytest
from enumeration import generate_sampled_problems
from hypothesis import given, settings
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import binomtest
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl

MODEL = fastirl.Tabular(*make_corridor_arrays(), horizon=4, start=np.full(5, 0.2))
DATA = simulate_corridor_episodes(80, 4)


@settings(max_examples=25)
@given(generate_sampled_problems(6))
def test_table_clone_matches_frequencies_and_is_uniform_if_unobserved(case):
    problem, sample = case
    model, data = problem.build_model(), sample.to_demonstrations()
    allowed = np.broadcast_to(model.dynamics.is_allowed, model.dynamics.space.shape)
    counts = np.zeros(allowed.shape)
    for episode, weight in zip(sample.episodes, sample.frequencies, strict=True):
        for time, state, action in episode.list_decisions():
            counts[time if problem.horizon else 0, state, action] += weight
    is_observed = counts.any(axis=2, keepdims=True)
    unnormalized = np.where(is_observed, counts, allowed)
    expected = unnormalized / np.maximum(unnormalized.sum(axis=2, keepdims=True), 1e-300)
    cloned = fastirl.clone(model, data)
    assert_allclose(cloned.policy.reshape(expected.shape), expected)
    assert (cloned.unseen == (~is_observed[..., 0] & ~problem.terminal)).all()
    assert_allclose(
        cloned.score(data), counts[counts > 0] @ np.log(expected[counts > 0]) / counts.sum()
    )


def test_table_clone_pools_steps_and_applies_smoothing():
    counts = np.zeros((5, 2))
    np.add.at(counts, (DATA.states[:, :-1], DATA.actions), 1)
    cloned = fastirl.clone(MODEL, DATA, by_step=False, smoothing=2)
    expected = (counts + 2) / (counts + 2).sum(axis=1, keepdims=True)
    assert_allclose(cloned.policy, np.tile(expected, (4, 1, 1)))
    assert_allclose(cloned.score(DATA), np.vdot(counts, np.log(expected)) / 320)


def test_unobserved_action_has_zero_probability_and_summary_note():
    model = make_one_step_model([[[1], [0]]] * 3, start=[0.5, 0.5, 0])
    cloned = fastirl.clone(model, make_one_step_episodes([0, 0], [0, 0]))
    assert cloned.score(make_one_step_episodes([0], [1])) == -np.inf
    assert fastirl.compare(model, [0.0], cloned).kl == np.inf
    assert "Unobserved: 1 of the 2 reachable" in cloned.summary()
    assert "`smoothing`" in cloned.summary()


def test_table_clone_standard_errors_are_binomial_or_clustered():
    model = make_one_step_model([[[1], [0]]] * 2)
    states, actions = [0] * 20, [0] * 15 + [1] * 5
    independent = fastirl.clone(model, make_one_step_episodes(states, actions))
    assert_allclose(independent.se[0], [[np.sqrt(0.75 * 0.25 / 19)] * 2, [np.inf] * 2])
    assert_allclose(
        fastirl.clone(model, make_one_step_episodes([0, 0], [0, 1], weights=[15, 5])).se,
        independent.se,
    )
    clustered = fastirl.clone(
        model, make_one_step_episodes(states, actions, clusters=np.arange(20) // 5)
    )
    assert_allclose(clustered.se[0, 0, 0], np.std([1, 1, 1, 0], ddof=1) / 2)


def test_table_clone_intervals_match_wilson_at_probability_one():
    cloned = fastirl.clone(
        make_one_step_model([[[1], [0]]] * 2), make_one_step_episodes([0] * 9, [0] * 9)
    )
    lower, upper = cloned.conf_int(0.9)
    assert_allclose([lower[0, 0, 0], upper[0, 0, 0]], binomtest(9, 9).proportion_ci(0.9, "wilson"))
    assert_allclose([lower[0, 1], upper[0, 1]], [[0, 0], [1, 1]])


def test_linear_clone_matches_multinomial_logit():
    rng = np.random.default_rng(0)
    level, pair = rng.normal(size=6) + 9, rng.normal(size=(6, 3))
    model = fastirl.Tabular(
        np.zeros((6, 3), int), {"level": level, "pair": pair}, discount=0.9, temperature=2
    )
    states, actions = rng.integers(6, size=300), rng.integers(3, size=300)

    def compute_log_policy(theta):
        utility = theta[0] * pair + np.outer(level, [0, *theta[1:3]]) + [0, *theta[3:]]
        return log_softmax(utility / 2, axis=1)

    optimum = minimize(
        lambda x: -compute_log_policy(x)[states, actions].sum(),
        np.zeros(5),
        jac="3-point",
        tol=1e-9,
    )
    cloned = fastirl.clone(model, make_one_step_episodes(states, actions), kind="linear")
    assert list(cloned.theta.index) == [
        "pair",
        "level[1]",
        "level[2]",
        "constant[1]",
        "constant[2]",
    ]
    assert_allclose(cloned.theta, optimum.x, 1e-4)
    assert_allclose(cloned.policy, np.exp(compute_log_policy(optimum.x)), 1e-6)
    assert_allclose(cloned.score(make_one_step_episodes(states, actions)), -optimum.fun / 300)
    assert np.isfinite(cloned.se).all()


@pytest.mark.parametrize("by_step", [False, True])
def test_linear_clone_with_indicator_features_matches_table_clone(by_step):
    features = np.eye(20).reshape(4, 5, 1, 20).repeat(2, 2) if by_step else sparse.eye_array(5)
    linear = fastirl.clone(MODEL, DATA, kind="linear", features=features)
    assert_allclose(linear.policy, fastirl.clone(MODEL, DATA, by_step=by_step).policy, 1e-7)


def test_clone_uses_observed_start_without_mutating_model():
    model = fastirl.Tabular(*make_corridor_arrays(), horizon=4)
    fit = fastirl.fit(model, DATA)
    for kind in ("table", "linear"):
        cloned = fastirl.clone(model, DATA, kind=kind)
        model_with_start = model.with_observed_start(DATA)
        expected = fastirl.compare(model_with_start, cloned.policy, fit.theta).kl
        assert_allclose(fastirl.compare(model, cloned, fit.theta).kl, expected)
    assert_allclose(fastirl.fit(model, DATA).theta, fit.theta)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "tree"}, "'table', 'linear'"),
        ({"smoothing": -1}, "smoothing"),
        ({"kind": "linear", "smoothing": 1}, "kind='table'"),
        ({"penalty": 1}, "kind='linear'"),
        ({"kind": "linear", "features": np.ones((3, 2))}, "shape"),
    ],
)
def test_clone_rejects_invalid_options(options, message):
    with assert_input_error(message):
        fastirl.clone(MODEL, DATA, **options)


@pytest.mark.parametrize("kind", ["table", "linear"])
def test_clone_has_a_policy_but_no_reward(kind):
    cloned = fastirl.clone(MODEL, DATA, kind=kind)
    assert_allclose(fastirl.Policy(cloned).probabilities(0, 0), cloned.policy[0, 0])
    with assert_input_error("A clone has no reward"):
        fastirl.Reward(cloned)
