"""Coordinate reference systems and link geometry, and the turn features that depend on them."""

import json
import math
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pyproj
import pytest
from commands import (
    capture_input_error,
    capture_json,
    input_directory,  # noqa: F401
)
from numpy.testing import assert_allclose
from scipy.special import expit
from shapely import LineString, MultiLineString

import fastirl
from fastirl import InputError, RoadNetwork, Trips

# UTM zone 33 north, on its central meridian of 15 degrees east.
EASTING, NORTHING = 500_000.0, 6_000_000.0

# At latitude 60, link 2 bears 20 degrees to the left of link 1, or 36 degrees if taken as planar.
EAST, NORTH = -0.002 * math.sin(math.radians(20)), 0.001 * math.cos(math.radians(20))
FORK_LINKS = {"link": [1, 2, 3, 4, 5], "from_node": list("ABBCD"), "to_node": list("BCDEE")}
FORK_NODES = {
    "node": list("ABCDE"),
    "x": [10.7, 10.7, 10.7 + EAST, 10.7, 10.7 + EAST / 2],
    "y": [59.999, 60, 60 + NORTH, 60.001, 60.01],
}
CURVE = [(10, 0), (10, 10), (20, 10), (20, 0)]
ROW_NODES = {"node": [1, 2, 3], "x": EASTING + np.array([0, 10, 20]), "y": [NORTHING] * 3}


def build_line(offsets):
    return LineString([(EASTING + east, NORTHING + north) for east, north in offsets])


def build_fork_graph(crs, units_per_degree=1.0):
    """Return an eastward road at latitude 60 that forks 40 degrees left (23 if planar)."""
    angle = math.radians(40)
    points = {1: (-1, 0), 2: (0, 0), 3: (math.cos(angle), math.sin(angle)), 4: (1, 0), 5: (3, 0)}
    graph = nx.MultiDiGraph([(1, 2), (2, 3), (2, 4), (3, 5), (4, 5)], crs=crs)
    for node, (east, north) in points.items():
        x, y = 15 + 2e-3 * east, 60 + 1e-3 * north
        graph.add_node(node, x=x * units_per_degree, y=y * units_per_degree)
    return graph


def build_curved_graph(graph_type, geometry):
    """Return nodes 1, 2, 3 on an eastward line, with a second, curved edge from 2 to 3."""
    graph = graph_type([(1, 2), (2, 3)])
    graph.add_edge(2, 3, geometry=geometry)
    for node in graph:
        graph.add_node(node, x=EASTING + 10 * (node - 1), y=NORTHING)
    return graph


def build_curved_links(curve, column="geometry"):
    """Return the same network as a table, in which link 3 has the geometry `curve`."""
    cells = [build_line([(0, 0), (10, 0)]).wkt, None, curve]
    return {"link": [1, 2, 3], "from_node": [1, 2, 2], "to_node": [2, 3, 3], column: cells}


def compute_probability(network, route):
    return network.solve([-1.0]).probabilities([route]).item()


def read_geojson_lines(network, path):
    network.to_geojson(path)
    return [link["geometry"]["coordinates"] for link in json.loads(path.read_text())["features"]]


@pytest.mark.parametrize(
    "crs",
    [
        4326,
        "4326",
        "epsg:4326",
        "WGS 84",
        "OGC:CRS84",
        "EPSG:4617",
        "EPSG:4326+5773",
        ("EPSG", "4283"),
        {"proj": "longlat", "datum": "WGS84"},
        pyproj.CRS(4258),
        pyproj.CRS(4326).to_wkt("WKT1_ESRI"),
    ],
    ids=lambda crs: str(crs)[:20],
)
def test_from_graph_recognizes_geographic_crs(crs):
    network = RoadNetwork.from_graph(build_fork_graph(crs), features=["left_turn"])
    route = [(1, 2, 0), (2, 3, 0), (3, 5, 0)]
    assert compute_probability(network, route) == pytest.approx(expit(-1))


def test_turn_angles_are_equal_in_grads_and_degrees():
    grads, degrees = (
        RoadNetwork.from_graph(build_fork_graph(crs, scale), features=["turn_angle"])
        for crs, scale in ((4807, 10 / 9), (4326, 1))
    )
    assert grads.solve([-1]).value(1, 5) == pytest.approx(degrees.solve([-1]).value(1, 5))


