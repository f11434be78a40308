"""Runs the sweep kernels over a range of steps, on several threads if each step is large."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.kernels import bellman, jvp
from fastirl.mdp.layout import StateSchedule
from fastirl.numerics.simd import aligned_empty, aligned_zeros, select_lanes, symmetrize_gram
from fastirl.utils import threads
from fastirl.utils.arrays import Floats

# Enough rows to amortize a pass of the Gram kernel, and few enough to fit in the L1 cache.
_ROW_BUFFER_SIZE = 128
_STATE_BLOCK_SIZE = 136
# With fewer transitions per task and step, dispatching to threads costs more than it saves.
MIN_TRANSITIONS_PER_TASK = 200_000
_MAX_TASKS = 8


def allocate_row_buffers(features: Features) -> tuple[Floats, Floats]:
    """Return the buffers of advantage rows and their weights for the Gram kernels."""
    count = _ROW_BUFFER_SIZE + features.state_action_shape[1] + 1
    return aligned_zeros(count, features.width), np.zeros(count)


@dataclass(frozen=True)
class SweepRunner:
    """The sweeps over one schedule. Step t of an array is slice `t % len(array)`.

    Policies are (T, S, A), values and state occupancies (T, S), successor features (T, S, width).
    """

    dynamics: Dynamics
    schedule: StateSchedule
    discount: float

    def restrict_steps(self, first: int, stop: int) -> SweepRunner:
        """Return a runner for the steps from `first` up to `stop`."""
        states, begin, end = self.schedule
        restricted_end = begin.copy()
        restricted_end[first:stop] = end[first:stop]
        return SweepRunner(
            self.dynamics, StateSchedule(states, begin, restricted_end), self.discount
        )

    def apply_soft_bellman(
        self, rewards: Floats, values: Floats, policy: Floats | None = None
    ) -> Floats:
        """Fill `values` backward from the slice after the last step, and return the policy."""
        shape = self.dynamics.space.shape
        policy = np.zeros(shape) if policy is None else policy
        tasks = [
            (rewards, values, policy, aligned_zeros(shape[2] + 2, _STATE_BLOCK_SIZE))
            for _ in range(self._count_tasks(1))
        ]
        self._run_sweep(bellman.run_soft_backward_induction, tasks, is_backward=True)
        return policy

    def evaluate_features(
        self,
        features: Features,
        policy: Floats,
        state_occupancy: Floats,
        successor_features: Floats,
        *,
        has_successor_features: bool = False,
    ) -> Floats:
        """Return the advantages' Gram matrix, (d, d), weighted by `state_occupancy` * `policy`.

        Unless `has_successor_features`, this also fills `successor_features` backward.
        """
        width = successor_features.shape[2]
        grams = aligned_zeros(self._count_tasks(width / 4), width, width)
        tasks = [
            (
                features.dense,
                features.sparse_rows,
                policy,
                state_occupancy,
                successor_features,
                has_successor_features,
                gram,
                *allocate_row_buffers(features),
                select_lanes(features.feature_count),
            )
            for gram in grams
        ]
        self._run_sweep(bellman.run_feature_backward_sweep, tasks, is_backward=True)
        return symmetrize_gram(grams.sum(axis=0), features.feature_count)

    def propagate_occupancy(
        self,
        policy: Floats,
        state_occupancy: Floats,
        inflow: Floats,
        state_action_occupancy: Floats,
    ) -> None:
        """Add occupancy * policy to `state_action_occupancy`, and its image to `inflow[t + 1]`."""
        tasks = [(policy, state_occupancy, inflow, state_action_occupancy)]
        if self._count_tasks(1) == 1:
            self._run_sweep(bellman.run_forward_occupancy, tasks, is_backward=False)
            return
        # Both tasks may write to any state, so the second has a private buffer.
        second_inflow = np.zeros((1, inflow.shape[1]))
        for t in self._iter_parallel_steps(
            bellman.run_forward_occupancy,
            [*tasks, (policy, state_occupancy, second_inflow, state_action_occupancy)],
            False,
        ):
            inflow[(t + 1) % len(inflow)] += second_inflow[0]
            second_inflow.fill(0.0)

    def compute_value_jvp(
        self, policy: Floats, rewards: Floats, values: Floats, state_occupancy: Floats | None = None
    ) -> Floats:
        """Fill `values` for 1 or 8 reward directions; return the advantages in occupied states.

        `rewards` is (T or 1, S, A or 1, lanes), and `values` is (2, S, lanes).
        """
        width, step_count = (
            rewards.shape[3],
            0 if state_occupancy is None else len(self.schedule.begin),
        )
        advantages = aligned_empty(step_count, *policy.shape[1:], width)
        arguments = (
            policy,
            self._zero_occupancy if state_occupancy is None else state_occupancy,
            rewards,
            values,
            advantages,
            (0,) * width,
        )
        self._run_sweep(jvp.run_value_jvp, [arguments] * self._count_tasks(1), is_backward=True)
        return advantages

    def compute_occupancy_jvp(
        self,
        policy: Floats,
        state_occupancy: Floats,
        advantages: Floats,
        inflow: Floats,
        occupancy_change: Floats,
    ) -> None:
        """Add to `occupancy_change` the effect of the `advantages` from `compute_value_jvp`."""
        arguments = (
            policy,
            state_occupancy,
            advantages,
            inflow,
            occupancy_change,
            (0,) * occupancy_change.shape[3],
        )
        self._run_sweep(jvp.run_occupancy_jvp, [arguments], is_backward=False)

    def compute_next_occupancy(self, policy: Floats, state_occupancy: Floats) -> Floats:
        """Return the discounted image after one step of `state_occupancy`, (S, 1 or 8)."""
        inflow = aligned_zeros(2, *state_occupancy.shape)
        if state_occupancy.shape[1] == 1:
            self.propagate_occupancy(
                policy,
                state_occupancy.reshape(1, -1).copy(),
                inflow[..., 0],
                np.zeros(policy.shape),
            )
        else:
            inflow[0], unused = (
                state_occupancy,
                aligned_zeros(1, len(state_occupancy), 1, state_occupancy.shape[1]),
            )
            self.compute_occupancy_jvp(policy, self._zero_occupancy, unused, inflow, unused)
        return inflow[1]

    @cached_property
    def _zero_occupancy(self) -> Floats:
        return np.zeros((1, len(self.dynamics.is_nonterminal)))

    @cached_property
    def _max_step_transitions(self) -> float:
        """The approximate number of transitions in the largest step; 0 for a small model."""
        transitions, (_, begin, end) = self.dynamics.transitions, self.schedule
        if len(transitions.values) < MIN_TRANSITIONS_PER_TASK / 8:
            return 0.0
        transitions_per_state = transitions.mean_row_length * self.dynamics.space.shape[2]
        return float(transitions_per_state * (end - begin).max())

    def _count_tasks(self, relative_cost: float) -> int:
        """Return the number of parallel tasks per step: 1 or an even number."""
        count = int(self._max_step_transitions * relative_cost / MIN_TRANSITIONS_PER_TASK)
        return min(count - count % 2, _MAX_TASKS) or 1

    def _run_sweep(
        self, sweep: Callable[..., None], tasks: Sequence[tuple], *, is_backward: bool
    ) -> None:
        """Run the kernel `sweep`, with one tuple of trailing arguments per task."""
        if len(tasks) == 1:
            sweep(self.schedule, self.dynamics.transitions, self.discount, *tasks[0])
        else:
            for _ in self._iter_parallel_steps(sweep, tasks, is_backward):
                pass

    def _iter_parallel_steps(
        self, sweep: Callable[..., None], tasks: Sequence[tuple], is_backward: bool
    ) -> Iterator[int]:
        """Run one step at a time, each task on its own range of states, and yield the step."""
        states, begin, end = self.schedule
        steps: list[int] = np.flatnonzero(end > begin).tolist()

        def run_task(job: tuple[int, tuple[int, int], tuple]) -> None:
            t, state_range, arguments = job
            bounds = np.zeros((2, t + 1), np.int64)
            bounds[:, t] = state_range
            sweep(
                StateSchedule(states, *bounds), self.dynamics.transitions, self.discount, *arguments
            )

        for t in steps[::-1] if is_backward else steps:
            boundaries = begin[t] + (end[t] - begin[t]) * np.arange(len(tasks) + 1) // len(tasks)
            threads.map_in_threads(
                run_task, [(t, *job) for job in zip(pairwise(boundaries), tasks, strict=True)]
            )
            yield t
