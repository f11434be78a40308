"""Rows of a demand as blocks of lanes, with the features and the policy of each block.

Rows share a lane if they have one destination, the same covariates and, with link size, one origin.
Link size is the expected number of entries of a link on one trip at the base coefficients. Unless
pairs times links is small, it is computed again at each use of a block, to bound memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from fastirl.data.covariates import Covariates, find_covariate_groups
from fastirl.models.network.lanes import lane_kernels
from fastirl.models.network.lanes.buffers import allocate_lanes, release_buffers
from fastirl.models.network.lanes.lane_kernels import LaneFeatures
from fastirl.models.network.lanes.lane_solver import (
    InfiniteLaneError,
    LaneSolver,
    compute_lane_rewards,
)
from fastirl.models.network.lanes.policy import BlockPolicy, LaneBlock
from fastirl.models.network.plain.block_solution import DestinationBlock
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.models.network.plain.solver import (
    InfiniteValueError,
    RouteSolver,
    group_by_destination,
    map_blocks,
)
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Demand, Subnetwork
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.progress import track_subtask
from fastirl.utils.threads import get_thread_count

# A scale beyond exp(+-this) leaves no precision in the probabilities.
_MAX_LOG_SCALE = 30.0
_MAX_CACHE_BYTES = 2**28


def find_lanes(spec: NetworkSpec, demand: Demand) -> tuple[Ints, Ints]:
    """Return each row's lane, and one row of each lane. Lanes are sorted by destination."""
    columns = [demand.destinations, *(demand.covariates[name] for name in spec.covariate_names)]
    if spec.uses_link_size.any():
        columns.append(demand.origins)
    return find_covariate_groups(columns, len(demand.origins))


