"""A panel with one row for each episode and columns such as `state_0`, as a long table."""

import re
from collections.abc import Sequence

import numpy as np

from fastirl.io.headers import find_column_name, normalize_column_name
from fastirl.io.table import Table
from fastirl.io.wide import WideColumn, reshape_to_long
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_STEP_COLUMN_PATTERN = re.compile(r"(.*\D)(\d{1,9})")


def reshape_panel(
    table: Table, step: str, state_names: Sequence[str], action_names: Sequence[str]
) -> Table:
    """Return a row for each step at which an episode has a state or an action.

    A state column without a step is constant. Other variables are reshaped if they have a column
    for each step of the action.
    """
    columns = _find_step_columns(table)
    names = [*action_names, *state_names]
    by_step = {name: columns.get(normalize_column_name(name), ("", {}))[1] for name in names}
    for name in names:
        is_constant = name in state_names and find_column_name(name, table.column_names)
        if bool(by_step[name]) == bool(is_constant):
            cause = "both a column" if is_constant else "no columns"
            raise InputError(
                f"{table.source} has {cause} {name!r} {'and one ' * bool(is_constant)}for each "
                f"step, such as '{name}_0' and '{name}_1'. Rename the columns, or name others."
            )
    steps, action_steps = sorted(set().union(*by_step.values())), by_step[action_names[0]].keys()
    for name, found in by_step.items():
        # The last step may give only the final state.
        required = steps if name in state_names else steps[:-1]
        if found and (missing := [number for number in required if number not in found]):
            raise InputError(
                f"{table.source} has no column of {name} for step {missing[0]}, which other "
                "columns have. Add it, or remove that step's other columns."
            )
    keys = {*map(normalize_column_name, names)}
    variables: dict[str, list[WideColumn]] = {
        name: [found.get(number) for number in steps]
        for key, (name, found) in columns.items()
        if key in keys
        or (
            action_steps <= found.keys() and not find_column_name(name, [*table.column_names, step])
        )
    }
    long_table = reshape_to_long(table, step, Labels(steps), variables)
    is_filled = np.zeros(len(long_table), bool)
    for name in filter(by_step.get, names):
        is_filled |= long_table.get_filled_mask(name)
    is_observed = is_filled.reshape(len(table), len(steps)).any(axis=1)
    table.check_rows(~is_observed, lambda _: "every step is empty. Fill one in, or delete the row.")
    if not is_filled.all():
        long_table.select_rows(np.flatnonzero(is_filled))
    return long_table


def _find_step_columns(table: Table) -> dict[str, tuple[str, dict[int, str]]]:
    """Return each variable's name and its column for each step, by its normalized name."""
    columns: dict[str, tuple[str, dict[int, str]]] = {}
    for column in table.column_names:
        if match := _STEP_COLUMN_PATTERN.fullmatch(column):
            name, number = match[1].rstrip(" _.-"), int(match[2])
            found = columns.setdefault(normalize_column_name(name), (name, {}))[1]
            if found.setdefault(number, column) != column:
                raise InputError(
                    f"In {table.source}, {found[number]!r} and {column!r} are both {name} at step "
                    f"{number}. Rename or delete one."
                )
    return columns
