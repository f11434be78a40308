"""Action nodes, and their weights under the reference measure.

A continuous action is integrated by a product midpoint rule in the variable t, where
action = center(state) + sinh_scale * sinh(t). A finite set of actions is summed exactly.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Array, Floats

MIN_ACTION_NODES = 7
# The midpoint rule is nearly exact for a smooth interior peak. These Euler-Maclaurin weights at
# both ends make it fourth-order accurate for a peak at a bound.
_END_CORRECTION_WEIGHTS = np.array([26, 21, 25]) / 24
# Nodes are nearly uniform within this many residual standard deviations of the center.
_UNIFORM_SPAN_IN_STDS = 2.5


class _WeightedSum:
    def integrate(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return the values, (N,), and probabilities, (N, B), for Q plus the log weights.

        `scores` is overwritten.
        """
        maxima = scores.max(axis=1, keepdims=True)
        scores -= maxima
        totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
        scores /= totals
        return (maxima + np.log(totals))[:, 0], scores


@dataclass(frozen=True)
class DiscreteActions(_WeightedSum):
    """A finite set of actions, each of measure 1."""

    actions: Array

    @property
    def node_count(self) -> int:
        """The number A of action nodes."""
        return len(self.actions)

    def __str__(self) -> str:
        return f"{self.node_count:,} actions"

    def compute_nodes(self, states: Floats) -> tuple[Array, Floats]:
        """Return the actions, (m, A, k), and their log weights, (m, A), at (m, dim) `states`."""
        shape = len(states), *self.actions.shape
        return np.broadcast_to(self.actions, shape), np.zeros(shape[:2])

    def compute_baseline_weights(self, states: Floats, actions: Array) -> Floats:
        """Return the unnormalized baseline policy, (m, A), which is uniform."""
        return np.ones(actions.shape[:2])

    @property
    def probe_count(self) -> int:
        """The number P of actions at which fitted values call the simulator: all of them."""
        return self.node_count

    @property
    def node_interpolation(self) -> Floats:
        """(A, P): the identity."""
        return np.eye(self.node_count)

    def compute_probes(self, states: Floats) -> Array:
        """Return the actions, (m, P, k), at (m, dim) `states`."""
        return self.compute_nodes(states)[0]

    def compute_interpolation(self, states: Floats, actions: Array) -> Floats:
        """Return the one-hot encoding, (m, B, P), of (m, B, k) `actions`."""
        return 1.0 * (actions[:, :, None] == self.actions).all(axis=3)


@dataclass(frozen=True)
class ActionQuadrature(_WeightedSum):
    """A product rule over a box, whose nodes are densest near a state-dependent center."""

    bounds: Box
    nodes_per_axis: int
    center_coefficients: Floats
    """(dim + 1, k): the center of the nodes is (state, 1) @ center_coefficients."""
    sinh_scale: Floats
    """(k,): the distance from the center beyond which the spacing grows."""

    @classmethod
    def from_bounds(
        cls, bounds: Box, state_dimension: int, nodes_per_axis: int
    ) -> ActionQuadrature:
        """Return a rule with uniformly spaced nodes."""
        return cls(
            bounds, nodes_per_axis, np.zeros((state_dimension + 1, len(bounds))), 1e3 * bounds.width
        )

    @classmethod
    def from_regression(cls, bounds: Box, states: Floats, actions: Floats) -> ActionQuadrature:
        """Return a rule centered on the regression of (N, k) `actions` on (N, dim) `states`."""
        origin = np.append(states.mean(axis=0), 0.0)
        coefficients = np.linalg.lstsq(_append_intercept(states) - origin, actions)[0]
        coefficients[-1] -= origin @ coefficients
        residual_std = (actions - _append_intercept(states) @ coefficients).std(axis=0)
        if len(states) < 5 * len(coefficients):  # too few rows to estimate the residual variance
            coefficients[:-1], coefficients[-1] = 0.0, actions.mean(axis=0)
            residual_std = bounds.width / 8
        rule = cls(
            bounds,
            MIN_ACTION_NODES,
            coefficients,
            _UNIFORM_SPAN_IN_STDS * np.maximum(residual_std, 1e-6 * bounds.width),
        )
        span = np.median(rule._compute_sinh_transform(states)[2], axis=0).max()
        return replace(rule, nodes_per_axis=max(round(span / 0.45), MIN_ACTION_NODES))

    @property
    def node_count(self) -> int:
        """The number A of action nodes."""
        return self.nodes_per_axis ** len(self.bounds)

    def __str__(self) -> str:
        return f"{self.node_count:,} action nodes"

    @property
    def cell_corners(self) -> Floats:
        """(A, k): the lower corner of each node's cell, in units of cells."""
        return (
            np.indices((self.nodes_per_axis,) * len(self.bounds), float)
            .reshape(len(self.bounds), -1)
            .T
        )

    def compute_nodes(self, states: Floats) -> tuple[Floats, Floats]:
        """Return the actions, (m, A, k), and their log weights, (m, A), at (m, dim) `states`."""
        axis_weights = np.ones(self.nodes_per_axis)
        axis_weights[:3], axis_weights[-3:] = _END_CORRECTION_WEIGHTS, _END_CORRECTION_WEIGHTS[::-1]
        actions, log_volumes = self.map_to_actions(states, self.cell_corners + 0.5)
        return actions, log_volumes + np.log(axis_weights)[self.cell_corners.astype(int)].sum(
            axis=1
        )

    def map_to_actions(self, states: Floats, positions: Floats) -> tuple[Floats, Floats]:
        """Return the actions, (m, B, k), and log cell volumes, (m, B), at `positions` in cells."""
        center, lower, span = (part[:, None] for part in self._compute_sinh_transform(states))
        angle = lower + positions * (span / self.nodes_per_axis)
        actions = np.clip(
            center + self.sinh_scale * np.sinh(angle), self.bounds.low, self.bounds.high
        )
        return actions, np.log(self.sinh_scale * span / self.nodes_per_axis * np.cosh(angle)).sum(
            axis=2
        )

    @property
    def residual_std(self) -> Floats:
        """(k,): the standard deviation of the regressed actions about the center."""
        return self.sinh_scale / _UNIFORM_SPAN_IN_STDS

    def predict_actions(self, states: Floats) -> Floats:
        """Return the unclipped regression, (m, k), at (m, dim) `states`."""
        return _append_intercept(states) @ self.center_coefficients

    def compute_baseline_weights(self, states: Floats, actions: Floats) -> Floats:
        """Return the unnormalized baseline policy, (m, A): a Student t kernel at the center."""
        deviations = (actions - self._compute_sinh_transform(states)[0][:, None]) * (
            _UNIFORM_SPAN_IN_STDS / self.sinh_scale
        )
        return (1 + np.einsum("mak,mak->ma", deviations, deviations) / 10) ** -6

    def _compute_sinh_transform(self, states: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the center, the value of t at the lower bound, and the range of t; each (m, k)."""
        low, high = self.bounds.low, self.bounds.high
        center = np.clip(self.predict_actions(states), low, high)
        lower = np.arcsinh((low - center) / self.sinh_scale)
        return center, lower, np.arcsinh((high - center) / self.sinh_scale) - lower


type ActionRule = DiscreteActions | ActionQuadrature


def _append_intercept(states: Floats) -> Floats:
    return np.column_stack([states, np.ones(len(states))])
