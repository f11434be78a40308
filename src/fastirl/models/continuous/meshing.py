"""Mesh selection: the initial mesh, the diagnosis of a mesh after a fit, and the next mesh.

Meshes are indexed by a level. Each level divides the spacing of a grid by sqrt(2), which halves
its interpolation error, or multiplies the number of scattered nodes by 4. A fixed `resolution` is
level 2, so that two coarser levels are available to estimate its error.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from fastirl.models.continuous.diagnostics import (
    DIAGNOSTIC_SAMPLE_SIZE,
    MIN_EFFECTIVE_NODES,
    SHARP_POLICY_FAULT,
    TARGET_EFFECTIVE_NODES,
    MeshDiagnosis,
    VisitedPoints,
    count_effective_nodes,
)
from fastirl.models.continuous.discretization import RegularGrid, ScatteredNodes
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.quadrature import (
    MIN_ACTION_NODES,
    ActionQuadrature,
    ActionRule,
    DiscreteActions,
)
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spaces import Box
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

# Intervals per axis of the level-0 grid, by state dimension. Higher dimensions use scattered nodes.
_INITIAL_INTERVAL_COUNTS = frozendict({1: 16, 2: 11.3, 3: 5.7, 4: 4})
_INITIAL_SCATTERED_NODE_COUNT = 500
MIN_RESOLUTIONS: frozendict[type, int] = frozendict({RegularGrid: 5, ScatteredNodes: 512})
_ROLLOUT_COUNT = 200
_MAX_OUT_OF_BOUNDS_FRACTION = 0.002
_MAX_BOX_EXPANSION, MAX_ACTION_NODES = 100, 2048


def select_node_type(dimension: int) -> type[RegularGrid | ScatteredNodes]:
    """Return the type of state nodes for states with `dimension` coordinates."""
    return RegularGrid if dimension in _INITIAL_INTERVAL_COUNTS else ScatteredNodes


def build_mesh(
    spec: ContinuousSpec,
    level: int,
    box: Box,
    rule: ActionRule,
    visited: VisitedPoints,
) -> Mesh:
    """Return the mesh at `level` that covers `box`, with any scattered nodes near `visited`."""
    resolution = spec.resolution
    if select_node_type(len(box)) is RegularGrid:
        interval_count = (
            _INITIAL_INTERVAL_COUNTS[len(box)] if resolution is None else (resolution - 1) / 2
        )
        nodes = RegularGrid(box, max(round(interval_count * 2 ** (level / 2)), 2) + 1)
    else:
        node_count = round(
            (_INITIAL_SCATTERED_NODE_COUNT if resolution is None else resolution / 16) * 4.0**level
        )
        nodes = ScatteredNodes(visited.states, box, node_count)
    return Mesh(nodes, rule, spec.simulator.get_draw_count(1.1 ** max(level, 0)), box, level)


def estimate_sweep_cost(
    spec: ContinuousSpec, mesh: Mesh, entries_per_row: float | None = None
) -> float:
    """Return the approximate number of multiplications in one backward pass.

    A horizon below 12 counts as 12, because the construction and storage of the transition matrix
    then dominate. Without a horizon, a solve counts as 100 steps.
    """
    entries_per_row = (
        mesh.interpolation_nodes.stencil_size if entries_per_row is None else entries_per_row
    )
    pair_count = float(mesh.states.node_count) * mesh.actions.node_count
    return pair_count * (entries_per_row + 8) * max(
        spec.horizon or 100, 12
    ) + mesh.interpolation_nodes.estimate_setup_cost(pair_count)


def build_initial_mesh(spec: ContinuousSpec, visited: VisitedPoints) -> Mesh:
    """Return a fit's coarsest mesh: if possible, one with two finer levels within the budget."""
    box = spec.state_bounds.expand_to_contain(visited.states)
    rule = _build_action_rule(spec, visited)

    def allows_two_refinements(level: int) -> bool:
        finest = build_mesh(spec, level + 2, box, scale_action_nodes(rule, 1.21), visited)
        return (
            estimate_sweep_cost(spec, finest, 1.5 * finest.interpolation_nodes.stencil_size)
            <= spec.budget
        )

    if spec.resolution:
        validate_mesh_cost(spec, build_mesh(spec, 2, box, rule, visited))
    level = 0 if spec.resolution else next(filter(allows_two_refinements, (0, -1)), -2)
    return validate_mesh_cost(spec, build_mesh(spec, level, box, rule, visited))


