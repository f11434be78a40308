"""The likelihood and Min-Max losses of a continuous model on a mesh.

The query points i are the observed decisions and, for Min-Max, the states of the start:

    loss = sum_i  value_weights[i] V(s_i) - reward_weights[i] r(s_i, a_i)
                  - next_value_weights[i] discount (P V)(s_i, a_i).

V(s_i) is one soft Bellman backup from the values at the nodes. The loss thus depends on the reward
at finitely many points, whatever its form; `loss.py` has the linear case. The two losses are
those of Schlaginhaufen and Kamgarpour, arXiv 2605.14599.
"""

from collections.abc import Callable
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.loss import Method
from fastirl.base.rewards import NonlinearLoss, Pullback
from fastirl.mdp.solver import PolicySolution
from fastirl.models.continuous.episodes import ContinuousDecisions
from fastirl.models.continuous.markov_chain import (
    MarkovChainApproximation,
    QueryPoints,
)
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError


class ContinuousRewardLoss(NonlinearLoss):
    """The loss as a function of the rewards at the nodes and the query points.

    `query_points` holds the `decisions`, then one state for each of the `start_probabilities`.
    """

    def __init__(
        self,
        chain: MarkovChainApproximation,
        query_points: QueryPoints,
        decisions: ContinuousDecisions,
        start_probabilities: Floats,
        method: Method,
    ) -> None:
        self.chain, self.query_points = chain, query_points
        self.observed_decisions, self.start_probabilities = decisions, start_probabilities
        self.use_observed_next_state = method == "minmax"
        # Each decision's discount factor, and its weight on the expected next value.
        self.decay = self.continuation = np.ones(len(decisions.steps))
        value_weights = decisions.weights
        if self.use_observed_next_state:
            # Values telescope along an episode, except for the first and a censored last one.
            value_weights = decisions.weights * (
                decisions.is_first & ~(decisions.is_from_start & bool(len(start_probabilities)))
            )
            self.decay = np.float_power(chain.discount, decisions.elapsed_steps)
            self.continuation = self._compute_continuation_weights()
        self.value_weights = np.append(
            value_weights, start_probabilities * (decisions.weights @ decisions.is_from_start)
        )
        self.reward_weights, self.next_value_weights = (
            np.pad(decisions.weights * self.decay * factor, (0, len(start_probabilities)))
            for factor in (1.0, self.continuation)
        )

    def _compute_continuation_weights(self) -> Floats:
        """Return 1 / P(survival) at the last decision of each censored episode, and 0 elsewhere."""
        decisions, simulator = self.observed_decisions, self.chain.simulator
        weights = 1.0 * decisions.is_censored
        (indices,) = np.nonzero(weights * decisions.weights)
        if not (simulator.can_terminate and len(indices)):
            return weights
        draw_count = self.chain.mesh.draw_count
        draws = simulator.sample_transitions(
            decisions.states[indices], decisions.actions[indices, None], draw_count, [2]
        )
        survival = 1 - draws.is_terminated.mean(axis=1)
        is_ambiguous = (survival % 1 > 0) & ~decisions.is_outcome_known[indices]
        if is_ambiguous.any():
            raise InputError(
                f"The last action of {is_ambiguous.sum():,} episodes may or may not have ended "
                "them, and Min-Max needs to know. Give the demonstrations `terminated` flags, or "
                "use method='mle'."
            )
        weights[indices] /= np.maximum(survival, 1 / draw_count)
        return weights

    @property
    @override
    def inputs(self) -> Floats:
        tables = self.chain.features.unpadded_dense, self.query_points.features
        rows = [table.reshape(-1, table.shape[-1]) for table in tables]
        return self.chain.temperature * np.vstack(rows)

    @override
    def evaluate(self, rewards: Floats) -> tuple[float, Pullback]:
        if rewards.size != len(rewards):
            raise InputError(
                f"The network gives {rewards.shape[1]} numbers for each feature vector. On a "
                "Continuous model it must give one: include the action in the features."
            )
        evaluation = ContinuousRewardEvaluation(self, *self._split_rewards(rewards))
        return evaluation.value, lambda: (
            np.append(evaluation.node_occupancies[1], evaluation.query_reward_gradient)
            / self.chain.temperature
        ).reshape(rewards.shape)

    @override
    def create_hessian_product(self, rewards: Floats) -> Callable[[Floats], Floats]:
        evaluation = ContinuousRewardEvaluation(self, *self._split_rewards(rewards))

        def multiply_hessian(direction: Floats) -> Floats:
            product = np.append(*evaluation.multiply_hessian(*self._split_rewards(direction)))
            return product.reshape(rewards.shape) / self.chain.temperature

        return multiply_hessian

    def _split_rewards(self, rewards: Floats) -> tuple[Floats, Floats]:
        """Return the rewards in nats at the nodes, (S, A), and at the query points, (N, A + 1)."""
        shape, temperature = self.chain.action_nodes[1].shape, self.chain.temperature
        node_rewards, query_rewards = np.split(
            np.asarray(rewards, float) / temperature, [shape[0] * shape[1]]
        )
        return node_rewards.reshape(shape), query_rewards.reshape(
            self.query_points.log_weights.shape
        )


