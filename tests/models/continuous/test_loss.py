"""The continuous loss: derivatives, convexity and evaluation between mesh nodes."""

import numpy as np
import pytest
from continuous_models import (
    NONLINEAR_THETA,
    make_nonlinear_model,
    simulate_nonlinear_episodes,
)
from numpy.testing import assert_allclose

import fastirl
from fastirl.data.groups import Groups


def make_ragged_episodes():
    """Return weighted episodes, some right-censored and some with first_step > 0."""
    data = simulate_nonlinear_episodes()
    first_steps = [0, 0, 1, 0, 2, 0]
    end_steps = [4, 2, 4, 4, 3, 1]
    states, actions = (
        [
            sequence[first_step:end_step]
            for sequence, first_step, end_step in zip(
                sequences, first_steps, end_steps, strict=False
            )
        ]
        for sequences in (data.states, data.actions)
    )
    return fastirl.Demonstrations(
        states, actions, first_step=first_steps, weights=[1, 2, 1, 3, 1, 2]
    )


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("start", [None, [-0.5, 0.2]])
def test_loss_derivatives_match_finite_differences_and_score_sums(method, start):
    data = make_ragged_episodes()
    loss = make_nonlinear_model(start=start, temperature=0.7, resolution=9).build_loss(data, method)
    evaluation = loss.evaluate(NONLINEAR_THETA)
    pairs = [
        (loss.evaluate(NONLINEAR_THETA + step), loss.evaluate(NONLINEAR_THETA - step))
        for step in 1e-5 * np.eye(3)
    ]
    assert_allclose(evaluation.gradient, [(a.value - b.value) / 2e-5 for a, b in pairs], atol=1e-6)
    assert_allclose(
        evaluation.hessian, [(a.gradient - b.gradient) / 2e-5 for a, b in pairs], atol=1e-6
    )
    groups = Groups(np.arange(7), np.arange(6), np.zeros(6, int), data.lengths, data.weights)
    scores, grams = evaluation.compute_scores(groups, with_information=True)
    assert_allclose(scores.sum(axis=0), -evaluation.gradient, atol=1e-9)
    assert_allclose(grams.sum(axis=0), evaluation.information, atol=1e-9)

    value, compute_reward_gradient = loss.reward_loss.evaluate(
        loss.reward_loss.inputs @ NONLINEAR_THETA
    )
    assert value == pytest.approx(evaluation.value)
    assert_allclose(
        compute_reward_gradient() @ loss.reward_loss.inputs, evaluation.gradient, atol=1e-9
    )


def test_minmax_loss_is_convex_on_coarse_mesh():
    loss = make_nonlinear_model(resolution=5).build_loss(simulate_nonlinear_episodes(), "minmax")
    for theta in np.random.default_rng(0).normal(0, 5, (20, 3)):
        assert np.linalg.eigvalsh(loss.evaluate(theta).hessian)[0] > -1e-9


def test_log_probabilities_are_not_snapped_to_mesh_nodes():
    model = make_nonlinear_model(resolution=5).with_default_mesh(simulate_nonlinear_episodes())

    def compute_log_probability(state, action):
        data = fastirl.Demonstrations([[state]], [[action]])
        return -model.build_loss(data, "mle").evaluate(NONLINEAR_THETA).value

    log_probability = compute_log_probability(0.1, 0.2)
    assert log_probability == pytest.approx(
        np.log(model.solve(NONLINEAR_THETA).density(0.1, 0.2)[0])
    )
    assert 0 < abs(compute_log_probability(0.1001, 0.2) - log_probability) < 1e-3
    assert 0 < abs(compute_log_probability(0.1, 0.2001) - log_probability) < 1e-3
