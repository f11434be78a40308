"""Evidence that an optimum may be only local, and a screen for other basins.

At the optimum of a correctly specified model, the Hessian H equals the information I. Where they
differ, or the loss is high, the objective is evaluated at logarithmically spaced points of one or
two lines, and perhaps on circles around 0. Each local minimum along such a path is a candidate
start. If H equals I and sampling noise explains the loss, only a few multiples of the estimate are
evaluated. Distances are in nats of reward, and curvatures are compared by their ratio, so the scale
of the weights has no effect.
"""

from typing import NamedTuple

import numpy as np

from fastirl.optimize.newton import OptimizeResult
from fastirl.optimize.objective import Objective
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError

MAX_CURVATURE_RATIO = 1.25
KRYLOV_DIMENSION = 2
# The largest change of a coefficient times its feature scale, in nats.
DISTANCES = np.geomspace(0.03, 20, 8)
CIRCLE_DISTANCES, CIRCLE_POINT_COUNT = (3.0, 25.0), 24
MAX_STARTS_PER_PATH = 3
MULTIPLES = (-20, -4, -1, 4, 20)


class Curvatures(NamedTuple):
    """H and I, restricted to k directions."""

    basis: Floats
    """(n, k): the directions, in z."""
    hessian: Floats
    """(k, k)."""
    information: Floats
    """(k, k)."""

    def satisfies_information_equality(self) -> bool:
        """Return whether H is within a factor `MAX_CURVATURE_RATIO` of I in every direction."""
        hessian, information, ratio = self.hessian, self.information, MAX_CURVATURE_RATIO
        try:
            np.linalg.cholesky([hessian - information / ratio, ratio * information - hessian])
        except np.linalg.LinAlgError:
            return False
        return True

    def find_largest_mismatch(self) -> Floats:
        """Return the direction, (n,), along which H differs most from I."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.hessian - self.information)
        return self.basis @ eigenvectors[:, np.abs(eigenvalues).argmax()]


def compute_curvatures(result: OptimizeResult) -> Curvatures:
    """Return H and I at `result`: in full or, if it is matrix-free, on a small Krylov subspace.

    That subspace is generated from z by D^-1 (H - I), where D is the diagonal of I.
    """
    iterate, subspace = result.last_iterate, result.subspace
    if subspace is None:
        return Curvatures(np.eye(len(iterate.z)), iterate.hessian, iterate.information)
    scales = subspace.feature_scales
    penalty = iterate.objective.l2_weight / scales**2
    operators = [iterate.evaluation.get_curvature_operator(k) for k in ("hessian", "information")]
    diagonal = operators[1].diagonal / scales**2 + penalty
    diagonal = diagonal + TOLERANCES.zero_curvature * diagonal.max()
    basis, products, vector = np.zeros((len(scales), 0)), [], result.z
    for _ in range(KRYLOV_DIMENSION):
        vector = vector - basis @ (vector * diagonal @ basis)
        if (norm := np.sqrt(vector**2 @ diagonal)) <= TOLERANCES.singular_information:
            break
        vector = vector / norm
        basis = np.column_stack([basis, vector])
        pair = [op.matvec(vector / scales) / scales + penalty * vector for op in operators]
        products.append(pair)
        vector = subspace.project_step(subspace.project_gradient(pair[0] - pair[1]) / diagonal)
    hessian, information = np.reshape(products, (-1, 2, len(scales))).swapaxes(0, 1) @ basis
    return Curvatures(basis, hessian, information)


class StartScreen(NamedTuple):
    """Finds candidate starts on paths in the coordinates z of `objective`."""

    objective: Objective
    feature_scales: Floats
    """(d,): the magnitude of each feature, in nats."""
    radius: float | None
    """Points with a larger |theta| are projected onto this sphere."""

    def find_lower_multiples(self, z: Floats, value: float) -> list[Floats]:
        """Return the lowest of a few multiples of the (n,) minimum z, if it is below `value`."""
        points = [self._project_point(multiple * z) for multiple in MULTIPLES]
        values = [self._compute_value(point) for point in points]
        tolerance = TOLERANCES.equal_value * self.objective.decision_count
        return [points[np.argmin(values)]] if min(values) < value - tolerance else []

    def find_other_basins(self, z: Floats, direction: Floats | None) -> list[Floats]:
        """Return the other local minima along the line through 0 and z, and along `direction`.

        Parameters
        ----------
        z : (n,) array
            A local minimum of the objective.
        direction : (n,) array or None
            The direction of a second line through `z`.

        Returns
        -------
        list of (n,) arrays
        """
        distances = np.concatenate([-DISTANCES[::-1], DISTANCES])
        unit = self._normalize_direction(z)
        lines = [sorted([z, *np.outer(distances, unit)], key=lambda point: point @ unit)]
        if direction is not None and len(z) > 1:
            points = z + np.outer(distances, self._normalize_direction(direction))
            lines.append([*points[: len(DISTANCES)], z, *points[len(DISTANCES) :]])
        return [point for line in lines for point in self._find_minima(line) if point is not z]

    def find_starts_on_circles(self, z: Floats) -> list[Floats]:
        """Return the local minima on circles around 0, in a plane through the (n,) minimum z.

        Far from 0 the loss is nearly piecewise linear, so a basin is a narrow cone that a line
        through 0 misses and a circle crosses. In one dimension, two rays take as many points.
        """
        first = self._normalize_direction(z)
        if len(z) == 1:
            distances = np.geomspace(DISTANCES[0], CIRCLE_DISTANCES[-1], CIRCLE_POINT_COUNT)
            rays = (list(np.outer(sign * distances, first)) for sign in (1, -1))
            return [point for ray in rays for point in self._find_minima(ray)]
        first = first / np.linalg.norm(first)
        second = np.random.default_rng(0).normal(size=len(z))
        second -= first * (first @ second)
        second /= np.linalg.norm(second)
        angles = 2 * np.pi * np.arange(CIRCLE_POINT_COUNT) / CIRCLE_POINT_COUNT
        directions = np.outer(np.cos(angles), first) + np.outer(np.sin(angles), second)
        circle = np.array([self._normalize_direction(direction) for direction in directions])
        return [
            point
            for distance in CIRCLE_DISTANCES
            for point in self._find_minima(list(distance * circle), is_closed=True)
        ]

    def _normalize_direction(self, direction: Floats) -> Floats:
        """Return the multiple of `direction`, or of ones if it is 0, at a distance of one nat."""
        if not direction.any():
            direction = np.ones(len(direction))
        return direction / np.abs(self.objective.to_theta @ direction * self.feature_scales).max()

    def _project_point(self, z: Floats) -> Floats:
        norm = np.linalg.norm(self.objective.to_theta @ z)
        if self.radius is None or norm <= self.radius * (1 + 1e-9):
            return z
        return z * (self.radius / norm)

    def _find_minima(self, path: list[Floats], *, is_closed: bool = False) -> list[Floats]:
        """Return the lowest few of the points that are lower than their neighbors on `path`."""
        points = [self._project_point(point) for point in path]
        values = np.array([self._compute_value(point) for point in points])
        ends = (values[-1], values[0]) if is_closed else (np.inf, np.inf)
        previous, following = np.append(ends[0], values[:-1]), np.append(values[1:], ends[1])
        tolerance = TOLERANCES.equal_value * self.objective.decision_count
        indices = np.flatnonzero(values < np.minimum(previous - tolerance, following + tolerance))
        return [points[i] for i in sorted(indices, key=values.__getitem__)[:MAX_STARTS_PER_PATH]]

    def _compute_value(self, z: Floats) -> float:
        try:
            with np.errstate(all="ignore"):
                return self.objective.evaluate(z).value
        except FitError:  # the model cannot be solved at this theta
            return np.inf
