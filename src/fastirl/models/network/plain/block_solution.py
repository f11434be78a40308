"""The exponentiated values of one block of destinations, and their derivatives.

For each destination, z = exp(V) solves (I - M) z = b, where b is 1 at the terminal states and 0
elsewhere. For trips of weight w from start states s, the adjoint y solves
(I - M).T y = sum of w e_s / z[s]. The expected visits to a state are y * z, and the flow on an edge
is y[tail] * exp(reward) * z[head].

If terminal states are absorbing (`drive_on=False`), z is fixed there. The capacitance matrix method
imposes that boundary condition, so all destinations still share one factorization.
"""

import math
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastirl.models.network.plain import derivative_kernels, kernels
from fastirl.models.network.plain.derivative_kernels import TILE_SIZE
from fastirl.models.network.plain.factorization import LuFactors
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.numerics.simd import LANE_COUNT, aligned_zeros
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.memory import check_memory

# Relative to this value, terms that underflow at 1e-308 are below rounding error.
_MIN_ACCURATE_VALUE = 1e-290


class _Workspace(threading.local):
    """A buffer for each thread: allocating a new one would cost a third as much as filling it."""

    buffer: Floats = np.empty(0)


_workspace = _Workspace()


class BlockIndices(NamedTuple):
    """An index into a block array, (state_count, BLOCK_WIDTH)."""

    states: Array
    lanes: Array

    def select_entries(self, selection: Array) -> BlockIndices:
        """Return the entries that a mask or an index array selects."""
        return BlockIndices(self.states[selection], self.lanes[selection])


@dataclass(frozen=True)
class DestinationBlock:
    """Up to `BLOCK_WIDTH` destinations, one per lane, with their terminal and start states."""

    stops: BlockIndices
    starts: BlockIndices
    trip_indices: Ints
    """For each start, the index of its trip or demand row."""


