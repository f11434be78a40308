"""The loss of the conditional logit model (McFadden 1974).

With x[i, j] the features of alternative j of case i, y[i] the choice and w[i] the weight,

    p[i, j] = exp(x[i, j] @ theta) / sum_k exp(x[i, k] @ theta),    m[i] = sum_j p[i, j] x[i, j]
    loss = -sum_i w[i] log p[i, y[i]],                    gradient = -sum_i w[i] (x[i, y[i]] - m[i])
    hessian = sum_ij w[i] p[i, j] (x[i, j] - m[i]) (x[i, j] - m[i])'

There are no transitions, so the Min-Max loss is the same function.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np

from fastirl.base.loss import Evaluation, GroupScores, Loss, LossInfo, RankAnalysis
from fastirl.data.groups import Groups, expand_groups
from fastirl.models.logit import kernels
from fastirl.models.logit.spec import ChoiceSets, allocate_features
from fastirl.numerics.null_space import compute_null_space_and_factor
from fastirl.numerics.simd import (
    LANE_COUNT,
    aligned_empty,
    aligned_zeros,
    compute_column_max_abs,
    symmetrize_gram,
)
from fastirl.utils.arrays import Floats, Ints

_MIN_BUFFER_ROWS = 128


def compute_choice_probabilities(
    features: Floats, offsets: Ints, theta: Floats, rows: Ints
) -> tuple[Floats, Floats, Floats]:
    """Return p, (R,); and the terms of log p = utility - log_total, for `rows` and by case."""
    padded, utilities = np.zeros(features.shape[1]), np.empty(len(features))
    padded[: len(theta)] = theta
    kernels.compute_relative_utilities(
        features, offsets, padded, utilities, kernels.get_width_tag(features)
    )
    selected, totals = utilities[rows], np.empty(len(offsets) - 1)
    kernels.normalize_cases(utilities, offsets, totals)
    return utilities, selected, totals


@dataclass(frozen=True, eq=False)
class LogitLoss(Loss):
    """Minus the log-likelihood of m decisions, each of which is made in one of the `sets`."""

    sets: ChoiceSets
    features: Floats
    """(R, width): padded."""
    feature_count: int
    cases: Ints
    """(m,)."""
    chosen_rows: Ints
    """(m,)."""
    weights: Floats
    """(m,)."""
    episode_offsets: Ints
    normalizer: float

    @property
    @override
    def parameter_count(self) -> int:
        return self.feature_count

    @cached_property
    @override
    def info(self) -> LossInfo:
        # The pass that computes the gradient of few features gives the Hessian too.
        hessian_cost = 0.1 if self.is_narrow else self.features.shape[1] / (2 * LANE_COUNT)
        return LossInfo(float(self.weights.sum()), self.normalizer, True, hessian_cost)

    @property
    def is_narrow(self) -> bool:
        """Whether the Hessian costs little more than the gradient."""
        return self.features.shape[1] <= 2 * LANE_COUNT

    @override
    def evaluate(self, theta: Floats) -> LogitEvaluation:
        return LogitEvaluation(self, theta) if theta.any() else self._uniform_evaluation

    @override
    def analyze_rank(self) -> RankAnalysis:
        gram, decision_count = self._uniform_evaluation.hessian, self.info.decision_count
        # Features keep the rounding error of the constants that cancel within a case.
        maxima = compute_column_max_abs(self.features)[: self.feature_count]
        magnitudes = np.sqrt(np.maximum(gram.diagonal(), 1e-8 * decision_count * maxima**2))
        null_space, factor = compute_null_space_and_factor(
            gram, magnitudes, lambda basis: self.change_basis(basis)._uniform_evaluation.hessian
        )
        return RankAnalysis(null_space, null_space, factor)

    @override
    def change_basis(self, basis: Floats) -> Self:
        values = self.features[:, : self.feature_count]
        features = allocate_features(len(values), basis.shape[1])
        origins = values[self.sets.offsets[:-1]].repeat(self.sets.sizes, axis=0)
        features[:, : basis.shape[1]] = (values - origins) @ basis
        return replace(self, features=features, feature_count=basis.shape[1])

    @cached_property
    def _uniform_evaluation(self) -> LogitEvaluation:
        """The evaluation at 0, which the rank analysis and the solver's first step share."""
        # The copy avoids a reference cycle, which would keep the arrays alive.
        return LogitEvaluation(replace(self), np.zeros(self.feature_count))


