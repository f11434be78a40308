"""A tabular spec from long tables of transitions and features, matched by label."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
from scipy import sparse

from fastirl.io.derived_columns import define_compound_column
from fastirl.io.readers import read_table
from fastirl.io.table import Table
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.building.arrays import build_spec, validate_horizon
from fastirl.models.tabular.building.assembly import (
    assemble_spec,
    build_allowed_mask,
    is_file_name,
    name_expressions,
)
from fastirl.models.tabular.building.feature_table import (
    FeatureTable,
    read_time_indices,
    resolve_allowed,
)
from fastirl.models.tabular.building.formulas import DeferredFeatures
from fastirl.models.tabular.building.transition_features import find_next_state_columns
from fastirl.models.tabular.options import (
    TransitionTableOptions,
    align_option_values,
    check_option_names,
    is_keyed,
)
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries, is_expression
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.compound_labels import sort_labels, validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants, normalize_labels
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

# Sums this far from 1 are reported with their line; `build_spec` checks the finer differences.
_COARSE_SUM_TOLERANCE = 1e-4


class _TableColumns(NamedTuple):
    """The names of the columns of a table of transitions."""

    state: str
    action: str
    next_state: str
    probability: str


class _TableDynamics(NamedTuple):
    """The contents of a table of transitions."""

    columns: StateColumns
    matrices: list[sparse.csr_array]
    """An (S*A, S) matrix for each step, or a single one."""
    is_time_varying: bool
    is_terminal: Bools
    has_rows: Bools
    """(T or 1, S, A): the pairs that the table lists."""

    def resolve_allowed(self, allowed: object, features: FeatureTable | None) -> Bools:
        """Return the listed pairs that the `allowed` option permits, (T or 1, S, A)."""
        allowed = resolve_allowed(allowed, features, self.columns)
        return self.has_rows & build_allowed_mask(allowed, self.columns)

    def resolve_start(self, start: object) -> Floats | None:
        """Return one state, or a dict from state to probability, as an (S,) array."""
        if start is None:
            return None
        if isinstance(start, list | set | np.ndarray):
            raise InputError(
                "With tables, start is one state, or a dict from state to probability."
            )
        probabilities, states = (
            start if is_keyed(start) else {start: 1.0},
            self.columns.space.states,
        )
        return align_option_values(probabilities, states, "start", "state", require_all=False)


def build_from_tables(
    transitions: TableLike, features: object, options: TransitionTableOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_tables` documents."""
    check_option_names(options, TransitionTableOptions.__optional_keys__)
    source, next_state = name_expressions(features), options.get("next_state")
    state_names = validate_column_names(options.get("state", "state"))
    is_formula = isinstance(source, str) and not is_file_name(source)
    has_expressions = isinstance(source, Mapping) and any(map(is_expression, source.values()))
    if not (is_formula or has_expressions or isinstance(source, DeferredFeatures)):
        source = FeatureTable(source, state_names, options.get("encoding"), options.get("decimal"))
        if not find_next_state_columns(source, state_names, next_state):
            return build_spec(**model_arguments(transitions, source, **options))
    dynamics = _read_dynamics(transitions, options)
    is_allowed = dynamics.resolve_allowed(options.get("allowed"), None)
    options = options | {"start": dynamics.resolve_start(options.get("start"))}
    matrix = sparse.vstack(dynamics.matrices) if dynamics.is_time_varying else dynamics.matrices[0]
    entries = TransitionEntries.from_matrix(matrix, is_time_varying=dynamics.is_time_varying)
    return assemble_spec(
        dynamics.columns,
        entries,
        source,
        dynamics.is_terminal,
        is_allowed,
        options,
        next_state=next_state,
    )[0]


