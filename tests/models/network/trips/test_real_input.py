"""Networks and trips in the forms that agencies and map matchers write."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, InputError, RoadNetwork, Trips
from fastirl.datasets import town, town_tables

STREETS = pd.DataFrame(
    {
        "link": ["ab", "bc", "ac", "cd", "bd"],
        "from_node": list("abacb"),
        "to_node": list("bccdd"),
        "cost": [1.0, 1.5, 2.0, 1.0, 3.0],
        "oneway": [0, 0, 0, 0, 1],
    }
)
NODES = pd.DataFrame({"node": list("abcd"), "x": [0, 100, 100, 300], "y": [0, 0, 100, 100]})
DEMAND = {"origin": ["a", "d"], "destination": ["d", "b"], "trips": [10, 5]}


def build_streets(**options):
    return RoadNetwork(STREETS, **({"features": "cost", "two_way": "oneway == 0"} | options))


@pytest.fixture(scope="module")
def town_fit():
    return fastirl.fit(*town(8, trips=3000))


@pytest.mark.parametrize("column", ["link", "node"])
def test_repeated_entries_without_steps_give_the_clean_fit(town_fit, column):
    table = town_fit.demonstrations.to_table()[["trip", "link"]]
    if column == "node":
        ends = town_tables(8)[0].set_index("link").loc[table["link"]].set_axis(table.index)
        origins = table.assign(node=ends["from_node"]).drop_duplicates("trip")
        table = pd.concat([origins, table.assign(node=ends["to_node"])], ignore_index=True)
    repeats = np.random.default_rng(0).integers(1, 4, len(table))
    trips = Demonstrations.from_trips(table.loc[table.index.repeat(repeats), ["trip", column]])
    fit = fastirl.fit(town_fit.model, trips)
    assert fit.demonstrations.decisions == town_fit.demonstrations.decisions
    assert_allclose(fit.conf_int(), town_fit.conf_int(), rtol=1e-8)
    pooled = fastirl.fit(fastirl.Pooled([town_fit.model]), [trips])
    assert_allclose(pooled.conf_int(), town_fit.conf_int(), rtol=1e-6)


def test_repeated_node_is_a_self_loop_only_if_all_repeats_can_be():
    links = {"link": [1, 2, 3], "from_node": list("abb"), "to_node": list("bbc"), "km": [1, 1, 1]}
    solution = RoadNetwork(links, features="km").solve([np.log(0.25)])
    assert_allclose(solution.probabilities(Trips([list("abbc")], by_node=True)), 0.25 * 0.75)
    assert_allclose(solution.probabilities(Trips([list("aabbc")], by_node=True)), 0.75)
    with pytest.raises(InputError, match="trip 0, step 0, the trip never leaves node 'a'"):
        solution.probabilities(Trips([list("aa")], by_node=True))


@pytest.mark.parametrize("source", ["bends", "geometry"])
def test_two_way_rows_equal_one_row_per_direction(source):
    is_two_way = STREETS["oneway"] == 0
    reverse = STREETS[is_two_way].rename(columns={"from_node": "to_node", "to_node": "from_node"})
    directed = pd.concat([STREETS, reverse.assign(link=reverse["link"].str[::-1])])
    bends = {"link": ["ac", "ac", "ca", "ca"], "x": [-20, 0, 0, -20], "y": [50, 130, 130, 50]}
    shared = {"features": ["cost", "left_turn"], "crs": "planar"}
    banned = {"from_link": ["dc"], "to_link": ["ca"]}
    expected = RoadNetwork(directed, nodes=NODES, bends=bends, banned=banned, **shared)
    options = {"nodes": NODES, "bends": pd.DataFrame(bends)[:2], "links": STREETS}
    if source == "geometry":
        lines = ["0 0, 100 0", "100 0, 100 100", "0 0, -20 50, 0 130, 100 100"]
        lines += ["100 100, 300 100", "100 0, 300 100"]
        options = {"links": STREETS.assign(geometry=[f"LINESTRING ({line})" for line in lines])}
    banned = {"from_link": ["cd"], "to_link": ["ac"]}
    network = RoadNetwork(two_way="not oneway", banned=banned, **options, **shared)
    for other in (network, RoadNetwork.from_definition(network.definition())):
        flows = other.changed(add={"cost": {"bc": 0.5}}).solve([-1.5, -1]).flows(DEMAND)
        tolled = expected.changed(add={"cost": {"bc": 0.5, "cb": 0.5}})
        assert_allclose(flows, tolled.solve([-1.5, -1]).flows(DEMAND))
        assert flows.index.names == ["link", "direction"]


@pytest.mark.parametrize(
    ("route", "directions"),
    [
        (["cd", "bc", "ab"], [("cd", -1), ("bc", -1), ("ab", -1)]),
        (["ab", "ab", "bc", "bc", "cd"], [("ab", 1), ("bc", 1), ("cd", 1)]),
        (["ab", "bc", "bc", "bd"], [("ab", 1), ("bc", 1), ("bc", -1), ("bd", 1)]),
        (["bd"], [("bd", 1)]),
    ],
)
def test_directions_are_inferred_from_the_route(route, directions):
    assert build_streets().prepare_episodes(Trips([route, route])).routes == [directions] * 2


def test_destination_shows_a_final_u_turn():
    trips = Trips([["ab", "bc", "bc"]] * 2, destinations=["b", "c"])
    route = [("ab", 1), ("bc", 1), ("bc", -1)]
    assert build_streets().prepare_episodes(trips).routes == [route, route[:2]]


def test_ambiguous_direction_needs_a_destination_or_a_column():
    network = build_streets()
    with pytest.raises(InputError, match=r"trip 1, step 0, link 'ab' may .* either direction"):
        network.prepare_episodes(Trips([["bd"], ["ab"]]))
    with pytest.raises(InputError, match="step 1, link 'cd' does not continue"):
        network.prepare_episodes(Trips([["ab", "cd"]]))
    assert network.prepare_episodes(Trips([["ab"]], destinations=["a"])).routes == [[("ab", -1)]]
    table = {"trip": [1], "link": ["ab"], "direction": [-1]}
    assert Demonstrations.from_trips(table, link=["link", "direction"]).routes == [[("ab", -1)]]


def test_columns_rename_every_table():
    columns = {"link": "ID", "from_node": "A", "to_node": "B", "node": "ID", "x": "E", "y": "N"}
    columns |= {"origin": "O", "destination": "D", "trips": "count"}
    options = {"features": ["cost", "left_turn"], "two_way": True}
    links = STREETS.rename(columns=columns).assign(link="other")
    network = RoadNetwork(links, nodes=NODES.rename(columns=columns), columns=columns, **options)
    flows = network.changed().solve([-2, -1]).flows(pd.DataFrame(DEMAND).rename(columns=columns))
    assert_allclose(
        flows, RoadNetwork(STREETS, nodes=NODES, **options).solve([-2, -1]).flows(DEMAND)
    )


def test_turn_thresholds_and_degrees_classify_turns():
    def compute_left_turn_count(**options):
        network = build_streets(features=["cost", "left_turn"], **options).changed()
        routes = [["ab", "bd"], ["ac", "cd"]]
        change = network.solve([-3, -1]).log_probabilities(routes)
        change -= network.solve([-3, 0]).log_probabilities(routes)
        return round(change[1] - change[0])

    assert compute_left_turn_count(nodes=NODES) == 0  # the turn is 26.6 degrees
    assert compute_left_turn_count(nodes=NODES, turn_thresholds=(25, 170)) == 1
    northern = NODES.assign(x=NODES["x"] / 1e4, y=60 + NODES["y"] / 1e4)
    assert compute_left_turn_count(nodes=northern, degrees=False) == 0
    assert compute_left_turn_count(nodes=northern, degrees=True) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"turn_thresholds": (0.5, 3.1)}, "in degrees"),
        ({"turn_thresholds": (20, 170)}, "applies only to"),
        ({"degrees": True, "crs": "planar"}, "both describe"),
        ({"two_way": "cost"}, "row 1.*cost is 1.5"),
        ({"columns": {"source": "A"}}, "not a standard column"),
        ({"columns": {"link": "ID"}}, "no table"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_streets(**options)
