"""Conversion between `Demonstrations` and long-format tables."""

import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastirl import Demonstrations, InputError

HEADER = "episode,step,state,action"


@pytest.fixture
def csv_reader(tmp_path):
    def read_csv_rows(rows, extra_columns="", **options):
        (tmp_path / "d.csv").write_text("\n".join([HEADER + extra_columns, *rows.split()]))
        return Demonstrations.from_table(tmp_path / "d.csv", **options)

    return read_csv_rows


def to_lists(episodes):
    return [episode.tolist() for episode in episodes]


def test_from_table_sorts_rows_and_reads_final_state(csv_reader):
    data = csv_reader("b,1,y, a,0,x,go b,0,x,wait a,1,y,wait")
    assert data.names.tolist() == ["a", "b"]
    assert to_lists(data.states) == [["x", "y"], ["x", "y"]]
    assert to_lists(data.actions) == [["go", "wait"], ["wait"]]
    assert data.has_final_state.tolist() == [False, True]


def test_from_table_reads_final_state_from_next_state(csv_reader):
    data = csv_reader("1,0,x,go,y 1,1,y,go,end 2,0,y,go, 3,0,x,go,x", ",Next State")
    assert to_lists(data.states) == [["x", "y", "end"], ["y"], ["x", "x"]]


def test_from_table_reads_weights_and_clusters_unless_disabled(csv_reader):
    rows = "1,0,x,go,2.5,ann 1,1,y,,, 2,0,x,go,1,bo 3,0,x,go,4,ann", ",frequency_weight,cluster"
    data = csv_reader(*rows)
    assert data.weights.tolist() == [2.5, 1, 4]
    assert data.clusters.tolist() == [0, 1, 0]
    data = csv_reader(*rows, weight=False, cluster=False)
    assert data.weights.tolist() == [1, 1, 1] and data.clusters is None


def test_from_table_measures_first_step_from_origin(csv_reader):
    rows = "1,17,x,go 1,18,x,go 2,19,x,go"
    data = csv_reader(rows)
    assert (data.origin, data.is_origin_known, data.first_step.tolist()) == (17, False, [0, 2])
    data = csv_reader(rows, origin=16)
    assert (data.is_origin_known, data.first_step.tolist()) == (True, [1, 3])
    assert not data.is_resumed.any()
    assert data.format_location(data.action_sequences, 1) == "episode 1, step 18"


def test_split_gaps_preserves_time_steps_and_cluster(csv_reader):
    data = csv_reader("a,0,x,go a,3,y,go a,4,z, a,5,x,go b,1,x,go", gaps="split")
    assert to_lists(data.states) == [["x"], ["y", "z"], ["x"], ["x"]]
    assert data.first_step.tolist() == [0, 3, 5, 1]
    assert data.is_resumed.tolist() == [False, True, True, False]
    assert data.clusters.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("frequency", ["YS", "QE", "ME", "MS", "W", "D", "15min"])
@pytest.mark.parametrize("as_text", [False, True])
def test_from_table_converts_dates_to_period_indices(frequency, as_text):
    dates = pd.date_range("2023-12-25", periods=8, freq=frequency)
    steps = dates.astype(str) if as_text else dates
    frame = pd.DataFrame({"episode": [1, 1, 1, 1, 2, 2], "state": "x", "action": range(6)})
    frame = frame.assign(step=steps[[1, 2, 3, 4, 6, 7]])[::-1]
    data = Demonstrations.from_table(frame, origin=dates[0])
    assert data.first_step.tolist() == [1, 6]
    assert to_lists(data.actions) == [[0, 1, 2, 3], [4, 5]]
    assert not Demonstrations.from_table(frame).is_origin_known
    with pytest.raises(InputError, match="leaving a gap"):
        Demonstrations.from_table(frame.drop(index=2))


