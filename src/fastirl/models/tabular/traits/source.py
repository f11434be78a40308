"""Evaluation of a formula or of expressions that read traits, in given states."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, override

import numpy as np
from scipy import sparse

from fastirl.base.feature_basis import Basis
from fastirl.data.covariates import Covariates
from fastirl.formulas.exponents import find_exponent
from fastirl.formulas.label_checks import check_compared_labels
from fastirl.models.tabular.building.formulas import (
    DeferredFeatures,
    DesignRows,
    EvaluatedFeatures,
    evaluate_features,
    list_formula_columns,
    select_design_columns,
    tabulate_design,
)
from fastirl.models.tabular.state_columns import (
    StateColumns,
    TransitionEntries,
    is_expression,
    make_column_lookup,
)
from fastirl.utils.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    compute_offsets,
    concatenate_ranges,
    find_first_true,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.labels import to_python_label
from fastirl.utils.typing import Label
lazy from fastirl.formulas.design_matrix import Formula

# A formula's basis is derived from all combinations of pairs and traits up to this many rows.
_MAX_BASIS_ROWS = 50_000
# Stand-ins for traits whose values are not known when the model is built.
_PROBE_VALUES = np.array([1.0, 2.0, 3.5, 6.0])


class FeatureBlock(NamedTuple):
    """The k trait features of one value of the traits, in the user's units."""

    states: Ints
    """(m,): ascending."""
    values: Floats
    """(m, T or 1, A, k)."""

    def select_states(self, states: Ints) -> Floats | None:
        """Return the values in `states`; None if the block lacks one of them."""
        if states is self.states:
            return self.values
        positions = np.minimum(np.searchsorted(self.states, states), len(self.states) - 1)
        return self.values[positions] if (self.states[positions] == states).all() else None


