"""The soft Bellman equation of recursive logit, solved for one block of destinations at a time.

With z = exp(V), each destination has the linear system (I - M) z = b, where M holds exp(reward) per
edge and b indicates the terminal states. Blocks are independent: each needs only the graph, the
rewards and, for speed, the LU factors that all destinations share. If z would overflow or
underflow, the rewards are shaped with a potential that approximates V. Potential-based shaping
changes no probability.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from fastirl.models.network.plain import kernels
from fastirl.models.network.plain.block_solution import (
    BlockIndices,
    BlockSolution,
    DestinationBlock,
    release_workspace,
)
from fastirl.models.network.plain.factorization import (
    FactorizationFailure,
    LuFactors,
    factorize_system,
)
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.threads import get_thread_count

_MAX_SWEEPS = 64
MAX_SAFE_REWARD = 30.0
"""The largest reward, in nats, for which the search for divergent cycles cannot overflow."""


class InfiniteValueError(Exception):
    """The values are infinite under `rewards`, (edge_count,), which may have been shaped."""

    def __init__(self, rewards: Floats) -> None:
        super().__init__(rewards)
        self.rewards = rewards


@dataclass(frozen=True)
class RouteSolver:
    """A graph with its edge rewards, (edge_count,) in nats, and their factorization."""

    graph: DirectedGraph
    rewards: Floats
    drive_on: bool
    shared_factors: LuFactors | FactorizationFailure

    @classmethod
    def from_rewards(cls, graph: DirectedGraph, rewards: Floats, drive_on: bool) -> RouteSolver:
        """Factorize the system that all destinations share."""
        # Absorbing terminal states subtract the cycles through them; small pivots would cancel.
        factors = (
            factorize_system(graph, rewards)
            if drive_on
            else factorize_system(graph, rewards, min_pivot=1e-4)
        )
        return cls(graph, rewards, drive_on, factors)

    def iter_block_solutions(
        self, block: DestinationBlock, required: BlockIndices
    ) -> Iterator[BlockSolution]:
        """Yield solutions until each lane of `block` has been accurate at `required` in one.

        Raises `InfiniteValueError` if a required value is infinite.
        """
        is_pending = np.bincount(block.stops.lanes, minlength=BLOCK_WIDTH) > 0
        if self._is_provably_divergent(block):
            raise InfiniteValueError(self.rewards)
        if isinstance(self.shared_factors, LuFactors):
            solution = self.solve_with_shared_factors(block, required)
            is_pending &= ~solution.is_accurate
            if solution.is_accurate.any():
                yield solution
        while is_pending.any():
            solution = self._solve_with_shaping(
                block.stops.select_entries(is_pending[block.stops.lanes]), required
            )
            is_pending &= ~solution.is_accurate
            yield solution

    def solve_with_shared_factors(
        self, block: DestinationBlock, required: BlockIndices
    ) -> BlockSolution:
        """Return the solution from `shared_factors`, which may be inaccurate in some lanes."""
        assert isinstance(self.shared_factors, LuFactors)
        solution = BlockSolution(
            self.graph, self.shared_factors, block.stops, None, not self.drive_on
        )
        solution.mask_inaccurate_lanes(required)
        return solution

    def compute_values(self, block: DestinationBlock) -> Floats:
        """Return the value of each trip of `block`, in nats."""
        values = np.empty(len(block.trip_indices))
        for solution in self.iter_block_solutions(block, block.starts):
            is_accurate = solution.is_accurate[block.starts.lanes]
            values[is_accurate] = solution.compute_values(block.starts.select_entries(is_accurate))
        return values

    def compute_values_and_flows(
        self, block: DestinationBlock, trip_weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the value of each trip of `block` in nats, and the edge flows, (edge_count,).

        `trip_weights` is indexed by `block.trip_indices`.
        """
        values, flows = np.empty(len(block.trip_indices)), []
        for solution in self.iter_block_solutions(block, block.starts):
            is_accurate = solution.is_accurate[block.starts.lanes]
            values[is_accurate] = solution.compute_values(block.starts.select_entries(is_accurate))
            flows.append(solution.compute_edge_flows(solution.solve_adjoint(block, trip_weights)))
        return values, sum(flows[1:], flows[0])

    def _is_provably_divergent(self, block: DestinationBlock) -> bool:
        """Return whether a trip can reach the cycles at which the shared factorization failed."""
        if (
            self.shared_factors is not FactorizationFailure.DIVERGENT
            or not self.drive_on
            or self.rewards.max() > MAX_SAFE_REWARD
        ):
            return False
        (reaches_component, is_reached_from_component) = self.graph.largest_component
        starts = block.starts
        stops = block.stops
        crosses_component = np.isin(
            starts.lanes[reaches_component[starts.states]],
            stops.lanes[is_reached_from_component[stops.states]],
        )
        return self.graph.has_single_cyclic_component and bool(crosses_component.any())

    def _solve_with_shaping(self, stops: BlockIndices, required: BlockIndices) -> BlockSolution:
        """Solve with a potential for the first lane, which also suits nearby destinations."""
        graph, lane = self.graph, stops.lanes[0]
        terminal_states, rewards = stops.states[stops.lanes == lane], self.rewards
        is_terminal = np.zeros(graph.state_count, bool)
        is_terminal[terminal_states] = True
        if not self.drive_on:
            rewards = np.where(is_terminal[graph.tails], -np.inf, rewards)
        distances = graph.compute_shortest_paths(np.maximum(-rewards, 0.0) + 1e-3, terminal_states)[
            0
        ]
        is_relevant = np.isfinite(distances)
        has_shared_factors = isinstance(self.shared_factors, LuFactors)
        if not has_shared_factors:
            # Cycles that these trips cannot reach do not affect their values.
            is_open = rewards > -np.inf
            open_graph = DirectedGraph(
                graph.state_count, graph.tails[is_open], graph.heads[is_open]
            )
            is_relevant &= open_graph.find_reachable(
                np.append(required.states[required.lanes == lane], terminal_states)
            )
        order = np.flatnonzero(is_relevant)[np.argsort(distances[is_relevant], kind="stable")]
        edges = np.flatnonzero(is_relevant[graph.tails] & is_relevant[graph.heads])
        potential = np.full(graph.state_count, -np.inf)
        shaped_rewards = np.full(len(rewards), -np.inf)
        # Each sweep adds more of the route entropy and positive rewards to the potential.
        for sweep in range(1, _MAX_SWEEPS + 1):
            kernels.run_soft_bellman_sweep(
                graph.offsets, graph.heads, rewards, order, is_terminal, potential
            )
            if sweep not in (2, 8, _MAX_SWEEPS):
                continue
            shaped_rewards[edges] = rewards[edges] + (
                potential[graph.heads[edges]] - potential[graph.tails[edges]]
            )
            factors = factorize_system(graph, shaped_rewards)
            if isinstance(factors, FactorizationFailure):
                # Once the potential includes the entropy, small rewards cannot overflow.
                max_reward = shaped_rewards.max(initial=0.0)
                is_conclusive = factors is FactorizationFailure.DIVERGENT or sweep > 2
                if is_conclusive and max_reward < MAX_SAFE_REWARD:
                    break
                continue
            can_share = self.drive_on and has_shared_factors
            excluded_lanes = stops.lanes[~is_relevant[stops.states]] if can_share else stops.lanes
            selection = (stops.lanes == lane) | ~np.isin(stops.lanes, excluded_lanes)
            solution = BlockSolution(
                graph, factors, stops.select_entries(selection), potential, False
            )
            solution.mask_inaccurate_lanes(required)
            if solution.is_accurate[lane]:
                return solution
        raise InfiniteValueError(shaped_rewards)


