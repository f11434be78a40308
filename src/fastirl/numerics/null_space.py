"""The null space of a tall matrix A of advantages, (n, d), computed from its Gram matrix A'A.

A is too large to store, and A'A squares its condition number. A borderline rank is therefore
decided by a second Gram matrix (AB)'(AB), where the basis B subtracts the clearly independent
columns from the others. This is CholeskyQR2 with pivoting, and is as accurate as QR of A.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular

from fastirl.utils.arrays import Floats, Ints

# A column below this fraction of its magnitude before cancellation is rounding error.
_RANK_TOLERANCE = 1e-10
_FIRST_PASS_TOLERANCE = 1e-7
# A null basis with a smaller residual needs no refinement.
_ROUNDING_TOLERANCE = 1e-12


def compute_null_space_and_factor(
    gram: Floats, magnitudes: Floats, compute_gram: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """Return the null space of A and a factor of its Gram matrix.

    Parameters
    ----------
    gram : (d, d) array
        A'A.
    magnitudes : (d,) array
        The norm that each column of A would have without cancellation.
    compute_gram : callable
        Returns (AB)'(AB) for a basis B, (d, k).

    Returns
    -------
    null_space : (d, k) array
    factor : (d - k, d) array
        R, with R.T @ R = gram.
    """
    column_count = len(gram)
    magnitudes = np.where(magnitudes > 0, magnitudes, 1.0)
    scaled = gram / np.outer(magnitudes, magnitudes)
    norms = np.sqrt(np.maximum(scaled.diagonal(), 0.0))
    if norms.min() > 1e4 * _RANK_TOLERANCE:
        factor, order = _compute_pivoted_cholesky(
            scaled / np.outer(norms, norms), _FIRST_PASS_TOLERANCE
        )
        if len(factor) == column_count:
            return np.zeros((column_count, 0)), factor * (norms * magnitudes)

    # A column of pure rounding error is a null direction by itself, whatever its correlations.
    is_significant = np.outer(*[norms > _RANK_TOLERANCE] * 2)
    factor, order = _compute_pivoted_cholesky(
        scaled * is_significant, max(_FIRST_PASS_TOLERANCE * norms.max() ** 2, _RANK_TOLERANCE**2)
    )
    null_space, dependent = _compute_null_basis(factor, order), order[len(factor) :]
    # With few dependent columns, confirming that they vanish costs far less than a second pass.
    is_confirmed = 0 < 8 * len(dependent) < column_count and (
        compute_gram(null_space / magnitudes[:, None]).trace() < _ROUNDING_TOLERANCE**2
    )
    if not is_confirmed:
        basis = np.eye(column_count)
        basis[:, dependent] = null_space
        factor, order = _compute_pivoted_cholesky(
            compute_gram(basis / magnitudes[:, None]) * is_significant, _RANK_TOLERANCE**2
        )
        null_space = basis @ _compute_null_basis(factor, order)
        # The basis is the identity plus N, where N @ N = 0, so its inverse is the identity minus N.
        factor[:, dependent] = 2 * factor[:, dependent] - factor @ basis[:, dependent]
    # Exact zeros keep determined coefficients out of the null space, whatever their units.
    is_negligible = np.abs(null_space) * norms[:, None] < _RANK_TOLERANCE / 10
    null_space[is_negligible & (np.abs(null_space) < 1e-5)] = 0.0
    return null_space / magnitudes[:, None], factor * magnitudes


def compute_orthogonal_complement(directions: Floats) -> Floats:
    """Return a sparse basis, (d, d - k), orthogonal to the independent `directions`, (d, k).

    Examples
    --------
    >>> compute_orthogonal_complement(np.array([[2.0], [1.0], [0.0]])).T + 0
    array([[-0.5,  1. ,  0. ],
           [ 0. ,  0. ,  1. ]])
    """
    dimension, direction_count = directions.shape
    if not direction_count:
        return np.eye(dimension)
    # Elimination, unlike Householder QR, preserves exact zeros and badly scaled entries.
    rows = directions.T.copy()
    pivots = []
    for index in range(direction_count):
        pivots.append(int(np.abs(rows[index]).argmax()))
        rows[index] /= rows[index, pivots[-1]]
        update = np.outer(rows[:, pivots[-1]], rows[index])
        update[index] = 0.0
        rows -= update
        rows[np.abs(rows) < 1e-12 * np.abs(update)] = 0.0
    free_indices = np.delete(np.arange(dimension), pivots)
    basis = np.eye(dimension)[:, free_indices]
    basis[pivots] = -rows[:, free_indices]
    return basis


def orthonormalize_columns(directions: Floats) -> Floats:
    """Return an orthonormal basis, (d, k), of the span of `directions`; zero rows stay zero."""
    basis = np.zeros(directions.shape)
    # Sorting the rows by decreasing magnitude keeps the small rows accurate.
    row_magnitudes = np.abs(directions).max(axis=1, initial=0.0)
    rows = np.argsort(-row_magnitudes, kind="stable")[: np.count_nonzero(row_magnitudes)]
    if len(rows):
        basis[rows] = qr(directions[rows], mode="economic", pivoting=True)[0]
    return basis


def _compute_pivoted_cholesky(gram: Floats, tolerance: float) -> tuple[Floats, Ints]:
    """Return R with R.T @ R = gram up to pivots below `tolerance`; R[:, order] is triangular."""
    if gram.diagonal().max() <= tolerance:  # LAPACK never tests its first pivot
        return np.zeros((0, len(gram))), np.arange(len(gram))
    triangle, pivots, rank, _ = lapack.dpstrf(gram, tol=tolerance)  # ty: ignore[missing-attribute]
    factor = np.empty((rank, len(gram)))
    factor[:, pivots - 1] = np.triu(triangle[:rank])
    return factor, pivots - 1


def _compute_null_basis(factor: Floats, order: Ints) -> Floats:
    """Return the null space, (d, d - rank), of a pivoted Cholesky factor, (rank, d)."""
    independent, dependent = order[: len(factor)], order[len(factor) :]
    null_basis = np.zeros((len(order), len(dependent)))
    null_basis[dependent, np.arange(len(dependent))] = 1.0
    null_basis[independent] = -solve_triangular(factor[:, independent], factor[:, dependent])
    return null_basis
