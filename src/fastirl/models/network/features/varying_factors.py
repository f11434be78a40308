"""The factors of features that differ between trips: covariates and link size.

Feature j of an edge, for one trip, is the product of a number for the edge, a contrast for the
levels of the trip's categorical covariates, and expressions that read its covariates or link size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from fastirl.data.covariates import Covariates
from fastirl.utils.arrays import Array, Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.labels import Labels, to_python_label
from fastirl.utils.typing import Label
lazy from fastirl.formulas.label_checks import check_label_spelling

LINK_SIZE = "link_size"


@dataclass(frozen=True)
class VaryingFactors:
    """For each of d features, the factors that depend on the trip."""

    expressions: list[list[Expression]]
    contrasts: Floats
    """(combination_count, d): one row for each combination of `levels`, in C order."""
    levels: Mapping[str, list[Label]]
    """By categorical covariate; empty for one whose levels are not known yet."""
    edge_columns: Mapping[str, Array]
    """(edge_count,): the link and turn columns that the expressions read."""

    @cached_property
    def covariate_names(self) -> list[str]:
        """The trip columns that some feature reads."""
        names = [*self.levels, *(name for names in self._inputs for name in names)]
        return [
            name for name in dict.fromkeys(names) if name not in (LINK_SIZE, *self.edge_columns)
        ]

    @cached_property
    def uses_link_size(self) -> Bools:
        """(d,): whether each feature reads link size."""
        is_derived = LINK_SIZE not in self.edge_columns
        return np.array([is_derived and LINK_SIZE in names for names in self._inputs], bool)

    @cached_property
    def uses_covariates(self) -> Bools:
        """(d,): whether each feature reads a covariate."""
        is_read = [not {*names}.isdisjoint(self.covariate_names) for names in self._inputs]
        return np.array(is_read, bool) | (self.contrasts != self.contrasts[0]).any(axis=0)

    def select_features(self, indices: Ints) -> Self:
        """Return the factors of the features at `indices`; the index d is one with no factor."""
        contrasts = np.column_stack([self.contrasts, np.ones(len(self.contrasts))])
        expressions = [[*self.expressions, []][index] for index in indices]
        return replace(self, expressions=expressions, contrasts=contrasts[:, indices])

    def check_labels(self, covariates: Covariates) -> None:
        """Raise `InputError` if `covariates` misspell a label with which a factor compares them."""
        for expression in chain.from_iterable(self.expressions):
            check_label_spelling(expression.source, "The formula", covariates)

    def compute_multipliers(self, covariates: Covariates, row_count: int) -> Floats:
        """Return the product of the factors that read covariates alone, (row_count, d)."""
        combinations = np.zeros(row_count, np.int64)
        for name, levels in self.levels.items():
            combinations = combinations * len(levels) + self._find_levels(name, covariates[name])
        multipliers = self.contrasts[combinations]
        for index, expressions in enumerate(self.expressions):
            for expression in expressions:
                if not self._depends_on_edge(expression):
                    multipliers[:, index] *= _evaluate_factor(expression, covariates, covariates)
        return multipliers

    def compute_edge_factors(
        self, covariates: Covariates, edges: Ints, link_sizes: Floats | None
    ) -> dict[int, Floats]:
        """Return, by feature, the product of its other factors, (len(edges), lane_count).

        `covariates` has one entry for each lane. Without `link_sizes`, which has the shape of the
        results, the features that read link size are omitted.
        """
        columns = {name: values[edges, None] for name, values in self.edge_columns.items()}
        columns |= covariates if link_sizes is None else {**covariates, LINK_SIZE: link_sizes}
        factors: dict[int, Floats] = {}
        for index, expressions in enumerate(self.expressions):
            if link_sizes is None and self.uses_link_size[index]:
                continue
            for expression in filter(self._depends_on_edge, expressions):
                is_link_size = link_sizes is not None and expression.source == LINK_SIZE
                values = (
                    link_sizes
                    if is_link_size
                    else _evaluate_factor(expression, columns, covariates)
                )
                factors[index] = factors[index] * values if index in factors else values
        return factors

    @cached_property
    def _inputs(self) -> list[list[str]]:
        return [[name for one in each for name in one.column_names] for each in self.expressions]

    def _depends_on_edge(self, expression: Expression) -> bool:
        return not {*expression.column_names} <= {*self.covariate_names}

    def _find_levels(self, name: str, values: Array) -> Ints:
        if not (levels := self.levels[name]):
            raise _make_unknown_levels_error(name)
        indices = Labels(levels).find_indices(values)
        if (indices < 0).any():
            raise InputError(
                f"The covariate {name!r} is {to_python_label(values[indices.argmin()])!r} in "
                f"{(indices < 0).sum():,} rows, but the model has coefficients only for "
                f"{', '.join(map(repr, levels))}. Correct the label, or fit trips that have it."
            )
        return indices


def _evaluate_factor(
    expression: Expression, columns: Mapping[str, Array], covariates: Covariates
) -> Floats:
    """Return a factor's finite values. Their last axis is that of `covariates`."""
    values = np.asarray(expression(columns.__getitem__))
    if values.dtype.kind not in "biuf":
        name = str(expression.source).strip("`")
        raise InputError(
            f"The covariate {name!r} is text, but this model reads it as a number. Give it "
            "numbers or, if it is categorical, use the model of a fit or list its levels in the "
            f"formula: C({name}, levels=['a', 'b'])."
        )
    if not np.isfinite(values).all():
        index = tuple(np.argwhere(~np.isfinite(values))[0])
        inputs = [
            f" where {name} is {to_python_label(covariates[name][index[-1]])!r}"
            for name in expression.column_names
            if name in covariates
        ]
        raise InputError(
            f"The formula's factor {expression.source} is {values[index]}{' and'.join(inputs)}. "
            "Write it so that it is finite for every trip and link."
        )
    return values


def _make_unknown_levels_error(name: str) -> InputError:
    return InputError(
        f"The covariate {name!r} is categorical, and this model does not know its levels. Use the "
        f"model of a fit, or list them in the formula: C({name}, levels=['a', 'b'])."
    )
