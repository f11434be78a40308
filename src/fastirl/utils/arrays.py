"""Array types, array helpers, and validation of numeric arguments."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Seed

Floats = NDArray[np.floating]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]
"""An array whose dtype is known only at run time."""


def validate_numeric(values: object, name: str) -> Array:
    """Return `values` as an array of real numbers, which may share the caller's memory."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries. Replace them with numbers.")
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = array.astype(float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, but has type {array.dtype}.")
    return array


def find_first_true(mask: Array) -> tuple[int, ...]:
    """Return the index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def compute_offsets(lengths: Array) -> Ints:
    """Return the start of each of n consecutive segments and the end of the last, (n + 1,)."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: Array, counts: Array) -> Ints:
    """Return the concatenation of `range(starts[i], starts[i] + counts[i])` over i."""
    offsets = compute_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def validate_number(
    value: object, name: str, *, minimum: float, maximum: float = math.inf, exclusive: bool = False
) -> float:
    """Return `value` as a finite float in [minimum, maximum]; `exclusive` rejects `minimum`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        if (
            math.isfinite(result)
            and minimum <= result <= maximum
            and not (exclusive and result == minimum)
        ):
            return result
    bounds = f"above {minimum:g}" if exclusive else f"at least {minimum:g}"
    if maximum < math.inf:
        bounds += f" and at most {maximum:g}"
    raise InputError(f"{name} must be a finite number, {bounds}, not {value!r}.")


def validate_integer(value: object, name: str, *, minimum: int) -> int:
    """Return `value` as an integer that is at least `minimum`."""
    if (
        (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()))
        and not isinstance(value, bool)
        and int(value) >= minimum
    ):
        return int(value)
    raise InputError(f"{name} must be an integer, at least {minimum}, not {value!r}.")


def make_rng(seed: Seed) -> np.random.Generator:
    """Return the random generator for a user's `seed`."""
    try:
        return np.random.default_rng(seed)
    except TypeError, ValueError:
        raise InputError(f"seed must be an integer, at least 0, not {seed!r}.") from None


def validate_option[Option: str](value: object, name: str, options: tuple[Option, ...]) -> Option:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return options[options.index(value)]
