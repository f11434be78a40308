"""Detection of misspelled labels in expressions and formulas.

A comparison with a label that never occurs is always false, which gives a plausible wrong model.
"""

import ast
import re
from collections.abc import Iterator, Mapping

import numpy as np

from fastirl.utils.arrays import Array
from fastirl.utils.compound_labels import to_operand_array
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_QUOTED_NAME_PATTERN = re.compile(r"`[^`]*`")


def check_compared_labels(source: object, description: str, columns: Mapping[str, Array]) -> None:
    """Raise if the text `source` compares one of `columns` with a value that it never has."""
    tree, quoted_names = _parse_source(source)
    for identifier, label in _iter_label_comparisons(tree):
        name = quoted_names.get(identifier, identifier)
        column = columns.get(name.strip("`"))
        if column is None or isinstance(label, str) != (column.dtype == object):
            continue
        if not (column == label).any():
            suggestion = Labels(dict.fromkeys(column.tolist())).format_suggestion(label)
            raise InputError(
                f"{description} compares {name} with {label!r}, which it never is.{suggestion} "
                "Use the labels of the data, or remove that comparison."
            )


def check_label_spelling(source: object, description: str, columns: Mapping[str, Array]) -> None:
    """Raise if a text column lacks a label of `source`, but has it in another case or spacing.

    This suits new rows, which need not have every label.
    """
    tree, quoted_names = _parse_source(source)
    for identifier, label in _iter_label_comparisons(tree):
        name = quoted_names.get(identifier, identifier).strip("`")
        if name not in columns or columns[name].dtype != object:
            continue
        values = dict.fromkeys(columns[name].tolist())
        for value in () if label in values else values:
            if str(value).strip().casefold() == str(label).strip().casefold():
                raise InputError(
                    f"{description} compares {name} with {label!r}, but the data have {value!r}. "
                    "Write the label in the same way in both."
                )


def list_comparable_values(labels: Labels) -> Array:
    """Return the values that a comparison may name, such as 0.3 for 0.30000000000000004."""
    values = to_operand_array(labels.values)
    if values.dtype.kind != "f":
        return values
    return np.append(values, [float(f"{value:.15g}") for value in values])


def _parse_source(source: object) -> tuple[ast.AST, dict[str, str]]:
    """Return the syntax tree, and the backticked name that each placeholder in it replaces."""
    quoted_names: dict[str, str] = {}

    def make_placeholder(match: re.Match[str]) -> str:
        quoted_names[placeholder := f"_quoted_{len(quoted_names)}_"] = match[0]
        return placeholder

    text = _QUOTED_NAME_PATTERN.sub(make_placeholder, source) if isinstance(source, str) else ""
    try:
        return ast.parse(text.strip()), quoted_names
    except SyntaxError, ValueError, RecursionError, MemoryError:  # reported on evaluation
        return ast.parse(""), {}


def _iter_label_comparisons(tree: ast.AST) -> Iterator[tuple[str, object]]:
    """Yield the identifier and the constant of each equality or membership test."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(label)]):
                yield name, label
            case ast.Compare(ast.Constant(label), [ast.Eq() | ast.NotEq()], [ast.Name(name)]):
                yield name, label
            case ast.Compare(
                ast.Name(name),
                [ast.In() | ast.NotIn()],
                [ast.List(items) | ast.Tuple(items) | ast.Set(items)],
            ):
                yield from ((name, item.value) for item in items if isinstance(item, ast.Constant))
