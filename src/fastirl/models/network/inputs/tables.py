"""Read and validate a network's tables, and convert their labels to indices."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from fastirl.io.headers import ColumnName, find_column_name
from fastirl.io.table import Table
from fastirl.io.typed_columns import read_typed_column
from fastirl.models.network.inputs.coordinates import (
    GEOMETRY_COLUMNS,
    X_COLUMNS,
    Y_COLUMNS,
    NetworkCoordinates,
)
from fastirl.models.network.inputs.crs import UNKNOWN_CRS, parse_crs
from fastirl.models.network.inputs.geometry import TURN_FEATURES, LinkGeometry, TurnThresholds
from fastirl.models.network.inputs.labels import (
    DeclaredTable,
    build_label_index,
    check_inferred_labels,
    parse_labels,
    read_joint_labels,
    read_unique_labels,
    resolve_directed_links,
    resolve_label_indices,
)
from fastirl.models.network.inputs.sources import DEMAND_COLUMNS, NetworkSources
from fastirl.models.network.inputs.two_way import (
    has_directions,
    read_directed_links,
    read_two_way_rows,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, concatenate_ranges
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

MAX_TURNS = 200_000_000
COORDINATES_REMEDY = (
    "Give `nodes` (a table of node, x and y; for a TNTP network, its node file), or give `links` a "
    "column geometry"
)
# Each key column's name, then its name in the General Modeling Network Specification (GMNS).
_LINK_COLUMN, _NODE_COLUMN = ("link", "link_id"), ("node", "node_id")
_ENDPOINT_COLUMNS = ("from_node", "from_node_id"), ("to_node", "to_node_id")
TURN_COLUMNS = ("from_link", "ib_link_id"), ("to_link", "ob_link_id")
_DERIVED_FEATURES = ("u_turn", *TURN_FEATURES)


class NetworkTables:
    """The links, their nodes if those are known, and the allowed turns between them.

    `from_nodes`, `to_nodes`, `is_closed` and `link_attributes` are (link_count,); the first two
    exist only with `nodes`. `from_links`, `to_links` and `turn_attributes` are (turn_count,); the
    first two exist only if `has_link_states`. `source_tables` holds the input in the user's labels,
    from which the same network can be rebuilt. Each of `optional_names` is an attribute only if it
    is among `column_names`, and may then hold labels.
    """

    def __init__(
        self,
        sources: NetworkSources,
        required_names: Sequence[str],
        optional_names: Sequence[str] = (),
        *,
        needs_link_states: bool = False,
    ) -> None:
        self.source_tables: dict[str, Any] = {}
        self.nodes: Labels | None = None
        links = sources.read_optional_table("links", _LINK_COLUMN)
        turns = sources.read_optional_table("turns", *TURN_COLUMNS)
        self._read_links(sources, links, turns)
        self.column_names = _list_attribute_columns(links, turns)
        attribute_names = [*required_names]
        attribute_names += [n for n in optional_names if find_column_name(n, self.column_names)]
        self.is_closed: Bools = np.zeros(len(self.links), bool)
        if sources.closed is not None:
            self.is_closed[resolve_directed_links(self.links, sources.closed, "closed")[1]] = True
        self._read_coordinates(sources, links, attribute_names)
        self.is_zone: Bools = np.zeros(len(self.nodes or ()), bool)
        if sources.zones is not None:
            nodes = self.require_node_labels("`zones`")
            self.is_zone[resolve_label_indices(nodes, sources.zones, "node", "zones")] = True
            self.source_tables["zones"] = nodes.array[self.is_zone].tolist()

        self.link_attributes: dict[str, Floats] = {}
        self.turn_attributes: dict[str, Floats] = {}
        banned = sources.read_optional_table("banned", *TURN_COLUMNS)
        derived_names = [
            name
            for name in attribute_names
            if name in _DERIVED_FEATURES
            and not (_has_column(links, name) or _has_column(turns, name))
        ]
        self.destinations = self._read_destinations(sources)
        self._read_options(sources, derived_names)
        # Otherwise no choice depends on the incoming link, so the states can be nodes.
        self.has_link_states = needs_link_states or bool(
            turns or banned or derived_names or self.destinations
        )
        if self.has_link_states:
            self._read_turns(turns)
            self._is_turn_allowed = self._find_allowed_turns(banned)
        for name in attribute_names:
            if name in derived_names:
                self.turn_attributes[name] = self._compute_derived_feature(name)
            elif name in required_names or not self._read_text_attribute(name, links, turns):
                self._read_attribute(name, links, turns)
        self.other_attributes = self._read_other_attributes(links)
        self.source_tables["links"].update(self.other_attributes | self.link_attributes)
        if turns:
            columns = self._build_turn_columns(self.from_links, self.to_links)
            self.source_tables["turns"] = columns | {
                name: values
                for name, values in self.turn_attributes.items()
                if name not in derived_names
            }
        if self.has_link_states:
            is_allowed = self._is_turn_allowed
            self.from_links = self.from_links[is_allowed]
            self.to_links = self.to_links[is_allowed]
            self.turn_attributes = {
                name: values[is_allowed] for name, values in self.turn_attributes.items()
            }

    @cached_property
    def geometry(self) -> LinkGeometry | None:
        """Each link's polyline; None if the network has no coordinates."""
        if self.nodes is None:
            return None
        return self.coordinates.build_link_geometry(self.links, self.from_nodes, self.to_nodes)

    @cached_property
    def link_index(self) -> pd.Index:
        """The index of per-link results. For a graph, its level names are those of OSMnx."""
        index = build_label_index(self.links, "link")
        if index.nlevels == 2 and has_directions(self.links):
            return index.set_names(["link", "direction"])
        if index.nlevels == 3 and self.nodes is not None:
            endpoints = zip(
                self.nodes.array[self.from_nodes], self.nodes.array[self.to_nodes], strict=True
            )
            if all(
                link[:2] == pair for link, pair in zip(self.links.array, endpoints, strict=True)
            ):
                return index.set_names(["u", "v", "key"])
        return index

    def require_node_labels(self, purpose: str) -> Labels:
        """Return `nodes`, or raise an `InputError` that names `purpose` if there are none."""
        if self.nodes is None:
            raise InputError(
                f"{purpose} needs nodes. Give `links` the columns from_node and to_node."
            )
        return self.nodes

    def read_turn_links(self, table: Table) -> tuple[Ints, Ints]:
        """Return the links of each turn. A row that is a turn in two directions is duplicated."""
        names = [table.resolve_name(aliases) for aliases in TURN_COLUMNS]
        from_links, to_links = (read_directed_links(table, name, self.links) for name in names)
        if self.nodes is None:
            return from_links[:, 0], to_links[:, 0]
        from_links, to_links = np.broadcast_arrays(from_links[:, :, None], to_links[:, None])
        is_turn = (np.minimum(from_links, to_links) >= 0) & (
            self.to_nodes[from_links] == self.from_nodes[to_links]
        )
        table.check_rows(
            ~is_turn.any(axis=(1, 2)),
            lambda row: (
                f"the turn from {' to '.join(repr(table.read_labels(name)[row]) for name in names)}"
                " joins links that do not meet. Correct it."
            ),
        )
        if len(rows := np.nonzero(is_turn)[0]) > len(table):
            table.select_rows(rows)
        return from_links[is_turn], to_links[is_turn]

    def _read_links(
        self, sources: NetworkSources, links: Table | None, turns: Table | None
    ) -> None:
        """Set `links` and, if the table has endpoints, `nodes`, `from_nodes` and `to_nodes`."""
        if links is None:
            if turns is None:
                raise InputError("Give `links`, with from_node and to_node, or `turns`, or both.")
            columns = [turns.resolve_name(names) for names in TURN_COLUMNS]
            check_inferred_labels(turns, columns, "list both in `links`")
            self.links = read_joint_labels(turns, *columns)[0]
            self.source_tables["links"] = {"link": self.links.array}
            return
        self.links = read_unique_labels(links, links.resolve_name(_LINK_COLUMN))
        self.source_tables["links"] = {"link": self.links.array}
        if turns is None or any(_has_column(links, names) for names in _ENDPOINT_COLUMNS):
            columns = [links.resolve_name(names) for names in _ENDPOINT_COLUMNS]
            if sources.tables["nodes"] is None and not isinstance(
                sources.tables["links"], DeclaredTable
            ):
                check_inferred_labels(links, columns, "list both in `nodes`")
            self.nodes, self.from_nodes, self.to_nodes = read_joint_labels(links, *columns)
            if len(rows := np.flatnonzero(read_two_way_rows(links, sources.two_way))):
                self._add_reverse_links(links, rows)
            names = self.nodes.array
            self.source_tables["links"] = {
                "link": self.links.array,
                "from_node": names[self.from_nodes],
                "to_node": names[self.to_nodes],
            }

    def _add_reverse_links(self, links: Table, rows: Ints) -> None:
        """Append the reverse of each of `rows` to the links, and to their table."""
        links.select_rows(np.append(np.arange(len(links)), rows))
        self.links = Labels(
            [*((link, 1) for link in self.links), *((self.links[row], -1) for row in rows)]
        )
        self.from_nodes, self.to_nodes = (
            np.append(self.from_nodes, self.to_nodes[rows]),
            np.append(self.to_nodes, self.from_nodes[rows]),
        )

    def _read_options(self, sources: NetworkSources, derived_names: Sequence[str]) -> None:
        """Set `turn_thresholds` and `demand_columns`, and reject options that have no effect."""
        if sources.two_way:
            self.require_node_labels("`two_way`")
        sources.check_columns_used()
        self.demand_columns = {
            role: name for role, name in sources.columns.items() if role in DEMAND_COLUMNS
        }
        if self.demand_columns:
            self.source_tables["columns"] = self.demand_columns
        self.turn_thresholds = TurnThresholds.from_argument(sources.turn_thresholds)
        if self.turn_thresholds != TurnThresholds():
            if not derived_names or self.geometry is None:
                raise InputError(
                    f"`turn_thresholds` applies only to {', '.join(_DERIVED_FEATURES)}, computed "
                    "from coordinates. Give coordinates and use one of these, or omit it."
                )
            self.source_tables["turn_thresholds"] = list(self.turn_thresholds)

    def _read_coordinates(
        self, sources: NetworkSources, links: Table | None, attribute_names: Sequence[str]
    ) -> None:
        """Set `coordinates` from the nodes, the bends, the link geometry and the CRS."""
        crs = _get_frame_crs(sources.tables["links"]) if sources.crs is None else sources.crs
        self.coordinates = NetworkCoordinates(parse_crs(crs))
        self._read_node_coordinates(sources)
        if links and self.nodes is not None:
            self._read_geometry(links, attribute_names)
        if "nodes" not in self.source_tables and self.coordinates.geometries is None:
            if sources.crs is not None:
                raise InputError(f"`crs` needs coordinates. {COORDINATES_REMEDY}, or omit `crs`.")
            self.coordinates = NetworkCoordinates(UNKNOWN_CRS)

    def _read_node_coordinates(self, sources: NetworkSources) -> None:
        """Read the tables `nodes` and `bends` into `coordinates`."""
        table = sources.read_optional_table("nodes", _NODE_COLUMN, X_COLUMNS, Y_COLUMNS)
        bends = sources.read_optional_table("bends", _LINK_COLUMN, X_COLUMNS, Y_COLUMNS)
        if table is None:
            if bends:
                raise InputError("`bends` needs `nodes`, which locates the ends of each link.")
            return
        nodes = self.require_node_labels("The nodes table")
        table_nodes = read_unique_labels(table, table.resolve_name(_NODE_COLUMN))
        rows = table_nodes.find_indices(nodes)
        if (rows < 0).any():
            node = nodes[rows.argmin()]
            raise InputError(
                f"Node {node!r} has no row in {table.source} ({(rows < 0).sum():,} of "
                f"{len(nodes):,} nodes are affected).{table_nodes.format_suggestion(node)} Correct "
                "the label in `links`, or add the node's coordinates."
            )
        coordinates = self.coordinates
        coordinates.node_points = points = coordinates.read_points(table)[rows]
        self.source_tables["nodes"] = {"node": nodes.array, "x": points[:, 0], "y": points[:, 1]}
        if bends:
            rows, links = self._expand_link_column(bends)
            # A row's bends apply to its second direction in reverse order.
            is_second = np.diff(rows, prepend=-1) == 0
            order = np.append(np.flatnonzero(~is_second), np.flatnonzero(is_second)[::-1])
            coordinates.bend_links = links[order]
            coordinates.bend_points = points = coordinates.read_points(bends)[rows[order]]
            links = self.links.array[coordinates.bend_links]
            self.source_tables["bends"] = {"link": links, "x": points[:, 0], "y": points[:, 1]}

    def _read_geometry(self, links: Table, attributes: Sequence[str]) -> None:
        """Store the unparsed geometry column, unless its name is that of an attribute in use."""
        names = tuple(name for name in GEOMETRY_COLUMNS if not find_column_name(name, attributes))
        if not _has_column(links, names):
            return
        column = links.read_labels(links.resolve_name(names), required=False)
        if len(column.values):
            cells = np.array([*column.values.tolist(), None], object)[column.codes]
            self.coordinates.geometries = cells
            self.coordinates.geometry_source = links.source
            self.source_tables["links"][names[0]] = cells

    def _read_destinations(self, sources: NetworkSources) -> tuple[Labels, Array, Ints] | None:
        """Return the destination labels, and each row's destination index and link index."""
        table = sources.read_optional_table("destinations", "destination", _LINK_COLUMN)
        if table is None:
            return None
        if not isinstance(sources.tables["destinations"], DeclaredTable):
            check_inferred_labels(table, ["destination"])
        column = table.read_labels("destination")
        rows, links = self._expand_link_column(table)
        labels = parse_labels(column.values)
        destination_labels = labels.array[column.codes[rows]]
        self.source_tables["destinations"] = {
            "destination": destination_labels,
            "link": self.links.array[links],
        }
        return labels, column.codes[rows], links

    def _read_turns(self, turns: Table | None) -> None:
        """Set `from_links` and `to_links`; by default, to all pairs of adjacent links."""
        if turns is None:
            order = np.argsort(self.from_nodes, kind="stable")
            offsets = compute_offsets(np.bincount(self.from_nodes, minlength=len(self.is_zone)))
            counts = np.where(self.is_zone, 0, np.diff(offsets))[self.to_nodes]
            if counts.sum() > MAX_TURNS:
                node = self.require_node_labels("A turn")[self.to_nodes[counts.argmax()]]
                raise InputError(
                    f"The links make {counts.sum():,} turns, above the limit of {MAX_TURNS:,}; "
                    f"node {node!r} has the most. Check the node labels, or list the nodes of "
                    "highest degree in `zones`."
                )
            self.from_links = np.repeat(np.arange(len(counts)), counts)
            self.to_links = order[concatenate_ranges(offsets[self.to_nodes], counts)]
            return
        from_links, to_links = self.read_turn_links(turns)
        self.from_links, self.to_links = from_links, to_links
        turns.check_rows(
            pd.Index(from_links * len(self.links) + to_links).duplicated(),
            lambda row: (
                f"{self._format_turn(from_links[row], to_links[row])} is repeated. Remove one row."
            ),
        )

    def _find_allowed_turns(self, banned: Table | None) -> Bools:
        """Return the mask of turns that are not banned and cross no zone."""
        is_allowed = np.ones(len(self.from_links), bool)
        if self.nodes is not None:
            is_allowed = ~self.is_zone[self.to_nodes[self.from_links]]
        if banned:
            from_links, to_links = self.read_turn_links(banned)
            self.source_tables["banned"] = self._build_turn_columns(from_links, to_links)
            link_count = len(self.links)
            is_allowed &= ~np.isin(
                self.from_links * link_count + self.to_links, from_links * link_count + to_links
            )
        return is_allowed

    def _read_text_attribute(self, name: str, links: Table | None, turns: Table | None) -> bool:
        """Read a column of labels, and return whether it is one."""
        if links and _has_column(links, name):
            table, attributes, is_open = links, self.link_attributes, ~self.is_closed
        elif turns and _has_column(turns, name):
            table, attributes = turns, self.turn_attributes
            is_open = self._is_turn_allowed & ~self.is_closed[self.to_links]
        else:
            return False
        values = read_typed_column(table, name, required=is_open)
        if values.dtype == object:
            attributes[name] = values
        return values.dtype == object

    def _read_other_attributes(self, links: Table | None) -> dict[str, Floats]:
        """Return the numeric link columns that the model does not use, for skims."""
        used_names = [*self.source_tables["links"], *self.link_attributes, *_LINK_COLUMN]
        attributes = {}
        for name in _list_attribute_columns(links, None):
            if links and _has_column(links, name) and not find_column_name(name, used_names):
                with suppress(InputError):
                    if links.starts_with_number(name):
                        attributes[name] = links.read_numbers(name, required=~self.is_closed)
        return attributes

    def _read_attribute(self, name: str, links: Table | None, turns: Table | None) -> None:
        """Read an attribute, which may have any value on a closed link or a banned turn."""
        if links and _has_column(links, name):
            hint = " If the link may not be entered, list it in `closed`."
            self.link_attributes[name] = links.read_numbers(
                name, required=~self.is_closed, hint=hint
            )
        elif name == "link_constant" and not (
            turns
            and _has_column(turns, name)
            and (turns.read_numbers(name, required=False) != 1).any()
        ):
            self.link_attributes[name] = np.ones(len(self.links))
        if turns and _has_column(turns, name):
            is_open = self._is_turn_allowed & ~self.is_closed[self.to_links]
            hint = " If the turn may not be made, list it in `banned`."
            values = turns.read_numbers(name, required=is_open, hint=hint)
            if name not in self.link_attributes:
                self.turn_attributes[name] = values
                return
            link_values = self.link_attributes[name][self.to_links]
            turns.check_rows(
                ~np.isclose(values, link_values, rtol=1e-6, atol=0) & is_open,
                lambda row: (
                    f"{name} is {values[row]:g}, but {link_values[row]:g} for the link entered, "
                    f"{self.links[self.to_links[row]]!r}. Correct it, or rename one of the columns."
                ),
            )
        elif name not in self.link_attributes:
            raise InputError(
                f"No column of the links or turns is named {name!r}."
                f"{Labels(self.column_names).format_suggestion(name)} Choose among "
                f"{', '.join(self.column_names[-30:])}."
            )

    def _compute_derived_feature(self, name: str) -> Floats:
        """Return a turn feature, (turn_count,), from the topology and the coordinates."""
        self.require_node_labels(f"Without a column of that name, {name}")
        is_return = self.from_nodes[self.from_links] == self.to_nodes[self.to_links]
        if self.geometry is not None:
            return self.geometry.compute_turn_feature(
                name, self.from_links, self.to_links, is_return, self.turn_thresholds
            )
        if name != "u_turn":
            raise InputError(
                f"{name} needs coordinates. {COORDINATES_REMEDY}, or give `turns` a column {name}."
            )
        return is_return.astype(float)

    def _expand_link_column(self, table: Table) -> tuple[Ints, Ints]:
        """Return the row and the link index of each direction in the column `link`."""
        links = read_directed_links(table, table.resolve_name(_LINK_COLUMN), self.links)
        return np.nonzero(links >= 0)[0], links[links >= 0]

    def _format_turn(self, from_links: int, to_links: int) -> str:
        return f"the turn from {self.links[from_links]!r} to {self.links[to_links]!r}"

    def _build_turn_columns(self, from_links: Ints, to_links: Ints) -> dict[str, Array]:
        return {"from_link": self.links.array[from_links], "to_link": self.links.array[to_links]}


def _list_attribute_columns(links: Table | None, turns: Table | None) -> list[str]:
    """Return the names that a feature may have."""
    keys = {*_LINK_COLUMN, *chain(*_ENDPOINT_COLUMNS, *TURN_COLUMNS), *GEOMETRY_COLUMNS}
    names = [name for table in (links, turns) if table for name in table.column_names]
    names = [name for name in names if name not in keys]
    return list(dict.fromkeys([*names, "link_constant", *_DERIVED_FEATURES]))


def _get_frame_crs(table: object) -> object:
    """Return the CRS of a GeoDataFrame, or None. A column named crs does not count."""
    return getattr(table, "crs", None) if hasattr(type(table), "crs") else None


def _has_column(table: Table | None, name: ColumnName) -> bool:
    return table is not None and find_column_name(name, table.column_names) is not None
