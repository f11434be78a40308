"""Wald and likelihood-ratio tests."""

import numpy as np
import pytest
from scipy import stats
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    make_waiting_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl.experiments.common import build_gridworld_problem

DATA = simulate_corridor_episodes(60, 8)


def fit_corridor(features=None, data=DATA, offset=None, **options):
    transitions, default_features = make_corridor_arrays()
    model = fastirl.Tabular(transitions, features or default_features, horizon=8, offset=offset)
    return fastirl.fit(model, data, **options)


def test_wald_and_likelihood_ratio_match_bernoulli_closed_forms():
    data = make_one_step_episodes([0, 0], [0, 1], weights=[30, 10])
    fit = fastirl.fit(make_one_step_model([[[1], [0]]]), data, errors="hessian")
    wald, likelihood_ratio = fit.wald_test("x0 = 0"), fit.likelihood_ratio_test("x0 = 0")
    assert_allclose(wald.statistic, np.log(3) ** 2 * 40 * 0.75 * 0.25)
    assert_allclose(likelihood_ratio.statistic, 2 * (30 * np.log(1.5) + 10 * np.log(0.5)))
    assert_allclose(
        [wald.p_value, likelihood_ratio.p_value],
        stats.chi2.sf([wald.statistic, likelihood_ratio.statistic], 1),
    )


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_wald_matches_t_test_and_hotelling_test(method):
    fit = fit_corridor(method=method)
    assert_allclose(
        fit.wald_test("middle").p_value, 2 * stats.t.sf(abs(fit.theta / fit.se)["middle"], 59)
    )
    statistic = fit.theta @ np.linalg.solve(fit.cov, fit.theta)
    assert_allclose(
        fit.wald_test("position, middle, right").p_value,
        stats.f.sf(statistic * 57 / (3 * 59), 3, 57),
    )


def test_restriction_formats_are_equivalent():
    fit = fit_corridor()
    formats = (
        "position = 1, middle = -0.5",
        ["2 * position = 2", "`middle` + position = 0.5"],
        {"position": 1, "middle": -0.5},
        "position == -2 * middle = 10e-1",
        {"position - middle": 1.5, "middle": -0.5},
        ([[1, 0, 0], [0, 1, 0]], [1, -0.5]),
    )
    for run_test in (fit.wald_test, fit.likelihood_ratio_test):
        assert_allclose(
            [run_test(restrictions).p_value for restrictions in formats],
            np.full(6, run_test(formats[0]).p_value),
            1e-7,
        )
    assert "position = 1, middle = -0.5" in str(fit.wald_test(formats[2]))


def test_likelihood_ratio_matches_restricted_model():
    full_fit, features = fit_corridor(errors="hessian"), make_corridor_arrays()[1]
    merged_features = {"combined": features["position"] + 2 * features["middle"]}
    restricted_fit = fit_corridor(merged_features, offset=0.3 * features["right"])
    result = full_fit.likelihood_ratio_test("middle = 2 * position, right = 0.3")
    assert_allclose(
        result.statistic, 2 * (full_fit.log_likelihood - restricted_fit.log_likelihood), 1e-7
    )
    assert_allclose(result.p_value, stats.chi2.sf(result.statistic, 2))


def test_type_i_error_is_nominal_under_misspecification():
    problem = build_gridworld_problem(is_well_specified=False)
    restrictions, p_values = (np.eye(4)[:2], problem.population_fit.theta.to_numpy()[:2]), []
    for seed in range(1000):
        data = fastirl.theory.simulate(problem.model, problem.expert, 100, seed=seed)
        fit = fastirl.fit(problem.model, data)
        p_values.append(
            [fit.wald_test(restrictions).p_value, fit.likelihood_ratio_test(restrictions).p_value]
        )
    assert np.mean(np.array(p_values) < 0.05, axis=0) == pytest.approx([0.05, 0.05], abs=0.015)


def test_likelihood_ratio_is_invariant_to_duplicates_within_clusters():
    duplicates = DATA.states.repeat(4, 0), DATA.actions.repeat(4, 0)
    clustered = fastirl.Demonstrations(*duplicates, clusters=np.arange(60).repeat(4))
    expected, actual = (
        fit_corridor(data=data).likelihood_ratio_test("middle, right") for data in (DATA, clustered)
    )
    assert_allclose(
        [actual.statistic, actual.p_value], [4 * expected.statistic, expected.p_value], 1e-6
    )


def test_restrictions_must_be_identified():
    features = make_corridor_arrays()[1]
    fit, full_rank_fit = fit_corridor(features | {"duplicate": features["middle"]}), fit_corridor()
    for name in ("wald_test", "likelihood_ratio_test"):
        assert_allclose(
            getattr(fit, name)("middle + duplicate").p_value,
            getattr(full_rank_fit, name)("middle").p_value,
            1e-6,
        )
        with assert_input_error("duplicate = 0", "do not identify"):
            getattr(fit, name)("duplicate")


def test_likelihood_ratio_supports_unbounded_fit():
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(
            make_one_step_model([[[1], [0]]]), make_one_step_episodes([0] * 8, [0] * 8)
        )
    assert_allclose(fit.likelihood_ratio_test("x0").statistic, 16 * np.log(2), 1e-6)
    with assert_input_error("no finite estimate", "likelihood-ratio"):
        fit.wald_test("x0")


def test_likelihood_ratio_p_value_is_zero_for_infeasible_restriction():
    fit = fastirl.fit(make_waiting_model(), make_waiting_episodes(0, 1, 3, 2, 0, 1, 4, 1))
    assert fit.likelihood_ratio_test("wait = 1").p_value == 0


@pytest.mark.parametrize(
    ("restrictions", "message"),
    [
        ("midle = 0", "'midle' is not a feature. The nearest is 'middle'"),
        ("middle * right = 0", "could not be read"),
        ("middle = ", "could not be read"),
        ("middle >= 0", "could not be read"),
        ("middle / 0", "could not be read"),
        ("exp(middle) = 1", "could not be read"),
        ("middle = 0, middle = 1", "contradicts"),
        ("", "at least one"),
        (None, "NoneType"),
        ({"middle": np.nan}, "finite"),
        (([[1, 0]], [0]), "each of the 3 features"),
    ],
)
def test_invalid_restrictions_raise_input_error(restrictions, message):
    with assert_input_error(message):
        fit_corridor().wald_test(restrictions)


@pytest.mark.parametrize("options", [{"method": "minmax"}, {"penalty": 0.1}, {"radius": 0.01}])
def test_likelihood_ratio_requires_unregularized_mle(options):
    with assert_input_error("unregularized maxima", "Wald"):
        fit_corridor(**options).likelihood_ratio_test("middle")
