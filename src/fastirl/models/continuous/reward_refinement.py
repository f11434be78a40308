"""Mesh refinement for a flexible reward, which can overfit the nodes and inflate the likelihood."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.models.continuous import meshing
from fastirl.models.continuous.diagnostics import VisitedPoints
from fastirl.models.continuous.loss import build_loss
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.quadrature import ActionQuadrature
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats

# In nats per decision.
_MAX_LOG_LIKELIHOOD_GAP = 0.01


def refine_for_reward(
    spec: ContinuousSpec, reward_spec: ContinuousSpec, episodes: Episodes
) -> tuple[Mesh | None, str]:
    """Return a finer mesh, if needed and within the budget, and the fault of the current mesh.

    `reward_spec` is `spec` with the learned reward as its only feature.
    """
    decisions = spec.extract_decisions(episodes)

    def compute_log_densities(mesh: Mesh) -> Floats:
        loss = build_loss(reward_spec.with_mesh(mesh), episodes, "mle")
        return loss.evaluate(np.ones(1)).observed_log_densities

    log_densities = compute_log_densities(spec.chain.mesh)
    for kind, mesh in _iter_finer_meshes(spec, VisitedPoints.from_decisions(decisions)):
        differences = compute_log_densities(mesh) - log_densities
        # The mean is spurious likelihood; the mean square is about twice a KL divergence.
        mean, mean_square = np.average(
            [differences, differences**2], axis=1, weights=decisions.weights
        )
        if (gap := abs(mean) + mean_square / 2) > _MAX_LOG_LIKELIHOOD_GAP:
            rule, fault = mesh.actions, f"more {kind} nodes move the log-likelihood by {gap:.2g}"
            has_too_many_nodes = (
                isinstance(rule, ActionQuadrature)
                and rule.nodes_per_axis > meshing.MAX_ACTION_NODES
            )
            exceeds_limits = (
                has_too_many_nodes or meshing.estimate_sweep_cost(spec, mesh) > spec.budget
            )
            return None if exceeds_limits else mesh, f"{fault} per decision"
    return None, ""


def _iter_finer_meshes(spec: ContinuousSpec, visited: VisitedPoints) -> Iterator[tuple[str, Mesh]]:
    """Yield the mesh with more action nodes, then the mesh with more state nodes."""
    mesh = spec.chain.mesh
    if isinstance(mesh.actions, ActionQuadrature):
        yield "action", replace(mesh, actions=meshing.scale_action_nodes(mesh.actions, 1.7))
    if spec.is_adaptive:
        yield "state", meshing.build_mesh(spec, mesh.level + 1, mesh.box, mesh.actions, visited)
