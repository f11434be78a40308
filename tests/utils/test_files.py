"""Atomic file replacement."""

import pytest

from fastirl.utils.files import open_atomic


def test_open_atomic_preserves_existing_file_on_failure(tmp_path):
    path = tmp_path / "a.fit"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
