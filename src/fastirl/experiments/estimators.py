"""Min-Max against the likelihood as transition noise increases, and a nonconvex likelihood."""

import numpy as np
lazy from matplotlib.figure import Figure

from fastirl.api.fitting import fit
from fastirl.demonstrations import Demonstrations
from fastirl.experiments.common import (
    ESTIMATOR_COLORS,
    METHODS,
    build_gridworld_problem,
    plot_means_and_limits,
    style_axes,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables
from fastirl.models.tabular.model import Tabular
from fastirl.theory import likelihood_loss, minmax_loss

_SLIP_PROBABILITIES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.6)


def measure_efficiency(context: CaseContext, slip: float) -> ResultRows:
    for row in build_gridworld_problem(slip=slip).measure_scaled_excess_kl(context, 1000, 400):
        yield {"slip": slip, **row}


def measure_unbounded_rate(context: CaseContext, slip: float) -> ResultRows:
    """Yield how often 30 episodes of a low-temperature expert give no finite estimate."""
    problem = build_gridworld_problem(slip=slip, temperature=0.1)
    unbounded = [
        [
            fit(problem.model, data, method=method).status == "unbounded"
            for method in METHODS.values()
        ]
        for data in context.iter_samples(problem.model, problem.expert, 30, 200)
    ]
    for estimator, fraction in zip(METHODS, np.mean(unbounded, axis=0), strict=True):
        yield {"slip": slip, "estimator": estimator, "unbounded": fraction}


def measure_loss_profiles(_: CaseContext) -> ResultRows:
    """Yield both losses of Proposition E.1's episode, on the segment from (2, 4) to (-4, 2)."""
    transitions = np.array([[[0, 1], [0.5, 0.5]], [[0, 1], [0, 1]]])
    features = np.zeros((2, 2, 2, 2))
    features[1, :, 0] = np.eye(2)
    model = Tabular(transitions, features, horizon=2, start=[1, 0])
    episode = Demonstrations([[0, 1]], [[1, 0]])
    for position in np.arange(41) / 40:
        theta = np.array([2, 4]) + position * np.array([-6, -2])
        yield {
            "position": position,
            "likelihood": likelihood_loss(model, episode, theta),
            "Min-Max": minmax_loss(model, episode, theta),
        }


_CASES = [
    *(Case("estimators_efficiency", measure_efficiency, (slip,)) for slip in _SLIP_PROBABILITIES),
    *(
        Case("estimators_existence", measure_unbounded_rate, (slip,))
        for slip in _SLIP_PROBABILITIES
    ),
    Case("estimators_convexity", measure_loss_profiles),
]


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    left, middle, right = figure.subplots(1, 3)
    plot_means_and_limits(left, tables["estimators_efficiency"], "slip")
    left.set_ylim(bottom=0)
    title = "Error from 1,000 episodes\n(points: measured; lines: theory)"
    style_axes(left, title, "probability of a random action", "episodes x excess KL", log_axes="")
    for estimator, color in ESTIMATOR_COLORS.items():
        rows = tables["estimators_existence"].query("estimator == @estimator")
        middle.plot(rows.slip, rows.unbounded, "o-", ms=4, color=color, label=estimator)
        losses = tables["estimators_convexity"]
        right.plot(losses.position, losses[estimator], color=color, label=estimator)
    title = "No finite estimate\n(30 episodes, temperature 0.1)"
    style_axes(middle, title, "probability of a random action", "fraction of samples", log_axes="")
    title = "Proposition E.1\n(one episode, two coefficients)"
    style_axes(right, title, "from (2, 4) to (-4, 2)", "loss", log_axes="")


EXPERIMENT = Experiment(_CASES, draw_figure)
