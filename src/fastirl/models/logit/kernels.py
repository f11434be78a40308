"""Kernels over choice sets. Case i has the rows `offsets[i]:offsets[i + 1]` of `features`.

Each subtracts the case's first row, so a feature that is constant within a case cancels exactly.
"""

from fastirl.base.loss import LEVERAGE_SERIES_TOLERANCE, MAX_LOW_LEVERAGE
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import (
    FULL_LANES,
    LANE_COUNT,
    accumulate_gram,
    add_scaled,
    load_vector,
    multiply_lanes,
    prefetch,
    store_vector,
    sum_lanes,
    zero_vector,
)
from fastirl.numerics.special import exp_nonpositive, log_positive
from fastirl.utils.arrays import Bools, Floats, Ints

_PREFETCH_DISTANCE = 512

type WidthTag = tuple[int, ...]
"""Its length is the features' width, as a compile-time constant; or 0 for any width."""


def get_width_tag(features: Floats) -> WidthTag:
    """Return the tag that removes the loops over SIMD vectors, if a row is one vector."""
    return FULL_LANES if features.shape[1] == LANE_COUNT else ()


@kernel
def compute_relative_utilities(
    features: Floats, offsets: Ints, theta: Floats, utilities: Floats, width_tag: WidthTag
) -> None:
    """Write each alternative's utility minus the largest of its case. `theta` is padded."""
    width = len(width_tag) or features.shape[1]
    for case in range(len(offsets) - 1):
        first, stop, largest = offsets[case], offsets[case + 1], 0.0
        utilities[first] = 0.0
        prefetch(features, first * width + _PREFETCH_DISTANCE)
        for row in range(first + 1, stop):
            total = zero_vector()
            prefetch(features, row * width + _PREFETCH_DISTANCE)
            for lane in range(0, width, LANE_COUNT):
                difference = add_scaled(
                    load_vector(features, row * width + lane),
                    -1.0,
                    load_vector(features, first * width + lane),
                )
                total = add_scaled(total, 1.0, multiply_lanes(difference, load_vector(theta, lane)))
            utilities[row] = utility = sum_lanes(total)
            largest = max(largest, utility)
        for row in range(first, stop):
            utilities[row] -= largest


@kernel
def normalize_cases(odds: Floats, offsets: Ints, totals: Floats) -> None:
    """Replace relative utilities by probabilities, and write each case's log-normalizer."""
    for row in range(len(odds)):
        odds[row] = exp_nonpositive(odds[row])
    for case in range(len(totals)):
        total = 0.0
        for row in range(offsets[case], offsets[case + 1]):
            total += odds[row]
        totals[case], factor = total, 1.0 / total
        for row in range(offsets[case], offsets[case + 1]):
            odds[row] *= factor
    for case in range(len(totals)):
        totals[case] = log_positive(totals[case]) + 0.0 * totals[case]  # NaN if utilities overflow


