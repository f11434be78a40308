"""Enumeration of a state space by breadth-first search over the user's rule for the next state."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastirl.demonstrations import Demonstrations
from fastirl.formulas.label_checks import check_compared_labels, list_comparable_values
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.building.arrays import validate_horizon
from fastirl.models.tabular.building.assembly import assemble_spec, build_allowed_mask
from fastirl.models.tabular.options import (
    LabelsLike,
    RuleOptions,
    TransitionRule,
    check_option_names,
    is_data_frame,
    is_keyed,
    to_label_list,
)
from fastirl.models.tabular.spec import TabularSpec, UnknownTransitions
from fastirl.models.tabular.state_columns import (
    StateColumns,
    TransitionEntries,
    is_expression,
    make_column_lookup,
    make_unknown_column_error,
    parse_terminal_condition,
    split_state_labels,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true
from fastirl.utils.compound_labels import (
    factorize_rows,
    to_operand_array,
    validate_column_names,
    zip_labels,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import (
    LABEL_DECIMALS,
    Labels,
    RoundedLabels,
    restore_decimals,
    to_python_label,
)
from fastirl.utils.typing import Label

MAX_STATES = 2_000_000
MAX_SEARCH_DEPTH = 5_000

type ColumnArrays = dict[str, Array]
type _ParsedUpdate = Expression | dict[str, Expression]


def build_from_rule(
    rule: TransitionRule, features: object, actions: LabelsLike, options: RuleOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_rule` documents."""
    check_option_names(options, {"actions", *RuleOptions.__optional_keys__})
    horizon, states = validate_horizon(options.get("horizon")), options.get("states")
    terminal, allowed = options.get("terminal"), options.get("allowed")
    action_name, step_name = options.get("action", "action"), options.get("step", "step")
    if (origin := options.get("origin")) is None:
        origin = states.origin if isinstance(states, Demonstrations) else 0
    action_labels = _validate_actions(actions)
    state_names = validate_column_names(options.get("state", "state"))
    step_columns = {step_name: origin + np.arange(horizon)} if horizon else {}
    explorer = _StateExplorer(
        rule, state_names, action_name, action_labels, step_columns, terminal, allowed
    )
    initial_states = _resolve_initial_states(states, options.get("start"), state_names)
    explorer.explore_states(initial_states, horizon)

    state_labels, transitions, is_unexplored = explorer.collect_results()
    space = MdpSpace(state_labels, action_labels, horizon)
    if explorer.representatives or explorer.action_values.dtype.kind == "f":
        rounded = RoundedLabels(state_labels.values), RoundedLabels(action_labels.values)
        space = MdpSpace(*rounded, horizon)
    columns = StateColumns(space, state_names, action_name, step_name, origin)
    is_terminal = columns.resolve_terminal(terminal)
    is_allowed = build_allowed_mask(allowed, columns)
    # States that are first entered after the last decision never use an action, but must have one.
    is_allowed = is_allowed | (is_unexplored & ~is_allowed.any(axis=2))[..., None]
    spec, _ = assemble_spec(
        columns, transitions, features, is_terminal, is_allowed, options, names=options.get("names")
    )
    mask = np.repeat((is_unexplored & ~is_terminal)[None, :, None], len(action_labels), axis=2)
    if not mask.any():
        return spec
    message = (
        f"the rule was followed for only {horizon} steps from other first states. Add these "
        "episodes' first states to `states`."
    )
    return replace(spec, unknown_transitions=UnknownTransitions(mask, message))


def _validate_actions(actions: LabelsLike) -> Labels:
    """Return the user's actions, or their number, as labels."""
    if isinstance(actions, int | np.integer):
        actions = range(actions)
    labels = actions if isinstance(actions, range) else to_label_list(actions)
    if not labels:
        raise InputError("There are no actions. Give their labels, or their number.")
    return Labels.from_names(labels, len(labels), "actions")


