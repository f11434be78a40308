"""The jobs of the `release` suite, and the worker process that times them.

Two revisions of fastirl run this module, so it uses only the public API that both have. The worker
reads one job name per line, as JSON, runs that job once, and prints the time and the results.
It alternates between two jobs without rebuilding their inputs.
"""

import copy
import gc
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, chdir, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import fastirl
from benchmarks import generators, large_models, scipy_baseline, shapes
from benchmarks.harness import get_data_path
from benchmarks.integrators import build_integrator_problems
from benchmarks.problem import Floats
from benchmarks.rings import sample_ring
from benchmarks.road_problems import load_borlange
from benchmarks.shapes import SHAPES, build_demonstrations, build_model, make_case
from fastirl import datasets


class Estimates(NamedTuple):
    """The results that the two revisions should agree on; empty where a job has none."""

    values: ArrayLike = ()
    standard_errors: ArrayLike = ()


TimedCall = Callable[[], Estimates]
_RESOURCES = ExitStack()


def _fit_with_errors(model: Any, demonstrations: Any, **options: Any) -> Estimates:
    fit = fastirl.fit(model, demonstrations, **options)
    return Estimates(fit.theta, fit.se)


def _prepare_bus_fit() -> TimedCall:
    problem = datasets.bus()
    return lambda: Estimates(fastirl.fit(*problem).theta)


def _prepare_bus_summary() -> TimedCall:
    problem = datasets.bus()

    def summarize_fit() -> Estimates:
        fit = fastirl.fit(*problem)
        str(fit.summary())
        return Estimates(fit.theta, fit.se)

    return summarize_fit


def _prepare_grid(side: int, *, is_minmax: bool = False) -> TimedCall:
    problem = generators.make_grid_problem(side)

    def fit_grid() -> Estimates:
        mdp = problem.mdp
        model = fastirl.Tabular(mdp.transitions, mdp.features, horizon=mdp.horizon)
        demonstrations = fastirl.Demonstrations(problem.states, problem.actions)
        if is_minmax:
            return Estimates(fastirl.fit(model, demonstrations, method="minmax").theta)
        return _fit_with_errors(model, demonstrations)

    return fit_grid


def _prepare_case(case: shapes.TabularCase) -> TimedCall:
    return lambda: _fit_with_errors(build_model(case), build_demonstrations(case))


def _prepare_shape(name: str) -> TimedCall:
    return _prepare_case(SHAPES[name]())


def _prepare_one_hot(state_count: int, **shape: Any) -> TimedCall:
    make_one_hot_case = partial(make_case, make_features=shapes.make_one_hot_features, **shape)
    _prepare_case(make_one_hot_case(min(state_count, 256)))()  # loads the kernels
    return _prepare_case(make_one_hot_case(state_count))


def _prepare_stationary_fit(state_count: int, *, is_baseline: bool) -> TimedCall:
    transitions, features = large_models.make_arrays(state_count)
    states, actions = map(np.array, large_models.simulate_episodes(state_count, None))
    solver = scipy_baseline.BaselineSolver(transitions, None, large_models.DISCOUNT, axis=0)

    def fit_with_scipy() -> Estimates:
        loss = scipy_baseline.build_stationary_likelihood_loss(solver, features, states, actions)
        return Estimates(scipy_baseline.minimize_lbfgs(loss, features.shape[1]))

    def fit_with_fastirl() -> Estimates:
        model = large_models.build_large_model(transitions, features, None)
        return Estimates(fastirl.fit(model, fastirl.Demonstrations(states, actions)).theta)

    return fit_with_scipy if is_baseline else fit_with_fastirl


def _estimate_transitions(state_count: int, **shape: Any) -> tuple[Any, Any]:
    case = make_case(state_count, episode_count=10_000, **shape)
    demonstrations, options = build_demonstrations(case), dict(case.arguments)
    del options["transitions"]
    model = fastirl.Tabular.from_demonstrations(
        demonstrations, **options, states=state_count, unseen="stay"
    )
    return model, demonstrations


def _prepare_estimated_fit(state_count: int, **shape: Any) -> TimedCall:
    return partial(_fit_with_errors, *_estimate_transitions(state_count, **shape))


def _prepare_estimated_counterfactual(state_count: int, **shape: Any) -> TimedCall:
    fit = fastirl.fit(*_estimate_transitions(state_count, **shape))
    _ = fit.se

    def summarize_counterfactual() -> Estimates:
        str(copy.copy(fit).counterfactual(bonus={(..., 0): 0.1}).summary())
        return Estimates()

    return summarize_counterfactual


def _prepare_integrators(state_dimension: int) -> TimedCall:
    _fit_with_errors(*build_integrator_problems(1, 1)[0])  # loads the kernels
    return lambda: _fit_with_errors(*build_integrator_problems(state_dimension, 1)[0])


