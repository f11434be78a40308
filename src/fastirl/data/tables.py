"""Episodes from a long table with one row per decision."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastirl.data.covariates import Covariates
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.weight_columns import resolve_weight_column
from fastirl.io.columns import LabelColumn
from fastirl.io.derived_columns import define_compound_column, filter_rows, validate_bins
from fastirl.io.headers import normalize_column_name
from fastirl.io.readers import read_table
from fastirl.io.sorting import sort_episode_rows
from fastirl.io.table import OptionalColumnName, Table
from fastirl.io.time_steps import TimeSteps, read_time_steps
from fastirl.io.typed_columns import read_typed_column
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, validate_option
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.typing import TableLike
lazy from fastirl.io.wide_panels import reshape_panel

# YYYYQ, YYYYMM or YYYYMMDD
_NUMERIC_PERIOD = re.compile(r"(19|20)\d\d([1-4]|(0[1-9]|1[0-2])([0-3]\d)?)")
_FLAG_VALUES = frozendict({"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1})


class ColumnOptions(TypedDict, total=False):
    """The options that `Demonstrations.from_parts` shares with `from_table`."""

    state: str | Sequence[str]
    action: str | Sequence[str]
    weight: OptionalColumnName
    weight_type: str | None
    next_state: OptionalColumnName | Sequence[str]
    terminated: OptionalColumnName
    covariates: str | Sequence[str]
    gaps: str
    where: str | None
    bins: Mapping[str, ArrayLike] | None
    decimal: str | None


class TableOptions(ColumnOptions, total=False):
    """The options of `Demonstrations.from_table`."""

    episode: str
    step: str
    cluster: OptionalColumnName
    origin: object
    wide: bool
    encoding: str | None


class EpisodeRows:
    """A table's rows sorted by episode and step, and split into segments of consecutive steps.

    The `is_episode_start` and `follows_gap` masks, and arrays named `sorted_*`, are in sorted
    order. Row indices refer to the table.
    """

    def __init__(
        self,
        table: Table,
        episode: str,
        step: str,
        origin: object,
        episode_noun: str = "episode",
        *,
        steps: TimeSteps | None = None,
    ) -> None:
        self.table, self.episode_noun, self.step_column = table, episode_noun, step
        self.episode_labels = table.read_labels(episode)
        _check_column_variants(table, episode)
        self.steps = steps or read_time_steps(table, step, origin, self.episode_labels.codes)
        self._order, is_new_episode, step_increments = sort_episode_rows(
            self.episode_labels.codes, self.steps.times
        )
        self.is_episode_start: Bools = np.append(True, is_new_episode)
        self.follows_gap: Bools = np.append(False, step_increments > 1) & ~self.is_episode_start
        is_duplicate = np.append(False, step_increments == 0) & ~self.is_episode_start
        self.check_rows(is_duplicate, self._format_duplicate_error)

    def reorder_values(self, values: Array) -> Array:
        """Return `values`, one per table row, in sorted order."""
        return values if self._order is None else values[self._order]

    def reorder_codes(self, column: LabelColumn) -> Array:
        """Return a column's codes in sorted order, gathered in a narrow dtype for cache reuse."""
        if self._order is None:
            return column.codes
        return self.reorder_values(column.codes.astype(np.min_scalar_type(-len(column.values) - 1)))

    def get_table_rows(self, positions: Ints) -> Ints:
        """Return the row indices at `positions` of the sorted order."""
        return positions if self._order is None else self._order[positions]

    def check_rows(self, is_invalid: Bools, format_error: Callable[[int, int], str]) -> None:
        """Raise `format_error(row, previous_row)` for the first invalid row in sorted order."""
        if is_invalid.any():
            position = int(is_invalid.argmax())
            row, previous_row = self.get_table_rows(np.array([position, position - 1])).tolist()
            step = self.table.read_labels(self.step_column)[row]
            location = f"{self.episode_noun} {self.episode_labels[row]!r}, step {step}"
            raise self.table.make_row_error(row, f"{location} {format_error(row, previous_row)}")

    def find_segment_starts(self, has_action: Bools) -> Bools:
        """Return which sorted rows begin a segment, given which have an action."""
        return self.is_episode_start | self.follows_gap | np.append(False, ~has_action[:-1])

    def check_no_gaps(self) -> None:
        """Raise `InputError` if an episode skips a step."""
        self.check_rows(self.follows_gap, self._format_gap_error)

    def validate_constant_column(
        self, sorted_values: Array, has_value: Bools, name: str, option: str
    ) -> Array:
        """Return each episode's value of column `name`, which must be constant within it."""
        values = sorted_values[self.is_episode_start]
        self.check_rows(
            has_value & (sorted_values != values[self.reorder_values(self.episode_labels.codes)]),
            lambda row, _: (
                f"changes {name} to {self.table.read_labels(name, required=False)[row]!r}. Give an "
                f"{self.episode_noun} one {option}, or pass {option}=False to ignore the column."
            ),
        )
        return values

    def read_covariates(self, names: Sequence[str], required: Bools | bool = True) -> Covariates:
        """Return each episode's values of the columns `names`. Rows not `required` may be empty."""
        return frozendict({name: self._read_covariate(name, required) for name in names})

    def _read_covariate(self, name: str, required: Bools | bool) -> Array:
        values = self.reorder_values(read_typed_column(self.table, name, required=required))
        cells = self.table.read_labels(name, required=False)
        episode_values = values[self.is_episode_start]
        is_changed = values != episode_values[self.reorder_values(self.episode_labels.codes)]
        self.check_rows(
            is_changed & (self.reorder_codes(cells) >= 0),
            lambda row, _: (
                f"changes {name} to {cells[row]!r}. A covariate has one value for each "
                f"{self.episode_noun}: give all its rows the same value, such as the first."
            ),
        )
        return episode_values

    def _format_duplicate_error(self, _: int, previous_row: int) -> str:
        return (
            f"is also on {self.table.format_location(previous_row)}. Delete the duplicate, or give "
            f"each {self.episode_noun} its own label."
        )

    def _format_gap_error(self, _: int, previous_row: int) -> str:
        steps = self.table.read_labels(self.step_column)
        remedy = 'Add the missing rows, or pass gaps="split" to use the segments on either side.'
        if all(_NUMERIC_PERIOD.fullmatch(str(step)) for step in steps.values):
            # Splitting would make every year, or every row, a separate episode.
            remedy = (
                "Steps that are numbers count in units of 1. If these are dates, write them "
                f"like 2024-01-31, 2024-01 or 2024q1. Otherwise: {remedy}"
            )
        elif (interval := self._find_common_interval()) > 1:
            remedy = (
                f"Every interval is a multiple of {interval}, but steps that are numbers count "
                f"in units of 1. If one decision lasts {interval} units, number the decisions "
                f"0, 1, 2 and so on. Otherwise: {remedy}"
            )
        return f"follows step {steps[previous_row]}, leaving a gap. {remedy}"

    def _find_common_interval(self) -> int:
        intervals = np.diff(self.reorder_values(self.steps.times))
        return int(np.gcd.reduce(intervals[~self.is_episode_start[1:]]))


