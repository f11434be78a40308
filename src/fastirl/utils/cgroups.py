"""The memory and CPU limits of Linux control groups, which psutil and `os` do not report."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

_MEMBERSHIP_FILE, _MOUNT_POINT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
type _LimitReader = Callable[[Path], float]


def read_available_memory() -> float:
    """Return the bytes that may still be allocated, or infinity if there is no limit."""
    read_v1 = partial(_read_free_memory, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    read_v2 = partial(_read_free_memory, "memory.max", "memory.current", "")
    return _read_minimum_limit("memory", read_v1, read_v2)


def read_cpu_quota() -> float:
    """Return the quota as a fractional number of CPUs, or infinity if there is none."""
    return _read_minimum_limit("cpu", _read_cpu_quota_v1, _read_cpu_quota_v2)


def _read_minimum_limit(controller: str, read_v1: _LimitReader, read_v2: _LimitReader) -> float:
    """Return the minimum over this process's cgroup and its ancestors."""
    minimum = math.inf
    for line in _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, read = (
            (_MOUNT_POINT / controller, read_v1) if controllers else (_MOUNT_POINT, read_v2)
        )
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            # A cgroup may be hidden from a container, or have the limit "max".
            with suppress(OSError, ValueError):
                minimum = min(minimum, read(root / directory))
    return minimum


def _read_free_memory(limit_file: str, usage_file: str, prefix: str, directory: Path) -> float:
    limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    # The kernel reclaims both lists of the page cache on demand. Shared memory is in neither.
    page_cache = (statistics.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
    return limit - usage + sum(map(int, page_cache))


def _read_cpu_quota_v1(directory: Path) -> float:
    quota = int((directory / "cpu.cfs_quota_us").read_text())
    return quota / int((directory / "cpu.cfs_period_us").read_text()) if quota > 0 else math.inf


def _read_cpu_quota_v2(directory: Path) -> float:
    quota, period = map(int, (directory / "cpu.max").read_text().split())
    return quota / period
