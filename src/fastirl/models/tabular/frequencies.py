"""Transition probabilities as relative frequencies, some of whose counts are interval-censored.

With n_i the proportion of exact outcome i and c_k that of the censored outcome with interval I_k,
the maximum-likelihood probabilities are the fixed point of Turnbull's EM iteration

    p_i = n_i + p_i * sum_{k : i in I_k} c_k / sum_{j in I_k} p_j.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges
from fastirl.utils.exceptions import InputError

_TOLERANCE = 1e-14
_MAX_ITERATIONS = 200_000


class CensoredEstimate:
    """Turnbull's estimator: EM distributes each censored outcome's proportion over its interval.

    Parameters
    ----------
    proportions : (outcome_count,) array
        Each outcome's fraction of the observations in its multinomial.
    intervals : (interval_count, 3) array
        A censored outcome, then the two ends of the range of exact outcomes that it may be. If the
        whole range has proportion 0, as in some bootstrap draws, it is taken to be the first end.
    """

    def __init__(self, proportions: Floats, intervals: Ints) -> None:
        self.censored_outcomes, first_ends, second_ends = intervals.T
        self._censored_proportions = proportions[self.censored_outcomes]
        observed_counts = compute_offsets(proportions > 0)
        low, high = np.minimum(first_ends, second_ends), np.maximum(first_ends, second_ends)
        is_supported = observed_counts[high + 1] > observed_counts[low]
        lengths = np.where(is_supported, high - low + 1, 1)
        self.exact_outcomes, columns = np.unique(
            concatenate_ranges(np.where(is_supported, low, first_ends), lengths),
            return_inverse=True,
        )
        self._incidence = sparse.csr_array(
            (np.ones(len(columns)), columns, compute_offsets(lengths))
        )
        self._transpose = self._incidence.T.tocsr()

        exact_proportions = proportions[self.exact_outcomes]
        self._exact_probabilities = _find_fixed_point(
            lambda current: exact_proportions + current * self._compute_multipliers(current),
            exact_proportions + self._transpose @ (self._censored_proportions * ~is_supported),
        )
        self.probabilities = proportions.copy()
        self.probabilities[self.censored_outcomes] = 0.0
        self.probabilities[self.exact_outcomes] = self._exact_probabilities

    def compute_posteriors(self) -> sparse.csr_array:
        """Return P(exact | censored), with `censored_outcomes` by `exact_outcomes` as axes."""
        scales = self._invert_masses(self._exact_probabilities)
        return sparse.csr_array(self._incidence * scales[:, None] * self._exact_probabilities)

    def compute_vjp(self, gradient: Floats) -> Floats:
        """Convert a gradient in `probabilities`, (outcome_count,), to one in the proportions."""
        posteriors = self.compute_posteriors()
        scales = self._invert_masses(self._exact_probabilities)
        multipliers = self._compute_multipliers(self._exact_probabilities)
        is_positive, exact_gradient = self._exact_probabilities > 0, gradient[self.exact_outcomes]

        def update_adjoint(adjoint: Floats) -> Floats:
            means = self._transpose @ (self._censored_proportions * scales * (posteriors @ adjoint))
            return exact_gradient + is_positive * (multipliers * adjoint - means)

        result = gradient.copy()
        result[self.exact_outcomes] = _find_fixed_point(update_adjoint, exact_gradient)
        result[self.censored_outcomes] = posteriors @ result[self.exact_outcomes]
        return result

    def _invert_masses(self, probabilities: Floats) -> Floats:
        """Return the reciprocal of each interval's probability mass, or 0 where the mass is 0."""
        masses = self._incidence @ probabilities
        return np.divide(1.0, masses, out=np.zeros_like(masses), where=masses > 0)

    def _compute_multipliers(self, probabilities: Floats) -> Floats:
        """Return the sum over k in the EM iteration, for each exact outcome."""
        return self._transpose @ (self._censored_proportions * self._invert_masses(probabilities))


