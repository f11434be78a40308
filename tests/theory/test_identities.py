"""The paper's identities and inequalities, checked by enumeration on small random models."""

import numpy as np
import pytest
from enumeration import FINITE_HORIZON_KINDS, INFINITE_HORIZON_KINDS, generate_sampled_problems
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_waiting_model,
)
from trajectory_distributions import (
    UNDISCOUNTED_KINDS,
    compute_action_mask,
    compute_discounted_totals,
    compute_divergences,
    compute_regularized_reward,
    compute_return_moments,
    compute_reward_table,
    compute_soft_policy,
    enumerate_population,
    generate_cases,
    make_random_policy,
    to_library_shape,
)

import fastirl
from fastirl import theory

ALL_KINDS = FINITE_HORIZON_KINDS + INFINITE_HORIZON_KINDS
TEMPERATURE_STRATEGY = st.sampled_from([0.0, 0.4, 1.7])
limit_examples = settings(max_examples=20)


def make_random_reward(problem, rng):
    return to_library_shape(problem, rng.uniform(-1, 1, problem.allowed.shape))


def assert_less_equal(actual, bound):
    assert np.all(np.asarray(actual) <= np.asarray(bound) + 1e-10), (actual, bound)


@given(generate_cases(), TEMPERATURE_STRATEGY)
def test_policy_value_and_variance_match_enumeration(case, temperature):
    problem, rng = case
    model, policy = problem.build_model(), make_random_policy(problem, rng, with_zeros=True)
    regularized_reward = compute_regularized_reward(
        problem, policy, compute_reward_table(problem, problem.theta), temperature
    )
    mean, variance = compute_return_moments(problem, policy, regularized_reward)
    evaluation = theory.evaluate(model, policy, problem.theta, temperature=temperature)
    assert_allclose(evaluation.objective, mean)
    decomposition = theory.return_variance(model, policy, problem.theta, temperature=temperature)
    assert_allclose(decomposition.total, variance)
    advantages = np.where(policy > 0, evaluation.advantages, 0.0)
    assert_allclose(decomposition.action, compute_return_moments(problem, policy, advantages)[1])
    entropy = compute_return_moments(
        problem, policy, compute_regularized_reward(problem, policy, 0.0, 1.0)
    )[0]
    assert_allclose(theory.entropy(model, policy), entropy)


@given(generate_cases())
def test_feature_moments_match_enumeration(case):
    problem, rng = case
    model, policy = problem.build_model(), make_random_policy(problem, rng, with_zeros=True)
    mean, covariance = compute_return_moments(problem, policy, problem.features)
    assert_allclose(theory.feature_mean(model, policy), mean)
    assert_allclose(np.tensordot(theory.occupancy(model, policy), problem.features, 3), mean)
    assert_allclose(theory.feature_covariance(model, policy).total, covariance)


@limit_examples
@given(generate_cases(INFINITE_HORIZON_KINDS), TEMPERATURE_STRATEGY)
def test_stationary_model_is_long_horizon_limit(case, temperature):
    problem, rng = case
    policy = make_random_policy(problem, rng, with_zeros=True)
    other_policy = make_random_policy(problem, rng)
    theta, (u, v, w) = problem.theta, rng.normal(size=(3, len(problem.theta)))

    def compute_quantities(model):
        variance = theory.return_variance(model, policy, theta, temperature=temperature)
        covariance = theory.feature_covariance(model, policy)
        comparison = fastirl.compare(model, policy, other_policy)
        return np.hstack(
            [
                theory.evaluate(model, policy, theta, temperature=temperature).objective,
                theory.optimise(model, theta, temperature=temperature).objective,
                [variance.action, variance.dynamics, comparison.kl, comparison.hellinger],
                np.ravel([covariance.action, covariance.dynamics]),
                theory.feature_mean(model, policy),
                theory.third_derivative(model, theta, u, v, w),
                theory.bregman(model, u, v),
            ]
        )

    assert_allclose(
        compute_quantities(problem.build_model()),
        compute_quantities(problem.build_model(horizon=120)),
        1e-8,
    )


