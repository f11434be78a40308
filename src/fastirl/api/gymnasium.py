"""A fitted reward in a Gymnasium environment."""

from collections.abc import Sequence
from copy import copy, deepcopy
from math import prod
from typing import Any, override

import numpy as np

from fastirl.api.deployment import resolve_agent, validate_step
from fastirl.base.agent import Agent, Conditions, VectorAgent
from fastirl.base.solution import SolvedModel
from fastirl.models.tabular.agent import TabularAgent
from fastirl.utils.arrays import Floats
from fastirl.utils.environments import (
    get_discrete_values,
    get_method_owner,
    is_passive_wrapper,
    iter_wrappers,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

try:
    import gymnasium
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
    from gymnasium.vector.utils import iterate
except ImportError as error:
    raise ImportError(
        "The reward wrapper needs Gymnasium: pip install 'fastirl[gymnasium]'."
    ) from error

_REWARD_WRAPPERS = "gymnasium.RewardWrapper", "gymnasium.NormalizeReward", "fastirl.FittedReward"


def wrap_environment(
    env: gymnasium.Env | VectorEnv, fit: SolvedModel, conditions: Conditions | None
) -> FittedReward | FittedVectorReward:
    """Return `env`, single or vectorized, with the reward of `fit`."""
    if isinstance(env, VectorEnv):
        return FittedVectorReward(env, fit, conditions)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"env is a {type(env).__name__}. Give a Gymnasium environment.")
    return FittedReward(env, fit, conditions)


class _EnvironmentReward:
    """The fitted reward of the observations and actions of one environment's spaces."""

    def __init__(
        self, agent: Agent, observation_space: gymnasium.Space, action_space: gymnasium.Space
    ) -> None:
        self._agent, self._labels = agent, None
        if isinstance(agent, TabularAgent):
            space, is_estimated = agent.spec.space, agent.is_estimated
            self._labels = (
                _map_labels(observation_space, space.states, "states", is_estimated),
                _map_labels(action_space, space.actions, "actions", is_estimated),
            )
        elif isinstance(agent, VectorAgent) and (
            observation_space.shape is None
            or prod(observation_space.shape) != agent.state_dimension
        ):
            raise InputError(
                f"The model's states have {agent.state_dimension} coordinates, but the observation "
                f"space is {observation_space}. Wrap an environment that observes the state."
            )

    def compute_rewards(
        self, observations: Sequence[object], actions: Sequence[object], step: int
    ) -> Floats:
        """Return the rewards, (n,), of n observations and n actions."""
        step = validate_step(step, self._agent.horizon)
        if self._labels is None:
            states = np.asarray(observations).reshape(len(observations), -1)
            return self._agent.compute_rewards(states, np.asarray(actions), step)
        state_labels, action_labels = self._labels
        return self._agent.compute_rewards(
            [_get_label(observation, state_labels) for observation in observations],
            [_get_label(action, action_labels) for action in actions],
            step,
        )


