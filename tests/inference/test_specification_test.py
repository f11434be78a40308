"""The specification test that `Fit.summary` reports."""

import numpy as np
import pytest
from corridor_models import make_corridor_model
from scipy.stats import kstest
from small_models import (
    CORRIDOR_THETA,
    assert_allclose,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import theory
from fastirl.experiments.common import TRUE_THETA, build_gridworld, build_gridworld_problem
from fastirl.inference import specification_test


def simulate_p_values(model, policy, episode_count, sample_count, **options):
    samples = (
        theory.simulate(model, policy, episode_count, seed=seed, **options)
        for seed in range(sample_count)
    )
    return np.array([fastirl.fit(model, data).specification.p_value for data in samples])


def test_specification_type_i_error_is_nominal():
    p_values = simulate_p_values(build_gridworld(), TRUE_THETA, 40, 1500)
    assert 0.035 <= np.mean(p_values < 0.05) <= 0.065


def test_specification_p_values_are_uniform_for_single_long_episode():
    p_values = simulate_p_values(
        make_corridor_model(horizon=None, discount=0.9), CORRIDOR_THETA, 1, 300, steps=1000
    )
    assert kstest(p_values, "uniform").pvalue > 0.01


def test_specification_detects_misspecified_expert():
    problem = build_gridworld_problem(is_well_specified=False)
    assert np.mean(simulate_p_values(problem.model, problem.expert, 300, 40) < 0.05) > 0.9


def test_specification_detects_wrong_horizon():
    data = build_gridworld(horizon=12).solve(TRUE_THETA).simulate(500, seed=0)
    fit = fastirl.fit(build_gridworld(horizon=20), data)
    assert fit.specification.p_value < 1e-3
    assert "data reject the model" in fit.summary()


def test_specification_is_invariant_to_duplicates_within_clusters():
    model = build_gridworld()
    data = model.solve(TRUE_THETA).simulate(200, seed=0)
    duplicates = np.repeat(data.states, 5, axis=0), np.repeat(data.actions, 5, axis=0)
    clustered = fastirl.Demonstrations(*duplicates, clusters=np.repeat(np.arange(200), 5))
    singleton_clusters = fastirl.Demonstrations(data.states, data.actions, clusters=np.arange(200))
    expected = fastirl.fit(model, singleton_clusters).specification
    assert fastirl.fit(model, clustered).specification.statistic == pytest.approx(
        expected.statistic
    )
    assert fastirl.fit(model, fastirl.Demonstrations(*duplicates)).specification.p_value < 1e-6


def test_specification_treats_weights_as_repeated_episodes():
    model, data = make_corridor_model(horizon=8), simulate_corridor_episodes(20, 8)
    weights = np.arange(20) % 4
    repeated = fastirl.Demonstrations(
        data.states.repeat(weights, 0), data.actions.repeat(weights, 0)
    )
    actual, expected = (
        fastirl.fit(model, sample).specification
        for sample in (data.with_weights(weights), repeated)
    )
    assert_allclose(actual.statistic, expected.statistic, 1e-7)


@pytest.mark.parametrize("options", [{"method": "minmax"}, {"penalty": 0.5}, {"radius": 0.05}])
def test_specification_is_independent_of_estimator(options):
    model, data = make_corridor_model(horizon=8), simulate_corridor_episodes(100, 8)
    expected = fastirl.fit(model, data).specification.statistic
    assert_allclose(fastirl.fit(model, data, **options).specification.statistic, expected, 1e-6)


def test_specification_is_invariant_to_scale_and_redundant_features():
    (transitions, features), data = make_corridor_arrays(), simulate_corridor_episodes(100, 8)
    modified_features = features | {
        "position": 1e5 * features["position"],
        "duplicate": features["middle"],
    }
    fits = (
        fastirl.fit(fastirl.Tabular(transitions, variant, horizon=8), data)
        for variant in (features, modified_features)
    )
    assert_allclose(*(fit.specification.statistic for fit in fits), 1e-6)


def test_specification_is_invariant_to_batch_size(monkeypatch):
    model, data = make_corridor_model(horizon=8), simulate_corridor_episodes(400, 8)
    expected = fastirl.fit(model, data).specification.statistic
    monkeypatch.setattr(specification_test, "_BATCH_ELEMENT_COUNT", 3000)
    assert_allclose(fastirl.fit(model, data).specification.statistic, expected)


def test_u_statistic_accumulator_matches_dense_gram_matrix():
    rng = np.random.default_rng(0)
    moment_vectors, multiplicities = rng.exponential(size=(30, 4)) - 1, rng.integers(1, 4, 30)
    repeated_vectors = moment_vectors.repeat(multiplicities, axis=0)
    gram_matrix = repeated_vectors @ repeated_vectors.T
    np.fill_diagonal(gram_matrix, 0)
    gram_matrix /= np.sqrt(2 * (gram_matrix**2).sum())
    sum_of_cubes = (gram_matrix**3).sum()
    skewness = 8 * (np.trace(gram_matrix @ gram_matrix @ gram_matrix) - sum_of_cubes)
    score = gram_matrix.sum() + 2 * sum_of_cubes
    accumulator = specification_test._UStatisticAccumulator(4)
    accumulator.add_batch(moment_vectors, 1.0 * multiplicities)
    assert_allclose(
        accumulator.compute_result().statistic,
        6 / skewness * (np.cbrt(1 + skewness * score / 2) - 1) + skewness / 6,
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (simulate_corridor_episodes(10, 8), "too few; it takes 150 decisions"),
        (
            simulate_corridor_episodes(100, 8, clusters=np.arange(100) % 10),
            "too few; it takes 75 clusters",
        ),
    ],
)
def test_specification_is_skipped_for_small_samples(data, reason):
    fit = fastirl.fit(make_corridor_model(horizon=8), data)
    assert np.isnan(fit.specification.p_value)
    assert reason in " ".join(fit.summary().split())


