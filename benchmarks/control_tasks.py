"""CartPole and Acrobot: experts, their logs, and the returns of policies."""

from collections.abc import Callable

import gymnasium
import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_discrete_are

import fastirl

type Floats = NDArray[np.float64]
type BatchPolicy = Callable[[Floats], NDArray[np.int64]]
type EnvironmentFactory = Callable[[], gymnasium.Env]

DISCOUNT = 0.95
CARTPOLE_THETA = {"position": -1.0, "angle": -50.0}


def make_cartpole(length_factor: float = 1.0, force_factor: float = 1.0) -> gymnasium.Env:
    """Return CartPole with the pole's length and the motor's force multiplied by these factors."""
    environment = gymnasium.make("CartPole-v1", disable_env_checker=True)
    physics = environment.unwrapped
    physics.length *= length_factor
    physics.polemass_length *= length_factor
    physics.force_mag *= force_factor
    return environment


def make_acrobot() -> gymnasium.Env:
    return gymnasium.make("Acrobot-v1", disable_env_checker=True)


def compute_cartpole_features(states: Floats, actions: Floats) -> dict[str, Floats]:
    return {"position": states[:, 0] ** 2, "angle": states[:, 2] ** 2}


def compute_acrobot_features(states: Floats, actions: Floats) -> dict[str, Floats]:
    cos1, sin1, cos2, sin2, speed1, speed2 = states.T
    return {
        "height": -cos1 - (cos1 * cos2 - sin1 * sin2),
        "shoulder speed": speed1**2,
        "elbow speed": speed2**2,
        "speed product": speed1 * speed2,
        "effort": 1.0 * (actions[:, 0] != 1),
    }


def plan_cartpole(make_environment: EnvironmentFactory, theta: dict[str, float]) -> Floats:
    """Return the log-odds of pushing right, per unit of each state column, (4,).

    They come from the action values of the linear-quadratic regulator for the reward `theta`.
    """
    physics = make_environment().unwrapped

    def simulate_step(state: Floats, action: int) -> Floats:
        physics.reset(seed=0)
        physics.state = state
        physics.step(action)
        return np.array(physics.state)

    push = simulate_step(np.zeros(4), 1)
    matrix = np.column_stack([(simulate_step(1e-6 * axis, 1) - push) / 1e-6 for axis in np.eye(4)])
    # A reward for leaving the center has no regulator, so it is treated as 0.
    costs = np.diag([max(-theta["position"], 1e-9), 0, max(-theta["angle"], 1e-9), 0])
    root = np.sqrt(DISCOUNT)
    # Near even odds, the entropy of a choice between -1 and 1 is log(2) - mean^2 / 2.
    form = solve_discrete_are(root * matrix, root * push[:, None], costs, np.array([[0.5]]))
    return -4 * DISCOUNT * push @ form @ matrix


def build_logit_policy(weights: Floats, rng: np.random.Generator | None) -> BatchPolicy:
    """Return a policy with the log-odds `states @ weights`, (dim, A); greedy if `rng` is None."""

    def select_actions(states: Floats) -> NDArray[np.int64]:
        values = states @ weights
        return (values if rng is None else values + rng.gumbel(size=values.shape)).argmax(axis=1)

    return select_actions


def build_cartpole_weights(make_environment: EnvironmentFactory, theta: dict[str, float]) -> Floats:
    return np.outer(plan_cartpole(make_environment, theta), [0, 1])


def build_acrobot_weights() -> Floats:
    """Return the best of 12 noisy controllers whose torque follows a mix of the joint speeds."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    candidates = [np.outer([0, 0, 0, 0, np.cos(a), np.sin(a)], [-5, 0, 5]) for a in angles]

    def count_steps(weights: Floats) -> float:
        policy = build_logit_policy(weights, np.random.default_rng(0))
        return run_episodes(make_acrobot, policy, 10, seed=0, max_steps=130)[0].decisions

    return min(candidates, key=count_steps)


def run_episodes(
    make_environment: EnvironmentFactory,
    policy: BatchPolicy,
    count: int,
    seed: int,
    max_steps: int = 500,
) -> tuple[fastirl.Demonstrations, float]:
    """Return `count` episodes of `policy`, and their mean return."""
    environments = [make_environment() for _ in range(count)]
    states = [[env.reset(seed=count * seed + index)[0]] for index, env in enumerate(environments)]
    actions, terminated, total = [[] for _ in range(count)], np.zeros(count, bool), 0.0
    for _ in range(max_steps):
        if not len(running := np.flatnonzero(~terminated)):
            break
        choices = policy(np.array([states[index][-1] for index in running], float))
        for index, action in zip(running, choices.tolist(), strict=True):
            state, reward, terminated[index], _, _ = environments[index].step(action)
            states[index].append(state)
            actions[index].append(action)
            total += float(reward)
    arrays = [np.array(path, float) for path in states]
    return fastirl.Demonstrations(arrays, actions, terminated=terminated), total / count
