"""Independent noisy pendulums as one system, whose model is not told that they are independent."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import fastirl
from benchmarks.problem import Floats

HORIZON = 20


@dataclass(frozen=True)
class PendulumTask:
    """A reward for each pendulum. A state is all the angles, then all the speeds."""

    theta: tuple[float, float, float]
    """The coefficients of height, speed and torque."""
    orientation: int
    """1 if the angle is measured from the top, and -1 if from the bottom."""

    def build_model(self, pendulum_count: int = 1, **options: object) -> fastirl.Continuous:
        corner = np.repeat([np.pi, 5], pendulum_count)
        return partial(
            fastirl.Continuous,
            self.simulate_step,
            self.compute_features,
            state_bounds=(-corner, corner),
            action_bounds=([-2] * pendulum_count, [2] * pendulum_count),
            horizon=HORIZON,
        )(**options)

    def simulate_step(self, states: Floats, actions: Floats, rng: np.random.Generator) -> Floats:
        angle, speed = np.split(states, 2, axis=1)
        acceleration = 2.5 * self.orientation * np.sin(angle) + actions
        speed = np.clip(speed + 0.3 * acceleration + rng.normal(0, 0.25, speed.shape), -5, 5)
        return np.hstack([(angle + 0.3 * speed + np.pi) % (2 * np.pi) - np.pi, speed])

    def compute_features(self, states: Floats, actions: Floats) -> dict[str, Floats]:
        angle, speed = np.split(states, 2, axis=1)
        height = self.orientation * np.cos(angle)
        parts = {"height": height, "speed": speed**2, "torque": actions**2}
        return {name: part.sum(axis=1) for name, part in parts.items()}

    def simulate_expert(self, episode_count: int, seed: int) -> tuple[Floats, Floats]:
        """Return the states and actions of single pendulums that start at rest at the bottom."""
        start = [np.pi * (self.orientation > 0), 0]
        expert = self.build_model(start=start, resolution=257, budget=4e9).solve(self.theta)
        episodes = expert.simulate(episode_count, seed=seed)
        return np.asarray(episodes.states), np.asarray(episodes.actions)


SWING_UP = PendulumTask((1.0, -0.1, -0.4), orientation=1)
HANGING = PendulumTask((-1.0, -0.1, -0.4), orientation=-1)


def join_episodes(states: Floats, actions: Floats, pendulum_count: int) -> fastirl.Demonstrations:
    """Return single pendulums' episodes as those of a system of `pendulum_count`."""
    joint_states = np.stack(np.split(states, pendulum_count), axis=3)
    return fastirl.Demonstrations(
        joint_states.reshape(*joint_states.shape[:2], -1),
        np.concatenate(np.split(actions, pendulum_count), axis=2),
    )
