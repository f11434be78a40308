"""`Continuous`: agreement with exact fits, and coverage on pendulums

Agreement is with `LinearQuadratic`, on 200 episodes of 10 steps from a noisy chain of leaky
integrators. It has three shared costs, because with one for each coordinate the exact Min-Max fit
has no minimum at 8 dimensions, and a single control identifies only half of 20.

The single pendulum has too little torque to rise without swinging, and is solved on a mesh. There,
an unbounded interval does not cover.

A pendulum system joins independent pendulums, and its model is not told so. Each sample is 20
episodes of 20 steps. The reference fits the same pendulums separately, on a two-dimensional grid.
Gaps and widths are relative to its standard errors and intervals. An unbounded interval covers.

The wrong simulator has a gain of 0.5 for a true 0.6, on 300 episodes of 5 steps. Coverage is of the
state's coefficient, among the fits that are not rejected.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

import fastirl
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_percent,
    format_significant,
)
from benchmarks.integrators import build_integrator_problems
from benchmarks.pendulums import HANGING, SWING_UP, PendulumTask, join_episodes

AGREEMENT_TARGET = Target("{:.3f}".format, maximum=0.1)
COVERAGE_TARGET = Target(format_percent, minimum=0.9)
MESH_COVERAGE_TARGET = Target(format_percent, minimum=0.92, maximum=0.98)
PENDULUM_SYSTEMS = (
    ("two swing-ups", SWING_UP, 2, 20),
    ("three hanging pendulums", HANGING, 3, 40),
)
PENDULUM_SAMPLE_COUNT, SIMULATOR_SAMPLE_COUNT = 200, 100


def run_suite() -> Iterator[MarkdownTable]:
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        yield measure_agreement()
        yield measure_single_pendulum()
        yield measure_pendulums()
        yield measure_wrong_simulator()


def measure_agreement() -> MarkdownTable:
    rows = []
    for dimensions in ((8, 1), (8, 4), (20, 1), (20, 4)):
        problem, exact_problem = build_integrator_problems(*dimensions, has_shared_costs=True)
        for method in ("mle", "minmax"):
            exact_fit = fastirl.fit(*exact_problem, method=method)
            start_time = time.process_time()
            fit = fastirl.fit(*problem, method=method)
            seconds = time.process_time() - start_time
            errors = exact_fit.se.where(np.isfinite(exact_fit.se))
            gap = np.max(np.abs((fit.theta - exact_fit.theta) / errors).to_numpy())
            cells = format_significant(seconds), *AGREEMENT_TARGET.format_result(gap)
            rows.append((*map(str, dimensions), method, *cells))
    return MarkdownTable(("States", "Controls", "Method", "CPU seconds", *TARGET_COLUMNS), rows)


def measure_single_pendulum() -> MarkdownTable:
    states, actions = SWING_UP.simulate_expert(20 * PENDULUM_SAMPLE_COUNT, seed=1)
    is_covered = []
    is_converged = []
    for sample in zip(
        np.split(states, PENDULUM_SAMPLE_COUNT),
        np.split(actions, PENDULUM_SAMPLE_COUNT),
        strict=True,
    ):
        fit = fastirl.fit(SWING_UP.build_model(), fastirl.Demonstrations(*sample))
        lower, upper = fit.conf_int().to_numpy().T
        is_covered.append(
            (lower <= SWING_UP.theta) & (upper >= SWING_UP.theta) & np.isfinite(upper)
        )
        is_converged.append(fit.approximation and fit.approximation.is_converged)
    swing_up_rate = np.mean(np.cos(states[:, :, 0]).max(axis=1) > 0.9)
    cells = (
        format_percent(swing_up_rate),
        format_percent(np.mean(is_converged)),
        *MESH_COVERAGE_TARGET.format_result(*np.mean(is_covered, axis=0)),
    )
    columns = "Episodes that swing up", "Fits with a converged mesh", *TARGET_COLUMNS
    return MarkdownTable(("Pendulum", *columns), [("coverage of height, speed, torque", *cells)])


def measure_pendulums() -> MarkdownTable:
    rows = [(name, *_simulate_coverage(*design)) for name, *design in PENDULUM_SYSTEMS]
    columns = "Samples", "Unbounded", "Median width", "Median gap", "Largest gap", "CPU seconds"
    return MarkdownTable(("System", *columns, "Reference's coverage", *TARGET_COLUMNS), rows)


def _simulate_coverage(task: PendulumTask, count: int, sample_count: int) -> tuple[str, ...]:
    episodes = task.simulate_expert(20 * count * sample_count, seed=2)
    limits, gaps, seconds = [], [], []
    for sample in zip(*(np.split(part, sample_count) for part in episodes), strict=True):
        reference = fastirl.fit(task.build_model(), fastirl.Demonstrations(*sample))
        start_time = time.process_time()
        fit = fastirl.fit(task.build_model(count), join_episodes(*sample, count))
        seconds.append(time.process_time() - start_time)
        limits.append([one.conf_int().to_numpy().T for one in (fit, reference)])
        gaps.append(np.abs(fit.theta - reference.theta) / reference.se)
    lower, upper = np.transpose(limits, (2, 1, 0, 3))
    coverage, reference_coverage = ((lower <= task.theta) & (upper >= task.theta)).mean(axis=1)
    widths, reference_widths = upper - lower
    return (
        str(sample_count),
        format_percent(np.isinf(widths).mean()),
        *(f"{value:.2f}" for value in (np.median(widths / reference_widths), np.median(gaps))),
        f"{np.max(gaps):.2f}",
        format_significant(np.median(seconds)),
        ", ".join(map(format_percent, reference_coverage)),
        *COVERAGE_TARGET.format_result(*coverage),
    )


def measure_wrong_simulator() -> MarkdownTable:
    def build_model(gain: float) -> fastirl.Continuous:
        return fastirl.Continuous(
            lambda x, u, rng: np.tanh(x + gain * u + rng.normal(0, 0.4, x.shape)),
            lambda x, u: {"position": x[:, 0], "effort": u[:, 0] ** 2},
            state_bounds=(-1, 1),
            action_bounds=(-1, 1),
            horizon=5,
            start=-0.5,
        )

    expert, rows = build_model(0.6).solve([1, -1]), []
    samples = [expert.simulate(300, seed=1000 + index) for index in range(SIMULATOR_SAMPLE_COUNT)]
    for gain in (0.6, 0.5):
        results = []
        for sample in samples:
            with suppress(fastirl.InputError):
                fit = fastirl.fit(build_model(gain), sample)
                error, sampling = abs(fit.theta.iloc[0] - 1), fit.error_parts.sampling.iloc[0]
                lower, upper = fit.conf_int().iloc[0]
                is_widened = fit.se.iloc[0] > 1.05 * sampling
                results.append((is_widened, error < 1.96 * sampling, lower < 1 < upper))
        *shares, coverage = np.mean(results, axis=0)
        cells = map(format_percent, (1 - len(results) / len(samples), *shares))
        rows.append((str(gain), *cells, *COVERAGE_TARGET.format_result(coverage)))
    columns = "Gain", "Rejected", "Widened", "Coverage by sampling error alone"
    return MarkdownTable((*columns, *TARGET_COLUMNS), rows)
