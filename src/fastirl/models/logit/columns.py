"""The columns of a table of alternatives, which are read when a formula or an edit needs them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fastirl.io.headers import make_missing_column_error
from fastirl.io.table import Table
from fastirl.io.typed_columns import read_typed_column
from fastirl.utils.arrays import Array, Ints


@dataclass(frozen=True, eq=False)
class AlternativeColumns:
    """Named arrays with one entry for each available alternative of each case."""

    table: Table | None = None
    rows: Ints | None = None
    """The table's row for each alternative; None if they are all its rows, in order."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """The columns that were read or edited so far."""

    def __reduce__(self) -> tuple[type[Self], tuple[None, None, dict[str, Array]]]:
        return type(self), (None, None, self.arrays)  # a table holds its reader's closures

    @property
    def names(self) -> list[str]:
        """The names that `read` accepts."""
        return list(dict.fromkeys([*(self.table.column_names if self.table else ()), *self.arrays]))

    def read(self, name: str) -> Array:
        """Return a column as numbers, or as labels with dtype object."""
        if name in self.arrays:
            return self.arrays[name]
        if self.table is None:
            raise make_missing_column_error("the model's table", name, self.names)
        if self.rows is None:
            values = read_typed_column(self.table, name)
        else:
            is_required = np.zeros(len(self.table), bool)
            is_required[self.rows] = True
            values = read_typed_column(self.table, name, required=is_required)[self.rows]
        return self.arrays.setdefault(name, values)

    def format_location(self, index: int) -> str | None:
        """Return the file and the line of an alternative, if they are known."""
        if self.table is None:
            return None
        row = index if self.rows is None else self.rows[index]
        return f"{self.table.source}, {self.table.format_location(row)}"

    def select_rows(self, indices: Ints) -> Self:
        """Return the columns of the alternatives at `indices`."""
        return replace(
            self,
            rows=indices if self.rows is None else self.rows[indices],
            arrays={name: values[indices] for name, values in self.arrays.items()},
        )
