"""Fits on successively finer meshes, and the discretization error of the last one.

As in Richardson extrapolation, further changes of the estimate are taken to form a geometric series
with ratio r, so the remaining error is r / (1 - r) times the last change. A model whose error has
no known order, such as a regression basis, estimates the error g of its gradient instead. The error
of the estimate then combines H^-1 g with half of the last change.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastirl.base.error_sources import MeshAssessment, Refinement
from fastirl.estimation.checkpoint import Checkpoint
from fastirl.estimation.discount_search import find_estimate
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.problem import Problem
from fastirl.inference.covariance import (
    CovarianceEstimate,
    compute_robust_covariance,
    invert_hessian,
)
from fastirl.inference.identification import Identification
from fastirl.optimize.newton import Termination
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError

APPROXIMATION_TOLERANCE = 0.25
"""The acceptable approximation error, in standard errors."""
# If a change exceeds this fraction of the previous one, the estimates are not converging.
_MAX_CONTRACTION_RATE = 0.8
_NO_MINIMUM_MESSAGE = "the loss has no minimum, and a coarse approximation alone can cause that"


@dataclass(frozen=True)
class ApproximationAssessment:
    """The error of an estimate that is due to discretization."""

    error_factor: Floats | None
    """(d, k): the error of a combination c is the norm of c @ error_factor. None if unknown."""
    is_converged: bool
    """Whether the error is below `APPROXIMATION_TOLERANCE`."""
    description: str
    warning: str
    """The model's remark on its last mesh, if it has one."""
    is_unavailable: Bools | None = None
    """(d,): the coefficients that have no interval, although `error_factor` is known."""

    def drop_discount(self) -> ApproximationAssessment:
        """Return the assessment of the coefficients before an estimated discount."""
        return (
            self
            if self.error_factor is None
            else replace(self, error_factor=self.error_factor[:-1])
        )

    def inflate_covariance(self, sampling: CovarianceEstimate) -> CovarianceEstimate:
        """Return the `sampling` covariance plus that of the approximation."""
        if self.error_factor is None:
            return replace(
                sampling,
                description="not available, because the approximation error is unknown",
                unavailable_directions=np.eye(len(sampling.covariance)),
            )
        if self.is_unavailable is not None and self.is_unavailable.any():
            directions = np.eye(len(self.is_unavailable))[:, self.is_unavailable]
            if sampling.unavailable_directions is not None:
                directions = np.hstack([sampling.unavailable_directions, directions])
            sampling = replace(sampling, unavailable_directions=directions)
        return replace(
            sampling,
            covariance=sampling.covariance + self.error_factor @ self.error_factor.T,
            description=f"{sampling.description}, widened by the approximation error",
        )


class _MeshEstimate(NamedTuple):
    """The estimate on one mesh."""

    spacing: float
    theta: Floats


class _PreviousFit(NamedTuple):
    """The last fit on a basis, which is the result if the solver fails on the next one."""

    problem: Problem
    theta: Floats
    approximation: ApproximationAssessment

    @property
    def has_known_error(self) -> bool:
        return self.approximation.error_factor is not None

    def restore(self, on_step: Callable[[], object]) -> tuple[Estimate, ApproximationAssessment]:
        estimate = find_estimate(self.problem, initial_theta=self.theta, on_step=on_step)
        remark = "The solver failed on a larger basis."
        return estimate, replace(self.approximation, warning=remark)


