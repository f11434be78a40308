"""Formulas over link, turn and trip columns, against networks with precomputed columns."""

import json
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from round_trip import assert_round_trip

import fastirl
from fastirl import InputError, Pooled, RoadNetwork, Trips
from fastirl.datasets import town_tables
from fastirl.losses.sum import SumLoss

LINKS, NODES = town_tables(6)
LINKS = LINKS.assign(
    highway=np.where(LINKS.main_road, "primary", np.where(LINKS.link % 3, "local", "lane")),
    peak_minutes=LINKS.minutes * (1 + LINKS.link % 4 / 3),
)
TIME = "np.where(period == 'peak', peak_minutes, minutes)"
FORMULA = f"{TIME} + minutes:C(highway) + minutes:main_road:woman + left_turn:age + link_constant"


def build_network(formula, links=LINKS, **options):
    return RoadNetwork(links, nodes=NODES, formula=formula, **options)


def make_demand(row_count=60, trips=12):
    rng = np.random.default_rng(0)
    pairs = rng.choice(NODES.node, (row_count, 2))
    demand = pd.DataFrame(pairs, columns=["origin", "destination"]).assign(
        trips=trips,
        woman=rng.integers(2, size=row_count),
        period=rng.choice(["peak", "night"], row_count),
        age=rng.choice([0.5, 1.5], row_count),
    )
    return demand[demand.origin != demand.destination]


@cache
def simulate_trips():
    network = build_network("minutes + minutes:woman + left_turn:age + I(period == 'peak')")
    return network.solve([-4, -1, -0.5, -0.3]).simulate(make_demand(), seed=0)


def split_trips(trips, names):
    table = trips.to_table()
    return {key: fastirl.Demonstrations.from_trips(part) for key, part in table.groupby(names)}


def assert_same_fit(actual, expected):
    assert_allclose(actual.theta, expected.theta, rtol=0, atol=1e-8)
    assert_allclose(actual.se, expected.se, rtol=0, atol=1e-8)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-8)


def test_covariates_equal_a_hand_built_pool():
    network, trips = build_network(FORMULA), simulate_trips()
    sets, models = split_trips(trips, ["woman", "period", "age"]), []
    turns = RoadNetwork(LINKS, nodes=NODES, features=["left_turn"])._tables
    for woman, period, age in sets:
        columns = {
            TIME: LINKS.peak_minutes if period == "peak" else LINKS.minutes,
            "minutes:main_road:woman": LINKS.minutes * LINKS.main_road * woman,
        }
        for level in ("lane", "local", "primary"):
            columns[f"minutes:C(highway)[{level}]"] = LINKS.minutes * (LINKS.highway == level)
        turn_table = {"from_link": turns.from_links, "to_link": turns.to_links}
        turn_table["left_turn:age"] = turns.turn_attributes["left_turn"] * age
        models.append(
            RoadNetwork(LINKS.assign(**columns), turns=turn_table, features=network.names)
        )
    fit = fastirl.fit(network, trips, errors="sandwich")
    assert_same_fit(fit, fastirl.fit(Pooled(models), [*sets.values()], errors="sandwich"))
    demand = make_demand()
    expected = sum(
        model.solve(fit.theta).flows(part[["origin", "destination", "trips"]])
        for model, (_, part) in zip(models, demand.groupby(["woman", "period", "age"]), strict=True)
    )
    assert_allclose(fit.solution.flows(demand), expected, atol=1e-8)


def test_sum_of_names_equals_listed_features():
    features, trips = ["minutes", "left_turn", "link_constant"], simulate_trips()
    expected = fastirl.fit(RoadNetwork(LINKS, nodes=NODES, features=features), trips)
    assert_same_fit(fastirl.fit(build_network(" + ".join(features)), trips), expected)


def test_covariate_on_its_own_is_a_constant_per_link():
    actual = fastirl.fit(build_network("minutes + woman"), simulate_trips())
    expected = fastirl.fit(build_network("minutes + link_constant:woman"), simulate_trips())
    assert_same_fit(actual, expected)


