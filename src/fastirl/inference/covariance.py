"""Analytic covariance estimators, from the curvature and the scores of G independent units.

With the Hessian H, the information I, and unit g's centered score s_g and information I_g:

    "sandwich"   H^-1 (sum_g s_g s_g') H^-1
    "robust"     H^-1 ((1 - 1 / G) sum_g c_g c_g') H^-1,   c_g = I (I - I_g)^-1 s_g
    "hessian"    H^-1
    "bhhh"       (sum of s s' over decisions)^-1, after Berndt, Hall, Hall and Hausman

"robust" is the delete-one-unit jackknife, with each deletion approximated by one Newton step. The
middle factor of a sandwich is called the meat, and the outer one the bread. All inverses are taken
in the tangent space, which excludes zero-curvature directions and the normal of an active `radius`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import MAX_DENSE_PARAMETERS, Evaluation
from fastirl.data.episodes import Episodes
from fastirl.data.grouping import (
    SamplingUnits,
    group_by_cluster,
    group_by_cluster_or_block,
    group_by_decision,
)
from fastirl.data.groups import Groups
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.identification import compute_loss_increments
from fastirl.inference.design_effect import compute_design_effect_factor, group_by_weighted_decision
from fastirl.inference.leverage import LeverageCorrection
from fastirl.inference.out_of_core import (
    AnySamplingUnits,
    build_sampling_units,
    iter_partition_units,
)
from fastirl.numerics import null_space
from fastirl.utils import memory
from fastirl.utils.arrays import Floats

VARIANCE_FLOOR_UNIT_COUNT = 5
"""With G units, a robust variance is at least min(this / G, 1) times the model-based one."""
# Scores are computed in batches of about this many numbers, so memory does not grow with the data.
_BATCH_ELEMENT_COUNT, _MATRIX_FREE_BATCH_ELEMENT_COUNT = 1 << 18, 1 << 25
# The leverage correction needs a (d, d) matrix per unit. Above this total, a floor replaces it.
_MAX_LEVERAGE_ELEMENTS = 2e8
_MODEL_BASED_ASSUMPTIONS = "which assumes a correct model and independent decisions"


@dataclass(frozen=True)
class CovarianceEstimate:
    """A covariance of theta that is valid for each combination that the data determine."""

    covariance: Floats
    """(d, d)."""
    degrees_of_freedom: float
    """For t quantiles; infinite for normal ones."""
    description: str
    """Completes the sentence "Standard errors are ..."."""
    unavailable_directions: Floats | None = None
    """(d, k): further directions of theta for which this estimator gives no variance."""


def compute_robust_covariance(estimate: Estimate) -> CovarianceEstimate:
    """Return the leverage-corrected sandwich, with a variance floor and t quantiles."""
    data = estimate.problem.demonstrations
    units = _build_units(estimate, group_by_cluster_or_block)
    sample = f"{units.unit_count:,.0f} {units.kind}"
    if units.block_length:
        sample += f" of up to {units.block_length:,} consecutive decisions, in place of clusters"
    if units.unit_count < 2:
        return make_unavailable_covariance(estimate, sample)
    space = _TangentSpace(estimate)
    leverage = space.build_leverage_correction()
    dimension, design_effect = space.loss_dimension, data.design_effect
    skips_leverage = (
        dimension > MAX_DENSE_PARAMETERS
        and units.unit_count * dimension**2 > _MAX_LEVERAGE_ELEMENTS
    )
    if skips_leverage:
        meat = space.sum_score_products(units)
    else:
        jackknife, model_based = space.sum_corrected_score_products(units, leverage)
        meat = (1 - 1 / units.unit_count) * jackknife + design_effect * model_based
    # A few units often omit the rare ones that carry the variance, and may all have equal scores.
    information = design_effect * space.evaluation.information
    is_non_quadratic = not skips_leverage and space.is_non_quadratic(
        *leverage.find_min_variance_ratio(meat / design_effect)
    )
    floor = min(VARIANCE_FLOOR_UNIT_COUNT / units.unit_count, 1.0)
    if skips_leverage or is_non_quadratic:
        floor = 1.0
    meat = leverage.apply_variance_floor(meat, floor * information)
    if skips_leverage:
        description = f"robust: a sandwich over {sample}, never below the model-based variance"
    else:
        description = f"robust: a leverage-corrected sandwich over {sample}"
    description += f", with t quantiles on {units.degrees_of_freedom:,.0f} degrees of freedom"
    if is_non_quadratic:
        description += ". So few choices carry the information that these errors are only rough"
    covariance = space.apply_sandwich(meat) + compute_first_stage_covariance(estimate)
    return CovarianceEstimate(covariance, units.degrees_of_freedom, description)


def compute_sandwich_covariance(estimate: Estimate) -> CovarianceEstimate:
    """Return the cluster sandwich, with no small-sample correction."""
    units = build_sampling_units(group_by_cluster, estimate.problem.demonstrations)
    space, sample = _TangentSpace(estimate), f"{units.unit_count:,.0f} {units.kind}"
    if units.unit_count < 2:
        return make_unavailable_covariance(estimate, sample)
    meat = space.sum_score_products(units)
    covariance = space.apply_sandwich(meat) + compute_first_stage_covariance(estimate)
    description = f"a plain sandwich over {sample}, with no small-sample correction"
    return CovarianceEstimate(covariance, np.inf, description)


def compute_hessian_covariance(estimate: Estimate) -> CovarianceEstimate:
    """Return the inverse of the observed information."""
    hessian = estimate.covariance_iterate.hessian
    description = f"from the Hessian, {_MODEL_BASED_ASSUMPTIONS}"
    return _compute_model_based_covariance(estimate, hessian, description)


def compute_bhhh_covariance(estimate: Estimate) -> CovarianceEstimate:
    """Return the inverse of the summed outer products of the decisions' scores."""
    space, objective = _TangentSpace(estimate), estimate.objective
    # The information identity holds only for scores without first-stage terms.
    space.evaluation = space.evaluation.fix_first_stage()
    whitening = objective.coordinates.whitening
    units = _build_units(estimate, group_by_decision)
    products = whitening.T @ space.sum_score_products(units) @ whitening
    curvature = products + objective.l2_weight * objective.norm_matrix
    return _compute_model_based_covariance(estimate, curvature, f"BHHH, {_MODEL_BASED_ASSUMPTIONS}")


