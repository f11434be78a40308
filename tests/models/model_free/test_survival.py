import numpy as np
from model_free_models import compute_features, simulate_chain
from numpy.testing import assert_allclose

from fastirl import Demonstrations, ModelFree
from fastirl.models.model_free import first_stage
from fastirl.models.model_free.bellman import ProjectedSystem
from fastirl.models.model_free.correction import Correction


def fit_iterate(model, data, monkeypatch):
    iterates = []

    def record_iterate(_, iterate):
        iterates.append(iterate)
        return Correction.from_uncorrected(iterate.theta)

    monkeypatch.setattr(first_stage, "correct_estimate", record_iterate)
    model.fit_basis(data)
    return iterates[0]


def test_transition_scores_include_the_model_of_survival(monkeypatch):
    iterate = fit_iterate(*simulate_chain(3000, hazard=0.4)[:2], monkeypatch)
    system, sample = iterate.system, iterate.system.sample
    has_terminated = ~sample.survival.outcomes.has_survived
    changes = np.zeros(len(sample.weights))
    changes[sample.action_slices[1]] = has_terminated[sample.action_slices[1]]

    def compute_offset_gradient(step):
        weighted = sample.with_weights(sample.weights * (1 + step * changes))
        other = ProjectedSystem(weighted, system.basis, system.prior).iterate(iterate.log_policy)
        values = np.tensordot(np.append(iterate.theta, 1.0), other.regressors, 1)
        policy, count = iterate.policy, len(changes)
        deviations = iterate.regressors[:-1] - (iterate.regressors[:-1] * policy).sum(1)[:, None]
        return -(deviations * policy * values)[:, :, :count].sum(axis=(1, 2))

    expected = (compute_offset_gradient(1e-3) - compute_offset_gradient(-1e-3)) / 2e-3
    assert_allclose(iterate.compute_transition_scores(iterate.theta) @ changes, expected, rtol=0.05)


def test_survival_has_the_probabilities_of_each_action(monkeypatch):
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(4000, 2, 2)), rng.integers(2, size=(4000, 1))
    expected = 1 / (1 + np.exp(-2.5 + np.where(actions[:, 0], 0.8, -0.4) * states[:, 0, 1]))
    data = Demonstrations(states, actions, terminated=rng.random(4000) > expected)
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9)
    sample = fit_iterate(model, data, monkeypatch).system.sample
    assert np.abs(sample.survival.probabilities - expected[sample.decision_indices]).mean() < 0.015


def test_deterministic_terminations_are_not_modeled():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1000, 2, 2))
    data = Demonstrations(states, rng.integers(2, size=(1000, 1)), terminated=states[:, 0, 0] > 1)
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9).fit_basis(data)
    assert not model._first_stage.values.survival_terms
