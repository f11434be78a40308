"""Reward learning against behavioral cloning, before and after the dynamics change."""

import numpy as np
lazy from matplotlib.figure import Figure

from fastirl.analysis.comparison import compare
from fastirl.api.cloning import clone
from fastirl.experiments.common import (
    ESTIMATOR_COLORS,
    METHODS,
    TRUE_THETA,
    build_gridworld,
    build_gridworld_problem,
    style_axes,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables

_SAME_ENVIRONMENT, _WALLED_ENVIRONMENT, _MISSPECIFIED_EXPERT = (
    "same world",
    "after a wall is built",
    "expert outside the model",
)
_LEARNER_COLORS = ESTIMATOR_COLORS | {"cloned table": "#009E73", "cloned softmax": "#CC79A7"}


def measure_divergences(
    context: CaseContext, is_well_specified: bool, episode_count: int
) -> ResultRows:
    """Yield each learner's median KL. With the wall a reward is solved again; a clone is not."""
    problem = build_gridworld_problem(is_well_specified=is_well_specified)
    walled_model = build_gridworld(has_wall=True)
    model = problem.model
    environments = {_MISSPECIFIED_EXPERT: (model, problem.expert)}
    if is_well_specified:
        environments = {
            _SAME_ENVIRONMENT: (model, TRUE_THETA),
            _WALLED_ENVIRONMENT: (walled_model, TRUE_THETA),
        }
    divergences: dict[tuple[str, str], list[float]] = {}
    for data in context.iter_samples(
        model, problem.expert, episode_count, 15 if episode_count > 10_000 else 60
    ):
        learned = {name: problem.fit_estimator(data, name).theta for name in METHODS} | {
            "cloned table": clone(model, data, smoothing=0.5).policy,
            "cloned softmax": clone(model, data, kind="linear", penalty=0.1 / episode_count).policy,
        }
        for name, (environment, expert) in environments.items():
            for learner, behavior in learned.items():
                divergences.setdefault((name, learner), []).append(
                    compare(environment, expert, behavior).kl
                )
    for (name, learner), values in divergences.items():
        yield {
            "world": name,
            "learner": learner,
            "episodes": episode_count,
            "kl": np.median(values),
        }


_CASES = [
    Case("cloning", measure_divergences, (is_well_specified, episode_count))
    for is_well_specified in (True, False)
    for episode_count in (10, 30, 100, 300, 1000, 3000, 10_000, 30_000)
]


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    table = tables["cloning"]
    panels = figure.subplots(1, 3, sharey=True)
    for axes, environment in zip(
        panels, (_SAME_ENVIRONMENT, _WALLED_ENVIRONMENT, _MISSPECIFIED_EXPERT), strict=True
    ):
        for learner, color in _LEARNER_COLORS.items():
            rows = table[(table.world == environment) & (table.learner == learner)]
            axes.plot(rows.episodes, rows.kl, "o-", ms=3, color=color, label=learner)
        label = "median KL from the expert" * (environment == _SAME_ENVIRONMENT)
        style_axes(
            axes,
            environment.capitalize(),
            "episodes",
            label,
            show_legend=environment == _MISSPECIFIED_EXPERT,
        )


EXPERIMENT = Experiment(_CASES, draw_figure)
