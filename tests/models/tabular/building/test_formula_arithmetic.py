"""Arithmetic in expressions, formulas, functions and rules: overflow, powers and rounding."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from round_trip import assert_round_trip
from scipy.optimize import brentq
from scipy.special import expit

import fastirl
from fastirl import Demonstrations, InputError, Tabular

LARGE_STATES = [1, 100_000, 3_000_000]


def compute_state_rewards(features, states, coefficient=1.0):
    """Return each state's reward when every feature has the given coefficient."""
    model = Tabular.from_rule("state", features, states=states, actions=2, horizon=1)
    return model.solve(np.full(len(model.names), coefficient)).values[0] - np.log(2)


def multiply_in_place(state):
    result = state * state
    result *= state
    return result


def test_expression_integer_product_does_not_overflow():
    features = {"cube": "action * state * state * state"}
    model = Tabular.from_rule("state", features, states=[1, 3_000_000], actions=2, horizon=1)
    assert model.solve([1e-19]).policy[0, 1, 1] == pytest.approx(expit(2.7))


@pytest.mark.parametrize(
    "features",
    [
        {"cube": "state**3"},
        {"cube": "state**3 * 100000000000000000000 / 100000000000000000000"},
        {"cube": lambda state: state**3},
        {"cube": lambda state: np.square(state) * state},
        {"cube": lambda state: np.where(state > 0, state, 0) ** 3},
        {"cube": lambda state: np.prod(np.stack([state] * 3), axis=0)},
        {"cube": multiply_in_place},
        "I(state**3)",
        "I(state * state * state)",
        "np.power(state, 3)",
        "I(state.pow(3))",
        "state:I(state + 0):I(state * 1)",
    ],
    ids=lambda features: features if isinstance(features, str) else None,
)
def test_feature_integer_cube_does_not_overflow(features):
    expected = [state**3 / 1e18 for state in LARGE_STATES]
    assert_allclose(compute_state_rewards(features, LARGE_STATES, 1e-18), expected, atol=1e-9)


def test_formula_integer_power_does_not_overflow():
    rewards = compute_state_rewards("I(state**4)", [1, 100_000, 400_000], 1e-20)
    assert_allclose(rewards, [0, 1, 256], atol=1e-6)


def test_formula_raw_polynomial_does_not_overflow():
    rewards = compute_state_rewards("poly(state, 3, raw=True)", LARGE_STATES, 1e-18)
    assert_allclose(rewards, [(x + x**2 + x**3) / 1e18 for x in LARGE_STATES], atol=1e-9)


def test_formula_exp10_is_a_power_of_ten():
    assert_allclose(compute_state_rewards("exp10(state)", [1, 2, 3]), [10, 100, 1000])


def test_formula_negative_integer_power_is_a_reciprocal():
    assert_allclose(compute_state_rewards("I(state**-1)", [1, 2, 4]), [1, 0.5, 0.25])


@pytest.mark.parametrize("term", ["state**2", "state^2", "state*state", "state:state"])
def test_formula_power_outside_identity_is_rejected(term):
    with pytest.raises(InputError, match=r"I\(state\*\*2\)"):
        compute_state_rewards(f"state + {term}", [1, 2, 3])
    assert_allclose(compute_state_rewards("state + I(state**2)", [1, 2, 3]), [2, 6, 12])


@pytest.mark.parametrize(
    "formula", ["(state + 1)**2", "(state - 1)^2", "action:log(state)**2", "state**0.5"]
)
def test_formula_power_of_compound_operand_is_rejected(formula):
    with pytest.raises(InputError, match=r"inside I\(\)"):
        compute_state_rewards(formula, [1, 2, 3])


def test_formula_power_of_sum_forms_interactions():
    model = Tabular.from_rule("state", "(state + action)**2", states=3, actions=2, horizon=1)
    assert model.names == ("state", "action", "state:action")


def test_expression_with_400_terms_is_evaluated():
    features = {"total": " + ".join(["action * state"] * 400)}
    model = Tabular.from_rule("state", features, actions=2, start=1, horizon=1)
    assert model.solve([1 / 400]).policy[0, 0, 1] == pytest.approx(expit(1))