def estimate_with_refinement(
    problem: Problem, on_step: Callable[[], object], checkpoint: Checkpoint | None = None
) -> tuple[Estimate, ApproximationAssessment | None]:
    """Call `find_estimate`; for a model with a mesh, repeatedly until theta is stable."""
    if (refinement := problem.model.get_capability(Refinement)) is None:
        return find_estimate(problem, on_step=on_step, checkpoint=checkpoint), None
    data = problem.demonstrations
    model, initial_theta = refinement.build_initial_mesh(data), None
    history: list[_MeshEstimate] = []  # the last three consecutive meshes without a fault
    previous: _PreviousFit | None = None
    is_minmax = can_borrow_mesh = not problem.estimator.is_likelihood
    while True:
        refinement = model.require_capability(Refinement)
        try:
            estimate = find_estimate(
                replace(problem, model=model),
                initial_theta=initial_theta,
                on_step=on_step,
                checkpoint=checkpoint,
            )
        except FitError as error:
            estimate = error
        if isinstance(estimate, FitError) or estimate.termination is not Termination.CONVERGED:
            if refinement.needs_estimate and previous and previous.has_known_error:
                return previous.restore(on_step)
            if refinement.needs_estimate and can_borrow_mesh:
                # Min-Max may have no minimum on a poor basis, so use the likelihood's last one.
                likelihood_problem = replace(problem, method="mle")
                model = estimate_with_refinement(likelihood_problem, on_step)[0].problem.model
                initial_theta, previous, can_borrow_mesh = None, None, False
                continue
        if isinstance(estimate, FitError):
            model, initial_theta, history = refinement.assess_mesh(data, None).next_model, None, []
            if model is None and previous and refinement.needs_estimate:
                return previous.restore(on_step)
            if model is None:
                raise estimate
            continue
        problem, fitted = estimate.problem, estimate.reward_estimate
        refinement = fitted.problem.model.require_capability(Refinement)
        if estimate.optimum.termination is Termination.CONVERGED:
            mesh = refinement.assess_mesh(data, fitted.theta)
        elif refinement.needs_estimate and is_minmax:
            mesh = MeshAssessment(None, 0.0, _NO_MINIMUM_MESSAGE)
        else:  # the loss may be unbounded only because this mesh cannot match the data
            mesh = refinement.assess_mesh(data, None)._replace(fault=_NO_MINIMUM_MESSAGE)
        history = [] if mesh.fault else [*history[-2:], _MeshEstimate(mesh.spacing, estimate.theta)]
        approximation = None
        if not mesh.fault and (previous or mesh.next_model is None):
            previous_theta = previous.theta if previous else estimate.theta
            approximation = _propagate_gradient_error(estimate, previous_theta, mesh)
        approximation = approximation or _extrapolate_error(estimate, history, mesh)
        if mesh.next_model is None or (approximation.is_converged and refinement.is_adaptive):
            return estimate, approximation
        if refinement.needs_estimate:
            previous = _PreviousFit(problem, estimate.theta, approximation)
        initial_theta = None if estimate.status == "unbounded" else estimate.theta
        model = mesh.next_model
        del estimate, fitted  # their tables would double the memory that the next fit needs


def _propagate_gradient_error(
    estimate: Estimate, previous_theta: Floats, mesh: MeshAssessment
) -> ApproximationAssessment | None:
    """Return the error from the model's own estimate for its gradient; None if it has none."""
    fitted, problem = estimate.reward_estimate, estimate.reward_estimate.problem
    gradient_error = problem.model.require_capability(Refinement).estimate_gradient_error(
        problem.demonstrations, problem.method, fitted.theta
    )
    if gradient_error is None:
        return None
    factor = invert_hessian(fitted) @ gradient_error
    if estimate.problem.estimates_discount:
        # The discount is taken to err by as many standard errors as the worst coefficient.
        size = np.linalg.norm(_compute_standardized_combinations(fitted) @ factor, axis=1).max(
            initial=0.0
        )
        covariances = compute_robust_covariance(estimate).covariance[-1]
        deviation = size * covariances / np.sqrt(max(covariances[-1], 1e-300))
        factor = np.column_stack([np.pad(factor, [(0, 1), (0, 0)]), deviation])
    factor = np.column_stack([factor, (estimate.theta - previous_theta) / 2])
    rows = _compute_standardized_combinations(estimate)
    return _assess_error(estimate, factor, rows, "its Bellman residuals", mesh)


