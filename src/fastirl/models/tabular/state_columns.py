"""A model's states, actions and transitions as named columns, for expressions and formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.options import (
    align_option_values,
    is_keyed,
    resolve_option_indices,
    to_label_list,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label
lazy from fastirl.formulas.label_checks import check_compared_labels, list_comparable_values
lazy from fastirl.utils.compound_labels import to_operand_array
lazy from fastirl.utils.expressions import ColumnLookup, Expression

_COMPARISON_OPERATORS = ("==", "!=", "<", ">", " in ")


class TransitionEntries(NamedTuple):
    """Transitions in coordinate format. Pair (s, a) at step t is row `(t * S + s) * A + a`."""

    rows: Ints
    next_states: Ints
    probabilities: Floats
    is_time_varying: bool = False
    rewards: Floats | None = None
    """Each entry's reward in another library's environment."""

    @classmethod
    def from_matrix(cls, matrix: Array | sparse.sparray, *, is_time_varying: bool = False) -> Self:
        """Return the nonzero entries of an (S*A, S) matrix, or of those of all steps, stacked."""
        entries = sparse.coo_array(matrix)
        rows, next_states = entries.row.astype(np.int64), entries.col.astype(np.int64)
        return cls(rows, next_states, entries.data.astype(float), is_time_varying)

    def to_matrices(self, space: MdpSpace) -> sparse.csr_array | list[sparse.csr_array]:
        """Return an (S*A, S) matrix or, if the transitions vary with time, one for each step."""
        step_count, state_count, action_count = space.shape
        pair_count = state_count * action_count
        shape = pair_count * (step_count if self.is_time_varying else 1), state_count
        matrix = sparse.csr_array((self.probabilities, (self.rows, self.next_states)), shape=shape)
        if not self.is_time_varying:
            return matrix
        return [matrix[step * pair_count : (step + 1) * pair_count] for step in range(step_count)]


@dataclass(frozen=True)
class StateColumns:
    """The user's column names for the state's components, the action and the step."""

    space: MdpSpace
    state_names: tuple[str, ...] = ("state",)
    action_name: str = "action"
    step_name: str = "step"
    origin: int = 0
    """The value of the step column at the first decision."""

    def __post_init__(self) -> None:
        names = [*self.state_names, *self.next_state_names, self.action_name, self.step_name]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"{duplicates[0]!r} names two of the state, the next state, the action and the "
                "step. Give each its own column."
            )

    @cached_property
    def components(self) -> dict[str, Array]:
        """The values of each state component, (S,), by column name."""
        return split_state_labels(self.space.states.values, self.state_names)

    @property
    def next_state_names(self) -> dict[str, str]:
        """A map from the name of each next-state column to that of its state column."""
        return {f"next_{name}": name for name in self.state_names}

    @cached_property
    def _text_components(self) -> dict[str, Array]:
        return {name: values for name, values in self.components.items() if values.dtype == object}

    @cached_property
    def label_values(self) -> dict[str, Array]:
        """The values that a comparison with the action or a text component may name."""
        next_components = {
            next_name: self._text_components[name]
            for next_name, name in self.next_state_names.items()
            if name in self._text_components
        }
        actions = {self.action_name: list_comparable_values(self.space.actions)}
        return self._text_components | next_components | actions

    def parse_expression(self, source: Any, description: str) -> Expression:
        """Parse the user's expression, and check the labels in it against the model's."""
        check_compared_labels(source, description, self.label_values)
        return Expression(source, description)

    def make_lookup(
        self,
        flat_indices: Ints,
        description: str,
        next_states: Ints | None = None,
        **extra_columns: Array,
    ) -> ColumnLookup:
        """Return a function that computes a column at `flat_indices` of a (T, S, A) table."""
        _, state_count, action_count = self.space.shape
        column_names = [*self.state_names, self.action_name, *extra_columns]
        column_names += [self.step_name] * (self.space.horizon is not None)
        column_names += [] if next_states is None else self.next_state_names

        def compute_column(name: str) -> Array:
            if name not in column_names:
                raise make_unknown_column_error(name, column_names, description)
            if name in self.components:
                return self.components[name][flat_indices // action_count % state_count]
            if name == self.action_name:
                return to_operand_array(self.space.actions.values)[flat_indices % action_count]
            if name == self.step_name:
                return flat_indices // (state_count * action_count) + self.origin
            if name in extra_columns:
                return extra_columns[name]
            return self.components[self.next_state_names[name]][next_states]

        return compute_column

    def resolve_allowed[T](self, allowed: T) -> T | Bools:
        """Return a condition as an (S, A) or (T, S, A) mask, and an array unchanged."""
        if not is_expression(allowed):
            return allowed
        condition = self.parse_expression(allowed, "allowed")
        shape = self.space.shape[self.step_name not in condition.column_names :]
        indices = np.arange(np.prod(shape))
        mask = condition.evaluate_mask(self.make_lookup(indices, "allowed"), len(indices))
        return mask.reshape(shape)

    def resolve_terminal(self, terminal: object) -> Bools:
        """Return labels, a mask or a condition as an (S,) mask."""
        states = self.space.states
        if condition := parse_terminal_condition(terminal, self.state_names):
            check_compared_labels(terminal, "terminal", self._text_components)
            lookup = make_column_lookup(self.components, "terminal")
            return condition.evaluate_mask(lookup, len(states))
        if _is_mask(terminal, len(states)):
            return np.array(terminal)
        labels, mask = to_label_list(terminal, self.state_names), np.zeros(len(states), bool)
        mask[resolve_option_indices(labels, states, "terminal", "state")] = True
        return mask

    def resolve_start(self, start: object) -> Array | list | None:
        """Return a state, or a dict from state to probability, as an (S,) array."""
        if start is None or isinstance(start, list | np.ndarray):
            return start
        probabilities = start if is_keyed(start) else {start: 1}
        return align_option_values(
            probabilities, self.space.states, "start", "state", require_all=False
        )

    def resolve_reference(self, reference: Any) -> Any:
        """Return a dict from action to weight as an (A,) array, and other input unchanged."""
        if not isinstance(reference, Mapping):
            return reference
        return align_option_values(
            reference, self.space.actions, "reference", "action", require_all=True
        )


def _is_mask(value: Any, length: int) -> bool:
    """Return whether a user's value is a boolean array or Series of this length."""
    return getattr(value, "dtype", None) == np.dtype(bool) and value.shape == (length,)