def _validate_branches(rule: object) -> list[Any]:
    """Return the user's rule as a list of (probability, update)."""
    branches = rule if isinstance(rule, list) else [(1, rule)]
    is_pair = (isinstance(branch, list | tuple) and len(branch) == 2 for branch in branches)
    if not branches or not all(is_pair):
        raise InputError(
            "A rule that is a list holds pairs of (probability, next state). For a next state that "
            "depends on the action, write one expression: 'state + 1 if action == 1 else 0'."
        )
    return branches


def _resolve_initial_states(
    states: object, start: object, state_names: tuple[str, ...]
) -> list[Label]:
    """Return the labels from which the search starts."""
    if isinstance(states, int | np.integer):
        states = range(states)
    elif isinstance(states, Demonstrations):
        sequences = states.state_sequences
        if sequences.labels is not None:
            check_label_variants(sequences.labels, "states", "list the first states in states=")
        entries = np.unique(sequences.entries[sequences.offsets[:-1][sequences.lengths > 0]])
        states = (entries if sequences.labels is None else sequences.labels.array[entries]).tolist()
    if is_data_frame(states) or isinstance(states, os.PathLike):
        raise InputError("states is a table. Read it first: Demonstrations.from_table(table, ...).")
    if isinstance(start, list | np.ndarray):
        raise InputError("With a rule, start is one state, or a dict from state to probability.")
    labels = to_label_list(states, state_names)
    if start is not None:
        labels += start.keys() if is_keyed(start) else [start]
    if not labels:
        raise InputError(
            "A rule needs initial states. Give `states`, as the demonstrations or a list of first "
            "states, or give a `start`."
        )
    return [to_python_label(label) for label in labels]


