"""Against econirl, imitation and xlogit

The grids are stochastic, with 5 actions, 8 features, a horizon of twice the side length and 1,000
demonstrations. The bus data are Rust's group 4. A time is the median of the fits after the first,
except that imitation with its defaults runs once on the large grid. fastirl's time includes
building the model and the demonstrations; the peers' inputs are built before timing starts. The
error is the largest in any coefficient, against an independent implementation of the estimator.

Whole processes run from starting Python to its exit. econirl compiles in every process unless JAX's
persistent cache is enabled, so it is enabled. `ModelFree` gets 20 irrelevant columns beside the
mileage, and computes intervals; `TDCCP` gets the integer mileage, at its defaults. Both logits go
from a data frame to robust errors, on Train's electricity data: set `FASTIRL_ELECTRICITY` to
`electricity_long.csv`, from xlogit's examples.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import fastirl
from benchmarks import generators, reference
from benchmarks.comparison import (
    build_contender_command,
    run_command,
    save_temporary_problem,
    time_contender,
)
from benchmarks.environments import prepare_interpreter
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    Timing,
    check_speedup,
    format_duration,
    format_ratio,
    format_scientific,
    get_data_path,
    measure_rows,
    time_call,
)
from benchmarks.model_free_problems import PROBLEM_BUILDERS
from benchmarks.problem import BenchmarkMdp, BenchmarkProblem

GRID_SIDES = 5, 32
GRID_CONTENDERS = {
    "fastirl, Min-Max": "fastirl:minmax",
    "fastirl, default fit with errors": "fastirl:default_with_errors",
    "SciPy baseline": "scipy_baseline:minmax",
    "imitation's kernels, sparse, under L-BFGS": "imitation:sparse_kernels",
    "econirl, fastest settings": "econirl:minmax",
    "imitation, defaults": "imitation:default",
}
ATTRIBUTES = "pf", "cl", "loc", "wk", "tod", "seas"
ACCURACY_TARGET = Target(format_scientific, maximum=1e-5)


def run_suite() -> Iterator[MarkdownTable]:
    yield from measure_rows(
        ("Grid", *(f"{side**2:,} states" for side in GRID_SIDES), "Error"),
        {name: partial(measure_grids, contender) for name, contender in GRID_CONTENDERS.items()},
    )
    yield from measure_rows(
        ("Job", "fastirl", "Peer", "Speedup"),
        {
            "Rust's buses; econirl": measure_bus_fit,
            "`fastirl demo bus`, whole process; econirl": measure_bus_process,
            "`Logit`, 4,308 choices; xlogit": partial(measure_logit, 1),
            "`Logit`, 430,800 choices; xlogit": partial(measure_logit, 100),
            "`ModelFree`, 10,000 bus decisions; econirl's `TDCCP`": measure_model_free,
        },
    )


@cache
def _time_grid_fit(contender: str, side: int) -> tuple[float, float]:
    """Return the seconds and the error."""
    problem = generators.make_grid_problem(side)
    timing = time_contender(contender, problem, once=contender == "imitation:default" and side > 16)
    is_likelihood = contender == "fastirl:default_with_errors"
    fit_reference = reference.fit_maximum_likelihood if is_likelihood else reference.fit_minmax
    return timing.median_seconds, np.abs(timing.result - fit_reference(problem)).max()


def measure_grids(contender: str) -> Row:
    seconds, errors = np.transpose([_time_grid_fit(contender, side) for side in GRID_SIDES])
    ratios = seconds / [_time_grid_fit("fastirl:minmax", side)[0] for side in GRID_SIDES]
    cells = (
        map(format_duration, seconds)
        if contender == "fastirl:minmax"
        else map(format_ratio, ratios)
    )
    checks = [Check("error", ACCURACY_TARGET, errors.max())] * contender.startswith("fastirl")
    return *cells, format_scientific(errors.max()), *checks


def _compare_times(seconds: float, peer_seconds: float, min_speedup: float) -> Row:
    speedup = peer_seconds / seconds
    times = map(format_duration, (seconds, peer_seconds))
    return *times, format_ratio(speedup), check_speedup(speedup, min_speedup)


def measure_bus_fit() -> Row:
    problem = generators.load_bus_problem()
    own, peer = (time_contender(name, problem) for name in ("fastirl:default", "econirl:bus"))
    error = np.abs(own.result - reference.fit_maximum_likelihood(problem)).max()
    return (
        *_compare_times(own.median_seconds, peer.median_seconds, 100),
        Check("error", ACCURACY_TARGET, error),
    )


def measure_bus_process() -> Row:
    def time_process(command: Sequence[str | Path], **variables: str) -> float:
        return time_call(partial(run_command, command, os.environ | variables)).median_seconds

    with (
        save_temporary_problem(generators.load_bus_problem()) as problem_path,
        TemporaryDirectory() as cache_directory,
    ):
        peer_seconds = time_process(
            build_contender_command("econirl:bus", problem_path, once=True),
            JAX_COMPILATION_CACHE_DIR=cache_directory,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
    seconds = time_process([sys.executable, "-m", "fastirl", "demo", "bus"])
    return _compare_times(seconds, peer_seconds, 1)


def measure_logit(copy_count: int) -> Row:
    original = pd.read_csv(get_data_path("FASTIRL_ELECTRICITY"))
    offsets = np.arange(copy_count) * (original["chid"].max() + 1)
    copies = [original.assign(chid=original["chid"] + offset) for offset in offsets]
    table = pd.concat(copies, ignore_index=True)

    def fit_logit() -> list[pd.Series]:
        model = fastirl.Logit.from_table(table, " + ".join(ATTRIBUTES), case="chid", action="alt")
        fit = fastirl.fit(model, model.demonstrations)
        return [fit.theta, fit.se]

    with TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "choices.csv"), index=False)
        command = prepare_interpreter("xlogit"), "-m", "benchmarks.contenders.xlogit", path
        peer = Timing(**json.loads(run_command([*command, *ATTRIBUTES])))
    own = time_call(fit_logit)
    difference = np.abs(np.divide(peer.result, own.result) - 1).max()
    target = Target(format_scientific, maximum=1e-3)
    return (
        *_compare_times(own.median_seconds, peer.median_seconds, 10),
        Check("relative difference in theta and errors", target, difference),
    )


def measure_model_free() -> Row:
    bus = PROBLEM_BUILDERS["bus"]()
    sample = bus.draw_sample(10_000, seed=0)
    mdp = BenchmarkMdp(csr_array(bus.transitions.reshape(180, 90)), np.zeros(0), None, bus.discount)
    problem = BenchmarkProblem(mdp, sample.indexed.states, sample.indexed.actions)
    own = time_call(lambda: fastirl.fit(sample.model, sample.vectors).conf_int())
    peer = time_contender("econirl:tdccp", problem)
    return _compare_times(own.median_seconds, peer.median_seconds, 100)
