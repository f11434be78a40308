"""Evaluation of linear-Gaussian policies: successor features, advantages and state moments.

With the discounted closed loop C_t, the state moments follow M_{t+1} = C_t M_t C_t' + noise, and
successor features follow the adjoint recursion. Without a horizon both are discrete Lyapunov
equations, which are solved by repeated squaring of C (Smith's doubling iteration).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastirl.models.linear_quadratic import kernels
from fastirl.models.linear_quadratic.evaluation_kernels import evaluate_quadratic_features
from fastirl.models.linear_quadratic.system import Gaussian, LinearSystem, apply_congruence
from fastirl.utils.arrays import Floats

# 2^45 steps distinguish a discount of 1 - 1e-12 from 1.
_MAX_DOUBLINGS = 45
# Steps are processed in blocks of about this many numbers, which fit in the CPU cache.
_BLOCK_SIZE = 1 << 15


@dataclass(frozen=True)
class QuadraticAdvantages:
    """The advantage of feature j is e' L_j y + e' H_j e - trace(H_j).

    L is `linear_terms`, H is `quadratic_terms`, and e is the whitened residual of the control.
    """

    linear_terms: Floats
    """(T, m, d, k)"""
    quadratic_terms: Floats
    """(T, m, d, m)"""
    successor_features: Floats
    """(1, k, d, k): each feature's value at step 0, up to a constant; or at every step."""

    @property
    def arrays(self) -> tuple[Floats, Floats, Floats]:
        """The three fields, each with the features on its second-to-last axis."""
        return self.linear_terms, self.quadratic_terms, self.successor_features

    def compute_gram(self, moments: Floats) -> Floats:
        """Return the covariance of the advantages, (d, d), for (T, k, k) signed state `moments`."""
        gram = np.tensordot(moments[:, -1, -1], self.quadratic_term_grams, 1)
        for block, linear_terms in self._iter_blocks():
            gram += _flatten_leading_axes(
                moments[block, None] @ linear_terms
            ).T @ _flatten_leading_axes(linear_terms)
        return (gram + gram.T) / 2

    def compute_gram_from_factors(self, moment_factors: Floats) -> Floats:
        """Return `compute_gram` from (T, k, k) factors of the moments, which keeps zeros exact."""
        gram = np.tensordot((moment_factors[:, -1] ** 2).sum(axis=1), self.quadratic_term_grams, 1)
        for block, linear_terms in self._iter_blocks():
            rows = _flatten_leading_axes(moment_factors[block, None].mT @ linear_terms)
            # The copy avoids NumPy's symmetric product, which is slower on narrow matrices.
            gram += rows.T @ rows.copy()
        return (gram + gram.T) / 2

    def _iter_blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yield slices of steps with their transposed linear terms."""
        block_length = 1 + _BLOCK_SIZE // (1 + self.linear_terms[0].size)
        for first in range(0, len(self.linear_terms), block_length):
            yield (
                slice(first, first + block_length),
                self.linear_terms[first : first + block_length].mT,
            )

    @cached_property
    def quadratic_term_grams(self) -> Floats:
        """(T, d, d): the part of the advantages' covariance that is independent of the state."""
        step_count, control_count, feature_count, _ = self.quadratic_terms.shape
        flat = self.quadratic_terms.mT.reshape(step_count, control_count**2, feature_count)
        return (2 * flat).mT @ flat


def _flatten_leading_axes(array: Floats) -> Floats:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


