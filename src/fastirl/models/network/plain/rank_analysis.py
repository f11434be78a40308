"""The directions of theta that route choice cannot identify.

They are the null space of the Hessian, which is the covariance of the feature totals of a route.
That null space is the same for all finite-valued rewards, so it is computed under a baseline
policy: a uniform random walk with a constant cost per step.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fastirl.base.loss import RankAnalysis
from fastirl.models.network.plain.block_solution import DestinationBlock
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.solver import RouteSolver, map_blocks
from fastirl.numerics import null_space
from fastirl.utils.arrays import Floats

_STEP_COST = 0.3


def compute_baseline_rewards(graph: DirectedGraph) -> Floats:
    """Return the rewards, (edge_count,) in nats, of the baseline policy; its values are finite."""
    return -np.log(np.diff(graph.offsets)[graph.tails]) - _STEP_COST


def compute_block_hessian(
    solver: RouteSolver, features: Floats, trip_weights: Floats | None, block: DestinationBlock
) -> Floats:
    """Return the term of `block` in the Hessian, (d, d), for `features`, (d, edge_count).

    If `trip_weights` is None, each state has unit occupancy instead.
    """
    hessian = np.zeros((len(features),) * 2)
    for solution in solver.iter_block_solutions(block, block.starts):
        if trip_weights is None:
            is_included = (solution.exp_values > 1e-200) & solution.is_accurate
            adjoint = np.divide(
                1, solution.exp_values, out=np.zeros(is_included.shape), where=is_included
            )
            if not solver.drive_on:
                adjoint[solution.stops] = 0.0
        else:
            adjoint = solution.solve_adjoint(block, trip_weights)
        hessian += solution.compute_feature_covariance(
            features, solution.compute_successor_features(features), adjoint
        )
    return hessian


def analyze_network_rank(
    graph: DirectedGraph,
    features: Floats,
    drive_on: bool,
    blocks: Sequence[DestinationBlock],
    trip_weights: Floats | None,
) -> RankAnalysis:
    """Return the rank analysis of `features`, (d, edge_count), for the destinations in `blocks`.

    If `trip_weights` is None, trips may start in any state.
    """
    solver = RouteSolver.from_rewards(graph, compute_baseline_rewards(graph), drive_on)
    max_features = np.abs(features).max(axis=1, initial=0.0)

    def compute_null_space(
        basis: Floats, selected_blocks: Sequence[DestinationBlock], trip_weights: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return the null space within the span of `basis`, and the information factor."""

        def compute_gram(sub_basis: Floats) -> Floats:
            compute_term = partial(
                compute_block_hessian, solver, (basis @ sub_basis).T @ features, trip_weights
            )
            return np.sum([*map_blocks(compute_term, selected_blocks)], axis=0)

        total_weight = (
            graph.state_count * len(selected_blocks) if trip_weights is None else trip_weights.sum()
        )
        magnitudes = max_features @ np.abs(basis) * np.sqrt(total_weight)
        null_basis, factor = null_space.compute_null_space_and_factor(
            compute_gram(np.eye(basis.shape[1])), magnitudes, compute_gram
        )
        return basis @ null_basis, factor

    def restrict_to_structural(null_basis: Floats) -> Floats:
        """Return the subspace that is null from every state; collinear features need no solve."""
        if (
            np.abs(null_basis.T @ features) <= 1e-12 * (max_features @ np.abs(null_basis))[:, None]
        ).all():
            return null_basis
        return compute_null_space(null_basis, blocks, None)[0]

    null_basis, factor = compute_null_space(
        np.eye(len(features)), blocks[:1] if trip_weights is None else blocks, trip_weights
    )
    structural_basis = restrict_to_structural(null_basis)
    if trip_weights is not None:
        return RankAnalysis(null_basis, structural_basis, factor)
    if structural_basis.shape != null_basis.shape:
        structural_basis, factor = compute_null_space(np.eye(len(features)), blocks, None)
    return RankAnalysis(structural_basis, structural_basis, factor)


def boost_unused_features(
    analysis: RankAnalysis, features: Floats, edge_counts: Floats
) -> RankAnalysis:
    """Give each feature that is 0 on all observed edges at least the information of one trip.

    Its estimate is usually unbounded. If it is also far from the trips, its own information is so
    small that the solver would take any step in it for convergence. `features`, (k, edge_count),
    belong to the first k coefficients.
    """
    factor, is_used = analysis.information_factor.copy(), edge_counts > 0
    if not is_used.any():
        return analysis
    for index in np.flatnonzero(~features[:, is_used].any(axis=1)):
        norm = np.linalg.norm(factor[:, index])
        if norm > 0 and not analysis.null_space[index].any():
            target = np.abs(features[index]).max() * np.sqrt(edge_counts[is_used].min())
            factor[:, index] *= max(target / norm, 1.0)
    return replace(analysis, information_factor=factor)
