"""Time many jobs, each against a baseline and its roofline lower bound."""

import gc
import math
import textwrap
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import fastirl
from benchmarks.harness import (
    SESSION,
    MarkdownTable,
    format_milliseconds,
    format_ratio,
    report_failure,
)

_MAX_REPEAT_SECONDS = 0.02
_CALL_OVERHEAD_SECONDS = 1e-5
_MAX_RANKED_ROWS = 25
# Faster jobs are excluded from the rankings.
_MIN_RANKED_SECONDS = 0.1


class Job(NamedTuple):
    """A call, its roofline lower bound in seconds, and an optional baseline implementation."""

    min_seconds: float
    call: Callable[[], Any]
    baseline_call: Callable[[], Any] | None = None


Jobs = dict[str, Job]


@dataclass(frozen=True)
class JobTiming:
    feature: str
    shape: str
    seconds: float
    min_seconds: float
    baseline_seconds: float
    has_baseline_call: bool
    """Whether `baseline_seconds` is the time of `Job.baseline_call`, rather than of one fit."""

    @property
    def cells(self) -> tuple[str, ...]:
        if math.isnan(self.seconds):
            return "failed", "", ""
        baseline_ratio = format_ratio(self.seconds / max(self.baseline_seconds, 1e-6))
        roofline_ratio = format_ratio(self.seconds / self.min_seconds)
        return (
            format_milliseconds(self.seconds),
            f"{baseline_ratio} {'baseline' if self.has_baseline_call else 'one fit'}",
            f"{format_milliseconds(self.min_seconds)}, {roofline_ratio}",
        )


TIMING_COLUMNS = "Time", "Relative time", "Roofline, and ratio"


def measure_cpu_time(call: Callable[[], Any]) -> float:
    """Time a call once or, if it is short, return the minimum of two calls."""
    times: list[float] = []
    while len(times) < 2 and sum(times) < _MAX_REPEAT_SECONDS:
        gc.disable()  # as in `timeit`: with PyTorch loaded, a full collection takes 0.25 s
        start_time = time.process_time()
        try:
            call()
            times.append(time.process_time() - start_time)
        finally:
            gc.enable()
    return min(times)


def measure_jobs(
    shape: str, jobs: Jobs, timer: Callable[[Callable[[], Any]], float] = measure_cpu_time
) -> list[JobTiming]:
    """Time each job. The first, a fit, is the baseline of jobs without a `baseline_call`."""
    rows: list[JobTiming] = []
    for feature, (min_seconds, call, baseline_call) in jobs.items():
        seconds = baseline = math.nan
        with report_failure(f"{feature} on {shape}"):
            seconds = timer(call)
            baseline = (
                timer(baseline_call) if baseline_call else rows[0].seconds if rows else seconds
            )
        rows.append(
            JobTiming(
                feature,
                shape,
                seconds,
                max(min_seconds, _CALL_OVERHEAD_SECONDS),
                baseline,
                baseline_call is not None,
            )
        )
    return rows


def iter_timing_tables(
    job_builders: Mapping[str, Callable[[Path], Jobs]],
    public_names: Iterable[str],
    measure: Callable[[str, Jobs], list[JobTiming]],
) -> Iterator[MarkdownTable]:
    """Yield a table per shape, then the rankings. Keys of `job_builders` are "shape, size"."""
    rows: list[JobTiming] = []
    shapes = [*filter(SESSION.is_selected, job_builders)]
    for _, sizes in groupby(shapes, lambda name: name.rpartition(", ")[0]):
        timings = []
        for shape in sizes:
            ignore_warnings = warnings.catch_warnings(action="ignore", category=fastirl.FitWarning)
            with TemporaryDirectory() as directory, ignore_warnings, report_failure(shape):
                timings.append(measure(shape, job_builders[shape](Path(directory))))
        rows += chain(*timings)
        if timings:
            yield _tabulate_sizes(timings)
    yield from _iter_slowest_tables(rows)
    if len(shapes) == len(job_builders):
        check_api_coverage(public_names, (row.feature for row in rows))


def _tabulate_sizes(sizes: list[list[JobTiming]]) -> MarkdownTable:
    """Return the rows of one shape at each of its sizes."""
    cells = [{row.feature: row.cells for row in rows} for rows in sizes]
    missing_cells = "-", "", ""
    return MarkdownTable(
        ("Feature", *(name for rows in sizes for name in (rows[0].shape, *TIMING_COLUMNS[1:]))),
        [
            (
                _truncate_title(name),
                *(cell for size_cells in cells for cell in size_cells.get(name, missing_cells)),
            )
            for name in cells[0]
        ],
    )


def _iter_slowest_tables(rows: Iterable[JobTiming]) -> Iterator[MarkdownTable]:
    """Yield the features that are slowest relative to their baseline, and to their roofline."""
    rows = [row for row in rows if row.seconds > _MIN_RANKED_SECONDS]
    sort_keys: dict[str, Callable[[JobTiming], float]] = {
        "Slowest relative to the baseline": lambda row: (
            row.has_baseline_call * row.seconds / row.baseline_seconds
        ),
        "Slowest relative to the roofline": lambda row: row.seconds / row.min_seconds,
    }
    for title, sort_key in sort_keys.items():
        slowest_by_feature = {
            row.feature: row for row in sorted(rows, key=sort_key) if sort_key(row)
        }
        slowest = sorted(slowest_by_feature.values(), key=sort_key, reverse=True)[:_MAX_RANKED_ROWS]
        yield MarkdownTable(
            (title, "Worst shape", *TIMING_COLUMNS),
            [(_truncate_title(row.feature), row.shape, *row.cells) for row in slowest],
        )


def _truncate_title(title: str) -> str:
    return textwrap.shorten(title, 50, placeholder=" ...")


def check_api_coverage(public_names: Iterable[str], features: Iterable[str]) -> None:
    """Raise if a public name has no job. A job's title lists its names before any colon."""
    covered = {name for title in features for name in title.partition(":")[0].split(", ")}
    if missing := sorted(set(public_names) - covered):
        raise LookupError(f"No job covers {', '.join(missing)}. Add one for each.")
