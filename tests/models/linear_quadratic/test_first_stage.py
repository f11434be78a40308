"""`LinearQuadratic.from_demonstrations`: the estimates, and their error in every interval."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quadratic_models import (
    parametrize_horizon,
    parametrize_method,
    simulate_ragged_episodes,
)

import fastirl
from fastirl import Demonstrations, InputError, LinearQuadratic
from fastirl.base.error_sources import reestimate_dynamics
from fastirl.data.grouping import group_by_cluster

A, B = np.array([[0.9, 0.3], [-0.1, 0.8]]), np.array([[0.1], [0.4]])
THETA, FEATURES = np.array([1.0, 0.5, 0.8]), LinearQuadratic.costs(2, 1, target=[1, 0])
OPTIONS = {"horizon": 5, "discount": 0.9, "temperature": 0.7}


def make_true_model(**options):
    noise = [[0.3, 0.1], [0.1, 0.2]]
    defaults = OPTIONS | {"noise": noise, "drift": [0.2, -0.1], "start": ([2, -1], 1.0)}
    return LinearQuadratic(A, B, FEATURES, **defaults | options)


def simulate_episodes(episode_count=200, seed=0, **options):
    return make_true_model(**options).solve(THETA).simulate(episode_count, seed=seed)


def estimate_model(episodes, **options):
    return LinearQuadratic.from_demonstrations(episodes, FEATURES, **OPTIONS | options)


def test_estimates_equal_weighted_least_squares():
    episodes = simulate_ragged_episodes(make_true_model(), THETA)
    rows = np.array(
        [
            [*states[step], *actions[step], 1, *states[step + 1], weight]
            for states, actions, weight in zip(
                episodes.states, episodes.actions, episodes.weights, strict=True
            )
            for step in range(len(states) - 1)
        ]
    )
    scaled = rows[:, :-1] * np.sqrt(rows[:, -1:])
    expected = np.linalg.lstsq(scaled[:, :4], scaled[:, 4:])[0].T
    residuals = scaled[:, 4:] - scaled[:, :4] @ expected.T
    definition = estimate_model(episodes).definition()
    assert_allclose(np.column_stack([definition[key] for key in ("A", "B", "drift")]), expected)
    assert_allclose(definition["noise"], residuals.T @ residuals / rows[:, -1].sum())


@parametrize_horizon
@parametrize_method
def test_scores_equal_finite_differences_in_the_episode_weights(horizon, method):
    episodes = simulate_ragged_episodes(make_true_model(horizon=horizon), THETA)
    model = estimate_model(episodes, horizon=horizon, start=([2, -1], 1.0))

    def compute_gradient(change):
        resample = episodes.with_weights(episodes.weights * (1 + change))
        loss = reestimate_dynamics(model, resample).build_loss(resample, method)
        return loss.evaluate(THETA).gradient

    units = group_by_cluster(episodes)
    evaluation = model.build_loss(episodes, method).evaluate(THETA)
    scores = evaluation.compute_scores(units.groups, with_information=False)[0]
    expected = [
        (compute_gradient(-change) - compute_gradient(change)) / 2e-4
        for change in 1e-4 * np.eye(6, len(episodes))
    ]
    assert_allclose((scores * units.multiplicities[:, None])[:6], expected, rtol=1e-5, atol=1e-6)


def test_errors_of_theta_and_predictions_match_a_jackknife():
    episodes = simulate_episodes(150)

    def fit_episodes(sample):
        return fastirl.fit(estimate_model(sample), sample)

    replicates = []
    for weights in 1 - np.eye(150):
        fit = fit_episodes(episodes.with_weights(weights))
        replicates.append([*fit.theta, *fit.solution.policy.gain[0, 0]])
    expected = np.std(replicates, axis=0) * np.sqrt(149)
    fit = fit_episodes(episodes)
    assert_allclose([*fit.se, *fit.predict()["se"][:2]], expected, rtol=0.06)
    known = fastirl.fit(fit.model.changed(A=fit.model.definition()["A"]), episodes)
    assert (fit.se / known.se).max() > 1.2
    assert "include the uncertainty" in " ".join(str(fit.summary()).split())


def test_bootstrap_and_cross_validation_reestimate_the_dynamics():
    episodes = simulate_episodes(1000)  # enough for theta to be nearly linear in the weights
    fit = fastirl.fit(model := estimate_model(episodes), episodes)
    bootstrap = fastirl.fit(model, episodes, errors="bootstrap", draws=150)
    assert_allclose(bootstrap.se, fit.se, rtol=0.15)
    known = fastirl.fit(model.changed(A=model.definition()["A"]), episodes)
    assert_allclose(known.theta, fit.theta)
    assert np.abs(fit.cross_validate().theta - known.cross_validate().theta).max(axis=None) > 0.01


def test_independent_first_stage_sample_adds_its_variance():
    sample, episodes = simulate_episodes(100, seed=1), simulate_episodes(2000)
    replicates = [
        fastirl.fit(estimate_model(sample.with_weights(weights)), episodes).theta
        for weights in 1 - np.eye(100)
    ]
    fit = fastirl.fit(model := estimate_model(sample), episodes)
    known = fastirl.fit(model.changed(A=model.definition()["A"]), episodes)
    assert_allclose(
        np.sqrt(fit.se**2 - known.se**2), np.std(replicates, axis=0) * 99**0.5, rtol=0.06
    )
    assert np.isfinite(fit.predict()["se"]).all()


def test_errors_are_invariant_to_order_pooling_and_saving(tmp_path):
    episodes = simulate_episodes()
    fit = fastirl.fit(model := estimate_model(episodes), episodes)
    reversed_episodes = Demonstrations(episodes.states[::-1], episodes.actions[::-1])
    assert_allclose(fastirl.fit(model, reversed_episodes).se, fit.se, rtol=1e-6)
    pooled = fastirl.fit(fastirl.Pooled([model]), [episodes], errors="sandwich")
    assert_allclose(pooled.se, fastirl.fit(model, episodes, errors="sandwich").se, rtol=1e-6)
    fit.save(tmp_path / "estimated.fit")
    loaded = fastirl.load(tmp_path / "estimated.fit")
    assert_allclose(fastirl.fit(loaded.model, loaded.demonstrations).se, fit.se)
    assert_allclose(loaded.predict()["se"], fit.predict()["se"], rtol=1e-6)
    assert np.isfinite(fit.counterfactual(B=2 * B).welfare["se"]).all()
    assert fit.model.with_discount(0.5).tags.has_estimated_transitions


@parametrize_method
@pytest.mark.parametrize("noise", [0.0, [0.0, 0.2]])
def test_singular_noise_is_estimated(noise, method):
    episodes = simulate_episodes(noise=noise)
    fit = fastirl.fit(estimate_model(episodes), episodes, method=method)
    assert_allclose(fit.model.definition()["A"][0], A[0])
    assert (np.abs(fit.theta - THETA) < 3 * fit.se).all()
    assert np.isfinite(fit.predict()["se"]).all()


def test_unidentified_dynamics_are_rejected():
    episodes = simulate_episodes(20)
    states, actions = np.array(episodes.states), np.array(episodes.actions)
    with pytest.raises(InputError, match=r"action\[0\] is constant"):
        estimate_model(Demonstrations(states, 0 * actions + 0.1))
    with pytest.raises(InputError, match=r"state\[1\], action\[0\] are collinear"):
        estimate_model(Demonstrations(states, 2 * states[:, :5, 1:]))
    with pytest.raises(InputError, match="have 2 transitions"):
        estimate_model(Demonstrations(states[:1, :3], actions[:1, :3]))


def test_omitted_noise_reports_a_mismatch_only_for_wrong_dynamics():
    episodes, model = simulate_episodes(), make_true_model(noise=None)
    assert model.format_notes(episodes, THETA) == []
    assert model.changed(discount=0.5).format_notes(episodes, THETA) == []
    assert "do not match" in model.changed(B=-B).format_notes(episodes, THETA)[0]
    assert "do not match" in model.changed(noise=0).format_notes(episodes, THETA)[0]
