"""Decomposition of returns into action noise and transition noise (Appendix A.3 of the paper).

    return = V(start) + sum of advantages + sum of (V(next state) - its expectation)

The two sums are uncorrelated martingales, so their variances add.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations
from fastirl.theory.context import (
    PolicyLike,
    RewardLike,
    TheoryContext,
    validate_sample,
)
from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class VarianceComponents:
    """A variance or a covariance, split into the contributions of actions and of dynamics."""

    action: Floats | float
    dynamics: Floats | float
    """From the transitions and the first state."""

    @property
    def total(self) -> Floats | float:
        """The sum of `action` and `dynamics`."""
        return self.action + self.dynamics


def decompose_returns(
    model: Model,
    policy: PolicyLike,
    reward: RewardLike,
    demonstrations: Demonstrations,
    *,
    temperature: float | None = None,
) -> pd.DataFrame:
    """Split each return: realised + remaining = expected + action + dynamics (Lemma A.7).

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    demonstrations : Demonstrations
    temperature : float, optional
        Non-negative, in units of reward; by default the model's.

    Returns
    -------
    DataFrame
        One row per episode, in units of reward. `realised` is the discounted total of reward -
        temperature * log density, and `remaining` the expected total after a censored episode's
        end. `expected` is the value of the start; or of the episode's first state, if it is
        left-censored or the model has no start. `action` sums the advantages, and `dynamics`
        the noise of the start and the transitions.
    """
    context = TheoryContext(model, "decompose_returns")
    mdp, markov_policy = context.mdp, context.validate_policy(policy)
    table = context.validate_reward(reward)
    temperature = context.validate_temperature(temperature)
    values = context.mdp.evaluate_policy(markov_policy, table, temperature)[0]
    decisions = mdp.index_decisions(validate_sample(demonstrations))
    indices, discounts = (
        (decisions.step, decisions.state, decisions.action),
        mdp.discount**decisions.elapsed_steps,
    )

    def gather_decisions(array: Floats) -> Floats:
        return np.broadcast_to(array, markov_policy.probabilities.shape)[indices]

    def sum_by_episode(terms: Floats) -> Floats:
        return np.bincount(
            decisions.episode, discounts * np.where(discounts > 0, terms, 0.0), len(demonstrations)
        )

    state_values, rewards = values[indices[:2]], gather_decisions(table)
    expected_next = mdp.shape_reward(np.zeros((1, 1, 1)), values)[indices] + state_values
    if temperature:
        rewards = rewards - temperature * (
            markov_policy.log_probabilities[indices] - gather_decisions(mdp.log_reference)
        )
    next_values = values if mdp.horizon is None else np.vstack([values[1:], 0 * values[:1]])
    observed_next = np.where(
        decisions.next_state < 0,
        expected_next,
        mdp.discount * next_values[decisions.step, decisions.next_state],
    )
    initial_values = sum_by_episode(state_values * (decisions.elapsed_steps == 0))
    expected = (
        np.where(decisions.is_from_start, mdp.start @ values[0], initial_values)
        if mdp.has_start
        else initial_values
    )
    columns = {
        "realised": sum_by_episode(rewards),
        "remaining": sum_by_episode(
            observed_next
            * (decisions.elapsed_steps + 1 == demonstrations.lengths[decisions.episode])
        ),
        "expected": expected,
        "action": sum_by_episode(rewards + expected_next - state_values),
        "dynamics": initial_values - expected + sum_by_episode(observed_next - expected_next),
    }
    return pd.DataFrame(
        columns, pd.Index(demonstrations.names) if demonstrations.names is not None else None
    )


def return_variance(
    model: Model, policy: PolicyLike, reward: RewardLike, *, temperature: float | None = None
) -> VarianceComponents:
    """Return the variance of the discounted return under a policy (Cor. A.10).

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
    VarianceComponents
        With the floats `action`, `dynamics` and `total`, in squared units of reward.
    """
    context = TheoryContext(model, "return_variance", policy, reward)
    markov_policy = context.validate_policy(policy)
    temperature = context.validate_temperature(temperature)
    values, advantages = context.mdp.evaluate_policy(
        markov_policy, context.validate_reward(reward), temperature
    )
    action, start, transition = context.mdp.decompose_return_variance(
        markov_policy, values, advantages
    )
    return VarianceComponents(action.item(), (start + transition).item())


def feature_covariance(model: Model, policy: PolicyLike) -> VarianceComponents:
    """Return the covariance of an episode's feature totals under a policy (Cor. A.17).

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    VarianceComponents
        With the (d, d) arrays `action`, `dynamics` and `total`.
    """
    context = TheoryContext(model, "feature_covariance", policy)
    action, start, transition = context.mdp.decompose_feature_covariance(
        context.validate_policy(policy)
    )
    return VarianceComponents(action, start + transition)
