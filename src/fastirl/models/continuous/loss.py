"""The losses of `reward_loss.py` for a reward that is linear in the features."""

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.loss import Evaluation, GroupScores, Loss, LossInfo, Method, RankAnalysis
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups, expand_groups
from fastirl.mdp.features import Features
from fastirl.models.continuous.action_windows import GaussianWindow
from fastirl.models.continuous.markov_chain import (
    MarkovChainApproximation,
    NodeSolution,
    QueryPoints,
)
from fastirl.models.continuous.reward_loss import ContinuousRewardEvaluation, ContinuousRewardLoss
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.numerics import null_space
from fastirl.numerics.segments import sum_segments
from fastirl.numerics.simd import LANE_COUNT
from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class MeshFeatures:
    """The features, in any basis, at the nodes of a chain and at N query points."""

    chain: MarkovChainApproximation
    query_points: QueryPoints
    node_features: Features
    query_features: Floats

    @classmethod
    def from_chain(cls, chain: MarkovChainApproximation, query_points: QueryPoints) -> MeshFeatures:
        """Return the features in their original basis."""
        return cls(chain, query_points, chain.features, query_points.features)

    def change_basis(self, basis: Floats) -> MeshFeatures:
        """Return the features multiplied by `basis`, (d, k)."""
        return MeshFeatures(
            self.chain,
            self.query_points,
            self.node_features.change_basis(basis),
            self.query_features @ basis,
        )

    def compute_advantages(
        self, policy_solution: NodeSolution, probabilities: Floats
    ) -> tuple[Floats, Floats]:
        """Return the features' advantages, (N, B, d), and expected totals, (N, d).

        `probabilities`, (N, B), is the policy at the query points.
        """
        successor_features = policy_solution.compute_successor_features(self.node_features)[
            ..., : self.node_features.feature_count
        ]
        q_features = self.query_features + self.query_points.compute_expectation(successor_features)
        totals = (probabilities[:, None] @ q_features)[:, 0]
        return q_features - totals[:, None], totals

    def analyze_rank(self, weights: Floats) -> RankAnalysis:
        """Return the rank analysis of decisions with `weights`, (N,), under the baseline policy."""
        chain, query_points, rule = self.chain, self.query_points, self.chain.mesh.actions
        node_weights = rule.compute_baseline_weights(
            chain.mesh.states.points, chain.action_nodes[0]
        )
        policy_solution = chain.mdp_solver.evaluate_policy(
            node_weights[None] / node_weights.sum(axis=1, keepdims=True)
        )
        probabilities = rule.compute_baseline_weights(query_points.states, query_points.actions)
        probabilities[:, rule.node_count :] = 0.0
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        action_occupancy = weights[:, None] * probabilities
        advantages, totals = self.compute_advantages(policy_solution, probabilities)
        magnitude = np.sqrt(
            weights @ totals**2 + compute_weighted_gram(advantages, action_occupancy).diagonal()
        )
        magnitude += 1e-3 * self.node_features.max_abs_values * np.sqrt(weights.sum())

        def compute_query_gram(basis: Floats) -> Floats:
            return compute_weighted_gram(advantages @ basis, action_occupancy)

        null_basis, factor = null_space.compute_null_space_and_factor(
            compute_weighted_gram(advantages, action_occupancy), magnitude, compute_query_gram
        )
        if not null_basis.size:
            return RankAnalysis(null_basis, null_basis, factor)
        occupancy = policy_solution.compute_occupancy(
            query_points.propagate_occupancy(action_occupancy, policy_solution),
            np.zeros((1, *node_weights.shape)),
        )

        def compute_node_gram(basis: Floats) -> Floats:
            return policy_solution.compute_advantage_gram(
                self.node_features.change_basis(null_basis @ basis), occupancy
            )[0]

        scale = magnitude @ np.abs(null_basis) * np.sqrt(chain.horizon or 1 / (1 - chain.discount))
        structural = null_space.compute_null_space_and_factor(
            compute_node_gram(np.eye(null_basis.shape[1])), scale, compute_node_gram
        )[0]
        return RankAnalysis(null_basis, null_basis @ structural, factor)


