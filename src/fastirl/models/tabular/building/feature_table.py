"""Features from a long table with a row for each state or pair, matched by label."""

from typing import NamedTuple

import numpy as np

from fastirl.io.derived_columns import define_compound_column
from fastirl.io.readers import read_table
from fastirl.io.table import OptionalColumnName, Table
from fastirl.io.time_steps import read_time_steps
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.options import ModelOptions, Origin, align_option_values, to_label_list
from fastirl.models.tabular.state_columns import StateColumns
from fastirl.utils.arrays import Bools, Floats, Ints, find_first_true, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

NON_FEATURE_HINT = " If this column is no feature, name those that are in use=."


class RewardArguments(NamedTuple):
    """The arguments of `build_spec` that a table of features provides."""

    features: dict[str, Floats]
    on_arrival: tuple[str, ...]
    offset: Floats | None
    reference: Floats | None


class FeatureTable:
    """A table of features. If the state has one component, its column may be named `state`."""

    def __init__(
        self,
        source: TableLike,
        state_names: tuple[str, ...],
        encoding: str | None,
        decimal: str | None,
    ) -> None:
        required = state_names if len(state_names) > 1 else [(*state_names, "state")]
        self.table = read_table(source, "features", required, encoding=encoding, decimal=decimal)
        self.component_columns = [self.table.resolve_name(name) for name in required]
        self.state_column = define_compound_column(self.table, self.component_columns)

    @property
    def states(self) -> Labels:
        """The labels in the state column."""
        return self.table.read_labels(self.state_column).labels

    def get_actions(self, action: str) -> Labels | None:
        """Return the labels in the action column, or None if the table has none."""
        column = self.table.resolve_optional_name(None, (action, "action"))
        return None if column is None else self.table.read_labels(column, required=False).labels

    def find_listed_pairs(self, columns: StateColumns) -> Bools:
        """Return a (T or 1, S, A) mask of the pairs that have a row.

        A state with no row at all keeps its actions, so that its features are reported as missing.
        """
        space, step = columns.space, columns.step_name or False
        rows = self._index_rows(space, columns.action_name, step, columns.origin)
        is_listed = rows.row_indices >= 0
        is_listed |= ~is_listed.any(axis=2, keepdims=True)
        return np.broadcast_to(is_listed, (len(is_listed), *space.shape[1:]))

    def list_feature_names(self, options: ModelOptions, *reserved: object) -> list[str]:
        """Return the columns in `use`, or else all but the state, the offset and `reserved`."""
        table, use, offset = self.table, options.get("use"), options.get("offset")
        if offset is not None and not isinstance(offset, str):
            raise InputError("With tables, offset is the name of a column of the features.")
        if use is None:
            excluded = *self.component_columns, offset, *reserved
            names = table.list_other_columns([name for name in excluded if isinstance(name, str)])
        else:
            names = self._resolve_names(use)
        if not names:
            raise InputError(f"There are no features in {table.source}. Add a column for each.")
        return names

    def read_rewards(
        self,
        space: MdpSpace,
        is_terminal: Bools,
        is_allowed: Bools,
        options: ModelOptions,
        *,
        action: str,
        step: OptionalColumnName,
        origin: Origin | None,
    ) -> RewardArguments:
        """Return the reward's arrays. `is_terminal` is (S,), and `is_allowed` (T or 1, S, A)."""
        offset, reference = options.get("offset"), options.get("reference")
        rows = self._index_rows(space, action, step, origin)
        rows.set_allowed_pairs(is_allowed)
        names = self.list_feature_names(options, rows.action_column, rows.step_column, reference)
        arrival_names = self._resolve_names(options.get("on_arrival"))
        if isinstance(reference, str):
            reference = rows.read_reference(reference)
        elif reference is not None:
            reference = align_option_values(
                reference, space.actions, "reference", "action", require_all=True
            )
        features = {
            name: rows.read_arrival_feature(name, is_terminal)
            if name in arrival_names
            else rows.read_feature(name)
            for name in names
        }
        offset_values = rows.read_feature(offset) if isinstance(offset, str) else None
        return RewardArguments(features, tuple(arrival_names), offset_values, reference)

    def _resolve_names(self, names: object) -> list[str]:
        """Return the table's spelling of zero or more column names."""
        return [self.table.resolve_name(str(name)) for name in to_label_list(names)]

    def _index_rows(
        self, space: MdpSpace, action: str, step: OptionalColumnName, origin: Origin | None
    ) -> _FeatureRows:
        table = self.table
        step_column = (
            None if step is False else table.resolve_optional_name(None, (step or "step", "step"))
        )
        times = read_time_indices(table, step_column, space.horizon, origin)
        action_column = table.resolve_optional_name(None, (action, "action"))
        return _FeatureRows(table, space, times, self.state_column, action_column, step_column)


