"""Large inputs, on one core

Each fit is a default one with standard errors. It runs in a new process, after a small fit that
loads the kernels, and its peak memory includes the input and the libraries. Tabular models have 5
actions, 5 random successors, 10 features and 1,000 episodes of 100 steps. Sydney has 3,000
destinations: set `FASTIRL_ROADS` to a directory with `tntp/`. Towns are synthetic, with 20,000
trips to 200 destinations. The Parquet files have 520,000 rows each, and are read one at a time.

The second table multiplies one size by 10. Its memory is the peak that the fit allocates. Unless a
row says otherwise, it has the default shape of `benchmarks/shapes.py` with 1,000 states.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fastirl
from benchmarks import road_problems
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    format_duration,
    format_ratio,
    format_significant,
    get_data_path,
    measure_rows,
    read_peak_memory_gib,
    run_in_subprocess,
    time_call,
)
from benchmarks.large_models import THETA, build_large_model, make_arrays, simulate_episodes
from benchmarks.model_free_problems import PROBLEM_BUILDERS
from benchmarks.problem import Ints
from benchmarks.shapes import build_demonstrations, build_model, make_case
from fastirl.datasets import TOWN_THETA

Z_SCORE_TARGET = Target(format_significant, maximum=3)
GROWTH_TARGET = Target(format_ratio, maximum=13)


def run_suite() -> Iterator[MarkdownTable]:
    yield from measure_rows(
        ("Fit with errors", "Time", "Peak memory"),
        {
            "100,000 states, 100 steps": partial(measure_tabular, 10**5, 100),
            "100,000 states, discount 0.99": partial(measure_tabular, 10**5, None),
            "a million states, 100 steps": partial(measure_tabular, 10**6, 100),
            "Sydney, 100,000 trips": partial(run_in_subprocess, measure_sydney),
            "a town of 100,288 links": partial(run_in_subprocess, measure_town, 200),
            "a town of 998,200 links": partial(run_in_subprocess, measure_town, 630),
            "5.2 million rows in Parquet files": partial(measure_parquet_files, 10),
            "52 million rows in Parquet files": partial(measure_parquet_files, 100),
        },
    )
    growth_cases = {
        "states, from 10,000": (_prepare_shape, "state_count", 10_000),
        "states, from 10,000; discount 0.99": (
            partial(_prepare_shape, discount=0.99),
            "state_count",
            10_000,
        ),
        "actions, from 10": (_prepare_shape, "action_count", 10),
        "steps, from 200": (partial(_prepare_shape, episode_count=100), "step_count", 200),
        "episodes, from 100,000": (_prepare_shape, "episode_count", 10**5),
        **{
            f"`ModelFree` {name} decisions, from 10,000": (
                partial(_prepare_model_free, name),
                "decision_count",
                10_000,
            )
            for name in ("bus", "grid")
        },
    }
    yield from measure_rows(
        ("Ten times the", "Time", "Memory"),
        {name: partial(measure_growth, *case) for name, case in growth_cases.items()},
    )


def _measure_fit(run_fit: Callable[[], fastirl.Fit], true_theta: Any = None) -> Row:
    start_time = time.perf_counter()
    errors = (fit := run_fit()).se
    cells = format_duration(time.perf_counter() - start_time), f"{read_peak_memory_gib():.2f} GiB"
    if true_theta is None:
        return cells
    z_score = np.max(abs(fit.theta - true_theta) / errors)
    return *cells, Check("largest error / standard error", Z_SCORE_TARGET, z_score)


def measure_tabular(state_count: int, horizon: int | None) -> Row:
    episodes = run_in_subprocess(simulate_episodes, state_count, horizon)
    return run_in_subprocess(_fit_tabular, state_count, horizon, *episodes)


def _fit_tabular(state_count: int, horizon: int | None, states: Ints, actions: Ints) -> Row:
    small_model = build_large_model(*make_arrays(3000), horizon)
    _ = fastirl.fit(small_model, fastirl.Demonstrations(*simulate_episodes(3000, horizon))).se
    arrays = make_arrays(state_count)
    return _measure_fit(
        lambda: fastirl.fit(
            build_large_model(*arrays, horizon), fastirl.Demonstrations(states, actions)
        ),
        THETA,
    )


def _measure_network(problem: road_problems.RoadProblem, theta: dict[str, float]) -> Row:
    _ = fastirl.fit(*fastirl.datasets.town()).se
    return _measure_fit(partial(fastirl.fit, *problem), [*theta.values()])


def measure_sydney() -> Row:
    problem = road_problems.simulate_sydney(get_data_path("FASTIRL_ROADS") / "tntp")
    return _measure_network(problem, road_problems.SYDNEY_THETA)


def measure_town(side: int) -> Row:
    return _measure_network(road_problems.simulate_town(side), TOWN_THETA)


def measure_parquet_files(file_count: int, episode_count: int = 20_000) -> Row:
    case = make_case(200, episode_count=episode_count, step_count=25)
    table = build_demonstrations(case).to_table()
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.parquet") for index in range(file_count)]
        for index, path in enumerate(paths):
            table.assign(episode=table["episode"] + episode_count * index).to_parquet(path)
        return run_in_subprocess(_fit_parquet_files, build_model(case), paths)


def _fit_parquet_files(model: fastirl.Tabular, paths: list[Path]) -> Row:
    _ = fastirl.fit(model, fastirl.Demonstrations.from_parts(paths[:1])).se
    return _measure_fit(lambda: fastirl.fit(model, fastirl.Demonstrations.from_parts(paths)))


def _prepare_shape(state_count: int = 1000, **shape: Any) -> Callable[[], Any]:
    case = make_case(state_count, **shape)
    return lambda: fastirl.fit(build_model(case), build_demonstrations(case)).se


def _prepare_model_free(name: str, decision_count: int) -> Callable[[], Any]:
    sample = PROBLEM_BUILDERS[name]().draw_sample(decision_count, seed=0)
    return lambda: fastirl.fit(sample.model, sample.vectors).conf_int()


def measure_growth(prepare: Callable[..., Callable[[], Any]], parameter: str, size: int) -> Row:
    small, large = (_measure_costs(prepare(**{parameter: factor * size})) for factor in (1, 10))
    ratios = dict(zip(("time", "memory"), np.divide(large, small), strict=True))
    checks = (Check(metric, GROWTH_TARGET, ratio) for metric, ratio in ratios.items())
    return *map(format_ratio, ratios.values()), *checks


def _measure_costs(call: Callable[[], Any]) -> tuple[float, int]:
    """Return the seconds and the peak bytes."""
    seconds = time_call(call).median_seconds
    tracemalloc.start()
    try:
        call()
        return seconds, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
