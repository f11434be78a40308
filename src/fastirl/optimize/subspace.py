"""A complement of the null space, to which the matrix-free solver restricts z.

With z = theta * feature_scales, a null basis N and a dual basis D such that D' N = I, steps are
projected by P = I - N D' and gradients by P'.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastirl.numerics import null_space as nullspace
from fastirl.utils.arrays import Bools, Floats


@dataclass(frozen=True)
class Subspace:
    """The range of P, with the null coordinates fixed at zero."""

    feature_scales: Floats
    """(d,): the magnitude of each feature."""
    is_active: Bools
    """(d,): False for a coefficient that is a null direction on its own."""
    null_basis: Floats
    """(d, k): N, the other null directions, in z."""
    dual_basis: Floats
    """(d, k): D."""

    @classmethod
    def from_null_space(
        cls, feature_scales: Floats, is_active: Bools, null_space: Floats, weights: Floats | float
    ) -> Self:
        """Build the complement that is orthogonal to `null_space` in a diagonal metric.

        Parameters
        ----------
        feature_scales, is_active : (d,) arrays
        null_space : (d, k) array
            Independent null directions, in the units of theta.
        weights : (d,) array or float
            The metric is |theta * weights|.

        Returns
        -------
        Subspace
        """
        basis = nullspace.orthonormalize_columns(null_space * (weights * is_active)[:, None])
        ratios = (feature_scales / weights)[:, None]
        return cls(feature_scales, is_active, basis * ratios, basis / ratios)

    @property
    def is_identified(self) -> Bools:
        """(d,): the coefficients that no null direction changes."""
        magnitudes = np.abs(self.null_basis)
        return self.is_active & ~(magnitudes > 1e-8 * magnitudes.max(axis=0)).any(axis=1)

    def project_step(self, step: Floats) -> Floats:
        """Return P @ step, for a (d,) vector in z."""
        return step * self.is_active - self.null_basis @ (step @ self.dual_basis)

    def project_gradient(self, gradient: Floats) -> Floats:
        """Return P' @ gradient, for a (d,) gradient with respect to z."""
        return gradient * self.is_active - self.dual_basis @ (gradient @ self.null_basis)

    def to_min_norm_theta(self, z: Floats) -> Floats:
        """Return the (d,) theta of minimum norm that gives the same policy as the (d,) vector z."""
        scales = self.feature_scales
        null_space = self.null_basis / scales[:, None]
        euclidean = self.from_null_space(scales, self.is_active, null_space, 1.0)
        return euclidean.project_step(z) / scales
