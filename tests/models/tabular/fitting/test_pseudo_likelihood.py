"""The nested pseudo-likelihood start of an infinite-horizon fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, Tabular


def make_problem(seed, **options):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(12, 0.2), (12, 3))
    features, start = rng.normal(size=(12, 3, 4)), np.eye(12)[0]
    model = Tabular(transitions, features, discount=0.99, start=start, **options)
    return model, model.solve([1, -1, 0.5, 0]).simulate(100, seed=seed, steps=30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 3.0, "offset": np.arange(36.0).reshape(12, 3) / 20},
        {"terminal": [11], "allowed": np.arange(36).reshape(12, 3) % 5 > 0},
    ],
)
def test_initial_theta_is_the_maximum_likelihood_estimate(options):
    model, episodes = make_problem(0, **options)
    fit, start = fastirl.fit(model, episodes), model.build_loss(episodes, "mle")
    assert (np.abs(start.compute_initial_theta() - fit.theta) < 0.02 * fit.se).all()


def test_initial_theta_does_not_depend_on_the_scale_of_weights():
    model, episodes = make_problem(1)
    scaled = episodes.reweighted(np.full(len(episodes), 1e6))
    starts = [model.build_loss(data, "mle").compute_initial_theta() for data in (episodes, scaled)]
    assert starts[0].all()
    assert_allclose(*starts, rtol=1e-9)


def test_initial_theta_is_zero_for_separated_choices():
    model = Tabular([[0, 0]], {"first": [[1, 0]]}, discount=0.9)
    loss = model.build_loss(Demonstrations([[0, 0, 0]], [[0, 0, 0]]), "mle")
    assert not loss.compute_initial_theta().any()
