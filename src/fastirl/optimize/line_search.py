"""Backtracking line search with quadratic interpolation.

Finds a step size t in (0, 1] that satisfies the Armijo condition, relaxed by rounding error:

    f(z + t p) <= f(z) + c t gradient . p + rounding_error

Reference: Nocedal and Wright (2006), Numerical Optimization, 2nd edition, chapter 3.
"""

from typing import NamedTuple

import numpy as np

from fastirl.optimize.objective import Iterate
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats


class LineSearchResult(NamedTuple):
    """The accepted iterate, or the initial one with `step_size` 0 if no trial was accepted."""

    iterate: Iterate
    step_size: float
    hit_domain_boundary: bool
    """Whether the last rejected trial had an infinite value."""


def search_line(iterate: Iterate, direction: Floats) -> LineSearchResult:
    """Backtrack from `iterate.z + direction` until the Armijo condition holds.

    Parameters
    ----------
    iterate : Iterate
        Must have a finite value.
    direction : (n,) array
        A descent direction in z.

    Returns
    -------
    LineSearchResult
    """
    derivative, step_size, is_infinite = float(iterate.gradient @ direction), 1.0, False
    while step_size > TOLERANCES.min_step_size:
        trial = iterate.objective.evaluate(iterate.z + step_size * direction)
        change, linear_change = trial.value - iterate.value, step_size * derivative
        if change <= TOLERANCES.sufficient_decrease * linear_change + iterate.rounding_error:
            return LineSearchResult(trial, step_size, is_infinite)
        is_infinite = change == np.inf
        # The minimizer of the interpolating quadratic, safeguarded to [0.1, 0.5].
        factor = (
            0.5
            if is_infinite or change == linear_change
            else -linear_change / (2 * (change - linear_change))
        )
        step_size *= min(max(factor, 0.1), 0.5)
    return LineSearchResult(iterate, 0.0, is_infinite)
