"""Likelihood scores, tabulated once per (step, state, action) for data with many decisions."""

import math
from functools import cached_property

import numpy as np

from fastirl.data.groups import Groups
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.kernels.bellman import write_feature_advantages
from fastirl.mdp.layout import CsrTransitions, IndexedEpisodes, locate_episode
from fastirl.mdp.solver import PolicySolution
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import LANE_COUNT, add_scaled, aligned_empty, load_vector, store_vector
from fastirl.utils.arrays import Floats


class ScoreTable:
    """The feature advantages, (T, S, A, width), each of which is the score of one decision."""

    def __init__(self, solution: PolicySolution, dynamics: Dynamics, features: Features) -> None:
        shape, width = dynamics.space.shape, features.width
        rows = aligned_empty(math.prod(shape) + 1, width)
        model = dynamics.transitions, features.dense, features.sparse_rows, dynamics.discount
        _fill_advantages(
            *model, solution.policy, solution.compute_successor_features(features), rows
        )
        self.policy, self.advantages = solution.policy, rows[:-1].reshape(*shape, width)

    @cached_property
    def state_information(self) -> Floats:
        """(T, S, width, width): the information in one decision."""
        rows = self.advantages
        grams = aligned_empty(*rows.shape[:2], rows.shape[3], rows.shape[3])
        return np.matmul(rows.mT, self.policy[..., None] * rows, out=grams)

    @property
    def information_traces(self) -> Floats:
        """(T, S): the traces of `state_information`, without forming it."""
        squares = np.einsum("tsai,tsai->tsa", self.advantages, self.advantages)
        return np.einsum("tsa,tsa->ts", self.policy, squares)

    def accumulate_scores(
        self, episodes: IndexedEpisodes, groups: Groups, scores: Floats, grams: Floats
    ) -> None:
        """Add each group's score to `scores`, (G, width), and its information to any `grams`."""
        state_information = self.state_information if len(grams) else self.advantages
        _accumulate_group_scores(
            episodes, groups, self.advantages, state_information, scores, grams
        )


@kernel
def _fill_advantages(
    transitions: CsrTransitions,
    dense: Floats,
    sparse: CsrTransitions,
    discount: float,
    policy: Floats,
    successor_features: Floats,
    rows: Floats,
) -> None:
    """Fill `rows`, which has one spare row because each state also writes its W after its rows."""
    step_count, state_count, action_count = policy.shape
    for t in range(step_count):
        next_offset = (t + 1) * state_count * successor_features.shape[2]
        for state in range(state_count):
            first_row = (t * state_count + state) * action_count
            write_feature_advantages(
                transitions,
                dense,
                sparse,
                discount,
                policy[t],
                successor_features,
                t,
                state,
                next_offset,
                rows,
                first_row,
                np.int64(-1),  # a literal would compile another copy
            )


@kernel
def _accumulate_group_scores(
    episodes: IndexedEpisodes,
    groups: Groups,
    advantages: Floats,
    state_information: Floats,
    scores: Floats,
    grams: Floats,
) -> None:
    _, state_count, action_count, width = advantages.shape
    gram_size = width * width if len(grams) else 0
    for group in range(len(groups.offsets) - 1):
        for segment in range(groups.offsets[group], groups.offsets[group + 1]):
            episode, weight = groups.segment_episodes[segment], groups.segment_weights[segment]
            state_offset, action_offset, _, step = locate_episode(episodes, episode)
            states, actions = episodes.states[state_offset:], episodes.actions[action_offset:]
            stride = episodes.time_stride * state_count
            first_offset = step * stride
            for k in range(groups.segment_starts[segment], groups.segment_stops[segment]):
                state_index = first_offset + k * stride + states[k]
                pair_index = state_index * action_count + actions[k]
                _add_scaled_row(
                    scores, group * width, weight, advantages, pair_index * width, width
                )
                _add_scaled_row(
                    grams,
                    group * gram_size,
                    weight,
                    state_information,
                    state_index * gram_size,
                    gram_size,
                )


@inline_kernel
def _add_scaled_row(
    totals: Floats, offset: int, weight: float, table: Floats, table_offset: int, count: int
) -> None:
    for lane in range(0, count, LANE_COUNT):
        total = add_scaled(
            load_vector(totals, offset + lane), weight, load_vector(table, table_offset + lane)
        )
        store_vector(totals, offset + lane, total)
