"""This checkout against an earlier revision, and the slowest ordinary jobs

`FASTIRL_BASELINE` names a git revision, by default the released one. It is extracted under
`.peers/`, where its compiled kernels persist. Each revision runs its jobs in one long-lived
process. Two jobs alternate, and each one's minimum time is reported: of 5 calls and a second in
all, or of 2 calls if they take 4 seconds, or of one that takes 30.

A job is a default fit with standard errors unless its name says otherwise. Differences are the
largest absolute ones. Estimated transitions are corrected for attenuation where that matters, so
those rows may differ. Borlänge needs `FASTIRL_ROADS`. Rows with two threads or two workers use two
cores, whatever the command's options.

The stationary fit has no standard errors, and the model of `benchmarks/large_models.py`. Its
baseline is L-BFGS-B on the same likelihood, with warm-started relative value iteration and its
adjoint. A counterfactual is timed from a finished fit to its summary.
"""

import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from benchmarks import ROOT
from benchmarks.comparison import run_command, time_command
from benchmarks.harness import (
    Check,
    MarkdownTable,
    Row,
    Target,
    check_speedup,
    format_duration,
    format_ratio,
    format_scientific,
    measure_rows,
)

DEFAULT_BASELINE = "623e672"
NO_REGRESSION = 1 / 1.1
MIN_SPEEDUPS = {
    "bus, without errors": 2,
    "bus": 2,
    "discount 0.9999 on a grid, 4,096 states": 2,
    "1,500 one-hot features, 10,000 episodes": 4,
    "1,024 one-hot features on a grid, 20 episodes": 5,
    "estimated transitions, ring of 30 states": 1 / 5,
    "estimated transitions, 2,000 states": 1 / 5,
    "`Continuous`, 4 dimensions": 10,
    "`Continuous`, 6 dimensions": 10,
    "5,000 one-hot features, 10,000 episodes": 10,
}
REGRESSION_JOBS = (
    "a million episodes of 3 steps, 256 states",
    "orthonormal features, 4,096 states",
    "Borlänge",
    "bus, with the summary",
    "grid, 25 states",
    "grid, 1,024 states",
    "grid, 1,024 states, Min-Max without errors",
    "200 features, 512 states",
    "estimated transitions, 256 states",
    "counterfactual shares, 256 states",
    "pooled, 100 models",
    "town network",
    "linear-quadratic, 10 states",
    "`Continuous`, 2 dimensions",
    "sampled, 1,000 starts",
    "`from_table`, a million rows, integer IDs",
    "`from_table`, a million rows, text IDs",
    "`save` and `load`",
    "two threads",
    "two Dask workers",
)
PROCESS_ARGUMENTS = {
    "`import fastirl`": ("-c", "import fastirl"),
    "`fastirl --help`": ("-m", "fastirl", "--help"),
    "`fastirl demo bus`": ("-m", "fastirl", "demo", "bus"),
}


class Measurement(NamedTuple):
    """The time and the results of one call."""

    seconds: float
    values: Sequence[float] = ()
    standard_errors: Sequence[float] = ()


MeasuredCall = Callable[[], Measurement]


