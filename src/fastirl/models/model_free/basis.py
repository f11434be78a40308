"""Basis functions: products of one-dimensional functions of the state's coordinates.

The inputs are the state's columns and, under a horizon, two measures of the remaining time. A
*coordinate* z is an affine function of them, with mean 0 and variance 1 in the sample. Its
functions of degree 1 and 2 are z and z^2. Those of higher degree are Chebyshev polynomials of
tanh(z / 2.5), rescaled to the sample's range, so that they are bounded outside it.

A *leaf* is a given function of the state, such as a feature. It enters a product only once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastirl.utils.arrays import Floats, Ints

type Term = tuple[tuple[int, int], ...]
"""The index and the degree of each factor, sorted. Leaves are numbered after the coordinates."""

_SQUASH_SCALE = 2.5


class Coordinates(NamedTuple):
    """J coordinates of m inputs, and L leaves."""

    means: Floats
    """(m,)."""
    projection: Floats
    """(J, m)."""
    ranges: Floats
    """(J, 2): the least and the greatest value of each coordinate in the sample."""
    leaf_indices: Ints
    """(L,): rows of the table of all leaves."""
    leaf_means: Floats
    leaf_scales: Floats

    def compute_values(self, inputs: Floats, leaves: Floats) -> Floats:
        """Return the coordinates and the leaves, (J + L, n), of `inputs`, (n, m)."""
        scaled = (leaves[self.leaf_indices] - self.leaf_means[:, None]) / self.leaf_scales[:, None]
        return np.vstack([self.projection @ (inputs - self.means).T, scaled])


class TermEvaluator:
    """Evaluates terms at n states. The one-dimensional functions are cached."""

    def __init__(self, coordinates: Coordinates, values: Floats, mask: Floats | None) -> None:
        """`values` is from `compute_values`. `mask`, (n,), multiplies every term."""
        self.values, self._ranges, self._mask = values, coordinates.ranges, mask
        self._polynomials: dict[int, list[Floats]] = {}

    def compute_terms(self, terms: Sequence[Term], rows: slice = slice(None)) -> Floats:
        """Return the `terms` at the states `rows`, (len(terms), n)."""
        table = np.empty((len(terms), self.values[:, rows].shape[1]))
        for row, term in zip(table, terms, strict=True):
            factors = [] if self._mask is None else [self._mask[rows]]
            for index, degree in term:
                if degree > 2:
                    factors.append(self._compute_polynomial(index, degree)[rows])
                else:
                    factors += [self.values[index, rows]] * degree
            first, second, *others = *factors, *[1.0] * (2 - len(factors))
            np.multiply(first, second, out=row)
            for factor in others:
                row *= factor
        return table

    def _compute_polynomial(self, index: int, degree: int) -> Floats:
        if index not in self._polynomials:
            low, high = np.tanh(self._ranges[index] / _SQUASH_SCALE)
            squashed = (2 * np.tanh(self.values[index] / _SQUASH_SCALE) - low - high) / (high - low)
            self._polynomials[index] = [np.ones(1), squashed.clip(-1.0, 1.0)]
        polynomials = self._polynomials[index]
        while len(polynomials) <= degree:
            polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
        return polynomials[degree]


def sum_degrees(term: Term) -> int:
    """Return the total degree of `term`."""
    return sum(degree for _, degree in term)


def change_degree(term: Term, index: int, change: int) -> Term:
    """Return `term` with the degree of the factor `index` changed by `change`.

    Examples
    --------
    >>> change_degree(((2, 1),), 0, 2), change_degree(((2, 1),), 2, -1)
    (((0, 2), (2, 1)), ())
    """
    degrees = dict(term)
    degrees[index] = degrees.get(index, 0) + change
    return tuple(sorted(item for item in degrees.items() if item[1] > 0))
