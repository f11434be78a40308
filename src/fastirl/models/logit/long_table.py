"""Choice sets and choices from a table with one row for each alternative of each case."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypedDict

import numpy as np

from fastirl.data.tables import validate_covariate_names
from fastirl.data.weight_columns import resolve_weight_column
from fastirl.data.weights import validate_weight_type
from fastirl.io.columns import LabelColumn
from fastirl.io.derived_columns import define_compound_column, filter_rows, match_rows
from fastirl.io.headers import find_column_name
from fastirl.io.readers import read_table
from fastirl.io.sorting import sort_episode_rows
from fastirl.io.table import OptionalColumnName, Table
from fastirl.models.logit.cases import read_case_column
from fastirl.models.logit.columns import AlternativeColumns
from fastirl.models.logit.features import evaluate_formula
from fastirl.models.logit.spec import ChoiceSets, LogitSpec
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

CHOSEN_COLUMNS = ("chosen", "choice")
_FLAGS = frozendict(
    dict.fromkeys(["0", "0.0", "0,0", "false", "no"], False)
    | dict.fromkeys(["1", "1.0", "1,0", "true", "yes"], True)
)

# An identifier that is not a function, a module, a keyword argument or in quotes.
_VARIABLE_PATTERN = re.compile(
    r"""'[^']*'|"[^"]*"|`[^`]*`|(?<![\w.])([^\W\d]\w*)\b(?!\s*[(.]|=[^=])"""
)

type Condition = str | Callable[..., Array]


class CaseOptions(TypedDict, total=False):
    """The options that long and wide tables share."""

    weight: OptionalColumnName
    weight_type: str | None
    cluster: OptionalColumnName
    covariates: str | Sequence[str]
    where: Condition | None
    encoding: str | None
    decimal: str | None


def build_from_long_table(
    source: TableLike,
    formula: str,
    case: str | Sequence[str],
    action: str,
    chosen: OptionalColumnName,
    available: Condition | None,
    options: CaseOptions,
) -> LogitSpec:
    """Return the spec that `Logit.from_table` documents."""
    case_columns = validate_column_names(case)
    table = open_table(source, formula, [*case_columns, action], options)
    if isinstance(available, Mapping):
        raise InputError("In a long table, available is one column or one condition.")
    _rename_formula_columns(table, formula)
    if chosen is not False:
        chosen = table.resolve_name(CHOSEN_COLUMNS if chosen is None else chosen)
    case = define_compound_column(table, case_columns)
    return build_spec(table, formula, case, table.resolve_name(action), chosen, available, options)


def _rename_formula_columns(table: Table, formula: str) -> None:
    """Give columns the letter case that they have in the formula, which reads exact names."""
    names, columns = {*_VARIABLE_PATTERN.findall(formula)} - {""}, table.column_names
    others = [column for column in columns if column not in names]
    new_names = {
        name: name for name in names if name not in columns and find_column_name(name, others)
    }
    if new_names:
        table.rename_columns(new_names)


def open_table(
    source: TableLike,
    formula: object,
    required: Sequence[str | tuple[str, ...]],
    options: CaseOptions,
) -> Table:
    """Validate the options, and return the rows of `source` that meet `where`."""
    for name in options.keys() - CaseOptions.__optional_keys__:
        suggestion = Labels([*CaseOptions.__optional_keys__, "chosen", "available", "action"])
        raise InputError(f"There is no option {name!r} here.{suggestion.format_suggestion(name)}")
    if not isinstance(formula, str):
        raise InputError("formula must be text, such as 'C(mode) + time + cost'.")
    table = read_table(
        source,
        "choice",
        required,
        encoding=options.get("encoding"),
        decimal=options.get("decimal"),
        column_options=("case", "action", "chosen"),
    )
    if (where := options.get("where")) is not None:
        filter_rows(table, where)
    return table


