"""The plot specifications of `Fit.plot` and `Fit.report`. `fastirl.report` renders them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from fastirl.analysis.discount import DiscountProfile, compute_discount_profile
from fastirl.analysis.latent_types import build_type_plot
from fastirl.analysis.prediction import build_choice_table
from fastirl.analysis.summary import build_summary
from fastirl.base.diagnostics import PlotBuilders, Plotting
from fastirl.base.latent_types import LatentTypes
from fastirl.base.plot_specs import (
    Curve,
    CurvePlot,
    IntervalPlot,
    MultiPanelPlot,
    PlotSpec,
    ScatterPlot,
)
from fastirl.base.prediction import ChoiceCounting, Discounting
from fastirl.demonstrations import Demonstrations
from fastirl.inference.fit_state import FitState
from fastirl.utils.arrays import Ints, validate_option
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import open_atomic
from fastirl.utils.typing import FilePath
lazy from fastirl.report.html import render_html_report
lazy from fastirl.report.plots import create_figure, draw_plot

NON_UNIQUE_NOTE = "(not determined by the data: others fit as well)"
_MAX_COEFFICIENTS = 60
_MAX_PANELS = 11


def plot_fit(fit: FitState, kind: str, ax: Axes | None, options: Mapping[str, object]) -> Figure:
    """Implement `Fit.plot`."""
    builders = _collect_plot_builders(fit)
    return render_plot(builders, kind, ax, options, _format_identification_note(fit, kind))


def render_plot(
    builders: PlotBuilders, kind: str, ax: Axes | None, options: Mapping[str, object], note: str
) -> Any:
    """Draw `builders[kind](**options)` with `note` on `ax`, or else in a new figure."""
    build_plot = builders[validate_option(kind, "kind", tuple(builders))]
    parameters = inspect.signature(build_plot).parameters
    if unknown := [name for name in options if name not in parameters]:
        accepted = f"takes only {', '.join(parameters)}" if parameters else "takes no options"
        raise InputError(f"The plot {kind!r} {accepted}. Omit {unknown[0]}.")
    spec = build_plot(**options)
    if ax is None:
        return create_figure(spec, note, use_pyplot=True)
    figure = ax.figure  # read first: a multi-panel plot removes `ax` from its figure
    draw_plot(spec, ax, note)
    return figure


def write_report(
    fit: FitState, path: FilePath, title: str | None, options: Mapping[str, object]
) -> None:
    """Implement `Fit.report`. Each plot receives those of the `options` that it accepts."""
    builders = _collect_plot_builders(fit)
    builders.pop("discount", None)  # it takes a dozen more fits
    builders["convergence"] = builders.pop("convergence")  # moves it to the end
    parameters = {kind: inspect.signature(build).parameters for kind, build in builders.items()}
    if unknown := set(options).difference(*parameters.values()):
        raise InputError(f"No plot of this model takes a {unknown.pop()}. Omit it.")
    with open_atomic(path) as file:
        summary, plots = build_summary(fit), []
        for kind, build_plot in builders.items():
            arguments = {name: value for name, value in options.items() if name in parameters[kind]}
            try:
                plots.append((build_plot(**arguments), _format_identification_note(fit, kind)))
            except InputError as error:
                if arguments:
                    raise
                summary = replace(summary, notes=[*summary.notes, f"No {kind} plot. {error}"])
        heading = "Fitted reward" if title is None else str(title)
        file.write(render_html_report(heading, summary, plots).encode(errors="replace"))


def _collect_plot_builders(fit: FitState) -> dict[str, Callable[..., PlotSpec]]:
    model, reward_fit = fit.model, fit.reward_fit
    builders: dict[str, Callable[..., PlotSpec]] = {
        "coefficients": partial(_build_coefficient_plot, fit)
    }
    if model.get_capability(ChoiceCounting):
        builders["choices"] = partial(_build_choice_plot, reward_fit)
    if model.get_capability(LatentTypes):
        builders["types"] = partial(build_type_plot, fit)
    builders["convergence"] = partial(_build_convergence_plot, fit)
    if model.get_capability(Discounting):
        builders["discount"] = partial(_build_discount_plot, reward_fit)
    if plotting := model.get_capability(Plotting):
        builders.update(plotting.get_plot_builders(fit.demonstrations, reward_fit.estimate.theta))
    return builders


def _format_identification_note(fit: FitState, kind: str) -> str:
    """Return a note if the plotted values are not unique, since a plot is shared on its own."""
    if kind in ("coefficients", "choices", "convergence", "discount", "types"):
        return ""
    identification = fit.identification
    undetermined = identification.undetermined
    if kind not in ("reward", "value"):
        undetermined = undetermined[:, identification.structural_null_space.shape[1] :]
    return NON_UNIQUE_NOTE if undetermined.size else ""


def _build_coefficient_plot(fit: FitState, *, level: float = 0.95) -> IntervalPlot:
    lower, upper = fit.conf_int(level).to_numpy().T
    names = fit.names
    remarks = np.where(fit.identification.determined, "no error available", "not determined")
    title, indices = f"Coefficients, with {100 * level:g}% intervals", np.arange(len(names))
    if len(names) > _MAX_COEFFICIENTS:
        indices = _select_most_significant(fit, _MAX_COEFFICIENTS)
        title += f": the {len(indices)} of {len(names):,} with the largest |t|"
    return IntervalPlot(
        title,
        [names[j] for j in indices],
        fit.estimate.theta[indices],
        lower[indices],
        upper[indices],
        np.where(np.isfinite(fit.se), "", remarks)[indices].tolist(),
    )


def _build_choice_plot(
    fit: FitState,
    *,
    demonstrations: Demonstrations | None = None,
    by: str | Sequence[str] | None = None,
) -> PlotSpec:
    table = build_choice_table(fit, demonstrations, by)
    *group_columns, choice_column = table.columns[:-4]
    if by is None or len(group_columns) != 1 or table[group_columns[0]].dtype.kind not in "iuf":
        grouping = f", by {' and '.join(group_columns)}" if group_columns else ""
        names = "predicted", "observed", "decisions", choice_column
        columns = (table[name].to_numpy() for name in names)
        return ScatterPlot(f"Share of each choice{grouping}", "predicted", "observed", *columns)
    x_column, curves = group_columns[0], []
    for choice, rows in table.groupby(choice_column, sort=False):
        rows = rows.sort_values(x_column)
        x, weights = rows[x_column].to_numpy(), rows["decisions"].to_numpy()
        curves.append(Curve(str(choice), x, rows["predicted"].to_numpy()))
        curves.append(Curve(str(choice), x, rows["observed"].to_numpy(), None, "dots", weights))
    return CurvePlot("Choices observed (dots) and predicted (lines)", x_column, "share", curves)


def _build_convergence_plot(fit: FitState) -> CurvePlot:
    losses = np.array(fit.estimate.objective_values)
    gaps = losses[:-1] - losses[-1]
    curve = Curve("", np.arange(len(gaps)), np.where(gaps > 0, gaps, np.nan), style="both")
    title = "Convergence" + ("" if fit.status == "converged" else f" ({fit.status})")
    return CurvePlot(title, "step", "loss above its last value", [curve], is_log_y=(gaps > 0).any())


def _build_discount_plot[F: FitState](
    fit: F, *, discounts: Iterable[float] | None = None, profile: DiscountProfile[F] | None = None
) -> MultiPanelPlot:
    if profile is None:
        profile = compute_discount_profile(fit, discounts, 0.95)
    elif discounts is not None:
        raise InputError("`profile` already has its discounts. Give `profile` or `discounts`.")
    table, coefficients = profile.table, profile.coefficients
    x, log_likelihoods = table["discount"].to_numpy(), table["log_likelihood"].to_numpy()
    title = "Log-likelihood"
    if np.isfinite(profile.estimate):
        title += f": best at {profile.estimate:.4g}"
    names, indices = fit.model.names, _select_most_significant(fit, _MAX_PANELS)
    if len(indices) < len(names):
        title += f"; {len(indices)} of {len(names):,} coefficients follow"
    panels = [CurvePlot(title, "discount", "", [Curve("", x, log_likelihoods, style="both")])]
    for name in (names[j] for j in indices):
        rows = coefficients[coefficients["feature"] == name]
        values = rows[["estimate", "lower", "upper"]].to_numpy()
        # An estimate without a standard error is not drawn.
        estimate, lower, upper = np.where(np.isfinite(values[:, 1:2]), values, np.nan).T
        curve = Curve("", x, estimate, (lower, upper), "both")
        panels.append(CurvePlot(name, "discount", "", [curve]))
    return MultiPanelPlot("Fits at other discounts", panels)


def _select_most_significant(fit: FitState, count: int) -> Ints:
    """Return the sorted indices of the `count` coefficients with the largest |t| statistics."""
    statistics = np.abs(fit.estimate.theta) / np.maximum(fit.se.to_numpy(), 1e-150)
    return np.sort(np.argsort(-statistics, kind="stable")[:count])
