"""The ordered rules that restart the solver after its first run.

Each rule inspects the best result so far and yields the restarts that it calls for, usually none.
A rule resumes after each of its restarts has run, so it can read the outcome from the `Candidate`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fastirl.base.loss import Loss
from fastirl.estimation.identification import compute_loss_increments
from fastirl.estimation.screening import StartScreen, compute_curvatures
from fastirl.estimation.search import Candidate, Restart, RestartRule, Search, is_improvement
from fastirl.optimize.newton import (
    OptimizeResult,
    Termination,
)
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats

BARRIER_WEIGHTS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
MAX_RESCALINGS = 3


def switch_to_dense(search: Search, best: Candidate) -> Iterator[Restart]:
    """Use dense steps if a matrix-free run diverges in a problem that should have a minimum."""
    problem, result = search.problem, best.result
    if not (result.is_matrix_free and result.is_diverging.any()):
        return
    if result.termination is Termination.NOT_CONVERGED:
        return
    is_on_boundary = result.multiplier > 0 and result.termination is Termination.CONVERGED
    if problem.penalty or _has_outlier(search.loss, result):
        yield replace(search.build_first_run(), should_accept=_accept_always)
    elif problem.radius is not None and not is_on_boundary:
        # Extending the result to the boundary takes its zero-curvature directions.
        search.initial_theta = result.theta
        yield replace(search.build_restart(result.theta), should_accept=_accept_always)


def restart_with_damping(search: Search, best: Candidate) -> Iterator[Restart]:
    """Repeat a run that did not converge with damping, and finish a minimum with dense steps.

    With one feature per state, many coefficients have little curvature at the start and much more
    later, so undamped steps overshoot. Damping is not the default because it is not invariant to
    linear maps of the features.
    """
    if best.result.termination is not Termination.NOT_CONVERGED or best.result.error:
        return
    if best.result.is_matrix_free:
        return  # already damped
    run = Restart(best.result.objective, best.start, previous_values=best.result.objective_values)
    yield replace(run, is_damped=True, should_accept=_is_conclusive)
    if not _is_diverging(result := best.result):
        values = result.objective_values
        yield replace(run, start=result.z, previous_values=values, should_accept=_accept_always)


def follow_barrier_path(search: Search, best: Candidate) -> Iterator[Restart]:
    """Follow the minimizers of the loss plus a barrier of decreasing weight.

    A loss that stays finite up to the boundary of its domain can trap the solver there.
    """
    result = best.result
    if result.termination is Termination.UNBOUNDED_BELOW or result.is_matrix_free:
        return
    loss = result.objective.coordinates.loss
    if result.zero_curvature_directions.size:
        losses = [
            one for weight in BARRIER_WEIGHTS if (one := loss.add_barrier(weight)) is not None
        ]
        if losses:
            yield Restart(result.objective, best.start, surrogate_losses=losses)


def start_from_other_basins(search: Search, best: Candidate) -> Iterator[Restart]:
    """Try other starts, more of them as the evidence grows that the model does not fit.

    The Hessian can equal the information at a minimum that is only local, so the value of the loss
    is evidence too.
    """
    result, info = best.result, search.loss.info
    if not (search.is_multistart and info.allows_screening and len(result.z)):
        return
    value = result.last_iterate.evaluation.value
    is_interior = not (result.zero_curvature_directions.size or result.multiplier > 0)
    curvatures = None if result.error else compute_curvatures(result)
    is_consistent = (
        is_interior
        and value <= info.multistart_threshold
        and curvatures is not None
        and curvatures.satisfies_information_equality()
    )
    if is_consistent and value <= info.screening_threshold:
        return
    if not is_consistent and (theta := search.compute_minmax_theta()) is not None:
        yield _build_alternative_start(search, best, theta)
    if curvatures is None:
        return
    objective = search.get_objective(result)
    screen = StartScreen(objective, search.get_feature_scales(result), search.problem.radius)
    # A Monte Carlo loss has spurious minima at the distant points of the full screen.
    if is_consistent or search.problem.monte_carlo_model is not None:
        starts = screen.find_lower_multiples(result.z, result.value)
    else:
        direction = curvatures.find_largest_mismatch() if curvatures.basis.size else None
        starts = screen.find_other_basins(result.z, direction)
        if value > info.multistart_threshold:
            starts += screen.find_starts_on_circles(result.z)
    for z in starts:
        yield _build_alternative_start(search, best, objective.to_theta @ z)


def start_from_proposals(search: Search, best: Candidate) -> Iterator[Restart]:
    """Start from each theta that the loss proposes, given the value that was reached."""
    if search.is_multistart:
        for theta in search.loss.propose_starts(best.result.last_iterate.evaluation.value):
            yield _build_alternative_start(search, best, theta)


def rescale_coordinates(search: Search, best: Candidate) -> Iterator[Restart]:
    """Whiten by the current information, and accept the result only if it is a strict minimum.

    One outlier in a feature can make the reference information so large that a real curvature
    counts as zero. That affects single coefficients, and never a combination.
    """
    result, directions = best.result, best.result.zero_curvature_directions
    if result.termination is not Termination.CONVERGED or not directions.size:
        return
    information = result.last_iterate.evaluation.information
    if search.rank_analysis.local_nullity or not (information.diagonal() > 0).all():
        return
    whitening = result.objective.coordinates.whitening
    reference_norms = np.linalg.norm(np.linalg.inv(whitening), axis=0)
    is_affected = (np.abs(whitening @ directions) * reference_norms[:, None] > 0.5).any(axis=1)
    if np.count_nonzero(is_affected) != directions.shape[1]:
        return
    should_accept = partial(_is_strict_minimum, axes=np.eye(len(whitening))[:, is_affected])
    values = result.objective_values
    for _ in range(MAX_RESCALINGS):
        if (restart := _whiten_by_information(result)) is None:
            return
        yield replace(restart, previous_values=values, should_accept=should_accept)
        assert best.latest_result is not None
        result = best.latest_result
        if result is best.result or result.termination is not Termination.CONVERGED:
            return


RECOVERY_RULES: tuple[RestartRule, ...] = (restart_with_damping, follow_barrier_path)
RESTART_RULES: tuple[RestartRule, ...] = (
    switch_to_dense,
    *RECOVERY_RULES,
    start_from_other_basins,
    start_from_proposals,
    rescale_coordinates,
)


def _build_alternative_start(search: Search, best: Candidate, theta: Floats) -> Restart:
    """Return a run from a (d,) theta, with the kind of steps that gave the best result."""
    if (subspace := best.result.subspace) is None:
        return replace(search.build_restart(theta), recovery_rules=RECOVERY_RULES)
    objective = search.get_objective(best.result)
    should_accept = partial(_is_matrix_free_improvement, search)
    z = theta * subspace.feature_scales
    return Restart(objective, z, subspace=subspace, should_accept=should_accept)


def _is_matrix_free_improvement(
    search: Search, result: OptimizeResult, best: OptimizeResult
) -> bool:
    """Compare finished runs, without the term that each one's multiplier adds to its value."""
    # With a penalty or a radius, a run that seems to diverge has not reached its minimum.
    is_unfinished = search.problem.depends_on_norm and result.is_diverging.any()
    if is_unfinished or result.termination is Termination.NOT_CONVERGED:
        return False
    objective = search.get_objective(best)
    return is_improvement(
        *(replace(run, last_iterate=objective.evaluate(run.z)) for run in (result, best))
    )


