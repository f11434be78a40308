"""Validation of the arguments of `ModelFree`, and what its episodes add to them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.feature_functions import (
    FeatureFunction,
    accepts_arguments,
    format_action,
    validate_names,
)
from fastirl.data.vectors import validate_vectors
from fastirl.demonstrations import Demonstrations
from fastirl.models.model_free.features import Features
from fastirl.models.model_free.formulas import Columns, compile_expressions, compile_formula
from fastirl.models.model_free.sample import classify_last_transitions, read_states
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.utils.arrays import Array, Floats, validate_integer, validate_number
from fastirl.utils.compound_labels import sort_labels, validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import TableLike
lazy from fastirl.data.tables import TableOptions, read_episodes

type FeaturesLike = FeatureFunction | str | Mapping[str, str | Callable[..., object]]

MAX_ACTION_COUNT = 200


def build_spec(
    features: FeaturesLike,
    actions: object,
    discount: object,
    horizon: object,
    basis: Any,
    temperature: object,
    names: Iterable[str] | None,
    state_names: Iterable[str] | None,
) -> ModelFreeSpec:
    """Validate the arguments of the constructor."""
    if isinstance(features, str | Mapping):
        if names is not None:
            raise InputError("features names its own columns. Leave `names` out.")
        compiled = None
    elif callable(features) and accepts_arguments(features, 2):
        compiled = Features(features, None if names is None else validate_names(names))
    else:
        raise InputError(
            "features must be a function features(states, actions) of arrays with one row for each "
            "pair, a formula, or a dict from name to expression."
        )
    if isinstance(basis, str) and basis == "auto":
        basis = None
    elif not (callable(basis) and (accepts_arguments(basis, 1) or accepts_arguments(basis, 2))):
        raise InputError('basis must be "auto", or a function basis(states) of an (m, dim) array.')
    rows = _validate_actions(actions)
    columns = None if state_names is None else validate_column_names(state_names)
    width = rows.shape[1]
    spec = ModelFreeSpec(
        compiled,
        rows,
        validate_number(discount, "discount", minimum=0, maximum=1),
        None if horizon is None else validate_integer(horizon, "horizon", minimum=1),
        validate_number(temperature, "temperature", minimum=0, exclusive=True),
        basis,
        columns,
        ("action",) if width == 1 else tuple(f"action{index}" for index in range(width)),
        None,
    )
    if spec.is_myopic and basis is not None:
        raise InputError("basis has no effect at discount=0 or horizon=1. Leave it out.")
    return spec


def name_action_columns(spec: ModelFreeSpec, action: str | Iterable[str]) -> ModelFreeSpec:
    """Return `spec` with these names for the action's columns."""
    names = validate_column_names(action)
    if len(names) != spec.actions.shape[1]:
        raise InputError(
            f"action names {len(names)} columns, but each of `actions` has {spec.actions.shape[1]} "
            "entries. Name one column for each."
        )
    return replace(spec, action_names=names)


def resolve_spec(spec: ModelFreeSpec, source: FeaturesLike, episodes: Episodes) -> ModelFreeSpec:
    """Return `spec` with the state's columns, and the features of `source` on them."""
    if spec.state_dimension is not None:
        return spec
    if episodes.is_out_of_core:
        raise InputError(
            "A ModelFree model needs its episodes in memory, and these are read in parts. Read "
            "them, or a sample, with Demonstrations.from_table."
        )
    names = spec.state_names or episodes.state_names
    states = read_states(spec, episodes)
    if names is not None and len(names) != states.shape[1]:
        if spec.state_names is not None and len(names) > 1:
            raise InputError(
                f"There are {len(names)} names for the state's {states.shape[1]} columns. Give "
                "one name for each."
            )
        names = None  # one column of a table holds whole vectors
    spec = replace(spec, state_names=names, state_dimension=states.shape[1])
    if spec.features is not None:
        return replace(spec, features=spec.features.with_names(*spec.list_pairs(states[:7])))
    if isinstance(source, Mapping):
        return replace(spec, features=compile_expressions(source, get_columns(spec), spec.actions))
    is_terminated = classify_last_transitions(spec, episodes)[0]
    # A terminal state has no reward, so it must add no category and change no scale.
    final_rows = episodes.state_sequences.offsets[1:] - 1
    states = np.delete(states, final_rows[is_terminated & episodes.has_final_state], axis=0)
    # A constant matters only if actions can affect the length of an episode.
    has_constant = not spec.is_myopic and bool(is_terminated.any())
    features = compile_formula(
        str(source), get_columns(spec), *spec.list_pairs(states), has_constant=has_constant
    )
    return replace(spec, features=features)


