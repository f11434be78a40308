"""Fitted value iteration, as a finite MDP whose transition weights may be negative.

With psi the K basis functions and Proj their regression on the S nodes,

    Q_t(s, a) = r(s, a) + discount * E[psi(s') | s, a] . Proj V_{t+1}.

The expectation is simulated once at P probe actions and interpolated to the others, so the
transition matrix is a product of three dense factors and is never formed. Without a horizon,
V = logsumexp Q is solved by Newton's method on the K coefficients (least-squares policy iteration).
All derivatives have the same form as on a grid.
"""

from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from fastirl.mdp.features import Features
from fastirl.models.continuous.action_windows import ActionWindow
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.markov_chain import MarkovChainApproximation
from fastirl.models.continuous.quadrature import DiscreteActions
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.memory import check_memory

_MAX_BATCH_ENTRIES = 1 << 21
_MAX_NEWTON_ITERATIONS = 30
# With so few columns, a matrix product is slower than matrix-vector products on cached blocks.
_MAX_MATVEC_COUNT = 6
# In nats. Rounding error would swamp the advantages of larger values.
_MAX_VALUE = 1e12


def project_slices(projection: Floats, table: Floats, steps: Ints) -> Floats:
    """Return the coefficients, (m or 1, c, K), of a (T + 1, S, c) `table` at (m,) `steps`."""
    distinct, inverse = np.unique(steps, return_inverse=True)
    coefficients = np.tensordot(table[distinct], projection, (1, 1))
    return coefficients if len(distinct) == 1 else coefficients[inverse]


class FactoredTransitions(LinearOperator):
    """The (N * B, step_count * S) transitions of N states with B actions each."""

    def __init__(
        self, interpolation: Floats, means: Floats, projection: Floats, steps: Ints, step_count: int
    ) -> None:
        """Take (N or 1, B, P) weights, (N, P, K) means, a (K, S) matrix and (N,) next steps."""
        self.interpolation, self.means, self.projection = interpolation, means, projection
        self.steps, self.step_count = steps, step_count
        shape = len(means) * interpolation.shape[1], step_count * projection.shape[1]
        super().__init__(float, shape)

    def _matmat(self, table: Floats) -> Floats:
        slices = table.reshape(self.step_count, -1, table.shape[1])
        coefficients = project_slices(self.projection, slices, self.steps)
        expected = self.interpolation @ np.matvec(self.means[:, None], coefficients).swapaxes(1, 2)
        return expected.reshape(-1, table.shape[1])

    def _rmatvec(self, x: Floats) -> Floats:
        rows = (x.reshape(len(self.means), 1, -1) @ self.interpolation @ self.means)[:, 0]
        indicators = sparse.csr_array(
            (np.ones(len(rows)), (self.steps, np.arange(len(rows)))), (self.step_count, len(rows))
        )
        return (indicators @ rows @ self.projection).ravel()


