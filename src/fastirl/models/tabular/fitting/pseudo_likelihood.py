"""A starting point for an infinite-horizon likelihood: nested pseudo-likelihood.

With the policy held fixed, the values are linear in theta, so the likelihood is that of a logit:

    logits = log(policy) + advantages(features) @ theta + advantages(offset - log(policy))

Each iteration maximizes that pseudo-likelihood, and replaces the policy by the softmax of the
logits. The first policy is the observed action frequencies, as in Hotz and Miller (1993). A fixed
point is a stationary point of the likelihood (Aguirregabiria and Mira, 2002). An iteration costs
one factorization, whereas one evaluation of the likelihood far from its optimum costs several.
"""

import numpy as np

from fastirl.mdp.features import Features
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver
from fastirl.models.tabular.scores.score_table import ScoreTable
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Floats

_MAX_POLICY_UPDATES, _MAX_LOGIT_STEPS = 12, 15
# Squared Newton decrements in nats per decision, so that the scale of the weights is irrelevant.
_POLICY_TOLERANCE, _LOGIT_TOLERANCE = 1e-7, 1e-6
# A logit step that changes a logit by more than this has not converged: it may be separated.
_MAX_FINAL_LOGIT_CHANGE = 0.5


def estimate_initial_theta(
    solver: InfiniteHorizonSolver, features: Features, counts: Floats
) -> Floats | None:
    """Return a theta near the optimum for (S, A) `counts`, or None if the iteration fails."""
    dynamics, feature_count = solver.dynamics, features.feature_count
    is_allowed, offset = dynamics.is_allowed[0], dynamics.scaled_reward_offset[0]
    is_observed, smallest_count = counts.any(axis=1), counts[counts > 0].min()
    shares, theta = counts[is_observed] / counts.sum(), np.zeros(feature_count)
    exclusion = np.where(is_allowed, 0.0, -np.inf)
    logits = np.log(counts + smallest_count / 2) + exclusion
    logits[~is_allowed.any(axis=1)] = 0.0
    for _ in range(_MAX_POLICY_UPDATES):
        log_policy = np.where(is_allowed, _normalize_rows(logits), 0.0)
        solution = solver.evaluate_policy(np.exp(log_policy + exclusion)[None])
        entropy_reward = np.where(is_allowed, offset, 0.0) - log_policy
        offset_feature = Features.from_arrays(entropy_reward[None, ..., None], None, counts.shape)
        offsets = ScoreTable(solution, dynamics, offset_feature).advantages[0, ..., 0]
        offsets = np.where(is_allowed, offsets + log_policy, logits)
        design = ScoreTable(solution, dynamics, features).advantages[0, ..., :feature_count]
        design[~is_allowed] = 0.0
        result = _maximize_logit(design[is_observed], offsets[is_observed], shares, theta)
        if result is None:
            return None
        theta, first_decrement = result
        if first_decrement < _POLICY_TOLERANCE:
            solver.set_warm_start(solution)
            return theta
        logits = design @ theta + offsets
    return None


def _maximize_logit(
    design: Floats, offsets: Floats, shares: Floats, theta: Floats
) -> tuple[Floats, float] | None:
    """Return the maximizer and the squared decrement at `theta`; None if there is no maximizer.

    `design` is (n, A, d). `offsets` and `shares`, which sum to 1, are (n, A).
    """
    rows, is_chosen = design.reshape(-1, len(theta)), shares > 0
    state_shares, decrements = shares.sum(axis=1, keepdims=True), []
    log_policy = _normalize_rows(design @ theta + offsets)
    for _ in range(_MAX_LOGIT_STEPS):
        policy = np.exp(log_policy)
        centered = (design - policy[:, None] @ design).reshape(rows.shape)
        gradient = shares.ravel() @ centered
        information = centered.T @ (centered * (state_shares * policy).reshape(-1, 1))
        scales = np.sqrt(information.diagonal()) + 1e-150
        scaled_information = information / np.outer(scales, scales)
        step = np.linalg.lstsq(scaled_information, gradient / scales, 1e-10)[0] / scales
        decrements.append(float(gradient @ step))
        change = (centered @ step).reshape(shares.shape)
        is_small = np.abs(change[offsets > -np.inf]).max() < _MAX_FINAL_LOGIT_CHANGE
        if decrements[-1] < _LOGIT_TOLERANCE and is_small:
            return theta + step, decrements[0]
        for step_size in 0.25 ** np.arange(12):
            trial = _normalize_rows(log_policy + step_size * change)
            if shares[is_chosen] @ (trial[is_chosen] - log_policy[is_chosen]) > 0:
                break
        else:
            return None
        theta, log_policy = theta + step_size * step, trial
    return None


def _normalize_rows(logits: Floats) -> Floats:
    return compute_log_softmax(np.ascontiguousarray(logits.T)).T
