"""A Dask cluster that loses its workers, and the listening addresses in the manual."""

import ast
import re
from contextlib import contextmanager

import psutil
import pytest
from locations import ROOT_DIRECTORY
from numpy.testing import assert_allclose
from pooled_models import make_pooled_and_merged_problems

import fastirl
from fastirl.api import fitting

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
MANUAL = (ROOT_DIRECTORY / "docs/scaling-out.md").read_text(encoding="utf-8")
TIMEOUT_SETTING = "distributed.scheduler.no-workers-timeout"


@pytest.fixture
def client():
    """A client whose scheduler has the default `no-workers-timeout` (disabled)."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 1, "silence_logs": 50}
    with distributed.Client(**addresses, **options, set_as_default=False) as client:
        yield client


def stop_workers(client):
    client.cluster.scale(0)
    client.cluster.sync(client.cluster._correct_state)


def test_fit_times_out_without_workers(client, monkeypatch):
    problem = make_pooled_and_merged_problems()[0]

    @contextmanager
    def stop_workers_on_iteration(*_):
        yield lambda: stop_workers(client)

    with monkeypatch.context() as patch, dask.config.set({TIMEOUT_SETTING: "0.3s"}):
        patch.setattr(fitting, "track_progress", stop_workers_on_iteration)
        with pytest.raises(TimeoutError, match=r"no workers for 0\.3 seconds"):
            fastirl.fit(*problem, executor=client)
    client.cluster.scale(1)
    client.wait_for_workers(1)
    assert_allclose(fastirl.fit(*problem, executor=client).theta, fastirl.fit(*problem).theta)


def test_standard_errors_time_out_only_without_workers(client):
    problem = make_pooled_and_merged_problems()[0]
    with dask.config.set({TIMEOUT_SETTING: "1ms"}):
        fit = fastirl.fit(*problem, executor=client)
        stop_workers(client)
        with pytest.raises(TimeoutError, match="close the client"):
            _ = fit.se
    client.close()
    assert_allclose(fit.se, fastirl.fit(*problem).se)


def test_manual_cluster_listens_only_on_loopback():
    call = ast.parse(re.search(r"with (Client\(.*\)) as", MANUAL)[1], mode="eval").body
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    assert options["dashboard_address"].startswith("127.0.0.1:")
    options |= {"n_workers": 1, "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with distributed.Client(**options):
        processes = psutil.Process(), *psutil.Process().children(recursive=True)
        sockets = [socket for process in processes for socket in process.net_connections()]
    hosts = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


def test_manual_commands_bind_dashboards_to_loopback():
    commands = re.findall(r"^\$ dask (?:scheduler|worker) .*", MANUAL, re.MULTILINE)
    assert len(commands) == 2
    assert all("--host" in line and "--dashboard-address 127.0.0.1:" in line for line in commands)
