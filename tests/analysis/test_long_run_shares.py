"""`Counterfactual.long_run_shares`, against powers of the policy's transition matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastirl
from fastirl import Demonstrations, Tabular, datasets


def compute_limiting_shares(transitions, policy, start):
    """Square the lazy chain, which has the same time average and no period, until it converges."""
    chain = (np.einsum("sa,sat->st", policy, transitions) + np.eye(len(start))) / 2
    for _ in range(40):
        chain = chain @ chain
        chain /= chain.sum(axis=1, keepdims=True)
    return start @ chain @ policy


def make_multichain_transitions():
    """States 0 and 1 are transient; {2, 3} has period 2; {4, 5, 6} is closed; 7 is absorbing."""
    rng, transitions = np.random.default_rng(0), np.zeros((8, 2, 8))
    transitions[:2] = rng.dirichlet(np.ones(8), (2, 2))
    transitions[2, :, 3] = transitions[3, :, 2] = transitions[7, :, 7] = 1
    transitions[4:7, :, 4:7] = rng.dirichlet(np.ones(3), (3, 2))
    return transitions


@pytest.mark.parametrize("start_state", [0, 2, 4, 7])
def test_long_run_shares_and_errors_match_matrix_powers(start_state):
    transitions, start = make_multichain_transitions(), np.eye(8)[start_state]
    features = np.random.default_rng(1).normal(size=(8, 2, 2))
    model = Tabular(transitions, features, discount=0.7, start=np.full(8, 1 / 8))
    fit = fastirl.fit(model, model.solve([1, -1]).simulate(100, steps=5, seed=0))
    table = fit.counterfactual(theta={"x0": "2 * x0"}, start=start).long_run_shares

    def compute_shares(theta):
        before, after = (
            compute_limiting_shares(transitions, model.solve(values).policy, start)[1]
            for values in (theta, theta * [2, 1])
        )
        return [before, after, after - before]

    expected = fit.derived(compute_shares)
    assert_allclose(table.loc[1, ["before", "after", "change"]].tolist(), expected["estimate"])
    assert_allclose(table.loc[1, ["after_se", "change_se"]].tolist(), expected["se"][1:], 1e-4)


def test_long_run_shares_of_large_random_graph_match_power_iteration():
    rng, state_count = np.random.default_rng(0), 800
    successors, feature = (
        rng.integers(state_count, size=(state_count, 3)),
        rng.normal(size=(800, 3)),
    )
    model = Tabular(successors, {"x": feature}, discount=0.9, start=np.eye(1, state_count)[0])
    fit = fastirl.fit(model, model.solve([0.3]).simulate(20, steps=20, seed=0))
    policy, tails = fit.solution.policy, np.arange(state_count).repeat(3)
    chain = sparse.csr_array((policy.ravel(), (tails, successors.ravel())), (state_count,) * 2)
    distribution = model.start
    for _ in range(500):
        distribution = distribution @ chain
    assert_allclose(fit.counterfactual().long_run_shares["before"], distribution @ policy)


@pytest.mark.parametrize("price", [0.5, 5])
def test_summary_of_bus_counterfactual_leads_with_long_run_shares(price):
    fit = fastirl.fit(*datasets.bus(discount=0.9))
    result = fit.counterfactual(theta={"RC": lambda cost: price * cost})
    transitions = fit.model.definition()["transitions"].toarray().reshape(90, 2, 90)
    expected = compute_limiting_shares(transitions, result.solution.policy, np.eye(90)[0])
    assert_allclose(result.long_run_shares["after"], expected, 1e-6)
    assert [line.split("  ")[0] for line in result.summary().splitlines()[3:8]] == [
        "long-run share of keep",
        "long-run share of replace",
        "welfare",
        "discounted share of keep",
        "discounted share of replace",
    ]


def test_finite_horizon_has_no_long_run_shares():
    model = Tabular([[0, 0]], {"x": [[0, 1]]}, horizon=2)
    result = fastirl.fit(model, Demonstrations([[0, 0]] * 2, [[0, 1], [1, 1]])).counterfactual()
    assert "\nshare of 1" in result.summary()
    assert "discounted" not in result.summary()
    with pytest.raises(fastirl.InputError, match="no horizon and no terminal state"):
        _ = result.long_run_shares


def test_summary_explains_missing_long_run_shares_of_slowly_mixing_chain():
    model = Tabular([[0, 1], [1, 0]], {"switch": [[0, 1], [0, 1]]}, discount=0.5)
    data = Demonstrations([[0, 0, 1], [1, 1, 1]], [[0, 1, 0], [0, 0, 1]])
    summary = fastirl.fit(model, data).counterfactual(theta={"switch": -50}).summary()
    assert "cannot be computed" in " ".join(summary.split())
    assert "discounted share of 1" in summary
