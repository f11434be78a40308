"""Evaluation of arbitrary policies: by sweeps for a finite horizon, by linear solves otherwise.

A policy's value at temperature tau satisfies

    V[t] = sum_a policy * (r - tau * log(policy / reference) + discount * P V[t + 1]).

At temperature 0, optimal policies come from backward induction or Howard's policy iteration.
"""

from functools import cached_property
from typing import override

import numpy as np

from fastirl.mdp import reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.finite_horizon import FiniteHorizonSolver
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolution, InfiniteHorizonSolver
from fastirl.mdp.kernels import policy_sweeps
from fastirl.mdp.linear_solvers import PolicyLinearSystem
from fastirl.mdp.policies import TabularPolicy, allocate_policy_table
from fastirl.mdp.solver import MdpSolver, PolicySolution
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.utils import memory
from fastirl.utils.arrays import Bools, Floats, compute_offsets
from fastirl.utils.exceptions import FitError, InputError


class PolicyEvaluator:
    """Evaluates policies over every state of a finite-horizon model, in units of reward."""

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics, self.shape = dynamics, dynamics.space.shape
        self.schedule = reachability.build_full_schedule(dynamics.is_nonterminal, self.shape[0])

    @property
    def mdp_solver(self) -> MdpSolver:
        """The solver over all states, built on first use."""
        return self._finite_horizon_solver

    @cached_property
    def _finite_horizon_solver(self) -> FiniteHorizonSolver:
        return FiniteHorizonSolver(self.dynamics, None)

    def get_policy_solution(self, policy: TabularPolicy) -> PolicySolution:
        """Return the solution that follows `policy`, and cache it there."""
        if policy.policy_solution is None:
            policy.policy_solution = self.mdp_solver.evaluate_policy(policy.probabilities)
        return policy.policy_solution

    def pad_values(self, values: Floats | None = None) -> Floats:
        """Return (T, S) `values`, by default zeros, as (T + 1, S) with the continuation values."""
        padded = np.zeros((self.shape[0] + 1, self.shape[1]))
        if values is not None:
            np.multiply(values, self.dynamics.is_nonterminal, out=padded[:-1])
        if self.dynamics.space.horizon is None:
            padded[1] = padded[0]
        return padded

    def run_backup(
        self,
        rule: int,
        reward: Floats,
        values: Floats,
        policy: TabularPolicy | None = None,
        temperature: float = 0.0,
    ) -> Floats:
        """Fill `values`, (T + 1, S), by one sweep of `rule`; return the advantages, (T, S, A)."""
        dynamics, advantages = self.dynamics, allocate_policy_table(self.shape)
        if temperature:
            reward = reward + temperature * dynamics.log_reference
        reward = broadcast_to_pairs(reward, self.shape)
        # The kernel needs arrays of these types even where it does not read them.
        probabilities = log_probabilities = reward
        if policy is not None:
            probabilities = policy.probabilities
            if temperature:
                log_probabilities = policy.log_probabilities
        policy_sweeps.run_backward_sweep(
            self.schedule,
            dynamics.transitions,
            dynamics.discount,
            dynamics.is_allowed,
            reward,
            probabilities,
            log_probabilities,
            temperature,
            rule,
            values,
            advantages,
        )
        return advantages

    def evaluate_policy(
        self, policy: TabularPolicy, reward: Floats, temperature: float
    ) -> tuple[Floats, Floats]:
        """Return the values, (T, S), and advantages, (T, S, A), of `policy`."""
        values = self.pad_values()
        return values[:-1], self.run_backup(
            policy_sweeps.BACKUP_MEAN, reward, values, policy, temperature
        )

    def solve_hard_optimal(self, reward: Floats) -> tuple[TabularPolicy, Floats]:
        """Return a policy that is optimal at temperature 0, and its values, (T, S)."""
        values = self.pad_values()
        advantages = self.run_backup(policy_sweeps.BACKUP_MAX, reward, values)
        return TabularPolicy(self._build_greedy_policy(advantages)), values[:-1]

    def restrict_to_reachable(self, policy: TabularPolicy, start: Floats) -> TabularPolicy:
        """Return a policy that equals `policy` in the states that it reaches from `start`, (S,)."""
        return policy

    def compute_occupancy(
        self, policy: TabularPolicy, sources: Floats, state_action_occupancy: Floats
    ) -> Floats:
        """Return the state occupancy, (T, S), of `sources`, as `PolicySolution` does."""
        return self._propagate_sources(
            policy.probabilities, sources, state_action_occupancy, self.dynamics.discount
        )

    def compute_state_occupancy(
        self, policy: TabularPolicy, start: Floats, discount: float
    ) -> Floats:
        """Return the state occupancy, (T, S), from `start`, (S,), under `discount`."""
        return self._propagate_sources(
            policy.probabilities, start[None], np.zeros((1, *self.shape[1:])), discount
        )

    def compute_substochastic_occupancy(self, weights: Floats, start: Floats) -> Floats:
        """Return the state occupancy, (T, S), for (T, S, A) weights whose rows sum to at most 1."""
        return self.compute_state_occupancy(TabularPolicy(weights), start, self.dynamics.discount)

    def propagate_occupancy(
        self,
        probabilities: Floats,
        state_occupancy: Floats,
        inflow: Floats,
        state_action_occupancy: Floats,
        discount: float,
    ) -> None:
        """Run `SweepRunner.propagate_occupancy` over all states, with `discount`."""
        SweepRunner(self.dynamics, self.schedule, discount).propagate_occupancy(
            probabilities, state_occupancy, inflow, state_action_occupancy
        )

    def _propagate_sources(
        self,
        probabilities: Floats,
        sources: Floats,
        state_action_occupancy: Floats,
        discount: float,
    ) -> Floats:
        state_occupancy = np.zeros((self.shape[0] + 1, self.shape[1]))
        state_occupancy[: len(sources)] = sources
        self.propagate_occupancy(
            probabilities, state_occupancy, state_occupancy, state_action_occupancy, discount
        )
        state_occupancy[:, ~self.dynamics.is_nonterminal] = 0.0
        return state_occupancy[:-1]

    def _build_greedy_policy(self, advantages: Floats) -> Floats:
        """Return the uniform policy on the actions whose advantage is 0."""
        is_greedy = (advantages == 0) & self.dynamics.is_allowed
        return is_greedy / np.maximum(is_greedy @ np.ones(self.shape[2]), 1)[..., None]


