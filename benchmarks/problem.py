"""An MDP and its demonstrations, in plain arrays that every contender can read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class BenchmarkMdp:
    """Dynamics and features, at temperature 1."""

    transitions: csr_array  # (S * A, S), with row s * A + a
    features: Floats  # (S, d) or (S, A, d)
    horizon: int | None
    discount: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""
        pair_count, state_count = self.transitions.shape
        return state_count, pair_count // state_count

    def to_dense_transitions(self) -> Floats:
        """Return the transitions as an (S, A, S) array."""
        return self.transitions.toarray().reshape(*self.shape, -1)


@dataclass(frozen=True)
class BenchmarkProblem:
    """The input of a contender."""

    mdp: BenchmarkMdp
    state_sequences: Ints  # (n, T + 1): includes the final state
    actions: Ints  # (n, T)

    @property
    def states(self) -> Ints:
        """The (n, T) states in which decisions were made."""
        return self.state_sequences[:, :-1]

    def compute_mean_visits(self, steps: slice) -> Floats:
        """Return each state's mean number of visits per episode, counting only `steps`."""
        counts = np.bincount(self.state_sequences[:, steps].ravel(), minlength=self.mdp.shape[0])
        return counts / len(self.state_sequences)

    def save(self, path: Path) -> None:
        mdp, matrix = self.mdp, self.mdp.transitions
        np.savez(
            path,
            data=matrix.data,
            indices=matrix.indices,
            indptr=matrix.indptr,
            shape=matrix.shape,
            features=mdp.features,
            horizon=mdp.horizon or 0,
            discount=mdp.discount,
            state_sequences=self.state_sequences,
            actions=self.actions,
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as archive:
            parts = archive["data"], archive["indices"], archive["indptr"]
            matrix = csr_array(parts, shape=tuple(archive["shape"]))
            horizon = int(archive["horizon"]) or None
            mdp = BenchmarkMdp(matrix, archive["features"], horizon, float(archive["discount"]))
            return cls(mdp, archive["state_sequences"], archive["actions"])
