"""Simulation of episodes from a tabular policy, by inverse transform sampling."""

import numpy as np

from fastirl.base.conventions import validate_max_steps
from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Demonstrations
from fastirl.mdp import memory_checks, reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.layout import CsrTransitions
from fastirl.numerics.jit import inline_kernel, kernel
from fastirl.utils.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    find_first_true,
    make_rng,
    validate_integer,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Seed

MAX_SIMULATED_DECISIONS = 200_000_000
_DRAW_BATCH_SIZE = 1 << 18


def simulate_episodes(
    dynamics: Dynamics, policy: Floats, start: Floats, episodes: int, seed: Seed, steps: int | None
) -> Demonstrations:
    """Draw `episodes` episodes of at most `steps` decisions from a (T, S, A) policy.

    `start` is (S,). An episode includes its final state if the model has the last transition.
    """
    episode_count = validate_integer(episodes, "episodes", minimum=1)
    horizon = dynamics.space.horizon
    max_steps = validate_max_steps(steps, horizon or MAX_SIMULATED_DECISIONS)
    if horizon is None and steps is None:
        _check_termination(dynamics, start)
    min_decision_count = episode_count * (1 if dynamics.can_terminate else max_steps)
    _check_decision_count(min_decision_count)
    memory_checks.check_simulation_memory(episode_count, min_decision_count)
    rng = make_rng(seed)
    initial_states = rng.choice(len(start), episode_count, p=start)
    lengths = np.zeros((2, episode_count), np.int64)
    # The episode, its step and its state, carried from one batch of random numbers to the next.
    cursor = np.array([0, 0, -1])
    batches = []
    while cursor[0] < episode_count:
        _check_decision_count(len(batches) * _DRAW_BATCH_SIZE)
        if dynamics.can_terminate:  # concatenating the batches doubles their memory
            memory_checks.check_simulation_memory(0, len(batches) * _DRAW_BATCH_SIZE // 2)
        batch_size = min(_DRAW_BATCH_SIZE, episode_count * (max_steps + 1))
        output = np.empty((2, batch_size + 1), np.int64)
        state_count, action_count = _simulate_batch(
            dynamics.transitions,
            policy,
            int(horizon is not None),
            max_steps,
            dynamics.is_nonterminal,
            initial_states,
            rng.random((batch_size, 2)),
            cursor,
            lengths,
            output,
        )
        batches.append((output[0, :state_count], output[1, :action_count]))
    states, actions = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    return Demonstrations(
        build_sequences(states, lengths[0], dynamics.space.states),
        build_sequences(actions, lengths[1], dynamics.space.actions),
    )


def build_sequences(indices: Ints, lengths: Ints, labels: Labels) -> RaggedArray:
    """Return consecutive runs of `indices` into `labels`, with these `lengths`."""
    return RaggedArray(indices, compute_offsets(lengths), None if labels.are_indices else labels)


def _check_decision_count(decision_count: int) -> None:
    """Raise if `decision_count` exceeds the limit."""
    if decision_count > MAX_SIMULATED_DECISIONS:
        raise InputError(
            f"The simulation would have more than {MAX_SIMULATED_DECISIONS:,} decisions, the "
            "limit. Request fewer episodes, or truncate them with `steps`."
        )


def _check_termination(dynamics: Dynamics, start: Floats) -> None:
    """Raise if `start` can reach a state from which no terminal state is reachable."""
    offsets = dynamics.transitions.offsets[:: dynamics.space.shape[2]]
    is_reachable = reachability.find_reachable_nodes(
        offsets, dynamics.transitions.columns, start > 0
    )[0]
    if (is_invalid := is_reachable & dynamics.is_nonterminating).any():
        state = dynamics.space.states[find_first_true(is_invalid)[0]]
        raise InputError(
            f"Episodes that reach state {state!r} never end. Pass `steps`, the maximum number of "
            "decisions in an episode."
        )


@inline_kernel
def _sample_categorical(probabilities: Floats, uniform: float) -> int:
    """Return the index that `uniform` selects; rounding never selects a probability of 0."""
    selected = 0
    for i in range(len(probabilities)):
        if probabilities[i] > 0.0:
            selected = i
            uniform -= probabilities[i]
            if uniform < 0.0:
                break
    return selected


@kernel
def _simulate_batch(
    transitions: CsrTransitions,
    policy: Floats,
    time_stride: int,
    max_steps: int,
    is_nonterminal: Bools,
    initial_states: Ints,
    uniforms: Floats,
    cursor: Ints,
    lengths: Ints,
    output: Ints,
) -> tuple[int, int]:
    """Write states and actions to `output` until `uniforms` is exhausted; return both counts."""
    episode, step, state = cursor[0], cursor[1], cursor[2]
    state_count = action_count = 0
    while episode < len(initial_states) and state_count < len(uniforms):
        if state < 0:
            step, state = 0, initial_states[episode]
        output[0, state_count] = state
        state_count += 1
        lengths[0, episode] += 1
        next_state = -1
        if is_nonterminal[state] and step < max_steps:
            action = _sample_categorical(
                policy[step * time_stride, state], uniforms[action_count, 0]
            )
            row = step * transitions.stride + state * policy.shape[2] + action
            low, high = transitions.offsets[row], transitions.offsets[row + 1]
            if low < high:
                entry = _sample_categorical(transitions.values[low:high], uniforms[action_count, 1])
                next_state = transitions.columns[low + entry]
            output[1, action_count] = action
            action_count += 1
            lengths[1, episode] += 1
        step, state = step + 1, next_state
        episode += state < 0
    cursor[0], cursor[1], cursor[2] = episode, step, state
    return state_count, action_count
