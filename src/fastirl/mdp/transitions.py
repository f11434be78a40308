"""Parsing and validation of transitions, from each accepted input format to `CsrTransitions`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from scipy import sparse

from fastirl.mdp.layout import MAX_CSR_ENTRIES, CsrTransitions
from fastirl.mdp.space import MdpSpace
from fastirl.utils.arrays import Array, Bools, compute_offsets, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

# Accepts single-precision rounding, and rejects an error in the sixth decimal.
ROW_SUM_TOLERANCE = 1e-6

_ACCEPTED_FORMATS_HINT = (
    "Give an (S, A, S) array, a sparse (S*A, S) matrix, an integer (S, A) table of successors or, "
    "if they vary with time, a list of horizon - 1 of these."
)


class StepTransitions(NamedTuple):
    """One step's CSR transitions, not yet validated; the arrays may alias the caller's."""

    shape: tuple[int, int]
    row_lengths: Array
    columns: Array
    values: Array
    is_successor_table: bool = False


def parse_transitions(
    transitions: object, horizon: int | None
) -> tuple[list[StepTransitions], bool]:
    """Return the transitions of each step that is specified, and whether they vary with time."""
    if not _is_time_varying(transitions):
        return [_parse_step_transitions(transitions, "transitions")], False
    if horizon is None or len(transitions) not in (horizon - 1, horizon):
        requirement = (
            "a horizon" if horizon is None else f"{horizon - 1} for a horizon of {horizon}"
        )
        raise InputError(
            f"transitions is a list of {len(transitions)}, one for each step, which needs "
            f"{requirement}. {_ACCEPTED_FORMATS_HINT} For a list with one for each action, "
            "use `from_mdptoolbox`."
        )
    _check_transition_memory(sum(getattr(step, "nnz", 0) for step in transitions), 0)
    slices = [
        _parse_step_transitions(step, f"transitions[{t}]") for t, step in enumerate(transitions)
    ]
    if len(slices) > 1 and slices[0].shape[1] == 1 and sparse.issparse(transitions[0]):
        raise InputError(
            "transitions is a list of square matrices, which would be steps with a single action. "
            "If there is one for each action, use `Tabular.from_mdptoolbox`."
        )
    for t, step in enumerate(slices):
        if step.shape != slices[0].shape:
            raise InputError(
                f"transitions[{t}] has {step.shape} states and actions, but transitions[0] has "
                f"{slices[0].shape}. Give every step the same ones."
            )
    return slices, True


def compute_listed_pair_mask(
    slices: list[StepTransitions], space: MdpSpace, *, is_time_varying: bool
) -> Bools:
    """Return a (T or 1, S, A) mask that is false where a successor table holds -1."""
    if not any(step.is_successor_table for step in slices):
        return np.ones((1, *space.shape[1:]), bool)
    masks = [
        (step.row_lengths > 0).reshape(step.shape) | (not step.is_successor_table)
        for step in slices
    ]
    if is_time_varying and len(masks) < space.shape[0]:
        masks.append(np.any(masks, axis=0))
    return np.array(masks)


def validate_transitions(
    slices: list[StepTransitions], is_allowed: Bools, space: MdpSpace, *, is_time_varying: bool
) -> CsrTransitions:
    """Return the rows in `is_allowed`, (T or 1, S, A); raise unless each is a distribution."""
    step_count, state_count, action_count = space.shape
    shape = (step_count if is_time_varying else 1, state_count, action_count)
    _check_transition_memory(
        sum(len(step.values) for step in slices), shape[0] * is_allowed[0].size
    )
    is_required = (
        np.broadcast_to(is_allowed, shape).flatten()
        if is_time_varying
        else is_allowed.any(axis=0).ravel()
    )
    # The last decision needs no transition.
    empty_rows = np.zeros((shape[0] - len(slices)) * state_count * action_count, np.int64)
    is_required[len(is_required) - len(empty_rows) :] = False
    row_lengths = np.concatenate([step.row_lengths for step in slices] + [empty_rows])
    columns = _concatenate_arrays([step.columns for step in slices])
    values = _concatenate_arrays([step.values for step in slices]).astype(float, copy=False)
    if not is_required.all():
        is_kept = np.repeat(is_required, row_lengths)
        row_lengths, columns, values = row_lengths * is_required, columns[is_kept], values[is_kept]
    if len(values) > MAX_CSR_ENTRIES or len(row_lengths) > MAX_CSR_ENTRIES:
        raise InputError(f"The transitions hold more than {MAX_CSR_ENTRIES:,} entries, the limit.")
    offsets = compute_offsets(row_lengths)

    def format_row(row: int) -> str:
        return space.format_location(shape, tuple(map(int, np.unravel_index(row, shape))))

    def format_entry(entry: int) -> str:
        return format_row(int(np.searchsorted(offsets, entry, side="right")) - 1)

    is_out_of_range = (columns < 0) | (columns >= state_count)
    if columns.dtype.kind == "f":
        is_out_of_range |= columns != np.floor(columns)
    if is_out_of_range.any():
        (entry,) = find_first_true(is_out_of_range)
        hint = " They seem to count from 1: subtract 1." if columns.max() == state_count else ""
        raise InputError(
            f"The successor of {format_entry(entry)} is {columns[entry]}. Successors are whole "
            f"numbers from 0 to {state_count - 1}, or -1 where the action is not allowed.{hint}"
        )
    is_invalid = ~((values > 0) & (values < np.inf))
    if is_invalid.any():
        (entry,) = find_first_true(is_invalid)
        raise InputError(
            f"The probability of moving from {format_entry(entry)} to state "
            f"{space.states[columns[entry]]!r} is {values[entry]}. It must be between 0 and 1."
        )
    row_sums, is_nonempty = np.zeros(len(row_lengths)), row_lengths > 0
    row_sums[is_nonempty] = np.add.reduceat(values, offsets[:-1][is_nonempty])
    is_invalid = is_required & (np.abs(row_sums - 1) > ROW_SUM_TOLERANCE)
    if is_invalid.any():
        (row,) = find_first_true(is_invalid)
        remedy = (
            "Correct the row; it is never rescaled automatically"
            if row_sums[row]
            else "If the action is not available there, exclude it with `allowed`; if episodes end "
            "in that state, list it in `terminal`"
        )
        raise InputError(
            f"The transition probabilities of {format_row(row)} sum to {row_sums[row]:.9g}, not 1. "
            f"{remedy}. Rows like this: {is_invalid.sum():,} of {is_required.sum():,}."
        )
    # Normalize exactly: a discount near 1 would amplify even this rounding error.
    divisors = np.repeat(row_sums, row_lengths)
    values = np.divide(values, divisors, out=divisors)
    stride = state_count * action_count if is_time_varying else 0
    return CsrTransitions.from_arrays(
        offsets.astype(np.uint32), columns.astype(np.uint32), values, stride
    )


def to_scipy_csr(rows: CsrTransitions, column_count: int) -> sparse.csr_array:
    """Return the rows of all steps as one SciPy matrix, ((T or 1) * S * A, column_count)."""
    parts = rows.values, rows.columns.astype(np.int64), rows.offsets.astype(np.int64)
    return sparse.csr_array(parts, shape=(len(rows.offsets) - 1, column_count))


def validate_sparse_matrix(matrix: Any, name: str) -> sparse.csr_array:
    """Return a validated copy in canonical CSR format, without explicit zeros."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a sparse matrix of real numbers with two axes.")
    try:
        # SciPy's format conversions do not validate indices.
        matrix_copy = matrix.astype(float, copy=False).copy()
        if hasattr(matrix_copy, "indptr"):
            if (np.diff(matrix_copy.indptr) < 0).any():
                raise ValueError("its index pointer decreases")
            matrix_copy.check_format(full_check=True)
        rows = (
            matrix_copy
            if isinstance(matrix_copy, sparse.csr_array)
            else sparse.csr_array(matrix_copy)
        )
    except ValueError as error:
        raise InputError(f"{name} is a corrupt sparse matrix: {error}. Build it again.") from None
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows


