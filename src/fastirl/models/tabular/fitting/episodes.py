"""Validation of episodes against a tabular model, and their conversion to `IndexedEpisodes`."""

import numpy as np

from fastirl.data.compact import compress_constant, get_episode_offset, get_episode_value
from fastirl.data.episodes import Episodes
from fastirl.data.horizons import check_within_horizon, is_observed_from_start
from fastirl.data.ragged import RaggedArray
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.layout import IndexArray, IndexedEpisodes
from fastirl.models.tabular.fitting.support_kernels import find_impossible_steps
from fastirl.utils.arrays import Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


def index_episodes(demonstrations: Episodes, dynamics: Dynamics) -> IndexedEpisodes:
    """Return the episodes as indices, with likelihood weights; raise if a step is impossible."""
    space, compact = dynamics.space, demonstrations.compact
    if space.horizon is not None:
        check_within_horizon(space.horizon, demonstrations)
    states = encode_labels(demonstrations, demonstrations.state_sequences, space.states, "state")
    actions = encode_labels(
        demonstrations, demonstrations.action_sequences, space.actions, "action"
    )
    episodes = IndexedEpisodes(
        episode_count=len(demonstrations),
        states=states,
        state_offsets=demonstrations.state_sequences.compact_offsets,
        actions=actions,
        action_offsets=demonstrations.action_sequences.compact_offsets,
        first_step=np.zeros(1, np.int64)
        if space.horizon is None
        else compress_constant(compact.first_step),
        weights=compact.weights,
        continuation_weights=np.ones(1),
        weight_decay=1.0,
        use_observed_next_state=False,
        time_stride=int(space.horizon is not None),
    )
    if demonstrations.done is None:  # imitation's users may model terminal states as absorbing
        check_terminations(demonstrations, states, dynamics.is_nonterminal, space.horizon)
    violations = find_impossible_steps(episodes, dynamics)
    if violations[0]:
        raise InputError(_format_impossible_step(demonstrations, episodes, dynamics, violations))
    return episodes


def get_early_terminations(demonstrations: Episodes, horizon: int | None) -> Ints:
    """Return the flat indices of the final states that are flagged terminal before `horizon`."""
    if demonstrations.terminated is None:
        return np.zeros(0, np.int64)
    is_early = demonstrations.first_step + demonstrations.lengths != horizon
    is_observed = demonstrations.terminated & demonstrations.has_final_state
    return demonstrations.state_sequences.offsets[1:][is_observed & is_early] - 1


def check_terminations(
    demonstrations: Episodes,
    states: IndexArray | Ints,
    is_nonterminal: Bools,
    horizon: int | None,
) -> None:
    """Raise if an episode is flagged as terminated in a state that the model continues from."""
    final_indices = get_early_terminations(demonstrations, horizon)
    if len(invalid := final_indices[is_nonterminal[states[final_indices]]]):
        sequence = demonstrations.state_sequences
        raise InputError(
            f"In {demonstrations.format_location(sequence, invalid[0])}, the episode terminated "
            f"in state {sequence.format_entry(invalid[0])}, which is not terminal in the model. "
            "If every episode that enters this state terminates, list it in `terminal`. "
            "Otherwise read the episodes "
            "with terminal_state=, a state in which no action is taken, to replace the final "
            "observations. If the episode was only truncated, clear its flag. "
            f"Episodes like this: {len(invalid):,} of {len(demonstrations):,}."
        )


def encode_tuples(sequence: RaggedArray) -> RaggedArray:
    """Return a sequence of vectors with tuples as labels; return any other sequence unchanged."""
    entries = sequence.entries
    if entries.ndim != 2:
        return sequence
    rows, codes = np.unique(1 * entries, axis=0, return_inverse=True)
    return RaggedArray(codes, sequence.offsets, Labels(map(tuple, rows.tolist())))


