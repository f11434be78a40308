"""The specification test subsamples data sets above its decision limit."""

import numpy as np

import fastirl
from fastirl.inference import specification_test


def test_specification_test_is_calibrated_on_subsample(monkeypatch):
    monkeypatch.setattr(specification_test, "_MAX_DECISION_COUNT", 5000)
    rng = np.random.default_rng(0)
    transitions, features = rng.dirichlet(np.ones(6), (6, 2)), rng.normal(size=(6, 2, 3))
    full_model, restricted_model = (
        fastirl.Tabular(transitions, feature_subset, horizon=5, start=np.full(6, 1 / 6))
        for feature_subset in (features, features[..., :2])
    )
    samples = [full_model.solve([0.5, -0.5, 0.5]).simulate(10_000, seed=seed) for seed in range(40)]
    statistics = np.array(
        [
            fastirl.fit(full_model, demonstrations).specification.statistic
            for demonstrations in samples
        ]
    )
    assert abs(statistics.mean()) < 0.5 and 0.7 < statistics.std() < 1.3
    misspecified = fastirl.fit(restricted_model, samples[0]).specification
    assert misspecified.p_value < 0.001 and "on a sample of 5,000 decisions" in str(misspecified)
