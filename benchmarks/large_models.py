"""Large, rapidly mixing tabular models, whose sparse factors would fill in."""

import numpy as np
from scipy.sparse import csr_array

import fastirl
from benchmarks.problem import Floats, Ints

ACTION_COUNT, SUCCESSOR_COUNT, FEATURE_COUNT, STEP_COUNT, EPISODE_COUNT = 5, 5, 10, 100, 1000
THETA = np.linspace(-0.3, 0.3, FEATURE_COUNT)
DISCOUNT = 0.99


def make_arrays(state_count: int) -> tuple[csr_array, Floats]:
    rng, pair_count = np.random.default_rng(0), state_count * ACTION_COUNT
    successors = rng.integers(state_count, size=pair_count * SUCCESSOR_COUNT, dtype=np.int32)
    row_offsets = np.arange(pair_count + 1, dtype=np.int32) * SUCCESSOR_COUNT
    probabilities = rng.dirichlet(np.ones(SUCCESSOR_COUNT), pair_count).ravel()
    return csr_array(
        (probabilities, successors, row_offsets), (pair_count, state_count)
    ), rng.normal(size=(state_count, FEATURE_COUNT))


def build_large_model(
    transitions: csr_array, features: Floats, horizon: int | None, **options: Floats
) -> fastirl.Tabular:
    return fastirl.Tabular(
        transitions, features, horizon=horizon, discount=1 if horizon else DISCOUNT, **options
    )


def simulate_episodes(state_count: int, horizon: int | None) -> tuple[Ints, Ints]:
    model = build_large_model(
        *make_arrays(state_count), horizon, start=np.full(state_count, 1 / state_count)
    )
    episodes = model.solve(THETA).simulate(EPISODE_COUNT, seed=0, steps=STEP_COUNT)
    return episodes.states, episodes.actions