class GaussianController:
    """The policy u = gains @ y + noise, where `precision_factors @ noise` is standard normal.

    `gains` is (T, m, k), and `precision_factors` is (T, m, m).
    """

    def __init__(self, system: LinearSystem, gains: Floats, precision_factors: Floats) -> None:
        self.system, self.gains, self.precision_factors = system, gains, precision_factors

    @cached_property
    def state_to_pair_map(self) -> Floats:
        """(T, p, k): maps a state to its pair with the mean control."""
        identity = self.system.broadcast_to_steps(np.eye(self.system.augmented_state_size)[None])
        return np.concatenate([identity, self.gains], axis=1)

    @cached_property
    def covariance_factors(self) -> Floats:
        """(T, m, m): the inverse of `precision_factors`."""
        return np.linalg.inv(self.precision_factors)

    @cached_property
    def covariance(self) -> Floats:
        """(T, m, m): the covariance of the control."""
        return self.covariance_factors @ self.covariance_factors.mT

    @cached_property
    def whitened_residual_map(self) -> Floats:
        """(T, m, p): maps a pair to the whitened residual of its control."""
        return np.concatenate(
            [-self.precision_factors @ self.gains, self.precision_factors], axis=2
        )

    @cached_property
    def log_normalizers(self) -> Floats:
        """(T,): minus the log-density at the mean."""
        return (
            self.system.control_count / 2 * np.log(2 * np.pi)
            - np.linalg.slogdet(self.precision_factors)[1]
        )

    @cached_property
    def closed_loop(self) -> Floats:
        """(T, k, k): the discounted closed loop."""
        transitions, k = self.system.discounted_transitions, self.system.augmented_state_size
        closed_loop = transitions[:, :, k:] @ self.gains
        closed_loop += transitions[:, :, :k]
        return closed_loop

    @cached_property
    def closed_loop_powers(self) -> list[Floats] | None:
        """Without a horizon, the closed loop to the powers 1, 2, 4, ...; None if it is unstable."""
        powers = [self.closed_loop[0]]
        with np.errstate(over="ignore", invalid="ignore"):
            while len(powers) < _MAX_DOUBLINGS:
                power = powers[-1] @ powers[-1]
                magnitude = np.abs(power).max()
                if magnitude < 1e-20:
                    return powers
                if not magnitude < 1e100:
                    break
                powers.append(power)
        return None

    def solve_lyapunov(self, forms: Floats) -> Floats:
        """Return the discounted totals, (k, d, k), of (p, d, p) `forms`, up to constants."""
        assert self.closed_loop_powers is not None
        totals = apply_congruence(forms, self.state_to_pair_map[0])
        for power in self.closed_loop_powers:
            totals += apply_congruence(totals, power)
        return totals

    def compute_advantages(
        self, features: Floats, *, keep_all_steps: bool = False
    ) -> QuadraticAdvantages:
        """Return the advantages of (T or 1, p, d, p) `features`.

        With `keep_all_steps`, the result has the successor features of every step.
        """
        system, k = self.system, self.system.augmented_state_size
        successor_features = np.zeros(
            (system.step_count + 1 if keep_all_steps else 1, k, features.shape[2], k)
        )
        if system.horizon is None:
            successor_features[-1] = self.solve_lyapunov(features[0])
        linear_terms, quadratic_terms = evaluate_quadratic_features(
            system.discounted_transitions,
            self.gains,
            self.covariance_factors,
            features,
            successor_features,
        )
        return QuadraticAdvantages(linear_terms.mT, quadratic_terms.mT, successor_features)

    def propagate_moments(self, sources: Floats) -> Floats:
        """Return the discounted moments, (T, k, k), from (T, k, k) `sources`, without noise."""
        moments = sources.copy()
        if self.system.horizon is None:
            assert self.closed_loop_powers is not None
            for power in self.closed_loop_powers:
                moments += power @ moments @ power.T
        else:
            kernels.propagate_closed_loop(
                self.closed_loop, moments, *np.empty((2, *moments.shape[1:]))
            )
        return moments

    def compute_state_amplification(self, coordinate_scales: Floats) -> float:
        """Return the noise-free mean square of the scaled state, from unit initial variances."""
        if self.system.horizon is None and self.closed_loop_powers is None:
            return np.inf
        coordinate_scales, sources = (
            coordinate_scales[: self.system.augmented_state_size],
            np.zeros(self.closed_loop.shape),
        )
        sources[0] = np.diag(coordinate_scales**2)
        with np.errstate(over="ignore", invalid="ignore"):
            moments = np.einsum("taa->a", self.propagate_moments(sources))
            return float(moments @ coordinate_scales**-2.0 / moments[-1])

    def compute_state_moments(self, sources: Floats, step_weights: Floats | None = None) -> Floats:
        """Return the discounted state moments, (T, k, k), from (T, k, k) `sources`.

        `step_weights`, (T,), is the total weight at each step, if it is known.
        """
        system = self.system
        control_noise_factors = (
            system.transition_matrices[:, :, system.augmented_state_size :]
            @ self.covariance_factors
        )
        step_weights = (
            self.propagate_moments(sources)[:, -1, -1] if step_weights is None else step_weights
        )
        noise_moments = control_noise_factors @ control_noise_factors.mT.copy()
        noise_moments += system.noise_covariances
        noise_moments *= (system.discount * step_weights)[:, None, None]
        return self.propagate_moments(sources + system.shift_to_next_step(noise_moments))

    def compute_pair_moments(self, moments: Floats) -> Floats:
        """Return the (T, p, p) moments of the pairs, given those of the states."""
        k = self.system.augmented_state_size
        pairs = self.state_to_pair_map @ moments @ self.state_to_pair_map.mT
        pairs[:, k:, k:] += moments[:, -1:, -1:] * self.covariance
        return pairs

    def compute_feature_totals(self, moments: Floats) -> Floats:
        """Return each feature's total, (d,), for (T, k, k) state `moments`."""
        if len(self.system.features) > 1:
            return self.system.compute_feature_totals(self.compute_pair_moments(moments))
        cross_moments, summed_axes = self.gains @ moments, (0, 2)
        control_moments = np.tensordot(cross_moments, self.gains, (summed_axes, summed_axes))
        control_moments += np.tensordot(moments[:, -1, -1], self.covariance, 1)
        cross_moments = cross_moments.sum(axis=0)
        return self.system.compute_feature_totals(
            np.block([[moments.sum(axis=0), cross_moments.T], [cross_moments, control_moments]])[
                None
            ]
        )

    def compute_moments_from_start(self, start: Gaussian) -> Floats:
        """Return the discounted state moments, (T, k, k), of episodes from `start`."""
        k = self.system.augmented_state_size
        sources = np.zeros((self.system.step_count, k, k))
        sources[0] = start.second_moments
        return self.compute_state_moments(sources)
