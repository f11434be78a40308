"""Maximum likelihood under a projected soft Bellman fixed point, on one basis.

Let b(s, a) be the basis functions of the state, with separate coefficients c for each action, and
g_i the discount, or 0 if transition i terminates. Then

    Q = phi theta + b c,    V = logsumexp Q,
    delta_i = g_i V(s'_i) - b_i c,    sum_i b_i delta_i = 0.

Each iteration evaluates the current policy by least-squares temporal differences, and improves it
by a Newton step on a logit likelihood. With a bar for the mean under the policy at s'_i:

    M = sum_i b_i (b_i - g_i bbar'_i)',    [D, e] = M^-1 sum_i b_i g_i [phibar'_i, entropy'_i],
    Q = H theta + b e,    H = phi + b D.

With C = sum_i Cov(b, H), transition i adds -C' M^-1 b_i delta_i to the likelihood's gradient.

Arrays have the states on their last axis, so that NumPy's inner loops are long.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from fastirl.models.model_free.improvement import improve_policy
from fastirl.models.model_free.logit import center_over_actions
from fastirl.models.model_free.sample import Sample, split_rows
from fastirl.numerics.softmax import compute_log_softmax
from fastirl.utils.arrays import Array, Floats

# After a smaller change of policy, in nats per decision, the factors of M are used again.
_MAX_CHORD_DIVERGENCE = 0.0025
_MAX_ITERATIONS = 30
_CHUNK_SIZE = 256


@dataclass(frozen=True)
class Iterate:
    """A policy evaluation, and the logit estimate that it gives."""

    system: ProjectedSystem
    factorization: tuple[Floats, Array]
    """The LU factors of M."""
    coefficients: Floats
    """(d + 1, A, K): D and, last, e."""
    regressors: Floats
    """(d + 1, A, S): H and, last, b e."""
    theta: Floats
    log_policy: Floats
    """(A, S)."""
    information: Floats
    """(d, d): of the logit likelihood, with its penalty; positive definite."""
    policy_change: float
    """The distance from the evaluated policy to `log_policy`, in standard errors."""

    @cached_property
    def policy(self) -> Floats:
        """(A, S)."""
        return np.exp(self.log_policy)

    @property
    def log_likelihood(self) -> float:
        """Of the sample's choices, in nats."""
        sample = self.system.sample
        pairs = zip(self.log_policy, sample.action_slices, strict=True)
        return float(sum(values[rows] @ sample.weights[rows] for values, rows in pairs))

    @cached_property
    def residuals(self) -> Floats:
        """(d + 1, N): the temporal differences of each feature's total and, last, delta."""
        residuals = self.system.compute_residuals(self.regressors, self.policy, self.log_policy)
        residuals[-1] += self.theta @ residuals[:-1]
        return residuals * (self.system.sample.transition_factors > 0)

    @cached_property
    def adjoints(self) -> Floats:
        """(A, K, d): M^-T C."""
        sample, basis = self.system.sample, self.system.basis
        covariances = np.zeros((len(self.theta) * len(self.policy), len(basis)))
        for rows in split_rows(slice(0, len(sample.weights))):
            policy = self.policy[:, rows]
            deviations = center_over_actions(self.regressors[:-1, :, rows], policy)
            deviations *= policy * sample.weights[rows]
            covariances += deviations.reshape(len(covariances), -1) @ basis[:, rows].T
        adjoints = lu_solve(self.factorization, covariances.reshape(len(self.theta), -1).T, trans=1)
        return adjoints.reshape(len(self.policy), len(basis), -1)

    def compute_transition_scores(self, theta: Floats) -> Floats:
        """Return each transition's effect, (d, N), on the log-likelihood's gradient at `theta`."""
        sample, basis = self.system.sample, self.system.basis
        pairs = zip(self.adjoints, sample.action_slices, strict=True)
        loadings = np.hstack([adjoints.T @ basis[:, rows] for adjoints, rows in pairs])
        deltas = np.append(theta - self.theta, 1.0) @ self.residuals
        scores = -loadings * (deltas * sample.transition_factors)
        if survival := sample.survival:
            slopes = np.tensordot(np.append(theta, 1.0), self.survival_slopes, 1)
            for rows, effects in zip(sample.action_slices, self.adjoints.mT @ slopes, strict=True):
                scores[:, rows] -= effects @ survival.influences[:, rows]
        return scores

    @cached_property
    def survival_slopes(self) -> Floats:
        """(d + 1, A, K, L): the derivatives of the moments in the coefficients of survival."""
        sample, basis, survival = self.system.sample, self.system.basis, self.system.sample.survival
        assert survival
        weights = sample.weights * sample.transition_factors * (1 - survival.probabilities)
        slopes = np.zeros((*self.coefficients.shape, len(survival.design)))
        for action, rows in enumerate(sample.action_slices):
            values = self.coefficients[:, action] @ basis[:, rows] * weights[rows]
            slopes[:, action] = basis[:, rows] @ (values[:, None] * survival.design[:, rows]).mT
        return slopes

    @cached_property
    def transition_variance(self) -> Floats:
        """(d, d): the covariance that the transitions add to that gradient."""
        scores = self.compute_transition_scores(self.theta)
        return (scores * self.system.sample.variance_weights) @ scores.T

    def measure_distance(self, theta: Floats) -> float:
        """Return the distance from this estimate to `theta`, (d,), in standard errors."""
        change, inverse = theta - self.theta, np.linalg.inv(self.information)
        variance = self.information + self.transition_variance
        errors = np.sqrt(np.abs(np.diagonal(inverse @ variance @ inverse)))
        gradient = self.information @ change  # also measures combinations of collinear features
        mean_square = abs(gradient @ np.linalg.solve(variance, gradient)) / len(theta)
        return float(max(np.abs(change / errors).max(), np.sqrt(mean_square)))


