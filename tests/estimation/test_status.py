"""Fit status for regular, unbounded and infeasible problems, and with terminal states."""

import numpy as np
import pytest
from corridor_fits import DEMONSTRATIONS, FEATURES, TRANSITIONS, fit_corridor, parametrize_timings
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    make_waiting_model,
    parametrize_methods,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import Demonstrations, Tabular


@parametrize_methods
@parametrize_timings
def test_fit_converges_with_finite_standard_errors(method, timing):
    fit = fit_corridor(timing=timing, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 3)
    assert fit.identification.null.shape == (3, 0)
    assert list(fit.theta.index) == list(fit.se.index) == list(FEATURES)
    assert np.isfinite(fit.se).all()


def test_estimators_agree_for_deterministic_transitions():
    model = Tabular(*make_corridor_arrays(slip=0), horizon=8, temperature=0.7)
    demonstrations = simulate_corridor_episodes(100, 8, slip=0)
    mle, minmax = (
        fastirl.fit(model, demonstrations, method=method) for method in ("mle", "minmax")
    )
    assert_allclose(mle.theta, minmax.theta, 1e-7)


# Losses without a unique finite minimizer


@parametrize_methods
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_deterministic_expert_is_unbounded_and_reproduced(method, scale):
    transitions, features = make_corridor_arrays(slip=0)
    model = Tabular(
        transitions, {name: scale * values for name, values in features.items()}, horizon=4
    )
    states = np.minimum(np.arange(5)[:, None] + np.arange(4), 4)
    expert = Demonstrations(states, np.ones_like(states))
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(model, expert, method=method)
    assert fit.status == "unbounded"
    assert np.isfinite(fit.theta).all()
    assert fit.solution.policy[np.arange(4), states, 1].min() > 0.999
    assert np.isposinf(fit.se["right"])
    assert "penalty" in fit.summary()
    assert "rank" in fit.summary()
    assert fastirl.fit(model, expert, method=method, penalty=0.1 * scale**2).status == "converged"


@parametrize_methods
def test_single_contrary_decision_gives_finite_optimum(method):
    demonstrations = make_one_step_episodes([0, 0], [0, 1], weights=[1, 1e6])
    fit = fastirl.fit(make_one_step_model([[[0], [1]]]), demonstrations, method=method)
    assert fit.status == "converged"
    assert_allclose(fit.theta, [np.log(1e6)], 1e-7)


def make_two_step_model():
    """Return a model whose step-0 policy depends on both features only via step-1 values."""
    features = np.zeros((2, 2, 2, 2))
    features[1, 0, 1, 0] = features[1, 1, 1, 1] = 1
    return Tabular(np.array([[0, 1], [0, 1]]), features, horizon=2)


@parametrize_methods
def test_minimizer_manifold_converges_with_infinite_standard_errors(method):
    fit = fastirl.fit(
        make_two_step_model(), make_one_step_episodes([0] * 12, [0, 1, 1] * 4), method=method
    )
    assert fit.status == "converged"
    assert_allclose(fit.solution.policy[0, 0], [1 / 3, 2 / 3], 1e-7)
    assert np.isposinf(fit.se).all()


@parametrize_methods
def test_minimizer_manifold_does_not_mask_unbounded_fit(method):
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(
            make_two_step_model(), make_one_step_episodes([0] * 12, [1] * 12), method=method
        )
    assert fit.status == "unbounded"


def make_transition_noise_problem():
    """Return a model and episodes whose mean feature exceeds that of every policy."""
    transitions = np.array([[[0.6, 0.4], [0.4, 0.6]]] * 2)
    model = Tabular(transitions, {"prize": np.array([0.0, 1.0])}, horizon=2)
    actions = [[1, 0]] * 9 + [[0, 1]] * 3
    return model, Demonstrations([[0, 1]] * 12, actions)


def test_transition_noise_makes_minmax_unbounded_with_advice():
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(*make_transition_noise_problem(), method="minmax")
    assert fit.status == "unbounded"
    assert np.isfinite(fit.theta).all()
    assert "sampling noise" in fit.summary()
    assert "mle" in fit.summary() or "the likelihood" in fit.summary()


def test_transition_noise_does_not_affect_likelihood():
    fit = fastirl.fit(*make_transition_noise_problem())
    assert fit.status == "converged"
    assert_allclose(fit.theta, [np.log(3) / 0.2], 1e-7)


@parametrize_methods
def test_immediate_termination_is_unbounded(method):
    with pytest.warns(fastirl.FitWarning, match="wait"):
        fit = fastirl.fit(make_waiting_model(), make_waiting_episodes(0, 0, 0), method=method)
    assert fit.status == "unbounded"
    assert fit.solution.policy[0, 1] > 0.999


# Infinite values


@pytest.mark.parametrize("theta", [0.0, 1e-3, 50.0])
def test_solve_rejects_theta_with_infinite_value(theta):
    with assert_input_error("finite"):
        _ = make_waiting_model().solve([theta]).values


@pytest.mark.parametrize("theta", [-50.0, -1.0, -1e-6])
def test_solve_is_exact_near_domain_boundary(theta):
    assert_allclose(
        make_waiting_model().solve([theta]).values, [-np.log(-np.expm1(theta)), 0], 1e-8
    )


