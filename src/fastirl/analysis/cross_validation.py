"""`hold_out` and `Fit.cross_validate`: random splits of the episodes, and held-out scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pandas as pd

from fastirl.base.error_sources import reestimate_dynamics
from fastirl.base.loss import MAX_DENSE_PARAMETERS
from fastirl.data.grouping import SamplingUnits, group_by_cluster, rank_units_by_hash
from fastirl.demonstrations import Demonstrations, to_demonstrations
from fastirl.estimation.discount_search import find_estimate
from fastirl.inference.fit_state import FitState
from fastirl.report.documents import build_cross_validation_document
from fastirl.report.tables import Document, PrintableResult
from fastirl.utils.arrays import Floats, validate_integer, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.progress import track_progress

_MAX_HYPERGEOMETRIC_TOTAL = 10**9  # the limit of NumPy's `multivariate_hypergeometric`


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(PrintableResult):
    """The result of `Fit.cross_validate`."""

    score: float
    """The held-out log-likelihood over all folds, in nats per decision."""
    se: float
    """Its standard error, from the variation between folds."""
    table: pd.DataFrame
    """One row per fold: `decisions` and `score`, and the `train_score` and `status` of its fit."""
    theta: pd.DataFrame
    """(folds, d): the coefficients fitted without each fold."""
    unit: str
    """What was assigned to folds: "episodes" or "clusters"."""

    @property
    @override
    def _document(self) -> Document:
        return build_cross_validation_document(self.table, self.score, self.se, self.unit)


def hold_out(
    demonstrations: Demonstrations, share: float = 0.2, *, seed: int = 0
) -> tuple[Demonstrations, Demonstrations]:
    """Split episodes at random into a training set and a test set. Clusters are not split.

    Parameters
    ----------
    demonstrations : Demonstrations
    share : float
        The fraction of the episodes, or of the clusters, in the test set; between 0 and 1.
    seed : int
        For the random split.

    Returns
    -------
    train, test : Demonstrations
        The same episodes, each with weight 0 in the set that excludes it.

    Examples
    --------
    >>> data = Demonstrations([[0]] * 10, [[1]] * 10)
    >>> [part.episodes for part in hold_out(data, 0.3)]
    [7.0, 3.0]
    """
    demonstrations = to_demonstrations(demonstrations)
    share = validate_number(share, "share", minimum=0, maximum=1, exclusive=True)
    if share == 1:
        raise InputError("share must be below 1, so that the training set is not empty.")
    units, unit_count = _build_split_units(demonstrations)
    test_count = min(max(round(share * unit_count), 1), unit_count - 1)
    test_weights, train_weights = _iter_fold_weights(
        demonstrations, units, [test_count, unit_count - test_count], seed
    )
    return demonstrations.with_weights(train_weights), demonstrations.with_weights(test_weights)


def run_cross_validation(fit: FitState, folds: int | None, seed: int) -> CrossValidation:
    """Implement `Fit.cross_validate`."""
    data = fit.demonstrations
    units, unit_count = _build_split_units(data)
    folds = min(5, unit_count) if folds is None else validate_integer(folds, "folds", minimum=2)
    if folds > unit_count:
        raise InputError(
            f"There are only {unit_count:,} {units.kind} for {folds:,} folds. Reduce `folds`."
        )
    fold_sizes = [unit_count // folds + (fold < unit_count % folds) for fold in range(folds)]
    rows, thetas = [], []
    progress = fit.covariance_options.progress
    with track_progress(progress, "Cross-validating", "fold", folds) as on_fold:
        for test_weights in _iter_fold_weights(data, units, fold_sizes, seed):
            refit, test = _refit_without_fold(fit, test_weights), data.with_weights(test_weights)
            train_score = refit.log_likelihood / refit.demonstrations.decisions
            rows.append((test.decisions, refit.score(test), train_score, refit.status))
            thetas.append(refit.estimate.theta)
            on_fold()

    index = pd.RangeIndex(folds, name="fold")
    table = pd.DataFrame(rows, index, pd.Index(["decisions", "score", "train_score", "status"]))
    shares, scores = table["decisions"].to_numpy() / data.decisions, table["score"].to_numpy()
    score, error = float(shares @ scores), np.inf
    if score > -np.inf:
        error = float(np.linalg.norm(shares * (scores - score)) * np.sqrt(folds / (folds - 1)))
    theta = pd.DataFrame(thetas, index, fit.theta.index)
    return CrossValidation(score, error, table, theta, units.kind)


def _refit_without_fold(fit: FitState, test_weights: Floats) -> FitState:
    """Fit the demonstrations, and any first stage, with `test_weights` subtracted."""
    data, theta = fit.demonstrations, fit.estimate.theta
    weights = data.weights - test_weights
    train = data.with_weights(np.where(weights > 1e-12 * data.weights, weights, 0.0))
    model = reestimate_dynamics(fit.model, train)
    problem = replace(fit.estimate.problem, model=model, demonstrations=train)
    # For a matrix-free fit, the rank test below would cost more than a cold start.
    use_warm_start = fit.status == "converged" and len(theta) <= MAX_DENSE_PARAMETERS
    estimate = find_estimate(problem, initial_theta=theta if use_warm_start else None)
    if use_warm_start and (
        estimate.status != "converged" or estimate.optimum.zero_curvature_directions.size
    ):
        # Along directions that the training set does not determine, the warm start leaks test data.
        estimate = find_estimate(problem)
    return FitState(estimate, fit.covariance_options)


def _build_split_units(demonstrations: Demonstrations) -> tuple[SamplingUnits, int]:
    """Return the sampling units that have a decision, and their total rounded multiplicity."""
    if demonstrations.is_population:
        raise InputError("These demonstrations are population data, so none can be held out.")
    weights = demonstrations.weights * (demonstrations.lengths > 0)
    units = group_by_cluster(demonstrations.with_weights(weights))
    unit_count = int(np.rint(units.multiplicities).sum())
    if unit_count < 2:
        raise InputError(
            f"Holding data out needs two or more {units.kind}, and there is one. Split it into "
            "segments that are long enough to be nearly independent."
        )
    return units, unit_count


def _iter_fold_weights(
    demonstrations: Demonstrations, units: SamplingUnits, fold_sizes: list[int], seed: int
) -> Iterator[Floats]:
    """Yield the episodes' weights in each fold. A unit's copies may go to different folds."""
    rng, groups = np.random.default_rng(validate_integer(seed, "seed", minimum=0)), units.groups
    multiplicities = np.rint(units.multiplicities).astype(np.int64)
    if multiplicities.sum() >= _MAX_HYPERGEOMETRIC_TOTAL:
        raise InputError(
            "The frequency weights sum to over a billion episodes, the most that can be split. If "
            'they are survey weights, read them with weight_type="sampling".'
        )
    ranks = rank_units_by_hash(units, demonstrations)
    remaining_counts = multiplicities[np.argsort(ranks)]
    for size in fold_sizes:
        fold_counts = rng.multivariate_hypergeometric(remaining_counts, size)
        remaining_counts -= fold_counts
        weights = np.zeros(len(demonstrations))
        shares = np.repeat(fold_counts[ranks] / multiplicities, np.diff(groups.offsets))
        weights[groups.segment_episodes] = demonstrations.weights[groups.segment_episodes] * shares
        yield weights
