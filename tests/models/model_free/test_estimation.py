import numpy as np
import pytest
from model_free_models import (
    STATE_COUNT,
    THETA,
    compute_features,
    make_tabular,
    make_transitions,
    simulate_chain,
)
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, FitWarning, ModelFree
from fastirl.data.grouping import group_by_cluster


def compute_indicators(states):
    return states[:, :1] == np.arange(STATE_COUNT)


def compute_uncorrected_theta(fit):
    return (fit.model._first_stage.values.correction @ np.append(fit.theta, 1))[:-1]


def fit_two_step(indexed, weights, **options):
    """Fit a tabular model whose transitions are the observed frequencies, by step if it matters."""
    counts = np.zeros((6, STATE_COUNT + 1, 2, STATE_COUNT + 1))
    for path, actions, weight in zip(indexed.states, indexed.actions, weights, strict=True):
        np.add.at(counts, (range(len(actions)), path[:-1], actions, path[1:]), weight)
    counts[:, -1, :, -1] = 1
    counts = counts + 1e-9 * make_transitions() if "horizon" in options else counts.sum(axis=0)
    model = make_tabular(counts / counts.sum(axis=-1, keepdims=True), **options)
    return fastirl.fit(model, indexed.with_weights(weights)).theta.to_numpy()


@pytest.mark.parametrize("hazard", [0.0, 0.3])
def test_saturated_basis_gives_the_tabular_two_step_estimate_and_its_influence(hazard):
    _, data, indexed = simulate_chain(3000, hazard)
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9, basis=compute_indicators)
    fit, weights = fastirl.fit(model, data), np.ones(len(data))
    expected = fit_two_step(indexed, weights, discount=0.9)
    assert_allclose(compute_uncorrected_theta(fit), expected, rtol=2e-3)

    # The scores, with their transition terms, are the derivative in each episode's weight.
    evaluation = fit.model.build_loss(data, "mle").evaluate(fit.theta.to_numpy())
    groups, signs = group_by_cluster(data).groups, np.random.default_rng(0).normal(size=len(data))
    scores = evaluation.compute_scores(groups, with_information=False)[0]
    upper, lower = (fit_two_step(indexed, weights + h * signs, discount=0.9) for h in (0.01, -0.01))
    actual = np.linalg.solve(evaluation.hessian, signs @ scores)
    assert_allclose(actual / fit.se, (upper - lower) / 0.02 / fit.se, atol=0.15)


@pytest.mark.parametrize(
    ("hazard", "options"),
    [(0.0, {"discount": 0.9}), (0.3, {"discount": 0.9}), (0.0, {"horizon": 6})],
)
def test_automatic_basis_agrees_with_tabular_fits(hazard, options):
    model, data, indexed = simulate_chain(1500, hazard, **options)
    fit = fastirl.fit(model, data)
    known = fastirl.fit(make_tabular(make_transitions(hazard), **options), indexed)
    parts = fit.error_parts
    assert list(parts.columns) == ["choices", "transitions", "basis"]
    assert_allclose(np.linalg.norm(parts, axis=1), fit.se)
    two_step = fit_two_step(indexed, np.ones(len(data)), **options)
    assert_allclose((compute_uncorrected_theta(fit) - two_step) / fit.se, 0, atol=0.5)
    assert_allclose(parts.choices, known.se, rtol=0.25)


def test_intervals_of_coefficients_and_probabilities_cover():
    truth = make_tabular(make_transitions(), discount=0.9).solve(THETA).policy.reshape(-1, 2)
    coefficients, probabilities = [], []
    for seed in range(40):
        model, data, indexed = simulate_chain(150, seed=seed)
        fit = fastirl.fit(model, data)
        coefficients.append((fit.theta - list(THETA.values())) / fit.se)
        table = fit.predict()
        expected = truth[np.ravel(indexed.states[:, :-1])].ravel()
        probabilities.append(np.mean((table.lower <= expected) & (expected <= table.upper)))
    assert_allclose(np.std(coefficients, axis=0), 1, atol=0.3)
    assert_allclose(np.mean(coefficients, axis=0), 0, atol=0.5)
    assert 0.9 < np.mean(probabilities) < 0.995


