"""Stata's .dta files."""

import io
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import pandas as pd
import pyarrow as pa
from pandas.io.stata import StataReader

from fastirl.io.dataframe import read_dataframe
from fastirl.io.table import RawTable
from fastirl.utils.labels import to_python_label


def read_stata(raw: bytes, source: str) -> RawTable:
    """Return the variables, with their value labels in place of the codes."""
    with StataReader(io.BytesIO(raw), convert_categoricals=False) as reader:
        frame: pd.DataFrame = reader.read()
        label_sets = reader.value_labels()
        # pandas has no public mapping from a variable to the name of its label set.
        value_labels = [label_sets.get(name, {}) for name in reader._lbllist]
    raw_table = read_dataframe(frame, source)

    @cache
    def get_column(index: int) -> pa.Array:
        codes = raw_table.get_column(index)
        return _apply_value_labels(codes, value_labels[index]) if value_labels[index] else codes

    def get_ordinal_codes(index: int) -> pa.Array | None:
        labels = value_labels[index]
        # Stata's `encode` numbers strings alphabetically, which says nothing about their order.
        is_alphabetical = labels == dict(enumerate(sorted(labels.values()), 1))
        is_encoded = is_alphabetical and frame.iloc[:, index].dropna().isin(list(labels)).all()
        return raw_table.get_column(index) if labels and not is_encoded else None

    return replace(raw_table, get_column=get_column, get_ordinal_codes=get_ordinal_codes)


def _apply_value_labels(codes: pa.Array, labels: Mapping[int, str]) -> pa.Array:
    """Return each code's label, followed by the code where several in use share the label."""
    encoded = codes.dictionary_encode()
    distinct = [to_python_label(code) for code in encoded.dictionary.to_pylist()]
    texts = [labels.get(code, str(code)) for code in distinct]
    counts = Counter(texts)
    texts = [
        text if counts[text] == 1 else f"{text} ({code})"
        for text, code in zip(texts, distinct, strict=True)
    ]
    return pa.array(texts, pa.large_string()).take(encoded.indices)
