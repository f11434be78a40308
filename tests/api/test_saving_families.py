"""Saving, loading and reporting for every model family, and files from earlier releases."""

import json
import warnings

import numpy as np
import pytest
from round_trip import assert_round_trip, iter_array_references, read_document, rewrite_array
from saved_fits import FIT_FACTORIES, MODEL_FUNCTIONS, SAVED_FIT_DIRECTORY
from small_models import assert_allclose, assert_input_error

import fastirl
from fastirl.inference.fit_state import CovarianceOptions

parametrize_families = pytest.mark.parametrize("name", FIT_FACTORIES)


@parametrize_families
def test_round_trip_preserves_covariance_and_report(name, tmp_path):
    fit = FIT_FACTORIES[name]()
    loaded = assert_round_trip(fit, tmp_path, **MODEL_FUNCTIONS.get(name, {}))
    recomputed = fastirl.Fit(loaded.estimate, loaded.covariance_options, loaded.approximation)
    assert_allclose(recomputed.cov.values, fit.cov.values, 1e-5)
    assert loaded.error_parts.equals(fit.error_parts)
    loaded.report(tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text("utf-8")
    assert html.count("<img") >= 3 and " plot. " not in html


@parametrize_families
def test_corrupt_array_is_rejected_or_safe_to_use(name, tmp_path):
    FIT_FACTORIES[name]().save(source := tmp_path / "a.fit")
    array_count = len(list(iter_array_references(read_document(source))))
    corruptions = (
        lambda array: array + np.int64(2**31),
        lambda array: -1.0 - array,
        lambda array: array[1:],
        np.ravel,
    )
    rejection_count = 0
    for index in range(array_count):
        for corrupt in corruptions:
            path = rewrite_array(source, tmp_path / "b.fit", index, corrupt)
            with warnings.catch_warnings(action="ignore"):
                try:
                    fit = fastirl.load(path, **MODEL_FUNCTIONS.get(name, {}))
                except fastirl.InputError:
                    rejection_count += 1
                    continue
                recomputed = fastirl.Fit(fit.estimate, CovarianceOptions())
                assert recomputed.se.index.equals(fit.theta.index)
    assert rejection_count >= array_count / 2


def test_load_requires_the_original_model_functions(tmp_path):
    FIT_FACTORIES["continuous"]().save(path := tmp_path / "a.fit")
    with assert_input_error(r"load\(path, step=\.\.\., features=\.\.\.\)"):
        fastirl.load(path)
    different_functions = {
        "features": lambda states, actions: {
            "distance": states[:, 0] ** 2,
            "effort": 2 * actions[:, 0] ** 2,
        }
    }
    with assert_input_error("same functions"):
        fastirl.load(path, **MODEL_FUNCTIONS["continuous"] | different_functions)


@pytest.mark.parametrize(
    "path", sorted(SAVED_FIT_DIRECTORY.glob("*.fit")), ids=lambda path: path.name
)
def test_load_opens_files_from_earlier_releases(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    fit = fastirl.load(path, **MODEL_FUNCTIONS.get(path.stem.partition("-")[2], {}))
    assert fit.theta.to_dict() == expected["theta"]
    assert fit.se.to_dict() == expected["se"]
    assert fit.log_likelihood == expected["log_likelihood"]
    assert fit.summary()
    penalty = fit.estimate.problem.penalty
    refit = fastirl.fit(fit.model, fit.demonstrations, method=fit.method, penalty=penalty)
    # These files predate the attenuation correction.
    correction = refit.estimate.correction
    assert_allclose(correction.uncorrected_theta if correction else refit.theta, fit.theta, 1e-3)
