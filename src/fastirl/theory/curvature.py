"""Derivatives of the optimal soft objective J* in theta (Appendix A.4 of the paper).

With Z the total of the features' advantages along a trajectory of the soft-optimal policy,

    grad J* = E[feature totals],    H = E[Z Z'] / temperature.
"""

from dataclasses import dataclass

import numpy as np

from fastirl.analysis.comparison import compare, identify
from fastirl.base.behavior import (
    apply_observed_start,
    require_finite_mdp,
    resolve_theta,
    solve_with_derivatives,
    validate_single_model,
)
from fastirl.base.finite_mdp import Tabulation
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.numerics import null_space
from fastirl.theory.context import CoefficientsLike, PolicyLike, TheoryContext
from fastirl.theory.losses import population_minimiser
from fastirl.theory.returns import feature_covariance
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import ThetaLike


def objective(model: Model, theta: CoefficientsLike) -> float:
    """Return J*, the mean soft value of the start.

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    float
        In units of reward.
    """
    return solve_with_derivatives(model, theta, "objective").objective


def gradient(model: Model, theta: CoefficientsLike) -> Floats:
    """Return the gradient of J*: the expected feature totals (Lemma A.13).

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    (d,) array
    """
    return solve_with_derivatives(model, theta, "gradient").gradient


def hessian(model: Model, theta: CoefficientsLike) -> Floats:
    """Return H = E[Z Z'] / temperature; Z sums the features' advantages (Lemma A.13).

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    (d, d) array
    """
    return solve_with_derivatives(model, theta, "hessian").hessian


def fisher_information(model: Model, theta: CoefficientsLike) -> Floats:
    """Return the Fisher information of one episode: H / temperature (Cor. A.15).

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    (d, d) array
    """
    return (
        solve_with_derivatives(model, theta, "fisher_information").hessian / model.tags.temperature
    )


def hessian_vector(model: Model, theta: CoefficientsLike, vector: ThetaLike) -> Floats:
    """Return H @ vector; for a finite MDP, in two sweeps and without forming H.

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit
    vector : (d,) array, dict or Series

    Returns
    -------
    (d,) array
    """
    if validate_single_model(model, "hessian_vector").get_capability(Tabulation) is None:
        solution = solve_with_derivatives(model, theta, "hessian_vector")
        return solution.hessian @ validate_theta(vector, model.names)
    context = TheoryContext(model, "hessian_vector", theta)
    mdp, policy = context.mdp, context.validate_policy(resolve_theta(theta), "theta")
    policy_jvp = mdp.evaluate_policy(policy, context.compute_direction_rewards(vector))[1]
    policy_jvp *= policy.probabilities
    occupancy = mdp.compute_state_occupancy(policy)
    return mdp.compute_feature_mean_jvp(policy, occupancy, policy_jvp) / mdp.temperature


def hessian_norm(model: Model, theta: CoefficientsLike, vector: ThetaLike) -> float:
    """Return sqrt(vector' H vector), with H at `theta`.

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta : (d,) array, dict, Series or fit
    vector : (d,) array, dict or Series

    Returns
    -------
    float
    """
    validate_single_model(model, "hessian_norm")
    squared_norm = validate_theta(vector, model.names) @ hessian_vector(model, theta, vector)
    return float(np.sqrt(max(squared_norm, 0.0)))


def third_derivative(
    model: Model, theta: CoefficientsLike, u: ThetaLike, v: ThetaLike, w: ThetaLike
) -> float:
    """Return the third derivative of J* along `u`, `v` and `w` (Lemma A.13).

    Parameters
    ----------
    model : Tabular
    theta : (d,) array, dict, Series or fit
    u, v, w : (d,) array, dict or Series

    Returns
    -------
    float
        In units of reward.
    """
    context = TheoryContext(model, "third_derivative", theta)
    mdp, policy = context.mdp, context.validate_policy(resolve_theta(theta), "theta")

    def compute_advantages(reward: Floats) -> Floats:
        return mdp.evaluate_policy(policy, reward)[1]

    a, b, c = (
        compute_advantages(context.compute_direction_rewards(direction)) for direction in (u, v, w)
    )
    # Each advantage multiplies the product of the other two, at the same step and at later steps.
    terms = compute_advantages(b * c) * a
    terms += compute_advantages(a * c) * b
    product = a * b
    terms += (compute_advantages(product) - 2 * product) * c
    by_state = np.einsum("tsa,tsa->ts", policy.probabilities, terms)
    return float(np.vdot(mdp.compute_state_occupancy(policy), by_state)) / model.tags.temperature**2


