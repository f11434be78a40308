"""Sequences of unequal lengths, concatenated in one array."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import pandas as pd

from fastirl.data.compact import compress_constant, get_episode_offset
from fastirl.utils.arrays import Array, Ints, compute_offsets
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels, to_python_label
from fastirl.utils.typing import Label

# This many entries stay in the CPU cache between being checked and being copied.
_CHUNK_SIZE = 1 << 15

type SequencesLike = RaggedArray | ArrayLike | Sequence[Sequence[Label] | Array]
"""An (n, T, ...) array, or a list of n sequences of numbers, vectors or labels."""


class BoundedIndices(NamedTuple):
    """Integers in [0, upper_bound), in the type that kernels read."""

    values: NDArray[np.uint32]
    upper_bound: int


class RaggedArray:
    """One sequence per episode: episode i is `entries[offsets[i]:offsets[i + 1]]`.

    With `labels`, the entries are indices into it. Without, they are the user's numbers.
    """

    def __init__(self, entries: Array, offsets: Ints, labels: Labels | None = None) -> None:
        self.labels, self.dtype, self.sequence_count = labels, entries.dtype, len(offsets) - 1
        self.entry_count = len(entries)
        self._offsets, self._stored_entries = offsets, entries

    @classmethod
    def from_sequences(cls, episodes: SequencesLike, name: str) -> RaggedArray:
        """Copy an (n, T, ...) array or a list of episodes. `name` identifies it in errors."""
        if isinstance(episodes, RaggedArray):
            return episodes
        if np.ma.is_masked(episodes):
            raise InputError(f"{name} has masked entries. Pass a list of unpadded episodes.")
        if getattr(episodes, "ndim", 0) >= 2:  # an array of any library
            return cls._from_array(np.asarray(episodes), name)
        return cls._from_entries(*_concatenate_sequences(episodes, name), name)

    @classmethod
    def _from_array(cls, array: Array, name: str) -> RaggedArray:
        count, length, *entry_shape = array.shape
        offsets, indices = np.array([0, length]), None if entry_shape else _to_indices(array)
        if indices is None:
            entries = np.array(array, order="C").reshape(count * length, *entry_shape)
            result = cls._from_entries(entries, offsets, name)
        else:
            result = cls(indices.values, offsets)
            result.dtype, result.indices = array.dtype, indices
        result.sequence_count = count
        return result

    @classmethod
    def _from_entries(cls, entries: Array, offsets: Ints, name: str) -> RaggedArray:
        if entries.dtype.kind in "biuf":
            return cls(entries, offsets)
        if entries.dtype.kind not in "OUT" or entries.ndim > 1:
            raise InputError(f"{name} must hold numbers or labels, but has type {entries.dtype}.")
        codes, labels = factorize_labels(entries)
        return cls(codes, offsets, labels)

    @cached_property
    def entries(self) -> Array:
        """(entry_count, ...): all sequences, concatenated."""
        return self._stored_entries.astype(self.dtype, copy=False)

    @cached_property
    def indices(self) -> BoundedIndices | None:
        """The entries, if they are integers that can be indices."""
        return _to_indices(self._stored_entries) if self._stored_entries.ndim == 1 else None

    @cached_property
    def offsets(self) -> Ints:
        """(n + 1,): the start of each sequence in `entries`, and the end of the last."""
        if len(self._offsets) == self.sequence_count + 1:
            return self._offsets
        return get_episode_offset(self._offsets, np.arange(self.sequence_count + 1))

    @property
    def compact_offsets(self) -> Ints:
        """`offsets`, with shape (2,) if all lengths are equal."""
        return self._offsets[: len(self.compact_lengths) + 1]

    @cached_property
    def compact_lengths(self) -> Ints:
        """`lengths`, with shape (1,) if all are equal."""
        return compress_constant(self._offsets[1:] - self._offsets[:-1])

    @property
    def lengths(self) -> Ints:
        """(n,): the length of each sequence."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def labeled_entries(self) -> Array:
        """(entry_count, ...): the entries in the user's labels."""
        return self.entries if self.labels is None else self.labels.array[self.entries]

    def format_entry(self, position: int) -> str:
        """Return `entries[position]` in the user's labels, for a message."""
        entry = self.entries[position]
        return repr(to_python_label(entry) if self.labels is None else self.labels[entry])

    def to_sequences(self) -> Array | list[Array]:
        """Return a copy in the user's labels: (n, T, ...) if all lengths are equal, else a list."""
        if self.labels is None:
            entries = self._stored_entries.astype(self.dtype)
        else:
            entries = self.labels.array[self.entries]
        lengths = self.lengths
        if (lengths == lengths[0]).all():
            return entries.reshape(len(lengths), lengths[0], *entries.shape[1:])
        return [entries[start:stop] for start, stop in pairwise(self.offsets.tolist())]


def factorize_labels(values: Array) -> tuple[Ints, Labels]:
    """Return each value's index among the distinct values, or -1 if missing, and those values."""
    dtype = object if values.dtype.kind in "UT" else values.dtype.newbyteorder("=")
    codes, distinct = pd.factorize(values.astype(dtype))
    return codes.astype(np.int64), Labels(distinct)


def _to_indices(array: Array) -> BoundedIndices | None:
    """Flatten a vector or a matrix of integers to uint32, reading it from memory only once."""
    if array.dtype.kind not in "iu" or not array.dtype.isnative or not array.size:
        return None
    unsigned, largest = array.view(f"u{array.itemsize}"), 0  # negative numbers are now the largest
    values = np.empty(array.shape, np.uint32)
    chunk_rows = max(_CHUNK_SIZE * len(array) // array.size, 1)
    for start in range(0, len(array), chunk_rows):
        values[start : start + chunk_rows] = chunk = unsigned[start : start + chunk_rows]
        largest = max(largest, int(chunk.max()))
    is_in_range = largest < 2**32 and largest <= np.iinfo(array.dtype).max
    return BoundedIndices(values.ravel(), largest + 1) if is_in_range else None


def _concatenate_sequences(episodes: Any, name: str) -> tuple[Array, Ints]:
    """Return the entries and offsets of the user's iterable of sequences."""
    try:
        episodes = list(episodes)
        if any(issubclass(kind, str) for kind in set(map(type, episodes))):
            raise TypeError("an entry is a single label")
        arrays = [*map(np.asarray, episodes)]
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        # Empty episodes would convert integers to floats.
        nonempty, offsets = [*compress(arrays, lengths.tolist())], compute_offsets(lengths)
        entries = np.concatenate(nonempty) if nonempty else np.zeros(0, np.int64)
        if entries.ndim == 2 and entries.dtype.kind in "OU":
            # Tuples that are not numeric vectors are labels, and keep their components' types.
            entries = np.fromiter(map(tuple, chain.from_iterable(episodes)), object, len(entries))
        return entries, offsets
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be an (episodes, steps) array or a list of episodes, each a sequence of "
            f"entries of one shape ({error}). Wrap a single episode in a list."
        ) from None