def _check_transition_memory(entry_count: int, row_count: int) -> None:
    """Check the measured peak memory of validating this many transitions."""
    remedy = "Use fewer states or successors; if no step differs, give one table and not a list."
    check_memory(8 * (6 * entry_count + 4 * row_count), "Holding these transitions", remedy)


def _concatenate_arrays(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.int64)])


def _is_time_varying(transitions: object) -> TypeGuard[Sequence[object]]:
    """Distinguish a sequence of steps from one array that is written as nested lists."""
    if not isinstance(transitions, list | tuple):
        return getattr(transitions, "ndim", 0) == 4
    if not transitions or any(sparse.issparse(step) for step in transitions):
        return True
    parts = [validate_numeric(step, "transitions") for step in transitions]
    if any(part.ndim == 3 for part in parts):
        return True
    if not all(part.ndim == 2 and part.dtype.kind in "iu" for part in parts):
        return False
    is_nested_list = not isinstance(transitions[0], np.ndarray) and parts[0].shape[1] == len(parts)
    return not (
        is_nested_list and all((part >= 0).all() and part.sum(1).max() <= 1 for part in parts)
    )


def _parse_step_transitions(transitions: object, name: str) -> StepTransitions:
    if sparse.issparse(transitions):
        rows = validate_sparse_matrix(transitions, name)
        shape = rows.shape
        if 0 not in shape and shape[0] % shape[1] == 0:
            pair_shape = shape[1], shape[0] // shape[1]
            return StepTransitions(pair_shape, np.diff(rows.indptr), rows.indices, rows.data)
    else:
        array = validate_numeric(transitions, name)
        shape = array.shape
        if array.size and array.ndim == 2:
            is_listed = (array != -1).ravel()
            successors = array.ravel()[is_listed]
            return StepTransitions(
                shape, is_listed, successors, np.ones(len(successors)), is_successor_table=True
            )
        if array.size and array.ndim == 3 and shape[0] == shape[2]:
            entries, row_starts = np.flatnonzero(array != 0), np.arange(0, array.size + 1, shape[0])
            row_lengths = np.diff(np.searchsorted(entries, row_starts))
            columns = entries - np.repeat(row_starts[:-1], row_lengths)
            return StepTransitions(shape[:2], row_lengths, columns, array.ravel()[entries])
    hint = ""
    if len(shape) == 3 and shape[1] == shape[2]:
        hint = " If actions come first, pass `transitions.transpose(1, 0, 2)`."
    raise InputError(f"{name} has shape {shape}. {_ACCEPTED_FORMATS_HINT}{hint}")
