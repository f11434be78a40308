"""Sparse LU and sweep kernels that process `BLOCK_WIDTH` destinations at once.

A block array is (state_count, BLOCK_WIDTH), with one SIMD lane per destination; `low` and `high`
are the two vectors of one row. `weights` is exp(reward) per edge, and M is the matrix of weights.
The factorization is row-wise (IKJ) Gaussian elimination without pivoting.
"""

import math

import numpy as np

from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    has_nonzero_lane,
    load_vector,
    multiply_lanes,
    store_vector,
    sum_lanes,
    zero_vector,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints

BLOCK_WIDTH = 2 * LANE_COUNT
type CsrArrays = tuple[Array, Array, Floats]
"""The offsets, indices and entries of a compressed sparse matrix."""


@inline_kernel
def _has_nonzero_lane(block: Floats, state: int) -> bool:
    """Return whether row `state` of `block` has a nonzero entry."""
    return has_nonzero_lane(load_vector(block, state * BLOCK_WIDTH)) or has_nonzero_lane(
        load_vector(block, state * BLOCK_WIDTH + LANE_COUNT)
    )


@kernel
def compute_fill_pattern(
    graph: tuple[Array, Array],
    lower: tuple[Array, Array],
    upper: tuple[Array, Array],
    last_visit: Array,
) -> bool:
    """Write the unsorted CSR patterns of both factors; return False if they exceed the buffers.

    `graph`, `lower` and `upper` are (offsets, columns). `last_visit` is (state_count,), all -1.
    """
    for state in range(len(last_visit)):
        lower_count, upper_count = lower[0][state], upper[0][state]
        if max(lower_count, upper_count) + len(last_visit) > len(lower[1]):
            return False
        last_visit[state], next_index = state, lower_count
        states, start, stop = graph[1], graph[0][state], graph[0][state + 1]
        while True:
            for k in range(np.uint64(start), np.uint64(stop)):
                column = states[k]
                if last_visit[column] == state:
                    continue
                last_visit[column] = state
                if column < state:
                    lower[1][lower_count], lower_count = column, lower_count + 1
                else:
                    upper[1][upper_count], upper_count = column, upper_count + 1
            if next_index == lower_count:
                break
            # Eliminating an earlier state fills in the columns of that state's row of `upper`.
            pivot_state, next_index = lower[1][next_index], next_index + 1
            states = upper[1]
            start = upper[0][pivot_state]
            stop = upper[0][pivot_state + 1]
        lower[0][state + 1], upper[0][state + 1] = lower_count, upper_count
    return True


@kernel
def compute_lu_factors(
    edges: CsrArrays, lower: CsrArrays, upper: CsrArrays, min_pivot: float, row: Floats
) -> float:
    """Write both factors of I - M in CSR form, and the inverse pivots after those of `upper`.

    Return the first pivot that does not exceed `min_pivot`, or 1 if all do. `row` is a workspace
    of zeros, (state_count,).
    """
    offsets, heads, weights = edges
    upper_offsets, columns, entries = upper
    inverse_pivots = entries[len(columns) :]
    for state in range(len(row)):
        for edge in range(offsets[state], offsets[state + 1]):
            row[heads[edge]] += weights[edge]
        for k in range(lower[0][state], lower[0][state + 1]):
            pivot_state = lower[1][k]
            weight, row[pivot_state] = row[pivot_state], 0.0
            lower[2][k] = weight * inverse_pivots[pivot_state]
            for j in range(
                np.uint64(upper_offsets[pivot_state]), np.uint64(upper_offsets[pivot_state + 1])
            ):
                row[np.uint32(columns[j])] += weight * entries[j]
        pivot, row[state] = 1 - row[state], 0.0
        if not pivot > min_pivot:
            return pivot
        inverse_pivots[state] = 1 / pivot
        for j in range(upper_offsets[state], upper_offsets[state + 1]):
            entries[j] = row[columns[j]] * inverse_pivots[state]
            row[columns[j]] = 0.0
    return 1.0


