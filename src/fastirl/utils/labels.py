"""Labels: the user's names for states, actions and episodes, and their lookup by text."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress
from typing import SupportsInt, override

import numpy as np

from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label

LABEL_DECIMALS = 10
"""The number of decimals to which `RoundedLabels` compares floats."""
_MAX_SUGGESTION_CANDIDATES = 100_000
_INTEGRAL_DECIMAL_PATTERN = re.compile(r"(-?\d+)[.,]0+")
_TUPLE_ZERO_FRACTION_PATTERN = re.compile(r"(?<=\d)\.0(?=[,)])")
# The spellings of a missing value in R, Stata, SAS, pandas, databases and typed files.
MISSING_MARKERS = frozenset(["NA", ".", "NaN", "nan", "<NA>", "NULL", "null", "None", "N/A", "n/a"])


def to_python_label(label: Label) -> Label:
    """Return `label` as a Python value, with integral floats as integers."""
    if type(label) in (int, str):
        return label
    if isinstance(label, tuple):
        return tuple(map(to_python_label, label))
    if type(label) is not float and isinstance(label, np.generic):
        # The shortest decimal of a float32 is the value that was written: 0.1, not 0.10000000149.
        is_narrow = (
            isinstance(label, np.floating) and label.itemsize < 8 and label != np.floor(label)
        )
        label = float(str(label)) if is_narrow else label.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label


class Labels:
    """Distinct names in a fixed order.

    Labels match by their text, so the number 7 in a data frame is the `7` of a CSV file, and
    `007` is another label.

    Attributes
    ----------
    values : sequence
        The labels as Python values; a range if they are consecutive indices.
    is_declared : bool
        Whether the user listed the labels, as the categories of a column.
    marker_error : str or None
        The error message if one label may be a missing-value marker, such as an unquoted NA.
        `check_label_variants` raises it, since a model that declares the label is unambiguous.

    Examples
    --------
    >>> Labels(["new", "7", "007"]).find_indices([7, "007", "old"]).tolist()
    [1, 2, -1]
    """

    values: Sequence[Label]

    def __init__(
        self, values: Iterable[Label], *, is_declared: bool = False, marker_error: str | None = None
    ) -> None:
        self.is_declared, self.marker_error = is_declared, marker_error
        if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1:
            self.values = values.tolist()
            if values.dtype == np.int64:
                self.array = values.copy()
        else:
            self.values = values if isinstance(values, range) else [*map(to_python_label, values)]

    @classmethod
    def from_names(cls, values: Iterable[Label] | None, count: int, kind: str) -> Labels:
        """Validate `count` distinct names for `kind`, such as "states"; None gives 0, 1, ..."""
        if values is None:
            return cls(range(count))
        labels = values if isinstance(values, Labels) else cls(values)
        if len(labels) != count:
            raise InputError(
                f"There are {count} {kind} but {len(labels)} names. Pass {count} names."
            )
        if not labels.are_indices and len(labels._index_by_text) < count:
            duplicate = next(
                label
                for index, label in enumerate(labels)
                if labels._index_by_text[str(label)] != index
            )
            raise InputError(f"Two {kind} are named {duplicate!r}. Use distinct names.")
        return labels

    def union(self, other: Labels) -> Labels:
        """Return these labels, followed by those of `other` that they lack."""
        return Labels(
            [*self, *compress(other, self.find_indices(other) < 0)],
            is_declared=self.is_declared and other.is_declared,
            marker_error=self.marker_error or other.marker_error,
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: SupportsInt) -> Label:
        return self.values[int(index)]

    def __iter__(self) -> Iterator[Label]:
        return iter(self.values)

    def __repr__(self) -> str:
        return f"Labels({self.values!r})"

    @property
    def are_indices(self) -> bool:
        """Whether each label equals its index."""
        return isinstance(self.values, range) and self.values == range(len(self.values))

    @cached_property
    def array(self) -> Array:
        """(n,): the labels as int64 if all are integers, otherwise as objects."""
        if all(type(value) is int and abs(value) < 2**63 for value in self.values):
            return np.array(self.values, np.int64)
        return np.fromiter(self.values, object, len(self))

    @cached_property
    def numeric_values(self) -> Floats | None:
        """(n,), or (n, k) for tuples: the labels as floats; None unless all are finite numbers."""
        try:
            numbers = np.array(self.values, float)
        except TypeError, ValueError, OverflowError:
            return None
        return numbers if np.isfinite(numbers).all() else None

    @cached_property
    def _index_by_text(self) -> dict[str, int]:
        return {str(value): index for index, value in enumerate(self.values)}

    def find_indices(self, labels: Iterable[Label]) -> Ints:
        """Return the index of each of `labels`, or -1 for an unknown label."""
        texts = map(str, labels if isinstance(labels, Labels) else map(to_python_label, labels))
        index_by_text = self._index_by_text
        return np.array(
            [
                index_by_text[text] if text in index_by_text else self._find_index(text)
                for text in texts
            ],
            np.int64,
        )

    def require_indices(
        self, labels: Sequence[Label] | Array, cause: Callable[[Label], str], remedy: str
    ) -> Ints:
        """Return the index of each of `labels`; for an unknown one, raise `cause` and `remedy`."""
        indices = self.find_indices(labels)
        if (indices < 0).any():
            label = to_python_label(list(labels)[indices.argmin()])
            raise InputError(f"{cause(label)}{self.format_suggestion(label)} {remedy}")
        return indices

    def _find_index(self, text: str) -> int:
        # A column of integers with an empty cell is written as 1.0, 2.0, ...
        if text not in self._index_by_text and (match := _INTEGRAL_DECIMAL_PATTERN.fullmatch(text)):
            text = match[1]
        elif text not in self._index_by_text and text.startswith("("):
            text = _TUPLE_ZERO_FRACTION_PATTERN.sub("", text)
        return (
            self._index_by_text[text]
            if text in self._index_by_text
            else self._index_by_integer_text.get(text, -1)
        )

    @cached_property
    def _index_by_integer_text(self) -> dict[str, int]:
        """The index of each label such as 1.0 by its integer text; -1 where two share one."""
        indices: dict[str, int] = {}
        for text, index in self._index_by_text.items():
            if match := _INTEGRAL_DECIMAL_PATTERN.fullmatch(text):
                indices[match[1]] = -1 if match[1] in indices else index
        return indices

    def format_suggestion(self, label: Label) -> str:
        """Return a sentence that names the closest match for `label`, or "" if there is none."""
        if str(label) in MISSING_MARKERS:
            return " If it marks a missing value, leave the cell empty (in R, write with na = '')."
        texts, folded = (
            list(self._index_by_text)[:_MAX_SUGGESTION_CANDIDATES],
            str(label).casefold(),
        )
        matches = [text for text in texts if text.casefold() == folded]
        matches = matches or difflib.get_close_matches(str(label), texts, n=1)
        return f" The nearest is {self[self._index_by_text[matches[0]]]!r}." if matches else ""


def restore_decimals(values: Floats) -> Floats:
    """Return each short decimal that passed through float32 as that decimal, and the rest as is.

    Examples
    --------
    >>> restore_decimals(np.array([np.float32(0.1), 1 / 3], float)).tolist()
    [0.1, 0.3333333333333333]
    """
    with np.errstate(over="ignore"):
        is_candidate = (values.astype(np.float32) == values) & (values != np.floor(values))
    restored = values.copy()
    restored[is_candidate] = [_restore_decimal(value) for value in values[is_candidate].tolist()]
    return restored


def _restore_decimal(value: float) -> float:
    decimal = float(f"{value:.6g}")
    return decimal if float(np.float32(decimal)) == value else value


class RoundedLabels(Labels):
    """Labels whose fractions, alone or in tuples, match any that are equal to 10 decimals.

    Examples
    --------
    >>> RoundedLabels([0.3, 1 / 3]).find_indices([0.1 + 0.2, "0.3333333333", 0.4]).tolist()
    [0, 1, -1]
    """

    @override
    def find_indices(self, labels: Iterable[Label]) -> Ints:
        labels = list(labels)
        indices = super().find_indices(labels)
        for row in np.flatnonzero(indices < 0):
            indices[row] = self._index_by_rounded_text.get(_format_rounded(labels[row]), -1)
        return indices

    @cached_property
    def _index_by_rounded_text(self) -> dict[str, int]:
        """The index of each label by its rounded text; -1 where several labels share one."""
        indices: dict[str, int] = {}
        for index, text in enumerate(map(_format_rounded, self.values)):
            indices[text] = -1 if text in indices else index
        return indices


def _format_rounded(label: Label) -> str:
    label = to_python_label(label)
    if isinstance(label, tuple):
        return repr([*map(_format_rounded, label)])
    if isinstance(label, str) and ("." in label or "e-" in label):
        with suppress(ValueError):
            label = float(label)
    if isinstance(label, float):
        label = to_python_label(round(_restore_decimal(label), LABEL_DECIMALS))
    return str(label)