@pytest.mark.parametrize(("crs", "expected"), [("EPSG:4326", 0.5), ("planar", expit(-1))])
def test_ambiguous_coordinates_require_crs(crs, expected):
    with pytest.raises(InputError, match=f'may be degrees.*crs="{crs}"'):
        RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["left_turn"])
    network = RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["left_turn"], crs=crs)
    assert compute_probability(network, [1, 2, 4]) == pytest.approx(expected)


def test_from_graph_requires_crs_for_ambiguous_coordinates():
    with pytest.raises(InputError, match="may be degrees"):
        RoadNetwork.from_graph(build_fork_graph(None), features=["left_turn"])
    network = RoadNetwork.from_graph(build_fork_graph(None), features=["left_turn"], crs=4326)
    route = [(1, 2, 0), (2, 3, 0), (3, 5, 0)]
    assert compute_probability(network, route) == pytest.approx(expit(-1))


def test_ambiguous_coordinates_are_accepted_if_no_turn_changes():
    network = RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["u_turn"])
    assert compute_probability(network, [1, 2, 4]) == pytest.approx(0.5)


@pytest.mark.parametrize("projected_crs", [32633, 3857, 2263])
@pytest.mark.parametrize(("remedy", "expected"), [("EPSG:4326", expit(-1)), ("planar", 0.5)])
def test_degrees_under_projected_crs_are_rejected_until_corrected(projected_crs, remedy, expected):
    graph = build_fork_graph(projected_crs)
    with pytest.raises(InputError, match=f'look like degrees.*projected `crs`.*crs="{remedy}"'):
        RoadNetwork.from_graph(graph, features=["left_turn"])
    network = RoadNetwork.from_graph(graph, features=["left_turn"], crs=remedy)
    route = [(1, 2, 0), (2, 3, 0), (3, 5, 0)]
    assert compute_probability(network, route) == pytest.approx(expected)


def test_degrees_under_projected_crs_are_rejected_only_if_a_turn_changes():
    with pytest.raises(InputError, match="look like degrees"):
        RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["left_turn"], crs=32633)
    network = RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["u_turn"], crs=32633)
    assert compute_probability(network, [1, 2, 4]) == pytest.approx(0.5)


def test_small_network_near_origin_of_projected_crs_is_planar():
    """The links are about 0.25 m long, and all coordinates are in the range of degrees."""
    nodes = FORK_NODES | {
        axis: origin + 250 * (np.array(FORK_NODES[axis]) - origin)
        for axis, origin in (("x", 10.7), ("y", 60))
    }
    local_crs = "+proj=tmerc +lat_0=52 +lon_0=13 +ellps=WGS84"
    network = RoadNetwork(FORK_LINKS, nodes=nodes, features=["left_turn"], crs=local_crs)
    assert compute_probability(network, [1, 2, 4]) == pytest.approx(expit(-1))


def test_command_takes_crs():
    pd.DataFrame(FORK_LINKS).to_csv("links.csv", index=False)
    pd.DataFrame(FORK_NODES).to_csv("nodes.csv", index=False)
    Trips([[1, 2, 4]] + [[1, 3, 5]] * 3).to_table().to_csv("trips.csv", index=False)
    command = "fit trips.csv --links links.csv --nodes nodes.csv --use turn_angle"
    assert "--crs planar" in capture_input_error(command)
    geodesic, points = pyproj.Geod(a=1, b=1), np.column_stack([FORK_NODES["x"], FORK_NODES["y"]])

    def sum_turn_angles(nodes):
        azimuths = geodesic.inv(*points[nodes[:-1]].T, *points[nodes[1:]].T)[0]
        return np.abs(np.diff(np.radians(azimuths))).sum()

    expected = -math.log(3) / (sum_turn_angles([0, 1, 2, 4]) - sum_turn_angles([0, 1, 3, 4]))
    actual = capture_json(f"{command} --crs EPSG:4326")["theta"]["turn_angle"]
    assert actual == pytest.approx(expected, rel=1e-4)


