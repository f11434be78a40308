"""Features that are written as text, over the columns of the state and of the action.

A saved file's formula is never evaluated, because that would run its code. A formula is therefore
translated to one arithmetic expression for each feature, which is interpreted, and is also much
faster for a single state. Only one with other functions stays a formula.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fastirl.base.feature_basis import Basis, attach_basis
from fastirl.data.feature_functions import validate_names
from fastirl.models.model_free.features import Features
from fastirl.models.model_free.splines import SPLINE_COLUMN_PATTERN, Spline
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
lazy from fastirl.formulas.design_matrix import Formula
lazy from fastirl.formulas.label_checks import check_compared_labels

_FACTOR_PATTERN = re.compile(r"(?:\[[^\]]*\]|[^:\[])+")
_LEVEL_PATTERN = re.compile(r"(?:C\((.+?)(?:, .*)?\)|(.+))\[(?:T\.)?(.*)\]")


@dataclass(frozen=True)
class Columns:
    """The names by which text refers to the state's columns and to the action's."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.state_names + self.action_names

    def split_arrays(self, states: Floats, actions: Array) -> dict[str, Array]:
        """Return the columns of (m, dim) `states` and (m, k) `actions`, by name."""
        return dict(zip(self.names, [*states.T, *actions.T], strict=True))


class ExpressionFunction:
    """A feature function with one expression for each feature. `basis` has any splines' knots."""

    def __init__(self, sources: Mapping[str, object], columns: Columns, basis: Basis) -> None:
        self.sources, self._columns = dict(sources), columns
        self._expressions = {
            name: Expression(source, f"The feature {name!r}") for name, source in sources.items()
        }
        self._splines: dict[str, Spline] = {}
        for name, expression in self._expressions.items():
            keys = []
            for key in expression.column_names:
                if (match := SPLINE_COLUMN_PATTERN.fullmatch(key)) and match[1] in basis:
                    spline = self._splines[match[1]] = Spline(match[1], basis)
                    keys += spline.input.column_names
                else:
                    keys.append(key)
            if unknown := [key for key in keys if key not in columns.names]:
                raise InputError(
                    f"The feature {name!r} uses {unknown[0]!r}, which is none of the columns "
                    f"{', '.join(columns.names)}. Correct it, or add that column to the state."
                )

    def __call__(self, states: Floats, actions: Array) -> dict[str, Array]:
        values = self._columns.split_arrays(states, actions)
        lookup = values.__getitem__
        for call, spline in self._splines.items():
            for key, column in spline.compute_columns(lookup, len(states)).items():
                values[f"{call}[{key}]"] = column
        return {
            name: expression.evaluate_column(lookup, len(states))
            for name, expression in self._expressions.items()
        }


@dataclass(frozen=True)
class FormulaFunction:
    """A feature function that evaluates a formula on its fitted basis."""

    text: str
    columns: Columns
    basis: Basis
    names: tuple[str, ...]

    def __call__(self, states: Floats, actions: Array) -> Floats:
        formula = Formula(self.text, self.columns.names)
        design = formula.build_design(self.columns.split_arrays(states, actions), self.basis)
        return design.select_features(self.names)


def compile_expressions(
    sources: Mapping[str, object], columns: Columns, actions: Array
) -> Features:
    """Return the features of a dict from name to expression, for the `actions`, (A, k)."""
    names = validate_names(sources)
    if actions.dtype == object:
        for name, source in sources.items():
            if isinstance(source, str):
                labels = {columns.action_names[0]: actions[:, 0]}
                check_compared_labels(source, f"The feature {name!r}", labels)
    return Features(
        ExpressionFunction(dict(zip(names, sources.values(), strict=True)), columns, {}), names
    )


def compile_formula(
    text: str, columns: Columns, states: Floats, actions: Array, *, has_constant: bool
) -> Features:
    """Return the features of a formula, whose parameters come from these (m, *) pairs."""
    formula, values = Formula(text, columns.names), columns.split_arrays(states, actions)
    formula.check_labels(
        {name: values[name] for name in columns.action_names if actions.dtype == object}
    )
    design = formula.build_design(values, {})
    is_kept = ~design.is_zero
    if design.constant_index is not None:
        is_kept[design.constant_index] = has_constant
    kept = validate_names(name for name, keep in zip(design.names, is_kept, strict=True) if keep)
    names, expected = attach_basis(kept, design.basis), design.select_features(kept)
    with suppress(InputError, KeyError):
        sources = {name: _translate_feature(name, design.basis, values) for name in kept}
        features = Features(ExpressionFunction(sources, columns, design.basis), names)
        if np.allclose(features.compute_table(states, actions).T, expected, 1e-12, 1e-12):
            return features
    return Features(FormulaFunction(text, columns, design.basis, kept), names)


def _translate_feature(name: str, basis: Basis, values: Mapping[str, Array]) -> str:
    """Return an expression for the formula's feature `name`. The caller verifies it."""
    if name == "constant":
        return "1"
    factors = []
    for factor in _FACTOR_PATTERN.findall(name):
        if SPLINE_COLUMN_PATTERN.fullmatch(factor):
            factors.append(f"`{factor}`")
            continue
        level = None
        if factor not in values and (match := _LEVEL_PATTERN.fullmatch(factor)):
            factor, level = match[1] or match[2], match[3]
            if factor in values and values[factor].dtype == object:
                level = repr(level)
        source = f"`{factor}`" if factor in values else factor
        for call, state in basis.items():
            if call.startswith(("center(", "scale(")) and call in source:
                shift, scale = state.get("center") or 0.0, state.get("scale") or 1.0
                source = source.replace(call, f"(({call[call.index('(') :]} - {shift}) / {scale})")
        source = re.sub(r"\bI\(", "(", source)
        factors.append(f"({source})" if level is None else f"(({source}) == {level})")
    return " * ".join(factors)
