"""The cluster bootstrap: the covariance of refits to G clusters resampled with replacement.

The sample covariance of the draws is multiplied by G / (G - 1), with G - 1 degrees of freedom.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from fastirl.data.grouping import group_by_cluster, rank_units_by_hash
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.estimation.problem import AttenuationOptions, Problem
from fastirl.estimation.type_order import align_types
from fastirl.inference.covariance import (
    CovarianceEstimate,
    compute_first_stage_covariance,
    factorize_inverse_hessian,
    make_unavailable_covariance,
)
from fastirl.inference.identification import Identification, find_determined_coefficients
from fastirl.losses.executors import RemoteValues
from fastirl.utils import memory
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError, InputError

# With more failed draws than one tail of a 95% interval, that interval is unbounded.
MAX_FAILURE_FRACTION = 0.025
# Several tasks per worker balance the load.
_TASKS_PER_WORKER = 8
# The dynamics of a resample have the noise of the sample plus that of resampling. The error of few
# probes adds little to the variance of the draws.
_RESAMPLE_ATTENUATION = AttenuationOptions(min_effect=0.0, probe_count=8, variance_multiplier=2.0)

type _Draw = tuple[Floats, Bools] | None
"""A resample's theta and which coefficients it determines, each (d,); None if the fit failed."""


def compute_bootstrap_covariance(
    estimate: Estimate, *, draw_count: int, seed: int, on_draw: Callable[[], object]
) -> CovarianceEstimate:
    """Return the covariance of theta over `draw_count` resamples, calling `on_draw` after each."""
    problem = estimate.problem
    units = group_by_cluster(problem.demonstrations)
    unit_count = round(units.unit_count)
    sample = f"{unit_count:,} {units.kind}"
    if unit_count < 2:
        return make_unavailable_covariance(estimate, sample)
    is_determined = Identification.from_estimate(estimate).determined
    thetas, failure_counts = [], np.zeros(len(is_determined))
    for draw in _iter_draws(estimate, draw_count, seed):
        on_draw()
        has_failed = is_determined if draw is None else is_determined & ~draw[1]
        failure_counts += has_failed
        if draw is not None:
            thetas.append(np.where(has_failed, np.nan, draw[0]))

    is_unavailable = failure_counts > MAX_FAILURE_FRACTION * draw_count
    samples = np.array(thetas).reshape(-1, len(is_determined))
    samples[:, is_unavailable] = 0.0
    samples = samples[~np.isnan(samples).any(axis=1)]
    if len(samples) < 2:
        return make_unavailable_covariance(estimate, "the draws with a finite estimate")
    description = (
        f"from {draw_count:,} bootstrap draws of the {sample}, with t quantiles on "
        f"{unit_count - 1:,} degrees of freedom"
    )
    if failure_counts.any():
        description += f"; up to {failure_counts.max():.0f} draws left a coefficient undetermined"
    samples -= estimate.theta  # a fixed coefficient then has a variance of exactly 0
    covariance = np.atleast_2d(np.cov(samples.T)) * unit_count / (unit_count - 1)
    # The draws include any first stage that they reestimate. A pool may have others as well.
    reestimated = problem.with_weights(problem.demonstrations.weights)
    if reestimated.model is not problem.model:
        estimate = estimate_parameters(reestimated, initial_theta=estimate.theta)
    covariance += compute_first_stage_covariance(estimate)
    unavailable_directions = np.eye(len(is_determined))[:, is_unavailable]
    return CovarianceEstimate(covariance, unit_count - 1, description, unavailable_directions)


def _iter_draws(estimate: Estimate, draw_count: int, seed: int) -> Iterator[_Draw]:
    """Yield the draws in order. Each worker of the executor holds the whole problem."""
    problem, rngs = estimate.problem, np.random.default_rng(seed).spawn(draw_count)
    if estimate.correction:
        problem = replace(problem, attenuation=_RESAMPLE_ATTENUATION)
    else:
        problem = problem.without_correction()
    worker_count = len(problem.executor.list_workers())
    arguments = [(problem, estimate.theta)] * max(worker_count, 1)
    resamplers = RemoteValues(problem.executor, _Resampler, arguments)
    task_size = -(-draw_count // (_TASKS_PER_WORKER * worker_count)) if worker_count else 1
    tasks = [
        (start // task_size % len(resamplers), (rngs[start : start + task_size],))
        for start in range(0, draw_count, task_size)
    ]
    yield from chain.from_iterable(resamplers.iter_results(_Resampler.fit_resamples, tasks))


class _Resampler:
    """Refits resamples of one problem. The draws do not depend on the order of its episodes."""

    def __init__(self, problem: Problem, initial_theta: Floats) -> None:
        self.problem, self.initial_theta = problem, initial_theta
        self.units = units = group_by_cluster(problem.demonstrations)
        self.ranks = rank_units_by_hash(units, problem.demonstrations)
        self.probabilities = units.multiplicities[np.argsort(self.ranks)] / units.unit_count

    def fit_resamples(self, rngs: list[np.random.Generator]) -> list[_Draw]:
        """Return one draw for each generator."""
        return [self._fit_resample(rng) for rng in rngs]

    def _fit_resample(self, rng: np.random.Generator) -> _Draw:
        groups = self.units.groups
        counts = rng.multinomial(round(self.units.unit_count), self.probabilities)[self.ranks]
        weights = np.zeros(len(self.problem.demonstrations))
        segment_counts = np.repeat(counts, np.diff(groups.offsets))
        weights[groups.segment_episodes] = groups.segment_weights * segment_counts
        try:
            problem = self.problem.with_weights(weights)
            estimate = estimate_parameters(problem, initial_theta=self.initial_theta)
            estimate = align_types(estimate, self.initial_theta)
        except memory.InsufficientMemoryError:
            raise
        except FitError, InputError:
            return None
        return _remove_bounds(estimate), find_determined_coefficients(estimate)


def _remove_bounds(estimate: Estimate) -> Floats:
    """Return theta after a Newton step across any active bounds, which truncate its variance."""
    if not estimate.is_at_bound.any():
        return estimate.theta
    factor = factorize_inverse_hessian(estimate)
    return estimate.theta - estimate.to_theta @ factor @ (estimate.iterate.gradient @ factor)
