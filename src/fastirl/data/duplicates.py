"""Duplicate detection among more labels than fit in memory."""

import tempfile
from typing import Self

import numpy as np

from fastirl.data.hashing import Hashes, hash_array
from fastirl.utils.arrays import Array, Ints

_MAX_BATCH_HASHES = 1 << 18
_MAX_REPORTED_HASHES = 1000
_BUCKET_COUNT = 1024


class DuplicateDetector:
    """Stores sorted runs of hashes in a temporary file, and compares a few buckets at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # For each run, the offset of each bucket in the file, counted in hashes.
        self._bucket_offsets: list[Ints] = []
        self._hash_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add_labels(self, labels: Array) -> None:
        """Record one run of distinct `labels`, (m,)."""
        hashes = np.sort(hash_array(labels))
        lower_bounds = np.arange(_BUCKET_COUNT, dtype=np.uint64) * (2**64 // _BUCKET_COUNT)
        starts = np.searchsorted(hashes, lower_bounds)
        self._bucket_offsets.append(self._hash_count + np.append(starts, len(hashes)))
        self._hash_count += len(hashes)
        self._file.write(hashes.tobytes())

    def find_duplicate_hashes(self) -> Hashes:
        """Return some of the `hash_array` values that occur twice. They may be collisions."""
        stride = max(
            _BUCKET_COUNT * _MAX_BATCH_HASHES // max(self._hash_count, _MAX_BATCH_HASHES), 1
        )
        duplicates = np.zeros(0, np.uint64)
        for start in range(0, _BUCKET_COUNT, stride):
            stop = min(start + stride, _BUCKET_COUNT)
            runs = [self._read_hashes(run[start], run[stop]) for run in self._bucket_offsets]
            hashes = np.sort(np.concatenate(runs))
            repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
            duplicates = np.append(duplicates, repeated)[:_MAX_REPORTED_HASHES]
        return duplicates

    def _read_hashes(self, start: int, stop: int) -> Hashes:
        self._file.seek(8 * start)
        return np.frombuffer(self._file.read(8 * (stop - start)), np.uint64)
