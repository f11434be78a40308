"""Which directions of theta change a tabular model's behavior, and which the episodes identify.

A direction v has no effect in a state if its advantages A v are zero there, so the null space is
that of the Gram matrix sum(state_counts * policy * A A'). Baseline policies are used, because a
fitted policy can be so nearly deterministic that identified directions have negligible curvature.
"""

import numpy as np

from fastirl.base.loss import RankAnalysis
from fastirl.mdp.features import Features
from fastirl.mdp.solver import MdpSolver, PolicySolution
from fastirl.models.tabular.fitting.centering import compute_offset_coefficients
from fastirl.numerics import null_space
from fastirl.utils.arrays import Floats


def analyze_feature_rank(
    solver: MdpSolver, features: Features, feature_offsets: Floats, state_counts: Floats
) -> RankAnalysis:
    """Return the rank analysis for decisions with weights `state_counts`, (T, S).

    `feature_offsets`, (T or 1, d), are the constants that were subtracted from `features`.
    """
    solutions = [solver.solve_baseline()]
    null_basis, factor, magnitude = _compute_null_space(
        solutions, features, feature_offsets, state_counts
    )
    scales = features.scales
    if not null_basis.size:
        return RankAnalysis(null_basis, null_basis, factor, feature_scales=scales)
    if (offsets := compute_offset_coefficients(features, solver.sweep_runner.dynamics)).any():
        # A large offset can leave too few digits to distinguish its feature from a constant.
        basis, inverse_basis = np.eye(len(scales)) - offsets, np.eye(len(scales)) + offsets
        feature_offsets = np.abs(feature_offsets @ basis) + scales @ np.abs(offsets)
        analysis = analyze_feature_rank(
            solver, features.change_basis(basis), feature_offsets, state_counts
        )
        null_basis, structural_basis = (
            basis @ analysis.null_space,
            basis @ analysis.structural_null_space,
        )
        return RankAnalysis(
            null_basis,
            structural_basis,
            analysis.information_factor @ inverse_basis,
            analysis.local_nullity,
            scales,
        )
    structural_basis = _compute_structural_null_space(
        solver, solutions[0], features, null_basis, magnitude
    )
    if structural_basis.shape == null_basis.shape:
        return RankAnalysis(null_basis, null_basis, factor, feature_scales=scales)

    # Unobserved states contribute through the policy there, so a single policy can hide a
    # direction, by symmetry or because the zero-curvature directions rotate with theta.
    rng = np.random.default_rng(0)
    rank = -1
    while len(factor) > rank:
        rank = len(factor)
        solutions.append(solver.solve_baseline(rng))
        null_basis, factor, _ = _compute_null_space(
            solutions, features, feature_offsets, state_counts
        )
    local_rank = len(
        _compute_null_space(solutions[-1:], features, feature_offsets, state_counts)[1]
    )
    return RankAnalysis(
        null_basis,
        structural_basis,
        factor,
        local_nullity=len(factor) - local_rank,
        feature_scales=scales,
    )


def _compute_null_space(
    solutions: list[PolicySolution],
    features: Features,
    feature_offsets: Floats,
    state_counts: Floats,
) -> tuple[Floats, Floats, Floats]:
    """Return the null space and factor of the mean Gram matrix, and the features' magnitudes."""
    grams, successor_scales = zip(
        *(solution.compute_advantage_gram(features, state_counts) for solution in solutions),
        strict=True,
    )
    # The subtracted offsets left their rounding error in the features.
    magnitude = np.maximum.reduce(
        [features.max_abs_values, successor_scales[0], 1e-5 * np.abs(feature_offsets).max(axis=0)]
    )

    def compute_gram(basis: Floats) -> Floats:
        rebased = features.change_basis(basis)
        return np.mean(
            [solution.compute_advantage_gram(rebased, state_counts)[0] for solution in solutions],
            axis=0,
        )

    null_basis, factor = null_space.compute_null_space_and_factor(
        np.mean(grams, axis=0), magnitude * np.sqrt(state_counts.sum()), compute_gram
    )
    return null_basis, factor, magnitude


def _compute_structural_null_space(
    solver: MdpSolver,
    solution: PolicySolution,
    features: Features,
    null_basis: Floats,
    magnitude: Floats,
) -> Floats:
    """Return the part of `null_basis` whose advantages are zero in every state on the schedule."""
    all_states, (_, begin, end) = np.ones((1, features.state_action_shape[0])), solver.schedule

    def compute_gram(basis: Floats) -> Floats:
        return solution.compute_advantage_gram(
            features.change_basis(null_basis @ basis), all_states
        )[0]

    scale = magnitude @ np.abs(null_basis) * np.sqrt((end - begin).sum())
    gram = compute_gram(np.eye(null_basis.shape[1]))
    return null_basis @ null_space.compute_null_space_and_factor(gram, scale, compute_gram)[0]
