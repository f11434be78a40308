"""Look up the labels of trips in a network, with errors that name the trip and the step."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Trips
from fastirl.utils.arrays import Array, Bools
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


def check_trips(
    trips: Trips,
    is_invalid: Bools,
    format_cause: Callable[[int], str],
    sequences: RaggedArray | None = None,
) -> None:
    """Raise `InputError` at the first invalid entry of `sequences`; by default, of the links."""
    if not is_invalid.any():
        return
    offsets = (sequences or trips.action_sequences).offsets
    index = int(is_invalid.argmax())
    affected_count = np.count_nonzero(np.logical_or.reduceat(is_invalid, offsets[:-1]))
    trip = int(np.searchsorted(offsets, index, side="right")) - 1
    # A trip given as nodes has one more state than it has links.
    state_index = index + (trips.by_node and sequences is None) * (trip + 1)
    raise InputError(
        f"In {trips.format_location(trips.state_sequences, state_index)}, {format_cause(index)} "
        f"This affects {affected_count:,} of {len(trips):,} trips."
    )


def find_label_indices(sequence: RaggedArray, labels: Labels) -> Array:
    """Return the index in `labels` of each entry of `sequence`; -1 if it is absent."""
    if sequence.labels is not None:
        unique_labels, codes = sequence.labels.array, sequence.entries
    else:
        unique_labels, codes = np.unique(sequence.entries, return_inverse=True)
    are_integers = unique_labels.dtype.kind == labels.array.dtype.kind == "i"
    indices = (
        pd.Index(labels.array).get_indexer(pd.Index(unique_labels))
        if are_integers
        else labels.find_indices(unique_labels)
    )
    return indices.astype(np.int32)[codes]


def require_label_indices(trips: Trips, labels: Labels, kind: str) -> Array:
    """Return the index in `labels` of each of the trips' links or nodes."""
    indices = find_label_indices(trips.state_sequences, labels)
    check_known_labels(trips, indices, labels, kind)
    return indices


def check_known_labels(trips: Trips, indices: Array, labels: Labels, kind: str) -> None:
    """Raise `InputError` for an entry of the routes whose index in `labels` is -1."""
    sequences = trips.state_sequences
    check_trips(
        trips,
        indices < 0,
        lambda i: (
            f"{sequences.format_entry(i)} is not among the {kind}s of the network."
            f"{labels.format_suggestion(sequences.format_entry(i))} Correct it, or add it to the "
            "network."
        ),
        sequences,
    )
