"""Conversion between a tabular spec and the constructor arguments that a saved file stores."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.base.feature_basis import UnrecordedBasis, attach_basis, list_bases
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.space import reduce_mask_to_shape
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.building.arrays import build_spec
from fastirl.models.tabular.factored_frequencies import FactoredFrequencies
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec, UnknownTransitions
from fastirl.utils.arrays import Array, Bools, Floats, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import RoundedLabels
lazy from fastirl.models.tabular.first_stage import attach_first_stage

# The names of features that may depend on a basis: categories, splines, and standardized columns.
_BASIS_DEPENDENT_NAME_PATTERN = re.compile(
    r"\[.*\]|(scale|center|standardize|mean|median|std|min|max)\("
)


def export_definition(spec: TabularSpec) -> dict[str, object]:
    """Return the arguments that rebuild the spec, with 0 at the pairs that are not allowed."""
    dynamics, space, names = spec.dynamics, spec.space, [*map(str, spec.names)]
    basis = next(iter(list_bases(spec.names)), {})
    log_reference = np.broadcast_to(dynamics.log_reference[0], spec.features.state_action_shape)
    offset = spec.temperature * np.where(
        dynamics.is_allowed, dynamics.scaled_reward_offset - log_reference, 0.0
    )
    features = _export_features(spec)
    definition: dict[str, object] = {
        "transitions": export_transitions(dynamics),
        "features": features,
        "names": None if isinstance(features, dict) else list(names),
        "horizon": space.horizon,
        "discount": dynamics.discount,
        "temperature": spec.temperature,
        "terminal": ~dynamics.is_nonterminal,
        "allowed": dynamics.is_allowed if len(dynamics.is_allowed) > 1 else dynamics.is_allowed[0],
        "start": spec.start,
        "reference": np.exp(log_reference) if log_reference.any() else None,
        "offset": _squeeze_constant_axes(offset) if offset.any() else None,
        "on_arrival": [names[index] for index in spec.next_state_features],
        "averaged": [index for index, values in spec.arrival_features.items() if values is None],
        "states": space.states,
        "actions": space.actions,
        "rounded_labels": isinstance(space.states, RoundedLabels),
        "basis": None if isinstance(basis, UnrecordedBasis) else basis,
    }
    if spec.unknown_transitions is not None:
        definition["estimated"] = _export_estimation(spec.unknown_transitions, spec.first_stage)
    return definition


def restore_spec(definition: Mapping[str, Any]) -> TabularSpec:
    """Validate a saved definition, and return its spec."""
    arguments = dict(definition)
    # "averaged" lists the features that were saved as expectations over the next state.
    averaged, estimation = arguments.pop("averaged"), arguments.pop("estimated", None)
    basis = arguments.pop("basis", None)
    if arguments.pop("rounded_labels", False):
        arguments |= {key: RoundedLabels(arguments[key].values) for key in ("states", "actions")}
    spec = build_spec(**arguments)
    feature_indices = range(len(spec.names))
    averaged_features = dict.fromkeys(
        feature_indices[validate_integer(index, "averaged", minimum=0)] for index in averaged
    )
    spec = replace(spec, arrival_features={**spec.arrival_features, **averaged_features})
    if estimation is not None:
        spec = _restore_estimation(spec, estimation)
    if basis is None:
        depends_on_basis = any(map(_BASIS_DEPENDENT_NAME_PATTERN.search, spec.names))
        basis = UnrecordedBasis(spec) if depends_on_basis else {}
    elif not (isinstance(basis, dict) and all(isinstance(entry, dict) for entry in basis.values())):
        raise InputError("basis must be a dict from each transform to a dict of its parameters.")
    return replace(spec, names=attach_basis(spec.names, basis))


def export_transitions(dynamics: Dynamics) -> sparse.csr_array | list[sparse.csr_array]:
    """Return the transitions as an (S*A, S) matrix, or as one for each step."""
    stacked = to_scipy_csr(dynamics.transitions, len(dynamics.is_nonterminal))
    if not (stride := dynamics.transitions.stride):
        return stacked
    steps = [stacked[row : row + stride] for row in range(0, len(stacked.indptr) - 1, stride)]
    return steps if steps[-1].nnz else steps[:-1]  # the last decision needs no transitions


def _export_estimation(
    unknown: UnknownTransitions, estimate: FirstStageEstimate | None
) -> dict[str, object]:
    """Return the record of unknown and estimated transitions. The file format fixes its keys."""
    record: dict[str, object] = {"uncharted": unknown.mask, "remedy": unknown.message}
    if estimate is None:
        return record
    frequencies = estimate.frequencies
    if isinstance(frequencies, FactoredFrequencies):
        record["factors"] = {
            "cell_outcomes": frequencies.cell_outcomes,
            "multinomial_indices": frequencies.factors.multinomial_indices,
            "proportions": frequencies.factors.proportions,
            "term_outcomes": frequencies.factors.term_outcomes,
            "censoring_intervals": frequencies.factors.censoring_intervals,
        }
    return record | {
        "demonstrations": estimate.episodes,
        "assumptions": estimate.note,
        "seen": frequencies.observed_outcomes,
        "pools": frequencies.multinomial_indices,
        "shares": frequencies.proportions,
        "outcomes": frequencies.term_outcomes,
        "slots": frequencies.data_indices,
        "arriving": frequencies.arrival_feature_indices,
        "arrivals": frequencies.arrival_feature_values,
        "intervals": frequencies.censoring_intervals,
    }


def _restore_estimation(spec: TabularSpec, record: Mapping[str, Any]) -> TabularSpec:
    """Return the spec with the record of `_export_estimation`, after checking all its indices."""
    mask, shape = np.asarray(record["uncharted"], bool), spec.space.shape
    _check_consistent(mask.shape in (shape, (1, *shape[1:])))
    spec = replace(spec, unknown_transitions=UnknownTransitions(mask, str(record["remedy"])))
    if "demonstrations" not in record:
        return spec
    # Version 1 files have no censoring intervals.
    intervals = np.asarray(record.get("intervals", np.zeros((0, 3), np.int64)))
    frequencies = TransitionFrequencies(
        observed_outcomes=np.asarray(record["seen"]),
        multinomial_indices=np.asarray(record["pools"]),
        proportions=np.asarray(record["shares"]),
        term_outcomes=np.asarray(record["outcomes"]),
        data_indices=np.asarray(record["slots"]),
        arrival_feature_indices=np.asarray(record["arriving"]),
        arrival_feature_values=np.asarray(record["arrivals"]),
        censoring_intervals=intervals,
    )
    episodes, outcome_count = record["demonstrations"], len(frequencies.proportions)
    arrival_values, state_entries = (
        frequencies.arrival_feature_values,
        episodes.state_sequences.entries,
    )
    term_count, stored_count = len(arrival_values), len(spec.dynamics.transitions.values)
    _check_consistent(
        _are_indices(frequencies.observed_outcomes, len(state_entries), outcome_count)
        and _are_indices(frequencies.multinomial_indices, outcome_count, outcome_count)
        and _are_indices(frequencies.term_outcomes, term_count, outcome_count)
        and _are_indices(frequencies.data_indices, term_count, stored_count)
        and _are_indices(
            frequencies.arrival_feature_indices, arrival_values.shape[1], len(spec.names)
        )
        and intervals.shape[1:] == (3,)
        and _are_indices(intervals.ravel(), intervals.size, outcome_count)
    )
    if "factors" in record:
        frequencies = _restore_factors(frequencies, record["factors"])
    estimate = FirstStageEstimate(episodes, frequencies, str(record["assumptions"]))
    return attach_first_stage(spec, estimate)


def _restore_factors(
    cells: TransitionFrequencies, record: Mapping[str, Any]
) -> FactoredFrequencies:
    """Return the frequencies of `cells` with the saved factors, after checking their indices."""
    cell_outcomes = np.asarray(record["cell_outcomes"])
    factors = TransitionFrequencies(
        observed_outcomes=np.zeros(0, np.int64),
        multinomial_indices=np.asarray(record["multinomial_indices"]),
        proportions=np.asarray(record["proportions"]),
        term_outcomes=np.asarray(record["term_outcomes"]),
        censoring_intervals=np.asarray(record["censoring_intervals"]),
    )
    _check_consistent(cell_outcomes.ndim == 2 and len(cell_outcomes) == len(cells.proportions))
    outcome_count, intervals = len(factors.proportions), factors.censoring_intervals
    term_count = len(cells.term_outcomes) * cell_outcomes.shape[1]
    _check_consistent(
        _are_indices(cell_outcomes.ravel(), cell_outcomes.size, outcome_count)
        and _are_indices(factors.multinomial_indices, outcome_count, outcome_count)
        and _are_indices(factors.term_outcomes, term_count, outcome_count)
        and intervals.shape[1:] == (3,)
        and _are_indices(intervals.ravel(), intervals.size, outcome_count)
    )
    cell_fields = {field.name: getattr(cells, field.name) for field in fields(cells)}
    return FactoredFrequencies(**cell_fields, factors=factors, cell_outcomes=cell_outcomes)


def _are_indices(values: Array, length: int, bound: int) -> bool:
    """Return whether `values` is `length` integers in [0, bound)."""
    is_vector = values.shape == (length,) and values.dtype.kind == "i"
    return is_vector and bool(((values >= 0) & (values < bound)).all())


def _check_consistent(is_consistent: bool) -> None:
    """Raise the error for a corrupt record of the transitions, unless `is_consistent`."""
    if not is_consistent:
        raise InputError("The record of the transitions does not fit the model. Save it again.")


def _export_features(spec: TabularSpec) -> Floats | sparse.csr_array | dict[str, Floats]:
    """Return the features in the user's units, in the most compact form that `Tabular` takes."""
    features, is_allowed, offsets = spec.features, spec.dynamics.is_allowed, spec.feature_offsets
    arrivals, is_time_varying = spec.next_state_features, spec.has_time_varying_features
    state_count, action_count = features.state_action_shape
    if features.sparse_matrix is None and not arrivals:
        table = features.unpadded_dense + offsets[: None if is_time_varying else 1, None, None]
        table *= spec.temperature * reduce_mask_to_shape(is_allowed, table.shape)[..., None]
        # Of the shapes that users may give, only a table by state lacks the action axis.
        action_axis_length = action_count if len(table) > 1 else table.shape[2]
        shape = len(table), state_count, action_axis_length, table.shape[3]
        return _squeeze_constant_axes(np.broadcast_to(table, shape))
    if is_time_varying or features.unpadded_dense.any() or features.sparse_matrix is None:
        return {
            name: arrivals[index] if index in arrivals else _export_compact_feature(spec, index)
            for index, name in enumerate(map(str, spec.names))
        }
    is_used = sparse.csr_array(is_allowed.any(axis=0).reshape(-1, 1))
    scales = np.full(features.feature_count, spec.temperature)
    scales[list(arrivals)] = 0.0
    uncentered = features.sparse_matrix + is_used @ sparse.csr_array(offsets[:1])
    matrix = uncentered @ sparse.diags_array(scales)
    for index, values in arrivals.items():
        by_pair = sparse.csr_array(np.repeat(values, action_count)[:, None])
        matrix += by_pair @ sparse.eye_array(1, features.feature_count, k=index)
    return matrix


def _export_compact_feature(spec: TabularSpec, index: int) -> Floats:
    """Return one feature as an (S,), (S, A) or (T, S, A) array, whichever is the smallest."""
    column = spec.export_feature(index)
    is_used: Bools = reduce_mask_to_shape(spec.dynamics.is_allowed, column.shape)
    by_state = column.max(axis=2, keepdims=True, where=is_used, initial=-np.inf)
    if len(column) == 1 and (column == by_state).all(where=is_used):
        return _squeeze_constant_axes(np.where(is_used.any(axis=2, keepdims=True), by_state, 0.0))
    return _squeeze_constant_axes(np.where(is_used, column, 0.0))


def _squeeze_constant_axes(table: Floats) -> Floats:
    """Drop the step axis of a (1, S, A, ...) table, and its action axis if that has length 1."""
    if len(table) > 1:
        return table
    return table[0, :, 0] if table.shape[2] == 1 else table[0]
