"""`Fit.reward_wrapper` and `Policy` in Gymnasium environments."""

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
from pytest import approx
from rollouts import generate_rollouts

import fastirl
from fastirl import InputError, Tabular

GOAL_FEATURES = {"goal": "next_state == 15", "down": "action == 1"}


@pytest.mark.parametrize("labels", [None, ["a", "b"], [1, 2], [5, 6]])
def test_reward_wrapper_matches_other_labels_by_index(labels):
    env = TableEnv([4, 5], spaces.Discrete(2, start=4), first_action=4)
    fit = fit_model(Tabular.from_gymnasium(env, discount=0.9, states=labels, actions=labels))
    wrapped = fit.reward_wrapper(env)
    for action, expected in ((4, 0), (5, fit.theta["reward"])):
        wrapped.reset()
        assert wrapped.step(action)[1] == approx(expected)


def test_reward_wrapper_reads_an_array_as_one_observation():
    env = TableEnv([(1, 0), (0, 1)], spaces.Tuple([spaces.Discrete(2)] * 2))
    fit = fit_model(Tabular.from_gymnasium(env, discount=0.9))
    env = wrappers.TransformObservation(env, np.array, spaces.MultiDiscrete([2, 2]))
    wrapped = fit.reward_wrapper(env)
    wrapped.reset()
    assert wrapped.step(np.array(1))[1] == approx(fit.theta["reward"])


@pytest.mark.parametrize("name", CHANGING_WRAPPERS)
def test_reward_wrapper_rejects_inner_wrappers_that_change_behavior(name):
    fit = fit_model(Tabular.from_gymnasium(create_lake(), discount=0.9))
    with pytest.raises(InputError, match=f"Apply it last: {name}"):
        fit.reward_wrapper(CHANGING_WRAPPERS[name](create_lake()))


def test_reward_wrapper_uses_executed_action_under_outer_wrapper():
    fit = fit_model(Tabular.from_gymnasium(create_lake("SG"), discount=0.9))
    inner = fit.reward_wrapper(wrappers.NormalizeReward(create_lake("SG")))
    wrapped = CHANGING_WRAPPERS["TransformAction"](inner)
    wrapped.reset(seed=0)
    assert wrapped.step(1)[1] == approx(fit.theta["reward"])


@pytest.mark.parametrize(("action", "horizon", "limit"), [(2, None, 9), (0, 2, 9), (0, None, 2)])
def test_reward_wrapper_honors_autoreset(action, horizon, limit):
    """Episodes end after two steps: by termination, at the horizon, or at the time limit."""
    model = Tabular.from_gymnasium(create_lake(), discount=0.9, horizon=horizon, offset="-1")
    fit = fit_model(model)
    wrapped = fit.reward_wrapper(wrappers.Autoreset(create_lake(max_episode_steps=limit)))
    wrapped.reset(seed=0)
    steps = [wrapped.step(action) for _ in range(6)]
    last_reward = fit.theta["reward"] * (action == 2) - 1
    assert [step[1] for step in steps] == approx([-1, last_reward, 0] * 2)
    assert [any(step[2:4]) for step in steps] == [False, True, False] * 2


def test_reward_wrapper_rejects_mismatched_state_count():
    model = Tabular.from_gymnasium(gymnasium.make("FrozenLake-v1"), "action", discount=0.9)
    fit = fastirl.fit(model, model.solve([0, 0]).simulate(20, seed=0, steps=9))
    with pytest.raises(InputError, match=r"16 states .* Discrete\(64\)"):
        fit.reward_wrapper(gymnasium.make("FrozenLake8x8-v1"))


def fit_lake_model(features=GOAL_FEATURES, **options):
    model = Tabular.from_gymnasium(
        gymnasium.make("FrozenLake-v1"), features, discount=0.9, **options
    )
    return fastirl.fit(model, model.solve([20, 0.5]).simulate(300, seed=0))


def test_reward_wrapper_returns_fitted_reward():
    fit = fit_lake_model(temperature=2.0, offset="-1", horizon=12)
    env = fit.reward_wrapper(gymnasium.make("FrozenLake-v1"))
    for states, actions, rewards, _, _ in generate_rollouts(env, fastirl.Policy(fit, seed=0), 100):
        assert len(actions) <= 12
        for state, action, reward in zip(states, actions, rewards, strict=False):
            goal_probability = sum(
                probability
                for probability, next_state, *_ in env.unwrapped.P[state][action]
                if next_state == 15
            )
            assert reward == approx(fit.theta @ [goal_probability, action == 1] - 1)
    env.reset(seed=0)
    assert env.step(0)[4]["original_reward"] == 0


def test_reward_wrapper_accepts_labeled_model():
    labels = {"state": ["row", "column"], "states": list(np.ndindex(4, 4)), "actions": list("LDRU")}
    features = {"goal": "next_row + next_column == 6", "down": "action == 'D'"}
    fit = fit_lake_model(features, **labels)
    assert fit.theta.tolist() == approx(fit_lake_model().theta.tolist())
    env = fit.reward_wrapper(gymnasium.make("FrozenLake-v1"))
    env.reset(seed=0)
    assert env.step(1)[1] == approx(fit.theta["down"]) == fastirl.Reward(fit)((0, 0), "D")


def test_policy_samples_fitted_probabilities():
    fit = fit_lake_model()
    draws = fastirl.Policy(fit, seed=0)(np.full(20_000, 14))
    assert np.bincount(draws) / 20_000 == approx(fit.solution.policy[14], abs=0.015)
    assert fastirl.Policy(fit, greedy=True)(14) == fit.solution.policy[14].argmax()
    for state, message in [(15, "terminal"), (-1, "no state -1")]:
        with pytest.raises(InputError, match=message):
            fastirl.Policy(fit)(state)
    with pytest.raises(InputError, match="Give a step"):
        fastirl.Policy(fit_lake_model(horizon=20))(0)
