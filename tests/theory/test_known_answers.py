"""`fastirl.theory` on three small problems that were solved in 60-digit arithmetic."""

import numpy as np
import pytest
from known_answers import (
    build_model,
    build_model_with_shaped_feature,
    build_reference_problem,
    load_known_answers,
    parametrize_fitted_problems,
    parametrize_problems,
)
from small_models import assert_allclose
from trajectory_distributions import compute_discounted_totals, enumerate_population

import fastirl
from fastirl import theory


def get_expert(known):
    return getattr(known, "expert", known.theta)


def compute_max_score_norm(known, theta):
    """Return the largest |Z| over every trajectory."""
    all_episodes = enumerate_population(
        build_reference_problem(known), known.policy
    ).to_demonstrations()
    scores = theory.scores(build_model(known), all_episodes, theta)
    return known.temperature * np.linalg.norm(scores, axis=1).max()


@parametrize_problems
def test_derivatives_match_known_answers(name):
    known = load_known_answers(name)
    model, theta = build_model(known), known.theta
    assert_allclose(theory.objective(model, theta), known.J)
    assert_allclose(theory.gradient(model, theta), known.gradient)
    assert_allclose(theory.hessian(model, theta), known.hessian)
    for vector in known.directions:
        assert_allclose(theory.hessian_vector(model, theta, vector), known.hessian @ vector)
    assert_allclose(
        theory.third_derivative(model, theta, *known.directions), known.third_derivative
    )


@parametrize_problems
def test_divergences_match_known_answers(name):
    known = load_known_answers(name)
    comparison = fastirl.compare(build_model(known), known.theta, known.theta_other)
    assert_allclose(comparison.kl, known.kl_theta_to_other)
    assert_allclose(comparison.hellinger, known.hellinger2_theta_other)


@parametrize_problems
def test_sample_losses_and_scores_match_known_answers(name):
    known = load_known_answers(name)
    arguments = build_model(known), known.demonstrations
    assert_allclose(theory.minmax_loss(*arguments, known.theta), known.minmax_loss)
    assert_allclose(theory.likelihood_loss(*arguments, known.theta), known.mle_loss)
    assert_allclose(theory.likelihood_loss(*arguments, known.policy), known.mle_loss)
    assert_allclose(theory.residual(*arguments, known.theta), known.eq6_residual)
    assert_allclose(theory.scores(*arguments, known.theta), known.scores)


@parametrize_fitted_problems
def test_population_quantities_match_known_answers(name):
    known = load_known_answers(name)
    model, expert = build_model(known), get_expert(known)
    assert_allclose(theory.feature_mean(model, expert), known.expert_feature_mean)
    comparison = fastirl.compare(model, expert, known.theta)
    assert_allclose(comparison.kl, known.kl_expert_to_theta)
    assert_allclose(comparison.hellinger, known.hellinger2_expert_theta)
    assert_allclose(
        theory.population_loss(model, expert, known.theta), known.population_minmax_loss
    )
    population = fastirl.Demonstrations.from_policy(model, expert)
    assert_allclose(
        theory.minmax_loss(model, population, known.theta), known.population_minmax_loss
    )


@parametrize_fitted_problems
@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_population_minimizer_matches_known_answers(name, method):
    known = load_known_answers(name)
    model, expert = build_model(known), get_expert(known)
    fit = fastirl.fit(model, fastirl.Demonstrations.from_policy(model, expert), method=method)
    assert_allclose(fit.theta, known.theta_star, 1e-7)
    assert_allclose(fit.solution.hessian, known.hessian_star, 1e-7)
    assert_allclose(fastirl.compare(model, expert, fit).kl, known.kl_expert_to_star, 1e-7)
    excess_kl = known.kl_expert_to_theta - known.kl_expert_to_star
    assert_allclose(theory.excess_kl(model, expert, known.theta), excess_kl, 1e-7)


@parametrize_problems
def test_effective_dimension_matches_known_answers(name):
    known = load_known_answers(name)
    model, expert = build_model(known), get_expert(known)
    covariance = theory.feature_covariance(model, expert)
    assert_allclose(covariance.action, known.cov_action)
    assert_allclose(covariance.dynamics, known.cov_dynamics)
    dimension = theory.effective_dimension(model, expert)
    assert_allclose(dimension.total, known.d_star, 1e-7)
    if name != "prop_e1":
        assert_allclose(dimension.action, known.d_star_action, 1e-7)
        assert_allclose(dimension.dynamics, known.d_star_dynamics, 1e-7)
        assert_allclose(dimension.least_curvature, np.linalg.eigvalsh(known.hessian_star)[0], 1e-7)


@parametrize_problems
def test_max_plus_bounds_match_known_answers(name):
    known = load_known_answers(name)
    model, problem = build_model(known), build_reference_problem(known)
    assert_allclose(theory.feature_bound(model), known.B_phi_upper)
    assert_allclose(theory.advantage_bound(model, known.theta), known.B_Aphi_at_theta_upper)
    assert_allclose(theory.advantage_bounds(model)["action gaps"], known.B_Aphi_any_theta_upper)
    suffixes = [
        trajectory[t:]
        for trajectory in problem.compute_trajectory_distribution(known.policy)
        for t in range(len(trajectory))
    ]
    assert_allclose(
        np.linalg.norm(compute_discounted_totals(problem, suffixes, known.features), axis=1).max(),
        known.B_phi,
    )
    assert_allclose(compute_max_score_norm(known, known.theta), known.B_Aphi_at_theta)


@parametrize_fitted_problems
def test_max_score_norm_under_norm_constraint_matches_known_answers(name):
    known = load_known_answers(name)
    model = build_model(known)
    all_episodes = enumerate_population(
        build_reference_problem(known), known.policy
    ).to_demonstrations()

    def compute_score_norms(theta):
        return known.temperature * np.linalg.norm(theory.scores(model, all_episodes, theta), axis=1)

    def maximize_score_norm(episode):
        """Maximize |Z| of `episode` on the sphere by fixed-point iteration on its gradient."""
        theta, steps = np.zeros(len(known.theta)), 1e-5 * np.eye(len(known.theta))
        for _ in range(15):
            gradient = np.array(
                [
                    (compute_score_norms(theta + step) - compute_score_norms(theta - step))[episode]
                    for step in steps
                ]
            )
            theta = known.radius * gradient / np.linalg.norm(gradient)
        return compute_score_norms(theta)[episode]

    max_norm = max(map(maximize_score_norm, np.argsort(compute_score_norms(0 * known.theta))[-3:]))
    assert_allclose(max_norm, known.B_Aphi_ball, 1e-7)
    assert max_norm <= theory.advantage_bound(model)


def test_identify_detects_shaped_duplicate_feature():
    known = load_known_answers("stochastic")
    identification = fastirl.identify(build_model_with_shaped_feature(known))
    assert identification.rank == 3
    assert_allclose(np.abs(known.kernel_vector @ identification.null), [1.0])
    assert theory.equivalence(build_model(known), known.shaping_feature, np.zeros(3))


def test_likelihood_loss_is_not_quasiconvex():
    """The counterexample of Proposition E.1."""
    known = load_known_answers("prop_e1")
    endpoints = [1.0 * known.theta, 1.0 * known.theta_other]
    losses = [
        theory.likelihood_loss(build_model(known), known.demonstrations, theta)
        for theta in (*endpoints, sum(endpoints) / 2)
    ]
    assert_allclose(losses, known.mle_loss_at_theta_other_midpoint)
    assert losses[2] > max(losses[:2])
