"""Row filters (`where`), binned columns, and states that combine several columns."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pyarrow as pa

from fastirl.io.columns import LabelColumn
from fastirl.io.comparisons import compute_sort_keys
from fastirl.io.headers import normalize_column_name
from fastirl.io.parsing import match_pattern
from fastirl.io.table import Table
from fastirl.utils.arrays import Array, Bools, validate_number, validate_numeric
from fastirl.utils.compound_labels import factorize_rows, zip_labels
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.label_variants import normalize_labels

_INTEGER_PATTERN = r"^-?(0|[1-9]\d{0,17})$"
_FLOAT_PATTERN = r"^-?(0|[1-9]\d{0,17})(\.0|\.\d*[1-9])$"


def filter_rows(table: Table, where: object) -> None:
    """Restrict `table`, in place, to the rows that satisfy `where`."""
    is_match = match_rows(table, where)
    if not is_match.any():
        raise InputError(f"No row of {table.source} meets where={where!r}. Check its labels.")
    table.select_rows(np.flatnonzero(is_match))


def match_rows(table: Table, where: object, option: str = "where") -> Bools:
    """Return which rows satisfy `where`, an expression or a function of column names, (n,)."""
    missing: dict[str, Bools] = {}

    @cache
    def read_column(name: str) -> Array:
        with suppress(InputError):
            return table.read_numbers(name)
        labels = table.read_labels(name, required=False)
        is_filled = labels.codes >= 0
        if not is_filled.all():
            missing[name] = ~is_filled
            with suppress(InputError):
                return np.where(is_filled, table.read_numbers(name, required=is_filled), 0)
        if all(re.fullmatch(r"[-+]?[\d.,]+", str(value)) for value in labels.values):
            return table.read_numbers(name, required=is_filled)  # rejects an ambiguous decimal mark
        if labels.marker_error is not None:
            raise InputError(labels.marker_error)
        texts = np.array([*map(str, labels.labels)], object)
        _check_condition_labels(table, name, texts, where if isinstance(where, str) else "")
        return texts[labels.codes]

    expression = Expression(where, option, sort_keys=partial(compute_sort_keys, table))
    is_match = expression.evaluate_mask(read_column, len(table))
    if missing:

        def format_missing_error(row: int) -> str:
            name = next(name for name, is_missing in missing.items() if is_missing[row])
            return (
                f"{name} is empty, so `{option}` cannot tell whether to use the row. Fill it in, "
                "or add a test of another column that decides such rows."
            )

        table.check_rows(
            expression.find_undetermined_rows(read_column, missing), format_missing_error
        )
    return is_match


def _check_condition_labels(table: Table, name: str, texts: Array, where: str) -> None:
    """Reject a label such as 'North.' if `where` has a variant of it, such as 'north'."""
    literals = [text for _, text in re.findall(r"""(["'])(.*?)\1""", where)]
    literal_by_key = dict(zip(normalize_labels(literals), literals, strict=True))
    codes, keys = table.read_labels(name, required=False).codes, normalize_labels(texts.tolist())
    variants = [
        None if text in literals else literal_by_key.get(key)
        for text, key in zip(texts, keys, strict=True)
    ]
    table.check_rows(
        np.array([text is not None for text in variants])[codes] & (codes >= 0),
        lambda row: (
            f"{name} is {texts[codes[row]]!r}, but `where` has {variants[codes[row]]!r}. "
            "Correct one of them or, if they differ, name both in the condition."
        ),
    )


def validate_bins(bins: object, names: Sequence[str]) -> list[object]:
    """Return the width or the edges for each of the state's columns; None if it is not binned."""
    bins = bins or {}
    if not isinstance(bins, Mapping):
        raise InputError(f"Pass bins as a dict from column to width, such as {{{names[0]!r}: 10}}.")
    rule_by_name = {normalize_column_name(name): rule for name, rule in bins.items()}
    for name in bins:
        if normalize_column_name(name) not in map(normalize_column_name, names):
            raise InputError(f"bins names {name!r}, which is not in state. Add it there.")
    return [rule_by_name.get(normalize_column_name(name)) for name in names]


def define_compound_column(
    table: Table, names: Sequence[str], bins: Sequence[object] = (), *, required: bool = True
) -> str:
    """Add the combination of the columns `names` to `table`, and return its name.

    `bins` is the result of `validate_bins`. Unless `required`, a row may be empty in all columns.
    """
    rules = list(bins) or [None] * len(names)
    if len(names) == 1 and rules[0] is None:
        return table.resolve_name(names[0])

    def has_value(name: str, rule: object) -> Bools:
        if rule is not None:  # measurements would be slow to sort as labels
            with suppress(InputError):
                return np.isfinite(table.read_numbers(name))
        return table.read_labels(name, required=required).codes >= 0

    is_filled: Bools = np.any([*map(has_value, names, rules, strict=True)], axis=0)
    columns = [
        table.read_labels(name, required=is_filled)
        if rule is None
        else _bin_column(table, name, rule, is_filled)
        for name, rule in zip(names, rules, strict=True)
    ]
    codes = np.full(len(table), -1)
    codes[is_filled], representative_rows = factorize_rows(
        [column.codes[is_filled] for column in columns]
    )
    labels = zip_labels(
        [
            _parse_numeric_labels(column.values)[column.codes[is_filled][representative_rows]]
            for column in columns
        ]
    )
    name = f"({', '.join(names)})" if len(names) > 1 else f"the bin of {names[0]}"
    is_declared = all(column.is_declared or column.values.dtype != object for column in columns)
    marker_error = next((column.marker_error for column in columns if column.marker_error), None)
    values = np.fromiter(labels, object, len(labels))
    table.define_column(name, LabelColumn(codes, values, is_declared, marker_error))
    return name


def _bin_column(table: Table, name: str, rule: object, is_filled: Bools) -> LabelColumn:
    """Return each row's bin: floor(x / width), or i for edges[i] <= x < edges[i + 1]."""
    values = table.read_numbers(name, required=is_filled)
    if np.asarray(rule).ndim == 0:
        width = validate_number(rule, f"The width of the bins of {name}", minimum=0, exclusive=True)
        bins = np.floor((values / width).round(9))  # 0.3 / 0.1 is slightly below 3
        is_outside, remedy = np.abs(bins) >= 2**53, "Use wider bins."
    else:
        edges = validate_numeric(rule, f"The edges of the bins of {name}").astype(float)
        if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
            raise InputError(f"The bins of {name} need a width, or two or more increasing edges.")
        bins = np.minimum(np.searchsorted(edges, values, side="right"), len(edges) - 1) - 1
        is_outside = (values < edges[0]) | (values > edges[-1])
        remedy = f"They run from {edges[0]:g} to {edges[-1]:g}; add an edge, which may be inf."
    table.check_rows(
        is_outside, lambda row: f"{name} is {values[row]:g}, outside the bins. {remedy}"
    )
    bins = np.where(is_filled, bins, 0).astype(np.int64)
    codes, representative_rows = factorize_rows([bins - bins.min()])
    return LabelColumn(codes, bins[representative_rows])


def _parse_numeric_labels(values: Array) -> Array:
    """Parse numeric text, so that the label (1, 'a') does not depend on the other rows."""
    if not len(values) or not isinstance(values[0], str):
        return values
    text, parsed = pa.array(values, pa.large_string()), values.copy()
    for pattern, data_type in ((_INTEGER_PATTERN, pa.int64()), (_FLOAT_PATTERN, pa.float64())):
        is_match = match_pattern(text, pattern)
        parsed[is_match] = text.filter(is_match).cast(data_type).to_numpy()
    return parsed
