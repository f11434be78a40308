"""Sparse LU and Bellman kernels for `BLOCK_WIDTH` systems that share one sparsity pattern.

The last axis of every array of floats has one SIMD lane per system, and a mask has one bit per
lane. A turn that is unavailable in a lane has the reward `UNAVAILABLE`, which is finite so that
its product with a probability of 0 is 0.
"""

from typing import NamedTuple

import numpy as np

from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import DOUBLE_LANES, broadcast_like, load_vector_like, store_vector
from fastirl.numerics.simd_math import (
    exp_lanes,
    find_greater_lanes,
    log_lanes,
    max_lanes,
    select_by_mask,
)
from fastirl.utils.arrays import Array, Floats, Ints

UNAVAILABLE = -1e30
ALL_LANES = 2**BLOCK_WIDTH - 1
# Below this, terms that underflow at 1e-308 can affect an exponentiated value.
_MIN_EXP_VALUE = 1e-280

type Vector = float
"""A SIMD vector of `BLOCK_WIDTH` floats, which exists only in compiled code."""


class LaneFactors(NamedTuple):
    """I - M = (I - lower) D (I - upper) in each lane, with both triangles in CSR form."""

    lower_offsets: Array
    lower_columns: Array
    lower: Floats
    upper_offsets: Array
    upper_columns: Array
    upper: Floats
    inverse_pivots: Floats


class LaneFeatures(NamedTuple):
    """Feature j is `edge_values[:, j] * multipliers[j] * factors[factor_indices[j]]`."""

    edge_values: Floats
    """(edge_count, d)."""
    multipliers: Floats
    """(d, BLOCK_WIDTH)."""
    factor_indices: Ints
    """(d,): -1 for a feature with no factor."""
    factors: Floats
    """(factor_count, edge_count, BLOCK_WIDTH)."""

    def select_entries(self, edges: Array, lanes: Array | int) -> Floats:
        """Return the features of each of `edges` in its lane, (n, d). Not for kernels."""
        values = self.edge_values[edges] * self.multipliers.T[lanes]
        has_factor = self.factor_indices >= 0
        values[:, has_factor] *= self.factors[:, edges, lanes][self.factor_indices[has_factor]].T
        return values


@inline_kernel
def load_row(array: Floats, row: int) -> Vector:
    """Return the lanes of `row`, a flat index over the other axes of `array`."""
    return load_vector_like(array, np.int64(row) * BLOCK_WIDTH, DOUBLE_LANES)


@inline_kernel
def store_row(array: Floats, row: int, vector: Vector) -> None:
    """Store the lanes of `row`, a flat index over the other axes of `array`."""
    store_vector(array, np.int64(row) * BLOCK_WIDTH, vector)


@inline_kernel
def iter_row(offsets: Array, row: int) -> range:
    """Return the entries of a CSR row. Unsigned indices need no test for negative values."""
    return range(np.uint64(offsets[np.uint64(row)]), np.uint64(offsets[np.uint64(row + 1)]))


@inline_kernel
def fill_lanes(number: float) -> Vector:
    """Return `number` in every lane."""
    return broadcast_like(number, DOUBLE_LANES)


@inline_kernel
def load_feature(features: LaneFeatures, index: int, edge: int) -> Vector:
    """Return feature `index` of `edge`."""
    value = features.edge_values[edge, index] * load_row(features.multipliers, index)
    if features.factor_indices[index] < 0:
        return value
    first_row = features.factor_indices[index] * len(features.edge_values)
    return value * load_row(features.factors, first_row + np.int64(edge))


@kernel
def propagate_masks(
    offsets: Array, neighbors: Array, blocked: Array, masks: Array, queue: Ints, is_queued: Array
) -> None:
    """Add to `masks` the lanes in which a state is reachable from one whose bit is already set.

    A path does not leave a state in its `blocked` lanes. `queue` and `is_queued`, which is all
    false, are workspaces. All four are (state_count,).
    """
    state_count, first, size = len(masks), 0, 0
    for state in range(state_count):
        if masks[state]:
            queue[size], is_queued[state], size = state, True, size + 1
    while size:
        state = queue[first]
        is_queued[state], first, size = False, (first + 1) % state_count, size - 1
        mask = masks[state] & ~blocked[state]
        for index in iter_row(offsets, state):
            neighbor = neighbors[index]
            if mask & ~masks[neighbor]:
                masks[neighbor] |= mask
                if not is_queued[neighbor]:
                    queue[(first + size) % state_count] = neighbor
                    is_queued[neighbor], size = True, size + 1


