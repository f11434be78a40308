"""The covariance of theta due to a model's Monte Carlo draws, which more data do not reduce."""

from dataclasses import replace

import numpy as np

from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import CovarianceEstimate, propagate_gradient_covariance
from fastirl.utils.arrays import Floats


def compute_monte_carlo_covariance(estimate: Estimate) -> Floats:
    """Return the Monte Carlo covariance, (d, d); zero for a model without draws."""
    problem, theta = estimate.problem, estimate.theta
    if (model := problem.monte_carlo_model) is None:
        return np.zeros((len(theta), len(theta)))
    gradient_covariance = model.compute_monte_carlo_error(problem.demonstrations, theta)
    return propagate_gradient_covariance(estimate, gradient_covariance)


def has_large_monte_carlo_error(estimate: Estimate) -> bool:
    """Return whether the draws add more than 5% to the model-based sampling variance."""
    covariance = compute_monte_carlo_covariance(estimate)
    if not covariance.any():
        return False
    to_z = np.linalg.pinv(estimate.to_theta)
    return bool(np.vdot(to_z @ covariance @ to_z.T, estimate.iterate.information) > len(to_z) / 20)


def add_monte_carlo_covariance(
    estimate: Estimate, uncertainty: CovarianceEstimate
) -> CovarianceEstimate:
    """Return `uncertainty` plus the Monte Carlo covariance; the same object if that is zero."""
    covariance = compute_monte_carlo_covariance(estimate)
    if not covariance.any():
        return uncertainty
    total = uncertainty.covariance + covariance
    share = np.max(covariance.diagonal() / np.maximum(total.diagonal(), 1e-300))
    description = (
        f"{uncertainty.description}, plus the error of the draws, which is up to {share:.0%} of a "
        "coefficient's variance"
    )
    return replace(uncertainty, covariance=total, description=description)
