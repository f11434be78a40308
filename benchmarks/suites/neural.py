"""A neural reward, against the linear fit and imitation's MCEIRL

A stochastic 32 x 32 grid, 64 steps, 1,000 demonstrations from random starts and 250 held out. The
features are the row and the column; the true reward is sinusoidal in them. Both libraries train the
same network (2, 32, 32, 1, ReLU) from the same weights, on the same standardized features.
imitation runs with its defaults, for 1,000 steps, and is scored after each; scoring is not timed.
It returns its last step; its best, selected afterward on the same held-out episodes, is shown too.
fastirl's time includes building the model and the demonstrations, and scoring each step.
"""

import json
import time
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

import fastirl
from benchmarks import generators, reference
from benchmarks.comparison import run_command, save_temporary_problem
from benchmarks.environments import prepare_interpreter
from benchmarks.harness import (
    TARGET_COLUMNS,
    MarkdownTable,
    Target,
    format_milliseconds,
    format_ratio,
    format_significant,
    time_call,
)
from benchmarks.neural_network import HELD_OUT_COUNT, make_seeded_network
from benchmarks.problem import BenchmarkMdp

GRID_SIZE, HORIZON, EPISODE_COUNT = 32, 64, 1000


def run_suite() -> Iterator[MarkdownTable]:
    from fastirl import neural

    rng, cells = np.random.default_rng(0), np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1).T
    features = (cells - cells.mean(axis=0)) / cells.std(axis=0)
    true_rewards = 0.3 * np.sin(2 * features[:, :1]) * np.cos(2 * features[:, 1:])
    transitions = generators.make_grid_transitions(GRID_SIZE, ((0, 0), *generators.GRID_DIRECTIONS))
    expert_policy = reference.solve_mdp(
        BenchmarkMdp(transitions, true_rewards, HORIZON), np.ones(1)
    ).policy
    starts = rng.integers(GRID_SIZE**2, size=EPISODE_COUNT + HELD_OUT_COUNT)
    problem = generators.simulate_problem(
        BenchmarkMdp(transitions, features, HORIZON), expert_policy, starts, rng
    )

    def build_inputs() -> tuple[fastirl.Tabular, fastirl.Demonstrations, fastirl.Demonstrations]:
        parts = np.s_[:-HELD_OUT_COUNT], np.s_[-HELD_OUT_COUNT:]
        train, test = (
            fastirl.Demonstrations(problem.state_sequences[part], problem.actions[part])
            for part in parts
        )
        return fastirl.Tabular(transitions, features, horizon=HORIZON), train, test

    def train_network(step_count: int) -> neural.NeuralFit:
        model, data, test = build_inputs()
        with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
            return neural.fit(model, data, make_seeded_network(), held_out=test, steps=step_count)

    full_timing = time_call(lambda: train_network(1000))
    model, data, test = build_inputs()
    start_time = time.perf_counter()
    linear_fit = fastirl.fit(model, data)
    linear_seconds = time.perf_counter() - start_time
    kl = [fastirl.compare(model, expert_policy, fit).kl for fit in (linear_fit, full_timing.result)]

    with save_temporary_problem(problem) as problem_path:
        command = [
            prepare_interpreter("imitation"),
            "-m",
            "benchmarks.contenders.imitation_network",
            problem_path,
        ]
        seconds, scores = np.array(json.loads(run_command(command).splitlines()[-1]))
    held_out_scores = full_timing.result.history["held_out"].to_numpy()
    rows = [
        (
            "linear",
            format_milliseconds(linear_seconds),
            f"{linear_fit.score(test):.5f}",
            format_significant(kl[0]),
        ),
        (
            "network",
            format_milliseconds(full_timing.median_seconds),
            f"{held_out_scores.max():.5f}",
            format_significant(kl[1]),
        ),
    ]
    target_rows = [
        ("KL, linear / network", *Target(format_ratio, minimum=5).format_result(kl[0] / kl[1]))
    ]
    for label, score in (("last", scores[-1]), ("best", scores.max())):
        imitation_seconds, speedup = seconds[np.argmax(scores >= score)], 0.0
        rows.append(
            (
                f"imitation, first at its {label} score",
                format_milliseconds(imitation_seconds),
                f"{score:.5f}",
                "",
            )
        )
        if held_out_scores.max() >= score:
            step_count = max(int(np.argmax(held_out_scores >= score)), 1)
            matching_seconds = time_call(partial(train_network, step_count)).median_seconds
            rows.append(
                (
                    "network, to that score",
                    format_milliseconds(matching_seconds),
                    f"{held_out_scores[step_count]:.5f}",
                    "",
                )
            )
            speedup = imitation_seconds / matching_seconds
        target_rows.append(
            (
                f"speedup to imitation's {label} score",
                *Target(format_ratio, minimum=20).format_result(speedup),
            )
        )
    yield MarkdownTable(
        ("Fit", "Time", "Held-out log-likelihood per decision", "KL from the expert"), rows
    )
    yield MarkdownTable(("Metric", *TARGET_COLUMNS), target_rows)
