"""Re-evaluation of a spec's formula on the basis of a fit or of a pool of models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastirl.base.feature_basis import (
    Basis,
    UnrecordedBasis,
    attach_basis,
    find_basis_conflict,
    list_bases,
    merge_bases,
)
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.building.feature_input import FeatureInput
from fastirl.models.tabular.building.formulas import DesignRows, prepare_formula, tabulate_design
from fastirl.models.tabular.spec import FormulaSource, TabularSpec
from fastirl.models.tabular.state_columns import TransitionEntries
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
lazy from fastirl.formulas.design_matrix import (
    Formula,
    FormulaColumns,
    derive_common_basis,
)

_NO_FORMULA_REMEDY = (
    "A model that was loaded, or whose features were changed, has no formula to evaluate again. "
    "Build it with its constructor, and pass any changes to `counterfactual` along with `model`."
)


def rebase_spec(spec: TabularSpec, names: Iterable[object]) -> TabularSpec:
    """Return the spec on the basis that the fitted `names` carry; itself if it is already."""
    names, current_bases = list(names), list_bases(spec.names)
    bases = [
        basis
        for basis in list_bases(names)
        if all(basis is not current for current in current_bases)
    ]
    if (source := spec.formula) is None:
        for basis in bases:
            _check_fixed_basis(spec, basis)
        return spec
    fitted_basis = _resolve_bases(bases, source) if bases else source.basis
    fitted_names = {*map(str, names)}
    if fitted_names <= {*spec.names} and find_basis_conflict(source.basis, fitted_basis) is None:
        return spec
    return _evaluate_formula(spec, source, fitted_basis, fitted_names)


def unify_spec_bases(
    specs: Mapping[int, TabularSpec], model_names: Sequence[Sequence[str]]
) -> dict[int, TabularSpec]:
    """Return the specs to replace, so that a feature name has one meaning in a whole pool.

    `model_names` has the feature names of every model, and `specs` the tabular ones, by index.
    """
    sources = {index: spec.formula for index, spec in specs.items() if spec.formula is not None}
    fixed_bases = list_bases(
        name for index, names in enumerate(model_names) if index not in sources for name in names
    )
    fixed_basis = merge_bases(fixed_bases)
    if (key := _find_any_conflict(fixed_bases)) is not None:
        raise InputError(f"These models have different parameters for {key}. {_NO_FORMULA_REMEDY}")
    if any(isinstance(basis, UnrecordedBasis) for basis in fixed_bases):
        by_text = {source.text: source for source in sources.values() if source.basis}
        fixed_basis = merge_bases(
            [fixed_basis, *(_resolve_bases(fixed_bases, source) for source in by_text.values())]
        )
    formula_bases = [source.basis for source in sources.values()]
    if _find_any_conflict([fixed_basis, *formula_bases]) is None:
        return {}
    inputs = []
    for index, source in sources.items():
        formula, _, columns = _prepare_spec_formula(specs[index], source)
        inputs.append((formula, columns))
    basis = derive_common_basis(inputs, formula_bases, fixed_basis)
    return {
        index: _evaluate_formula(specs[index], source, basis, set())
        for index, source in sources.items()
    }


def _find_any_conflict(bases: Sequence[Basis | UnrecordedBasis]) -> str | None:
    """Return a key on which two of the recorded bases disagree, if there is one."""
    merged = merge_bases(bases)
    conflicts = (find_basis_conflict(basis, merged) for basis in bases if isinstance(basis, dict))
    return next(filter(None, conflicts), None)


def _resolve_bases(bases: Sequence[Basis | UnrecordedBasis], source: FormulaSource) -> Basis:
    """Return the union of `bases`, recovering each unrecorded one with the formula `source`."""
    resolved = [
        _recover_basis(basis, source) if isinstance(basis, UnrecordedBasis) else basis
        for basis in bases
    ]
    if (key := _find_any_conflict(resolved)) is not None:
        raise InputError(
            f"The coefficients were fitted on models with different parameters for {key}, so they "
            "have no single meaning. Build the models again, and fit again."
        )
    return merge_bases(resolved)


def _get_saved_spec(basis: UnrecordedBasis) -> TabularSpec:
    """Return the spec whose feature values reveal `basis`."""
    assert isinstance(basis.model, TabularSpec)  # only `restore_spec` creates unrecorded bases
    return basis.model


def _recover_basis(unrecorded: UnrecordedBasis, source: FormulaSource) -> Basis:
    """Return the basis that the formula derives from a saved spec, if it reproduces its values."""
    if not source.basis:
        return {}
    saved = _get_saved_spec(unrecorded)
    columns = replace(source.state_columns, space=saved.space)
    rebuilt = _evaluate_formula(saved, FormulaSource(source.text, columns, None, {}), {}, set())
    if (name := _find_different_feature(saved, rebuilt)) is not None:
        raise InputError(
            f"The fit was saved without the basis of feature {name!r}, and the formula "
            f"{source.text!r} does not reproduce its saved values. Build the fitted model again "
            "from its formula, and fit again."
        )
    return merge_bases(list_bases(rebuilt.names))


def _check_fixed_basis(spec: TabularSpec, fitted: Basis | UnrecordedBasis) -> None:
    """Raise if the `fitted` basis may differ from that of a spec without a formula."""
    for basis in list_bases(spec.names):
        if isinstance(fitted, UnrecordedBasis):
            key = _find_different_feature(spec, _get_saved_spec(fitted))
        elif isinstance(basis, UnrecordedBasis):
            key = next((key for key in fitted if any(key in name for name in spec.names)), None)
        else:
            key = find_basis_conflict(basis, fitted)
        if key is not None:
            raise InputError(f"This model's {key} is not on the fitted basis. {_NO_FORMULA_REMEDY}")


def _find_different_feature(spec: TabularSpec, other: TabularSpec) -> str | None:
    """Return a feature of both specs whose values differ at a pair that both allow."""
    states = other.space.states.find_indices(spec.space.states)
    actions = other.space.actions.find_indices(spec.space.actions)
    step_count = min(spec.space.shape[0], other.space.shape[0])

    def align_other(table: Array) -> Array:
        return table[:step_count][:, states][:, :, actions]

    is_common = spec.dynamics.is_allowed[:step_count] & align_other(other.dynamics.is_allowed)
    is_common = is_common & (states >= 0)[:, None] & (actions >= 0)
    other_indices = {name: index for index, name in enumerate(other.names)}
    for index, name in enumerate(spec.names):
        if name in other_indices:
            values = spec.export_feature(index)[:step_count]
            difference = np.abs(values - align_other(other.export_feature(other_indices[name])))
            differs = difference > 1e-9 * np.abs(values).max()
            if not is_common.any() or (is_common & differs).any():
                return name
    return None


def _prepare_spec_formula(
    spec: TabularSpec, source: FormulaSource
) -> tuple[Formula, DesignRows, FormulaColumns]:
    """Return the result of `prepare_formula` for the spec's transitions."""
    stored = spec.dynamics.transitions
    entries = TransitionEntries.from_matrix(
        to_scipy_csr(stored, len(spec.space.states)), is_time_varying=bool(stored.stride)
    )
    if spec.first_stage is not None:  # one entry for each term, as in `from_demonstrations`
        frequencies = spec.first_stage.frequencies
        entries = entries._replace(
            rows=entries.rows[frequencies.data_indices],
            next_states=entries.next_states[frequencies.data_indices],
            probabilities=frequencies.term_probabilities,
        )
    return prepare_formula(
        source.text, source.state_columns, source.transitions or entries, spec.dynamics.is_allowed
    )


