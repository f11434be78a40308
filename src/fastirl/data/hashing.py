"""Hashes of episodes that depend on their content, and not on their position in the data."""

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from fastirl.data.episodes import Episodes
from fastirl.data.pooled import PooledEpisodes
from fastirl.data.ragged import RaggedArray
from fastirl.utils.arrays import Array

type Hashes = NDArray[np.uint64]


def hash_episodes(episodes: Episodes) -> Hashes:
    """Return (n,) hashes, which are equal for episodes with equal times, decisions and covariates.

    Examples
    --------
    >>> hashes = hash_episodes(Episodes([["a", "b"], ["b", "a"], ["a", "b"]], [[0]] * 3))
    >>> (hashes == hashes[0]).tolist()
    [True, False, True]
    """
    if isinstance(episodes, PooledEpisodes):
        sets = episodes.input_sets
        set_hashes = hash_array(np.array([*map(str, episodes.labels or range(len(sets)))], object))
        return np.concatenate([*map(hash_episodes, sets)]) + set_hashes.repeat([*map(len, sets)])
    hashes = hash_numbers(episodes.first_step)
    for sequences in (episodes.state_sequences, episodes.action_sequences):
        hashes = hash_array(hashes + _hash_sequences(sequences))
    for _, values in sorted(episodes.covariates.items()):
        hashes = hash_array(hashes + _hash_labels(values))
    return hashes


def hash_array(values: Array) -> Hashes:
    """Return a hash of each of `values`, (m,), that is the same in every process."""
    return pd.util.hash_array(values)  # ty: ignore[not-callable]


def hash_numbers(numbers: Array) -> Hashes:
    """Return a hash of each of `numbers`, (m,), that does not depend on their dtype."""
    return hash_array(np.asarray(numbers, float))


def _hash_labels(labels: Array) -> Hashes:
    if labels.dtype != object:
        return hash_numbers(labels)
    return hash_array(np.array([*map(str, labels)], object))


def _hash_sequences(sequences: RaggedArray) -> Hashes:
    entries, labels = sequences.entries, sequences.labels
    if labels is None:
        hashes = hash_numbers(entries.ravel()).reshape(entries.shape)
        hashes = hashes.sum(axis=tuple(range(1, entries.ndim)))
    else:
        hashes = _hash_labels(labels.array)[entries]
    steps = np.arange(len(hashes)) - np.repeat(sequences.offsets[:-1], sequences.lengths)
    # Unsigned sums wrap around, so their differences are exact.
    sums = np.append(np.uint64(0), np.cumsum(hash_array(hashes + steps.astype(np.uint64))))
    return np.diff(sums[sequences.offsets])
