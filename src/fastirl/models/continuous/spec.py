"""The validated definition of a continuous model, optionally on a mesh."""

import copy
import math
from dataclasses import dataclass

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.models.continuous.basis import RegressionNodes
from fastirl.models.continuous.episodes import (
    ContinuousDecisions,
    ObservedPoints,
    flatten_decisions,
)
from fastirl.models.continuous.fitted_values import FittedValueApproximation
from fastirl.models.continuous.markov_chain import MarkovChainApproximation, Mesh
from fastirl.models.continuous.simulator import Simulator
from fastirl.models.continuous.spaces import Box, StartDistribution
from fastirl.utils.arrays import Array, Bools, Floats


@dataclass(frozen=True, eq=False)
class ContinuousSpec:
    """The arguments of `Continuous`, validated."""

    simulator: Simulator
    state_bounds: Box
    actions: Box | Array
    """The bounds of a continuous action, or the (A, k) discrete actions."""
    horizon: int | None
    discount: float
    start: StartDistribution | None
    temperature: float
    resolution: int | None
    budget: float
    has_subjective_dynamics: bool
    """Whether the agent plans with `step` even if the observed transitions contradict it."""
    observed: ObservedPoints | None = None
    """The fitted decisions, once a fit's solution or predictions need them."""
    approximation: MarkovChainApproximation | None = None
    """The Markov chain on the current mesh. Specs that share it share its cached tables."""

    @property
    def mesh(self) -> Mesh | None:
        """The current mesh, if any."""
        return None if self.approximation is None else self.approximation.mesh

    @property
    def chain(self) -> MarkovChainApproximation:
        """`approximation`, for a spec that is known to have a mesh."""
        assert self.approximation is not None
        return self.approximation

    @property
    def is_adaptive(self) -> bool:
        """Whether refinement, and not `resolution`, determines the final mesh."""
        return self.resolution is None

    @property
    def action_dimension(self) -> int:
        """The length k of an action."""
        return len(self.actions) if isinstance(self.actions, Box) else self.actions.shape[1]

    @property
    def has_fitted_values(self) -> bool:
        """Whether the current mesh holds a regression basis, and not interpolation nodes."""
        return isinstance(self.approximation, FittedValueApproximation)

    @property
    def effective_horizon(self) -> int:
        """The number of steps that hold 95% of the discounted weight."""
        count = math.ceil(3 / (1 - self.discount)) if self.discount < 1 else math.inf
        return int(min(count, self.horizon or math.inf))

    @property
    def policy_signature(self) -> tuple[object, ...]:
        """Equal for two specs if a policy of either is a valid policy of the other."""
        box = self.actions if isinstance(self.actions, Box) else None
        actions = np.array(self.actions if box is None else [box.low, box.high]).tolist()
        return len(self.state_bounds), box is None, actions, self.horizon

    def with_mesh(self, mesh: Mesh | None) -> ContinuousSpec:
        """Return this spec on `mesh`; itself, with its cached tables, if that is its mesh."""
        if mesh is None or mesh is self.mesh:
            return self
        is_fitted = isinstance(mesh.states, RegressionNodes)
        chain = (FittedValueApproximation if is_fitted else MarkovChainApproximation)(
            self.simulator, mesh, self.horizon, self.temperature, self.discount
        )
        return copy.replace(self, approximation=chain)

    def with_simulator(self, simulator: Simulator) -> ContinuousSpec:
        """Return this spec with `simulator`, on the same mesh."""
        return copy.replace(self, simulator=simulator, approximation=None).with_mesh(self.mesh)

    def with_discount(self, discount: float) -> ContinuousSpec:
        """Return this spec with `discount`, on the same mesh."""
        if discount == self.discount:
            return self
        chain = self.approximation and self.approximation.with_discount(discount)
        return copy.replace(self, discount=discount, approximation=chain)

    def match_actions(self, actions: Floats) -> tuple[Array, Bools]:
        """Return the valid action nearest to each of (m, k) `actions`, and whether it is equal."""
        if isinstance(space := self.actions, Box):
            return actions.clip(space.low, space.high), ~space.is_outside(actions).any(axis=1)
        matches: Array = np.asarray(np.isclose(actions[:, None], space).all(axis=2))
        return space[matches.argmax(axis=1)], matches.any(axis=1)

    def extract_decisions(self, episodes: Episodes) -> ContinuousDecisions:
        """Validate `episodes` against this spec, and return one row per decision."""
        return flatten_decisions(
            episodes, self.simulator, len(self.state_bounds), self.actions, self.horizon
        )

    def discretize_start(self, start: StartDistribution) -> tuple[Floats, Floats]:
        """Return states, (m, dim), and probabilities, (m,); finer meshes draw more states."""
        return start.discretize(1000 << max(min(self.chain.mesh.level, 6), 0))
