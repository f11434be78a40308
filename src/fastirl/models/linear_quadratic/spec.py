"""The validated definition of a linear-quadratic model."""

from dataclasses import dataclass

from fastirl.models.linear_quadratic.controllers import GaussianController
from fastirl.models.linear_quadratic.regression import DynamicsEstimate
from fastirl.models.linear_quadratic.system import Gaussian, LinearSystem


@dataclass(frozen=True, eq=False)
class QuadraticSpec:
    """The arguments of `LinearQuadratic`, validated and in the coordinates of the recursions."""

    system: LinearSystem
    start: Gaussian | None
    temperature: float
    feature_names: tuple[str, ...]
    state_names: tuple[str, ...]
    control_names: tuple[str, ...]
    stabilizing_controller: GaussianController | None
    """The starting point of policy iteration; None with a horizon."""
    has_final_transition: bool
    """False if a time-varying matrix omits the transition after the last decision."""
    is_noise_specified: bool
    """False if `noise` was omitted, so that its value of 0 says nothing about the data."""
    dynamics_estimate: DynamicsEstimate | None = None
    """The source of A, B, the drift and the noise; None if they are known."""

    @property
    def horizon(self) -> int | None:
        """The number of decisions; None if unlimited."""
        return self.system.horizon
