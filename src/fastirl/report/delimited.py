"""A CSV writer whose labels a spreadsheet cannot execute as formulas."""

import os
import re
from collections.abc import Iterator
from numbers import Real
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute

from fastirl.utils.arrays import Array
from fastirl.utils.files import open_atomic
from fastirl.utils.labels import MISSING_MARKERS
from fastirl.utils.spreadsheets import escape_formula
from fastirl.utils.typing import FilePath

pc: Any = pyarrow.compute  # its functions are generated at import, and have no stubs
_ROWS_PER_BATCH = 1 << 16
_NEEDS_QUOTES_PATTERN = re.compile('[,"\r\n]')


def write_csv(frame: pd.DataFrame, target: FilePath | TextIO) -> None:
    """Write a data frame as CSV, without its index.

    Numbers keep full precision. Text that a spreadsheet would run as a formula gets a leading
    `'`, which fastirl's reader removes.

    Parameters
    ----------
    frame : DataFrame
    target : str, PathLike or text stream
        A file is written atomically, in UTF-8.

    Examples
    --------
    >>> import io
    >>> frame = pd.DataFrame({"state": ["=1+1", "-3"], "value": [-0.5, 2]})
    >>> write_csv(frame, text := io.StringIO())
    >>> text.getvalue().split()
    ['state,value', "'=1+1,-0.5", '-3,2.0']
    """
    if isinstance(target, str | os.PathLike):
        with open_atomic(target) as file:
            file.writelines(_iter_csv_chunks(frame))
    else:
        for chunk in _iter_csv_chunks(frame):
            target.write(str(chunk, "utf-8"))


def _iter_csv_chunks(frame: pd.DataFrame) -> Iterator[memoryview]:
    """Yield the header, then the rows a batch at a time."""
    yield _join_rows([pa.array([_format_cell(name)]) for name in frame])
    columns = [_encode_column(column) for _, column in frame.items()]
    for start in range(0, len(frame) if columns else 0, _ROWS_PER_BATCH):
        yield _join_rows(
            [_format_column(column[start : start + _ROWS_PER_BATCH]) for column in columns]
        )


def _join_rows(cells: list[pa.Array]) -> memoryview:
    """Return CSV lines as UTF-8 bytes, given one string array per column."""
    if len(cells) < 2:  # an empty line would be skipped
        cells = [pc.if_else(pc.equal(column, ""), '""', column) for column in cells] or [
            pa.array([""])
        ]
    last = pc.binary_join_element_wise(cells[-1], "", "\r\n")
    lines = pc.binary_join_element_wise(*cells[:-1], last, ",")
    _, offsets, text = lines.buffers()
    return memoryview(text)[: np.frombuffer(offsets, np.int32)[len(lines)]]


def _encode_column(column: pd.Series) -> Array | pa.DictionaryArray:
    """Return a numeric column unchanged, and any other as a dictionary of formatted cells."""
    if isinstance(column.dtype, np.dtype) and (column.dtype.kind in "iu" or column.dtype == float):
        return column.to_numpy()
    codes, labels = column.array.factorize()
    cells = labels.astype(str) if column.dtype.kind == "M" else map(_format_cell, labels)
    return pa.DictionaryArray.from_arrays(codes % (len(labels) + 1), pa.array([*cells, ""]))


def _format_column(column: Array | pa.DictionaryArray) -> pa.Array:
    """Convert a slice of an encoded column to strings."""
    texts = pa.array(column).cast(pa.string())
    if not isinstance(column, np.ndarray) or column.dtype != float:
        return texts
    # Arrow gives the same digits as `repr` ten times faster, but formats integral, very small and
    # very large values differently.
    magnitudes = np.abs(column)
    needs_repr = ~((magnitudes >= 1e-4) & (magnitudes < 1e9) & (magnitudes != np.floor(magnitudes)))
    codes, bits = pd.factorize(column[needs_repr].view(np.int64))
    reprs = ["" if x != x else repr(x) for x in bits.view(float).tolist()]
    return pc.replace_with_mask(texts, needs_repr, pa.array(reprs, pa.string()).take(codes))


def _format_cell(label: Any) -> str:
    text = str(label) if isinstance(label, Real) else escape_formula(str(label))
    # Unquoted, a label such as NA could be taken for a missing value.
    needs_quotes = _NEEDS_QUOTES_PATTERN.search(text) or text in MISSING_MARKERS
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text
