"""The states, actions and horizon of a finite MDP, and validation of the tables defined on them."""

from dataclasses import dataclass
from typing import TypeIs

import numpy as np
lazy import pandas as pd

from fastirl.utils.arrays import Array, Bools, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


@dataclass(frozen=True)
class MdpSpace:
    """The axes of (T, S, A) tables. A table has length 1 on any axis along which it is constant."""

    states: Labels
    actions: Labels
    horizon: int | None

    @property
    def shape(self) -> tuple[int, int, int]:
        """(T, S, A), where T is 1 for an infinite horizon."""
        return self.horizon or 1, len(self.states), len(self.actions)

    def format_location(self, shape: tuple[int, ...], index: tuple[int, ...]) -> str:
        """Describe entry `index` of a (T, S, A) table of `shape`, omitting its broadcast axes."""
        step, state, action = index[:3]
        parts = [f"state {self.states[state]!r}"]
        if shape[2] == len(self.actions):
            parts.append(f"action {self.actions[action]!r}")
        if shape[0] > 1:
            parts.append(f"step {step}")
        return ", ".join(parts)

    def format_first_location(self, mask: Bools) -> str:
        """Describe the first true entry of a (T, S, A) mask."""
        return self.format_location(mask.shape, find_first_true(mask))

    def align_rows(self, values: object, name: str) -> object:
        """Sort the rows of a pandas object into state order, if its index lists the states."""
        if not is_pandas_object(values) or len(values) != len(self.states):
            return values
        indices = self.states.find_indices(values.index)
        if np.array_equal(np.sort(indices), np.arange(len(values))):
            return values.iloc[np.argsort(indices)]
        if not values.index.is_monotonic_increasing:
            raise InputError(
                f"{name} has an index that is neither sorted nor the model's states, so its row "
                "order is ambiguous. Index it by state, or pass `.to_numpy()` if the rows are in "
                "state order."
            )
        return values

    def validate_table(self, values: object, name: str, *, trailing_axis: str = "") -> Array:
        """Return an (S,), (S, A) or (T, S, A) input with all three axes.

        If `trailing_axis` names a further last axis, the input and the result both have it.
        """
        array = validate_numeric(self.align_rows(values, name), name)
        step_count, state_count, action_count = self.shape
        leading_shape = array.shape[:-1] if trailing_axis else array.shape
        if leading_shape == (state_count,):
            return array[None, :, None]
        if leading_shape == (state_count, action_count):
            return array[None]
        if leading_shape == self.shape and self.horizon is not None:
            return array
        suffix = f", {trailing_axis}" if trailing_axis else ""
        expected = (
            f"({state_count}{suffix or ','}) by state or "
            f"({state_count}, {action_count}{suffix}) by state and action"
        )
        if self.horizon is not None:
            expected += f", or ({step_count}, {state_count}, {action_count}{suffix}) by step too"
        elif len(leading_shape) == 3:
            expected += "; to vary with the step, it needs a `horizon`"
        raise InputError(f"{name} has shape {array.shape}. It must be {expected}.")


def is_pandas_object(values: object) -> TypeIs[pd.Series | pd.DataFrame]:
    """Return whether a user's input is a Series or DataFrame, without importing pandas."""
    return hasattr(values, "iloc")


def reduce_mask_to_shape(mask: Bools, shape: tuple[int, ...]) -> Bools:
    """Reduce a (T, S, A) mask with `any` over the axes on which `shape` has length 1."""
    axes = tuple(axis for axis in range(3) if shape[axis] == 1 < mask.shape[axis])
    return np.asarray(mask.any(axis=axes, keepdims=True)) if axes else mask


def validate_finite_table(table: Array, is_allowed: Bools, space: MdpSpace, name: str) -> Array:
    """Return a (T, S, A) table with zeros outside `is_allowed`; raise if the rest is not finite."""
    table = np.where(reduce_mask_to_shape(is_allowed, table.shape), table, 0.0)
    is_invalid = ~np.isfinite(table)
    if is_invalid.any():
        raise InputError(
            f"{name} is {table[find_first_true(is_invalid)]} at "
            f"{space.format_first_location(is_invalid)}. Give a finite number; to exclude an "
            "action, use `allowed`."
        )
    return table
