"""A model with traits equals the one that has them as constant state columns."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, InputError, Tabular
from fastirl.data.grouping import group_by_cluster
from fastirl.models.tabular.traits import batches, loss

RULE = [(0.7, {"wear": "0 if fix else min(wear + 1, 4)"}), (0.3, {"wear": "0 if fix else wear"})]
FEATURES = {"fix": "fix", "wear": "wear * (1 - fix)", "skill": "fix * skill"}
FORMULA = "fix + wear:I(1 - fix) + fix:skill"
THETA = [-1.5, -0.5, 0.8]
TIMINGS = {"horizon": {"horizon": 8, "discount": 0.9}, "stationary": {"discount": 0.95}}
NAMES = {"state": "wear", "action": "fix"}


def build_model(features=FEATURES, timing="horizon", **options):
    return Tabular.from_rule(RULE, features, actions=2, **NAMES | TIMINGS[timing] | options)


@cache
def simulate_table(count=150, value_count=9, seed=0):
    skills = np.random.default_rng(seed).normal(size=value_count).round(3)
    model = build_model(start={0: 0.5, 2: 0.5}, traits={"skill": skills})
    table = model.solve(THETA).simulate(count, seed=seed, steps=6).to_table()
    return table.rename(columns={"state": "wear", "action": "fix"})


def read_people(table):
    return Demonstrations.from_table(table, covariates="skill", **NAMES)


def fit_with_traits(features=FEATURES, timing="horizon", table=None, **options):
    data = read_people(simulate_table() if table is None else table)
    return fastirl.fit(
        build_model(features, timing, states=data, traits=["skill"]), data, **options
    )


def fit_with_state_column(features=FEATURES, timing="horizon", table=None, **options):
    state, table = ["wear", "skill"], simulate_table() if table is None else table
    data = Demonstrations.from_table(table, state=state, action="fix")
    return fastirl.fit(build_model(features, timing, states=data, state=state), data, **options)


def assert_same_fit(actual, expected):
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-7)
    assert_allclose([actual.theta, actual.se], [expected.theta, expected.se], rtol=2e-5)


@pytest.fixture(params=["one batch", "many batches"])
def batch_size(request, monkeypatch):
    if request.param == "many batches":
        monkeypatch.setattr(batches, "_BATCH_POLICY_SIZE", 200)
        monkeypatch.setattr(batches, "_STATIONARY_BATCH_STATE_COUNT", 12)
        monkeypatch.setattr(loss, "_MAX_KEPT_POLICY_SIZE", 0)


def test_careers_trait_matches_reference():
    table = pd.read_csv(fastirl.datasets.folder("careers") / "person_years.csv")
    table["initial"] = table.groupby("person").schooling.transform("first") - 10
    names = {"state": ["schooling", "previous_choice"], "action": "choice"}
    data = Demonstrations.from_table(
        table, episode="person", step="period", covariates="initial", **names
    )
    model = Tabular.from_rule(
        {"schooling": "schooling + (choice == 0)", "previous_choice": "choice"},
        "C(choice, contr.treatment(1)) + I(choice == previous_choice) + I(choice == 0):initial"
        " + I((choice == 0) * (schooling >= 12)) + I((choice == 2) * (schooling - 12))",
        actions=5,
        states=data,
        traits=["initial"],
        allowed="choice != 0 or schooling < 20",
        horizon=50,
        discount=0.95,
        **names,
    )
    result = fastirl.fit(model, data, errors="sandwich")
    assert_allclose(result.log_likelihood, -12212.5280, atol=1e-4)
    assert_allclose(result.theta.iloc[[-1, 0]], [0.28578, 1.30097], atol=1e-5)
    assert_allclose(result.se.iloc[[-1, 0]], [0.03705, 0.09750], atol=1e-5)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("timing", TIMINGS)
def test_fit_equals_state_column(batch_size, timing, method):
    fits = (f(timing=timing, method=method) for f in (fit_with_traits, fit_with_state_column))
    assert_same_fit(*fits)


@pytest.mark.parametrize(
    "features",
    [
        f"{FORMULA} + fix:C(skill > 0)",
        f"{FORMULA} + fix:step:skill",
        f"{FORMULA} + I(next_wear == 4):skill",
        FEATURES | {"late": "fix * (step > 2)"},
    ],
)
def test_feature_kinds_equal_state_column(features):
    actual, expected = fit_with_traits(features), fit_with_state_column(features)
    assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-8)
    assert_allclose(actual.se, expected.se, rtol=1e-5)


def test_many_values_start_from_coarse_fit_and_reach_same_optimum():
    table = simulate_table(200, 200)
    actual, expected = fit_with_traits(table=table), fit_with_state_column(table=table)
    assert_same_fit(actual, expected)
    assert actual.estimate.objective_values[0] + actual.log_likelihood < 1


def test_unreachable_combination_is_not_evaluated():
    states = [[first, first + 1] for first in (0, 0, 1, 1, 2, 2)]
    actions, floors = [[1, 0], [1, 1]] * 3, [0, 0, 1, 1, 2, 2]
    data = Demonstrations(states, actions, covariates={"floor": floors})
    features = {"gain": "action * log(state - floor + 1)"}
    options = {"actions": 2, "states": data, "horizon": 2, "traits": "floor"}
    model = Tabular.from_rule("min(state + action, 3)", features, **options)
    with pytest.raises(InputError, match="state 0, action 0, with floor 1"):
        model.solve([1.0]).select_traits(floor=1)
    assert np.isfinite(fastirl.fit(model, data).se).all()


@pytest.mark.parametrize("timing", TIMINGS)
def test_predictions_and_counterfactuals_equal_state_column(batch_size, timing):
    actual, expected = fit_with_traits(timing=timing), fit_with_state_column(timing=timing)
    table, reference = actual.predict(), expected.predict()
    table["state"] = list(zip(table.state, table.skill, strict=True))
    merged = table.merge(reference, on=list(reference.columns[:-4]))
    assert len(merged) == len(reference) == len(table)
    assert_allclose(merged[["probability_x", "se_x"]], merged[["probability_y", "se_y"]], 1e-4)
    choices = [fit.choices(by=()).predicted for fit in (actual, expected)]
    assert_allclose(*choices, rtol=1e-6)

    edited = actual.counterfactual(traits={"skill": "skill + 1"}, bonus="0.5 * action")
    equivalent = expected.counterfactual(theta={"fix": "fix + skill"}, bonus="0.5 * action")
    for name in ["shares", "welfare", *["long_run_shares"] * (timing == "stationary")]:
        tables = [result.table(name).select_dtypes(float) for result in (edited, equivalent)]
        assert_allclose(*tables, rtol=1e-4)
    assert_allclose(edited.occupancy.after.sum(), equivalent.occupancy.after.sum())


def test_new_people_are_scored_and_predicted_on_fitted_basis():
    formula, table = FORMULA.replace("skill", "scale(skill)"), simulate_table(40, 5, seed=1)
    result, people, plain = fit_with_traits(formula), read_people(table), fit_with_traits()
    reference = fit_with_state_column(table=table)
    evaluation = reference.model.build_loss(reference.demonstrations, "mle").evaluate(
        plain.theta.to_numpy()
    )
    assert_allclose(result.score(people), -evaluation.value / people.decisions, rtol=1e-6)

    skill = table.skill[0]
    policy = plain.solution.select_traits(skill=skill).policy
    for model in (
        build_model(formula, states=people, traits=["skill"]),
        result.model.changed(start=people),
    ):
        predictions = result.predict(model=model, intervals=False)
        assert set(predictions.skill) == set(table.skill)
        assert_allclose(predictions.query("skill == @skill").probability, policy.ravel(), 1e-5)
    agent = fastirl.Policy(result, conditions={"skill": skill})
    assert_allclose(agent.probabilities(2, step=1), policy[1, 2], 1e-5)


def test_simulation_recovers_coefficients(batch_size):
    result = fit_with_traits()
    refit = fastirl.fit(result.model, result.solution.simulate(8000, seed=0))
    assert (np.abs(refit.theta - result.theta) < 3.5 * refit.se).all()


@pytest.mark.parametrize("timing", TIMINGS)
def test_estimated_transitions_are_shared_and_enter_scores(batch_size, timing):
    features = FEATURES | {"worn": "next_wear == 4"}
    options = {"traits": "skill", **NAMES, **TIMINGS[timing]}
    model = Tabular.from_demonstrations(simulate_table(), features, **options)
    data, theta = model.demonstrations, np.array([*THETA, -0.3])
    evaluation = model.build_loss(data, "mle").evaluate(theta)
    scores = evaluation.compute_scores(group_by_cluster(data).groups, with_information=False)[0]

    def compute_gradient(change):
        weighted = data.with_weights(1 + change * (np.arange(len(data)) == 7))
        other = fastirl.base.error_sources.reestimate_dynamics(model, weighted)
        return other.build_loss(weighted, "mle").evaluate(theta).gradient

    assert_allclose(scores[7], (compute_gradient(-1e-4) - compute_gradient(1e-4)) / 2e-4, 1e-5)


def test_estimated_model_fits_predicts_and_saves(tmp_path):
    options = {"traits": ["skill"], "discount": 0.9, **NAMES}
    model = Tabular.from_demonstrations(simulate_table(), FORMULA, **options)
    result = fastirl.fit(model, model.demonstrations)
    assert (np.abs(result.theta - THETA) < 3 * result.se).all()
    result.save(tmp_path / "traits.fit")
    loaded = fastirl.load(tmp_path / "traits.fit")
    assert loaded.summary() == result.summary()
    for other in (loaded, pickle.loads(pickle.dumps(result))):
        shares = [fit.counterfactual(theta={"fix": 0}).shares for fit in (other, result)]
        pd.testing.assert_frame_equal(*shares)


@pytest.mark.parametrize(
    "features",
    [FORMULA + " + I(skill**2 / (1 + wear))", FEATURES | {"square": "-skill * fix * skill / 2"}],
)
def test_loaded_fit_takes_new_values_of_trait_that_is_factor(tmp_path, features):
    result, people = fit_with_traits(features), read_people(simulate_table(40, 5, seed=1))
    assert_same_fit(result, fit_with_state_column(features))
    result.save(tmp_path / "traits.fit")
    assert_allclose(fastirl.load(tmp_path / "traits.fit").score(people), result.score(people))


def test_loaded_fit_rejects_new_values_inside_function(tmp_path):
    fit_with_traits(FEATURES | {"square": "fix * abs(skill)"}).save(tmp_path / "traits.fit")
    with pytest.raises(InputError, match="loaded model has features only for the fitted"):
        fastirl.load(tmp_path / "traits.fit").score(read_people(simulate_table(40, 5, seed=1)))


def test_tables_take_labels_as_traits():
    rows = [(w, 1, 0, 1.0) for w in range(5)]
    rows += [(w, 0, x, p) for w in range(5) for x, p in [(w, 0.3), (min(w + 1, 4), 0.7)]]
    transitions = pd.DataFrame(rows, columns=["wear", "fix", "next_wear", "probability"])
    table = simulate_table().assign(skill=lambda t: np.where(t.skill > 0, "high", "low"))
    data, options = read_people(table), {**NAMES, **TIMINGS["horizon"]}
    model = Tabular.from_tables(transitions, FORMULA, traits=data, **options)
    assert_same_fit(fastirl.fit(model, data), fit_with_state_column(FORMULA, table=table))
    with pytest.raises(InputError, match=r"C\(skill\) depends on which values"):
        Tabular.from_tables(transitions, "fix:C(skill)", traits=["skill"], **options)


@pytest.mark.parametrize("timing", TIMINGS)
def test_discount_is_estimated_as_with_state_column(timing):
    options = {"timing": timing, "estimate_discount": True}
    fits = [f(**options) for f in (fit_with_traits, fit_with_state_column)]
    assert_allclose(*([fit.theta, fit.se] for fit in fits), rtol=2e-3, atol=1e-6)


def test_trait_that_changes_names_row():
    table = simulate_table().copy()
    table.loc[3, "skill"] = 9.0
    with pytest.raises(InputError, match=r"row 3 .*changes skill to 9"):
        Tabular.from_demonstrations(table, FORMULA, traits="skill", discount=0.9, **NAMES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"traits": ["skil"]}, r"covariates=\['skil'\]"),
        ({"features": "fix + wear"}, "No feature uses the trait 'skill'"),
        ({"allowed": "skill > 0 or fix == 0"}, "Only features may use the trait"),
        ({"traits": ["wear"]}, "both a trait and the state"),
        ({"features": np.ones((5, 2, 1))}, "formula or as expressions"),
    ],
)
def test_invalid_traits_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_model(**{"states": read_people(simulate_table()), "traits": ["skill"]} | options)


def test_mixture_equals_state_column():
    model = build_model(start=0, traits={"skill": [-1.0, 0.0, 1.0]})
    parts = [model.solve([cost, -0.5, 0.8]).simulate(80, seed=0).to_table() for cost in (-4, 0)]
    table = pd.concat([parts[0], parts[1].assign(episode=parts[1].episode + 80)])
    table = table.rename(columns={"state": "wear", "action": "fix"})
    actual, expected = (
        fastirl.fit(fastirl.Mixture(fit.model, 2, vary=["fix"]), fit.demonstrations, starts=2)
        for fit in (fit_with_traits(table=table), fit_with_state_column(table=table))
    )
    assert_same_fit(actual, expected)
    shares = [fit.counterfactual(bonus="action").shares.after for fit in (actual, expected)]
    assert_allclose(*shares, rtol=1e-5)
    assert set(actual.solution.simulate(20, seed=0).covariates) == {"skill", "type"}


def test_elasticities_equal_state_column():
    tables = [
        f("fix + fix:wear + fix:skill").compute_elasticities("fix")
        for f in (fit_with_traits, fit_with_state_column)
    ]
    assert_allclose(*(table.select_dtypes(float) for table in tables), rtol=1e-3, atol=1e-8)


def test_pool_shares_one_basis():
    sets = [read_people(simulate_table()), read_people(simulate_table(40, 5, seed=1))]
    pools = [
        fastirl.Pooled([build_model(formula, states=data, traits="skill") for data in sets])
        for formula in (FORMULA, FORMULA.replace("skill", "scale(skill)"))
    ]
    assert_allclose(*(fastirl.fit(pool, sets).log_likelihood for pool in pools))
