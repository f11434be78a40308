"""Finite-horizon MDPs, solved by soft backward induction.

From V[T] = 0, each step sets V[t] = log sum_a exp(r[t] + discount * P V[t + 1]) (Schlaginhaufen and
Kamgarpour, arXiv 2605.14599). Each derivative is one more sweep; see `fastirl.mdp.kernels`.
"""

import math
from typing import override

import numpy as np

from fastirl.mdp import memory_checks, reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.solver import (
    InMemoryPolicySolution,
    MdpSolver,
    PolicySolution,
    build_baseline_policy,
)
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.numerics.simd import aligned_zeros
from fastirl.utils.arrays import Bools, Floats


class FiniteHorizonSolver(MdpSolver):
    """Backward induction over the states reachable from `is_source_state`, (T, S); None: all."""

    def __init__(self, dynamics: Dynamics, is_source_state: Bools | None) -> None:
        self.shape = dynamics.space.shape
        if is_source_state is None:
            self.schedule = reachability.build_full_schedule(dynamics.is_nonterminal, self.shape[0])
        else:
            self.schedule = reachability.build_reachable_schedule(
                dynamics.transitions,
                dynamics.scaled_reward_offset,
                dynamics.is_nonterminal,
                is_source_state,
            )
        self.sweep_runner = SweepRunner(dynamics, self.schedule, dynamics.discount)
        # Freeing a block this large raises malloc's mmap threshold, so solutions reuse memory.
        # Otherwise each one faults in new pages, which adds 50% to the time of the sweeps.
        np.empty(min(32 * math.prod(self.shape), 30 << 20), np.uint8)

    @override
    def solve_optimal(self, rewards: Floats) -> PolicySolution:
        values = np.zeros((self.shape[0] + 1, self.shape[1]))
        if rewards.flat[0] == 0 and not (rewards.any() or self.sweep_runner.dynamics.can_terminate):
            # Closed form for the usual starting point: every action is allowed and has reward 0.
            powers = self.sweep_runner.discount ** np.arange(self.shape[0])
            values[:-1] = math.log(self.shape[2]) * powers.cumsum()[::-1, None]
            return _FiniteHorizonSolution(
                self.sweep_runner, np.full(self.shape, 1 / self.shape[2]), values[:-1]
            )
        return _FiniteHorizonSolution(
            self.sweep_runner, self.sweep_runner.apply_soft_bellman(rewards, values), values[:-1]
        )

    @override
    def evaluate_policy(self, policy: Floats) -> PolicySolution:
        policy = np.array(np.broadcast_to(policy, self.shape), float, order="C")
        return _FiniteHorizonSolution(self.sweep_runner, policy, np.zeros(self.shape[:2]))

    @override
    def solve_baseline(self, rng: np.random.Generator | None = None) -> PolicySolution:
        return self.evaluate_policy(
            build_baseline_policy(self.sweep_runner.dynamics.is_allowed, rng)
        )


class _FiniteHorizonSolution(InMemoryPolicySolution):
    _JVP_COST_IN_SWEEPS = 2.2

    @override
    def compute_occupancy(
        self, sources: Floats, state_action_occupancy: Floats, total: float | None = None
    ) -> Floats:
        state_occupancy = np.zeros((len(self.values) + 1, self.values.shape[1]))
        state_occupancy[: len(sources)] = sources
        self.sweep_runner.propagate_occupancy(
            self.policy, state_occupancy, state_occupancy, state_action_occupancy
        )
        return state_occupancy[:-1]

    @override
    def _accumulate_gram(
        self, features: Features, state_occupancy: Floats, use_cache: bool
    ) -> tuple[Floats, Floats]:
        if (cached := self._get_cached_successor_features(features)) is not None:
            gram = self.sweep_runner.evaluate_features(
                features, self.policy, state_occupancy, cached, has_successor_features=True
            )
            return gram, cached[:2]
        step_count, state_count = self.values.shape
        use_cache = use_cache and self._can_cache_successor_features(features)
        slice_count = step_count + 1 if use_cache else 2
        successor_features = aligned_zeros(slice_count, state_count, features.width)
        gram = self.sweep_runner.evaluate_features(
            features, self.policy, state_occupancy, successor_features
        )
        if use_cache:
            self._successor_feature_cache = features, successor_features
        return gram, successor_features[:2]

    @override
    def _compute_occupancy_jvp(
        self, rewards: Floats, state_occupancy: Floats
    ) -> tuple[Floats, Floats]:
        successor_features, inflow = aligned_zeros(2, 2, self.values.shape[1], rewards.shape[3])
        advantages = self.sweep_runner.compute_value_jvp(
            self.policy, rewards, successor_features, state_occupancy
        )
        occupancy_change = aligned_zeros(*rewards.shape)
        self.sweep_runner.compute_occupancy_jvp(
            self.policy, state_occupancy, advantages, inflow, occupancy_change
        )
        return occupancy_change, successor_features

    @override
    def _solve_successor_features(self, features: Features) -> Floats:
        step_count, state_count = self.values.shape
        memory_checks.check_successor_feature_memory(step_count, state_count, features.width)
        successor_features = aligned_zeros(step_count + 1, state_count, features.width)
        self.sweep_runner.evaluate_features(
            features, self.policy, np.zeros((1, state_count)), successor_features
        )
        return successor_features
