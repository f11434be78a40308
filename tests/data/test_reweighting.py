"""`Demonstrations.reweighted` follows the constructor's rule for the type of the weights."""

import numpy as np
import pytest
from small_models import assert_allclose, assert_input_error, make_one_step_episodes

import fastirl
from fastirl import Demonstrations, Pooled, PooledDemonstrations

MODEL = fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, horizon=1, start=[1])
ACTIONS = np.random.default_rng(0).integers(2, size=40)
INTEGER_WEIGHTS = np.arange(40) % 4
OPTIONS = [
    {"weights": None},
    {"weights": INTEGER_WEIGHTS},
    {"weights": 100.5 * INTEGER_WEIGHTS},
    {"weights": INTEGER_WEIGHTS, "weight_type": "sampling"},
    {"weights": 0.5 * INTEGER_WEIGHTS, "weight_type": "frequency"},
]


def build_demonstrations(**options):
    return make_one_step_episodes(np.zeros(40, int), ACTIONS, **options)


@pytest.mark.parametrize("initial_options", OPTIONS[:3])
@pytest.mark.parametrize("options", OPTIONS)
def test_reweighted_matches_constructor(initial_options, options):
    original = build_demonstrations(**initial_options)
    actual, expected = original.reweighted(**options), build_demonstrations(**options)
    assert (actual.weight_type, actual.weight_scale) == (
        expected.weight_type,
        expected.weight_scale,
    )
    assert_allclose(actual.weights, expected.weights)
    assert_allclose(original.given_weights, build_demonstrations(**initial_options).given_weights)


@pytest.mark.parametrize("initial_options", OPTIONS[:3])
@pytest.mark.parametrize("options", OPTIONS[1:])
def test_reweighted_pool_matches_single_set_after_loading(initial_options, options, tmp_path):
    pooled = PooledDemonstrations([build_demonstrations(**initial_options)] * 2)
    weights = np.append(options["weights"], np.zeros(40))
    fit = fastirl.fit(Pooled([MODEL] * 2), pooled.reweighted(**options | {"weights": weights}))
    fit.save(tmp_path / "pool.fit")
    loaded = fastirl.load(tmp_path / "pool.fit")
    expected = fastirl.fit(MODEL, build_demonstrations(**options))
    for demonstrations in (fit.demonstrations, loaded.demonstrations):
        assert (
            demonstrations.weight_type
            == demonstrations.sets[0].weight_type
            == expected.demonstrations.weight_type
        )
        assert_allclose(demonstrations.given_weights, weights)
        assert_allclose(fastirl.fit(fit.model, demonstrations).se, expected.se)


def test_reweighted_population_keeps_expected_counts():
    population = Demonstrations.from_policy(MODEL, [[0.75, 0.25]])
    assert_allclose(population.reweighted([0.4, 0.6]).weights, np.array([0.4, 0.6]))


def test_reweighted_validates_arguments():
    with assert_input_error("episode 0, the weight is -1"):
        build_demonstrations().reweighted(INTEGER_WEIGHTS - 1)
    with assert_input_error("weight_type must be one of"):
        build_demonstrations().reweighted(INTEGER_WEIGHTS, weight_type="survey")
