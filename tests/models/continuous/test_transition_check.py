"""`fit` rejects a simulator that contradicts the observed transitions, and no other."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import fastirl

pytestmark = pytest.mark.filterwarnings("ignore::fastirl.FitWarning")


def compute_features(states, actions):
    return {"position": states[:, 0], "effort": actions[:, 0] ** 2}


def make_model(gain, noise_scale=0.4, **options):
    def simulate_step(states, actions, rng):
        return np.tanh(states + gain * actions + rng.normal(0, noise_scale, states.shape))

    bounds = {"state_bounds": ([-1], [1]), "action_bounds": ([-1], [1])}
    return fastirl.Continuous(
        simulate_step, compute_features, horizon=5, start=[-0.5], **bounds, **options
    )


@cache
def simulate_episodes(noise_scale=0.4):
    return make_model(0.6, noise_scale, resolution=17).solve([1, -1]).simulate(300, seed=0)


def assert_interval_contains(fit, name, expected):
    lower, upper = fit.conf_int().loc[name]
    assert lower < expected < upper


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("gain", [0.3, -0.6])
def test_simulator_that_contradicts_the_logged_transitions_is_rejected(gain, method):
    with pytest.raises(fastirl.InputError, match=r"contradict `step`.*subjective_dynamics=True"):
        fastirl.fit(make_model(gain), simulate_episodes(), method=method)


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_correct_simulator_is_accepted(method):
    fit = fastirl.fit(make_model(0.6), simulate_episodes(), method=method)
    assert_interval_contains(fit, "position", 1)


def test_interval_includes_a_shift_that_is_too_uncertain_to_reject():
    expert, fits = make_model(0.6, resolution=17).solve([1, -1]), []
    for seed in range(10):
        with suppress(fastirl.InputError):
            fits.append(fastirl.fit(make_model(0.5), expert.simulate(300, seed=seed)))
    errors = np.array([abs(fit.theta["position"] - 1) for fit in fits])
    assert (errors > [2 * fit.error_parts.sampling["position"] for fit in fits]).sum() >= 4
    assert (errors > [2 * fit.se["position"] for fit in fits]).sum() <= 1
    widest = max(fits, key=lambda fit: fit.se["position"])
    assert "the simulator is inexact" in " ".join(widest.summary().split())


def test_significant_but_immaterial_mismatch_is_accepted():
    fit = fastirl.fit(make_model(0.59, 0.0), simulate_episodes(0.0))
    assert_interval_contains(fit, "position", 1)


def test_deterministic_simulator_with_rounded_logs_is_accepted():
    exact = simulate_episodes(0.0)
    rounded = fastirl.Demonstrations(np.round(exact.states, 1), np.round(exact.actions, 1))
    assert_interval_contains(fastirl.fit(make_model(0.6, 0.0), rounded), "position", 1)


@pytest.mark.parametrize("wraps_in_step", [True, False])
def test_wrapped_and_rounded_angles_are_accepted(wraps_in_step):
    def make_angle_model(wraps):
        def simulate_step(states, actions, rng):
            angles = states + actions
            return (angles + np.pi) % (2 * np.pi) - np.pi if wraps else angles

        return fastirl.Continuous(
            simulate_step,
            lambda states, actions: {"height": -np.cos(states[:, 0]), "effort": actions[:, 0] ** 2},
            state_bounds=(-np.pi, np.pi) if wraps else (-8, 8),
            action_bounds=(-1, 1),
            horizon=5,
            start=[2.5],
            budget=1e6,
        )

    exact = make_angle_model(wraps=True).solve([1, -1]).simulate(300, seed=0)
    assert (np.abs(np.diff(exact.states, axis=1)) > np.pi).sum() > 100
    rounded = fastirl.Demonstrations(np.round(exact.states, 2), np.round(exact.actions, 2))
    assert_interval_contains(fastirl.fit(make_angle_model(wraps_in_step), rounded), "height", 1)


def test_subjective_dynamics_recover_the_reward_and_are_saved(tmp_path):
    model = make_model(0.3, subjective_dynamics=True)
    solution, rng = make_model(0.3, resolution=17).solve([1, -1]), np.random.default_rng(0)
    true_step = make_model(0.9).definition()["step"]
    grid, states, actions = np.linspace(-0.99, 0.99, 100), [np.full((300, 1), -0.5)], []
    for step in range(5):
        densities = solution.density(
            states[-1].repeat(100, 0), np.tile(grid, 300)[:, None], step=step
        )
        log_weights = np.log(densities).reshape(300, 100) + rng.gumbel(size=(300, 100))
        actions.append(grid[log_weights.argmax(axis=1), None])
        states.append(true_step(states[-1], actions[-1], rng))
    episodes = fastirl.Demonstrations(np.stack(states, axis=1), np.stack(actions, axis=1))

    fit = fastirl.fit(model, episodes)
    assert_interval_contains(fit, "position", 1)
    with pytest.raises(fastirl.InputError, match="contradict `step`"):
        fastirl.fit(make_model(0.3), episodes)
    with pytest.raises(fastirl.InputError, match="Min-Max needs the true dynamics"):
        fastirl.fit(model, episodes, method="minmax")
    fit.save(tmp_path / "belief.fit")
    functions = {"step": model.definition()["step"], "features": compute_features}
    loaded = fastirl.load(tmp_path / "belief.fit", **functions)
    assert loaded.model.definition()["subjective_dynamics"] is True


def test_pool_names_the_model_with_the_wrong_simulator():
    pool = fastirl.Pooled({"correct": make_model(0.6), "wrong": make_model(-0.6)})
    with pytest.raises(fastirl.InputError, match=r"With .*wrong.*contradict `step`"):
        fastirl.fit(pool, dict.fromkeys(["correct", "wrong"], simulate_episodes()))


def test_swapped_action_axes_are_rejected_although_the_estimate_is_near_zero():
    def make_axis_model(axis):
        return fastirl.Continuous(
            lambda states, actions, rng: np.tanh(states + 0.6 * actions[:, [axis]]),
            lambda states, actions: {"position": states[:, 0]},
            state_bounds=(-1, 1),
            actions=[[-1, -1], [-1, 1], [1, -1], [1, 1]],
            horizon=5,
            start=[-0.5],
            budget=1e5,
        )

    episodes = make_axis_model(0).solve([1]).simulate(300, seed=0)
    with pytest.raises(fastirl.InputError, match="contradict `step`"):
        fastirl.fit(make_axis_model(1), episodes)


def test_subjective_dynamics_must_be_boolean():
    with pytest.raises(fastirl.InputError, match="subjective_dynamics is 'no'"):
        make_model(0.6, subjective_dynamics="no")
