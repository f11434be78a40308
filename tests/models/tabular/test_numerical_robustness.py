"""Numerically difficult fits: small samples, high fill-in, outliers and large feature offsets."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse.linalg
from scipy import sparse
from scipy.special import logsumexp
from small_models import assert_allclose

import fastirl

parametrize_methods = pytest.mark.parametrize("method", ["mle", "minmax"])


def build_slippery_grid(side, slip=0.2):
    row, column = np.divmod(np.arange(side**2), side)
    displacements = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    successors = [
        np.clip(row + row_step, 0, side - 1) * side + np.clip(column + column_step, 0, side - 1)
        for row_step, column_step in displacements
    ]
    probabilities = (1 - slip) * np.eye(4) + slip / 4
    return np.einsum("ab,bsx->sax", probabilities, np.eye(side**2)[successors]), np.c_[
        row, column
    ] / (side - 1)


def build_sparse_transitions(state_count, rng):
    probabilities = rng.dirichlet(np.ones(3), 3 * state_count).ravel()
    indices = np.arange(3 * state_count).repeat(3), rng.integers(state_count, size=9 * state_count)
    return sparse.csr_array((probabilities, indices), shape=(3 * state_count, state_count))


@pytest.mark.parametrize(("slip", "options"), [(0.2, {"horizon": 25}), (0, {"discount": 0.9})])
def test_state_indicators_with_few_episodes_report_unbounded(slip, options):
    transitions, coordinates = build_slippery_grid(10, slip)
    reward = -3 * np.linalg.norm(coordinates - 0.7, axis=1, keepdims=True)
    true_model = fastirl.Tabular(transitions, reward, start=np.eye(100)[0], **options)
    data = true_model.solve([1]).simulate(10, seed=2, steps=25)
    model = fastirl.Tabular(transitions, sparse.eye_array(100), **options)
    with pytest.warns(fastirl.FitWarning, match="No finite estimate"):
        fit = fastirl.fit(model, data)
    assert fit.log_likelihood > fastirl.fit(model, data, penalty=1e-6).log_likelihood
    assert len(fit.summary().splitlines()) < 160


@pytest.mark.parametrize("termination", ["one terminal", "absorbing", "sink"])
def test_high_fill_in_graphs_are_solved_without_sparse_lu(termination, monkeypatch):
    rng, state_count = np.random.default_rng(0), 1000
    transitions, reward = (
        build_sparse_transitions(state_count, rng),
        rng.normal(size=(state_count, 3)) / 2 - 1.6,
    )
    options = {"discount": 0.9999, "terminal": [5]}
    if termination == "absorbing":
        options = {"discount": 1, "terminal": list(range(20))}
    if termination == "sink":
        transitions, options = (
            sparse.vstack([np.eye(state_count)[[0] * 3], transitions[3:]]),
            {"discount": 0.95},
        )
    monkeypatch.delattr(scipy.sparse.linalg, "splu")
    values = fastirl.Tabular(transitions, {"r": reward}, **options).solve([1]).values
    expected = logsumexp(
        reward + options["discount"] * (transitions @ values).reshape(-1, 3), axis=1
    )
    expected[options.get("terminal", [])] = 0
    assert_allclose(values, expected, 1e-9)


def test_fit_with_sparse_lu_supports_pickle_and_deepcopy():
    transitions, coordinates = build_slippery_grid(20)
    model = fastirl.Tabular(transitions, coordinates, discount=0.95, start=np.eye(400)[0])
    fit = fastirl.fit(model, model.solve([0.2, 0.1]).simulate(30, seed=0, steps=40))
    for restored in pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit):
        assert_allclose(restored.se, fit.se, 1e-9)


@parametrize_methods
@pytest.mark.parametrize("constant", [1.0, 1e6])
@pytest.mark.parametrize("horizon", [None, 30])
def test_fit_is_invariant_to_feature_offset_with_exogenous_termination(method, constant, horizon):
    rng = np.random.default_rng(0)
    transitions = np.dstack([0.9 * rng.dirichlet(np.ones(5), (6, 2)), np.full((6, 2), 0.1)])
    features, options = rng.normal(size=(6, 2, 2)), {"terminal": [5], "horizon": horizon}
    model = fastirl.Tabular(transitions, features, start=np.eye(6)[0], **options)
    data = model.solve([0.5, -0.5]).simulate(200, seed=0)
    shifted = fastirl.Tabular(transitions, features + np.array([constant, 0]), **options)
    fit, expected = (fastirl.fit(candidate, data, method=method) for candidate in (shifted, model))
    assert_allclose(np.r_[fit.theta, fit.se], np.r_[expected.theta, expected.se], 1e-8)


@pytest.mark.parametrize(("feature_offset", "unreachable_value"), [(1e9, 0), (0, 1e12)])
def test_fit_is_invariant_to_unreachable_state_features(feature_offset, unreachable_value):
    rng = np.random.default_rng(0)
    transitions = np.dstack([rng.dirichlet(np.ones(5), (6, 2)), np.zeros((6, 2))])
    features = rng.normal(size=(6, 2, 2))
    model = fastirl.Tabular(transitions, features, horizon=10, start=np.eye(6)[0])
    data = model.solve([0.5, -0.5]).simulate(200, seed=0)
    features[:5, :, 0], features[5, :, 0] = features[:5, :, 0] + feature_offset, unreachable_value
    fit = fastirl.fit(fastirl.Tabular(transitions, features, horizon=10), data)
    assert_allclose(fit.theta, fastirl.fit(model, data).theta, 1e-6)


def test_robust_errors_are_invariant_to_weights_below_one():
    transitions, coordinates = build_slippery_grid(3)
    model = fastirl.Tabular(transitions, coordinates, horizon=6, start=np.eye(9)[0])
    data = model.solve([1, 0.5]).simulate(200, seed=0)
    downweighted_fit = fastirl.fit(model, data.with_weights(np.full(200, 1 / 200)))
    assert_allclose(downweighted_fit.se, fastirl.fit(model, data).se, 1e-8)


def test_pandas_features_are_matched_by_index():
    transitions, coordinates = build_slippery_grid(3)
    frame = pd.DataFrame(coordinates, columns=["row", "column"])
    expected = fastirl.Tabular(transitions, frame, horizon=3).solve([1, -2]).values
    shuffled = frame.sort_values("column")
    assert_allclose(
        fastirl.Tabular(transitions, shuffled, horizon=3).solve([1, -2]).values, expected, 1e-12
    )
    with pytest.raises(fastirl.InputError, match="order is ambiguous"):
        fastirl.Tabular(transitions, shuffled.set_axis(shuffled.index + 20), horizon=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_arrival": [True]}, "by name"),
        ({"offset": [0, 10], "terminal": [1]}, "has no effect"),
        ({"features": {"textbook": [-1, 10]}, "terminal": [1]}, "on_arrival"),
        ({"states": ["start", "goal"], "terminal": ["gaol"]}, "nearest is 'goal'"),
        ({"transitions": [sparse.eye_array(2)] * 2}, "from_mdptoolbox"),
    ],
)
def test_misleading_arguments_are_rejected(options, message):
    arguments = {"transitions": [[0, 1], [1, 1]], "features": {"x": [1, 0]}, "horizon": 3} | options
    with pytest.raises(fastirl.InputError, match=message):
        fastirl.Tabular(**arguments)


def fit_logit(x, choices):
    features = np.stack([0 * x, x], axis=1)
    model = fastirl.Tabular(np.zeros((len(x), 2), int), features, horizon=1)
    return fastirl.fit(model, fastirl.Demonstrations(np.arange(len(x))[:, None], choices[:, None]))


@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e9])
def test_fit_is_invariant_to_correctly_predicted_outlier(outlier):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    choices = (rng.logistic(size=200) < x @ [1, 0.5]).astype(int)
    fit, expected = (
        fit_logit(np.vstack([x, [outlier, 0]]), np.append(choices, 1)),
        fit_logit(x, choices),
    )
    assert_allclose(fit.theta, expected.theta, 1e-6)
    assert_allclose(fit.se, expected.se, 1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_constant_with_rounding_noise_does_not_affect_other_features(seed):
    rng = np.random.default_rng(seed)
    transitions, x = rng.dirichlet(np.ones(6), (6, 2)), rng.normal(size=(6, 2, 3))
    model = fastirl.Tabular(transitions, x, horizon=8, start=np.eye(6)[0])
    data = model.solve([0.5, -0.4, 0.3]).simulate(200, seed=0)
    noisy = np.dstack([x, (x[..., 0] + 0.1) - x[..., 0]])
    fit = fastirl.fit(fastirl.Tabular(transitions, noisy, horizon=8), data)
    assert_allclose(fit.theta, [*fastirl.fit(model, data).theta, 0], 1e-8)
    assert np.isfinite(fit.se).tolist() == [True, True, True, False]


def test_unequal_clusters_reduce_degrees_of_freedom():
    transitions, coordinates = build_slippery_grid(3)
    model = fastirl.Tabular(transitions, coordinates, horizon=6, start=np.eye(9)[0])
    episodes, sizes = model.solve([1, 0.5]).simulate(50, seed=0), [1, 1, 1, 2, 2, 3, 10, 30]
    data = fastirl.Demonstrations(
        episodes.states, episodes.actions, clusters=np.repeat(range(8), sizes)
    )
    assert fastirl.fit(model, data).uncertainty.degrees_of_freedom == round(50**2 / 1020) - 1


def test_fit_escapes_local_minimum_with_wrong_sign():
    features = {"x": [[-0.6018, 0.09, 1.1677], [-0.6116, -1.5928, 0.0921], [0, 0, 0]]}
    model = fastirl.Tabular(
        [[0, 1, 1], [2, 1, 2], [2, 2, 2]], features, terminal=[2], discount=0.9999
    )
    data = fastirl.Demonstrations(
        [[0], [0], [0], [1]], [[0], [1], [2], [1]], weights=[9, 5, 1, 105]
    )
    loss = model.build_loss(data, "mle")
    grid_minimum = min(loss.evaluate(np.array([theta])).value for theta in np.linspace(-2, 2, 401))
    assert -fastirl.fit(model, data).log_likelihood <= grid_minimum


def test_iterative_solver_matches_direct_solver(monkeypatch):
    rng, state_count = np.random.default_rng(0), 700
    options = {"discount": 0.999, "start": np.full(state_count, 1 / state_count)}
    model = fastirl.Tabular(
        build_sparse_transitions(state_count, rng), rng.normal(size=(state_count, 3, 2)), **options
    )
    data = model.solve([0.5, -0.5]).simulate(100, seed=0, steps=20)
    fit = fastirl.fit(model, data)
    assert fit.estimate.objective.coordinates.loss.mdp_solver.linear_system.is_iterative
    actual = np.r_[fit.theta, fit.se, fit.solution.values]
    monkeypatch.setattr("fastirl.mdp.linear_solvers._MAX_SMALL_SYSTEM_SIZE", state_count)
    direct_fit = fastirl.fit(model, data)
    assert_allclose(
        actual, np.r_[direct_fit.theta, direct_fit.se, direct_fit.solution.values], 1e-9
    )


@pytest.mark.parametrize("errors", ["hessian", "bhhh"])
def test_model_based_errors_treat_small_weights_as_frequencies(errors):
    transitions, coordinates = build_slippery_grid(3)
    model = fastirl.Tabular(transitions, coordinates, horizon=6, start=np.eye(9)[0])
    data = model.solve([1, 0.5]).simulate(200, seed=0)
    downweighted_fit = fastirl.fit(model, data.with_weights(np.full(200, 0.01)), errors=errors)
    assert_allclose(downweighted_fit.se, 10 * fastirl.fit(model, data, errors=errors).se, 1e-7)


@pytest.mark.parametrize("group_count", [1, 2])
@pytest.mark.parametrize("feature_offset", [1e9, 1e11])
def test_large_feature_offset_preserves_estimate_with_identified_constants(
    group_count, feature_offset
):
    rng = np.random.default_rng(0)
    transitions, feature = build_sparse_transitions(60, rng), rng.normal(size=(60, 3))
    constants = {
        f"group {group}": 1.0 * (np.arange(60) % group_count == group)
        for group in range(group_count)
    }

    def build_model(feature_offset, **options):
        return fastirl.Tabular(
            transitions, {"x": feature + feature_offset} | constants, terminal=[0, 1], **options
        )

    data = (
        build_model(0, start=np.eye(60)[9])
        .solve([0.4] + [-1.8] * group_count)
        .simulate(300, seed=0)
    )
    expected, actual = (fastirl.fit(build_model(offset), data) for offset in (0, feature_offset))
    assert_allclose(actual.theta["x"], expected.theta["x"], 1e-4)
    assert_allclose(actual.se["x"], expected.se["x"], 1e-5)


@pytest.mark.parametrize("state_count", [35, 70])
def test_long_transition_rows_match_reference_value_and_hessian(state_count):
    rng = np.random.default_rng(0)
    transitions, rewards = (
        rng.dirichlet(np.ones(state_count), (state_count, 2)),
        rng.normal(size=(state_count, 2)),
    )
    model = fastirl.Tabular(transitions, {"r": rewards}, horizon=2, start=np.eye(state_count)[0])

    def compute_value(theta):
        return logsumexp(theta * rewards[0] + transitions[0] @ logsumexp(theta * rewards, axis=1))

    assert_allclose(model.solve([1]).objective, compute_value(1))
    second_derivative = (
        compute_value(1 + 1e-4) - 2 * compute_value(1) + compute_value(1 - 1e-4)
    ) / 1e-8
    assert_allclose(model.solve([1]).hessian[0, 0], second_derivative, 1e-6)
