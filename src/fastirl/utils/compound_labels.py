"""Labels that combine several columns, and the sorting of labels of mixed types."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
import pandas as pd

from fastirl.utils.arrays import Array, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label


def factorize_rows(codes: Sequence[Array]) -> tuple[Ints, Ints]:
    """Return each row's rank among the distinct rows, (n,), and one row index for each rank.

    `codes` holds the columns, each (n,), of non-negative integers.
    """
    keys, key_count = np.zeros(len(codes[0]), np.int64), 1
    for column in codes:
        code_count = int(column.max(initial=0)) + 1
        if key_count * code_count >= 2**63:
            keys, key_count = pd.factorize(keys, sort=True)[0], len(keys)
        keys, key_count = keys * code_count + column, key_count * code_count
    ranks, distinct = pd.factorize(keys, sort=True)
    representative_rows = np.empty(len(distinct), np.int64)
    representative_rows[ranks] = np.arange(len(ranks))
    return ranks, representative_rows


def zip_labels(columns: Sequence[Array]) -> list[Label]:
    """Return each row's label: a tuple if there are several columns."""
    lists = [column.tolist() for column in columns]
    return lists[0] if len(lists) == 1 else list(zip(*lists, strict=True))


def to_operand_array(labels: Sequence[Label]) -> Array:
    """Return labels as numbers if the conversion is lossless, unlike for 007; otherwise as text."""
    column = pd.Series(labels)
    if column.dtype.kind in "biuf":
        return column.to_numpy()
    text = column.astype(str)
    numbers = pd.to_numeric(text, errors="coerce")
    is_lossless = numbers.notna().all() and numbers.nunique() == text.nunique()
    is_lossless = is_lossless and not text.str.match(r"0\d").any()
    return numbers.to_numpy() if is_lossless else text.to_numpy(object)


def sort_labels(labels: Sequence[Label]) -> list[Label]:
    """Return labels sorted: numbers by value, then text; tuples lexicographically."""
    if _are_comparable(labels):
        return [*sorted(labels)]
    return sorted(
        labels,
        key=lambda label: [*map(_get_sort_key, label if isinstance(label, tuple) else [label])],
    )


def _are_comparable(labels: Sequence[Label]) -> TypeGuard[Sequence[int] | Sequence[str]]:
    return {*map(type, labels)} in ({int}, {str})


def _get_sort_key(label: Label) -> tuple[bool, float | str]:
    return (False, label) if isinstance(label, int | float) else (True, str(label))


def validate_column_names(columns: Label | Iterable[Label]) -> tuple[str, ...]:
    """Return one column's name, or several, as a tuple."""
    names = (
        (str(columns),)
        if np.isscalar(columns) or not isinstance(columns, Iterable)
        else tuple(map(str, columns))
    )
    if not names or len(set(names)) < len(names):
        raise InputError(f"{list(names)} cannot define a state. Name each of its columns once.")
    return names