def test_one_factorization_for_each_group_equals_lanes(monkeypatch):
    network, trips, demand = build_network(FORMULA), simulate_trips(), make_demand()
    expected = fastirl.fit(network, trips)
    flows, values = expected.solution.flows(demand), expected.solution.values(demand)
    monkeypatch.setattr("fastirl.models.network.lanes.covariate_groups._MIN_LANES_PER_GROUP", 1)
    assert isinstance(network.build_loss(trips, "mle"), SumLoss)
    actual = fastirl.fit(network, trips)
    assert_same_fit(actual, expected)
    assert_allclose(actual.solution.flows(demand), flows, atol=1e-6)
    pd.testing.assert_series_equal(actual.solution.values(demand), values)


def test_geojson_has_text_columns(tmp_path):
    build_network("minutes:C(highway)").to_geojson(tmp_path / "map.json")
    features = json.loads((tmp_path / "map.json").read_text())["features"]
    assert [each["properties"]["highway"] for each in features] == LINKS.highway.tolist()


@pytest.mark.parametrize("factor", ["period", "C(period)", "C(period, levels=['night', 'peak'])"])
def test_categorical_covariate_equals_its_indicator(factor):
    trips = simulate_trips()
    fit = fastirl.fit(build_network(f"minutes + link_constant + minutes:{factor}"), trips)
    indicator = "minutes + link_constant + minutes:I(period == 'peak')"
    assert fit.theta.index[-1] == f"minutes:{factor}[T.peak]"
    assert_same_fit(fit, fastirl.fit(build_network(indicator), trips))
    with pytest.raises(InputError, match=r"'period' is 'noon' in 1 rows.*'night', 'peak'"):
        fit.solution.flows(make_demand()[:1].assign(period="noon"))


def test_demand_with_a_misspelled_label_is_rejected():
    solution = build_network("minutes + minutes:I(period == 'peak')").solve([-4, -1])
    assert solution.flows(make_demand().assign(period="night")).any()
    with pytest.raises(InputError, match="with 'peak', but the data have 'Peak'"):
        solution.flows(make_demand().assign(period="Peak"))
    with pytest.raises(InputError, match="with 'peak', but the data have 'PEAK'"):
        solution.value(*NODES.node[:2], covariates={"period": "PEAK"})


def test_text_in_a_numeric_covariate_is_rejected():
    solution = build_network("minutes + minutes:woman").solve([-4, -1])
    with pytest.raises(InputError, match="'woman' is text, but this model reads it as a number"):
        solution.flows(make_demand().assign(woman="yes"))


def test_link_size_base_may_depend_on_covariates():
    base, theta = {"minutes": -4, "minutes:woman": -2}, [-4, -0.5, -1, 0.2]
    network = build_network("minutes + link_size + minutes:woman + link_size:woman", link_size=base)
    demand = make_demand()
    for woman, part in demand.groupby("woman"):
        group = RoadNetwork(
            LINKS, features=["minutes", "link_size"], link_size={"minutes": -4 - 2 * woman}
        )
        expected = group.solve([-4 - woman, -0.5 + 0.2 * woman]).flows(part)
        assert_allclose(network.solve(theta).flows(part), expected, atol=1e-9)


def test_transforms_use_the_statistics_of_the_links():
    network = build_network("minutes + scale(metres) + 1")
    scaled = (LINKS.metres - LINKS.metres.mean()) / LINKS.metres.std()
    features = ["link_constant", "minutes", "scaled"]
    expected = RoadNetwork(LINKS.assign(scaled=scaled), features=features).solve([-1, -3, 0.2])
    assert network.names == ("constant", "minutes", "scale(metres)")
    assert_allclose(
        network.solve([-1, -3, 0.2]).flows(make_demand()), expected.flows(make_demand())
    )


