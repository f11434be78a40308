"""Road network solutions against closed forms, value iteration and reference values."""

import math

import numpy as np
import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from network_models import (
    DEAD_END_LINKS,
    TRIANGLE_LINKS,
    A,
    B,
    C,
    D,
    build_network,
    make_demand,
    requires_external_data,
)
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import fastirl
from fastirl import InputError, RoadNetwork, Trips
from fastirl.datasets import town_tables


@pytest.mark.parametrize("extra", [0, 10_000])
def test_solution_splits_flow_between_parallel_links(extra):
    solution = build_network([("A", "B", cost + extra) for cost in (2, 1, 3)]).solve([-1])
    assert solution.value("A", "B") + extra == pytest.approx(-0.592394, abs=1e-6)
    assert_allclose(
        solution.flows(make_demand("A", "B")), [0.244728, 0.665241, 0.090031], atol=1e-6
    )
    assert solution.most_likely_route("A", "B") == [1]
    assert_allclose(solution.probabilities(Trips([["A", "B"]], by_node=True)), 1)


@pytest.mark.parametrize("offset", [None, {"u_turn": -1}])
def test_solution_excludes_routes_through_zones(offset):
    rows = [(1, 4, 1), (4, 5, 3), (5, 2, 1), (4, 3, 1), (3, 5, 1)]
    solution = build_network(rows, zones=[1, 2, 3], offset=offset).solve([-1])
    assert solution.value(1, 2) == pytest.approx(-5)
    assert_allclose(solution.flows(make_demand(1, 2)), [1, 1, 1, 0, 0], atol=1e-15)
    assert solution.value(3, 2) == solution.value(1, 3) == pytest.approx(-2)
    assert build_network(rows).solve([-1]).value(1, 2) == pytest.approx(-3.686738, abs=1e-6)
    with pytest.raises(InputError, match="node 3 is a zone"):
        solution.probabilities([[0, 3, 4, 2]])


def test_solution_assigns_no_flow_to_dead_ends_and_preserves_ids():
    solution = build_network(DEAD_END_LINKS).solve([-1])
    assert solution.value(A, C) == pytest.approx(-1.686738, abs=1e-6)
    flows = solution.flows(make_demand(A, C))
    assert_allclose(flows, [0.731059, 0.731059, 0.268941, 0], atol=1e-6)
    assert flows[3] == 0
    with pytest.raises(InputError, match=f"{C} is unreachable from {D}"):
        solution.value(D, C)
    values = solution.values({"origin": [D, A, B], "destination": [C, B, B]})
    assert values.to_dict() == {(D, C): -np.inf, (A, B): pytest.approx(-1), (B, B): 0}


@pytest.mark.parametrize("theta", [-0.5, -math.log(2), 0.0, 5.0, 1e4])
@pytest.mark.parametrize("drive_on", [False, True])
def test_solve_reports_links_of_divergent_cycle(theta, drive_on):
    with pytest.raises(InputError, match=r"is infinite.*cycle through links \d, \d"):
        build_network(TRIANGLE_LINKS, drive_on=drive_on).solve([theta]).value("a", "z")


@pytest.mark.parametrize("theta", [-1e-3, 0.0, 1.0])
@pytest.mark.parametrize("drive_on", [False, True])
def test_solve_raises_eagerly_if_all_destinations_diverge(theta, drive_on):
    model = RoadNetwork(town_tables(8)[0], features=["metres"], drive_on=drive_on)
    with pytest.raises(InputError, match="value function is infinite"):
        model.solve([theta])


def test_solve_defers_divergence_error_unless_trips_are_known():
    model, weight = build_network(TRIANGLE_LINKS), math.exp(-0.5)
    assert model.solve([-0.5]).value("a", "b") == pytest.approx(math.log(weight / (1 - weight)))
    with pytest.raises(InputError, match="value function is infinite"):
        model.with_observed_start(Trips([[2]])).solve([-0.5])


def test_solution_with_convergent_cycles_matches_closed_form():
    solution = build_network(TRIANGLE_LINKS).solve([-1])
    assert solution.value("a", "z") == pytest.approx(0.330893, abs=1e-6)
    assert solution.probabilities([[2]])[0] == pytest.approx(0.264241, abs=1e-6)


def test_near_zero_cost_loop_at_destination_preserves_accuracy():
    solution = build_network([("a", "z", 1), ("a", "z", 2), ("z", "z", 1e-12)]).solve([-1])
    probability = 1 / (1 + math.exp(-1))
    assert_allclose(
        solution.flows(make_demand("a", "z")), [probability, 1 - probability, 0], atol=1e-12
    )
    fit = fastirl.fit(
        build_network([("a", "z", 1), ("a", "z", 2), ("z", "z", 1e-12)]),
        Trips([[0], [1]], weights=[30, 10]),
        errors="hessian",
    )
    assert_allclose([fit.theta["cost"], fit.se["cost"]], [-math.log(3), 7.5**-0.5], rtol=1e-9)