def build_spec(
    table: Table,
    formula: str,
    case: str,
    action: str,
    chosen: str | Literal[False],
    available: Condition | None,
    options: CaseOptions,
) -> LogitSpec:
    """Return the spec of a long table, given the names of its columns."""
    rows = _CaseRows(table, case, action)
    is_available = read_availability(table, available)
    is_chosen = None if chosen is False else rows.read_choices(chosen)
    if is_chosen is not None and is_available is not None:
        table.check_rows(
            is_chosen & ~is_available,
            lambda row: (
                f"{rows.format_case(row)} chooses {rows.actions[row]!r}, which `available` "
                "excludes. Correct the choice or its availability."
            ),
        )
    order, offsets = rows.select_available(is_available)
    # A column in the formula is an attribute, such as a vehicle's weight.
    used_columns = [case, action, *re.findall(r"\w+", formula)]
    weight, weight_type = resolve_weight_column(
        table.source,
        table.column_names,
        options.get("weight"),
        options.get("weight_type"),
        used_columns=used_columns,
    )
    cluster = table.resolve_optional_name(options.get("cluster"), "cluster")
    sets = ChoiceSets(
        rows.cases.labels,
        rows.actions.labels,
        offsets,
        _take_rows(rows.actions.codes, order).astype(np.int64),
        action,
        None if weight is None else rows.read_weights(weight),
        None if weight_type is None else validate_weight_type(weight_type),
        None if cluster is None else rows.read_clusters(cluster),
    )
    chosen_rows = None if is_chosen is None else np.flatnonzero(_take_rows(is_chosen, order))
    spec = LogitSpec(sets, chosen_rows, AlternativeColumns(table, order), formula)
    if names := validate_covariate_names(options.get("covariates")):
        covariates = frozendict({name: read_case_column(spec, name) for name in names})
        spec = replace(spec, sets=replace(sets, covariates=covariates))
    spec = evaluate_formula(spec, {})
    if chosen in spec.columns.arrays:
        raise InputError(f"The formula uses {chosen!r}, the choice that it explains. Remove it.")
    return spec


def read_availability(table: Table, available: Condition | None) -> Bools | None:
    """Return which rows a column of flags or a condition allows; None if all are allowed."""
    if available is None:
        return None
    if isinstance(available, str) and find_column_name(available, table.column_names):
        column, flags = _parse_flags(table, available)
        table.check_rows(
            flags < 0,
            lambda row: f"{available} is {column[row]!r}. Give 1 if available, and 0 if not.",
        )
        return flags > 0
    return match_rows(table, available, "available")


def _parse_flags(table: Table, name: str) -> tuple[LabelColumn, Array]:
    """Return a column, and each cell as 1 or 0; -1 if it is neither true nor false."""
    column = table.read_labels(name)
    flags = [_FLAGS.get(str(value).casefold(), -1) for value in column.values]
    return column, np.array(flags, np.int8)[column.codes]


def _take_rows(values: Array, order: Ints | None) -> Array:
    return values if order is None else values[order]


