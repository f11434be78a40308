"""Road network input and output: tables, TNTP files, graphs, GeoJSON and saved fits."""

import gzip
import json
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from round_trip import assert_round_trip

import fastirl
from fastirl import InputError, RoadNetwork, Trips
from fastirl.datasets import TOWN_THETA, town, town_tables

from_trips = fastirl.Demonstrations.from_trips

# A crossroads at c, entered from the south.
LINKS = {
    "link": ["in", "left", "ahead", "right", "back", "on"],
    "from_node": ["s", "c", "c", "c", "c", "w"],
    "to_node": ["c", "w", "n", "e", "s", "n"],
    "km": [1, 1, 2, 1, 1, 1.5],
}
NODES = {"node": list("scwne"), "x": [0, 0, -1, 0.1, 1], "y": [-1, 0, 0, 1, 0]}
TURNS = {"from_link": ["in", "in", "left"], "to_link": ["left", "ahead", "on"]}


def compute_route_utility(model, theta, route):
    solution, links = model.solve(theta), pd.DataFrame(LINKS).set_index("link")
    endpoints = links["from_node"][route[0]], links["to_node"][route[-1]]
    return solution.log_probabilities([route])[0] + solution.value(*endpoints)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("left_turn", [1, 0, 0, 0]),
        ("right_turn", [0, 0, 1, 0]),
        ("u_turn", [0, 0, 0, 2]),
        ("turn_angle", [math.pi / 2, math.atan(0.1), math.pi / 2, 2 * math.pi]),
    ],
)
def test_turn_features_are_computed_from_coordinates(name, expected):
    model = RoadNetwork(LINKS, nodes=NODES, features=[name], offset={"link_constant": -1})
    routes = [["in", "left"], ["in", "ahead"], ["in", "right"], ["in", "back", "in"]]
    assert_allclose(
        [-compute_route_utility(model, [-1], route) - len(route) for route in routes],
        expected,
        atol=1e-12,
    )


def test_turn_angle_scales_longitude_by_latitude():
    nodes = {"node": NODES["node"], "lon": NODES["x"], "lat": np.add(NODES["y"], 59)}
    model = RoadNetwork(LINKS, nodes=nodes, features=["turn_angle"], offset={"link_constant": -1})
    assert -compute_route_utility(model, [-1], ["in", "ahead"]) - 2 == pytest.approx(
        math.atan(0.05)
    )


def test_banned_turn_has_zero_flow_and_is_rejected_in_trips():
    model = RoadNetwork(LINKS, features=["km"], banned={"from_link": ["in"], "to_link": ["left"]})
    flows = model.solve([-1]).flows({"origin": ["s"], "destination": ["n"], "trips": [1]})
    assert (flows["left"], flows["ahead"]) == (0, pytest.approx(1))
    with pytest.raises(InputError, match="that turn is not allowed"):
        fastirl.fit(model, Trips([["in", "left", "on"]]))


def test_first_link_given_matches_turn_only_network():
    routes, weights = [["left", "on"], ["in", "ahead"], ["in", "left", "on"]], [50, 3, 1]
    node_network = RoadNetwork(LINKS, features=["km"], closed="back")
    conditional_fit = fastirl.fit(
        node_network, Trips(routes, weights=weights, first_link_given=True)
    )
    assert conditional_fit.theta["km"] == pytest.approx(-2 * math.log(3))
    assert_allclose(conditional_fit.solution.flows(), [4, 51, 3, 0, 0, 51])
    destinations = {"destination": ["n", "n"], "link": ["ahead", "on"]}
    links = {"link": LINKS["link"], "km": LINKS["km"]}
    turn_network = RoadNetwork(links, turns=TURNS, destinations=destinations, features="km")
    fit = fastirl.fit(turn_network, Trips(routes, weights=weights, destinations="nnn"))
    assert_allclose([fit.theta, fit.se], [conditional_fit.theta, conditional_fit.se])
    assert fit.solution.most_likely_route("in", "n") == ["in", "ahead"]
    assert fit.solution.most_likely_route("on", "n") == ["on"]
    assert {route[0] for route in fit.solution.simulate(200, seed=0).routes} == {"in", "left"}