@given(generate_cases(ALL_KINDS), TEMPERATURE_STRATEGY)
def test_optimal_policy_has_nonpositive_advantages(case, temperature):
    problem, rng = case
    model, reward = problem.build_model(), make_random_reward(problem, rng)
    optimum = theory.optimise(model, reward, temperature=temperature)
    evaluation = theory.evaluate(model, optimum.policy, reward, temperature=temperature)
    assert_allclose(evaluation.values, optimum.values)
    assert_less_equal(evaluation.advantages, 0.0)
    if temperature:
        assert_allclose(evaluation.advantages, 0 * reward)
    else:
        allowed_action_values = np.where(
            to_library_shape(problem, compute_action_mask(problem)),
            optimum.action_values,
            -np.inf,
        )
        assert_allclose(
            np.where(problem.terminal, 0.0, allowed_action_values.max(-1)), optimum.values
        )
    other_evaluation = theory.evaluate(
        model, make_random_policy(problem, rng), reward, temperature=temperature
    )
    assert_less_equal(other_evaluation.values, optimum.values)


@given(generate_cases(ALL_KINDS))
def test_soft_optimum_matches_bellman_recursion_and_has_full_support(case):
    problem, _ = case
    optimum = theory.optimise(problem.build_model(), problem.theta)
    stages = problem.solve(problem.theta)
    assert_allclose(
        optimum.values, to_library_shape(problem, np.array([stage.value.value for stage in stages]))
    )
    assert ((optimum.policy > 0) == to_library_shape(problem, compute_action_mask(problem))).all()


@given(generate_cases(ALL_KINDS), TEMPERATURE_STRATEGY)
def test_performance_difference_and_suboptimality_identities(case, temperature):
    problem, rng = case
    model = problem.build_model()
    reward = make_random_reward(problem, rng)
    policy, other_policy = (make_random_policy(problem, rng, with_zeros=True) for _ in range(2))
    evaluation = theory.evaluate(model, policy, reward, temperature=temperature)
    weighted_advantages = theory.occupancy(model, other_policy) * (
        evaluation.action_values - evaluation.values[..., None]
    )
    assert_allclose(
        theory.performance_difference(model, policy, other_policy, reward, temperature=temperature),
        -weighted_advantages.sum(),
    )
    optimum = theory.optimise(model, reward, temperature=temperature)
    if temperature:
        regret = temperature * fastirl.compare(model, policy, optimum).kl
    else:
        regret = -(theory.occupancy(model, policy) * optimum.advantages).sum()
    assert_allclose(theory.suboptimality(model, policy, reward, temperature=temperature), regret)


@given(generate_sampled_problems(6), TEMPERATURE_STRATEGY)
def test_return_decomposes_into_mean_advantages_and_transition_noise(sampled, temperature):
    problem, sample = sampled
    model, policy = problem.build_model(), make_random_policy(problem, np.random.default_rng(0))
    arguments = model, policy, problem.theta
    components = theory.decompose_returns(
        *arguments, sample.to_demonstrations(), temperature=temperature
    )
    assert_allclose(
        components.realised + components.remaining,
        components.expected + components.action + components.dynamics,
    )
    regularized_reward = compute_regularized_reward(
        problem, policy, compute_reward_table(problem, problem.theta), temperature
    )
    advantages = theory.evaluate(*arguments, temperature=temperature).advantages
    for column, table in [
        ("realised", regularized_reward),
        ("action", advantages.reshape(regularized_reward.shape)),
    ]:
        expected = [
            sum(
                problem.discount**k * table[min(t, len(table) - 1), s, a]
                for k, (t, s, a) in enumerate(episode.list_decisions())
            )
            for episode in sample.episodes
        ]
        assert_allclose(components[column], expected)


@given(generate_cases(), TEMPERATURE_STRATEGY)
def test_transition_noise_has_zero_mean_and_is_uncorrelated_with_advantages(case, temperature):
    problem, rng = case
    policy = make_random_policy(problem, rng)
    other_policy = make_random_policy(problem, rng, with_zeros=True)
    arguments = problem.build_model(), policy, problem.theta
    off_policy_data, on_policy_data = (
        enumerate_population(problem, behavior_policy).to_demonstrations()
        for behavior_policy in (other_policy, policy)
    )
    assert_allclose(
        off_policy_data.weights
        @ theory.decompose_returns(*arguments, off_policy_data, temperature=temperature).dynamics,
        0.0,
    )
    table = theory.decompose_returns(*arguments, on_policy_data, temperature=temperature)
    components = table[["action", "dynamics"]].to_numpy()
    variance = theory.return_variance(*arguments, temperature=temperature)
    assert_allclose(
        components.T * on_policy_data.weights @ components,
        np.diag([variance.action, variance.dynamics]),
    )


