"""Road network fits against tabular models, closed forms and published estimates."""

import math

import numpy as np
import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from network_models import (
    DEAD_END_LINKS,
    A,
    B,
    C,
    D,
    build_network,
    make_demand,
    requires_external_data,
)
from numpy.testing import assert_allclose

import fastirl
from fastirl import InputError, RoadNetwork, Trips
from fastirl.datasets import TOWN_THETA, town, town_tables


def test_fit_rejects_disconnected_route_with_trip_and_step():
    trips = Trips([[A, B, C], [A, B, D], [A, C, B, D]], by_node=True, names=["x", "y", "z"])
    with pytest.raises(
        InputError, match=r"trip 'y', step 2.*no link from node 17 to node 0.*2 of 3"
    ):
        fastirl.fit(build_network(DEAD_END_LINKS), trips)
    with pytest.raises(InputError, match=r"trip 1, step 1, link 3 cannot follow link 0.*1 of 2"):
        fastirl.fit(build_network(DEAD_END_LINKS), Trips([[0, 1], [0, 3]]))


def test_summaries_and_errors_use_trip_terminology():
    model, trips = town(8, trips=200)
    fit = fastirl.fit(RoadNetwork(**model.definition() | {"features": ["minutes"]}), trips)
    text = f"{fit.summary()} {fastirl.plan(fit, se=0.01)} {fastirl.side_by_side({'a': fit})}"
    assert "in 200 trips" in text
    assert "episode" not in text
    assert "transitions" not in text
    with pytest.raises(InputError, match=r"trip 4, step 0 is also.*each trip"):
        Trips.read({"trip": [4, 4], "step": [0, 0], "link": [1, 2]})


def test_infeasible_fit_reports_zero_cost_cycle():
    rows = [("a", "b", 0), ("b", "a", 0), ("b", "z", 1), ("a", "z", 2)]
    with pytest.raises(InputError, match=r"No theta.*through links (0, 1|1, 0)"):
        fastirl.fit(build_network(rows), Trips([[0, 2], [3]]))


def make_random_tables(seed):
    """Return links and turns of a ring with chords, a parallel link, a self-loop and a dead end.

    Some turns are omitted.
    """
    rng = np.random.default_rng(seed)
    tails = np.r_[np.arange(6), rng.integers(0, 6, 8), 0, 2, 3]
    heads = np.r_[(np.arange(6) + 1) % 6, rng.integers(0, 6, 8), 1, 2, 6]
    links = pd.DataFrame({"link": range(17), "from_node": tails, "to_node": heads})
    links["cost"], links["fee"] = rng.uniform(1.2, 2, 17), rng.uniform(0, 0.3, 17)
    from_links, to_links = np.nonzero(heads[:, None] == tails)
    turns = pd.DataFrame({"from_link": from_links, "to_link": to_links})
    turns["bend"] = rng.uniform(-0.2, 0.5, len(turns))
    return links, turns[(to_links < 6) | (rng.random(len(turns)) < 0.9)]


def build_equivalent_tabular(links, turns, names, destinations, drive_on, temperature):
    """States are (destination, link or origin node) and a terminal state; action 17 stops."""
    states_per_destination = 17 + 7
    allowed_turns = {(turn.from_link, turn.to_link): turn.bend for turn in turns.itertuples()}
    allowed_turns |= {(17 + link.from_node, link.link): 0.0 for link in links.itertuples()}
    terminal_state = len(destinations) * states_per_destination
    successors = np.full((terminal_state + 1, 18), -1)
    features = {
        name: np.zeros(successors.shape) for name in ("cost", "bend", "link_constant", "fee")
    }
    for index, node in enumerate(destinations):
        final_links = np.flatnonzero(links["to_node"] == node)
        usable_turns = {
            pair: bend
            for pair, bend in allowed_turns.items()
            if drive_on or pair[0] not in final_links
        }
        reaches_destination = set(final_links)
        for _ in range(states_per_destination):
            reaches_destination |= {
                state for state, link in usable_turns if link in reaches_destination
            }
        for (state, link), bend in usable_turns.items():
            if link in reaches_destination:
                successors[index * states_per_destination + state, link] = (
                    index * states_per_destination + link
                )
                feature_values = links["cost"][link], bend, 1, -links["fee"][link]
                for table, value in zip(features.values(), feature_values, strict=True):
                    table[index * states_per_destination + state, link] = value
        successors[index * states_per_destination + final_links, 17] = terminal_state
    return fastirl.Tabular(
        successors,
        {name: features[name] for name in names},
        offset=features["fee"],
        terminal=(successors < 0).all(axis=1),
        temperature=temperature,
    )


