"""A continuous solution as an `Agent`, for `Policy` and `Reward`."""

from typing import Protocol, override

import numpy as np

from fastirl.base.agent import DiscreteVectorAgent, VectorAgent
from fastirl.data.vectors import format_vector
from fastirl.models.continuous.markov_chain import QueryPolicy
from fastirl.models.continuous.spaces import Box
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.exceptions import InputError


class _Policy(Protocol):
    """The methods of `ContinuousSolution` that take (m, dim) states and (m,) steps."""

    def split_rows(self, states: Floats, steps: Ints) -> list[tuple[Floats, Ints]]: ...
    def compute_policy(self, states: Floats, steps: Ints) -> QueryPolicy: ...
    def sample_actions(self, states: Floats, steps: Ints, rng: np.random.Generator) -> Array: ...
    def find_modes(self, states: Floats, steps: Ints) -> Array: ...


def build_agent(spec: ContinuousSpec, theta: Floats, policy: _Policy) -> VectorAgent:
    """Return the agent with the reward of `theta` and the solved `policy`."""
    return (_Agent if isinstance(spec.actions, Box) else _DiscreteAgent)(spec, theta, policy)


class _Agent(VectorAgent):
    def __init__(self, spec: ContinuousSpec, theta: Floats, policy: _Policy) -> None:
        self._spec, self._theta, self._policy = spec, theta, policy
        self.horizon, self.state_dimension = spec.horizon, len(spec.state_bounds)
        if not isinstance(spec.actions, Box):
            self.actions = spec.actions[:, 0] if spec.action_dimension == 1 else spec.actions

    @override
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Array:
        policy, batches = self._policy, self._split_batches(states, step)
        if rng is None:
            return np.concatenate([policy.find_modes(*batch) for batch in batches])
        return np.concatenate([policy.sample_actions(*batch, rng) for batch in batches])

    @override
    def compute_rewards(self, states: object, actions: object, step: int) -> Floats:
        spec = self._spec
        points, requested = self.validate_pairs(states, actions, spec.action_dimension)
        matched, is_valid = spec.match_actions(requested)
        if not is_valid.all():
            space = "`action_bounds`" if isinstance(spec.actions, Box) else "`actions`"
            raise InputError(
                f"The action {format_vector(requested[~is_valid][0])} is not in the model's "
                f"{space}, so it has no reward. Give a valid action."
            )
        return spec.simulator.compute_features(points, matched) @ self._theta

    def _split_batches(self, states: object, step: int) -> list[tuple[Floats, Ints]]:
        points = self.validate_states(states)
        return self._policy.split_rows(points, np.full(len(points), step))


class _DiscreteAgent(DiscreteVectorAgent, _Agent):
    @override
    def compute_probabilities(self, states: object, step: int) -> Floats:
        batches = self._split_batches(states, step)
        return np.concatenate([self._policy.compute_policy(*one).probabilities for one in batches])
