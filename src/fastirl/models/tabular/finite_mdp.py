"""A tabular spec as a `FiniteMdp`: the sweeps over any policy that `compare` and `theory` use."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.diagnostics import Divergences
from fastirl.base.finite_mdp import DecisionIndices, FiniteMdp, OutcomeCounts, VarianceDecomposition
from fastirl.base.loss import RankAnalysis
from fastirl.base.model import Model
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Demonstrations
from fastirl.mdp import policies
from fastirl.mdp.kernels import policy_sweeps
from fastirl.mdp.policies import TabularPolicy
from fastirl.mdp.policy_evaluation import (
    InfiniteHorizonEvaluator,
    PolicyEvaluator,
    broadcast_to_pairs,
)
from fastirl.mdp.solver import MdpSolver
from fastirl.mdp.space import validate_finite_table
from fastirl.models.tabular.binding import check_rollout_transitions
from fastirl.models.tabular.fitting.episodes import get_from_start_mask, index_episodes
from fastirl.models.tabular.fitting.loss import create_mdp_solver
from fastirl.models.tabular.fitting.rank_analysis import analyze_feature_rank
from fastirl.models.tabular.simulation import build_sequences, simulate_episodes
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import TabularSpec
from fastirl.numerics.simd import aligned_zeros, symmetrize_gram
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Seed

_ROW_BUFFER_SIZE = 128


class TabularMdp(FiniteMdp[TabularPolicy]):
    """The finite-MDP view of `spec`. `build_model` turns a derived spec into a model."""

    def __init__(self, spec: TabularSpec, build_model: Callable[[TabularSpec], Model]) -> None:
        self.spec, self.dynamics, self.shape = spec, spec.dynamics, spec.space.shape
        self.horizon, self.discount = spec.space.horizon, spec.dynamics.discount
        self.temperature = spec.temperature
        self.is_allowed, self.log_reference = spec.dynamics.is_allowed, spec.dynamics.log_reference
        evaluator_type = PolicyEvaluator if self.horizon else InfiniteHorizonEvaluator
        self.evaluator = evaluator_type(spec.dynamics)
        self._build_model = build_model

    @property
    @override
    def start(self) -> Floats:
        if self.spec.start is None:
            raise InputError(
                "This needs a start distribution, which says where episodes begin. Give the model "
                "a `start`, or pass a fit, which uses the first states of its demonstrations."
            )
        return self.spec.start

    @property
    @override
    def has_start(self) -> bool:
        return self.spec.start is not None

    @cached_property
    @override
    def is_reachable(self) -> Bools:
        if not self.has_start:
            return np.broadcast_to(self.dynamics.has_action, self.shape[:2])
        return self._reachable_solver.schedule.to_mask(self.shape[1])

    @property
    @override
    def is_deterministic(self) -> bool:
        return bool(np.diff(self.dynamics.transitions.offsets).max() <= 1)

    def analyze_rank(self) -> RankAnalysis:
        """Return the directions of theta that change no behavior in any reachable state."""
        spec = self.spec
        return analyze_feature_rank(
            self._reachable_solver, spec.features, spec.feature_offsets, 1.0 * self.is_reachable
        )

    @override
    def validate_table(self, values: object, name: str) -> Floats:
        space = self.spec.space
        table = space.validate_table(policies.align_table_labels(values, space, name), name)
        return broadcast_to_pairs(
            validate_finite_table(table, self.is_allowed, space, name), self.shape
        )

    @override
    def format_location(self, index: tuple[int, ...]) -> str:
        return self.spec.space.format_location(self.shape, index)

    @override
    def replace_reward(self, reward: object) -> Model:
        spec = self.spec.with_reward_table(self.validate_table(reward, "reward") / self.temperature)
        scaled_offset = np.where(self.is_allowed, self.log_reference, -np.inf)
        dynamics = replace(self.dynamics, scaled_reward_offset=scaled_offset)
        return self._build_model(replace(spec, dynamics=dynamics))

    @override
    def compute_rewards(self, theta: Floats) -> Floats:
        offset = np.where(
            self.is_allowed, self.dynamics.scaled_reward_offset - self.log_reference, 0.0
        )
        return self.combine_features(theta) + self.temperature * offset

    @override
    def combine_features(self, direction: Floats) -> Floats:
        return combine_features(self.spec, direction)

    @override
    def validate_policy(self, policy: object, name: str) -> TabularPolicy:
        if not isinstance(policy, Solution):
            table = policies.align_policy(*_unpack_policy(policy), self.dynamics, name)
            return TabularPolicy(policies.validate_policy(table, self.dynamics, name))
        solution, source = policy, policy.dynamics
        if source is self.dynamics:
            return _to_tabular_policy(solution)

        def align_table(table: Floats) -> Floats:
            table = table if source.space.horizon else table[0]
            return policies.align_policy(table, source, self.dynamics, name)

        def compute_log_probabilities() -> Floats:
            table = np.broadcast_to(align_table(_compute_log_policy(solution)), self.shape)
            return np.where(self.is_allowed, table, -np.inf)

        probabilities = align_table(solution.policy_solution.policy)
        return TabularPolicy(
            policies.validate_policy(probabilities, self.dynamics, name),
            compute_log_probabilities=compute_log_probabilities,
        )

    @override
    def build_baseline_policy(self) -> TabularPolicy:
        solution = self.evaluator.mdp_solver.solve_baseline()
        return TabularPolicy(solution.policy, solution)

    @override
    def solve_optimal(self, reward: Floats, temperature: float) -> tuple[TabularPolicy, Floats]:
        if not temperature:
            return self.evaluator.solve_hard_optimal(reward)
        offset = np.where(self.is_allowed, reward / temperature + self.log_reference, -np.inf)
        dynamics = replace(self.dynamics, scaled_reward_offset=offset, temperature=temperature)
        solution = Solution(replace(self.spec, dynamics=dynamics), np.zeros(len(self.spec.names)))
        return _to_tabular_policy(solution), solution.values.reshape(self.shape[:2])

    @override
    def evaluate_policy(
        self, policy: TabularPolicy, reward: Floats, temperature: float = 0.0
    ) -> tuple[Floats, Floats]:
        return self.evaluator.evaluate_policy(policy, reward, temperature)

    @override
    def shape_reward(self, reward: Floats, values: Floats) -> Floats:
        return self.evaluator.run_backup(
            policy_sweeps.BACKUP_FIXED, reward, self.evaluator.pad_values(values)
        )

    @override
    def compute_state_occupancy(
        self, policy: TabularPolicy, discount: float | None = None
    ) -> Floats:
        if discount and not self.discount:
            check_rollout_transitions(self.spec)
        return self.evaluator.compute_state_occupancy(
            policy, self.start, self.discount if discount is None else discount
        )

    @override
    def simulate_episodes(
        self, policy: TabularPolicy, episodes: int, seed: Seed, steps: int | None
    ) -> Demonstrations:
        check_rollout_transitions(self.spec)
        return simulate_episodes(
            self.dynamics, policy.probabilities, self.start, episodes, seed, steps
        )

    @override
    def compute_feature_mean(self, policy: TabularPolicy) -> Floats:
        features, evaluator = self.spec.features, self.evaluator
        pair_occupancy = np.zeros((features.step_count, *features.state_action_shape))
        state_occupancy = evaluator.compute_occupancy(
            evaluator.restrict_to_reachable(policy, self.start), self.start[None], pair_occupancy
        )
        offset_totals = state_occupancy.sum(axis=1) @ self.spec.feature_offsets
        return self.temperature * (features.compute_totals(pair_occupancy) + offset_totals)

    @override
    def compute_feature_mean_jvp(
        self, policy: TabularPolicy, state_occupancy: Floats, change: Floats
    ) -> Floats:
        features, evaluator = self.spec.features, self.evaluator
        pair_occupancy = np.zeros((features.step_count, *features.state_action_shape))
        inflow = evaluator.pad_values()
        evaluator.propagate_occupancy(
            change, state_occupancy, inflow, pair_occupancy, self.discount
        )
        sources = inflow[:-1] if self.horizon else inflow[1:]
        evaluator.compute_occupancy(policy, sources, pair_occupancy)
        return self.temperature * features.compute_totals(pair_occupancy)

    @override
    def decompose_feature_covariance(
        self, policy: TabularPolicy, baseline: TabularPolicy | None = None
    ) -> VarianceDecomposition:
        features, evaluator, start = self.spec.features, self.evaluator, self.start
        policy = evaluator.restrict_to_reachable(policy, start)
        solution = evaluator.get_policy_solution(policy)
        occupancy = self.compute_state_occupancy(policy, self.discount**2)
        successors = solution.compute_successor_features(features)
        if baseline is not None:
            # The baseline's advantages are the features, shaped by its successor features.
            baseline_solution = evaluator.get_policy_solution(baseline)
            successors = successors - baseline_solution.compute_successor_features(features)
        initial = successors[0, :, : features.feature_count] * self.temperature
        is_nonterminal = self.dynamics.is_nonterminal
        if start[~is_nonterminal].any() and start[is_nonterminal].any():
            # The feature offsets do not accrue in episodes that start in a terminal state.
            mean = self.compute_feature_mean(policy) - (
                self.compute_feature_mean(baseline) if baseline else 0.0
            )
            initial += np.outer(is_nonterminal, (mean - start @ initial) / (start @ is_nonterminal))
        scale = self.temperature**2
        return VarianceDecomposition(
            scale * solution.compute_advantage_gram(features, occupancy)[0],
            _compute_weighted_covariance(initial, start),
            scale * self._compute_transition_covariance(policy, occupancy, successors),
        )

    @override
    def decompose_return_variance(
        self, policy: TabularPolicy, values: Floats, advantages: Floats
    ) -> VarianceDecomposition:
        occupancy = self.compute_state_occupancy(policy, self.discount**2)
        action_variance, transition_variance = policy_sweeps.compute_return_variance(
            self.evaluator.schedule,
            self.dynamics.transitions,
            policy.probabilities,
            occupancy,
            self.evaluator.pad_values(values),
            advantages,
        )
        return VarianceDecomposition(
            np.array([[action_variance]]),
            _compute_weighted_covariance(values[0, :, None], self.start),
            np.array([[self.discount**2 * transition_variance]]),
        )

    @override
    def compute_kl(self, a: TabularPolicy, b: TabularPolicy) -> float:
        return _sum_over_visited_states(
            self.compute_state_occupancy(a), self._compute_state_divergences(a, b)[0][0]
        )

    @override
    def compute_divergences(self, a: TabularPolicy, b: TabularPolicy) -> Divergences:
        start, (by_state, overlap) = self.start, self._compute_state_divergences(a, b)
        kl_values, has_nonterminating_policy = [], False
        for policy, costs in ((a, by_state[0]), (b, by_state[1])):
            try:
                occupancy = self.compute_state_occupancy(policy)
            except InputError:
                if has_nonterminating_policy:
                    raise
                # Only this policy may never terminate, so its divergence is infinite.
                has_nonterminating_policy = True
                kl_values.append(np.inf)
            else:
                kl_values.append(_sum_over_visited_states(occupancy, costs))
        hellinger = _sum_over_visited_states(
            self.evaluator.compute_substochastic_occupancy(overlap, start), by_state[2]
        )
        return Divergences(kl_values[0], kl_values[1], min(hellinger, 2.0))

    @override
    def compute_extreme_returns(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        by_step = np.zeros((self.shape[0], 2))
        policy_sweeps.compute_extreme_returns(
            self._reachable_solver.schedule,
            self.dynamics.transitions,
            self.discount,
            self.is_allowed,
            broadcast_to_pairs(lower, self.shape),
            broadcast_to_pairs(upper, self.shape),
            np.zeros((2, self.shape[1], 2)),
            by_step,
        )
        if self.has_start and self.start[~self.dynamics.is_nonterminal].any():
            by_step[0] = min(by_step[0, 0], 0.0), max(by_step[0, 1], 0.0)
        return by_step[:, 0], by_step[:, 1]

    @override
    def compute_advantage_bounds(self, reward: Floats) -> tuple[Floats, Floats]:
        evaluator = self.evaluator
        min_values, max_values = evaluator.pad_values(), evaluator.pad_values()
        lower = evaluator.run_backup(policy_sweeps.BACKUP_MIN, reward, min_values)
        upper = evaluator.run_backup(policy_sweeps.BACKUP_MAX, reward, max_values)
        policy_sweeps.bound_advantages(self.is_allowed, max_values - min_values, lower, upper)
        return lower, upper

    @override
    def index_decisions(self, episodes: Episodes) -> DecisionIndices:
        indexed, offsets = index_episodes(episodes, self.dynamics), episodes.state_sequences.offsets
        episode = np.repeat(np.arange(len(episodes)), episodes.lengths)
        elapsed_steps = np.arange(len(episode)) - episodes.action_sequences.offsets[episode]
        state_indices, states = offsets[episode] + elapsed_steps, indexed.states.astype(np.int64)
        has_next_state = state_indices + 1 < offsets[episode + 1]
        is_nonempty, initial_states = np.diff(offsets) > 0, np.full(len(episodes), -1)
        initial_states[is_nonempty] = states[offsets[:-1][is_nonempty]]
        return DecisionIndices(
            episode,
            (episodes.first_step[episode] + elapsed_steps) * indexed.time_stride,
            states[state_indices],
            indexed.actions.astype(np.int64),
            np.where(has_next_state, states[state_indices + has_next_state], -1),
            elapsed_steps,
            get_from_start_mask(episodes, self.dynamics),
            initial_states,
        )

    @override
    def count_transitions(self, decisions: DecisionIndices) -> OutcomeCounts:
        transitions, (step_count, state_count, action_count) = self.dynamics.transitions, self.shape
        is_counted = (decisions.next_state >= 0) & (decisions.step < step_count - 1)
        rows = decisions.step * transitions.stride + decisions.state * action_count
        keys = (rows + decisions.action) * state_count + decisions.next_state
        keys, counts = np.unique(keys[is_counted], return_counts=True)
        rows, columns = np.divmod(keys, state_count)
        matrix = sparse.csr_array(
            (transitions.values, transitions.columns, transitions.offsets),
            (len(transitions.offsets) - 1, state_count),
        )
        return OutcomeCounts(rows, counts, matrix[rows, columns] if len(keys) else np.zeros(0))

    @override
    def decode_decisions(self, states: Ints, actions: Ints) -> tuple[RaggedArray, RaggedArray]:
        lengths, space = np.ones(len(states), np.int64), self.spec.space
        return (
            build_sequences(states, lengths, space.states),
            build_sequences(actions, lengths, space.actions),
        )

    @cached_property
    def _reachable_solver(self) -> MdpSolver:
        """The solver over the states that the start can reach; without a start, over all."""
        if self.spec.start is None:
            return self.evaluator.mdp_solver
        seeds = np.zeros(self.shape[:2], bool)
        seeds[0] = (self.spec.start > 0) & self.dynamics.is_nonterminal
        return create_mdp_solver(self.dynamics, seeds)

    def _compute_state_divergences(
        self, a: TabularPolicy, b: TabularPolicy
    ) -> tuple[Floats, Floats]:
        """Return KL, reverse KL and Hellinger by state, (3, T, S), and sqrt(a * b), (T, S, A)."""
        by_state, overlap = np.empty((3, *self.shape[:2])), np.zeros(self.shape)
        policy_sweeps.compute_state_divergences(
            a.probabilities,
            b.probabilities,
            a.log_probabilities,
            b.log_probabilities,
            by_state,
            overlap,
        )
        return by_state, overlap

    def _compute_transition_covariance(
        self, policy: TabularPolicy, state_occupancy: Floats, successor_features: Floats
    ) -> Floats:
        """Return the part of the feature covariance, (d, d), that transition noise causes."""
        width = successor_features.shape[2]
        gram = aligned_zeros(width, width)
        policy_sweeps.accumulate_transition_covariance(
            self.evaluator.schedule,
            self.dynamics.transitions,
            policy.probabilities,
            state_occupancy,
            successor_features,
            gram,
            aligned_zeros(_ROW_BUFFER_SIZE, width),
            np.zeros(_ROW_BUFFER_SIZE),
        )
        return self.discount**2 * symmetrize_gram(gram, self.spec.features.feature_count)


def combine_features(spec: TabularSpec, direction: Floats) -> Floats:
    """Return `features @ direction`, (T or 1, S, A), in the user's units; 0 where not allowed."""
    direction = spec.temperature * direction
    table, offsets = spec.features.compute_rewards(direction), spec.feature_offsets @ direction
    if offsets.any():
        table = table + offsets[: 1 if (offsets == offsets[0]).all() else None, None, None]
    return table * spec.dynamics.is_allowed


