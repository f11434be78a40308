"""Code paths for large models, forced on small models: checkpointing and threaded sweeps."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_models import assert_allclose, make_high_dimensional_problem, make_random_transitions

import fastirl
from fastirl.mdp import checkpointing, sweep_runner
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver

HORIZON = 11


def build_problem(kind):
    rng = np.random.default_rng(3)
    transitions = rng.dirichlet(np.full(12, 0.3), (HORIZON - 1, 12, 3))
    features, options = rng.normal(size=(12, 3, 3)), {"start": np.eye(12)[:4].mean(axis=0)}
    if kind == "time-varying":
        features = rng.normal(size=(HORIZON, 12, 3, 3))
        options |= {"discount": 0.9, "offset": rng.normal(size=(HORIZON, 12, 3))}
    elif kind == "absorbing":
        options |= {"terminal": [11]}
    else:
        features = np.dstack([features, features[..., :1] + 1])
    transitions = list(transitions) if kind == "time-varying" else transitions[0]
    model = fastirl.Tabular(transitions, features, horizon=HORIZON, **options)
    episodes = model.solve(np.full(len(model.names), 0.3)).simulate(300, seed=0)
    first_steps, end_steps = rng.integers(4, size=300), rng.integers(5, 15, size=300)
    first_steps *= first_steps < episodes.lengths
    states = [
        sequence[start : stop + 1]
        for sequence, start, stop in zip(episodes.states, first_steps, end_steps, strict=True)
    ]
    actions = [
        sequence[start:stop]
        for sequence, start, stop in zip(episodes.actions, first_steps, end_steps, strict=True)
    ]
    return model, fastirl.Demonstrations(
        states, actions, first_step=first_steps, clusters=end_steps + 20 * first_steps
    )


def compute_fit_outputs(kind="absorbing", method="mle"):
    fit = fastirl.fit(*build_problem(kind), method=method)
    covariance = fit.uncertainty.covariance.ravel()
    return np.r_[fit.theta, covariance, fit.log_likelihood, fit.choices()["predicted"]]


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("kind", ["time-varying", "absorbing", "redundant"])
@pytest.mark.parametrize("path", ["checkpoints", "threads", "both"])
def test_checkpointed_and_threaded_sweeps_match_default(path, kind, method, monkeypatch):
    expected = compute_fit_outputs(kind, method)
    if path != "threads":
        monkeypatch.setattr(checkpointing, "MAX_IN_MEMORY_POLICY_SIZE", 0)
        assert len(checkpointing.compute_checkpoint_segments(build_problem(kind)[0].dynamics)) == 4
    if path != "checkpoints":
        monkeypatch.setattr(sweep_runner, "MIN_TRANSITIONS_PER_TASK", 50)
    assert_allclose(compute_fit_outputs(kind, method), expected, 1e-9)


@pytest.fixture
def single_thread_outputs(monkeypatch):
    """The fit outputs with one thread. The test then runs with three threads."""
    monkeypatch.setattr(sweep_runner, "MIN_TRANSITIONS_PER_TASK", 50)
    monkeypatch.setenv("FASTIRL_THREADS", "1")
    expected = compute_fit_outputs()
    monkeypatch.setenv("FASTIRL_THREADS", "3")
    return expected


def test_threaded_sweeps_are_bitwise_reproducible_with_concurrent_callers(single_thread_outputs):
    with ThreadPoolExecutor(3) as executor:
        for result in executor.map(compute_fit_outputs, ["absorbing"] * 3):
            assert np.array_equal(result, single_thread_outputs)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threaded_sweeps_run_in_forked_child(single_thread_outputs):
    compute_fit_outputs()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(compute_fit_outputs).get(60), single_thread_outputs)


def test_invalid_thread_limit_is_rejected(single_thread_outputs, monkeypatch):
    monkeypatch.setenv("FASTIRL_THREADS", "all")
    with pytest.raises(fastirl.InputError, match="FASTIRL_THREADS"):
        compute_fit_outputs()


@pytest.mark.parametrize("state_count", [120, 500, 700], ids=["dense", "sparse", "iterative"])
def test_linear_solver_is_thread_safe(state_count):
    features = np.random.default_rng(0).normal(size=(state_count, 2))
    model = make_high_dimensional_problem(
        features, state_count=state_count, episodes=1, discount=0.9
    )[0]
    linear_solver = InfiniteHorizonSolver(model.dynamics, None).solve_baseline().linear_solver
    right_hand_sides = np.random.default_rng(1).normal(size=(state_count, 8))
    expected = linear_solver.solve(right_hand_sides)
    with ThreadPoolExecutor(4) as executor:
        for actual in executor.map(
            linear_solver.solve, [right_hand_sides] * (3000 if state_count < 200 else 50)
        ):
            assert np.array_equal(actual, expected)


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_errors_at_last_iterate_match_errors_at_estimate(monkeypatch, method):
    model, _, data = make_high_dimensional_problem(np.random.default_rng(0).normal(size=(120, 6)))
    fit = fastirl.fit(model, data, method=method)
    errors = fit.se
    assert fit.estimate.covariance_iterate is not fit.estimate.iterate
    monkeypatch.setattr("fastirl.estimation.estimate.MAX_DISTANCE_FOR_REUSE", 0.0)
    np.testing.assert_allclose(errors, fastirl.fit(model, data, method=method).se, rtol=2e-5)


@pytest.mark.parametrize("options", [{"horizon": 6}, {"discount": 0.9}])
@pytest.mark.parametrize("bandwidth", [70, 41])
def test_contiguous_transition_rows_match_value_iteration(options, bandwidth):
    rng = np.random.default_rng(bandwidth)
    is_in_band = np.abs(np.arange(70)[:, None, None] - np.arange(70)) < bandwidth
    transitions, features = rng.random((70, 3, 70)) ** 4 * is_in_band, rng.normal(size=(70, 3, 2))
    transitions[::7, :, 30] = 0.0
    transitions /= transitions.sum(axis=2, keepdims=True)
    model = fastirl.Tabular(transitions, features, start=np.full(70, 1 / 70), **options)
    theta, values = np.array([0.5, -1.0]), np.zeros(70)
    for _ in range(options.get("horizon", 400)):
        action_values = features @ theta + options.get("discount", 1) * transitions @ values
        values = np.logaddexp.reduce(action_values, axis=1)
    solution = model.solve(theta)
    assert_allclose(np.reshape(solution.values, (-1, 70))[0], values)
    loss = model.build_loss(solution.simulate(50, seed=0, steps=6), "mle")
    evaluation, step = loss.evaluate(theta), np.array([1e-5, 0.0])
    upper, lower = loss.evaluate(theta + step), loss.evaluate(theta - step)
    assert_allclose(evaluation.gradient[0], (upper.value - lower.value) / 2e-5, 1e-6)
    expected_hessian_row = (upper.gradient - lower.gradient) / 2e-5
    assert_allclose(evaluation.hessian[0], expected_hessian_row, 1e-6)
    assert_allclose(
        evaluation.get_curvature_operator("hessian").matvec(step * 1e5), expected_hessian_row, 1e-6
    )


@pytest.mark.parametrize("discount", [1.0, 0.7, 0.0])
def test_zero_reward_closed_form_matches_sweep(discount):
    model = make_high_dimensional_problem(np.eye(120)[:, :2], horizon=5, discount=discount)[0]
    closed_form, sweep_solution = model.solve([0.0, 0.0]), model.solve([1e-14, 0.0])
    assert_allclose(closed_form.values, sweep_solution.values)
    assert_allclose(closed_form.policy, sweep_solution.policy)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("cache_size", [0, 15_000])
def test_errors_are_invariant_to_successor_feature_cache_size(monkeypatch, method, cache_size):
    rng = np.random.default_rng(0)
    transitions, features = make_random_transitions(30, 3, rng), rng.normal(size=(30, 3))
    options = {"horizon": 70, "terminal": [0], "start": np.arange(30) / 435}
    model = fastirl.Tabular(transitions, features, **options)
    data = model.solve([0.3, -0.2, 0.1]).simulate(25, seed=0)
    expected = fastirl.fit(model, data, method=method).se
    monkeypatch.setattr("fastirl.mdp.solver._MAX_CACHED_SUCCESSOR_FEATURES", cache_size)
    monkeypatch.setattr("fastirl.mdp.memory_checks.check_successor_feature_memory", None)
    assert_allclose(fastirl.fit(model, data, method=method).se, expected)


def test_occupancy_is_accurate_after_nearly_improper_policy():
    rng, state_count = np.random.default_rng(0), 700
    transitions = np.zeros((state_count, 2, state_count))
    np.put_along_axis(transitions, rng.integers(1, state_count, (state_count, 2, 4)), 1.0, axis=2)
    transitions[:, 1, 0] = 80.0
    transitions /= transitions.sum(axis=2, keepdims=True)
    model = fastirl.Tabular(transitions, rng.normal(size=(state_count, 2, 1)), terminal=[0])
    solver, initial_occupancy = (
        InfiniteHorizonSolver(model.dynamics, None),
        np.ones((1, state_count)),
    )
    assert solver.linear_system.is_iterative
    for exit_probability in (1e-10, 0.9):
        policy = np.broadcast_to([1 - exit_probability, exit_probability], (1, state_count, 2))
        occupancy = solver.evaluate_policy(policy).compute_occupancy(
            initial_occupancy, np.zeros(policy.shape)
        )
    transposed_transitions = np.einsum("a,sat->ts", [0.1, 0.9], transitions)[1:, 1:]
    expected = np.linalg.solve(
        np.eye(state_count - 1) - transposed_transitions, initial_occupancy[0, 1:]
    )
    np.testing.assert_allclose(occupancy[0, 1:], expected, rtol=1e-11)
