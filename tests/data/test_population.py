"""Population data from `Demonstrations.from_policy`."""

import numpy as np
import pytest
from corridor_models import MISSPECIFIED_POLICY, make_corridor_model
from enumeration import FINITE_HORIZON_KINDS, INFINITE_HORIZON_KINDS
from hypothesis import assume, given, settings
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_waiting_model,
)
from trajectory_distributions import enumerate_population, generate_cases, make_random_policy

import fastirl
from fastirl import Demonstrations, theory

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


@parametrize_methods
@settings(max_examples=25)
@given(case=generate_cases(FINITE_HORIZON_KINDS + INFINITE_HORIZON_KINDS))
def test_population_fit_recovers_true_theta(method, case):
    problem, _ = case
    model = problem.build_model()
    assume(np.linalg.eigvalsh(model.solve(problem.theta).hessian)[0] > 1e-4)
    data = Demonstrations.from_policy(model, problem.theta)
    for fitted_model in (model, problem.build_model(start=None)):
        fit = fastirl.fit(fitted_model, data, method=method)
        assert_allclose(fit.theta, problem.theta, 1e-7)
        assert_allclose(fit.se, 0 * problem.theta)
        assert_allclose(fit.solution.objective, model.solve(problem.theta).objective, 1e-7)


@parametrize_methods
@given(case=generate_cases())
def test_population_loss_matches_enumeration(method, case):
    problem, rng = case
    model, expert = problem.build_model(), make_random_policy(problem, rng, with_zeros=True)
    expected = problem.compute_loss(problem.theta, enumerate_population(problem, expert), method)
    loss = model.build_loss(Demonstrations.from_policy(model, expert), method)
    actual = loss.evaluate(problem.theta)
    assert_allclose(actual.value, expected.value)
    assert_allclose(actual.gradient, expected.gradient)
    assert_allclose(actual.hessian, expected.hessian)


@settings(max_examples=25)
@given(generate_cases(INFINITE_HORIZON_KINDS))
def test_stationary_population_loss_is_long_horizon_limit(case):
    problem, rng = case
    expert = make_random_policy(problem, rng, with_zeros=True)
    stationary_loss, long_horizon_loss = (
        theory.minmax_loss(model, Demonstrations.from_policy(model, expert), problem.theta)
        for model in (problem.build_model(), problem.build_model(horizon=120))
    )
    assert_allclose(stationary_loss, long_horizon_loss)


def test_population_decision_count_is_undiscounted_for_terminating_episodes():
    model = make_waiting_model(discount=0.5, start=[1, 0])
    assert_allclose(Demonstrations.from_policy(model, [[0.9, 0.1], [0, 0]]).decisions, 10.0)


def test_population_minmax_fit_matches_feature_mean_under_different_transitions():
    true_model = make_corridor_model()
    fitted_model = fastirl.Tabular(*make_corridor_arrays(slip=0.1), horizon=6)
    data = Demonstrations.from_policy(true_model, MISSPECIFIED_POLICY)
    fit = fastirl.fit(fitted_model, data, method="minmax")
    assert_allclose(fit.solution.gradient, theory.feature_mean(true_model, MISSPECIFIED_POLICY))
    with assert_input_error("other dynamics"):
        fastirl.plan(fit, se=0.1)


def test_population_fit_summary_supports_labels_and_names_the_data():
    model = make_corridor_model(
        states=list("abcde"), actions=["left", "right"], terminal=[4], start=np.eye(5)[1]
    )
    summary = fastirl.fit(model, Demonstrations.from_policy(model, MISSPECIFIED_POLICY)).summary()
    assert "population data" in summary
    assert "nan" not in summary
