"""Case variants of cluster and episode labels, and tuple labels, in demonstrations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from small_models import assert_input_error

import fastirl
from fastirl import Demonstrations

CLUSTERS = ["Ann", "ann", "bo", "cy"]
STATES, ACTIONS = [[0]] * 4, [[0], [1], [1], [1]]
MODEL = fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, horizon=1)


@pytest.mark.parametrize("column", ["cluster", "episode"])
def test_table_labels_that_differ_in_case_must_be_categorical(column):
    table = Demonstrations(STATES, ACTIONS).to_table().assign(**{column: CLUSTERS})
    with assert_input_error(column, "'Ann'", "'ann'", "categorical"):
        Demonstrations.from_table(table)
    data = Demonstrations.from_table(table.astype({column: "category"}))
    assert list(data.labeled_clusters if column == "cluster" else data.names) == CLUSTERS


def test_constructor_clusters_that_differ_in_case_must_be_categorical(tmp_path):
    with assert_input_error("'Ann'", "'ann'"):
        Demonstrations(STATES, ACTIONS, clusters=CLUSTERS)
    data = Demonstrations(STATES, ACTIONS, clusters=pd.Categorical(CLUSTERS))
    fastirl.fit(fastirl.Pooled([MODEL]), [data]).save(tmp_path / "a.fit")
    loaded = fastirl.load(tmp_path / "a.fit").demonstrations
    assert list(loaded.sets[0].labeled_clusters) == CLUSTERS


def test_pooled_clusters_that_differ_in_case_are_rejected():
    datasets = [Demonstrations(STATES, ACTIONS, clusters=[name] * 4) for name in ("Ann", "ann")]
    with assert_input_error("pooled sets", "'Ann'", "'ann'"):
        fastirl.PooledDemonstrations(datasets)


@pytest.mark.parametrize(
    "labels",
    [[(0, 0), (0, 1)], [("a", 0), ("b", 1)], [(0.5, 1), (1.5, 2)], [("a", "x"), ("b", "y")]],
    ids=["integers", "mixed", "floats", "text"],
)
@pytest.mark.parametrize("through_csv", [False, True])
def test_tuple_states_and_actions_round_trip_through_a_table(tmp_path, labels, through_csv):
    first, second = labels
    model = fastirl.Tabular(
        [[0, 1], [0, 1]], {"taste": [[0, 1], [0, 1]]}, discount=0.5, states=labels, actions=labels
    )
    data = Demonstrations(
        [[first, second, second], [second, first, second]], [[second, second], [first, second]]
    )
    table = data.to_table()
    assert table["state"].tolist()[:2] == labels and table["action"].isna().sum() == 2
    if through_csv:
        table.to_csv(path := tmp_path / "table.csv", index=False)
        table = path
    for demonstrations in (data, Demonstrations.from_table(table)):
        assert_allclose(fastirl.fit(model, demonstrations).theta, np.log(3), atol=1e-5)


@pytest.mark.parametrize("through_csv", [False, True])
def test_vector_states_and_actions_round_trip_through_a_table(tmp_path, through_csv):
    costs = fastirl.LinearQuadratic.costs(2, 1)
    model = fastirl.LinearQuadratic(
        0.9 * np.eye(2), [[1.0], [0.5]], costs, horizon=5, noise=np.eye(2), start=([1.0, 0.0], 0)
    )
    data = model.solve([1.0, 0.5, 0.5]).simulate(20, seed=0)
    table = data.to_table()
    if through_csv:
        table.to_csv(path := tmp_path / "table.csv", index=False)
        table = path
    actual = fastirl.fit(model, Demonstrations.from_table(table))
    assert_allclose(actual.theta, fastirl.fit(model, data).theta, rtol=1e-10)
