"""Frequency weights and sampling weights: parsing, and inference under each type."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from round_trip import assert_round_trip, rewrite_archive
from scipy.special import expit, logit
from small_models import assert_input_error, make_corridor_arrays, simulate_corridor_episodes

import fastirl
from fastirl import Demonstrations

COVARIANCE_ESTIMATORS = ["robust", "sandwich", "hessian", "bhhh", "bootstrap"]
BINARY_MODEL = fastirl.Tabular([[0, 0]], {"taste": [[0, 1]]}, horizon=1, start=[1])
CORRIDOR_MODEL = fastirl.Tabular(*make_corridor_arrays(), horizon=5, start=np.full(5, 0.2))


def build_choice_table(row_count=400, **columns):
    actions = (np.random.default_rng(0).random(row_count) < 0.3).astype(int)
    return pd.DataFrame(
        {"episode": range(row_count), "step": 0, "state": 0, "action": actions, **columns}
    )


def draw_weights(episode_count):
    return 1000 * np.random.default_rng(1).lognormal(0, 0.7, episode_count)


def compute_survey_standard_error(actions, weights):
    """Return the linearization standard error of the logit of a weighted proportion."""
    proportion = np.average(actions, weights=weights)
    return np.linalg.norm(weights * (actions - proportion)) / (
        weights.sum() * proportion * (1 - proportion)
    )


def simulate_corridor(episode_count=200, seed=0, **options):
    simulated = CORRIDOR_MODEL.solve([0.8, -0.6, -0.3]).simulate(episode_count, seed=seed)
    return Demonstrations(simulated.state_sequences, simulated.action_sequences, **options)


def fit_estimated_model(source, **options):
    model = fastirl.Tabular.from_demonstrations(
        source, make_corridor_arrays()[1], discount=0.9, **options
    )
    return fastirl.fit(model, model.demonstrations)


@pytest.mark.parametrize("decimals", [1, 0], ids=["fractional", "integer"])
@pytest.mark.parametrize("name", ["weight", " Weight"])
def test_undeclared_weight_column_is_rejected(tmp_path, decimals, name):
    panel, path = simulate_corridor_episodes(200, 5).to_table(), tmp_path / "panel.csv"
    expected = fit_estimated_model(panel)
    kilograms = np.random.default_rng(0).normal(78, 12, 200).round(decimals)
    panel.assign(**{name: kilograms[panel["episode"]]}).to_csv(path, index=False)
    with assert_input_error('weight="weight"', "weight=False", "panel.csv"):
        fit_estimated_model(path)
    actual = fit_estimated_model(path, weight=False)
    assert_allclose([actual.theta, actual.se], [expected.theta, expected.se], rtol=1e-6)
    assert_allclose(Demonstrations.from_table(path, weight="weight").given_weights, kilograms)


def test_weight_column_named_as_the_state_is_not_ambiguous():
    data = Demonstrations.from_table(build_choice_table(2, weight=[70, 80]), state="weight")
    assert (data.states.tolist(), data.weights.tolist()) == ([[70], [80]], [1, 1])


@pytest.mark.parametrize(
    ("columns", "options", "expected_type"),
    [
        ({"frequency_weight": [1.5, 3]}, {}, "frequency"),
        ({"sampling_weight": [2, 3]}, {}, "sampling"),
        ({"Sampling Weight": [2, 3]}, {"weight": "sampling_weight"}, "sampling"),
        ({"sampling_weight": [2, 3]}, {"weight_type": "frequency"}, "frequency"),
        ({"w": [2, 3]}, {"weight": "w"}, "frequency"),
        ({"w": [2, 3.5]}, {"weight": "w"}, "sampling"),
        ({"w": [2, 3]}, {"weight": "w", "weight_type": "sampling"}, "sampling"),
        ({"w": [2, 3.5]}, {"weight": "w", "weight_type": "frequency"}, "frequency"),
    ],
)
def test_weight_type_is_resolved_and_survives_to_table(tmp_path, columns, options, expected_type):
    table = build_choice_table(2, **columns)
    table.to_parquet(tmp_path / "part.parquet")
    assert Demonstrations.from_parts(tmp_path, **options).weight_type == expected_type
    data = Demonstrations.from_table(table, **options)
    assert data.to_table().columns[-1] == f"{expected_type}_weight"
    for actual in (data, Demonstrations.from_table(data.to_table())):
        assert actual.weight_type == expected_type
        assert_allclose(actual.given_weights, *columns.values())


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"frequency_weight": 2, "sampling_weight": 3}, {}, 'weight="sampling_weight"'),
        ({"weight": 2, "sampling_weight": 3}, {}, 'weight="sampling_weight"'),
        ({"weight": 2}, {"weight_type": "sampling"}, "ambiguous"),
        ({}, {"weight_type": "sampling"}, "no weights are read"),
        ({"frequency_weight": 2}, {"weight_type": "survey"}, "weight_type must be"),
    ],
)
def test_contradictory_weight_options_are_rejected(tmp_path, columns, options, message):
    build_choice_table(2, **columns).to_parquet(path := tmp_path / "part.parquet")
    for reader in (Demonstrations.from_table, Demonstrations.from_parts):
        with assert_input_error(message):
            reader(path, **options)


def test_constructor_rejects_weight_type_without_weights():
    with assert_input_error("without weights"):
        Demonstrations([[0]], [[0]], weight_type="sampling")


@pytest.mark.parametrize("errors", COVARIANCE_ESTIMATORS)
def test_declared_fractional_weights_give_survey_standard_error(errors):
    table, weights = build_choice_table(), draw_weights(400)
    data = Demonstrations.from_table(table.assign(weight=weights), weight="weight")
    fit = fastirl.fit(BINARY_MODEL, data, errors=errors)
    assert_allclose(fit.theta, logit(np.average(table["action"], weights=weights)), atol=1e-5)
    tolerance = {"robust": 0.05, "bootstrap": 0.1}.get(errors, 1e-4)
    assert_allclose(fit.se, compute_survey_standard_error(table["action"], weights), rtol=tolerance)


@pytest.mark.parametrize("errors", COVARIANCE_ESTIMATORS)
@pytest.mark.parametrize("clusters", [None, np.arange(200) // 2], ids=["episodes", "clusters"])
def test_confidence_intervals_are_invariant_to_sampling_weight_scale(errors, clusters):
    expected, *fits = (
        fastirl.fit(
            CORRIDOR_MODEL,
            simulate_corridor(
                weights=scale * draw_weights(200), weight_type="sampling", clusters=clusters
            ),
            errors=errors,
            penalty=0.01,
            draws=10,
        )
        for scale in (1, 1e-9, 1e300)
    )
    for actual in fits:
        assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-7)
        assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize("errors", COVARIANCE_ESTIMATORS[:4])
def test_equal_sampling_weights_give_unweighted_covariance(errors):
    expected, actual = (
        fastirl.fit(CORRIDOR_MODEL, simulate_corridor(weights=weights), errors=errors)
        for weights in (None, np.full(200, 66.5))
    )
    assert_allclose(actual.cov, expected.cov, rtol=1e-7)


def test_analyses_are_invariant_to_sampling_weight_scale():
    def run_analyses(scale):
        data = simulate_corridor(weights=scale * draw_weights(200))
        fit, restriction = fastirl.fit(CORRIDOR_MODEL, data), {CORRIDOR_MODEL.names[0]: 0.7}
        return np.hstack(
            [
                fit.wald_test(restriction).p_value,
                fit.likelihood_ratio_test(restriction).p_value,
                fit.specification.statistic,
                fit.cross_validate().score,
                fastirl.plan(fit, se=0.01).episodes,
                fastirl.plan(fit, excess_kl=1e-3).episodes,
                np.ravel(fastirl.clone(CORRIDOR_MODEL, data).conf_int()),
                fit_estimated_model(data).se,
            ]
        )

    expected = run_analyses(1)
    assert np.isfinite(expected).all()
    assert_allclose(run_analyses(1e-7), expected, rtol=1e-6)


def test_intervals_cover_under_choice_based_sampling():
    """Action 1 has a population proportion of 0.15, and is oversampled to half of the sample."""
    rng, trial_count = np.random.default_rng(0), 300
    coverage_counts = dict.fromkeys([*COVARIANCE_ESTIMATORS[:4], "likelihood ratio"], 0)
    for _ in range(trial_count):
        actions = rng.integers(2, size=(300, 1))
        weights = np.where(actions[:, 0], 150.5, 150.5 * 0.85 / 0.15)
        data = Demonstrations(0 * actions, actions, weights=weights)
        for errors in COVARIANCE_ESTIMATORS[:4]:
            fit = fastirl.fit(BINARY_MODEL, data, errors=errors)
            lower, upper = expit(fit.conf_int().loc["taste"])
            coverage_counts[errors] += lower < 0.15 < upper
        coverage_counts["likelihood ratio"] += (
            fit.likelihood_ratio_test({"taste": logit(0.15)}).p_value > 0.05
        )
    # Three binomial standard errors.
    assert_allclose(np.array([*coverage_counts.values()]) / trial_count, 0.95, atol=0.038)


def test_summary_states_the_weight_type_and_the_sample_size():
    def format_summary(weights):
        return " ".join(
            fastirl.fit(CORRIDOR_MODEL, simulate_corridor(weights=weights)).summary().split()
        )

    weights = draw_weights(200)
    summary = format_summary(weights)
    assert "1,000 decisions in 200 episodes" in summary and "are sampling weights" in summary
    assert f"effective sample size is {weights.sum() ** 2 / (weights @ weights):.0f} " in summary
    summary = format_summary(np.full(200, 2))
    assert "in 400 episodes" in summary and "are frequency weights" in summary
    assert "weights are" not in format_summary(None)


def test_hold_out_does_not_split_episodes_with_sampling_weights():
    data = simulate_corridor(weights=draw_weights(200))
    train, test = fastirl.hold_out(data, 0.25)
    assert (train.weight_type, test.weight_type) == ("sampling", "sampling")
    assert (train.sample_size, test.sample_size) == ((150, 750), (50, 250))
    assert_allclose(train.given_weights + test.given_weights, draw_weights(200))


def test_plan_counts_observed_episodes():
    fit = fastirl.fit(CORRIDOR_MODEL, simulate_corridor(weights=draw_weights(200)))
    plan = fastirl.plan(fit, se=fit.se / 2)
    assert (plan.episodes, plan.more) == (800, 600)


def test_certificate_rejects_unequal_sampling_weights():
    fit = fastirl.fit(CORRIDOR_MODEL, simulate_corridor(weights=draw_weights(200)))
    assert fit.certificate().failures == ("the episodes have unequal sampling weights",)


def test_tabular_clone_gives_survey_standard_error():
    table, weights = build_choice_table(), draw_weights(400)
    data = Demonstrations.from_table(table.assign(sampling_weight=weights))
    proportion = np.average(table["action"], weights=weights)
    expected = (
        compute_survey_standard_error(table["action"], weights) * proportion * (1 - proportion)
    )
    assert_allclose(fastirl.clone(BINARY_MODEL, data).se, expected * np.sqrt(400 / 399))


def test_first_stage_from_independent_sample_uses_design_variance():
    """In an independent first stage, n equal weights among zeros equal n unweighted episodes."""
    source, data = simulate_corridor_episodes(200, 5), simulate_corridor(2000, seed=5)
    is_included = np.arange(200) < 100
    standard_errors = []
    # The weights of 1e-9 halve the mean, so normalization scales the others to 2, not 1.
    for weights in (is_included, np.where(is_included, 1.0, 1e-9)):
        weighted = Demonstrations(source.state_sequences, source.action_sequences, weights=weights)
        model = fastirl.Tabular.from_demonstrations(weighted, make_corridor_arrays()[1], horizon=5)
        standard_errors.append(fastirl.fit(model, data, errors="sandwich").se)
    assert_allclose(*standard_errors, rtol=1e-4)


def test_pooled_datasets_preserve_relative_sampling_weights(tmp_path):
    table = build_choice_table(sampling_weight=draw_weights(400) * np.repeat([1, 10], 200))
    expected = fastirl.fit(BINARY_MODEL, Demonstrations.from_table(table))
    datasets = [Demonstrations.from_table(half) for half in (table[:200], table[200:])]
    actual = fastirl.fit(fastirl.Pooled([BINARY_MODEL] * 2), datasets)
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-6)
    loaded = assert_round_trip(actual, tmp_path)
    assert_allclose(fastirl.Fit(loaded.estimate, loaded.covariance_options).se, actual.se)


def test_pooled_demonstrations_reject_mixed_weight_types():
    datasets = [simulate_corridor(2, weights=weights) for weights in ([1.5, 2], [3, 2])]
    with assert_input_error("set 1 has frequency", 'weight_type="sampling"'):
        fastirl.PooledDemonstrations(datasets)


def test_sampled_demonstrations_accept_weight_type():
    model, actions = fastirl.Sampled({"heads": [0, 1] * 500}), build_choice_table()["action"]
    weights = draw_weights(400).round()
    data = model.demonstrations({"heads": actions}, weights=weights, weight_type="sampling")
    fit = fastirl.fit(model, data, errors="sandwich")
    assert_allclose(
        fit.error_parts["sampling"], compute_survey_standard_error(actions, weights), rtol=1e-4
    )


def test_round_trip_preserves_held_out_sampling_weights(tmp_path):
    train, _ = fastirl.hold_out(simulate_corridor(weights=draw_weights(200)))
    loaded = assert_round_trip(fastirl.fit(CORRIDOR_MODEL, train), tmp_path).demonstrations
    assert (loaded.weight_type, loaded.weight_scale) == ("sampling", train.weight_scale)
    assert loaded.weights.tolist() == train.weights.tolist()


def test_version_1_fractional_weights_are_frequencies(tmp_path):
    def convert_to_version_1(document, *_):
        document["version"] = 1
        for name in ("weight_type", "weight_scale"):
            del document["demonstrations"]["definition"][name]

    data = simulate_corridor(weights=draw_weights(200), weight_type="frequency")
    (expected := fastirl.fit(CORRIDOR_MODEL, data)).save(tmp_path / "2.fit")
    loaded = fastirl.load(
        rewrite_archive(tmp_path / "2.fit", tmp_path / "1.fit", convert_to_version_1)
    )
    assert loaded.demonstrations.weight_type == "frequency"
    assert_allclose(fastirl.fit(loaded.model, loaded.demonstrations).se, expected.se)
