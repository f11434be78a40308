"""The distribution of the routes of trips, given their sightings. `gaps` has the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.trips import gap_kernels
from fastirl.models.network.trips.gap_kernels import SightingGraph, StopSets, Trellis, TripBatch
from fastirl.models.network.trips.gap_search import Adjacency, SearchWorkspace
from fastirl.models.network.trips.gaps import Sightings
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets
from fastirl.utils.memory import check_memory


def build_sighting_graph(
    sightings: Sightings, tables: NetworkTables, graph: DirectedGraph, edge_links: Array
) -> SightingGraph:
    """Index the edges of `graph`, which enter `edge_links`, by their tail, head and symbol."""
    edge_symbols, symbol_count = edge_links, len(tables.links)
    if sightings.by_node:
        edge_symbols, symbol_count = tables.to_nodes[edge_links], len(tables.is_zone)

    def index_edges(keys: Array, key_count: int, neighbors: Array) -> Adjacency:
        order = np.argsort(keys, kind="stable")
        offsets = compute_offsets(np.bincount(keys, minlength=key_count))
        return Adjacency(*(array.astype(np.int32) for array in (offsets, order, neighbors[order])))

    return SightingGraph(
        index_edges(graph.tails, graph.state_count, graph.heads),
        index_edges(graph.heads, graph.state_count, graph.tails),
        index_edges(edge_symbols, symbol_count, graph.tails),
        edge_symbols.astype(np.int32),
    )


def select_trips(
    sightings: Sightings, rows: Ints, starts: Array, lanes: Array, stop_sets: Array
) -> TripBatch:
    """Return the sightings of the trips `rows`, with which the other arrays are aligned."""
    symbols, offsets, by_node, is_first_given, is_last_certain = sightings
    arrays = offsets[rows] + is_first_given, offsets[rows + 1], starts, lanes, stop_sets
    indices = (array.astype(np.int32) for array in arrays)
    return TripBatch._make((symbols, *indices, not (by_node or is_first_given), is_last_certain))


class ImpossibleSightingError(Exception):
    """No route of positive probability leads to the symbol at `index`, or from it to the stop."""

    def __init__(self, trip: int, index: int) -> None:
        super().__init__(trip, index)
        self.trip, self.index = trip, index


@dataclass(frozen=True)
class RoutePosterior:
    """The distribution of some trips' routes given their sightings, as a Markov chain of arcs."""

    trellis: Trellis
    log_likelihoods: Floats
    """(trip_count,)."""

    @classmethod
    def from_sightings(
        cls,
        graph: SightingGraph,
        lane_probabilities: Floats,
        stops: StopSets,
        trips: TripBatch,
        rates: Floats,
        tolerance: float,
    ) -> Self:
        """Run `gap_kernels.build_trellis`. Raises `ImpossibleSightingError`."""
        state_count, trip_count = len(graph.outgoing.offsets) - 1, len(trips.lanes)
        sighting_count = int((trips.stop_indices - trips.first_indices).sum()) + trip_count
        capacity, log_likelihoods = 1024 + 64 * sighting_count, np.zeros(trip_count)
        while True:
            check_memory(100 * capacity, "Summing over the routes in gaps", "Use fewer trips.")
            trellis = _allocate_trellis(trip_count, capacity)
            workspaces = SearchWorkspace.allocate(state_count), np.full((state_count, 2), -1, "i4")
            arguments = graph, lane_probabilities, stops, trips, rates, tolerance, *workspaces
            node_count = gap_kernels.build_trellis(*arguments, trellis, log_likelihoods)
            if node_count == 0:
                trip = int(log_likelihoods.argmin())
                raise ImpossibleSightingError(trip, int(trellis.sighting_indices[0]))
            if node_count > 0:
                return cls(_trim_trellis(trellis, node_count), log_likelihoods)
            capacity *= 3

    @cached_property
    def tails(self) -> Ints:
        """(arc_count,): each arc's tail node."""
        return np.repeat(np.arange(len(self.trellis.states)), np.diff(self.trellis.arc_offsets))

    @cached_property
    def counts(self) -> Floats:
        """(arc_count,): the expected traversals of each arc."""
        return self.trellis.forward[self.tails] * self.trellis.weights

    @cached_property
    def trip_indices(self) -> Ints:
        """(arc_count,): the index of each arc's trip."""
        counts = np.diff(self.trellis.arc_offsets[self.trellis.node_offsets])
        return np.arange(len(counts)).repeat(counts)

    def compute_covariances(self, scores: Floats) -> Floats:
        """Return each trip's covariance, (trip_count, d, d), of its total of arc `scores`."""
        count = scores.shape[1]
        totals = np.zeros((len(self.trellis.states), count))
        covariances = np.zeros((len(self.log_likelihoods), count, count))
        gap_kernels.compute_covariances(self.trellis, scores, totals, np.empty(count), covariances)
        return covariances + np.tril(covariances, -1).mT


def _allocate_trellis(trip_count: int, capacity: int) -> Trellis:
    dtypes = "i4", "i4", "f8", "f8", "i4", "i4", "i1", "i4", "f8"
    return Trellis(
        np.empty(trip_count + 1, np.int32), *(np.empty(capacity, dtype) for dtype in dtypes)
    )


def _trim_trellis(trellis: Trellis, node_count: int) -> Trellis:
    node_offsets, arc_offsets, *arrays = trellis
    return Trellis(
        node_offsets,
        arc_offsets[: node_count + 1],
        *(array[:node_count] for array in arrays[:3]),
        *(array[: arc_offsets[node_count]] for array in arrays[3:]),
    )
