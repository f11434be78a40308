"""Transition probabilities that are products of K conditionally independent factors.

Each observed transition has one outcome per factor; their tuple is a *cell*. The cells form one
multinomial, and summing its proportions gives the counts of every factor up to a common scale:

    P(transition) = product over k of (the relative frequency of its outcome in factor k).

The product is thus a smooth function of the cells' proportions, and inference needs only its VJP.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np

from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.utils.arrays import Bools, Floats, Ints


@dataclass(frozen=True, kw_only=True)
class FactoredFrequencies(TransitionFrequencies):
    """Frequencies whose outcomes are cells. No term has a single cell, so `term_outcomes` is 0."""

    factors: TransitionFrequencies
    """The multinomials of all factors in the full sample, with K consecutive terms per term."""
    cell_outcomes: Ints
    """(outcome_count, K): each cell's outcomes in `factors`."""

    def select_terms(self, is_selected: Bools) -> Self:
        """Return the frequencies with only the terms where `is_selected`, (term_count,)."""
        factor_outcomes = self.factors.term_outcomes.reshape(-1, self.factor_count)
        return replace(
            self,
            term_outcomes=self.term_outcomes[is_selected],
            factors=replace(self.factors, term_outcomes=factor_outcomes[is_selected].ravel()),
        )

    @property
    def factor_count(self) -> int:
        return self.cell_outcomes.shape[1]

    @cached_property
    def _factor_counts(self) -> Floats:
        """The count of each outcome of `factors`, divided by the number of transitions."""
        return self.split_factors(self.proportions)[1]

    @override
    def split_factors(self, counts: Floats) -> tuple[TransitionFrequencies, Floats]:
        outcomes, weights = self.cell_outcomes.ravel(), counts.repeat(self.factor_count)
        totals = np.bincount(outcomes, weights, len(self.factors.proportions))
        return self.factors, totals.astype(float)

    @cached_property
    def current_factors(self) -> TransitionFrequencies:
        """`factors` under the present proportions of the cells."""
        return self.factors.with_counts(self._factor_counts)

    @cached_property
    @override
    def term_probabilities(self) -> Floats:
        return self.current_factors.term_probabilities.reshape(-1, self.factor_count).prod(axis=1)

    @override
    def compute_proportion_gradient(self, term_gradient: Floats) -> Floats:
        factors = self.current_factors
        probabilities = factors.term_probabilities.reshape(-1, self.factor_count)
        cofactors = np.column_stack(
            [np.delete(probabilities, k, axis=1).prod(axis=1) for k in range(self.factor_count)]
        )
        gradient = factors.compute_proportion_gradient((term_gradient[:, None] * cofactors).ravel())
        gradient -= factors.sum_by_multinomial(factors.proportions * gradient)
        totals = factors.sum_by_multinomial(self._factor_counts)
        gradient = np.divide(gradient, totals, out=np.zeros(len(totals)), where=totals > 0)
        return gradient[self.cell_outcomes].sum(axis=1)
