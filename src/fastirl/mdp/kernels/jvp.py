"""Kernels for Hessian-vector products: the derivatives of values and occupancies along a reward.

For a reward change dr, with policy pi and state occupancy mu:

    dQ[t] = dr[t] + discount * P dV[t + 1]      dV[t] = sum_a pi[t] * dQ[t]
    d(mu pi)[t] = pi[t] * (dmu[t] + mu[t] * (dQ[t] - dV[t]))
    dmu[t + 1] = discount * P' d(mu pi)[t]

Each array of changes has a last axis of `len(lanes)` directions. Rewards and occupancy changes are
(T, S, A, lanes), with length 1 on the first or third axis if they are constant along it. Values and
inflows are (2, S, lanes), with step t in slice t % 2.
"""

import numpy as np

from fastirl.mdp.kernels.sparse_rows import (
    compute_row_dot,
    locate_state_row,
    prefetch_rows,
    prefetch_successors,
    scatter_add_row,
)
from fastirl.mdp.layout import CsrTransitions, StateSchedule
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import add_scaled, load_vector_like, store_vector, zero_vector_like
from fastirl.utils.arrays import Floats

_ONE = np.uint64(1)


@kernel
def run_value_jvp(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    policy: Floats,
    state_occupancy: Floats,
    rewards: Floats,
    values: Floats,
    advantages: Floats,
    lanes: tuple,
) -> None:
    """Write dV to `values` and, in states with nonzero occupancy, dQ - dV to `advantages`."""
    (reward_steps, state_count, reward_actions, _), width = rewards.shape, len(lanes)
    action_count, action_stride = policy.shape[2], width if reward_actions > 1 else 0
    for t in range(len(schedule.begin) - 1, -1, -1):
        offset, next_offset = t % 2 * state_count * width, (t + 1) % 2 * state_count * width
        probabilities, step_occupancy, reward_offset = (
            policy[t % len(policy)],
            state_occupancy[t % len(state_occupancy)],
            t % reward_steps * state_count,
        )
        states = schedule.states[schedule.begin[t] : schedule.end[t]]
        upcoming = locate_state_row(transitions, t, states, 0, action_count)
        for i in range(len(states)):
            (state, row, k), upcoming = (
                upcoming,
                locate_state_row(transitions, t, states, i + 1, action_count),
            )
            mean = zero_vector_like(lanes)
            prefetch_rows(transitions, t, state, probabilities, probabilities)
            is_occupied, advantage_offset = (
                step_occupancy[state] != 0.0,
                (t * state_count + state) * action_count * width,
            )
            for action in range(action_count):
                row += _ONE
                stop = np.uint64(transitions.offsets[row])
                prefetch_successors(transitions, k, stop, values, next_offset, lanes)
                expected, k = (
                    compute_row_dot(
                        transitions, k, stop, values, next_offset, np.int64(width), lanes
                    ),
                    stop,
                )
                action_value = load_vector_like(
                    rewards,
                    (reward_offset + state) * reward_actions * width + action * action_stride,
                    lanes,
                )
                action_value = add_scaled(action_value, discount, expected)
                mean = add_scaled(mean, probabilities[state, action], action_value)
                if is_occupied:
                    store_vector(advantages, advantage_offset + action * width, action_value)
            store_vector(values, offset + state * width, mean)
            for index in range(
                advantage_offset, advantage_offset + is_occupied * action_count * width, width
            ):
                store_vector(
                    advantages,
                    index,
                    add_scaled(load_vector_like(advantages, index, lanes), -1.0, mean),
                )


@kernel
def run_occupancy_jvp(
    schedule: StateSchedule,
    transitions: CsrTransitions,
    discount: float,
    policy: Floats,
    state_occupancy: Floats,
    advantages: Floats,
    inflow: Floats,
    occupancy_change: Floats,
    lanes: tuple,
) -> None:
    """Add d(mu pi) to `occupancy_change`, given the `advantages` from `run_value_jvp`.

    Each step reads and clears its slice of `inflow`, and adds to the other slice.
    """
    (reward_steps, state_count, reward_actions, _), width = occupancy_change.shape, len(lanes)
    action_count = policy.shape[2]
    for t in range(len(schedule.begin)):
        offset, next_offset = t % 2 * state_count * width, (t + 1) % 2 * state_count * width
        probabilities, step_occupancy, reward_offset = (
            policy[t % len(policy)],
            state_occupancy[t % len(state_occupancy)],
            t % reward_steps * state_count,
        )
        states = schedule.states[schedule.begin[t] : schedule.end[t]]
        upcoming = locate_state_row(transitions, t, states, 0, action_count)
        for i in range(len(states)):
            (state, row, k), upcoming = (
                upcoming,
                locate_state_row(transitions, t, states, i + 1, action_count),
            )
            occupancy = step_occupancy[state]
            prefetch_rows(transitions, t, state, probabilities, probabilities)
            advantage_offset = (t * state_count + state) * action_count * width
            state_change = load_vector_like(inflow, offset + state * width, lanes)
            store_vector(inflow, offset + state * width, zero_vector_like(lanes))
            index = (reward_offset + state) * reward_actions * width
            if reward_actions == 1:  # the advantages cancel in the sum over actions
                store_vector(
                    occupancy_change,
                    index,
                    add_scaled(load_vector_like(occupancy_change, index, lanes), 1.0, state_change),
                )
            # Centering twice reduces the error along a null direction to the squared rounding.
            mean_advantage = zero_vector_like(lanes)
            for action in range(action_count if occupancy != 0.0 else 0):
                mean_advantage = add_scaled(
                    mean_advantage,
                    probabilities[state, action],
                    load_vector_like(advantages, advantage_offset + action * width, lanes),
                )
            state_change = add_scaled(state_change, -occupancy, mean_advantage)
            for action in range(action_count):
                pair_change = state_change
                if occupancy != 0.0:
                    pair_change = add_scaled(
                        pair_change,
                        occupancy,
                        load_vector_like(advantages, advantage_offset + action * width, lanes),
                    )
                pair_change = add_scaled(
                    zero_vector_like(lanes), probabilities[state, action], pair_change
                )
                if reward_actions > 1:
                    store_vector(
                        occupancy_change,
                        index,
                        add_scaled(
                            load_vector_like(occupancy_change, index, lanes), 1.0, pair_change
                        ),
                    )
                    index += width
                pair_change = add_scaled(zero_vector_like(lanes), discount, pair_change)
                row += _ONE
                stop = np.uint64(transitions.offsets[row])
                prefetch_successors(transitions, k, stop, inflow, next_offset, lanes)
                scatter_add_row(transitions, k, stop, pair_change, inflow, next_offset, lanes)
                k = stop