@given(generate_cases(ALL_KINDS))
def test_shaping_preserves_advantages_and_is_detected(case):
    problem, rng = case
    model = problem.build_model()
    reward = make_random_reward(problem, rng)
    policy = make_random_policy(problem, rng)
    potential = rng.normal(size=reward.shape[:-1]) * ~problem.terminal
    shaped_reward = theory.shape(model, reward, potential)
    before, after = (theory.evaluate(model, policy, table) for table in (reward, shaped_reward))
    assert_allclose(after.advantages, before.advantages)
    assert_allclose(after.values, before.values + potential)
    equivalence = theory.equivalence(model, shaped_reward, reward)
    assert equivalence
    assert_allclose(equivalence.potential, potential)


@given(generate_cases(UNDISCOUNTED_KINDS))
def test_equivalence_matches_equality_of_trajectory_distributions(case):
    problem, rng = case
    model, reward = problem.build_model(), make_random_reward(problem, rng)
    changed_reward = reward.copy()
    changed_reward[tuple(rng.integers(reward.shape))] += 1
    policies = (theory.policy_of_reward(model, table) for table in (reward, changed_reward))
    is_same_distribution = compute_divergences(problem, *policies)[2] < 1e-20
    assert bool(theory.equivalence(model, reward, changed_reward)) == is_same_distribution


@given(generate_cases(ALL_KINDS), TEMPERATURE_STRATEGY)
def test_least_variance_reward_has_zero_value_and_transition_noise(case, temperature):
    problem, rng = case
    model = problem.build_model()
    reward = make_random_reward(problem, rng)
    policy = make_random_policy(problem, rng)
    shaped_reward = theory.least_variance_reward(model, policy, reward, temperature=temperature)
    assert theory.equivalence(model, shaped_reward, reward)
    assert_allclose(
        theory.evaluate(model, policy, shaped_reward, temperature=temperature).values,
        0 * reward[..., 0],
    )
    before, after = (
        theory.return_variance(model, policy, table, temperature=temperature)
        for table in (reward, shaped_reward)
    )
    assert_allclose([after.action, after.dynamics], [before.action, 0.0])


@given(generate_sampled_problems(6, (*UNDISCOUNTED_KINDS, "terminal")))
def test_loss_residual_equals_mean_transition_noise(sampled):
    problem, sample = sampled
    model, data, theta = problem.build_model(), sample.to_demonstrations(), problem.theta
    residual = theory.residual(model, data, theta)
    likelihood = theory.likelihood_loss(model, data, theta)
    assert_allclose(
        problem.temperature * likelihood, theory.minmax_loss(model, data, theta) + residual
    )
    if not problem.terminal.any():  # otherwise Min-Max also conditions on non-termination
        # Neither loss depends on the final state of a censored episode.
        sample.episodes = [
            episode._replace(states=episode.states[: len(episode.actions)])
            for episode in sample.episodes
        ]
        data = sample.to_demonstrations()
        transition_noise = theory.decompose_returns(model, theta, theta, data).dynamics
        assert_allclose(residual, np.average(transition_noise, weights=data.weights))


@given(generate_cases(UNDISCOUNTED_KINDS))
def test_population_losses_are_equal(case):
    problem, rng = case
    model = problem.build_model()
    expert = make_random_policy(problem, rng, with_zeros=True)
    theta = problem.theta
    reward = compute_reward_table(problem, theta)
    expected_return, _ = compute_return_moments(problem, expert, reward)
    loss = theory.objective(model, theta) - expected_return
    assert_allclose(theory.population_loss(model, expert, theta), loss)
    kl = fastirl.compare(model, expert, theta).kl
    assert_allclose(problem.temperature * (kl + theory.entropy(model, expert)), loss)
    all_episodes = enumerate_population(problem, expert).to_demonstrations()
    for data in (all_episodes, fastirl.Demonstrations.from_policy(model, expert)):
        assert_allclose(theory.minmax_loss(model, data, theta), loss)
        assert_allclose(problem.temperature * theory.likelihood_loss(model, data, theta), loss)


