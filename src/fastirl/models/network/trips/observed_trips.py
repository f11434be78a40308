"""Validate trips against a network, and encode them as sequences of edges."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Trips
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.plain import kernels
from fastirl.models.network.state_graph import Demand, StateGraph
from fastirl.models.network.trips.gaps import Sightings
from fastirl.models.network.trips.trip_labels import (
    check_trips,
    find_label_indices,
    require_label_indices,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
lazy from fastirl.models.network.trips.imputation import impute_routes

_GAP_REMEDY = (
    "If the rows are not in order of travel, name the column that orders them with `step`. "
    'If links were not recorded, give the network gaps="outages"'
)
_UNKNOWN = -1


@dataclass(frozen=True)
class ObservedTrips:
    """Trip i has the decisions `offsets[i]:offsets[i + 1]`, one per recorded link."""

    demand: Demand
    offsets: Ints
    edges: Array
    """Each decision's edge; -1 if unknown, and last in a trip whose first link is given."""
    final_states: Array
    """(trip_count,): the state in which each trip stops, if `sightings` is None."""
    sightings: Sightings | None = None
    """None if the routes are known exactly."""
    imputed_counts: sparse.csr_array | None = None
    """(trip_count, edge_count): rough expected traversals, in the trips that have unknown edges."""

    def compute_gap_fraction(self) -> float:
        """Return the fraction of the decisions whose edge is unknown."""
        unknown_count = np.count_nonzero(self.edges == _UNKNOWN)
        given_count = self.demand.has_link_origins * len(self.final_states)
        return (unknown_count - given_count) / len(self.edges)

    def count_edges(self, state_graph: StateGraph) -> Floats:
        """Return the weighted traversals of each edge, (edge_count,), known or imputed."""
        weights, counts = self.demand.trip_counts, np.zeros(len(state_graph.edge_links))
        if (imputed := self.imputed_counts) is not None:
            weights, counts = weights * (np.diff(imputed.indptr) == 0), weights @ imputed
        weights = np.repeat(weights, np.diff(self.offsets))
        return counts + np.bincount(self.edges + 1, weights, len(counts) + 1)[1:]


def validate_trips(
    trips: Episodes, state_graph: StateGraph, drive_on: bool, *, allows_gaps: bool = False
) -> ObservedTrips:
    """Return the encoded trips, raising `InputError` if one is impossible in the network."""
    if not isinstance(trips, Trips):
        raise InputError(
            "A RoadNetwork is fitted to trips. Read them with Demonstrations.from_trips(table), or "
            "pass lists of links to fastirl.Trips."
        )
    tables, offsets = state_graph.tables, trips.action_sequences.offsets
    first_indices, last_indices = offsets[:-1], offsets[1:] - 1
    has_link_origins = trips.first_link_given or tables.nodes is None
    if trips.by_node:
        tails, symbols, links = _convert_nodes_to_links(trips, tables, allows_gaps)
        origins, last_nodes = tails[first_indices], symbols[last_indices]
    else:
        symbols = links = require_label_indices(trips, tables.links, "link")
        origins, last_nodes = links[first_indices], links[last_indices]
        if tables.nodes is not None:
            origins, last_nodes = tables.from_nodes[origins], tables.to_nodes[last_nodes]
    if has_link_origins:
        origins = links[first_indices]
        _check_entries(
            trips,
            first_indices[origins == _UNKNOWN],
            lambda _: (
                "the first two nodes do not determine one link, which first_link_given needs. "
                "Pass first_link_given=False, or give the trips as links."
            ),
        )
    edges = _find_edges(
        trips, state_graph, links, None if has_link_origins else origins, allows_gaps
    )
    destinations = _resolve_destinations(trips, state_graph, links[last_indices], last_nodes)
    link_states = state_graph.link_states[links]
    ends_elsewhere = ~_find_arrivals(state_graph, links[last_indices], last_nodes, destinations)
    destination_labels, kind = state_graph.destinations

    def format_destination(index: int) -> str:
        return repr(
            destination_labels[destinations[np.searchsorted(offsets, index, side="right") - 1]]
        )

    def format_wrong_end(index: int) -> str:
        end = f"on link {tables.links[links[index]]!r}" if links[index] >= 0 else "at this node"
        return (
            f"the trip ends {end}, which does not lead into {kind} {format_destination(index)}, "
            "its destination. Correct one of them, or list each destination's links in the "
            f"network's `destinations`. {_GAP_REMEDY}."
        )

    if not allows_gaps:
        _check_entries(trips, last_indices[ends_elsewhere], format_wrong_end)
    if not drive_on:
        passes_destination = state_graph.is_terminal(
            link_states, np.repeat(destinations, trips.lengths)
        )
        passes_destination[last_indices] = False
        check_trips(
            trips,
            passes_destination & (links != _UNKNOWN),
            lambda i: (
                f"the trip reaches its destination {format_destination(i)} and continues. End the "
                "trip there, or pass drive_on=True."
            ),
        )
    demand = Demand(
        origins.astype(np.int64), destinations, trips.weights, has_link_origins, is_observed=True
    )
    if not allows_gaps and links.min() != _UNKNOWN:
        return ObservedTrips(demand, offsets, edges, link_states[last_indices])
    sightings = Sightings(
        symbols.astype(np.int32), offsets, trips.by_node, has_link_origins, not ends_elsewhere.any()
    )
    is_uncertain = np.add.reduceat(edges == _UNKNOWN, first_indices) > has_link_origins
    rows = np.flatnonzero(is_uncertain | ends_elsewhere)
    counts = impute_routes(
        trips, sightings, demand, rows, state_graph, drive_on=drive_on, allows_gaps=allows_gaps
    )
    return ObservedTrips(demand, offsets, edges, link_states[last_indices], sightings, counts)


