"""Accepted and rejected input of linear-quadratic models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from quadratic_models import (
    INFINITE_HORIZON,
    THETA,
    A,
    B,
    make_dense_model,
    make_point_mass_model,
)

import fastirl
from fastirl import Demonstrations, InputError, LinearQuadratic


def test_equivalent_argument_forms_give_same_model():
    data = make_point_mass_model().solve(THETA).simulate(300, seed=0)
    fit = fastirl.fit(make_point_mass_model(), data)
    model = make_point_mass_model().changed(
        B=B[:, 0], noise=[0.001, 0.001], start=([0, 0], [0.5, 0.5])
    )
    assert_allclose(model.solve(THETA).objective, make_point_mass_model().solve(THETA).objective)
    by_policy = fastirl.compare(model, model.solve(THETA).policy, fit)
    assert_allclose(by_policy.kl, fastirl.compare(model, THETA, fit).kl)


def test_from_table_reads_one_column_per_coordinate(tmp_path):
    model, theta = make_dense_model(7, 5)
    data = model.solve(theta).simulate(50, seed=0)
    episode, step = np.indices((50, 5)).reshape(2, -1)
    rows = np.hstack([data.states[episode, step], data.actions[episode, step]])
    table = pd.DataFrame(rows, columns=list("xyzuv")).assign(episode=episode, step=step)
    table.to_csv(tmp_path / "episodes.csv", index=False)
    for source in (table, tmp_path / "episodes.csv"):
        loaded = Demonstrations.from_table(source, state=["x", "y", "z"], action=["u", "v"])
        assert_allclose(fastirl.fit(model, loaded).theta, fastirl.fit(model, data).theta)


def test_scalar_demonstrations_may_omit_last_axis():
    model = LinearQuadratic(1, 1, LinearQuadratic.costs(1, 1), horizon=3, start=(0, 1))
    data = model.solve([1, 2]).simulate(50, seed=0)
    squeezed = Demonstrations(data.states[..., 0], data.actions[..., 0])
    assert_allclose(fastirl.fit(model, squeezed).theta, fastirl.fit(model, data).theta)


def test_simulate_omits_final_state_without_final_transition():
    model = make_point_mass_model().changed(A=[A] * 11)
    assert model.solve(THETA).simulate(2, seed=0).states.shape == (2, 12, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": np.ones((2, 3))}, r"A has shape \(2, 3\)"),
        ({"B": [1, 0, 0]}, r"B has shape \(3, 1\)"),
        ({"B": np.ones((5, 2, 1))}, r"or \(12, 2, 1\) if it varies"),
        ({"A": [[1, np.nan], [0, 1]]}, r"A is nan at \[0, 1\]"),
        ({"noise": [[1, 2], [2, 1]]}, "not a covariance.*-1"),
        ({"noise": [[1, 0.5], [0, 1]]}, "noise is not symmetric"),
        ({"noise": -1}, "not a covariance"),
        ({"start": [0.0, 1.0]}, r"For a fixed state x, \(x, 0\)"),
        ({"start": ([0.0], 1.0)}, r"\(mean, covariance\) has shape"),
        ({"start": ([0, 0], [[0, 1], [1, 0]])}, "not a covariance"),
        ({"horizon": None}, "give a `horizon` or a `discount`"),
        ({"features": {"bad": np.eye(3)}}, "'bad' has no row and column for the constant"),
        ({"features": {"bad": np.tri(4)}}, "'bad' is not symmetric"),
        ({"features": np.eye(4)}, "must be a dict"),
        ({"states": ["only"]}, "2 states but 1 names"),
        ({"horizon": 10**12}, "memory"),
        (INFINITE_HORIZON | {"A": 2 * np.eye(2), "B": [[1], [0]]}, "no control reaches"),
        ({"mass": 2}, "'mass' cannot be changed"),
    ],
)
def test_changed_rejects_invalid_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        make_point_mass_model().changed(**changes)
