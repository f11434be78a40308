"""The position of episodes in a model's time."""

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Bools, find_first_true
from fastirl.utils.exceptions import InputError


def is_observed_from_start(episodes: Episodes, horizon: int | None) -> Bools:
    """Return whether each episode, (n,), has positive weight and begins at the model's start."""
    compact = episodes.compact
    is_late = compact.is_resumed if horizon is None else compact.first_step > 0
    has_state = (compact.lengths > 0) | compact.has_final_state
    return np.broadcast_to(~is_late & has_state & (compact.weights > 0), len(episodes))


def check_within_horizon(horizon: int, episodes: Episodes) -> None:
    """Raise `InputError` unless the time origin is known and no decision is after `horizon`."""
    if not episodes.is_origin_known:
        raise InputError(
            f"The smallest step is {episodes.origin}, not 0, and a model with a horizon needs the "
            "time origin. Pass `origin=` (on the command line, --origin): the value that "
            f"`step` has at the first of the {horizon} decisions."
        )
    compact = episodes.compact
    if (compact.lengths > horizon - compact.first_step).any():
        is_too_long = episodes.first_step + episodes.lengths > horizon
        (episode,) = find_first_true(is_too_long)
        first_step = episodes.first_step[episode] + episodes.origin
        raise InputError(
            f"In {episodes.format_episode(episode)}, {episodes.lengths[episode]} decisions from "
            f"step {first_step} run longer than the horizon of {horizon} decisions: step "
            f"{max(first_step, horizon + episodes.origin)} is past it. Raise the horizon, or "
            f"truncate the episode. Episodes like this: {is_too_long.sum():,} of {len(episodes):,}."
        )
