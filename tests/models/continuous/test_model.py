"""Continuous fits against exact linear-quadratic fits and finer meshes."""

import warnings
from functools import cache

import numpy as np
import pytest
from continuous_models import (
    LINEAR_THETA,
    NONLINEAR_THETA,
    compute_nonlinear_features,
    compute_quadratic_features,
    make_exact_model,
    make_linear_model,
    make_nonlinear_model,
    simulate_nonlinear_episodes,
    step_linear,
    step_nonlinear,
)
from numpy.testing import assert_allclose
from round_trip import assert_round_trip
from scipy import optimize, stats

import fastirl


def assert_estimates_close(actual, expected):
    """Assert that the coefficients of two fits differ by less than 0.3 standard errors."""
    assert np.abs((actual.theta.values - expected.theta.values) / expected.se.values).max() < 0.3


@cache
def fit_nonlinear_model(episode_count=100):
    return fastirl.fit(make_nonlinear_model(), simulate_nonlinear_episodes(episode_count))


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_fit_matches_linear_quadratic_fit(method, temperature):
    exact_model = make_exact_model(temperature=temperature)
    data = exact_model.solve(LINEAR_THETA * temperature).simulate(100, seed=1)
    actual, expected = (
        fastirl.fit(model, data, method=method)
        for model in (make_linear_model(temperature=temperature), exact_model)
    )
    assert_estimates_close(actual, expected)
    assert_allclose(actual.error_parts.sampling, expected.se, rtol=0.03)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.3)
    assert fastirl.plan(actual, excess_kl=0.01).episodes == pytest.approx(
        fastirl.plan(expected, excess_kl=0.01).episodes, rel=0.05
    )


def test_four_dimensional_fit_matches_linear_quadratic_fit():
    a, b = 0.8 * np.eye(4) + 0.25 * np.eye(4, k=1), 0.6 * np.eye(4)[:, 3:]
    costs, start = fastirl.LinearQuadratic.costs(4, 1), (np.zeros(4), np.eye(4))
    exact_model = fastirl.LinearQuadratic(a, b, costs, horizon=6, start=start)
    data = exact_model.solve(np.full(5, 0.5)).simulate(100, seed=0)
    model = make_linear_model(
        step=lambda x, u, rng: x @ a.T + u @ b.T,
        state_bounds=([-8] * 4, [8] * 4),
        horizon=6,
        start=None,
    )
    actual, expected = fastirl.fit(model, data), fastirl.fit(exact_model, data)
    assert_estimates_close(actual, expected)


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng, size: rng.uniform(-0.52, 0.52, size),
        lambda rng, size: rng.laplace(0, 0.3 / 2**0.5, size),
    ],
)
def test_quadratic_fit_is_invariant_to_non_gaussian_noise(noise):
    def step(states, actions, rng):
        return step_linear(states, actions, rng) + noise(rng, states.shape)

    data = make_exact_model().solve(LINEAR_THETA).simulate(50, seed=2)
    actual = fastirl.fit(make_linear_model(step=step), data)
    expected = fastirl.fit(make_exact_model(), data)
    assert_estimates_close(actual, expected)


def test_refinement_meets_tolerance_and_reports_both_error_components():
    fit = fit_nonlinear_model()
    reference = fastirl.fit(make_nonlinear_model(resolution=400), simulate_nonlinear_episodes())
    error_parts = fit.error_parts
    assert (np.abs(fit.theta - reference.theta) < 0.25 * error_parts.sampling).all()
    assert (
        (error_parts.approximation > 0) & (error_parts.approximation < 0.25 * error_parts.sampling)
    ).all()
    assert_allclose(fit.se, np.hypot(error_parts.sampling, error_parts.approximation))
    assert "Sampling and approximation errors: position" in " ".join(fit.summary().split())
    assert fastirl.fit(make_nonlinear_model(), simulate_nonlinear_episodes()).theta.equals(
        fit.theta
    )


