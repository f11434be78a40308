"""Matrix-free fits, checked against enumeration and against fits with dense Hessians."""

import tracemalloc
import warnings

import numpy as np
import pytest
from enumeration import generate_sampled_problems
from hypothesis import given
from scipy import sparse
from small_models import (
    assert_allclose,
    assert_input_error,
    make_high_dimensional_problem,
    make_random_transitions,
)

import fastirl
from fastirl.mdp.solver import InMemoryPolicySolution

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


def fit_with_both_solvers(monkeypatch, model, data, **options):
    """Return the matrix-free fit and the dense fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fastirl.FitWarning)
        matrix_free_fit = fastirl.fit(model, data, **options)
        monkeypatch.setattr("fastirl.models.tabular.fitting.loss.MAX_DENSE_PARAMETERS", np.inf)
        dense_fit = fastirl.fit(model, data, **options)
    assert matrix_free_fit.estimate.solver_result.is_matrix_free
    assert not dense_fit.estimate.solver_result.is_matrix_free
    return matrix_free_fit, dense_fit


@parametrize_methods
@given(generate_sampled_problems(4))
def test_hessian_vector_product_matches_enumeration(method, sampled):
    problem, sample = sampled
    loss = problem.build_model().build_loss(sample.to_demonstrations(), method)
    vector = np.cos(np.arange(len(problem.theta)) + 1.0)
    product = loss.evaluate(problem.theta).get_curvature_operator("hessian").matvec(vector)
    assert_allclose(
        product, problem.compute_loss(problem.theta, sample, method).hessian @ vector, 1e-8
    )


@pytest.mark.parametrize("options", [{"horizon": 15}, {"discount": 0.9}])
def test_hessian_from_matvec_matches_outer_product_sum(monkeypatch, options):
    features = np.random.default_rng(1).normal(size=(120, 4, 43))
    model, theta, data = make_high_dimensional_problem(features, scale=0.1, **options)
    hessians = []
    for is_cheaper in (True, False):
        monkeypatch.setattr(
            InMemoryPolicySolution, "_is_matvec_cheaper", lambda *_, result=is_cheaper: result
        )
        hessians.append(model.build_loss(data, "mle").evaluate(theta).hessian)
    assert_allclose(*hessians)


@parametrize_methods
@pytest.mark.parametrize(
    "options", [{"horizon": 15}, {"discount": 0.95}, {"discount": 0.95, "terminal": [0]}]
)
@pytest.mark.parametrize("fit_options", [{}, {"penalty": 0.01}, {"radius": 2.0}])
def test_matrix_free_fit_matches_dense_with_state_indicators(
    monkeypatch, method, options, fit_options
):
    features = np.eye(120)[:, len(options.get("terminal", [])) :]
    model, _, data = make_high_dimensional_problem(features, **options)
    matrix_free_fit, dense_fit = fit_with_both_solvers(
        monkeypatch, model, data, method=method, **fit_options
    )
    assert (
        matrix_free_fit.status
        == dense_fit.status
        == ("boundary" if "radius" in fit_options else "converged")
    )
    assert_allclose(matrix_free_fit.theta, dense_fit.theta, 1e-5)
    assert_allclose(matrix_free_fit.log_likelihood, dense_fit.log_likelihood, 1e-7)
    assert_allclose(matrix_free_fit.uncertainty.covariance, dense_fit.uncertainty.covariance, 1e-6)


@parametrize_methods
@pytest.mark.parametrize("fit_options", [{}, {"penalty": 0.01}])
@pytest.mark.parametrize("redundancy", ["copies", "shaping"])
def test_matrix_free_null_space_matches_dense(monkeypatch, method, fit_options, redundancy):
    rng = np.random.default_rng(2)
    features = rng.normal(size=(120, 4, 110)) * np.geomspace(0.1, 10, 110)
    features[..., 0], features[..., 1] = 0.0, 3.0
    features[..., 2] = 100 * features[..., 50] - features[..., 60]
    if redundancy == "shaping":  # the Min-Max loss is linear in these directions
        transitions, potentials = (
            make_random_transitions(120, 4, np.random.default_rng(0)),
            rng.normal(size=(120, 3)),
        )
        shaping = potentials[:, None] - 0.9 * (transitions @ potentials).reshape(120, 4, 3)
        features[..., 3:6] = shaping + features[..., 70:73]
    model, _, data = make_high_dimensional_problem(features, scale=0.01, discount=0.9)
    matrix_free_fit, dense_fit = fit_with_both_solvers(
        monkeypatch, model, data, method=method, **fit_options
    )
    assert matrix_free_fit.identification.rank == 107 - 3 * (redundancy == "shaping")
    assert_allclose(matrix_free_fit.theta, dense_fit.theta, 1e-5)


@parametrize_methods
def test_unvisited_states_have_no_finite_estimate(method):
    model, theta, _ = make_high_dimensional_problem(np.eye(120), outcomes=1)
    theta[[5, 17]] = -40.0
    start = np.where(theta > -40, 1 / 118, 0.0)
    data = model.changed(start=start).solve(theta).simulate(3000, seed=0)
    with pytest.warns(fastirl.FitWarning, match="No finite estimate exists for x5, x17:"):
        fit = fastirl.fit(model, data, method=method)
    assert fit.estimate.solver_result.is_matrix_free and fit.status == "unbounded"
    assert fit.identification.divergent_directions.shape[1] == 2
    allowed = np.ones((15, 120, 4), bool)
    allowed[:-1] = ~np.isin(model.dynamics.transitions.columns, [5, 17]).reshape(120, 4)
    restricted_fit = fastirl.fit(model.changed(allowed=allowed), data, method=method)
    assert fit.log_likelihood == pytest.approx(restricted_fit.log_likelihood, abs=1e-4)


def test_transition_noise_makes_minmax_unbounded():
    model, _, data = make_high_dimensional_problem(np.eye(120), episodes=15)
    with pytest.warns(fastirl.FitWarning, match="sampling noise"):
        fit = fastirl.fit(model, data, method="minmax")
    assert fit.estimate.solver_result.is_matrix_free and fit.status == "unbounded"
    assert np.isinf(fit.se).all()


def test_matrix_free_fit_finds_feasible_start(monkeypatch):
    features = np.eye(120)[:, 10:]
    rng = np.random.default_rng(0)
    model = fastirl.Tabular(make_random_transitions(120, 4, rng), features, terminal=np.arange(10))
    start = np.repeat([0, 1 / 110], [10, 110])
    data = model.changed(start=start).solve(rng.normal(-1.6, 0.2, 110)).simulate(4000, seed=0)
    matrix_free_fit, dense_fit = fit_with_both_solvers(monkeypatch, model, data)
    assert_allclose(matrix_free_fit.theta, dense_fit.theta, 1e-5)


@parametrize_methods
def test_pool_with_high_dimensional_member_is_matrix_free(monkeypatch, method):
    features = np.random.default_rng(4).normal(size=(30, 4, 3))
    problems = [
        make_high_dimensional_problem(np.eye(120)),
        make_high_dimensional_problem(np.eye(120), seed=1),
        make_high_dimensional_problem(features, state_count=30),
    ]
    models, _, samples = zip(*problems, strict=True)
    matrix_free_fit, dense_fit = fit_with_both_solvers(
        monkeypatch, fastirl.Pooled(models), samples, method=method
    )
    assert_allclose(matrix_free_fit.theta, dense_fit.theta, 1e-5)
    assert_allclose(matrix_free_fit.se, dense_fit.se, 1e-5)


def test_matrix_free_bootstrap_detects_unidentified_coefficients(monkeypatch):
    features = np.random.default_rng(5).normal(size=(120, 4, 104))
    features[..., 0], features[..., 1] = 0.0, 2 * features[..., 2]
    model, _, data = make_high_dimensional_problem(features, scale=0.03, episodes=500)
    errors = fastirl.fit(model, data, errors="bootstrap", draws=5).se
    monkeypatch.setattr("fastirl.models.tabular.fitting.loss.MAX_DENSE_PARAMETERS", np.inf)
    assert_allclose(errors, fastirl.fit(model, data, errors="bootstrap", draws=5).se, 1e-6)
    assert np.isinf(errors).tolist() == [True] * 3 + [False] * 101


def test_matrix_free_fit_allocates_no_square_matrix():
    model, theta, data = make_high_dimensional_problem(
        sparse.eye_array(3000).tocsr(), state_count=3000, episodes=5000
    )
    fastirl.fit(model, data, penalty=1e-3)
    tracemalloc.start()
    fit = fastirl.fit(model, data, penalty=1e-3)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 3000**2 / 4
    assert np.corrcoef(fit.theta, theta)[0, 1] > 0.5
    gradient = model.build_loss(data, "mle").evaluate(fit.theta.to_numpy()).gradient
    assert_allclose(gradient, -1e-3 * 5000 * fit.theta.to_numpy(), 1e-4)


def test_robust_errors_without_leverage_are_floored_sandwich(monkeypatch):
    model, _, data = make_high_dimensional_problem(
        np.random.default_rng(3).normal(size=(120, 110)), scale=0.03
    )
    fits = {kind: fastirl.fit(model, data, errors=kind) for kind in ("robust", "sandwich")}
    monkeypatch.setattr("fastirl.inference.covariance._MAX_LEVERAGE_ELEMENTS", 0)
    assert "never below" in fits["robust"].uncertainty.description
    assert 1 <= (ratios := fits["robust"].se / fits["sandwich"].se).min() <= ratios.max() < 1.15


@parametrize_methods
def test_scores_are_invariant_to_feature_blocking(monkeypatch, method):
    model, _, data = make_high_dimensional_problem(np.eye(120)[:, 1:])
    expected = fastirl.fit(model, data, method=method, errors="sandwich").se
    monkeypatch.setattr("fastirl.models.tabular.scores.scorer._MAX_SUCCESSOR_FEATURE_ENTRIES", 0)
    assert_allclose(fastirl.fit(model, data, method=method, errors="sandwich").se, expected)


def test_matrix_free_fit_resumes_and_round_trips(tmp_path):
    model, _, data = make_high_dimensional_problem(np.eye(120))
    fit = fastirl.fit(model, data, checkpoint=tmp_path / "checkpoint")
    resumed = fastirl.fit(model, data, checkpoint=tmp_path / "checkpoint")
    assert len(resumed.estimate.objective_values) == 1
    assert_allclose(resumed.theta, fit.theta)
    fit.save(tmp_path / "fit")
    assert_allclose(fastirl.load(tmp_path / "fit").combinations, fit.combinations)


def append_to_state_indicators(column, state_count=120):
    """Return one indicator feature per state, followed by the (S, A) feature `column`."""
    indicators = np.broadcast_to(np.eye(state_count)[:, None], (state_count, 4, state_count))
    return np.dstack([indicators, column])


@pytest.mark.parametrize("feature_offset", [1e6, 1e8])
def test_large_feature_offset_preserves_estimate(feature_offset):
    column = np.random.default_rng(0).normal(size=(120, 4))
    options = {"discount": 0.95, "terminal": [0], "episodes": 600}
    model, _, data = make_high_dimensional_problem(
        append_to_state_indicators(column)[..., 1:], **options
    )
    expected = fastirl.fit(model, data)
    actual = fastirl.fit(
        model.changed(features=append_to_state_indicators(column + feature_offset)[..., 1:]), data
    )
    assert actual.status == "converged"
    assert_allclose(actual.theta.iloc[-1], expected.theta.iloc[-1], 1e-5)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


@pytest.mark.parametrize("outlier", [1e7, 1e10])
def test_avoided_outlier_matches_disallowed_action(outlier):
    column, allowed = np.random.default_rng(0).normal(size=(120, 4)), np.ones((120, 4), bool)
    allowed[3, 1] = False
    restricted_model, theta, data = make_high_dimensional_problem(
        append_to_state_indicators(column), episodes=600, horizon=15, allowed=allowed
    )
    column[3, 1] = -outlier * np.sign(theta[-1])
    fit = fastirl.fit(
        make_high_dimensional_problem(append_to_state_indicators(column), scale=0, episodes=1)[0],
        data,
    )
    assert fit.status == "converged"
    assert_allclose(fit.theta, fastirl.fit(restricted_model, data).theta, 1e-4)


def test_fit_is_invariant_to_unreachable_outlier():
    rng = np.random.default_rng(0)
    successors, column = rng.integers(120, size=(121, 4)), rng.normal(size=(121, 4))
    start = np.append(np.full(120, 1 / 120), 0)
    model = fastirl.Tabular(
        successors, append_to_state_indicators(column, 121), horizon=15, start=start
    )
    data = model.solve(rng.normal(0, 0.3, 122)).simulate(2000, seed=0)
    column[120] = 1e14
    outlier_fit = fastirl.fit(
        model.changed(features=append_to_state_indicators(column, 121)), data, penalty=1e-3
    )
    assert_allclose(outlier_fit.theta, fastirl.fit(model, data, penalty=1e-3).theta, 1e-6)


@pytest.mark.filterwarnings("ignore::fastirl.FitWarning")
def test_divergence_is_detected_after_resuming(tmp_path):
    model, theta, _ = make_high_dimensional_problem(np.eye(120), outcomes=1)
    theta[[5, 17]] = -40.0
    start = np.where(theta > -40, 1 / 118, 0.0)
    data = model.changed(start=start).solve(theta).simulate(3000, seed=0)
    for _ in range(3):
        assert fastirl.fit(model, data, checkpoint=tmp_path / "checkpoint").status == "unbounded"
    constrained_fit = fastirl.fit(model, data, radius=100.0)
    assert constrained_fit.status == "boundary"
    assert_allclose(np.linalg.norm(constrained_fit.theta), 100.0)


def test_small_radius_estimate_follows_negative_gradient():
    model, _, data = make_high_dimensional_problem(np.eye(120), episodes=600)
    gradient = model.build_loss(data, "mle").evaluate(np.zeros(120)).gradient
    assert_allclose(
        fastirl.fit(model, data, radius=1e-6).theta / 1e-6,
        -gradient / np.linalg.norm(gradient),
        1e-5,
    )


def test_radius_without_feasible_theta_is_rejected():
    transitions = make_random_transitions(120, 4, np.random.default_rng(0))
    start = np.repeat([0, 1 / 110], [10, 110])
    model = fastirl.Tabular(transitions, np.eye(120)[:, 10:], terminal=np.arange(10), start=start)
    data = model.solve(np.full(110, -1.6)).simulate(300, seed=0)
    with assert_input_error("No theta within `radius`"):
        fastirl.fit(model, data, radius=1.0)


def test_estimate_is_invariant_to_small_weights():
    model, _, data = make_high_dimensional_problem(np.eye(120), episodes=600)
    downweighted = data.with_weights(np.full(600, 1e-12))
    assert_allclose(fastirl.fit(model, downweighted).theta, fastirl.fit(model, data).theta, 1e-4)


def test_nearly_collinear_features_are_identified():
    features = np.random.default_rng(3).normal(size=(120, 4, 102))
    model, _, data = make_high_dimensional_problem(features, scale=0.03, episodes=500)
    expected = fastirl.fit(model, data)
    features[..., 0] = features[..., 1] + 1e-7 * features[..., 0]
    fit = fastirl.fit(model.changed(features=features), data)
    assert fit.status == "converged"
    assert_allclose(1e-7 * fit.theta.iloc[0], expected.theta.iloc[0], 1e-5)


@pytest.mark.parametrize(("feature_scale", "penalty"), [(1.0, 1e-8), (1e3, 0.01)])
def test_small_penalty_gives_minimum_norm_estimate(feature_scale, penalty):
    model, _, data = make_high_dimensional_problem(
        feature_scale * np.eye(120), scale=0.4 / feature_scale, episodes=600
    )
    assert_allclose(
        feature_scale * fastirl.fit(model, data, penalty=penalty).theta.sum(), 0.0, 1e-6
    )
