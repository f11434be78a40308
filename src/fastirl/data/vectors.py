"""States and actions that are vectors of numbers."""

import numpy as np

from fastirl.data.ragged import RaggedArray
from fastirl.utils.arrays import Array, Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_MAX_FORMATTED_ENTRIES = 12


def validate_vectors(sequence: RaggedArray, size: int | None, kind: str) -> Floats:
    """Return the entries as an (entry_count, size) array, parsing labels as numbers.

    `kind` is "state" or "action", for messages. If `size` is None, the entries determine it.
    """
    entries = sequence.entries
    if sequence.labels is not None:
        numbers = sequence.labels.numeric_values
        if numbers is None and (numbers := _parse_tuples(sequence.labels)) is None:
            position = _find_first_non_numeric(entries, sequence.labels)
            raise InputError(
                f"The {kind}s are labels, such as {sequence.format_entry(position)}. This model "
                "needs numbers, all finite."
            )
        entries = numbers[entries]
    if size is None:
        size = entries.shape[-1] if entries.ndim > 1 else 1
    if entries.shape[1:] != (size,) and (entries.ndim, size) != (1, 1):
        raise InputError(
            f"Each {kind} has shape {entries.shape[1:]}, but the model's have {size} entries. Give "
            f"an (episodes, steps, {size}) array or a list of (steps, {size}) arrays; wrap a "
            "single episode in a list."
        )
    return np.ascontiguousarray(entries.reshape(len(entries), size), float)


def validate_points(points: object, dimension: int, name: str) -> Floats:
    """Return one point or several as a finite (m, dimension) array."""
    array = validate_numeric(points, name)
    rows = array.reshape(-1, 1) if dimension == 1 and array.ndim < 2 else np.atleast_2d(array)
    if rows.ndim != 2 or rows.shape[1] != dimension or not len(rows):
        raise InputError(
            f"{name} has shape {array.shape}. Give {dimension} coordinates, or rows of as many."
        )
    if not np.isfinite(rows).all():
        row = rows[find_first_true(~np.isfinite(rows))[0]]
        raise InputError(f"{name} has {format_vector(row)}. Give finite numbers.")
    return rows.astype(float)


def _parse_tuples(labels: Labels) -> Floats | None:
    """Return labels such as "(0.5, 1)", which a table's tuple cells become, as rows of numbers."""
    texts = [str(label) for label in labels]
    if not all(text.startswith("(") and text.endswith(")") for text in texts):
        return None
    return Labels(tuple(text[1:-1].removesuffix(",").split(",")) for text in texts).numeric_values


def format_vector(vector: Array) -> str:
    """Return `vector`, (k,), as text for a message, truncated if it is long."""
    entries = [f"{entry:.6g}" for entry in vector[:_MAX_FORMATTED_ENTRIES]]
    return f"[{', '.join(entries)}{', ...' * (len(vector) > _MAX_FORMATTED_ENTRIES)}]"


def _find_first_non_numeric(codes: Array, labels: Labels) -> int:
    for position, code in enumerate(codes):
        try:
            if not np.isfinite(np.array(labels[code], float)).all():
                return position
        except TypeError, ValueError:
            return position
    return 0
