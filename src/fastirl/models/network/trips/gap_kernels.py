"""The forward-backward algorithm over the routes that agree with a trip's sightings.

Each trip has a trellis with one layer for each sighting, and a last one for the stop. A layer's
nodes are the states in which the previous sighting may have left the trip, then those that it may
have crossed unseen. Its arcs are edges of the network, sorted by their tail node. A layer can have
cycles, so Gauss-Seidel sweeps solve it.
"""

import math
from typing import NamedTuple

import numpy as np

from fastirl.models.network.trips.gap_search import (
    Adjacency,
    SearchWorkspace,
    add_mass,
    find_hidden_states,
)
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.utils.arrays import Array, Floats

SEEN_TO_SEEN, SEEN_TO_LOST, LOST_TO_SEEN, LOST_TO_LOST, CERTAIN = range(5)
"""The kinds of arc: whether the previous link was recorded, and whether this one is."""
_STOP = -1
_MAX_SWEEPS = 10_000


class SightingGraph(NamedTuple):
    """A graph in which taking an edge may record a symbol: its link, or that link's end node."""

    outgoing: Adjacency
    incoming: Adjacency
    by_symbol: Adjacency
    """The edges that record each symbol, and their tails."""
    edge_symbols: Array


class StopSets(NamedTuple):
    """Set j has the terminal states `states[offsets[j]:offsets[j + 1]]`."""

    offsets: Array
    states: Array
    probabilities: Floats


class TripBatch(NamedTuple):
    """Trip i has the sightings `symbols[first_indices[i]:stop_indices[i]]`."""

    symbols: Array
    first_indices: Array
    stop_indices: Array
    start_states: Array
    lanes: Array
    stop_sets: Array
    is_first_certain: bool
    """Whether the first sighting is the trip's first edge."""
    is_last_certain: bool


class Trellis(NamedTuple):
    """The nodes and arcs of several trips. All arrays but the offsets have one capacity."""

    node_offsets: Array
    """(trip_count + 1,): each trip's first node."""
    arc_offsets: Array
    """Each node's first arc."""
    states: Array
    forward: Floats
    backward: Floats
    heads: Array
    edges: Array
    """-1 for a stop."""
    kinds: Array
    sighting_indices: Array
    weights: Floats
    """On return, each arc's probability given its tail node and all the sightings."""


@inline_kernel
def _get_stop_probability(stops: StopSets, stop_set: int, state: int) -> float:
    for index in range(stops.offsets[stop_set], stops.offsets[stop_set + 1]):
        if stops.states[index] == state:
            return stops.probabilities[index]
    return 0.0


@inline_kernel
def _solve_forward(trellis: Trellis, first_node: int, stop_node: int) -> None:
    """Move the mass in `backward`, a workspace here, into `forward` and on to the next layer."""
    residuals = trellis.backward
    for _ in range(_MAX_SWEEPS):
        is_converged = True
        for node in range(first_node, stop_node):
            mass = residuals[node]
            if mass > 1e-13 * trellis.forward[node]:
                is_converged, residuals[node] = False, 0.0
                trellis.forward[node] += mass
                for arc in range(trellis.arc_offsets[node], trellis.arc_offsets[node + 1]):
                    residuals[trellis.heads[arc]] += mass * trellis.weights[arc]
        if is_converged:
            return


@inline_kernel
def _condition_on_sightings(trellis: Trellis, first_node: int, last_node: int) -> None:
    """Turn a trip's `weights` into conditional probabilities, and `forward` into visits."""
    backward, offsets = trellis.backward, trellis.arc_offsets
    for node in range(first_node, last_node):
        backward[node] = 0.0
    backward[last_node] = 1.0
    for _ in range(_MAX_SWEEPS):
        is_converged = True
        for node in range(last_node - 1, first_node - 1, -1):
            total = 0.0
            for arc in range(offsets[node], offsets[node + 1]):
                total += trellis.weights[arc] * backward[trellis.heads[arc]]
            is_converged &= total <= backward[node] * (1 + 1e-12)
            backward[node] = total
        if is_converged:
            break
    for node in range(first_node, last_node):
        trellis.forward[node] *= backward[node]
        for arc in range(offsets[node], offsets[node + 1]):
            weight = trellis.weights[arc] * backward[trellis.heads[arc]]
            trellis.weights[arc] = weight / backward[node] if backward[node] > 0 else 0.0


