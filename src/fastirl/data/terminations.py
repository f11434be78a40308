"""Termination flags: whether an episode ended in the environment, or its record only stops."""

import numpy as np
from numpy.typing import ArrayLike

from fastirl.utils.arrays import Bools, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError


def validate_terminated(terminated: ArrayLike, episode_count: int) -> Bools:
    """Return one flag for each episode. A scalar is the flag of every episode."""
    flags = validate_numeric(terminated, "terminated")
    if flags.shape not in ((), (episode_count,)):
        raise InputError(
            f"terminated has shape {flags.shape}. Give one flag for each of the {episode_count:,} "
            "episodes: whether its last decision ended it. Split a log at each termination."
        )
    flags = np.broadcast_to(flags, episode_count)
    if (is_invalid := (flags != 0) & (flags != 1)).any():
        (index,) = find_first_true(is_invalid)
        raise InputError(f"terminated[{index}] is {flags[index]}. Give True or False.")
    return flags.astype(bool)
