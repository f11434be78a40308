"""Changes to the tables of a tabular model, given as arrays, by label or as rows of a table."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.options import is_data_frame, is_keyed
from fastirl.models.tabular.state_columns import StateColumns
from fastirl.utils.arrays import Array, Bools, Floats, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels, to_python_label
from fastirl.utils.typing import Label, TableLike
lazy from fastirl.io.readers import read_table
lazy from fastirl.models.tabular.building.feature_table import read_label_indices

_FULL_SLICE = slice(None)


def is_table_source(change: object) -> bool:
    """Return whether a change is a file or a data frame."""
    return isinstance(change, str | os.PathLike) or is_data_frame(change)


def apply_edit(table: Array, change: Any, name: str, space: MdpSpace) -> Floats:
    """Return a (T or 1, S, A) table with the user's change applied.

    The change is a whole array, a function of the old array, a dict by label, a Series by state,
    an expression, or a `ColumnEdit`.
    """
    if isinstance(change, str):
        # A model does not store its origin, so expressions cannot read the step.
        columns, pair_count = StateColumns(replace(space, horizon=None)), table[0].size
        lookup = columns.make_lookup(np.arange(pair_count), name)
        values = columns.parse_expression(change, name).evaluate_column(lookup, pair_count)
        return values.reshape(1, *table.shape[1:]).astype(float)
    if isinstance(change, ColumnEdit):
        return change.apply_to(table)
    if is_keyed(change):
        result = table.astype(float)
        is_by_state = not isinstance(change, Mapping) and change.index.nlevels == 1
        for key, value in change.items():
            state, action = resolve_key((key, ...) if is_by_state else key, name, space)
            number = validate_numeric(value, f"{name} at {key!r}")
            if number.ndim:
                raise InputError(f"{name} at {key!r} has shape {number.shape}. Give one number.")
            result[:, state, action] = number
        return result
    if callable(change):
        change = change(table.copy() if len(table) > 1 else table[0].copy())
    result = space.validate_table(change, name).astype(float)
    return np.broadcast_to(result, (len(result), *table.shape[1:]))


def resolve_key(key: Label, name: str, space: MdpSpace) -> tuple[int | slice, int | slice]:
    """Return the (S, A) index of a state, an action, or `(state, action)` with `...` for all."""
    state, action = space.states.find_indices([key])[0], space.actions.find_indices([key])[0]
    if isinstance(key, tuple) and len(key) == 2:
        axes = list(zip(key, (space.states, space.actions), ("state", "action"), strict=True))
        is_pair = all(
            label is ... or labels.find_indices([label])[0] >= 0 for label, labels, _ in axes
        )
        if is_pair and state >= 0:
            raise InputError(
                f"In {name}, {key!r} is both a state and a pair of state and action. Write "
                f"({key!r}, ...) for the state; for the pair, give a table or an array."
            )
        if is_pair or max(state, action) < 0:
            state_index, action_index = (
                _FULL_SLICE if label is ... else resolve_label_index(label, labels, name, kind)
                for label, labels, kind in axes
            )
            return state_index, action_index
    if min(state, action) >= 0:
        raise InputError(
            f"In {name}, {key!r} is both a state and an action. Write ({key!r}, ...) for the "
            f"state or (..., {key!r}) for the action."
        )
    if max(state, action) < 0:
        suggestion = space.actions.format_suggestion(key) or space.states.format_suggestion(key)
        raise InputError(
            f"In {name}, {to_python_label(key)!r} is neither a state nor an action.{suggestion} "
            "Use the model's labels."
        )
    return (int(state), _FULL_SLICE) if state >= 0 else (_FULL_SLICE, int(action))


def resolve_label_index(label: Label, labels: Labels, name: str, kind: str) -> int:
    """Return the index of `label` among the model's states, actions or features (`kind`)."""
    cause = f"In {name}, the model has no {kind} {to_python_label(label)!r}."
    return int(labels.require_indices([label], lambda _: cause, "Use the model's labels.")[0])