def _format_limit(estimate: Estimate) -> tuple[str, str]:
    """Return what ended the refinement, and the remedy."""
    is_adaptive = estimate.problem.model.require_capability(Refinement).is_adaptive
    limit = "The budget ran out" if is_adaptive else "The resolution is too low"
    return limit, f"Raise `{'budget' if is_adaptive else 'resolution'}`, or narrow the bounds."


def _extrapolate_error(
    estimate: Estimate, history: list[_MeshEstimate], mesh: MeshAssessment
) -> ApproximationAssessment:
    """Extrapolate the error of the last of three estimates from the changes between them."""
    limit, remedy = _format_limit(estimate)

    def report_unknown_error(cause: str) -> ApproximationAssessment:
        description = (
            f"{limit}: {cause}. The estimates may be biased by an unknown amount, so they have no "
            f"intervals. {remedy}"
        )
        return ApproximationAssessment(None, False, description, mesh.remark)

    if len(history) < 3:
        return report_unknown_error(mesh.fault or "there were too few approximations to compare")
    coarse, medium, fine = history
    previous_change, change = medium.theta - coarse.theta, fine.theta - medium.theta
    rows = _compute_standardized_combinations(estimate)
    if not len(rows):
        description = "There is no sampling error to compare the approximation error with."
        factor = np.column_stack([change, previous_change])
        return ApproximationAssessment(factor, True, description, mesh.remark)

    previous_shift, shift = rows @ previous_change, rows @ change
    observed_rate = shift @ previous_shift / max(np.sum(previous_shift**2), 1e-300)
    if observed_rate > _MAX_CONTRACTION_RATE and np.abs(shift).max() > 1:
        return report_unknown_error(
            "finer approximations still move the estimates as much as coarser ones did"
        )
    # Use the slower of the theoretical and the observed rate.
    theoretical_rate = (fine.spacing / medium.spacing) ** 2
    rate = max(theoretical_rate, min(observed_rate, _MAX_CONTRACTION_RATE), 0.5)
    # Two estimates can agree by chance, so the previous change contributes too.
    factor = np.column_stack([change, previous_change / 5]) * rate / (1 - rate)
    return _assess_error(estimate, factor, rows, "extrapolation from two coarser ones", mesh)


def _assess_error(
    estimate: Estimate, factor: Floats, rows: Floats, source: str, mesh: MeshAssessment
) -> ApproximationAssessment:
    """Compare the error `factor`, (d, k), with the tolerance, along (m, d) standardized `rows`."""
    limit, remedy = _format_limit(estimate)
    max_error = np.linalg.norm(rows @ factor, axis=1).max(initial=0.0)
    description = (
        f"The approximation may move a coefficient by {max_error:.2f} of its sampling error, by "
        f"{source}."
    )
    if max_error >= APPROXIMATION_TOLERANCE:
        # Above the tolerance, the estimates may not yet be converging at the assumed rate.
        factor = 2 * factor
        description = (
            f"{limit}: the approximation may move a coefficient by {2 * max_error:.2f} of its "
            f"sampling error, and the tolerance is {APPROXIMATION_TOLERANCE}. The intervals are "
            f"widened accordingly. {remedy}"
        )
    is_converged = bool(max_error < APPROXIMATION_TOLERANCE)
    return ApproximationAssessment(factor, is_converged, description, mesh.remark)


def _compute_standardized_combinations(estimate: Estimate) -> Floats:
    """Return the determined combinations, (m, d), each divided by its positive standard error."""
    identification = Identification.from_estimate(estimate)
    covariance = compute_robust_covariance(estimate).covariance
    coefficient_rows = np.eye(len(estimate.theta))[identification.determined]
    rows = np.vstack([coefficient_rows, identification.combinations])
    errors = np.sqrt(np.einsum("ij,jk,ik->i", rows, covariance, rows))
    return rows[errors > 0] / errors[errors > 0, None]
