"""Markov policies of a finite MDP, and validation of those that users supply."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.finite_mdp import MarkovPolicy
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.kernels import policy_sweeps
from fastirl.mdp.solver import PolicySolution
from fastirl.mdp.space import MdpSpace, is_pandas_object
from fastirl.mdp.transitions import ROW_SUM_TOLERANCE
from fastirl.utils.arrays import Floats, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory


class TabularPolicy(MarkovPolicy):
    """Action probabilities, (T, S, A), with their `PolicySolution` once it has been computed."""

    def __init__(
        self,
        probabilities: Floats,
        policy_solution: PolicySolution | None = None,
        compute_log_probabilities: Callable[[], Floats] | None = None,
    ) -> None:
        self.probabilities = probabilities
        self.policy_solution = policy_solution
        self._compute_log_probabilities = compute_log_probabilities

    @cached_property
    @override
    def log_probabilities(self) -> Floats:
        """(T, S, A): from `compute_log_probabilities` if it was given, which avoids underflow."""
        with np.errstate(divide="ignore"):
            return (
                np.log(self.probabilities)
                if self._compute_log_probabilities is None
                else self._compute_log_probabilities()
            )


def allocate_policy_table(shape: tuple[int, int, int]) -> Floats:
    """Return zeros of `shape`, after checking the memory for them and two temporary tables."""
    check_memory(24 * math.prod(shape), "Evaluating this policy", "Use fewer steps or states.")
    return np.zeros(shape)


def align_policy(table: object, source: object, dynamics: Dynamics, name: str) -> Floats:
    """Return a (T or 1, S, A) table; if `source` is a `Dynamics`, match its axes by label."""
    space = dynamics.space
    array = validate_numeric(align_table_labels(table, space, name), name)
    step_count, *pair_shape = space.shape
    if array.shape not in (tuple(pair_shape), (step_count, *pair_shape)):
        time_varying_hint = f" or {space.shape}" if space.horizon else ""
        raise InputError(
            f"{name} is a policy of shape {array.shape}, but this model's policies have "
            f"shape {tuple(pair_shape)}{time_varying_hint}. Give a theta, a fit, or the "
            "probability of each action."
        )
    array = array.reshape(-1, *pair_shape)
    if isinstance(source, Dynamics):
        array = _reorder_axis(array, 1, source.space.states, space.states, name, "state")
        array = _reorder_axis(array, 2, source.space.actions, space.actions, name, "action")
    return np.require(array, float, ["C", "W"])


def validate_policy(table: Floats, dynamics: Dynamics, name: str) -> Floats:
    """Return normalized probabilities, (T, S, A), with 0 in terminal states for any input there."""
    space, probabilities = dynamics.space, allocate_policy_table(dynamics.space.shape)
    invalid_row = policy_sweeps.normalize_policy(
        dynamics.is_allowed, table, probabilities, ROW_SUM_TOLERANCE
    )
    if invalid_row < 0:
        return probabilities
    step, state = divmod(invalid_row, len(space.states))
    row = table[min(step, len(table) - 1), state]
    is_allowed = dynamics.is_allowed[min(step, len(dynamics.is_allowed) - 1), state]
    step_count = max(len(table), len(dynamics.is_allowed))
    is_invalid = ~(row >= 0) | ((row > 0) & ~is_allowed)
    if is_invalid.any():
        (action,) = find_first_true(is_invalid)
        location = space.format_location((step_count, *space.shape[1:]), (step, state, action))
        requirement = (
            "It must be from 0 to 1" if is_allowed[action] else "It is not allowed, so give it 0"
        )
        raise InputError(f"{name} gives probability {row[action]:g} to {location}. {requirement}.")
    raise InputError(
        f"The probabilities of {name} sum to {row.sum():.9g}, not 1, in "
        f"{space.format_location((step_count, 0, 0), (step, state, 0))}. "
        "Divide each state's probabilities by their sum."
    )


def align_table_labels(table: object, space: MdpSpace, name: str) -> object:
    """Return `table` in state and action order, using the labels of a pandas object."""
    if sparse.issparse(table):
        return sparse.coo_array(table).toarray()
    table = space.align_rows(table, name)
    if is_pandas_object(table) and table.ndim == 2:
        indices = space.actions.find_indices(table.columns)
        if np.array_equal(np.sort(indices), np.arange(len(space.actions))):
            return table.iloc[:, np.argsort(indices)]
    return table


def _reorder_axis(
    array: Floats, axis: int, source_labels: Labels, target_labels: Labels, name: str, kind: str
) -> Floats:
    """Permute one axis from the order of `source_labels` to that of `target_labels`."""
    if source_labels.values == target_labels.values:
        return array
    indices = source_labels.find_indices(target_labels)
    if (indices < 0).any():
        raise InputError(
            f"{name} comes from a model that has no {kind} "
            f"{target_labels[find_first_true(indices < 0)[0]]!r}. "
            f"Give both models the same {kind}s, or pass its `policy` in this model's order."
        )
    return array.take(indices, axis)
