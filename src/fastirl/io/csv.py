"""Delimited text files. Arrow parses the rows; the `csv` module finds line numbers for errors."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.csv as arrow_csv
lazy import chardet

from fastirl.io.headers import ColumnName, Header, LineRecord
from fastirl.io.parsing import Cells, pc
from fastirl.io.table import RawTable
from fastirl.utils import memory
from fastirl.utils.exceptions import InputError
from fastirl.utils.spreadsheets import unescape_formula
lazy from fastirl.io.csv_kernels import read_integer_columns

MEMORY_REMEDY = "Remove the rows and columns that are not needed, or use more memory."

_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_BLOCK_SIZE = 1 << 22
_SAMPLE_SIZE = 1 << 16
_MIN_CELL_SIZE = 8  # bytes for a cell's offset or number, and for its code


def read_delimited(
    raw: bytes, source: str, required: Sequence[ColumnName], encoding: str | None
) -> RawTable:
    """Return the cells without type inference. The delimiter is detected from `required` names."""
    data = convert_to_utf8(raw, source, encoding)
    delimiter, header = _find_header(data, required)
    header.check_valid(source, "line")
    *title_lines, header_line = islice(_iter_lines(data), header.line_number)
    body_start = len("".join([*title_lines, header_line]).encode())
    sample = data[body_start : body_start + _SAMPLE_SIZE]
    # R quotes all text, column names included, and leaves only numbers and NA unquoted.
    is_header_quoted = header_line.count('"') >= 2 * len(header.names)
    names = [""] * (is_header_quoted and _has_row_names(sample, delimiter, header)) + header.names
    column_count = len(names)
    row_count = (len(data) - body_start) * sample.count(b"\n") // _SAMPLE_SIZE
    memory.check_memory(
        row_count * column_count * _MIN_CELL_SIZE, f"Reading {source}", MEMORY_REMEDY
    )
    has_quotes = data.find(b'"', body_start) >= 0

    def iter_records() -> Iterator[LineRecord]:
        return _iter_records(data[body_start:], delimiter, source, header.line_number + 1)

    def check_records() -> None:
        for line, cells in iter_records():
            if len(cells) != column_count and any(cell.strip() for cell in cells):
                raise InputError(
                    f"In {source}, line {line} has {len(cells)} fields but the column names on "
                    f"line {header.line_number} have {column_count}. Give each line one field per "
                    f"column, quote any value that contains {delimiter!r}, and delete notes."
                    + (len(cells) == column_count + 1)
                    * " In R, write with row.names = FALSE."
                )

    def format_location(row: int) -> str:
        lines = (line for line, cells in iter_records() if len(cells) == column_count)
        return f"line {next(islice(lines, row, None))}"

    try:
        columns = _read_columns(
            pa.py_buffer(data)[body_start:], delimiter, column_count, has_quotes
        )
    except pa.ArrowInvalid as error:
        check_records()
        raise InputError(f"{source} cannot be read ({error}). Save it again as CSV.") from None
    # Arrow reads all rows after an unclosed quote as one field, without an error.
    if has_quotes and max(data.count(end, body_start) for end in b"\r\n") > len(columns[0]):
        check_records()
    has_escapes = data.find(b"'", body_start) >= 0

    def is_unquoted(text: str) -> bool:
        return not has_quotes or data.find(f'"{text}"'.encode(), body_start) < 0

    @cache
    def get_column(index: int) -> Cells:
        cells = columns[index]
        is_label = pa.types.is_string(cells.type) and cells.null_count and not is_header_quoted
        if is_label and not (has_quotes and _has_redundant_quotes(cells, data, delimiter)):
            cells = cells.fill_null("NA")
        return _unescape_column(cells) if has_escapes else cells

    return RawTable(
        source,
        names,
        get_column,
        format_location,
        is_semicolon_delimited=delimiter == ";",
        is_unquoted=is_unquoted,
    )


def _find_header(data: bytes, required: Sequence[ColumnName]) -> tuple[str, Header]:
    """Return the delimiter and the header that best match the required names."""
    headers = {
        delimiter: Header.from_records(_iter_line_records(data, delimiter), required)
        for delimiter in _DELIMITERS
    }
    if all(header.column_count <= 1 for header in headers.values()):
        # R's write.table separates fields with spaces.
        headers[" "] = Header.from_records(_iter_line_records(data, " "), required)
    return min(headers.items(), key=lambda item: item[1].get_sort_key())


def _has_row_names(sample: bytes, delimiter: str, header: Header) -> bool:
    """Return whether rows begin with a quoted number that has no column name, as in write.table."""
    line = next(iter(sample.splitlines()), b"").decode(errors="replace")
    cells = next(csv.reader([line], delimiter=delimiter))
    return (
        len(cells) == len(header.names) + 1
        and re.match(r'"\d+"', line) is not None
        and line.count('"') < 2 * len(cells)
        and bool(cells[-1])
    )


def _has_redundant_quotes(cells: Cells, data: bytes, delimiter: str) -> bool:
    """Return whether a column's writer quotes text to tell it from an unquoted NA."""
    texts = pc.unique(cells).drop_null().to_pylist()
    plain_texts = (text for text in texts if text and not {delimiter, *'"\r\n'} & {*text})
    if "NA" in texts:
        return True
    # A doubled quote inside a quoted value is not the start of a field.
    fields = [rb'(?<!")"%b"' % re.escape(text.encode()) for text in islice(plain_texts, 3)]
    return bool(fields) and all(re.search(field, data) for field in fields)


