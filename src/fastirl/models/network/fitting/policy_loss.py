"""The negative log-likelihood of trips as a sum over decisions, for every variant of the model.

Unlike in `loss`, values need not cancel along a route, and lanes need not share their rewards. If
some decisions are not observed, the gradient and the Hessian are their conditional expectations,
less the missing information (Louis, 1982). The factors of a block are too large to keep, so one
pass over the blocks computes the value and every derivative.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.loss import Evaluation, FeasibilityCut, GroupScores, Loss, LossInfo, RankAnalysis
from fastirl.data.groups import Groups, expand_groups, has_whole_episodes
from fastirl.models.network.fitting.likelihood import (
    MIN_ACCURATE_LOG_LIKELIHOOD,
    BlockTerms,
    TripEvidence,
    TripLikelihood,
)
from fastirl.models.network.fitting.shared_start import fit_shared_rewards, improve_start
from fastirl.models.network.lanes.batch import RouteBatch
from fastirl.models.network.lanes.lane_solver import InfiniteLaneError
from fastirl.models.network.lanes.policy import BlockPolicy, LaneBlock
from fastirl.models.network.lanes.policy_derivatives import PolicyDerivatives
from fastirl.models.network.plain.initialization import ChoiceSample
from fastirl.models.network.plain.rank_analysis import (
    boost_unused_features,
    compute_baseline_rewards,
)
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.numerics.null_space import compute_null_space_and_factor
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats, compute_offsets, concatenate_ranges
from fastirl.utils.exceptions import FitError

# With this many blocks, an evaluation takes much longer than a fit of the plain model.
_MIN_LARGE_BLOCK_COUNT = 8
_MAX_PSEUDO_LIKELIHOOD_STEPS = 4
# Within this many nats of the optimum, Newton's method converges quadratically.
_NEWTON_REGION = 30.0
# Information above this, relative to the magnitude of the features, is far from rounding error.
_MIN_CLEAR_INFORMATION = 1e-10


class _UnderflowError(Exception):
    """The probability of some trip is 0 in floating point."""


@dataclass(frozen=True, eq=False)
class PolicyLoss(Loss):
    """A road network bound to trips, solved with one numeric factorization for each lane."""

    batch: RouteBatch
    observed_trips: ObservedTrips
    likelihood: TripLikelihood
    normalizer: float
    _start_cache: list[PolicyEvaluation] = field(default_factory=list, init=False, repr=False)
    """The evaluation at the initial theta, if finding that theta computed it."""

    @property
    def trip_weights(self) -> Floats:
        """(trip_count,): the weight of each trip."""
        return self.observed_trips.demand.trip_counts

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.batch.spec.names)

    @cached_property
    @override
    def info(self) -> LossInfo:
        decision_count = float(self.trip_weights @ np.diff(self.observed_trips.offsets))
        is_convex = self.likelihood.is_complete and not self.batch.spec.scale_attributes
        return LossInfo(
            decision_count, self.normalizer, is_convex, hessian_cost=0.0, allows_screening=False
        )

    @override
    def evaluate(self, theta: Floats) -> PolicyEvaluation:
        # The solver's change of coordinates alters the initial theta by rounding error.
        cached = (each for each in self._start_cache if each.is_at(theta))
        return next(cached, None) or PolicyEvaluation(self, theta)

    @override
    def compute_initial_theta(self) -> Floats:
        if (approximation := self.likelihood.approximate()) is not self.likelihood:
            return improve_start(replace(self, likelihood=approximation), self._plain_theta)
        if (best := self._plain_evaluation) is None:
            return self._plain_theta
        # A pseudo-likelihood step makes more progress than a Newton step, for the same cost.
        for _ in range(_MAX_PSEUDO_LIKELIHOOD_STEPS):
            if (step := best.list_choices().compute_logit_step()) @ best.gradient > -_NEWTON_REGION:
                break
            if not (trial := PolicyEvaluation(self, best.theta + step)).value < best.value:
                break
            best = trial
        self._start_cache[:] = [best]
        return best.theta.copy()

    @cached_property
    def _plain_theta(self) -> Floats:
        """The coefficients closest to the estimate of the plain model."""
        coefficients = fit_shared_rewards(self.batch, self.observed_trips, self.normalizer)
        return np.append(coefficients, self._baseline_theta[len(coefficients) :])

    @cached_property
    def _plain_evaluation(self) -> PolicyEvaluation | None:
        """For a large set of whole trips, the evaluation at `_plain_theta`, if of full rank."""
        if len(self.batch.blocks) < _MIN_LARGE_BLOCK_COUNT or not self.likelihood.is_complete:
            return None
        evaluation = PolicyEvaluation(self, self._plain_theta)
        if evaluation.value == np.inf:
            return None
        scales = evaluation.magnitudes[1:] + 1e-100
        scales[: len(self._features)] += np.abs(self._features).max(axis=1)
        information = evaluation.information / np.outer(scales, scales) / self.info.decision_count
        return evaluation if np.linalg.eigvalsh(information)[0] > _MIN_CLEAR_INFORMATION else None

    @property
    def _features(self) -> Floats:
        """(d, edge_count): the features of the state graph at the largest covariates."""
        multipliers = np.abs(self.batch.multipliers[self.batch.rows]).max(axis=0)
        return self.batch.spec.state_graph.features * multipliers[:, None]

    @cached_property
    def _baseline_theta(self) -> Floats:
        """Zeros, and then the initial gap coefficients."""
        spec, trips = self.batch.spec, self.observed_trips
        zeros = np.zeros(spec.policy_parameter_count)
        return np.append(zeros, spec.gaps.compute_initial_log_odds(trips.compute_gap_fraction()))

    @override
    def analyze_rank(self) -> RankAnalysis:
        if (evaluation := self._plain_evaluation) is None:
            baseline_rewards = compute_baseline_rewards(self.batch.subnetwork.graph)
            loss = replace(self, likelihood=self.likelihood.approximate())
            evaluation = PolicyEvaluation(loss, self._baseline_theta, baseline_rewards)
        project = evaluation.compute_projected_information
        magnitudes = evaluation.magnitudes[1:] * np.sqrt(self.info.decision_count)
        null_space, factor = compute_null_space_and_factor(
            project(np.eye(self.parameter_count)), magnitudes, project
        )
        edge_counts = self.observed_trips.count_edges(self.batch.spec.state_graph)
        analysis = RankAnalysis(null_space, null_space, factor)
        return boost_unused_features(analysis, self._features, edge_counts)

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        batch, subnetwork = self.batch, self.batch.subnetwork
        if (failure := self.evaluate(theta).failure) is None:
            raise FitError(
                "At the initial theta, the scale overflows or the probability of a gap underflows. "
                "Rescale the attributes, or correct trips whose consecutive links are far apart."
            )
        cycles = failure.find_cycles(graph := subnetwork.graph)
        edges = np.flatnonzero(cycles.edge_frequencies > 0)
        frequencies, tails = cycles.edge_frequencies[edges], graph.tails[edges]
        # Finite values need a negative mean of reward + scale * entropy, which is convex in theta.
        surprisals = np.log(np.bincount(tails, frequencies)[tails] / frequencies)
        entropy_terms = frequencies * surprisals * np.exp(batch.compute_log_scales(theta))[tails]
        features = batch.build_features(failure.block).select_entries(edges, failure.lane)
        normal = np.append(frequencies @ features, entropy_terms @ batch.scale_attributes[tails])
        return FeasibilityCut(
            np.pad(normal, (0, len(theta) - len(normal))),
            max(float(frequencies @ failure.rewards[edges] + entropy_terms.sum()), 0.0),
            batch.spec.state_graph.format_cycle(subnetwork.parent_edges[cycles.most_likely_cycle]),
        )

    def compute_block_terms(
        self, theta: Floats, reward_offset: Floats | None, weights: Floats, block: LaneBlock
    ) -> BlockTerms:
        """Solve `block`, and return its terms with the trip weights `weights`."""
        features = self.batch.build_features(block)
        solve = partial(self.batch.solve_block, theta, block, features, reward_offset)
        evidence = self.likelihood.evaluate(policy := solve(), theta)
        if not evidence.log_likelihoods.min() > MIN_ACCURATE_LOG_LIKELIHOOD:
            evidence = self.likelihood.evaluate(policy := solve(is_exact_everywhere=True), theta)
        if np.isneginf(evidence.log_likelihoods).any():
            raise _UnderflowError
        derivatives = PolicyDerivatives(policy, features, self.batch.scale_attributes)
        return _differentiate_evidence(policy, derivatives, evidence, weights)


def _differentiate_evidence(
    policy: BlockPolicy, derivatives: PolicyDerivatives, evidence: TripEvidence, weights: Floats
) -> BlockTerms:
    """Return the terms of one block, with the trip weights `weights`."""
    (indices, edges, trip_indices, decision_indices), counts = evidence.decisions, evidence.counts
    alternatives, choices, chosen = derivatives.list_alternatives(indices, edges)
    hessian = derivatives.sum_log_probability_hessians(
        indices, edges, -weights[trip_indices] * counts
    )
    terms = policy.values[indices], derivatives.value_gradients[indices.states, :, indices.lanes]
    magnitudes = np.abs(np.column_stack(terms)).max(axis=0, initial=0.0)
    decisions = decision_indices, counts, choices, chosen
    known = BlockTerms(evidence.log_likelihoods, hessian, magnitudes, alternatives, decisions)
    return evidence.add_unobserved_terms(known, weights)


class PolicyEvaluation(Evaluation):
    """A `PolicyLoss` at one theta. `reward_offset`, (edge_count,), replaces the model's."""

    def __init__(
        self, loss: PolicyLoss, theta: Floats, reward_offset: Floats | None = None
    ) -> None:
        self.theta, self._loss, weights = theta, loss, loss.trip_weights
        self._compute_terms = partial(loss.compute_block_terms, theta, reward_offset)
        self.value, self.rounding_error = np.inf, 0.0
        self.failure: InfiniteLaneError | None = None
        if not loss.batch.has_representable_scales(theta):
            return
        try:
            terms = [*loss.batch.map_blocks(partial(self._compute_terms, weights))]
        except _UnderflowError:
            return
        except InfiniteLaneError as error:
            self.failure = error.with_traceback(None)
            return
        self._log_likelihoods = np.zeros(len(weights))
        for block, block_terms in zip(loss.batch.blocks, terms, strict=True):
            self._log_likelihoods[block.trip_indices] = block_terms.log_likelihoods
        self._missing_information = sum(each.missing_information for each in terms)
        self.value = -float(weights @ self._log_likelihoods)
        self.magnitudes: Floats = np.max([each.magnitudes for each in terms], axis=0)
        self.rounding_error = 1e-14 * float(
            self.value + loss.info.decision_count * (1 + self.magnitudes[0])
        )
        self.rounding_error += loss.likelihood.truncation_error * loss.info.decision_count
        self._hessian: Floats = np.sum([each.hessian for each in terms], axis=0)
        self._concatenate_blocks(terms)

    @override
    def compute_gradient(self) -> Floats:
        return -self._decision_weights @ self._chosen_counts @ self._scores

    @override
    def compute_hessian(self) -> Floats:
        return self._hessian

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        terms = self._loss.batch.map_blocks(partial(self._compute_terms, weights))
        return np.sum([each.hessian for each in terms], axis=0)

    @override
    def compute_information(self) -> Floats:
        return self.compute_projected_information(self._information_basis)

    @cached_property
    def _information_basis(self) -> Floats:
        """(d, d): turns the information of whole routes into that of what was recorded.

        It removes the missing information from the total, and keeps each group's share positive
        semidefinite, which a subtraction would not.
        """
        identity = np.eye(self._loss.parameter_count)
        if self._loss.likelihood.is_complete:
            return identity
        complete = self.compute_projected_information(identity)
        scales = np.sqrt(np.where(complete.diagonal() > 0, complete.diagonal(), 1.0))
        values, vectors = np.linalg.eigh(complete / np.outer(scales, scales))
        vectors, roots = vectors[:, values > 1e-12], np.sqrt(values[values > 1e-12])
        whitening, factor = vectors / roots / scales[:, None], vectors * roots * scales[:, None]
        fractions, rotation = np.linalg.eigh(
            whitening.T @ np.dot(self._missing_information, whitening)
        )
        return whitening @ rotation * np.sqrt(np.maximum(1 - fractions, 0)) @ rotation.T @ factor.T

    def compute_projected_information(self, basis: Floats) -> Floats:
        """Return the information of whole routes in `basis`, with no cancellation."""
        weights = self._decision_weights @ self._choice_counts @ self._choice_probabilities
        scores = self._scores @ basis
        return scores.T * weights @ scores

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        offsets, totals = self._loss.observed_trips.offsets, self._log_likelihoods
        if has_whole_episodes(groups, offsets):
            return sum_segments(
                totals, groups.segment_weights, groups.offsets, groups.segment_episodes
            )
        terms = self._chosen_counts @ np.log(np.maximum(self._choice_probabilities.data, 1e-300))
        # The remainder is the entropy of the routes across a trip's gaps. Its decisions share it.
        lengths = np.diff(offsets)
        terms += ((totals - np.add.reduceat(terms, offsets[:-1])) / lengths).repeat(lengths)
        return sum_segments(terms, *expand_groups(groups, offsets))

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        offsets = self._loss.observed_trips.offsets
        weights, group_offsets, decisions = expand_groups(groups, offsets)
        shape = len(group_offsets) - 1, offsets[-1]
        membership = sparse.csr_array((weights, decisions, group_offsets), shape)
        scores = membership @ self._chosen_counts @ self._scores
        if not with_information:
            return scores, None
        alternative_weights = membership @ self._choice_counts @ self._choice_probabilities
        projected = self._scores @ self._information_basis
        rows = [alternative_weights @ (projected * column[:, None]) for column in projected.T]
        return scores, np.stack(rows, axis=1)

    def is_at(self, theta: Floats) -> bool:
        """Return whether `theta`, (d,), gives the values of this finite evaluation."""
        return bool(np.abs(theta - self.theta) @ self.magnitudes[1:] < 1e-12)

    def list_choices(self) -> ChoiceSample:
        """Return the observed decisions as a logit, whose derivatives are those at this theta."""
        weights = self._decision_weights @ self._chosen_counts
        offsets, chosen = self._choice_probabilities.indptr, np.flatnonzero(weights)
        choices = np.searchsorted(offsets, chosen, side="right") - 1
        counts = np.diff(offsets)[choices].astype(np.int64)
        rows, chosen_rows = concatenate_ranges(offsets[choices], counts), chosen.repeat(counts)
        logits = np.log(np.maximum(self._choice_probabilities.data, 1e-300))
        jacobian = self._scores[rows] - self._scores[chosen_rows]
        return ChoiceSample(counts, weights[chosen], logits[rows] - logits[chosen_rows], jacobian)

    @cached_property
    def _decision_weights(self) -> Floats:
        return self._loss.trip_weights.repeat(np.diff(self._loss.observed_trips.offsets))

    def _concatenate_blocks(self, terms: list[BlockTerms]) -> None:
        """Store the scores of all alternatives, and the maps from the decisions to them."""
        tables = [each.alternatives for each in terms]
        self._scores: Floats = np.concatenate([table.scores for table in tables])
        probabilities = np.concatenate([table.probabilities for table in tables])
        offsets = compute_offsets(np.concatenate([np.diff(table.offsets) for table in tables]))
        shape = len(offsets) - 1, len(probabilities)
        self._choice_probabilities = sparse.csr_array(
            (probabilities, np.arange(shape[1]), offsets), shape
        )
        columns = zip(*(each.decisions for each in terms), strict=True)
        decisions, counts, choices, chosen = map(np.concatenate, columns)
        first_choices = compute_offsets(np.array([len(table.offsets) - 1 for table in tables]))
        first_choices = first_choices[:-1].repeat([len(each.decisions[0]) for each in terms])
        decision_count = self._loss.observed_trips.offsets[-1]
        self._choice_counts = sparse.csr_array(
            (counts, (decisions, choices + first_choices)), (decision_count, shape[0])
        )
        self._chosen_counts = sparse.csr_array(
            (counts, (decisions, chosen + offsets[first_choices])), (decision_count, shape[1])
        )
