"""Confidence intervals for a corrected estimate, which invert the score test.

The noise that estimated dynamics add to the score grows with theta, so the standard error s at an
estimate that is too low is too small. At an offset t of one coefficient, with the others refitted,
the score is linear in t and has, in the coefficient's units, the variance

    v(t) = s^2 + 2 C t + D t^2.

As in Fieller's interval for a ratio, the offsets with t^2 <= q^2 v(t) are accepted, for the
critical value q. They are unbounded if q^2 D >= 1.
"""

import math

import numpy as np

from fastirl.inference.intervals import compute_p_value
from fastirl.utils.arrays import Floats

# The Wald interval is kept unless a limit's distance from the estimate is off by this factor.
_MAX_WIDTH_RATIO = 1.25


class ScoreInterval:
    """The score test of one coefficient, given its `variance_terms` C and D, and its `limits`."""

    def __init__(
        self, coefficient: float, error: float, variance_terms: Floats, limits: Floats
    ) -> None:
        self.coefficient, self.error, self.limits = coefficient, error, limits
        self.quadratic_term = float(variance_terms[1])
        bound = error * math.sqrt(self.quadratic_term)  # v(t) is never negative
        self.linear_term = float(np.clip(variance_terms[0], -bound, bound))

    def is_non_quadratic(self, critical_value: float) -> bool:
        """Return whether a limit is far from the Wald limit."""
        ratios = np.abs(self._find_offsets(critical_value)) / (critical_value * self.error)
        return not all(1 / _MAX_WIDTH_RATIO < ratio < _MAX_WIDTH_RATIO for ratio in ratios)

    def find_limits(self, critical_value: float) -> tuple[float, float]:
        """Return the lower and upper limits of the coefficient."""
        lower, upper = np.clip(self.coefficient + self._find_offsets(critical_value), *self.limits)
        return lower, upper

    def compute_p_value(self, degrees_of_freedom: float) -> float:
        """Return the p-value for a coefficient of 0."""
        offset = -self.coefficient
        variance = self.error**2 + offset * (2 * self.linear_term + offset * self.quadratic_term)
        return compute_p_value(offset, math.sqrt(max(variance, 1e-300)), degrees_of_freedom)

    def _find_offsets(self, critical_value: float) -> Floats:
        leading = critical_value**-2 - self.quadratic_term
        if leading <= 0:
            return np.array([-np.inf, np.inf])
        root = math.sqrt(self.linear_term**2 + leading * self.error**2)
        return (self.linear_term + np.array([-root, root])) / leading
