"""Elasticities and their errors, against closed forms and rebuilt models."""

import numpy as np
import pandas as pd
import pytest
from logit_models import (
    build_mode_model,
    compute_mode_probabilities,
    fit_mode_choice,
    make_mode_table,
)
from network_models import build_network, make_demand
from numpy.testing import assert_allclose
from quadratic_models import compute_finite_differences, make_point_mass_model
from scipy.special import softmax
from small_models import assert_input_error

import fastirl

RNG = np.random.default_rng(0)
COSTS = RNG.uniform(1, 3, (200, 3))
CHOICES = (RNG.gumbel(size=(200, 3)) - COSTS).argmax(axis=1)


def fit_logit(formula):
    table = pd.DataFrame(COSTS, columns=["cost_a", "cost_b", "cost_c"])
    table["choice"] = np.array([*"abc"])[CHOICES]
    model = fastirl.Logit.from_wide_table(table, formula)
    return fastirl.fit(model, model.demonstrations)


def assert_matches_delta_method(table, fit, compute_elasticities, tolerance=1e-5):
    theta = fit.theta.to_numpy()
    jacobian = compute_finite_differences(compute_elasticities, theta, 1e-3).T
    errors = np.sqrt(np.diag(jacobian @ fit.cov.to_numpy() @ jacobian.T))
    assert_allclose(table["elasticity"], compute_elasticities(theta), atol=1e-6)
    assert_allclose(table["se"], errors, rtol=tolerance, atol=1e-8)


def test_logit_elasticities_match_closed_form():
    def compute_elasticities(theta):
        probabilities = softmax(theta[0] * COSTS + theta[1] * np.log(COSTS), axis=1)
        slopes = theta[0] * COSTS + theta[1]
        by_case = slopes[:, :, None] * (np.eye(3) - probabilities[:, :, None])
        return (np.einsum("nji,ni->ji", by_case, probabilities) / probabilities.sum(0)).ravel()

    fit = fit_logit("cost + log(cost)")
    table = fit.compute_elasticities("cost")
    assert (table["changed"] + table["action"]).tolist() == [j + i for j in "abc" for i in "abc"]
    assert_matches_delta_method(table, fit, compute_elasticities)
    assert_allclose(fit.compute_elasticities("cost", changed="b")["se"], table["se"][3:6])


@pytest.mark.parametrize("estimate_discount", [False, True])
def test_dynamic_elasticities_match_rebuilt_models(estimate_discount):
    rng = np.random.default_rng(1)
    transitions, (costs, sizes) = (
        rng.dirichlet(np.full(5, 0.2), (5, 2)),
        rng.uniform(1, 3, (2, 5, 2)),
    )

    def make_model(costs, discount=0.7):
        features = {"cost": costs, "size:cost": sizes * costs, "size": sizes}
        return fastirl.Tabular(transitions, features, horizon=4, discount=discount, start=[0.2] * 5)

    def compute_log_shares(log_factors, theta):
        solution = make_model(costs * np.exp(log_factors), *theta[3:]).solve(theta[:3])
        return np.log(solution.occupancy.sum((0, 1)) / solution.occupancy.sum())

    def compute_elasticities(theta):
        return compute_finite_differences(
            lambda x: compute_log_shares(x, theta), np.zeros(2), 1e-3
        ).ravel()

    data = make_model(costs).solve([-2, 0.5, 1]).simulate(5000, seed=0)
    fit = fastirl.fit(make_model(costs), data, estimate_discount=estimate_discount)
    assert_matches_delta_method(fit.compute_elasticities("cost"), fit, compute_elasticities, 1e-3)


def test_pool_has_elasticities_of_each_model():
    fit = fit_logit("cost")
    pooled = fastirl.fit(fastirl.Pooled([fit.model] * 2), [fit.demonstrations] * 2)
    table = pooled.compute_elasticities("cost").query("model == 1")
    assert_allclose(table["elasticity"], fit.compute_elasticities("cost")["elasticity"], 1e-5)


