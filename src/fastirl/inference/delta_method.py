"""The delta method for a function f of theta, with a test of whether the data determine f.

For a covariance R R' and the Jacobian J of f, the standard errors are the row norms of J R. A value
is undetermined if it changes along an undetermined direction of theta. That test takes long steps,
because symmetry or saturation can make a derivative vanish where the value is not constant.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import lapack

from fastirl.base.loss import MAX_DENSE_PARAMETERS
from fastirl.base.prediction import Jvp, ValueRange
from fastirl.estimation.coordinates import compute_information_norms
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.identification import DEGENERATE_STATUSES
from fastirl.inference.covariance import CovarianceEstimate
from fastirl.inference.identification import Identification
from fastirl.utils.arrays import Bools, Floats

type ThetaFunction = Callable[[Floats], Floats]
"""Maps theta, (d,), to n values."""

# Central differences over this many standard errors are accurate to about six digits.
_FINITE_DIFFERENCE_STEP = 1e-3
# A change is negligible below these fractions of a value's standard error and of its magnitude.
_STANDARD_ERROR_TOLERANCE, _RELATIVE_TOLERANCE = 1e-5, 1e-9
# Replaces the first of those for directions that the solver found, which are less accurate.
_INEXACT_DIRECTION_TOLERANCE = 1e-3
# The lengths of the steps along an undetermined direction, in nats per decision.
_PERTURBATION_LENGTHS = (7.0, -20.0)
_MAX_PERTURBATION_GROUPS = 8


@dataclass(frozen=True)
class DeltaMethodResult:
    """n values with their standard errors."""

    values: Floats
    standard_errors: Floats
    """(n,): infinite where a value is undetermined or its error is unavailable."""
    is_undetermined: Bools
    undetermined_directions: Floats
    """(d, k): undetermined directions of theta, some of which change the undetermined values."""


def apply_delta_method(
    estimate: Estimate,
    identification: Identification,
    uncertainty: CovarianceEstimate,
    function: ThetaFunction,
    *,
    values: Floats,
    get_feature_scale: Callable[[int], float],
    jvp: Jvp | None = None,
    deviations: Iterable[Floats] | None = None,
    is_table: bool = False,
) -> DeltaMethodResult:
    """Compute the standard errors of a function of theta, and find its undetermined values.

    Parameters
    ----------
    estimate, identification, uncertainty
        The fit.
    function : callable
        Maps theta, (d,), to n values.
    values : (n,) array
        The function at the estimate.
    get_feature_scale : callable
        Returns the maximum magnitude of feature j in nats, or 0 if that is unknown. It sets the
        step length for a coefficient that has no information.
    jvp : callable, optional
        The function's Jacobian-vector product. By default, central differences.
    deviations : iterable of (n,) arrays, optional
        The independent errors of the values, if theta is not their only source.
    is_table : bool
        Whether the values are a model's table: they then share their units and rounding error,
        and NaN means a missing value.

    Returns
    -------
    DeltaMethodResult
    """
    jvp = jvp or partial(iter_central_differences, function, estimate.theta)
    variances = np.zeros(len(values))
    if deviations is None:
        deviations = jvp(factorize_covariance(uncertainty.covariance))
    for deviation in deviations:
        variances += deviation * deviation
    is_missing = np.isnan(values) & is_table
    errors = np.where(is_missing, np.nan, np.sqrt(variances))

    def exceeds_noise(change: Floats, tolerance: float, new_values: Floats | float = 0.0) -> Bools:
        sizes = np.fmax(np.abs(values), np.abs(np.nan_to_num(new_values, posinf=0.0, neginf=0.0)))
        rounding = _RELATIVE_TOLERANCE * (sizes.max(initial=0.0) if is_table else sizes)
        return ~(np.abs(change) <= tolerance * errors + rounding) & ~is_missing

    scales = compute_information_norms(estimate.rank_analysis)[:, None]
    for j in np.flatnonzero(estimate.rank_analysis.is_null_coordinate):
        scales[j] = (get_feature_scale(int(j)) or 1.0) * np.sqrt(estimate.objective.decision_count)
    is_inexact = identification.divergent_directions.size
    tolerance = _INEXACT_DIRECTION_TOLERANCE if is_inexact else _STANDARD_ERROR_TOLERANCE
    global_null, local_null = _split_sample_null_space(estimate, identification)
    directions = np.column_stack(
        [identification.structural_null_space, global_null, identification.divergent_directions]
    )
    is_undetermined = np.zeros(len(values), bool)
    causes: list[Floats] = [np.zeros((len(scales), 0))]
    for group, step in _iter_perturbations(estimate, directions, scales):
        new_values = _evaluate_with_backtracking(function, estimate.theta, step)
        is_changed = exceeds_noise(new_values - values, tolerance, new_values)
        if (is_changed & ~is_undetermined).any() or (is_changed.any() and group.shape[1] == 1):
            causes.append(group)
        is_undetermined |= is_changed
    # A local null direction is tangent to a curved level set, which a long step would leave.
    derivatives = jvp(_normalize_directions(local_null, scales))
    for direction, derivative in zip(local_null.T, derivatives, strict=True):
        if (is_changed := exceeds_noise(derivative, _INEXACT_DIRECTION_TOLERANCE)).any():
            causes.append(direction[:, None])
            is_undetermined |= is_changed

    is_unavailable = is_undetermined.copy()
    if uncertainty.unavailable_directions is not None:
        for derivative in jvp(_normalize_directions(uncertainty.unavailable_directions, scales)):
            is_unavailable |= exceeds_noise(derivative, _STANDARD_ERROR_TOLERANCE)
    errors[is_unavailable] = np.inf
    return DeltaMethodResult(values, errors, is_undetermined, np.column_stack(causes))


def iter_central_differences(
    function: ThetaFunction, theta: Floats, directions: Floats
) -> Iterator[Floats]:
    """Yield the derivative along each of the (d, k) `directions`, each about one error long."""
    for direction in directions.T:
        step = _FINITE_DIFFERENCE_STEP * direction
        yield (function(theta + step) - function(theta - step)) / (2 * _FINITE_DIFFERENCE_STEP)


def factorize_covariance(covariance: Floats) -> Floats:
    """Return R, (d, rank), with R @ R.T = covariance. The rank does not depend on the units."""
    errors = np.sqrt(np.maximum(covariance.diagonal(), 0.0))
    scales = np.where(errors > 0, errors, 1.0)
    correlation = covariance / np.outer(scales, scales)
    if len(errors) > MAX_DENSE_PARAMETERS:  # a pivoted Cholesky factorization is 20 times faster
        factor, pivots, rank, _ = lapack.dpstrf(correlation.T, lower=True, overwrite_a=True)  # ty: ignore[missing-attribute]
        return errors[:, None] * np.tril(factor[:, :rank])[np.argsort(pivots)]
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    is_positive = eigenvalues > 1e-15
    return errors[:, None] * eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])


def compute_confidence_interval(
    values: Floats, errors: Floats, critical_value: float, value_range: ValueRange
) -> tuple[Floats, Floats]:
    """Return the limits, each (n,): symmetric on the linear, log or logit scale of the range."""
    if value_range == "real":
        return values - critical_value * errors, values + critical_value * errors
    is_probability = value_range == "probability"
    complements = np.maximum(1 - values, 0.0) if is_probability else 1.0
    # At an end of the range, or within rounding error of it, the interval has zero width.
    derivatives = values * complements
    link_errors = np.divide(
        errors, derivatives, out=np.zeros(len(values)), where=derivatives > 1e-300
    )
    factors = np.exp(np.minimum(critical_value * link_errors, 600.0))
    lower, upper = values / factors, values * factors
    if is_probability:
        lower /= lower + complements
        upper /= upper + complements
    is_infinite = errors == np.inf
    lower[is_infinite], upper[is_infinite] = 0.0, 1.0 if is_probability else np.inf
    return lower, upper


def _split_sample_null_space(
    estimate: Estimate, identification: Identification
) -> tuple[Floats, Floats]:
    """Return the sample null directions that hold at every theta, and those that are local."""
    directions = identification.sample_null_space
    global_count = directions.shape[1]
    if estimate.status in ("converged", *DEGENERATE_STATUSES):
        global_count -= estimate.optimum.zero_curvature_directions.shape[1]
    return directions[:, :global_count], directions[:, global_count:]


def _normalize_directions(directions: Floats, scales: Floats) -> Floats:
    return directions / np.linalg.norm(directions * scales, axis=0)


def _iter_perturbations(
    estimate: Estimate, directions: Floats, scales: Floats
) -> Iterator[tuple[Floats, Floats]]:
    """Yield groups of the (d, k) `directions`, each with a step, (d,), within their span."""
    count = directions.shape[1]
    if not count:
        return
    normalized = _normalize_directions(directions, scales)
    # The step must be long enough to bring a diverged coefficient back past 0.
    distances = np.abs((estimate.theta * scales[:, 0] ** 2) @ normalized)
    lengths = np.maximum(np.sqrt(estimate.objective.decision_count), distances / 10)
    steps = normalized * lengths * np.random.default_rng(0).uniform(0.7, 1.3, count)
    groups = np.array_split(np.arange(count), min(count, _MAX_PERTURBATION_GROUPS))
    # A product of two undetermined coefficients may change only when both do.
    for group in groups + [np.arange(count)] * (count > 1):
        for length in _PERTURBATION_LENGTHS:
            yield directions[:, group], length * steps[:, group].sum(axis=1)


def _evaluate_with_backtracking(function: ThetaFunction, theta: Floats, step: Floats) -> Floats:
    """Return the function at theta + step, shortening the step until it raises no error."""
    with np.errstate(all="ignore"):
        for _ in range(20):
            try:
                return function(theta + step)
            except ArithmeticError, ValueError:
                step = step / 4
        return np.nan * function(theta)
