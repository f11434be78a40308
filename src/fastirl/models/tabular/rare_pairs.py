"""Alternative transitions for the pairs whose counts say nothing about their own error.

A pair with no observation has an assumed self-transition, and a pair with one observation has a
sample variance of 0. Let w be the probability that two observations of one pair differ. If the
transitions are deterministic, w is 0, and one observation is exact. There are three alternatives:

1. Unseen pairs move probability to the observed next state of least value. So do pairs with one
   observation that the model expects to be chosen more often, until it no longer does.
2. Unseen pairs move probability to that of greatest value. One that was never chosen stops at an
   expected count of 1, since a better action would have been chosen.
3. Pairs with one observation move a fraction w to the next states of all actions of their state.

In the first two, no pair changes the value of its state by more than some observed pair does.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from fastirl.data.episodes import Episodes
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.definition import export_transitions
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.results.modification import apply_changes
from fastirl.models.tabular.results.prediction import count_decisions
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec
from fastirl.utils.arrays import Floats


def iter_alternative_specs(
    spec: TabularSpec, estimate: FirstStageEstimate, episodes: Episodes, theta: Floats
) -> Iterator[TabularSpec]:
    """Implement `NoiseProbing.iter_alternative_models`. The specs have no first stage."""
    if not spec.policy_depends_on_transitions:
        return
    _, state_count, action_count = spec.space.shape
    factors, counts = estimate.count_factor_outcomes()
    sample_sizes = _count_row_observations(spec, estimate, factors, counts)
    is_assumed, is_single = sample_sizes == 0, (sample_sizes > 0) & (sample_sizes <= 1)
    disagreement = _estimate_disagreement(factors, counts) if is_single.any() else 0.0
    weights = np.where(sample_sizes < np.inf, sample_sizes, 0.0)
    if not ((is_assumed.any() or disagreement) and weights.any()):
        return
    matrix = to_scipy_csr(spec.dynamics.transitions, state_count)
    rows = np.arange(len(sample_sizes))

    solution = Solution(spec, theta)
    values = solution.values.reshape(-1, state_count).mean(axis=0)
    next_values = matrix @ values
    changes = next_values - values[rows // action_count % state_count]
    min_gains, max_gains = (
        changes[weights > 0].min() - changes,
        changes[weights > 0].max() - changes,
    )
    choice_counts, gaps = _compute_choice_gaps(spec, episodes, solution.policy, len(rows))
    is_uncertain = is_single & (choice_counts <= 1) & (disagreement > 0)
    single_gaps = np.where(is_uncertain, np.fmin(gaps, 0.0), 0.0)
    min_gains = np.where(is_assumed, min_gains, np.maximum(min_gains, single_gaps))
    max_gains = np.where(is_assumed, np.fmin(max_gains, np.where(choice_counts, np.inf, gaps)), 0.0)
    targets = np.flatnonzero(weights @ matrix)
    for target, gains in (
        (targets[values[targets].argmin()], np.minimum(min_gains, 0.0)),
        (targets[values[targets].argmax()], np.maximum(max_gains, 0.0)),
    ):
        full_gains = values[target] - next_values
        fractions = np.clip(gains / np.where(full_gains, full_gains, np.inf), 0.0, 1.0)
        if fractions.any():
            jumps = sparse.csr_array((np.ones(len(rows)), (rows, 0 * rows + target)), matrix.shape)
            yield _mix_rows(spec, fractions, jumps)

    if disagreement:
        # Row (t, s) has the counts of the next states from state s under all actions.
        pooled = sparse.csr_array((weights, (rows // action_count, rows))) @ matrix
        totals = np.maximum(pooled.sum(axis=1), 1.0)[rows // action_count]
        selection = sparse.csr_array((is_single / totals, (rows, rows // action_count)))
        yield _mix_rows(spec, np.where(is_single, disagreement, 0.0), selection @ pooled)


def _compute_choice_gaps(
    spec: TabularSpec, episodes: Episodes, policy: Floats, row_count: int
) -> tuple[Floats, Floats]:
    """Return each row's count of choices, and the gain in its next value that predicts one more.

    The gain is NaN or infinite if the state has too few decisions to limit it.
    """
    if episodes.weight_type == "sampling":
        episodes = episodes.with_weights(1.0 * (episodes.weights > 0))
    counts = count_decisions(spec, episodes)
    totals = np.broadcast_to(counts.sum(axis=2, keepdims=True), counts.shape)
    observed, expected, total = (
        table.reshape(-1, row_count).sum(axis=0) for table in (counts, totals * policy, totals)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = np.log((observed + 1) / expected * np.abs(total - expected) / (total - observed))
    return observed, log_odds * spec.temperature / spec.dynamics.discount


def _count_row_observations(
    spec: TabularSpec, estimate: FirstStageEstimate, factors: TransitionFrequencies, counts: Floats
) -> Floats:
    """Return the least sample size behind each row of the transitions; inf if none is needed."""
    offsets, data_indices = spec.dynamics.transitions.offsets, estimate.frequencies.data_indices
    sample_sizes = np.full(len(offsets) - 1, np.inf)
    if not len(data_indices):
        return sample_sizes
    totals = np.append(np.inf, factors.sum_by_multinomial(counts)[1:])
    term_sizes = totals[factors.term_outcomes].reshape(len(data_indices), -1).min(axis=1)
    term_sizes[term_sizes == np.inf] = 0.0  # no factor is estimated, so this is a placeholder
    sample_sizes[np.searchsorted(offsets, data_indices, side="right") - 1] = term_sizes
    if (unknown := spec.unknown_transitions) is not None:
        sample_sizes[np.flatnonzero(unknown.mask)] = np.inf  # no episode can reach these
    return sample_sizes


def _estimate_disagreement(factors: TransitionFrequencies, counts: Floats) -> float:
    """Return w, as a mean over the multinomials with at least two observations."""
    indices = factors.multinomial_indices[1:]
    totals, squares = (np.bincount(indices, counts[1:] ** power) for power in (1, 2))
    totals, squares = totals[totals >= 2], squares[totals >= 2]
    if not len(totals):
        return 1.0
    return min(float(np.mean((totals**2 - squares) / (totals * (totals - 1)))), 1.0)


def _mix_rows(spec: TabularSpec, fractions: Floats, other: sparse.csr_array) -> TabularSpec:
    """Return the spec with a fraction of each row of its transitions taken from `other`."""
    original = spec.dynamics.transitions
    matrix = sparse.diags_array(1 - fractions) @ to_scipy_csr(original, other.shape[1])
    matrix = sparse.csr_array(matrix + sparse.diags_array(fractions) @ other)
    mixed = original._replace(offsets=matrix.indptr, columns=matrix.indices, values=matrix.data)
    transitions = export_transitions(replace(spec.dynamics, transitions=mixed))
    # A feature of the whole transition has no value on a new one, so it keeps its expectation.
    spec = replace(spec, arrival_features=spec.next_state_features, unknown_transitions=None)
    spec = apply_changes(spec, {"transitions": transitions})
    return replace(spec, dynamics=replace(spec.dynamics, has_empirical_transitions=True))
