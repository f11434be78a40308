"""Arithmetic on users' columns without integer overflow or sensitivity to the last float digits."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, override

import numpy as np

from fastirl.utils.exceptions import InputError

# Any array, Series, scalar or other object that a user's function or formula operates on.
type Operand = Any

_INT64_LIMIT = 2.0**63 * (1 - 1e-12)
_FLOAT_INTEGER_LIMIT = 2.0**53
_RELATIVE_TOLERANCE = 1e-14
_OVERFLOW_PRONE_UFUNCS = frozenset(
    {
        np.add,
        np.subtract,
        np.multiply,
        np.negative,
        np.positive,
        np.power,
        np.square,
        np.matmul,
        np.vecdot,
    }
)
_COMPARISON_UFUNCS = frozenset(
    {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
)


def apply_ufunc(ufunc: np.ufunc, *operands: Operand) -> Operand:
    """Return `ufunc(*operands)`, where booleans are 1 and 0 and integers never wrap around.

    An integer result is int64 if it fits, and otherwise float64. In comparisons, sums and
    differences, fractions that agree to 14 significant digits are equal.

    Examples
    --------
    >>> apply_ufunc(np.multiply, np.array([2, 3 * 10**10]), 10**10)
    array([2.e+10, 3.e+20])
    >>> bool(apply_ufunc(np.less_equal, 0.1 + 0.2, 0.3))
    True
    """
    if ufunc is np.left_shift:
        return apply_ufunc(np.multiply, operands[0], apply_ufunc(np.power, 2, operands[1]))
    kinds = {get_dtype_kind(operand) for operand in operands}
    if kinds <= {"b", "i", "u"}:
        if ufunc is np.power and np.any(operands[1] < 0):
            return ufunc(*(_cast_operand(operand, np.float64) for operand in operands))
        if ufunc in _OVERFLOW_PRONE_UFUNCS:
            return _apply_to_integers(ufunc, *operands)
    elif kinds <= {"b", "i", "u", "f"}:
        if ufunc in _COMPARISON_UFUNCS or ufunc in (np.add, np.subtract):
            return _apply_with_tolerance(ufunc, *operands)
        if ufunc in (np.mod, np.fmod, np.divmod):
            _check_dividend(operands[0])
    return ufunc(*operands)


def get_dtype_kind(operand: Operand) -> str:
    """Return NumPy's kind code of an array, a Series or a Python number; "O" for anything else."""
    if isinstance(operand, int | float):
        return "i" if isinstance(operand, int) else "f"
    return getattr(getattr(operand, "dtype", None), "kind", "O")


def widen_column(column: Operand) -> Operand:
    """Return a boolean or integer column as int64, or as float64 if it does not fit."""
    kind = get_dtype_kind(column)
    if kind == "u" and column.max(initial=0) >= 2**63:
        return column.astype(np.float64)
    return column.astype(np.int64) if kind in "biu" else column


class CheckedArray(np.ndarray):
    """The array that a user's function receives. Its operators and ufuncs use `apply_ufunc`."""

    @override
    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> Operand:
        operands, outputs = map(unwrap_arrays, inputs), unwrap_arrays(options.pop("out", None))
        operands = [
            np.asarray(operand) if isinstance(operand, list) else operand for operand in operands
        ]
        options = unwrap_arrays(options)
        if method == "__call__" and not options and ufunc.nout == 1:
            result = apply_ufunc(ufunc, *operands)
            # If `x *= y` changes the type, the statement rebinds x to the returned array.
            if outputs and np.can_cast(result.dtype, outputs[0].dtype, "same_kind"):
                outputs[0][...] = result
                result = outputs[0]
        elif (
            ufunc in (np.add, np.multiply)
            and method in ("reduce", "accumulate")
            and not outputs
            and options.get("dtype") is None
            and get_dtype_kind(operands[0]) in "biu"
        ):
            result = _apply_to_integers(partial(getattr(ufunc, method), **options), *operands)
        else:
            result = getattr(ufunc, method)(
                *operands, **options, **{"out": outputs} if outputs else {}
            )
        return wrap_array(result)

    @override
    def __array_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> object:
        return wrap_array(super().__array_function__(func, types, args, kwargs))


def wrap_array(value: Operand) -> Operand:
    """Return a numeric array as a `CheckedArray`, and any other value unchanged."""
    is_numeric = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return value.view(CheckedArray) if is_numeric else value


def unwrap_arrays(value: Operand) -> Operand:
    """Return a value, a tuple or a dict with each `CheckedArray` as a plain array."""
    if isinstance(value, tuple):
        return tuple(map(unwrap_arrays, value))
    if isinstance(value, dict):
        return {key: unwrap_arrays(item) for key, item in value.items()}
    return value.view(np.ndarray) if isinstance(value, CheckedArray) else value


def _cast_operand(operand: Operand, dtype: type) -> Operand:
    return operand.astype(dtype) if hasattr(operand, "astype") else dtype(operand)


def _apply_to_integers(operation: Callable[..., Operand], *operands: Operand) -> Operand:
    """Apply `operation` in int64, or in float64 if a value would overflow."""
    floats = [_cast_operand(operand, np.float64) for operand in operands]
    approximation = operation(*floats)
    magnitudes = (
        np.abs(np.asarray(operand)).max(initial=0) for operand in (approximation, *floats)
    )
    if max(magnitudes) >= _INT64_LIMIT:
        return approximation
    return operation(*(_cast_operand(operand, np.int64) for operand in operands))


def _apply_with_tolerance(ufunc: np.ufunc, left: Operand, right: Operand) -> Operand:
    """Add, subtract or compare, treating operands within the relative tolerance as equal."""
    result = ufunc(left, right)
    first, second = np.asarray(left, float), np.asarray(right, float)
    with np.errstate(all="ignore"):
        difference = np.abs(first + second if ufunc is np.add else first - second)
        is_tie = (difference < _RELATIVE_TOLERANCE * np.abs(first)) & (difference > 0)
    if not is_tie.any():
        return result
    # Integers, such as identifiers, are exact at any magnitude.
    is_tie = is_tie & ((first != np.floor(first)) | (second != np.floor(second)))
    if ufunc not in _COMPARISON_UFUNCS:
        return result * ~is_tie + 0.0
    return result | is_tie if ufunc(0, 0) else result & ~is_tie


def _check_dividend(dividend: Operand) -> None:
    """Reject a dividend too large for float64 to give an exact remainder."""
    magnitudes = np.abs(np.asarray(dividend, float))
    if (largest := magnitudes.max(initial=0, where=np.isfinite(magnitudes))) > _FLOAT_INTEGER_LIMIT:
        raise InputError(
            f"The left operand of % reaches {largest:.3g}, where float64 has lost the last digits. "
            "Take the remainder after each multiplication, as in x * x % m * x % m."
        )
