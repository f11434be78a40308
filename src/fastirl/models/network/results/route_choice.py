"""Route choice at one theta, for demand in the indices of the state graph.

A plain model has one factorization for all destinations, and so has each of a few covariate groups.
Every other model is solved in lanes. This module chooses between them.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain

import numpy as np

from fastirl.demonstrations import Trips
from fastirl.models.network.fitting.binding import build_trip_likelihood
from fastirl.models.network.fitting.likelihood import MIN_ACCURATE_LOG_LIKELIHOOD
from fastirl.models.network.lanes.batch import RouteBatch
from fastirl.models.network.lanes.covariate_groups import split_by_covariates
from fastirl.models.network.lanes.lane_kernels import LaneFeatures
from fastirl.models.network.lanes.lane_solver import InfiniteLaneError
from fastirl.models.network.lanes.policy import BlockPolicy, LaneBlock
from fastirl.models.network.lanes.policy_derivatives import PolicyDerivatives
from fastirl.models.network.plain.block_solution import DestinationBlock
from fastirl.models.network.plain.cycles import find_divergent_cycles
from fastirl.models.network.plain.factorization import LuFactors
from fastirl.models.network.plain.rank_analysis import compute_block_hessian
from fastirl.models.network.plain.solver import InfiniteValueError, RouteSolver, map_blocks
from fastirl.models.network.results.simulation import TripSampler, assemble_trips
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Demand, Subnetwork
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError


class RouteChoice:
    """The values, flows and policies of `spec` at `theta`, (d,), computed on request."""

    def __init__(self, spec: NetworkSpec, theta: Floats) -> None:
        self.spec, self.theta, self._state_graph = spec, theta, spec.state_graph

    def check_finite_values(self) -> None:
        """Raise `InputError` if the default demand or, without one, every destination diverges."""
        if not self.spec.is_plain or isinstance(self._full_solver.shared_factors, LuFactors):
            return  # other variants are checked on each request, which solves them anyway
        if (demand := self.spec.demand) is not None:
            self.compute_values(demand.select_rows(demand.trip_counts > 0))
            return
        cycle = self._state_graph.find_globally_divergent_cycle(self._rewards, self.spec.drive_on)
        if cycle is not None:
            raise self._make_divergence_error(cycle)

    def solve_baseline(self) -> RouteChoice:
        """Return the route choice at these coefficients before the scenario's changes."""
        baseline = self.spec.baseline
        assert baseline is not None
        return RouteChoice(baseline, self.theta[[*map(self.spec.names.index, baseline.names)]])

    def map_policies[Result](
        self, demand: Demand, rows: Ints, function: Callable[[BlockPolicy], Result]
    ) -> Iterator[Result]:
        """Yield `function` of the policy of each block of `rows`, which must have routes."""
        return self._map_blocks(self._build_batch(demand, rows), lambda policy, _: function(policy))

    def apply_to_policy[Result](
        self, demand: Demand, function: Callable[[BlockPolicy], Result]
    ) -> Result:
        """Return `function` of the policy of `demand`, which has one row."""
        (result,) = self.map_policies(demand, np.zeros(1, np.int64), function)
        return result

    def compute_values(self, demand: Demand) -> Floats:
        """Return the value of each row, in units of utility; -inf if it has no route."""
        values = np.where(self._state_graph.is_intrazonal(demand), 0.0, -np.inf)
        rows = self._select_interzonal_rows(demand, self._state_graph.is_reachable(demand))
        if not len(rows):
            return values
        if self.spec.is_plain:
            with self._open_solver(demand, rows) as (subnetwork, solver):
                results = map_blocks(solver.compute_values, subnetwork.blocks)
                for block, block_values in zip(subnetwork.blocks, results, strict=True):
                    values[block.trip_indices] = block_values
        elif groups := split_by_covariates(self.spec, demand, rows):
            for spec, indices in groups:
                values[indices] = RouteChoice(spec, self.theta).compute_values(
                    demand.select_rows(indices)
                )
            return values
        else:
            for indices, block_values in self.map_policies(
                demand, rows, lambda policy: (policy.rows, policy.compute_values(policy.starts))
            ):
                values[indices] = block_values
        values *= self.spec.temperature
        return values

    def compute_totals(self, demand: Demand, edge_values: Floats) -> Floats:
        """Return each row's expected total of `edge_values`, (edge_count,). All need routes."""
        rows, totals = np.arange(len(demand.origins)), np.empty(len(demand.origins))

        def store_lanes(policy: BlockPolicy) -> None:
            totals[policy.rows] = policy.compute_expected_totals(edge_values)[policy.starts]

        if not self.spec.is_plain:
            list(self.map_policies(demand, rows, store_lanes))
            return totals
        with self._open_solver(demand, rows) as (subnetwork, solver):
            features = edge_values[None, subnetwork.parent_edges].copy()

            def store_block(block: DestinationBlock) -> None:
                for solution in solver.iter_block_solutions(block, block.starts):
                    (states, lanes), indices = solution.select_accurate_starts(block)
                    totals[indices] = solution.compute_successor_features(features)[
                        0, states, 0, lanes
                    ]

            list(map_blocks(store_block, subnetwork.blocks))
        return totals

    def compute_edge_flows(self, demand: Demand) -> Floats:
        """Return the expected number of traversals of each edge, (edge_count,)."""
        flows = np.zeros(len(self._state_graph.edge_links))
        rows = self._select_interzonal_rows(demand, demand.trip_counts > 0)

        def sum_lanes(policy: BlockPolicy) -> Floats:
            visits = policy.compute_visits(policy.starts, demand.trip_counts[policy.rows])
            return np.einsum(
                "ij,ij->i", visits[policy.subnetwork.graph.tails], policy.probabilities
            )

        if groups := split_by_covariates(self.spec, demand, rows):
            for spec, indices in groups:
                flows += RouteChoice(spec, self.theta).compute_edge_flows(
                    demand.select_rows(indices)
                )
        elif len(rows) and not self.spec.is_plain:
            flows = sum(self.map_policies(demand, rows, sum_lanes), flows)
        elif len(rows):
            with self._open_solver(demand, rows) as (subnetwork, solver):
                function = partial(solver.compute_values_and_flows, trip_weights=demand.trip_counts)
                for _, block_flows in map_blocks(function, subnetwork.blocks):
                    flows[subnetwork.parent_edges] += block_flows
        # Beyond an absorbing terminal state, the flow is a difference that may round below 0.
        return np.maximum(flows, 0.0)

    def compute_log_likelihoods(self, trips: ObservedTrips) -> Floats:
        """Return the log-probability of each trip, in nats."""
        batch = self._build_batch(trips.demand, np.arange(len(trips.offsets) - 1))
        likelihood = build_trip_likelihood(self.spec, trips, batch.subnetwork)
        if self.spec.is_plain and likelihood.is_complete:
            rewards = np.append(self._rewards, 0.0)[trips.edges]
            values = self.compute_values(trips.demand) / self.spec.temperature
            return np.minimum(np.add.reduceat(rewards, trips.offsets[:-1]) - values, 0.0)
        results = np.empty(len(batch.rows))

        def store_block(policy: BlockPolicy, _: LaneFeatures) -> None:
            results[policy.rows] = likelihood.evaluate(policy, self.theta).log_likelihoods

        for is_exact in (False, True):
            list(self._map_blocks(batch, store_block, is_exact_everywhere=is_exact))
            if results.min() > MIN_ACCURATE_LOG_LIKELIHOOD:
                break
        return results

    def sample_trips(self, demand: Demand, rng: np.random.Generator) -> Trips:
        """Return one trip for each row of `demand`."""
        rows = np.arange(len(demand.origins))
        sampler = TripSampler(self._state_graph, len(rows), rng)
        if self.spec.is_plain:
            with self._open_solver(demand, rows) as (subnetwork, solver):
                sample_block = partial(sampler.sample_shared_block, subnetwork, solver)
                results = [*map_blocks(sample_block, subnetwork.blocks)]
        else:
            results = [*self.map_policies(demand, rows, sampler.sample_policy)]
        return assemble_trips(self._state_graph, demand, [*chain.from_iterable(results)])

    def compute_gradient(self, demand: Demand) -> Floats:
        """Return the gradient in theta, (d,), of the mean value of a trip of `demand`."""
        if not self.spec.is_plain:
            return self._pad_to_theta(self._differentiate_policies(demand)[0])
        totals = self._state_graph.features @ self.compute_edge_flows(demand)
        return self._pad_to_theta(self.spec.temperature * totals / demand.trip_counts.sum())

    def compute_hessian(self, demand: Demand) -> Floats:
        """Return the Hessian in theta, (d, d), of the mean value of a trip of `demand`."""
        if not self.spec.is_plain:
            return self._pad_to_theta(self._differentiate_policies(demand)[1:])
        features = self._state_graph.features
        total = np.zeros((len(features),) * 2)
        if len(rows := self._select_interzonal_rows(demand, demand.trip_counts > 0)):
            with self._open_solver(demand, rows) as (subnetwork, solver):
                edge_features = features.take(subnetwork.parent_edges, axis=1)
                function = partial(compute_block_hessian, solver, edge_features, demand.trip_counts)
                total = sum(map_blocks(function, subnetwork.blocks), total)
        return self._pad_to_theta(self.spec.temperature * total / demand.trip_counts.sum())

    def _pad_to_theta(self, derivatives: Floats) -> Floats:
        """Append zeros for the gap coefficients."""
        return np.pad(derivatives, (0, len(self.theta) - len(derivatives)))

    def _differentiate_policies(self, demand: Demand) -> Floats:
        """Return the gradient of the mean value of a trip, then its Hessian, (1 + d, d)."""
        count = self.spec.policy_parameter_count
        rows = self._select_interzonal_rows(demand, demand.trip_counts > 0)
        batch = self._build_batch(demand, rows)
        weights = demand.trip_counts / demand.trip_counts.sum()

        def differentiate_block(policy: BlockPolicy, features: LaneFeatures) -> Floats:
            derivatives = PolicyDerivatives(policy, features, batch.scale_attributes)
            gradients = derivatives.value_gradients[policy.starts.states, :, policy.starts.lanes]
            hessian = derivatives.sum_value_hessians(policy.starts, weights[policy.rows])
            return np.vstack([weights[policy.rows] @ gradients, hessian])

        terms = self._map_blocks(batch, differentiate_block)
        return self.spec.temperature * sum(terms, np.zeros((1 + count, count)))

    def _build_batch(self, demand: Demand, rows: Ints) -> RouteBatch:
        subnetwork = Subnetwork.from_demand(self._state_graph, demand, rows, prune=False)
        return RouteBatch(self.spec, demand, rows, subnetwork)

    def _map_blocks[Result](
        self,
        batch: RouteBatch,
        function: Callable[[BlockPolicy, LaneFeatures], Result],
        *,
        is_exact_everywhere: bool = False,
    ) -> Iterator[Result]:
        """Yield `function` of the policy and the features of each block of `batch`."""
        if not batch.has_representable_scales(self.theta):
            raise InputError(
                "At this theta, the scale of some link is above 1e13 or below 1e-13. Use smaller "
                "coefficients for the attributes in `scale`."
            )

        def apply_function(block: LaneBlock) -> Result:
            features = batch.build_features(block)
            policy = batch.solve_block(
                self.theta, block, features, is_exact_everywhere=is_exact_everywhere
            )
            return function(policy, features)

        try:
            yield from batch.map_blocks(apply_function) if len(batch.rows) else ()
        except InfiniteLaneError as error:
            cycles = error.find_cycles(batch.subnetwork.graph)
            raise self._make_divergence_error(cycles.most_likely_cycle) from None

    def _make_divergence_error(self, cycle: Ints) -> InputError:
        return InputError(
            "The value function is infinite at this theta: a cycle through "
            f"{self._state_graph.format_cycle(cycle)} has non-negative mean reward plus entropy. "
            "Increase the cost of each link, for example with `link_constant`."
        )

    @cached_property
    def _rewards(self) -> Floats:
        """(edge_count,): the rewards of the plain model, in nats."""
        features = self._state_graph.features
        return self._state_graph.scaled_reward_offset + self.theta[: len(features)] @ features

    @cached_property
    def _full_solver(self) -> RouteSolver:
        return RouteSolver.from_rewards(self._state_graph.graph, self._rewards, self.spec.drive_on)

    @contextmanager
    def _open_solver(self, demand: Demand, rows: Ints) -> Generator[tuple[Subnetwork, RouteSolver]]:
        """Yield the whole network if it has factors, else the subnetwork that `rows` can use."""
        solver = self._full_solver
        should_prune = not isinstance(solver.shared_factors, LuFactors)
        subnetwork = Subnetwork.from_demand(self._state_graph, demand, rows, prune=should_prune)
        if should_prune:
            solver = RouteSolver.from_rewards(
                subnetwork.graph, self._rewards[subnetwork.parent_edges], self.spec.drive_on
            )
        try:
            yield subnetwork, solver
        except InfiniteValueError as error:
            cycles = find_divergent_cycles(subnetwork.graph, error.rewards)
            raise self._make_divergence_error(
                subnetwork.parent_edges[cycles.most_likely_cycle]
            ) from None

    def _select_interzonal_rows(self, demand: Demand, mask: Bools) -> Ints:
        """Return the indices of the rows in `mask` that are not intrazonal."""
        return np.flatnonzero(mask & ~self._state_graph.is_intrazonal(demand))
