"""Choice sets from a table with one row for each case, which is reshaped to a long one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np

from fastirl.io.columns import LabelColumn
from fastirl.io.derived_columns import define_compound_column
from fastirl.io.headers import find_column_name, normalize_column_name
from fastirl.io.table import OptionalColumnName, Table
from fastirl.io.wide import WideColumn, reshape_to_long
from fastirl.models.logit.long_table import (
    CHOSEN_COLUMNS,
    CaseOptions,
    Condition,
    build_spec,
    open_table,
    read_availability,
)
from fastirl.models.logit.spec import LogitSpec
from fastirl.utils.arrays import Array
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label, TableLike

type ActionsLike = Iterable[Label] | Mapping[Label, Label]
type AttributeColumns = Mapping[str, Mapping[Label, Condition | float]]

# A name in backticks, or an identifier that is no function, module, keyword argument or text.
_NAME_PATTERN = re.compile(
    r"""'[^']*'|"[^"]*"|`([^`]*)`|(?<![\w.])([^\W\d]\w*)\b(?!\s*[(.]|=[^=])"""
)
_CASE, _CHOSEN, _AVAILABLE = "row number", "is the chosen action", "is an available action"


def build_from_wide_table(
    source: TableLike,
    formula: str,
    case: str | Sequence[str] | None,
    action: str,
    chosen: OptionalColumnName,
    actions: ActionsLike | None,
    columns: AttributeColumns | None,
    available: Condition | Mapping[Label, Condition] | None,
    options: CaseOptions,
) -> LogitSpec:
    """Return the spec that `Logit.from_wide_table` documents."""
    chosen_names = (*CHOSEN_COLUMNS, action) if chosen is None else chosen
    case_columns = () if case is None else validate_column_names(case)
    if chosen_names is False and actions is None:
        raise InputError("The table has no choices to name the alternatives. Give `actions`.")
    used_names = _list_names(formula, available)
    labels, codes = _validate_actions(actions)
    required = [*case_columns, *([] if chosen_names is False else [chosen_names])]
    if not required:  # any column that the formula reads identifies the header
        stems = [*used_names, *(columns or ())]
        pairs = [(stem, label) for stem in stems for label in ("", *labels)]
        named = [
            str(source) for by_action in (columns or {}).values() for source in by_action.values()
        ]
        required = [(*(f"{a}{b}" for pair in pairs for a, b in (pair, pair[::-1])), *named)]
    table = open_table(source, formula, required, options)

    variables: dict[str, list[WideColumn]] = {}
    if chosen_names is not False:
        chosen = table.resolve_name(chosen_names)
        if actions is None:
            labels = codes = table.read_labels(chosen).labels
            check_label_variants(labels, f"values of {chosen} in {table.source}")
        indices = table.read_indices(chosen, codes, "is not in `actions`")
        variables[_CHOSEN] = [(indices == index).astype(np.int8) for index in range(len(labels))]
        # A formula may call the alternatives by the name of the column of choices.
        action = chosen if action not in used_names and chosen in used_names else action
    if find_column_name(action, [name for name in table.column_names if name != chosen]):
        raise InputError(
            f"{table.source} has a column {action!r}, which is also the name of the alternatives "
            "in the formula. Pass another name as `action`."
        )
    attributes = _AttributeFinder(table, labels, codes, columns or {})
    variables |= attributes.find_variables([n for n in used_names if n not in (action, chosen)])
    if actions is None:
        attributes.check_no_other_actions()
    if isinstance(available, Mapping):
        conditions = attributes.align_to_actions(available, "available")
        masks = (read_availability(table, conditions.get(index)) for index in range(len(labels)))
        variables[_AVAILABLE] = [np.ones(len(table), bool) if m is None else m for m in masks]
        available = _AVAILABLE

    case, cases = _read_cases(table, case_columns)
    long_table = reshape_to_long(table, action, labels, variables)
    long_table.define_column(case, LabelColumn(cases.codes.repeat(len(labels)), cases.values, True))
    chosen = False if chosen_names is False else _CHOSEN
    return build_spec(long_table, formula, case, action, chosen, available, options)


def _list_names(*texts: object) -> list[str]:
    """Return the names in formulas and conditions that may be columns."""
    matches = (_NAME_PATTERN.findall(text) for text in texts if isinstance(text, str))
    names = (quoted or plain for found in matches for quoted, plain in found)
    return list(dict.fromkeys(filter(None, names)))


def _validate_actions(actions: ActionsLike | None) -> tuple[Labels, Labels]:
    """Return the actions' labels, and their codes in the column of choices."""
    if isinstance(actions, str) or not isinstance(actions, Iterable | None):
        raise InputError("actions must be a list of labels, or a dict from each code to its label.")
    codes = [*(() if actions is None else actions)]
    labels = [*actions.values()] if isinstance(actions, Mapping) else codes
    return Labels.from_names(labels, len(codes), "actions"), Labels(codes)