def _evaluate_formula(
    spec: TabularSpec, source: FormulaSource, basis: Basis, fitted_names: set[str]
) -> TabularSpec:
    """Return the spec with the features of the formula on `basis`."""
    formula, rows, columns = _prepare_spec_formula(spec, source)
    design = formula.build_design(columns, basis)
    is_optional, required = design.is_zero, {*fitted_names, *spec.names}
    if design.constant_index is not None:
        is_optional[design.constant_index] = True
    selected = [
        index
        for index, name in enumerate(design.names)
        if name in required or not is_optional[index]
    ]
    evaluated = tabulate_design(design, rows, selected)

    feature_input = FeatureInput(evaluated.features, evaluated.names, spec.space)
    features, feature_offsets = feature_input.build_features(spec.dynamics)
    arrival_features = evaluated.index_arrival_features(feature_input.names)
    if (estimate := spec.first_stage) is not None:
        arrival_values = np.zeros((len(estimate.frequencies.data_indices), len(arrival_features)))
        for column, values in enumerate(evaluated.transition_values.values()):
            assert values is not None  # `from_demonstrations` rejects such features
            arrival_values[:, column] = values / spec.temperature
        frequencies = replace(
            estimate.frequencies,
            arrival_feature_indices=np.array(list(arrival_features), np.int64),
            arrival_feature_values=arrival_values,
        )
        estimate = estimate._replace(frequencies=frequencies)
    return replace(
        spec,
        features=features,
        feature_offsets=feature_offsets,
        names=attach_basis(feature_input.names, design.basis),
        arrival_features=arrival_features,
        formula=replace(source, basis=design.basis),
        first_stage=estimate,
    )
