"""The predictions of a tabular model, as labeled rows with their exact derivatives in theta.

Along a direction u, the derivative of the policy is policy * advantage, for the advantages of the
reward `features @ u` under that policy. The derivative of the occupancy follows by a forward sweep.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial, reduce
from typing import override

import numpy as np

from fastirl.base.conventions import require_start
from fastirl.base.prediction import ChoiceCounts, Jvp, KeyColumns, Outcomes, ValueRange
from fastirl.data.episodes import Episodes
from fastirl.mdp import reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.kernels.bellman import compute_expected_successor_features
from fastirl.mdp.layout import CsrTransitions
from fastirl.mdp.long_run import LongRunOccupancy
from fastirl.mdp.space import MdpSpace
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.binding import build_loss
from fastirl.models.tabular.fitting.episodes import index_episodes
from fastirl.models.tabular.fitting.loss import TabularLoss
from fastirl.models.tabular.fitting.sufficient_statistics import compute_sufficient_statistics
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import TabularSpec
from fastirl.numerics.jit import kernel
from fastirl.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    aligned_zeros,
    load_vector,
    store_vector,
    zero_vector,
)
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import InputError


def list_table_ranges(dynamics: Dynamics) -> Mapping[str, ValueRange]:
    """Return `Outcomes.ranges` for a model with these dynamics."""
    ranges: dict[str, ValueRange] = {"policy": "probability", "rewards": "real"}
    ranges |= {"occupancy": "positive", "shares": "probability", "welfare": "real"}
    if dynamics.space.horizon is None and not dynamics.can_terminate:
        ranges["long_run_shares"] = "probability"
    return ranges


class TabularOutcomes(Outcomes):
    """Tables with one row for each allowed pair, one for each action, or a single row."""

    def __init__(self, spec: TabularSpec, solution: Solution) -> None:
        self.spec, self.dynamics, self.solution = spec, spec.dynamics, solution
        self.ranges = list_table_ranges(spec.dynamics)

    @override
    def get_keys(self, name: str) -> KeyColumns:
        space = self.spec.space
        if name == "welfare":
            return {}
        if name in ("shares", "long_run_shares"):
            return {"action": space.actions.array}
        if name == "rewards":
            return _build_key_columns(space, self._reward_mask, has_step=len(self._reward_mask) > 1)
        return _build_key_columns(space, self._is_allowed, has_step=space.horizon is not None)

    @override
    def compute_values(self, name: str) -> Floats:
        solution, dynamics = self.solution, self.dynamics
        if name == "welfare":
            return np.array([solution.objective])
        if name == "rewards":
            scaled_offset = dynamics.scaled_reward_offset - dynamics.log_reference
            return self._compute_rewards(solution.theta, scaled_offset)
        if name == "policy":
            policy = solution.policy_solution.policy + self._unknown_policy_mask[..., None]
            return self._select_allowed(policy)
        if name == "occupancy":
            return self._select_allowed(solution.occupancy)
        if name == "long_run_shares":
            shares, unknown = self._long_run.frequencies.sum(axis=0), self.spec.unknown_transitions
            is_used = self._is_allowed & self._long_run.is_reachable[:, None]
            if unknown is not None and (unknown.mask & is_used).any():
                return np.full(len(shares), np.nan)
            return shares / shares.sum()
        return self.action_occupancy / (self.action_occupancy.sum() or 1.0)

    @override
    def get_jvp(self, name: str) -> Jvp:
        return partial(self.compute_jvp, name)

    def compute_jvp(self, name: str, directions: Floats) -> Iterator[Floats]:
        """Yield the derivative of a table along each column of `directions`, (d, k)."""
        if name == "welfare":
            yield from (self.solution.gradient @ directions)[:, None]
        elif name == "rewards":
            yield from (self._compute_rewards(direction, 0.0) for direction in directions.T)
        elif name == "policy":
            for policy_jvp in self._iter_policy_jvps(directions):
                yield self._select_allowed(policy_jvp).copy()
        elif name == "occupancy":
            for policy_jvp in self._iter_policy_jvps(directions):
                yield self._select_allowed(self._compute_occupancy_jvp(policy_jvp))
        elif name == "long_run_shares":
            for policy_jvp in self._iter_policy_jvps(directions):
                yield self._long_run.compute_jvp(policy_jvp[0]).sum(axis=0)
        elif directions.size:
            total = self.action_occupancy.sum() or 1.0
            jvps = self.compute_action_occupancy_jvp(directions)
            yield from (jvps - np.outer(jvps.sum(axis=1) / total, self.action_occupancy)) / total

    @cached_property
    def _long_run(self) -> LongRunOccupancy:
        policy = self.solution.policy_solution.policy
        return LongRunOccupancy(self.dynamics, policy, require_start(self.spec.start))

    @cached_property
    def _is_allowed(self) -> Bools:
        return np.broadcast_to(self.dynamics.is_allowed, self.spec.space.shape).copy()

    @cached_property
    def _reward_mask(self) -> Bools:
        """The allowed pairs, with all T steps only if the rewards vary with time."""
        return self._is_allowed if self.spec.has_time_varying_features else self.dynamics.is_allowed

    @cached_property
    def action_occupancy(self) -> Floats:
        return np.einsum("tsa->a", self.solution.occupancy.reshape(self._is_allowed.shape))

    @cached_property
    def _unknown_policy_mask(self) -> Floats:
        """(T or 1, S): NaN where the policy depends on unknown transitions, otherwise 0."""
        spec, transitions = self.spec, self.dynamics.transitions
        step_count, state_count, action_count = spec.space.shape
        unknown = spec.unknown_transitions if spec.policy_depends_on_transitions else None
        if unknown is None or not (is_unknown := unknown.mask & self._is_allowed).any():
            return np.zeros((1, state_count))
        matrix = to_scipy_csr(transitions, state_count)
        is_affected = np.einsum("tsa->ts", is_unknown)
        if spec.space.horizon is None:
            by_next_state = matrix.tocsc()
            is_affected[0] = reachability.find_reachable_nodes(
                by_next_state.indptr.astype(np.uint32),
                (by_next_state.indices // action_count).astype(np.uint32),
                is_affected[0],
            )[0]
        elif not spec.arrival_features:
            is_affected[-1] = False  # the last decision's transition does not matter
        for step in range(step_count - 2, -1, -1):
            first_row = step * transitions.stride
            step_matrix = matrix[first_row : first_row + state_count * action_count]
            probabilities = step_matrix @ is_affected[step + 1].astype(float)
            leads_to_affected = probabilities.reshape(state_count, action_count) > 0
            is_affected[step] |= (leads_to_affected & self._is_allowed[step]).any(axis=1)
        return np.where(is_affected, np.nan, 0.0)

    def _select_allowed(self, table: Floats) -> Floats:
        """Return the entries of a (T, S, A) table at the allowed pairs."""
        values = table.ravel()
        return values if self.dynamics.is_allowed.all() else values[self._is_allowed.ravel()]

    def _compute_rewards(self, theta: Floats, scaled_offset: Floats | float) -> Floats:
        """Return the rewards at `_reward_mask`, in the user's units."""
        spec, mask = self.spec, self._reward_mask
        step_offsets = spec.feature_offsets[: len(mask)] @ theta
        scaled = spec.features.compute_rewards(theta) + step_offsets[:, None, None] + scaled_offset
        return spec.temperature * np.broadcast_to(scaled, mask.shape)[mask]

    def compute_action_occupancy_jvp(self, directions: Floats) -> Floats:
        """Return the derivatives of `action_occupancy` along k directions, (k, A)."""
        features, action_count = self.spec.features, len(self.action_occupancy)
        if directions.shape[1] <= action_count:
            jvps = map(self._compute_occupancy_jvp, self._iter_policy_jvps(directions))
            return np.array([jvp.sum((0, 1)) for jvp in jvps])
        # The Hessian is symmetric, so the derivative of an action's occupancy in a coefficient is
        # that of the feature's total in a bonus for the action.
        identity = np.eye(action_count)
        indicators = Features.from_arrays(identity[None, None], None, features.state_action_shape)
        jvps = map(self._compute_occupancy_jvp, self._iter_policy_jvps(identity, indicators))
        return directions.T @ np.column_stack([features.compute_totals(jvp) for jvp in jvps])

    def _iter_policy_jvps(
        self, directions: Floats, features: Features | None = None
    ) -> Iterator[Floats]:
        """Yield the policy's derivative, (T, S, A), along each direction, in a reused buffer."""
        optimum, dynamics = self.solution.policy_solution, self.dynamics
        features = features or self.spec.features
        state_count, action_count = features.state_action_shape
        jvps = np.empty((min(directions.shape[1], LANE_COUNT), *optimum.policy.shape))
        for first in range(0, directions.shape[1], LANE_COUNT):
            block = directions[:, first : first + LANE_COUNT]
            count, values = block.shape[1], aligned_zeros(2, state_count, LANE_COUNT)
            if dynamics.space.horizon is None:
                values[1] = optimum.compute_successor_features(features.change_basis(block))[1]
            rewards = aligned_zeros(features.step_count, state_count, action_count, LANE_COUNT)
            rewards[..., :count] = features.compute_rewards(block)
            _compute_policy_jvp(
                dynamics.transitions,
                dynamics.discount,
                rewards,
                optimum.policy,
                values,
                aligned_zeros(action_count, LANE_COUNT),
                jvps[:count],
            )
            yield from jvps[:count]

    def _compute_occupancy_jvp(self, policy_jvp: Floats) -> Floats:
        """Return the derivative of the occupancy, (T, S, A), given that of the policy."""
        dynamics, state_occupancy = self.dynamics, self.solution.state_occupancy
        step_count, state_count, _ = policy_jvp.shape
        result, sources = np.zeros(policy_jvp.shape), np.zeros((step_count + 1, state_count))
        schedule = reachability.build_full_schedule(dynamics.is_nonterminal, step_count)
        runner = SweepRunner(dynamics, schedule, dynamics.discount)
        runner.propagate_occupancy(policy_jvp, state_occupancy, sources, result)
        # The occupancy that the perturbed choices redirect then follows the unperturbed policy.
        sources = sources[1:] if dynamics.space.horizon is None else sources
        self.solution.policy_solution.compute_occupancy(sources, result, 0.0)
        return result


