"""Kernels for soft backward induction, occupancy propagation and successor features.

With rewards r and values V in nats (divided by the temperature), policy pi and features phi:

    Q[t] = r[t] + discount * P V[t + 1]         V[t] = log sum_a exp Q[t]
    pi[t] = exp(Q[t] - V[t])                    mu[t + 1] += discount * P' (mu[t] * pi[t])
    W[t] = sum_a pi[t] * (phi[t] + discount * P W[t + 1])
    A[t] = phi[t] + discount * P W[t + 1] - W[t]

mu is the state occupancy, W the successor features and A the feature advantages (Schlaginhaufen and
Kamgarpour, arXiv 2605.14599).

Each sweep covers the steps of a `StateSchedule`. Step t of an array is slice `t % len(array)`, so
an array may hold every step, a window of steps, or one slice for all. An infinite-horizon model has
one step, and its next values are in slice 1.
"""

import numpy as np

from fastirl.mdp.kernels.sparse_rows import (
    compute_row_dot,
    locate_state_row,
    prefetch_rows,
    prefetch_successors,
    preload_cache,
    scatter_add_row,
)
from fastirl.mdp.layout import CsrTransitions, StateSchedule
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import (
    FULL_LANES,
    LANE_COUNT,
    SCALAR_LANES,
    accumulate_gram,
    add_scaled,
    broadcast_like,
    get_first_lane,
    load_vector_like,
    store_vector,
    zero_vector,
    zero_vector_like,
)
from fastirl.numerics.special import exp_nonpositive, log_positive
from fastirl.utils.arrays import Floats

_ONE = np.uint64(1)


@kernel
def run_soft_backward_induction(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    rewards: Floats,
    values: Floats,
    policy: Floats,
    scratch: Floats,
) -> None:
    """Write V[t] = log sum_a exp(r + discount * P V[t + 1]), (T, S), and its policy, (T, S, A)."""
    action_count = policy.shape[2]
    # A block of states is stored action-major, so that all but the product P V vectorizes.
    exp_values, maxima, normalizers = (
        scratch[:action_count],
        scratch[action_count],
        scratch[action_count + 1],
    )
    for t in range(len(schedule.begin) - 1, -1, -1):
        if schedule.begin[t] == schedule.end[t]:
            continue
        step_values, next_values = values[t % len(values)], values[(t + 1) % len(values)]
        reward, probabilities = rewards[t % len(rewards)], policy[t % len(policy)]
        preload_cache(transitions, next_values, schedule.end[t] - schedule.begin[t])
        for block_start in range(schedule.begin[t], schedule.end[t], len(maxima)):
            states = schedule.states[block_start : min(block_start + len(maxima), schedule.end[t])]
            upcoming = locate_state_row(transitions, t, states, 0, action_count)
            for i in range(len(states)):
                (state, row, k), upcoming = (
                    upcoming,
                    locate_state_row(transitions, t, states, i + 1, action_count),
                )
                maximum = -np.inf
                prefetch_rows(transitions, t, state, reward, probabilities)
                for action in range(action_count):
                    row += _ONE
                    stop = np.uint64(transitions.offsets[row])
                    expected = get_first_lane(
                        compute_row_dot(
                            transitions,
                            k,
                            stop,
                            next_values,
                            np.int64(0),
                            np.int64(1),
                            SCALAR_LANES,
                        )
                    )
                    exp_values[action, i] = action_value = (
                        reward[state, action] + discount * expected
                    )
                    maximum, k = action_value if action_value > maximum else maximum, stop
                maxima[i] = maximum if maximum > -np.inf else 0.0
            for i in range(len(states)):
                normalizers[i] = 0.0
            for action in range(action_count):
                for i in range(len(states)):
                    exp_values[action, i] = weight = exp_nonpositive(
                        exp_values[action, i] - maxima[i]
                    )
                    normalizers[i] += weight
            for i in range(len(states)):
                # The sum is 0 in a state with no allowed action.
                normalizer = normalizers[i] if normalizers[i] > 0.0 else 1.0
                maxima[i] += log_positive(normalizer)
                normalizers[i] = 1.0 / normalizer
            for i in range(len(states)):
                step_values[states[i]] = maxima[i]
            for action in range(action_count):
                for i in range(len(states)):
                    probabilities[states[i], action] = exp_values[action, i] * normalizers[i]


