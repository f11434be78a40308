"""The profile likelihood of the discount, with `Fit.profile_discount`."""

import numpy as np
from corridor_models import make_corridor_model
from scipy import stats
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import datasets


def test_profile_of_mice_data_finds_global_maximum_and_sign_changes():
    profile = fastirl.fit(*datasets.mice()).profile_discount()
    estimates = profile.coefficients.query("feature == 'back'").set_index("discount")["estimate"]
    assert estimates[[0.5, 0.99]].round(2).tolist() == [0.10, -0.74]
    assert_allclose(profile.table.set_index("discount")["log_likelihood"][0.9], -107737.5229)
    assert "The sign depends on the discount for: home, back." in profile.summary()
    # The profile has a lower local maximum near 0.3.
    assert 0.95 < profile.interval[0] < profile.estimate < profile.interval[1] < 0.99
    for step in (-1e-3, 1e-3):
        perturbed_fit = fastirl.fit(*datasets.mice(profile.estimate + step))
        assert perturbed_fit.log_likelihood < profile.best.log_likelihood


def test_profile_of_bus_data_matches_table_ix_and_does_not_reject_myopia():
    profile = fastirl.fit(*datasets.bus(), errors="bhhh").profile_discount()
    rows = profile.coefficients.query("discount == 0")
    assert_allclose(rows["estimate"], [7.6358, 71.5133], 1e-4)
    assert_allclose(rows["se"], [0.7197, 13.778], 1e-4)
    assert np.isnan(profile.estimate)
    assert (profile.interval, profile.best) == ((0, 0.9999), None)
    assert "not identified by these data" in profile.conclusion


def test_profile_interval_endpoints_attain_critical_likelihood_ratio():
    fit = fastirl.fit(*datasets.careers(), errors="hessian")
    profile = fit.profile_discount([0.9, 0.95, 0.99], level=0.9)
    for endpoint in profile.interval:
        endpoint_fit = fastirl.fit(*datasets.careers(discount=endpoint))
        statistic = 2 * (profile.best.log_likelihood - endpoint_fit.log_likelihood)
        assert_allclose(statistic, stats.chi2.ppf(0.9, 1), 1e-3)


def test_profile_interval_is_invariant_to_duplicates_within_clusters():
    model, data = datasets.mice()
    states, actions = data.states[:40], data.actions[:40]
    original = fastirl.Demonstrations(states, actions)
    duplicated = fastirl.Demonstrations(
        states.repeat(3, 0), actions.repeat(3, 0), clusters=np.arange(40).repeat(3)
    )
    discounts = [0.8, 0.9, 0.95, 0.99, 0.999]
    expected = fastirl.fit(model, original).profile_discount(discounts)
    actual = fastirl.fit(model, duplicated).profile_discount(discounts)
    assert_allclose(actual.interval, expected.interval, 1e-4)
    unclustered = fastirl.fit(model, duplicated, errors="hessian").profile_discount(discounts)
    assert np.ptp(unclustered.interval) < 0.8 * np.ptp(expected.interval)


def test_profile_is_unidentified_for_saturated_rewards():
    features = np.eye(5)[:, None] * np.array([0, 1])[:, None]
    model = fastirl.Tabular(make_corridor_arrays()[0], features, discount=0.9)
    profile = fastirl.fit(model, simulate_corridor_episodes(50, 6)).profile_discount()
    assert np.isnan(profile.estimate)
    assert "fits equally well" in profile.conclusion


def test_profile_is_unidentified_despite_discontinuity_at_zero():
    # State-only features have no effect at discount 0, and fit similarly at any positive discount.
    model = make_corridor_model(horizon=None, start=None, discount=0.9)
    profile = fastirl.fit(model, simulate_corridor_episodes(200, 10)).profile_discount()
    assert np.diff(profile.table["log_likelihood"])[0] > 3
    assert profile.interval == (0, 0.9999)
    assert np.isnan(profile.estimate)


def test_profile_of_minmax_fit_has_no_estimate_and_validates_discounts():
    fit = fastirl.fit(*datasets.mice(), method="minmax")
    profile = fit.profile_discount([0.8, 0.9])
    assert_allclose(profile.coefficients["estimate"][3:], fit.theta, 1e-6)
    assert np.isnan(profile.estimate)
    for discounts, message in ((0.9, "several"), ([0.9], "two or more"), ([0.5, 1], "never end")):
        with assert_input_error(message):
            fit.profile_discount(discounts)
