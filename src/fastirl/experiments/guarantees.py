"""The paper's bounds and the certificate against the true error, and the accuracy of `plan`."""

import numpy as np
lazy from matplotlib.figure import Figure

from fastirl.analysis.sample_size import plan
from fastirl.experiments.common import (
    ESTIMATOR_COLORS,
    METHODS,
    RADIUS,
    build_gridworld_problem,
    style_axes,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables
from fastirl.theory import finite_sample_bounds, simulate

_PILOT_EPISODE_COUNT, _CONFIDENCE = 100, 0.9


def measure_bounds(context: CaseContext, episode_count: int) -> ResultRows:
    """Yield the 95% bounds and the true excess KL of Min-Max, to which the theorems apply."""
    problem, results = build_gridworld_problem(), []
    for data in context.iter_samples(
        problem.model, problem.expert, episode_count, 200 if episode_count < 1e5 else 40
    ):
        fitted = problem.fit_estimator(data, "Min-Max")
        certificate = fitted.certificate()
        results.append(
            (
                problem.compute_excess_kl(fitted),
                certificate.excess_kl,
                certificate.asymptotic_estimate,
            )
        )
    true_excess, certified, estimated = np.transpose(results)
    bounds = finite_sample_bounds(
        problem.model, problem.expert, episodes=episode_count, radius=RADIUS
    )
    yield {
        "episodes": episode_count,
        "Theorem C.1": bounds.any_size.excess_kl,
        "Theorem 4.3": bounds.fast.excess_kl,
        "burn_in": bounds.burn_in,
        "certificate": np.median(certified),
        "asymptotic estimate": np.median(estimated),
        "true mean": true_excess.mean(),
        "samples": len(true_excess),
        "above_certificate": int((true_excess > certified).sum()),
        "above_estimate": int((true_excess > estimated).sum()),
    }


def measure_plan_accuracy(
    context: CaseContext, estimator: str, target: float, confidence: float | None
) -> ResultRows:
    """Plan from a pilot sample, simulate the planned episodes, and yield the achieved excess KL."""
    problem, results = build_gridworld_problem(is_well_specified=False), []
    for pilot in context.iter_samples(problem.model, problem.expert, _PILOT_EPISODE_COUNT, 300):
        planned = plan(
            problem.fit_estimator(pilot, estimator), excess_kl=target, confidence=confidence
        )
        data = simulate(problem.model, problem.expert, planned.episodes, seed=context.rng)
        results.append(
            (planned.episodes, problem.compute_excess_kl(problem.fit_estimator(data, estimator)))
        )
    planned_counts, excess = np.transpose(results)
    yield {
        "estimator": estimator,
        "target": target,
        "confidence": confidence,
        "episodes": np.median(planned_counts),
        "delivered": np.quantile(excess, confidence) if confidence else excess.mean(),
        "reached": np.mean(excess <= target),
    }


_CASES = [
    *(
        Case("guarantees_bounds", measure_bounds, (n,))
        for n in (100, 300, 1000, 3000, 10_000, 100_000)
    ),
    *(
        Case("guarantees_plans", measure_plan_accuracy, (estimator, target, confidence))
        for estimator in METHODS
        for confidence in (None, _CONFIDENCE)
        for target in (0.03, 0.01, 0.003)
    ),
]


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    table = tables["guarantees_bounds"]
    for column, style, color in (
        ("Theorem C.1", "-", "#CC79A7"),
        ("Theorem 4.3", ":", "#CC79A7"),
        ("certificate", "o-", "#009E73"),
        ("asymptotic estimate", "--", "0.5"),
        ("true mean", "o-", "black"),
    ):
        label = column + "\n(before its burn-in)" * (column == "Theorem 4.3")
        left.plot(table.episodes, table[column], style, ms=3, color=color, label=label)
    style_axes(left, "Bounds at 95% on Min-Max", "episodes", "excess KL", show_legend=False)
    left.legend(fontsize=8, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))

    table = tables["guarantees_plans"]
    for _, rows in table.groupby(["estimator", table.confidence.isna()]):
        estimator, is_mean = rows.estimator.iloc[0], rows.confidence.isna().all()
        label = f"{estimator}, {'mean' if is_mean else f'{_CONFIDENCE:.0%} quantile'}"
        style, color = "o-" if is_mean else "x:", ESTIMATOR_COLORS[estimator]
        right.plot(rows.target, rows.delivered / rows.target, style, ms=4, c=color, label=label)
    right.axhline(1, color="0.6", linewidth=0.8, zorder=0)
    right.set_ylim(0, 1.5)
    title = f"Plans from a pilot of {_PILOT_EPISODE_COUNT} episodes"
    style_axes(right, title, "planned excess KL", "delivered / planned", log_axes="x")
    targets = sorted(set(table.target))
    right.set_xticks(targets, map(str, targets))
    right.set_xticks([], minor=True)


EXPERIMENT = Experiment(_CASES, draw_figure)
