"""The arguments of `Continuous`: their validation into a spec, and their recovery from one."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.feature_functions import FeatureFunction
from fastirl.models.continuous import meshing
from fastirl.models.continuous.environments import EnvironmentStep
from fastirl.models.continuous.simulator import Simulator, StepFunction, TerminalFunction
from fastirl.models.continuous.spaces import (
    Bounds,
    Box,
    StartDistribution,
    StartFunction,
    validate_discrete_actions,
)
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import validate_integer, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_VALIDATION_POINT_COUNT = 101
_CHANGEABLE_ARGUMENTS = (
    *("step", "env", "set_state", "features", "terminal", "state_bounds", "action_bounds"),
    *("actions", "horizon", "discount", "start", "temperature", "budget"),
)


def build_spec(
    step: StepFunction,
    features: FeatureFunction,
    state_bounds: Bounds,
    action_bounds: Bounds | None,
    actions: ArrayLike | None,
    horizon: int | None,
    discount: float,
    terminal: TerminalFunction | None,
    start: ArrayLike | StartFunction | None,
    temperature: float,
    resolution: int | None,
    budget: float,
    names: Iterable[str] | None,
    subjective_dynamics: bool,
) -> ContinuousSpec:
    """Validate the arguments of `Continuous`."""
    box = Box.from_bounds(state_bounds, "state_bounds")
    if (action_bounds is None) == (actions is None):
        raise InputError("Give either `action_bounds`, (low, high), or a finite list of `actions`.")
    if not isinstance(subjective_dynamics, bool | np.bool):
        raise InputError(f"subjective_dynamics is {subjective_dynamics!r}. Give True or False.")
    horizon = None if horizon is None else validate_integer(horizon, "horizon", minimum=1)
    if resolution is not None:
        minimum = meshing.MIN_RESOLUTIONS[meshing.select_node_type(len(box))]
        resolution = validate_integer(resolution, "resolution", minimum=minimum)

    rng, count = np.random.default_rng(0), _VALIDATION_POINT_COUNT
    if action_bounds is not None:
        action_space = bounds = Box.from_bounds(action_bounds, "action_bounds")
        sample_actions = rng.uniform(bounds.low, bounds.high, (count, len(bounds)))
    else:
        action_space = validate_discrete_actions(actions)
        sample_actions = action_space[rng.integers(len(action_space), size=count)]
    sample_states = rng.uniform(box.low, box.high, (count, len(box)))
    return ContinuousSpec(
        Simulator(step, features, terminal, names, sample_states, sample_actions),
        box,
        action_space,
        horizon,
        validate_discount(discount, horizon),
        None if start is None else StartDistribution(start, len(box)),
        validate_number(temperature, "temperature", minimum=0, exclusive=True),
        resolution,
        validate_number(budget, "budget", minimum=0, maximum=1e10, exclusive=True),
        bool(subjective_dynamics),
    )


def validate_discount(discount: float, horizon: int | None) -> float:
    """Return `discount` if it gives finite values under `horizon`."""
    discount = validate_number(discount, "discount", minimum=0, maximum=1)
    if horizon is None and discount == 1:
        raise InputError(
            "With no horizon and a discount of 1, values may be infinite. Give a `horizon`, or a "
            "`discount` below 1."
        )
    return discount


def get_arguments(spec: ContinuousSpec) -> dict[str, Any]:
    """Return the arguments that build `spec`, as they are saved; see `resolve_environment`."""
    simulator, box = spec.simulator, spec.actions if isinstance(spec.actions, Box) else None
    arguments = {
        "step": simulator.step,
        "features": simulator.features,
        "state_bounds": (spec.state_bounds.low, spec.state_bounds.high),
        "action_bounds": None if box is None else (box.low, box.high),
        "actions": spec.actions if box is None else None,
        "horizon": spec.horizon,
        "start": None if spec.start is None else spec.start.source,
        "temperature": spec.temperature,
        "resolution": spec.resolution,
        "budget": spec.budget,
        "names": list(simulator.names) if simulator.has_explicit_names else None,
        **({"subjective_dynamics": True} if spec.has_subjective_dynamics else {}),
        **({"discount": spec.discount} if spec.discount < 1 else {}),
        **({"terminal": simulator.terminal} if simulator.terminal else {}),
    }
    if isinstance(step := simulator.step, EnvironmentStep):
        arguments["env"] = arguments.pop("step")
        if step.set_state:
            arguments["set_state"] = step.set_state
        if getattr(arguments["start"], "__self__", None) is step:
            del arguments["start"]
    return arguments


def resolve_environment(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with any `env` and `set_state` replaced by a step and default spaces."""
    if "env" not in arguments:
        return arguments
    arguments = dict(arguments)
    step, set_state = arguments.pop("env"), arguments.pop("set_state", None)
    if not isinstance(step, EnvironmentStep):
        step = EnvironmentStep(step, set_state)
    defaults = step.get_spaces() | {"step": step, "start": step.draw_start}
    return _override_arguments(defaults, arguments)


def change_arguments(spec: ContinuousSpec, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Continuous` for `spec` after a counterfactual's `changes`."""
    for name in changes.keys() - _CHANGEABLE_ARGUMENTS:
        raise InputError(
            f"A Continuous model has no change {name!r}."
            f"{Labels(_CHANGEABLE_ARGUMENTS).format_suggestion(name)} It takes "
            f"{', '.join(_CHANGEABLE_ARGUMENTS)}."
        )
    if {"step", "env"} <= changes.keys() or ("set_state" in changes and "env" not in changes):
        raise InputError(
            "Give the new dynamics either as `step`, or as `env` with any `set_state`."
        )
    arguments = get_arguments(spec)
    if "step" in changes:
        arguments = resolve_environment(arguments)
    elif "env" in changes:
        arguments.pop("step", None)
    return resolve_environment(_override_arguments(arguments, changes))


def build_scenario_spec(spec: ContinuousSpec, fitted: ContinuousSpec) -> ContinuousSpec:
    """Return `spec` with the decisions of `fitted`, and its start and grid where they apply."""
    if len(spec.state_bounds) != len(fitted.state_bounds):
        raise InputError(
            f"The new model's states have {len(spec.state_bounds)} coordinates, and the fitted "
            f"model's have {len(fitted.state_bounds)}. Solve it at `fit.theta` instead."
        )
    observed = fitted.observed and fitted.observed.truncate(spec.horizon)
    spec = copy.replace(spec, start=spec.start or fitted.start, observed=observed)
    # On the same grid, most of the approximation error cancels in a change.
    has_same_actions = spec.policy_signature[:-1] == fitted.policy_signature[:-1]
    if observed and fitted.mesh and has_same_actions and not fitted.has_fitted_values:
        count = spec.simulator.get_draw_count(1.1 ** max(fitted.mesh.level, 0))
        return spec.with_mesh(spec.mesh or copy.replace(fitted.mesh, draw_count=count))
    return spec


def _override_arguments(arguments: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with `changes`, in which either kind of action replaces the other."""
    has_actions = changes.keys() & {"actions", "action_bounds"}
    return arguments | ({"actions": None, "action_bounds": None} if has_actions else {}) | changes
