"""The 1 / n rate with bounded continuous states and actions, which the paper's theory covers."""

from functools import cache

import numpy as np
lazy from matplotlib.figure import Figure

from fastirl.analysis.comparison import compare
from fastirl.analysis.sample_size import plan
from fastirl.api.fitting import fit
from fastirl.experiments import rates
from fastirl.experiments.common import (
    METHODS,
    plot_means_and_limits,
    style_axes,
    summarize_mean,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables
from fastirl.models.continuous.model import Continuous
from fastirl.models.continuous.solution import ContinuousSolution
from fastirl.utils.arrays import Floats

_TRUE_THETA = np.array([1.0, -1.0, 0.5])
_PILOT_EPISODE_COUNT = 10_000


def _simulate_step(states: Floats, actions: Floats, rng: np.random.Generator) -> Floats:
    return np.tanh(states + 0.6 * actions + 0.2 * rng.standard_normal(states.shape))


def _compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
    position, force = states[:, 0], actions[:, 0]
    return {"position": position, "effort": force**2, "ripple": np.cos(4 * position)}


def _build_model(resolution: int | None = None) -> Continuous:
    return Continuous(
        _simulate_step,
        _compute_features,
        state_bounds=(-1, 1),
        action_bounds=(-1, 1),
        horizon=5,
        start=-0.5,
        resolution=resolution,
    )


@cache
def _build_expert_model() -> Continuous:
    """Use a much finer mesh than the fits select, so that their discretization error counts."""
    model = _build_model(resolution=257)
    return model.with_mesh(model.solve(_TRUE_THETA).chain.mesh)


@cache
def _solve_expert() -> ContinuousSolution:
    return _build_expert_model().solve(_TRUE_THETA)


@cache
def _compute_asymptotic_constant(estimator: str, pilot_episode_count: int) -> float:
    """Return the limit of n * excess KL: d / 2, or for Min-Max an estimate of d* / 2."""
    if estimator == "likelihood":
        return len(_TRUE_THETA) / 2
    fitted = fit(
        _build_model(),
        _solve_expert().simulate(pilot_episode_count, seed=0),
        method=METHODS[estimator],
    )
    weights = plan(fitted, excess_kl=1).weights
    assert weights is not None
    return float(weights.sum()) / 2


def measure_errors(context: CaseContext, episode_count: int) -> ResultRows:
    expert, excess = _solve_expert(), []
    for _ in range(2 if context.is_quick else 100):
        data = expert.simulate(episode_count, seed=context.rng)
        thetas = [fit(_build_model(), data, method=method).theta for method in METHODS.values()]
        excess.append([compare(_build_expert_model(), expert, theta).kl for theta in thetas])
    pilot_episode_count = _PILOT_EPISODE_COUNT // 20 if context.is_quick else _PILOT_EPISODE_COUNT
    for estimator, values in zip(METHODS, np.transpose(excess), strict=True):
        limit = _compute_asymptotic_constant(estimator, pilot_episode_count) / episode_count
        yield {
            "estimator": estimator,
            "episodes": episode_count,
            **summarize_mean(values),
            "limit": limit,
        }


_CASES = [
    Case("continuum", measure_errors, (episode_count,)) for episode_count in (50, 150, 500, 1500)
]


def summarize_results(tables: ResultTables) -> ResultTables:
    """Return each estimator's log-log slope, and its mean constant over the sample sizes."""
    curves = tables["continuum"].assign(measure="excess KL", expert="inside")
    return {"continuum_slopes": rates.summarize_results({"rates": curves})["rates_slopes"]}


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    axes = figure.subplots()
    plot_means_and_limits(axes, tables["continuum"], "episodes")
    title = "Continuous states and actions\n(points: measured; lines: theory)"
    style_axes(axes, title, "episodes", "excess KL")


EXPERIMENT = Experiment(_CASES, draw_figure, summarize_results)