def model_arguments(
    transitions: TableLike,
    features: TableLike | FeatureTable,
    **options: Unpack[TransitionTableOptions],
) -> dict[str, Any]:
    """Return the keyword arguments of `Tabular` for features by state or by state and action."""
    dynamics = _read_dynamics(transitions, options)
    columns, space, is_terminal = dynamics.columns, dynamics.columns.space, dynamics.is_terminal
    if not isinstance(features, FeatureTable):
        features = FeatureTable(
            features, columns.state_names, options.get("encoding"), options.get("decimal")
        )
    is_allowed = dynamics.resolve_allowed(options.get("allowed"), features)
    start = dynamics.resolve_start(options.get("start"))
    rewards = features.read_rewards(
        space,
        is_terminal,
        is_allowed,
        options,
        action=columns.action_name,
        step=options.get("step"),
        origin=options.get("origin"),
    )
    return rewards._asdict() | {
        "transitions": dynamics.matrices if dynamics.is_time_varying else dynamics.matrices[0],
        "horizon": space.horizon,
        "discount": options.get("discount", 1.0),
        "terminal": np.flatnonzero(is_terminal) if is_terminal.any() else None,
        "allowed": is_allowed if len(is_allowed) > 1 else is_allowed[0],
        "start": start,
        "temperature": options.get("temperature", 1.0),
        "states": space.states,
        "actions": space.actions,
    }


def _read_dynamics(transitions: TableLike, options: TransitionTableOptions) -> _TableDynamics:
    """Read and validate a table of transitions."""
    state_names = validate_column_names(options.get("state", "state"))
    action, step, origin = (
        options.get("action", "action"),
        options.get("step"),
        options.get("origin"),
    )
    table, names = _open_table(transitions, state_names, options)
    step_name = "" if step is False else step or "step"
    step_column = table.resolve_optional_name(None, (step_name, "step")) if step_name else None
    times = read_time_indices(table, step_column, options.get("horizon"), origin)
    horizon = validate_horizon(options.get("horizon"))
    # Expressions count dated steps from 0.
    first_step = int(origin) if isinstance(origin, int | float | np.number) else 0
    empty_space = MdpSpace(Labels([]), Labels([]), horizon)
    columns = StateColumns(empty_space, state_names, action, step_name, first_step)
    columns, is_terminal = _read_space(table, names, columns, options.get("terminal"))
    matrices, has_rows = _read_matrices(table, names, columns.space, is_terminal, times)
    return _TableDynamics(columns, matrices, times is not None, is_terminal, has_rows)


def _open_table(
    transitions: TableLike, state_names: tuple[str, ...], options: TransitionTableOptions
) -> tuple[Table, _TableColumns]:
    """Return the table, with each compound state combined into one column."""
    next_names = validate_column_names(
        options.get("next_state") or [f"next_{name}" for name in state_names]
    )
    if len(next_names) != len(state_names):
        raise InputError(f"next_state must name a column for each of {', '.join(state_names)}.")
    if len(state_names) > 1:
        state_columns = [*state_names, *next_names]
    else:
        state_columns = [(*state_names, "state"), (*next_names, "next_state")]
    required = [
        (options.get("action", "action"), "action"),
        (options.get("probability", "probability"), "probability"),
        *state_columns,
    ]
    table = read_table(
        transitions,
        "transitions",
        required,
        encoding=options.get("encoding"),
        decimal=options.get("decimal"),
        column_options=("state", "action", "next_state", "probability"),
    )
    action, probability, *components = (table.resolve_name(name) for name in required)
    state = define_compound_column(table, components[: len(state_names)])
    next_state = define_compound_column(table, components[len(state_names) :])
    return table, _TableColumns(state, action, next_state, probability)


def _read_space(
    table: Table, names: _TableColumns, columns: StateColumns, terminal: object
) -> tuple[StateColumns, Bools]:
    """Return `columns` with the table's states and actions, and the terminal mask, (S,)."""
    listed_states = table.read_labels(names.state).labels
    next_states = table.read_labels(names.next_state)
    actions = table.read_labels(names.action).labels
    _check_action_variants(table, names)
    is_unlisted = listed_states.find_indices(next_states.labels) < 0
    states = Labels(sort_labels([*listed_states, *next_states.values[is_unlisted].tolist()]))
    columns = replace(columns, space=MdpSpace(states, actions, columns.space.horizon))
    is_terminal = columns.resolve_terminal(terminal)
    table.check_rows(
        is_unlisted[next_states.codes] & ~is_terminal[next_states.find_indices(states)],
        lambda row: (
            f"{names.next_state} is {next_states[row]!r}, a state with no rows of its own."
            f"{listed_states.format_suggestion(next_states[row])} Correct it, add its rows, or, "
            "if episodes end there, list it in terminal=."
        ),
    )
    return columns, is_terminal


