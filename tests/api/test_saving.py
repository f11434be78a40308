"""Saving and loading fits: round trips, invalid paths and corrupt files."""

import json
import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from enumeration import generate_sampled_problems
from hypothesis import given
from round_trip import (
    assert_round_trip,
    iter_array_references,
    read_document,
    rewrite_archive,
    rewrite_array,
)
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl


def fit_corridor(**options):
    model = fastirl.Tabular(*make_corridor_arrays(), horizon=6, on_arrival="middle")
    return fastirl.fit(model, simulate_corridor_episodes(40, 6), **options)


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "corridor.fit"
    fit_corridor().save(path)
    return path


@given(generate_sampled_problems(12))
def test_round_trip_preserves_random_fits(case):
    problem, sample = case
    with warnings.catch_warnings(), TemporaryDirectory() as directory:
        warnings.filterwarnings("ignore", "No finite estimate")
        assert_round_trip(
            fastirl.fit(problem.build_model(), sample.to_demonstrations()), Path(directory)
        )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "minmax"},
        {"radius": 0.1},
        {"penalty": 0.3, "errors": "bhhh"},
        {"method": "minmax", "radius": 0.1, "errors": "sandwich"},
    ],
)
def test_loaded_fit_recomputes_same_covariance(options, tmp_path):
    fit = fit_corridor(**options)
    loaded = assert_round_trip(fit, tmp_path)
    assert_allclose(
        fastirl.Fit(loaded.estimate, loaded.covariance_options).cov.values, fit.cov.values, 1e-7
    )


def test_loaded_fit_supports_same_analyses(saved_path):
    fit, loaded = fit_corridor(), fastirl.load(saved_path)
    held_out = simulate_corridor_episodes(10, 6, seed=1)
    new_transitions = make_corridor_arrays(slip=0.4)[0]
    assert_allclose(loaded.score(held_out), fit.score(held_out))
    assert_allclose(loaded.solution.occupancy, fit.solution.occupancy)
    for analyze in (
        lambda result: result.predict(),
        lambda result: result.choices(),
        lambda result: result.counterfactual(transitions=new_transitions).welfare,
        lambda result: result.profile_discount([0.5, 1]).coefficients,
        lambda result: result.cross_validate(2).table,
        lambda result: result.solution.simulate(3, seed=0).to_table(),
    ):
        pd.testing.assert_frame_equal(analyze(loaded), analyze(fit), rtol=1e-6)
    assert_allclose(fastirl.fit(loaded.model, loaded.demonstrations).theta, fit.theta)


def test_load_does_not_refit_or_resample(tmp_path, monkeypatch):
    fit = fit_corridor(errors="bootstrap", draws=20)
    fit.save(tmp_path / "a.fit")
    monkeypatch.delattr("fastirl.inference.fit_state.compute_bootstrap_covariance")
    monkeypatch.delattr("fastirl.estimation.search.minimize")
    assert fastirl.load(tmp_path / "a.fit").se.equals(fit.se)


def test_round_trip_preserves_unidentified_and_unbounded_coefficients(tmp_path):
    model = make_one_step_model([[[1, 2, 0], [0, 0, 0]], [[0, 0, 1], [0, 0, 0]]])
    with pytest.warns(fastirl.FitWarning):
        fit = fastirl.fit(model, make_one_step_episodes([0, 0, 0, 1, 1], [0, 1, 1, 0, 0]))
    loaded = assert_round_trip(fit, tmp_path)
    assert (loaded.status, loaded.se.tolist()) == ("unbounded", [np.inf] * 3)
    assert len(loaded.combinations) == 1


def test_loaded_population_fit_supports_plan(tmp_path):
    model = fastirl.Tabular(*make_corridor_arrays(), horizon=4, discount=0.8, start=np.full(5, 0.2))
    expert = fastirl.Demonstrations.from_policy(model, [0.8, -0.6, -0.3])
    fit = fastirl.fit(model, expert, method="minmax")
    loaded = assert_round_trip(fit, tmp_path)
    assert fastirl.plan(loaded, se=0.1).episodes == fastirl.plan(fit, se=0.1).episodes


def test_round_trip_preserves_labels_time_steps_and_gaps(tmp_path):
    rows = {
        "episode": ["=a", "=a", "=a", "007", "007", "7"],
        "step": [1990, 1991, 1993, 1991, 1992, 1990],
        "state": ["NA", "NA", "é", "é", "NA", "NA"],
        "action": ["stay", "go", "stay", "go", "go", "stay"],
    }
    data = fastirl.Demonstrations.from_table(rows, origin=1990, gaps="split")
    labels = {"states": ["NA", "é"], "actions": ["stay", "go"]}
    model = fastirl.Tabular([[0, 1], [1, 0]], {"$": [[0, 1], [0, 1]]}, horizon=4, **labels)
    loaded = assert_round_trip(fastirl.fit(model, data), tmp_path).demonstrations
    pd.testing.assert_frame_equal(loaded.to_table(), data.to_table())
    assert (loaded.origin, loaded.is_resumed.tolist()) == (1990, data.is_resumed.tolist())


