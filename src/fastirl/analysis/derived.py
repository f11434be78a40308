"""`Fit.derived`: estimates and intervals for functions of the coefficients."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from fastirl.analysis.propagation import (
    ThetaSampler,
    build_result_columns,
    format_remarks,
    propagate_fit_covariance,
)
from fastirl.base.model import Model
from fastirl.base.prediction import Outcomes, Prediction
from fastirl.inference.delta_method import compute_confidence_interval
from fastirl.inference.fit_state import FitState
from fastirl.inference.intervals import compute_critical_value
from fastirl.utils.arrays import Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression

type DerivedFunction = Callable[[pd.Series], object]
"""Maps theta to a number, or to a dict, Series or list of numbers."""
type DerivedFunctions = DerivedFunction | str | Mapping[str, DerivedFunction | str]


def compute_derived_quantities(
    fit: FitState, function: DerivedFunctions, level: float, draws: int | None, seed: int
) -> pd.DataFrame:
    """Return one row for each value of `function`, or of each function in a dict."""
    functions = _validate_functions(function)
    sampler = ThetaSampler.from_options(draws, seed)
    return pd.concat([_tabulate_function(fit, *item, level, sampler) for item in functions])


def compile_theta_expression(text: str) -> DerivedFunction:
    """Return an expression in the coefficients' names as a function of their Series."""
    expression = Expression(text, "The function")

    def evaluate_expression(theta: pd.Series) -> object:
        for name in set(expression.column_names) - set(theta.index):
            raise _make_unknown_name_error(name, theta.index)
        return expression(lambda name: np.asarray(theta[name]))

    return evaluate_expression


def _validate_functions(function: Any) -> list[tuple[str | None, DerivedFunction]]:
    """Return the user's functions with their names, which are None for a bare callable."""
    if not isinstance(function, Mapping):
        function = {function if isinstance(function, str) else None: function}
    functions = [
        (name, compile_theta_expression(value) if isinstance(value, str) else value)
        for name, value in function.items()
    ]
    if not functions or not all(callable(value) for _, value in functions):
        raise InputError(
            "Give a function of the coefficients, such as `lambda theta: theta['a'] / theta['b']`, "
            "an expression such as 'a / b', or a dict from name to either."
        )
    return functions


def _make_unknown_name_error(name: object, names: Iterable[str]) -> InputError:
    return InputError(
        f"The function looks up {name!r}, but the coefficients are {', '.join(names)}."
    )


def _tabulate_function(
    fit: FitState,
    name: str | None,
    function: DerivedFunction,
    level: float,
    sampler: ThetaSampler | None,
) -> pd.DataFrame:
    """Return the rows of one function."""
    index = fit.theta.index
    critical_value = compute_critical_value(level, fit.uncertainty.degrees_of_freedom)

    def compute_values(theta: Floats) -> Floats:
        return _flatten_output(function(pd.Series(theta, index, copy=True)))

    with np.errstate(all="ignore"):
        try:
            output = function(fit.theta)
        except KeyError as error:
            raise _make_unknown_name_error(error.args[0], index) from error
        except AttributeError as error:
            if isinstance(error.obj, pd.Series):
                raise _make_unknown_name_error(error.name, index) from error
            raise
        labels, values = _build_row_index(name, output), _flatten_output(output)
        solved_models = _solve_for_feature_scales(fit.reward_fit)
        result = propagate_fit_covariance(fit, compute_values, solved_models, values=values)
        errors = result.standard_errors
        is_invalid = ~result.is_undetermined & ~(np.isfinite(values) & ~np.isnan(errors))
        if is_invalid.any():
            raise InputError(
                f"The function has no finite value for {labels[find_first_true(is_invalid)[0]]!r} "
                "at or near the estimate. Check it for a division by zero or the logarithm of a "
                "negative number."
            )
        lower, upper = compute_confidence_interval(values, errors, critical_value, "real")
        if sampler is not None:
            lower, upper = sampler.compute_percentile_interval(fit, compute_values, result, level)
    remarks = np.asarray(format_remarks(fit, result))
    return pd.DataFrame(build_result_columns(result, lower, upper) | {"remark": remarks}, labels)


def _solve_for_feature_scales(fit: FitState) -> list[tuple[Model, Outcomes]]:
    """Return the fitted model's outcomes, if they are needed to scale unidentified features."""
    has_null_space = fit.estimate.rank_analysis.null_space.size
    if has_null_space and (prediction := fit.model.get_capability(Prediction)):
        with suppress(InputError):  # states that the data never reach may have no finite value
            return [(fit.model, prediction.compute_outcomes(fit.estimate.theta))]
    return []


def _flatten_output(output: object) -> Floats:
    """Return the output of a user's function as a vector."""
    values = list(output.values()) if isinstance(output, Mapping) else output
    if values is None:
        raise InputError("The function returned None. Return one or more numbers.")
    return validate_numeric(values, "The function's output").astype(float).ravel()


def _build_row_index(name: str | None, output: Any) -> pd.Index:
    """Return a label for each value in the output of a user's function."""
    if isinstance(output, Mapping | pd.Series):
        keys = pd.Index(list(output)) if isinstance(output, Mapping) else output.index
    elif np.ndim(output):
        keys = pd.RangeIndex(np.size(output))
    else:
        return pd.Index(["value" if name is None else name])
    return keys if name is None else pd.Index([f"{name}[{key}]" for key in keys])
