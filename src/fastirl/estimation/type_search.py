"""The search for the best of a mixture's local optima.

Newton's method runs from each start, in rounds of fixed sizes, so the result does not depend on the
number of threads or workers. A run stops early once it joins the path of an earlier round's run.
With a continuous trait, the starts run on binned traits, and only their optima on the exact ones.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from fastirl.base.coarsening import Coarsening
from fastirl.base.latent_types import LatentTypes
from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.estimation.coordinates import build_objective, to_solver_coordinates
from fastirl.estimation.identification import Status
from fastirl.estimation.problem import Problem
from fastirl.estimation.type_paths import VisitedPoints, sample_posteriors
from fastirl.estimation.type_starts import StartGenerator
from fastirl.losses.executors import Executor, RemoteValues
from fastirl.optimize.feasibility import find_feasible_start
from fastirl.optimize.newton import OptimizeResult, Termination, minimize
from fastirl.optimize.objective import Iterate
from fastirl.optimize.step_solvers import DenseStepSolver
from fastirl.utils import threads
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import FitError, InputError

VALUE_TOLERANCE = 1e-3
"""In nats. Optima that differ by less are the same."""
# The number of starts that precede each round.
_ROUND_OFFSETS = (0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
# With faster iterations than this, threads would mostly wait for the interpreter.
_MIN_THREADED_SECONDS = 0.005


@dataclass(frozen=True)
class LocalOptimum:
    """Where some of a search's runs ended."""

    theta: Floats
    loss: float
    """The negative log-likelihood, in nats."""
    status: Status
    start_count: int


class _Optimum(NamedTuple):
    theta: Floats
    objective_values: tuple[float, ...]
    loss: float
    status: Status
    shares: Floats

    @property
    def value(self) -> float:
        return self.objective_values[-1]


class _Run(NamedTuple):
    """The points of a run, as `VisitedPoints.extend` takes them, and its end."""

    values: Floats
    posteriors: Floats
    end: _Optimum | int | None
    """A new optimum, the index of the known one that it leads to, or None if it failed."""


class _LinkFoundError(Exception):
    """Ends a run that has joined an earlier one. The argument is the index of their optimum."""


def search_types(
    problem: Problem, fit_theta: Callable[[Problem], Floats], on_step: Callable[[], object]
) -> tuple[tuple[LocalOptimum, ...], tuple[float, ...]]:
    """Return the optima of a mixture, best first, and the objective along the best run.

    `fit_theta` returns the estimate of a problem with fewer types.
    """
    runners, generator = _RunnerPool(problem), StartGenerator(problem, fit_theta)
    count, seed = problem.start_options.count, problem.start_options.seed
    count = generator.default_count if count is None else count
    starts = [(theta, 1) for theta in generator.generate_starts(count, np.random.default_rng(seed))]
    models = problem.model.require_capability(LatentTypes).pool.models
    visited = VisitedPoints.from_people(generator.people, len(models))
    coarsening = models[0].get_capability(Coarsening)
    if coarsening and (data := coarsening.coarsen_episodes(problem.demonstrations)) is not None:
        coarse_runners = _RunnerPool(replace(problem, demonstrations=data))
        ranked = _find_optima(coarse_runners, starts, visited, on_step)
        starts = [(optimum.theta, count) for optimum, count in ranked] or starts
    ranked = _find_optima(runners, starts, visited, on_step)
    if has_arbitrary_order(problem):
        # If the last type gains nothing, every split that fits as well is arbitrary.
        collapsed = runners.local_runner.evaluate_theta(generator.build_collapsed_theta())
        if not ranked or ranked[0][0].value > collapsed.value - VALUE_TOLERANCE:
            is_tied = [run.value < collapsed.value + VALUE_TOLERANCE for run, _ in ranked]
            tied_count = sum(count for _, count in ranked[: sum(is_tied)])
            ranked = [(collapsed, tied_count), *ranked[sum(is_tied) :]]
    if not ranked:
        raise FitError(
            f"None of the {count} starts converged. Use fewer types, let fewer coefficients vary, "
            "or set a small `penalty`."
        )
    optima = [
        LocalOptimum(order_by_share(problem, run.theta, run.shares), run.loss, run.status, count)
        for run, count in ranked
    ]
    return tuple(optima), ranked[0][0].objective_values


def _find_optima(
    runners: _RunnerPool,
    starts: list[tuple[Floats, int]],
    visited: VisitedPoints,
    on_step: Callable[[], object],
) -> list[tuple[_Optimum, int]]:
    """Return the distinct optima, best first, each with the total count of its `starts`."""
    optima: list[_Optimum] = []
    counts = Counter[int]()
    for first, stop in pairwise([*_ROUND_OFFSETS, None]):
        runs = runners.run_starts([theta for theta, _ in starts[first:stop]], visited)
        for (values, posteriors, end), (_, count) in zip(runs, starts[first:stop], strict=True):
            on_step()
            if isinstance(end, _Optimum):
                gaps = [abs(end.value - optimum.value) for optimum in optima]
                if min(gaps, default=np.inf) > VALUE_TOLERANCE:
                    optima, gaps = [*optima, end], [*gaps, 0.0]
                end = int(np.argmin(gaps))
            if end is not None:
                counts[end] += count
                if len(values) and stop is not None:
                    visited = visited.extend(values, posteriors, end)
    pairs = [(optimum, counts[index]) for index, optimum in enumerate(optima)]
    return sorted(pairs, key=lambda pair: pair[0].value)


