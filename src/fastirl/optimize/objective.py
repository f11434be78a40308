"""The function to minimize: a loss in solver coordinates z, with a penalty and a norm constraint.

    f(z) = loss(theta) + l2_weight / 2 * |theta|^2,   theta = to_theta @ z,   |theta| <= radius

Throughout the package, d is the length of theta and n is the length of z. Values are in nats.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
from scipy import sparse

from fastirl.base.loss import Evaluation, Loss
from fastirl.optimize.inequalities import Inequalities
from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class Coordinates:
    """The linear map theta = basis @ whitening @ z.

    Parameters
    ----------
    loss : Loss
        A function of `whitening @ z`.
    basis : (d, n) array
        As sparse as accuracy allows, because the model applies it to its features.
    whitening : (n, n) array
        Makes the reference information in z the identity, or approximates that by a diagonal.
    """

    loss: Loss
    basis: Floats
    whitening: Floats

    @cached_property
    def to_theta(self) -> Floats:
        """(d, n): the matrix of the map."""
        return self.basis @ self.whitening


@dataclass(frozen=True)
class Objective:
    """The function f of z.

    Parameters
    ----------
    coordinates : Coordinates
    l2_weight : float
        The weight of |theta|^2 / 2 in the total loss.
    radius : float or None
        The bound on |theta|, in the units of theta.
    bounds : Inequalities or None
        Linear constraints on z. They need dense steps, and exclude `radius`.
    norm_size : int or None
        The number of leading entries of theta in |theta|; by default, all.
    """

    coordinates: Coordinates
    l2_weight: float
    radius: float | None
    bounds: Inequalities | None = None
    norm_size: int | None = None

    @property
    def to_theta(self) -> Floats:
        """(d, n): the map from z to theta."""
        return self.coordinates.to_theta

    @property
    def decision_count(self) -> float:
        """The total weight of the observed decisions."""
        return self.coordinates.loss.info.decision_count

    @cached_property
    def norm_matrix(self) -> Floats:
        """(n, n): the matrix of the quadratic form |theta|^2 in z."""
        rows = self.to_theta if self.norm_size is None else self.to_theta[: self.norm_size]
        return rows.T @ rows

    @cached_property
    def penalty_hessian(self) -> Floats | None:
        """(n, n): the Hessian of the penalty in z; None if `l2_weight` is 0."""
        return self.l2_weight * self.norm_matrix if self.l2_weight else None

    def evaluate(self, z: Floats) -> Iterate:
        """Evaluate f.

        Parameters
        ----------
        z : (n,) array

        Returns
        -------
        Iterate
            Its derivatives are computed on first access.
        """
        return Iterate(self, z, self.coordinates.loss.evaluate(self.coordinates.whitening @ z))


@dataclass(frozen=True)
class Iterate:
    """The objective at one z. `evaluation` is that of the loss alone, at `whitening @ z`."""

    objective: Objective
    z: Floats
    evaluation: Evaluation

    @cached_property
    def theta(self) -> Floats:
        """(d,): the parameters."""
        return self.objective.to_theta @ self.z

    @cached_property
    def value(self) -> float:
        """f(z); +inf outside the domain of the loss, where no derivative may be accessed."""
        penalty_hessian, value = self.objective.penalty_hessian, self.evaluation.value
        if penalty_hessian is not None:
            value += float(self.z @ penalty_hessian @ self.z) / 2
        return value if abs(value) < np.inf else np.inf

    @property
    def rounding_error(self) -> float:
        """A bound on the rounding error of `value`."""
        return self.evaluation.rounding_error

    @cached_property
    def gradient(self) -> Floats:
        """(n,): the gradient of f."""
        penalty_hessian = self.objective.penalty_hessian
        gradient = self.evaluation.gradient @ self.objective.coordinates.whitening
        return gradient if penalty_hessian is None else gradient + penalty_hessian @ self.z

    @cached_property
    def hessian(self) -> Floats:
        """(n, n): the Hessian of f."""
        return self._transform_curvature(self.evaluation.hessian)

    @cached_property
    def information(self) -> Floats:
        """(n, n): the Fisher information plus the Hessian of the penalty."""
        return self._transform_curvature(self.evaluation.information)

    def _transform_curvature(self, curvature: Floats) -> Floats:
        whitening = self.objective.coordinates.whitening
        penalty_hessian = self.objective.penalty_hessian
        curvature = whitening.T @ curvature @ whitening
        return curvature if penalty_hessian is None else curvature + penalty_hessian


def build_scaled_objective(loss: Loss, feature_scales: Floats, l2_weight: float) -> Objective:
    """Return the unconstrained objective in z = theta * feature_scales, with no (d, d) matrix.

    Parameters
    ----------
    loss : Loss
    feature_scales : (d,) array
        The magnitude of each feature, so that a unit step in z changes a reward by about one nat.
    l2_weight : float

    Returns
    -------
    Objective
        Its coordinate matrices are sparse and support `@` and `.T` only.
    """
    basis = cast(Floats, sparse.eye_array(len(feature_scales)))
    whitening = cast(Floats, sparse.diags_array(1 / feature_scales))
    return Objective(Coordinates(loss, basis, whitening), l2_weight, None)
