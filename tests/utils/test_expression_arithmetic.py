"""Arithmetic in `Expression`: operators, integer overflow and long expressions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastirl import InputError
from fastirl.utils.expressions import Expression


def evaluate_expression(source, **columns):
    return Expression(source, "The expression")(columns.__getitem__)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
@pytest.mark.parametrize("source", ["x * x - 200 * x", lambda x: x * x - 200 * x])
def test_expression_narrow_integers_are_widened(source, dtype):
    assert_array_equal(evaluate_expression(source, x=np.array([1, 100], dtype)), [-199, -10_000])


@pytest.mark.parametrize("source", ["-x - y", lambda x, y: -x - y, lambda x, y: -(x + y)])
def test_expression_booleans_are_numbers(source):
    columns = {"x": np.array([True, True, False]), "y": np.array([True, False, False])}
    assert_array_equal(evaluate_expression(source, **columns), [-2, -1, 0])


def test_expression_integers_stay_exact_within_int64():
    column = np.array([2**62 + 1])
    assert evaluate_expression("(x + 2) % 10", x=column).item() == (2**62 + 3) % 10
    assert evaluate_expression("x + 0", x=np.array([2**63], np.uint64)).item() == 2.0**63


def test_function_columns_serve_as_indices_and_masks():
    table, flag = np.array([5, 6, 7]), np.array([True, False])
    result = evaluate_expression(lambda x, flag: table[x + 1] * ~flag, x=np.arange(2), flag=flag)
    assert type(result) is np.ndarray
    assert_array_equal(result, [0, 7])


def test_expression_remainder_of_overflowed_product_is_rejected():
    column = np.array([3_000_001])
    with pytest.raises(InputError, match="after each multiplication"):
        evaluate_expression("x * x * x % 1000", x=column)
    assert evaluate_expression("x * x % 1000 * x % 1000", x=column) == 3_000_001**3 % 1000


def test_expression_with_400_conditions_is_evaluated():
    column = np.array([0, 399, 400])
    disjunction = " | ".join(f"(x == {k})" for k in range(400))
    assert_array_equal(evaluate_expression(disjunction, x=column), [1, 1, 0])
    branches = "".join(f"{2 * k} if x == {k} else " for k in range(400)) + "-1"
    assert_array_equal(evaluate_expression(branches, x=column), [0, 798, -1])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("-(x == 1)", [0, -1, 0]),
        ("(x > 0) + (x > 1)", [0, 1, 2]),
        ("0 < x <= 1 or not name != 'c'", [0, 1, 1]),
        ("name not in ['a', 'b']", [0, 0, 1]),
        ("2 ** -x if x else max(x, 5) // 2", [2, 0.5, 0.25]),
        ("-x", [0, -1, -2]),
        (lambda x, scale=2: scale * x, [0, 2, 4]),
    ],
)
def test_expression_evaluates_operators_numerically(source, expected):
    columns = {"x": np.arange(3, dtype=np.uint8), "name": np.array(["a", "b", "c"], object)}
    assert Expression(source, "It").evaluate_column(columns.__getitem__, 3).tolist() == expected
