"""Values that are computed and kept on the workers of a Dask cluster, or in this process.

Each value is stored as a factory and its arguments, and tasks mutate nothing that a result depends
on. So Dask can rebuild a lost value on another worker, and this process can rebuild all of them
after the client has closed.
"""

import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from types import ModuleType
from typing import Any
lazy import asyncio

lazy import cloudpickle
lazy import dask.config
lazy import dask.utils
lazy from distributed import Future

from fastirl.utils.exceptions import InputError

type Job = tuple[int, tuple[object, ...]]
"""The index of a value, and the further arguments of the function that is applied to it."""

_TIMEOUT_SETTING, _DEFAULT_TIMEOUT = "distributed.scheduler.no-workers-timeout", "60s"


class Executor:
    """The user's `dask.distributed.Client`, or this process if `client` is None."""

    def __init__(self, client: Any = None) -> None:
        self.client = client

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executor, ()

    @classmethod
    def from_client(cls, executor: Any) -> Executor:
        """Validate the user's `executor`: a synchronous Dask client with workers, or None."""
        if executor is None:
            return cls()
        if not isinstance(executor, _import_distributed().Client) or executor.asynchronous:
            raise InputError(
                f"executor is a {type(executor).__name__}. Give a dask.distributed.Client, and "
                "not an asynchronous one."
            )
        if not cls(executor).list_workers():
            raise InputError(
                "The executor is closed, or has no workers. Start some, and call "
                "client.wait_for_workers(n) before the fit."
            )
        return cls(executor)

    @property
    def is_open(self) -> bool:
        """Whether there is a running client."""
        return self.client is not None and self.client.status == "running"

    def list_workers(self) -> list[str]:
        """Return the addresses of the current workers."""
        return sorted(self.client.nthreads()) if self.is_open else []

    def gather_results(self, futures: Sequence[Future]) -> list[Any]:
        """Return the futures' results. Raise TimeoutError if the cluster stays without workers."""
        return self.client.sync(self._gather_with_timeout, futures)

    async def _gather_with_timeout(self, futures: Sequence[Future]) -> list[Any]:
        timeout = dask.utils.parse_timedelta(dask.config.get(_TIMEOUT_SETTING) or _DEFAULT_TIMEOUT)
        task = asyncio.ensure_future(self.client.gather(futures, asynchronous=True))
        deadline = time.monotonic() + timeout
        try:
            while not (await asyncio.wait([task], timeout=min(timeout / 4, 1)))[0]:
                if await self.client.nthreads(asynchronous=True):
                    deadline = time.monotonic() + timeout
                elif time.monotonic() > deadline:
                    # Not a FitError, which callers catch as a numerical failure at one theta.
                    raise TimeoutError(
                        f"The Dask cluster has had no workers for {timeout:g} seconds. Start "
                        "workers and try again, or close the client and omit `executor` to compute "
                        f"in this process. The Dask setting {_TIMEOUT_SETTING} sets this timeout."
                    )
            return task.result()
        finally:
            task.cancel()


