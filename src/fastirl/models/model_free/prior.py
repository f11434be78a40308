"""A weak prior that bounds the extrapolation of values to states where an action is never taken.

Each state adds one pseudo-observation, weighted by its leverage, that the actions' values are fixed
multiples of a common function. A multiple is near 1 if the action changes the state little, and
near 0 if it resets the state. The leverages sum to K, so this matters only where data are scarce.
"""

import numpy as np

from fastirl.models.model_free.bellman import Iterate
from fastirl.models.model_free.sample import Sample, sum_outer_products
from fastirl.utils.arrays import Floats

# By a term's degree. Terms of low degree carry the actions' main effects, and extrapolate well.
_DEGREE_WEIGHTS = (0.0, 0.003, 0.03, 0.3, 1.0)


def build_prior(sample: Sample, basis: Floats, degrees: list[int], start: Iterate | None) -> Floats:
    """Return the matrix, (A K, A K), to add to M for the orthonormal `basis`, (K, S)."""
    weights = sample.weights * sample.transition_factors
    leverages = np.einsum("kn,kn->n", basis, basis)[: len(weights)] * weights / weights.sum()
    gram = sum_outer_products(basis, leverages, slice(0, len(weights)))
    scales = np.sqrt(np.take(_DEGREE_WEIGHTS, degrees, mode="clip"))
    multiples = _estimate_multiples(sample, start)
    contrasts = np.eye(len(multiples)) - np.outer(multiples, multiples) / (multiples @ multiples)
    return np.kron(contrasts, gram * np.outer(scales, scales))


def _estimate_multiples(sample: Sample, start: Iterate | None) -> Floats:
    """Return the slope, (A,), of each action's values in `start` on their mean over actions."""
    multiples = np.ones(len(sample.action_slices))
    if start is None:
        return multiples
    # Each feature counts equally, unless its total is constant up to rounding error.
    coefficients = start.coefficients[:, :, 1:]
    levels = np.abs(start.coefficients).max(axis=(1, 2))
    norms = np.linalg.norm(coefficients, axis=(1, 2)) + 1e-8 * levels + 1e-100
    coefficients = coefficients / norms[:, None, None]
    common = sample.action_shares @ coefficients
    if (square := np.vdot(common, common)) < 1e-6:
        return multiples
    return (np.einsum("jak,jk->a", coefficients, common) / square).clip(0.0, 1.0)
