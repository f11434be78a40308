"""The error of an estimated discount, in a fit whose theta holds only the other coefficients.

Let s be the discount's standard error, and v the regression of theta on the discount under their
joint covariance. With the part C of theta's covariance that the discount leaves,

    covariance of theta = C + w w',   w = s v.

Where the likelihood is flat, s is limited so that a 95% interval just covers the discount's range.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastirl.estimation.estimate import Estimate
from fastirl.inference.covariance import CovarianceEstimate
from fastirl.inference.identification import Identification
from fastirl.inference.intervals import DEFAULT_LEVEL, compute_critical_value
from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class DiscountError:
    """One standard error of an estimated discount, and the error of theta that accompanies it."""

    standard_error: float
    slopes: Floats
    """(d,): v."""

    @classmethod
    def from_joint(
        cls, estimate: Estimate, identification: Identification, joint: CovarianceEstimate
    ) -> Self | None:
        """Return the error in an estimate of theta and the discount; None if that is exact."""
        column, directions = joint.covariance[:, -1], identification.undetermined
        if directions[-1].any():
            column, error = directions[:, np.flatnonzero(directions[-1])[0]], np.inf
        elif column[-1] > 0:
            error = np.sqrt(column[-1])
        else:
            return None
        max_distance = np.abs(estimate.problem.limits[-1] - estimate.theta[-1]).max()
        error = min(error, max_distance / compute_critical_value(DEFAULT_LEVEL, np.inf))
        return cls(float(error), column[:-1] / column[-1])

    @property
    def theta_deviation(self) -> Floats:
        """(d,): w."""
        return self.standard_error * self.slopes

    def condition_covariance(self, uncertainty: CovarianceEstimate) -> CovarianceEstimate:
        """Return C, given the covariance of theta."""
        correlated = np.outer(self.theta_deviation, self.theta_deviation)
        return replace(uncertainty, covariance=uncertainty.covariance - correlated)


def remove_discount(joint: CovarianceEstimate, error: DiscountError | None) -> CovarianceEstimate:
    """Return the covariance of theta, (d, d), given that of theta and the discount."""
    directions = joint.unavailable_directions
    directions = None if directions is None else directions[:-1, directions[:-1].any(axis=0)]
    if error is None:
        return replace(
            joint, covariance=joint.covariance[:-1, :-1], unavailable_directions=directions
        )
    residuals = np.column_stack([np.eye(len(error.slopes)), -error.slopes])
    return CovarianceEstimate(
        residuals @ joint.covariance @ residuals.T + np.outer(*[error.theta_deviation] * 2),
        joint.degrees_of_freedom,
        f"{joint.description}; they include the uncertainty of the estimated discount (standard "
        f"error {error.standard_error:.2g})",
        directions,
    )
