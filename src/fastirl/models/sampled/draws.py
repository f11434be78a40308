"""Draws grouped by start, and their distribution under exponential tilting.

Draw i of a start has feature totals F_i, in nats, and an importance weight w_i. Self-normalized
importance sampling gives the soft value and the probability of each draw:

    V = log(mean(w_i * exp(theta @ F_i)))        p_i proportional to w_i * exp(theta @ F_i)

The gradient and the Hessian of V are the mean and the covariance of F under p. The Monte Carlo
error of the gradient comes from the delete-one jackknife, with a Pareto extrapolation of the
largest weights (Hill's estimator).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from fastirl.base.loss import RankAnalysis
from fastirl.numerics import null_space
from fastirl.numerics.segments import compute_segment_grams, sum_segments
from fastirl.utils.arrays import Bools, Floats, Ints, compute_offsets
from fastirl.utils.memory import check_memory

# Rows are processed in blocks of about this many entries, which fit in the cache.
_BLOCK_SIZE = 1 << 16
# The cap on the estimated Pareto shape of the weights. At 1 their mean would be infinite.
_MAX_PARETO_SHAPE = 0.7


@dataclass(frozen=True)
class Draws:
    """M draws from G starts. Start g has the rows `offsets[g]:offsets[g + 1]`."""

    totals: Floats
    """(M, d): the feature totals in nats, minus their start's row of `centers`."""
    centers: Floats
    """(G, d): the mean feature totals of each start, in nats."""
    log_weights: Floats
    """(M,): log importance weights, minus the log of the start's number of draws."""
    offsets: Ints

    @cached_property
    def draw_counts(self) -> Ints:
        """(G,): the number of draws of each start."""
        return np.diff(self.offsets)

    @cached_property
    def start_indices(self) -> Ints:
        """(M,): the start of each draw."""
        return np.arange(len(self.draw_counts)).repeat(self.draw_counts)

    def select_starts(self, mask: Bools) -> Draws:
        """Return the draws of the starts in `mask`, (G,)."""
        if mask.all():
            return self
        rows = mask.repeat(self.draw_counts)
        offsets = compute_offsets(self.draw_counts[mask])
        return Draws(self.totals[rows], self.centers[mask], self.log_weights[rows], offsets)

    def change_basis(self, basis: Floats) -> Draws:
        """Return the draws with their features multiplied by `basis`, (d, k)."""
        return replace(self, totals=self.totals @ basis, centers=self.centers @ basis)

    def compute_tilted_distribution(self, theta: Floats) -> TiltedDistribution:
        """Return the distribution of the draws at `theta`, (d,)."""
        with np.errstate(over="ignore", invalid="ignore"):
            return TiltedDistribution(self, self.totals @ theta + self.log_weights)

    def build_uniform_distribution(self) -> TiltedDistribution:
        """Return the uniform distribution over each start's draws of positive weight."""
        return TiltedDistribution(self, np.where(self.log_weights > -np.inf, 0.0, -np.inf))

    def analyze_rank(self, start_weights: Floats) -> RankAnalysis:
        """Return the directions that are constant within each start; `start_weights` is (G,)."""

        def compute_gram(basis: Floats) -> Floats:
            return (
                self.change_basis(basis).build_uniform_distribution().sum_covariances(start_weights)
            )

        gram = self.build_uniform_distribution().sum_covariances(start_weights)
        # Centering leaves a rounding error proportional to the centers.
        magnitudes = np.sqrt(gram.diagonal() + 1e-8 * start_weights @ self.centers**2)
        null_basis, factor = null_space.compute_null_space_and_factor(
            gram, magnitudes, compute_gram
        )
        return RankAnalysis(null_basis, null_basis, factor)


