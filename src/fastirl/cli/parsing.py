"""Parsers from the text of an option to the value that the library takes."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product

import click

MAX_LABEL_COUNT = 2_000_000


def parse_assignments[T](
    texts: Sequence[str], convert: Callable[[str], T], syntax: str
) -> dict[str, T]:
    """Return a dict from several NAME=VALUE. The name may contain `=`."""
    return _build_assignments([text.rpartition("=") for text in texts], convert, syntax)


def parse_expressions(texts: Sequence[str]) -> dict[str, str]:
    """Return a dict from several NAME=EXPRESSION. The expression may contain `=`."""
    for text in texts:
        if not re.match(r"[^=<>!]+=[^=]", text):
            raise click.BadParameter(
                f"{text!r} is not NAME=EXPRESSION. For a table of features, write --features."
            )
    return _build_assignments([text.partition("=") for text in texts], str, "NAME=EXPRESSION")


def parse_named_numbers(texts: Sequence[str]) -> dict[str, float]:
    """Return a dict from several NAME=NUMBER."""
    return parse_assignments(texts, float, "NAME=NUMBER")


def parse_name_or_numbers(texts: Sequence[str]) -> str | dict[str, float]:
    """Return one name, or a dict from several LABEL=NUMBER."""
    try:
        return parse_assignments(texts, float, "LABEL=NUMBER")
    except click.BadParameter:
        if len(texts) > 1:
            raise
        return texts[0]


def parse_number_or_numbers(texts: Sequence[str]) -> float | dict[str, float]:
    """Return one number for all, or a dict from several NAME=NUMBER."""
    if len(texts) == 1 and "=" not in texts[0]:
        with suppress(ValueError):
            return float(texts[0])
    return parse_named_numbers(texts)


def parse_structure(texts: Sequence[str]) -> str | dict[str, str]:
    """Return one transition structure for all actions, or a dict from several ACTION=KIND."""
    return (
        texts[0]
        if len(texts) == 1 and "=" not in texts[0]
        else parse_assignments(texts, str, "ACTION=KIND")
    )


def parse_bins(texts: Sequence[str]) -> dict[str, float | list[float]]:
    """Return each column's bin width, or its list of bin edges."""

    def parse_bin_rule(text: str) -> float | list[float]:
        return [*map(float, text.split(","))] if "," in text else float(text)

    return parse_assignments(texts, parse_bin_rule, "COLUMN=WIDTH or COLUMN=EDGE,EDGE,...")


def parse_bounds(texts: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Return each coefficient's lower and upper bound. An empty side is infinite."""

    def parse_range(text: str) -> tuple[float, float]:
        lower, upper = text.split(",")
        return float(lower.strip() or -math.inf), float(upper.strip() or math.inf)

    return parse_assignments(texts, parse_range, "NAME=LOWER,UPPER")


def parse_columns(names: Sequence[str]) -> str | list[str]:
    """Return one column name, or a list of several."""
    return list(names) if len(names) > 1 else names[0]


def parse_optional_columns(names: Sequence[str]) -> str | list[str] | bool:
    """Return one column name, a list of several, or False."""
    return parse_columns(names) if len(names) > 1 else parse_optional_column(names[0])


def parse_optional_column(name: str) -> str | bool:
    """Return the name of a column, or False, which ignores the column with the default name."""
    return False if name == "False" else name


def parse_label(text: str) -> int | str:
    """Return `text` as an int if that preserves its spelling, and otherwise stripped."""
    text = text.strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def parse_tuple_label(text: str) -> tuple[int | float | str, ...]:
    """Return the label of a multi-column state from its comma-separated values."""
    parts = [parse_label(part) for part in text.split(",")]
    return tuple(float(part) if re.fullmatch(r"-?\d+\.\d+", str(part)) else part for part in parts)


def parse_labels(text: str) -> Sequence[object]:
    """Return the labels of `first..last`, of a count from 0, or of a comma-separated list."""
    match [parse_label(bound) for bound in text.split("..")]:
        case [int(count)]:
            first, stop = 0, count
        case [int(first), int(last)]:
            stop = last + 1
        case _:
            return [parse_label(part) for part in text.split(",")]
    _check_label_count(stop - first)
    return range(first, stop)


def parse_states(texts: Sequence[str]) -> Sequence[object]:
    """Return the labels of one state column, or the Cartesian product for several."""
    axes = [parse_labels(text) for text in texts]
    _check_label_count(math.prod(map(len, axes)))
    return axes[0] if len(axes) == 1 else list(product(*axes))


def parse_grid_shape(text: str) -> tuple[int, int]:
    """Return (row count, column count) from ROWSxCOLUMNS."""
    if not (match := re.fullmatch(r"(\d+)[x,](\d+)", text)):
        raise click.BadParameter(f"{text!r} is not ROWSxCOLUMNS, such as 4x4.")
    return int(match[1]), int(match[2])


def _check_label_count(count: int) -> None:
    if not 0 < count <= MAX_LABEL_COUNT:
        raise click.BadParameter(
            f"That is {max(count, 0):,} labels. Give 1 to {MAX_LABEL_COUNT:,}."
        )


def _build_assignments[T](
    parts: list[tuple[str, str, str]], convert: Callable[[str], T], syntax: str
) -> dict[str, T]:
    """Return a dict from (name, separator, value) triples; `syntax` is shown in errors."""
    assignments = {}
    for name, separator, value in parts:
        if name.strip() in assignments:
            raise click.BadParameter(f"{name!r} is given twice. Give it once.")
        try:
            if not name.strip():
                raise ValueError
            assignments[name.strip()] = convert(value.strip())
        except ValueError:
            raise click.BadParameter(f"{name + separator + value!r} is not {syntax}.") from None
    return assignments
