"""Spreadsheets' error values, and the escaping of text that they would evaluate as a formula."""

import re

_ERROR_VALUES_TEXT = "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR!"
SPREADSHEET_ERROR_VALUES = frozenset(_ERROR_VALUES_TEXT.split())

# A formula starts with one of these characters, even after whitespace. Existing quotes count as
# whitespace, so that escaping is exactly reversible.
_FORMULA_START = r"""(?=[\s"']*[=+\-@＝＋－＠])"""  # noqa: RUF001
# A single number is safe. If the list separator is not a comma, a cell may start inside a field.
_CELL_START = r"(?:\A(?!\s*[+-]\d*\.?\d+(?:[eE][+-]?\d+)?\s*\Z)|(?<=[;\t\r\n]))"
_UNESCAPED_PATTERN, _ESCAPED_PATTERN = (
    re.compile(_CELL_START + _FORMULA_START),
    re.compile(f"{_CELL_START}'{_FORMULA_START}"),
)


def escape_formula(text: str) -> str:
    """Insert `'` wherever a spreadsheet would start a formula.

    Examples
    --------
    >>> [escape_formula(text) for text in ("=1+1", "-3", "a;@b")]
    ["'=1+1", '-3', "a;'@b"]
    """
    return _UNESCAPED_PATTERN.sub("'", text)


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return _ESCAPED_PATTERN.sub("", text)
