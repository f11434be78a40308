"""State nodes, and non-negative interpolation weights on them.

With non-negative weights the approximation is itself a finite MDP, so Min-Max stays convex.
Interpolation adds a known variance to each transition, which is first subtracted from the
covariance of the simulator's noise.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
lazy from scipy.spatial import KDTree

from fastirl.models.continuous import kernels
from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Array, Floats

# The target mean squared distance of the scattered weights, in nearest-neighbor distances.
_SCATTERED_MEAN_SQUARED_DISTANCE = 0.8


@dataclass(frozen=True)
class RegularGrid:
    """A regular grid with quadratic B-spline weights.

    Unlike linear weights, these add the same variance at every point between the knots. A quadratic
    value function is therefore shifted by a constant, and the policy is unchanged.
    """

    box: Box
    knot_count: int

    @property
    def node_count(self) -> int:
        """The number S of nodes."""
        return self.knot_count ** len(self.box)

    def __str__(self) -> str:
        return f"a grid of {' x '.join([str(self.knot_count)] * len(self.box))} states"

    @property
    def spacing(self) -> float:
        """A length proportional to the distance between adjacent nodes."""
        return float(np.exp(np.log(self.box.width).mean())) / (self.knot_count - 1)

    @property
    def stencil_size(self) -> int:
        """The number of nodes that interpolate one point."""
        return 3 ** len(self.box)

    def estimate_setup_cost(self, pair_count: float) -> float:
        """Return 0: a grid needs no placement or search."""
        return 0.0

    @cached_property
    def points(self) -> Floats:
        """(S, dim): the nodes."""
        axes = np.linspace(self.box.low, self.box.high, self.knot_count).T
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(self.box))

    def compute_interpolation_weights(self, draws: Floats) -> sparse.csr_array:
        """Return (m, S) weights on the nodes, for (m, draw_count, dim) `draws`."""
        last_knot = self.knot_count - 1
        draws = np.clip((draws - self.box.low) * (last_knot / self.box.width), 0, last_knot)
        counts = _shrink_draws(draws, kernels.SPLINE_VARIANCE)
        capacity = int(np.minimum(counts * self.stencil_size, self.node_count).sum()) + 1
        offsets = np.zeros(len(draws) + 1, np.int32)
        columns, values = np.empty(capacity, np.int32), np.empty(capacity)
        scratch = (
            np.full(self.node_count, -1),
            np.empty(self.stencil_size, np.int64),
            np.empty(self.stencil_size),
        )
        kernels.write_spline_rows(
            draws, counts, self.knot_count, *scratch, offsets[1:], columns, values
        )
        entries = values[: offsets[-1]], columns[: offsets[-1]], offsets
        return sparse.csr_array(entries, shape=(len(draws), self.node_count))


@dataclass(frozen=True)
class ScatteredNodes:
    """Scattered nodes with maximum-entropy weights on the nearest neighbors of a point.

    As on a grid, the weights have the point as their mean, and a constant variance.
    """

    states: Floats
    box: Box
    requested_count: int | None
    """The number of nodes to place around `states`; if None, `states` are the nodes."""

    @cached_property
    def points(self) -> Floats:
        """(S, dim): evenly spaced over `states` and a margin that other actions may reach."""
        states, box, count = self.states, self.box, self.requested_count
        if count is None:
            return states
        rng = np.random.default_rng(count)
        pairs = states[rng.integers(len(states), size=(2, 6 * count))]
        candidates = pairs[0] + 1.2 * (pairs[1] - states.mean(axis=0))
        jitter = 0.03 * np.maximum(states.std(axis=0), 1e-3 * box.width)
        candidates += jitter * rng.standard_normal(candidates.shape)
        candidates, indices = np.clip(candidates, box.low, box.high), np.zeros(count, np.int64)
        whitened = np.ascontiguousarray((candidates @ _compute_whitening_matrix(candidates)).T)
        kernels.select_farthest_points(
            whitened, indices, np.full(len(candidates), np.inf), np.empty(len(candidates))
        )
        return candidates[indices]

    @property
    def node_count(self) -> int:
        """The number S of nodes."""
        return self.requested_count or len(self.states)

    def __str__(self) -> str:
        return f"{self.node_count:,} scattered states"

    @property
    def spacing(self) -> float:
        """A length proportional to the distance between adjacent nodes."""
        return self.node_count ** (-1 / len(self.box))

    @property
    def stencil_size(self) -> int:
        """The number of nodes that interpolate one point."""
        return min(4 * len(self.box), self.node_count)

    def estimate_setup_cost(self, pair_count: float) -> float:
        """Return the multiplications per sweep, amortized, to place and search the nodes."""
        return len(self.box) * (self.node_count**2 / 20 + 100 * pair_count)

    def compute_interpolation_weights(self, draws: Floats) -> sparse.csr_array:
        """Return (m, S) weights on the nodes, for (m, draw_count, dim) `draws`."""
        draws = draws @ (self._whitening_matrix / self._median_neighbor_distance)
        counts = _shrink_draws(draws, _SCATTERED_MEAN_SQUARED_DISTANCE / draws.shape[2])
        # Wider weights absorb a small remaining variance, so one neighbor search is enough.
        variance = draws.var(axis=1).sum(axis=1)
        is_narrow = variance < _SCATTERED_MEAN_SQUARED_DISTANCE
        counts[is_narrow], draws[is_narrow, 0] = 1, draws[is_narrow].mean(axis=1)
        targets = draws[np.arange(draws.shape[1]) < counts[:, None]]
        neighbors, weights = self._compute_max_entropy_weights(
            targets, np.repeat(_SCATTERED_MEAN_SQUARED_DISTANCE + variance * is_narrow, counts)
        )
        offsets = np.append(0, np.cumsum(counts * self.stencil_size)).astype(np.int32)
        weights /= np.repeat(counts, counts)[:, None]
        entries = weights.ravel(), neighbors.ravel().astype(np.int32), offsets
        rows = sparse.csr_array(entries, shape=(len(draws), self.node_count))
        rows.sum_duplicates()
        return rows

    @cached_property
    def _whitening_matrix(self) -> Floats:
        return _compute_whitening_matrix(self.points)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points @ self._whitening_matrix)

    @cached_property
    def _median_neighbor_distance(self) -> float:
        """The median distance from a node to its nearest neighbor, after whitening."""
        return float(np.median(self._tree.query(self._tree.data[:500], 2)[0][:, 1])) + 1e-12

    def _compute_max_entropy_weights(
        self, targets: Floats, target_variances: Floats
    ) -> tuple[Array, Floats]:
        """Return the neighbors of (m, dim) `targets` and their weights, both (m, stencil_size)."""
        neighbors = self._tree.query(
            targets * self._median_neighbor_distance, self.stencil_size, eps=0.5
        )[1]
        displacements = (
            self._tree.data[neighbors] / self._median_neighbor_distance - targets[:, None]
        )
        squares = np.einsum("mki,mki->mk", displacements, displacements)
        moments = np.dstack([displacements, 0.3 * (squares - target_variances[:, None])])
        # Newton's method on the dual. The ridge relaxes moment constraints that are infeasible.
        duals, ridge = np.zeros((len(displacements), 1, moments.shape[2])), 1e-3
        for _ in range(6):
            log_weights = (duals @ moments.swapaxes(1, 2))[:, 0] - 3 * squares
            weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            residual = weights[:, None] @ moments
            centered = moments - residual
            hessian = centered.swapaxes(1, 2) @ (centered * weights[..., None])
            gradient = residual + ridge * duals
            damping = ridge + 0.2 * np.linalg.norm(gradient, axis=2, keepdims=True)
            hessian += damping * np.eye(moments.shape[2])
            duals -= np.linalg.solve(hessian, gradient.swapaxes(1, 2)).swapaxes(1, 2)
        return neighbors, weights


def _compute_whitening_matrix(points: Floats) -> Floats:
    """Return the (dim, dim) matrix that approximately whitens (m, dim) `points`."""
    scale = points.std(axis=0)
    scale[scale == 0] = 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(points / scale, rowvar=False))
    # The floor keeps low-variance directions narrow, so that they receive few nodes.
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 0.3)) / scale[:, None]


def _shrink_draws(draws: Floats, interpolation_variance: float) -> Array:
    """Shrink the covariance of `draws` in place, and return each row's remaining draw count."""
    counts, dimension = np.ones(len(draws), np.int64), draws.shape[2]
    if draws.shape[1] > 1:
        kernels.shrink_covariance(
            draws, interpolation_variance, counts, np.empty((2 * dimension + 1, dimension))
        )
    return counts