def test_direction_spread_over_all_columns_is_found():
    model, data, _ = simulate_chain(600)
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    states = np.concatenate([data.states, rng.normal(size=(600, 7, 10))], axis=2) @ rotation
    rotated = ModelFree(
        lambda states, actions: compute_features(states @ rotation.T, actions),
        actions=[0, 1],
        discount=0.9,
    )
    fit, expected = (
        fastirl.fit(rotated, Demonstrations(states, data.actions)),
        fastirl.fit(model, data),
    )
    assert (abs(fit.theta - expected.theta) < 0.3 * expected.se).all()
    assert "linear combination" in " ".join(fit.summary().split())


def test_direction_of_a_symmetric_feature_is_found():
    _, data, _ = simulate_chain()
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    states = np.concatenate([data.states, rng.normal(size=(300, 7, 10))], axis=2) @ rotation
    model = ModelFree(lambda s, a: np.cos(3 * s @ rotation[0]), actions=[0, 1], discount=0.9)
    fitted = model.fit_basis(Demonstrations(states, data.actions))
    direction = fitted._first_stage.values.coordinates.projection[0]
    assert_allclose(abs(direction @ rotation[0]), np.linalg.norm(direction))


def test_inadequate_basis_gives_unbounded_intervals():
    _, data, _ = simulate_chain(1500)
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9, basis=lambda s: s[:, 1])
    with pytest.warns(FitWarning, match="basis has not converged"):
        fit = fastirl.fit(model, data)
    assert np.isinf(fit.conf_int()).all(axis=None) and np.isinf(fit.error_parts["basis"]).all()
    assert "further terms move the estimate" in " ".join(fit.summary().split())


def test_feature_that_no_action_affects_has_no_interval():
    def add_features(states, actions):
        return compute_features(states, actions) | {"noise": states[:, 1], "constant": 1.0}

    _, data, _ = simulate_chain()
    with pytest.warns(FitWarning, match="actions affect noise"):
        fit = fastirl.fit(ModelFree(add_features, actions=[0, 1], discount=0.9), data)
    assert np.isinf(fit.se).tolist() == [False, False, True, True]
    assert fit.identification.determined.tolist() == [True, True, True, False]


def test_collinear_features_are_not_identified_but_their_combination_is():
    def add_copy(states, actions):
        return compute_features(states, actions) | {"copy": states[:, 0] / 5}

    model, data, _ = simulate_chain()
    fit = fastirl.fit(ModelFree(add_copy, actions=[0, 1], discount=0.9), data)
    expected = fastirl.fit(model, data)
    assert fit.identification.determined.tolist() == [False, True, False]
    assert_allclose(fit.combinations.iloc[0], [expected.theta["level"], expected.se["level"]], 0.02)


def test_result_is_independent_of_order_and_units():
    model, data, _ = simulate_chain()
    expected = fastirl.fit(model, data)
    scaled = ModelFree(
        lambda states, actions: compute_features(states * 1e6, actions),
        actions=[0, 1],
        discount=0.9,
        temperature=2,
    )
    reordered = fastirl.fit(model, Demonstrations(data.states[::-1], data.actions[::-1]))
    assert_allclose(reordered.theta, expected.theta, rtol=1e-6)
    fit = fastirl.fit(scaled, Demonstrations(data.states / 1e6, data.actions))
    assert_allclose(compute_uncorrected_theta(fit), 2 * compute_uncorrected_theta(expected), 1e-5)


def test_missing_final_states_do_not_inflate_the_termination_rate():
    model, data, _ = simulate_chain(6000, hazard=0.5, steps=2, discount=0.9)
    states = [path[: len(actions)] for path, actions in zip(data.states, data.actions, strict=True)]
    fit = fastirl.fit(model, Demonstrations(states, data.actions, terminated=data.terminated))
    assert (abs(fit.theta - list(THETA.values())) < 2.5 * fit.se).all()


def test_zero_discount_is_a_logit_without_final_states():
    model = ModelFree(lambda s, a: s * a, actions=[0, 1], discount=0)
    fit = fastirl.fit(model, Demonstrations([[[2.0]]] * 40, [[1]] * 30 + [[0]] * 10))
    assert_allclose(fit.theta, np.log(3) / 2)


def test_separated_choices_are_unbounded():
    _, data, _ = simulate_chain()
    model = ModelFree(lambda s, a: s[:, 1:] * a, actions=[0, 1], discount=0)
    with pytest.warns(FitWarning, match="No finite estimate"):
        fastirl.fit(model, Demonstrations(data.states, 1 * (data.states[:, :-1, 1] > 0)))