class ContinuousRewardEvaluation:
    """The loss for rewards in nats at the nodes, (S, A), and at the query points, (N, A + 1)."""

    def __init__(
        self, reward_loss: ContinuousRewardLoss, node_rewards: Floats, query_rewards: Floats
    ) -> None:
        self.reward_loss = reward_loss
        if (policy_solution := reward_loss.chain.solve_optimal(node_rewards)) is None:
            self.value, self.rounding_error = np.inf, 0.0
            return
        self.policy_solution = policy_solution
        self.query_policy = query_policy = reward_loss.query_points.compute_policy(
            self.policy_solution, query_rewards
        )
        if not np.isfinite(query_policy.values).all():
            self.value, self.rounding_error = np.inf, 0.0
            return
        terms = np.array(
            [
                reward_loss.value_weights * query_policy.values,
                -reward_loss.reward_weights * query_rewards[:, -1],
                -reward_loss.next_value_weights * query_policy.expected_next_values[:, -1],
            ]
        )
        self.value = float(terms.sum(axis=0).sum())
        self.rounding_error = 1e-14 * float(np.abs(terms).sum() + reward_loss.reward_weights.sum())

    @property
    def observed_log_densities(self) -> Floats:
        """(N,): the log density of each observed action."""
        return self.query_policy.log_densities[:, -1]

    @cached_property
    def query_reward_gradient(self) -> Floats:
        """(N, A + 1): the derivative of the loss in the rewards at the query points."""
        return self._compute_query_occupancy(self.reward_loss.reward_weights)

    @cached_property
    def node_occupancies(self) -> tuple[Floats, Floats]:
        """The signed state occupancy, (T, S), and the derivative in the node rewards, (1, S, A)."""
        action_occupancy = np.zeros((1, *self.policy_solution.policy.shape[1:]))
        sources = self.reward_loss.query_points.propagate_occupancy(
            self._compute_query_occupancy(self.reward_loss.next_value_weights), self.policy_solution
        )
        return self.policy_solution.compute_occupancy(sources, action_occupancy), action_occupancy

    def multiply_hessian(
        self, node_direction: Floats, query_direction: Floats
    ) -> tuple[Floats, Floats]:
        """Return the Hessian-vector product for a direction with the shapes of the rewards."""
        policy_solution, query_points = self.policy_solution, self.reward_loss.query_points
        assert isinstance(policy_solution, PolicySolution)  # a nonlinear reward is interpolated
        probabilities = self.query_policy.probabilities
        values = np.pad(policy_solution.evaluate_rewards(node_direction[None]), [(0, 1), (0, 0)])
        q_values = query_direction + query_points.compute_expectation(values)
        advantages = q_values - (probabilities * q_values).sum(axis=1, keepdims=True)
        query_product = self.reward_loss.value_weights[:, None] * probabilities * advantages
        node_product = policy_solution.multiply_hessian(
            node_direction[None], self.node_occupancies[0]
        )
        policy_solution.compute_occupancy(
            query_points.propagate_occupancy(query_product, policy_solution), node_product
        )
        return node_product, query_product

    def _compute_query_occupancy(self, observed_weights: Floats) -> Floats:
        """Return each action's expected weight, minus `observed_weights` at the observed one."""
        action_occupancy = self.reward_loss.value_weights[:, None] * self.query_policy.probabilities
        action_occupancy[:, -1] -= observed_weights
        return action_occupancy
