"""Unidentified directions are detected, reported and set to the minimum-norm estimate."""

import numpy as np
from corridor_fits import FEATURES, fit_corridor, parametrize_timings
from small_models import (
    assert_allclose,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    parametrize_methods,
)

import fastirl
from fastirl import Tabular


@parametrize_methods
@parametrize_timings
def test_constant_feature_is_reported_as_unidentified(method, timing):
    baseline = fit_corridor(timing=timing, method=method)
    fit = fit_corridor(FEATURES | {"always": np.ones(5)}, timing, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 3)
    assert_allclose(fit.theta, [*baseline.theta, 0], 1e-7)
    assert_allclose(fit.se, [*baseline.se, np.inf], 1e-6)
    assert "always" in str(fit.identification)


@parametrize_methods
def test_duplicate_feature_gets_minimum_norm_estimate(method):
    baseline = fit_corridor(method=method)
    fit = fit_corridor(FEATURES | {"again": 2 * FEATURES["middle"]}, method=method)
    position, middle, right = baseline.theta
    assert_allclose(fit.theta, [position, middle / 5, right, 2 * middle / 5], 1e-7)
    assert_allclose(fit.se, [baseline.se["position"], np.inf, baseline.se["right"], np.inf], 1e-6)
    assert "middle + 2" in fit.summary()


@parametrize_methods
def test_rank_zero_fit_returns_zero(method):
    fit = fit_corridor({"always": np.ones(5), "never": np.zeros(5)}, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 0)
    assert_allclose(fit.theta, [0, 0])
    assert_allclose(fit.log_likelihood, 1600 * np.log(0.5))
    assert np.isposinf(fit.se).all()
    assert "never" in fit.summary()


@parametrize_methods
def test_unreachable_feature_is_unidentified(method):
    model = make_one_step_model([[[0, 0], [1, 0]], [[0, 0], [0, 1]]])
    fit = fastirl.fit(
        model, make_one_step_episodes([0] * 4, [0, 1, 1, 1]), method=method, errors="sandwich"
    )
    assert (fit.status, fit.identification.rank) == ("converged", 1)
    assert_allclose(fit.theta, [np.log(3), 0], 1e-7)
    assert_allclose(fit.se, [np.sqrt(4 / 3), np.inf], 1e-7)


def test_summary_distinguishes_sample_from_structural_null_space():
    first_step_feature, second_step_feature = np.zeros((2, 2, 1, 2))
    first_step_feature[0, 0, 1] = second_step_feature[1, 0, 1] = 1
    censored = make_one_step_episodes([0] * 4, [0, 1, 1, 1])
    summaries = []
    for second_feature in (second_step_feature, np.ones(1)):
        model = Tabular(
            np.zeros((1, 2), int),
            {"first": first_step_feature, "second": second_feature},
            horizon=2,
        )
        fit = fastirl.fit(model, censored, errors="hessian")
        assert fit.status == "converged"
        assert_allclose(fit.theta, [np.log(3), 0], 1e-7)
        assert_allclose(fit.se, [np.sqrt(4 / 3), np.inf], 1e-7)
        summaries.append(" ".join(fit.summary().split()))
    assert ["no decision" in summary for summary in summaries] == [True, False]
    assert ["no behavior" in summary for summary in summaries] == [False, True]


@parametrize_methods
def test_nearly_collinear_features_have_full_rank(method):
    baseline = fit_corridor(method=method)
    collinear_features = FEATURES | {"middle": FEATURES["position"] + 1e-6 * FEATURES["middle"]}
    fit = fit_corridor(collinear_features, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 3)
    assert_allclose(fit.solution.policy, baseline.solution.policy, 1e-6)
    assert_allclose(fit.se["right"], baseline.se["right"], 1e-4)


@parametrize_methods
def test_constant_feature_is_identified_with_terminal_states(method):
    model = Tabular(np.array([[0, 1], [1, 1]]), {"alive": np.ones(2)}, terminal=[1])
    assert_allclose(
        fastirl.fit(model, make_waiting_episodes(0, 1, 3), method=method).theta,
        [np.log(4 / 7)],
        1e-7,
    )
