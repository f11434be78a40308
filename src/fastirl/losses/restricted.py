"""A loss under linear equations on theta, such as fixed coefficients.

The equations are solved for some *dependent* coefficients. The restricted loss keeps all d entries
of theta, and ignores those: to the solver they are null coordinates, which it removes.
"""

from dataclasses import dataclass, replace
from typing import Self, cast, override

import numpy as np
from scipy import sparse
from scipy.linalg import qr

from fastirl.base.loss import (
    AffineEvaluation,
    AffineLoss,
    CurvatureKind,
    CurvatureOperator,
    Evaluation,
    FeasibilityCut,
    Loss,
    LossInfo,
    RankAnalysis,
)
from fastirl.numerics.null_space import compute_null_space_and_factor, compute_orthogonal_complement
from fastirl.utils.arrays import Bools, Floats

# Relative to the reference information.
_SINGULAR_INFORMATION = 1e-8


@dataclass(frozen=True)
class Substitution:
    """The map theta -> origin + matrix @ theta, which replaces the dependent coefficients."""

    origin: Floats
    matrix: Floats
    """(d, d), sparse: the identity in the other rows, and 0 in the dependent columns."""
    is_dependent: Bools

    @classmethod
    def from_equations(cls, rows: Floats, values: Floats) -> Self:
        """Solve the k independent equations `rows @ theta = values`."""
        count, dimension = rows.shape
        pivots = qr(rows, mode="r", pivoting=True)[1][:count]
        is_dependent = np.isin(np.arange(dimension), pivots)
        solution = np.linalg.solve(rows[:, pivots], np.column_stack([rows, values]))
        selector = sparse.eye_array(dimension, format="csc")[:, pivots]
        matrix = sparse.diags_array(1.0 * ~is_dependent) - selector @ sparse.csr_array(
            solution[:, :-1] * ~is_dependent
        )
        return cls(selector @ solution[:, -1], cast(Floats, matrix.tocsr()), is_dependent)

    def apply(self, theta: Floats) -> Floats:
        return self.origin + self.matrix @ theta


@dataclass(frozen=True)
class RestrictedLoss(AffineLoss):
    """The function theta -> base_loss(substitution.apply(theta))."""

    is_dependent: Bools

    @classmethod
    def from_substitution(cls, loss: Loss, substitution: Substitution) -> Self:
        origin = substitution.origin
        return cls(loss, origin, substitution.matrix, 0 * origin, substitution.is_dependent)

    @property
    @override
    def info(self) -> LossInfo:
        return self.base_loss.info

    @override
    def evaluate(self, theta: Floats) -> Evaluation:
        base = self.base_loss.evaluate(self.origin + self.basis @ theta)
        return _RestrictedEvaluation(self, theta, base)

    @override
    def compute_initial_theta(self) -> Floats:
        return self.base_loss.compute_initial_theta() * ~self.is_dependent

    @override
    def propose_starts(self, loss_value: float) -> list[Floats]:
        return [theta * ~self.is_dependent for theta in self.base_loss.propose_starts(loss_value)]

    @override
    def analyze_rank(self) -> RankAnalysis:
        base = self.base_loss.analyze_rank()
        null_space, factor = self._restrict_factor(
            base.information_factor * ~base.is_null_coordinate
        )
        structural = null_space
        if base.structural_null_space.shape != base.null_space.shape:
            rows = compute_orthogonal_complement(base.structural_null_space).T
            structural = self._restrict_factor(rows)[0]
        return replace(
            base,
            null_space=null_space,
            structural_null_space=structural,
            information_factor=factor,
            local_nullity=base.local_nullity and self._count_local_null_directions(base, factor),
        )

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        cut = super().find_feasibility_cut(theta)
        message = (
            f"with the `fixed` values, a cycle through {cut.location} always has non-negative mean "
            "reward plus entropy. Change those values."
        )
        return cut._replace(message=cut.message or message)

    @override
    def get_feature_scales(self) -> Floats:
        return self.base_loss.get_feature_scales()

    @override
    def get_baseline_curvature(self, seed: int) -> CurvatureOperator:
        return _restrict_operator(self.base_loss.get_baseline_curvature(seed), self.basis)

    def _restrict_factor(self, factor: Floats) -> tuple[Floats, Floats]:
        """Return the null space of `factor @ basis`, and a factor of full row rank."""
        rows, magnitudes = factor @ self.basis, np.linalg.norm(factor, axis=0) @ abs(self.basis)
        return compute_null_space_and_factor(
            rows.T @ rows, magnitudes, lambda basis: (rows @ basis).T @ (rows @ basis)
        )

    def _count_local_null_directions(self, base: RankAnalysis, factor: Floats) -> int:
        """Return how many local null directions of `base` the equations leave."""
        evaluation = self.evaluate(self.compute_initial_theta())
        if evaluation.value == np.inf:
            return max(base.local_nullity - int(self.is_dependent.sum()), 0)
        whitening = np.linalg.pinv(factor)
        eigenvalues = np.linalg.eigvalsh(whitening.T @ evaluation.information @ whitening)
        return min(base.local_nullity, int((eigenvalues < _SINGULAR_INFORMATION).sum()))


class _RestrictedEvaluation(AffineEvaluation):
    @override
    def get_curvature_operator(self, kind: CurvatureKind) -> CurvatureOperator:
        return _restrict_operator(self._base.get_curvature_operator(kind), self._basis)


def _restrict_operator(operator: CurvatureOperator, basis: Floats) -> CurvatureOperator:
    matvec, diagonal, partial_matvec = operator
    return CurvatureOperator(
        lambda vector: matvec(basis @ vector) @ basis,
        diagonal @ basis**2,
        partial_matvec and (lambda vector: partial_matvec(basis @ vector) @ basis),
    )
