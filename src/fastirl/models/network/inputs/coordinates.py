"""Assemble each link's polyline from node coordinates, bends and a geometry column."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fastirl.io.headers import find_column_name
from fastirl.io.table import Table
from fastirl.models.network.inputs.crs import (
    UNKNOWN_CRS,
    WGS84,
    CoordinateSystem,
    import_geo_module,
)
from fastirl.models.network.inputs.geometry import LinkGeometry
from fastirl.models.network.inputs.two_way import find_reversed_links
from fastirl.utils.arrays import Array, Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_GEOGRAPHIC_COLUMNS = ("longitude", "lon", "lng"), ("latitude", "lat")
_PLANAR_COLUMNS = ("x", "x_coord"), ("y", "y_coord")
X_COLUMNS = _GEOGRAPHIC_COLUMNS[0] + _PLANAR_COLUMNS[0]
Y_COLUMNS = _GEOGRAPHIC_COLUMNS[1] + _PLANAR_COLUMNS[1]
GEOMETRY_COLUMNS = ("geometry", "wkt", "geom")
_HEXADECIMAL_WKB_PATTERN = re.compile(r"0[01][0-9A-Fa-f]+")

type LinkCheck = Callable[[Bools, Callable[[int], str]], None]
"""Raises `InputError` for the first link of a mask, with a message formatted from its index."""


@dataclass
class NetworkCoordinates:
    """Coordinates as they were read. Geometry is parsed only by `build_link_geometry`."""

    crs: CoordinateSystem
    node_points: Floats | None = None
    bend_links: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    bend_points: Floats = field(default_factory=lambda: np.zeros((0, 2)))
    geometries: Array | None = None
    """Each link's WKT or WKB, or None."""
    geometry_source: str = ""

    def read_points(self, table: Table) -> Floats:
        """Return (row_count, 2) points. A longitude column sets an unknown CRS to WGS 84."""
        has_longitude = find_column_name(_GEOGRAPHIC_COLUMNS[0], table.column_names) is not None
        if self.crs == UNKNOWN_CRS and has_longitude and self.node_points is None:
            self.crs = WGS84
        columns = (X_COLUMNS, Y_COLUMNS) if self.crs.is_geographic else _PLANAR_COLUMNS
        if find_column_name(columns[0], table.column_names) is None:
            raise InputError(
                f"{table.source} has longitude and latitude, but the network's coordinates are "
                'planar. Use one CRS in every table; for degrees, pass crs="EPSG:4326".'
            )
        points = np.column_stack(
            [table.read_numbers(table.resolve_name(names)) for names in columns]
        )
        table.check_rows(
            self._is_beyond_pole(points), lambda row: _format_latitude_error(points[row, 1], "the")
        )
        return points

    def build_link_geometry(
        self, links: Labels, from_nodes: Ints, to_nodes: Ints
    ) -> LinkGeometry | None:
        """Return each link's polyline: from its bends, else its geometry, else straight."""

        def check_links(is_invalid: Bools, format_cause: Callable[[int], str]) -> None:
            if is_invalid.any():
                link = int(is_invalid.argmax())
                raise InputError(
                    f"In {self.geometry_source}, the geometry of link {links[link]!r} "
                    f"{format_cause(link)} This affects {is_invalid.sum():,} of "
                    f"{len(links):,} links."
                )

        line_links, vertices, node_points = self.bend_links[:0], np.zeros((0, 2)), self.node_points
        if self.geometries is not None:
            cells = self.geometries.copy()
            cells[self.bend_links] = None
            line_links, vertices = parse_lines(cells, check_links)
        if len(vertices):
            check_links(
                np.bincount(line_links, self._is_beyond_pole(vertices), len(links)) > 0,
                lambda _: _format_latitude_error(np.abs(vertices[:, 1]).max(), "is invalid: a"),
            )
            if node_points is None:
                # The reverse direction of a two-way row has a copy of the row's line.
                is_copy = find_reversed_links(links) & pd.Index(self.geometries).duplicated()
                vertices = _reverse_lines(line_links, vertices, is_copy)
                node_points = infer_node_coordinates(
                    line_links, vertices, from_nodes, to_nodes, check_links
                )
            else:
                endpoints = node_points[from_nodes], node_points[to_nodes]
                vertices = orient_lines(line_links, vertices, *endpoints, check_links)
        if node_points is None:
            return None
        node_links = np.flatnonzero(np.bincount(line_links, minlength=len(links)) == 0)
        link_indices = np.concatenate([node_links, self.bend_links, node_links, line_links])
        points = [
            node_points[from_nodes[node_links]],
            self.bend_points,
            node_points[to_nodes[node_links]],
            vertices,
        ]
        return LinkGeometry.from_vertices(link_indices, np.concatenate(points), self.crs)

    def _is_beyond_pole(self, points: Floats) -> Bools:
        return np.abs(points[:, 1]) * (self.crs.degrees_per_unit or 0.0) > 90 + 1e-9


def _format_latitude_error(latitude: float, prefix: str) -> str:
    return (
        f"{prefix} latitude is {latitude:g}. Swap the coordinates if that is a longitude; if they "
        'are not degrees, name any columns x and y and pass their `crs`, or crs="planar".'
    )


