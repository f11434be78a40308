"""A fitted policy or reward as a function of states and actions."""

from collections.abc import Mapping

from fastirl.base.agent import Agent, Conditions, DeployableSolution, build_agent
from fastirl.base.solution import SolvedModel, TrainedModel
from fastirl.utils.arrays import Array, Floats, make_rng, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label, Seed


class Policy:
    """A fitted policy as a function from states to actions, in the model's labels or units.

    Parameters
    ----------
    fit : Fit, counterfactual, clone or solution
    seed : int or numpy.random.Generator, optional
    greedy : bool
        Return the most probable action instead of sampling one.
    conditions : dict, optional
        What behavior depends on besides the state: a pool's "model", a mixture's "type", a
        network's "origin" and "destination", and any traits or trip covariates.

    Notes
    -----
    It takes one state, or a list or array of them. Named coordinates of a vector state are read
    by name from a data frame or a dict. On a road network, the state is the current link, or None
    at an origin node, and the action is the next link, or None to stop.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"go": [[1, 0]]}, discount=0.5, actions=["go", "stop"])
    >>> fit = fastirl.fit(model, fastirl.Demonstrations([[0, 0, 0]], [["go", "go", "stop"]]))
    >>> fastirl.Policy(fit, greedy=True)(0)
    'go'
    """

    def __init__(
        self,
        fit: SolvedModel | DeployableSolution,
        *,
        seed: Seed = None,
        greedy: bool = False,
        conditions: Conditions | None = None,
    ) -> None:
        self.greedy, self._rng = greedy, make_rng(seed)
        self._agent = resolve_agent(fit, conditions)

    def __call__(self, state: object, step: int | None = None) -> Label | Array:
        """Select an action.

        Parameters
        ----------
        state : label or (dim,) array, or a list or array of n of them
        step : int, optional
            Required if the model has a horizon.

        Returns
        -------
        label or (k,) array; for n states, an (n,) or (n, k) array
        """
        agent, rng = self._agent, None if self.greedy else self._rng
        actions = agent.select_actions(state, validate_step(step, agent.horizon), rng)
        if agent.is_batch(state):
            return actions
        return actions.item(0) if actions.ndim == 1 else actions[0]

    def probabilities(self, state: object, step: int | None = None) -> Floats:
        """Return the probability of each discrete action, in the model's order of actions.

        Parameters
        ----------
        state : label or (dim,) array, or a list or array of n of them
        step : int, optional
            Required if the model has a horizon.

        Returns
        -------
        (A,) or (n, A) array
        """
        agent = self._agent
        probabilities = agent.compute_probabilities(state, validate_step(step, agent.horizon))
        return probabilities if agent.is_batch(state) else probabilities[0]


class Reward:
    """A fitted reward as a function of the state, the action and, with a horizon, the step.

    It includes the offset. Features of the next state enter through their expectation, which
    gives the same values and policy.

    Parameters
    ----------
    fit : Fit, counterfactual or solution
    conditions : dict, optional
        As for `Policy`.
    """

    def __init__(
        self, fit: SolvedModel | DeployableSolution, *, conditions: Conditions | None = None
    ) -> None:
        if isinstance(fit, TrainedModel) and not isinstance(fit, SolvedModel):
            raise InputError("A clone has no reward. Pass the result of `fastirl.fit`.")
        self._agent = resolve_agent(fit, conditions)

    def __call__(self, state: object, action: object, step: int | None = None) -> float | Floats:
        """Return the reward of `action` in `state`.

        Parameters
        ----------
        state, action : label or vector, or a list or array of n of them
            A single one is paired with each of the other's n.
        step : int, optional
            Required if the model has a horizon.

        Returns
        -------
        float or (n,) array
        """
        agent = self._agent
        rewards = agent.compute_rewards(state, action, validate_step(step, agent.horizon))
        return rewards if agent.is_batch(state) or len(rewards) != 1 else float(rewards[0])


def resolve_agent(fit: object, conditions: Conditions | None) -> Agent:
    """Return the agent of a fit, a counterfactual, a clone or a solution."""
    conditions = {} if conditions is None else conditions
    if not isinstance(conditions, Mapping):
        raise InputError(f"conditions is {conditions!r}. Give a dict from name to value.")
    if isinstance(fit, SolvedModel):
        return build_agent(fit.solution, conditions, type(fit.model).__name__)
    if isinstance(fit, DeployableSolution):
        return fit.build_agent(conditions)
    raise InputError(f"fit is a {type(fit).__name__}. Pass the result of `fastirl.fit`.")


def validate_step(step: int | None, horizon: int | None) -> int:
    """Return the index of `step`; 0 without a horizon, where behavior does not depend on it."""
    if horizon is None:
        return 0
    if step is None or validate_integer(step, "step", minimum=0) >= horizon:
        raise InputError(
            f"step is {step}, but this model's behavior depends on it. Give a step from 0 "
            f"to {horizon - 1}, and end episodes after {horizon} decisions."
        )
    return int(step)
