"""Fitted continuation values, which give the action values at any state."""

from dataclasses import dataclass

import numpy as np

from fastirl.models.model_free.adjustment import PolicyAdjustment
from fastirl.models.model_free.basis import Coordinates, Term, TermEvaluator
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class ContinuationValues:
    """The discounted value of the next state, b(s, a) @ (D theta + e), on K terms."""

    coordinates: Coordinates
    terms: list[Term]
    coefficients: Floats
    """(d + 1, A, K): D and, last, e."""
    correction: Floats
    """(d + 1, d + 1): maps [theta, 1] to the estimate that noise in D and e leads one to expect."""
    adjustment: PolicyAdjustment | None
    """Applies to the deployed policy, and never to the likelihood."""
    survival_terms: list[Term]
    """Those of the model of survival that replaced the random terminations; none without one."""


def compute_regressors(
    spec: ModelFreeSpec, values: ContinuationValues | None, states: Floats, steps: Ints
) -> Floats:
    """Return (d + 1, A, n) regressors: the action values are [theta, 1] times them, in nats.

    `values` is None for a myopic model.
    """
    features = spec.compute_features(states)
    if values is None:
        return np.concatenate([features, np.zeros_like(features[:1])])
    leaves = spec.compute_leaves(states, features)
    evaluator = build_evaluator(spec, values.coordinates, states, steps, leaves)
    regressors = np.tensordot(values.coefficients, evaluator.compute_terms(values.terms), 1)
    regressors[:-1] += features
    return np.tensordot(values.correction.T, regressors, 1)


def compute_deployed_values(
    spec: ModelFreeSpec,
    values: ContinuationValues | None,
    theta: Floats,
    states: Floats,
    steps: Ints,
) -> Floats:
    """Return the action values, (A, n), of the deployed policy, in nats."""
    regressors = compute_regressors(spec, values, states, steps)
    action_values = np.tensordot(np.append(theta, 1.0), regressors, 1)
    if values is None or values.adjustment is None:
        return action_values
    leaves = spec.compute_leaves(states, spec.compute_features(states))
    evaluator = build_evaluator(spec, values.coordinates, states, steps, leaves)
    return values.adjustment.adjust_values(action_values, evaluator)


def build_evaluator(
    spec: ModelFreeSpec, coordinates: Coordinates, states: Floats, steps: Ints, leaves: Floats
) -> TermEvaluator:
    """Return the evaluator of terms at `states`, (n, dim). At the last step all terms are 0."""
    values = coordinates.compute_values(spec.compute_inputs(states, steps), leaves)
    mask = None if spec.horizon is None else 1.0 * (steps < spec.horizon - 1)
    return TermEvaluator(coordinates, values, mask)