class BlockSolution:
    """The values of a block of destinations, valid in the lanes where `is_accurate` is true.

    `exp_values`, (state_count, BLOCK_WIDTH), is exp(V - potential + value_offsets), where
    `potential`, (state_count,), shaped the rewards of `factors`, or is None.
    """

    def __init__(
        self,
        graph: DirectedGraph,
        factors: LuFactors,
        stops: BlockIndices,
        potential: Floats | None,
        is_absorbing: bool,
    ) -> None:
        self.graph, self.factors, self.potential = graph, factors, potential
        self.edge_weights = factors.edge_weights
        self.stops = stops
        self._is_absorbing = is_absorbing
        self.terminal_exp_values = np.ones(len(stops.states))
        self.value_offsets = np.zeros(BLOCK_WIDTH)
        if potential is not None:
            self.value_offsets[stops.lanes] = np.inf
            np.minimum.at(self.value_offsets, stops.lanes, potential[stops.states])
            self.terminal_exp_values = np.exp(
                self.value_offsets[stops.lanes] - potential[stops.states]
            )
        self.exp_values = self.build_terminal_values()
        self._solve_in_place(self.exp_values, boundary_values=self.terminal_exp_values)
        self.is_accurate = np.bincount(stops.lanes, minlength=BLOCK_WIDTH) > 0

    def mask_inaccurate_lanes(self, required: BlockIndices) -> None:
        """Clear `is_accurate` in lanes that overflow anywhere, or underflow at `required`."""
        max_values = self.factors.inverse_norm  # terminal_exp_values <= 1
        if not max_values < 1e6:
            max_values = self.exp_values.max(axis=0)
            self.is_accurate &= max_values < 1e250
            self.exp_values[:, ~self.is_accurate] = 0.0
            max_values = np.clip(max_values, 1e6, 1e250)[required.lanes]
        min_values = _MIN_ACCURATE_VALUE * self.factors.inverse_norm * np.maximum(max_values, 1e6)
        self.is_accurate[required.lanes[~(self.exp_values[required] > min_values)]] = False

    def select_accurate_starts(self, block: DestinationBlock) -> tuple[BlockIndices, Ints]:
        """Return the starts of `block` that are in accurate lanes, and their trip indices."""
        selection = self.is_accurate[block.starts.lanes]
        return block.starts.select_entries(selection), block.trip_indices[selection]

    def compute_values(self, indices: BlockIndices) -> Floats:
        """Return V, in nats, at each of `indices`."""
        potential = 0.0 if self.potential is None else self.potential[indices.states]
        return np.log(self.exp_values[indices]) + potential - self.value_offsets[indices.lanes]

    def compute_negative_log_probabilities(self) -> Floats:
        """Return the negative log-probability of each edge in lane 0, (edge_count,)."""
        exp_values, graph = self.exp_values[:, 0], self.graph
        with np.errstate(divide="ignore", invalid="ignore"):
            costs = -np.log(self.edge_weights * exp_values[graph.heads] / exp_values[graph.tails])
        return np.where(np.isnan(costs), np.inf, np.maximum(costs, 0.0))

    def solve_adjoint(self, block: DestinationBlock, trip_weights: Floats) -> Floats:
        """Return the adjoint block array for `trip_weights`, (trip_count,), in accurate lanes."""
        adjoint = aligned_zeros(self.graph.state_count, BLOCK_WIDTH)
        (starts, trip_indices) = self.select_accurate_starts(block)
        np.add.at(adjoint, starts, trip_weights[trip_indices] / self.exp_values[starts])
        self._solve_in_place(adjoint, transposed=True)
        return adjoint

    def compute_edge_flows(self, adjoint: Floats) -> Floats:
        """Return the expected number of traversals of each edge, (edge_count,)."""
        graph, flows = self.graph, np.empty(len(self.edge_weights))
        kernels.compute_edge_flows(
            graph.tails, graph.heads, self.edge_weights, adjoint, self.exp_values, flows
        )
        return flows

    def compute_successor_features(self, features: Floats) -> Floats:
        """Return the expected totals of `features`, (d, edge_count), from each state.

        The result is (tile_count, state_count, TILE_SIZE, BLOCK_WIDTH). It is a view of this
        thread's workspace, which the next call overwrites.
        """
        graph, factors, (states, lanes) = self.graph, self.factors, self.stops
        successor_features = _get_workspace(
            -(-len(features) // TILE_SIZE), graph.state_count, TILE_SIZE, BLOCK_WIDTH
        )
        system = (
            (graph.offsets, graph.heads, self.edge_weights),
            factors.lower_by_rows,
            factors.upper,
        )
        terminal_states, rows = np.unique(
            states if self._is_absorbing else states[:0], return_inverse=True
        )
        for tile_index, tile in enumerate(successor_features):
            corrections = (
                np.append(terminal_states, -1),
                np.zeros((len(terminal_states), TILE_SIZE, BLOCK_WIDTH)),
            )
            arguments = (
                *system,
                features,
                tile_index,
                self.exp_values,
                corrections,
                np.empty(BLOCK_WIDTH),
                tile,
            )
            derivative_kernels.solve_successor_features(*arguments)
            if self._is_absorbing:
                corrections[1][rows, :, lanes] = self._compute_boundary_correction(
                    -tile[states, :, lanes], transposed=False
                )
                derivative_kernels.solve_successor_features(*arguments)
                tile[states, :, lanes] = 0.0
        return successor_features

    def compute_feature_covariance(
        self, features: Floats, successor_features: Floats, adjoint: Floats
    ) -> Floats:
        """Return the covariance of the feature totals, (d, d), as a cancellation-free Gram sum."""
        graph, feature_count = self.graph, len(features)
        gram = np.zeros((TILE_SIZE * len(successor_features),) * 2)
        arrays = adjoint, self.exp_values, successor_features
        derivative_kernels.compute_advantage_gram(
            graph.tails,
            graph.heads,
            self.edge_weights,
            features,
            *arrays,
            np.ones(LANE_COUNT),
            gram,
        )
        # The advantage of stopping is minus the successor features; the sign cancels.
        stop_advantages = successor_features[:, self.stops.states, :, self.stops.lanes]
        stop_advantages = stop_advantages.reshape(-1, len(gram))
        gram += (
            stop_advantages.T * (adjoint[self.stops] * self.terminal_exp_values) @ stop_advantages
        )
        return (np.triu(gram) + np.triu(gram, 1).T)[:feature_count, :feature_count]

    def build_terminal_values(self) -> Floats:
        """Return the right-hand side b: the term of `exp_values` for stopping immediately."""
        terminal_values = aligned_zeros(self.graph.state_count, BLOCK_WIDTH)
        terminal_values[self.stops] = self.terminal_exp_values
        return terminal_values

    def _solve_in_place(
        self, block_array: Floats, *, transposed: bool = False, boundary_values: Floats | float = 0
    ) -> None:
        """Solve with I - M in place, fixing absorbing terminal states at `boundary_values`."""
        if self._is_absorbing:
            unconstrained = block_array.copy()
            self.factors.solve(unconstrained, transposed=transposed)
            residuals = (boundary_values - unconstrained[self.stops])[:, None]
            correction = self._compute_boundary_correction(residuals, transposed=transposed)
            block_array[self.stops] += correction[:, 0]
        self.factors.solve(block_array, transposed=transposed)
        if self._is_absorbing:
            block_array[self.stops] = boundary_values

    def _compute_boundary_correction(self, changes: Floats, *, transposed: bool) -> Floats:
        """Return the right-hand sides that shift the solution at `stops` by `changes`."""
        inverses, ranks = self._inverse_capacitance
        by_lane = np.zeros((*inverses.shape[:2], changes.shape[1]))
        by_lane[self.stops.lanes, ranks] = changes
        return ((inverses.mT if transposed else inverses) @ by_lane)[self.stops.lanes, ranks]

    @cached_property
    def _inverse_capacitance(self) -> tuple[Floats, Ints]:
        """Each lane's inverse of (I - M)^-1 restricted to its stops, and each stop's row in it."""
        lanes = self.stops.lanes
        ranks = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
        capacitance = np.tile(np.eye(ranks.max() + 1), (BLOCK_WIDTH, 1, 1))
        for column in range(ranks.max() + 1):
            unit_response = aligned_zeros(self.graph.state_count, BLOCK_WIDTH)
            unit_response[self.stops.select_entries(ranks == column)] = 1.0
            self.factors.solve(unit_response)
            capacitance[lanes, ranks, column] = unit_response[self.stops]
        return np.linalg.inv(np.nan_to_num(capacitance)), ranks


def _get_workspace(*shape: int) -> Floats:
    """Return a view of this thread's buffer, which grows if necessary."""
    size = math.prod(shape)
    if len(_workspace.buffer) < size:
        check_memory(12 * size, "The second derivatives", "Use fewer features, or a subnetwork.")
        _workspace.buffer = aligned_zeros(size)
    return _workspace.buffer[:size].reshape(shape)


def release_workspace() -> None:
    """Free this thread's buffer."""
    _workspace.buffer = _Workspace.buffer
