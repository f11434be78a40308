"""The dynamics of a finite MDP: every part of a tabular model except its features."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fastirl.mdp import reachability
from fastirl.mdp.layout import CsrTransitions
from fastirl.mdp.space import MdpSpace, validate_finite_table
from fastirl.mdp.transitions import (
    StepTransitions,
    compute_listed_pair_mask,
    to_scipy_csr,
    validate_transitions,
)
from fastirl.utils.arrays import Bools, Floats, find_first_true, validate_number, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

MODEL_SIZE_HINT = "Use fewer states or, for a long horizon, a discount instead."


@dataclass(frozen=True)
class Dynamics:
    """The allowed actions, their transitions, and the known part of their reward."""

    space: MdpSpace
    transitions: CsrTransitions
    discount: float
    temperature: float
    is_nonterminal: Bools
    """(S,): the states that are not terminal."""
    scaled_reward_offset: Floats
    """(T or 1, S, A): log reference + offset / temperature; -inf for a disallowed action."""
    log_reference: Floats = field(default_factory=lambda: np.zeros((1, 1, 1)))
    """The log reference measure, broadcastable to `scaled_reward_offset`."""
    has_empirical_transitions: bool = False
    """Whether `transitions` are sample frequencies, so that unobserved ones are possible."""

    @classmethod
    def from_inputs(
        cls,
        space: MdpSpace,
        slices: list[StepTransitions],
        *,
        is_time_varying: bool,
        discount: float,
        temperature: float,
        terminal: object,
        allowed: object,
        reference: object,
        offset: object,
    ) -> Dynamics:
        """Validate the arguments of `Tabular`, given the result of `parse_transitions`."""
        discount = validate_number(discount, "discount", minimum=0, maximum=1)
        temperature = validate_number(temperature, "temperature", minimum=0, exclusive=True)
        table_size = max(getattr(table, "size", 0) for table in (allowed, offset))
        check_memory(8 * 3 * table_size, "Holding this model's tables", MODEL_SIZE_HINT)
        is_nonterminal = ~_validate_terminal(terminal, space)
        is_allowed = compute_listed_pair_mask(slices, space, is_time_varying=is_time_varying)
        if allowed is not None:
            allowed = validate_allowed(allowed, space)
            if len(allowed) > 1 and len(is_allowed) > len(slices):
                is_allowed[-1] = True  # `allowed` covers the last step; the successors do not
            is_allowed = is_allowed & allowed
        is_allowed &= is_nonterminal[:, None]
        scaled_offset = np.zeros((1, 1, 1))
        if reference is not None:
            weights = _validate_reference(reference, is_allowed, space)
            is_allowed &= weights > 0
            scaled_offset = np.log(np.where(weights > 0, weights, 1.0))
        log_reference = scaled_offset
        if offset is not None:
            raw_offsets = space.validate_table(offset, "offset")
            offsets = validate_finite_table(raw_offsets, is_allowed, space, "offset")
            if not offsets.any() and (np.abs(raw_offsets[:, ~is_nonterminal]) > 0).any():
                raise InputError(
                    "offset is non-zero only at terminal states, where no action is taken, so it "
                    "has no effect. Put it on the actions that enter them: `transitions @ offset`."
                )
            scaled_offset = scaled_offset + offsets / temperature
        transitions = validate_transitions(
            slices, is_allowed, space, is_time_varying=is_time_varying
        )
        scaled_offset = np.where(is_allowed, scaled_offset, -np.inf)
        dynamics = cls(
            space, transitions, discount, temperature, is_nonterminal, scaled_offset, log_reference
        )
        dynamics._check_dead_ends()
        if space.horizon is None and discount == 1:
            dynamics.check_termination()
        return dynamics

    @cached_property
    def is_allowed(self) -> Bools:
        """(T or 1, S, A): whether each action is allowed."""
        return self.scaled_reward_offset > -np.inf

    @cached_property
    def can_terminate(self) -> bool:
        """Whether any transition enters a terminal state."""
        return not (
            self.is_nonterminal.all() or self.is_nonterminal[self.transitions.columns].all()
        )

    @cached_property
    def survival_probabilities(self) -> Floats:
        """(rows,): for each row of `transitions`, the probability that the episode continues."""
        return self._compute_entry_probabilities(self.is_nonterminal)

    @cached_property
    def termination_probabilities(self) -> Floats:
        """(rows,): the probability that the episode terminates; exactly 0 if it cannot."""
        return self._compute_entry_probabilities(~self.is_nonterminal)

    @cached_property
    def is_nonterminating(self) -> Bools:
        """(S,): for an infinite horizon, the states from which no terminal state is reachable."""
        action_count = self.space.shape[2]
        incoming = to_scipy_csr(self.transitions, len(self.is_nonterminal)).tocsc()
        predecessors = (incoming.indices // action_count).astype(np.uint32)
        return ~reachability.find_reachable_nodes(
            incoming.indptr.astype(np.uint32), predecessors, ~self.is_nonterminal
        )[0]

    @cached_property
    def has_action(self) -> Bools:
        """(T or 1, S): whether any action is allowed."""
        return np.einsum("tsa->ts", self.is_allowed)

    def _compute_entry_probabilities(self, is_target: Bools) -> Floats:
        """Return each row's probability of entering a state in `is_target`, (S,)."""
        return to_scipy_csr(self.transitions, len(is_target)) @ is_target.astype(float)

    def _check_dead_ends(self) -> None:
        """Raise if a nonterminal state has no action at a step at which it can be entered."""
        is_dead_end = self.is_nonterminal & ~self.has_action
        if len(is_dead_end) > 1 and is_dead_end.any():
            seeds = np.broadcast_to(self.has_action, self.space.shape[:2])
            is_entered = reachability.build_reachable_schedule(
                self.transitions, self.scaled_reward_offset, self.is_nonterminal, seeds
            ).to_mask(len(self.is_nonterminal))
            is_dead_end &= (
                is_entered | is_dead_end.all(axis=0) | ~self.has_action.any(axis=1, keepdims=True)
            )
        if is_dead_end.any():
            location = self.space.format_location(
                (len(is_dead_end), 0, 0), (*find_first_true(is_dead_end), 0)
            )
            raise InputError(
                f"There is no allowed action in {location}. Allow one or, if episodes end there, "
                "list the state in `terminal`."
            )

    def check_termination(self) -> None:
        """Raise unless every state can reach a terminal state."""
        remedy = "Give a `horizon`, a `discount` below 1, or `terminal` states"
        if self.is_nonterminal.all():
            raise InputError(f"Episodes never end, so values would be infinite. {remedy}.")
        if self.is_nonterminating.any():
            state = self.space.states[find_first_true(self.is_nonterminating)[0]]
            raise InputError(
                f"No terminal state can be reached from state {state!r}, so its value would not "
                f"be finite. {remedy} that every state can reach."
            )


