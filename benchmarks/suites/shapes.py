"""Tabular fits of many shapes, against a SciPy baseline

`benchmarks/shapes.py` defines the shapes. fastirl's times include building and validating the model
and the demonstrations. The baseline is Min-Max without errors or validation, under L-BFGS-B, which
stops at a gradient of 1e-6. Its tables are action-major, except with 100 actions. Without a horizon
it uses policy iteration on grids, and relative value iteration elsewhere. The gradient that is
checked is the baseline's, at fastirl's estimate. A call that takes over 10 seconds runs once.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import fastirl
from benchmarks import scipy_baseline
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    format_duration,
    format_ratio,
    format_scientific,
    measure_rows,
    time_call,
)
from benchmarks.shapes import SHAPES, TabularCase, build_demonstrations, build_model

SHAPE_NAMES = (
    "default, 256 states",
    "default, 16,384 states",
    "radial basis features on a grid, 4,096 states",
    "orthonormal features, 4,096 states",
    "100 actions, 2,048 states",
    "200 features, 4,096 states",
    "one feature per state, 1,024 states",
    "horizon 2,000, 256 states",
    "dense transitions, 1,024 states",
    "time-varying transitions, 4,096 states",
    "one episode of 100,000 steps, 4,096 states",
    "a million episodes of 3 steps, 256 states",
    "discount 0.9999 on a grid, 4,096 states",
    "temperature 0.05, 4,096 states",
    "5,000 sparse features, 4,096 states",
)
_time_fit = partial(time_call, max_repeated_seconds=10)
GRADIENT_TARGET = Target(format_scientific, maximum=1e-6)


def run_suite() -> Iterator[MarkdownTable]:
    return measure_rows(
        ("Shape", "Min-Max", "Speedup", "Default fit with errors"),
        {name: partial(measure_shape, name) for name in SHAPE_NAMES},
    )


def measure_shape(name: str) -> Row:
    case = SHAPES[name]()
    arguments = case.arguments
    solver = scipy_baseline.BaselineSolver(
        arguments["transitions"],
        arguments["horizon"],
        arguments.get("discount", 1.0),
        axis=int("100 actions" in name),
        inner_solver="policy" if "grid" in name else "relative",
    )
    features = arguments["features"] / arguments.get("temperature", 1.0)
    problem = solver, features, case.states, case.actions
    baseline = _time_fit(partial(scipy_baseline.fit_minmax, *problem))
    minmax = time_call(partial(_fit_case, case, "minmax"))
    _, gradient = scipy_baseline.build_minmax_loss(*problem)(minmax.result.theta.to_numpy())
    return (
        format_duration(minmax.median_seconds),
        format_ratio(baseline.median_seconds / minmax.median_seconds),
        format_duration(_time_fit(lambda: _fit_case(case, "mle").se).median_seconds),
        Check("gradient", GRADIENT_TARGET, np.abs(gradient).max()),
    )


def _fit_case(case: TabularCase, method: str) -> fastirl.Fit:
    return fastirl.fit(build_model(case), build_demonstrations(case), method=method)
