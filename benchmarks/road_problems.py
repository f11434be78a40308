"""Road networks and their trips."""

from pathlib import Path

import numpy as np

import fastirl
from fastirl.datasets import TOWN_THETA, town_tables

SYDNEY_THETA = {"free_flow_time": -1.0, "left_turn": -0.5, "link_constant": -0.6, "u_turn": -4.0}

RoadProblem = tuple[fastirl.RoadNetwork, fastirl.Demonstrations]


def load_borlange(directory: Path) -> RoadProblem:
    tables = {name: directory / f"{name}.csv" for name in ("links", "turns", "destinations")}
    features = ["travel_time", "left_turn", "link_constant", "u_turn"]
    network = fastirl.RoadNetwork(**tables, features=features)
    return network, fastirl.Demonstrations.from_trips(directory / "trips.csv")


def simulate_sydney(
    directory: Path, trip_count: int = 100_000, destination_count: int = 3000
) -> RoadProblem:
    """Simulate trips between random zones."""
    files = [directory / f"Sydney_{kind}.tntp.gz" for kind in ("net", "node")]
    network = fastirl.RoadNetwork.from_tntp(*files, features=list(SYDNEY_THETA))
    solution, rng = network.solve(SYDNEY_THETA), np.random.default_rng(0)
    zones = np.arange(1, 3265)
    hub = np.ones_like(zones)
    round_trips = {"origin": np.append(zones, hub), "destination": np.append(hub, zones)}
    zones = zones[np.isfinite(solution.values(round_trips).to_numpy()).reshape(2, -1).all(axis=0)]
    destination_indices = np.resize(
        rng.choice(len(zones), destination_count, replace=False), trip_count
    )
    origins = (destination_indices + rng.integers(1, len(zones), trip_count)) % len(zones)
    demand = {
        "origin": zones[origins],
        "destination": zones[destination_indices],
        "trips": np.ones(trip_count),
    }
    return network, solution.simulate(demand, seed=rng)


def simulate_town(side: int, trip_count: int = 20_000, destination_count: int = 200) -> RoadProblem:
    """Simulate trips that start within 60 blocks, east and north, of their destination."""
    links, nodes = town_tables(side)
    network = fastirl.RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA))
    rng, node_ids = np.random.default_rng(0), nodes["node"].to_numpy()
    destinations = np.resize(rng.choice(node_ids, destination_count, replace=False), 2 * trip_count)
    offsets = rng.integers(-60, 61, (2, len(destinations)))
    row, column = np.clip(np.divmod(destinations, side) + offsets, 0, side - 1)
    origins = row * side + column
    valid_indices = np.flatnonzero(np.isin(origins, node_ids) & (origins != destinations))[
        :trip_count
    ]
    demand = {
        "origin": origins[valid_indices],
        "destination": destinations[valid_indices],
        "trips": np.ones(len(valid_indices)),
    }
    return network, network.solve(TOWN_THETA).simulate(demand, seed=rng)


def drop_links(
    trips: fastirl.Demonstrations, rates: list[float], rng: np.random.Generator
) -> fastirl.Demonstrations:
    """Return `trips` without some links between the first and the last."""
    table = trips.to_table()
    is_end = (table["trip"].diff() != 0) | (table["trip"].diff(-1) != 0)
    is_lost = [False]
    for is_kept, draw in zip(is_end, rng.random(len(table)), strict=True):
        is_lost.append(not is_kept and draw < rates[-1 if is_lost[-1] else 0])
    return fastirl.Demonstrations.from_trips(table[~np.array(is_lost[1:])])
