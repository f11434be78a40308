"""A family with only the members that docs/architecture.md requires can be fitted and analyzed."""

import numpy as np
import pytest
from logit_family import Logit
from scipy.optimize import root
from small_models import assert_allclose, assert_input_error

import fastirl
from fastirl import Demonstrations

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(6, 3, 2))
STATES = RNG.integers(6, size=(150, 4))
ACTIONS = (FEATURES[STATES] @ [1.0, -0.5] + RNG.gumbel(size=(150, 4, 3))).argmax(axis=2)
MODEL, DATA = Logit(FEATURES, ("a", "b")), Demonstrations(STATES, ACTIONS)
COIN = Logit(np.array([[[1.0], [0.0]]]), ("heads",))


def build_coin_data(heads, tails):
    return Demonstrations([[0], [0]], [[0], [1]], weights=[heads, tails])


def compute_scores(theta):
    """Return each decision's gradient, (episodes, steps, 2)."""
    exp_rewards = np.exp(FEATURES @ theta)[..., None]
    return (
        FEATURES[STATES, ACTIONS]
        - ((exp_rewards * FEATURES).sum(axis=1) / exp_rewards.sum(axis=1))[STATES]
    )


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_estimate_and_covariance_match_direct_calculation(method):
    def sum_scores(theta):
        return compute_scores(theta).sum(axis=(0, 1))

    theta = root(sum_scores, np.zeros(2), tol=1e-12).x
    inverse_hessian = np.linalg.inv(
        [(sum_scores(theta - h) - sum_scores(theta + h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    )
    by_episode, by_decision = (
        compute_scores(theta).sum(axis=1),
        compute_scores(theta).reshape(-1, 2),
    )
    expected = {"sandwich": inverse_hessian @ by_episode.T @ by_episode @ inverse_hessian}
    if method == "mle":
        expected |= {"hessian": inverse_hessian, "bhhh": np.linalg.inv(by_decision.T @ by_decision)}
    for errors, covariance in expected.items():
        fit = fastirl.fit(MODEL, DATA, method=method, errors=errors)
        assert_allclose(fit.theta, theta, 1e-8)
        assert_allclose(fit.cov, covariance, 1e-8)
    for errors, tolerance in [("robust", 0.03), ("bootstrap", 0.1)]:
        se = fastirl.fit(MODEL, DATA, method=method, errors=errors).se
        assert list(se) == pytest.approx(np.sqrt(expected["sandwich"].diagonal()), rel=tolerance)


def test_summary_hypothesis_tests_and_plans_match_log_odds():
    fit = fastirl.fit(COIN, build_coin_data(30, 10), errors="hessian")
    variance, summary = 1 / 30 + 1 / 10, fit.summary()
    assert "A logit over 2 actions" in summary and "transitions" not in summary
    assert f"{np.log(3):.4f}" in summary and f"{variance**0.5:.4f}" in summary
    assert_allclose(fit.wald_test("heads = 0").statistic, np.log(3) ** 2 / variance)
    assert_allclose(
        fit.likelihood_ratio_test("heads").statistic, 60 * np.log(1.5) + 20 * np.log(0.5)
    )
    assert fastirl.plan(fit, se=variance**0.5 / 2).episodes == 160
    assert fastirl.plan(fit, excess_kl=0.001).episodes == 500


def test_family_pools_with_tabular():
    tabular = fastirl.Tabular([[0, 0]], {"heads": [[1, 0]]}, horizon=1)
    pool = fastirl.Pooled([COIN, tabular])
    fit = fastirl.fit(pool, [build_coin_data(30, 10), build_coin_data(20, 15)], errors="sandwich")
    assert_allclose(fit.theta, [np.log(50 / 25)])
    assert_allclose(fit.se, [np.sqrt(1 / 50 + 1 / 25)])
    assert "2 models pooled" in fit.summary()


def test_cross_validation_and_specification_match_tabular():
    tabular = fastirl.Tabular(np.full((6, 3, 6), 1 / 6), FEATURES, horizon=4)
    logit_fit, tabular_fit = fastirl.fit(MODEL, DATA), fastirl.fit(tabular, DATA)
    assert_allclose(logit_fit.cross_validate().score, tabular_fit.cross_validate().score, 1e-8)
    assert_allclose(logit_fit.specification.p_value, tabular_fit.specification.p_value, 1e-6)


def test_fit_reports_unidentified_and_unbounded_coefficients():
    fit = fastirl.fit(Logit(FEATURES[..., [0, 1, 1]], ("a", "b", "twin")), DATA)
    assert np.isinf(fit.se).tolist() == [False, True, True]
    with pytest.warns(fastirl.FitWarning, match="No finite estimate exists for heads"):
        assert fastirl.fit(COIN, build_coin_data(30, 0)).status == "unbounded"


def test_missing_capabilities_raise_input_error(tmp_path):
    fit = fastirl.fit(MODEL, DATA)
    for call in (
        fit.predict,
        fit.choices,
        fit.counterfactual,
        fit.profile_discount,
        lambda: fit.save(tmp_path / "logit.fit"),
        lambda: fastirl.identify(MODEL),
        lambda: fastirl.compare(MODEL, fit, [0, 0]),
        lambda: fastirl.clone(MODEL, DATA),
    ):
        with assert_input_error("A Logit model"):
            call()
    assert "this is a Logit" in str(fit.certificate())


def test_example_family_rejects_labeled_demonstrations():
    model = Logit(np.array([[[1.0], [0.0]]]), ("taste",))
    with pytest.raises(fastirl.InputError, match="as indices"):
        fastirl.fit(model, fastirl.Demonstrations([[0], [0]], [["stay"], ["go"]]))
