"""Validation of the arrays that `Tabular` takes. Every other builder ends here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
lazy from numpy.typing import ArrayLike

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.space import MdpSpace
from fastirl.mdp.transitions import ROW_SUM_TOLERANCE, parse_transitions
from fastirl.models.tabular.building.feature_input import FeatureInput
from fastirl.models.tabular.options import FeaturesLike, TransitionsLike, to_label_list
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.arrays import Floats, find_first_true, validate_integer, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

MAX_TABLE_ENTRIES = 2**31


def build_spec(
    transitions: TransitionsLike,
    features: FeaturesLike,
    *,
    horizon: int | None = None,
    discount: float = 1.0,
    terminal: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
    start: ArrayLike | None = None,
    temperature: float = 1.0,
    reference: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    on_arrival: str | int | Iterable[str | int] | None = (),
    names: Sequence[str] | None = None,
    states: Iterable[Label] | None = None,
    actions: Iterable[Label] | None = None,
) -> TabularSpec:
    """Return the validated spec. `Tabular` documents the parameters and their shapes."""
    horizon = validate_horizon(horizon)
    steps, is_time_varying = parse_transitions(transitions, horizon)
    state_count, action_count = steps[0].shape if steps else _infer_pair_shape(features, allowed)
    check_table_size(horizon or 1, state_count, action_count)
    space = MdpSpace(
        Labels.from_names(states, state_count, "states"),
        Labels.from_names(actions, action_count, "actions"),
        horizon,
    )
    dynamics = Dynamics.from_inputs(
        space,
        steps,
        is_time_varying=is_time_varying,
        discount=discount,
        temperature=temperature,
        terminal=terminal,
        allowed=allowed,
        reference=reference,
        offset=offset,
    )
    start_probabilities = None if start is None else validate_start(start, dynamics)

    feature_input = FeatureInput(features, names, space)
    if arrival_names := to_label_list(on_arrival):
        if is_time_varying and len(steps) != horizon:
            raise InputError(
                "With `on_arrival` the last decision needs transitions too, to determine its next "
                f"state. Give a list of {horizon}, not {len(steps)}."
            )
        feature_input.average_over_next_state(arrival_names, dynamics.transitions)
    return TabularSpec(
        dynamics,
        *feature_input.build_features(dynamics),
        feature_input.names,
        start_probabilities,
        feature_input.arrival_features,
    )


def validate_horizon(horizon: int | None) -> int | None:
    """Return a positive horizon, or None."""
    return None if horizon is None else validate_integer(horizon, "horizon", minimum=1)


def check_table_size(step_count: int, state_count: int, action_count: int) -> None:
    """Raise `InputError` if a (T, S, A) table would exceed `MAX_TABLE_ENTRIES`."""
    if (size := step_count * state_count * action_count) > MAX_TABLE_ENTRIES:
        raise InputError(
            f"horizon * states * actions is {size:,}, above the limit of {MAX_TABLE_ENTRIES:,}. "
            "For a very long horizon, use a discount instead."
        )


def validate_start(start: object, dynamics: Dynamics) -> Floats:
    """Return the normalized distribution of the first state, (S,)."""
    space = dynamics.space
    probabilities = validate_numeric(space.align_rows(start, "start"), "start").astype(float)
    if probabilities.shape != (len(space.states),):
        raise InputError(
            f"start has shape {probabilities.shape}. Give the probability of each of the "
            f"{len(space.states)} states."
        )
    is_invalid = ~(np.isfinite(probabilities) & (probabilities >= 0))
    if is_invalid.any():
        (state,) = find_first_true(is_invalid)
        raise InputError(
            f"start is {probabilities[state]} at state {space.states[state]!r}. It must be a "
            "probability."
        )
    is_dead_end = (probabilities > 0) & dynamics.is_nonterminal & ~dynamics.has_action[0]
    if is_dead_end.any():
        (state,) = find_first_true(is_dead_end)
        raise InputError(
            f"Episodes may start in state {space.states[state]!r}, which has no allowed action at "
            "step 0. Allow one, or change `start`."
        )
    if abs((total := probabilities.sum()) - 1) > ROW_SUM_TOLERANCE:
        raise InputError(f"start sums to {total:.9g}, not 1. Divide it by its sum.")
    return probabilities / total


def _infer_pair_shape(features: Any, allowed: Any) -> tuple[int, int]:
    """Return (S, A) for a single decision that is given without transitions."""
    if isinstance(features, Mapping):
        shapes = [np.shape(column) for column in features.values()]
    else:
        shapes = [np.shape(features)[:-1]]
    for shape in [*shapes, np.shape(allowed)]:
        if len(shape) >= 2 and 0 not in shape:
            return shape[-2], shape[-1]
    raise InputError(
        "transitions is an empty list, so the number of actions is unknown. Give the transitions "
        "of one step."
    )
