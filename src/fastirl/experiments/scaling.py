"""The dependence of the rate's constant on the horizon, the feature count and the temperature."""

lazy from matplotlib.figure import Figure

from fastirl.experiments.common import (
    ExpertProblem,
    build_gridworld,
    build_gridworld_problem,
    plot_means_and_limits,
    style_axes,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables

_REPLICATION_COUNT = 200


def measure_horizon_scaling(context: CaseContext, horizon: int, slip: float) -> ResultRows:
    problem = build_gridworld_problem(horizon=horizon, slip=slip)
    for row in problem.measure_scaled_excess_kl(context, 1000, _REPLICATION_COUNT):
        yield {"horizon": horizon, "slip": slip, **row}


def measure_dimension_scaling(context: CaseContext, feature_count: int) -> ResultRows:
    """Use random state-action features, with a theta whose norm is independent of their count."""
    model = build_gridworld(features=context.rng.normal(size=(25, 4, feature_count)))
    theta = context.rng.choice([-0.3, 0.3], feature_count) / feature_count**0.5
    problem = ExpertProblem(model, model.solve(theta).policy)
    for row in problem.measure_scaled_excess_kl(context, 1000, _REPLICATION_COUNT):
        yield {"features": feature_count, **row}


def measure_temperature_scaling(context: CaseContext, temperature: float) -> ResultRows:
    problem = build_gridworld_problem(temperature=temperature)
    for row in problem.measure_scaled_excess_kl(context, 3000, _REPLICATION_COUNT):
        yield {"temperature": temperature, **row}


_CASES = [
    *(
        Case("scaling_horizon", measure_horizon_scaling, (t, slip))
        for slip in (0, 0.2)
        for t in (10, 20, 40, 80, 160)
    ),
    *(
        Case("scaling_dimension", measure_dimension_scaling, (feature_count,))
        for feature_count in (2, 4, 8, 16, 32)
    ),
    *(
        Case("scaling_temperature", measure_temperature_scaling, (t,))
        for t in (0.1, 0.2, 0.5, 1, 2, 4)
    ),
]


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    panels, horizons = figure.subplots(1, 4), tables["scaling_horizon"]
    contents = (
        (horizons.query("slip == 0"), "horizon", "Horizon, deterministic\n(the two coincide)"),
        (horizons.query("slip > 0"), "horizon", "Horizon, stochastic"),
        (tables["scaling_dimension"], "features", "Number of features"),
        (tables["scaling_temperature"], "temperature", "Temperature"),
    )
    for axes, (table, x, title) in zip(panels, contents, strict=True):
        plot_means_and_limits(axes, table, x)
        is_first = axes is panels[0]
        log_axes = "x" if x == "horizon" else "xy"
        style_axes(
            axes,
            title,
            x,
            "episodes x excess KL" * is_first,
            log_axes=log_axes,
            show_legend=is_first,
        )
        ticks = sorted(set(table[x]))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    panels[1].set_ylim(bottom=0)
    panels[0].set_ylim(panels[1].get_ylim())


EXPERIMENT = Experiment(_CASES, draw_figure)
