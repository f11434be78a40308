"""Policy evaluation and optimization at any temperature (Appendix A.1 of the paper).

Q[t] = reward + discount * P V[t + 1]
V[t] = E[Q[t] - temperature * log density], over the policy's actions
"""

from functools import cached_property

import numpy as np

from fastirl.base.finite_mdp import MarkovPolicy
from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.theory.context import PolicyLike, RewardLike, TheoryContext
from fastirl.utils.arrays import Floats
from fastirl.utils.typing import Seed


class PolicyEvaluation:
    """A policy's values, in units of reward. The step axis T is absent without a horizon.

    Arrays are 0 in terminal states, and for actions that are not allowed.
    """

    def __init__(
        self,
        context: TheoryContext,
        policy: MarkovPolicy,
        reward: Floats,
        temperature: float,
        values: Floats | None = None,
    ) -> None:
        self._context, self._policy, self._reward = context, policy, reward
        self._precomputed_values = values
        self.model, self.temperature = context.model, temperature

    @cached_property
    def policy(self) -> Floats:
        """(T, S, A): the probability of each action."""
        return self._context.to_solution_shape(self._policy.probabilities.copy())

    @cached_property
    def values(self) -> Floats:
        """(T, S): V, the expected total of reward - temperature * log density."""
        return self._context.to_solution_shape(self._values.copy())

    @property
    def advantages(self) -> Floats:
        """(T, S, A): Q - V - temperature * log density; infinite where the last term is."""
        return self._context.to_solution_shape(self._values_and_advantages[1])

    @cached_property
    def action_values(self) -> Floats:
        """(T, S, A): Q, the reward plus the discounted expected value of the next state."""
        mdp = self._context.mdp
        action_values = mdp.shape_reward(self._reward, self._values) + self._values[..., None]
        return self._context.to_solution_shape(action_values * mdp.is_allowed)

    @property
    def objective(self) -> float:
        """J: the mean value of the start."""
        return float(self._context.mdp.start @ self._values[0])

    @property
    def _values(self) -> Floats:
        if self._precomputed_values is not None:
            return self._precomputed_values
        return self._values_and_advantages[0]

    @cached_property
    def _values_and_advantages(self) -> tuple[Floats, Floats]:
        return self._context.mdp.evaluate_policy(self._policy, self._reward, self.temperature)


def evaluate(
    model: Model, policy: PolicyLike, reward: RewardLike, *, temperature: float | None = None
) -> PolicyEvaluation:
    """Evaluate any policy for a reward; at temperature 0, without the entropy term.

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    temperature : float, optional
        Non-negative, in units of reward; by default the model's.

    Returns
    -------
    PolicyEvaluation
        With `values`, (T, S); `action_values` and `advantages`, (T, S, A); and `objective`.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, discount=0.9, start=[1])
    >>> round(evaluate(model, [[0.25, 0.75]], [2.0], temperature=0).objective, 9)
    5.0
    """
    context = TheoryContext(model, "evaluate", policy, reward)
    return PolicyEvaluation(
        context,
        context.validate_policy(policy),
        context.validate_reward(reward),
        context.validate_temperature(temperature),
    )


def optimise(
    model: Model, reward: RewardLike, *, temperature: float | None = None
) -> PolicyEvaluation:
    """Compute the optimal policy for a reward; at temperature 0, the hard optimum.

    Parameters
    ----------
    model : Tabular
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    temperature : float, optional
        Non-negative, in units of reward; by default the model's.

    Returns
    -------
    PolicyEvaluation
        With `policy`, (T, S, A), and its values as from `evaluate`.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, discount=0.9)
    >>> optimise(model, [2.0], temperature=0).policy
    array([[1., 0.]])
    """
    context = TheoryContext(model, "optimise", reward)
    table, temperature = context.validate_reward(reward), context.validate_temperature(temperature)
    policy, values = context.mdp.solve_optimal(table, temperature)
    return PolicyEvaluation(context, policy, table, temperature, values)


def occupancy(model: Model, policy: PolicyLike) -> Floats:
    """Return the discounted state-action occupancy of a policy, from the start.

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    (T, S, A) or (S, A) array
        Expected discounted visits per episode.
    """
    context = TheoryContext(model, "occupancy", policy)
    markov_policy = context.validate_policy(policy)
    return context.to_solution_shape(
        context.mdp.compute_state_occupancy(markov_policy)[..., None] * markov_policy.probabilities
    )


def feature_mean(model: Model, policy: PolicyLike) -> Floats:
    """Return m, the expected discounted total of each feature under a policy.

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    (d,) array
    """
    context = TheoryContext(model, "feature_mean", policy)
    return context.mdp.compute_feature_mean(context.validate_policy(policy))


def entropy(model: Model, policy: PolicyLike) -> float:
    """Return the causal entropy: minus the expected discounted total of the log density.

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    float
        In nats per episode.
    """
    context = TheoryContext(model, "entropy", policy)
    zero_reward = np.zeros((1, 1, 1))
    return PolicyEvaluation(context, context.validate_policy(policy), zero_reward, 1.0).objective


def simulate(
    model: Model, policy: PolicyLike, episodes: int, *, seed: Seed, steps: int | None = None
) -> Demonstrations:
    """Simulate episodes of any policy.

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    episodes : int
        The number of episodes.
    seed : int or numpy.random.Generator
    steps : int, optional
        Truncate each episode after this many decisions.

    Returns
    -------
    Demonstrations
    """
    context = TheoryContext(model, "simulate", policy)
    sample = context.mdp.simulate_episodes(context.validate_policy(policy), episodes, seed, steps)
    return validate_demonstrations(sample)


def performance_difference(
    model: Model,
    policy: PolicyLike,
    other: PolicyLike,
    reward: RewardLike,
    *,
    temperature: float | None = None,
) -> float:
    """Return J(reward, policy) minus the expected reward of `other`, without entropy (Cor. A.8).

    Parameters
    ----------
    model : Tabular
    policy, other : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    temperature : float, optional
        Non-negative, in units of reward; by default the model's.

    Returns
    -------
    float
        In units of reward. Equals minus the expected total under `other` of the Q - V of
        `policy`.
    """
    context = TheoryContext(model, "performance_difference", policy, other, reward)
    table, temperature = context.validate_reward(reward), context.validate_temperature(temperature)
    first = PolicyEvaluation(context, context.validate_policy(policy), table, temperature)
    second = PolicyEvaluation(context, context.validate_policy(other, "other"), table, 0.0)
    return first.objective - second.objective


def suboptimality(
    model: Model, policy: PolicyLike, reward: RewardLike, *, temperature: float | None = None
) -> float:
    """Return J*(reward) - J(reward, policy).

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    temperature : float, optional
        Non-negative, in units of reward; by default the model's.

    Returns
    -------
    float
        In units of reward. Above temperature 0, it equals the temperature times the KL from
        `policy` to the soft optimum (Cor. A.9).
    """
    context = TheoryContext(model, "suboptimality", policy, reward)
    table, temperature = context.validate_reward(reward), context.validate_temperature(temperature)
    optimum = context.mdp.start @ context.mdp.solve_optimal(table, temperature)[1][0]
    evaluation = PolicyEvaluation(context, context.validate_policy(policy), table, temperature)
    return max(float(optimum) - evaluation.objective, 0.0)
