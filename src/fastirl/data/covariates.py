"""Covariates: named columns of numbers or labels, with one value for each episode."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
lazy import decimal

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from fastirl.data.ragged import factorize_labels
from fastirl.utils.arrays import Array, Ints, find_first_true
from fastirl.utils.compound_labels import factorize_rows
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import to_python_label
from fastirl.utils.typing import Label

CATEGORICAL_DTYPES = ("category", "Categorical", "Enum")
"""The dtype names of pandas and Polars."""

type Covariates = Mapping[str, Array]
"""(n,) arrays by name: int64 or float64 for numbers, and object for labels."""
type CovariatesLike = Mapping[str, ArrayLike | Sequence[Label]] | pd.DataFrame


def validate_covariates(
    covariates: CovariatesLike, episode_count: int, format_episode: Callable[[int], str]
) -> Covariates:
    """Return a copy of the user's columns. A scalar is the value of every episode."""
    if not isinstance(covariates, Mapping) and not hasattr(covariates, "columns"):
        raise InputError(
            f"covariates is a {type(covariates).__name__}. Pass a data frame, or a dict from each "
            'name to one value for each episode, such as {"age": [31, 58]}.'
        )
    names = [*(covariates if isinstance(covariates, Mapping) else covariates.columns)]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(f"covariates has the names {names}. Give each a distinct string.")
    return frozendict(
        {
            name: _validate_column(covariates[name], name, episode_count, format_episode)
            for name in names
        }
    )


def find_covariate_groups(columns: Sequence[Array], row_count: int) -> tuple[Ints, Ints]:
    """Return each row's group, (n,), and one row of each group, (G,). A group has equal values.

    Groups are sorted by their values, so that they do not depend on the order of the rows.

    Examples
    --------
    >>> groups, rows = find_covariate_groups([np.array([2.5, 1.0, 2.5])], 3)
    >>> groups.tolist(), len(rows)
    ([1, 0, 1], 2)
    """
    if not columns:
        return np.zeros(row_count, np.int64), np.zeros(1, np.int64)
    sortable = [
        np.array([*map(str, column)]) if column.dtype == object else column for column in columns
    ]
    return factorize_rows([np.unique(column, return_inverse=True)[1] for column in sortable])


def concatenate_covariates(sets: Sequence[Covariates]) -> Covariates:
    """Return the covariates that all `sets` have, concatenated."""
    names = [name for name in sets[0] if all(name in columns for columns in sets)]
    return frozendict({name: np.concatenate([columns[name] for columns in sets]) for name in names})


def _validate_column(
    column: object, name: str, episode_count: int, format_episode: Callable[[int], str]
) -> Array:
    # As objects, a list that mixes text with NaN keeps its missing values.
    values = np.array(column, object if isinstance(column, list | tuple | str) else None)
    values = np.full(episode_count, values) if values.ndim == 0 else values
    if values.shape != (episode_count,):
        raise InputError(
            f"The covariate {name!r} has shape {values.shape}. Give one number or label for each "
            f"of the {episode_count:,} episodes."
        )
    if values.dtype.kind in "biuf":
        values = values.astype(float if values.dtype.kind == "f" else np.int64)
    else:
        codes, labels = factorize_labels(values.astype(str) if values.dtype.kind == "M" else values)
        if all(isinstance(label, Real | decimal.Decimal) for label in labels):
            is_integer = all(isinstance(label, int) and abs(label) < 2**63 for label in labels)
            distinct = np.array(labels.values, np.int64 if is_integer else float)
        else:
            distinct = labels.array
            if not str(getattr(column, "dtype", "")).startswith(CATEGORICAL_DTYPES):
                check_label_variants(labels, f"values of the covariate {name!r}")
        is_missing = (codes < 0) | pd.isna(values)
        values = np.where(is_missing, np.nan, 0) if is_missing.any() else distinct[codes]
    if values.dtype == float and not (is_finite := np.isfinite(values)).all():
        (episode,) = find_first_true(~is_finite)
        value = "missing" if np.isnan(values[episode]) else to_python_label(values[episode])
        raise InputError(
            f"In {format_episode(episode)}, the covariate {name!r} is {value}. Give it a finite "
            "number or a label."
        )
    return values
