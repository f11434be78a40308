"""Every command, on shapes that it was not tuned for

Each shape is written to CSV files, and each command runs as a new process. Times are CPU times. The
baseline of `fit` is a process that only reads the same tables with pandas; that of the other
commands is `fit`. The roofline is as in the suite `features`, plus the bytes of the files and the
time to import NumPy. The slowest jobs are ranked last.
"""

import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastirl
from benchmarks import job_timing
from benchmarks.harness import MarkdownTable
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs import logit, networks, tabular, traits
from benchmarks.jobs.common import PassCosts
from benchmarks.model_free_problems import build_bus
from benchmarks.roofline import estimate_min_seconds
from benchmarks.shapes import SHAPES, make_case
from fastirl.cli import main
from fastirl.report.delimited import write_csv

_READ_CSV_SCRIPT = "import sys, pandas; [*map(pandas.read_csv, sys.argv[1:])]"
# The other commands mostly load a fit, so they run only on the default and network shapes.
_COMMON_COMMANDS = "fit", "report", "predict", "simulate", "identify"
_TABULAR_SHAPES = (
    "default, 256 states",
    "default, 16,384 states",
    "100 actions, 256 states",
    "200 features, 512 states",
    "one feature per state, 1,024 states",
    "horizon 2,000, 256 states",
    "dense transitions, 256 states",
    "time-varying transitions, 256 states",
    "one episode of 100,000 steps, 4,096 states",
    "a million episodes of 3 steps, 256 states",
    "discount 0.9999 on a grid, 256 states",
    "temperature 0.05, 256 states",
)


