"""Apply closures, bans and tolls to the definition of a network."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastirl.io.headers import find_column_name
from fastirl.models.network.features.tabulated_formula import TrustedFormula
from fastirl.models.network.inputs.labels import is_values_by_label, resolve_directed_links
from fastirl.models.network.inputs.sources import read_network_table
from fastirl.models.network.inputs.tables import TURN_COLUMNS, NetworkTables
from fastirl.models.network.spec import NetworkSpec
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label, TableLike

type Definition = dict[str, Any]
"""The result of `RoadNetwork.definition`, which these functions modify in place."""


def close_links(definition: Definition, tables: NetworkTables, close: object) -> None:
    """Add the links `close` to those that are closed."""
    _, links = resolve_directed_links(tables.links, close, "close")
    definition["closed"] += tables.links.array[links].tolist()


def ban_turns(
    definition: Definition,
    tables: NetworkTables,
    ban: TableLike | list[tuple[Label, Label]],
    encoding: str | None,
    decimal: str | None,
) -> None:
    """Add the turns `ban`, a table or a list of pairs of links, to those that are banned."""
    if isinstance(ban, list | tuple):
        if not all(isinstance(turn, tuple | list) and len(turn) == 2 for turn in ban):
            raise InputError("`ban` must be a table of from_link and to_link, or a list of pairs.")
        if not ban:
            return
        ban = {"from_link": [turn[0] for turn in ban], "to_link": [turn[1] for turn in ban]}
    table, _ = read_network_table(ban, "banned", TURN_COLUMNS, {}, encoding, decimal)
    from_links, to_links = tables.read_turn_links(table)
    if tables.nodes is None:
        link_count = np.int64(len(tables.links))
        allowed = tables.from_links * link_count + tables.to_links
        table.check_rows(
            ~np.isin(from_links * link_count + to_links, allowed),
            lambda _: "the network has no such turn to ban. Correct the links, or their order.",
        )
    banned = definition.get("banned", {})
    definition["banned"] = {
        name: [*banned.get(name, ()), *tables.links.array[links]]
        for name, links in (("from_link", from_links), ("to_link", to_links))
    }


def add_to_attributes(definition: Definition, spec: NetworkSpec, add: object) -> None:
    """Increase link attributes. One that the model does not use becomes a feature, from 0."""
    tables = spec.state_graph.tables
    if not isinstance(add, Mapping) or not all(map(is_values_by_label, add.values())):
        raise InputError(
            "`add` must map attributes to dicts from link to amount, such as {'toll': {17: 2.5}}."
        )
    for name, amounts in add.items():
        if (column := tables.link_attributes.get(name)) is None:
            _append_feature(definition, spec, name)
            column = np.zeros(len(tables.links))
        elif column.dtype == object:
            raise InputError(f"`add` names {name!r}, which holds labels. Name a numeric attribute.")
        increments = [
            validate_number(amount, f"`add` for {name}", minimum=-np.inf)
            for _, amount in amounts.items()
        ]
        rows, links = resolve_directed_links(tables.links, list(amounts.keys()), "add")
        column = column + np.bincount(links, np.array(increments)[rows], len(column))
        definition["links"] = definition["links"] | {name: column}


def get_numeric_attribute(tables: NetworkTables, name: str) -> Floats:
    """Return a link attribute that the model uses, (L,)."""
    columns = {key: one for key, one in tables.link_attributes.items() if one.dtype != object}
    if name not in columns:
        raise InputError(
            f"{name!r} is not a numeric link attribute of the model. It has {', '.join(columns)}."
        )
    return columns[name]


def _append_feature(definition: Definition, spec: NetworkSpec, name: object) -> None:
    tables = spec.state_graph.tables
    unused = [*tables.other_attributes]
    reserved = [
        other for other in [*definition["links"], *tables.column_names] if other not in unused
    ]
    reserved += [*spec.names, *spec.covariate_names]
    if not (isinstance(name, str) and name.isidentifier()) or find_column_name(name, reserved):
        raise InputError(
            f"`add` has an invalid entry {name!r}. Name a link attribute in use "
            f"({', '.join(tables.link_attributes)}), or a new one, such as toll."
        )
    if name in unused and np.nan_to_num(tables.other_attributes[name]).any():
        raise InputError(
            f"`add` names {name!r}, a column of the links that the model does not use, so its "
            f"present values have no coefficient. For a new cost, use a new name, such as "
            f"'new_{name}'; otherwise fit the model with that column."
        )
    if (formula := definition.get("formula")) is None:
        definition["features"] = [*definition["features"], name]
        return
    entries = {
        "columns": name,
        "names": name,
        "expressions": [name],
        "edge_values": None,
        "contrasts": np.ones(len(formula["contrasts"][0])),
    }
    extended = {key: [*formula[key], value] for key, value in entries.items()}
    extended = {**formula, **extended, "text": f"{formula['text']} + {name}"}
    definition["formula"] = (
        TrustedFormula(extended) if isinstance(formula, TrustedFormula) else extended
    )