@parametrize_methods
@pytest.mark.parametrize("scale", [1e-6, -1, 1e6])
@pytest.mark.parametrize("offset", [0, 30])
def test_fit_finds_feasible_initial_theta(method, scale, offset):
    is_waiting = np.array([[1.0, 0.0], [0.0, 0.0]])
    model = Tabular(
        np.array([[0, 1], [1, 1]]),
        {"x": scale * is_waiting},
        terminal=[1],
        offset=offset * is_waiting,
    )
    fit = fastirl.fit(model, make_waiting_episodes(0, 1, 3), method=method)
    assert fit.status == "converged"
    assert_allclose(scale * fit.theta["x"] + offset, np.log(4 / 7), 1e-7)


@parametrize_methods
def test_fit_converges_near_domain_boundary(method):
    fit = fastirl.fit(make_waiting_model(), make_waiting_episodes(2000, 4000), method=method)
    assert fit.status == "converged"
    assert_allclose(fit.theta["wait"] / np.log(6000 / 6002), 1, 1e-6)


@parametrize_methods
def test_fit_raises_for_empty_domain(method):
    is_stopping = np.array([[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]])
    with pytest.raises((fastirl.InputError, fastirl.FitError), match="finite"):
        model = Tabular(np.array([[0, 0, 1], [1, 1, 1]]), {"stop": is_stopping}, terminal=[1])
        fastirl.fit(model, Demonstrations([[0, 0, 1]], [[0, 2]]), method=method)


def test_fit_raises_when_norm_constraint_excludes_domain():
    model = make_waiting_model(offset=np.array([[2.0, 0.0], [0.0, 0.0]]))
    with pytest.raises((fastirl.InputError, fastirl.FitError), match="finite"):
        fastirl.fit(model, make_waiting_episodes(0, 1, 3), method="minmax", radius=1)


# Terminal and initial states


def make_terminating_model(features):
    """Return a model of two nonterminal states where action 1 is more likely to terminate."""
    rows = [[[0.5, 0.4, 0.1], [0.2, 0.3, 0.5]], [[0.3, 0.6, 0.1], [0.4, 0.0, 0.6]]]
    transitions = np.array([*rows, [[0, 0, 1]] * 2])
    return Tabular(transitions, features, terminal=[2], start=[0.5, 0.5, 0], horizon=30)


ACTION_FEATURES = {"act": np.tile([0.0, 1.0], (3, 1))}


def test_only_minmax_rejects_ambiguous_termination():
    demonstrations = Demonstrations([[0, 1, 2], [0, 0, 1]], [[0, 1], [0, 1, 0]])
    with assert_input_error("episode 1", "final state"):
        fastirl.fit(make_terminating_model(ACTION_FEATURES), demonstrations, method="minmax")
    assert (
        fastirl.fit(make_terminating_model(ACTION_FEATURES), demonstrations).status == "converged"
    )


def test_tabular_rejects_terminal_only_feature():
    with assert_input_error("goal", "on_arrival"):
        make_terminating_model(ACTION_FEATURES | {"goal": np.array([0.0, 0.0, 1.0])})


def test_summary_notes_entropy_survival_bonus():
    survival_features = ACTION_FEATURES | {"alive": np.array([1.0, 1.0, 0.0])}
    demonstrations = (
        make_terminating_model(survival_features).solve([0.0, -1.0]).simulate(500, seed=0)
    )
    assert (
        "constant" in fastirl.fit(make_terminating_model(ACTION_FEATURES), demonstrations).summary()
    )
    assert (
        "constant"
        not in fastirl.fit(make_terminating_model(survival_features), demonstrations).summary()
    )
    assert "constant" not in fit_corridor().summary()


def test_only_minmax_rejects_initial_state_outside_start_support():
    model = make_one_step_model([[[0], [1]], [[0], [1]]], start=[1, 0])
    demonstrations = make_one_step_episodes([0, 0, 1], [0, 1, 1])
    with assert_input_error("episode 2", "start"):
        fastirl.fit(model, demonstrations, method="minmax")
    assert_allclose(fastirl.fit(model, demonstrations).theta, [np.log(2)], 1e-7)


def test_one_based_states_error_includes_hint():
    with assert_input_error("from 1|at 1|1 to 5"):
        one_based = Demonstrations(DEMONSTRATIONS.states + 1, DEMONSTRATIONS.actions)
        fastirl.fit(Tabular(TRANSITIONS, FEATURES, horizon=8), one_based)


def test_unreachable_state_needs_no_allowed_action():
    successors, features = [[1, 2], [0, 0], [0, 0]], {"x": [[1.0, 2.0], [3.0, 5.0], [4.0, 4.0]]}
    allowed = np.zeros((2, 3, 2), bool)
    allowed[0, 0] = allowed[1, 1:] = True
    options = {"horizon": 2, "start": [1, 0, 0]}
    layered = fastirl.Tabular(successors, features, allowed=allowed, **options).solve([0.3])
    full = fastirl.Tabular(successors, features, **options).solve([0.3])
    assert_allclose(layered.values, full.values * allowed[..., 0], 1e-12)
    assert_allclose(layered.occupancy, full.occupancy, 1e-12)
    with pytest.raises(fastirl.InputError, match="start in state 1"):
        fastirl.Tabular(successors, features, allowed=allowed, horizon=2, start=[0, 1, 0])
    allowed[:] = True
    allowed[1, 2] = False
    with pytest.raises(fastirl.InputError, match="no allowed action in state 2, step 1"):
        fastirl.Tabular(successors, features, allowed=allowed, **options)
