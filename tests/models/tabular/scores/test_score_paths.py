"""Code paths for large samples give the same losses and standard errors as the direct path."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from small_models import assert_allclose, make_one_step_episodes, make_one_step_model

import fastirl
from fastirl import Demonstrations, InputError, Tabular
from fastirl.inference import covariance
from fastirl.inference.leverage import LeverageCorrection
from fastirl.models.tabular.scores import scorer
from fastirl.models.tabular.scores.cost_model import ScorePath, ScoreWorkload

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


def build_random_model(feature_count=3, **options):
    rng = np.random.default_rng(0)
    transitions, features = (
        rng.dirichlet(np.ones(8), (8, 3)),
        rng.normal(size=(8, 3, feature_count)),
    )
    return Tabular(transitions, features, **options)


@pytest.mark.parametrize(
    ("dtype", "invalid_state"),
    [("i1", -1), ("i4", -(2**31)), ("i8", 2**32), ("i8", -(2**32)), ("u8", 8)],
)
def test_out_of_range_state_does_not_overflow_into_model(dtype, invalid_state):
    states = np.zeros((30_000, 2), dtype)
    states[20_000, 1] = invalid_state
    data = Demonstrations(states, 0 * states)
    assert data.states[20_000, 1] == invalid_state
    with pytest.raises(InputError, match=f"episode 20000, step 1, the state is {invalid_state},"):
        fastirl.fit(build_random_model(horizon=2), data)


@pytest.mark.parametrize("successor_count", [1, 7, 8, 9, 16, 17, 37])
def test_impossible_transitions_are_counted_and_first_is_reported(successor_count):
    rng = np.random.default_rng(successor_count)
    is_possible = rng.random((40, 2, 40)).argsort(axis=2) < successor_count
    model = Tabular(is_possible / successor_count, rng.normal(size=(40, 1)), discount=0.5)
    state, action, next_state = np.indices(is_possible.shape).reshape(3, -1)
    data = Demonstrations(np.c_[state, next_state], action[:, None])
    message = f"episode {is_possible.argmin()}, step 0,.*steps: {(~is_possible).sum():,} of 3,200"
    with pytest.raises(InputError, match=message):
        fastirl.fit(model, data)


@parametrize_methods
@pytest.mark.parametrize("final_state_count", [0, 1])
@pytest.mark.parametrize("horizon", [None, 4, 6])
def test_equal_length_episodes_match_ragged_episodes(method, horizon, final_state_count):
    model = build_random_model(horizon=horizon, discount=0.9)
    rng = np.random.default_rng(1)
    states, actions = (
        rng.integers(8, size=(50, 3 + final_state_count)),
        rng.integers(3, size=(50, 3)),
    )
    weights = rng.random(50)
    rectangular = Demonstrations(states, actions, weights=weights, first_step=1)
    ragged = Demonstrations(
        [*states, [0]], [*actions, [0]], weights=[*weights, 0], first_step=[1] * 50 + [0]
    )
    actual, expected = (
        model.build_loss(data, method).evaluate(np.ones(3)) for data in (rectangular, ragged)
    )
    assert_allclose([actual.value, *actual.gradient], [expected.value, *expected.gradient])


def prefer_paths(monkeypatch, *paths):
    """Make the scorer select the first applicable one of `paths`, and otherwise the direct path."""
    ranking = [*paths, ScorePath.DIRECT, *ScorePath]
    monkeypatch.setattr(ScoreWorkload, "estimate_cost", lambda _, path: ranking.index(path))


@pytest.mark.parametrize(
    ("horizon", "group_count", "episode_length", "expected"),
    [
        (5, 100, 5, ScorePath.DIRECT),
        (5, 200_000, 5, ScorePath.SERIES),
        (None, 500, 1000, ScorePath.TABLE),
        (None, 10, 100_000, ScorePath.TABLE),
        (10**6, 1000, 10**6, ScorePath.DIRECT),  # either table would exceed the memory limit
    ],
)
def test_cost_estimate_selects_score_path(horizon, group_count, episode_length, expected):
    transitions = np.full((8, 3, 8), 1 / 8)
    dynamics = Tabular(transitions, np.eye(8), horizon=horizon, discount=0.9).dynamics
    workload = ScoreWorkload(dynamics, 8, group_count * episode_length, True, group_count)
    assert workload.select_path(ScorePath.TABLE, ScorePath.SERIES) is expected


def spy_on_leverage_batches(monkeypatch):
    """Return a list that records the group count of each batch with per-group Gram matrices."""
    batch_sizes, correct_scores = [], LeverageCorrection.correct_scores

    def record_batch(self, rows, gram_matrices):
        batch_sizes.append(len(rows))
        return correct_scores(self, rows, gram_matrices)

    monkeypatch.setattr(LeverageCorrection, "correct_scores", record_batch)
    return batch_sizes


@parametrize_methods
def test_large_logit_errors_match_hc3_with_matrices_only_for_high_leverage(monkeypatch, method):
    rng, row_count = np.random.default_rng(0), 70_000
    x = np.c_[rng.normal(size=(row_count, 2)), np.arange(row_count) < 3]
    y = np.append([0, 1, 1], rng.random(row_count - 3) < expit(x[3:, 0])).astype(int)
    batch_sizes = spy_on_leverage_batches(monkeypatch)
    monkeypatch.setattr(covariance._TangentSpace, "is_non_quadratic", lambda *_: False)
    model = make_one_step_model(np.stack([0 * x, x], axis=1))
    fit = fastirl.fit(model, make_one_step_episodes(np.arange(row_count), y), method=method)
    probabilities = expit(x @ fit.theta.to_numpy())
    inverse_information = np.linalg.inv(x.T * (probabilities * (1 - probabilities)) @ x)
    leverage = probabilities * (1 - probabilities) * (x @ inverse_information * x).sum(axis=1)
    influences = x @ inverse_information * ((y - probabilities) / (1 - leverage))[:, None]
    np.testing.assert_allclose(
        fit.se**2, (1 - 1 / row_count) * (influences**2).sum(axis=0), rtol=1e-7
    )
    assert sum(batch_sizes) == (leverage >= 0.25).sum() > 0


@parametrize_methods
@pytest.mark.parametrize("feature_count", [3, 11])
@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("kind", ["weights", "clusters", "blocks", "estimated", "radius"])
def test_series_and_table_paths_match_direct_covariance(
    monkeypatch, method, horizon, feature_count, kind
):
    rng, options = np.random.default_rng(2), {"horizon": horizon, "discount": 0.9, "terminal": [7]}
    model = build_random_model(feature_count, start=np.append(np.ones(7) / 7, 0), **options)
    simulated = model.solve(np.full(feature_count, 0.2)).simulate(900, seed=0, steps=4)
    data_options = {
        "weights": rng.choice([0, 0.5, 1, 3], 900),
        "first_step": rng.integers(2, size=900),
    }
    data_options["clusters"] = rng.integers({"clusters": 200, "blocks": 2}.get(kind, 1), size=900)
    data_options["clusters"] = data_options["clusters"] if data_options["clusters"].any() else None
    data = Demonstrations(simulated.states, simulated.actions, **data_options)
    if kind == "estimated":
        features = rng.normal(size=(8, 3, feature_count))
        model = Tabular.from_demonstrations(data, features, states=8, actions=3, **options)
    fit_options = {"method": method, "radius": 0.1 if kind == "radius" else None}
    prefer_paths(monkeypatch)
    expected, batch_sizes = (
        fastirl.fit(model, data, **fit_options).cov,
        spy_on_leverage_batches(monkeypatch),
    )
    prefer_paths(monkeypatch, ScorePath.SERIES, ScorePath.TABLE)
    monkeypatch.setattr(scorer, "_GROUP_BATCH_SIZE", 100)
    scale = np.abs(expected.to_numpy()).max()
    np.testing.assert_allclose(
        fastirl.fit(model, data, **fit_options).cov, expected, 0, 1e-8 * scale
    )
    assert sum(batch_sizes) < 30


@pytest.mark.parametrize("horizon", [None, 4])
def test_blocked_table_path_matches_direct_errors(monkeypatch, horizon):
    rng = np.random.default_rng(3)
    transitions = rng.dirichlet(np.ones(60), (60, 3))
    features = sparse.random_array((180, 110), density=0.1, rng=rng, format="csr")
    model = Tabular(transitions, features, horizon=horizon, discount=0.9, start=np.ones(60) / 60)
    data = model.solve(np.zeros(110)).simulate(3000, seed=0, steps=4)
    prefer_paths(monkeypatch)
    expected = fastirl.fit(model, data, errors="sandwich").se
    prefer_paths(monkeypatch, ScorePath.TABLE)
    monkeypatch.setattr(scorer, "accumulate_likelihood_scores", None)
    monkeypatch.setattr(covariance, "_MATRIX_FREE_BATCH_ELEMENT_COUNT", 0)
    assert_allclose(fastirl.fit(model, data, errors="sandwich").se, expected)
