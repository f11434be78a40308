"""Kernels for an arbitrary policy and a scalar reward: values, extremes, variances, divergences.

Tables are (T or 1, S, A), and values are (T + 1, S), unless a kernel states otherwise.
"""

import math

import numpy as np

from fastirl.mdp.kernels.bellman import compute_expected_successor_features
from fastirl.mdp.layout import CsrTransitions, StateSchedule
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.numerics.simd import LANE_COUNT, accumulate_gram, add_scaled, load_vector, store_vector
from fastirl.utils.arrays import Bools, Floats

# How `run_backward_sweep` reduces action values to a state value; FIXED keeps the given values.
BACKUP_MEAN, BACKUP_MAX, BACKUP_MIN, BACKUP_FIXED = range(4)


@kernel
def run_backward_sweep(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    is_allowed: Bools,
    rewards: Floats,
    policy: Floats,
    log_policy: Floats,
    temperature: float,
    rule: int,
    values: Floats,
    advantages: Floats,
) -> None:
    """Reduce Q = r + discount * P V[t + 1] by `rule` to `values[t]`; write Q - V to `advantages`.

    If `temperature` is positive, the reward includes -temperature * `log_policy`.
    """
    action_count = advantages.shape[2]
    for t in range(len(schedule.begin) - 1, -1, -1):
        step_values, next_values, action_values = values[t], values[t + 1], advantages[t]
        reward, step_allowed = (
            rewards[min(t, len(rewards) - 1)],
            is_allowed[min(t, len(is_allowed) - 1)],
        )
        probabilities, offsets = (
            policy[min(t, len(policy) - 1)],
            transitions.offsets[t * transitions.stride :],
        )
        for state in schedule.states[schedule.begin[t] : schedule.end[t]]:
            value = -np.inf if rule == BACKUP_MAX else np.inf if rule == BACKUP_MIN else 0.0
            has_action = False
            for action in range(action_count):
                if step_allowed[state, action]:
                    row, expected, has_action = state * action_count + action, 0.0, True
                    for k in range(offsets[np.uint64(row)], offsets[np.uint64(row + 1)]):
                        expected += transitions.values[k] * next_values[transitions.columns[k]]
                    action_value = reward[state, action] + discount * expected
                    if temperature > 0.0:
                        action_value -= temperature * log_policy[t, state, action]
                    action_values[state, action] = action_value
                    if rule == BACKUP_MEAN:
                        value += (
                            probabilities[state, action] * action_value
                            if probabilities[state, action] > 0.0
                            else 0.0
                        )
                    elif rule == BACKUP_MAX:
                        value = max(value, action_value)
                    elif rule == BACKUP_MIN:
                        value = min(value, action_value)
            if rule != BACKUP_FIXED:
                step_values[state] = value if has_action else 0.0
            state_value = step_values[state]
            for action in range(action_count):
                action_values[state, action] = (
                    action_values[state, action] - state_value
                    if step_allowed[state, action]
                    else 0.0
                )


@kernel
def compute_extreme_returns(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    is_allowed: Bools,
    lower: Floats,
    upper: Floats,
    returns: Floats,
    step_extremes: Floats,
) -> None:
    """Write the minimum return of `lower` and the maximum of `upper`, by a max-plus sweep.

    `returns` is (2, S, 2): step t is slice t % 2, with the minimum in column 0 and the maximum in
    column 1. `step_extremes`, (T, 2), receives their extremes over the states.
    """
    action_count = is_allowed.shape[2]
    for t in range(len(schedule.begin) - 1, -1, -1):
        step_returns, next_returns, step_allowed = (
            returns[t % 2],
            returns[(t + 1) % 2],
            is_allowed[min(t, len(is_allowed) - 1)],
        )
        lower_reward, upper_reward = lower[min(t, len(lower) - 1)], upper[min(t, len(upper) - 1)]
        offsets, step_min, step_max = transitions.offsets[t * transitions.stride :], np.inf, -np.inf
        for state in schedule.states[schedule.begin[t] : schedule.end[t]]:
            low, high = np.inf, -np.inf
            for action in range(action_count):
                if step_allowed[state, action]:
                    row = state * action_count + action
                    first, stop = offsets[np.uint64(row)], offsets[np.uint64(row + 1)]
                    worst, best = (np.inf, -np.inf) if first < stop else (0.0, 0.0)
                    for k in range(first, stop):
                        next_low, next_high = (
                            next_returns[transitions.columns[k], 0],
                            next_returns[transitions.columns[k], 1],
                        )
                        worst = next_low if next_low < worst else worst
                        best = next_high if next_high > best else best
                    low = min(low, lower_reward[state, action] + discount * worst)
                    high = max(high, upper_reward[state, action] + discount * best)
            step_returns[state, 0], step_returns[state, 1] = low, high
            step_min, step_max = min(step_min, low), max(step_max, high)
        if schedule.begin[t] < schedule.end[t]:
            step_extremes[t, 0], step_extremes[t, 1] = step_min, step_max


