"""Translation of SuperLU failures into Python exceptions."""

import numpy as np
import pytest
from scipy import sparse

import fastirl
from fastirl.numerics import sparse_lu


@pytest.mark.parametrize("failing_order", ["MMD_AT_PLUS_A", "NATURAL"])
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("SUPERLU_MALLOC fails for buf in intCalloc()"),
        RuntimeError("Malloc fails for local work[]."),
        SystemError("gstrf was called with invalid arguments"),
        MemoryError(),
    ],
    ids=repr,
)
def test_superlu_allocation_failure_raises_memory_error(monkeypatch, error, failing_order):
    """The two orders are those of the symbolic analysis and of the numeric factorization."""
    states, splu = np.arange(400), sparse_lu.splu
    successors = np.column_stack([states, (states + 1) % 400])
    model = fastirl.Tabular(successors, {"position": np.sin(states)}, discount=0.9)

    def factorize_or_raise(matrix, order, **options):
        if order == failing_order:
            raise error
        return splu(matrix, order, **options)

    monkeypatch.setattr(sparse_lu, "splu", factorize_or_raise)
    with pytest.raises(MemoryError, match="400 states"):
        _ = model.solve([1.0]).values


def test_superlu_singular_matrix_raises_linalg_error():
    with pytest.raises(np.linalg.LinAlgError):
        sparse_lu.factorize_sparse_lu(sparse.csc_array(np.ones((2, 2))), "NATURAL", 0.1)
