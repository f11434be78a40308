"""Trips with lost links, and node sequences across parallel links."""

import math
from itertools import combinations, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from route_enumeration import LINKS, VARIANTS, build_variant, list_routes
from scipy.special import logit

import fastirl
from fastirl import Demonstrations, InputError, RoadNetwork, Trips
from fastirl.data.grouping import group_by_cluster
from fastirl.datasets import TOWN_THETA, town, town_tables

LINK_RECORDS = [["oa", "de"], ["oa", "bc", "de"], ["AB", "bd"], ["ac"]]
NODE_RECORDS = [list("oe"), list("oabde"), list("obce"), list("abcbd"), list("ab")]
RATES = {"gap:start": 0.2, "gap:continue": 0.6}


def compute_record_probability(route, record, *, is_last_certain=True):
    """Sum over the subsets of `route` that spell `record`. The first entry is always seen."""
    total = 0.0
    for indices in combinations(range(1, len(route)), len(record) - 1):
        is_seen = [index == 0 or index in indices for index in range(len(route))]
        if [route[index] for index in (0, *indices)] != record or is_last_certain > is_seen[-1]:
            continue
        factors = [
            abs(is_next_seen - RATES["gap:start" if was_seen else "gap:continue"])
            for was_seen, is_next_seen in pairwise(is_seen)
        ]
        total += math.prod(factors[: len(factors) - is_last_certain])
    return total


def list_nodes(route):
    return [route[0].lower()[0], *(link.lower()[1] for link in route)]


def enumerate_probability(variant, record, destination, weigh_route, *, by_node):
    network, theta = build_variant(variant)
    routes = list_routes(record[0].lower()[0], destination, drive_on=network.drive_on)
    probabilities = network.solve(theta).probabilities(Trips(routes, covariates={"age": 2}))
    return probabilities @ [
        weigh_route(list_nodes(route) if by_node else route) for route in routes
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("by_node", [False, True])
@pytest.mark.parametrize("is_last_certain", [False, True])
def test_gap_probabilities_match_enumeration(variant, by_node, is_last_certain):
    network, theta = build_variant(variant, gaps="outages")
    records = NODE_RECORDS if by_node else LINK_RECORDS
    ends = [record[-1].lower()[-1] if is_last_certain else "e" for record in records]
    solution = network.solve(theta | {name: logit(rate) for name, rate in RATES.items()})
    trips = Trips(records, by_node=by_node, destinations=ends, covariates={"age": 2})
    expected = [
        enumerate_probability(
            variant,
            record,
            end,
            lambda route, record=record: compute_record_probability(
                route, record, is_last_certain=is_last_certain
            ),
            by_node=by_node,
        )
        for record, end in zip(records, ends, strict=True)
    ]
    assert_allclose(solution.probabilities(trips), expected, rtol=1e-7)


@pytest.mark.parametrize("variant", VARIANTS)
def test_node_sequence_sums_over_parallel_links(variant):
    network, theta = build_variant(variant)
    records = [list("oabde"), list("abcbd"), list("ab"), list("acd")]
    actual = network.solve(theta).probabilities(Trips(records, by_node=True, covariates={"age": 2}))
    expected = [
        enumerate_probability(variant, record, record[-1], record.__eq__, by_node=True)
        for record in records
    ]
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("variant", ["node states", "everything"])
@pytest.mark.parametrize("gaps", [None, "independent", "outages"])
def test_derivatives_match_finite_differences(variant, gaps):
    network, theta = build_variant(variant, gaps=gaps)
    records = NODE_RECORDS if gaps else [list("oabde"), list("abcbd"), list("ab")]
    weights = np.arange(1.0, len(records) + 1)
    trips = Trips(records, by_node=True, covariates={"age": weights / 2}, weights=weights)
    loss, groups = network.build_loss(trips, "mle"), group_by_cluster(trips).groups
    point = np.array([theta.get(name, -0.1 * len(name)) for name in network.names])
    evaluation, steps = loss.evaluate(point), 1e-5 * np.eye(len(point))

    def differentiate(function):
        pairs = [(loss.evaluate(point + step), loss.evaluate(point - step)) for step in steps]
        return np.transpose([(function(up) - function(down)) / 2e-5 for up, down in pairs])

    assert_allclose(evaluation.gradient, differentiate(lambda other: other.value), atol=1e-6)
    assert_allclose(evaluation.hessian, differentiate(lambda other: other.gradient), atol=1e-6)
    scores, _ = evaluation.compute_scores(groups, with_information=False)
    expected = differentiate(lambda other: other.compute_log_likelihoods(groups))
    assert_allclose(scores, expected, atol=1e-6)
    reweighted = network.build_loss(trips.with_weights(weights[::-1]), "mle").evaluate(point)
    assert_allclose(evaluation.compute_weighted_hessian(weights[::-1]), reweighted.hessian)


def drop_links(trips, start_rate, continue_rate, seed):
    """Return the trips' table without some links between the first and the last."""
    table, rng = trips.to_table(), np.random.default_rng(seed)
    is_end = (table["trip"].diff() != 0) | (table["trip"].diff(-1) != 0)
    is_lost = [False]
    for is_kept, draw in zip(is_end, rng.random(len(table)), strict=True):
        is_lost.append(not is_kept and draw < (continue_rate if is_lost[-1] else start_rate))
    return table[~np.array(is_lost[1:])]


@pytest.mark.parametrize(("gaps", "rates"), [("independent", [0.3]), ("outages", [0.1, 0.77])])
def test_fit_recovers_theta_with_30_percent_of_links_lost(gaps, rates):
    links, nodes = town_tables(12)
    network = RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA), gaps=gaps)
    table = drop_links(town(12, trips=500)[1], rates[0], rates[-1], seed=0)
    fit = fastirl.fit(network, Demonstrations.from_trips(table))
    assert (abs(fit.theta - [*TOWN_THETA.values(), *logit(rates)]) < 3 * fit.se).all()


