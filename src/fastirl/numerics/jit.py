"""The decorators that compile every Numba kernel, with shared options and a disk cache."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.dispatcher import Dispatcher

from fastirl.numerics.kernel_cache import KernelCache

# Kernels never allocate, so they need no reference counts, which would slow their inner loops.
# Fast-math is limited to fused multiply-adds, because masks rely on -inf.
_JIT_OPTIONS: frozendict[str, Any] = frozendict(
    {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"contract"},
        "no_cfunc_wrapper": True,
        "_nrt": False,
    }
)
_INLINE_OPTIONS: frozendict[str, Any] = frozendict(forceinline=True, no_cpython_wrapper=True)


def kernel(function: Callable[..., object], **options: Any) -> Callable[..., Any]:
    """Compile on first call and cache on disk. The caller checks indices and allocates."""
    dispatcher = njit(**_JIT_OPTIONS | options)(function)
    if isinstance(dispatcher, Dispatcher):  # false under NUMBA_DISABLE_JIT
        with suppress(RuntimeError):  # no cache directory is writable
            dispatcher._cache = KernelCache(dispatcher)
    return dispatcher


def blas_kernel(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a kernel that calls `np.dot`, which needs reference counts."""
    return kernel(function, _nrt=True)


def inline_kernel(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a function that only kernels call, and inline it into them."""
    return njit(**_JIT_OPTIONS, **_INLINE_OPTIONS)(function)
