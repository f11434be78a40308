"""Kernels that loop over steps and decisions. Callers validate shapes and allocate all arrays."""

import math

import numpy as np

from fastirl.numerics.jit import blas_kernel, inline_kernel, kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    accumulate_gram,
    add_scaled,
    load_vector,
    store_vector,
    zero_vector,
)
from fastirl.utils.arrays import Floats, Ints

type DecisionArrays = tuple[Floats, Floats, Ints, Ints, Floats]
"""The states, and each decision's control, state index, step and weight."""


@kernel
def accumulate_moments(
    arrays: DecisionArrays,
    indices: Ints,
    origin: Floats,
    buffers: tuple[Floats, Floats, Ints],
    moments: Floats,
) -> None:
    """Add the weighted z z' of the decisions at `indices` to the padded (T, p, p) `moments`.

    `buffers` collects rows, weights and their counts by step, for blocked updates.
    """
    steps, weights = arrays[3:]
    pairs, buffered_weights, counts = buffers
    matrix_size = moments.shape[1] ** 2
    for decision in indices:
        t = steps[decision]
        _write_state_control(arrays, decision, origin, pairs[t, counts[t]])
        buffered_weights[t, counts[t]] = weights[decision]
        counts[t] += 1
        if counts[t] == pairs.shape[1]:
            accumulate_gram(pairs[t], buffered_weights[t], counts[t], moments, t * matrix_size)
            counts[t] = 0
    for t in range(len(counts)):
        accumulate_gram(pairs[t], buffered_weights[t], counts[t], moments, t * matrix_size)


@kernel
def accumulate_scores(
    arrays: DecisionArrays,
    batch: tuple[Ints, Floats, Ints],
    origin: Floats,
    tables: tuple[Floats, Floats, Floats, Floats],
    workspace: tuple[Floats, Floats, Floats, Floats, Floats],
    scores: Floats,
    grams: Floats,
) -> None:
    """Add each decision's advantage to its group's padded `scores`, and its information to `grams`.

    `batch` holds the decisions' indices, weights and groups. Empty `grams` are skipped.
    """
    residual_maps, linear_terms, quadratic_terms, quadratic_grams = tables
    pair, residual, rows, factors, score = workspace
    m, width = rows.shape
    for i in range(len(batch[0])):
        decision, weight, group = batch[0][i], batch[1][i], batch[2][i]
        t = arrays[3][decision]
        _write_state_control(arrays, decision, origin, pair)
        _combine_rows(pair, residual_maps[t], residual)
        _combine_rows(pair, linear_terms[t], rows)
        for u in range(m):
            for v in range(m):
                factors[u * m + v] = weight * (residual[u] * residual[v] - (u == v))
        _combine_rows(factors, quadratic_terms[t], score)
        for j in range(0, width, LANE_COUNT):
            total = add_scaled(load_vector(scores, group * width + j), 1.0, load_vector(score, j))
            for u in range(m):
                total = add_scaled(total, weight * residual[u], load_vector(rows, u * width + j))
            store_vector(scores, group * width + j, total)
        if len(grams):
            for u in range(m):
                factors[u] = weight
            accumulate_gram(rows, factors, m, grams, group * width**2)
            gram, quadratic_gram = grams[group], quadratic_grams[t]
            for row in range(quadratic_gram.shape[0]):
                for j in range(
                    row * width + row // LANE_COUNT * LANE_COUNT, (row + 1) * width, LANE_COUNT
                ):
                    store_vector(
                        gram,
                        j,
                        add_scaled(load_vector(gram, j), weight, load_vector(quadratic_gram, j)),
                    )


@kernel
def accumulate_transition_noise(
    arrays: DecisionArrays,
    batch: tuple[Ints, Floats, Ints],
    origin: Floats,
    tables: tuple[Floats, Floats, Floats],
    workspace: tuple[Floats, Floats, Floats, Floats, Floats],
    scores: Floats,
) -> None:
    """Add each feature's value at the observed next state, minus its expectation, to `scores`.

    In `tables`, the noise covariances and the next values are packed lower triangles.
    """
    transitions, noise, next_values = tables
    pair, expected, observed, factors, noise_score = workspace
    states, rows, n = arrays[0], arrays[2], arrays[0].shape[1]
    for i in range(len(batch[0])):
        decision, weight, group = batch[0][i], batch[1][i], batch[2][i]
        t = arrays[3][decision]
        _write_state_control(arrays, decision, origin, pair)
        _combine_rows(pair, transitions[min(t, len(transitions) - 1)], expected)
        for a in range(n):
            observed[a] = states[rows[decision] + 1, a] - origin[a]
        observed[n] = 1.0
        for a in range(n + 1):
            # Full vectors overrun each row of the triangle; the next row overwrites the excess.
            for b in range(0, a + 1, LANE_COUNT):
                residuals = add_scaled(load_vector(observed, b), -1.0, load_vector(expected, b))
                line = add_scaled(
                    zero_vector(), observed[a] - expected[a], load_vector(observed, b)
                )
                line = add_scaled(line, expected[a], residuals)
                offset = a * (a + 1) // 2 + b
                line = add_scaled(line, -1.0, load_vector(noise[min(t, len(noise) - 1)], offset))
                store_vector(factors, offset, line)
        _combine_rows(factors, next_values[t], noise_score)
        _add_scaled_row(scores[group], weight, noise_score)


