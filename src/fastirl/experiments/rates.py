"""Three error measures against the episode count n: their 1 / n rate and its constant."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from fastirl.analysis.comparison import compare
from fastirl.experiments.common import (
    ESTIMATOR_COLORS,
    METHODS,
    build_gridworld_problem,
    style_axes,
    summarize_mean,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables

_MEASURES = ("excess KL", "squared Hellinger", "squared Hessian norm")


def measure_errors(context: CaseContext, is_well_specified: bool, episode_count: int) -> ResultRows:
    problem = build_gridworld_problem(is_well_specified=is_well_specified)
    model, population_fit = problem.model, problem.population_fit
    errors = {estimator: [] for estimator in METHODS}
    for data in context.iter_samples(model, problem.expert, episode_count, 600):
        for estimator, values in errors.items():
            fitted = problem.fit_estimator(data, estimator)
            difference = fitted.estimate.theta - population_fit.estimate.theta
            hellinger = compare(model, population_fit, fitted).hellinger
            values.append(
                (
                    problem.compute_excess_kl(fitted),
                    hellinger,
                    difference @ population_fit.solution.hessian @ difference,
                )
            )
    for estimator, values in errors.items():
        # Near theta*, the other two are fixed multiples of the excess KL.
        limits = problem.compute_asymptotic_constant(estimator) * np.array(
            [1, 0.5, 2 * model.temperature]
        )
        for measure, column, limit in zip(_MEASURES, np.transpose(values), limits, strict=True):
            yield {
                "measure": measure,
                "expert": "inside" if is_well_specified else "outside",
                "estimator": estimator,
                "episodes": episode_count,
                **summarize_mean(column),
                "limit": limit / episode_count,
            }


_CASES = [
    Case("rates", measure_errors, (is_well_specified, episode_count))
    for is_well_specified in (True, False)
    for episode_count in (100, 300, 1000, 3000, 10_000)
]


def summarize_results(tables: ResultTables) -> ResultTables:
    """Return each curve's log-log slope, and its mean constant over the sample sizes."""
    keys, rows = ["measure", "expert", "estimator"], []
    for _, curve in tables["rates"].groupby(keys):
        episode_count, mean, limit = curve[["episodes", "mean", "limit"]].to_numpy().T
        constant, predicted = np.mean(episode_count * mean), episode_count[0] * limit[0]
        rows.append(
            {
                **curve.iloc[0][keys],
                "slope": np.polyfit(np.log(episode_count), np.log(mean), 1)[0],
                "constant": constant,
                "predicted": predicted,
                "ratio": constant / predicted,
            }
        )
    return {"rates_slopes": pd.DataFrame(rows)}


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    table = tables["rates"]
    for axes, measure in zip(figure.subplots(1, 3), _MEASURES, strict=True):
        curves = table[table.measure == measure].groupby(["estimator", "expert"])
        for (estimator, expert), rows in curves:
            line_style, marker = ("-", "o") if expert == "inside" else (":", "x")
            color, label = ESTIMATOR_COLORS[estimator], f"{estimator}, expert {expert}"
            axes.plot(rows.episodes, rows.limit, line_style, color=color, linewidth=1)
            axes.plot(rows.episodes, rows["mean"], marker, ms=5, color=color, label=label)
        title = f"{measure}\n(points: measured; lines: theory)"
        style_axes(axes, title, "episodes", "", show_legend=measure == _MEASURES[0])


EXPERIMENT = Experiment(_CASES, draw_figure, summarize_results)
