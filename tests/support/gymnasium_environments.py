"""Small Gymnasium environments. Importing this module skips the test file without Gymnasium."""

import pytest

import fastirl

gymnasium = pytest.importorskip("gymnasium")
spaces, wrappers = gymnasium.spaces, gymnasium.wrappers


class TableEnv(gymnasium.Env):
    """From the first state, two actions give rewards 0 and 1 and terminate."""

    def __init__(self, states, observation_space, first_action=0):
        self.states, self.observation_space = states, observation_space
        self.action_space = spaces.Discrete(2, start=first_action)
        row = {first_action + reward: [(1.0, states[1], reward, True)] for reward in (0, 1)}
        self.P, self.initial_state_distrib = {states[0]: row, states[1]: {}}, [1.0, 0.0]

    def reset(self, **_):
        return self.states[0], {}

    def step(self, action):
        _, state, reward, terminated = self.P[self.states[0]][int(action)][0]
        return state, reward, terminated, False, {}


class EarlyStop(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, True, truncated, info


def create_lake(layout="SFG", **options):
    return gymnasium.make("FrozenLake-v1", desc=[layout], is_slippery=False, **options)


def fit_model(model):
    return fastirl.fit(model, model.solve([0.5]).simulate(200, seed=0, steps=5), penalty=0.1)


CHANGING_WRAPPERS = {
    "StickyAction": lambda env: wrappers.StickyAction(env, 0.5),
    "RepeatAction": lambda env: wrappers.RepeatAction(env, 2),
    "TransformAction": lambda env: wrappers.TransformAction(env, lambda a: 3 - a, None),
    "TransformObservation": lambda env: wrappers.TransformObservation(env, lambda s: 2 - s, None),
    "DelayObservation": lambda env: wrappers.DelayObservation(env, 1),
    "EarlyStop": EarlyStop,
}
