"""The container of a saved fit: a ZIP file with one JSON document and arrays in NPY format."""

import json
import zipfile
import zlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from tokenize import TokenError
from typing import Any

import numpy as np

from fastirl.utils import memory
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import open_atomic, validate_path
from fastirl.utils.typing import FilePath

FORMAT_NAME, FORMAT_VERSION = "fastirl fit", 2
_DOCUMENT_NAME = "fastirl.json"
# The exceptions that reading, decoding and constructors raise for a corrupt file.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def write_archive(path: FilePath, contents: Mapping[str, object], arrays: Sequence[Array]) -> None:
    """Atomically write the JSON values in `contents`, and the `arrays` that they refer to."""
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "written_by": version("fastirl"),
        **contents,
    }
    # A bare `ZipInfo` has a fixed timestamp, so equal fits give identical files.
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_NAME), json.dumps(document, allow_nan=False))
        for index, array in enumerate(arrays):
            with archive.open(
                zipfile.ZipInfo(_format_member_name(index)), "w", force_zip64=True
            ) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(path: FilePath) -> tuple[dict[str, Any], list[Array]]:
    """Return the JSON document, migrated to the current format version, and the arrays."""
    file = validate_path(path)
    if not file.is_file():
        raise InputError(f"There is no file {path}. Pass the path that was passed to `Fit.save`.")
    format_error = InputError(f"{path} is not a saved fit. Pass a file that `Fit.save` wrote.")
    with file.open("rb") as stream:
        if stream.read(2) != b"PK":
            raise format_error
        with translate_corruption_errors(path):
            archive = zipfile.ZipFile(stream)
        if _DOCUMENT_NAME not in archive.namelist():
            raise format_error
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        check_load_memory(2 * size, f"Loading {path}")
        with translate_corruption_errors(path):
            document = json.loads(archive.read(_DOCUMENT_NAME))
        if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
            raise format_error
        if document.get("version") not in (1, FORMAT_VERSION):
            raise InputError(
                f"{path} has format version {document.get('version')!r}, from fastirl "
                f"{document.get('written_by')}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade fastirl to open it."
            )
        with translate_corruption_errors(path):
            if document["version"] == 1:
                _migrate_from_version_1(document)
            array_count = sum(member.filename.endswith(".npy") for member in members)
            return document, [
                _read_array(archive, _format_member_name(index)) for index in range(array_count)
            ]


def check_load_memory(size: int, operation: str) -> None:
    """Raise an error if `operation`, a step of loading, needs more bytes than are available."""
    memory.check_memory(size, operation, "Load it on a machine with more memory.")


@contextmanager
def translate_corruption_errors(path: FilePath, alternative_cause: str = "") -> Generator[None]:
    """Convert errors in the block to an `InputError` that reports `path` as corrupt."""
    try:
        yield
    except memory.InsufficientMemoryError:
        raise
    except _CORRUPTION_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        if cause == "File is not a zip file":
            cause = "its end is missing"
        raise InputError(
            f"{path} is truncated, damaged or altered{alternative_cause} ({cause}). Get another "
            "copy, or save the fit again."
        ) from error


def _format_member_name(index: int) -> str:
    return f"arrays/{index}.npy"


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # The checksum is only compared at the end of a member.
        if member.read(1):
            raise ValueError(f"{name} is longer than its shape")
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise ValueError(f"{name} has type {array.dtype}")
    return array


def _migrate_from_version_1(node: object) -> None:
    """Mark all weights in a document as frequencies, in place: version 1 had no other type."""
    if isinstance(node, dict):
        if node.get("$") == "object" and node.get("name") in ("Demonstrations", "Trips"):
            node["definition"] |= {"weight_type": "frequency", "weight_scale": 1.0}
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _migrate_from_version_1(child)
