"""Conventions that all model families share."""

from fastirl.base.loss import Method
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import validate_integer
from fastirl.utils.exceptions import InputError

OVERFLOW_MESSAGE = "The values overflow at this theta. Rescale it or the features."


def compute_loss_normalizer(episodes: Episodes, method: Method, temperature: float) -> float:
    """Return `LossInfo.normalizer`.

    Parameters
    ----------
    episodes : Demonstrations
    method : "mle" or "minmax"
    temperature : float
        In units of reward.

    Returns
    -------
    float
        The divisor that gives a mean loss per episode: in units of reward for Min-Max, and in nats
        for the likelihood.
    """
    return episodes.episodes / (temperature if method == "minmax" else 1.0)


def require_start[Start](start: Start | None) -> Start:
    """Return a model's start distribution, or raise `InputError` if it has none."""
    if start is None:
        raise InputError(
            "This needs to know where episodes begin. Give the model a `start`, or use the "
            "`solution` of a fit, which starts where the demonstrations do."
        )
    return start


def validate_max_steps(steps: object, limit: int) -> int:
    """Return the maximum length of a simulated episode: the user's `steps`, at most `limit`."""
    return limit if steps is None else min(validate_integer(steps, "steps", minimum=1), limit)
