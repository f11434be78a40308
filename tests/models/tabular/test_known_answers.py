"""Tabular models against three small problems solved by enumeration in 60-digit arithmetic."""

import numpy as np
import pytest
from enumeration import ReferenceEpisode, ReferenceSample
from known_answers import (
    build_model,
    build_model_with_shaped_feature,
    build_reference_problem,
    load_known_answers,
    parametrize_fitted_problems,
    parametrize_problems,
)
from small_models import assert_allclose, parametrize_methods

import fastirl


def compute_minmax_loss(known, theta, demonstrations):
    """Return the mean loss in units of reward, without the constant from the reference."""
    total = build_model(known).build_loss(demonstrations, "minmax").evaluate(theta).value
    constant = np.log(known.reference)[demonstrations.actions].sum()
    return known.temperature * (total + constant) / len(demonstrations)


@parametrize_problems
def test_reference_problem_matches_known_answers(name):
    known = load_known_answers(name)
    problem = build_reference_problem(known)
    stages = problem.solve(known.theta)
    assert_allclose([stage.value.value for stage in stages], known.V)
    assert_allclose(stages[0].value.contract_weights(known.initial).hessian, known.hessian)
    pairs = zip(known.states, known.actions, strict=True)
    sample = ReferenceSample(
        [ReferenceEpisode(tuple(states), tuple(actions)) for states, actions in pairs]
    )
    losses = problem.compute_episode_losses(known.theta, sample, "mle")
    assert_allclose([-loss.gradient for loss in losses], known.scores)
    assert_allclose(sum(losses).hessian / len(losses), known.mle_hessian)


@parametrize_problems
def test_solution_matches_known_answers(name):
    known = load_known_answers(name)
    solution = build_model(known).solve(known.theta)
    assert_allclose(solution.objective, known.J)
    assert_allclose(solution.values, known.V)
    assert_allclose(solution.policy, known.policy)
    assert_allclose(solution.gradient, known.gradient)
    assert_allclose(solution.hessian, known.hessian)
    assert_allclose(np.tensordot(solution.occupancy, known.features, 3), known.gradient)


@parametrize_problems
def test_likelihood_and_derivatives_match_known_answers(name):
    known = load_known_answers(name)
    evaluation = build_model(known).build_loss(known.demonstrations, "mle").evaluate(known.theta)
    episode_count = len(known.states)
    assert_allclose(evaluation.value / episode_count, known.mle_loss_probabilities)
    assert_allclose(evaluation.gradient / episode_count, known.mle_gradient)
    assert_allclose(evaluation.hessian / episode_count, known.mle_hessian)


@parametrize_problems
def test_minmax_loss_and_derivatives_match_known_answers(name):
    known = load_known_answers(name)
    evaluation = build_model(known).build_loss(known.demonstrations, "minmax").evaluate(known.theta)
    scale = known.temperature / len(known.states)
    assert_allclose(
        compute_minmax_loss(known, known.theta, known.demonstrations), known.minmax_loss
    )
    assert_allclose(evaluation.gradient * scale, known.gradient - known.feature_mean)
    assert_allclose(evaluation.hessian * scale, known.hessian)


@parametrize_problems
def test_loss_difference_equals_transition_noise(name):
    known = load_known_answers(name)
    mle, minmax = (
        build_model(known).build_loss(known.demonstrations, method).evaluate(known.theta).value
        for method in ("mle", "minmax")
    )
    assert_allclose(known.temperature * (mle - minmax) / len(known.states), known.eq6_residual)


@parametrize_problems
def test_episode_scores_match_known_answers(name):
    known = load_known_answers(name)
    model = build_model(known)
    for states, actions, score in zip(known.states, known.actions, known.scores, strict=True):
        episode = fastirl.Demonstrations([states], [actions])
        assert_allclose(-model.build_loss(episode, "mle").evaluate(known.theta).gradient, score)


