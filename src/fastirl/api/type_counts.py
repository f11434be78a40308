"""`compare_type_counts`: fits with several numbers of latent types, in one table."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, override

import numpy as np
import pandas as pd
from scipy.special import entr

from fastirl.analysis.latent_types import compute_type_probabilities
from fastirl.api.fitting import fit
from fastirl.api.result import Fit
from fastirl.base.behavior import check_model
from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations
from fastirl.models.mixture.model import Mixture
from fastirl.report.tables import Document, PrintableResult, TextTable
from fastirl.utils.arrays import validate_integer
from fastirl.utils.exceptions import FitWarning, InputError


class _FitOptions(TypedDict, total=False):
    """The options of `fit` that apply to every number of types."""

    fixed: Mapping[str, float] | None
    bounds: Mapping[str, tuple[float | None, float | None]] | None
    estimate_discount: bool
    errors: str
    draws: int
    seed: int
    executor: object
    progress: bool | None


@dataclass(frozen=True, repr=False, eq=False)
class TypeCountComparison(PrintableResult):
    """The result of `compare_type_counts`."""

    table: pd.DataFrame
    """By number of types: `log_likelihood`, `parameters`, `aic`, `bic`, `smallest_share`,
    `separation` and `status`. Separation is 1 less the relative entropy of the posteriors."""
    fits: Mapping[int, Fit]
    """The fit with each number of types."""

    @property
    def best(self) -> Fit:
        """The fit with the lowest BIC, among those with no empty or collapsed type."""
        return self.fits[self._best_count]

    @property
    def _best_count(self) -> int:
        is_degenerate = self.table["status"].isin(["collapsed", "empty"])
        return int(self.table.index[np.lexsort([self.table["bic"], is_degenerate])[0]])

    @property
    @override
    def _document(self) -> Document:
        header = ["types", "log-likelihood", "parameters", "AIC", "BIC"]
        header += ["smallest share", "separation", "status"]
        formats = ["d", ".3f", "d", ".1f", ".1f", ".3f", ".2f", "s"]
        rows = [
            [
                "-" if pd.isna(cell) else format(cell, code)
                for cell, code in zip(row, formats, strict=True)
            ]
            for row in self.table.itertuples()
        ]
        note = (
            f"BIC selects {self._best_count}. The likelihood ratio between numbers of types is not "
            "chi-squared, so it has no p-value here. Separation is near 1 if people's types are "
            "nearly certain, and near 0 if the data say little about them."
        )
        return Document([TextTable(header, rows), note])


def compare_type_counts(
    model: Model,
    demonstrations: Demonstrations,
    types: int | Iterable[int] = 3,
    *,
    vary: str | Sequence[str] | None = None,
    shares: str | None = None,
    starts: int | None = None,
    **options: Unpack[_FitOptions],
) -> TypeCountComparison:
    """Fit a model with each of several numbers of latent types.

    Parameters
    ----------
    model : Model
        The model of one type.
    demonstrations : Demonstrations
    types : int or list of int
        The numbers of types; a single number means all from 1 up to it.
    vary, shares
        As for `Mixture`.
    starts, **options
        As for `fit`. `fixed` and `bounds` may name only coefficients that do not vary.

    Returns
    -------
    TypeCountComparison
        It prints its `table`, and has the `fits` and the `best` one.

    Examples
    --------
    >>> import fastirl
    >>> comparison = compare_type_counts(*fastirl.datasets.careers(), 2, vary=["white", "blue"])
    >>> comparison.table["log_likelihood"].round(1).to_dict()
    {1: -12271.1, 2: -12255.4}
    """
    check_model(model)
    if not isinstance(types, Iterable):
        types = range(1, validate_integer(types, "types", minimum=1) + 1)
    mixtures = {count: Mixture(model, count, vary=vary, shares=shares) for count in types}
    if not mixtures:
        raise InputError("types is empty. Give the numbers of types to compare, such as [1, 2, 3].")
    fits, rows = {}, []
    for count, mixture in sorted(mixtures.items()):
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # see its `status`
            if count > 1:
                result = fits[count] = fit(mixture, demonstrations, starts=starts, **options)
            else:
                result = fits[count] = fit(model, demonstrations, **options)
        criteria = result.log_likelihood, result.parameter_count, result.aic, result.bic
        rows.append([*criteria, *_measure_types(result, count), result.status])
    columns = [
        "log_likelihood",
        "parameters",
        "aic",
        "bic",
        "smallest_share",
        "separation",
        "status",
    ]
    table = pd.DataFrame(rows, pd.Index(list(fits), name="types"), pd.Index(columns))
    return TypeCountComparison(table, fits)


def _measure_types(result: Fit, type_count: int) -> tuple[float, float]:
    """Return the smallest share, and the separation."""
    if type_count == 1:
        return 1.0, np.nan
    probabilities = compute_type_probabilities(result)
    entropy = np.average(
        entr(probabilities.posteriors).sum(axis=0), weights=probabilities.people.weights
    )
    return float(probabilities.shares.min()), float(1 - entropy / np.log(type_count))
