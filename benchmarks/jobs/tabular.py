"""The jobs and input tables of a tabular model."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import logsumexp

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs import theory
from benchmarks.jobs.common import PassCosts, build_common_jobs
from benchmarks.roofline import estimate_min_seconds
from benchmarks.shapes import TabularCase, build_demonstrations, build_model
from fastirl import neural
from fastirl.report.delimited import write_csv

# Without a horizon, a solve counts as this many sweeps.
_INFINITE_HORIZON_SWEEP_COUNT = 30
_CALL_COUNT, _TRAINING_STEPS = 1000, 10
FORMULA = "C(action) * I(state / 1000)"


def build_transition_matrices(case: TabularCase) -> list[sparse.csr_array]:
    """Return the (S * A, S) transitions: one matrix, or one for each step."""
    transitions = case.arguments["transitions"]
    matrices = transitions if isinstance(transitions, list) else [transitions]
    return [sparse.csr_array(matrix.reshape(-1, matrix.shape[-1])) for matrix in matrices]


def estimate_costs(case: TabularCase) -> PassCosts:
    matrices, features = build_transition_matrices(case), case.arguments["features"]
    (pair_count, state_count), entry_count, d = (
        matrices[0].shape,
        matrices[0].nnz,
        features.shape[-1],
    )
    horizon, decision_count = case.arguments["horizon"], case.actions.size
    step_count, row_count = horizon or _INFINITE_HORIZON_SWEEP_COUNT, (horizon or 1) * pair_count
    estimate_seconds = partial(
        estimate_min_seconds, working_set_bytes=12 * entry_count * len(matrices) + 8 * row_count
    )
    feature_sweep = estimate_seconds(
        step_count * (12 * entry_count + 8 * state_count * d), step_count * entry_count * d
    )
    return PassCosts(
        sweep=estimate_seconds(
            step_count * (12 * entry_count + 8 * pair_count),
            step_count * entry_count,
            step_count * pair_count,
        ),
        feature_sweep=feature_sweep,
        gram=feature_sweep
        if sparse.issparse(features)
        else estimate_min_seconds(0, row_count * d * d / 2),
        data_pass=estimate_min_seconds(16 * decision_count),
        score_pass=estimate_min_seconds(
            16 * decision_count, d * (decision_count + len(case.actions) * d / 2)
        ),
        row_count=row_count,
        feature_count=d,
    )


def build_tables(case: TabularCase) -> dict[str, pd.DataFrame]:
    """Return the demonstrations, the transitions and, unless they are sparse, the features."""
    matrices, features = build_transition_matrices(case), case.arguments["features"]
    pair_count, state_count = matrices[0].shape
    entries = sparse.vstack(matrices, format="coo")
    step, state, action = np.unravel_index(
        entries.row, (len(matrices), state_count, pair_count // state_count)
    )
    transitions = {"state": state, "action": action, "next_state": entries.col}
    transitions |= {"probability": entries.data} | ({"step": step} if len(matrices) > 1 else {})
    episode, step = np.indices(case.actions.shape).reshape(2, -1)
    decisions = {"state": case.states[episode, step], "action": case.actions.ravel()}
    tables = {
        "episodes": {"episode": episode, "step": step} | decisions,
        "transitions": transitions,
    }
    if not sparse.issparse(features):
        columns = {f"x{j}": column for j, column in enumerate(features.T)}
        tables["features"] = {"state": np.arange(state_count)} | columns
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


def get_scalar_options(case: TabularCase) -> dict[str, Any]:
    """Return the horizon, the discount and the temperature, where they are set."""
    return {name: value for name, value in case.arguments.items() if isinstance(value, int | float)}


def build_tabular_jobs(case: TabularCase, directory: Path) -> Jobs:
    costs, state_count = estimate_costs(case), build_transition_matrices(case)[0].shape[1]
    model = build_model(case, start=np.full(state_count, 1 / state_count))
    demonstrations = build_demonstrations(case)
    fit = fastirl.fit(model, demonstrations)
    jobs = build_common_jobs(fit, costs, directory, {"bonus": {(..., 0): 0.1}})
    jobs |= (
        _build_construction_jobs(case, costs, directory)
        | _build_solver_jobs(case, costs, fit)
        | _build_learning_jobs(costs, fit)
    )
    for title, (sweep_count, call) in theory.build_theory_calls(fit).items():
        min_seconds = (
            costs.fit + costs.score_pass if sweep_count is None else sweep_count * costs.sweep
        )
        jobs[f"theory.{title}".replace(", ", ", theory.")] = Job(min_seconds, call)
    if costs.feature_count > 4000:  # a coefficient for each action would exceed the parameter limit
        del jobs["clone: a softmax"]
    if len(demonstrations) == 1:
        del jobs["hold_out"], jobs["cross_validate"]
        jobs.pop("vuong_test", None)
    return jobs


def _build_construction_jobs(case: TabularCase, costs: PassCosts, directory: Path) -> Jobs:
    tables = build_tables(case)
    options = get_scalar_options(case)
    demonstrations = build_demonstrations(case)
    episodes, transitions = tables["episodes"], tables["transitions"]
    shuffled = episodes.sample(frac=1, random_state=0)
    text_table = shuffled.astype(dict.fromkeys(["episode", "state", "action"], str))
    continuous_table = episodes.assign(state=episodes["state"] + np.linspace(0, 0.9, len(episodes)))
    lists = (list(case.states), list(case.actions))
    read_seconds = estimate_min_seconds(64 * len(transitions))
    state_count, action_count = transitions["state"].max() + 1, transitions["action"].max() + 1
    features = tables.get("features", FORMULA)
    sizes = {"states": state_count, "actions": action_count, **options}
    estimate_model = partial(
        fastirl.Tabular.from_demonstrations, demonstrations, features, unseen="stay", **sizes
    )
    transition_rule = [
        (0.5, f"(state + action) % {state_count}"),
        (0.5, f"(3 * state + 1) % {state_count}"),
    ]
    episodes.to_parquet(part_path := directory / "part.parquet")
    model, predictions = build_model(case), _make_prediction_table(min(costs.row_count, 100_000))

    def sort_table(table: pd.DataFrame) -> Any:
        return table.sort_values(["episode", "step"])

    def build_sparse_matrix() -> Any:
        state, action, next_state = (
            pd.factorize(transitions.iloc[:, j], sort=True)[0] for j in range(3)
        )
        return sparse.csr_array(
            (transitions["probability"], (state * action_count + action, next_state))
        )

    def make_from_tables_job(features: Any) -> Job:
        build = partial(fastirl.Tabular.from_tables, transitions, features, **options)
        return Job(read_seconds, build, build_sparse_matrix)

    def make_from_table_job(table: pd.DataFrame) -> Job:
        return Job(
            4 * costs.data_pass,
            lambda: fastirl.Demonstrations.from_table(table),
            partial(sort_table, table),
        )

    return {
        "Tabular": Job(read_seconds / 2, lambda: build_model(case)),
        "Tabular.from_tables": make_from_tables_job(features),
        "Tabular.from_tables: a formula": make_from_tables_job(FORMULA),
        "Tabular.from_rule": Job(
            estimate_min_seconds(64 * state_count * action_count),
            lambda: fastirl.Tabular.from_rule(transition_rule, ["state * action"], **sizes),
        ),
        "Tabular.from_demonstrations": Job(2 * costs.data_pass, estimate_model),
        "Tabular.from_demonstrations: fit with errors": Job(
            costs.fit + costs.hessian + 2 * costs.score_pass,
            lambda: fastirl.fit(estimate_model(), demonstrations).se,
        ),
        "Demonstrations": Job(2 * costs.data_pass, lambda: build_demonstrations(case)),
        "Demonstrations: lists": Job(
            2 * costs.data_pass,
            lambda: fastirl.Demonstrations(*lists),
            lambda: [*map(np.concatenate, lists)],
        ),
        "Demonstrations.from_table": make_from_table_job(episodes),
        "Demonstrations.from_table: shuffled": make_from_table_job(shuffled),
        "Demonstrations.from_table: shuffled text": make_from_table_job(text_table),
        "Demonstrations.from_table: bins": Job(
            4 * costs.data_pass,
            lambda: fastirl.Demonstrations.from_table(continuous_table, bins={"state": 1}),
            lambda: sort_table(continuous_table.assign(state=continuous_table["state"] // 1)),
        ),
        "Demonstrations.from_parts: fit with errors": Job(
            costs.fit + costs.hessian + 2 * costs.score_pass,
            lambda: fastirl.fit(model, fastirl.Demonstrations.from_parts([part_path])).se,
        ),
        "Demonstrations.to_table": Job(3 * costs.data_pass, demonstrations.to_table),
        "write_csv: up to 100,000 rows": Job(
            estimate_min_seconds(150 * len(predictions)),
            lambda: write_csv(predictions, directory / "table.csv"),
            lambda: predictions.to_csv(directory / "table.csv", index=False),
        ),
    }


def _build_solver_jobs(case: TabularCase, costs: PassCosts, fit: fastirl.Fit) -> Jobs:
    model: Any = fit.model
    theta, (episode_count, step_count), horizon = fit.theta, case.actions.shape, model.horizon
    matrices, solution = build_transition_matrices(case), model.solve(theta)
    reward = (case.arguments["features"] @ theta.to_numpy()).reshape(len(model.states), -1)
    step = 0 if horizon else None
    solution.simulate(1, seed=0, steps=1)  # forces the lazy solve

    def run_backward_induction() -> None:
        value, step_matrices = np.zeros(len(reward)), matrices * horizon
        for transitions in step_matrices[:horizon]:
            value = logsumexp(reward + (transitions @ value).reshape(len(value), -1), axis=1)

    def call_deployed_policy() -> None:
        policy, reward_function = fastirl.Policy(fit), fastirl.Reward(fit)
        for _ in range(_CALL_COUNT):
            reward_function(0, policy(0, step), step)

    def step_wrapped_environment() -> None:
        env = fit.reward_wrapper(_NoOpEnvironment(len(model.states), len(model.actions)))
        for _ in range(_CALL_COUNT):
            env.reset()
            env.step(0)

    return {
        "solve": Job(
            costs.sweep,
            lambda: model.solve(theta).policy,
            run_backward_induction if horizon else None,
        ),
        "simulate": Job(
            2 * costs.data_pass,
            lambda: solution.simulate(episode_count, seed=0, steps=None if horizon else step_count),
        ),
        f"Policy, Reward: {_CALL_COUNT:,} calls": Job(costs.sweep, call_deployed_policy),
        f"reward_wrapper: {_CALL_COUNT:,} steps": Job(costs.sweep, step_wrapped_environment),
    }


def _build_learning_jobs(costs: PassCosts, fit: fastirl.Fit) -> Jobs:
    model: Any = fit.model
    demonstrations, input_count = fit.demonstrations, len(model.states) * costs.feature_count
    network_seconds = estimate_min_seconds(8 * input_count, 16 * input_count)
    training_seconds = costs.data_pass + 2 * _TRAINING_STEPS * (costs.sweep + network_seconds)
    reward = torch.zeros(len(model.states), requires_grad=True)

    def clone_policy() -> Any:
        table: Any = fastirl.clone(model, demonstrations, smoothing=0.5)
        return table.conf_int(), table.score(demonstrations), table.summary()

    def train_network(train: Any, output_count: int) -> Any:
        torch.manual_seed(0)
        layers = (
            torch.nn.Linear(costs.feature_count, 16),
            torch.nn.ReLU(),
            torch.nn.Linear(16, output_count),
        )
        held_out = 0.2 if len(demonstrations) > 1 else None
        return train(
            model,
            demonstrations,
            torch.nn.Sequential(*layers),
            steps=_TRAINING_STEPS,
            held_out=held_out,
        )

    return {
        "clone": Job(3 * costs.data_pass + costs.estimate_table_seconds(3), clone_policy),
        "clone: no model": Job(3 * costs.data_pass, lambda: fastirl.clone(demonstrations).policy),
        "clone: a softmax": Job(
            costs.fit, lambda: fastirl.clone(model, demonstrations, kind="linear").policy
        ),
        "neural.fit, neural.NeuralFit": Job(
            training_seconds, lambda: train_network(neural.fit, 1).summary()
        ),
        "neural.clone": Job(
            training_seconds, lambda: train_network(neural.clone, len(model.actions))
        ),
        "neural.Loss": Job(
            costs.data_pass + 10 * network_seconds, lambda: neural.Loss(model, demonstrations)
        ),
        "neural.soft_value": Job(
            2 * costs.sweep, lambda: neural.soft_value(model, reward).sum().backward()
        ),
    }


def _make_prediction_table(row_count: int) -> pd.DataFrame:
    table = pd.DataFrame(np.random.default_rng(0).random((row_count, 4))).add_prefix("x")
    return table.assign(state=np.arange(row_count), action="keep")


class _NoOpEnvironment(gymnasium.Env):
    """An environment whose steps do no work."""

    def __init__(self, state_count: int, action_count: int) -> None:
        self.observation_space = gymnasium.spaces.Discrete(state_count)
        self.action_space = gymnasium.spaces.Discrete(action_count)

    def reset(self, **_: Any) -> tuple[int, dict]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, 0.0, False, False, {}
