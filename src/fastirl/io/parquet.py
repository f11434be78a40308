"""A table stored as several Parquet files.

A Hive partition column has its values in directory names, such as `cluster=7`.
"""

import os
import re
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from fastirl.io.headers import find_column_name, make_missing_column_error, normalize_column_name
from fastirl.io.parsing import Cells, pc
from fastirl.utils.arrays import Array, Bools
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import validate_path
from fastirl.utils.memory import check_memory

type HivePartition = dict[str, pa.Scalar]
"""One file's value for each partition column."""

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_PATTERN = re.compile(r"([^=]+)=(.*)")
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parse_hive_partitions(paths: Sequence[Path], source: object) -> dict[Path, HivePartition]:
    """Return each file's partition values. `source` is the directory or the list that was given.

    A column holds integers if all its values do, and otherwise text.
    """
    directories = [Path(os.path.abspath(path)).parent for path in paths]
    root = Path(os.path.commonpath(directories))
    if isinstance(source, str | os.PathLike):
        source_path = Path(os.path.abspath(os.path.expanduser(source)))
        root = source_path if root.is_relative_to(source_path) else root
    while _PARTITION_PATTERN.fullmatch(root.name):
        root = root.parent
    texts = [_parse_partition_directory(directory.relative_to(root)) for directory in directories]
    columns = {}
    for name in dict.fromkeys(name for values in texts for name in values):
        column = [values.get(name) for values in texts]
        is_integer = all(_INTEGER_PATTERN.fullmatch(text) for text in column if text is not None)
        columns[name] = pa.array(column, pa.string()).cast("int64" if is_integer else "string")
    return {
        path: {name: column[index] for name, column in columns.items()}
        for index, path in enumerate(paths)
    }


def _add_partition_columns(table: pa.Table, partition: HivePartition, path: Path) -> pa.Table:
    """Return a file's table with its partition columns. Some writers store them in it too."""
    stored = {normalize_column_name(name): name for name in table.column_names}
    for name, value in partition.items():
        if normalize_column_name(name) not in stored:
            table = table.append_column(name, pa.repeat(value, len(table)))
        elif _has_conflicting_value(table[stored[normalize_column_name(name)]], value):
            raise InputError(
                f"In {path}, the column {name!r} differs from the value {value.as_py()!r} in the "
                "directory name. Correct one of them."
            )
    return table


def _parse_partition_directory(directory: Path) -> dict[str, str | None]:
    matches = filter(None, map(_PARTITION_PATTERN.fullmatch, directory.parts))
    return {
        unquote(match[1]): None if match[2] == _NULL_VALUE else unquote(match[2])
        for match in matches
    }


def _has_conflicting_value(column: Cells, value: pa.Scalar) -> bool:
    try:
        return bool(pc.any(pc.not_equal(column, value.cast(column.type))).as_py())
    except pa.ArrowException:  # the directory name is in a format that Arrow does not parse
        return False


def list_parquet_files(files: object) -> list[Path]:
    """Return the paths in the list `files`, or a directory's files with part-2 before part-10."""
    if not isinstance(files, str | os.PathLike):
        paths = (
            [*map(validate_path, files)] if isinstance(files, Iterable) else [validate_path(files)]
        )
    elif (root := validate_path(files)).is_dir():
        # Writers prefix metadata and unfinished files with an underscore or a dot.
        paths = [
            path
            for path in root.rglob("*")
            if path.is_file() and not any(part[0] in "._" for part in path.relative_to(root).parts)
        ]
        paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
        for path in paths:
            if path.suffix.lower() not in (".parquet", ".pq"):
                raise InputError(
                    f"{path} is not a Parquet file. Move it, or list the files to read."
                )
    else:
        paths = [root]
    if not paths:
        raise InputError(f"There are no files in {files}. Pass a directory, or a list of files.")
    if len(set(map(Path.resolve, paths))) < len(paths):
        raise InputError("A file is listed twice among the parts. List each once.")
    return paths


def read_file_signature(path: Path) -> tuple[int, int]:
    """Return a file's size in bytes and its modification time in nanoseconds."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check the path.") from None
    return status.st_size, status.st_mtime_ns


@contextmanager
def _open_parquet_file(path: Path) -> Generator[ParquetFile]:
    try:
        with ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read ({error}). Check that it is complete.") from None


def read_parquet_header(path: Path, partition: HivePartition) -> tuple[list[str], int]:
    """Return a part's column names, partition columns included, and its row count."""
    with _open_parquet_file(path) as file:
        return [*file.schema_arrow.names, *partition], file.metadata.num_rows


def read_parquet_file(
    path: Path, columns: Sequence[str] | None, partition: HivePartition
) -> pa.Table:
    """Read some or all columns of a part, and add its partition columns."""
    with _open_parquet_file(path) as file:
        names = file.schema_arrow.names
        for name in columns or ():
            if find_column_name(name, [*names, *partition]) is None:
                raise make_missing_column_error(str(path), name, [*names, *partition])
        selected = [
            name
            for name in names
            if columns is None or normalize_column_name(name) in map(normalize_column_name, columns)
        ]
        return _add_partition_columns(file.read(selected), partition, path)


def read_parquet_directory(directory: Path) -> pa.Table:
    """Read all Parquet files below a directory as one Arrow table, with its partition columns."""
    partitions = parse_hive_partitions(list_parquet_files(directory), directory)
    size = 0
    for path in partitions:
        with _open_parquet_file(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size += sum(
                max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
                for group in groups
            )
    check_memory(size, f"Reading {directory}", "Use Demonstrations.from_parts, or fewer files.")
    tables = [read_parquet_file(path, None, partition) for path, partition in partitions.items()]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The files in {directory} have incompatible columns ({error}). Write all of them with "
            "the same types."
        ) from None


def get_hashable_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return a column in a type that Arrow can hash."""
    column = get_raw_column(table, name)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if isinstance(column.type, pa.BaseExtensionType):
        return column.cast(column.type.storage_type)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def get_raw_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return the column that matches `name`, in its stored type."""
    return table.column(
        [*map(normalize_column_name, table.column_names)].index(normalize_column_name(name))
    )


def compute_membership(labels: Cells, others: Cells) -> Bools:
    """Return which of `labels` occur in `others`, (n,); false for a null."""
    return pc.is_in(labels, pc.unique(others), skip_nulls=True).to_numpy()


def get_unique_labels(labels: Cells) -> Array:
    """Return the distinct non-null labels, as int64 if all are integral."""
    values = pc.unique(labels).drop_null().to_numpy(zero_copy_only=False)
    # A column of integers with an empty cell is saved as floats.
    is_integral = values.dtype.kind == "f" and bool(
        ((abs(values) < 2**53) & (values == values.round())).all()
    )
    return values.astype(np.int64) if is_integral or values.dtype.kind in "iu" else values


def append_carried_rows(table: pa.Table, carried: pa.Table, path: Path) -> pa.Table:
    """Return `table`, read from `path`, followed by the rows `carried` from earlier files."""
    try:
        return pa.concat_tables([table, carried], promote_options="permissive")
    except pa.ArrowException as error:
        raise make_schema_error(path, error) from None


def make_schema_error(path: Path, error: Exception) -> InputError:
    """Return the error for a file whose column types differ from the previous file's."""
    return InputError(
        f"The columns of {path} are incompatible with those of the previous part ({error}). Write "
        "all parts with the same types."
    )
