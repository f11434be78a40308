"""Reachability analysis, which restricts sweeps to the states that can occur."""

import numpy as np

from fastirl.mdp.layout import CsrTransitions, IndexArray, StateSchedule
from fastirl.numerics.jit import kernel
from fastirl.utils.arrays import Bools, Floats


def build_full_schedule(is_nonterminal: Bools, step_count: int) -> StateSchedule:
    """Return the schedule of every state in `is_nonterminal`, (S,), at each step."""
    states = np.flatnonzero(is_nonterminal).astype(np.uint32)
    return StateSchedule(states, np.zeros(step_count, np.int64), np.full(step_count, len(states)))


def build_reachable_schedule(
    transitions: CsrTransitions, reward_offset: Floats, is_nonterminal: Bools, is_source: Bools
) -> StateSchedule:
    """Return the schedule of the states that some policy can reach from `is_source`, (T, S).

    `reward_offset` is (T or 1, S, A), with -inf for actions that are not allowed.
    """
    states, (begin, end) = (
        np.empty(is_source.size, np.uint32),
        np.zeros((2, len(is_source)), np.int64),
    )
    _propagate_reachability(
        transitions,
        reward_offset,
        is_nonterminal,
        is_source.copy(),
        np.zeros(len(is_nonterminal), bool),
        StateSchedule(states, begin, end),
    )
    return StateSchedule(states[: end.max()].copy(), begin, end)


def find_reachable_nodes(
    offsets: IndexArray, targets: IndexArray, is_source: Bools
) -> tuple[Bools, int]:
    """Search a CSR graph breadth-first; return the reachable mask and the largest frontier size."""
    is_reached, queue = is_source.copy(), np.empty(len(is_source), np.uint32)
    sources = np.flatnonzero(is_source)
    queue[: len(sources)] = sources
    max_frontier_size = _run_breadth_first_search(
        np.ascontiguousarray(offsets), targets, is_reached, queue, len(sources)
    )
    return is_reached, max_frontier_size


@kernel
def _propagate_reachability(
    transitions: CsrTransitions,
    reward_offset: Floats,
    is_nonterminal: Bools,
    is_reached: Bools,
    is_successor: Bools,
    schedule: StateSchedule,
) -> None:
    """Fill `schedule` in step order. `is_reached`, (T, S), initially holds the sources."""
    states, begin, end = schedule
    action_count, count = reward_offset.shape[2], 0
    for t in range(len(is_reached)):
        current, previous, begin[t] = is_reached[t], is_reached[t - 1], count
        # If the set only grows and the model is time-invariant, only new states need expanding.
        is_growing = t > 0 and transitions.stride == 0 and len(reward_offset) == 1
        for state in range(len(is_nonterminal)):
            current[state] = (current[state] | is_successor[state]) & is_nonterminal[state]
            is_growing &= current[state] | (not previous[state])
        if not is_growing:
            for state in range(len(is_nonterminal)):
                is_successor[state] = False
        for state in range(len(is_nonterminal)):
            if not current[state]:
                continue
            states[count] = state
            count += 1
            if is_growing and previous[state]:
                continue
            for action in range(action_count):
                if reward_offset[min(t, len(reward_offset) - 1), state, action] > -np.inf:
                    row = t * transitions.stride + state * action_count + action
                    for k in range(transitions.offsets[row], transitions.offsets[row + 1]):
                        is_successor[transitions.columns[k]] = True
        if is_growing and count - begin[t] == end[t - 1] - begin[t - 1]:
            begin[t], count = begin[t - 1], end[t - 1]  # share the previous step's list
        end[t] = count


@kernel
def _run_breadth_first_search(
    offsets: IndexArray, targets: IndexArray, is_reached: Bools, queue: IndexArray, count: int
) -> int:
    """Mark the nodes reachable from `queue[:count]`, and return the largest frontier size."""
    level_start, max_frontier_size = 0, 0
    while level_start < count:
        level_end = count
        max_frontier_size = max(max_frontier_size, level_end - level_start)
        for i in range(level_start, level_end):
            for k in range(offsets[queue[i]], offsets[queue[i] + 1]):
                if not is_reached[targets[k]]:
                    is_reached[targets[k]] = True
                    queue[count] = targets[k]
                    count += 1
        level_start = level_end
    return max_frontier_size
