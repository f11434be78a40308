"""Convert TNTP files and NetworkX graphs to the arguments of `RoadNetwork`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fastirl.io.readers import read_text
from fastirl.models.network.inputs.crs import PLANAR_CRS, WGS84, is_plausibly_geographic
from fastirl.models.network.inputs.labels import DeclaredTable, ValuesByLabel, is_values_by_label
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import validate_path
from fastirl.utils.typing import FilePath

_SKIM_ATTRIBUTES = ("length", "travel_time")  # as OSMnx names them
_DEFAULT_TNTP_COLUMNS = (
    "capacity",
    "length",
    "free_flow_time",
    "b",
    "power",
    "speed",
    "toll",
    "link_type",
)


def validate_column_names(columns: object, parameter: str) -> tuple[str, ...]:
    """Return one name or several, the value of `parameter`."""
    is_collection = isinstance(columns, Iterable) and not isinstance(columns, str | Mapping)
    names = tuple(columns) if is_collection else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f'`{parameter}` must be column names, such as ["length", "lanes"].')
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise InputError(f"`{parameter}` names {duplicate!r} twice. Remove the duplicate.")
    return tuple(map(str, names))


def validate_offset(offset: object) -> dict[str, float]:
    """Return the fixed coefficients of `offset` by name."""
    offset = () if offset is None else [offset] if isinstance(offset, str) else offset
    if isinstance(offset, list | tuple) and all(isinstance(name, str) for name in offset):
        offset = dict.fromkeys(offset, 1.0)
    if not is_values_by_label(offset) or not all(
        isinstance(name, str) for name, _ in offset.items()
    ):
        raise InputError(
            '`offset` must be column names, or a dict of coefficients such as {"u_turn": -20}. '
            "Per-link values go in a column of `links`."
        )
    return validate_coefficients(offset, "offset")


def validate_coefficients(coefficients: ValuesByLabel, parameter: str) -> dict[str, float]:
    """Return finite numbers by name, the value of `parameter`."""
    return {
        str(name): validate_number(
            value, f"The {parameter}'s coefficient for {name}", minimum=-np.inf
        )
        for name, value in coefficients.items()
    }


def resolve_crs(crs: object, degrees: bool | None) -> object:
    """Return `crs`, or the one that the argument `degrees` implies."""
    if degrees is None:
        return crs
    if not isinstance(degrees, bool | np.bool_):
        raise InputError(
            f"degrees is {degrees!r}. Pass True if x and y are longitude and latitude, else False."
        )
    if crs is not None:
        raise InputError("`degrees` and `crs` both describe the coordinates. Give only `crs`.")
    return (WGS84 if degrees else PLANAR_CRS).definition


def read_tntp_arguments(
    net: FilePath, nodes: FilePath | None, degrees: bool | None, crs: object, encoding: str | None
) -> dict[str, Any]:
    """Return the arguments `links`, `zones`, `crs` and, given a node file, `nodes`."""
    crs = resolve_crs(crs, degrees)
    lines = _read_numbered_lines(net, encoding)
    tags = (re.match(r"<([^>]+)>\s*(\d+)\s*$", line) for _, line in lines if line[0] == "<")
    metadata = {tag[1].upper(): int(tag[2]) for tag in tags if tag}
    rows = [(line_number, line) for line_number, line in lines if line[0] not in "<~"]
    if not rows:
        raise InputError(f"{net} has no links. Pass a TNTP network file, such as City_net.tntp.")
    headers = [
        _split_fields(line[1:].strip())
        for line_number, line in lines
        if line[0] == "~" and line_number < rows[0][0]
    ]
    table = _parse_numeric_rows(rows, net)
    if len(table) != metadata.get("NUMBER OF LINKS", len(table)):
        raise InputError(
            f"{net} declares {metadata['NUMBER OF LINKS']:,} links but has {len(table):,}. Check "
            "that the file is complete, or correct <NUMBER OF LINKS>."
        )
    # The first five attributes are fixed by the format, whatever the header calls them.
    header_names = (
        headers[-1][7:]
        if headers and all(re.fullmatch(r"\w+", header) for header in headers[-1])
        else []
    )
    names = [
        "from_node",
        "to_node",
        *_DEFAULT_TNTP_COLUMNS[:5],
        *(header_names or _DEFAULT_TNTP_COLUMNS[5:]),
    ]
    links = {"link": np.arange(1, len(table) + 1), **dict(zip(names, table.T, strict=False))}
    node_labels = np.unique(table[:, :2])
    arguments = {
        "links": links,
        "zones": node_labels[node_labels < metadata.get("FIRST THRU NODE", 1)].tolist(),
    }
    if nodes is not None:
        # A node file has no optional fields, and some pad their columns with blank ones.
        node_rows = [
            (line_number, line)
            for line_number, line in _read_numbered_lines(nodes, encoding)
            if line[0].isdigit()
        ]
        points = _parse_numeric_rows(
            [(line_number, " ".join(line.split())) for line_number, line in node_rows], nodes
        )
        if points.shape[1] < 3:
            raise InputError(f"{nodes} is not a TNTP node file. Pass one with node, x and y.")
        arguments["nodes"] = dict(zip(("node", "x", "y"), points.T, strict=False))
        if crs is None and is_plausibly_geographic(points[:, 1:3]) and points[:, 1].max() <= 180:
            crs = WGS84.definition
    return arguments | {"crs": crs}


def read_tntp_demand(path: FilePath, *, encoding: str | None = None) -> pd.DataFrame:
    """Return the table of `RoadNetwork.tntp_demand`, which documents the parameters."""
    rows, origin = [], None
    for line_number, line in _read_numbered_lines(path, encoding):
        if line[0] in "<~":
            continue
        try:
            if line.lower().startswith("origin"):
                origin = int(line[6:])
                continue
            for pair in filter(str.strip, line.split(";")):
                destination, trips = pair.split(":")
                rows.append((int(str(origin)), int(destination), float(trips)))
        except ValueError:
            raise InputError(
                f"In {path}, line {line_number} is {line[:60]!r}. Write 'Origin 1', and then "
                "pairs such as '2 : 100.0;'."
            ) from None
    if not rows:
        raise InputError(f"{path} has no demand. Pass a TNTP trip file, such as City_trips.tntp.")
    return pd.DataFrame(rows, columns=["origin", "destination", "trips"])


def read_graph_arguments(graph: Any, attribute_names: Sequence[str], crs: object) -> dict[str, Any]:
    """Return the arguments `links`, with `attribute_names`, `crs` and, if present, `nodes`."""
    if not hasattr(graph, "is_multigraph"):
        raise InputError(f"`graph` is a {type(graph).__name__}. Pass a NetworkX or OSMnx graph.")
    directed = graph if graph.is_directed() else graph.to_directed(as_view=True)
    if graph.is_multigraph():
        edges = {(u, v, key): data for u, v, key, data in directed.edges(keys=True, data=True)}
    else:
        edges = {(u, v, 0): data for u, v, data in directed.edges(data=True)}
    links = DeclaredTable(
        link=list(edges), from_node=[edge[0] for edge in edges], to_node=[edge[1] for edge in edges]
    )
    for name in attribute_names:
        values = [data.get(name) for data in edges.values()]
        if all(value is None for value in values):
            continue  # it may be a derived feature
        for link, value in zip(edges, values, strict=True):
            if not isinstance(value, Real | str | np.bool_):
                raise InputError(
                    f"On link {link!r}, {name} is {value!r}. Give every edge one value: "
                    "simplifying a graph leaves lists, and some tags are missing."
                )
        links[name] = values
    for name in _SKIM_ATTRIBUTES:
        values = [data.get(name) for data in edges.values()]
        if all(isinstance(value, Real) for value in values):
            links[name] = values
    arguments: dict[str, object] = {"links": links}
    geometries = [data.get("geometry") for data in edges.values()]
    if any(geometry is not None for geometry in geometries):
        links["geometry"] = geometries
    points = {node: (data.get("x"), data.get("y")) for node, data in graph.nodes(data=True)}
    if not all(None in point for point in points.values()):
        x, y = zip(*points.values(), strict=True)
        arguments["nodes"] = {"node": list(points), "x": x, "y": y}
    if crs is None and ("nodes" in arguments or "geometry" in links):
        crs = graph.graph.get("crs") or None
    return arguments | {"crs": crs}


def _read_numbered_lines(path: FilePath, encoding: str | None) -> list[tuple[int, str]]:
    """Return the non-blank lines, stripped, with their 1-based line numbers."""
    lines = read_text(validate_path(path), encoding).splitlines()
    return [
        (line_number, text) for line_number, line in enumerate(lines, 1) if (text := line.strip())
    ]


def _split_fields(line: str) -> list[str]:
    """Split at tabs if there are any, which preserves empty fields; else at whitespace."""
    line = line.rstrip("; \t")
    return [cell.strip() for cell in line.split("\t")] if "\t" in line else line.split()


def _parse_numeric_rows(rows: list[tuple[int, str]], source: FilePath) -> Floats:
    """Return a (row_count, field_count) array. An empty field is NaN, an error only if used."""
    table: list[list[float]] = []
    for line_number, line in rows:
        try:
            table.append([float(cell or "nan") for cell in _split_fields(line)])
            if len(table[-1]) != len(table[0]) or len(table[0]) < 3:
                raise ValueError
        except ValueError:
            raise InputError(
                f"In {source}, line {line_number} is {line[:80]!r}. Every row must have the same "
                "number of fields, all numeric."
            ) from None
    return np.array(table, ndmin=2)
