"""The finite MDP that approximates a simulator, and one-step lookahead from arbitrary states.

The probability of a node is the mean interpolation weight of sampled next states. At any state s,

    Q_t(s, a) = r(s, a) + discount * sum_j P(j | s, a) V_{t+1}(j),
    V_t(s) = log sum_a w_a exp Q_t(s, a),

where j indexes the S state nodes, and w_a is the quadrature weight of action node a. A draw
that terminates has no weight. Without a horizon there is one step, which follows itself.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.finite_horizon import FiniteHorizonSolver
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver
from fastirl.mdp.layout import CsrTransitions
from fastirl.mdp.space import MdpSpace
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.discretization import RegularGrid, ScatteredNodes
from fastirl.models.continuous.quadrature import ActionRule, DiscreteActions
from fastirl.models.continuous.simulator import Simulator, Transitions, flatten_state_actions
from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory

# The approximate number of interpolation weights in one batch of simulator calls.
_MAX_BATCH_ENTRIES = 1 << 21


@dataclass(frozen=True)
class Mesh:
    """The discretization of the states, the actions and the noise."""

    states: RegularGrid | ScatteredNodes | RegressionNodes
    actions: ActionRule
    draw_count: int
    box: Box
    """The region that the nodes cover: `state_bounds`, expanded to contain visited states."""
    level: int

    @property
    def interpolation_nodes(self) -> RegularGrid | ScatteredNodes:
        """`states`, for a mesh that is known not to have fitted values."""
        assert not isinstance(self.states, RegressionNodes)
        return self.states

    def __str__(self) -> str:
        noise = f"{self.draw_count} draws of the noise" if self.draw_count > 1 else "no noise"
        return f"{self.states}, {self.actions} and {noise}"


class NodeSolution(Protocol):
    """The part of `PolicySolution` that a linear reward needs, which fitted values also have."""

    @property
    def policy(self) -> Floats: ...
    @property
    def values(self) -> Floats: ...
    def compute_occupancy(self, sources: Floats, state_action_occupancy: Floats) -> Floats: ...
    def compute_successor_features(self, features: Features) -> Floats: ...
    def compute_advantage_gram(
        self, features: Features, state_occupancy: Floats
    ) -> tuple[Floats, Floats]: ...


class NodeSolver(Protocol):
    """The corresponding part of `MdpSolver`."""

    def solve_optimal(self, rewards: Floats) -> NodeSolution | None: ...
    def evaluate_policy(self, policy: Floats) -> NodeSolution: ...


class QueryPolicy(NamedTuple):
    """The soft-optimal policy at N query points; `values` is (N,), in nats."""

    values: Floats
    log_densities: Floats
    """(N, B): the log density of each action."""
    probabilities: Floats
    """(N, B): the probability of each action's cell."""
    expected_next_values: Floats
    """(N, B): the expected value of the next state."""


@dataclass(frozen=True)
class QueryPoints:
    """N decisions at arbitrary states, (N, dim), each with B candidate actions, (N, B, k)."""

    states: Floats
    actions: Array
    log_weights: Floats
    """(N, B): the log weight of each action."""
    transitions: sparse.csr_array | LinearOperator
    """(N * B, (T + 1) * S): the probability of each (step, node)."""
    features: Floats
    """(N, B, d), in nats."""
    discount: float
    rule: ActionRule

    def compute_expectation(self, table: Floats) -> Floats:
        """Return the discounted expectation, (N, B, ...), of a (T + 1, S, ...) `table`."""
        expected = self.transitions @ (self.discount * table.reshape(-1, *table.shape[2:]))
        return expected.reshape(*self.log_weights.shape, *table.shape[2:])

    def compute_next_values(self, policy_solution: NodeSolution) -> Floats:
        """Return the discounted expected value, (N, B), of the next state."""
        return self.compute_expectation(np.pad(policy_solution.values, [(0, 1), (0, 0)]))

    def compute_policy(self, policy_solution: NodeSolution, rewards: Floats) -> QueryPolicy:
        """Return the policy for (N, B) `rewards` in nats, given the solution at the nodes."""
        expected_next_values = self.compute_next_values(policy_solution)
        q_values = rewards + expected_next_values
        values, probabilities = self.rule.integrate(q_values + self.log_weights)
        return QueryPolicy(values, q_values - values[:, None], probabilities, expected_next_values)

    def propagate_occupancy(
        self, action_occupancy: Floats, policy_solution: NodeSolution
    ) -> Floats:
        """Return the node occupancy, (T + 1, S), that (N, B) `action_occupancy` leads to."""
        return self.discount * (self.transitions.T @ action_occupancy.ravel()).reshape(
            -1, policy_solution.values.shape[1]
        )