class Worker:
    """A process that imports fastirl from `source`. It is started on demand, and after a crash."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._process: Any = None

    def run_job(self, name: str) -> Measurement:
        if self._process is None or self._process.poll() is not None:
            self._start_process()
        print(json.dumps(name), file=self._process.stdin, flush=True)
        return Measurement(*self._read_response())

    def run_python(self, *arguments: str, **variables: str) -> Measurement:
        """Time a new process with the same source."""
        environment = self._build_environment() | variables
        return Measurement(time_command([sys.executable, *arguments], environment))

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()

    def _build_environment(self) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": os.pathsep.join([str(self.source), str(ROOT)])}

    def _start_process(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.jobs.release"],
            env=self._build_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if (package := Path(*self._read_response())) != self.source / "fastirl":
            self.close()
            raise RuntimeError(f"The worker imported fastirl from {package}, not {self.source}.")

    def _read_response(self) -> list[Any]:
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            raise RuntimeError(f"The worker for {self.source} exited with status {status}.")
        if isinstance(response := json.loads(line), str):
            raise RuntimeError(f"The job failed with {self.source}:\n{response}")
        return response


def run_suite() -> Iterator[MarkdownTable]:
    revision = os.environ.get("FASTIRL_BASELINE", DEFAULT_BASELINE)
    with (
        closing(Worker(extract_revision(revision) / "src")) as baseline,
        closing(Worker(ROOT / "src")) as current,
    ):

        def compare_job(name: str) -> Row:
            calls = (partial(worker.run_job, name) for worker in (baseline, current))
            return compare_revisions(*calls, MIN_SPEEDUPS.get(name, NO_REGRESSION))

        def compare_process(arguments: Sequence[str]) -> Row:
            calls = (partial(worker.run_python, *arguments) for worker in (baseline, current))
            return compare_revisions(*calls, NO_REGRESSION)

        columns = revision, "Now", "Speedup", "Difference in theta, errors"
        yield from measure_rows(
            ("Job", *columns), {name: partial(compare_job, name) for name in MIN_SPEEDUPS}
        )
        yield from measure_rows(
            ("Job; reference", "Time", "Reference", "Ratio"), _list_ratios(current)
        )
        yield from measure_rows(
            ("Regression check", *columns),
            {name: partial(compare_job, name) for name in REGRESSION_JOBS}
            | {name: partial(compare_process, value) for name, value in PROCESS_ARGUMENTS.items()},
        )


def _list_ratios(worker: Worker) -> dict[str, Callable[[], Row]]:
    def compare_jobs(name: str, reference_name: str, max_ratio: float) -> Callable[[], Row]:
        calls = partial(worker.run_job, name), partial(worker.run_job, reference_name)
        return partial(compare_with_reference, *calls, max_ratio)

    def run_first_demo() -> Measurement:
        with TemporaryDirectory() as directory:
            return worker.run_python("-m", "fastirl", "demo", "bus", NUMBA_CACHE_DIR=directory)

    import_libraries = partial(worker.run_python, "-c", "import numpy, scipy, pandas")
    return {
        "stationary fit, 60,000 states; relative value iteration": compare_jobs(
            "stationary", "relative value iteration", 1 / 3
        ),
        "counterfactual, 2,000 states, estimated transitions; its fit": compare_jobs(
            "estimated counterfactual", "estimated transitions, 2,000 states", 3
        ),
        "counterfactual, the same at discount 0.95; its fit": compare_jobs(
            "stationary estimated counterfactual", "stationary estimated transitions", 3
        ),
        "first `fastirl demo bus`, which compiles; importing NumPy, SciPy and pandas": partial(
            compare_with_reference, run_first_demo, import_libraries, 8
        ),
        "100,000 states, two threads; one": compare_jobs("two threads", "one thread", 1),
        "16 pooled models, two Dask workers; one process": compare_jobs(
            "two Dask workers", "one process", 1
        ),
    }


def compare_revisions(
    run_baseline: MeasuredCall, run_current: MeasuredCall, min_speedup: float
) -> Row:
    baseline, current = alternate_calls(run_baseline, run_current)
    speedup = baseline.seconds / current.seconds
    differences = filter(None, map(_format_max_difference, baseline[1:], current[1:]))
    return (
        format_duration(baseline.seconds),
        format_duration(current.seconds),
        format_ratio(speedup),
        ", ".join(differences),
        check_speedup(speedup, min_speedup),
    )


def compare_with_reference(
    run_job: MeasuredCall, run_reference: MeasuredCall, max_ratio: float
) -> Row:
    job, reference = alternate_calls(run_job, run_reference)
    ratio = job.seconds / reference.seconds
    checks = [Check("ratio", Target(format_ratio, maximum=max_ratio), ratio)]
    if job.values and reference.values:
        difference = np.abs(np.subtract(job.values, reference.values)).max()
        checks.append(
            Check("difference in theta", Target(format_scientific, maximum=1e-5), difference)
        )
    return *map(format_duration, (job.seconds, reference.seconds)), format_ratio(ratio), *checks


def alternate_calls(*calls: MeasuredCall) -> list[Measurement]:
    """Run the calls in turn until each has enough samples, and return each one's fastest."""

    def is_complete(samples: list[Measurement]) -> bool:
        min_seconds = 1 if len(samples) >= 5 else 4 if len(samples) >= 2 else 30
        # The fastest time is used, since a first call may include compilation.
        return len(samples) * min((sample.seconds for sample in samples), default=0) >= min_seconds

    runs: list[list[Measurement]] = [[] for _ in calls]
    while not all(map(is_complete, runs)):
        for call, samples in zip(calls, runs, strict=True):
            if not is_complete(samples):
                samples.append(call())
    return [min(samples, key=lambda sample: sample.seconds) for samples in runs]


def extract_revision(revision: str) -> Path:
    """Return a directory that holds the `src/` of `revision`, extracting it on first use."""
    commit = run_command(["git", "rev-parse", "--verify", f"{revision}^{{commit}}"]).strip()
    directory = ROOT / ".peers" / f"fastirl-{commit}"
    if not directory.exists():
        directory.parent.mkdir(exist_ok=True)
        # The final rename is atomic, so an interrupted run leaves no partial tree.
        with TemporaryDirectory(dir=directory.parent) as staging_directory:
            archive_path, tree = Path(staging_directory, "src.tar"), Path(staging_directory, "tree")
            run_command(["git", "archive", f"--output={archive_path}", commit, "src"])
            with tarfile.open(archive_path) as archive:
                archive.extractall(tree, filter="data")
            tree.rename(directory)
    return directory


def _format_max_difference(baseline: Sequence[float], current: Sequence[float]) -> str:
    """Format the largest absolute difference. Matching infinities and NaNs count as equal."""
    if len(baseline) != len(current):
        return f"**{len(baseline)} against {len(current)} values**"
    if not baseline:
        return ""
    left, right = np.array([baseline, current])
    is_different = (left != right) & ~(np.isnan(left) & np.isnan(right))
    return format_scientific(np.abs(left[is_different] - right[is_different]).max(initial=0))
