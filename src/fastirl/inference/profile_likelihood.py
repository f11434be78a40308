"""The maximum of the discount's profile log-likelihood on a grid, and its confidence interval."""

from dataclasses import dataclass, replace

import numpy as np

from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.estimation.discount_search import DiscountProfiler
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.inference.discount_intervals import DiscountRatio, compute_ratio_scale
from fastirl.inference.fit_state import CovarianceOptions, FitState
from fastirl.inference.intervals import compute_critical_value


@dataclass(frozen=True)
class ProfileMaximum:
    """The discount that maximizes the profile, and the limits of its confidence interval."""

    discount: float
    lower: float
    upper: float
    estimate: Estimate
    """The other coefficients at `discount`."""
    joint_estimate: Estimate
    """The same point, with the discount as part of theta."""


def find_profile_maximum(
    profile: DiscountProfiler, grid: list[float], level: float, options: CovarianceOptions
) -> ProfileMaximum | None:
    """Search between the ends of a sorted grid; return None if the profile is constant."""
    values = profile.compute_log_likelihoods(grid)
    if np.ptp(values) < 1e-6 + 1e-11 * np.abs(values).max():
        return None
    best, *other_maximizers = profile.find_maximizers(grid)
    estimate = profile.fit_at_discount(best)
    joint = _estimate_jointly(estimate, grid[0], grid[-1])
    uncertainty = FitState(joint, options).uncertainty
    scale = (
        0.0
        if joint.problem.demonstrations.is_population
        else compute_ratio_scale(joint, uncertainty)
    )
    critical_value = compute_critical_value(level, uncertainty.degrees_of_freedom)
    points = *grid, best, *other_maximizers
    lower, upper = DiscountRatio(profile, scale).find_interval(points, critical_value)
    return ProfileMaximum(best, lower, upper, estimate, joint)


def _estimate_jointly(estimate: Estimate, lower: float, upper: float) -> Estimate:
    """Return the joint estimate that starts from `estimate`, which maximizes the profile."""
    problem = estimate.problem
    bounds = frozendict({**problem.constraints.bounds, DISCOUNT_NAME: (lower, upper)})
    # An active radius has the same optimum as a penalty equal to its multiplier.
    normalizer = estimate.objective.coordinates.loss.info.normalizer
    problem = replace(
        problem,
        radius=None,
        penalty=problem.penalty + estimate.optimum.multiplier / normalizer,
        constraints=replace(problem.constraints, bounds=bounds),
        estimates_discount=True,
    )
    theta = np.append(estimate.theta, problem.model.tags.discount or 0.0)
    return estimate_parameters(problem, initial_theta=theta)
