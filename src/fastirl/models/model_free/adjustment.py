"""A policy for deployment that is adjusted to the choices, if the values are unreliable.

If the basis has not converged, or noise dominates a feature's total, the action values Q have
errors of unknown size. A nearly deterministic expert is the usual cause: no transition shows the
actions that it avoids, although its choices do determine a policy. The adjusted log-odds are

    scale * Q(s, a) + sum_k u_k(a) z_k(s),

with the terms z_k added by forward selection on the likelihood of the choices, under the BIC. A
second selection has a scale of 0, since polynomials that explain nothing still extrapolate badly.
"""

from typing import NamedTuple

import numpy as np

from fastirl.models.model_free.basis import Term, TermEvaluator
from fastirl.models.model_free.improvement import LogitLikelihood
from fastirl.models.model_free.logit import center_over_actions, sum_covariances
from fastirl.models.model_free.sample import Sample
from fastirl.utils.arrays import Floats

_MAX_TERM_COUNT = 12
# Limits the number of terms if there are many actions and decisions.
_MAX_REGRESSOR_ENTRY_COUNT = 20_000_000
_RIDGE = 1e-6


class PolicyAdjustment(NamedTuple):
    """A change of the log-odds, on K terms."""

    scale: float
    terms: list[Term]
    coefficients: Floats
    """(A, K)."""
    log_likelihood_gain: float

    def adjust_values(self, action_values: Floats, evaluator: TermEvaluator) -> Floats:
        """Return the adjusted `action_values`, (A, n), at the states of `evaluator`."""
        return self.scale * action_values + self.coefficients @ evaluator.compute_terms(self.terms)


def fit_adjustment(
    sample: Sample, evaluator: TermEvaluator, log_policy: Floats
) -> PolicyAdjustment | None:
    """Return the adjustment of `log_policy`, (A, S); None if it does not lower the BIC."""
    search = _ChoiceSearch(sample, evaluator, log_policy[:, : len(sample.weights)])
    if not search.max_term_count:
        return None
    adjustments = [search.select_terms(has_values) for has_values in (True, False)]
    best = max(adjustments, key=search.compute_penalized_gain)
    return best if search.compute_penalized_gain(best) > 0 else None


class _ChoiceSearch:
    """Forward selection among the coordinates and the leaves, from a constant."""

    def __init__(self, sample: Sample, evaluator: TermEvaluator, log_policy: Floats) -> None:
        self._sample, self._log_policy, weights = sample, log_policy, sample.weights
        self._candidates: list[Term] = [()]
        self._candidates += [((index, 1),) for index in range(len(evaluator.values))]
        self._table = evaluator.compute_terms(self._candidates, slice(0, len(weights)))
        self._contrasts = np.eye(len(log_policy))[1:]
        self._is_chosen = np.zeros(log_policy.shape, bool)
        for action, rows in enumerate(sample.action_slices):
            self._is_chosen[action, rows] = True
        design_effect = sample.variance_weights.sum() / weights.sum()
        self._parameter_penalty = design_effect * np.log(weights.sum() / design_effect) / 2
        self._term_penalty = len(self._contrasts) * self._parameter_penalty
        self._term_penalty += design_effect * np.log(len(self._candidates))
        entry_count = len(self._contrasts) * log_policy.size
        self.max_term_count = min(_MAX_REGRESSOR_ENTRY_COUNT // entry_count, _MAX_TERM_COUNT)

    def compute_penalized_gain(self, adjustment: PolicyAdjustment) -> float:
        """Return the gain in log-likelihood, less the penalty for the parameters."""
        penalty = self._term_penalty * len(adjustment.terms)
        penalty += self._parameter_penalty * (adjustment.scale != 0)
        return adjustment.log_likelihood_gain - penalty

    def select_terms(self, has_values: bool) -> PolicyAdjustment:
        """Return the adjustment at which the selection ends; its scale is 0 unless `has_values`."""
        indices = [0]
        regressors = self._append_term((self._log_policy * has_values)[None], 0)
        theta, gain, policy = self._fit_logit(regressors, np.zeros(0))
        while len(indices) < self.max_term_count:
            index = int(np.argmax(self._compute_score_statistics(regressors, policy)))
            regressors = self._append_term(regressors, index)
            trial = self._fit_logit(regressors, theta)
            if not trial[1] - gain > self._term_penalty:
                break
            theta, gain, policy = trial
            indices.append(index)
        terms = [self._candidates[index] for index in indices]
        coefficients = theta[1:].reshape(len(terms), -1) @ self._contrasts
        return PolicyAdjustment(float(theta[0]), terms, coefficients.T, gain)

    def _append_term(self, regressors: Floats, index: int) -> Floats:
        """Return `regressors`, (*, A, N), and a candidate's for each action but the first."""
        return np.concatenate([regressors, self._contrasts[:, :, None] * self._table[index]])

    def _fit_logit(self, regressors: Floats, start: Floats) -> tuple[Floats, float, Floats]:
        """Return the estimate from the leading coefficients `start`, its gain, and its policy."""
        offsets = np.zeros_like(regressors[:1])
        likelihood = LogitLikelihood(self._sample, np.concatenate([regressors, offsets]))
        theta, _ = likelihood.maximize(np.pad(start, (0, len(regressors) - len(start))))
        _, log_policy = likelihood.evaluate(theta)
        gains = ((log_policy - self._log_policy) * self._is_chosen).sum(axis=0)
        return theta, float(gains @ self._sample.weights), np.exp(log_policy)

    def _compute_score_statistics(self, regressors: Floats, policy: Floats) -> list[float]:
        """Return each candidate's score statistic, given the fitted `regressors` and `policy`."""
        weights, statistics = self._sample.weights, []
        deviations = center_over_actions(regressors, policy) * policy * weights
        inverse = np.linalg.pinv(sum_covariances(regressors, policy, weights), hermitian=True)
        residuals = (self._is_chosen - policy) * weights
        for values in self._table:
            weighted, covariances = policy * (weights * values**2), deviations @ values
            information = np.diag(weighted.sum(axis=1)) - weighted @ policy.T
            ridge = (_RIDGE * information.trace() + 1e-100) * np.eye(len(policy))
            information += ridge - covariances.T @ inverse @ covariances
            scores = residuals @ values
            statistics.append(scores @ np.linalg.solve(information, scores))
        return statistics
