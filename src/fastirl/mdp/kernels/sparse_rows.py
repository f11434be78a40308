"""Products of one CSR transition row with a table, and their transpose: the core of every sweep.

A row is the CSR entries from `k` up to `stop`. A table holds `width` numbers per state, starting at
flat index `offset`. `lanes` is a tuple whose length, a compile-time constant, is the vector width.
"""

import numpy as np

from fastirl.mdp.layout import CsrTransitions, IndexArray
from fastirl.numerics.jit import inline_kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    broadcast_like,
    get_first_lane,
    load_vector,
    load_vector_like,
    multiply_lanes,
    prefetch,
    prefetch_nontemporal,
    store_vector,
    sum_lanes,
    zero_vector,
    zero_vector_like,
)
from fastirl.utils.arrays import Floats

_ONE, _TWO, _THREE, _FOUR = (np.uint64(count) for count in (1, 2, 3, 4))
_VECTOR_LENGTH = np.uint64(LANE_COUNT)
# A table with more entries does not fit in a core's private cache, so its gathers are prefetched.
_MAX_CACHED_TABLE_SIZE = 1 << 18
_PREFETCH_DISTANCE = np.uint64(96)
# Transitions with more entries are streamed from main memory.
_MIN_STREAMED_ENTRIES = 1 << 20
_MAX_STREAMED_STATE_ENTRIES = 200
_STREAM_PREFETCH_DISTANCE = np.uint64(400)


@inline_kernel
def locate_state_row(
    transitions: CsrTransitions, t: int, states: IndexArray, i: int, action_count: int
) -> tuple:
    """Return `states[i]`, clamped to the last state, with its first row and entry at step t.

    Sweeps call this one iteration early, to hide the latency of the dependent loads.
    """
    state = states[np.uint64(min(i, len(states) - 1))] if len(states) else np.uint32(0)
    row = np.uint64(t * transitions.stride + state * action_count)
    return state, row, np.uint64(transitions.offsets[row])


@inline_kernel
def compute_row_dot(
    transitions: CsrTransitions,
    k: np.uint64,
    stop: np.uint64,
    table: Floats,
    offset: int,
    width: int,
    lanes: tuple,
) -> object:
    """Return the product of the row with the table, as a vector of `len(lanes)`."""
    total, (_, columns, values, _, _) = zero_vector_like(lanes), transitions

    def add_entry(total: object, k: np.uint64) -> object:
        return add_scaled(
            total, values[k], load_vector_like(table, offset + columns[k] * width, lanes)
        )

    if len(transitions.long_row_tag):  # four accumulators shorten the dependency chain
        if len(lanes) == 1 and _has_contiguous_columns(transitions, k, stop):
            partial_sums, table_index = zero_vector(), offset + columns[k]
            while k + _VECTOR_LENGTH <= stop:
                partial_sums = add_scaled(
                    partial_sums,
                    1.0,
                    multiply_lanes(load_vector(values, k), load_vector(table, table_index)),
                )
                k, table_index = k + _VECTOR_LENGTH, table_index + LANE_COUNT
            total = broadcast_like(sum_lanes(partial_sums), lanes)
        second = third = fourth = zero_vector_like(lanes)
        while k + _FOUR <= stop:
            total, second = add_entry(total, k), add_entry(second, k + _ONE)
            third, fourth, k = add_entry(third, k + _TWO), add_entry(fourth, k + _THREE), k + _FOUR
        total = add_scaled(add_scaled(total, 1.0, second), 1.0, add_scaled(third, 1.0, fourth))
    while k < stop:
        total, k = add_entry(total, k), k + _ONE
    return total