@kernel
def run_forward_occupancy(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    policy: Floats,
    state_occupancy: Floats,
    inflow: Floats,
    state_action_occupancy: Floats,
) -> None:
    """Add mu * policy to `state_action_occupancy`, and its discounted image to `inflow[t + 1]`.

    If `inflow` is `state_occupancy`, the sources in that (T, S) array become the occupancy mu.
    """
    action_count = policy.shape[2]
    for t in range(len(schedule.begin)):
        if schedule.begin[t] == schedule.end[t]:
            continue
        step_occupancy, next_inflow = (
            state_occupancy[t % len(state_occupancy)],
            inflow[(t + 1) % len(inflow)],
        )
        probabilities, pair_occupancy = (
            policy[t % len(policy)],
            state_action_occupancy[t % len(state_action_occupancy)],
        )
        states = schedule.states[schedule.begin[t] : schedule.end[t]]
        preload_cache(transitions, next_inflow, len(states))
        upcoming = locate_state_row(transitions, t, states, 0, action_count)
        for i in range(len(states)):
            (state, row, k), upcoming = (
                upcoming,
                locate_state_row(transitions, t, states, i + 1, action_count),
            )
            occupancy = step_occupancy[state]
            prefetch_rows(transitions, t, state, probabilities, pair_occupancy)
            for action in range(action_count):
                weight = occupancy * probabilities[state, action]
                row += _ONE
                stop = np.uint64(transitions.offsets[row])
                if weight != 0.0:
                    pair_occupancy[state, action] += weight
                    discounted_weight = broadcast_like(discount * weight, SCALAR_LANES)
                    scatter_add_row(
                        transitions,
                        k,
                        stop,
                        discounted_weight,
                        next_inflow,
                        np.int64(0),
                        SCALAR_LANES,
                    )
                k = stop


@inline_kernel
def compute_expected_successor_features(
    transitions: CsrTransitions,
    row: int,
    successor_features: Floats,
    offset: int,
    lanes: tuple = FULL_LANES,
    use_prefetch: bool = False,
) -> object:
    """Return P W for one transition `row`, for the lanes of W that begin at flat `offset`."""
    k, stop = (
        np.uint64(transitions.offsets[np.uint64(row)]),
        np.uint64(transitions.offsets[np.uint64(row + 1)]),
    )
    if use_prefetch:
        prefetch_successors(transitions, k, stop, successor_features, offset, lanes)
    return compute_row_dot(
        transitions, k, stop, successor_features, offset, successor_features.shape[2], lanes
    )


