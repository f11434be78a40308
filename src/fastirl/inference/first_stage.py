"""The joint error of theta and of the counts from which the transitions were estimated.

A prediction depends on both, and their errors may add or cancel. Both are sums over independent
units, so sampling noise acts as a random weight on each unit. The weight vectors that correlate
with each direction of theta are found exactly; all others change only the counts.
"""

from dataclasses import dataclass

import numpy as np

from fastirl.base.error_sources import CountPerturbation
from fastirl.data.grouping import group_by_cluster_or_block
from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import invert_hessian
from fastirl.inference.delta_method import factorize_covariance
from fastirl.utils.arrays import Floats

# With more counts, this many random directions approximate all, to about 7% of a standard error.
_MAX_DIRECTION_COUNT = 100


@dataclass(frozen=True)
class JointCovarianceFactor:
    """A factor of the joint covariance: k independent errors of one standard deviation each."""

    theta: Floats
    """(k, d): each error's effect on theta."""
    counts: Floats
    """(k, m): its effect on the transition counts."""


def compute_joint_covariance_factor(
    estimate: Estimate, covariance: Floats
) -> JointCovarianceFactor:
    """Return the joint factor, given the `covariance` of theta, (d, d)."""
    problem, data = estimate.problem, estimate.problem.demonstrations
    units = group_by_cluster_or_block(data)
    scores, counts = problem.model.require_capability(CountPerturbation).compute_count_scores(
        data,
        problem.method,
        estimate.theta,
        units.groups,
        units.multiplicities,
        units.compute_episode_fractions(data),
    )
    theta_factor = factorize_covariance(covariance)
    errors = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    scales = np.where(errors > 0, errors, 1.0)[:, None]
    influences = invert_hessian(estimate) @ scores.T
    weights = np.linalg.lstsq(theta_factor / scales, influences / scales)[0]
    # The canonical correlations between theta and the units' weights. They can exceed 1 if
    # `covariance` comes from another estimator than the sandwich.
    theta_axes, correlations, unit_axes = np.linalg.svd(weights, full_matrices=False)
    correlations, axis_counts = np.minimum(correlations, 1.0), unit_axes @ counts
    correlated = theta_axes * correlations @ axis_counts

    if counts.shape[1] <= _MAX_DIRECTION_COUNT:
        residual = factorize_covariance((counts.T @ counts).toarray() - correlated.T @ correlated).T
        # Forward differences depend on the signs, which rounding could otherwise flip.
        residual *= np.where(residual.sum(axis=1, keepdims=True) < 0, -1.0, 1.0)
    else:
        residual = np.empty((_MAX_DIRECTION_COUNT, counts.shape[1]))
        # Rank the units by content, so that the order of the episodes does not matter.
        hashes = counts @ np.sqrt(np.arange(2.0, counts.shape[1] + 2))
        rng, ranks = np.random.default_rng(0), np.argsort(np.argsort(hashes))
        shrinkage = 1 - np.sqrt(1 - correlations**2)
        for row in residual:
            signs = rng.choice([-1.0, 1.0], len(ranks))[ranks] / np.sqrt(len(residual))
            row[:] = signs @ counts - shrinkage * (unit_axes @ signs) @ axis_counts
    return JointCovarianceFactor(
        np.pad(theta_factor.T, [(0, len(residual)), (0, 0)]), np.vstack([correlated, residual])
    )
