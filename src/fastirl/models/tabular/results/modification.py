"""A tabular spec with other transitions, features, allowed actions, start or discount."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.base.parameters import make_unique_name
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.space import MdpSpace, validate_finite_table
from fastirl.mdp.transitions import StepTransitions, parse_transitions, to_scipy_csr
from fastirl.models.tabular.binding import check_start_transitions
from fastirl.models.tabular.building.arrays import validate_start
from fastirl.models.tabular.building.feature_input import can_center_features
from fastirl.models.tabular.results import edits
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.arrays import Array, Floats, find_first_true, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
lazy from fastirl.models.tabular.building.assembly import is_file_name
lazy from fastirl.models.tabular.definition import export_transitions

_CHANGE_NAMES = ("transitions", "features", "allowed", "bonus", "discount", "start")
_OTHER_MODEL_REMEDY = "or build the other model in full and pass it as `model`"


def apply_changes(spec: TabularSpec, changes: Mapping[str, Any]) -> TabularSpec:
    """Return the spec after the changes of `Fit.counterfactual`, without its first stage."""
    for name in changes:
        if name not in _CHANGE_NAMES:
            raise InputError(
                f"A tabular model has no {name!r} to change. Change {', '.join(_CHANGE_NAMES)} or "
                f"theta, {_OTHER_MODEL_REMEDY}."
            )
    transitions, features, allowed, bonus, discount, start = map(changes.get, _CHANGE_NAMES)
    result = spec
    if transitions is not None or allowed is not None or bonus is not None:
        discount = spec.dynamics.discount if discount is None else discount
        dynamics = _modify_dynamics(spec.dynamics, transitions, allowed, bonus, discount)
        result = _replace_dynamics(spec, dynamics)
    elif discount is not None:
        result = replace_discount(spec, discount)
    feature_changes = _index_feature_changes(features, spec)
    result = _modify_features(
        spec, result, feature_changes, has_new_transitions=transitions is not None
    )
    formula_reads_rewards = spec.formula is not None and spec.formula.transitions is not None
    if features is not None or (transitions is not None and formula_reads_rewards):
        result = replace(result, formula=None)  # it no longer describes the features
    result = _replace_start(result, spec.start if start is None else start)
    return _update_unknown_transitions(spec, replace(result, first_stage=None))


def replace_discount(spec: TabularSpec, discount: float) -> TabularSpec:
    """Return the spec at another discount, sharing its tables."""
    dynamics = replace(
        spec.dynamics, discount=validate_number(discount, "discount", minimum=0, maximum=1)
    )
    if dynamics.space.horizon is None and dynamics.discount == 1:
        dynamics.check_termination()
    return _replace_dynamics(spec, dynamics)


def inherit_start(spec: TabularSpec, fitted: TabularSpec) -> TabularSpec:
    """Return the spec with the start of `fitted`, matched by label, if it has none itself."""
    if spec.start is not None or fitted.start is None:
        return spec
    states, start = fitted.space.states, fitted.start
    return _replace_start(spec, {states[index]: start[index] for index in start.nonzero()[0]})


def append_step_constant(spec: TabularSpec) -> TabularSpec:
    """Return the spec with a last feature that is 1 at every step."""
    count = len(spec.names)
    features = spec.features.change_basis(np.eye(count, count + 1))
    features.dense[..., count] = 1 / spec.temperature
    return replace(
        spec,
        features=features,
        feature_offsets=np.pad(spec.feature_offsets, [(0, 0), (0, 1)]),
        names=(*spec.names, make_unique_name("constant", spec.names)),
        formula=None,
    )


def _replace_start(spec: TabularSpec, start: object) -> TabularSpec:
    """Return the spec with a start given as an array, a state, or a dict of probabilities."""
    if start is None:
        return spec
    if not isinstance(start, list | np.ndarray):
        start = edits.parse_distribution(start, spec.space.states, "start").toarray()[0]
    return replace(spec, start=validate_start(start, spec.dynamics))


def _update_unknown_transitions(original: TabularSpec, modified: TabularSpec) -> TabularSpec:
    """Return `modified` with the pairs that received new transitions marked as known."""
    if (unknown := original.unknown_transitions) is None:
        return modified
    old, new = (
        to_scipy_csr(spec.dynamics.transitions, len(spec.space.states))
        for spec in (original, modified)
    )
    mask = np.zeros_like(unknown.mask)
    if old.shape == new.shape:
        is_unchanged = abs(old - new).sum(axis=1) == 0
        mask = unknown.mask & is_unchanged.reshape(-1, *mask.shape[1:])
    result = replace(modified, unknown_transitions=unknown._replace(mask=mask))
    check_start_transitions(result)
    return result


def _replace_dynamics(spec: TabularSpec, dynamics: Dynamics) -> TabularSpec:
    """Return the spec with other dynamics, and uncentered features if constants now matter."""
    features, offsets = spec.features, spec.feature_offsets
    if not offsets.any() or can_center_features(dynamics):
        return replace(spec, dynamics=dynamics)
    step_offsets = offsets if spec.has_time_varying_offsets else offsets[:1]
    table = features.unpadded_dense + step_offsets[:, None, None]
    return replace(
        spec,
        dynamics=dynamics,
        features=Features.from_arrays(table, features.sparse_matrix, features.state_action_shape),
        feature_offsets=np.zeros_like(offsets),
    )


def _modify_dynamics(
    old: Dynamics, transitions: object, allowed: Any, bonus: object, discount: float
) -> Dynamics:
    """Return validated dynamics with the user's changes; None means no change."""
    space = old.space
    steps, is_time_varying = _modify_transitions(old, transitions)
    if isinstance(allowed, str) and not is_file_name(allowed):
        condition = edits.apply_edit(old.is_allowed, allowed, "allowed", space)
        allowed = _squeeze_time_axis(condition * old.is_allowed)
    elif edits.is_table_source(allowed):
        edit_table = edits.EditTable(allowed, "allowed", space, ("state", "action", "allowed"))
        allowed = edit_table.read_columns()[edit_table.table.resolve_name("allowed")]
    mask = old.is_allowed
    if allowed is not None:
        mask = edits.apply_edit(old.is_allowed, allowed, "allowed", space)
    scaled_offset = np.where(old.is_allowed, old.scaled_reward_offset - old.log_reference, 0.0)
    offset = scaled_offset * old.temperature
    is_newly_allowed = (mask == 1) & ~old.is_allowed & old.is_nonterminal[:, None]
    if is_newly_allowed.any() and (offset.any() or old.log_reference.any()):
        raise InputError(
            f"The model does not allow {space.format_first_location(is_newly_allowed)}, so it "
            f"stores no offset or reference there. Omit that action, {_OTHER_MODEL_REMEDY}."
        )
    has_transitions = old.is_allowed if old.transitions.stride else old.is_allowed.any(axis=0)
    lacks_transitions = is_newly_allowed & ~has_transitions
    if transitions is None and lacks_transitions.any():
        raise InputError(
            f"The model does not allow {space.format_first_location(lacks_transitions)}, so it "
            "stores no transitions there. Give its `transitions` and `features` too, "
            f"{_OTHER_MODEL_REMEDY}."
        )
    if bonus is not None:
        offset = offset + edits.apply_edit(np.zeros((1, *space.shape[1:])), bonus, "bonus", space)
    return Dynamics.from_inputs(
        space,
        steps,
        is_time_varying=is_time_varying,
        discount=discount,
        temperature=old.temperature,
        terminal=~old.is_nonterminal,
        allowed=_squeeze_time_axis(mask),
        reference=np.exp(np.broadcast_to(old.log_reference[0], space.shape[1:])),
        offset=_squeeze_time_axis(offset),
    )


