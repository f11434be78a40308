"""The soft-optimal policy and values of a linear-quadratic model at one theta."""

import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import override

import numpy as np

from fastirl.base.agent import Conditions, DeployableSolution, check_conditions
from fastirl.base.conventions import require_start, validate_max_steps
from fastirl.base.solution import DifferentiableSolution
from fastirl.demonstrations import Demonstrations
from fastirl.models.linear_quadratic import riccati
from fastirl.models.linear_quadratic.agent import QuadraticAgent
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.models.linear_quadratic.system import Gaussian, compute_psd_factor
from fastirl.utils.arrays import Floats, make_rng, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Seed


@dataclass(frozen=True)
class GaussianPolicy:
    """In state x the control is normal, with mean `gain @ x + intercept` and this covariance."""

    gain: Floats
    intercept: Floats
    covariance: Floats

    @property
    def policy(self) -> GaussianPolicy:
        """This object, so that a policy is accepted wherever a solution is."""
        return self


class QuadraticSolution(DifferentiableSolution, DeployableSolution):
    """Values, policy and occupancy. Arrays have a leading time axis if the model has a horizon."""

    def __init__(self, spec: QuadraticSpec, theta: Floats) -> None:
        self.theta, self._spec, self._system = theta, spec, spec.system
        with np.errstate(over="ignore", invalid="ignore"):
            result = riccati.solve_riccati(
                self._system, self._system.compute_rewards(theta), spec.stabilizing_controller
            )
        if isinstance(result, riccati.RiccatiFailure):
            raise InputError(
                f"The value is infinite at this theta: {result.format_reason(spec.horizon)}. Theta "
                "multiplies rewards, so a positive coefficient needs a feature such as -u^2."
            )
        self.controller, self._values = result

    @cached_property
    def policy(self) -> GaussianPolicy:
        """The `gain`, (m, n), `intercept`, (m,), and `covariance`, (m, m), of the control."""
        parts = (
            self.controller.gains[..., :-1],
            self.controller.gains[..., -1],
            self.controller.covariance,
        )
        return GaussianPolicy(*(self._squeeze_time_axis(part.copy()) for part in parts))

    @cached_property
    def values(self) -> Floats:
        """(n + 1, n + 1) matrices V: the soft value of x is y' V y, with y = (x, 1)."""
        system, values = self._system, self._values.copy()
        next_values = np.roll(values, -1, axis=0)
        if system.horizon is not None:
            next_values[-1] = 0.0
        constants = self.controller.log_normalizers + system.discount * (
            next_values * system.noise_covariances
        ).sum(axis=(1, 2))
        if system.horizon is None:
            constants /= 1 - system.discount
        for t in reversed(range(len(constants) - 1)):
            constants[t] += system.discount * constants[t + 1]
        values[:, -1, -1] += constants
        return self._squeeze_time_axis(self._spec.temperature * values)

    @cached_property
    def occupancy(self) -> Floats:
        """(n + m + 1, n + m + 1): the discounted expectation of z z', with z = (x, u, 1)."""
        k = self._system.augmented_state_size
        order = np.r_[: k - 1, k : k + self._system.control_count, k - 1]
        return self._squeeze_time_axis(
            self.controller.compute_pair_moments(self._state_moments)[:, order[:, None], order]
        )

    @cached_property
    def objective(self) -> float:
        """J*: the mean soft value of the start, in units of reward."""
        initial_values = self.values if self._system.horizon is None else self.values[0]
        return float(np.vdot(self._start.second_moments, initial_values))

    @cached_property
    def gradient(self) -> Floats:
        """(d,): the gradient of `objective`, which is each feature's expected discounted total."""
        return self._spec.temperature * self.controller.compute_feature_totals(self._state_moments)

    @cached_property
    def hessian(self) -> Floats:
        """(d, d): the Hessian of `objective`."""
        advantages = self.controller.compute_advantages(self._system.features)
        return self._spec.temperature * advantages.compute_gram(self._state_moments)

    @override
    def build_agent(self, conditions: Conditions) -> QuadraticAgent:
        check_conditions(conditions)
        return QuadraticAgent(self._spec, self.theta, self.controller)

    def simulate(self, episodes: int, *, seed: Seed, steps: int | None = None) -> Demonstrations:
        """Sample episodes from the start distribution.

        Parameters
        ----------
        episodes : int
            The number of episodes.
        seed : int or numpy.random.Generator
        steps : int, optional
            The maximum number of decisions per episode. Required without a horizon, because the
            discount does not terminate episodes.

        Returns
        -------
        Demonstrations
            With states (episodes, steps + 1, n) and actions (episodes, steps, m). The final state
            is omitted if the model does not define the last transition.
        """
        system, controller, k = self._system, self.controller, self._system.augmented_state_size
        episode_count = validate_integer(episodes, "episodes", minimum=1)
        if steps is None and system.horizon is None:
            raise InputError(
                "With horizon=None, episodes do not terminate. Pass `steps`: their length."
            )
        length = validate_max_steps(steps, system.horizon or sys.maxsize)
        byte_count = 32 * episode_count * (length + 1) * (k + system.control_count)
        check_memory(byte_count, "Simulating these episodes", "Lower `episodes` or `steps`.")
        rng, start = make_rng(seed), self._start
        initial_states = (
            start.mean
            + rng.normal(size=(episode_count, k - 1)) @ compute_psd_factor(start.covariance).T
        )
        transitions = system.broadcast_to_steps(system.transition_matrices)[:length]
        noise_factors = system.broadcast_to_steps(
            compute_psd_factor(system.noise_covariances[:, :-1, :-1])
        )[:length]
        gains, covariance_factors = (
            controller.gains[:length],
            controller.covariance_factors[:length],
        )
        # Each step draws the control noise and then, unless it is zero, the transition noise.
        is_drawn = np.ones((length, episode_count * (system.control_count + k - 1)), bool)
        is_drawn[:, episode_count * system.control_count :] = noise_factors.reshape(
            len(noise_factors), -1
        ).any(1, keepdims=True)
        draws = np.zeros(is_drawn.shape)
        draws[is_drawn] = rng.normal(size=np.count_nonzero(is_drawn))
        control_noise, state_noise = np.split(draws, [episode_count * system.control_count], axis=1)
        actions = control_noise.reshape(length, episode_count, -1) @ covariance_factors.mT
        states = np.ones((length + 1, episode_count, k))
        states[0, :, :-1] = initial_states
        np.matmul(actions, transitions[..., k:].mT, out=states[1:])
        states[1:, :, :-1] += state_noise.reshape(length, episode_count, -1) @ noise_factors.mT
        closed_loops = (transitions[..., :k] + transitions[..., k:] @ gains).mT
        with np.errstate(over="ignore", invalid="ignore"):
            for current, following, closed_loop in zip(
                states, states[1:], cycle(closed_loops), strict=False
            ):
                following += current.dot(closed_loop)
            actions += states[:-1] @ gains.mT
        if not np.isfinite(states[-1]).all():
            raise InputError("The simulated state overflows. Lower `steps`.")
        state_count = length + (length != system.horizon or self._spec.has_final_transition)
        return Demonstrations(states[:state_count, :, :-1].swapaxes(0, 1), actions.swapaxes(0, 1))

    @cached_property
    def _state_moments(self) -> Floats:
        return self.controller.compute_moments_from_start(self._start)

    @property
    def _start(self) -> Gaussian:
        return require_start(self._spec.start)

    def _squeeze_time_axis(self, array: Floats) -> Floats:
        return array[0] if self._system.horizon is None else array