@dataclass(frozen=True, eq=False)
class RouteBatch:
    """The `rows` of `demand`, which must have routes in `subnetwork`."""

    spec: NetworkSpec
    demand: Demand
    rows: Ints
    subnetwork: Subnetwork
    is_reused: bool = False
    """Whether blocks are solved at several thetas, so that caching their arrays saves time."""
    _previous_values: dict[int, Floats] = field(default_factory=dict, init=False, repr=False)
    """By block key: its last values, from which Newton's method starts."""
    _link_sizes: dict[int, Floats] = field(default_factory=dict, init=False, repr=False)
    """By block key: its link sizes, (link_count, BLOCK_WIDTH)."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_previous_values": {}, "_link_sizes": {}}

    @cached_property
    def blocks(self) -> list[LaneBlock]:
        """The rows, in blocks of up to `BLOCK_WIDTH` lanes."""
        state_graph, demand = self.spec.state_graph, self.demand.select_rows(self.rows)
        graph, state_indices = self.subnetwork.graph, self.subnetwork.state_indices
        lanes, lane_rows = find_lanes(self.spec, demand)
        self._check_size(len(lane_rows))
        terminal_states = [
            state_indices[states][state_indices[states] >= 0]
            for states in state_graph.get_terminal_states(demand.destinations[lane_rows])
        ]
        starts = state_indices[state_graph.get_start_states(demand)]
        blocks = group_by_destination(terminal_states, starts, lanes, self.rows)
        return [LaneBlock.from_block(graph, block, self.spec.drive_on) for block in blocks]

    @cached_property
    def reward_offset(self) -> Floats:
        """(edge_count,): the fixed part of the reward, in nats."""
        return self.spec.state_graph.scaled_reward_offset[self.subnetwork.parent_edges]

    @cached_property
    def scale_attributes(self) -> Floats:
        """(state_count, k): the terms of the logarithm of the scale."""
        is_kept = self.subnetwork.state_indices >= 0
        attributes = np.reshape([*self.spec.scale_attributes.values()], (-1, len(is_kept)))
        return np.ascontiguousarray(attributes[:, is_kept].T)

    @cached_property
    def multipliers(self) -> Floats:
        """(row_count, d): for each row of the demand, the factors that read only its covariates."""
        shape = len(self.demand.origins), len(self.spec.feature_names)
        if (factors := self.spec.varying_factors) is None:
            return np.broadcast_to(1.0, shape)
        multipliers, demand = np.ones(shape), self.demand.select_rows(self.rows)
        multipliers[self.rows] = factors.compute_multipliers(demand.covariates, len(self.rows))
        return multipliers

    def map_blocks[Result](self, function: Callable[[LaneBlock], Result]) -> Iterator[Result]:
        """Yield `function(block)` in order, computed on threads, with a progress bar if slow."""
        with track_subtask("Solving", "block", len(self.blocks)) as advance_progress:
            try:
                for result in map_blocks(function, self.blocks):
                    advance_progress()
                    yield result
            finally:
                release_buffers()

    def build_features(self, block: LaneBlock) -> LaneFeatures:
        """Return the features of each lane of `block`."""
        if not self.spec.uses_link_size.any():
            return self.build_row_features(block.lane_rows)
        if (sizes := self._link_sizes.get(block.key)) is None:
            sizes = self._compute_link_sizes(block)
            if self._can_cache(sizes):
                self._link_sizes[block.key] = sizes
        by_edge = allocate_lanes(len(self._edge_links))
        sizes.take(self._edge_links, axis=0, out=by_edge, mode="clip")
        return self.build_row_features(block.lane_rows, by_edge)

    def build_row_features(self, rows: Ints, link_sizes: Floats | None = None) -> LaneFeatures:
        """Return the features of `rows`, (BLOCK_WIDTH,). By default, link size is 0."""
        spec, edges = self.spec, self.subnetwork.parent_edges
        multipliers = np.ascontiguousarray(self.multipliers[rows].T)
        factors: dict[int, Floats] = {}
        if spec.varying_factors is not None:
            covariates = self._get_covariates(rows)
            factors = spec.varying_factors.compute_edge_factors(covariates, edges, link_sizes)
        if link_sizes is None:
            multipliers[spec.uses_link_size] = 0.0
        factor_indices = np.full(len(multipliers), -1)
        factor_indices[[*factors]] = np.arange(len(factors))
        if link_sizes is not None and all(values is link_sizes for values in factors.values()):
            return LaneFeatures(
                self._edge_values, multipliers, np.minimum(factor_indices, 0), link_sizes[None]
            )
        stacked = allocate_lanes(len(factors), len(edges))
        for index, values in enumerate(factors.values()):
            stacked[index] = values
        return LaneFeatures(self._edge_values, multipliers, factor_indices, stacked)

    def solve_block(
        self,
        theta: Floats,
        block: LaneBlock,
        features: LaneFeatures,
        reward_offset: Floats | None = None,
        *,
        is_exact_everywhere: bool = False,
    ) -> BlockPolicy:
        """Return the policy at `theta`, or raise `InfiniteLaneError`; see `LaneSolver.solve`."""
        offset = self.reward_offset if reward_offset is None else reward_offset
        coefficients = theta[: len(self.spec.feature_names)]
        rewards = compute_lane_rewards(self.subnetwork.graph, block, features, coefficients, offset)
        scales = np.exp(self.compute_log_scales(theta).clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        solver = LaneSolver(self.subnetwork, block, rewards, scales, self.spec.discount)
        previous_values = self._previous_values.pop(block.key, None)
        policy = solver.solve(previous_values, is_exact_everywhere=is_exact_everywhere)
        if self._can_cache(policy.values) and reward_offset is None and not self.spec.is_linear:
            self._previous_values[block.key] = policy.values.copy()
        return policy

    def compute_log_scales(self, theta: Floats) -> Floats:
        """Return the logarithm of each state's scale, (state_count,)."""
        return (
            self.scale_attributes
            @ theta[len(self.spec.feature_names) : self.spec.policy_parameter_count]
        )

    def has_representable_scales(self, theta: Floats) -> bool:
        """Return whether every scale at `theta` is within the range that the solver supports."""
        return bool(np.abs(self.compute_log_scales(theta)).max() <= _MAX_LOG_SCALE)

    @cached_property
    def _edge_values(self) -> Floats:
        return np.ascontiguousarray(self.spec.state_graph.features.T[self.subnetwork.parent_edges])

    @cached_property
    def _edge_links(self) -> Ints:
        return self.spec.state_graph.edge_links[self.subnetwork.parent_edges].astype(np.int64)

    @cached_property
    def _base_solver(self) -> RouteSolver | None:
        """The solver at the base of link size; None if its rewards depend on covariates."""
        spec, (theta, offset) = self.spec, self.spec.link_size_rewards
        assert spec.varying_factors is not None
        if theta[spec.varying_factors.uses_covariates].any():
            return None
        rewards = offset + theta * spec.varying_factors.contrasts[0] @ spec.state_graph.features
        edges = self.subnetwork.parent_edges
        return RouteSolver.from_rewards(self.subnetwork.graph, rewards[edges], spec.drive_on)

    def _can_cache(self, array: Floats) -> bool:
        """Return whether to cache one such array for each block."""
        return self.is_reused and array.nbytes * len(self.blocks) <= _MAX_CACHE_BYTES

    def _get_covariates(self, rows: Ints) -> Covariates:
        return {name: self.demand.covariates[name][rows] for name in self.spec.covariate_names}

    def _compute_link_sizes(self, block: LaneBlock) -> Floats:
        """Return the size of each link, (link_count, BLOCK_WIDTH)."""
        lanes, first_indices = np.unique(block.starts.lanes, return_index=True)
        one_trip_each = DestinationBlock(
            block.stops, block.starts.select_entries(first_indices), lanes
        )
        sizes = allocate_lanes(len(self.spec.state_graph.link_states), fill_value=0.0)
        try:
            self._add_base_flows(block, one_trip_each, sizes)
        except InfiniteValueError, InfiniteLaneError:
            raise InputError(
                "The value function is infinite at the base coefficients of link size, "
                f"{dict(self.spec.link_size_base or {})}. Give `link_size` a higher cost of each "
                "link, or omit it to use the estimate of the model without link size."
            ) from None
        if self.demand.has_link_origins:
            sizes[self.demand.origins[block.lane_rows[lanes]], lanes] += 1.0
        return sizes

    def _add_base_flows(self, block: LaneBlock, trips: DestinationBlock, sizes: Floats) -> None:
        """Add the link flows of `trips`, one in each lane of `block`, to `sizes`."""
        graph, weights = self.subnetwork.graph, np.ones(BLOCK_WIDTH)
        if (base_solver := self._base_solver) is None:
            theta, offset = self.spec.link_size_rewards
            features = self.build_row_features(block.lane_rows)
            offset = offset[self.subnetwork.parent_edges]
            rewards = compute_lane_rewards(graph, block, features, theta, offset)
            policy = LaneSolver(
                self.subnetwork, block, rewards, np.ones(graph.state_count), 1.0
            ).solve()
            flows = policy.compute_edge_flows(trips.starts, weights[trips.trip_indices])
            sizes += sparse.eye_array(len(sizes), format="csc")[:, self._edge_links] @ flows
            return
        for solution in base_solver.iter_block_solutions(trips, trips.starts):
            lane_kernels.add_link_flows(
                (graph.tails, graph.heads, self._edge_links),
                solution.edge_weights,
                solution.solve_adjoint(trips, weights),
                solution.exp_values,
                sizes,
            )

    def _check_size(self, lane_count: int) -> None:
        graph, block_count = self.subnetwork.graph, -(-lane_count // BLOCK_WIDTH)
        pattern, parameter_count = graph.fill_pattern, len(self.spec.names)
        row_count = len(pattern.lower_by_rows[1]) + len(pattern.upper[1]) + 5 * len(graph.heads)
        row_count += (parameter_count + 6) * graph.state_count
        check_memory(
            8 * BLOCK_WIDTH * row_count * min(get_thread_count(), block_count)
            + 6 * graph.state_count * block_count,
            f"Solving {lane_count:,} combinations of destination, covariates and origin",
            "Use a subnetwork, fewer pairs, or fewer threads (FASTIRL_THREADS).",
        )
