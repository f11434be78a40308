"""A generated town, with trips whose true coefficients are known."""

import numpy as np
from scipy import sparse
lazy import pandas as pd
lazy from scipy.sparse import csgraph

from fastirl.demonstrations import Trips
from fastirl.utils.arrays import Bools, Ints, validate_integer
lazy from fastirl.models.network.model import RoadNetwork

TOWN_THETA = {"minutes": -2.0, "left_turn": -0.9, "link_constant": -0.6, "u_turn": -4.0}
"""The coefficients at which `town` simulates its trips."""
_BLOCK_METERS = 200.0
_BLOCKS_BETWEEN_MAIN_ROADS = 6


def town(side: int = 24, *, trips: int = 2000, seed: int = 0) -> tuple[RoadNetwork, Trips]:
    """Return a town of about `2.5 * side**2` links, and trips simulated at `TOWN_THETA`.

    Parameters
    ----------
    side : int
        The number of junctions along each side; at least 3.
    trips : int
        The number of trips, which go to at most 48 destinations.
    seed : int

    Returns
    -------
    network : RoadNetwork
    trips : Trips
    """
    seed = validate_integer(seed, "seed", minimum=0)
    links, nodes = town_tables(side, seed=seed)
    network = RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA))
    rng, trip_count = np.random.default_rng([seed, 1]), validate_integer(trips, "trips", minimum=1)
    destinations = rng.choice(
        rng.choice(len(nodes), min(48, len(nodes)), replace=False), trip_count
    )
    origins = (destinations + rng.integers(1, len(nodes), trip_count)) % len(nodes)
    names = nodes["node"].to_numpy()
    demand = {
        "origin": names[origins],
        "destination": names[destinations],
        "trips": np.ones(trip_count),
    }
    return network, network.solve(TOWN_THETA).simulate(demand, seed=rng)


def town_tables(side: int = 24, *, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the links and nodes of an irregular grid, `side` junctions across, cut by a river.

    Fast main roads cross the river on bridges. The side streets between them have gaps, dead ends
    and one-way segments, and every node can be reached from every other.

    Parameters
    ----------
    side, seed : int
        As for `town`.

    Returns
    -------
    links : DataFrame
        The columns `link`, `from_node`, `to_node`, `metres`, `minutes`, `main_road` and `bridge`.
    nodes : DataFrame
        The columns `node`, `x` and `y`, in meters.
    """
    side = validate_integer(side, "side", minimum=3)
    rng = np.random.default_rng(validate_integer(seed, "seed", minimum=0))
    row, column = np.divmod(np.arange(side * side), side)
    coordinates = _BLOCK_METERS * (
        np.column_stack([column, row]) + rng.uniform(-0.2, 0.2, (side**2, 2))
    )
    east, north = np.flatnonzero(column < side - 1), np.flatnonzero(row < side - 1)
    tails, heads = np.append(east, north), np.append(east + 1, north + side)
    is_main = np.append(row[east], column[north]) % _BLOCKS_BETWEEN_MAIN_ROADS == 2
    is_bridge = (row[tails] == side // 2 - 1) & (row[heads] == side // 2)
    is_built = is_main | (~is_bridge & (rng.random(len(is_main)) < 0.6))
    is_two_way = is_built & (is_main | (rng.random(len(is_main)) < 0.9))
    is_reversed = rng.random(len(is_main)) < 0.5
    tails, heads = np.where(is_reversed, heads, tails), np.where(is_reversed, tails, heads)
    street_indices = np.append(np.flatnonzero(is_built), np.flatnonzero(is_two_way))
    tails, heads = (
        np.append(tails[is_built], heads[is_two_way]),
        np.append(heads[is_built], tails[is_two_way]),
    )

    is_connected = _find_largest_component(tails, heads, side**2)
    link_indices = np.flatnonzero(is_connected[tails] & is_connected[heads])
    link_indices = link_indices[np.argsort(tails[link_indices], kind="stable")]
    tails, heads, street_indices = (
        tails[link_indices],
        heads[link_indices],
        street_indices[link_indices],
    )
    lengths = np.linalg.norm(coordinates[heads] - coordinates[tails], axis=1)
    speeds = (np.where(is_main, 50.0, 25.0) * rng.uniform(0.8, 1.2, len(is_main)))[street_indices]
    links = {
        "link": np.arange(len(street_indices)),
        "from_node": tails,
        "to_node": heads,
        "metres": lengths.round(1),
        "minutes": (0.06 * lengths / speeds).round(4),
        "main_road": is_main[street_indices].astype(int),
        "bridge": is_bridge[street_indices].astype(int),
    }
    x, y = coordinates[is_connected].round(1).T
    return pd.DataFrame(links), pd.DataFrame({"node": np.flatnonzero(is_connected), "x": x, "y": y})


def _find_largest_component(tails: Ints, heads: Ints, node_count: int) -> Bools:
    """Return which nodes are in the largest strongly connected component."""
    adjacency = sparse.csr_array((np.ones(len(tails)), (tails, heads)), (node_count, node_count))
    _, components = csgraph.connected_components(adjacency, connection="strong")
    return components == np.bincount(components).argmax()