def invert_hessian(estimate: Estimate) -> Floats:
    """Return the inverse Hessian of the weighted loss in theta, (d, d), in the tangent space."""
    return _TangentSpace(estimate).invert_curvature(estimate.covariance_iterate.hessian)


def invert_information(estimate: Estimate) -> Floats:
    """Return the inverse Fisher information in theta, (d, d), in the tangent space."""
    return _TangentSpace(estimate).invert_curvature(estimate.covariance_iterate.information)


def factorize_inverse_hessian(estimate: Estimate) -> Floats:
    """Return Q, (n, k), where Q Q' is the inverse Hessian in z, in the tangent space."""
    return _TangentSpace(estimate).factorize_curvature(estimate.covariance_iterate.hessian)[1]


def propagate_gradient_covariance(estimate: Estimate, gradient_covariance: Floats) -> Floats:
    """Return the covariance of theta, given that of the loss's gradient in theta; both (d, d)."""
    basis = estimate.objective.coordinates.basis
    return _TangentSpace(estimate).apply_sandwich(basis.T @ gradient_covariance @ basis)


def compute_first_stage_covariance(estimate: Estimate) -> Floats:
    """Return the covariance of theta, (d, d), due to transitions estimated from other data."""
    if not estimate.problem.model.tags.has_estimated_transitions:
        return np.zeros((len(estimate.theta), len(estimate.theta)))
    return _TangentSpace(estimate).apply_sandwich(
        estimate.covariance_iterate.evaluation.compute_first_stage_variance()
    )


def make_unavailable_covariance(estimate: Estimate, sample: str) -> CovarianceEstimate:
    """Return a covariance with no available direction, because `sample` is too small."""
    count = len(estimate.theta)
    description = f"not available from {sample}: this estimator needs two or more"
    return CovarianceEstimate(np.zeros((count, count)), np.inf, description, np.eye(count))


def _build_units(
    estimate: Estimate, grouping: Callable[[Episodes], SamplingUnits]
) -> AnySamplingUnits:
    """Return the units of `grouping` or, as a latent type links a person's decisions, people."""
    has_types = estimate.problem.model.get_capability(LatentTypes) is not None
    data = estimate.problem.demonstrations
    return build_sampling_units(group_by_cluster if has_types else grouping, data)


