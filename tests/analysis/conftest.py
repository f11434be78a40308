"""Fits that several analysis tests share."""

import pytest
from small_models import make_one_step_episodes, make_one_step_model

import fastirl
from fastirl import datasets


@pytest.fixture(scope="session")
def bus_fit():
    return fastirl.fit(*datasets.bus())


@pytest.fixture(scope="session")
def rank_deficient_fit():
    """A one-step fit in which only `x0 - 2 * x1` is identified."""
    model = make_one_step_model([[[0, 0, 1], [1, -2, 1]]])
    data = make_one_step_episodes([0, 0], [0, 1], weights=[1, 3])
    return fastirl.fit(model, data, errors="hessian")