def validate_mesh_cost(spec: ContinuousSpec, mesh: Mesh) -> Mesh:
    """Return `mesh`, or raise `InputError` if its cost exceeds `spec.budget`."""
    if (cost := estimate_sweep_cost(spec, mesh)) > spec.budget:
        raise InputError(
            f"With {mesh}, a solve takes {cost:.2g} multiplications, "
            f"and the budget is {spec.budget:.2g}. Raise `budget`, lower any `resolution`, or "
            "list a few `actions`. For many dimensions, leave `resolution` out."
        )
    return mesh


def assess_mesh(
    spec: ContinuousSpec, observed: VisitedPoints, theta: Floats | None
) -> MeshDiagnosis:
    """Return the next mesh: one that corrects any fault at `theta`, (d,), or else the next level.

    A fault is an error that a comparison of estimates cannot reveal. `theta` is None if the solver
    failed.
    """
    mesh = spec.chain.mesh
    if theta is None:
        fault, level, box, visited = "", mesh.level + 1, mesh.box, observed
        rule = _refine_action_rule(mesh, observed, 0)
    else:
        fault, level, box, rule, visited = _diagnose_mesh(ContinuousSolution(spec, theta), observed)
    if fault and not spec.is_adaptive and level <= 2:
        level = 0  # a fixed resolution needs two valid levels below it
    next_mesh = build_mesh(spec, level, box, rule, visited)
    # On a finer mesh, the noise spreads each transition over more nodes.
    growth = max(mesh.states.spacing / next_mesh.states.spacing, 1) ** (mesh.draw_count > 1)
    assert isinstance(spec.chain.transitions, sparse.csr_array)
    entries_per_row = spec.chain.transitions.nnz / spec.chain.action_nodes[1].size * growth
    is_last = estimate_sweep_cost(spec, next_mesh, entries_per_row) > spec.budget
    if not spec.is_adaptive:
        is_last = level > 2 or (is_last and bool(fault))
    is_last |= bool(fault and (box.width > _MAX_BOX_EXPANSION * spec.state_bounds.width).any())
    is_last |= (
        bool(fault)
        and isinstance(rule, ActionQuadrature)
        and rule.nodes_per_axis > MAX_ACTION_NODES
    )
    remark = _format_bounds_note(spec, observed, mesh.box)
    return MeshDiagnosis(None if is_last else next_mesh, mesh.states.spacing, fault, remark)


def build_neighboring_meshes(spec: ContinuousSpec, visited: VisitedPoints) -> list[Mesh]:
    """Return meshes at two nearby levels: finer ones if they are cheap, and else coarser ones."""
    mesh = spec.chain.mesh
    rule = scale_action_nodes(mesh.actions, 1.3)
    meshes = {
        gap: build_mesh(spec, mesh.level + gap, mesh.box, rule, visited) for gap in (2, 1, -1, -2)
    }
    return [
        other
        for gap, other in meshes.items()
        if gap < 0 or estimate_sweep_cost(spec, other) <= spec.budget / 16
    ][:2]


