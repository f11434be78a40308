"""Kernels that compute each decision's score directly from the policy and successor features W.

`scores` is (G, width), and `grams` is (G, width, width) or empty.
"""

import math

import numpy as np

from fastirl.data.groups import Groups
from fastirl.mdp.kernels.bellman import (
    compute_expected_successor_features,
    write_feature_advantages,
)
from fastirl.mdp.layout import CsrTransitions, IndexedEpisodes, get_compact_entry, locate_episode
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import LANE_COUNT, accumulate_gram, add_scaled, load_vector, store_vector
from fastirl.utils.arrays import Floats


@kernel
def accumulate_likelihood_scores(
    episodes: IndexedEpisodes,
    groups: Groups,
    transitions: CsrTransitions,
    dense: Floats,
    sparse: CsrTransitions,
    discount: float,
    policy: Floats,
    successor_features: Floats,
    scores: Floats,
    grams: Floats,
    rows: Floats,
    weights: Floats,
) -> None:
    """Add each group's feature advantages to `scores`, and its information to any `grams`."""
    action_count = policy.shape[2]
    slice_count, state_count, width = successor_features.shape
    for group in range(len(groups.offsets) - 1):
        row_count = np.int64(0)
        for segment in range(groups.offsets[group], groups.offsets[group + 1]):
            episode = groups.segment_episodes[segment]
            state_offset, action_offset, _, step = locate_episode(episodes, episode)
            states, actions = episodes.states[state_offset:], episodes.actions[action_offset:]
            weight = groups.segment_weights[segment] * math.pow(
                episodes.weight_decay, float(groups.segment_starts[segment])
            )
            for k in range(groups.segment_starts[segment], groups.segment_stops[segment]):
                t = (step + k) * episodes.time_stride
                probabilities = policy[t if t < len(policy) else t % len(policy)]
                state = np.int64(states[k])
                next_offset = (
                    (t + 1 if t + 1 < slice_count else (t + 1) % slice_count) * state_count * width
                )
                single_action = -1 if len(grams) else np.int64(actions[k])
                write_feature_advantages(
                    transitions,
                    dense,
                    sparse,
                    discount,
                    probabilities,
                    successor_features,
                    t,
                    state,
                    next_offset,
                    rows,
                    row_count,
                    single_action,
                )
                for lane in range(0, width, LANE_COUNT):
                    score = load_vector(rows, (row_count + actions[k]) * width + lane)
                    index = group * width + lane
                    store_vector(
                        scores, index, add_scaled(load_vector(scores, index), weight, score)
                    )
                if len(grams):
                    for action in range(action_count):
                        weights[row_count + action] = weight * probabilities[state, action]
                    row_count += action_count
                    if row_count + action_count >= len(rows):
                        accumulate_gram(rows, weights, row_count, grams, group * width * width)
                        row_count = np.int64(0)
                weight *= episodes.weight_decay
        if row_count:
            accumulate_gram(rows, weights, row_count, grams, group * width * width)


@kernel
def accumulate_minmax_scores(
    episodes: IndexedEpisodes,
    groups: Groups,
    transitions: CsrTransitions,
    dense: Floats,
    sparse: CsrTransitions,
    discount: float,
    action_count: int,
    successor_features: Floats,
    scores: Floats,
) -> None:
    """Add each group's Min-Max scores, phi - W + discount * W(next state), to `scores`."""
    (feature_steps, feature_states, feature_actions, _), (slice_count, state_count, width) = (
        dense.shape,
        successor_features.shape,
    )
    for group in range(len(groups.offsets) - 1):
        for segment in range(groups.offsets[group], groups.offsets[group + 1]):
            episode = groups.segment_episodes[segment]
            state_offset, action_offset, length, step = locate_episode(episodes, episode)
            begin, continuation_weight = (
                groups.segment_starts[segment],
                get_compact_entry(episodes.continuation_weights, episode),
            )
            weight = groups.segment_weights[segment] * (
                math.pow(episodes.weight_decay, float(begin)) if begin else 1.0
            )
            for k in range(begin, groups.segment_stops[segment]):
                t, state = (
                    (step + k) * episodes.time_stride,
                    np.int64(episodes.states[state_offset + k]),
                )
                action = np.int64(episodes.actions[action_offset + k])
                feature_row = (
                    min(t, feature_steps - 1) * feature_states + min(state, feature_states - 1)
                ) * feature_actions
                feature_row, pair = (
                    feature_row + min(action, feature_actions - 1),
                    state * action_count + action,
                )
                state_row = (t if t < slice_count else t % slice_count) * state_count + state
                next_offset = (
                    (t + 1 if t + 1 < slice_count else (t + 1) % slice_count) * state_count * width
                )
                for lane in range(0, width, LANE_COUNT):
                    score = load_vector(dense, feature_row * width + lane)
                    score = add_scaled(
                        score, -1.0, load_vector(successor_features, state_row * width + lane)
                    )
                    if k + 1 < length:
                        next_row = next_offset + episodes.states[state_offset + k + 1] * width
                        score = add_scaled(
                            score, discount, load_vector(successor_features, next_row + lane)
                        )
                    elif continuation_weight != 0.0:
                        expected = compute_expected_successor_features(
                            transitions,
                            t * transitions.stride + pair,
                            successor_features,
                            next_offset + lane,
                        )
                        score = add_scaled(score, discount * continuation_weight, expected)
                    index = group * width + lane
                    store_vector(
                        scores, index, add_scaled(load_vector(scores, index), weight, score)
                    )
                if len(sparse.values):
                    row = t * sparse.stride + pair
                    for j in range(sparse.offsets[row], sparse.offsets[row + 1]):
                        scores[group, sparse.columns[j]] += weight * sparse.values[j]
                weight *= episodes.weight_decay