def _modify_transitions(old: Dynamics, change: object) -> tuple[list[StepTransitions], bool]:
    """Return each step's transitions after the change, and whether they vary with time."""
    space, pair_shape = old.space, old.space.shape[1:]
    is_dict = isinstance(change, Mapping) and not sparse.issparse(change)
    is_by_label = is_dict or edits.is_table_source(change)
    if change is not None and not is_by_label:
        steps, is_time_varying = parse_transitions(change, space.horizon)
        if steps and steps[0].shape != pair_shape:
            raise InputError(
                f"transitions has {steps[0].shape} states and actions, but the model has "
                f"{pair_shape}. Keep them the same, {_OTHER_MODEL_REMEDY}."
            )
        return steps, is_time_varying
    transitions = export_transitions(old)
    if is_by_label:
        is_replaced, new_rows = edits.parse_transition_edits(change, space)
        row_filter = sparse.diags_array(1.0 - is_replaced)
        if isinstance(transitions, list):
            transitions = [row_filter @ matrix + new_rows for matrix in transitions]
        else:
            transitions = row_filter @ transitions + new_rows
    return parse_transitions(transitions, space.horizon)


def _index_feature_changes(features: Any, spec: TabularSpec) -> dict[int, object]:
    """Return the user's change to each feature, by the feature's index."""
    if features is None:
        return {}
    if edits.is_table_source(features):
        features = edits.EditTable(features, "features", spec.space, ("state",)).read_columns()
    elif not isinstance(features, Mapping):
        table = spec.space.validate_table(features, "features", trailing_axis="d")
        if table.shape[3] != len(spec.names):
            raise InputError(
                f"features has {table.shape[3]} columns, but the model has {len(spec.names)}. "
                "Give all of them, or a dict from name to array of those that change."
            )
        return dict(enumerate(np.moveaxis(np.asarray(features), -1, 0)))
    names = Labels(spec.names)
    return {
        edits.resolve_label_index(name, names, "features", "feature"): change
        for name, change in features.items()
    }


