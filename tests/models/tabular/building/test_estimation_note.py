"""The reported increments, and estimated transitions that the policy does not depend on."""

import numpy as np
import pytest

import fastirl
from fastirl import Demonstrations, InputError, Tabular

# State 1 never shows action 1, and state 2 never shows a next state.
INCOMPLETE_EPISODES = Demonstrations([[0, 1, 0, 2], [0, 0, 1, 2]], [[0, 0, 1, 1], [1, 0, 0, 0]])


def test_summary_reports_increments_of_table_ix():
    model = Tabular.from_demonstrations(
        fastirl.datasets.folder("bus") / "bus.csv",
        {"RC": "-decision", "theta11": "-0.001 * state * (1 - decision)"},
        episode="bus",
        step="month",
        action="decision",
        where="group == 4 and month > 0",
        structure={0: "increment", 1: "reset"},
        increment="increment",
        states=range(90),
        discount=0.9999,
    )
    summary = " ".join(fastirl.fit(model, model.demonstrations).summary().split())
    assert "The increments have log-likelihood -3140.571." in summary
    assert "P(0)=0.3919 (0.0075), P(1)=0.5953 (0.0075), P(2)=0.0128 (0.0017)." in summary


def test_errors_of_censored_increments_match_closed_form():
    # Increments 0, 1, 2 occur 30, 20, 10 times, and 40 more are at least 1.
    states = [[0, 0], [0, 1], [0, 2], [2, 3]]
    data = Demonstrations(states, [[0]] * 4, weights=[30, 20, 10, 40])
    note = Tabular.from_demonstrations(
        data, "state", structure="increment", discount=0.9
    ).estimation_note
    # The likelihood factors into P(at least 1) = 0.7 of 100, and P(1 | at least 1) = 2/3 of 30.
    error = np.sqrt((2 / 3) ** 2 * 0.21 / 100 + 0.49 * (2 / 9) / 30)
    assert f"for action 0, P(0)=0.3000 (0.0458), P(1)=0.4667 ({error:.4f})" in note
    log_likelihood = np.log([0.3, 0.7, 2 / 3, 1 / 3]) @ [30, 70, 20, 10]
    assert f"log-likelihood {log_likelihood:.3f}" in note


def test_zero_discount_neither_requires_nor_mentions_transitions():
    model = Tabular.from_demonstrations(INCOMPLETE_EPISODES, {"x": "action"}, discount=0)
    fit = fastirl.fit(model, INCOMPLETE_EPISODES)
    assert fit.theta["x"] == pytest.approx(np.log(3 / 5))
    assert "transition" not in fit.summary()
    assert fit.predict()["probability"].tolist() == pytest.approx([5 / 8, 3 / 8] * 3)
    assert fit.counterfactual().long_run_shares["before"].isna().all()
    for use_transitions in (
        lambda: fit.solution.simulate(1, steps=3, seed=0),
        lambda: fit.counterfactual(discount=0.5),
        lambda: fit.profile_discount(),
    ):
        with pytest.raises(InputError, match="never show its next state"):
            use_transitions()


def test_population_data_at_zero_discount_require_transitions():
    model = Tabular.from_demonstrations(
        INCOMPLETE_EPISODES, {"x": "action"}, discount=0, horizon=4, start=0
    )
    with pytest.raises(InputError, match="never show its next state"):
        fastirl.fit(model, Demonstrations.from_policy(model, [1.0]))


def test_zero_discount_does_not_require_final_states():
    options = {"states": range(4), "terminal": [3]}
    model = Tabular.from_demonstrations(INCOMPLETE_EPISODES, {"x": "action"}, discount=0, **options)
    fit = fastirl.fit(model, INCOMPLETE_EPISODES)
    assert fit.theta["x"] == pytest.approx(np.log(3 / 5))
    with pytest.raises(InputError, match="Add each episode's final state"):
        fit.counterfactual(discount=0.5)


def test_unit_horizon_neither_requires_nor_mentions_transitions():
    data = Demonstrations([[0], [1], [1]], [[0], [1], [0]])
    fit = fastirl.fit(Tabular.from_demonstrations(data, {"x": "action"}, horizon=1), data)
    assert fit.theta["x"] == pytest.approx(np.log(1 / 2))
    assert "transition" not in fit.summary() + fit.counterfactual().summary()


def test_feature_of_next_state_requires_transitions_at_zero_discount():
    with pytest.raises(InputError, match="never show its next state"):
        Tabular.from_demonstrations(INCOMPLETE_EPISODES, {"x": "next_state"}, discount=0)
