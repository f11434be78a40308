"""File conventions of road networks, and trip options that a fit stores."""

import math
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from commands import (
    capture_input_error,
    capture_json,
    capture_stdout,
    capture_table,
    input_directory,  # noqa: F401
    write_lines,
)
from scipy.special import expit

import fastirl
from fastirl import Demonstrations, InputError, RoadNetwork, Trips

LINKS = {
    "link": ["a", "b", "c", "d"],
    "from_node": [1, 1, 2, 2],
    "to_node": [2, 2, 3, 3],
    "minutes": [1, 3, 1, 2],
}
# After either first link, 70% of the trips take the 1-minute link c.
ROUTES = [[first, second] for first in "ab" for second in "c" * 35 + "d" * 15]
LOG_LIKELIHOOD = 70 * math.log(0.7) + 30 * math.log(0.3)
THETA = math.log(3 / 7)
DEMAND = {"origin": [1], "destination": [3], "trips": [100]}


def fit_with_first_link_given():
    return fastirl.fit(
        RoadNetwork(LINKS, features=["minutes"]), Trips(ROUTES, first_link_given=True)
    )


def write_tntp_square(points, encoding="utf-8"):
    endpoints = [(1, 2), (2, 4), (1, 3), (3, 4)]
    links = "".join(f"\t{u}\t{v}\t900\t1\t1\t0.15\t4\t0\t0\t1\t;\n" for u, v in endpoints)
    nodes = "".join(f"{node} \t{x} \t \t{y} \t \t; \n" for node, (x, y) in enumerate(points, 1))
    Path("net.tntp").write_text(
        "<NUMBER OF LINKS> 4\n<END OF METADATA>\n~ Köpenick\n" + links, encoding
    )
    Path("node.tntp").write_text("Node \tX \tY \t;\n" + nodes, encoding)


def test_fit_preserves_first_link_given():
    fit = fit_with_first_link_given()
    fit.save("a.fit")
    assert fit.log_likelihood == pytest.approx(LOG_LIKELIHOOD)
    for result in (fit, fastirl.load("a.fit")):
        assert result.score(Trips(ROUTES)) == pytest.approx(LOG_LIKELIHOOD / 200)
        for trips in (ROUTES, Trips(ROUTES)):
            assert result.solution.log_probabilities(trips).sum() == pytest.approx(LOG_LIKELIHOOD)


@pytest.mark.parametrize(
    "changes",
    [
        {"add": {"minutes": {"a": 1.0}}},
        {"add": {"minutes": {"a": 1.0}}, "start": DEMAND},
        {"model": RoadNetwork(LINKS, features=["minutes"])},
    ],
)
def test_counterfactual_preserves_first_link_given(changes):
    solution = fit_with_first_link_given().counterfactual(**changes).solution
    assert solution.probabilities([["a", "c"]]).item() == pytest.approx(0.7)


def test_trips_override_first_link_given_of_the_fit():
    trips = Trips([["a", "c"]], first_link_given=False)
    probability = fit_with_first_link_given().solution.probabilities(trips).item()
    assert probability == pytest.approx(0.7 * expit(-2 * THETA))


def test_simulated_trips_preserve_first_link_given_in_csv():
    fit = fit_with_first_link_given()
    trips = fit.solution.simulate(5000, seed=0)
    trips.to_table().to_csv("trips.csv", index=False)
    expected = fastirl.fit(fit.model, trips).theta["minutes"]
    assert expected == pytest.approx(THETA, abs=0.1)
    for source in (trips.to_table(), "trips.csv"):
        actual = fastirl.fit(fit.model, Demonstrations.from_trips(source)).theta["minutes"]
        assert actual == pytest.approx(expected, abs=1e-5)


def test_first_link_given_column_must_be_constant():
    rows = {"trip": [1, 2], "step": [0, 0], "link": ["a", "b"], "first_link_given": [True, False]}
    with pytest.raises(InputError, match=r"row 1.*first_link_given=True"):
        Demonstrations.from_trips(rows)
    assert Demonstrations.from_trips(rows, first_link_given=True).first_link_given