class _SubstochasticDynamics(Dynamics):
    """Dynamics whose rows may sum to less than 1, in place of a terminal state."""

    can_terminate = True


@dataclass(frozen=True)
class MarkovChainApproximation:
    """A simulator on a mesh. Each table is built on first use and cached."""

    simulator: Simulator
    mesh: Mesh
    horizon: int | None
    temperature: float
    discount: float

    def with_discount(self, discount: float) -> Self:
        """Return this approximation at `discount`, sharing the tables that have been built."""
        other = copy.copy(self)
        vars(other)["discount"] = discount
        vars(other).pop("mdp_solver", None)
        return other

    def get_next_steps(self, steps: Ints) -> Ints:
        """Return the step that follows each of `steps`."""
        return steps if self.horizon is None else steps + 1

    @cached_property
    def action_nodes(self) -> tuple[Array, Floats]:
        """The actions at each node, (S, A, k), and their log weights."""
        return self.mesh.actions.compute_nodes(self.mesh.states.points)

    @cached_property
    def transitions(self) -> sparse.csr_array | LinearOperator:
        """(S * A, S): the transition probabilities between nodes."""
        return self._build_transitions(self.mesh.states.points, self.action_nodes[0], [0])

    @cached_property
    def features(self) -> Features:
        """The features at the nodes, in nats."""
        table = self.compute_scaled_features(self.mesh.states.points, self.action_nodes[0])
        return Features.from_arrays(table[None], None, (len(table), table.shape[1]))

    @cached_property
    def mdp_solver(self) -> NodeSolver:
        """The solver of the finite MDP."""
        transitions, log_weights = self.transitions, self.action_nodes[1]
        assert isinstance(transitions, sparse.csr_array)
        labels = [Labels.from_names(None, count, "nodes") for count in log_weights.shape]
        offsets, columns = (
            part.astype(np.int32, copy=False).view(np.uint32)
            for part in (transitions.indptr, transitions.indices)
        )
        rows = CsrTransitions.from_arrays(offsets, columns, transitions.data, 0)
        space, is_nonterminal = (
            MdpSpace(labels[0], labels[1], self.horizon),
            np.ones(len(log_weights), bool),
        )
        # Without a horizon, this also gives absolute values, and not relative ones.
        is_substochastic = self.simulator.can_terminate or self.horizon is None
        dynamics = (_SubstochasticDynamics if is_substochastic else Dynamics)(
            space, rows, self.discount, self.temperature, is_nonterminal, log_weights[None]
        )
        solver_type = InfiniteHorizonSolver if self.horizon is None else FiniteHorizonSolver
        return solver_type(dynamics, None)

    def solve_optimal(self, rewards: Floats) -> NodeSolution | None:
        """Return the soft optimum at the nodes for (S, A) rewards in nats; None if it diverges."""
        return self.mdp_solver.solve_optimal((self.action_nodes[1] + rewards)[None])

    def build_query_points(
        self, states: Floats, steps: Ints, observed_actions: Array | None = None
    ) -> QueryPoints:
        """Return query points at (N, dim) `states` and (N,) `steps`, with the A action nodes.

        Any `observed_actions`, (N, k), are appended as a last candidate.
        """
        actions, log_weights = self.mesh.actions.compute_nodes(states)
        if observed_actions is not None:
            actions = np.concatenate([actions, observed_actions[:, None]], axis=1)
            # An action better than every node would have unbounded likelihood. A negligible
            # weight caps its density, so that the fit terminates and the mesh can be assessed.
            observed_log_weights = log_weights.min(axis=1) - (
                np.inf if isinstance(self.mesh.actions, DiscreteActions) else 16
            )
            log_weights = np.column_stack([log_weights, observed_log_weights])
        return self.build_query_points_for_actions(states, steps, actions, log_weights)

    def build_query_points_for_actions(
        self, states: Floats, steps: Ints, actions: Array, log_weights: Floats
    ) -> QueryPoints:
        """Return query points with (N, B, k) `actions` and (N, B) `log_weights`."""
        transitions = self._build_query_transitions(states, steps, actions)
        features = self.compute_scaled_features(states, actions)
        return QueryPoints(
            states, actions, log_weights, transitions, features, self.discount, self.mesh.actions
        )

    def interpolate(self, table: Floats, states: Floats, steps: Ints) -> Floats:
        """Return a (T + 1, S, c) `table` at (m, dim) `states` and (m,) `steps`: (m, c)."""
        weights = self._compute_weights(
            Transitions(states[:, None], np.zeros((len(steps), 1), bool))
        )
        return self._shift_columns(weights, steps) @ table.reshape(-1, table.shape[2])

    def compute_scaled_features(self, states: Floats, actions: Array) -> Floats:
        """Return the features in nats of m states with (m, B, k) actions: (m, B, d)."""
        table = (
            self.simulator.compute_features(*flatten_state_actions(states, actions))
            / self.temperature
        )
        return table.reshape(*actions.shape[:2], -1)

    def _build_query_transitions(
        self, states: Floats, steps: Ints, actions: Array
    ) -> sparse.csr_array | LinearOperator:
        """Return `QueryPoints.transitions`."""
        transitions = self._build_transitions(states, actions, [1, int(steps[0])])
        return self._shift_columns(transitions, self.get_next_steps(steps))

    def _shift_columns(self, weights: sparse.csr_array, steps: Ints) -> sparse.csr_array:
        """Move the (m * B, S) `weights` to the columns of their (m,) `steps`, in place."""
        row_count, node_count = weights.shape
        lengths = np.diff(weights.indptr[:: row_count // len(steps)])
        weights.resize(row_count, ((self.horizon or 1) + 1) * node_count)
        weights.indices += np.repeat((steps * node_count).astype(weights.indices.dtype), lengths)
        return weights

    def _compute_weights(self, draws: Transitions) -> sparse.csr_array:
        """Return the mean interpolation weights, (m, S), of (m, draw_count) `draws`."""
        nodes, (row_count, draw_count) = self.mesh.interpolation_nodes, draws.is_terminated.shape
        if not draws.is_terminated.any():
            return nodes.compute_interpolation_weights(draws.states)
        # A row with any termination interpolates its other draws one by one.
        is_whole = ~draws.is_terminated.any(axis=1)
        is_single = ~draws.is_terminated & ~is_whole[:, None]
        weights = sparse.csr_array((row_count, nodes.node_count))
        for rows, points, share in (
            (np.flatnonzero(is_whole), draws.states[is_whole], 1.0),
            (np.nonzero(is_single)[0], draws.states[is_single][:, None], 1 / draw_count),
        ):
            if len(rows):
                indices = rows.astype(np.int32), np.arange(len(rows), dtype=np.int32)
                averaging = sparse.csr_array(
                    (np.full(len(rows), share), indices), (row_count, len(rows))
                )
                weights += averaging @ nodes.compute_interpolation_weights(points)
        return weights

    def _build_transitions(
        self, states: Floats, actions: Array, seed: list[int]
    ) -> sparse.csr_array:
        """Return the (m * B, S) transition matrix of (m, dim) states and (m, B, k) actions."""
        nodes, draw_count = self.mesh.interpolation_nodes, self.mesh.draw_count
        batch_size = max(
            _MAX_BATCH_ENTRIES // (actions.shape[1] * draw_count * nodes.stencil_size), 1
        )
        entry_count = actions.shape[0] * actions.shape[1] * nodes.stencil_size
        check_memory(
            30 * entry_count, f"A table for {self.mesh}", "Lower `budget`, or use fewer episodes."
        )
        blocks = []
        for first in range(0, len(states), batch_size):
            pairs = states[first : first + batch_size], actions[first : first + batch_size]
            draws = self.simulator.sample_transitions(
                *pairs, draw_count, [*seed, nodes.node_count, first]
            )
            blocks.append(self._compute_weights(draws))
        transitions = sparse.csr_array(sparse.vstack(blocks, format="csr"))
        transitions.sum_duplicates()
        return transitions
