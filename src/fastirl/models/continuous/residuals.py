"""The error of fitted values, from their Bellman residuals along the demonstrations.

Let delta(s) be one Bellman backup at s minus the regression's value there, and eta(s, a) the
expected next value by a finer quadrature of the noise, minus its interpolation from the probes.
Along an episode of the exact policy,

    Delta_t = eta_t + discount * (delta_{t+1} + Delta_{t+1})

has the mean Q_exact - Q_fitted, up to the KL divergence between the two policies, which is of
second order. So the likelihood's gradient errs by sum_t A_t Delta_t, where A is the features'
advantage (a dual-weighted residual). Min-Max's also errs by the residuals of the expected feature
totals. The demonstrations visit the states that matter even if the fitted policy does not.

A poor basis can shrink theta, and Delta with it. So the same sum is formed for the residuals of the
feature totals, which do not scale with theta, and compared with the information sum_t A_t A_t'.
"""

from typing import NamedTuple

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.models.continuous.episodes import accumulate_discounted, create_unit_summation
from fastirl.models.continuous.fitted_values import FittedValueApproximation, project_slices
from fastirl.models.continuous.loss import ContinuousEvaluation
from fastirl.utils.arrays import Floats

_DRAW_FACTOR = 3
_INFORMATION_RIDGE = 1e-8
# The residuals that censoring hides are extrapolated by at most this factor, and then bounded.
_MAX_EXTRAPOLATION = 2.0


class ResidualSizes(NamedTuple):
    """Root mean squares over the observed decisions, in nats."""

    regression: float
    """Of delta."""
    probes: float
    """Of eta."""
    q_values: float
    """Of Delta, less its baseline."""
    advantages: float
    """Not in nats: the largest relative error of the information that the residuals imply."""


def measure_residuals(evaluation: ContinuousEvaluation) -> ResidualSizes:
    """Return the sizes of the residuals of `evaluation`."""
    delta, eta = _compute_residuals(evaluation)
    q_errors = _estimate_q_errors(evaluation, delta, eta)
    weights = evaluation.reward_loss.observed_decisions.weights
    squares = np.square([delta[:, 0], eta[:, 0], q_errors[:, 0]])
    # The ridge hides directions whose advantages are negligible beside the features' totals.
    scales = np.sqrt(weights @ evaluation.expected_totals**2 + evaluation.information.diagonal())
    scales[scales == 0] = 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(evaluation.information / np.outer(scales, scales))
    whitening = eigenvectors / np.sqrt(np.abs(eigenvalues) + _INFORMATION_RIDGE) / scales[:, None]
    change = (evaluation.observed_advantages.T * weights) @ q_errors[:, 1:]
    return ResidualSizes(
        *np.sqrt(np.average(squares, axis=1, weights=weights)),
        float(np.linalg.norm(whitening.T @ change @ whitening, 2)),
    )


def estimate_gradient_error(episodes: Episodes, evaluation: ContinuousEvaluation) -> Floats:
    """Return a factor, (d, k), of the estimated error squared plus that estimate's covariance."""
    reward_loss, decisions = evaluation.reward_loss, evaluation.reward_loss.observed_decisions
    delta, eta = _compute_residuals(evaluation)
    q_errors = _estimate_q_errors(evaluation, delta[:, :1], eta[:, :1])
    rows = evaluation.observed_advantages[: len(delta)] * q_errors
    if reward_loss.use_observed_next_state:
        rows += eta[:, 1:] + delta[:, 1:] * ~decisions.is_first[:, None]
    totals = create_unit_summation(episodes, reward_loss.decay)(rows)
    deviations = np.linalg.qr(totals - totals.mean(axis=0), mode="r").T
    factor = np.column_stack([totals.sum(axis=0), deviations])

    observed, hidden = (
        np.average(part, weights=decisions.weights) for part in _count_future_steps(evaluation)
    )
    extrapolation = (1 + observed + hidden) / (1 + observed)
    if extrapolation <= _MAX_EXTRAPOLATION:
        return extrapolation * factor
    # The Cauchy-Schwarz bound, for hidden residuals that are like the observed and uncorrelated.
    mean_square = hidden * np.average((delta + eta)[:, 0] ** 2, weights=decisions.weights)
    eigenvalues, eigenvectors = np.linalg.eigh(evaluation.information)
    bound = eigenvectors * np.sqrt(eigenvalues.clip(0) * mean_square * decisions.weights.sum())
    return np.hstack([factor, bound])


