"""Validate the arguments that define a network's utilities and scales, and build its spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from fastirl.base.feature_basis import attach_basis
from fastirl.models.network.features.tabulated_formula import (
    TabulatedFormula,
    TrustedFormula,
    build_formula_features,
    parse_factor,
)
from fastirl.models.network.features.varying_factors import LINK_SIZE, VaryingFactors
from fastirl.models.network.inputs import readers
from fastirl.models.network.inputs.labels import is_values_by_label
from fastirl.models.network.inputs.sources import NetworkSources
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import StateGraph
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
lazy from fastirl.models.network.features.formula import list_formula_columns, tabulate_formula

_OUT_DEGREE = "out_degree"


@dataclass(frozen=True)
class UtilityTerms:
    """The validated arguments of `RoadNetwork` that name columns."""

    features: tuple[str, ...]
    """Empty with a formula."""
    formula: TabulatedFormula | None
    offset: dict[str, float]
    link_size_base: dict[str, float] | None
    scale_names: tuple[str, ...]

    @property
    def required_columns(self) -> list[str]:
        """The link or turn columns that must exist or be derived from the geometry."""
        features = [name for name in self.features if name != LINK_SIZE]
        scale_names = [name for name in self.scale_names if name != _OUT_DEGREE]
        return list(dict.fromkeys([*features, *self.offset, *scale_names]))

    @property
    def optional_columns(self) -> list[str]:
        """The names that are link or turn columns if the tables have them."""
        formula_columns = self.formula["columns"] if self.formula else ()
        names = [*self.features, *self.scale_names, *formula_columns, *(self.link_size_base or ())]
        return [name for name in dict.fromkeys(names) if name not in self.required_columns]


def validate_utility_terms(
    features: object, formula: object, offset: object, link_size: object, scale: object
) -> UtilityTerms:
    """Return the arguments of those names, as far as they can be checked without the tables."""
    if (features is None) == (formula is None):
        raise InputError(
            'Give either `features`, such as ["km", "left_turn"], or `formula`, such as '
            '"km + km:C(highway) + left_turn".'
        )
    if isinstance(formula, str):
        formula = TrustedFormula(text=formula, columns=list_formula_columns(formula), basis={})
    elif formula is not None and not (isinstance(formula, Mapping) and "columns" in formula):
        raise InputError('`formula` must be text, such as "km + km:C(highway) + left_turn".')
    if link_size is not None and not is_values_by_label(link_size):
        raise InputError(
            "`link_size` must map feature names to the base coefficients, such as {'km': -2.5}. "
            "To fit those first, omit it, and list 'link_size' among the features."
        )
    base = link_size if link_size is None else readers.validate_coefficients(link_size, "link_size")
    return UtilityTerms(
        () if features is None else readers.validate_column_names(features, "features"),
        formula,
        readers.validate_offset(offset),
        base,
        () if scale is None else readers.validate_column_names(scale, "scale"),
    )


def validate_discount(discount: object) -> float:
    """Return `discount` as a float from 0 to 1."""
    if (value := validate_number(discount, "discount", minimum=0)) > 1:
        raise InputError(f"discount is {value:g}. It must be from 0 to 1.")
    return value


def build_network_spec(
    sources: NetworkSources, terms: UtilityTerms, *, drive_on: bool, temperature: float
) -> NetworkSpec:
    """Read the tables, and evaluate the features and the scale attributes on them."""
    tables = NetworkTables(
        sources,
        terms.required_columns,
        terms.optional_columns,
        needs_link_states=bool(terms.scale_names),
    )
    state_graph = StateGraph.from_tables(tables, terms.offset, temperature)
    formula = terms.formula
    if formula is None:
        names = terms.features
        features, factors = _build_listed_features(names, state_graph)
    else:
        if isinstance(formula, TrustedFormula):
            formula = tabulate_formula(formula["text"], state_graph, formula["basis"])
        names = attach_basis(formula["names"], formula["basis"])
        features, factors = build_formula_features(formula, state_graph)
    spec = NetworkSpec(
        replace(state_graph, features=features / temperature),
        drive_on,
        temperature,
        names,
        terms.offset,
        formula,
        factors,
        terms.link_size_base,
        _build_scale_attributes(terms.scale_names, state_graph),
    )
    if len({*spec.names}) < len(spec.names):
        duplicate = next(name for name in spec.names if spec.names.count(name) > 1)
        raise InputError(f"Two coefficients are named {duplicate!r}. Rename one of the columns.")
    check_link_size_base(spec)
    return spec


def describe_utility_terms(spec: NetworkSpec) -> dict[str, object]:
    """Return the entries of a network's definition for its features, and for options in use."""
    options = {
        "features": None if spec.formula else list(spec.feature_names),
        "formula": spec.formula,
        "link_size": spec.link_size_base,
        "scale": list(spec.scale_attributes) or None,
        "gaps": spec.gaps.mechanism,
        "discount": spec.discount if spec.discount < 1 else None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _build_listed_features(
    names: Sequence[str], state_graph: StateGraph
) -> tuple[Floats, VaryingFactors | None]:
    """Return the columns `names`, (d, edge_count), and link size unless it is a column too."""
    tables, edge_count = state_graph.tables, len(state_graph.edge_links)
    is_column = [name in tables.link_attributes | tables.turn_attributes for name in names]
    features = [
        state_graph.combine_attributes({name: 1.0}) if flag else np.ones(edge_count)
        for name, flag in zip(names, is_column, strict=True)
    ]
    if all(is_column):
        return np.array(features), None
    expressions = [[] if flag else [parse_factor(LINK_SIZE)] for flag in is_column]
    return np.array(features), VaryingFactors(expressions, np.ones((1, len(names))), {}, {})


def _build_scale_attributes(names: Sequence[str], state_graph: StateGraph) -> dict[str, Floats]:
    """Return each link column `names` by state; it is 0 at an origin node."""
    tables, attributes = state_graph.tables, {}
    if not names:
        return attributes
    open_states = state_graph.link_states[~tables.is_closed]
    for name in names:
        values = tables.link_attributes.get(name)
        if name in tables.turn_attributes or (values is not None and values.dtype == object):
            raise InputError(
                f"`scale` names {name!r}, but the scale belongs to the link at whose end a choice "
                "is made. Name a numeric column of `links`."
            )
        if values is None:
            values = np.diff(state_graph.graph.offsets)[state_graph.link_states]
        attributes[name] = np.zeros(state_graph.graph.state_count)
        attributes[name][open_states] = values[~tables.is_closed]
    return attributes


def check_link_size_base(spec: NetworkSpec) -> None:
    """Raise `InputError` unless the base of link size, if given, names features or columns."""
    if spec.link_size_base is None:
        return
    if not spec.uses_link_size.any():
        raise InputError(
            "`link_size` gives base coefficients, but no feature computes link size. Add "
            "'link_size' to the features, and rename any column of that name."
        )
    tables = spec.state_graph.tables
    columns = tables.link_attributes | tables.turn_attributes
    names = [*compress(spec.feature_names, ~spec.uses_link_size)]
    names += [name for name, values in columns.items() if values.dtype != object]
    for name in spec.link_size_base:
        # A level of a covariate has no feature until the model has seen the trips.
        if name not in names and not (spec.covariate_names and name.partition("[")[0] in names):
            raise InputError(
                f"`link_size` names {name!r}, which is neither a column nor a feature without "
                f"link size.{Labels(dict.fromkeys(names)).format_suggestion(name)} Correct it."
            )
