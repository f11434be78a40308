"""Excel and OpenDocument workbooks."""

import io
import zipfile
from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, CellError

from fastirl.io import xlsx_archive
from fastirl.io.headers import MAX_TITLE_ROWS, ColumnName, Header
from fastirl.io.table import RawTable
from fastirl.utils import memory
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label
from fastirl.utils.spreadsheets import SPREADSHEET_ERROR_VALUES

# Bytes for each cell of a sheet's bounding rectangle, in Calamine and in a Python list.
_CALAMINE_CELL_SIZE, _LIST_CELL_SIZE = 32, 8
_MEMORY_REMEDY = "Delete any stray cells far from the table, or save the table as CSV or Parquet."


def read_workbook(raw: bytes, source: str, required: Sequence[ColumnName]) -> RawTable:
    """Return, as text, the one sheet that has the required columns."""

    def check_read_memory(size: int) -> None:
        memory.check_memory(size, f"Reading {source}", _MEMORY_REMEDY)

    archive = zipfile.ZipFile(io.BytesIO(raw)) if raw.startswith(b"PK") else None
    if archive and "xl/workbook.xml" in archive.namelist():
        sheet_paths = xlsx_archive.get_sheet_paths(archive)
        members = [
            member for member in archive.infolist() if member.filename not in sheet_paths.values()
        ]
        check_read_memory(3 * sum(member.file_size for member in members))
        preview = _open_workbook(xlsx_archive.truncate_sheets(archive, MAX_TITLE_ROWS + 1))
        name, header = _find_header(preview, source, required)
        area = xlsx_archive.measure_sheet_area(archive, name)
        xml_size = archive.getinfo(sheet_paths[name]).file_size
        check_read_memory(area * (_CALAMINE_CELL_SIZE + _LIST_CELL_SIZE) + xml_size)
        workbook = _open_workbook(raw)
    else:
        check_read_memory(sum(member.file_size for member in archive.infolist()) if archive else 0)
        workbook = _open_workbook(raw)
        name, header = _find_header(workbook, source, required)
    sheet = _load_sheet(workbook, name)
    check_read_memory((sheet.total_height + 1) * (sheet.total_width + 1) * _LIST_CELL_SIZE)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    column_count, rows = len(rows[0]), rows[header.line_number :]

    def get_stored_numbers(index: int) -> Floats:
        return np.array(
            [row[index] if type(row[index]) in (int, float) else np.nan for row in rows]
        )

    return RawTable(
        source,
        header.names + [""] * (column_count - len(header.names)),
        cache(
            lambda index: pa.array([_format_cell(row[index]) for row in rows], pa.large_string())
        ),
        lambda row: f"sheet {name!r}, row {header.line_number + 1 + row}",
        get_stored_numbers=get_stored_numbers,
    )


def _open_workbook(raw: bytes) -> CalamineWorkbook:
    return CalamineWorkbook.from_filelike(io.BytesIO(raw))


def _load_sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _find_header(
    workbook: CalamineWorkbook, source: str, required: Sequence[ColumnName]
) -> tuple[str, Header]:
    """Return the name and header of the one sheet that has the required columns."""
    headers: dict[str, Header] = {}
    for name in workbook.sheet_names:
        rows = _load_sheet(workbook, name).to_python(
            False, MAX_TITLE_ROWS + 1, preserve_errors=True
        )
        headers[name] = Header.from_records(
            enumerate(([*map(_format_cell, row)] for row in rows), 1), required
        )
    if len(complete_names := [name for name, header in headers.items() if header.is_complete]) > 1:
        raise InputError(
            f"In {source}, sheets {complete_names[0]!r} and {complete_names[1]!r} both have the "
            "required columns. Save the intended sheet in a separate file."
        )
    name = min(headers, key=lambda name: headers[name].get_sort_key())
    headers[name].check_valid(source, "row")
    return name, headers[name]


def _format_cell(cell: object) -> str:
    """Return the text of a cell; for a failed formula, an error value such as #N/A."""
    if not isinstance(cell, CellError):
        return str(to_python_label(cell))
    return cell.value if cell.value in SPREADSHEET_ERROR_VALUES else "#ERROR!"