class RemoteValues[V]:
    """The values `factory(*arguments)`, each built on first use, assigned to workers in turn.

    Parameters
    ----------
    executor : Executor
    factory : function
    arguments : iterable of tuples
        The arguments of each value.
    """

    def __init__(
        self, executor: Executor, factory: Callable[..., V], arguments: Iterable[tuple[object, ...]]
    ) -> None:
        self._executor = executor
        self._values = [_LazyValue(factory, *value_arguments) for value_arguments in arguments]
        self._worker_addresses = [*islice(cycle(executor.list_workers()), len(self._values))]
        self._futures = [*map(self._send_value, self._values, self._worker_addresses, strict=False)]

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_futures": []}

    def __len__(self) -> int:
        return len(self._values)

    @property
    def is_remote(self) -> bool:
        """Whether jobs run on workers, and not in this process."""
        futures = self._futures
        return bool(futures) and self._executor.is_open and not futures[0].cancelled()

    def map[T](self, function: Callable[..., T], jobs: Iterable[Job]) -> list[T]:
        """Return `function(value, *arguments)` for each job, in order."""
        if not self.is_remote:
            return list(self.iter_results(function, jobs))
        return self._executor.gather_results(self._submit_jobs(_apply_function, function, jobs))

    def iter_results[T](self, function: Callable[..., T], jobs: Iterable[Job]) -> Iterator[T]:
        """Yield the results of `map` in order, each as soon as it is available."""
        if not self.is_remote:
            return (function(self._values[i].get_value(), *arguments) for i, arguments in jobs)
        futures = self._submit_jobs(_apply_function, function, jobs)
        return (self._executor.gather_results([future])[0] for future in futures)

    def derive_values[T](self, function: Callable[..., T], jobs: Sequence[Job]) -> RemoteValues[T]:
        """Return the results of `map` as values that stay on the workers of their inputs."""
        derived = RemoteValues(Executor(), function, ())
        derived._values = [
            _derive_value(function, arguments, self._values[i]) for i, arguments in jobs
        ]
        if self.is_remote:
            derived._executor = self._executor
            derived._worker_addresses = [self._worker_addresses[i] for i, _ in jobs]
            derived._futures = self._submit_jobs(_derive_value, function, jobs)
        return derived

    def _send_value(self, value: _LazyValue[V], worker_address: str) -> Future:
        # The scheduler keeps a task's arguments, but scattered data are lost with their worker.
        payload = cloudpickle.dumps(value)
        settings = {"distributed.admin.large-graph-warning-threshold": 2 * len(payload) + 10**7}
        with dask.config.set(settings):
            return self._executor.client.submit(
                pickle.loads,
                payload,
                key=_create_task_key("hold"),
                workers=[worker_address],
                allow_other_workers=True,
            )

    def _submit_jobs(
        self, runner: Callable[..., object], function: Callable[..., object], jobs: Iterable[Job]
    ) -> list[Future]:
        name = getattr(function, "__name__", "job").strip("_")
        # Without `workers`, Dask would distribute similar tasks regardless of data locality.
        return [
            self._executor.client.submit(
                partial(runner, function, arguments),
                self._futures[i],
                key=_create_task_key(name),
                workers=[self._worker_addresses[i]],
                allow_other_workers=True,
            )
            for i, arguments in jobs
        ]


class _LazyValue[V]:
    """A value that is pickled as its factory and arguments, since factorizations cannot be."""

    def __init__(self, factory: Callable[..., V], *arguments: object) -> None:
        self._factory, self._arguments = factory, arguments
        self._value: V | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _LazyValue, (self._factory, *self._arguments)

    def get_value(self) -> V:
        if self._value is None:
            self._value = self._factory(*self._arguments)
        return self._value


def _apply_function[T](
    function: Callable[..., T], arguments: tuple[object, ...], value: _LazyValue
) -> T:
    return function(value.get_value(), *arguments)


def _derive_value[T](
    function: Callable[..., T], arguments: tuple[object, ...], value: _LazyValue
) -> _LazyValue[T]:
    return _LazyValue(_apply_function, function, arguments, value)


def _create_task_key(name: str) -> str:
    return f"fastirl_{name}-{uuid.uuid4().hex}"


def get_serialized_size(value: object) -> int:
    """Return the size of the pickled `value` in bytes, without copying its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    payload = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(payload) + sum(memoryview(buffer).nbytes for buffer in buffers)


def partition_by_cost(costs: Sequence[float], count: int) -> list[list[int]]:
    """Return up to `count` lists of indices into `costs`, of similar total cost (greedy LPT).

    Examples
    --------
    >>> partition_by_cost([5, 1, 4, 2], 2)
    [[0, 1], [2, 3]]
    """
    totals = [0.0] * min(count, len(costs))
    partitions: list[list[int]] = [[] for _ in totals]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        cheapest = totals.index(min(totals))
        totals[cheapest] += costs[index]
        partitions[cheapest].append(index)
    return [sorted(indices) for indices in partitions]


@contextmanager
def connect_scheduler(address: str | None) -> Generator[object]:
    """Yield a client of the scheduler at this address; None if there is no address."""
    if address is None:
        yield None
        return
    distributed = _import_distributed()
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address} ({error}). Check the address, or start one "
            "with `dask scheduler --host 127.0.0.1 --dashboard-address 127.0.0.1:8787`."
        ) from None
    with client:
        yield client


def _import_distributed() -> ModuleType:
    try:
        return import_module("distributed")
    except ImportError:
        raise InputError(
            "Distributing a fit over workers needs Dask: pip install 'fastirl[cluster]'."
        ) from None
