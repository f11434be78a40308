"""A Gymnasium environment as a batched `step`, whose state is the observation.

Each row is simulated by writing its observation into a private copy of the environment and taking
one step. That is valid only if the observation determines the state, so recorded transitions are
first replayed out of order and must be reproduced.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fastirl.data.vectors import format_vector
from fastirl.models.continuous.simulator import Transitions
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.environments import (
    get_discrete_values,
    get_method_owner,
    is_passive_wrapper,
    iter_wrappers,
)
from fastirl.utils.exceptions import InputError

# Gymnasium is optional, and its environments are untyped beyond the base class.
type Environment = Any
type StateSetter = Callable[[Environment, Floats], object]

_RECORDED_STEP_COUNT, _MAX_RECORDED_LENGTH = 400, 200
# Relative to each coordinate's range. Observations are usually rounded to float32.
_REPLAY_TOLERANCE = 1e-4
_SET_STATE_REMEDY = (
    "Pass set_state(env, observation), which writes all of the state into the unwrapped `env`. If "
    "the observation omits part of the state, add that part to it, or use ModelFree."
)


def _set_observed_state(env: Environment, observation: Floats) -> None:
    env.state = observation


def _set_pendulum_state(env: Environment, observation: Floats) -> None:
    env.state = np.array([np.arctan2(observation[1], observation[0]), observation[2]])


def _set_acrobot_state(env: Environment, observation: Floats) -> None:
    env.state = np.append(np.arctan2(observation[1:4:2], observation[0:4:2]), observation[4:])


_STATE_SETTERS: frozendict[str, StateSetter] = frozendict(
    {"gymnasium.PendulumEnv": _set_pendulum_state, "gymnasium.AcrobotEnv": _set_acrobot_state}
)


class EnvironmentStep:
    """The `step` function of a Gymnasium environment."""

    def __init__(self, env: Environment, set_state: StateSetter | None) -> None:
        _check_environment(env, set_state)
        self.set_state = set_state
        if all(map(is_passive_wrapper, iter_wrappers(env))):
            env = env.unwrapped
        self._set_state = set_state or _STATE_SETTERS.get(
            get_method_owner(env.unwrapped, "step"), _set_observed_state
        )
        try:
            self._env = copy.deepcopy(env)
        except (TypeError, copy.Error) as error:
            raise InputError(
                f"env cannot be copied ({error}). Write its dynamics as a `step` function."
            ) from error
        self._lock = threading.Lock()
        self._action_values = get_discrete_values(env.action_space)
        # A class that is pickled by its constructor's arguments loses later changes when copied,
        # so the reference must then be the original.
        is_copy_exact = get_method_owner(env.unwrapped, "__getstate__") == "builtins.object"
        self._recorded_states = self._check_replay(copy.deepcopy(env) if is_copy_exact else env)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(self, states: Floats, actions: Array, rng: np.random.Generator) -> Transitions:
        next_states, is_terminated = np.empty(states.shape), np.zeros(len(states), bool)
        env, unwrapped = self._env, self._env.unwrapped
        with self._lock:
            unwrapped.np_random = rng
            for row, action in enumerate(self._convert_actions(actions)):
                self._set_state(unwrapped, states[row].copy())
                next_states[row], _, is_terminated[row], *_ = env.step(action)
                if is_terminated[row]:  # stepping after a termination is undefined
                    unwrapped.np_random = self._reset_rng
                    env.reset()
                    unwrapped.np_random = rng
        return Transitions(next_states, is_terminated)

    def draw_start(self, count: int, rng: np.random.Generator) -> Floats:
        """Return the observations, (count, dim), of `count` resets."""
        with self._lock:
            self._env.unwrapped.np_random = rng
            return np.array([np.array(self._env.reset()[0], float) for _ in range(count)])

    def get_spaces(self) -> dict[str, object]:
        """Return the arguments of `Continuous` that the environment's spaces determine."""
        space, actions = self._env.observation_space, self._env.action_space
        low, high = self._recorded_states.min(axis=0), self._recorded_states.max(axis=0)
        margin = np.where(high > low, high - low, 1.0)
        # Some environments write the largest float32 for an infinite bound.
        state_bounds = (
            np.where(space.low > -1e30, space.low, low - margin),
            np.where(space.high < 1e30, space.high, high + margin),
        )
        if self._action_values is None:
            return {"state_bounds": state_bounds, "action_bounds": (actions.low, actions.high)}
        return {"state_bounds": state_bounds, "actions": list(self._action_values)}

    def _convert_actions(self, actions: Array) -> list[int] | Array:
        if self._action_values is None:
            return actions.astype(self._env.action_space.dtype)
        if actions.shape[1] > 1 or not np.isin(actions, self._action_values).all():
            raise InputError(
                f"`actions` are not all in the environment's space, {self._env.action_space}."
            )
        return actions[:, 0].astype(int).tolist()

    def _check_replay(self, reference: Environment) -> Floats:
        """Return the states of random episodes, or raise if their transitions do not replay."""
        rng = self._reset_rng = np.random.default_rng(0)
        space, records = copy.deepcopy(reference.action_space), []
        space.seed(0)
        while len(records) < _RECORDED_STEP_COUNT:
            state = np.array(reference.reset(seed=len(records))[0], float)
            for _ in range(_MAX_RECORDED_LENGTH):
                action = space.sample()
                reference.unwrapped.np_random = np.random.default_rng(len(records))
                next_state, _, is_terminated, is_truncated, _ = reference.step(copy.copy(action))
                records.append((state, action, state := np.array(next_state, float), is_terminated))
                if is_terminated or is_truncated:
                    break
        states = np.array([record[0] for record in records])
        tolerance = _REPLAY_TOLERANCE * (np.ptp(states, axis=0) + 0.01 * np.abs(states).max(axis=0))
        self._env.reset(seed=0)
        if self.set_state is None and not hasattr(self._env.unwrapped, "state"):
            raise InputError(f"The environment has no `state` attribute. {_SET_STATE_REMEDY}")
        for index in rng.permutation(len(records)).tolist():
            state, action, expected, is_terminated = records[index]
            action = np.reshape(action, (1, -1))
            try:
                (actual,), (has_ended,) = self(state[None], action, np.random.default_rng(index))
            except (TypeError, ValueError, IndexError) as error:
                raise InputError(
                    f"The environment fails after its state is set to the observation "
                    f"{format_vector(state)}: {error}. {_SET_STATE_REMEDY}"
                ) from error
            if has_ended != is_terminated or not (np.abs(actual - expected) <= tolerance).all():
                raise InputError(
                    f"The environment's state cannot be set from an observation: from "
                    f"{format_vector(state)}, action {format_vector(action[0])} led to "
                    f"{format_vector(expected)} (terminated={is_terminated}), and on replay to "
                    f"{format_vector(actual)} (terminated={has_ended}). {_SET_STATE_REMEDY}"
                )
        return states


def _check_environment(env: Environment, set_state: StateSetter | None) -> None:
    """Raise `InputError` unless `env` is one environment with spaces that `Continuous` has."""
    if hasattr(env, "num_envs") or not hasattr(env, "unwrapped"):
        raise InputError(
            f"env is a {type(env).__name__}. Give one environment, as from gymnasium.make(name)."
        )

    def is_vector_box(space: object) -> bool:
        return np.ndim(getattr(space, "low", 0)) == 1

    if not is_vector_box(env.observation_space):
        raise InputError(
            f"The observation space is {env.observation_space}, and Continuous needs a Box of "
            "vectors. For discrete states, use Tabular.from_gymnasium."
        )
    if not (is_vector_box(env.action_space) or get_discrete_values(env.action_space)):
        raise InputError(
            f"The action space is {env.action_space}. It must be Discrete or a Box of vectors."
        )
    if env.render_mode == "human":
        raise InputError(
            "env would draw every simulated step. Make it without render_mode='human'."
        )
    if not (set_state is None or callable(set_state)):
        raise InputError(f"set_state is a {type(set_state).__name__}. {_SET_STATE_REMEDY}")
