"""Every public feature, from Python, on shapes that it was not tuned for

The tabular shapes are those of the suite `shapes`; the other families have their own. Times are CPU
times for one call. A job that follows a fit starts from the fit and its covariance.

The baseline is the same job in plain NumPy, SciPy, pandas or Matplotlib, without validation, or
else one fit of the same problem. The roofline is a lower bound: the time of the job's memory
transfers or arithmetic at this machine's measured throughput. A job other than the fit is skipped,
and shown as a dash, if its roofline exceeds 0.05 seconds. `FASTIRL_LONGEST` sets another limit, or
`inf` for none. The slowest jobs are ranked last.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import matplotlib

import fastirl
from benchmarks import job_timing
from benchmarks.harness import MarkdownTable
from benchmarks.job_timing import Jobs
from benchmarks.jobs.families import FAMILY_JOB_BUILDERS
from benchmarks.jobs.tabular import build_tabular_jobs
from benchmarks.roofline import measure_throughput
from benchmarks.shapes import SHAPES
from fastirl import neural, theory

_MAX_JOB_SECONDS = float(os.environ.get("FASTIRL_LONGEST", "0.05"))
# These shapes differ from the others only in the solver's workload.
_SKIPPED_SHAPE_PREFIXES = "radial basis", "orthonormal"
_EXCEPTIONS = {"FitError", "FitWarning", "InputError"}


def list_public_names() -> set[str]:
    members = (name for name in dir(fastirl.Fit) if not name.startswith("_"))
    module_names = (
        f"{module.__name__.removeprefix('fastirl.')}.{name}"
        for module in (neural, theory)
        for name in module.__all__
    )
    return {*fastirl.__all__, *members, *module_names} - _EXCEPTIONS


def collect_job_builders() -> dict[str, Callable[[Path], Jobs]]:
    def build_shape_jobs(name: str, directory: Path) -> Jobs:
        return build_tabular_jobs(SHAPES[name](), directory)

    return {
        name: partial(build_shape_jobs, name)
        for name in SHAPES
        if not name.startswith(_SKIPPED_SHAPE_PREFIXES)
    } | FAMILY_JOB_BUILDERS


def run_suite() -> Iterator[MarkdownTable]:
    matplotlib.use("agg")
    warmed_up_jobs = set()

    def measure_shape(shape: str, jobs: Jobs) -> list[job_timing.JobTiming]:
        jobs = {
            title: job
            for title, job in jobs.items()
            if job.min_seconds < _MAX_JOB_SECONDS or title == "fit, Fit"
        }
        # A job's first call may import modules and load kernels.
        family = getattr(FAMILY_JOB_BUILDERS.get(shape), "func", None)
        job_timing.measure_jobs(
            shape,
            {title: job for title, job in jobs.items() if (family, title) not in warmed_up_jobs},
        )
        warmed_up_jobs.update((family, title) for title in jobs)
        return job_timing.measure_jobs(shape, jobs)

    yield MarkdownTable(("This machine",), [(str(measure_throughput()),)])
    yield from job_timing.iter_timing_tables(
        collect_job_builders(), list_public_names(), measure_shape
    )
