"""Other model families, against what a skilled user would write

Borlänge is plain recursive logit, with standard errors in fastirl only. The baseline is the
decomposition method under L-BFGS-B: one `splu` for each evaluation, solving all destinations at
once or 16 at a time, whichever is faster. Set `FASTIRL_ROADS` to a directory with `borlange/`.

The linear-quadratic baseline is the faster of two variants of L-BFGS with PyTorch autograd.

Mixtures have two types and default settings; fastirl's time is the median over 20 seeds, and
includes the one-type fit and the choice of the starts. The baseline is given the starts of seed 0,
and runs each to convergence: EM in NumPy, then BFGS with an analytic gradient. Set
`FASTIRL_ELECTRICITY` to xlogit's `electricity_long.csv`.

The baseline for a trait is fastirl with that trait as a state column, each in a new process.
"""

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import fastirl
from benchmarks import autograd_baseline, mixture_baseline, trait_problem
from benchmarks.decomposition import DecompositionSolver
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    check_speedup,
    format_duration,
    format_percent,
    format_ratio,
    format_scientific,
    get_data_path,
    measure_rows,
    run_in_subprocess,
    time_call,
)
from benchmarks.road_problems import load_borlange
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.problem import Problem
from fastirl.estimation.type_starts import StartGenerator

SEED_COUNT = 20
TRAIT_VALUE_COUNT = 1373
TOLERANCE = 1e-3


def run_suite() -> Iterator[MarkdownTable]:
    return measure_rows(
        ("Fit", "fastirl", "Baseline", "Speedup"),
        {
            "recursive logit, Borlänge": measure_borlange,
            "linear-quadratic, 20 states": measure_linear_quadratic,
            "`Mixture`, careers, 2 constants vary": partial(measure_careers, ["white", "blue"]),
            "`Mixture`, careers, 4 constants vary": partial(
                measure_careers, ["school", "white", "blue", "military"]
            ),
            "`Mixture`, electricity": measure_electricity,
            f"careers, {TRAIT_VALUE_COUNT:,} trait values": measure_traits,
        },
    )


def _compare_results(
    seconds: Sequence[float],
    min_speedup: float,
    quantity: str,
    difference: ArrayLike,
    tolerance: float = TOLERANCE,
) -> Row:
    """`seconds` holds fastirl's time and the baseline's."""
    speedup, target = seconds[1] / seconds[0], Target(format_scientific, maximum=tolerance)
    return (
        *map(format_duration, seconds),
        format_ratio(speedup),
        check_speedup(speedup, min_speedup),
        Check(f"difference in {quantity}", target, np.abs(difference).max()),
    )


def measure_borlange() -> Row:
    network, trips = load_borlange(get_data_path("FASTIRL_ROADS") / "borlange")
    own = time_call(lambda: attrgetter("theta", "se")(fastirl.fit(network, trips)))
    loss = network.build_loss(trips, "mle")
    baseline = min(
        (time_call(DecompositionSolver(loss, is_tuned=flag).fit_theta) for flag in (False, True)),
        key=attrgetter("median_seconds"),
    )
    seconds = own.median_seconds, baseline.median_seconds
    return _compare_results(seconds, 20, "theta", own.result[0] - baseline.result, 1e-4)


def measure_linear_quadratic() -> Row:
    arguments = *autograd_baseline.make_problem(), "mle"
    own = time_call(partial(autograd_baseline.fit_with_fastirl, *arguments))
    fit_baseline = partial(autograd_baseline.fit_with_autograd, *arguments)
    baseline = min(
        (time_call(partial(fit_baseline, is_tuned=flag)) for flag in (False, True)),
        key=attrgetter("median_seconds"),
    )
    seconds = own.median_seconds, baseline.median_seconds
    return _compare_results(seconds, 20, "theta", own.result.theta - baseline.result)


def measure_careers(vary: list[str]) -> Row:
    model, people = fastirl.datasets.careers()
    table = pd.read_csv(fastirl.datasets.folder("careers") / "person_years.csv")
    mixture = fastirl.Mixture(model, 2, vary=vary)
    return _measure_mixture(mixture, people, mixture_baseline.make_careers(table))


def measure_electricity() -> Row:
    table = pd.read_csv(get_data_path("FASTIRL_ELECTRICITY"))
    names = ["pf", "cl", "loc", "wk", "tod", "seas"]
    logit = fastirl.Logit.from_table(
        table, " + ".join(names), case="chid", action="alt", cluster="id"
    )
    baseline = mixture_baseline.make_logit(
        table[names].to_numpy(float).reshape(-1, 4, 6).swapaxes(0, 1).copy(),
        table["choice"].to_numpy().reshape(-1, 4).argmax(axis=1),
        pd.factorize(table["id"][::4])[0],
    )
    return _measure_mixture(fastirl.Mixture(logit, 2), logit.demonstrations, baseline)


def _measure_mixture(
    mixture: fastirl.Mixture, data: fastirl.Demonstrations, type_model: mixture_baseline.TypeModel
) -> Row:
    generator = StartGenerator(
        Problem(mixture, data, "mle"), lambda problem: estimate_parameters(problem).theta
    )
    starts = generator.generate_starts(generator.default_count, np.random.default_rng(0))
    baseline = time_call(
        partial(mixture_baseline.fit_mixture, type_model, mixture.columns, starts), once=True
    )
    seconds, values = np.empty((2, SEED_COUNT))
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        for seed in range(SEED_COUNT):
            start_time = time.perf_counter()
            values[seed] = fastirl.fit(mixture, data, seed=seed).log_likelihood
            seconds[seed] = time.perf_counter() - start_time
    best_share = np.mean(values > max(*values, baseline.result) - TOLERANCE)
    times = np.median(seconds), baseline.median_seconds
    return (
        *_compare_results(times, 10, "log-likelihood", values[0] - baseline.result),
        Check("seeds that reach the best optimum", Target(format_percent, minimum=1), best_share),
    )


def measure_traits() -> Row:
    run_in_subprocess(trait_problem.measure_fit, 100, True)  # compiles the kernels
    seconds, peak_mib, values = np.transpose(
        [
            run_in_subprocess(trait_problem.measure_fit, TRAIT_VALUE_COUNT, is_trait)
            for is_trait in (True, False)
        ]
    )
    return (
        *_compare_results(seconds, 5, "log-likelihood", np.diff(values)),
        Check("peak memory", Target("{:.0f} MB".format, maximum=300), peak_mib[0] * 2**20 / 1e6),
    )
