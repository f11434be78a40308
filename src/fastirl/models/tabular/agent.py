"""A tabular policy and reward as functions of labeled states and actions."""

from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.agent import (
    Agent,
    broadcast_pairs,
    find_label_indices,
    is_label_batch,
    select_indices,
)
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.arrays import Array, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError


class TabularAgent(Agent):
    """Looks up a policy table, (T, S, A) or (S, A), and the rewards at `theta`."""

    def __init__(self, spec: TabularSpec, theta: Floats, policy: Floats) -> None:
        self.spec, self.horizon = spec, spec.space.horizon
        self.is_estimated = spec.first_stage is not None
        self._theta, self._policy = theta, policy.reshape(spec.space.shape)

    @override
    def is_batch(self, states: object) -> bool:
        return is_label_batch(self._convert_rows(states))

    @override
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Array:
        indices = select_indices(self.compute_probabilities(states, step), rng)
        return self.spec.space.actions.array[indices]

    @override
    def compute_probabilities(self, states: object, step: int) -> Floats:
        return self._policy[step, self._find_state_indices(states)]

    @override
    def compute_rewards(self, states: object, actions: object, step: int) -> Floats:
        space = self.spec.space
        state_indices, action_indices = broadcast_pairs(
            self._find_state_indices(states), find_label_indices(actions, space.actions, "action")
        )
        rewards = self._reward_table[step, state_indices, action_indices]
        if np.isnan(rewards).any():
            (row,) = find_first_true(np.isnan(rewards))
            raise InputError(
                f"The model does not allow action {space.actions[action_indices[row]]!r} in state "
                f"{space.states[state_indices[row]]!r}, so it has no reward there. Choose another, "
                "or allow it and fit again."
            )
        return self.spec.temperature * (rewards + self.spec.feature_offsets[step] @ self._theta)

    @cached_property
    def _reward_table(self) -> Floats:
        """(T, S, A): rewards in nats, without `feature_offsets`; NaN for a disallowed action."""
        dynamics = self.spec.dynamics
        offset = np.where(
            dynamics.is_allowed, dynamics.scaled_reward_offset - dynamics.log_reference, np.nan
        )
        rewards = self.spec.features.compute_rewards(self._theta) + offset
        return np.broadcast_to(rewards, dynamics.space.shape)

    @cached_property
    def _has_tuple_states(self) -> bool:
        return all(isinstance(label, tuple) for label in self.spec.space.states)

    def _convert_rows(self, states: object) -> object:
        """Return an array of coordinates, such as a MultiDiscrete observation, as tuple labels."""
        if (
            isinstance(states, np.ndarray)
            and states.ndim
            and states.dtype != object
            and self._has_tuple_states
        ):
            rows = states.tolist()
            return tuple(rows) if states.ndim == 1 else [*map(tuple, rows)]
        return states

    def _find_state_indices(self, states: object) -> Ints:
        labels = self.spec.space.states
        indices = find_label_indices(self._convert_rows(states), labels, "state")
        is_nonterminal = self.spec.dynamics.is_nonterminal[indices]
        if not is_nonterminal.all():
            label = labels[indices[is_nonterminal.argmin()]]
            raise InputError(f"State {label!r} is terminal. Begin a new episode.")
        return indices
