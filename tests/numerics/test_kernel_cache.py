"""The disk cache of compiled kernels: invalidation, corrupt files and a full disk."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

SOURCES = {
    "__init__.py": "",
    "unrelated.py": "VALUE = 1\n",
    "constants.py": "import numpy as np\nOFFSET = 1\nSCALE = 1\nTABLE = np.array([0, 1])\n",
    "records.py": "from collections import namedtuple\nPair = namedtuple('Pair', 'first second')\n",
    "instructions.py": "def emit(builder, arguments):\n    return builder.add(*arguments)\n",
    "intrinsics.py": """
from numba.extending import intrinsic
from sample.instructions import emit

@intrinsic
def combine(_, left, right):
    return left(left, right), lambda _, builder, __, arguments: emit(builder, arguments)
""",
    "helpers.py": """
from fastirl.numerics.jit import inline_kernel
from sample import constants
from sample.intrinsics import combine

@inline_kernel
def transform(value):
    return combine(2 * value, constants.SCALE)
""",
    "kernels.py": """
from fastirl.numerics.jit import inline_kernel, kernel
from sample import unrelated
from sample.constants import OFFSET, TABLE
from sample.helpers import transform
from sample.records import Pair

@kernel
def compute(pair):
    return _forward(pair.first) + OFFSET + TABLE[1]

@inline_kernel
def _forward(value):
    return transform(value)
""",
}
FIT_WITH_FILE_SIZE_LIMIT = """
import resource
import fastirl

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=1)
data = fastirl.Demonstrations([[0], [0]], [[0], [1]], weights=[30, 10])
print(fastirl.fit(model, data).theta["first"])
"""


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def import_kernels():
    unload_package()
    return importlib.import_module("sample.kernels")


def run_kernel(kernels=None):
    """Return the kernel's result after a fresh import, and whether it came from the cache."""
    kernels = kernels or import_kernels()
    return kernels.compute(kernels.Pair(10, 20)), bool(kernels.compute.stats.cache_hits)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package whose kernel is in the cache."""
    (directory := tmp_path / "sample").mkdir()
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    assert run_kernel() == (23, False)
    yield directory
    unload_package()


@pytest.mark.parametrize(
    ("file_name", "old", "new", "expected"),
    [
        ("kernels.py", "+ OFFSET", "- OFFSET", 21),
        ("helpers.py", "2 * value", "3 * value", 33),
        ("intrinsics.py", "emit(builder, arguments)", "arguments[0]", 22),
        ("instructions.py", "builder.add", "builder.sub", 21),
        ("constants.py", "OFFSET = 1", "OFFSET = 2", 24),
        ("constants.py", "SCALE = 1", "SCALE = 3", 25),
        ("constants.py", "[0, 1]", "[0, 5]", 27),
        ("records.py", "first second", "second first", 43),
    ],
)
def test_cache_is_invalidated_by_each_dependency(package, file_name, old, new, expected):
    replace_text(package / file_name, old, new)
    assert run_kernel() == (expected, False)
    assert run_kernel() == (expected, True)


def test_cache_survives_an_unrelated_edit(package):
    replace_text(package / "unrelated.py", "1", "2")
    assert run_kernel() == (23, True)


def test_cache_tolerates_a_renamed_module(package):
    (package / "records.py").rename(package / "tuples.py")
    replace_text(package / "kernels.py", "sample.records", "sample.tuples")
    assert run_kernel() == (23, False)


def test_cache_key_uses_imported_source_after_source_upgrade(package):
    kernels = import_kernels()
    replace_text(package / "helpers.py", "2 * value", "3 * value")
    assert run_kernel(kernels)[0] == 23
    assert run_kernel() == (33, False)


@pytest.mark.parametrize("size", [0, 10, 500, -1])
def test_cache_replaces_a_truncated_file(package, size):
    (path,) = package.parent.glob("cache/**/*.nbc")
    path.write_bytes(path.read_bytes()[:size])
    assert run_kernel() == (23, False)
    assert run_kernel() == (23, True)


def test_cache_does_not_load_stale_code_after_a_failed_write(package, monkeypatch):
    def raise_os_error(*_):
        raise OSError("No space left on device")

    replace_text(package / "helpers.py", "2 * value", "3 * value")
    monkeypatch.setattr(Path, "write_bytes", raise_os_error)
    monkeypatch.setattr(Path, "unlink", raise_os_error)
    assert run_kernel() == run_kernel() == (33, False)


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_fit_succeeds_when_the_cache_cannot_be_written(tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", FIT_WITH_FILE_SIZE_LIMIT]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(math.log(3), abs=1e-5)
    assert not list(tmp_path.glob("**/*.nbc"))
