"""Assembly of a spec from labeled transitions and features in any form."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastirl.base.feature_basis import attach_basis
from fastirl.mdp.dynamics import validate_allowed
from fastirl.models.tabular.building.arrays import build_spec
from fastirl.models.tabular.building.formulas import EvaluatedFeatures, evaluate_features
from fastirl.models.tabular.options import ModelOptions, is_data_frame, to_label_list
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries, is_expression
from fastirl.utils.arrays import Bools
from fastirl.utils.exceptions import InputError
lazy from fastirl.io.headers import find_column_name
lazy from fastirl.models.tabular.building.feature_table import FeatureTable
lazy from fastirl.models.tabular.building.transition_features import (
    find_next_state_columns,
    read_transition_features,
)

_FILE_NAME_PATTERN = re.compile(
    r"\.(csv|tsv|txt|parquet|pq|dta|xls.?|ods|gz|bz2|xz|zst|zip)$", re.IGNORECASE
)


def is_file_name(text: str) -> bool:
    """Return whether `text` names a file, rather than being a formula or a condition."""
    return bool(_FILE_NAME_PATTERN.search(text)) or os.path.isfile(text)


def name_expressions(features: object) -> Any:
    """Return a list of expressions as a dict keyed by their text, and other forms unchanged."""
    is_list = isinstance(features, list | tuple) and len(features) > 0
    if is_list and all(isinstance(expression, str) for expression in features):
        return {expression: expression for expression in features}
    return features


def is_feature_table(features: object, state_names: tuple[str, ...]) -> bool:
    """Return whether the user's features are a file, or a data frame with a state column."""
    if isinstance(features, str):
        return is_file_name(features)
    if not is_data_frame(features):
        return isinstance(features, os.PathLike)
    # Arrow has `column_names`, and only pandas has an index.
    columns = getattr(features, "column_names", None) or features.columns
    columns = [*columns, *getattr(getattr(features, "index", None), "names", ())]
    return bool(find_column_name((*state_names[:1], "state"), [*map(str, columns)]))


def assemble_spec(
    columns: StateColumns,
    transitions: TransitionEntries,
    features: object,
    is_terminal: Bools,
    is_allowed: Bools,
    options: ModelOptions,
    *,
    names: Sequence[str] | None = None,
    next_state: object = None,
) -> tuple[TabularSpec, EvaluatedFeatures]:
    """Return the spec, and its evaluated features.

    `is_terminal`, (S,), and `is_allowed`, (T or 1, S, A), replace the options of those names, as
    `columns` does the horizon. `next_state` names the next-state columns of a table of features.
    """
    space, is_used = columns.space, is_allowed & ~is_terminal[:, None]
    source = name_expressions(features)
    if is_feature_table(source, columns.state_names):
        source = FeatureTable(source, columns.state_names, None, None)
    if not isinstance(source, FeatureTable):
        evaluated = _evaluate_rewards(source, columns, transitions, is_used, options)
    elif next_columns := find_next_state_columns(source, columns.state_names, next_state):
        evaluated = read_transition_features(
            source, next_columns, columns, transitions, is_used, options
        )
    else:
        rewards = source.read_rewards(
            space,
            is_terminal,
            is_used,
            options,
            action=columns.action_name,
            step=columns.step_name,
            origin=columns.origin,
        )
        evaluated = EvaluatedFeatures(**rewards._asdict())
    matrices = transitions.to_matrices(space)
    uses_next_state = (
        evaluated.transition_values or evaluated.offset_uses_next_state or evaluated.on_arrival
    )
    if isinstance(matrices, list) and not uses_next_state and len(matrices) > 1:
        matrices.pop()  # nothing depends on the last decision's transition
    spec = build_spec(
        matrices,
        evaluated.features,
        horizon=space.horizon,
        discount=options.get("discount", 1.0),
        terminal=is_terminal,
        allowed=is_allowed if len(is_allowed) > 1 else is_allowed[0],
        start=columns.resolve_start(options.get("start")),
        temperature=options.get("temperature", 1.0),
        reference=evaluated.reference,
        offset=evaluated.offset,
        on_arrival=evaluated.on_arrival,
        names=names if evaluated.names is None else evaluated.names,
        states=space.states,
        actions=space.actions,
    )
    formula = evaluated.formula
    spec = replace(
        spec,
        names=spec.names if formula is None else attach_basis(spec.names, formula.basis),
        arrival_features={**spec.arrival_features, **evaluated.index_arrival_features(spec.names)},
        formula=formula,
    )
    return spec, evaluated


def build_allowed_mask(allowed: object, columns: StateColumns) -> Bools:
    """Return a condition, a mask or None as a (T or 1, S, A) mask."""
    if allowed is None:
        return np.ones((1, *columns.space.shape[1:]), bool)
    return validate_allowed(columns.resolve_allowed(allowed), columns.space)


def _evaluate_rewards(
    features: object,
    columns: StateColumns,
    transitions: TransitionEntries,
    is_used: Bools,
    options: ModelOptions,
) -> EvaluatedFeatures:
    """Evaluate features and an offset that are arrays, expressions or a formula."""
    if options.get("use") is not None:
        raise InputError("use selects columns from a table of features. Omit it here.")
    evaluated = evaluate_features(features, columns, transitions, is_used)
    evaluated.on_arrival = to_label_list(options.get("on_arrival"))
    for name in evaluated.on_arrival:
        if is_expression(features.get(name) if isinstance(features, Mapping) else features):
            raise InputError(
                f"on_arrival names {name!r}, which is written as an expression. Remove it from "
                f"on_arrival, and write it with {next(iter(columns.next_state_names))} instead."
            )
    evaluated.offset = offset = options.get("offset")
    if is_expression(offset):
        offset_feature = evaluate_features({"offset": offset}, columns, transitions, is_used)
        evaluated.offset = offset_feature.features["offset"]
        evaluated.offset_uses_next_state = bool(offset_feature.transition_values)
    evaluated.reference = columns.resolve_reference(options.get("reference"))
    return evaluated
