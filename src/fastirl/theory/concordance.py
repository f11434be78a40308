"""Bounds over all feasible trajectories, and the self-concordance of J* (Appendix B of the paper).

B_phi bounds the norm of the feature totals from any step on, and B_Aphi that of Z, the total of
the features' advantages. Both come from max-plus dynamic programming. With
s = B_Aphi |theta - base| / temperature,

    exp(-s) H(base) <= H(theta) <= exp(s) H(base).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import exprel, hyp1f1

from fastirl.base.behavior import apply_observed_start, resolve_theta
from fastirl.base.finite_mdp import FiniteMdp
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.theory.context import CoefficientsLike, RewardLike, TheoryContext
from fastirl.theory.curvature import compute_min_eigenvalue, compute_reduced_hessian, hessian_norm
from fastirl.utils.arrays import Floats


def chi(x: float) -> float:
    """Return (exp(x) - 1) / x.

    Parameters
    ----------
    x : float

    Returns
    -------
    float
        1 at x = 0.
    """
    return float(exprel(x))


def psi(x: float) -> float:
    """Return (exp(x) - 1 - x) / x^2.

    Parameters
    ----------
    x : float

    Returns
    -------
    float
        1/2 at x = 0.
    """
    return float(hyp1f1(1, 3, x)) / 2 if abs(x) < 1 else (chi(x) - 1) / x


def largest_total(model: Model, reward: RewardLike) -> float:
    """Return the maximum total reward over all feasible trajectories.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).

    Returns
    -------
    float
        In units of reward.
    """
    context = _create_finite_horizon_context(model, "largest_total", reward)
    table = context.validate_reward(reward)
    return float(context.mdp.compute_extreme_returns(table, table)[1][0])


def feature_bound(model: Model) -> float:
    """Return B_phi, a bound on the norm of the feature totals.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.

    Returns
    -------
    float
        Holds for every feasible trajectory, from any step on.
    """
    mdp = _create_finite_horizon_context(model, "feature_bound").mdp
    columns = map(mdp.combine_features, np.eye(len(model.names)))
    return float(_compute_norm_bounds(mdp, columns).max())


def advantage_bound(model: Model, theta: CoefficientsLike | None = None) -> float:
    """Return B_Aphi, a bound on |Z| over all feasible trajectories.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.
    theta : (d,) array, dict, Series or fit, optional
        If given, the bound is tighter and holds only at `theta`. By default it is uniform in
        theta, as the theorems require.

    Returns
    -------
    float
        In units of the features.
    """
    if theta is None:
        return min(advantage_bounds(model).values())
    context = _create_finite_horizon_context(model, "advantage_bound", theta)
    mdp, policy = context.mdp, context.validate_policy(resolve_theta(theta), "theta")
    columns = (
        mdp.evaluate_policy(policy, mdp.combine_features(direction))[1]
        for direction in np.eye(len(model.names))
    )
    return float(_compute_norm_bounds(mdp, columns)[0])


def advantage_bounds(model: Model) -> dict[str, float]:
    """Return each bound on |Z| that is uniform in theta.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.

    Returns
    -------
    dict from str to float
        By derivation: "action gaps", "horizon" and, if the transitions are deterministic,
        "deterministic".
    """
    mdp = _create_finite_horizon_context(model, "advantage_bound").mdp
    squares = 0.0
    for column in map(mdp.combine_features, np.eye(len(model.names))):
        low, high = mdp.compute_extreme_returns(*mdp.compute_advantage_bounds(column))
        squares += max(high[0], -low[0]) ** 2
    total_bound = feature_bound(model)
    assert mdp.horizon is not None
    bounds = {"action gaps": float(np.sqrt(squares)), "horizon": 2 * mdp.horizon * total_bound}
    return bounds | ({"deterministic": 2 * total_bound} if mdp.is_deterministic else {})


def dikin_radius(model: Model, theta: CoefficientsLike) -> float:
    """Return the radius around `theta` in which H changes by at most a factor e (Cor. B.4).

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    float
        In the Hessian norm at `theta`.
    """
    _create_finite_horizon_context(model, "dikin_radius")
    model = apply_observed_start(model, theta)
    bound = advantage_bound(model)
    reduced_hessian = compute_reduced_hessian(model, theta, "dikin_radius")[1]
    return model.tags.temperature * compute_min_eigenvalue(reduced_hessian) ** 0.5 / bound


@dataclass(frozen=True)
class ConcordanceBounds:
    """Bounds at one theta from the Hessian at another (Lemma B.3). Ranges are (low, high)."""

    distance: float
    """s = B_Aphi |change| / temperature. It bounds every log likelihood ratio (Prop. B.1), and the
    third derivative along u, u and the change, relative to u' H u (Prop. B.2)."""
    hessian_norm_squared: float
    """change' H change, with H at the base."""

    @property
    def hessian_factor(self) -> tuple[float, float]:
        """The multiples of H(base) that bound H on the segment from `base` to `theta`."""
        with np.errstate(over="ignore"):
            return float(np.exp(-self.distance)), float(np.exp(self.distance))

    @property
    def bregman(self) -> tuple[float, float]:
        """The range of `bregman(model, theta, base)`."""
        return self._compute_range(psi)

    @property
    def gradient_gap(self) -> tuple[float, float]:
        """The range of change . (change in the gradient): temperature * the symmetric KL."""
        return self._compute_range(chi)

    def _compute_range(self, factor: Callable[[float], float]) -> tuple[float, float]:
        if not (squared_norm := self.hessian_norm_squared):
            return 0.0, 0.0  # even if the factor is infinite
        return factor(-self.distance) * squared_norm, factor(self.distance) * squared_norm


def self_concordance(
    model: Model, theta: CoefficientsLike, base: CoefficientsLike
) -> ConcordanceBounds:
    """Return the bounds between `base` and `theta` that the Hessian at `base` implies.

    Parameters
    ----------
    model : Tabular
        With a horizon and no discount.
    theta, base : (d,) array, dict, Series or fit

    Returns
    -------
    ConcordanceBounds
        With `distance`, `hessian_factor`, `bregman` and `gradient_gap`.
    """
    _create_finite_horizon_context(model, "self_concordance")
    model = apply_observed_start(model, base, theta)
    theta, base = (validate_theta(resolve_theta(value), model.names) for value in (theta, base))
    distance = advantage_bound(model) * float(np.linalg.norm(theta - base)) / model.tags.temperature
    return ConcordanceBounds(distance, hessian_norm(model, base, theta - base) ** 2)


def _create_finite_horizon_context(
    model: Model, function_name: str, *arguments: object
) -> TheoryContext:
    context = TheoryContext(model, function_name, *arguments)
    context.check_finite_undiscounted()
    return context


def _compute_norm_bounds(mdp: FiniteMdp, columns: Iterable[Floats]) -> Floats:
    """Bound the norm of a vector's total from each step on, (T,), given its components' tables."""
    squares, componentwise_squares = np.zeros((1, 1, 1)), 0.0
    for column in columns:
        low, high = mdp.compute_extreme_returns(column, column)
        componentwise_squares = componentwise_squares + np.maximum(high, -low) ** 2
        squares = squares + column * column
    norms = np.sqrt(squares)
    return np.minimum(mdp.compute_extreme_returns(norms, norms)[1], np.sqrt(componentwise_squares))
