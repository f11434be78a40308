"""Spline and polynomial columns of a formula, computed from their names without `eval`."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
lazy from formulaic.transforms import TRANSFORMS

from fastirl.base.feature_basis import Basis
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import ColumnLookup, Expression

SPLINE_COLUMN_PATTERN = re.compile(r"((?:bs|cc|cr|cs|poly)\(.*\))\[(\d+)\]")
"""Matches the name of a column, such as `bs(x, df=3)[1]`: its call, and its key in the result."""

# Evaluation takes memory in proportion to a degree or a number of degrees of freedom.
_MAX_SIZE = 1000


class Spline:
    """A call such as `bs(x, df=3)` with literal options, and its parameters in `basis`."""

    def __init__(self, text: str, basis: Basis) -> None:
        self._text = text
        try:
            match ast.parse(text, mode="eval").body:
                case ast.Call(ast.Name(name), [argument, *arguments], keywords):
                    self._function = cast("Callable[..., object]", TRANSFORMS[name])
                    self._arguments = [*map(ast.literal_eval, arguments)]
                    self._options = {str(key.arg): ast.literal_eval(key.value) for key in keywords}
                case _:
                    raise ValueError("it is not one call")
            sizes = [*self._arguments, self._options.get("df"), self._options.get("degree")]
            if any(isinstance(size, int) and size > _MAX_SIZE for size in sizes):
                raise ValueError(f"its size is above {_MAX_SIZE}")
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{text} cannot be read: {error}") from None
        self.input = Expression(ast.unparse(argument), f"The input of {text}")
        self._state = {
            key: np.array(value) if isinstance(value, list) else value
            for key, value in basis.get(text, {}).items()
        }

    def compute_columns(self, lookup: ColumnLookup, row_count: int) -> dict[str, Array]:
        """Return the columns by their keys, for the state and action columns of `lookup`."""
        values = self.input.evaluate_column(lookup, row_count).astype(float)
        try:
            result = self._function(values, *self._arguments, _state=self._state, **self._options)
        except ValueError as error:
            raise InputError(
                f"{self._text} fails for inputs from {values.min():g} to {values.max():g}: {error}"
            ) from None
        items = (
            result.items() if isinstance(result, Mapping) else enumerate(np.asarray(result).T, 1)
        )
        return {str(key): np.asarray(column) for key, column in items}
