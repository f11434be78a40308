"""Arrays whose memory is reused from block to block.

A block's arrays are so large that the allocator would return them to the operating system, and the
page faults of the next block would then take longer than its arithmetic.
"""

import math
import weakref
from collections import defaultdict

import numpy as np

from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.numerics.simd import aligned_empty
from fastirl.utils.arrays import Floats

_MIN_POOLED_SIZE = 2**14
# Appending to a list and popping from it are atomic, so threads need no lock.
_free_buffers: defaultdict[int, list[Floats]] = defaultdict(list)


def allocate_lanes(*shape: int, fill_value: float | None = None) -> Floats:
    """Return an aligned array, (*shape, BLOCK_WIDTH), which is uninitialized by default."""
    size = math.prod(shape) * BLOCK_WIDTH
    if size < _MIN_POOLED_SIZE:
        array = aligned_empty(size)
    else:
        free_list = _free_buffers[size]
        try:
            buffer = free_list.pop()
        except IndexError:
            buffer = aligned_empty(size)
        # Every view of `array` has it as its base, and so delays the reuse of `buffer`.
        array = np.frombuffer(memoryview(buffer))
        weakref.finalize(array, free_list.append, buffer).atexit = False
    if fill_value is not None:
        array.fill(fill_value)
    return array.reshape(*shape, BLOCK_WIDTH)


def release_buffers() -> None:
    """Free the unused buffers, and those in use once their arrays are garbage."""
    _free_buffers.clear()