class FittedReward(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Replaces the reward with a fitted one; `info["original_reward"]` has the environment's.

    Gymnasium's `RewardWrapper` receives only the reward, whereas this needs the state and action.
    A model with a horizon truncates episodes there.
    """

    def __init__(
        self, env: gymnasium.Env, fit: SolvedModel, conditions: Conditions | None = None
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, fit=fit, conditions=conditions, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        agent = resolve_agent(fit, conditions)
        # An estimated model describes the environment as it was observed, with any wrappers.
        if isinstance(agent, TabularAgent) and not agent.is_estimated:
            _check_wrappers(env)
        self._reward = _EnvironmentReward(agent, env.observation_space, env.action_space)
        self._horizon = agent.horizon
        self._observation: object = None
        self._step = 0
        self._has_episode_ended = False
        self._has_autoreset = any(
            isinstance(wrapper, gymnasium.wrappers.Autoreset) for wrapper in iter_wrappers(env)
        )

    @override
    def reset(self, **options: Any) -> tuple[object, dict[str, object]]:
        observation, info = self.env.reset(**options)
        self._observation = copy(observation)  # an environment may update its array in place
        self._step, self._has_episode_ended = 0, False
        return observation, info

    @override
    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        if self._has_autoreset and self._has_episode_ended:
            # Autoreset ignores this action, and does not know of truncation at the horizon.
            observation, info = self.reset()
            return observation, 0.0, False, False, {**info, "original_reward": 0.0}
        observation, original_reward, terminated, truncated, info = self.env.step(action)
        (reward,) = self._reward.compute_rewards([self._observation], [action], self._step)
        self._observation = copy(observation)
        self._step += 1
        truncated = truncated or self._step == self._horizon
        self._has_episode_ended = terminated or truncated
        return (
            observation,
            float(reward),
            terminated,
            truncated,
            {**info, "original_reward": original_reward},
        )


class FittedVectorReward(VectorWrapper):
    """`FittedReward` for a vector environment, which must itself end episodes at any horizon."""

    def __init__(self, env: VectorEnv, fit: SolvedModel, conditions: Conditions | None) -> None:
        super().__init__(env)
        agent = resolve_agent(fit, conditions)
        if isinstance(agent, TabularAgent) and not agent.is_estimated:
            # Its wrappers cannot be inspected: they may run in other processes.
            raise InputError(
                "With a transition table, wrap each environment before vectorizing, as in "
                "gymnasium.make_vec(name, count, wrappers=[fit.reward_wrapper])."
            )
        self._reward = _EnvironmentReward(
            agent, env.single_observation_space, env.single_action_space
        )
        self._has_horizon = agent.horizon is not None
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._resets_on_next_step = AutoresetMode(mode) is AutoresetMode.NEXT_STEP
        self._observations: list[object] = []
        self._steps = np.zeros(env.num_envs, int)
        self._is_resetting = np.zeros(env.num_envs, bool)

    @override
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        is_reset = (options or {}).get("reset_mask", slice(None))  # `reset` removes the key
        observations, info = self.env.reset(seed=seed, options=options)
        self._observations = list(iterate(self.observation_space, deepcopy(observations)))
        self._steps[is_reset], self._is_resetting[is_reset] = 0, False
        return observations, info

    @override
    def step(self, actions: Any) -> Any:
        observations, original_rewards, terminated, truncated, info = self.env.step(actions)
        action_list, rewards = list(iterate(self.action_space, actions)), np.zeros(self.num_envs)
        is_acting = ~self._is_resetting
        for step in np.unique(self._steps[is_acting]).tolist():
            rows = np.flatnonzero(is_acting & (self._steps == step))
            rewards[rows] = self._reward.compute_rewards(
                [self._observations[row] for row in rows], [action_list[row] for row in rows], step
            )
        has_ended = terminated | truncated
        self._observations = list(iterate(self.observation_space, deepcopy(observations)))
        self._steps = np.where(is_acting & ~has_ended, self._steps + self._has_horizon, 0)
        self._is_resetting = has_ended & self._resets_on_next_step
        originals = {
            "original_reward": original_rewards,
            "_original_reward": np.ones_like(is_acting),
        }
        return observations, rewards, terminated, truncated, info | originals


def _check_wrappers(env: gymnasium.Env) -> None:
    """Raise for a wrapper under which states or actions may differ from the transition table's."""
    if not any(hasattr(env.unwrapped, name) for name in ("P", "transition_matrix")):
        return
    for wrapper in iter_wrappers(env):
        step_owner = get_method_owner(wrapper, "step")
        changes_only_rewards = step_owner in _REWARD_WRAPPERS
        # Observations outside a Discrete space are looked up by value, so a mismatch raises.
        is_checked = step_owner == "gymnasium.ObservationWrapper" and (
            get_discrete_values(env.observation_space) is None
        )
        if not (is_passive_wrapper(wrapper) or changes_only_rewards or is_checked):
            name = type(wrapper).__name__
            raise InputError(
                f"The wrapper {name} may change observations, actions or terminations, so they "
                f"may not be the model's. Apply it last: {name}(fit.reward_wrapper(env), ...)."
            )


def _map_labels(
    space: gymnasium.Space, labels: Labels, kind: str, is_estimated: bool
) -> dict[Label, Label]:
    """Return the label for each value of `space`, or an empty dict if values are their labels."""
    values = get_discrete_values(space)
    # An estimated model is labeled with the observed values, and may lack some.
    if values is not None and is_estimated and labels.array.dtype != object:
        return {}
    if values is not None and len(values) == len(labels):
        are_labels = (labels.find_indices(values) >= 0).all()
        return {} if are_labels else dict(zip(values, labels, strict=True))
    if labels.are_indices:
        raise InputError(
            f"The model's {len(labels):,} {kind} are indices, but the environment's space is "
            f"{space}. Wrap an environment with a Discrete space of those {kind}."
        )
    return {}


def _get_label(value: object, labels: dict[Label, Label]) -> Label:
    if isinstance(value, np.ndarray | list):  # one observation or action, never a batch
        items = np.ravel(value).tolist()
        value = items[0] if len(items) == 1 else tuple(items)
    return labels.get(value, value) if labels else value
