"""Encoding of a column as labels: its sorted distinct values, and an integer code for each row."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastirl.io import parsing
from fastirl.io.parsing import Cells, pc
from fastirl.utils.arrays import Array, Ints
from fastirl.utils.labels import MISSING_MARKERS, Labels, to_python_label
from fastirl.utils.spreadsheets import SPREADSHEET_ERROR_VALUES
from fastirl.utils.typing import Label


@dataclass(frozen=True)
class LabelColumn:
    """Each row's label as an index into `values`, or -1 for an empty cell.

    `values` are distinct and sorted, so no result depends on the row order. `is_declared` and
    `marker_error` are as in `Labels`.
    """

    codes: Array
    values: Array
    is_declared: bool = False
    marker_error: str | None = None

    @cached_property
    def labels(self) -> Labels:
        """`values` as `Labels`."""
        values = self.values if self.values.dtype == np.int64 else self.values.tolist()
        return Labels(values, is_declared=self.is_declared, marker_error=self.marker_error)

    @cached_property
    def error_codes(self) -> list[int]:
        """The codes of values such as #N/A, which a spreadsheet leaves where a formula failed."""
        texts = self.values if self.values.dtype == object else ()
        return [code for code, text in enumerate(texts) if text in SPREADSHEET_ERROR_VALUES]

    def __getitem__(self, row: int | np.integer) -> Label:
        code = self.codes[row]
        return None if code < 0 else to_python_label(self.values[code])

    def find_indices(self, labels: Labels) -> Ints:
        """Return each row's index in `labels`, (n,); -1 for an empty cell or unknown label."""
        return np.append(labels.find_indices(self.labels), -1)[self.codes]


def is_text(cells: Cells) -> bool:
    """Return whether `cells` have a string type."""
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def find_missing_marker(column: LabelColumn) -> int | None:
    """Return the code of a label that may stand for a missing value, given the other labels.

    Among numbers any of the usual markers may. Among words, None and null are ordinary labels, as
    are NA and "." if they resemble the other labels, as NA does EU or 007.
    """
    texts = column.values.tolist() if column.values.dtype == object else []
    if not (markers := MISSING_MARKERS.intersection(texts)):
        return None
    others = [text for text in texts if text not in markers]
    if all(re.fullmatch(r"[-+]?(0|[1-9]\d*)([.,]\d+)?", text) for text in others):
        return texts.index(min(markers))
    if "NA" in markers and not (
        any(re.fullmatch(r"[A-Z]{2}|0\d+", text) for text in others)
        or all(re.fullmatch(r"[A-Z]{2,5}", text) for text in others)
    ):
        return texts.index("NA")
    if "." in markers and not any(re.fullmatch(r"\W", text) for text in others):
        return texts.index(".")
    return min(map(texts.index, markers - {"NA", ".", "None", "null"}), default=None)


def parse_integral_floats(column: LabelColumn) -> LabelColumn:
    """Convert labels 1.0, 2.0, ... to integers; pandas writes these if a cell is empty."""
    first = next(iter(column.values), None)
    if not isinstance(first, str) or not first.endswith(".0"):
        return column
    texts = pa.array(column.values, pa.large_string())
    if not parsing.match_pattern(texts, r"^(0|-?[1-9]\d{0,14})\.0$").all():
        return column
    integers = encode_column(texts.cast(pa.float64()).cast(pa.int64()))
    return LabelColumn(np.append(integers.codes, np.int32(-1))[column.codes], integers.values)


def encode_column(cells: Cells) -> LabelColumn:
    """Return `cells` as labels. After one pass, only the distinct values are processed."""
    if pa.types.is_signed_integer(cells.type) and (column := _encode_dense_integers(cells)):
        return column
    chunks = pa.chunked_array(cells).dictionary_encode(null_encoding="encode").chunks
    if not len(cells):
        return LabelColumn(np.zeros(0, np.int32), np.zeros(0, np.int64))
    distinct = _clean_labels(chunks[-1].dictionary)
    values, ranks = _rank_labels(distinct)
    codes, end = np.empty(len(cells), np.int32), 0
    for chunk in chunks:
        start, end = end, end + len(chunk)
        ranks.take(np.asarray(chunk.indices), out=codes[start:end], mode="clip")
    if not pa.types.is_integer(values.type) and not is_text(values):
        return LabelColumn(codes, np.fromiter(values.to_pylist(), object, len(values)))
    return LabelColumn(codes, values.to_numpy(zero_copy_only=False))


def _encode_dense_integers(cells: Cells) -> LabelColumn | None:
    """Encode integers without hashing; None if their range is too wide for a lookup table."""
    minimum, maximum = (bound.as_py() for bound in pc.min_max(cells).values())
    if minimum is None or maximum - minimum > min(4 * len(cells), 2**31 - 2):
        return None
    offsets = np.asarray(cells.fill_null(minimum) if cells.null_count else cells)
    if minimum:
        offsets = offsets.astype(np.result_type(offsets, np.int32), copy=False) - minimum
    is_present = np.zeros(maximum - minimum + 1, bool)
    is_present[offsets] = True
    codes = offsets if is_present.all() else (np.cumsum(is_present, dtype=np.int32) - 1)[offsets]
    codes = codes.astype(np.int32, copy=False)
    if cells.null_count:
        codes = np.where(np.asarray(cells.is_null()), np.int32(-1), codes)
    return LabelColumn(codes, np.flatnonzero(is_present) + minimum)


def _rank_labels(labels: pa.Array) -> tuple[pa.Array, Array]:
    """Return the sorted distinct labels, and the rank of each of `labels`; -1 for a null."""
    ranks = np.asarray(pc.rank(labels, tiebreaker="dense")).astype(np.int32) - 1
    ranks[np.asarray(labels.is_null())] = -1
    representatives = np.empty(ranks.max() + 2, np.int64)
    representatives[ranks] = np.arange(len(ranks))
    return labels.take(representatives[:-1]), ranks


def _clean_labels(distinct: pa.Array) -> pa.Array:
    """Return labels with null for empty ones, and as integers if the conversion is lossless."""
    if pa.types.is_floating(distinct.type):
        distinct = pc.if_else(pc.is_nan(distinct), None, distinct)
    elif is_text(distinct):
        distinct = pc.utf8_trim_whitespace(distinct)
        if pc.all(pc.string_is_ascii(distinct)).as_py() is False:
            # Composed and decomposed accents look identical, so they must be one label.
            composed = [
                text and unicodedata.normalize("NFC", text) for text in distinct.to_pylist()
            ]
            distinct = pa.array(composed, distinct.type)
        distinct = pc.if_else(pc.equal(distinct, ""), None, distinct)
    else:
        return distinct
    integers = parsing.try_convert(lambda cells: cells.cast(pa.int64()), distinct)
    return (
        integers
        if integers and integers.cast(distinct.type, safe=False).equals(distinct)
        else distinct
    )
