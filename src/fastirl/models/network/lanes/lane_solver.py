"""The soft Bellman equation for a block whose lanes each have their own rewards.

    V(k) = mu(k) log(b(k) + sum over a of exp((v(a | k) + g V(a)) / mu(k)))

Here b indicates the terminal states, mu is the scale and g the discount. If mu = g = 1, exp(V)
solves a linear system. Otherwise such a solution starts Newton's method, which is soft policy
iteration: V += (I - g P)^-1 (T(V) - V). After its first step it increases monotonically, to the
solution if there is one. All lanes share one fill pattern, and have one numeric factorization each.
"""

from collections.abc import Iterator

import numpy as np

from fastirl.models.network.lanes import lane_kernels
from fastirl.models.network.lanes.buffers import allocate_lanes
from fastirl.models.network.lanes.lane_kernels import UNAVAILABLE, LaneFactors, LaneFeatures
from fastirl.models.network.lanes.policy import (
    BlockPolicy,
    LaneBlock,
    allocate_lane_factors,
    factorize_lanes,
)
from fastirl.models.network.plain.cycles import DivergentCycles, find_divergent_cycles
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.solver import MAX_SAFE_REWARD
from fastirl.models.network.state_graph import Subnetwork
from fastirl.utils.arrays import Floats

_MAX_ITERATIONS = 100
_STEP_BONUS = 1e-4
# The Bellman residual, relative to the values, from which one more step reaches rounding error.
_TOLERANCE = 1e-12
# Between these bounds on exp(V) at the starts, underflow and overflow elsewhere have no effect.
_MIN_EXP_VALUE, _MAX_EXP_VALUE = 1e-200, 1e20


class InfiniteLaneError(Exception):
    """The values of a lane are infinite under its `rewards`, (edge_count,).

    `probabilities` is the policy at which Newton's method failed; None for a linear system.
    """

    def __init__(
        self, block: LaneBlock, lane: int, rewards: Floats, probabilities: Floats | None
    ) -> None:
        super().__init__(lane)
        self.block, self.lane, self._probabilities = block, lane, probabilities
        self.rewards = np.where(rewards > UNAVAILABLE, rewards, -np.inf)

    def find_cycles(self, graph: DirectedGraph) -> DivergentCycles:
        """Return the cycles that make the values infinite."""
        if self._probabilities is None:
            return find_divergent_cycles(graph, self.rewards)
        # The policy never leaves those cycles, so any bonus per step makes only them diverge.
        with np.errstate(divide="ignore"):
            return find_divergent_cycles(graph, np.log(self._probabilities) + _STEP_BONUS)


def compute_lane_rewards(
    graph: DirectedGraph,
    block: LaneBlock,
    features: LaneFeatures,
    theta: Floats,
    reward_offset: Floats,
) -> Floats:
    """Return `reward_offset + features @ theta`, (edge_count, BLOCK_WIDTH), on the routes."""
    rewards = allocate_lanes(len(graph.heads))
    masks = block.exit_masks, block.entry_masks
    lane_kernels.compute_rewards(
        (graph.tails, graph.heads), masks, features, np.array(theta), reward_offset, rewards
    )
    return rewards


