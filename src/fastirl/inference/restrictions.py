"""The parser of linear restrictions R @ theta = r. Text is parsed, never executed."""

import ast
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastirl.utils.arrays import Floats, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

type RestrictionsLike = str | Sequence[str] | Mapping[str, float] | tuple[ArrayLike, ArrayLike]

_SYNTAX_HINT = (
    "Write linear equations such as 'a = 0, b = -2 * c', with backticks around names that are not "
    "identifiers."
)


def parse_restrictions(
    restrictions: RestrictionsLike, names: tuple[str, ...]
) -> tuple[Floats, Floats]:
    """Return R, (k, d), and r, (k,), from equations, a dict from name to value, or (R, r).

    Examples
    --------
    >>> matrix, values = parse_restrictions("a = -2 * (`b c` - 1), a / 4", ("a", "b c"))
    >>> matrix.tolist(), values.tolist()
    ([[1.0, 2.0], [0.25, 0.0]], [2.0, 0.0])
    """
    items = [restrictions] if isinstance(restrictions, str) else restrictions
    if isinstance(items, Mapping):
        blocks = [_parse_equations(str(text), names) for text in items]
        values = validate_numeric(list(items.values()), "restrictions")
        if values.ndim > 1:
            raise InputError("In a dict of restrictions, give each name one number.")
        for block, value in zip(blocks, values, strict=True):
            block[:, -1] -= value
    elif isinstance(items, list | tuple) and all(isinstance(text, str) for text in items):
        blocks = [_parse_equations(str(text), names) for text in items]
    elif isinstance(items, list | tuple) and len(items) == 2:
        matrix, values = (validate_numeric(item, "restrictions").astype(float) for item in items)
        matrix, values = np.atleast_2d(matrix), np.atleast_1d(values)
        if values.ndim > 1 or matrix.shape != (len(values), len(names)):
            raise InputError(
                f"R has shape {matrix.shape} and r has {values.shape}. Give R a row for each entry "
                f"of r, and a column for each of the {len(names)} features."
            )
        blocks = [np.column_stack([matrix, -values])]
    else:
        raise InputError(f"The restrictions are a {type(items).__name__}. {_SYNTAX_HINT}")
    forms = np.vstack([np.zeros((0, len(names) + 1)), *blocks])
    if not (len(forms) and np.isfinite(forms).all()):
        raise InputError("Give at least one restriction, with finite numbers.")
    return forms[:, :-1], 0.0 - forms[:, -1]


def _parse_equations(text: str, names: tuple[str, ...]) -> Floats:
    """Return each equation's left side less its right side: d weights and then a constant."""

    def parse_name(name: str) -> Floats:
        if name not in names:
            hint = Labels(names).format_suggestion(name)
            raise InputError(f"In {text!r}, {name!r} is not a feature.{hint} {_SYNTAX_HINT}")
        return np.eye(1, len(names) + 1, names.index(name))[0]

    def parse_form(node: ast.expr) -> Floats:
        match node:
            case ast.Name(name) | ast.Constant(str(name)):
                return parse_name(name)
            case ast.Constant(int(value) | float(value)):
                return np.append(np.zeros(len(names)), float(value))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return -parse_form(operand) if isinstance(sign, ast.USub) else parse_form(operand)
            case ast.BinOp(left, ast.Add(), right):
                return parse_form(left) + parse_form(right)
            case ast.BinOp(left, ast.Sub(), right):
                return parse_form(left) - parse_form(right)
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                left_form, right_form = parse_form(left), parse_form(right)
                is_product = isinstance(operator, ast.Mult)
                if not right_form[:-1].any():
                    return left_form * (right_form[-1] if is_product else 1 / float(right_form[-1]))
                if not left_form[:-1].any() and is_product:
                    return left_form[-1] * right_form
        raise SyntaxError

    def parse_equation(node: ast.expr) -> list[Floats]:
        if isinstance(node, ast.Compare) and all(isinstance(op, ast.Eq) for op in node.ops):
            return [parse_form(node.left) - parse_form(right) for right in node.comparators]
        return [parse_form(node)]

    if text in names:
        return parse_name(text)[None]
    # Names in backticks become strings, and `=` becomes a comparison.
    source = re.sub(r"`([^`]*)`|=+", lambda m: "==" if m[1] is None else repr(m[1]), text)
    try:
        root = ast.parse(f"[{source}]", mode="eval").body
        if not isinstance(root, ast.List):
            raise SyntaxError
        with np.errstate(all="ignore"):
            forms = [form for node in root.elts for form in parse_equation(node)]
    except InputError:
        raise
    except SyntaxError, ArithmeticError, RecursionError, ValueError:
        raise InputError(f"The restrictions {text!r} could not be read. {_SYNTAX_HINT}") from None
    return np.reshape(forms, (-1, len(names) + 1))
