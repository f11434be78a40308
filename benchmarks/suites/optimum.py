"""The global optimum of small misspecified models

Random models with 2 to 8 states, 2 or 3 actions and 1 or 2 features; certain or random transitions;
a discount of 0.9 to 0.999, or a horizon of 5 or 20 of which only the first step is observed. The
counts of the state-action pairs are random, so no coefficients explain them, and their total ranges
from 30 to a million. The reference is a grid search in NumPy that shares no code with fastirl. A
fit is below it if its log-likelihood is lower by more than 1e-6 per decision.
"""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import fastirl
from benchmarks.harness import TARGET_COLUMNS, MarkdownTable, Target, format_milliseconds
from fastirl.utils.arrays import Floats

SEEDS = range(2_000_000, 2_002_000)
TOLERANCE_PER_DECISION = 1e-6
# By feature count: the number of magnitudes of each sign on one axis of the grid.
MAGNITUDE_COUNTS = {1: 100, 2: 18}


@dataclass(frozen=True)
class Design:
    """A model and the counts of its state-action pairs."""

    transitions: Floats
    """(S, A, S)."""
    features: Floats
    """(S, A, d)."""
    counts: Floats
    """(S, A)."""
    discount: float
    horizon: int | None


def draw_design(seed: int) -> Design:
    """Return the random design of `seed`."""
    rng = np.random.default_rng(seed)
    state_count, action_count, feature_count = rng.integers([2, 2, 1], [9, 4, 3])
    shape = state_count, action_count
    transitions = np.eye(state_count)[rng.integers(state_count, size=shape)]
    if rng.random() < 0.5:
        transitions = rng.dirichlet(np.full(state_count, 0.2), shape)
    frequencies = rng.dirichlet(np.full(state_count * action_count, 0.5)).reshape(shape)
    counts = np.ceil(frequencies * 10 ** rng.uniform(1.5, 6))
    timings = [(0.9, None), (0.95, None), (0.99, None), (0.999, None), (1.0, 5), (1.0, 20)]
    features = rng.normal(size=(*shape, feature_count))
    return Design(transitions, features, counts, *timings[rng.integers(len(timings))])


def compute_log_likelihoods(design: Design, thetas: Floats) -> Floats:
    """Return the log-likelihood, (m,), of each row of `thetas`, (m, d)."""
    rewards = design.features @ thetas.T  # (S, A, m)
    transitions = design.discount * design.transitions

    def apply_bellman(values: Floats) -> tuple[Floats, Floats]:
        action_values = rewards + transitions @ values
        maxima = action_values.max(axis=1, keepdims=True)
        next_values = maxima + np.log(np.exp(action_values - maxima).sum(axis=1, keepdims=True))
        return next_values[:, 0], action_values - next_values

    values = np.zeros((len(rewards), len(thetas)))
    if design.horizon:
        for _ in range(design.horizon - 1):
            values = apply_bellman(values)[0]
        return np.tensordot(design.counts, apply_bellman(values)[1])
    for _ in range(100):  # soft policy iteration
        next_values, log_policy = apply_bellman(values)
        residuals = next_values - values
        if np.abs(residuals).max() < 1e-9:
            return np.tensordot(design.counts, log_policy)
        chain = (np.exp(log_policy).mT @ transitions).transpose(1, 0, 2)
        values += np.linalg.solve(np.eye(len(values)) - chain, residuals.T[:, :, None])[:, :, 0].T
    raise RuntimeError("Policy iteration did not converge in 100 iterations.")


def search_grid(design: Design) -> float:
    """Return the highest log-likelihood on a logarithmic grid, refined twice around the best."""
    feature_count = design.features.shape[2]

    def build_grid(axis: Floats) -> Floats:
        return np.stack(np.meshgrid(*[axis] * feature_count), axis=-1).reshape(-1, feature_count)

    magnitudes = np.geomspace(0.02, 30, MAGNITUDE_COUNTS[feature_count])
    thetas = build_grid(np.concatenate([-magnitudes, magnitudes]))
    for half_width in (0.4, 0.1):
        best_theta = thetas[compute_log_likelihoods(design, thetas).argmax()]
        thetas = best_theta * (1 + build_grid(np.linspace(-half_width, half_width, 9)))
    return float(compute_log_likelihoods(design, thetas).max())


def fit_design(design: Design) -> fastirl.Fit:
    """Return the default fit, with one weighted episode for each state-action pair."""
    model = fastirl.Tabular(
        design.transitions, design.features, discount=design.discount, horizon=design.horizon
    )
    states, actions = np.indices(design.counts.shape).reshape(2, -1, 1)
    data = fastirl.Demonstrations(states, actions, weights=design.counts.ravel())
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        return fastirl.fit(model, data)


def run_suite() -> Iterator[MarkdownTable]:
    shortfalls, fit_seconds = [], []
    for design in map(draw_design, SEEDS):
        start_time = time.process_time()
        log_likelihood = fit_design(design).log_likelihood
        fit_seconds.append(time.process_time() - start_time)
        shortfalls.append((search_grid(design) - log_likelihood) / design.counts.sum())
    failure_count = int(np.count_nonzero(np.array(shortfalls) > TOLERANCE_PER_DECISION))
    result = Target("{:,.0f}".format, maximum=0).format_result(failure_count)
    rows = [
        ("Fits below the grid search", *result),
        ("Largest shortfall, in nats per decision", f"{max(shortfalls):.1e}", "", ""),
        ("Median CPU time of a fit", format_milliseconds(float(np.median(fit_seconds))), "", ""),
    ]
    yield MarkdownTable((f"{len(SEEDS):,} models", *TARGET_COLUMNS), rows)
