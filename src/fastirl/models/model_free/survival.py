"""A model of random terminations, which removes most of their noise from the values.

A termination drops each feature's total to 0, so it is often the largest noise in the temporal
differences, and it enters every coefficient of the basis. The continuation value is also

    discount * p(s, a) * E[V(s') | s, a, no termination],

where the probability of survival p is a logit that needs far fewer terms. Each action has its own
coefficients, so nothing is assumed about the effect of actions on termination.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, expit

from fastirl.models.model_free.basis import Term, TermEvaluator, change_degree
from fastirl.utils.arrays import Bools, Floats

_MIN_TERMINATIONS_PER_ACTION, _MIN_TERMINATIONS_PER_TERM = 20, 5
_MAX_ADDED_TERM_COUNT = 8
_CRITICAL_VALUE, _MIN_P_VALUE = 3.3, 0.01
# Terminations are not random enough if more than this share had a probability above 1/2.
_MAX_PREDICTABLE_SHARE = 0.1
_MAX_NEWTON_STEPS, _RIDGE = 25, 1e-9


class SurvivalOutcomes(NamedTuple):
    """Whether each of N transitions survived."""

    has_survived: Bools
    factors: Floats
    """Multiplies each weight; 0 if the outcome is unknown."""
    action_slices: list[slice]
    """The rows of the actions whose survival is modeled."""


@dataclass(frozen=True)
class Survival:
    """A logit on L terms for each modeled action."""

    outcomes: SurvivalOutcomes
    terms: list[Term]
    design: Floats
    """(L, N)."""
    probabilities: Floats
    """(N,): 1 for the other actions."""
    influences: Floats
    """(L, N): each transition's effect on its action's coefficients, per unit of weight."""

    def compute_score_statistics(
        self, table: Floats, weights: Floats, variance_weights: Floats
    ) -> Floats:
        """Return the chi-squared statistics, (P,), of adding one row of `table` for all actions.

        Each is the largest over the actions and their sum, so it has about 1 degree of freedom.
        """
        scores, variances = zip(*self._list_moments(table, weights, variance_weights), strict=True)
        scores, variances = np.array(scores), np.diagonal(variances, axis1=1, axis2=2) + 1e-100
        joint = scores.sum(axis=0) ** 2 / variances.sum(axis=0)
        return np.maximum(joint, (scores**2 / variances).max(axis=0))

    def is_rejected(self, basis: Floats, weights: Floats, variance_weights: Floats) -> bool:
        """Return whether the functions of `basis`, (K, S), together predict the residuals."""
        statistic = degrees = 0
        for scores, covariance in self._list_moments(basis, weights, variance_weights):
            variances, axes = np.linalg.eigh(covariance)
            is_kept = variances > 1e-6 * variances[-1]
            statistic += np.sum((scores @ axes)[is_kept] ** 2 / variances[is_kept])
            degrees += is_kept.sum()
        return bool(chdtrc(degrees, statistic) < _MIN_P_VALUE)

    def _list_moments(
        self, table: Floats, weights: Floats, variance_weights: Floats
    ) -> list[tuple[Floats, Floats]]:
        """Return each action's scores, (P,), of the rows of `table`, and their covariance."""
        moments = []
        for rows in self.outcomes.action_slices:
            design, factors = self.design[:, rows], self.outcomes.factors[rows]
            probabilities = self.probabilities[rows]
            variances = probabilities * (1 - probabilities)
            weighted = design * (weights[rows] * factors * variances)
            slopes = np.linalg.lstsq(weighted @ design.T, weighted @ table[:, rows].T)[0]
            values = table[:, rows] - slopes.T @ design
            # A row that the design spans leaves only rounding error.
            values[np.abs(values).max(axis=1) < 1e-6 * np.abs(table[:, rows]).max(axis=1)] = 0.0
            residuals = self.outcomes.has_survived[rows] - probabilities
            scaled = values * (factors * np.sqrt(variance_weights[rows] * variances))
            moments.append((values @ (weights[rows] * factors * residuals), scaled @ scaled.T))
        return moments


def fit_survival(
    outcomes: SurvivalOutcomes, terms: list[Term], design: Floats, weights: Floats
) -> Survival:
    """Return the maximum likelihood fit on the values `design`, (L, N), of `terms`."""
    probabilities, influences = np.ones(len(weights)), np.zeros(design.shape)
    for rows in outcomes.action_slices:
        values, factors = design[:, rows], outcomes.factors[rows]
        weighted, coefficients = values * (weights[rows] * factors), np.zeros(len(design))
        ridge = _RIDGE * weights[rows].sum() * np.eye(len(design))
        for _ in range(_MAX_NEWTON_STEPS):
            probabilities[rows] = fitted = expit(coefficients @ values)
            residuals = outcomes.has_survived[rows] - fitted
            inverse = np.linalg.inv(weighted * (fitted * (1 - fitted)) @ values.T + ridge)
            gradient = weighted @ residuals
            if gradient @ inverse @ gradient < 1e-10:
                break
            coefficients += inverse @ gradient
        influences[:, rows] = inverse @ values * (residuals * factors)
    return Survival(outcomes, terms, design, probabilities, influences)


def select_survival(
    outcomes: SurvivalOutcomes,
    terms: list[Term],
    evaluator: TermEvaluator,
    coordinate_count: int,
    weights: Floats,
    variance_weights: Floats,
) -> Survival | None:
    """Extend `terms` for the actions that terminate at random; None if no small model fits."""
    has_terminated = ~outcomes.has_survived & (outcomes.factors > 0)
    slices = [
        rows
        for rows in outcomes.action_slices
        if max(_MIN_TERMINATIONS_PER_ACTION, _MIN_TERMINATIONS_PER_TERM * len(terms))
        <= has_terminated[rows].sum()
        <= outcomes.has_survived[rows].sum()
    ]
    if not slices:
        return None
    outcomes, all_rows = outcomes._replace(action_slices=slices), slice(0, len(weights))
    for _ in range(_MAX_ADDED_TERM_COUNT):
        survival = fit_survival(outcomes, terms, evaluator.compute_terms(terms, all_rows), weights)
        is_predictable = has_terminated & (survival.probabilities < 0.5)
        if weights @ is_predictable > _MAX_PREDICTABLE_SHARE * (weights @ has_terminated):
            return None
        candidates = _list_candidates(terms, coordinate_count, len(evaluator.values))
        table = evaluator.compute_terms(candidates, all_rows)
        statistics = survival.compute_score_statistics(table, weights, variance_weights)
        if not (statistics > _CRITICAL_VALUE**2).any():
            return survival
        terms = [*terms, candidates[statistics.argmax()]]
    return None


def _list_candidates(terms: list[Term], coordinate_count: int, factor_count: int) -> list[Term]:
    """Return each coordinate and leaf, the squares, and `terms` times a coordinate in use."""
    active = {index for term in terms for index, _ in term if index < coordinate_count}
    candidates = {change_degree(term, index, 1) for term in terms for index in active}
    candidates |= {((index, 1),) for index in range(factor_count)}
    candidates |= {((index, 2),) for index in range(coordinate_count)}
    return sorted(candidates - {*terms})
