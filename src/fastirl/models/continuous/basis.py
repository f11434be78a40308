"""The regression basis of fitted values, and the selection of its terms.

With z the state scaled to [-1, 1], a term is a product of up to three factors. The basis has every
monomial in z of degree up to 2, and selected products of cos(k pi (z_j + 1) / 2) over distinct
coordinates j. The cosines are constant beyond [-1, 1], so only the quadratic extrapolates.

Factor 0 is the constant, and factor 1 + k * dim + j is z_j for k = 0, or else that cosine.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import qr, solve_triangular

from fastirl.models.continuous import kernels
from fastirl.models.continuous.spaces import Box
from fastirl.utils.arrays import Floats, Ints

type Term = tuple[int, ...]

MAX_FREQUENCY = 40
MIN_RIDGE = 1e-6
_MAX_BATCH_POINTS = 2048
_TRIPLE_PRIOR = 0.1
_SELECTION_ROUNDS, _MAX_TARGET_RANK = 3, 8
# In nats: a smaller root mean squared residual needs no further terms.
_NEGLIGIBLE_RESIDUAL = 1e-3


@dataclass(frozen=True)
class RegressionNodes:
    """States at which values are computed, and the basis on which they are regressed."""

    points: Floats
    """(S, dim)"""
    frame: Box
    """The region that is scaled to [-1, 1]."""
    cosine_terms: Ints
    """(K', 3): the factors of each term beyond the quadratic, in increasing order."""
    ridge: float = MIN_RIDGE
    """The penalty on a cosine term, per node and squared frequency."""

    @property
    def node_count(self) -> int:
        """The number S of nodes."""
        return len(self.points)

    @property
    def spacing(self) -> float:
        """A length that decreases as the basis grows."""
        return len(self.terms) ** -0.5

    def __str__(self) -> str:
        return f"{len(self.terms):,} basis functions fitted at {self.node_count:,} states"

    @cached_property
    def terms(self) -> Ints:
        """(K, 3): the factors of every term."""
        pairs = combinations_with_replacement(range(len(self.frame) + 1), 2)
        return np.vstack([[(0, *pair) for pair in pairs], self.cosine_terms])

    @cached_property
    def projection(self) -> Floats:
        """(K, S): maps values at the nodes to the coefficients of their regression."""
        orthonormal, triangle = self._factorization
        return solve_triangular(triangle, orthonormal.T)

    def evaluate(self, states: Floats) -> Floats:
        """Return the basis, (m, K), at (m, dim) `states`."""
        return self.compute_means(states[:, None], np.ones((len(states), 1)))

    def compute_means(self, draws: Floats, weights: Floats, terms: Ints | None = None) -> Floats:
        """Return the sums, (m, K), of `terms` over (m, count, dim) `draws` with `weights`."""
        terms, dimension = self.terms if terms is None else terms, len(self.frame)
        max_frequency = (terms.max() - 1) // dimension
        means = np.empty((len(draws), len(terms)))
        batch_size = max(_MAX_BATCH_POINTS // draws.shape[1], 64)
        for first in range(0, len(draws), batch_size):
            rows = slice(first, first + batch_size)
            scaled = ((draws[rows] - self.frame.low) * (2 / self.frame.width) - 1).T
            factors = np.empty((1 + (max_frequency + 1) * dimension, *scaled.shape[1:]))
            table = factors[1:].reshape(-1, *scaled.shape)
            factors[0], table[0] = 1.0, scaled
            if max_frequency:
                table[1] = -np.sin(np.pi / 2 * scaled.clip(-1, 1))
                doubled = 2 * table[1]
                for k in range(2, max_frequency + 1):  # Chebyshev's recurrence
                    np.multiply(doubled, table[k - 1], out=table[k])
                    table[k] -= table[k - 2] if k > 2 else 1.0
            output = np.zeros((len(terms), scaled.shape[2]))
            kernels.accumulate_products(factors, terms, weights[rows].T.copy(), output)
            means[rows] = output.T
        return means

    def select_terms(self, values: Floats, count: int) -> RegressionNodes:
        """Return these nodes with up to `count` cosine terms, chosen to fit (S, T) `values`.

        Each round is a forward selection, from the quadratic alone, among the terms of the last
        round and their neighbors.
        """
        selected = replace(self, cosine_terms=self.cosine_terms[:0])
        quadratic = selected._factorization[0]
        targets = values - quadratic @ (quadratic.T @ values)
        left, singular_values, _ = np.linalg.svd(targets, full_matrices=False)
        targets = (left * singular_values)[:, :_MAX_TARGET_RANK] / np.sqrt(values.size)
        if np.linalg.norm(targets) < _NEGLIGIBLE_RESIDUAL:
            return selected
        terms, residuals = self.cosine_terms, targets
        for _ in range(_SELECTION_ROUNDS):
            neighbors = _list_neighbors(terms, len(self.frame))
            if len(terms):
                span = replace(self, cosine_terms=terms)._factorization[0]
                residuals = targets - span @ (span.T @ targets)
            # The Gram matrix is the main cost, so it has only the most correlated neighbors.
            scores = np.concatenate(
                [
                    ((self._evaluate_terms(batch).T @ residuals) ** 2).sum(axis=1)
                    for batch in np.array_split(neighbors, len(neighbors) // 1000 + 1)
                ]
            )
            scores *= _compute_priors(neighbors)
            candidates = np.vstack([terms, neighbors[np.argsort(-scores)[: count + 150]]])
            design = self._evaluate_terms(candidates)
            design -= quadratic @ (quadratic.T @ design)
            gram = design.T @ design + np.diag(self._compute_penalties(candidates))
            priors = _compute_priors(candidates)
            terms = candidates[_select_forward(gram, design.T @ targets, priors, count)]
        return replace(self, cosine_terms=terms)

    def _evaluate_terms(self, terms: Ints) -> Floats:
        return self.compute_means(self.points[:, None], np.ones((self.node_count, 1)), terms)

    def _compute_penalties(self, terms: Ints) -> Floats:
        frequencies = np.maximum(terms - 1, 0) // len(self.frame)
        return self.ridge * self.node_count * (frequencies**2).sum(axis=1)

    @cached_property
    def _factorization(self) -> tuple[Floats, Floats]:
        """Q, (S, K), and R of the penalized design. QR keeps a constant exact to rounding error."""
        penalties = np.diag(np.sqrt(self._compute_penalties(self.terms) + 1e-16 * self.terms[:, 2]))
        orthonormal, triangle = qr(
            np.vstack([self._evaluate_terms(self.terms), penalties]), mode="economic"
        )
        return orthonormal[: self.node_count], triangle


def _list_neighbors(terms: Ints, dimension: int) -> Ints:
    """Return new terms, (n, 3): with one frequency changed by up to 3, or a coordinate added."""
    known: set[Term] = {tuple(term) for term in terms.tolist()}
    first_cosine, factor_count = 1 + dimension, 1 + (MAX_FREQUENCY + 1) * dimension
    low_cosines = range(first_cosine, first_cosine + 2 * dimension)
    neighbors: set[Term] = set()
    for term in known | {(0, 0, 0)} | {(0, 0, factor) for factor in low_cosines}:
        for index, factor in enumerate(term):
            others = term[:index] + term[index + 1 :]
            used_axes = {(other - 1) % dimension for other in others if other}
            shifted = range(factor - 3 * dimension, factor + 4 * dimension, dimension)
            neighbors.update(
                tuple(sorted((*others, new)))
                for new in (shifted if factor else low_cosines)
                if first_cosine <= new < factor_count and (new - 1) % dimension not in used_axes
            )
    return np.array(sorted(neighbors - known))


def _compute_priors(terms: Ints) -> Floats:
    """Return a weight, (n,), that is low for triples: they are so many that some fit by chance."""
    return np.where(terms[:, 0] > 0, _TRIPLE_PRIOR, 1.0)


def _select_forward(gram: Floats, correlations: Floats, priors: Floats, count: int) -> list[int]:
    """Return up to `count` columns, each the one that most reduces the squared residual.

    `gram` is (C, C), and `correlations`, (C, r), are the columns' products with the targets.
    Each reduction is weighted by `priors`, (C,).
    """
    rows, norms, selected = np.zeros((count, len(gram))), gram.diagonal().copy(), []
    for index in range(min(count, len(gram))):
        gains = np.einsum("cr,cr->c", correlations, correlations) / norms
        best = int((gains * priors).argmax())
        if gains[best] < _NEGLIGIBLE_RESIDUAL**2 / count:
            break
        # One step of a Cholesky factorization with `best` as the pivot.
        scale = np.sqrt(norms[best])
        rows[index] = (gram[best] - rows[:index, best] @ rows[:index]) / scale
        correlations = correlations - np.outer(rows[index], correlations[best] / scale)
        norms -= rows[index] ** 2
        norms[best] = np.inf
        selected.append(best)
    return selected
