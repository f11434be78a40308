"""Pooled models, compared with an equivalent block-diagonal model and with closed forms."""

import numpy as np
import pandas as pd
import pytest
from pooled_models import FEATURE_NAMES, make_pooled_and_merged_problems
from round_trip import assert_round_trip
from saved_fits import FIT_FACTORIES, make_continuous_model
from scipy.linalg import block_diag
from small_models import assert_allclose, assert_input_error, make_corridor_arrays

import fastirl
from fastirl import Demonstrations, Pooled, Tabular
from fastirl.analysis import cross_validation
from fastirl.inference import bootstrap


@pytest.fixture
def unit_order_by_index(monkeypatch):
    """Resample units by index, since the merged model's state indices give different hashes."""
    for module in (bootstrap, cross_validation):
        monkeypatch.setattr(
            module, "rank_units_by_hash", lambda units, _: np.arange(len(units.multiplicities))
        )


def fit_problems(problems, **options):
    return [fastirl.fit(*problem, **options) for problem in problems]


@pytest.mark.parametrize("clusters", [False, True])
@pytest.mark.parametrize("errors", ["robust", "sandwich", "hessian", "bhhh", "bootstrap"])
def test_pooled_covariance_matches_merged_model(errors, clusters, unit_order_by_index):
    pooled, merged = fit_problems(
        make_pooled_and_merged_problems(clusters=clusters), errors=errors, draws=20
    )
    assert list(pooled.theta.index) == FEATURE_NAMES
    assert_allclose(pooled.theta, merged.theta)
    assert_allclose(pooled.cov.values, merged.cov.values)
    assert_allclose(pooled.log_likelihood, merged.log_likelihood)
    assert pooled.uncertainty.description == merged.uncertainty.description


@pytest.mark.parametrize("options", [{"method": "minmax"}, {"penalty": 0.1}, {"radius": 0.5}])
@pytest.mark.parametrize("model_options", [{"horizon": 4, "temperature": 2}, {"discount": 0.9}])
def test_pooled_fit_matches_merged_model_with_minmax_penalty_or_radius(options, model_options):
    pooled, merged = fit_problems(make_pooled_and_merged_problems(**model_options), **options)
    assert pooled.status == merged.status
    assert_allclose(pooled.theta, merged.theta, 1e-7)
    assert_allclose(pooled.cov.values, merged.cov.values, 1e-7)


def test_collinear_features_are_unidentified():
    problems = make_pooled_and_merged_problems(collinear=True)
    pooled, merged = fit_problems(problems)
    assert pooled.identification.rank == fastirl.identify(problems[0][0]).rank == 2
    assert str(pooled.identification) == str(merged.identification)
    assert_allclose(pooled.theta, merged.theta, 1e-8)
    assert_allclose(pooled.combinations.values, merged.combinations.values, 1e-8)
    assert np.isinf(pooled.se).tolist() == [True, True, False]


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_members_jointly_identify_coefficients(scale):
    models = [
        Tabular(
            [[0, 0]], {"a": [[1, 0]], "b": [[sign * scale, 0]], "constant": [[3, 3]]}, horizon=1
        )
        for sign in (1, -1)
    ]
    datasets = [
        Demonstrations([[0], [0]], [[0], [1]], weights=weights) for weights in ([8e6, 1e6], [2, 1])
    ]
    fit = fastirl.fit(Pooled(models), datasets, errors="hessian")
    assert [fastirl.identify(model).rank for model in (*models, Pooled(models))] == [1, 1, 2]
    assert_allclose(fit.theta * [1, scale, 1], np.log([4, 2, 1]), 1e-6)
    assert_allclose(fit.se["a"], np.sqrt(1 / 8e6 + 1 / 1e6 + 1 / 2 + 1) / 2, 1e-6)
    assert fit.se["constant"] == np.inf


