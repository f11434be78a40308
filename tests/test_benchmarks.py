from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastirl

ROOT = Path(__file__).parents[1]


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    harness = import_module("benchmarks.harness")
    monkeypatch.setattr(harness, "SESSION", harness.Session())
    return lambda name: import_module(f"benchmarks.{name}")


def test_failed_row_is_reported_and_later_rows_run(import_benchmark, capsys):
    harness = import_benchmark("harness")
    measurements = {"bad": lambda: 1 / 0, "good": lambda: ("2x", harness.check_speedup(2, 3))}
    results, checks = map(str, harness.measure_rows(("Job", "Speedup"), measurements))
    assert results.splitlines()[2:] == ["| bad | failed |", "| good | 2x |"]
    assert checks.splitlines()[2:] == ["| good | speedup | 2.00x | at least 3.00x | **no** |"]
    assert harness.SESSION.failures == ["bad"]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_filtered_rows_are_not_measured(import_benchmark):
    harness = import_benchmark("harness")
    harness.SESSION.only_pattern, harness.SESSION.skip_pattern = "grid", "large"
    measurements = {"bus": pytest.fail, "large grid": pytest.fail, "small grid": lambda: ["1 s"]}
    (table,) = map(str, harness.measure_rows(("Job", "Time"), measurements))
    assert table.splitlines()[2:] == ["| small grid | 1 s |"]


def test_stationary_baseline_reaches_the_likelihood_estimate(import_benchmark):
    models, baseline = import_benchmark("large_models"), import_benchmark("scipy_baseline")
    transitions, features = models.make_arrays(40)
    states, actions = map(np.array, models.simulate_episodes(40, None))
    solver = baseline.BaselineSolver(transitions, None, models.DISCOUNT, axis=0)
    loss = baseline.build_stationary_likelihood_loss(solver, features, states, actions)
    model = models.build_large_model(transitions, features, None)
    fit = fastirl.fit(model, fastirl.Demonstrations(states, actions))
    assert_allclose(baseline.minimize_lbfgs(loss, features.shape[1]), fit.theta, atol=1e-4)