def test_flows_ignore_divergent_cycles_outside_all_routes():
    rows = [
        ("a", "b", 1),
        ("c", "d", 1),
        ("a", "x", 1),
        ("x", "y", 0),
        ("y", "x", 0),
        ("y", "d", 1),
    ]
    demand = {"origin": ["a", "c"], "destination": ["b", "d"], "trips": [1, 2]}
    for drive_on in (False, True):
        flows = build_network(rows, drive_on=drive_on).solve([-1]).flows(demand)
        assert_allclose(flows, [1, 2, 0, 0, 0, 0], atol=1e-15)


def run_value_iteration(links, rewards, destination, drive_on):
    tails, heads = links["from_node"].to_numpy(), links["to_node"].to_numpy()
    values = np.full(tails.max() + 1, -np.inf)
    for _ in range(400):
        next_values = np.full(len(values), -np.inf)
        np.logaddexp.at(next_values, tails, rewards + values[heads])
        next_values[destination] = np.logaddexp(0, next_values[destination]) if drive_on else 0
        values = next_values
    return values


@pytest.mark.parametrize("drive_on", [False, True])
@pytest.mark.parametrize(
    ("cost_per_meter", "height_scale"), [(0.01, 0), (0.4, 0), (5, 0), (0.01, 900)]
)
def test_values_match_value_iteration_beyond_float_range(cost_per_meter, height_scale, drive_on):
    links, nodes = town_tables(10)
    height = height_scale * np.random.default_rng(0).normal(size=100)
    links["climb"] = height[links["to_node"]] - height[links["from_node"]]
    solution = RoadNetwork(links, features=["metres", "climb"], drive_on=drive_on).solve(
        [-cost_per_meter, 1]
    )
    rewards = links["climb"].to_numpy() - cost_per_meter * links["metres"].to_numpy()
    origins, destinations = nodes["node"].to_numpy()[:3], nodes["node"].to_numpy()[-20:]
    pairs = {
        "origin": np.tile(origins, 20),
        "destination": np.repeat(destinations, 3),
        "trips": [1] * 60,
    }
    expected = [
        run_value_iteration(links, rewards, destination, drive_on)[origins]
        for destination in destinations
    ]
    assert cost_per_meter < 5 or np.min(expected) < -10_000
    assert_allclose(solution.values(pairs), np.ravel(expected), rtol=1e-11, atol=1e-9)
    flows = solution.flows(pairs)
    net_inflow = np.bincount(links["to_node"], flows, 100) - np.bincount(
        links["from_node"], flows, 100
    )
    assert_allclose(net_inflow[origins], -20, atol=1e-8)
    assert_allclose(net_inflow[destinations], 3, atol=1e-8)


def test_simulated_route_frequencies_match_probabilities():
    solution = build_network(TRIANGLE_LINKS, drive_on=True).solve([-1.2])
    trips = solution.simulate(make_demand("a", "b", 20_000), seed=1)
    frequencies = pd.Series(map(tuple, trips.routes)).value_counts(normalize=True)[:6]
    probabilities = solution.probabilities([list(route) for route in frequencies.index]).to_numpy()
    assert (np.abs(frequencies - probabilities) < 4 * np.sqrt(probabilities / 20_000)).all()
    assert solution.most_likely_route("a", "b") == list(frequencies.index[0])
    link_frequencies = np.bincount(np.concatenate(trips.routes), minlength=9) / 20_000
    assert_allclose(link_frequencies, solution.flows(make_demand("a", "b")), atol=0.02)


def test_accessibility_is_logsum_over_destinations():
    solution = build_network(DEAD_END_LINKS, temperature=2).solve([-1])
    actual = solution.accessibility({C: 10, B: 3, D: 0})
    value_to_c = 2 * logsumexp([-2 / 2, -3 / 2])
    assert actual[A] == pytest.approx(2 * logsumexp([value_to_c / 2, -1 / 2], b=[10, 3]))
    assert actual[B] == pytest.approx(2 * logsumexp([-1 / 2, 0], b=[10, 3]))
    assert actual[D] == -np.inf


@requires_external_data
def test_sioux_falls_values_match_reference():
    files = [
        EXTERNAL_DATA_DIRECTORY / "tntp" / f"SiouxFalls_{kind}.tntp" for kind in ("net", "node")
    ]
    model = RoadNetwork.from_tntp(*files, features=["free_flow_time"], drive_on=False)
    assert model.solve([-1]).value(1, 20) == pytest.approx(-21.669074, abs=1e-6)
    assert model.solve([-0.5]).value(1, 20) == pytest.approx(-9.345744, abs=1e-6)
    assert model.solve([-0.330896]).value(1, 20) > 0
    with pytest.raises(InputError, match="value function is infinite"):
        model.solve([-0.330894]).value(1, 20)