def _compute_model_based_covariance(
    estimate: Estimate, curvature: Floats, description: str
) -> CovarianceEstimate:
    """Return the inverse of a curvature in z, times the design effect of any sampling weights."""
    space, data = _TangentSpace(estimate), estimate.problem.demonstrations
    if data.weight_type == "frequency":
        return CovarianceEstimate(space.invert_curvature(curvature), np.inf, description)
    space.evaluation = space.evaluation.fix_first_stage()
    factor = space.factorize_curvature(curvature)[1]
    if factor.size:
        whitening = space.solver_to_loss_basis @ factor
        linear, quadratic = (
            whitening.T @ space.sum_score_products(build_sampling_units(grouping, data)) @ whitening
            for grouping in (group_by_decision, group_by_weighted_decision)
        )
        factor = factor @ compute_design_effect_factor(linear, quadratic, data.design_effect)
    factor = estimate.to_theta @ factor
    description += ", times the design effect of the sampling weights"
    return CovarianceEstimate(factor @ factor.T, np.inf, description)


def _sum_outer_products(rows: Floats, multiplicities: Floats) -> Floats:
    """Return the sum of multiplicity * outer(row, row). A symmetric product takes half the time."""
    rows = rows if (multiplicities == 1).all() else rows * np.sqrt(multiplicities)[:, None]
    return rows.T @ rows


class _ScoreBatch(NamedTuple):
    """The centered scores of consecutive groups and, if requested, their information."""

    multiplicities: Floats
    scores: Floats
    information: Floats | None