def _modify_features(
    original: TabularSpec,
    modified: TabularSpec,
    changes: dict[int, object],
    *,
    has_new_transitions: bool,
) -> TabularSpec:
    """Return `modified` with the changed features, and the arrival features recomputed."""
    dynamics, space, features = modified.dynamics, modified.space, original.features
    is_newly_allowed = dynamics.is_allowed & ~original.dynamics.is_allowed
    is_by_state = features.dense.shape[2] == 1 and features.sparse_matrix is None
    is_unknown = is_newly_allowed & (not is_by_state)
    columns, arrivals = {}, dict(original.arrival_features)
    affected = range(len(original.names)) if is_unknown.any() else sorted({*changes, *arrivals})
    for index in affected:
        name = f"Feature {original.names[index]!r}"
        if (values := arrivals.get(index)) is not None:
            if index in changes:
                values = _modify_arrival_feature(values, changes[index], name, space)
                arrivals[index] = values
            if index in changes or has_new_transitions or is_newly_allowed.any():
                columns[index] = _compute_expected_arrival(values, dynamics, name)
        elif has_new_transitions and index in arrivals and index not in changes:
            raise InputError(
                f"{name} depends on the next state, so it changes with the transitions. Give its "
                f"new values in `features`, {_OTHER_MODEL_REMEDY}."
            )
        elif index in changes or is_unknown.any():
            column = np.where(is_unknown, np.nan, original.export_feature(index))
            column = edits.apply_edit(column, changes.get(index, {}), name, space)
            if (is_missing := is_unknown & np.isnan(column)).any():
                raise InputError(
                    f"The model did not allow {space.format_first_location(is_missing)}, so it "
                    f"stores no features there. {name} needs a value: give it in `features`, "
                    f"{_OTHER_MODEL_REMEDY}."
                )
            columns[index] = validate_finite_table(column, dynamics.is_allowed, space, name)
    if not columns:
        return modified
    offsets = modified.feature_offsets.copy()
    offsets[:, list(columns)] = 0.0
    return replace(
        modified,
        features=_replace_feature_columns(modified.features, columns, dynamics.temperature),
        feature_offsets=offsets,
        arrival_features=arrivals,
    )


def _modify_arrival_feature(values: Floats, change: Any, name: str, space: MdpSpace) -> Floats:
    """Return an arrival feature's values by state, (S,), after the user's change."""
    if callable(change):
        change = change(values.copy())
    table = np.broadcast_to(values[:, None], (1, *space.shape[1:]))
    table = edits.apply_edit(table, change, name, space)
    if not np.array_equal(table, np.broadcast_to(table[:1, :, :1], table.shape), equal_nan=True):
        raise InputError(f"{name} is an arrival feature. Give it one value for each state.")
    return table[0, :, 0]


def _compute_expected_arrival(values: Floats, dynamics: Dynamics, name: str) -> Floats:
    """Return the expectation of `values`, (S,), at the next state, (T or 1, S, A)."""
    space, transitions = dynamics.space, dynamics.transitions
    column = (to_scipy_csr(transitions, len(values)) @ values).reshape(-1, *space.shape[1:])
    has_empty_row = (np.diff(transitions.offsets) == 0).reshape(column.shape)
    if (has_empty_row & dynamics.is_allowed).any():
        raise InputError(
            f"{name} is an arrival feature, so the last decision needs transitions too. Give a "
            f"list of {space.horizon}."
        )
    if not np.isfinite(column).all():
        state = transitions.columns[find_first_true(~np.isfinite(values[transitions.columns]))]
        raise InputError(
            f"{name} is {values[state]} at state {space.states[state]!r}, which can now be "
            "entered. Give it a finite value in `features`."
        )
    return column


def _replace_feature_columns(
    features: Features, columns: dict[int, Floats], temperature: float
) -> Features:
    """Replace some columns. They join the sparse part, so that the dense part keeps its shape."""
    count, pair_shape = features.feature_count, features.state_action_shape
    scales = np.ones(count)
    scales[list(columns)] = 0.0
    terms = []
    if features.sparse_matrix is not None:
        terms.append(features.sparse_matrix @ sparse.diags_array(scales))
    for index, column in columns.items():
        (rows,) = np.nonzero(column.ravel())
        entries = column.ravel()[rows] / temperature, (rows, np.full(len(rows), index))
        terms.append(
            sparse.csr_array(entries, (len(column) * pair_shape[0] * pair_shape[1], count))
        )
    row_count = max(term.shape[0] for term in terms)
    matrix = sum(sparse.vstack([term] * (row_count // term.shape[0])) for term in terms)
    return Features.from_arrays(
        features.unpadded_dense * scales, sparse.csr_array(matrix), pair_shape
    )


def _squeeze_time_axis(table: Array) -> Array:
    """Return a (1, S, A) table as (S, A), and a (T, S, A) one unchanged."""
    return table if len(table) > 1 else table[0]
