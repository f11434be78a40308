"""Covariance estimators, confidence intervals, held-out scores and the summary."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from small_models import (
    apply_covariance_floor,
    assert_allclose,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import Demonstrations, Tabular

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])
CLOSED_FORMS = [
    *[("mle", errors) for errors in ("robust", "sandwich", "hessian", "bhhh")],
    *[("minmax", errors) for errors in ("robust", "sandwich")],
]
parametrize_closed_forms = pytest.mark.parametrize(("method", "errors"), CLOSED_FORMS)
MODEL = Tabular(*make_corridor_arrays(), horizon=8)
EPISODES = simulate_corridor_episodes(200, 8)
BERNOULLI_MODEL = make_one_step_model([[[0], [1]]])


def fit_logistic_regression(clusters=None, **options):
    """Return a fit equivalent to logistic regression, with regressors, residuals and variances."""
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(60), rng.normal(size=(60, 2))]
    y = (rng.random(60) < expit(x @ [0.3, 1, -0.5])).astype(int)
    model = make_one_step_model(np.stack([0 * x, x], axis=1))
    fit = fastirl.fit(model, make_one_step_episodes(np.arange(60), y, clusters=clusters), **options)
    probabilities = expit(x @ fit.theta.to_numpy())
    return fit, x, y - probabilities, probabilities * (1 - probabilities)


def compute_gram_matrix(x, weights):
    return x.T @ (weights[:, None] * x)


def test_hessian_covariance_matches_logistic_regression():
    fit, x, residuals, variances = fit_logistic_regression(errors="hessian")
    assert_allclose(x.T @ residuals, np.zeros(3), 1e-7)
    assert_allclose(fit.cov, np.linalg.inv(compute_gram_matrix(x, variances)), 1e-8)


def test_bhhh_covariance_matches_logistic_regression():
    fit, x, residuals, _ = fit_logistic_regression(errors="bhhh")
    assert_allclose(fit.cov, np.linalg.inv(compute_gram_matrix(x, residuals**2)), 1e-8)


@parametrize_methods
def test_sandwich_covariance_matches_white_estimator(method):
    fit, x, residuals, variances = fit_logistic_regression(method=method, errors="sandwich")
    inverse_hessian = np.linalg.inv(compute_gram_matrix(x, variances))
    assert_allclose(
        fit.cov, inverse_hessian @ compute_gram_matrix(x, residuals**2) @ inverse_hessian, 1e-8
    )


@parametrize_methods
@pytest.mark.parametrize("cluster_count", [4, 7, 60])
def test_robust_covariance_matches_linearized_jackknife(method, cluster_count):
    clusters = np.arange(60) % cluster_count
    fit, x, residuals, variances = fit_logistic_regression(clusters, method=method)
    jackknife_steps = np.array(
        [
            np.linalg.solve(
                compute_gram_matrix(x[~in_cluster], variances[~in_cluster]),
                x[in_cluster].T @ residuals[in_cluster],
            )
            for in_cluster in clusters == np.arange(cluster_count)[:, None]
        ]
    )
    floor = min(5 / cluster_count, 1) * np.linalg.inv(compute_gram_matrix(x, variances))
    assert_allclose(
        fit.cov,
        apply_covariance_floor(
            (cluster_count - 1) / cluster_count * jackknife_steps.T @ jackknife_steps, floor
        ),
        1e-8,
    )


def test_robust_covariance_is_positive_for_identical_episodes():
    model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=2)
    fit = fastirl.fit(model, fastirl.Demonstrations([[0, 0]] * 10, [[0, 1]] * 10))
    assert_allclose(fit.se, [np.sqrt(0.5 / 5)], 1e-8)


@parametrize_methods
def test_robust_covariance_approximates_exact_jackknife(method):
    data = simulate_corridor_episodes(100, 8)
    refits = np.array(
        [
            fastirl.fit(
                MODEL, simulate_corridor_episodes(100, 8, weights=weights), method=method
            ).theta
            for weights in 1 - np.eye(100)
        ]
    )
    jackknife = np.sqrt(99 * refits.var(axis=0))
    assert_allclose(fastirl.fit(MODEL, data, method=method).se / jackknife, np.ones(3), 0.015)


@parametrize_methods
def test_constrained_covariance_lies_in_tangent_space(method):
    fit, x, residuals, variances = fit_logistic_regression(
        method=method, errors="sandwich", radius=0.5
    )
    theta, scores = fit.theta.to_numpy(), x * residuals[:, None]
    multiplier = theta @ scores.sum(axis=0) / 0.5**2
    tangent_basis = np.linalg.svd(theta[None])[2][1:].T
    curvature = (
        tangent_basis.T
        @ (compute_gram_matrix(x, variances) + multiplier * np.eye(3))
        @ tangent_basis
    )
    influence = (
        (scores - scores.mean(axis=0)) @ tangent_basis @ np.linalg.inv(curvature) @ tangent_basis.T
    )
    assert_allclose(fit.cov, influence.T @ influence, 1e-8)


@parametrize_methods
def test_penalized_sandwich_covariance_matches_influence_functions(method):
    fit, x, residuals, variances = fit_logistic_regression(
        method=method, errors="sandwich", penalty=0.2
    )
    scores = x * residuals[:, None]
    inverse_hessian = np.linalg.inv(compute_gram_matrix(x, variances) + 60 * 0.2 * np.eye(3))
    influence = (scores - scores.mean(axis=0)) @ inverse_hessian
    assert_allclose(fit.cov, influence.T @ influence, 1e-8)


# Weights and clusters


@parametrize_closed_forms
@pytest.mark.parametrize("is_clustered", [False, True])
def test_frequency_weights_equal_repeated_episodes(method, errors, is_clustered):
    data = simulate_corridor_episodes(40, 8)
    weights, clusters = np.arange(40) % 4, np.arange(40) // 4
    indices = np.repeat(np.arange(40), weights)
    weighted = simulate_corridor_episodes(
        40, 8, weights=weights, clusters=clusters if is_clustered else None
    )
    repeated = Demonstrations(
        data.states[indices],
        data.actions[indices],
        clusters=clusters[indices] if is_clustered else None,
    )
    actual, expected = (
        fastirl.fit(MODEL, episodes, method=method, errors=errors)
        for episodes in (weighted, repeated)
    )
    assert_allclose(actual.theta, expected.theta, 1e-7)
    assert_allclose(actual.log_likelihood, expected.log_likelihood)
    assert_allclose(actual.cov, expected.cov, 1e-7)
    assert_allclose(actual.conf_int(), expected.conf_int(), 1e-7)


def test_frequency_weights_count_as_independent_units():
    actual = fastirl.fit(BERNOULLI_MODEL, make_one_step_episodes([0, 0], [0, 1], weights=[10, 30]))
    expected = fastirl.fit(BERNOULLI_MODEL, make_one_step_episodes([0] * 40, [0] * 10 + [1] * 30))
    assert_allclose(actual.conf_int(), expected.conf_int(), 1e-7)
    assert "blocks" not in actual.summary()


def test_zero_weight_cluster_is_ignored():
    weights, clusters = np.repeat([1, 0], [30, 10]), np.arange(40) // 5
    data = simulate_corridor_episodes(40, 8, weights=weights, clusters=clusters)
    nonzero_data = Demonstrations(data.states[:30], data.actions[:30], clusters=clusters[:30])
    assert_allclose(
        fastirl.fit(MODEL, data).conf_int(), fastirl.fit(MODEL, nonzero_data).conf_int(), 1e-7
    )


@parametrize_methods
@pytest.mark.parametrize("errors", ["robust", "sandwich"])
def test_covariance_is_invariant_to_duplicates_within_clusters(method, errors):
    indices = np.tile(np.arange(200), 3)
    duplicated = Demonstrations(
        EPISODES.states[indices], EPISODES.actions[indices], clusters=indices
    )
    actual, expected = (
        fastirl.fit(MODEL, episodes, method=method, errors=errors)
        for episodes in (duplicated, EPISODES)
    )
    assert_allclose(actual.conf_int(), expected.conf_int(), 1e-7)


@parametrize_closed_forms
def test_covariance_is_invariant_to_episode_order(method, errors):
    reversed_data = Demonstrations(EPISODES.states[::-1], EPISODES.actions[::-1])
    actual, expected = (
        fastirl.fit(MODEL, episodes, method=method, errors=errors)
        for episodes in (reversed_data, EPISODES)
    )
    assert_allclose(actual.cov, expected.cov, 1e-8)


@pytest.mark.parametrize(
    ("episode_count", "cluster_count", "uses_blocks"),
    [(1, None, True), (7, None, True), (8, None, False), (12, 1, True), (12, 2, False)],
)
def test_covariance_falls_back_to_blocks_with_few_clusters(
    episode_count, cluster_count, uses_blocks
):
    clusters = None if cluster_count is None else np.arange(episode_count) % cluster_count
    data = simulate_corridor_episodes(episode_count, 300, clusters=clusters)
    fit = fastirl.fit(Tabular(*make_corridor_arrays(), discount=0.9), data)
    assert ("blocks" in fit.summary()) == uses_blocks
    assert ((fit.se > 0) & np.isfinite(fit.se)).all()


def test_block_covariance_accounts_for_serial_correlation():
    model = Tabular(np.zeros((1, 2), int), {"act": np.array([[0.0, 1.0]])}, discount=0.9)
    actions = (np.random.default_rng(0).random(4000) < 0.6).astype(int)
    for run_length in (1, 4):
        episode = Demonstrations(
            [np.zeros(4000 * run_length, int)], [np.repeat(actions, run_length)]
        )
        ratio = fastirl.fit(model, episode).se["act"] * np.sqrt(4000 * 0.6 * 0.4)
        assert 0.7 < ratio < 1.4


def test_robust_covariance_is_conservative_for_single_cluster_coefficient():
    model = make_one_step_model(
        [[[0, 0], [1, 0]], [[0, 0], [0, 1]]], names=["common", "single_cluster"]
    )
    states, clusters = [0] * 12 + [1] * 4, [*range(12), 12, 12, 12, 12]
    demonstrations = make_one_step_episodes(states, [0, 1, 1, 1] * 4, clusters=clusters)
    se = fastirl.fit(model, demonstrations).se
    assert 0.6 < se["common"] < 0.8
    assert se["single_cluster"] > 1.15  # the standard error of four independent decisions


# The bootstrap


@parametrize_methods
def test_bootstrap_matches_sandwich_in_large_sample(method):
    fit = fastirl.fit(MODEL, EPISODES, method=method, errors="bootstrap", draws=300, seed=0)
    sandwich = fastirl.fit(MODEL, EPISODES, method=method, errors="sandwich")
    assert_allclose(fit.theta, sandwich.theta)
    assert_allclose(fit.se / sandwich.se, np.ones(3), 0.075)
    assert "bootstrap" in fit.summary().lower()


def test_bootstrap_is_reproducible_from_seed():
    first, same_seed, other_seed = (
        fastirl.fit(MODEL, EPISODES, errors="bootstrap", draws=20, seed=seed).se
        for seed in (1, 1, 2)
    )
    assert first.equals(same_seed)
    assert (first != other_seed).all()


@pytest.mark.parametrize(
    "demonstrations",
    [
        make_one_step_episodes([0, 0], [0, 1], weights=[40, 60]),
        make_one_step_episodes(
            [0] * 400, np.repeat([0, 1], [160, 240]), clusters=np.arange(400) // 4
        ),
    ],
    ids=["frequency_weights", "clusters"],
)
def test_bootstrap_resamples_independent_units(demonstrations):
    fit = fastirl.fit(BERNOULLI_MODEL, demonstrations, errors="bootstrap", draws=300)
    assert 0.85 < fit.se.item() * np.sqrt(100 * 0.4 * 0.6) < 1.15


# Intervals, scores and the summary


@pytest.mark.parametrize(
    ("errors", "distribution"),
    [("robust", stats.t(5)), *[(errors, stats.norm) for errors in ("sandwich", "hessian", "bhhh")]],
)
def test_conf_int_uses_t_quantiles_only_for_robust_covariance(errors, distribution):
    fit, *_ = fit_logistic_regression(np.arange(60) % 6, errors=errors)
    for interval, quantile in [(fit.conf_int(), 0.975), (fit.conf_int(level=0.8), 0.9)]:
        assert list(interval.columns) == ["lower", "upper"]
        assert interval.index.equals(fit.theta.index)
        assert_allclose(interval["lower"], fit.theta - distribution.ppf(quantile) * fit.se)
        assert_allclose(interval["upper"], fit.theta + distribution.ppf(quantile) * fit.se)


@pytest.mark.parametrize("errors", ["robust", "sandwich", "hessian", "bhhh", "bootstrap"])
def test_conf_int_is_infinite_for_unidentified_coefficient(errors):
    model = make_one_step_model([[[0, 1], [1, 1]]], names=["act", "constant"])
    fit = fastirl.fit(
        model, make_one_step_episodes([0] * 60, [0, 1, 1] * 20), errors=errors, draws=20
    )
    assert fit.conf_int().loc["constant"].tolist() == [-np.inf, np.inf]
    assert np.isfinite(fit.conf_int().loc["act"]).all()


def test_covariance_is_labeled_symmetric_dataframe():
    fit = fastirl.fit(MODEL, EPISODES)
    assert isinstance(fit.cov, pd.DataFrame)
    assert list(fit.cov.index) == list(fit.cov.columns) == ["position", "middle", "right"]
    assert_allclose(fit.cov, fit.cov.T, 1e-14)
    assert_allclose(np.diag(fit.cov), fit.se**2)


@parametrize_methods
def test_score_is_mean_held_out_log_likelihood(method):
    fit = fastirl.fit(MODEL, EPISODES, method=method)
    weights = np.arange(1, 6)
    test_data = simulate_corridor_episodes(5, 3, seed=1, weights=weights, first_step=2)
    probabilities = fit.solution.policy[np.arange(2, 5), test_data.states[:, :3], test_data.actions]
    assert_allclose(
        fit.score(test_data), np.average(np.log(probabilities).mean(axis=1), weights=weights)
    )


def test_score_covers_states_unreachable_in_training_data():
    fit = fastirl.fit(
        make_one_step_model([[[0], [1]], [[0], [2]]]), make_one_step_episodes([0] * 4, [0, 1, 1, 1])
    )
    assert_allclose(fit.score(make_one_step_episodes([1], [1])), np.log(9 / 10), 1e-7)


def parse_numbers(text):
    return [
        float(match.replace(",", ""))
        for match in re.findall(r"-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?", text)
    ]


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_summary_lists_estimate_standard_error_and_interval(scale, capsys):
    transitions, features = make_corridor_arrays()
    model = Tabular(
        transitions, {name: scale * values for name, values in features.items()}, horizon=8
    )
    fit = fastirl.fit(model, EPISODES)
    lines = fit.summary().splitlines()
    assert not capsys.readouterr().out
    for name in features:
        (row,) = [parse_numbers(line) for line in lines if line.strip().startswith(name)]
        for expected in (fit.theta[name], fit.se[name], *fit.conf_int().loc[name]):
            assert min(abs(number - expected) for number in row) < 0.02 * fit.se[name]


@pytest.mark.parametrize(("method", "method_name"), [("mle", "likelihood"), ("minmax", "min-max")])
def test_summary_reports_method_and_model_settings(method, method_name):
    model = Tabular(*make_corridor_arrays(), horizon=8, discount=0.85, temperature=1.25)
    fit = fastirl.fit(model, EPISODES, method=method)
    summary = fit.summary().lower()
    assert method_name in summary.splitlines()[0]
    assert "converged" in summary
    assert {1600, 200, 8, 0.85, 1.25} <= set(parse_numbers(summary))
    assert min(abs(number - fit.log_likelihood) for number in parse_numbers(summary)) < 0.01