@kernel
def expand_masks(masks: Array, indicators: Floats) -> None:
    """Write 1 to `indicators`, (state_count, BLOCK_WIDTH), in the lanes of `masks`, else 0."""
    for state in range(len(masks)):
        store_row(indicators, state, select_by_mask(masks[state], fill_lanes(1.0), fill_lanes(0.0)))


@kernel
def compute_rewards(
    edges: tuple[Array, Array],
    masks: tuple[Array, Array],
    features: LaneFeatures,
    theta: Floats,
    reward_offset: Floats,
    rewards: Floats,
) -> None:
    """Write `rewards`. `edges` is (tails, heads); `masks` has the open lanes of each end."""
    tails, heads = edges
    for edge in range(len(heads)):
        reward = fill_lanes(reward_offset[edge])
        for index in range(len(theta)):
            reward += theta[index] * load_feature(features, index, edge)
        is_open = masks[0][tails[edge]] & masks[1][heads[edge]]
        store_row(rewards, edge, select_by_mask(is_open, reward, fill_lanes(UNAVAILABLE)))


@kernel
def exponentiate(rewards: Floats, factor: float, weights: Floats) -> None:
    """Write exp(factor * rewards) to `weights`; both are (edge_count, BLOCK_WIDTH)."""
    for edge in range(len(rewards)):
        store_row(weights, edge, exp_lanes(factor * load_row(rewards, edge)))


@kernel
def factorize(
    graph: tuple[Array, Array],
    weights: Floats,
    discount: float,
    factors: LaneFactors,
    min_pivot: float,
    row: Floats,
) -> int:
    """Write the factors of I - discount * weights; `graph` is (offsets, heads).

    Return the first state with a pivot that does not exceed `min_pivot`, after storing its pivots
    in `row`, or -1. `row` is a workspace of zeros, (state_count, BLOCK_WIDTH).
    """
    offsets, heads = graph
    lower_offsets, lower_columns, lower, upper_offsets, columns, upper, inverse_pivots = factors
    zero = fill_lanes(0.0)
    for state in range(len(row)):
        for edge in iter_row(offsets, state):
            head = heads[edge]
            store_row(row, head, load_row(row, head) + discount * load_row(weights, edge))
        for k in iter_row(lower_offsets, state):
            pivot_state = lower_columns[k]
            weight = load_row(row, pivot_state)
            store_row(row, pivot_state, zero)
            store_row(lower, k, weight * load_row(inverse_pivots, pivot_state))
            for j in iter_row(upper_offsets, pivot_state):
                column = columns[j]
                store_row(row, column, load_row(row, column) + weight * load_row(upper, j))
        pivot = 1.0 - load_row(row, state)
        if find_greater_lanes(pivot, fill_lanes(min_pivot)) != ALL_LANES:
            store_row(row, state, pivot)
            return state
        inverse_pivot = 1.0 / pivot
        store_row(row, state, zero)
        store_row(inverse_pivots, state, inverse_pivot)
        for j in iter_row(upper_offsets, state):
            store_row(upper, j, load_row(row, columns[j]) * inverse_pivot)
            store_row(row, columns[j], zero)
    return -1


@kernel
def solve(factors: LaneFactors, block: Floats, count: int) -> None:
    """Solve with the factored matrix in place; `block` is (state_count, count, BLOCK_WIDTH)."""
    lower_offsets, lower_columns, lower, upper_offsets, columns, upper, inverse_pivots = factors
    for state in range(len(block)):
        for index in range(count):
            total = load_row(block, state * count + index)
            for k in iter_row(lower_offsets, state):
                total += load_row(lower, k) * load_row(block, lower_columns[k] * count + index)
            store_row(block, state * count + index, total)
    for state in range(len(block) - 1, -1, -1):
        for index in range(count):
            total = load_row(block, state * count + index) * load_row(inverse_pivots, state)
            for k in iter_row(upper_offsets, state):
                total += load_row(upper, k) * load_row(block, columns[k] * count + index)
            store_row(block, state * count + index, total)


@kernel
def solve_transposed(factors: LaneFactors, block: Floats) -> None:
    """Solve with the transposed matrix in place; `block` is (state_count, BLOCK_WIDTH)."""
    lower_offsets, lower_columns, lower, upper_offsets, columns, upper, inverse_pivots = factors
    for state in range(len(block)):
        value = load_row(block, state)
        if not find_greater_lanes(max_lanes(value, 0.0 - value), fill_lanes(0.0)):
            continue
        for k in iter_row(upper_offsets, state):
            store_row(block, columns[k], load_row(block, columns[k]) + load_row(upper, k) * value)
        store_row(block, state, value * load_row(inverse_pivots, state))
    for state in range(len(block) - 1, -1, -1):
        value = load_row(block, state)
        for k in iter_row(lower_offsets, state):
            column = lower_columns[k]
            store_row(block, column, load_row(block, column) + load_row(lower, k) * value)


