"""Threads for kernels that release the GIL.

Callers partition work by its size alone and sum in order, so results do not depend on the thread
count.
"""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

from fastirl.utils import cgroups
from fastirl.utils.exceptions import InputError

# Reading the quota takes longer than one step of a sweep.
_read_cpu_quota = cache(cgroups.read_cpu_quota)


def get_thread_count() -> int:
    """Return `FASTIRL_THREADS` if it is set, else the number of cores that this process may use."""
    limit = os.environ.get("FASTIRL_THREADS", "").strip()
    if not limit:
        cpu_count = math.ceil(min(os.process_cpu_count() or 1, _read_cpu_quota()))
        return min(get_worker_thread_count() or cpu_count, cpu_count)
    if not limit.isdecimal() or not int(limit):
        raise InputError(f"FASTIRL_THREADS is {limit!r}. Set it to a positive integer.")
    return int(limit)


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> list[Result]:
    """Return each task's result, in order. The caller runs tasks too, so calls can nest."""
    pending, results = deque(enumerate(tasks)), {}
    worker_count = get_thread_count() - 1 if len(pending) > 1 else 0

    def run_tasks() -> None:
        try:
            while entry := _pop_task(pending):
                index, task = entry
                results[index] = function(task)
        finally:
            pending.clear()

    futures = [
        _get_thread_pool(os.getpid(), worker_count).submit(run_tasks)
        for _ in range(min(worker_count, len(pending) - 1))
    ]
    run_tasks()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(results))]


def _pop_task[Task](pending: deque[Task]) -> Task | None:
    try:
        return pending.popleft()
    except IndexError:
        return None


@lru_cache(1)
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a cached pool, since threads are slow to start. A forked process needs a new one."""
    return ThreadPoolExecutor(thread_count, "fastirl")


def get_worker_thread_count() -> int | None:
    """Return the thread count of the current Dask worker, or None outside a Dask task."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed.get_worker().state.nthreads if distributed else None
    except ValueError:
        return None
