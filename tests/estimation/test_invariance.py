"""How estimates transform under changes of feature scale, shift, offset and temperature."""

import numpy as np
import pytest
from corridor_fits import FEATURES, TRANSITIONS, fit_corridor, parametrize_timings
from small_models import (
    CORRIDOR_THETA,
    assert_allclose,
    parametrize_methods,
)

from fastirl import Tabular


@parametrize_methods
def test_estimate_is_proportional_to_temperature(method):
    low_temperature = fit_corridor(timing={"horizon": 8, "temperature": 1e-3}, method=method)
    baseline = fit_corridor(method=method)
    assert_allclose(low_temperature.theta * 1e3, baseline.theta, 1e-7)
    assert_allclose(low_temperature.se * 1e3, baseline.se, 1e-6)


@parametrize_methods
def test_offset_acts_as_fixed_coefficient(method):
    baseline = fit_corridor(method=method)
    timing = {"horizon": 8, "offset": 40 * FEATURES["middle"]}
    assert_allclose(
        fit_corridor(timing=timing, method=method).theta, baseline.theta - [0, 40, 0], 1e-7
    )


@parametrize_methods
@parametrize_timings
@pytest.mark.parametrize("scales", [(1e-6, 1e-6, 1e-6), (1e6, 1e6, 1e6), (1e6, 1e-6, -1)], ids=str)
def test_fit_is_invariant_to_feature_scale(method, timing, scales):
    baseline = fit_corridor(timing=timing, method=method)
    features = {name: FEATURES[name] * scale for name, scale in zip(FEATURES, scales, strict=True)}
    fit = fit_corridor(features, timing, method=method)
    assert fit.status == "converged"
    assert_allclose(fit.theta * np.array(scales), baseline.theta, 1e-7)
    assert_allclose(fit.se * np.abs(scales), baseline.se, 1e-6)
    assert_allclose(fit.log_likelihood, baseline.log_likelihood, 1e-8)


@parametrize_methods
@parametrize_timings
@pytest.mark.parametrize("name", list(FEATURES))
def test_fit_is_invariant_to_large_feature_shift(method, timing, name):
    baseline = fit_corridor(timing=timing, method=method)
    fit = fit_corridor(FEATURES | {name: FEATURES[name] + 1e6}, timing, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 3)
    assert_allclose(fit.theta, baseline.theta, 1e-7)
    assert_allclose(fit.se, baseline.se, 1e-6)
    assert_allclose(fit.log_likelihood, baseline.log_likelihood, 1e-8)
    assert_allclose(fit.solution.policy, baseline.solution.policy, 1e-7)


@parametrize_timings
def test_feature_shift_adds_discounted_sum_to_values(timing):
    baseline = Tabular(TRANSITIONS, FEATURES, **timing).solve(CORRIDOR_THETA)
    features = FEATURES | {"position": FEATURES["position"] + 1e6}
    shifted = Tabular(TRANSITIONS, features, **timing).solve(CORRIDOR_THETA)
    discount = timing.get("discount", 1.0)
    is_finite_horizon = "horizon" in timing
    discount_sum = (
        np.cumsum(discount ** np.arange(8))[::-1, None] if is_finite_horizon else 1 / (1 - discount)
    )
    assert_allclose(shifted.values, baseline.values + 0.8e6 * discount_sum)
    assert_allclose(shifted.policy, baseline.policy)


@parametrize_methods
@pytest.mark.parametrize("scale", [1e-6, 10, 1e6])
def test_identified_combination_is_invariant_to_shaped_feature_scale(method, scale):
    potential = np.array([0.0, 3, -1, 2, 1])
    shaped_feature = (FEATURES["middle"] + potential)[:, None] - 0.9 * TRANSITIONS @ potential
    baseline, scaled = (
        fit_corridor(FEATURES | {"copy": scale * shaped_feature}, {"discount": 0.9}, method=method)
        for scale in (1, scale)
    )
    assert_allclose(scaled.solution.policy, baseline.solution.policy, 1e-7)
    assert_allclose(scaled.theta @ [0, 1, 0, scale], baseline.theta @ [0, 1, 0, 1], 1e-7)
    assert_allclose(scaled.se, baseline.se, 1e-6)
    assert_allclose(scaled.theta @ [0, scale, 0, -1] / max(scale, 1), 0, 1e-7)
