"""The capability of a model whose people have unobserved types."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from fastirl.base.model import Capability, Model, ModelPool
from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.episodes import Episodes
from fastirl.data.people import People
from fastirl.utils.arrays import Bools, Floats, Ints


class LatentTypes(Capability):
    """A finite mixture of K types, whose d coefficients include those of the types' shares."""

    missing_message = "has no latent types. Fit `fastirl.Mixture(model, 2)` to estimate some."

    is_exchangeable: bool
    """Whether all types have the same model, so that their order is arbitrary."""
    share_columns: Ints
    """(K - 1, p): the indices in theta of the logit coefficients of each type after the first."""
    is_share_constant: Bools
    """(p,): whether each of those is the intercept."""

    @property
    @abstractmethod
    def pool(self) -> ModelPool:
        """The types' models and labels, and the indices in theta of their coefficients."""

    @abstractmethod
    def compute_shares(self, people: People, theta: Floats) -> Floats:
        """Return each type's mean prior probability among `people`, (K,)."""

    @abstractmethod
    def with_type_count(self, type_count: int) -> Model:
        """Return an exchangeable mixture with another number of types."""

    @abstractmethod
    def compute_type_probabilities(self, episodes: Episodes, theta: Floats) -> TypeProbabilities:
        """Return the probabilities at `theta`, (d,), for the people of any `episodes`."""

    def assemble_theta(self, type_thetas: Sequence[Floats], logits: Floats) -> Floats:
        """Return theta from each type's coefficients and its share coefficients, (K, p).

        A coefficient that types share gets the mean of their values.
        """
        columns = np.concatenate([*self.pool.columns, self.share_columns.ravel()])
        values = np.concatenate([*type_thetas, (logits[1:] - logits[0]).ravel()])
        return np.bincount(columns, values) / np.bincount(columns)

    def split_theta(self, theta: Floats) -> tuple[list[Floats], Floats]:
        """Return the arguments of `assemble_theta` that give `theta`, (d,)."""
        logits = np.pad(theta[self.share_columns], [(1, 0), (0, 0)])
        return [theta[columns] for columns in self.pool.columns], logits

    def reorder_types(self, theta: Floats, order: Ints) -> Floats:
        """Return the theta of an exchangeable mixture in which type k is type `order[k]`."""
        type_thetas, logits = self.split_theta(theta)
        return self.assemble_theta([type_thetas[index] for index in order], logits[order])