@kernel
def bound_advantages(is_allowed: Bools, value_ranges: Floats, lower: Floats, upper: Floats) -> None:
    """Convert the advantages of the worst and best policies, in place, to bounds for any policy.

    `value_ranges`, (T, S), is the best value minus the worst. An action's advantage is at most its
    best value minus the worst value of another action; the lower bound is symmetric.
    """
    step_count, state_count, action_count = upper.shape
    for t in range(step_count):
        step_allowed, low, high = is_allowed[min(t, len(is_allowed) - 1)], lower[t], upper[t]
        for state in range(state_count):
            minimum = second_minimum = np.inf
            maximum = second_maximum = -np.inf
            for action in range(action_count):
                if step_allowed[state, action]:
                    second_minimum = min(second_minimum, max(minimum, low[state, action]))
                    second_maximum = max(second_maximum, min(maximum, high[state, action]))
                    minimum, maximum = (
                        min(minimum, low[state, action]),
                        max(maximum, high[state, action]),
                    )
            for action in range(action_count):
                if step_allowed[state, action]:
                    worst = second_minimum if low[state, action] == minimum else minimum
                    best = second_maximum if high[state, action] == maximum else maximum
                    upper_bound = high[state, action] + value_ranges[t, state] - worst
                    low[state, action] = min(
                        0.0, low[state, action] - value_ranges[t, state] - best
                    )
                    high[state, action] = max(0.0, upper_bound)


@kernel
def accumulate_transition_covariance(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    policy: Floats,
    state_occupancy: Floats,
    successor_features: Floats,
    gram: Floats,
    rows: Floats,
    weights: Floats,
) -> None:
    """Add to `gram` the sum of occupancy * policy * Cov(W[t + 1] | state, action)."""
    action_count, row_count = policy.shape[2], np.int64(0)
    _, state_count, width = successor_features.shape
    mean_offset = (len(rows) - 1) * width
    for t in range(len(schedule.begin)):
        next_offset, offsets = (
            (t + 1) * state_count * width,
            transitions.offsets[t * transitions.stride :],
        )
        for state in schedule.states[schedule.begin[t] : schedule.end[t]]:
            for action in range(action_count):
                weight, row = (
                    state_occupancy[t, state] * policy[t, state, action],
                    state * action_count + action,
                )
                first, stop = offsets[np.uint64(row)], offsets[np.uint64(row + 1)]
                if weight == 0.0 or stop - first < 2:
                    continue
                for lane in range(0, width, LANE_COUNT):
                    expected = compute_expected_successor_features(
                        transitions,
                        t * transitions.stride + row,
                        successor_features,
                        next_offset + lane,
                    )
                    store_vector(rows, mean_offset + lane, expected)
                for k in range(first, stop):
                    for lane in range(0, width, LANE_COUNT):
                        total = load_vector(
                            successor_features, next_offset + transitions.columns[k] * width + lane
                        )
                        deviation = add_scaled(total, -1.0, load_vector(rows, mean_offset + lane))
                        store_vector(rows, row_count * width + lane, deviation)
                    weights[row_count] = weight * transitions.values[k]
                    row_count += 1
                    if row_count == len(rows) - 1:
                        accumulate_gram(rows, weights, row_count, gram, np.int64(0))
                        row_count = np.int64(0)
    accumulate_gram(rows, weights, row_count, gram, np.int64(0))


