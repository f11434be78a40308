"""Fits of the corridor model to one fixed set of episodes."""

import pytest
from small_models import make_corridor_arrays, simulate_corridor_episodes

import fastirl
from fastirl import Tabular

parametrize_timings = pytest.mark.parametrize(
    "timing",
    [{"horizon": 8}, {"horizon": 8, "discount": 0.8}, {"discount": 0.9}, {"discount": 0.9999}],
    ids=str,
)
TRANSITIONS, FEATURES = make_corridor_arrays()
DEMONSTRATIONS = simulate_corridor_episodes(200, 8)


def fit_corridor(features=FEATURES, timing=None, **options):
    return fastirl.fit(
        Tabular(TRANSITIONS, features, **timing or {"horizon": 8}), DEMONSTRATIONS, **options
    )
