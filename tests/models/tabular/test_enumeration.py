"""Tabular models against brute-force enumeration, on random small problems over every option."""

import numpy as np
import pytest
from enumeration import (
    FINITE_HORIZON_KINDS,
    INFINITE_HORIZON_KINDS,
    generate_problems,
    generate_sampled_problems,
    get_at_step,
    make_random_problem,
)
from hypothesis import assume, given, settings
from small_models import apply_covariance_floor, assert_allclose, parametrize_methods

import fastirl

half_example_count = settings(max_examples=settings().max_examples // 2)


def compute_expected_return(problem, theta, policy, state, time):
    """Return the mean discounted reward and entropy over all trajectories from a state."""
    reward = problem.features @ theta + problem.offset
    return sum(
        probability
        * problem.discount ** (t - time)
        * (
            reward[t, s, a]
            - problem.temperature * np.log(policy[t, s, a] / problem.reference[s, a])
        )
        for probability, decisions in problem.iter_trajectories(policy, state, time)
        for t, s, a in decisions
    )


@given(generate_problems(FINITE_HORIZON_KINDS))
def test_values_match_enumerated_returns(problem):
    solution = problem.build_model().solve(problem.theta)
    returns = [
        [
            compute_expected_return(problem, problem.theta, solution.policy, state, time)
            for state in range(len(problem.terminal))
        ]
        for time in range(problem.horizon)
    ]
    assert_allclose(solution.values, returns)


@given(generate_problems(FINITE_HORIZON_KINDS, start=True))
def test_objective_derivatives_and_occupancy_match_enumeration(problem):
    stages = problem.solve(problem.theta)
    policy = np.array([stage.policy for stage in stages])
    occupancy, gradient, hessian = np.zeros(policy.shape), 0, 0
    for decisions, probability in problem.compute_trajectory_distribution(policy).items():
        feature_total = sum(
            problem.discount**t * problem.features[t, s, a] for t, s, a in decisions
        )
        score = sum(stages[t].log_policy.gradient[s, a] for t, s, a in decisions)
        gradient += probability * feature_total
        hessian += probability * np.outer(feature_total, score)
        for t, s, a in decisions:
            occupancy[t, s, a] += probability * problem.discount**t
    returns = [
        compute_expected_return(problem, problem.theta, policy, s, 0) for s in range(len(policy[0]))
    ]

    solution = problem.build_model().solve(problem.theta)
    assert_allclose(solution.objective, problem.start @ returns)
    assert_allclose(solution.gradient, gradient)
    assert_allclose(solution.hessian, hessian)
    assert_allclose(solution.occupancy, occupancy)


@given(generate_problems(FINITE_HORIZON_KINDS))
def test_policy_matches_reference_and_is_zero_where_disallowed(problem):
    policy = problem.build_model().solve(problem.theta).policy
    assert_allclose(policy, [stage.policy for stage in problem.solve(problem.theta)])
    assert not policy[~problem.allowed].any()
    assert not policy[:, problem.terminal].any()


@given(generate_problems(INFINITE_HORIZON_KINDS, start=True))
def test_stationary_solution_matches_value_iteration(problem):
    (stage,) = problem.solve(problem.theta)
    objective = stage.value.contract_weights(problem.start)
    occupancy, state_occupancy = 0, problem.start
    while state_occupancy.sum() > 1e-14:
        step_occupancy = state_occupancy[:, None] * stage.policy
        occupancy += step_occupancy
        state_occupancy = problem.discount * np.einsum(
            "sa,sax->x", step_occupancy, problem.transitions[0]
        )

    solution = problem.build_model().solve(problem.theta)
    assert_allclose(solution.values, stage.value.value)
    assert_allclose(solution.policy, stage.policy)
    assert_allclose(solution.occupancy, occupancy)
    assert_allclose(solution.objective, objective.value)
    assert_allclose(solution.gradient, objective.gradient)
    assert_allclose(solution.hessian, objective.hessian)


@parametrize_methods
@settings(max_examples=2 * settings().max_examples)
@given(generate_sampled_problems(6))
def test_loss_and_derivatives_match_reference(method, case):
    problem, sample = case
    loss = problem.build_model().build_loss(sample.to_demonstrations(), method)
    for theta in (problem.theta, 0.5 - 2 * problem.theta):
        actual, expected = loss.evaluate(theta), problem.compute_loss(theta, sample, method)
        assert_allclose(actual.value, expected.value)
        assert_allclose(actual.gradient, expected.gradient)
        assert_allclose(actual.hessian, expected.hessian)


@parametrize_methods
@given(generate_sampled_problems(40))
def test_fit_matches_reference_minimizer_likelihood_and_score(method, case):
    problem, sample = case
    optimum = problem.find_minimizer(sample, method)
    assume(optimum is not None)
    demonstrations = sample.to_demonstrations()
    fit = fastirl.fit(problem.build_model(), demonstrations, method=method)
    assert fit.status == "converged"
    assert_allclose(fit.theta, optimum, 1e-7)
    log_likelihood = -problem.compute_loss(fit.theta.to_numpy(), sample, "mle").value
    decision_count = sample.frequencies @ [len(episode.actions) for episode in sample.episodes]
    assert_allclose(fit.log_likelihood, log_likelihood)
    assert_allclose(fit.score(demonstrations), log_likelihood / decision_count)


@given(generate_sampled_problems(3))
def test_penalized_fit_is_stationary_for_small_samples(case):
    problem, sample = case
    fit = fastirl.fit(problem.build_model(), sample.to_demonstrations(), penalty=0.3)
    theta = fit.theta.to_numpy()
    mean_loss = problem.compute_loss(theta, sample, "mle") * (1 / sample.frequencies.sum())
    assert fit.status == "converged"
    assert_allclose(mean_loss.gradient, -0.3 * theta, 1e-7)


@pytest.mark.parametrize(
    ("seed", "episode_count", "late", "method"),
    [
        (131, 2, False, "mle"),
        (235, 1, False, "mle"),
        (237, 3, True, "mle"),
        (1115, 1, False, "minmax"),
    ],
)
def test_fit_is_unbounded_for_separable_censored_samples(seed, episode_count, late, method):
    problem = make_random_problem(seed)
    sample = problem.draw_sample(seed, episode_count, censored=True, late=late)
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(problem.build_model(), sample.to_demonstrations(), method=method)
    assert fit.status == "unbounded"
    stages = problem.solve(fit.theta.to_numpy())
    visited = [(t, s) for episode in sample.episodes for t, s, _ in episode.list_decisions()]
    assert (
        min(
            get_at_step(stages, t).policy[s, get_at_step(problem.allowed, t)[s]].min()
            for t, s in visited
        )
        < 1e-4
    )


def sum_by_sampling_unit(sample, episode_values):
    """Return the total of each cluster or, without clusters, of each copy of each episode."""
    weighted = list(zip(episode_values, sample.frequencies, strict=True))
    if sample.clusters is None:
        return [jet for jet, weight in weighted for _ in range(int(weight))]
    members = [np.flatnonzero(sample.clusters == cluster) for cluster in set(sample.clusters)]
    return [sum(weighted[i][0] * weighted[i][1] for i in member) for member in members]


def fit_with_unit_losses(case, method, errors):
    problem, sample = case
    assume(problem.find_minimizer(sample, method) is not None)
    fit = fastirl.fit(
        problem.build_model(), sample.to_demonstrations(), method=method, errors=errors
    )
    return fit, sum_by_sampling_unit(
        sample, problem.compute_episode_losses(fit.theta.to_numpy(), sample, method)
    )


@parametrize_methods
@half_example_count
@given(generate_sampled_problems(40))
def test_sandwich_covariance_matches_sampling_unit_scores(method, case):
    fit, units = fit_with_unit_losses(case, method, "sandwich")
    influence = np.linalg.solve(sum(units).hessian, np.transpose([unit.gradient for unit in units]))
    assert_allclose(fit.cov, influence @ influence.T, 1e-7)


@parametrize_methods
@half_example_count
@given(generate_sampled_problems(40))
def test_robust_covariance_matches_leverage_corrected_scores(method, case):
    problem, sample = case
    fit, units = fit_with_unit_losses(case, method, "robust")
    stages = problem.solve(fit.theta.to_numpy())
    discount = problem.discount if method == "minmax" else 1

    def compute_expected_information(time, state):
        stage = get_at_step(stages, time)
        scores = stage.log_policy.gradient[state]
        return scores.T * stage.policy[state] @ scores

    episode_values = [
        sum(
            discount**k * compute_expected_information(t, s)
            for k, (t, s, _) in enumerate(episode.list_decisions())
        )
        for episode in sample.episodes
    ]
    unit_information = np.array(sum_by_sampling_unit(sample, episode_values))
    information = unit_information.sum(axis=0)
    leverages = unit_information @ np.linalg.inv(information)
    assume(np.linalg.eigvals(leverages).real.max() < 0.9)
    scores = np.array([unit.gradient for unit in units])
    corrected = np.linalg.solve(np.eye(len(fit.theta)) - leverages, scores[..., None])[..., 0]
    meat = (1 - 1 / len(units)) * corrected.T @ corrected
    bread = np.linalg.inv(sum(units).hessian)
    assert_allclose(
        fit.cov,
        bread @ apply_covariance_floor(meat, min(5 / len(units), 1) * information) @ bread,
        1e-7,
    )


@half_example_count
@given(generate_sampled_problems(40))
def test_hessian_covariance_inverts_observed_information(case):
    fit, units = fit_with_unit_losses(case, "mle", "hessian")
    assert_allclose(fit.cov, np.linalg.inv(sum(units).hessian), 1e-7)


@half_example_count
@given(generate_sampled_problems(40))
def test_bhhh_covariance_inverts_decision_score_outer_product(case):
    problem, sample = case
    fit, _ = fit_with_unit_losses(case, "mle", "bhhh")
    stages, information = problem.solve(fit.theta.to_numpy()), 0
    for episode, weight in zip(sample.episodes, sample.frequencies, strict=True):
        for t, s, a in episode.list_decisions():
            score = get_at_step(stages, t).log_policy.gradient[s, a]
            information += weight * np.outer(score, score)
    assert_allclose(fit.cov, np.linalg.inv(information), 1e-7)