class TiltedDistribution:
    """The softmax of `logits`, (M,), within each start.

    `probabilities` is (M,), and `values`, (G,), is the log-sum-exp of each start's logits.
    """

    def __init__(self, draws: Draws, logits: Floats) -> None:
        self.draws, self._logits, first_rows = draws, logits, draws.offsets[:-1]
        max_logits = np.maximum.reduceat(logits, first_rows)
        self.probabilities = np.exp(logits - max_logits.repeat(draws.draw_counts))
        sums = np.add.reduceat(self.probabilities, first_rows)
        self.probabilities /= sums.repeat(draws.draw_counts)
        self.values = max_logits + np.log(sums)

    @property
    def log_probabilities(self) -> Floats:
        """(M,): the log of `probabilities`, without underflow."""
        return self._logits - self.values.repeat(self.draws.draw_counts)

    @cached_property
    def means(self) -> Floats:
        """(G, d): each start's expected feature totals, minus its center."""
        return sum_segments(self.draws.totals, self.probabilities, self.draws.offsets)

    @cached_property
    def effective_sample_sizes(self) -> Floats:
        """(G,): Kish's effective sample size of each start."""
        return 1 / np.add.reduceat(self.probabilities**2, self.draws.offsets[:-1])

    def compute_harmonic_mean_ess(self, start_weights: Floats) -> float:
        """Return the harmonic mean of `effective_sample_sizes` under `start_weights`, (G,)."""
        return float(start_weights.sum() / (start_weights @ (1 / self.effective_sample_sizes)))

    @cached_property
    def covariances(self) -> Floats:
        """(G, d, d): the covariance of each start's feature totals."""
        start_count, feature_count = self.means.shape
        check_memory(
            8 * start_count * feature_count**2,
            "Robust errors for these starts",
            "Use errors='sandwich'.",
        )
        return compute_segment_grams(
            self._compute_scaled_deviations(slice(None), np.sqrt(self.probabilities)),
            self.draws.offsets,
        )

    def sum_covariances(self, start_weights: Floats) -> Floats:
        """Return the sum of `covariances`, (d, d), under `start_weights`, (G,)."""
        return self._sum_outer_products(
            np.sqrt(start_weights.repeat(self.draws.draw_counts) * self.probabilities)
        )

    def compute_monte_carlo_error(self, start_weights: Floats) -> Floats:
        """Return the mean squared error, (d, d), of `start_weights @ means`.

        It is the jackknife variance plus the squared jackknife and tail biases. A self-normalized
        estimate is biased, and its bias does not average out over starts.
        """
        # Deleting a draw shifts its start's mean by these odds times the draw's deviation.
        odds = self.probabilities / np.maximum(1 - self.probabilities, 1e-15)
        # A few large weights dominate this estimate, which is too low if larger ones were not
        # drawn. So inflate it by a Student's t quantile, with their number as degrees of freedom.
        fourth_moments = np.add.reduceat((self.probabilities**2) ** 2, self.draws.offsets[:-1])
        inflation = stdtrit(1 / (self.effective_sample_sizes**2 * fourth_moments), 0.975) / ndtri(
            0.975
        )
        influences = (start_weights * inflation).repeat(self.draws.draw_counts) * odds
        bias = (
            influences @ self.draws.totals
            - np.add.reduceat(influences, self.draws.offsets[:-1]) @ self.means
        )
        tail_bias = start_weights[:, None] * self._extrapolate_tail_bias()
        return self._sum_outer_products(influences) + np.outer(bias, bias) + tail_bias.T @ tail_bias

    def _extrapolate_tail_bias(self) -> Floats:
        """Return the shift of each start's mean, (G, d), from weights larger than any drawn.

        The probabilities above their own expectation are modeled as a Pareto tail, with Hill's
        estimate of its shape, and the tail is extrapolated. Below a shape of 0.5 the weights have
        a finite variance, and the jackknife suffices.
        """
        draws = self.draws
        first_rows = self.draws.offsets[:-1]
        threshold = 1 / self.effective_sample_sizes
        ratios = self.probabilities / threshold.repeat(draws.draw_counts)
        log_ratios = np.log(np.maximum(ratios, 1e-300))
        is_tail = (ratios > 1 + 1e-6).astype(float)
        tail_counts = np.maximum(np.add.reduceat(is_tail, first_rows), 1.0)
        hill_estimate = np.add.reduceat(is_tail * log_ratios, first_rows) / tail_counts
        pareto_shape = np.minimum(hill_estimate, _MAX_PARETO_SHAPE)
        log_max_ratio = np.minimum(
            pareto_shape * np.log(tail_counts),
            np.maximum.reduceat(log_ratios, first_rows) + pareto_shape,
        )
        # The jackknife includes the largest weight, but not the mean excess of a larger one.
        tail_mass = threshold * np.exp(log_max_ratio) * pareto_shape / (1 - pareto_shape)
        # Extrapolate the totals linearly in the log-probability, from the mean through the tail.
        mean_log_ratio = np.add.reduceat(self.probabilities * log_ratios, first_rows)
        extrapolation = (
            log_max_ratio + pareto_shape / (1 - pareto_shape) - mean_log_ratio
        ) / np.maximum(hill_estimate - mean_log_ratio, 1e-300)
        deviations = (
            sum_segments(draws.totals, is_tail, draws.offsets) / tail_counts[:, None] - self.means
        )
        return (
            np.where(hill_estimate > 0.5, extrapolation * tail_mass / (1 + tail_mass), 0.0)[:, None]
            * deviations
        )

    def _sum_outer_products(self, scales: Floats) -> Floats:
        """Return the Gram matrix, (d, d), of the deviations multiplied by `scales`, (M,)."""
        feature_count = self.means.shape[1]
        gram = np.zeros((feature_count, feature_count))
        block_rows = max(_BLOCK_SIZE // max(feature_count, 1), 256)
        for first in range(0, len(scales), block_rows):
            deviations = self._compute_scaled_deviations(slice(first, first + block_rows), scales)
            gram += deviations.T @ deviations
        return gram

    def _compute_scaled_deviations(self, rows: slice, scales: Floats) -> Floats:
        deviations = self.means.take(self.draws.start_indices[rows], axis=0)
        np.subtract(self.draws.totals[rows], deviations, out=deviations)
        deviations *= scales[rows, None]
        return deviations
