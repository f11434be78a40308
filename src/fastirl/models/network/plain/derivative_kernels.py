"""Kernels for second derivatives, which keep a tile of four features in registers.

The successor features W(s) are the expected feature totals from state s. With z = exp(V) and edge
features f, they solve (I - M) (z * W) = (M * f) z. The advantage of an edge is
f + W(head) - W(tail), and the Hessian is the flow-weighted sum of the advantages' outer products.

`successor_features[tile, state, j, lane]` is W for feature `TILE_SIZE * tile + j`. The last tile is
padded with copies of the last feature.
"""

import numpy as np

from fastirl.models.network.plain.kernels import BLOCK_WIDTH, CsrArrays
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    load_vector,
    multiply_lanes,
    store_vector,
    sum_lanes,
    zero_vector,
)
from fastirl.utils.arrays import Array, Floats, Ints

TILE_SIZE = 4
_STATE_STRIDE = TILE_SIZE * BLOCK_WIDTH
# Below this, exp(V) has lost its precision, and the flow through the state is negligible.
_UNDERFLOW_THRESHOLD = 1e-305

type Vector = object
"""A SIMD vector of `LANE_COUNT` floats, which exists only in compiled code."""
type Tile[T] = tuple[T, T, T, T]


@inline_kernel
def _make_zero_tile() -> Tile[Vector]:
    return zero_vector(), zero_vector(), zero_vector(), zero_vector()


@inline_kernel
def _load_tile(array: Floats, index: int) -> Tile[Vector]:
    first = load_vector(array, index)
    second = load_vector(array, index + BLOCK_WIDTH)
    return (
        first,
        second,
        load_vector(array, index + 2 * BLOCK_WIDTH),
        load_vector(array, index + 3 * BLOCK_WIDTH),
    )


@inline_kernel
def _store_tile(array: Floats, index: int, tile: Tile[Vector]) -> None:
    store_vector(array, index, tile[0])
    store_vector(array, index + BLOCK_WIDTH, tile[1])
    store_vector(array, index + 2 * BLOCK_WIDTH, tile[2])
    store_vector(array, index + 3 * BLOCK_WIDTH, tile[3])


@inline_kernel
def _load_edge_features(features: Floats, tile_index: int, edge: int) -> Tile[float]:
    j, last = TILE_SIZE * tile_index, len(features) - 1
    first, second = features[j, edge], features[min(j + 1, last), edge]
    return first, second, features[min(j + 2, last), edge], features[min(j + 3, last), edge]


@inline_kernel
def _add_outer_product(total: Tile[Vector], scalars: Tile[float], vector: Vector) -> Tile[Vector]:
    a = add_scaled(total[0], scalars[0], vector)
    b = add_scaled(total[1], scalars[1], vector)
    return a, b, add_scaled(total[2], scalars[2], vector), add_scaled(total[3], scalars[3], vector)


@inline_kernel
def _add_scaled_tile(total: Tile[Vector], scalar: float, tile: Tile[Vector]) -> Tile[Vector]:
    a = add_scaled(total[0], scalar, tile[0])
    b = add_scaled(total[1], scalar, tile[1])
    return a, b, add_scaled(total[2], scalar, tile[2]), add_scaled(total[3], scalar, tile[3])


@inline_kernel
def _multiply_tile(vector: Vector, tile: Tile[Vector]) -> Tile[Vector]:
    a, b = multiply_lanes(vector, tile[0]), multiply_lanes(vector, tile[1])
    return a, b, multiply_lanes(vector, tile[2]), multiply_lanes(vector, tile[3])