class InfiniteHorizonEvaluator(PolicyEvaluator):
    """Evaluates stationary policies of an infinite-horizon model; T is 1."""

    @property
    @override
    def mdp_solver(self) -> InfiniteHorizonSolver:
        return self._infinite_horizon_solver

    @cached_property
    def _infinite_horizon_solver(self) -> InfiniteHorizonSolver:
        return InfiniteHorizonSolver(self.dynamics, None)

    @override
    def evaluate_policy(
        self, policy: TabularPolicy, reward: Floats, temperature: float
    ) -> tuple[Floats, Floats]:
        dynamics = self.dynamics
        means = super().evaluate_policy(policy, reward, temperature)[0][0]
        solution = self.get_policy_solution(policy)
        assert isinstance(solution, InfiniteHorizonSolution)
        relative = solution.linear_solver.solve(means)
        advantages = self.run_backup(
            policy_sweeps.BACKUP_MEAN, reward, self.pad_values(relative), policy, temperature
        )
        gain = self.mdp_solver.compute_gain(relative)
        constant = gain and gain / (1 - dynamics.discount)
        return ((relative + constant) * dynamics.is_nonterminal)[None], advantages

    @override
    def solve_hard_optimal(self, reward: Floats) -> tuple[TabularPolicy, Floats]:
        solution = self.mdp_solver.solve_baseline()
        policy = TabularPolicy(solution.policy, solution)
        for _ in range(200 + self.shape[1]):
            try:
                values, advantages = self.evaluate_policy(policy, reward, 0.0)
            except memory.InsufficientMemoryError:
                raise
            except InputError:
                raise InputError(
                    "The value is infinite at temperature 0: a cycle has positive mean reward. "
                    "Lower the reward of each step, or give a horizon or a discount below 1."
                ) from None
            improvements = np.where(self.dynamics.is_allowed, advantages, 0.0).max(
                axis=2, keepdims=True
            )
            # Ties keep the previous action; otherwise a zero-reward cycle could be selected.
            is_improved = improvements > 1e-13 * (np.abs(values).max() + np.abs(advantages).max())
            if not is_improved.any():
                return policy, values
            greedy = self._build_greedy_policy(advantages - improvements)
            policy = TabularPolicy(np.where(is_improved, greedy, policy.probabilities))
        raise FitError("Policy iteration did not converge. Please report this model as a bug.")

    @override
    def restrict_to_reachable(self, policy: TabularPolicy, start: Floats) -> TabularPolicy:
        # A nonterminating cycle is harmless in states that the policy never reaches.
        if policy.policy_solution is not None or self.dynamics.discount < 1:
            return policy
        return TabularPolicy(
            policy.probabilities * self._find_reachable_states(policy.probabilities, start)[:, None]
        )

    @override
    def compute_occupancy(
        self, policy: TabularPolicy, sources: Floats, state_action_occupancy: Floats
    ) -> Floats:
        return self.get_policy_solution(policy).compute_occupancy(sources, state_action_occupancy)

    @override
    def compute_state_occupancy(
        self, policy: TabularPolicy, start: Floats, discount: float
    ) -> Floats:
        is_reachable = (
            self._find_reachable_states(policy.probabilities, start) if discount else start > 0
        )
        if discount == self.dynamics.discount:
            solution = self.get_policy_solution(self.restrict_to_reachable(policy, start))
        elif discount == 1 and not self.dynamics.can_terminate:
            raise InputError("Episodes never end, so only discounted visits can be counted.")
        else:
            solver = InfiniteHorizonSolver(self.dynamics, None, discount)
            solution = solver.evaluate_policy(policy.probabilities * is_reachable[:, None])
        # Rounding in the solve must not change the support of the occupancy.
        state_occupancy = solution.compute_occupancy(start[None], np.zeros(self.shape))
        return np.maximum(state_occupancy, np.finfo(float).tiny) * (
            is_reachable & self.dynamics.is_nonterminal
        )

    @override
    def compute_substochastic_occupancy(self, weights: Floats, start: Floats) -> Floats:
        dynamics = self.dynamics
        is_reachable = self._find_reachable_states(weights, start) & dynamics.is_nonterminal
        linear_system = PolicyLinearSystem(dynamics, self.schedule.states, dynamics.discount, None)
        linear_solver = linear_system.build_solver(weights * is_reachable[:, None])
        assert linear_solver is not None  # a terminating policy dominates these weights
        return np.maximum(linear_solver.solve(start, "T"), 0.0)[None] * is_reachable

    def _find_reachable_states(self, probabilities: Floats, start: Floats) -> Bools:
        transitions, is_taken = self.dynamics.transitions, probabilities.ravel() > 0
        row_lengths = np.diff(transitions.offsets)
        offsets = compute_offsets(row_lengths * is_taken)[:: self.shape[2]].astype(np.uint32)
        return reachability.find_reachable_nodes(
            offsets, transitions.columns[np.repeat(is_taken, row_lengths)], start > 0
        )[0]


def broadcast_to_pairs(table: Floats, shape: tuple[int, int, int]) -> Floats:
    """Return `table` as a contiguous (T or 1, S, A) array, as the kernels require."""
    if table.shape[1:] != shape[1:]:
        table = np.broadcast_to(table, (len(table), *shape[1:]))
    return np.require(table, float, ["C", "W"])
