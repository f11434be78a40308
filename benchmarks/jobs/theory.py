"""Calls of the functions in `fastirl.theory`, with the sweeps that their algorithms require."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastirl
from fastirl import theory

TheoryCall = tuple[int | None, Callable[[], Any]]
TheoryCalls = dict[str, TheoryCall]


def build_theory_calls(fit: fastirl.Fit) -> TheoryCalls:
    """Return each function's expected sweep count, or None if it has none, and a call of it."""
    model: Any = fit.model
    data, theta, d = fit.demonstrations, fit.theta.to_numpy(), len(fit.theta)
    other_theta, u, v, w = theta * np.random.default_rng(0).normal(1, 0.1, size=(4, d))
    p, q = model.solve(theta).policy, model.solve(other_theta).policy
    potential, steps = np.arange(len(model.states)), None if model.horizon else 30

    def make_call(sweeps: int | None, name: str, *arguments: Any, **options: Any) -> TheoryCall:
        return sweeps, partial(getattr(theory, name), model, *arguments, **options)

    calls = {
        "objective, gradient": make_call(2, "gradient", theta),
        "evaluate": (1, lambda: theory.evaluate(model, p, other_theta).advantages),
        "evaluate: at temperature 0": (
            1,
            lambda: theory.evaluate(model, p, other_theta, temperature=0).advantages,
        ),
        "optimise": (1, lambda: theory.optimise(model, theta, temperature=0).policy),
        "feature_mean": make_call(1, "feature_mean", p),
        "performance_difference": make_call(2, "performance_difference", p, q, u),
        "suboptimality": make_call(2, "suboptimality", p, other_theta),
        "population_loss": make_call(2, "population_loss", p, other_theta),
        "equivalence": make_call(1, "equivalence", theta, other_theta),
        "return_variance": make_call(3, "return_variance", p, other_theta),
        "hessian, fisher_information": make_call(2 + d, "hessian", theta),
        "hessian_vector, hessian_norm": make_call(4, "hessian_vector", theta, u),
        "third_derivative": make_call(8, "third_derivative", theta, u, v, w),
        "feature_covariance": make_call(1 + 2 * d, "feature_covariance", p),
        "effective_dimension": make_call(3 + 4 * d, "effective_dimension", p, theta=other_theta),
        "scores": make_call(1 + d, "scores", data, theta),
        "occupancy": make_call(None, "occupancy", p),
        "entropy": make_call(None, "entropy", p),
        "bregman": make_call(None, "bregman", theta, other_theta),
        "simulate": make_call(None, "simulate", p, 1000, seed=0, steps=steps),
        "shape": make_call(None, "shape", theta, potential),
        "least_variance_reward": make_call(None, "least_variance_reward", p, other_theta),
        "policy_of_reward": make_call(None, "policy_of_reward", theta),
        "reward_of_policy": make_call(None, "reward_of_policy", q),
        "decompose_returns": make_call(None, "decompose_returns", p, other_theta, data),
        "likelihood_loss": make_call(None, "likelihood_loss", data, theta),
        "minmax_loss": make_call(None, "minmax_loss", data, theta),
        "population_minimiser": make_call(None, "population_minimiser", p),
        "excess_kl": make_call(None, "excess_kl", p, other_theta, best=fit),
    }
    if model.horizon is None:
        return calls
    return calls | {
        "residual": make_call(None, "residual", data, theta),
        "largest_total": make_call(1, "largest_total", theta),
        "feature_bound": make_call(2 * d + 1, "feature_bound"),
        "advantage_bound, dikin_radius: at a theta": make_call(3 * d + 2, "advantage_bound", theta),
        "advantage_bound, advantage_bounds": make_call(6 * d + 1, "advantage_bound"),
        "self_concordance": make_call(6 * d + 5, "self_concordance", theta, other_theta),
        "finite_sample_bounds, chi, psi, mean_deviation": make_call(
            12 * d + 40, "finite_sample_bounds", p, episodes=1000, radius=2 * np.linalg.norm(theta)
        ),
    }
