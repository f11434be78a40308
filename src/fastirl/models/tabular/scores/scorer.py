"""Each group's share of a tabular loss's gradient and Fisher information.

With features phi and successor features W, the score of a decision (s, a) at step t is

    likelihood:  phi(s, a) + discount * E[W[t + 1](next state)] - W[t](s)
    Min-Max:     phi(s, a) + discount * W[t + 1](observed next state) - W[t](s)

and its information is the covariance of the likelihood score over the policy's actions.
`cost_model` selects among the algorithms.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastirl.base.loss import MAX_DENSE_PARAMETERS, GroupScores
from fastirl.data.compact import get_episode_offset, get_episode_value
from fastirl.data.groups import Groups
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.layout import IndexedEpisodes
from fastirl.mdp.solver import InMemoryPolicySolution, PolicySolution, StepWindow
from fastirl.mdp.sweep_runner import allocate_row_buffers
from fastirl.models.tabular.scores.cost_model import ScorePath, ScoreWorkload, compute_series_width
from fastirl.models.tabular.scores.kernels import (
    accumulate_likelihood_scores,
    accumulate_minmax_scores,
)
from fastirl.models.tabular.scores.leverage_kernels import accumulate_low_leverage_products
from fastirl.models.tabular.scores.score_table import ScoreTable
from fastirl.numerics.segments import sum_segments
from fastirl.numerics.simd import aligned_zeros, symmetrize_gram
from fastirl.utils.arrays import Bools, Floats, Ints

# Many features are scored in blocks, if that permits a table or if their successor features would
# exceed this many entries: 256 MiB.
_MAX_SUCCESSOR_FEATURE_ENTRIES = 2**25
_FEATURE_BLOCK_SIZE = 32
_GROUP_BATCH_SIZE = 2**15
_ROW_BUFFER_SIZE = 64


@dataclass
class TabularScorer:
    """Computes the scores of groups of `episodes` under one policy."""

    policy_solution: PolicySolution
    dynamics: Dynamics
    features: Features
    start: Floats | None
    """(S,): the initial state distribution, if the loss depends on it."""
    episodes: IndexedEpisodes
    is_from_start: Bools
    """(n,): whether each episode was observed from its first step."""

    @cached_property
    def score_table(self) -> ScoreTable:
        """The table for all features, which successive batches of groups share."""
        return ScoreTable(self.policy_solution, self.dynamics, self.features)

    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        """Return each group's score, (G, d), and optionally its information, (G, d, d)."""
        feature_count = self.features.feature_count
        if not with_information and feature_count > MAX_DENSE_PARAMETERS:
            return self._compute_blocked_scores(groups), None
        decision_count = len(self.episodes.actions)
        path = self._select_path(
            ScoreWorkload(self.dynamics, feature_count, decision_count, with_information)
        )
        table = self.score_table if path is ScorePath.TABLE else None
        return self._compute_feature_scores(self.features, groups, table, with_information)

    def sum_low_leverage_products(
        self,
        groups: Groups,
        multiplicities: Floats,
        shares: Floats,
        whitening: Floats,
        gradient: Floats,
        score_function: Callable[[Groups], Floats] | None,
    ) -> tuple[Floats, Ints] | None:
        """Implement `Evaluation.sum_low_leverage_products`; None if another path is cheaper.

        `score_function` returns the (G, d) scores, unless they are the sums of the advantages.
        """
        rank, group_count = whitening.shape[1], len(multiplicities)
        workload = ScoreWorkload(self.dynamics, rank, len(self.episodes.actions), True, group_count)
        if self._select_path(workload, ScorePath.SERIES) is not ScorePath.SERIES:
            return None
        width = compute_series_width(rank)
        whitening = np.pad(whitening, [(0, 0), (0, width - rank)])
        whitened_features = self.features.change_basis(whitening)
        table = ScoreTable(self.policy_solution, self.dynamics, whitened_features)
        traces = table.information_traces.ravel()
        model = gradient @ whitening, table.advantages, table.policy, traces
        is_high_leverage, products = np.zeros(group_count, bool), aligned_zeros(width, width)
        buffers = aligned_zeros(_ROW_BUFFER_SIZE, width), np.zeros(_ROW_BUFFER_SIZE)
        for first in range(0, group_count, _GROUP_BATCH_SIZE):
            batch = slice(first, first + _GROUP_BATCH_SIZE)
            batch_groups = groups.slice_groups(batch.start, batch.stop)
            scores = np.zeros((0, width))
            if score_function:
                scores = score_function(batch_groups) @ whitening
            data = self.episodes, batch_groups, multiplicities[batch], shares[batch], scores
            accumulate_low_leverage_products(
                *data, *model, is_high_leverage[batch], products, *buffers, (0,) * width
            )
        return symmetrize_gram(products, rank), np.flatnonzero(is_high_leverage)

    def _select_path(self, workload: ScoreWorkload, *alternatives: ScorePath) -> ScorePath:
        """Return the cheapest applicable path among DIRECT, TABLE and `alternatives`."""
        if not isinstance(self.policy_solution, InMemoryPolicySolution):
            return ScorePath.DIRECT
        # A Min-Max score depends on the observed next state, so it cannot be tabulated.
        if self.episodes.use_observed_next_state:
            return workload.select_path(*alternatives)
        return workload.select_path(ScorePath.TABLE, *alternatives)

    def _compute_blocked_scores(self, groups: Groups) -> Floats:
        """Return the (G, d) scores of many features, in blocks of bounded memory if needed."""
        feature_count = self.features.feature_count
        workload = ScoreWorkload(
            self.dynamics, _FEATURE_BLOCK_SIZE, _count_decisions(groups), with_information=False
        )
        use_table = self._select_path(workload) is ScorePath.TABLE
        entry_count = math.prod(self.dynamics.space.shape[:2]) * feature_count
        if not use_table and entry_count <= _MAX_SUCCESSOR_FEATURE_ENTRIES:
            return self._compute_feature_scores(self.features, groups, None, False)[0]
        scores = np.empty((len(groups.offsets) - 1, feature_count))
        for first in range(0, feature_count, _FEATURE_BLOCK_SIZE):
            columns = slice(first, first + _FEATURE_BLOCK_SIZE)
            block = self.features.select_columns(columns)
            table = ScoreTable(self.policy_solution, self.dynamics, block) if use_table else None
            scores[:, columns] = self._compute_feature_scores(block, groups, table, False)[0]
        return scores

    def _compute_feature_scores(
        self, features: Features, groups: Groups, table: ScoreTable | None, with_information: bool
    ) -> GroupScores:
        """Return the scores for `features`, from their `table` or else directly."""
        group_count, width = len(groups.offsets) - 1, features.width
        scores = aligned_zeros(group_count, width)
        grams = aligned_zeros(group_count if with_information else 0, width, width)
        if table is None:
            self._accumulate_direct_scores(features, groups, scores, grams)
        else:
            table.accumulate_scores(self.episodes, groups, scores, grams)
        information = symmetrize_gram(grams, features.feature_count) if with_information else None
        return scores[:, : features.feature_count], information

    def _accumulate_direct_scores(
        self, features: Features, groups: Groups, scores: Floats, grams: Floats
    ) -> None:
        """Add to `scores` and any `grams`, one window of steps at a time."""
        episodes, dynamics = self.episodes, self.dynamics
        is_minmax = episodes.use_observed_next_state
        model = dynamics.transitions, features.dense, features.sparse_rows, dynamics.discount
        for steps, policy, successor_features in self._iter_windows(features, groups):
            data = episodes, self._clip_groups(groups, steps)
            if len(grams) or not is_minmax:
                advantages = np.zeros_like(scores) if is_minmax else scores
                buffers = allocate_row_buffers(features)
                accumulate_likelihood_scores(
                    *data, *model, policy, successor_features, advantages, grams, *buffers
                )
            if is_minmax:
                accumulate_minmax_scores(*data, *model, policy.shape[2], successor_features, scores)
            if self.start is not None and steps.start == 0:
                initial_features = successor_features[1 - episodes.time_stride]
                self._add_start_noise(groups, self.start, initial_features, scores)

    def _clip_groups(self, groups: Groups, steps: range) -> Groups:
        """Return `groups` with only the decisions in `steps`."""
        if len(steps) == self.dynamics.space.shape[0]:
            return groups
        first_steps = get_episode_value(self.episodes.first_step, groups.segment_episodes)
        starts, stops = np.clip(
            [groups.segment_starts, groups.segment_stops],
            steps.start - first_steps,
            steps.stop - first_steps,
        )
        return groups._replace(segment_starts=np.maximum(starts, 0), segment_stops=stops)

    def _iter_windows(self, features: Features, groups: Groups) -> Iterable[StepWindow]:
        """Iterate over the policy and the successor features, from the last step to the first."""
        if not self.episodes.time_stride:
            if features is self.features:
                return [self._stationary_window]
            return [self._build_stationary_window(features)]
        # Cache W if more batches follow, or if each window would have to scan many segments.
        is_partial_batch = _count_decisions(groups) < len(self.episodes.actions)
        has_many_segments = len(groups.segment_stops) > features.state_action_shape[0]
        return self.policy_solution.iter_windows(
            features, use_cache=is_partial_batch or has_many_segments
        )

    @cached_property
    def _stationary_window(self) -> StepWindow:
        return self._build_stationary_window(self.features)

    def _build_stationary_window(self, features: Features) -> StepWindow:
        """Recompute slice 0 of W as a policy mean, since the stored W omits a constant."""
        solution = self.policy_solution
        assert isinstance(solution, InMemoryPolicySolution)  # only finite horizons checkpoint
        relative = solution.compute_successor_features(features)
        successor_features = aligned_zeros(*relative.shape)
        successor_features[1] = relative[1]
        zero_occupancy = np.zeros((1, relative.shape[1]))
        solution.sweep_runner.evaluate_features(
            features, solution.policy, zero_occupancy, successor_features
        )
        return StepWindow(range(1), solution.policy, successor_features)

    def _add_start_noise(
        self, groups: Groups, start: Floats, initial_features: Floats, scores: Floats
    ) -> None:
        """Add W(first state) minus its mean under `start`, for each episode's first segment."""
        segments = np.flatnonzero(
            (groups.segment_starts == 0) & self.is_from_start[groups.segment_episodes]
        )
        if len(segments):
            episodes = groups.segment_episodes[segments]
            states = self.episodes.states[get_episode_offset(self.episodes.state_offsets, episodes)]
            scores += sum_segments(
                initial_features[states] - start @ initial_features,
                groups.segment_weights[segments],
                np.searchsorted(segments, groups.offsets),
            )


def _count_decisions(groups: Groups) -> int:
    return int((groups.segment_stops - groups.segment_starts).sum())
