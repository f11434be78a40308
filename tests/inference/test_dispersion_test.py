"""The test of whether coefficients vary between people."""

import numpy as np
import pytest
from mixture_models import fit_machines, make_machine_model
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations

MODEL = make_machine_model(start=np.full(6, 1 / 6))
SOLUTION = MODEL.solve([-2.0, -0.5])


def test_type_one_error_is_near_nominal():
    samples = (SOLUTION.simulate(100, seed=seed, steps=10) for seed in range(600))
    p_values = np.array([fastirl.fit(MODEL, data).dispersion.p_value for data in samples])
    assert 0.035 <= np.mean(p_values < 0.05) <= 0.065


@pytest.mark.parametrize("options", [{}, {"penalty": 0.1}, {"method": "minmax"}])
def test_summary_reports_hidden_types_under_any_estimator(options):
    data = fit_machines().demonstrations
    fit = fastirl.fit(MODEL, data, **options)
    assert fit.dispersion.statistic > 8
    assert_allclose(fit.dispersion.statistic, fastirl.fit(MODEL, data).dispersion.statistic, 1e-4)
    assert "The coefficients vary between episodes" in fit.summary()


def test_frequencies_equal_repeated_episodes():
    data, counts = SOLUTION.simulate(60, seed=0, steps=10), np.arange(60) % 3
    repeated = Demonstrations(data.states.repeat(counts, 0), data.actions.repeat(counts, 0))
    weighted, expected = (
        fastirl.fit(MODEL, x).dispersion for x in (data.reweighted(counts), repeated)
    )
    assert_allclose(weighted.statistic, expected.statistic, 1e-6)


def test_cluster_of_pieces_equals_whole_episode():
    data = SOLUTION.simulate(60, seed=0, steps=8)
    states, actions = data.states[:, :-1].reshape(-1, 2), data.actions.reshape(-1, 2)
    pieces = Demonstrations(states, actions, clusters=np.arange(240) // 4)
    actual, expected = (fastirl.fit(MODEL, x).dispersion for x in (pieces, data))
    assert_allclose(actual.statistic, expected.statistic, 1e-6)


def test_single_decisions_are_not_tested():
    dispersion = fastirl.fit(MODEL, SOLUTION.simulate(200, seed=0, steps=1)).dispersion
    assert np.isnan(dispersion.p_value) and "more than one decision" in str(dispersion)


def test_statistic_is_centered_when_choices_end_episodes():
    features = {"stop": [[0, 1], [0, 0]]}
    model = fastirl.Tabular([[0, 1], [1, 1]], features, discount=0.5, terminal=[1], start=[1, 0])
    samples = (model.solve([-1.5]).simulate(2000, seed=seed) for seed in range(16))
    assert abs(np.mean([fastirl.fit(model, data).dispersion.statistic for data in samples])) < 0.75


def test_mixture_is_tested_within_types():
    fit = fit_machines()
    assert abs(fit.dispersion.statistic) < 2.5
    assert "between episodes of the same type" in " ".join(fit.summary().split())
    three_types = fastirl.Mixture(MODEL, 3, vary="replace").solve([-0.5, -2.5, -5, -0.5, 0, 0])
    data = three_types.simulate(300, seed=0, steps=30)
    assert fastirl.fit(fit.model, data, starts=2).dispersion.statistic > 4


def test_model_free_rejection_does_not_suggest_latent_types():
    rng = np.random.default_rng(0)
    actions = rng.random((100, 20)) < rng.choice([0.2, 0.8], (100, 1))
    data = fastirl.Demonstrations(rng.normal(size=(100, 20, 1)), actions.astype(int))
    model = fastirl.ModelFree(lambda _, action: {"act": action[:, 0]}, actions=[0, 1], discount=0)
    assert str(fastirl.fit(model, data).dispersion).endswith("them to the features.")
