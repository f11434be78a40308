"""The distinct outcomes of observed transitions, grouped into multinomials."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fastirl.utils.arrays import Bools, Ints
from fastirl.utils.compound_labels import factorize_rows


class TransitionObservations(NamedTuple):
    """One entry for each transition: its multinomial's key, and its next state or increment.

    A transition that ends at the least (greatest) state gives only an upper (lower) bound on its
    increment.
    """

    keys: Ints
    values: Ints
    ends_at_minimum: Bools
    ends_at_maximum: Bools

    @classmethod
    def from_exact_values(cls, keys: Ints, values: Ints) -> TransitionObservations:
        """Return observations of which none is censored."""
        is_censored = np.zeros(len(keys), bool)
        return cls(keys, values, is_censored, is_censored)

    def select(self, indices: Ints | Bools) -> TransitionObservations:
        """Return the observations at `indices`."""
        return TransitionObservations._make(column[indices] for column in self)


class DistinctOutcomes(NamedTuple):
    """The exact outcomes, in order of key and value, followed by the censored ones."""

    indices: Ints
    """Each transition's outcome."""
    keys: Ints
    """Each outcome's key."""
    values: Ints
    """Each exact outcome's value."""
    censoring_intervals: Ints
    """The censored outcomes, as `CensoredEstimate` takes them."""


def tabulate_outcomes(observations: TransitionObservations) -> DistinctOutcomes:
    """Return the outcomes. The support of each multinomial is its exactly observed values."""
    keys, values, ends_at_minimum, ends_at_maximum = observations
    offset = values.min(initial=0)
    lower = upper = values - offset
    if ends_at_minimum.any() or ends_at_maximum.any():
        by_key = pd.Series(lower).groupby(keys)
        lower = np.where(ends_at_minimum, by_key.transform("min"), lower)
        upper = np.where(ends_at_maximum, by_key.transform("max"), upper)
        indices, examples = factorize_rows([lower != upper, keys, lower, upper])
    else:
        indices, examples = factorize_rows([keys, lower])
    keys, lower, upper = keys[examples], lower[examples], upper[examples]
    exact_count = np.count_nonzero(lower == upper)
    censored = np.arange(exact_count, len(keys))

    # Ranks keep the composite sort key within int64.
    ranks = factorize_rows([np.tile(keys, 2), np.append(lower, upper)])[0].reshape(2, -1)
    first = np.searchsorted(ranks[0, :exact_count], ranks[0, censored])
    last = np.searchsorted(ranks[0, :exact_count], ranks[1, censored], side="right") - 1
    ends = np.where(ends_at_maximum[examples[censored]], [first, last], [last, first])
    return DistinctOutcomes(
        indices, keys, lower[:exact_count] + offset, np.column_stack([censored, *ends])
    )
