"""Models and assertions that several test files share."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.linalg
from scipy import sparse

import fastirl

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


def assert_allclose(actual, expected, tolerance=1e-9):
    """Assert equal shapes, no NaN, and entries within an absolute plus relative tolerance."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def assert_six_decimals(actual, expected):
    """Assert agreement with values that are rounded to six decimals."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6, equal_nan=False)


@contextmanager
def assert_input_error(*patterns):
    """Expect an `InputError` whose message matches every pattern, ignoring case."""
    with pytest.raises(fastirl.InputError) as error_info:
        yield
    for pattern in patterns:
        assert re.search(pattern, str(error_info.value), re.I | re.S), (
            pattern,
            str(error_info.value),
        )


def make_one_step_model(features, **options):
    """Return a model of one decision, from (S, A, d) features."""
    features = np.asarray(features, float)
    return fastirl.Tabular(np.zeros(features.shape[:2], int), features, horizon=1, **options)


def make_one_step_episodes(states, actions, **options):
    """Return episodes of one decision each."""
    return fastirl.Demonstrations(np.c_[states], np.c_[actions], **options)


def make_waiting_model(**options):
    """Return a model where action 0 waits, for reward theta, and action 1 ends the episode."""
    is_waiting = np.array([[1.0, 0.0], [0.0, 0.0]])
    return fastirl.Tabular(
        np.array([[0, 1], [1, 1]]), {"wait": is_waiting}, terminal=[1], **options
    )


def make_waiting_episodes(*counts, **options):
    """Return complete episodes of the waiting model."""
    states = [[0] * (count + 1) + [1] for count in counts]
    return fastirl.Demonstrations(states, [[0] * count + [1] for count in counts], **options)


def make_corridor_arrays(state_count=5, slip=0.2):
    """Return transitions and features of a corridor where a step left or right may be reversed."""
    states = np.arange(state_count)
    transitions = np.eye(state_count)[np.clip(states[:, None] + [-1, 1], 0, state_count - 1)]
    features = {
        "position": states / (state_count - 1),
        "middle": 1.0 * (states == state_count // 2),
        "right": np.tile([0.0, 1.0], (state_count, 1)),
    }
    return (1 - slip) * transitions + slip * transitions[:, ::-1], features


CORRIDOR_THETA = np.array([0.8, -0.6, -0.3])


def simulate_corridor_episodes(episodes, steps, *, seed=0, slip=0.2, **options):
    """Return episodes with uniform initial states and a fixed, state-dependent policy."""
    rng = np.random.default_rng(seed)
    right_probabilities = np.array([0.6, 0.4, 0.65, 0.7, 0.55])
    states, actions = [rng.integers(5, size=episodes)], []
    for _ in range(steps):
        actions.append((rng.random(episodes) < right_probabilities[states[-1]]).astype(int))
        moves_right = actions[-1] ^ (rng.random(episodes) < slip)
        states.append(np.clip(states[-1] + 2 * moves_right - 1, 0, 4))
    return fastirl.Demonstrations(np.transpose(states), np.transpose(actions), **options)


def apply_covariance_floor(covariance, floor):
    """Clip the generalized eigenvalues of (`covariance`, `floor`) from below at 1."""
    eigenvalues, eigenvectors = scipy.linalg.eigh(covariance, floor)
    return floor @ eigenvectors * np.maximum(eigenvalues, 1) @ eigenvectors.T @ floor


def make_random_transitions(state_count, action_count, rng, successor_count=3):
    pair_count = state_count * action_count
    coordinates = (
        np.arange(pair_count).repeat(successor_count),
        rng.integers(state_count, size=successor_count * pair_count),
    )
    probabilities = rng.dirichlet(np.ones(successor_count), pair_count).ravel()
    return sparse.csr_array((probabilities, coordinates), (pair_count, state_count))


def make_high_dimensional_problem(
    features, *, state_count=120, episodes=2000, scale=0.4, seed=0, outcomes=3, **options
):
    """Return a random model with these features, its expert's theta, and episodes of 15 steps."""
    rng = np.random.default_rng(seed)
    transitions, theta = (
        make_random_transitions(state_count, 4, rng, outcomes),
        rng.normal(size=features.shape[-1]),
    )
    options = options or {"horizon": 15}
    model_with_start = fastirl.Tabular(
        transitions, features, start=np.full(state_count, 1 / state_count), **options
    )
    steps = None if "horizon" in options else 15
    demonstrations = model_with_start.solve(scale * theta).simulate(episodes, seed=rng, steps=steps)
    return fastirl.Tabular(transitions, features, **options), scale * theta, demonstrations
