"""The soft Riccati recursion, and feasibility cuts where it fails.

With the reward form R_t in nats and the discounted transition matrix A_t,

    Q_t = R_t + A_t' V_{t+1} A_t,    K_t = -Q_uu^-1 Q_uy,    V_t = Q_yy + Q_yu K_t.

The soft-optimal control is normal with mean K_t y and precision -2 Q_uu, which must be positive
definite. Without a horizon, the optimum is over policies with finite discounted moments. That is
the stabilizing solution, to which policy iteration (Hewer's method) converges from any such policy.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_discrete_are

from fastirl.base.loss import FeasibilityCut
from fastirl.models.linear_quadratic import kernels
from fastirl.models.linear_quadratic.controllers import GaussianController
from fastirl.models.linear_quadratic.system import LinearSystem
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

_MAX_POLICY_ITERATIONS = 60


class RiccatiSolution(NamedTuple):
    """The soft-optimal controller and its value forms, in nats."""

    controller: GaussianController
    values: Floats
    """(T, k, k), without the constants that noise and entropy add."""


class RiccatiFailure(NamedTuple):
    """An infinite value: Q is not concave at `step`, or `unstable_gains` improve on `gains`."""

    gains: Floats
    step: int
    unstable_gains: Floats | None = None

    def format_reason(self, horizon: int | None) -> str:
        """Return the cause, as a clause for error messages."""
        if self.unstable_gains is not None:
            return "an unstable policy has unbounded reward"
        location = "" if horizon is None else f"at step {self.step}, "
        return f"{location}some control has a non-positive quadratic cost"


def solve_riccati(
    system: LinearSystem, rewards: Floats, stabilizing_controller: GaussianController | None
) -> RiccatiSolution | RiccatiFailure:
    """Solve for (T or 1, p, p) `rewards`. `stabilizing_controller` is None with a horizon."""
    with np.errstate(over="ignore", invalid="ignore"):
        if stabilizing_controller is None:
            return _solve_backward(
                system,
                rewards,
                np.zeros((system.augmented_state_size, system.augmented_state_size)),
            )
        return _run_policy_iteration(system, rewards, stabilizing_controller)


def build_baseline_controller(
    system: LinearSystem, coordinate_scales: Floats
) -> GaussianController:
    """Return the LQR controller for unit costs on z divided by `coordinate_scales`, (p,)."""
    k, costs = system.augmented_state_size, np.diag(coordinate_scales**-2.0)
    if system.horizon is not None:
        result = solve_riccati(system, -costs[None], None)
        if isinstance(result, RiccatiFailure):
            raise InputError(
                f"The state grows so fast that values overflow by step {result.step}, counting "
                "back from the horizon. Check A and B, or shorten the horizon."
            )
        return result.controller
    transitions = system.discounted_transitions[0] * coordinate_scales / coordinate_scales[:k, None]
    a, b = transitions[: k - 1, : k - 1], transitions[: k - 1, k:]
    gains = np.zeros((1, system.control_count, k))
    try:
        cost = solve_discrete_are(a, b, np.eye(k - 1), np.eye(system.control_count))
        gains[0, :, :-1] = -np.linalg.solve(
            np.eye(system.control_count) + b.T @ cost @ b, b.T @ cost @ a
        )
    except np.linalg.LinAlgError, ValueError:
        pass  # the system is not stabilizable, which the next check reports
    gains *= coordinate_scales[k:, None] / coordinate_scales[:k]
    if (controller := _build_unit_variance_controller(system, gains)).closed_loop_powers is None:
        raise InputError(
            "Part of the state grows faster than the discount shrinks it, and no control reaches "
            "it, so its features have no finite total. Check A and B, or give a horizon or a "
            "smaller discount."
        )
    return controller


def find_feasibility_cut(
    system: LinearSystem, theta: Floats, failure: RiccatiFailure, coordinate_scales: Floats
) -> FeasibilityCut:
    """Return the constraint that `theta` violates: a direction whose reward must be negative."""
    forms = system.features, system.compute_rewards(theta)[:, :, None]
    if failure.unstable_gains is None:
        precision_factors = system.broadcast_to_steps(
            np.diag(1 / coordinate_scales[system.augmented_state_size :])[None]
        )
        controller = GaussianController(system, failure.gains, precision_factors)
        with np.errstate(over="ignore", invalid="ignore"):
            features, reward = (
                controller.compute_advantages(form).quadratic_terms[failure.step] for form in forms
            )
        direction = np.linalg.eigh(reward[:, 0])[1][:, -1]
    else:
        features, reward = (form[0] for form in forms)
        direction = _find_marginal_mode(system, failure.gains, failure.unstable_gains)
        direction /= np.linalg.norm(direction / coordinate_scales)
    normal, violation = (
        np.einsum("a,ajb,b->j", direction.conj(), form, direction).real
        for form in (features, reward)
    )
    location = failure.format_reason(system.horizon)
    message = (
        f"{location}. Give every control a cost, as the features of `LinearQuadratic.costs` do, or "
        "put a known one in `offset`."
    )
    return FeasibilityCut(normal, float(violation[0]), location, message)


def _solve_backward(
    system: LinearSystem, rewards: Floats, final_value: Floats
) -> RiccatiSolution | RiccatiFailure:
    """Run the recursion for T steps from `final_value`, (k, k)."""
    step_count, k, m = system.step_count, system.augmented_state_size, system.control_count
    gains, factors = np.zeros((step_count, m, k)), np.zeros((step_count, m, m))
    values, workspace = (
        np.empty((step_count + 1, k, k)),
        (np.empty((k, k + m)), np.empty((k + m, k + m))),
    )
    values[-1] = final_value
    step = kernels.run_riccati_recursion(
        system.discounted_transitions,
        np.ascontiguousarray(rewards),
        values,
        gains,
        factors,
        *workspace,
    )
    if step >= 0 or not np.isfinite(values[0]).all():
        return RiccatiFailure(gains, max(step, 0))
    return RiccatiSolution(GaussianController(system, gains, factors), values[:-1])


def _run_policy_iteration(
    system: LinearSystem, rewards: Floats, controller: GaussianController
) -> RiccatiSolution | RiccatiFailure:
    """Return the stationary solution, starting from a stabilizing `controller`."""
    gains, previous_change = controller.gains, np.inf
    for _ in range(_MAX_POLICY_ITERATIONS):
        gains = controller.gains
        result = _solve_backward(
            system, rewards, controller.solve_lyapunov(rewards[0][:, None])[:, 0]
        )
        if isinstance(result, RiccatiFailure):
            return RiccatiFailure(gains, 0)
        controller = result.controller
        if controller.closed_loop_powers is None:
            break
        change = np.linalg.norm(controller.precision_factors @ (controller.gains - gains))
        magnitude = np.linalg.norm(controller.precision_factors @ controller.gains)
        # Convergence is quadratic until rounding error dominates.
        if change <= 1e-13 * magnitude or previous_change <= change < 1e-6 * magnitude:
            return result
        previous_change = change
    return RiccatiFailure(gains, 0, controller.gains)


def _build_unit_variance_controller(system: LinearSystem, gains: Floats) -> GaussianController:
    return GaussianController(system, gains, np.eye(system.control_count)[None])


def _find_marginal_mode(system: LinearSystem, stable: Floats, unstable: Floats) -> Floats:
    """Return the complex z, (p,), with eigenvalue modulus 1 for gains between the two given.

    Those gains improve on `stable`, so the reward of z is non-negative.
    """
    for _ in range(50):
        middle = _build_unit_variance_controller(system, (stable + unstable) / 2)
        if np.abs(np.linalg.eigvals(middle.closed_loop[0])).max() < 1:
            stable = middle.gains
        else:
            unstable = middle.gains
    controller = _build_unit_variance_controller(system, stable)
    eigenvalues, eigenvectors = np.linalg.eig(controller.closed_loop[0])
    return controller.state_to_pair_map[0] @ eigenvectors[:, np.abs(eigenvalues).argmax()]
