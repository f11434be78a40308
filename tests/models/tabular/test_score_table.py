"""The precomputed score table agrees with direct score evaluation."""

import numpy as np
import pytest

import fastirl
from fastirl import Demonstrations
from fastirl.models.tabular.scores.cost_model import ScorePath, ScoreWorkload


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("feature_count", [3, 11])
def test_score_table_covariance_matches_direct_scores(monkeypatch, horizon, feature_count):
    rng = np.random.default_rng(feature_count)
    transitions, features = (
        rng.dirichlet(np.ones(8), (8, 3)),
        rng.normal(size=(8, 3, feature_count)),
    )
    options = {"terminal": [7], "allowed": rng.random((8, 3)) < [1, 1, 0.5], "discount": 0.9}
    model = fastirl.Tabular(transitions, features, horizon=horizon, start=np.eye(8)[0], **options)
    simulated = model.solve(np.zeros(feature_count)).simulate(400, seed=0, steps=3)
    demonstrations = Demonstrations(
        simulated.states,
        simulated.actions,
        weights=rng.random(400) * 3,
        first_step=rng.integers(2, size=400),
        clusters=rng.integers(30, size=400),
    )
    estimators = ("robust", "sandwich", "bhhh")
    monkeypatch.setattr(
        ScoreWorkload, "estimate_cost", lambda _, path: path is not ScorePath.DIRECT
    )
    expected = [
        fastirl.fit(model, demonstrations, errors=estimator).cov for estimator in estimators
    ]
    monkeypatch.setattr(ScoreWorkload, "estimate_cost", lambda _, path: path is not ScorePath.TABLE)
    for estimator, covariance in zip(estimators, expected, strict=True):
        fit = fastirl.fit(model, demonstrations, errors=estimator)
        np.testing.assert_allclose(fit.cov, covariance, rtol=1e-9, atol=1e-14)
        assert "score_table" in vars(fit.estimate.iterate.evaluation.scorer)
