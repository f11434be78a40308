"""The choice between interpolation and fitted values.

Fitted values are used from four state dimensions, unless `resolution` is set. If the solver fails
on them, a model in four dimensions falls back to a grid, which always has a solution.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from fastirl.models.continuous import basis_refinement, meshing
from fastirl.models.continuous.action_windows import GaussianWindow
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.diagnostics import MeshDiagnosis, VisitedPoints
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.residuals import ResidualSizes
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import FitWarning, InputError

_MIN_FITTED_DIMENSION, _MAX_GRID_DIMENSION = 4, 4
_ROLLOUT_DECISION_COUNT = 1000
_MAX_ATTEMPTS, _START_COUNT = 12, 200
# In nats: the regression residual at which a solution without episodes stops refining.
_SOLUTION_TOLERANCE = 0.02


def build_initial_mesh(spec: ContinuousSpec, visited: VisitedPoints) -> Mesh:
    """Return a fit's first mesh."""
    if _prefers_fitted_values(spec):
        return validate_mesh_cost(spec, basis_refinement.build_initial_mesh(spec, visited))
    return meshing.build_initial_mesh(spec, visited)


def build_default_mesh(spec: ContinuousSpec, visited: VisitedPoints) -> Mesh:
    """Return a mesh for a loss that is evaluated without refinement."""
    if _has_no_grid(spec):
        return build_initial_mesh(spec, visited)
    return meshing.build_default_mesh(spec, visited)


def validate_mesh_cost(spec: ContinuousSpec, mesh: Mesh) -> Mesh:
    """Return `mesh`, or raise `InputError` if its cost exceeds `spec.budget`."""
    if not isinstance(mesh.states, RegressionNodes):
        return meshing.validate_mesh_cost(spec, mesh)
    if (cost := basis_refinement.estimate_sweep_cost(spec, mesh)) > spec.budget:
        raise InputError(
            f"With {mesh}, a solve takes {cost:.2g} multiplications, and the budget is "
            f"{spec.budget:.2g}. Raise `budget`, list a few `actions`, or see LinearQuadratic."
        )
    return mesh


def assess_mesh(
    spec: ContinuousSpec,
    observed: VisitedPoints,
    theta: Floats | None,
    measure_residuals: Callable[[Floats], ResidualSizes],
) -> MeshDiagnosis:
    """Return the next mesh, and any fault at `theta`, (d,), which is None if the solver failed."""
    if not spec.has_fitted_values:
        return meshing.assess_mesh(spec, observed, theta)
    mesh, spacing = spec.chain.mesh, spec.chain.mesh.states.spacing
    if theta is not None:
        sizes = measure_residuals(theta)
        fault, _, settings, states = basis_refinement.diagnose_basis(spec, observed, theta, sizes)
        next_mesh = basis_refinement.adapt_basis(spec, settings, states, theta)
        return MeshDiagnosis(next_mesh, spacing, fault, "")
    next_mesh = None
    with suppress(InputError):  # over the budget
        if isinstance(mesh.actions, GaussianWindow):
            next_mesh = validate_mesh_cost(spec, replace(mesh, actions=mesh.actions.with_nodes()))
        elif not _has_no_grid(spec):
            next_mesh = meshing.build_initial_mesh(spec, observed)
    return MeshDiagnosis(next_mesh, spacing, "", "")


def build_mesh_for_policies(
    spec: ContinuousSpec, policies: Sequence[tuple[ContinuousSpec, Floats]]
) -> Mesh:
    """Return a mesh that resolves the policy of each (spec, theta) pair, without episodes."""
    if _has_no_grid(spec):
        return _build_basis_for_policies(spec, policies)
    if _prefers_fitted_values(spec):
        with suppress(InputError):  # the values diverge, or the basis is over the budget
            return _build_basis_for_policies(spec, policies)
    return meshing.build_mesh_for_policies(spec, policies)


