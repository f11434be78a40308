"""The rank test at the solver's result, and the status that follows from it.

Directions that the data cannot identify are removed before the fit. A direction v that has no
curvature at the result is therefore one along which the estimate diverges, except for a number of
local null directions that the model declares. After a damped run the test is

    v' information v < zero_curvature * v' (reference information + M) v,

where M is the diagonal of squared feature scales: the information of one decision per feature.
Without M, a state that the baseline policy rarely visits would pass with almost no information.
The test also applies to a minimum with an extreme reward: a state that nobody visited can have one,
where thousands of nats times a tiny probability of reaching it fit the noise in the choices.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from fastirl.base.loss import RankAnalysis
from fastirl.estimation.coordinates import to_solver_coordinates
from fastirl.estimation.problem import Problem
from fastirl.numerics import null_space
from fastirl.optimize.inequalities import Inequalities
from fastirl.optimize.newton import OptimizeResult, Termination
from fastirl.optimize.objective import Iterate
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError

Status = Literal["converged", "boundary", "unbounded", "collapsed", "empty"]
DEGENERATE_STATUSES = ("collapsed", "empty")
"""Those of a mixture with two identical types, or with a type that nobody has."""

# In nats. A minimum at which no feature contributes this much to a reward needs no rank test.
_EXTREME_REWARD = 100.0
# A diverging direction is parallel to a bound if the cosine with its normal is below this.
_MIN_APPROACH_RATE = 1e-3


def classify_optimum(
    problem: Problem, result: OptimizeResult, rank_analysis: RankAnalysis | None
) -> tuple[Status, OptimizeResult]:
    """Assign the status of a fit.

    Parameters
    ----------
    problem : Problem
    result : OptimizeResult
        The best result over all restarts.
    rank_analysis : RankAnalysis or None
        None if `result` is matrix-free.

    Returns
    -------
    status : {"converged", "boundary", "unbounded"}
    result : OptimizeResult
        With its local null directions, and on the boundary if only `radius` stops its divergence.

    Raises
    ------
    FitError
        If `result` did not converge.
    """
    if result.termination is Termination.NOT_CONVERGED:
        raise result.error or FitError(
            f"The solver did not converge in {len(result.objective_values) - 1} iterations. Some "
            "coefficients may be weakly identified: set a small `penalty`, remove features, or "
            "check the features and `offset` for extreme values."
        )
    if result.termination is not Termination.CONVERGED:
        return "unbounded", result
    local_nullity = rank_analysis.local_nullity if rank_analysis else 0
    if local_nullity:
        result = with_local_null_directions(result, local_nullity)
    elif rank_analysis and not (problem.depends_on_norm or result.zero_curvature_directions.size):
        result = _reject_degenerate_minimum(result, rank_analysis)
    if result.is_matrix_free:
        is_diverging = result.is_diverging.any()
    else:
        nullity = result.zero_curvature_directions.shape[1]
        is_diverging = nullity > local_nullity and not problem.penalty
    if result.multiplier > 0:
        return "boundary", result
    if not is_diverging:
        return "converged", result
    if (bounds := result.objective.bounds) is not None:
        return _extend_to_bounds(result, bounds, local_nullity)
    if problem.radius is None:
        return "unbounded", result
    return "boundary", _extend_to_boundary(result, problem.radius)


def find_zero_curvature_directions(iterate: Iterate, feature_scales: Floats) -> Floats:
    """Apply the rank test in the metric `reference information + M`.

    Parameters
    ----------
    iterate : Iterate
        In whitened coordinates.
    feature_scales : (d,) array

    Returns
    -------
    (n, k) array
        Orthonormal directions in z.
    """
    scaled_basis = iterate.objective.to_theta * feature_scales[:, None]
    metric_factor = np.linalg.qr(np.vstack([np.eye(len(iterate.z)), scaled_basis]), mode="r")
    basis = np.linalg.inv(metric_factor)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ iterate.information @ basis)
    return null_space.orthonormalize_columns(
        basis @ eigenvectors[:, eigenvalues < TOLERANCES.zero_curvature]
    )


def with_diverging_directions(
    result: OptimizeResult, rank_analysis: RankAnalysis
) -> OptimizeResult:
    """Apply the rank test to the converged result of a damped run.

    Parameters
    ----------
    result : OptimizeResult
        In whitened coordinates.
    rank_analysis : RankAnalysis

    Returns
    -------
    OptimizeResult
        Its `zero_curvature_directions` are not empty if any coefficient is diverging.
    """
    objective = result.objective
    feature_scales = rank_analysis.get_feature_scales(objective.decision_count)
    directions = find_zero_curvature_directions(result.last_iterate, feature_scales)
    if not directions.size and result.is_diverging.any():
        ray = to_solver_coordinates(result.theta * result.is_diverging, rank_analysis, objective)
        directions = null_space.orthonormalize_columns(ray[:, None])
    return replace(result, zero_curvature_directions=directions)


def with_local_null_directions(result: OptimizeResult, local_nullity: int) -> OptimizeResult:
    """Take the zero-curvature directions from the information instead of the Hessian.

    Along a curved set of equivalent parameters, only the information is exactly singular.

    Parameters
    ----------
    result : OptimizeResult
        In whitened coordinates.
    local_nullity : int
        The minimum number of directions to return.

    Returns
    -------
    OptimizeResult
    """
    whitening = result.objective.coordinates.whitening
    information = whitening.T @ result.last_iterate.evaluation.information @ whitening
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    nullity = local_nullity
    if not result.objective.l2_weight:
        nullity = max(nullity, np.count_nonzero(eigenvalues < TOLERANCES.singular_information))
    return replace(result, zero_curvature_directions=eigenvectors[:, :nullity])


def compute_loss_increments(iterate: Iterate, direction: Floats) -> list[float]:
    """Return the increase of the objective two standard errors to either side of an optimum.

    Parameters
    ----------
    iterate : Iterate
    direction : (n,) array
        In z. The Hessian must be positive along it.

    Returns
    -------
    list of two floats
        In nats. Both are 2 if the objective is quadratic.
    """
    step = 2 * direction / np.sqrt(direction @ iterate.hessian @ direction)
    evaluate = iterate.objective.evaluate
    return [evaluate(z).value - iterate.value for z in (iterate.z + step, iterate.z - step)]


def _reject_degenerate_minimum(
    result: OptimizeResult, rank_analysis: RankAnalysis
) -> OptimizeResult:
    """Apply the rank test to an extreme estimate, along directions that are rarely reached."""
    iterate, to_theta = result.last_iterate, result.objective.to_theta
    feature_scales = rank_analysis.get_feature_scales(result.objective.decision_count)
    if np.abs(iterate.theta * feature_scales).max(initial=0.0) < _EXTREME_REWARD:
        return result
    directions = find_zero_curvature_directions(iterate, feature_scales)
    if not directions.size:
        return result
    # A nearly deterministic expert also has extreme rewards, but reference information above M.
    reward_basis, triangle = np.linalg.qr(to_theta @ directions * feature_scales[:, None])
    directions = directions @ np.linalg.inv(triangle)
    reference_factor = rank_analysis.information_factor @ to_theta @ directions
    _, reference_norms, axes = np.linalg.svd(reference_factor, full_matrices=False)
    axes = axes[reference_norms < 1].T
    directions = np.linalg.qr(directions @ axes).Q
    # Nearly collinear features fail the rank test too, but their loss is quadratic. An outlier in
    # a feature affects single coefficients, and leaves one side quadratic.
    affected_count = np.count_nonzero(np.linalg.norm(reward_basis @ axes, axis=1) > 0.01)
    select_increment = min if affected_count == directions.shape[1] else max

    def is_quadratic(direction: Floats) -> bool:
        if direction @ iterate.hessian @ direction <= 0:
            return False
        increments = [x for x in compute_loss_increments(iterate, direction) if x < np.inf]
        return not increments or (min(increments) > 0.2 and select_increment(increments) < 20)

    if all(map(is_quadratic, directions.T)):
        return result
    return replace(result, zero_curvature_directions=directions)


def _extend_to_bounds(
    result: OptimizeResult, bounds: Inequalities, local_nullity: int
) -> tuple[Status, OptimizeResult]:
    """Follow a decrease that is below rounding error until bounds stop it, if they do."""
    objective, directions, z = result.objective, result.zero_curvature_directions, result.z
    tolerance = TOLERANCES.equal_value * objective.decision_count
    while directions.shape[1] > local_nullity:
        ray = directions @ (z @ directions)
        rates = bounds.normals @ ray
        (blocking,) = np.nonzero(rates > _MIN_APPROACH_RATE * np.linalg.norm(ray))
        if not len(blocking):
            return "unbounded", replace(result, z=z)
        distances = bounds.compute_slacks(z)[blocking] / rates[blocking]
        iterate = objective.evaluate(z + distances.min() * ray)
        if iterate.value == np.inf:
            return "unbounded", replace(result, z=z)
        if iterate.value <= result.value + tolerance + iterate.rounding_error:
            z = iterate.z
        normal = bounds.normals[blocking[distances.argmin()]] @ directions
        directions = directions @ np.linalg.qr(normal[:, None], mode="complete").Q[:, 1:]
    return "boundary", replace(result, z=z)


def _extend_to_boundary(result: OptimizeResult, radius: float) -> OptimizeResult:
    """Follow a decrease that is below rounding error until the norm constraint is active."""
    objective, directions = result.objective, result.zero_curvature_directions
    ray = directions @ (result.z @ directions)
    if not ray.any():
        ray = directions[:, 0]
    theta, theta_ray = result.theta, objective.to_theta @ ray
    # The positive root t of |theta + t * theta_ray| = radius.
    inner_product, squared_norm = theta @ theta_ray, theta_ray @ theta_ray
    slack = max(radius**2 - theta @ theta, 0.0)
    t = (np.sqrt(inner_product**2 + squared_norm * slack) - inner_product) / squared_norm
    boundary = objective.evaluate(result.z + t * ray)
    tolerance = boundary.rounding_error + TOLERANCES.equal_value * objective.decision_count
    return replace(result, z=boundary.z) if boundary.value <= result.value + tolerance else result
