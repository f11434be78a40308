"""The first stage: continuation values as functions of the state, the action and theta."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastirl.base.fitted_basis import BasisErrors
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.models.model_free.adjustment import fit_adjustment
from fastirl.models.model_free.basis import Coordinates, Term, TermEvaluator
from fastirl.models.model_free.coordinates import select_coordinates
from fastirl.models.model_free.correction import Correction, correct_estimate
from fastirl.models.model_free.logit import center_over_actions
from fastirl.models.model_free.noise import ValueNoise
from fastirl.models.model_free.sample import (
    Decisions,
    Sample,
    build_sample,
    flatten_decisions,
    split_rows,
)
from fastirl.models.model_free.selection import MAX_TERM_COUNT, BasisFit, BasisSearch
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.models.model_free.survival import SurvivalOutcomes, select_survival
from fastirl.models.model_free.values import ContinuationValues, build_evaluator, compute_regressors
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.memory import check_memory

# In standard errors.
_POLICY_TOLERANCE, _MAX_POLICY_CHANGE = 0.02, 0.5
_MAX_TRUNCATED_CHANGE, _MAX_GIVEN_BASIS_ERROR = 1.0, 3.0
_MAX_GIVEN_COEFFICIENT_COUNT = 4000
_PREDICTION_CHUNK_SIZE = 512


@dataclass(frozen=True)
class FirstStageFit:
    """Continuation values, the sample that gave them, and their errors."""

    values: ContinuationValues
    digest: int
    """From `compute_digest`."""
    weights: Floats
    """(n,): the weights of the episodes."""
    lacks_constant: bool
    """Whether some episodes terminate, and no feature is a constant."""
    theta: Floats
    """(d,): the maximizer of the likelihood on these episodes alone."""
    transition_scores: Floats
    """(N, d): each decision's effect on the log-likelihood's gradient through its transition."""
    errors: BasisErrors

    def has_weights(self, episodes: Episodes) -> bool:
        """Return whether `episodes`, which have the same digest, also have the same weights."""
        return np.allclose(episodes.weights, self.weights, rtol=1e-12, atol=0)


def compute_digest(episodes: Episodes, decisions: Decisions) -> int:
    """Return a checksum of everything in `episodes` but their weights."""
    flags = [array for array in (episodes.recorded_terminated, episodes.done) if array is not None]
    arrays = [decisions.all_states, decisions.actions, decisions.steps, *flags]
    return zlib.crc32(np.array([zlib.crc32(np.ascontiguousarray(array)) for array in arrays]))


def fit_first_stage(
    spec: ModelFreeSpec, episodes: Episodes, decisions: Decisions, fixed: ContinuationValues | None
) -> FirstStageFit:
    """Estimate the continuation values, on the terms of `fixed` if that is given."""
    sample = build_sample(spec, episodes, decisions)
    leaves = spec.compute_leaves(sample.states, sample.features)
    given_count = len(leaves) - sample.features[:, :, 0].size
    _check_size(sample, given_count)
    if fixed is None:
        inputs = spec.compute_inputs(sample.states, sample.steps)
        coordinates, given_indices = select_coordinates(spec, sample, inputs, leaves, given_count)
    else:
        coordinates, given_indices = fixed.coordinates, np.zeros(0, np.int64)
    evaluator = build_evaluator(spec, coordinates, sample.states, sample.steps, leaves)
    if fixed is None:
        search, (fit, others, fault) = _select_survival_and_basis(
            spec, partial(_build_search, sample, evaluator, coordinates), coordinates, given_indices
        )
    else:
        search = _build_search(sample, evaluator, coordinates, fixed.survival_terms)
        fit, others, fault = search.fit_terms(fixed.terms), [], ""
    iterate = fit.iterate
    iterate = iterate.system.solve(iterate, _POLICY_TOLERANCE)
    if not iterate.policy_change < _MAX_POLICY_CHANGE:
        fault = (
            "the projected Bellman equation has no stable solution on it, which happens if the "
            "features fit the choices poorly, or some actions are rarely taken. Add features or "
            "episodes, or lower the discount"
        )
    if fault and spec.basis is None and search.likeliest_fit:
        fit, iterate = search.likeliest_fit, search.likeliest_fit.iterate
    corrected = (
        Correction.from_uncorrected(iterate.theta)
        if fault
        else correct_estimate(_remove_labels(episodes, decisions), iterate)
    )
    is_unreliable = fault or corrected.is_noise_dominated.any()
    adjustment = fit_adjustment(sample, evaluator, iterate.log_policy) if is_unreliable else None
    slopes = corrected.slopes
    correction = np.eye(len(slopes) + 1)
    correction[:-1] = np.column_stack([slopes, iterate.theta - slopes @ corrected.theta])
    basis_errors = [iterate.information @ (theta - fit.iterate.theta) for theta in others]
    # Attenuation also shrinks delta, so the scores are taken at the corrected estimate.
    sample_scores = slopes.T @ iterate.compute_transition_scores(corrected.theta)
    # The prior leaves a small total, which is no sampling error.
    sample_scores -= (sample_scores @ sample.weights)[:, None] / sample.weights.sum()
    scores = np.zeros((len(decisions.actions), len(slopes)))
    scores[sample.decision_indices] = sample_scores.T
    is_terminal = (sample.discounts == 0) & (sample.transition_factors > 0)
    is_constant = np.ptp(sample.features, axis=(1, 2)) == 0
    return FirstStageFit(
        ContinuationValues(
            coordinates,
            fit.terms,
            iterate.coefficients @ fit.whitening,
            correction,
            adjustment,
            search.sample.survival.terms if search.sample.survival else [],
        ),
        compute_digest(episodes, decisions),
        episodes.weights,
        bool(is_terminal.any() and not is_constant.any()),
        corrected.theta,
        scores,
        BasisErrors(
            (sample_scores * sample.variance_weights) @ sample_scores.T,
            slopes.T @ np.column_stack([*basis_errors, corrected.gradient_errors]),
            corrected.is_noise_dominated,
            fault and f"The basis has not converged: {fault}.",
        ),
    )


def compute_policy_variances(
    spec: ModelFreeSpec,
    values: ContinuationValues | None,
    episodes: Episodes,
    policy: Floats,
) -> Floats:
    """Return the variance of `policy`, (A, N), that noise in the continuation values causes.

    It excludes the part that a change of theta absorbs, which the covariance of theta includes.
    """
    assert values is not None
    decisions = flatten_decisions(spec, episodes)
    sample = build_sample(spec, episodes, decisions)
    leaves = spec.compute_leaves(sample.states, sample.features)
    evaluator = build_evaluator(spec, values.coordinates, sample.states, sample.steps, leaves)
    search = _build_search(sample, evaluator, values.coordinates, values.survival_terms)
    terms, whitening, iterate = search.fit_terms(values.terms)
    value_noise, theta_noise = ValueNoise(iterate).factorize_coefficients()
    value_noise = value_noise @ whitening
    variances = np.empty(policy.shape)
    for rows in split_rows(slice(0, policy.shape[1]), _PREDICTION_CHUNK_SIZE):
        states, steps = decisions.all_states[decisions.state_indices[rows]], decisions.steps[rows]
        leaves = spec.compute_leaves(states, spec.compute_features(states))
        evaluator = build_evaluator(spec, values.coordinates, states, steps, leaves)
        changes = np.tensordot(value_noise, evaluator.compute_terms(terms), 1)
        changes += np.tensordot(
            theta_noise, compute_regressors(spec, values, states, steps)[:-1], 1
        )
        variances[:, rows] = np.square(center_over_actions(changes, policy[:, rows])).sum(axis=0)
    return variances * policy**2


def _build_search(
    sample: Sample, evaluator: TermEvaluator, coordinates: Coordinates, terms: list[Term]
) -> BasisSearch:
    """Return the search on `sample`, with a model of survival from any `terms`, if one fits."""
    count, weights = len(coordinates.projection), (sample.weights, sample.variance_weights)
    outcomes = SurvivalOutcomes(
        sample.discounts > 0, sample.transition_factors, sample.action_slices
    )
    if terms and (survival := select_survival(outcomes, terms, evaluator, count, *weights)):
        sample = sample.with_survival(survival)
    return BasisSearch(sample, evaluator, count)


def _remove_labels(episodes: Episodes, decisions: Decisions) -> Episodes:
    """Return episodes whose hashes, and so whose random halves, do not depend on the reader."""
    totals = decisions.all_states.sum(axis=1).astype(np.float32)
    return copy.replace(
        episodes,
        state_sequences=RaggedArray(totals, episodes.state_sequences.offsets),
        action_sequences=RaggedArray(decisions.actions, episodes.action_sequences.offsets),
    )


def _check_size(sample: Sample, given_count: int) -> None:
    """Reject a user's basis of `given_count` functions, or a sample, that is too large."""
    feature_count, action_count, state_count = sample.features.shape
    if given_count * action_count > _MAX_GIVEN_COEFFICIENT_COUNT:
        raise InputError(
            f"basis has {given_count:,} functions for each of {action_count} actions, and the "
            f'limit is {_MAX_GIVEN_COEFFICIENT_COUNT:,} in all. Use fewer, or basis="auto".'
        )
    row_count = 12 * (feature_count + 1) * action_count + 3 * sample.states.shape[1]
    row_count += 3 * (given_count + MAX_TERM_COUNT)
    check_memory(
        8 * row_count * state_count, "Fitting this model", "Use fewer episodes or features."
    )


