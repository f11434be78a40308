"""The feature whose score is that of the discount: the expected value of the next state."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.mdp.features import Features, check_feature_memory
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import TabularSpec
from fastirl.numerics.simd import aligned_zeros, round_up_to_lanes
from fastirl.utils.arrays import Floats


def append_discount_feature(spec: TabularSpec, theta: Floats) -> TabularSpec:
    """Return the spec with P @ V at `theta`, (d,), as its last feature, up to a constant."""
    features, count = spec.features, len(spec.names)
    shape = (*spec.space.shape, round_up_to_lanes(count + 1))
    check_feature_memory(int(np.prod(shape)))
    dense = aligned_zeros(*shape)
    dense[..., :count] = features.unpadded_dense
    dense[..., count] = compute_next_values(spec, theta)
    if (matrix := features.sparse_matrix) is not None:
        parts = matrix.data, matrix.indices, matrix.indptr
        matrix = sparse.csr_array(parts, shape=(matrix.shape[0], count + 1))
    return replace(
        spec,
        features=Features(dense, matrix, count + 1, features.state_action_shape),
        feature_offsets=np.pad(spec.feature_offsets, [(0, 0), (0, 1)]),
        names=(*spec.names, DISCOUNT_NAME),
        formula=None,
    )


def compute_next_values(spec: TabularSpec, theta: Floats) -> Floats:
    """Return the expected value of the next state, (T, S, A), in nats."""
    dynamics, solution, shape = spec.dynamics, Solution(spec, theta), spec.space.shape
    if dynamics.can_terminate:
        values = solution.values.reshape(shape[:2]) / spec.temperature
    else:  # a constant then has no effect, and near a discount of 1 it would dominate
        values = np.where(dynamics.has_action, solution.policy_solution.values, 0.0)
    if spec.space.horizon is not None:
        values = np.vstack([values[1:], np.zeros_like(values[:1])])
    transitions = to_scipy_csr(dynamics.transitions, shape[1])
    if not dynamics.transitions.stride:
        return (transitions @ values.T).T.reshape(shape)
    steps = np.repeat(np.arange(shape[0]), np.diff(transitions.indptr[:: shape[1] * shape[2]]))
    parts = transitions.data, transitions.indices + steps * shape[1], transitions.indptr
    by_step = sparse.csr_array(parts, shape=(transitions.shape[0], values.size))
    return (by_step @ values.ravel()).reshape(shape)
