"""The policy improvement step: a logit estimate on given regressors, from a nearby policy."""

from typing import NamedTuple

import numpy as np

from fastirl.models.model_free.logit import sum_covariances
from fastirl.models.model_free.sample import Sample
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Floats

# Keep theta finite if the choices are separated, and at 0 along directions that have no effect.
_SEPARATION_PENALTY, _COLLINEARITY_PENALTY, _ROUNDING_PENALTY = 1e-5, 1e-12, 1e-15
# One step is accurate enough after a smaller change of policy: in standard errors, or in nats per
# decision.
_MAX_SINGLE_STEP_CHANGE, _MAX_SINGLE_STEP_DIVERGENCE = 3.0, 1e-3
_MAX_NEWTON_STEPS = 25
_MAX_VALUE_CHANGE = 10.0


class Improvement(NamedTuple):
    """The fields that `Iterate` documents."""

    theta: Floats
    log_policy: Floats
    information: Floats
    policy_change: float


def improve_policy(
    sample: Sample, regressors: Floats, policy: Floats, log_policy: Floats
) -> Improvement:
    """Return the logit estimate on `regressors`, (d + 1, A, S), from a guess of its policy.

    The first step is one of iteratively reweighted least squares, which needs no guess of theta.
    """
    weights, count = sample.weights, len(sample.weights)
    likelihood = LogitLikelihood(sample, regressors[:, :, :count])

    def measure_change(theta: Floats, information: Floats) -> Improvement:
        improved = compute_log_softmax(np.tensordot(np.append(theta, 1.0), regressors, 1))
        divergences = np.einsum("as,as->s", np.exp(improved) - policy, improved - log_policy)
        return Improvement(theta, improved, information, abs(divergences[:count] @ weights) ** 0.5)

    responses = log_policy[:, :count] - likelihood.offsets
    gram = sum_covariances(
        np.vstack([likelihood.features, [responses]]), policy[:, :count], weights
    )
    information = gram[:-1, :-1] + likelihood.penalty
    theta = np.linalg.solve(information, gram[:-1, -1] + likelihood.sum_scores(policy[:, :count]))
    result = measure_change(theta, information)
    limit = max(_MAX_SINGLE_STEP_CHANGE, np.sqrt(_MAX_SINGLE_STEP_DIVERGENCE * weights.sum()))
    if result.policy_change < limit:
        return result
    return measure_change(*likelihood.maximize(theta))


class LogitLikelihood:
    """A weakly penalized logit likelihood."""

    def __init__(self, sample: Sample, regressors: Floats) -> None:
        self._weights, self._slices = sample.weights, list(enumerate(sample.action_slices))
        levels, differences = regressors[:-1, 0], regressors - regressors[:, :1]
        self.features, self.offsets = differences[:-1], differences[-1]
        self._flat = self.features.reshape(len(levels), -1)
        gram = self._flat @ self._flat.T
        self.penalty = _SEPARATION_PENALTY / self.offsets.size * gram
        ridge = _COLLINEARITY_PENALTY * gram.diagonal() + _ROUNDING_PENALTY * np.vecdot(
            levels, levels
        )
        self.penalty += np.diag(self._weights.mean() * ridge + 1e-100)
        self._observed = self._sum_observed(self.features)

    def sum_scores(self, policy: Floats) -> Floats:
        """Return the observed total of the features, less its expectation under `policy`."""
        return self._observed - self._flat @ (policy * self._weights).ravel()

    def maximize(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return the estimate and its information, by Newton's method with a line search."""
        loss, log_policy = self.evaluate(theta)
        for _ in range(_MAX_NEWTON_STEPS):
            policy = np.exp(log_policy)
            information = sum_covariances(self.features, policy, self._weights) + self.penalty
            gradient = self.sum_scores(policy) - self.penalty @ theta
            step = np.linalg.solve(information, gradient)
            if gradient @ step < 1:
                return theta + step, information
            # Far from the optimum, a saturated policy has almost no curvature.
            limit = _MAX_VALUE_CHANGE + np.std(theta @ self._flat)
            step /= max(np.std(step @ self._flat) / limit, 1.0)
            while (trial := self.evaluate(theta + step))[0] > loss and gradient @ step > 1e-9:
                step /= 4
            theta, (loss, log_policy) = theta + step, trial
        return theta, information

    def evaluate(self, theta: Floats) -> tuple[float, Floats]:
        """Return the penalized loss, and the log-probabilities, (A, N)."""
        values = (theta @ self._flat).reshape(self.offsets.shape) + self.offsets
        log_policy = compute_log_softmax(values)
        return float(theta @ self.penalty @ theta / 2 - self._sum_observed(log_policy)), log_policy

    def _sum_observed(self, table: Floats) -> Floats:
        """Return the weighted total of `table`, (..., A, N), over the observed actions."""
        return np.sum([table[..., a, rows] @ self._weights[rows] for a, rows in self._slices], 0)
