"""The certificate, and the type I error of the tests

The stochastic 5 x 5 grid, 12 steps from a corner, at temperature 0.5 with a norm constraint of 3.
The certificate's metrics are from 200 samples of 10,000 episodes, at the 95% level.
In the misspecified case the expert moves right with probability
0.2. Each type I error rate is from 2,000 samples, so it has a standard error of 0.5%, and each
power from 200. Buses and careers are simulated from the models fitted to the real data. Wald and
likelihood-ratio tests are of two true restrictions.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import fastirl
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_percent,
    format_ratio,
    format_significant,
)
from fastirl import datasets, theory
from fastirl.experiments.common import (
    METHODS,
    RADIUS,
    TRUE_THETA,
    ExpertProblem,
    build_gridworld,
    build_gridworld_problem,
)

EPISODE_COUNT = 10_000
SAMPLE_COUNT = 2000

BOUND_IMPROVEMENT_TARGET = Target(format_ratio, minimum=1000)
BOUND_TIGHTNESS_TARGET = Target(format_ratio, maximum=25)
COVERAGE_TARGET = Target(format_percent, minimum=0.95)
TYPE_I_ERROR_TARGET = Target(format_percent, minimum=0.035, maximum=0.065)


def run_suite() -> Iterator[MarkdownTable]:
    well_specified = build_gridworld_problem()
    misspecified = build_gridworld_problem(is_well_specified=False)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        rows = [
            *_iter_certificate_rows("well-specified", well_specified),
            *_iter_certificate_rows("misspecified", misspecified),
        ]
        yield MarkdownTable(("Model", "Estimator", "Metric", *TARGET_COLUMNS), rows)
        yield MarkdownTable(
            ("Test", "Data", "Not tested", *TARGET_COLUMNS),
            list(_iter_type_i_error_rows(well_specified, misspecified)),
        )
        rows = []
        for episode_count in (30, 100, 300):
            p_values = _simulate_p_values(
                misspecified.model, misspecified.expert, episode_count, sample_count=200
            )
            rows.append((str(episode_count), format_percent(np.mean(p_values < 0.05))))
        yield MarkdownTable(("Episodes, misspecified model", "Power"), rows)


def _iter_certificate_rows(name: str, problem: ExpertProblem) -> Iterator[tuple[str, ...]]:
    model, expert = problem.model, problem.expert
    paper_bounds = theory.finite_sample_bounds(model, expert, episodes=EPISODE_COUNT, radius=RADIUS)
    for estimator in METHODS:
        results = []
        for seed in range(200):
            fit = problem.fit_estimator(
                theory.simulate(model, expert, EPISODE_COUNT, seed=seed), estimator
            )
            results.append((problem.compute_excess_kl(fit), fit.certificate().excess_kl))
        true_values, bounds = np.transpose(results)
        median = np.median(bounds)
        paper_metric = f"Theorem C.1 / median of {format_significant(median)}"
        metrics = {
            paper_metric: BOUND_IMPROVEMENT_TARGET.format_result(
                paper_bounds.any_size.excess_kl / median
            ),
            "median / mean true excess": BOUND_TIGHTNESS_TARGET.format_result(
                median / true_values.mean()
            ),
            "coverage of the true excess": COVERAGE_TARGET.format_result(
                np.mean(bounds >= true_values)
            ),
        }
        yield from ((name, estimator, metric, *cells) for metric, cells in metrics.items())


def _iter_type_i_error_rows(
    well_specified: ExpertProblem, misspecified: ExpertProblem
) -> Iterator[tuple[str, ...]]:
    buses, careers = (fastirl.fit(*dataset) for dataset in (datasets.bus(), datasets.careers()))
    cases = {
        **{
            f"grid, {n:,} episodes": (well_specified.model, TRUE_THETA, n)
            for n in (15, 30, 100, 1000)
        },
        "grid at temperature 0.1, 100 episodes": (
            build_gridworld(temperature=0.1),
            TRUE_THETA,
            100,
        ),
        "37 buses for 116 months": (_build_model_with_observed_start(buses), buses.theta, 37, 116),
        "one bus for 4,000 months": (_build_model_with_observed_start(buses), buses.theta, 1, 4000),
        "100 careers, truncated at 9 years": (
            _build_model_with_observed_start(careers),
            careers.theta,
            100,
            9,
        ),
    }
    for name, case in cases.items():
        yield "specification", name, *_format_rejection_rate(_simulate_p_values(*case))
    p_values = _simulate_p_values(
        _build_model_with_observed_start(careers), careers.theta, 175, 9, clusters=np.arange(175)
    )
    yield "specification", "175 careers, each a cluster", *_format_rejection_rate(p_values)
    restrictions = np.eye(4)[:2], misspecified.population_fit.theta.to_numpy()[:2]
    for episode_count in (30, 100):
        p_values = []
        for seed in range(SAMPLE_COUNT):
            data = theory.simulate(
                misspecified.model, misspecified.expert, episode_count, seed=seed
            )
            fit = fastirl.fit(misspecified.model, data)
            p_values.append(
                [
                    fit.wald_test(restrictions).p_value,
                    fit.likelihood_ratio_test(restrictions).p_value,
                ]
            )
        for test, column in zip(("Wald", "likelihood ratio"), np.transpose(p_values), strict=True):
            yield test, f"misspecified, {episode_count} episodes", *_format_rejection_rate(column)


def _build_model_with_observed_start(fit: fastirl.Fit) -> Any:
    return fit.model.with_observed_start(fit.demonstrations)


def _simulate_p_values(
    model: Any,
    expert: Any,
    episode_count: int,
    step_count: int | None = None,
    sample_count: int = SAMPLE_COUNT,
    clusters: Any = None,
) -> np.ndarray:
    samples = (
        theory.simulate(model, expert, episode_count, seed=seed, steps=step_count)
        for seed in range(sample_count)
    )
    if clusters is not None:
        samples = (
            fastirl.Demonstrations(
                sample.state_sequences, sample.action_sequences, clusters=clusters
            )
            for sample in samples
        )
    return np.array([fastirl.fit(model, data).specification.p_value for data in samples])


def _format_rejection_rate(p_values: np.ndarray) -> tuple[str, ...]:
    valid_p_values = p_values[~np.isnan(p_values)]
    return str(len(p_values) - len(valid_p_values)), *TYPE_I_ERROR_TARGET.format_result(
        np.mean(valid_p_values < 0.05)
    )