class ProjectedSystem:
    """A sample with an orthonormal `basis`, (K, S), and a `prior`, (A K, A K), to add to M."""

    def __init__(self, sample: Sample, basis: Floats, prior: Floats) -> None:
        self.sample, self.basis, self.prior = sample, basis, prior
        self._weights = sample.weights * sample.transition_factors

    def solve(self, iterate: Iterate, tolerance: float) -> Iterate:
        """Iterate until `policy_change` is below `tolerance`, or until the limit on iterations."""
        log_policy, step_size, is_contracting = iterate.log_policy, 1.0, True
        for index in range(_MAX_ITERATIONS):
            if iterate.policy_change < tolerance:
                break
            if step_size < 1:
                log_policy = compute_log_softmax(
                    log_policy + step_size * (iterate.log_policy - log_policy)
                )
            else:
                log_policy = iterate.log_policy
            previous = iterate
            divergence = iterate.policy_change**2 / self.sample.weights.sum()
            is_close = is_contracting and divergence < _MAX_CHORD_DIVERGENCE
            iterate = self.iterate(log_policy, iterate if is_close else None)
            is_contracting &= iterate.policy_change < 0.5 * previous.policy_change
            if index > 1 and iterate.policy_change > 0.9 * previous.policy_change:
                step_size = max(step_size / 2, 0.25)
        return iterate

    def iterate(self, log_policy: Floats, nearby: Iterate | None = None) -> Iterate:
        """Evaluate `log_policy`, (A, S), and improve it.

        A `nearby` iterate of this system supplies an approximation of M, as in the chord method.
        """
        sample, policy, size = self.sample, np.exp(log_policy), len(self.basis)
        if nearby is None:
            factorization = self._factorize_matrix(policy)
            regressors = np.concatenate([sample.features, np.zeros((1, *policy.shape))])
            coefficients = np.zeros((len(regressors), len(self.prior)))
        else:
            factorization, regressors = nearby.factorization, nearby.regressors
            coefficients = nearby.coefficients.reshape(len(regressors), -1)
        weighted = self.compute_residuals(regressors, policy, log_policy) * self._weights
        moments = [weighted[:, rows] @ self.basis[:, rows].T for rows in sample.action_slices]
        defects = np.hstack(moments) - coefficients @ self.prior
        coefficients = coefficients + lu_solve(factorization, defects.T, check_finite=False).T
        coefficients = coefficients.reshape(len(regressors), -1, size)
        regressors = (coefficients.reshape(-1, size) @ self.basis).reshape(regressors.shape)
        regressors[:-1] += sample.features
        return Iterate(
            self,
            factorization,
            coefficients,
            regressors,
            *improve_policy(sample, regressors, policy, log_policy),
        )

    def compute_residuals(self, regressors: Floats, policy: Floats, log_policy: Floats) -> Floats:
        """Return the temporal differences, (d + 1, N), of the totals of features and entropy."""
        sample = self.sample
        expected = np.einsum("as,jas->js", policy, regressors)
        expected[-1] -= np.einsum("as,as->s", policy, log_policy)
        residuals = expected.take(sample.next_indices, axis=1) * sample.discounts
        for action, rows in enumerate(sample.action_slices):
            residuals[:, rows] -= regressors[:, action, rows]
            residuals[:-1, rows] += sample.features[:, action, rows]
        return residuals

    def _factorize_matrix(self, policy: Floats) -> tuple[Floats, Array]:
        """Return the LU factors of M for `policy`, (A, S)."""
        sample, size = self.sample, len(self.basis)
        matrix = self.prior.reshape(len(policy), size, -1).copy()
        for action, action_rows in enumerate(sample.action_slices):
            for rows in split_rows(action_rows, _CHUNK_SIZE):
                values, indices = self.basis[:, rows], sample.next_indices[rows]
                next_policy = policy.take(indices, axis=1) * -sample.discounts[rows]
                differences = next_policy[:, None] * self.basis.take(indices, axis=1)
                differences[action] += values
                weighted = values * self._weights[rows]
                matrix[action] += weighted @ differences.reshape(len(self.prior), -1).T
        return lu_factor(matrix.reshape(self.prior.shape), check_finite=False)
