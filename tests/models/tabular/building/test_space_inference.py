"""The states and actions that from_demonstrations and from_tables infer."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import softmax

import fastirl
from fastirl import Demonstrations, InputError, Tabular

ALTERNATIVES = pd.DataFrame({"state": [1, 1, 1, 2, 2], "action": [1, 2, 3, 1, 3]})
PRICES, COUNTS = np.array([1, 2, 3, 2, 1]), np.array([50, 30, 20, 10, 30])
CHOICES = ALTERNATIVES.assign(episode=range(5), step=0, count=COUNTS)
FEATURES = ALTERNATIVES.assign(price=PRICES)


def compute_logit_coefficient(*markets):
    """Return the conditional logit estimate from each market's (prices, counts)."""

    def compute_score(theta):
        return sum(
            (counts - np.sum(counts) * softmax(theta * np.array(prices))) @ prices
            for prices, counts in markets
        )

    return brentq(compute_score, -5, 5)


def estimate_coefficient(model, data=None):
    return fastirl.fit(model, model.demonstrations if data is None else data).theta.item()


def build_panel(actions, states=0):
    return pd.DataFrame(
        {"episode": range(len(actions)), "step": 0, "state": states, "action": actions}
    )


@pytest.mark.parametrize("labels", [["bus", "car", "taxi"], [1, 2, 3], [2, 1, 0]])
@pytest.mark.parametrize("is_table", [True, False])
def test_unchosen_alternative_stays_in_the_choice_set(labels, is_table):
    features = pd.DataFrame({"state": 7, "action": labels, "price": [1, 2, 3]})
    choices = [labels[0]] * 70 + [labels[1]] * 30
    data = build_panel(choices, 7) if is_table else Demonstrations([[7]] * 100, np.c_[choices])
    model = Tabular.from_demonstrations(data, features, horizon=1)
    expected = compute_logit_coefficient(([1, 2, 3], [70, 30, 0]))
    assert estimate_coefficient(model) == pytest.approx(expected, abs=1e-5)


def test_unchosen_alternative_with_unknown_successors_is_rejected():
    features = pd.DataFrame({"state": 0, "action": ["bus", "car", "taxi"], "price": [1, 2, 3]})
    data = Demonstrations([[0] * 101], [["bus"] * 70 + ["car"] * 30])
    with pytest.raises(InputError, match=r"action 'taxi', but .* unseen='stay'"):
        Tabular.from_demonstrations(data, features, discount=0.9)
    model = Tabular.from_demonstrations(data, features, discount=0.9, unseen="stay")
    expected = compute_logit_coefficient(([1, 2, 3], [70, 30, 0]))
    assert estimate_coefficient(model) == pytest.approx(expected, abs=1e-5)


def test_ambiguous_one_based_action_indices_are_rejected():
    data = Demonstrations([[0]] * 2, [[1], [2]], weights=[70, 30])
    with pytest.raises(InputError, match=r"actions=range\(3\) or actions=\[1, 2\]"):
        Tabular.from_demonstrations(data, "action", horizon=1)
    for actions, counts in [([0, 1, 2], [0, 70, 30]), ([1, 2], [70, 30])]:
        model = Tabular.from_demonstrations(data, "action", horizon=1, actions=actions)
        expected = compute_logit_coefficient((actions, counts))
        assert estimate_coefficient(model) == pytest.approx(expected, abs=1e-5)


def build_estimated_model(features, **options):
    return Tabular.from_demonstrations(CHOICES, features, horizon=1, weight="count", **options)


def build_known_model(features, **options):
    pairs = pd.DataFrame({"state": [1, 1, 1, 2, 2, 2], "action": [1, 2, 3] * 2})
    transitions = pairs.assign(next_state=1, probability=1)
    return Tabular.from_tables(transitions, features, horizon=1, **options)


@pytest.mark.parametrize("build_model", [build_estimated_model, build_known_model])
def test_alternative_without_a_feature_row_is_rejected_with_valid_remedies(build_model):
    with pytest.raises(InputError, match=r'state 2, action 2\..*allowed="features".*add a row'):
        build_model(FEATURES)
    data = Demonstrations.from_table(CHOICES, weight="count")
    first_market = PRICES[:3], COUNTS[:3]
    expected = compute_logit_coefficient(first_market, (PRICES[3:], COUNTS[3:]))
    for allowed in ("features", "state != 2 or action != 2"):
        model = build_model(FEATURES, allowed=allowed)
        assert estimate_coefficient(model, data) == pytest.approx(expected, abs=1e-5)

    model = build_model(pd.DataFrame([*FEATURES.values, (2, 2, 4)], columns=FEATURES.columns))
    expected = compute_logit_coefficient(first_market, ([2, 4, 1], [10, 0, 30]))
    assert estimate_coefficient(model, data) == pytest.approx(expected, abs=1e-5)


def test_allowed_features_follows_the_step_column():
    features = pd.DataFrame({"step": [0, 0, 0, 1, 1], "state": 0, "action": [0, 1, 2, 0, 2]})
    data = Demonstrations([[0, 0]] * 3, [[0, 0], [1, 2], [2, 2]], weights=[50, 30, 20])
    model = Tabular.from_demonstrations(
        data, features.assign(price=PRICES), horizon=2, allowed="features"
    )
    expected = compute_logit_coefficient(([1, 2, 3], [50, 30, 20]), ([2, 1], [50, 50]))
    assert estimate_coefficient(model) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("action", "needs a table of features"),
        (FEATURES.assign(next_state=1), "no next state"),
        (FEATURES.query("state == 1"), "no row for state 2"),
        (FEATURES.iloc[1:], "action 1 is taken in state 1, where the model allows only 2, 3"),
    ],
)
def test_allowed_features_does_not_hide_invalid_input(features, message):
    with pytest.raises(InputError, match=message):
        build_estimated_model(features, allowed="features")


