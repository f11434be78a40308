"""A formula over link, turn and trip columns, reduced to plain data that needs no `eval`.

A numeric factor that `Expression` can compute stays an expression, so that it follows scenarios
and new covariate values. The other factors, such as categories and splines, are tabulated for each
edge and each combination of the trips' levels.
"""

import ast
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, override

import numpy as np
import pandas as pd
from formulaic.parser import DefaultFormulaParser

from fastirl.base.feature_basis import Basis
from fastirl.formulas.design_matrix import DesignMatrix, Formula, FormulaColumns
from fastirl.models.network.features.tabulated_formula import (
    LEVELS_PREFIX,
    TrustedFormula,
    compute_edge_keys,
    hash_link_columns,
    parse_factor,
)
from fastirl.models.network.features.varying_factors import LINK_SIZE
from fastirl.models.network.state_graph import StateGraph
from fastirl.utils.arithmetic import Operand
from fastirl.utils.arrays import Array, Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Label

# A name in backticks or in Q(), or an identifier that is not a function, an attribute or a module.
_NAME_PATTERN = re.compile(
    r"""`([^`]*)`|\bQ\(\s*['"]([^'"]*)|(?<![\w.])(?!(?:np|contr)\.)([^\W\d]\w*)\b(?!\s*\()"""
)
_CONTRAST_NAMES = frozenset({"Treatment", "Sum", "Helmert", "Diff", "Poly"})
# Stands in for an expression. It is not 0 or 1, so that `x**2` outside I() is still rejected.
_PLACEHOLDER = 2.0


class _NetworkFormula(Formula):
    """A formula in which the factors in `expressions` have a constant placeholder value."""

    expressions: Mapping[str, str | None] = frozendict()

    @override
    def is_numeric_column(self, name: str, columns: FormulaColumns) -> bool:
        return name not in self.expressions and super().is_numeric_column(name, columns)

    @override
    def evaluate_factor(self, name: str, columns: FormulaColumns, basis: Basis) -> Operand:
        if name not in self.expressions:
            return super().evaluate_factor(name, columns, basis)
        return pd.Series(np.full(len(next(iter(columns.values()))), _PLACEHOLDER))


def list_formula_columns(text: str) -> list[str]:
    """Return the names of the columns that a formula reads."""
    names = dict.fromkeys("".join(groups) for groups in _NAME_PATTERN.findall(text))
    return Formula(text, [name for name in names if name not in _CONTRAST_NAMES]).input_columns


def tabulate_formula(text: str, state_graph: StateGraph, fitted_basis: Basis) -> TrustedFormula:
    """Evaluate a formula on a network. A name that its tables lack is a covariate of the trips."""
    formula, tables = _NetworkFormula(text, list_formula_columns(text)), state_graph.tables
    columns = {
        name: _restore_integers(state_graph.get_edge_attribute(name))
        for name in formula.input_columns
        if name in tables.link_attributes or name in tables.turn_attributes
    }
    formula.check_labels(
        {
            name: np.append(values, tables.link_attributes.get(name, values[:0]))
            for name, values in columns.items()
            if values.dtype == object
        }
    )
    formula.expressions, levels = _classify_factors(formula, columns, fitted_basis)
    tabulated = {
        name: inputs
        for name, inputs in formula.factor_inputs.items()
        if name not in formula.expressions
    }
    basis = dict(fitted_basis)
    for name, inputs in tabulated.items():
        # A mean or a knot is that of the links, each once, not that of the turns into them.
        if inputs <= tables.link_attributes.keys():
            links = {key: tables.link_attributes[key][~tables.is_closed] for key in inputs}
            formula.evaluate_factor(name, links, basis)
    known_levels = {name: labels for name, labels in levels.items() if labels}
    edge_count = len(state_graph.edge_links)
    design = _build_design(formula, columns, known_levels, edge_count, basis)
    indices = [
        index
        for index in range(len(design.names))
        if index != design.constant_index or _has_explicit_constant(text)
    ]
    record: dict[str, Any] = {"names": [], "expressions": [], "contrasts": [], "edge_values": []}
    text_turn_columns = {
        name for name, values in tables.turn_attributes.items() if values.dtype == object
    }
    for index in indices:
        name = design.names[index]
        factors = [factor for factor in formula.expressions if f":{factor}:" in f":{name}:"]
        table = design.matrix[:, [index]].toarray().reshape(-1, edge_count)
        contrasts, edge_values = _separate_table(table / _PLACEHOLDER ** len(factors))
        if design.input_columns[index] & text_turn_columns:
            edge_values[state_graph.edge_turns < 0] = 0.0  # the first link follows no turn
        record["names"].append(name)
        record["expressions"].append([*filter(None, map(formula.expressions.get, factors))])
        record["contrasts"].append(contrasts)
        record["edge_values"].append(None if (edge_values == 1).all() else edge_values)
    link_columns = sorted(set().union(*tabulated.values()) & tables.link_attributes.keys())
    level_entries = {
        LEVELS_PREFIX + name: {"levels": labels, "base": labels[0]}
        for name, labels in known_levels.items()
    }
    return TrustedFormula(
        record,
        text=text,
        columns=formula.input_columns,
        basis=design.basis | level_entries,
        levels=levels,
        edge_keys=compute_edge_keys(state_graph),
        checksums=hash_link_columns(tables, link_columns),
    )