@inline_kernel
def write_feature_advantages(
    transitions: CsrTransitions,
    dense: Floats,
    sparse: CsrTransitions,
    discount: float,
    probabilities: Floats,
    successor_features: Floats,
    t: int,
    state: int,
    next_offset: int,
    rows: Floats,
    row_count: int,
    single_action: int,
    lanes: tuple = FULL_LANES,
    center: bool = True,
    use_prefetch: bool = False,
) -> None:
    """Write one state's advantages A to `rows`, from index `row_count` on, followed by its W.

    If `single_action` is non-negative, only that action's row is written, and W is read from
    `successor_features`. If `center` is false, only the W row is valid. `use_prefetch` indicates
    that states are visited in order. `next_offset` is the flat index of W[t + 1].
    """
    action_count, width = probabilities.shape[1], rows.shape[1]
    first_action, stop_action = (
        (0, action_count) if single_action < 0 else (single_action, single_action + 1)
    )
    feature_steps, feature_states, feature_actions, _ = dense.shape
    feature_offset = (
        (min(t, feature_steps - 1) * feature_states + min(state, feature_states - 1))
        * feature_actions
        * width
    )
    action_stride = width if feature_actions > 1 else 0
    pair = state * action_count
    has_sparse = len(sparse.values) > 0
    if has_sparse:
        for index in range(
            (row_count + first_action) * width, (row_count + stop_action) * width, LANE_COUNT
        ):
            store_vector(rows, index, zero_vector())
        for action in range(first_action, stop_action):
            row = t * sparse.stride + pair + action
            for k in range(sparse.offsets[row], sparse.offsets[row + 1]):
                rows[row_count + action, sparse.columns[k]] = sparse.values[k]
    for lane in range(0, width, max(len(lanes), LANE_COUNT)):
        mean = zero_vector_like(lanes)
        for action in range(first_action, stop_action):
            index = (row_count + action) * width + lane
            action_value = load_vector_like(
                dense, feature_offset + action * action_stride + lane, lanes
            )
            if has_sparse:
                action_value = add_scaled(action_value, 1.0, load_vector_like(rows, index, lanes))
            expected = compute_expected_successor_features(
                transitions,
                t * transitions.stride + pair + action,
                successor_features,
                next_offset + lane,
                lanes,
                use_prefetch,
            )
            action_value = add_scaled(action_value, discount, expected)
            store_vector(rows, index, action_value)
            mean = add_scaled(
                mean, probabilities[np.uint64(state), np.uint64(action)], action_value
            )
        if single_action >= 0:
            index = (
                t % len(successor_features) * successor_features.shape[1] + state
            ) * width + lane
            mean = load_vector_like(successor_features, index, lanes)
        for action in range(first_action, stop_action if center else first_action):
            index = (row_count + action) * width + lane
            store_vector(rows, index, add_scaled(load_vector_like(rows, index, lanes), -1.0, mean))
        store_vector(rows, (row_count + action_count) * width + lane, mean)


@kernel
def run_feature_backward_sweep(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    dense: Floats,
    sparse: CsrTransitions,
    policy: Floats,
    state_occupancy: Floats,
    successor_features: Floats,
    has_successor_features: bool,
    gram: Floats,
    rows: Floats,
    weights: Floats,
    lanes: tuple,
) -> None:
    """Add the sum of mu * policy * A A' to `gram`; write W unless `has_successor_features`."""
    action_count = policy.shape[2]
    slice_count, state_count, width = successor_features.shape
    row_count = np.int64(0)
    for t in range(len(schedule.begin) - 1, -1, -1):
        offset, next_offset = (
            t % slice_count * state_count * width,
            (t + 1) % slice_count * state_count * width,
        )
        probabilities, step_occupancy = (
            policy[t % len(policy)],
            state_occupancy[t % len(state_occupancy)],
        )
        for state in schedule.states[schedule.begin[t] : schedule.end[t]]:
            occupancy = step_occupancy[state]
            if has_successor_features and occupancy == 0.0:
                continue
            prefetch_rows(transitions, t, state, probabilities, probabilities)
            write_feature_advantages(
                transitions,
                dense,
                sparse,
                discount,
                probabilities,
                successor_features,
                t,
                np.int64(state),
                next_offset,
                rows,
                row_count,
                -1,
                lanes,
                occupancy != 0.0,
                not has_successor_features,
            )
            for lane in range(
                0, 0 if has_successor_features else width, max(len(lanes), LANE_COUNT)
            ):
                mean = load_vector_like(rows, (row_count + action_count) * width + lane, lanes)
                store_vector(successor_features, offset + state * width + lane, mean)
            if occupancy != 0.0:
                for action in range(action_count):
                    weights[np.uint64(row_count + action)] = (
                        occupancy * probabilities[state, action]
                    )
                row_count += action_count
                if row_count + action_count >= len(rows):
                    accumulate_gram(rows, weights, row_count, gram, np.int64(0))
                    row_count = np.int64(0)
    accumulate_gram(rows, weights, row_count, gram, np.int64(0))
