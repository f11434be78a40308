"""Readers of the bundled files. These need no validation, so NumPy reads them without Arrow."""

from pathlib import Path

import numpy as np

from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular
from fastirl.utils.arrays import Ints, validate_option


def folder(name: str) -> Path:
    """Return the directory of a data set's files, credits and license.

    Parameters
    ----------
    name : "bus", "careers", "mice" or "sepsis"

    Returns
    -------
    Path
    """
    names = "bus", "careers", "mice", "sepsis"
    return Path(__file__).parent / "data" / validate_option(name, "name", names)


def read_integer_columns(path: Path, columns: tuple[int, ...]) -> Ints:
    """Return integer columns as (len(columns), row_count). In the last, an empty cell is -1."""
    return np.loadtxt(
        path,
        np.int64,
        delimiter=",",
        skiprows=1,
        usecols=columns,
        converters={columns[-1]: lambda cell: int(cell or -1)},
        unpack=True,
    )


def build_demonstrations(
    model: Tabular, episode_ids: Ints, states: Ints, actions: Ints
) -> Demonstrations:
    """Return state and action indices, each (m,), as one episode per run of equal `episode_ids`."""
    offsets = np.flatnonzero(np.diff(episode_ids, prepend=-1, append=-1))
    return Demonstrations(
        RaggedArray(states.copy(), offsets, model.states),
        RaggedArray(actions.copy(), offsets, model.actions),
        names=episode_ids[offsets[:-1]],
    )
