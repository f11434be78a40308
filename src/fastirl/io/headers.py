"""Matching of column names, and detection of the header row."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from fastirl.utils.exceptions import InputError

# The maximum number of rows above the header.
MAX_TITLE_ROWS = 200

type LineRecord = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""
type ColumnName = str | tuple[str, ...]
"""A column name, or several aliases in order of preference."""


class MissingColumnError(InputError):
    """A table lacks the column `column_name`."""

    column_name = ""


@lru_cache(4096)
def normalize_column_name(name: str | int) -> str:
    """Return `name` in lowercase, without spaces, underscores, points or hyphens."""
    return re.sub(r"[\s_.\-\ufeff]", "", str(name)).casefold()


def find_column_name(name: ColumnName, names: Sequence[str]) -> str | None:
    """Return the first alias in `name` that matches one of `names`, or None."""
    keys = {normalize_column_name(other) for other in names}
    return next(
        (alias for alias in list_aliases(name) if normalize_column_name(alias) in keys), None
    )


def list_aliases(name: ColumnName) -> tuple[str, ...]:
    """Return `name` as a tuple of aliases."""
    return name if isinstance(name, tuple) else (str(name),)


def make_missing_column_error(source: str, name: str, names: Sequence[str]) -> MissingColumnError:
    """Return the error for the column `name`, which is not among the `names` of `source`."""
    name_list = ", ".join(repr(other[:40]) for other in names[:20]) + (", ..." * (len(names) > 20))
    matches = difflib.get_close_matches(str(name), names, n=1)
    error = MissingColumnError(
        f"There is no column {name!r} in {source}, which has {name_list or 'no columns'}."
        + (f" The nearest is {matches[0]!r}." if matches else "")
        + f" Add the column, or rename an existing one to {name!r}."
    )
    error.column_name = name
    return error


@dataclass(frozen=True)
class Header:
    """The row that best matches the required names, and the rows above it."""

    line_number: int
    names: list[str]
    missing_names: list[str]
    preceding_records: list[LineRecord]

    @classmethod
    def from_records(cls, records: Iterable[LineRecord], required: Sequence[ColumnName]) -> Header:
        """Return the first of `records` that holds every required name, or else the closest."""
        candidates: list[Header] = []
        preceding: list[LineRecord] = []
        for line, cells in records:
            names = [cell.strip() for cell in cells]
            missing = [
                list_aliases(name)[0] for name in required if find_column_name(name, names) is None
            ]
            candidates.append(cls(line, names, missing, preceding.copy()))
            if candidates[-1].is_complete or len(preceding) == MAX_TITLE_ROWS:
                break
            preceding.append((line, names))
        return min(candidates, key=Header.get_sort_key, default=cls(1, [], [], []))

    @property
    def column_count(self) -> int:
        """The number of non-empty names."""
        return sum(map(bool, self.names))

    @property
    def is_complete(self) -> bool:
        """Whether the row has every required name and at least two columns."""
        # A single cell is a title, or a line split at the wrong delimiter.
        return not self.missing_names and self.column_count > 1

    def get_sort_key(self) -> tuple[bool, int, int]:
        """Return a key that is smallest for the most probable header."""
        return not self.is_complete, len(self.missing_names), -self.column_count

    def check_valid(self, source: str, unit: str) -> None:
        """Reject a header that lacks a name or has data above it. `unit` is "line" or "row"."""
        if not self.column_count:
            raise InputError(f"{source} is empty. Add a row of column names, then the data.")
        if self.missing_names:
            raise make_missing_column_error(
                f"{source} ({unit} {self.line_number})", self.missing_names[0], self.names
            )
        if not self.is_complete:
            raise InputError(f"{source} has only the column {self.names}. Add the others.")
        for line, cells in self.preceding_records:
            filled = [cell for cell in cells if cell]
            if len(filled) >= self.column_count and any(
                re.fullmatch(r"[-\d.,]+", cell) for cell in filled
            ):
                raise InputError(
                    f"In {source}, {unit} {line} looks like data but is above the column names "
                    f"on {unit} {self.line_number}. Move it below them, or delete it if it is a "
                    "title."
                )
