"""Compact storage of episodes preserves values and dtypes."""

import copy

import numpy as np
import pytest

from fastirl import Demonstrations
from fastirl.data.grouping import group_by_cluster


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">i4", "u4", "i8", "u8", "f4"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_demonstrations_copy_input_and_preserve_dtype(dtype, order):
    states = np.random.default_rng(0).integers(100, size=(30_000, 3)).astype(dtype, order=order)
    expected, data = states.copy(), Demonstrations(states, states[:, :2])
    states += 1
    data.states[0] += 1
    assert data.states.dtype == data.state_sequences.entries.dtype == data.actions.dtype == dtype
    assert np.array_equal(data.states, expected)
    assert np.array_equal(data.action_sequences.entries, expected[:, :2].ravel())
    assert np.array_equal(data.state_sequences.offsets, range(0, 90_001, 3))


def test_constant_episode_fields_are_expanded_per_episode():
    data = Demonstrations(np.zeros((5, 3), int), np.zeros((5, 2), int), first_step=4)
    assert (data.episodes, data.decisions, data.squared_weight_sum) == (5, 10, 5)
    names = "lengths", "first_step", "weights", "is_resumed", "has_final_state"
    for name, value in zip(names, (2, 4, 1.0, True, True), strict=True):
        np.testing.assert_array_equal(getattr(data, name), np.full(5, value), strict=True)
    data.weights[0] = 3
    assert data.decisions == 14


def test_group_by_cluster_accepts_narrow_integer_dtype():
    data = Demonstrations(*np.zeros((2, 90, 1), int), clusters=np.arange(90) % 9)
    expected = group_by_cluster(data).groups
    data.clusters = data.clusters.astype(np.int8)  # the dtype of pandas category codes
    assert all(map(np.array_equal, group_by_cluster(data).groups, expected, strict=False))


def test_replace_rejects_unknown_attribute():
    demonstrations = Demonstrations([[0, 1]], [[0]])
    assert copy.replace(demonstrations, origin=3).origin == 3
    with pytest.raises(TypeError, match="no attribute 'orign'"):
        copy.replace(demonstrations, orign=3)
