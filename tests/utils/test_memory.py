"""Memory checks raise before allocation, and their estimates are close to the measured peak."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from small_models import assert_input_error

import fastirl
from fastirl.utils import memory

MIB = 2**20


@pytest.fixture
def memory_limit(monkeypatch):
    """A function that sets the mocked available memory, in bytes."""
    return lambda byte_count: monkeypatch.setattr(memory, "get_available_bytes", lambda: byte_count)


def measure_peak_bytes(operation):
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def make_ring_model(state_count, action_count=2, feature_count=2, **options):
    successors = (np.arange(state_count)[:, None] + np.arange(action_count)) % state_count
    features = np.random.default_rng(0).normal(size=(state_count, feature_count))
    return fastirl.Tabular(
        successors, features, start=np.full(state_count, 1 / state_count), **options
    )


def test_memory_check_reports_required_and_available_bytes_before_allocating(memory_limit):
    large_model, small_model = (
        make_ring_model(10_000, horizon=100_000),
        make_ring_model(10, horizon=100),
    )
    data = fastirl.Demonstrations([[0, 1]], [[1, 0]])
    transitions = sparse.csr_array(np.full((1000, 1000), 1e-3))
    broadcast_features = np.broadcast_to(1.0, (10_000, 10_000, 1, 8))
    memory_limit(256 * MIB)
    for subject, operation in {
        "Fitting this model": lambda: fastirl.fit(large_model, data),
        "Solving this model": lambda: large_model.solve([1, 1]).policy,
        "Simulating": lambda: small_model.solve([1, 1]).simulate(10**6, seed=0),
        "transitions": lambda: fastirl.Tabular([transitions] * 999, np.eye(1000, 1), horizon=1000),
        "features": lambda: fastirl.Tabular(
            np.zeros((10_000, 1), int), broadcast_features, horizon=10_000
        ),
        "many coefficients": lambda: fastirl.fit(
            make_ring_model(2, feature_count=10_000, horizon=2), data
        ),
    }.items():
        small_model.solve([1, 1]).simulate(1, seed=0)  # warm-up: loading kernels allocates

        def assert_rejected(subject=subject, operation=operation):
            with assert_input_error(subject, r"needs about [\d.,]+ [MG]iB", "256.0 MiB is free"):
                operation()

        assert measure_peak_bytes(assert_rejected) < 32 * MIB, subject


def test_memory_check_accepts_sparse_one_hot_features(memory_limit):
    successors = np.random.default_rng(0).integers(20_000, size=(20_000, 3))
    model = fastirl.Tabular(successors, sparse.eye_array(20_000), horizon=3)
    states = np.arange(20_000)
    data = fastirl.Demonstrations(np.c_[states, successors[:, 0]], np.zeros((20_000, 1), int))
    memory_limit(256 * MIB)
    assert fastirl.fit(model, data, penalty=0.1).status == "converged"


def test_covariance_memory_error_suggests_hessian_estimator(memory_limit):
    model = make_ring_model(1000, feature_count=40, horizon=400)
    data = model.solve(np.zeros(40)).simulate(20, seed=0)
    memory_limit(100 * MIB)
    with assert_input_error("Computing errors", "errors='hessian'"):
        fastirl.fit(model, data).summary()
    assert np.isfinite(fastirl.fit(model, data, errors="hessian").se).all()


@pytest.mark.parametrize(("action_count", "horizon"), [(2, 600), (12, 200)])
def test_memory_estimate_is_between_two_thirds_and_twice_the_peak(
    memory_limit, monkeypatch, action_count, horizon
):
    model, theta = make_ring_model(2000, action_count, horizon=horizon), [0.1, -0.1]
    solution = model.solve(theta)
    data = solution.simulate(20, seed=0)
    fastirl.fit(model, data)
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)

    def solve_model():
        new_solution = model.solve(theta)
        return new_solution.policy, new_solution.occupancy

    for operation in (
        solve_model,
        lambda: fastirl.fit(model, data),
        lambda: solution.simulate(3000, seed=0),
    ):
        memory_limit(np.inf)
        peak_bytes = measure_peak_bytes(operation)
        memory_limit(2 * peak_bytes)
        operation()
        memory_limit(peak_bytes * 2 / 3)
        with assert_input_error("needs about"):
            operation()


def test_check_memory_rejects_one_exbibyte():
    with assert_input_error("This needs about 1,048,576.0 TiB", "Do less"):
        memory.check_memory(2**60, "This", "Do less.")
