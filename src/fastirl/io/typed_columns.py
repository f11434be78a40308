"""Columns whose type, number or label, is inferred from their cells."""

import re

import numpy as np

from fastirl.io.table import Table
from fastirl.utils.arrays import Array, Bools
from fastirl.utils.label_variants import check_label_variants

_NUMBER_PATTERN = re.compile(r"[-+]?(?!0\d)(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?inf")
# Such as $5, 5%, 5 min and 1.5km; but not 5a, which is as likely a label.
_QUANTITY_PATTERN = re.compile(
    r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]* ?[%$€£¥]|-?(\d+ |\d+[.,]\d+ ?)[a-z/]{1,8}"
)
_BOOLEANS = frozendict({"false": 0, "true": 1})
_MAX_NUMERIC_LABEL_COUNT = 12


def read_typed_column(table: Table, name: str, *, required: Bools | bool = True) -> Array:
    """Return a column, (n,), as int64, float64 or object labels. Booleans become 0 and 1.

    Text among measurements is an error, but a few integers may mix with it, as in 1, 2 and "3+".
    A row that is not `required` may be empty, and then has an arbitrary value.
    """
    if (numbers := table.get_typed_numbers(name)) is not None:
        is_integral = numbers.dtype.kind == "f" and _are_integers(numbers[:100])
        return numbers.astype(np.int64) if is_integral and _are_integers(numbers) else numbers
    column = table.read_labels(name, required=required)
    if column.values.dtype != object:
        return column.values[column.codes].astype(np.int64)
    texts = [str(value).casefold() for value in column.values]
    if _BOOLEANS.keys() >= set(texts):
        return np.array([_BOOLEANS[text] for text in texts], np.int64)[column.codes]
    numeric_texts = [*filter(_NUMBER_PATTERN.fullmatch, texts)]
    measurement_count = len(numeric_texts) + sum(map(bool, map(_QUANTITY_PATTERN.fullmatch, texts)))
    is_measurement = not column.is_declared and (
        measurement_count > max(_MAX_NUMERIC_LABEL_COUNT, len(texts) / 2)
        or not all(number.isdigit() for number in numeric_texts)
    )
    if len(numeric_texts) == len(texts) or is_measurement:
        return table.read_numbers(name, required=column.codes >= 0)
    check_label_variants(column.labels, f"values of {name} in {table.source}")
    return column.labels.array[column.codes]


def _are_integers(numbers: Array) -> bool:
    return bool(((numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)).all())