def test_projected_crs_prefers_x_and_y_to_longitude_and_latitude():
    nodes = ROW_NODES | {"lon": [15.0, 15.1, 15.2], "lat": [54.0] * 3}
    links = build_curved_links(build_line(CURVE).wkt)
    with pytest.raises(InputError, match=r"geometry of link 1 is invalid.*`crs`"):
        RoadNetwork(links, nodes=nodes, features=["left_turn"])
    network = RoadNetwork(links, nodes=nodes, features=["left_turn"], crs=32633)
    assert compute_probability(network, [1, 3]) == pytest.approx(expit(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:0"}, "not a horizontal"),
        ({"crs": 4978}, "not a horizontal"),
        ({"crs": 4326, "nodes": None}, "`crs` needs coordinates"),
        ({"crs": 4326, "nodes": FORK_NODES | {"y": [100.0] * 5}}, "latitude is 100"),
        (
            {"crs": 32633, "nodes": {"node": list("ABCDE"), "lon": [1] * 5, "lat": [2] * 5}},
            "has longitude and latitude",
        ),
    ],
)
def test_constructor_rejects_inconsistent_crs(options, message):
    with pytest.raises(InputError, match=message):
        RoadNetwork(FORK_LINKS, features=["left_turn"], **({"nodes": FORK_NODES} | options))


def test_from_graph_reads_wkt_geometry():
    graph = build_curved_graph(nx.MultiDiGraph, build_line(CURVE).wkt)
    network = RoadNetwork.from_graph(graph, features=["left_turn"])
    assert compute_probability(network, [(1, 2, 0), (2, 3, 1)]) == pytest.approx(expit(-1))


def test_from_graph_orients_lines_despite_rounding():
    line = build_line([(20 + 1e-7, 0), (20, 10), (10, 10), (10 + 1e-7, 0)])
    graph = build_curved_graph(nx.MultiGraph, line)
    network = RoadNetwork.from_graph(graph, features=["link_constant", "turn_angle"])
    probability = network.solve([-30.0, -1.0]).probabilities([[(1, 2, 0), (2, 3, 1)]]).item()
    assert probability == pytest.approx(expit(-np.pi / 2), abs=1e-6)


def test_from_graph_reads_single_part_multilinestring():
    graph = build_curved_graph(nx.MultiDiGraph, MultiLineString([build_line(CURVE)]))
    network = RoadNetwork.from_graph(graph, features=["left_turn"])
    assert compute_probability(network, [(1, 2, 0), (2, 3, 1)]) == pytest.approx(expit(-1))


@pytest.mark.parametrize(
    "curve",
    [
        build_line(CURVE),
        build_line(CURVE[::-1]).wkt,
        build_line(CURVE).wkb_hex,
        build_line([(east + 0.3, north - 0.4) for east, north in CURVE]).wkt,
        LineString([(*point, 5.0) for point in build_line(CURVE).coords]).wkt,
        MultiLineString([build_line(CURVE[2:]), build_line(CURVE[:3])]).wkt,
    ],
    ids=["object", "reversed", "hexadecimal", "offset", "elevation", "two_parts"],
)
@pytest.mark.parametrize("column", ["geometry", "WKT"])
def test_link_table_geometry_determines_turns(curve, column):
    links = build_curved_links(curve, column)
    network = RoadNetwork(links, nodes=ROW_NODES, features=["turn_angle"])
    assert compute_probability(network, [1, 3]) == pytest.approx(expit(-np.pi / 2))


def test_parquet_wkb_geometry_round_trips(tmp_path):
    links = build_curved_links(None)
    links["geometry"] = [build_line([(0, 0), (10, 0)]).wkb, None, build_line(CURVE).wkb]
    pd.DataFrame(links).to_parquet(tmp_path / "links.parquet")
    network = RoadNetwork(tmp_path / "links.parquet", features=["left_turn"])
    fastirl.fit(network, Trips([[1, 2], [1, 3]], weights=[3, 1])).save(tmp_path / "a.fit")
    loaded = fastirl.load(tmp_path / "a.fit").model
    assert compute_probability(loaded, [1, 3]) == pytest.approx(expit(-1))


def test_geometry_without_nodes_must_match_link_direction():
    network = RoadNetwork(build_curved_links(build_line(CURVE).wkt), features=["left_turn"])
    assert compute_probability(network, [1, 3]) == pytest.approx(expit(-1))
    with pytest.raises(InputError, match=r"may be reversed. Give `nodes`"):
        RoadNetwork(build_curved_links(build_line(CURVE[::-1]).wkt), features=["left_turn"])


