"""What the refinement of a grid and of a regression basis both examine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastirl.models.continuous.episodes import ContinuousDecisions
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.quadrature import DiscreteActions
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.utils.arrays import Array, Floats, Ints

DIAGNOSTIC_SAMPLE_SIZE = 400
_MAX_ROLLOUT_LENGTH = 100
# Effective action nodes per axis. For a Gaussian policy, 3 means a spacing of 1.2 deviations.
TARGET_EFFECTIVE_NODES, MIN_EFFECTIVE_NODES = 2.8, 2.0
SHARP_POLICY_FAULT = "the policy is sharper than the action nodes can follow"


class MeshDiagnosis(NamedTuple):
    """The fields of a `MeshAssessment`, with the next mesh in place of the next model."""

    next_mesh: Mesh | None
    spacing: float
    fault: str
    remark: str


class VisitedPoints(NamedTuple):
    """Decisions that guide node placement: (N, dim) states, (N, k) actions, (N,) steps."""

    states: Floats
    actions: Array
    steps: Ints

    @classmethod
    def from_decisions(cls, decisions: ContinuousDecisions) -> VisitedPoints:
        """Return the decisions of positive weight."""
        has_weight = decisions.weights > 0
        return cls(
            decisions.states[has_weight], decisions.actions[has_weight], decisions.steps[has_weight]
        )

    @classmethod
    def from_states(cls, states: Floats) -> VisitedPoints:
        """Return (N, dim) `states` at step 0, with no actions."""
        return cls(states, states[:, :0], np.zeros(len(states), np.int64))

    @classmethod
    def from_rollouts(
        cls,
        solution: ContinuousSolution,
        initial_states: Floats,
        first_steps: Ints | int = 0,
        max_length: int | None = None,
    ) -> VisitedPoints:
        """Return the decisions of one seeded rollout from each of the (m, dim) `initial_states`."""
        spec, first_steps = solution.spec, np.full(len(initial_states), first_steps)
        max_length = max_length or spec.horizon or min(spec.effective_horizon, _MAX_ROLLOUT_LENGTH)
        states, actions, lengths, _ = solution.simulate_rollouts(
            initial_states, first_steps, max_length, np.random.default_rng(0)
        )
        rows, elapsed = np.nonzero(np.arange(actions.shape[1]) < lengths[:, None])
        steps = first_steps[rows] + elapsed * (spec.horizon is not None)
        return cls(states[rows, elapsed], actions[rows, elapsed], steps)

    @classmethod
    def concatenate(cls, parts: Sequence[VisitedPoints]) -> VisitedPoints:
        """Return the decisions of all `parts`."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def subsample(self, count: int) -> VisitedPoints:
        """Return a seeded random subset of at most `count` decisions."""
        indices = np.random.default_rng(0).permutation(len(self.steps))[:count]
        return VisitedPoints(self.states[indices], self.actions[indices], self.steps[indices])


def count_effective_nodes(solution: ContinuousSolution, visited: VisitedPoints) -> float:
    """Return the lower quartile over decisions of the effective node count on the sharpest axis."""
    rule = solution.chain.mesh.actions
    if isinstance(rule, DiscreteActions):
        return math.inf
    states, _, steps = visited.subsample(DIAGNOSTIC_SAMPLE_SIZE)
    axes = range(1, len(rule.bounds) + 1)
    probabilities = solution.compute_policy(states, steps).probabilities.reshape(
        -1, *[rule.nodes_per_axis] * len(axes)
    )
    concentrations = []
    for axis in axes:
        # Condition on the other coordinates, so that a narrow diagonal ridge counts as sharp.
        slices = np.moveaxis(probabilities, axis, -1).reshape(
            len(probabilities), -1, rule.nodes_per_axis
        )
        concentrations.append(((slices**2).sum(axis=2) / (slices.sum(axis=2) + 1e-300)).sum(axis=1))
    return 1 / float(np.quantile(np.max(concentrations, axis=0), 0.75))