def _restore_integers(values: Array) -> Array:
    """Return whole numbers as integers, so that a category is named 2 rather than 2.0."""
    is_whole = values.dtype != object and (values == np.trunc(values.clip(-1e15, 1e15))).all()
    return values.astype(np.int64) if is_whole else values


def _classify_factors(
    formula: Formula, columns: FormulaColumns, basis: Basis
) -> tuple[dict[str, str | None], dict[str, list[Label]]]:
    """Return the source of each factor that is not tabulated, and the covariates' levels.

    A categorical covariate with unknown levels has none, and its factor has the source None.
    """
    expressions: dict[str, str | None] = {}
    levels: dict[str, list[Label]] = {}
    for name, inputs in formula.factor_inputs.items():
        trip_inputs = sorted(inputs - columns.keys())
        covariate = trip_inputs[0] if trip_inputs and LINK_SIZE not in trip_inputs else None
        fitted_levels = basis.get(f"{LEVELS_PREFIX}{covariate}", {}).get("levels", [])
        is_categorical = re.match(rf"C\(`?{re.escape(covariate or '')}`?[,)]", name)
        is_text = name == covariate and any(isinstance(level, str) for level in fitted_levels)
        if covariate is not None and len(inputs) == 1 and (is_categorical or is_text):
            levels[covariate] = _parse_levels(name) or fitted_levels
            if not levels[covariate]:
                expressions[name] = None
        elif source := _find_expression(name, inputs, columns):
            expressions[name] = source
        elif trip_inputs:
            raise InputError(
                f"The formula's factor {name} reads {trip_inputs[0]!r}, which is no column of the "
                "links or turns, and so varies by trip. Such a factor must be a name, C(name), or "
                "I() of arithmetic, comparisons, abs, exp, log, sqrt and np.where, as in "
                "I((age - 40) / 10). Correct the name, or compute the factor as a covariate."
            )
    return expressions, levels


def _parse_levels(factor: str) -> list[Label]:
    """Return the literal `levels` of a call to C; empty if it has none."""
    if match := re.search(r"\blevels=(\[.*?\]|\(.*?\))\s*[,)]", factor):
        with suppress(ValueError, SyntaxError):
            return list(ast.literal_eval(match[1]))
    return []


def _find_expression(name: str, inputs: set[str], columns: FormulaColumns) -> str | None:
    """Return a factor as the source of a numeric `Expression`, if it is one."""
    source = re.sub(r"""\bQ\(['"]([^'"]*)['"]\)""", r"`\1`", name)
    source = re.sub(r"(?<![\w.`])I\(", "(", source)
    if inputs == {name}:
        source = name if name == LINK_SIZE else f"`{name}`"
    samples = {key: columns[key][:1] for key in inputs & columns.keys()}
    unknown = sorted(inputs - columns.keys())
    # A covariate's type is not known yet, so both are tried.
    for values in itertools.product((np.ones(1), np.array(["a"], object)), repeat=len(unknown)):
        with suppress(InputError):
            expression = parse_factor(source)
            if {*expression.column_names} == inputs:
                row = samples | dict(zip(unknown, values, strict=True))
                expression.evaluate_column(row.__getitem__, 1)
                return source
    return None


def _build_design(
    formula: Formula,
    columns: FormulaColumns,
    levels: Mapping[str, list[Label]],
    edge_count: int,
    basis: Basis,
) -> DesignMatrix:
    """Return the design with one row for each edge, repeated for each combination of `levels`."""
    shape = [len(labels) for labels in levels.values()]
    combination_count = int(np.prod(shape, dtype=float))
    check_memory(
        100 * len(formula.factor_inputs) * combination_count * edge_count,
        f"Evaluating the formula for {combination_count:,} combinations of the covariates' levels",
        "Use fewer levels, or numeric covariates.",
    )
    rows = {name: np.tile(values, combination_count) for name, values in columns.items()}
    for (name, labels), codes in zip(levels.items(), np.indices(shape), strict=True):
        rows[name] = np.fromiter(labels, object)[codes.ravel().repeat(edge_count)]
    unused = np.zeros(combination_count * edge_count)
    return formula.build_design(dict.fromkeys(formula.input_columns, unused) | rows, basis)


def _has_explicit_constant(text: str) -> bool:
    return "1" in map(str, DefaultFormulaParser(include_intercept=False).get_terms(text))


def _separate_table(table: Floats) -> tuple[Floats, Floats]:
    """Return the factors of a table of rank 1, (combination_count, edge_count), along each axis."""
    row, column = np.unravel_index(np.abs(table).argmax(), table.shape)
    if not 0 < abs(table[row, column]) < np.inf:
        return np.ones(len(table)), table[row]
    return table[:, column] / table[row, column], table[row]
