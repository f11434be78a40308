"""A tabular model from labeled tables."""

import numpy as np
import pandas as pd
import pytest

import fastirl
from fastirl import InputError
from fastirl.models.tabular.tables import model_arguments

TRANSITIONS_CSV = """state,action,next_state,probability
new,keep,new,0.25
new,keep,worn,0.75
worn,keep,worn,0.5
worn,keep,scrap,0.5
worn,replace,new,1
"""
FEATURES_CSV = """state,action,wear,price
new,keep,0,0
worn,keep,1,0
worn,replace,1,2
"""
STATE_FEATURES_CSV = "state,wear,lost\nworn,1,0\nscrap,0,1\nnew,0,0\n"


@pytest.fixture
def read_tables(tmp_path):
    def read_tables(
        transitions=TRANSITIONS_CSV, features=FEATURES_CSV, build=model_arguments, **options
    ):
        (tmp_path / "transitions.csv").write_text(transitions)
        (tmp_path / "features.csv").write_text(features)
        return build(
            tmp_path / "transitions.csv",
            tmp_path / "features.csv",
            **{"terminal": "scrap"} | options,
        )

    return read_tables


def reverse_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *rows[::-1]])


def add_step_column(text, steps):
    header, *rows = text.splitlines()
    return (
        "\n".join([f"step,{header}", *(f"{step},{row}" for step in steps for row in rows)]) + "\n"
    )


@pytest.mark.parametrize("reorder_rows", [str, reverse_rows])
def test_tables_are_converted_to_arrays_by_label(read_tables, reorder_rows):
    arguments = read_tables(
        reorder_rows(TRANSITIONS_CSV), reorder_rows(FEATURES_CSV), start={"worn": 0.75, "new": 0.25}
    )
    assert list(arguments["states"]) == ["new", "scrap", "worn"]
    assert list(arguments["actions"]) == ["keep", "replace"]
    rows = arguments["transitions"].toarray()
    assert rows[[0, 4, 5]].tolist() == [[0.25, 0, 0.75], [0, 0.5, 0.5], [1, 0, 0]]
    assert arguments["allowed"].tolist() == [[True, False], [False, False], [True, True]]
    assert arguments["features"]["price"][2].tolist() == [0, 2]
    assert (arguments["terminal"].tolist(), arguments["start"].tolist()) == ([1], [0.25, 0, 0.75])


def test_repeated_next_states_are_summed(read_tables):
    split_rows = TRANSITIONS_CSV.replace(
        "worn,replace,new,1", "worn,replace,new,0.5\nworn,replace,new,0.5"
    )
    assert read_tables(split_rows)["transitions"].toarray()[5].tolist() == [1, 0, 0]


def test_column_options_select_roles(read_tables):
    arguments = read_tables(offset="Price", reference={"replace": 3, "keep": 1})
    assert list(arguments["features"]) == ["wear"]
    assert (arguments["offset"][2].tolist(), arguments["reference"].tolist()) == ([0, 2], [1, 3])
    assert read_tables(reference="price")["reference"][2].tolist() == [0, 2]
    assert list(read_tables(use=["price", "wear"])["features"]) == ["price", "wear"]
    renamed = TRANSITIONS_CSV.replace("state,action,next_state,probability", "from,move,to,p")
    arguments = read_tables(renamed, state="from", action="move", next_state="to", probability="p")
    assert list(arguments["features"]) == ["wear", "price"]


def test_empty_action_is_wildcard_and_on_arrival_covers_terminal_states(read_tables):
    features = "state,action,lost,x\nnew,keep,0,1\nworn,,0,2\nscrap,,1,\n"
    arguments = read_tables(features=features, on_arrival="lost")
    assert arguments["features"]["lost"].tolist() == [0, 1, 0]
    assert arguments["features"]["x"][2].tolist() == [2, 2]


