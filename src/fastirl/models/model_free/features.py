"""The user's features and basis, as functions of arrays whose results are validated."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.feature_functions import (
    FeatureFunction,
    accepts_arguments,
    infer_names,
    tabulate_features,
    tabulate_output,
)
from fastirl.data.vectors import format_vector
from fastirl.utils.arrays import Array, Floats, find_first_true
from fastirl.utils.exceptions import InputError

type BasisFunction = Callable[..., ArrayLike | Mapping[str, ArrayLike]]

_MAX_PROBED_DIMENSION = 128


@dataclass(frozen=True)
class Features:
    """A feature function, and its d names once they are known."""

    function: FeatureFunction
    names: tuple[str, ...] | None

    def with_names(self, states: Floats, actions: Array) -> Features:
        """Return these features with the names that the function gives for some pairs."""
        if self.names is not None:
            return self
        return Features(self.function, infer_names(self.function, states, actions))

    def probe_names(self, actions: Array) -> tuple[str, ...] | None:
        """Return the keys of the function's result, if it returns a dict for some dimension."""
        for dimension in range(1, _MAX_PROBED_DIMENSION + 1):
            # The user's code can raise anything for states of the wrong dimension.
            with suppress(Exception), np.errstate(all="ignore"):
                output = self.function(np.ones((len(actions), dimension)), actions.copy())
                return tabulate_output(output, len(actions))[0] or None
        return None

    def compute_table(self, states: Floats, actions: Array) -> Floats:
        """Return the features, (d, m), of (m, dim) `states` and (m, k) `actions`."""
        assert self.names is not None
        domain = "for every action, in every observed state"
        return np.ascontiguousarray(
            tabulate_features(self.function, self.names, states, actions, domain)
        )


def compute_basis_table(basis: BasisFunction, states: Floats, actions: Array) -> Floats:
    """Return the user's basis, (K, n). If it takes actions, each action gives its own rows."""
    if accepts_arguments(basis, 1):
        outputs = [basis(states.copy())]
    else:
        outputs = [basis(states.copy(), np.tile(row, (len(states), 1))) for row in actions]
    table = np.ascontiguousarray(
        np.vstack([tabulate_output(output, len(states), "basis")[1] for output in outputs])
    )
    if not np.isfinite(table).all():
        index, row = find_first_true(~np.isfinite(table))
        raise InputError(
            f"basis returned {table[index, row]} for the state {format_vector(states[row])}. It "
            "must be finite in every observed state."
        )
    return table
