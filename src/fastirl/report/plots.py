"""Matplotlib rendering of plot specifications. Labels are never parsed as mathtext or TeX."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

from fastirl.base.plot_specs import (
    CurvePlot,
    Heatmap,
    IntervalPlot,
    MultiPanelPlot,
    PlotSpec,
    ScatterPlot,
)
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

try:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need Matplotlib: pip install 'fastirl[plot]'.") from error

_LITERAL_TEXT_OPTIONS: Mapping[str, Any] = frozendict(parse_math=False, usetex=False)
_REFERENCE_LINE_STYLE: Mapping[str, Any] = frozendict(color="0.6", linewidth=0.8, zorder=0)
_MAX_LABEL_LENGTH = 40
_MAX_LEGEND_ENTRIES = 10
_MAX_TICKS = 30
_MAX_ARROWS_PER_AXIS = 25
# Above these counts, rasterizing gives a smaller and faster file than vector graphics.
_MAX_VECTOR_VERTICES, _MAX_VECTOR_MARKERS = 2000, 500
_MAX_MARKERS, _DOWNSAMPLING_BIN_COUNT = 20_000, 250


def create_figure(spec: PlotSpec, note: str = "", *, use_pyplot: bool) -> Figure:
    """Draw `spec` in a new figure, which is registered with pyplot only if `use_pyplot`."""
    create = pyplot.figure if use_pyplot else Figure
    figure = create(figsize=_compute_figure_size(spec), layout="constrained")
    draw_plot(spec, figure.add_subplot(), note)
    return figure


def draw_plot(spec: PlotSpec, ax: Axes, note: str = "") -> None:
    """Draw `spec` on `ax`, with `note` under the title. Several panels replace `ax` by a grid."""
    if isinstance(spec, MultiPanelPlot):
        parent = ax.get_subplotspec()
        if parent is None:
            raise InputError("This plot has several panels, so `ax` must be a subplot.")
        grid = parent.subgridspec(*_compute_panel_layout(spec))
        figure = ax.figure
        ax.remove()
        for index, panel in enumerate(spec.panels):
            if not index:
                panel = replace(panel, title=f"{spec.title}\n{panel.title}")
            draw_plot(panel, figure.add_subplot(grid[index]), "" if index else note)
        return
    match spec:
        case CurvePlot():
            _draw_curves(spec, ax)
        case ScatterPlot():
            _draw_scatter(spec, ax)
        case Heatmap():
            _draw_heatmap(spec, ax)
        case IntervalPlot():
            _draw_intervals(spec, ax)
    lines = [*spec.title.split("\n"), note]
    title = [
        part for line in lines for part in textwrap.wrap(_replace_control_characters(line), 60)
    ]
    ax.set_title("\n".join(title), loc="left", fontsize="medium", **_LITERAL_TEXT_OPTIONS)


def _draw_intervals(spec: IntervalPlot, ax: Axes) -> None:
    rows = np.arange(len(spec.names))
    has_interval = np.array([not remark for remark in spec.remarks])
    ax.axvline(0, **_REFERENCE_LINE_STYLE)
    limits = np.array([spec.lower, spec.upper])[:, has_interval]
    values = np.concatenate([[0.0], spec.estimates[has_interval], limits[np.isfinite(limits)]])
    margin = 0.1 * np.ptp(values) or 1.0
    # An infinite limit is drawn as an arrowhead beyond all finite values.
    ends = limits.clip(values.min() - margin, values.max() + margin)
    ax.hlines(rows[has_interval], ends[0], ends[1], color="C0", linewidth=2)
    for side_ends, is_infinite, marker in zip(ends, np.isinf(limits), "<>", strict=True):
        if is_infinite.any():
            ax.plot(side_ends[is_infinite], rows[has_interval][is_infinite], marker, color="C0")
    ax.plot(spec.estimates[has_interval], rows[has_interval], "o", color="C0")
    for row in rows[~has_interval]:
        ax.text(
            0.5,
            row,
            spec.remarks[row],
            color="0.35",
            backgroundcolor="white",
            transform=ax.get_yaxis_transform(),
            ha="center",
            va="center",
        )
    ax.set_yticks(rows, [_truncate_label(name) for name in spec.names], **_LITERAL_TEXT_OPTIONS)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    _label_axes(ax, "coefficient", "")


def _draw_curves(spec: CurvePlot, ax: Axes) -> None:
    names = list(dict.fromkeys(curve.name for curve in spec.curves))
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    weights = [
        np.asarray(curve.weights).max() for curve in spec.curves if curve.weights is not None
    ]
    is_rasterized = sum(np.size(curve.x) for curve in spec.curves) > _MAX_VECTOR_VERTICES
    for curve in spec.curves:
        style: dict[str, Any] = {"color": colors[curve.name], "rasterized": is_rasterized}
        if curve.band is not None:
            ax.fill_between(curve.x, *curve.band, alpha=0.2, linewidth=0, **style)
        if curve.style == "dots":
            _draw_markers(ax, curve.x, curve.y, curve.weights, max(weights, default=1.0), style)
        else:
            x, y = _downsample_line(np.asarray(curve.x), np.asarray(curve.y, float))
            # An isolated point between two NaNs is visible only with a marker.
            is_finite = np.pad(np.isfinite(y), 1)
            has_marker = (curve.style == "both") | ~(is_finite[:-2] | is_finite[2:])
            if len(spec.curves) > 2 * len(names):
                style |= {"linewidth": 0.8, "alpha": 0.7}
            ax.plot(x, y, marker="o", markersize=3.5, markevery=has_marker, **style)
    if spec.tick_labels is not None:
        selected = range(0, len(spec.tick_labels), math.ceil(len(spec.tick_labels) / _MAX_TICKS))
        labels = [_truncate_label(spec.tick_labels[index]) for index in selected]
        is_rotated = sum(map(len, labels)) > 40
        ax.set_xticks(selected, labels, rotation=90 * is_rotated, **_LITERAL_TEXT_OPTIONS)
    elif all((np.mod(curve.x, 1) == 0).all() for curve in spec.curves):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if spec.is_log_y:
        ax.set_yscale("log")
    if spec.has_equal_aspect:
        ax.set_aspect("equal", adjustable="datalim")
    _add_legend(ax, names)
    _label_axes(ax, spec.x_label, spec.y_label)


def _downsample_line(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Reduce a long line with sorted `x` to the minimum and maximum of `y` in each bin."""
    if len(x) <= 4 * _DOWNSAMPLING_BIN_COUNT or (np.diff(x) < 0).any() or x[0] == x[-1]:
        return x, y
    bins = np.round(2 * _DOWNSAMPLING_BIN_COUNT * (x - x[0]) / (x[-1] - x[0]))
    bin_starts = np.flatnonzero(np.diff(bins, prepend=-1))
    extremes = [np.lexsort((sign * y, bins))[bin_starts] for sign in (1, -1)]  # NaN sorts last
    kept = np.unique(np.concatenate([*extremes, [0, len(x) - 1]]))
    return x[kept], y[kept]


