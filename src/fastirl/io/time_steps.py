"""Conversion of a column of steps, ages, years or dates to integer time steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastirl.io.columns import LabelColumn
from fastirl.io.dates import Dates, parse_datetime
from fastirl.io.sorting import sort_episode_rows
from fastirl.io.table import Table
from fastirl.utils.arrays import Array, Ints, validate_integer
from fastirl.utils.exceptions import InputError

_MAX_EXACT_INTEGER = 2**53  # beyond this, float64 cannot represent every integer


@dataclass(frozen=True)
class TimeSteps:
    """Each row's time, counted from the origin.

    Without an origin from the user, the earliest step is used, and counts as known only if it is
    0. For dates, `origin` is 0, since no number added to a time recovers the date.
    """

    times: Array
    origin: int
    is_origin_known: bool


def read_time_steps(
    table: Table, name: str, origin: object, episodes: Array | None = None
) -> TimeSteps:
    """Return the times in the column `name`. The period of dates is inferred within `episodes`."""
    dates = table.read_dates(name)
    if dates is None:
        column = table.read_labels(name)
        steps = _parse_integer_steps(table, name, column)
        first_step = (
            steps.min()
            if origin is None
            else validate_integer(origin, "origin", minimum=-_MAX_EXACT_INTEGER)
        )
        times = steps - first_step
        compact_times = times.astype(np.int32) if np.abs(times).max() < 2**31 else times
        codes_are_times = np.array_equal(times, np.arange(len(times)))
        is_known = bool(origin is not None or first_step == 0)
        result = TimeSteps(
            column.codes if codes_are_times else compact_times[column.codes],
            int(first_step),
            is_known,
        )
    else:
        start = None if origin is None else _parse_origin(origin, name, dates)
        result = TimeSteps(_count_periods(dates, start, episodes), 0, origin is not None)
    table.check_rows(
        result.times < 0,
        lambda row: (
            f"{name} is {table.read_labels(name)[row]}, before the origin {origin}. Set origin= "
            f"to the {name} of the model's first decision, or remove the earlier rows."
        ),
    )
    return result


def _parse_integer_steps(table: Table, name: str, column: LabelColumn) -> Ints:
    """Return the integer value of each of a column's distinct labels."""
    if column.values.dtype.kind == "i":
        return column.values.astype(np.int64)
    values = table.read_numbers(name, required=False)
    if np.isnan(values).any() and (codes := table.get_ordinal_codes(name)) is not None:
        values = codes
    table.check_rows(
        ~(np.abs(values) < _MAX_EXACT_INTEGER) | (values != np.floor(values)),
        lambda row: (
            f"{name} is {column[row]!r}. Write steps as integers, or as dates such as 2024-01-31."
        ),
    )
    steps = np.empty(len(column.values), np.int64)
    steps[column.codes] = values
    return steps


def _parse_origin(origin: object, name: str, dates: Dates) -> Dates:
    """Return `origin` as one date, in the time zone of `dates` unless it has its own."""
    start = parse_datetime(str(origin))
    if start is None:
        raise InputError(
            f"{name} holds dates, so origin must be one, like 2024-01-31, not {origin!r}."
        )
    if start.tzinfo and dates.timezone:
        return Dates.from_datetimes([start.astimezone(dates.timezone)])
    return Dates.from_datetimes([start.replace(tzinfo=dates.timezone)])


def _count_periods(dates: Dates, start: Dates | None, episodes: Array | None) -> Ints:
    """Return the number of periods from `start`, or else from the earliest date, to each date.

    In each calendar unit, the period is the greatest common divisor of the intervals within
    episodes: 3 months for quarters, 42 days for six weeks. The unit that leaves the fewest gaps is
    used, and the coarsest of equals. A fixed duration that divides all offsets is preferred in a
    tie, and always from four weeks up, where equal month counts can hide a gap.
    """
    groups = np.zeros(len(dates.utc), np.int8) if episodes is None else episodes
    codes, instants = pd.factorize(dates.utc, sort=True)
    order, is_new_episode, time_increments = sort_episode_rows(groups, codes)
    ordered, is_consecutive = (
        codes if order is None else codes[order],
        ~is_new_episode & (time_increments > 0),
    )
    if not is_consecutive.any() and episodes is not None:
        return _count_periods(dates, start, None)
    pairs = pd.unique(ordered[:-1][is_consecutive] * len(instants) + ordered[1:][is_consecutive])
    earlier, later = np.divmod(pairs, len(instants))
    rows = np.empty(len(instants), np.int64)
    rows[codes] = np.arange(len(codes))
    distinct = dates.take(rows)
    candidates: list[tuple[tuple[bool, int, bool], Ints]] = []
    is_long = bool((instants[later] - instants[earlier] >= np.timedelta64(28, "D")).all())
    for counts, is_duration in _iter_unit_counts(distinct, start or dates.take(rows[:1])):
        intervals = counts[later] - counts[earlier]
        if (intervals > 0).all():
            period = max(np.gcd.reduce(intervals), 1)
            gap_count = int(np.count_nonzero(intervals != period))
            is_exact = is_duration and gap_count < len(pairs) and not (counts % period).any()
            candidates.append(
                ((not (is_exact and is_long), gap_count, not is_exact), counts // period)
            )
    return min(candidates, key=lambda candidate: candidate[0])[1][codes]


def _iter_unit_counts(dates: Dates, start: Dates) -> Iterator[tuple[Ints, bool]]:
    """Yield the time since `start` in each unit, and whether the unit is a fixed duration."""
    local, utc = np.append(start.local, dates.local), np.append(start.utc, dates.utc)

    def count_units(values: Array, unit: str) -> Ints:
        counts = values.astype(f"M8[{unit}]").astype(np.int64)
        return counts[1:] - counts[0]

    yield count_units(local, "Y"), False
    yield count_units(local, "M"), False
    # Stata's weeks start on 1 January, and the 52nd lasts until the end of the year.
    weeks, days = np.divmod((local.astype("M8[D]") - local.astype("M8[Y]")).astype(np.int64), 7)
    if not days[1:].any() and weeks[1:].max() < 52:
        yield 52 * count_units(local, "Y") + weeks[1:] - min(weeks[0], 51), False
    yield count_units(local, "D"), True
    # Across a clock change, a series is regular either in elapsed time or in wall-clock time.
    for unit in ("s", "us"):
        yield count_units(utc, unit), True
        yield count_units(local, unit), True
