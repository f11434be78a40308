"""The points that the runs of a mixture's search have visited, described by their posteriors.

A run that assigns people to types as an earlier run did, at a value that is no better, is taken to
end where that run ended. This is the rule of multi-level single linkage (Rinnooy Kan and Timmer
1987, "Stochastic global optimization methods, part II", Mathematical Programming 39).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.people import People
from fastirl.utils.arrays import Floats, Ints

# Points are linked if their squared distance is below this fraction of the variance of one.
_LINK_TOLERANCE = 0.25
_MAX_SAMPLE_SIZE = 1000


def sample_posteriors(probabilities: TypeProbabilities) -> Floats:
    """Return the posteriors, (K, m), of a systematic sample of the people."""
    return probabilities.posteriors[:, _select_sample(probabilities.people)].copy()


def _select_sample(people: People) -> slice:
    return slice(None, None, -(-len(people) // _MAX_SAMPLE_SIZE))


@dataclass(frozen=True, eq=False)
class VisitedPoints:
    """P points."""

    values: Floats
    """(P,): the objective."""
    posteriors: Floats
    """(P, K, m): from `sample_posteriors`."""
    optimum_indices: Ints
    """(P,): the optimum that each point led to."""
    weights: Floats
    """(m,)."""

    @classmethod
    def from_people(cls, people: People, type_count: int) -> VisitedPoints:
        """Return no points."""
        weights = people.weights[_select_sample(people)]
        posteriors = np.zeros((0, type_count, len(weights)))
        return cls(np.zeros(0), posteriors, np.zeros(0, np.int64), weights / weights.sum())

    def extend(self, values: Floats, posteriors: Floats, optimum_index: int) -> VisitedPoints:
        """Return these points with those of one more run."""
        return VisitedPoints(
            np.append(self.values, values),
            np.concatenate([self.posteriors, posteriors]),
            np.append(self.optimum_indices, np.full(len(values), optimum_index)),
            self.weights,
        )

    def find_link(self, value: float, posteriors: Floats, *, in_any_order: bool) -> int | None:
        """Return the optimum of the nearest linked point whose objective is at most `value`."""
        point_count, type_count, size = self.posteriors.shape
        weighted, (squares, variances) = posteriors * self.weights, self._moments
        overlaps = self.posteriors.reshape(-1, size) @ weighted.T
        distances = np.vecdot(weighted, posteriors) - 2 * overlaps.reshape(
            -1, type_count, type_count
        )
        distances = distances.min(axis=2) if in_any_order else distances.diagonal(0, 1, 2)
        ratios = ((distances + squares) / variances).max(axis=1, initial=0.0)
        ratios[self.values > value] = np.inf
        if point_count and ratios[nearest := ratios.argmin()] < _LINK_TOLERANCE:
            return int(self.optimum_indices[nearest])
        return None

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        """The mean square and the variance of each type's posteriors, each (P, K)."""
        squares = self.posteriors**2 @ self.weights
        return squares, np.maximum(squares - (self.posteriors @ self.weights) ** 2, 1e-12)
