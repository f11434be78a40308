"""`Fit.cross_validate` and `hold_out`."""

import numpy as np
from corridor_models import make_corridor_model
from scipy import stats
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl


def select_episodes(data, mask):
    return fastirl.Demonstrations(data.states[mask], data.actions[mask])


def test_cross_validate_matches_leave_one_cluster_out_refits():
    clusters = np.arange(40) % 4
    model = make_corridor_model(horizon=5, start=None)
    data = simulate_corridor_episodes(40, 5, clusters=clusters)
    result = fastirl.fit(model, data, penalty=0.01).cross_validate()
    scores = []
    for cluster in range(4):
        fit = fastirl.fit(model, select_episodes(data, clusters != cluster), penalty=0.01)
        scores.append(fit.score(select_episodes(data, clusters == cluster)))
    assert_allclose(np.sort(result.table["score"]), np.sort(scores), 1e-7)
    assert_allclose([result.score, result.se], [np.mean(scores), stats.sem(scores)], 1e-7)
    assert "4 folds of clusters" in result.summary()
    with assert_input_error("only 4 clusters for 5 folds"):
        fastirl.fit(model, data).cross_validate(5)


def test_cross_validate_does_not_leak_test_fold_into_coefficients():
    # Only the last episode is informative about the second coefficient.
    features = [[[0, 0], [1, 0]], [[0, 0], [0, 1]]]
    model = fastirl.Tabular([[0, 0], [1, 1]], features, horizon=3)
    data = fastirl.Demonstrations([[0] * 3, [0] * 3, [1] * 3], [[0, 1, 1]] * 3)
    scores = fastirl.fit(model, data).cross_validate().table["score"]
    assert_allclose(scores.min(), np.log(0.5))


def test_cross_validate_does_not_leak_test_fold_into_transitions():
    def estimate_and_fit(data):
        features = make_corridor_arrays()[1]
        return fastirl.fit(fastirl.Tabular.from_demonstrations(data, features, discount=0.9), data)

    clusters = np.arange(60) % 2
    data = simulate_corridor_episodes(60, 8, clusters=clusters)
    result = estimate_and_fit(data).cross_validate()
    folds = [select_episodes(data, clusters == cluster) for cluster in (0, 1)]
    scores = [estimate_and_fit(train).score(test) for train, test in (folds, folds[::-1])]
    assert_allclose(np.sort(result.table["score"]), np.sort(scores), 1e-7)


def test_splits_treat_frequency_weights_as_repeated_episodes():
    data = make_one_step_episodes([0, 0], [0, 1], weights=[250, 750])
    train, test = fastirl.hold_out(data, 0.2, seed=1)
    assert_allclose(train.weights + test.weights, data.weights)
    assert_allclose(test.episodes, 200)
    assert 30 < test.weights[0] < 70
    result = fastirl.fit(make_one_step_model([[[0], [1]]]), data).cross_validate()
    assert_allclose(result.table["decisions"], [200] * 5)
    assert -0.01 < result.score + stats.entropy([0.25, 0.75]) < 0


def test_hold_out_does_not_split_clusters():
    clusters = np.arange(30) % 10
    train, test = fastirl.hold_out(simulate_corridor_episodes(30, 2, clusters=clusters), 0.3)
    train_clusters, test_clusters = (set(clusters[split.weights > 0]) for split in (train, test))
    assert (len(train_clusters), len(test_clusters)) == (7, 3)
    assert train_clusters.isdisjoint(test_clusters)
    with assert_input_error("two or more episodes"):
        fastirl.hold_out(simulate_corridor_episodes(1, 9))
