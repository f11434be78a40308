"""Finite-sample bounds for norm-constrained Min-Max, with constants (Appendix C of the paper).

With L = log(2 / delta), n episodes and lambda the smallest eigenvalue of H*,

    epsilon = 4 d* L / n + 32 B_phi^2 L^2 / (lambda n^2)
    excess KL <= epsilon / (temperature * c)

where c = chi(-2 B_Aphi radius / temperature) in Theorem C.1, and chi(-1) in Theorem 4.3.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastirl.analysis.sample_size import compute_significance_level
from fastirl.base.behavior import apply_observed_start
from fastirl.base.model import Model
from fastirl.base.solution import TrainedModel
from fastirl.theory.concordance import advantage_bound, chi, feature_bound
from fastirl.theory.context import PolicyLike, TheoryContext
from fastirl.theory.curvature import effective_dimension
from fastirl.utils.arrays import validate_number

_LOCAL_CURVATURE_FACTOR = chi(-1.0)


class ErrorBounds(NamedTuple):
    """Upper bounds on the error of the estimate relative to theta*."""

    excess_kl: float
    hessian_norm_squared: float
    symmetric_kl: float


@dataclass(frozen=True)
class FiniteSampleBounds:
    """Theorems C.1 and 4.3 for one model, expert, sample size and confidence."""

    episodes: float
    confidence: float
    radius: float
    temperature: float
    effective_dimension: float
    least_curvature: float
    feature_bound: float
    advantage_bound: float
    is_estimate: bool
    """Whether a fit replaced the unknown expert, in which case the bounds are only estimates."""

    def at(self, episodes: float) -> FiniteSampleBounds:
        """Return the bounds for another sample size.

        Parameters
        ----------
        episodes : float

        Returns
        -------
        FiniteSampleBounds
        """
        return replace(
            self, episodes=validate_number(episodes, "episodes", minimum=0, exclusive=True)
        )

    @property
    def deviation(self) -> float:
        """The bound on |sample mean - mean| of the feature totals, in H*^-1 (Prop. C.2)."""
        norm_bound = 2 * self.feature_bound / math.sqrt(self.least_curvature)
        return mean_deviation(self.effective_dimension, norm_bound, self.episodes, self.confidence)

    @property
    def epsilon(self) -> float:
        """The bound on the square of `deviation` that both theorems use."""
        ratio = _compute_log_confidence_term(self.confidence) / self.episodes
        return ratio * (
            4 * self.effective_dimension + 32 * self.feature_bound**2 * ratio / self.least_curvature
        )

    @property
    def any_size(self) -> ErrorBounds:
        """Theorem C.1, which holds for any number of episodes."""
        return self._compute_error_bounds(
            chi(-2 * self.advantage_bound * self.radius / self.temperature)
        )

    @property
    def fast(self) -> ErrorBounds:
        """The formulas of Theorem 4.3, which are bounds only once `burned_in`."""
        return self._compute_error_bounds(_LOCAL_CURVATURE_FACTOR)

    @property
    def burn_in(self) -> float:
        """The number of episodes from which Theorem 4.3 holds."""
        concordance = self.advantage_bound / (_LOCAL_CURVATURE_FACTOR * self.temperature)
        larger = max(concordance * self.effective_dimension, self.feature_bound)
        log_term = _compute_log_confidence_term(self.confidence)
        return 8 * concordance * larger * log_term / self.least_curvature

    @property
    def burned_in(self) -> bool:
        """Whether `episodes` is at least `burn_in`."""
        return self.episodes >= self.burn_in

    @property
    def excess_kl(self) -> float:
        """The tightest bound that holds at this sample size, in nats per episode."""
        return min(self.any_size.excess_kl, self.fast.excess_kl if self.burned_in else math.inf)

    def __str__(self) -> str:
        kind = "Estimates, with a fit in place of the expert," if self.is_estimate else "Bounds"
        validity = "holds from" if self.burned_in else "does not hold yet: it needs"
        return (
            f"{kind} for Min-Max with radius={self.radius:g}, from {self.episodes:,.10g} "
            f"episodes, with probability {self.confidence:g}\n"
            f"Theorem C.1: excess KL at most {self.any_size.excess_kl:.3g}\n"
            f"Theorem 4.3: excess KL at most {self.fast.excess_kl:.3g}, which {validity} "
            f"{self.burn_in:.3g} episodes"
        )

    def _compute_error_bounds(self, curvature_factor: float) -> ErrorBounds:
        divergence = self.epsilon / (curvature_factor * self.temperature)
        return ErrorBounds(divergence, self.epsilon / curvature_factor**2, divergence)


def finite_sample_bounds(
    model: Model, expert: PolicyLike, *, episodes: float, radius: float, confidence: float = 0.95
) -> FiniteSampleBounds:
    """Return Theorems C.1 and 4.3 for a norm-constrained Min-Max fit.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.
    expert : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A). The theorems need the true
        expert; with a fit or a clone, the result has `is_estimate` set.
    episodes : float
        The number of complete, independent episodes.
    radius : float
        The constraint |theta| <= radius.
    confidence : float
        The probability 1 - delta with which the bounds hold.

    Returns
    -------
    FiniteSampleBounds
        Its `excess_kl` is the tightest valid bound, in nats per episode.
    """
    _compute_log_confidence_term(confidence)
    episodes = validate_number(episodes, "episodes", minimum=0, exclusive=True)
    radius = validate_number(radius, "radius", minimum=0, exclusive=True)
    model = apply_observed_start(model, expert)
    TheoryContext(model, "finite_sample_bounds").check_finite_undiscounted()
    dimension = effective_dimension(model, expert, radius=radius)
    return FiniteSampleBounds(
        episodes=episodes,
        confidence=confidence,
        radius=radius,
        temperature=model.tags.temperature,
        effective_dimension=dimension.total,
        least_curvature=dimension.least_curvature,
        feature_bound=feature_bound(model),
        advantage_bound=advantage_bound(model),
        is_estimate=isinstance(expert, TrainedModel),
    )


def mean_deviation(variance: float, bound: float, count: float, confidence: float = 0.95) -> float:
    """Bound the norm of a mean of independent centered vectors X (Lemma C.3).

    Parameters
    ----------
    variance : float
        An upper bound on E |X|^2.
    bound : float
        An upper bound on |X|.
    count : float
        The number of vectors.
    confidence : float
        The probability 1 - delta with which the result holds.

    Returns
    -------
    float
        In the units of X.
    """
    log_term = _compute_log_confidence_term(confidence)
    ratio = log_term / validate_number(count, "count", minimum=0, exclusive=True)
    variance_term = math.sqrt(2 * validate_number(variance, "variance", minimum=0) * ratio)
    return variance_term + 2 * validate_number(bound, "bound", minimum=0) * ratio


def _compute_log_confidence_term(confidence: float) -> float:
    """Return log(2 / delta), where delta = 1 - confidence."""
    return math.log(2 / compute_significance_level(confidence))
