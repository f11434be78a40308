"""Small linear-quadratic models, from a point mass to dense time-varying matrices."""

import numpy as np
import pytest

from fastirl import Demonstrations, LinearQuadratic

A = np.array([[1.0, 0.1], [0.0, 1.0]])
B = np.array([[0.005], [0.1]])
THETA = np.array([2.0, 0.5, 0.3])
INFINITE_HORIZON = {"horizon": None, "discount": 0.9}

parametrize_horizon = pytest.mark.parametrize("horizon", [5, None])
parametrize_method = pytest.mark.parametrize("method", ["mle", "minmax"])


def make_point_mass_model(features=None, **options):
    """Return the model of a point mass with target position 1."""
    features = LinearQuadratic.costs(2, 1, target=[1, 0]) if features is None else features
    options = {"horizon": 12, "noise": 0.001, "start": ([0, 0], 0.5)} | options
    return LinearQuadratic(A, B, features, **options)


def make_dense_model(seed, horizon, state_dimension=3, action_dimension=2, **options):
    """Return a model of dense matrices, which vary with time given a horizon, and a theta."""
    rng = np.random.default_rng(seed)
    time_shape = (horizon,) if horizon else ()
    size = state_dimension + action_dimension + 1

    def draw_psd_matrix(size, time_shape=time_shape):
        root = rng.normal(size=(*time_shape, size, size))
        return root @ root.mT / size

    arguments = {
        "A": rng.normal(size=(*time_shape, state_dimension, state_dimension))
        / np.sqrt(state_dimension),
        "B": rng.normal(size=(*time_shape, state_dimension, action_dimension)),
        "features": {
            "a": -draw_psd_matrix(size),
            "b": -draw_psd_matrix(size, ()),
            "c": -draw_psd_matrix(size),
        },
        "horizon": horizon,
        "discount": 0.8,
        "noise": 0.1 * draw_psd_matrix(state_dimension),
        "start": (rng.normal(size=state_dimension), draw_psd_matrix(state_dimension, ())),
        "temperature": 0.7,
        "drift": rng.normal(size=(*time_shape, state_dimension)),
        "offset": -0.2 * draw_psd_matrix(size),
    }
    return LinearQuadratic(**arguments | options), rng.uniform(0.5, 1.5, 3)


def simulate_ragged_episodes(model, theta, episode_count=40):
    """Return weighted episodes with varied first steps and lengths.

    Every second episode includes its final state, and the last episode has weight 0.
    """
    rng, step_count = np.random.default_rng(1), model.horizon or 6
    complete = model.solve(theta).simulate(episode_count, seed=rng, steps=step_count)
    first_steps = rng.integers(0, 2, episode_count)
    end_steps = rng.integers(3, step_count + 1, episode_count)
    states = [
        x[first : end + index % 2]
        for index, (x, first, end) in enumerate(
            zip(complete.states, first_steps, end_steps, strict=True)
        )
    ]
    actions = [
        u[first:end] for u, first, end in zip(complete.actions, first_steps, end_steps, strict=True)
    ]
    weights = np.append(rng.uniform(0.5, 2, episode_count - 1), 0.0)
    return Demonstrations(states, actions, weights=weights, first_step=first_steps)


def compute_finite_differences(function, theta, step=1e-4):
    """Return fourth-order central differences, with one row per coefficient."""

    def compute_difference(offset):
        return function(theta + offset) - function(theta - offset)

    return np.array(
        [
            (8 * compute_difference(offset) - compute_difference(2 * offset)) / (12 * step)
            for offset in step * np.eye(len(theta))
        ]
    )