def test_save_is_deterministic_and_readable_by_numpy(saved_path, tmp_path):
    fit_corridor().save(tmp_path / "repeated.fit")
    assert (tmp_path / "repeated.fit").read_bytes() == saved_path.read_bytes()
    with np.load(saved_path, allow_pickle=False) as contents:
        assert json.loads(contents["fastirl.json"])["version"] == 2
        assert all(contents[name].dtype != object for name in contents if name != "fastirl.json")


def test_save_rejects_model_subclass(tmp_path):
    class CustomTabular(fastirl.Tabular):
        pass

    with assert_input_error("CustomTabular cannot be saved"):
        fastirl.fit(
            CustomTabular(*make_corridor_arrays(), horizon=6), simulate_corridor_episodes(9, 6)
        ).save(tmp_path / "a.fit")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX symlinks and permissions")
def test_save_preserves_permissions_and_symlinks(tmp_path):
    path, link = tmp_path / "a.fit", tmp_path / "latest.fit"
    path.touch(0o600)
    link.symlink_to(path)
    fit_corridor().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert fastirl.load(path).status == "converged"


def test_save_and_load_reject_invalid_paths_and_unused_functions(saved_path, tmp_path):
    fit = fastirl.load(saved_path)
    with assert_input_error("no directory", "missing"):
        fit.save(tmp_path / "missing" / "a.fit")
    with assert_input_error("is a directory"):
        fit.save(tmp_path)
    with assert_input_error("no file", "absent.fit"):
        fastirl.load(tmp_path / "absent.fit")
    with assert_input_error("no functions"):
        fastirl.load(saved_path, step=len)


def test_load_rejects_other_file_types(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=[1])
    pd.DataFrame({"x": [1]}).to_pickle(tmp_path / "frame.pickle")
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with assert_input_error(path.name, "not a saved fit"):
            fastirl.load(path)


def test_load_rejects_newer_format_version(saved_path, tmp_path):
    newer_path = rewrite_archive(
        saved_path, tmp_path / "a.fit", lambda document, *_: document.update(version=3)
    )
    with assert_input_error("version 3", "upgrade"):
        fastirl.load(newer_path)


def test_load_detects_truncation(saved_path, tmp_path):
    content = saved_path.read_bytes()
    for length in [*range(2, len(content), 97), len(content) - 1]:
        (tmp_path / "truncated.fit").write_bytes(content[:length])
        with assert_input_error("truncated"):
            fastirl.load(tmp_path / "truncated.fit")


def test_load_rejects_bit_flip_unless_result_is_unchanged(saved_path, tmp_path):
    content, expected, rng = (
        saved_path.read_bytes(),
        fastirl.load(saved_path),
        np.random.default_rng(0),
    )
    rejection_count = 0
    for offset in rng.choice(len(content), 400):
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << rng.integers(8)
        (tmp_path / "a.fit").write_bytes(corrupted)
        try:
            assert fastirl.load(tmp_path / "a.fit").summary() == expected.summary()
        except fastirl.InputError:
            rejection_count += 1
    assert rejection_count > 200


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda array: array + 1000,
        lambda array: -1 - array,
        lambda array: array + 2**62,
        lambda array: array + 0.5,
        lambda array: array[:-1],
        lambda array: array.astype(object),
    ],
)
def test_load_rejects_corrupt_index_arrays(corrupt, tmp_path):
    transitions, features = make_corridor_arrays()
    names, episodes = np.array([*"abcde"]), simulate_corridor_episodes(20, 6)
    model = fastirl.Tabular(transitions, features, horizon=6, states=names)
    data = fastirl.Demonstrations(names[episodes.states], episodes.actions)
    fastirl.fit(model, data).save(source := tmp_path / "a.fit")
    references = iter_array_references(read_document(source))
    indices = [index for index, reference in enumerate(references) if "int" in reference["type"]]
    assert len(indices) == 7  # 2 each for transitions, states and actions, and 1 for first steps
    for index in indices:
        path = rewrite_array(source, tmp_path / "b.fit", index, corrupt)
        with assert_input_error("altered"):
            fastirl.load(path)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("model", "name", "fit"),
        ("model", "name", "__import__"),
        ("model", "name", "Demonstrations"),
        ("model", "$", "pickle"),
        ("estimate", "theta", [0.0]),
        ("estimate", "theta", [0.0, {"$": "float", "text": "nan"}, 0.0]),
        ("estimate", "names", ["middle", "position", "right"]),
        ("estimate", "status", "boundary"),
        ("estimate", "flat", [1, 2, 3]),
        ("errors", "covariance", [[1.0]]),
        ("options", "method", "other"),
    ],
)
def test_load_rejects_corrupt_document(saved_path, tmp_path, section, key, value):
    def modify(document, *_):
        document[section][key] = value

    with assert_input_error("b.fit", "altered"):
        fastirl.load(rewrite_archive(saved_path, tmp_path / "b.fit", modify))


def test_load_warns_if_saved_results_do_not_match_model(saved_path, tmp_path):
    def modify(document, *_):
        document["model"]["definition"]["discount"] = 0.5

    with pytest.warns(fastirl.FitWarning, match="altered"):
        fastirl.load(rewrite_archive(saved_path, tmp_path / "b.fit", modify))