def compute_weighted_gram(advantages: Floats, weights: Floats) -> Floats:
    """Return the (d, d) Gram matrix of (N, B, d) `advantages` with (N, B) `weights`."""
    rows = advantages.reshape(weights.size, -1)
    return (rows.T * weights.ravel()) @ rows


class QueryCache:
    """The most recent query points on one mesh. A bootstrap reuses them with other weights."""

    def __init__(self) -> None:
        self._entry: tuple[tuple[object, ...], QueryPoints] | None = None

    def get_or_build(
        self, key: tuple[object, ...], build: Callable[[], QueryPoints]
    ) -> QueryPoints:
        """Return the cached points if every item of `key` is identical, or else `build()`."""
        entry = self._entry
        if entry is None or not all(map(operator.is_, key, entry[0], strict=True)):
            self._entry = entry = key, build()
        return entry[1]


def build_loss(
    spec: ContinuousSpec, episodes: Episodes, method: Method, cache: QueryCache | None = None
) -> ContinuousLoss:
    """Return the loss of `episodes` on the mesh of `spec`, to which any `cache` must belong."""
    chain, decisions = spec.chain, spec.extract_decisions(episodes)
    # Only Min-Max depends on the start distribution.
    start = spec.start if method == "minmax" else None
    start_states, start_probabilities = (
        spec.discretize_start(start) if start else (decisions.states[:0], np.zeros(0))
    )
    query_points = (cache or QueryCache()).get_or_build(
        (episodes.state_sequences, episodes.action_sequences, episodes.first_step, start),
        lambda: chain.build_query_points(
            np.vstack([decisions.states, start_states]),
            np.pad(decisions.steps, (0, len(start_states))),
            np.pad(decisions.actions, [(0, len(start_states)), (0, 0)], mode="edge"),
        ),
    )
    query_points = copy.replace(query_points, discount=spec.discount)
    return ContinuousLoss(
        ContinuousRewardLoss(chain, query_points, decisions, start_probabilities, method),
        MeshFeatures.from_chain(chain, query_points),
        compute_loss_normalizer(episodes, method, spec.temperature),
    )