def _build_basis_for_policies(
    spec: ContinuousSpec, policies: Sequence[tuple[ContinuousSpec, Floats]]
) -> Mesh:
    box, rng = spec.state_bounds, np.random.default_rng(0)
    count = max(_ROLLOUT_DECISION_COUNT // spec.effective_horizon, 20)
    uniform = rng.uniform(box.low, box.high, (max(count, 200), len(box)))
    starts = uniform[:count] if spec.start is None else spec.start.draw_states(count, rng)
    observed = [] if spec.observed is None else [_get_observed_points(spec)]
    mesh = build_initial_mesh(
        spec, VisitedPoints.from_states(observed[0].states if observed else uniform)
    )
    for _ in range(4):  # each pass narrows the nodes and the action window to the policies
        solutions = [ContinuousSolution(other.with_mesh(mesh), theta) for other, theta in policies]
        visited = VisitedPoints.concatenate(
            [VisitedPoints.from_rollouts(solution, starts) for solution in solutions]
        )
        mesh = build_initial_mesh(spec, visited)
    other, theta = policies[0]
    return _adapt_mesh(other.with_mesh(mesh), visited, theta, _SOLUTION_TOLERANCE)


def adapt_to_policy(spec: ContinuousSpec, theta: Floats) -> Mesh:
    """Return the mesh of a fitted `spec`, refined until it has no fault at `theta`, (d,)."""
    return _adapt_mesh(spec, _get_scenario_points(spec, theta), theta, math.inf)


def build_alternative_meshes(spec: ContinuousSpec, theta: Floats) -> list[Mesh]:
    """Return meshes whose results at `theta` differ from those of `spec` by about their error.

    They are at two nearby levels within the budget, because one alone can agree by chance.
    There are none if the mesh has a fault, which a comparison may not reveal.
    """
    mesh, visited = spec.chain.mesh, _get_scenario_points(spec, theta)
    if not spec.has_fitted_values:
        has_fault = meshing.assess_mesh(spec, visited, theta).fault
        return [] if has_fault else meshing.build_neighboring_meshes(spec, visited)
    fault, _, settings, states = basis_refinement.diagnose_basis(spec, visited, theta)
    if fault:
        return []
    meshes = (
        basis_refinement.adapt_basis(spec, replace(settings, level=level), states, theta)
        for level in (mesh.level + 1, mesh.level - 1, mesh.level - 2)
        if level > 0
    )
    return [*islice(filter(None, meshes), 2)]


def _get_scenario_points(spec: ContinuousSpec, theta: Floats) -> VisitedPoints:
    """Return the observed decisions, and first decisions from the start of `spec`."""
    visited = _get_observed_points(spec)
    if spec.start is not None:
        starts = spec.start.draw_states(_START_COUNT, np.random.default_rng(0))
        zeros = np.zeros(len(starts), np.int64)
        actions = ContinuousSolution(spec, theta).compute_mean_actions(starts, zeros)
        first = VisitedPoints(starts, spec.match_actions(actions)[0], zeros)
        visited = VisitedPoints.concatenate([first, visited])
    return visited


def _adapt_mesh(
    spec: ContinuousSpec, visited: VisitedPoints, theta: Floats, max_residual: float
) -> Mesh:
    """Refine until there is no fault and any basis meets `max_residual`; warn if a fault stays."""
    for attempt in range(_MAX_ATTEMPTS, -1, -1):
        mesh, next_mesh = spec.chain.mesh, None
        if spec.has_fitted_values:
            fault, residual, settings, states = basis_refinement.diagnose_basis(
                spec, visited, theta
            )
            if fault or residual > max_residual:
                next_mesh = basis_refinement.adapt_basis(spec, settings, states, theta)
        else:
            candidate, _, fault, _ = meshing.assess_mesh(spec, visited, theta)
            if fault and candidate:
                level = max(candidate.level, mesh.level)
                next_mesh = meshing.build_mesh(
                    spec, level, candidate.box, candidate.actions, visited
                )
        if next_mesh is None or not attempt:
            break
        spec = spec.with_mesh(next_mesh)
    if fault:
        message = f"This solution is unreliable: {fault}. Raise `budget` or any `resolution`."
        warnings.warn(message, FitWarning, stacklevel=2)
    return mesh


def _get_observed_points(spec: ContinuousSpec) -> VisitedPoints:
    assert spec.observed is not None
    states, actions, times, *_ = spec.observed
    return VisitedPoints(states, actions, times * (spec.horizon is not None))


def _prefers_fitted_values(spec: ContinuousSpec) -> bool:
    return spec.is_adaptive and len(spec.state_bounds) >= _MIN_FITTED_DIMENSION


def _has_no_grid(spec: ContinuousSpec) -> bool:
    return spec.is_adaptive and len(spec.state_bounds) > _MAX_GRID_DIMENSION