def _select_basis(
    spec: ModelFreeSpec, search: BasisSearch, coordinates: Coordinates, given_indices: Ints
) -> tuple[BasisFit, list[Floats], str]:
    """Return the fit, the estimates on other bases that measure its error, and any fault."""
    fit = search.fit_terms([(), *(((index, 1),) for index in given_indices.tolist())])
    if spec.basis is not None and spec.horizon is not None:
        is_time = coordinates.projection[:, search.sample.states.shape[1] :].any(axis=1)
        fit = search.grow_basis(fit, np.flatnonzero(is_time).tolist()).fit
    grown, others, is_truncated = search.grow_basis(fit)
    fault = ""
    if is_truncated:
        change = max(map(grown.iterate.measure_distance, others))
        if change > _MAX_TRUNCATED_CHANGE:
            fault = (
                f"at {format_count(len(grown.terms), 'term')}, the limit for this sample, the last "
                f"terms still moved the estimate by {change:.1f} standard errors. Add episodes, "
                "leave out irrelevant columns, or use columns in which the dynamics are simpler"
            )
    if spec.basis is None:
        return grown, others, fault
    # The user's basis gives the estimate, and its extension gives the error.
    if (change := grown.iterate.measure_distance(fit.iterate.theta)) > _MAX_GIVEN_BASIS_ERROR:
        fault = (
            f"further terms move the estimate by {change:.1f} standard errors. Extend `basis`, or "
            'use basis="auto"'
        )
    shift = fit.iterate.theta - grown.iterate.theta
    return fit, [grown.iterate.theta, *(theta + shift for theta in others)], fault


def _select_survival_and_basis(
    spec: ModelFreeSpec,
    build_search: Callable[[list[Term]], BasisSearch],
    coordinates: Coordinates,
    given_indices: Ints,
) -> tuple[BasisSearch, tuple[BasisFit, list[Floats], str]]:
    """Return the last search, and its result from `_select_basis`."""
    search = build_search([()] if spec.basis is None else [])
    result = _select_basis(spec, search, coordinates, given_indices)
    if search.sample.survival:
        # An undetected effect on survival biases theta, if the values depend on that coordinate.
        leaves = range(search.coordinate_count, len(search.evaluator.values))
        active = search.list_active([*result[0].terms, *(((index, 1),) for index in leaves)])
        search = build_search([(), *(((index, 1),) for index in active)])
        result = _select_basis(spec, search, coordinates, given_indices)
    sample, basis = search.sample, result[0].iterate.system.basis
    if sample.survival and sample.survival.is_rejected(
        basis, sample.weights, sample.variance_weights
    ):
        search = build_search([])
        result = _select_basis(spec, search, coordinates, given_indices)
    return search, result