def bregman(model: Model, theta: CoefficientsLike, base: CoefficientsLike) -> float:
    """Return J*(theta) - J*(base) - (theta - base) . grad J*(base).

    Parameters
    ----------
    model : Model
        One model that provides J* and its derivatives.
    theta, base : (d,) array, dict, Series or fit

    Returns
    -------
    float
        In units of reward. Equals temperature * KL(policy of `base` || policy of `theta`) (Cor.
        A.14).
    """
    model = apply_observed_start(validate_single_model(model, "bregman"), base, theta)
    theta, base = (validate_theta(resolve_theta(value), model.names) for value in (theta, base))
    return model.tags.temperature * compare(model, base, theta).kl


@dataclass(frozen=True)
class EffectiveDimension:
    """d* = tr(Sigma H^-1), in units of the temperature: divide by it to compare with d."""

    action: float
    """Temperature * d, for a well-specified model and no discount."""
    dynamics: float
    """0 if the transitions and the start are deterministic."""
    least_curvature: float
    """The smallest eigenvalue of H outside its null space."""

    @property
    def total(self) -> float:
        """d*: the sum of `action` and `dynamics`."""
        return self.action + self.dynamics


def effective_dimension(
    model: Model,
    expert: PolicyLike,
    *,
    theta: CoefficientsLike | None = None,
    radius: float | None = None,
) -> EffectiveDimension:
    """Return d* = tr(Sigma H^-1), where Sigma is the covariance of the expert's feature totals.

    The excess KL of Min-Max on n episodes tends to d* / (2 * temperature * n). The null space
    of H is excluded.

    Parameters
    ----------
    model : Tabular
    expert : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    theta : (d,) array, dict, Series or fit, optional
        Where H is evaluated; by default at the population minimizer.
    radius : float, optional
        The constraint |theta| <= radius on that minimizer.

    Returns
    -------
    EffectiveDimension
        With `total`, its parts `action` and `dynamics`, and `least_curvature`.
    """
    require_finite_mdp(model, "effective_dimension")
    model = apply_observed_start(model, expert, theta)
    covariance = feature_covariance(model, expert)
    if theta is None:
        theta = minimizer = population_minimiser(model, expert, radius=radius)
        if minimizer.status == "unbounded":
            raise InputError(
                "No finite theta minimizes the loss: `expert` has probability 0 for an action that "
                "has positive probability at every theta. Give a `radius`."
            )
    basis, reduced_hessian = compute_reduced_hessian(model, theta, "effective_dimension")
    action, dynamics = (
        float(np.trace(np.linalg.solve(reduced_hessian, basis.T @ component @ basis)))
        for component in (covariance.action, covariance.dynamics)
    )
    return EffectiveDimension(action, dynamics, compute_min_eigenvalue(reduced_hessian))


def compute_reduced_hessian(
    model: Model, theta: CoefficientsLike, function_name: str
) -> tuple[Floats, Floats]:
    """Return an orthonormal basis, (d, k), of the identified directions, and H in it, (k, k)."""
    basis = null_space.orthonormalize_columns(
        null_space.compute_orthogonal_complement(identify(model).null)
    )
    reduced_hessian = basis.T @ solve_with_derivatives(model, theta, function_name).hessian @ basis
    if not len(reduced_hessian):
        raise InputError("No feature changes behavior, so H is 0. See `fastirl.identify`.")
    if compute_min_eigenvalue(reduced_hessian) <= 0:
        raise InputError(
            "The policy is nearly deterministic at this theta, so H is numerically singular. "
            "Use a smaller theta or `radius`, or a higher temperature."
        )
    return basis, reduced_hessian


def compute_min_eigenvalue(reduced_hessian: Floats) -> float:
    """Return the smallest eigenvalue of a (k, k) matrix, or 0 if it is not positive definite.

    Computing it from the inverse keeps it accurate when the features' scales differ.
    """
    try:
        factor = np.linalg.cholesky(reduced_hessian)
    except np.linalg.LinAlgError:
        return 0.0
    return float(np.linalg.norm(np.linalg.inv(factor), 2) ** -2)
