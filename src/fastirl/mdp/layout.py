"""The memory layout of a finite MDP and its episodes, as the kernels read them.

State-action pair (s, a) is row `s * A + a`. A time-varying array has one slice per step, and a
time-invariant one has a single slice. Indices are unsigned, so Numba omits the wraparound check.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastirl.data import compact
from fastirl.numerics.jit import inline_kernel
from fastirl.utils.arrays import Bools, Floats, Ints

IndexArray = NDArray[np.uint32]
MAX_CSR_ENTRIES = 2**32 - 1
_MIN_LONG_ROW_LENGTH = 32


class CsrTransitions(NamedTuple):
    """A CSR matrix with one row per state-action pair; step t begins at row `t * stride`."""

    offsets: IndexArray
    columns: IndexArray
    values: Floats
    stride: int
    long_row_tag: tuple[int, ...] = ()
    """Non-empty if rows are long. It is part of the Numba type, so the test is compiled out."""

    @classmethod
    def from_arrays(
        cls, offsets: IndexArray, columns: IndexArray, values: Floats, stride: int
    ) -> CsrTransitions:
        """Wrap CSR arrays whose column indices are sorted and unique within each row."""
        has_long_rows = len(values) >= _MIN_LONG_ROW_LENGTH * len(offsets)
        return cls(offsets, columns, values, stride, (0,) * has_long_rows)

    @property
    def mean_row_length(self) -> float:
        """The mean number of successors of a state-action pair."""
        return len(self.values) / (len(self.offsets) - 1)


class StateSchedule(NamedTuple):
    """The states that a sweep visits: `states[begin[t]:end[t]]` at step t, all nonterminal."""

    states: IndexArray
    begin: Ints
    end: Ints

    def to_mask(self, state_count: int) -> Bools:
        """Return the schedule as a (T, S) mask."""
        mask = np.zeros((len(self.begin), state_count), bool)
        for t, row in enumerate(mask):
            row[self.states[self.begin[t] : self.end[t]]] = True
        return mask


class IndexedEpisodes(NamedTuple):
    """Episodes as state and action indices, with the weights that a loss assigns to them.

    Decision k of an episode has weight `weight_decay ** k`. The likelihood uses the expected value
    of the next state. Min-Max (`use_observed_next_state`) uses the value of the observed next state
    and, after the last decision, `continuation_weights` times the expected value.

    Per-episode arrays may be compact; see `fastirl.data.compact`.
    """

    episode_count: int
    states: IndexArray
    state_offsets: Ints
    actions: IndexArray
    action_offsets: Ints
    first_step: Ints
    weights: Floats
    continuation_weights: Floats
    weight_decay: float
    use_observed_next_state: bool
    time_stride: int  # 1 for a finite horizon, 0 for an infinite one


get_compact_entry = inline_kernel(compact.get_episode_value)
get_compact_offset = inline_kernel(compact.get_episode_offset)


@inline_kernel
def locate_episode(episodes: IndexedEpisodes, episode: int) -> tuple[int, int, int, int]:
    """Return an episode's state offset, action offset, decision count and first step."""
    action_offset = get_compact_offset(episodes.action_offsets, episode)
    length = get_compact_offset(episodes.action_offsets, episode + 1) - action_offset
    step = get_compact_entry(episodes.first_step, episode)
    return get_compact_offset(episodes.state_offsets, episode), action_offset, length, step


@inline_kernel
def count_uniform_episodes(episodes: IndexedEpisodes) -> int:
    """Return the number of consecutive episodes that share one layout: all of them, or 1."""
    # Compact arrays have two offsets each, and one first step.
    is_uniform = (
        len(episodes.state_offsets) + len(episodes.action_offsets) + len(episodes.first_step) == 5
    )
    return episodes.episode_count if is_uniform else 1
