"""The policy and the reward of a fitted `ModelFree` model, at any states."""

from typing import NoReturn, override

import numpy as np

from fastirl.base.agent import (
    Conditions,
    DeployableSolution,
    DiscreteVectorAgent,
    broadcast_pairs,
    check_conditions,
    find_label_indices,
)
from fastirl.data.feature_functions import format_action
from fastirl.data.vectors import validate_points
from fastirl.models.model_free.sample import match_actions
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.models.model_free.values import ContinuationValues, compute_deployed_values
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Floats, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


class ModelFreeSolution(DeployableSolution, DiscreteVectorAgent):
    """The behavior at one theta. `fastirl.Policy` and `fastirl.Reward` deploy it.

    Attributes
    ----------
    theta : (d,) array
    actions : (A,) or (A, k) array
    """

    def __init__(
        self, spec: ModelFreeSpec, values: ContinuationValues | None, theta: Floats
    ) -> None:
        assert spec.state_dimension is not None
        self._spec, self._values, self.theta = spec, values, theta
        self.horizon, self.state_dimension = spec.horizon, spec.state_dimension
        self.state_names = spec.state_names
        self.actions = spec.actions[:, 0] if spec.actions.shape[1] == 1 else spec.actions

    @override
    def build_agent(self, conditions: Conditions) -> DiscreteVectorAgent:
        check_conditions(conditions)
        return self

    def simulate(self, *arguments: object, **options: object) -> NoReturn:
        """Raise `InputError`, since simulation needs the dynamics."""
        raise InputError(
            "A ModelFree model has no dynamics to simulate. Run fastirl.Policy(fit) in your own "
            "environment."
        )

    @override
    def compute_probabilities(self, states: object, step: int = 0) -> Floats:
        """Return the probability of each action.

        Parameters
        ----------
        states : (dim,) or (n, dim) array
        step : int
            The time of the decision, under a horizon.

        Returns
        -------
        (n, A) array
        """
        points, step = self.validate_states(states), validate_integer(step, "step", minimum=0)
        if self.horizon is not None and step >= self.horizon:
            raise InputError(f"step is {step}. Give one from 0 to {self.horizon - 1}.")
        steps = np.full(len(points), step)
        action_values = compute_deployed_values(self._spec, self._values, self.theta, points, steps)
        return np.exp(compute_log_softmax(action_values)).T

    @override
    def compute_rewards(self, states: object, actions: object, step: int = 0) -> Floats:
        """Return the reward of each pair of a state and an action.

        Parameters
        ----------
        states : (dim,) or (n, dim) array
        actions : one action, or n
        step : int
            Has no effect, since rewards do not depend on the time.

        Returns
        -------
        (n,) array
        """
        spec = self._spec
        assert spec.features is not None
        if spec.actions.dtype == object:
            indices = find_label_indices(actions, Labels(self.actions), "action")
        else:
            rows = validate_points(actions, spec.actions.shape[1], "action")
            if ((indices := match_actions(spec.actions, rows)) < 0).any():
                action = format_action(rows[indices.argmin()])
                raise InputError(f"The model has no action {action}. Give one of its `actions`.")
        pairs = broadcast_pairs(self.validate_states(states), spec.actions[indices])
        return self.theta @ spec.features.compute_table(*pairs)
