"""Deterministic perturbations of the outcome counts that have their sampling covariance.

Probe b changes the count of outcome j by sign[b, j] * sqrt(variance[j]), where the signs of an
outcome are a non-constant column of a Hadamard matrix. The probes therefore sum to 0, and outcomes
with distinct columns are exactly uncorrelated. Columns are assigned in an order that keeps the
outcomes of one state adjacent, because their products dominate a second derivative of the loss.
The order depends only on the counts and their graph, not on labels or on the order of the episodes.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import hadamard

from fastirl.data.hashing import Hashes, hash_array, hash_numbers
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec
from fastirl.utils.arrays import Floats, Ints

# The number of rounds of color refinement, which separates outcomes with equal counts.
_REFINEMENT_ROUND_COUNT = 2
# Outcomes with a smaller effective count come last, so that they shift no other outcome's column.
_MIN_COUNT = 1e-3
# A probability changes by at most this fraction, so every observed transition stays possible.
_MAX_RELATIVE_CHANGE = 0.4
# A bound on the sum of the squared relative errors of the probabilities of one multinomial.
_NEGLIGIBLE_RELATIVE_VARIANCE = 0.025


def is_noise_negligible(spec: TabularSpec, estimate: FirstStageEstimate) -> bool:
    """Implement `NoiseProbing.is_noise_negligible`.

    With several multinomials, the actions' effects can be small differences of noisy estimates.
    With one, they follow from the structure, and have the relative error of its probabilities.
    """
    if not spec.policy_depends_on_transitions:
        return True
    if estimate.frequencies.multinomial_indices.max() > 1:
        return False
    factors, counts = estimate.count_factor_outcomes()
    counts = counts[1:][counts[1:] > 0] / estimate.episodes.design_effect
    is_single = factors.multinomial_indices.max() <= 1
    return bool(is_single and np.sum(1 / counts) <= _NEGLIGIBLE_RELATIVE_VARIANCE)


def iter_perturbed_frequencies(
    spec: TabularSpec, estimate: FirstStageEstimate, probe_count: int, scale: float
) -> Iterator[TransitionFrequencies]:
    """Yield `probe_count` frequencies, a power of 2, each `scale` standard errors away."""
    frequencies, episodes = estimate.frequencies, estimate.episodes
    counts = variances = frequencies.count_outcomes(episodes)
    if episodes.is_population:
        variances = np.zeros(len(counts))
    elif episodes.weight_type == "sampling":
        variances = frequencies.count_outcomes(episodes.with_weights(episodes.variance_weights))
    totals = frequencies.sum_by_multinomial(counts)
    totals[totals == 0] = 1.0
    # Kish's effective sample size of each multinomial, which no scale of sampling weights changes.
    total_variances = frequencies.sum_by_multinomial(variances)
    sample_sizes = totals**2 / np.where(total_variances > 0, total_variances, 1.0)
    variances = variances / (1 - 1 / np.maximum(sample_sizes, 2.0))  # Bessel's correction
    deviations = np.minimum(scale * np.sqrt(variances), _MAX_RELATIVE_CHANGE * counts)

    order = _order_outcomes(spec, frequencies, counts / totals * sample_sizes)
    signs, columns = np.zeros(len(counts)), np.zeros(len(counts), np.int64)
    signs[order] = np.random.default_rng(0).choice([-1.0, 1.0], len(order))
    columns[order] = 1 + np.arange(len(order)) % (probe_count - 1)
    for row in hadamard(probe_count):
        change = row[columns] * signs * deviations
        # The totals stay constant, so that the proportions are linear in the change.
        change -= frequencies.proportions * frequencies.sum_by_multinomial(change)
        yield frequencies.with_counts(counts + change)


def _order_outcomes(spec: TabularSpec, frequencies: TransitionFrequencies, counts: Floats) -> Ints:
    """Return the uncertain outcomes, sorted by hashes of state, multinomial and outcome."""
    transitions, (_, state_count, action_count) = spec.dynamics.transitions, spec.space.shape
    term_outcomes, multinomials = frequencies.term_outcomes, frequencies.multinomial_indices
    rows = np.searchsorted(transitions.offsets, frequencies.data_indices, side="right") - 1
    # A node is a state or, if the transitions vary by step, a state at one step.
    sources = rows // action_count
    targets = transitions.columns[frequencies.data_indices].astype(np.int64)
    if transitions.stride:
        targets += (sources // state_count + 1) * state_count
    node_count = len(transitions.offsets) // action_count + state_count
    outcome_count = len(counts)

    hashes = source_hashes = hash_numbers(np.rint(counts))
    for _ in range(_REFINEMENT_ROUND_COUNT):
        hashes = hash_array(hashes + _sum_hashes(multinomials, hashes, outcome_count)[multinomials])
        term_hashes = hashes[term_outcomes]
        node_hashes = _sum_hashes(sources, term_hashes, node_count) + hash_array(
            _sum_hashes(targets, term_hashes, node_count)
        )
        source_hashes = _sum_hashes(term_outcomes, node_hashes[sources], outcome_count)
        target_hashes = _sum_hashes(term_outcomes, node_hashes[targets], outcome_count)
        hashes = hash_array(hashes + source_hashes) + target_hashes
    multinomial_hashes = _sum_hashes(multinomials, hashes, outcome_count)[multinomials]
    order = np.lexsort((hashes, multinomial_hashes, source_hashes, counts < _MIN_COUNT))
    return order[((counts > 0) & (frequencies.proportions < 1))[order]]


def _sum_hashes(indices: Ints, hashes: Hashes, length: int) -> Hashes:
    """Return a hash of the multiset of `hashes` at each index, (length,)."""
    sums = np.zeros(length, np.uint64)
    np.add.at(sums, indices, hashes)
    return hash_array(sums)