def test_specification_subsamples_then_skips_as_coefficient_count_grows(monkeypatch):
    model, data = make_corridor_model(horizon=8), simulate_corridor_episodes(5000, 8)
    monkeypatch.setattr(specification_test, "_MAX_DECISION_COUNT", 30_000)
    monkeypatch.setattr(specification_test, "_MAX_COEFFICIENTS_AT_FULL_SAMPLE", 1)
    assert fastirl.fit(model, data).specification.sampled == 10_000
    monkeypatch.setattr(specification_test, "_MAX_COEFFICIENT_COUNT", 2)
    assert "up to 2 coefficients" in fastirl.fit(model, data).specification.untested


def test_specification_is_skipped_only_when_first_stage_error_matters():
    results = []
    for theta in ([0.0, 0.0, 0.5], 3 * CORRIDOR_THETA):
        data = make_corridor_model(horizon=8).solve(theta).simulate(500, seed=0)
        model = fastirl.Tabular.from_demonstrations(data, make_corridor_arrays()[1], horizon=8)
        results.append(fastirl.fit(model, data).specification)
    assert results[0].p_value > 0.01 and "estimated transitions" in results[1].untested


def test_specification_is_invariant_to_state_labels():
    labels = [(0, index) for index in range(5)]
    unlabeled, labeled = (
        make_corridor_model(horizon=8, states=states) for states in (None, labels)
    )
    fits = (
        fastirl.fit(model, model.solve(CORRIDOR_THETA).simulate(50, seed=0))
        for model in (unlabeled, labeled)
    )
    assert_allclose(*(fit.specification.statistic for fit in fits))


def test_specification_is_skipped_for_saturated_model():
    model = make_one_step_model([[[1, 0], [0, 0]], [[0, 1], [0, 0]]])
    fit = fastirl.fit(
        model, make_one_step_episodes([0, 0, 1, 1], [0, 1, 0, 1], weights=[90, 30, 50, 70])
    )
    assert "a coefficient for all" in fit.specification.untested


def test_specification_is_skipped_under_perfect_separation():
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(
            make_one_step_model([[[1], [0]]] * 2),
            make_one_step_episodes([0, 1], [0, 0], weights=[99, 99]),
        )
    assert "no coefficient has a finite estimate" in fit.specification.untested


@pytest.mark.parametrize("dimension", [1, 2])
def test_specification_of_continuous_states_matches_for_tables_and_arrays(dimension):
    costs = fastirl.LinearQuadratic.costs(dimension, 1)
    start = np.zeros(dimension), 1.0
    model = fastirl.LinearQuadratic(
        np.eye(dimension), np.ones(dimension), costs, horizon=4, start=start
    )
    data = model.solve(np.ones(dimension + 1)).simulate(200, seed=0)
    table = dict(zip(("episode", "step"), np.indices((200, 4)).reshape(2, -1), strict=True))
    states = {f"x{index}": data.states[:, :4, index].ravel() for index in range(dimension)}
    table |= states | {"action": data.actions.ravel()}
    table_data = fastirl.Demonstrations.from_table(table, state=list(states))
    assert_allclose(
        *(fastirl.fit(model, sample).specification.statistic for sample in (data, table_data)), 1e-6
    )
