"""Wald, score and likelihood-ratio tests of k linear restrictions R @ theta = r.

With covariance V, the Wald statistic is (R theta - r)' (R V R')^-1 (R theta - r), which is referred
to Hotelling's T-squared distribution. Under misspecification, twice the log-likelihood ratio tends
to a sum of chi-squares, weighted by the eigenvalues of (R H^-1 R')^-1 R V R' for the Hessian H. Its
p-value uses Satterthwaite's approximation.

The score test is the Wald test of one Newton step from the restricted estimate, with V computed
there, so it is as robust as V.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc, fdtrc

from fastirl.estimation.coordinates import compute_information_norms
from fastirl.estimation.discount_search import build_profiler, limit_discount
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.inference.covariance import (
    CovarianceEstimate,
    factorize_inverse_hessian,
    invert_hessian,
)
from fastirl.inference.identification import Identification
from fastirl.inference.restrictions import RestrictionsLike, parse_restrictions
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import InsufficientMemoryError


@dataclass(frozen=True)
class RestrictionTest:
    """The result of `Fit.wald_test`, `Fit.score_test` or `Fit.likelihood_ratio_test`."""

    kind: str
    """"Wald", "Score" or "Likelihood-ratio"."""
    restrictions: tuple[str, ...]
    """The equations of the null hypothesis."""
    statistic: float
    """The test statistic, on the scale of a chi-squared variable."""
    freedom: int
    """The degrees of freedom: the number of restrictions."""
    p_value: float
    """For the null hypothesis that all the restrictions hold."""
    basis: str
    """The assumptions of the p-value."""

    def __str__(self) -> str:
        return (
            f"{self.kind} test of {', '.join(self.restrictions)}: statistic {self.statistic:.4g}, "
            f"p = {self.p_value:.3g}.\n{self.basis}"
        )


def run_wald_test(
    estimate: Estimate, uncertainty: CovarianceEstimate, restrictions: RestrictionsLike
) -> RestrictionTest:
    """Implement `Fit.wald_test`."""
    matrix, values, equations = _validate_restrictions(estimate, restrictions)
    is_divergent = _find_divergent_rows(estimate, matrix)
    if is_divergent.any():
        raise InputError(
            f"{equations[is_divergent.argmax()]} involves a coefficient with no finite estimate, "
            "so it has no standard error. Use the likelihood-ratio test."
        )
    test = _test_residuals("Wald", equations, matrix, matrix @ estimate.theta - values, uncertainty)
    return _adjust_for_bound(test, estimate, matrix, values, estimate.theta)


def run_score_test(
    estimate: Estimate,
    compute_uncertainty: Callable[[Estimate], CovarianceEstimate],
    restrictions: RestrictionsLike | None,
) -> RestrictionTest:
    """Implement `Fit.score_test`."""
    _check_likelihood(estimate, "score")
    problem, restricted = estimate.problem, estimate
    if restrictions is None:
        if not (restrictions := problem.constraints.fixed):
            raise InputError("This fit has no `fixed` coefficient to test. Give restrictions.")
        problem = replace(problem, constraints=replace(problem.constraints, fixed=frozendict()))
        problem = limit_discount(problem) if problem.estimates_discount else problem
        if estimate.correction:
            estimate = estimate_parameters(problem, initial_theta=estimate.theta)
    elif not estimate.correction:
        restricted = _estimate_restricted(
            estimate, *_validate_restrictions(estimate, restrictions)[:2]
        )
    if estimate.correction:  # its objective is quadratic, so the two tests coincide
        return replace(
            run_wald_test(estimate, compute_uncertainty(estimate), restrictions), kind="Score"
        )

    record = replace(restricted.to_record(), correction=None)
    point = replace(Estimate.from_record(problem, record), is_restricted=True)
    matrix, values, equations = _validate_restrictions(point, restrictions)
    factor = factorize_inverse_hessian(point)
    step = -point.to_theta @ factor @ (point.iterate.gradient @ factor)
    test = _test_residuals("Score", equations, matrix, matrix @ step, compute_uncertainty(point))
    return _adjust_for_bound(test, point, matrix, values, point.theta + step)


def _test_residuals(
    kind: str,
    equations: tuple[str, ...],
    matrix: Floats,
    residuals: Floats,
    uncertainty: CovarianceEstimate,
) -> RestrictionTest:
    """Test whether `residuals`, an estimate of R @ theta - r, are 0."""
    covariance = _compute_restriction_covariance(matrix, uncertainty)
    errors = np.sqrt(covariance.diagonal())
    residuals = residuals / errors
    statistic = float(residuals @ np.linalg.solve(covariance / np.outer(errors, errors), residuals))
    count, degrees_of_freedom = len(matrix), uncertainty.degrees_of_freedom
    # For one restriction, Hotelling's T-squared is the summary's t test.
    scaled_statistic = statistic * (1 - (count - 1) / degrees_of_freedom)
    p_value = _compute_tail_probability(scaled_statistic, count, degrees_of_freedom - count + 1)
    basis = f"Standard errors are {uncertainty.description}."
    return RestrictionTest(kind, equations, statistic, count, p_value, basis)


def run_likelihood_ratio_test(
    estimate: Estimate, uncertainty: CovarianceEstimate, restrictions: RestrictionsLike
) -> RestrictionTest:
    """Implement `Fit.likelihood_ratio_test`."""
    _check_likelihood(estimate, "likelihood-ratio")
    matrix, values, equations = _validate_restrictions(estimate, restrictions)
    statistic, count = _compute_likelihood_ratio(estimate, matrix, values), len(matrix)

    if _find_divergent_rows(estimate, matrix).any():
        data = estimate.problem.demonstrations
        design_effect = data.design_effect if data.weight_type == "sampling" else 1.0
        p_value = _compute_tail_probability(statistic / design_effect, count, np.inf)
        basis = "There is no finite estimate for robust errors, so this assumes a correct model."
    else:
        model_covariance = matrix @ invert_hessian(estimate) @ matrix.T
        covariance = _compute_restriction_covariance(matrix, uncertainty)
        weights = eigh(covariance, model_covariance, eigvals_only=True)
        effective_count = weights.sum() ** 2 / (weights @ weights)
        p_value = _compute_tail_probability(
            statistic * effective_count / weights.sum(),
            effective_count,
            effective_count * uncertainty.degrees_of_freedom,
        )
        basis = f"Scaled by {1 / weights.mean():.3g} for errors that are {uncertainty.description}."
    test = RestrictionTest("Likelihood-ratio", equations, statistic, count, p_value, basis)
    return _adjust_for_bound(test, estimate, matrix, values, estimate.theta)


def _compute_likelihood_ratio(estimate: Estimate, matrix: Floats, values: Floats) -> float:
    """Return twice the increase of the objective under matrix @ theta = values."""
    correction = estimate.correction
    if correction and estimate.problem.estimates_discount and not matrix[:, :-1].any():
        # The likelihood is far from quadratic in the discount, so this takes the corrected profile.
        profile = build_profiler(estimate)
        values = profile.compute_log_likelihoods([float(values[0] / matrix[0, -1])])
        return 2 * (max(profile.log_likelihoods.values()) - float(values[0]))
    if correction and not _find_divergent_rows(estimate, matrix).any():
        # The corrected objective is a quadratic expansion around the estimate.
        residuals = matrix @ estimate.theta - values
        covariance = matrix @ invert_hessian(estimate) @ matrix.T
        return float(residuals @ np.linalg.solve(covariance, residuals))
    minimum = correction.uncorrected_value if correction else estimate.optimum.value
    try:
        restricted = _estimate_restricted(estimate, matrix, values)
    except InsufficientMemoryError:
        raise
    except InputError:  # no theta within the bounds satisfies them with a finite value
        return np.inf
    return max(2 * (restricted.optimum.value - minimum), 0.0)


def _estimate_restricted(estimate: Estimate, matrix: Floats, values: Floats) -> Estimate:
    """Return the maximum likelihood estimate subject to matrix @ theta = values."""
    problem = estimate.problem.without_correction()
    constraints = replace(problem.constraints, equations=(matrix, values))
    problem = replace(problem, constraints=constraints, radius=None)
    # The search for a discount refits at known discounts, where the equations have another width.
    initial_theta = estimate.theta if problem.estimates_discount else None
    return estimate_parameters(problem, initial_theta=initial_theta)


def _check_likelihood(estimate: Estimate, test_name: str) -> None:
    problem = estimate.problem
    has_radius = estimate.status == "boundary" and problem.radius is not None
    if not problem.estimator.is_likelihood or problem.penalty or has_radius:
        raise InputError(
            f"A {test_name} test needs unregularized maxima of the likelihood. Fit with "
            "method='mle' and no `penalty` or `radius`, or use the Wald test."
        )


def _adjust_for_bound(
    test: RestrictionTest, estimate: Estimate, matrix: Floats, values: Floats, theta: Floats
) -> RestrictionTest:
    """Make the test one-sided if its only restriction puts a coefficient at one of its bounds."""
    (indices,) = np.nonzero(matrix.any(axis=0))
    if len(indices) > 1:
        return test
    value, limits = values[0] / matrix[0, indices[0]], estimate.problem.limits[indices[0]]
    if value not in limits:
        return test
    is_inward = theta[indices[0]] > value if value == limits[0] else theta[indices[0]] < value
    basis = f"{test.basis} The value is a bound, so the test is one-sided."
    return replace(test, p_value=test.p_value / 2 if is_inward else 1.0, basis=basis)


def _validate_restrictions(
    estimate: Estimate, restrictions: RestrictionsLike
) -> tuple[Floats, Floats, tuple[str, ...]]:
    """Return R, r and each row as text; raise `InputError` unless the data can test them."""
    if estimate.problem.demonstrations.is_population:
        raise InputError(
            "A known policy gives population data: its theta is exact, with nothing to test."
        )
    identification = Identification.from_estimate(estimate)
    matrix, values = parse_restrictions(restrictions, identification.names)
    for name in estimate.problem.constraints.fixed.keys() & identification.names:
        if matrix[:, identification.names.index(name)].any():
            raise InputError(
                f"{name!r} is fixed in this fit. Test its value with `score_test()`, or fit "
                "without fixing it."
            )
    scaled = matrix / compute_information_norms(estimate.rank_analysis)
    norms = np.linalg.norm(scaled, axis=1, keepdims=True)
    if not norms.all() or np.linalg.matrix_rank(scaled / norms, 1e-10) < len(matrix):
        raise InputError(
            "One restriction names no coefficient, or repeats or contradicts the others. Remove it."
        )
    equations = tuple(
        f"{identification.format_combination(row)} = {value + 0:g}"
        for row, value in zip(matrix, values, strict=True)
    )
    null_spaces = identification.structural_null_space, identification.sample_null_space
    is_unidentified = _has_component_along(matrix, np.column_stack(null_spaces))
    if is_unidentified.any():
        raise InputError(
            f"{equations[is_unidentified.argmax()]} cannot be tested, because the data do not "
            "identify its left side. Test the combinations that the summary lists as determined."
        )
    return matrix, values, equations


def _find_divergent_rows(estimate: Estimate, matrix: Floats) -> Bools:
    """Return which rows of R involve a direction with no finite estimate."""
    return _has_component_along(matrix, Identification.from_estimate(estimate).divergent_directions)


def _has_component_along(matrix: Floats, directions: Floats) -> Bools:
    """Return which rows are not orthogonal to the directions, beyond rounding to four digits."""
    is_nonzero = np.abs(matrix @ directions) > 1e-3 * np.abs(matrix) @ np.abs(directions)
    return is_nonzero.sum(axis=1) > 0


def _compute_restriction_covariance(matrix: Floats, uncertainty: CovarianceEstimate) -> Floats:
    """Return R V R', or raise `InputError` if it is singular or unavailable."""
    covariance = matrix @ uncertainty.covariance @ matrix.T
    errors = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    unavailable = uncertainty.unavailable_directions
    is_available = unavailable is None or not (matrix @ unavailable).any()
    if is_available and errors.all() and uncertainty.degrees_of_freedom >= len(matrix):
        correlation = covariance / np.outer(errors, errors)
        if np.linalg.eigvalsh(correlation)[0] > 1e-12:
            return covariance
    raise InputError(
        f"The standard errors cannot support this test; they are {uncertainty.description}. Test "
        "fewer restrictions, add episodes, or remove an active `radius`."
    )


def _compute_tail_probability(statistic: float, count: float, degrees_of_freedom: float) -> float:
    """Return the p-value of a chi-square(count) statistic whose scale may be estimated."""
    if degrees_of_freedom == np.inf:
        return float(chdtrc(count, statistic))
    return float(fdtrc(count, degrees_of_freedom, statistic / count))