@blas_kernel
def run_riccati_recursion(
    transitions: Floats,
    rewards: Floats,
    values: Floats,
    gains: Floats,
    factors: Floats,
    partial: Floats,
    q: Floats,
) -> int:
    """Recurse backward from `values[-1]`; return a step where Q is not strictly concave, or -1.

    Fills `values`, (T + 1, k, k), `gains`, (T, m, k), and `factors`, (T, m, m): the upper Cholesky
    factors of the control's precision, -2 Q_uu. `partial`, (k, p), and `q`, (p, p), are scratch.
    """
    m, k = gains.shape[1:]
    for t in range(len(gains) - 1, -1, -1):
        transition, reward = (
            transitions[min(t, len(transitions) - 1)],
            rewards[min(t, len(rewards) - 1)],
        )
        np.dot(values[t + 1], transition, partial)
        np.dot(transition.T, partial, q)
        for i in range(k + m):
            for j in range(k + m):
                q[i, j] += reward[i, j]
        factor, gain, value = factors[t], gains[t], values[t]
        if not _factorize_precision(q, k, factor):
            return t
        for i in range(m):
            for j in range(k):
                gain[i, j] = 2 * q[k + i, j] / factor[i, i]
            for r in range(i):
                _add_scaled_row(gain[i], -factor[r, i] / factor[i, i], gain[r])
        # After forward substitution, the Gram matrix of `gain` gives the value.
        np.dot(gain.T, gain, value)
        for i in range(k):
            for j in range(i + 1):
                # Rounding asymmetry would grow at the rate of the open loop.
                value[i, j] = value[j, i] = value[i, j] / 2 + q[i, j]
        for i in range(m - 1, -1, -1):
            for r in range(i + 1, m):
                _add_scaled_row(gain[i], -factor[i, r], gain[r])
            for j in range(k):
                gain[i, j] /= factor[i, i]
    return -1


@blas_kernel
def propagate_closed_loop(
    closed_loop: Floats, moments: Floats, partial: Floats, product: Floats
) -> None:
    """Add C_t M_t C_t' to M_{t+1} in place, for (T, k, k) `closed_loop` C and `moments` M."""
    for t in range(len(moments) - 1):
        np.dot(closed_loop[t], moments[t], partial)
        np.dot(partial, closed_loop[t].T, product)
        for i in range(len(product)):
            _add_scaled_row(moments[t + 1, i], 1.0, product[i])


@inline_kernel
def _write_state_control(
    arrays: DecisionArrays, decision: int, origin: Floats, pair: Floats
) -> None:
    """Write z minus `origin` for one decision to `pair`."""
    states, actions, row = arrays[0], arrays[1], arrays[2][decision]
    n = states.shape[1]
    vectorized_count = n // LANE_COUNT * LANE_COUNT
    for i in range(0, vectorized_count, LANE_COUNT):
        store_vector(
            pair, i, add_scaled(load_vector(states, row * n + i), -1.0, load_vector(origin, i))
        )
    for i in range(vectorized_count, n):
        pair[i] = states[row, i] - origin[i]
    pair[n] = 1.0
    for i in range(actions.shape[1]):
        pair[n + 1 + i] = actions[decision, i] - origin[n + 1 + i]


@inline_kernel
def _combine_rows(factors: Floats, rows: Floats, out: Floats) -> None:
    """Write the sum of factors[r] * rows[r], for padded rows."""
    row_count, width = rows.shape
    unrolled_width = width - width % (4 * LANE_COUNT)
    for j in range(0, unrolled_width, 4 * LANE_COUNT):
        a = b = c = d = zero_vector()
        for r in range(row_count):
            a = add_scaled(a, factors[r], load_vector(rows, r * width + j))
            b = add_scaled(b, factors[r], load_vector(rows, r * width + j + LANE_COUNT))
            c = add_scaled(c, factors[r], load_vector(rows, r * width + j + 2 * LANE_COUNT))
            d = add_scaled(d, factors[r], load_vector(rows, r * width + j + 3 * LANE_COUNT))
        store_vector(out, j, a)
        store_vector(out, j + LANE_COUNT, b)
        store_vector(out, j + 2 * LANE_COUNT, c)
        store_vector(out, j + 3 * LANE_COUNT, d)
    for j in range(unrolled_width, width, LANE_COUNT):
        a = zero_vector()
        for r in range(row_count):
            a = add_scaled(a, factors[r], load_vector(rows, r * width + j))
        store_vector(out, j, a)


@inline_kernel
def _factorize_precision(q: Floats, k: int, factor: Floats) -> bool:
    """Write the upper Cholesky factor of -2 Q_uu; return whether it is positive definite."""
    for i in range(len(factor)):
        for j in range(i, len(factor)):
            remainder = -2 * q[k + i, k + j]
            for r in range(i):
                remainder -= factor[r, i] * factor[r, j]
            if j == i and not 0 < remainder < math.inf:
                return False
            factor[i, j] = math.sqrt(remainder) if j == i else remainder / factor[i, i]
    return True


@inline_kernel
def _add_scaled_row(total: Floats, factor: float, row: Floats) -> None:
    for j in range(len(total)):
        total[j] += factor * row[j]