def _draw_scatter(spec: ScatterPlot, ax: Axes) -> None:
    x, y = np.asarray(spec.x, float), np.asarray(spec.y, float)
    weights = None if spec.weights is None else np.asarray(spec.weights, float)
    groups, names = np.zeros(len(x), int), [""]
    if spec.groups is not None:
        codes, labels = pd.factorize(pd.Series(spec.groups), use_na_sentinel=False)
        if len(labels) <= _MAX_LEGEND_ENTRIES:
            groups, names = codes, [*map(str, labels)]
    max_weight = 1.0 if weights is None else weights.max()
    for index in range(len(names)):
        rows = groups == index
        style = {"color": f"C{index}", "rasterized": len(x) > _MAX_VECTOR_MARKERS}
        _draw_markers(
            ax, x[rows], y[rows], None if weights is None else weights[rows], max_weight, style
        )
    extremes = np.array([np.nanmin([x, y]), np.nanmax([x, y])])
    if np.isclose(*extremes, rtol=1e-6, atol=0):  # avoid magnifying rounding error
        extremes += np.array([-0.1, 0.1]) * (abs(extremes[0]) or 1)
    ax.plot(extremes, extremes, **_REFERENCE_LINE_STYLE)
    ax.set_aspect("equal")
    _add_legend(ax, names)
    _label_axes(ax, spec.x_label, spec.y_label)


