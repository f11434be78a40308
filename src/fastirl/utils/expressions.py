"""Arithmetic over named columns, written as text or as a function of the columns' names.

Text is interpreted here, not by `eval` or pandas. There `-(a == 1)` is a logical negation and
`(a == 1) + (b == 1)` a disjunction, whereas a feature definition needs their numeric values.
"""

import ast
import inspect
import re
from collections.abc import Callable, Generator, Mapping

import numpy as np

from fastirl.utils.arithmetic import Operand, apply_ufunc, unwrap_arrays, widen_column, wrap_array
from fastirl.utils.arrays import Array, Bools
from fastirl.utils.exceptions import InputError

type ColumnLookup = Callable[[str], Array]
# Maps two text operands, and whether the operator orders them, to numbers; None keeps the text.
type SortKeys = Callable[[ast.expr, ast.expr, bool], tuple[Array, Array] | None]
# Yields each operand's node, receives that operand's value, and returns its own value.
type _NodeEvaluation = Generator[ast.expr, Operand, Operand]

ARITHMETIC_UFUNCS: frozendict[type, np.ufunc] = frozendict(
    {
        ast.Add: np.add,
        ast.Sub: np.subtract,
        ast.Mult: np.multiply,
        ast.Div: np.true_divide,
        ast.FloorDiv: np.floor_divide,
        ast.Mod: np.mod,
        ast.Pow: np.power,
        ast.USub: np.negative,
        ast.UAdd: np.positive,
    }
)
COMPARISON_UFUNCS: frozendict[type, np.ufunc] = frozendict(
    {
        ast.Eq: np.equal,
        ast.NotEq: np.not_equal,
        ast.Lt: np.less,
        ast.LtE: np.less_equal,
        ast.Gt: np.greater,
        ast.GtE: np.greater_equal,
    }
)
_FUNCTIONS: frozendict[tuple[str, int], Callable[..., Array]] = frozendict(
    {
        ("abs", 1): np.abs,
        ("cos", 1): np.cos,
        ("exp", 1): np.exp,
        ("floor", 1): np.floor,
        ("log", 1): np.log,
        ("sin", 1): np.sin,
        ("sqrt", 1): np.sqrt,
        ("tanh", 1): np.tanh,
        ("min", 2): np.minimum,
        ("max", 2): np.maximum,
        ("minimum", 2): np.minimum,
        ("maximum", 2): np.maximum,
        ("where", 3): np.where,
    }
)
# Matches a string literal (kept), a column name in backticks, or the prefix `np.` (removed).
_PREPROCESSING_PATTERN = re.compile(r"""('[^']*'|"[^"]*")|`([^`]*)`|\bnp\.""")
_GRAMMAR_HINT = (
    "Use columns, numbers, quoted text, + - * / // % **, comparisons, `in`, `and`, `or`, `not`, "
    "`x if condition else y`, and abs, cos, exp, floor, log, sin, sqrt, tanh, min(x, y), "
    "max(x, y)."
)


