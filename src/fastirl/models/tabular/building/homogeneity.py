"""Selection of the state columns by which an increment distribution differs.

Each candidate is tested with the likelihood-ratio (G) test of homogeneity,
G = 2 * sum(observed * log(observed / expected)), at a Bonferroni-corrected level.
"""

from collections.abc import Mapping

import numpy as np
from scipy import sparse, special

from fastirl.models.tabular.building.observations import TransitionObservations, tabulate_outcomes
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.compound_labels import factorize_rows

_SIGNIFICANCE_LEVEL = 0.01
_DRAW_COUNT = 200


def select_grouping_columns(
    observations: TransitionObservations, counts: Floats, columns: Mapping[str, Ints]
) -> tuple[str, ...]:
    """Return the columns for which a common distribution is rejected, by forward selection.

    `counts` has each transition's multiplicity, and `columns` the codes of its state's components.
    """
    remaining = dict(columns)
    while remaining and len(counts):
        # The joint test finds differences that no single column shows.
        candidates = list(dict.fromkeys([*((name,) for name in remaining), tuple(remaining)]))
        groupings = [factorize_rows([remaining[name] for name in names])[0] for names in candidates]
        p_values = np.array(
            [compute_homogeneity_p_value(observations, counts, groups) for groups in groupings]
        )
        is_rejected = p_values < _SIGNIFICANCE_LEVEL / len(candidates)
        if not is_rejected.any():
            break
        best = p_values[:-1].argmin() if is_rejected[:-1].any() else -1
        observations = observations._replace(
            keys=factorize_rows([observations.keys, groupings[best]])[0]
        )
        for name in candidates[best]:
            del remaining[name]
    return tuple(name for name in columns if name not in remaining)


def compute_homogeneity_p_value(
    observations: TransitionObservations, counts: Floats, groups: Ints
) -> float:
    """Return the p-value of a G-test that, for each key, all `groups` have one distribution.

    Sparse tables do not follow the asymptotic distribution, so the statistic is referred to a
    gamma distribution with the mean and variance of seeded draws under the null hypothesis.
    """
    table, strata = _build_contingency_table(observations, counts, groups)
    if not table.size or len(strata) == strata.max() + 1:
        return 1.0
    row_totals = table.sum(axis=1, keepdims=True)
    starts = np.searchsorted(strata, np.arange(strata.max() + 1))

    def compute_probabilities(cell_counts: Floats) -> Floats:
        totals = np.add.reduceat(cell_counts, starts)
        return (totals / totals.sum(axis=1, keepdims=True))[strata]

    def compute_statistic(cell_counts: Floats) -> float:
        expected = cell_counts.sum(axis=1, keepdims=True) * compute_probabilities(cell_counts)
        return 2 * special.rel_entr(cell_counts, expected).sum()

    rng, probabilities = np.random.default_rng(0), compute_probabilities(table)
    trial_counts = np.rint(row_totals[:, 0]).clip(min=1).astype(np.int64)
    draws = [
        compute_statistic(rng.multinomial(trial_counts, probabilities).astype(float))
        for _ in range(_DRAW_COUNT)
    ]
    mean, variance = np.mean(draws), np.var(draws)
    if variance < 1e-12:  # the margins determine the table
        return 1.0
    statistic = max(compute_statistic(table), 0.0)
    return float(special.gammaincc(mean**2 / variance, statistic * mean / variance))


def _build_contingency_table(
    observations: TransitionObservations, counts: Floats, groups: Ints
) -> tuple[Floats, Ints]:
    """Return the counts by (key, group) and increment, and each row's sorted key index.

    A censored transition is imputed under the null hypothesis, which makes the test conservative.
    """
    outcomes = tabulate_outcomes(observations)
    multinomials = np.unique(outcomes.keys, return_inverse=True)[1]
    exact_keys = outcomes.keys[: len(outcomes.values)]
    ranks = np.arange(len(exact_keys)) - np.searchsorted(exact_keys, exact_keys)
    column_by_outcome = np.eye(ranks.max() + 1)[ranks]
    if len(outcomes.censoring_intervals):
        frequencies = TransitionFrequencies(
            outcomes.indices,
            multinomials,
            np.ones(len(multinomials)),
            ranks[:0],
            censoring_intervals=outcomes.censoring_intervals,
        ).with_counts(np.bincount(outcomes.indices, counts).astype(float))
        estimate = frequencies.censored_estimate
        imputed = estimate.compute_posteriors() @ column_by_outcome[estimate.exact_outcomes]
        # An interval that covers the whole support would only dilute the table.
        support_sizes = np.bincount(multinomials[: len(ranks)])[
            multinomials[estimate.censored_outcomes]
        ]
        imputed[np.count_nonzero(imputed, axis=1) == support_sizes] = 0.0
        column_by_outcome = np.vstack([column_by_outcome, imputed])
    rows, examples = factorize_rows([observations.keys, groups])
    table = sparse.csr_array((counts, (rows, outcomes.indices))) @ column_by_outcome
    is_filled = table.any(axis=1)
    strata = np.unique(observations.keys[examples][is_filled], return_inverse=True)[1]
    return table[is_filled], strata
