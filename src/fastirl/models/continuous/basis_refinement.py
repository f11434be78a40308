"""Fitted values: the initial basis, its diagnosis after a fit, and the next basis.

Level 0 is a quadratic. Each further level draws new nodes around the demonstrations and the
policy's own states, solves there with the current basis, and selects more terms.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from fastirl.models.continuous.action_windows import ActionWindow, GaussianWindow
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.diagnostics import (
    DIAGNOSTIC_SAMPLE_SIZE,
    MIN_EFFECTIVE_NODES,
    SHARP_POLICY_FAULT,
    TARGET_EFFECTIVE_NODES,
    VisitedPoints,
    count_effective_nodes,
)
from fastirl.models.continuous.markov_chain import MarkovChainApproximation, Mesh
from fastirl.models.continuous.quadrature import DiscreteActions
from fastirl.models.continuous.residuals import ResidualSizes
from fastirl.models.continuous.simulator import flatten_state_actions
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.models.continuous.spaces import Box
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats

# The maximum number of cosine terms, by level. It grows slowly, because a selection is only as
# good as the theta and the values of the level before.
_TERM_COUNTS = (0, 70, 160, 240, 320, 440, 900)
_NODES_PER_TERM, _MIN_NODE_COUNT = 5, 400
# The noise that is added to a node, in standard deviations of the visited states.
_JITTER_SCALES = (0.15, 0.15, 0.4, 0.8)
_ROLLOUT_COUNT, _ROLLOUT_LENGTH = 60, 10
# In nats. Above the maximum, the second-order error is not negligible.
NEGLIGIBLE_RESIDUAL, _MAX_Q_ERROR = 2e-3, 1.0
# Up to this error, the true shift is at most twice its first-order estimate.
_MAX_ADVANTAGE_ERROR = 0.5
_MAX_EDGE_PROBABILITY, _MAX_OUT_OF_BOUNDS_PROBABILITY = 1e-3, 1e-4
_MIN_GAUSSIAN_DIMENSION = 3
_MAX_SHORT_HORIZON, _MAX_DESCENDANT_STEPS = 25, 60
_MIN_LONG_HORIZON_RIDGE, _MAX_RIDGE = 1e-5, 1e-2
_MAX_DEGREE, _MAX_NODES_PER_AXIS = 8, 200


def estimate_sweep_cost(spec: ContinuousSpec, mesh: Mesh) -> float:
    """Return the approximate number of multiplications in one solve."""
    nodes, rule = mesh.states, mesh.actions
    assert isinstance(nodes, RegressionNodes)
    assert isinstance(rule, ActionWindow | DiscreteActions)
    return _estimate_cost(spec, nodes.node_count, len(nodes.terms), rule)


def _estimate_cost(
    spec: ContinuousSpec, node_count: int, term_count: int, rule: ActionWindow | DiscreteActions
) -> float:
    probe_count = rule.probe_count
    step_cost = (probe_count + 1) * term_count + float(rule.node_count) * (probe_count + 8)
    # Dense factorizations run about 4 times as fast as a sweep, for each multiplication.
    factorization_count = 12 if spec.horizon is None else 2
    return node_count * (
        step_cost * max(spec.horizon or 0, 12) + factorization_count * term_count**2 / 4
    )


def build_initial_mesh(spec: ContinuousSpec, visited: VisitedPoints) -> Mesh:
    """Return a quadratic basis with nodes around `visited`."""
    box = spec.state_bounds.expand_to_contain(visited.states)
    rule = _build_action_rule(spec, visited)
    points = _draw_nodes(spec, visited.states, box, 0)
    nodes = RegressionNodes(points, _enclose_points(points, box), np.zeros((0, 3), np.int64))
    return Mesh(nodes, rule, spec.simulator.get_draw_count(1.0), box, 0)


class BasisDiagnosis(NamedTuple):
    """Any fault of a basis, and the arguments of `adapt_basis` for the next one."""

    fault: str
    residual: float
    """The regression's root mean squared residual along rollouts, in nats."""
    settings: Mesh
    states: Floats