def is_expression(value: object) -> bool:
    """Return whether a user's value is text or a function."""
    return isinstance(value, str) or callable(value)


def parse_terminal_condition(terminal: Any, state_names: Sequence[str]) -> Expression | None:
    """Return `terminal` as a condition, or None if it names states.

    Text is a condition if it is a state column, or a comparison that mentions one.
    """
    if isinstance(terminal, str):
        has_comparison = any(operator in terminal for operator in _COMPARISON_OPERATORS)
        if terminal not in state_names and not has_comparison:
            return None
        if not any(name in terminal for name in state_names):
            return None
    return Expression(terminal, "terminal") if is_expression(terminal) else None


def split_state_labels(labels: Sequence[Label], names: Sequence[str]) -> dict[str, Array]:
    """Return the components of state labels as columns with these `names`."""
    if len(names) == 1:
        return {names[0]: to_operand_array(labels)}
    for label in labels:
        if not isinstance(label, tuple) or len(label) != len(names):
            raise InputError(
                f"state names {len(names)} columns, but one state is {label!r}. Give each state "
                f"as a tuple ({', '.join(names)})."
            )
    return dict(zip(names, map(to_operand_array, zip(*labels, strict=True)), strict=True))


def make_column_lookup(columns: Mapping[str, Array], description: str) -> ColumnLookup:
    """Return a lookup in `columns` whose error lists the available names."""

    def get_column(name: str) -> Array:
        if name not in columns:
            raise make_unknown_column_error(name, list(columns), description)
        return columns[name]

    return get_column


def make_unknown_column_error(name: str, column_names: list[str], description: str) -> InputError:
    """Return the error for an expression that uses `name`, which is not a column."""
    return InputError(
        f"{description} uses {name!r}, but the columns are {', '.join(map(repr, column_names))}."
        f"{Labels(column_names).format_suggestion(name)} Correct it, add it to `state`, or put "
        "it in quotes if it is a label."
    )
