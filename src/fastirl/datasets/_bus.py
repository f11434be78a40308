"""Rust's (1987) bus engines."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastirl.datasets._files import build_demonstrations, folder, read_integer_columns
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular
from fastirl.utils.exceptions import InputError

_BIN_COUNT = 90


class Published(NamedTuple):
    """Published estimates and their BHHH standard errors, by feature name."""

    theta: dict[str, float]
    se: dict[str, float]


def _make_published(rc: float, rc_se: float, theta11: float, theta11_se: float) -> Published:
    return Published({"RC": rc, "theta11": theta11}, {"RC": rc_se, "theta11": theta11_se})


# Rust's Table IX by groups and discount, from secondary transcriptions.
TABLE_IX = {
    ((1, 2, 3), 0.9999): _make_published(11.7270, 2.602, 4.8259, 1.792),
    ((4,), 0.9999): _make_published(10.0750, 1.582, 2.2930, 0.639),
    ((1, 2, 3, 4), 0.9999): _make_published(9.7558, 1.227, 2.6275, 0.618),
    ((1, 2, 3), 0.0): _make_published(8.2985, 1.0417, 109.9031, 26.163),
    ((4,), 0.0): _make_published(7.6358, 0.7197, 71.5133, 13.778),
    ((1, 2, 3, 4), 0.0): _make_published(7.3055, 0.5067, 70.2769, 10.750),
}
"""The published estimates, by `(groups, discount)`."""


def bus(groups: Iterable[int] = (4,), discount: float = 0.9999) -> tuple[Tabular, Demonstrations]:
    """Return the model and data of Rust's Table IX, for some of the bus groups 1 to 4.

    The state is mileage in 90 bins. Keeping the engine costs `0.001 * theta11 * state`; replacing
    it costs `RC` and restarts the mileage. The monthly increments are those of the selected groups,
    treated as known. As in the paper, each bus's first month is left out.

    Parameters
    ----------
    groups : iterable of int
    discount : float
        Per month.

    Returns
    -------
    model : Tabular
        90 states and the actions "keep" and "replace".
    demonstrations : Demonstrations
        One episode per bus.
    """
    selected = list(groups) if isinstance(groups, Iterable) else [groups]
    if not selected or not set(selected) <= {1, 2, 3, 4}:
        raise InputError(f"groups must be some of 1, 2, 3 and 4, not {groups!r}.")
    rows = read_integer_columns(folder("bus") / "bus.csv", (0, 1, 2, 5, 6, 7))
    buses, _, _, states, decisions, increments = rows[:, np.isin(rows[1], selected) & (rows[2] > 0)]

    bins = np.arange(_BIN_COUNT)
    keep = np.zeros((_BIN_COUNT, _BIN_COUNT))
    for increment, probability in enumerate(np.bincount(increments) / len(increments)):
        keep[bins, np.minimum(bins + increment, _BIN_COUNT - 1)] += probability
    replace = np.tile(keep[0], (_BIN_COUNT, 1))
    model = Tabular(
        np.stack([keep, replace], axis=1),
        {"RC": np.tile([0.0, -1.0], (_BIN_COUNT, 1)), "theta11": np.outer(bins, [-0.001, 0.0])},
        discount=discount,
        actions=("keep", "replace"),
    )
    return model, build_demonstrations(model, buses, states, decisions)
