"""Small road networks with closed-form solutions."""

import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY

from fastirl import RoadNetwork

requires_external_data = pytest.mark.skipif(
    not EXTERNAL_DATA_DIRECTORY.exists(), reason="the road data sets are not redistributable"
)


def build_network(rows, **options):
    """Build a network from (from_node, to_node, cost) rows; links are numbered from 0."""
    links = pd.DataFrame(rows, columns=["from_node", "to_node", "cost"]).rename_axis("link")
    return RoadNetwork(links, **({"features": ["cost"], "drive_on": False} | options))


def make_demand(origin, destination, trips=1):
    return {"origin": [origin], "destination": [destination], "trips": [trips]}


A, B, C, D = 9000000001, 17, 4200000000, 0
DEAD_END_LINKS = [(A, B, 1), (B, C, 1), (A, C, 3), (A, D, 0.1)]
TRIANGLE_LINKS = [(i, j, 1) for i in "abc" for j in "abcz" if i != j]
