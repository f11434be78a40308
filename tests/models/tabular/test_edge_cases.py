"""Edge cases of tabular models, with closed-form or independently computed answers."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from small_models import (
    assert_allclose,
    assert_input_error,
    assert_six_decimals,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    make_waiting_model,
    parametrize_methods,
)

import fastirl
from fastirl import Demonstrations, Tabular


def solve_single_state_model(rewards, **options):
    """Return the solution of a model whose actions are all self-transitions."""
    features = np.reshape(rewards, (1, -1, 1)).astype(float)
    return Tabular(np.ones((1, len(rewards), 1)), features, **options).solve([1.0])


def make_two_state_model(horizon, **options):
    """Return a model that starts in state 1, where action 1 leads to the absorbing state 0."""
    successors, features = np.array([[0, 0], [1, 0]]), {"home": np.array([1.0, 0.0])}
    return Tabular(successors, features, horizon=horizon, discount=0.5, start=[0, 1], **options)


def test_fit_converges_when_value_at_zero_is_infinite():
    fit = fastirl.fit(make_waiting_model(), make_waiting_episodes(0, 1, 3), errors="hessian")
    assert fit.status == "converged"
    assert_six_decimals([fit.theta["wait"], fit.se["wait"]], [-0.559616, 0.327327])
    assert_six_decimals(fit.log_likelihood, -4.780357)


@pytest.mark.parametrize("truncated_states", [[0, 0], [0, 0, 0]])
def test_fit_treats_truncated_episode_as_censored(truncated_states):
    complete = make_waiting_episodes(0, 1, 3)
    demonstrations = Demonstrations(
        [*complete.states, truncated_states], [*complete.actions, [0, 0]]
    )
    fit = fastirl.fit(make_waiting_model(), demonstrations, errors="hessian")
    assert_six_decimals([fit.theta["wait"], fit.se["wait"]], [-0.405465, 0.235702])


def test_terminal_state_with_transitions_has_zero_value():
    transitions = np.eye(2)[[[0, 1], [1, 1]]]
    solution = Tabular(transitions, [[-1.0], [0.0]], discount=0.9, terminal=[1]).solve([1.0])
    assert_six_decimals(solution.values, [-0.510377, 0])
    assert_six_decimals(solution.policy, [[1 - 0.612857, 0.612857], [0, 0]])


def test_occupancy_is_discounted_and_counts_only_decisions():
    solution = make_two_state_model(3).solve([1.0])
    assert_six_decimals(solution.values[0, 1], 1.703980)
    assert_six_decimals(solution.policy[:, 1, 1], [0.647835, 0.622459, 0.5])
    assert_six_decimals(solution.occupancy.sum(axis=(0, 2)), [0.540678, 1.209322])


@pytest.mark.parametrize(("on_arrival", "move_probability"), [((), 0.5), (["home"], 0.731059)])
def test_state_feature_timing_follows_on_arrival(on_arrival, move_probability):
    assert_six_decimals(
        make_two_state_model(1, on_arrival=on_arrival).solve([1.0]).policy[0, 1, 1],
        move_probability,
    )


def test_fit_does_not_count_final_state_as_decision():
    demonstrations = Demonstrations([[1, 0], [1, 0], [1, 1]], [[1], [1], [0]])
    fit = fastirl.fit(make_two_state_model(1, on_arrival=["home"]), demonstrations)
    assert_six_decimals(fit.theta["home"], np.log(2))
    assert_six_decimals(fit.log_likelihood, np.log(4 / 27))


def test_fit_rejects_episode_longer_than_horizon():
    with assert_input_error("episode 1", "horizon"):
        fastirl.fit(make_two_state_model(1), Demonstrations([[1], [1, 0]], [[0], [1, 0]]))


@pytest.mark.parametrize(
    ("row", "pattern"),
    [([0.75, 0.15, 0.15], r"1\.05"), ([1.2, -0.2, 0], r"-0\.2"), ([np.nan, 0.5, 0.5], "nan")],
)
def test_tabular_rejects_invalid_transition_row_and_reports_value(row, pattern):
    transitions = np.full((3, 2, 3), 1 / 3)
    transitions[2, 1] = row
    with assert_input_error("state 2", "action 1", pattern):
        Tabular(transitions, np.zeros((3, 1)), discount=0.9)


def test_tabular_accepts_float32_rounding():
    model = Tabular(np.full((3, 2, 3), 1 / 3, np.float32), np.zeros((3, 1)), discount=0.9)
    assert_allclose(model.solve([0.0]).values, np.full(3, 10 * np.log(2)))


def test_disallowed_action_has_zero_probability():
    transitions, rewards = [[[1.0], [1.0], [0.0]]], [[[-1.0], [-2.0], [0.0]]]
    allowed = np.array([[True, True, False]])
    solution = Tabular(np.array(transitions), rewards, discount=0.9, allowed=allowed).solve([1.0])
    assert_six_decimals(solution.policy, [[0.731059, 0.268941, 0]])
    assert_six_decimals(solution.values, [-6.867383])
    assert solution.policy[0, 2] == 0


def test_tabular_rejects_nonterminal_state_without_actions():
    allowed = np.array([[True, True], [False, False]])
    with assert_input_error("state 1", "terminal"):
        Tabular(np.full((2, 2, 2), 0.5), np.eye(2), discount=0.9, allowed=allowed)


def test_solve_does_not_overflow_for_long_horizon():
    solution = solve_single_state_model([3, 2], horizon=400)
    assert_six_decimals(solution.values[0], [1325.304675])
    assert_six_decimals(solution.policy[:, 0, 0], np.full(400, 0.731059))


def test_solve_does_not_overflow_for_large_rewards():
    solution = solve_single_state_model([1000, 999], discount=0.9)
    assert_six_decimals(solution.values, [10003.132617])
    assert_six_decimals(solution.policy, [[0.731059, 0.268941]])


def test_bellman_backup_is_soft_and_causal():
    start, good, bad, terminal = range(4)
    transitions = np.zeros((4, 2, 4))
    transitions[:, :, terminal] = 1
    transitions[start, 1] = [0, 0.5, 0.5, 0]
    reward = np.zeros((4, 1))
    reward[good], reward[bad] = 2, -2
    solution = Tabular(transitions, reward, terminal=[terminal]).solve([1.0])
    assert_six_decimals([solution.values[start], solution.policy[start, 1]], [1.098612, 0.666667])


@parametrize_methods
def test_fit_names_separated_parameter_and_estimates_other(method):
    model = make_one_step_model([[[0, 0], [1, 0]], [[0, 0], [1, 1]]], names=["theta1", "theta2"])
    demonstrations = make_one_step_episodes([0] * 4 + [1] * 4, [0] + [1] * 7)
    with pytest.warns(fastirl.FitWarning, match="theta2"):
        fit = fastirl.fit(model, demonstrations, method=method, errors="sandwich")
    assert fit.status == "unbounded"
    assert 5 < fit.theta["theta2"] < np.inf
    assert_six_decimals([fit.theta["theta1"], fit.log_likelihood], [1.098612, -2.249341])
    assert_six_decimals(fit.se, [1.154701, np.inf])


def test_redundant_features_have_one_identified_combination():
    model = make_one_step_model([[[0, 0, 1], [1, -2, 1]]], names=["a", "b", "c"])
    fit = fastirl.fit(model, make_one_step_episodes([0] * 4, [0, 1, 1, 1]), errors="hessian")
    assert (fit.status, fit.identification.rank) == ("converged", 1)
    assert_six_decimals(fit.theta, 1.098612 * np.array([1, -2, 0]) / 5)
    assert_six_decimals(fit.solution.policy[0, 0], [0.25, 0.75])
    assert np.isposinf(fit.se).all()
    null_space = fit.identification.null
    assert null_space.shape == (3, 2)
    assert np.linalg.matrix_rank(null_space) == 2
    assert_six_decimals([1, -2, 0] @ null_space, [0, 0])
    summary = fit.summary()
    assert "a - 2" in summary
    assert "1.09" in summary
    assert "1.15" in summary


def test_sparse_model_has_bounded_memory():
    def make_ring_model(state_count):
        states = np.arange(state_count)
        successors = np.c_[states, (states + 1) % state_count].ravel()
        transitions = sparse.csr_array(
            (np.ones(2 * state_count), successors, np.arange(2 * state_count + 1))
        )
        return Tabular(
            transitions, {"advance": np.tile([0.0, 1.0], (state_count, 1))}, discount=0.95
        )

    demonstrations = Demonstrations([[7, 7, 7, 8, 8]], [[0, 0, 1, 0]])
    fastirl.fit(make_ring_model(10), demonstrations)  # compile before measuring
    tracemalloc.start()
    try:
        model = make_ring_model(200_000)
        solution = model.solve([-1.0])
        assert_six_decimals(solution.values, 6.265234)
        assert_six_decimals(solution.policy[:, 0], 0.731059)
        assert_six_decimals(fastirl.fit(model, demonstrations).theta, -np.log(3))
        assert tracemalloc.get_traced_memory()[1] < 400e6
    finally:
        tracemalloc.stop()


def test_values_are_accurate_for_discount_near_one():
    rewards = np.array([[0.0, -2.0], [-1.0, -2.0]])
    solution = Tabular(np.array([[1, 0], [1, 0]]), {"r": rewards}, discount=0.9999).solve([1.0])
    assert_six_decimals(solution.values, [-4502.753897, -4503.442888])
    assert_six_decimals(solution.policy[:, 1], [0.212306, 0.422852])


@pytest.mark.parametrize(
    ("errors", "expected_se", "summary_text"),
    [
        ("hessian", 0.516398, "hessian"),
        ("sandwich", 1.154701, "sandwich"),
        ("robust", 4 / 3, "robust"),
    ],
)
def test_standard_errors_of_clustered_choices_match_closed_form(errors, expected_se, summary_text):
    demonstrations = make_one_step_episodes(
        [0] * 20, [0] * 15 + [1] * 5, clusters=np.repeat(list("abcd"), 5)
    )
    fit = fastirl.fit(make_one_step_model([[[1], [0]]]), demonstrations, errors=errors)
    assert_six_decimals([fit.theta.item(), fit.se.item()], [1.098612, expected_se])
    assert summary_text in fit.summary().lower()


@parametrize_methods
@pytest.mark.parametrize(
    ("state", "step"), [(0, "step [12]"), (-1, "step 2"), (2, "step 2"), (0.5, "step 2")]
)
def test_fit_rejects_impossible_transition_with_location(method, state, step):
    with assert_input_error("episode 1", step):
        demonstrations = Demonstrations([[1, 0, 0], [1, 1, state]], [[1, 0, 0], [0, 0, 0]])
        fastirl.fit(make_two_state_model(3), demonstrations, method=method)
