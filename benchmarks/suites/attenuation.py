"""Bias and coverage where estimated transitions attenuate a state coefficient

Each sample gives both the transitions and the fit. In every design the actions differ only slightly
in where they lead, and the true coefficient of a state feature is 1. The table has its median
estimate before and after the correction, and the coverage of its default 95% interval, in which an
unbounded interval counts as covering. The ring has 30 states and two actions, at discount 0.9. The
structured designs have a level from 0 to 9, whose increments depend on the action and on a second
column. The last table is for all choice probabilities on the ring, and for the change in the
actions' shares when the state coefficient is doubled.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastirl
from benchmarks.harness import TARGET_COLUMNS, MarkdownTable, format_percent
from benchmarks.rings import THETA, build_ring, sample_ring
from benchmarks.suites.calibration import CLASS_TARGET

SAMPLE_COUNT, SLOW_SAMPLE_COUNT = 150, 40

type Sampler = Callable[[int], tuple[Any, Any]]
"""Maps a seed to a model with estimated transitions, and its demonstrations."""


def run_suite() -> Iterator[MarkdownTable]:
    cases: tuple[tuple[str, Sampler, dict[str, Any]], ...] = (
        ("ring, 33 observations per pair", sample_ring, {}),
        ("ring, 8 per pair", partial(sample_ring, episode_count=24), {}),
        ("ring, Min-Max", sample_ring, {"method": "minmax"}),
        ("ring, active radius", sample_ring, {"radius": float(np.linalg.norm(THETA))}),
        ("ring, by step", partial(sample_ring, episode_count=1000, horizon=4), {}),
        ("two rings, pooled", sample_pool, {}),
        ("increments, `by=`", partial(sample_levels, switch_probability=0.0), {}),
        ("increments, exogenous column", partial(sample_levels, switch_probability=0.3), {}),
    )
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        rows = [
            (name, *measure_case(sampler, SAMPLE_COUNT, options))
            for name, sampler, options in cases
        ]
        wide_sampler = partial(sample_ring, episode_count=1000, state_count=300, is_wide=True)
        rows.append(
            ("ring of 300, 111 coefficients", *measure_case(wide_sampler, SLOW_SAMPLE_COUNT, {}))
        )
        columns = "Design", "Samples", "Uncorrected", "Corrected", "Unbounded"
        yield MarkdownTable((*columns, *TARGET_COLUMNS), rows)
        yield measure_predictions()


def measure_case(sampler: Sampler, sample_count: int, options: dict[str, Any]) -> tuple[str, ...]:
    results = []
    for seed in range(sample_count):
        fit = fastirl.fit(*sampler(seed), **options)
        correction, theta = fit.estimate.correction, fit.estimate.theta
        uncorrected = correction.uncorrected_theta if correction else theta
        results.append((uncorrected[0], theta[0], *fit.conf_int().iloc[0]))
    uncorrected, corrected, lower, upper = np.transpose(results)
    return (
        str(sample_count),
        f"{np.median(uncorrected):.2f}",
        f"{np.median(corrected):.2f}",
        format_percent(np.isinf(upper - lower).mean()),
        *CLASS_TARGET.format_result(np.mean((lower <= THETA[0]) & (upper >= THETA[0]))),
    )


def measure_predictions() -> MarkdownTable:
    true_model = build_ring(30, None, is_wide=False)[0]
    policy = np.ravel(true_model.solve(THETA).policy)
    before, after = (
        true_model.compute_outcomes(theta).compute_values("shares")
        for theta in (THETA, THETA * [2, 1])
    )
    coverages = []
    for seed in range(SLOW_SAMPLE_COUNT):
        fit = fastirl.fit(*sample_ring(seed))
        table = fit.predict()
        shares = fit.counterfactual(theta={"state": "2 * state"}).shares
        is_policy_covered = (table["lower"] <= policy) & (policy <= table["upper"])
        is_change_covered = (
            shares["change_lower"][0] <= (after - before)[0] <= shares["change_upper"][0]
        )
        coverages.append((is_policy_covered.mean(), is_change_covered))
    rows = zip(
        ("choice probabilities", "counterfactual shares"), np.mean(coverages, axis=0), strict=True
    )
    return MarkdownTable(
        (f"Coverage in {SLOW_SAMPLE_COUNT} samples", *TARGET_COLUMNS),
        [(name, *CLASS_TARGET.format_result(coverage)) for name, coverage in rows],
    )


def sample_pool(seed: int) -> tuple[fastirl.Pooled, list[fastirl.Demonstrations]]:
    members = [sample_ring(2 * seed + index) for index in range(2)]
    return fastirl.Pooled([model for model, _ in members]), [data for _, data in members]


def sample_levels(
    seed: int, switch_probability: float
) -> tuple[fastirl.Tabular, fastirl.Demonstrations]:
    """Sample a level and a binary group, which is constant or else exogenous."""
    labels = [(level, group) for level in range(10) for group in range(2)]
    transitions = np.zeros((10, 2, 2, 10, 2))
    for level, group, action, increment in np.ndindex(10, 2, 2, 3):
        tilt = (increment - 1) * (0.05 + 0.03 * group) * (2 * action - 1)
        next_groups = np.roll([1 - switch_probability, switch_probability], group)
        next_level = np.clip(level + increment - 1, 0, 9)
        transitions[level, group, action, next_level] += (1 / 3 + tilt) * next_groups
    features = {"state": np.repeat(np.arange(10.0) / 3, 2), "action": np.tile([0, 1.0], (20, 1))}
    options: dict[str, Any] = {"discount": 0.9, "states": labels}
    true_model = fastirl.Tabular(
        transitions.reshape(20, 2, 20), features, start=np.full(20, 1 / 20), **options
    )
    data = true_model.solve(THETA).simulate(200, steps=10, seed=seed)
    structure: dict[Any, Any] = {0: "increment", 1: "increment"}
    if switch_probability:
        structure["group"] = "exogenous"
    model = fastirl.Tabular.from_demonstrations(
        data, features, state=["level", "group"], structure=structure, by="group", **options
    )
    return model, data
