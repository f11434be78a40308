"""Conversion of users' policies and rewards to the (T, S, A) tables of a `FiniteMdp`."""

import numpy as np

from fastirl.base.behavior import is_theta, require_finite_mdp, resolve_policy, resolve_theta
from fastirl.base.finite_mdp import MarkovPolicy
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.base.solution import DifferentiableSolution, SolvedModel, TrainedModel
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import ThetaLike

type CoefficientsLike = ThetaLike | SolvedModel | DifferentiableSolution
"""A theta, or a fit or a solution that holds one."""
type PolicyLike = CoefficientsLike | TrainedModel
"""Coefficients, a clone, or an array of action probabilities."""
type RewardLike = ThetaLike | SolvedModel
"""A theta, a fit, or a table of rewards."""


class TheoryContext:
    """A model and its finite MDP, for one call of `function_name`.

    If the model has no start, the first states of a fit among `arguments` are used.
    """

    def __init__(self, model: Model, function_name: str, *arguments: object) -> None:
        self.model, self.function_name = model, function_name
        self.mdp = require_finite_mdp(model, function_name, *arguments)

    def validate_policy(self, policy: PolicyLike, name: str = "policy") -> MarkovPolicy:
        """Return `policy` as tables; `name` is the parameter's name in errors."""
        return resolve_policy(self.model, self.mdp, policy, name)

    def validate_reward(self, reward: RewardLike, name: str = "reward") -> Floats:
        """Return the (T or 1, S, A) table of `reward`; for a theta or a fit, with the offset."""
        resolved = resolve_theta(reward)
        if is_theta(resolved, name):
            return self.mdp.compute_rewards(validate_theta(resolved, self.model.names))
        return self.mdp.validate_table(resolved, name)

    def compute_direction_rewards(self, direction: ThetaLike) -> Floats:
        """Return features @ direction, (T or 1, S, A)."""
        return self.mdp.combine_features(validate_theta(direction, self.model.names))

    def validate_temperature(self, temperature: float | None) -> float:
        """Return `temperature`, or the model's if it is None."""
        if temperature is None:
            return self.mdp.temperature
        return validate_number(temperature, "temperature", minimum=0)

    def compute_log_density(self, policy: MarkovPolicy) -> Floats:
        """Return log(probability / reference), and 0 for an action that is not allowed."""
        return np.where(self.mdp.is_allowed, policy.log_probabilities - self.mdp.log_reference, 0.0)

    def to_solution_shape(self, array: Floats) -> Floats:
        """Return an array with a step axis only if the model has a horizon."""
        horizon = self.mdp.horizon
        if horizon is None:
            return array[0]
        return array if len(array) == horizon else array.repeat(horizon, axis=0)

    def check_finite_undiscounted(self) -> None:
        """Raise `InputError` unless the model has a horizon and a discount of 1."""
        if self.mdp.horizon is None or self.mdp.discount < 1:
            raise InputError(
                f"`{self.function_name}` holds only for episodes of bounded length with no "
                "discount. Give the model a `horizon` and `discount=1`; or see `fastirl.plan` for "
                "an estimate."
            )


def validate_sample(demonstrations: Demonstrations) -> Demonstrations:
    """Return `demonstrations` if they are a sample of episodes, and not a population."""
    if validate_demonstrations(demonstrations).is_population:
        raise InputError(
            "Population data have no individual episodes. Draw some with `fastirl.theory.simulate`."
        )
    return demonstrations
