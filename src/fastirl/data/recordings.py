"""Episodes as Minari and imitation record them: one more observation than actions."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.episodes import EpisodeOptions, Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.terminations import validate_terminated
from fastirl.utils.arrays import Array, Bools, Ints, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_TRUNCATION_KEY = "TimeLimit.truncated"


class _Recording(NamedTuple):
    """The library's episode objects, with one array of states and one of actions for each."""

    episodes: list[object]
    states: list[Array]
    actions: list[Array]


def read_minari[E: Episodes](
    cls: type[E],
    dataset: object,
    observations: ArrayLike | None,
    terminal_state: ArrayLike | None,
    options: EpisodeOptions,
) -> E:
    """Implement `Demonstrations.from_minari`."""
    recording = _read_episodes(dataset, "observations", "actions", "Minari episodes", observations)
    terminated = np.zeros(len(recording.episodes), bool)
    for index, episode in enumerate(recording.episodes):
        flags = np.ravel(getattr(episode, "terminations", ()))
        if flags[:-1].any():
            raise InputError(
                f"In episode {index}, `terminations` is true at step {flags.argmax()}, but more "
                "steps follow. End the episode at that step."
            )
        terminated[index] = flags.any()
    terminated = _override_flags(terminated, options)
    states = _replace_final_states(recording.states, terminated, terminal_state)
    is_unchanged = observations is None and terminal_state is None
    state_space = getattr(dataset, "observation_space", None) if is_unchanged else None
    episodes = cls(
        _encode_values(states, state_space, "states"),
        _encode_values(recording.actions, getattr(dataset, "action_space", None), "actions"),
        **options,
    )
    episodes.terminated = terminated
    return episodes


def read_imitation[E: Episodes](
    cls: type[E],
    trajectories: object,
    observations: ArrayLike | None,
    terminal_state: ArrayLike | None,
    options: EpisodeOptions,
) -> E:
    """Implement `Demonstrations.from_imitation`."""
    recording = _read_episodes(trajectories, "obs", "acts", "imitation trajectories", observations)
    done = np.array([*map(_may_have_terminated, recording.episodes)], bool)
    done = _override_flags(done, options)
    states = _replace_final_states(recording.states, done, terminal_state)
    episodes = cls(
        _encode_values(states, None, "states"),
        _encode_values(recording.actions, None, "actions"),
        **options,
    )
    if terminal_state is None and episodes.terminated is None:
        episodes.done = done
        if _are_flags_exact(recording.episodes, episodes.lengths):
            episodes.terminated = done
    else:
        episodes.terminated = done
    return episodes


def _override_flags(recorded: Bools, options: EpisodeOptions) -> Bools:
    """Return the option `terminated` if it is given, and otherwise the `recorded` flags."""
    flags = options.get("terminated")
    return recorded if flags is None else validate_terminated(flags, len(recorded))


def _are_flags_exact(trajectories: list[object], lengths: Ints) -> bool:
    """Return whether a time limit cannot explain the flag of any trajectory.

    That holds if the infos record truncations, or one of the longest trajectories is not flagged.
    """
    longest = [trajectories[index] for index in np.flatnonzero(lengths == lengths.max())]
    return any(
        _TRUNCATION_KEY in _get_last_info(trajectory) or not getattr(trajectory, "terminal", True)
        for trajectory in longest
    )


def infer_terminations[E: Episodes](episodes: E, state_indices: Ints) -> E:
    """Return `episodes` with `terminated` inferred from any `done` flags.

    `state_indices` has one index per entry of `state_sequences`. Only the longest episodes can have
    reached a time limit. One of those counts as terminated if a shorter episode terminated in the
    same state.
    """
    if (done := episodes.done) is None or episodes.terminated is not None:
        return episodes
    final_states = state_indices[episodes.state_sequences.offsets[1:] - 1]
    is_certain = done & (episodes.lengths < episodes.lengths.max())
    return copy.replace(episodes, terminated=done & np.isin(final_states, final_states[is_certain]))


def _may_have_terminated(trajectory: object) -> bool:
    """Return the `terminal` flag, unless Stable-Baselines3's last info records a truncation."""
    is_truncated = _get_last_info(trajectory).get(_TRUNCATION_KEY)
    return bool(getattr(trajectory, "terminal", False)) and not is_truncated


def _get_last_info(trajectory: object) -> Mapping[str, object]:
    infos = getattr(trajectory, "infos", None)
    return infos[-1] if infos is not None and len(infos) else {}


