"""`Fit.predict`, `Fit.rewards` and `Fit.choices`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from corridor_models import make_corridor_model
from enumeration import make_random_problem
from small_models import (
    assert_allclose,
    assert_input_error,
    make_one_step_episodes,
    simulate_corridor_episodes,
)

import fastirl
from fastirl.models.tabular.spec import UnknownTransitions


def test_predict_matches_reference_bus_replacement_probabilities(bus_fit):
    table = bus_fit.predict().query("action == 'replace'").set_index("state")
    expected = [4.2120e-5, 1.3085e-3, 0.010755, 0.034523, 0.072708]
    np.testing.assert_allclose(table["probability"][[0, 20, 40, 60, 89]], expected, rtol=1e-4)
    assert (table["lower"] > 0).all()
    derived = bus_fit.derived(lambda theta: bus_fit.model.solve(theta).policy[:, 1])
    np.testing.assert_allclose(table["se"], derived["se"], rtol=1e-5)
    assert list(bus_fit.predict(intervals=False)) == ["state", "action", "probability"]


@pytest.mark.parametrize("seed", range(30))
def test_rewards_equal_features_times_theta_plus_offset(seed):
    problem = make_random_problem(seed)
    outcomes = problem.build_model().compute_outcomes(problem.theta)
    keys = outcomes.get_keys("rewards")
    rewards = problem.features @ problem.theta + problem.offset
    expected = rewards[keys.get("step", 0), keys["state"], keys["action"]]
    assert_allclose(outcomes.compute_values("rewards"), expected)


def test_reward_intervals_match_coefficient_intervals(bus_fit, rank_deficient_fit):
    row = bus_fit.rewards(level=0.9).iloc[1]
    assert_allclose([-row["upper"], -row["lower"]], bus_fit.conf_int(0.9).loc["RC"].tolist())
    assert (rank_deficient_fit.rewards()["se"] == np.inf).all()
    assert_allclose(rank_deficient_fit.predict()["se"], [0.75 * 0.25 * 1.154701] * 2, 1e-6)


def test_choices_aggregates_observed_and_predicted_shares_over_decisions():
    data = simulate_corridor_episodes(40, 3, weights=np.arange(40) % 3)
    fit = fastirl.fit(make_corridor_model(horizon=3, start=None), data)
    rows = pd.DataFrame(
        {
            "step": np.tile(np.arange(3), 40),
            "state": data.states[:, :3].ravel(),
            "weight": data.weights.repeat(3),
        }
    )
    rows["observed"] = rows["weight"] * data.actions.ravel()
    rows["predicted"] = rows["weight"] * fit.solution.policy[rows["step"], rows["state"], 1]
    for group_keys in (["state"], ["step"], ["state", "step"]):
        sums = rows.query("weight > 0").groupby(group_keys).sum()
        table = fit.choices(by=group_keys).query("action == 1")
        assert table.set_index(group_keys).index.equals(sums.index)
        assert_allclose(table["decisions"], sums["weight"])
        for column in ("observed", "predicted"):
            assert_allclose(table[column], sums[column] / sums["weight"])
    assert fit.choices(simulate_corridor_episodes(5, 2), by=())["decisions"].tolist() == [10, 10]
    with assert_input_error("by must be one of 'step', 'state'"):
        fit.choices(by="episode")
    with assert_input_error("write by='step'"):
        fit.choices("step")


def test_predict_identifies_observed_choice_under_nonlinear_nonidentification():
    # Only the first choice is observed. It fixes log(exp(x0) + exp(x1)), a curve in the plane.
    features = np.zeros((3, 2, 2))
    features[1] = np.eye(2)
    model = fastirl.Tabular([[1, 2], [2, 2], [2, 2]], features, terminal=[2])
    data = make_one_step_episodes([0, 0], [0, 1], weights=[30, 10])
    table = fastirl.fit(model, data, errors="hessian").predict()
    assert_allclose(table["se"][:2], [np.sqrt(0.75 * 0.25 / 40)] * 2, 1e-5)
    assert table[["se", "lower", "upper"]].iloc[2].tolist() == [np.inf, 0, 1]


@pytest.mark.parametrize("options", [{"discount": 0.9}, {"horizon": 4}])
def test_predict_omits_states_that_depend_on_unknown_transitions(options):
    # The transitions of state 2 are unknown. Those of state 3 are known, and one leads to state 2.
    data = fastirl.Demonstrations([[0, 0, 1, 1, 0], [0, 1, 0, 0, 0]], [[0, 1, 1, 0], [1, 0, 0, 0]])
    spec = fastirl.Tabular([[0, 1], [0, 1], [2, 2], [3, 2]], {"a": np.eye(4)[1]}, **options).spec
    is_unknown = np.arange(8).reshape(1, 4, 2) // 2 == 2
    unknown_transitions = UnknownTransitions(is_unknown, "it was never observed.")
    model = fastirl.Tabular.from_spec(replace(spec, unknown_transitions=unknown_transitions))
    fit = fastirl.fit(model, data)
    table = fit.predict()
    is_omitted = table["state"] >= 2
    if "step" in table:
        is_omitted &= table["step"] < np.where(table["state"] == 2, 3, 2)
    assert table["probability"].isna().equals(is_omitted)
    assert np.isfinite(table.loc[~is_omitted, "se"]).all()
    policy = fit.counterfactual(bonus={(..., 1): 1}).policy
    assert policy["remark"].str.contains("unknown transitions").tolist() == is_omitted.tolist()
    with assert_input_error("can reach state 2"):
        fit.counterfactual(start=3)