def test_sample_null_space_is_distinct_from_structural_null_space():
    model = Tabular([[0, 0], [1, 1]], {"a": [[1, 0], [0, 0]], "b": [[0, 0], [1, 0]]}, horizon=1)
    two_step_model = Tabular(
        [[1, 1], [1, 1]], {"a": [[1, 0], [0, 0]], "b": [[0, 0], [1, 0]]}, horizon=2
    )
    data = Demonstrations([[0], [0]], [[0], [1]], weights=[3, 1])
    for member in (model, two_step_model):
        single_fit, pooled = (
            fastirl.fit(member, data),
            fastirl.fit(Pooled([model, member]), [data] * 2),
        )
        assert str(pooled.identification) == str(single_fit.identification)
    assert pooled.identification.sample_null_space.shape == (2, 1)


def test_pooled_analyses_match_merged_model(tmp_path, unit_order_by_index):
    problems = make_pooled_and_merged_problems(clusters=True, discount=0.9)
    pooled, merged = fit_problems(problems)
    assert_allclose(pooled.score(problems[0][1]), merged.score(problems[1][1]))
    assert_allclose(pooled.cross_validate().score, merged.cross_validate().score, 1e-7)
    assert fastirl.plan(pooled, se=0.01).episodes == fastirl.plan(merged, se=0.01).episodes
    assert fastirl.plan(pooled, excess_kl=1e-3).episodes > 0
    for test in ("wald_test", "likelihood_ratio_test"):
        assert_allclose(*(getattr(fit, test)("a = -b").p_value for fit in (pooled, merged)), 1e-6)
    columns = ["probability", "se"]
    assert_allclose(pooled.predict()[columns].values, merged.predict()[columns].values, 1e-7)
    assert pooled.predict()["model"].tolist() == np.repeat([0, 1, 2], [6, 10, 8]).tolist()
    assert_allclose(pooled.choices(by=()).values, merged.choices(by=()).values, 1e-7)
    policy_changes = [fit.counterfactual(discount=0.5).policy["change"] for fit in (pooled, merged)]
    assert_allclose(*policy_changes, 1e-7)
    assert_allclose(
        *(fit.profile_discount([0, 0.5, 0.9]).interval for fit in (pooled, merged)), 1e-4
    )
    assert_allclose(pooled.solution[1].policy, merged.solution.policy[3:8], 1e-7)
    train, test = fastirl.hold_out(problems[0][1])
    assert fastirl.fit(problems[0][0], train).score(test) < 0
    assert "Only some of the 3 models" in pooled.summary()
    assert "Pooled" in str(pooled.certificate())
    assert_round_trip(pooled, tmp_path)


def test_seeded_bootstrap_is_invariant_to_episode_order():
    pool, datasets = make_pooled_and_merged_problems()[0]
    reversed_datasets = [
        Demonstrations(data.states[::-1], data.actions[::-1], weights=data.weights[::-1])
        for data in datasets
    ]
    actual, expected = fit_problems(
        [(pool, datasets), (pool, reversed_datasets)], errors="bootstrap", draws=10
    )
    assert_allclose(actual.se, expected.se)


def test_estimate_is_invariant_to_large_feature_offset():
    transitions, features = make_corridor_arrays()
    base_model = Tabular(transitions, features, discount=0.9999, start=np.full(5, 0.2))
    offset_model = Tabular(
        transitions, {name: column + 1e6 for name, column in features.items()}, discount=0.9999
    )
    datasets = [
        base_model.solve([0.8, -0.6, -0.3]).simulate(30, seed=seed, steps=10) for seed in range(2)
    ]
    assert_allclose(
        *(fastirl.fit(Pooled([model] * 2), datasets).theta for model in (base_model, offset_model)),
        1e-6,
    )


def test_population_data_count_as_one_episode_per_member():
    single_fit = FIT_FACTORIES["endless"]()
    pooled = fastirl.fit(Pooled([single_fit.model] * 2), [single_fit.demonstrations] * 2)
    assert pooled.demonstrations.episodes == 2
    assert_allclose(pooled.theta, [0.8, -0.6, -0.3], 1e-7)


