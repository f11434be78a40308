"""Identification in a linear-quadratic model.

A direction of theta is unidentified if its advantage is zero at every observed state, and
structurally unidentified if it is zero at every state reachable from those.
"""

import numpy as np

from fastirl.base.loss import RankAnalysis
from fastirl.models.linear_quadratic.controllers import GaussianController, QuadraticAdvantages
from fastirl.models.linear_quadratic.riccati import build_baseline_controller
from fastirl.models.linear_quadratic.system import Gaussian, LinearSystem, compute_psd_factor
from fastirl.numerics import null_space
from fastirl.utils.arrays import Floats


def analyze_system_rank(system: LinearSystem, start: Gaussian | None) -> RankAnalysis:
    """Return the rank analysis over the states reachable from `start`, or over all states."""
    k, m = system.augmented_state_size, system.control_count
    coordinate_scales = np.ones(k + m)
    gains = build_baseline_controller(system, coordinate_scales).gains
    controller = GaussianController(system, gains, system.broadcast_to_steps(np.eye(m)[None]))
    state_moments = system.broadcast_to_steps(np.eye(k)[None])
    if start is not None:
        moments = controller.compute_moments_from_start(start)
        state_moments = moments / np.maximum(moments[:, -1:, -1:], 1e-300)
    return analyze_feature_rank(
        controller, controller.compute_advantages(system.features), state_moments, coordinate_scales
    )


def analyze_feature_rank(
    controller: GaussianController,
    advantages: QuadraticAdvantages,
    state_moments: Floats,
    coordinate_scales: Floats,
) -> RankAnalysis:
    """Return the rank analysis for (T, k, k) `state_moments`.

    `advantages` are those of the baseline `controller`; `coordinate_scales` is (p,).
    """
    stack = _AdvantageStack(controller, [advantages], state_moments, coordinate_scales)
    null_basis, factor = stack.compute_null_space()
    if not null_basis.size:
        return RankAnalysis(null_basis, null_basis, factor)
    reachable_moments = controller.compute_state_moments(state_moments)
    step_weights = reachable_moments[:, -1:, -1:]
    reachable = _AdvantageStack(
        controller,
        [advantages],
        reachable_moments / np.where(step_weights > 0, step_weights, 1.0),
        coordinate_scales,
    )
    structural_basis = null_basis @ reachable.compute_null_space(null_basis)[0]
    if structural_basis.shape == null_basis.shape:
        return RankAnalysis(null_basis, null_basis, factor)

    # Unobserved states enter through the policy there, so the null space may rotate with the
    # policy. Intersect it over random policies until the rank stops growing.
    rng, rank = np.random.default_rng(0), -1
    while len(factor) > rank:
        rank = len(factor)
        stack.advantages.append(
            _perturb_gains(controller, coordinate_scales, rng).compute_advantages(
                controller.system.features
            )
        )
        null_basis, factor = stack.compute_null_space()
    local_rank = len(
        _AdvantageStack(
            controller, stack.advantages[-1:], state_moments, coordinate_scales
        ).compute_null_space()[1]
    )
    return RankAnalysis(
        null_basis, structural_basis, factor, local_nullity=len(factor) - local_rank
    )


class _AdvantageStack:
    """The features' advantages under several similar controllers, for fixed state moments."""

    def __init__(
        self,
        controller: GaussianController,
        advantages: list[QuadraticAdvantages],
        moments: Floats,
        coordinate_scales: Floats,
    ) -> None:
        self.controller, self.advantages, self.coordinate_scales = (
            controller,
            advantages,
            coordinate_scales,
        )
        self.moment_factors, self.step_weights = compute_psd_factor(moments), moments[:, -1, -1]

    def compute_null_space(self, subspace: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the null space and a factor of the Gram matrix, in the basis `subspace`."""
        system, advantages = self.controller.system, self.advantages
        features, coordinate_scales, k = (
            system.features,
            self.coordinate_scales,
            system.augmented_state_size,
        )
        totals = (
            advantages[0].successor_features
            * np.outer(coordinate_scales[:k], coordinate_scales[:k])[:, None]
        )
        totals[:, -1, :, -1] = 0.0
        magnitude = np.maximum(
            np.abs(features * np.outer(coordinate_scales, coordinate_scales)[:, None]).max(
                axis=(0, 1, 3)
            ),
            np.abs(totals).max(axis=(0, 1, 3)),
        )
        magnitude *= np.abs(
            self.controller.covariance_factors / coordinate_scales[k:, None]
        ).max() * np.sqrt(self.step_weights.sum())

        def compute_gram(basis: Floats) -> Floats:
            basis = basis if subspace is None else subspace @ basis
            return self._compute_mean_gram(
                [
                    QuadraticAdvantages(*(basis.T @ part for part in entry.arrays))
                    for entry in advantages
                ]
            )

        if subspace is None:
            return null_space.compute_null_space_and_factor(
                self._compute_mean_gram(advantages), magnitude, compute_gram
            )
        return null_space.compute_null_space_and_factor(
            compute_gram(np.eye(subspace.shape[1])), magnitude @ np.abs(subspace), compute_gram
        )

    def _compute_mean_gram(self, advantages: list[QuadraticAdvantages]) -> Floats:
        return np.mean(
            [entry.compute_gram_from_factors(self.moment_factors) for entry in advantages], axis=0
        )


def _perturb_gains(
    controller: GaussianController, coordinate_scales: Floats, rng: np.random.Generator
) -> GaussianController:
    """Return `controller` with random gain changes that amplify the state at most 10 times more."""
    system, k = controller.system, controller.system.augmented_state_size
    change = (
        rng.normal(size=controller.gains.shape)
        * coordinate_scales[k:, None]
        / coordinate_scales[:k]
        / (2 * np.sqrt(k))
    )
    limit = 10 * controller.compute_state_amplification(coordinate_scales)
    while True:
        perturbed = GaussianController(
            system, controller.gains + change, controller.precision_factors
        )
        if perturbed.compute_state_amplification(coordinate_scales) <= limit:
            return perturbed
        change /= 2
