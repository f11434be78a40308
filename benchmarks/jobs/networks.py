"""Jobs for road networks."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs.common import CHOICE_JOBS, PassCosts, build_common_jobs, exclude_jobs
from benchmarks.road_problems import drop_links
from benchmarks.roofline import estimate_min_seconds
from fastirl.datasets import TOWN_THETA, town_tables

_POLICY_JOBS = "predict", "predict: no intervals", "counterfactual: policy"
ATTRIBUTE_COUNT = 16
# Nonzeros per link in the LU factors of a town's matrix.
_FACTOR_NONZEROS_PER_LINK = 10


def make_town_tables(
    side: int,
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, float], pd.DataFrame]:
    """Return links with many attributes, nodes, theta, and a trip to each of `10 * side` nodes."""
    (links, nodes), rng = town_tables(side), np.random.default_rng(side)
    attributes = pd.DataFrame(rng.random((len(links), ATTRIBUTE_COUNT))).add_prefix("x")
    theta = TOWN_THETA | dict.fromkeys(attributes, -0.02)
    destinations = rng.choice(nodes["node"], 10 * side, replace=False)
    demand = pd.DataFrame(
        {"origin": np.roll(destinations, 1), "destination": destinations, "trips": 1}
    )
    return links.join(attributes), nodes, theta, demand


def estimate_network_costs(link_count: int, trips: Any) -> PassCosts:
    solve_operations = _FACTOR_NONZEROS_PER_LINK * link_count * len(trips)
    d = len(TOWN_THETA) + ATTRIBUTE_COUNT
    data_pass = estimate_min_seconds(8 * trips.decisions)
    gram = estimate_min_seconds(0, link_count * d * len(trips))
    return PassCosts(
        estimate_min_seconds(0, solve_operations),
        estimate_min_seconds(0, solve_operations * d),
        gram,
        data_pass,
        d * data_pass,
        link_count,
        d,
    )


def build_network_jobs(side: int, directory: Path) -> Jobs:
    links, nodes, theta, demand = make_town_tables(side)
    build_model = partial(fastirl.RoadNetwork, links, nodes=nodes, features=list(theta))
    solution = (network := build_model()).solve(theta)
    trips = solution.simulate(demand, seed=0)
    costs = estimate_network_costs(len(links), trips)
    table = trips.to_table()
    fit = fastirl.fit(network, trips)
    toll, routes = {"add": {"minutes": {0: 2.0}}}, trips.routes
    zones = pd.Series(1.0, demand["destination"])
    jobs = build_common_jobs(fit, costs, directory, toll)
    return exclude_jobs(jobs, *CHOICE_JOBS, *_POLICY_JOBS, "rewards", "profile_discount") | {
        "RoadNetwork": Job(estimate_min_seconds(3 * 8 * len(theta) * len(links)), build_model),
        "Trips": Job(costs.data_pass, lambda: fastirl.Trips(routes)),
        "Demonstrations.from_trips": Job(4 * costs.data_pass, lambda: fastirl.Trips.read(table)),
        "solve: values": Job(costs.sweep, lambda: network.solve(theta).values(demand)),
        "solve: flows": Job(2 * costs.sweep, lambda: network.solve(theta).flows(demand)),
        "solve: turn flows": Job(2 * costs.sweep, lambda: solution.compute_turn_flows(demand)),
        "solve: skim": Job(2 * costs.sweep, lambda: solution.compute_skim("minutes", demand)),
        "solve: select link": Job(
            4 * costs.sweep, lambda: solution.compute_select_link_flows(0, demand)
        ),
        "run_scenario": Job(
            4 * costs.sweep,
            lambda: fastirl.run_scenario(network, theta, start=demand, **toll).table("flows"),
        ),
        "solve: probabilities": Job(costs.sweep, lambda: solution.probabilities(trips)),
        "solve: accessibility": Job(
            costs.sweep, lambda: solution.accessibility(zones, zones.index)
        ),
        "solve: most likely route": Job(
            estimate_min_seconds(100 * len(links)),
            lambda: solution.most_likely_route(*demand.iloc[0, :2]),
        ),
        "simulate": Job(costs.sweep + costs.data_pass, lambda: solution.simulate(demand, seed=0)),
        "counterfactual: flows": Job(
            4 * costs.feature_sweep, lambda: fit.counterfactual(**toll).table("flows")
        ),
        "RoadNetwork: GeoJSON": Job(
            estimate_min_seconds(200 * len(links)),
            lambda: network.to_geojson(directory / "map.json", minutes=links["minutes"]),
        ),
    }


def build_route_model_jobs(side: int, _directory: Path) -> Jobs:
    """Each job is a fit with standard errors, so its baseline is that of plain recursive logit."""
    (links, nodes, _, demand), features = make_town_tables(side), list(TOWN_THETA)
    build_network = partial(fastirl.RoadNetwork, links, nodes=nodes)
    solution, rng = build_network(features=features).solve(TOWN_THETA), np.random.default_rng(0)
    table = solution.simulate(demand.assign(trips=3), seed=0).to_table()
    table["cyclist"] = table["trip"] % 2
    trips = fastirl.Demonstrations.from_trips(table, covariates=["cyclist"])
    costs = estimate_network_costs(len(links), trips)

    def make_fit_job(data: fastirl.Demonstrations = trips, **options: Any) -> Job:
        return Job(costs.fit, lambda: fastirl.fit(build_network(**options), data).se)

    return {
        "fit, Fit": make_fit_job(features=features),
        "RoadNetwork: a covariate": make_fit_job(
            formula=" + ".join([*features, "minutes:cyclist"])
        ),
        "RoadNetwork: link size": make_fit_job(features=[*features, "link_size"]),
        "RoadNetwork: nested": make_fit_job(features=features, scale=["main_road"]),
        "RoadNetwork: a discount": make_fit_job(features=features, discount=0.99),
        "RoadNetwork: independent gaps": make_fit_job(
            drop_links(trips, [0.3], rng), features=features, gaps="independent"
        ),
        "RoadNetwork: outages": make_fit_job(
            drop_links(trips, [0.1, 0.77], rng), features=features, gaps="outages"
        ),
    }
