"""Checks of available memory, made before a large allocation."""

import math
import sys

lazy import psutil

from fastirl.utils import cgroups
from fastirl.utils.exceptions import InputError

# Querying the operating system takes longer than a small fit.
_MAX_UNCHECKED_BYTES = 64 * 2**20


class InsufficientMemoryError(InputError):
    """The input is valid, but needs more memory than is available."""


def check_memory(size: float, operation: str, remedy: str) -> None:
    """Raise an error if `operation`, such as "Solving this model", cannot get `size` bytes."""
    if size > _MAX_UNCHECKED_BYTES and size > (available_bytes := get_available_bytes()):
        raise InsufficientMemoryError(
            f"{operation} needs about {format_bytes(size)} of memory, and "
            f"{format_bytes(available_bytes)} is free. {remedy}"
        )


def get_available_bytes() -> float:
    """Return the bytes that can be allocated under the machine, cgroup and process limits."""
    limits = [psutil.virtual_memory().available, cgroups.read_available_memory()]
    if sys.platform == "linux":
        process = psutil.Process()
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)  # ty: ignore[missing-attribute]
        if address_limit != psutil.RLIM_INFINITY:  # ty: ignore[missing-attribute]
            limits.append(address_limit - process.memory_info().vms)
    return max(min(limits), 0)


def format_bytes(size: float) -> str:
    """Return `size`, in bytes, as text in MiB, GiB or TiB.

    Examples
    --------
    >>> format_bytes(3 * 2**29), format_bytes(1e8)
    ('1.5 GiB', '95.4 MiB')
    """
    power = min(max(int(math.log(max(size, 1), 1024)), 2), 4)
    return f"{size / 1024**power:,.1f} {'MGT'[power - 2]}iB"