@kernel
def build_trellis(
    graph: SightingGraph,
    lane_probabilities: Floats,
    stops: StopSets,
    trips: TripBatch,
    rates: Floats,
    tolerance: float,
    search: SearchWorkspace,
    state_nodes: Array,
    trellis: Trellis,
    log_likelihoods: Floats,
) -> int:
    """Fill `trellis` and `log_likelihoods`, and return the number of nodes; -1 if it is too small.

    `lane_probabilities` is (lane_count, edge_count), and `rates` has the probability of each kind
    of arc. `state_nodes`, (state_count, 2), is all -1. At a trip of probability 0 the function
    returns, and `sighting_indices[0]` is then the sighting that cannot be reached.
    """
    outgoing, states, residuals = graph.outgoing, trellis.states, trellis.backward
    node_count = arc_count = 0
    for trip in range(len(log_likelihoods)):
        probabilities, stop_set = lane_probabilities[trips.lanes[trip]], trips.stop_sets[trip]
        first_index, stop_index = trips.first_indices[trip], trips.stop_indices[trip]
        first_node = trellis.node_offsets[trip] = node_count
        states[node_count], residuals[node_count] = trips.start_states[trip], 1.0
        node_count, log_likelihoods[trip] = node_count + 1, 0.0
        for index in range(first_index, stop_index + 1):
            symbol = trips.symbols[index] if index < stop_index else _STOP
            is_certain = symbol == _STOP or (trips.is_last_certain and index == stop_index - 1)
            can_lose = rates[SEEN_TO_LOST] > 0
            if symbol == _STOP:
                can_lose &= not trips.is_last_certain
            elif trips.is_first_certain and index == first_index:
                is_certain, can_lose = True, False
            direct_kind = CERTAIN if is_certain else SEEN_TO_SEEN
            exit_kind = CERTAIN if is_certain else LOST_TO_SEEN

            hidden_count = 0
            if can_lose:
                direct = 0.0
                for node in range(first_node, node_count):
                    for edge in range(
                        outgoing.offsets[states[node]], outgoing.offsets[states[node] + 1]
                    ):
                        mass = residuals[node] * probabilities[edge]
                        direct += mass * rates[direct_kind] * (graph.edge_symbols[edge] == symbol)
                        add_mass(search, outgoing.neighbors[edge], 0, mass * rates[SEEN_TO_LOST])
                    if symbol == _STOP:
                        direct += residuals[node] * _get_stop_probability(
                            stops, stop_set, states[node]
                        )
                if symbol == _STOP:
                    for entry in range(stops.offsets[stop_set], stops.offsets[stop_set + 1]):
                        add_mass(search, stops.states[entry], 1, stops.probabilities[entry])
                else:
                    offsets, edges, tails = graph.by_symbol
                    for entry in range(offsets[symbol], offsets[symbol + 1]):
                        mass = rates[exit_kind] * probabilities[edges[entry]]
                        add_mass(search, tails[entry], 1, mass)
                hidden_count = find_hidden_states(
                    search,
                    (outgoing, graph.incoming),
                    probabilities,
                    rates[LOST_TO_LOST],
                    direct,
                    tolerance,
                )
            first_hidden, stop_node = node_count, node_count + hidden_count
            if stop_node + 2 >= len(states):
                return -1
            for node in range(first_hidden, stop_node):
                states[node], residuals[node] = search.queue[node - first_hidden], 0.0
                state_nodes[states[node], 0] = node

            node_count, first_arc = stop_node, arc_count
            for node in range(first_node, stop_node):
                state, is_hidden = states[node], node >= first_hidden
                trellis.arc_offsets[node], trellis.forward[node] = arc_count, 0.0
                first_edge, stop_edge = outgoing.offsets[state], outgoing.offsets[state + 1]
                if max(arc_count, node_count) + 2 * (stop_edge - first_edge + 2) >= len(states):
                    return -1
                # The stop is one more edge, which leads back to an arbitrary state.
                for candidate in range(first_edge, stop_edge + (symbol == _STOP)):
                    edge, head, is_match = -1, 0, True
                    if candidate < stop_edge:
                        edge, head = candidate, outgoing.neighbors[candidate]
                        probability = probabilities[edge]
                        is_match = graph.edge_symbols[edge] == symbol
                    else:
                        probability = _get_stop_probability(stops, stop_set, state)
                    if probability == 0:
                        continue
                    if is_match and state_nodes[head, 1] < 0:
                        states[node_count], residuals[node_count] = head, 0.0
                        state_nodes[head, 1], node_count = node_count, node_count + 1
                    for is_seen in range(int(edge < 0), 1 + is_match):
                        if state_nodes[head, is_seen] < 0:
                            continue
                        kind = exit_kind if is_hidden else direct_kind
                        if not is_seen:
                            kind = LOST_TO_LOST if is_hidden else SEEN_TO_LOST
                        trellis.heads[arc_count] = state_nodes[head, is_seen]
                        trellis.edges[arc_count], trellis.kinds[arc_count] = edge, kind
                        trellis.sighting_indices[arc_count] = index
                        trellis.weights[arc_count] = probability * rates[kind]
                        arc_count += 1
            trellis.arc_offsets[stop_node] = arc_count
            for node in range(first_hidden, node_count):
                state_nodes[states[node], int(node >= stop_node)] = -1

            _solve_forward(trellis, first_node, stop_node)
            total = 0.0
            for node in range(stop_node, node_count):
                total += residuals[node]
            if not total > 1e-300:
                log_likelihoods[trip], trellis.sighting_indices[0] = -np.inf, index
                return 0
            log_likelihoods[trip] += math.log(total)
            for node in range(stop_node, node_count):
                residuals[node] /= total
            for arc in range(first_arc, arc_count):
                if trellis.heads[arc] >= stop_node:
                    trellis.weights[arc] /= total
            first_node = stop_node
        trellis.arc_offsets[node_count], trellis.forward[first_node] = arc_count, 1.0
        _condition_on_sightings(trellis, trellis.node_offsets[trip], first_node)
    trellis.node_offsets[len(log_likelihoods)] = node_count
    return node_count


