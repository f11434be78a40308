"""The soft values and both losses as differentiable PyTorch functions of the rewards.

The gradient of the soft value is the state-action occupancy, so the backward pass is one forward
sweep of the MDP.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import override

import numpy as np
import torch

from fastirl.api.neural.operators import FunctionEvaluation, apply_function
from fastirl.base.behavior import check_model
from fastirl.base.model import Model
from fastirl.base.rewards import NonlinearLoss, NonlinearReward
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.models.tabular.model import Tabular
from fastirl.models.tabular.nonlinear_rewards import SoftValues
from fastirl.utils.arrays import Floats, find_first_true, validate_option
from fastirl.utils.exceptions import InputError


def soft_value(model: Model, reward: torch.Tensor) -> torch.Tensor:
    """Return a tabular model's soft values, twice differentiable in the reward.

    The sweeps run on the CPU in double precision.

    Parameters
    ----------
    model : Tabular
    reward : (S,), (S, A) or (T, S, A) tensor
        Replaces `features @ theta`.

    Returns
    -------
    (T, S) or (S,) tensor
        In units of reward, with the dtype and device of `reward`.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"unused": [[0, 0]]}, horizon=1)
    >>> reward = torch.tensor([[1.0, 0.0]], requires_grad=True)
    >>> soft_value(model, reward).sum().backward()
    >>> reward.grad
    tensor([[0.7311, 0.2689]])
    """
    if not isinstance(model, Tabular):
        raise InputError(
            f"A {type(model).__name__} has no table of rewards. Use `fastirl.neural.Loss` instead."
        )
    if not isinstance(reward, torch.Tensor) or not reward.is_floating_point():
        raise InputError("reward must be a floating-point torch.Tensor.")
    return apply_function(partial(_SoftValueEvaluation, model.spec), reward)


class Loss:
    """The loss of demonstrations as a function of rewards, for a custom training loop.

    Call it with the rewards of its `features`, (m, d): `loss(network(loss.features.float()))`.

    Parameters
    ----------
    model : Tabular or Continuous
    demonstrations : Demonstrations
    method : "mle" or "minmax"
        For "mle" the loss is minus the log-likelihood.
    """

    def __init__(self, model: Model, demonstrations: Demonstrations, method: str = "mle") -> None:
        check_model(model)
        nonlinear_reward = model.require_capability(NonlinearReward)
        self._decision_count = validate_demonstrations(demonstrations).decisions
        method = validate_option(method, "method", ("mle", "minmax"))
        self._reward_loss = nonlinear_reward.build_reward_loss(demonstrations, method)
        self.features = torch.tensor(self._reward_loss.inputs, dtype=torch.float64)

    def __call__(self, rewards: torch.Tensor) -> torch.Tensor:
        """Return the loss, with first and second derivatives.

        Parameters
        ----------
        rewards : (m,) or (m, A) tensor
            One reward for each row of `features`, or one for each row and action.

        Returns
        -------
        scalar tensor
            In nats per decision; infinite where the soft value is.
        """
        if not 1 <= rewards.ndim <= 2 or len(rewards) != len(self.features):
            raise InputError(
                f"The rewards have shape {tuple(rewards.shape)}. Give one for each of the "
                f"{len(self.features):,} rows of features."
            )
        return apply_function(
            partial(_LossEvaluation, self._reward_loss, self._decision_count), rewards
        )


class _SoftValueEvaluation(SoftValues, FunctionEvaluation):
    """The soft values and their derivatives at a reward table."""


class _LossEvaluation(FunctionEvaluation):
    """The mean loss per decision and its derivatives at `rewards`."""

    def __init__(self, loss: NonlinearLoss, decision_count: float, rewards: Floats) -> None:
        if not np.isfinite(rewards).all():
            row = find_first_true(~np.isfinite(rewards))[0]
            raise InputError(
                f"The reward is {rewards[row]} for the features {loss.inputs[row]}. "
                "Make the network finite there."
            )
        self._loss, self._decision_count, self._rewards = loss, decision_count, rewards
        total, self._compute_total_gradient = loss.evaluate(rewards)
        self.value = total / decision_count

    @override
    def compute_gradient(self, weights: Floats) -> Floats:
        if self.value == np.inf:
            raise InputError(
                "The value is infinite for these rewards, so it has no gradient. Lower the "
                "reward per step, or give a horizon or a discount below 1."
            )
        return weights / self._decision_count * self._compute_total_gradient()

    @override
    def multiply_jacobian(self, direction: Floats) -> float:
        return float(np.vdot(self.compute_gradient(np.ones(())), direction))

    @override
    def multiply_hessian(self, weights: Floats, direction: Floats) -> Floats:
        return weights / self._decision_count * self._hessian_product(direction)

    @cached_property
    def _hessian_product(self) -> Callable[[Floats], Floats]:
        return self._loss.create_hessian_product(self._rewards)