def _build_tabular_jobs(name: str, directory: Path) -> Jobs:
    case = SHAPES[name]()
    tables = tabular.build_tables(case)
    options = tabular.get_scalar_options(case)
    costs = tabular.estimate_costs(case)
    feature_argument = "--features=features.csv" if "features" in tables else "--formula=C(state)"
    fit_arguments = [
        "episodes.csv",
        feature_argument,
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    step_arguments = [] if "horizon" in options else [f"--steps={case.actions.shape[1]}"]
    jobs = _build_command_jobs(
        directory, tables, costs, [*fit_arguments, "--transitions=transitions.csv"], step_arguments
    )
    jobs["predict: choices"] = _make_command_job(
        directory, costs.data_pass, "predict", "a.fit", "--table=choices"
    )
    jobs["fit: estimated transitions"] = _make_command_job(
        directory, costs.fit, "fit", *fit_arguments, "--unseen=stay"
    )
    return (
        jobs if name.startswith("default") else {title: jobs[title] for title in _COMMON_COMMANDS}
    )


def _build_network_jobs(side: int, directory: Path) -> Jobs:
    links, nodes, theta, demand = networks.make_town_tables(side)
    network = fastirl.RoadNetwork(links, nodes=nodes, features=list(theta))
    trips = network.solve(theta).simulate(demand, seed=0)
    tables = {"trips": trips.to_table(), "links": links, "nodes": nodes}
    fit_arguments = [
        "trips.csv",
        "--links=links.csv",
        "--nodes=nodes.csv",
        *(f"--use={feature}" for feature in theta),
    ]
    costs = networks.estimate_network_costs(len(links), trips)
    scenario = _make_command_job(directory, 4 * costs.sweep, "scenario", "a.fit", "--close=0")
    jobs = _build_command_jobs(directory, tables, costs, fit_arguments, [])
    make_job = partial(_make_command_job, directory, costs.fit)
    return jobs | {
        "scenario": scenario,
        "predict: skim": make_job("predict", "a.fit", "--table=skim", "--attribute=minutes"),
        "fit: link size": make_job("fit", *fit_arguments, "--use=link_size"),
        "fit: nested": make_job("fit", *fit_arguments, "--scale=main_road"),
    }


def _build_family_jobs(directory: Path) -> Jobs:
    """Fits of the other families, each followed by a command that reads the saved fit."""
    long, wide = logit.make_choice_tables(10_000)
    case = make_case(32, episode_count=500, step_count=10)
    tables = tabular.build_tables(case) | {"long": long, "wide": wide}
    tables["episodes"]["ability"] = np.sin(tables["episodes"]["episode"])
    log = build_bus().draw_sample(10_000, seed=0).vectors.to_table()
    vectors = pd.DataFrame(np.stack(log.pop("state"))).add_prefix("x")
    tables["log"] = log.join(vectors)
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv")
    states = [f"--state={name}" for name in vectors]
    known = "episodes.csv", "--transitions=transitions.csv", "--horizon=10"
    choices = "--action=action", f"--formula={logit.FORMULA}"
    fit_arguments = {
        "logit": ("long.csv", "--case=case", *choices),
        "wide logit": ("wide.csv", "--wide", "--chosen=choice", *choices),
        "traits": (*known, f"--formula={traits.FORMULA}", "--traits=ability"),
        "two types": (*known, "--features=features.csv", "--types=2", "--vary=x0"),
        "discount": (*known, "--features=features.csv", "--estimate-discount"),
        "model-free": (
            "log.csv",
            "--model-free",
            *states,
            "--discount=0.9",
            "--feature=replace=action",
            "--feature=wear=(1 - action) * x0",
        ),
    }
    make_job, jobs = partial(_make_command_job, directory, 0), {}
    for name, arguments in fit_arguments.items():
        jobs[f"fit: {name}"] = make_job("fit", *arguments, "--save=a.fit")
        jobs[f"predict: {name}"] = make_job("predict", "a.fit", "--output=out.csv")
    return jobs


def _build_dataset_jobs(directory: Path) -> Jobs:
    return {
        "demo: bus": _make_command_job(directory, 0, "demo", "bus"),
        "demo: town": _make_command_job(directory, 0, "demo", "town"),
        "reproduce: one quick experiment": _make_command_job(
            directory, 0, "reproduce", "--only=rates", "--quick"
        ),
    }


def _build_command_jobs(
    directory: Path,
    tables: dict[str, Any],
    costs: PassCosts,
    fit_arguments: list[str],
    step_arguments: list[str],
) -> Jobs:
    """Write the tables, and return the commands that every model supports."""
    files = [directory / f"{name}.csv" for name in tables]
    for file, table in zip(files, tables.values(), strict=True):
        write_csv(table, file)
    error_seconds = costs.hessian + costs.score_pass + costs.factorization
    make_job = partial(_make_command_job, directory)
    fit_seconds = (
        estimate_min_seconds(sum(file.stat().st_size for file in files)) + costs.fit + error_seconds
    )
    read_tables = partial(_run_python, directory, "-c", _READ_CSV_SCRIPT, *map(str, files))
    return {
        "fit": make_job(fit_seconds, "fit", *fit_arguments, "--save=a.fit")._replace(
            baseline_call=read_tables
        ),
        "fit: Min-Max, as JSON": make_job(
            fit_seconds, "fit", *fit_arguments, "--method=minmax", "--json", "--save=b.fit"
        ),
        "report": make_job(error_seconds, "report", "a.fit", "--output=a.html"),
        "predict": make_job(
            costs.feature_sweep + costs.estimate_table_seconds(20),
            "predict",
            "a.fit",
            "--output=out.csv",
        ),
        "simulate": make_job(
            costs.sweep + 3 * costs.data_pass,
            "simulate",
            "a.fit",
            *step_arguments,
            "--output=out.csv",
        ),
        "identify": make_job(costs.hessian, "identify", "a.fit"),
        "plan": make_job(costs.hessian, "plan", "a.fit", "--excess-kl=1"),
        "compare": make_job(5 * costs.sweep, "compare", "a.fit", "b.fit"),
    }


def _make_command_job(directory: Path, seconds: float, *arguments: str) -> Job:
    return Job(
        _measure_startup_time() + seconds,
        partial(_run_python, directory, "-m", "fastirl", *arguments),
    )


def _run_python(directory: Path | None, *arguments: str) -> None:
    completed = subprocess.run(
        [sys.executable, *arguments], cwd=directory, capture_output=True, text=True
    )
    if completed.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed: {completed.stderr}")


def _measure_child_cpu_time(call: Callable[[], Any]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@cache
def _measure_startup_time() -> float:
    return min(
        _measure_child_cpu_time(partial(_run_python, None, "-c", "import numpy")) for _ in range(3)
    )


def run_suite() -> Iterator[MarkdownTable]:
    job_builders: dict[str, Callable[[Path], Jobs]] = {
        name: partial(_build_tabular_jobs, name) for name in _TABULAR_SHAPES
    }
    job_builders["roads with 20 features, 1,400 links"] = partial(_build_network_jobs, 24)
    job_builders["roads with 20 features, 6,000 links"] = partial(_build_network_jobs, 48)
    job_builders["other families, small inputs"] = _build_family_jobs
    job_builders["bundled datasets"] = _build_dataset_jobs
    yield from job_timing.iter_timing_tables(
        job_builders, main.commands, partial(job_timing.measure_jobs, timer=_measure_child_cpu_time)
    )
