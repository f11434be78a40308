"""The errors of theta that are due to a fitted basis, and the split of its sampling variance."""

import numpy as np

from fastirl.base.fitted_basis import BasisErrors, get_basis_errors
from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import invert_hessian
from fastirl.inference.identification import Identification, format_selected_names
from fastirl.inference.refinement import ApproximationAssessment
from fastirl.utils.arrays import Floats


def add_basis_error(
    estimate: Estimate, mesh: ApproximationAssessment | None
) -> ApproximationAssessment | None:
    """Return the approximation error of any basis, with that of any `mesh` in the same pool."""
    errors = get_basis_errors(estimate.problem.model)
    if errors is None or (mesh and mesh.error_factor is None):
        return mesh
    if errors.fault:
        description = (
            f"{errors.fault} The estimates may be biased by an unknown amount, so their intervals "
            "are unbounded."
        )
        return ApproximationAssessment(None, False, description, "")
    inverse = invert_hessian(estimate)
    factor = inverse @ errors.basis_factor
    is_weak = errors.is_noise_dominated & Identification.from_estimate(estimate).determined
    is_weak &= inverse.diagonal() > 0  # a fixed coefficient has no error
    warning = ""
    if is_weak.any():
        names = format_selected_names(estimate.problem.model.names, is_weak)
        warning = (
            f"The transitions do not show clearly that actions affect {names}: noise in the "
            "continuation values may explain the apparent effect, so the interval is unbounded. "
            "Add episodes, or leave out a feature that no action changes."
        )
    if mesh is None or mesh.error_factor is None:
        return ApproximationAssessment(factor, True, "", warning, is_weak)
    return ApproximationAssessment(
        np.hstack([factor, mesh.error_factor]),
        mesh.is_converged,
        mesh.description,
        f"{mesh.warning} {warning}".strip(),
        is_weak,
    )


def compute_transition_shares(estimate: Estimate, errors: BasisErrors) -> Floats:
    """Return the share, (d,), of each coefficient's sampling variance that transitions cause."""
    inverse = invert_hessian(estimate)
    variances = np.maximum(np.diagonal(inverse @ errors.transition_variance @ inverse), 0.0)
    return variances / np.maximum(variances + inverse.diagonal(), 1e-300)
