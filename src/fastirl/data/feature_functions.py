"""A user's function `features(states, actions)` of vectors, and the validation of its results."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.vectors import format_vector
from fastirl.utils.arrays import Array, Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label

type FeatureFunction = Callable[[Floats, Array], ArrayLike | Mapping[str, ArrayLike]]


def infer_names(function: FeatureFunction, states: Floats, actions: Array) -> tuple[str, ...]:
    """Return the keys of the result for (m, dim) `states` and (m, k) `actions`, or x0, x1, ..."""
    keys, table = tabulate_output(function(states.copy(), actions.copy()), len(states))
    return validate_names(keys or [f"x{j}" for j in range(len(table))])


def tabulate_features(
    function: FeatureFunction, names: tuple[str, ...], states: Floats, actions: Array, domain: str
) -> Floats:
    """Return the features, (d, m), in any layout. `domain` says where they must be finite."""
    keys, table = tabulate_output(function(states.copy(), actions.copy()), len(states))
    if len(table) != len(names) or keys not in ((), names):
        returned = ", ".join(keys) or f"{len(table)} columns"
        raise InputError(
            f"features returned {returned}, but the features are {', '.join(names)}. "
            "Return the same features in every call, and omit `names` for a dict."
        )
    if not np.isfinite(table).all():
        index, row = find_first_true(~np.isfinite(table))
        raise InputError(
            f"The feature {names[index]!r} is {table[index, row]} for the state "
            f"{format_vector(states[row])} and the action {format_action(actions[row])}. It "
            f"must be finite {domain}."
        )
    return table


def accepts_arguments(
    function: Callable[..., object], count: int, *, follow_wrapped: bool = True
) -> bool:
    """Return whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function, follow_wrapped=follow_wrapped).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a compiled function may have no signature
        pass
    return True


def validate_names(names: Iterable[object]) -> tuple[str, ...]:
    """Return distinct feature names."""
    texts = (names,) if isinstance(names, str) else tuple(map(str, names))
    if not texts or len(set(texts)) < len(texts):
        raise InputError(
            f"The features are named {list(texts)}. Give at least one, each with its own name."
        )
    return texts


def format_action(action: Array) -> str:
    """Return an action, (k,), for a message."""
    return repr(to_python_label(action[0])) if len(action) == 1 else format_vector(action)


def tabulate_output(
    output: Any, row_count: int, name: str = "features"
) -> tuple[tuple[str, ...], Floats]:
    """Return the keys of a function's result, if it has any, and its columns as (d, row_count)."""
    if not hasattr(output, "keys"):
        table = validate_numeric(output, f"The result of {name}")
        if table.shape[:1] != (row_count,) or table.ndim > 2:
            raise InputError(
                f"{name} returned shape {table.shape} for {row_count:,} states. Return one row for "
                "each state, or a dict of columns."
            )
        return (), table.reshape(row_count, -1).T.astype(float, copy=False)
    keys = list(output.keys())
    table = np.empty((len(keys), row_count))
    for row, key in zip(table, keys, strict=True):
        column = validate_numeric(output[key], f"In the result of {name}, {key!r}")
        if column.shape not in ((), (row_count,), (row_count, 1)):
            raise InputError(
                f"In the result of {name}, {key!r} has shape {column.shape} for {row_count:,} "
                "states. Return one number for each. Actions are an (m, k) array, so use "
                "actions[:, 0] for a single column."
            )
        row[:] = column.ravel()
    return tuple(map(str, keys)), table
