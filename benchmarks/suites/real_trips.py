"""Coverage for trips with gaps

Coverage is over simulated samples of 500 trips in a town of 313 links. About 30% of the links
between each trip's first and last are lost, one by one or in outages.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import logit

import fastirl
from benchmarks.harness import MarkdownTable
from benchmarks.road_problems import drop_links
from fastirl.datasets import TOWN_THETA, town, town_tables

SAMPLE_COUNT = 30
LOSS_RATES = {"independent": [0.3], "outages": [0.1, 0.77]}


def run_suite() -> Iterator[MarkdownTable]:
    return map(measure_coverage, LOSS_RATES)


def measure_coverage(gaps: str) -> MarkdownTable:
    (links, nodes), (complete, trips) = town_tables(12), town(12, trips=500)
    network = fastirl.RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA), gaps=gaps)
    solution, rng = complete.with_observed_start(trips).solve(TOWN_THETA), np.random.default_rng(0)
    truth, z_scores = [*TOWN_THETA.values(), *logit(LOSS_RATES[gaps])], []
    for _ in range(SAMPLE_COUNT):
        sample = drop_links(solution.simulate(500, seed=rng), LOSS_RATES[gaps], rng)
        fit = fastirl.fit(network, sample)
        z_scores.append((fit.theta - truth) / fit.se)
    rows = [
        (str(name), f"{z.mean():.2f}", f"{z.std():.2f}", f"{(z.abs() < 1.96).mean():.0%}")
        for name, z in pd.DataFrame(z_scores).items()
    ]
    title = f"{gaps}, {SAMPLE_COUNT} samples"
    return MarkdownTable((title, "Mean error / se", "Its deviation", "95% coverage"), rows)
