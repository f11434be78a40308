"""The influence of estimated transition probabilities on a tabular loss: a two-step correction.

Let y be the state-action occupancy of the value weights, N the decision counts, and E the counts of
the decisions whose next state enters the loss in expectation. The derivative of the loss in the
probability of the transition from (s, a) to x is

    discount * (y - E)(s, a) * V(x)  +  (y - N)(s, a) * theta . f(s, a, x),

where f holds the features that depend on the next state. Differentiating again in theta gives the
sensitivity of the gradient, at the cost of one forward sweep per feature. The chain rule through
the multinomial proportions then gives the influence of each of the m outcome counts.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Self, override

import numpy as np
from scipy import sparse

from fastirl.base.loss import Evaluation, FirstStageErrors, GroupScores, Method
from fastirl.data.compact import expand_constant, get_episode_offset, get_episode_value
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.layout import CsrTransitions
from fastirl.mdp.sweep_runner import SweepRunner
from fastirl.models.tabular.fitting.loss import TabularEvaluation, TabularLoss
from fastirl.models.tabular.fitting.sufficient_statistics import compute_sufficient_statistics
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.numerics.jit import kernel
from fastirl.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges


class EstimatedTabularLoss(TabularLoss):
    """A tabular loss whose transitions are the `frequencies` in `first_stage_episodes`.

    `overlapping_episodes` is `episodes` if they are a subset of the first-stage episodes, and None
    if they are an independent sample.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        features: Features,
        feature_offsets: Floats,
        start: Floats | None,
        episodes: Episodes,
        method: Method,
        *,
        frequencies: TransitionFrequencies,
        first_stage_episodes: Episodes,
        overlapping_episodes: Episodes | None,
    ) -> None:
        super().__init__(dynamics, features, feature_offsets, start, episodes, method)
        self.frequencies = frequencies
        self.first_stage_episodes = first_stage_episodes
        self.overlapping_episodes = overlapping_episodes
        # (k, d): the k features that depend on the next state, in this loss's basis.
        indices = frequencies.arrival_feature_indices
        self.arrival_basis = np.zeros((len(indices), features.feature_count))
        self.arrival_basis[np.arange(len(indices)), indices] = 1.0

    @override
    def evaluate(self, theta: Floats) -> TabularEvaluation:
        evaluation = super().evaluate(theta)
        if evaluation.value < np.inf:
            return EstimatedTabularEvaluation(self, evaluation, theta)
        return evaluation

    @override
    def change_basis(self, basis: Floats) -> Self:
        loss = super().change_basis(basis)
        loss.arrival_basis = self.arrival_basis @ basis
        return loss