class _FeatureRows:
    """The row of a table of features for each step, state and action.

    `row_indices` has those three axes, of length 1 where the table has no such column, and holds -1
    where there is no row.
    """

    def __init__(
        self,
        table: Table,
        space: MdpSpace,
        times: Ints | None,
        state: str,
        action: str | None,
        step: str | None,
    ) -> None:
        self.table, self.space, self.action_column, self.step_column = table, space, action, step
        step_count = 1 if times is None else space.shape[0]
        action_count = 1 if action is None else len(space.actions)
        states = _read_key_indices(table, state, space.states, "state", required=True)
        cells = (states if times is None else times * len(space.states) + states) * action_count
        rows = np.arange(len(table))
        if action is not None:
            actions = _read_key_indices(table, action, space.actions, "action", required=False)
            has_action = actions >= 0
            # A row with an empty action applies to all actions.
            broadcast_cells = cells[~has_action, None] + np.arange(action_count)
            cells = np.append((cells + actions)[has_action], broadcast_cells)
            rows = np.append(rows[has_action], rows[~has_action].repeat(action_count))
        self.row_indices = np.full((step_count, len(space.states), action_count), -1)
        self.row_indices.flat[cells[::-1]] = rows[::-1]
        if (is_duplicate := self.row_indices.flat[cells] != rows).any():
            (entry,) = find_first_true(is_duplicate)
            cell = tuple(map(int, np.unravel_index(cells[entry], self.row_indices.shape)))
            raise table.make_row_error(
                rows[entry],
                f"{self._format_location(cell)} already has features on "
                f"{table.format_location(self.row_indices[cell])}. If the rows are duplicates, "
                "delete one. If they are for different actions or steps, the table needs that "
                "column, named as in the demonstrations or transitions.",
            )

    def set_allowed_pairs(self, is_allowed: Bools) -> None:
        """Set `is_allowed` from a (T or 1, S, A) mask; raise if an allowed pair has no row."""
        mask = is_allowed if self.step_column else is_allowed.any(axis=0, keepdims=True)
        mask = mask if self.action_column else mask.any(axis=-1, keepdims=True)
        self.is_allowed = np.broadcast_to(mask, self.row_indices.shape)
        is_missing = self.is_allowed & (self.row_indices < 0)
        if not is_missing.any():
            return
        if (self.row_indices[find_first_true(is_missing)[:2]] >= 0).any():
            remedy = (
                "If that action is unavailable there, exclude it with `allowed`. Unless the model "
                'comes from a rule, allowed="features" excludes every action that has no row. '
                "Otherwise add a row with its feature values."
            )
        else:
            remedy = "Add its feature values or, if episodes end there, list it in `terminal`."
        self._check_no_missing_rows(is_missing, remedy)

    def read_feature(self, name: str) -> Floats:
        """Return a column as an (S,), (S, A) or (T, S, A) array."""
        values = self._read_values(name, self.is_allowed)
        step_count, state_count, action_count = values.shape
        if step_count > 1:
            return np.broadcast_to(values, (step_count, state_count, len(self.space.actions)))
        return values[0] if action_count > 1 else values[0, :, 0]

    def read_arrival_feature(self, name: str, is_terminal: Bools) -> Floats:
        """Return a column that depends on the state alone, (S,), terminal states included."""
        is_required = self.is_allowed | (is_terminal[:, None] & (self.row_indices >= 0))
        is_missing = np.zeros(self.row_indices.shape, bool)
        is_missing[0, :, 0] = ~is_required.any(axis=(0, 2))
        remedy = f"Add one with the value of {name!r}, which is an arrival feature."
        self._check_no_missing_rows(is_missing, remedy)
        values = self._read_values(name, is_required)
        by_state = values.max(axis=(0, 2), where=is_required, initial=-np.inf)
        if (differs := is_required & (values != by_state[:, None])).any():
            cell = find_first_true(differs)
            raise self.table.make_row_error(
                self.row_indices[cell],
                f"{name} differs from another row of state {self.space.states[cell[1]]!r}. An "
                "arrival feature must depend on the state alone.",
            )
        return by_state

    def read_reference(self, name: str) -> Floats:
        """Return a column as an (S, A) array, with 1 at the pairs that are not allowed."""
        values = np.where(self.is_allowed, self._read_values(name, self.is_allowed), 1.0)
        if (values != values[0]).any():
            raise InputError(
                f"The reference {name!r} varies by step. Give temperature * log({name}) as the "
                "offset instead, and exclude the pairs where it is 0 with `allowed`."
            )
        return np.broadcast_to(values[0], (len(self.space.states), len(self.space.actions)))

    def _read_values(self, name: str, is_required: Bools) -> Floats:
        """Return a column in the shape of `row_indices`. It must be finite where `is_required`."""
        is_required_row = np.zeros(len(self.table), bool)
        is_required_row[self.row_indices[is_required]] = True
        values = self.table.read_numbers(name, required=is_required_row, hint=NON_FEATURE_HINT)
        # Zeros replace missing values only where they never enter the reward.
        return np.append(np.nan_to_num(values), 0.0)[self.row_indices]

    def _check_no_missing_rows(self, is_missing: Bools, remedy: str) -> None:
        if is_missing.any():
            location = self._format_location(find_first_true(is_missing))
            other_count = np.count_nonzero(is_missing) - 1
            others = f", nor for {other_count:,} more" if other_count else ""
            raise InputError(
                f"In {self.table.source}, there is no row for {location}{others}. {remedy}"
            )

    def _format_location(self, cell: tuple[int, ...]) -> str:
        (step, state, action), (step_count, _, action_count) = cell, self.row_indices.shape
        text = f"state {self.space.states[state]!r}"
        if action_count > 1 and (self.row_indices[:, state] >= 0).any():
            text += f", action {self.space.actions[action]!r}"
        return text + (f" at time {step}" if step_count > 1 else "")