def test_from_trips_reads_links_or_nodes_in_any_row_order(tmp_path):
    model, trips = town(8, trips=60)
    table, (links, _) = trips.to_table(), town_tables(8)
    table.assign(step=table["step"] * 10 + 1).sample(frac=1, random_state=0).to_csv(
        tmp_path / "t.csv"
    )
    tails, heads = links["from_node"].to_numpy(), links["to_node"].to_numpy()
    by_node = Trips(
        [[tails[route[0]], *heads[route]] for route in trips.routes], by_node=True
    ).to_table()
    assert list(by_node) == ["trip", "step", "node"]
    expected = model.solve(TOWN_THETA).log_probabilities(trips)
    for source in (tmp_path / "t.csv", by_node, table.drop(columns="destination")):
        assert_allclose(model.solve(TOWN_THETA).log_probabilities(from_trips(source)), expected)
    clustered = from_trips(
        table.assign(frequency_weight=table["trip"] % 3, driver=table["trip"] // 20),
        cluster="driver",
    )
    assert (clustered.weights == np.arange(60) % 3).all()
    assert (clustered.clusters == np.arange(60) // 20).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": ["kms"]}, "named 'kms'. The nearest is 'km'"),
        ({"features": ["km", "km"]}, "twice"),
        ({"features": ["left_turn"]}, "needs coordinates"),
        ({"links": None}, "Give `links`"),
        ({"links": LINKS | {"km": [1, 1, None, 1, 1, 1]}}, "row 2.*km is empty"),
        ({"links": LINKS | {"link": list("abcdea")}}, "row 5.*'a' is repeated"),
        ({"turns": TURNS | {"km": [1, 2, 9]}}, "km is 9, but 1.5 for the link entered"),
        ({"turns": {"from_link": ["in"], "to_link": ["on"]}}, "do not meet"),
        ({"turns": {"from_link": ["in"] * 2, "to_link": ["left"] * 2}}, "is repeated"),
        (
            {"banned": {"from_link": ["in"], "to_link": ["lef"]}},
            "not among the links.*nearest is 'left'",
        ),
        ({"nodes": {key: column[1:] for key, column in NODES.items()}}, "Node 's' has no row"),
        ({"zones": ["q"]}, "'q' is not among the nodes"),
        ({"offset": {"km": math.nan}}, "finite"),
    ],
)
def test_constructor_rejects_invalid_tables(changes, message):
    with pytest.raises(InputError, match=message):
        RoadNetwork(**({"links": LINKS, "features": ["km"]} | changes))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (
            {"link": ["in", "ahed"]},
            {},
            "trip 7, step 2, 'ahed' is not among the links.*nearest is 'ahead'",
        ),
        ({"step": [1, 1]}, {}, "is also on row 0"),
        ({"destination": ["e", "e"]}, {}, "step 2.*does not lead into node 'e'"),
        (
            {"destination": ["q", "q"]},
            {},
            "destination of trip 7 is 'q', which is not among the nodes",
        ),
        ({"destination": ["e", "n"]}, {}, "changes destination"),
        ({}, {"closed": ["ahead"]}, "link 'ahead' is closed"),
        ({}, {"destinations": {"destination": [1], "link": ["on"]}}, "the trips name none"),
        (
            {"trip": [7] * 3, "step": [1, 2, 3], "link": ["in", "back", "in"]},
            {"drive_on": False},
            "step 1, the trip reaches its destination 'c' and continues",
        ),
    ],
)
def test_fit_rejects_infeasible_trips(columns, options, message):
    table = {"trip": [7, 7], "step": [1, 2], "link": ["in", "ahead"]} | columns
    with pytest.raises(InputError, match=message):
        fastirl.fit(RoadNetwork(LINKS, features=["km"], **options), from_trips(table))


TNTP = """<NUMBER OF ZONES> 3
<FIRST THRU NODE> 4\t
<NUMBER OF LINKS> 5
<END OF METADATA>

~ \tInit node \tTerm node \tCapacity \tLength \tFree Flow Time \tB\tPower\tSpeed \tToll \tType
\t1\t4\t9\t7\t1\t0.15\t4\t0\t0\t1\t;
\t4\t5\t9\t7\t3\t0.15\t4\t\t2\t1;
~ a comment
5 2 9 7 1 0.15 4 0 0 1 ;
\t4\t3\t9\t7\t1\t0.15\t4\t0\t0\t1\t;
\t3\t5\t9\t7\t1\t0.15\t4\t0\t0\t1\t;
"""