def encode_labels(
    demonstrations: Episodes, sequence: RaggedArray, labels: Labels, kind: str
) -> IndexArray:
    """Return each entry's index in the model's `labels`; `kind` is "state" or "action"."""
    if (encoded := _encode_small_integers(sequence, labels)) is not None:
        return encoded
    sequence = sequence if labels.are_indices else encode_tuples(sequence)
    entries = sequence.entries
    if entries.ndim > 1:
        raise InputError(
            f"Each {kind} has shape {entries.shape[1:]}. A tabular model needs one index or label, "
            f"or a vector if its {kind}s are tuples."
        )
    hint = ""
    if sequence.labels is None and labels.are_indices:
        is_in_range = entries.min() >= 0 and entries.max() < len(labels)
        if is_in_range and (entries.dtype.kind != "f" or (entries == np.floor(entries)).all()):
            return entries.astype(np.uint32)
        is_unknown = (entries < 0) | (entries >= len(labels)) | (entries != np.floor(entries))
        observed = entries
    else:
        observed, codes = (
            np.unique(entries, return_inverse=True)
            if sequence.labels is None
            else (sequence.labels.array, entries)
        )
        indices = labels.find_indices(observed)[codes]
        is_unknown = indices < 0
        if not is_unknown.any():
            return indices.astype(np.uint32)
        if not labels.are_indices:
            hint = labels.format_suggestion(observed[codes[find_first_true(is_unknown)]])
    if labels.are_indices:
        hint = f" Its {kind}s are the whole numbers from 0 to {len(labels) - 1}."
        if observed.dtype != object and observed.min() >= 1 and observed.max() == len(labels):
            hint += " These seem to count from 1: subtract 1."
        elif observed.dtype != object and observed.min() == -1:
            hint += " If -1 is padding, pass a list of episodes of different lengths instead."
    (index,) = find_first_true(is_unknown)
    raise InputError(
        f"In {demonstrations.format_location(sequence, index)}, the {kind} is "
        f"{sequence.format_entry(index)}, which the model does not have.{hint} Correct it, or add "
        f"it to the model's {kind}s. Steps like this: {is_unknown.sum():,} of {len(is_unknown):,}."
    )


def _encode_small_integers(sequence: RaggedArray, labels: Labels) -> IndexArray | None:
    """Encode small non-negative integers without sorting; None for other or unknown entries."""
    has_other_labels = sequence.labels is not None and sequence.labels is not labels
    if has_other_labels or sequence.indices is None:
        return None
    codes, upper_bound = sequence.indices
    if sequence.labels is labels:
        return codes
    if labels.are_indices:
        return codes if upper_bound <= len(labels) else None
    if upper_bound > len(codes):
        return None
    observed, lookup_table = np.flatnonzero(np.bincount(codes)), np.zeros(upper_bound, np.int64)
    lookup_table[observed] = labels.find_indices(observed)
    return lookup_table.astype(np.uint32).take(codes) if lookup_table.min() >= 0 else None


def apply_minmax_weights(
    episodes: IndexedEpisodes, demonstrations: Episodes, dynamics: Dynamics
) -> IndexedEpisodes:
    """Return `episodes` with Min-Max's weights; a censored episode gets its expected value."""
    horizon, lengths = dynamics.space.horizon, demonstrations.compact.lengths
    continuation_weights = np.zeros(1)
    if demonstrations.is_population:
        return episodes._replace(
            weights=episodes.weights * demonstrations.discount_factors,
            continuation_weights=continuation_weights,
            use_observed_next_state=True,
        )
    is_censored = (lengths > 0) & (episodes.weights > 0)
    if horizon is not None:
        is_censored = is_censored & (lengths < horizon - episodes.first_step)
    if is_censored.any():
        continuation_weights = (
            _compute_continuation_weights(episodes, demonstrations, dynamics, is_censored)
            if dynamics.can_terminate
            else 1.0 * is_censored
        )
    return episodes._replace(
        continuation_weights=continuation_weights,
        weight_decay=dynamics.discount,
        use_observed_next_state=True,
    )


