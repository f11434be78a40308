"""Comparisons of text columns whose order is not alphabetical: dates and ordered categories."""

import ast
import re

import numpy as np

from fastirl.io.dates import FIELD_ORDERS, Dates, parse_datetime
from fastirl.io.table import Table
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError


def compute_sort_keys(
    table: Table, left: ast.expr, right: ast.expr, is_ordering: bool
) -> tuple[Array, Array] | None:
    """Return numbers to compare in place of two text operands, or None to compare the text."""
    match left, right:
        case ast.Constant(), ast.Name():
            keys = compute_sort_keys(table, right, left, is_ordering)
            return keys and (keys[1], keys[0])
        case ast.Name(name), ast.Constant(str() as text):
            is_label = text in table.read_labels(name, required=False).labels
            if not is_ordering and (is_label or not _parse_constant(text)):
                return None
            if (dates := _read_dates(table, name)) is not None:
                return _compare_dates(dates, name, text)
            return _rank_categories(table, name, text) if is_ordering else None
        case ast.Name(first), ast.Name(second) if is_ordering:
            return _compare_columns(table, first, second)
    return None


def _read_dates(table: Table, name: str) -> Dates | None:
    """Return a column of dates, which must have no empty cell, or None for other text."""
    values = table.read_labels(name, required=False).values
    if not _parse_constant(str(values[0])):
        return None
    table.read_labels(name)  # rejects an empty cell, which in the first row would hide the dates
    return table.read_dates(name)


def _parse_constant(text: str) -> list[Dates]:
    """Return each distinct date that `text` may denote. A year denotes its first day."""
    text = f"{text}-01-01" if re.fullmatch(r"\d{4}", text) else text
    candidates = {parse_datetime(text, order) for order in FIELD_ORDERS} - {None}
    return [Dates.from_datetimes([candidate]) for candidate in candidates]


def _compare_dates(dates: Dates, name: str, text: str) -> tuple[Array, Array]:
    """Return the sort keys of a date column and of the constant `text`."""
    candidates = _parse_constant(text)
    if len(candidates) != 1:
        raise InputError(
            f"`where` compares the dates in {name} with {text!r}, which is not an unambiguous "
            "date. Write it like '2024-01-31'."
        )
    (constant,) = candidates
    instants = (dates.utc, constant.utc) if constant.timezone else (dates.local, constant.local)
    return instants[0].astype(np.int64), instants[1].astype(np.int64)


def _rank_categories(table: Table, name: str, text: str) -> tuple[Array, Array] | None:
    """Return the sort keys of an ordered categorical column and of the category `text`."""
    ranks = table.get_ordinal_codes(name)
    if ranks is None:
        return None
    column = table.read_labels(name, required=False)
    rows = np.flatnonzero((column.values.astype(str) == text)[column.codes] & (column.codes >= 0))
    if not len(rows):
        raise InputError(
            f"`where` compares the ordered categories in {name} with {text!r}, which no row of "
            f"{table.source} has. List the categories to keep, as in \"{name} in ['a', 'b']\"."
        )
    return ranks, ranks[rows[:1]]


def _compare_columns(table: Table, first: str, second: str) -> tuple[Array, Array] | None:
    """Return the sort keys of two date columns, or None for other text."""
    if (left := _read_dates(table, first)) and (right := _read_dates(table, second)):
        return left.utc.astype(np.int64), right.utc.astype(np.int64)
    if any(table.get_ordinal_codes(name) is not None for name in (first, second)):
        raise InputError(
            f"`where` orders {first} against {second}, whose categories may be on different "
            "scales. Store both columns as numbers."
        )
    return None
