"""Refits that put the types of a mixture in order, or that continue its search with a discount."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastirl.base.latent_types import LatentTypes
from fastirl.base.type_probabilities import TypeProbabilities, match_types
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.estimation.problem import Problem
from fastirl.estimation.type_search import (
    VALUE_TOLERANCE,
    LocalOptimum,
    has_arbitrary_order,
    order_by_share,
    reorder_types,
)
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitError

_MAX_REFINED_OPTIMA = 4


def sort_types(estimate: Estimate) -> Estimate:
    """Return the estimate with its types by increasing share, which a warm start can upset."""
    shares = _compute_probabilities(estimate.problem, estimate.theta).shares
    return _refit_from(estimate, order_by_share(estimate.problem, estimate.theta, shares))


def align_types(estimate: Estimate, reference_theta: Floats) -> Estimate:
    """Return the estimate with the order of types whose posteriors match `reference_theta`'s."""
    problem = estimate.problem
    if not has_arbitrary_order(problem):
        return estimate
    reference, own = (_compute_probabilities(problem, x) for x in (reference_theta, estimate.theta))
    order = match_types(reference.posteriors, own.posteriors, own.people.weights)
    return _refit_from(estimate, reorder_types(problem, estimate.theta, order))


def refine_local_optima(best: Estimate, searched: Estimate) -> Estimate:
    """Estimate the discount from the other optima of `searched` too, and return the best result."""
    discount, (first, *others) = searched.problem.model.tags.discount, searched.local_optima
    results = [(sort_types(best), first.start_count)]
    for optimum in others[: _MAX_REFINED_OPTIMA - 1]:
        with suppress(FitError):
            theta = np.append(optimum.theta, discount or 0.0)
            refined = sort_types(estimate_parameters(best.problem, initial_theta=theta))
            results.append((refined, optimum.start_count))
    results.sort(key=lambda result: result[0].optimum.value)
    optima: list[LocalOptimum] = []
    for estimate, count in results:
        if optima and abs(estimate.loss - optima[-1].loss) < VALUE_TOLERANCE:
            optima[-1] = replace(optima[-1], start_count=optima[-1].start_count + count)
        else:
            optima.append(LocalOptimum(estimate.theta, estimate.loss, estimate.status, count))
    return replace(results[0][0], local_optima=tuple(optima))


def _compute_probabilities(problem: Problem, theta: Floats) -> TypeProbabilities:
    if problem.estimates_discount:
        problem, theta = problem.at_discount(float(theta[-1])), theta[:-1]
    types = problem.model.require_capability(LatentTypes)
    return types.compute_type_probabilities(problem.demonstrations, theta)


def _refit_from(estimate: Estimate, theta: Floats) -> Estimate:
    if np.array_equal(theta, estimate.theta):
        return estimate
    refitted = estimate_parameters(estimate.problem, initial_theta=theta)
    return replace(refitted, local_optima=estimate.local_optima)
