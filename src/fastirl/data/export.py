"""Episodes as a long table with one row per state."""

import numpy as np
import pandas as pd

from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.weights import WEIGHT_COLUMNS
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label


def build_episode_table(episodes: Episodes) -> pd.DataFrame:
    """Return one row per state. A final state's row has no action."""
    states, actions = episodes.state_sequences, episodes.action_sequences
    indices = np.repeat(np.arange(len(episodes)), states.lengths)
    steps = np.arange(len(indices)) - states.offsets[indices]
    decisions = np.where(steps < actions.lengths[indices], actions.offsets[indices] + steps, -1)
    columns = {
        "episode": indices if episodes.names is None else episodes.names[indices],
        "step": steps + episodes.first_step[indices] + episodes.origin,
        "state": _to_cells(states),
        "action": pd.array(_to_cells(actions)).take(decisions, allow_fill=True),
    }
    if (episodes.given_weights != 1).any():
        columns[WEIGHT_COLUMNS[episodes.weight_type]] = episodes.given_weights[indices]
    if episodes.clusters is not None:
        columns["cluster"] = episodes.clusters[indices]
    if (flags := episodes.recorded_terminated) is not None:
        is_last_row = steps == states.lengths[indices] - 1
        columns["terminated"] = flags[indices] & is_last_row
    for name, values in episodes.covariates.items():
        if name in columns:
            raise InputError(f"The covariate {name!r} has the name of a table column. Rename it.")
        columns[name] = values[indices]
    return pd.DataFrame(columns)


def _to_cells(sequences: RaggedArray) -> Array:
    """Return one table cell per entry: its label, or a tuple for a vector."""
    entries = sequences.labeled_entries
    if entries.ndim > 2:
        raise InputError("Matrices do not fit a table's cells. Use .states and .actions instead.")
    if entries.ndim == 1:
        return entries
    return np.fromiter(map(to_python_label, map(tuple, entries.tolist())), object, len(entries))
