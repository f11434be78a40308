"""Evaluation of features that are a formula, or named expressions, over `StateColumns`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.models.tabular.spec import FormulaSource
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries, is_expression
from fastirl.utils import memory
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import ColumnLookup
lazy from fastirl.formulas.design_matrix import DesignMatrix, Formula

_REWARD_COLUMN = "reward"
# A design matrix with at least this many columns, and a lower density than this, stays sparse.
_MIN_SPARSE_FEATURES = 32
_MAX_SPARSE_DENSITY = 0.1


@dataclass
class EvaluatedFeatures:
    """The reward arguments of `build_spec`, and the features' dependence on the next state.

    The user's arrays pass through unvalidated.
    """

    features: Any
    names: list[str] | None = None
    on_arrival: Sequence[Any] = ()
    offset: Any = None
    reference: Any = None
    transition_values: dict[str, Floats | None] = field(default_factory=dict)
    """For each feature of the next state, its value at each transition; None if time-varying."""
    next_state_values: dict[str, Floats] = field(default_factory=dict)
    """For each feature of the next state alone, its values, (S,); NaN if never entered."""
    offset_uses_next_state: bool = False
    formula: FormulaSource | None = None

    def index_arrival_features(self, names: Sequence[str]) -> dict[int, Floats | None]:
        """Return the entries of `TabularSpec.arrival_features`, by index in `names`."""
        return {
            names.index(name): self.next_state_values.get(name) for name in self.transition_values
        }


class DeferredFeatures(ABC):
    """Features that evaluate themselves, once a constructor has built the transitions."""

    @abstractmethod
    def evaluate(
        self, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
    ) -> EvaluatedFeatures:
        """Return what `evaluate_features` does."""


class DesignRows:
    """One row for each used pair; also for each step or next state, if `inputs` read those."""

    def __init__(
        self,
        columns: StateColumns,
        transitions: TransitionEntries,
        is_used: Bools,
        inputs: Iterable[str],
    ) -> None:
        step_count, state_count, action_count = columns.space.shape
        self.state_columns, self.transitions, inputs = columns, transitions, set(inputs)
        pair_count = state_count * action_count
        self.transition_column_names = {
            *columns.next_state_names,
            *[_REWARD_COLUMN] * (transitions.rewards is not None),
        }
        self.uses_next_state = bool(inputs & self.transition_column_names)
        entries_have_step = self.uses_next_state and transitions.is_time_varying
        has_step_axis = entries_have_step or columns.step_name in inputs
        self.shape = step_count if has_step_axis else 1, state_count, action_count
        repeat_count = 1 if entries_have_step else self.shape[0]
        entry_rows = transitions.rows if self.uses_next_state else np.arange(pair_count)
        memory.check_memory(
            16 * (len(inputs) + 4) * repeat_count * len(entry_rows),
            "Evaluating these features",
            "Give those that depend on the step as named expressions, separately from the others.",
        )
        flat_indices = (np.arange(repeat_count)[:, None] * pair_count + entry_rows).ravel()
        self.is_allowed = np.broadcast_to(
            is_used if self.shape[0] > 1 else is_used.any(axis=0), self.shape
        )
        selected = np.flatnonzero(self.is_allowed.ravel()[flat_indices])
        self.flat_indices, self.entry_indices = flat_indices[selected], selected % len(entry_rows)

    @property
    def next_states(self) -> Ints:
        """The next state of each row; defined only if `uses_next_state`."""
        return self.transitions.next_states[self.entry_indices]

    def make_lookup(self, description: str) -> ColumnLookup:
        """Return the function that computes a named column, with one value for each row."""
        columns, rewards = self.state_columns, self.transitions.rewards
        if not self.uses_next_state:
            return columns.make_lookup(self.flat_indices, description, self.flat_indices[:0])
        extra = {} if rewards is None else {_REWARD_COLUMN: rewards[self.entry_indices]}
        return columns.make_lookup(self.flat_indices, description, self.next_states, **extra)

    @cached_property
    def expectation_matrix(self) -> sparse.csc_array:
        """The map from a value for each row to its expectation for each entry of `shape`."""
        row_count = len(self.flat_indices)
        if self.uses_next_state:
            probabilities = self.transitions.probabilities[self.entry_indices]
        else:
            probabilities = np.ones(row_count)
        return sparse.csc_array(
            (probabilities, self.flat_indices, np.arange(row_count + 1)),
            shape=(self.is_allowed.size, row_count),
        )

    def compute_expectation(self, values: Floats, *, is_time_varying: bool) -> Floats:
        """Return the expectation of a column as an (S, A) table, or a (T, S, A) one."""
        table = (self.expectation_matrix @ values).reshape(self.shape)
        if is_time_varying and len(table) > 1:
            return table
        return np.take_along_axis(table, self.is_allowed.argmax(axis=0)[None], axis=0)[0]

    def depends_on_time(self, inputs: set[str]) -> bool:
        """Return whether the expectation of a function of these columns varies with the step."""
        return self.state_columns.step_name in inputs or (
            self.transitions.is_time_varying and bool(inputs & self.transition_column_names)
        )

    def record_feature(
        self, evaluated: EvaluatedFeatures, name: str, values: Floats, inputs: set[str]
    ) -> None:
        """Validate one feature, and store in `evaluated` how it depends on the next state."""
        columns = self.state_columns
        if not np.isfinite(values).all():
            (row,) = find_first_true(~np.isfinite(values))
            index = tuple(map(int, np.unravel_index(self.flat_indices[row], self.shape)))
            raise InputError(
                f"Feature {name!r} is {values[row]} at "
                f"{columns.space.format_location(self.shape, index)}. Write it so that it is "
                "finite wherever the action is allowed."
            )
        if not inputs & self.transition_column_names:
            return
        by_transition = np.zeros(len(self.transitions.rows))
        by_transition[self.entry_indices] = values
        is_stationary = (by_transition[self.entry_indices] == values).all()
        evaluated.transition_values[name] = by_transition if is_stationary else None
        others = {*columns.state_names, columns.action_name, columns.step_name, _REWARD_COLUMN}
        if not inputs & others:
            evaluated.next_state_values[name] = np.full(self.shape[1], np.nan)
            evaluated.next_state_values[name][self.next_states] = values


def evaluate_features(
    features: object, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
) -> EvaluatedFeatures:
    """Evaluate a formula, or the expressions in a dict, where `is_used`, (T or 1, S, A)."""
    if isinstance(features, DeferredFeatures):
        return features.evaluate(columns, transitions, is_used)
    if isinstance(features, str):
        return _evaluate_formula(features, columns, transitions, is_used)
    if sparse.issparse(features) or not isinstance(features, Mapping):
        return EvaluatedFeatures(features)
    evaluated = EvaluatedFeatures(dict(features))
    for name, source in features.items():
        if is_expression(source) or isinstance(source, int | float):
            expression = columns.parse_expression(source, f"Feature {name!r}")
            rows = DesignRows(columns, transitions, is_used, expression.column_names)
            lookup = rows.make_lookup(expression.description)
            values = expression.evaluate_column(lookup, len(rows.flat_indices)).astype(float)
            if not values.any():
                raise _make_zero_feature_error(str(name), columns)
            rows.record_feature(evaluated, str(name), values, set(expression.column_names))
            evaluated.features[name] = rows.compute_expectation(values, is_time_varying=True)
    return evaluated


def list_formula_columns(columns: StateColumns, transitions: TransitionEntries) -> list[str]:
    """Return the names of the columns that a formula may read."""
    names = [*columns.state_names, columns.action_name, *columns.next_state_names]
    names += [columns.step_name] * (columns.space.horizon is not None)
    return names + [_REWARD_COLUMN] * (transitions.rewards is not None)


def select_design_columns(design: DesignMatrix, rows: DesignRows, must_vary: Bools) -> list[int]:
    """Return the indices of a design's features; raise if one that `must_vary` is always 0."""
    for index in np.flatnonzero(design.is_zero & must_vary):
        # An empty cell of an interaction between categories is not an error.
        if not re.search(r"\[.*\]", design.names[index]):
            raise _make_zero_feature_error(design.names[index], rows.state_columns)
    # The constant always determines the base category, but is a feature only if episodes can end.
    can_terminate = not rows.is_allowed.any(axis=(0, 2))[rows.transitions.next_states].all()
    indices = range(len(design.names))
    return [index for index in indices if index != design.constant_index or can_terminate]