@pytest.mark.parametrize("drive_on", [False, True])
@pytest.mark.parametrize("by_turn", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_fit_matches_equivalent_tabular_model(seed, by_turn, drive_on):
    links, turns = make_random_tables(seed)
    names = ["cost", "bend" if by_turn else "link_constant"]
    options = {"features": names, "offset": {"fee": -1}, "drive_on": drive_on, "temperature": 0.8}
    network = RoadNetwork(links, turns=turns if by_turn else None, **options)
    if not by_turn:
        from_links, to_links = np.nonzero(
            links["to_node"].to_numpy()[:, None] == links["from_node"].to_numpy()
        )
        turns = pd.DataFrame({"from_link": from_links, "to_link": to_links, "bend": 0.0})
    destinations, theta = [2, 4], np.array([-0.7, -0.3])
    tabular = build_equivalent_tabular(links, turns, names, destinations, drive_on, 0.8)
    demand = {"origin": [0, 5, 1], "destination": [2, 2, 4], "trips": [40, 40, 40]}
    simulated = network.solve(theta).simulate(demand, seed=seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(simulated))
    trips, states = simulated.with_weights(weights), []
    for route in trips.routes:
        state_offset = 24 * destinations.index(links["to_node"][route[-1]])
        states.append([*(state_offset + np.array([17 + links["from_node"][route[0]], *route])), 48])
    episodes = fastirl.Demonstrations(
        states, [[*route, 17] for route in trips.routes], weights=weights
    )

    actual = network.build_loss(trips, "mle").evaluate(theta)
    expected = tabular.build_loss(episodes, "mle").evaluate(theta)
    for attribute in ("value", "gradient", "hessian", "information"):
        assert_allclose(
            getattr(actual, attribute), getattr(expected, attribute), rtol=1e-9, atol=1e-9
        )
    for options in (
        {"errors": "robust"},
        {"errors": "hessian"},
        {"method": "minmax", "penalty": 0.1},
    ):
        fit = fastirl.fit(network, trips, **options)
        reference = fastirl.fit(tabular, episodes, **options)
        assert_allclose(fit.theta, reference.theta, atol=1e-9)
        assert_allclose(fit.se, reference.se, atol=1e-9)
    for attribute in ("objective", "gradient", "hessian"):
        assert_allclose(
            getattr(fit.solution, attribute), getattr(reference.solution, attribute), atol=1e-8
        )
    if not drive_on:
        bhhh = fastirl.fit(network, trips, errors="bhhh").se
        reference = fastirl.fit(tabular, episodes, errors="bhhh")
        assert_allclose(bhhh, reference.se, atol=1e-9)


def test_fit_is_invariant_to_units_and_large_potentials():
    links, nodes = town_tables(10)
    _, trips = town(10, trips=300)
    reference = fastirl.fit(RoadNetwork(links, features=["minutes", "link_constant"]), trips)
    # A potential adds the same utility to every route of an origin-destination pair.
    x = nodes.set_index("node")["x"]
    links["uphill"] = -8 * (x[links["to_node"]].to_numpy() - x[links["from_node"]].to_numpy())
    links["minutes"] *= 60_000
    transformed = fastirl.fit(
        RoadNetwork(links, features=["minutes", "link_constant"], offset="uphill"), trips
    )
    assert transformed.solution.value(x.idxmin(), x.idxmax()) < -10_000
    assert_allclose(transformed.theta * [60_000, 1], reference.theta, rtol=1e-7)
    assert_allclose(transformed.se * [60_000, 1], reference.se, rtol=1e-6)
    assert transformed.log_likelihood == pytest.approx(reference.log_likelihood, abs=1e-6)


@pytest.mark.parametrize("features", [["metres"], ["minutes", "main_road"], ["u_turn", "minutes"]])
@pytest.mark.parametrize("drive_on", [False, True])
def test_fit_recovers_from_infeasible_initial_theta(features, drive_on, monkeypatch):
    links, _ = town_tables(12)
    model = RoadNetwork(links, features=features, drive_on=drive_on)
    true_theta = [{"metres": -0.01, "minutes": -6.0}.get(name, -0.5) for name in features]
    nodes = np.unique(links["from_node"])
    demand = {"origin": nodes[:20], "destination": nodes[-20:], "trips": [20] * 20}
    trips = model.solve(true_theta).simulate(demand, seed=0)
    fit = fastirl.fit(model, trips)
    assert (np.abs(fit.theta - true_theta) < 3.5 * fit.se).all()
    monkeypatch.setattr(
        type(model.build_loss(trips, "mle")),
        "compute_initial_theta",
        lambda _: np.zeros(len(true_theta)),
    )
    assert_allclose(fastirl.fit(model, trips).theta, fit.theta, rtol=1e-7)


def test_collinear_and_potential_features_are_unidentified():
    links, nodes = town_tables(10)
    _, trips = town(10, trips=200)
    y = nodes.set_index("node")["y"]
    links["climb"] = y[links["to_node"]].to_numpy() - y[links["from_node"]].to_numpy()
    links["seconds"] = 60 * links["minutes"]
    model = RoadNetwork(links, features=["minutes", "seconds", "climb", "link_constant"])
    fit = fastirl.fit(model, trips)
    reference = fastirl.fit(RoadNetwork(links, features=["minutes", "link_constant"]), trips)
    assert fastirl.identify(model).rank == fit.identification.rank == 2
    assert fit.identification.structural_null_space.shape[1] == 2
    assert np.isinf(fit.se).tolist() == [True, True, True, False]
    assert_allclose(fit.combinations.iloc[0], [reference.theta["minutes"], reference.se["minutes"]])
    assert fastirl.identify(reference.model).rank == 2


def test_unobserved_turn_type_has_no_finite_estimate():
    model, trips = town(10, trips=200)
    trips_without_u_turns = model.solve(TOWN_THETA | {"u_turn": -50.0}).simulate(
        trips.to_table()
        .groupby("trip")
        .first()
        .assign(
            trips=1, origin=lambda table: town_tables(10)[0]["from_node"][table["link"]].to_numpy()
        ),
        seed=0,
    )
    with pytest.warns(fastirl.FitWarning, match="u_turn"):
        fit = fastirl.fit(model, trips_without_u_turns)
    assert np.isinf(fit.se).tolist() == [False, False, False, True]


def test_counterfactual_closure_and_toll_match_closed_form():
    model = build_network(DEAD_END_LINKS)
    fit = fastirl.fit(model, Trips([[0, 1], [2]], weights=[30, 10]))
    assert fit.theta["cost"] == pytest.approx(-math.log(3))
    closure = fit.counterfactual(close=[1])
    assert_allclose(closure.table("flows")["after"], [0, 0, 40, 0], atol=1e-12)
    assert closure.welfare["estimate"]["change"] == pytest.approx(math.log(1 / 4))
    toll = fit.counterfactual(add={"cost": {0: 1.0}})
    assert_allclose(toll.table("flows")["change"], [-10, -10, 10, 0], atol=1e-7)
    assert toll.welfare["estimate"]["change"] == pytest.approx(math.log(1 / 2))
    custom_demand_flows = fit.counterfactual(close=[1], start=make_demand(A, C, 8)).table("flows")
    assert_allclose(custom_demand_flows["change"], [-6, -6, 6, 0], atol=1e-7)
    direct_link_model = build_network(DEAD_END_LINKS[::-1][1:2])
    assert fit.counterfactual(model=direct_link_model).welfare["estimate"][
        "change"
    ] == pytest.approx(math.log(1 / 4))
    assert "leaves 40 trips without a route" in fit.counterfactual(close=[1, 2]).summary()


def test_fit_is_independent_of_thread_count(monkeypatch):
    results = []
    for thread_count in (1, 3):
        monkeypatch.setenv("FASTIRL_THREADS", str(thread_count))
        fit = fastirl.fit(*town(12, trips=300))
        results.append(np.r_[fit.theta, fit.se, fit.solution.flows()])
    assert (results[0] == results[1]).all()


def test_town_fit_recovers_theta_and_plans_sample_size():
    model, trips = town()
    fit = fastirl.fit(model, trips)
    assert (np.abs(fit.theta - pd.Series(TOWN_THETA)) < 3 * fit.se).all()
    assert fit.specification.p_value > 0.01
    assert fastirl.plan(fit, se={"minutes": fit.se["minutes"] / 2}).episodes == pytest.approx(
        8000, abs=1
    )
    assert fastirl.plan(fit, excess_kl=0.001).episodes == pytest.approx(4 / 2 / 0.001, rel=0.15)
    kl = fastirl.compare(model, fit, TOWN_THETA).kl
    loss_at_true_theta = (
        model.build_loss(trips, "mle").evaluate(np.array([*TOWN_THETA.values()])).value
    )
    assert kl * len(trips) == pytest.approx(loss_at_true_theta + fit.log_likelihood, rel=1e-6)


def load_borlange(features):
    directory = EXTERNAL_DATA_DIRECTORY / "borlange"
    tables = {name: directory / f"{name}.csv" for name in ("links", "turns", "destinations")}
    return RoadNetwork(features=features, **tables), fastirl.Demonstrations.from_trips(
        directory / "trips.csv"
    )


@requires_external_data
@pytest.mark.parametrize(
    ("theta", "hessian", "sandwich", "log_likelihood"),
    [
        (
            {
                "travel_time": -2.494121,
                "left_turn": -0.933081,
                "link_constant": -0.411123,
                "u_turn": -4.458823,
            },
            [0.064434, 0.026288, 0.010319, 0.112850],
            [0.097974, 0.029720, 0.012703, 0.114004],
            -6302.9294,
        ),
        (
            {"link_constant": -1.155154, "travel_time": -3.900877},
            [0.010772, 0.068982],
            [0.014944, 0.126544],
            -10346.4090,
        ),
    ],
)
def test_borlange_fit_matches_published_estimates(theta, hessian, sandwich, log_likelihood):
    data = load_borlange(list(theta))
    for errors, expected in (("hessian", hessian), ("sandwich", sandwich)):
        fit = fastirl.fit(*data, errors=errors)
        assert_allclose(fit.theta, list(theta.values()), atol=1e-6)
        assert_allclose(fit.se, expected, atol=1e-6)
        assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-4)
