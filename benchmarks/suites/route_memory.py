"""The memory of a link-size fit on Sydney

Trips are simulated between random zones, one for each pair. The time includes the standard errors,
and memory is the whole process's peak. Set `FASTIRL_ROADS` to a directory with `tntp/`.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_significant,
    read_peak_memory_gib,
    run_in_subprocess,
)

SYDNEY_BASE = {"free_flow_time": -1.0, "left_turn": -0.5, "link_constant": -0.6, "u_turn": -4.0}


def run_suite() -> Iterator[MarkdownTable]:
    if directory := os.environ.get("FASTIRL_ROADS"):
        yield run_in_subprocess(measure_sydney, Path(directory, "tntp"))
    else:
        yield MarkdownTable(("Not run",), [("Sydney: `FASTIRL_ROADS` is not set",)])


def measure_sydney(directory: Path, pair_count: int = 5000) -> MarkdownTable:
    files = [directory / f"Sydney_{kind}.tntp.gz" for kind in ("net", "node")]
    plain = fastirl.RoadNetwork.from_tntp(*files, features=list(SYDNEY_BASE))
    zones, rng = np.arange(1, 3265), np.random.default_rng(0)
    pairs = pd.DataFrame(rng.choice(zones, (2 * pair_count, 2)), columns=["origin", "destination"])
    pairs = pairs[pairs["origin"] != pairs["destination"]].drop_duplicates()
    pairs = pairs[np.isfinite(plain.solve(SYDNEY_BASE).values(pairs).to_numpy())][:pair_count]
    theta = SYDNEY_BASE | {"link_size": -0.2}
    network = fastirl.RoadNetwork.from_tntp(*files, features=list(theta), link_size=SYDNEY_BASE)
    trips = network.solve(theta).simulate(pairs.assign(trips=1), seed=rng)
    start_time = time.perf_counter()
    fit = fastirl.fit(network, trips, errors="sandwich", progress=True)
    z_scores = abs(fit.theta - [*theta.values()]) / fit.se
    seconds = time.perf_counter() - start_time
    return MarkdownTable(
        (f"Sydney with link size: {len(pairs):,} pairs in {seconds:.0f} s", *TARGET_COLUMNS),
        [
            (
                "Error / standard error",
                *Target(format_significant, maximum=3).format_result(*z_scores),
            ),
            (
                "Memory in GiB",
                *Target(format_significant, maximum=4).format_result(read_peak_memory_gib()),
            ),
        ],
    )