def diagnose_basis(
    spec: ContinuousSpec,
    observed: VisitedPoints,
    theta: Floats,
    sizes: ResidualSizes | None = None,
) -> BasisDiagnosis:
    """Diagnose the basis at `theta`, (d,); `sizes` are the residuals along any demonstrations."""
    solution, mesh = ContinuousSolution(spec, theta), spec.chain.mesh
    starts = observed.subsample(_ROLLOUT_COUNT)
    rollouts = VisitedPoints.from_rollouts(solution, starts.states, starts.steps, _ROLLOUT_LENGTH)
    residual = _measure_regression_residual(solution, rollouts)
    q_error = max(
        sizes.q_values if sizes else 0.0, residual * math.sqrt(spec.effective_horizon / 6)
    )
    rule, fault = _refine_action_rule(solution, observed)
    if isinstance(rule, GaussianWindow) and sizes and sizes.probes > _MAX_Q_ERROR / 20:
        rule, fault = rule.with_nodes(), "the policy is not Gaussian"
    level = mesh.level + (not fault)
    if not fault and q_error > _MAX_Q_ERROR:
        fault = f"the Bellman residuals of the fitted values add up to {q_error:.2g} nats"
    if not fault and sizes and sizes.advantages > _MAX_ADVANTAGE_ERROR:
        fault = (
            f"the fitted values miss {sizes.advantages:.0%} of the actions' effect on the features"
        )
    draw_count = mesh.draw_count
    if sizes is None or sizes.probes > max(sizes.regression / 6, NEGLIGIBLE_RESIDUAL):
        draw_count = spec.simulator.get_draw_count(1.25**level)
        if type(rule) is ActionWindow and (sizes or residual > NEGLIGIBLE_RESIDUAL):
            rule = replace(rule, degree=min(rule.degree + 2, _MAX_DEGREE, 2 * (level // 2) + 4))
    settings = replace(mesh, actions=rule, draw_count=draw_count, level=level)
    return BasisDiagnosis(fault, residual, settings, _mix_states(observed, rollouts))


def adapt_basis(spec: ContinuousSpec, mesh: Mesh, states: Floats, theta: Floats) -> Mesh | None:
    """Return `mesh` with the nodes and terms of its level for `theta`; None beyond the budget."""
    nodes, rule = mesh.states, mesh.actions
    assert isinstance(nodes, RegressionNodes)
    assert isinstance(rule, ActionWindow | DiscreteActions)
    if mesh.level >= len(_TERM_COUNTS):
        return None
    if isinstance(rule, ActionWindow) and rule.nodes_per_axis > _MAX_NODES_PER_AXIS:
        return None
    count, points = _TERM_COUNTS[mesh.level], _draw_nodes(spec, states, mesh.box, mesh.level)
    term_count = len(nodes.terms) - len(nodes.cosine_terms) + count
    if _estimate_cost(spec, len(points), term_count, rule) > spec.budget:
        return None
    if is_long := spec.effective_horizon > _MAX_SHORT_HORIZON or spec.horizon is None:
        points = _add_descendants(ContinuousSolution(spec, theta), points)
        ridge = max(nodes.ridge / 10, _MIN_LONG_HORIZON_RIDGE)
        nodes = replace(nodes, frame=_enclose_points(points, mesh.box), ridge=ridge)
    nodes = replace(nodes, points=points)
    if not count:
        return replace(mesh, states=nodes)
    # The selection needs only rough values, so it uses the cheaper, current actions and noise.
    chain = spec.with_mesh(replace(spec.chain.mesh, states=nodes)).chain
    if (values := _solve_stable_values(chain, theta)) is None:
        values = ContinuousSolution(spec, theta).value(points)[:, None] / spec.temperature
    nodes = nodes.select_terms(values, count)
    while is_long and nodes.ridge < _MAX_RIDGE:
        chain = spec.with_mesh(replace(spec.chain.mesh, states=nodes)).chain
        if all(_solve_stable_values(chain, scale * theta) is not None for scale in (1, 0.7, 1.4)):
            break
        nodes = replace(nodes, ridge=10 * nodes.ridge)
    return replace(mesh, states=nodes)


def _solve_stable_values(chain: MarkovChainApproximation, theta: Floats) -> Floats | None:
    """Return the values at the nodes, (S, T); None if they exceed any sum of rewards."""
    rewards = chain.features.compute_rewards(theta)[0]
    if (solution := chain.solve_optimal(rewards)) is None:
        return None
    reward_bound = np.abs(rewards + chain.action_nodes[1]).max() + np.log(rewards.shape[1]) + 1
    step_count = chain.horizon or 1 / (1 - chain.discount)
    return solution.values.T if solution.values.max() < reward_bound * step_count else None


def _add_descendants(solution: ContinuousSolution, points: Floats) -> Floats:
    """Replace half of the (S, dim) `points` with states that the policy reaches from the others.

    Over many steps, fitted values diverge unless the nodes cover their own successors.
    """
    count = len(points) // 2
    length = min(solution.spec.effective_horizon, _MAX_DESCENDANT_STEPS)
    descendants = VisitedPoints.from_rollouts(solution, points[: count // 6], 0, length)
    states = descendants.subsample(count).states
    return np.vstack([points[: len(points) - len(states)], states])


def _enclose_points(points: Floats, box: Box) -> Box:
    low = points.min(axis=0)
    return Box(low, np.maximum(points.max(axis=0), low + 1e-9 * box.width))


def _measure_regression_residual(solution: ContinuousSolution, visited: VisitedPoints) -> float:
    """Return the root mean square, in nats, of a backup minus the regression, at `visited`."""
    states, _, steps = visited.subsample(DIAGNOSTIC_SAMPLE_SIZE)
    fitted = solution.chain.interpolate(solution.policy_solution.values[..., None], states, steps)
    return float(
        np.sqrt(np.mean((solution.compute_policy(states, steps).values - fitted[:, 0]) ** 2))
    )


def _mix_states(observed: VisitedPoints, rollouts: VisitedPoints) -> Floats:
    """Return states of which two thirds are observed."""
    count = 2 * len(rollouts.steps)
    states = observed.subsample(count).states
    return np.vstack([np.resize(states, (count, states.shape[1])), rollouts.states])


def _draw_nodes(spec: ContinuousSpec, states: Floats, box: Box, level: int) -> Floats:
    """Return nonterminal nodes in `box`: (N, dim) `states` plus noise of several scales."""
    term_count = math.comb(len(box) + 2, 2) + _TERM_COUNTS[level]
    count, rng = max(_NODES_PER_TERM * term_count, _MIN_NODE_COUNT), np.random.default_rng(level)
    centers = np.resize(rng.permutation(states), (count, len(box)))
    scales = rng.choice(_JITTER_SCALES, (count, 1)) * np.maximum(
        states.std(axis=0), 1e-3 * box.width
    )
    points = centers + scales * rng.standard_normal(centers.shape)
    # Reflection, unlike clipping, puts no atom on the boundary.
    points = box.high - np.abs((points - box.low) % (2 * box.width) - box.width)
    return np.where(spec.simulator.find_terminal(points)[:, None], centers, points)


def _build_action_rule(
    spec: ContinuousSpec, visited: VisitedPoints
) -> ActionWindow | DiscreteActions:
    """Return the first rule: Gaussian for many controls with quadratic features and no bound."""
    if not isinstance(bounds := spec.actions, Box):
        return DiscreteActions(bounds)
    states, actions, _ = visited
    if actions.size:
        margin = np.minimum(actions - bounds.low, bounds.high - actions).min(axis=0)
        is_gaussian = len(bounds) >= _MIN_GAUSSIAN_DIMENSION and (margin > bounds.width / 50).all()
    else:
        actions = np.random.default_rng(0).uniform(
            bounds.low, bounds.high, (len(states), len(bounds))
        )
        is_gaussian = len(bounds) > _MIN_GAUSSIAN_DIMENSION
    if is_gaussian:
        rule = GaussianWindow.from_actions(bounds, states, actions)
        sample = np.resize(states, (_ROLLOUT_COUNT, states.shape[1]))
        offsets = np.random.default_rng(0).uniform(-1, 1, (len(sample), 1, len(bounds)))
        tests = rule.compute_centers(sample) + rule.radius * offsets
        pairs = flatten_state_actions(sample, np.hstack([tests, rule.compute_probes(sample)]))
        table = spec.simulator.compute_features(*pairs).reshape(
            len(sample), rule.probe_count + 1, -1
        )
        errors = table[:, :1] - rule.compute_interpolation(sample, tests) @ table[:, 1:]
        if (np.abs(errors) <= 1e-9 * np.abs(table).max(axis=(0, 1))).all():
            return rule
    return ActionWindow.from_actions(bounds, states, actions)


def _refine_action_rule(
    solution: ContinuousSolution, visited: VisitedPoints
) -> tuple[ActionWindow | DiscreteActions, str]:
    """Return the next rule, and any fault of the current one."""
    mesh, rule = solution.chain.mesh, solution.chain.mesh.actions
    if isinstance(rule, DiscreteActions):
        return rule, ""
    assert isinstance(rule, ActionWindow)
    states, _, steps = visited.subsample(DIAGNOSTIC_SAMPLE_SIZE)
    probabilities = solution.compute_policy(states, steps).probabilities
    if isinstance(rule, GaussianWindow):
        means, covariances = rule.compute_moments(states, probabilities)
        margins = np.array([means - rule.bounds.low, rule.bounds.high - means])
        tails = ndtr(-margins / np.sqrt(covariances.diagonal(axis1=1, axis2=2)))
        if tails.sum(axis=0).mean(axis=0).max() > _MAX_OUT_OF_BOUNDS_PROBABILITY:
            return rule.with_nodes(), "the policy reaches `action_bounds`, so it is not Gaussian"
        return rule, ""
    centers, bounds = rule.compute_centers(states)[:, 0], rule.bounds
    edge_probabilities = sum(
        (probabilities @ (rule.cell_corners == cell)) * (gap > 1e-9 * bounds.width)
        for cell, gap in (
            (0, centers - rule.radius - bounds.low),
            (rule.nodes_per_axis - 1, bounds.high - centers - rule.radius),
        )
    )
    if (
        is_cut := np.mean(edge_probabilities, axis=0) > _MAX_EDGE_PROBABILITY / rule.nodes_per_axis
    ).any():
        radius = np.minimum(rule.radius * np.where(is_cut, 1.5, 1), bounds.width / 2)
        node_count = math.ceil(rule.nodes_per_axis * (radius / rule.radius).max())
        fault = "the policy extends beyond the action nodes"
        return replace(rule, radius=radius, nodes_per_axis=node_count), fault
    effective_count = count_effective_nodes(solution, visited)
    growth = min(1.1 * TARGET_EFFECTIVE_NODES / effective_count, 2)
    # One more node shows the quadrature's error in the change of the estimate.
    extra_count = mesh.level == 0 or rule.node_count < 36
    node_count = max(round(rule.nodes_per_axis * growth), rule.nodes_per_axis + extra_count)
    fault = SHARP_POLICY_FAULT if effective_count < MIN_EFFECTIVE_NODES else ""
    return replace(rule, nodes_per_axis=node_count), fault
