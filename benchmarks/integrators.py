"""A noisy chain of leaky integrators, as a `Continuous` and as a `LinearQuadratic` model."""

from functools import partial

import numpy as np

import fastirl

type FitArguments = tuple[fastirl.Continuous | fastirl.LinearQuadratic, fastirl.Demonstrations]


def build_integrator_problems(
    state_dimension: int, action_dimension: int, *, has_shared_costs: bool = False
) -> tuple[FitArguments, FitArguments]:
    """Return the approximate and the exact problem, on 200 episodes of 10 steps.

    Each coordinate has its own cost or, if `has_shared_costs`, there is one for the even state
    coordinates, one for the odd ones and one for the controls.
    """
    shift = np.eye(state_dimension, k=1)
    a = 0.85 * np.eye(state_dimension) + 0.25 * (shift - shift.T)
    b = 0.6 * np.eye(state_dimension)[:, :: state_dimension // action_dimension]
    weights = np.eye(state_dimension + action_dimension)
    theta = np.append(np.linspace(0.3, 0.6, state_dimension), np.full(action_dimension, 0.5))
    if has_shared_costs:
        groups = np.append(np.arange(state_dimension) % 2, np.full(action_dimension, 2))
        weights, theta = np.eye(3)[:, groups], np.array([0.3, 0.6, 0.5])
    costs = {f"x{j}": -np.diag([*row, 0]) for j, row in enumerate(weights)}
    build_exact_model = partial(
        fastirl.LinearQuadratic, a, b, costs, horizon=10, noise=0.09 * np.eye(state_dimension)
    )
    model = fastirl.Continuous(
        lambda x, u, rng: x @ a.T + u @ b.T + rng.normal(0, 0.3, x.shape),
        lambda x, u: -(np.hstack([x, u]) ** 2) @ weights.T,
        state_bounds=([-7] * state_dimension, [7] * state_dimension),
        action_bounds=([-8] * action_dimension, [8] * action_dimension),
        horizon=10,
    )
    start = np.zeros(state_dimension), np.eye(state_dimension)
    data = build_exact_model(start=start).solve(theta).simulate(200, seed=0)
    return (model, data), (build_exact_model(), data)
