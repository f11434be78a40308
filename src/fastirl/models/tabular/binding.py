"""The loss of a tabular spec for some episodes, and the spec's observed start distribution."""

from dataclasses import replace

import numpy as np

from fastirl.base.loss import Method
from fastirl.data.episodes import Episodes
from fastirl.mdp.layout import StateSchedule
from fastirl.models.tabular.fitting.episodes import (
    get_from_start_mask,
    get_initial_states,
    index_episodes,
)
from fastirl.models.tabular.fitting.loss import TabularLoss, create_mdp_solver
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.arrays import find_first_true
from fastirl.utils.exceptions import InputError
lazy from fastirl.models.tabular.first_stage import build_estimated_loss


def build_loss(spec: TabularSpec, episodes: Episodes, method: Method) -> TabularLoss:
    """Return the loss of `episodes`. Raises `InputError` if they can reach unknown transitions."""
    if spec.first_stage is None:
        loss = TabularLoss(
            spec.dynamics, spec.features, spec.feature_offsets, spec.start, episodes, method
        )
    else:
        loss = build_estimated_loss(spec, spec.first_stage, episodes, method)
    if spec.unknown_transitions is not None and spec.policy_depends_on_transitions:
        _check_known_transitions(spec, loss.mdp_solver.schedule)
    return loss


def apply_observed_start(spec: TabularSpec, episodes: Episodes) -> TabularSpec:
    """Return the spec with the episodes' first states as its start, if it has none."""
    if spec.start is not None:
        return spec
    counts = np.zeros(len(spec.space.states))
    for partition in episodes.iter_partitions():
        if (is_from_start := get_from_start_mask(partition, spec.dynamics)).any():
            states = get_initial_states(index_episodes(partition, spec.dynamics), is_from_start)
            counts += np.bincount(states, partition.weights[is_from_start], len(counts))
    return replace(spec, start=counts / counts.sum()) if counts.any() else spec


def check_start_transitions(spec: TabularSpec) -> None:
    """Raise `InputError` if the policy from `spec.start` depends on unknown transitions."""
    if spec.policy_depends_on_transitions:
        check_rollout_transitions(spec)


def check_rollout_transitions(spec: TabularSpec) -> None:
    """Raise `InputError` if `spec.start` can reach a pair with unknown transitions."""
    unknown = spec.unknown_transitions
    if spec.start is not None and unknown is not None and unknown.mask.any():
        seeds = np.zeros(spec.space.shape[:2], bool)
        seeds[0] = spec.start > 0
        _check_known_transitions(spec, create_mdp_solver(spec.dynamics, seeds).schedule)


def _check_known_transitions(spec: TabularSpec, schedule: StateSchedule) -> None:
    """Raise if a state in `schedule` allows an action with unknown transitions."""
    unknown, space = spec.unknown_transitions, spec.space
    if unknown is None or not unknown.mask.any():
        return
    is_reachable = schedule.to_mask(space.shape[1])
    # The last decision's transition matters only to arrival features.
    if space.horizon is not None and not spec.arrival_features:
        is_reachable[-1] = False
    is_invalid = is_reachable[..., None] & unknown.mask & spec.dynamics.is_allowed
    if is_invalid.any():
        location = space.format_location(unknown.mask.shape, find_first_true(is_invalid))
        count = (is_invalid if len(unknown.mask) > 1 else is_invalid.any(axis=0)).sum()
        raise InputError(
            f"Episodes can reach {location}, but {unknown.message} Pairs like this: {count:,}."
        )
