"""The correction of the attenuation that estimated dynamics cause.

Noise in the dynamics P acts as measurement error in a regressor: it adds curvature to the loss, and
shrinks theta toward 0. For B probes e_b with mean 0 and the sampling covariance of P, the expected
excess loss is, to second order,

    c(theta) = mean over b of [loss(theta, P + h e_b) - loss(theta, P)] / h^2.

The corrected estimate is one Newton step on loss - c from the minimizer of the loss. The choices do
not alter P, so the target under a wrong model is that of known dynamics. Other coefficients absorb
part of the noise, much of it if they are many. With g_b and H_b the derivatives of the gradient and
of the Hessian H along probe b, mean(H_b H^-1 g_b) is therefore subtracted from the gradient of c,
and mean(H_b H^-1 H_b) from its Hessian.

Along each generalized eigenvector of the two Hessians, a fraction m of the curvature remains. The
first differences over the same probes give its standard error s. As in Fuller's estimator, the step
divides by (|m| + sqrt(m^2 + 4 k s^2)) / 2 in place of m, which is positive and tends to m as s / m
tends to 0. The errors include the part of the step that this damping omits. Under an active
radius, the step is tangent to the constraint, and the curvature is that of the Lagrangian.

Noise that changes the choice probabilities appreciably acts as a higher temperature, which no
expansion around the minimizer undoes. The scale of theta then has no interval.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from fastirl.base.error_sources import NoiseProbing
from fastirl.base.loss import Loss, RankAnalysis
from fastirl.estimation.coordinates import to_solver_coordinates
from fastirl.estimation.problem import Problem
from fastirl.numerics.null_space import compute_orthogonal_complement, orthonormalize_columns
from fastirl.optimize.newton import OptimizeResult
from fastirl.optimize.objective import Iterate
from fastirl.utils.arrays import Bools, Floats

MAX_CORRECTED_PARAMETERS = 1000
"""The correction takes a dense Hessian for each probe, which is too slow for more coefficients."""
# h, in standard errors of the dynamics.
_PROBE_SCALE = 0.02
# The probe count of each pilot, and the fraction of `min_effect` below which it ends the search.
_PILOTS = ((2, 0.2), (8, 0.6))
# k.
_DAMPING = 0.5
# The variance of a ratio exceeds its first-order value by about this many times (s / m)^2.
_RATIO_VARIANCE_FACTOR = 3.0
# A direction has no interval if m / s is below this.
_MIN_SIGNAL_RATIO = 0.5
# Such a direction does not affect a coefficient if it has less than this share of its variance.
_MIN_VARIANCE_SHARE = 0.1
# The reference information is 1, so a direction with less curvature has diverged.
_MIN_CURVATURE = 1e-8
_MAX_BACKTRACK_COUNT = 10
# The probes are reduced, to at least 8, until their Hessians have this many entries in total.
_MAX_HESSIAN_ENTRIES = 1 << 21
# The scale of theta has no interval if the part of c that is not quadratic in theta exceeds the
# first fraction of the negative log-likelihood, and c's fraction of it or the relative error of the
# scale exceeds the second.
_MIN_NONLINEAR_SHARE, _MAX_SCALE_ERROR = 0.015, 0.1


@dataclass(frozen=True)
class AttenuationCorrection:
    """What the correction changed, in the units of theta."""

    uncorrected_theta: Floats
    """(d,): the minimizer of the loss."""
    uncorrected_value: float
    """The objective there, in nats."""
    objective_value: float
    """The corrected objective at the corrected estimate, in nats."""
    hessian: Floats
    """(d, d): its damped Hessian."""
    error_transform: Floats
    """(d, d): scales the first-order error of theta for the uncertainty of that Hessian."""
    residual_biases: Floats
    """(d, n): the bias that may remain along each generalized eigenvector."""
    weak_directions: Floats
    """(d, k): the directions in which the noise of the dynamics accounts for the curvature."""
    variance_terms: Floats
    """(d, 2): C and D of `inference.score_intervals`, for each coefficient."""


@dataclass(frozen=True)
class CorrectedIterate(Iterate):
    """An iterate of the uncorrected objective, with the Hessian of the corrected one."""

    correction: AttenuationCorrection

    @cached_property
    @override
    def hessian(self) -> Floats:
        return self.objective.to_theta.T @ self.correction.hessian @ self.objective.to_theta


class _ExcessLoss(NamedTuple):
    """The function c at the minimizer, in k coordinates in which the loss has unit curvature."""

    value: float
    gradient: Floats
    hessian: Floats
    gradient_errors: Floats
    """(B, k): the derivative of the loss's gradient along each probe."""
    hessian_errors: Floats
    """(B, k, k): the derivative of the loss's Hessian along each probe."""

    @property
    def effect(self) -> float:
        """The most that the correction moves theta or a limit 2 errors from it, in errors."""
        return max(float(np.linalg.norm(self.gradient)), float(np.linalg.norm(self.hessian, 2)))

    def diagonalize(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the (k, k) eigenvectors and, along each, m, s^2 and the gradient of c.

        The noise that the other directions absorb is excluded from m and from the gradient.
        """
        errors, count = self.hessian_errors, len(self.hessian_errors)
        stacked = errors.reshape(-1, len(self.gradient))
        noise_shares, axes = np.linalg.eigh(self.hessian - stacked.T @ stacked / count)
        own_errors = np.sum(axes * (errors @ axes), axis=1)
        variances = np.mean(own_errors**2, axis=0)
        gradient = (self.gradient - self.gradient_errors.ravel() @ stacked / count) @ axes
        gradient += np.mean(own_errors * (self.gradient_errors @ axes), axis=0)
        return axes, 1 - noise_shares - variances, variances, gradient

    def compute_variance_terms(
        self, axes: Floats, curvatures: Floats, steps: Floats, theta_directions: Floats
    ) -> Floats:
        """Return C and D, (d, 2), given the eigenvectors and their (d, k) images in theta."""
        influences = theta_directions / curvatures @ axes.T
        variances = np.sum(theta_directions**2 / curvatures, axis=1)
        errors = (self.gradient_errors + self.hessian_errors @ (axes @ steps)) @ influences.T
        # A coefficient's influence over its variance is also the tangent of its profile.
        slopes = np.array(
            [np.sum(influences @ hessian * influences, axis=1) for hessian in self.hessian_errors]
        ) / np.where(variances > 0, variances, 1.0)
        # A first-order variance at the estimated dynamics counts the variance of the noise's square
        # twice. Where the signal is weak, and these terms matter, that square is most of the error.
        return np.column_stack([np.mean(errors * slopes, axis=0), np.mean(slopes**2, axis=0)]) / 2


def correct_attenuation(
    problem: Problem, result: OptimizeResult, rank_analysis: RankAnalysis
) -> tuple[OptimizeResult, AttenuationCorrection] | None:
    """Move a converged result to the corrected estimate.

    Parameters
    ----------
    problem : Problem
        Its model has `NoiseProbing`.
    result : OptimizeResult
        In whitened coordinates.
    rank_analysis : RankAnalysis

    Returns
    -------
    tuple or None
        The moved result and the correction. None if the correction is negligible, or if a probe
        has an infinite loss.
    """
    objective, origin = result.objective, result.last_iterate
    hessian, normals = origin.hessian, result.zero_curvature_directions
    if result.multiplier > 0:
        hessian = hessian + result.multiplier * objective.norm_matrix
        normals = np.column_stack([normals, objective.norm_matrix @ result.z])
    basis = _whiten_hessian(hessian, normals)
    if not basis.size or (excess := _estimate_material_excess(problem, origin, basis)) is None:
        return None
    axes, signals, variances, gradient = excess.diagonalize()
    directions = basis @ axes
    curvatures = (np.abs(signals) + np.sqrt(signals**2 + 4 * _DAMPING * variances)) / 2
    curvatures = np.maximum(curvatures, _MIN_CURVATURE)
    steps = gradient / curvatures
    iterate = _take_feasible_step(problem, result, directions @ steps)
    omitted_steps = steps - (iterate.z - result.z) @ hessian @ directions
    residual_steps = steps * (1 - np.maximum(signals, 0.0) / curvatures) + omitted_steps

    null_basis = orthonormalize_columns(rank_analysis.null_space)
    to_theta = objective.to_theta - null_basis @ (null_basis.T @ objective.to_theta)
    to_z = to_solver_coordinates(np.eye(len(to_theta)), rank_analysis, objective)
    theta_directions, duals = to_theta @ directions, to_z.T @ hessian @ directions
    inflation = np.sqrt(1 + _RATIO_VARIANCE_FACTOR * variances / curvatures**2)
    weak_directions = _select_weak_directions(
        theta_directions / curvatures, signals < _MIN_SIGNAL_RATIO * np.sqrt(variances)
    )
    if not result.multiplier and _is_scale_unbounded(problem, origin, basis, excess):
        weak_directions = np.column_stack([weak_directions, to_theta @ iterate.z])
    theta, substitution = to_theta @ result.z, problem.substitution
    correction = AttenuationCorrection(
        uncorrected_theta=substitution.apply(theta) if substitution else theta,
        uncorrected_value=origin.value,
        objective_value=origin.value - excess.value - float(gradient @ steps) / 2,
        hessian=to_z.T @ origin.hessian @ to_z + duals * (curvatures - 1) @ duals.T,
        error_transform=np.eye(len(to_theta)) + theta_directions * (inflation - 1) @ duals.T,
        residual_biases=theta_directions * residual_steps,
        weak_directions=weak_directions,
        variance_terms=excess.compute_variance_terms(axes, curvatures, steps, theta_directions),
    )
    return replace(result, z=iterate.z, last_iterate=iterate), correction


def compute_gradient_bias(problem: Problem, theta: Floats, probe_count: int) -> Floats:
    """Return the gradient of c at `theta`, (d,), without (d, d) matrices; 0 if c is infinite."""
    total = np.zeros(len(theta))
    for loss in _iter_perturbed_losses(problem, probe_count):
        if not (evaluation := loss.evaluate(theta)).value < np.inf:
            return np.zeros(len(theta))
        total += evaluation.gradient
    return (total / probe_count - problem.build_loss().evaluate(theta).gradient) / _PROBE_SCALE**2


def _take_feasible_step(problem: Problem, result: OptimizeResult, step: Floats) -> Iterate:
    """Halve `step` until the loss is finite at its projection onto the constraints."""
    objective = result.objective
    for fraction in 0.5 ** np.arange(_MAX_BACKTRACK_COUNT):
        z = result.z + fraction * step
        if objective.bounds is not None:
            z = objective.bounds.project(z)
        if problem.radius is not None:
            z = z / max(float(np.linalg.norm(objective.to_theta @ z)) / problem.radius, 1.0)
        if (iterate := objective.evaluate(z)).value < np.inf:
            return iterate
    return objective.evaluate(result.z)


def _is_scale_unbounded(
    problem: Problem, origin: Iterate, basis: Floats, excess: _ExcessLoss
) -> bool:
    """Return whether the noise of the dynamics may account for the randomness of the choices."""
    likelihood = origin.evaluation
    if not problem.estimator.is_likelihood:
        likelihood = replace(problem, method="mle").build_loss().evaluate(origin.theta)
    position = origin.z @ origin.hessian @ basis
    nonlinear_part = excess.value - position @ excess.hessian @ position / 2
    if nonlinear_part <= _MIN_NONLINEAR_SHARE * likelihood.value:
        return False
    scale_error = np.sqrt(np.mean((excess.gradient_errors @ position) ** 2))
    return bool(
        excess.value > _MAX_SCALE_ERROR * likelihood.value
        or scale_error > _MAX_SCALE_ERROR * (position @ position)
    )


def _iter_perturbed_losses(problem: Problem, probe_count: int) -> Iterator[Loss]:
    """Yield the loss under each of `probe_count` perturbations of the dynamics."""
    probing = problem.model.require_capability(NoiseProbing)
    scale = _PROBE_SCALE * np.sqrt(problem.attenuation.variance_multiplier)
    for model in probing.iter_perturbed_models(probe_count, scale):
        yield replace(problem, model=model).build_loss()


def _whiten_hessian(hessian: Floats, excluded_directions: Floats) -> Floats:
    """Return a basis, (n, k), with unit curvature, orthogonal to `excluded_directions`."""
    complement = compute_orthogonal_complement(excluded_directions)
    eigenvalues, eigenvectors = np.linalg.eigh(complement.T @ hessian @ complement)
    is_curved = eigenvalues > _MIN_CURVATURE
    return complement @ eigenvectors[:, is_curved] / np.sqrt(eigenvalues[is_curved])


def _estimate_material_excess(
    problem: Problem, origin: Iterate, basis: Floats
) -> _ExcessLoss | None:
    """Estimate c with increasing numbers of probes; return None once it appears negligible."""
    options, excess = problem.attenuation, None
    pilots = _PILOTS if options.min_effect else ()
    final_count = options.probe_count
    while final_count > 8 and final_count * basis.shape[1] ** 2 > _MAX_HESSIAN_ENTRIES:
        final_count //= 2
    for probe_count, threshold in dict([*pilots, (final_count, 1.0)]).items():
        excess = _estimate_excess(problem, origin, basis, probe_count)
        if excess is None or excess.effect < threshold * options.min_effect:
            return None
    return excess


def _estimate_excess(
    problem: Problem, origin: Iterate, basis: Floats, probe_count: int
) -> _ExcessLoss | None:
    """Return c in the coordinates of `basis`; None if a probe has an infinite loss."""
    coordinates = origin.objective.coordinates
    is_rebased = not np.array_equal(coordinates.basis, np.eye(len(coordinates.basis)))
    values, gradients, hessians = [], [], []
    for loss in _iter_perturbed_losses(problem, probe_count):
        rebased = replace(
            coordinates, loss=loss.change_basis(coordinates.basis) if is_rebased else loss
        )
        iterate = replace(origin.objective, coordinates=rebased).evaluate(origin.z)
        if iterate.value == np.inf:
            return None
        values.append(iterate.value - origin.value)
        gradients.append((iterate.gradient - origin.gradient) @ basis)
        hessians.append(basis.T @ (iterate.hessian - origin.hessian) @ basis)
    return _ExcessLoss(
        float(np.mean(values)) / _PROBE_SCALE**2,
        np.mean(gradients, axis=0) / _PROBE_SCALE**2,
        np.mean(hessians, axis=0) / _PROBE_SCALE**2,
        np.array(gradients) / _PROBE_SCALE,
        np.array(hessians) / _PROBE_SCALE,
    )


def _select_weak_directions(errors: Floats, is_weak: Bools) -> Floats:
    """Return the weak columns of `errors`, (d, k), with 0 for the coefficients they barely move."""
    variances = errors**2
    is_affected = variances > _MIN_VARIANCE_SHARE * variances.sum(axis=1, keepdims=True)
    return (errors * is_affected)[:, is_weak & is_affected.any(axis=0)]