def test_feature_row_for_an_action_outside_the_model_is_rejected():
    features = pd.DataFrame({"state": 0, "action": ["bus", "car", "taxi"], "price": [1, 2, 3]})
    transitions = features[["state", "action"]].assign(next_state=0, probability=1)
    with pytest.raises(InputError, match=r"'taxi'.*add the action to the transitions"):
        Tabular.from_tables(transitions[:2], features, horizon=1)
    data = Demonstrations([[0]] * 2, [["bus"], ["car"]], weights=[70, 30])
    model = Tabular.from_tables(transitions, features, horizon=1)
    expected = compute_logit_coefficient(([1, 2, 3], [70, 30, 0]))
    assert estimate_coefficient(model, data) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("build_model", [build_estimated_model, build_known_model])
def test_feature_may_be_named_weight(build_model):
    model = build_model(ALTERNATIVES.assign(weight=PRICES), allowed="features")
    assert model.names == ("weight",)


def test_reference_that_varies_by_step_is_rejected_with_a_valid_remedy():
    features = pd.DataFrame({"step": [0, 0, 1, 1], "state": 0, "action": [0, 1] * 2})
    features = features.assign(x=features["action"], size=[1, 2, 1, 3])
    data, options = (
        Demonstrations([[0] * 3] * 2, [[0, 1], [1, 0]]),
        {"horizon": 2, "temperature": 2},
    )
    with pytest.raises(InputError, match=r"temperature \* log\(size\) as the offset"):
        Tabular.from_demonstrations(data, features, reference="size", **options)
    features["size"] = 2 * np.log(features["size"])
    model = Tabular.from_demonstrations(data, features, offset="size", **options)
    assert model.solve([0]).policy[:, 0, 1] == pytest.approx([2 / 3, 3 / 4])


def test_text_options_apply_to_feature_file(tmp_path):
    path = tmp_path / "features.csv"
    path.write_text('state,action,price\n0,0,"1,000"\n0,1,"2,000"\n')
    data = Demonstrations([[0]] * 2, [[0], [1]], weights=[70, 30])
    with pytest.raises(InputError, match="decimal="):
        Tabular.from_demonstrations(data, path, horizon=1)
    model = Tabular.from_demonstrations(data, path, horizon=1, decimal=",")
    assert estimate_coefficient(model) == pytest.approx(np.log(30 / 70), abs=1e-5)


@pytest.mark.parametrize("kind", ["action", "state"])
@pytest.mark.parametrize("variant", ["Keep", "keep.", "\uff4beep"])
def test_label_variants_in_demonstrations_are_rejected_unless_declared(kind, variant):
    labels = ["keep", variant, "replace"]
    table = build_panel([0, 1, 1]).assign(**{kind: labels})
    options = {"features": {"x": f"({kind} == 'keep') + 1"}, "horizon": 1}
    with pytest.raises(InputError, match=f"'keep'.*differ only in case.*list all {kind}s"):
        Tabular.from_demonstrations(table, **options)
    model = Tabular.from_demonstrations(table, **options, **{f"{kind}s": labels})
    assert list(getattr(model, f"{kind}s")) == labels


def test_label_variant_between_demonstrations_and_features_is_rejected():
    features = pd.DataFrame({"state": 0, "action": ["bus", "Car"], "price": [1, 2]})
    with pytest.raises(InputError, match="'Car' and 'car'"):
        Tabular.from_demonstrations(build_panel(["bus", "car"]), features, horizon=1)


def test_transitions_table_declares_label_variants():
    actions = ["a", "A"]
    transitions = pd.DataFrame({"state": 0, "action": actions, "next_state": 0, "probability": 1})
    assert set(Tabular.from_tables(transitions, "action", horizon=1).actions) == {"a", "A"}


def test_from_rule_rejects_allowed_features():
    with pytest.raises(InputError, match="With a rule, allowed is a condition"):
        Tabular.from_rule("state", FEATURES, states=[1, 2], actions=[1, 2, 3], allowed="features")


def test_from_tables_rejects_action_variants_unless_a_state_has_both():
    rows = [(0, "keep", 1, 1), (0, "sell", 0, 1), (1, "Keep", 1, 1), (1, "sell", 0, 1)]

    def build_model(rows, **options):
        transitions = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability"])
        return Tabular.from_tables(transitions, {"x": "action == 'sell'"}, horizon=1, **options)

    with pytest.raises(InputError, match=r"'Keep' and 'keep'.*rows for both"):
        build_model(rows)
    declared_rows = [*rows, (1, "keep", 1, 1)]
    model = build_model(declared_rows, allowed="state == 0 or action != 'keep'")
    assert list(model.actions) == ["Keep", "keep", "sell"]
    assert model.solve([0]).policy[0].tolist() == [[0, 0.5, 0.5], [0.5, 0, 0.5]]
    with pytest.raises(InputError, match="'KEEP'"):
        build_model([*declared_rows, (2, "KEEP", 0, 1)])
