"""The disk cache of compiled kernels.

Numba's own cache tracks only the file that defines a kernel, and its index can refer to a stale
data file after a failed write. Here each signature has one file, with a checksum over the compiled
code and the kernel's source stamp, so a stale, truncated or corrupt file is a cache miss.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import override

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.codegen import CPUCodegen
from numba.core.compiler import CompileResult
from numba.core.cpu import CPUContext
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

_CHECKSUM_SIZE = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """Stores the overloads of `dispatcher` in the directory that Numba selects."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher
        self._function: FunctionType = dispatcher.py_func  # ty: ignore[invalid-assignment]

    @override
    def load_overload(self, sig: object, target_context: CPUContext) -> CompileResult | None:
        target_context.refresh()
        # Unpickling raises the last two if a class in the signature has been moved or renamed.
        with suppress(OSError, ImportError, AttributeError):
            content = self._get_path(sig, target_context.codegen()).read_bytes()
            checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
            if checksum == self._compute_checksum(payload):
                return self._impl.rebuild(target_context, pickle.loads(payload))
        return None

    @override
    def save_overload(self, sig: object, data: CompileResult) -> None:
        if not self._impl.check_cachable(data):
            return
        path, payload = self._get_path(sig, data.codegen), dumps(self._impl.reduce(data))
        content = self._compute_checksum(payload) + payload
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError:  # the disk is full or read-only, and the kernel is already in memory
            with suppress(OSError):
                path.unlink()

    @cached_property
    def _source_stamp(self) -> bytes:
        """Computed at the first call, because a kernel may use globals that are defined later."""
        package = _get_package(self._function)
        parts = numba.__version__, *_describe_value(self._dispatcher, package, set())
        return hashlib.sha256(repr(parts).encode()).digest()

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_stamp + payload).digest()

    def _get_path(self, signature: object, codegen: CPUCodegen) -> Path:
        function = self._function
        argument_types = [*map(_describe_type, normalize_signature(signature)[0])]
        target = sys.implementation.cache_tag, codegen.magic_tuple()
        key = repr((function.__module__, function.__qualname__, argument_types, target))
        digest = hashlib.sha256(key.encode()).hexdigest()[:24]
        return Path(self.cache_path, f"{function.__name__}-{digest}.nbc")


def _describe_value(value: object, package: str, visited: set[object]) -> Iterator[object]:
    """Yield the source digests and constants that determine the code compiled from `value`."""
    match value:
        case Dispatcher():
            yield sorted(value.targetoptions.items())
            yield from _describe_function(value.py_func, visited)
        case _Intrinsic():
            yield from _describe_function(inspect.unwrap(value), visited)
        case FunctionType() if _get_package(value) == package:
            yield from _describe_function(value, visited)
        case type() if _get_package(value) == package:
            yield _hash_source_file(value)
        case CodeType():
            yield value.co_code, value.co_names
            yield from _describe_value(value.co_consts, package, visited)
        case np.ndarray():
            yield value.dtype.str, value.shape, value.tobytes()
        case tuple():
            yield len(value), getattr(value, "_fields", None)
            for item in value:
                yield from _describe_value(item, package, visited)
        case int() | float() | complex() | str() | np.generic() | types.Type() | None:
            yield repr(value)
        case _:  # for example, a NumPy function imported by name
            yield getattr(value, "__name__", type(value).__name__)


def _describe_function(function: FunctionType, visited: set[object]) -> Iterator[object]:
    yield function.__qualname__
    if function in visited:
        return
    visited.add(function)
    yield _hash_source_file(function)
    # The file alone is not enough: an upgrade may have replaced it since the import.
    yield from _describe_value(function.__code__, "", visited)
    package, names = _get_package(function), sorted(_collect_names(function.__code__))
    values = [function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ())]
    namespaces = [function.__globals__]
    for namespace in namespaces:  # grows, to resolve attributes such as `kernels.WIDTH`
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, ModuleType):
                values.append(value)
            elif _get_package(value) == package and all(
                vars(value) is not other for other in namespaces
            ):
                namespaces.append(vars(value))
    yield from _describe_value(tuple(values), package, visited)


def _describe_type(numba_type: types.Type) -> object:
    """Include the field names of named tuples, which are compiled to indices."""
    if not isinstance(numba_type, types.BaseTuple):
        return str(numba_type)
    tuple_class = getattr(numba_type, "instance_class", tuple)
    fields, item_types = (getattr(numba_type, name, ()) for name in ("fields", "types"))
    return repr(tuple_class), fields, [*map(_describe_type, item_types)]


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and its nested functions."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested))


def _hash_source_file(definition: FunctionType | type) -> str | None:
    try:
        return hashlib.sha256(Path(inspect.getfile(definition)).read_bytes()).hexdigest()
    except OSError:  # the module is in an archive, or has been removed since the import
        return None


def _get_package(definition: FunctionType | ModuleType | type) -> str:
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return name.partition(".")[0]