def test_command_preserves_first_link_given():
    pd.DataFrame(LINKS).to_csv("links.csv", index=False)
    Trips(ROUTES).to_table().to_csv("trips.csv", index=False)
    network = "--links links.csv --use minutes"
    capture_stdout(f"fit trips.csv {network} --first-link-given --save a.fit")
    predict = "predict a.fit --table routes --demonstrations trips.csv"
    assert capture_table(predict)["log_probability"].sum() == pytest.approx(LOG_LIKELIHOOD)
    probability = capture_table(f"{predict} --no-first-link-given")["probability"][0]
    assert probability == pytest.approx(0.7 * expit(-2 * THETA))
    capture_stdout("simulate a.fit --episodes 5000 -o simulated.csv")
    theta = capture_json(f"fit simulated.csv {network}")["theta"]["minutes"]
    assert theta == pytest.approx(THETA, abs=0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_from_tntp_reads_node_file_with_blank_fields(encoding):
    write_tntp_square([(0, 0), (500, 0), (0, 500), (500, 500)], encoding)
    network = RoadNetwork.from_tntp("net.tntp", "node.tntp", features=["left_turn"])
    assert network.solve([-1.0]).probabilities([[1, 2]]).item() == pytest.approx(expit(-1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.5),
        ({"crs": 4258}, 0.5),
        ({"crs": "planar"}, expit(-1)),
        ({"degrees": False}, expit(-1)),
    ],
)
def test_from_tntp_takes_crs(options, expected):
    """Link 2 turns left by 21 degrees at latitude 60, or by 39 degrees if taken as planar."""
    write_tntp_square([(10, 60), (10, 60.01), (9.996, 60.01), (9.992, 60.02)])
    network = RoadNetwork.from_tntp("net.tntp", "node.tntp", features=["left_turn"], **options)
    assert network.solve([-1.0]).probabilities([[1, 2]]).item() == pytest.approx(expected)


@pytest.mark.parametrize("steps", [(12.5, 0.0), ("10,5", "9,25"), (-0.25, -0.5)])
def test_fractional_steps_order_a_trip(steps):
    links = {"link": [1, 2, 3], "from_node": [1, 2, 1], "to_node": [2, 3, 3], "minutes": [1, 1, 3]}
    rows = [
        (trip, step, link) for trip in range(7) for step, link in zip(steps, (2, 1), strict=True)
    ]
    rows += [(trip, steps[0], 3) for trip in range(7, 10)]
    trips = Demonstrations.from_trips(pd.DataFrame(rows, columns=["trip", "step", "link"]))
    fit = fastirl.fit(RoadNetwork(links, features=["minutes"]), trips)
    assert fit.theta["minutes"] == pytest.approx(THETA, abs=1e-5)


def test_from_trips_rejects_duplicate_fractional_step():
    with pytest.raises(InputError, match=r"step 0.5 is also on row 0"):
        Demonstrations.from_trips({"trip": [1, 1], "step": [0.5, 0.5], "link": ["a", "c"]})


@pytest.mark.parametrize("option", ["", "--link link_id"])
def test_command_reads_gmns_column_names(option):
    write_lines("link.csv", "link_id,from_node_id,to_node_id,length 1,1,2,1 2,1,2,2")
    write_lines(
        "trips.csv", "trip,step,link_id " + " ".join(f"{i},0,{1 + (i < 3)}" for i in range(10))
    )
    theta = capture_json(f"fit trips.csv --links link.csv --use length {option}")["theta"]
    assert theta["length"] == pytest.approx(THETA, abs=1e-5)


def test_gmns_nodes_movements_and_trips_are_read():
    links = {"link_id": [1, 2, 3, 4], "from_node_id": [1, 2, 1, 3], "to_node_id": [2, 4, 3, 4]}
    nodes = {"node_id": [1, 2, 3, 4], "x_coord": [0, 500, 0, 500], "y_coord": [0, 0, 500, 500]}
    turns = {"mvmt_id": [1, 2], "ib_link_id": [1, 3], "ob_link_id": [2, 4]}
    network = RoadNetwork(
        links | {"directed": [1] * 4}, nodes=nodes, turns=turns, features="left_turn"
    )
    trips = Demonstrations.from_trips({"trip_id": [7] * 3, "step": [0, 1, 2], "node_id": [1, 2, 4]})
    assert network.solve([-1.0]).probabilities(trips).item() == pytest.approx(expit(-1))
    mixed = RoadNetwork(links | {"directed": [True, True, False, None]}, features="link_constant")
    assert list(mixed.links)[3:] == [(links["link_id"][3], 1), (links["link_id"][2], -1)]


@pytest.mark.parametrize("cost", [math.inf, -math.inf, None])
def test_closed_link_may_have_any_cost(cost):
    links = LINKS | {"minutes": [1, cost, 1, 2]}
    with pytest.raises(InputError, match=r"row 1.*list it in `closed`"):
        RoadNetwork(links, features=["minutes"])
    fit = fastirl.fit(RoadNetwork(links, features=["minutes"], closed=["b"]), Trips(ROUTES[:50]))
    fit.save("a.fit")
    assert fit.theta["minutes"] == pytest.approx(THETA)
    flows = fastirl.load("a.fit").counterfactual(close=["d"]).solution.flows()
    assert flows.tolist() == pytest.approx([50, 0, 50, 0])


