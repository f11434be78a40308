"""A table's columns as labels, numbers or dates, with errors that name the source row."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from fastirl.io import parsing
from fastirl.io.columns import (
    LabelColumn,
    encode_column,
    find_missing_marker,
    is_text,
    parse_integral_floats,
)
from fastirl.io.dates import FIELD_ORDERS, Dates, parse_datetime
from fastirl.io.headers import (
    ColumnName,
    find_column_name,
    list_aliases,
    make_missing_column_error,
    normalize_column_name,
)
from fastirl.io.parsing import Cells, pc
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import replace_control_characters
from fastirl.utils.labels import Labels

type OptionalColumnName = str | Literal[False] | None
"""None selects the column with the default name if there is one; False ignores that column."""

_MIN_PARALLEL_ROWS = 200_000  # above this, encoding the columns in threads is faster
_UNNAMED_PATTERN = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")


@dataclass(frozen=True)
class RawTable:
    """A reader's output: named Arrow columns, in the types of the source.

    Attributes
    ----------
    get_column
        The cells of the column at an index.
    format_location
        The location of a row in the source, such as "line 12".
    is_categorical
        Whether the column at an index lists its categories.
    is_unquoted
        Whether a text, such as NA, appears in a text file only without quotes.
    get_stored_numbers
        The cells of a text column that the source stores as numbers, with NaN for the others.
    get_ordinal_codes
        The numeric codes of a column's value labels, if they define its order.
    """

    source: str
    column_names: list[str]
    get_column: Callable[[int], Cells]
    format_location: Callable[[int], str]
    is_semicolon_delimited: bool = False
    is_categorical: Callable[[int], bool] = lambda _: False
    is_unquoted: Callable[[str], bool] = lambda _: False
    get_stored_numbers: Callable[[int], Floats] | None = None
    get_ordinal_codes: Callable[[int], Cells | None] = lambda _: None


class Table:
    """The rows of a file or data frame that are not empty, numbered from 0.

    Column names match regardless of case and spaces. Every check raises an `InputError` that
    names the source, the line, the cause and the remedy.
    """

    def __init__(
        self, raw_table: RawTable, required: Sequence[ColumnName], decimal: str | None
    ) -> None:
        self.source = raw_table.source
        self.column_names = [name.strip() for name in raw_table.column_names]
        self._raw_table = raw_table
        self.explicit_decimal_mark = decimal
        self._selected_rows: Ints | None = None
        self._encoded_columns: dict[int, LabelColumn] = {}
        self._derived_columns: dict[str, LabelColumn] = {}
        self._label_columns: dict[int, LabelColumn] = {}
        first_index, *_ = indices = [self._find_column_index(name) for name in required]
        if len(self._get_cells(first_index)) > _MIN_PARALLEL_ROWS:
            # Fractions, such as probabilities, are seldom labels, and costly to sort.
            label_indices = [
                index
                for index in indices
                if "." not in str(self._get_cells(index)[:100].to_pylist())
            ]
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._get_encoded_column, label_indices))
        self._drop_empty_rows(first_index)
        self._row_count = len(self._get_encoded_column(first_index).codes)
        if not self._row_count:
            raise InputError(f"There are no rows in {self.source}. Add at least one.")

    def __len__(self) -> int:
        return self._row_count

    def select_rows(self, rows: Ints) -> None:
        """Keep only `rows`, in place. Errors still name the location of each row in the source."""
        self._selected_rows = rows if self._selected_rows is None else self._selected_rows[rows]
        self._row_count = len(rows)
        self._encoded_columns.clear()
        self._label_columns.clear()

    def rename_columns(self, names: Mapping[str, str]) -> None:
        """Give each column in the values of `names` its key as its name, hiding any namesake."""
        new_names = {self._find_column_index(old): new for new, old in names.items()}
        self.column_names = [
            new_names.get(index, f"{name} (unused)" if find_column_name(name, [*names]) else name)
            for index, name in enumerate(self.column_names)
        ]

    def to_raw_table(self) -> RawTable:
        """Return the selected rows as a reader's output, from which other tables can derive."""
        raw, get_stored = self._raw_table, self._raw_table.get_stored_numbers
        return replace(
            raw,
            get_column=self._get_cells,
            format_location=self.format_location,
            get_stored_numbers=get_stored
            and (lambda index: self._take_selected_rows(get_stored(index))),
            get_ordinal_codes=lambda _: None,
        )

    def define_column(self, name: str, column: LabelColumn) -> None:
        """Register a derived column, which `read_labels` then returns under `name`."""
        self._derived_columns[name] = column

    def format_location(self, row: int) -> str:
        """Return a row's location in its source, such as "line 12"."""
        return self._raw_table.format_location(
            int(row if self._selected_rows is None else self._selected_rows[row])
        )

    def make_row_error(self, row: int, message: str) -> InputError:
        """Return an error about one row."""
        return InputError(
            replace_control_characters(f"In {self.source}, {self.format_location(row)}, {message}")
        )

    def check_rows(self, is_invalid: Bools, format_message: Callable[[int], str]) -> None:
        """Raise an `InputError` for the first row where `is_invalid`, (n,), is true."""
        if is_invalid.any():
            (row,), invalid_count = find_first_true(is_invalid), np.count_nonzero(is_invalid)
            count_note = (
                f" {invalid_count:,} of {len(self):,} rows have this error."
                if invalid_count > 1
                else ""
            )
            raise self.make_row_error(row, format_message(row) + count_note)

    def resolve_name(self, name: ColumnName) -> str:
        """Return a column's name as the table spells it."""
        return self.column_names[self._find_column_index(name)]

    def resolve_optional_name(self, name: OptionalColumnName, default: ColumnName) -> str | None:
        """Return the column `name` or, if that is None, the `default` column if it exists."""
        if name is False or (name is None and find_column_name(default, self.column_names) is None):
            return None
        return self.resolve_name(default if name is None else name)

    def list_other_columns(self, used_names: Sequence[str]) -> list[str]:
        """Return the names not in `used_names`, except a saved index and empty unnamed columns."""
        indices = {self._find_column_index(name) for name in used_names}
        names = []
        for index, name in enumerate(self.column_names):
            if index in indices or (index < min(indices) and self._is_row_index(index)):
                continue
            if not _UNNAMED_PATTERN.fullmatch(name):
                names.append(name)
            elif (
                not name.startswith("__")
                and (is_filled := self._get_encoded_column(index).codes >= 0).any()
            ):
                raise self.make_row_error(
                    find_first_true(is_filled)[0],
                    f"column {index + 1} has a value but no name. Name the column or delete it.",
                )
        return names

    def read_labels(self, name: str, *, required: Bools | bool = True) -> LabelColumn:
        """Return a column of labels. Only rows that are not `required` may be empty."""
        column = self._derived_columns.get(name) or self._get_label_column(
            self._find_column_index(name)
        )
        if column.error_codes:
            self.check_rows(
                np.isin(column.codes, column.error_codes),
                lambda row: (
                    f"{name} is {column[row]}, a spreadsheet's error. Correct its formula, or "
                    "empty the cell if it has no value."
                ),
            )
        if column.codes.min() < 0:
            self.check_rows(
                (column.codes < 0) & required, lambda _: f"{name} is empty. Fill it in."
            )
        return column

    def read_indices(self, name: str, labels: Labels, cause: str, *, required: bool = True) -> Ints:
        """Return each row's index in `labels`, (n,); -1 for an empty cell, unless `required`.

        `cause` completes the error for an unknown label: "state is 7, which <cause>."
        """
        column = self.read_labels(name, required=required)
        indices = column.find_indices(labels)
        self.check_rows(
            (indices < 0) & (column.codes >= 0),
            lambda row: (
                f"{name} is {column[row]!r}, which {cause}."
                f"{labels.format_suggestion(column[row])} Correct the label."
            ),
        )
        return indices

    def read_numbers(self, name: str, *, required: Bools | bool = True, hint: str = "") -> Floats:
        """Return a column of finite numbers, (n,). Rows that are not `required` may be NaN."""
        index = self._find_column_index(name)
        cells, get_stored = self._get_cells(index), self._raw_table.get_stored_numbers
        if get_stored is None:
            values = self._parse_numbers(name, cells)
        else:  # the decimal mark applies only to cells that were typed as text
            stored = self._take_selected_rows(get_stored(index))
            text = pc.if_else(np.isnan(stored), cells, None)
            values = np.where(np.isnan(stored), self._parse_numbers(name, text), stored)
        is_finite = np.isfinite(values)
        self.check_rows(
            ~is_finite & required, lambda row: self._format_number_error(name, row) + hint
        )
        return values if is_finite.all() else np.where(is_finite, values, np.nan)

    def get_filled_mask(self, name: str) -> Bools:
        """Return which cells of a column are not empty, (n,)."""
        return self._get_encoded_column(self._find_column_index(name)).codes >= 0

    def get_typed_numbers(self, name: str) -> Array | None:
        """Return a column that the source types as integers or floats, if all cells are finite."""
        cells = self._get_cells(self._find_column_index(name))
        is_numeric = pa.types.is_floating(cells.type) or pa.types.is_signed_integer(cells.type)
        if not is_numeric or cells.null_count:
            return None
        values = np.asarray(cells)
        if values.dtype.kind == "i":
            return values.astype(np.int64, copy=False)
        return values if np.isfinite(values).all() else None

    def starts_with_number(self, name: str) -> bool:
        """Return whether a column's first cell resembles a number, without parsing the others."""
        first = self._get_cells(self._find_column_index(name))[0].as_py()
        return re.fullmatch(r"\s*[-+.,\d][-+.,\deE' ]*", str(first)) is not None

    def get_ordinal_codes(self, name: str) -> Floats | None:
        """Return the numeric codes of a column's value labels, (n,), if they are ordered."""
        codes = self._raw_table.get_ordinal_codes(self._find_column_index(name))
        return None if codes is None else self._take_selected_rows(parsing.cast_to_floats(codes))

    def read_dates(self, name: str) -> Dates | None:
        """Return a column of dates or times, or None if its first cell is not one."""
        cells = self._get_cells(self._find_column_index(name))
        first = cells[0].as_py()
        if pa.types.is_timestamp(cells.type):
            self.check_rows(np.asarray(cells.is_null()), lambda _: f"{name} is empty. Fill it in.")
            local = np.asarray(pc.local_timestamp(cells)).astype("M8[us]")
            return Dates(local, np.asarray(cells).astype("M8[us]"), first.tzinfo)
        if not any(parse_datetime(str(first).strip(), order) for order in FIELD_ORDERS):
            return None
        return self._parse_dates(name, self.read_labels(name))

    def _parse_dates(self, name: str, column: LabelColumn) -> Dates:
        """Parse a column in the one order of day, month and year that fits all its cells."""
        texts = [*map(str, column.values)]
        default = [*map(parse_datetime, texts)]
        candidates = [
            [date or parse_datetime(text, order) for date, text in zip(default, texts, strict=True)]
            for order in FIELD_ORDERS
        ]
        best, *others = sorted(candidates, key=lambda candidate: candidate.count(None))
        self.check_rows(
            np.array([date is None for date in best])[column.codes],
            lambda row: (
                f"{name} is {column[row]!r}, not a date in the format of the rest of the column. "
                "Write dates as 2024-01-31."
            ),
        )
        for other in (candidate for candidate in others if None not in candidate):
            self.check_rows(
                np.array([left != right for left, right in zip(best, other, strict=True)])[
                    column.codes
                ],
                lambda row: (
                    f"{name} is {column[row]!r}, and no date in the column determines the order "
                    "of day, month and year. Write dates as 2024-01-31."
                ),
            )
        has_offset = np.array([bool(date and date.tzinfo) for date in best])[column.codes]
        self.check_rows(
            has_offset != has_offset[0],
            lambda row: (
                f"{name} is {column[row]!r}, and only some times have a UTC offset. Give every "
                "time its offset."
            ),
        )
        return Dates.from_datetimes(best).take(column.codes)

    def _parse_numbers(self, name: str, cells: Cells) -> Floats:
        needs_mark = is_text(cells) and (
            self._raw_table.is_semicolon_delimited
            or self.explicit_decimal_mark == ","
            or parsing.has_ambiguous_points(cells)
        )
        if not needs_mark and not pa.types.is_temporal(cells.type):
            values = parsing.try_convert(parsing.cast_to_floats, cells)
            if values is not None:
                return values
        text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
        mark = self.explicit_decimal_mark or parsing.infer_decimal_mark(text)
        text = parsing.strip_thousands_separators(text, mark) if mark else text
        return parsing.parse_numbers(text, mark or self._infer_decimal_mark(name, text))

    def _get_label_column(self, index: int) -> LabelColumn:
        """Return an encoded column, with the source's metadata about its labels."""
        if index not in self._label_columns:
            column = self._get_encoded_column(index)
            if (integers := parse_integral_floats(column)) is not column:
                column = integers if self._raw_table.is_unquoted(column.values[0]) else column
            is_declared = self._raw_table.is_categorical(index)
            marker_error = self._format_marker_error(index, column)
            self._label_columns[index] = replace(
                column, is_declared=is_declared, marker_error=marker_error
            )
        return self._label_columns[index]

    def _format_marker_error(self, index: int, column: LabelColumn) -> str | None:
        """Return the error message for a label that may stand for a missing value, if any."""
        if (code := find_missing_marker(column)) is None:
            return None
        marker, is_workbook = column.values[code], self._raw_table.get_stored_numbers is not None
        if not (is_workbook or self._raw_table.is_unquoted(marker)):
            return None
        remedy = "rename it" if is_workbook else f'write it in quotes: "{marker}"'
        message = (
            f"{self.column_names[index]} is {marker}, which may be a label or a missing value. "
            "If it is missing, leave the cell empty (in R, write with na = ''). If it is a label, "
            f"{remedy}."
        )
        return str(self.make_row_error(find_first_true(column.codes == code)[0], message))

    def _find_column_index(self, requested: ColumnName) -> int:
        name = find_column_name(requested, self.column_names) or list_aliases(requested)[0]
        indices = [index for index, other in enumerate(self.column_names) if other == name]
        indices = indices or [
            index
            for index, other in enumerate(self.column_names)
            if normalize_column_name(other) == normalize_column_name(name)
        ]
        if not indices:
            raise make_missing_column_error(self.source, name, self.column_names)
        if len(indices) > 1:
            raise InputError(
                f"In {self.source}, columns {indices[0] + 1} and {indices[1] + 1} are both named "
                f"{name!r}. Rename or delete one."
            )
        return indices[0]

    def _get_cells(self, index: int) -> Cells:
        return self._take_selected_rows(self._raw_table.get_column(index))

    def _take_selected_rows[Column: (Cells, Floats)](self, cells: Column) -> Column:
        return cells if self._selected_rows is None else cells.take(self._selected_rows)

    def _get_encoded_column(self, index: int) -> LabelColumn:
        if index not in self._encoded_columns:
            self._encoded_columns[index] = encode_column(self._get_cells(index))
        return self._encoded_columns[index]

    def _drop_empty_rows(self, first_index: int) -> None:
        """Drop the rows that are empty in every column except a saved index."""
        if self._get_encoded_column(first_index).codes.min(initial=0) >= 0:
            return
        is_blank = self._get_encoded_column(first_index).codes < 0
        rows = np.flatnonzero(is_blank)
        for index, name in enumerate(self.column_names):
            if len(rows) and not (index == 0 and _UNNAMED_PATTERN.fullmatch(name)):
                rows = rows[encode_column(self._get_cells(index).take(rows)).codes < 0]
        if len(rows):
            self.select_rows(np.delete(np.arange(len(is_blank)), rows))

    def _is_row_index(self, index: int) -> bool:
        name = self.column_names[index]
        if _UNNAMED_PATTERN.fullmatch(name):
            return True
        return name == "index" and len(self._get_encoded_column(index).values) == len(self)

    def _infer_decimal_mark(self, name: str, text: Cells) -> str:
        """Return a column's decimal mark; raise an error if it may be a thousands separator."""
        mark, other = ",." if parsing.match_pattern(text, ",").any() else ".,"
        is_ambiguous = parsing.match_ambiguous_thousands(text, mark)
        if not is_ambiguous.any() or parsing.has_unambiguous_decimal(text, mark):
            return mark
        # A label such as the coordinates 1,2 says nothing about the decimal mark.
        indices = [
            index for index in range(len(self.column_names)) if index not in self._label_columns
        ]
        columns = [*filter(is_text, map(self._get_cells, indices))]
        observed_marks = [
            candidate
            for candidate in (mark, other)
            if any(parsing.has_unambiguous_decimal(column, candidate) for column in columns)
        ]
        if (observed_marks or ["," if self._raw_table.is_semicolon_delimited else "."]) != [mark]:
            self.check_rows(
                is_ambiguous,
                lambda row: (
                    f"{name} is {text[row].as_py()!r}, where {mark!r} could mark decimals or "
                    'thousands. Name the decimal mark: decimal="." or decimal=",".'
                ),
            )
        return mark

    def _format_number_error(self, name: str, row: int) -> str:
        cell = self._get_encoded_column(self._find_column_index(name))[row]
        if cell is None:
            return f"{name} is empty. Fill in a number."
        return (
            f"{name} is {cell!r}, which cannot be read as a finite number. Write plain numbers, "
            "with one kind of decimal mark and no units."
        )
