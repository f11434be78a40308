"""The likelihood of the choices, given fitted continuation values: a logit, convex in theta."""

import copy
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.loss import Evaluation, GroupScores, Loss, LossInfo, RankAnalysis
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups, expand_groups
from fastirl.models.model_free.logit import center_over_actions, sum_covariances
from fastirl.numerics.null_space import compute_null_space_and_factor
from fastirl.numerics.segments import compute_segment_grams, sum_segments
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Floats, Ints

# Solving for continuation values amplifies rounding error by about this factor.
_ROUNDING_AMPLIFICATION = 100.0


class ModelFreeLoss(Loss):
    """N decisions whose action values are [theta, 1] times `regressors`, (d + 1, A, N)."""

    def __init__(
        self,
        episodes: Episodes,
        actions: Ints,
        regressors: Floats,
        transition_scores: Floats | None,
        temperature: float,
        initial_theta: Floats,
    ) -> None:
        self.actions, self.transition_scores = actions, transition_scores
        self._initial_theta = initial_theta
        self.weights = np.repeat(episodes.weights, episodes.lengths)
        self.episode_offsets = episodes.action_sequences.offsets
        self._magnitudes = np.sqrt(np.square(regressors[:-1]).mean(axis=1) @ self.weights)
        # Levels cancel, and can be much larger than the differences between actions.
        differences = regressors - regressors[:, :1]
        self.features, self.offsets = differences[:-1], differences[-1]
        normalizer = compute_loss_normalizer(episodes, "mle", temperature)
        self._info = LossInfo(episodes.decisions, normalizer, is_convex=True)

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.features)

    @property
    @override
    def info(self) -> LossInfo:
        return self._info

    @override
    def evaluate(self, theta: Floats) -> Evaluation:
        return _ModelFreeEvaluation(self, theta)

    @override
    def compute_initial_theta(self) -> Floats:
        return self._initial_theta

    @override
    def analyze_rank(self) -> RankAnalysis:
        uniform = np.full(self.offsets.shape, 1 / len(self.offsets))

        def compute_gram(basis: Floats) -> Floats:
            return sum_covariances(np.tensordot(basis.T, self.features, 1), uniform, self.weights)

        null_space, factor = compute_null_space_and_factor(
            sum_covariances(self.features, uniform, self.weights),
            _ROUNDING_AMPLIFICATION * self._magnitudes,
            compute_gram,
        )
        return RankAnalysis(null_space, null_space, factor)


class _ModelFreeEvaluation(Evaluation):
    def __init__(self, loss: ModelFreeLoss, theta: Floats) -> None:
        self._loss, self._transition_scores = loss, loss.transition_scores
        self._chosen = loss.actions, np.arange(len(loss.actions))
        values = np.tensordot(theta, loss.features, 1) + loss.offsets
        self._log_policy = compute_log_softmax(values)
        self.value = -float(self._log_policy[self._chosen] @ loss.weights)
        self.rounding_error = 1e-14 * float((1 + np.abs(values).max(axis=0)) @ loss.weights)

    @cached_property
    def _policy(self) -> Floats:
        return np.exp(self._log_policy)

    @cached_property
    def _deviations(self) -> Floats:
        return center_over_actions(self._loss.features, self._policy)

    @cached_property
    def _choice_scores(self) -> Floats:
        return np.ascontiguousarray(self._deviations[:, *self._chosen].T)

    @override
    def compute_gradient(self) -> Floats:
        return -self._loss.weights @ self._choice_scores

    @override
    def compute_hessian(self) -> Floats:
        return sum_covariances(self._loss.features, self._policy, self._loss.weights)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        weights, offsets, rows = expand_groups(groups, self._loss.episode_offsets)
        scores = sum_segments(self._choice_scores, weights, offsets, rows)
        if self._transition_scores is not None:
            scores += sum_segments(self._transition_scores, weights, offsets, rows)
        if not with_information:
            return scores, None
        scaled = self._deviations[:, :, rows] * np.sqrt(self._policy[:, rows] * weights)
        action_count = len(self._policy)
        return scores, compute_segment_grams(
            scaled.T.reshape(-1, len(scaled)), action_count * offsets
        )

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        log_probabilities = self._log_policy[self._chosen]
        return sum_segments(log_probabilities, *expand_groups(groups, self._loss.episode_offsets))

    @override
    def fix_first_stage(self) -> Evaluation:
        evaluation = copy.copy(self)
        evaluation._transition_scores = None
        return evaluation
