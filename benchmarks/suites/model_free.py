"""Bias and coverage of `ModelFree`, with 20 irrelevant state columns

The irrelevant columns are AR(1) processes with coefficient 0.9. A rotated state is multiplied by a
random orthogonal matrix. The reference is a `Tabular` fit of the same episodes with the true
transitions. Bias is in median standard errors, and it and the ratio of root mean squared errors are
those of the worst coefficient. Coverage is that of the default 95% intervals over all coefficients,
with the range over single ones. An unbounded interval covers, so their share is shown too.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import fastirl
from benchmarks.harness import MarkdownTable, Target, format_percent, format_ratio
from benchmarks.model_free_problems import PROBLEM_BUILDERS, Floats, LatticeProblem

BIAS_TARGET = Target("{:.2f}".format, maximum=0.5)
ERROR_RATIO_TARGET = Target(format_ratio, maximum=1.5)
COLUMNS = (
    *("Problem", "Design", "Samples", "Bias", "RMSE ratio"),
    *("Coverage", "Range", "Unbounded", "Met"),
)


class Design(NamedTuple):
    name: str
    decision_count: int
    is_rotated: bool
    sample_count: int
    coverage_target: Target
    has_accuracy_targets: bool = False


DESIGNS = (
    Design("10,000 decisions", 10_000, False, 200, Target(format_percent, 0.92, 0.97), True),
    Design("2,000 decisions", 2_000, False, 100, Target(format_percent, minimum=0.9)),
    Design("10,000, rotated", 10_000, True, 50, Target(format_percent, minimum=0.9)),
)


def fit_sample(problem: LatticeProblem, design: Design, seed: int) -> Floats:
    """Return the rows that `summarize_results` unpacks, (6, d)."""
    sample = problem.draw_sample(design.decision_count, seed, is_rotated=design.is_rotated)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        fit = fastirl.fit(sample.model, sample.vectors)
        reference = fastirl.fit(problem.known_model, sample.indexed)
    limits = fit.conf_int().to_numpy().T
    return np.array([list(problem.theta.values()), fit.theta, fit.se, reference.theta, *limits])


def summarize_results(name: str, design: Design, results: list[Floats]) -> tuple[str, ...]:
    truth, theta, errors, known, lower, upper = np.array(results).transpose(1, 0, 2)
    coverages = np.mean((lower <= truth) & (truth <= upper), axis=0)
    bias = np.max(np.abs(np.mean(theta - truth, axis=0)) / np.median(errors, axis=0))
    ratio = np.max(np.linalg.norm(theta - truth, axis=0) / np.linalg.norm(known - truth, axis=0))
    checks = [design.coverage_target.format_result(coverages.mean())]
    if design.has_accuracy_targets:
        checks += [BIAS_TARGET.format_result(bias), ERROR_RATIO_TARGET.format_result(ratio)]
    return (
        *(name, design.name, str(len(results)), f"{bias:.2f}", format_ratio(ratio)),
        format_percent(coverages.mean()),
        f"{format_percent(coverages.min())} to {format_percent(coverages.max())}",
        format_percent(np.isinf(upper - lower).mean()),
        min(is_met for *_, is_met in checks),
    )


def run_suite() -> Iterator[MarkdownTable]:
    for design in DESIGNS:
        rows = []
        for name, build_problem in PROBLEM_BUILDERS.items():
            problem = build_problem()
            results = [fit_sample(problem, design, seed) for seed in range(design.sample_count)]
            rows.append(summarize_results(name, design, results))
        yield MarkdownTable(COLUMNS, rows)