def test_specification_test_detects_heterogeneous_members():
    model = Tabular(*make_corridor_arrays(), horizon=5, start=np.full(5, 0.2))
    for sign, is_rejected in ((1, False), (-1, True)):
        datasets = [
            model.solve([coefficient, 0, 0]).simulate(200, seed=seed)
            for seed, coefficient in enumerate((0.5, sign / 2))
        ]
        assert (
            fastirl.fit(Pooled([model] * 2), datasets).specification.p_value < 0.01
        ) == is_rejected


def test_clusters_are_matched_across_members_by_label():
    def read_clustered_table(clusters):
        rows = {
            "episode": range(3),
            "step": 0,
            "state": 0,
            "action": [0, 1, 0],
            "cluster": clusters,
        }
        return Demonstrations.from_table(pd.DataFrame(rows))

    data = fastirl.PooledDemonstrations(
        [read_clustered_table([*"xyz"]), read_clustered_table([*"zzw"])]
    )
    assert data.clusters.tolist() == [0, 1, 2, 2, 2, 3]


def test_datasets_are_matched_to_members_by_name():
    (pool, datasets), _ = make_pooled_and_merged_problems()
    named = Pooled(dict(zip("xyz", pool.models, strict=True)))
    shuffled = {"z": datasets[2], "x": datasets[0], "y": datasets[1]}
    assert_allclose(fastirl.fit(named, shuffled).cov.values, fastirl.fit(pool, datasets).cov.values)
    with assert_input_error("model 'x'", "episode"):
        fastirl.fit(named, [datasets[1], datasets[0], datasets[2]])
    with assert_input_error("'w'", "no model has that name"):
        fastirl.fit(named, {"w": datasets[2], "x": datasets[0], "y": datasets[1]})


def test_members_with_disjoint_features_match_separate_fits(tmp_path, monkeypatch):
    # Scores are centered over the whole pool, which changes them at a corrected estimate.
    monkeypatch.setattr("fastirl.estimation.estimate.correct_attenuation", lambda *_: None)
    member_fits = [
        FIT_FACTORIES[name]() for name in ("estimated", "network", "quadratic", "sampled")
    ]
    problem = (
        Pooled([fit.model for fit in member_fits]),
        [fit.demonstrations for fit in member_fits],
    )
    for errors in ("sandwich", "bhhh"):
        pooled = fastirl.fit(*problem, errors=errors)
        separate_fits = [
            fastirl.fit(fit.model, fit.demonstrations, errors=errors) for fit in member_fits
        ]
        assert_allclose(pooled.theta, pd.concat([fit.theta for fit in separate_fits]), 1e-6)
        assert_allclose(pooled.cov.values, block_diag(*(fit.cov for fit in separate_fits)), 1e-6)
    assert_round_trip(pooled, tmp_path)


def test_network_and_tabular_members_share_coefficient():
    network_fit = FIT_FACTORIES["network"]()
    tabular_model = Tabular([[0, 0]], {"km": [[1, 0]]}, horizon=1)
    choices = Demonstrations([[0], [0]], [[0], [1]], weights=[5, 45])
    fit = fastirl.fit(
        Pooled([network_fit.model, tabular_model]), [network_fit.demonstrations, choices]
    )
    # Binary logits: the option 1 km longer is chosen 7 + 5 times in 80, and 2 km longer 3 in 30.
    probabilities = 1 / (1 + np.exp(-fit.theta["km"] * np.array([1, 2])))
    assert_allclose(probabilities @ [80, 60], 12 + 6)


def test_continuous_member_mesh_is_refined():
    single_fit = FIT_FACTORIES["continuous"]()
    pooled = fastirl.fit(Pooled([make_continuous_model()]), [single_fit.demonstrations])
    assert_allclose(pooled.error_parts.values, single_fit.error_parts.values, 1e-5)
    assert_allclose(pooled.theta, single_fit.theta, 1e-5)


