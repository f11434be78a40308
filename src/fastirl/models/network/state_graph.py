"""A network as a graph of states and edges, with edge features, destinations and demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fastirl.data.covariates import Covariates
from fastirl.io.typed_columns import read_typed_column
from fastirl.models.network.inputs.labels import read_label_indices, resolve_label_indices
from fastirl.models.network.inputs.sources import DEMAND_COLUMNS, read_network_table
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.plain.block_solution import DestinationBlock
from fastirl.models.network.plain.cycles import find_cycles_in_largest_component
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.solver import group_by_destination
from fastirl.numerics.sparse_lu import compute_elimination_ranks
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

_MAX_FORMATTED_LINKS = 8


@dataclass(frozen=True)
class Demand:
    """Origin-destination rows, as indices. Origins are nodes or, if `has_link_origins`, links."""

    origins: Ints
    destinations: Ints
    trip_counts: Floats
    has_link_origins: bool
    is_observed: bool = False
    """If true, a trip from a node to itself is a round trip, not an intrazonal one."""
    covariates: Covariates = frozendict()

    def select_rows(self, rows: Array) -> Demand:
        """Return the rows that a mask or an index array selects."""
        return replace(
            self,
            origins=self.origins[rows],
            destinations=self.destinations[rows],
            trip_counts=self.trip_counts[rows],
            covariates={name: values[rows] for name, values in self.covariates.items()},
        )


@dataclass(frozen=True, eq=False)
class StateGraph:
    """A state is a link or, if turns do not matter, a node. Each node also has a departure state.

    The departure state of node i is state i. The others are in a fill-reducing order.
    """

    tables: NetworkTables
    graph: DirectedGraph
    link_states: Array
    """(link_count,): the state after traversing each link."""
    edge_links: Array
    """(edge_count,): the link that each edge enters."""
    edge_turns: Ints
    """(edge_count,): the index of each edge among the turns; -1 if it leaves a node."""
    features: Floats
    """(d, edge_count), divided by the temperature."""
    scaled_reward_offset: Floats
    """(edge_count,): the fixed part of the reward, in nats."""

    @classmethod
    def from_tables(
        cls,
        tables: NetworkTables,
        offset: Mapping[str, float],
        temperature: float,
    ) -> Self:
        """Build the graph of the open links, with the fixed `offset` and no features."""
        links, node_count = np.arange(len(tables.links)), len(tables.is_zone)
        if tables.has_link_states:
            arrival_states, arrival_count = links, len(links)
            tails, entered_links = tables.from_links, tables.to_links
        else:
            arrival_states, arrival_count = tables.to_nodes, node_count
            entered_links = links[~tables.is_zone[tables.from_nodes]]
            tails = tables.from_nodes[entered_links]
        # Departure states have no incoming edges, so ordering them first causes no fill-in.
        ranks = compute_elimination_ranks(arrival_count, tails, arrival_states[entered_links])
        ranks = ranks + node_count
        link_states, tails = ranks[arrival_states], ranks[tails]
        if node_count:
            tails = np.append(tails, tables.from_nodes)
            entered_links = np.append(entered_links, links)
        edges = np.flatnonzero(~tables.is_closed[entered_links])
        graph, order = DirectedGraph.from_edges(
            arrival_count + node_count, tails[edges], link_states[entered_links[edges]]
        )
        edges = edges[order]
        edge_links = entered_links[edges].astype(np.int32)
        turn_count = len(tables.from_links) if tables.has_link_states else 0
        edge_turns = np.where(edges < turn_count, edges, -1)
        zeros = np.zeros((0, len(edges))), np.zeros(len(edges))
        state_graph = cls(tables, graph, link_states, edge_links, edge_turns, *zeros)
        reward_offset = state_graph.combine_attributes(offset) / temperature
        return replace(state_graph, scaled_reward_offset=reward_offset)

    def get_edge_attribute(self, name: str) -> Array:
        """Return a link or turn column by edge. With no turn it is 0 or, if text, arbitrary."""
        if name in self.tables.link_attributes:
            return self.tables.link_attributes[name][self.edge_links]
        values = self.tables.turn_attributes[name]
        filler = values[self.edge_turns.max()] if values.dtype == object else 0.0
        return np.append(values, np.array([filler], values.dtype))[self.edge_turns]

    def combine_attributes(self, coefficients: Mapping[str, float]) -> Floats:
        """Return a linear combination of link and turn columns, (edge_count,)."""
        terms = (value * self.get_edge_attribute(name) for name, value in coefficients.items())
        return sum(terms, np.zeros(len(self.edge_links)))

    @cached_property
    def destinations(self) -> tuple[Labels, str]:
        """The destination labels, and their noun: "destination", "link" or "node"."""
        tables = self.tables
        if tables.destinations:
            return tables.destinations[0], "destination"
        return (tables.links, "link") if tables.nodes is None else (tables.nodes, "node")

    @cached_property
    def terminal_keys(self) -> Ints:
        """The sorted keys `destination * state_count + state` of all terminal states."""
        tables, links = self.tables, np.arange(len(self.link_states))
        destination_indices = links if tables.nodes is None else tables.to_nodes
        if tables.destinations:
            _, destination_indices, links = tables.destinations
        keys = np.sort(
            destination_indices.astype(np.int64) * self.graph.state_count + self.link_states[links]
        )
        return keys[np.diff(keys, prepend=-1) > 0]

    def get_terminal_states(self, destinations: Ints | list[int]) -> list[Array]:
        """Return the terminal states of each of `destinations`."""
        offsets, states = self.terminal_state_lists
        return [
            states[offsets[destination] : offsets[destination + 1]] for destination in destinations
        ]

    def is_terminal(self, states: Array, destinations: Array) -> Bools:
        """Return whether each of `states` is terminal for the same entry of `destinations`."""
        keys = destinations.astype(np.int64) * self.graph.state_count + states
        return (
            self.terminal_keys.take(np.searchsorted(self.terminal_keys, keys), mode="clip") == keys
        )

    def find_unique_destinations(self, states: Array) -> Ints:
        """Return the destination for which each of `states` is terminal; -1 unless unique."""
        destination_indices, terminal_states = np.divmod(self.terminal_keys, self.graph.state_count)
        unique_destinations = np.full(self.graph.state_count, -1)
        unique_destinations[terminal_states] = np.where(
            np.bincount(terminal_states)[terminal_states] == 1, destination_indices, -1
        )
        return unique_destinations[states]

    def get_start_states(self, demand: Demand) -> Array:
        """Return the start state of each row of `demand`."""
        return self.link_states[demand.origins] if demand.has_link_origins else demand.origins

    def is_reachable(self, demand: Demand) -> Bools:
        """Return the mask of rows that have a route.

        Most routes can pass through the largest strong component, and so need no search.
        """
        graph, starts = self.graph, self.get_start_states(demand)
        reaches_component, is_downstream = graph.largest_component
        key_destinations, key_states = np.divmod(self.terminal_keys, graph.state_count)
        is_downstream_destination = np.zeros(len(self.destinations[0]), bool)
        is_downstream_destination[key_destinations[is_downstream[key_states]]] = True
        ends_downstream = is_downstream_destination[demand.destinations]
        has_route = reaches_component[starts] & ends_downstream
        for destination in np.unique(demand.destinations[~ends_downstream]):
            rows = demand.destinations == destination
            (terminal_states,) = self.get_terminal_states([destination])
            has_route[rows] = graph.find_reachable(terminal_states, reverse=True)[starts[rows]]
        for start in np.unique(starts[~reaches_component[starts] & ends_downstream]):
            rows = starts == start
            is_reached = graph.find_reachable(np.array([start]))
            reached_destinations = key_destinations[is_reached[key_states]]
            has_route[rows] = np.isin(demand.destinations[rows], reached_destinations)
        return has_route

    def get_origin_labels(self, has_link_origins: bool) -> Labels:
        """Return the link labels if `has_link_origins`, else the node labels."""
        return (
            self.tables.links if has_link_origins else self.tables.require_node_labels("An origin")
        )

    def read_demand(
        self,
        source: TableLike,
        encoding: str | None,
        decimal: str | None,
        covariate_names: Sequence[str] = (),
        *,
        has_trip_counts: bool = True,
    ) -> Demand:
        """Read a table of `origin`, `destination`, covariates and, optionally, `trips`."""
        required = (*DEMAND_COLUMNS[: 2 + has_trip_counts], *covariate_names)
        table, _ = read_network_table(
            source, "demand", required, self.tables.demand_columns, encoding, decimal
        )
        has_link_origins = self.tables.nodes is None
        origins = read_label_indices(
            table,
            "origin",
            self.get_origin_labels(has_link_origins),
            "link" if has_link_origins else "node",
        )
        trip_counts = table.read_numbers("trips") if has_trip_counts else np.ones(len(table))
        table.check_rows(
            trip_counts < 0, lambda row: f"trips is {trip_counts[row]:g}. It must be at least 0."
        )
        if not trip_counts.any():
            raise InputError(
                f"There are no trips in {table.source}. Set trips above 0 in some row."
            )
        return Demand(
            origins,
            read_label_indices(table, "destination", *self.destinations),
            trip_counts,
            has_link_origins,
            covariates={name: read_typed_column(table, name) for name in covariate_names},
        )

    def reindex_demand(self, demand: Demand, other: StateGraph) -> Demand:
        """Convert `demand` from the indices of `other` to those of this graph, by label."""
        origins = other.get_origin_labels(demand.has_link_origins).array[demand.origins]
        destinations = other.destinations[0].array[demand.destinations]
        return replace(
            demand,
            origins=resolve_label_indices(
                self.get_origin_labels(demand.has_link_origins), origins, "origin", "model"
            ),
            destinations=resolve_label_indices(
                self.destinations[0], destinations, "destination", "model"
            ),
        )

    def is_intrazonal(self, demand: Demand) -> Bools:
        """Return the mask of rows from a node to itself, which use no link."""
        has_node_endpoints = self.destinations[1] == "node" and not (
            demand.has_link_origins or demand.is_observed
        )
        return (demand.origins == demand.destinations) & has_node_endpoints

    def build_all_blocks(self) -> list[DestinationBlock]:
        """Return blocks of all destinations, each with one trip from a terminal state."""
        destinations, first_indices = np.unique(
            self.terminal_keys // self.graph.state_count, return_index=True
        )
        rows = np.arange(len(destinations))
        return group_by_destination(
            self.get_terminal_states(destinations),
            self.terminal_keys[first_indices] % self.graph.state_count,
            rows,
            rows,
        )

    def aggregate_link_flows(self, edge_flows: Floats, demand: Demand) -> Floats:
        """Sum `edge_flows` by link, (link_count,), adding any link origins of `demand`."""
        link_count = len(self.link_states)
        flows = np.bincount(self.edge_links, edge_flows, link_count).astype(float)
        if demand.has_link_origins:
            flows += np.bincount(demand.origins, demand.trip_counts, link_count)
        return flows

    def check_reachable(self, demand: Demand) -> None:
        """Raise `InputError` if a row with a positive trip count has no route."""
        is_invalid = ~self.is_reachable(demand) & ~self.is_intrazonal(demand)
        is_invalid &= demand.trip_counts > 0
        if is_invalid.any():
            row = is_invalid.argmax()
            origin = self.get_origin_labels(demand.has_link_origins)[demand.origins[row]]
            destination = self.destinations[0][demand.destinations[row]]
            note = f" ({is_invalid.sum():,} of {len(is_invalid):,} pairs are affected)"
            raise InputError(
                f"Destination {destination!r} is unreachable from {origin!r}"
                f"{note if len(is_invalid) > 1 else ''}. Check for one-way or closed links, banned "
                "turns and zones between them, or remove the pair."
            )

    def find_globally_divergent_cycle(self, rewards: Floats, drive_on: bool) -> Ints | None:
        """Return the edges of a cycle that makes most values infinite for every destination.

        `rewards` is (edge_count,), in nats. The result is None if there is no such cycle. With
        `drive_on=False`, a destination can interrupt the cycles that pass through it.
        """
        graph, state_mask = self.graph, np.ones(self.graph.state_count, bool)
        if np.logical_and(*graph.largest_component)[self.link_states].mean() <= 0.5:
            return None
        cycles = find_cycles_in_largest_component(graph, rewards, state_mask)
        if cycles and not drive_on:
            destination_indices, states = np.divmod(self.terminal_keys, graph.state_count)
            on_cycles = destination_indices[np.isin(states, graph.tails[cycles[0]])]
            state_mask[states[np.isin(destination_indices, on_cycles)]] = False
            cycles = find_cycles_in_largest_component(graph, rewards, state_mask)
        return cycles[1] if cycles else None

    def format_cycle(self, edges: Ints) -> str:
        """Return the cycle of `edges` in the user's link labels."""
        links = [repr(self.tables.links[link]) for link in self.edge_links[edges]]
        omitted_count = len(links) - _MAX_FORMATTED_LINKS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        return f"links {', '.join(links[:_MAX_FORMATTED_LINKS])}{suffix} (or nearby links)"

    @cached_property
    def terminal_state_lists(self) -> tuple[Ints, Array]:
        """The terminal states in CSR form: offsets by destination, and states."""
        destination_indices, states = np.divmod(self.terminal_keys, self.graph.state_count)
        counts = np.bincount(destination_indices, minlength=len(self.destinations[0]))
        return compute_offsets(counts), states.astype(np.int32)


