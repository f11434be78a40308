"""`Tabular.from_rule`: transition rules, formulas and next-state features."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from round_trip import assert_round_trip

import fastirl
from fastirl import Demonstrations, InputError, Tabular, datasets

WALK_RULE = [(0.7, "min(state + action, 3)"), (0.3, "max(state - 1, 0)")]


def build_walk_model(features, **options):
    return Tabular.from_rule(
        WALK_RULE, features, **{"actions": 2, "start": 0, "discount": 0.9} | options
    )


def build_walk_model_from_arrays(features, **options):
    transitions = np.zeros((4, 2, 4))
    for state in range(4):
        for action in range(2):
            transitions[state, action, min(state + action, 3)] += 0.7
            transitions[state, action, max(state - 1, 0)] += 0.3
    features = features(transitions) if callable(features) else features
    return Tabular(transitions, features, **{"discount": 0.9} | options)


def assert_same_values(actual, expected):
    theta = np.random.default_rng(0).normal(size=len(actual.names)) / 4
    assert actual.solve(theta).values == approx(expected.solve(theta).values)


def test_from_rule_reproduces_careers_estimate():
    column_options = {"state": ["schooling", "previous_choice"], "action": "choice"}
    path = datasets.folder("careers") / "person_years.csv"
    data = Demonstrations.from_table(
        path, episode="person", step="age", origin=16, **column_options
    )
    model = Tabular.from_rule(
        {"schooling": "schooling + (choice == 0)", "previous_choice": "choice"},
        "C(choice, contr.treatment(1)) + I(choice == previous_choice)"
        " + I((choice == 0) & (schooling >= 12)) + I((choice == 2) * (schooling - 12))",
        states=data,
        actions=5,
        allowed="choice != 0 or schooling < 20",
        horizon=50,
        discount=0.95,
        **column_options,
    )
    fit = fastirl.fit(model, data)
    expected = [1.02090, -0.03271, 0.22147, -0.45738, 1.94150, -3.14377, 0.21091]
    assert fit.theta.tolist() == approx(expected, abs=1e-5)
    assert fit.log_likelihood == approx(-12271.1495, abs=1e-4)


def test_formula_encodes_categories_and_interactions():
    model = build_walk_model("C(action) + action:center(state) + np.sqrt(state)")
    assert model.names == ("C(action)[T.1]", "np.sqrt(state)", "action:center(state)")
    state, action = np.indices((4, 2))
    columns = np.stack([action, np.sqrt(state), action * (state - 1.5)], axis=-1)
    assert_same_values(model, build_walk_model_from_arrays(columns))


def test_formula_with_many_categories_is_sparse():
    model = Tabular.from_rule(
        "(state + action) % 100", "C(state)", actions=2, start=0, discount=0.9
    )
    successors = (np.arange(100)[:, None] + [0, 1]) % 100
    assert model.features.sparse_matrix is not None
    assert_same_values(model, Tabular(successors, np.eye(100)[:, 1:], discount=0.9))


def test_next_state_and_step_features_are_expectations():
    model = build_walk_model(
        "I(next_state ** 2) + action:next_state:step + action", horizon=5, origin=10
    )

    def compute_features(transitions):
        time_varying = np.arange(10, 15)[:, None, None] * (transitions @ np.arange(4) * [0, 1])
        return {
            "a": transitions @ np.arange(4) ** 2,
            "b": np.tile([0, 1], (4, 1)),
            "c": time_varying,
        }

    assert_same_values(model, build_walk_model_from_arrays(compute_features, horizon=5))


def test_changed_transitions_recompute_next_state_features():
    self_loops = np.tile(np.arange(4)[:, None], (1, 2))
    changed = build_walk_model({"x": "next_state ** 2"}).changed(transitions=self_loops)
    assert_same_values(changed, Tabular(self_loops, {"x": np.arange(4) ** 2}, discount=0.9))
    with pytest.raises(InputError, match="depends on the next state"):
        build_walk_model({"x": "next_state * action"}).changed(transitions=self_loops)


@pytest.mark.parametrize("terminal", [3, [3], "state >= 3", lambda state: state == 3])
def test_terminal_state_feature_applies_on_arrival(terminal):
    model = build_walk_model("I(next_state == 3)", terminal=terminal)
    features = {"constant": np.ones(4), "goal": np.eye(4)[3]}
    assert model.names[0] == "constant"
    assert_same_values(
        model, build_walk_model_from_arrays(features, terminal=[3], on_arrival="goal")
    )


def test_from_rule_accepts_function_of_text_labels():
    def compute_next_state(last, move):
        return {"last": move, "before": last}

    model = Tabular.from_rule(
        compute_next_state,
        {"back": "move == before"},
        state=["last", "before"],
        action="move",
        actions=["a", "b", "c"],
        allowed="move != last",
        start=("a", "b"),
        discount=0.5,
    )
    assert list(model.states) == [(x, y) for x in "abc" for y in "abc" if x != y]
    assert model.solve([np.log(3)]).policy[0] == approx([0, 0.75, 0.25])


def test_from_rule_expands_states_only_to_horizon(tmp_path):
    model = Tabular.from_rule(
        "state + action", "action:state + action", actions=2, start=0, horizon=3
    )
    assert list(model.states) == [0, 1, 2, 3]
    fit = fastirl.fit(model, model.solve([0.2, -0.3]).simulate(100, seed=0))
    assert_round_trip(fit, tmp_path)
    with pytest.raises(InputError, match=r"state 3.*only 3 steps"):
        fastirl.fit(model, Demonstrations([[2]], [[0]]))


def test_from_tables_accepts_multicolumn_states_and_formulas():
    transitions = pd.DataFrame(
        [(x, y, a, (x + a) % 2, x, 1.0) for x in (0, 1) for y in (0, 1) for a in (0, 1)],
        columns=["x", "y", "action", "next_x", "next_y", "probability"],
    )
    table = transitions[["y", "x", "action"]].assign(f=transitions.next_x * transitions.y)[::-1]
    options = {"state": ["x", "y"], "discount": 0.9}
    expected = Tabular.from_rule(
        {"x": "(x + action) % 2", "y": "x"}, table, actions=2, start=(0, 0), **options
    )
    assert_same_values(Tabular.from_tables(transitions, table, **options), expected)
    assert_same_values(Tabular.from_tables(transitions, "next_x:y", **options), expected)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("stat + action", {}, "stat"),
        ("state +", {}, "fails"),
        ("action ~ state", {}, "right side"),
        ("np.log(state)", {}, "is -inf at state 0"),
        ("I(state / state)", {}, "is nan at state 0"),
        ("I(state == 3)", {"terminal": 3}, "use next_state"),
        ({"goal": "state == 3"}, {"terminal": 3}, "use next_state"),
        ({"goal": "state"}, {"on_arrival": "goal"}, "with next_state"),
        ({"x": "stat"}, {}, "The nearest is 'state'"),
        ({"x": "step"}, {}, "uses 'step'"),
        ("state", {"start": None}, "needs initial states"),
        ("state", {"terminal": 9}, "terminal names the state 9"),
        ("state", {"allowed": "state < 2"}, "no allowed action in state 2"),
        ("state", {"state": ["a", "b"]}, "tuple"),
    ],
)
def test_from_rule_rejects_invalid_features_and_options(features, options, message):
    with pytest.raises(InputError, match=message):
        build_walk_model(features, **options)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("state + 1", "still finds new states"),
        ("1 / state", "value inf from state 0"),
        ("'left'", "as a number"),
        ({"stat": "1"}, "The nearest is 'state'"),
        ([(0.5, "0"), (0.4, "1")], "sum to 0.9"),
    ],
)
def test_from_rule_rejects_invalid_rules(rule, message):
    with pytest.raises(InputError, match=message):
        Tabular.from_rule(rule, "action", actions=2, start=0, discount=0.9)