@inline_kernel
def _scale_row(
    offsets: Array, columns: Array, entries: Floats, state: int, scales: Floats, inverse: Vector
) -> None:
    for k in iter_row(offsets, state):
        store_row(entries, k, load_row(entries, k) * (load_row(scales, columns[k]) * inverse))


@kernel
def normalize_system(
    graph: tuple[Array, Array],
    weights: Floats,
    factors: LaneFactors,
    exp_values: Floats,
    values: Floats,
) -> None:
    """Turn `weights` into probabilities and `factors` into theirs, and write log(exp_values).

    Both are the similarity transform by `exp_values`. A state whose entry underflows is never
    entered or left, and has the value `UNAVAILABLE`.
    """
    zero, threshold = fill_lanes(0.0), fill_lanes(_MIN_EXP_VALUE)
    for state in range(len(values)):
        value = load_row(exp_values, state)
        is_accurate = find_greater_lanes(value, threshold)
        store_row(exp_values, state, select_by_mask(is_accurate, value, zero))
        logarithm = log_lanes(max_lanes(value, threshold))
        store_row(values, state, select_by_mask(is_accurate, logarithm, fill_lanes(UNAVAILABLE)))
    lower_offsets, lower_columns, lower, upper_offsets, columns, upper, _ = factors
    for state in range(len(values)):
        value = load_row(exp_values, state)
        inverse = select_by_mask(find_greater_lanes(value, zero), 1.0 / value, zero)
        _scale_row(graph[0], graph[1], weights, state, exp_values, inverse)
        _scale_row(lower_offsets, lower_columns, lower, state, exp_values, inverse)
        _scale_row(upper_offsets, columns, upper, state, exp_values, inverse)


@kernel
def improve_policy(
    graph: tuple[Array, Array],
    rewards: Floats,
    stop_masks: Array,
    scales: Floats,
    discount: float,
    values: Floats,
    probabilities: Floats,
    residuals: Floats,
) -> float:
    """Write the soft-greedy `probabilities` for `values`, and the Bellman `residuals`.

    Stopping is available in the lanes of `stop_masks`. That and `scales` are (state_count,).
    Return the largest residual, relative to the scale plus the magnitude of the value.
    """
    offsets, heads = graph
    zero = largest = fill_lanes(0.0)
    for state in range(len(values)):
        edges, inverse_scale = iter_row(offsets, state), 1 / scales[state]
        maximum = select_by_mask(stop_masks[state], zero, fill_lanes(UNAVAILABLE))
        for edge in edges:
            action_value = load_row(rewards, edge) + discount * load_row(values, heads[edge])
            store_row(probabilities, edge, action_value)
            maximum = max_lanes(action_value, maximum)
        total = zero
        if stop_masks[state]:
            total = select_by_mask(stop_masks[state], exp_lanes(maximum * -inverse_scale), zero)
        for edge in edges:
            weight = exp_lanes((load_row(probabilities, edge) - maximum) * inverse_scale)
            store_row(probabilities, edge, weight)
            total += weight
        inverse_total = 1.0 / total
        for edge in edges:
            store_row(probabilities, edge, load_row(probabilities, edge) * inverse_total)
        value = load_row(values, state)
        residual = maximum + scales[state] * log_lanes(total) - value
        store_row(residuals, state, residual)
        relative = residual / (scales[state] + max_lanes(value, 0.0 - value))
        largest = max_lanes(max_lanes(relative, 0.0 - relative), largest)
    # The first row of `residuals` serves briefly to read the lanes of `largest`.
    first_residual, result = load_row(residuals, 0), 0.0
    store_row(residuals, 0, largest)
    for lane in range(BLOCK_WIDTH):
        result = max(result, residuals[0, lane])
    store_row(residuals, 0, first_residual)
    return result


@kernel
def add_link_flows(
    edges: tuple[Array, Array, Ints],
    weights: Floats,
    adjoint: Floats,
    exp_values: Floats,
    link_flows: Floats,
) -> None:
    """Add each lane's flows under the shared `weights`; `edges` is (tails, heads, links)."""
    tails, heads, links = edges
    for edge in range(len(heads)):
        flow = load_row(adjoint, tails[edge]) * (weights[edge] * load_row(exp_values, heads[edge]))
        store_row(link_flows, links[edge], load_row(link_flows, links[edge]) + flow)
