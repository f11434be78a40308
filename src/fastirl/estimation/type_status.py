"""The status of a mixture with an empty type or two identical ones, and what that leaves open."""

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space, orth

from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import RankAnalysis
from fastirl.base.type_probabilities import Degeneracy, TypeProbabilities
from fastirl.estimation.coordinates import to_solver_coordinates
from fastirl.estimation.identification import Status
from fastirl.estimation.problem import Problem
from fastirl.optimize.newton import OptimizeResult, Termination
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats


def classify_degeneracy(
    problem: Problem, result: OptimizeResult, rank_analysis: RankAnalysis
) -> tuple[Status, OptimizeResult] | None:
    """Return the status and the result with its undetermined directions; None if all is regular."""
    iterate = result.last_iterate
    probabilities = iterate.evaluation.type_probabilities
    if probabilities is None or (degeneracy := probabilities.find_degeneracy()) is None:
        return None
    types = problem.model.require_capability(LatentTypes)
    directions = _list_undetermined_directions(types, degeneracy, probabilities)
    directions = np.pad(directions, [(0, len(iterate.theta) - len(directions)), (0, 0)])
    basis = to_solver_coordinates(directions, rank_analysis, result.objective)
    basis = orth(basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300), 1e-8)
    # The remaining types may have coefficients that diverge.
    complement = null_space(basis.T)
    curvatures, axes = np.linalg.eigh(complement.T @ iterate.hessian @ complement)
    flat = complement @ axes[:, curvatures < TOLERANCES.zero_curvature]
    return degeneracy.status, replace(
        result,
        termination=Termination.CONVERGED,
        zero_curvature_directions=np.hstack([basis, flat]),
    )


def _list_undetermined_directions(
    types: LatentTypes, degeneracy: Degeneracy, probabilities: TypeProbabilities
) -> Floats:
    """Return the directions of theta, (d, k), that move an empty type or separate two types."""
    columns, first, last = types.pool.columns, degeneracy.types[0], degeneracy.types[-1]
    type_count, feature_count = len(columns), types.share_columns.shape[1]
    changes, shares = np.eye(type_count)[first], probabilities.shares
    if first != last:  # two identical types move apart around their mean
        changes[last] = -shares[first] / shares[last]
    is_own = np.bincount(np.concatenate(columns)) == 1
    by_feature: dict[str, Floats] = {}
    size = len(types.pool.names)
    for index in degeneracy.types:
        for name, column in zip(types.pool.models[index].names, columns[index], strict=True):
            if is_own[column]:
                by_feature.setdefault(name, np.zeros(size))[column] = changes[index]
    share_directions = np.zeros((size, feature_count))
    share_directions[types.share_columns, np.arange(feature_count)] = (changes - changes[0])[
        1:, None
    ]
    return np.column_stack([*by_feature.values(), share_directions])
