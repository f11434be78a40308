"""Episodes validated against a continuous model, with one row per decision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.grouping import group_by_cluster_or_block
from fastirl.data.groups import expand_groups
from fastirl.data.horizons import check_within_horizon
from fastirl.data.vectors import format_vector, validate_vectors
from fastirl.models.continuous.simulator import Simulator
from fastirl.models.continuous.spaces import Box
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError


class ContinuousDecisions(NamedTuple):
    """N decisions: `states` is (N, dim), `actions` is (N, k), and the flags are (N,)."""

    states: Floats
    actions: Array
    steps: Ints
    """(N,): the time of each decision; 0 without a horizon."""
    weights: Floats
    is_first: Bools
    """(N,): whether each decision is the first of its episode."""
    is_last: Bools
    is_from_start: Bools
    """(N,): whether the state was drawn from the start distribution."""
    offsets: Ints
    """(episodes + 1,): the index of each episode's first decision."""
    elapsed_steps: Ints
    """(N,): the index of each decision within its episode."""
    next_states: Floats
    """(N, dim): NaN after the last decision of an episode that has no final state."""
    is_terminated: Bools
    """(N,): whether the episode is known to terminate with this decision."""
    is_outcome_known: Bools
    """(N,): whether the demonstrations determine `is_terminated`."""
    has_future: Bools
    """(N,): whether the horizon allows another decision."""

    @property
    def is_censored(self) -> Bools:
        """(N,): whether the record ends here although the episode may continue."""
        return self.is_last & self.has_future & ~self.is_terminated


class ObservedPoints(NamedTuple):
    """The N decisions at which predictions are made."""

    states: Floats
    actions: Array
    times: Ints
    """(N,): the steps, from 0, which are kept even without a horizon."""
    episode_labels: Array
    origin: int
    """The user's label for step 0."""

    @classmethod
    def from_decisions(cls, episodes: Episodes, decisions: ContinuousDecisions) -> ObservedPoints:
        """Return the `decisions` of `episodes`."""
        labels = np.arange(len(episodes)) if episodes.names is None else np.asarray(episodes.names)
        times = episodes.first_step.repeat(episodes.lengths) + decisions.elapsed_steps
        return cls(
            decisions.states,
            decisions.actions,
            times,
            labels.repeat(episodes.lengths),
            episodes.origin,
        )

    def truncate(self, horizon: int | None) -> ObservedPoints:
        """Return the decisions before `horizon`."""
        rows = self.times < (horizon or np.inf)
        if not rows.any():
            raise InputError(
                f"Every observed decision is after the horizon of {horizon}. Raise it."
            )
        return ObservedPoints(
            self.states[rows],
            self.actions[rows],
            self.times[rows],
            self.episode_labels[rows],
            self.origin,
        )


