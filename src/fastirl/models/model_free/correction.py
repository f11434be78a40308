"""The correction for noise in the continuation values.

Noise in D attenuates theta, as in a regression with errors in its variables. The bias of order 1/n
is the mean second difference of the estimate under the weights 1 + h and 1 - h, for a random half
of the sampling units each, divided by h^2. With h = 1 this would be the split-half jackknife.

If noise is a share N of the information I, the estimate responds to the true theta with the slopes
I^-1 (I - N). Dividing by them enlarges both the correction and the standard errors.
"""

from typing import NamedTuple

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.grouping import group_by_cluster_or_block, rank_units_by_hash
from fastirl.data.groups import expand_groups
from fastirl.models.model_free.bellman import Iterate, ProjectedSystem
from fastirl.models.model_free.noise import ValueNoise
from fastirl.models.model_free.sample import Sample
from fastirl.utils.arrays import Bools, Floats

_PERTURBATION_SIZE = 0.5
# The second differences vary most in small samples, which also afford the most perturbations.
_MIN_PERTURBATION_COUNT, _MAX_PERTURBATION_COUNT, _PERTURBED_DECISION_COUNT = 4, 12, 10_000
# One perturbation suffices with this many decisions, if noise is a small share of the information.
_LARGE_SAMPLE_SIZE, _SMALL_SHARE = 5000, 0.05
_NEGLIGIBLE_BIAS = 0.15
# No expansion holds beyond this bias, in standard errors, or this share of noise. There the
# correction is halved.
_DAMPING_BIAS, _DAMPING_SHARE = 6.0, 0.5
# A coefficient has no interval if noise accounts for this share of its information.
_MAX_NOISE_SHARE = 0.4
_MAX_MEASURABLE_SHARE = 0.9


class Correction(NamedTuple):
    """A corrected estimate, (d,)."""

    theta: Floats
    slopes: Floats
    """(d, d): the derivative of the uncorrected estimate with respect to the true theta."""
    gradient_errors: Floats
    """(d, k): errors in the uncorrected likelihood's gradient that its scores do not show."""
    is_noise_dominated: Bools

    @classmethod
    def from_uncorrected(cls, theta: Floats) -> Correction:
        """Return the correction that leaves `theta` unchanged."""
        return cls(theta, np.eye(len(theta)), np.zeros((len(theta), 1)), np.zeros(len(theta), bool))


def correct_estimate(episodes: Episodes, iterate: Iterate) -> Correction:
    """Return the correction of a converged `iterate` that was fitted to `episodes`."""
    value_noise = ValueNoise(iterate)
    noise, inverse = value_noise.compute_information(), np.linalg.inv(iterate.information)
    shares = np.diagonal(inverse @ noise @ inverse) / inverse.diagonal()
    bias = _estimate_bias(episodes, iterate, _count_perturbations(iterate, noise, shares.max()))
    slopes, excess_errors = _compute_slopes(iterate.information, noise)
    size = iterate.measure_distance(iterate.theta - bias) / _DAMPING_BIAS
    damping = 1 / (1 + size**4 + (shares.max() / _DAMPING_SHARE) ** 8)
    theta = iterate.theta - damping * np.linalg.solve(slopes, bias)
    # What a correction leaves is of the order of its square.
    remainder = iterate.information @ bias * min(max(2 * size, 1 - damping), 1.0)
    errors = np.column_stack(
        [remainder, value_noise.factorize_hidden_gradient(theta), excess_errors]
    )
    return Correction(theta, slopes, errors, shares > _MAX_NOISE_SHARE)


def _count_perturbations(iterate: Iterate, noise: Floats, noise_share: float) -> int:
    """Return how many perturbations measure the bias well enough; 0 if it is negligible."""
    decision_count, theta = len(iterate.system.sample.weights), iterate.theta
    if decision_count < _LARGE_SAMPLE_SIZE or noise_share > _SMALL_SHARE:
        count = max(_PERTURBED_DECISION_COUNT // decision_count, _MIN_PERTURBATION_COUNT)
        return min(count, _MAX_PERTURBATION_COUNT)
    attenuation = iterate.measure_distance(
        theta - np.linalg.solve(iterate.information, noise @ theta)
    )
    is_very_large = decision_count >= 10 * _LARGE_SAMPLE_SIZE and noise_share < _SMALL_SHARE / 10
    return 0 if is_very_large and attenuation < _NEGLIGIBLE_BIAS else 1


def _compute_slopes(information: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """Return the expected derivative, (d, d), of the estimate with respect to the true theta.

    It is limited along directions that noise dominates. The second result, (d, d), has the errors
    of the gradient that this limit hides, which reach every coefficient in such a direction.
    """
    factor = np.linalg.cholesky(information)
    inverse = np.linalg.inv(factor)
    shares, axes = np.linalg.eigh(inverse @ noise @ inverse.T)
    reliabilities = 1 - shares.clip(0.0, _MAX_NOISE_SHARE)
    inflations = reliabilities / (1 - shares.clip(0.0, _MAX_MEASURABLE_SHARE))
    directions = factor @ axes
    return inverse.T @ (axes * reliabilities) @ directions.T, directions * np.sqrt(
        inflations**2 - 1
    )


def _estimate_bias(episodes: Episodes, iterate: Iterate, count: int) -> Floats:
    """Return the bias of order 1/n, (d,), on a fixed basis, from `count` perturbations."""
    if not count:
        return np.zeros(len(iterate.theta))
    sample, units = iterate.system.sample, group_by_cluster_or_block(episodes)
    ranks = rank_units_by_hash(units, episodes)
    offsets = episodes.action_sequences.offsets
    _, group_offsets, rows = expand_groups(units.groups, offsets)
    differences = []
    for mask in range(1, min(count + 1, len(ranks))):  # Walsh functions, which are orthogonal
        signs = (-1.0) ** np.bitwise_count(ranks & mask) / np.sqrt(units.multiplicities)
        changes = np.zeros(offsets[-1])
        changes[rows] = np.repeat(_PERTURBATION_SIZE * signs, np.diff(group_offsets))
        for factors in (1 + changes, 1 - changes):
            weights = sample.weights * factors[sample.decision_indices]
            differences.append(_refit_theta(sample.with_weights(weights), iterate))
    if not differences:
        return np.zeros(len(iterate.theta))
    return (np.mean(differences, axis=0) - iterate.theta) / _PERTURBATION_SIZE**2


def _refit_theta(sample: Sample, start: Iterate) -> Floats:
    """Return the estimate for a reweighted sample, to second order in the change of weights."""
    system = ProjectedSystem(sample, start.system.basis, start.system.prior)
    first = system.iterate(start.log_policy)
    return system.iterate(first.log_policy, first).theta
