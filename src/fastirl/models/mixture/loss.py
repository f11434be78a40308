"""The negative log-likelihood of a finite mixture, with its exact derivatives.

Let l_ik be the log-likelihood of person i as type k, and pi_ik a softmax in the share covariates.
With the posteriors q_ik, and u_ik and H_ik the gradient and Hessian of log pi_ik + l_ik,

    L = sum_i log sum_k pi_ik exp(l_ik)
    gradient = sum_i g_i,   g_i = sum_k q_ik u_ik
    Hessian = sum_ik q_ik H_ik + M,   M = sum_ik q_ik u_ik u_ik' - sum_i g_i g_i'

M is the missing information of Louis (1982), "Finding the observed information matrix when using
the EM algorithm", Journal of the Royal Statistical Society B 44(2).
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from fastirl.base.joint_rank import combine_rank_analyses
from fastirl.base.loss import (
    Evaluation,
    FeasibilityCut,
    FirstStageErrors,
    GroupScores,
    Loss,
    LossInfo,
    RankAnalysis,
)
from fastirl.base.model import Model
from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.groups import Groups
from fastirl.data.people import People
from fastirl.numerics.null_space import compute_null_space_and_factor
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats, Ints

# Keeps every episode in a loss that is rebuilt with posterior weights.
MIN_POSTERIOR = 1e-100
# The step of the finite differences in theta, in standard errors.
_DIFFERENCE_STEP = 1e-3
# An eigenvalue of a normalized information matrix below this is rounding error.
_MIN_EIGENVALUE = 1e-13


@dataclass(frozen=True, eq=False)
class MixtureLoss(Loss):
    """K types bound to G people."""

    models: list[Model]
    type_losses: list[Loss]
    """One for each type, even of the same model: a loss may keep its last solution."""
    columns: list[Ints]
    """The indices in theta of each type's coefficients."""
    share_columns: Ints
    """(K - 1, p)."""
    people: People
    share_design: Floats
    """(G, p)."""
    coefficient_count: int

    @property
    @override
    def parameter_count(self) -> int:
        return self.coefficient_count

    @cached_property
    @override
    def info(self) -> LossInfo:
        info = self.type_losses[0].info
        # The gradient needs the people's scores, which are most of the cost of the Hessian.
        return LossInfo(info.decision_count, info.normalizer, hessian_cost=0.5)

    @cached_property
    def selections(self) -> list[Floats]:
        """For each type, the matrix that selects its coefficients and then those of the shares."""
        identity = np.eye(self.parameter_count)
        return [identity[np.append(columns, self.share_columns)] for columns in self.columns]

    @override
    def evaluate(self, theta: Floats) -> MixtureEvaluation:
        return MixtureEvaluation(self, theta)

    @override
    def compute_initial_theta(self) -> Floats:
        theta = np.zeros(self.parameter_count)
        for loss, columns in zip(self.type_losses, self.columns, strict=True):
            theta[columns] = loss.compute_initial_theta()
        return theta

    @override
    def analyze_rank(self) -> RankAnalysis:
        """Analyze the problem in which types are observed, whose information is an upper bound."""
        rows = self.share_design * np.sqrt(self.people.weights)[:, None] / 2
        null_space, factor = compute_null_space_and_factor(
            rows.T @ rows, np.linalg.norm(rows, axis=0), lambda x: (rows @ x).T @ (rows @ x)
        )
        parts = [loss.analyze_rank() for loss in self.type_losses]
        parts += [RankAnalysis(null_space, null_space, factor)] * len(self.share_columns)
        columns = [*self.columns, *self.share_columns]
        return combine_rank_analyses(parts, columns, self.parameter_count)

    @override
    def center_features(self) -> MixtureLoss:
        return replace(self, type_losses=[loss.center_features() for loss in self.type_losses])

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        for loss, columns in zip(self.type_losses, self.columns, strict=True):
            if not loss.evaluate(theta[columns]).value < np.inf:
                cut = loss.find_feasibility_cut(theta[columns])
                return cut._replace(normal=np.bincount(columns, cut.normal, len(theta)))
        return super().find_feasibility_cut(theta)