class _CaseRows:
    """A table's rows, grouped by case. Arrays are in the table's order."""

    def __init__(self, table: Table, case: str, action: str) -> None:
        self.table, self.case_name, self.action_name = table, case, action
        self.cases, self.actions = self._read_labels(case), self._read_labels(action)
        self.order, is_new_case, increments = sort_episode_rows(
            self.cases.codes, self.actions.codes
        )
        self.offsets = np.flatnonzero(np.concatenate([[True], is_new_case, [True]]))
        starts = self.offsets[:-1]
        self.first_rows = starts if self.order is None else self.order[starts]
        if (is_duplicate := (increments == 0) & ~is_new_case).any():
            index = int(is_duplicate.argmax())
            previous, row = _take_rows(np.arange(len(table)), self.order)[index : index + 2]
            raise table.make_row_error(
                row,
                f"{self.format_case(row)} has {action} {self.actions[row]!r} again, after "
                f"{table.format_location(previous)}. Delete the duplicate or, if each person's "
                "cases are numbered separately, give both columns as `case`.",
            )

    def format_case(self, row: int) -> str:
        return f"{self.case_name} {self.cases[row]!r}"

    def select_available(self, is_available: Bools | None) -> tuple[Ints | None, Ints]:
        """Return the available rows in sorted order, or None for all, and the cases' offsets."""
        if is_available is None or is_available.all():
            return self.order, self.offsets
        sizes = self._count_rows(is_available)
        self._check_cases(sizes == 0, "has no available alternative. Correct or remove its rows.")
        if self.order is None:
            return np.flatnonzero(is_available), compute_offsets(sizes)
        return self.order[is_available[self.order]], compute_offsets(sizes)

    def read_choices(self, name: str) -> Bools:
        """Return the chosen rows, from flags or from the chosen action's label in every row."""
        column, flags = _parse_flags(self.table, name)
        indices = self.actions.labels.find_indices(column.labels)
        has_flags = flags.min() >= 0
        # With the actions 0 and 1, only a constant value within each case marks labels.
        if has_flags and ((indices < 0).any() or self._find_changes(column.codes).any()):
            is_chosen = flags > 0
        else:
            is_mostly_flags = (indices < 0).any() and 2 * np.count_nonzero(flags < 0) < len(flags)
            self.table.check_rows(
                flags < 0 if is_mostly_flags else indices[column.codes] < 0,
                lambda row: (
                    f"{name} is {column[row]!r}. Give 1 in the chosen row and 0 in the others, or "
                    f"the chosen {self.action_name} in every row of the case."
                ),
            )
            self._read_constant(column.codes, name, "Give all its rows the chosen label.")
            is_chosen = indices[column.codes] == self.actions.codes
        counts = self._count_rows(is_chosen)
        self._check_cases(
            counts == 0,
            f"has no chosen row in {name}. Mark or add one, such as a row for choosing none, or "
            "exclude the case with `where`.",
        )
        if (counts > 1).any():
            first, row = np.flatnonzero(is_chosen & (self.cases.codes == (counts > 1).argmax()))[:2]
            raise self.table.make_row_error(
                row,
                f"{self.format_case(row)} has a second chosen row in {name}, after "
                f"{self.table.format_location(first)}. Mark one row in each case.",
            )
        return is_chosen

    def read_weights(self, name: str) -> Floats:
        values = self.table.read_numbers(name)
        self.table.check_rows(values < 0, lambda row: f"{name} is {values[row]:g}. Give 0 or more.")
        return self._read_constant(values, name, "Give a case one weight.")

    def read_clusters(self, name: str) -> Array:
        column = self._read_labels(name)
        return column.values[self._read_constant(column.codes, name, "Give a case one cluster.")]

    def _read_labels(self, name: str) -> LabelColumn:
        column = self.table.read_labels(name)
        if column.values.dtype == object:
            check_label_variants(column.labels, f"values of {name} in {self.table.source}")
        return column

    def _count_rows(self, mask: Bools) -> Ints:
        return np.bincount(self.cases.codes[mask], minlength=len(self.first_rows))

    def _find_changes(self, values: Array) -> Bools:
        return values != values[self.first_rows][self.cases.codes]

    def _read_constant(self, values: Array, name: str, remedy: str) -> Array:
        """Return each case's value, which all its rows must share."""
        self.table.check_rows(
            self._find_changes(values),
            lambda row: f"{name} differs from another row of {self.format_case(row)}. {remedy}",
        )
        return values[self.first_rows]

    def _check_cases(self, is_invalid: Bools, message: str) -> None:
        if is_invalid.any():
            row, count = self.first_rows[is_invalid.argmax()], np.count_nonzero(is_invalid)
            note = f" {count:,} of {len(is_invalid):,} cases have this error." * int(count > 1)
            raise self.table.make_row_error(row, f"{self.format_case(row)} {message}{note}")
