"""Conversion of pandas, Polars and Arrow data frames, and dicts of columns, to Arrow columns."""

from collections.abc import Iterable, Mapping, Sized
from functools import cache
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
lazy import pandas as pd

from fastirl.io.parsing import Cells, pc, try_convert
from fastirl.io.table import RawTable
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label
from fastirl.utils.typing import Label


def read_dataframe(frame: object, source: str) -> RawTable:
    """Wrap a data frame or a dict of columns. Each column is converted on first use."""
    columns = _get_columns(frame, source)
    if len({len(values) for _, values in columns}) > 1:
        raise InputError(
            f"The columns of {source} differ in length. Give each column one value per row."
        )
    get_array = cache(lambda index: _to_arrow(columns[index][1]))
    return RawTable(
        source,
        [str(name) for name, _ in columns],
        cache(lambda index: _simplify_type(get_array(index))),
        lambda row: f"row {row} (counting from 0)",
        is_categorical=lambda index: pa.types.is_dictionary(get_array(index).type),
        get_ordinal_codes=lambda index: _get_category_codes(get_array(index)),
    )


def _get_category_codes(cells: Cells) -> pa.Array | None:
    """Return the codes of an ordered categorical column, unless its order is just alphabetical."""
    if not (pa.types.is_dictionary(cells.type) and cells.type.ordered):
        return None
    combined = pa.chunked_array(cells).combine_chunks()
    categories = [*map(str, combined.dictionary.to_pylist())]
    return None if categories == sorted(categories) else combined.indices


def widen_floats(cells: Cells) -> Cells:
    """Return float16 or float32 cells as the float64 of their shortest decimal; others unchanged.

    Examples
    --------
    >>> widen_floats(pa.array(np.float32([0.1, 123456792]))).to_pylist()
    [0.1, 123456792.0]
    """
    if pa.types.is_float16(cells.type):
        distinct, indices = np.unique(np.asarray(cells), return_inverse=True)
        return pa.array(
            np.array([*map(to_python_label, distinct)], float)[indices], from_pandas=True
        )
    if not pa.types.is_float32(cells.type):
        return cells
    exact, is_integral = cells.cast(pa.float64()), pc.equal(pc.floor(cells), cells)
    if pc.all(is_integral).as_py():
        return exact
    return pc.if_else(is_integral, exact, cells.cast(pa.large_string()).cast(pa.float64()))


def _get_columns(frame: Any, source: str) -> list[tuple[Label, Sized]]:
    """Return the name and values of each column of a user's table."""
    if isinstance(frame, Mapping):
        if not all(isinstance(values, Sized) for values in frame.values()):
            raise InputError(f"For {source}, pass a dict from column name to a list of values.")
        return list(frame.items())
    if nw.dependencies.is_pandas_dataframe(frame):
        # A named index holds data, such as the episode and step of a panel.
        index = frame.index
        levels = [
            (name, index.get_level_values(name))
            for name in index.names
            if name is not None and name not in frame
        ]
        return [*levels, *frame.items()]
    if isinstance(frame, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
        return [*_get_range_indexes(table), *zip(table.column_names, table.columns, strict=True)]
    try:
        wrapped = nw.from_native(frame)
    except TypeError:
        raise InputError(
            f"For {source}, pass a path or a data frame, not {type(frame).__name__}."
        ) from None
    except nw.exceptions.DuplicateError:
        raise InputError(f"Two columns of {source} have the same name. Rename one.") from None
    eager = wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped
    return [(column.name, column) for column in eager.iter_columns()]


def _get_range_indexes(table: pa.Table) -> list[tuple[str, Array]]:
    """Return a named pandas RangeIndex, which Arrow and Parquet store only as metadata."""
    indexes = [
        (index["name"], np.arange(index["start"], index["stop"], index["step"]))
        for index in (table.schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names)
    ]
    # The metadata outlives a filter or a slice, after which it is stale.
    return [(name, values) for name, values in indexes if len(values) == len(table)]


def _to_arrow(values: Any) -> Cells:
    """Convert a column; one without an Arrow type, such as one of mixed types, becomes text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "if":
        # Converting a Series takes longer than its data.
        values = np.asanyarray(getattr(values, "values", values))
    elif isinstance(values, nw.Series):
        if values.dtype in (nw.Int128, nw.UInt128):
            return values.cast(nw.String).to_arrow()
        return _to_arrow(values.to_list()) if values.dtype == nw.Object else values.to_arrow()
    elif nw.dependencies.is_polars_series(values):
        return _to_arrow(nw.from_native(values, series_only=True))
    elif getattr(dtype, "name", "") == "category":
        categorical = getattr(values, "array", values)
        codes = pa.array(categorical.codes, mask=categorical.codes < 0)
        categories = pa.chunked_array([_to_arrow(categorical.categories)]).combine_chunks()
        return pa.DictionaryArray.from_arrays(codes, categories, ordered=categorical.ordered)
    try:
        cells = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        return _to_text(values)
    # Tuples, intervals and periods keep the spelling that they have in Python.
    return _to_text(values) if _is_composite(cells.type) else cells


def _simplify_type(cells: Cells) -> Cells:
    """Return cells of a type that Arrow can hash, sort and cast."""
    data_type = cells.type
    if pa.types.is_dictionary(data_type):
        chunks = [
            _simplify_type(chunk.dictionary).take(chunk.indices)
            for chunk in pa.chunked_array(cells).chunks
        ]
        return pa.chunked_array(chunks) if chunks else pa.array([], pa.large_string())
    if pa.types.is_run_end_encoded(data_type):
        return _simplify_type(pc.run_end_decode(cells))
    if pa.types.is_string_view(data_type) or pa.types.is_null(data_type):
        return cells.cast(pa.large_string())
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        text = try_convert(lambda binary: binary.cast(pa.large_string()), cells)
        return cells.cast(pa.large_binary()) if text is None else text
    if pa.types.is_decimal32(data_type) or pa.types.is_decimal64(data_type):
        return cells.cast(pa.decimal128(data_type.precision, data_type.scale))
    if isinstance(data_type, pa.BaseExtensionType) and "pandas." in data_type.extension_name:
        return _to_text(cells.to_pandas())
    return _to_text(cells.to_pylist()) if _is_composite(data_type) else widen_floats(cells)


def _is_composite(data_type: pa.DataType) -> bool:
    return pa.types.is_nested(data_type) or isinstance(data_type, pa.BaseExtensionType)


def _to_text(values: Iterable[Label]) -> pa.Array:
    """Return the text of each value, with null for a missing one."""
    cells = [None if pd.isna(value) is True else str(to_python_label(value)) for value in values]
    return pa.array(cells, pa.large_string())
