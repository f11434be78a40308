"""The SciPy baseline: one sparse product per step, backward and forward, under L-BFGS-B.

Tables are (S, A), or with `axis=0` (A, S), because NumPy reduces a short last axis slowly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import splu

from benchmarks.problem import Floats, Ints

LossFunction = Callable[[Floats], tuple[float, Floats]]


@dataclass
class BaselineSolver:
    """Maps a reward and weights to the weighted sum of state values and its reward gradient."""

    transitions: Any
    horizon: int | None
    discount: float = 1.0
    axis: int = 1
    inner_solver: str = "relative"
    """Without a horizon: "relative" value iteration, or "policy" iteration."""

    def __post_init__(self) -> None:
        matrices = self.transitions if isinstance(self.transitions, list) else [self.transitions]
        matrices = [matrix.reshape(-1, matrix.shape[-1]) for matrix in matrices]
        self.state_count = matrices[0].shape[1]
        self.pair_indices = np.arange(matrices[0].shape[0]).reshape(self.state_count, -1)
        self.pair_indices = self.pair_indices if self.axis else self.pair_indices.T
        self.discounted_transitions = [
            self.discount * matrix[self.pair_indices.ravel()] for matrix in matrices
        ]
        self.value, self.state_occupancy = np.zeros((2, self.state_count))

    def reset_state(self) -> None:
        """Transpose the transitions and clear the warm start, once per fit."""
        self.transposed_transitions = [
            matrix.T.tocsr() if sparse.issparse(matrix) else matrix.T
            for matrix in self.discounted_transitions
        ]
        self.value, self.state_occupancy = np.zeros((2, self.state_count))

    def __call__(self, reward: Floats, value_weights: Floats) -> tuple[float, Floats]:
        """Take a reward per state, or per state-action pair in the order of `pair_indices`."""
        return (self._solve_finite_horizon if self.horizon else self._solve_infinite_horizon)(
            reward, value_weights
        )

    def _apply_soft_bellman(
        self, reward: Floats, value: Floats, t: int = 0
    ) -> tuple[Floats, Floats]:
        state_broadcast = np.s_[:, None] if self.axis else np.s_[None, :]
        q = (self.discounted_transitions[t % len(self.discounted_transitions)] @ value).reshape(
            self.pair_indices.shape
        )
        if len(reward) > self.state_count:
            q, reward = q + reward.reshape(q.shape), np.zeros(1)
        max_q = q.max(self.axis)
        exp_q = np.exp(q - max_q[state_broadcast])
        total = exp_q.sum(self.axis)
        return reward + max_q + np.log(total), exp_q / total[state_broadcast]

    def _compute_pair_occupancy(self, state_occupancy: Floats, policy: Floats) -> Floats:
        return ((state_occupancy[:, None] if self.axis else state_occupancy) * policy).ravel()

    def _solve_finite_horizon(self, reward: Floats, start: Floats) -> tuple[float, Floats]:
        value, policies = np.zeros(self.state_count), []
        for t in reversed(range(self.horizon or 0)):
            value, policy = self._apply_soft_bellman(reward, value, t)
            policies.append(policy)
        state_occupancy, occupancy = start, np.zeros(len(reward))
        for t, policy in enumerate(reversed(policies)):
            pair_occupancy = self._compute_pair_occupancy(state_occupancy, policy)
            occupancy += pair_occupancy if len(reward) > self.state_count else state_occupancy
            if t + 1 < len(policies):
                state_occupancy = (
                    self.transposed_transitions[t % len(self.transposed_transitions)]
                    @ pair_occupancy
                )
        return start @ value, occupancy

    def _solve_infinite_horizon(
        self, reward: Floats, value_weights: Floats
    ) -> tuple[float, Floats]:
        """Iterate to a change of 1e-8, warm-started by the last call. Rewards are per state."""
        effective_horizon = 1 / (1 - self.discount)
        while True:
            value, policy = self._apply_soft_bellman(reward, self.value)
            change = value - self.value
            if self.inner_solver == "policy":
                indices = self._compute_pair_states(), np.arange(self.pair_indices.size)
                policy_transitions = (
                    sparse.csr_array((policy.ravel(), indices)) @ self.discounted_transitions[0]
                )
                factor = splu((sparse.eye_array(self.state_count) - policy_transitions).tocsc())
                value = self.value + factor.solve(change)
            else:
                value += (effective_horizon - 1) * change.mean()
            self.value = value
            if np.ptp(change) <= 1e-8:
                break
        if self.inner_solver == "policy":
            return value_weights @ value, factor.solve(value_weights, "T")
        while True:
            self.state_occupancy += (
                effective_horizon * value_weights.sum() - self.state_occupancy.sum()
            ) / self.state_count
            previous_occupancy = self.state_occupancy
            self.state_occupancy = value_weights + self.transposed_transitions[
                0
            ] @ self._compute_pair_occupancy(previous_occupancy, policy)
            if (
                np.abs(self.state_occupancy - previous_occupancy).sum()
                <= 1e-8 * np.abs(value_weights).sum()
            ):
                return value_weights @ value, self.state_occupancy

    def _compute_pair_states(self) -> Ints:
        return self.pair_indices.ravel() // (self.pair_indices.size // self.state_count)


def fit_minmax(
    solver: BaselineSolver, features: Any, state_sequences: Ints, actions: Ints
) -> Floats:
    loss = build_minmax_loss(solver, features, state_sequences, actions)
    return minimize_lbfgs(loss, features.shape[1])


def build_minmax_loss(
    solver: BaselineSolver, features: Any, state_sequences: Ints, actions: Ints
) -> LossFunction:
    """Return the Min-Max loss per decision. `state_sequences` includes the final states."""
    solver.reset_state()
    state_count, step_count = solver.state_count, actions.shape[1]
    indices = state_sequences[:, :step_count]
    value_weights = np.bincount(state_sequences[:, 0], minlength=state_count).astype(float)
    if features.shape[0] > state_count:
        features = features[solver.pair_indices.ravel()]
        action_count = solver.pair_indices.size // state_count
        indices = (
            indices * action_count + actions if solver.axis else actions * state_count + indices
        )
    weights = None
    if not solver.horizon:  # a truncated episode is completed with its expected value
        weights = np.tile(solver.discount ** np.arange(step_count), len(state_sequences))
        last_pairs = np.argsort(solver.pair_indices.ravel())[
            state_sequences[:, -2] * (solver.pair_indices.size // state_count) + actions[:, -1]
        ]
        value_weights -= (
            solver.transposed_transitions[0]
            @ np.bincount(last_pairs, minlength=solver.pair_indices.size)
            * weights[-1]
        )
    observed_counts = np.bincount(indices.ravel(), weights, features.shape[0])
    value_weights, observed_counts = (
        value_weights / observed_counts.sum(),
        observed_counts / observed_counts.sum(),
    )
    return build_linear_loss(
        lambda reward: solver(reward, value_weights), features, observed_counts
    )


def build_stationary_likelihood_loss(
    solver: BaselineSolver, features: Floats, states: Ints, actions: Ints
) -> LossFunction:
    """Return the mean of -log pi(a | s) = V(s) - r(s) - discount * E[V(next) | s, a].

    It is linear in the values, so its gradient takes one adjoint solve. Features are per state.
    """
    solver.reset_state()
    action_count = solver.pair_indices.size // solver.state_count
    pairs = (states[:, : actions.shape[1]] * action_count + actions).ravel()
    pair_shares = np.bincount(pairs, minlength=solver.pair_indices.size) / len(pairs)
    state_shares = pair_shares.reshape(-1, action_count).sum(axis=1)
    successor_shares = solver.transposed_transitions[0] @ pair_shares[solver.pair_indices.ravel()]
    value_weights = state_shares - successor_shares
    return build_linear_loss(lambda reward: solver(reward, value_weights), features, state_shares)


def build_linear_loss(
    solve_mdp: LossFunction, features: Any, observed_counts: Floats
) -> LossFunction:
    def evaluate_loss(theta: Floats) -> tuple[float, Floats]:
        reward = features @ theta
        objective, occupancy = solve_mdp(reward)
        return objective - observed_counts @ reward, (occupancy - observed_counts) @ features

    return evaluate_loss


def minimize_lbfgs(loss: LossFunction, parameter_count: int) -> Floats:
    options = {"gtol": 1e-6, "ftol": 0}
    return minimize(loss, np.zeros(parameter_count), jac=True, method="L-BFGS-B", options=options).x