def resolve_allowed(allowed: object, features: object, columns: StateColumns) -> object:
    """Return the mask that allowed="features" denotes, and any other `allowed` unchanged."""
    if not isinstance(allowed, str) or allowed != "features" or allowed in columns.state_names:
        return allowed
    if (
        not isinstance(features, FeatureTable)
        or features.get_actions(columns.action_name) is None
        or features.table.resolve_optional_name(None, (*columns.next_state_names, "next_state"))
    ):
        raise InputError(
            'allowed="features" needs a table of features with one row for each available state '
            "and action, and no next state. Give such a table, or give `allowed` as a condition "
            "or a mask."
        )
    mask = features.find_listed_pairs(columns)
    return mask if len(mask) > 1 else mask[0]


def read_label_indices(table: Table, column: str, labels: Labels, *, required: bool = True) -> Ints:
    """Return the index of each row's label in `labels`; -1 for an empty cell, if permitted."""
    return table.read_indices(column, labels, "the model does not have", required=required)


def read_time_indices(
    table: Table, step: str | None, horizon: int | None, origin: Origin | None
) -> Ints | None:
    """Return each row's time, from 0 to `horizon - 1`; None if there is no `step` column."""
    if step is None:
        return None
    if horizon is None:
        raise InputError(
            f"In {table.source}, the column {step!r} makes the model vary with time, which needs "
            "a horizon. Set horizon= or, if the column is not the time step, rename it."
        )
    steps = read_time_steps(table, step, origin)
    if not steps.is_origin_known:
        raise InputError(
            f"In {table.source}, {step} does not start at 0. Set origin= to the {step} of the "
            "first decision."
        )
    table.check_rows(
        steps.times >= validate_integer(horizon, "horizon", minimum=1),
        lambda row: (
            f"{step} is {table.read_labels(step)[row]}, after the last of the {horizon} decisions. "
            "Set horizon= to the true number of decisions, and origin= to the first one's step; "
            "remove only the rows after the last decision."
        ),
    )
    return steps.times.astype(np.int64)


def _read_key_indices(
    table: Table, column: str, labels: Labels, kind: str, *, required: bool
) -> Ints:
    """Return what `read_label_indices` does, with the remedy of extending the model's labels."""
    cells = table.read_labels(column, required=required)
    indices = cells.find_indices(labels)
    table.check_rows(
        (indices < 0) & (cells.codes >= 0),
        lambda row: (
            f"{column} is {cells[row]!r}, which is not one of the model's {kind}s."
            f"{labels.format_suggestion(cells[row])} Correct the label, or add the {kind} to the "
            f"transitions or to {kind}s=. Remove its rows only if the {kind} does not exist."
        ),
    )
    return indices
