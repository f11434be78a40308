"""The series expansion in `LeverageCorrection.correct_scores`."""

import numpy as np
import pytest
from small_models import assert_allclose

from fastirl.inference.leverage import LeverageCorrection, _multiply_batched


@pytest.mark.parametrize("feature_count", [5, 70])
def test_leverage_series_matches_leave_one_out_solve(feature_count):
    rng = np.random.default_rng(feature_count)
    rows = rng.normal(size=(150, 6, feature_count)) * rng.uniform(0.2, 2, (150, 1, 1))
    gram_matrices, scores = rows.mT @ rows, rng.normal(size=(150, feature_count))
    factor = np.linalg.cholesky(information := gram_matrices.sum(axis=0))
    corrected, singular_groups = LeverageCorrection(
        np.linalg.inv(factor).T, factor, factor[:, :0]
    ).correct_scores(scores, gram_matrices)
    assert_allclose(
        corrected,
        (information @ np.linalg.solve(information - gram_matrices, scores[..., None]))[..., 0],
        1e-7,
    )
    assert not len(singular_groups)


def test_leverage_series_terminates_when_rounding_makes_square_negative(monkeypatch):
    rng, iteration_limit = (
        np.random.default_rng(0),
        iter(range(10_000)),
    )  # turns a hang into a failure
    monkeypatch.setattr(
        "fastirl.inference.leverage._multiply_batched",
        lambda *arguments: (next(iteration_limit), _multiply_batched(*arguments))[1],
    )
    for _ in range(50):
        axes, scales = np.linalg.qr(rng.normal(size=(4, 4)))[0], np.array([1, 1, 1, 1e-10])
        nearly_singular = LeverageCorrection(axes / scales, axes * scales, axes[:, :0])
        score = rng.normal(size=(1, 4)) @ nearly_singular.information_factor.T
        assert_allclose(nearly_singular.correct_scores(score, np.zeros((1, 4, 4)))[0], score)
