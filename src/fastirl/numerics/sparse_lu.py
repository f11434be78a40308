"""Sparse LU factorization (SuperLU) of matrices that can be pivoted on their diagonal."""

import re
from collections.abc import Generator
from contextlib import contextmanager

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import SuperLU, splu

from fastirl.utils.arrays import Array

# SciPy reports the last alternative if the size of a failed allocation overflows int32.
_ALLOCATION_FAILURE_PATTERN = re.compile("malloc|calloc|memory|gstrf was called with invalid", re.I)


@contextmanager
def translate_superlu_errors(size: int) -> Generator[None]:
    """Raise MemoryError or LinAlgError. SciPy raises RuntimeError for both kinds of failure."""
    try:
        yield
    except (MemoryError, RuntimeError, SystemError) as error:
        if isinstance(error, MemoryError) or _ALLOCATION_FAILURE_PATTERN.search(str(error)):
            raise MemoryError(
                f"The sparse LU factorization of a system of {size:,} states could not allocate "
                "memory. Use fewer states, or make more memory available."
            ) from error
        if "singular" in str(error):
            raise np.linalg.LinAlgError(str(error)) from error
        raise


def factorize_sparse_lu(matrix: sparse.csc_array, order: str, threshold: float) -> SuperLU:
    """Factorize `matrix`, (n, n), with the column permutation `order`, such as "NATURAL".

    A diagonal entry is the pivot unless it is below `threshold` times its column's largest entry.
    """
    options = {"SymmetricMode": True}
    with translate_superlu_errors(matrix.shape[0]):
        return splu(
            matrix, order, diag_pivot_thresh=threshold, relax=1, panel_size=1, options=options
        )


def compute_elimination_ranks(size: int, tails: Array, heads: Array) -> Array:
    """Return each state's rank, (size,), in a fill-reducing order that keeps neighbors adjacent.

    Edge k of the graph leads from state `tails[k]` to state `heads[k]`.
    """
    adjacency = sparse.csc_array((np.ones(len(tails)), (heads, tails)), (size, size))
    dominant = sparse.diags_array(adjacency.sum(axis=0) + 1e-3, format="csc") - adjacency
    factors = factorize_sparse_lu(dominant, "MMD_AT_PLUS_A", 0.0)
    # A postorder of the elimination tree has the fill-in of minimum degree, with better locality.
    parents = np.full(size, size, np.int32)
    for triangle in (factors.L.tocoo(), factors.U.T.tocoo()):
        is_subdiagonal = triangle.row > triangle.col
        np.minimum.at(parents, triangle.col[is_subdiagonal], triangle.row[is_subdiagonal])
    tree = sparse.csr_array((np.ones(size), (parents, np.arange(size))), (size + 1,) * 2)
    ranks = np.empty(size, np.int32)
    ranks[csgraph.depth_first_order(tree, size, return_predecessors=False)[:0:-1]] = np.arange(size)
    return ranks[factors.perm_c]
