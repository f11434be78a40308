"""Link size and nested recursive logit, against SciPy

The baseline reuses one ordering, warm-starts the nested values, and takes exact Newton steps. It is
given the plain estimate as its start, which fastirl has to find. Both times include the standard
errors. Set `FASTIRL_ROADS` to a directory with `borlange/`.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_milliseconds,
    format_ratio,
    format_scientific,
    time_call,
)
from benchmarks.route_baseline import RouteBaseline

FEATURES = ["travel_time", "left_turn", "link_constant", "u_turn"]
SCALE = ["relative_time", "relative_flow", "out_degree"]
BASE = dict(zip(FEATURES, [-2.5, -1.0, -0.4, -20.0], strict=True))


def run_suite() -> Iterator[MarkdownTable]:
    if directory := os.environ.get("FASTIRL_ROADS"):
        yield from measure_borlange(Path(directory, "borlange"))
    else:
        yield MarkdownTable(("Not run",), [("Borlänge: `FASTIRL_ROADS` is not set",)])


def measure_borlange(directory: Path, destination_stride: int = 1) -> Iterator[MarkdownTable]:
    links = pd.read_csv(directory / "scale_attributes.csv")
    table = pd.read_csv(directory / "trips.csv")
    table = table[table["destination"] % destination_stride == 0]
    trips = fastirl.Demonstrations.from_trips(table)
    build_network = partial(
        fastirl.RoadNetwork,
        links,
        turns=directory / "turns.csv",
        destinations=directory / "destinations.csv",
    )
    start = fastirl.fit(build_network(features=FEATURES), trips).theta.to_numpy()
    baseline = RouteBaseline(directory, FEATURES, table)
    cases = {
        "Link size": (
            build_network(features=[*FEATURES, "link_size"], link_size=BASE),
            partial(baseline.fit_link_size, np.array([*BASE.values()]), start),
        ),
        "Nested": (
            build_network(features=FEATURES, scale=SCALE),
            partial(baseline.fit_nested, links[SCALE].to_numpy(float), start),
        ),
    }
    for name, (network, fit_baseline) in cases.items():
        _fit_with_errors(network, fastirl.Demonstrations.from_trips(table[table["trip"] < 100]))
        own = time_call(partial(_fit_with_errors, network, trips), once=True)
        other = time_call(fit_baseline, once=True)
        fit, result = own.result, other.result
        seconds = own.median_seconds, other.median_seconds
        difference = np.abs([fit.theta - result.theta, fit.se - result.errors]).max()
        yield MarkdownTable(
            ("Borlänge", "fastirl", "SciPy", "SciPy's evaluations"),
            [(name, *map(format_milliseconds, seconds), str(result.evaluation_count))],
        )
        speedup = Target(format_ratio, minimum=10).format_result(seconds[1] / seconds[0])
        agreement = Target(format_scientific, maximum=1e-4).format_result(difference)
        yield MarkdownTable(
            (name, *TARGET_COLUMNS),
            [("Speedup", *speedup), ("Difference in estimates and errors", *agreement)],
        )


def _fit_with_errors(network: fastirl.RoadNetwork, trips: fastirl.Demonstrations) -> fastirl.Fit:
    fit = fastirl.fit(network, trips, errors="sandwich", progress=False)
    fit.se  # noqa: B018  (errors are computed lazily)
    return fit
