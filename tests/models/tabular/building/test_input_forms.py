"""Equivalent forms of builder input give the same model; invalid forms are rejected."""

import numpy as np
import pandas as pd
import pytest
from estimated_models import (
    TRANSITION_EXPRESSION,
    TRANSITION_TABLE,
    build_two_state_model,
    simulate_two_state_episodes,
)
from pytest import approx

import fastirl
from fastirl import InputError, Tabular

STATE_FEATURES = pd.DataFrame({"state": ["a", "b"], "x": [0.0, 1.0]})
TRANSITION_FEATURES = TRANSITION_TABLE.drop(columns="probability").assign(x=[1.0, 0, 0, 0, 0])
WALK_OPTIONS = {"actions": ["rest", "work"], "start": 0, "discount": 0.9}
WALK_RULE = "min(state + (action == 'work'), 3)"


def get_features(model):
    """Return the features of every step, state and action."""
    return np.asarray(model.definition()["features"]).squeeze()


@pytest.mark.parametrize(
    "build_model",
    [
        lambda **options: build_two_state_model(STATE_FEATURES, **options),
        lambda **options: build_two_state_model(TRANSITION_EXPRESSION, **options),
        lambda **options: Tabular.from_rule(WALK_RULE, "state", **WALK_OPTIONS, **options),
        lambda **options: Tabular.from_demonstrations(
            simulate_two_state_episodes(), TRANSITION_EXPRESSION, **options
        ),
        lambda **options: Tabular.from_mdptoolbox(np.full((2, 2, 2), 0.5), "state", **options),
    ],
)
def test_unknown_option_error_suggests_nearest_name(build_model):
    with pytest.raises(InputError, match=r"no option 'temprature' .* nearest is 'temperature'"):
        build_model(temprature=2)


@pytest.mark.parametrize("features", [STATE_FEATURES, TRANSITION_FEATURES, TRANSITION_EXPRESSION])
def test_from_tables_accepts_allowed_condition(features):
    policy = (
        build_two_state_model(features, allowed="state == 'a' or action == 'go'").solve([1]).policy
    )
    assert policy[1].tolist() == [1, 0] and policy[0].all()


def test_from_tables_accepts_terminal_condition():
    values = (
        build_two_state_model(TRANSITION_EXPRESSION, terminal=terminal).solve([1]).values
        for terminal in ("state == 'b'", "b")
    )
    assert next(values) == approx(next(values))


@pytest.mark.parametrize("origin", [2000, np.int64(2000), 2000.0])
def test_expression_step_accepts_any_numeric_origin(origin):
    model = build_two_state_model({"x": "step * (action == 'go')"}, horizon=2, origin=origin)
    assert get_features(model)[:, 0, 0].tolist() == [2000, 2001]


def test_feature_table_accepts_next_state_column(tmp_path):
    TRANSITION_FEATURES[::-1].rename(columns={"next_state": " Next_State"}).to_csv(
        tmp_path / "features.csv"
    )
    wildcard_features = pd.DataFrame(
        {"state": list("aab"), "next_state": [None, "b", None], "x": [0, 1, 0]}
    )
    for features in (TRANSITION_FEATURES, tmp_path / "features.csv", wildcard_features):
        assert get_features(build_two_state_model(features)) == approx(np.array([[0.7, 0], [0, 0]]))
    offset_values = (
        build_two_state_model(
            TRANSITION_FEATURES.assign(y=2 * TRANSITION_FEATURES["x"]), offset="y"
        )
        .solve([1])
        .values
    )
    assert offset_values == approx(build_two_state_model(TRANSITION_EXPRESSION).solve([3]).values)


