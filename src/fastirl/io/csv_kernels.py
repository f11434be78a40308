"""A fast parser for the integer columns of a large text file.

Most cells of such a file are episodes, steps and states. Arrow can convert them too, but it parses
`007` as 7, and those are distinct labels.
"""

import numpy as np
import pyarrow as pa

from fastirl.numerics.jit import kernel
from fastirl.utils.arrays import Array, Bools

_ASCII_ZERO, _CARRIAGE_RETURN, _NEWLINE = b"0\r\n"
_MAX_DIGITS = 9  # these fit in 32 bits


def read_integer_columns(body: pa.Buffer, delimiter: str, column_count: int) -> dict[int, pa.Array]:
    """Return, by index, the columns of unquoted text whose cells are all digits or empty.

    The result is empty if a non-empty line does not have `column_count` fields.
    """
    # Pages that are never written take no memory.
    cells = np.empty((column_count, body.size // column_count + 2), np.int32)
    is_integer, has_empty = np.ones(column_count, bool), np.zeros(column_count, bool)
    row_count = _parse_integer_cells(
        np.frombuffer(body, np.uint8), ord(delimiter), cells, is_integer, has_empty
    )
    return {
        index: pa.array(column, mask=column < 0 if has_empty[index] else None)
        for index, column in enumerate(cells[:, :row_count])
        if row_count and is_integer[index]
    }


@kernel
def _parse_integer_cells(
    text: Array, delimiter: int, cells: Array, is_integer: Bools, has_empty: Bools
) -> int:
    """Write each cell's value, or -1 if it is empty; return the row count, or 0 if malformed."""
    increment, size, last_column = np.uint64(1), np.uint64(len(text)), len(cells) - 1
    offset, row = np.uint64(0), 0
    while offset < size:
        if text[offset] == _NEWLINE or text[offset] == _CARRIAGE_RETURN:
            offset += increment
            continue
        for column in range(len(cells)):
            start, value = offset, 0
            while offset < size and np.uint8(text[offset] - _ASCII_ZERO) < 10:
                value = 10 * value + text[offset] - _ASCII_ZERO
                offset += increment
            digit_count = np.int64(offset - start)
            byte = text[offset] if offset < size else _NEWLINE
            while byte != delimiter and byte != _NEWLINE and byte != _CARRIAGE_RETURN:
                is_integer[column] = False
                offset += increment
                byte = text[offset] if offset < size else _NEWLINE
            if (byte == delimiter) == (column == last_column):
                return 0
            if digit_count == 0:
                value, has_empty[column] = -1, True
            elif (digit_count > _MAX_DIGITS) | ((digit_count > 1) & (text[start] == _ASCII_ZERO)):
                is_integer[column] = False
            if is_integer[column]:
                cells[column, row] = value
            offset += increment
        row += 1
    return row
