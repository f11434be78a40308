"""Coverage of the default 95% intervals over random designs

Each of 260 seeded designs has a random family, size and 2 to 5 coefficients; a horizon of 3 to 15,
or none; a discount; a temperature of 0.03 to 3; 2 to 500 clusters; censoring; weights; and an
expert. Half of the tabular designs estimate the transitions, from a mean of 5 to 500 observations
per state-action pair. An expert outside the model has a reward term that the features lack, or
coefficients that vary between clusters by about 30%. A sample in which a reachable pair has no
observed transition is fitted with `unseen="stay"`, as the error message suggests. That assumption
is false here, and such samples count in every row.

The true value is the population optimum under known transitions. It is exact for `Tabular` and
`Sampled`. The other families sample with replacement from a population of 16,000 episodes, or 1,600
for `Continuous`. A design is replaced only if that optimum is not finite and unique.

There are 24 samples per design. Every design has equal weight, and the Monte Carlo error is the
standard error over designs. A failed fit counts as not covering, and an unbounded interval as
covering. The width ratio is a coefficient's median interval width over 3.92 standard deviations of
its estimates, which are taken from their interquartile range; the table has its median. Exact t
intervals have a ratio of 4.4 with 2 clusters, 1.8 with 3 and 1.3 with 5.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator

import fastirl
from benchmarks.designs import Design
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_percent,
    format_significant,
)
from benchmarks.populations import POPULATION_CLASSES, Population, Sample
from benchmarks.problem import Floats
from fastirl.data.episodes import EpisodeOptions

SEEDS, SAMPLE_COUNT = range(10_000, 10_260), 24
MIN_DECISIONS_PER_COEFFICIENT = 15
MIN_SAMPLES_FOR_SPREAD = 8

OVERALL_TARGET = Target(format_percent, minimum=0.935, maximum=0.97)
CLASS_TARGET = Target(format_percent, minimum=0.9)


@dataclass(frozen=True)
class Study:
    """The results of one design, each (samples, d). They are NaN where a fit failed."""

    design: Design
    true_theta: Floats
    estimates: Floats
    lower: Floats
    upper: Floats
    has_unseen_pairs: np.ndarray
    """(samples,)."""

    def select_samples(self, *, has_unseen_pairs: bool) -> Self:
        rows = self.has_unseen_pairs == has_unseen_pairs
        return replace(
            self,
            estimates=self.estimates[rows],
            lower=self.lower[rows],
            upper=self.upper[rows],
            has_unseen_pairs=self.has_unseen_pairs[rows],
        )

    @property
    def is_covered(self) -> np.ndarray:
        return (self.lower <= self.true_theta) & (self.true_theta <= self.upper)

    @property
    def is_unbounded(self) -> np.ndarray:
        return np.isinf(self.upper - self.lower)

    def compute_width_ratios(self) -> Floats:
        """Return each coefficient's median width over 3.92 standard deviations, (d,)."""
        if len(self.estimates) < MIN_SAMPLES_FOR_SPREAD:
            return np.full(len(self.true_theta), np.nan)
        first_quartile, third_quartile = np.nanquantile(self.estimates, [0.25, 0.75], axis=0)
        deviations = (third_quartile - first_quartile) / 1.349
        return np.nanmedian(self.upper - self.lower, axis=0) / (3.92 * deviations)


def run_suite() -> Iterator[MarkdownTable]:
    yield from tabulate_studies([run_study(seed, SAMPLE_COUNT) for seed in SEEDS])


def run_study(seed: int, sample_count: int) -> Study:
    """Generate the design of `seed`, and fit `sample_count` samples of it with default options."""
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        design, population, true_theta = _generate_identified_design(rng)
        results = np.full((3, sample_count, len(true_theta)), np.nan)
        has_unseen_pairs = np.zeros(sample_count, bool)
        for index in range(sample_count):
            try:
                model, data, has_unseen_pairs[index] = _generate_sample(design, population, rng)
                fit = fastirl.fit(model, data)
                results[:, index] = fit.theta, *fit.conf_int().to_numpy().T
            except (fastirl.FitError, fastirl.InputError):
                continue
    return Study(design, true_theta, *results, has_unseen_pairs)


