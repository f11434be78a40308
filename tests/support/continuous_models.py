"""Small continuous models, and the exact linear-quadratic equivalent of the linear model."""

from functools import cache, partial

import numpy as np

import fastirl

A, B, NOISE_SCALE = np.array([[0.85, 0.25], [0.0, 0.85]]), np.array([[0.0], [0.6]]), 0.3
LINEAR_THETA = np.array([0.3, 0.6, 0.5])
INITIAL_STATE = np.array([1.0, -1.0])


def step_linear(states, actions, rng):
    return states @ A.T + actions @ B.T + rng.normal(0, NOISE_SCALE, states.shape)


def compute_quadratic_features(states, actions):
    return -(np.hstack([states, actions]) ** 2)


def make_linear_model(**options):
    bounds = {"state_bounds": ([-8, -8], [8, 8]), "action_bounds": ([-10], [10])}
    defaults = {
        "step": step_linear,
        "features": compute_quadratic_features,
        "horizon": 5,
        "start": INITIAL_STATE,
        **bounds,
    }
    return fastirl.Continuous(**defaults | options)


def make_exact_model(**options):
    start, costs = (INITIAL_STATE, np.zeros((2, 2))), fastirl.LinearQuadratic.costs(2, 1)
    noise = NOISE_SCALE**2 * np.eye(2)
    return fastirl.LinearQuadratic(
        A, B, costs, noise=noise, start=start, **{"horizon": 5} | options
    )


def step_nonlinear(states, actions, rng):
    return np.tanh(states + 0.6 * actions + 0.2 * rng.standard_normal(states.shape))


def compute_nonlinear_features(states, actions):
    x, u = states[:, 0], actions[:, 0]
    return {"position": x, "effort": u**2, "ripple": np.cos(4 * x)}


NONLINEAR_THETA = np.array([1.0, -1.0, 0.5])


def make_nonlinear_model(**options):
    bounds = {"state_bounds": (-1, 1), "action_bounds": (-1, 1)}
    defaults = {
        "step": step_nonlinear,
        "features": compute_nonlinear_features,
        "horizon": 4,
        "start": -0.5,
        **bounds,
    }
    return fastirl.Continuous(**defaults | options)


@cache
def simulate_nonlinear_episodes(episode_count=100):
    return make_nonlinear_model().solve(NONLINEAR_THETA).simulate(episode_count, seed=0)


def _step_chain(a, b, states, actions, rng):
    return states @ a.T + actions @ b.T + rng.normal(0, 0.3, states.shape)


def _compute_chain_features(weights, states, actions):
    return compute_quadratic_features(states, actions) @ weights.T


def make_chain_models(dimension, control_count=1, **options):
    """Return a chain of leaky integrators as a Continuous and as a LinearQuadratic model."""
    a = 0.8 * np.eye(dimension) + 0.25 * (np.eye(dimension, k=1) - np.eye(dimension, k=-1))
    b = 0.6 * np.eye(dimension)[:, :control_count]
    weights = np.repeat(np.eye(2), [dimension, control_count], axis=1)
    options = {"horizon": 4} | options
    exact_model = fastirl.LinearQuadratic(
        a,
        b,
        {"state": -np.diag([*weights[0], 0]), "control": -np.diag([*weights[1], 0])},
        noise=0.09 * np.eye(dimension),
        start=(np.zeros(dimension), np.eye(dimension)),
        **options,
    )
    model = fastirl.Continuous(
        partial(_step_chain, a, b),
        partial(_compute_chain_features, weights),
        state_bounds=([-8] * dimension, [8] * dimension),
        action_bounds=([-9] * control_count, [9] * control_count),
        names=["state", "control"],
        **options,
    )
    return model, exact_model


def get_functions(model):
    """Return the keywords that `load` needs for a fit of `model`."""
    return {key: value for key, value in model.definition().items() if callable(value)}
