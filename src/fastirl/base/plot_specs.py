"""Plots as plain data, so that a family can define plots without depending on the renderer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class Curve:
    """Points in order. Curves with the same name share a color and an entry in the legend."""

    name: str
    x: ArrayLike
    y: ArrayLike
    band: tuple[ArrayLike, ArrayLike] | None = None
    """The lower and the upper end of an interval at each x."""
    style: Literal["line", "dots", "both"] = "line"
    weights: ArrayLike | None = None
    """For dots, the weight of the data behind each."""


@dataclass(frozen=True)
class CurvePlot:
    """Several curves on the same axes."""

    title: str
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    has_equal_aspect: bool = False
    is_log_y: bool = False
    tick_labels: Sequence[str] | None = None
    """Names for x = 0, 1, ..., where x is a label and not a quantity."""


@dataclass(frozen=True)
class ScatterPlot:
    """Pairs that a good fit puts on the diagonal."""

    title: str
    x_label: str
    y_label: str
    x: ArrayLike
    y: ArrayLike
    weights: ArrayLike | None = None
    groups: ArrayLike | None = None
    """A label for each point, shown by color."""


@dataclass(frozen=True)
class Heatmap:
    """A number for each cell of a (rows, columns) array; NaN leaves a cell empty."""

    title: str
    values: Floats
    colorbar_label: str = ""
    arrows: Floats | None = None
    """(rows, columns, k, 2): arrows from each cell, down and across; length 1 fills the cell."""
    origin: tuple[int, int] = (0, 0)
    """The labels of the first row and the first column."""


@dataclass(frozen=True)
class IntervalPlot:
    """Estimates, one per row. A row with a remark shows that in place of its numbers."""

    title: str
    names: Sequence[str]
    estimates: Floats
    lower: Floats
    upper: Floats
    remarks: Sequence[str]


@dataclass(frozen=True)
class MultiPanelPlot:
    """Several plots in one figure."""

    title: str
    panels: Sequence[PlotSpec]


PlotSpec = CurvePlot | ScatterPlot | Heatmap | IntervalPlot | MultiPanelPlot