def _check_action_variants(table: Table, names: _TableColumns) -> None:
    """Reject two spellings of an action, unless a state has both, which declares them distinct."""
    actions = table.read_labels(names.action)
    keys, distinct_keys = pd.factorize(np.array(normalize_labels([*map(str, actions.values)])))
    if len(distinct_keys) == len(keys):
        return
    pairs = pd.DataFrame({"state": table.read_labels(names.state).codes, "action": actions.codes})
    pairs = pairs.drop_duplicates().assign(key=lambda pairs: keys[pairs["action"]])
    is_declared = pairs.duplicated(["state", "key"], keep=False)
    declared = pairs.loc[is_declared].drop_duplicates("action")
    # One declared spelling of each key remains, to be compared with the undeclared ones.
    indices = np.setdiff1d(np.arange(len(keys)), declared["action"][declared.duplicated("key")])
    check_label_variants(
        actions.values[indices].tolist(),
        f"actions in {table.source}",
        "give one state rows for both and exclude the extra pair with `allowed`",
    )


def _read_matrices(
    table: Table, names: _TableColumns, space: MdpSpace, is_terminal: Bools, times: Ints | None
) -> tuple[list[sparse.csr_array], Bools]:
    """Return a matrix for each step in the table, and the listed pairs, (T or 1, S, A)."""
    horizon, state_count, action_count = space.shape
    pair_count = state_count * action_count
    step_count = 1 if times is None else int(times.max()) + 1
    if times is not None and len(pd.unique(times)) < max(step_count, horizon - 1):
        missing_step = np.setdiff1d(np.arange(horizon), times)[0]
        raise InputError(
            f"In {table.source}, there are no rows for time {missing_step}, counted from the "
            f"origin. With a horizon of {horizon}, give rows for every step but the last."
        )
    state_labels, action_labels = table.read_labels(names.state), table.read_labels(names.action)
    states = state_labels.find_indices(space.states)
    next_states = table.read_labels(names.next_state).find_indices(space.states)
    pairs = (
        states * action_count + action_labels.codes + (0 if times is None else times * pair_count)
    )
    is_used = ~is_terminal[states]
    probabilities = table.read_numbers(names.probability, required=is_used)
    table.check_rows(
        is_used & (probabilities < 0),
        lambda row: f"{names.probability} is {probabilities[row]:g}. Give 0 or more.",
    )
    sums = np.bincount(pairs, probabilities)[pairs]

    def format_sum_error(row: int) -> str:
        successors = next_states[pairs == pairs[row]]
        duplicate_note = (
            " Some rows repeat a next state, and such rows add up: if another column "
            "distinguishes them, make it part of `state`."
        ) * (len(set(successors)) < len(successors))
        return (
            f"the probabilities of action {action_labels[row]!r} in state {state_labels[row]!r} "
            f"sum to {sums[row]:.6g}.{duplicate_note} Correct the probabilities, or add the "
            "missing next states. If the action is unavailable in that state, remove all rows of "
            "the pair."
        )

    table.check_rows(is_used & (np.abs(sums - 1) > _COARSE_SUM_TOLERANCE), format_sum_error)
    entries = probabilities[is_used], (pairs[is_used], next_states[is_used])
    stacked = sparse.csr_array(entries, shape=(step_count * pair_count, state_count))
    stacked.eliminate_zeros()
    has_rows = (np.diff(stacked.indptr) > 0).reshape(step_count, state_count, action_count)
    if (has_rows == has_rows[0]).all():
        has_rows = has_rows[:1]
    elif step_count < horizon:
        raise InputError(
            f"In {table.source}, the allowed actions vary by step, so those of the last decision "
            f"are unknown. Add rows for time {horizon - 1}, counted from the origin."
        )
    matrices = [stacked[step * pair_count : (step + 1) * pair_count] for step in range(step_count)]
    return matrices, has_rows
