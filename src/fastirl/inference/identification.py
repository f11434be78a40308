"""The directions of theta that the data do not determine, and their description as text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fastirl.estimation.coordinates import compute_information_norms
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.identification import DEGENERATE_STATUSES
from fastirl.numerics import null_space
from fastirl.optimize.newton import Termination
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.formatting import truncate_list

# The accuracy of a zero-curvature direction, relative to its largest entry.
_DIRECTION_TOLERANCE = 1e-4
_MAX_LISTED_TERMS = 8


@dataclass(frozen=True)
class Identification:
    """The undetermined directions of d coefficients, by cause, as columns in theta's units."""

    names: tuple[str, ...]
    """The names of the coefficients."""
    structural_null_space: Floats
    """(d, i): directions that change no behavior."""
    sample_null_space: Floats
    """(d, j): directions that change behavior, but the probability of no observed decision."""
    divergent_directions: Floats
    """(d, k): directions along which the loss keeps decreasing, so the estimate is infinite."""

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Self:
        """Classify the null space and the zero-curvature directions of an estimate.

        Parameters
        ----------
        estimate : Estimate

        Returns
        -------
        Identification
        """
        analysis, optimum = estimate.rank_analysis, estimate.optimum
        scales = compute_information_norms(analysis)[:, None]
        structural, sample = analysis.structural_null_space, analysis.null_space[:, :0]
        if analysis.null_space.shape != structural.shape:
            coordinates = np.linalg.lstsq(analysis.null_space * scales, structural * scales)[0]
            sample = analysis.null_space @ null_space.compute_orthogonal_complement(
                coordinates * (np.abs(coordinates) > 1e-9)
            )
        if substitution := estimate.problem.substitution:  # fixed coefficients are determined
            structural, sample = (
                space[:, ~space[substitution.is_dependent].any(axis=0)]
                for space in (structural, sample)
            )
        zero_curvature = estimate.objective.to_theta @ optimum.zero_curvature_directions
        divergent = _reduce_to_echelon_form(zero_curvature * scales) / scales
        if estimate.status in ("converged", *DEGENERATE_STATUSES):
            sample, divergent = np.column_stack([sample, divergent]), divergent[:, :0]
        elif optimum.termination is Termination.CONVERGED:
            divergent = divergent * np.where((estimate.theta * scales.T**2) @ divergent < 0, -1, 1)
        return cls(estimate.problem.names, structural, sample, divergent)

    @property
    def rank(self) -> int:
        """The number of independent combinations that affect an observed decision."""
        nullity = self.structural_null_space.shape[1] + self.sample_null_space.shape[1]
        return len(self.names) - nullity

    @cached_property
    def null(self) -> Floats:
        """(d, d - rank): an orthonormal basis of the structural and sample null spaces."""
        return null_space.orthonormalize_columns(
            np.column_stack([self.structural_null_space, self.sample_null_space])
        )

    @cached_property
    def undetermined(self) -> Floats:
        """(d, i + j + k): the structural, sample and divergent directions, in that order."""
        return np.column_stack(
            [self.structural_null_space, self.sample_null_space, self.divergent_directions]
        )

    @cached_property
    def determined(self) -> Bools:
        """(d,): whether each coefficient is determined individually."""
        return np.count_nonzero(self.undetermined, axis=1) == 0

    @cached_property
    def combinations(self) -> Floats:
        """(m, d): the determined combinations of the coefficients that are not determined."""
        rows = null_space.compute_orthogonal_complement(self.undetermined).T
        rows = rows[~rows[:, self.determined].any(axis=1)]
        return np.array([row / row[np.flatnonzero(row)[0]] for row in rows]).reshape(rows.shape)

    def format_combination(self, weights: Floats) -> str:
        """Return a linear combination of the coefficients as a formula.

        Parameters
        ----------
        weights : (d,) array

        Returns
        -------
        str
            Such as `a - 2*b`.
        """
        terms = [
            ("- " if weights[j] < 0 else "+ ")
            + ("" if (magnitude := f"{abs(weights[j]):.4g}") == "1" else f"{magnitude}*")
            + self.names[j]
            for j in np.flatnonzero(weights)
        ]
        text = _join_terms(" ", terms)
        return text[2:] if text.startswith("+") else "-" + text[2:]

    def format_notes(self) -> list[str]:
        """Describe the null spaces.

        Returns
        -------
        list of str
            One sentence for each of the two that is not empty.
        """
        null_spaces = (
            (
                self.structural_null_space,
                "changes no behavior from these first states, so more data would not help",
            ),
            (
                self.sample_null_space,
                "changes no decision that was observed; data from other states would identify it",
            ),
        )
        return [
            f"Not identified: {self._format_directions(directions)} {consequence}."
            for directions, consequence in null_spaces
            if directions.size
        ]

    def format_affected_names(self, directions: Floats) -> str:
        """List the coefficients that have a non-zero entry in some direction.

        Parameters
        ----------
        directions : (d, k) array

        Returns
        -------
        str
            Their names, separated by commas.
        """
        return format_selected_names(self.names, directions.any(axis=1))

    def __str__(self) -> str:
        return "\n".join([f"Rank {self.rank} of {len(self.names)}.", *self.format_notes()])

    def _format_directions(self, directions: Floats) -> str:
        phrases = []
        for direction in directions.T:
            entries = direction[direction != 0]
            names = format_selected_names(self.names, direction)
            ratios = entries / np.abs(entries).min() * np.sign(entries[0])
            ratio_text = _join_terms(" : ", [f"{ratio:.4g}" for ratio in ratios])
            phrases.append(names if len(entries) == 1 else f"({names}) in the ratio {ratio_text}")
        return "moving " + _join_terms(", or ", phrases) + ("," if len(phrases) > 1 else "")


def find_determined_coefficients(estimate: Estimate) -> Bools:
    """Return `Identification.determined`, (d,); from the solver's subspace if that suffices."""
    result = estimate.solver_result
    problem = estimate.problem
    is_plain = not (result.is_diverging.any() or problem.penalty or problem.substitution)
    if result.subspace is not None and is_plain:
        return result.subspace.is_identified
    return Identification.from_estimate(estimate).determined


def format_selected_names(names: tuple[str, ...], mask: ArrayLike) -> str:
    """Return the first few `names` at which `mask`, (d,), is non-zero, separated by commas."""
    return _join_terms(", ", [names[j] for j in np.flatnonzero(mask)])


def _join_terms(separator: str, terms: list[str]) -> str:
    return separator.join(truncate_list(terms, _MAX_LISTED_TERMS))


def _reduce_to_echelon_form(directions: Floats) -> Floats:
    """Return the same span in echelon form, with entries below the tolerance set to 0."""
    if not directions.size:
        return directions
    echelon = null_space.compute_orthogonal_complement(
        null_space.compute_orthogonal_complement(directions)
    )
    is_significant = np.abs(echelon) > _DIRECTION_TOLERANCE * np.abs(echelon).max(axis=0)
    return np.where(is_significant, echelon, 0.0)
