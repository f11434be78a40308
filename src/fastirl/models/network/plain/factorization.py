"""The LU factorization of I - M, where M[tail, head] is the sum of exp(reward) over edges.

The values are finite if and only if I - M is a nonsingular M-matrix, that is, if Gaussian
elimination without pivoting has only positive pivots. All its other operations then add terms of
one sign, so every entry of a solution, however small, has full relative accuracy.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from fastirl.models.network.plain import kernels
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.kernels import CsrArrays
from fastirl.utils.arrays import Floats

# A pivot is the probability of never returning to a state. Below this, it is numerically zero.
MIN_PIVOT = 1e-13


@dataclass(frozen=True)
class LuFactors:
    """I - M = (I - lower) D (I - upper), with `lower` in CSC form and `upper` in CSR form."""

    edge_weights: Floats
    lower: CsrArrays
    upper: CsrArrays
    lower_by_rows: CsrArrays

    @cached_property
    def inverse_norm(self) -> float:
        """The infinity norm of (I - M)^-1, which bounds the amplification of errors."""
        block = np.ones((len(self.lower[0]) - 1, kernels.BLOCK_WIDTH))
        self.solve(block)
        return float(block[:, 0].max())

    def solve(self, block: Floats, *, transposed: bool = False) -> None:
        """Solve with I - M, or its transpose, in place; `block` is (state_count, BLOCK_WIDTH)."""
        forward, backward = (self.upper, self.lower) if transposed else (self.lower, self.upper)
        kernels.solve_triangular_factors(forward, backward, block)


class FactorizationFailure(Enum):
    """Why I - M has no usable factors."""

    DIVERGENT = auto()
    """Some cycles have non-negative mean reward plus entropy, so the values are infinite."""
    INDETERMINATE = auto()
    """The computation overflowed, so the values may or may not be finite."""


def factorize_system(
    graph: DirectedGraph, rewards: Floats, *, min_pivot: float = MIN_PIVOT
) -> LuFactors | FactorizationFailure:
    """Return the factors for `rewards`, (edge_count,) in nats, or the cause of failure."""
    if not rewards.max(initial=0.0) < 700:
        return FactorizationFailure.INDETERMINATE
    weights, pattern = np.exp(rewards), graph.fill_pattern
    lower_entries = np.zeros(len(pattern.transpose_permutation))
    upper_entries = np.zeros(len(pattern.upper[1]) + graph.state_count)
    lower = (*pattern.lower_by_rows, lower_entries)
    upper = (*pattern.upper, upper_entries)
    edges = graph.offsets, graph.heads, weights
    pivot = kernels.compute_lu_factors(edges, lower, upper, min_pivot, np.zeros(graph.state_count))
    if not np.isfinite(
        [pivot, lower_entries.max(initial=0.0), upper_entries.max(initial=0.0)]
    ).all():
        return FactorizationFailure.INDETERMINATE
    if pivot <= min_pivot:
        return FactorizationFailure.DIVERGENT
    column_entries = np.append(
        lower_entries[pattern.transpose_permutation], upper_entries[len(pattern.upper[1]) :]
    )
    return LuFactors(weights, (*pattern.lower_by_columns, column_entries), upper, lower)