@given(generate_sampled_problems(6, UNDISCOUNTED_KINDS, dynamics="successors", start=False))
def test_sample_losses_are_equal_for_deterministic_transitions(sampled):
    problem, sample = sampled
    assert_allclose(
        theory.residual(problem.build_model(), sample.to_demonstrations(), problem.theta), 0.0
    )


@given(generate_sampled_problems(6, (*UNDISCOUNTED_KINDS, "terminal")))
def test_policy_likelihood_equals_minmax_loss_of_log_density(sampled):
    problem, sample = sampled
    model, data = problem.build_model(), sample.to_demonstrations()
    policy = make_random_policy(problem, np.random.default_rng(0))
    reward = theory.reward_of_policy(model, policy)
    assert_allclose(theory.policy_of_reward(model, reward), policy)
    assert_allclose(theory.optimise(model, reward).values, 0 * policy[..., 0])
    likelihood = theory.likelihood_loss(model, data, policy)
    assert_allclose(theory.minmax_loss(model, data, reward), problem.temperature * likelihood)


@given(generate_cases())
def test_minmax_loss_is_convex_for_complete_episodes(case):
    problem, rng = case
    model, data = problem.build_model(), problem.draw_sample(0, 3).to_demonstrations()
    a, b = rng.normal(0, 3, (2, len(problem.theta)))
    losses = [theory.minmax_loss(model, data, theta) for theta in (a, b, (a + b) / 2)]
    assert_less_equal(losses[2], (losses[0] + losses[1]) / 2)


@given(generate_cases(UNDISCOUNTED_KINDS))
def test_derivatives_equal_score_moments(case):
    problem, rng = case
    model, theta, temperature = problem.build_model(), problem.theta, problem.temperature
    sample = enumerate_population(problem, compute_soft_policy(problem, theta))
    scores, probabilities = theory.scores(model, sample.to_demonstrations(), theta), sample.weights
    assert_allclose(
        scores, [-loss.gradient for loss in problem.compute_episode_losses(theta, sample, "mle")]
    )
    information = scores.T * probabilities @ scores
    assert_allclose(theory.fisher_information(model, theta), information)
    assert_allclose(theory.hessian(model, theta), temperature * information)
    assert_allclose(theory.feature_covariance(model, theta).action, temperature**2 * information)
    directions = rng.normal(size=(3, len(theta)))
    third_moment = temperature * probabilities @ (scores @ directions.T).prod(axis=1)
    assert_allclose(theory.third_derivative(model, theta, *directions), third_moment)


@limit_examples
@given(generate_cases(ALL_KINDS))
def test_derivatives_match_reference_recursion(case):
    problem, rng = case
    model = problem.build_model()
    theta = problem.theta
    u, v, w = rng.normal(size=(3, len(problem.theta)))

    def compute_objective_jet(theta):
        return problem.solve(theta)[0].value.contract_weights(problem.start)

    jet, other_jet = compute_objective_jet(theta), compute_objective_jet(u)
    assert_allclose(theory.hessian_vector(model, theta, v), jet.hessian @ v)
    assert_allclose(theory.hessian_norm(model, theta, v) ** 2, v @ jet.hessian @ v)
    assert_allclose(
        theory.bregman(model, u, theta), other_jet.value - jet.value - (u - theta) @ jet.gradient
    )
    hessian_derivative = (
        compute_objective_jet(theta + 1e-4 * w).hessian
        - compute_objective_jet(theta - 1e-4 * w).hessian
    ) / 2e-4
    assert_allclose(
        theory.third_derivative(model, theta, u, v, w), u @ hessian_derivative @ v, 1e-6
    )


def assume_invertible_hessian(case):
    """Return the problem, generator and model; discard the case if its Hessian is near singular."""
    problem, rng = case
    model = problem.build_model()
    assume(np.linalg.eigvalsh(model.solve(problem.theta).hessian)[0] > 1e-3)
    return problem, rng, model


