"""The wrappers and spaces of Gymnasium environments, identified without importing Gymnasium."""

from collections.abc import Iterator
from typing import Any

# These leave the states, actions, rewards and terminations within an episode unchanged.
_PASSIVE_WRAPPERS = frozenset(
    {
        "gymnasium.Autoreset",
        "gymnasium.HumanRendering",
        "gymnasium.OrderEnforcing",
        "gymnasium.PassiveEnvChecker",
        "gymnasium.RecordEpisodeStatistics",
        "gymnasium.RecordVideo",
        "gymnasium.RenderCollection",
        "gymnasium.TimeLimit",
        "gymnasium.Wrapper",
        "imitation.RolloutInfoWrapper",
        "seals.ExposePOMDPStateWrapper",
        "stable_baselines3.Monitor",
    }
)


def iter_wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first."""
    while env is not getattr(env, "unwrapped", env) and hasattr(env, "env"):
        yield env
        env = env.env


def get_method_owner(instance: object, method: str) -> str:
    """Return "package.Class" for the class that implements `method`, or "" if there is none."""
    owner = next(iter(find_definitions(instance, method)), None)
    return f"{owner.__module__.partition('.')[0]}.{owner.__name__}" if owner else ""


def is_passive_wrapper(wrapper: object) -> bool:
    """Return whether `wrapper` only records, checks, renders, truncates or restarts episodes."""
    return all(get_method_owner(wrapper, name) in _PASSIVE_WRAPPERS for name in ("step", "reset"))


def get_discrete_values(space: Any) -> range | None:
    """Return the values of a `Discrete` space, or None for any other space."""
    if not (hasattr(space, "n") and hasattr(space, "start")):
        return None
    return range(int(space.start), int(space.start + space.n))


def find_definitions(instance: object, method: str) -> list[type]:
    """Return the classes that define `method`, in method resolution order."""
    return [owner for owner in type(instance).__mro__ if method in vars(owner)]
