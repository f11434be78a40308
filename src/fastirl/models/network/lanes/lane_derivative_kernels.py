"""The kernels of `policy_derivatives`, for the lanes of `lane_kernels`."""

from fastirl.models.network.lanes.lane_kernels import (
    LaneFeatures,
    fill_lanes,
    iter_row,
    load_feature,
    load_row,
    store_row,
)
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd_math import find_greater_lanes, max_lanes
from fastirl.utils.arrays import Array, Floats


@kernel
def compute_gradient_sources(
    graph: tuple[Array, Array],
    policy: tuple[Floats, Floats, Floats, float],
    features: LaneFeatures,
    scale_attributes: Floats,
    entropy_terms: Floats,
    sources: Floats,
) -> None:
    """Write each state's mean features, then its scale * entropy * attributes, to `sources`.

    `policy` is (probabilities, rewards, values, discount), and `sources` is (state_count,
    parameter_count, BLOCK_WIDTH). With attributes, `entropy_terms` receives scale * entropy.
    """
    offsets, heads = graph
    probabilities, rewards, values, discount = policy
    count, feature_count = sources.shape[1], len(features.multipliers)
    for state in range(len(sources)):
        edges = iter_row(offsets, state)
        for index in range(feature_count):
            total = fill_lanes(0.0)
            for edge in edges:
                total += load_row(probabilities, edge) * load_feature(features, index, edge)
            store_row(sources, state * count + index, total)
        if count == feature_count:
            continue
        # The value exceeds the mean action value by the scale times the entropy.
        total = load_row(values, state)
        for edge in edges:
            action_value = load_row(rewards, edge) + discount * load_row(values, heads[edge])
            total -= load_row(probabilities, edge) * action_value
        store_row(entropy_terms, state, total)
        for index in range(feature_count, count):
            attribute = scale_attributes[state, index - feature_count]
            store_row(sources, state * count + index, attribute * total)


@kernel
def accumulate_score_products(
    graph: tuple[Array, Array],
    policy: tuple[Floats, Floats, Floats, float],
    features: LaneFeatures,
    scaling: tuple[Floats, Floats],
    state_weights: Floats,
    value_gradients: Floats,
    min_weight: float,
    scores: Floats,
    gram: Floats,
) -> None:
    """Add each turn's state weight * scale * probability * outer(score, score) to `gram`.

    `policy` is (probabilities, rewards, values, discount), and `scaling` is (scales, their
    attributes). States whose weights are all below `min_weight` in magnitude are skipped. `scores`
    is a workspace, (parameter_count, BLOCK_WIDTH), and `gram` has a further leading axis; only its
    lower triangle is written.
    """
    offsets, heads = graph
    probabilities, rewards, values, discount = policy
    scales, scale_attributes = scaling
    count, feature_count = len(scores), len(features.multipliers)
    for state in range(len(values)):
        state_weight = scales[state] * load_row(state_weights, state)
        inverse_scale = 1 / scales[state]
        magnitude = max_lanes(state_weight, 0.0 - state_weight)
        if not find_greater_lanes(magnitude, fill_lanes(min_weight)):
            continue
        for edge in iter_row(offsets, state):
            head, weight = heads[edge], state_weight * load_row(probabilities, edge)
            advantage = (
                load_row(rewards, edge)
                + discount * load_row(values, head)
                - load_row(values, state)
            )
            for i in range(count):
                if i < feature_count:
                    score = load_feature(features, i, edge)
                else:
                    score = -scale_attributes[state, i - feature_count] * advantage
                score += discount * load_row(value_gradients, head * count + i)
                score = (score - load_row(value_gradients, state * count + i)) * inverse_scale
                store_row(scores, i, score)
                score *= weight
                for j in range(i + 1):
                    entry = i * count + j
                    store_row(gram, entry, load_row(gram, entry) + score * load_row(scores, j))