@dataclass(frozen=True)
class Subnetwork:
    """The part of a state graph that some trips can use, with those trips in blocks."""

    graph: DirectedGraph
    parent_edges: Ints
    """For each of its edges, the index in the state graph."""
    state_indices: Array
    """For each state of the state graph, the index in `graph`; -1 if it was pruned."""
    blocks: list[DestinationBlock]

    def index_edges(self, parent_edge_count: int) -> Array:
        """Return each state graph edge's index here, or -1, and a last entry for the edge -1."""
        indices = np.full(parent_edge_count + 1, -1, np.int32)
        indices[self.parent_edges] = np.arange(len(self.parent_edges))
        return indices

    @classmethod
    def from_demand(
        cls, state_graph: StateGraph, demand: Demand, rows: Ints, *, prune: bool = True
    ) -> Subnetwork:
        """Return the subnetwork for `rows`, which must have routes; pruned only if `prune`."""
        starts = state_graph.get_start_states(demand)[rows]
        destinations, destination_indices = np.unique(
            demand.destinations[rows], return_inverse=True
        )
        terminal_states = state_graph.get_terminal_states(destinations)
        parent_graph = state_graph.graph
        if not prune:
            blocks = group_by_destination(terminal_states, starts, destination_indices, rows)
            return cls(
                parent_graph,
                np.arange(len(parent_graph.tails)),
                np.arange(parent_graph.state_count),
                blocks,
            )
        state_mask = parent_graph.find_reachable(starts) & parent_graph.find_reachable(
            np.concatenate(terminal_states), reverse=True
        )
        graph, state_indices, edges = parent_graph.extract_subgraph(state_mask)
        terminal_states = [state_indices[states[state_mask[states]]] for states in terminal_states]
        return cls(
            graph,
            edges,
            state_indices,
            group_by_destination(terminal_states, state_indices[starts], destination_indices, rows),
        )
