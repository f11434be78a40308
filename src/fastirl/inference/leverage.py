"""The one-step jackknife correction of each unit's score for its leverage.

For the total information I, a unit with score s and information I_g has the corrected score

    I (I - I_g)^-1 s = s + (I_g I^-1) s + (I_g I^-1)^2 s + ...

Its leverage is the trace of I_g I^-1. The series is summed for low-leverage units, and the linear
system is solved for the others.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from fastirl.base.loss import LEVERAGE_SERIES_TOLERANCE, MAX_LOW_LEVERAGE
from fastirl.utils.arrays import Floats

# A unit with more leverage than this along a direction is the only one that determines it.
_MAX_LEVERAGE = 0.999
# From this many coefficients, a long series costs less than a factorization.
_MIN_PARAMETERS_FOR_LONG_SERIES = 64
_MAX_LONG_SERIES_LEVERAGE = 0.9


@dataclass(frozen=True, eq=False)
class LeverageCorrection:
    """The total information I, (d, d), restricted to a tangent space of k dimensions."""

    whitening_matrix: Floats
    """(d, k): W, where W' I W is the identity."""
    information_factor: Floats
    """(d, k): R, where I = R R'."""
    constrained_basis: Floats
    """(d, d - k): spans the remaining directions."""

    @cached_property
    def inverse_information(self) -> Floats:
        """(d, d): the inverse of I in the tangent space."""
        return self.whitening_matrix @ self.whitening_matrix.T

    def correct_scores(self, scores: Floats, information: Floats) -> tuple[Floats, Floats]:
        """Correct the scores, (G, d), of units whose `information` is (G, d, d).

        Returns
        -------
        corrected_scores : (G, d) array
        model_rows : (m, d) array
            A unit that alone determines a direction always has score 0 along it, so the sandwich
            would give no variance. The outer products of these rows are the model-based variance.
        """
        leverages = np.einsum("gij,ij->g", information, self.inverse_information)
        is_small = len(self.information_factor) < _MIN_PARAMETERS_FOR_LONG_SERIES
        is_low = leverages < (MAX_LOW_LEVERAGE if is_small else _MAX_LONG_SERIES_LEVERAGE)
        corrected, term, model_rows = scores.copy(), scores * is_low[:, None], [scores[:0]]
        # The leverage bounds the ratio of the series; with many coefficients, very loosely.
        ratio, step = leverages[is_low].max(initial=1e-9), term @ self.inverse_information
        # Along a direction of almost no curvature, rounding can make the squared norms negative.
        tolerance = (LEVERAGE_SERIES_TOLERANCE * (1 - ratio) / ratio) ** 2 * np.vdot(term, step)
        for _ in range(int(np.log(LEVERAGE_SERIES_TOLERANCE * (1 - ratio)) / np.log(ratio))):
            term = _multiply_batched(information, step)
            corrected += term
            step = term @ self.inverse_information
            if abs(np.vdot(term, step)) <= tolerance:
                break
        for unit in np.flatnonzero(~is_low):
            corrected[unit], rows = self._correct_high_leverage_score(
                scores[unit], information[unit], leverages[unit]
            )
            model_rows.append(rows)
        return corrected, np.vstack(model_rows)

    def find_min_variance_ratio(self, variance: Floats) -> tuple[float, Floats]:
        """Return the minimum ratio of a (d, d) variance to I, and its direction, (d,)."""
        ratios, axes = self._compute_relative_spectrum(variance)
        return (ratios[0], self.whitening_matrix @ axes[:, 0]) if len(ratios) else (1.0, ratios)

    def apply_variance_floor(self, variance: Floats, floor: Floats) -> Floats:
        """Raise a (d, d) variance to `floor`, (d, d), along the axes where it is smaller."""
        deficits, axes = self._compute_relative_spectrum(floor - variance)
        is_below = deficits > 0
        factor = self.information_factor @ (axes[:, is_below] * np.sqrt(deficits[is_below]))
        return variance + factor @ factor.T

    def _compute_relative_spectrum(self, matrix: Floats) -> tuple[Floats, Floats]:
        """Return the eigenvalues and eigenvectors of W' matrix W."""
        return np.linalg.eigh(self.whitening_matrix.T @ matrix @ self.whitening_matrix)

    @cached_property
    def _regularized_information(self) -> Floats:
        return (
            self.information_factor @ self.information_factor.T
            + 1e6 * self.constrained_basis @ self.constrained_basis.T
        )

    def _correct_high_leverage_score(
        self, score: Floats, information: Floats, leverage: float
    ) -> tuple[Floats, Floats]:
        """Return the results of `correct_scores` for one unit."""
        potrf, posv = lapack.get_lapack_funcs(("potrf", "posv"))
        total = self._regularized_information
        # Two Cholesky factorizations cost far less than the eigenvectors, which few units need.
        if (
            leverage < _MAX_LEVERAGE
            or not potrf((_MAX_LEVERAGE * total - information).T, overwrite_a=True)[1]
        ):
            _, step, error_code = posv((total - information).T, score, overwrite_a=True)
            if not error_code:
                return score + information @ step, information[:0]
        leverages, axes = self._compute_relative_spectrum(information)
        is_sole_source, factor = leverages > _MAX_LEVERAGE, self.information_factor @ axes
        divisors = np.where(is_sole_source, 1.0, 1 - leverages)
        return factor @ (score @ self.whitening_matrix @ axes / divisors), factor.T[is_sole_source]


def _multiply_batched(matrices: Floats, vectors: Floats) -> Floats:
    """Return the product of each of G matrices with its own vector."""
    if vectors.shape[1] < 16:  # the overhead of one BLAS call per matrix would dominate
        return np.einsum("gij,gj->gi", matrices, vectors)
    return (matrices @ vectors[..., None])[..., 0]
