"""Reference estimators in plain NumPy and SciPy: slow, and independent of fastirl."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from benchmarks.problem import BenchmarkMdp, BenchmarkProblem, Floats


@dataclass(frozen=True)
class ReferenceSolution:
    """The soft-optimal solution. T is 1 for an infinite-horizon MDP."""

    value: Floats  # (S,), at the first step
    successor_features: Floats  # (S, d): expected feature totals, the value's gradient
    log_policy: Floats  # (T, S, A)
    scores: Floats  # (T, S, A, d): the log-policy's gradient

    @property
    def policy(self) -> Floats:
        return np.exp(self.log_policy)


def solve_mdp(mdp: BenchmarkMdp, theta: Floats) -> ReferenceSolution:
    if mdp.horizon is None:
        return _apply_soft_bellman(mdp, theta, *_run_policy_iteration(mdp, theta))
    state_count = mdp.shape[0]
    steps = [
        _apply_soft_bellman(mdp, theta, np.zeros(state_count), np.zeros((state_count, len(theta))))
    ]
    for _ in range(mdp.horizon - 1):
        steps.insert(
            0, _apply_soft_bellman(mdp, theta, steps[0].value, steps[0].successor_features)
        )
    return ReferenceSolution(
        steps[0].value,
        steps[0].successor_features,
        np.concatenate([step.log_policy for step in steps]),
        np.concatenate([step.scores for step in steps]),
    )


def compute_occupancy(mdp: BenchmarkMdp, policy: Floats, start: Floats) -> Floats:
    """Return the (T, S, A) probabilities of each decision, over a finite horizon."""
    steps = [start[:, None] * policy[0]]
    for step_policy in policy[1:]:
        steps.append((steps[-1].ravel() @ mdp.transitions)[:, None] * step_policy)
    return np.array(steps)


def match_features(mdp: BenchmarkMdp, start: Floats, feature_mean: Floats) -> Floats:
    """Minimize the Min-Max loss J*(theta) - theta . feature_mean by exact Newton steps."""

    def evaluate_loss(theta: Floats) -> tuple[float, Floats, Floats]:
        solution = solve_mdp(mdp, theta)
        hessian = _compute_weighted_gram(
            compute_occupancy(mdp, solution.policy, start), solution.scores
        )
        return (
            float(start @ solution.value - theta @ feature_mean),
            start @ solution.successor_features - feature_mean,
            hessian,
        )

    return _minimize_newton(evaluate_loss, len(feature_mean))


def fit_minmax(problem: BenchmarkProblem) -> Floats:
    """Return the Min-Max estimate from the observed starts, for state features."""
    feature_mean = problem.compute_mean_visits(np.s_[:-1]) @ problem.mdp.features
    return match_features(problem.mdp, problem.compute_mean_visits(np.s_[:1]), feature_mean)


def fit_maximum_likelihood(problem: BenchmarkProblem) -> Floats:
    """Return the maximum-likelihood estimate, by Fisher scoring."""
    mdp = problem.mdp
    counts = np.zeros((mdp.horizon or 1, *mdp.shape))
    steps = np.arange(mdp.horizon or 1)
    np.add.at(counts, (steps, problem.states, problem.actions), 1 / len(problem.actions))

    def evaluate_loss(theta: Floats) -> tuple[float, Floats, Floats]:
        solution = solve_mdp(mdp, theta)
        expected_counts = counts.sum(axis=2, keepdims=True) * solution.policy
        return (
            -np.sum(counts * solution.log_policy),
            -np.tensordot(counts, solution.scores, 3),
            _compute_weighted_gram(expected_counts, solution.scores),
        )

    return _minimize_newton(evaluate_loss, mdp.features.shape[-1])


def _reshape_features(mdp: BenchmarkMdp) -> Floats:
    """Return the features as (S, A, d) or (S, 1, d)."""
    return mdp.features.reshape(mdp.shape[0], -1, mdp.features.shape[-1])


def _apply_soft_bellman(
    mdp: BenchmarkMdp, theta: Floats, value: Floats, successor_features: Floats
) -> ReferenceSolution:
    """Apply one soft Bellman backup to the next step's value and successor features."""
    discounted_transitions, features = mdp.discount * mdp.transitions, _reshape_features(mdp)
    q = features @ theta + (discounted_transitions @ value).reshape(mdp.shape)
    q_features = features + (discounted_transitions @ successor_features).reshape(*mdp.shape, -1)
    value = logsumexp(q, axis=1)
    successor_features = np.einsum("sa,sad->sd", softmax(q, axis=1), q_features)
    return ReferenceSolution(
        value,
        successor_features,
        (q - value[:, None])[None],
        (q_features - successor_features[:, None])[None],
    )


def _run_policy_iteration(mdp: BenchmarkMdp, theta: Floats) -> tuple[Floats, Floats]:
    """Return the stationary value and successor features, by soft policy iteration."""
    dense, state_count = mdp.to_dense_transitions(), mdp.shape[0]
    value, successor_features = np.zeros(state_count), np.zeros((state_count, len(theta)))
    for _ in range(30):  # convergence is quadratic, so this reaches round-off
        step = _apply_soft_bellman(mdp, theta, value, successor_features)
        policy_transitions = np.einsum("sa,sax->sx", step.policy[0], dense)
        operator = np.eye(state_count) - mdp.discount * policy_transitions
        value = value + np.linalg.solve(operator, step.value - value)
        successor_features = successor_features + np.linalg.solve(
            operator, step.successor_features - successor_features
        )
    return value, successor_features


def _compute_weighted_gram(weights: Floats, scores: Floats) -> Floats:
    rows = scores.reshape(weights.size, -1)
    return rows.T @ (weights.reshape(-1, 1) * rows)


def _minimize_newton(
    evaluate_loss: Callable[[Floats], tuple[float, Floats, Floats]], parameter_count: int
) -> Floats:
    theta = np.zeros(parameter_count)
    loss, gradient, curvature = evaluate_loss(theta)
    for _ in range(200):
        step = np.linalg.solve(curvature, -gradient)
        if np.abs(step).max() < 1e-9:
            return theta + step
        while (trial := evaluate_loss(theta + step))[0] > loss + 1e-9:  # allow for round-off
            step /= 2
        theta, (loss, gradient, curvature) = theta + step, trial
    raise RuntimeError("The reference solver did not converge in 200 iterations.")
