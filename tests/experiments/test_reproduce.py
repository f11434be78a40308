"""The experiments in quick mode, and the sepsis data set that they use."""

import numpy as np
import pandas as pd
import pytest
from small_models import assert_allclose, assert_input_error, assert_six_decimals

from fastirl import datasets, theory
from fastirl.experiments import EXPERIMENTS, reproduce

pytest.importorskip("matplotlib")


@pytest.fixture(scope="module")
def tables(output_directory):
    return reproduce(output_directory, quick=True)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments") / "new"


def test_reproduce_writes_every_table_and_figure(output_directory, tables):
    assert {path.stem for path in output_directory.glob("*.png")} == set(EXPERIMENTS)
    for name, table in tables.items():
        pd.testing.assert_frame_equal(
            pd.read_csv(output_directory / f"{name}.csv"), table, check_dtype=False
        )


def test_reproduce_is_determined_by_seed(tables, tmp_path):
    name = "estimators_efficiency"
    same_seed, other_seed = (
        reproduce(tmp_path, only="estimators", quick=True, seed=seed) for seed in (0, 1)
    )
    pd.testing.assert_frame_equal(same_seed[name], tables[name])
    assert (other_seed[name]["mean"] != same_seed[name]["mean"]).all()


def test_asymptotic_limits_match_theory(tables):
    horizons = tables["scaling_horizon"]
    is_efficient = (horizons.estimator == "likelihood") | (horizons.slip == 0)
    assert_allclose(horizons.limit[is_efficient], np.full(15, 2.0), 1e-6)
    limits = tables["estimators_efficiency"].query("slip == 0.2").limit
    assert_allclose(limits, [2, 4.223], 1e-3)
    assert_six_decimals(
        tables["estimators_convexity"].likelihood[[0, 20, 40]],
        [1.291943, 1.643148, 1.480240],
    )


def test_error_rates_are_inverse_in_sample_size(tables):
    slopes = tables["rates_slopes"]
    assert slopes.slope.mean() == pytest.approx(-1, abs=0.15)
    assert slopes.ratio.mean() == pytest.approx(1, abs=0.25)


def test_sepsis_outcomes_match_published_values(tables):
    outcomes = tables["sepsis_policies"].set_index(["actions", "policy"])
    rows = [("all", name) for name in ("random", "clinicians", "best for survival")]
    rows.append(("admissible", "clinicians"))
    assert_six_decimals(outcomes.survival[rows], [0.780071, 0.781845, 0.875142, 0.782014])
    assert_allclose(outcomes.decisions[rows], [9.46230, 9.23795, 10.99174, 9.22303], 1e-6)


def test_sepsis_dataset_matches_published_survival_and_includes_license():
    model, clinicians = datasets.sepsis()
    assert_six_decimals(theory.feature_mean(model, clinicians.expert)[0], 0.781845)
    assert "MIT License" in (datasets.folder("sepsis") / "LICENSE").read_text()


def test_reproduce_validates_arguments_before_running(tmp_path):
    with assert_input_error("only", "'rates'"):
        reproduce(tmp_path / "output", only=["rates", "speed"])
    assert not (tmp_path / "output").exists()
    (tmp_path / "file").touch()
    with assert_input_error("cannot be created"):
        reproduce(tmp_path / "file")