def _diagnose_mesh(
    solution: ContinuousSolution, observed: VisitedPoints
) -> tuple[str, int, Box, ActionRule, VisitedPoints]:
    """Return any fault of the mesh, and the arguments of `build_mesh` for the next one."""
    spec, mesh, first_step = solution.spec, solution.chain.mesh, int(observed.steps.min())
    box, level = mesh.box, mesh.level
    initial_states = np.resize(
        observed.states[observed.steps == first_step], (_ROLLOUT_COUNT, len(box))
    )
    rollouts = VisitedPoints.from_rollouts(solution, initial_states, first_step)
    effective_node_count = count_effective_nodes(solution, observed)
    visited = VisitedPoints.concatenate([observed, rollouts])
    if effective_node_count < MIN_EFFECTIVE_NODES:
        rule = scale_action_nodes(
            mesh.actions, min(TARGET_EFFECTIVE_NODES / effective_node_count, 2)
        )
        return SHARP_POLICY_FAULT, level, box, rule, visited
    fault, outside_fraction = "", box.is_outside(rollouts.states).any(axis=1).mean()
    if (spec.is_adaptive or level == 2) and (name := _find_unresolved_feature(spec, observed)):
        fault = f"feature {name!r} varies too much between the nodes"
    elif outside_fraction > _MAX_OUT_OF_BOUNDS_FRACTION:
        fault = f"the policy makes {outside_fraction:.1%} of its decisions beyond the nodes, {box}"
        # Outside the box the policy is unreliable, so each side grows by a limited amount.
        expanded_box = box.expand_to_contain(
            np.clip(rollouts.states, box.low - box.width / 2, box.high + box.width / 2)
        )
        level += spec.is_adaptive and bool((expanded_box.width > 1.3 * box.width).any())
        return fault, level, expanded_box, mesh.actions, visited
    return fault, level + 1, box, _refine_action_rule(mesh, observed, effective_node_count), visited


def _refine_action_rule(
    mesh: Mesh, observed: VisitedPoints, effective_node_count: float
) -> ActionRule:
    """Add action nodes, or remove some if an inaccurate earlier estimate requested far too many."""
    rule = mesh.actions
    if isinstance(rule, DiscreteActions):
        return rule
    # At a bound the order is 4, so 2**0.25 halves its error; inside it converges faster.
    distance_to_bound = np.minimum(
        observed.actions - rule.bounds.low, rule.bounds.high - observed.actions
    )
    growth = 2**0.25 if (distance_to_bound < rule.sinh_scale / 3).any(axis=1).mean() > 0.01 else 1.1
    node_count = math.ceil(rule.nodes_per_axis * growth - 0.3)
    if effective_node_count > 2 * TARGET_EFFECTIVE_NODES:
        min_count = round(MIN_ACTION_NODES * growth ** (max(mesh.level, 0) + 1))
        node_count = max(
            math.ceil(node_count * 1.5 * TARGET_EFFECTIVE_NODES / effective_node_count), min_count
        )
    return replace(rule, nodes_per_axis=node_count)


def build_mesh_for_policies(
    spec: ContinuousSpec, policies: Sequence[tuple[ContinuousSpec, Floats]]
) -> Mesh:
    """Return a mesh that resolves the policy of each (spec, theta) pair, without episodes."""
    rng, box = np.random.default_rng(0), spec.state_bounds
    uniform_states = rng.uniform(box.low, box.high, (_ROLLOUT_COUNT, len(box)))
    initial_states = (
        uniform_states if spec.start is None else spec.start.draw_states(_ROLLOUT_COUNT, rng)
    )
    visited = VisitedPoints.from_states(uniform_states)
    mesh = build_initial_mesh(spec, visited)
    for attempt in range(9):
        solutions = [ContinuousSolution(other.with_mesh(mesh), theta) for other, theta in policies]
        rollouts = [VisitedPoints.from_rollouts(solution, initial_states) for solution in solutions]
        visited = VisitedPoints.concatenate(rollouts)
        effective_node_count = min(map(count_effective_nodes, solutions, rollouts, strict=True))
        box = spec.state_bounds.expand_to_contain(visited.states)
        if attempt and effective_node_count >= 1.2 * TARGET_EFFECTIVE_NODES:
            # No refinement follows, so add extra action nodes if they are cheap.
            extra_factor = 1.5 if spec.is_adaptive and mesh.actions.node_count < 30 else 1
            return _refine_within_budget(
                spec,
                replace(mesh, box=box, actions=scale_action_nodes(mesh.actions, extra_factor)),
                visited,
            )
        if attempt < 2:
            rule = scale_action_nodes(_build_action_rule(spec, visited), 1.4)
        else:
            rule = scale_action_nodes(
                mesh.actions, min(1.5 * TARGET_EFFECTIVE_NODES / effective_node_count, 2)
            )
        mesh = validate_mesh_cost(spec, build_mesh(spec, mesh.level, box, rule, visited))
    raise InputError(
        f"The policy at this theta is too sharp for {mesh.actions}. Scale theta down, raise "
        "`temperature`, or list a few `actions`."
    )