@pytest.mark.parametrize("limit", [{"resolution": 9}, {"budget": 1e4}])
def test_coarse_fit_warns_and_approximation_error_covers_bias(limit):
    data = simulate_nonlinear_episodes(5000)
    reference = fit_nonlinear_model(5000)
    with pytest.warns(fastirl.FitWarning, match="budget ran out|resolution is too low"):
        fit = fastirl.fit(make_nonlinear_model(**limit), data)
    bias = np.abs(fit.theta - reference.theta)
    assert (bias > 0.25 * reference.se).any()
    assert (bias < 1.96 * fit.error_parts.approximation + 0.1 * reference.se).all()


def test_standard_error_covers_action_quadrature_error():
    distribution = stats.truncnorm(-(2**0.5), 2**0.5, scale=0.5**0.5)
    actions = distribution.rvs((200, 1), random_state=0)
    data = fastirl.Demonstrations(0 * actions, actions, weights=np.full(200, 1000))
    fit = fastirl.fit(make_nonlinear_model(horizon=1, features=lambda x, u: u**2), data)

    def compute_moment_residual(theta):
        scale = (-2 * theta) ** -0.5
        return stats.truncnorm(-1 / scale, 1 / scale, scale=scale).var() - np.mean(actions**2)

    assert (
        abs(fit.theta.iloc[0] - optimize.brentq(compute_moment_residual, -5, -0.1))
        < 0.25 * fit.se.iloc[0]
    )


def test_scattered_node_fit_matches_exact_fit_within_approximation_error(tmp_path):
    def step(states, actions, rng):
        return 0.7 * states + actions

    def compute_features(states, actions):
        return -np.column_stack([(states**2).sum(axis=1), actions**2])

    costs = {"x0": -np.diag([1.0] * 6 + [0, 0]), "x1": -np.diag([0.0] * 6 + [1, 0])}
    start = np.zeros(6), np.eye(6)
    exact_model = fastirl.LinearQuadratic(
        0.7 * np.eye(6), np.ones((6, 1)), costs, horizon=3, start=start
    )
    data, state_bounds = exact_model.solve([0.2, 0.5]).simulate(50, seed=0), ([-6] * 6, [6] * 6)
    model = make_nonlinear_model(
        step=step,
        features=compute_features,
        state_bounds=state_bounds,
        action_bounds=(-5, 5),
        horizon=3,
        start=None,
        resolution=2000,
    )
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        actual, expected = fastirl.fit(model, data), fastirl.fit(exact_model, data)
    difference, error_parts = np.abs(actual.theta - expected.theta), actual.error_parts
    assert (difference < 2 * error_parts.approximation + 0.1 * error_parts.sampling).all()
    assert (actual.se < 1.5 * expected.se).all()
    assert_round_trip(actual, tmp_path, step=step, features=compute_features)


def test_with_reward_preserves_mesh():
    fit = fit_nonlinear_model()
    reward_model = fit.model.with_reward(lambda features: features @ fit.theta.values)
    assert reward_model.mesh is fit.model.mesh
    assert -reward_model.build_loss(simulate_nonlinear_episodes(), "mle").evaluate(
        np.ones(1)
    ).value == pytest.approx(fit.log_likelihood)


def test_fit_warns_about_feature_unresolved_by_mesh():
    def compute_features(states, actions):
        return {
            "effort": actions[:, 0] ** 2,
            "spike": np.exp(-(((states[:, 0] - 0.3) / 0.004) ** 2)),
        }

    with pytest.warns(fastirl.FitWarning, match="'spike' varies too much"):
        fit = fastirl.fit(
            make_nonlinear_model(features=compute_features, budget=2e5),
            simulate_nonlinear_episodes(1000),
        )
    assert np.isinf(fit.se).all()


def test_fit_is_unbiased_if_demonstrations_exceed_state_bounds():
    data = make_exact_model().solve(LINEAR_THETA).simulate(100, seed=1)
    with pytest.warns(fastirl.FitWarning, match="demonstrations leave state_bounds"):
        actual = fastirl.fit(make_linear_model(state_bounds=([-1, -1], [1, 1])), data)
    expected = fastirl.fit(make_exact_model(), data)
    assert_estimates_close(actual, expected)


