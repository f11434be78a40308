"""Wrappers and overrides that change an environment's behavior are applied or rejected."""

import numpy as np
import pytest
from gymnasium_environments import (
    CHANGING_WRAPPERS,
    TableEnv,
    create_lake,
    fit_model,
    gymnasium,
    spaces,
    wrappers,
)
from numpy.testing import assert_allclose
from pytest import approx

import fastirl
from fastirl import Demonstrations, InputError, Tabular


class BaseTabularModelPOMDP:
    """A mock of seals' base class, which requires an older Gymnasium."""

    __module__ = "seals.base_envs"
    transition_matrix = np.eye(3)[[[1, 1], [0, 2], [2, 2]]]
    reward_matrix, initial_state_dist, horizon = np.ones(3), np.eye(3)[0], None
    initial_state = transition = reward = terminal = None


def create_seals_env(**attributes):
    return type("CustomEnv", (BaseTabularModelPOMDP,), attributes)()


def test_from_gymnasium_applies_reward_wrappers_in_order():
    env = wrappers.TransformReward(create_lake("SG"), lambda reward: 10 * reward - 1)
    for wrapped, goal_reward in ((env, 9), (wrappers.ClipReward(env, -5, 2), 2)):
        policy = Tabular.from_gymnasium(wrapped, horizon=1).solve([1.0]).policy
        assert policy[0, 0, 2] == approx(1 / (1 + 3 * np.exp(-1 - goal_reward)))


def test_from_gymnasium_rejects_stateful_reward_wrappers():
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="deterministic"):
        Tabular.from_gymnasium(wrappers.TransformReward(create_lake(), rng.normal), horizon=1)
    with pytest.raises(InputError, match="NormalizeReward"):
        Tabular.from_gymnasium(wrappers.NormalizeReward(create_lake()), horizon=1)


@pytest.mark.parametrize("name", CHANGING_WRAPPERS)
def test_from_gymnasium_rejects_wrappers_that_change_behavior(name):
    env = wrappers.RecordEpisodeStatistics(CHANGING_WRAPPERS[name](create_lake()))
    with pytest.raises(InputError, match=rf"wrapper {name} .*env\.unwrapped.*from_rule"):
        Tabular.from_gymnasium(env, horizon=2)
    objective = Tabular.from_gymnasium(env.unwrapped, horizon=2).solve([1.0]).objective
    assert objective == approx(np.log(15 + np.e))


def test_from_rule_models_sticky_actions():
    """The remedy for StickyAction(0.5) on the lake "SFG", with -1 for no previous action."""

    def create_rule(executed):
        cell = f"max(cell + ({executed} == 2) - ({executed} == 0), 0)"
        return {"cell": cell, "previous": executed}

    repeated = "(previous + (previous < 0) * (action + 1))"
    rule = [(0.5, create_rule("action")), (0.5, create_rule(repeated))]
    options = {"state": ["cell", "previous"], "start": (0, -1), "terminal": "cell == 2"}
    model = Tabular.from_rule(rule, {"goal": "next_cell == 2"}, actions=4, horizon=2, **options)
    assert model.solve([1.0]).objective == approx(np.log(12 + np.e + 3 * np.exp(0.5)))


@pytest.mark.parametrize("name", ["Autoreset", "RecordEpisodeStatistics", "OrderEnforcing"])
def test_from_gymnasium_accepts_passive_wrappers(name):
    model = Tabular.from_gymnasium(getattr(wrappers, name)(create_lake()), horizon=2)
    assert model.solve([1.0]).objective == approx(np.log(15 + np.e))


def test_from_gymnasium_rejects_an_overridden_step():
    subclass = type("CustomLake", (type(create_lake().unwrapped),), {"step": lambda *_: None})
    with pytest.raises(InputError, match=r"CustomLake overrides step\(\)"):
        Tabular.from_gymnasium(subclass(), horizon=2)


def test_from_gymnasium_accepts_zero_fickle_probability():
    env = gymnasium.make("Taxi-v4", fickle_passenger=True, fickle_probability=0.0)
    assert len(Tabular.from_gymnasium(env, discount=0.9).states) == 500


