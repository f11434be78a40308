"""Parsing of Arrow text columns as numbers, where the decimal mark may be a point or a comma."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from fastirl.utils.arrays import Bools, Floats

pc: Any = pyarrow.compute  # its functions are generated at import, so they have no static types

type Cells = pa.Array | pa.ChunkedArray
"""One column of a table in Arrow format."""

_SAMPLE_SIZE = 100
_THOUSANDS_SEPARATORS = frozendict({".": ",", ",": "."})
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_THOUSANDS_TEMPLATE = r"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
_DECIMAL_TEMPLATE = r"^[+\-\x{{2212}}]?\d*[{mark}]\d+([eE][+-]?\d+)?$"


def match_pattern(text: Cells, pattern: str) -> Bools:
    """Return which cells match a regular expression."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def match_ambiguous_thousands(text: Cells, mark: str) -> Bools:
    """Return which cells, like 1,234, could have `mark` as decimal mark or thousands separator."""
    return match_pattern(text, _THOUSANDS_TEMPLATE.format(mark=mark))


def has_unambiguous_decimal(text: Cells, mark: str) -> bool:
    """Return whether some cell, like 0,25, can only be read with `mark` as its decimal mark."""
    return bool(
        (
            match_pattern(text, _DECIMAL_TEMPLATE.format(mark=mark))
            & ~match_ambiguous_thousands(text, mark)
        ).any()
    )


def has_ambiguous_points(text: Cells) -> bool:
    """Return whether some cells have a point, and it could separate thousands in all of them."""
    if has_unambiguous_decimal(text[:_SAMPLE_SIZE], "."):
        return False
    with_point = text.filter(pc.match_substring(text, "."))
    return len(with_point) > 0 and bool(match_ambiguous_thousands(with_point, ".").all())


def infer_decimal_mark(text: Cells) -> str | None:
    """Return the decimal mark implied by a cell such as 1,250.5 or 1.250.000, if there is one."""
    for mark, separator in _THOUSANDS_SEPARATORS.items():
        if match_pattern(text, rf"^[+-]?[1-9]\d{{0,2}}[{separator}]\d{{3}}[.,]\d+$").any():
            return mark
    return None


def strip_thousands_separators(text: Cells, mark: str) -> Cells:
    """Return cells without the separators, where these group the digits in threes."""
    separator = _THOUSANDS_SEPARATORS[mark]
    pattern = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{mark}]\d+)?$"
    stripped = pc.replace_substring(text, separator, "")
    return pc.if_else(pc.match_substring_regex(text, pattern), stripped, text)


def parse_numbers(text: Cells, mark: str) -> Floats:
    """Return the number in each cell, with NaN where there is none."""
    if mark == ",":
        # A point is then a thousands separator or a typing error, so the cell is not a number.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    text = pc.replace_substring_regex(text, r"[\x{a0}\x{202f}](\d{3})", r"\1")
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.replace_substring_regex(text, f"(?i)^{word}$", digit)
    return cast_to_floats(pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, None))


def cast_to_floats(cells: Cells) -> Floats:
    """Return numeric cells, or text in standard notation, as floats with NaN for nulls."""
    if pa.types.is_decimal(cells.type):  # the direct cast is not correctly rounded
        cells = cells.cast(pa.large_string())
    return np.asarray(cells.cast(pa.float64(), safe=False))


def try_convert[Result](convert: Callable[[Cells], Result], cells: Cells) -> Result | None:
    """Return `convert(cells)`, or None if Arrow finds a cell that it cannot convert."""
    try:
        return convert(cells)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None