def test_expression_beyond_the_parser_limit_is_rejected():
    with pytest.raises(InputError, match="parentheses"):
        compute_state_rewards({"total": "+".join(["state"] * 100_000)}, [1])
    group = f"({'+'.join(['state'] * 100)})"
    assert_allclose(compute_state_rewards({"total": "+".join([group] * 50)}, [1]), [5000])


def test_formula_with_400_terms_is_evaluated():
    formula = " + ".join(f"I(state + {k})" for k in range(400))
    assert_allclose(compute_state_rewards(formula, [1, 2]), [80_200, 80_600])


def test_formula_factor_with_400_terms_is_rejected():
    total = " + ".join(["state"] * 400)
    with pytest.raises(InputError, match="named expressions"):
        compute_state_rewards(f"I({total})", [1, 2])
    assert_allclose(compute_state_rewards({"total": total}, [1, 2]), [400, 800])


def build_budget_model(actions, allowed="consumption <= wealth"):
    return Tabular.from_rule(
        "wealth - consumption",
        {"utility": "sqrt(consumption)"},
        state="wealth",
        action="consumption",
        actions=actions,
        allowed=allowed,
        start=1.0,
        horizon=3,
    )


@pytest.mark.parametrize(
    "allowed",
    [
        "consumption <= wealth",
        "wealth - consumption >= 0",
        lambda consumption, wealth: consumption <= wealth,
    ],
)
@pytest.mark.parametrize(
    ("unit_count", "dtype"), [(10, float), (3, float), (7, float), (30, float), (10, np.float32)]
)
def test_rule_budget_on_linspace_grid_keeps_feasible_actions(unit_count, dtype, allowed):
    plans = np.array([*itertools.product(range(unit_count + 1), repeat=3)])
    plans = plans[plans.sum(axis=1) <= unit_count]
    expected = np.logaddexp.reduce(np.sqrt(plans / unit_count).sum(axis=1))
    model = build_budget_model(np.linspace(0, 1, unit_count + 1).astype(dtype), allowed)
    assert len(model.states) == unit_count + 1
    assert model.solve([1.0]).objective == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_rule_labels_match_data_with_rounding_error(dtype, tmp_path):
    model = build_budget_model(np.linspace(0, 1, 11))
    units = np.array([[3, 3, 1], [7, 1, 1], [0, 6, 2]])
    wealth_units = 10 - np.cumsum(units, axis=1) + units
    consumption = units / 10
    wealth = 1 - np.cumsum(consumption, axis=1) + consumption
    fit = fastirl.fit(model, Demonstrations(wealth.astype(dtype), consumption.astype(dtype)))
    integer_model = Tabular.from_rule(
        "state - action",
        {"utility": "sqrt(action / 10)"},
        actions=11,
        allowed="action <= state",
        start=10,
        horizon=3,
    )
    expected = fastirl.fit(integer_model, Demonstrations(wealth_units, units))
    assert_allclose(fit.theta, expected.theta, rtol=1e-6)
    assert_round_trip(fit, tmp_path)


def test_rule_compares_linspace_action_with_its_decimal():
    model = build_budget_model(np.linspace(0, 1, 11), "consumption == 0.3")
    assert model.solve([1.0]).objective == pytest.approx(3 * np.sqrt(0.3))


@pytest.mark.parametrize(
    "traits",
    [np.array([1 / 3, 2 / 3]), np.float32([0.1, 0.7]), np.array([1e-12, 2e-12])],
    ids=["float64", "float32", "tiny"],
)
def test_rule_float_state_column_matches_the_data(traits):
    table = pd.DataFrame(
        {
            "episode": [0, 0, 0, 1, 1, 1],
            "step": [0, 1, 2] * 2,
            "last": [0, 1, 0, 0, 0, 1],
            "trait": np.repeat(traits, 3),
            "action": [1, 0, 1, 0, 1, 1],
        }
    )
    regressor, actions = table["trait"].to_numpy(float) / traits[1], table["action"].to_numpy()
    expected = brentq(lambda theta: (actions - expit(theta * regressor)) @ regressor, -10, 10)
    data = Demonstrations.from_table(table, state=["last", "trait"])
    model = Tabular.from_rule(
        {"last": "action"},
        {"taste": f"action * trait / {traits[1]}"},
        state=["last", "trait"],
        actions=2,
        states=data,
        discount=0.9,
    )
    assert fastirl.fit(model, data).theta["taste"] == pytest.approx(expected, abs=1e-4)
