"""The one cost estimate that selects how the scores of a tabular model are computed.

The coefficients are approximate nanoseconds on one core.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from fastirl.base.loss import LEVERAGE_SERIES_TOLERANCE, MAX_DENSE_PARAMETERS, MAX_LOW_LEVERAGE
from fastirl.mdp.dynamics import Dynamics
from fastirl.numerics.simd import LANE_COUNT, round_up_to_lanes

# The most entries in the tables of one path: 128 MiB.
_MAX_TABLE_ENTRIES = 2**24
# Lookups in a table with more entries miss the cache, and are slower by the factor below.
_MAX_CACHED_ENTRIES = 2**18
_CACHE_MISS_FACTOR = 2.5
# The fixed cost of a table, which keeps small problems from loading its kernels.
_TABLE_SETUP_COST = 1.5e6


class ScorePath(Enum):
    """An algorithm for the scores of groups of decisions."""

    DIRECT = auto()
    """Compute each decision's advantages from the successor features. It always applies."""
    TABLE = auto()
    """Tabulate the advantages of every (step, state, action), and look up each decision."""
    SERIES = auto()
    """As TABLE, but correct for leverage by a series, without a matrix for each group."""


@dataclass(frozen=True)
class ScoreWorkload:
    """The size of one score computation."""

    dynamics: Dynamics
    feature_count: int
    decision_count: int
    with_information: bool
    group_count: int = 0
    """The number of groups whose scores are corrected for leverage."""

    def select_path(self, *alternatives: ScorePath) -> ScorePath:
        """Return the cheapest of DIRECT and `alternatives`."""
        return min((ScorePath.DIRECT, *alternatives), key=self.estimate_cost)

    def estimate_cost(self, path: ScorePath) -> float:
        """Return the approximate time of `path`; infinite if it is inapplicable or too large."""
        step_count, state_count, action_count = self.dynamics.space.shape
        is_series = path is ScorePath.SERIES
        width = (compute_series_width if is_series else round_up_to_lanes)(self.feature_count)
        vector_count = width // LANE_COUNT
        row_cost = vector_count * (12 + 1.2 * self.dynamics.transitions.mean_row_length)
        correction_cost = 5 * self.group_count * width**2
        if path is ScorePath.DIRECT:
            # Rows cost twice as much in the random order of the decisions as in a sweep.
            decision_cost = 2 * row_cost
            if self.with_information:
                decision_cost = action_count * (decision_cost + 1.2 * vector_count**2)
            return self.decision_count * decision_cost + correction_cost

        row_count = step_count * state_count * action_count
        entry_count = row_count * width
        fixed_cost = _TABLE_SETUP_COST + row_count * row_cost
        if is_series:
            fixed_cost += row_count * row_cost  # the sweep of the whitened features
            decision_cost = 1.8 * vector_count * action_count * self._count_series_terms()
        elif self.with_information:
            entry_count += step_count * state_count * width**2
            fixed_cost += step_count * state_count * (100 + 0.2 * action_count * width**2)
            fixed_cost += correction_cost
            decision_cost = 0.2 * width**2
        else:
            decision_cost = 0
        decision_cost += 4 * vector_count
        if entry_count > _MAX_CACHED_ENTRIES:
            decision_cost *= _CACHE_MISS_FACTOR
        if entry_count > _MAX_TABLE_ENTRIES:
            return math.inf
        return fixed_cost + self.decision_count * decision_cost

    def _count_series_terms(self) -> float:
        """Return the number of products at the mean leverage; infinite if the series is unfit."""
        leverage = self.feature_count / max(self.group_count, 1)
        # Near the limit, many groups exceed it and need their matrices anyway.
        if not 0 < leverage < MAX_LOW_LEVERAGE / 2 or self.feature_count > MAX_DENSE_PARAMETERS:
            return math.inf
        return math.floor(math.log(LEVERAGE_SERIES_TOLERANCE, leverage))


def compute_series_width(feature_count: int) -> int:
    """Round `feature_count` up to a power of two; other vector widths compile to slow code."""
    return round_up_to_lanes(1 << (feature_count - 1).bit_length())
