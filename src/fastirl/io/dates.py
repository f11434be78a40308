"""Parsing dates and times as ISO 8601, spreadsheets, Stata and pandas write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Literal

import numpy as np

from fastirl.utils.arrays import Array

type FieldOrder = Literal["dmy", "mdy", "ymd"]
FIELD_ORDERS: tuple[FieldOrder, ...] = ("dmy", "mdy", "ymd")

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_BY_NAME: frozendict[str, int] = frozendict(
    {
        name[:length]: month
        for month, name in enumerate(_MONTH_NAMES.split(), 1)
        for length in (3, 4, None)
    }
)
_MONTHS_PER_PERIOD = frozendict(m=1, q=3, h=6)
_ISO_PREFIX_PATTERN = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d)")
_TIME_SUFFIX_PATTERN = re.compile(
    r",?[ T:](\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?$"
)
_PERIOD_PATTERN = re.compile(r"(\d{4})[ -]?([wmqh])(\d\d?)")
_YEAR_MONTH_PATTERN = re.compile(r"(\d{4})[-/](\d\d?)|(\d\d?)[-/](\d{4})|([a-z]+)[ -]?(\d{4})")


@dataclass(frozen=True)
class Dates:
    """Wall-clock times and UTC instants as `datetime64[us]`; equal if there is no time zone."""

    local: Array
    utc: Array
    timezone: tzinfo | None = None

    @classmethod
    def from_datetimes(cls, values: Sequence[datetime | None]) -> Dates:
        """Convert values, with NaT for None. The time zone is that of the earliest value."""
        local = np.array([value and value.replace(tzinfo=None) for value in values], "M8[us]")
        offsets = np.array([(value and value.utcoffset()) or 0 for value in values], "m8[us]")
        earliest = values[int(local.argmin())]
        return cls(local, local - offsets, None if earliest is None else earliest.tzinfo)

    def take(self, indices: Array) -> Dates:
        """Return the dates at `indices`."""
        local = self.local[indices]
        return Dates(local, self.utc[indices] if self.timezone else local, self.timezone)


def parse_datetime(text: str, order: FieldOrder | None = None) -> datetime | None:
    """Return the start of the date, time or period in `text`, or None if there is none.

    `order` is needed unless a leading four-digit year or a month's name determines it.

    Examples
    --------
    >>> [str(parse_datetime(text))[:10] for text in ("29jan2024", "2024q2", "01/02/2024")]
    ['2024-01-29', '2024-04-01', 'None']
    >>> str(parse_datetime("01/02/2024 3:30 PM", "dmy"))
    '2024-02-01 15:30:00'
    """
    try:
        if _ISO_PREFIX_PATTERN.match(text) and text[-1] not in "MmC":
            return datetime.fromisoformat(text.partition("/")[0])  # pandas writes weeks as a/b
    except ValueError:
        pass
    try:
        suffix = _TIME_SUFFIX_PATTERN.search(text.upper())
        day = _parse_date(text[: suffix.start() if suffix else None].lower(), order)
        if day is None:
            return None
        return datetime.combine(day, _parse_time(suffix) if suffix else time())
    except ValueError, KeyError:
        return None


def _parse_time(match: re.Match[str]) -> time:
    hour, minutes, meridiem, offset = match.groups("")
    hour = int(hour) % 12 + 12 * (meridiem == "PM") if meridiem else int(hour)
    return time.fromisoformat(f"{hour:02}:{minutes}{offset.replace('UTC', 'Z')}")


def _parse_date(text: str, order: FieldOrder | None) -> date | None:
    """Parse a lowercase date, month, quarter, half-year or Stata week as its first day."""
    if match := _PERIOD_PATTERN.fullmatch(text):
        year, unit, index = int(match[1]), match[2], int(match[3]) - 1
        if unit == "w":  # Stata's weeks start on 1 January, and there are always 52
            return date(year, 1, 1) + timedelta(weeks=index) if 0 <= index < 52 else None
        return date(year, 1 + index * _MONTHS_PER_PERIOD[unit], 1)
    if match := _YEAR_MONTH_PATTERN.fullmatch(text):
        month = _MONTH_BY_NAME[match[5]] if match[5] else int(match[2] or match[3])
        return date(int(match[1] or match[4] or match[6]), month, 1)
    fields = re.findall(r"\d+|[^\d\s,./-]+", text)
    if len(fields) != 3:
        return None
    if fields[0] in _MONTH_BY_NAME:
        order = "mdy"
    elif len(fields[0]) == 4:
        order = "ymd"
    elif fields[1] in _MONTH_BY_NAME:
        order = "dmy"
    if order is None:
        return None
    year, month, day = (fields[order.index(field)] for field in "ymd")
    if len(year) not in (2, 4):
        return None
    # Two-digit years follow POSIX: 69 is 1969, and 68 is 2068.
    year = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
    return date(year, _MONTH_BY_NAME.get(month) or int(month), int(day))
