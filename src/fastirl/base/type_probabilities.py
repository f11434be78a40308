"""The probabilities of latent types, and what they show about a mixture."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from fastirl.data.people import People
from fastirl.utils.arrays import Floats, Ints

# A type is empty if its posterior probabilities sum to less than this many people.
_MIN_TYPE_SIZE = 0.05
# Two types are one if their log-likelihoods differ by less than this, in nats per person.
_MIN_TYPE_DISTANCE = 2e-3


class Degeneracy(NamedTuple):
    """Types that add nothing to a mixture."""

    status: Literal["empty", "collapsed"]
    types: tuple[int, ...]
    """The index of the empty type, or those of two types that behave identically."""


@dataclass(frozen=True, eq=False)
class TypeProbabilities:
    """The probability of each of K types for each of G people, at one theta."""

    people: People
    log_likelihoods: Floats
    """(K, G): of each person's decisions as each type."""
    priors: Floats
    """(K, G): given the share covariates."""
    posteriors: Floats
    """(K, G): given the decisions too."""

    @property
    def shares(self) -> Floats:
        """(K,): the mean of the priors."""
        return self.priors @ self.people.weights / self.people.weights.sum()

    def find_degeneracy(self) -> Degeneracy | None:
        """Return the first empty type, else the first pair of identical ones, else None."""
        weights = self.people.weights / self.people.weights.sum()
        sizes = self.posteriors @ weights * self.people.count
        if sizes.min() < _MIN_TYPE_SIZE:
            return Degeneracy("empty", (int(sizes.argmin()),))
        distances = np.abs(self.log_likelihoods[:, None] - self.log_likelihoods) @ weights
        pairs = np.argwhere(np.triu(distances < _MIN_TYPE_DISTANCE, 1)).tolist()
        return Degeneracy("collapsed", tuple(pairs[0])) if pairs else None


def match_types(reference: Floats, posteriors: Floats, weights: Floats) -> Ints:
    """Return the order of the rows of `posteriors` that is closest to `reference`; both (K, G)."""
    overlaps = (reference * weights) @ posteriors.T
    best = overlaps.argmax(axis=1)
    if len(set(best.tolist())) == len(best):
        return best
    if len(best) == 2:  # importing SciPy's solver takes longer than most fits
        return np.array([0, 1] if overlaps.trace() >= overlaps[::-1].trace() else [1, 0])
    return linear_sum_assignment(overlaps, maximize=True)[1]
