"""Counting of observed transitions into multinomials: by pair, or by an action's structure."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.building.homogeneity import select_grouping_columns
from fastirl.models.tabular.building.observations import TransitionObservations, tabulate_outcomes
from fastirl.models.tabular.building.structure import FREE, RESET, ExogenousIndex, IncrementIndex
from fastirl.models.tabular.fitting.episodes import encode_labels
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.state_columns import StateColumns
from fastirl.utils import memory
from fastirl.utils.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    concatenate_ranges,
    find_first_true,
)
from fastirl.utils.compound_labels import factorize_rows
from fastirl.utils.exceptions import InputError

BYTES_PER_TERM = 150  # at the peak, while the model is assembled


class DecisionColumns(NamedTuple):
    """Arrays with one entry for each decision."""

    episode: Ints
    time: Ints
    state: Ints
    action: Ints
    next_entry: Ints
    """The index of the next state among the entries of the state sequences; -1 if unobserved."""

    def select(self, mask: Bools) -> DecisionColumns:
        """Return the decisions where `mask` is true."""
        return DecisionColumns(*(column[mask] for column in self))


class IncrementOutcomes(NamedTuple):
    """The exact outcomes of the actions with a structure."""

    outcomes: Ints
    keys: Ints
    """Each one's distribution: `(time * S + group) * A + action`."""
    values: Ints


class TransitionTerms(NamedTuple):
    """The fields of `TransitionFrequencies`, with each term's row and next state.

    With exogenous columns, `observed_outcomes` and `term_outcomes` have a column for each factor.
    """

    observed_outcomes: Ints
    multinomial_indices: Ints
    rows: Ints
    next_states: Ints
    term_outcomes: Ints
    censoring_intervals: Ints
    increments: IncrementOutcomes

    def select_first_factor(self) -> TransitionTerms:
        """Return the terms with only the outcomes of the endogenous columns."""
        return self._replace(
            observed_outcomes=self.observed_outcomes[:, 0], term_outcomes=self.term_outcomes[:, 0]
        )

    def estimate_frequencies(self, episodes: Demonstrations) -> TransitionFrequencies:
        """Return the relative frequencies in `episodes`, for terms with one factor."""
        return TransitionFrequencies(
            self.observed_outcomes,
            self.multinomial_indices,
            np.ones(len(self.multinomial_indices)),
            self.term_outcomes,
            censoring_intervals=self.censoring_intervals,
        ).with_weights_of(episodes)


class StructuredTransitions(NamedTuple):
    """The transitions of actions with a structure. The keys of `observations` are time steps."""

    next_entries: Ints
    """The index of each next state among the entries of the state sequences."""
    distribution_indices: Ints
    """The action whose increment distribution each is drawn from; 0 for all if that is shared."""
    observations: TransitionObservations


