"""Route choice in one block of lanes, as an absorbing Markov chain in each lane.

Every variant of the model reduces to this form. With the scale mu(k) and the discount g, a turn
k -> a of reward v has the log-probability (v + g V(a) - V(k)) / mu(k), and a stop -V(k) / mu(k).
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastirl.models.network.lanes import lane_kernels
from fastirl.models.network.lanes.buffers import allocate_lanes
from fastirl.models.network.lanes.lane_kernels import UNAVAILABLE, LaneFactors
from fastirl.models.network.plain.block_solution import BlockIndices, DestinationBlock
from fastirl.models.network.plain.factorization import MIN_PIVOT
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.models.network.state_graph import Subnetwork
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True)
class LaneBlock(DestinationBlock):
    """A block with masks, (state_count,), of the lanes in which each state is on some route."""

    lane_rows: Ints
    """(BLOCK_WIDTH,): one trip or demand row of each lane; unused lanes repeat the first."""
    entry_masks: Array
    exit_masks: Array
    """Without the lanes in which the state is absorbing."""
    stop_masks: Array
    """With the lanes in which the state is on no route, where its value is then 0."""

    @property
    def key(self) -> int:
        """An identifier within a batch."""
        return int(self.trip_indices[0])

    @classmethod
    def from_block(cls, graph: DirectedGraph, block: DestinationBlock, drive_on: bool) -> Self:
        """Find the states between the starts and the stops of each lane of `block`."""
        is_stop, is_start = (_build_masks(graph, ends) for ends in (block.stops, block.starts))
        unblocked = np.zeros_like(is_stop)
        absorbing = unblocked if drive_on else is_stop
        reverse = graph.reverse_adjacency
        on_route = _propagate_masks(graph.offsets, graph.heads, absorbing, is_start)
        on_route &= _propagate_masks(reverse.indptr, reverse.indices, unblocked, is_stop)
        lane_rows = np.full(BLOCK_WIDTH, block.trip_indices[0])
        lane_rows[block.starts.lanes] = block.trip_indices
        masks = on_route, on_route & ~absorbing, is_stop | ~on_route
        return cls(block.stops, block.starts, block.trip_indices, lane_rows, *masks)


def _build_masks(graph: DirectedGraph, indices: BlockIndices) -> Array:
    masks = np.zeros(graph.state_count, np.uint16)
    np.bitwise_or.at(masks, indices.states, (1 << indices.lanes).astype(np.uint16))
    return masks


def _propagate_masks(offsets: Array, neighbors: Array, blocked: Array, sources: Array) -> Array:
    masks, workspaces = sources.copy(), (np.empty(len(sources), int), np.zeros(len(sources), bool))
    lane_kernels.propagate_masks(offsets, neighbors, blocked, masks, *workspaces)
    return masks


class SmallPivots(NamedTuple):
    """The pivots, (BLOCK_WIDTH,), of the first state at which a factorization failed."""

    pivots: Floats

    @property
    def lane(self) -> int:
        """The first lane that failed."""
        return int(np.argmin(self.pivots > MIN_PIVOT))


def allocate_lane_factors(graph: DirectedGraph) -> LaneFactors:
    """Return uninitialized factors with the fill pattern of `graph`."""
    lower, upper = graph.fill_pattern.lower_by_rows, graph.fill_pattern.upper
    return LaneFactors(
        *lower,
        allocate_lanes(len(lower[1])),
        *upper,
        allocate_lanes(len(upper[1])),
        allocate_lanes(graph.state_count),
    )


def factorize_lanes(
    graph: DirectedGraph, weights: Floats, discount: float, factors: LaneFactors
) -> SmallPivots | None:
    """Write the factors of I - discount * weights, or return the pivots at which that failed."""
    row = allocate_lanes(graph.state_count, fill_value=0.0)
    edges = graph.offsets, graph.heads
    state = lane_kernels.factorize(edges, weights, discount, factors, MIN_PIVOT, row)
    return None if state < 0 else SmallPivots(row[state])


@dataclass(frozen=True, eq=False)
class BlockPolicy:
    """The values and turn probabilities of a block. The last axis of each array is the lane."""

    subnetwork: Subnetwork
    block: LaneBlock
    rewards: Floats
    """(edge_count, BLOCK_WIDTH), in nats; `UNAVAILABLE` for an edge on no route of the lane."""
    scales: Floats
    """(state_count,)."""
    discount: float
    values: Floats
    """(state_count, BLOCK_WIDTH), in nats; meaningful only on the routes of the lane."""
    probabilities: Floats
    """(edge_count, BLOCK_WIDTH)."""
    factors: LaneFactors = field(repr=False)
    """Those of I - discount * probabilities."""

    @property
    def starts(self) -> BlockIndices:
        """The start of each of `rows`."""
        return self.block.starts

    @property
    def stops(self) -> BlockIndices:
        """The terminal states."""
        return self.block.stops

    @property
    def rows(self) -> Ints:
        """The indices of the trips, or demand rows, that the block serves."""
        return self.block.trip_indices

    @cached_property
    def stop_probabilities(self) -> Floats:
        """The probability of stopping at each of `stops`."""
        return np.exp(self.compute_log_probabilities(self.stops, np.full(len(self.stops[0]), -1)))

    def compute_values(self, indices: BlockIndices) -> Floats:
        """Return V, in nats, at each of `indices`."""
        return self.values[indices]

    def compute_log_probabilities(self, indices: BlockIndices, edges: Array) -> Floats:
        """Return the log-probability of taking `edges` at `indices`; the edge -1 is to stop.

        It is of the order of `UNAVAILABLE` for a choice whose probability is 0.
        """
        head_values = self.values[self.subnetwork.graph.heads[edges], indices.lanes]
        action_values = self.rewards[edges, indices.lanes] + self.discount * head_values
        values = self.values[indices]
        advantages = np.where(edges < 0, 0.0, action_values) - values
        advantages[values == UNAVAILABLE] = UNAVAILABLE
        return np.minimum(advantages / self.scales[indices.states], 0.0)

    def compute_visits(self, starts: BlockIndices, weights: Floats) -> Floats:
        """Return the expected visits to each state by `weights` trips from each of `starts`."""
        visits = allocate_lanes(len(self.values), fill_value=0.0)
        np.add.at(visits, starts, weights)
        lane_kernels.solve_transposed(self._undiscounted_factors, visits)
        return visits

    def compute_edge_flows(self, starts: BlockIndices, weights: Floats) -> Floats:
        """Return the expected traversals of each edge by `weights` trips from each of `starts`."""
        flows = self.compute_visits(starts, weights).take(self.subnetwork.graph.tails, axis=0)
        flows *= self.probabilities
        return flows

    def compute_expected_totals(self, edge_values: Floats) -> Floats:
        """Return the expected undiscounted total of `edge_values` from each state until the stop.

        `edge_values` is (edge_count,) or (edge_count, BLOCK_WIDTH).
        """
        terms = self.probabilities * edge_values.reshape(len(edge_values), -1)
        totals = self.subnetwork.graph.sum_by_tail(terms)
        lane_kernels.solve(self._undiscounted_factors, totals, 1)
        return totals

    @cached_property
    def _undiscounted_factors(self) -> LaneFactors:
        if self.discount == 1:
            return self.factors
        factors = allocate_lane_factors(self.subnetwork.graph)
        failure = factorize_lanes(self.subnetwork.graph, self.probabilities, 1.0, factors)
        if failure or factors.inverse_pivots.max() > 1e9:
            raise InputError(
                f"With discount={self.discount:g}, some trips almost never arrive: their "
                "destination is too distant to affect their choices. Use a discount closer to 1."
            )
        return factors


def find_most_likely_route(policy: BlockPolicy) -> Ints:
    """Return the state graph's edges on the most likely route from the first of `policy.starts`."""
    graph, (start, lane) = policy.subnetwork.graph, (column[0] for column in policy.starts)
    edges = np.arange(len(graph.heads))
    costs = -policy.compute_log_probabilities(
        BlockIndices(graph.tails, np.full(len(edges), lane)), edges
    )
    stops = policy.stops.select_entries(policy.stops.lanes == lane)
    stop_costs = -policy.compute_log_probabilities(stops, np.full(len(stops.states), -1))
    routes = [
        (costs[route].sum() + stop_cost, route)
        for state, stop_cost in zip(stops.states, stop_costs, strict=True)
        if (route := graph.find_shortest_path(costs, start, state)) is not None
    ]
    return policy.subnetwork.parent_edges[min(routes, key=lambda entry: entry[0])[1]]
