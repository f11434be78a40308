"""The probability of trips that are observed in part: with gaps, or as nodes across parallel links.

Whether a link is recorded is a Markov chain along the route, independent of the route itself. A
link is lost with probability a after one that was recorded, and b after one that was lost. With
turn probabilities P, consecutive sightings u and v then have the weight

    (1 - a) P(u, v) + a (1 - b) [P (I - b P)^-1 P](u, v),

and a trip's probability is the product of these weights and of its stop. "outages" estimates a and
b. "independent" sets a = b = p, which gives (1 - p) [P (I - p P)^-1](u, v).
"""

from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import expit

from fastirl.utils.arrays import Array, Floats, Ints, validate_option

_COEFFICIENT_NAMES = frozendict(independent=("gap:lost",), outages=("gap:start", "gap:continue"))


class GapModel(NamedTuple):
    """The mechanism by which links are lost. Its m coefficients are log-odds."""

    mechanism: str | None = None

    @classmethod
    def from_argument(cls, gaps: object) -> Self:
        """Validate the argument `gaps`."""
        return cls(None if gaps is None else validate_option(gaps, "gaps", (*_COEFFICIENT_NAMES,)))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the coefficients."""
        return _COEFFICIENT_NAMES[self.mechanism] if self.mechanism else ()

    def compute_rates(self, log_odds: Floats) -> Floats:
        """Return the probability of each kind of arc, (5,)."""
        first, last = log_odds[[0, -1]] if self.mechanism else (-np.inf, -np.inf)
        return expit([-first, first, -last, last, np.inf])

    def compute_scores(self, log_odds: Floats) -> Floats:
        """Return the gradient of each kind of arc's log-probability, (5, m)."""
        rates, scores = self.compute_rates(log_odds), np.zeros((5, len(log_odds)))
        scores[:2, :1], scores[2:4, -1:] = [[-rates[1]], [rates[0]]], [[-rates[3]], [rates[2]]]
        return scores

    def compute_initial_log_odds(self, gap_fraction: float) -> Floats:
        """Return a start, (m,), given the fraction of sightings that follow a visible gap."""
        probabilities = np.array([np.clip(gap_fraction, 0.001, 0.9), 0.5])[: len(self.names)]
        return np.log(probabilities / (1 - probabilities))

    def format_note(self, log_odds: Floats) -> str:
        """Return the assumed mechanism and its estimate, for the summary."""
        _, start, end, *_ = self.compute_rates(log_odds)
        if start < 1e-7:
            return "Gaps: the trips show none, so `gaps` can be omitted."
        if self.mechanism == "independent":
            process = f"each link is lost independently, with probability {start:.3g}"
        else:
            process = (
                f"an outage starts at a link with probability {start:.3g}, and loses "
                f"{1 / end:.3g} links on average"
            )
        return (
            f"Gaps: {process}. This is assumed not to depend on the route. "
            "A coefficient gap:... is the log-odds of a loss, not a utility."
        )


class Sightings(NamedTuple):
    """What was recorded of some trips: one symbol for each of their decisions."""

    symbols: Array
    """Link indices or, if `by_node`, the index of the node at the end of each link."""
    offsets: Ints
    by_node: bool
    is_first_given: bool
    """Whether a trip starts on its first link, which is then not a sighting."""
    is_last_certain: bool
    """If false, some trips end short of their destination, so that last links can be lost too."""
