"""Link size, nested recursive logit and the discount, against enumeration and published fits."""

import math
import pickle
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from network_models import make_demand, requires_external_data
from numpy.testing import assert_allclose
from round_trip import assert_round_trip

import fastirl
from fastirl import InputError, RoadNetwork, Trips
from fastirl.data.grouping import group_by_decision
from fastirl.datasets import TOWN_THETA, town, town_tables

# Parallel links, a dead end (9) and, unless the last two are closed, cycles.
LINKS = pd.DataFrame(
    [
        *[("o", "a", 1.0, 0.2), ("o", "b", 1.5, 1.0), ("a", "b", 0.4, -0.5), ("a", "c", 1.2, 0.3)],
        *[("b", "c", 0.6, 0.9), ("b", "c", 0.9, -1.0), ("b", "z", 2.0, 0.0), ("c", "z", 0.7, 0.4)],
        *[("c", "z", 1.1, 0.6), ("a", "x", 0.1, 0.1), ("c", "a", 2.5, -0.2), ("z", "b", 3.0, 0.7)],
    ],
    columns=["from_node", "to_node", "cost", "width"],
).rename_axis("link")
CYCLE_LINKS, BASE_COST = [10, 11], -3.0
VARIANTS = {
    "link size": {"link_size": -0.8},
    "nested": {"scale:width": 0.5},
    "discount": {"discount": 0.8},
    "all": {"link_size": -0.8, "scale:width": -0.4, "discount": 0.9},
}


def solve_variant(settings, cost=-2.0, **options):
    theta = {"cost": cost} | {key: settings[key] for key in settings.keys() - {"discount"}}
    network = RoadNetwork(
        LINKS,
        features=["cost", *["link_size"] * ("link_size" in theta)],
        link_size={"cost": BASE_COST} if "link_size" in theta else None,
        scale="width" if "scale:width" in theta else None,
        discount=settings.get("discount", 1),
        **options,
    )
    return network.solve(theta)


def enumerate_routes(rewards, scales, discount, closed, drive_on):
    """Return the value of o to z, and the routes with a probability above 1e-13.

    The values are those of the tree of all routes, which is expanded to a fixed depth.
    """
    heads, open_links = LINKS.to_node.tolist(), LINKS.drop(closed)
    outgoing = {
        node: links.tolist() for node, links in open_links.groupby("from_node").groups.items()
    }

    @cache
    def list_actions(link, depth):
        node = "o" if link is None else heads[link]
        actions = {None: 0.0} if node == "z" else {}
        if depth < 60 and (drive_on or node != "z"):
            for next_link in outgoing.get(node, []):
                if (value := compute_value(next_link, depth + 1)) > -np.inf:
                    actions[next_link] = rewards[next_link] + discount * value
        return actions

    @cache
    def compute_value(link, depth):
        scale, values = scales.get(link, 1.0), [*list_actions(link, depth).values()]
        return scale * np.logaddexp.reduce(np.divide(values, scale)) if values else -np.inf

    routes, pending = {}, [((), 1.0)]
    while pending:
        route, probability = pending.pop()
        link, depth = route[-1] if route else None, len(route)
        for action, value in list_actions(link, depth).items():
            share = math.exp((value - compute_value(link, depth)) / scales.get(link, 1.0))
            if action is None:
                routes[route] = probability * share
            elif probability * share > 1e-13:
                pending.append(((*route, action), probability * share))
    return compute_value(None, 0), routes


def count_entries(routes):
    return sum(share * np.bincount(route, minlength=len(LINKS)) for route, share in routes.items())