@kernel
def accumulate_scores(
    features: Floats,
    offsets: Ints,
    probabilities: Floats,
    cases: Ints,
    chosen_rows: Ints,
    weights: Floats,
    group_offsets: Ints,
    decisions: Ints,
    buffer: Floats,
    buffer_weights: Floats,
    scores: Floats,
    grams: Floats,
    width_tag: WidthTag,
) -> None:
    """Add each group's score to `scores` and, unless `grams` is empty, its information.

    Group g has the terms `group_offsets[g]:group_offsets[g + 1]` of `weights` and `decisions`,
    which index `cases` and `chosen_rows`. `buffer` has room for the rows of any case.
    """
    width = len(width_tag) or features.shape[1]
    for group in range(len(group_offsets) - 1):
        count = 0
        for term in range(group_offsets[group], group_offsets[group + 1]):
            decision, weight = decisions[term], weights[term]
            first, stop = offsets[cases[decision]], offsets[cases[decision] + 1]
            if count + stop - first > len(buffer):
                accumulate_gram(buffer, buffer_weights, count, grams, group * width * width)
                count = 0
            for lane in range(0, width, LANE_COUNT):
                origin, mean = load_vector(features, first * width + lane), zero_vector()
                for row in range(first + 1, stop):
                    difference = add_scaled(load_vector(features, row * width + lane), -1.0, origin)
                    mean = add_scaled(mean, probabilities[row], difference)
                    prefetch(features, row * width + lane + _PREFETCH_DISTANCE)
                chosen = load_vector(features, chosen_rows[decision] * width + lane)
                score = add_scaled(add_scaled(chosen, -1.0, origin), -1.0, mean)
                index = group * width + lane
                store_vector(scores, index, add_scaled(load_vector(scores, index), weight, score))
                for row in range(first, stop if len(grams) else first):
                    difference = add_scaled(load_vector(features, row * width + lane), -1.0, origin)
                    slot = count + row - first
                    store_vector(buffer, slot * width + lane, add_scaled(difference, -1.0, mean))
                    buffer_weights[slot] = weight * probabilities[row]
            count += stop - first if len(grams) else 0
        if count:
            accumulate_gram(buffer, buffer_weights, count, grams, group * width * width)


@kernel
def accumulate_low_leverage_products(
    features: Floats,
    offsets: Ints,
    probabilities: Floats,
    cases: Ints,
    chosen_rows: Ints,
    weights: Floats,
    decisions: Ints,
    multiplicities: Floats,
    shares: Floats,
    gradient: Floats,
    whitening: Floats,
    advantages: Floats,
    buffer: Floats,
    is_high_leverage: Bools,
    products: Floats,
) -> None:
    """Implement `Evaluation.sum_low_leverage_products` for one decision in each group.

    All vectors fit in one SIMD vector. `gradient` is whitened, and `advantages` is scratch space.
    """
    count, width = 0, LANE_COUNT
    for group in range(len(decisions)):
        decision, weight = decisions[group], weights[group]
        first, stop = offsets[cases[decision]], offsets[cases[decision] + 1]
        mean = zero_vector()
        store_vector(advantages, 0, mean)
        for row in range(first + 1, stop):
            whitened = zero_vector()
            for column in range(len(whitening)):
                difference = features[row, column] - features[first, column]
                whitened = add_scaled(whitened, difference, load_vector(whitening, column * width))
            store_vector(advantages, (row - first) * width, whitened)
            mean = add_scaled(mean, probabilities[row], whitened)
        squares = zero_vector()
        for row in range(first, stop):
            advantage = add_scaled(load_vector(advantages, (row - first) * width), -1.0, mean)
            store_vector(advantages, (row - first) * width, advantage)
            squares = add_scaled(squares, probabilities[row], multiply_lanes(advantage, advantage))
        leverage = weight * sum_lanes(squares)
        is_high_leverage[group] = not leverage < MAX_LOW_LEVERAGE
        chosen = load_vector(advantages, (chosen_rows[decision] - first) * width)
        term = add_scaled(zero_vector(), shares[group], load_vector(gradient, 0))
        total = term = add_scaled(term, weight, chosen)
        error = 0.0 if is_high_leverage[group] else leverage / (1 - leverage)
        while error > LEVERAGE_SERIES_TOLERANCE:
            product = zero_vector()
            for row in range(first, stop):
                advantage = load_vector(advantages, (row - first) * width)
                factor = weight * probabilities[row] * sum_lanes(multiply_lanes(advantage, term))
                product = add_scaled(product, factor, advantage)
            total, term, error = add_scaled(total, 1.0, product), product, error * leverage
        scale = 0.0 if is_high_leverage[group] else 1.0
        store_vector(buffer, count * width, add_scaled(zero_vector(), scale, total))
        count += 1
        if count == len(buffer) or group == len(decisions) - 1:
            accumulate_gram(buffer, multiplicities[group + 1 - count :], count, products, 0)
            count = 0
