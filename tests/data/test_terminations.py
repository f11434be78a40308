from types import SimpleNamespace

import numpy as np
import pytest

from fastirl import Demonstrations, InputError, Tabular


def build_table(flags, actions=(0, 1, None, 0, 0, None)):
    return {
        "episode": [0, 0, 0, 1, 1, 1],
        "step": [0, 1, 2] * 2,
        "state": [0, 0, 1, 0, 0, 0],
        "action": list(actions),
        "terminated": flags,
    }


def read_flagged_table(table, **options):
    return Demonstrations.from_table(table, terminated="terminated", **options)


def test_constructor_validates_the_flags():
    arrays = [[0, 1], [0, 0]], [[1], [0]]
    assert Demonstrations(*arrays, terminated=[1, 0]).terminated.tolist() == [True, False]
    assert Demonstrations(*arrays, terminated=True).terminated.tolist() == [True, True]
    with pytest.raises(InputError, match="one flag for each of the 2 episodes"):
        Demonstrations(*arrays, terminated=[[True], [False]])
    with pytest.raises(InputError, match=r"terminated\[1\] is nan"):
        Demonstrations(*arrays, terminated=[1, np.nan])


@pytest.mark.parametrize(
    "flags",
    [
        [False, True, None, False, False, None],
        [0, 0, 1, 0, 0, 0],
        ["TRUE", "TRUE", "TRUE", "FALSE", "FALSE", "FALSE"],
        [None, 1.0, 1.0, None, None, None],
    ],
)
def test_table_flags_mark_a_step_or_an_episode(flags):
    data = read_flagged_table(build_table(flags))
    assert data.terminated.tolist() == [True, False]
    assert read_flagged_table(data.to_table()).terminated.tolist() == [True, False]
    ignored = Demonstrations.from_table(build_table(flags), terminated=False)
    assert ignored.recorded_terminated is None


@pytest.mark.parametrize("flags", [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [*"abcdef"]])
def test_tabular_model_ignores_a_column_that_no_option_names(flags):
    table = build_table(flags, [0, 1, 1, 0, 1, 0]) | {"state": [0, 1, 1, 0, 0, 1]}
    default, ignored = (
        Tabular.from_demonstrations(table, "action", discount=0.9, unseen="stay", **options)
        for options in ({}, {"terminated": False})
    )
    assert default.demonstrations.terminated is None
    assert np.array_equal(default.solve([1.0]).policy, ignored.solve([1.0]).policy)


def test_table_flag_belongs_to_the_last_segment():
    table = build_table([1, 1, 1, 0, 0, 0], [0, None, 1, 0, 0, None])
    assert read_flagged_table(table, gaps="split").terminated.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [([1, 0, 0, 0, 0, 0], "step 0 has terminated true"), ([0, 2, 0, 0, 0, 0], "terminated is 2")],
)
def test_table_rejects_invalid_flags(flags, message):
    with pytest.raises(InputError, match=message):
        read_flagged_table(build_table(flags))


def test_estimated_transitions_need_the_final_state_of_a_termination():
    table = build_table([0, 0, 1, 0, 0, 0], [0, 1, 1, 0, 0, 0])
    with pytest.raises(InputError, match="there is no final state"):
        Tabular.from_demonstrations(table, "action", discount=0.9, terminated="terminated")


def test_imitation_terminations_are_read_at_equal_lengths():
    def read_flags(terminals, infos=None, **options):
        trajectories = [
            SimpleNamespace(obs=np.array([0, 1]), acts=np.array([0]), terminal=flag, infos=infos)
            for flag in terminals
        ]
        flags = Demonstrations.from_imitation(trajectories, **options).terminated
        return None if flags is None else flags.tolist()

    assert read_flags([True, False]) == [True, False]
    assert read_flags([True, True], [{"TimeLimit.truncated": False}]) == [True, True]
    assert read_flags([True, True], [{"TimeLimit.truncated": True}]) == [False, False]
    assert read_flags([True, True]) is None
    assert read_flags([True, True], terminated=[False, True]) == [False, True]