@pytest.mark.parametrize(
    ("curve", "message"),
    [
        ("LINESTRING (1 2, 3", "not one continuous line"),
        ("POINT (1 2)", "not one continuous line"),
        (MultiLineString([build_line(CURVE[:2]), build_line(CURVE[2:])]), "not one continuous"),
        ("LINESTRING (15 54, 15.1 54)", "far from its nodes"),
    ],
)
def test_constructor_rejects_invalid_geometry(curve, message):
    with pytest.raises(InputError, match=f"geometry of link 3 .*{message}"):
        RoadNetwork(build_curved_links(curve), nodes=ROW_NODES, features=["left_turn"])


def test_bends_override_geometry():
    bends = {"link": [3], "x": [EASTING + 15], "y": [NORTHING - 5]}
    links = build_curved_links(build_line(CURVE).wkt)
    network = RoadNetwork(links, nodes=ROW_NODES, bends=bends, features=["right_turn"])
    assert compute_probability(network, [1, 3]) == pytest.approx(expit(-1))


def test_geojson_is_wgs84_after_saving_and_counterfactual(tmp_path):
    graph = build_curved_graph(nx.MultiDiGraph, build_line(CURVE))
    network = RoadNetwork.from_graph(graph, features=["left_turn"], crs=32633)
    trips = Trips([[(1, 2, 0), (2, 3, key)] for key in (0, 1)], weights=[3, 1])
    fastirl.fit(network, trips).save(tmp_path / "a.fit")
    loaded = fastirl.load(tmp_path / "a.fit")
    assert loaded.solution.flows()[2, 3, 1] == pytest.approx(1)
    # On the central meridian, the northing is 0.9996 times the distance from the equator.
    latitude = pyproj.Geod(ellps="WGS84").fwd(15, 0, 0, NORTHING / 0.9996)[1]
    for model in (network, loaded.model, loaded.counterfactual(close=[(2, 3, 0)]).model):
        first, _, curve = read_geojson_lines(model, tmp_path / "map.geojson")
        assert_allclose(first[0], [15, latitude], atol=1e-8)
        assert len(curve) == len(CURVE)


def test_data_frame_supplies_its_crs(tmp_path):
    class GeoDataFrame(pd.DataFrame):
        crs = pyproj.CRS(32633)

    network = RoadNetwork(GeoDataFrame(build_curved_links(build_line(CURVE))), features="left_turn")
    assert read_geojson_lines(network, tmp_path / "map.geojson")[0][0][0] == pytest.approx(15)


def test_definition_without_crs_is_planar():
    """Format version 1 has no key crs, and took all x and y as planar."""
    network = RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["left_turn"], crs="EPSG:4326")
    definition = network.definition()
    assert compute_probability(RoadNetwork.from_definition(definition), [1, 2, 4]) == 0.5
    del definition["crs"]
    version_1 = RoadNetwork.from_definition(definition)
    assert compute_probability(version_1.changed(), [1, 2, 4]) == pytest.approx(expit(-1))


def test_geo_extra_is_required_only_when_used(monkeypatch):
    links = build_curved_links(build_line(CURVE).wkt)
    monkeypatch.setitem(sys.modules, "pyproj", None)
    monkeypatch.setitem(sys.modules, "shapely", None)
    network = RoadNetwork(FORK_LINKS, nodes=FORK_NODES, features=["left_turn"], crs="EPSG:4326")
    assert compute_probability(network, [1, 2, 4]) == pytest.approx(0.5)
    network = RoadNetwork(links, features=["link_constant"])
    assert compute_probability(network, [1, 3]) == pytest.approx(0.5)
    for options in ({"features": ["left_turn"]}, {"features": ["link_constant"], "crs": 32633}):
        with pytest.raises(ImportError, match=r"fastirl\[geo\]"):
            RoadNetwork(links, **options)


def test_lng_and_lat_columns_are_degrees():
    links = {"link": [1, 2], "from_node": ["a", "b"], "to_node": ["b", "c"]}
    # The turn is 22 degrees to the left in the plane, and 39 degrees at this latitude.
    nodes = {"node": ["a", "b", "c"], "Lng": [10.0, 10.01, 10.02], "Lat": [60.0, 60.0, 60.004]}
    solution = RoadNetwork(links, nodes=nodes, features=["left_turn"]).solve([-2.0])
    assert_allclose(solution.value("a", "c"), -2.0)
