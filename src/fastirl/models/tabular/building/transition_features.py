"""Features from a table with a row for each transition: a state, an action and a next state."""

import numpy as np
import pandas as pd

from fastirl.io.derived_columns import define_compound_column
from fastirl.models.tabular.building.feature_table import (
    NON_FEATURE_HINT,
    FeatureTable,
    read_label_indices,
)
from fastirl.models.tabular.building.formulas import DesignRows, EvaluatedFeatures
from fastirl.models.tabular.options import ModelOptions, to_label_list
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries
from fastirl.utils.arrays import Bools, Ints, find_first_true
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError


def find_next_state_columns(
    features: FeatureTable, state_names: tuple[str, ...], next_state: object
) -> list[str]:
    """Return the table's next-state columns; an empty list if its rows are not transitions."""
    names = validate_column_names(next_state or [f"next_{name}" for name in state_names])
    candidates = [(*names, "next_state")] if len(names) == 1 else names
    if not any(features.table.resolve_optional_name(None, name) for name in candidates):
        return []
    return [features.table.resolve_name(name) for name in candidates]


def read_transition_features(
    features: FeatureTable,
    next_columns: list[str],
    columns: StateColumns,
    transitions: TransitionEntries,
    is_used: Bools,
    options: ModelOptions,
) -> EvaluatedFeatures:
    """Return each column's expectation over the next state, where `is_used`, (T or 1, S, A)."""
    table, offset, reference = features.table, options.get("offset"), options.get("reference")
    if (
        to_label_list(options.get("on_arrival"))
        or isinstance(reference, str)
        or table.resolve_optional_name(None, columns.step_name)
    ):
        raise InputError(
            f"In {table.source}, the column {next_columns[0]!r} makes each row a transition, whose "
            "features apply at every step. Omit on_arrival and any column of steps, and give "
            "reference as a dict."
        )
    action = table.resolve_optional_name(None, (columns.action_name, "action"))
    inputs = {*columns.state_names, columns.action_name, *columns.next_state_names}
    rows = DesignRows(columns, transitions, is_used, inputs)
    table_rows = _match_table_rows(features, action, next_columns, rows)
    is_required = np.bincount(table_rows, minlength=len(table)) > 0

    evaluated = EvaluatedFeatures({}, offset_uses_next_state=offset is not None)
    for name in features.list_feature_names(options, action, *next_columns):
        values = table.read_numbers(name, required=is_required, hint=NON_FEATURE_HINT)[table_rows]
        rows.record_feature(evaluated, name, values, inputs)
        evaluated.features[name] = rows.compute_expectation(values, is_time_varying=True)
    if isinstance(offset, str):
        values = table.read_numbers(offset, required=is_required)[table_rows]
        evaluated.offset = rows.compute_expectation(values, is_time_varying=True)
    evaluated.reference = columns.resolve_reference(reference)
    return evaluated


def _match_table_rows(
    features: FeatureTable, action_column: str | None, next_columns: list[str], rows: DesignRows
) -> Ints:
    """Return the table's row for each transition. One with no next state is its pair's default."""
    table, space = features.table, rows.state_columns.space
    _, state_count, action_count = space.shape
    pairs, next_states = rows.flat_indices % (state_count * action_count), rows.next_states
    row_keys = read_label_indices(table, features.state_column, space.states)
    if action_column is not None:
        row_keys = row_keys * action_count + read_label_indices(table, action_column, space.actions)
    next_column = define_compound_column(table, next_columns, required=False)
    stride = state_count + 1
    row_next_states = read_label_indices(table, next_column, space.states, required=False)
    index = pd.Index(row_keys * stride + row_next_states + 1)
    table.check_rows(
        index.duplicated(),
        lambda _: (
            "this transition already had a row. Delete the duplicate, or add the action column."
        ),
    )

    default_keys = (pairs if action_column else pairs // action_count) * stride
    table_rows = index.get_indexer(default_keys + next_states + 1)
    table_rows = np.where(table_rows < 0, index.get_indexer(default_keys), table_rows)
    if (is_missing := table_rows < 0).any():
        (entry,) = find_first_true(is_missing)
        state, action = divmod(pairs[entry], action_count)
        raise InputError(
            f"In {table.source}, there is no row for state {space.states[state]!r}, action "
            f"{space.actions[action]!r} and next state {space.states[next_states[entry]]!r}. Add "
            f"it, or a row with {next_columns[0]} empty, which applies to all next states that are "
            "not listed. If the action is unavailable there, exclude it with a condition or a mask "
            f"in `allowed`. Transitions like this: {np.count_nonzero(is_missing):,}."
        )
    return table_rows
