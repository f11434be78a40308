"""Kernels for interpolation weights. Coordinates are in units of the node spacing."""

import math

import numpy as np

from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.utils.arrays import Array, Floats

SPLINE_VARIANCE = 0.25


@kernel
def shrink_covariance(
    draws: Floats, interpolation_variance: float, counts: Array, workspace: Floats
) -> None:
    """Subtract up to `interpolation_variance` from each eigenvalue of each row's covariance.

    `draws`, (m, draw_count, dim), is modified in place. A row with no remaining variance collapses
    to its mean. `counts`, (m,), receives 1 or `draw_count`; `workspace` is (2 * dim + 1, dim).
    """
    row_count, draw_count, dim = draws.shape
    covariance, eigenvectors, mean = workspace[:dim], workspace[dim : 2 * dim], workspace[2 * dim]
    for row in range(row_count):
        points, trace = draws[row], 0.0
        for i in range(dim):
            total = 0.0
            for k in range(draw_count):
                total += points[k, i]
            mean[i] = total / draw_count
            for k in range(draw_count):
                points[k, i] -= mean[i]
            for j in range(i + 1):
                total = 0.0
                for k in range(draw_count):
                    total += points[k, i] * points[k, j]
                covariance[i, j] = covariance[j, i] = total / draw_count
            trace += covariance[i, i]
        counts[row] = 1
        if trace > interpolation_variance:
            _diagonalize_jacobi(covariance, eigenvectors)
            for i in range(dim):
                if covariance[i, i] > interpolation_variance:
                    counts[row] = draw_count
                shrinkage = 1 - math.sqrt(
                    1 - interpolation_variance / max(covariance[i, i], interpolation_variance)
                )
                for k in range(draw_count):
                    projection = 0.0
                    for j in range(dim):
                        projection += points[k, j] * eigenvectors[i, j]
                    for j in range(dim):
                        points[k, j] -= shrinkage * projection * eigenvectors[i, j]
        for k in range(draw_count):
            for i in range(dim):
                points[k, i] = mean[i] + (points[k, i] if counts[row] > 1 else 0.0)


@inline_kernel
def _diagonalize_jacobi(matrix: Floats, eigenvectors: Floats) -> None:
    """Diagonalize `matrix` in place. LAPACK's overhead on tiny matrices would dominate a fit."""
    dim = len(matrix)
    for i in range(dim):
        for j in range(dim):
            eigenvectors[i, j] = i == j
    for _ in range(8):
        is_converged = True
        for p in range(dim):
            for q in range(p):
                if abs(matrix[p, q]) < 1e-6:
                    continue
                is_converged = False
                ratio = (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                tangent = math.copysign(1.0, ratio) / (abs(ratio) + math.sqrt(1 + ratio * ratio))
                cosine = 1 / math.sqrt(1 + tangent * tangent)
                _apply_givens_rotation(matrix, p, q, cosine, tangent * cosine)
                _apply_givens_rotation(matrix.T, p, q, cosine, tangent * cosine)
                _apply_givens_rotation(eigenvectors, p, q, cosine, tangent * cosine)
        if is_converged:
            break


@inline_kernel
def _apply_givens_rotation(matrix: Floats, p: int, q: int, cosine: float, sine: float) -> None:
    """Rotate rows `p` and `q` of `matrix` in place."""
    for j in range(len(matrix)):
        first, second = matrix[p, j], matrix[q, j]
        matrix[p, j], matrix[q, j] = cosine * first - sine * second, sine * first + cosine * second


@kernel
def write_spline_rows(
    draws: Floats,
    counts: Array,
    knot_count: int,
    entry_indices: Array,
    stencil_nodes: Array,
    stencil_weights: Floats,
    row_ends: Array,
    columns: Array,
    values: Floats,
) -> None:
    """Write CSR rows: the mean quadratic B-spline weights of the first `counts[row]` draws.

    `draws` is (m, draw_count, dim). `entry_indices`, (S,), initially -1, maps a node to its latest
    entry. `stencil_nodes` and `stencil_weights`, (3 ** dim,), are scratch space.
    """
    entry_count = 0
    for row in range(len(draws)):
        row_start = entry_count
        for k in range(counts[row]):
            size, stencil_nodes[0], stencil_weights[0] = 1, 0, 1 / counts[row]
            for position in draws[row, k]:
                middle = min(max(int(position + 0.5), 1), knot_count - 2)
                below, center, above = _compute_spline_weights(
                    min(max(position - middle, -1.0), 1.0)
                )
                for i in range(size - 1, -1, -1):
                    node, weight = stencil_nodes[i] * knot_count + middle, stencil_weights[i]
                    stencil_nodes[3 * i], stencil_weights[3 * i] = node - 1, weight * below
                    stencil_nodes[3 * i + 1], stencil_weights[3 * i + 1] = node, weight * center
                    stencil_nodes[3 * i + 2], stencil_weights[3 * i + 2] = node + 1, weight * above
                size *= 3
            for i in range(size):
                node = np.uint64(stencil_nodes[i])
                if entry_indices[node] >= row_start:
                    values[np.uint64(entry_indices[node])] += stencil_weights[i]
                elif stencil_weights[i] > 0:
                    entry_indices[node], columns[entry_count], values[entry_count] = (
                        entry_count,
                        node,
                        stencil_weights[i],
                    )
                    entry_count += 1
        row_ends[row] = entry_count


@inline_kernel
def _compute_spline_weights(offset: float) -> tuple[float, float, float]:
    """Return weights on -1, 0 and 1 with mean `offset`; linear ones beside an edge of the grid."""
    if abs(offset) > 0.5:
        return max(-offset, 0.0), 1 - abs(offset), max(offset, 0.0)
    return (offset - 0.5) ** 2 / 2, 0.75 - offset * offset, (offset + 0.5) ** 2 / 2


@kernel
def select_farthest_points(
    candidates: Floats, indices: Array, min_squares: Floats, squares: Floats
) -> None:
    """Fill `indices` by farthest-point sampling of the columns of `candidates`, (dim, m).

    `min_squares`, (m,), must be infinite on entry; `squares`, (m,), is scratch space.
    """
    for iteration in range(1, len(indices)):
        for i in range(len(squares)):
            squares[i] = 0.0
        for axis in candidates:
            last = axis[indices[iteration - 1]]
            for i in range(len(squares)):
                squares[i] += (axis[i] - last) ** 2
        farthest = -1.0
        for i in range(len(squares)):
            min_squares[i] = min(min_squares[i], squares[i])
            if min_squares[i] > farthest:
                farthest, indices[iteration] = min_squares[i], i


@kernel
def accumulate_products(factors: Floats, terms: Array, weights: Floats, output: Floats) -> None:
    """Add to `output`, (K, m), the weighted sum over draws of each term's product of factors.

    `factors` is (F, draw_count, m), `terms` is (K, 3) indices into it, and `weights` is
    (draw_count, m).
    """
    for index in range(len(terms)):
        totals = output[index]
        for draw in range(len(weights)):
            first, second = factors[terms[index, 0], draw], factors[terms[index, 1], draw]
            third, weight = factors[terms[index, 2], draw], weights[draw]
            for row in range(len(totals)):
                totals[row] += weight[row] * first[row] * second[row] * third[row]