def test_integer_labels_match_across_types():
    transitions = pd.DataFrame({"state": [10, 2], "action": 0, "next_state": [2.0, 10.0]})
    arguments = model_arguments(
        transitions.assign(probability=1), {"state": ["10", "2"], "x": [5, 7]}
    )
    assert list(arguments["states"]) == [2, 10]
    assert arguments["features"]["x"].tolist() == [7, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transitions": TRANSITIONS_CSV.replace("keep,worn,0.75", "keep,wron,0.75")},
            "line 3.*nearest is 'worn'",
        ),
        ({"terminal": None}, "line 5, next_state is 'scrap'.*terminal"),
        ({"terminal": ["scrapp"]}, "terminal names.*nearest is 'scrap'"),
        ({"transitions": TRANSITIONS_CSV + "worn,replace,new,1\n"}, "line 6.*sum to 2.*repeat"),
        ({"transitions": TRANSITIONS_CSV + "new,replace,new,0\n"}, "line 7.*sum to 0"),
        (
            {"transitions": TRANSITIONS_CSV + "new,keep,new,-1\nnew,keep,new,1\n"},
            "line 7, probability is -1",
        ),
        ({"features": FEATURES_CSV.replace("worn,keep,1,0\n", "")}, "state 'worn', action 'keep'"),
        ({"features": FEATURES_CSV + "worn,keep,1,0\n"}, "line 5.*already has features on line 3"),
        ({"features": FEATURES_CSV + "worn,,1,0\n"}, "line 5.*already has"),
        ({"features": FEATURES_CSV + "old,keep,1,0\n"}, "line 5, state is 'old'"),
        ({"features": FEATURES_CSV.replace("1,2", "1,")}, "line 4, price is empty"),
        ({"features": "state,action\nnew,keep\nworn,\n"}, "no features"),
        ({"on_arrival": "wear"}, "no row for state 'scrap'.*arrival"),
        ({"features": FEATURES_CSV + "scrap,,0,0\n", "on_arrival": "price"}, "state alone"),
        ({"use": "prices"}, "nearest is 'price'"),
        ({"start": "nwe"}, "start names the state 'nwe'"),
        ({"start": [1, 0, 0]}, "dict from state"),
        ({"reference": {"keep": 1}}, "lacks the action 'replace'"),
        ({"transitions": add_step_column(TRANSITIONS_CSV, [0, 1])}, "needs a horizon"),
        ({"transitions": add_step_column(TRANSITIONS_CSV, [16, 17]), "horizon": 3}, "origin="),
        (
            {"transitions": add_step_column(TRANSITIONS_CSV, [0, 2]), "horizon": 3},
            "no rows for time 1",
        ),
        (
            {"transitions": add_step_column(TRANSITIONS_CSV, [0, 1, 2]), "horizon": 2},
            "line 12, step is 2, after",
        ),
        (
            {
                "transitions": add_step_column(TRANSITIONS_CSV, [0, 1]) + "1,new,replace,new,1",
                "horizon": 3,
            },
            "last decision",
        ),
        ({"features": add_step_column(FEATURES_CSV, [0]), "horizon": 2}, "no row for.*at time 1"),
    ],
)
def test_invalid_tables_are_rejected(read_tables, options, message):
    with pytest.raises(InputError, match=message):
        read_tables(**options)


def test_large_cycle_stays_sparse():
    states = np.arange(200_000)
    transitions = {"state": states.repeat(2), "action": np.tile([0, 1], len(states))}
    features = transitions | {"cost": -transitions["action"]}
    transitions |= {"next_state": (transitions["state"] + transitions["action"]) % len(states)}
    arguments = model_arguments(transitions | {"probability": np.ones(400_000)}, features)
    assert arguments["transitions"].nnz == 400_000


def test_time_varying_tables_match_arrays(read_tables):
    transitions_csv = add_step_column(TRANSITIONS_CSV, [16, 17, 18]).replace(
        "17,worn,replace,new", "17,worn,replace,worn"
    )
    features = add_step_column(STATE_FEATURES_CSV, [16, 17, 18]).replace("18,worn,1", "18,worn,4")
    model = read_tables(
        transitions_csv,
        features,
        fastirl.Tabular.from_tables,
        horizon=3,
        origin=16,
        on_arrival="lost",
    )

    transitions = np.zeros((3, 3, 2, 3))
    transitions[:, 0, 0], transitions[:, 2, 0] = [0.25, 0, 0.75], [0, 0.5, 0.5]
    transitions[[0, 2], 2, 1, 0] = transitions[1, 2, 1, 2] = 1
    wear = np.zeros((3, 3, 2))
    wear[:, 2] = [[1], [1], [4]]
    array_model = fastirl.Tabular(
        [*transitions],
        {"wear": wear, "lost": np.array([0.0, 1, 0])},
        horizon=3,
        terminal=[1],
        allowed=transitions[0].any(axis=2),
        on_arrival=["lost"],
    )
    assert model.solve([-0.5, -2]).values == pytest.approx(array_model.solve([-0.5, -2]).values)