def test_fit_with_gaps_saves_and_predicts(tmp_path):
    complete, theta = build_variant("node states")
    demand = {"origin": ["o"], "destination": ["e"], "trips": [200]}
    table = drop_links(complete.solve(theta).simulate(demand, seed=0), 0.3, 0.3, seed=0)
    network, trips = build_variant("node states", gaps="independent")[0], Trips.read(table)
    fastirl.fit(network, trips).save(tmp_path / "gaps.fit")
    fit = fastirl.load(tmp_path / "gaps.fit")
    summary = " ".join(fit.summary().split())
    assert "each link is lost independently" in summary
    assert "An origin is a node" in summary
    assert fit.solution.log_probabilities(trips).sum() == approx(fit.log_likelihood)
    expected, route = complete.solve(fit.theta[list(theta)]), ["oa", "ab", "bd", "de"]
    assert_allclose(fit.predict()["flow"], expected.flows(demand))
    assert_allclose(fit.solution.probabilities([route]), expected.probabilities([route]))
    assert (fit.counterfactual(close="ab").welfare["se"] > 0).all()
    with pytest.raises(InputError, match="needs whole trips"):
        fastirl.fit(network, trips, method="minmax")


@pytest.mark.parametrize(
    ("options", "trips", "message"),
    [
        ({}, Trips([["oa", "de"]]), r'step 1.*cannot follow.*gaps="outages"'),
        ({}, Trips([list("od")], by_node=True), r'no link from.*gaps="outages"'),
        ({"gaps": "outages"}, Trips([["oa", "de", "bc"]]), "step 2.*cannot continue to link 'bc'"),
        ({"gaps": "outages"}, Trips([["cd"]], destinations="b"), "cannot end after link 'cd'"),
        ({"gaps": "outages", "closed": "bc"}, Trips([["oa", "bc"]]), "'bc' is closed"),
        (
            {"gaps": "outages", "drive_on": False},
            Trips([["ab", "cb"]]),
            "reaches its destination",
        ),
        (
            {"gaps": "outages", "drive_on": False, "closed": "ac"},
            Trips([["oa", "cb"]]),
            "cannot continue to link 'cb'",
        ),
        (
            {},
            Trips([list("abd")], by_node=True, first_link_given=True),
            "do not determine one link",
        ),
        (
            {"banned": {"from_link": ["ab", "AB"], "to_link": ["bd", "bd"]}},
            Trips([list("abd")], by_node=True),
            "step 2.*cannot continue to node 'd'",
        ),
    ],
)
def test_impossible_record_is_rejected(options, trips, message):
    with pytest.raises(InputError, match=message):
        fastirl.fit(RoadNetwork(LINKS, features="cost", **options), trips)