class LaneSolver:
    """Solves one block. `rewards` is from `compute_lane_rewards`; `scales` is (state_count,)."""

    def __init__(
        self,
        subnetwork: Subnetwork,
        block: LaneBlock,
        rewards: Floats,
        scales: Floats,
        discount: float,
    ) -> None:
        self._subnetwork, self._block, self._rewards = subnetwork, block, rewards
        self._scales, self._discount, self._graph = scales, discount, subnetwork.graph
        self._is_linear = discount == 1 and bool((scales == 1).all())
        self._edges = self._graph.offsets, self._graph.heads
        self._probabilities = allocate_lanes(len(rewards))
        self._factors: LaneFactors = allocate_lane_factors(self._graph)
        self._failed_lane = 0

    def solve(
        self, initial_values: Floats | None = None, *, is_exact_everywhere: bool = False
    ) -> BlockPolicy:
        """Return the policy, or raise `InfiniteLaneError`.

        Newton's method first tries `initial_values`, which it overwrites. Unless
        `is_exact_everywhere`, a probability below 1e-80 may be rounded to 0.
        """
        values = None
        if self._is_linear and not is_exact_everywhere:
            values = self._solve_linear_system(1.0)
        if values is None:
            starts = self._iter_starts(initial_values)
            values = next(filter(self._iterate_policy, starts), None)
        if values is None:
            lane = self._failed_lane
            rewards, probabilities = self._rewards[:, lane], self._probabilities[:, lane].copy()
            raise InfiniteLaneError(self._block, lane, rewards, probabilities)
        return BlockPolicy(
            self._subnetwork,
            self._block,
            self._rewards,
            self._scales,
            self._discount,
            values,
            self._probabilities,
            self._factors,
        )

    def _iter_starts(self, initial_values: Floats | None) -> Iterator[Floats]:
        """Yield starts for Newton's method, in order of increasing cost and reliability."""
        if initial_values is not None and not self._is_linear:
            yield initial_values
        mean_scale = float(np.exp(np.log(self._scales).mean()))
        for scale in (mean_scale, mean_scale / 2) * (not self._is_linear):
            values = self._solve_linear_system(scale)
            if values is not None and values.min() > UNAVAILABLE:
                yield np.multiply(values, scale, out=values)
                break
        yield self._compute_lower_bound()

    def _solve_linear_system(self, scale: float) -> Floats | None:
        """Return V / `scale` for that uniform scale and no discount; None if it is out of range."""
        block, weights = self._block, self._probabilities
        lane_kernels.exponentiate(self._rewards, 1 / scale, weights)
        if failure := factorize_lanes(self._graph, weights, 1.0, self._factors):
            lane = failure.lane
            is_conclusive = (
                np.isfinite(failure.pivots[lane]) and self._rewards[:, lane].max() < MAX_SAFE_REWARD
            )
            if self._is_linear and is_conclusive:
                raise InfiniteLaneError(block, lane, self._rewards[:, lane], None)
            return None
        exp_values = allocate_lanes(self._graph.state_count)
        lane_kernels.expand_masks(block.stop_masks, exp_values)
        lane_kernels.solve(self._factors, exp_values, 1)
        if not _MIN_EXP_VALUE < exp_values[block.starts].min() <= exp_values.max() < _MAX_EXP_VALUE:
            return None
        values = allocate_lanes(len(exp_values))
        lane_kernels.normalize_system(self._edges, weights, self._factors, exp_values, values)
        return values

    def _compute_lower_bound(self) -> Floats:
        """Return minus the cost of the cheapest route. No Bellman update decreases these values."""
        values, stops = allocate_lanes(self._graph.state_count, fill_value=0.0), self._block.stops
        for lane in np.unique(stops.lanes):
            costs = np.maximum(-self._rewards[:, lane], 1e-9)
            distances, _ = self._graph.compute_shortest_paths(
                costs, stops.states[stops.lanes == lane]
            )
            values[:, lane] = np.where(self._block.entry_masks >> lane & 1, -distances, 0.0)
        return values

    def _iterate_policy(self, values: Floats) -> bool:
        """Apply Newton's method to `values` in place, and return whether it converged."""
        residuals = allocate_lanes(len(values))
        for _ in range(_MAX_ITERATIONS):
            error = lane_kernels.improve_policy(
                self._edges,
                self._rewards,
                self._block.stop_masks,
                self._scales,
                self._discount,
                values,
                self._probabilities,
                residuals,
            )
            if failure := factorize_lanes(
                self._graph, self._probabilities, self._discount, self._factors
            ):
                self._failed_lane = failure.lane
                return False
            lane_kernels.solve(self._factors, residuals, 1)
            values += residuals
            if error < _TOLERANCE:
                return bool(np.isfinite(values).all())
        self._failed_lane = int(np.abs(residuals).max(axis=0).argmax())
        return False