def _validate_terminal(terminal: object, space: MdpSpace) -> Bools:
    """Return the (S,) mask of terminal states, from labels, indices or a mask."""
    state_count = len(space.states)
    mask = np.zeros(state_count, bool)
    if terminal is None:
        return mask
    terminal = [*terminal] if isinstance(terminal, set) else terminal
    if getattr(terminal, "dtype", None) == np.dtype(bool):
        terminal = space.align_rows(terminal, "terminal")
    labels = [terminal] if isinstance(terminal, str) else terminal
    if isinstance(labels, list | tuple) and any(isinstance(value, str) for value in labels):
        terminal = space.states.find_indices(labels)
        if (terminal < 0).any():
            label = labels[find_first_true(terminal < 0)[0]]
            raise InputError(
                f"terminal names {label!r}, which is not a state."
                f"{space.states.format_suggestion(label)}"
            )
    values = validate_numeric(terminal, "terminal")
    if values.dtype == bool and values.shape == (state_count,):
        mask = values.copy()
    elif values.dtype == bool or values.ndim > 1:
        raise InputError(
            f"terminal has shape {values.shape}. Give state indices, or {state_count} booleans."
        )
    else:
        is_invalid = ~((values >= 0) & (values < state_count) & (values == np.floor(values)))
        if is_invalid.any():
            raise InputError(
                f"terminal lists state {values[is_invalid][0]}. States are whole numbers from 0 to "
                f"{state_count - 1}."
            )
        indices = values.astype(np.int64)
        if indices.size == state_count > 2 and indices.max() <= 1:
            raise InputError(
                "terminal looks like a mask of 0s and 1s, but numbers are state indices. "
                "Give the indices, or convert it with `.astype(bool)`."
            )
        mask[indices] = True
    if mask.all():
        raise InputError(
            "Every state is terminal, so there is nothing to decide. Check `terminal`."
        )
    return mask


def validate_allowed(allowed: object, space: MdpSpace) -> Bools:
    """Return `allowed` as a (T or 1, S, A) mask."""
    table = space.validate_table(allowed, "allowed")
    if table.shape[2] != len(space.actions):
        raise InputError("allowed has one entry per state. Give one for each state and action.")
    is_invalid = (table != 0) & (table != 1)
    if is_invalid.any():
        raise InputError(
            f"allowed is {table[find_first_true(is_invalid)]} at "
            f"{space.format_first_location(is_invalid)}. It must be True or False."
        )
    return table.astype(bool)


def _validate_reference(reference: object, is_allowed: Bools, space: MdpSpace) -> Floats:
    """Return the reference measure, (1, S, A), with zeros at actions that are not allowed."""
    _, state_count, action_count = space.shape
    weights = validate_numeric(reference, "reference")
    if weights.shape not in ((action_count,), (state_count, action_count)):
        raise InputError(
            f"reference has shape {weights.shape}. It must be ({action_count},) by action or "
            f"({state_count}, {action_count}) by state and action."
        )
    table = np.broadcast_to(weights.astype(float), (1, state_count, action_count))
    table = validate_finite_table(table, is_allowed, space, "reference")
    if (table < 0).any():
        raise InputError(
            f"reference is {table[find_first_true(table < 0)]} at "
            f"{space.format_first_location(table < 0)}. It must be positive, or 0 to exclude the "
            "action."
        )
    return table
