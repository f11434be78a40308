"""The derivatives of a block's values and log-probabilities in the coefficients.

With features x, scale attributes s, log-probabilities l, the entropy H of a choice, and W = dV:

    (I - g P) W = E[x] + mu H s          dl = (x + g W(head) - W(tail)) / mu - l s
    (I - g P) d2V = mu (E[dl dl'] + H s s')

A weighted sum of d2V therefore needs one solve with the transpose, whatever the number of
coefficients.
"""

from typing import NamedTuple

import numpy as np

from fastirl.models.network.lanes import lane_derivative_kernels, lane_kernels
from fastirl.models.network.lanes.buffers import allocate_lanes
from fastirl.models.network.lanes.lane_kernels import UNAVAILABLE, LaneFeatures
from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.plain.block_solution import BlockIndices
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges

# States with less than this fraction of the largest weight add nothing above rounding error.
_NEGLIGIBLE_WEIGHT = 1e-17


class Alternatives(NamedTuple):
    """The alternatives of distinct choices: those of choice i are `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    probabilities: Floats
    scores: Floats
    """(alternative_count, d): the gradient of each log-probability."""


class PolicyDerivatives:
    """The first derivatives of a policy, and weighted sums of its second derivatives.

    `value_gradients` is (state_count, d, BLOCK_WIDTH), and `scale_attributes` is (state_count, k).
    """

    def __init__(
        self, policy: BlockPolicy, features: LaneFeatures, scale_attributes: Floats
    ) -> None:
        self._policy, self._features, self._scale_attributes = policy, features, scale_attributes
        graph, self._feature_count = policy.subnetwork.graph, len(features.multipliers)
        self._edges = graph.offsets, graph.heads
        self._count = self._feature_count + scale_attributes.shape[1]
        self.value_gradients = allocate_lanes(graph.state_count, self._count)
        self._entropy_terms = allocate_lanes(graph.state_count)
        lane_derivative_kernels.compute_gradient_sources(
            self._edges,
            self._policy_arrays,
            features,
            scale_attributes,
            self._entropy_terms,
            self.value_gradients,
        )
        lane_kernels.solve(policy.factors, self.value_gradients, self._count)

    def compute_scores(self, indices: BlockIndices, edges: Array) -> tuple[Floats, Floats]:
        """Return the log-probabilities of `edges` at `indices`, and their gradients, (n, d)."""
        policy, features, (states, lanes) = self._policy, self._features, indices
        log_probabilities = policy.compute_log_probabilities(indices, edges)
        scores = policy.discount * self.value_gradients[self._edges[1][edges], :, lanes]
        scores[:, : self._feature_count] += features.select_entries(edges, lanes)
        scores[edges < 0] = 0.0
        scores -= self.value_gradients[states, :, lanes]
        scores /= policy.scales[states, None]
        is_possible = log_probabilities * policy.scales[states] > UNAVAILABLE / 2
        scale_terms = self._scale_attributes[states] * (log_probabilities * is_possible)[:, None]
        scores[:, self._feature_count :] -= scale_terms
        return log_probabilities, scores

    def list_alternatives(
        self, indices: BlockIndices, edges: Array
    ) -> tuple[Alternatives, Ints, Ints]:
        """Return the alternatives at `indices`, and each decision's choice and alternative."""
        offsets, stop_masks = self._edges[0], self._policy.block.stop_masks
        keys = indices.states.astype(np.int64) * BLOCK_WIDTH + indices.lanes
        keys, choices = np.unique(keys, return_inverse=True)
        states, lanes = np.divmod(keys, BLOCK_WIDTH)
        can_stop = stop_masks[states] >> lanes & 1
        counts = offsets[states + 1] - offsets[states] + can_stop
        first_rows = compute_offsets(counts)
        # Stopping is listed first, as if it were the edge before the state's own.
        first_edges = offsets[states] - can_stop
        all_edges = concatenate_ranges(first_edges, counts)
        all_edges[first_rows[:-1][can_stop > 0]] = -1
        log_probabilities, scores = self.compute_scores(
            BlockIndices(states.repeat(counts), lanes.repeat(counts)), all_edges
        )
        chosen = first_rows[choices] + np.where(edges < 0, 0, edges - first_edges[choices])
        return Alternatives(first_rows, np.exp(log_probabilities), scores), choices, chosen

    def sum_value_hessians(self, indices: BlockIndices, weights: Floats) -> Floats:
        """Return the sum of `weights` times the Hessian of V at `indices`, (d, d)."""
        policy, count, attributes = self._policy, self._count, self._scale_attributes
        adjoint = allocate_lanes(len(policy.values), fill_value=0.0)
        np.add.at(adjoint, indices, weights)
        lane_kernels.solve_transposed(policy.factors, adjoint)
        gram = allocate_lanes(count, count, fill_value=0.0)
        lane_derivative_kernels.accumulate_score_products(
            self._edges,
            self._policy_arrays,
            self._features,
            (policy.scales, attributes),
            adjoint,
            self.value_gradients,
            _NEGLIGIBLE_WEIGHT * np.abs(weights).max(initial=0.0),
            allocate_lanes(count),
            gram,
        )
        hessian = gram.sum(axis=2)
        hessian += np.tril(hessian, -1).T
        stops = policy.stops
        _, scores = self.compute_scores(stops, np.full(len(stops.states), -1))
        stop_weights = adjoint[stops] * policy.scales[stops.states] * policy.stop_probabilities
        hessian += scores.T * stop_weights @ scores
        if attributes.size:
            state_weights = np.einsum("ij,ij->i", adjoint, self._entropy_terms)
            first = self._feature_count
            hessian[first:, first:] += attributes.T * state_weights @ attributes
        return hessian

    def sum_log_probability_hessians(
        self, indices: BlockIndices, edges: Array, weights: Floats
    ) -> Floats:
        """Return the sum of `weights` times the Hessian of each log-probability, (d, d)."""
        policy, is_turn = self._policy, edges >= 0
        scaled = weights / policy.scales[indices.states]
        states = np.append(indices.states, self._edges[1][edges[is_turn]])
        hessian = self.sum_value_hessians(
            BlockIndices(states, np.append(indices.lanes, indices.lanes[is_turn])),
            np.append(-scaled, policy.discount * scaled[is_turn]),
        )
        if self._scale_attributes.size:
            log_probabilities, scores = self.compute_scores(indices, edges)
            attributes = np.zeros(scores.shape)
            attributes[:, self._feature_count :] = self._scale_attributes[indices.states]
            terms = attributes.T * weights @ (scores + attributes * log_probabilities[:, None] / 2)
            hessian -= terms + terms.T
        return hessian

    @property
    def _policy_arrays(self) -> tuple[Floats, Floats, Floats, float]:
        policy = self._policy
        return policy.probabilities, policy.rewards, policy.values, policy.discount
