"""The tables of `Fit.predict`, `Fit.rewards` and `Fit.choices`, in the user's labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fastirl.analysis.propagation import (
    adopt_estimated_discount,
    compute_first_stage_factor,
    iter_joint_deviations,
    propagate_fit_covariance,
    replace_estimated_discount,
)
from fastirl.base.behavior import check_model
from fastirl.base.error_sources import CountPerturbation
from fastirl.base.latent_types import LatentTypes
from fastirl.base.model import Model
from fastirl.base.prediction import ChoiceCounting, Modification, Outcomes, Prediction
from fastirl.demonstrations import Demonstrations, validate_model_demonstrations
from fastirl.inference.delta_method import compute_confidence_interval
from fastirl.inference.fit_state import FitState
from fastirl.inference.intervals import compute_critical_value
from fastirl.utils.arrays import Floats, Ints, validate_option
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

USE_ARRAYS_HINT = "Use the arrays of `solution`, which have no labels or intervals."
_FILE_OPTIONS = frozenset({"encoding", "decimal"})
_COLUMNS = frozendict(rewards="reward", flows="flow", turn_flows="flow", select_link_flows="flow")


def build_prediction_table(
    fit: FitState,
    name: str,
    column: str,
    level: float,
    *,
    intervals: bool,
    model: Model | None = None,
    predict: Callable[[Model, Floats], Outcomes] | None = None,
) -> pd.DataFrame:
    """Return the table `name` of `model`, by default the fitted one, with values in `column`.

    `predict` replaces `compute_outcomes`, for a table that is derived from the model's own.
    """
    predict, is_fitted_model = predict or compute_outcomes, model is None or model is fit.model
    model = (model or fit.model).with_observed_start(fit.demonstrations)
    outcomes = predict(model, fit.estimate.theta)
    check_table_exists(name, outcomes, model)
    values = outcomes.compute_values(name)
    check_memory(100 * len(values), f"A table of {len(values):,} rows", USE_ARRAYS_HINT)
    columns = {**outcomes.get_keys(name), column: values}
    if intervals:
        critical_value = compute_critical_value(level, fit.uncertainty.degrees_of_freedom)
        deviations = None
        joint_factor = compute_first_stage_factor(fit)
        if joint_factor and (perturbation := model.get_capability(CountPerturbation)):
            perturb_counts = perturbation.make_count_perturbation(fit.model)

            def compute_perturbed_values(theta: Floats, counts: Floats) -> Floats:
                return predict(perturb_counts(counts), theta).compute_values(name)

            deviations = iter_joint_deviations(fit, joint_factor, compute_perturbed_values, values)

        def compute_values(theta: Floats, discount: float | None = None) -> Floats:
            perturbed_model = replace_estimated_discount(fit, model, discount)
            return predict(perturbed_model, theta).compute_values(name)

        errors = propagate_fit_covariance(
            fit,
            compute_values,
            [(model, outcomes)],
            values=values,
            jvp=outcomes.get_jvp(name),
            deviations=deviations,
            is_table=True,
        ).standard_errors
        is_model_based = fit.covariance_options.is_model_based
        if (
            not is_model_based
            and (extra := outcomes.compute_first_stage_variances(name)) is not None
        ):
            errors = np.sqrt(errors**2 + extra)
        # The errors of theta already include the approximation of the fitted model.
        if not is_fitted_model and (alternatives := outcomes.build_alternatives()):
            other_values = [other.compute_values(name) for other in alternatives]
            errors = add_approximation_error(errors, values, other_values)
        lower, upper = compute_confidence_interval(
            values, errors, critical_value, outcomes.ranges[name]
        )
        columns |= {"se": errors, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, copy=False)


def add_approximation_error(errors: Floats, values: Floats, other_values: list[Floats]) -> Floats:
    """Return standard `errors` with the largest change in `values` under other approximations."""
    differences = np.abs(np.subtract(other_values, values)).max(axis=0)
    return np.hypot(errors, np.where(np.isnan(differences), np.inf, differences))


def predict_table(
    fit: FitState,
    name: str | None,
    model: Model | None,
    start: object,
    options: Mapping[str, object],
    level: float,
    *,
    intervals: bool,
) -> pd.DataFrame:
    """Implement `Fit.predict`, which documents the arguments."""
    model = fit.model if model is None else align_features(fit, model)
    if start is not None:
        model = replace_start(model, start, options)
        options = {key: options[key] for key in options.keys() - _FILE_OPTIONS}
    table = name or model.tags.prediction_table
    column = model.tags.prediction_column if table == "policy" else _COLUMNS.get(table, "estimate")

    def predict(model: Model, theta: Floats) -> Outcomes:
        outcomes = compute_outcomes(model, theta)
        check_table_exists(table, outcomes, model)
        return outcomes.with_options(table, options)

    return build_prediction_table(
        fit, table, column, level, intervals=intervals, model=model, predict=predict
    )


def align_features(fit: FitState, model: Model) -> Model:
    """Return the user's `model` on the fitted basis, and with the fitted start if it has none."""
    check_model(model)
    model = adopt_estimated_discount(fit, model)
    fitted = fit.model.with_observed_start(fit.demonstrations)
    if types := fit.model.get_capability(LatentTypes):
        if types.is_exchangeable and not model.get_capability(LatentTypes):
            model = types.pool.with_models([model] * len(types.pool.models))
        model = model.adopt_basis(fitted.names)
        model = model.with_start_of(fitted, fit.demonstrations)  # names the shares' features
    else:
        model = model.adopt_basis(fitted.names)
    if model.names != fitted.names:
        raise InputError(
            f"model has the features {', '.join(model.names)}, but the fit has "
            f"{', '.join(fitted.names)}. Build it with the fitted features, in that order; a new "
            "feature needs a coefficient, as in `counterfactual(model=..., theta=...)`."
        )
    return model.with_start_of(fitted, fit.demonstrations)


