"""`Continuous.from_gymnasium`, against the environments' own transitions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastirl

gymnasium = pytest.importorskip("gymnasium")


def compute_features(states, actions):
    return {"first": states[:, 0] ** 2, "third": states[:, -2] ** 2}


class Drift(gymnasium.Env):
    """A noisy position, whose velocity is hidden if `inertia` is positive."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, inertia=0.0):
        self.inertia = inertia

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.normal(size=2), 0.0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.velocity = self.inertia * self.velocity + action
        self.position = 0.5 * self.position + self.velocity + self.np_random.normal(size=2)
        return self.position.astype(np.float32), 0.0, bool(self.position[0] > 3), False, {}


def set_position(env, observation):
    env.position = observation


def record_episodes(env, select_action, episode_count):
    states, actions, flags = [], [], []
    for seed in range(episode_count):
        states.append([env.reset(seed=seed)[0]])
        actions.append([])
        is_terminated = is_truncated = False
        while not (is_terminated or is_truncated):
            actions[-1].append(select_action(states[-1][-1]))
            state, _, is_terminated, is_truncated, _ = env.step(actions[-1][-1])
            states[-1].append(state)
        flags.append(is_terminated)
    return [np.array(path, float) for path in states], [*map(np.array, actions)], flags


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"],
)
def test_step_reproduces_classic_control_transitions(name):
    env = gymnasium.make(name, max_episode_steps=80)
    model = fastirl.Continuous.from_gymnasium(env, compute_features)
    assert model.horizon == 80
    env.action_space.seed(1)
    (states,), (actions,), (flag,) = record_episodes(env, lambda _: env.action_space.sample(), 1)
    step = pickle.loads(pickle.dumps(model)).definition()["env"]
    rows = states[-2::-1], actions.reshape(len(actions), -1)[::-1]
    next_states, is_terminated = step(*rows, np.random.default_rng(0))
    assert_allclose(next_states[::-1], states[1:], atol=1e-5)
    assert is_terminated.tolist() == [flag] + [False] * (len(actions) - 1)


@pytest.mark.filterwarnings("ignore::fastirl.FitWarning")
def test_cartpole_fit_balances_and_is_saved(tmp_path):
    env, rng = gymnasium.make("CartPole-v1", max_episode_steps=100), np.random.default_rng(0)
    *episodes, flags = record_episodes(
        env, lambda state: int(state @ [1, 3, 40, 8] + rng.logistic() > 0), 4
    )
    model = fastirl.Continuous.from_gymnasium(env, compute_features, discount=0.9, budget=5e7)
    fit = fastirl.fit(model, fastirl.Demonstrations(*episodes, terminated=flags))
    fit.save(tmp_path / "cartpole.fit")
    loaded = fastirl.load(tmp_path / "cartpole.fit", env=env, features=compute_features)
    assert loaded.se.equals(fit.se)
    policy = fastirl.Policy(loaded, greedy=True)
    assert record_episodes(loaded.reward_wrapper(env), policy, 1)[2] == [False]


def test_set_state_enables_a_noisy_environment():
    model = fastirl.Continuous.from_gymnasium(
        Drift(), compute_features, set_state=set_position, horizon=2, resolution=5
    )
    step = model.definition()["env"]
    states, is_terminated = step(
        np.full((2000, 2), 2.0), np.ones((2000, 1)), np.random.default_rng(0)
    )
    assert_allclose([states.mean(axis=0), states.std(axis=0)], [[2, 2], [1, 1]], atol=0.07)
    assert np.array_equal(is_terminated, states[:, 0] > 3)


@pytest.mark.parametrize(
    ("make_env", "set_state", "message"),
    [
        (Drift, None, "no `state` attribute. Pass set_state"),
        (lambda: Drift(inertia=0.5), set_position, "cannot be set from an observation"),
        (Drift, lambda env, observation: None, "cannot be set from an observation"),
        (
            lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")),
            None,
            "cannot be set from an observation",
        ),
        (lambda: gymnasium.make("FrozenLake-v1"), None, "use Tabular.from_gymnasium"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), None, "Give one environment"),
        (lambda: "CartPole-v1", None, "env is a str"),
    ],
)
def test_unsupported_environment_is_rejected(make_env, set_state, message):
    with pytest.raises(fastirl.InputError, match=message):
        fastirl.Continuous.from_gymnasium(
            make_env(), compute_features, set_state=set_state, discount=0.9
        )
