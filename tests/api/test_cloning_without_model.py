"""`clone(demonstrations)`, against frequencies and regressions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax

from fastirl import Demonstrations, InputError, Policy, Reward, clone

LABELED = Demonstrations([["a", "b", "a"], ["a", "b"]], [["up", "up", "down"], ["up", "down"]])
STATES = np.random.default_rng(0).normal(size=(30, 10, 2))
DESIGN = np.column_stack([STATES.reshape(-1, 2), np.ones(300)])


def test_labeled_states_give_a_table_of_frequencies():
    for table in (clone(LABELED), clone(None, LABELED), clone(demonstrations=LABELED)):
        assert_allclose(Policy(table).probabilities(["a", "b"]), [[1 / 3, 2 / 3], [0.5, 0.5]])
    by_step = Policy(clone(LABELED, by_step=True), greedy=True)
    assert (by_step("a", 0), by_step("a", 2)) == ("up", "down")
    linear = clone(LABELED, kind="linear", features={"is_b": "state == 'b'"})
    assert_allclose(Policy(linear).probabilities("a"), [1 / 3, 2 / 3])


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [-1, 0, 4], [-0.5, 0, 0.5], ["left", "right", "stay"]]
)
def test_vector_states_give_a_multinomial_logit(labels):
    rng = np.random.default_rng(1)
    choices = (DESIGN @ rng.normal(size=(3, 3)) + rng.gumbel(size=(300, 3))).argmax(axis=1)

    def compute_log_policy(weights):
        return log_softmax(DESIGN @ weights.reshape(3, 3), axis=1)

    result = minimize(lambda x: -compute_log_policy(x)[range(300), choices].sum(), np.zeros(9))
    linear = clone(Demonstrations(STATES, np.array(labels)[choices].reshape(30, 10)))
    linear = pickle.loads(pickle.dumps(linear))
    expected = np.exp(compute_log_policy(result.x))
    assert_allclose(Policy(linear).probabilities(DESIGN[:, :2]), expected, atol=1e-5)
    assert Policy(linear, greedy=True)(DESIGN[0, :2]) == labels[expected[0].argmax()]


def test_continuous_actions_give_least_squares():
    rng = np.random.default_rng(2)
    actions = DESIGN @ rng.normal(size=(3, 2)) + rng.normal(size=(300, 2)) @ [[1, 0.5], [0, 1]]
    linear = clone(Demonstrations(STATES, actions.reshape(30, 10, 2)))
    expected = DESIGN @ np.linalg.lstsq(DESIGN, actions)[0]
    assert_allclose(Policy(linear, greedy=True)(DESIGN[:, :2]), expected, atol=1e-7)
    assert_allclose(linear.policy.covariance, np.cov((actions - expected).T, ddof=0), atol=1e-7)


@pytest.mark.parametrize("is_continuous", [False, True])
def test_policy_reads_named_columns_in_any_order(is_continuous):
    table = pd.DataFrame(DESIGN[:, :2], columns=["angle", "speed"])
    table["action"] = 3 * table.angle + np.random.default_rng(3).logistic(size=300)
    if not is_continuous:
        table["action"] = (table.action > 0).astype(int)
    table["episode"], table["step"] = np.divmod(np.arange(300), 10)
    policy = Policy(clone(Demonstrations.from_table(table, state=["angle", "speed"])), greedy=True)
    expected = policy(DESIGN[:, :2])
    for states in (table, table[["speed", "angle"]], table.to_dict("list")):
        assert_allclose(policy(states), expected)
    assert_allclose(policy(table[["speed", "angle"]].iloc[5]), expected[5], strict=True)
    with pytest.raises(InputError, match="no column 'speed'"):
        policy(table[["angle", "step"]])


def test_invalid_requests_name_the_remedy():
    vectors = Demonstrations(STATES, STATES[..., 0])
    for call, message in [
        (lambda: clone(vectors, kind="table"), "real-valued"),
        (lambda: clone(vectors, features="x0"), "Leave `features` out"),
        (lambda: clone(LABELED, kind="linear"), "Give `features`"),
        (lambda: clone(Demonstrations(STATES, np.ones((30, 10), int))), "at least two actions"),
        (lambda: Reward(clone(LABELED)), "clone has no reward"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