def flatten_decisions(
    episodes: Episodes,
    simulator: Simulator,
    dimension: int,
    actions: Box | Array,
    horizon: int | None,
) -> ContinuousDecisions:
    """Validate `episodes`, with `dimension` state coordinates, and return their decisions."""
    if horizon is not None:
        check_within_horizon(horizon, episodes)
    offsets, state_offsets = episodes.action_sequences.offsets, episodes.state_sequences.offsets
    episode_indices = np.repeat(np.arange(len(episodes)), episodes.lengths)
    elapsed_steps = np.arange(len(episode_indices)) - offsets[episode_indices]
    all_states = validate_vectors(episodes.state_sequences, dimension, "state")
    rows = state_offsets[episode_indices] + elapsed_steps
    has_next_state = rows + 1 < state_offsets[episode_indices + 1]
    next_rows = rows + has_next_state
    steps = (episodes.first_step[episode_indices] + elapsed_steps) * (horizon is not None)
    is_last = elapsed_steps == episodes.lengths[episode_indices] - 1
    has_future = steps + 1 != horizon

    is_terminal = simulator.find_terminal(all_states)
    if len(invalid := rows[is_terminal[rows]]):
        raise InputError(
            f"{_format_state(episodes, all_states, invalid[0])} is terminal, but it has an action. "
            "End the episode there, or correct `terminal`. Decisions like this: "
            f"{len(invalid):,} of {len(rows):,}."
        )
    is_terminated = is_terminal[next_rows]
    is_outcome_known = ~is_last | (has_next_state & (simulator.terminal is not None))
    if episodes.terminated is not None:
        is_flagged = is_last & has_future & episodes.terminated[episode_indices]
        is_impossible = (
            is_flagged & ~is_terminated & (is_outcome_known | (not simulator.can_terminate))
        )
        if len(invalid := next_rows[is_impossible]):
            raise InputError(
                f"{_format_state(episodes, all_states, invalid[0])} ends an episode flagged "
                "as terminated, but it is not terminal in the model. Give a `terminal` that "
                "includes it or, if the episode was only truncated, clear its flag. Episodes like "
                f"this: {len(invalid):,} of {len(episodes):,}."
            )
        is_terminated, is_outcome_known = is_terminated | is_flagged, np.ones(len(rows), bool)
    return ContinuousDecisions(
        all_states[rows],
        _validate_actions(episodes, actions),
        steps,
        episodes.weights[episode_indices],
        elapsed_steps == 0,
        is_last,
        (elapsed_steps == 0) & ~episodes.is_resumed[episode_indices],
        offsets,
        elapsed_steps,
        np.where(has_next_state[:, None], all_states[next_rows], np.nan),
        is_terminated,
        is_outcome_known,
        has_future,
    )


def accumulate_discounted(rows: Floats, is_first: Bools, discount: float) -> Floats:
    """Return y[i] = rows[i] + discount * y[i - 1], restarting where `is_first`, (N,), is true."""
    totals, factors, lag = rows.copy(), np.where(is_first, 0.0, discount), 1
    while factors.any():  # a parallel prefix sum, whose range doubles in each pass
        totals[lag:] += (factors[lag:] * totals[:-lag].T).T
        factors[lag:] = factors[lag:] * factors[:-lag]
        lag *= 2
    return totals


def create_unit_summation(episodes: Episodes, decay: Floats) -> Callable[[Floats], Floats]:
    """Return the map from N decisions' rows to each sampling unit's total, with (N,) `decay`."""
    units = group_by_cluster_or_block(episodes)
    weights, offsets, indices = expand_groups(units.groups, episodes.action_sequences.offsets)
    # The copies in a group are not independent draws, so they count as one term.
    weights = weights * decay[indices] * units.multiplicities.repeat(np.diff(offsets))
    return lambda rows: sum_segments(rows, weights, offsets, indices)


def _format_state(episodes: Episodes, states: Floats, index: int) -> str:
    location = episodes.format_location(episodes.state_sequences, index)
    return f"In {location}, the state {format_vector(states[index])}"


def _validate_actions(episodes: Episodes, actions: Box | Array) -> Array:
    """Return the observed actions, (N, k); discrete ones become the nearest of `actions`."""
    if isinstance(actions, Box):
        matched = observed = validate_vectors(episodes.action_sequences, len(actions), "action")
        is_invalid = actions.is_outside(observed)
        remedy = f"outside action_bounds, {actions}. Correct it, or widen `action_bounds`"
    else:
        observed = validate_vectors(episodes.action_sequences, actions.shape[1], "action")
        distinct, inverse = np.unique(observed, axis=0, return_inverse=True)
        matched = actions[np.abs(distinct[:, None] - actions).sum(axis=2).argmin(axis=1)[inverse]]
        is_invalid = np.abs(matched - observed) > 1e-6 * np.abs(actions).max(axis=0)
        remedy = "not in `actions`. Pass the value of the action, not its index"
    if is_invalid.any():
        index, invalid_count = find_first_true(is_invalid)[0], is_invalid.any(axis=1).sum()
        raise InputError(
            f"In {episodes.format_location(episodes.action_sequences, index)}, the action "
            f"{format_vector(observed[index])} is {remedy}. Invalid actions: {invalid_count:,} of "
            f"{len(is_invalid):,}."
        )
    return matched
