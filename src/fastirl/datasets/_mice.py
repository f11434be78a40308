"""The water-restricted mice in a maze of Rosenberg et al. (2021)."""

import numpy as np

from fastirl.datasets._files import build_demonstrations, folder, read_integer_columns
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular

_WATER_NODE, _ENTRANCE_NODE, _FIRST_LEAF_NODE = 116, 0, 63


def mice(discount: float = 0.9) -> tuple[Tabular, Demonstrations]:
    """Return a maze of 127 nodes, and 238 episodes of 500 steps through it.

    The features mark a step that reaches the `water`, one that leaves for `home` at the entrance,
    and one that turns `back` at any other junction.

    Parameters
    ----------
    discount : float
        Per step.

    Returns
    -------
    model : Tabular
        127 states and 3 actions, with deterministic transitions.
    demonstrations : Demonstrations
    """
    successors = read_integer_columns(folder("mice") / "nodes.csv", (2, 3, 4)).T
    node, action = np.indices(successors.shape)
    features = {
        "water": successors == _WATER_NODE,
        "home": (action == 2) & (node == _ENTRANCE_NODE),
        "back": (action == 2) & (node != _ENTRANCE_NODE) & (node < _FIRST_LEAF_NODE),
    }
    model = Tabular(successors, features, discount=discount)
    return model, build_demonstrations(
        model, *read_integer_columns(folder("mice") / "steps.csv.gz", (0, 2, 3))
    )
