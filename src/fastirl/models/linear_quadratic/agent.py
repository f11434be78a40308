"""A Gaussian policy and a quadratic reward as functions of states and controls."""

from typing import override

import numpy as np

from fastirl.base.agent import VectorAgent
from fastirl.models.linear_quadratic.controllers import GaussianController
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.utils.arrays import Floats


class QuadraticAgent(VectorAgent):
    """Controls are (n, m) arrays; the most probable is the mean."""

    def __init__(self, spec: QuadraticSpec, theta: Floats, controller: GaussianController) -> None:
        self.horizon, self.state_dimension = spec.horizon, len(spec.state_names)
        self.state_names = tuple(spec.state_names)
        self._controller, self._control_count = controller, spec.system.control_count
        rewards = spec.temperature * spec.system.compute_rewards(theta)
        self._reward_forms = spec.system.broadcast_to_steps(rewards)

    @override
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Floats:
        gains = self._controller.gains[step]
        means = self.validate_states(states) @ gains[:, :-1].T + gains[:, -1]
        if rng is None:
            return means
        return means + rng.normal(size=means.shape) @ self._controller.covariance_factors[step].T

    @override
    def compute_rewards(self, states: object, actions: object, step: int) -> Floats:
        states, actions = self.validate_pairs(states, actions, self._control_count)
        pairs = np.column_stack([states, np.ones(len(states)), actions])
        return np.vecdot(pairs @ self._reward_forms[step], pairs)