def build_default_mesh(spec: ContinuousSpec, visited: VisitedPoints) -> Mesh:
    """Return a mesh for a loss that is evaluated without refinement."""
    mesh = build_initial_mesh(spec, visited)
    return _refine_within_budget(
        spec, replace(mesh, actions=scale_action_nodes(mesh.actions, 1.4)), visited
    )


def _refine_within_budget(spec: ContinuousSpec, mesh: Mesh, visited: VisitedPoints) -> Mesh:
    """Return the mesh at `resolution`, or else the finest within 1/16 of the budget."""
    for level in [2] if spec.resolution else range(mesh.level, 6):
        finer = build_mesh(spec, level, mesh.box, mesh.actions, visited)
        if not spec.resolution and estimate_sweep_cost(spec, finer) > spec.budget / 16:
            break
        mesh = validate_mesh_cost(spec, finer)
    return mesh


def _build_action_rule(spec: ContinuousSpec, visited: VisitedPoints) -> ActionRule:
    """Return an action rule that is centered on any visited actions."""
    if not isinstance(spec.actions, Box):
        return DiscreteActions(spec.actions)
    if not visited.actions.size:
        return ActionQuadrature.from_bounds(spec.actions, visited.states.shape[1], 11)
    return ActionQuadrature.from_regression(spec.actions, visited.states, visited.actions)


def scale_action_nodes(rule: ActionRule, factor: float) -> ActionRule:
    """Return `rule` with `factor` times as many nodes per axis; a discrete rule is unchanged."""
    return (
        rule
        if isinstance(rule, DiscreteActions)
        else replace(rule, nodes_per_axis=math.ceil(rule.nodes_per_axis * factor))
    )


def _find_unresolved_feature(spec: ContinuousSpec, visited: VisitedPoints) -> str:
    """Return the name of a feature whose variation the interpolation mostly misses, or ""."""
    (states, actions, _), nodes = (
        visited.subsample(DIAGNOSTIC_SAMPLE_SIZE),
        spec.chain.mesh.interpolation_nodes,
    )
    weights = nodes.compute_interpolation_weights(states[:, None]).tocoo()
    node_features = spec.simulator.compute_features(nodes.points[weights.col], actions[weights.row])
    exact_features = spec.simulator.compute_features(states, actions)
    residuals = exact_features.copy()
    np.subtract.at(residuals, weights.row, weights.data[:, None] * node_features)
    is_unresolved = residuals.std(axis=0) > 0.6 * exact_features.std(axis=0) + 1e-9 * np.abs(
        node_features
    ).max(axis=0)
    is_unresolved &= np.ptp(exact_features, axis=0) > 0
    return spec.simulator.names[is_unresolved.argmax()] if is_unresolved.any() else ""


def _format_bounds_note(spec: ContinuousSpec, observed: VisitedPoints, box: Box) -> str:
    """Return the summary's note if `box` extends beyond `state_bounds`, or ""."""
    bounds = spec.state_bounds
    if np.array_equal(box.width, bounds.width):
        return ""
    outside_count = bounds.is_outside(observed.states).any(axis=1).sum()
    cause = "The fitted policy leaves state_bounds"
    if outside_count:
        cause = (
            f"The demonstrations leave state_bounds in {outside_count:,} of "
            f"{len(observed.steps):,} decisions"
        )
    return (
        f"{cause}, so the nodes were extended "
        f"to cover {box}. If the bounds are walls, clip the states in `step`."
    )
