"""`Fit.certificate`: a finite-sample bound on the excess KL, or the assumptions that fail.

`fastirl.inference.certificate` computes the bound.
"""

import math
import textwrap
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fastirl.analysis.sample_size import (
    ExcessKlDistribution,
    compute_pilot_size,
    compute_significance_level,
)
from fastirl.base.censoring import find_censored_episodes
from fastirl.base.finite_mdp import DecisionIndices, FiniteMdp, OutcomeCounts, Tabulation
from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations
from fastirl.inference.certificate import ConfidenceBox, compute_excess_kl_bounds
from fastirl.inference.finite_sample import is_multinomial_rejected
from fastirl.inference.fit_state import FitState
from fastirl.utils.arrays import validate_integer, validate_number
from fastirl.utils.exceptions import InputError

_ASSUMPTIONS = (
    "independent, complete episodes of one expert, who need not be in the model",
    "exactly known transitions and start",
    "features, temperature, confidence and seed that were chosen before seeing the data",
)


@dataclass(frozen=True, repr=False)
class Certificate:
    """A bound on the fit's KL from the expert, less the minimum over |theta| <= `radius`."""

    fit: FitState
    confidence: float
    """The probability with which the bound holds."""
    radius: float
    """The bound on the norm of the best theta."""
    bounds: dict[str, float] = field(default_factory=dict)
    """Each computed bound by name, in nats per episode. They hold simultaneously."""
    failures: tuple[str, ...] = ()
    """The assumptions that do not hold."""
    refuted: bool = False
    """Whether the episodes contradict the model's start or transitions."""

    @property
    def excess_kl(self) -> float:
        """The bound at this sample size, in nats per episode; infinite if there is none."""
        return min(self.bounds.values(), default=math.inf)

    @property
    def assumptions(self) -> tuple[str, ...]:
        """The conditions under which the bound holds."""
        return (
            *_ASSUMPTIONS,
            f"a comparison with the best theta of norm {self.radius:.4g} or less",
        )

    @property
    def asymptotic_estimate(self) -> float:
        """The asymptotic `confidence` quantile of the excess KL, which is no guarantee; or NaN."""
        return self._asymptotic_estimate_and_note[0]

    @cached_property
    def _asymptotic_estimate_and_note(self) -> tuple[float, str]:
        if self.refuted:
            return math.nan, "An asymptotic estimate would be invalid too. Correct the model."
        try:
            distribution = ExcessKlDistribution.from_fit(self.fit, self.confidence)
        except InputError as error:
            return math.nan, f"Nor is there an asymptotic estimate. {error}"
        reducible_kl = distribution.rate_constant / compute_pilot_size(self.fit)
        value = distribution.irreducible_kl + reducible_kl
        return value, (
            f"The asymptotic estimate, which is no guarantee, is an excess KL below {value:.3g} "
            f"with probability {self.confidence}{distribution.caveat}."
        )

    def __repr__(self) -> str:
        if self.failures:
            paragraphs = [
                f"No finite-sample bound can be given: {'; '.join(self.failures)}.",
                self._asymptotic_estimate_and_note[1],
            ]
        else:
            paragraphs = [
                f"With probability at least {self.confidence}, the excess KL is at most "
                f"{self.excess_kl:.3g} nats per episode. This is the gap to the best theta, and "
                "does not bound the KL of that theta.",
                f"It assumes {'; '.join(self.assumptions)}.",
            ]
        return "\n\n".join(textwrap.fill(text, 88, break_on_hyphens=False) for text in paragraphs)


def compute_certificate(
    fit: FitState, confidence: float, radius: float | None, seed: int
) -> Certificate:
    """Implement `Fit.certificate`."""
    compute_significance_level(confidence)  # validates `confidence`
    seed = validate_integer(seed, "seed", minimum=0)
    problem, theta = fit.estimate.problem, fit.estimate.theta
    model, data = fit.model, fit.demonstrations
    if problem.estimates_discount:
        raise InputError("A certificate needs a known discount. Fit without `estimate_discount`.")
    if radius is None:
        radius = problem.radius or 10 * float(np.linalg.norm(theta)) or 1.0
    radius = validate_number(radius, "radius", minimum=0, exclusive=True)
    if data.is_population:
        raise InputError(
            "A known policy gives population data, so there is nothing to certify. `compare` gives "
            "the fit's exact divergence from it, and `plan` the accuracy of a sample."
        )
    if (tabulation := model.get_capability(Tabulation)) is None:
        failure = model.tags.certificate_unsupported_reason or (
            f"it is for Tabular models, and this is a {type(model).__name__}"
        )
        return Certificate(fit, confidence, radius, failures=(failure,))
    mdp = tabulation.process()
    decisions = mdp.index_decisions(data)
    if failures := (*_find_model_violations(model), *_find_data_violations(data, mdp, decisions)):
        return Certificate(fit, confidence, radius, failures=failures)
    if failures := _find_rejected_distributions(mdp, decisions):
        return Certificate(fit, confidence, radius, failures=failures, refuted=True)
    box = ConfidenceBox(problem, mdp, decisions, confidence=confidence, seed=seed)
    bounds = compute_excess_kl_bounds(problem, theta, box, radius)
    return Certificate(fit, confidence, radius, bounds)


def _find_model_violations(model: Model) -> list[str]:
    checks = {
        "the model has no horizon, so returns are unbounded": model.tags.horizon is None,
        "the transitions are estimated, not known": model.tags.has_estimated_transitions,
        "the start is unknown (give the model a `start`)": not model.tags.has_start,
    }
    return [failure for failure, is_violated in checks.items() if is_violated]


def _find_data_violations(
    data: Demonstrations, mdp: FiniteMdp, decisions: DecisionIndices
) -> list[str]:
    failures = []
    if data.weight_type == "sampling":
        if not np.allclose(data.weights, 1.0, rtol=0, atol=1e-12):
            failures.append("the episodes have unequal sampling weights")
    elif (data.weights != 1).any():
        failures.append("the episodes are weighted (list each as often as it was observed)")
    if data.clusters is not None and len(np.unique(data.clusters)) < len(data):
        failures.append("episodes share clusters, so they are not independent")
    if mdp.horizon is not None:
        is_censored = find_censored_episodes(data, mdp, decisions)
        if is_censored.any():
            example = data.format_episode(int(is_censored.argmax()))
            failures.append(
                "episodes are censored, not observed from start to end "
                f"({is_censored.sum():,} of {len(data):,}, such as {example})"
            )
    return failures


def _find_rejected_distributions(mdp: FiniteMdp, decisions: DecisionIndices) -> tuple[str, ...]:
    """Test the observed first states and transitions against the model's probabilities."""
    states, counts = np.unique(decisions.initial_state, return_counts=True)
    start_counts = OutcomeCounts(np.zeros_like(states), counts, mdp.start[states])
    outcomes = {
        "the first states contradict the model's `start`": start_counts,
        "the next states contradict the model's transitions": mdp.count_transitions(decisions),
    }
    return tuple(failure for failure, counts in outcomes.items() if is_multinomial_rejected(counts))