class _TangentSpace:
    """The directions of z along which the estimate varies between samples.

    Curvatures are in the solver's coordinates z. Scores and meats are in the loss's basis.
    """

    def __init__(self, estimate: Estimate) -> None:
        self.estimate, self.evaluation = estimate, estimate.covariance_iterate.evaluation
        required_bytes = 8 * 25 * len(estimate.theta) ** 2
        memory.check_memory(
            required_bytes, "Computing errors for this many coefficients", "Use fewer features."
        )
        objective, optimum = estimate.objective, estimate.optimum
        self.solver_to_loss_basis = objective.coordinates.whitening
        self.loss_dimension = len(self.solver_to_loss_basis)
        normals = optimum.zero_curvature_directions
        if optimum.multiplier > 0:
            normals = np.column_stack([normals, objective.norm_matrix @ optimum.z])
        normals = normals[:, : min(normals.shape)]
        self.constrained_basis = null_space.orthonormalize_columns(normals)
        self.free_basis = (
            null_space.orthonormalize_columns(null_space.compute_orthogonal_complement(normals))
            if normals.size
            else None
        )

    def factorize_curvature(self, curvature: Floats) -> tuple[Floats, Floats]:
        """Return R and Q, where R R' is the Lagrangian's curvature and Q Q' is its inverse."""
        estimate, basis = self.estimate, self.free_basis
        if multiplier := estimate.optimum.multiplier:
            curvature = curvature + multiplier * estimate.objective.norm_matrix
        curvature = curvature if basis is None else basis.T @ curvature @ basis
        factor, error_code = lapack.dpotrf(curvature, lower=True)  # ty: ignore[missing-attribute]
        if len(factor) and not error_code and factor.diagonal().min() > 1e-6:
            inverse = lapack.dtrtri(factor, lower=True)[0].T  # ty: ignore[missing-attribute]
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(curvature)
            roots = np.sqrt(np.maximum(eigenvalues, 1e-16))
            factor, inverse = eigenvectors * roots, eigenvectors / roots
        return (factor, inverse) if basis is None else (basis @ factor, basis @ inverse)

    def invert_curvature(self, curvature: Floats) -> Floats:
        """Return the inverse of a curvature in z, as a (d, d) matrix in theta."""
        factor = self.estimate.to_theta @ self.factorize_curvature(curvature)[1]
        return factor @ factor.T

    def apply_sandwich(self, meat: Floats) -> Floats:
        """Return H^-1 meat H^-1, as a (d, d) matrix in theta."""
        factor = self.factorize_curvature(self.estimate.covariance_iterate.hessian)[1]
        bread = self.estimate.to_theta @ (factor @ factor.T) @ self.solver_to_loss_basis.T
        covariance = bread @ meat @ bread.T
        return (covariance + covariance.T) / 2

    def is_non_quadratic(self, variance_ratio: float, direction: Floats) -> bool:
        """Return whether the scores vary little along `direction` and the loss is not quadratic."""
        if variance_ratio >= 0.5 or self.estimate.status == "boundary":
            return False
        iterate = self.estimate.covariance_iterate
        z = np.linalg.solve(self.solver_to_loss_basis, direction)
        if float(z @ iterate.hessian @ z) <= 0 or self.estimate.is_at_bound.any():
            return False
        return not all(1 < increment < 6 for increment in compute_loss_increments(iterate, z))

    def build_leverage_correction(self) -> LeverageCorrection:
        """Return the leverage correction for scores in the loss's basis."""
        factor, inverse = self.factorize_curvature(self.estimate.covariance_iterate.information)
        dual = np.linalg.solve(
            self.solver_to_loss_basis.T, np.hstack([factor, self.constrained_basis])
        )
        rank = factor.shape[1]
        whitening = self.solver_to_loss_basis @ inverse
        return LeverageCorrection(whitening, dual[:, :rank], dual[:, rank:])

    def sum_score_products(self, units: AnySamplingUnits) -> Floats:
        """Return the sum of s_g s_g' over all units."""
        total = np.zeros((self.loss_dimension,) * 2)
        for partition in self._iter_partitions(units):
            for batch in self._iter_score_batches(*partition, with_information=False):
                total += _sum_outer_products(batch.scores, batch.multiplicities)
        return total

    def sum_corrected_score_products(
        self, units: AnySamplingUnits, leverage: LeverageCorrection
    ) -> tuple[Floats, Floats]:
        """Return the sum of c_g c_g', and the model-based variance of single-unit directions."""
        jackknife, model_based = np.zeros((2, self.loss_dimension, self.loss_dimension))
        factor = leverage.information_factor
        for evaluation, groups, multiplicities, shares in self._iter_partitions(units):
            if low_leverage := evaluation.sum_low_leverage_products(
                groups, multiplicities, shares, leverage.whitening_matrix
            ):
                products, remaining = low_leverage
                jackknife += factor @ products @ factor.T
                groups = groups.select_groups(remaining)
                multiplicities, shares = multiplicities[remaining], shares[remaining]
            for batch in self._iter_score_batches(
                evaluation, groups, multiplicities, shares, with_information=True
            ):
                assert batch.information is not None
                scores, model_rows = leverage.correct_scores(batch.scores, batch.information)
                jackknife += _sum_outer_products(scores, batch.multiplicities)
                if len(model_rows):
                    model_based += model_rows.T @ model_rows
        return jackknife, model_based

    def _iter_partitions(
        self, units: AnySamplingUnits
    ) -> Iterator[tuple[Evaluation, Groups, Floats, Floats]]:
        """Yield each partition's evaluation, groups, multiplicities and shares of all episodes."""
        data = self.estimate.problem.demonstrations
        for evaluation, local_units, shares in iter_partition_units(units, self.evaluation, data):
            yield evaluation, local_units.groups, local_units.multiplicities, shares

    def _iter_score_batches(
        self,
        evaluation: Evaluation,
        groups: Groups,
        multiplicities: Floats,
        shares: Floats,
        *,
        with_information: bool,
    ) -> Iterator[_ScoreBatch]:
        gradient, width = self.evaluation.gradient, max(self.loss_dimension, 8)
        if with_information:
            call_size = batch_size = max(_BATCH_ELEMENT_COUNT // width**2, 1)
        else:
            call_size = batch_size = max(_BATCH_ELEMENT_COUNT // width, width)
            if width > MAX_DENSE_PARAMETERS:  # each call costs a sweep of every feature
                call_size = max(_MATRIX_FREE_BATCH_ELEMENT_COUNT // width, 4 * width)
        for start in range(0, len(shares), call_size):
            scores, information = evaluation.compute_scores(
                groups.slice_groups(start, start + call_size), with_information=with_information
            )
            for offset in range(0, len(scores), batch_size):
                batch_scores = scores[offset : offset + batch_size]
                rows = slice(start + offset, start + offset + len(batch_scores))
                centered = batch_scores + shares[rows, None] * gradient
                yield _ScoreBatch(multiplicities[rows], centered, information)
