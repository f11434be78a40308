"""Identification of linear-quadratic rewards."""

import numpy as np
from numpy.testing import assert_allclose
from quadratic_models import (
    THETA,
    A,
    B,
    make_point_mass_model,
)

import fastirl
from fastirl import LinearQuadratic


def test_potential_shaping_is_unidentified():
    transition_matrix = np.hstack([A, B, np.zeros((2, 1))])
    potential = np.array([[1.0, 0.3], [0.3, 2.0]])
    shaping = np.pad(potential, (0, 2)) - 0.9 * transition_matrix.T @ potential @ transition_matrix
    costs = LinearQuadratic.costs(2, 1)
    features = costs | {"mixed": shaping + 2 * costs["u0"], "constant": np.diag([0, 0, 0, 1.0])}
    model = make_point_mass_model(features, horizon=None, discount=0.9)
    null_space = fastirl.identify(model).null
    expected = np.array([[0, 0, -2, 1, 0] / np.sqrt(5), [0, 0, 0, 0, 1]])
    assert_allclose(null_space @ null_space.T, expected.T @ expected, atol=1e-9)
    data = model.solve([*THETA, 0, 0]).simulate(200, seed=0, steps=20)
    fit = fastirl.fit(model, data)
    reference = fastirl.fit(make_point_mass_model(costs, horizon=None, discount=0.9), data)
    assert np.isinf(fit.se).tolist() == [False, False, True, True, True]
    assert fit.identification.structural_null_space.shape[1] == 2
    assert_allclose(
        fit.combinations.iloc[0], [reference.theta["u0"], reference.se["u0"]], rtol=1e-6
    )


def test_rank_depends_on_states_reachable_from_start():
    features = LinearQuadratic.costs(2, 1) | {"tied": -np.outer([0, 1, 1, 0], [0, 1, 1, 0])}
    model = LinearQuadratic(np.eye(2), [[1], [0]], features, horizon=4)
    assert fastirl.identify(model).rank == 3
    # The second state stays at 0, so `tied` duplicates the control cost.
    assert fastirl.identify(model.changed(start=([1, 0], 0))).rank == 2
