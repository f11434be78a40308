"""A ring whose actions differ only slightly, so that estimated transitions attenuate a fit."""

import numpy as np

import fastirl
from benchmarks.problem import Floats

THETA = np.array([1.0, -0.3])


def build_ring(
    state_count: int, horizon: int | None, *, is_wide: bool
) -> tuple[fastirl.Tabular, dict[str, Floats]]:
    """Return a ring, with a step of -4 to 4 plus the action, and its features."""
    states, transitions = np.arange(state_count), np.zeros((state_count, 2, state_count))
    for action in range(2):
        for offset in range(-4, 5):
            transitions[states, action, (states + offset + action) % state_count] += 1 / 9
    features = {
        "state": np.cos(2 * np.pi * states / 30),
        "action": np.tile([0, 1.0], (state_count, 1)),
    }
    if is_wide:
        noise = np.random.default_rng(0).normal(size=(109, state_count, 2))
        features |= {f"x{index}": table for index, table in enumerate(noise)}
    start = np.full(state_count, 1 / state_count)
    return fastirl.Tabular(
        transitions, features, discount=0.9, horizon=horizon, start=start
    ), features


def sample_ring(
    seed: int,
    episode_count: int = 100,
    state_count: int = 30,
    horizon: int | None = None,
    *,
    is_wide: bool = False,
) -> tuple[fastirl.Tabular, fastirl.Demonstrations]:
    true_model, features = build_ring(state_count, horizon, is_wide=is_wide)
    expert = true_model.solve(np.pad(THETA, (0, len(features) - len(THETA))))
    data = expert.simulate(episode_count, steps=horizon or 20, seed=seed)
    model = fastirl.Tabular.from_demonstrations(
        data,
        features,
        discount=0.9,
        horizon=horizon,
        by_step=horizon is not None,
        states=range(state_count),
        actions=range(2),
        unseen="stay",
    )
    return model, data
