"""The value of each factor of a formula, with the transforms' parameters kept in a `Basis`."""

import ast
import keyword
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, override

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, hashed

from fastirl.base.feature_basis import Basis
from fastirl.formulas.exponents import find_exponent
from fastirl.utils.arithmetic import Operand, apply_ufunc, get_dtype_kind
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import ARITHMETIC_UFUNCS, COMPARISON_UFUNCS
from fastirl.utils.labels import to_python_label

_QUOTED_PATTERN = re.compile(r"""('[^']*'|"[^"]*")|`([^`]*)`""")
_STATISTIC_NAME_PATTERN = re.compile(
    r"(nan)?(a?min|a?max|mean|average|median|std|var|sum|ptp|quantile|percentile|n?unique)"
    r"|len|size|count"
)
_UFUNCS = ARITHMETIC_UFUNCS | COMPARISON_UFUNCS | {ast.LShift: np.left_shift}
_UFUNC_METHODS = frozendict(pow=np.power, mul=np.multiply, multiply=np.multiply)


class CompiledFactor:
    """The Python code of a factor, such as `I(scale(x) ** 2)`.

    It is evaluated here because formulaic computes in the columns' integer type, and loses the
    state of a transform that occurs twice in one factor.
    """

    def __init__(self, text: str) -> None:
        self._aliases: dict[str, str] = {}
        self._source = _QUOTED_PATTERN.sub(self._replace_backticks, text).strip()
        tree = ast.parse(self._source, mode="eval")
        self.identifiers: set[str] = set()
        """The variables and quoted column names that occur in it."""
        nodes = list(ast.walk(tree))
        functions = {node.func for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            match node:
                case ast.Name() if node in functions:  # a column may be named C or scale too
                    pass
                case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str() as name)]):
                    self.identifiers.add(self._aliases.get(name, name))
                case ast.BinOp(_, ast.BitXor(), _):
                    raise InputError(f"In the formula's {text}, ^ is no power. Write ** for one.")
        self.is_elementwise = all(
            ast.unparse(node.func) in ("C", "I", "Q")
            if isinstance(node, ast.Call)
            else not isinstance(node, ast.Attribute | ast.Subscript | ast.MatMult)
            for node in nodes
        )
        """Whether its syntax alone shows that a row's value depends on no other row."""
        rewriter = _FactorRewriter(self._aliases)
        rewriter.generic_visit(tree)
        self._code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
        self.calls = rewriter.calls
        """The text of each call in it, which is the call's key in a basis."""

    def evaluate(self, columns: Mapping[str, pd.Series], basis: Basis) -> Operand:
        """Return the factor's value. Parameters that `basis` lacks are derived and added to it."""
        namespace = {
            **TRANSFORMS,
            "exp10": partial(np.float_power, 10),
            "hashed": _hash_labels,
            "Q": columns.__getitem__,
            **columns,
            **{alias: columns[name] for alias, name in self._aliases.items() if name in columns},
            "_apply_operator": _apply_operator,
            "_call": partial(_call_function, basis),
        }
        return eval(self._code, namespace)

    def find_exponent(self, column: str) -> float:
        """Return p if the syntax shows a product of `column ** p` and other columns; else NaN."""
        names = {column, *(alias for alias, name in self._aliases.items() if name == column)}
        return find_exponent(ast.parse(self._source, mode="eval").body, names)

    def _replace_backticks(self, match: re.Match[str]) -> str:
        if match[2] is None:
            return match[1]
        if match[2].isidentifier() and not keyword.iskeyword(match[2]):
            return match[2]
        self._aliases[alias := f"_quoted_{len(self._aliases)}_"] = match[2]
        return alias


compile_factor = lru_cache(1024)(CompiledFactor)


