"""The interfaces of finite-MDP solvers and their solutions, and the logic that they share.

Notation: W is the successor features, A the feature advantages, and mu the discounted state
occupancy; `fastirl.mdp.kernels.bellman` has their equations. The Hessian of sum(sources * V) in
theta is the Gram matrix sum(mu * policy * A A').
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple, Self, override

import numpy as np

from fastirl.mdp.features import Features
from fastirl.mdp.layout import StateSchedule
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.numerics.simd import LANE_COUNT, aligned_zeros, compute_column_max_abs
from fastirl.utils import threads
from fastirl.utils.arrays import Bools, Floats, Ints

# The most successor-feature entries that are cached speculatively: 32 MiB.
_MAX_CACHED_SUCCESSOR_FEATURES = 2**22
# The largest policy whose advantages are held for eight products at once, in 512 MiB.
_MAX_BATCHED_POLICY_SIZE = 2**23


class StepWindow(NamedTuple):
    """A range of steps, with a policy and successor features for them and the following step."""

    steps: range
    policy: Floats
    successor_features: Floats


class PolicySolution(ABC):
    """A policy with its values. Entries are valid only for the states on the solver's schedule."""

    gain: float = 0.0
    """A reward per step that is excluded from `values`, to keep their differences accurate."""

    @property
    @abstractmethod
    def policy(self) -> Floats:
        """(T, S, A): the action probabilities."""

    @property
    @abstractmethod
    def values(self) -> Floats:
        """(T, S): the values, in nats."""

    @abstractmethod
    def get_values(self, indices: Ints) -> Floats:
        """Return the entries of `values` at ascending flat `indices`."""

    @abstractmethod
    def compute_occupancy(
        self, sources: Floats, state_action_occupancy: Floats, total: float | None = None
    ) -> Floats:
        """Return the discounted state occupancy, (T, S), that `sources`, (T or 1, S), generate.

        Adds occupancy * policy to `state_action_occupancy`, (T or 1, S, A). `total` is the sum of
        the occupancy, if the caller knows it more accurately than `sources` determine it.
        """

    @abstractmethod
    def compute_advantage_gram(
        self, features: Features, state_occupancy: Floats, *, use_cache: bool = False
    ) -> tuple[Floats, Floats]:
        """Return sum(mu * policy * A A'), (d, d), and the approximate magnitude of W, (d,).

        `state_occupancy` is (T or 1, S). `use_cache` indicates that W will be needed again.
        """

    @abstractmethod
    def compute_successor_features(self, features: Features) -> Floats:
        """Return W, (T + 1, S, width), minus any constant that corresponds to `gain`."""

    @abstractmethod
    def iter_windows(self, features: Features, *, use_cache: bool) -> Iterable[StepWindow]:
        """Iterate over the policy and W from the last step to the first, in bounded memory."""

    @abstractmethod
    def evaluate_rewards(self, rewards: Floats) -> Floats:
        """Return the policy's expected discounted sum, (T, S), of (T or 1, S, A or 1) `rewards`."""

    @abstractmethod
    def multiply_hessian(self, direction: Floats, state_occupancy: Floats) -> Floats:
        """Return the derivative of the state-action occupancy along the reward `direction`.

        `state_occupancy` is the result of `compute_occupancy`. `direction` and the result are
        (T or 1, S, A or 1).
        """


