"""Moments of the interpolation weights and of the stratified noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastirl.models.continuous.discretization import RegularGrid, ScatteredNodes
from fastirl.models.continuous.noise import StratifiedGenerator
from fastirl.models.continuous.spaces import Box


def test_grid_weights_preserve_noise_mean_and_covariance():
    rng, grid = np.random.default_rng(0), RegularGrid(Box(np.full(3, -9.0), np.full(3, 9.0)), 37)
    draws = rng.uniform(-1, 1, (5, 1, 3)) + rng.normal(size=(5, 40, 3)) @ (np.eye(3) + 0.3)
    weights = grid.compute_interpolation_weights(draws).toarray()
    assert weights.min() >= 0
    for row, points in zip(weights, draws, strict=True):
        assert_allclose(row @ grid.points, points.mean(axis=0), atol=1e-9)
        covariance = np.cov(grid.points.T, aweights=row, ddof=0)
        assert_allclose(covariance, np.cov(points.T, ddof=0), atol=1e-5)


def test_scattered_weights_are_probabilities_with_approximate_mean():
    rng = np.random.default_rng(0)
    nodes = ScatteredNodes(rng.normal(size=(500, 5)), Box(np.full(5, -9.0), np.full(5, 9.0)), 2000)
    targets = rng.normal(size=(200, 5))
    weights = nodes.compute_interpolation_weights(targets[:, None])
    assert weights.min() >= 0
    assert_allclose(weights.sum(axis=1), 1)
    assert np.abs(weights @ nodes.points - targets).mean() < 0.01


def test_stratified_generator_matches_noise_moments():
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    generators = [StratifiedGenerator([0], index, 8, 5000, 3) for index in range(8)]
    bivariate = np.array(
        [rng.multivariate_normal([0, 0], covariance, 5000)[0] for rng in generators]
    )
    univariate = np.array([rng.normal(np.zeros(5000), 2)[7] for rng in generators])
    assert not generators[0].has_non_gaussian_noise
    expected = np.block([[covariance, np.zeros((2, 1))], [0, 0, 4]])
    assert_allclose(np.cov(np.column_stack([bivariate, univariate]).T, ddof=0), expected, atol=1e-9)
    uniform = np.array([rng.random(5000) for rng in generators])
    assert_allclose(uniform.mean(axis=0), 0.5)
    assert (uniform < 0.02).mean() == pytest.approx(0.02, rel=0.15)
