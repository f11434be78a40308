"""Timing, targets and Markdown tables. Standard library only, because the peers import it."""

import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Timing:
    """The time of the first call, the median time of the repeats, and the last result."""

    first_seconds: float
    median_seconds: float
    result: Any


def time_call(
    call: Callable[[], Any], *, once: bool = False, max_repeated_seconds: float = math.inf
) -> Timing:
    """Repeat `call` three times and for a second after the first, stopping early at two seconds.

    With `once`, or if the first call exceeds `max_repeated_seconds`, there are no repeats, and both
    times are those of the first call.
    """
    seconds: list[float] = []
    while True:
        start_time = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start_time)
        first, *repeats = seconds
        if once or first > max_repeated_seconds or sum(repeats) >= (1 if len(repeats) >= 3 else 2):
            return Timing(first, statistics.median(repeats or seconds), result)


@dataclass(frozen=True)
class MarkdownTable:
    """Rows of text that print as Markdown. An iterator's rows are measured as they are printed."""

    columns: Sequence[str]
    rows: Iterable[Sequence[str]]

    def iter_lines(self) -> Iterator[str]:
        for cells in chain([self.columns, ["---"] * len(self.columns)], self.rows):
            yield f"| {' | '.join(cells)} |"

    def __str__(self) -> str:
        return "\n".join(self.iter_lines())


@dataclass(frozen=True)
class Target:
    """The required range of a metric, and its formatter."""

    formatter: Callable[[float], str]
    minimum: float = -math.inf
    maximum: float = math.inf

    def __str__(self) -> str:
        if self.maximum == math.inf:
            return f"at least {self.formatter(self.minimum)}"
        if self.minimum == -math.inf:
            return f"at most {self.formatter(self.maximum)}"
        return f"{self.formatter(self.minimum)} to {self.formatter(self.maximum)}"

    def format_result(self, *values: float) -> tuple[str, str, str]:
        """Return the cells for `TARGET_COLUMNS`. The target is met if all `values` are in range."""
        is_met = all(self.minimum <= value <= self.maximum for value in values)
        return ", ".join(map(self.formatter, values)), str(self), "yes" if is_met else "**no**"


TARGET_COLUMNS = ("Measured", "Target", "Met")


@dataclass(frozen=True)
class Check:
    """A measured value and its target."""

    metric: str
    target: Target
    value: float


Row = Sequence[str | Check]


@dataclass
class Session:
    """The command's row filters, and the names of what has failed so far."""

    only_pattern: str | None = None
    skip_pattern: str | None = None
    failures: list[str] = field(default_factory=list)

    def is_selected(self, name: str) -> bool:
        is_skipped = self.skip_pattern and re.search(self.skip_pattern, name)
        return not is_skipped and bool(re.search(self.only_pattern or "", name))


SESSION = Session()


@contextmanager
def report_failure(name: str) -> Generator[None]:
    """Print and record an exception, instead of propagating it."""
    try:
        yield
    except Exception:
        SESSION.failures.append(name)
        print(f"Failed: {name}\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def measure_rows(
    columns: Sequence[str], measurements: Mapping[str, Callable[[], Row]]
) -> Iterator[MarkdownTable]:
    """Yield a table with a row for each selected measurement, and then one of their checks.

    A measurement returns the cells that follow its name, and any number of `Check` objects.
    """
    names, check_rows = [*filter(SESSION.is_selected, measurements)], []

    def iter_rows() -> Iterator[Sequence[str]]:
        for name in names:
            row: Row = ["failed"] * (len(columns) - 1)
            with report_failure(name):
                row = measurements[name]()
            check_rows.extend(
                (name, check.metric, *check.target.format_result(check.value))
                for check in row
                if isinstance(check, Check)
            )
            yield name, *(cell for cell in row if isinstance(cell, str))

    if names:
        yield MarkdownTable(columns, iter_rows())
    if check_rows:
        yield MarkdownTable((columns[0], "Metric", *TARGET_COLUMNS), check_rows)


def check_speedup(speedup: float, minimum: float) -> Check:
    return Check("speedup", Target(format_ratio, minimum=minimum), speedup)


def format_significant(number: float) -> str:
    """Format with three significant digits, or all digits before the decimal point."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def format_milliseconds(seconds: float) -> str:
    return f"{format_significant(1000 * seconds)} ms"


def format_duration(seconds: float) -> str:
    return format_milliseconds(seconds) if seconds < 1 else f"{format_significant(seconds)} s"


def format_ratio(number: float) -> str:
    return f"{format_significant(number)}x"


def format_scientific(number: float) -> str:
    return f"{number:.0e}"


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}"


def describe_machine() -> str:
    """Describe the processor and the software."""
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info.read_text() if cpu_info.exists() else "")
    processor = match[1] if match else platform.processor()
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    packages = [f"{name} {version(name)}" for name in ("fastirl", "numba", "numpy", "scipy")]
    return (
        f"{processor} ({platform.machine()}), {core_count} of {os.cpu_count()} cores in use; "
        f"{platform.system()}, Python {platform.python_version()}, {', '.join(packages)}."
    )


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that peak memory measures only that call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_data_path(variable: str) -> Path:
    """Return the path of data that are not distributed, from an environment variable."""
    if not (path := os.environ.get(variable)):
        raise LookupError(f"Set {variable}, as the suite's introduction describes.")
    return Path(path)


def read_peak_memory_gib() -> float:
    """Return the peak resident memory. Linux only: `getrusage` includes the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
