"""The roofline model: a lower bound on a job's time, from one core's measured throughput."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numba import njit

from benchmarks.harness import time_call


@dataclass(frozen=True)
class Throughput:
    """Rates per second."""

    cached_bytes: float
    streamed_bytes: float
    multiply_adds: float
    exponentials: float

    def __str__(self) -> str:
        return (
            f"One core reads {self.cached_bytes / 1e9:.0f} GB per second from cache and "
            f"{self.streamed_bytes / 1e9:.0f} from memory, and does "
            f"{self.multiply_adds / 1e9:.0f} billion multiply-adds or "
            f"{self.exponentials / 1e9:.1f} billion exponentials."
        )


_CACHE_BYTES = 16 << 20


@cache
def measure_throughput() -> Throughput:
    cached, streamed = np.ones(_CACHE_BYTES // 32, np.int64), np.ones(1 << 26, np.int64)
    square, row = np.ones((1024, 1024)), np.linspace(-5, 0, 1 << 14)
    return Throughput(
        cached.nbytes / time_call(lambda: _sum_array(cached)).median_seconds,
        streamed.nbytes / time_call(lambda: _sum_array(streamed)).median_seconds,
        len(square) ** 3 / time_call(lambda: square @ square.copy()).median_seconds,
        len(row) / time_call(lambda: np.exp(row)).median_seconds,
    )


def estimate_min_seconds(
    transferred_bytes: float = 0,
    multiply_adds: float = 0,
    exponentials: float = 0,
    *,
    working_set_bytes: float = np.inf,
) -> float:
    """Return the seconds for the memory transfers or for the arithmetic, whichever is longer.

    If `working_set_bytes` fits in the cache, transfers use the cache bandwidth.
    """
    throughput = measure_throughput()
    transfer_seconds = transferred_bytes / (
        throughput.cached_bytes
        if min(working_set_bytes, transferred_bytes) <= _CACHE_BYTES
        else throughput.streamed_bytes
    )
    return max(
        transfer_seconds,
        multiply_adds / throughput.multiply_adds + exponentials / throughput.exponentials,
    )


@njit
def _sum_array(values: np.ndarray) -> int:
    total = 0
    for index in range(len(values)):
        total += values[index]
    return total
