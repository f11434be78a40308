"""`ModelFree`: control from logs alone

Each return is the mean over 10 seeds. A seed draws the expert's whole trajectories, and 10 episodes
of the greedy policy. The linear clone is a logit in the state. CartPole's expert is a noisy
linear-quadratic regulator, and Acrobot's a noisy controller that is optimal for no known reward.
"Adjusted" counts the seeds whose policy `ModelFree` fitted to the choices, because its values were
unreliable: the returns of those are no evidence for the reward. In the changed CartPole, a
regulator is planned on the reward from 10 unchanged episodes.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

import fastirl
from benchmarks import control_tasks as tasks
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
)
from benchmarks.problem import Floats

SEED_COUNT = EPISODE_COUNT = 10
CARTPOLE_CHANGES = {
    "pole 4 times as long": {"length_factor": 4.0},
    "motor reversed": {"force_factor": -1.0},
}


def compute_linear_features(states: Floats, actions: Floats, action_count: int) -> Floats:
    columns = np.column_stack([states, np.ones(len(states))])
    return np.hstack([columns * (actions == action) for action in range(1, action_count)])


def fit_linear_clone(episodes: fastirl.Demonstrations, action_count: int) -> fastirl.Policy:
    features = partial(compute_linear_features, action_count=action_count)
    model = fastirl.ModelFree(features, actions=range(action_count), discount=0)
    return fastirl.Policy(fastirl.fit(model, episodes), greedy=True)


def measure_returns() -> MarkdownTable:
    cartpole = tasks.build_cartpole_weights(tasks.make_cartpole, tasks.CARTPOLE_THETA)
    acrobot = tasks.build_acrobot_weights()
    cases = {
        "CartPole": (tasks.make_cartpole, cartpole, tasks.compute_cartpole_features, 3),
        "Acrobot": (tasks.make_acrobot, acrobot, tasks.compute_acrobot_features, 7),
    }
    rows = []
    for name, (make_environment, weights, features, trajectory_count) in cases.items():
        action_count, returns, adjusted_count = weights.shape[1], [], 0
        model = fastirl.ModelFree(features, actions=range(action_count), discount=tasks.DISCOUNT)
        for seed in range(SEED_COUNT):
            expert = tasks.build_logit_policy(weights, np.random.default_rng(seed))
            episodes, _ = tasks.run_episodes(make_environment, expert, trajectory_count, seed)
            fit = fastirl.fit(model, episodes)
            fitted = fastirl.Policy(fit, greedy=True)
            adjusted_count += "a clone" in " ".join(fit.summary().split())
            returns.append(
                [
                    tasks.run_episodes(make_environment, policy, EPISODE_COUNT, 1000 + seed)[1]
                    for policy in (expert, fit_linear_clone(episodes, action_count), fitted)
                ]
            )
        expert_return, clone_return, fitted_return = np.mean(returns, axis=0)
        target = Target("{:.1f}".format, minimum=490 if name == "CartPole" else 1.1 * expert_return)
        baselines = f"{expert_return:.1f}", f"{clone_return:.1f}", str(adjusted_count)
        rows.append((name, str(trajectory_count), *baselines, *target.format_result(fitted_return)))
    columns = "Task", "Trajectories", "Expert", "Linear clone", "Adjusted"
    return MarkdownTable((*columns, *TARGET_COLUMNS), rows)


def measure_transfer() -> MarkdownTable:
    weights = tasks.build_cartpole_weights(tasks.make_cartpole, tasks.CARTPOLE_THETA)
    model = fastirl.ModelFree(
        tasks.compute_cartpole_features, actions=[0, 1], discount=tasks.DISCOUNT
    )
    returns = np.zeros((len(CARTPOLE_CHANGES), 3))
    for seed in range(SEED_COUNT):
        expert = tasks.build_logit_policy(weights, np.random.default_rng(seed))
        episodes, _ = tasks.run_episodes(tasks.make_cartpole, expert, 10, seed)
        theta, clone = fastirl.fit(model, episodes).theta.to_dict(), fit_linear_clone(episodes, 2)
        for row, change in zip(returns, CARTPOLE_CHANGES.values(), strict=True):
            make_environment = partial(tasks.make_cartpole, **change)
            planned = [
                tasks.build_logit_policy(
                    tasks.build_cartpole_weights(make_environment, reward), None
                )
                for reward in (tasks.CARTPOLE_THETA, theta)
            ]
            row += [
                tasks.run_episodes(make_environment, policy, EPISODE_COUNT, 1000 + seed)[1]
                for policy in (*planned, clone)
            ]
    rows = [
        (name, *(f"{total / SEED_COUNT:.1f}" for total in row))
        for name, row in zip(CARTPOLE_CHANGES, returns, strict=True)
    ]
    return MarkdownTable(("Changed CartPole", "True reward", "Fitted reward", "Linear clone"), rows)


def run_suite() -> Iterator[MarkdownTable]:
    for measure in (measure_returns, measure_transfer):
        with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
            table = measure()
        yield table