@dataclass(frozen=True)
class ContinuousLoss(Loss):
    """The loss of a reward that is linear in the features."""

    reward_loss: ContinuousRewardLoss
    """The same loss as a function of the rewards."""
    features: MeshFeatures
    normalizer: float

    @property
    def decision_count(self) -> float:
        """The total weight of the decisions."""
        return float(self.reward_loss.reward_weights.sum())

    @property
    def is_convex(self) -> bool:
        """True for Min-Max without censored episodes, which fitted values only approximate."""
        return (
            self.reward_loss.use_observed_next_state
            and not self.reward_loss.next_value_weights.any()
        )

    @property
    @override
    def parameter_count(self) -> int:
        return self.features.node_features.feature_count

    @property
    @override
    def info(self) -> LossInfo:
        return LossInfo(self.decision_count, self.normalizer, self.is_convex, self._hessian_cost)

    @property
    def _hessian_cost(self) -> float:
        return 1.5 * self.features.node_features.dense.shape[3] / LANE_COUNT

    @override
    def evaluate(self, theta: Floats) -> ContinuousEvaluation:
        return ContinuousEvaluation(self.reward_loss, self.features, theta)

    @override
    def compute_initial_theta(self) -> Floats:
        query_points, rule = self.features.query_points, self.features.query_points.rule
        if not isinstance(rule, GaussianWindow):
            return super().compute_initial_theta()
        # The value is infinite at 0, so fit the reward to a Gaussian's log density.
        rows = slice(None, None, len(query_points.states) // 50 + 1)
        deviations = query_points.actions[rows] - rule.compute_centers(query_points.states[rows])
        targets = -((deviations / rule.residual_std) ** 2).sum(axis=2) / 2
        features = self.features.query_features[rows]
        differences = (features - features[:, :1]).reshape(targets.size, -1)
        return np.linalg.lstsq(differences, targets.ravel(), 1e-9)[0]

    @override
    def analyze_rank(self) -> RankAnalysis:
        return self.features.analyze_rank(self.reward_loss.reward_weights)

    @override
    def change_basis(self, basis: Floats) -> ContinuousLoss:
        return ContinuousLoss(self.reward_loss, self.features.change_basis(basis), self.normalizer)


class ContinuousEvaluation(ContinuousRewardEvaluation, Evaluation):
    """A continuous model's loss at one theta."""

    def __init__(
        self, reward_loss: ContinuousRewardLoss, features: MeshFeatures, theta: Floats
    ) -> None:
        super().__init__(
            reward_loss,
            features.node_features.compute_rewards(theta)[0],
            features.query_features @ theta,
        )
        self.features = features

    @override
    def compute_gradient(self) -> Floats:
        query_gradient = np.tensordot(self.query_reward_gradient, self.features.query_features, 2)
        return self.features.node_features.compute_totals(self.node_occupancies[1]) + query_gradient

    @override
    def compute_hessian(self) -> Floats:
        node_gram = self.policy_solution.compute_advantage_gram(
            self.features.node_features, self.node_occupancies[0]
        )[0]
        return node_gram + self._compute_query_gram(self.reward_loss.value_weights)

    @override
    def compute_information(self) -> Floats:
        return self._compute_query_gram(self.reward_loss.reward_weights)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        weights, offsets, indices = expand_groups(
            groups, self.reward_loss.observed_decisions.offsets
        )
        scores = sum_segments(self._decision_scores, weights, offsets, indices)
        if not with_information:
            return scores, None
        advantages, weights = (
            self._advantages[0][indices],
            weights * self.reward_loss.decay[indices],
        )
        grams = (advantages * self.query_policy.probabilities[indices, :, None]).swapaxes(
            1, 2
        ) @ advantages
        return scores, sum_segments(grams, weights, offsets)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        offsets = self.reward_loss.observed_decisions.offsets
        return sum_segments(self.observed_log_densities, *expand_groups(groups, offsets))

    @property
    def observed_advantages(self) -> Floats:
        """(N, d): the features' advantages at each observed action."""
        return self._advantages[0][:, -1]

    @property
    def expected_totals(self) -> Floats:
        """(N, d): the features' expected discounted totals from each query point."""
        return self._advantages[1]

    @cached_property
    def _advantages(self) -> tuple[Floats, Floats]:
        return self.features.compute_advantages(
            self.policy_solution, self.query_policy.probabilities
        )

    @cached_property
    def _decision_scores(self) -> Floats:
        """(N, d): each decision's advantage; for Min-Max, plus the effect of transition noise."""
        reward_loss, (advantages, totals) = self.reward_loss, self._advantages
        decisions = reward_loss.observed_decisions
        count = len(decisions.steps)
        scores = advantages[:count, -1]
        if reward_loss.use_observed_next_state:
            differences = self.features.query_features[:count, -1] - totals[:count]
            next_totals = reward_loss.continuation[:, None] * (scores - differences)
            (continuing,) = np.nonzero(~decisions.is_last)
            next_totals[continuing] = reward_loss.chain.discount * totals[continuing + 1]
            scores = reward_loss.decay[:, None] * (differences + next_totals)
        if len(reward_loss.start_probabilities):
            (initial,) = np.nonzero(decisions.is_from_start)
            scores[initial] += (
                totals[initial] - reward_loss.start_probabilities @ totals[len(decisions.steps) :]
            )
        return scores

    def _compute_query_gram(self, weights: Floats) -> Floats:
        """Return the advantages' covariance, summed over query points with `weights`, (N,)."""
        return compute_weighted_gram(
            self._advantages[0], weights[:, None] * self.query_policy.probabilities
        )
