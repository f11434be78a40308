"""Starting points for the solver.

The first start is the theta whose advantages best match the log density of a regression of the
controls on the states. The solver measures curvature relative to that policy, so its precision
must be close to the expert's at any scale.

The loss of heavily censored episodes can have many local minima. Further starts come from a search
over the logarithms of per-coordinate costs. Positive costs keep the value finite, so the search
never reaches the boundary of the domain.
"""

from collections.abc import Callable

import numpy as np

from fastirl.base.loss import Evaluation
from fastirl.models.linear_quadratic import riccati
from fastirl.models.linear_quadratic.controllers import GaussianController, QuadraticAdvantages
from fastirl.models.linear_quadratic.episodes import CenteredDecisions
from fastirl.models.linear_quadratic.system import LinearSystem
from fastirl.utils.arrays import Floats, Ints

# The minimum residual variance of a control, as a fraction of its total variance.
_MIN_VARIANCE_FRACTION = 1e-10
_RANDOM_START_COUNT, _LOCAL_SEARCH_COUNT, _MAX_LOCAL_SEARCH_STEPS = 64, 8, 25
_LOG_COST_RANGE = 4.5


def fit_regression_controller(
    decisions: CenteredDecisions, system: LinearSystem
) -> GaussianController:
    """Return the regression of controls on states: by step where possible, otherwise pooled."""
    k, m, coordinate_scales = (
        system.augmented_state_size,
        system.control_count,
        decisions.coordinate_scales,
    )
    moments = decisions.moments / np.outer(coordinate_scales, coordinate_scales)
    counts = np.bincount(decisions.steps[decisions.positive_weight_indices], minlength=len(moments))
    gains, covariances = np.zeros((len(moments), m, k)), np.tile(np.eye(m), (len(moments), 1, 1))
    if counts.sum() > len(coordinate_scales):
        pooled = moments.sum(axis=0, keepdims=True), counts.sum(keepdims=True)
        gains[:], covariances[:] = _regress_controls(*pooled, gains[0])
    has_enough_rows = counts >= 2 * len(coordinate_scales)
    if has_enough_rows.any():
        gains[has_enough_rows], covariances[has_enough_rows] = _regress_controls(
            moments[has_enough_rows], counts[has_enough_rows], gains[0]
        )
    precision_factors = np.linalg.inv(np.linalg.cholesky(covariances)) / coordinate_scales[k:]
    controller = GaussianController(
        system, gains * coordinate_scales[k:, None] / coordinate_scales[:k], precision_factors
    )
    if controller.compute_state_amplification(coordinate_scales) < 1e6 * k:
        return controller
    return GaussianController(
        system,
        riccati.build_baseline_controller(system, coordinate_scales).gains,
        precision_factors,
    )


def fit_theta_to_controller(
    controller: GaussianController,
    advantages: QuadraticAdvantages,
    gram: Floats,
    state_moments: Floats,
) -> Floats:
    """Return the theta, (d,), whose advantages best match the log density of `controller`.

    `gram`, (d, d), is the covariance of `advantages` under `state_moments`, (T, k, k).
    """
    right_side = -np.einsum("t,taja->j", state_moments[:, -1, -1], advantages.quadratic_terms)
    if controller.system.scaled_reward_offset.any():
        array_pairs = zip(
            advantages.arrays,
            controller.compute_advantages(
                controller.system.scaled_reward_offset[:, :, None]
            ).arrays,
            strict=True,
        )
        right_side -= QuadraticAdvantages(
            *(np.concatenate(pair, axis=2) for pair in array_pairs)
        ).compute_gram(state_moments)[:-1, -1]
    return _solve_normal_equations(gram, right_side)


def compute_cost_to_theta_map(
    system: LinearSystem, coordinate_scales: Floats
) -> tuple[Floats, Floats]:
    """Return the origin, (d,), and basis, (d, p - 1), that map scaled coordinate costs to theta."""
    coordinate_scales = np.where(
        np.arange(len(coordinate_scales)) == system.augmented_state_size - 1, 0.0, coordinate_scales
    )
    scale_products = np.outer(coordinate_scales, coordinate_scales)
    columns = np.moveaxis(system.features, 2, 0) * scale_products
    flat = columns.reshape(len(columns), -1)
    offset_products = np.einsum(
        "jtab,ab->j", columns, system.scaled_reward_offset.mean(axis=0) * scale_products
    )
    cost_products = np.einsum("jtaa->ja", columns)[:, coordinate_scales > 0]
    solution = -_solve_normal_equations(
        flat @ flat.T, np.column_stack([offset_products, cost_products])
    )
    return solution[:, 0], solution[:, 1:]