@inline_kernel
def scatter_add_row(
    transitions: CsrTransitions,
    k: np.uint64,
    stop: np.uint64,
    weight: object,
    table: Floats,
    offset: int,
    lanes: tuple,
) -> None:
    """Add the row times the vector `weight` to a table of width `len(lanes)`."""
    _, columns, values, _, _ = transitions

    if (
        len(lanes) == 1
        and len(transitions.long_row_tag)
        and _has_contiguous_columns(transitions, k, stop)
    ):
        table_index = offset + columns[k]
        while k + _VECTOR_LENGTH <= stop:
            store_vector(
                table,
                table_index,
                add_scaled(
                    load_vector(table, table_index), get_first_lane(weight), load_vector(values, k)
                ),
            )
            k, table_index = k + _VECTOR_LENGTH, table_index + LANE_COUNT
    while k < stop:
        target = offset + columns[k] * len(lanes)
        store_vector(
            table, target, add_scaled(load_vector_like(table, target, lanes), values[k], weight)
        )
        k += _ONE


@inline_kernel
def preload_cache(transitions: CsrTransitions, table: Floats, state_count: int) -> None:
    """Read one step's table sequentially into the cache, before `state_count` states use it."""
    if len(transitions.values) > _MIN_STREAMED_ENTRIES and table.size <= min(
        _MAX_CACHED_TABLE_SIZE // 2, 16 * state_count
    ):
        total = 0.0
        for offset in range(0, table.size, LANE_COUNT):
            total += table[offset]
        prefetch(table, np.int64(total == 0))  # prevents dead-code elimination of the reads


@inline_kernel
def prefetch_rows(
    transitions: CsrTransitions, t: int, state: int, first_table: Floats, second_table: Floats
) -> None:
    """Prefetch a later state's transitions and its rows of two (S, A) tables, in a large model.

    The prefetches are non-temporal, which leaves the cache to the gathered table. For very long
    rows, the hardware prefetcher suffices.
    """
    entry_count, action_count = len(transitions.values), first_table.shape[1]
    if (
        entry_count > _MIN_STREAMED_ENTRIES
        and entry_count * action_count < len(transitions.offsets) * _MAX_STREAMED_STATE_ENTRIES
    ):
        row = np.uint64(t * transitions.stride + state * action_count)
        prefetch_nontemporal(transitions.offsets, row + _PREFETCH_DISTANCE)
        prefetch_nontemporal(first_table, state * action_count + np.int64(_PREFETCH_DISTANCE))
        prefetch_nontemporal(second_table, state * action_count + np.int64(_PREFETCH_DISTANCE))
        k, stop = (
            np.uint64(transitions.offsets[row]),
            transitions.offsets[row + np.uint64(action_count)],
        )
        while k < stop:
            prefetch_nontemporal(transitions.values, k + _STREAM_PREFETCH_DISTANCE)
            prefetch_nontemporal(transitions.values, k + _STREAM_PREFETCH_DISTANCE + _VECTOR_LENGTH)
            prefetch_nontemporal(transitions.columns, k + _STREAM_PREFETCH_DISTANCE)
            k += _VECTOR_LENGTH + _VECTOR_LENGTH


@inline_kernel
def prefetch_successors(
    transitions: CsrTransitions,
    k: np.uint64,
    stop: np.uint64,
    table: Floats,
    offset: int,
    lanes: tuple,
) -> None:
    """Prefetch the entries that a later row gathers from a large (T, S, width) table."""
    _, state_count, width = table.shape
    if len(lanes) > 1 and state_count * width > _MAX_CACHED_TABLE_SIZE:
        k, stop = (
            k + _PREFETCH_DISTANCE,
            min(stop + _PREFETCH_DISTANCE, np.uint64(len(transitions.columns))),
        )
        while k < stop:
            for lane in range(0, len(lanes), LANE_COUNT):
                prefetch(table, offset + transitions.columns[k] * width + lane)
            k += _ONE


@inline_kernel
def _has_contiguous_columns(transitions: CsrTransitions, k: np.uint64, stop: np.uint64) -> bool:
    """Return whether the row's columns are consecutive, as in dense transitions."""
    last = stop - _ONE
    return bool(k < stop and transitions.columns[last] - transitions.columns[k] == last - k)