def test_invalid_requests_are_rejected():
    fit = fit_logit("cost")
    with assert_input_error("'costs', which the formula does not use"):
        fit.compute_elasticities("costs")
    with assert_input_error("'d', which is not an alternative"):
        fit.compute_elasticities("cost", changed=["d"])
    with assert_input_error("can be negative"):
        fit.compute_elasticities("cost", table="welfare")
    model = make_point_mass_model()
    with assert_input_error("no attributes by alternative"):
        fastirl.fit(model, model.solve([2, 1, 1]).simulate(9, seed=0)).compute_elasticities("x")


def test_network_elasticities_match_route_logit():
    network = build_network([("o", "m", 1.0), ("m", "d", 2.0), ("o", "d", 4.0)])
    trips = network.solve([-1]).simulate(make_demand("o", "d", 500), seed=0)
    fit = fastirl.fit(network, trips)

    def compute_elasticities(theta):
        detour_share = softmax(theta[0] * np.array([3, 4]))[0]
        return 2 * theta[0] * np.array([1 - detour_share, 1 - detour_share, -detour_share])

    table = fit.compute_elasticities("cost", changed=1)
    assert_matches_delta_method(table, fit, compute_elasticities, 1e-4)
    with assert_input_error("'toll' is not a numeric link attribute"):
        fit.compute_elasticities("toll")


def test_case_level_column_rises_for_all_alternatives():
    table = make_mode_table()
    fit = fit_mode_choice(table)

    def compute_elasticities(theta):
        tables = [table.assign(income=table.income * np.exp(x)) for x in (1e-4, -1e-4)]
        shares = [compute_mode_probabilities(t, theta).groupby(t["mode"]).sum() for t in tables]
        return np.log(shares[0] / shares[1]).to_numpy() / 2e-4

    result = fit.compute_elasticities("income")
    assert result["changed"].tolist() == ["all"] * 3
    assert_matches_delta_method(result, fit, compute_elasticities)
    with pytest.raises(fastirl.InputError, match="cannot rise for only one"):
        fit.compute_elasticities("income", changed="car")
    categorical = fit_mode_choice(table.assign(cost=table.cost.round()), "time + C(cost)")
    with pytest.raises(fastirl.InputError, match="treats cost as categories"):
        categorical.compute_elasticities("cost")


def test_loaded_logit_scales_factors_of_products(tmp_path):
    table = make_mode_table().eval("income = 5 + income").eval("wait = cost * time + 1")
    formula = "C(mode):cost + I(-cost**2 * (mode == 'car') / income) + I(time / 60) + log(wait)"
    (fit := fit_mode_choice(table, formula)).save(tmp_path / "modes.fit")
    loaded = fastirl.load(tmp_path / "modes.fit")
    for name in ("cost", "income", "time"):
        expected = fit.compute_elasticities(name)
        pd.testing.assert_frame_equal(loaded.compute_elasticities(name), expected, atol=1e-8)
    edits = {"cost": {"car": "cost * (1 + time)"}, "income": "income + 1"}
    pd.testing.assert_frame_equal(
        *(one.counterfactual(columns=edits).shares for one in (loaded, fit))
    )
    with pytest.raises(fastirl.InputError, match="differs between the alternatives"):
        loaded.counterfactual(columns={"income": {"car": 1}})
    with pytest.raises(fastirl.InputError, match="cost changes from 0 to 1"):
        loaded.model.changed(columns={"cost": 0}).changed(columns={"cost": 1})
    with pytest.raises(fastirl.InputError, match="pass that as `model`"):
        loaded.compute_elasticities("wait")
    result = loaded.compute_elasticities("wait", model=build_mode_model(table, formula))
    pd.testing.assert_frame_equal(result, fit.compute_elasticities("wait"))
