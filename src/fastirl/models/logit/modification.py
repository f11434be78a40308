"""A logit spec with edited columns or fewer alternatives."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastirl.formulas.label_checks import check_compared_labels
from fastirl.models.logit.spec import LogitSpec, allocate_features
from fastirl.utils.arrays import Array, compute_offsets, find_first_true
from fastirl.utils.exceptions import InputError, UnusedAttributeError
from fastirl.utils.expressions import Expression
from fastirl.utils.labels import Labels
lazy from fastirl.models.logit import features as formulas


def apply_changes(spec: LogitSpec, changes: Mapping[str, object]) -> LogitSpec:
    """Return the spec after the changes that `Logit.changed` documents."""
    for name in changes.keys() - {"columns", "available"}:
        raise InputError(
            f"A Logit model has no {name!r} to change. Change columns, available or theta, or "
            "build the model of another table and pass it as `model`."
        )
    if (columns := changes.get("columns")) is not None:
        spec = _edit_columns(spec, columns)
    if (available := changes.get("available")) is not None:
        spec = _restrict_alternatives(spec, available)
    return spec


def scale_attribute(spec: LogitSpec, name: str, action: int, factor: float) -> LogitSpec:
    """Return the spec with the column `name` times `factor` for the action at one index."""
    values = _read_attribute(spec, name)
    if not spec.sets.find_varying_rows(values).any():
        raise InputError(
            f"{name} is equal for all alternatives of a case, so it cannot rise for only one. "
            "Omit `changed`."
        )
    factors = np.where(spec.sets.action_indices == action, factor, 1.0)
    return _replace_attribute(spec, name, values * factors)


def scale_case_column(spec: LogitSpec, name: str, factor: float) -> LogitSpec | None:
    """Return the spec with the column `name` times `factor`; None if it varies within a case."""
    values = _read_attribute(spec, name)
    if spec.sets.find_varying_rows(values).any():
        return None
    return _replace_attribute(spec, name, values * factor)


def _read_attribute(spec: LogitSpec, name: str) -> Array:
    _check_editable(spec, name, "attribute is")
    if (values := spec.columns.read(name)).dtype == object:
        raise InputError(f"The column {name!r} holds labels. Give a numeric attribute.")
    return values


def _replace_attribute(spec: LogitSpec, name: str, values: Array) -> LogitSpec:
    if (scaled := _replace_columns(spec, {name: values})).names != spec.names:
        raise InputError(
            f"The formula treats {name} as categories, so it has no elasticity. Use "
            "`counterfactual`."
        )
    return scaled


def _check_editable(spec: LogitSpec, name: object, prefix: str) -> None:
    inputs = [*spec.plain_columns, *spec.exponents]
    inputs = inputs if spec.formula is None else formulas.list_input_columns(spec)
    if name == spec.sets.action_name:
        raise InputError(f"{prefix} {name!r}, the action. Use `available`, or `model`.")
    if name not in inputs and spec.formula is None:
        raise InputError(f"{prefix} {name!r}. {formulas.NO_FORMULA_REMEDY}")
    if name not in inputs:
        raise UnusedAttributeError(
            f"{prefix} {name!r}, which the formula does not use."
            f"{Labels(inputs).format_suggestion(name)} It uses {', '.join(inputs)}.",
            name,
        )


def _edit_columns(spec: LogitSpec, edits: object) -> LogitSpec:
    if not isinstance(edits, Mapping):
        raise InputError(
            "columns must be a dict from column to expression, such as {'cost': 'cost * 1.1'}."
        )
    for name in edits:
        _check_editable(spec, name, "columns edits")
    # Every expression reads the columns as they were before any edit.
    edited = {str(name): _evaluate_edit(spec, str(name), edit) for name, edit in edits.items()}
    return _replace_columns(spec, edited)


def _replace_columns(spec: LogitSpec, edited: dict[str, Array]) -> LogitSpec:
    columns = replace(spec.columns, arrays=spec.columns.arrays | edited)
    if spec.formula is not None:
        return formulas.evaluate_formula(replace(spec, columns=columns), spec.basis, spec.names)
    features = allocate_features(len(spec.features), len(spec.names))
    features[:] = spec.features
    for name, values in edited.items():
        if name in spec.plain_columns:
            features[:, spec.names.index(name)] = values
            continue
        current, find_varying_rows = spec.columns.read(name), spec.sets.find_varying_rows
        if find_varying_rows(values).any() and not find_varying_rows(current).any():
            # The features that cancelled within each case were not fitted.
            raise InputError(
                f"The new {name} differs between the alternatives of a case, but the fitted one "
                f"does not. {formulas.NO_FORMULA_REMEDY}"
            )
        with np.errstate(all="ignore"):
            ratios = np.where(values == current, 1.0, values / current)
            features[:, : len(spec.names)] *= ratios[:, None] ** spec.exponents[name]
        if not np.isfinite(features).all():
            row, _ = find_first_true(~np.isfinite(features))
            raise InputError(
                f"In {spec.format_location(row)}, {name} changes from {current[row]:g} to "
                f"{values[row]:g}. {formulas.NO_FORMULA_REMEDY}"
            )
    return replace(spec, columns=columns, features=features)


def _evaluate_edit(spec: LogitSpec, name: str, edit: object) -> Array:
    """Return a column's new values, from an expression, a number, an array or a dict by action."""
    current, sets, description = spec.columns.read(name), spec.sets, f"The new {name}"
    if isinstance(edit, Mapping):
        indices = sets.actions.require_indices(
            list(edit),
            lambda label: f"{description} names {label!r}, not an action.",
            "Correct it.",
        )
        values = current
        for index, source in zip(indices, edit.values(), strict=True):
            is_edited = sets.action_indices == index
            values = np.where(is_edited, _evaluate_source(spec, source, name), values)
    else:
        values = _evaluate_source(spec, edit, name)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        (row,) = find_first_true(~np.isfinite(values))
        raise InputError(
            f"In {spec.format_location(row)}, the new {name} is {values[row]}. Make it finite or, "
            "to remove the alternative, use `available`."
        )
    return values


