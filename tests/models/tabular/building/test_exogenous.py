"""Exogenous state columns, against products of frequencies that pandas counts."""

import numpy as np
import pandas as pd
import pytest
from commands import capture_json
from numpy.testing import assert_allclose
from round_trip import assert_round_trip

import fastirl
from fastirl import InputError, Tabular
from fastirl.data.grouping import group_by_cluster

FEATURES = {"wear": "-wear * (1 - action)", "cost": "-action * (1 + price + (season == 'wet'))"}
EXOGENOUS = {"price": "exogenous", "season": "exogenous"}
STRUCTURE = {0: "increment", 1: "reset"} | EXOGENOUS
COLUMNS = ["wear", "price", "season"]


def make_table(episode_count=40):
    rng, rows = np.random.default_rng(0), []
    for episode in range(episode_count):
        wear, price, is_wet = 0, rng.integers(3), 0
        for step in range(20):
            action = int(rng.random() < 0.25 + 0.15 * wear - 0.07 * price)
            rows.append((episode, step, wear, price, ["dry", "wet"][is_wet], action))
            wear = rng.integers(2) if action else min(wear + rng.integers(3), 3)
            price = price if rng.random() < 0.6 else rng.integers(3)
            is_wet ^= rng.random() < 0.3
    return pd.DataFrame(rows, columns=["episode", "step", *COLUMNS, "action"])


def build_model(table, structure=STRUCTURE, features=FEATURES, **options):
    options = {"state": COLUMNS, "discount": 0.9} | options
    return Tabular.from_demonstrations(table, features, structure=structure, **options)


def get_transitions(model):
    return model.definition()["transitions"].toarray().reshape(len(model.states), 2, -1)


def count_markov_matrix(table, name):
    next_values = table.groupby("episode")[name].shift(-1)
    return pd.crosstab(table[name], next_values, normalize="index").to_numpy()


def test_transitions_are_product_of_column_frequencies():
    table = make_table()
    wear_model = build_model(table, {0: "increment", 1: "reset"}, "action", state="wear")
    matrices = [count_markov_matrix(table, name) for name in EXOGENOUS]
    expected = np.einsum("wax,pq,st->wpsaxqt", get_transitions(wear_model), *matrices)
    model = build_model(table, by=[])
    assert_allclose(get_transitions(model), expected.reshape(24, 2, 24), atol=1e-12)
    assert "one Markov matrix for all actions: price, season." in model.estimation_note


def test_free_action_depends_on_current_exogenous_value():
    table = make_table()
    model = build_model(table, {"price": "exogenous"}, "action", state=["wear", "price"])
    next_wear = table.groupby("episode")["wear"].shift(-1)
    wear = pd.crosstab([table.wear, table.price, table.action], next_wear, normalize="index")
    price = count_markov_matrix(table, "price")
    expected = np.einsum("wpax,pq->wpaxq", wear.to_numpy().reshape(4, 3, 2, 4), price)
    assert_allclose(get_transitions(model), expected.reshape(12, 2, 12), atol=1e-12)


def test_wholly_exogenous_state_needs_no_observation_of_each_action():
    table = make_table().assign(action=lambda rows: rows.action * (rows.price < 2))
    model = build_model(table, "exogenous", "action", state="price")
    expected = count_markov_matrix(table, "price")[:, None].repeat(2, axis=1)
    assert_allclose(get_transitions(model), expected)


def test_exogenous_column_is_estimated_by_step():
    table = make_table().query("step < 3")
    model = build_model(table, "exogenous", "action", state="price", horizon=3, by_step=True)
    for step, matrix in enumerate(model.definition()["transitions"]):
        expected = count_markov_matrix(table.query(f"{step} <= step <= {step + 1}"), "price")
        assert_allclose(matrix.toarray()[::2], expected)


@pytest.mark.parametrize("features", [FEATURES, FEATURES | {"next": "next_wear * next_price"}])
def test_scores_match_derivatives_in_episode_weights(features):
    model = build_model(make_table(8), features=features, by=[])
    data = model.demonstrations
    fit = fastirl.fit(model, data, errors="sandwich")

    def compute_gradient(weights):
        problem = fit.estimate.problem.with_weights(weights)
        return problem.build_loss().evaluate(fit.estimate.theta).gradient

    steps = 1e-5 * np.eye(len(data))
    expected = [(compute_gradient(1 - row) - compute_gradient(1 + row)) / 2e-5 for row in steps]
    evaluation = model.build_loss(data, "mle").evaluate(fit.estimate.theta)
    groups = group_by_cluster(data).groups
    scores = evaluation.compute_scores(groups, with_information=False)[0]
    assert_allclose(scores, expected, atol=1e-6)
    known_scores = evaluation.fix_first_stage().compute_scores(groups, with_information=False)[0]
    assert np.abs(known_scores - scores).max() > 0.1


def test_saved_fit_has_same_counterfactual_errors(tmp_path):
    model = build_model(make_table(10))
    fit = fastirl.fit(model, model.demonstrations)
    loaded = assert_round_trip(fit, tmp_path)
    actual, expected = (each.counterfactual(theta={"cost": 0}).welfare for each in (loaded, fit))
    assert_allclose(actual["se"], expected["se"], 1e-4)


def test_command_line_accepts_exogenous_columns(tmp_path):
    table = make_table()
    table.to_csv(tmp_path / "wear.csv", index=False)
    model = build_model(table, features="action + action:wear")
    result = capture_json(
        f"fit '{tmp_path / 'wear.csv'}' --formula 'action + action:wear' --discount 0.9 "
        + " ".join(f"--state {name}" for name in COLUMNS)
        + "".join(f" --structure {key}={kind}" for key, kind in STRUCTURE.items())
    )
    expected = fastirl.fit(model, model.demonstrations).log_likelihood
    assert result["log_likelihood"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("structure", "options", "message"),
    [
        ({"prize": "exogenous"}, {}, "the state columns are"),
        ({"price": "increment"}, {}, "A column can only be 'exogenous'"),
        ({0: "increment", "wear": "exogenous"}, {}, "increments and resets change it"),
        ({0: "increment", 1: "reset"}, {}, "can be 'exogenous'"),
        (EXOGENOUS, {"states": [(0, 0, "dry"), (1, 1, "wet")]}, "List every combination"),
    ],
)
def test_invalid_exogenous_structure_is_rejected(structure, options, message):
    with pytest.raises(InputError, match=message):
        build_model(make_table(), structure, **options)
