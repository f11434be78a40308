"""A confidence bound and a test that are valid at every sample size.

Each constructs a non-negative statistic E with mean 1 under the null hypothesis, so that Markov's
inequality gives P(E >= 1 / alpha) <= alpha.
"""

import math

import numpy as np
from scipy.special import gammaln

from fastirl.base.finite_mdp import OutcomeCounts
from fastirl.utils.arrays import Floats

_MAX_BET_FRACTION = 0.9
_TYPE_I_ERROR_RATE = 1e-6
_DIRICHLET_CONCENTRATIONS = 10.0 ** np.arange(6)[:, None]


def compute_betting_upper_bound(
    values: Floats, max_value: float, log_inverse_alpha: float
) -> float:
    """Return an upper 1 - alpha confidence bound on the mean of independent `values`, (n,).

    No value may exceed `max_value`. For a candidate mean m and a bet fraction b, E is the product
    of 1 - b + b (max_value - value) / (max_value - m). In all but small samples, the width depends
    on the variance of the values and not on `max_value`.

    Examples
    --------
    >>> round(compute_betting_upper_bound(np.tile([-1.0, 1.0], 5000), 10.0, 2.0), 3)
    0.02
    """
    gaps = np.maximum(max_value - values, 0.0)
    fraction = min(_MAX_BET_FRACTION, max_value * math.sqrt(2 * log_inverse_alpha / len(values)))
    if not (fraction > 0 and gaps.mean() > 1e-12 * max_value):
        return max_value
    # log E is concave in 1 / (max_value - m), so Newton's method converges monotonically.
    inverse_gap = 1 / gaps.mean()
    for _ in range(100):
        factors = 1 - fraction + fraction * inverse_gap * gaps
        step = (log_inverse_alpha - np.log(factors).sum()) / (fraction * (gaps / factors).sum())
        inverse_gap += step
        if step <= 1e-10 * inverse_gap:
            return float(max_value - 1 / inverse_gap)
    return max_value


def is_multinomial_rejected(outcomes: OutcomeCounts) -> bool:
    """Return whether the counts contradict their probabilities, at a type I error rate of 1e-6.

    E is the likelihood ratio of a mixture of Dirichlet priors centered on those probabilities.

    Examples
    --------
    >>> counts = OutcomeCounts(np.array([0, 0]), np.array([90, 10]), np.array([0.5, 0.5]))
    >>> is_multinomial_rejected(counts)
    True
    """
    counts, probabilities = outcomes.counts, outcomes.probabilities
    if not probabilities.all():
        return True
    concentrations = _DIRICHLET_CONCENTRATIONS
    priors = concentrations * probabilities
    row_totals = np.bincount(outcomes.row_indices, counts)
    row_totals = row_totals[row_totals > 0]
    log_ratios = (gammaln(priors + counts) - gammaln(priors)).sum(axis=1)
    log_ratios -= (gammaln(concentrations + row_totals) - gammaln(concentrations)).sum(axis=1)
    log_ratios -= counts @ np.log(probabilities)
    return bool(np.logaddexp.reduce(log_ratios) > math.log(len(log_ratios) / _TYPE_I_ERROR_RATE))
