"""Validated bounds, discrete action sets and start distributions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.vectors import format_vector, validate_points
from fastirl.utils.arrays import Array, Bools, Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError

type Bounds = Sequence[ArrayLike] | Array
"""A pair (low, high), each with one number per coordinate."""
type StartFunction = Callable[[int, np.random.Generator], ArrayLike]
"""Maps a count m and a generator to (m, dim) initial states."""


@dataclass(frozen=True)
class Box:
    """An axis-aligned box; `low` and `high` are (dim,)."""

    low: Floats
    high: Floats

    @classmethod
    def from_bounds(cls, bounds: Bounds, name: str) -> Box:
        """Validate the argument called `name`, a pair (low, high)."""
        try:
            low, high = bounds
            low, high = np.broadcast_arrays(
                *np.atleast_1d(validate_numeric(low, name), validate_numeric(high, name))
            )
        except TypeError, ValueError:
            low = high = np.zeros(0)
        if low.ndim != 1 or not low.size:
            raise InputError(
                f"{name} is {bounds!r}. Give a pair (low, high), each with one number for each "
                "coordinate, such as ([-1, 0], [1, 5])."
            )
        is_invalid = ~(np.isfinite(low) & np.isfinite(high) & (low < high))
        if is_invalid.any():
            (axis,) = find_first_true(is_invalid)
            raise InputError(
                f"In {name}, coordinate {axis} runs from {low[axis]} to {high[axis]}. Give "
                "(low, high), both finite, with low below high in every coordinate."
            )
        return cls(low.astype(float), high.astype(float))

    def __len__(self) -> int:
        return len(self.low)

    def __str__(self) -> str:
        return f"{format_vector(self.low)} to {format_vector(self.high)}"

    @property
    def width(self) -> Floats:
        """(dim,): the length of each side."""
        return self.high - self.low

    def is_outside(self, points: Floats) -> Bools:
        """Return which coordinates of (m, dim) `points` exceed the box beyond float32 error."""
        tolerance = 1e-6 * self.width
        return (points < self.low - tolerance) | (points > self.high + tolerance)

    def expand_to_contain(self, points: Floats) -> Box:
        """Return this box with each side that (m, dim) `points` exceed moved 10% beyond them."""
        extremes = np.array([points.min(axis=0), points.max(axis=0)])
        is_exceeded, margin = self.is_outside(extremes), 0.1 * self.width
        return Box(
            np.where(is_exceeded[0], np.minimum(extremes[0] - margin, self.low), self.low),
            np.where(is_exceeded[1], np.maximum(extremes[1] + margin, self.high), self.high),
        )


def validate_discrete_actions(actions: object) -> Array:
    """Return a finite set of distinct actions, (A, k)."""
    rows = np.array(validate_numeric(actions, "actions"))
    if rows.ndim == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InputError(
            f"actions is {actions!r}. List the actions: finite numbers, or equally long vectors."
        )
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    if counts.max() > 1:
        raise InputError(
            f"actions lists {format_vector(distinct[counts.argmax()])} twice. List it once."
        )
    return rows


def _validate_start_source(source: Any, dimension: int) -> Floats | StartFunction:
    """Return a user's function unchanged, or the user's states as an (m, dimension) array."""
    return source if callable(source) else validate_points(source, dimension, "start")


class StartDistribution:
    """The initial state: (m, dim) states with optional probabilities, or a sampling function."""

    def __init__(
        self, source: ArrayLike | StartFunction, dimension: int, weights: Floats | None = None
    ) -> None:
        self.source = _validate_start_source(source, dimension)
        self.dimension, self.weights = dimension, weights
        self.draw_states(3, np.random.default_rng(0))

    def draw_states(self, count: int, rng: np.random.Generator) -> Floats:
        """Return random initial states, (count, dim)."""
        if isinstance(self.source, np.ndarray):
            return self.source[rng.choice(len(self.source), count, p=self.weights)]
        states = validate_points(self.source(count, rng), self.dimension, "The result of start")
        if len(states) != count:
            raise InputError(
                f"start({count}, rng) returned {len(states)} states. It must return {count}."
            )
        return states

    def discretize(self, count: int) -> tuple[Floats, Floats]:
        """Return states, (m, dim), and probabilities, (m,); for a function, `count` draws."""
        rng = np.random.default_rng(count)
        states = (
            self.source if isinstance(self.source, np.ndarray) else self.draw_states(count, rng)
        )
        if self.weights is None:
            return states, np.full(len(states), 1 / len(states))
        return states, self.weights
