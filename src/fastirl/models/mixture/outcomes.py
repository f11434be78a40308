"""The predictions of a mixture: each table averaged over the types, or stacked by type."""

import copy
from collections.abc import Mapping
from typing import override

import numpy as np

from fastirl.base.prediction import KeyColumns, Outcomes, Prediction, zip_alternatives
from fastirl.models.mixture.solution import MixtureSolution
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

# The tables that are given for each case, so that no mean over people enters them.
_CONDITIONAL_TABLES = ("policy", "rewards", "values")


class MixtureOutcomes(Outcomes):
    """The tables that all the types of `solution` have. They take the option `by_type`."""

    def __init__(self, solution: MixtureSolution) -> None:
        self._solution, self._is_by_type = solution, False
        self._parts = parts = [
            model.require_capability(Prediction).compute_outcomes(theta)
            for model, theta in zip(solution.models, solution.type_thetas, strict=True)
        ]
        self.ranges = {
            name: value_range
            for name, value_range in parts[0].ranges.items()
            if all(part.ranges.get(name) == value_range for part in parts)
        }

    @override
    def with_options(self, name: str, options: Mapping[str, object]) -> Outcomes:
        options, outcomes = dict(options), copy.copy(self)
        outcomes._is_by_type = bool(options.pop("by_type", False))
        outcomes._parts = [part.with_options(name, options) for part in self._parts]
        return outcomes

    @override
    def build_alternatives(self) -> list[Outcomes]:
        alternatives: list[Outcomes] = []
        for parts in zip_alternatives(self._parts):
            alternatives.append(outcomes := copy.copy(self))
            outcomes._parts = parts
        return alternatives

    @override
    def get_keys(self, name: str) -> KeyColumns:
        first, *others = keys = [part.get_keys(name) for part in self._parts]
        if any(list(other) != list(first) for other in others):
            raise InputError(
                f"The types' tables {name!r} have different columns, so they cannot form one. Use "
                "each type's own solution, in `fit.solution`."
            )
        if self._is_by_type:
            counts = [np.size(next(iter(part.values())), 0) if part else 1 for part in keys]
            stacked = {key: np.concatenate([part[key] for part in keys]) for key in first}
            return {"type": self._solution.shares.index.to_numpy().repeat(counts), **stacked}
        if not all(np.array_equal(first[key], other[key]) for other in others for key in first):
            raise InputError(
                f"The types' tables {name!r} have different rows, so they have no average. Pass "
                "by_type=True."
            )
        return first

    @override
    def compute_values(self, name: str) -> Floats:
        solution = self._solution
        if solution.has_conflicting_start and name not in _CONDITIONAL_TABLES:
            raise InputError(
                f"The shares depend on the first state, so the table {name!r} needs each person's "
                "own. Build the model without `start`, and do not give one here."
            )
        if (names := solution.conflicting_covariates) and not self._is_by_type:
            raise InputError(
                f"The shares depend on {names[0]!r}, so each row of the demand has its own. "
                "Predict each group's demand with by_type=True, and weight the types by that "
                "group's shares."
            )
        if solution.population is None or (self._is_by_type and name in _CONDITIONAL_TABLES):
            values = [part.compute_values(name) for part in self._parts]
        else:
            values = [
                part.compute_subgroup_values(name, episodes, solution.population.people.episodes)
                for part, episodes in zip(self._parts, solution.type_episodes, strict=True)
            ]
        if self._is_by_type:
            return np.concatenate(values)
        if len({len(part) for part in values}) > 1:
            self.get_keys(name)  # raises
        weights = solution.shares.to_numpy()
        if name == "shares" and "occupancy" in self.ranges:
            # A type whose episodes are longer makes more of the decisions.
            weights = weights * [part.compute_values("occupancy").sum() for part in self._parts]
        return np.average(values, axis=0, weights=weights)
