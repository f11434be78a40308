"""Find the cycles that make the value function infinite.

The values are infinite if a stationary distribution over edges has mean reward plus entropy rate
of at least 0, that is, if M has a spectral radius of at least 1. Bisection over leading principal
submatrices of I - M finds the first state with a non-positive pivot. The excursions from that state
to itself, through earlier states only, give such a distribution.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from fastirl.base.conventions import OVERFLOW_MESSAGE
from fastirl.models.network.plain.block_solution import BlockIndices, DestinationBlock
from fastirl.models.network.plain.factorization import FactorizationFailure, factorize_system
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.solver import MAX_SAFE_REWARD, InfiniteValueError, RouteSolver
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import FitError


class DivergentCycles(NamedTuple):
    """A stationary distribution over edges whose mean reward plus entropy is non-negative."""

    edge_frequencies: Floats
    """(edge_count,): the fraction of steps on each edge."""
    entropy_rate: float
    """In nats per step."""
    most_likely_cycle: Ints
    """The edge indices of one cycle."""


def find_cycles_in_largest_component(
    graph: DirectedGraph, rewards: Floats, state_mask: Bools
) -> tuple[Ints, Ints] | None:
    """Return the edges of all divergent cycles, and of one, or None if the values are finite.

    Only the largest strong component of `state_mask`, (state_count,), is searched. `rewards` is
    (edge_count,), in nats.
    """
    if not state_mask.any():
        return None
    subgraph, _, edges = graph.extract_subgraph(state_mask)
    component, _, component_edges = subgraph.extract_subgraph(
        np.logical_and(*subgraph.largest_component)
    )
    edges = edges[component_edges]
    first_state = BlockIndices(*np.zeros((2, 1), np.int32))
    solver = RouteSolver.from_rewards(component, rewards[edges], drive_on=True)
    block = DestinationBlock(first_state, first_state, np.zeros(1, np.int64))
    try:
        next(solver.iter_block_solutions(block, first_state))
    except InfiniteValueError as error:
        cycles = find_divergent_cycles(component, error.rewards)
        return edges[cycles.edge_frequencies > 0], edges[cycles.most_likely_cycle]
    return None


def find_divergent_cycles(graph: DirectedGraph, rewards: Floats) -> DivergentCycles:
    """Return the divergent cycles under `rewards`, (edge_count,), whose values must be infinite."""
    # Scaling prevents overflow, and preserves the sign of each cycle's reward.
    rewards = rewards * (MAX_SAFE_REWARD / rewards.max(initial=MAX_SAFE_REWARD))

    def is_divergent(last_state: int) -> bool:
        subgraph, _, edges = graph.extract_subgraph(np.arange(graph.state_count) <= last_state)
        return isinstance(factorize_system(subgraph, rewards[edges]), FactorizationFailure)

    # Search exponentially first: the state is usually early, and small subgraphs factorize quickly.
    upper_bound = next(
        (2**k for k in range(0, graph.state_count.bit_length(), 2) if is_divergent(2**k)),
        graph.state_count,
    )
    last_state = bisect_left(
        range(upper_bound),
        True,
        lo=upper_bound // 4 * (upper_bound < graph.state_count),
        key=is_divergent,
    )
    edges = np.flatnonzero(
        (np.maximum(graph.tails, graph.heads) <= last_state) & (rewards > -np.inf)
    )
    # Split `last_state`: the new state 0 takes its outgoing edges.
    tails = np.where(graph.tails[edges] == last_state, 0, graph.tails[edges] + 1)
    excursion_graph, order = DirectedGraph.from_edges(last_state + 2, tails, graph.heads[edges] + 1)
    edges, lane = edges[order], np.zeros(1, np.int32)
    start, end = BlockIndices(lane, lane), BlockIndices(lane + last_state + 1, lane)
    if not excursion_graph.find_reachable(start.states)[-1]:
        raise FitError(OVERFLOW_MESSAGE)
    solver = RouteSolver.from_rewards(excursion_graph, rewards[edges], drive_on=True)
    block = DestinationBlock(end, start, np.zeros(1, np.int64))
    solution = next(solver.iter_block_solutions(block, start))
    flows = np.zeros(len(rewards))
    flows[edges] = solution.compute_edge_flows(solution.solve_adjoint(block, np.ones(1)))
    entropy = solution.compute_values(start)[0] - flows[edges] @ rewards[edges]
    costs = solution.compute_negative_log_probabilities()
    most_likely_cycle = edges[excursion_graph.find_shortest_path(costs, 0, last_state + 1) or []]
    return DivergentCycles(flows / flows.sum(), float(entropy / flows.sum()), most_likely_cycle)