def has_arbitrary_order(problem: Problem) -> bool:
    """Return whether the types of a mixture can be reordered without changing the problem."""
    types, constraints = problem.model.get_capability(LatentTypes), problem.constraints
    if types is None or not types.is_exchangeable or constraints.equations is not None:
        return False
    columns, names = types.pool.columns, types.pool.names
    if problem.depends_on_norm and len(columns) > 2:  # the logits are relative to the first type
        return False
    fixed = [constraints.fixed.get(name, np.inf) for name in names]
    settings = np.column_stack([problem.limits[: len(names)], fixed])
    has_free_shares = np.isinf(settings[types.share_columns]).all()
    return bool(has_free_shares and (settings[np.array(columns)] == settings[columns[0]]).all())


def order_by_share(problem: Problem, theta: Floats, shares: Floats) -> Floats:
    """Return `theta` with any arbitrary order of the types replaced by that of their `shares`."""
    return reorder_types(problem, theta, np.argsort(shares.round(9), kind="stable"))


def reorder_types(problem: Problem, theta: Floats, order: Ints) -> Floats:
    """Return `theta` with the types in this order, if that is arbitrary."""
    if (np.diff(order) > 0).all() or not has_arbitrary_order(problem):
        return theta
    reordered = problem.model.require_capability(LatentTypes).reorder_types(theta, order)
    return np.append(reordered, theta[len(reordered) :])


class _RunnerPool:
    """Runs starts on Dask workers or in threads, each of which has its own loss."""

    def __init__(self, problem: Problem) -> None:
        executor, problem = problem.executor, replace(problem, executor=Executor())
        self._problem, self._idle_runners = problem, SimpleQueue[_Runner]()
        self.local_runner, self._iteration_seconds = _Runner(problem), 0.0
        self._idle_runners.put(self.local_runner)
        self._remote = RemoteValues(executor, _Runner, [(problem,)] * len(executor.list_workers()))

    def run_starts(self, starts: list[Floats], visited: VisitedPoints) -> list[_Run]:
        """Return the run from each start."""
        if worker_count := len(self._remote):
            jobs = [(index % worker_count, (start, visited)) for index, start in enumerate(starts)]
            return self._remote.map(_Runner.run_start, jobs)
        if self._iteration_seconds >= _MIN_THREADED_SECONDS:
            return threads.map_in_threads(lambda x: self._run_in_thread(x, visited), starts)
        start_time = time.thread_time()
        runs = [self.local_runner.run_start(start, visited) for start in starts]
        iteration_count = sum(len(run.values) + 1 for run in runs)
        self._iteration_seconds = (time.thread_time() - start_time) / max(iteration_count, 1)
        return runs

    def _run_in_thread(self, start: Floats, visited: VisitedPoints) -> _Run:
        try:
            runner = self._idle_runners.get_nowait()
        except Empty:
            runner = _Runner(self._problem)
        run = runner.run_start(start, visited)
        self._idle_runners.put(runner)
        return run


class _Runner:
    """Minimizes one problem's objective from any start."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._rank_analysis, self._objective = build_objective(problem, problem.build_loss())
        self._has_arbitrary_order = has_arbitrary_order(problem)

    def evaluate_theta(self, theta: Floats) -> _Optimum:
        """Return `theta` as if a run had ended there."""
        iterate = self._objective.evaluate(self._to_solver_coordinates(theta))
        return self._build_optimum(iterate, (iterate.value,), "converged")

    def run_start(self, start: Floats, visited: VisitedPoints) -> _Run:
        """Run from `start` until it converges, fails, or is linked to one of `visited`."""
        values, samples = [], []

        def check_link(iterate: Iterate) -> None:
            sample = sample_posteriors(_get_probabilities(iterate))
            value, in_any_order = iterate.value + VALUE_TOLERANCE, self._has_arbitrary_order
            if (index := visited.find_link(value, sample, in_any_order=in_any_order)) is not None:
                raise _LinkFoundError(index)
            values.append(iterate.value)
            samples.append(sample)

        try:
            iterate = find_feasible_start(self._objective, self._to_solver_coordinates(start))
            check_link(iterate)
            # The information costs as much as the Hessian, and gives shorter steps.
            end = self._classify_result(
                minimize(self._objective, iterate, DenseStepSolver(0), check_link)
            )
        except _LinkFoundError as link:
            end = link.args[0]
        except FitError, InputError:
            end = None
        return _Run(np.array(values), np.array(samples), end)

    def _to_solver_coordinates(self, theta: Floats) -> Floats:
        return to_solver_coordinates(theta, self._rank_analysis, self._objective)

    def _classify_result(self, result: OptimizeResult) -> _Optimum | None:
        is_bounded = result.termination is Termination.CONVERGED and (
            result.zero_curvature_directions.shape[1] <= self._rank_analysis.local_nullity
        )
        status = "converged" if is_bounded else "unbounded"
        optimum = self._build_optimum(result.last_iterate, result.objective_values, status)
        has_failed = result.termination is Termination.NOT_CONVERGED and optimum.status == status
        return None if has_failed else optimum

    def _build_optimum(
        self, iterate: Iterate, values: tuple[float, ...], status: Status
    ) -> _Optimum:
        probabilities, substitution = _get_probabilities(iterate), self._problem.substitution
        degeneracy = probabilities.find_degeneracy()
        return _Optimum(
            substitution.apply(iterate.theta) if substitution else iterate.theta,
            values,
            iterate.evaluation.value,
            degeneracy.status if degeneracy else status,
            probabilities.shares,
        )


def _get_probabilities(iterate: Iterate) -> TypeProbabilities:
    probabilities = iterate.evaluation.type_probabilities
    assert probabilities is not None  # the objective is that of a mixture, and is finite
    return probabilities