class InMemoryPolicySolution(PolicySolution):
    """A solution that stores every step, and caches W for the most recent features."""

    _JVP_COST_IN_SWEEPS: ClassVar[float]
    """The approximate cost of one occupancy derivative, in sweeps."""

    def __init__(self, sweep_runner: SweepRunner, policy: Floats, values: Floats) -> None:
        self.sweep_runner, self._policy, self._values = sweep_runner, policy, values
        self._successor_feature_cache: tuple[Features, Floats] | None = None

    @property
    @override
    def policy(self) -> Floats:
        return self._policy

    @property
    @override
    def values(self) -> Floats:
        return self._values

    @override
    def get_values(self, indices: Ints) -> Floats:
        return self.values.ravel()[indices]

    @override
    def compute_successor_features(self, features: Features) -> Floats:
        successor_features = self._get_cached_successor_features(features)
        if successor_features is None:
            successor_features = self._solve_successor_features(features)
            self._successor_feature_cache = features, successor_features
        return successor_features

    @override
    def iter_windows(self, features: Features, *, use_cache: bool) -> Iterable[StepWindow]:
        steps, state_count = range(len(self.values)), self.values.shape[1]
        is_cached = self._get_cached_successor_features(features) is not None
        if use_cache or is_cached or self._can_cache_successor_features(features):
            return [StepWindow(steps, self.policy, self.compute_successor_features(features))]
        slice_count = _MAX_CACHED_SUCCESSOR_FEATURES // 16 // (state_count * features.width) + 2
        buffer = aligned_zeros(slice_count, state_count, features.width)
        return iter_step_windows(self.sweep_runner, steps, features, self.policy, buffer)

    @override
    def compute_advantage_gram(
        self, features: Features, state_occupancy: Floats, *, use_cache: bool = False
    ) -> tuple[Floats, Floats]:
        count = features.feature_count
        if not self._is_matvec_cheaper(features, state_occupancy):
            gram, successor_features = self._accumulate_gram(features, state_occupancy, use_cache)
            return gram, compute_successor_feature_scales(successor_features)[:count]
        width = LANE_COUNT if self.policy.size <= _MAX_BATCHED_POLICY_SIZE else 1

        def compute_block(first: int) -> tuple[Floats, Floats]:
            unit_vectors = np.eye(count, width, -first)
            block, successor_features = self.multiply_gram(features, state_occupancy, unit_vectors)
            return block, compute_successor_feature_scales(successor_features)

        results = threads.map_in_threads(compute_block, range(0, count, width))
        blocks, scales = zip(*results, strict=True)
        gram = np.hstack(blocks)[:, :count]
        return (gram + gram.T) / 2, np.hstack(scales)[:count]

    def restrict_steps(self, first: int, stop: int) -> Self:
        """Return a view of this solution whose sweeps cover the steps from `first` up to `stop`."""
        view = copy.copy(self)
        view.sweep_runner = self.sweep_runner.restrict_steps(first, stop)
        return view

    def multiply_gram(
        self, features: Features, state_occupancy: Floats, vectors: Floats
    ) -> tuple[Floats, Floats]:
        """Return the Gram matrix times `vectors`, (d, 1 or 8), and some slices of W @ vectors."""
        directions = features.compute_rewards(vectors)
        state_count = features.state_action_shape[0]
        rewards = aligned_zeros(len(directions), state_count, *directions.shape[2:])
        rewards[:] = directions
        occupancy_change, values = self._compute_occupancy_jvp(rewards, state_occupancy)
        return features.compute_totals(occupancy_change), values

    @override
    def evaluate_rewards(self, rewards: Floats) -> Floats:
        step_count, state_count = self.values.shape
        pair_shape = state_count, self.policy.shape[2]
        features = Features.from_arrays(rewards[..., None], None, pair_shape)
        return self._solve_successor_features(features)[:step_count, :, 0]

    @override
    def multiply_hessian(self, direction: Floats, state_occupancy: Floats) -> Floats:
        rewards = aligned_zeros(*direction.shape, 1)
        rewards[..., 0] = direction
        return self._compute_occupancy_jvp(rewards, state_occupancy)[0][..., 0]

    def _get_cached_successor_features(self, features: Features) -> Floats | None:
        cache = self._successor_feature_cache
        return cache[1] if cache is not None and cache[0] is features else None

    def _can_cache_successor_features(self, features: Features) -> bool:
        return self.values.size * features.width <= _MAX_CACHED_SUCCESSOR_FEATURES

    def _is_matvec_cheaper(self, features: Features, state_occupancy: Floats) -> bool:
        """Compare Hessian-vector products with outer products, in nanoseconds per SIMD vector."""
        vector_count = features.width // LANE_COUNT
        if vector_count < 4:
            return False
        _, begin, end = self.sweep_runner.schedule
        scheduled_count = (end - begin).sum()
        occupied_count = np.count_nonzero(state_occupancy) * len(begin) / len(state_occupancy)
        row_length = self.sweep_runner.dynamics.transitions.mean_row_length
        matvec_cost = (
            self._JVP_COST_IN_SWEEPS * scheduled_count * row_length
            + features.dense.size / features.state_action_shape[1]
        )
        return bool(matvec_cost < 1.1 * min(occupied_count, scheduled_count) * (vector_count + 1))

    @abstractmethod
    def _accumulate_gram(
        self, features: Features, state_occupancy: Floats, use_cache: bool
    ) -> tuple[Floats, Floats]:
        """Return the Gram matrix as a sum of outer products, and some slices of W."""

    @abstractmethod
    def _compute_occupancy_jvp(
        self, rewards: Floats, state_occupancy: Floats
    ) -> tuple[Floats, Floats]:
        """Return the occupancy's derivative along `rewards`, and some slices of their values."""

    @abstractmethod
    def _solve_successor_features(self, features: Features) -> Floats:
        """Return W, bypassing the cache."""


class MdpSolver(ABC):
    """Computes `PolicySolution`s over the states of one schedule."""

    schedule: StateSchedule
    sweep_runner: SweepRunner

    @abstractmethod
    def solve_optimal(self, rewards: Floats) -> PolicySolution | None:
        """Return the soft optimum for (T or 1, S, A) rewards in nats; None if it is infinite."""

    @abstractmethod
    def evaluate_policy(self, policy: Floats) -> PolicySolution:
        """Return the solution, with zero values, that follows a (T or 1, S, A) policy."""

    @abstractmethod
    def solve_baseline(self, rng: np.random.Generator | None = None) -> PolicySolution:
        """Return the solution for a policy with full support: uniform, or random with `rng`."""


def build_baseline_policy(is_allowed: Bools, rng: np.random.Generator | None) -> Floats:
    """Return the uniform policy on `is_allowed` or, with `rng`, one with odds of at most 5 to 1."""
    odds = is_allowed if rng is None else is_allowed * rng.uniform(1, 5, is_allowed.shape)
    return odds / np.maximum(odds.sum(axis=2, keepdims=True), 1)


def iter_step_windows(
    sweep_runner: SweepRunner, steps: range, features: Features, policy: Floats, buffer: Floats
) -> Iterator[StepWindow]:
    """Compute W backward over `steps`, in windows that fit in `buffer`, (n + 1, S, width)."""
    zero_occupancy, window_length = np.zeros((1, buffer.shape[1])), len(buffer) - 1
    for stop in range(steps.stop, steps.start, -window_length):
        window = range(max(stop - window_length, steps.start), stop)
        window_runner = sweep_runner.restrict_steps(window.start, stop)
        window_runner.evaluate_features(features, policy, zero_occupancy, buffer)
        yield StepWindow(window, policy, buffer)


def compute_successor_feature_scales(successor_features: Floats) -> Floats:
    """Return the maximum absolute value, (width,), of each column of an (n, S, width) array."""
    return compute_column_max_abs(successor_features.reshape(-1, successor_features.shape[2]))
