"""Fitting mixtures: recovery, the search, statuses, errors and invalid input."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from mixture_models import (
    MACHINE_THETA,
    fit_machines,
    fit_shoppers,
    make_machine_model,
    make_shopper_model,
    make_shopper_table,
    simulate_machines,
)
from numpy.testing import assert_allclose
from quadratic_models import make_dense_model, simulate_ragged_episodes
from small_models import assert_input_error

import fastirl
from fastirl import Demonstrations, FitWarning, Mixture, Pooled, Tabular
from fastirl.base import Prediction
from fastirl.estimation import type_search
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.type_order import align_types

MODEL = make_machine_model()
MIXTURE = Mixture(MODEL, 2, vary="replace")


def assert_recovers(fit, truth):
    assert fit.status == "converged"
    assert (np.abs(fit.theta - pd.Series(truth)) < 3.5 * fit.se).all(), fit.summary()


def test_fit_recovers_coefficients_and_types():
    fit = fit_machines()
    assert list(fit.theta.index) == list(MACHINE_THETA)
    assert_recovers(fit, MACHINE_THETA)
    posteriors = fit.predict_types()
    assert_allclose(posteriors.sum(axis=1), 1)
    assert_allclose(posteriors.mean(), fit.type_shares, atol=1e-7)
    assert (posteriors.idxmax(axis=1) == fit.demonstrations.covariates["type"]).mean() > 0.9


def test_new_people_get_posteriors_under_their_labels():
    fit, data = fit_machines(), fit_machines().demonstrations
    new = Demonstrations(data.states[:2], data.actions[:2], names=["ann", "bo"])
    posteriors = fit.predict_types(new)
    assert list(posteriors.index) == ["ann", "bo"]
    assert_allclose(posteriors, fit.predict_types()[:2])


def test_shares_depend_on_case_column():
    fit = fit_shoppers()
    truth = {"price[0]": -0.2, "price[1]": -4, "quality": 1, "share[1]:constant": 0.5}
    assert_recovers(fit, truth | {"share[1]:age": -1.5})
    assert fit.predict_types().index.name == "cluster"


def test_vary_takes_categorical_term():
    model = fastirl.Logit.from_table(make_shopper_table(5), "C(action) + price")
    assert Mixture(model, 2, vary="C(action)").vary == ("C(action)[T.1]", "C(action)[T.2]")


def test_shares_depend_on_first_state():
    data = fit_machines().demonstrations
    first_states = copy.replace(data, covariates={"first": data.states[:, 0]})
    by_state, by_covariate = (
        fastirl.fit(Mixture(MODEL, 2, vary="replace", shares=f"I({name} > 2)"), first_states)
        for name in ("state", "first")
    )
    assert_allclose(by_state.theta, by_covariate.theta, atol=1e-8)
    assert by_state.theta.index[-1] == "share[1]:I(state > 2)"


def test_types_may_have_different_discounts():
    models = {
        name: make_machine_model(discount=discount, start=np.full(6, 1 / 6))
        for name, discount in {"patient": 0.95, "myopic": 0.0}.items()
    }
    truth = {"replace": -4.0, "wear": -0.8, "share[myopic]:constant": -0.7}
    data = Mixture(models).solve(truth).simulate(300, seed=0, steps=20)
    fit = fastirl.fit(Mixture(models), data)
    assert_recovers(fit, truth)
    assert list(fit.type_shares.index) == ["patient", "myopic"]


def test_discount_is_estimated_jointly():
    data = fit_machines().demonstrations
    fit = fastirl.fit(
        Mixture(make_machine_model(discount=0.5), 2, vary="replace"),
        data,
        estimate_discount=True,
        starts=2,
    )
    assert (np.abs(fit.theta - pd.Series(MACHINE_THETA | {"discount": 0.9})) < 3.5 * fit.se).all()
    assert fit.log_likelihood >= fit_machines().log_likelihood
    assert_allclose(fit.local_optima.iloc[0][fit.theta.index].astype(float), fit.theta)
    assert fit.type_shares.is_monotonic_increasing and "people assigned" in fit.summary()


def test_bounds_that_name_types_set_their_order():
    fit = fastirl.fit(MIXTURE, fit_machines().demonstrations, bounds={"replace[0]": (None, -2.5)})
    assert_allclose(fit.log_likelihood, fit_machines().log_likelihood)
    assert_allclose(fit.type_shares[::-1], fit_machines().type_shares, atol=1e-6)


def test_bounds_hold_when_discount_is_refined_from_empty_type():
    options = {"bounds": {"discount": (0, 0.5)}, "fixed": {"wear": -0.5}}
    fit = fastirl.fit(MIXTURE, simulate_machines(200), estimate_discount=True, **options)
    assert (fit.status, fit.theta["discount"]) == ("boundary", 0.5)
    assert fit.local_optima["discount"].between(0, 0.5).all()


def test_whole_number_weights_of_people_need_weight_type():
    table = make_shopper_table(60).assign(size=lambda rows: 1 + rows.person % 3)

    def fit_weighted(table, **options):
        model = fastirl.Logit.from_table(
            table, "price + quality", cluster="person", weight="size", **options
        )
        return fastirl.fit(Mixture(model, 2, vary="price"), model.demonstrations, starts=2)

    with assert_input_error("case 12 is 3", "weight_type='sampling'"):
        fit_weighted(table)
    expected = fit_weighted(table.assign(size=table["size"] / 7)).theta
    assert_allclose(fit_weighted(table, weight_type="sampling").theta, expected, atol=1e-6)


def test_mixture_of_road_networks():
    network, trips = fastirl.datasets.town(5, trips=60)
    truth = dict(fastirl.datasets.TOWN_THETA)
    name = "left_turn"
    value = truth.pop(name)
    truth |= {f"{name}[0]": 0.0, f"{name}[1]": 3 * value, "share[1]:constant": 0.5}
    mixture = Mixture(network, 2, vary=name)
    data = mixture.with_observed_start(trips).solve(truth).simulate(1500, seed=0)
    clusters = np.arange(1500) % 100 + 100 * data.covariates["type"]
    data = fastirl.Trips(list(data.states), clusters=clusters)
    fit = fastirl.fit(mixture, data, starts=4)
    assert (np.abs(fit.theta - pd.Series(truth)) / fit.se).drop("share[1]:constant").max() < 3.5
    flows = fit.counterfactual(theta={f"{name}[0]": f"`{name}[1]`"}).table("flows", by_type=True)
    assert_allclose(*flows["after"].to_numpy().reshape(2, -1))


def test_mixture_of_pool_equals_mixture_of_joined_data():
    data = fit_machines().demonstrations
    halves = [
        Demonstrations(data.states[rows], data.actions[rows])
        for rows in (slice(100), slice(100, None))
    ]
    fit = fastirl.fit(Mixture(Pooled([MODEL, MODEL]), 2, vary="replace"), halves, starts=4)
    assert_allclose(fit.theta, fit_machines().theta, atol=1e-6)
    assert_allclose(fit.se, fit_machines().se, rtol=1e-5)
    for pooled in (fit, fastirl.fit(Pooled([MODEL, MODEL]), halves)):
        result = pooled.counterfactual(theta={"wear": -1})
        row = next(line for line in str(result).splitlines() if line.startswith("welfare of 1"))
        assert_allclose(float(row.split()[4]), result.welfare["after"][1], atol=0.01)


def test_mixture_with_estimated_transitions_includes_their_error():
    data = fit_machines().demonstrations
    features = {"replace": "action == 1", "wear": "state * (action == 0)"}
    fit = fastirl.fit(
        Mixture(Tabular.from_demonstrations(data, features, discount=0.9), 2, vary="replace"), data
    )
    assert_recovers(fit, MACHINE_THETA)
    assert "include the uncertainty of the estimated transitions" in " ".join(fit.summary().split())
    assert "the estimated transitions" in " ".join(
        str(fit.counterfactual(theta={"wear": -1})).split()
    )


def test_threads_do_not_change_result(monkeypatch):
    monkeypatch.setattr(type_search, "_MIN_THREADED_SECONDS", 0)
    monkeypatch.setenv("FASTIRL_THREADS", "3")
    fit = fastirl.fit(MIXTURE, fit_machines().demonstrations)
    pd.testing.assert_frame_equal(fit.local_optima, fit_machines().local_optima, atol=1e-6)


def test_bootstrap_agrees_with_robust_errors():
    model = make_shopper_model(make_shopper_table())
    fit = fastirl.fit(
        Mixture(model, 2, vary="price"), model.demonstrations, errors="bootstrap", draws=100
    )
    assert_allclose(fit.se, fit_shoppers(None).se, rtol=0.3)


def test_switched_labels_are_matched_by_posteriors():
    estimate = fit_machines().estimate
    switched = estimate_parameters(
        estimate.problem, initial_theta=estimate.theta[[1, 0, 2, 3]] * [1, 1, 1, -1]
    )
    assert switched.theta[0] < switched.theta[1]
    assert_allclose(align_types(switched, estimate.theta).theta, estimate.theta, atol=1e-6)


def make_coin_model():
    return Tabular([[0, 0]], {"heads": [[1, 0]]}, discount=0.0)


def make_coin_episodes(head_counts, weights):
    actions = (np.arange(4) >= np.c_[head_counts]) * 1
    return Demonstrations(0 * actions, actions, weights=weights)


def test_identical_people_collapse_the_types():
    with pytest.warns(FitWarning, match="type 0 and type 1 behave identically"):
        fit = fastirl.fit(Mixture(make_coin_model(), 2), make_coin_episodes([1], [100]))
    assert fit.status == "collapsed"
    assert_allclose(fit.theta[:2], np.log(1 / 3), atol=1e-5)
    assert np.isinf(fit.se).all() and "Types collapsed" in fit.summary()


def test_type_that_fits_nobody_is_empty():
    with pytest.warns(FitWarning, match="nobody is assigned to type 1"):
        fit = fastirl.fit(
            Mixture(make_coin_model(), 2), make_coin_episodes([1], [100]), fixed={"heads[1]": 5}
        )
    assert fit.status == "empty"
    assert_allclose(fit.theta["heads[0]"], np.log(1 / 3), atol=1e-4)
    assert np.isfinite(fit.se).to_dict() == {
        "heads[0]": True,
        "heads[1]": True,
        "share[1]:constant": False,
    }
    assert "Empty type" in fit.summary()


def test_type_that_never_takes_action_is_unbounded():
    with pytest.warns(FitWarning, match=r"No finite estimate exists for heads\[0\]: "):
        fit = fastirl.fit(
            Mixture(make_coin_model(), 2), make_coin_episodes([0, 2, 3], [30, 40, 40])
        )
    assert fit.status == "unbounded"
    assert np.isfinite(fit.se).tolist() == [False, True, True]


def test_comparison_selects_true_number_of_types():
    comparison = fastirl.compare_type_counts(
        MODEL, fit_machines().demonstrations, 3, vary="replace", starts=4
    )
    assert comparison.best is comparison.fits[2]
    assert comparison.table["log_likelihood"].round(6).is_monotonic_increasing
    assert_allclose(comparison.table.loc[2, "bic"], fit_machines().bic)
    assert "BIC selects 2" in str(comparison)


def test_fit_survives_pickling():
    fit = pickle.loads(pickle.dumps(fit_shoppers()))
    pd.testing.assert_frame_equal(fit.predict_types(), fit_shoppers().predict_types())


@pytest.mark.parametrize(
    ("arguments", "options", "pattern"),
    [
        ((MODEL,), {}, "number of types"),
        ((MODEL, 0), {}, "types"),
        ((MODEL, 2.5), {}, "types"),
        ((MODEL, 10**9), {}, "up to 50"),
        (([MODEL, MODEL],), {}, "cannot differ"),
        (([MODEL, MODEL], 3), {}, "list has 2"),
        (([MODEL, 1],), {}, "Type 1 is a int"),
        ((MIXTURE, 2), {}, "is a Mixture"),
        (("model", 2), {}, "model is a str"),
        ((MODEL, 2), {"vary": ["ware"]}, "'ware'.*not a feature"),
        ((MODEL, 2), {"vary": []}, "cannot differ"),
        ((MODEL, 2), {"shares": [0.5, 0.5]}, "Give a formula"),
    ],
)
def test_invalid_mixture_is_rejected(arguments, options, pattern):
    with assert_input_error(pattern):
        Mixture(*arguments, **options)


def test_invalid_fit_is_rejected():
    data = simulate_machines(4)
    with assert_input_error("5 types", "only 4 episodes"):
        fastirl.fit(Mixture(MODEL, 5), data)
    with assert_input_error("method='mle'"):
        fastirl.fit(MIXTURE, data, method="minmax")
    with assert_input_error("starts"):
        fastirl.fit(MIXTURE, data, starts=0)
    with assert_input_error("only to a Mixture"):
        fastirl.fit(MODEL, data, starts=5)
    with assert_input_error("income"):
        fastirl.fit(Mixture(MODEL, 2, shares="income"), data)
    with assert_input_error("2 sets"):
        fastirl.fit(MIXTURE, [data, data])
    with assert_input_error("no latent types"):
        fastirl.fit(MODEL, data).predict_types()
    options = {"clusters": [0, 0, 1, 1], "covariates": {"age": [1, 1, 2, 3]}}
    with assert_input_error("'age', which is 2 in episode 2 and 3 in episode 3"):
        fastirl.fit(
            Mixture(MODEL, 2, shares="age"), Demonstrations(data.states, data.actions, **options)
        )
    with assert_input_error("sampling weight of episode 3"):
        fastirl.fit(
            MIXTURE, Demonstrations(data.states, data.actions, weights=[1, 1, 1, 0.5], **options)
        )


def test_linear_quadratic_types_need_known_dynamics():
    model, theta = make_dense_model(0, horizon=6)
    mixture = Mixture(model, 2).with_observed_start(simulate_ragged_episodes(model, theta))
    truth = pd.Series([*np.column_stack([theta, 4 * theta]).ravel(), 0.5], mixture.names)
    data = mixture.solve(truth).simulate(200, seed=0)
    assert_recovers(fastirl.fit(mixture, data, starts=4), truth)
    features = model.definition()["features"]
    estimated = fastirl.LinearQuadratic.from_demonstrations(data, features, horizon=6)
    with assert_input_error("known dynamics"):
        fastirl.fit(Mixture(estimated, 2), data)


def test_search_on_binned_trait_ends_at_exact_optimum(monkeypatch):
    table = simulate_machines(1000, steps=10).to_table().assign(x=lambda rows: np.sin(rows.episode))
    features = {"replace": "action == 1", "wear": "state * (action == 0)", "x": "x * action"}
    model = Tabular.from_demonstrations(table, features, discount=0, traits=["x"])
    assert model.coarsen_episodes(model.demonstrations) is not None
    mixture = Mixture(model, 2, vary="replace")
    binned = fastirl.fit(mixture, model.demonstrations, starts=2).local_optima
    monkeypatch.setattr(type(model), "coarsen_episodes", lambda *_: None)
    exact = fastirl.fit(mixture, model.demonstrations, starts=2).local_optima
    pd.testing.assert_frame_equal(binned, exact, atol=1e-4)


def test_simulated_traits_match_selected_type():
    table = fit_machines().demonstrations.to_table().assign(x=lambda rows: rows.episode % 2)
    features = {"replace": "(action == 1) * (2 * x - 1)", "wear": "state * (action == 0)"}
    model = Tabular.from_demonstrations(table, features, discount=0.5, traits=["x"])
    mixture = Mixture(model, 2, vary="wear").with_observed_start(model.demonstrations)
    data = mixture.solve([50, 0, -0.1, 0]).simulate(200, seed=0, steps=1)
    assert_allclose(data.actions[:, 0], data.covariates["x"])
    assert 0.4 < data.covariates["x"].mean() < 0.6


def test_demand_with_a_covariate_of_the_shares_is_not_averaged_at_the_mean_shares():
    links = {"link": [*"ab"], "from_node": [0, 0], "to_node": [1, 1], "km": [1.0, 2.0]}
    network = fastirl.RoadNetwork(links, formula="km + km:woman")
    trips = fastirl.Trips([["a"], ["b"], ["a"]], covariates={"woman": [0, 1, 1]})
    mixture = fastirl.Mixture(network, 2, vary=["km"], shares="woman").with_observed_start(trips)
    demand = {"origin": [0], "destination": [1], "trips": [10], "woman": [1]}
    theta = np.linspace(-1, 1, len(mixture.names))

    def compute_flows(model, **options):
        outcomes = model.require_capability(Prediction).compute_outcomes(theta)
        return outcomes.with_options("flows", options).compute_values("flows")

    changed = mixture.changed(start=demand)
    assert compute_flows(mixture).sum() == pytest.approx(3)
    assert compute_flows(changed, by_type=True).sum() == pytest.approx(20)
    with pytest.raises(fastirl.InputError, match="shares depend on 'woman'"):
        compute_flows(changed)
