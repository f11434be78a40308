"""Three small problems whose solutions were computed by enumeration in 60-digit arithmetic."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from enumeration import ReferenceProblem
from locations import FIXTURE_DIRECTORY

import fastirl

KNOWN_ANSWERS = json.loads((FIXTURE_DIRECTORY / "known_answers.json").read_text())
parametrize_problems = pytest.mark.parametrize("name", ["stochastic", "deterministic", "prop_e1"])
parametrize_fitted_problems = pytest.mark.parametrize("name", ["stochastic", "deterministic"])


def load_known_answers(name):
    """Return the inputs and expected outputs of the problem `name` as attributes."""
    entries = KNOWN_ANSWERS[name]["inputs"] | KNOWN_ANSWERS[name]["outputs"]
    known = SimpleNamespace(**{key: np.array(value)[()] for key, value in entries.items()})
    known.demonstrations = fastirl.Demonstrations(known.states, known.actions)
    return known


def build_model(known, features=None):
    return fastirl.Tabular(
        list(known.transitions),
        known.features if features is None else features,
        horizon=len(known.features),
        start=known.initial,
        temperature=known.temperature,
        reference=known.reference,
    )


def build_model_with_shaped_feature(known):
    """Return the model with an extra feature: feature 0 plus a potential-based shaping term."""
    shaped_feature = known.features[..., 0] + known.shaping_feature
    return build_model(known, np.concatenate([known.features, shaped_feature[..., None]], axis=-1))


def build_reference_problem(known):
    shape = known.features.shape[:3]
    return ReferenceProblem(
        transitions=known.transitions,
        features=known.features,
        offset=np.zeros(shape),
        allowed=np.ones(shape, bool),
        reference=np.broadcast_to(known.reference, shape[1:]),
        terminal=np.zeros(shape[1], bool),
        start=known.initial,
        horizon=shape[0],
        discount=1.0,
        temperature=known.temperature,
        theta=known.theta,
        arguments={},
    )
