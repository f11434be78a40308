"""Round-trip assertions for saved fits, and utilities that modify saved archives."""

import io
import json
import zipfile

import numpy as np
import pandas as pd

import fastirl


def assert_round_trip(fit, directory, **functions):
    """Save and load `fit`, assert identical results and an equal loss, and return the copy."""
    path = directory / "round-trip.fit"
    fit.save(path)
    loaded = fastirl.load(path, **functions)

    assert type(loaded.model) is type(fit.model)
    assert type(loaded.demonstrations) is type(fit.demonstrations)
    assert vars(loaded.demonstrations).keys() == vars(fit.demonstrations).keys()
    assert (loaded.status, loaded.method) == (fit.status, fit.method)
    assert loaded.log_likelihood == fit.log_likelihood
    for get_table in (
        lambda result: result.cov,
        lambda result: result.conf_int(),
        lambda result: result.combinations,
    ):
        pd.testing.assert_frame_equal(get_table(loaded), get_table(fit), check_exact=True)
    pd.testing.assert_series_equal(loaded.theta, fit.theta, check_exact=True)
    assert loaded.summary() == fit.summary()

    # Compare the rebuilt loss away from the estimate, where no saved result applies.
    theta = fit.estimate.theta * 1.01
    actual, expected = (
        result.model.build_loss(result.demonstrations, result.method).evaluate(theta)
        for result in (loaded, fit)
    )
    np.testing.assert_allclose(actual.value, expected.value, rtol=1e-9, atol=1e-9)
    if np.isfinite(expected.value):
        np.testing.assert_allclose(actual.gradient, expected.gradient, rtol=1e-7, atol=1e-7)
    return loaded


def rewrite_archive(source, target, modify):
    """Copy an archive with valid checksums, after `modify(document, read_array, write_array)`."""
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["fastirl.json"])

    def read_array(reference):
        stored = np.load(io.BytesIO(members[f"arrays/{reference['position']}.npy"]))
        return stored.astype(reference["type"])

    def write_array(reference, array):
        np.save(buffer := io.BytesIO(), array)
        members[f"arrays/{reference['position']}.npy"] = buffer.getvalue()
        reference["type"] = array.dtype.name

    modify(document, read_array, write_array)
    members["fastirl.json"] = json.dumps(document)
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return target


def rewrite_array(source, target, index, transform):
    """Copy an archive with `transform` applied to the array of reference number `index`."""

    def replace_array(document, read_array, write_array):
        reference = list(iter_array_references(document))[index]
        write_array(reference, transform(read_array(reference)))

    return rewrite_archive(source, target, replace_array)


def read_document(path):
    """Return the JSON document of a saved fit."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("fastirl.json"))


def iter_array_references(value):
    """Yield every reference to an array within a document."""
    if isinstance(value, dict) and value.get("$") == "array":
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_array_references(item)
