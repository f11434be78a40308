"""Render per-link values as Matplotlib maps, plot specifications and GeoJSON."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure, SubFigure

from fastirl.base.plot_specs import Curve, CurvePlot, ScatterPlot
from fastirl.models.network.inputs.geometry import LinkGeometry
from fastirl.models.network.inputs.labels import (
    ValuesByLabel,
    is_values_by_label,
    resolve_label_indices,
)
from fastirl.models.network.inputs.tables import COORDINATES_REMEDY, NetworkTables
from fastirl.utils.arrays import Floats, Ints, concatenate_ranges, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import open_atomic
from fastirl.utils.typing import FilePath


def plot_link_values(
    tables: NetworkTables, values: ValuesByLabel, ax: Axes | None
) -> Figure | SubFigure:
    """Draw each link offset to the right of its direction, with a width that shows its value."""
    geometry = _require_geometry(tables)
    link_values = _align_link_values(tables, values, "values")
    try:
        from matplotlib import pyplot
        from matplotlib.collections import LineCollection
    except ImportError:
        raise ImportError("Maps need matplotlib: pip install 'fastirl[plot]'.") from None
    ax = ax or pyplot.subplots(figsize=(8, 7), layout="constrained")[1]
    ax.add_collection(
        LineCollection(
            [_join_lines(geometry, np.arange(len(link_values)))], colors="0.85", linewidths=0.5
        )
    )
    link_values = np.where(np.isfinite(link_values), link_values, 0.0)
    max_value = np.abs(link_values).max() or 1.0
    is_signed = link_values.min() < -1e-9 * np.abs(link_values).max()
    order = np.argsort(np.abs(link_values))
    order = order[np.abs(link_values[order]) > 1e-3 * max_value]
    lines, angles = geometry.to_lines(), np.nan_to_num(geometry.headings[0])
    offset_distance = 0.003 * np.ptp(geometry.points, axis=0).max()
    offsets = offset_distance * np.column_stack([np.sin(angles), -np.cos(angles)])
    collection = LineCollection(
        [lines[link] + offsets[link] for link in order],
        array=link_values[order],
        cmap="coolwarm" if is_signed else "viridis_r",
        clim=(-max_value if is_signed else 0, max_value),
        linewidths=0.3 + 3.5 * np.abs(link_values[order]) / max_value,
        capstyle="round",
    )
    ax.add_collection(collection)
    ax.autoscale_view()
    ax.set_aspect(1 / _compute_longitude_scale(geometry))
    ax.set_axis_off()
    colorbar = ax.figure.colorbar(collection, ax=ax, shrink=0.6)
    label = values.name if isinstance(values, pd.Series) else None
    colorbar.set_label(str(label or ""), parse_math=False)
    return ax.figure


def write_geojson(
    tables: NetworkTables, path: FilePath, columns: Mapping[str, ValuesByLabel]
) -> None:
    """Write the links, in WGS 84 if the CRS is known. Non-finite values become null."""
    geometry, links = _require_geometry(tables), tables.source_tables["links"]
    lines = replace(geometry, points=geometry.crs.transform_to_wgs84(geometry.points)).to_lines()
    attributes = tables.link_attributes | {
        name: _align_link_values(tables, values, name) for name, values in columns.items()
    }
    properties = {
        name: [label if isinstance(label, int) else str(label) for label in links[name].tolist()]
        for name in ("link", "from_node", "to_node")
    } | {
        name: [*map(str, values)]
        if values.dtype == object
        else np.ma.masked_invalid(values).tolist()
        for name, values in attributes.items()
    }
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "LineString", "coordinates": line.tolist()},
            "properties": dict(zip(properties, row, strict=True)),
        }
        for line, *row in zip(lines, *properties.values(), strict=True)
    ]
    with open_atomic(path) as file:
        file.write(json.dumps({"type": "FeatureCollection", "features": features}).encode())


def build_flow_scatter(predicted: Floats, observed: Floats) -> ScatterPlot:
    """Return a scatter plot of the observed against the predicted flows, each (link_count,)."""
    is_shown = (observed > 0) | (predicted > 0.5)
    return ScatterPlot(
        "Trips on each link", "predicted", "observed", predicted[is_shown], observed[is_shown]
    )


def build_flow_map(geometry: LinkGeometry, flows: Floats) -> CurvePlot:
    """Return a map of `flows`, (link_count,), in three classes, independent of the backend."""
    bounds = flows.max() * np.array([0, 0.05, 0.25, 1])
    classes = np.searchsorted(bounds[1:-1], flows)
    curves = []
    for index, (low, high) in enumerate(pairwise(bounds)):
        x, y = _join_lines(geometry, np.flatnonzero(classes == index)).T
        curves.append(
            Curve(f"{low:,.0f} to {high:,.0f} trips", x * _compute_longitude_scale(geometry), y)
        )
    return CurvePlot("Predicted flows", "", "", curves, has_equal_aspect=True)


def _join_lines(geometry: LinkGeometry, links: Ints) -> Floats:
    """Return the polylines of `links` as one (n, 2) array, separated by rows of NaN."""
    counts = np.diff(geometry.offsets)[links]
    return np.insert(
        geometry.points[concatenate_ranges(geometry.offsets[links], counts)],
        np.cumsum(counts),
        np.nan,
        axis=0,
    )


def _compute_longitude_scale(geometry: LinkGeometry) -> float:
    """Return the length of a unit of x relative to a unit of y."""
    latitude = geometry.points[:, 1].mean() * (geometry.crs.degrees_per_unit or 0.0)
    return float(np.cos(np.radians(latitude)))


def _require_geometry(tables: NetworkTables) -> LinkGeometry:
    if tables.geometry is None:
        raise InputError(f"A map needs coordinates. {COORDINATES_REMEDY}.")
    return tables.geometry


def _align_link_values(tables: NetworkTables, values: ValuesByLabel, name: str) -> Floats:
    """Return `values` in link order, (link_count,), with NaN for missing links."""
    if not is_values_by_label(values):
        raise InputError(f"`{name}` must be a Series or a dict, indexed by link.")
    aligned = np.full(len(tables.links), np.nan)
    numbers = validate_numeric([value for _, value in values.items()], name)
    aligned[resolve_label_indices(tables.links, list(values.keys()), "link", name)] = numbers
    return aligned
