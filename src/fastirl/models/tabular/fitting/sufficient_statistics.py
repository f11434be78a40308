"""The statistics of the episodes on which a tabular loss depends.

The loss is sum(value_weights * V) - sum(state_action_counts * reward).
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastirl.mdp import reachability
from fastirl.mdp.checkpointing import compute_checkpoint_segments
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.layout import (
    IndexedEpisodes,
    count_uniform_episodes,
    get_compact_entry,
    get_compact_offset,
    locate_episode,
)
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.numerics.jit import kernel
from fastirl.utils.arrays import Floats


class SufficientStatistics(NamedTuple):
    """Weighted counts. The (T, S) tables are CSR arrays if the solver uses checkpointing."""

    state_action_counts: Floats
    """(T or 1, S, A): the weight of the decisions."""
    state_counts: Any
    """(T, S): their sum over actions."""
    value_weights: Any
    """(T, S): `state_counts` minus the discounted distribution of the next states."""


def compute_sufficient_statistics(
    episodes: IndexedEpisodes, dynamics: Dynamics, *, is_time_varying: bool = True
) -> SufficientStatistics:
    """Count the decisions. Unless `is_time_varying`, sum the state-action counts over steps."""
    segments = compute_checkpoint_segments(dynamics)
    pair_blocks, state_blocks, weight_blocks = [], [], []
    for statistics in _iter_segment_statistics(episodes, dynamics, segments):
        counts = statistics.state_action_counts
        if not is_time_varying:
            counts = counts.sum(axis=0, keepdims=True)
        if len(segments) == 1:
            return statistics._replace(state_action_counts=counts)
        pair_blocks = [*pair_blocks, counts] if is_time_varying else [sum(pair_blocks, counts)]
        state_blocks.append(sparse.csr_array(statistics.state_counts))
        weight_blocks.append(sparse.csr_array(statistics.value_weights))
    return SufficientStatistics(
        np.concatenate(pair_blocks),
        sparse.vstack(state_blocks, "csr"),
        sparse.vstack(weight_blocks, "csr"),
    )


def _iter_segment_statistics(
    episodes: IndexedEpisodes, dynamics: Dynamics, segments: list[range]
) -> Iterator[SufficientStatistics]:
    """Yield the dense statistics of each checkpoint segment, in step order."""
    step_count, *pair_shape = dynamics.space.shape
    sweep_runner = SweepRunner(
        dynamics,
        reachability.build_full_schedule(dynamics.is_nonterminal, step_count),
        -dynamics.discount,
    )
    has_censoring = episodes.use_observed_next_state and bool(episodes.continuation_weights.any())
    ones, unused, outflow = np.ones((1, pair_shape[0])), np.zeros((1, *pair_shape)), 0.0
    for segment in segments:
        # A sweep indexes step t as t % len, so even a short last segment needs full tables.
        pair_counts, value_weights = (
            np.zeros((len(segments[0]), *pair_shape)),
            np.zeros((len(segments[0]), pair_shape[0])),
        )
        lookahead_counts = np.zeros(pair_counts.shape) if has_censoring else pair_counts
        _accumulate_counts(
            episodes,
            segment.start,
            segment.stop,
            has_censoring,
            pair_counts,
            lookahead_counts,
            value_weights,
        )
        state_counts = np.einsum("tsa->ts", pair_counts)
        if not episodes.use_observed_next_state:
            value_weights += state_counts
        if has_censoring or not episodes.use_observed_next_state:
            # The last step's outflow wraps around to slice 0, so save that slice first.
            first_weights, value_weights[0] = value_weights[0] + outflow, 0.0
            sweep_runner.restrict_steps(segment.start, segment.stop).propagate_occupancy(
                lookahead_counts, ones, value_weights, unused
            )
            outflow = value_weights[0].copy()
            value_weights[0] = first_weights if episodes.time_stride else first_weights + outflow
        value_weights *= dynamics.is_nonterminal
        yield SufficientStatistics(
            pair_counts[: len(segment)], state_counts[: len(segment)], value_weights[: len(segment)]
        )


@kernel
def _accumulate_counts(
    episodes: IndexedEpisodes,
    first: int,
    stop: int,
    has_censoring: bool,
    pair_counts: Floats,
    lookahead_counts: Floats,
    value_weights: Floats,
) -> None:
    """Count steps `first` up to `stop`. Min-Max's values telescope, leaving an episode's ends."""
    batch_size, (_, state_count, action_count) = count_uniform_episodes(episodes), pair_counts.shape
    stride = episodes.time_stride * state_count
    for batch_start in range(0, episodes.episode_count, batch_size):
        state_offset, action_offset, length, step = locate_episode(episodes, batch_start)
        state_span = get_compact_offset(episodes.state_offsets, batch_start + 1) - state_offset
        begin, end = (
            max(first - step, 0),
            min(length, stop - step) if episodes.time_stride else length,
        )
        decay = math.pow(episodes.weight_decay, float(begin)) if begin else 1.0
        includes_start, includes_end = (
            episodes.use_observed_next_state and begin == 0,
            has_censoring and end == length,
        )
        first_offset = (step + begin - first) * state_count
        for episode in range(batch_start, batch_start + batch_size if begin < end else batch_start):
            weight, step_offset, pair_index = (
                decay * get_compact_entry(episodes.weights, episode),
                first_offset,
                0,
            )
            if includes_start:
                value_weights.flat[
                    np.uint64(step_offset + episodes.states[np.uint64(state_offset)])
                ] += weight
            last_weight = weight
            for k in range(begin, end):
                state = episodes.states[np.uint64(state_offset + k)]
                pair_index = (step_offset + state) * action_count + episodes.actions[
                    np.uint64(action_offset + k)
                ]
                pair_counts.flat[np.uint64(pair_index)] += weight
                last_weight, weight = weight, weight * episodes.weight_decay
                step_offset += stride
            if includes_end:
                lookahead_counts.flat[np.uint64(pair_index)] += last_weight * get_compact_entry(
                    episodes.continuation_weights, episode
                )
            state_offset += state_span
            action_offset += length