@contextmanager
def _use_all_cores() -> Generator[None]:
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        yield
    finally:
        os.sched_setaffinity(0, affinity)


def _prepare_threads(thread_count: int, state_count: int = 100_000) -> TimedCall:
    fit_case = _prepare_case(make_case(state_count))

    def fit_with_threads() -> Estimates:
        with _use_all_cores(), patch.dict(os.environ, FASTIRL_THREADS=str(thread_count)):
            return fit_case()

    return fit_with_threads


def _prepare_dask(worker_count: int, state_count: int = 2000) -> TimedCall:
    """With no workers, the fit runs in this process."""
    cases = [
        make_case(
            state_count + index, step_count=400, episode_count=10, make_features=_make_features
        )
        for index in range(16)
    ]
    problem = fastirl.Pooled([*map(build_model, cases)]), [*map(build_demonstrations, cases)]
    if not worker_count:
        return partial(_fit_with_errors, *problem)
    import dask
    from distributed import Client, LocalCluster

    # The workers retain freed memory, as docs/scaling-out.md advises.
    memory_options = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    with (
        _use_all_cores(),
        dask.config.set(memory_options),
        patch.dict(os.environ, FASTIRL_THREADS="1"),
    ):
        cluster = LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            memory_limit=None,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        client = _RESOURCES.enter_context(
            Client(_RESOURCES.enter_context(cluster), set_as_default=False)
        )
    return partial(_fit_with_errors, *problem, executor=client)