def _unpack_policy(policy: object) -> tuple[object, object]:
    """Return the table of a user's array or object with a `policy`, and any dynamics it is for."""
    dynamics = getattr(getattr(policy, "model", None), "dynamics", None)
    return getattr(policy, "policy", policy), dynamics


def _to_tabular_policy(solution: Solution) -> TabularPolicy:
    """Return a soft optimum as a policy with exact log-probabilities."""
    optimum = solution.policy_solution
    return TabularPolicy(optimum.policy, optimum, partial(_compute_log_policy, solution))


def _compute_log_policy(solution: Solution) -> Floats:
    """Return a soft optimum's log-probabilities as Q - V, which does not underflow."""
    dynamics, optimum = solution.dynamics, solution.policy_solution
    evaluator = PolicyEvaluator(dynamics)
    rewards = dynamics.scaled_reward_offset + solution.features.compute_rewards(solution.theta)
    log_probabilities = evaluator.run_backup(
        policy_sweeps.BACKUP_FIXED, rewards - optimum.gain, evaluator.pad_values(optimum.values)
    )
    if not dynamics.is_allowed.all():
        np.copyto(log_probabilities, -np.inf, where=~dynamics.is_allowed)
    return log_probabilities


def _sum_over_visited_states(occupancy: Floats, costs: Floats) -> float:
    """Return the occupancy-weighted sum of `costs`, which may be infinite where it is 0."""
    return float(np.vdot(occupancy, np.where(occupancy > 0, costs, 0.0)))


def _compute_weighted_covariance(values: Floats, probabilities: Floats) -> Floats:
    """Return the covariance of the rows of `values`, (S, k), under `probabilities`, (S,)."""
    centered = values - probabilities @ values
    return centered.T * probabilities @ centered
