"""A new family in plain NumPy: the multinomial logit, in which no choice affects the next.

docs/architecture.md explains each member.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from scipy.special import log_softmax, softmax

from fastirl.base import (
    Episodes,
    Evaluation,
    Floats,
    Groups,
    GroupScores,
    InputError,
    Ints,
    Loss,
    LossInfo,
    Method,
    Model,
    ModelTags,
    ThetaLike,
    expand_groups,
    sum_segments,
    validate_theta,
)


@dataclass(frozen=True)
class Logit(Model):
    """Action a is chosen in state s in proportion to exp(features[s, a] @ theta)."""

    features: Floats
    names: tuple[str, ...]

    @property
    @override
    def tags(self) -> ModelTags:
        return ModelTags(has_transitions=False)

    @override
    def format_description(self) -> str:
        return f"A logit over {self.features.shape[1]} actions"

    @override
    def solve(self, theta: ThetaLike) -> Floats:
        return softmax(self.features @ validate_theta(theta, self.names), axis=1)

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> LogitLoss:
        """With no dynamics, both methods have the same loss."""
        if episodes.state_sequences.labels or episodes.action_sequences.labels:
            raise InputError("The demonstrations have labels. Give states and actions as indices.")
        offsets = episodes.action_sequences.offsets
        episode_indices = np.arange(len(episodes)).repeat(episodes.lengths)
        steps = np.arange(len(episode_indices)) - offsets[episode_indices]
        return LogitLoss(
            self.features[episodes.get_decision_states(episode_indices, steps)],
            episodes.action_sequences.entries,
            episodes.weights[episode_indices],
            offsets,
            episodes.episodes,
        )


@dataclass(frozen=True)
class LogitLoss(Loss):
    """Minus the log-likelihood. `features`, `actions` and `weights` have a row per decision."""

    features: Floats
    actions: Ints
    weights: Floats
    episode_offsets: Ints
    episode_count: float

    @property
    @override
    def parameter_count(self) -> int:
        return self.features.shape[2]

    @property
    @override
    def info(self) -> LossInfo:
        return LossInfo(float(self.weights.sum()), self.episode_count, is_convex=True)

    @override
    def evaluate(self, theta: Floats) -> LogitEvaluation:
        return LogitEvaluation(self, theta)


class LogitEvaluation(Evaluation):
    """The logit loss at one theta."""

    def __init__(self, loss: LogitLoss, theta: Floats) -> None:
        self.loss, self.chosen = loss, (np.arange(len(loss.actions)), loss.actions)
        log_probabilities = log_softmax(loss.features @ theta, axis=1)
        self.probabilities = np.exp(log_probabilities)
        self.log_likelihoods = log_probabilities[self.chosen]
        self.value = -float(loss.weights @ self.log_likelihoods)
        self.rounding_error = 1e-14 * (self.value + loss.info.decision_count)

    @override
    def compute_gradient(self) -> Floats:
        return -self.loss.weights @ self._advantages[self.chosen]

    @override
    def compute_hessian(self) -> Floats:
        return np.tensordot(self.loss.weights, self._covariances, 1)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        segments = expand_groups(groups, self.loss.episode_offsets)
        scores = sum_segments(self._advantages[self.chosen], *segments)
        return scores, sum_segments(self._covariances, *segments) if with_information else None

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        return sum_segments(self.log_likelihoods, *expand_groups(groups, self.loss.episode_offsets))

    @cached_property
    def _advantages(self) -> Floats:
        return self.loss.features - self.probabilities[:, None] @ self.loss.features

    @cached_property
    def _covariances(self) -> Floats:
        return (self._advantages * self.probabilities[..., None]).mT @ self._advantages