def get_columns(spec: ModelFreeSpec) -> Columns:
    """Return the names that text may use."""
    if spec.state_names is None:
        raise InputError(
            "features is text, but the state's columns have no names. Give `state_names` (in "
            "`from_demonstrations`, `state`), or read a table with state=[...]."
        )
    if shared := {*spec.state_names} & {*spec.action_names}:
        raise InputError(
            f"The state and the action both have a column {shared.pop()!r}. Rename one."
        )
    return Columns(spec.state_names, spec.action_names)


def read_demonstrations(
    source: Demonstrations | TableLike, options: Mapping[str, Any]
) -> Demonstrations:
    """Return the episodes of `ModelFree.from_demonstrations`."""
    if unknown := sorted(options.keys() - TableOptions.__optional_keys__):
        raise TypeError(f"from_demonstrations() got an unexpected keyword argument {unknown[0]!r}")
    if not isinstance(source, Demonstrations):
        return read_episodes(Demonstrations, source, has_numeric_state=True, **options)[0]
    if unused := sorted(options.keys() - {"state", "action"}):
        raise InputError(
            f"{unused[0]} applies to a table, but demonstrations is a Demonstrations. Pass it "
            "where those are read."
        )
    return source


def list_observed_actions(episodes: Episodes) -> Array | list:
    """Return the distinct actions, sorted."""
    sequence = episodes.action_sequences
    if sequence.labels is not None and sequence.labels.numeric_values is None:
        return sort_labels(sequence.labels.array[np.unique(sequence.entries)].tolist())
    actions = np.unique(validate_vectors(sequence, None, "action"), axis=0)
    return actions.astype(np.int64) if (actions == np.round(actions)).all() else actions


def append_constant(features: Features, states: Floats, actions: Array) -> Floats:
    """Return the `features`, and a last column of ones."""
    return np.column_stack([features.compute_table(states, actions).T, np.ones(len(states))])


def _validate_actions(actions: object) -> Array:
    """Return two or more distinct actions, (A, k)."""
    try:
        rows = np.array(actions)
    except ValueError:
        rows = np.array(None)
    rows = rows[:, None] if rows.ndim == 1 else rows
    is_text = rows.shape[1:] == (1,) and all(isinstance(label, str) for label in rows.flat)
    is_numeric = rows.ndim == 2 and rows.dtype.kind in "biuf" and np.isfinite(rows).all()
    if not (is_text or is_numeric) or len(rows) < 2:
        raise InputError(
            f"actions is {actions!r}. List two or more: finite numbers, equally long vectors of "
            "numbers, or text labels."
        )
    if len(rows) > MAX_ACTION_COUNT:
        raise InputError(
            f"There are {len(rows):,} actions, and a ModelFree model takes up to "
            f"{MAX_ACTION_COUNT}. For continuous actions use Continuous or LinearQuadratic."
        )
    distinct, counts = np.unique(rows.astype(str) if is_text else rows, axis=0, return_counts=True)
    if counts.max() > 1:
        duplicate = format_action(distinct[counts.argmax()])
        raise InputError(f"actions lists {duplicate} twice. List it once.")
    return rows.astype(object if is_text else float if rows.dtype.kind == "f" else np.int64)
