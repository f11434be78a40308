"""Divergences between the trajectory distributions of two linear-Gaussian policies.

The discount is the probability that an episode continues. By the chain rule, KL is the expected
sum over steps of the KL between the two Gaussian controls.
"""

import itertools
import math

import numpy as np

from fastirl.models.linear_quadratic.controllers import GaussianController
from fastirl.models.linear_quadratic.system import Gaussian
from fastirl.utils.arrays import Floats


def compute_kl(a: GaussianController, b: GaussianController, start: Gaussian) -> float:
    """Return the KL divergence from `a` to `b`, in nats per episode."""
    if a.system.horizon is None and a.closed_loop_powers is None:
        return math.inf
    state_moments, whitened_gain_difference = (
        a.compute_moments_from_start(start),
        b.precision_factors @ (a.gains - b.gains),
    )
    excess = _compute_variance_ratios(a, b) - 1
    covariance_terms = (excess - np.log1p(excess)).sum(axis=1)
    return max(
        float(
            np.vdot(whitened_gain_difference @ state_moments, whitened_gain_difference)
            + state_moments[:, -1, -1] @ covariance_terms
        )
        / 2,
        0.0,
    )


def compute_squared_hellinger(
    a: GaussianController, b: GaussianController, start: Gaussian
) -> float:
    """Return the squared Hellinger distance, from the overlap sqrt(P Q) of the two distributions.

    The overlap is an unnormalized Gaussian. Each step is a Kalman update on the observation that
    the two mean controls are equal, and the mass that the update removes adds to the distance.
    """
    system, k = a.system, a.system.augmented_state_size
    precision_a, precision_b = (
        a.precision_factors.mT @ a.precision_factors,
        b.precision_factors.mT @ b.precision_factors,
    )
    inverse_precision_sum = np.linalg.inv(precision_a + precision_b)
    state_to_pair_map = np.concatenate(
        [
            a.state_to_pair_map[:, :k],
            inverse_precision_sum @ (precision_a @ a.gains + precision_b @ b.gains),
        ],
        axis=1,
    )
    closed_loop, control_matrices = (
        system.transition_matrices @ state_to_pair_map,
        system.transition_matrices[:, :, k:],
    )
    noise_covariances = (
        2 * control_matrices @ inverse_precision_sum @ control_matrices.mT
        + system.noise_covariances
    )
    gain_differences = np.linalg.solve(
        np.linalg.cholesky(2 * (a.covariance + b.covariance)), a.gains - b.gains
    )
    ratios = _compute_variance_ratios(a, b)
    covariance_terms = np.log1p((ratios - 1) ** 2 / (4 * ratios)).sum(axis=1) / 4

    mean, covariance = start.second_moments[-1], np.pad(start.covariance, (0, 1))
    total, overlap, previous = 0.0, 1.0, (mean, covariance)
    for t in range(system.horizon) if system.horizon else itertools.repeat(0):
        eigenvalues, eigenvectors = np.linalg.eigh(
            gain_differences[t] @ covariance @ gain_differences[t].T
        )
        eigenvalues, observation_matrix = (
            np.maximum(eigenvalues, 0.0),
            eigenvectors.T @ gain_differences[t],
        )
        innovation, kalman_gain = (
            observation_matrix @ mean,
            covariance @ observation_matrix.T / (1 + eigenvalues),
        )
        lost_fraction = -math.expm1(
            -covariance_terms[t]
            - (np.log1p(eigenvalues) + innovation**2 / (1 + eigenvalues)).sum() / 2
        )
        total, overlap = (
            total + overlap * lost_fraction,
            overlap * system.discount * (1 - lost_fraction),
        )
        mean = closed_loop[t] @ (mean - kalman_gain @ innovation)
        covariance = (
            closed_loop[t]
            @ (covariance - kalman_gain @ observation_matrix @ covariance)
            @ closed_loop[t].T
            + noise_covariances[t]
        )
        covariance = (covariance + covariance.T) / 2
        if overlap <= 1e-15 * total + 1e-30:
            break
        if system.horizon is None and _has_converged(*previous, mean, covariance):
            return 2 * (
                total + overlap * lost_fraction / (1 - system.discount * (1 - lost_fraction))
            )
        previous = mean, covariance
    return 2 * total


def _compute_variance_ratios(a: GaussianController, b: GaussianController) -> Floats:
    """Return the generalized eigenvalues, (T, m), of the covariance of `a` relative to `b`."""
    return np.linalg.svd(b.precision_factors @ a.covariance_factors, compute_uv=False) ** 2


def _has_converged(
    mean: Floats, covariance: Floats, new_mean: Floats, new_covariance: Floats
) -> bool:
    """Return whether the mean and covariance are unchanged to a relative tolerance of 1e-13."""
    scales = np.sqrt(np.abs(new_covariance.diagonal()))
    return bool(
        (np.abs(new_mean - mean) <= 1e-13 * (scales + np.abs(mean))).all()
        and (np.abs(new_covariance - covariance) <= 1e-13 * np.outer(scales, scales)).all()
    )
