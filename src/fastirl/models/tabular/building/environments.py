"""What a Gymnasium or seals environment does that its transition table does not show.

Classes are identified by name, so that neither library is imported.
"""

from typing import Any

import numpy as np

from fastirl.utils.arrays import Array, Bools, Floats
from fastirl.utils.environments import (
    find_definitions,
    get_method_owner,
    is_passive_wrapper,
    iter_wrappers,
)
from fastirl.utils.exceptions import InputError

_MAX_PROBED_STEPS = 1000
_RULE_REMEDY = "write the modified dynamics and rewards with Tabular.from_rule"


def apply_reward_wrappers(env: Any, rewards: Floats) -> Floats:
    """Return `rewards` as the wrappers transform them. Raise if one has another effect."""
    for wrapper in reversed([*iter_wrappers(env)]):
        if is_passive_wrapper(wrapper):
            continue
        owners = [get_method_owner(wrapper, name) for name in ("reward", "step", "reset")]
        if owners != ["gymnasium.TransformReward", "gymnasium.RewardWrapper", "gymnasium.Wrapper"]:
            raise InputError(
                f"The wrapper {type(wrapper).__name__} may change observations, actions, rewards "
                "or terminations, and the transition table does not include its effect. Pass "
                f"env.unwrapped to model the environment without any wrapper, or {_RULE_REMEDY}."
            )
        first, second = ([float(wrapper.reward(x)) for x in rewards.tolist()] for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise InputError(
                f"The wrapper {type(wrapper).__name__} maps equal rewards to different values. "
                "Give it a deterministic function that returns the expected reward."
            )
        rewards = np.array(first)
    return rewards


def check_not_overridden(env: object, module: str, *methods: str) -> None:
    """Raise if `env` overrides any of `methods` of a class in `module`."""
    for method in methods:
        if _is_overridden(env, module, method):
            raise InputError(
                f"{type(env).__name__} overrides {method}(), so its transition table may not "
                "describe its behavior. Pass an instance of the base class with the equivalent "
                f"table, or {_RULE_REMEDY}."
            )


def read_seals_start(env: Any) -> Array:
    """Return the initial state distribution of a seals environment, (S,)."""
    if get_method_owner(env, "initial_state") == "seals.InitShiftEnv":  # returns a constant
        return np.eye(1, len(env.transition_matrix), env.initial_state())[0]
    if _is_overridden(env, "seals", "initial_state"):
        raise InputError(
            f"{type(env).__name__} overrides initial_state(), so initial_state_dist may not be "
            "its initial state distribution. Pass that distribution as `start`."
        )
    return env.initial_state_dist


def read_seals_termination(env: Any) -> tuple[Bools, int | None]:
    """Return the terminal mask, (S,), and the horizon, from `env.terminal(state, step)`."""
    states = range(len(env.transition_matrix))
    if get_method_owner(env, "terminal") in ("", "seals.BaseTabularModelPOMDP"):
        return np.zeros(len(states), bool), env.horizon
    terminal = [bool(env.terminal(state, 1)) for state in states]
    for step in range(1, env.horizon or _MAX_PROBED_STEPS + 1):
        mask = [bool(env.terminal(state, step)) for state in states]
        if all(mask):
            return np.array(terminal) & (step > 1), step
        if mask != terminal:
            state = next(state for state in states if mask[state] != terminal[state])
            raise InputError(
                f"{type(env).__name__}.terminal({state}, step) differs between steps 1 and {step}, "
                "but a model's terminal states are the same at every step. Make the step part of "
                f"the state, and {_RULE_REMEDY}."
            )
    return np.array(terminal) & (env.horizon != 1), env.horizon


def _is_overridden(instance: object, module: str, method: str) -> bool:
    """Return whether a class outside `module` overrides a `method` that one inside defines."""
    definitions = find_definitions(instance, method)
    in_module = [f"{owner.__module__}.".startswith(f"{module}.") for owner in definitions]
    return any(in_module) and not in_module[0]
