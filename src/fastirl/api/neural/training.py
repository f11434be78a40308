"""Training of a reward network by full-batch L-BFGS, with early stopping on held-out episodes.

The objective is the loss per decision plus penalty / 2 * |weights|^2. On a continuous model,
training restarts on a finer mesh for as long as the learned reward is not resolved.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import OptimizeResult, minimize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fastirl.analysis.cross_validation import hold_out
from fastirl.api.neural.autograd import Loss
from fastirl.api.neural.network import RewardNetwork
from fastirl.api.neural.result import NeuralFit
from fastirl.base.behavior import check_model
from fastirl.base.finite_mdp import Tabulation
from fastirl.base.model import Model
from fastirl.base.rewards import NonlinearReward, RewardMesh
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.utils.arrays import Floats, validate_integer, validate_number
from fastirl.utils.exceptions import FitError, FitWarning, InputError
from fastirl.utils.progress import track_progress


def fit(
    model: Model,
    demonstrations: Demonstrations,
    network: torch.nn.Module,
    *,
    method: str = "mle",
    held_out: float | Demonstrations | None = 0.2,
    patience: int = 30,
    steps: int = 1000,
    penalty: float = 0.0,
    standardise: bool = True,
    seed: int = 0,
    progress: bool | None = None,
) -> NeuralFit:
    """Train a copy of `network` as the reward function.

    Parameters
    ----------
    model : Tabular or Continuous
    demonstrations : Demonstrations
    network : torch.nn.Module
        Maps (m, d) features to m rewards. Training starts from its current weights.
    method : "mle" or "minmax"
    held_out : float, Demonstrations or None
        The episodes, or their fraction, whose likelihood selects the best step. None or 0
        disables early stopping.
    patience : int
        Stop after this many steps without improvement of that likelihood.
    steps : int
        The maximum number of L-BFGS iterations.
    penalty : float
        Add `penalty / 2 * |weights|^2` to the loss per decision.
    standardise : bool
        Center and scale the features. Disable it for a network that expects raw features.
    seed : int
        Seeds the selection of held-out episodes.
    progress : bool, optional
        Show a progress bar. By default, only for long work on a terminal.

    Returns
    -------
    NeuralFit
        It has no standard errors.

    Notes
    -----
    Training runs on the CPU, in double precision and in evaluation mode, so dropout is disabled.
    The output gets an additive constant. A feature in `on_arrival` is evaluated at each possible
    next state, and the rewards are averaged; any other feature of the next state is averaged before
    it enters the network. A `Continuous` model is trained again on a finer mesh if that changes the
    log-likelihood, and `FitError` is raised if its `budget` allows none.
    """
    patience = validate_integer(patience, "patience", minimum=1)
    steps = validate_integer(steps, "steps", minimum=1)
    penalty = validate_number(penalty, "penalty", minimum=0)
    training, validation = validate_demonstrations(demonstrations), held_out
    if not isinstance(validation, Demonstrations | None):
        fraction, validation = (
            validate_number(validation, "held_out", minimum=0, maximum=0.99),
            None,
        )
        # Population data cannot be overfitted.
        if fraction and not training.is_population:
            training, validation = hold_out(training, fraction, seed=seed)
    check_model(model)
    if mesh := model.get_capability(RewardMesh):
        model = mesh.with_default_mesh(demonstrations)
    mesh_error = ""
    with track_progress(progress, "Training", "step") as on_step:
        while True:
            loss = Loss(model, training, method)
            validation_loss = None if validation is None else Loss(model, validation)
            reward = RewardNetwork(network, loss.features.shape[1])
            if standardise:
                reward.fit_standardization(loss.features)
            _lower_bias_until_finite(reward, loss)
            trainer = _Trainer(reward, loss, validation_loss, penalty, patience, on_step)
            status = trainer.train_network(steps)
            if (mesh := model.get_capability(RewardMesh)) is None:
                break
            refined, mesh_error = mesh.refine_for_reward(reward.of, demonstrations)
            if refined is None:
                break
            model = refined
    if mesh_error:
        raise FitError(
            f"The network overfits the mesh, and the budget allows no finer one: {mesh_error}. "
            "Raise `budget` or `penalty`, or use a smaller network."
        )
    if status == "out of steps":
        warnings.warn(
            f"The network was still improving after {steps:,} steps. Raise `steps`.",
            FitWarning,
            stacklevel=2,
        )
    return NeuralFit(
        model, demonstrations, reward, method, status, np.array(trainer.history), trainer.best_step
    )


def clone(
    model: Model, demonstrations: Demonstrations, network: torch.nn.Module, **options: Any
) -> NeuralFit:
    """Train a copy of `network` as the logits of a policy: behavioral cloning.

    Parameters
    ----------
    model : Tabular or Continuous
    demonstrations : Demonstrations
    network : torch.nn.Module
        Maps (m, d) features to m logits or, for tabular features of the state alone, to (m, A).
    **options
        As for `fit`, except `method`.

    Returns
    -------
    NeuralFit
        For the model without lookahead.
    """
    if options.pop("method", "mle") != "mle":
        raise InputError("Cloning maximizes the likelihood. Leave out `method`.")
    check_model(model)
    if (nonlinear_reward := model.get_capability(NonlinearReward)) is None:
        raise InputError(
            f"Cloning needs a Tabular or a Continuous model, not a {type(model).__name__}."
        )
    myopic_model = nonlinear_reward.without_lookahead()
    loss = Loss(myopic_model, demonstrations)
    # Equal features must get equal rewards, as they would from a network.
    distinct, inverse = loss.features.unique(dim=0, return_inverse=True)
    probe = torch.ones(len(distinct), dtype=torch.float64).cumsum(0).sin().requires_grad_()
    loss(probe[inverse]).backward()
    outputs = RewardNetwork(network, loss.features.shape[1])(loss.features[:2])
    if outputs.ndim == 1 and probe.grad is not None and probe.grad.abs().max() < 1e-14:
        remedy = "Add the action to them"
        if tabulation := model.get_capability(Tabulation):
            action_count = tabulation.process().is_allowed.shape[2]
            remedy = f"Give the network {action_count} outputs, one for each action"
        raise InputError(
            "The features are the same for every action, so one output cannot choose between "
            f"them. {remedy}."
        )
    return fit(myopic_model, demonstrations, network, **options)


def _lower_bias_until_finite(reward: RewardNetwork, loss: Loss) -> None:
    """Lower `reward.level` until the soft value is finite, as unbounded episodes may require."""
    with torch.no_grad():
        for power in range(40):
            if loss(reward(loss.features)) < math.inf:
                return
            reward.level.sub_(2.0**power)
    raise FitError("No cost per step makes the value finite. Give a horizon or a discount.")


class _Trainer:
    """One L-BFGS run, which leaves the network with the weights of its best step."""

    def __init__(
        self,
        reward: RewardNetwork,
        loss: Loss,
        validation_loss: Loss | None,
        penalty: float,
        max_steps_without_improvement: int,
        on_step: Callable[[], None],
    ) -> None:
        self.reward, self.loss, self.validation_loss = reward, loss, validation_loss
        self._reward_functions = [
            reward.bind_features(term.features)
            for term in (loss, validation_loss)
            if term is not None
        ]
        self.penalty, self.on_step = penalty, on_step
        self.max_steps_without_improvement = max_steps_without_improvement
        self.parameters = [weight for weight in reward.parameters() if weight.requires_grad]
        self.history: list[tuple[float, float]] = []
        self.best_step = 0
        self.best_parameters = parameters_to_vector(self.parameters).detach().numpy().copy()

    def train_network(self, steps: int) -> str:
        """Run at most `steps` iterations, and return the status."""
        self._record_step(
            self.best_parameters, self._compute_value_and_gradient(self.best_parameters)[0]
        )

        def handle_step(intermediate_result: OptimizeResult) -> None:
            self._record_step(intermediate_result.x, intermediate_result.fun)
            self.on_step()
            if self._should_stop_early:
                raise StopIteration

        options = {
            "maxiter": steps,
            "maxfun": 50 * steps,
            "maxcor": 20,
            "ftol": 1e-14,
            "gtol": 1e-9,
        }
        minimize(
            self._compute_value_and_gradient,
            self.best_parameters,
            jac=True,
            method="L-BFGS-B",
            callback=handle_step,
            options=options,
        )
        self._set_parameters(self.best_parameters)
        if self._should_stop_early:
            return "stopped early"
        return "out of steps" if len(self.history) > steps else "converged"

    @property
    def _should_stop_early(self) -> bool:
        return len(self.history) - self.best_step > self.max_steps_without_improvement

    def _compute_value_and_gradient(self, vector: Floats) -> tuple[float, Floats]:
        self._set_parameters(vector)
        value = self.loss(self._reward_functions[0]())
        if value == math.inf:
            # L-BFGS-B terminates at an infinite value, but backtracks from a higher finite one.
            return self.history[-1][0] + 1.0, np.zeros(len(vector))
        penalized = [weight for weight in self.parameters if weight is not self.reward.level]
        value = value + self.penalty / 2 * sum(weight.square().sum() for weight in penalized)
        gradients = torch.autograd.grad(value, self.parameters, materialize_grads=True)
        return value.item(), torch.cat([gradient.reshape(-1) for gradient in gradients]).numpy()

    def _record_step(self, vector: Floats, value: float) -> None:
        score = math.nan
        if self.validation_loss is not None:
            self._set_parameters(vector)
            with torch.no_grad():
                score = -self.validation_loss(self._reward_functions[1]()).item()
        self.history.append((float(value), score))
        if self.validation_loss is None or score >= self.history[self.best_step][1]:
            self.best_step, self.best_parameters = len(self.history) - 1, vector.copy()

    def _set_parameters(self, vector: Floats) -> None:
        vector_to_parameters(torch.tensor(vector), self.parameters)