class EditTable:
    """The rows of a table of changes, by `state` and optionally `action`."""

    def __init__(
        self, source: TableLike, name: str, space: MdpSpace, required: tuple[str, ...]
    ) -> None:
        self.table = table = read_table(source, name, required)
        if table.resolve_optional_name(None, "step") is not None:
            raise InputError(
                f"In {table.source}, there is a column of steps. A table of changes applies at "
                "every step: give arrays for a change that varies with time."
            )
        self.states = read_label_indices(table, "state", space.states)
        self.key_columns = [
            key for key in ("state", "action") if table.resolve_optional_name(None, key)
        ]
        has_actions = "action" in self.key_columns
        self.actions = read_label_indices(table, "action", space.actions) if has_actions else None

    def read_columns(self) -> dict[str, ColumnEdit]:
        """Return the columns of new values, by name."""
        keys = self.states if self.actions is None else np.c_[self.states, self.actions]
        is_duplicate = np.ones(len(keys), bool)
        is_duplicate[np.unique(keys, axis=0, return_index=True)[1]] = False
        message = f"this {' and '.join(self.key_columns)} already had a row. Keep one."
        self.table.check_rows(is_duplicate, lambda _: message)
        return {
            name: ColumnEdit(self, name) for name in self.table.list_other_columns(self.key_columns)
        }


class ColumnEdit:
    """New values for the listed states or pairs; the others are unchanged."""

    def __init__(self, edit_table: EditTable, name: str) -> None:
        self.edit_table, self.values = edit_table, edit_table.table.read_numbers(name)

    def apply_to(self, table: Array) -> Floats:
        """Return a copy of a (T or 1, S, A) table with the new values."""
        result, states, actions = (
            table.astype(float),
            self.edit_table.states,
            self.edit_table.actions,
        )
        if actions is None:
            result[:, states] = self.values[:, None]
        else:
            result[:, states, actions] = self.values
        return result


def parse_transition_edits(change: Any, space: MdpSpace) -> tuple[Bools, sparse.csr_array]:
    """Return which pairs, (S*A,), the user's table or dict changes, and their rows, (S*A, S)."""
    _, state_count, action_count = space.shape
    if not is_table_source(change):
        # Distribution 0 is the empty row of an unchanged pair.
        distributions = [sparse.csr_array((1, state_count))]
        indices = np.zeros((state_count, action_count), int)
        for key, distribution in change.items():
            indices[resolve_key(key, "transitions", space)] = len(distributions)
            name = f"the transitions of {key!r}"
            distributions.append(parse_distribution(distribution, space.states, name))
        return indices.ravel() > 0, sparse.csr_array(sparse.vstack(distributions))[indices.ravel()]
    required = "state", "action", "next_state", "probability"
    edits = EditTable(change, "transitions", space, required)
    assert edits.actions is not None  # the column is required
    pairs, pair_count = edits.states * action_count + edits.actions, state_count * action_count
    probabilities = edits.table.read_numbers("probability")
    edits.table.check_rows(
        probabilities < 0, lambda row: f"probability is {probabilities[row]:g}. Give 0 or more."
    )
    next_states = read_label_indices(edits.table, "next_state", space.states)
    matrix = sparse.csr_array((probabilities, (pairs, next_states)), (pair_count, state_count))
    return np.bincount(pairs, minlength=pair_count) > 0, matrix


def parse_distribution(distribution: object, states: Labels, name: str) -> sparse.csr_array:
    """Return one state, or a dict from state to probability, as a (1, S) row."""
    if isinstance(distribution, list | set | np.ndarray):
        raise InputError(f"Give {name} as one state, or as a dict from state to probability.")
    by_state = dict(distribution.items()) if is_keyed(distribution) else {distribution: 1.0}
    indices = np.array(
        [resolve_label_index(state, states, name, "state") for state in by_state], np.int64
    )
    probabilities = validate_numeric(list(by_state.values()), name).astype(float)
    return sparse.csr_array((probabilities, (0 * indices, indices)), shape=(1, len(states)))
