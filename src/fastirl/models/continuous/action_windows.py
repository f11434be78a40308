"""The continuous action rules of fitted values, whose nodes follow a regression on the state.

`ActionWindow` is a product Gauss-Legendre rule. `GaussianWindow` integrates a quadratic Q in closed
form, so its cost is polynomial in the number of action coordinates.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Self, override

import numpy as np

from fastirl.models.continuous.quadrature import ActionQuadrature
from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Array, Floats, Ints

MIN_WINDOW_NODES = 5
_WINDOW_RADIUS_IN_STDS = 6
# The offset of a Gaussian node, in radii, by the power of that coordinate in its monomial.
_NEWTON_POINTS = np.array([0, 1, -1, 2, -2]) / 4


@dataclass(frozen=True)
class ActionWindow(ActionQuadrature):
    """A rule whose nodes have the same offsets from the center at every state.

    The expected next value is interpolated from P probe actions, by a quadratic plus the powers of
    each coordinate up to `degree`. One matrix then maps the probes to the nodes at every state.
    """

    radius: Floats
    """(k,): half the width of the window, which is shifted to lie within the bounds."""
    degree: int
    """An even number."""

    @classmethod
    def from_actions(cls, bounds: Box, states: Floats, actions: Floats) -> Self:
        """Return a window that contains the (N, k) `actions` of (N, dim) `states`."""
        rule = ActionQuadrature.from_regression(bounds, states, actions)
        std = rule.residual_std
        residuals = actions - rule.predict_actions(states)
        radius = np.maximum(_WINDOW_RADIUS_IN_STDS * std, 1.2 * np.abs(residuals).max(axis=0))
        radius = np.minimum(radius, bounds.width / 2)
        node_count = max(round(2.5 * (radius / std).max()), MIN_WINDOW_NODES)
        return cls(bounds, node_count, rule.center_coefficients, rule.sinh_scale, radius, 2)

    @property
    def probe_count(self) -> int:
        """The number P of actions at which the simulator is called."""
        return len(self._probe_offsets)

    @cached_property
    def node_interpolation(self) -> Floats:
        """(A, P): the weight of each probe at each node."""
        return self._interpolate_offsets(self._gauss_rule[0][self.cell_corners.astype(int)])

    def compute_probes(self, states: Floats) -> Floats:
        """Return the probe actions, (m, P, k), at (m, dim) `states`."""
        return self.compute_centers(states) + self.radius * self._probe_offsets

    def compute_interpolation(self, states: Floats, actions: Array) -> Floats:
        """Return the weight of each probe, (m, B, P), at (m, B, k) `actions`."""
        return self._interpolate_offsets((actions - self.compute_centers(states)) / self.radius)

    def compute_centers(self, states: Floats) -> Floats:
        """Return the center of the window, (m, 1, k), at (m, dim) `states`."""
        centers = self.predict_actions(states)
        return centers.clip(self.bounds.low + self.radius, self.bounds.high - self.radius)[:, None]

    @override
    def compute_nodes(self, states: Floats) -> tuple[Floats, Floats]:
        offsets, weights = (part[self.cell_corners.astype(int)] for part in self._gauss_rule)
        log_weights = np.log(self.radius * weights).sum(axis=1)
        actions = self.compute_centers(states) + self.radius * offsets
        return actions, np.broadcast_to(log_weights, actions.shape[:2])

    @override
    def map_to_actions(self, states: Floats, positions: Floats) -> tuple[Floats, Floats]:
        # The cumulative weights separate the nodes, so each weight is the width of a cell.
        weights = self._gauss_rule[1]
        offsets = np.interp(positions, np.arange(len(weights) + 1), np.cumsum([-1, *weights]))
        widths = self.radius * weights.take(positions.astype(int), mode="clip")
        actions = self.compute_centers(states) + self.radius * offsets
        return actions.clip(self.bounds.low, self.bounds.high), np.log(widths).sum(axis=-1)

    @cached_property
    def _gauss_rule(self) -> tuple[Floats, Floats]:
        return np.polynomial.legendre.leggauss(self.nodes_per_axis)

    @cached_property
    def _probe_offsets(self) -> Floats:
        """(P, k): the center, Chebyshev points on each axis, and a point for each pair of axes."""
        axes = np.eye(len(self.bounds))
        points = np.polynomial.chebyshev.chebpts1(self.degree + 1)[-(self.degree // 2) :]
        first, second = np.triu_indices(len(axes), 1)
        diagonals = points[0] * (axes[first] + axes[second])
        return np.vstack([0 * axes[0], *(point * axes for point in (*points, *-points)), diagonals])

    @cached_property
    def _inverse_vandermonde(self) -> Floats:
        return np.linalg.inv(self._compute_monomials(self._probe_offsets))

    def _interpolate_offsets(self, offsets: Floats) -> Floats:
        return self._compute_monomials(offsets) @ self._inverse_vandermonde

    def _compute_monomials(self, offsets: Floats) -> Floats:
        """Map (..., k) offsets to (..., P); beyond the window, only a quadratic extrapolates."""
        first, second = np.triu_indices(len(self.bounds))
        parts = [
            np.ones_like(offsets[..., :1]),
            offsets,
            offsets[..., first] * offsets[..., second],
        ]
        clipped = offsets.clip(-1, 1)
        power = clipped * clipped
        for _ in range(2, self.degree):
            parts.append(power := power * clipped)
        return np.concatenate(parts, axis=-1)


@dataclass(frozen=True)
class GaussianWindow(ActionWindow):
    """The closed form for a Q that is a concave quadratic in the action; it ignores the bounds.

    With x = (1, offset), there is one node for each monomial x_i x_j x_k x_l. The "probabilities"
    are the signed weights that give each monomial its mean under the Gaussian policy, which is
    M_ij M_kl + M_ik M_jl + M_il M_jk - 2 m_i m_j m_k m_l for m = E x and M = E x x'. So means and
    covariances of quadratic features are exact.
    """

    @property
    @override
    def node_count(self) -> int:
        return len(self._monomials)

    def __str__(self) -> str:
        return "Gaussian actions"

    @cached_property
    @override
    def node_interpolation(self) -> Floats:
        return self._interpolate_offsets(self._node_offsets)

    @override
    def compute_nodes(self, states: Floats) -> tuple[Floats, Floats]:
        actions = self.compute_centers(states) + self.radius * self._node_offsets
        return actions, np.zeros(actions.shape[:2])

    @override
    def integrate(self, scores: Floats) -> tuple[Floats, Floats]:
        size, count = len(self.bounds), self.node_count
        coefficients = scores[:, :count] @ self._quadratic_regression.T
        slopes, precisions = coefficients[:, 1 : size + 1], np.zeros((len(scores), size, size))
        precisions[:, *np.triu_indices(size)] = -coefficients[:, size + 1 :]
        precisions = precisions + precisions.swapaxes(1, 2)
        try:
            pivots = np.linalg.cholesky(precisions).diagonal(axis1=1, axis2=2)
        except np.linalg.LinAlgError:  # Q is not concave
            return np.full(len(scores), np.inf), np.zeros(scores.shape)
        covariances = np.linalg.inv(precisions)
        means = np.matvec(covariances, slopes)
        values = coefficients[:, 0] + np.vecdot(means, slopes) / 2
        values += np.log(np.sqrt(2 * np.pi) * self.radius / pivots).sum(axis=1)
        first = np.pad(means.T, [(1, 0), (0, 0)], constant_values=1.0)
        products = first[:, None] * first
        second = products + np.pad(covariances.T, [(1, 0), (1, 0), (0, 0)])
        i, j, k, n = self._monomials.T
        moments = second[i, j] * second[k, n] + second[i, k] * second[j, n]
        moments += second[i, n] * second[j, k] - 2 * products[i, j] * products[k, n]
        weights = moments.T @ self._inverse_node_vandermonde
        return values, np.pad(weights, [(0, 0), (0, scores.shape[1] - count)])

    def with_nodes(self) -> ActionWindow:
        """Return the product rule on the same window."""
        return ActionWindow(*(getattr(self, field.name) for field in fields(self)))

    def compute_moments(self, states: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return the mean, (m, k), and covariance, (m, k, k), given the (m, A) node `weights`."""
        offsets = self.radius * self._node_offsets
        means = weights @ offsets
        squares = np.tensordot(weights, offsets[:, :, None] * offsets[:, None], 1)
        return self.compute_centers(states)[:, 0] + means, squares - means[:, :, None] * means[
            :, None
        ]

    @cached_property
    def _monomials(self) -> Ints:
        """(A, 4): the indices into x of each monomial's factors."""
        return np.array([*combinations_with_replacement(range(len(self.bounds) + 1), 4)])

    @cached_property
    def _node_offsets(self) -> Floats:
        coordinates = np.arange(1, len(self.bounds) + 1)
        return _NEWTON_POINTS[(self._monomials[:, :, None] == coordinates).sum(axis=1)]

    @cached_property
    def _quadratic_regression(self) -> Floats:
        return np.linalg.pinv(self._compute_monomials(self._node_offsets))

    @cached_property
    def _inverse_node_vandermonde(self) -> Floats:
        augmented = np.pad(self._node_offsets, [(0, 0), (1, 0)], constant_values=1.0)
        return np.linalg.inv(augmented[:, self._monomials].prod(axis=2))
