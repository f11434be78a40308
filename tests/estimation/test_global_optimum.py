"""Fits whose likelihood has several local maxima."""

import numpy as np
import pytest
from scipy import sparse

import fastirl
from fastirl import Demonstrations, Tabular
from fastirl.estimation.screening import StartScreen

BIMODAL_SUCCESSORS = [[0, 1, 1], [2, 1, 2], [2, 2, 2]]
BIMODAL_FEATURE = [[-0.6018, 0.09, 1.1677], [-0.6116, -1.5928, 0.0921], [0, 0, 0]]


def build_single_decisions(counts):
    """Return one episode for each state-action pair, weighted by `counts`, (S, A)."""
    states, actions = np.indices(counts.shape).reshape(2, -1, 1)
    return Demonstrations(states, actions, weights=counts.ravel())


def draw_four_state_problem():
    """Return successors, a feature and counts with maxima at -0.5181 (global) and 0.5134."""
    rng = np.random.default_rng(234)
    successors, feature = rng.integers(4, size=(4, 2)), rng.normal(size=(4, 2)).round(1)
    counts = (rng.dirichlet(np.full(8, 0.5)) * 3000).round() + 1
    return successors, feature, counts.reshape(4, 2)


@pytest.mark.parametrize("scale", [1e-3, 1, 9, 1e6])
def test_global_optimum_does_not_depend_on_scale_of_weights(scale):
    # At the local maximum 0.0323, the Hessian is 0.98 times the information.
    model = Tabular(BIMODAL_SUCCESSORS, {"x": BIMODAL_FEATURE}, terminal=[2], discount=0.9999)
    weights = scale * np.array([9, 5, 1, 105])
    data = Demonstrations([[0], [0], [0], [1]], [[0], [1], [2], [1]], weights=weights)
    assert fastirl.fit(model, data).theta["x"] == pytest.approx(-0.5754, abs=1e-3)


def test_fit_finds_global_optimum_of_opposite_sign():
    successors, feature, counts = draw_four_state_problem()
    model = Tabular(successors, {"x": feature}, discount=0.95)
    fit = fastirl.fit(model, build_single_decisions(counts))
    assert fit.theta["x"] == pytest.approx(-0.5181, abs=1e-3)
    assert fit.log_likelihood == pytest.approx(-612.463, abs=1e-2)


@pytest.mark.parametrize("options", [{}, {"penalty": 1e-9}, {"radius": 50}])
def test_matrix_free_fit_finds_global_optimum(options):
    """The four-state model is joined by 120 absorbing states with one action feature each."""
    successors, feature, counts = draw_four_state_problem()
    extra_states = np.arange(4, 124)
    features = np.zeros((124, 2, 121))
    features[:4, :, 0], features[extra_states, 0, extra_states - 3] = feature, 1
    successors = np.vstack([successors, np.column_stack([extra_states, extra_states])])
    model = Tabular(successors, sparse.csr_array(features.reshape(248, 121)), discount=0.95)
    data = build_single_decisions(np.vstack([counts, np.tile([30, 10], (120, 1))]))
    fit = fastirl.fit(model, data, **options)
    assert fit.estimate.solver_result.is_matrix_free
    assert fit.theta.to_numpy() == pytest.approx([-0.5181, *[np.log(3)] * 120], abs=1e-3)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_correctly_specified_fit_evaluates_no_other_start(scale, monkeypatch):
    monkeypatch.delattr("fastirl.estimation.restarts.StartScreen")
    successors, feature, _ = draw_four_state_problem()
    model = Tabular(successors, {"x": feature}, discount=0.95)
    counts = scale * 100 * np.asarray(model.solve([0.3]).policy).reshape(4, 2)
    fit = fastirl.fit(model, build_single_decisions(counts))
    assert fit.estimate.restart_names == ()
    assert fit.theta["x"] == pytest.approx(0.3)


def test_small_correctly_specified_fit_screens_only_five_multiples(monkeypatch):
    points, compute_value = [], StartScreen._compute_value

    def record_point(screen, z):
        points.append(z)
        return compute_value(screen, z)

    monkeypatch.setattr(StartScreen, "_compute_value", record_point)
    successors, feature, _ = draw_four_state_problem()
    model = Tabular(successors, {"x": feature}, discount=0.95)
    noise = np.outer([2, -2, 1, -1], [1, -1])
    counts = np.rint(40 * np.asarray(model.solve([0.3]).policy).reshape(4, 2)) + noise
    assert fastirl.fit(model, build_single_decisions(counts)).estimate.restart_names == ()
    assert len(points) == 5


def test_pool_with_a_monte_carlo_loss_finds_global_optimum():
    model = Tabular(BIMODAL_SUCCESSORS, {"x": BIMODAL_FEATURE}, terminal=[2], discount=0.9999)
    data = Demonstrations([[0], [0], [0], [1]], [[0], [1], [2], [1]], weights=[9, 5, 1, 105])
    coin = fastirl.Sampled({"heads": [0, 1] * 500})
    tosses = coin.demonstrations({"heads": [1, 0]}, weights=[10, 10])
    fit = fastirl.fit(fastirl.Pooled([model, coin]), [data, tosses])
    assert fit.theta["x"] == pytest.approx(-0.5754, abs=1e-3)