@limit_examples
@given(generate_cases(UNDISCOUNTED_KINDS))
def test_effective_dimension_matches_closed_form_when_well_specified(case):
    problem, _, model = assume_invertible_hessian(case)
    dimension = theory.effective_dimension(model, problem.theta)
    assert_allclose(dimension.action, problem.temperature * len(problem.theta), 1e-6)
    assert_less_equal(0.0, dimension.dynamics)
    assert_less_equal(dimension.total, theory.feature_bound(model) ** 2 / dimension.least_curvature)


@given(generate_cases(UNDISCOUNTED_KINDS))
def test_max_plus_bounds_hold_for_all_trajectories(case):
    problem, rng = case
    model, full_support_policy = problem.build_model(), make_random_policy(problem, rng)
    trajectories = list(problem.compute_trajectory_distribution(full_support_policy))
    reward = make_random_reward(problem, rng)
    assert_allclose(
        theory.largest_total(model, reward),
        compute_discounted_totals(problem, trajectories, reward).max(),
    )
    suffixes = [trajectory[t:] for trajectory in trajectories for t in range(len(trajectory))]
    norms = np.linalg.norm(compute_discounted_totals(problem, suffixes, problem.features), axis=1)
    assert_less_equal(norms, theory.feature_bound(model))
    data = enumerate_population(problem, full_support_policy).to_demonstrations()
    for theta in (problem.theta, 30 * problem.theta, -30 * problem.theta):
        norms = problem.temperature * np.linalg.norm(theory.scores(model, data, theta), axis=1)
        assert_less_equal(norms, theory.advantage_bound(model, theta))
        assert_less_equal(norms, theory.advantage_bound(model))


@given(generate_cases(UNDISCOUNTED_KINDS), st.sampled_from([0.01, 0.3, 3.0]))
def test_self_concordance_bounds_hold(case, scale):
    problem, rng = case
    model, base_theta = problem.build_model(), problem.theta
    perturbation, u = scale * rng.normal(size=len(base_theta)), rng.normal(size=len(base_theta))
    bounds = theory.self_concordance(model, base_theta + perturbation, base_theta)
    base_distribution, perturbed_distribution = (
        problem.compute_trajectory_distribution(compute_soft_policy(problem, theta))
        for theta in (base_theta, base_theta + perturbation)
    )
    assert_less_equal(
        [
            abs(np.log(perturbed_distribution[trajectory] / base_distribution[trajectory]))
            for trajectory in base_distribution
        ],
        bounds.distance,
    )
    base_solution = model.solve(base_theta)
    perturbed_solution = model.solve(base_theta + perturbation)
    curvature = u @ base_solution.hessian @ u
    assert_less_equal(
        abs(theory.third_derivative(model, base_theta, u, u, perturbation)),
        bounds.distance * curvature,
    )
    for value, (low, high) in [
        (u @ perturbed_solution.hessian @ u, np.multiply(bounds.hessian_factor, curvature)),
        (theory.bregman(model, base_theta + perturbation, base_theta), bounds.bregman),
        (
            perturbation @ (perturbed_solution.gradient - base_solution.gradient),
            bounds.gradient_gap,
        ),
    ]:
        assert_less_equal([low, value], [value, high])


@given(generate_cases(UNDISCOUNTED_KINDS))
def test_divergences_are_equivalent_within_dikin_radius(case):
    problem, rng, model = assume_invertible_hessian(case)
    base_theta, perturbation = problem.theta, rng.normal(size=len(problem.theta))
    radius = theory.dikin_radius(model, base_theta)
    perturbation *= radius / theory.hessian_norm(model, base_theta, perturbation)
    assert_less_equal(
        theory.self_concordance(model, base_theta + perturbation, base_theta).distance, 1.0
    )
    comparison = fastirl.compare(model, base_theta, base_theta + perturbation)
    assert comparison.hellinger <= comparison.kl <= 3 * comparison.hellinger
    assert 0.264 <= problem.temperature * comparison.reverse_kl / radius**2 <= 1


