"""Fits on a local Dask cluster bound to loopback, compared with single-process fits."""

import pickle
import socket
from contextlib import contextmanager

import cloudpickle
import numpy as np
import psutil
import pytest
from mixture_models import fit_machines
from pooled_models import make_pooled_and_merged_problems
from saved_fits import FIT_FACTORIES
from small_models import assert_allclose, assert_input_error, make_high_dimensional_problem

import fastirl
from fastirl.api import fitting
from fastirl.datasets import TOWN_THETA, town_tables
from fastirl.losses.executors import connect_scheduler

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Work stealing could move these small shards to one worker and hide the initial assignment.
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with connect_scheduler(cluster.scheduler_address) as client:
        client.wait_for_workers(2)
        yield client


def make_matrix_free_problem():
    models, _, datasets = zip(
        *(make_high_dimensional_problem(np.eye(120), seed=seed) for seed in (0, 1)), strict=True
    )
    return fastirl.Pooled(models), datasets


def make_network_problem():
    links, nodes = town_tables(12)
    network = fastirl.RoadNetwork(links, nodes=nodes, features=list(TOWN_THETA))
    origins, destinations = np.random.default_rng(0).choice(nodes["node"], (2, 600))
    demand = {
        "origin": origins,
        "destination": destinations,
        "trips": 1 * (origins != destinations),
    }
    return network, network.solve(TOWN_THETA).simulate(demand, seed=0)


def make_nested_problem():
    links, nodes = town_tables(12)
    options = {"features": [*TOWN_THETA, "link_size"], "scale": "main_road"}
    return fastirl.RoadNetwork(links, nodes=nodes, **options), make_network_problem()[1]


def make_mixed_family_problem():
    member_fits = [
        FIT_FACTORIES[name]() for name in ("estimated", "network", "quadratic", "sampled")
    ]
    return fastirl.Pooled([fit.model for fit in member_fits]), [
        fit.demonstrations for fit in member_fits
    ]


PROBLEM_FACTORIES = {
    "pooled": lambda: make_pooled_and_merged_problems(clusters=True, discount=0.9)[0],
    "collinear": lambda: make_pooled_and_merged_problems(collinear=True)[0],
    "network": make_network_problem,
    "nested network": make_nested_problem,
    "mixed": make_mixed_family_problem,
}


def assert_same_fit(actual, expected):
    assert_allclose(actual.theta, expected.theta)
    assert_allclose(actual.uncertainty.covariance, expected.uncertainty.covariance)
    assert_allclose(actual.log_likelihood, expected.log_likelihood)


def count_workers_with_data(client):
    """Return the number of workers that store at least one fastirl key."""
    return sum(any("fastirl" in key for key in keys) for keys in client.has_what().values())


@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_distributed_fit_matches_local_fit(name, client):
    problem = PROBLEM_FACTORIES[name]()
    actual, expected = fastirl.fit(*problem, executor=client), fastirl.fit(*problem)
    assert count_workers_with_data(client) == 2
    assert_same_fit(actual, expected)
    assert actual.summary() == expected.summary()


def test_distributed_mixture_search_matches_local_search(client):
    expected = fit_machines()
    actual = fastirl.fit(expected.model, expected.demonstrations, executor=client)
    assert actual.local_optima["starts"].tolist() == expected.local_optima["starts"].tolist()
    np.testing.assert_allclose(actual.theta, expected.theta, atol=1e-7)


def test_matrix_free_pooled_fit_runs_on_workers(client):
    problem = make_matrix_free_problem()
    actual = fastirl.fit(*problem, executor=client)
    assert count_workers_with_data(client) == 2
    assert_allclose(actual.theta, fastirl.fit(*problem).theta)


def test_shards_are_not_replicated_across_workers(client):
    fit = fastirl.fit(*make_network_problem(), executor=client)
    fit.summary()
    assert max(map(len, client.who_has().values())) == 1


@pytest.mark.parametrize("problem_index", [0, 1], ids=["pooled", "merged"])
def test_distributed_bootstrap_matches_local_bootstrap(problem_index, client):
    problem = make_pooled_and_merged_problems(clusters=True)[problem_index]
    options = {"errors": "bootstrap", "draws": 37}
    actual = fastirl.fit(*problem, executor=client, **options)
    with distributed.get_task_stream(client) as stream:
        assert_same_fit(actual, fastirl.fit(*problem, **options))
    assert len({task["worker"] for task in stream.data if "fit_resamples" in task["key"]}) == 2


@pytest.mark.parametrize("name", ["collinear", "network"])
def test_fit_recovers_from_killed_worker(name, client, monkeypatch):
    problem, iterations = PROBLEM_FACTORIES[name](), []
    expected = fastirl.fit(*problem)
    worker_process = psutil.Process(next(iter(client.run(lambda: psutil.Process().pid).values())))

    @contextmanager
    def kill_worker_on_second_iteration(*_):
        yield lambda: iterations.append(worker_process.kill() if len(iterations) == 1 else None)

    monkeypatch.setattr(fitting, "track_progress", kill_worker_on_second_iteration)
    assert_same_fit(fastirl.fit(*problem, executor=client), expected)
    assert len(iterations) > 2 and not worker_process.is_running()


@pytest.mark.parametrize("errors", ["robust", "bootstrap"])
def test_fit_is_usable_after_client_closes(errors, client, tmp_path):
    problem, options = PROBLEM_FACTORIES["collinear"](), {"errors": errors, "draws": 10}
    actual = fastirl.fit(*problem, executor=client, **options)
    unpickled = pickle.loads(pickle.dumps(actual))
    client.close()
    expected = fastirl.fit(*problem, **options)
    actual.save(tmp_path / "a.fit")
    for fit in (actual, unpickled, fastirl.load(tmp_path / "a.fit")):
        assert_same_fit(fit, expected)
    with assert_input_error("closed"):
        fastirl.fit(*problem, executor=client)


def test_loss_evaluation_does_not_serialize_model(client, monkeypatch):
    loss = fastirl.fit(*make_network_problem(), executor=client).estimate.objective.coordinates.loss
    submissions, submit = [], client.submit

    def record_submission(function, *arguments, **options):
        assert all(isinstance(argument, distributed.Future) for argument in arguments)
        submissions.append(
            (len(cloudpickle.dumps(function)), submit(function, *arguments, **options))
        )
        return submissions[-1][1]

    monkeypatch.setattr(client, "submit", record_submission)
    assert np.isfinite(loss.evaluate(np.array([*TOWN_THETA.values()])).hessian).all()
    assert len(submissions) == 4
    assert max(size + len(pickle.dumps(future.result())) for size, future in submissions) < 1000


def test_worker_input_error_propagates_and_invalid_executor_is_rejected(client):
    pool, datasets = make_pooled_and_merged_problems()[0]
    with assert_input_error("model 0", "which the model does not have"):
        fastirl.fit(pool, [datasets[1], datasets[0], datasets[2]], executor=client)
    with assert_input_error("dask.distributed.Client"):
        fastirl.fit(pool, datasets, executor=4)


def test_connect_scheduler_rejects_address_without_scheduler():
    with (
        socket.socket() as reserved_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        reserved_socket.bind(("127.0.0.1", 0))  # bound, but not listening
        address = f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}"
        with assert_input_error("no Dask scheduler", "dask scheduler"), connect_scheduler(address):
            pass