@parametrize_fitted_problems
@parametrize_methods
def test_estimate_and_sandwich_covariance_match_known_answers(name, method):
    known = load_known_answers(name)
    fit = fastirl.fit(build_model(known), known.demonstrations, method=method, errors="sandwich")
    assert fit.status == "converged"
    assert_allclose(fit.theta, getattr(known, f"theta_{method}"), 1e-7)
    assert_allclose(fit.cov, getattr(known, f"sandwich_{method}"), 1e-7)


@parametrize_fitted_problems
def test_norm_constrained_minmax_estimate_matches_known_answer(name):
    known = load_known_answers(name)
    fit = fastirl.fit(
        build_model(known), known.demonstrations, method="minmax", radius=known.radius
    )
    assert fit.status == "boundary"
    assert_allclose(fit.theta, known.theta_minmax_ball, 1e-7)


@parametrize_fitted_problems
@parametrize_methods
def test_population_fit_matches_known_optimum(name, method):
    known = load_known_answers(name)
    distribution = build_reference_problem(known).compute_trajectory_distribution(
        getattr(known, "expert", known.policy)
    )
    decisions = np.array(list(distribution))
    weights = np.array(list(distribution.values()))
    population = fastirl.Demonstrations(decisions[..., 1], decisions[..., 2], weights=weights)
    fit = fastirl.fit(build_model(known), population, method=method)
    assert_allclose(fit.theta, known.theta_star, 1e-7)
    assert_allclose(fit.solution.hessian, known.hessian_star, 1e-7)


@parametrize_methods
def test_shaped_feature_is_detected_as_null_direction(method):
    known = load_known_answers("stochastic")
    fit = fastirl.fit(build_model_with_shaped_feature(known), known.demonstrations, method=method)
    assert (fit.status, fit.identification.rank) == ("converged", 3)
    (null_vector,) = np.transpose(fit.identification.null)
    assert_allclose(abs(null_vector @ known.kernel_vector) / np.linalg.norm(null_vector), 1.0)
    assert_allclose(fit.theta @ known.kernel_vector, 0.0, 1e-7)
    assert np.isinf(fit.se).tolist() == [True, False, False, True]


def test_shaped_feature_gets_minimum_norm_estimate():
    known = load_known_answers("stochastic")
    first, second, third = known.theta_mle
    fit = fastirl.fit(
        build_model_with_shaped_feature(known), known.demonstrations, errors="sandwich"
    )
    assert_allclose(fit.theta, [first / 2, second, third, first / 2], 1e-7)
    assert_allclose(fit.se.iloc[1:3] ** 2, np.diag(known.sandwich_mle)[1:], 1e-7)


def test_minmax_gradient_along_null_direction_matches_known_answer():
    known = load_known_answers("stochastic")
    evaluation = (
        build_model_with_shaped_feature(known)
        .build_loss(known.demonstrations, "minmax")
        .evaluate(np.append(known.theta, 0))
    )
    directional_derivative = (
        known.temperature * evaluation.gradient @ known.kernel_vector / len(known.states)
    )
    assert_allclose(directional_derivative, known.kernel_minmax_slope)


def test_losses_at_convexity_counterexample_match_known_answers():
    known = load_known_answers("prop_e1")
    thetas = [1.0 * known.theta, 1.0 * known.theta_other, (known.theta + known.theta_other) / 2]
    likelihood = build_model(known).build_loss(known.demonstrations, "mle")
    assert_allclose(
        [likelihood.evaluate(theta).value for theta in thetas],
        known.mle_loss_at_theta_other_midpoint,
    )
    censored = fastirl.Demonstrations(known.states[:, :1], known.actions[:, :1])
    for demonstrations, expected in [
        (known.demonstrations, known.minmax_loss_at_theta_other_midpoint),
        (censored, known.censored_loss_at_theta_other_midpoint),
    ]:
        assert_allclose(
            [compute_minmax_loss(known, theta, demonstrations) for theta in thetas], expected
        )


@parametrize_methods
def test_fit_is_unbounded_without_finite_minimizer(method):
    known = load_known_answers("prop_e1")
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(build_model(known), known.demonstrations, method=method)
    assert fit.status == "unbounded"
    assert np.isfinite(fit.theta).all()
