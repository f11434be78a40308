"""Linear inequality constraints on z, and projections onto them.

A projection is a least-distance problem, which reduces to non-negative least squares: Lawson and
Hanson (1974), Solving Least Squares Problems, chapter 23.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.optimize import nnls

from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import InputError

ACTIVE_SLACK = 1e-7
"""A constraint with less slack is active. A unit of z is about one standard error."""
# A normal below this fraction of its original norm is rounding error.
_MIN_NORMAL_RATIO = 1e-10
INFEASIBLE_MESSAGE = "No theta satisfies both the restrictions and `bounds`. Relax one of them."


@dataclass(frozen=True)
class Inequalities:
    """The m constraints `normals @ z <= limits`, where the rows of `normals` have norm 1."""

    normals: Floats
    limits: Floats

    @classmethod
    def from_rows(cls, rows: Floats, limits: Floats) -> Self:
        """Normalize `rows @ z <= limits`. A zero row is dropped, or raises if it is violated."""
        norms = np.linalg.norm(rows, axis=1)
        if (limits[norms == 0] < -ACTIVE_SLACK).any():
            raise InputError(INFEASIBLE_MESSAGE)
        is_kept = norms > 0
        return cls(rows[is_kept] / norms[is_kept, None], limits[is_kept] / norms[is_kept])

    def restrict(self, origin: Floats, basis: Floats) -> Self:
        """Return the constraints on y, where z = origin + basis @ y for an orthonormal `basis`."""
        rows = self.normals @ basis
        rows[np.linalg.norm(rows, axis=1) < _MIN_NORMAL_RATIO] = 0.0
        return self.from_rows(rows, self.compute_slacks(origin))

    def compute_slacks(self, z: Floats) -> Floats:
        """Return the distance to each constraint, (m,); negative where it is violated."""
        return self.limits - self.normals @ z

    def find_active(self, z: Floats) -> Bools:
        """Return which constraints hold with equality, or are violated, (m,)."""
        return self.compute_slacks(z) < ACTIVE_SLACK

    def is_feasible(self, z: Floats) -> bool:
        return bool((self.compute_slacks(z) > -ACTIVE_SLACK).all())

    def find_binding_normals(self, z: Floats, gradient: Floats) -> Floats:
        """Return the normals, (n, k), of the active constraints that have a positive multiplier."""
        normals = self.normals[self.find_active(z)].T
        return normals[:, nnls(normals, -gradient)[0] > 0] if normals.size else normals

    def project(self, z: Floats, whitening: Floats | None = None) -> Floats:
        """Return the feasible point `z + whitening @ x` with the least |x|; by default, z + x."""
        slacks = self.compute_slacks(z)
        if (slacks >= 0).all():
            return z
        rows = self.normals if whitening is None else self.normals @ whitening
        norms = np.linalg.norm(rows, axis=1)
        distance = -(slacks / norms).min()
        x = solve_least_distance(rows / norms[:, None], slacks / norms / distance)
        if x is None:
            raise InputError(INFEASIBLE_MESSAGE)
        # An ill-conditioned `whitening` amplifies the rounding error of x.
        return z + distance * x if whitening is None else self.project(z + whitening @ x * distance)


def solve_least_distance(normals: Floats, limits: Floats) -> Floats | None:
    """Return the minimum-norm x with normals @ x <= limits, or None if there is none."""
    rows = -np.column_stack([normals, limits])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    target = np.eye(rows.shape[1])[-1]
    residual = nnls(rows.T, target)[0] @ rows - target
    # The last entry is -1 / (1 + |x|^2).
    return -residual[:-1] / residual[-1] if residual[-1] < -1e-9 else None
