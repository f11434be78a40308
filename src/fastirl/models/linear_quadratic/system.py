"""Dynamics and features in the coordinates of the recursions.

The augmented state is y = (x, 1), of size k = n + 1. A state-control pair is z = (y, u), of size
p = k + m. Values and features are quadratic forms in these, and data enter through their second
moments. The leading axis of an array is the step; it has length 1 if the array is constant.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastirl.utils.arrays import Floats


class Gaussian(NamedTuple):
    """A normal distribution of the state: `mean` is (n,), and `covariance` is (n, n)."""

    mean: Floats
    covariance: Floats

    @property
    def second_moments(self) -> Floats:
        """(k, k): E[y y'] for y = (x, 1)."""
        mean = np.append(self.mean, 1.0)
        return np.outer(mean, mean) + np.pad(self.covariance, (0, 1))


@dataclass(frozen=True)
class LinearSystem:
    """Linear dynamics with quadratic rewards.

    The next y is `transition_matrices @ z` plus noise. The reward of z, in nats, is
    z' (scaled_reward_offset + theta @ features) z.
    """

    transition_matrices: Floats
    """(T or 1, k, p)"""
    noise_covariances: Floats
    """(T or 1, k, k)"""
    features: Floats
    """(T or 1, p, d, p): with this axis order, one matrix product transforms all d features."""
    scaled_reward_offset: Floats
    """(T or 1, p, p)"""
    horizon: int | None
    discount: float

    @property
    def step_count(self) -> int:
        """T: the horizon, or 1 if there is none."""
        return self.horizon or 1

    @property
    def augmented_state_size(self) -> int:
        """k: the number of states plus 1."""
        return self.transition_matrices.shape[1]

    @property
    def control_count(self) -> int:
        """m: the number of controls."""
        return self.transition_matrices.shape[2] - self.augmented_state_size

    @cached_property
    def discounted_transitions(self) -> Floats:
        """(T or 1, k, p): the transition matrices times sqrt(discount)."""
        return np.sqrt(self.discount) * self.transition_matrices

    def broadcast_to_steps(self, array: Floats) -> Floats:
        """Return a read-only (T, ...) view of a (T or 1, ...) `array`."""
        return np.broadcast_to(array, (self.step_count, *array.shape[1:]))

    def compute_rewards(self, theta: Floats) -> Floats:
        """Return the reward forms, (T or 1, p, p), in nats at `theta`, (d,)."""
        return self.scaled_reward_offset + theta @ self.features

    def compute_feature_totals(self, moments: Floats) -> Floats:
        """Return each feature's total, (d,), over pairs with (T, p, p) `moments`."""
        if len(self.features) == 1:
            moments = moments.sum(axis=0, keepdims=True)
        return np.einsum("tajb,tab->j", self.features, moments)

    def shift_to_next_step(self, array: Floats) -> Floats:
        """Return a (T, ...) `array` delayed by one step; unchanged without a horizon."""
        if self.horizon is None:
            return array
        return np.concatenate([np.zeros_like(array[:1]), array[:-1]])

    def propagate_moments(self, moments: Floats) -> Floats:
        """Return the discounted next-state moments, (T, k, k), of (T, p, p) pair `moments`."""
        step_weights = moments[
            :, self.augmented_state_size - 1, self.augmented_state_size - 1, None, None
        ]
        next_moments = (
            self.transition_matrices @ moments @ self.transition_matrices.mT
            + step_weights * self.noise_covariances
        )
        return self.shift_to_next_step(self.discount * next_moments)

    def change_basis(self, basis: Floats) -> LinearSystem:
        """Return the system with its features multiplied by `basis`, (d, j)."""
        return replace(self, features=np.ascontiguousarray(basis.T @ self.features))

    def shift_origin(self, origin: Floats) -> LinearSystem:
        """Return the system in z - origin, without constant rewards, which affect no policy."""
        k, translation = self.augmented_state_size, np.eye(len(origin))
        translation[:, k - 1] += origin
        transitions = self.transition_matrices @ translation
        transitions[:, :, k - 1] -= origin[:k]
        offset = translation.T @ self.scaled_reward_offset @ translation
        features = apply_congruence(self.features, translation)
        offset[:, k - 1, k - 1] = features[:, k - 1, :, k - 1] = 0.0
        return replace(
            self, transition_matrices=transitions, features=features, scaled_reward_offset=offset
        )


def apply_congruence(forms: Floats, matrix: Floats) -> Floats:
    """Return matrix' M matrix, (..., q, d, q), for (..., p, d, p) `forms` and a (p, q) `matrix`."""
    *batch_shape, size, feature_count, _ = forms.shape
    right = forms.reshape(*batch_shape, size * feature_count, size) @ matrix
    width = matrix.shape[-1]
    return (matrix.mT @ right.reshape(*batch_shape, size, feature_count * width)).reshape(
        *batch_shape, width, feature_count, width
    )


def compute_psd_factor(moments: Floats) -> Floats:
    """Return R with R @ R' = `moments`, (..., k, k); negligible eigenvalues give zero columns."""
    scales = np.sqrt(np.maximum(moments.diagonal(axis1=-2, axis2=-1), 0.0))[..., None]
    divisors = np.where(scales > 0, scales, 1.0)
    scaled = moments / divisors / divisors.mT
    with suppress(np.linalg.LinAlgError):
        factor = np.linalg.cholesky(scaled)
        if factor.diagonal(axis1=-2, axis2=-1).min() > 1e-3:
            return scales * factor
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    return (
        scales
        * eigenvectors
        * np.sqrt(np.where(eigenvalues > 1e-13, eigenvalues, 0.0))[..., None, :]
    )
