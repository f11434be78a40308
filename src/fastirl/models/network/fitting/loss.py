"""The recursive logit loss: a sum over blocks of destinations, minus a linear term.

    loss(theta) = sum over trips of weight * V(start, destination) - edge_counts @ rewards

Transitions are deterministic and starts are observed, so the negative log-likelihood and the
Min-Max loss of Schlaginhaufen and Kamgarpour (arXiv 2605.14599) are the same convex function. Its
gradient is the expected minus the observed feature totals, and its Hessian is their covariance.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self, override

import numpy as np

from fastirl.base.loss import Evaluation, FeasibilityCut, GroupScores, Loss, LossInfo, RankAnalysis
from fastirl.data.groups import Groups, expand_groups, has_whole_episodes
from fastirl.models.network.fitting.likelihood import CompleteTrips
from fastirl.models.network.plain import derivative_kernels
from fastirl.models.network.plain.block_solution import DestinationBlock
from fastirl.models.network.plain.cycles import find_divergent_cycles
from fastirl.models.network.plain.initialization import (
    ChoiceSample,
    apply_pseudo_likelihood_step,
    regress_on_log_shares,
)
from fastirl.models.network.plain.rank_analysis import (
    analyze_network_rank,
    boost_unused_features,
    compute_block_hessian,
)
from fastirl.models.network.plain.solver import InfiniteValueError, RouteSolver, map_blocks
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Subnetwork
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats, Ints

_SAMPLE_BLOCK_COUNT = 4
_SAMPLE_DECISION_COUNT = 2000

type GroupAssignment = Callable[[Ints, Ints], tuple[Ints, Floats]]
"""Maps the trip indices and the indices of some decisions to their group indices and weights."""


@dataclass(frozen=True, eq=False)
class NetworkLoss(Loss):
    """A road network bound to trips, restricted to the subnetwork that they can use."""

    spec: NetworkSpec
    observed_trips: ObservedTrips
    subnetwork: Subnetwork
    features: Floats
    """(d, edge_count), divided by the temperature; edges are those of `subnetwork`."""
    scaled_reward_offset: Floats
    """(edge_count,): the fixed part of the reward, in nats."""
    edge_counts: Floats
    """(edge_count,): the weighted number of observed traversals."""
    decision_count: float
    normalizer: float

    @classmethod
    def from_trips(
        cls, spec: NetworkSpec, trips: ObservedTrips, subnetwork: Subnetwork, normalizer: float
    ) -> Self:
        """Return the loss of `trips`; `normalizer` is as in `LossInfo`."""
        state_graph, weights = spec.state_graph, trips.demand.trip_counts
        edges = subnetwork.parent_edges
        return cls(
            spec,
            trips,
            subnetwork,
            features=state_graph.features.take(edges, axis=1),
            scaled_reward_offset=state_graph.scaled_reward_offset[edges],
            edge_counts=trips.count_edges(state_graph)[edges],
            decision_count=float(weights @ np.diff(trips.offsets)),
            normalizer=normalizer,
        )

    @property
    def trip_weights(self) -> Floats:
        """(trip_count,): the weight of each trip."""
        return self.observed_trips.demand.trip_counts

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.features)

    @property
    @override
    def info(self) -> LossInfo:
        tile_count = -(-len(self.features) // derivative_kernels.TILE_SIZE)
        hessian_cost = 2 + tile_count + tile_count * (tile_count + 1) / 4
        return LossInfo(
            self.decision_count, self.normalizer, is_convex=True, hessian_cost=hessian_cost
        )

    @override
    def evaluate(self, theta: Floats) -> NetworkEvaluation:
        return NetworkEvaluation(self, self.build_solver(theta))

    @override
    def analyze_rank(self) -> RankAnalysis:
        subnetwork = self.subnetwork
        analysis = analyze_network_rank(
            subnetwork.graph,
            self.features,
            self.spec.drive_on,
            subnetwork.blocks,
            self.trip_weights,
        )
        return boost_unused_features(analysis, self.features, self.edge_counts)

    @override
    def change_basis(self, basis: Floats) -> NetworkLoss:
        return copy.replace(self, features=basis.T @ self.features)

    @override
    def compute_initial_theta(self) -> Floats:
        edge_counts = self.edge_counts / self.trip_weights[self.trip_weights > 0].mean()
        blocks = self.subnetwork.blocks
        theta = regress_on_log_shares(
            self.subnetwork.graph, self.features, self.scaled_reward_offset, edge_counts
        )
        if len(blocks) < 3 * _SAMPLE_BLOCK_COUNT:
            return theta
        # With many destinations, a pseudo-likelihood step on a few of them is relatively cheap.
        sample_blocks = blocks[:: -(-len(blocks) // _SAMPLE_BLOCK_COUNT)]
        return apply_pseudo_likelihood_step(
            theta, self.build_solver, lambda solver: self._sample_choices(solver, sample_blocks)
        )

    def build_solver(self, theta: Floats) -> RouteSolver:
        """Return the solver of the subnetwork at `theta`, (d,)."""
        return RouteSolver.from_rewards(
            self.subnetwork.graph,
            self.scaled_reward_offset + theta @ self.features,
            self.spec.drive_on,
        )

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        evaluation = self.evaluate(theta)
        assert evaluation.divergent_rewards is not None
        cycles = find_divergent_cycles(self.subnetwork.graph, evaluation.divergent_rewards)
        violation = cycles.edge_frequencies @ evaluation.solver.rewards + cycles.entropy_rate
        location = self.spec.state_graph.format_cycle(
            self.subnetwork.parent_edges[cycles.most_likely_cycle]
        )
        return FeasibilityCut(
            self.features @ cycles.edge_frequencies, max(float(violation), 0.0), location
        )

    def _sample_choices(
        self, solver: RouteSolver, blocks: list[DestinationBlock]
    ) -> list[ChoiceSample]:
        """Return a systematic sample of the decisions in each of `blocks`."""

        def sample_block(block: DestinationBlock) -> ChoiceSample:
            indices, edges, trip_indices, _ = self.complete_trips.get_decisions(block)
            solution = solver.solve_with_shared_factors(block, indices)
            rows = np.flatnonzero(solution.is_accurate[indices.lanes] & (edges >= 0))
            rows = rows[:: len(rows) // _SAMPLE_DECISION_COUNT + 1]
            weights = self.trip_weights[trip_indices[rows]]
            return ChoiceSample.from_block_solution(
                solution, self.features, indices.select_entries(rows), edges[rows], weights
            )

        return [*map_blocks(sample_block, blocks)]

    @cached_property
    def complete_trips(self) -> CompleteTrips:
        """The trips as decisions in the subnetwork."""
        return CompleteTrips(self.spec, self.observed_trips, self.subnetwork)


class NetworkEvaluation(Evaluation):
    """A network's loss at one theta. The gradient is computed eagerly, with one adjoint solve."""

    def __init__(self, loss: NetworkLoss, solver: RouteSolver) -> None:
        self._loss, self.solver = loss, solver
        self.value, self.rounding_error = np.inf, 0.0
        self.divergent_rewards: Floats | None = None
        self._hessian: Floats | None = None
        compute_term = partial(compute_block_loss, solver, loss.features, loss.trip_weights)
        try:
            terms = [*map_blocks(compute_term, loss.subnetwork.blocks)]
        except InfiniteValueError as error:
            self.divergent_rewards = error.rewards
            return
        sums = np.sum([block_sums for block_sums, _ in terms], axis=0)
        self._start_values = [values for _, values in terms]
        self.value = float(sums[0] - loss.edge_counts @ solver.rewards)
        self.rounding_error = 1e-14 * float(
            sums[1] + loss.edge_counts @ np.abs(solver.rewards) + loss.decision_count
        )
        self._expected_feature_totals: Floats = sums[2:]

    @override
    def compute_gradient(self) -> Floats:
        return self._expected_feature_totals - self._loss.features @ self._loss.edge_counts

    @override
    def compute_hessian(self) -> Floats:
        if self._hessian is None:
            self._hessian = self.compute_weighted_hessian(self._loss.trip_weights)
        return self._hessian

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        compute_term = partial(compute_block_hessian, self.solver, self._loss.features, weights)
        return np.sum([*map_blocks(compute_term, self._loss.subnetwork.blocks)], axis=0)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        loss, trips = self._loss, self._loss.observed_trips
        if not has_whole_episodes(groups, trips.offsets):
            terms = self._compute_decision_log_likelihoods()
            return sum_segments(terms, *expand_groups(groups, trips.offsets))
        rewards = np.append(self.solver.rewards, 0.0)[loss.complete_trips.edges]
        totals = np.add.reduceat(rewards, trips.offsets[:-1])
        for block, values in zip(loss.subnetwork.blocks, self._start_values, strict=True):
            totals[block.trip_indices] -= values
        return sum_segments(totals, groups.segment_weights, groups.offsets, groups.segment_episodes)

    @override
    def compute_information(self) -> Floats:
        return np.tensordot(self._loss.trip_weights, self._trip_scores[1], 1)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        offsets = self._loss.observed_trips.offsets
        if has_whole_episodes(groups, offsets):
            scores, information = self._trip_scores
            sum_by_group = partial(
                sum_segments,
                weights=groups.segment_weights,
                offsets=groups.offsets,
                row_indices=groups.segment_episodes,
            )
            return sum_by_group(scores), sum_by_group(information) if with_information else None
        weights, group_offsets, decisions = expand_groups(groups, offsets)
        if not with_information:
            return sum_segments(self._decision_scores, weights, group_offsets, decisions), None
        group_count = len(groups.offsets) - 1
        decision_groups = np.zeros(offsets[-1], np.int64)
        decision_weights = np.zeros(offsets[-1])
        decision_groups[decisions] = np.repeat(np.arange(group_count), np.diff(group_offsets))
        decision_weights[decisions] = weights
        return self._accumulate_scores(
            lambda _, indices: (decision_groups[indices], decision_weights[indices]),
            group_count,
            with_information=True,
        )

    def _compute_decision_log_likelihoods(self) -> Floats:
        """Return the log-probability of each decision, (decision_count,)."""
        loss, heads = self._loss, self._loss.subnetwork.graph.heads
        totals = np.zeros(loss.observed_trips.offsets[-1])
        for block in loss.subnetwork.blocks:
            indices, edges, _, decisions = loss.complete_trips.get_decisions(block)
            for solution in self.solver.iter_block_solutions(block, indices):
                mask = solution.is_accurate[indices.lanes]
                np.subtract.at(
                    totals, decisions[mask], solution.compute_values(indices.select_entries(mask))
                )
                mask &= edges >= 0  # a stop has no reward and no next value
                next_values = solution.compute_values(
                    indices._replace(states=heads[edges]).select_entries(mask)
                )
                np.add.at(totals, decisions[mask], self.solver.rewards[edges[mask]] + next_values)
        return totals

    @cached_property
    def _trip_scores(self) -> tuple[Floats, Floats]:
        """Each trip's score, (trip_count, d), and information, (trip_count, d, d)."""
        return self._accumulate_scores(
            lambda trip_indices, _: (trip_indices, np.ones(len(trip_indices))),
            len(self._loss.trip_weights),
            with_information=True,
        )

    @cached_property
    def _decision_scores(self) -> Floats:
        """Each decision's score, (decision_count, d)."""
        return self._accumulate_scores(
            lambda _, indices: (indices, np.ones(len(indices))),
            self._loss.observed_trips.offsets[-1],
            with_information=False,
        )[0]

    def _accumulate_scores(
        self, assign_groups: GroupAssignment, group_count: int, *, with_information: bool
    ) -> tuple[Floats, Floats]:
        """Return each group's score and its information, which is empty unless requested."""
        loss = self._loss
        graph = self._loss.subnetwork.graph
        d = self._loss.parameter_count
        # Every consumer of the scores also needs the Hessian, which shares most of their cost.
        with_hessian = self._hessian is None

        def allocate_totals(row_count: int) -> tuple[Floats, Floats, Floats]:
            """Return zero scores, information and Hessian."""
            information = np.zeros((row_count * with_information, d, d))
            return np.zeros((row_count, d)), information, np.zeros((d, d))

        def accumulate_block(block: DestinationBlock) -> tuple[Ints, Floats, Floats, Floats]:
            decisions = loss.complete_trips.get_decisions(block)
            groups, weights = assign_groups(decisions.trip_indices, decisions.decision_indices)
            starts_run = np.diff(groups, prepend=-1) != 0
            scores, information, hessian = allocate_totals(int(starts_run.sum()))
            indices = decisions.block_indices
            columns = (*indices, decisions.edges, np.cumsum(starts_run) - 1, weights)
            for solution in self.solver.iter_block_solutions(block, indices):
                mask = solution.is_accurate[indices.lanes]
                successor_features = solution.compute_successor_features(loss.features)
                if with_hessian:
                    adjoint = solution.solve_adjoint(block, loss.trip_weights)
                    hessian += solution.compute_feature_covariance(
                        loss.features, successor_features, adjoint
                    )
                derivative_kernels.accumulate_decision_scores(
                    (graph.offsets, graph.heads),
                    solution.edge_weights,
                    loss.features,
                    solution.exp_values,
                    solution.build_terminal_values(),
                    successor_features,
                    columns if mask.all() else tuple(column[mask] for column in columns),
                    np.empty(d),
                    scores,
                    information,
                )
            return groups[starts_run], scores, information, hessian

        total_scores, total_information, total_hessian = allocate_totals(group_count)
        terms = map_blocks(accumulate_block, loss.subnetwork.blocks)
        for groups, scores, information, hessian in terms:
            total_hessian += hessian
            np.add.at(total_scores, groups, scores)
            if with_information:
                np.add.at(total_information, groups, information)
        if with_hessian:
            self._hessian = total_hessian
        return total_scores, total_information


def compute_block_loss(
    solver: RouteSolver, features: Floats, trip_weights: Floats, block: DestinationBlock
) -> tuple[Floats, Floats]:
    """Return the weighted sums of V, abs(V) and the expected features, (2 + d,), and each V."""
    values, flows = solver.compute_values_and_flows(block, trip_weights)
    weights = trip_weights[block.trip_indices]
    return np.array([weights @ values, weights @ np.abs(values), *(features @ flows)]), values