def test_from_tntp_preserves_zones_and_empty_fields(tmp_path):
    network_path, demand_path = tmp_path / "a_net.tntp.gz", tmp_path / "a_trips.tntp"
    network_path.write_bytes(gzip.compress(TNTP.encode()))
    demand_path.write_text(
        "<END OF METADATA>\nOrigin \t1\n 1 : 4.0;  2 :  10.0; \n 3 : 5;\nOrigin 2\n1 : 0.0;"
    )
    solution = RoadNetwork.from_tntp(network_path, features=["free_flow_time", "toll"]).solve(
        [-1, -1]
    )
    assert solution.value(1, 2) == pytest.approx(-7)
    flows = solution.flows(RoadNetwork.tntp_demand(demand_path))
    assert flows.to_dict() == pytest.approx({1: 15, 2: 10, 3: 10, 4: 5, 5: 0})
    with pytest.raises(InputError, match="speed is empty"):
        RoadNetwork.from_tntp(network_path, features=["speed"])
    for text, message in ((TNTP[:-1], "but has 4"), (TNTP.replace("5 2 9", "5 x 9"), "line 10")):
        (tmp_path / "b.tntp").write_text(text.rsplit("\n", 1)[0])
        with pytest.raises(InputError, match=message):
            RoadNetwork.from_tntp(tmp_path / "b.tntp", features=["length"])


def test_from_graph_preserves_edge_keys_and_geometry(tmp_path):
    nx, shapely = pytest.importorskip("networkx"), pytest.importorskip("shapely")
    graph, (a, b, c) = nx.MultiDiGraph(crs="epsg:4326"), (9000000001, 17, 4200000000)
    graph.add_nodes_from([(a, {"x": 0, "y": -1}), (b, {"x": 0, "y": 0}), (c, {"x": 0, "y": 1})])
    graph.add_edge(a, b, length=100.0, lanes=["1", "2"])
    graph.add_edge(b, c, length=100.0)
    graph.add_edge(b, c, length=100.0, geometry=shapely.LineString([(0, 0), (-1, 0.5), (0, 1)]))
    model = RoadNetwork.from_graph(graph, features=["left_turn"], offset={"length": -0.01})
    fit = fastirl.fit(model, Trips([[(a, b, 0), (b, c, key)] for key in (0, 1)], weights=[30, 10]))
    assert fit.theta["left_turn"] == pytest.approx(-math.log(3))
    assert fit.solution.flows()[b, c, 1] == pytest.approx(10)
    assert fit.solution.most_likely_route(a, c) == [(a, b, 0), (b, c, 0)]
    fit.demonstrations.to_table().to_csv(tmp_path / "trips.csv")
    assert fit.score(from_trips(tmp_path / "trips.csv")) == pytest.approx(fit.log_likelihood / 80)
    assert fit.counterfactual(close=(b, c, 0)).solution.flows()[b, c, 1] == pytest.approx(40)
    assert list(assert_round_trip(fit, tmp_path).model.links) == list(graph.edges)
    with pytest.raises(InputError, match=r"On link \(9000000001, 17, 0\), lanes is \['1', '2'\]"):
        RoadNetwork.from_graph(graph, features=["lanes"])


def test_from_graph_creates_two_links_per_undirected_edge():
    grid = pytest.importorskip("networkx").grid_2d_graph(2, 2)
    model = RoadNetwork.from_graph(grid, features=["link_constant"], drive_on=False)
    # Two 2-link routes, each preceded by any number of 2-link cycles through the origin.
    expected = math.log(2 * math.exp(-4) / (1 - 2 * math.exp(-4)))
    assert model.solve([-2]).value((0, 0), (1, 1)) == pytest.approx(expected)
    assert model.solve([-2]).value((1, 1), (0, 0)) == pytest.approx(expected)


def test_to_geojson_writes_link_geometry_and_properties(tmp_path):
    model = RoadNetwork(LINKS, nodes=NODES, features=["km"])
    model.to_geojson(tmp_path / "map.geojson", flow=pd.Series({"left": 2.5, "in": np.inf}))
    first, second, *remaining = json.loads((tmp_path / "map.geojson").read_text())["features"]
    assert second["geometry"] == {"type": "LineString", "coordinates": [[0, 0], [-1, 0]]}
    assert second["properties"] == {
        "link": "left",
        "from_node": "c",
        "to_node": "w",
        "km": 1,
        "flow": 2.5,
    }
    assert (first["properties"]["flow"], len(remaining)) == (None, 4)


def test_fit_supports_saving_mapping_and_reporting(tmp_path):
    figures = pytest.importorskip("matplotlib.figure")
    links, nodes = town_tables(8)
    model = RoadNetwork(
        links, nodes=nodes, features=["minutes", "left_turn"], offset={"u_turn": -4}
    )
    fit = fastirl.fit(model, town(8, trips=100)[1])
    assert "A constant would be" in assert_round_trip(fit, tmp_path).summary()
    flows, ax = fit.solution.flows(), figures.Figure().subplots()
    model.map(flows, ax=ax)
    assert ax.collections[1].get_array().max() == flows.max()
    fit.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<img") == 4
