"""Models, labels and containers round-trip through the JSON codec."""

import datetime
import enum
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from enumeration import generate_problems
from hypothesis import given, settings
from scipy import sparse
from small_models import assert_allclose, make_corridor_arrays

import fastirl
from fastirl.serialization.codec import Decoder, Encoder
from fastirl.utils.labels import Labels


def round_trip_json(value, **functions):
    """Return `value` after encoding to JSON and decoding, with `functions` for its callables."""
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    return Decoder(encoder.arrays, functions).decode(json.loads(text))


@settings(max_examples=4 * settings().max_examples)
@given(generate_problems())
def test_decoded_model_matches_enumeration(problem):
    model = round_trip_json(problem.build_model())
    stages, solution = problem.solve(problem.theta), model.solve(problem.theta)
    values = np.array([stage.value.value for stage in stages])
    assert_allclose(solution.values.reshape(values.shape), values)
    policy = np.array([stage.policy for stage in stages])
    assert_allclose(solution.policy.reshape(policy.shape), policy)
    assert model.arrival_features.keys() == problem.build_model().arrival_features.keys()
    reference = np.exp(model.dynamics.log_reference) * model.dynamics.is_allowed
    assert_allclose(reference, problem.reference * model.dynamics.is_allowed)


@pytest.mark.parametrize("on_arrival", [(), ("x1",)])
def test_codec_preserves_sparse_features_and_offsets(on_arrival):
    transitions, _ = make_corridor_arrays()
    table = np.column_stack([100.0 + np.arange(5), np.eye(5)[:, 1:]])
    model = fastirl.Tabular(
        transitions, sparse.csr_array(table), discount=0.9, temperature=2, on_arrival=on_arrival
    )
    assert_allclose(model.definition()["features"].toarray(), np.repeat(table, 2, axis=0))
    theta = np.linspace(-1, 1, 5)
    assert_allclose(round_trip_json(model).solve(theta).values, model.solve(theta).values)


def test_codec_preserves_label_types_or_falls_back_to_text():
    color_enum = enum.Enum("Color", "red")
    day = datetime.date(2020, 1, 2)
    supported_labels = [
        7,
        "007",
        (1, ("a", 2.5)),
        True,
        2**70,
        day,
        pd.Timestamp(day),
        Decimal("1.50"),
        b"x",
    ]
    unsupported_labels = [color_enum.red, (color_enum.red, 1)]
    state_count = len(supported_labels) + len(unsupported_labels)
    states = [*supported_labels, *unsupported_labels]
    model = round_trip_json(
        fastirl.Tabular(
            np.zeros((state_count, 1), int), np.eye(state_count), horizon=1, states=states
        )
    )
    assert [(type(state), state) for state in model.states][: len(supported_labels)] == [
        (type(state), state) for state in supported_labels
    ]
    assert model.states.find_indices(states).tolist() == list(range(state_count))


@pytest.mark.parametrize(
    "labels",
    [[5, -1, 300], [(0, 1), (2, -3)], [(0, 1), (2,)], [(1, True)], [2**63, 1], [()]],
    ids=str,
)
def test_codec_preserves_integer_labels(labels):
    assert repr(round_trip_json(Labels(labels)).values) == repr(labels)


def test_codec_round_trips_tables_mappings_and_functions():
    table = pd.DataFrame({"link": [(1, 2), (2, 1)], "name": ["a", None], "length": [0.1, np.nan]})
    value = {"links": table, "by": {1: -np.inf}, "step": len, "parts": [{"step": abs}]}
    decoded = round_trip_json(value, step=max, step_2=min)
    pd.testing.assert_frame_equal(decoded.pop("links"), table)
    assert decoded == {"by": {1: -np.inf}, "step": max, "parts": [{"step": min}]}