def _is_conclusive(result: OptimizeResult, best: OptimizeResult) -> bool:
    """Also accept a run that shows that the estimate diverges, whatever its value."""
    return _is_diverging(result) or is_improvement(result, best)


def _accept_always(result: OptimizeResult, best: OptimizeResult) -> bool:
    return True


def _is_diverging(result: OptimizeResult) -> bool:
    has_stopped = result.termination is not Termination.NOT_CONVERGED
    return has_stopped and result.zero_curvature_directions.size > 0


def _has_outlier(loss: Loss, result: OptimizeResult) -> bool:
    """Return whether a coefficient only seems to diverge because an outlier sets its scale."""
    if result.termination is not Termination.CONVERGED or not loss.info.is_matrix_free:
        return False
    theta, threshold = (
        result.theta,
        1e-9 * loss.info.decision_count * loss.get_feature_scales() ** 2,
    )
    diagonal = loss.evaluate(theta).get_curvature_operator("information").diagonal
    is_suspect = result.is_diverging & (diagonal < threshold)
    distant = loss.evaluate(theta * np.where(is_suspect, 1e6, 1.0))
    if distant.value == np.inf:
        return True
    # An indicator of avoided choices has no information left far away, but a feature with
    # smaller values beside its outlier does, and changes the loss.
    diagonal = distant.get_curvature_operator("information").diagonal
    has_information = (is_suspect & (diagonal > 0) & (diagonal < threshold)).any()
    return (
        bool(has_information) and abs(distant.value - result.last_iterate.evaluation.value) > 1e-3
    )


def _whiten_by_information(result: OptimizeResult) -> Restart | None:
    """Return a run from `result` with its information as the identity; None if that is singular."""
    objective, information = result.objective, result.last_iterate.evaluation.information
    norms = np.sqrt(information.diagonal().clip(1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(norms, norms))
    if eigenvalues[0] < TOLERANCES.singular_information:
        return None
    roots = np.sqrt(eigenvalues)
    z = eigenvectors.T * norms @ (objective.coordinates.whitening @ result.z) * roots
    coordinates = replace(objective.coordinates, whitening=eigenvectors / roots / norms[:, None])
    if (bounds := objective.bounds) is not None:
        rows = bounds.normals @ np.linalg.solve(
            objective.coordinates.whitening, coordinates.whitening
        )
        bounds = bounds.from_rows(rows, bounds.limits)
    objective = replace(objective, coordinates=coordinates, bounds=bounds)
    # A coefficient with almost no information amplifies the rounding error of the others.
    if objective.evaluate(z).value == np.inf:
        return None
    return Restart(objective, z, max_iterations=TOLERANCES.max_undamped_iterations)


def _is_strict_minimum(result: OptimizeResult, best: OptimizeResult, axes: Floats) -> bool:
    """Return whether the objective is roughly quadratic along each column of `axes`."""
    if result.termination is not Termination.CONVERGED or result.zero_curvature_directions.size:
        return False
    iterate = result.last_iterate
    return all(
        direction @ iterate.hessian @ direction > 0
        and 0.2 < min(compute_loss_increments(iterate, direction)) < 20
        for direction in np.linalg.solve(result.objective.coordinates.whitening, axes).T
    )