def _compute_continuation_weights(
    episodes: IndexedEpisodes, demonstrations: Episodes, dynamics: Dynamics, is_censored: Bools
) -> Floats:
    """Return 1 / P(survival) of the last decision of each censored episode, and 0 for others."""
    compact, sequences = demonstrations.compact, demonstrations.state_sequences
    # An episode that ends in a terminal state is complete.
    final_states = episodes.states[sequences.offsets[1:] - 1]
    censored = np.flatnonzero(is_censored & dynamics.is_nonterminal[final_states])
    last_decisions = get_episode_value(compact.lengths, censored) - 1
    state_indices = get_episode_offset(episodes.state_offsets, censored) + last_decisions
    action_indices = get_episode_offset(episodes.action_offsets, censored) + last_decisions
    steps = get_episode_value(episodes.first_step, censored) + last_decisions
    rows = episodes.states[state_indices] * np.int64(dynamics.space.shape[2])
    rows += episodes.actions[action_indices] + steps * dynamics.transitions.stride
    survival = dynamics.survival_probabilities[rows]
    can_survive = survival > 0
    is_ambiguous = (
        ~get_episode_value(compact.has_final_state, censored)
        & can_survive
        & (dynamics.termination_probabilities[rows] > 0)
    )
    if is_ambiguous.any():
        location = demonstrations.format_location(sequences, state_indices[is_ambiguous][0])
        raise InputError(
            f"In {location}, the last action may or may not have ended the episode, and Min-Max "
            "needs to know. Add each episode's final state, or use method='mle'. Episodes "
            f"like this: {is_ambiguous.sum():,} of {len(demonstrations):,}."
        )
    weights = np.zeros(len(demonstrations))
    weights[censored[can_survive]] = 1 / survival[can_survive]
    return weights


def get_from_start_mask(demonstrations: Episodes, dynamics: Dynamics) -> Bools:
    """Return the (n,) mask of the episodes that were observed from their first step."""
    return is_observed_from_start(demonstrations, dynamics.space.horizon)


def get_initial_states(episodes: IndexedEpisodes, is_selected: Bools) -> IndexArray:
    """Return the first state of each episode in the (n,) mask `is_selected`."""
    return episodes.states[get_episode_offset(episodes.state_offsets, np.flatnonzero(is_selected))]


def _format_impossible_step(
    demonstrations: Episodes, episodes: IndexedEpisodes, dynamics: Dynamics, violations: Ints
) -> str:
    """Return the error message for the result of `find_impossible_steps`."""
    (count, decision), offsets = violations, demonstrations.action_sequences.offsets
    episode = np.searchsorted(offsets, decision, side="right") - 1
    decision_index = decision - offsets[episode]
    state_index = demonstrations.state_sequences.offsets[episode] + decision_index
    t = (demonstrations.first_step[episode] + decision_index) * episodes.time_stride
    space, state = dynamics.space, episodes.states[state_index]
    action = space.actions[episodes.actions[decision]]
    location = demonstrations.format_location(demonstrations.state_sequences, state_index)
    prefix = f"In {location}, action {action!r} is taken in state {space.states[state]!r}"
    allowed_actions = np.flatnonzero(
        dynamics.is_allowed[min(t, len(dynamics.is_allowed) - 1), state]
    )
    if episodes.actions[decision] in allowed_actions:
        cause = (
            f" and leads to state {space.states[episodes.states[state_index + 1]]!r}, which has "
            "probability 0 in the model. Correct the step or the transitions"
        )
    elif not dynamics.is_nonterminal[state]:
        cause = ", which is terminal. End the episode there, or take the state out of `terminal`"
    else:
        action_list = ", ".join(repr(space.actions[a]) for a in allowed_actions[:10])
        ellipsis = ", ..." if len(allowed_actions) > 10 else ""
        cause = (
            f", where the model allows only {action_list}{ellipsis}, so no reward can explain it. "
            "Correct the step, or allow the action"
        )
    return f"{prefix}{cause}. Impossible steps: {count:,} of {len(episodes.actions):,}."
