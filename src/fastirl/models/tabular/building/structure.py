"""The structure of each action's transitions, and the state arithmetic that it needs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fastirl.models.tabular.options import resolve_option_indices
from fastirl.models.tabular.state_columns import StateColumns
from fastirl.utils.arrays import Ints, compute_offsets, find_first_true, validate_option
from fastirl.utils.compound_labels import factorize_rows
from fastirl.utils.exceptions import InputError

STRUCTURE_NAMES = ("free", "increment", "reset")
FREE, INCREMENT, RESET = range(3)
_EXOGENOUS = "exogenous"


def split_structure(structure: object, state_names: tuple[str, ...]) -> tuple[object, list[str]]:
    """Return the part of `structure` that concerns actions, and the exogenous state columns."""
    if isinstance(structure, str) and structure == _EXOGENOUS:
        return None, list(state_names)
    if not isinstance(structure, Mapping):
        return structure, []
    names = [key for key, kind in structure.items() if isinstance(kind, str) and kind == _EXOGENOUS]
    for name in names:
        if name not in state_names:
            raise InputError(
                f"structure makes {name!r} exogenous, but the state columns are "
                f"{list(state_names)}. Correct the name, or append the column to `state`."
            )
    by_action = {key: kind for key, kind in structure.items() if key not in names}
    return by_action, [name for name in state_names if name in names]


def validate_structure(structure: object, columns: StateColumns) -> Ints:
    """Return each action's structure, (A,), as an index into `STRUCTURE_NAMES`."""
    actions = columns.space.actions
    by_action = dict.fromkeys(actions, structure) if isinstance(structure, str) else structure or {}
    if not isinstance(by_action, Mapping):
        raise InputError("Give structure as a dict from action to 'increment', 'reset' or 'free'.")
    codes = np.full(len(actions), FREE)
    for action, name in by_action.items():
        if action in columns.state_names and action not in [*actions]:
            raise InputError(
                f"structure gives the state column {action!r} the kind {name!r}. A column can only "
                "be 'exogenous'; give the other kinds by action."
            )
        name = validate_option(name, f"The structure of action {action!r}", STRUCTURE_NAMES)
        indices = resolve_option_indices([action], actions, "structure", "action")
        codes[indices] = STRUCTURE_NAMES.index(name)
    return codes


class ExogenousIndex:
    """Indexes the states as a grid: the endogenous columns together, by each exogenous column."""

    def __init__(self, columns: StateColumns, names: Sequence[str]) -> None:
        self.names, self.has_endogenous_columns = names, len(names) < len(columns.state_names)
        codes = {name: pd.factorize(values)[0] for name, values in columns.components.items()}
        self.codes: Ints = np.column_stack([codes.pop(name) for name in names])
        """(S, K): each state's value of each exogenous column, as an index."""
        endogenous_codes = factorize_rows([0 * self.codes[:, 0], *codes.values()])[0]
        shape = [int(endogenous_codes.max()) + 1, *(self.codes.max(axis=0) + 1).tolist()]
        if math.prod(shape) != len(self.codes):
            raise InputError(
                f"An exogenous column ({', '.join(names)}) can take each of its values with any "
                f"values of the other columns, which gives {math.prod(shape):,} states, but the "
                f"model has {len(self.codes):,}. List every combination in `states` and in any "
                "table of features."
            )
        self._grid_indices = np.ravel_multi_index((endogenous_codes, *self.codes.T), shape)
        self._states = np.argsort(self._grid_indices)
        self._strides = [math.prod(shape[axis + 2 :]) for axis in range(len(names))]

    def replace_column(self, states: Ints, column: int, codes: Ints) -> Ints:
        """Return `states` with the exogenous column of index `column` set to `codes`."""
        offsets = (codes - self.codes[states, column]) * self._strides[column]
        return self._states[self._grid_indices[states] + offsets]


class IncrementIndex:
    """Indexes states by *level*, the integer first column, and *group*, the other columns.

    An increment changes the level within a group. All arrays are (S,).
    """

    def __init__(self, columns: StateColumns) -> None:
        level_name, *other_names = columns.state_names
        levels = columns.components[level_name]
        if levels.dtype.kind not in "iu":
            raise InputError(
                f"A structure changes {level_name!r}, which must be a whole number. Bin it with "
                "`bins`, or list the column that changes first in `state`."
            )
        self.levels = levels.astype(np.int64)
        self.component_codes = {
            name: pd.factorize(columns.components[name])[0] for name in other_names
        }
        self.group_indices = groups = self.group_states(other_names)
        self._order = np.lexsort((levels, groups))
        offsets = compute_offsets(np.bincount(groups))
        self._group_starts = offsets[groups]
        self.min_levels = self.levels[self._order[self._group_starts]]
        self.max_levels = self.levels[self._order[offsets[groups + 1] - 1]]
        if (has_gap := self.max_levels - self.min_levels >= np.diff(offsets)[groups]).any():
            (state,) = find_first_true(has_gap)
            raise InputError(
                f"{level_name!r} skips some values between {self.min_levels[state]} and "
                f"{self.max_levels[state]}, which an increment could reach. List them all in "
                "`states`."
            )

    def group_states(self, names: Sequence[str]) -> Ints:
        """Return, for each state, the index of its combination of values in the named columns."""
        codes = [0 * self.levels, *(self.component_codes[name] for name in names)]
        return factorize_rows(codes)[0]

    def find_states(self, states: Ints, levels: Ints) -> Ints:
        """Return the states at `levels`, clipped to their range, in the groups of `states`."""
        min_levels = self.min_levels[states]
        clipped = np.clip(levels, min_levels, self.max_levels[states])
        return self._order[self._group_starts[states] + clipped - min_levels]