def _check_entries(trips: Trips, indices: Ints, format_cause: Callable[[int], str]) -> None:
    """Raise `InputError` at the first of the decisions `indices`, if there are any."""
    if len(indices):
        is_invalid = np.zeros(trips.action_sequences.entry_count, bool)
        is_invalid[indices] = True
        check_trips(trips, is_invalid, format_cause)


def _convert_nodes_to_links(
    trips: Trips, tables: NetworkTables, allows_gaps: bool
) -> tuple[Ints, Ints, Array]:
    """Return each pair of consecutive nodes, and the link between them if that is unique."""
    labels = tables.require_node_labels("A trip given as nodes")
    nodes = require_label_indices(trips, labels, "node").astype(np.int64)
    offsets = trips.state_sequences.offsets
    tails, heads = np.delete(nodes, offsets[1:] - 1), np.delete(nodes, offsets[:-1])
    keys = tables.from_nodes * len(labels) + tables.to_nodes
    order = np.lexsort((tables.is_closed, keys))
    keys = np.append(keys[order], [-1, -1])
    is_open = np.append(~tables.is_closed[order], [False, False])
    requested_keys = tails * len(labels) + heads
    indices = np.searchsorted(keys[:-2], requested_keys)
    is_missing = keys[indices] != requested_keys
    check_trips(
        trips,
        is_missing & (not allows_gaps),
        lambda i: (
            f"there is no link from node {labels[tails[i]]!r} to node {labels[heads[i]]!r}. "
            f"{_GAP_REMEDY}; otherwise correct the trip, or add the link."
        ),
    )
    is_unknown = is_missing | ((keys[indices + 1] == requested_keys) & is_open[indices + 1])
    if allows_gaps:
        is_unknown |= ~is_open[indices]
    return (
        tails,
        heads,
        np.where(is_unknown, _UNKNOWN, order.take(indices, mode="clip")).astype(np.int32),
    )


