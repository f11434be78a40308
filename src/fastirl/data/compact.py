"""Per-episode arrays in compact form: a value that all episodes share is stored once.

Compact values have length 1, which broadcasts, and compact offsets have length 2. Without this,
many short episodes would cost more than their decisions. `get_episode_value` and
`get_episode_offset` read either form, in NumPy or in a Numba kernel.
"""

from collections.abc import Sized
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

from fastirl.utils.arrays import Array, Bools, Floats, Ints


def get_episode_value(values: Array, episode: int | Array) -> Any:
    """Return the entry of `values`, (n,) or (1,), for an episode index or an array of them."""
    return values[episode if len(values) > 1 else 0 * episode]


def get_episode_offset(offsets: Ints, episode: int | Array) -> Any:
    """Return the start of an episode, or of several, from `offsets`, (n + 1,) or (2,)."""
    return offsets[episode] if len(offsets) > 2 else offsets[1] * episode


def compress_constant[T: np.generic](values: NDArray[T]) -> NDArray[T]:
    """Return `values`, (n,), with shape (1,) if all entries are equal."""
    is_constant = len(values) > 1 and values[0] == values[-1] and (values == values[0]).all()
    return values[:1].copy() if is_constant else values


def expand_constant[T: np.generic](values: NDArray[T], count: int) -> NDArray[T]:
    """Return `values`, (count,) or (1,), with shape (count,)."""
    return values if len(values) == count else np.full(count, values[0])


def sum_over_episodes(values: Array, episode_count: int) -> float:
    """Return the sum of `values`, (episode_count,) or (1,), over all episodes."""
    return float(values.sum()) * (episode_count if len(values) == 1 else 1)


class CompactAttributes(NamedTuple):
    """The attributes of `Episodes` with these names, each of shape (n,) or (1,)."""

    lengths: Ints
    first_step: Ints
    weights: Floats
    is_resumed: Bools
    has_final_state: Bools


class EpisodeAttribute[Values: Array]:
    """A descriptor for an array that may be set in compact form, and expands on first access."""

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: Sized, values: Values) -> None:
        instance.__dict__[self.name] = values

    @overload
    def __get__(self, instance: None, _: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: Sized, _: type | None = None) -> Values: ...
    def __get__(self, instance: Sized | None, _: type | None = None) -> Self | Values:
        if instance is None:
            return self
        if self.name not in instance.__dict__:
            raise AttributeError(self.name)
        storage = instance.__dict__
        storage[self.name] = expand_constant(storage[self.name], len(instance))
        return storage[self.name]
