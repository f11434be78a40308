"""The design effect of sampling weights on a model-based covariance.

The inverse curvature of a weighted likelihood is not the covariance of its maximizer: the variance
of the score grows with the squared weights, and the curvature only with the weights.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from fastirl.data.episodes import Episodes
from fastirl.data.grouping import SamplingUnits, group_by_decision
from fastirl.utils.arrays import Floats

# Regularizes directions in which every observed score is 0, relative to unit curvature.
_REGULARIZATION = 1e-9


def group_by_weighted_decision(episodes: Episodes) -> SamplingUnits:
    """Return one unit per decision, whose score is multiplied by its weight."""
    units = group_by_decision(episodes)
    groups = units.groups._replace(segment_weights=units.multiplicities)
    return replace(units, groups=groups, multiplicities=np.ones(len(units.multiplicities)))


def compute_design_effect_factor(linear: Floats, quadratic: Floats, design_effect: float) -> Floats:
    """Return the square root T, (k, k), of the design effect matrix: T @ linear @ T.T = quadratic.

    `linear` and `quadratic`, (k, k), are the sums of outer(score, score) times the weights and
    times their squares, in coordinates with unit curvature. T is the identity if all weights are 1.
    The scalar `design_effect` applies in directions where both sums vanish.

    Examples
    --------
    >>> compute_design_effect_factor(np.eye(2), np.diag([4.0, 9.0]), 1.0).round(6)
    array([[2., 0.],
           [0., 3.]])
    """
    ridge = _REGULARIZATION * np.eye(len(linear))
    ratios, eigenvectors = eigh(quadratic + design_effect * ridge, linear + ridge)
    return (linear + ridge) @ (eigenvectors * np.sqrt(np.maximum(ratios, 0.0))) @ eigenvectors.T
