"""Estimates of the peak memory of each large computation on a finite MDP, checked in advance.

The coefficients are measured peaks, in 8-byte entries; the memory tests verify them.
"""

import math

from fastirl.base.loss import MAX_DENSE_PARAMETERS
from fastirl.mdp.dynamics import MODEL_SIZE_HINT, Dynamics
from fastirl.mdp.features import Features
from fastirl.utils.memory import check_memory

_SIMULATION_SIZE_HINT = "Request fewer episodes, or truncate them with `steps`."


def check_dense_system_memory(state_count: int) -> None:
    """Check the memory for the dense LU factorization of a policy's linear system."""
    remedy = "Use fewer states, or fewer successors for each, so that it stays sparse."
    check_memory(8 * 4 * state_count**2, "This model's linear system", remedy)


def check_solve_memory(dynamics: Dynamics, features: Features) -> None:
    """Check the memory for a solution, and for the policy and occupancy that it returns."""
    entry_count = _estimate_solver_entries(dynamics, features, per_pair=3, per_state=4)
    check_memory(8 * entry_count, "Solving this model", MODEL_SIZE_HINT)


def check_fit_memory(dynamics: Dynamics, features: Features, segments: list[range]) -> None:
    """Check the memory for a fit whose policy is held one checkpoint segment at a time."""
    step_count, state_count, action_count = dynamics.space.shape
    # Matrix-free products hold one column at every step; a dense Hessian, all columns at two.
    is_matrix_free = features.feature_count > MAX_DENSE_PARAMETERS
    successor_entries = state_count * (step_count if is_matrix_free else 2 * features.width)
    table_entries = _estimate_solver_entries(dynamics, features, per_pair=2.3, per_state=10)
    if len(segments) > 1:
        is_time_varying = max(features.step_count, len(dynamics.scaled_reward_offset)) > 1
        reward_entries = 4 * step_count * action_count * is_time_varying
        # One segment, the checkpoints of two iterates, the schedule, and the rewards.
        segment_entries = len(segments[0]) * (2 * action_count + 4)
        table_entries = state_count * (
            segment_entries + 4 * len(segments) + step_count + reward_entries
        )
    check_memory(8 * (table_entries + successor_entries), "Fitting this model", MODEL_SIZE_HINT)


def check_successor_feature_memory(step_count: int, state_count: int, width: int) -> None:
    """Check the memory for the successor features of every step."""
    remedy = "Use fewer features, states or steps. errors='hessian' and 'bootstrap' need less."
    check_memory(
        8 * (step_count + 1) * state_count * (width + 1), "Computing errors for this model", remedy
    )


def check_simulation_memory(episode_count: int, decision_count: int) -> None:
    """Check the memory for simulated episodes."""
    check_memory(
        8 * (10 * episode_count + 4.5 * decision_count),
        "Simulating these episodes",
        _SIMULATION_SIZE_HINT,
    )


def _estimate_solver_entries(
    dynamics: Dynamics, features: Features, per_pair: float, per_state: float
) -> float:
    """Return the entries needed, given the number of (T, S, A) and of (T, S) arrays."""
    step_count, state_count, _ = shape = dynamics.space.shape
    if max(features.step_count, len(dynamics.scaled_reward_offset)) == step_count:
        per_pair += 3  # time-varying rewards and occupancies are as large as the policy
    system_entries = 8 * len(dynamics.transitions.values) if dynamics.space.horizon is None else 0
    return per_pair * math.prod(shape) + per_state * step_count * state_count + system_entries
