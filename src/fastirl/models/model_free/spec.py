"""The validated definition of a `ModelFree` model."""

from dataclasses import dataclass

import numpy as np

from fastirl.models.model_free.features import BasisFunction, Features, compute_basis_table
from fastirl.utils.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class ModelFreeSpec:
    """d features of A actions. What depends on the state's columns is None until they are known."""

    features: Features | None
    actions: Array
    """(A, k) numbers, or (A, 1) labels as objects."""
    discount: float
    horizon: int | None
    temperature: float
    basis: BasisFunction | None
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...]
    state_dimension: int | None

    @property
    def is_myopic(self) -> bool:
        """Whether choices depend on the immediate rewards alone."""
        return self.discount == 0 or self.horizon == 1

    def list_pairs(self, states: Floats) -> tuple[Floats, Array]:
        """Return every pair of one of n `states` and an action, as two arrays of A * n rows."""
        return np.tile(states, (len(self.actions), 1)), self.actions.repeat(len(states), axis=0)

    def compute_features(self, states: Floats) -> Floats:
        """Return the features of every action, (d, A, n), in nats, at `states`, (n, dim)."""
        assert self.features is not None
        tables = [
            self.features.compute_table(states, np.tile(action, (len(states), 1)))
            for action in self.actions
        ]
        return np.stack(tables, axis=1) / self.temperature

    def compute_inputs(self, states: Floats, steps: Ints) -> Floats:
        """Return `states` and, under a horizon, two measures of the remaining time."""
        if self.horizon is None:
            return states
        # The level of a value is linear in the first. Its shape changes most near the horizon.
        remaining = np.maximum(self.horizon - 1.0 - steps, 1.0)
        discounted = remaining if self.discount == 1 else self.discount**remaining
        return np.column_stack([states, discounted, 1 / (1 + remaining)])

    def compute_leaves(self, states: Floats, features: Floats) -> Floats:
        """Return the user's basis and then the `features`, (d, A, n), as rows of one array."""
        leaves = features.reshape(-1, len(states))
        if self.basis is None:
            return leaves
        return np.vstack([compute_basis_table(self.basis, states, self.actions), leaves])