def prepare_formula(
    text: str, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
) -> tuple[Formula, DesignRows, dict[str, Array]]:
    """Return the parsed formula, the rows on which it is evaluated, and its input columns."""
    formula = Formula(text, list_formula_columns(columns, transitions))
    rows = DesignRows(columns, transitions, is_used, formula.input_columns)
    lookup = rows.make_lookup("The formula")
    return formula, rows, {name: lookup(name) for name in formula.input_columns}


def tabulate_design(
    design: DesignMatrix, rows: DesignRows, selected: list[int]
) -> EvaluatedFeatures:
    """Return the `selected` columns of a design matrix as features."""
    matrix, names = design.matrix[:, selected], [design.names[index] for index in selected]
    is_sparse = (
        len(selected) >= _MIN_SPARSE_FEATURES
        and matrix.nnz < _MAX_SPARSE_DENSITY * np.prod(matrix.shape)
        and rows.shape[0] == 1
    )
    if is_sparse:
        evaluated = EvaluatedFeatures(rows.expectation_matrix @ matrix, names)
    else:
        evaluated = EvaluatedFeatures({})
    for column, (name, index) in enumerate(zip(names, selected, strict=True)):
        inputs = design.input_columns[index]
        nonzeros = matrix.data[matrix.indptr[column] : matrix.indptr[column + 1]]
        if is_sparse and not inputs & rows.transition_column_names and np.isfinite(nonzeros).all():
            continue
        values = matrix[:, [column]].toarray().ravel()
        rows.record_feature(evaluated, name, values, inputs)
        if not is_sparse:
            evaluated.features[name] = rows.compute_expectation(
                values, is_time_varying=rows.depends_on_time(inputs)
            )
    return evaluated


def _evaluate_formula(
    text: str, columns: StateColumns, transitions: TransitionEntries, is_used: Bools
) -> EvaluatedFeatures:
    """Return the features of a formula, on the basis that it derives from the used pairs."""
    formula, rows, inputs = prepare_formula(text, columns, transitions, is_used)
    formula.check_labels(columns.label_values)
    design = formula.build_design(inputs, {})
    selected = select_design_columns(design, rows, np.ones(len(design.names), bool))
    evaluated = tabulate_design(design, rows, selected)
    reads_rewards = _REWARD_COLUMN in formula.input_columns and transitions.rewards is not None
    evaluated.formula = FormulaSource(
        text, columns, transitions if reads_rewards else None, design.basis
    )
    return evaluated


def _make_zero_feature_error(name: str, columns: StateColumns) -> InputError:
    """Return the error for a feature that is identically 0."""
    return InputError(
        f"Feature {name!r} is 0 for every allowed action, so it would never enter the reward. "
        "Check its labels. A terminal state has no decisions: to reward entering one, use "
        f"{next(iter(columns.next_state_names))}."
    )
