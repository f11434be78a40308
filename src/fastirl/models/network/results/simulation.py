"""Sample trips from the route choice probabilities, one edge at a time."""

from typing import NamedTuple

import numpy as np

from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Trips
from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.plain import kernels
from fastirl.models.network.plain.block_solution import BlockIndices, DestinationBlock
from fastirl.models.network.plain.solver import RouteSolver
from fastirl.models.network.state_graph import Demand, StateGraph, Subnetwork
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

MAX_TRIP_LENGTH = 10_000_000


class SampledTrips(NamedTuple):
    """Some rows of a demand, each one's number of edges, and the links that those enter."""

    rows: Ints
    edge_counts: Ints
    links: Array


class TripSampler:
    """Samples one trip for each row of a demand, from its own seed."""

    def __init__(self, state_graph: StateGraph, row_count: int, rng: np.random.Generator) -> None:
        self._edge_links = state_graph.edge_links
        self._seeds = rng.integers(2**64, size=row_count, dtype=np.uint64)

    def sample_shared_block(
        self, subnetwork: Subnetwork, solver: RouteSolver, block: DestinationBlock
    ) -> list[SampledTrips]:
        """Return the trips of `block`; `solver` is for the graph of `subnetwork`."""
        return [
            self._sample_trips(
                subnetwork,
                (each.edge_weights.reshape(-1, 1), each.exp_values, each.build_terminal_values()),
                *each.select_accurate_starts(block),
            )
            for each in solver.iter_block_solutions(block, block.starts)
        ]

    def sample_policy(self, policy: BlockPolicy) -> list[SampledTrips]:
        """Return the trips of `policy`."""
        stop_probabilities = np.zeros(policy.values.shape)
        stop_probabilities[policy.stops] = policy.stop_probabilities
        masses = policy.probabilities, np.ones(policy.values.shape), stop_probabilities
        return [self._sample_trips(policy.subnetwork, masses, policy.starts, policy.rows)]

    def _sample_trips(
        self,
        subnetwork: Subnetwork,
        masses: tuple[Floats, Floats, Floats],
        starts: BlockIndices,
        rows: Ints,
    ) -> SampledTrips:
        """`masses` is the weights, the exponentiated values and the terminal values."""
        lengths, graph = np.zeros(len(rows), np.int64), subnetwork.graph
        arguments = (graph.offsets, graph.heads), *masses, (*starts, self._seeds[rows])
        # The first pass only measures the lengths.
        kernels.simulate_trips(*arguments, lengths, np.zeros(0, np.int32), MAX_TRIP_LENGTH)
        if lengths.max(initial=0) == MAX_TRIP_LENGTH:
            raise InputError(
                f"A simulated trip exceeded the limit of {MAX_TRIP_LENGTH:,} links: at this "
                "theta, some cycles have a cost near 0. Increase the cost of each link, or any "
                "discount."
            )
        check_memory(32 * int(lengths.sum()), "Simulating trips this long", "Request fewer trips.")
        edges = np.empty(lengths.sum(), np.int32)
        kernels.simulate_trips(*arguments, lengths, edges, MAX_TRIP_LENGTH)
        return SampledTrips(rows, lengths, self._edge_links[subnetwork.parent_edges[edges]])


def assemble_trips(state_graph: StateGraph, demand: Demand, batches: list[SampledTrips]) -> Trips:
    """Return the trips of `batches`, which cover the rows of `demand`, in the order of those."""
    trip_count, has_link_origins = len(demand.origins), demand.has_link_origins
    lengths = np.zeros(trip_count, np.int64)
    for trip_indices, edge_counts, _ in batches:
        lengths[trip_indices] = edge_counts + has_link_origins
    offsets = compute_offsets(lengths)
    links = np.empty(offsets[-1], np.int64)
    if has_link_origins:
        links[offsets[:-1]] = demand.origins
    for trip_indices, edge_counts, batch_links in batches:
        links[concatenate_ranges(offsets[trip_indices] + has_link_origins, edge_counts)] = (
            batch_links
        )
    destinations = RaggedArray(
        demand.destinations, np.arange(trip_count + 1), state_graph.destinations[0]
    )
    return Trips(
        RaggedArray(links, offsets, state_graph.tables.links),
        destinations=destinations,
        first_link_given=has_link_origins,
        covariates=demand.covariates or None,
    )