class LogitEvaluation(Evaluation):
    """A logit loss at one theta."""

    def __init__(self, loss: LogitLoss, theta: Floats) -> None:
        self._loss = loss
        self.probabilities, utilities, log_totals = compute_choice_probabilities(
            loss.features, loss.sets.offsets, theta, loss.chosen_rows
        )
        self._log_probabilities = np.subtract(utilities, log_totals[loss.cases], out=utilities)
        value = -float(loss.weights @ self._log_probabilities)
        self.value = value if np.isfinite(value) else np.inf
        self.rounding_error = 1e-14 * (self.value + loss.info.decision_count)

    @override
    def compute_gradient(self) -> Floats:
        scores, hessians = self._sum_decisions(self._loss.weights, self._loss.is_narrow)
        if hessians is not None:
            self.hessian = hessians[0]
        return -scores[0]

    @override
    def compute_hessian(self) -> Floats:
        scores, hessians = self._sum_decisions(self._loss.weights, True)
        assert hessians is not None
        self.gradient = -scores[0]
        return hessians[0]

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        hessians = self._sum_decisions(weights.repeat(np.diff(self._loss.episode_offsets)), True)[1]
        assert hessians is not None
        return hessians[0]

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        return self._sum_groups(*self._expand_groups(groups), with_information)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        weights, offsets, decisions = self._expand_groups(groups)
        # The appended term lets the last group be empty; `reduceat` mishandles the others.
        terms = np.append(weights * self._log_probabilities[decisions], 0.0)
        return np.add.reduceat(terms, offsets[:-1]) * (offsets[1:] > offsets[:-1])

    @override
    def sum_low_leverage_products(
        self, groups: Groups, multiplicities: Floats, shares: Floats, whitening: Floats
    ) -> tuple[Floats, Ints] | None:
        loss, rank, group_count = self._loss, whitening.shape[1], len(multiplicities)
        if loss.feature_count > LANE_COUNT or len(groups.segment_weights) != group_count:
            return None
        weights, _, decisions = self._expand_groups(groups)
        if (
            len(decisions) != group_count
            or not (groups.segment_stops > groups.segment_starts).all()
        ):
            return None
        padded = np.zeros((len(whitening), LANE_COUNT))
        padded[:, :rank] = whitening
        is_high_leverage, products = np.empty(group_count, bool), np.zeros((LANE_COUNT,) * 2)
        kernels.accumulate_low_leverage_products(
            loss.features,
            loss.sets.offsets,
            self.probabilities,
            loss.cases,
            loss.chosen_rows,
            weights,
            decisions,
            multiplicities,
            shares,
            self.gradient @ padded,
            padded,
            aligned_empty(len(loss.sets.actions), LANE_COUNT),
            aligned_empty(_MIN_BUFFER_ROWS, LANE_COUNT),
            is_high_leverage,
            products,
        )
        return products[:rank, :rank], np.flatnonzero(is_high_leverage)

    def _expand_groups(self, groups: Groups) -> tuple[Floats, Ints, Ints]:
        offsets = self._loss.episode_offsets
        if (groups.segment_stops - groups.segment_starts == 1).all():
            decisions = offsets[groups.segment_episodes] + groups.segment_starts
            return groups.segment_weights, groups.offsets, decisions
        return expand_groups(groups, offsets)

    def _sum_decisions(self, weights: Floats, with_information: bool) -> GroupScores:
        offsets, decisions = np.array([0, len(weights)]), np.arange(len(weights))
        return self._sum_groups(weights, offsets, decisions, with_information)

    def _sum_groups(
        self, weights: Floats, offsets: Ints, decisions: Ints, with_information: bool
    ) -> GroupScores:
        loss, group_count = self._loss, len(offsets) - 1
        width, row_count = loss.features.shape[1], max(_MIN_BUFFER_ROWS, len(loss.sets.actions))
        scores = aligned_zeros(group_count, width)
        grams = aligned_zeros(group_count * with_information, width, width)
        kernels.accumulate_scores(
            loss.features,
            loss.sets.offsets,
            self.probabilities,
            loss.cases,
            loss.chosen_rows,
            np.ascontiguousarray(weights, float),
            offsets,
            decisions,
            aligned_empty(row_count, width),
            np.empty(row_count),
            scores,
            grams,
            kernels.get_width_tag(loss.features),
        )
        count = loss.feature_count
        return scores[:, :count], symmetrize_gram(grams, count) if with_information else None
