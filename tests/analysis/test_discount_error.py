"""The uncertainty of an estimated discount in `DiscountProfile.best`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import Tabular


def make_model(discount):
    rng = np.random.default_rng(0)
    transitions, features = rng.dirichlet(np.full(6, 0.2), (6, 2)), rng.normal(size=(6, 2, 2))
    return Tabular(transitions, features, horizon=5, discount=discount, start=np.full(6, 1 / 6))


@pytest.fixture(scope="module")
def best_fit():
    data = make_model(0.6).solve([1.5, -1]).simulate(2000, seed=0)
    fit = fastirl.fit(make_model(0.6), data, errors="hessian")
    return fit.profile_discount([0.2, 0.5, 0.8, 1]).best


def compute_jacobian(function, point, step=1e-4):
    steps = step * np.eye(len(point))
    return np.array([function(point + row) - function(point - row) for row in steps]).T / (2 * step)


def compute_joint_covariance(fit):
    """Return (theta, discount) and the inverse of the finite-difference Hessian in them."""
    states, actions = np.asarray(fit.demonstrations.states), np.asarray(fit.demonstrations.actions)

    def compute_loss(point):
        policy = make_model(point[2]).solve(point[:2]).policy
        return -np.log(policy[np.arange(5), states[:, :5], actions]).sum()

    point = np.append(fit.theta, fit.model.discount)
    hessian = compute_jacobian(lambda inner: compute_jacobian(compute_loss, inner), point)
    return point, np.linalg.inv(hessian)


def test_errors_at_estimated_discount_match_joint_sandwich(tmp_path):
    fit = fastirl.fit(*fastirl.datasets.careers(), errors="sandwich")
    best = fit.profile_discount([0.9, 0.95, 0.99]).best
    # The sandwich over the coefficients and the discount jointly, computed independently.
    expected = [0.19362, 0.02465, 0.01367, 0.04816, 0.02991, 0.28410, 0.01608]
    assert_allclose(best.se, expected, rtol=2e-3)
    best.save(tmp_path / "best.fit")
    loaded = fastirl.load(tmp_path / "best.fit")
    assert loaded.se.equals(best.se)
    assert "uncertainty of the estimated discount" in " ".join(loaded.summary().split())
    assert not loaded.error_parts["approximation"].any()


def test_covariance_and_prediction_errors_match_joint_hessian(best_fit, tmp_path):
    point, covariance = compute_joint_covariance(best_fit)
    assert_allclose(best_fit.cov, covariance[:2, :2], 1e-3)
    jacobian = compute_jacobian(lambda x: make_model(x[2]).solve(x[:2]).policy.ravel(), point)
    expected = np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))
    best_fit.save(tmp_path / "best.fit")
    for fit in (best_fit, fastirl.load(tmp_path / "best.fit")):
        assert_allclose(fit.predict()["se"], expected, 2e-3)


@pytest.mark.parametrize("new_discount", [None, 0.3])
def test_counterfactual_errors_match_joint_hessian(best_fit, new_discount):
    def compute_welfare(point):
        after = make_model(new_discount or point[2]).solve(point[:2] * [2, 1])
        return np.array([make_model(point[2]).solve(point[:2]).objective, after.objective])

    point, covariance = compute_joint_covariance(best_fit)
    jacobian = compute_jacobian(compute_welfare, point)
    expected = np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))
    changes = {"theta": {"x0": "2 * x0"}, "discount": new_discount}
    assert_allclose(best_fit.counterfactual(**changes).welfare["se"][:2], expected, 2e-3)
    sampled = best_fit.counterfactual(draws=400, **changes).welfare[:2]
    assert_allclose(sampled["upper"] - sampled["lower"], 2 * 1.96 * expected, 0.15)


def test_model_with_the_starting_discount_takes_the_estimate():
    model, data = fastirl.datasets.bus(discount=0.5)
    fit = fastirl.fit(model, data, estimate_discount=True)
    assert_allclose(
        fit.predict(model=model)[["probability", "se"]], fit.predict()[["probability", "se"]]
    )
    assert_allclose(fit.counterfactual(model=model).shares["change"], 0, atol=1e-12)
    assert fit.counterfactual(model=model, discount=0.5).model.discount == 0.5
    assert fit.counterfactual(model=model.changed(discount=0.3)).model.discount == 0.3
