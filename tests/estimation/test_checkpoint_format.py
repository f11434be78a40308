"""Checkpoints written by release 0.1.0, interrupted after two iterations, still resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from locations import FIXTURE_DIRECTORY
from numpy.testing import assert_allclose

import fastirl

CHECKPOINT_DIRECTORY = FIXTURE_DIRECTORY / "checkpoints"
CASES = {
    "dense": (8, {}),
    "constrained": (8, {"method": "minmax", "radius": 0.5}),
    "matrix-free": (120, {"penalty": 0.01}),
}


def build_problem(state_count):
    """Return a ring with one feature per state, and choices that need no random numbers."""
    states = np.arange(state_count)
    successors = (states[:, None] + [1, 3]) % state_count
    model = fastirl.Tabular(successors, np.eye(state_count), discount=0.8)
    weights = 1 + np.arange(2 * state_count) ** 2 % 7
    actions = np.tile([0, 1], state_count)
    paths = np.column_stack([states.repeat(2), successors.ravel()])
    return model, fastirl.Demonstrations(paths, actions[:, None], weights=weights)


@pytest.mark.parametrize("name", CASES)
def test_fit_resumes_from_released_checkpoint(name, tmp_path):
    state_count, options = CASES[name]
    path = Path(shutil.copy(CHECKPOINT_DIRECTORY / f"1-{name}.json", tmp_path))
    saved = json.loads(path.read_text())
    resumed = fastirl.fit(*build_problem(state_count), checkpoint=path, **options)
    expected = fastirl.fit(*build_problem(state_count), **options)
    assert resumed.estimate.objective_values[0] == pytest.approx(saved["value"], rel=1e-10)
    assert expected.estimate.objective_values[0] != pytest.approx(saved["value"], rel=1e-10)
    assert resumed.status == expected.status
    assert_allclose(resumed.theta, expected.theta, atol=1e-5)
    assert json.loads(path.read_text()).keys() == saved.keys()
