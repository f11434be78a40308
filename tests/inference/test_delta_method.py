"""Covariance factorization for the delta method."""

import numpy as np
import pytest
from small_models import assert_allclose

from fastirl.inference.delta_method import factorize_covariance


@pytest.mark.parametrize("dimension", [12, 120])
def test_factorize_covariance_preserves_rank_under_scaling(dimension):
    true_factor = np.random.default_rng(0).normal(size=(dimension, dimension - 3))
    true_factor[5] = 0.0
    scales = np.geomspace(1e-8, 1e8, dimension)[:, None]
    factor = factorize_covariance((scales * true_factor) @ (scales * true_factor).T) / scales
    assert_allclose(factor @ factor.T, true_factor @ true_factor.T)
    assert np.linalg.matrix_rank(factor, 1e-6) == dimension - 3