def _compute_residuals(evaluation: ContinuousEvaluation) -> tuple[Floats, Floats]:
    """Return delta and eta, each (N, 1 + d): of the value, then of the expected feature totals."""
    reward_loss, node_features = evaluation.reward_loss, evaluation.features.node_features
    chain, decisions = reward_loss.chain, reward_loss.observed_decisions
    assert isinstance(chain, FittedValueApproximation)
    solution, count = evaluation.policy_solution, len(decisions.steps)
    table = np.dstack(
        [
            np.pad(solution.values, [(0, 1), (0, 0)]),
            solution.compute_successor_features(node_features),
        ]
    )
    backups = np.column_stack([evaluation.query_policy.values, evaluation.expected_totals])[:count]
    delta = backups - chain.interpolate(table, decisions.states, decisions.steps)
    draw_count = chain.mesh.draw_count * (_DRAW_FACTOR if chain.mesh.draw_count > 1 else 1)
    means = chain.compute_basis_means(decisions.states, decisions.actions[:, None], [3], draw_count)
    steps = chain.get_next_steps(decisions.steps)
    expected = np.matvec(project_slices(chain.nodes.projection, table, steps), means[:, 0])
    interpolated = reward_loss.query_points.compute_expectation(table)[:count, -1]
    return delta, chain.discount * expected - interpolated


def _count_future_steps(evaluation: ContinuousEvaluation) -> tuple[Floats, Floats]:
    """Return each decision's discounted count of later decisions: observed, and hidden; (N,)."""
    chain, decisions = evaluation.reward_loss.chain, evaluation.reward_loss.observed_decisions
    discount = chain.discount
    if chain.horizon is None:
        remaining = discount / (1 - discount)
    else:
        counts = np.cumsum([0, *discount ** np.arange(1, chain.horizon)])
        remaining = counts[chain.horizon - 1 - decisions.steps]
    rows = np.column_stack(
        [discount * ~decisions.is_last, remaining * decisions.is_censored]
    ).astype(float)
    observed, hidden = accumulate_discounted(rows[::-1], decisions.is_last[::-1], discount)[::-1].T
    return observed, hidden


def _estimate_q_errors(evaluation: ContinuousEvaluation, delta: Floats, eta: Floats) -> Floats:
    """Return Delta, (N, c), less a baseline that does not depend on the action."""
    chain, decisions = evaluation.reward_loss.chain, evaluation.reward_loss.observed_decisions
    terms = eta + chain.discount * np.roll(delta, -1, axis=0) * ~decisions.is_last[:, None]
    errors = accumulate_discounted(terms[::-1], decisions.is_last[::-1], chain.discount)[::-1]
    # The baseline is a constant for each step, times the share of the future that is observed.
    observed, hidden = _count_future_steps(evaluation)
    shares = (1 - hidden / np.maximum(observed + hidden, 1e-300))[:, None]
    products = decisions.weights[:, None] * shares * np.hstack([shares, errors])
    totals = np.zeros((decisions.steps.max() + 1, products.shape[1]))
    np.add.at(totals, decisions.steps, products)
    # A decision is left out of its own baseline, which would otherwise absorb its error.
    denominators, numerators = np.hsplit(totals[decisions.steps] - products, [1])
    return errors - shares * numerators / np.where(denominators > 1e-9, denominators, np.inf)
