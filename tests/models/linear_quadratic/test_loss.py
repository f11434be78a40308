"""The linear-quadratic loss: value, derivatives, scores and feasibility cuts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quadratic_models import (
    THETA,
    compute_finite_differences,
    make_dense_model,
    make_point_mass_model,
    parametrize_horizon,
    parametrize_method,
    simulate_ragged_episodes,
)
from scipy.stats import multivariate_normal

import fastirl
from fastirl import LinearQuadratic
from fastirl.data.grouping import group_by_cluster, group_by_decision


@parametrize_horizon
@parametrize_method
def test_loss_matches_direct_evaluation(horizon, method):
    model, theta = make_dense_model(4, horizon)
    data = simulate_ragged_episodes(model, theta)
    solution = model.solve(theta)
    definition = model.definition()

    def get_at_step(array, t, base_ndim=2):
        return array[t] if array.ndim > base_ndim else array

    def compute_expected_value(t, mean, covariance):
        if t == horizon:
            return 0.0
        y, matrix = np.append(mean, 1), get_at_step(solution.values, t)
        return y @ matrix @ y + np.vdot(matrix[:-1, :-1], covariance)

    expected, policy = 0.0, solution.policy
    for states, actions, weight, first_step in zip(
        data.states, data.actions, data.weights, data.first_step, strict=True
    ):
        negative_log_likelihood, reward = 0.0, 0.0
        for index, (x, u) in enumerate(zip(states, actions, strict=False)):
            t, z = first_step + index, np.r_[x, u, 1]
            mean = get_at_step(policy.gain, t) @ x + get_at_step(policy.intercept, t, 1)
            negative_log_likelihood -= multivariate_normal.logpdf(
                u, mean, get_at_step(policy.covariance, t)
            )
            forms = [get_at_step(form, t) for form in definition["features"].values()]
            reward += (
                0.8**index
                * z
                @ (np.tensordot(theta, forms, 1) + get_at_step(definition["offset"], t))
                @ z
            )
        mean = (
            get_at_step(definition["A"], t) @ x
            + get_at_step(definition["B"], t) @ u
            + get_at_step(definition["drift"], t, 1)
        )
        reward += 0.8 ** len(actions) * compute_expected_value(
            t + 1, mean, get_at_step(definition["noise"], t)
        )
        initial_value = (
            compute_expected_value(first_step, states[0], np.zeros((3, 3)))
            if first_step
            else solution.objective
        )
        expected += weight * (
            negative_log_likelihood if method == "mle" else (initial_value - reward) / 0.7
        )
    assert model.build_loss(data, method).evaluate(theta).value == pytest.approx(
        expected, rel=1e-10
    )


@parametrize_horizon
@parametrize_method
@pytest.mark.parametrize("is_large", [False, True])
def test_loss_derivatives_match_finite_differences_and_score_sums(horizon, method, is_large):
    model, theta = make_dense_model(
        5, horizon, **{"state_dimension": 10, "action_dimension": 3} if is_large else {}
    )
    if is_large:  # more states and features than SIMD lanes
        model = model.changed(features=LinearQuadratic.costs(10, 3))
        theta = np.append(theta, np.linspace(0.1, 0.4, 13))
    data = simulate_ragged_episodes(model, theta)
    theta = theta * np.resize([1.3, 0.8, 1], len(theta))
    loss = model.build_loss(data, method)
    evaluation = loss.evaluate(theta)
    assert_allclose(
        evaluation.gradient,
        compute_finite_differences(lambda t: loss.evaluate(t).value, theta),
        rtol=1e-6,
    )
    assert_allclose(
        evaluation.hessian,
        compute_finite_differences(lambda t: loss.evaluate(t).gradient, theta),
        rtol=1e-6,
    )
    for units in (group_by_decision(data), group_by_cluster(data)):
        scores, grams = evaluation.compute_scores(units.groups, with_information=True)
        assert_allclose(units.multiplicities @ scores, -evaluation.gradient, rtol=1e-9)
        assert_allclose(
            np.tensordot(units.multiplicities, grams, 1), evaluation.information, rtol=1e-9
        )
    for episode in range(4):
        single_episode = data.with_weights(
            np.eye(len(data))[episode] * units.groups.segment_weights[episode]
        )
        assert_allclose(
            scores[episode],
            -model.build_loss(single_episode, method).evaluate(theta).gradient,
            rtol=1e-7,
        )


def test_information_matches_score_variance():
    model, theta = make_dense_model(6, 4)
    data = model.solve(theta).simulate(20_000, seed=0)
    evaluation = model.build_loss(data, "mle").evaluate(theta)
    scores, _ = evaluation.compute_scores(group_by_cluster(data).groups, with_information=False)
    assert_allclose(scores.T @ scores, evaluation.information, rtol=0.06)


@pytest.mark.parametrize(
    ("options", "theta", "message"),
    [
        ({}, [1, 1, 0], "at step 11, some control"),
        ({}, [-200, 0, 1], r"at step \d, some control"),
        ({"horizon": None, "discount": 0.9}, [1, 1, -5], "some control"),
        ({"horizon": None, "discount": 0.99}, [-0.01, 0, 1], "unstable policy"),
    ],
)
def test_infinite_value_raises_and_yields_valid_feasibility_cut(options, theta, message):
    model, theta = make_point_mass_model(**options), np.array(theta, float)
    with pytest.raises(fastirl.InputError, match=message):
        model.solve(theta)
    loss = model.build_loss(model.solve(THETA).simulate(20, seed=0, steps=12), "mle")
    assert loss.evaluate(theta).value == np.inf
    cut = loss.find_feasibility_cut(theta)
    assert cut.violation >= -1e-12
    candidates = np.random.default_rng(0).normal(size=(100, 3)) * [0.1, 1, 1]
    feasible = np.array(
        [candidate for candidate in candidates if loss.evaluate(candidate).value < np.inf]
    )
    assert len(feasible) > 10
    assert (cut.violation + (feasible - theta) @ cut.normal < 0).all()
