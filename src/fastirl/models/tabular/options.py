"""The types of the constructors' arguments, and the resolution of options that name labels.

The docstrings of `Tabular` and its constructors describe each option.
"""

import datetime
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, TypedDict, TypeIs

import numpy as np
from scipy import sparse
lazy import pandas as pd
lazy from numpy.typing import ArrayLike

from fastirl.demonstrations import Demonstrations
from fastirl.utils.arrays import Floats, Ints, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label, TableLike

type SparseMatrix = sparse.sparray | sparse.spmatrix
type TransitionsLike = ArrayLike | SparseMatrix | Sequence[ArrayLike | SparseMatrix]
type FeaturesLike = ArrayLike | SparseMatrix | Mapping[str, ArrayLike] | pd.DataFrame
type ExpressionLike = str | Callable[..., ArrayLike]
"""Text, or a function whose parameters name the columns that it receives as arrays."""
type FeatureSource = (
    FeaturesLike | TableLike | str | Sequence[str] | Mapping[str, ExpressionLike | ArrayLike]
)
"""Arrays, a table, a formula, or a list or dict of expressions."""
type StateUpdate = ExpressionLike | Mapping[str, ExpressionLike | float]
type TransitionRule = StateUpdate | list[tuple[ExpressionLike | float, StateUpdate]]
type DistributionLike = Label | Mapping[Label, float] | pd.Series | ArrayLike
type ColumnNames = str | Sequence[str]
type LabelsLike = int | Iterable[Label]
"""Labels, or their number."""
type TraitsLike = str | Sequence[str] | Mapping[str, ArrayLike] | pd.DataFrame | Demonstrations
"""The names of covariates, or their values."""
type Origin = int | str | datetime.date


class ModelOptions(TypedDict, total=False):
    """The options of every `Tabular.from_*` constructor."""

    horizon: int | None
    discount: float
    temperature: float
    terminal: Label | Iterable[Label] | ExpressionLike | None
    allowed: ExpressionLike | ArrayLike | None
    start: DistributionLike | None
    reference: str | Mapping[Label, float] | ArrayLike | None
    offset: ExpressionLike | ArrayLike | None
    on_arrival: str | int | Iterable[str | int] | None
    use: str | Iterable[str] | None
    state: ColumnNames
    action: str


class TransitionTableOptions(ModelOptions, total=False):
    """The options of `Tabular.from_tables`."""

    next_state: ColumnNames | None
    probability: str
    step: str | Literal[False] | None
    origin: Origin | None
    encoding: str | None
    decimal: str | None


class ImportOptions(ModelOptions, total=False):
    """The options of the constructors that read another library's model."""

    names: Sequence[str] | None
    states: Iterable[Label] | None
    actions: Iterable[Label] | None
    step: str


class RuleOptions(ModelOptions, total=False):
    """The options of `Tabular.from_rule`."""

    names: Sequence[str] | None
    states: object
    step: str
    origin: int | None


class ReaderOptions(TypedDict, total=False):
    """The options that `Tabular.from_demonstrations` passes to `Demonstrations.from_table`."""

    episode: str
    weight: str | Literal[False] | None
    weight_type: str | None
    cluster: str | Literal[False] | None
    next_state: ColumnNames | Literal[False] | None
    terminated: str | Literal[False] | None
    origin: Origin | None
    gaps: str
    covariates: str | Sequence[str]
    wide: bool
    where: ExpressionLike | None
    bins: Mapping[str, ArrayLike] | None
    encoding: str | None
    decimal: str | None


class EstimationOptions(ModelOptions, ReaderOptions, total=False):
    """The options of `Tabular.from_demonstrations`."""

    structure: str | Mapping[Label, str] | None
    increment: str | None
    shared: bool
    by: ColumnNames | Literal[False] | None
    by_step: bool
    unseen: Literal["refuse", "stay"]
    names: Sequence[str] | None
    states: LabelsLike | None
    actions: LabelsLike | None
    step: str


def check_option_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `InputError` if any of `names` is not among `valid_names`."""
    for name in names:
        if name not in valid_names:
            listed = sorted(valid_names)
            raise InputError(
                f"There is no option {name!r} here.{Labels(listed).format_suggestion(name)} "
                f"The options are {', '.join(listed)}."
            )


def is_keyed(value: object) -> TypeIs[Mapping[Label, object] | pd.Series]:
    """Return whether a user's value has labeled items, as a dict or a Series does."""
    return hasattr(value, "items")


def is_data_frame(value: object) -> TypeIs[pd.DataFrame]:
    """Return whether a user's value has named columns, as any library's data frame does."""
    return hasattr(value, "columns")


def to_label_list(labels: object, state_names: Sequence[str] = ()) -> list[Label]:
    """Return zero or more labels as a list. With several `state_names`, a tuple is one label."""
    if labels is None:
        return []
    if isinstance(labels, tuple) and len(state_names) > 1:
        return [labels] if labels and not isinstance(labels[0], tuple) else [*labels]
    return [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else [*labels]


def resolve_option_indices(requested: list[Label], labels: Labels, option: str, kind: str) -> Ints:
    """Return the indices in `labels` of the states or actions (`kind`) that `option` names."""
    return labels.require_indices(
        requested,
        lambda label: f"{option} names the {kind} {label!r}, which is not in the transitions.",
        f"Use the labels of the data, such as {next(iter(labels), None)!r}.",
    )


def align_option_values(
    values: object, labels: Labels, option: str, kind: str, *, require_all: bool
) -> Floats:
    """Return a dict from label to non-negative number as an array in the order of `labels`."""
    if not is_keyed(values):
        raise InputError(f"With tables, give {option} as a dict from {kind} to number.")
    items = list(values.items())
    indices = resolve_option_indices([label for label, _ in items], labels, option, kind)
    if require_all and len(missing := np.setdiff1d(np.arange(len(labels)), indices)):
        raise InputError(f"{option} lacks the {kind} {labels[missing[0]]!r}. Give each a value.")
    numbers = [
        validate_number(value, f"{option} for {label!r}", minimum=0) for label, value in items
    ]
    return np.bincount(indices, numbers, len(labels)).astype(float)