def _evaluate_source(spec: LogitSpec, source: object, name: str) -> Array:
    current, description = spec.columns.read(name), f"The new {name}"
    if isinstance(source, str) or callable(source):
        source = _parse_expression(spec, source, description)(spec.columns.read)
    elif np.ndim(np.asarray(source)) and spec.columns.rows is not None:
        raise InputError(
            f"{description} is an array, but the model has sorted or excluded the table's rows. "
            "Give an expression, or build the model of the edited table and pass it as `model`."
        )
    values, is_text = np.asarray(source), current.dtype == object
    if values.shape not in ((), current.shape) or (values.dtype.kind in "OUT") != is_text:
        kind = "a label in quotes" if is_text else "a number"
        raise InputError(f"{description} must give {kind} for each of {len(current):,} rows.")
    return np.broadcast_to(values.astype(object if is_text else float), current.shape)


def _parse_expression(spec: LogitSpec, source: object, description: str) -> Expression:
    expression = Expression(source, description)
    columns = {name: spec.columns.read(name) for name in expression.column_names}
    labels = {
        name: values
        for name, values in columns.items()
        if values.dtype == object or name == spec.sets.action_name
    }
    check_compared_labels(source, description, labels)
    return expression


def _restrict_alternatives(spec: LogitSpec, condition: object) -> LogitSpec:
    sets = spec.sets
    if not (isinstance(condition, str) or callable(condition)):
        raise InputError(f"available must be a condition, such as \"{sets.action_name} != 'bus'\".")
    expression = _parse_expression(spec, condition, "available")
    rows = np.flatnonzero(expression.evaluate_mask(spec.columns.read, len(spec.features)))
    sizes = np.bincount(sets.case_indices[rows], minlength=len(sets.cases))
    if not sizes.all():
        raise InputError(
            f"available leaves no alternative in case {sets.cases[sizes.argmin()]!r}. Keep one, "
            "or exclude such cases from the table."
        )
    features = allocate_features(len(rows), len(spec.names))
    spec.features.take(rows, axis=0, out=features)
    sets = replace(sets, offsets=compute_offsets(sizes), action_indices=sets.action_indices[rows])
    columns = spec.columns.select_rows(rows)
    return replace(spec, sets=sets, chosen_rows=None, columns=columns, features=features)
