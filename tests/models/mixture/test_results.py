"""Predictions, counterfactuals, simulation, files and reports of a fitted mixture."""

import numpy as np
import pandas as pd
import pytest
from mixture_models import (
    fit_machines,
    fit_shoppers,
    make_machine_model,
    make_shopper_model,
    make_shopper_table,
)
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from small_models import assert_input_error

import fastirl
from fastirl import Mixture


def solve_types(fit, **changes):
    theta = fit.theta.to_dict() | changes
    model = make_machine_model().with_observed_start(fit.demonstrations)
    return [model.solve([theta[f"replace[{index}]"], theta["wear"]]) for index in (0, 1)]


def test_predictions_are_by_type_or_averaged_by_shares():
    fit = fit_machines()
    policies = np.array([solution.policy.ravel() for solution in solve_types(fit)])
    by_type, averaged = fit.predict(by_type=True), fit.predict()
    assert list(by_type.columns[:3]) == ["type", "state", "action"]
    assert_allclose(by_type["probability"], policies.ravel())
    assert_allclose(averaged["probability"], fit.type_shares @ policies)
    assert (averaged["se"] > 0).all()
    assert_allclose(fit.predict("rewards", by_type=True)["reward"].iloc[[1, 13]], fit.theta[:2])


def test_counterfactual_averages_types_and_has_delta_method_errors():
    fit = fit_machines()
    result = fit.counterfactual(theta={"wear": lambda wear: 2 * wear})

    def compute_welfare(theta):
        solutions = solve_types(fit, **theta.to_dict() | {"wear": 2 * theta["wear"]})
        return softmax([0, theta.iloc[-1]]) @ [solution.objective for solution in solutions]

    columns = ["estimate", "se"]
    assert_allclose(
        result.welfare.loc["after", columns].astype(float),
        fit.derived(compute_welfare)[columns].iloc[0],
        1e-5,
    )
    by_type = result.table("long_run_shares", by_type=True)
    assert_allclose(
        result.long_run_shares["after"], fit.type_shares @ by_type["after"].to_numpy().reshape(2, 2)
    )
    assert "long-run share of 1" in str(result)


def test_keyword_changes_apply_to_every_type():
    fit = fit_machines()
    subsidy = fit.counterfactual(bonus={(..., 1): 0.5})
    shifted = fit.counterfactual(theta={f"replace[{index}]": lambda x: x + 0.5 for index in (0, 1)})
    assert_allclose(subsidy.shares["after"], shifted.shares["after"])


def test_each_type_starts_from_its_own_first_states():
    data = fit_machines().demonstrations
    mixture = Mixture(make_machine_model(), 2, vary="replace", shares="state")
    theta = np.array([-1, -4, -0.5, -2, 1.0])
    first_states = data.states[:, 0]
    priors = expit(first_states - 2.0)
    values = [make_machine_model().solve([cost, -0.5]).values[first_states] for cost in theta[:2]]
    result = fastirl.fit(mixture, data, starts=2).counterfactual(theta=theta, bonus={(..., 1): 0.0})
    expected = np.mean((1 - priors) * values[0] + priors * values[1])
    assert_allclose(result.welfare.loc["after", "estimate"], expected)
    with assert_input_error("depend on the first state"):
        _ = result.fit.counterfactual(start=0, theta=theta).welfare
    simulated = result.solution.simulate(4000, seed=0, steps=1)
    frequencies = pd.Series(simulated.covariates["type"]).groupby(simulated.states[:, 0]).mean()
    assert_allclose(frequencies, expit(np.arange(6) - 2.0), atol=0.06)


def test_logit_predictions_use_each_persons_own_shares():
    fit, table = fit_shoppers(), make_shopper_table()
    priors = expit(fit.theta["share[1]:constant"] + fit.theta["share[1]:age"] * table.age)
    by_type = fit.predict(by_type=True, intervals=False)["probability"].to_numpy().reshape(2, -1)
    expected = (1 - priors) * by_type[0] + priors * by_type[1]
    assert_allclose(fit.predict()["probability"], expected)
    shares = fit.counterfactual(columns={"price": "price * 2"}).shares
    assert_allclose(shares["before"], expected.groupby(table.action).mean())


@pytest.mark.parametrize("is_mixture", [False, True])
def test_new_cases_are_predicted_with_their_own_covariates(is_mixture):
    fit, table = fit_shoppers(), make_shopper_table()
    model = make_shopper_model(table.tail(36).assign(case=lambda rows: rows.case - rows.case.min()))
    model = Mixture(model, 2, vary="price", shares="age") if is_mixture else model
    expected = fit.predict(intervals=False)["probability"].tail(36)
    assert_allclose(fit.predict(model=model)["probability"], expected)


def test_simulated_people_keep_one_type_and_can_be_refitted():
    fit = fit_shoppers()
    data = fit.solution.simulate(seed=1)
    assert (pd.Series(data.covariates["type"]).groupby(data.clusters).nunique() == 1).all()
    refit = fastirl.fit(fit.model, data, starts=4)
    assert (np.abs(refit.theta - fit.theta) < 3.5 * refit.se).all()


