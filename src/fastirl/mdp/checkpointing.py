"""Backward induction with checkpointing, for policies that are too large to store.

The horizon is split into about sqrt(T) segments, and only the values at their boundaries are
stored. Memory is O(sqrt(T) * S * A), and each pass over the policy costs one more backward sweep.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import numpy as np
from scipy import sparse

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.finite_horizon import FiniteHorizonSolver
from fastirl.mdp.solver import (
    PolicySolution,
    StepWindow,
    build_baseline_policy,
    compute_successor_feature_scales,
    iter_step_windows,
)
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.numerics.simd import aligned_zeros
from fastirl.utils import memory
from fastirl.utils.arrays import Floats, Ints

# The most entries of a policy that is stored in full: 256 MiB.
MAX_IN_MEMORY_POLICY_SIZE = 2**25


def compute_checkpoint_segments(dynamics: Dynamics) -> list[range]:
    """Return the ranges of steps that are in memory together: one, unless the model is large."""
    step_count = dynamics.space.shape[0]
    # Standard errors for estimated transitions need the full tables.
    is_in_memory = (
        math.prod(dynamics.space.shape) <= MAX_IN_MEMORY_POLICY_SIZE
        or dynamics.has_empirical_transitions
    )
    length = step_count if is_in_memory else math.isqrt(step_count)
    return [range(first, min(first + length, step_count)) for first in range(0, step_count, length)]


class CheckpointingSolver(FiniteHorizonSolver):
    """A finite-horizon solver whose solutions take their (T, S) sources as sparse arrays."""

    @override
    def solve_optimal(self, rewards: Floats) -> PolicySolution:
        return _CheckpointedSolution(self, rewards)

    @override
    def solve_baseline(self, rng: np.random.Generator | None = None) -> PolicySolution:
        return _CheckpointedSolution(
            self, None, build_baseline_policy(self.sweep_runner.dynamics.is_allowed, rng)
        )


@dataclass(frozen=True)
class _CheckpointedOccupancy:
    """A state occupancy, represented by its sources and the inflow to each segment."""

    sources: sparse.csr_array
    segment_inflows: list[Floats]


class _CheckpointedSolution(PolicySolution):
    """Recomputes each segment from its checkpoint. `get_values` must run first to store those.

    Sources are sparse (T, S) arrays. An occupancy is an opaque `_CheckpointedOccupancy`, which
    callers only pass back.
    """

    def __init__(
        self,
        solver: CheckpointingSolver,
        rewards: Floats | None,
        fixed_policy: Floats | None = None,
    ) -> None:
        self._mdp_solver, self._rewards, self._fixed_policy = solver, rewards, fixed_policy
        self._segments = compute_checkpoint_segments(solver.sweep_runner.dynamics)
        self._segment_length, self._state_count = len(self._segments[0]), solver.shape[1]
        self._value_checkpoints = {solver.shape[0]: np.zeros(self._state_count)}

    @override
    def get_values(self, indices: Ints) -> Floats:
        steps, states = np.divmod(indices, self._state_count)
        selected = np.zeros(len(indices))
        for segment, _, _, values in self._iter_solved_segments(self._segments[::-1]):
            in_segment = slice(*np.searchsorted(steps, [segment.start, segment.stop]))
            selected[in_segment] = values[steps[in_segment] % len(values), states[in_segment]]
            self._value_checkpoints[segment.start] = values[segment.start % len(values)].copy()
        return selected

    @override
    def compute_occupancy(
        self, sources: Any, state_action_occupancy: Floats, total: float | None = None
    ) -> Any:
        inflows: list[Floats] = [np.zeros(self._state_count)]
        for segment, sweep_runner, policy, _ in self._iter_solved_segments(self._segments):
            occupancy = self._initialize_segment_occupancy(segment, sources, inflows[-1])
            sweep_runner.propagate_occupancy(policy, occupancy, occupancy, state_action_occupancy)
            inflows.append(occupancy[segment.stop % len(occupancy)].copy())
        return _CheckpointedOccupancy(sources, inflows)

    @override
    def compute_advantage_gram(
        self, features: Features, state_occupancy: Any, *, use_cache: bool = False
    ) -> tuple[Floats, Floats]:
        successor_features, grams = aligned_zeros(2, self._state_count, features.width), []
        for segment, sweep_runner, policy, _ in self._iter_solved_segments(self._segments[::-1]):
            if isinstance(state_occupancy, _CheckpointedOccupancy):
                inflow = state_occupancy.segment_inflows[segment.start // self._segment_length]
                segment_occupancy = self._initialize_segment_occupancy(
                    segment, state_occupancy.sources, inflow
                )
                unused = np.zeros((1, *policy.shape[1:]))
                sweep_runner.propagate_occupancy(
                    policy, segment_occupancy, segment_occupancy, unused
                )
            elif sparse.issparse(state_occupancy):
                segment_occupancy = self._initialize_segment_occupancy(
                    segment, state_occupancy, 0.0
                )
            else:
                segment_occupancy = state_occupancy
            grams.append(
                sweep_runner.evaluate_features(
                    features, policy, segment_occupancy, successor_features
                )
            )
        scales = compute_successor_feature_scales(successor_features)
        return np.sum(grams, axis=0), scales[: features.feature_count]

    @override
    def iter_windows(self, features: Features, *, use_cache: bool) -> Iterator[StepWindow]:
        successor_features = aligned_zeros(2, self._state_count, features.width)
        for segment, sweep_runner, policy, _ in self._iter_solved_segments(self._segments[::-1]):
            yield from iter_step_windows(
                sweep_runner, segment, features, policy, successor_features
            )

    @property
    @override
    def policy(self) -> Floats:
        return self._in_memory_solution.policy

    @property
    @override
    def values(self) -> Floats:
        return self._in_memory_solution.values

    @override
    def compute_successor_features(self, features: Features) -> Floats:
        return self._in_memory_solution.compute_successor_features(features)

    @override
    def evaluate_rewards(self, rewards: Floats) -> Floats:
        return self._in_memory_solution.evaluate_rewards(rewards)

    @override
    def multiply_hessian(
        self, direction: Floats, state_occupancy: Floats | _CheckpointedOccupancy
    ) -> Floats:
        if isinstance(state_occupancy, _CheckpointedOccupancy):
            state_occupancy = self._in_memory_solution.compute_occupancy(
                state_occupancy.sources.toarray(), np.zeros((1, *self._mdp_solver.shape[1:]))
            )
        return self._in_memory_solution.multiply_hessian(direction, state_occupancy)

    @cached_property
    def _in_memory_solution(self) -> PolicySolution:
        """The full solution, for the few callers that need every step at once."""
        assert self._rewards is not None
        memory.check_memory(
            24 * math.prod(self._mdp_solver.shape), "The whole policy", "Use fewer states."
        )
        return FiniteHorizonSolver.solve_optimal(self._mdp_solver, self._rewards)

    def _iter_solved_segments(
        self, segments: list[range]
    ) -> Iterator[tuple[range, SweepRunner, Floats, Floats]]:
        """Yield each segment with its runner, policy and values; the arrays are reused."""
        policy = self._fixed_policy
        if policy is None:
            policy = np.zeros((self._segment_length, *self._mdp_solver.shape[1:]))
        values = np.zeros((self._segment_length + 1, self._state_count))
        for segment in segments:
            sweep_runner = self._mdp_solver.sweep_runner.restrict_steps(segment.start, segment.stop)
            if self._rewards is not None:
                values[segment.stop % len(values)] = self._value_checkpoints[segment.stop]
                sweep_runner.apply_soft_bellman(self._rewards, values, policy)
            yield segment, sweep_runner, policy, values

    def _initialize_segment_occupancy(
        self, segment: range, sources: sparse.csr_array, inflow: Floats | float
    ) -> Floats:
        """Return a ring buffer of the segment's sources, with `inflow` added at its first step."""
        state_occupancy = np.zeros((self._segment_length + 1, self._state_count))
        rows = sources[segment.start : segment.stop].tocoo()
        state_occupancy[(rows.row + segment.start) % len(state_occupancy), rows.col] = rows.data
        state_occupancy[segment.start % len(state_occupancy)] += inflow
        return state_occupancy
