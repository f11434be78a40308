"""Type I error and power of the dispersion test

1,000 samples per row, so a rate of 5% has a standard error of 0.7%. Under the null hypothesis all
people have the same coefficients. The power is against two
equally frequent types whose first coefficient differs as stated, over 200 samples.
"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import TARGET_COLUMNS, MarkdownTable, Target, format_percent
from fastirl.base import Model
from fastirl.datasets import TOWN_THETA

SAMPLE_COUNT = 1000
TARGET = Target(format_percent, minimum=0.035, maximum=0.065)

type Sampler = Callable[[int], fastirl.Fit]


def make_sampler(model: Model, theta: object, count: int | None, **options: int) -> Sampler:
    """Return the function from a seed to the fit of a sample."""
    solution = model.solve(theta)
    return lambda seed: fastirl.fit(model, solution.simulate(count, seed=seed, **options))


def make_logit(person_count: int, choice_count: int) -> fastirl.Logit:
    rows, rng = np.arange(3 * person_count * choice_count), np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(len(rows), 3)), columns=pd.Index(["x", "y", "z"]))
    table = table.assign(case=rows // 3, action=rows % 3, person=rows // (3 * choice_count))
    return fastirl.Logit.from_table(table, "x + y + z", chosen=False, cluster="person")


def list_designs() -> Iterator[tuple[str, Sampler]]:
    for people, choices in ((50, 10), (200, 4), (2000, 2)):
        sampler = make_sampler(make_logit(people, choices), [1, -0.5, 0], None)
        yield f"logit, {people:,} people with {choices} choices", sampler
    bus, data = fastirl.datasets.bus(discount=0.99)
    for count in (100, 500):
        sampler = make_sampler(bus.with_observed_start(data), [10, 2.3], count, steps=100)
        yield f"{count} buses for 100 months", sampler
    careers, data = fastirl.datasets.careers(horizon=12)
    theta = fastirl.fit(careers, data).theta
    for count in (100, 1000):
        yield f"{count:,} careers", make_sampler(careers.with_observed_start(data), theta, count)
    network, trips = fastirl.datasets.town(8, trips=30)
    yield "300 trips", make_sampler(network.with_observed_start(trips), TOWN_THETA, 300)
    features = {"position": -np.diag([1.0, 0, 0, 0]), "force": -np.diag([0, 0, 1.0, 0])}
    regulator = fastirl.LinearQuadratic(
        [[1, 0.1], [0, 1]],
        [[0], [0.1]],
        features,
        horizon=10,
        noise=0.01,
        start=([1, 0], np.eye(2)),
    )
    yield "linear-quadratic, 100 episodes", make_sampler(regulator, [5, 1], 100)


def measure_rejections(sampler: Sampler, sample_count: int) -> tuple[float, int]:
    """Return the rate of rejection at 5% among the tested samples, and the number untested."""
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        p_values = np.array([sampler(seed).dispersion.p_value for seed in range(sample_count)])
    is_tested = ~np.isnan(p_values)
    return float(np.mean(p_values[is_tested] < 0.05)), int(np.sum(~is_tested))


def run_suite() -> Iterator[MarkdownTable]:
    rows = []
    for name, sampler in list_designs():
        rate, untested_count = measure_rejections(sampler, SAMPLE_COUNT)
        rows.append([name, str(untested_count), *TARGET.format_result(rate)])
    yield MarkdownTable(["Design", "Untested", *TARGET_COLUMNS], rows)
    model, rows = make_logit(200, 10), []
    for gap in (0.5, 1.0, 1.5):
        solution = fastirl.Mixture(model, 2, vary="x").solve([1 - gap / 2, 1 + gap / 2, -0.5, 0, 0])
        power, _ = measure_rejections(
            lambda seed, solution=solution: fastirl.fit(model, solution.simulate(seed=seed)), 200
        )
        rows.append([f"{gap:g}", format_percent(power)])
    yield MarkdownTable(["Difference, 200 people with 10 choices", "Power"], rows)
