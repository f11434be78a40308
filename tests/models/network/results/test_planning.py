"""Turn flows, select-link analysis, skims and scenarios, against a list of all routes."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from route_enumeration import LINKS, VARIANTS, build_variant, list_routes

import fastirl
from fastirl import FitWarning, InputError, RoadNetwork, Trips

DEMAND = pd.DataFrame(
    {"origin": list("oab"), "destination": list("ecd"), "trips": [10, 7, 3], "age": [1, 2, 2]}
)
KM = dict(zip(LINKS["link"], LINKS["km"], strict=True))


def list_route_flows(network, theta):
    """Return the demand row, the links and the flow of every route."""
    solution, flows = network.solve(theta), []
    for row in DEMAND.itertuples():
        routes = list_routes(row.origin, row.destination, drive_on=network.drive_on)
        probabilities = solution.probabilities(Trips(routes, covariates={"age": row.age}))
        flows += [
            (row, route, row.trips * p) for route, p in zip(routes, probabilities, strict=True)
        ]
    return flows


def assert_totals_equal(series, terms):
    expected = Counter()
    for key, value in terms:
        expected[key] += value
    actual = series.to_dict()
    assert actual == approx(dict.fromkeys(actual, 0) | expected, abs=1e-7)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tables_match_enumeration(variant):
    network, theta = build_variant(variant)
    solution, flows = network.solve(theta), list_route_flows(network, theta)
    assert_totals_equal(
        solution.compute_turn_flows(DEMAND),
        [(turn, flow) for _, route, flow in flows for turn in pairwise(route)],
    )
    links = {"bc", "cd"}
    selected = [(row, route, flow) for row, route, flow in flows if links & {*route}]
    assert_totals_equal(
        solution.compute_select_link_flows(links, DEMAND),
        [(link, flow) for _, route, flow in selected for link in route],
    )
    assert_totals_equal(
        solution.compute_select_link_trips(links, DEMAND).groupby("origin").sum(),
        [(row.origin, flow) for row, _, flow in selected],
    )
    assert_totals_equal(
        solution.compute_skim("km", DEMAND).groupby("origin").sum(),
        [(row.origin, flow / row.trips * KM[link]) for row, route, flow in flows for link in route],
    )


@pytest.mark.parametrize("variant", ["node states", "link states"])
def test_given_first_link_counts_in_every_table(variant):
    network, theta = build_variant(variant)
    start = Trips([["ab", "bd"]], first_link_given=True)
    solution = network.with_observed_start(start).solve(theta)
    flows = solution.flows()
    assert_allclose(solution.compute_select_link_flows("ab"), flows)
    assert solution.compute_turn_flows()["ab"].sum() == approx(1)
    assert solution.compute_skim(KM).item() == approx(flows @ pd.Series(KM))
    with pytest.warns(FitWarning, match="leaves 1 of 1 trips"):
        closed = network.with_observed_start(start).changed(close="ab").solve(theta).flows()
    assert not closed.any()


def test_skim_is_zero_within_a_node_and_missing_with_no_route():
    network, theta = build_variant("node states")
    solution, pairs = network.solve(theta), {"origin": list("aed"), "destination": list("aoe")}
    assert_allclose(solution.compute_skim("km", pairs), [0, np.nan, 9])
    with pytest.raises(InputError, match=r"Name a numeric column of the links .*km"):
        solution.compute_skim("miles", pairs)
    with pytest.raises(InputError, match="no finite value for link 'ab'"):
        solution.compute_skim({"oa": 1}, pairs)


@pytest.fixture(scope="module")
def grouped_fit():
    network = RoadNetwork(LINKS, formula="cost + slope:age")
    solution = network.solve({"cost": -1.1, "slope:age": -0.4})
    return fastirl.fit(network, solution.simulate(DEMAND.assign(trips=300), seed=0))


@pytest.mark.parametrize("name", ["flows", "turn_flows"])
def test_groups_add_up_to_the_total(grouped_fit, name):
    scenario = grouped_fit.counterfactual(close="AB", start=DEMAND)
    total, groups = scenario.table(name), scenario.table(name, by="age")
    keys = [*total.columns[: total.columns.get_loc("before")]]
    assert_allclose(groups.groupby(keys, sort=False)["change"].sum(), total["change"], atol=1e-12)
    older = grouped_fit.counterfactual(close="AB", start=DEMAND[1:])
    assert_allclose(groups.query("age == 2")["after_se"], older.table(name)["after_se"], atol=1e-7)
    welfare = scenario.table("welfare", by="age").set_index("age")
    assert welfare.loc[2, "change"] == approx(older.welfare.loc["change", "estimate"])
    with pytest.raises(InputError, match="not a covariate"):
        scenario.table(name, by="sex")


def test_predicted_skim_has_the_delta_method_error(grouped_fit, tmp_path):
    grouped_fit.save(tmp_path / "a.fit")
    table = fastirl.load(tmp_path / "a.fit").predict("skim", attribute="km", start=DEMAND[:1])
    expected = grouped_fit.derived(
        lambda theta: grouped_fit.model.solve(theta).compute_skim("km", DEMAND[:1]).item()
    )
    assert_allclose(table[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_ban_and_new_toll_equal_a_network_built_with_them(variant):
    network, theta = build_variant(variant)
    ban, theta = {"from_link": ["ab"], "to_link": ["bd"]}, theta | {"toll": -0.7}
    scenario = fastirl.run_scenario(network, theta, start=DEMAND, ban=ban, add={"toll": {"cd": 2}})
    options = VARIANTS[variant][0] | {"banned": ban, "offset": {"toll": -0.7}}
    if "link_size" in options:  # the base of link size has no toll
        options["link_size"] = options["link_size"] | {"toll": 0}
    expected = RoadNetwork(LINKS.assign(toll=2.0 * (LINKS["link"] == "cd")), **options)
    del theta["toll"]
    assert_allclose(scenario.table("flows")["after"], expected.solve(theta).flows(DEMAND))
    assert_allclose(scenario.table("flows")["before"], network.solve(theta).flows(DEMAND))
    turns = scenario.table("turn_flows").set_index(["from_link", "to_link"])
    assert turns.loc[("ab", "bd"), "before"] > turns.loc[("ab", "bd"), "after"] == 0


def test_new_attribute_does_not_overwrite_an_unused_column():
    with pytest.raises(InputError, match=r"'km', a column of the links .* such as 'new_km'"):
        RoadNetwork(LINKS, features=["cost"]).changed(add={"km": {"cd": 2}})
    network = RoadNetwork(LINKS.assign(toll=0.0), features=["cost"])
    assert network.changed(add={"toll": {"cd": 2}}).names == ("cost", "toll")


def test_groups_may_be_a_demand_column_that_the_model_does_not_read():
    solution = RoadNetwork(LINKS, features=["cost"]).solve([-1])
    flows = solution.flows(DEMAND, by="age")
    for age, part in DEMAND.groupby("age"):
        assert_allclose(flows[age], solution.flows(part))


def test_new_toll_takes_its_coefficient_from_an_expression(grouped_fit):
    toll = grouped_fit.counterfactual(add={"toll": {"cd": 2}}, theta={"toll": "cost / 4"})
    expected = grouped_fit.counterfactual(add={"cost": {"cd": 0.5}})
    assert_allclose(toll.welfare[["estimate", "se"]], expected.welfare[["estimate", "se"]], 1e-5)
    with pytest.raises(InputError, match="'toll' was not fitted"):
        grouped_fit.counterfactual(add={"toll": {"cd": 2}})


def test_closure_reports_stranded_trips(grouped_fit):
    closure = grouped_fit.counterfactual(close=["de", "AB"], start=DEMAND)
    stranded = closure.table("stranded")
    assert stranded[["origin", "destination", "before", "after"]].to_numpy().tolist() == [
        ["o", "e", 0, 10]
    ]
    assert "10 trips" in closure.summary()
    served = grouped_fit.counterfactual(close=["de", "AB"], start=DEMAND[1:])
    assert served.table("stranded").empty
    assert_allclose(closure.table("flows")["after"], served.table("flows")["after"])
    total_losses = [each.welfare.loc["change", "estimate"] for each in (closure, served)]
    assert 20 * total_losses[0] == approx(10 * total_losses[1])
    skim = closure.table("skim", attribute="km")
    assert skim["remark"][skim["after"].isna()].tolist() == ["not determined"]
    with pytest.raises(InputError, match="unreachable"):
        closure.solution.flows(DEMAND.assign(origin="e"))