class FirstStageEvaluation(Evaluation):
    """A mixin that adds the influence of estimated transitions to an evaluation's scores."""

    estimated_loss: EstimatedTabularLoss
    theta: Floats

    @abstractmethod
    def iter_gradient_sensitivities(self) -> Iterator[Floats]:
        """Yield the derivatives of each entry of the gradient in the terms' probabilities."""

    @abstractmethod
    def compute_value_sensitivity(self, weights: Floats) -> Floats:
        """Return the same derivatives of a likelihood loss under the episode `weights`, (n,)."""

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        scores, information = super().compute_scores(groups, with_information=with_information)
        if self.estimated_loss.overlapping_episodes is not None:
            scores = scores + self._count_outcomes_by_group(groups) @ self._outcome_influence
        return scores, information

    @override
    def compute_first_stage_variance(self) -> Floats:
        variances = self._external_count_variances
        if not variances.any():
            return np.zeros((len(self.theta), len(self.theta)))
        return (self._outcome_influence.T * variances) @ self._outcome_influence

    @override
    def compute_first_stage_errors(self, weights: Floats) -> FirstStageErrors:
        loss, count = self.estimated_loss, len(weights)
        derivatives = self.compute_value_sensitivity(weights)
        influence, by_episode = self._compute_count_influence(derivatives), np.zeros(count)
        if (episodes := loss.overlapping_episodes) is not None:
            indices = np.arange(count + 1)
            groups = Groups(
                indices, indices[:-1], 0 * indices[1:], episodes.lengths, np.ones(count)
            )
            by_episode = self._count_outcomes_by_group(groups) @ influence
        variances = self._external_count_variances
        return FirstStageErrors(by_episode, (np.sqrt(variances) * influence)[variances != 0])

    def compute_count_scores(
        self, groups: Groups, multiplicities: Floats, shares: Floats
    ) -> tuple[Floats, sparse.csr_array]:
        """Return the score, (n, d), and outcome counts, (n, m), of each independent noise term.

        The terms are the outcomes in episodes that are not fitted, followed by the groups if
        they are first-stage episodes.
        """
        variances = self._external_count_variances
        outcomes = np.flatnonzero(variances)
        counts = sparse.csr_array(
            (np.sqrt(variances[outcomes]), (np.arange(len(outcomes)), outcomes)),
            shape=(len(outcomes), len(variances)),
        )
        scores = counts @ self._outcome_influence
        if self.estimated_loss.overlapping_episodes is None:
            return scores, counts
        group_scores = self.compute_scores(groups, with_information=False)[0]
        centered_scores = group_scores + shares[:, None] * self.gradient
        scale = sparse.diags_array(np.sqrt(multiplicities))
        counts = sparse.vstack([counts, scale @ self._count_outcomes_by_group(groups)], "csr")
        return np.vstack([scores, scale @ centered_scores]), counts

    @cached_property
    def _external_count_variances(self) -> Floats:
        """(m,): the variance of each outcome's count in the episodes that are not fitted."""
        loss = self.estimated_loss

        def compute_variances(episodes: Episodes) -> Floats:
            return loss.frequencies.count_outcomes(episodes.with_weights(episodes.variance_weights))

        variances = compute_variances(loss.first_stage_episodes)
        if loss.overlapping_episodes is None:
            return variances
        return np.maximum(variances - compute_variances(loss.overlapping_episodes), 0.0)

    def _count_outcomes_by_group(self, groups: Groups) -> sparse.csr_array:
        """Return the (G, m) outcome counts. A segment counts the states that it leads to."""
        frequencies = self.estimated_loss.frequencies
        offsets = self.estimated_loss.first_stage_episodes.state_sequences.offsets
        episode_starts = offsets[groups.segment_episodes]
        starts = episode_starts + groups.segment_starts + (groups.segment_starts > 0)
        stops = np.minimum(
            episode_starts + groups.segment_stops + 1, offsets[groups.segment_episodes + 1]
        )
        lengths = stops - starts
        weights = np.repeat(groups.segment_weights, lengths)
        outcomes = frequencies.observed_outcomes[concatenate_ranges(starts, lengths)]
        return sparse.csr_array(
            (weights, outcomes, compute_offsets(lengths)[groups.offsets]),
            shape=(len(groups.offsets) - 1, len(frequencies.multinomial_indices)),
        )

    @cached_property
    def _outcome_influence(self) -> Floats:
        """(m, d): the derivative of minus the gradient in each outcome's count."""
        derivatives = self.iter_gradient_sensitivities()
        return np.column_stack([*map(self._compute_count_influence, derivatives)])

    @cached_property
    def _multinomial_totals(self) -> Floats:
        loss = self.estimated_loss
        counts = loss.frequencies.count_outcomes(loss.first_stage_episodes)
        return loss.frequencies.sum_by_multinomial(counts)

    def _compute_count_influence(self, term_derivatives: Floats) -> Floats:
        """Return minus a derivative in each outcome's count, (m,), given those in the terms."""
        frequencies, totals = self.estimated_loss.frequencies, self._multinomial_totals
        derivatives = frequencies.compute_proportion_gradient(term_derivatives)
        means = frequencies.sum_by_multinomial(frequencies.proportions * derivatives)
        return np.divide(means - derivatives, totals, out=np.zeros(len(totals)), where=totals > 0)


