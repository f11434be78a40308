"""Fits with a norm constraint (`radius`) or an L2 penalty (`penalty`)."""

import numpy as np
import pytest
from corridor_fits import DEMONSTRATIONS, FEATURES, TRANSITIONS, fit_corridor
from scipy.optimize import brentq
from scipy.special import expit
from small_models import (
    assert_allclose,
    make_one_step_episodes,
    make_one_step_model,
    parametrize_methods,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import Tabular


def compute_mean_gradient(fit, method):
    """Return the gradient of the mean loss."""
    loss = Tabular(TRANSITIONS, FEATURES, horizon=8).build_loss(DEMONSTRATIONS, method)
    return loss.evaluate(fit.theta.to_numpy()).gradient / len(DEMONSTRATIONS)


@parametrize_methods
def test_norm_constraint_satisfies_kkt_condition(method):
    radius = np.linalg.norm(fit_corridor(method=method).theta) / 2
    fit = fit_corridor(method=method, radius=radius)
    gradient = compute_mean_gradient(fit, method)
    assert fit.status == "boundary"
    assert_allclose(fit.theta, -radius * gradient / np.linalg.norm(gradient), 1e-7)
    assert "radius" in fit.summary()


@parametrize_methods
def test_norm_constraint_has_no_effect_when_inactive(method):
    baseline = fit_corridor(method=method)
    fit = fit_corridor(method=method, radius=1.01 * np.linalg.norm(baseline.theta))
    assert fit.status == "converged"
    assert_allclose(fit.theta, baseline.theta, 1e-7)
    assert_allclose(fit.se, baseline.se, 1e-6)


@parametrize_methods
def test_norm_constraint_bounds_loss_without_minimizer(method):
    fit = fastirl.fit(
        make_one_step_model([[[0, 0], [3, 4]]]),
        make_one_step_episodes([0], [1]),
        method=method,
        radius=0.5,
    )
    assert fit.status == "boundary"
    assert_allclose(fit.theta, [0.3, 0.4], 1e-7)


@pytest.mark.parametrize("seed", [21, 39])
def test_norm_constraint_converges_for_nearly_deterministic_policy(seed):
    features = {
        name: FEATURES[name] * scale for name, scale in zip(FEATURES, (100, 0.01, 10), strict=True)
    }
    model = Tabular(TRANSITIONS, features, horizon=8)
    demonstrations = simulate_corridor_episodes(2, 8, seed=seed)
    fit = fastirl.fit(model, demonstrations, method="minmax", radius=1000)
    theta, loss = fit.theta.to_numpy(), model.build_loss(demonstrations, "minmax")
    assert fit.status == "boundary"
    assert_allclose(np.linalg.norm(theta), 1000)
    perturbed = theta * (1 + 1e-3 * np.random.default_rng(0).normal(size=(50, 3)))
    perturbed *= 1000 / np.linalg.norm(perturbed, axis=1, keepdims=True)
    assert (
        loss.evaluate(theta).value < min(loss.evaluate(other).value for other in perturbed) + 1e-7
    )


@parametrize_methods
def test_norm_constraint_assigns_zero_to_null_direction(method):
    potential = np.array([0.0, 3, -1, 2, 1])
    shaping = potential[:, None] - 0.9 * TRANSITIONS @ potential
    options = {"timing": {"discount": 0.9}, "method": method, "radius": 0.2}
    fit = fit_corridor(FEATURES | {"shaping": shaping}, **options)
    assert fit.status == "boundary"
    assert_allclose(fit.theta, [*fit_corridor(**options).theta, 0], 1e-7)


@pytest.mark.parametrize(("method", "loss_scale"), [("mle", 1), ("minmax", 0.5)])
def test_penalty_is_added_to_mean_episode_loss(method, loss_scale):
    model = make_one_step_model([[[0], [1]]], temperature=0.5)
    fit = fastirl.fit(
        model, make_one_step_episodes([0, 0], [1, 1], weights=[2, 5]), method=method, penalty=0.1
    )
    expected = brentq(lambda theta: 0.1 * theta - loss_scale * expit(-theta / 0.5) / 0.5, 0, 20)
    assert fit.status == "converged"
    assert_allclose(fit.theta, [expected], 1e-7)
    assert_allclose(fit.log_likelihood, 7 * np.log(expit(expected / 0.5)), 1e-7)


@parametrize_methods
def test_penalty_uses_original_feature_units(method):
    scales = np.array([100, 1, 0.1])
    features = {name: FEATURES[name] * scale for name, scale in zip(FEATURES, scales, strict=True)}
    theta = fit_corridor(features, method=method, penalty=0.2).theta.to_numpy()
    loss = Tabular(TRANSITIONS, features, horizon=8).build_loss(DEMONSTRATIONS, method)
    assert_allclose(
        loss.evaluate(theta).gradient / len(DEMONSTRATIONS) / scales, -0.2 * theta / scales, 1e-7
    )
