"""The exponent of a column in a product, with which a loaded model rescales a feature."""

import ast
import math


def find_exponent(node: ast.expr, names: set[str]) -> float:
    """Return p if `node` is x ** p times a function of others, where x has `names`; else NaN."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(name)]):
            return float(name in names)
        case ast.Call(ast.Name("I"), [operand]) | ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return find_exponent(operand, names)
        case ast.BinOp(left, ast.Mult(), right):
            return find_exponent(left, names) + find_exponent(right, names)
        case ast.BinOp(left, ast.Div(), right):
            return find_exponent(left, names) - find_exponent(right, names)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int() as exponent)):
            return find_exponent(left, names) * exponent
    children = (child for child in ast.walk(node) if isinstance(child, ast.Name | ast.Constant))
    used = {child.id if isinstance(child, ast.Name) else child.value for child in children}
    return math.nan if used & names else 0.0
