"""The dense subproblem: minimize a quadratic model within a trust region and the norm constraint.

    minimize gradient . p + p' (|B| + shift I) p / 2   subject to   |to_theta @ (z + p)| <= radius

|B| is the curvature B with its eigenvalues replaced by their absolute values. The shift enforces
the trust radius. It and the Lagrange multiplier are each the root of a secular equation.

With linear bounds, the step is projected onto them in the metric of the model. The directions that
a bound blocks are first decoupled in B, so that only the curvature along the others matters.

Reference: Nocedal and Wright (2006), Numerical Optimization, 2nd edition, sections 3.4 and 4.3.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastirl.optimize.objective import Iterate
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError


class Step(NamedTuple):
    """A step p in z."""

    direction: Floats
    """(n,): p itself."""
    norm: float
    newton_decrement_squared: float
    """-gradient . p, in nats: twice the decrease that the model predicts for a Newton step."""
    multiplier: float = 0.0
    """The Lagrange multiplier of the norm constraint; positive if the constraint is active."""


class QuadraticModel:
    """A convex quadratic model of the objective around an iterate.

    Parameters
    ----------
    iterate : Iterate
    curvature : (n, n) array
        B. Symmetric, and possibly indefinite.

    Raises
    ------
    FitError
        If the gradient or `curvature` is not finite.
    """

    def __init__(self, iterate: Iterate, curvature: Floats) -> None:
        self.iterate, gradient = iterate, iterate.gradient
        if (bounds := iterate.objective.bounds) is not None:
            blocked = np.linalg.qr(bounds.find_binding_normals(iterate.z, gradient)).Q
            free = np.eye(len(gradient)) - blocked @ blocked.T
            curvature = free @ curvature @ free + blocked @ blocked.T
        self.eigenvalues, self.eigenvectors, error_code = lapack.dsyevd(curvature)  # ty: ignore[missing-attribute]
        # The gradient and |B| in the eigenbasis.
        self._gradient = gradient @ self.eigenvectors
        self._curvatures = np.abs(self.eigenvalues)
        if error_code or not np.isfinite(self._gradient @ self.eigenvalues):
            raise FitError(
                "The derivatives of the loss overflowed. Check the features and `temperature` "
                "for extreme values."
            )
        if self._curvatures.min() < (floor := TOLERANCES.rounding_curvature):
            # With neither curvature nor gradient, a step would be a ratio of rounding errors.
            self._gradient[(self._curvatures < floor) & (np.abs(self._gradient) < 1e-6)] = 0.0
            self._curvatures = np.maximum(self._curvatures, floor)

    def compute_absolute_curvature(self) -> Floats:
        """Return |B|, of shape (n, n)."""
        return self.eigenvectors * np.abs(self.eigenvalues) @ self.eigenvectors.T

    def compute_step(self, shift: float = 0.0) -> Step:
        """Minimize the model subject to the norm constraint.

        Parameters
        ----------
        shift : float
            Added to every eigenvalue of |B|.

        Returns
        -------
        Step
        """
        return self._solve_subproblem(self._gradient, self._curvatures + shift)

    def compute_trust_region_step(self, trust_radius: float) -> Step:
        """Minimize the model with about the smallest shift that bounds the norm of the step.

        Parameters
        ----------
        trust_radius : float
            The bound, in z.

        Returns
        -------
        Step
        """
        curvatures = self._curvatures
        shift = solve_secular_equation(self._gradient / curvatures, 1 / curvatures, trust_radius)
        step = self.compute_step(shift)
        # An active constraint also shortens the step, so a smaller shift may suffice.
        while (
            (step.multiplier or self.iterate.objective.bounds is not None)
            and shift > TOLERANCES.rounding_curvature
            and (longer_step := self.compute_step(shift / 3)).norm <= trust_radius
        ):
            step, shift = longer_step, shift / 3
        return step

    def compute_negative_curvature_step(self, length: float) -> Step:
        """Return a step that leaves a saddle point along the lowest eigenvector of B.

        Parameters
        ----------
        length : float
            The component of the step along that eigenvector, in z.

        Returns
        -------
        Step
        """
        gradient = self._gradient.copy()
        gradient[0] = np.copysign(self._curvatures[0] * length, gradient[0])
        return self._solve_subproblem(gradient, self._curvatures)

    def _solve_subproblem(self, gradient: Floats, curvatures: Floats) -> Step:
        objective, z = self.iterate.objective, self.iterate.z
        direction, multiplier = self.eigenvectors @ (-gradient / curvatures), 0.0
        radius = objective.radius
        if radius is not None and np.linalg.norm(objective.to_theta @ (z + direction)) > radius:
            # In axes where the model is isotropic and the constraint diagonal, entries decouple.
            roots = np.sqrt(curvatures)
            whitening = self.eigenvectors / roots
            _, scales, axes = np.linalg.svd(objective.to_theta @ whitening, full_matrices=False)
            unconstrained = axes @ (roots * (z @ self.eigenvectors) - gradient / roots)
            multiplier = solve_secular_equation(scales * unconstrained, scales**2, radius)
            next_z = whitening @ (unconstrained / (1 + multiplier * scales**2) @ axes)
            direction = next_z * (radius / np.linalg.norm(objective.to_theta @ next_z)) - z
        if objective.bounds is not None:
            whitening = self.eigenvectors / np.sqrt(curvatures)
            direction = objective.bounds.project(z + direction, whitening) - z
        decrement = -float(self.iterate.gradient @ direction)
        return Step(direction, math.sqrt(direction @ direction), decrement, multiplier)


def solve_secular_equation(numerators: Floats, rates: Floats, bound: float) -> float:
    """Return the smallest k >= 0 with |numerators / (1 + k * rates)| <= bound.

    The reciprocal of that norm is concave in k, so Newton's method converges from below.

    Parameters
    ----------
    numerators : (n,) array
    rates : (n,) array
        Positive.
    bound : float
        Positive, in the units of `numerators`.

    Returns
    -------
    float

    Examples
    --------
    >>> solve_secular_equation(np.array([3.0, 4.0]), np.array([2.0, 2.0]), 1.0)
    2.0
    """
    k = 0.0
    for _ in range(100):
        ratios = numerators / (1 + k * rates)
        squared_norm = ratios @ ratios
        violation = np.sqrt(squared_norm) / bound - 1
        if violation <= 1e-14:
            break
        k += violation * squared_norm / (ratios**2 @ (rates / (1 + k * rates)))
    return float(k)
