"""Coverage of 95% Wald intervals with one feature per state

500 states and known transitions. Each row pools 250 reward differences over 20 samples, of which
those with a finite estimate count.
"""

import warnings
from collections.abc import Iterator

import numpy as np

import fastirl
from benchmarks import shapes
from benchmarks.harness import MarkdownTable, format_percent, format_significant


def run_suite() -> Iterator[MarkdownTable]:
    yield MarkdownTable(
        ("Method and data", "Coverage", "Standard error / true standard deviation"),
        (
            measure_coverage(count, method)
            for count in (1000, 10_000)
            for method in ("mle", "minmax")
        ),
    )


def measure_coverage(
    episode_count: int, method: str, sample_count: int = 20
) -> tuple[str, str, str]:
    """Pool the differences between adjacent coefficients, since only differences are identified."""
    problem = shapes.make_case(500, make_features=shapes.make_one_hot_features, episode_count=1)
    model, rows = shapes.build_model(problem), np.eye(500)[::2] - np.eye(500)[1::2]
    expert = model.changed(start=np.full(500, 1 / 500)).solve(problem.theta)
    deviations = []
    errors = []
    for seed in range(sample_count):
        with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
            fit = fastirl.fit(model, expert.simulate(episode_count, seed=seed), method=method)
        if fit.status == "converged":
            deviations.append(rows @ (fit.theta - problem.theta))
            errors.append(np.sqrt(np.diag(rows @ fit.uncertainty.covariance @ rows.T)))
    name = f"{method}, {episode_count:,} episodes, {len(deviations)} bounded"
    z_scores = np.divide(deviations, errors)
    return (
        name,
        format_percent(np.mean(np.abs(z_scores) < 1.96)),
        format_significant(1 / np.std(z_scores)),
    )
