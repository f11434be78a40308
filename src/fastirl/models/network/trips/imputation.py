"""Check that some route agrees with each trip's sightings, and impute a rough one for the start."""

import numpy as np
from scipy import sparse

from fastirl.demonstrations import Trips
from fastirl.models.network.state_graph import Demand, StateGraph
from fastirl.models.network.trips.gap_kernels import StopSets
from fastirl.models.network.trips.gaps import Sightings
from fastirl.models.network.trips.route_posterior import (
    ImpossibleSightingError,
    RoutePosterior,
    build_sighting_graph,
    select_trips,
)
from fastirl.utils.arrays import Array, Ints
from fastirl.utils.exceptions import InputError

_TOLERANCE = 1e-4
_MAX_BATCH_TRIPS = 4096


def impute_routes(
    trips: Trips,
    sightings: Sightings,
    demand: Demand,
    rows: Ints,
    state_graph: StateGraph,
    *,
    drive_on: bool,
    allows_gaps: bool,
) -> sparse.csr_array:
    """Return the expected traversals, (trip_count, edge_count), of the trips `rows` alone.

    They are those of a random walk, given the sightings. Raises `InputError` if no route fits.
    """
    graph, starts = state_graph.graph, state_graph.get_start_states(demand)
    sighting_graph = build_sighting_graph(
        sightings, state_graph.tables, graph, state_graph.edge_links
    )
    offsets, states = state_graph.terminal_state_lists
    stops = StopSets(offsets.astype(np.int32), states, np.ones(len(states)))
    rates = np.array([0.5, 0.25 * allows_gaps, 0.5, 0.25, 1.0])
    probabilities = 1 / np.diff(graph.offsets)[None, graph.tails]
    entries: list[tuple[Array, ...]] = [(np.zeros(0), rows[:0], rows[:0])]
    # If terminal states are absorbing, each destination has its own edges.
    keys = rows // _MAX_BATCH_TRIPS if drive_on else demand.destinations[rows]
    for key in np.unique(keys):
        batch, is_open = rows[keys == key], True
        if not drive_on:
            is_open = ~np.isin(graph.tails, states[offsets[key] : offsets[key + 1]])
        lanes, stop_sets = np.zeros_like(batch), demand.destinations[batch]
        selected = select_trips(sightings, batch, starts[batch], lanes, stop_sets)
        try:
            posterior = RoutePosterior.from_sightings(
                sighting_graph, probabilities * is_open, stops, selected, rates, _TOLERANCE
            )
        except ImpossibleSightingError as error:
            raise _make_no_route_error(trips, int(batch[error.trip]), error.index) from None
        is_turn = posterior.trellis.edges >= 0
        columns = posterior.counts, batch[posterior.trip_indices], posterior.trellis.edges
        entries.append(tuple(column[is_turn] for column in columns))
    counts, trip_indices, edges = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((counts, (trip_indices, edges)), (len(trips), len(graph.tails)))


def _make_no_route_error(trips: Trips, trip: int, index: int) -> InputError:
    """Return the error for the decision `index`, which is after the trip's last for its stop."""
    last_index, routes = trips.action_sequences.offsets[trip + 1] - 1, trips.state_sequences
    position = min(index, last_index) + trips.by_node * (trip + 1)
    entry = f"{'node' if trips.by_node else 'link'} {routes.format_entry(position)}"
    failure = f"end after {entry}" if index > last_index else f"continue to {entry}"
    return InputError(
        f"In {trips.format_location(routes, position)}, the trip cannot {failure} by any route. "
        "Check for one-way or closed links, banned turns, zones and its destination, or correct "
        "the trip."
    )