@pytest.mark.parametrize(
    ("states", "space"),
    [
        ([4, 5], spaces.Discrete(2, start=4)),
        ([-1, 0], spaces.Discrete(2, start=-1)),
        ([(1, 0), (0, 1)], spaces.Tuple([spaces.Discrete(2)] * 2)),
    ],
)
@pytest.mark.parametrize("first_action", [0, -1, 1])
def test_environment_values_are_labels(states, space, first_action):
    env = TableEnv(states, space, first_action)
    model = Tabular.from_gymnasium(env, discount=0.9)
    assert ([*model.states], [*model.actions]) == (states, [first_action, first_action + 1])
    assert model.solve([1.0]).values[0] == approx(np.log(1 + np.e))
    fit = fit_model(model)
    wrapped = fit.reward_wrapper(env)
    action = fastirl.Policy(fit, greedy=True)(wrapped.reset()[0])
    assert wrapped.step(action)[1] == approx(fit.theta["reward"])


def test_from_gymnasium_rejects_an_inconsistent_table():
    with pytest.raises(InputError, match="key 0, which is not in the observation_space"):
        Tabular.from_gymnasium(TableEnv([0, 1], spaces.Discrete(2, start=1)), discount=0.9)
    env = TableEnv([0, 1], spaces.Discrete(2))
    del env.P[1]
    with pytest.raises(InputError, match=r"P\[0\]\[0\] leads to a state that is not a key"):
        Tabular.from_gymnasium(env, discount=0.9)


def test_from_seals_reads_terminal_states():
    env = create_seals_env(terminal=lambda _, state, step: state == 2)
    values = Tabular.from_seals(env, horizon=3).solve([1.0]).values
    # Four paths have three rewards of 1, and two paths terminate after two.
    assert values[0, 0] == approx(np.log(4 * np.exp(3) + 2 * np.exp(2)))


def test_from_seals_reads_a_horizon_from_the_terminal_method():
    env = create_seals_env(terminal=lambda _, state, step: state == 2 or step >= 3)
    assert Tabular.from_seals(env).solve([1.0]).objective == approx(
        np.log(4 * np.exp(3) + 2 * np.exp(2))
    )


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"terminal": lambda _, state, step: state == 2 and step > 4}, "steps 1 and 5"),
        ({"terminal": lambda _, state, step: state == 0}, "initial state 0 is terminal"),
        ({"reward": lambda *_: 0}, r"overrides reward\(\)"),
        ({"transition": lambda *_: 0}, r"overrides transition\(\)"),
    ],
)
def test_from_seals_rejects_behavior_outside_the_tables(attributes, message):
    with pytest.raises(InputError, match=message):
        Tabular.from_seals(create_seals_env(**attributes), discount=0.9)


def test_from_seals_does_not_ignore_an_overridden_initial_state():
    env = create_seals_env(initial_state=lambda _: 1, horizon=2)
    with pytest.raises(InputError, match="as `start`"):
        Tabular.from_seals(env)
    assert_allclose(Tabular.from_seals(env, start=1).start, [0, 1, 0])
    type(env).__name__, type(env).__module__ = "InitShiftEnv", "seals.diagnostics.init_shift"
    assert_allclose(Tabular.from_seals(env).start, [0, 1, 0])


@pytest.mark.parametrize("form", ["product", "pairs"])
def test_from_quantecon_uses_state_and_action_values(form):
    markov = pytest.importorskip("quantecon.markov")
    rewards, transitions = np.zeros((2, 2)), np.full((2, 2, 2), 0.5)
    values = {"state_values": [0.5, 2.0], "action_values": [1, 0]}
    if form == "product":
        problem = markov.DiscreteDP(rewards, transitions, 0.9, **values)
    else:
        values["action_values"].append(7)  # available in no state
        indices = np.divmod(np.arange(4), 2)
        problem = markov.DiscreteDP(rewards[indices], transitions[indices], 0.9, *indices, **values)
    model = Tabular.from_quantecon(problem, {"product": "state * action"})
    assert_allclose(model.solve([1.0]).policy[:, 0], 1 / (1 + np.exp([-0.5, -2.0])))
    fit = fastirl.fit(model, Demonstrations([[2.0]] * 4, [[1], [1], [1], [0]]))
    assert fit.theta["product"] == approx(np.log(3) / 2)
    indexed = Tabular.from_quantecon(problem, ["state"], states=None, actions=None)
    assert indexed.states.are_indices and indexed.actions.are_indices


def test_from_quantecon_reads_multidimensional_values_as_tuples():
    markov = pytest.importorskip("quantecon.markov")
    problem = markov.DiscreteDP(
        np.zeros((2, 2)), np.full((2, 2, 2), 0.5), 0.9, state_values=[[1, 0.5], [1, 2.0]]
    )
    model = Tabular.from_quantecon(problem, {"x": "income * action"}, state=["assets", "income"])
    assert [*model.states] == [(1, 0.5), (1, 2)]
    assert_allclose(model.solve([1.0]).policy[:, 1], 1 / (1 + np.exp([-0.5, -2.0])))
