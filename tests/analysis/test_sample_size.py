"""Sample-size planning with `plan`."""

import numpy as np
import pytest
from corridor_models import MISSPECIFIED_POLICY, make_corridor_model
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import chi2
from small_models import (
    CORRIDOR_THETA,
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    simulate_corridor_episodes,
)
from trajectory_distributions import (
    UNDISCOUNTED_KINDS,
    enumerate_population,
    generate_cases,
    make_random_policy,
)

import fastirl
from fastirl import Demonstrations, theory

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


def test_plan_matches_chi_squared_closed_form_when_well_specified():
    model = make_corridor_model(temperature=0.6)
    data = Demonstrations.from_policy(model, CORRIDOR_THETA)
    mle_fit, minmax_fit = (fastirl.fit(model, data, method=method) for method in ("mle", "minmax"))
    assert fastirl.plan(mle_fit, excess_kl=1e-3).episodes == 1500
    quantile_plan = fastirl.plan(mle_fit, excess_kl=1e-3, confidence=0.9)
    assert quantile_plan.episodes == np.ceil(chi2.ppf(0.9, 3) / 2e-3)
    dimension = theory.effective_dimension(model, CORRIDOR_THETA).total
    assert fastirl.plan(minmax_fit, excess_kl=1e-3).episodes == np.ceil(dimension / 0.6 / 2e-3)


@parametrize_methods
@pytest.mark.parametrize("radius", [None, 0.05])
@settings(max_examples=10)
@given(case=generate_cases(UNDISCOUNTED_KINDS), is_start_known=st.booleans())
def test_plan_from_population_data_is_large_sample_limit(method, radius, case, is_start_known):
    problem, rng = case
    expert, model = make_random_policy(problem, rng), problem.build_model()
    assume(np.linalg.eigvalsh(model.solve(problem.theta).hessian)[0] > 1e-2)
    all_episodes = enumerate_population(problem, expert).to_demonstrations()
    fitted_model = model if is_start_known else problem.build_model(start=None)
    fits = (
        fastirl.fit(fitted_model, data, method=method, radius=radius, errors="sandwich")
        for data in (
            Demonstrations.from_policy(model, expert),
            all_episodes.with_weights(1e9 * all_episodes.weights),
        )
    )
    actual, expected = (fastirl.plan(fit, excess_kl=1).weights for fit in fits)
    assert_allclose(actual, expected, 1e-6)


@parametrize_methods
@pytest.mark.parametrize("radius", [None, 0.3])
def test_plan_achieves_target_excess_kl_in_simulation(method, radius):
    model, options = make_corridor_model(horizon=4), {"method": method, "radius": radius}
    expert = theory.optimise(model, CORRIDOR_THETA).policy * 0.8 + 0.2 * MISSPECIFIED_POLICY
    pilot_fit = fastirl.fit(model, theory.simulate(model, expert, 100_000, seed=0), **options)
    episode_count = fastirl.plan(pilot_fit, excess_kl=1e-3).episodes
    minimizer = theory.population_minimiser(model, expert, radius=radius)
    samples = (theory.simulate(model, expert, episode_count, seed=seed) for seed in range(1, 151))
    fits = [fastirl.fit(model, sample, **options) for sample in samples]
    mean_excess_kl = np.mean([theory.excess_kl(model, expert, fit, best=minimizer) for fit in fits])
    assert 0.75e-3 < mean_excess_kl < 1.3e-3


def test_plan_scales_with_inverse_square_of_standard_error():
    fit = fastirl.fit(make_corridor_model(), simulate_corridor_episodes(100, 6))
    plan = fastirl.plan(fit, se={"middle": fit.se["middle"] / 2})
    assert (plan.episodes, plan.more) == (400, 300)
    assert fastirl.plan(fit, se=fit.se.max() / 3, excess_kl=10).episodes == 900
    assert "not a guarantee" in str(plan)


def test_plan_accepts_standard_errors_in_feature_order():
    fit = fastirl.fit(make_corridor_model(), simulate_corridor_episodes(100, 6))
    assert fastirl.plan(fit, se=fit.se.to_numpy() / [1, 3, 2]).episodes == 900
    with assert_input_error("2 entries"):
        fastirl.plan(fit, se=[0.1, 0.1])


