"""The features of a network, from the plain data to which `formula` reduces a formula.

The data are a mapping with, for each feature, its `names`, its `expressions`, its `contrasts` and
its `edge_values` (None for 1) at `edge_keys`. The other keys are `text`, `columns`, `basis`, the
covariates' `levels`, and the `checksums` of the link columns behind `edge_values`.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastirl.models.network.features.varying_factors import VaryingFactors
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.state_graph import StateGraph
from fastirl.utils.arrays import Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression

LEVELS_PREFIX = "the covariate "
"""Starts the key of a categorical covariate's levels in a basis."""

type TabulatedFormula = Mapping[str, Any]


class TrustedFormula(dict[str, Any]):
    """A `TabulatedFormula` whose text may be evaluated again. Saving makes it a plain dict."""


def parse_factor(source: str) -> Expression:
    """Return the expression of one factor."""
    return Expression(source, "The formula's factor")


def compute_edge_keys(state_graph: StateGraph) -> Ints:
    """Return a key for each edge that survives closures and bans. With no turn it is the link."""
    tables, has_turn = state_graph.tables, state_graph.edge_turns >= 0
    keys = state_graph.edge_links.astype(np.int64)
    if has_turn.any():
        from_links = tables.from_links[state_graph.edge_turns[has_turn]].astype(np.int64)
        keys[has_turn] += (from_links + 1) * len(tables.links)
    return keys


def hash_link_columns(tables: NetworkTables, names: Iterable[str]) -> dict[str, str]:
    """Return a checksum of each of the link columns `names`."""
    return {
        name: hashlib.sha256(repr(tables.link_attributes[name].tolist()).encode()).hexdigest()
        for name in names
    }


def build_formula_features(
    formula: TabulatedFormula, state_graph: StateGraph
) -> tuple[Floats, VaryingFactors | None]:
    """Return the factors that all trips share, (d, edge_count), and the others, if any."""
    tables = state_graph.tables
    for name, checksum in hash_link_columns(tables, formula["checksums"]).items():
        if checksum != formula["checksums"][name]:
            raise InputError(
                f"The formula transforms the column {name!r}, and a formula from a saved file is "
                "never evaluated. To change that column, build the changed network from its "
                "tables and pass it as `model`."
            )
    columns = {
        name: state_graph.get_edge_attribute(name)
        for name in formula["columns"]
        if name in tables.link_attributes or name in tables.turn_attributes
    }
    rows = _find_edge_rows(formula["edge_keys"], state_graph)
    features, varying = np.ones((len(formula["names"]), len(rows))), []
    for row, values, sources in zip(
        features, formula["edge_values"], formula["expressions"], strict=True
    ):
        row *= 1.0 if values is None else values[rows]
        varying.append([])
        for expression in map(parse_factor, sources):
            if {*expression.column_names} <= columns.keys():
                with np.errstate(all="ignore"):
                    row *= expression.evaluate_column(columns.__getitem__, len(rows))
            else:
                varying[-1].append(expression)
    if not np.isfinite(features).all():
        index, edge = find_first_true(~np.isfinite(features))
        raise InputError(
            f"Feature {formula['names'][index]!r} is {features[index, edge]} on entering link "
            f"{tables.links[state_graph.edge_links[edge]]!r}. Write it so that it is finite on "
            "every open link; the turn columns are 0 on a trip's first link."
        )
    if not (any(varying) or formula["levels"]):
        return features, None
    inputs = {name for each in varying for expression in each for name in expression.column_names}
    edge_columns = {name: values for name, values in columns.items() if name in inputs}
    contrasts = np.array(formula["contrasts"], float).T
    return features, VaryingFactors(varying, contrasts, formula["levels"], edge_columns)


def _find_edge_rows(keys: Ints, state_graph: StateGraph) -> Ints:
    """Return the index in `keys` of each edge or, if no turns were tabulated, of its link."""
    order = np.argsort(keys)
    has_turns = keys.max(initial=0) >= len(state_graph.tables.links)
    edge_keys = compute_edge_keys(state_graph) if has_turns else state_graph.edge_links
    rows = order.take(np.searchsorted(keys[order], edge_keys), mode="clip")
    if (keys[rows] != edge_keys).any():
        raise InputError("The saved formula does not cover the links and turns of the network.")
    return rows