class _FactorRewriter(ast.NodeTransformer):
    """Routes operators through `_apply_operator`, and calls through `_call_function`."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self.aliases = aliases
        self.calls: list[str] = []

    @override
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call):
            key = re.sub(
                r"_quoted_\d+_", lambda match: f"`{self.aliases[match[0]]}`", ast.unparse(node)
            )
            self.calls.append(key)
            self.generic_visit(node)
            arguments = [ast.Constant(key), node.func, *node.args]
            return ast.Call(ast.Name("_call"), arguments, node.keywords)
        match self.generic_visit(node):
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                operands = [left, right]
            case ast.UnaryOp(operator, operand):
                operands = [operand]
            case _:
                return node
        if type(operator) not in _UFUNCS:
            return node
        name = ast.Constant(_UFUNCS[type(operator)].__name__)
        return ast.Call(ast.Name("_apply_operator"), [name, *operands])


def _apply_operator(name: str, *operands: Operand) -> Operand:
    """Apply the ufunc `name` to numbers; for text and lists, the equivalent Python operator."""
    kinds = set(map(get_dtype_kind, operands))
    if kinds <= set("biuf") or any(hasattr(operand, "dtype") for operand in operands):
        if name in ("equal", "not_equal") and not kinds <= set("biuf"):
            return (operands[0] == operands[1]) ^ (name == "not_equal")
        result = apply_ufunc(getattr(np, name), *operands)
        return result.item() if isinstance(result, np.generic) else result
    # An object array of shape () applies Python's operator to the list or string that it holds.
    return getattr(np, name)(*(np.fromiter([operand], object).reshape(()) for operand in operands))


def _call_function(
    basis: Basis,
    key: str,
    function: Callable[..., Operand],
    /,
    *arguments: Operand,
    **options: object,
) -> Operand:
    """Call a formula's function, reading and storing its parameters in `basis` under `key`."""
    name, receiver = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) and not options:
        return apply_ufunc(function, *arguments)
    if isinstance(receiver, pd.Series) and name in _UFUNC_METHODS and not options:
        return apply_ufunc(_UFUNC_METHODS[name], receiver, *arguments)
    if getattr(function, "__is_stateful_transform__", False):
        state = {name: _to_array(value) for name, value in basis.get(key, {}).items()}
        result = function(to_float(arguments[0]), *arguments[1:], _state=state, **options)
        if state:
            basis.setdefault(key, _to_plain_data(state))
        return result
    if key in basis and "value" in basis[key]:
        return _to_array(basis[key]["value"])
    result = function(*arguments, **options)
    # A statistic of a whole column, as in I(x - x.mean()), is a parameter of the basis too.
    if _STATISTIC_NAME_PATTERN.fullmatch(name) and _is_row_reduction(receiver, arguments, result):
        basis[key] = {"value": _to_plain_data(np.asarray(result))}
    return result


def _is_row_reduction(receiver: object, arguments: tuple[Operand, ...], result: Operand) -> bool:
    """Return whether a call reduced a column to a statistic."""
    column = receiver if isinstance(receiver, pd.Series | np.ndarray) else arguments[0]
    return np.ndim(result) == 0 or (np.ndim(column) == 1 and np.shape(result) != np.shape(column))


def to_float(values: Operand) -> Operand:
    """Return a boolean or integer column as float64, and anything else unchanged."""
    is_column = type(values) in (pd.Series, np.ndarray)
    return values.astype(float) if is_column and get_dtype_kind(values) in "biu" else values


def _to_plain_data(value: Any) -> Any:
    """Return a transform's state with its arrays as lists."""
    if isinstance(value, dict):
        return {key: _to_plain_data(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _to_array(value: object) -> Operand:
    """Return a list as an array, and other values unchanged."""
    return np.array(value) if isinstance(value, list) else value


def _hash_labels(values: Operand, *arguments: Any, **options: Any) -> Operand:
    """Hash 1.0 as 1, so that a label's bucket does not depend on the other labels' type."""
    return hashed([str(to_python_label(value)) for value in values], *arguments, **options)