@kernel
def compute_covariances(
    trellis: Trellis, scores: Floats, totals: Floats, row: Floats, covariances: Floats
) -> None:
    """Write the lower triangle of each trip's covariance of its total of `scores`, (arc_count, d).

    An arc's score, plus the change that it makes in the expected remaining total, is a martingale
    difference. `totals`, (node_count, d), is a workspace of zeros, and `row` is (d,).
    """
    offsets, heads, weights, count = trellis.arc_offsets, trellis.heads, trellis.weights, len(row)
    for trip in range(len(covariances)):
        first_node, last_node = trellis.node_offsets[trip], trellis.node_offsets[trip + 1] - 1
        for _ in range(_MAX_SWEEPS):
            is_converged = True
            for node in range(last_node - 1, first_node - 1, -1):
                for column in range(count):
                    total = scale = 0.0
                    for arc in range(offsets[node], offsets[node + 1]):
                        term = weights[arc] * (scores[arc, column] + totals[heads[arc], column])
                        total, scale = total + term, scale + abs(term)
                    change = trellis.forward[node] * abs(total - totals[node, column])
                    is_converged &= change <= 1e-7 * scale
                    totals[node, column] = total
            if is_converged:
                break
        for node in range(first_node, last_node):
            for arc in range(offsets[node], offsets[node + 1]):
                weight = trellis.forward[node] * weights[arc]
                for i in range(count):
                    row[i] = scores[arc, i] + totals[heads[arc], i] - totals[node, i]
                    for j in range(i + 1):
                        covariances[trip, i, j] += weight * row[i] * row[j]