@kernel
def solve_successor_features(
    edges: CsrArrays,
    lower: CsrArrays,
    upper: CsrArrays,
    features: Floats,
    tile_index: int,
    exp_values: Floats,
    corrections: tuple[Array, Floats],
    inverse_values: Floats,
    successor_features: Floats,
) -> None:
    """Solve (I - M) (exp_values * W) = (M * f) exp_values + corrections for one tile of W.

    `edges` (M), `lower` and `upper` are in CSR form, and `features` is (d, edge_count).
    `corrections` is k ascending states followed by -1, and their (k, TILE_SIZE, BLOCK_WIDTH) rows.
    `inverse_values` is a workspace, (BLOCK_WIDTH,). W is written to `successor_features`,
    (state_count, TILE_SIZE, BLOCK_WIDTH).
    """
    state_count = len(exp_values)
    (corrected_states, correction_rows) = corrections
    cursor = 0
    for state in range(state_count):
        low, high = _make_zero_tile(), _make_zero_tile()
        if state == corrected_states[cursor]:
            low = _load_tile(correction_rows, cursor * _STATE_STRIDE)
            high = _load_tile(correction_rows, cursor * _STATE_STRIDE + LANE_COUNT)
            cursor = cursor + 1
        offsets, heads, weights = edges
        for edge in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            edge_features = _load_edge_features(features, tile_index, edge)
            value_index = heads[edge] * BLOCK_WIDTH
            low = _add_outer_product(
                low,
                edge_features,
                add_scaled(zero_vector(), weights[edge], load_vector(exp_values, value_index)),
            )
            value_index += LANE_COUNT
            high = _add_outer_product(
                high,
                edge_features,
                add_scaled(zero_vector(), weights[edge], load_vector(exp_values, value_index)),
            )
        offsets, lower_columns, entries = lower
        for k in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            low = _add_scaled_tile(
                low, entries[k], _load_tile(successor_features, lower_columns[k] * _STATE_STRIDE)
            )
            high = _add_scaled_tile(
                high,
                entries[k],
                _load_tile(successor_features, lower_columns[k] * _STATE_STRIDE + LANE_COUNT),
            )
        _store_tile(successor_features, state * _STATE_STRIDE, low)
        _store_tile(successor_features, state * _STATE_STRIDE + LANE_COUNT, high)
    offsets, upper_columns, entries = upper
    inverse_pivots = entries[len(entries) - state_count :]
    for state in range(state_count - 1, -1, -1):
        low = _add_scaled_tile(
            _make_zero_tile(),
            inverse_pivots[state],
            _load_tile(successor_features, state * _STATE_STRIDE),
        )
        high = _add_scaled_tile(
            _make_zero_tile(),
            inverse_pivots[state],
            _load_tile(successor_features, state * _STATE_STRIDE + LANE_COUNT),
        )
        for k in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            value_index = upper_columns[k] * BLOCK_WIDTH
            feature_index = upper_columns[k] * _STATE_STRIDE
            low = _add_scaled_tile(
                low,
                entries[k],
                _multiply_tile(
                    load_vector(exp_values, value_index),
                    _load_tile(successor_features, feature_index),
                ),
            )
            value_index = value_index + LANE_COUNT
            feature_index = feature_index + LANE_COUNT
            high = _add_scaled_tile(
                high,
                entries[k],
                _multiply_tile(
                    load_vector(exp_values, value_index),
                    _load_tile(successor_features, feature_index),
                ),
            )
        for lane in range(len(inverse_values)):
            value = exp_values[state, lane]
            inverse_values[lane] = 1 / value if value > _UNDERFLOW_THRESHOLD else 0.0
        _store_tile(
            successor_features,
            state * _STATE_STRIDE,
            _multiply_tile(load_vector(inverse_values, 0), low),
        )
        _store_tile(
            successor_features,
            state * _STATE_STRIDE + LANE_COUNT,
            _multiply_tile(load_vector(inverse_values, LANE_COUNT), high),
        )


@inline_kernel
def _compute_advantages(
    edge_features: Tile[float],
    ones: Vector,
    successor_features: Floats,
    tail_index: int,
    head_index: int,
) -> Tile[Vector]:
    return _add_outer_product(
        _add_scaled_tile(
            _load_tile(successor_features, head_index),
            -1.0,
            _load_tile(successor_features, tail_index),
        ),
        edge_features,
        ones,
    )