def build_choice_table(
    fit: FitState, demonstrations: Demonstrations | None, by: str | Sequence[str] | None
) -> pd.DataFrame:
    """Return the observed and predicted share of each choice, grouped by the columns `by`."""
    counting = fit.model.require_capability(ChoiceCounting)
    data = fit.demonstrations if demonstrations is None else demonstrations
    if isinstance(data, str | list | tuple) and all(isinstance(item, str) for item in data):
        raise InputError(f"demonstrations is {data!r}. To group the rows, write by={data!r}.")
    data = validate_model_demonstrations(fit.model, data).inherit_options(fit.demonstrations)
    keys, observed, expected = counting.count_choices(data, fit.estimate.theta)
    *context_columns, choice_column = keys
    requested = context_columns[-1:] if by is None else [by] if isinstance(by, str) else list(by)
    group_columns = [
        validate_option(name, "by", tuple(context_columns)) for name in dict.fromkeys(requested)
    ]
    group_indices = factorize_rows([keys[name] for name in group_columns], len(observed))
    row_indices = factorize_rows([group_indices, keys[choice_column]], len(observed))
    representatives = np.empty(row_indices.max() + 1, np.int64)
    representatives[row_indices] = np.arange(len(row_indices))
    decision_counts = np.bincount(group_indices, observed)[group_indices[representatives]]
    choice_counts = np.bincount(row_indices, observed)
    return pd.DataFrame(
        {name: np.asarray(keys[name])[representatives] for name in (*group_columns, choice_column)}
        | {
            "decisions": decision_counts,
            "count": choice_counts,
            "observed": choice_counts / decision_counts,
            "predicted": np.bincount(row_indices, expected) / decision_counts,
        }
    )


def compute_outcomes(model: Model, theta: Floats) -> Outcomes:
    """Return the model's predictions at `theta`, (d,), or raise `InputError` if it has none."""
    return model.require_capability(Prediction).compute_outcomes(theta)


def replace_start(model: Model, start: object, options: Mapping[str, object]) -> Model:
    """Return `model` with `start`, which may be a file that some of `options` describe."""
    file_options = {key: options[key] for key in options.keys() & _FILE_OPTIONS}
    return model.require_capability(Modification).changed(start=start, **file_options)


def check_table_exists(name: str, outcomes: Outcomes, model: Model) -> None:
    """Raise `InputError` unless the `outcomes` of `model` have the table `name`."""
    if name not in outcomes.ranges:
        raise InputError(
            f"A {type(model).__name__} model has no table {name!r}. It has "
            f"{', '.join(map(repr, outcomes.ranges))}."
        )


def factorize_rows(columns: Iterable[ArrayLike], row_count: int) -> Ints:
    """Return a code from 0 for each distinct row of the columns, (row_count,), in label order.

    Integers are ordered by value. Other labels need not be comparable, so by first appearance.
    """
    codes = np.zeros(row_count, np.int64)
    for column in map(np.asarray, columns):
        column_codes, labels = pd.factorize(column, sort=column.dtype.kind in "iu")
        codes = codes * len(labels) + column_codes
        if codes.max() < 8 * row_count:
            codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        else:
            codes = np.unique(codes, return_inverse=True)[1]
    return codes