def read_episodes[E: Episodes](
    cls: type[E],
    table: TableLike,
    extra_column: str | None = None,
    *,
    has_numeric_state: bool = False,
    episode: str = "episode",
    step: str = "step",
    state: str | Sequence[str] = "state",
    action: str | Sequence[str] = "action",
    weight: OptionalColumnName = None,
    weight_type: str | None = None,
    cluster: OptionalColumnName = None,
    next_state: OptionalColumnName | Sequence[str] = None,
    terminated: OptionalColumnName = None,
    covariates: str | Sequence[str] = (),
    wide: bool = False,
    origin: object = None,
    gaps: str = "refuse",
    where: str | None = None,
    bins: Mapping[str, ArrayLike] | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> tuple[E, Floats | None]:
    """Implement `Demonstrations.from_table`, which documents the options.

    The second result is the numbers in `extra_column`, one per entry of `state_sequences`, with NaN
    where there is none. With `has_numeric_state`, several state columns are read as vectors of
    numbers, which is much faster than labels.
    """
    split_gaps = validate_option(gaps, "gaps", ("refuse", "split")) == "split"
    state_columns, action_columns = validate_column_names(state), validate_column_names(action)
    required = [episode, step, *state_columns, *action_columns]
    rows = read_table(
        table,
        "demonstrations",
        [episode] if wide else required,
        encoding=encoding,
        decimal=decimal,
        column_options=("episode", "step", "state", "action"),
    )
    if wide:
        rows = reshape_panel(rows, step, state_columns, action_columns)
    if where is not None:
        filter_rows(rows, where)
    bin_rules = validate_bins(bins, state_columns)
    next_state_columns = _resolve_next_state_columns(rows, next_state, state_columns)
    covariate_columns = validate_covariate_names(covariates)
    used_columns = [*required, *next_state_columns, *covariate_columns, cluster, extra_column]
    weight, weight_type = resolve_weight_column(
        rows.source, rows.column_names, weight, weight_type, used_columns=used_columns
    )
    episode_rows = EpisodeRows(rows, episode, step, origin)
    action = define_compound_column(rows, action_columns, required=False)
    if has_numeric_state and len(state_columns) > 1 and not bins:
        read_states = partial(_read_state_vectors, episode_rows, state_columns, next_state_columns)
    else:
        read_states = partial(
            _read_state_sequences,
            episode_rows,
            define_compound_column(rows, state_columns, bin_rules),
            define_compound_column(rows, next_state_columns, bin_rules, required=False)
            if next_state_columns
            else None,
        )
    episodes = _build_episodes(
        cls,
        episode_rows,
        read_states,
        action=action,
        weight=None if weight is None else rows.resolve_name(weight),
        weight_type=weight_type,
        cluster=rows.resolve_optional_name(cluster, "cluster"),
        covariates=covariate_columns,
        split_gaps=split_gaps,
    )
    episodes.state_names = state_columns
    if terminated is None and "terminated" in map(normalize_column_name, map(str, used_columns)):
        terminated = False  # the column has another role, such as part of the state
    if (flag_column := rows.resolve_optional_name(terminated, "terminated")) is not None:
        try:
            flags = _read_terminations(episode_rows, flag_column, action)
        except InputError as error:
            if terminated is not None:
                raise
            episodes.default_terminated_error = str(error)
        else:
            setattr(episodes, "default_terminated" if terminated is None else "terminated", flags)
    if extra_column is None:
        return episodes, None
    return episodes, _read_extra_column(episodes, episode_rows, extra_column, action)


def validate_covariate_names(covariates: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the column names in a reader's `covariates` option, which may be empty."""
    if isinstance(covariates, Mapping | pd.DataFrame):
        raise InputError("covariates must list column names. Add these values to the table.")
    if covariates is None:
        return ()
    is_single = isinstance(covariates, str) or not isinstance(covariates, Iterable)
    return tuple(dict.fromkeys(map(str, [covariates] if is_single else covariates)))


def set_cluster_labels(episodes: Episodes, table: Table, column: str | None) -> None:
    """Replace the `cluster_labels` of `episodes`, which are codes of `column`, by its labels."""
    codes, episodes.cluster_labels = episodes.cluster_labels, None
    if column is not None:
        episodes.cluster_labels = table.read_labels(column, required=False).values[codes]
        episodes.has_declared_clusters = _check_column_variants(table, column)


def _check_column_variants(table: Table, name: str) -> bool:
    """Reject two spellings of one label in a column, and return whether it is categorical."""
    column = table.read_labels(name, required=False)
    if column.values.dtype != object:
        return False
    check_label_variants(column.labels, f"values of {name} in {table.source}")
    return column.labels.is_declared


def _resolve_next_state_columns(
    table: Table, next_state: OptionalColumnName | Sequence[str], state_columns: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the requested columns, or else the default ones if the table has them all."""
    if next_state is None or next_state is False:
        is_compound = len(state_columns) > 1
        defaults = [f"next_{name}" for name in state_columns] if is_compound else ["next_state"]
        present = [name for name in defaults if table.resolve_optional_name(next_state, name)]
        return tuple(defaults) if present == defaults else ()
    if len(validate_column_names(next_state)) != len(state_columns):
        raise InputError(f"next_state must name a column for each of {', '.join(state_columns)}.")
    return validate_column_names(next_state)


def _build_episodes[E: Episodes](
    cls: type[E],
    rows: EpisodeRows,
    read_states: Callable[[Bools, Bools, Ints], RaggedArray],
    *,
    action: str,
    weight: str | None,
    weight_type: str | None,
    cluster: str | None,
    covariates: Sequence[str],
    split_gaps: bool,
) -> E:
    """Return one episode per segment of `rows`, from the columns with these names."""
    table = rows.table
    actions = table.read_labels(action, required=False)
    action_codes = rows.reorder_codes(actions)
    has_action = action_codes >= 0
    if not has_action.any():
        raise InputError(f"In {table.source}, {action} is always empty. Give at least one.")
    if not split_gaps:
        rows.check_no_gaps()
        rows.check_rows(
            np.append(False, ~has_action[:-1]) & ~rows.is_episode_start,
            lambda _, previous_row: (
                f"follows an empty {action} on {table.format_location(previous_row)}, which only "
                'an episode\'s last row may have. Fill it in, or pass gaps="split" to split the '
                "episode there."
            ),
        )
    is_segment_start = rows.find_segment_starts(has_action)
    starts = np.flatnonzero(is_segment_start)
    offsets, first_rows = np.append(starts, len(table)), rows.get_table_rows(starts)
    episode_codes = rows.episode_labels.codes[first_rows]
    is_resumed = ~rows.is_episode_start[starts]

    weights, clusters = None, episode_codes if is_resumed.any() else None
    # A row that only gives the final state need not repeat its episode's weight and cluster.
    is_required = actions.codes >= 0
    is_required[rows.get_table_rows(np.flatnonzero(rows.is_episode_start))] = True
    if weight is not None:
        values = table.read_numbers(weight, required=is_required)
        table.check_rows(values < 0, lambda row: f"{weight} is {values[row]:g}. Give 0 or more.")
        sorted_values = rows.reorder_values(values)
        has_value = ~np.isnan(sorted_values)
        weights = rows.validate_constant_column(sorted_values, has_value, weight, "weight")
        weights = weights[episode_codes]
    if cluster is not None:
        sorted_codes = rows.reorder_values(table.read_labels(cluster, required=is_required).codes)
        clusters = rows.validate_constant_column(
            sorted_codes, sorted_codes >= 0, cluster, "cluster"
        )
        clusters = clusters[episode_codes]

    lengths = np.diff(offsets) - ~has_action[offsets[1:] - 1]
    action_codes = action_codes if has_action.all() else action_codes[has_action]
    episodes = cls(
        read_states(is_segment_start, has_action, offsets),
        RaggedArray(action_codes.astype(np.int64), compute_offsets(lengths), actions.labels),
        weights=weights,
        weight_type=weight_type,
        clusters=clusters,
        first_step=rows.steps.times[first_rows],
        names=rows.episode_labels.values[episode_codes],
    )
    episodes.origin, episodes.is_origin_known = rows.steps.origin, rows.steps.is_origin_known
    episodes.is_resumed = is_resumed
    if covariates:
        columns = rows.read_covariates(covariates, is_required)
        episodes.covariates = frozendict({name: columns[name][episode_codes] for name in columns})
    set_cluster_labels(episodes, table, cluster)
    return episodes


def _read_state_sequences(
    rows: EpisodeRows,
    state: str,
    next_state: str | None,
    is_segment_start: Bools,
    has_action: Bools,
    offsets: Ints,
) -> RaggedArray:
    """Return the states, with each segment's last `next_state` appended as its final state."""
    states = rows.table.read_labels(state)
    codes = rows.reorder_codes(states).astype(np.int64)
    if next_state is None:
        return RaggedArray(codes, offsets, states.labels)
    next_states = rows.table.read_labels(next_state, required=False)
    labels = states.labels.union(next_states.labels)
    next_codes = rows.reorder_values(next_states.find_indices(labels))
    is_mismatch = np.append(False, (next_codes[:-1] >= 0) & (next_codes[:-1] != codes[1:]))
    rows.check_rows(
        ~is_segment_start & is_mismatch,
        lambda row, previous_row: (
            f"has {state} {states[row]!r}, but the step before has {next_state} "
            f"{next_states[previous_row]!r} ({rows.table.format_location(previous_row)}). Correct "
            "one of them."
        ),
    )
    rows.check_rows(
        ~has_action & (next_codes >= 0),
        lambda *_: f"has a {next_state} but no action. Fill in the action, or empty both.",
    )
    last_positions = offsets[1:] - 1
    has_final_state = next_codes[last_positions] >= 0
    last_positions = last_positions[has_final_state]
    entries = np.insert(codes, last_positions + 1, next_codes[last_positions])
    return RaggedArray(entries, offsets + compute_offsets(has_final_state), labels)


def _read_state_vectors(
    rows: EpisodeRows,
    names: Sequence[str],
    next_names: Sequence[str],
    is_segment_start: Bools,
    has_action: Bools,
    offsets: Ints,
) -> RaggedArray:
    """Return the states as numbers, (entries, dim), with final states as for labels."""
    table = rows.table
    states = rows.reorder_values(np.column_stack([*map(table.read_numbers, names)]))
    if not next_names:
        return RaggedArray(states, offsets)
    is_required = np.any(
        [table.read_labels(name, required=False).codes >= 0 for name in next_names], 0
    )
    columns = [table.read_numbers(name, required=is_required) for name in next_names]
    next_states = rows.reorder_values(np.column_stack(columns))
    is_filled: Bools = ~np.isnan(next_states[:, 0])
    is_mismatch = np.append(False, is_filled[:-1] & (next_states[:-1] != states[1:]).any(axis=1))
    rows.check_rows(
        ~is_segment_start & is_mismatch,
        lambda _, previous_row: (
            f"has a state other than the {', '.join(next_names)} of the step before "
            f"({table.format_location(previous_row)}). Correct one of them."
        ),
    )
    rows.check_rows(
        ~has_action & is_filled,
        lambda *_: "has a next state but no action. Fill in the action, or empty both.",
    )
    has_final_state = is_filled[offsets[1:] - 1]
    ends = offsets[1:][has_final_state]
    entries = np.insert(states, ends, next_states[ends - 1], axis=0)
    return RaggedArray(entries, offsets + compute_offsets(has_final_state))


def _read_terminations(rows: EpisodeRows, name: str, action: str) -> Bools:
    """Return whether each segment terminated, from a flag for each step or for each episode."""
    table = rows.table
    cells = table.read_labels(name, required=False)
    texts = [str(label).casefold() for label in cells.labels]
    # The last entry is for empty cells, whose code is -1.
    values = np.array([*(_FLAG_VALUES.get(text, -1) for text in texts), 0])[cells.codes]
    remedy = "or pass terminated=False to ignore the column."
    table.check_rows(
        values < 0, lambda row: f"{name} is {cells[row]!r}. Give true or false, 1 or 0, {remedy}"
    )
    flags = rows.reorder_values(values == 1)
    has_action = rows.reorder_values(table.read_labels(action, required=False).codes >= 0)
    is_last_row = np.append(rows.is_episode_start[1:], True)
    is_at_end = is_last_row | np.append(is_last_row[1:] & ~has_action[1:], False)
    starts = np.flatnonzero(rows.is_episode_start)
    episode_indices = np.cumsum(rows.is_episode_start) - 1
    is_terminated = np.logical_or.reduceat(flags, starts)[episode_indices]
    if not (flags == is_terminated)[has_action].all():
        rows.check_rows(
            flags & ~is_at_end,
            lambda *_: (
                f"has {name} true, but more decisions follow. End the episode there, {remedy}"
            ),
        )
    is_segment_end = np.append(rows.find_segment_starts(has_action)[1:], True)
    return (is_terminated & is_last_row)[is_segment_end]


def _read_extra_column(episodes: Episodes, rows: EpisodeRows, name: str, action: str) -> Floats:
    """Return the numbers in column `name`, aligned with `episodes.state_sequences`."""
    table = rows.table
    has_value = table.read_labels(name, required=False).codes >= 0
    values = rows.reorder_values(table.read_numbers(name, required=has_value))
    has_action = rows.reorder_values(table.read_labels(action, required=False).codes >= 0)
    offsets = np.append(np.flatnonzero(rows.find_segment_starts(has_action)), len(table))
    # A final state that comes from `next_state` has no row.
    has_extra_state = episodes.state_sequences.lengths > np.diff(offsets)
    return np.insert(values, offsets[1:][has_extra_state], np.nan)