@dataclass(frozen=True)
class TransitionCounter:
    """Counts the transitions in `episodes`."""

    episodes: Demonstrations
    state_columns: StateColumns
    structure_codes: Ints
    is_terminal: Bools
    is_time_varying: bool
    is_shared: bool
    increments: Floats | None
    """The recorded increment into each entry of the state sequences; NaN where it is empty."""
    requested_grouping: tuple[str, ...] | None
    """The state columns whose values each have their own distribution; None selects them."""
    exogenous_index: ExogenousIndex | None
    """The exogenous columns, if any. The terms of `build_terms` leave them unchanged."""

    @cached_property
    def state_indices(self) -> Ints:
        """The model's state at each entry of the state sequences."""
        episodes, states = self.episodes, self.state_columns.space.states
        return encode_labels(episodes, episodes.state_sequences, states, "state").astype(np.int64)

    @cached_property
    def _endogenous_states(self) -> Ints:
        """`state_indices`, with each exogenous column at its value before the transition."""
        if (index := self.exogenous_index) is None:
            return self.state_indices
        states, observed = self.state_indices.copy(), self.observed_transitions
        for column in range(len(index.names)):
            next_states, codes = states[observed.next_entry], index.codes[observed.state, column]
            states[observed.next_entry] = index.replace_column(next_states, column, codes)
        return states

    @cached_property
    def increment_index(self) -> IncrementIndex:
        """The states by level and group."""
        return IncrementIndex(self.state_columns)

    @cached_property
    def decisions(self) -> DecisionColumns:
        """All decisions, whether or not their next state was observed."""
        episodes, actions = self.episodes, self.state_columns.space.actions
        offsets = episodes.state_sequences.offsets
        episode = np.repeat(np.arange(len(episodes)), episodes.lengths)
        elapsed_steps = np.arange(len(episode)) - episodes.action_sequences.offsets[episode]
        entries = offsets[episode] + elapsed_steps
        return DecisionColumns(
            episode,
            episodes.first_step[episode] + elapsed_steps,
            self.state_indices[entries],
            encode_labels(episodes, episodes.action_sequences, actions, "action").astype(np.int64),
            np.where(entries + 1 < offsets[episode + 1], entries + 1, -1),
        )

    @cached_property
    def multiplicities(self) -> Floats:
        """The number of independent observations that each episode represents."""
        weights = self.episodes.weights
        return 1.0 * (weights > 0) if self.episodes.weight_type == "sampling" else weights

    @cached_property
    def grouping_columns(self) -> dict[int, tuple[str, ...]]:
        """For each increment distribution, the state columns by which it differs."""
        actions = np.flatnonzero(self.structure_codes != FREE)
        indices = np.unique(self._get_distribution_indices(actions)).tolist()
        if self.requested_grouping is not None or len(self.state_columns.state_names) == 1:
            return dict.fromkeys(indices, self.requested_grouping or ())
        return {index: self._select_grouping_columns(index) for index in indices}

    @cached_property
    def structured_transitions(self) -> StructuredTransitions:
        """The observed increments."""
        observed, index = self.observed_transitions, self.increment_index
        _, time, state, action, entries = observed.select(
            self.structure_codes[observed.action] != FREE
        )
        self._check_same_group(entries, state)
        time = time * self.is_time_varying
        if self.increments is None:
            levels = index.levels[self._endogenous_states[entries]]
            observations = TransitionObservations(
                time,
                levels - self._get_base_levels(state, action),
                levels == index.min_levels[state],
                levels == index.max_levels[state],
            )
            distributions = self._get_distribution_indices(action)
            return StructuredTransitions(entries, distributions, observations)
        # The increment into a first row counts too, though the decision before it is not fitted.
        episodes, first_entries = self.episodes, self.episodes.state_sequences.offsets[:-1]
        is_counted = (episodes.state_sequences.lengths > 0) & (episodes.weights > 0)
        is_counted &= self.structure_codes.all() & (
            episodes.first_step > 0 if self.is_time_varying else True
        )
        is_counted &= self.exogenous_index is None  # else the group before the row is unknown
        is_counted[is_counted] = ~np.isnan(self.increments[first_entries[is_counted]])
        entries = np.append(entries, first_entries[is_counted])
        time = np.append(time, (episodes.first_step[is_counted] - 1) * self.is_time_varying)
        increments = self._validate_increments(self.increments, entries)
        observations = TransitionObservations.from_exact_values(time, increments)
        return StructuredTransitions(entries, np.zeros_like(entries), observations)

    def build_terms(self, is_used: Bools) -> TransitionTerms:
        """Return the terms of the pairs where `is_used`, (T or 1, S, A). Outcomes count from 1."""
        entries, observations = self._collect_observations(is_used.size)
        outcomes = tabulate_outcomes(observations)
        observed_outcomes = np.zeros(len(self.state_indices), np.int64)
        observed_outcomes[entries] = outcomes.indices + 1
        values = outcomes.values
        keys, outcome_ids = outcomes.keys[: len(values)], np.arange(1, len(values) + 1)

        is_free, action_count = keys < is_used.size, is_used.shape[2]
        blocks = [(keys[is_free], values[is_free], outcome_ids[is_free])]
        if self.exogenous_index and not self.exogenous_index.has_endogenous_columns:
            rows = np.flatnonzero(is_used)  # every pair is known, whether or not it was observed
            blocks = [(rows, rows // action_count % is_used.shape[1], 0 * rows)]
        for action in np.flatnonzero(self.structure_codes != FREE).tolist():
            distribution = 0 if self.is_shared else action
            selected = ~is_free & (keys % action_count == distribution)
            blocks.append(
                self._apply_increments(
                    action,
                    self.grouping_columns[distribution],
                    (keys[selected] - is_used.size) // action_count,
                    values[selected],
                    outcome_ids[selected],
                )
            )
        rows, next_states, term_outcomes = map(np.concatenate, zip(*blocks, strict=True))
        is_kept = is_used.ravel()[rows]
        return TransitionTerms(
            observed_outcomes,
            np.append(0, np.unique(outcomes.keys, return_inverse=True)[1] + 1),
            rows[is_kept],
            next_states[is_kept],
            term_outcomes[is_kept],
            outcomes.censoring_intervals + 1,
            IncrementOutcomes(
                outcome_ids[~is_free], keys[~is_free] - is_used.size, values[~is_free]
            ),
        )

    def check_increment_column(self, terms: TransitionTerms) -> None:
        """Raise if the states show a transition that no value in the increment column produces."""
        space, observed = self.state_columns.space, self.observed_transitions
        rows, entries = self._get_rows(observed), observed.next_entry
        possible = terms.rows * len(space.states) + terms.next_states
        is_impossible = ~np.isin(
            rows * len(space.states) + self._endogenous_states[entries], possible
        )
        is_impossible &= np.isin(rows, terms.rows)  # disallowed pairs have their own message
        if is_impossible.any():
            (index,) = find_first_true(is_impossible)
            sequences, entry = self.episodes.state_sequences, entries[index]
            raise InputError(
                f"In {self._format_location(entry - 1)}, action "
                f"{space.actions[observed.action[index]]!r} leads from state "
                f"{sequences.format_entry(entry - 1)} to {sequences.format_entry(entry)}, which "
                "has probability 0 under the increment column. Correct the action, if a reset was "
                "not recorded, or the state or the increment. Transitions like this: "
                f"{is_impossible.sum():,} of {len(entries):,}."
            )

    def check_final_states_recorded(self, can_terminate: Bools) -> None:
        """Raise if an episode lacks its final state after a pair in `can_terminate`, (S, A)."""
        episodes = self.episodes
        episode, time, state, action, _ = self.decisions.select(self.decisions.next_entry < 0)
        # A segment before a gap in the record did not terminate.
        is_continued = np.zeros(len(episodes), bool)
        if episodes.names is not None:
            is_continued[:-1] = episodes.names[1:] == episodes.names[:-1]
        is_ambiguous = can_terminate[state, action] & ~is_continued[episode]
        is_ambiguous &= episodes.weights[episode] > 0
        is_ambiguous &= time + 1 != self.state_columns.space.horizon
        if is_ambiguous.any():
            entry = int(episodes.state_sequences.offsets[episode[is_ambiguous][0] + 1]) - 1
            raise InputError(
                f"In {self._format_location(entry)}, the last action may or may not have ended the "
                "episode, and ignoring that would underestimate the termination probabilities. Add "
                "each episode's final state. Episodes like this: "
                f"{is_ambiguous.sum():,} of {len(episodes):,}."
            )

    @cached_property
    def observed_transitions(self) -> DecisionColumns:
        """The decisions whose next state is counted."""
        decisions, horizon = self.decisions, self.state_columns.space.horizon
        is_counted = self.episodes.weights[decisions.episode] > 0
        is_censored = is_counted & (decisions.next_entry < 0)
        if horizon is not None and self.is_terminal.any():
            # If only some last steps have a next state, they are probably those that terminated.
            is_last = decisions.time == horizon - 1
            is_counted &= ~(is_last & (is_censored & is_last).any())
        return decisions.select(is_counted & ~is_censored)

    def _get_rows(self, decisions: DecisionColumns) -> Ints:
        """Return each decision's row of the transition matrix."""
        _, state_count, action_count = self.state_columns.space.shape
        steps = decisions.time * self.is_time_varying
        return (steps * state_count + decisions.state) * action_count + decisions.action

    def _get_distribution_indices(self, actions: Ints) -> Ints:
        return actions * (not self.is_shared)

    def _get_base_levels(self, states: Ints, actions: Ints | int) -> Ints:
        """Return the level to which an increment is added."""
        index, is_reset = self.increment_index, self.structure_codes[actions] == RESET
        return np.where(is_reset, index.min_levels[states], index.levels[states])

    def _format_location(self, entry: int) -> str:
        return self.episodes.format_location(self.episodes.state_sequences, entry)

    def _apply_increments(
        self, action: int, grouping: tuple[str, ...], keys: Ints, increments: Ints, outcomes: Ints
    ) -> tuple[Ints, Ints, Ints]:
        """Return the rows, next states and outcomes of the increments, in all states of a group.

        Each increment's key is `time * S + group`.
        """
        _, state_count, action_count = self.state_columns.space.shape
        times, groups = np.divmod(keys, state_count)
        state_groups = self.increment_index.group_states(grouping)
        offsets = compute_offsets(np.bincount(state_groups))
        sizes = np.diff(offsets)[groups]
        memory.check_memory(
            BYTES_PER_TERM * action_count * int(sizes.sum()),
            f"Applying {len(increments):,} increments to {state_count:,} states",
            f"Make {self.state_columns.state_names[0]!r} coarser with `bins`.",
        )
        states = np.argsort(state_groups, kind="stable")[concatenate_ranges(offsets[groups], sizes)]
        levels = self._get_base_levels(states, action) + increments.repeat(sizes)
        rows = (times.repeat(sizes) * state_count + states) * action_count + action
        return rows, self.increment_index.find_states(states, levels), outcomes.repeat(sizes)

    def _select_grouping_columns(self, distribution: int) -> tuple[str, ...]:
        """Return the state columns by which homogeneity tests find a distribution to differ."""
        entries, distributions, observations = self.structured_transitions
        is_selected, index = distributions == distribution, self.increment_index
        entries, observations = entries[is_selected], observations.select(is_selected)
        counts = self.multiplicities.repeat(self.episodes.state_sequences.lengths)[entries]
        # Merge equal transitions first, so that the tests do not scale with their number.
        keys, values, *censoring = observations
        states = self._endogenous_states[entries]
        indices, examples = factorize_rows(
            [keys, values - values.min(initial=0), *censoring, index.group_indices[states]]
        )
        columns = {name: codes[states[examples]] for name, codes in index.component_codes.items()}
        counts = np.bincount(indices, counts).astype(float)
        return select_grouping_columns(observations.select(examples), counts, columns)

    def _collect_observations(self, pair_count: int) -> tuple[Ints, TransitionObservations]:
        """Return the entry of each transition's next state, and the observations.

        A free pair's key is its row, and its value is the next state. The keys of increments start
        at `pair_count`, and have the index of a group of states in the position of the state.
        """
        _, state_count, action_count = self.state_columns.space.shape
        free = self.observed_transitions
        if self.structure_codes.any():
            free = free.select(self.structure_codes[free.action] == FREE)
        free_observations = TransitionObservations.from_exact_values(
            self._get_rows(free), self._endogenous_states[free.next_entry]
        )
        if not self.structure_codes.any():
            return free.next_entry, free_observations
        entries, distributions, observations = self.structured_transitions
        groups = np.zeros_like(entries)
        for distribution, names in self.grouping_columns.items():
            if names:
                is_selected = distributions == distribution
                states = self._endogenous_states[entries[is_selected]]
                groups[is_selected] = self.increment_index.group_states(names)[states]
        keys = (observations.keys * state_count + groups) * action_count + distributions
        observations = observations._replace(keys=pair_count + keys)
        self._check_zero_increments(entries, observations)
        merged = TransitionObservations._make(
            map(np.concatenate, zip(free_observations, observations, strict=True))
        )
        return np.append(free.next_entry, entries), merged

    def _check_zero_increments(self, entries: Ints, observations: TransitionObservations) -> None:
        """Raise if a state with two levels changes both ways, so no increment of 0 is exact."""
        keys, values, *_ = observations
        if self.increments is not None or values.min(initial=0) >= 0:
            return
        index = self.increment_index
        has_interior = (index.max_levels - index.min_levels > 1)[self._endogenous_states[entries]]
        is_two_way = np.isin(keys, keys[values < 0]) & np.isin(keys, keys[values > 0])
        if (is_ambiguous := is_two_way & (values == 0) & ~np.isin(keys, keys[has_interior])).any():
            raise InputError(
                f"In {self._format_location(entries[find_first_true(is_ambiguous)])}, "
                f"{self.state_columns.state_names[0]!r} is unchanged, but it has only two values "
                "and changes in both directions, so the increment is unknown. Make the action "
                "'free' in `structure`."
            )

    def _validate_increments(self, increments: Floats, entries: Ints) -> Ints:
        """Return the recorded increments at `entries` as integers."""
        values = increments[entries]
        is_invalid = ~(np.abs(values) < 2**31) | (values != np.floor(values))
        if is_invalid.any():
            (index,) = find_first_true(is_invalid)
            value = "empty" if np.isnan(values[index]) else values[index]
            raise InputError(
                f"In {self._format_location(entries[index])}, the increment is {value}. Give the "
                f"whole number by which {self.state_columns.state_names[0]!r} increased in the "
                "transition into this row. A final state needs a row of its own for that, with an "
                "empty action."
            )
        return values.astype(np.int64)

    def _check_same_group(self, entries: Ints, states: Ints) -> None:
        """Raise if a structured transition from `states` changes any column but the first."""
        groups = self.increment_index.group_indices
        if (differs := groups[self._endogenous_states[entries]] != groups[states]).any():
            sequences, entry = self.episodes.state_sequences, entries[find_first_true(differs)]
            raise InputError(
                f"In {self._format_location(entry)}, the state is {sequences.format_entry(entry)} "
                f"after {sequences.format_entry(entry - 1)}, but a structure changes only "
                f"{self.state_columns.state_names[0]!r}. Correct the row, or make that action "
                "'free'. A column that changes independently of the action can be 'exogenous'."
            )
