"""The initial theta of a model whose lanes have their own rewards or scales.

Plain recursive logit on the trips' mean features needs one factorization for all lanes. The start
is the theta whose rewards, over a sample of trips, are closest to those of that fit.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from fastirl.base.loss import Loss
from fastirl.models.network.fitting.loss import NetworkLoss
from fastirl.models.network.lanes.batch import RouteBatch
from fastirl.models.network.plain.kernels import BLOCK_WIDTH
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.optimize.newton import Termination, minimize
from fastirl.optimize.objective import Coordinates, Objective
from fastirl.optimize.step_solvers import DenseStepSolver
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

_MAX_ITERATIONS = 12


def fit_shared_rewards(batch: RouteBatch, trips: ObservedTrips, normalizer: float) -> Floats:
    """Return a start for the coefficients of the features, (d,); 0 for those of link size."""
    spec, edges = batch.spec, np.arange(len(batch.subnetwork.parent_edges))
    # The extremes of the covariates are in the sample, so that no group is left out.
    extremes = [
        batch.multipliers[batch.rows].argmin(axis=0),
        batch.multipliers[batch.rows].argmax(axis=0),
    ]
    spaced = np.linspace(0, len(batch.rows) - 1, BLOCK_WIDTH).astype(np.int64)
    sample = [*dict.fromkeys([*np.concatenate(extremes), *spaced])] if spec.covariate_names else [0]
    features = batch.build_row_features(batch.rows[np.resize(np.array(sample), BLOCK_WIDTH)])
    lanes = range(min(len(sample), BLOCK_WIDTH))
    mean_features = reduce(
        np.add, (features.select_entries(edges, lane) for lane in lanes)
    ).T / len(lanes)
    gram, target = np.zeros((len(mean_features),) * 2), np.zeros(len(mean_features))
    # A feature of zeros, as link size is here, would double the cost of the rank analysis.
    if not len(mean_features := mean_features[mean_features.any(axis=1)]):
        return target
    loss = NetworkLoss.from_trips(spec, trips, batch.subnetwork, normalizer)
    loss = replace(loss, features=np.ascontiguousarray(mean_features))
    magnitudes = np.abs(mean_features).max(axis=1)
    rewards = improve_start(loss, loss.compute_initial_theta(), magnitudes) @ mean_features
    for lane in lanes:
        values = features.select_entries(edges, lane)
        gram, target = gram + values.T @ values, target + rewards @ values
    scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    return np.linalg.lstsq(gram / np.outer(scales, scales), target / scales, 1e-10)[0] / scales


def improve_start(loss: Loss, theta: Floats, magnitudes: Floats | None = None) -> Floats:
    """Return the minimizer of a cheap `loss`, (d,), or `theta` if there is no finite one.

    A coefficient is ignored if its information is negligible next to its entry of `magnitudes`.
    """
    factor = loss.analyze_rank().information_factor
    if not len(factor):
        return theta
    norms = np.linalg.norm(factor, axis=0)
    norms[norms < 1e-9 * (norms.max() if magnitudes is None else magnitudes)] = np.inf
    basis = np.linalg.pinv(factor / norms) / norms[:, None]
    objective = Objective(
        Coordinates(loss.change_basis(basis), basis, np.eye(len(factor))), 0, None
    )
    try:
        result = minimize(
            objective, factor @ theta, DenseStepSolver(), max_iterations=_MAX_ITERATIONS
        )
    except InputError:  # a discount, a scale or a covariate may still give finite values
        return theta
    is_finite = result.termination is Termination.CONVERGED
    return result.theta if is_finite and not result.zero_curvature_directions.size else theta
