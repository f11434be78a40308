"""The likelihood and Min-Max losses of a tabular model.

Both are a weighted sum of soft values minus a linear term, and differ only in the value weights:

    loss = sum(value_weights * V(theta)) - sum(state_action_counts * reward(theta))
    gradient = sum((mu * policy - state_action_counts) * features)
    hessian = sum(mu * policy * A A')

where mu is the occupancy that the value weights generate, and A the feature advantages. The Fisher
information has `state_counts` in place of mu (Schlaginhaufen and Kamgarpour, arXiv 2605.14599).
"""

import copy
from functools import cached_property, partial
from typing import Self, override

import numpy as np
from scipy import sparse

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.loss import (
    MAX_DENSE_PARAMETERS,
    CurvatureKind,
    CurvatureOperator,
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
from fastirl.mdp import memory_checks
from fastirl.mdp.checkpointing import CheckpointingSolver, compute_checkpoint_segments
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.finite_horizon import FiniteHorizonSolver
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver
from fastirl.mdp.layout import IndexArray, IndexedEpisodes
from fastirl.mdp.solver import InMemoryPolicySolution, MdpSolver, PolicySolution
from fastirl.models.tabular.fitting.centering import (
    center_feature_table,
    drop_unreachable_outliers,
    has_large_offset,
)
from fastirl.models.tabular.fitting.episodes import (
    apply_minmax_weights,
    get_from_start_mask,
    get_initial_states,
    index_episodes,
)
from fastirl.models.tabular.fitting.pseudo_likelihood import estimate_initial_theta
from fastirl.models.tabular.fitting.rank_analysis import analyze_feature_rank
from fastirl.models.tabular.fitting.sufficient_statistics import (
    SufficientStatistics,
    compute_sufficient_statistics,
)
from fastirl.models.tabular.scores.likelihood_kernels import accumulate_log_likelihoods
from fastirl.models.tabular.scores.scorer import TabularScorer
from fastirl.numerics.simd import LANE_COUNT
from fastirl.utils.arrays import Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError, prefix_errors

# The information in this many final steps is cheap, and usually shows what is identified.
_FINAL_STEP_COUNT = 4
# The most entries in the design of the pseudo-likelihood that gives a starting point: 256 MiB.
_MAX_PSEUDO_DESIGN_SIZE = 2**25
# The KL divergence from the observed action frequencies, in nats per decision and per free
# probability of the model, above which the model does not fit.
_MAX_DIVERGENCE_PER_PROBABILITY = 5e-4


def create_mdp_solver(dynamics: Dynamics, is_source_state: Bools | None) -> MdpSolver:
    """Return a solver over the states reachable from `is_source_state`, (T, S); None: all."""
    if dynamics.space.horizon is None:
        return InfiniteHorizonSolver(dynamics, is_source_state)
    return FiniteHorizonSolver(dynamics, is_source_state)


class TabularLoss(Loss):
    """A tabular model bound to episodes.

    `feature_offsets`, (T or 1, d), are the constants that were subtracted from `features`, and
    `start`, (S,), is the initial state distribution, if the model has one.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        features: Features,
        feature_offsets: Floats,
        start: Floats | None,
        episodes: Episodes,
        method: Method,
    ) -> None:
        memory_checks.check_fit_memory(dynamics, features, compute_checkpoint_segments(dynamics))
        self.dynamics, self.method = dynamics, method
        # Only Min-Max depends on the initial state distribution.
        self.start = start if method == "minmax" else None
        is_time_varying = max(features.step_count, len(dynamics.scaled_reward_offset)) > 1
        partition_statistics = (
            self._compute_partition_statistics(partition, is_time_varying=is_time_varying)
            for partition in episodes.iter_partitions()
        )
        self.state_action_counts, self.state_counts, self.value_weights = next(partition_statistics)
        for statistics in partition_statistics:
            self.state_action_counts += statistics.state_action_counts
            self.state_counts += statistics.state_counts
            self.value_weights += statistics.value_weights
        # Hessian-vector products square a large offset, which leaves no digits for the variation.
        self.is_matrix_free = (
            features.feature_count > MAX_DENSE_PARAMETERS
            and not has_large_offset(features, dynamics)
        )
        if self.is_matrix_free and sparse.issparse(self.value_weights):
            # Hessian-vector products need the whole policy in memory, without checkpointing.
            memory_checks.check_solve_memory(dynamics, features)
            self.state_counts = self.state_counts.toarray()
            self.value_weights = self.value_weights.toarray()
        self.normalizer = compute_loss_normalizer(episodes, method, dynamics.temperature)
        self.decision_count = float(self.state_counts.sum())
        self._value_indices, self._nonzero_value_weights = _find_nonzero_entries(self.value_weights)
        self.is_convex = bool(
            self._nonzero_value_weights.min(initial=0.0) >= -1e-12 * self.decision_count
        )
        self.mdp_solver = self._build_mdp_solver()
        self._set_features(features, feature_offsets)
        reward_offsets = np.where(dynamics.is_allowed, dynamics.scaled_reward_offset, 0.0)
        self._observed_offset_total = float((self.state_action_counts * reward_offsets).sum())

    @property
    @override
    def parameter_count(self) -> int:
        return self.features.feature_count

    @property
    @override
    def info(self) -> LossInfo:
        return LossInfo(
            self.decision_count,
            self.normalizer,
            self.is_convex,
            self._hessian_cost,
            self.is_matrix_free,
            *self._search_thresholds,
        )

    @override
    def evaluate(self, theta: Floats) -> TabularEvaluation:
        return self.evaluate_rewards(
            self.features.compute_rewards(theta), theta * self.observed_feature_totals
        )

    def evaluate_rewards(self, rewards: Floats, observed_terms: Floats) -> TabularEvaluation:
        """Return the loss for `rewards` in nats, which broadcast to (T, S, A).

        `observed_terms` are any terms whose sum is sum(state_action_counts * rewards).
        """
        solution = self.mdp_solver.solve_optimal(self.dynamics.scaled_reward_offset + rewards)
        if solution is None:
            return TabularEvaluation(self, None, np.inf, 0.0)
        values = solution.get_values(self._value_indices) * self._nonzero_value_weights
        constants = solution.gain * self.decision_count, -self._observed_offset_total
        terms = np.append(-observed_terms, constants)
        value = float(values.sum() + terms.sum())
        magnitude = np.abs(values).sum() + np.abs(terms).sum() + self.decision_count
        return TabularEvaluation(self, solution, value, 1e-14 * magnitude)

    @override
    def compute_initial_theta(self) -> Floats:
        solver, features, theta = self.mdp_solver, self.features, None
        if (
            isinstance(solver, InfiniteHorizonSolver)
            and 0 < solver.discount < 1
            and self.method == "mle"
            and not (solver.linear_system.is_iterative or self.is_matrix_free)
            and 0 < self.state_action_counts.size * features.width <= _MAX_PSEUDO_DESIGN_SIZE
            and self.decision_count > 0
        ):
            theta = estimate_initial_theta(solver, features, self.state_action_counts[0])
        return np.zeros(self.parameter_count) if theta is None else theta

    @override
    def analyze_rank(self) -> RankAnalysis:
        return analyze_feature_rank(
            self.mdp_solver, self.features, self.feature_offsets, self.state_counts
        )

    @override
    def center_features(self) -> Self:
        mean = self.observed_feature_totals / self.decision_count
        features = drop_unreachable_outliers(self.features, self.mdp_solver)
        features, offsets = center_feature_table(features, mean, self.mdp_solver, self.dynamics)
        if features is self.features:
            return self
        return self._with_features(features, self.feature_offsets + offsets)

    @override
    def change_basis(self, basis: Floats) -> Self:
        return self._with_features(self.features.change_basis(basis), self.feature_offsets @ basis)

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        assert isinstance(self.mdp_solver, InfiniteHorizonSolver)  # a horizon keeps values finite
        rewards = self.dynamics.scaled_reward_offset + self.features.compute_rewards(theta)
        return self.mdp_solver.find_feasibility_cut(rewards, self.features)

    @override
    def get_feature_scales(self) -> Floats:
        return self.features.scales

    @override
    def get_baseline_curvature(self, seed: int) -> CurvatureOperator:
        if not self.is_matrix_free:
            return super().get_baseline_curvature(seed)
        solution = self.mdp_solver.solve_baseline(np.random.default_rng(seed))
        assert isinstance(solution, InMemoryPolicySolution)  # matrix-free losses do not checkpoint
        occupancy = np.zeros((self.features.step_count, *self.features.state_action_shape))
        solution.compute_occupancy(self.state_counts, occupancy)
        occupancy *= self.decision_count / occupancy.sum()
        curvature = self.build_curvature(solution, self.state_counts, occupancy)
        step_count = len(self.state_counts)
        if step_count < 3 * _FINAL_STEP_COUNT:
            return curvature
        # The information in the last decisions depends on no earlier step.
        final_steps = solution.restrict_steps(step_count - _FINAL_STEP_COUNT, step_count)
        return curvature._replace(
            partial_matvec=partial(self._multiply_curvature, final_steps, self.state_counts)
        )

    def build_curvature(
        self,
        solution: InMemoryPolicySolution,
        state_weights: Floats,
        state_action_occupancy: Floats,
    ) -> CurvatureOperator:
        """Return the Gram operator for `state_weights`, (T, S).

        `state_action_occupancy`, (T or 1, S, A), is used only for the preconditioner.
        """
        counts = self.state_action_counts
        if len(counts) != len(state_action_occupancy):
            counts = counts.sum(axis=0)
        weights = (np.abs(state_action_occupancy) + counts) / 2
        return CurvatureOperator(
            partial(self._multiply_curvature, solution, state_weights),
            self.features.estimate_centered_squares(weights),
        )

    def index_partition(self, partition: Episodes) -> tuple[IndexedEpisodes, Bools]:
        """Return the weighted episodes, and the (n,) mask of those observed from the start."""
        indexed = index_episodes(partition, self.dynamics)
        if self.method == "minmax":
            indexed = apply_minmax_weights(indexed, partition, self.dynamics)
        return indexed, get_from_start_mask(partition, self.dynamics)

    @property
    def _hessian_cost(self) -> float:
        solver = self.mdp_solver
        if isinstance(solver, InfiniteHorizonSolver) and not solver.linear_system.is_iterative:
            return 0.5  # the factorizations dominate
        vector_count = self.features.width // LANE_COUNT
        return vector_count + vector_count * min(vector_count + 1, 8) / 4

    @cached_property
    def _search_thresholds(self) -> tuple[float, float]:
        """The thresholds of `LossInfo`: the loss of the observed action frequencies, plus margins.

        Both are proportional to the counts, so the search does not depend on their scale.
        """
        counts = self.state_action_counts
        action_count = counts.shape[-1]
        divergence = _MAX_DIVERGENCE_PER_PROBABILITY * counts.size * (1 - 1 / action_count)
        if self.is_convex or divergence >= np.log(action_count):
            return np.inf, np.inf
        totals, is_observed = counts.sum(axis=-1, keepdims=True), counts > 0
        frequencies = (counts / np.where(totals > 0, totals, 1.0))[is_observed]
        saturated_loss = -float(counts[is_observed] @ np.log(frequencies))
        margin = divergence * self.decision_count
        # Twice the expected excess of a correct model, if the smallest count is one decision.
        noise_margin = np.count_nonzero(totals) * (action_count - 1) * counts[is_observed].min()
        return saturated_loss + margin, saturated_loss + max(margin, float(noise_margin))

    def _build_mdp_solver(self) -> MdpSolver:
        """Return a solver over the states that are reachable from those in the loss."""
        is_source_state = np.zeros(self.value_weights.shape, bool)
        is_source_state.ravel()[self._value_indices] = True
        is_source_state.ravel()[_find_nonzero_entries(self.state_counts)[0]] = True
        if self.start is not None:
            is_source_state[0] |= self.start > 0
        if sparse.issparse(self.value_weights):
            return CheckpointingSolver(self.dynamics, is_source_state)
        return create_mdp_solver(self.dynamics, is_source_state)

    def _set_features(self, features: Features, feature_offsets: Floats) -> None:
        self.features, self.feature_offsets = features, feature_offsets
        self.observed_feature_totals = features.compute_totals(self.state_action_counts)

    def _with_features(self, features: Features, feature_offsets: Floats) -> Self:
        """Return a loss with other features that shares the statistics and the solver."""
        loss = copy.copy(self)
        loss._set_features(features, feature_offsets)
        return loss

    def _multiply_curvature(
        self, solution: InMemoryPolicySolution, state_weights: Floats, vector: Floats
    ) -> Floats:
        return solution.multiply_gram(self.features, state_weights, vector[:, None])[0][:, 0]

    def _compute_partition_statistics(
        self, partition: Episodes, *, is_time_varying: bool
    ) -> SufficientStatistics:
        """Return the statistics of one partition, and keep its episodes for the scores."""
        with prefix_errors(partition.partition_name):
            self.episodes, self.is_from_start = self.index_partition(partition)
            statistics = compute_sufficient_statistics(
                self.episodes, self.dynamics, is_time_varying=is_time_varying
            )
            weights = statistics.value_weights
            if self.method == "minmax" and partition.is_population:
                # Its single decisions form episodes, whose values telescope to the first.
                weights = _add_to_first_step(0 * weights, self._count_initial_states(partition)[1])
            if self.start is not None:
                correction = self._compute_start_correction(self.start, partition)
                weights = _add_to_first_step(weights, correction)
        return statistics._replace(value_weights=weights)

    def _count_initial_states(self, partition: Episodes) -> tuple[IndexArray, Floats]:
        """Return the first states of the episodes observed from the start, and their counts."""
        states = get_initial_states(self.episodes, self.is_from_start)
        weights = np.broadcast_to(partition.compact.weights, len(partition))[self.is_from_start]
        return states, np.bincount(states, weights, len(self.dynamics.is_nonterminal)).astype(float)

    def _compute_start_correction(self, start: Floats, partition: Episodes) -> Floats:
        """Return the value weights, (S,), that replace the observed first states by `start`."""
        states, counts = self._count_initial_states(partition)
        if counts[start == 0].any():
            episode = np.flatnonzero(self.is_from_start)[find_first_true(start[states] == 0)]
            sequences = partition.state_sequences
            index = int(sequences.offsets[episode])
            raise InputError(
                f"In {partition.format_location(sequences, index)}, the first state is "
                f"{sequences.format_entry(index)}, which has probability 0 under the model's "
                "`start`. Correct one of them, or leave `start` out to use the observed ones."
            )
        return (counts.sum() * start - counts) * self.dynamics.is_nonterminal


class TabularEvaluation(Evaluation):
    """A tabular loss at one theta. `solution` is None if the value is infinite."""

    def __init__(
        self,
        loss: TabularLoss,
        solution: PolicySolution | None,
        value: float,
        rounding_error: float,
    ) -> None:
        self.loss_function, self.value, self.rounding_error = loss, value, rounding_error
        if solution is not None:
            self.policy_solution = solution

    @property
    def state_occupancy(self) -> Floats:
        """(T, S): the discounted occupancy that the value weights generate."""
        return self._occupancies[0]

    @property
    def state_action_occupancy(self) -> Floats:
        """(T or 1, S, A): that occupancy by action; summed over steps unless features vary."""
        return self._occupancies[1]

    @property
    def has_advantage_scores(self) -> bool:
        """Whether a group's score is the sum of the feature advantages of its decisions."""
        return self.loss_function.method == "mle"

    @cached_property
    def scorer(self) -> TabularScorer:
        """Computes the scores of the loss's episodes."""
        return self._build_scorer(self.loss_function.episodes, self.loss_function.is_from_start)

    @override
    def compute_gradient(self) -> Floats:
        loss = self.loss_function
        expected_totals = loss.features.compute_totals(self.state_action_occupancy)
        return expected_totals - loss.observed_feature_totals

    @override
    def compute_hessian(self) -> Floats:
        loss = self.loss_function
        return self.policy_solution.compute_advantage_gram(
            loss.features, self.state_occupancy, use_cache=loss.method == "mle"
        )[0]

    @override
    def compute_information(self) -> Floats:
        loss = self.loss_function
        return self.policy_solution.compute_advantage_gram(
            loss.features, loss.state_counts, use_cache=True
        )[0]

    @override
    def get_curvature_operator(self, kind: CurvatureKind) -> CurvatureOperator:
        loss, solution = self.loss_function, self.policy_solution
        if not loss.is_matrix_free:
            return super().get_curvature_operator(kind)
        assert isinstance(solution, InMemoryPolicySolution)  # matrix-free losses do not checkpoint
        weights = loss.state_counts if kind == "information" else self.state_occupancy
        return loss.build_curvature(solution, weights, self.state_action_occupancy)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        return self.scorer.compute_scores(groups, with_information=with_information)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        totals = np.zeros(len(groups.offsets) - 1)
        policy = self.policy_solution.policy
        accumulate_log_likelihoods(self.scorer.episodes, groups, policy, totals)
        return totals

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        occupancy = self.compute_weighted_occupancy(weights)[0]
        features = self.loss_function.features
        return self.policy_solution.compute_advantage_gram(features, occupancy, use_cache=True)[0]

    def compute_weighted_occupancy(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return `state_occupancy` and the (T, S, A) decision counts under episode `weights`."""
        loss = self.loss_function
        counts, state_counts, sources = compute_sufficient_statistics(
            loss.episodes._replace(weights=weights), loss.dynamics
        )
        if sparse.issparse(sources) and not sparse.issparse(loss.value_weights):
            sources = sources.toarray()
        unused = np.zeros((1, *loss.features.state_action_shape))
        return self.policy_solution.compute_occupancy(sources, unused, state_counts.sum()), counts

    @override
    def sum_low_leverage_products(
        self, groups: Groups, multiplicities: Floats, shares: Floats, whitening: Floats
    ) -> tuple[Floats, Ints] | None:
        def compute_batch_scores(batch: Groups) -> Floats:
            return self.compute_scores(batch, with_information=False)[0]

        score_function = None if self.has_advantage_scores else compute_batch_scores
        return self.scorer.sum_low_leverage_products(
            groups, multiplicities, shares, whitening, self.gradient, score_function
        )

    @override
    def with_partition(self, partition: Episodes) -> Self:
        return self._with_scorer(self._build_scorer(*self.loss_function.index_partition(partition)))

    @cached_property
    def _occupancies(self) -> tuple[Floats, Floats]:
        loss = self.loss_function
        pair_occupancy = np.zeros((loss.features.step_count, *loss.features.state_action_shape))
        state_occupancy = self.policy_solution.compute_occupancy(
            loss.value_weights, pair_occupancy, loss.decision_count
        )
        return state_occupancy, pair_occupancy

    def _build_scorer(self, episodes: IndexedEpisodes, is_from_start: Bools) -> TabularScorer:
        loss = self.loss_function
        return TabularScorer(
            self.policy_solution, loss.dynamics, loss.features, loss.start, episodes, is_from_start
        )

    def _with_scorer(self, scorer: TabularScorer) -> Self:
        """Return an evaluation with another scorer that shares the cached derivatives."""
        evaluation = copy.copy(self)
        evaluation.scorer = scorer
        return evaluation


def _find_nonzero_entries(table: Floats | sparse.csr_array) -> tuple[Ints, Floats]:
    """Return the flat indices and the values of the nonzero entries of a (T, S) table."""
    if isinstance(table, np.ndarray):
        indices = np.flatnonzero(table != 0)
        return indices, table.ravel()[indices]
    entries = table.tocoo()
    return entries.row * np.int64(table.shape[1]) + entries.col, entries.data


def _add_to_first_step(
    table: Floats | sparse.csr_array, change: Floats
) -> Floats | sparse.csr_array:
    """Return a (T, S) table with `change`, (S,), added to step 0; in place if it is dense."""
    if isinstance(table, np.ndarray):
        table[0] += change
        return table
    return table + sparse.eye_array(table.shape[0], 1).tocsr() @ sparse.csr_array(change[None])
