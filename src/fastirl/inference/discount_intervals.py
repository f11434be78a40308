"""Profile intervals for a fit with an estimated discount, from fits at known discounts.

A coefficient often acts through its product with the discount, so the joint likelihood has a
curved ridge, while that at a known discount is nearly quadratic. With the profile log-likelihood l
and the ratio c of the discount's robust variance to its model-based one, let

    u(discount) = +-sqrt(2 (max l - l(discount)) / c).

The discount's interval is |u| <= q, for the critical value q. That of a coefficient is the union,
over those discounts, of its intervals at the critical value sqrt((q^2 - u^2) (1 - rho^2)), shifted
by rho u standard errors. rho is the correlation of its error at a known discount with that of the
discount, and is 0 under a correct model. For a quadratic likelihood, these are the Wald intervals.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import brentq

from fastirl.estimation.discount_search import RELATIVE_TOLERANCE, DiscountProfiler, build_profiler
from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import CovarianceEstimate, invert_hessian, invert_information
from fastirl.inference.intervals import compute_p_value
from fastirl.inference.profile_intervals import has_non_quadratic_profile
from fastirl.utils.arrays import Floats

type ConditionalIntervals = Callable[[Estimate, float], tuple[Floats, Floats]]
"""Maps a fit at a known discount, and a level, to its standard errors, (d,), and limits, (d, 2)."""

# The fractions of the way to a limit of the discount at which the union is taken. For a quadratic
# likelihood, it is then short by at most 1% of the half-width.
_FRACTIONS = np.sin(np.linspace(0, np.pi / 2, 7)[1:])
_MIN_LEVEL = 1e-3
# The largest Wald half-width of a corrected discount, relative to its distance from 0 and 1.
_MAX_RELATIVE_WIDTH = 0.25


@dataclass(frozen=True)
class DiscountRatio:
    """The scaled likelihood ratio of the discount."""

    profile: DiscountProfiler
    scale: float
    """The square root of c."""

    def compute_drop(self, discount: float) -> float:
        """Return twice the fall of the profile from its highest known value, in nats."""
        value = self.profile.compute_log_likelihoods([discount])[0]
        return 2 * (max(self.profile.log_likelihoods.values()) - value)

    def find_interval(
        self, discounts: Iterable[float], critical_value: float
    ) -> tuple[float, float]:
        """Return the range that is not rejected, within that of `discounts`, which bracket it."""
        points = sorted({*discounts})
        peak = self.profile.compute_log_likelihoods(points).max()

        def compute_excess(discount: float) -> float:
            # The root of the likelihood ratio is nearly linear, so few refits find its crossing.
            drop = peak - self.profile.compute_log_likelihoods([discount])[0]
            return np.sqrt(2 * np.clip(drop, 0.0, 1e300)) - critical_value * self.scale

        def find_limit(rejected: float, accepted: float) -> float:
            # The profile can jump at 0 or 1, where some features have no effect.
            tolerance = RELATIVE_TOLERANCE * (accepted - rejected)
            if rejected in (0, 1) and compute_excess(rejected + tolerance) <= 0:
                return rejected
            return float(brentq(compute_excess, rejected, accepted, xtol=abs(tolerance)))

        accepted = [i for i, discount in enumerate(points) if compute_excess(discount) <= 0]
        first, last = accepted[0], accepted[-1]
        lower = find_limit(points[first - 1], points[first]) if first else points[0]
        upper = find_limit(points[last + 1], points[last]) if last + 1 < len(points) else points[-1]
        return lower, upper


def compute_ratio_scale(joint: Estimate, uncertainty: CovarianceEstimate) -> float:
    """Return the square root of c.

    Near an end of the range, the profile's curvature and the few scores that drive it are noisy. So
    c is then at least 1, and takes the information in place of a larger curvature.
    """
    variance, model_variance = uncertainty.covariance[-1, -1], invert_hessian(joint)[-1, -1]
    if not (variance > 0 and model_variance > 0):
        return 1.0
    ratio = variance / model_variance
    if 2 * np.sqrt(variance) > np.abs(joint.problem.limits[-1] - joint.theta[-1]).min():
        ratio = max(ratio, ratio * invert_information(joint)[-1, -1] / model_variance, 1.0)
    return float(np.sqrt(ratio))


def needs_discount_intervals(joint: Estimate, errors: Floats, critical_value: float) -> bool:
    """Return whether the Wald intervals of a fit with an estimated discount may be inaccurate."""
    if joint.correction:  # it does not minimize the loss, so the loss cannot be probed
        distance = min(joint.theta[-1], 1 - joint.theta[-1])
        is_wide = critical_value * errors[-1] > _MAX_RELATIVE_WIDTH * distance
        return bool(is_wide or joint.is_at_bound.any())
    return has_non_quadratic_profile(joint, errors, critical_value)


def compute_discount_intervals(
    joint: Estimate,
    uncertainty: CovarianceEstimate,
    critical_value: float,
    compute_conditional: ConditionalIntervals,
) -> Floats:
    """Return the lower and upper limits and the p-value for a true value of 0, (d + 1, 3)."""
    ratio = DiscountRatio(build_profiler(joint), compute_ratio_scale(joint, uncertainty))
    discount, degrees_of_freedom = float(joint.theta[-1]), uncertainty.degrees_of_freedom
    # The local error can be far too small at an end, so the search widens until it is rejected.
    width = np.clip(1.2 * critical_value * np.sqrt(uncertainty.covariance[-1, -1]), 1e-4, 0.2)
    points = [discount]
    for end in joint.problem.limits[-1].tolist():
        point, distance = discount, float(width)
        while point != end and ratio.compute_drop(point) <= (critical_value * ratio.scale) ** 2:
            point = (
                end
                if distance >= abs(end - discount)
                else discount + np.copysign(distance, end - discount)
            )
            points.append(float(point))
            distance *= 3
    interval = ratio.find_interval(points, critical_value)

    correlations = _compute_correlations(joint, uncertainty)
    residual_fractions = np.sqrt(1 - correlations**2)
    limits, roots = [], []
    steps = np.outer(np.subtract(interval, discount), _FRACTIONS).ravel()
    for point in dict.fromkeys(np.clip(discount + np.append(0.0, steps), *interval).tolist()):
        estimate = ratio.profile.fit_at_discount(point)
        u = np.copysign(np.sqrt(ratio.compute_drop(point)) / ratio.scale, point - discount)
        remainder = np.sqrt(max(critical_value**2 - u**2, 0.0))
        level = max(1 - compute_p_value(remainder, 1.0, degrees_of_freedom), _MIN_LEVEL)
        errors, conditional = compute_conditional(estimate, level)
        center = estimate.theta + correlations * u * np.where(errors < np.inf, errors, 0.0)
        offsets = (conditional - estimate.theta[:, None]) * residual_fractions[:, None]
        limits.append(center[:, None] + offsets)
        roots.append(np.hypot(u, center / np.maximum(errors * residual_fractions, 1e-150)))
    # The root for the discount is extrapolated from the lowest one that was fitted.
    lowest = min(points)
    zero_root = np.sqrt(ratio.compute_drop(lowest)) / ratio.scale
    zero_root *= discount / (discount - lowest) if lowest < discount else 0.0
    p_values = [
        compute_p_value(root, 1.0, degrees_of_freedom)
        for root in (*np.min(roots, axis=0), zero_root)
    ]
    lower, upper = np.min(limits, axis=0)[:, 0], np.max(limits, axis=0)[:, 1]
    return np.column_stack([[*lower, interval[0]], [*upper, interval[1]], p_values])


def _compute_correlations(joint: Estimate, uncertainty: CovarianceEstimate) -> Floats:
    """Return rho, (d,); 0 at a bound, where the estimate is not a linear function of the noise."""
    inverse, covariance = invert_hessian(joint), uncertainty.covariance
    if joint.is_at_bound.any() or joint.correction:
        return np.zeros(len(inverse) - 1)
    rows = np.column_stack([np.eye(len(inverse) - 1), -inverse[:-1, -1] / inverse[-1, -1]])
    products = np.einsum("ij,ij->i", rows @ covariance, rows) * covariance[-1, -1]
    return np.clip(rows @ covariance[:, -1] / np.sqrt(np.maximum(products, 1e-300)), -0.99, 0.99)