def _read_episodes(
    source: object,
    state_attribute: str,
    action_attribute: str,
    kind: str,
    observations: ArrayLike | None,
) -> _Recording:
    """Collect the states and actions of one episode object, or of an iterable of them."""
    if hasattr(source, state_attribute) or not np.iterable(source):
        source = [source]
    recording = _Recording(list(source), [], [])
    for index, episode in enumerate(recording.episodes):
        if not (hasattr(episode, state_attribute) and hasattr(episode, action_attribute)):
            raise InputError(f"Entry {index} is a {type(episode).__name__}. Give {kind}.")
        states = _stack_components(getattr(episode, state_attribute), index)
        actions = _stack_components(getattr(episode, action_attribute), index)
        if len(states) != len(actions) + 1:
            raise InputError(
                f"In episode {index}, there are {len(states)} observations for {len(actions)} "
                f"actions. Give whole {kind}, not single transitions."
            )
        recording.states.append(states)
        recording.actions.append(actions)
    if observations is None or not recording.states:
        return recording
    return recording._replace(states=_decode_observations(recording.states, observations))


def _stack_components(values: Any, episode: int) -> Array:
    """Return one row for each step; the components of a Tuple or Dict space become columns."""
    if not isinstance(values, tuple) and not hasattr(values, "items"):
        return np.asarray(values)
    components = values if isinstance(values, tuple) else [value for _, value in values.items()]
    columns = [_stack_components(component, episode) for component in components]
    if any(column.dtype.kind not in "biuf" or column.ndim > 2 for column in columns):
        raise InputError(
            f"In episode {episode}, a component of the observations or actions is not a number or "
            "a vector. Convert each step to one label, and call Demonstrations(states, actions)."
        )
    return np.column_stack(columns)


def _replace_final_states(
    sequences: list[Array], terminated: Bools, terminal_state: ArrayLike | None
) -> list[Array]:
    if terminal_state is None or not sequences:
        return sequences
    final_state, shape = validate_numeric(terminal_state, "terminal_state"), sequences[0].shape[1:]
    if final_state.shape != shape:
        raise InputError(
            f"terminal_state has shape {final_state.shape}, but each state has shape {shape}. "
            "Give one number for each component."
        )
    return [
        np.concatenate([states[:-1], final_state[None]]) if is_terminated else states
        for states, is_terminated in zip(sequences, terminated, strict=True)
    ]


def _encode_values(sequences: list[Array], space: Any, name: str) -> RaggedArray:
    """Return the sequences, labeled if they come from a Discrete space that is not indices."""
    encoded = RaggedArray.from_sequences(sequences, name)
    values = encoded.entries
    if encoded.labels is not None or values.dtype.kind not in "iu" or values.ndim > 1:
        return encoded
    offsets = encoded.offsets
    if hasattr(space, "n") and hasattr(space, "start"):
        start, stop = int(space.start), int(space.start + space.n)
        if not ((values >= start) & (values < stop)).all():
            raise InputError(
                f"The {name} range from {values.min()} to {values.max()}, outside the dataset's "
                f"space {space}. Correct the space, or pass a list of the dataset's episodes."
            )
        # An unchosen action stays in the choice set; unvisited states need no declaration.
        if start == 0 and name == "states":
            return encoded
        labels = Labels(range(start, stop), is_declared=True)
        return RaggedArray(values.astype(np.int64) - start, offsets, labels)
    if name == "actions" and values.size and values.min() > 0:
        # The space may start above 0, so 0 is not known to be an action.
        distinct, codes = np.unique(values, return_inverse=True)
        return RaggedArray(codes, offsets, Labels(distinct))
    return encoded


def _decode_observations(sequences: list[Array], observations: ArrayLike) -> list[Array]:
    """Return, for each observed vector, its row index in `observations`."""
    observed, matrix = np.concatenate(sequences), validate_numeric(observations, "observations")
    if matrix.ndim != 2 or observed.shape[1:] != matrix.shape[1:]:
        raise InputError(
            f"observations has shape {matrix.shape}, but each observation has shape "
            f"{observed.shape[1:]}. Give a row for each state, or leave it out if they are indices."
        )
    keys, queries = _pack_rows(matrix.astype(observed.dtype)), _pack_rows(observed)
    order = np.argsort(keys)
    states = order[np.searchsorted(keys, queries, sorter=order).clip(max=len(keys) - 1)]
    is_duplicate = np.isin(keys, keys[order[1:]][keys[order[1:]] == keys[order[:-1]]])
    ends = np.cumsum([len(sequence) for sequence in sequences])
    for is_invalid, cause in (
        (keys[states] != queries, "is no row of `observations`. Give the environment's matrix"),
        (is_duplicate[states], "is that of several states. Record the states themselves"),
    ):
        if is_invalid.any():
            episode = np.searchsorted(ends, is_invalid.argmax(), side="right")
            step = is_invalid.argmax() - ends[episode] + len(sequences[episode])
            raise InputError(f"In episode {episode}, step {step}, the observation {cause}.")
    return np.split(states, ends[:-1])


def _pack_rows(rows: Array) -> Array:
    """Return each row as one comparable value. Adding 0 turns -0.0 into 0.0."""
    rows = np.ascontiguousarray(rows + rows.dtype.type(0))
    return rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()