class FittedValueApproximation(MarkovChainApproximation):
    """A simulator with a regression basis in place of interpolation weights."""

    @property
    def nodes(self) -> RegressionNodes:
        """The nodes and the basis."""
        assert isinstance(self.mesh.states, RegressionNodes)
        return self.mesh.states

    @property
    def rule(self) -> ActionWindow | DiscreteActions:
        """The action nodes and probes."""
        assert isinstance(self.mesh.actions, ActionWindow | DiscreteActions)
        return self.mesh.actions

    @cached_property
    @override
    def transitions(self) -> FactoredTransitions:
        points, steps = self.nodes.points, np.zeros(self.nodes.node_count, np.int64)
        means = self.compute_basis_means(points, self.rule.compute_probes(points), [0])
        interpolation = self.rule.node_interpolation[None]
        return FactoredTransitions(interpolation, means, self.nodes.projection, steps, 1)

    @cached_property
    @override
    def mdp_solver(self) -> _FittedSolver:
        return _FittedSolver(self)

    @override
    def interpolate(self, table: Floats, states: Floats, steps: Ints) -> Floats:
        coefficients = project_slices(self.nodes.projection, table, steps)
        return np.matvec(coefficients, self.nodes.evaluate(states))

    def compute_basis_means(
        self, states: Floats, actions: Array, seed: list[int], draw_count: int | None = None
    ) -> Floats:
        """Return the expected basis, (m, B, K), after (m, B, k) `actions`; 0 on termination."""
        draw_count = draw_count or self.mesh.draw_count
        shape = *actions.shape[:2], len(self.nodes.terms)
        check_memory(16 * np.prod(shape), f"A table for {self.mesh}", "Use fewer episodes.")
        means = np.empty(shape)
        batch_size = max(_MAX_BATCH_ENTRIES // (shape[1] * draw_count * states.shape[1]), 1)
        for first in range(0, len(states), batch_size):
            rows = slice(first, first + batch_size)
            draws, is_terminated = self.simulator.sample_transitions(
                states[rows], actions[rows], draw_count, [*seed, self.nodes.node_count, first]
            )
            means[rows].reshape(-1, shape[2])[:] = self.nodes.compute_means(
                draws, ~is_terminated / draw_count
            )
        return means

    @override
    def _build_query_transitions(
        self, states: Floats, steps: Ints, actions: Array
    ) -> FactoredTransitions:
        return FactoredTransitions(
            self.rule.compute_interpolation(states, actions),
            self.compute_basis_means(states, self.rule.compute_probes(states), [1, int(steps[0])]),
            self.nodes.projection,
            self.get_next_steps(steps),
            (self.horizon or 1) + 1,
        )


class _FittedSolver:
    """Sweeps of the nodes' transitions. The last solution is cached, for diagnostics to reuse."""

    def __init__(self, chain: FittedValueApproximation) -> None:
        self.rule, self.horizon, self.discount = chain.rule, chain.horizon, chain.discount
        self.means, self.projection = chain.transitions.means, chain.transitions.projection
        self.interpolation = chain.rule.node_interpolation
        self.shape = chain.horizon or 1, len(self.means), len(self.interpolation)
        self._cache: tuple[Floats, Floats, Floats] | None = None

    def compute_probe_values(self, coefficients: Floats) -> Floats:
        """Return the expectations, (S, c, P), of the functions with (c, K) `coefficients`."""
        if 1 < len(coefficients) <= _MAX_MATVEC_COUNT:
            return np.matvec(self.means[:, None], np.ascontiguousarray(coefficients))
        values = self.means.reshape(-1, coefficients.shape[1]) @ coefficients.T
        return values.reshape(*self.means.shape[:2], -1).swapaxes(1, 2)

    def build_system(self, policy: Floats, discount: float) -> tuple[Floats, Floats]:
        """Return the (S, K) expected next basis under `policy`, and I - Proj of it; discounted."""
        next_means = discount * ((policy @ self.interpolation)[:, None] @ self.means)[:, 0]
        return next_means, np.eye(len(self.projection)) - self.projection @ next_means

    def solve_optimal(self, rewards: Floats) -> _FittedSolution | None:
        """Return the solution for (1, S, A) `rewards`, or None if its values diverge."""
        if (cache := self._cache) is None or not np.array_equal(cache[0], rewards):
            with np.errstate(all="ignore"):
                result = (self._sweep if self.horizon else self._iterate_policies)(rewards[0])
            if result is None or not np.abs(result[1]).max() < _MAX_VALUE:
                return None
            cache = self._cache = rewards, *result
        return _FittedSolution(self, cache[1], cache[2])

    def evaluate_policy(self, policy: Floats) -> _FittedSolution:
        """Return the solution, with zero values, that follows `policy`."""
        return _FittedSolution(self, np.broadcast_to(policy, self.shape), np.zeros(self.shape[:2]))

    def _back_up(self, rewards: Floats, coefficients: Floats) -> tuple[Floats, Floats]:
        """Return the values and the policy, given the discounted next value's `coefficients`."""
        q_values = self.compute_probe_values(coefficients[None])[:, 0] @ self.interpolation.T
        q_values += rewards
        return self.rule.integrate(q_values)

    def _sweep(self, rewards: Floats) -> tuple[Floats, Floats]:
        policy, values = np.empty(self.shape), np.zeros((self.shape[0] + 1, self.shape[1]))
        for step in reversed(range(len(policy))):
            coefficients = self.discount * (self.projection @ values[step + 1])
            values[step], policy[step] = self._back_up(rewards, coefficients)
        return policy, values[:-1]

    def _iterate_policies(self, rewards: Floats) -> tuple[Floats, Floats] | None:
        # The equation can have several roots. Raising the discount gradually follows the one that
        # continues the myopic solution, such as the stabilizing root of a Riccati equation.
        coefficients, previous_norm = np.zeros(len(self.projection)), np.inf
        for iteration in range(1, _MAX_NEWTON_ITERATIONS + round(-np.log2(1 - self.discount))):
            discount = min(1 - 0.5**iteration, self.discount)
            values, policy = self._back_up(rewards, discount * coefficients)
            residual = self.projection @ values - coefficients
            norm = np.abs(self.compute_probe_values(residual[None])).max() / (
                1 + np.abs(values).max()
            )
            if discount == self.discount and (norm < 1e-14 or previous_norm / 4 < norm < 1e-10):
                return policy[None], values[None]
            if not norm < np.inf:
                break
            coefficients += np.linalg.solve(self.build_system(policy, discount)[1], residual)
            previous_norm = norm
        return None


class _FittedSolution:
    """A `NodeSolution` whose values and occupancies pass through the regression."""

    def __init__(self, solver: _FittedSolver, policy: Floats, values: Floats) -> None:
        self._solver, self.policy, self.values = solver, policy, values
        self._cache: tuple[Features, Floats, list[Floats]] | None = None

    def compute_occupancy(self, sources: Floats, state_action_occupancy: Floats) -> Floats:
        solver, occupancy = self._solver, sources[: len(self.policy)].copy()
        if solver.horizon is None:
            next_means, system = self._system
            occupancy += np.linalg.solve(system.T, occupancy[0] @ next_means) @ solver.projection
        for step in range(len(occupancy) - 1):
            weights = (occupancy[step, :, None] * self._probe_weights[step]).ravel()
            means = weights @ solver.means.reshape(len(weights), -1)
            occupancy[step + 1] += solver.discount * means @ solver.projection
        state_action_occupancy += np.vecmat(occupancy.T, self.policy.swapaxes(0, 1))
        return occupancy

    def compute_successor_features(self, features: Features) -> Floats:
        return self._evaluate_features(features)[0]

    def compute_advantage_gram(
        self, features: Features, state_occupancy: Floats
    ) -> tuple[Floats, Floats]:
        totals, next_totals = self._evaluate_features(features)
        table = np.ascontiguousarray(features.unpadded_dense[0].swapaxes(1, 2))
        gram, interpolation = np.zeros((table.shape[1],) * 2), self._solver.interpolation
        for step, policy in enumerate(self.policy):
            # The probes' weights sum to 1, so the state's total can be subtracted from each probe.
            probes = next_totals[step] - totals[step, :, :, None]
            advantages = (probes.reshape(-1, probes.shape[2]) @ interpolation.T).reshape(
                table.shape
            )
            advantages += table
            weighted = advantages * (state_occupancy[step, :, None] * policy)[:, None]
            gram += (weighted @ advantages.swapaxes(1, 2)).sum(axis=0)
        return gram, np.abs(totals).max(axis=(0, 1))

    @cached_property
    def _probe_weights(self) -> Floats:
        """(T, S, P): the policy's weight on each probe."""
        return self.policy @ self._solver.interpolation

    @cached_property
    def _system(self) -> tuple[Floats, Floats]:
        return self._solver.build_system(self.policy[0], self._solver.discount)

    def _evaluate_features(self, features: Features) -> tuple[Floats, list[Floats]]:
        """Return W, (T + 1, S, d), and by step its discounted expectation, (S, d, P)."""
        if (cache := self._cache) is not None and cache[0] is features:
            return cache[1], cache[2]
        solver, table, next_totals = self._solver, features.unpadded_dense[0], []
        totals = np.zeros((len(self.policy) + 1, len(table), table.shape[2]))
        totals[:-1] = (self.policy.swapaxes(0, 1) @ table).swapaxes(0, 1)
        if solver.horizon is None:
            next_means, system = self._system
            totals[1] = totals[0] + next_means @ np.linalg.solve(
                system, solver.projection @ totals[0]
            )
        for step in reversed(range(len(self.policy))):
            coefficients = solver.discount * np.matvec(solver.projection, totals[step + 1].T.copy())
            next_totals.insert(0, solver.compute_probe_values(coefficients))
            totals[step] += np.matvec(next_totals[0], self._probe_weights[step])
        self._cache = features, totals, next_totals
        return totals, next_totals
