"""The capability of a model whose values are regressions on a basis, fitted to the episodes."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np

from fastirl.base.diagnostics import join_member_notes
from fastirl.base.model import Capability, Members, Model
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Bools, Floats


class BasisErrors(NamedTuple):
    """The errors that the regressions cause in the gradient of the loss."""

    transition_variance: Floats
    """(d, d): the covariance that is due to the observed transitions. The scores include it."""
    basis_factor: Floats
    """(d, k): independent errors that are due to the choice of the basis."""
    is_noise_dominated: Bools
    """(d,): whether noise in the regressions accounts for much of a coefficient's information."""
    fault: str = ""
    """Why the error of the basis is unknown, as sentences; empty if it is known."""


class FittedBasis(Capability):
    """Continuation values that are estimated before theta, for one population and one discount."""

    @abstractmethod
    def fit_basis(self, episodes: Episodes) -> Model:
        """Return the model with values fitted to `episodes`; itself if they already are."""

    @abstractmethod
    def get_basis_errors(self) -> BasisErrors | None:
        """Return the errors of a fitted model; None if it needed no values."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledFittedBasis(members)


@dataclass(frozen=True)
class _PooledFittedBasis(FittedBasis):
    members: Members[FittedBasis]

    @override
    def fit_basis(self, episodes: Episodes) -> Model:
        pool = self.members.pool
        models = self.members.map_shards(
            episodes, lambda member, shard: member.fit_basis(shard.episodes)
        )
        is_unchanged = all(model is pool.models[index] for index, model in models.items())
        return pool if is_unchanged else self.members.replace_models(models)

    @override
    def get_basis_errors(self) -> BasisErrors | None:
        pool, results = self.members.pool, self.members.map(lambda part, _: part.get_basis_errors())
        if not (parts := {index: part for index, part in results.items() if part}):
            return None
        identity = np.eye(len(pool.names))
        embedded = [(identity[:, pool.columns[index]], part) for index, part in parts.items()]
        # A coefficient is determined if any model determines it.
        is_determined = np.zeros(len(identity), bool)
        for index, columns in enumerate(pool.columns):
            is_determined[columns] |= ~parts[index].is_noise_dominated if index in parts else True
        return BasisErrors(
            np.sum([rows @ part.transition_variance @ rows.T for rows, part in embedded], axis=0),
            np.hstack([rows @ part.basis_factor for rows, part in embedded]),
            ~is_determined,
            join_member_notes(pool, {index: [part.fault] for index, part in parts.items()}),
        )


def fit_basis(model: Model, episodes: Episodes) -> Model:
    """Return `model` with any basis fitted to `episodes`."""
    capability = model.get_capability(FittedBasis)
    return model if capability is None else capability.fit_basis(episodes)


def get_basis_errors(model: Model) -> BasisErrors | None:
    """Return the errors of the fitted basis of `model`; None if it has none."""
    capability = model.get_capability(FittedBasis)
    return None if capability is None else capability.get_basis_errors()