def count_decisions(spec: TabularSpec, episodes: Episodes) -> Floats:
    """Return the weight of the decisions in each step, state and action, (T, S, A)."""
    statistics = (
        compute_sufficient_statistics(index_episodes(partition, spec.dynamics), spec.dynamics)
        for partition in episodes.iter_partitions()
    )
    return reduce(np.add, (partial_sums.state_action_counts for partial_sums in statistics))


def count_choices(spec: TabularSpec, episodes: Episodes, theta: Floats) -> ChoiceCounts:
    """Return the observed and expected count of each allowed action in each observed state."""
    dynamics, space, loss = spec.dynamics, spec.space, build_loss(spec, episodes, "mle")
    observed = count_decisions(spec, episodes)
    state_counts = observed.sum(axis=2, keepdims=True)
    mask = (state_counts > 0) & dynamics.is_allowed
    keys = _build_key_columns(space, mask, has_step=space.horizon is not None)
    return ChoiceCounts(keys, observed[mask], (state_counts * _compute_policy(loss, theta))[mask])


def _compute_policy(loss: TabularLoss, theta: Floats) -> Floats:
    """Return the policy, (T, S, A), in the states that the loss's episodes can reach."""
    evaluation = loss.evaluate(theta)
    if evaluation.value == np.inf:
        raise InputError(
            "The value is infinite at these coefficients in states that the demonstrations "
            "visit. Fit demonstrations that cover them, or give a horizon or a discount below 1."
        )
    return evaluation.policy_solution.policy


