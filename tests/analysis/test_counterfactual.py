"""Counterfactuals against models built from scratch, closed forms and finite differences."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from enumeration import make_random_problem
from scipy import stats
from scipy.special import expit
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    make_waiting_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl.base.model import Model
from fastirl.base.prediction import ChoiceCounting, Discounting, Modification, Prediction
from fastirl.models.tabular.results.prediction import TabularOutcomes
from fastirl.report.documents import build_counterfactual_document

TABLE_NAMES = ("policy", "rewards", "occupancy", "shares", "welfare")
STATES = ("far left", "left", "middle", "right", "far right")
ACTIONS = ("west", "east")


def make_labeled_model(transitions=None, features=None, **options):
    default_transitions, default_features = make_corridor_arrays()
    return fastirl.Tabular(
        default_transitions if transitions is None else transitions,
        default_features | (features or {}),
        **{"states": STATES, "actions": ACTIONS, "discount": 0.9} | options,
    )


def fit_labeled_model(**options):
    episodes = simulate_corridor_episodes(60, 4)
    data = fastirl.Demonstrations(
        np.array(STATES)[episodes.states], np.array(ACTIONS)[episodes.actions]
    )
    return fastirl.fit(make_labeled_model(**options), data)


@pytest.fixture(scope="module")
def fit():
    return fit_labeled_model()


def assert_same_solution(model, expected_model, theta):
    actual, expected = model.solve(theta), expected_model.solve(theta)
    assert_allclose(actual.policy, expected.policy)
    assert_allclose(actual.values, expected.values)


@pytest.mark.parametrize("seed", range(40))
def test_outcome_jvp_matches_finite_differences(seed):
    problem = make_random_problem(seed, start=True)
    model, theta = problem.build_model(), problem.theta
    directions = np.random.default_rng(seed).normal(size=(len(theta), 9))
    outcomes = model.compute_outcomes(theta)
    for name in TABLE_NAMES:
        derivatives = list(outcomes.compute_jvp(name, directions))
        assert len(derivatives) == 9
        assert_allclose(next(outcomes.compute_jvp(name, directions[:, :1])), derivatives[0])
        for index in (0, 8):
            upper, lower = (
                model.compute_outcomes(theta + step * directions[:, index])
                for step in (1e-5, -1e-5)
            )
            assert_allclose(
                derivatives[index],
                (upper.compute_values(name) - lower.compute_values(name)) / 2e-5,
                1e-6,
            )


@pytest.mark.parametrize("seed", range(60))
def test_changed_model_matches_enumeration(seed):
    problem, rng = make_random_problem(seed), np.random.default_rng(seed)
    model, shape = problem.build_model(), problem.allowed.shape
    # Perturb the probabilities but not the support, which preserves termination.
    transitions = problem.transitions * rng.uniform(0.2, 1, problem.transitions.shape)
    transitions /= np.maximum(transitions.sum(-1, keepdims=True), 1e-300)
    features, changes = problem.features.copy(), {}
    has_arrival_feature = "on_arrival" in problem.arguments
    if has_arrival_feature:
        input_features = problem.arguments["features"]
        features[..., 0] = transitions @ (
            input_features["x0"] if isinstance(input_features, dict) else input_features[:, 0]
        )
    if features.shape[-1] > has_arrival_feature:
        features[..., -1] = 2 * features[..., -1] + 1
        changes["features"] = {model.names[-1]: lambda value: 2 * value + 1}
    bonus = rng.normal(size=shape[1:])
    discount = problem.discount if problem.discount == 1 else 0.6
    changed_model = model.changed(
        transitions=list(transitions) if len(transitions) > 1 else transitions[0],
        bonus=bonus,
        discount=discount,
        **changes,
    )
    stages = dataclasses.replace(
        problem,
        transitions=transitions,
        features=features,
        offset=problem.offset + bonus,
        discount=discount,
    ).solve(problem.theta)
    values = changed_model.solve(problem.theta).values.reshape(shape[:2])
    assert_allclose(values, np.array([stage.value.value for stage in stages]), 1e-8)
    assert_same_solution(model, problem.build_model(), problem.theta)


@pytest.mark.parametrize("seed", range(30))
def test_empty_change_preserves_solution(seed):
    problem = make_random_problem(seed)
    model = problem.build_model()
    changed_model = model.changed(
        transitions={}, allowed={}, features={name: {} for name in model.names}
    )
    assert_same_solution(changed_model, model, problem.theta)


def test_with_discount_restores_feature_offsets_after_zero_discount():
    def make_model(discount):
        features = {"step": [[2.0, 3.0], [0.0, 0.0]]}
        return fastirl.Tabular([[0, 1], [1, 1]], features, terminal=[1], discount=discount)

    assert_same_solution(make_model(0).with_discount(0.8), make_model(0.8), [0.7])


def test_counterfactual_matches_one_step_closed_form():
    fit = fastirl.fit(
        make_one_step_model([[[0], [1]]]),
        make_one_step_episodes([0, 0], [0, 1], weights=[10, 30]),
        errors="hessian",
    )
    theta, standard_error = np.log(3), np.sqrt(1 / 10 + 1 / 30)
    result = fit.counterfactual(features={"x0": {(0, 1): 2.0}})
    critical_value = stats.norm.ppf(0.975)
    row = result.policy.iloc[1]
    assert_allclose(row[["before", "after", "change"]].tolist(), [0.75, 0.9, 0.15], 1e-7)
    interval = expit(2 * (theta + critical_value * standard_error * np.array([-1, 1])))
    assert_allclose(row[["after_lower", "after_upper"]].tolist(), interval, 1e-6)
    assert_allclose(row["change_se"], abs(2 * 0.9 * 0.1 - 0.75 * 0.25) * standard_error, 1e-6)
    assert_allclose(result.welfare["estimate"].tolist(), np.log([4, 10, 2.5]), 1e-7)
    assert_allclose(
        result.welfare["se"].tolist(), standard_error * np.array([0.75, 1.8, 1.05]), 1e-6
    )


def test_counterfactual_draws_give_quantile_interval_of_nonlinear_outcome():
    data = make_one_step_episodes([0, 0], [0, 1], weights=[2, 4])
    fit = fastirl.fit(make_one_step_model([[[0], [1]]]), data, errors="hessian")
    welfare = fit.counterfactual(theta=lambda theta: 3 * theta, draws=2000).welfare
    # Welfare is increasing in theta, so its quantiles are the transformed quantiles of theta.
    interval = np.log1p(np.exp(3 * fit.conf_int().to_numpy()[0]))
    assert_allclose(welfare.loc["after", ["lower", "upper"]].tolist(), interval, 0.05)
    with assert_input_error("no value at .* of the 100 draws"):
        fastirl.fit(make_waiting_model(), make_waiting_episodes(0, 1, 3)).counterfactual(
            draws=100
        ).summary()


def test_counterfactual_accepts_labels_tables_and_arrays_equivalently(fit, tmp_path):
    transitions, default_features = make_corridor_arrays()
    transitions[2, 1] = [0.5, 0, 0, 0, 0.5]
    middle, allowed = np.tile(default_features["middle"][:, None], 2), np.ones((5, 2), bool)
    middle[1], allowed[4, 1] = 3.0, False
    expected_model = make_labeled_model(transitions, {"middle": middle}, allowed=allowed)
    csv_path = tmp_path / "transitions.csv"
    csv_path.write_text(
        "State,action,next_state,probability\nmiddle,east,far left,.5\nmiddle,east,far right,.5\n"
    )
    variants = [
        {"model": expected_model},
        {"transitions": transitions, "features": {"middle": middle}, "allowed": allowed},
        {
            "transitions": {("middle", "east"): {"far left": 0.5, "far right": 0.5}},
            "features": {"middle": {"left": 3}},
            "allowed": {("far right", "east"): False},
        },
        {
            "transitions": csv_path,
            "features": pd.DataFrame({"state": ["left"], "middle": [3]}),
            "allowed": pd.DataFrame({"state": ["far right"], "action": "east", "allowed": False}),
        },
        {
            "transitions": csv_path,
            "features": {"middle": pd.Series({"left": 3})},
            "allowed": allowed,
        },
    ]
    expected, *results = (fit.counterfactual(**variant) for variant in variants)
    assert_allclose(expected.policy["after"], expected_model.solve(fit.theta).policy.ravel())
    assert_allclose(expected.policy["before"], fit.solution.policy.ravel())
    assert_allclose(expected.occupancy["before"], fit.solution.occupancy.ravel())
    last_row = expected.policy.iloc[-1]
    assert last_row[["state", "action", "after"]].tolist() == ["far right", "east", 0]
    assert np.isnan(expected.table("rewards").iloc[-1]["after"])
    for actual in results:
        for name in TABLE_NAMES:
            pd.testing.assert_frame_equal(actual.table(name), expected.table(name), atol=1e-9)


def test_arrival_features_follow_changed_transitions():
    fit, transitions = fit_labeled_model(on_arrival=["middle"]), make_corridor_arrays(slip=0.4)[0]
    expected_model = make_labeled_model(transitions, on_arrival=["middle"])
    assert_same_solution(
        fit.counterfactual(transitions=transitions).model, expected_model, fit.theta
    )
    changed_model = fit.counterfactual(features={"middle": {"middle": 0, "left": 1}}).model
    expected_model = make_labeled_model(
        transitions, {"middle": np.eye(5)[1]}, on_arrival=["middle"]
    )
    assert_same_solution(changed_model.changed(transitions=transitions), expected_model, fit.theta)
    with assert_input_error("is an arrival feature", "each state"):
        fit.counterfactual(features={"middle": {"east": 1}})


def test_enabling_action_requires_transitions_and_features():
    pair = "far left", "west"
    model = make_labeled_model(allowed=np.arange(10).reshape(5, 2) > 0)
    transitions = {pair: {"far left": 0.8, "left": 0.2}}
    with assert_input_error("'far left', action 'west'", "stores no transitions"):
        model.changed(allowed={pair: True})
    with assert_input_error("'far left', action 'west'", "'position' needs a value"):
        model.changed(allowed={pair: True}, transitions=transitions)
    features = {name: {pair: 0} for name in model.names}
    changed_model = model.changed(allowed={pair: True}, transitions=transitions, features=features)
    assert_same_solution(changed_model, make_labeled_model(), [0.5, -1, 0.3])


def test_fixed_coefficient_has_zero_variance_and_scaled_coefficient_propagates_variance(fit):
    assert not fit.counterfactual(theta=fit.theta.to_numpy()).policy["after_se"].any()
    doubled = fit.counterfactual(features={"right": lambda value: 2 * value})
    for theta in ({"right": lambda value: 2 * value}, lambda theta: theta * [1, 1, 2]):
        pd.testing.assert_frame_equal(fit.counterfactual(theta=theta).policy, doubled.policy)

    def compute_welfare(theta):
        return fit.model.changed(start="left").solve([*theta[:2], 0.0]).objective

    result = fit.counterfactual(theta={"right": 0}, start="left")
    assert result.theta.tolist() == [*fit.theta[:2], 0]
    assert_allclose(
        result.welfare.loc["after"][:4].tolist(),
        fit.derived(compute_welfare).iloc[0, :4].tolist(),
        1e-6,
    )
    assert_allclose(result.welfare.loc["before", "estimate"], fit.solution.values[1])


def test_constant_feature_leaves_only_welfare_change_identified(fit):
    baseline = fit.counterfactual(allowed={("middle", "east"): False})
    fit_with_constant = fit_labeled_model(features={"constant": np.ones(5)})
    result = fit_with_constant.counterfactual(allowed={("middle", "east"): False})
    assert result.welfare["estimate"].isna().tolist() == [True, True, False]
    assert result.welfare["remark"].iloc[0] == "not determined: depends on constant"
    assert_allclose(
        result.welfare.iloc[2, :4].tolist(), baseline.welfare.iloc[2, :4].tolist(), 1e-6
    )
    assert_allclose(result.policy["after"], baseline.policy["after"], 1e-7)
    assert "?" in result.summary()
    assert "depends on constant" in result.summary()


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_shaping_feature_is_unidentified_after_transition_change(scale):
    potential = np.array([0.0, 1, 3, 0, 2])
    fit = fit_labeled_model(
        features={
            "shaping": scale * (potential[:, None] - 0.9 * make_corridor_arrays()[0] @ potential)
        }
    )
    policy = fit.counterfactual(transitions=make_corridor_arrays(slip=0.3)[0]).policy
    assert policy["before"].notna().all()
    assert policy[["after", "change", "after_lower", "change_upper"]].isna().all(axis=None)
    assert set(policy["remark"]) == {"not determined: depends on shaping"}
    assert fit.counterfactual(bonus={"east": 1}).policy["after"].notna().all()


def test_zero_feature_change_is_unidentified():
    fit = fit_labeled_model(features={"toll": np.zeros(5)})
    result = fit.counterfactual(features={"toll": {"east": 1e-9}})
    assert result.shares["before"].notna().all()
    assert result.shares["after"].isna().all()
    fixed_toll = fit.counterfactual(features={"toll": {"east": 1}}, theta={"toll": -0.5})
    assert_allclose(
        fixed_toll.shares["after"], fit.counterfactual(bonus={"east": -0.5}).shares["after"]
    )


def test_collinear_features_are_identified_only_when_changed_jointly():
    model = make_one_step_model([[[0, 0], [1, -2]]])
    fit = fastirl.fit(model, make_one_step_episodes([0, 0], [0, 1], weights=[10, 30]))
    joint_change = fit.counterfactual(features=np.array([[[0, 0], [2, -4]]]))
    assert_allclose(joint_change.policy["after"], [0.1, 0.9], 1e-7)
    assert fit.counterfactual(features={"x0": {(0, 1): 2}}).policy["after"].isna().all()
    assert fit.counterfactual(theta={"x0": 1}).policy["after"].isna().all()


def test_counterfactual_is_nan_only_in_unobserved_states():
    model = make_one_step_model([[[0, 0], [1, 0]], [[0, 0], [0, 1]]])
    fit = fastirl.fit(model, make_one_step_episodes([0, 0], [0, 1], weights=[10, 30]))
    result = fit.counterfactual(bonus={(..., 1): 1.0})
    assert result.policy["after"].isna().tolist() == [False, False, True, True]
    assert result.welfare["estimate"].notna().all()
    assert fit.counterfactual(start=1).welfare["estimate"].isna().tolist() == [True, True, False]


def test_counterfactual_is_nan_for_diverging_coefficient():
    model = make_one_step_model([[[0, 0], [1, 0]], [[0, 0], [1, 1]]])
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(model, make_one_step_episodes([0, 0, 1], [0, 1, 1], weights=[10, 30, 40]))
    policy = fit.counterfactual(bonus={(..., 1): -1.0}).policy
    assert policy["after"].isna().tolist() == [False, False, True, True]
    assert_allclose(policy["after"][1], expit(np.log(3) - 1), 1e-6)


def make_sampled_case():
    rng = np.random.default_rng(0)
    starts = rng.integers(3, size=600)
    model = fastirl.Sampled(rng.normal(size=(600, 9)), starts=starts, temperature=2)
    data = model.demonstrations(rng.normal(0.1, size=(90, 9)), starts=starts[:90])
    return model, data, {"theta": lambda theta: theta**2}, ("policy", "rewards", "totals")


def make_linear_quadratic_case():
    costs = fastirl.LinearQuadratic.costs(1, 1)
    model = fastirl.LinearQuadratic([[1]], [[1]], costs, horizon=4, start=([1], 1), temperature=2)
    return model, model.solve([1, 2]).simulate(50, seed=0), {"B": [[0.5]]}, ()


def make_network_case():
    return *fastirl.datasets.town(6, trips=300), {"add": {"minutes": {0: 1.0}}}, ()


@pytest.mark.parametrize(
    "make_case", [make_sampled_case, make_linear_quadratic_case, make_network_case]
)
def test_counterfactual_errors_match_finite_differences_for_other_families(make_case):
    model, data, change, table_names = make_case()
    fit = fastirl.fit(model, data)
    result, map_theta = fit.counterfactual(**change), change.get("theta", lambda theta: theta)
    for name in ("welfare", *table_names):
        expected = fit.derived(
            lambda theta, name=name: result.model.compute_outcomes(
                map_theta(theta.to_numpy())
            ).compute_values(name)
        )
        table = result.table(name)
        assert_allclose(
            table["after_se"] if name in table_names else table["se"][1:2], expected["se"], 1e-5
        )


def test_counterfactual_uses_finite_differences_without_jvp(fit, monkeypatch):
    expected = fit.counterfactual(bonus={"east": 0.4}).occupancy
    monkeypatch.setattr(TabularOutcomes, "get_jvp", lambda outcomes, name: None)
    actual = fit.counterfactual(bonus={"east": 0.4}).occupancy
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("capability", "call", "message"),
    [
        (Prediction, lambda fit: fit.predict(), "no tables of predictions"),
        (Prediction, lambda fit: fit.counterfactual(), "no tables of predictions"),
        (Modification, lambda fit: fit.counterfactual(bonus={}), "pass it as `model`"),
        (Discounting, lambda fit: fit.profile_discount(), "no discount"),
        (ChoiceCounting, lambda fit: fit.choices(), "no list of choices"),
    ],
)
def test_missing_capability_raises_input_error(fit, monkeypatch, capability, call, message):
    def get_capability(model, requested):
        return None if requested is capability else Model.get_capability(model, requested)

    monkeypatch.setattr(type(fit.model), "get_capability", get_capability)
    with assert_input_error("A Tabular model", message):
        call(fit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"theta": {"rigth": 1}}, "nearest is 'right'"),
        ({"theta": [1, 2]}, "each of the 3"),
        ({"theta": {"right": np.nan}}, "nan for feature 'right'"),
        ({"features": {"rigth": np.ones(5)}}, "no feature 'rigth'.*nearest is 'right'"),
        ({"features": {"right": {"eats": 1}}}, "neither a state nor an action.*'east'"),
        ({"features": {"right": {("midle", "east"): 1}}}, "no state 'midle'.*'middle'"),
        ({"features": {"right": {"east": np.inf}}}, "'right' is inf at state 'far left'"),
        ({"features": np.ones((5, 2))}, "2 columns"),
        ({"features": pd.DataFrame({"state": ["left"] * 2, "right": 1})}, "already had a row"),
        ({"features": pd.DataFrame({"state": ["left"], "step": 0, "right": 1})}, "column of steps"),
        ({"transitions": {"east": {"left": 0.5}}}, "action 'east' sum to 0.5"),
        ({"transitions": {"east": "nowhere"}}, "no state 'nowhere'"),
        ({"transitions": make_corridor_arrays(4)[0]}, r"\(4, 2\) states and actions"),
        ({"allowed": {"middle": False}}, "no allowed action in state 'middle'"),
        ({"allowed": {"east": 2}}, "True or False"),
        ({"discount": 1}, "never end"),
        ({"start": {"left": 0.5}}, "sums to 0.5"),
        ({"horizon": 3}, "no 'horizon' to change"),
        ({"model": make_labeled_model(features={"new": np.arange(5)})}, "'new' was not fitted"),
        ({"model": "bus"}, "model is a str"),
        ({"level": 95}, "level"),
    ],
)
def test_counterfactual_rejects_invalid_changes(fit, change, message):
    with assert_input_error(message):
        fit.counterfactual(**change)


def test_counterfactual_rejects_ambiguous_labels_and_infinite_values():
    fit = fastirl.fit(make_waiting_model(), make_waiting_episodes(0, 1, 3))
    with assert_input_error("both a state and an action", r"\(\.\.\., 0\)"):
        fit.counterfactual(bonus={0: 1})
    with assert_input_error("value is infinite"):
        fit.counterfactual(bonus={(..., 0): 1})


def test_counterfactual_aligns_policies_by_step_across_horizons(fit):
    result = fit.counterfactual(model=make_labeled_model(horizon=3))
    policy = result.policy.sort_values("step", kind="stable")
    assert_allclose(policy["after"], make_labeled_model(horizon=3).solve(fit.theta).policy.ravel())
    assert_allclose(policy["before"], np.tile(fit.solution.policy.ravel(), 3))
    with assert_input_error("rows do not match"):
        result.table("occupancy")


def test_counterfactual_without_summary_rows_refers_to_its_tables():
    document = build_counterfactual_document(
        "a model",
        None,
        None,
        ["policy"],
        0.95,
        long_run_shares=None,
        is_discounted=False,
        error_sources=["the coefficients"],
        notes=[],
    )
    assert document.blocks[1].startswith("In the tables, each interval reflects the error in")