def test_simulation_draws_covariates_from_population():
    data = fit_machines().demonstrations
    region = np.where(data.states[:, 0] < 3, "north", "south")
    data = fastirl.Demonstrations(data.states, data.actions, covariates={"region": region})
    mixture = Mixture(make_machine_model(), 2, vary="replace", shares="region")
    solution = mixture.with_observed_start(data).solve([-1, -4, -0.5, -30, 60])
    simulated = solution.simulate(200, seed=0, steps=2)
    assert_allclose(simulated.covariates["region"] == "south", simulated.states[:, 0] >= 3)
    assert_allclose(simulated.covariates["type"], simulated.states[:, 0] >= 3)


def test_predicted_choices_match_observed_totals():
    totals = fit_machines().choices(by=())
    assert_allclose(totals["count"].sum(), 6000)
    assert_allclose(totals["predicted"], totals["observed"], atol=2e-3)


@pytest.mark.parametrize("shares", [None, "age", "I(age > 0)"])
def test_saved_fit_keeps_its_results(shares, tmp_path):
    fit = fit_shoppers(shares)
    fit.save(tmp_path / "mixture.fit")
    loaded = fastirl.load(tmp_path / "mixture.fit")
    assert loaded.summary() == fit.summary()
    pd.testing.assert_frame_equal(loaded.local_optima, fit.local_optima)
    pd.testing.assert_frame_equal(loaded.predict_types(), fit.predict_types())
    new = make_shopper_model(make_shopper_table(5, seed=1).assign(age=0.123)).demonstrations
    if shares == "I(age > 0)":
        with assert_input_error("age=0.123", "not evaluated"):
            loaded.predict_types(new)
    else:
        assert_allclose(loaded.predict_types(new), fit.predict_types(new))


def test_report_side_by_side_and_policy(tmp_path):
    fit = fit_machines()
    fit.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Posterior types" in page and "people assigned" in page
    single = fastirl.fit(make_machine_model(), fit.demonstrations)
    assert "type shares" in repr(fastirl.side_by_side([single, fit]))
    policy = fastirl.Policy(fit, conditions={"type": 1})
    assert_allclose(policy.probabilities(3), solve_types(fit)[1].policy[3])


def test_cross_validation_and_restriction_tests():
    fit = fit_machines()
    single = fastirl.fit(make_machine_model(), fit.demonstrations)
    assert fit.cross_validate(2).score > single.cross_validate(2).score
    restriction = {"wear": -0.45}
    wald, ratio = fit.wald_test(restriction), fit.likelihood_ratio_test(restriction)
    assert_allclose(ratio.p_value, wald.p_value, atol=0.03)


def test_column_that_one_type_ignores_can_change():
    table = make_shopper_table()
    model = make_shopper_model(table)
    indifferent = fastirl.Logit.from_table(table, "quality", cluster="person")
    fit = fastirl.fit(Mixture([model, indifferent]), model.demonstrations, starts=2)
    fixed = fastirl.fit(
        Mixture(model, 2, vary="price"), model.demonstrations, fixed={"price[1]": 0}, starts=4
    )
    columns = {"price": {0: "price * 2"}, "quality": "quality / 2"}
    actual, expected = (x.counterfactual(columns=columns).shares for x in (fit, fixed))
    assert_allclose(actual[["after", "change_se"]], expected[["after", "change_se"]], 1e-4)
    actual, expected = (x.compute_elasticities("price")["elasticity"] for x in (fit, fixed))
    assert_allclose(actual, expected, 1e-4)
    with assert_input_error("'age', which the formula does not use"):
        fit.counterfactual(columns={"price": 1, "age": 0})
    with assert_input_error("'age', which the formula does not use"):
        fit.compute_elasticities("age")


def test_shares_follow_each_persons_trait():
    data = fit_machines().demonstrations
    trait = data.covariates["type"] ^ (np.arange(len(data)) % 6 == 0)
    table = data.to_table().assign(x=lambda rows: trait[rows.episode])
    features = {"replace": "action == 1", "wear": "state * (action == 0)", "x": "x * action"}
    model = fastirl.Tabular.from_demonstrations(table, features, discount=0.5, traits=["x"])
    mixture = Mixture(model, 2, vary="replace", shares="x")
    fit = fastirl.fit(mixture, model.demonstrations, starts=1)
    priors = expit(fit.theta["share[1]:constant"] + fit.theta["share[1]:x"] * np.arange(2))
    policy, by_type = (fit.predict(intervals=False, by_type=x) for x in (False, True))
    first, second = by_type["probability"].to_numpy().reshape(2, -1)
    assert_allclose(policy["probability"], first + priors[policy["x"]] * (second - first))
    others = fastirl.Demonstrations.from_table(table[table.x == 0], covariates=["x"])
    solutions = [
        model.changed(start=others).solve(fit.theta[[f"replace[{index}]", "wear", "x"]].to_numpy())
        for index in (0, 1)
    ]
    result = fit.counterfactual(start=others, theta={"wear": -1})
    expected = (1 - priors[0]) * solutions[0].objective + priors[0] * solutions[1].objective
    assert_allclose(result.welfare.loc["before", "estimate"], expected)