def test_command_accepts_infinite_cost_on_closed_link():
    pd.DataFrame(LINKS | {"minutes": [1, np.inf, 1, 2]}).to_csv("links.csv", index=False)
    Trips(ROUTES[:50]).to_table().to_csv("trips.csv", index=False)
    command = "fit trips.csv --links links.csv --use minutes"
    assert "list it in --closed" in capture_input_error(command)
    assert capture_json(f"{command} --closed b")["theta"]["minutes"] == pytest.approx(THETA)


def test_banned_turn_may_have_infinite_cost():
    turns = {"from_link": [*"aabb"], "to_link": [*"cdcd"], "delay": [0, 1, 0, math.inf]}
    with pytest.raises(InputError, match=r"row 3.*list it in `banned`"):
        RoadNetwork(LINKS, turns=turns, features=["delay"])
    banned = {"from_link": ["b"], "to_link": ["d"]}
    network = RoadNetwork(LINKS, turns=turns, banned=banned, features=["delay"])
    assert network.changed().solve([-1]).value(1, 3) == pytest.approx(math.log(2 + math.exp(-1)))


def test_flows_join_onto_an_osmnx_edge_table():
    graph = nx.MultiDiGraph([(1, 2, {"length": 1.0}), (1, 2, {"length": 2.0})])
    index = pd.MultiIndex.from_tuples([(1, 2, 1), (1, 2, 0)], names=["u", "v", "key"])
    edges = pd.DataFrame({"length": [2.0, 1.0]}, index)
    solution = RoadNetwork.from_graph(graph, features=["length"]).solve([-1.0])
    flows = solution.flows({"origin": [1], "destination": [2], "trips": [100]})
    assert list(flows.index.names) == ["u", "v", "key"]
    assert edges.join(flows)["flow"].tolist() == pytest.approx([100 * expit(-1), 100 * expit(1)])


def test_node_label_variants_are_rejected_unless_declared():
    links = {"link": [1, 2], "from_node": ["Home", "Home"], "to_node": ["Mill", "mill"]}
    with pytest.raises(InputError, match=r"'Mill' and 'mill'.*list both in `nodes`"):
        RoadNetwork(links, features=["link_constant"])
    nodes = {"node": ["Home", "Mill", "mill"], "x": [0, 1, 2], "y": [0, 1, 0]}
    graph = nx.DiGraph([("Home", "Mill"), ("Home", "mill")])
    for network in (
        RoadNetwork(links, nodes=nodes, features=["link_constant"]),
        RoadNetwork.from_graph(graph, features=["link_constant"]),
    ):
        assert network.changed().solve([-1]).value("Home", "mill") == pytest.approx(-1)


def test_link_label_variants_in_turns_are_rejected_unless_declared():
    turns = {"from_link": ["in", "in"], "to_link": ["Out", "out"], "delay": [1, 2]}
    with pytest.raises(InputError, match=r"'Out' and 'out'.*list both in `links`"):
        RoadNetwork(turns=turns, features=["delay"])
    network = RoadNetwork({"link": ["in", "Out", "out"]}, turns=turns, features=["delay"])
    assert network.solve([-1]).value("in", "out") == pytest.approx(-2)


def test_demand_file_takes_decimal_mark():
    write_lines("demand.csv", 'origin,destination,trips 1,3,"1,500"')
    fit = fit_with_first_link_given()
    with pytest.raises(InputError, match=r'decimal="\."'):
        fit.solution.flows("demand.csv")
    assert fit.solution.flows("demand.csv", decimal=".")["c"] == pytest.approx(1050)
    assert len(fit.solution.simulate("demand.csv", seed=0, decimal=".")) == 1500
    changed = fit.counterfactual(close=["d"], start="demand.csv", decimal=",")
    assert changed.solution.flows()["c"] == pytest.approx(1.5)


def test_sampling_weights_scale_flows_but_not_errors():
    network, rows = RoadNetwork(LINKS, features=["minutes"]), Trips(ROUTES).to_table()
    unweighted = fastirl.fit(network, Trips(ROUTES))
    rows["weight"] = 250
    with pytest.raises(InputError, match="'weight' is ambiguous"):
        Demonstrations.from_trips(rows)
    trips = Demonstrations.from_trips(rows, weight="weight", weight_type="sampling")
    fastirl.fit(network, trips).save("a.fit")
    fit = fastirl.load("a.fit")
    assert fit.se["minutes"] == pytest.approx(unweighted.se["minutes"])
    assert fit.solution.flows().tolist() == pytest.approx(
        (250 * unweighted.solution.flows()).tolist()
    )
    assert Demonstrations.from_trips(trips.to_table()).weight_type == "sampling"
