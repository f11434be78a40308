"""Information criteria, episode log-likelihoods, and the score and Vuong tests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax
from scipy.stats import chi2
from small_models import (
    assert_input_error,
    make_one_step_episodes,
    make_one_step_model,
)

import fastirl

RNG = np.random.default_rng(0)
FEATURES, STATES = RNG.normal(size=(30, 3, 3)), RNG.integers(30, size=600)
ACTIONS = (FEATURES[STATES] @ [1, 0.5, 0.05] + RNG.gumbel(size=(600, 3))).argmax(axis=1)
DATA = make_one_step_episodes(STATES, ACTIONS)


def fit_columns(columns, data=DATA, **options):
    features = {f"x{j}": FEATURES[..., j] for j in columns}
    return fastirl.fit(
        fastirl.Tabular(np.zeros((30, 3), int), features, horizon=1), data, **options
    )


def compute_log_likelihoods(fit):
    theta = fit.theta.reindex(["x0", "x1", "x2"], fill_value=0).to_numpy()
    return log_softmax(FEATURES @ theta, axis=1)[STATES, ACTIONS]


def test_criteria_count_identified_parameters():
    fit = fastirl.fit(make_one_step_model(FEATURES[..., [0, 1, 1]]), DATA)
    assert_allclose([fit.aic, fit.bic], np.array([4, 2 * np.log(600)]) - 2 * fit.log_likelihood)
    with assert_input_error("method='mle'"):
        fit_columns([0], penalty=1).aic  # noqa: B018


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_episode_log_likelihoods_are_unweighted_and_labeled(method):
    weights, names = np.arange(600) % 3, [f"case {index}" for index in range(600)]
    data = make_one_step_episodes(STATES, ACTIONS, weights=weights, names=names)
    fit = fit_columns([0, 1], data, method=method)
    values = fit.episode_log_likelihoods
    assert values.index.tolist() == names
    assert_allclose(values, np.where(weights, compute_log_likelihoods(fit), np.nan))
    assert_allclose((values * weights).sum(), fit.log_likelihood)


def test_score_test_matches_closed_forms():
    restricted = fit_columns([0, 1, 2], fixed={"x2": 0}, errors="hessian")
    probabilities = softmax(FEATURES[STATES] @ restricted.theta.to_numpy(), axis=1)
    centered = FEATURES[STATES] - np.einsum("na,naj->nj", probabilities, FEATURES[STATES])[:, None]
    scores = centered[np.arange(600), ACTIONS]
    inverse = np.linalg.inv(np.einsum("na,nai,naj->ij", probabilities, centered, centered))
    classical = scores.sum(axis=0) @ inverse @ scores.sum(axis=0)
    for test in (
        restricted.score_test(),
        fit_columns([0, 1, 2], errors="hessian").score_test("x2"),
    ):
        assert_allclose([test.statistic, test.p_value], [classical, chi2.sf(classical, 1)], 1e-5)
    steps = scores @ inverse[2]
    test = fit_columns([0, 1, 2], errors="sandwich").score_test("x2 = 0")
    assert_allclose(test.statistic, steps.sum() ** 2 / (600 * steps.var()), 1e-5)


def test_tests_at_bound_are_one_sided():
    free = fit_columns([0, 1, 2])
    side = (0, None) if free.theta["x2"] > 0 else (None, 0)
    inside, outside = (fit_columns([0, 1, 2], bounds={"x2": pair}) for pair in (side, side[::-1]))
    for name in ("wald_test", "score_test", "likelihood_ratio_test"):
        expected = getattr(free, name)("x2").p_value / 2
        assert_allclose(getattr(inside, name)("x2").p_value, expected, 1e-4)
        assert getattr(outside, name)("x2").p_value == 1


def test_likelihood_ratio_keeps_constraints():
    options = {"fixed": {"x0": 0.8}, "bounds": {"x1": (None, 0.2)}}
    fit, restricted = fit_columns([0, 1, 2], **options), fit_columns([0, 1], **options)
    expected = 2 * (fit.log_likelihood - restricted.log_likelihood)
    assert_allclose(fit.likelihood_ratio_test("x2").statistic, expected, 1e-5)
    with assert_input_error("'x0' is fixed"):
        fit.wald_test("x0 = 1")


def test_vuong_statistic_sums_within_clusters():
    data = make_one_step_episodes(STATES, ACTIONS, clusters=np.arange(600) // 4)
    a, b = fit_columns([0], data), fit_columns([1], data)
    differences = (compute_log_likelihoods(a) - compute_log_likelihoods(b)).reshape(-1, 4).sum(1)
    test = fastirl.vuong_test(a, b)
    assert_allclose(test.statistic, differences.mean() / differences.std(ddof=1) * np.sqrt(150))
    assert (test.relation, test.p_value < 1e-4) == ("non-nested", True)
    assert "first model fits better" in str(test)
    assert_allclose(fastirl.vuong_test(b, a).statistic, -test.statistic)


def test_vuong_test_recognizes_nested_and_equivalent_models():
    larger = fit_columns([0, 1, 2])
    test = fastirl.vuong_test(fit_columns([0, 1]), larger)
    assert (test.relation, test.p_value) == ("nested", larger.likelihood_ratio_test("x2").p_value)
    rotated = fastirl.fit(make_one_step_model(FEATURES @ RNG.normal(size=(3, 3))), DATA)
    test = fastirl.vuong_test(larger, rotated)
    assert (test.relation, test.statistic, test.p_value) == ("equivalent", 0, 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (make_one_step_episodes(STATES[1:], ACTIONS[1:]), "600 and 599"),
        (make_one_step_episodes(STATES, ACTIONS[::-1]), "choices"),
        (make_one_step_episodes(STATES, ACTIONS, weights=[2] * 600), "weights"),
        (make_one_step_episodes(STATES, ACTIONS, clusters=STATES), "clusters"),
    ],
)
def test_vuong_test_rejects_different_data(data, cause):
    with assert_input_error("different data", cause):
        fastirl.vuong_test(fit_columns([0]), fit_columns([1], data))