def _find_edges(
    trips: Trips,
    state_graph: StateGraph,
    links: Array,
    origin_nodes: Array | None,
    allows_gaps: bool,
) -> Array:
    """Return `ObservedTrips.edges`. Without `origin_nodes`, the first links are given."""
    first_indices = trips.action_sequences.offsets[:-1]
    states, is_known = np.roll(state_graph.link_states[links], 1), np.roll(links, 1) != _UNKNOWN
    states[first_indices] = 0 if origin_nodes is None else origin_nodes
    is_known[first_indices] = origin_nodes is not None
    is_known &= links != _UNKNOWN
    edges = np.empty(len(links), np.int32)
    kernels.find_edges(state_graph.graph.offsets, state_graph.edge_links, states, links, edges)
    is_invalid = is_known & (edges < 0)
    if allows_gaps:
        is_invalid &= state_graph.tables.is_closed[links]
    check_trips(
        trips,
        is_invalid,
        lambda i: _format_invalid_turn(
            state_graph, links[i], None if allows_gaps or i in first_indices else links[i - 1]
        ),
    )
    edges[~is_known] = _UNKNOWN
    return np.roll(edges, -1) if origin_nodes is None else edges


def _find_arrivals(
    state_graph: StateGraph, last_links: Array, last_nodes: Array, destinations: Ints
) -> Bools:
    """Return which trips are at their destination when their record ends."""
    tables = state_graph.tables
    has_arrived = state_graph.is_terminal(state_graph.link_states[last_links], destinations)
    if (is_unknown := last_links == _UNKNOWN).any():
        is_at_node = last_nodes == destinations
        if tables.destinations:
            _, codes, links = tables.destinations
            node_count = np.int64(len(tables.is_zone))
            keys = codes * node_count + tables.to_nodes[links]
            is_at_node = np.isin(destinations * node_count + last_nodes, keys)
        has_arrived[is_unknown] = is_at_node[is_unknown]
    return has_arrived


def _format_invalid_turn(state_graph: StateGraph, link: int, previous_link: int | None) -> str:
    """Return why `link` cannot follow `previous_link`, which is None at the start of a trip."""
    tables = state_graph.tables
    name = repr(tables.links[link])
    if previous_link is None or (link not in state_graph.edge_links and tables.nodes is not None):
        return f"link {name} is closed. Open it, or remove the trips that use it."
    turn = f"link {name} cannot follow link {tables.links[previous_link]!r}"
    if tables.nodes is None:
        return f"{turn}: no such turn is open. {_GAP_REMEDY}; otherwise add the turn."
    end_node = tables.nodes[tables.to_nodes[previous_link]]
    start_node = tables.nodes[tables.from_nodes[link]]
    if end_node != start_node:
        return (
            f"{turn}: the previous link ends at node {end_node!r}, and this one starts at node "
            f"{start_node!r}. {_GAP_REMEDY}; otherwise correct the trip."
        )
    if tables.is_zone[tables.from_nodes[link]]:
        return (
            f"{turn}: node {end_node!r} is a zone, which trips cannot cross. Split the trip there."
        )
    return f"{turn}: that turn is not allowed. Allow it, or correct the trip."


def _resolve_destinations(
    trips: Trips, state_graph: StateGraph, last_links: Array, last_nodes: Array
) -> Ints:
    """Return each trip's destination index: as stated, or inferred from its last link."""
    labels, kind = state_graph.destinations
    if trips.destinations is None:
        if kind == "destination":
            indices = state_graph.find_unique_destinations(state_graph.link_states[last_links])
            indices[last_links == _UNKNOWN] = -1
            if (indices < 0).any():
                raise InputError(
                    "The network lists `destinations`, but the trips name none, and the last link "
                    f"of {trips.format_episode(int(indices.argmin()))} does not determine one. "
                    "Add a column destination to the trips, or omit `destinations` to end each "
                    "trip at its last link."
                )
            return indices
        return (last_nodes if kind == "node" else last_links).astype(np.int64)
    indices = find_label_indices(trips.destinations, labels)
    if (indices < 0).any():
        trip = int(indices.argmin())
        raise InputError(
            f"The destination of {trips.format_episode(trip)} is "
            f"{trips.destinations.format_entry(trip)}, which is not among the {kind}s of the "
            "network. Correct it, or list its links in the network's `destinations`. This affects "
            f"{(indices < 0).sum():,} of {len(trips):,} trips."
        )
    return indices.astype(np.int64)