def convert_to_utf8(raw: bytes, source: str, encoding: str | None) -> bytes:
    """Return text as UTF-8 without a byte-order mark. An `encoding` of None is detected."""
    if encoding in (None, "utf-8") and raw.isascii() and 0 not in raw[:2]:
        return raw  # avoids two copies of a large file; UTF-16 has a NUL in each ASCII character
    if encoding is None:
        detected = chardet.detect(raw, max_bytes=len(raw), include_encodings=_ENCODINGS)
        encoding = detected["encoding"] or "utf-8"
    try:
        return raw.decode(encoding).removeprefix("\ufeff").encode()
    except UnicodeDecodeError as error:
        line = len((raw[: error.start] + b".").splitlines())
        raise InputError(
            f"In {source}, line {line} is not {encoding} text. Save the file as CSV UTF-8, or name "
            'its encoding, such as encoding="cp1250" or encoding="shift_jis".'
        ) from None
    except LookupError:
        raise InputError(f"There is no text encoding {encoding!r}. Check its name.") from None


def _iter_lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _iter_line_records(data: bytes, delimiter: str) -> Iterator[LineRecord]:
    """Split each line by itself, so that a stray quote in a title cannot hide the header."""
    for number, line in enumerate(_iter_lines(data), 1):
        try:
            yield number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            yield number, [line]


def _iter_records(
    data: bytes, delimiter: str, source: str, first_line: int
) -> Iterator[LineRecord]:
    """Yield each record of `data` with the number of the line on which it starts."""
    reader = csv.reader(_iter_lines(data), delimiter=delimiter, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise InputError(
            f"In {source}, line {line} has a quote that is not closed at the end of its field. "
            'Close it, or write a quote within a value as "".'
        ) from None


def _read_columns(
    body: pa.Buffer, delimiter: str, column_count: int, has_quotes: bool
) -> dict[int, Cells]:
    """Return each column by index: as integers if a fast pass can parse it, otherwise as text."""
    columns = {}
    if body.size > _BLOCK_SIZE and not has_quotes:
        columns = read_integer_columns(body, delimiter, column_count)
    if text_names := [str(index) for index in range(column_count) if index not in columns]:
        text = _parse_text_columns(body, delimiter, column_count, has_quotes, text_names)
        columns |= {int(name): text.column(name) for name in text_names}
    return columns


def _unescape_column(cells: Cells) -> Cells:
    """Remove the apostrophes that `escape_formula` inserts."""
    if not pa.types.is_string(cells.type) or not pc.any(pc.match_substring(cells, "'")).as_py():
        return cells
    distinct = pc.unique(cells).drop_null()
    return pa.array([*map(unescape_formula, distinct.to_pylist())]).take(
        pc.index_in(cells, distinct)
    )


def _parse_text_columns(
    body: pa.Buffer, delimiter: str, column_count: int, has_quotes: bool, selected_names: list[str]
) -> pa.Table:
    """Parse the selected columns, whose names are their indices, as text."""
    schema = pa.schema([(str(index), pa.string()) for index in range(column_count)])

    def skip_if_blank(row: arrow_csv.InvalidRow) -> str:
        return "error" if row.text.replace(delimiter, "").strip() else "skip"

    def parse_body(handler: Callable[[arrow_csv.InvalidRow], str] | None) -> pa.Table:
        return arrow_csv.read_csv(
            pa.BufferReader(body),
            # Arrow's threads must not call back into Python.
            arrow_csv.ReadOptions(
                column_names=schema.names, use_threads=not handler, block_size=_BLOCK_SIZE
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=has_quotes, invalid_row_handler=handler
            ),
            arrow_csv.ConvertOptions(
                column_types=schema,
                check_utf8=False,
                include_columns=selected_names,
                # Only an unquoted NA becomes null.
                null_values=["NA"],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    if not body.size:
        return schema.empty_table()
    if body.size > _BLOCK_SIZE:
        with suppress(pa.ArrowInvalid):
            return parse_body(None)
    return parse_body(skip_if_blank)
