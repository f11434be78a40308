"""Path validation and atomic file writes."""

import os
import secrets
import shutil
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import FilePath


def validate_path(path: object) -> Path:
    """Return `path` as a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}. Pass the path of a file.")
    return Path(path).expanduser()


@contextmanager
def open_atomic(path: FilePath) -> Generator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block exits without an exception."""
    target = validate_path(path)
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a directory or a device. Pass the path of a file.")
    target = target.resolve()
    if not target.parent.is_dir():
        raise InputError(f"There is no directory {target.parent}. Create it first.")
    # `tempfile` would create a file that only its owner can read.
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