class Expression:
    """A value for each row, computed from the columns in `column_names`. True is 1, false is 0.

    Parameters
    ----------
    source : str or callable
        The text, or a function whose parameters are column names.
    description : str
        The subject of error messages, such as "The feature 'cost'".
    sort_keys : callable, optional
        Orders text that is not ordered alphabetically, such as dates.

    Examples
    --------
    >>> cost = Expression("-(age > 1) - (kind in ['a', 'b'])", "The cost")
    >>> cost({"age": np.array([1, 2]), "kind": np.array(["c", "a"])}.__getitem__).tolist()
    [0, -2]
    >>> Expression("(`a b` > 1) & ~(np.sqrt(`a b`) > 2)", "It")(lambda _: np.array([1, 4, 9]))
    array([0, 1, 0])
    """

    def __init__(
        self, source: object, description: str, *, sort_keys: SortKeys | None = None
    ) -> None:
        self.source, self.description, self._sort_keys = source, description, sort_keys
        if callable(source):
            parameters = inspect.signature(source).parameters.values()
            self.column_names = [
                parameter.name for parameter in parameters if parameter.default is parameter.empty
            ]
            return
        name_by_placeholder: dict[str, str] = {}

        def preprocess_match(match: re.Match[str]) -> str:
            if match[2] is None:
                return match[1] or ""
            name_by_placeholder[placeholder := f"_quoted_{len(name_by_placeholder)}_"] = match[2]
            return placeholder

        try:
            self._tree = ast.parse(
                _PREPROCESSING_PATTERN.sub(preprocess_match, str(source).strip()), mode="eval"
            ).body
        except SyntaxError, ValueError:
            raise self._make_error(f"cannot be read. {_GRAMMAR_HINT} Equality is ==.") from None
        except RecursionError, MemoryError:
            raise InputError(
                f"{description} has too many consecutive terms for Python's parser. Group them in "
                "parentheses, 100 terms to a group."
            ) from None
        nodes = list(ast.walk(self._tree))
        for node in nodes:
            if isinstance(node, ast.Name):
                node.id = name_by_placeholder.get(node.id, node.id)
        function_nodes = {node.func for node in nodes if isinstance(node, ast.Call)}
        names = (
            node.id for node in nodes if isinstance(node, ast.Name) and node not in function_nodes
        )
        self.column_names = list(dict.fromkeys(names))
        self._condition_nodes = _find_condition_nodes(nodes)

    def __call__(self, lookup: ColumnLookup) -> Operand:
        if callable(self.source):
            try:
                columns = {name: wrap_array(lookup(name)) for name in self.column_names}
                return unwrap_arrays(self.source(**columns))
            except ValueError as error:
                if "truth value of an array" not in str(error):
                    raise
                raise self._make_error(
                    "receives whole columns, not one row. Use np.where, np.minimum, & and | for "
                    "if, min, and, or; or write it as text."
                ) from error
        # The caller rejects non-finite values, since it can name their rows.
        with np.errstate(all="ignore"):
            return self._evaluate_tree(self._tree, lookup)

    def evaluate_column(self, lookup: ColumnLookup, row_count: int) -> Array:
        """Return one number for each row, (row_count,)."""
        values = np.asarray(self(lookup))
        if values.dtype.kind not in "biuf" or values.shape not in ((), (row_count,)):
            raise self._make_error("must give one number for each row.")
        return np.broadcast_to(values, row_count)

    def evaluate_mask(self, lookup: ColumnLookup, row_count: int) -> Bools:
        """Return one boolean for each row, (row_count,)."""
        values = self.evaluate_column(lookup, row_count)
        if ((values != 0) & (values != 1)).any():
            raise self._make_error("must be true or false in each row. Write a comparison.")
        return values != 0

    def find_undetermined_rows(self, lookup: ColumnLookup, missing: Mapping[str, Bools]) -> Bools:
        """Return the rows whose result depends on a cell that is `missing`, a mask for each column.

        As in SQL, `and` is false if any operand is, and `or` is true if any operand is.
        """
        no_rows = np.zeros_like(next(iter(missing.values())))
        if callable(self.source):
            return np.logical_or.reduce([*missing.values()])

        def find_unknown_rows(node: ast.expr) -> Bools:
            match node:
                case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                    return find_unknown_rows(operand)
                case ast.BoolOp(operator, operands):
                    is_disjunction = isinstance(operator, ast.Or)
                case ast.BinOp(left, operator, right) if node in self._condition_nodes:
                    is_disjunction, operands = isinstance(operator, ast.BitOr), [left, right]
                case _:
                    names = (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
                    return np.logical_or.reduce(
                        [no_rows, *(missing.get(name, no_rows) for name in names)]
                    )
            is_unknown, is_decided = no_rows, no_rows
            for operand in operands:
                is_operand_unknown = find_unknown_rows(operand)
                is_true = np.not_equal(self._evaluate_tree(operand, lookup), 0)
                is_unknown = is_unknown | is_operand_unknown
                is_decided = is_decided | (~is_operand_unknown & (is_true == is_disjunction))
            return is_unknown & ~is_decided

        with np.errstate(all="ignore"):
            return find_unknown_rows(self._tree)

    def _make_error(self, cause: str) -> InputError:
        source_text = "" if callable(self.source) else f", {self.source!r},"
        return InputError(f"{self.description}{source_text} {cause}")

    def _evaluate_tree(self, root: ast.expr, lookup: ColumnLookup) -> Operand:
        """Evaluate the tree with an explicit stack, since a sum of n terms has depth n."""
        stack, value = [self._evaluate_node(root, lookup)], None
        while stack:
            try:
                stack.append(self._evaluate_node(stack[-1].send(value), lookup))
                value = None
            except StopIteration as stop:
                stack.pop()
                value = stop.value
        return value

    def _evaluate_node(self, node: ast.expr, lookup: ColumnLookup) -> _NodeEvaluation:
        evaluate_number = self._evaluate_number
        match node:
            case ast.Constant(str() as text):
                return np.array(text, object)
            case ast.Constant(bool() | int() | float() as constant):
                return constant * 1 if constant < 2**63 else float(str(constant))
            case ast.Name(name):
                return widen_column(lookup(name))
            case ast.UnaryOp(ast.Not(), operand):
                return np.equal((yield from evaluate_number(operand)), 0) * 1
            case ast.UnaryOp(operator, operand) if type(operator) in ARITHMETIC_UFUNCS:
                return apply_ufunc(
                    ARITHMETIC_UFUNCS[type(operator)], (yield from evaluate_number(operand))
                )
            case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC_UFUNCS:
                operands = (yield from evaluate_number(left)), (yield from evaluate_number(right))
                return apply_ufunc(ARITHMETIC_UFUNCS[type(operator)], *operands)
            case ast.UnaryOp(ast.Invert(), operand) if node in self._condition_nodes:
                return 1 - (yield operand)
            case ast.BinOp(left, operator, right) if node in self._condition_nodes:
                combine = np.minimum if isinstance(operator, ast.BitAnd) else np.maximum
                return combine((yield left), (yield right))
            case ast.BoolOp(operator, operands):
                result = isinstance(operator, ast.And)
                combine = np.logical_and if result else np.logical_or
                for operand in operands:
                    result = combine(result, (yield from evaluate_number(operand)))
                return result * 1
            case ast.IfExp(condition, if_true, if_false):
                return np.where(
                    (yield from evaluate_number(condition)), (yield if_true), (yield if_false)
                )
            case ast.Compare(left, operators, comparators):
                result = np.True_
                for comparison in zip([left, *comparators], operators, comparators, strict=False):
                    result = result & (yield from self._evaluate_comparison(*comparison))
                return result * 1
            case ast.Call(ast.Name(name), arguments, []) if (name, len(arguments)) in _FUNCTIONS:
                values = []
                for argument in arguments:
                    values.append((yield from evaluate_number(argument)))
                return _FUNCTIONS[name, len(arguments)](*values)
        raise self._make_error(f"has {_format_node(node)}, which is not supported. {_GRAMMAR_HINT}")

    def _evaluate_number(self, node: ast.expr) -> _NodeEvaluation:
        if _is_text(value := (yield node)):
            raise self._make_error(
                f"computes with {_format_node(node)}, which is text. Compare it."
            )
        return value

    def _evaluate_comparison(
        self, left: ast.expr, operator: ast.cmpop, right: ast.expr
    ) -> _NodeEvaluation:
        if isinstance(operator, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
            is_member = np.False_
            for item in right.elts:
                is_member = is_member | (yield from self._evaluate_comparison(left, ast.Eq(), item))
            return is_member ^ isinstance(operator, ast.NotIn)
        if type(operator) not in COMPARISON_UFUNCS:
            raise self._make_error(f"has a comparison that is not supported. {_GRAMMAR_HINT}")
        first, second = (yield left), (yield right)
        if _is_text(first) != _is_text(second):
            text, other = (left, right) if _is_text(first) else (right, left)
            raise self._make_error(
                f"compares {_format_node(text)}, which is text, with {_format_node(other)}, which "
                "is a number. Quote text, and do not quote numbers."
            )
        if self._sort_keys is not None and _is_text(first):
            keys = self._sort_keys(left, right, not isinstance(operator, ast.Eq | ast.NotEq))
            if keys is not None:
                return COMPARISON_UFUNCS[type(operator)](*keys)
        return apply_ufunc(COMPARISON_UFUNCS[type(operator)], first, second)


def _find_condition_nodes(nodes: list[ast.AST]) -> set[ast.AST]:
    """Return the comparisons, and the nodes that combine them, given `nodes` with parents first.

    `a == 1 & b == 2` combines none, since & binds first.
    """
    conditions: set[ast.AST] = set()
    for node in reversed(nodes):
        match node:
            case ast.Compare() | ast.BoolOp():
                conditions.add(node)
            case ast.UnaryOp(ast.Invert(), operand) if operand in conditions:
                conditions.add(node)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right) if {left, right} <= conditions:
                conditions.add(node)
    return conditions


def _format_node(node: ast.expr) -> str:
    try:
        return ast.unparse(node)
    except RecursionError:
        return "a subexpression of several hundred terms"


def _is_text(values: Operand) -> bool:
    return np.asarray(values).dtype.kind in "OUT"
