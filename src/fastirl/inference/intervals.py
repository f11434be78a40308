"""Quantiles and p-values of Student's t, which is normal at infinite degrees of freedom."""

from scipy.special import stdtr, stdtrit

from fastirl.utils.arrays import validate_number
from fastirl.utils.exceptions import InputError

DEFAULT_LEVEL = 0.95


def compute_critical_value(level: float, degrees_of_freedom: float) -> float:
    """Return the half-width, in standard errors, of a two-sided interval at confidence `level`."""
    if validate_number(level, "level", minimum=0, maximum=1, exclusive=True) == 1:
        raise InputError("level must be below 1, such as 0.95.")
    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def compute_p_value(estimate: float, error: float, degrees_of_freedom: float) -> float:
    """Return the two-sided p-value for a true value of 0; NaN if the standard `error` is 0."""
    return float(2 * stdtr(degrees_of_freedom, -abs(estimate) / error)) if error else float("nan")
