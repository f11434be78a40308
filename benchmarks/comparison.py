"""Run commands, and time a contender on a saved problem in a new process."""

import json
import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import ROOT
from benchmarks.environments import prepare_interpreter
from benchmarks.harness import Timing
from benchmarks.problem import BenchmarkProblem


def build_contender_command(contender: str, problem_path: Path, *, once: bool) -> list[str | Path]:
    """`contender` is "library:function", for `benchmarks.contenders.library.prepare_function`."""
    library, function = contender.split(":")
    arguments = f"{library}:prepare_{function}", problem_path, *["--once"] * once
    return [prepare_interpreter(library), "-m", "benchmarks.contenders", *arguments]


def time_contender(contender: str, problem: BenchmarkProblem, *, once: bool = False) -> Timing:
    with save_temporary_problem(problem) as path:
        output = run_command(build_contender_command(contender, path, once=once))
    # Peer libraries may log to stdout, so the result is the last line.
    return Timing(*json.loads(output.splitlines()[-1]))


@contextmanager
def save_temporary_problem(problem: BenchmarkProblem) -> Generator[Path]:
    """Yield the path of a temporary copy of `problem`, for other processes to read."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "problem.npz")
        problem.save(path)
        yield path


def run_command(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> str:
    """Run a command and return its stdout. On failure, raise an error with its stderr."""
    completed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if completed.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{completed.stderr}")
    return completed.stdout


def time_command(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None
) -> float:
    """Run a command once and return its wall-clock seconds."""
    start_time = time.perf_counter()
    run_command(command, environment)
    return time.perf_counter() - start_time
