"""A linear-quadratic problem, and its baseline: L-BFGS with PyTorch autograd.

20 states, 5 controls, 25 diagonal cost features, 100 steps and 1,000 episodes. Each contender goes
from arrays to coefficients. The baselines reduce the episodes to second moments once, run the same
soft Riccati recursion in double precision, and start from costs of 1. They stop at a gradient of
1e-6 per step, as the SciPy baseline of the other suites does. The plain one is SciPy's L-BFGS-B in
theta, with positivity bounds. The tuned one is PyTorch's L-BFGS, with a longer history, in the
logarithms of the costs, which suits only these features.
"""

from typing import Any

import numpy as np
from scipy.optimize import minimize

import fastirl
from benchmarks.problem import Floats

STATE_DIMENSION, ACTION_DIMENSION, STEP_COUNT, EPISODE_COUNT = 20, 5, 100, 1000
NOISE_VARIANCE = 0.01


def make_problem() -> tuple[Floats, Floats, Floats, Floats]:
    """Return A, B, and the states and actions of an expert whose costs run from 0.3 to 3."""
    rng = np.random.default_rng(0)
    a = np.eye(STATE_DIMENSION) + 0.1 * rng.normal(
        size=(STATE_DIMENSION, STATE_DIMENSION)
    ) / np.sqrt(STATE_DIMENSION)
    b = 0.3 * rng.normal(size=(STATE_DIMENSION, ACTION_DIMENSION))
    theta = np.exp(rng.uniform(np.log(0.3), np.log(3), STATE_DIMENSION + ACTION_DIMENSION))
    expert = build_model(a, b).changed(start=(np.zeros(STATE_DIMENSION), 1.0)).solve(theta)
    episodes = expert.simulate(EPISODE_COUNT, seed=rng)
    return a, b, np.asarray(episodes.states)[:, :STEP_COUNT].copy(), np.asarray(episodes.actions)


def build_model(a: Floats, b: Floats) -> fastirl.LinearQuadratic:
    costs = fastirl.LinearQuadratic.costs(STATE_DIMENSION, ACTION_DIMENSION)
    return fastirl.LinearQuadratic(a, b, costs, horizon=STEP_COUNT, noise=NOISE_VARIANCE)


def fit_with_fastirl(
    a: Floats, b: Floats, states: Floats, actions: Floats, method: str
) -> fastirl.Fit:
    return fastirl.fit(build_model(a, b), fastirl.Demonstrations(states, actions), method=method)


def fit_with_autograd(
    a: Floats, b: Floats, states: Floats, actions: Floats, method: str, *, is_tuned: bool
) -> Floats:
    import torch

    n, dynamics = STATE_DIMENSION, torch.from_numpy(np.hstack([a, b]))
    pairs = torch.from_numpy(np.concatenate([states, actions], axis=2)).transpose(0, 1)
    moments = pairs.mT @ pairs / EPISODE_COUNT
    totals = moments.sum(dim=0).diagonal()

    def compute_loss(theta: Any) -> Any:
        cost = torch.diag(theta)
        value, results = torch.zeros(n, n, dtype=torch.float64), []
        for _ in range(STEP_COUNT):
            q = cost + dynamics.T @ value @ dynamics
            gain = torch.linalg.solve(q[n:, n:], q[n:, :n])
            value = q[:n, :n] - q[:n, n:] @ gain
            value = (value + value.T) / 2
            results.append((q, value))
        qs, values = (torch.stack(part[::-1]) for part in zip(*results, strict=True))
        loss = -torch.logdet(qs[:, n:, n:]).sum() / 2
        if method == "mle":
            loss = loss + (qs * moments).sum() - (values * moments[:, :n, :n]).sum()
        else:
            loss = loss + theta @ totals - (values[0] * moments[0, :n, :n]).sum()
            loss = loss - NOISE_VARIANCE * torch.einsum("tii->", values[1:])
        return loss / STEP_COUNT

    parameters = torch.full(
        (n + ACTION_DIMENSION,), 0.0 if is_tuned else 1.0, dtype=torch.float64
    ).requires_grad_()

    def evaluate_closure() -> Any:
        parameters.grad = None
        (loss := compute_loss(parameters.exp() if is_tuned else parameters)).backward()
        return loss.detach()

    if is_tuned:
        options = {"tolerance_grad": 1e-6, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS([parameters], max_iter=2000, **options).step(evaluate_closure)
        return parameters.detach().exp().numpy()

    def compute_value_and_gradient(theta: Floats) -> tuple[float, Floats]:
        parameters.data = torch.tensor(theta)
        return evaluate_closure().item(), parameters.grad.numpy()

    start, options = np.ones(n + ACTION_DIMENSION), {"gtol": 1e-6, "ftol": 0}
    bounds = [(1e-3, None)] * len(start)
    results = minimize(compute_value_and_gradient, start, jac=True, bounds=bounds, options=options)
    return results.x
