"""The road network loss: derivatives, initial theta and decomposition into blocks."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastirl
from fastirl import RoadNetwork
from fastirl.data.grouping import group_by_cluster, group_by_decision
from fastirl.datasets import TOWN_THETA, town, town_tables
from fastirl.models.network.fitting.loss import compute_block_loss
from fastirl.models.network.plain.initialization import regress_on_log_shares


@pytest.mark.parametrize("drive_on", [False, True])
def test_initial_theta_improves_on_log_share_regression(drive_on):
    links, nodes = town_tables(18)
    model = RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA), drive_on=drive_on)
    node_ids = nodes["node"].to_numpy()
    demand = {
        "origin": np.roll(node_ids, 100),
        "destination": node_ids,
        "trips": [5] * len(node_ids),
    }
    trips = model.solve(TOWN_THETA).simulate(demand, seed=0)
    loss = model.build_loss(trips, "mle")
    regression_theta = regress_on_log_shares(
        loss.subnetwork.graph, loss.features, loss.scaled_reward_offset, loss.edge_counts
    )
    minimum_loss = -fastirl.fit(model, trips).log_likelihood
    assert (
        loss.evaluate(loss.compute_initial_theta()).value - minimum_loss
        < (loss.evaluate(regression_theta).value - minimum_loss) / 4
    )


def test_hessian_is_independent_of_evaluation_order():
    model, trips = town(8, trips=100)
    hessian_first, information_first = (
        model.build_loss(trips, "mle").evaluate(np.array([-2, -1, -1, -4.0])) for _ in range(2)
    )
    assert np.trace(information_first.information) > 0
    assert_allclose(information_first.hessian, hessian_first.hessian, rtol=1e-12)


@pytest.mark.parametrize("drive_on", [False, True])
@pytest.mark.parametrize("cost_per_meter", [0, 0.4])
def test_loss_derivatives_match_finite_differences(cost_per_meter, drive_on):
    links, nodes = town_tables(10)
    names = ["minutes", "main_road", "left_turn", "right_turn", "u_turn", "link_constant"]
    options = {"offset": {"metres": -cost_per_meter}, "drive_on": drive_on}
    model = RoadNetwork(links, nodes=nodes, features=names, **options)
    theta, node_ids = np.array([-2, 0.1, -0.8, -0.3, -3, -0.7]), nodes["node"].to_numpy()
    demand = {"origin": node_ids[:20], "destination": node_ids[-20:], "trips": [3] * 20}
    trips = model.solve(theta).simulate(demand, seed=0)
    loss = model.build_loss(trips, "mle")
    evaluation = loss.evaluate(theta)
    perturbed = [(loss.evaluate(theta + h), loss.evaluate(theta - h)) for h in 1e-4 * np.eye(6)]
    assert_allclose(
        evaluation.gradient, [(a.value - b.value) / 2e-4 for a, b in perturbed], atol=1e-5
    )
    assert_allclose(
        evaluation.hessian, [(a.gradient - b.gradient) / 2e-4 for a, b in perturbed], atol=1e-5
    )
    for units in (group_by_cluster(trips), group_by_decision(trips)):
        scores, grams = evaluation.compute_scores(units.groups, with_information=True)
        assert_allclose(scores.sum(axis=0), -evaluation.gradient, atol=1e-8)
        assert_allclose(grams.sum(axis=0), evaluation.information, atol=1e-8)
        assert_allclose(
            evaluation.compute_scores(units.groups, with_information=False)[0], scores, atol=1e-10
        )


def test_loss_is_sum_over_picklable_blocks():
    model, trips = town(12, trips=300)
    loss, theta = model.build_loss(trips, "mle"), np.array([*TOWN_THETA.values()])
    evaluation = pickle.loads(pickle.dumps(loss)).evaluate(theta)
    evaluate_block = pickle.loads(
        pickle.dumps(
            partial(compute_block_loss, evaluation.solver, loss.features, loss.trip_weights)
        )
    )
    total = sum(
        evaluate_block(pickle.loads(pickle.dumps(block)))[0][0] for block in loss.subnetwork.blocks
    )
    assert len(loss.subnetwork.blocks) > 1
    assert total - loss.edge_counts @ evaluation.solver.rewards == pytest.approx(
        evaluation.value, rel=1e-12
    )
    assert -model.solve(theta).log_probabilities(trips).sum() == pytest.approx(evaluation.value)