class MixtureEvaluation(Evaluation):
    """A mixture's loss at one theta.

    A person's likelihood has no factor for each decision, so in `compute_scores` the person's whole
    score belongs to the first decision.
    """

    def __init__(self, loss: MixtureLoss, theta: Floats) -> None:
        self._loss, self._theta = loss, theta
        self.value, self.rounding_error = np.inf, 0.0
        self._has_first_stage = any(model.tags.has_estimated_transitions for model in loss.models)
        people, evaluations = loss.people, []
        for type_loss, columns in zip(loss.type_losses, loss.columns, strict=True):
            evaluations.append(type_loss.evaluate(self._theta[columns]))
            if not evaluations[-1].value < np.inf:
                return
        self._fixed_evaluations = [evaluation.fix_first_stage() for evaluation in evaluations]
        log_likelihoods = np.array(
            [part.compute_log_likelihoods(people.groups) for part in self._fixed_evaluations]
        )
        logits = np.zeros(log_likelihoods.shape)
        np.dot(self._theta[loss.share_columns], loss.share_design.T, out=logits[1:])
        priors, normalizers = compute_softmax(logits)
        posteriors, totals = compute_softmax(logits + log_likelihoods)
        self._log_priors = logits - normalizers
        self.probabilities = TypeProbabilities(people, log_likelihoods, priors, posteriors)
        self.type_probabilities, self._evaluations = self.probabilities, evaluations
        self.value = float(people.weights @ (normalizers - totals))
        self.rounding_error = 1e-14 * (abs(self.value) + loss.info.decision_count)
        self.rounding_error += min(evaluation.rounding_error for evaluation in evaluations)

    @override
    def compute_gradient(self) -> Floats:
        return -self._loss.people.weights @ self._person_scores

    @override
    def compute_hessian(self) -> Floats:
        return self._compute_person_hessian(self._loss.people)

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        """`weights` must multiply all the episodes of a person by the same factor."""
        people = self._loss.people
        factors = weights[people.first_episodes] / people.episodes.weights[people.first_episodes]
        return self._compute_person_hessian(replace(people, weights=people.weights * factors))

    @override
    def compute_information(self) -> Floats:
        """Return the complete-data information less M, with its eigenvalues made positive."""
        scaling = self._information_scaling
        return scaling @ self._complete_information @ scaling.T

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        selection = self._select_people(groups)
        scores = selection @ self._person_scores
        if self._has_first_stage:
            lengths = np.maximum(self._loss.people.episodes.lengths[groups.segment_episodes], 1)
            fractions = np.where(
                groups.segment_stops, (groups.segment_stops - groups.segment_starts) / lengths, 1.0
            )
            scores += sum_segments(
                self.first_stage_errors.by_episode,
                groups.segment_weights * fractions,
                groups.offsets,
                groups.segment_episodes,
            )
        if not with_information:
            return scores, None
        scaling = self._information_scaling
        return scores, scaling @ self._sum_complete_information(selection) @ scaling.T

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        """An episode's log-likelihood is conditional on the preceding episodes of its person."""
        people = self._loss.people
        segments = people.groups._replace(offsets=np.arange(len(people.segment_people) + 1))
        terms = np.array(
            [part.compute_log_likelihoods(segments) for part in self._fixed_evaluations]
        )
        preceding = np.cumsum(terms, axis=1) - terms
        preceding -= preceding[:, people.groups.offsets[people.segment_people]]
        preceding += self._log_priors[:, people.segment_people]
        values = np.zeros(len(people.episodes))
        values[segments.segment_episodes] = (
            logsumexp(preceding + terms, axis=0) - logsumexp(preceding, axis=0)
        ) / segments.segment_weights
        return sum_segments(values, groups.segment_weights, groups.offsets, groups.segment_episodes)

    @override
    def fix_first_stage(self) -> MixtureEvaluation:
        if not self._has_first_stage:
            return self
        evaluation = copy.copy(self)
        evaluation._has_first_stage = False
        return evaluation

    @override
    def compute_first_stage_variance(self) -> Floats:
        if not self._has_first_stage:
            return super().compute_first_stage_variance()
        return self.first_stage_errors.independent.T @ self.first_stage_errors.independent

    @override
    def compute_first_stage_errors(self, weights: Floats) -> FirstStageErrors:
        """By Fisher's identity, these are the types' errors, weighted by the posteriors."""
        people, probabilities = self._loss.people, self.probabilities
        factors = weights[people.first_episodes] / people.episodes.weights[people.first_episodes]
        parts = [
            evaluation.compute_first_stage_errors(people.expand_to_episodes(factors * posteriors))
            for evaluation, posteriors in zip(
                self._evaluations, probabilities.posteriors, strict=True
            )
        ]
        # The types were estimated from one sample, so their errors add.
        independent = [part.independent for part in parts if part.independent.size]
        return FirstStageErrors(
            np.sum([part.by_episode for part in parts], axis=0),
            np.sum(independent, axis=0) if independent else np.zeros(0),
        )

    @cached_property
    def first_stage_errors(self) -> FirstStageErrors:
        """The errors of the score: the derivatives in theta of `compute_first_stage_errors`."""
        weights, curvatures = self._loss.people.episodes.weights, self._complete_information
        floor = np.sum(self._loss.analyze_rank().information_factor ** 2, axis=0) * 1e-4
        curvatures = np.maximum(curvatures.diagonal(), floor)
        steps = _DIFFERENCE_STEP / np.sqrt(np.where(curvatures > 0, curvatures, 1.0))
        columns = []
        for step, change in zip(steps, np.diag(steps), strict=True):
            upper, lower = (
                self._loss.evaluate(theta).compute_first_stage_errors(weights)
                for theta in (self._theta + change, self._theta - change)
            )
            columns.append([(a - b) / (2 * step) for a, b in zip(upper, lower, strict=True)])
        return FirstStageErrors(*map(np.column_stack, zip(*columns, strict=True)))

    @cached_property
    def _share_scores(self) -> Floats:
        """(K, G, (K - 1) p): the gradient of log pi_ik."""
        priors, design = self.probabilities.priors, self._loss.share_design
        residuals = np.eye(len(priors))[:, None, 1:] - priors[1:].T
        return (residuals[..., None] * design[:, None]).reshape(*priors.shape, -1)

    @cached_property
    def _type_scores(self) -> list[Floats]:
        """For each type u_ik, (G, d_k + (K - 1) p), in the coordinates of `selections`."""
        groups = self._loss.people.groups
        return [
            np.hstack([evaluation.compute_scores(groups, with_information=False)[0], share_scores])
            for evaluation, share_scores in zip(
                self._fixed_evaluations, self._share_scores, strict=True
            )
        ]

    @cached_property
    def _person_scores(self) -> Floats:
        """(G, d): g_i."""
        terms = self.probabilities.posteriors, self._type_scores, self._loss.selections
        total = np.zeros((len(self._loss.people), len(self._theta)))
        for posteriors, scores, selection in zip(*terms, strict=True):
            total += (posteriors[:, None] * scores) @ selection
        return total

    def _compute_missing_information(self, weights: Floats) -> Floats:
        """Return M, (d, d), for people with `weights`, (G,)."""
        terms = self.probabilities.posteriors, self._type_scores, self._loss.selections
        total = -(self._person_scores.T * weights) @ self._person_scores
        for posteriors, scores, selection in zip(*terms, strict=True):
            total += selection.T @ ((scores.T * (weights * posteriors)) @ scores) @ selection
        return total

    def _compute_person_hessian(self, people: People) -> Floats:
        """Return the Hessian for the loss's people under the weights of `people`."""
        loss, probabilities = self._loss, self.probabilities
        share_columns, total = loss.share_columns.ravel(), np.zeros((len(self._theta),) * 2)
        rows = self._share_scores.reshape(probabilities.priors.size, len(share_columns))
        share_hessian = (rows.T * (probabilities.priors * people.weights).ravel()) @ rows
        total[share_columns[:, None], share_columns] = share_hessian
        for index, columns in enumerate(loss.columns):
            posteriors = np.maximum(probabilities.posteriors[index], MIN_POSTERIOR)
            weights = people.expand_to_episodes(posteriors)
            hessian = self._fixed_evaluations[index].compute_weighted_hessian(weights)
            if hessian is None:
                episodes = people.episodes.with_weights(weights)
                type_loss = loss.models[index].build_loss(episodes, "mle").center_features()
                hessian = type_loss.evaluate(self._theta[columns]).hessian
            total[columns[:, None], columns] += hessian
        total -= self._compute_missing_information(people.weights)
        return (total + total.T) / 2

    def _select_people(self, groups: Groups) -> sparse.csr_array:
        """Return the weight of each person in each of `groups`."""
        people = self._loss.people
        first_segments = people.groups.offsets[:-1]
        first_episodes = people.groups.segment_episodes[first_segments]
        person_indices = np.zeros(len(people.episodes), np.int64)
        factors = np.zeros(len(people.episodes))
        person_indices[first_episodes] = np.arange(len(people))
        factors[first_episodes] = 1 / people.groups.segment_weights[first_segments]
        weights = groups.segment_weights * factors[groups.segment_episodes]
        selection = sparse.csr_array(
            (
                weights * (groups.segment_starts == 0),
                person_indices[groups.segment_episodes],
                groups.offsets.copy(),
            ),
            (len(groups.offsets) - 1, len(people)),
        )
        selection.eliminate_zeros()
        return selection

    def _sum_complete_information(self, selection: sparse.csr_array) -> Floats:
        """Return the information if types were observed, for each row of weights of people."""
        loss, probabilities, indices = self._loss, self.probabilities, selection.indices
        members = loss.people.groups.select_groups(indices)
        share_columns = loss.share_columns.ravel()
        rows = self._share_scores[:, indices]
        products = np.einsum("kg,kgi,kgj->gij", probabilities.priors[:, indices], rows, rows)
        total = np.zeros((len(selection.indptr) - 1, len(self._theta), len(self._theta)))
        if products.size:
            products = sum_segments(products, selection.data, selection.indptr)
            total[:, share_columns[:, None], share_columns] = products
        for evaluation, posteriors, columns in zip(
            self._fixed_evaluations, probabilities.posteriors, loss.columns, strict=True
        ):
            weights = (selection.data * posteriors[indices]).repeat(np.diff(members.offsets))
            groups = members._replace(
                offsets=members.offsets[selection.indptr],
                segment_weights=members.segment_weights * weights,
            )
            information = evaluation.compute_scores(groups, with_information=True)[1]
            assert information is not None
            total[:, columns[:, None], columns] += information
        return total

    @cached_property
    def _complete_information(self) -> Floats:
        return self._sum_complete_information(sparse.csr_array(self._loss.people.weights[None]))[0]

    @cached_property
    def _information_scaling(self) -> Floats:
        """T, (d, d), where T C T' = |C - M| in the metric of the complete-data information C.

        A person's own C_i - M_i can be indefinite, so a share of the information is T C_i T'.
        """
        complete = self._complete_information
        scales = np.sqrt(np.where(complete.diagonal() > 0, complete.diagonal(), 1.0))[:, None]
        eigenvalues, axes = np.linalg.eigh(complete / scales / scales.T)
        is_kept = eigenvalues > _MIN_EIGENVALUE
        roots, axes = np.sqrt(eigenvalues[is_kept]), axes[:, is_kept]
        whitening = axes / roots / scales
        missing = self._compute_missing_information(self._loss.people.weights)
        fractions, rotation = np.linalg.eigh(whitening.T @ missing @ whitening)
        factor = (axes * roots * scales) @ rotation * np.sqrt(np.abs(1 - fractions))
        return factor @ (whitening @ rotation).T


def compute_softmax(logits: Floats) -> tuple[Floats, Floats]:
    """Return the softmax of each column of `logits`, (K, G), and its log-sum-exp, (G,)."""
    maxima = logits.max(axis=0)
    exponentials = np.exp(logits - maxima)
    totals = exponentials.sum(axis=0)
    return exponentials / totals, np.log(totals) + maxima