def _regress_controls(moments: Floats, counts: Ints, prior: Floats) -> tuple[Floats, Floats]:
    """Return gains, shrunk toward `prior` where states barely vary, and residual covariances."""
    m, k = prior.shape
    moments, row_counts = moments / moments[:, k - 1 : k, k - 1 : k], counts[:, None, None]

    def solve_gains(ridge: Floats | float) -> Floats:
        cross_moments = moments[:, :k, k:] + ridge * prior.T
        return np.linalg.solve(moments[:, :k, :k] + ridge * np.eye(k), cross_moments).mT

    residual_map = np.dstack(
        [-solve_gains(1e-13), np.broadcast_to(np.eye(m), (len(moments), m, m))]
    )
    rounding = 1e-14 * (residual_map**2 @ moments.diagonal(axis1=1, axis2=2)[:, :, None])
    covariance = residual_map @ moments @ residual_map.mT / (1 - k / row_counts) + (
        _MIN_VARIANCE_FRACTION + rounding
    ) * np.eye(m)
    return solve_gains(
        1e-13 + np.einsum("tuu->t", covariance)[:, None, None] / m / row_counts
    ), covariance


def _solve_normal_equations(gram: Floats, right_side: Floats) -> Floats:
    """Return the least-squares solution of gram @ x = right_side, with diagonal scaling."""
    norms = np.sqrt(np.maximum(gram.diagonal(), 0.0))
    norms[norms == 0] = 1.0
    row_norms = norms if right_side.ndim == 1 else norms[:, None]
    return (
        np.linalg.lstsq(gram / np.outer(norms, norms), right_side / row_norms, 1e-13)[0] / row_norms
    )


def search_log_costs(
    evaluate: Callable[[Floats], Evaluation],
    origin: Floats,
    cost_basis: Floats,
    compute_scale: Callable[[Floats], float],
    target_loss: float,
) -> tuple[float, Floats]:
    """Return the lowest loss found, and its theta = origin + cost_basis @ costs.

    `compute_scale` returns the best multiplier of a theta. The search stops at `target_loss`.
    """
    log_costs = np.random.default_rng(0).uniform(
        -_LOG_COST_RANGE, _LOG_COST_RANGE, (_RANDOM_START_COUNT, cost_basis.shape[1])
    )
    candidates = [costs * compute_scale(origin + cost_basis @ costs) for costs in np.exp(log_costs)]
    candidates.sort(key=lambda costs: evaluate(origin + cost_basis @ costs).value)
    best = np.inf, origin
    for costs in candidates[:_LOCAL_SEARCH_COUNT]:
        best = min(
            best,
            _run_levenberg_marquardt(evaluate, origin, cost_basis, costs, target_loss),
            key=lambda result: result[0],
        )
        if best[0] <= target_loss:
            break
    return best


def _run_levenberg_marquardt(
    evaluate: Callable[[Floats], Evaluation],
    origin: Floats,
    cost_basis: Floats,
    costs: Floats,
    target_loss: float,
) -> tuple[float, Floats]:
    """Take Levenberg-Marquardt steps in the logarithms of the costs."""
    evaluation, damping = evaluate(origin + cost_basis @ costs), 1.0
    for _ in range(_MAX_LOCAL_SEARCH_STEPS):
        if not target_loss < evaluation.value < np.inf:
            break
        jacobian = cost_basis * costs
        curvature = jacobian.T @ evaluation.information @ jacobian + damping * np.eye(len(costs))
        step = np.linalg.solve(curvature, -evaluation.gradient @ jacobian)
        trial_costs = costs * np.exp(step / max(np.abs(step).max() / 2, 1.0))
        if (trial := evaluate(origin + cost_basis @ trial_costs)).value < evaluation.value:
            evaluation, costs, damping = trial, trial_costs, damping / 3
        else:
            damping *= 10
    return evaluation.value, origin + cost_basis @ costs
