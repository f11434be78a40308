"""The null space of the reference information A, from products with random vectors.

Conjugate gradients on A x = A v, started at zero, converge to the part of v in the range of A. So
v - x is the null part of v. If it vanishes for a random v there is no null space, and otherwise it
is a new null vector.
"""

from collections.abc import Callable
from itertools import islice

import numpy as np

from fastirl.base.loss import Loss, RankAnalysis
from fastirl.estimation.coordinates import analyze_rank, build_subspace, compute_information_norms
from fastirl.numerics.conjugate_gradient import LinearMap, iter_conjugate_gradient
from fastirl.optimize.step_solvers import estimate_matrix_cost
from fastirl.optimize.subspace import Subspace
from fastirl.utils.arrays import Bools, Floats

MAX_PROBED_NULLITY = 16
# A standard normal component along a null vector is this small with probability about 1e-4.
_ZERO_PROBE_NORM = 1e-4
# Relative information that is rounding error, and that is too small to change the loss.
_NULL_INFORMATION, _NEGLIGIBLE_INFORMATION = 1e-20, 1e-13
# Conjugate gradients cannot resolve a combination with less relative information than this.
_COLLINEAR_INFORMATION = 1e-11


def find_identified_subspace(
    loss: Loss, gradient: Floats, *, depends_on_norm: bool
) -> Subspace | None:
    """Return a complement of the null space that gives the same estimate as dense steps.

    Falls back on the dense rank analysis if probing is too slow or not accurate enough.

    Parameters
    ----------
    loss : Loss
        Must be matrix-free.
    gradient : (d,) array
        The gradient of the loss at any theta.
    depends_on_norm : bool
        Whether |theta| enters the problem.

    Returns
    -------
    Subspace or None
        None if features are too nearly collinear for conjugate gradients.
    """
    feature_scales = loss.get_feature_scales()
    is_active, null_space, norms = _probe_null_space(loss)
    if null_space is not None:
        # The choice of complement matters only if the loss has a gradient along the null space.
        lengths = np.abs(null_space * feature_scales[:, None]).max(axis=0)
        derivatives = np.abs(gradient @ null_space) / lengths
        if depends_on_norm or (derivatives <= 1e-10 * loss.info.decision_count).all():
            weights = 1.0 if depends_on_norm else norms
            return Subspace.from_null_space(feature_scales, is_active, null_space, weights)
    rank_analysis = analyze_rank(loss, len(feature_scales))
    if not depends_on_norm and _is_nearly_collinear(rank_analysis):
        return None
    return build_subspace(rank_analysis, feature_scales, depends_on_norm=depends_on_norm)


def _is_nearly_collinear(rank_analysis: RankAnalysis) -> bool:
    factor = rank_analysis.information_factor / compute_information_norms(rank_analysis)
    try:
        np.linalg.cholesky(factor @ factor.T - _COLLINEAR_INFORMATION * np.eye(len(factor)))
    except np.linalg.LinAlgError:
        return True
    return False


def _probe_null_space(loss: Loss) -> tuple[Bools, Floats | None, Floats]:
    """Return the active coefficients, the null space if found, and rough information norms."""
    rng, information = np.random.default_rng(0), loss.get_baseline_curvature(1)
    max_diagonal = loss.info.decision_count * loss.get_feature_scales() ** 2
    is_active = information.diagonal > _NEGLIGIBLE_INFORMATION * max_diagonal
    norms = np.sqrt(np.where(is_active, information.diagonal, max_diagonal))

    def normalize_operator(matvec: LinearMap) -> LinearMap:
        return lambda vector: matvec(vector / norms) / norms

    def is_null(vector: Floats) -> bool:
        # A direction can be null under one baseline policy by coincidence, so check a second.
        matvec = normalize_operator(loss.get_baseline_curvature(2).matvec)
        return float(vector @ matvec(vector)) < _NULL_INFORMATION

    # The partial sum is cheaper, and its null space contains that of the full sum.
    matvecs = [
        normalize_operator(one) for one in (information.partial_matvec, information.matvec) if one
    ]
    probe, is_resolved = rng.normal(size=len(norms)) * is_active, ~is_active
    for matvec in matvecs:
        if not is_resolved.all():
            is_resolved |= np.abs(matvec(probe)) > _NEGLIGIBLE_INFORMATION
    is_active &= is_resolved
    # Indicators that sum to a constant are common enough to test directly.
    known_basis, constant = np.zeros((len(norms), 0)), norms / np.linalg.norm(norms)
    if is_active.any() and all(constant @ one(constant) < _NULL_INFORMATION for one in matvecs):
        known_basis = (constant * is_active / np.linalg.norm(constant * is_active))[:, None]
    for matvec in matvecs:
        if (basis := _extend_null_basis(known_basis, matvec, is_active, is_null, rng)) is not None:
            return is_active, basis / norms[:, None], norms
    return is_active, None, norms


def _extend_null_basis(
    basis: Floats,
    matvec: LinearMap,
    is_active: Bools,
    is_null: Callable[[Floats], bool],
    rng: np.random.Generator,
) -> Floats | None:
    """Append orthonormal null vectors until a probe finds none. Return None if that is too slow."""
    products_left = estimate_matrix_cost(len(is_active))
    while basis.shape[1] <= MAX_PROBED_NULLITY:
        null_part = probe = rng.normal(size=len(is_active)) * is_active
        probe -= basis @ (probe @ basis)
        solutions = iter_conjugate_gradient(
            matvec, matvec(probe), lambda vector: vector * is_active
        )
        for range_part, residual in islice(solutions, products_left):
            null_part, products_left = probe - range_part, products_left - 1
            if null_part @ null_part < _ZERO_PROBE_NORM**2:
                return basis
            if residual < 1e-4 * _NULL_INFORMATION * (null_part @ null_part):
                break
        if not is_null(null_part := null_part / np.linalg.norm(null_part)):
            break
        basis = np.column_stack([basis, null_part])
    return None
