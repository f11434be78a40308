"""The sampling noise of the continuation values, and its effects.

The error of c is M^-1 times moments whose covariance is sum_i b_i b_i' E[delta_i^2]. Residuals show
only part of that. A transition with leverage h hides the share h of its variance, and where an
action is never taken, the prior substitutes for transitions. Both hidden parts are taken to have
the mean variance of delta. They matter if the expert is nearly deterministic.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, lu_solve

from fastirl.models.model_free.bellman import Iterate
from fastirl.models.model_free.sample import split_rows, sum_outer_products
from fastirl.utils.arrays import Floats


class ValueNoise:
    """The noise in the values of one iterate."""

    def __init__(self, iterate: Iterate) -> None:
        self._iterate, self._basis = iterate, iterate.system.basis
        self._sample = sample = iterate.system.sample
        self._weights = sample.weights * sample.transition_factors
        self._variance_weights = sample.variance_weights * sample.transition_factors**2
        self._adjoints = iterate.adjoints.reshape(-1, len(iterate.theta))
        residuals = iterate.residuals
        self._residual_covariance = (residuals * self._weights) @ residuals.T / self._weights.sum()

    def compute_information(self) -> Floats:
        """Return the part, (d, d), of the iterate's information that is due to noise in D."""
        sample, iterate, size = self._sample, self._iterate, len(self._basis)
        policy = iterate.policy[:, : len(sample.weights)]
        # Cov(b) is a sum over pairs of actions, which takes the differences before the products.
        covariance = np.zeros((len(policy), size, len(policy), size))
        for first, second in zip(*np.triu_indices(len(policy), 1), strict=True):
            weights = sample.weights * policy[first] * policy[second]
            gram = sum_outer_products(self._basis, weights, slice(0, len(weights)))
            for action, other in ((first, second), (second, first)):
                covariance[action, :, action] += gram
                covariance[action, :, other] -= gram
        half = lu_solve(iterate.factorization, covariance.reshape(len(policy) * size, -1), trans=1)
        form = lu_solve(iterate.factorization, half.T, trans=1)
        blocks = form.reshape(covariance.shape).diagonal(axis1=0, axis2=2).transpose(2, 0, 1)
        weights = self._evaluate_forms(blocks) * self._variance_weights
        hidden = np.vdot(form, self._hidden_covariance) * self._residual_covariance[:-1, :-1]
        errors = self._survival_errors[:-1]
        hidden += np.einsum("iakl,jakl->ij", errors, blocks @ errors)
        return (iterate.residuals[:-1] * weights) @ iterate.residuals[:-1].T + hidden

    def factorize_hidden_gradient(self, theta: Floats) -> Floats:
        """Return d independent errors, (d, d), that the hidden noise adds to the gradient."""
        combination = np.append(theta - self._iterate.theta, 1.0)
        variance = combination @ self._residual_covariance @ combination
        return _factorize(variance * self._adjoints.T @ self._hidden_covariance @ self._adjoints)

    def factorize_coefficients(self) -> tuple[Floats, Floats]:
        """Return r independent errors of c, (r, A, K), and theta's response to each, (r, d)."""
        iterate = self._iterate
        observed = self._sum_outer_products(self._variance_weights * iterate.residuals[-1] ** 2)
        errors = np.tensordot(np.append(iterate.theta, 1.0), self._survival_errors, 1)
        observed += errors @ errors.mT
        hidden = self._residual_covariance[-1, -1] * self._hidden_covariance
        factor = _factorize(block_diag(*observed) + hidden)
        changes = lu_solve(iterate.factorization, factor).T
        responses = -np.linalg.solve(iterate.information, self._adjoints.T @ factor).T
        return changes.reshape(len(factor), -1, len(self._basis)), responses

    @cached_property
    def _survival_errors(self) -> Floats:
        """(d + 1, A, K, L): independent errors of the moments, from any model of survival."""
        sample, iterate = self._sample, self._iterate
        if sample.survival is None:
            return np.zeros((*iterate.coefficients.shape, 0))
        factors = [
            _factorize(
                sum_outer_products(sample.survival.influences, sample.variance_weights, rows)
            )
            for rows in sample.action_slices
        ]
        return iterate.survival_slopes @ np.array(factors)

    @cached_property
    def _hidden_covariance(self) -> Floats:
        """(A K, A K): the hidden covariance of the moments, if delta has variance 1."""
        prior, size = self._iterate.system.prior, len(self._basis)
        grams = self._sum_outer_products(self._weights)
        grams += prior.reshape(-1, size, len(grams), size).diagonal(axis1=0, axis2=2).T
        leverages = self._evaluate_forms(np.linalg.pinv(grams, hermitian=True))
        weights = leverages * self._variance_weights**2 / np.maximum(self._weights, 1e-100)
        return block_diag(*self._sum_outer_products(weights)) + prior

    def _sum_outer_products(self, weights: Floats) -> Floats:
        """Return each action's weighted Gram matrix of the basis, (A, K, K)."""
        slices = self._sample.action_slices
        return np.array([sum_outer_products(self._basis, weights, rows) for rows in slices])

    def _evaluate_forms(self, forms: Floats) -> Floats:
        """Return b_i' forms[a_i] b_i for each decision, (N,); `forms` is (A, K, K)."""
        values = [
            np.einsum("kn,kn->n", form @ self._basis[:, rows], self._basis[:, rows])
            for form, action_rows in zip(forms, self._sample.action_slices, strict=True)
            for rows in split_rows(action_rows)
        ]
        return np.concatenate(values).clip(0)


def _factorize(covariance: Floats) -> Floats:
    """Return F with F F' equal to `covariance`, accurately whatever the units of its rows."""
    scales = np.sqrt(np.abs(covariance.diagonal())) + 1e-100
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    return scales[:, None] * axes * np.sqrt(variances.clip(0))