@given(st.floats(1e-3, 5), st.floats(0.1, 3))
def test_chi_and_psi_match_closed_forms(x, k):
    for argument in (x, -x):
        assert_allclose(theory.chi(argument), np.expm1(argument) / argument)
        assert_allclose(theory.psi(argument), (np.expm1(argument) - argument) / argument**2)
    assert_allclose([theory.chi(1e-12 * x), theory.psi(1e-12 * x), theory.psi(0.0)], [1, 0.5, 0.5])
    assert_less_equal(1 / theory.chi(-x), 1 + x)
    value = x * theory.chi(-k * x)
    assert value < 1 / k
    assert_allclose(-np.log1p(-k * value) / k, x, 1e-8)


@pytest.mark.parametrize("confidence", [0.01, 0.5, 0.95])
def test_mean_deviation_bound_has_nominal_coverage(confidence):
    draws = np.random.default_rng(0).choice([-1.0, 1.0], (2000, 50, 2))
    bound = theory.mean_deviation(2.0, 2**0.5, 50, confidence)
    assert (np.linalg.norm(draws.mean(axis=1), axis=1) <= bound).mean() >= confidence


@limit_examples
@given(generate_cases(UNDISCOUNTED_KINDS))
def test_finite_sample_bounds_hold(case):
    problem, rng, model = assume_invertible_hessian(case)
    expert = make_random_policy(problem, rng)
    minimizer = theory.population_minimiser(model, expert, radius=2.0)
    small_sample_bounds = theory.finite_sample_bounds(
        model, expert, episodes=30, radius=2.0, confidence=0.999
    )
    large_sample_bounds = small_sample_bounds.at(np.ceil(small_sample_bounds.burn_in))
    assert (large_sample_bounds.burned_in, small_sample_bounds.is_estimate) == (True, False)
    assert_less_equal(small_sample_bounds.deviation**2, small_sample_bounds.epsilon)
    all_episodes = enumerate_population(problem, expert).to_demonstrations()
    for bounds, rates in [
        (small_sample_bounds, small_sample_bounds.any_size),
        (large_sample_bounds, large_sample_bounds.fast),
    ]:
        counts = rng.multinomial(
            int(bounds.episodes), all_episodes.weights / all_episodes.weights.sum()
        )
        sample = all_episodes.with_weights(counts / counts.sum())
        theta = fastirl.fit(model, sample, method="minmax", radius=2.0).theta
        comparison = fastirl.compare(model, minimizer, theta)
        actual = [
            theory.excess_kl(model, expert, theta, best=minimizer),
            theory.hessian_norm(model, minimizer, theta - minimizer.theta) ** 2,
            comparison.kl + comparison.reverse_kl,
        ]
        assert_less_equal(actual, rates)
        feature_totals = compute_discounted_totals(
            problem, problem.compute_trajectory_distribution(expert), problem.features
        )
        error = (sample.weights - all_episodes.weights) @ feature_totals
        assert_less_equal(
            error @ np.linalg.solve(minimizer.solution.hessian, error), bounds.deviation**2
        )


def make_gridworld_model(temperature):
    """Return the stochastic 5 by 5 gridworld of the documentation."""
    rows, columns = np.divmod(np.arange(25), 5)
    steps = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
    targets = 5 * np.clip(rows[:, None] + steps[:, 0], 0, 4)
    transitions = np.eye(25)[targets + np.clip(columns[:, None] + steps[:, 1], 0, 4)]
    features = np.column_stack([rows / 4, columns / 4, np.eye(25)[12], np.eye(25)[24]])
    noisy_transitions = 0.8 * transitions + 0.2 * transitions.mean(axis=1, keepdims=True)
    start = np.eye(25)[0]
    return fastirl.Tabular(
        noisy_transitions, features, horizon=12, start=start, temperature=temperature
    )


def test_finite_sample_bounds_match_gridworld_constants():
    model, theta = make_gridworld_model(0.5), [0.5, 0.5, -1, 0.5]
    bounds = theory.finite_sample_bounds(model, theta, episodes=10_000, radius=3)
    actual = [
        *(bounds.effective_dimension, bounds.least_curvature),
        *(bounds.feature_bound, bounds.advantage_bound, bounds.burn_in),
        *(bounds.any_size.excess_kl, bounds.at(1000).excess_kl, bounds.fast.excess_kl),
        theory.excess_kl(model, theta, np.zeros(4)),
    ]
    expected = [4.223, 0.184, 12.8, 84.4, 4.8e7, 20.5, 916, 0.032, 3.74]
    np.testing.assert_allclose(actual, expected, rtol=0.01)
    assert "does not hold yet" in str(bounds)