@pytest.mark.parametrize(
    ("rows", "extra_columns", "options", "message"),
    [
        ("a,2,x,go a,0,x,go", "", {}, "line 2, episode 'a', step 2 follows step 0.*gaps=\"split\""),
        ("a,0,x,go b,0,x,go a,0,y,go", "", {"gaps": "split"}, "line 4.*is also on line 2"),
        ("a,0,x, a,1,x,go", "", {}, "empty action on line 2"),
        ("a,0,x,", "", {}, "action is always empty"),
        ("a,0,,go", "", {}, "line 2, state is empty"),
        ("a,0,x,go a,0.5,x,go", "", {}, "line 3, step is '0.5'"),
        ("a,01/02/2024,x,go", "", {}, "line 2.*2024-01-31"),
        ("a,2024-02-01,x,go a,2024-02-31,x,go", "", {}, "line 3.*not a date"),
        ("a,2024-02-01,x,go", "", {"origin": 3}, "origin must be one"),
        ("a,15,x,go", "", {"origin": 16}, "line 2, step is 15, before the origin"),
        ("a,0,x,go", "", {"weight": "w"}, "no column 'w'"),
        ("a,0,x,go", "", {"gaps": "drop"}, "gaps must be one of"),
        ("a,0,x,go,1 a,1,x,go,2", ",weight", {"weight": "weight"}, "line 3.*changes weight to 2"),
        ("a,0,x,go,-1", ",weight", {"weight": "weight"}, "line 2, weight is -1"),
        ("a,0,x,go,p a,1,x,go,q", ",cluster", {}, "line 3.*changes cluster to 'q'"),
        ("a,0,x,go,y a,1,z,go,x", ",next_state", {}, "line 3.*state 'z'.*next_state 'y'"),
        ("a,0,x,go,y a,1,y,,x", ",next_state", {}, "line 3.*but no action"),
    ],
)
def test_from_table_rejects_invalid_rows_and_options(
    csv_reader, rows, extra_columns, options, message
):
    with pytest.raises(InputError, match=message):
        csv_reader(rows, extra_columns, **options)


def test_from_table_sorts_steps_that_overflow_the_packed_key(csv_reader):
    large_step = 2**61
    data = csv_reader(f"b,{large_step - 1},y,go b,{large_step - 2},x,go a,0,z,go")
    assert to_lists(data.states) == [["z"], ["x", "y"]]


EPISODE_STRATEGY = st.tuples(
    st.lists(
        st.tuples(st.sampled_from(["NA", "007", "7.0", 'a,"b']), st.integers(0, 12)), min_size=1
    ),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from([0.5, 1.0, 3.0]),
)


@given(episodes=st.lists(EPISODE_STRATEGY, min_size=1, max_size=12), seed=st.integers(0, 99))
def test_shuffled_table_round_trips(episodes, seed):
    states = [
        [state for state, _ in rows] + ["end"] * has_final_state
        for rows, has_final_state, _, _ in episodes
    ]
    actions = [[action for _, action in rows] for rows, *_ in episodes]
    *_, first_steps, weights = map(list, zip(*episodes, strict=True))
    table = Demonstrations(states, actions, first_step=first_steps, weights=weights).to_table()
    data = Demonstrations.from_table(table.sample(frac=1, random_state=seed), origin=0)
    assert (to_lists(data.states), to_lists(data.actions)) == (states, actions)
    assert data.first_step.tolist() == first_steps
    assert data.given_weights == pytest.approx(weights, rel=1e-14)


def test_from_table_restores_integer_actions_from_floats():
    frame = pd.read_csv(io.StringIO(f"{HEADER}\n1,0,5,1\n1,1,6,\n"))
    labels = Demonstrations.from_table(frame).action_sequences.labels
    assert [type(label) for label in labels] == [int]


@pytest.mark.parametrize(
    ("steps", "remedy", "corrected"),
    [
        ([202311, 202312, 202401], "If these are dates", ["2023-11", "2023-12", "2024-01"]),
        ([20233, 20234, 20241], "If these are dates", ["2023q3", "2023q4", "2024q1"]),
        ([1994, 1996, 1998], "If one decision lasts 2 units", [0, 1, 2]),
    ],
)
def test_gap_error_explains_steps_in_other_units(steps, remedy, corrected):
    table = pd.DataFrame({"episode": 0, "step": steps, "state": range(3), "action": 0})
    with pytest.raises(InputError, match=remedy):
        Demonstrations.from_table(table)
    demonstrations = Demonstrations.from_table(table.assign(step=corrected))
    assert [list(states) for states in demonstrations.states] == [[0, 1, 2]]
