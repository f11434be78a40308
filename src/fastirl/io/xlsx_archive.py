"""Inspecting an .xlsx archive without loading its sheets.

Calamine allocates a sheet's whole bounding rectangle, and aborts the process if that fails.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree import ElementTree

_BLOCK_SIZE = 1 << 20
_ROW_PATTERN = re.compile(rb"""<(\w+:|)row\s[^>]*?\br=["'](\d+)""")
_NONEMPTY_CELL_PATTERN = re.compile(rb"""[<:]c\s[^>]*?\br=["']([A-Z]+)(\d+)[^>]*+(?<!/)>""")


def truncate_sheets(archive: zipfile.ZipFile, row_count: int) -> bytes:
    """Return a copy of the workbook in which each sheet ends after row `row_count`."""
    sheet_paths, buffer = set(get_sheet_paths(archive).values()), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as copy:
        for path in archive.namelist():
            if path in sheet_paths:
                copy.writestr(path, b"".join(_read_first_rows(archive, path, row_count)))
            elif path.endswith((".xml", ".rels")):
                copy.writestr(path, archive.read(path))
    return buffer.getvalue()


def measure_sheet_area(archive: zipfile.ZipFile, name: str) -> int:
    """Return the number of cells from A1 to the last filled row and column of a sheet."""
    row_count = column_count = 0
    for block in _read_blocks(archive, get_sheet_paths(archive)[name]):
        if cells := _NONEMPTY_CELL_PATTERN.findall(block):
            row_count = max(row_count, int(cells[-1][1]))
            column_count = max(column_count, *map(_parse_column_number, dict(cells)))
    return row_count * column_count


def get_sheet_paths(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the archive member of each sheet, by the sheet's name."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    return {
        sheet.attrib["name"]: str(PurePosixPath("/xl", targets[value])).removeprefix("/")
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for attribute, value in sheet.items()
        if attribute.endswith("}id") and value in targets
    }


def _read_first_rows(archive: zipfile.ZipFile, path: str, row_count: int) -> Iterator[bytes]:
    """Yield a sheet's XML up to row `row_count`, with its open elements closed."""
    for block in _read_blocks(archive, path):
        for row in _ROW_PATTERN.finditer(block):
            if int(row[2]) > row_count:
                yield block[: row.start()] + b"</%bsheetData></%bworksheet>" % (row[1], row[1])
                return
        yield block


def _read_blocks(archive: zipfile.ZipFile, path: str) -> Iterator[bytes]:
    """Yield a member in blocks that do not split a tag."""
    with archive.open(path) as stream:
        remainder = b""
        while block := stream.read(_BLOCK_SIZE):
            block = remainder + block
            end = block.rfind(b">") + 1 or len(block)
            yield block[:end]
            remainder = block[end:]
        yield remainder


def _parse_column_number(letters: bytes) -> int:
    """Return the number of a column such as AB, counting from 1."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