def group_by_destination(
    terminal_states: Sequence[Array], starts: Array, destination_indices: Ints, trip_indices: Ints
) -> list[DestinationBlock]:
    """Group trips into blocks of up to `BLOCK_WIDTH` destinations.

    Trip `trip_indices[i]` starts in `starts[i]`, and may stop in any state of
    `terminal_states[destination_indices[i]]`.
    """
    destinations = np.unique(destination_indices)
    # The elimination order preserves locality, so the destinations of a block are close together.
    destinations = destinations[
        np.argsort([terminal_states[index].min() for index in destinations], kind="stable")
    ]
    destination_ranks = np.zeros(len(terminal_states), np.int32)
    destination_ranks[destinations] = np.arange(len(destinations))
    order = np.argsort(destination_ranks[destination_indices], kind="stable")
    trip_ranks, blocks = destination_ranks[destination_indices[order]], []
    for first in range(0, len(destinations), BLOCK_WIDTH):
        state_sets = [terminal_states[index] for index in destinations[first : first + BLOCK_WIDTH]]
        lanes = np.repeat(
            np.arange(len(state_sets), dtype=np.int32), [len(states) for states in state_sets]
        )
        rows = slice(*np.searchsorted(trip_ranks, [first, first + BLOCK_WIDTH]))
        block_starts = BlockIndices(starts[order[rows]].astype(np.int32), trip_ranks[rows] - first)
        blocks.append(
            DestinationBlock(
                BlockIndices(np.concatenate(state_sets), lanes),
                block_starts,
                trip_indices[order[rows]],
            )
        )
    return blocks


def map_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block]
) -> Iterator[Result]:
    """Yield `function(block)` in order, so that sums are independent of the thread count."""
    thread_count = min(get_thread_count(), len(blocks))
    if thread_count < 2:
        yield from map(function, blocks)
        release_workspace()
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, blocks, buffersize=2 * thread_count)
