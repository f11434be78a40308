"""The gridworld, the measurement of excess KL, and plot styles that the experiments share."""

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from fastirl.analysis.sample_size import plan
from fastirl.api.fitting import fit
from fastirl.api.result import Fit
from fastirl.demonstrations import Demonstrations
from fastirl.experiments.experiment import CaseContext, ResultRows
from fastirl.models.tabular.model import Tabular
from fastirl.theory import feature_mean
from fastirl.utils.arrays import Floats

TRUE_THETA = np.array([0.5, 0.5, -1.0, 0.5])
RADIUS = 3.0
METHODS = frozendict({"likelihood": "mle", "Min-Max": "minmax"})
ESTIMATOR_COLORS = frozendict({"likelihood": "#0072B2", "Min-Max": "#D55E00"})
_GRID_SIZE = 5
_SLIP, _HORIZON, _TEMPERATURE = 0.2, 12, 0.5


class ExpertProblem:
    """A model, an expert policy, and the population minimizer for that expert."""

    def __init__(self, model: Tabular, expert: Floats, radius: float | None = RADIUS) -> None:
        self.model, self.expert, self.radius = model, expert, radius
        self.population = Demonstrations.from_policy(model, expert)
        self.population_fit = fit(model, self.population, method="minmax", radius=radius)
        self._asymptotic_constants: dict[str, float] = {}
        self._expert_feature_mean = feature_mean(model, expert)
        self._min_loss = self._compute_population_loss(self.population_fit.estimate.theta)

    def fit_estimator(self, data: Demonstrations, estimator: str) -> Fit:
        """Fit `data` by `estimator`, a key of `METHODS`."""
        return fit(self.model, data, method=METHODS[estimator], radius=self.radius)

    def compute_excess_kl(self, fitted: Fit) -> float:
        """Return a fit's true excess KL, in nats per episode."""
        return self._compute_population_loss(fitted.estimate.theta) - self._min_loss

    def compute_asymptotic_constant(self, estimator: str) -> float:
        """Return the limit of n * E[excess KL] as the episode count n grows."""
        if estimator not in self._asymptotic_constants:
            weights = plan(self.fit_estimator(self.population, estimator), excess_kl=1).weights
            assert weights is not None
            self._asymptotic_constants[estimator] = float(weights.sum()) / 2
        return self._asymptotic_constants[estimator]

    def measure_scaled_excess_kl(
        self, context: CaseContext, episode_count: int, replication_count: int
    ) -> ResultRows:
        """Yield each estimator's mean of n * excess KL, with its standard error and its limit."""
        excess = [
            [self.compute_excess_kl(self.fit_estimator(data, estimator)) for estimator in METHODS]
            for data in context.iter_samples(
                self.model, self.expert, episode_count, replication_count
            )
        ]
        for estimator, values in zip(METHODS, episode_count * np.transpose(excess), strict=True):
            yield {
                "estimator": estimator,
                **summarize_mean(values),
                "limit": self.compute_asymptotic_constant(estimator),
            }

    def _compute_population_loss(self, theta: Floats) -> float:
        return (
            float(self.model.solve(theta).objective - theta @ self._expert_feature_mean)
            / self.model.temperature
        )


def build_gridworld(
    *,
    slip: float = _SLIP,
    horizon: int = _HORIZON,
    temperature: float = _TEMPERATURE,
    has_wall: bool = False,
    features: Floats | None = None,
) -> Tabular:
    """Return a 5 x 5 gridworld with a corner start, whose action is random with probability `slip`.

    The wall separates the second and third rows, except in the first column.
    """
    row, column = np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1, 1)
    rows = np.clip(row + np.array([-1, 0, 1, 0]), 0, _GRID_SIZE - 1)
    columns = np.clip(column + np.array([0, 1, 0, -1]), 0, _GRID_SIZE - 1)
    if has_wall:
        rows = np.where((row + rows == 3) & (column > 0), row, rows)
    indicators = np.eye(_GRID_SIZE**2)
    transitions = indicators[_GRID_SIZE * rows + columns]
    default_features = {
        "row": row[:, 0] / 4,
        "column": column[:, 0] / 4,
        "centre": indicators[12],
        "goal": indicators[24],
    }
    return Tabular(
        (1 - slip) * transitions + slip * transitions.mean(axis=1, keepdims=True),
        default_features if features is None else features,
        horizon=horizon,
        temperature=temperature,
        start=indicators[0],
    )


def build_gridworld_problem(
    *,
    is_well_specified: bool = True,
    slip: float = _SLIP,
    horizon: int = _HORIZON,
    temperature: float = _TEMPERATURE,
) -> ExpertProblem:
    """Return the gridworld with its expert. A misspecified one is forced right 20% of the time."""
    model = build_gridworld(slip=slip, horizon=horizon, temperature=temperature)
    mixing_weight = 0.0 if is_well_specified else 0.2
    policy = model.solve(TRUE_THETA).policy
    return ExpertProblem(model, (1 - mixing_weight) * policy + mixing_weight * np.eye(4)[1])


def summarize_mean(values: Floats) -> dict[str, float]:
    """Return the `mean` of `values`, (n,), and its standard `error`."""
    return {"mean": float(np.mean(values)), "error": np.std(values, ddof=1) / np.sqrt(len(values))}


def plot_means_and_limits(axes: Axes, table: pd.DataFrame, x_column: str) -> None:
    """Plot each estimator's means with two standard errors, and their limits as a line."""
    for estimator, rows in table.groupby("estimator", sort=False):
        x, color = rows[x_column], ESTIMATOR_COLORS[str(estimator)]
        axes.plot(x, rows["limit"], color=color, linewidth=1)
        axes.errorbar(
            x, rows["mean"], 2 * rows["error"], fmt="o", ms=4, color=color, label=estimator
        )


def style_axes(
    axes: Axes,
    title: str,
    x_label: str,
    y_label: str,
    *,
    log_axes: str = "xy",
    show_legend: bool = True,
) -> None:
    """Label and style a panel; `log_axes` lists the axes that get a log scale."""
    axes.set(xlabel=x_label, ylabel=y_label, **{f"{axis}scale": "log" for axis in log_axes})
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    if show_legend:
        axes.legend(fontsize=8, frameon=False)