class EstimatedTabularEvaluation(FirstStageEvaluation, TabularEvaluation):
    """An evaluation whose scores include the first stage; `fixed` is the one without it."""

    def __init__(self, loss: EstimatedTabularLoss, fixed: TabularEvaluation, theta: Floats) -> None:
        super().__init__(loss, fixed.policy_solution, fixed.value, fixed.rounding_error)
        self.estimated_loss, self.theta, self._fixed_evaluation = loss, theta, fixed

    @property
    @override
    def has_advantage_scores(self) -> bool:
        return self.estimated_loss.overlapping_episodes is None and super().has_advantage_scores

    @override
    def fix_first_stage(self) -> TabularEvaluation:
        return self._fixed_evaluation

    @override
    def iter_gradient_sensitivities(self) -> Iterator[Floats]:
        return map(_TransitionSensitivity(self).compute_feature_sensitivity, range(len(self.theta)))

    @override
    def compute_value_sensitivity(self, weights: Floats) -> Floats:
        occupancy, counts = self.compute_weighted_occupancy(weights)
        residuals = occupancy[..., None] * self.policy_solution.policy - counts
        return _TransitionSensitivity(self).compute_value_sensitivity(residuals)


class _TransitionSensitivity:
    """The derivatives of the gradient in the probability of each term of the frequencies."""

    def __init__(self, evaluation: EstimatedTabularEvaluation) -> None:
        self.theta, self.loss = evaluation.theta, evaluation.estimated_loss
        self.policy_solution = solution = evaluation.policy_solution
        self.dynamics = dynamics = self.loss.dynamics
        self.sweep_runner = SweepRunner(dynamics, self.loss.mdp_solver.schedule, dynamics.discount)
        self.state_action_occupancy = evaluation.state_occupancy[..., None] * solution.policy
        statistics = compute_sufficient_statistics(self.loss.episodes, dynamics)
        self.decision_counts = self.lookahead_counts = statistics.state_action_counts
        if self.loss.episodes.use_observed_next_state:
            self.lookahead_counts = self._compute_censored_weights()
        self.next_values = values = solution.values
        if dynamics.space.horizon is not None:
            self.next_values = np.vstack([values[1:], np.zeros_like(values[:1])])
        offsets, data_indices = dynamics.transitions.offsets, self.loss.frequencies.data_indices
        self.term_rows: Ints = np.searchsorted(offsets, data_indices, side="right") - 1

    def compute_value_sensitivity(self, residuals: Floats) -> Floats:
        """Return a likelihood loss's derivative in each term's probability, given its y - N."""
        loss, transitions = self.loss, self.dynamics.transitions
        derivatives = np.zeros(len(transitions.values))
        _accumulate_transition_products(transitions, residuals, self.next_values, derivatives)
        derivatives = self.dynamics.discount * derivatives[loss.frequencies.data_indices]
        if len(loss.arrival_basis):
            rewards = loss.frequencies.arrival_feature_values @ (loss.arrival_basis @ self.theta)
            derivatives += self._gather_terms(residuals) * rewards
        return derivatives

    def compute_feature_sensitivity(self, index: int) -> Floats:
        """Return the derivative of entry `index` of the gradient in each term's probability."""
        loss, dynamics, policy = self.loss, self.dynamics, self.policy_solution.policy
        transitions, occupancy = dynamics.transitions, self.state_action_occupancy
        successor_features = self.policy_solution.compute_successor_features(loss.features)
        next_features = np.ascontiguousarray(successor_features[1:, :, index])
        expected = np.zeros(policy.shape)
        _accumulate_expected_values(transitions, next_features, expected)
        feature = loss.features.compute_rewards(np.eye(1, loss.parameter_count, index)[0])
        action_values = feature + dynamics.discount * expected
        state_values = np.einsum("tsa,tsa->ts", policy, action_values)
        policy_effect = occupancy * (action_values - state_values[..., None])
        change = policy_effect + self._propagate_occupancy(policy_effect)[..., None] * policy

        derivatives = np.zeros(len(transitions.values))
        residuals = occupancy - self.lookahead_counts
        _accumulate_transition_products(transitions, residuals, next_features, derivatives)
        _accumulate_transition_products(transitions, change, self.next_values, derivatives)
        if loss.episodes.use_observed_next_state and dynamics.can_terminate:
            # Min-Max conditions a censored episode on survival, which depends on the transitions.
            survival = dynamics.survival_probabilities.reshape(-1, *policy.shape[1:])
            weights = self.lookahead_counts * expected / np.where(survival > 0, survival, 1.0)
            is_nonterminal = np.tile(dynamics.is_nonterminal * 1.0, (len(weights), 1))
            _accumulate_transition_products(transitions, weights, is_nonterminal, derivatives)
        derivatives = dynamics.discount * derivatives[loss.frequencies.data_indices]
        if len(loss.arrival_basis):
            arrival_values = loss.frequencies.arrival_feature_values
            arrival_feature = arrival_values @ loss.arrival_basis[:, index]
            arrival_rewards = arrival_values @ (loss.arrival_basis @ self.theta)
            derivatives += self._gather_terms(occupancy - self.decision_counts) * arrival_feature
            derivatives += self._gather_terms(change) * arrival_rewards
        return derivatives

    def _propagate_occupancy(self, pair_weights: Floats) -> Floats:
        """Return the state occupancy, (T, S), that follows (T, S, A) weights that sum to 0."""
        step_count, state_count, action_count = pair_weights.shape
        inflow = np.zeros((step_count + 1, state_count))
        ones, unused = np.ones((step_count, state_count)), np.zeros((1, state_count, action_count))
        self.sweep_runner.propagate_occupancy(pair_weights, ones, inflow, unused)
        sources = inflow[1:] if self.dynamics.space.horizon is None else inflow[:-1]
        return self.policy_solution.compute_occupancy(
            sources * self.dynamics.is_nonterminal, unused, 0.0
        )

    def _gather_terms(self, table: Floats) -> Floats:
        """Return the entry of a (T, S, A) table at each term's transition row."""
        by_row = table if self.dynamics.transitions.stride else table.sum(axis=0)
        return by_row.ravel()[self.term_rows]

    def _compute_censored_weights(self) -> Floats:
        """Return Min-Max's weights, (T, S, A), on the last decisions of censored episodes."""
        episodes, table = self.loss.episodes, np.zeros(self.state_action_occupancy.shape)
        censored = np.flatnonzero(
            expand_constant(episodes.continuation_weights, episodes.episode_count)
        )
        last = get_episode_value(np.diff(episodes.action_offsets), censored) - 1
        indices = (
            (get_episode_value(episodes.first_step, censored) + last) * episodes.time_stride,
            episodes.states[get_episode_offset(episodes.state_offsets, censored) + last],
            episodes.actions[get_episode_offset(episodes.action_offsets, censored) + last],
        )
        weights = get_episode_value(episodes.weights * episodes.continuation_weights, censored)
        np.add.at(table, indices, weights * episodes.weight_decay**last)
        return table


@kernel
def _accumulate_expected_values(
    transitions: CsrTransitions, next_values: Floats, expected: Floats
) -> None:
    """Add P @ next_values[t] to expected[t]."""
    step_count, state_count, action_count = expected.shape
    for t in range(step_count):
        for state in range(state_count):
            for action in range(action_count):
                row = t * transitions.stride + state * action_count + action
                for k in range(transitions.offsets[row], transitions.offsets[row + 1]):
                    expected[t, state, action] += (
                        transitions.values[k] * next_values[t, transitions.columns[k]]
                    )


@kernel
def _accumulate_transition_products(
    transitions: CsrTransitions, pair_weights: Floats, next_values: Floats, sums: Floats
) -> None:
    """Add pair_weights[t, s, a] * next_values[t, x], over t, to `sums` at transition (s, a, x)."""
    step_count, state_count, action_count = pair_weights.shape
    for t in range(step_count):
        for state in range(state_count):
            for action in range(action_count):
                weight, row = (
                    pair_weights[t, state, action],
                    t * transitions.stride + state * action_count + action,
                )
                if weight != 0.0:
                    for k in range(transitions.offsets[row], transitions.offsets[row + 1]):
                        sums[k] += weight * next_values[t, transitions.columns[k]]
