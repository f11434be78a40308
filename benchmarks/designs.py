"""The random designs of the `calibration` suite."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.random import Generator

from benchmarks.problem import Floats, Ints

EXPERT_TYPE_COUNT, MAX_EPISODE_COUNT = 16, 1000

type Family = Literal["tabular", "linear-quadratic", "road network", "continuous", "sampled"]
FAMILIES: tuple[Family, ...] = (
    *("tabular",) * 8,
    *("linear-quadratic", "road network", "sampled") * 2,
    "continuous",
)
EXPERTS = ("inside the model", "inside the model", "omitted reward term", "varies by cluster")


@dataclass(frozen=True)
class Design:
    """The settings of one simulation study."""

    family: Family
    size: int
    """The number of tabular states. The other families derive their dimensions from it."""
    parameter_count: int
    horizon: int | None
    step_count: int
    """The length of an episode that is not censored."""
    discount: float
    temperature: float
    observations_per_pair: float | None
    """None if the transitions are known."""
    cluster_count: int
    episodes_per_cluster: int
    """The minimum. It is raised to reach the required number of decisions."""
    is_censored: bool
    weight_type: str | None
    expert: str

    @classmethod
    def draw_random(cls, rng: Generator) -> Self:
        family, step_count = _choose_item(rng, FAMILIES), int(rng.integers(3, 16))
        has_steps, is_continuous = family not in ("road network", "sampled"), family == "continuous"
        has_horizon = is_continuous or (has_steps and rng.random() < 0.5)
        is_undiscounted = is_continuous or not has_steps or (has_horizon and rng.random() < 0.5)
        is_estimated = family == "tabular" and rng.random() < 0.5
        cluster_count = round(sample_log_uniform(rng, 1.5, 500))
        max_cluster_size = min(20, MAX_EPISODE_COUNT / cluster_count)
        return cls(
            family=family,
            size=round(sample_log_uniform(rng, 4, 30)),
            parameter_count=int(rng.integers(2, 6)),
            horizon=step_count if has_horizon else None,
            step_count=1 if family == "sampled" else step_count,
            discount=1.0 if is_undiscounted else 1 - sample_log_uniform(rng, 0.01, 0.5),
            temperature=sample_log_uniform(rng, 0.03, 3),
            observations_per_pair=sample_log_uniform(rng, 5, 500) if is_estimated else None,
            cluster_count=cluster_count,
            episodes_per_cluster=round(sample_log_uniform(rng, 0.5, max_cluster_size)),
            is_censored=has_steps and rng.random() < 0.5,
            weight_type=_choose_item(rng, (None, None, "frequency", "sampling")),
            expert=_choose_item(rng, EXPERTS),
        )

    @property
    def survival(self) -> Floats:
        """(step_count,): the probability that each step is observed."""
        return 1 - self.is_censored * np.arange(self.step_count) / self.step_count

    def sample_lengths(self, episode_count: int, rng: Generator) -> Ints:
        return (rng.random((episode_count, 1)) < self.survival).sum(axis=1)

    def sample_expert_thetas(self, theta: Floats, rng: Generator) -> Floats:
        """Return each expert type's coefficients, (K, d + 1). The last is of the omitted term."""
        theta = np.append(theta, 0.5 if self.expert == "omitted reward term" else 0.0)
        if self.expert != "varies by cluster":
            return theta[None]
        return theta * rng.lognormal(0, 0.3, (EXPERT_TYPE_COUNT, len(theta)))

    def get_classes(self) -> dict[str, str]:
        """Return this design's class under each factor."""
        observations = self.observations_per_pair
        return {
            "family": self.family,
            "transitions": "known" if observations is None else "estimated",
            "observations per pair": _format_bin(observations, (5, 15, 50, 150, 500)),
            "states": _format_bin(self.size if self.family == "tabular" else None, (4, 10, 30)),
            "horizon": _format_bin(self.horizon, (3, 8, 15)) or "none",
            "discount": _format_bin(self.discount, (0.5, 0.9, 0.99, 1)),
            "temperature": _format_bin(self.temperature, (0.03, 0.1, 0.5, 3)),
            "clusters": _format_bin(self.cluster_count, (2, 3, 10, 50, 500)),
            "censoring": "yes" if self.is_censored else "no",
            "weights": self.weight_type or "none",
            "expert": self.expert,
        }


def _choose_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[rng.integers(len(items))]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _format_bin(value: float | None, edges: Sequence[float]) -> str:
    """Return the interval between consecutive `edges` that contains `value`; "" for None."""
    if value is None:
        return ""
    index = max(int(np.searchsorted(edges, value)), 1)
    return f"{'(' if index > 1 else '['}{edges[index - 1]}, {edges[index]}]"