def _build_key_columns(space: MdpSpace, mask: Bools, *, has_step: bool) -> KeyColumns:
    """Return the labels of the true entries of a (T or 1, S, A) mask."""
    steps, states, actions = np.nonzero(mask)
    columns = {"state": space.states.array[states], "action": space.actions.array[actions]}
    return {"step": steps, **columns} if has_step else columns


@kernel
def _compute_policy_jvp(
    transitions: CsrTransitions,
    discount: float,
    rewards: Floats,
    policy: Floats,
    values: Floats,
    action_values: Floats,
    jvps: Floats,
) -> None:
    """Write policy * advantage to `jvps`, for each lane of `rewards`.

    The values at step t go to `values[t % 2]`; those after the last step are an input.
    """
    step_count, state_count, action_count = policy.shape
    for t in range(step_count - 1, -1, -1):
        step_rewards = rewards[min(t, len(rewards) - 1)]
        step_values, probabilities = values[t % 2], policy[t]
        next_offset = (t + 1) % 2 * state_count * LANE_COUNT
        for state in range(state_count):
            mean = zero_vector()
            for action in range(action_count):
                row = state * action_count + action
                next_value = compute_expected_successor_features(
                    transitions, t * transitions.stride + row, values, next_offset
                )
                total = add_scaled(
                    load_vector(step_rewards, row * LANE_COUNT), discount, next_value
                )
                store_vector(action_values, action * LANE_COUNT, total)
                mean = add_scaled(mean, probabilities[state, action], total)
            store_vector(step_values, state * LANE_COUNT, mean)
            for lane in range(len(jvps)):
                for action in range(action_count):
                    advantage = action_values[action, lane] - step_values[state, lane]
                    jvps[lane, t, state, action] = probabilities[state, action] * advantage
