"""Selection of the reader for a path or a data frame, and decompression."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
from collections.abc import Callable, Generator, Sequence
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile

from fastirl.io.csv import MEMORY_REMEDY, convert_to_utf8, read_delimited
from fastirl.io.dataframe import read_dataframe
from fastirl.io.headers import ColumnName, MissingColumnError
from fastirl.io.table import RawTable, Table
from fastirl.utils import memory
from fastirl.utils.arrays import validate_option
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import FilePath
lazy from fastirl.io.excel import read_workbook
lazy from fastirl.io.parquet import read_parquet_directory
lazy from fastirl.io.stata import read_stata

_DECOMPRESSORS: frozendict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = frozendict(
    {
        ".gz": lambda file: gzip.GzipFile(fileobj=file),
        ".bz2": bz2.BZ2File,
        ".xz": lzma.LZMAFile,
        ".zst": zstd.ZstdFile,
    }
)
_BLOCK_SIZE = 1 << 24
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(
    table: object,
    kind: str,
    required: Sequence[ColumnName],
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    column_options: Sequence[str] = (),
) -> Table:
    """Read a path, a data frame or a dict of columns.

    Parameters
    ----------
    table : path, data frame or dict
    kind : str
        The name in messages of a table that has no file name, such as "transitions".
    required : names
        The mandatory columns, each a name or a tuple of aliases. They identify the header, and the
        delimiter of a text file.
    encoding : str, optional
        The encoding of a text file. By default UTF-8, UTF-16 or cp1252 is detected.
    decimal : "." or ",", optional
        The decimal mark, needed only if the numbers are ambiguous.
    column_options : names, optional
        The caller's options that rename the column of the same name, such as "state". The error
        for a missing column suggests its option.

    Returns
    -------
    Table

    Examples
    --------
    >>> table = read_table({"State ": ["b", "a"], "cost": ["0,5", "2"]}, "costs", ["state"])
    >>> table.read_labels("state").codes.tolist(), table.read_numbers("cost").tolist()
    ([1, 0], [0.5, 2.0])
    """
    if decimal is not None:
        validate_option(decimal, "decimal", (".", ","))
    try:
        if isinstance(table, str | os.PathLike):
            with _wrap_read_errors(source := os.fspath(table)):
                raw_table = _read_file(source, required, encoding)
        else:
            raw_table = read_dataframe(table, f"the {kind} table")
        return Table(raw_table, required, decimal)
    except MissingColumnError as error:
        if error.column_name not in column_options:
            raise
        raise InputError(
            f"{error} To use another column, pass its name as {error.column_name}=."
        ) from None


def read_text(path: FilePath, encoding: str | None = None) -> str:
    """Read a text file, which may be compressed, as `read_table` does."""
    with _wrap_read_errors(source := os.fspath(path)):
        return convert_to_utf8(_read_bytes(source)[1], source, encoding).decode()


@contextmanager
def _wrap_read_errors(source: str) -> Generator[None]:
    """Convert errors raised while reading `source` to `InputError`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # each format's library has different exception types
        if isinstance(error, OSError) and error.filename:
            raise InputError(
                f"{source} cannot be opened ({error.strerror}). Check the path."
            ) from None
        raise InputError(
            f"{source} cannot be read ({error}). Check that the file is complete and that its "
            "extension matches its format."
        ) from error


def _read_file(source: str, required: Sequence[ColumnName], encoding: str | None) -> RawTable:
    path = Path(source).expanduser()
    if path.is_dir():
        return read_dataframe(read_parquet_directory(path), source)
    suffix, raw = _read_bytes(source)
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(raw, source, required)
    if suffix in (".parquet", ".pq"):
        file = ParquetFile(pa.BufferReader(raw))
        _check_read_memory(4 * file.metadata.num_rows * file.metadata.num_columns, source)
        return read_dataframe(file.read(), source)
    if suffix == ".dta":
        _check_read_memory(2 * len(raw), source)
        return read_stata(raw, source)
    return read_delimited(raw, source, required, encoding)


def _read_bytes(source: str) -> tuple[str, bytes]:
    """Return the suffix and the contents of a file, after any decompression."""
    path = Path(source).expanduser()
    _check_read_memory(path.stat().st_size, source)
    raw = path.read_bytes()
    if path.suffix.lower() == ".zip":
        path, raw = _extract_only_member(raw, source)
    if open_stream := _DECOMPRESSORS.get(path.suffix.lower()):
        path, raw = Path(path.stem), _decompress_stream(open_stream(io.BytesIO(raw)), source)
    return path.suffix.lower(), raw


def _extract_only_member(raw: bytes, source: str) -> tuple[Path, bytes]:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        names = [
            name for name in archive.namelist() if not (name.endswith("/") or "__MACOSX/" in name)
        ]
        if len(names) != 1:
            raise InputError(f"{source} holds {len(names)} files. Unpack it and name the table.")
        return Path(names[0]), _decompress_stream(archive.open(names[0]), source)


def _decompress_stream(stream: IO[bytes] | io.BufferedIOBase, source: str) -> bytes:
    """Read a stream of unknown size, checking that memory remains for its parsed copy."""
    with stream, io.BytesIO() as buffer:
        while block := stream.read(_BLOCK_SIZE):
            buffer.write(block)
            _check_read_memory(2 * buffer.tell(), source)
        return buffer.getvalue()


def _check_read_memory(size: int, source: str) -> None:
    memory.check_memory(size, f"Reading {source}", MEMORY_REMEDY)
