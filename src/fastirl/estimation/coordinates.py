"""Coordinates for dense steps: the identified directions, whitened by the reference information.

The reference information R' R is the Fisher information under a baseline policy with no extreme
probabilities. With a basis C of a complement of its null space, and the QR factorization

    [R C; sqrt(l2_weight) C] = Q T,

the coordinates are theta = C T^-1 z. A unit step in z is then about one standard error.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from fastirl.base.loss import Loss, RankAnalysis
from fastirl.estimation.problem import Problem
from fastirl.numerics import null_space as nullspace
from fastirl.optimize.inequalities import Inequalities
from fastirl.optimize.newton import OptimizeResult, Termination
from fastirl.optimize.objective import Coordinates, Objective
from fastirl.optimize.subspace import Subspace
from fastirl.utils import memory
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

# Above this condition number a Hessian, which squares it, would lose half of its digits.
MAX_CONDITION_NUMBER = 1e4


def analyze_rank(loss: Loss, parameter_count: int) -> RankAnalysis:
    """Return the rank analysis of `loss`, after checking that (d, d) matrices fit in memory."""
    remedy = "Use fewer features. With a `penalty`, a tabular fit may need this only for errors."
    memory.check_memory(8 * 10 * parameter_count**2, "Fitting this many coefficients", remedy)
    return loss.analyze_rank()


def compute_information_norms(rank_analysis: RankAnalysis) -> Floats:
    """Return the square root of the diagonal of the reference information.

    Parameters
    ----------
    rank_analysis : RankAnalysis

    Returns
    -------
    (d,) array
        In inverse units of theta; 1 for a coefficient that has no effect.
    """
    norms = _compute_column_norms(rank_analysis.information_factor)
    return np.where(rank_analysis.is_null_coordinate | (norms == 0), 1.0, norms)


def build_objective(problem: Problem, loss: Loss) -> tuple[RankAnalysis, Objective]:
    """Analyze the rank of a problem and express it in whitened coordinates.

    Parameters
    ----------
    problem : Problem
    loss : Loss
        From `problem.build_loss()`.

    Returns
    -------
    rank_analysis : RankAnalysis
    objective : Objective
        The length n of its z is the rank.
    """
    rank_analysis = analyze_rank(loss, loss.parameter_count)
    l2_weight = problem.compute_l2_weight(loss)
    basis = _build_complement(rank_analysis, problem.depends_on_norm)
    coordinates = _whiten_basis(loss, basis, rank_analysis.information_factor, l2_weight)
    bounds = _build_bounds(problem, rank_analysis, coordinates) if problem.has_bounds else None
    norm_size = len(problem.model.names) if problem.estimates_discount else None
    return rank_analysis, Objective(coordinates, l2_weight, problem.radius, bounds, norm_size)


def to_solver_coordinates(
    theta: Floats, rank_analysis: RankAnalysis, objective: Objective
) -> Floats:
    """Return the z that gives the same policy as theta.

    Parameters
    ----------
    theta : (d,) or (d, k) array
    rank_analysis, objective
        From `build_objective`.

    Returns
    -------
    (n,) or (n, k) array
    """
    factor = rank_analysis.information_factor
    if not theta.any() or not len(factor):
        return np.zeros((len(factor), *theta.shape[1:]))
    return np.linalg.solve(factor @ objective.to_theta, factor @ theta)


def to_whitened_result(
    result: OptimizeResult, rank_analysis: RankAnalysis, objective: Objective
) -> OptimizeResult:
    """Express a result in whitened coordinates, at the cost of one evaluation.

    Parameters
    ----------
    result : OptimizeResult
        In the coordinates of `build_scaled_objective`.
    rank_analysis, objective
        From `build_objective`.

    Returns
    -------
    OptimizeResult
    """
    iterate = objective.evaluate(to_solver_coordinates(result.theta, rank_analysis, objective))
    if result.termination is Termination.CONVERGED:
        directions = result.objective.to_theta @ result.zero_curvature_directions
        directions = np.linalg.qr(to_solver_coordinates(directions, rank_analysis, objective)).Q
    else:
        directions = np.eye(len(iterate.z))
    return replace(
        result,
        z=iterate.z,
        last_iterate=iterate,
        zero_curvature_directions=directions,
        subspace=None,
    )


def build_subspace(
    rank_analysis: RankAnalysis, feature_scales: Floats, *, depends_on_norm: bool
) -> Subspace:
    """Return the range of C in the form that the conjugate-gradient solver takes.

    Parameters
    ----------
    rank_analysis : RankAnalysis
    feature_scales : (d,) array
    depends_on_norm : bool
        Whether |theta| enters the problem.

    Returns
    -------
    Subspace
    """
    null_space = rank_analysis.null_space[
        :, np.count_nonzero(rank_analysis.null_space, axis=0) != 1
    ]
    weights = 1.0 if depends_on_norm else compute_information_norms(rank_analysis)
    return Subspace.from_null_space(
        feature_scales, ~rank_analysis.is_null_coordinate, null_space, weights
    )


def _build_bounds(
    problem: Problem, rank_analysis: RankAnalysis, coordinates: Coordinates
) -> Inequalities:
    """Return the bounds as constraints on z."""
    rows, (lower, upper) = coordinates.to_theta, problem.limits.T
    is_unidentified = rank_analysis.null_space.any(axis=1)
    # A coefficient without any effect is reported as 0.
    is_unidentified &= ~(rank_analysis.is_null_coordinate & (lower <= 0) & (upper >= 0))
    if substitution := problem.substitution:
        rows, is_unidentified = (
            substitution.matrix @ rows,
            is_unidentified & ~substitution.is_dependent,
        )
        lower, upper = lower - substitution.origin, upper - substitution.origin
    for index in np.flatnonzero(is_unidentified & (np.isfinite(lower) | np.isfinite(upper))):
        raise InputError(
            f"bounds names {problem.names[index]!r}, which the data do not identify. Remove its "
            "bound, or use `fixed` for it or for a coefficient that it is collinear with."
        )
    rows, limits = np.vstack([-rows, rows]), np.append(-lower, upper)
    return Inequalities.from_rows(rows[limits < np.inf], limits[limits < np.inf])


def _build_complement(rank_analysis: RankAnalysis, depends_on_norm: bool) -> Floats:
    """Return C.

    The Min-Max loss has a gradient along null directions, so the choice of complement matters. It
    is orthogonal to them after scaling the features, which makes it independent of their units,
    unless |theta| enters the problem: then it is orthogonal in the units of theta.
    """
    norms = compute_information_norms(rank_analysis)[:, None]
    scaled_null_space = rank_analysis.null_space * norms
    if depends_on_norm:
        scaled_null_space /= norms**2
    basis = nullspace.compute_orthogonal_complement(scaled_null_space)
    return basis / norms if scaled_null_space.size else basis


def _whiten_basis(
    loss: Loss, basis: Floats, information_factor: Floats, l2_weight: float
) -> Coordinates:
    parameter_count, rank = basis.shape
    if not rank:
        return Coordinates(loss.change_basis(basis), basis, np.zeros((0, 0)))
    factor = information_factor @ basis
    if l2_weight:
        factor = np.vstack([factor, np.sqrt(l2_weight) * basis])
    norms = _compute_column_norms(factor)
    inverse = lapack.dtrtri(np.linalg.qr(factor / norms, mode="r"))[0]  # ty: ignore[missing-attribute]
    whitening = inverse / norms[:, None]
    if np.abs(inverse).max() > MAX_CONDITION_NUMBER:
        return Coordinates(loss.change_basis(basis @ whitening), basis @ whitening, np.eye(rank))
    return Coordinates(
        loss if rank == parameter_count else loss.change_basis(basis), basis, whitening
    )


def _compute_column_norms(matrix: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