@pytest.mark.parametrize(
    ("closed", "drive_on"), [(CYCLE_LINKS, True), ([], True), ([], False)], ids=str
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_solution_matches_enumeration_of_routes(variant, closed, drive_on):
    settings, costs = VARIANTS[variant], LINKS.cost.to_numpy()
    link_sizes = count_entries(enumerate_routes(BASE_COST * costs, {}, 1, closed, drive_on)[1])
    value, routes = enumerate_routes(
        -2.0 * costs + settings.get("link_size", 0) * link_sizes,
        np.exp(settings.get("scale:width", 0) * LINKS.width).to_dict(),
        settings.get("discount", 1),
        closed,
        drive_on,
    )
    solution = solve_variant(settings, closed=closed, drive_on=drive_on)
    assert solution.value("o", "z") == pytest.approx(value, abs=1e-9)
    assert_allclose(solution.probabilities([*map(list, routes)]), [*routes.values()], rtol=1e-8)
    assert_allclose(solution.flows(make_demand("o", "z")), count_entries(routes), atol=1e-8)
    assert tuple(solution.most_likely_route("o", "z")) == max(routes, key=routes.get)


def test_simulated_trips_have_the_model_flows():
    solution, demand = solve_variant(VARIANTS["all"]), make_demand("o", "z", 20_000)
    trips = solution.simulate(demand, seed=0).to_table()
    expected = solution.flows(demand)
    counts = np.bincount(trips["link"].astype(int), minlength=len(LINKS))
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("variant", ["link size", "nested"])
def test_values_stay_exact_where_their_exponentials_underflow(variant):
    solution = solve_variant(VARIANTS[variant], cost=-600.0, closed=CYCLE_LINKS)
    settings, costs = VARIANTS[variant], LINKS.cost.to_numpy()
    link_sizes = count_entries(enumerate_routes(BASE_COST * costs, {}, 1, CYCLE_LINKS, True)[1])
    value, _ = enumerate_routes(
        -600.0 * costs + settings.get("link_size", 0) * link_sizes,
        np.exp(settings.get("scale:width", 0) * LINKS.width).to_dict(),
        1,
        CYCLE_LINKS,
        True,
    )
    assert solution.value("o", "z") == pytest.approx(value, rel=1e-13)


def test_unlikely_route_has_a_finite_log_probability():
    network = RoadNetwork(LINKS, features=["cost", "link_size"], link_size={"cost": -1})
    plain, route = RoadNetwork(LINKS, features=["cost"]).solve([-160]), [[0, 3, 10, 3, 7, 11, 6]]
    actual = network.solve([-160, 0]).log_probabilities(route)
    assert_allclose(actual, plain.log_probabilities(route), rtol=1e-12)


@pytest.mark.parametrize("variant", ["link size", "nested"])
def test_infinite_values_raise_and_have_an_infinite_loss(variant):
    with pytest.raises(InputError, match=r"infinite at this theta: a cycle through links"):
        solve_variant(VARIANTS[variant], cost=0.3).value("o", "z")
    network = RoadNetwork(LINKS, features=["cost"], scale="width")
    loss = network.build_loss(Trips([[0, 3, 7]]), "mle")
    assert loss.evaluate(np.array([0.3, 0.5])).value == np.inf
    cut = loss.find_feasibility_cut(np.array([0.3, 0.5]))
    assert cut.violation > 0
    assert cut.normal[0] > 0


def test_small_scales_make_values_finite_where_the_plain_model_diverges():
    links = LINKS.assign(width=LINKS.width - 4)
    with pytest.raises(InputError, match="infinite"):
        RoadNetwork(links, features=["cost"]).solve([-0.1])
    solution = RoadNetwork(links, features=["cost"], scale="width").solve([-0.1, 1])
    scales = np.exp(links.width).to_dict()
    value, _ = enumerate_routes(-0.1 * links.cost.to_numpy(), scales, 1, [], True)
    assert solution.value("o", "z") == pytest.approx(value, abs=1e-10)


def test_flows_reject_a_discount_at_which_trips_never_arrive():
    rows = [("a", "b", 0.0), ("b", "a", 0.0), ("b", "z", 60.0)]
    links = pd.DataFrame(rows, columns=["from_node", "to_node", "cost"]).rename_axis("link")
    solution = RoadNetwork(links, features=["cost"], discount=0.5).solve([-1])
    with pytest.raises(InputError, match="almost never arrive"):
        solution.flows(make_demand("a", "z"))


@cache
def simulate_town():
    """Return a network with every extension, its true theta, and trips."""
    links, nodes = town_tables(6)
    network = RoadNetwork(
        links,
        nodes=nodes,
        features=[*TOWN_THETA, "link_size"],
        link_size=TOWN_THETA,
        scale=["main_road", "out_degree"],
        discount=0.97,
    )
    theta = TOWN_THETA | {"link_size": -0.4, "scale:main_road": 0.3, "scale:out_degree": -0.1}
    pairs = np.random.default_rng(0).choice(nodes["node"], (40, 2))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    demand = pd.DataFrame(pairs, columns=["origin", "destination"]).assign(trips=50)
    return network, theta, network.solve(theta).simulate(demand, seed=0)


def test_fit_recovers_theta_and_survives_saving(tmp_path):
    network, theta, trips = simulate_town()
    fit = fastirl.fit(network, trips)
    assert (abs(fit.theta - pd.Series(theta)) < 3 * fit.se).all()
    assert fit.log_likelihood == pytest.approx(fit.solution.log_probabilities(trips).sum())
    loaded = assert_round_trip(fit, tmp_path)
    assert (loaded.model.link_size, loaded.model.discount) == (TOWN_THETA, 0.97)
    assert_allclose(loaded.solution.flows(), fit.solution.flows())


def test_start_for_large_problems_leads_to_the_same_fit(monkeypatch):
    network, _, trips = simulate_town()
    expected = fastirl.fit(network, trips)
    monkeypatch.setattr("fastirl.models.network.fitting.policy_loss._MIN_LARGE_BLOCK_COUNT", 1)
    actual = fastirl.fit(network, trips)
    assert_allclose(actual.theta, expected.theta, atol=1e-6)
    assert_allclose(actual.se, expected.se, rtol=1e-6)


def test_cached_link_sizes_equal_recomputed_ones_and_are_not_pickled(monkeypatch):
    network, theta, trips = simulate_town()
    loss, theta = network.build_loss(trips, "mle"), np.array([*theta.values()])
    loss.evaluate(1.1 * theta)
    cached, restored = loss.evaluate(theta).gradient, pickle.loads(pickle.dumps(loss))
    assert loss.batch._link_sizes
    assert not restored.batch._link_sizes
    monkeypatch.setattr("fastirl.models.network.lanes.batch._MAX_CACHE_BYTES", 0)
    assert_allclose(cached, restored.evaluate(theta).gradient, atol=1e-8)


def test_nested_fit_recovers_from_an_infinite_start():
    network, _, trips = simulate_town()
    fit = fastirl.fit(network.with_discount(1), trips, fixed={"scale:out_degree": 0.7})
    assert fit.status == "converged"
    assert np.isfinite(fit.solution.flows()).all()


def test_objective_derivatives_match_finite_differences():
    network, theta, trips = simulate_town()
    network, theta = network.with_observed_start(trips), np.array([*theta.values()])
    step = 1e-5 * np.random.default_rng(0).normal(size=len(theta))
    center, upper, lower = (network.solve(theta + sign * step) for sign in (0, 1, -1))
    assert center.gradient @ step == pytest.approx((upper.objective - lower.objective) / 2, 1e-6)
    assert_allclose(center.hessian @ step, (upper.gradient - lower.gradient) / 2, atol=1e-11)


def test_estimated_discount_covers_the_truth():
    network, _, trips = simulate_town()
    fit = fastirl.fit(network.with_discount(1), trips, estimate_discount=True)
    assert abs(fit.theta["discount"] - 0.97) < 3 * fit.se["discount"] < 0.1
    bhhh = fastirl.fit(fit.model, trips, estimate_discount=True, errors="bhhh")
    assert bhhh.se["discount"] == pytest.approx(fit.se["discount"], rel=0.25)


@pytest.mark.parametrize("discount", [1, 0.9])
def test_log_likelihoods_of_decisions_have_their_scores(discount):
    network, trips = town()
    loss, groups = (
        network.with_discount(discount).build_loss(trips, "mle"),
        group_by_decision(trips).groups,
    )
    theta = np.array([TOWN_THETA[name] for name in network.names])
    center, upper, lower = (loss.evaluate(theta * factor) for factor in (1, 1 + 1e-5, 1 - 1e-5))
    assert center.compute_log_likelihoods(groups).sum() == pytest.approx(-center.value)
    slopes = (upper.compute_log_likelihoods(groups) - lower.compute_log_likelihoods(groups)) / 2e-5
    assert_allclose(
        slopes, center.compute_scores(groups, with_information=False)[0] @ theta, atol=1e-6
    )


def test_mixture_separates_two_types_with_link_size():
    network, theta, trips = simulate_town()
    network, tables = network.with_observed_start(trips), []
    for index, left_turn in enumerate((0.5, -2.5)):
        table = network.solve(theta | {"left_turn": left_turn}).simulate(300, seed=index).to_table()
        tables.append(
            table.assign(trip=table.trip + 300 * index, driver=table.trip % 20 * 2 + index)
        )
    trips = fastirl.Demonstrations.from_trips(pd.concat(tables), cluster="driver")
    fit = fastirl.fit(fastirl.Mixture(network, 2, vary=["left_turn"]), trips, starts=1)
    estimates = fit.theta.filter(like="left_turn").sort_values()
    assert (abs(estimates - [-2.5, 0.5]) < 3 * fit.se[estimates.index]).all()


def test_default_base_is_the_plain_estimate_and_is_printed():
    plain, trips = town(6, trips=300)
    network = RoadNetwork(**plain.definition() | {"features": [*TOWN_THETA, "link_size"]})
    fit, base = fastirl.fit(network, trips), fastirl.fit(plain, trips).theta
    assert fit.model.link_size == pytest.approx(base.to_dict(), rel=1e-9)
    assert f"link size at (minutes = {base['minutes']:.6g}" in " ".join(fit.summary().split())
    with pytest.raises(InputError, match="Link size needs base coefficients"):
        network.solve(fit.theta).flows(make_demand(*town_tables(6)[1]["node"][:2]))


@pytest.mark.parametrize("options", [{}, {"scale": "main_road"}], ids=["plain", "nested"])
def test_feature_of_an_unused_distant_link_is_unbounded(options):
    links, nodes = town_tables(14)
    corner = nodes[(nodes.x < nodes.x.quantile(0.4)) & (nodes.y < nodes.y.quantile(0.4))]
    pairs = np.random.default_rng(0).choice(corner.node, (250, 2))
    demand = pd.DataFrame(pairs, columns=["origin", "destination"]).query("origin != destination")
    solution = RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA)).solve(TOWN_THETA)
    flows = solution.flows(demand := demand.assign(trips=2))
    links["distant"] = links.link == flows[flows < 1e-8].idxmax()
    network = RoadNetwork(links, nodes=nodes, features=[*TOWN_THETA, "distant"], **options)
    with pytest.warns(fastirl.FitWarning, match="No finite estimate exists for distant"):
        fit = fastirl.fit(network, solution.simulate(demand, seed=0))
    assert np.isfinite(fit.se).tolist() == [name != "distant" for name in network.names]


