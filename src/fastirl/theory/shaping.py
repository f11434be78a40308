"""Potential-based reward shaping (Prop. A.6 of the paper).

Two rewards have the same soft-optimal trajectory distribution if and only if, in every reachable
state, they differ by potential[t] - discount * P potential[t + 1].
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.model import Model
from fastirl.theory.context import PolicyLike, RewardLike, TheoryContext
from fastirl.utils.arrays import Bools, Floats, validate_number, validate_numeric
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True)
class Equivalence:
    """Whether two rewards give the same soft-optimal trajectory distribution; truthy if so."""

    equivalent: bool
    gap: float
    """The maximum of |shape(model, b, potential) - a| over reachable states."""
    potential: Floats = field(repr=False)
    """The value of each state under the reward a - b, which is the potential if there is one."""

    def __bool__(self) -> bool:
        return self.equivalent


def shape(model: Model, reward: RewardLike, potential: ArrayLike) -> Floats:
    """Return reward + potential[t] - discount * P potential[t + 1].

    Parameters
    ----------
    model : Tabular
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    potential : (S,) or (T, S) array
        In units of reward. It counts as 0 in terminal states and after the horizon.

    Returns
    -------
    (T, S, A) or (S, A) array
    """
    context = TheoryContext(model, "shape")
    mdp, potential_values = context.mdp, validate_numeric(potential, "potential")
    shapes = {(mdp.is_allowed.shape[1],), (mdp.horizon or 1, mdp.is_allowed.shape[1])}
    if potential_values.shape not in shapes or not np.isfinite(potential_values).all():
        raise InputError(
            f"potential has shape {potential_values.shape}. It must hold finite numbers, in the "
            f"shape {' or '.join(map(str, sorted(shapes, key=len)))}."
        )
    return context.to_solution_shape(
        mdp.shape_reward(context.validate_reward(reward), -1.0 * potential_values)
    )


def equivalence(
    model: Model, a: RewardLike, b: RewardLike, *, tolerance: float = 1e-9
) -> Equivalence:
    """Test whether `a` is a shaping of `b` in all reachable states, and find the potential.

    Parameters
    ----------
    model : Tabular
    a, b : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).
    tolerance : float
        Relative to the range of the rewards, so that a large constant does not mask a
        difference.

    Returns
    -------
    Equivalence
        With `equivalent`, `gap` and `potential`, (T, S) or (S,).

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, discount=0.5)
    >>> equivalence(model, [[4.0, 3.0]], [1.0]).potential
    array([6.])
    """
    context = TheoryContext(model, "equivalence", a, b)
    mdp = context.mdp
    first, second = context.validate_reward(a, "a"), context.validate_reward(b, "b")
    # If the difference is a shaping term, its value under any policy is the potential.
    potential, advantages = mdp.evaluate_policy(mdp.build_baseline_policy(), first - second)
    advantages[~mdp.is_reachable] = 0.0
    gap = float(max(advantages.max(), -advantages.min()))
    ranges = [_compute_reward_range(table, mdp.is_allowed) for table in (first, second)]
    rounding = 1e-14 * (mdp.horizon or 1) * np.abs(ranges).max()
    threshold = (
        validate_number(tolerance, "tolerance", minimum=0) * np.diff(ranges).max() + rounding
    )
    return Equivalence(bool(gap <= threshold), gap, context.to_solution_shape(potential))


def least_variance_reward(
    model: Model, policy: PolicyLike, reward: RewardLike, *, temperature: float | None = None
) -> Floats:
    """Return the shaping of a reward that minimizes a policy's return variance (Cor. A.11).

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
    (T, S, A) or (S, A) array
        A reward with the same advantages, value 0, and no variance from the dynamics.
    """
    context = TheoryContext(model, "least_variance_reward")
    table, temperature = context.validate_reward(reward), context.validate_temperature(temperature)
    values = context.mdp.evaluate_policy(context.validate_policy(policy), table, temperature)[0]
    return context.to_solution_shape(context.mdp.shape_reward(table, values))


def _compute_reward_range(reward: Floats, is_allowed: Bools) -> tuple[float, float]:
    rewards = np.extract(*np.broadcast_arrays(is_allowed, reward))
    return rewards.min(), rewards.max()