def tabulate_studies(studies: Sequence[Study]) -> Iterator[MarkdownTable]:
    """Yield the results by class of design, and their comparison with the targets."""
    classes: dict[str, list[Study]] = defaultdict(list)
    for study in studies:
        for factor, label in study.design.get_classes().items():
            if label:
                classes[f"{factor}: {label}"].append(study)
        if study.design.observations_per_pair:
            for flag, label in ((False, "none"), (True, 'fitted with unseen="stay"')):
                if flag in study.has_unseen_pairs:
                    subset = study.select_samples(has_unseen_pairs=flag)
                    classes[f"unseen pairs: {label}"].append(subset)
    groups = [("all", studies), *sorted(classes.items(), key=_get_sort_key)]
    columns = "Class", "Designs", "Coverage", "Monte Carlo error", "Coverage if bounded"
    yield MarkdownTable(
        (*columns, "Unbounded", "Failed fits", "Width ratio"),
        [_format_row(*group) for group in groups],
    )
    worst = min(classes, key=lambda name: _compute_coverage(classes[name]))
    yield MarkdownTable(
        ("Coverage", *TARGET_COLUMNS),
        [
            ("all designs", *OVERALL_TARGET.format_result(_compute_coverage(studies))),
            (f"lowest, {worst}", *CLASS_TARGET.format_result(_compute_coverage(classes[worst]))),
        ],
    )


def _generate_identified_design(rng: Generator) -> tuple[Design, Population, Floats]:
    while True:
        design = Design.draw_random(rng)
        population = POPULATION_CLASSES[design.family](design, rng)
        if (true_theta := population.compute_true_theta()) is not None:
            return design, population, true_theta


def _generate_sample(design: Design, population: Population, rng: Generator) -> Sample:
    decision_count = population.required_decision_count
    cluster_size = 1 if decision_count else design.episodes_per_cluster
    decision_count = max(decision_count, MIN_DECISIONS_PER_COEFFICIENT * design.parameter_count)
    required_size = decision_count / (design.cluster_count * design.survival.sum())
    cluster_size = max(cluster_size, math.ceil(required_size))
    clusters = np.arange(design.cluster_count).repeat(cluster_size)
    options: EpisodeOptions = {"weight_type": design.weight_type}
    # A frequency weight repeats an episode, and the copies are not independent.
    if cluster_size > 1 or design.weight_type == "frequency":
        options["clusters"] = clusters
    if design.weight_type == "frequency":
        options["weights"] = rng.integers(1, 4, len(clusters))
    elif design.weight_type == "sampling":
        options["weights"] = rng.lognormal(0, 0.5, len(clusters))
    types = rng.integers(population.type_count, size=design.cluster_count)[clusters]
    return population.generate_sample(types, options, rng)


def _get_sort_key(item: tuple[str, object]) -> tuple[str, list[float], str]:
    """Order the classes by factor, and then by the numbers in their labels."""
    name = item[0]
    return name.partition(":")[0], list(map(float, re.findall(r"[\d.]+", name))), name


def _compute_coverage(studies: Sequence[Study]) -> float:
    return float(np.mean([study.is_covered.mean() for study in studies]))


def _format_row(name: str, studies: Sequence[Study]) -> tuple[str, ...]:
    coverages = np.array([study.is_covered.mean() for study in studies])
    unbounded_share = np.mean([study.is_unbounded.mean() for study in studies])
    bounded_coverage = np.mean([(one.is_covered & ~one.is_unbounded).mean() for one in studies])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        error = coverages.std(ddof=1) / math.sqrt(len(studies))
        width_ratio = np.nanmedian(np.concatenate([one.compute_width_ratios() for one in studies]))
    shares = (
        coverages.mean(),
        error,
        bounded_coverage / (1 - unbounded_share),
        unbounded_share,
        np.mean([np.isnan(study.estimates).mean() for study in studies]),
    )
    return name, str(len(studies)), *map(format_percent, shares), format_significant(width_ratio)