def _read_cases(table: Table, names: Sequence[str]) -> tuple[str, LabelColumn]:
    """Return the name and the labels of the cases; by default, the rows' numbers from 0."""
    if not names:
        return _CASE, LabelColumn(np.arange(len(table)), np.arange(len(table)))
    cases = table.read_labels(name := define_compound_column(table, names))
    first_rows = np.unique(cases.codes, return_index=True)[1][cases.codes]
    table.check_rows(
        first_rows != np.arange(len(table)),
        lambda row: (
            f"{name} {cases[row]!r} is also on {table.format_location(first_rows[row])}. A wide "
            "table has one row for each case: omit `case` and, for a person, use `cluster`."
        ),
    )
    return name, cases


class _AttributeFinder:
    """Finds each attribute's column for each action, such as `time_car` or `CAR_TIME`."""

    def __init__(
        self, table: Table, labels: Labels, codes: Labels, given: AttributeColumns
    ) -> None:
        if not isinstance(given, Mapping) or not all(
            isinstance(sources, Mapping) for sources in given.values()
        ):
            raise InputError(
                "columns maps each attribute to a dict from action to column, as in "
                "{'time': {'car': 'drive_minutes'}}."
            )
        self.table, self.labels, self.codes, self.given = table, labels, codes, given
        self.matched_names: list[str] = []

    def find_variables(self, names: Sequence[str]) -> dict[str, list[WideColumn]]:
        """Return the sources of the given attributes, and of those `names` that have any."""
        variables: dict[str, list[WideColumn]] = {}
        for name in dict.fromkeys([*self.given, *names]):
            matches = [self._match_column(name, index) for index in range(len(self.labels))]
            if name not in self.given and find_column_name(name, self.table.column_names):
                if all(matches):
                    raise InputError(
                        f"{self.table.source} has both the column {name!r} and one for each "
                        f"action, such as {matches[0]!r}. Rename {name!r}, or list the others in "
                        "`columns`."
                    )
            elif name in self.given or any(matches):
                given = self.align_to_actions(self.given.get(name, {}), f"columns[{name!r}]")
                variables[name] = [
                    self._resolve_source(name, index, given.get(index, match))
                    for index, match in enumerate(matches)
                ]
                self.matched_names += [] if given else [name]
        return variables

    def align_to_actions[T](self, values: Mapping[Label, T], option: str) -> dict[int, T]:
        """Return a dict whose keys are labels or codes, keyed by the action's index instead."""
        keys = list(values)
        indices = self.labels.find_indices(keys)
        indices = np.where(indices < 0, self.codes.find_indices(keys), indices)
        if (indices < 0).any():
            raise InputError(
                f"{option} names {keys[indices.argmin()]!r}, but the actions are "
                f"{', '.join(map(repr, self.labels))}. Correct it, or list it in `actions`."
            )
        return dict(zip(indices.tolist(), values.values(), strict=True))

    def check_no_other_actions(self) -> None:
        """Raise if the attributes' columns suggest an alternative that is never chosen."""
        keys = [*map(normalize_column_name, self.table.column_names)]
        stems = [*map(normalize_column_name, self.matched_names)]
        affixes = [
            {key.removeprefix(stem) for key in keys if key.startswith(stem)}
            | {key.removesuffix(stem) for key in keys if key.endswith(stem)}
            for stem in stems
        ]
        known = {"", *(normalize_column_name(str(label)) for label in self.labels)}
        if affixes and (others := sorted(set.intersection(*affixes) - known)):
            raise InputError(
                f"{self.table.source} has {', '.join(self.matched_names)} for {others[0]!r}, which "
                "is never chosen and may be an alternative. List the alternatives in `actions`."
            )

    def _match_column(self, name: str, index: int) -> str | None:
        labels = dict.fromkeys([str(self.labels[index]), str(self.codes[index])])
        aliases = tuple(alias for label in labels for alias in (name + label, label + name))
        alias = find_column_name(aliases, self.table.column_names)
        return alias and self.table.resolve_name(alias)

    def _resolve_source(
        self, name: str, index: int, source: Condition | float | None
    ) -> WideColumn:
        table, label = self.table, self.labels[index]
        if source is None:
            raise InputError(
                f"{table.source} has no column of {name} for the action {label!r}, such as "
                f"'{name}_{label}'. Add it, or give its name or a number, as in "
                f"columns={{{name!r}: {{{label!r}: 0}}}}."
            )
        if isinstance(source, Real):
            return np.full(len(table), source)
        if isinstance(source, str) and find_column_name(source, table.column_names):
            return source
        is_missing = np.zeros(len(table), bool)

        def read_column(column: str) -> Array:
            is_filled = table.read_labels(column, required=False).codes >= 0
            is_missing[~is_filled] = True
            return table.read_numbers(column, required=is_filled)

        expression = Expression(source, f"columns[{name!r}][{label!r}]")
        values = expression.evaluate_column(read_column, len(table))
        return np.where(is_missing, np.nan, values)
