"""Least-squares estimates of time-invariant linear dynamics, and their sampling error.

The next state is F (z - origin) plus noise with the covariance R R', where z = (x, 1, u). Errors
are expressed as a whitened perturbation (X, E) of shape (n, p + n):

    F -> F + R X W,    R -> R (I + E / 2),

where W whitens z - origin. Among transitions of total weight N, one with the whitened regressor q
and the whitened residual e contributes X = e q' / N and E = (e e' - mean of e e') / N.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups, expand_groups
from fastirl.data.hashing import hash_episodes
from fastirl.data.vectors import validate_vectors
from fastirl.models.linear_quadratic.system import compute_psd_factor
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError

# Regressors are collinear if their correlation matrix has an eigenvalue below this.
_MIN_EIGENVALUE = 1e-12
_REMEDY = "or give known A and B to LinearQuadratic"


class Transitions(NamedTuple):
    """The M decisions whose next state is observed."""

    decision_indices: Ints
    pairs: Floats
    """(M, p): z."""
    next_states: Floats
    """(M, n)"""
    weights: Floats

    @classmethod
    def from_episodes(cls, episodes: Episodes) -> Self:
        """Return the transitions of `episodes`, including those to a final state."""
        states, actions = (
            validate_vectors(sequences, None, kind)
            for sequences, kind in (
                (episodes.state_sequences, "state"),
                (episodes.action_sequences, "action"),
            )
        )
        lengths, offsets = episodes.lengths, episodes.state_sequences.offsets
        rows = np.arange(len(actions)) + (offsets - episodes.action_sequences.offsets)[:-1].repeat(
            lengths
        )
        (indices,) = np.nonzero(rows + 1 < offsets[1:].repeat(lengths))
        pairs = np.column_stack([states[rows[indices]], np.ones(len(indices)), actions[indices]])
        weights = episodes.weights.repeat(lengths)[indices]
        return cls(indices, pairs, states[rows[indices] + 1], weights)


@dataclass(frozen=True, eq=False)
class DynamicsEstimate:
    """The weighted regression of the next state on the state and the control in `episodes`."""

    episodes: Episodes
    origin: Floats
    """(p,): the mean of z, with 0 for the constant."""
    whitening: Floats
    """(p, p): W."""
    coefficients: Floats
    """(n, p): F."""
    noise_factor: Floats
    """(n, n): R, with a zero column for each direction without noise."""

    @classmethod
    def from_episodes(cls, episodes: Episodes) -> Self:
        """Return the estimate, or raise `InputError` if `episodes` do not determine it."""
        _, pairs, next_states, weights = Transitions.from_episodes(episodes)
        state_count, size = next_states.shape[1], pairs.shape[1]
        if (count := np.count_nonzero(weights)) <= size:
            raise InputError(
                f"The demonstrations have {count} transitions, and estimating the dynamics needs "
                f"more than {size}. Give more steps, {_REMEDY}."
            )
        probabilities = weights / weights.sum()
        # Subtracting one row first makes a constant column exactly 0.
        reference = pairs[weights.argmax()]
        origin = reference + probabilities @ (pairs - reference)
        origin[state_count] = 0.0
        pairs = pairs - origin
        whitening = _compute_whitening((pairs.T * probabilities) @ pairs, state_count)
        regressors, targets = pairs @ whitening.T, next_states - origin[:state_count]
        weighted = regressors.T * probabilities
        slopes = np.linalg.solve(weighted @ regressors, weighted @ targets)
        residuals = targets - regressors @ slopes
        coefficients = slopes.T @ whitening
        coefficients[:, state_count] += origin[:state_count]
        noise_factor = compute_psd_factor((residuals.T * probabilities) @ residuals)
        return cls(episodes, origin, whitening, coefficients, noise_factor)

    def compute_model_arguments(self, perturbation: Floats | None = None) -> dict[str, Floats]:
        """Return `A`, `B`, `drift` and `noise`, after any `perturbation`, (n * (p + n),)."""
        coefficients, factor = self.coefficients, self.noise_factor
        n, size = coefficients.shape
        if perturbation is not None:
            change = factor @ perturbation.reshape(n, size + n)
            coefficients = coefficients + change[:, :size] @ self.whitening
            factor = factor + change[:, size:] / 2
        return {
            "A": coefficients[:, :n],
            "B": coefficients[:, n + 1 :],
            "drift": coefficients[:, n] - coefficients @ self.origin,
            "noise": factor @ factor.T,
        }

    def has_same_sequences(self, episodes: Episodes) -> bool:
        """Return whether `episodes` are this sample, in any order and with any weights."""
        sample = self.episodes
        if (
            episodes.state_sequences is sample.state_sequences
            and episodes.action_sequences is sample.action_sequences
        ):
            return True
        return len(episodes) == len(sample) and np.array_equal(
            np.sort(hash_episodes(episodes)), np.sort(hash_episodes(sample))
        )

    def is_same_sample(self, episodes: Episodes) -> bool:
        """Return whether `episodes` are this sample, in any order and with proportional weights."""
        if episodes is self.episodes:
            return True
        if not self.has_same_sequences(episodes):
            return False
        first, second = (
            sample.weights[np.lexsort((sample.weights, hash_episodes(sample)))]
            / sample.weights.sum()
            for sample in (episodes, self.episodes)
        )
        return np.allclose(first, second, rtol=1e-9, atol=0)

    @cached_property
    def residual_whitening(self) -> Floats:
        """(n, n): a generalized inverse of R that does not depend on the units of the states."""
        scales = np.linalg.norm(self.noise_factor, axis=1)
        scales[scales == 0] = 1.0
        return np.linalg.pinv(self.noise_factor / scales[:, None]) / scales


class TransitionInfluence:
    """The contribution of each transition in an estimate's sample, `episodes`, to (X, E)."""

    def __init__(self, estimate: DynamicsEstimate, episodes: Episodes) -> None:
        indices, pairs, next_states, weights = Transitions.from_episodes(episodes)
        pairs, decision_count = pairs - estimate.origin, len(episodes.action_sequences.entries)
        residuals = (next_states - pairs @ estimate.coefficients.T) @ estimate.residual_whitening.T
        factors = np.hstack([pairs @ estimate.whitening.T, residuals]) / weights.sum()
        self._residuals, self._factors = residuals, factors
        self._mean = (residuals.T * weights) @ factors / weights.sum()
        self._indices, self._decision_count = indices, decision_count
        self._offsets = episodes.action_sequences.offsets

    def project_perturbations(self, jacobian: Floats) -> Floats:
        """Return each decision's effect, (N, d), on a function with (n, p + n, d) `jacobian`."""
        effects = -np.tensordot(self._mean, jacobian, 2)
        for residuals, block in zip(self._residuals.T, jacobian, strict=True):
            effects = effects + residuals[:, None] * (self._factors @ block)
        return self._scatter_rows(effects)

    def sum_perturbations(self, groups: Groups) -> Floats:
        """Return each group's perturbation, (G, n * (p + n))."""
        blocks = (
            self._scatter_rows(residuals[:, None] * self._factors - mean)
            for residuals, mean in zip(self._residuals.T, self._mean, strict=True)
        )
        segments = expand_groups(groups, self._offsets)
        return np.hstack([sum_segments(block, *segments) for block in blocks])

    def _scatter_rows(self, transition_rows: Floats) -> Floats:
        """Return one row per decision, which is 0 if its next state is not observed."""
        rows = np.zeros((self._decision_count, transition_rows.shape[1]))
        rows[self._indices] = transition_rows
        return rows


def _compute_whitening(moments: Floats, state_count: int) -> Floats:
    """Return W with W moments W' = I, or raise `InputError` if the regressors are collinear."""
    scales = np.sqrt(moments.diagonal())
    scales = np.where(scales > 0, scales, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(moments / np.outer(scales, scales))
    if eigenvalues[0] < _MIN_EIGENVALUE:
        coordinates = [
            f"state[{index}]" if index < state_count else f"action[{index - state_count - 1}]"
            for index in np.flatnonzero(np.abs(eigenvectors[:, 0]) > 1e-4)
        ]
        cause = "is constant" if len(coordinates) == 1 else "are collinear"
        raise InputError(
            f"In the demonstrations, {', '.join(coordinates)} {cause}, so A and B are not "
            f"identified. Omit a redundant coordinate, {_REMEDY}."
        )
    # The symmetric root is continuous in the data, unlike the eigenvectors.
    return (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T / scales