def test_scenario_recomputes_link_size():
    network = RoadNetwork(LINKS, features=["cost", "link_size"], link_size={"cost": BASE_COST})
    actual = network.changed(close=[4]).solve([-2, -0.8]).flows(make_demand("o", "z"))
    expected = solve_variant(VARIANTS["link size"], closed=[4]).flows(make_demand("o", "z"))
    assert_allclose(actual, expected)


def test_column_named_link_size_is_an_ordinary_attribute():
    network = RoadNetwork(LINKS.assign(link_size=LINKS.cost), features=["link_size"])
    expected = RoadNetwork(LINKS, features=["cost"]).solve([-2]).value("o", "z")
    assert network.solve([-2]).value("o", "z") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link_size": {"cost": -1}}, "no feature computes link size"),
        ({"features": ["cost", "link_size"], "link_size": {"cots": -1}}, "'cots'.*'cost'"),
        ({"features": ["cost", "link_size"], "link_size": True}, "must map feature names"),
        ({"features": ["cost", "link_size"], "link_size": {"cost": 1}}, "infinite at the base"),
        ({"scale": ["u_turn"]}, "numeric column of `links`"),
        ({"scale": ["widht"]}, "'widht'.*'width'"),
        ({"scale": ["width", "link_constant"]}, "'link_constant' is constant"),
        ({"discount": 1.5}, "from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fastirl.fit(RoadNetwork(LINKS, **{"features": ["cost"]} | options), Trips([[0, 3, 7]]))


def test_methods_that_need_a_linear_model_reject_a_nested_one():
    network, theta, trips = simulate_town()
    with pytest.raises(InputError, match="Use method='mle'"):
        fastirl.fit(network, trips, method="minmax")
    with pytest.raises(InputError, match="`scale` or a discount"):
        fastirl.compare(network.with_observed_start(trips), theta, theta)


def read_published_fits():
    """Return the cells of the table of link size and nested fits, by row."""
    text = (EXTERNAL_DATA_DIRECTORY / "borlange" / "SOURCE.md").read_text()
    lines = text.split("## Link size and nested")[1].splitlines()
    header, _, *rows = (line.strip("|").split("|") for line in lines if line.startswith("|"))
    return [dict(zip(map(str.strip, header), map(str.strip, row), strict=True)) for row in rows]


def parse_numbers(text):
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", text)]


@requires_external_data
@pytest.mark.parametrize("row_index", [0, 2, 4, 5])
def test_borlange_fits_match_published_rows(row_index, monkeypatch):
    # By default, errors may come from the solver's last iterate, which changes their fifth digit.
    monkeypatch.setattr("fastirl.estimation.estimate.MAX_DISTANCE_FOR_REUSE", 0)
    rows, directory = read_published_fits(), EXTERNAL_DATA_DIRECTORY / "borlange"
    row, links = rows[row_index], pd.read_csv(directory / "scale_attributes.csv")
    expected = {name: float(cell) for name, cell in [*row.items()][1:-1] if cell}
    features, options = list(expected), {}
    if "link_size" in features:
        base = parse_numbers((rows[2] if "B's base" in row["Model"] else row)["Model"])
        options["link_size"] = dict(zip(features, np.resize(base, len(features) - 1), strict=False))
    if "scale" in row["Model"]:
        options["scale"] = list(links.columns[1:])
        names = [f"scale:{name}" for name in options["scale"]]
        expected |= dict(zip(names, parse_numbers(row["Model"]), strict=True))
    tables = {name: directory / f"{name}.csv" for name in ("turns", "destinations")}
    trips = fastirl.Demonstrations.from_trips(directory / "trips.csv")
    fit = fastirl.fit(
        RoadNetwork(links, features=features, **tables, **options), trips, errors="sandwich"
    )
    log_likelihood, *tolerance = parse_numbers(row["log-likelihood"])
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=max([1e-4, *tolerance]))
    # The last row was computed on a pruned network, and is given to 0.001.
    precision = 1e-3 if tolerance else 1e-4 if "scale" in options else 2e-6
    assert fit.theta.to_dict() == pytest.approx(expected, abs=precision)
    if "scale" not in options:
        errors = {name: float(rows[row_index + 1][name]) for name in features}
        assert fit.se.to_dict() == pytest.approx(errors, abs=2e-6)
