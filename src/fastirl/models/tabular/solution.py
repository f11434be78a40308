"""The soft-optimal behavior of a tabular model at one theta.

With r the reward, tau the temperature and mu the reference measure,

    Q(s, a) = r(s, a) + discount * E[V(next state)],
    V(s) = tau * log sum_a mu(s, a) * exp(Q(s, a) / tau),
    policy(a | s) = mu(s, a) * exp((Q(s, a) - V(s)) / tau).

Reference: Schlaginhaufen and Kamgarpour, arXiv 2605.14599.
"""

from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.agent import Conditions, DeployableSolution, check_conditions
from fastirl.base.conventions import OVERFLOW_MESSAGE, require_start
from fastirl.base.solution import DifferentiableSolution
from fastirl.demonstrations import Demonstrations
from fastirl.mdp import memory_checks
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver
from fastirl.mdp.solver import PolicySolution
from fastirl.models.tabular.agent import TabularAgent
from fastirl.models.tabular.binding import check_rollout_transitions
from fastirl.models.tabular.fitting.loss import create_mdp_solver
from fastirl.models.tabular.simulation import simulate_episodes
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Seed


class Solution(DifferentiableSolution, DeployableSolution):
    """The values, policy and occupancy at `theta`, each computed on first access.

    Arrays have a leading time axis if the model has a horizon. They are 0 in terminal states.
    """

    def __init__(self, spec: TabularSpec, theta: Floats) -> None:
        self.theta, self.dynamics, self.features = theta, spec.dynamics, spec.features
        self._feature_offsets, self._start = spec.feature_offsets, spec.start
        self._spec = spec
        if spec.space.horizon is None and spec.dynamics.discount == 1:
            self.policy_solution  # noqa: B018  (an infinite value raises at construction)

    @cached_property
    def values(self) -> Floats:
        """(T, S) or (S,): the soft value of each state, in units of reward."""
        dynamics, solution = self.dynamics, self.policy_solution
        offsets = self._discounted_offsets @ self.theta + solution.gain * self._effective_horizon
        return self._squeeze_time_axis(
            dynamics.temperature * (solution.values + offsets[:, None]) * dynamics.has_action
        )

    @cached_property
    def policy(self) -> Floats:
        """(T, S, A) or (S, A): the probability of each action."""
        return self._squeeze_time_axis(self.policy_solution.policy.copy())

    @cached_property
    def occupancy(self) -> Floats:
        """(T, S, A) or (S, A): the expected discounted visits to each pair from the start."""
        return self._squeeze_time_axis(
            self.state_occupancy[..., None] * self.policy_solution.policy
        )

    @cached_property
    @override
    def objective(self) -> float:
        """J*: the mean soft value of the start, in units of reward."""
        initial_values = self.values if self.dynamics.space.horizon is None else self.values[0]
        return float(self._required_start @ initial_values)

    @cached_property
    @override
    def gradient(self) -> Floats:
        """(d,): the gradient of `objective`, which is each feature's expected discounted total."""
        nonterminal_probability = self._required_start @ self.dynamics.is_nonterminal
        offsets = self._discounted_offsets[0] * nonterminal_probability
        return self.dynamics.temperature * (
            self.features.compute_totals(self._occupancies[1]) + offsets
        )

    @cached_property
    @override
    def hessian(self) -> Floats:
        """(d, d): the Hessian of `objective`."""
        gram = self.policy_solution.compute_advantage_gram(self.features, self.state_occupancy)[0]
        return self.dynamics.temperature * gram

    @override
    def build_agent(self, conditions: Conditions) -> TabularAgent:
        check_conditions(conditions)
        return TabularAgent(self._spec, self.theta, self.policy)

    def simulate(self, episodes: int, *, seed: Seed, steps: int | None = None) -> Demonstrations:
        """Draw episodes from the start distribution.

        Parameters
        ----------
        episodes : int
            The number of episodes.
        seed : int, Generator or None
            The source of randomness.
        steps : int, optional
            The maximum number of decisions in an episode. The discount never ends an episode, so a
            model with neither a horizon nor terminal states needs it.

        Returns
        -------
        Demonstrations
            The episodes, in the model's labels.
        """
        check_rollout_transitions(self._spec)
        return simulate_episodes(
            self.dynamics, self.policy_solution.policy, self._required_start, episodes, seed, steps
        )

    @cached_property
    def policy_solution(self) -> PolicySolution:
        memory_checks.check_solve_memory(self.dynamics, self.features)
        solver = create_mdp_solver(self.dynamics, None)
        with np.errstate(over="ignore", invalid="ignore"):
            rewards = self.dynamics.scaled_reward_offset + self.features.compute_rewards(self.theta)
        if not np.abs(rewards).max(where=self.dynamics.is_allowed, initial=0.0) < 1e290:
            raise InputError(OVERFLOW_MESSAGE)
        solution = solver.solve_optimal(rewards)
        if solution is None:
            assert isinstance(solver, InfiniteHorizonSolver)  # a horizon keeps values finite
            location = solver.find_feasibility_cut(rewards, self.features).location
            raise InputError(
                f"The value is infinite at this theta: a cycle through {location} has non-negative "
                "mean reward plus entropy. Lower the reward of each step, or give a horizon or a "
                "discount below 1."
            )
        return solution

    @property
    def state_occupancy(self) -> Floats:
        return np.maximum(self._occupancies[0], 0.0)

    @cached_property
    def _occupancies(self) -> tuple[Floats, Floats]:
        """The occupancy of the states, (T, S), and of the pairs, (T or 1, S, A)."""
        by_pair = np.zeros((self.features.step_count, *self.features.state_action_shape))
        return self.policy_solution.compute_occupancy(self._required_start[None], by_pair), by_pair

    @property
    def _required_start(self) -> Floats:
        return require_start(self._start)

    @property
    def _effective_horizon(self) -> float:
        """The discounted number of steps of an infinite-horizon model; otherwise 1."""
        discount = self.dynamics.discount
        return 1 / (1 - discount) if self.dynamics.space.horizon is None and discount < 1 else 1.0

    @cached_property
    def _discounted_offsets(self) -> Floats:
        """(T, d): the discounted totals of the feature offsets from each step on."""
        totals = self._feature_offsets * self._effective_horizon
        for step in range(len(totals) - 2, -1, -1):
            totals[step] += self.dynamics.discount * totals[step + 1]
        return totals

    def _squeeze_time_axis(self, array: Floats) -> Floats:
        return array[0] if self.dynamics.space.horizon is None else array