def test_plan_rejects_invalid_targets_and_unsupported_fits():
    model, data = make_corridor_model(), simulate_corridor_episodes(100, 6)
    fit = fastirl.fit(model, data)
    for options, message in [
        ({}, "give `excess_kl`, `se`"),
        ({"se": 0}, "se must be"),
        ({"se": 1e-200}, "No number of episodes"),
        ({"se": {"midle": 1}}, "nearest is 'middle'"),
        ({"se": 1, "confidence": 0.9}, "probability of reaching"),
        ({"excess_kl": 1, "confidence": 1}, "below 1"),
    ]:
        with assert_input_error(message):
            fastirl.plan(fit, **options)
    with assert_input_error("penalty"):
        fastirl.plan(fastirl.fit(model, data, penalty=0.1), excess_kl=0.1)
    with pytest.warns(fastirl.FitWarning):
        unbounded_fit = fastirl.fit(model, Demonstrations([[0]] * 20, [[1]] * 20))
    with assert_input_error("no finite estimate"):
        fastirl.plan(unbounded_fit, se=1)


def test_plan_is_unchanged_by_pooling_a_single_discounted_model():
    model = make_corridor_model(horizon=None, discount=0.7)
    data = simulate_corridor_episodes(100, 30)
    expected = fastirl.plan(fastirl.fit(model, data), excess_kl=1e-3)
    actual = fastirl.plan(fastirl.fit(fastirl.Pooled([model]), [data]), excess_kl=1e-3)
    assert_allclose(actual.weights, expected.weights, 1e-6)


def test_plan_holds_first_stage_variance_from_separate_data_fixed():
    true_solution = make_corridor_model().solve(CORRIDOR_THETA)
    model = fastirl.Tabular.from_demonstrations(
        true_solution.simulate(300, seed=5), make_corridor_arrays()[1], horizon=6
    )
    pilot_fit = fastirl.fit(model, true_solution.simulate(1000, seed=0))
    min_se = fastirl.fit(model, true_solution.simulate(100_000, seed=1)).se["middle"]
    with assert_input_error("other data behind its transitions"):
        fastirl.plan(pilot_fit, se={"middle": min_se / 2})
    episode_count = fastirl.plan(pilot_fit, se={"middle": 1.3 * min_se}).episodes
    actual_se = fastirl.fit(model, true_solution.simulate(episode_count, seed=2)).se["middle"]
    assert actual_se == pytest.approx(1.3 * min_se, rel=0.1)


@pytest.mark.parametrize(
    ("options", "step_count", "method", "cause"),
    [
        ({}, 6, "mle", None),
        ({"terminal": [4], "horizon": None}, None, "mle", None),
        ({"discount": 0.8}, 6, "minmax", None),
        ({"discount": 0.8}, 6, "mle", "does not discount"),
        ({}, 3, "mle", "censored"),
        ({"terminal": [4], "horizon": None}, 3, "minmax", "censored"),
    ],
)
def test_plan_reports_when_it_assumes_correct_specification(options, step_count, method, cause):
    model = make_corridor_model(**options)
    data = theory.simulate(model, MISSPECIFIED_POLICY, 500, seed=0, steps=step_count)
    text = str(fastirl.plan(fastirl.fit(model, data, method=method), excess_kl=1e-3))
    assert (cause in text) if cause else ("in the model" not in text)


@pytest.mark.parametrize("errors", ["robust", "sandwich", "hessian", "bootstrap"])
def test_plan_is_invariant_to_covariance_estimator_and_weight_scale(errors):
    model = make_corridor_model()
    sample = model.solve(CORRIDOR_THETA).simulate(300, seed=0)
    for data in (sample, sample.with_weights(np.full(300, 1 / 300))):
        fit = fastirl.fit(model, data, errors=errors)
        assert fastirl.plan(fit, excess_kl=1e-3).episodes == pytest.approx(1500, rel=0.15)