@dataclass(eq=False)
class TraitSource(DeferredFeatures):
    """The user's formula or expressions. `evaluate` binds them to a model's pairs."""

    features: str | Mapping[str, object]
    trait_names: tuple[str, ...]
    sample: Covariates | None
    """The traits of the people from whom the formula derives its basis, if they are known."""
    basis: Basis = field(default_factory=dict)
    """Parameters to adopt; `evaluate` adds those that it derives."""
    names: list[str] = field(default_factory=list)
    """The k features that depend on traits."""
    rows: DesignRows = field(init=False)
    is_used: Bools = field(init=False)
    inputs: set[str] = field(default_factory=set)
    """The columns that those features read."""
    powers: dict[str, Ints] = field(default_factory=dict)
    """For each trait that occurs only as a factor of products, its exponents, (k,)."""

    @override
    def evaluate(
        self, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
    ) -> EvaluatedFeatures:
        """Return all features, with 0 for those that depend on traits."""
        if isinstance(self.features, str):
            evaluated = self._evaluate_formula(self.features, columns, transitions, is_used)
        else:
            expressions = {
                name: columns.parse_expression(source, f"Feature {name!r}")
                for name, source in self.features.items()
                if is_expression(source)
            }
            for name, expression in expressions.items():
                if {*expression.column_names} & {*self.trait_names}:
                    check_compared_labels(expression.source, expression.description, self._labels)
                    self.names.append(name)
                    self.inputs.update(expression.column_names)
            for trait in self.trait_names:
                self._store_powers(
                    trait, [_find_exponent(expressions[name], trait) for name in self.names]
                )
            zeros = dict.fromkeys(self.names, np.zeros(len(columns.space.states)))
            evaluated = evaluate_features({**self.features, **zeros}, columns, transitions, is_used)
        if unused := [name for name in self.trait_names if name not in self.inputs]:
            raise InputError(f"No feature uses the trait {unused[0]!r}. Use it, or remove it.")
        self.rows, self.is_used = DesignRows(columns, transitions, is_used, self.inputs), is_used
        return evaluated

    def compute_blocks(self, traits: Covariates, state_lists: Sequence[Ints]) -> list[FeatureBlock]:
        """Return the features for each row of `traits`, in that row's states."""
        rows, states = self.rows, np.concatenate(state_lists)
        step_count, state_count, action_count = rows.shape
        steps, row_states, actions = np.unravel_index(rows.flat_indices, rows.shape)
        counts = np.bincount(row_states, minlength=state_count)
        order = np.argsort(row_states, kind="stable")
        selected = order[concatenate_ranges(compute_offsets(counts)[states], counts[states])]
        slots = np.arange(len(states)).repeat(counts[states])
        groups = np.arange(len(state_lists)).repeat([*map(len, state_lists)])[slots]
        lookup = rows.make_lookup("A feature")
        inputs = {name: lookup(name)[selected] for name in self.inputs - {*self.trait_names}}
        inputs |= {name: traits[name][groups] for name in self.trait_names}

        def format_row(row: int) -> str:
            index = steps[selected[row]], row_states[selected[row]], actions[selected[row]]
            pair = rows.state_columns.space.format_location(rows.shape, index)
            return f"{pair}, with {format_traits({name: inputs[name][row] for name in traits})}"

        cells = (slots * step_count + steps[selected]) * action_count + actions[selected]
        expectation = sparse.csc_array(
            (rows.expectation_matrix.data[selected], cells, np.arange(len(cells) + 1)),
            (len(states) * step_count * action_count, len(cells)),
        )
        values = expectation @ self._evaluate_rows(inputs, len(cells), format_row)
        values = values.reshape(len(states), step_count, action_count, len(self.names))
        boundaries = np.cumsum([*map(len, state_lists)])[:-1]
        return [*map(FeatureBlock, state_lists, np.split(values, boundaries), strict=True)]

    def _evaluate_rows(
        self, inputs: Mapping[str, Array], row_count: int, format_row: Callable[[int], str]
    ) -> Floats:
        if isinstance(self.features, str):
            # The factors without traits do not matter here, so any of their values will do.
            constants = {name: x[:1].repeat(row_count) for name, x in self._base_inputs.items()}
            design = self._formula.build_design({**constants, **inputs}, self.basis)
            others = [name for name in self._all_names if name not in self.names]
            return design.select_features(self.names, format_row, ignored=others)
        expressions = [Expression(self.features[name], f"Feature {name!r}") for name in self.names]
        lookup = make_column_lookup(inputs, "A feature")
        values = np.array([e.evaluate_column(lookup, row_count) for e in expressions], float).T
        if not np.isfinite(values).all():
            row, index = find_first_true(~np.isfinite(values))
            raise InputError(
                f"Feature {self.names[index]!r} is {values[row, index]} at {format_row(row)}. "
                "Write it so that it is finite wherever the action is allowed."
            )
        return values

    def _store_powers(self, trait: str, exponents: list[float]) -> None:
        if all(exponent >= 0 for exponent in exponents):  # false for NaN
            self.powers[trait] = np.array(exponents, np.int64)

    @property
    def _labels(self) -> Covariates:
        return {name: x for name, x in (self.sample or {}).items() if x.dtype == object}

    def _evaluate_formula(
        self, text: str, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
    ) -> EvaluatedFeatures:
        trait_names = {*self.trait_names}
        formula = Formula(text, [*list_formula_columns(columns, transitions), *self.trait_names])
        formula.check_labels({**columns.label_values, **self._labels})
        rows = DesignRows(columns, transitions, is_used, formula.input_columns)
        lookup = rows.make_lookup("The formula")
        base = {name: lookup(name) for name in formula.input_columns if name not in trait_names}
        sample = self.sample or dict.fromkeys(trait_names, _PROBE_VALUES)
        basis, is_rebased = dict(self.basis), bool(self.basis)
        for name, inputs in formula.factor_inputs.items():
            if inputs <= trait_names or not inputs & trait_names:
                formula.evaluate_factor(name, sample if inputs <= trait_names else base, basis)

        # The first rows list each pair once, and the others complete the combinations.
        pair_count, person_count = len(rows.flat_indices), len(sample[self.trait_names[0]])
        row_count = max(min(pair_count * person_count, _MAX_BASIS_ROWS), pair_count, person_count)
        indices = np.arange(row_count)
        people = (indices + indices // np.lcm(pair_count, person_count)) % person_count
        crossed = {name: values[indices % pair_count] for name, values in base.items()}
        crossed |= {name: values[people] for name, values in sample.items()}
        design = formula.build_design(crossed, basis)
        self.basis, self._formula, self._base_inputs = design.basis, formula, base
        for name, inputs in formula.factor_inputs.items():
            keys = {name, *formula.list_calls(name)} & self.basis.keys()
            if self.sample is None and keys and inputs & trait_names:
                raise InputError(
                    f"The formula's {name} depends on which values the traits take. Give them: "
                    "traits={name: values}, or the demonstrations as `traits`."
                )
        has_traits = np.array([bool(inputs & trait_names) for inputs in design.input_columns])
        self._all_names = design.names
        for index in np.flatnonzero(has_traits):
            self.names.append(design.names[index])
            self.inputs.update(design.input_columns[index])
        for trait in trait_names - self._labels.keys() - self.basis.keys():
            self._store_powers(trait, [formula.find_exponent(name, trait) for name in self.names])
        selected = select_design_columns(design, rows, ~(has_traits | is_rebased))
        matrix = design.matrix[:pair_count].tocsc()
        matrix.data[has_traits.repeat(np.diff(matrix.indptr))] = 0.0
        inputs = [set() if inputs & trait_names else inputs for inputs in design.input_columns]
        return tabulate_design(replace(design, values=matrix, input_columns=inputs), rows, selected)


def _find_exponent(expression: Expression, name: str) -> float:
    """Return the exponent of a column in a product; NaN if it occurs in any other way."""
    if name not in expression.column_names:
        return 0
    try:
        return find_exponent(ast.parse(str(expression.source).strip(), mode="eval").body, {name})
    except SyntaxError:  # a function, or a name in backticks
        return np.nan


def format_traits(values: Mapping[str, Label]) -> str:
    """Return one value of the traits, for a message."""
    return ", ".join(f"{name} {to_python_label(value)!r}" for name, value in values.items())