def _draw_heatmap(spec: Heatmap, ax: Axes) -> None:
    (top, left), (height, width) = spec.origin, spec.values.shape
    edges = np.array([left, left + width, top + height, top]) - 0.5
    image = ax.imshow(spec.values, extent=edges, alpha=1.0 if spec.arrows is None else 0.55)
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(_truncate_label(spec.colorbar_label), **_LITERAL_TEXT_OPTIONS)
    ax.set_facecolor("0.92")
    if spec.arrows is not None:
        stride = math.ceil(max(spec.values.shape) / _MAX_ARROWS_PER_AXIS)
        arrows = np.nan_to_num(spec.arrows[::stride, ::stride])
        row, column, _ = selected = np.nonzero(np.linalg.norm(arrows, axis=3) > 0.02)
        dy, dx = arrows[selected].T * stride
        ax.quiver(
            left + column * stride,
            top + row * stride,
            dx,
            dy,
            angles="xy",
            scale_units="xy",
            units="xy",
            scale=1.4,
            width=0.045 * stride,
            headlength=3.5,
            headaxislength=3.2,
        )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set(xlabel="column", ylabel="row")


def _draw_markers(
    ax: Axes,
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
    max_weight: float,
    style: dict[str, Any],
) -> None:
    areas = (
        np.full(np.shape(x), 24.0) if weights is None else 3 + 70 * np.asarray(weights) / max_weight
    )
    markers = np.column_stack([x, y, areas])
    markers = markers[np.isfinite(markers).all(axis=1)]
    if len(markers) > _MAX_MARKERS:
        # Keep only the largest marker in each bin, since it covers the others.
        markers = markers[np.argsort(-markers[:, 2])]
        offsets = markers[:, :2] - markers[:, :2].min(axis=0)
        bins = np.round(_DOWNSAMPLING_BIN_COUNT * offsets / np.maximum(offsets.max(axis=0), 1e-300))
        markers = markers[np.unique(bins @ [_DOWNSAMPLING_BIN_COUNT + 1, 1], return_index=True)[1]]
    ax.scatter(*markers.T, alpha=0.55, linewidths=0, **style)


def _add_legend(ax: Axes, names: Sequence[str]) -> None:
    if any(names) and len(names) <= _MAX_LEGEND_ENTRIES:
        handles = [Line2D([], [], color=f"C{i}", linewidth=4) for i in range(len(names))]
        # Set the labels afterwards, as `legend` omits those that begin with "_".
        legend = ax.legend(
            handles,
            ["-"] * len(names),
            handlelength=0.8,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=_truncate_label(name), **_LITERAL_TEXT_OPTIONS)


def _label_axes(ax: Axes, x_label: str, y_label: str) -> None:
    ax.set_xlabel(_truncate_label(x_label), **_LITERAL_TEXT_OPTIONS)
    ax.set_ylabel(_truncate_label(y_label), **_LITERAL_TEXT_OPTIONS)
    ax.spines[["top", "right"]].set_visible(False)


def _compute_panel_layout(spec: MultiPanelPlot) -> tuple[int, int]:
    panel_count = len(spec.panels)
    columns = 2 if panel_count == 4 else min(panel_count, 3)
    return math.ceil(panel_count / columns), columns


def _compute_figure_size(spec: PlotSpec) -> tuple[float, float]:
    if isinstance(spec, MultiPanelPlot):
        rows, columns = _compute_panel_layout(spec)
        return 3.6 * columns, 2.8 * rows
    if isinstance(spec, IntervalPlot):
        return 6.4, 1.4 + 0.3 * len(spec.names)
    return (6.4, 4.0) if isinstance(spec, CurvePlot) else (6.4, 4.8)


def _replace_control_characters(text: str) -> str:
    """Replace control characters, which have no glyph and make an SVG file invalid."""
    return "".join(character if character.isprintable() else " " for character in text)


def _truncate_label(label: str) -> str:
    """Elide the middle of a long label, since similar names tend to differ at their ends."""
    text, half = _replace_control_characters(label), _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
