"""Evaluation of a logit model's formula, on its own basis or on a fitted one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastirl.base.feature_basis import (
    Basis,
    attach_basis,
    find_basis_conflict,
    list_bases,
    merge_bases,
)
from fastirl.formulas.design_matrix import DesignMatrix, Formula, derive_common_basis
from fastirl.models.logit.spec import LogitSpec, allocate_features
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError

NO_FORMULA_REMEDY = (
    "A loaded model has no formula to evaluate. Build the model from its table with "
    "Logit.from_table, and pass that as `model`; in a command, give --demonstrations and --formula."
)


def evaluate_formula(
    spec: LogitSpec, basis: Basis, fitted_names: Sequence[str] | None = None
) -> LogitSpec:
    """Return the spec with the features of its formula on `basis`.

    They are the `fitted_names` that the formula gives, followed by any others that have an effect.
    """
    formula, inputs = _read_inputs(spec)
    if fitted_names is None:
        formula.check_labels({name: x for name, x in inputs.items() if _is_label(spec, name, x)})
    design = formula.build_design(inputs, basis)
    index_by_name = {name: index for index, name in enumerate(design.names)}
    names = [name for name in fitted_names or () if name in index_by_name]
    excluded = {*names, *_list_redundant_features(spec, formula, design, inputs)}
    is_zero = design.is_zero
    # An empty cell of an interaction between categories is no feature.
    names += [
        name
        for name, index in index_by_name.items()
        if name not in excluded and not (is_zero[index] and "[" in name)
    ]
    if not names:
        raise InputError(
            f"The formula {spec.formula!r} has no feature that differs between alternatives. Add "
            f"one, such as C({spec.sets.action_name})."
        )
    features = allocate_features(len(spec.sets.action_indices), len(names))
    design.write_features(names, features, spec.format_location)
    plain_columns = [
        name
        for name in names
        if name in inputs and sum(name in columns for columns in design.input_columns) == 1
    ]
    return replace(
        spec,
        features=features,
        names=attach_basis(names, design.basis),
        basis=design.basis,
        plain_columns=tuple(map(str, plain_columns)),
        exponents=_find_exponents(spec, formula, names, inputs.keys() - {*plain_columns}),
    )


def rebase_spec(spec: LogitSpec, names: Iterable[object]) -> LogitSpec:
    """Return the spec on the basis that the fitted `names` carry; itself if it is already."""
    names = list(names)
    basis, fitted_names = merge_bases(list_bases(names)), [*dict.fromkeys(map(str, names))]
    conflict = find_basis_conflict(spec.basis, basis)
    if conflict is None and (spec.formula is None or not basis or {*fitted_names} <= {*spec.names}):
        return spec
    if spec.formula is None:
        raise InputError(f"This model's {conflict} is not on the fitted basis. {NO_FORMULA_REMEDY}")
    return evaluate_formula(spec, basis, fitted_names)


def unify_spec_bases(
    specs: Mapping[int, LogitSpec], model_names: Sequence[Sequence[str]]
) -> dict[int, LogitSpec]:
    """Return the specs to replace, so that a feature name has one meaning in a whole pool.

    `model_names` has the feature names of every model, and `specs` the logit ones, by index.
    """
    bases = [merge_bases(list_bases(names)) for names in model_names]
    if not any(find_basis_conflict(basis, merge_bases(bases)) for basis in bases):
        return {}
    specs = {index: spec for index, spec in specs.items() if spec.formula is not None}
    fixed_bases = [basis for index, basis in enumerate(bases) if index not in specs]
    fixed_basis = merge_bases(fixed_bases)
    for basis in fixed_bases:
        if key := find_basis_conflict(basis, fixed_basis):
            raise InputError(
                f"These models have different parameters for {key}. Build each from its table."
            )
    inputs = [_read_inputs(spec) for spec in specs.values()]
    basis = derive_common_basis(inputs, [spec.basis for spec in specs.values()], fixed_basis)
    return {index: evaluate_formula(spec, basis, ()) for index, spec in specs.items()}


def list_input_columns(spec: LogitSpec) -> list[str]:
    """Return the columns that the spec's formula reads."""
    return list(_read_inputs(spec)[1])


def _read_inputs(spec: LogitSpec) -> tuple[Formula, dict[str, Array]]:
    assert spec.formula is not None
    formula = Formula(spec.formula, spec.columns.names)
    return formula, {name: spec.columns.read(name) for name in formula.input_columns}


def _is_label(spec: LogitSpec, name: str, values: Array) -> bool:
    return values.dtype == object or name == spec.sets.action_name


def _find_exponents(
    spec: LogitSpec, formula: Formula, names: Sequence[str], columns: Iterable[str]
) -> dict[str, Floats]:
    """Return `LogitSpec.exponents` for the features `names`."""
    exponents = {
        column: np.array([formula.find_exponent(name, column) for name in names], float)
        for column in sorted(columns)
        if not _is_label(spec, column, spec.columns.read(column))
    }
    return {column: values for column, values in exponents.items() if np.isfinite(values).all()}


def _list_redundant_features(
    spec: LogitSpec, formula: Formula, design: DesignMatrix, inputs: Mapping[str, Array]
) -> list[str]:
    """Return the features that formula syntax adds although they cancel within each case.

    These are the constant and, for a case-level x that interacts with the alternatives, its main
    effect and its interaction with the base action.
    """
    redundant, action_name = ["constant"], spec.sets.action_name
    interacted = set().union(*(columns for columns in design.input_columns if len(columns) > 1))
    case_level = {
        name for name in interacted if not spec.sets.find_varying_rows(inputs[name]).any()
    } - {action_name}
    base_markers = [
        f"{factor}[{entry['base']}]"
        for factor, entry in design.basis.items()
        if "base" in entry and formula.factor_inputs.get(factor) == {action_name}
    ]
    for name in design.names if case_level else ():
        columns = set().union(*(formula.factor_inputs[key] for key in formula.list_factors(name)))
        is_base = any(f":{marker}:" in f":{name}:" for marker in base_markers)
        if columns and columns - ({action_name} if is_base else set()) <= case_level:
            redundant.append(name)
    return redundant