@kernel
def compute_return_variance(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    policy: Floats,
    state_occupancy: Floats,
    values: Floats,
    advantages: Floats,
) -> tuple[float, float]:
    """Return the occupancy-weighted sums of advantage**2 and of Var(V[t + 1] | state, action)."""
    action_count, action_variance, transition_variance = policy.shape[2], 0.0, 0.0
    for t in range(len(schedule.begin)):
        next_values, offsets = values[t + 1], transitions.offsets[t * transitions.stride :]
        for state in schedule.states[schedule.begin[t] : schedule.end[t]]:
            for action in range(action_count):
                weight, row = (
                    state_occupancy[t, state] * policy[t, state, action],
                    state * action_count + action,
                )
                if weight == 0.0:
                    continue
                action_variance += weight * advantages[t, state, action] ** 2
                first, stop = offsets[np.uint64(row)], offsets[np.uint64(row + 1)]
                # Moments about one of the outcomes avoid catastrophic cancellation.
                origin, mean, mean_square = (
                    next_values[transitions.columns[first]] if first < stop else 0.0,
                    0.0,
                    0.0,
                )
                for k in range(first, stop):
                    deviation = next_values[transitions.columns[k]] - origin
                    mean += transitions.values[k] * deviation
                    mean_square += transitions.values[k] * deviation * deviation
                transition_variance += weight * max(mean_square - mean * mean, 0.0)
    return action_variance, transition_variance


@inline_kernel
def _compute_kl_term(p: float, q: float, log_ratio: float) -> float:
    """Return p log(p / q) - p + q, which is non-negative, given `log_ratio` = log p - log q."""
    if abs(log_ratio) < 0.01:
        return (
            p
            * log_ratio
            * log_ratio
            * (
                1 / 2
                - log_ratio
                * (1 / 6 - log_ratio * (1 / 24 - log_ratio * (1 / 120 - log_ratio / 720)))
            )
        )
    return np.inf if log_ratio == np.inf else q if p == 0.0 else p * (log_ratio - 1.0) + q


@kernel
def compute_state_divergences(
    p: Floats, q: Floats, log_p: Floats, log_q: Floats, divergences: Floats, overlap: Floats
) -> None:
    """Write each state's KL(p, q), KL(q, p) and squared Hellinger distance, and sqrt(p q).

    `divergences` is (3, T, S); `overlap` and the inputs are (T, S, A).
    """
    step_count, state_count, action_count = p.shape
    for t in range(step_count):
        for state in range(state_count):
            kl = reverse_kl = hellinger = 0.0
            for action in range(action_count):
                p_action, q_action = p[t, state, action], q[t, state, action]
                log_ratio = log_p[t, state, action] - log_q[t, state, action]
                if log_ratio == log_ratio:  # NaN if neither policy takes this action
                    kl += _compute_kl_term(p_action, q_action, log_ratio)
                    reverse_kl += _compute_kl_term(q_action, p_action, -log_ratio)
                    root_p, root_q = math.sqrt(p_action), math.sqrt(q_action)
                    hellinger += (root_p - root_q) ** 2
                    overlap[t, state, action] = root_p * root_q
            divergences[0, t, state], divergences[1, t, state], divergences[2, t, state] = (
                kl,
                reverse_kl,
                hellinger,
            )


@kernel
def normalize_policy(is_allowed: Bools, table: Floats, policy: Floats, tolerance: float) -> int:
    """Write the normalized rows of `table` to `policy`; return the first invalid row, or -1."""
    step_count, state_count, action_count = policy.shape
    for t in range(step_count):
        step_allowed, step_table = (
            is_allowed[min(t, len(is_allowed) - 1)],
            table[min(t, len(table) - 1)],
        )
        for state in range(state_count):
            total, has_action, is_invalid = 0.0, False, False
            for action in range(action_count):
                probability = step_table[state, action]
                total += probability
                has_action |= step_allowed[state, action]
                is_invalid |= (probability < 0.0) | (
                    (probability > 0.0) & ~step_allowed[state, action]
                )
            if has_action:
                if is_invalid or not abs(total - 1.0) <= tolerance:
                    return t * state_count + state
                inverse = 1.0 / total
                for action in range(action_count):
                    policy[t, state, action] = step_table[state, action] * inverse
    return -1