@kernel
def compute_advantage_gram(
    tails: Array,
    heads: Array,
    weights: Floats,
    features: Floats,
    adjoint: Floats,
    exp_values: Floats,
    successor_features: Floats,
    ones: Floats,
    gram: Floats,
) -> None:
    """Write the flow-weighted Gram matrix of the edge advantages to the upper tiles of `gram`.

    `features` is (d, edge_count), `ones` is (LANE_COUNT,), and `gram` is square, with `TILE_SIZE`
    rows per tile.
    """
    unit_vector = load_vector(ones, 0)
    for row_tile in range(len(successor_features)):
        for column_tile in range(row_tile, len(successor_features)):
            g0 = _make_zero_tile()
            g1 = _make_zero_tile()
            g2 = _make_zero_tile()
            g3 = _make_zero_tile()
            for edge in range(len(heads)):
                for lane_offset in range(0, BLOCK_WIDTH, LANE_COUNT):
                    tail, head = tails[edge], heads[edge]
                    flow = multiply_lanes(
                        load_vector(adjoint, tail * BLOCK_WIDTH + lane_offset),
                        load_vector(exp_values, head * BLOCK_WIDTH + lane_offset),
                    )
                    tail_index = tail * _STATE_STRIDE + lane_offset
                    head_index = head * _STATE_STRIDE + lane_offset
                    left = right = _compute_advantages(
                        _load_edge_features(features, row_tile, edge),
                        unit_vector,
                        successor_features[row_tile],
                        tail_index,
                        head_index,
                    )
                    if column_tile != row_tile:
                        right = _compute_advantages(
                            _load_edge_features(features, column_tile, edge),
                            unit_vector,
                            successor_features[column_tile],
                            tail_index,
                            head_index,
                        )
                    left = _multiply_tile(add_scaled(zero_vector(), weights[edge], flow), left)
                    g0 = _add_scaled_tile(g0, 1.0, _multiply_tile(left[0], right))
                    g1 = _add_scaled_tile(g1, 1.0, _multiply_tile(left[1], right))
                    g2 = _add_scaled_tile(g2, 1.0, _multiply_tile(left[2], right))
                    g3 = _add_scaled_tile(g3, 1.0, _multiply_tile(left[3], right))
            row = TILE_SIZE * row_tile
            for sums in (g0, g1, g2, g3):
                for j in range(TILE_SIZE):
                    gram[row, TILE_SIZE * column_tile + j] = sum_lanes(sums[j])
                row += 1


@kernel
def accumulate_decision_scores(
    graph: tuple[Array, Array],
    weights: Floats,
    features: Floats,
    exp_values: Floats,
    terminal_values: Floats,
    successor_features: Floats,
    decisions: tuple[Array, Array, Array, Ints, Floats],
    advantage: Floats,
    scores: Floats,
    information: Floats,
) -> None:
    """Add each decision's score, and its Fisher information, to the totals of its group.

    `decisions` is (states, lanes, chosen edges or -1 to stop, group indices, weights). `scores` is
    (G, d), `information` is (G, d, d) or empty, and `advantage` is a workspace, (d,).
    """
    offsets, heads = graph
    states, lanes, chosen_edges, group_indices, decision_weights = decisions
    feature_count = len(features)
    for i in range(len(states)):
        state, lane, group = states[i], lanes[i], group_indices[i]
        end = offsets[state + 1]
        for edge in range(offsets[state], end + 1):
            is_stop = edge == end
            is_chosen = chosen_edges[i] < 0 if is_stop else chosen_edges[i] == edge
            mass = (
                terminal_values[state, lane]
                if is_stop
                else weights[edge] * exp_values[heads[edge], lane]
            )
            if not (is_chosen or (mass > 0 and len(information))):
                continue
            for j in range(feature_count):
                tile_index, index = j // TILE_SIZE, j % TILE_SIZE
                total = (
                    0.0
                    if is_stop
                    else features[j, edge]
                    + successor_features[tile_index, heads[edge], index, lane]
                )
                advantage[j] = total - successor_features[tile_index, state, index, lane]
                scores[group, j] += advantage[j] * is_chosen * decision_weights[i]
            if len(information):
                weighted_probability = decision_weights[i] * mass / exp_values[state, lane]
                for j in range(feature_count):
                    for k in range(feature_count):
                        information[group, j, k] += (
                            weighted_probability * advantage[j] * advantage[k]
                        )