def test_scenario_evaluates_the_formula_on_the_fitted_basis():
    formula, theta = "minutes + scale(minutes):main_road + minutes:C(highway)", [-4, 0.1, 0.3, -0.4]
    network, link = build_network(formula), int(LINKS.main_road.argmax())
    theta = dict(zip(network.names, theta, strict=True))
    rebuilt = build_network(formula, LINKS.assign(minutes=LINKS.minutes + (LINKS.link == link)))
    actual = network.changed(add={"minutes": {link: 1}}).solve(theta).flows(make_demand())
    assert_allclose(actual, rebuilt.solve(theta).flows(make_demand()))
    assert actual[link] < network.solve(theta).flows(make_demand())[link] / 2


def test_saved_fit_predicts_without_evaluating_its_formula(tmp_path, monkeypatch):
    formula = "minutes*C(period) + minutes:C(highway) + left_turn:log(age) + scale(metres)"
    fit = fastirl.fit(build_network(formula), simulate_trips())
    demand = make_demand().assign(age=np.e)
    change = {"add": {"minutes": {3: 0.5}}, "close": [int(LINKS.main_road.argmax())]}
    expected = fit.model.changed(**change).solve(fit.theta).flows(demand)
    copy = pickle.loads(pickle.dumps(fit.model))
    assert_allclose(copy.changed(**change).solve(fit.theta).flows(demand), expected)
    monkeypatch.setattr("fastirl.formulas.factors.CompiledFactor.evaluate", None)
    loaded = assert_round_trip(fit, tmp_path)
    assert_allclose(loaded.model.changed(**change).solve(loaded.theta).flows(demand), expected)
    with pytest.raises(InputError, match=r"transforms the column 'metres'"):
        loaded.model.changed(add={"metres": {3: 1}})
    with pytest.raises(InputError, match="never evaluated"):
        RoadNetwork.from_definition(loaded.model.definition() | {"formula": "minutes"})


def test_pooled_networks_share_their_base_category():
    other = LINKS.assign(highway=LINKS.highway.replace("lane", "local"))
    pool = Pooled([build_network("minutes + C(highway)", links) for links in (LINKS, other)])
    assert pool.names == ("minutes", "C(highway)[T.local]", "C(highway)[T.primary]")
    assert pool.models[1].names == pool.names


def test_single_pair_methods_take_covariates():
    solution = build_network("minutes + minutes:woman").solve([-4, -1])
    expected, pair = RoadNetwork(LINKS, features=["minutes"]).solve([-5]), NODES.node.iloc[[0, -1]]
    assert solution.value(*pair, {"woman": 1}) == pytest.approx(expected.value(*pair))
    assert solution.most_likely_route(*pair, {"woman": 1}) == expected.most_likely_route(*pair)
    jobs = {pair.iloc[0]: 3}
    assert_allclose(solution.accessibility(jobs, None, {"woman": 1}), expected.accessibility(jobs))
    with pytest.raises(InputError, match=r"the model reads \['woman'\]"):
        solution.value(*pair)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("minuts + left_turn", r"reads 'minuts', which is neither.*'minutes'"),
        ("minutes + minutes:I(period == 'paek')", r"'paek', which it never is.*'peak'"),
        ("minutes + I(highway == 'primry')", r"'primry', which it never is.*'primary'"),
        ("minutes + minutes:scale(age)", r"scale\(age\) reads 'age'.*compute the factor"),
        ("minutes + minutes:log(woman)", r"log\(woman\) is -inf where woman is 0"),
        ("minutes + log(main_road)", r"'log\(main_road\)' is -inf on entering link"),
        ("minutes**2", r"Put the power inside I\(\)"),
        ("minutes +", r"The formula 'minutes \+' fails"),
    ],
)
def test_invalid_formulas_are_rejected(formula, message):
    with pytest.raises(InputError, match=message):
        fastirl.fit(build_network(formula), simulate_trips())


def test_formula_rejects_ambiguous_input():
    with pytest.raises(InputError, match="either `features`"):
        build_network("minutes", features=["minutes"])
    with pytest.raises(InputError, match="both a column of the network and a covariate"):
        fastirl.fit(build_network("minutes:bridge"), Trips([[0]], covariates={"bridge": 1}))
    with pytest.raises(InputError, match=r"does not know its levels.*levels="):
        build_network("minutes + minutes:C(period)").solve([-4, 0]).flows(make_demand())
