"""Validate feature totals and per-trajectory options from arrays, dicts or data frames."""

from collections.abc import Iterable, Mapping
from operator import length_hint
from typing import Any

import numpy as np

from fastirl.data.ragged import RaggedArray
from fastirl.utils.arrays import Array, Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Label


class TrajectoryTable:
    """Validated feature totals, one row per trajectory, with per-row options.

    `totals` is (row_count, d), and `shape` is that of the input without its feature axis. An option
    that is a string names a column, which is then excluded from the features.
    """

    def __init__(
        self, totals: object, names: Iterable[Label] | None, row_noun: str, **options: Any
    ) -> None:
        self.row_noun = row_noun
        if isinstance(totals, list | tuple) and len(set(map(length_hint, totals))) > 1:
            totals, options = _concatenate_starts(totals, options, row_noun)
        totals = _convert_frame_to_dict(totals)
        columns = (
            {str(name): column for name, column in totals.items()}
            if isinstance(totals, Mapping)
            else {}
        )
        self.options: dict[str, Any] = {
            option: _get_column(columns, value, option) if isinstance(value, str) else value
            for option, value in options.items()
        }
        if isinstance(totals, Mapping):
            option_columns = [value for value in options.values() if isinstance(value, str)]
            names = (
                [name for name in columns if name not in option_columns] if names is None else names
            )
            arrays = [
                validate_numeric(_get_column(columns, str(name), "features"), f"Feature {name!r}")
                for name in names
            ]
            if len({array.shape for array in arrays}) != 1:
                raise InputError(
                    f"The features of the {row_noun}s have shapes "
                    f"{[array.shape for array in arrays]}. Pass at least one feature, each with a "
                    f"total for every {row_noun}."
                )
            totals = np.stack(arrays, axis=-1)
        table = validate_numeric(totals, "totals")
        if table.ndim not in (2, 3) or not table.size:
            raise InputError(
                f"totals has shape {table.shape}. It needs one row of totals per {row_noun}: "
                f"({row_noun}s, features), or (starts, {row_noun}s, features)."
            )
        self.shape, feature_count = table.shape[:-1], table.shape[-1]
        names = [f"x{j}" for j in range(feature_count)] if names is None else names
        self.names = tuple(map(str, Labels.from_names(names, feature_count, "features")))
        check_memory(24 * table.size, f"Holding these {row_noun}s", "Use fewer, or fewer features.")
        self.totals: Floats = table.reshape(-1, feature_count).astype(float)
        if not -1e100 < self.totals.min() <= self.totals.max() < 1e100:
            row, j = find_first_true(~(np.abs(self.totals) < 1e100))
            raise InputError(
                f"In {self.format_location(row)}, feature {self.names[j]!r} is "
                f"{self.totals[row, j]}. Each total must be finite and below 1e100 in magnitude."
            )

    def format_location(self, row: int) -> str:
        """Return `row` as an index into the user's input, for messages."""
        if len(self.shape) == 1:
            return f"{self.row_noun} {row} (counting from 0)"
        start, index = divmod(row, self.shape[1])
        return f"{self.row_noun} {index} of start {start} (counting from 0)"

    def get_row_option(self, option: str) -> Array | None:
        """Return the values of `option`, (row_count,); None if it is absent."""
        if self.options[option] is None:
            return None
        values = np.asarray(self.options[option])
        if values.shape != self.shape:
            raise InputError(
                f"{option} has shape {values.shape}. It needs one entry per {self.row_noun}: "
                f"{self.shape}."
            )
        return values.ravel()

    def validate_starts(self) -> Array | None:
        """Return each row's start label. If the input has an axis of starts, `starts` labels it."""
        names = self.options["starts"]
        if len(self.shape) == 1:
            starts = self.get_row_option("starts")
        else:
            starts = Labels.from_names(names, self.shape[0], "starts").array.repeat(self.shape[1])
        if starts is not None:
            encoded = RaggedArray.from_sequences(starts[:, None], "starts")
            is_missing = (
                ~np.isfinite(encoded.entries) if encoded.labels is None else encoded.entries < 0
            )
            if is_missing.any():
                location = self.format_location(find_first_true(is_missing)[0])
                raise InputError(f"In {location}, the start is missing.")
        return starts

    def validate_log_weights(self) -> Floats:
        """Return the log importance weights, (row_count,); zeros by default."""
        weights, log_weights = self.get_row_option("weights"), self.get_row_option("log_weights")
        if weights is None and log_weights is None:
            return np.zeros(len(self.totals))
        if weights is not None and log_weights is not None:
            raise InputError("Give `weights` or `log_weights`, not both.")
        name = "weights" if log_weights is None else "log_weights"
        values = validate_numeric(weights if log_weights is None else log_weights, name).astype(
            float
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            log_weights = np.log(values) if log_weights is None else values
        if not log_weights.max() < np.inf:
            (row,) = find_first_true(~(log_weights < np.inf))
            raise InputError(
                f"In {self.format_location(row)}, {name} is {values[row]}. Each weight must be "
                "finite and non-negative."
            )
        return log_weights


def _convert_frame_to_dict(totals: Any) -> object:
    """Return the columns of any library's data frame by name; other input is unchanged."""
    if hasattr(totals, "columns"):
        return {column: totals[column] for column in totals.columns}
    return totals


def _concatenate_starts(
    arrays: Iterable[object], options: dict[str, Any], row_noun: str
) -> tuple[Array, dict[str, Any]]:
    """Concatenate per-start arrays of unequal lengths, and the options likewise."""
    tables = [validate_numeric(table, "totals") for table in arrays]
    if {table.shape[1:] for table in tables} != {tables[0].shape[-1:]} or tables[0].ndim != 2:
        raise InputError(
            f"totals has arrays of shapes {sorted({table.shape for table in tables})[:5]}. Give "
            f"each start a ({row_noun}s, features) array, with the same features."
        )
    sizes = [len(table) for table in tables]
    expected_shapes = [(size,) for size in sizes]
    concatenated = {
        "starts": Labels.from_names(options["starts"], len(sizes), "starts").array.repeat(sizes)
    }
    for name, values in options.items():
        if name == "starts" or values is None:
            continue
        if not np.iterable(values) or [np.shape(array) for array in values] != expected_shapes:
            raise InputError(f"`{name}` must match `totals`, with an array for each start.")
        concatenated[name] = np.concatenate(list(values))
    return np.concatenate(tables), options | concatenated


def _get_column(columns: Mapping[str, object], name: str, option: str) -> object:
    if name not in columns:
        raise InputError(
            f"The totals have no column {name!r} for the {option}."
            f"{Labels(columns).format_suggestion(name)} Add it, or correct the name."
        )
    return columns[name]
