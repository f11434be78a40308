"""Jobs for the non-tabular families, at two sizes, in shapes that their own suites lack."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

import fastirl
from benchmarks import shapes
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs import tabular
from benchmarks.jobs.common import CHOICE_JOBS, PassCosts, build_common_jobs, exclude_jobs
from benchmarks.jobs.logit import build_logit_jobs
from benchmarks.jobs.mixtures import build_mixture_jobs
from benchmarks.jobs.networks import build_network_jobs, build_route_model_jobs
from benchmarks.jobs.traits import build_trait_jobs
from benchmarks.model_free_problems import build_bus
from benchmarks.roofline import estimate_min_seconds


def build_linear_quadratic_jobs(
    state_dimension: int, step_count: int, episode_count: int, directory: Path
) -> Jobs:
    """A problem with a single episode has no horizon, and a discount of 0.9999."""
    rng, action_dimension = np.random.default_rng(state_dimension), state_dimension // 2
    a = 0.95 * np.linalg.qr(rng.normal(size=(state_dimension, state_dimension))).Q
    b = 0.3 * rng.normal(size=(state_dimension, action_dimension))
    d = state_dimension + action_dimension
    horizon = step_count if episode_count > 1 else 30
    decision_count = step_count * episode_count
    options: Any = {"horizon": step_count} if episode_count > 1 else {"discount": 0.9999}
    options |= {"noise": 0.01, "start": (np.zeros(state_dimension), 1.0)}
    build_model = partial(
        fastirl.LinearQuadratic,
        a,
        b,
        fastirl.LinearQuadratic.costs(state_dimension, action_dimension),
        **options,
    )
    theta, model = rng.uniform(0.3, 3, d), build_model()
    simulate = partial(model.solve(theta).simulate, episode_count, seed=0, steps=step_count)
    sweep = estimate_min_seconds(0, 2 * horizon * d**3)
    data_pass = estimate_min_seconds(8 * decision_count * d, decision_count * d * d / 2)
    costs = PassCosts(
        sweep,
        d * sweep,
        estimate_min_seconds(0, horizon * d**3 * action_dimension),
        data_pass,
        2 * data_pass,
        horizon * action_dimension * state_dimension,
        d,
    )
    fit = fastirl.fit(model, demonstrations := simulate())
    values = np.dstack(
        [np.asarray(demonstrations.states)[:, :step_count], demonstrations.actions]
    ).reshape(-1, d)
    table = pd.DataFrame(values[: 300_000 // d]).add_prefix("z")
    columns = {
        "state": list(table.columns[:state_dimension]),
        "action": list(table.columns[state_dimension:]),
    }
    table["episode"], table["step"] = np.divmod(np.arange(len(table)), step_count)
    table.to_csv(path := directory / "episodes.csv", index=False)
    jobs = exclude_jobs(
        build_common_jobs(fit, costs, directory, {"B": 0.9 * b}), *CHOICE_JOBS, "rewards"
    )
    return exclude_jobs(
        jobs, *("hold_out", "cross_validate", "vuong_test") * (episode_count == 1)
    ) | {
        "LinearQuadratic": Job(estimate_min_seconds(8 * d**3), build_model),
        "solve": Job(sweep, lambda: model.solve(theta).policy),
        "simulate": Job(2 * data_pass, simulate),
        "Demonstrations.from_table: up to 300,000 numbers in vectors": Job(
            estimate_min_seconds(path.stat().st_size),
            lambda: fastirl.Demonstrations.from_table(path, **columns),
            lambda: pd.read_csv(path),
        ),
    }


def build_continuous_jobs(
    dimension: int, horizon: int, episode_count: int, directory: Path
) -> Jobs:
    def step_dynamics(states: Any, actions: Any, rng: np.random.Generator) -> Any:
        return np.tanh(np.roll(states, 1, 1) + 0.6 * actions + rng.normal(0, 0.2, states.shape))

    def compute_features(states: Any, actions: Any) -> Any:
        return np.hstack([np.cos(states[:, :1] * np.arange(1, 4)), states, actions, actions**2])

    corner, d, decision_count = np.ones(dimension), dimension + 5, horizon * episode_count
    bounds = {"state_bounds": (-corner, corner), "action_bounds": ([-1], [1])}
    options = {"horizon": horizon, "start": 0 * corner, "resolution": 17, **bounds}
    build_model = partial(fastirl.Continuous, step_dynamics, compute_features, **options)
    theta, model = np.linspace(0.5, -1, d), build_model()
    solution = model.solve(theta)
    # About 16 action nodes, each with 5 successors on each axis, at every node and decision.
    choice_count = 16 * (horizon * 17**dimension + decision_count)
    entry_count = choice_count * 5**dimension
    sweep = estimate_min_seconds(0, entry_count, choice_count)
    data_pass = estimate_min_seconds(8 * decision_count * (dimension + 1))
    costs = PassCosts(
        sweep,
        estimate_min_seconds(0, entry_count * d),
        estimate_min_seconds(0, choice_count * d * d / 2),
        data_pass,
        data_pass,
        1,
        d,
    )
    fit = fastirl.fit(model, solution.simulate(episode_count, seed=0))
    jobs = build_common_jobs(
        fit, costs, directory, {}, step=step_dynamics, features=compute_features
    )
    return exclude_jobs(jobs, *CHOICE_JOBS) | {
        "Continuous, solve": Job(sweep, lambda: build_model().solve(theta).objective),
        "simulate": Job(sweep, lambda: solution.simulate(episode_count, seed=0)),
    }


def build_sampled_jobs(start_count: int, draw_count: int, d: int, directory: Path) -> Jobs:
    rng = np.random.default_rng(d)
    totals = rng.normal(size=(start_count, draw_count, d))
    theta = rng.normal(scale=0.5 / d**0.5, size=d)
    model, row_count = fastirl.Sampled(totals), start_count * draw_count
    fit = fastirl.fit(model, model.demonstrations(rng.normal(size=(start_count, 2, d)) + theta))
    sweep = estimate_min_seconds(totals.nbytes, totals.size, row_count)
    data_pass = estimate_min_seconds(16 * start_count * d)
    costs = PassCosts(
        sweep,
        sweep,
        estimate_min_seconds(0, row_count * d * d / 2),
        data_pass,
        data_pass,
        row_count,
        d,
    )
    jobs = build_common_jobs(fit, costs, directory, {"theta": lambda theta: theta / 2})
    return exclude_jobs(jobs, *CHOICE_JOBS, "profile_discount") | {
        "Sampled": Job(2 * sweep, lambda: fastirl.Sampled(totals)),
        "solve": Job(
            sweep, lambda: model.solve(theta).values, lambda: logsumexp(totals @ theta, 1)
        ),
        "simulate": Job(sweep, lambda: fit.solution.simulate(2 * start_count, seed=0)),
    }


def build_model_free_jobs(decision_count: int, directory: Path) -> Jobs:
    """The bus problem with 20 irrelevant columns."""
    sample = build_bus().draw_sample(decision_count, seed=0)
    fit = fastirl.fit(sample.model, sample.vectors)
    data_pass = estimate_min_seconds(8 * 21 * decision_count)
    costs = PassCosts(data_pass, data_pass, data_pass, data_pass, data_pass, 2 * decision_count, 2)
    jobs = build_common_jobs(fit, costs, directory, {}, features=fit.model.features)

    def call_deployed_policy() -> None:
        policy, reward, state = fastirl.Policy(fit), fastirl.Reward(fit), np.zeros(21)
        for _ in range(1000):
            reward(state, policy(state))

    unsupported = (
        "counterfactual",
        "fit: Min-Max",
        "identify",
        "compare",
        "plan",
        "profile_discount",
    )
    return {title: job for title, job in jobs.items() if not title.startswith(unsupported)} | {
        "ModelFree": Job(costs.fit, lambda: fastirl.fit(sample.model, sample.vectors).se),
        "clone: no model": Job(costs.fit, lambda: fastirl.clone(sample.vectors, penalty=1e-3)),
        "Policy, Reward: 1,000 calls": Job(data_pass, call_deployed_policy),
    }


def build_pooled_jobs(model_count: int, directory: Path) -> Jobs:
    """Many small models with a few episodes each."""
    case = shapes.make_case(32, episode_count=10 * model_count)
    cases = [
        replace(case, states=case.states[i::model_count], actions=case.actions[i::model_count])
        for i in range(model_count)
    ]
    models = [*map(shapes.build_model, cases)]
    demonstration_sets = [*map(shapes.build_demonstrations, cases)]
    *passes, d = astuple(tabular.estimate_costs(cases[0]))
    costs = PassCosts(*(model_count * cost for cost in passes), feature_count=d)
    fit = fastirl.fit(fastirl.Pooled(models), demonstration_sets)
    return build_common_jobs(fit, costs, directory, {"bonus": {(..., 0): 0.1}}) | {
        "Pooled": Job(estimate_min_seconds(8 * d * model_count), lambda: fastirl.Pooled(models)),
        "PooledDemonstrations": Job(
            costs.data_pass, lambda: fastirl.PooledDemonstrations(demonstration_sets)
        ),
    }


FAMILY_JOB_BUILDERS: dict[str, Callable[[Path], Jobs]] = {
    "roads with 20 features, 1,400 links": partial(build_network_jobs, 24),
    "roads with 20 features, 6,000 links": partial(build_network_jobs, 48),
    "route models, 350 links": partial(build_route_model_jobs, 12),
    "route models, 1,400 links": partial(build_route_model_jobs, 24),
    "traits, 100 values": partial(build_trait_jobs, 100),
    "traits, 1,000 values": partial(build_trait_jobs, 1000),
    "long linear-quadratic, 200 steps": partial(build_linear_quadratic_jobs, 4, 200, 100),
    "long linear-quadratic, 2,000 steps": partial(build_linear_quadratic_jobs, 4, 2000, 100),
    "one linear-quadratic episode, 100,000 steps": partial(
        build_linear_quadratic_jobs, 4, 10**5, 1
    ),
    "wide linear-quadratic, 10 states": partial(build_linear_quadratic_jobs, 10, 10, 1000),
    "wide linear-quadratic, 60 states": partial(build_linear_quadratic_jobs, 60, 10, 1000),
    "long continuous, 10 steps": partial(build_continuous_jobs, 2, 10, 50),
    "long continuous, 100 steps": partial(build_continuous_jobs, 2, 100, 50),
    "sampled with 100 draws per start, 200 starts": partial(build_sampled_jobs, 200, 100, 50),
    "sampled with 100 draws per start, 2,000 starts": partial(build_sampled_jobs, 2000, 100, 50),
    "logit, 2,000 cases": partial(build_logit_jobs, 2000),
    "logit, 50,000 cases": partial(build_logit_jobs, 50_000),
    "model-free, 10,000 decisions": partial(build_model_free_jobs, 10_000),
    "model-free, 100,000 decisions": partial(build_model_free_jobs, 100_000),
    "two types, 200 people": partial(build_mixture_jobs, 200),
    "two types, 2,000 people": partial(build_mixture_jobs, 2000),
    "pooled, 20 models": partial(build_pooled_jobs, 20),
    "pooled, 200 models": partial(build_pooled_jobs, 200),
}