def test_fit_is_accurate_with_wide_action_bounds_and_narrow_policy():
    data = make_exact_model().solve(1e4 * LINEAR_THETA).simulate(100, seed=1)
    actual = fastirl.fit(make_linear_model(action_bounds=(-100, 100)), data)
    expected = fastirl.fit(make_exact_model(), data)
    assert_estimates_close(actual, expected)


def test_minmax_warning_mentions_coarse_mesh():
    data = make_exact_model().solve(LINEAR_THETA).simulate(100, seed=1)
    with pytest.warns(fastirl.FitWarning) as recorded_warnings:
        fit = fastirl.fit(make_linear_model(resolution=7), data, method="minmax")
    assert "a coarse approximation alone can cause that" in str(recorded_warnings[0].message)
    assert np.isinf(fit.se).all()


def test_constant_and_collinear_features_are_unidentified():
    def compute_features(states, actions):
        return compute_nonlinear_features(states, actions) | {
            "constant": 1.0,
            "collinear": 2 * states[:, 0],
        }

    model = make_nonlinear_model(features=compute_features)
    assert fastirl.identify(model).rank == 3
    fit = fastirl.fit(model, simulate_nonlinear_episodes())
    assert np.isinf(fit.se).to_dict() == dict(zip(model.names, [1, 0, 0, 1, 1], strict=True))
    assert fit.identification.structural_null_space.shape[1] == 2
    assert fit.combinations.estimate.iloc[0] == pytest.approx(
        fit_nonlinear_model().theta["position"]
    )


def test_deterministic_expert_has_no_finite_estimate():
    model = make_nonlinear_model(
        action_bounds=None, actions=[0, 1], features=lambda x, u: {"push": u[:, 0]}
    )
    data = fastirl.Demonstrations(simulate_nonlinear_episodes().states, np.ones((100, 4)))
    with pytest.warns(fastirl.FitWarning, match="No finite estimate"):
        assert fastirl.fit(model, data).status == "unbounded"


def test_compare_accepts_thetas_and_fits_of_other_models():
    fit = fit_nonlinear_model()
    restricted_fit = fastirl.fit(
        make_nonlinear_model(features=lambda x, u: u**2), simulate_nonlinear_episodes()
    )
    full, restricted = (
        fastirl.compare(make_nonlinear_model(), NONLINEAR_THETA, candidate)
        for candidate in (fit, restricted_fit)
    )
    assert 0 < full.hellinger < full.kl < 0.1 < restricted.kl
    by_theta = fastirl.compare(
        make_nonlinear_model(), NONLINEAR_THETA, [0, restricted_fit.theta.iloc[0], 0]
    )
    assert restricted.kl == pytest.approx(by_theta.kl, rel=0.01)


def test_round_trip_preserves_mesh_and_error_components(tmp_path):
    loaded = assert_round_trip(
        fit_nonlinear_model(), tmp_path, step=step_nonlinear, features=compute_nonlinear_features
    )
    assert loaded.error_parts.equals(fit_nonlinear_model().error_parts)

    def sample_start(count, rng):
        return rng.normal(size=(count, 2))

    model = make_linear_model(start=sample_start, names=["x", "v", "u"])
    fit = fastirl.fit(model, make_exact_model().solve(LINEAR_THETA).simulate(30, seed=0))
    assert_round_trip(
        fit, tmp_path, step=step_linear, features=compute_quadratic_features, start=sample_start
    )


def test_plots_show_demonstrations_and_fitted_policy():
    plot_builders = fit_nonlinear_model().model.get_plot_builders(
        simulate_nonlinear_episodes(), NONLINEAR_THETA
    )
    curves = plot_builders["trajectories"](episodes=3).panels[0].curves
    assert [curve.name for curve in curves] == ["demonstrated", "fitted policy"] * 3
    assert_allclose(curves[2].y, simulate_nonlinear_episodes().states[1, :4, 0])
    points = plot_builders["actions"]().panels[0]
    assert np.polyfit(points.x, points.y, 1)[0] == pytest.approx(1, abs=0.4)
