"""Removal of the parts of features that do not affect behavior but would dominate rounding error.

The model has already centered its features if episodes cannot terminate. The remaining cases depend
on which states are reachable, and therefore on the episodes.
"""

from copy import replace

import numpy as np
from scipy import sparse

from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.solver import MdpSolver
from fastirl.mdp.space import reduce_mask_to_shape
from fastirl.utils.arrays import Bools, Floats

_MAX_OFFSET_TO_RANGE_RATIO = 1e3


def center_feature_table(
    features: Features, mean: Floats, solver: MdpSolver, dynamics: Dynamics
) -> tuple[Features, Floats]:
    """Return features with the same advantages on the schedule, and the removed offsets, (d,)."""
    is_reachable = np.zeros(len(dynamics.is_nonterminal), bool)
    is_reachable[solver.schedule.states] = True
    zeros = np.zeros(features.feature_count)
    # With any constant left in, Min-Max would fit the transition noise in the episode lengths.
    lengths_vary = dynamics.can_terminate and dynamics.discount > 0 and dynamics.space.horizon != 1
    is_constant_unidentified = not lengths_vary or _is_constant_unidentified(
        solver, dynamics, is_reachable
    )
    if (
        not (lengths_vary and is_constant_unidentified)
        and is_reachable[dynamics.is_nonterminal].all()
    ):
        return features, zeros

    table = features.unpadded_dense
    is_used = reduce_mask_to_shape(dynamics.is_allowed & is_reachable[:, None], table.shape)[
        ..., None
    ]
    low = table.min(axis=(0, 1, 2), where=is_used, initial=np.inf)
    high = table.max(axis=(0, 1, 2), where=is_used, initial=-np.inf)
    offsets = mean if is_constant_unidentified else zeros
    if (
        not (lengths_vary and is_constant_unidentified)
        and (features.max_abs_values <= _MAX_OFFSET_TO_RANGE_RATIO * (high - low)).all()
    ):
        return features, zeros
    table = np.where(is_used, table - offsets, 0.0)
    return Features.from_arrays(table, features.sparse_matrix, features.state_action_shape), offsets


def has_large_offset(features: Features, dynamics: Dynamics) -> bool:
    """Return whether some non-constant feature has a range far below its mean."""
    shape = (features.step_count, *features.state_action_shape)
    is_used = np.broadcast_to(reduce_mask_to_shape(dynamics.is_allowed, shape), shape)
    means = np.abs(features.compute_totals(is_used / is_used.sum()))
    for j in np.flatnonzero(means > 0.9 * features.scales).tolist():
        values = np.broadcast_to(features.get_column(j), shape)[is_used]
        if 1e-13 * means[j] < np.ptp(values) < means[j] / _MAX_OFFSET_TO_RANGE_RATIO:
            return True
    return False


def drop_unreachable_outliers(features: Features, solver: MdpSolver) -> Features:
    """Zero the sparse features in unreachable states, if they are much larger there."""
    if features.sparse_matrix is None:
        return features
    is_reachable = np.zeros(features.state_action_shape, bool)
    is_reachable[solver.schedule.states] = True
    if is_reachable.all():
        return features
    selector = sparse.diags_array(
        np.tile(is_reachable.ravel(), features.sparse_step_count), dtype=float
    )
    reachable_features = replace(features, sparse_matrix=selector.tocsr() @ features.sparse_matrix)
    is_dominated = (reachable_features.max_abs_values > 0) & (
        features.max_abs_values > _MAX_OFFSET_TO_RANGE_RATIO * reachable_features.max_abs_values
    )
    return reachable_features if is_dominated.any() else features


def compute_offset_coefficients(features: Features, dynamics: Dynamics) -> Floats:
    """Return (d, d): column j is feature j's dominant offset, as a combination of the others."""
    table, offsets = features.unpadded_dense, np.zeros((features.feature_count,) * 2)
    rows = table[
        np.broadcast_to(reduce_mask_to_shape(dynamics.is_allowed, table.shape), table.shape[:3])
    ]
    ranges = np.ptp(rows, axis=0)
    is_dominated = (ranges > 0) & (_MAX_OFFSET_TO_RANGE_RATIO**2 * ranges < np.abs(rows[0]))
    is_basis = ~is_dominated & rows.any(axis=0)
    if features.sparse_matrix is not None:
        is_basis[features.sparse_matrix.indices] = is_dominated[features.sparse_matrix.indices] = (
            False
        )
    if is_dominated.any() and is_basis.any():
        scaled = rows[:, is_basis] / features.max_abs_values[is_basis]
        weights = np.linalg.lstsq(scaled, np.ones(len(rows)))[0]
        weights[np.abs(weights) < 1e-12] = 0.0
        if np.abs(scaled @ weights - 1).max() < 1e-12:
            constant = weights / features.max_abs_values[is_basis]
            offsets[np.ix_(is_basis, is_dominated)] = np.outer(constant, rows[0, is_dominated])
    return offsets


def _is_constant_unidentified(solver: MdpSolver, dynamics: Dynamics, is_reachable: Bools) -> bool:
    """Return whether no action affects the expected discounted length of an episode."""
    survival = dynamics.survival_probabilities.reshape(-1, *dynamics.space.shape[1:])
    survival, is_allowed = np.broadcast_arrays(
        survival, dynamics.is_allowed & is_reachable[:, None]
    )
    max_survival = survival.max(axis=2, where=is_allowed, initial=0.0, keepdims=True)
    if (max_survival - survival).max(where=is_allowed, initial=0.0) > 1e-12:
        return False
    ones = Features.from_arrays(np.ones((1, 1, 1, 1)), None, dynamics.space.shape[1:])
    gram, lengths = solver.solve_baseline().compute_advantage_gram(
        ones, np.ones((1, len(is_reachable)))
    )
    return gram[0, 0] <= (1e-10 * lengths.max()) ** 2 * is_reachable.sum()
