"""Leverage-corrected scores by a Neumann series, without forming a matrix for each group.

In whitened coordinates, a group with information G has the corrected score

    c = (I - G)^-1 s = s + G s + G^2 s + ...,    s = score + share * gradient,

and trace(G) bounds the ratio of consecutive terms. Each product with G reads the group's rows of
the advantage table. `lanes` has one entry per column of that table, so a row stays in registers.
"""

import math

import numpy as np

from fastirl.base.loss import LEVERAGE_SERIES_TOLERANCE, MAX_LOW_LEVERAGE
from fastirl.data.groups import Groups
from fastirl.mdp.layout import IndexedEpisodes, locate_episode
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    accumulate_gram,
    add_scaled,
    load_vector_like,
    multiply_lanes,
    prefetch,
    store_vector,
    sum_lanes,
    zero_vector_like,
)
from fastirl.utils.arrays import Bools, Floats

# A larger table misses the cache, so its rows are prefetched some segments in advance.
_MAX_CACHED_TABLE_SIZE = 1 << 17
_PREFETCH_DISTANCE = 6
_MAX_PREFETCHED_DECISIONS = 64


@kernel
def accumulate_low_leverage_products(
    episodes: IndexedEpisodes,
    groups: Groups,
    multiplicities: Floats,
    shares: Floats,
    scores: Floats,
    gradient: Floats,
    advantages: Floats,
    policy: Floats,
    traces: Floats,
    is_high_leverage: Bools,
    products: Floats,
    rows: Floats,
    weights: Floats,
    lanes: tuple,
) -> None:
    """Add multiplicity * c c' to `products` for low-leverage groups, and flag the others.

    A group's score is its row of `scores` or, if `scores` is empty, the sum of its advantages.
    """
    width, row_count = len(lanes), np.int64(0)
    for group in range(len(multiplicities)):
        first, stop = groups.offsets[group], groups.offsets[group + 1]
        term, leverage = zero_vector_like(lanes), 0.0
        for segment in range(first, stop):
            has_later_segment = segment + _PREFETCH_DISTANCE < len(groups.segment_episodes)
            if advantages.size > _MAX_CACHED_TABLE_SIZE and has_later_segment:
                _prefetch_segment(
                    episodes, groups, segment + _PREFETCH_DISTANCE, advantages, policy, traces
                )
            state_offset, action_offset, step_offset, weight = _locate_segment(
                episodes, groups, segment, policy
            )
            for k in range(groups.segment_starts[segment], groups.segment_stops[segment]):
                state_index = step_offset + episodes.states[np.uint64(state_offset + k)]
                pair_index = (
                    state_index * policy.shape[2] + episodes.actions[np.uint64(action_offset + k)]
                )
                term = add_scaled(
                    term, weight, load_vector_like(advantages, pair_index * width, lanes)
                )
                leverage += weight * traces[np.uint64(state_index)]
                weight *= episodes.weight_decay
                step_offset += episodes.time_stride * policy.shape[1]
        if not leverage < MAX_LOW_LEVERAGE:
            is_high_leverage[group] = True
            continue
        if len(scores):
            term = load_vector_like(scores, group * width, lanes)
        total = term = add_scaled(term, shares[group], load_vector_like(gradient, 0, lanes))
        truncation_error = leverage
        while truncation_error > LEVERAGE_SERIES_TOLERANCE:
            term = _multiply_information(
                episodes, groups, first, stop, advantages, policy, term, lanes
            )
            total = add_scaled(total, 1.0, term)
            truncation_error *= leverage
        store_vector(rows, row_count * width, total)
        weights[row_count] = multiplicities[group]
        row_count += 1
        if row_count == len(rows):
            accumulate_gram(rows, weights, row_count, products, np.int64(0))
            row_count = np.int64(0)
    accumulate_gram(rows, weights, row_count, products, np.int64(0))


@inline_kernel
def _locate_segment(
    episodes: IndexedEpisodes, groups: Groups, segment: int, policy: Floats
) -> tuple[int, int, int, float]:
    """Return a segment's state and action offsets, and its first step's flat offset and weight."""
    state_offset, action_offset, _, step = locate_episode(
        episodes, groups.segment_episodes[segment]
    )
    begin, weight = groups.segment_starts[segment], groups.segment_weights[segment]
    if begin:
        weight *= math.pow(episodes.weight_decay, float(begin))
    return (
        state_offset,
        action_offset,
        (step + begin) * episodes.time_stride * policy.shape[1],
        weight,
    )


@inline_kernel
def _multiply_information(
    episodes: IndexedEpisodes,
    groups: Groups,
    first: int,
    stop: int,
    advantages: Floats,
    policy: Floats,
    vector: object,
    lanes: tuple,
) -> object:
    """Return the information in the segments from `first` up to `stop`, times `vector`."""
    result, action_count = zero_vector_like(lanes), policy.shape[2]
    for segment in range(first, stop):
        state_offset, _, step_offset, weight = _locate_segment(episodes, groups, segment, policy)
        for k in range(groups.segment_starts[segment], groups.segment_stops[segment]):
            pair_index = (step_offset + episodes.states[np.uint64(state_offset + k)]) * action_count
            decision_product = zero_vector_like(lanes)
            for index in range(pair_index, pair_index + action_count):
                row = load_vector_like(advantages, index * len(lanes), lanes)
                decision_product = add_scaled(
                    decision_product,
                    policy.flat[index] * sum_lanes(multiply_lanes(row, vector)),
                    row,
                )
            result = add_scaled(result, weight, decision_product)
            weight *= episodes.weight_decay
            step_offset += episodes.time_stride * policy.shape[1]
    return result


@inline_kernel
def _prefetch_segment(
    episodes: IndexedEpisodes,
    groups: Groups,
    segment: int,
    advantages: Floats,
    policy: Floats,
    traces: Floats,
) -> None:
    """Prefetch the table rows of a segment's first decisions."""
    state_offset, _, step_offset, _ = _locate_segment(episodes, groups, segment, policy)
    begin, state_size = groups.segment_starts[segment], advantages.shape[2] * advantages.shape[3]
    for k in range(begin, min(groups.segment_stops[segment], begin + _MAX_PREFETCHED_DECISIONS)):
        state_index = step_offset + episodes.states[np.uint64(state_offset + k)]
        prefetch(traces, state_index)
        prefetch(policy, state_index * policy.shape[2])
        for index in range(state_index * state_size, (state_index + 1) * state_size, LANE_COUNT):
            prefetch(advantages, index)
        step_offset += episodes.time_stride * policy.shape[1]
