"""The tables that define a network, read under the user's column names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fastirl.io.headers import ColumnName, find_column_name, list_aliases
from fastirl.io.readers import read_table
from fastirl.io.table import Table
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

TABLE_NAMES = ("links", "turns", "destinations", "nodes", "bends", "banned")
DEMAND_COLUMNS = ("origin", "destination", "trips")
_COORDINATE_COLUMNS = ("x", "y", "longitude", "latitude")
_RENAMABLE_COLUMNS = frozendict(
    links=("link", "from_node", "to_node", "geometry"),
    turns=("from_link", "to_link"),
    banned=("from_link", "to_link"),
    destinations=("destination", "link"),
    nodes=("node", *_COORDINATE_COLUMNS),
    bends=("link", *_COORDINATE_COLUMNS),
    demand=DEMAND_COLUMNS,
)


@dataclass(frozen=True)
class NetworkSources:
    """The arguments of `RoadNetwork` that describe its topology and coordinates, unvalidated."""

    tables: Mapping[str, TableLike | None]
    """By each of `TABLE_NAMES`."""
    zones: object
    closed: object
    crs: object
    encoding: str | None
    decimal: str | None
    columns: Mapping[str, str]
    two_way: bool | str | None
    turn_thresholds: object
    _headers: list[str] = field(default_factory=list)

    def read_optional_table(self, name: str, *required: ColumnName) -> Table | None:
        """Read the table `name`, which must have the `required` columns; None if it is absent."""
        if (source := self.tables[name]) is None:
            return None
        table, renamed = read_network_table(
            source, name, required, self.columns, self.encoding, self.decimal
        )
        self._headers.extend(renamed)
        return table

    def check_columns_used(self) -> None:
        """Raise `InputError` for an entry of `columns` that no table read so far has."""
        for role in self.columns.keys() - {*self._headers, *DEMAND_COLUMNS}:
            raise InputError(
                f"`columns` gives {role} the name {self.columns[role]!r}, but no table that takes "
                f"a column {role} has it. Correct the name, or remove the entry."
            )


def validate_column_roles(columns: object) -> dict[str, str]:
    """Return the argument `columns`: the user's name for each of some standard columns."""
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise InputError('`columns` must be a dict such as {"link": "ID", "from_node": "A"}.')
    roles = Labels(dict.fromkeys(role for names in _RENAMABLE_COLUMNS.values() for role in names))
    roles.require_indices(
        list(columns),
        lambda role: f"`columns` has the key {role!r}, which is not a standard column.",
        f"Map some of {', '.join(map(str, roles))} to your names.",
    )
    return {str(role): str(name) for role, name in columns.items()}


def read_network_table(
    source: TableLike,
    kind: str,
    required: tuple[ColumnName, ...],
    columns: Mapping[str, str],
    encoding: str | None,
    decimal: str | None,
) -> tuple[Table, list[str]]:
    """Return a table in which the standard names refer to the user's `columns`, and those found."""
    names = {role: columns[role] for role in _RENAMABLE_COLUMNS[kind] if role in columns}
    aliases = [
        (*(names[role] for role in list_aliases(name) if role in names), *list_aliases(name))
        for name in required
    ]
    table = read_table(source, kind, aliases, encoding=encoding, decimal=decimal)
    names = {
        role: name for role, name in names.items() if find_column_name(name, table.column_names)
    }
    table.rename_columns(names)
    return table, list(names)
