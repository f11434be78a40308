"""The loss of a sampled model.

    loss(theta) = sum over episodes of weight * (V(start) - theta @ totals)

Transitions are deterministic and starts are observed, so the negative log-likelihood and the
Min-Max loss of Schlaginhaufen and Kamgarpour (arXiv 2605.14599) are the same convex function.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import numpy as np

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.loss import (
    Evaluation,
    FeasibilityCut,
    GroupScores,
    Loss,
    LossInfo,
    Method,
    RankAnalysis,
)
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.models.sampled.draws import Draws
from fastirl.models.sampled.spec import SampledSpec
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import FitError


@dataclass(frozen=True, eq=False)
class SampledLoss(Loss):
    """The soft values of the observed starts, minus the rewards of the observed totals."""

    draws: Draws
    """The draws of the G observed starts."""
    names: tuple[str, ...]
    is_observed_start: Bools
    """For each start of the model, whether it has episodes of positive weight."""
    start_counts: Floats
    """(G,): the total weight of the episodes from each start."""
    start_indices: Ints
    """(episode_count,): each episode's start in `draws`."""
    totals: Floats
    """(episode_count, d): in nats, minus the center of the episode's start."""
    observed_feature_totals: Floats
    """(d,): the weighted sum of `totals`."""
    decision_count: float
    normalizer: float

    @classmethod
    def from_episodes(cls, spec: SampledSpec, episodes: Episodes, method: Method) -> Self:
        """Return the loss of `episodes`, raising `InputError` if a start has no draws."""
        starts, weights = spec.encode_starts(episodes), episodes.weights
        totals = episodes.action_sequences.entries.reshape(len(starts), -1) / spec.temperature
        totals = totals - spec.draws.centers[starts]
        counts = np.bincount(starts, weights, len(spec.starts)).astype(float)
        is_observed = counts > 0
        return cls(
            draws=spec.draws.select_starts(is_observed),
            names=spec.names,
            is_observed_start=is_observed,
            start_counts=counts[is_observed],
            # An episode of weight 0 may have an excluded start; its score is never used.
            start_indices=np.maximum(np.cumsum(is_observed) - 1, 0)[starts],
            totals=totals,
            observed_feature_totals=weights @ totals,
            decision_count=float(counts.sum()),
            normalizer=compute_loss_normalizer(episodes, method, spec.temperature),
        )

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.observed_feature_totals)

    @property
    @override
    def info(self) -> LossInfo:
        hessian_cost = 1 + self.parameter_count / 10
        return LossInfo(
            self.decision_count, self.normalizer, is_convex=True, hessian_cost=hessian_cost
        )

    @override
    def evaluate(self, theta: Floats) -> SampledEvaluation:
        return SampledEvaluation(self, theta)

    @override
    def analyze_rank(self) -> RankAnalysis:
        # Along a null direction the loss is linear, so a nonzero slope makes it unbounded below.
        null_space = self._rank_analysis.null_space
        expected_totals = self.start_counts @ self.draws.build_uniform_distribution().means
        residuals = (self.observed_feature_totals - expected_totals) @ null_space
        scales = np.abs(self.totals).max(axis=0) + 1e-3 * np.abs(self.draws.centers).max(axis=0)
        tolerances = 1e-6 * self.decision_count * (scales @ np.abs(null_space))
        is_unmatched = np.abs(residuals) > tolerances
        if is_unmatched.any():
            feature_indices = np.flatnonzero(null_space[:, is_unmatched].any(axis=1))
            names = ", ".join(self.names[j] for j in feature_indices)
            subject = names if len(feature_indices) == 1 else f"a combination of {names}"
            raise FitError(
                f"Within each start every draw has the same total of {subject}, but the "
                "demonstrations have a different total, so no coefficient can fit them. Take more "
                "draws, or draw from a policy that covers the expert's behavior."
            )
        return self._rank_analysis

    @override
    def change_basis(self, basis: Floats) -> SampledLoss:
        return copy.replace(
            self,
            draws=self.draws.change_basis(basis),
            names=tuple(f"combination {j}" for j in range(basis.shape[1])),
            totals=self.totals @ basis,
            observed_feature_totals=self.observed_feature_totals @ basis,
        )

    @override
    def compute_initial_theta(self) -> Floats:
        # Regress minus the log-weights on the totals, which makes the tilted weights most uniform.
        draws = self.draws
        probabilities = draws.build_uniform_distribution().probabilities
        log_weights = np.where(probabilities > 0, draws.log_weights, 0.0)
        means = np.add.reduceat(probabilities * log_weights, draws.offsets[:-1])
        log_weights -= means.repeat(draws.draw_counts)
        row_weights = self.start_counts.repeat(draws.draw_counts) * probabilities
        cross_covariance = (row_weights * log_weights) @ draws.totals
        factor = self._rank_analysis.information_factor
        scales = np.linalg.norm(factor, axis=0)
        scales[scales == 0] = 1.0
        inverse = np.linalg.pinv(factor / scales, 1e-6) / scales[:, None]
        return -inverse @ (cross_covariance @ inverse)

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        raise FitError("The values overflow. Rescale the features or the temperature.")

    @cached_property
    def _rank_analysis(self) -> RankAnalysis:
        return self.draws.analyze_rank(self.start_counts)


class SampledEvaluation(Evaluation):
    """A sampled loss at one theta."""

    def __init__(self, loss: SampledLoss, theta: Floats) -> None:
        self._loss, self._theta = loss, theta
        self.distribution = loss.draws.compute_tilted_distribution(theta)
        values, observed = self.distribution.values, loss.observed_feature_totals
        value = float(loss.start_counts @ values - theta @ observed)
        self.value = value if np.isfinite(value) else np.inf
        magnitude = loss.start_counts @ (1 + np.abs(values)) + np.abs(theta) @ np.abs(observed)
        self.rounding_error = 1e-14 * float(magnitude)

    @override
    def compute_gradient(self) -> Floats:
        loss = self._loss
        return loss.start_counts @ self.distribution.means - loss.observed_feature_totals

    @override
    def compute_hessian(self) -> Floats:
        return self.distribution.sum_covariances(self._loss.start_counts)

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        loss = self._loss
        counts = np.bincount(loss.start_indices, weights, len(loss.start_counts))
        return self.distribution.sum_covariances(counts.astype(float))

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        loss = self._loss
        values = loss.totals @ self._theta - self.distribution.values[loss.start_indices]
        return sum_segments(values, groups.segment_weights, groups.offsets, groups.segment_episodes)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        starts = self._loss.start_indices[groups.segment_episodes]
        weights = groups.segment_weights * (groups.segment_stops - groups.segment_starts)
        residuals = self._loss.totals[groups.segment_episodes] - self.distribution.means[starts]
        scores = sum_segments(residuals, weights, groups.offsets)
        if not with_information:
            return scores, None
        return scores, sum_segments(self.distribution.covariances, weights, groups.offsets, starts)