def parse_lines(cells: Array, check_links: LinkCheck) -> tuple[Ints, Floats]:
    """Return each vertex's link index and coordinates. A cell is WKT, WKB or None."""
    shapely = import_geo_module("shapely", "Reading the geometry of links")
    is_binary = np.array([isinstance(cell, bytes) or _is_hexadecimal(cell) for cell in cells])
    is_text = np.array([isinstance(cell, str) for cell in cells]) & ~is_binary
    lines = np.full(len(cells), None)
    with np.errstate(invalid="ignore"):
        lines[is_binary] = shapely.from_wkb(cells[is_binary], on_invalid="ignore")
        lines[is_text] = shapely.from_wkt(cells[is_text], on_invalid="ignore")
    geometry_types = shapely.GeometryType
    is_multipart = shapely.get_type_id(lines) == geometry_types.MULTILINESTRING
    lines[is_multipart] = [_merge_parts(line) for line in lines[is_multipart]]
    vertices, link_indices = shapely.get_coordinates(lines, return_index=True)
    is_valid = (shapely.get_type_id(lines) == geometry_types.LINESTRING) | shapely.is_empty(lines)
    is_valid[link_indices[~np.isfinite(vertices).all(axis=1)]] = False
    check_links(
        ~is_valid & np.array([cell is not None for cell in cells]),
        lambda link: (
            f"is {str(cells[link])[:60]!r}, which is not one continuous line. Write it as "
            "'LINESTRING (x y, x y)', or rename the column if it is not a geometry."
        ),
    )
    return link_indices, vertices


def orient_lines(
    link_indices: Ints,
    vertices: Floats,
    from_points: Floats,
    to_points: Floats,
    check_links: LinkCheck,
) -> Floats:
    """Return `vertices` with each line reversed if that brings its ends nearer to its nodes.

    `from_points` and `to_points`, (link_count, 2), are the coordinates of each link's nodes.
    """
    links, first, last = _find_endpoints(link_indices)
    starts, ends = vertices[first], vertices[last]
    forward = _sum_endpoint_gaps(starts, ends, from_points[links], to_points[links])
    backward = _sum_endpoint_gaps(starts, ends, to_points[links], from_points[links])
    distance_along = np.append(0, np.cumsum(_compute_distances(vertices[1:], vertices[:-1])))
    lengths = distance_along[last] - distance_along[first]
    # A line may stop short of a junction or run beside it, but only by about a link's length.
    is_remote = np.zeros(len(from_points), bool)
    is_remote[links] = np.minimum(forward, backward) / 2 > lengths + np.median(lengths)
    check_links(
        is_remote,
        lambda link: (
            f"is far from its nodes, at {tuple(from_points[link].tolist())} and "
            f"{tuple(to_points[link].tolist())}. Use the same `crs` for the geometry and "
            "`nodes`, with x or longitude first."
        ),
    )
    is_reversed = np.zeros(len(from_points), bool)
    is_reversed[links] = backward < forward
    return _reverse_lines(link_indices, vertices, is_reversed)


def _reverse_lines(link_indices: Ints, vertices: Floats, is_reversed: Bools) -> Floats:
    """Return `vertices` in reverse order within the links where `is_reversed`, (link_count,)."""
    _, first, last = _find_endpoints(link_indices)
    order = np.arange(len(vertices))
    reversed_order = np.repeat(first + last, last - first + 1) - order
    return vertices[np.where(is_reversed[link_indices], reversed_order, order)]


def infer_node_coordinates(
    link_indices: Ints, vertices: Floats, from_nodes: Ints, to_nodes: Ints, check_links: LinkCheck
) -> Floats:
    """Return each node's coordinates, (node_count, 2); lines must run from_node to to_node."""
    links, first, last = _find_endpoints(link_indices)
    starts, ends = vertices[first], vertices[last]
    coordinates = np.full((max(from_nodes.max(), to_nodes.max()) + 1, 2), np.nan)
    coordinates[to_nodes[links]] = ends
    coordinates[from_nodes[links]] = starts
    from_points, to_points = coordinates[from_nodes], coordinates[to_nodes]
    remedy = "Give `nodes`, a table of node, x and y."
    check_links(
        np.isnan(from_points + to_points).any(axis=1),
        lambda _: f"is empty, and no other link locates its nodes. {remedy}",
    )
    gaps = _sum_endpoint_gaps(starts, ends, from_points[links], to_points[links])
    spans = _compute_distances(starts, ends)
    is_inconsistent = np.zeros(len(from_nodes), bool)
    is_inconsistent[links] = (gaps > spans / 2) & (spans > 0) & (from_nodes != to_nodes)[links]
    check_links(
        is_inconsistent,
        lambda _: f"does not meet the lines that share its nodes; one may be reversed. {remedy}",
    )
    return coordinates


def _is_hexadecimal(cell: object) -> bool:
    return isinstance(cell, str) and _HEXADECIMAL_WKB_PATTERN.fullmatch(cell) is not None


def _merge_parts(multiline: object) -> object:
    """Join the parts of a MultiLineString where they meet, preserving direction if possible."""
    shapely = import_geo_module("shapely", "Reading the geometry of links")
    if shapely.get_num_geometries(multiline) == 1:
        return shapely.get_geometry(multiline, 0)
    return shapely.line_merge(shapely.line_merge(multiline, directed=True))


def _find_endpoints(link_indices: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the links that have a line, and the index of each line's first and last vertex."""
    links, first, counts = np.unique(link_indices, return_index=True, return_counts=True)
    return links, first, first + counts - 1


def _sum_endpoint_gaps(starts: Floats, ends: Floats, tails: Floats, heads: Floats) -> Floats:
    """Return the distance from each line's start to its tail, plus that from end to head."""
    return _compute_distances(starts, tails) + _compute_distances(ends, heads)


def _compute_distances(points: Floats, others: Floats) -> Floats:
    return np.linalg.norm(points - others, axis=1)
