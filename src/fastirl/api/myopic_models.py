"""Models at discount 0 that are inferred from demonstrations alone, for behavioral cloning."""

from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from fastirl.base.model import Model
from fastirl.data.ragged import RaggedArray
from fastirl.data.vectors import validate_vectors
from fastirl.demonstrations import Demonstrations
from fastirl.models.model_free.inputs import FeaturesLike, list_observed_actions
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError
lazy from fastirl.models.linear_quadratic.model import LinearQuadratic
lazy from fastirl.models.model_free.model import ModelFree

# Fractional actions are discrete, such as torques of -0.5 and 0.5, if they take so few values.
_MAX_FRACTIONAL_ACTION_COUNT, _MIN_DECISIONS_PER_ACTION = 10, 5


def has_real_values(sequences: RaggedArray) -> bool:
    """Return whether the entries include a fraction."""
    numbers = sequences.entries if sequences.labels is None else sequences.labels.numeric_values
    return numbers is not None and bool((numbers % 1).any())


def build_vector_model(demonstrations: Demonstrations, features: FeaturesLike | None) -> Model:
    """Return a policy that is linear in the state: a softmax or, for real actions, a Gaussian."""
    dimension = validate_vectors(demonstrations.state_sequences, None, "state").shape[1]
    state_names = [*(demonstrations.state_names or (f"x{index}" for index in range(dimension)))]
    actions, sequences = (
        np.asarray(list_observed_actions(demonstrations)),
        demonstrations.action_sequences,
    )
    if len(actions) == 1:
        raise InputError(
            f"Every decision has the action {actions.tolist()[0]!r}, so there is no policy to "
            "estimate. Give demonstrations with at least two actions."
        )
    is_continuous = has_real_values(sequences) and len(actions) > min(
        _MAX_FRACTIONAL_ACTION_COUNT, sequences.entry_count / _MIN_DECISIONS_PER_ACTION
    )
    if features is not None:
        if is_continuous:
            raise InputError(
                "With continuous actions, a clone is linear in the state. Leave `features` out, "
                "or add them to the state's columns."
            )
        return ModelFree.from_demonstrations(demonstrations, features, discount=0.0)
    if is_continuous:
        return _build_gaussian_model(demonstrations, state_names)
    rows = actions.reshape(len(actions), -1)[1:]
    labels = [", ".join(map(str, row)) for row in rows.tolist()]
    names = [f"{name}[{label}]" for name in [*state_names, "constant"] for label in labels]
    features = partial(_compute_linear_features, rows)
    return ModelFree(features, actions=actions, discount=0.0, names=names)


def _compute_linear_features(rows: Array, states: Floats, actions: Array) -> Floats:
    """Return the state and a constant, times the indicator of each action in `rows`, (A, k)."""
    indicators = (actions[:, None] == rows).all(axis=2)
    terms = np.column_stack([states, np.ones(len(states))])
    return (terms[:, :, None] * indicators[:, None]).reshape(len(states), -1)


def _build_gaussian_model(demonstrations: Demonstrations, state_names: list[str]) -> Model:
    """Return the model whose coefficients are the natural parameters of a linear regression."""
    control_count = validate_vectors(demonstrations.action_sequences, None, "action").shape[1]
    terms = [*state_names, *(f"u{index}" for index in range(control_count)), "constant"]
    units, controls = np.eye(len(terms)), range(len(state_names), len(terms) - 1)
    forms = {}
    for first, second in combinations_with_replacement(range(len(terms)), 2):
        if first in controls or second in controls:
            product = np.outer(units[first], units[second])
            forms[f"{terms[first]}:{terms[second]}"] = (product + product.T) / 2
    A, B = np.zeros((len(state_names),) * 2), np.zeros((len(state_names), control_count))
    return LinearQuadratic(A, B, forms, discount=0.0, states=state_names)