def _find_fixed_point(update: Callable[[Floats], Floats], values: Floats) -> Floats:
    """Iterate `update` from `values` until the relative change is below the tolerance."""
    for _ in range(_MAX_ITERATIONS):
        previous, values = values, update(values)
        if np.abs(values - previous).max() <= _TOLERANCE * np.abs(values).max():
            return values
    raise InputError(
        "Almost all transitions end at the least or the greatest state, so the increment "
        "distribution cannot be estimated. Give the increments in a column, with increment=, or "
        "make the action 'free' in `structure`."
    )


@dataclass(frozen=True)
class TransitionFrequencies:
    """Observed transitions as draws from multinomials, and the probabilities that they imply.

    A freely estimated state-action pair is a multinomial whose outcomes are next states. An action
    with a structure is one multinomial for all states, whose outcomes are increments or reset
    states. A *term* adds one outcome's probability to one transition probability of the model.
    Outcome 0 has probability 1 and represents whatever is not estimated. A censored outcome has a
    proportion but no terms.
    """

    observed_outcomes: Ints
    """For each state of the episodes, the outcome of the transition into it; 0 if uncounted."""
    multinomial_indices: Ints
    """(outcome_count,): the multinomial of each outcome."""
    proportions: Floats
    """(outcome_count,): each outcome's relative frequency in its multinomial."""
    term_outcomes: Ints
    """(term_count,): the outcome of each term."""
    data_indices: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """(term_count,): each term's index among the model's stored transition probabilities."""
    arrival_feature_indices: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """(k,): the indices of the features that depend on the next state."""
    arrival_feature_values: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    """(term_count, k): their values for each term, divided by the temperature."""
    censoring_intervals: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """The censored outcomes, as `CensoredEstimate` takes them."""

    def count_outcomes(self, episodes: Episodes) -> Floats:
        """Return the weighted count of each outcome, (outcome_count,)."""
        weights = np.repeat(episodes.weights, episodes.state_sequences.lengths)
        counts = np.bincount(self.observed_outcomes, weights, len(self.multinomial_indices))
        return counts.astype(float)

    def sum_by_multinomial(self, values: Floats) -> Floats:
        """Return, for each outcome, the sum of `values`, (outcome_count,), over its multinomial."""
        return np.bincount(self.multinomial_indices, values).astype(float)[self.multinomial_indices]

    def split_factors(self, counts: Floats) -> tuple[TransitionFrequencies, Floats]:
        """Return the multinomials whose products are the terms, and `counts` by their outcomes."""
        return self, counts

    def with_weights_of(self, episodes: Episodes) -> TransitionFrequencies:
        """Return the frequencies under the weights of `episodes`."""
        return self.with_counts(self.count_outcomes(episodes))

    def with_counts(self, counts: Floats) -> TransitionFrequencies:
        """Return the frequencies of `counts`. A multinomial with total 0 keeps its proportions."""
        totals = self.sum_by_multinomial(counts)
        proportions = np.divide(counts, totals, out=self.proportions.copy(), where=totals > 0)
        return replace(self, proportions=proportions)

    @cached_property
    def censored_estimate(self) -> CensoredEstimate:
        """The maximum-likelihood probabilities, given the censoring."""
        return CensoredEstimate(self.proportions, self.censoring_intervals)

    @cached_property
    def term_probabilities(self) -> Floats:
        """(term_count,): the probability that each term adds."""
        if len(self.censoring_intervals):
            return self.censored_estimate.probabilities[self.term_outcomes]
        return self.proportions[self.term_outcomes]

    def compute_proportion_gradient(self, term_gradient: Floats) -> Floats:
        """Convert a gradient in `term_probabilities` to one in `proportions`."""
        outcome_count = len(self.multinomial_indices)
        gradient = np.bincount(self.term_outcomes, term_gradient, outcome_count).astype(float)
        if len(self.censoring_intervals):
            return self.censored_estimate.compute_vjp(gradient)
        return gradient