def test_pooled_local_nullity_matches_merged_model():
    transitions, features = make_corridor_arrays()
    model = Tabular(transitions, features, horizon=4)
    datasets = [Demonstrations([[state], [state]], [[0], [1]], weights=[3, 2]) for state in (1, 2)]
    merged = Demonstrations([[1], [1], [2], [2]], [[0], [1]] * 2, weights=[3, 2] * 2)
    actual, expected = (
        Pooled([model] * 2).build_loss(datasets, "mle"),
        model.build_loss(merged, "mle"),
    )
    assert model.build_loss(datasets[0], "mle").analyze_rank().local_nullity > 0
    actual, expected = actual.analyze_rank(), expected.analyze_rank()
    assert len(actual.information_factor) == len(expected.information_factor)
    assert actual.local_nullity == expected.local_nullity


def test_pooled_fit_finds_feasible_start_if_zero_is_infeasible():
    model = Tabular([[0, 0, 1], [1, 1, 1]], {"step": np.ones((2, 3))}, terminal=[1])
    data = Demonstrations([[0, 0, 1], [0, 1]], [[0, 2], [2]])
    assert_allclose(
        fastirl.fit(Pooled([model] * 2), [data] * 2).theta, fastirl.fit(model, data).theta, 1e-6
    )


def test_pooled_rejects_invalid_members_and_datasets():
    (pool, datasets), _ = make_pooled_and_merged_problems()
    with assert_input_error("3 models", "2 sets"):
        fastirl.fit(pool, datasets[:2])
    with assert_input_error("3 models", "1 set"):
        fastirl.fit(pool, datasets[0])
    with assert_input_error("Tabular takes one"):
        fastirl.fit(pool.models[0], datasets)
    with assert_input_error("Model 1 is a str"):
        Pooled([pool.models[0], "model"])
    with assert_input_error("one or more"):
        Pooled([])
    with assert_input_error("population data"):
        fastirl.fit(pool, [*datasets[:2], FIT_FACTORIES["endless"]().demonstrations])
    with assert_input_error("set 1 has none"):
        fastirl.fit(pool, [make_pooled_and_merged_problems(clusters=True)[0][1][0], *datasets[1:]])
    sampled_fit, estimated_fit = FIT_FACTORIES["sampled"](), FIT_FACTORIES["estimated"]()
    with assert_input_error("same draws"):
        fastirl.fit(Pooled([sampled_fit.model] * 2), [sampled_fit.demonstrations] * 2)
    other_data = estimated_fit.solution.simulate(10, seed=1, steps=5)
    with assert_input_error("transitions of model 1", "model 0"):
        fastirl.fit(Pooled([estimated_fit.model] * 2), [estimated_fit.demonstrations, other_data])


def test_pooled_capabilities_require_support_from_all_members():
    low_discount_model, high_discount_model = (
        Tabular([[0, 0]], {"km": [[1, 0]]}, discount=discount) for discount in (0.5, 0.9)
    )
    datasets = [Demonstrations([[0, 0, 0]], [[0, 1, 1]])] * 2
    sampled_model = fastirl.Sampled({"km": [0, 1] * 50})
    tabular_fit = fastirl.fit(Pooled([low_discount_model, high_discount_model]), datasets)
    assert_allclose(tabular_fit.choices()["observed"], [1 / 3, 2 / 3])
    with assert_input_error("A Pooled model has no discount"):
        tabular_fit.profile_discount()
    mixed_fit = fastirl.fit(
        Pooled([low_discount_model, sampled_model]),
        [datasets[0], sampled_model.demonstrations({"km": [0, 1]})],
    )
    with assert_input_error("A Pooled model has no list of choices"):
        mixed_fit.choices()


def test_counterfactual_pool_uses_fitted_start_distributions():
    (pool, datasets), _ = make_pooled_and_merged_problems()
    fit = fastirl.fit(pool, datasets)
    bonus = {"bonus": {(..., 0): 0.3}}
    changed_pool = Pooled([model.changed(**bonus) for model in pool.models])
    assert_allclose(
        *(
            fit.counterfactual(**changes).shares["after"]
            for changes in (bonus, {"model": changed_pool})
        )
    )
    with assert_input_error("same number of models"):
        fit.counterfactual(model=Pooled(changed_pool.models[:2]))
