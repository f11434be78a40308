"""The mixture likelihood against direct computation, and its scores against refitted weights."""

import numpy as np
import pytest
from mixture_models import make_machine_model, simulate_machines
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import fastirl
from fastirl import Demonstrations, Mixture, Pooled, PooledDemonstrations, Tabular
from fastirl.data.grouping import group_by_cluster
from fastirl.estimation.problem import Problem

THETA = np.array([-1.2, -3.0, -0.4, 0.3])
SAMPLE = simulate_machines(24, steps=30)


def rebuild_sample(**options):
    return Demonstrations(SAMPLE.states, SAMPLE.actions, **options)


def compute_type_log_likelihoods():
    """Return the log-likelihood of each episode of `SAMPLE` as each type, (2, n)."""
    policies = [make_machine_model().solve([cost, THETA[2]]).policy for cost in THETA[:2]]
    return np.log(np.array(policies)[:, SAMPLE.states[:, :-1], SAMPLE.actions]).sum(axis=2)


def evaluate(data):
    return Mixture(make_machine_model(), 2, vary="replace").build_loss(data, "mle").evaluate(THETA)


LOG_SHARES = np.array([[0.0], [THETA[3]]]) - np.logaddexp(0, THETA[3])


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_weights_count_people_without_clusters(weight_type):
    data = rebuild_sample(weights=np.arange(24) % 3, weight_type=weight_type)
    expected = data.weights @ logsumexp(LOG_SHARES + compute_type_log_likelihoods(), axis=0)
    assert_allclose(-evaluate(data).value, expected)


def test_cluster_shares_one_type_and_frequencies_repeat_its_episodes():
    repeats = np.arange(24) % 3 + 1
    by_person = (compute_type_log_likelihoods() * repeats).reshape(2, 4, 6).sum(axis=1)
    data = rebuild_sample(weights=repeats, clusters=np.arange(24) % 6)
    assert_allclose(-evaluate(data).value, logsumexp(LOG_SHARES + by_person, axis=0).sum())


def test_resampled_cluster_counts_as_several_people():
    clusters, counts = np.arange(24) % 6, np.array([0, 1, 3, 2, 0, 1])
    by_person = compute_type_log_likelihoods().reshape(2, 4, 6).sum(axis=1)
    problem = Problem(make_machine_model(), rebuild_sample(clusters=clusters), "mle")
    resample = problem.with_weights(counts[clusters] * 1.0).demonstrations
    assert_allclose(-evaluate(resample).value, counts @ logsumexp(LOG_SHARES + by_person, axis=0))


def test_episode_log_likelihoods_condition_on_earlier_episodes_of_person():
    data = rebuild_sample(clusters=np.arange(24) // 2)
    fit = fastirl.fit(
        Mixture(make_machine_model(), 2, vary="replace"),
        data,
        fixed=dict(zip(["replace[0]", "replace[1]", "wear"], THETA, strict=False)),
    )
    log_shares = np.log(fit.type_shares.to_numpy())[:, None]
    values = fit.episode_log_likelihoods
    assert_allclose(
        values[::2], logsumexp(log_shares + compute_type_log_likelihoods(), axis=0)[::2]
    )
    assert_allclose(values.sum(), fit.log_likelihood)


def build_estimated_model(data):
    features = {"replace": "action == 1", "wear": "state * (action == 0)"}
    return Tabular.from_demonstrations(data, features, discount=0.9)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_score_is_derivative_in_weight_with_reestimated_transitions(is_pooled):
    data, model = SAMPLE, build_estimated_model(SAMPLE)
    if is_pooled:
        other = simulate_machines(20, seed=1, steps=30)
        data, model = (
            PooledDemonstrations([data, other]),
            Pooled([model, build_estimated_model(other)]),
        )
    problem = Problem(Mixture(model, 2, vary="replace"), data, "mle")
    evaluation, groups = problem.build_loss().evaluate(THETA), group_by_cluster(data).groups
    scores = evaluation.compute_scores(groups, with_information=False)[0]
    fixed_scores = evaluation.fix_first_stage().compute_scores(groups, with_information=False)[0]
    for index in (0, len(data) - 1):
        step = 1e-5 * (np.arange(len(data)) == index)
        upper, lower = (
            problem.with_weights(1 + sign * step).build_loss().evaluate(THETA).gradient
            for sign in (1, -1)
        )
        assert_allclose(scores[index], (lower - upper) / 2e-5, rtol=1e-5, atol=1e-6)
        assert np.abs(scores[index] - fixed_scores[index]).max() > 0.01


def test_variance_from_other_sample_matches_refitted_weights():
    other = simulate_machines(20, seed=1, steps=30)
    # One transition in each episode makes the episodes the independent errors.
    steps = Demonstrations(
        np.column_stack([other.states[:, :-1].ravel(), other.states[:, 1:].ravel()]),
        other.actions.reshape(-1, 1),
    )
    rows, counts = np.unique(np.hstack([steps.states, steps.actions]), axis=0, return_counts=True)

    def evaluate_with_counts(weights):
        sample = Demonstrations(rows[:, :2], rows[:, 2:], weights=weights, weight_type="frequency")
        mixture = Mixture(build_estimated_model(sample), 2, vary="replace")
        return mixture.build_loss(SAMPLE, "mle").evaluate(THETA)

    evaluation = evaluate_with_counts(counts)
    changes = [evaluate_with_counts(counts + step).gradient for step in 1e-6 * np.eye(len(counts))]
    influences = (np.array(changes) - evaluation.gradient) / 1e-6
    expected = (influences.T * counts) @ influences
    assert_allclose(evaluation.compute_first_stage_variance(), expected, rtol=1e-3, atol=1e-5)
