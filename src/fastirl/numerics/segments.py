"""Sums over segments: segment g is the rows `offsets[g]` up to `offsets[g + 1]`."""

import numpy as np
from scipy import sparse

from fastirl.utils.arrays import Floats, Ints


def sum_segments(
    rows: Floats, weights: Floats, offsets: Ints, row_indices: Ints | None = None
) -> Floats:
    """Return the weighted sum of each segment of `rows`, or of `rows[row_indices]`.

    Parameters
    ----------
    rows : (n, ...) array
    weights : (m,) array
        The weight of each term.
    offsets : (G + 1,) array of int
        Segment g is the terms `offsets[g]` up to `offsets[g + 1]`.
    row_indices : (m,) array of int, optional
        The row of each term. By default, term i is row i.

    Returns
    -------
    (G, ...) array
    """
    row_indices = np.arange(len(rows)) if row_indices is None else row_indices
    summation = sparse.csr_array((weights, row_indices, offsets), (len(offsets) - 1, len(rows)))
    return (summation @ rows.reshape(len(rows), -1)).reshape(len(offsets) - 1, *rows.shape[1:])


def compute_segment_grams(rows: Floats, offsets: Ints) -> Floats:
    """Return the Gram matrix of each segment of `rows`, (n, d), as (G, d, d)."""
    lengths, width = np.diff(offsets), rows.shape[1]
    if (lengths == lengths[0]).all():
        stacked = rows.reshape(len(lengths), lengths[0], width)
        return stacked.mT @ stacked
    grams = np.empty((len(lengths), width, width))
    for length in np.unique(lengths):  # segments of equal length form one batched product
        (segments,) = np.nonzero(lengths == length)
        stacked = rows[offsets[segments, None] + np.arange(length)]
        grams[segments] = stacked.mT @ stacked
    return grams
