"""Behavior under the memory and CPU limits of the process and its container."""

import os
import subprocess
import sys

import psutil
import pytest

from fastirl.utils import cgroups, memory, threads

MIB = 2**20
THREAD_COUNT_SCRIPT = """
import threading
import fastirl

nodes = list(range(200))
links = {"link": nodes, "from_node": nodes, "to_node": [*nodes[1:], 0], "minutes": [1] * 200}
demand = {"origin": [0] * 199, "destination": nodes[1:], "trips": [1] * 199}
network = fastirl.RoadNetwork(links, features=["minutes"])
thread_ids = set()
threading.setprofile(lambda *_: thread_ids.add(threading.get_ident()))
network.solve([-1.0]).flows(demand)
print(len(thread_ids))
"""


@pytest.fixture
def cgroup_writer(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, content in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_MOUNT_POINT", tmp_path)
    return write_files


@pytest.mark.parametrize(
    ("line", "root", "limit_file", "usage_file", "prefix", "unlimited"),
    [
        ("0::/job/step", ".", "memory.max", "memory.current", "", "max"),
        (
            "4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            2**63 - 4096,
        ),
    ],
)
def test_available_memory_excludes_page_cache_from_cgroup_usage(
    cgroup_writer, line, root, limit_file, usage_file, prefix, unlimited
):
    statistics = {"shmem": MIB, "active_file": 3 * MIB, "inactive_file": 2 * MIB}
    files = {}
    for group, limit in (("job", 10 * MIB), ("job/step", unlimited)):
        files[f"{root}/{group}/{limit_file}"] = limit
        files[f"{root}/{group}/{usage_file}"] = 7 * MIB
        files[f"{root}/{group}/memory.stat"] = "\n".join(
            f"{prefix}{name} {size}" for name, size in statistics.items()
        )
    cgroup_writer(f"1:cpu:/\n{line}", files)
    assert memory.get_available_bytes() == 8 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_available_memory_respects_the_address_space_limit(monkeypatch):
    limit = psutil.Process().memory_info().vms + 100 * MIB
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    assert memory.get_available_bytes() == pytest.approx(100 * MIB, abs=10 * MIB)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("2:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 50}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 50}, 16),
    ],
)
def test_cpu_quota_limits_threads(cgroup_writer, monkeypatch, membership, files, expected):
    cgroup_writer(membership, files)
    monkeypatch.setattr(threads, "_read_cpu_quota", cgroups.read_cpu_quota)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.delenv("FASTIRL_THREADS", raising=False)
    assert threads.get_thread_count() == expected


@pytest.mark.skipif((os.process_cpu_count() or 1) < 2, reason="requires at least 2 CPUs")
def test_python_cpu_count_limits_threads():
    environment = {name: value for name, value in os.environ.items() if name != "FASTIRL_THREADS"}
    command = [sys.executable, "-c", THREAD_COUNT_SCRIPT]
    assert int(subprocess.check_output(command, env=environment | {"PYTHON_CPU_COUNT": "1"})) == 0
