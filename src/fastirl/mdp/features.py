"""Reward features in the layout that the kernels read, and their products with vectors."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fastirl.mdp.layout import CsrTransitions
from fastirl.numerics.simd import aligned_zeros, compute_column_max_abs, round_up_to_lanes
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.memory import check_memory

_EMPTY_CSR = CsrTransitions(np.zeros(1, np.uint32), np.zeros(0, np.uint32), np.zeros(0), 0)


def check_feature_memory(entry_count: int) -> None:
    """Check the memory for a dense feature table of `entry_count` entries."""
    remedy = "Give them as a sparse matrix, or in a dict that has each in its smallest shape."
    check_memory(8 * 1.3 * entry_count, "Holding these features", remedy)


@dataclass(frozen=True)
class Features:
    """The sum of a dense part and an optional sparse part.

    `dense` is (T, S, A, width), where width is d padded to whole SIMD vectors, with length 1 on the
    axes along which it is constant. `sparse_matrix` is ((T or 1) * S * A, d). With both, a few
    dense or time-varying features can join many sparse ones without expanding those to full size.
    """

    dense: Floats
    sparse_matrix: sparse.csr_array | None
    feature_count: int
    state_action_shape: tuple[int, int]

    @classmethod
    def from_arrays(
        cls,
        table: Array,
        sparse_matrix: sparse.csr_array | None,
        state_action_shape: tuple[int, int],
    ) -> Features:
        """Copy a (T, S, A, d) table, any of whose first three axes may have length 1."""
        feature_count = table.shape[3]
        check_feature_memory(table[..., :1].size * round_up_to_lanes(feature_count))
        dense = aligned_zeros(*table.shape[:3], round_up_to_lanes(feature_count))
        dense[..., :feature_count] = table
        return cls(dense, sparse_matrix, feature_count, state_action_shape)

    @property
    def width(self) -> int:
        """The number of features, padded to whole SIMD vectors."""
        return self.dense.shape[3]

    @property
    def unpadded_dense(self) -> Floats:
        """(T, S, A, d): the dense part without its padding."""
        return self.dense[..., : self.feature_count]

    @cached_property
    def step_count(self) -> int:
        """T if any feature varies with time, else 1."""
        return max(len(self.dense), self.sparse_step_count)

    @property
    def sparse_step_count(self) -> int:
        """T if the sparse part varies with time, else 1."""
        if self.sparse_matrix is None:
            return 1
        return self.sparse_matrix.shape[0] // math.prod(self.state_action_shape)

    @cached_property
    def sparse_rows(self) -> CsrTransitions:
        """The sparse part in the kernels' CSR layout."""
        if self.sparse_matrix is None:
            return _EMPTY_CSR
        matrix = self.sparse_matrix
        stride = math.prod(self.state_action_shape) if self.sparse_step_count > 1 else 0
        return CsrTransitions(
            matrix.indptr.astype(np.uint32),
            matrix.indices.astype(np.uint32),
            np.asarray(matrix.data, float),
            stride,
        )

    @cached_property
    def max_abs_values(self) -> Floats:
        """(d,): each feature's maximum absolute value, to within a factor of two."""
        padded = compute_column_max_abs(self.dense.reshape(-1, self.width))
        maxima = padded[: self.feature_count]
        np.maximum.at(maxima, self.sparse_rows.columns, np.abs(self.sparse_rows.values))
        return maxima

    @property
    def scales(self) -> Floats:
        """(d,): `max_abs_values`, with 1 for a feature that is identically 0."""
        return np.where(self.max_abs_values > 0, self.max_abs_values, 1.0)

    @cached_property
    def _dense_matrix(self) -> Floats:
        return self.dense.reshape(-1, self.width)[:, : self.feature_count]

    @cached_property
    def _sparse_transpose(self) -> sparse.csc_array:
        assert self.sparse_matrix is not None
        return self.sparse_matrix.T

    @cached_property
    def _squared_features(self) -> Features:
        sparse_matrix = None if self.sparse_matrix is None else self.sparse_matrix.power(2)
        return Features(self.dense**2, sparse_matrix, self.feature_count, self.state_action_shape)

    def compute_rewards(self, theta: Floats) -> Floats:
        """Return the rewards, broadcastable to (T, S, A); a (d, k) `theta` adds an axis of k."""
        reward = (self._dense_matrix @ theta).reshape(self.dense.shape[:3] + theta.shape[1:])
        if self.sparse_matrix is None:
            return reward
        return reward + (self.sparse_matrix @ theta).reshape(
            -1, *self.state_action_shape, *theta.shape[1:]
        )

    def compute_totals(self, occupancy: Floats) -> Floats:
        """Return the sum of occupancy * features: (d,) for (T or 1, S, A), or (d, k) for k."""
        axes = tuple(axis for axis in range(3) if self.dense.shape[axis] < occupancy.shape[axis])
        reduced, trailing_shape = (
            occupancy.sum(axis=axes) if axes else occupancy,
            occupancy.shape[3:],
        )
        total = self._dense_matrix.T @ reduced.reshape(-1, *trailing_shape)
        if self.sparse_matrix is None:
            return total
        if self.sparse_step_count < len(occupancy):
            occupancy = occupancy.sum(axis=0)
        return total + self._sparse_transpose @ occupancy.reshape(-1, *trailing_shape)

    def estimate_centered_squares(self, weights: Floats) -> Floats:
        """Approximate each feature's centered sum of squares, (d,), under (T, S, A) weights."""
        squares = self._squared_features.compute_totals(weights)
        return squares - 0.999 * np.minimum(
            self.compute_totals(weights) ** 2 / weights.sum(), squares
        )

    def get_column(self, index: int) -> Floats:
        """Return feature `index`, broadcastable to (T, S, A)."""
        if self.sparse_matrix is None:
            return self.dense[..., index]
        return self.dense[..., index] + self.sparse_matrix[:, [index]].toarray().reshape(
            -1, *self.state_action_shape
        )

    def select_columns(self, columns: slice) -> Features:
        """Return a copy that has only the features in `columns`."""
        sparse_matrix = None if self.sparse_matrix is None else self.sparse_matrix[:, columns]
        return Features.from_arrays(
            self.unpadded_dense[..., columns], sparse_matrix, self.state_action_shape
        )

    def change_basis(self, basis: Floats) -> Features:
        """Return the features times a (d, k) matrix; zeros in it keep sparse features sparse."""
        sparse_matrix = (
            None if self.sparse_matrix is None else self.sparse_matrix @ sparse.csr_array(basis)
        )
        table = (self._dense_matrix @ basis).reshape(*self.dense.shape[:3], -1)
        return Features.from_arrays(table, sparse_matrix, self.state_action_shape)