def _make_features(state_count: int, _: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return features, and coefficients that all members of a pool share."""
    return rng.normal(size=(state_count, 8)), np.linspace(-0.3, 0.3, 8)


def _fit_baseline_shape() -> fastirl.Fit:
    case = make_case(256)
    return fastirl.fit(build_model(case), build_demonstrations(case))


def _prepare_counterfactual() -> TimedCall:
    fit = _fit_baseline_shape()

    def compute_shares() -> Estimates:
        table = fit.counterfactual(bonus={(..., 0): 0.1}).table("shares")
        return Estimates(table.select_dtypes("float"))

    return compute_shares


def _prepare_pooled(model_count: int = 100) -> TimedCall:
    case = make_case(32, episode_count=10 * model_count)
    models = [build_model(case) for _ in range(model_count)]
    demonstrations = [
        fastirl.Demonstrations(case.states[index::model_count], case.actions[index::model_count])
        for index in range(model_count)
    ]
    return lambda: _fit_with_errors(fastirl.Pooled(models), demonstrations)


def _prepare_linear_quadratic() -> TimedCall:
    rng = np.random.default_rng(0)
    a, b = 0.95 * np.linalg.qr(rng.normal(size=(10, 10))).Q, 0.3 * rng.normal(size=(10, 4))
    costs, start = fastirl.LinearQuadratic.costs(10, 4), (np.zeros(10), 1.0)
    model = fastirl.LinearQuadratic(a, b, costs, horizon=50, noise=0.01, start=start)
    demonstrations = model.solve(rng.uniform(0.3, 3, 14)).simulate(1000, seed=0)
    return partial(_fit_with_errors, model, demonstrations)


def _prepare_continuous() -> TimedCall:
    def step_dynamics(states: Floats, actions: Floats, rng: np.random.Generator) -> Floats:
        return np.tanh(np.roll(states, 1, 1) + 0.6 * actions + rng.normal(0, 0.2, states.shape))

    build_continuous_model = partial(
        fastirl.Continuous,
        step_dynamics,
        lambda states, actions: np.hstack([states, actions**2]),
        state_bounds=([-1, -1], [1, 1]),
        action_bounds=([-1], [1]),
        horizon=10,
        start=[0, 0],
        resolution=17,
    )
    demonstrations = build_continuous_model().solve([0.5, -0.5, -1]).simulate(50, seed=0)
    return lambda: _fit_with_errors(build_continuous_model(), demonstrations)


def _prepare_sampled() -> TimedCall:
    rng = np.random.default_rng(0)
    model = fastirl.Sampled(rng.normal(size=(1000, 100, 20)))
    totals = rng.normal(size=(1000, 2, 20)) + rng.normal(scale=0.1, size=20)
    return partial(_fit_with_errors, model, model.demonstrations(totals))


def _prepare_csv_reading(*, has_text_ids: bool) -> TimedCall:
    rng, row_count = np.random.default_rng(0), 10**6
    episode, step = np.divmod(np.arange(row_count), 50)
    table = pd.DataFrame({"episode": episode, "step": step})
    table["state"], table["action"] = rng.integers([[256], [5]], size=(2, row_count))
    if has_text_ids:
        for column in ("episode", "state", "action"):
            table[column] = f"{column}-" + table[column].astype(str)
    table.to_csv("episodes.csv", index=False)

    def read_table() -> Estimates:
        fastirl.Demonstrations.from_table("episodes.csv")
        return Estimates()

    return read_table


def _prepare_save_and_load() -> TimedCall:
    fit = _fit_baseline_shape()

    def save_and_load() -> Estimates:
        fit.save("model.fit")
        loaded_fit = fastirl.load("model.fit")
        return Estimates(loaded_fit.theta, loaded_fit.se)

    return save_and_load


_SHAPE_NAMES = (
    "discount 0.9999 on a grid, 4,096 states",
    "200 features, 512 states",
    "orthonormal features, 4,096 states",
    "a million episodes of 3 steps, 256 states",
)
JOB_BUILDERS: dict[str, Callable[[], TimedCall]] = {
    "bus, without errors": _prepare_bus_fit,
    "bus": lambda: partial(_fit_with_errors, *datasets.bus()),
    "bus, with the summary": _prepare_bus_summary,
    "grid, 25 states": partial(_prepare_grid, 5),
    "grid, 1,024 states": partial(_prepare_grid, 32),
    "grid, 1,024 states, Min-Max without errors": partial(_prepare_grid, 32, is_minmax=True),
    **{name: partial(_prepare_shape, name) for name in _SHAPE_NAMES},
    **{
        f"{count:,} one-hot features, 10,000 episodes": partial(
            _prepare_one_hot, count, episode_count=10_000
        )
        for count in (1500, 5000)
    },
    "1,024 one-hot features on a grid, 20 episodes": partial(
        _prepare_one_hot,
        1024,
        episode_count=20,
        make_transitions=shapes.make_grid_shape_transitions,
    ),
    "stationary": partial(_prepare_stationary_fit, 60_000, is_baseline=False),
    "relative value iteration": partial(_prepare_stationary_fit, 60_000, is_baseline=True),
    "estimated transitions, ring of 30 states": lambda: partial(_fit_with_errors, *sample_ring(0)),
    "estimated transitions, 256 states": partial(_prepare_estimated_fit, 256),
    "estimated transitions, 2,000 states": partial(_prepare_estimated_fit, 2000),
    "stationary estimated transitions": partial(_prepare_estimated_fit, 2000, discount=0.95),
    "estimated counterfactual": partial(_prepare_estimated_counterfactual, 2000),
    "stationary estimated counterfactual": partial(
        _prepare_estimated_counterfactual, 2000, discount=0.95
    ),
    "Borlänge": lambda: partial(
        _fit_with_errors, *load_borlange(get_data_path("FASTIRL_ROADS") / "borlange")
    ),
    **{
        f"`Continuous`, {count} dimensions": partial(_prepare_integrators, count)
        for count in (4, 6)
    },
    "one thread": partial(_prepare_threads, 1),
    "two threads": partial(_prepare_threads, 2),
    "one process": partial(_prepare_dask, 0),
    "two Dask workers": partial(_prepare_dask, 2),
    "counterfactual shares, 256 states": _prepare_counterfactual,
    "pooled, 100 models": _prepare_pooled,
    "town network": lambda: partial(_fit_with_errors, *datasets.town()),
    "linear-quadratic, 10 states": _prepare_linear_quadratic,
    "`Continuous`, 2 dimensions": _prepare_continuous,
    "sampled, 1,000 starts": _prepare_sampled,
    "`from_table`, a million rows, integer IDs": partial(_prepare_csv_reading, has_text_ids=False),
    "`from_table`, a million rows, text IDs": partial(_prepare_csv_reading, has_text_ids=True),
    "`save` and `load`": _prepare_save_and_load,
}


@lru_cache(maxsize=2)
def _prepare_job(name: str) -> TimedCall:
    """Build a job's inputs, and keep them until two other jobs have been requested."""
    call = JOB_BUILDERS[name]()
    gc.collect()
    return call


def _run_job(name: str) -> list[Any]:
    call = _prepare_job(name)
    start_time = time.perf_counter()
    estimates = call()
    seconds = time.perf_counter() - start_time
    return [seconds, *(np.asarray(part, float).ravel().tolist() for part in estimates)]


def main() -> None:
    """Print the imported package's directory, then serve requests until the input closes.

    The response to a job that fails is its traceback.
    """
    print(json.dumps([str(Path(fastirl.__file__).parent)]), flush=True)
    warnings.simplefilter("ignore", fastirl.FitWarning)
    with TemporaryDirectory() as directory, chdir(directory), _RESOURCES:
        for line in sys.stdin:
            try:
                response: Any = _run_job(json.loads(line))
            except Exception:
                response = traceback.format_exc()
            print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