@kernel
def solve_triangular_factors(forward: CsrArrays, backward: CsrArrays, block: Floats) -> None:
    """Overwrite `block` by forward and back substitution; each factor has negated entries.

    `forward` is in CSC form, so that the zeros of a sparse right-hand side are skipped. `backward`
    is in CSR form, and its last `state_count` entries are the inverse pivots.
    """
    offsets, columns, entries = forward
    state_count = len(block)
    for state in range(state_count):
        if not _has_nonzero_lane(block, state):
            continue
        low = load_vector(block, state * BLOCK_WIDTH)
        high = load_vector(block, state * BLOCK_WIDTH + LANE_COUNT)
        for k in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            index, entry = columns[k] * BLOCK_WIDTH, entries[k]
            store_vector(block, index, add_scaled(load_vector(block, index), entry, low))
            store_vector(
                block,
                index + LANE_COUNT,
                add_scaled(load_vector(block, index + LANE_COUNT), entry, high),
            )
    offsets, columns, entries = backward
    inverse_pivots = entries[len(entries) - state_count :]
    for state in range(state_count - 1, -1, -1):
        low = add_scaled(
            zero_vector(), inverse_pivots[state], load_vector(block, state * BLOCK_WIDTH)
        )
        high = add_scaled(
            zero_vector(),
            inverse_pivots[state],
            load_vector(block, state * BLOCK_WIDTH + LANE_COUNT),
        )
        for k in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            index, entry = columns[k] * BLOCK_WIDTH, entries[k]
            low = add_scaled(low, entry, load_vector(block, index))
            high = add_scaled(high, entry, load_vector(block, index + LANE_COUNT))
        store_vector(block, state * BLOCK_WIDTH, low)
        store_vector(block, state * BLOCK_WIDTH + LANE_COUNT, high)


@kernel
def compute_edge_flows(
    tails: Array, heads: Array, weights: Floats, adjoint: Floats, exp_values: Floats, flows: Floats
) -> None:
    """Write the flow on each edge, summed over the lanes, to `flows`, (edge_count,)."""
    for edge in range(len(heads)):
        tail_index = tails[edge] * BLOCK_WIDTH
        head_index = heads[edge] * BLOCK_WIDTH
        low = multiply_lanes(load_vector(adjoint, tail_index), load_vector(exp_values, head_index))
        high = multiply_lanes(
            load_vector(adjoint, tail_index + LANE_COUNT),
            load_vector(exp_values, head_index + LANE_COUNT),
        )
        flows[edge] = weights[edge] * sum_lanes(add_scaled(low, 1.0, high))


@kernel
def run_soft_bellman_sweep(
    offsets: Array, heads: Array, rewards: Floats, order: Ints, is_terminal: Bools, values: Floats
) -> None:
    """Apply one Gauss-Seidel sweep of the soft Bellman operator to `values`, (state_count,).

    Each state in `order` must be terminal, or have an edge to a state that precedes it.
    """
    for state in order:
        edges = range(offsets[state], offsets[state + 1])
        maximum = 0.0 if is_terminal[state] else -np.inf
        for edge in edges:
            maximum = max(maximum, rewards[edge] + values[heads[edge]])
        total = math.exp(-maximum) if is_terminal[state] else 0.0
        for edge in edges:
            total += math.exp(rewards[edge] + values[heads[edge]] - maximum)
        values[state] = maximum + math.log(total)


@kernel
def find_edges(
    offsets: Array, edge_links: Array, states: Array, links: Array, edges: Array
) -> None:
    """Write to `edges[i]` the edge from `states[i]` that enters `links[i]`, or -1 if none does."""
    for i in range(len(states)):
        edges[i] = -1
        for edge in range(offsets[states[i]], offsets[states[i] + 1]):
            if edge_links[edge] == links[i]:
                edges[i] = edge


@kernel
def simulate_trips(
    graph: tuple[Array, Array],
    weights: Floats,
    exp_values: Floats,
    terminal_values: Floats,
    trips: tuple[Array, Array, Array],
    lengths: Ints,
    edges: Array,
    max_length: int,
) -> None:
    """Sample `trips`, which is (start states, lanes, seeds); write `lengths` and `edges`.

    `weights` has one column, or one for each lane. Edges beyond the length of `edges` are
    discarded. Each trip has its own SplitMix64 stream, so a second call reproduces the first.
    Sampling ends at the first trip of `max_length` edges.
    """
    offsets, heads = graph
    starts, lanes, seeds = trips
    step_count = 0
    for i in range(len(starts)):
        state, lane, stream, first_step = starts[i], lanes[i], seeds[i], step_count
        while step_count - first_step < max_length:
            stream += np.uint64(0x9E3779B97F4A7C15)
            bits = (stream ^ (stream >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            uniform = ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
            remainder = uniform * exp_values[state, lane] - terminal_values[state, lane]
            chosen_edge = -1
            for edge in range(offsets[state], offsets[state + 1]):
                mass = weights[edge, lane % weights.shape[1]] * exp_values[heads[edge], lane]
                if remainder >= 0 and mass > 0:
                    remainder, chosen_edge = remainder - mass, edge
            if chosen_edge < 0:
                break
            if step_count < len(edges):
                edges[step_count] = chosen_edge
            state, step_count = heads[chosen_edge], step_count + 1
        lengths[i] = step_count - first_step
        if lengths[i] == max_length:
            return
