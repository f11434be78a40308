"""Inference of the states and actions of a model that is built from demonstrations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.building.feature_table import FeatureTable
from fastirl.models.tabular.building.structure import split_structure
from fastirl.models.tabular.fitting.episodes import encode_tuples
from fastirl.models.tabular.options import EstimationOptions, is_data_frame
from fastirl.models.tabular.state_columns import StateColumns, is_expression
from fastirl.utils import memory
from fastirl.utils.compound_labels import sort_labels
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label


def infer_space(
    episodes: Episodes, features: object, columns: StateColumns, options: EstimationOptions
) -> MdpSpace:
    """Return the states and actions: from `options`, else from the features, else as observed."""
    states, actions = options.get("states"), options.get("actions")
    table = features if isinstance(features, FeatureTable) else None
    state_count, action_count = _infer_space_shape(features) if table is None else (None, None)
    if states is None and state_count is None:
        if sparse.issparse(features):
            raise InputError(
                "Sparse features do not show how many states there are. Give `states`."
            )
        table_states = None if table is None else table.states
        states = _infer_labels(episodes.state_sequences, table_states, "states")
        by_action, exogenous_names = split_structure(options.get("structure"), columns.state_names)
        if table is None and by_action:
            states = _fill_missing_levels(states)
        if table is None and exogenous_names and len(columns.state_names) > 1:
            states = _fill_exogenous_values(states, columns.state_names, exogenous_names)
    if actions is None and action_count is None:
        table_actions = None if table is None else table.get_actions(columns.action_name)
        actions = _infer_labels(episodes.action_sequences, table_actions, "actions")
    return MdpSpace(
        _validate_labels(states, state_count, episodes.state_sequences, "states"),
        _validate_labels(actions, action_count, episodes.action_sequences, "actions"),
        columns.space.horizon,
    )


def _infer_space_shape(features: Any) -> tuple[int | None, int | None]:
    """Return the numbers of states and actions, as far as the user's arrays determine them."""
    if isinstance(features, str) or sparse.issparse(features):
        return None, None
    if is_data_frame(features):
        features = {name: features[name] for name in features.columns}
    if isinstance(features, Mapping):
        shapes = [np.shape(column) for column in features.values() if not is_expression(column)]
    else:
        shapes = [np.shape(features)[:-1]]
    shape = max(shapes, key=len, default=())
    return (shape[-2], shape[-1]) if len(shape) > 1 else (shape[0] if shape else None, None)


def _infer_labels(
    sequences: RaggedArray, table_labels: Labels | None, kind: str
) -> Sequence[Label]:
    """Return the labels in the feature table and in `sequences`, sorted."""
    if sequences.dtype.kind != "f" or table_labels is not None:
        sequences = encode_tuples(sequences)
    if sequences.labels is not None:
        labels = sequences.labels
    elif sequences.entries.ndim > 1 or (sequences.entries % 1).any():
        raise InputError(
            f"The {kind} are not labels, indices or vectors of integers. Fit real-valued states "
            "with ModelFree, or with Continuous if you have a simulator or real-valued actions."
        )
    else:
        values = np.unique(sequences.entries).astype(np.int64)
        are_indices = values[0] >= 0 and values[-1] < 10 * len(values) + 1000
        if are_indices and table_labels is None:
            return _validate_indices(values.tolist(), kind)
        labels = Labels(values)
    merged = labels if table_labels is None else table_labels.union(labels)
    check_label_variants(merged, kind, f"list all {kind} in {kind}=")
    if sequences.labels is not None and not labels.is_declared:
        labels = Labels(labels.array[np.bincount(sequences.entries).nonzero()])
    return sort_labels([*(labels if table_labels is None else table_labels.union(labels))])


def _validate_indices(observed: list[int], kind: str) -> range:
    """Return the indices up to the greatest observed one, unless actions may count from 1."""
    if kind == "actions" and observed[0] > 0:
        raise InputError(
            f"The least action in the demonstrations is {observed[0]}, so action 0 is either never "
            f"chosen or does not exist. List the choice set: actions=range({observed[-1] + 1}) or "
            f"actions={observed}."
        )
    return range(observed[-1] + 1)


def _fill_missing_levels(states: Sequence[Label]) -> Sequence[Label]:
    """Return every level between the least and the greatest, for each group of other columns."""
    components = [label if isinstance(label, tuple) else (label,) for label in states]
    observed_levels = [level for level, *_ in components if isinstance(level, int)]
    if len(observed_levels) < len(components):
        return states
    levels = range(min(observed_levels), max(observed_levels) + 1)
    groups = dict.fromkeys(state[1:] for state in components)
    memory.check_memory(
        1000 * len(levels) * len(groups),
        f"Listing every state from {levels[0]:,} to {levels[-1]:,}",
        "Fit it with ModelFree (--model-free), or make the state coarser with `bins`.",
    )
    return sort_labels(
        [(level, *group) if group else level for level in levels for group in groups]
    )


def _fill_exogenous_values(
    states: Sequence[Label], state_names: Sequence[str], exogenous_names: Sequence[str]
) -> Sequence[Label]:
    """Return the states with every combination of the observed values of the exogenous columns."""
    rows = [state for state in states if isinstance(state, tuple)]
    if len(rows) < len(states) or any(len(row) != len(state_names) for row in rows):
        return states  # splitting the labels into columns reports this
    for name in exogenous_names:
        column = state_names.index(name)
        values = dict.fromkeys(row[column] for row in rows)
        others = dict.fromkeys((row[:column], row[column + 1 :]) for row in rows)
        memory.check_memory(
            1000 * len(values) * len(others),
            f"Listing the states for each of {len(values):,} values of {name!r}",
            "Fit it with ModelFree (--model-free), or make the state coarser with `bins`.",
        )
        rows = [(*before, value, *after) for before, after in others for value in values]
    return sort_labels(rows)


def _validate_labels(names: Any, count: int | None, sequences: RaggedArray, kind: str) -> Labels:
    """Return the user's `names`, or their number, as labels; None means `count` indices."""
    if isinstance(names, int | np.integer):
        names = range(names)
    labels = encode_tuples(sequences).labels if names is None else None
    if labels is not None and isinstance(labels.values, range) and len(labels) == count:
        return labels
    if labels is not None and labels.array.dtype == object:
        raise InputError(
            f"The features are arrays, but the {kind} are labels, such as {labels[0]!r}. "
            f"List them in `{kind}`, in the arrays' order."
        )
    return Labels.from_names(names, len(names) if count is None else count, kind)
