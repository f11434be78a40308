"""The command line: startup, and ten million rows from a CSV file

The file has 200,000 episodes of 50 steps on a stochastic grid of 256 states, with 5 actions and 8
features. All its labels are integers, which pandas reads fastest. It is read, validated and fitted,
with the default errors and the summary. The reference is a whole Python process that calls
`pandas.read_csv`; for `--help`, one that imports click. The two alternate, and each one's minimum
time is reported.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from benchmarks import generators, reference
from benchmarks.comparison import run_command
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    format_duration,
    format_ratio,
    measure_rows,
)
from benchmarks.problem import BenchmarkMdp

EPISODE_COUNT, STEP_COUNT, GRID_SIZE = 200_000, 50, 16
RELATIVE_TIME_TARGET = Target(format_ratio, maximum=3)

PANDAS_SCRIPT = "import sys, pandas; pandas.read_csv(sys.argv[1])"
# A child's peak memory includes its parent's, so a small intermediate process launches it.
RESOURCE_MONITOR_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start_time, peak / (2**30 if sys.platform == "darwin" else 2**20))
"""


def run_suite() -> Iterator[MarkdownTable]:
    with TemporaryDirectory() as directory_name:
        write_tables(directory := Path(directory_name))
        help_row = partial(compare_commands, ["--help"], ["import click"], round_count=10)
        fit_rows = {
            f"`fastirl fit`, 10 million {order} rows": partial(measure_fit, directory, order)
            for order in ("sorted", "shuffled")
        }
        yield from measure_rows(
            ("Command", "Time", "Time / reference", "Peak memory"),
            {"`fastirl --help`": help_row} | fit_rows,
        )


def measure_fit(directory: Path, order: str) -> Row:
    path = str(directory / f"{order}.csv")
    tables = [f"--{name}={directory / name}.csv" for name in ("transitions", "features")]
    arguments = ["fit", path, *tables, f"--horizon={STEP_COUNT}"]
    return compare_commands(arguments, [PANDAS_SCRIPT, path], round_count=3)


def compare_commands(arguments: list[str], script_arguments: list[str], round_count: int) -> Row:
    """Time `fastirl` with `arguments` against `python -c` with `script_arguments`."""

    def measure_process(*python_arguments: str) -> list[float]:
        monitor = sys.executable, "-c", RESOURCE_MONITOR_SCRIPT
        output = run_command([*monitor, sys.executable, *python_arguments])
        return [*map(float, output.split()[-2:])]

    rounds = [
        (measure_process("-m", "fastirl", *arguments), measure_process("-c", *script_arguments))
        for _ in range(round_count)
    ]
    (seconds, peak_gib), (reference_seconds, _) = np.min(rounds, axis=0)
    ratio = seconds / reference_seconds
    return (
        format_duration(seconds),
        format_ratio(ratio),
        f"{peak_gib:.2f} GiB",
        Check("time / reference", RELATIVE_TIME_TARGET, ratio),
    )


def write_tables(directory: Path) -> None:
    """Write the model and the sorted and shuffled episodes."""
    rng = np.random.default_rng(0)
    transitions = generators.make_grid_transitions(GRID_SIZE, ((0, 0), *generators.GRID_DIRECTIONS))
    mdp = BenchmarkMdp(
        transitions, rng.normal(size=(GRID_SIZE**2, generators.FEATURE_COUNT)), horizon=STEP_COUNT
    )
    policy = reference.solve_mdp(mdp, rng.normal(scale=0.2, size=generators.FEATURE_COUNT)).policy
    problem = generators.simulate_problem(
        mdp, policy, rng.integers(GRID_SIZE**2, size=EPISODE_COUNT), rng
    )
    entries = transitions.tocoo()
    state, action = np.divmod(entries.row, mdp.shape[1])
    columns = {"state": state, "action": action, "next_state": entries.col}
    pd.DataFrame(columns | {"probability": entries.data}).to_csv(
        directory / "transitions.csv", index=False
    )
    pd.DataFrame(mdp.features).add_prefix("x").to_csv(
        directory / "features.csv", index_label="state"
    )
    episode, step = np.divmod(np.arange(EPISODE_COUNT * STEP_COUNT), STEP_COUNT)
    decisions = {"state": problem.states.ravel(), "action": problem.actions.ravel()}
    rows = pa.table({"episode": episode, "step": step} | decisions)
    write_options = csv.WriteOptions(quoting_header="none")
    csv.write_csv(rows, directory / "sorted.csv", write_options)
    csv.write_csv(rows.take(rng.permutation(len(rows))), directory / "shuffled.csv", write_options)
