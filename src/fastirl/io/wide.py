"""A wide table, with a column for each variable and key, as a long one with a row for each key."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from fastirl.io.columns import is_text
from fastirl.io.headers import normalize_column_name
from fastirl.io.parsing import Cells
from fastirl.io.table import RawTable, Table
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.labels import Labels

type WideColumn = str | Array | None
"""The name of a column, numbers for each row, or None for empty cells."""


def reshape_to_long(
    table: Table, key_name: str, keys: Labels, variables: Mapping[str, list[WideColumn]]
) -> Table:
    """Return a table whose row `i * len(keys) + k` is row i of `table` at key k.

    `variables` has each new column's source for each key. The other columns are repeated, and the
    column `key_name` holds the keys. Errors still name the row in the source.
    """
    raw, row_count, key_count = table.to_raw_table(), len(table), len(keys)
    source_rows = np.arange(row_count).repeat(key_count)
    key_indices = np.tile(np.arange(key_count), row_count)
    # A position in the concatenation of a variable's columns.
    positions = key_indices * row_count + source_rows
    new_names = [key_name, *variables]
    replaced = {*map(normalize_column_name, new_names)}
    kept = [
        index
        for index, name in enumerate(table.column_names)
        if normalize_column_name(name) not in replaced
    ]
    sources = [
        [
            table.column_names.index(table.resolve_name(source))
            if isinstance(source, str)
            else source
            for source in columns
        ]
        for columns in variables.values()
    ]

    def get_part(source: int | Array | None) -> Cells:
        if isinstance(source, int):
            return raw.get_column(source)
        return pa.nulls(row_count) if source is None else pa.array(source, from_pandas=True)

    def get_stored_part(source: int | Array | None) -> Floats:
        if isinstance(source, np.ndarray):
            return source.astype(float)
        if source is None or raw.get_stored_numbers is None:
            return np.full(row_count, np.nan)
        return raw.get_stored_numbers(source)

    @cache
    def get_column(index: int) -> Cells:
        if index >= len(new_names):
            return raw.get_column(kept[index - len(new_names)]).take(source_rows)
        if index:
            return _concatenate_cells([*map(get_part, sources[index - 1])]).take(positions)
        labels = keys.array
        return pa.array([*map(str, labels)] if labels.dtype == object else labels).take(key_indices)

    def get_stored_numbers(index: int) -> Floats:
        if index >= len(new_names):
            return get_stored_part(kept[index - len(new_names)])[source_rows]
        parts = sources[index - 1] if index else [None] * key_count
        return np.concatenate([*map(get_stored_part, parts)])[positions]

    def is_categorical(index: int) -> bool:
        if index >= len(new_names):
            return raw.is_categorical(kept[index - len(new_names)])
        parts = sources[index - 1] if index else []
        return all(raw.is_categorical(part) for part in parts if isinstance(part, int))

    # Computed numbers among text must not be parsed with the file's decimal mark.
    has_stored_numbers = raw.get_stored_numbers is not None or any(
        isinstance(source, np.ndarray) and source.dtype.kind == "f"
        for columns in sources
        if any(isinstance(other, int) and is_text(raw.get_column(other)) for other in columns)
        for source in columns
    )
    long_table = RawTable(
        raw.source,
        [*new_names, *(table.column_names[index] for index in kept)],
        get_column,
        lambda row: (
            f"{raw.format_location(row // key_count)}, {key_name} {keys[row % key_count]!r}"
        ),
        raw.is_semicolon_delimited,
        is_categorical,
        raw.is_unquoted,
    )
    if has_stored_numbers:
        long_table = replace(long_table, get_stored_numbers=get_stored_numbers)
    return Table(long_table, [key_name], table.explicit_decimal_mark)


def _concatenate_cells(parts: list[Cells]) -> Cells:
    """Concatenate columns in their common type: that of all, float64, or else text."""
    types = {part.type for part in parts if part.null_count < len(part)}
    if len(types) == 1:
        (data_type,) = types
    elif all(pa.types.is_integer(other) or pa.types.is_floating(other) for other in types):
        data_type = pa.float64()
    else:
        data_type = pa.large_string()
    arrays = [
        pa.chunked_array(part).combine_chunks().cast(data_type)
        if part.null_count < len(part)
        else pa.nulls(len(part), data_type)
        for part in parts
    ]
    return pa.concat_arrays(arrays)
