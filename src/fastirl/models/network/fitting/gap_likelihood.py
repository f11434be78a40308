"""The likelihood of trips that are observed in part, as a function of the turn probabilities."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from fastirl.models.network.fitting.likelihood import (
    BlockTerms,
    Decisions,
    TripEvidence,
    TripLikelihood,
)
from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.lanes.policy_derivatives import Alternatives
from fastirl.models.network.plain.block_solution import BlockIndices
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Subnetwork
from fastirl.models.network.trips.gap_kernels import CERTAIN, SightingGraph, StopSets
from fastirl.models.network.trips.gaps import Sightings
from fastirl.models.network.trips.route_posterior import (
    ImpossibleSightingError,
    RoutePosterior,
    build_sighting_graph,
    select_trips,
)
from fastirl.utils.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class PartialTrips(TripLikelihood):
    """Trips with gaps, or whose nodes do not determine their links."""

    spec: NetworkSpec
    sightings: Sightings
    subnetwork: Subnetwork
    tolerance: float = 1e-8
    """A state is left out of a gap if it has fewer expected visits than this."""

    @property
    @override
    def truncation_error(self) -> float:
        return self.tolerance if self.spec.gaps.names else 0.0

    @override
    def approximate(self) -> PartialTrips:
        return replace(self, tolerance=1e-5) if self.spec.gaps.names else self

    @override
    def evaluate(self, policy: BlockPolicy, theta: Floats) -> TripEvidence:
        gaps, rows, (starts, lanes) = self.spec.gaps, policy.rows, policy.starts
        log_odds = theta[self.spec.policy_parameter_count :]
        offsets = np.searchsorted(policy.stops.lanes, np.arange(BLOCK_WIDTH + 1)).astype(np.int32)
        stops = StopSets(offsets, policy.stops.states.astype(np.int32), policy.stop_probabilities)
        trips = select_trips(self.sightings, rows, starts, lanes, lanes)
        probabilities, rates = policy.probabilities.T.copy(), gaps.compute_rates(log_odds)
        try:
            posterior = RoutePosterior.from_sightings(
                self._graph, probabilities, stops, trips, rates, self.tolerance
            )
        except ImpossibleSightingError:  # a route exists, so its probability has underflowed
            empty = rows[:0]
            decisions = Decisions(BlockIndices(empty, empty), empty, empty, empty)
            return TripEvidence(np.full(len(rows), -np.inf), decisions, np.zeros(0))
        trellis, indices = posterior.trellis, posterior.trip_indices
        # As in whole trips, the choices that lead to a sighting belong to the one before it.
        first_indices = self.sightings.offsets[rows][indices]
        decisions = Decisions(
            BlockIndices(trellis.states[posterior.tails], lanes[indices]),
            trellis.edges,
            rows[indices],
            np.maximum(trellis.sighting_indices - 1, first_indices),
        )
        return _PartialEvidence(
            posterior.log_likelihoods,
            decisions,
            posterior.counts,
            posterior,
            rows,
            rates,
            gaps.compute_scores(log_odds),
        )

    @cached_property
    def _graph(self) -> SightingGraph:
        state_graph, subnetwork = self.spec.state_graph, self.subnetwork
        edge_links = state_graph.edge_links[subnetwork.parent_edges]
        return build_sighting_graph(
            self.sightings, state_graph.tables, subnetwork.graph, edge_links
        )


@dataclass(frozen=True)
class _PartialEvidence(TripEvidence):
    """Its decisions are the arcs of `posterior`."""

    posterior: RoutePosterior
    rows: Ints
    rates: Floats
    """(5,): the probability of each kind of arc."""
    kind_scores: Floats
    """(5, m): the gradients of their logarithms in the gap coefficients."""

    @override
    def add_unobserved_terms(self, terms: BlockTerms, trip_weights: Floats) -> BlockTerms:
        gap_count, kinds = self.kind_scores.shape[1], self.posterior.trellis.kinds
        scores = np.hstack([terms.alternatives.scores[terms.decisions[3]], self.kind_scores[kinds]])
        covariances = self.posterior.compute_covariances(scores)
        missing = np.tensordot(trip_weights[self.rows], covariances, 1)
        hessian = np.pad(terms.hessian, (0, gap_count)) - missing
        if gap_count:
            weights = trip_weights[self.decisions.trip_indices] * self.counts
            totals = np.bincount(kinds // 2, weights, 3).repeat(2)[:-1] * self.rates
            hessian[-gap_count:, -gap_count:] += self.kind_scores.T * totals @ self.kind_scores
            terms = self._append_loss_choices(terms)
        return terms._replace(hessian=hessian, missing_information=missing)

    def _append_loss_choices(self, terms: BlockTerms) -> BlockTerms:
        """Treat the loss of a link as one more binary choice, after a seen link or a lost one."""
        (offsets, probabilities, scores), gap_count = terms.alternatives, self.kind_scores.shape[1]
        alternatives = Alternatives(
            np.append(offsets, offsets[-1] + [2, 4]),
            np.append(probabilities, self.rates[:CERTAIN]),
            np.vstack(
                [
                    np.pad(scores, ((0, 0), (0, gap_count))),
                    np.pad(self.kind_scores[:CERTAIN], ((0, 0), (scores.shape[1], 0))),
                ]
            ),
        )
        indices = self.decisions.decision_indices
        is_new = np.diff(indices, prepend=-1) != 0
        keys = (np.cumsum(is_new) - 1) * (CERTAIN + 1) + self.posterior.trellis.kinds
        counts = np.bincount(keys, self.counts, is_new.sum() * (CERTAIN + 1))
        counts = counts.reshape(-1, CERTAIN + 1)[:, :CERTAIN]
        runs, kinds = np.nonzero(counts)
        choices = len(offsets) - 1 + kinds // 2
        columns = indices[is_new][runs], counts[runs, kinds], choices, offsets[-1] + kinds
        return terms._replace(
            magnitudes=np.append(terms.magnitudes, np.ones(gap_count)),
            alternatives=alternatives,
            decisions=tuple(map(np.append, terms.decisions, columns, strict=True)),
        )
