"""Transitions with exogenous state columns, each a Markov chain that the actions do not affect.

With x the endogenous columns and z_1, ..., z_K the exogenous ones,

    P(x', z' | x, z, a) = P(x' | x, z, a) * product over k of P_k(z'_k | z_k).
"""

from dataclasses import replace

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.models.tabular.building.observations import TransitionObservations, tabulate_outcomes
from fastirl.models.tabular.building.structure import ExogenousIndex
from fastirl.models.tabular.building.transition_counts import (
    BYTES_PER_TERM,
    TransitionCounter,
    TransitionTerms,
)
from fastirl.models.tabular.factored_frequencies import FactoredFrequencies
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.utils import memory
from fastirl.utils.arrays import concatenate_ranges
from fastirl.utils.compound_labels import factorize_rows


def apply_exogenous_columns(
    terms: TransitionTerms, counter: TransitionCounter, index: ExogenousIndex
) -> TransitionTerms:
    """Multiply the endogenous `terms` by each column's chain. Outcomes gain a column per factor."""
    _, state_count, action_count = counter.state_columns.space.shape
    observed = counter.observed_transitions
    for column, name in enumerate(index.names):
        codes = index.codes[:, column]
        outcomes = tabulate_outcomes(
            TransitionObservations.from_exact_values(
                observed.time * counter.is_time_varying * state_count + codes[observed.state],
                codes[counter.state_indices[observed.next_entry]],
            )
        )
        first_outcome = len(terms.multinomial_indices)
        observed_outcomes = np.zeros(len(counter.state_indices), np.int64)
        observed_outcomes[observed.next_entry] = first_outcome + outcomes.indices
        multinomials = np.unique(outcomes.keys, return_inverse=True)[1]
        multinomials += terms.multinomial_indices.max() + 1

        times, states = np.divmod(terms.rows // action_count, state_count)
        keys = times * state_count + codes[states]
        starts = np.searchsorted(outcomes.keys, keys)
        sizes = np.searchsorted(outcomes.keys, keys, side="right") - starts
        memory.check_memory(
            BYTES_PER_TERM * (column + 2) * int(sizes.sum()),
            f"Holding {sizes.sum():,} transitions",
            f"Make {name!r} coarser with `bins`.",
        )
        selected = concatenate_ranges(starts, sizes)
        next_states = terms.next_states.repeat(sizes)
        terms = terms._replace(
            observed_outcomes=np.column_stack([terms.observed_outcomes, observed_outcomes]),
            multinomial_indices=np.append(terms.multinomial_indices, multinomials),
            rows=terms.rows.repeat(sizes),
            next_states=index.replace_column(next_states, column, outcomes.values[selected]),
            term_outcomes=np.column_stack(
                [terms.term_outcomes.repeat(sizes, axis=0), first_outcome + selected]
            ),
        )
    return terms


def build_factored_frequencies(terms: TransitionTerms, episodes: Episodes) -> TransitionFrequencies:
    """Return the frequencies in `episodes` of the terms from `apply_exogenous_columns`."""
    # The leading row makes cell 0 the one of uncounted transitions.
    observed = np.pad(terms.observed_outcomes, [(1, 0), (0, 0)])
    cells, examples = factorize_rows(list(observed.T))
    frequencies = FactoredFrequencies(
        cells[1:],
        np.minimum(np.arange(len(examples)), 1),
        np.ones(len(examples)),
        np.zeros(len(terms.rows), np.int64),
        factors=TransitionFrequencies(
            np.zeros(0, np.int64),
            terms.multinomial_indices,
            np.ones(len(terms.multinomial_indices)),
            terms.term_outcomes.ravel(),
            censoring_intervals=terms.censoring_intervals,
        ),
        cell_outcomes=observed[examples],
    ).with_weights_of(episodes)
    assert isinstance(frequencies, FactoredFrequencies)  # reweighting preserves the class
    return replace(frequencies, factors=frequencies.current_factors)
