"""What the observed trips of a block say about the decisions that were made."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, override

import numpy as np

from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.lanes.policy_derivatives import Alternatives
from fastirl.models.network.plain.block_solution import BlockIndices, DestinationBlock
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Subnetwork
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.utils.arrays import Array, Floats, Ints, concatenate_ranges

MIN_ACCURATE_LOG_LIKELIHOOD = -1e20
"""Below this, the solver has rounded the probability of some decision to 0."""


class Decisions(NamedTuple):
    """The decisions of a block's trips: where each is made, and the chosen edge or -1 to stop."""

    block_indices: BlockIndices
    edges: Array
    trip_indices: Ints
    decision_indices: Ints
    """The index, among the decisions of all trips, of the one that each is attributed to."""


class BlockTerms(NamedTuple):
    """A block's share of an evaluation."""

    log_likelihoods: Floats
    hessian: Floats
    magnitudes: Floats
    """(1 + d,): the largest magnitude of V, and of each of its derivatives, at a decision."""
    alternatives: Alternatives
    decisions: tuple[Ints, Floats, Ints, Ints]
    """Each decision's index, expected count, choice and chosen alternative."""
    missing_information: Floats | float = 0.0
    """(d, d): the weighted sum of each trip's covariance of its total score, given its record."""


@dataclass(frozen=True)
class TripEvidence:
    """The log-likelihood of each trip of a policy, and the decisions that it may have made."""

    log_likelihoods: Floats
    """Aligned with `BlockPolicy.rows`."""
    decisions: Decisions
    counts: Floats
    """The expected number of times that each decision was made, given the trip's record."""

    def add_unobserved_terms(self, terms: BlockTerms, trip_weights: Floats) -> BlockTerms:
        """Return `terms`, which treat `counts` as known, corrected for what was not recorded."""
        return terms


class TripLikelihood(ABC):
    """The likelihood of the observed trips, as a function of the turn probabilities."""

    is_complete: ClassVar[bool] = False
    """Whether every decision is observed."""

    @abstractmethod
    def evaluate(self, policy: BlockPolicy, theta: Floats) -> TripEvidence:
        """Return the evidence of the trips `policy.rows`. Gap coefficients end `theta`."""

    @property
    def truncation_error(self) -> float:
        """The approximate error of the log-likelihood for each decision, in nats."""
        return 0.0

    def approximate(self) -> TripLikelihood:
        """Return a cheaper version for the rank and the start, if there is one."""
        return self


@dataclass(frozen=True, eq=False)
class CompleteTrips(TripLikelihood):
    """Trips whose every link is known."""

    is_complete = True

    spec: NetworkSpec
    trips: ObservedTrips
    subnetwork: Subnetwork

    @cached_property
    def edges(self) -> Array:
        """`ObservedTrips.edges`, as indices in the subnetwork."""
        return self.subnetwork.index_edges(len(self.spec.state_graph.edge_links))[self.trips.edges]

    @override
    def evaluate(self, policy: BlockPolicy, theta: Floats) -> TripEvidence:
        decisions, rows = self._list_decisions(policy.block)
        terms = policy.compute_log_probabilities(decisions.block_indices, decisions.edges)
        return TripEvidence(
            np.bincount(rows, terms, len(policy.rows)), decisions, np.ones(len(rows))
        )

    def get_decisions(self, block: DestinationBlock) -> Decisions:
        """Return the decisions of the trips in `block`; with `drive_on`, stopping is one."""
        return self._list_decisions(block)[0]

    def _list_decisions(self, block: DestinationBlock) -> tuple[Decisions, Ints]:
        """Return the decisions, and the index of each one's trip within `block`."""
        trips, subnetwork = self.trips, self.subnetwork
        first_indices = trips.offsets[block.trip_indices]
        stop_indices = trips.offsets[block.trip_indices + 1]
        counts = stop_indices - first_indices - trips.demand.has_link_origins
        decision_indices = concatenate_ranges(first_indices, counts)
        edges = self.edges[decision_indices]
        rows = np.repeat(np.arange(len(counts)), counts)
        states = subnetwork.graph.tails[edges]
        if self.spec.drive_on:
            if not trips.demand.has_link_origins:
                # Decision k is the choice after link k; the choice of link 0 joins decision 0.
                decision_indices = np.maximum(decision_indices - 1, first_indices[rows])
            states = np.append(
                states, subnetwork.state_indices[trips.final_states[block.trip_indices]]
            )
            edges = np.append(edges, np.full(len(counts), -1, np.int32))
            rows = np.append(rows, np.arange(len(counts)))
            decision_indices = np.append(decision_indices, stop_indices - 1)
        indices = BlockIndices(states, block.starts.lanes[rows])
        return Decisions(indices, edges, block.trip_indices[rows], decision_indices), rows
