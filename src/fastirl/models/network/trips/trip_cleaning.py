"""Convert a map matcher's output to routes: merge repeated entries, and infer directions."""

import numpy as np

from fastirl.data.ragged import RaggedArray, factorize_labels
from fastirl.demonstrations import Trips
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.inputs.two_way import find_directed_links, has_directions
from fastirl.models.network.trips.trip_labels import (
    check_known_labels,
    check_trips,
    find_label_indices,
    require_label_indices,
)
from fastirl.utils.arrays import Array, Bools, Ints, compute_offsets


def clean_trips(trips: Trips, tables: NetworkTables) -> Trips:
    """Return `trips` with one entry for each traversal, in the network's directed links.

    A repeated entry is a traversal of a self-loop only if every repeated entry can be one.
    """
    routes = trips.state_sequences
    is_repeat = np.append(False, routes.entries[1:] == routes.entries[:-1])
    is_repeat[routes.offsets[:-1]] = False
    if not trips.by_node and tables.nodes is not None and has_directions(tables.links):
        codes, labels = factorize_labels(routes.labeled_entries)
        candidates = find_directed_links(tables.links, labels)[codes]
        check_known_labels(trips, candidates[:, 0], tables.links, "link")
        if (tables.links.find_indices(labels) < 0).any():
            return _infer_directions(trips, tables, candidates, is_repeat)
    if not is_repeat.any() or _find_self_loops(trips, tables)[is_repeat].all():
        return trips
    lengths = np.add.reduceat(~is_repeat, routes.offsets[:-1])
    check_trips(
        trips,
        np.repeat(lengths <= trips.by_node, routes.lengths),
        lambda i: f"the trip never leaves node {routes.format_entry(i)}. Leave such trips out.",
        routes,
    )
    merged = RaggedArray(routes.entries[~is_repeat], compute_offsets(lengths), routes.labels)
    return trips.with_routes(merged)


def _find_self_loops(trips: Trips, tables: NetworkTables) -> Bools:
    """Return which entries of the routes can follow themselves."""
    if tables.nodes is None:
        loops = tables.from_links[tables.from_links == tables.to_links]
    else:
        loops = np.flatnonzero(tables.from_nodes == tables.to_nodes)
    if trips.by_node:
        nodes = tables.require_node_labels("A trip given as nodes")
        return np.isin(require_label_indices(trips, nodes, "node"), tables.to_nodes[loops])
    return np.isin(require_label_indices(trips, tables.links, "link"), loops)


def _infer_directions(
    trips: Trips, tables: NetworkTables, candidates: Ints, is_repeat: Bools
) -> Trips:
    """Return `trips` in directed links; `candidates`, (entry_count, 2), are each entry's two.

    A run of equal entries is one traversal or, if its neighbors require it, a U-turn. Its four
    options are forward, reverse, and each of those followed by the other.
    """
    routes = trips.state_sequences
    runs = np.flatnonzero(~is_repeat)
    offsets = np.searchsorted(runs, routes.offsets)
    first_links, last_links = candidates[runs][:, [0, 1, 0, 1]], candidates[runs][:, [0, 1, 1, 0]]
    is_first, is_last = np.zeros((2, len(runs)), bool)
    is_first[offsets[:-1]] = is_last[offsets[1:] - 1] = True
    is_possible = np.minimum(first_links, last_links) >= 0
    is_possible[:, 2:] &= (np.append(is_repeat[1:], False)[runs] & ~is_first)[:, None]
    starts, ends = tables.from_nodes[first_links], tables.to_nodes[last_links]
    is_joined = ends[:-1, :, None] == starts[1:, None, :]

    def check_runs(is_invalid: Bools, cause: str) -> None:
        entry_mask = np.zeros(routes.entry_count, bool)
        entry_mask[runs] = is_invalid
        check_trips(
            trips,
            entry_mask,
            lambda i: (
                f"link {routes.format_entry(i)} {cause} Give the trips as nodes, or add a column "
                'of directions, 1 or -1, and read them with link=["link", "direction"].'
            ),
        )

    arrives = np.zeros((len(trips), 4), bool)
    if trips.destinations is not None and tables.nodes and not tables.destinations:
        arrives = ends[is_last] == find_label_indices(trips.destinations, tables.nodes)[:, None]
        arrives &= is_possible[is_last]
    # Only a destination can show that a trip ends with a U-turn.
    is_possible[is_last] &= arrives | (~arrives.any(axis=1, keepdims=True) & (np.arange(4) < 2))
    check_runs(
        _remove_disconnected_options(is_possible, is_joined, is_last),
        "does not continue the route in either direction. Correct it if it is wrong. Across a gap, "
        "its direction is not known.",
    )
    check_runs(is_possible[:, :2].all(axis=1), "may have been traveled in either direction.")
    options = is_possible.argmax(axis=1)
    rows = np.arange(len(runs))
    links = np.column_stack([first_links[rows, options], last_links[rows, options]])
    is_kept = np.column_stack([np.ones(len(runs), bool), options >= 2])
    new_offsets = compute_offsets(is_kept.sum(axis=1))[offsets]
    return trips.with_routes(RaggedArray(links[is_kept], new_offsets, tables.links))


def _remove_disconnected_options(is_possible: Bools, is_joined: Array, is_last: Bools) -> Bools:
    """Keep in `is_possible` the options on a connected route, and return the runs with none."""
    for direction in (1, -1):
        possible = is_possible[::direction]
        joined = is_joined if direction > 0 else is_joined[::-1].mT
        continues = ~is_last[:-1][::direction]
        changed = np.flatnonzero(continues)
        while len(changed):
            narrowed = possible[changed + 1] & (possible[changed, :, None] & joined[changed]).any(
                axis=1
            )
            is_narrowed = (narrowed != possible[changed + 1]).any(axis=1)
            possible[changed + 1] = narrowed
            changed = changed[is_narrowed & narrowed.any(axis=1)] + 1
            changed = changed[np.append(continues, False)[changed]]
        if (is_disconnected := ~is_possible.any(axis=1)).any():
            break
    return is_disconnected
