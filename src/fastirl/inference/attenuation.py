"""The errors of estimated dynamics that their first-order variance omits.

They are the bias that remains after the attenuation correction, and the dependence of theta on
transitions that were observed too rarely to have a variance. Each is a shift of theta, whose square
is added to the covariance. A shift that is comparable to theta itself only bounds the error from
below, so the coefficients that it moves get no interval.
"""

from dataclasses import replace

import numpy as np

from fastirl.base.error_sources import NoiseProbing
from fastirl.estimation.attenuation import AttenuationCorrection, compute_gradient_bias
from fastirl.estimation.coordinates import to_solver_coordinates
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.inference.covariance import CovarianceEstimate, invert_hessian
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError, InputError

_BIAS_PROBE_COUNT = 8
# Shifts below this many standard errors of every coefficient are ignored.
_NEGLIGIBLE_SHIFT = 0.1
# An uncorrected bias above this many standard errors of some coefficient leaves no interval.
_MAX_UNCORRECTED_BIAS = 0.5
# A shift is comparable to theta above this ratio of their effects on the policy.
_MAX_RELATIVE_SHIFT = 0.5


def add_attenuation_error(
    estimate: Estimate, uncertainty: CovarianceEstimate, *, is_first_order: bool
) -> CovarianceEstimate:
    """Return `uncertainty` with the squared remaining bias, and without any weak direction.

    `is_first_order` is false for the bootstrap, whose draws include the noise of the Hessian.
    """
    if correction := estimate.correction:
        return _add_correction_error(correction, uncertainty, is_first_order=is_first_order)
    if not estimate.has_uncorrected_attenuation:
        return uncertainty
    gradient_bias = compute_gradient_bias(estimate.problem, estimate.theta, _BIAS_PROBE_COUNT)
    bias = invert_hessian(estimate) @ gradient_bias
    if _exceeds_errors(bias, uncertainty, _MAX_UNCORRECTED_BIAS).any():
        return _add_shifts(uncertainty, bias[:, None], np.eye(len(bias))[:, bias != 0])
    return _add_shifts(uncertainty, bias[:, None], np.zeros((len(bias), 0)))


def add_rare_transition_error(
    estimate: Estimate, uncertainty: CovarianceEstimate
) -> CovarianceEstimate:
    """Return `uncertainty` with the shifts of theta under the model's alternative dynamics."""
    if (probing := estimate.problem.model.get_capability(NoiseProbing)) is None:
        return uncertainty
    problem = estimate.problem.without_correction()
    theta = estimate.correction.uncorrected_theta if estimate.correction else estimate.theta
    initial_theta = None if estimate.status == "unbounded" else theta
    shifts, is_unbounded = [np.zeros(len(theta))], np.zeros(len(theta), bool)
    try:
        model_theta = theta[: len(problem.model.names)]
        for model in probing.iter_alternative_models(problem.demonstrations, model_theta):
            refit = estimate_parameters(replace(problem, model=model), initial_theta=initial_theta)
            shifts.append(shift := refit.theta - theta)
            if refit.status == "unbounded" or _is_comparable(estimate, shift, theta):
                is_unbounded |= _exceeds_errors(shift, uncertainty, 1.0)
    except FitError, InputError:  # some plausible dynamics have no estimate
        is_unbounded = uncertainty.covariance.diagonal() > 0
    if is_unbounded.any():
        note = (
            "Some are infinite, because the estimate depends strongly on transitions that were "
            "observed once or never: add episodes, use fewer states, or give a `structure`"
        )
    elif _exceeds_errors(np.array(shifts), uncertainty, _NEGLIGIBLE_SHIFT).any():
        note = "They allow for transitions that were observed once or never"
    else:
        return uncertainty
    directions = np.diag(is_unbounded * 1.0)[:, is_unbounded]
    uncertainty = _add_shifts(uncertainty, np.transpose(shifts), directions)
    return replace(uncertainty, description=f"{uncertainty.description}. {note}")


def _add_correction_error(
    correction: AttenuationCorrection, uncertainty: CovarianceEstimate, *, is_first_order: bool
) -> CovarianceEstimate:
    if is_first_order:
        transform = correction.error_transform
        covariance = transform @ uncertainty.covariance @ transform.T
        uncertainty = replace(uncertainty, covariance=(covariance + covariance.T) / 2)
    return _add_shifts(uncertainty, correction.residual_biases, correction.weak_directions)


def _add_shifts(
    uncertainty: CovarianceEstimate, shifts: Floats, directions: Floats
) -> CovarianceEstimate:
    """Add the squares of the (d, n) `shifts`, and make the (d, k) `directions` unavailable."""
    unavailable = uncertainty.unavailable_directions
    if directions.size:
        unavailable = directions if unavailable is None else np.hstack([unavailable, directions])
    covariance = uncertainty.covariance + shifts @ shifts.T
    return replace(uncertainty, covariance=covariance, unavailable_directions=unavailable)


def _exceeds_errors(shift: Floats, uncertainty: CovarianceEstimate, multiple: float) -> Bools:
    """Return where `shift`, (..., d), is more than `multiple` standard errors."""
    return shift**2 > multiple**2 * np.maximum(uncertainty.covariance.diagonal(), 0.0)


def _is_comparable(estimate: Estimate, shift: Floats, theta: Floats) -> bool:
    """Return whether `shift` is comparable to `theta`, in the metric of the information."""
    vectors = np.column_stack([shift, theta])
    z = to_solver_coordinates(vectors, estimate.rank_analysis, estimate.objective)
    shift_square, theta_square = np.sum(z * (estimate.covariance_iterate.information @ z), axis=0)
    return bool(shift_square > _MAX_RELATIVE_SHIFT**2 * theta_square)
