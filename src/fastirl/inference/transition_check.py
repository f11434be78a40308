"""Rejection of a fit whose dynamics contradict the observed transitions.

One Newton step converts a change g in the gradient to a shift -H^-1 g in theta. A fit is rejected
only if a coefficient's shift is both statistically significant and larger than its standard error.
That test is strict, so a shift with weaker evidence is added to the approximation error.
"""

from dataclasses import replace

import numpy as np

from fastirl.base.transition_check import TransitionCheck, TransitionMismatch
from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import compute_robust_covariance, invert_hessian
from fastirl.inference.identification import find_determined_coefficients
from fastirl.inference.intervals import compute_critical_value
from fastirl.inference.refinement import APPROXIMATION_TOLERANCE, ApproximationAssessment
from fastirl.utils.exceptions import InputError

# The probability of rejecting correct dynamics, divided among all tests (Bonferroni).
_SIGNIFICANCE_LEVEL = 1e-4
# The largest accepted shift, in sampling standard errors.
_MAX_SHIFT = 1.0
# The probability of widening the intervals under correct dynamics.
_WIDENING_LEVEL = 0.1


def check_transitions(
    estimate: Estimate, approximation: ApproximationAssessment | None
) -> ApproximationAssessment | None:
    """Return `approximation` with any suspected shift; raise `InputError` for a clear one."""
    parameter_count, estimate = len(estimate.theta), estimate.reward_estimate
    problem = estimate.problem
    if (check := problem.model.get_capability(TransitionCheck)) is None:
        return approximation
    mismatches = check.estimate_transition_mismatches(
        problem.demonstrations, problem.method, estimate.theta
    )
    if not mismatches:
        return approximation
    errors = np.sqrt(np.maximum(compute_robust_covariance(estimate).covariance.diagonal(), 0.0))
    (indices,) = np.nonzero(find_determined_coefficients(estimate) & (errors > 0))
    inverse = invert_hessian(estimate)
    rows = inverse[indices] / errors[indices, None]

    def find_shift(mismatch: TransitionMismatch, significance: float) -> tuple[float, str]:
        """Return the largest significant shift, in standard errors, and a sentence on it."""
        shifts = np.abs(rows @ mismatch.gradient_change)
        variances = ((rows @ mismatch.covariances) * rows).sum(axis=2).max(axis=0, initial=0.0)
        level = 1 - significance / len(errors)
        critical_value = compute_critical_value(level, max(mismatch.unit_count - 1, 1))
        shifts[shifts <= critical_value * np.sqrt(variances)] = 0.0
        if not shifts.any():
            return 0.0, ""
        name = problem.model.names[indices[shifts.argmax()]]
        return shifts.max(), (
            f"To first order, that shifts the coefficient of {name!r} by {shifts.max():.1f} "
            "standard errors."
        )

    for mismatch in mismatches:
        size, text = find_shift(mismatch, _SIGNIFICANCE_LEVEL / len(mismatches))
        if size > _MAX_SHIFT:
            raise InputError(f"{mismatch.cause} {text} {mismatch.remedy}")
    precise = [mismatch for mismatch in mismatches if mismatch.is_precise]
    for mismatch in precise:
        size, text = find_shift(mismatch, _WIDENING_LEVEL / len(precise))
        if (
            size > APPROXIMATION_TOLERANCE
            and approximation
            and approximation.error_factor is not None
        ):
            shift = np.pad(inverse @ mismatch.gradient_change, (0, parameter_count - len(errors)))
            approximation = replace(
                approximation,
                error_factor=np.column_stack([approximation.error_factor, shift]),
                description=(
                    f"{approximation.description} The observed transitions suggest, but do not "
                    f"prove, that the simulator is inexact. {text} The approximation error "
                    "includes that shift."
                ),
            )
    return approximation