class _StateExplorer:
    """A breadth-first search that applies the rule to a whole frontier at once."""

    def __init__(
        self,
        rule: TransitionRule,
        state_names: tuple[str, ...],
        action_name: str,
        actions: Labels,
        step_columns: ColumnArrays,
        terminal: object,
        allowed: object,
    ) -> None:
        self.state_names, self.action_name = state_names, action_name
        self.actions, self.step_columns = actions, step_columns
        self.action_values = to_operand_array(actions.values)
        self.branches = [
            (
                self._parse_expression(probability, "A probability of the rule"),
                self._parse_update(update),
            )
            for probability, update in _validate_branches(rule)
        ]
        self.terminal_condition = parse_terminal_condition(terminal, state_names)
        self.terminal_labels = RoundedLabels(
            [] if self.terminal_condition else to_label_list(terminal, state_names)
        )
        is_keyword = (
            isinstance(allowed, str) and allowed == "features" and allowed not in state_names
        )
        if is_keyword or (allowed is not None and not is_expression(allowed)):
            raise InputError("With a rule, allowed is a condition, such as 'age < 20 or work'.")
        self.allowed_condition = self._parse_expression(
            1 if allowed is None else allowed, "allowed"
        )
        self.index_by_state: dict[Label, int] = {}
        self.representatives: dict[str, dict[float, float]] = {}
        """For each column of floats, the value that represents each rounded value."""
        self.frontiers: list[ColumnArrays] = []
        self.transitions: list[tuple[Ints, Ints, Floats]] = []
        self.expanded_count = 0

    def explore_states(self, initial_states: Sequence[Label], horizon: int | None) -> None:
        """Find the states that `initial_states` can reach within `horizon` steps."""
        columns = split_state_labels(initial_states, self.state_names)
        self._register_states(
            {name: self._merge_initial_values(name, values) for name, values in columns.items()}
        )
        states = self.index_by_state
        for _ in range(horizon or MAX_SEARCH_DEPTH):
            if self.expanded_count == len(states) or len(states) > MAX_STATES:
                break
            self._expand_frontier(self.frontiers[-1])
        exceeds_depth = horizon is None and self.expanded_count < len(states)
        if exceeds_depth or len(states) > MAX_STATES:
            raise InputError(
                f"The rule still finds new states, such as {next(reversed(states))!r}, after "
                f"{len(self.frontiers) - 1:,} steps and {len(states):,} states. The limits are "
                f"{MAX_STATES:,} states and, with no horizon, {MAX_SEARCH_DEPTH:,} steps. Cap the "
                "columns that grow, as in min(x + 1, 30), or list all the states in `states`."
            )

    def collect_results(self) -> tuple[Labels, TransitionEntries, Bools]:
        """Return the sorted states, the transitions, and which states, (S,), were not expanded."""
        action_count, state_count = len(self.actions), len(self.index_by_state)
        columns = [
            np.concatenate([frontier[name] for frontier in self.frontiers])
            for name in self.state_names
        ]
        ranks, order = factorize_rows([pd.factorize(column, sort=True)[0] for column in columns])
        # Unexpanded states get self-transitions as placeholders.
        rows = np.arange(self.expanded_count * action_count, state_count * action_count)
        placeholders = rows, rows // action_count, np.ones(len(rows))
        rows, next_states, probabilities = map(
            np.concatenate, zip(*self.transitions, placeholders, strict=True)
        )
        rows = ranks[rows // action_count] * action_count + rows % action_count
        return (
            Labels(zip_labels([column[order] for column in columns])),
            TransitionEntries(rows, ranks[next_states], probabilities),
            order >= self.expanded_count,
        )

    def _parse_expression(self, source: Any, description: str) -> Expression:
        action_values = {self.action_name: list_comparable_values(self.actions)}
        check_compared_labels(source, description, action_values)
        return Expression(source, description)

    def _parse_update(self, update: object) -> _ParsedUpdate:
        if not isinstance(update, Mapping):
            return self._parse_expression(update, "The rule")
        return {
            name: self._parse_expression(source, f"The rule for {name!r}")
            for name, source in update.items()
        }

    def _expand_frontier(self, frontier: ColumnArrays) -> None:
        """Record the transitions of the frontier's allowed pairs, and register the next states."""
        frontier_size, action_count = (
            len(self.index_by_state) - self.expanded_count,
            len(self.actions),
        )
        pairs = np.flatnonzero(np.repeat(~self._is_terminal(frontier, frontier_size), action_count))
        pairs = pairs[self._is_ever_allowed(frontier, pairs)]
        columns = self._gather_pair_columns(frontier, pairs)

        rows, probabilities, next_columns = [], [], []
        for probability, update in self.branches:
            lookup = make_column_lookup(columns, probability.description)
            values = probability.evaluate_column(lookup, len(pairs))
            is_possible = values != 0
            rows.append(pairs[is_possible] + self.expanded_count * action_count)
            probabilities.append(values[is_possible].astype(float))
            selected = {name: column[is_possible] for name, column in columns.items()}
            next_columns.append(self._compute_next_states(update, selected))
        self.expanded_count += frontier_size
        next_states = self._register_states(
            {
                name: np.concatenate([branch[name] for branch in next_columns])
                for name in self.state_names
            }
        )
        self.transitions.append((np.concatenate(rows), next_states, np.concatenate(probabilities)))

    def _is_ever_allowed(self, frontier: ColumnArrays, pairs: Ints) -> Bools:
        """Return which of the frontier's `pairs` are allowed at any step."""
        condition, is_allowed = self.allowed_condition, np.zeros(len(pairs), bool)
        steps = [
            {name: step}
            for name, values in self.step_columns.items()
            if name in condition.column_names
            for step in values
        ]
        for step_column in steps or [{}]:
            columns = self._gather_pair_columns(frontier, pairs) | step_column
            is_allowed |= condition.evaluate_mask(
                make_column_lookup(columns, "allowed"), len(pairs)
            )
        return is_allowed

    def _gather_pair_columns(self, frontier: ColumnArrays, pairs: Ints) -> ColumnArrays:
        states, actions = np.divmod(pairs, len(self.actions))
        columns = {name: frontier[name][states] for name in self.state_names}
        return columns | {self.action_name: self.action_values[actions]}

    def _is_terminal(self, frontier: ColumnArrays, frontier_size: int) -> Bools:
        if self.terminal_condition:
            lookup = make_column_lookup(frontier, "terminal")
            return self.terminal_condition.evaluate_mask(lookup, frontier_size)
        if not len(self.terminal_labels):
            return np.zeros(frontier_size, bool)
        return self.terminal_labels.find_indices(zip_labels(list(frontier.values()))) >= 0

    def _compute_next_states(self, update: _ParsedUpdate, columns: ColumnArrays) -> ColumnArrays:
        """Return the next states' columns; those that the rule omits are unchanged."""
        lookup = make_column_lookup(columns, "The rule")
        if isinstance(update, Expression):
            result = update(lookup)
        else:
            result = {name: expression(lookup) for name, expression in update.items()}
        if not isinstance(result, Mapping):
            components = result if isinstance(result, tuple) else (result,)
            if len(components) != len(self.state_names):
                raise InputError(
                    f"The rule must give {', '.join(self.state_names)}. Return a dict from column "
                    "to its next values."
                )
            result = dict(zip(self.state_names, components, strict=True))
        for name in result.keys() - set(self.state_names):
            raise make_unknown_column_error(name, list(self.state_names), "The rule")
        return {
            name: self._validate_next_values(name, np.asarray(result[name]), columns)
            if name in result
            else columns[name]
            for name in self.state_names
        }

    def _validate_next_values(self, name: str, values: Array, columns: ColumnArrays) -> Array:
        """Return the next values of one column, with the current values' shape and kind."""
        current, is_text = columns[name], values.dtype.kind in "OUT"
        if values.shape not in ((), current.shape) or is_text != (current.dtype == object):
            kind = "a text label" if current.dtype == object else "a number"
            raise InputError(
                f"The rule must give {name!r} as {kind} for each row, as `states` does."
            )
        dtype = object if is_text else np.result_type(values, current)
        values = np.broadcast_to(values.astype(dtype), current.shape)
        if (is_invalid := pd.isna(values) if is_text else ~np.isfinite(values)).any():
            (row,) = find_first_true(is_invalid)
            location = ", ".join(
                f"{key} {to_python_label(column[row])!r}" for key, column in columns.items()
            )
            raise InputError(
                f"The rule gives {name!r} the value {values[row]} from {location}. Correct it, or "
                "exclude the pair with `allowed`."
            )
        if values.dtype.kind != "f":
            return values
        return np.where(values == current, values, self._merge_floats(name, values))

    def _merge_floats(self, name: str, values: Floats) -> Floats:
        """Return one value for all that are equal to 10 decimals, so that 0.1 + 0.2 is 0.3.

        A value such as 1 / 3 keeps its precision, since rounding errors would accumulate.
        """
        codes, distinct = pd.factorize(values)
        with np.errstate(over="ignore"):
            rounded = np.where(
                distinct == np.floor(distinct), distinct, distinct.round(LABEL_DECIMALS)
            )
        is_decimal = np.abs(rounded - distinct) <= 1e-14 * np.maximum(np.abs(distinct), 1)
        candidates = np.where(is_decimal, rounded, distinct) + 0.0
        representatives = self.representatives.setdefault(name, {})
        merged = map(representatives.setdefault, rounded.tolist(), candidates.tolist(), strict=True)
        return np.fromiter(merged, float)[codes]

    def _merge_initial_values(self, name: str, values: Array) -> Array:
        """Return a column of initial states, merged only where they differ by rounding error."""
        if values.dtype.kind != "f" or not np.isfinite(values).all():
            return values
        values = restore_decimals(values)
        merged = self._merge_floats(name, values)
        return np.where(np.isclose(merged, values, rtol=1e-12, atol=0), merged, values)

    def _register_states(self, columns: ColumnArrays) -> Ints:
        """Return each row's state index; the new states become the next frontier."""
        codes, examples = factorize_rows([pd.factorize(column)[0] for column in columns.values()])
        previous_count, states = len(self.index_by_state), self.index_by_state
        labels = zip_labels([column[examples] for column in columns.values()])
        indices = np.array([states.setdefault(label, len(states)) for label in labels], np.int64)
        new_rows = examples[indices >= previous_count]
        self.frontiers.append({name: column[new_rows] for name, column in columns.items()})
        return indices[codes]
