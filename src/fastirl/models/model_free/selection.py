"""Growth of the basis: terms are added while they predict the temporal differences.

If the basis can represent the continuation values, the temporal differences have mean 0 given the
state and the action. Each round tests that against the neighbors of the present terms, and adds
those that reject it. With random transitions, this ends when no term is significant. With
deterministic ones there is always such a term, and it ends when the estimate stops changing.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastirl.models.model_free.basis import Term, TermEvaluator, change_degree, sum_degrees
from fastirl.models.model_free.bellman import Iterate, ProjectedSystem
from fastirl.models.model_free.prior import build_prior
from fastirl.models.model_free.sample import Sample, split_rows
from fastirl.utils.arrays import Floats

_MAX_COEFFICIENT_COUNT = 2000
MAX_TERM_COUNT = 160
_MIN_TRANSITIONS_PER_COEFFICIENT = 12
_MAX_INITIAL_TERM_COUNT = 8
_NEIGHBOR_SHARE = 0.5
# The t statistics that admit a term in coordinates that are in use, and one in another coordinate.
_CRITICAL_VALUE, _NEW_COORDINATE_CRITICAL_VALUE = 3.3, 4.0
# A term is collinear if less than this fraction of its mean square is outside the basis.
_COLLINEARITY_TOLERANCE = 1e-7
_SHORTLIST_LENGTH = 120
_MIN_LEAF_SHARE = 0.2
# In standard errors.
_STABLE_CHANGE, _MAX_FINAL_CHANGE, _POLICY_TOLERANCE = 0.3, 1.0, 0.3


class BasisFit(NamedTuple):
    """The estimate on one basis."""

    terms: list[Term]
    whitening: Floats
    """(K, K): maps the terms to the orthonormal basis of `iterate`."""
    iterate: Iterate


class Growth(NamedTuple):
    """The last fit of a sequence on nested bases."""

    fit: BasisFit
    earlier_thetas: list[Floats]
    """The estimates whose differences from the last measure its error."""
    is_truncated: bool
    """Whether the limit on the number of terms ended the growth."""


class BasisSearch:
    """Fits of one sample on bases of terms in `coordinate_count` coordinates and some leaves."""

    def __init__(self, sample: Sample, evaluator: TermEvaluator, coordinate_count: int) -> None:
        self.sample, self.evaluator, self.coordinate_count = sample, evaluator, coordinate_count
        self._weights = sample.weights * sample.transition_factors
        self.likeliest_fit: BasisFit | None = None
        """Of the fits so far, the one that predicts the choices best."""
        self._leaf_inputs: dict[int, list[int]] = {}
        self._shares = self._weights / self._weights.sum()
        action_count = len(sample.action_slices)
        variances = sample.variance_weights * sample.transition_factors
        effective_count = self._weights.sum() ** 2 / variances.sum()
        coefficient_count = min(
            effective_count / _MIN_TRANSITIONS_PER_COEFFICIENT, _MAX_COEFFICIENT_COUNT
        )
        self.max_term_count = min(max(int(coefficient_count / action_count), 2), MAX_TERM_COUNT)

    def fit_terms(
        self, terms: Sequence[Term], start: Iterate | None = None, max_count: int | None = None
    ) -> BasisFit:
        """Return the estimate on the first `max_count` of `terms` that are linearly independent."""
        sample, count = self.sample, max_count or len(terms)
        kept, factor = _factorize_in_order(self._compute_gram(terms[:count]), count)
        if len(kept) < count < len(terms):  # later terms replace the collinear ones
            kept, factor = _factorize_in_order(self._compute_gram(terms), count)
        terms = [terms[index] for index in kept]
        whitening = solve_triangular(factor, np.eye(len(kept)), lower=True)
        basis = np.empty((len(terms), len(sample.states)))
        for rows in split_rows(slice(0, len(sample.states))):
            basis[:, rows] = whitening @ self.evaluator.compute_terms(terms, rows)
        system = ProjectedSystem(
            sample,
            basis,
            build_prior(sample, basis, [*map(sum_degrees, terms)], start),
        )
        if start is None:
            log_policy = np.log(sample.action_shares)[:, None].repeat(len(sample.states), axis=1)
            iterate = system.iterate(log_policy)
        else:
            iterate = system.iterate(start.log_policy)
        if start or len(terms) > 1:  # a constant is only a starting point
            iterate = system.solve(iterate, _POLICY_TOLERANCE)
        fit = BasisFit(terms, whitening, iterate)
        if (
            self.likeliest_fit is None
            or iterate.log_likelihood > self.likeliest_fit.iterate.log_likelihood
        ):
            self.likeliest_fit = fit
        return fit

    def grow_basis(self, fit: BasisFit, coordinates: Sequence[int] | None = None) -> Growth:
        """Add terms in `coordinates`; by default in all coordinates, and the leaves."""
        thetas, is_stable = [], False
        limit = max(self.max_term_count, len(fit.terms) + self.max_term_count // 4)
        while (size := len(fit.terms)) < limit:
            count = min(max(size, 8), limit - size)
            terms = self._select_terms(fit, self._list_candidates(fit.terms, coordinates), count)
            is_exhausted = 8 * len(terms) < size
            if is_exhausted and coordinates is None:
                terms += self._select_terms(fit, self._list_pairs(fit.iterate), count)
                is_exhausted = 8 * len(terms) < size
            if is_last := is_exhausted or is_stable:
                # Terms that are too small to detect can still add up to a bias.
                count = min(count, len(terms) + max(int(_NEIGHBOR_SHARE * size), 4))
                terms += self._list_neighbors(fit.terms + terms, coordinates)
            thetas.append(fit.iterate.theta)
            previous = fit
            if terms:
                fit = self.fit_terms(fit.terms + terms, fit.iterate, size + count)
            if is_last and fit.iterate.policy_change > _POLICY_TOLERANCE:
                # The neighbors made the iteration unstable, so they only measure the error.
                return Growth(previous, [fit.iterate.theta], is_truncated=False)
            change = fit.iterate.measure_distance(thetas[-1])
            if (is_last and change < _MAX_FINAL_CHANGE) or len(fit.terms) == size:
                return Growth(fit, thetas[-1:], is_truncated=False)
            is_stable = change < _STABLE_CHANGE and size > 8
        return Growth(fit, thetas[-2:], is_truncated=True)

    def _compute_gram(self, terms: Sequence[Term]) -> Floats:
        """Return the mean products of `terms` over the transitions."""
        gram = np.zeros((len(terms),) * 2)
        for rows in split_rows(slice(0, len(self._shares))):
            scaled = self.evaluator.compute_terms(terms, rows)
            scaled *= np.sqrt(self._shares[rows])
            gram += scaled @ scaled.T
        return gram

    def list_active(self, terms: Iterable[Term]) -> list[int]:
        """Return the coordinates that occur in `terms`, or on which one of their leaves depends."""
        indices = {index for term in terms for index, _ in term}
        coordinates = self.evaluator.values[: self.coordinate_count]
        for leaf in indices - {*range(self.coordinate_count), *self._leaf_inputs}:
            values = self.evaluator.values[leaf] / coordinates.shape[1]
            # The share of its variance that z and z^2 explain, if z is normal.
            shares = (coordinates @ values) ** 2 + (coordinates**2 @ values) ** 2 / 2
            is_input = shares > max(_MIN_LEAF_SHARE, shares.max(initial=0.0) / 2)
            self._leaf_inputs[leaf] = np.flatnonzero(is_input).tolist()
        return sorted({item for index in indices for item in self._leaf_inputs.get(index, [index])})

    def _list_neighbors(self, terms: list[Term], coordinates: Sequence[int] | None) -> list[Term]:
        """Return the terms that differ from one of `terms` by one degree, the lowest first."""
        active = self.list_active(terms) if coordinates is None else coordinates
        neighbors = {
            change_degree(term, index, change)
            for term in terms
            for index in active
            for change in (-1, 1)
        }
        return sorted(neighbors - {*terms}, key=_get_complexity)

    def _list_candidates(self, terms: list[Term], coordinates: Sequence[int] | None) -> list[Term]:
        """Return the neighbors, terms two degrees up, and the simplest in other coordinates."""
        active = self.list_active(terms) if coordinates is None else coordinates
        candidates = {*self._list_neighbors(terms, coordinates)}
        candidates |= {change_degree(term, index, 2) for term in terms for index in active}
        if coordinates is None:
            candidates |= {((index, 1),) for index in range(len(self.evaluator.values))}
            candidates |= {((index, 2),) for index in range(self.coordinate_count)}
        return sorted(candidates - {*terms}, key=_get_complexity)

    def _list_pairs(self, iterate: Iterate) -> list[Term]:
        """Return the products of two coordinates that pass a first test, which takes all at once.

        A product may matter although neither of its coordinates does alone.
        """
        sample, deltas = self.sample, iterate.residuals[-1] * self.sample.transition_factors
        shape = len(sample.action_slices) + 1, self.coordinate_count, self.coordinate_count
        moments, variances = np.zeros(shape), np.zeros(shape)
        for action, action_rows in enumerate(sample.action_slices):
            for rows in split_rows(action_rows):
                values = self.evaluator.values[: self.coordinate_count, rows]
                scaled = values * deltas[rows]
                moments[action] += (scaled * sample.weights[rows]) @ values.T
                variances[action] += (scaled**2 * sample.variance_weights[rows]) @ (values**2).T
        moments[-1], variances[-1] = moments.sum(axis=0), variances.sum(axis=0)
        is_significant = (moments**2 > _CRITICAL_VALUE**2 * variances).any(axis=0)
        return [
            ((first, 1), (second, 1))
            for first, second in np.argwhere(np.triu(is_significant, 1)).tolist()
        ]

    def _select_terms(self, fit: BasisFit, candidates: list[Term], count: int) -> list[Term]:
        """Return up to `count` significant candidates, by forward selection."""
        if not candidates:
            return []
        active = {
            *self.list_active(fit.terms),
            *range(self.coordinate_count, len(self.evaluator.values)),
        }
        is_new = [any(index not in active for index, _ in term) for term in candidates]
        critical_values = np.where(is_new, _NEW_COORDINATE_CRITICAL_VALUE, _CRITICAL_VALUE)
        moments, variances, projections = self._compute_moments(fit.iterate, candidates)
        # Among terms that predict about equally well, the simplest extrapolates best.
        preferences = np.array([0.9 ** sum_degrees(term) for term in candidates])
        statistics = (moments**2 / variances).max(axis=1)
        (shortlist,) = np.nonzero(statistics > critical_values**2)
        shortlist = shortlist[
            np.argsort(-(statistics * preferences)[shortlist])[:_SHORTLIST_LENGTH]
        ]
        if not len(shortlist):
            return []
        terms = [candidates[index] for index in shortlist]
        moments, variances = moments[shortlist], variances[shortlist]
        gram = self._compute_gram(terms) - projections[shortlist] @ projections[shortlist].T
        norms, selected = gram.diagonal().copy(), []
        while len(selected) < count:
            fractions = gram.diagonal() / norms
            statistics = (moments**2 / variances).max(axis=1) / np.maximum(fractions, 1e-3)
            statistics *= (statistics > critical_values[shortlist] ** 2) & (fractions > 1e-3)
            if not statistics.any():
                break
            best = int(np.argmax(statistics * preferences[shortlist]))
            selected.append(terms[best])
            slopes = gram[best] / gram[best, best]
            moments, gram = (
                moments - np.outer(slopes, moments[best]),
                gram - np.outer(slopes, gram[best]),
            )
        return selected

    def _compute_moments(
        self, iterate: Iterate, candidates: list[Term]
    ) -> tuple[Floats, Floats, Floats]:
        """Return the candidates' moments, their variances, and their projections on the basis.

        A moment is a sum of temporal differences times the candidate's part outside the basis, for
        one action or for all. The first two results are (P, (A + 1)(d + 1)), and the last (P, K).
        """
        sample, basis, residuals = self.sample, iterate.system.basis, iterate.residuals
        shares = self._shares
        projections, norms = np.zeros((len(candidates), len(basis))), np.zeros(len(candidates))
        for rows in split_rows(slice(0, len(shares))):
            values = self.evaluator.compute_terms(candidates, rows)
            projections += values @ (basis[:, rows] * shares[rows]).T
            norms += np.square(values, out=values) @ shares[rows]
        # Without this floor, rounding error would be significant where the basis is exact.
        floors = 1e-16 * np.mean(np.square(iterate.regressors[:, 0]), axis=1)
        floors[-1] += floors[:-1] @ iterate.theta**2
        squares = (residuals**2 + floors[:, None] + 1e-100) * sample.variance_weights
        squares *= sample.transition_factors**2
        weighted = residuals * self._weights
        # An error in one feature's total costs only efficiency, but the first terms must show
        # every feature's effect.
        if len(basis) > _MAX_INITIAL_TERM_COUNT:
            weighted, squares = weighted[-1:], squares[-1:]
        shape = len(sample.action_slices) + 1, len(candidates), len(weighted)
        moments, variances = np.zeros(shape), np.zeros(shape)
        for action, action_rows in enumerate(sample.action_slices):
            for rows in split_rows(action_rows):
                values = self.evaluator.compute_terms(candidates, rows)
                values -= projections @ basis[:, rows]
                moments[action] += values @ weighted[:, rows].T
                variances[action] += np.square(values, out=values) @ squares[:, rows].T
        moments[-1], variances[-1] = moments.sum(axis=0), variances.sum(axis=0)
        is_collinear = (
            norms - np.square(projections).sum(axis=1) <= 10 * _COLLINEARITY_TOLERANCE * norms
        )
        moments[:, is_collinear] = 0.0
        return np.hstack([*moments]), np.hstack([*variances]) + 1e-300, projections


def _get_complexity(term: Term) -> tuple[int, Term]:
    """Return the sort key of a term, which begins with its total degree."""
    return sum_degrees(term), term


def _factorize_in_order(gram: Floats, max_count: int) -> tuple[list[int], Floats]:
    """Return the first columns that are independent of earlier ones, and their Cholesky factor."""
    factor, kept = np.zeros((len(gram), min(max_count, len(gram)))), []
    for index in range(len(gram)):
        column = gram[index] - factor @ factor[index]
        if len(kept) < max_count and column[index] > _COLLINEARITY_TOLERANCE * gram[index, index]:
            factor[:, len(kept)] = column / np.sqrt(column[index])
            kept.append(index)
    return kept, np.tril(factor[kept, : len(kept)])
