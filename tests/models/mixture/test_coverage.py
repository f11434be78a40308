"""Interval coverage on a bus model with a hidden type and an estimated discount."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import fastirl

TRUTH = {"replace[0]": -2.0, "replace[1]": -4.0, "mileage": -0.4, "share[1]:constant": 0.4}


def make_bus_mixture(discount):
    """Return two types over 10 mileages on each of two routes, which identify the discount."""
    route, mileage = np.divmod(np.arange(20), 10)
    transitions = np.zeros((20, 2, 20))
    for increment, probabilities in enumerate([[0.7, 0.1], [0.3, 0.4], [0.0, 0.5]]):
        for action, origin in enumerate([mileage, 0]):
            successors = 10 * route + np.minimum(origin + increment, 9)
            transitions[np.arange(20), action, successors] += np.take(probabilities, route)
    features = {"replace": np.tile([0.0, 1.0], (20, 1)), "mileage": np.outer(mileage, [1.0, 0.0])}
    model = fastirl.Tabular(transitions, features, discount=discount, start=(mileage == 0) / 2)
    return fastirl.Mixture(model, 2, vary="replace")


def test_intervals_cover_coefficients_share_and_discount():
    mixture, truth, errors = make_bus_mixture(0.9), pd.Series(TRUTH | {"discount": 0.9}), []
    solution, is_covered = mixture.solve(TRUTH), []
    for seed in range(100):
        data = solution.simulate(2000, seed=seed, steps=30)
        fit = fastirl.fit(mixture, data, estimate_discount=True, starts=1)
        limits = fit.conf_int()
        errors.append((fit.theta - truth) / fit.se)
        is_covered.append(truth.between(limits["lower"], limits["upper"]))
    assert 0.93 <= np.mean(is_covered) <= 0.97
    # The pooled rate could hide one coefficient. The tolerance is 3 standard errors.
    assert_allclose(np.sqrt(np.mean(np.square(errors), axis=0)), 1, atol=0.21)
    print(
        "COV",
        np.mean(is_covered, 0),
        np.sqrt(np.mean(np.square(errors), axis=0)),
        [np.mean(np.abs(errors) < 1.96 * k) for k in (0.85, 1.15)],
    )