def test_finite_sample_bounds_from_fit_are_labeled_estimates():
    model = make_gridworld_model(0.5)
    fit = fastirl.fit(model, model.solve([0.5, 0.5, -1, 0.5]).simulate(100, seed=0))
    assert str(theory.finite_sample_bounds(model, fit, episodes=100, radius=3)).startswith("Estim")


def test_terminal_start_counts_as_empty_episode():
    model = fastirl.Tabular(
        [[0, 0], [1, 1]], {"x": [[5.0, 5.0], [0, 0]]}, horizon=2, terminal=[1], start=[0.5, 0.5]
    )
    assert_allclose(theory.feature_mean(model, [0.0]), [5.0])
    assert_allclose(theory.feature_covariance(model, [0.0]).dynamics, [[25.0]])
    assert_allclose(theory.largest_total(model, [-1.0]), 0.0)


def test_unreachable_state_without_actions_has_zero_value():
    allowed = np.array([[[1, 1], [0, 0]], [[1, 1], [1, 0]]], bool)
    model = fastirl.Tabular([[0, 1], [1, 1]], {"x": [1.0, 3.0]}, horizon=2, allowed=allowed)
    assert_allclose(theory.optimise(model, [1.0], temperature=0).values, [[4, 0], [1, 3]])
    assert_allclose(
        [theory.feature_bound(model), theory.advantage_bounds(model)["action gaps"]], [4, 2]
    )


@pytest.mark.parametrize("options", [{"discount": 0.9999}, {"horizon": 50}])
def test_equivalence_is_accurate_with_large_reward_offset(options):
    model, reward = fastirl.Tabular(*make_corridor_arrays(), **options), np.eye(5, 2)
    assert theory.equivalence(model, reward + 1e6, reward)
    assert not theory.equivalence(model, 1.0001 * reward + 1e6, reward)


def test_zero_temperature_optimum_leaves_zero_reward_cycle():
    model = make_waiting_model(start=[1, 0])
    optimum = theory.optimise(model, [[0.0, 1.0], [0.0, 0.0]], temperature=0)
    assert_allclose(optimum.objective, 1.0)
    with assert_input_error("infinite at temperature 0"):
        theory.optimise(model, [0.1], temperature=0)


def test_theory_functions_reject_unsupported_input():
    infinite_horizon_model = fastirl.Tabular(*make_corridor_arrays(), discount=0.9)
    theta, deterministic_policy = np.zeros(3), np.tile([1.0, 0.0], (5, 1))
    with assert_input_error("feature_bound", "horizon"):
        theory.feature_bound(infinite_horizon_model)
    with assert_input_error("where episodes begin"):
        theory.feature_mean(infinite_horizon_model, theta)
    with assert_input_error("probability 0 to state 0, action 1"):
        theory.reward_of_policy(infinite_horizon_model, deterministic_policy)
    with assert_input_error("potential has shape", r"\(5,\)"):
        theory.shape(infinite_horizon_model, theta, np.zeros(4))
    with assert_input_error("reward is nan at state 0, action 1"):
        theory.evaluate(infinite_horizon_model, theta, np.where(deterministic_policy, 0, np.nan))
    with assert_input_error("temperature"):
        theory.evaluate(infinite_horizon_model, theta, theta, temperature=-1)
    with assert_input_error("Eq. 6"):
        theory.residual(infinite_horizon_model, fastirl.Demonstrations([[0]], [[0]]), theta)
    with assert_input_error("model is a list"):
        theory.hessian([], theta)
    finite_horizon_model = fastirl.Tabular(*make_corridor_arrays(), horizon=3, start=np.eye(5)[0])
    with assert_input_error("No finite theta", "radius"), pytest.warns(fastirl.FitWarning):
        theory.effective_dimension(finite_horizon_model, deterministic_policy)
