"""Read, look up and export the labels of links, nodes and destinations."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeIs

import numpy as np
import pandas as pd

from fastirl.io.table import Table
from fastirl.models.network.inputs.two_way import find_directed_links
from fastirl.utils.arrays import Array, Bools, Ints
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

type ValuesByLabel = Mapping[Any, float] | pd.Series
"""A number for each of some links or destinations."""


class DeclaredTable(dict[str, object]):
    """Columns from a graph or a saved model, whose similar labels are known to be distinct."""


def is_values_by_label(value: object) -> TypeIs[ValuesByLabel]:
    """Return whether `value` is a mapping or a Series."""
    return isinstance(value, Mapping | pd.Series)


def build_label_index(labels: Labels, name: str) -> pd.Index:
    """Return labels as the index of a result. Tuples make a MultiIndex."""
    index = pd.Index(labels.values if labels.array.dtype == object else labels.array)
    return index if index.nlevels > 1 else index.rename(name)


def read_label_indices(table: Table, name: str, labels: Labels, kind: str) -> Ints:
    """Return the index in `labels` of each entry of column `name`; `kind` is their noun."""
    return table.read_indices(name, labels, f"is not among the {kind}s of the network")


def resolve_label_indices(labels: Labels, requested: object, kind: str, parameter: str) -> Ints:
    """Return the indices in `labels` of one label or several, the value of `parameter`."""
    return labels.require_indices(
        _list_labels(labels, requested),
        lambda label: f"In `{parameter}`, {label!r} is not among the {kind}s of the network.",
        "Correct it.",
    )


def resolve_directed_links(links: Labels, requested: object, parameter: str) -> tuple[Ints, Ints]:
    """Return an index into `requested` and a link index for each direction of each label."""
    labels = _list_labels(links, requested)
    candidates = find_directed_links(links, Labels(labels))
    unknown = [label for label, link in zip(labels, candidates[:, 0], strict=True) if link < 0]
    resolve_label_indices(links, unknown, "link", parameter)  # raises if there are any
    return np.nonzero(candidates >= 0)[0], candidates[candidates >= 0]


def _list_labels(labels: Labels, requested: object) -> list[Label]:
    is_single = isinstance(requested, str)
    if isinstance(requested, tuple):
        is_single = labels.find_indices([requested])[0] >= 0
    return list(requested) if isinstance(requested, Iterable) and not is_single else [requested]


def read_unique_labels(table: Table, name: str) -> Labels:
    """Return the labels of column `name` in row order, raising `InputError` on a duplicate."""
    column = table.read_labels(name)
    is_duplicate: Bools = pd.Index(column.codes).duplicated()
    table.check_rows(
        is_duplicate,
        lambda row: f"{name} {column[row]!r} is repeated. Use one row for each {name}.",
    )
    return parse_labels(column.values[column.codes])


def read_joint_labels(table: Table, first: str, second: str) -> tuple[Labels, Ints, Ints]:
    """Return the union of two columns' labels, and each column as indices into it."""
    first_column, second_column = table.read_labels(first), table.read_labels(second)
    if first_column.values.dtype.kind == second_column.values.dtype.kind == "i":
        values = np.union1d(first_column.values, second_column.values)
        indices = (
            np.searchsorted(values, column.values)[column.codes]
            for column in (first_column, second_column)
        )
        return Labels(values.tolist()), next(indices), next(indices)
    new_values = second_column.values[first_column.labels.find_indices(second_column.labels) < 0]
    labels = parse_labels(
        np.concatenate([first_column.values.astype(object), new_values.astype(object)])
    )
    return labels, first_column.codes.astype(np.int64), second_column.find_indices(labels)


def check_inferred_labels(table: Table, columns: Sequence[str], declaration: str = "") -> None:
    """Raise `InputError` if `columns`, which define their labels, have two spellings of one."""
    if all(table.read_labels(column).values.dtype != object for column in columns):
        return
    labels = reduce(Labels.union, (table.read_labels(column).labels for column in columns))
    check_label_variants(
        labels, f"values of {' and '.join(columns)} in {table.source}", declaration
    )


def parse_labels(values: Array) -> Labels:
    """Return `values` as labels, with text such as "(1, 2, 0)" parsed to a tuple."""
    return Labels(values.tolist() if values.dtype.kind == "i" else map(_parse_tuple_label, values))


def _parse_tuple_label(label: Label) -> Label:
    if isinstance(label, str) and label.startswith("(") and len(label) < 200:
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(parsed := ast.literal_eval(label), tuple) and str(parsed) == label:
                return parsed
    return label