def test_next_state_feature_table_matches_expression_fit():
    data = simulate_two_state_episodes()
    actual, expected = (
        fastirl.fit(Tabular.from_demonstrations(data, features, discount=0.9), data)
        for features in (TRANSITION_FEATURES, TRANSITION_EXPRESSION)
    )
    assert [*actual.theta, *actual.se] == approx([*expected.theta, *expected.se])
    with pytest.raises(InputError, match="depends on the next state"):
        actual.counterfactual(transitions={("a", "go"): "b"})


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (TRANSITION_FEATURES[1:], "no row for state 'a', action 'go' and next state 'b'"),
        (pd.concat([TRANSITION_FEATURES, TRANSITION_FEATURES[:1]]), "row 5 .* already had a row"),
        (TRANSITION_FEATURES.replace({"next_state": {"b": "bb"}}), "next_state is 'bb'"),
        (TRANSITION_FEATURES.assign(step=0), "column of steps"),
    ],
)
def test_invalid_next_state_feature_table_is_rejected(features, message):
    with pytest.raises(InputError, match=message):
        build_two_state_model(features)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: Tabular.from_rule(WALK_RULE, {"x": "state * (action != 'wrk')"}, **WALK_OPTIONS),
        lambda: Tabular.from_rule(WALK_RULE, "state:I(action != 'wrk')", **WALK_OPTIONS),
        lambda: Tabular.from_rule(
            WALK_RULE, "state", allowed="action != 'wrk' or state < 2", **WALK_OPTIONS
        ),
        lambda: Tabular.from_rule("min(state + (action in ['wrk']), 3)", "action", **WALK_OPTIONS),
        lambda: build_two_state_model({"x": "next_state in ['a', 'wrk']"}),
        lambda: build_two_state_model(STATE_FEATURES, terminal="'wrk' == state"),
    ],
)
def test_misspelled_label_is_rejected(build_model):
    with pytest.raises(InputError, match="with 'wrk', which it never is"):
        build_model()


@pytest.mark.parametrize(
    "source",
    [
        "-(action == 'work') * state",
        "(state > 0) + (state > 1)",
        "(state > 0) - (action == 'work') * (state > 1)",
    ],
)
def test_formula_boolean_arithmetic_matches_expression(source):
    formula_model, expression_model = (
        Tabular.from_rule(WALK_RULE, features, **WALK_OPTIONS)
        for features in (f"I({source})", [source])
    )
    assert formula_model.names == (f"I({source})",) and expression_model.names == (source,)
    assert get_features(formula_model) == approx(get_features(expression_model))


def test_formula_rejects_caret_as_power():
    with pytest.raises(InputError, match=r"Write \*\*"):
        Tabular.from_rule(WALK_RULE, "I(state ^ 2)", **WALK_OPTIONS)


def test_integer_states_and_actions_are_counts():
    model = Tabular.from_rule("state", "action", states=3, actions=np.int64(2), discount=0.5)
    assert (list(model.states), list(model.actions)) == ([0, 1, 2], [0, 1])


def test_zero_padded_labels_remain_strings():
    rule, features = "'007' if action == 1 else '012'", {"x": "(state == '007') & ~(action == 1)"}
    model = Tabular.from_rule(rule, features, actions=2, start="012", discount=0.5)
    assert list(model.states) == ["007", "012"]
    assert get_features(model).tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (["state", "1 - state"], {}, "pairs of"),
        ("state", {"states": STATE_FEATURES}, "states is a table"),
        (lambda state: min(state + 1, 3), {}, "whole columns"),
        ("state == 0 & action == 'rest'", {}, "not supported"),
    ],
)
def test_malformed_rule_is_rejected(rule, options, message):
    with pytest.raises(InputError, match=message):
        Tabular.from_rule(rule, "action", **WALK_OPTIONS, **options)


def test_counterfactual_and_derived_accept_expressions():
    fit = fastirl.fit(*fastirl.datasets.bus())
    allowed = {(state, "keep"): False for state in range(60, 90)}
    expressions = {"allowed": "state < 60 or action == 'replace'", "bonus": "action == 'replace'"}
    welfare = fit.counterfactual(allowed=allowed, bonus={"replace": 1}).welfare
    pd.testing.assert_frame_equal(fit.counterfactual(**expressions).welfare, welfare)
    assert fit.counterfactual(theta={"RC": "RC / 2"}).theta.tolist() == approx(
        [5.0375, 2.2931], 1e-4
    )
    ratio = fit.derived({"RC / theta11": lambda theta: theta["RC"] / theta["theta11"]})
    pd.testing.assert_frame_equal(fit.derived("RC / theta11"), ratio)
    for invalid_function in ("Rc", lambda theta: theta.Rc):
        with pytest.raises(InputError, match="looks up 'Rc'"):
            fit.derived(invalid_function)
