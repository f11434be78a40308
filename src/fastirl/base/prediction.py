"""Capabilities for predictions and counterfactuals, each with its rule for pools."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, override

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.model import Capability, Members, Model, ModelPool
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError, UnusedAttributeError

DISCOUNT_NAME = "discount"
"""The name of an estimated discount in theta."""

type ValueRange = Literal["real", "positive", "probability"]
type KeyColumns = Mapping[str, ArrayLike]
"""Columns of labels by name, with one entry for each row of a table."""
type Jvp = Callable[[Floats], Iterable[Floats]]
"""Maps a (d, k) array to the derivative of some values along each of its columns."""


class Outcomes(ABC):
    """A model's predictions at one theta: named tables, each computed on request.

    The usual names are "policy", "rewards", "occupancy", "shares" and "welfare".
    """

    ranges: Mapping[str, ValueRange]
    """The available tables, and the range of their values, which intervals respect."""

    @abstractmethod
    def get_keys(self, name: str) -> KeyColumns:
        """Return the labels of a table's rows, which are independent of theta; {} for a scalar."""

    @abstractmethod
    def compute_values(self, name: str) -> Floats:
        """Return one value for each row of a table; NaN where the model does not determine it."""

    def compute_subgroup_values(
        self, name: str, episodes: Episodes, population: Episodes
    ) -> Floats:
        """Return the term of a subgroup, such as a latent type, in a mean over a `population`.

        `episodes` is that population weighted by membership of the subgroup, with the same total.
        The default suits a model whose start was taken from `episodes`.
        """
        return self.compute_values(name)

    def get_jvp(self, name: str) -> Jvp | None:
        """Return a table's exact Jacobian-vector product; None to use finite differences."""
        return None

    def with_options(self, name: str, options: Mapping[str, object]) -> Outcomes:
        """Return these predictions with the user's keyword `options` for the table `name`."""
        if options:
            raise InputError(f"The table {name} has no option `{min(options)}`. Leave it out.")
        return self

    def compute_first_stage_variances(self, name: str) -> Floats | None:
        """Return each row's variance from a first stage, other than through theta; None if 0."""
        return None

    def get_adapted_solution(self) -> object | None:
        """Return the solution behind the tables, if it is more accurate than `model.solve`."""
        return None

    def build_alternatives(self) -> Sequence[Outcomes]:
        """Return these predictions under other approximations; none if they are exact.

        The largest difference estimates their approximation error. A NaN makes it unbounded.
        """
        return ()


def zip_alternatives(parts: Iterable[Outcomes]) -> list[list[Outcomes]]:
    """Return joint alternatives to `parts`. A part with too few of its own stays unchanged."""
    choices = [[*part.build_alternatives(), part] for part in parts]
    count = max(map(len, choices)) - 1
    return [[row[min(index, len(row) - 1)] for row in choices] for index in range(count)]


class Prediction(Capability):
    """Enables `Fit.predict`, `Fit.rewards` and `Fit.counterfactual`."""

    missing_message = "has no tables of predictions. Use its `solve`, within `Fit.derived`."

    @abstractmethod
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        """Return the predictions at `theta`, (d,). Raises `InputError` at an infinite value."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledPrediction(members) if members.is_complete else None


@dataclass(frozen=True)
class _PooledPrediction(Prediction):
    members: Members[Prediction]

    @override
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        parts = self.members.map(lambda member, columns: member.compute_outcomes(theta[columns]))
        return _PooledOutcomes(self.members.pool, parts)


class _PooledOutcomes(Outcomes):
    """The tables that all the models have, stacked, with a first key column `model`."""

    def __init__(self, pool: ModelPool, parts: dict[int, Outcomes]) -> None:
        self._pool, self._parts = pool, parts
        self.ranges = {
            name: value_range
            for name, value_range in parts[0].ranges.items()
            if all(part.ranges.get(name) == value_range for part in parts.values())
        }

    @override
    def with_options(self, name: str, options: Mapping[str, object]) -> Outcomes:
        parts = {index: part.with_options(name, options) for index, part in self._parts.items()}
        return _PooledOutcomes(self._pool, parts)

    @override
    def build_alternatives(self) -> Sequence[Outcomes]:
        return [
            _PooledOutcomes(self._pool, dict(zip(self._parts, parts, strict=True)))
            for parts in zip_alternatives(self._parts.values())
        ]

    @override
    def get_keys(self, name: str) -> KeyColumns:
        keys = {index: part.get_keys(name) for index, part in self._parts.items()}
        return _stack_keys(self._pool, keys)

    @override
    def compute_values(self, name: str) -> Floats:
        return np.concatenate([part.compute_values(name) for part in self._parts.values()])

    @override
    def get_jvp(self, name: str) -> Jvp | None:
        jvps = [jvp for part in self._parts.values() if (jvp := part.get_jvp(name))]

        def compute_jvp(directions: Floats) -> Iterable[Floats]:
            pairs = zip(jvps, self._pool.columns, strict=True)
            derivatives = [jvp(directions[columns]) for jvp, columns in pairs]
            return map(np.concatenate, zip(*derivatives, strict=True))

        return compute_jvp if len(jvps) == len(self._parts) else None

    @override
    def compute_first_stage_variances(self, name: str) -> Floats | None:
        parts = [(part, part.compute_first_stage_variances(name)) for part in self._parts.values()]
        if all(variances is None for _, variances in parts):
            return None
        return np.concatenate(
            [
                np.zeros(len(part.compute_values(name))) if variances is None else variances
                for part, variances in parts
            ]
        )


def _stack_keys(pool: ModelPool, parts: Mapping[int, KeyColumns]) -> KeyColumns:
    """Concatenate the key columns of the models at some indices."""
    (first, names), *others = ((index, list(keys)) for index, keys in parts.items())
    for index, other_names in others:
        if other_names != names:
            raise InputError(
                f"The rows of {pool.format_member(first)} are indexed by {', '.join(names)}, and "
                f"those of {pool.format_member(index)} by {', '.join(other_names)}, so they cannot "
                "form one table. Use each model's own solution, in `fit.solution`."
            )
    columns = {name: [np.asarray(keys[name]) for keys in parts.values()] for name in names}
    row_counts = [len(column) for column in columns[names[0]]] if names else 1
    stacked = {"model": np.repeat(pool.labels.array[list(parts)], row_counts)}
    for name, arrays in columns.items():
        has_one_kind = len({array.dtype.kind for array in arrays}) == 1
        stacked[name] = np.concatenate(arrays, dtype=None if has_one_kind else object)
    return stacked


class ChoiceCounts(NamedTuple):
    """How often each choice was observed, and how often the model expects it in the same states."""

    keys: KeyColumns
    """The last column is the choice; the others describe where it was made."""
    observed: Floats
    expected: Floats


class ChoiceCounting(Capability):
    """Enables `Fit.choices` and its plot."""

    missing_message = "has no list of choices to count. Use `score` instead."

    @abstractmethod
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        """Return the weighted observed and expected counts of the choices at `theta`, (d,)."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledChoiceCounting(members) if members.is_complete else None


@dataclass(frozen=True)
class _PooledChoiceCounting(ChoiceCounting):
    members: Members[ChoiceCounting]

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        parts = self.members.map_shards(
            episodes,
            lambda member, shard: member.count_choices(shard.episodes, theta[shard.columns]),
        )
        return ChoiceCounts(
            _stack_keys(self.members.pool, {index: part.keys for index, part in parts.items()}),
            np.concatenate([part.observed for part in parts.values()]),
            np.concatenate([part.expected for part in parts.values()]),
        )


class Modification(Capability):
    """Enables the keyword changes of `Fit.counterfactual`."""

    missing_message = "cannot be changed in parts. Build the other one, and pass it as `model`."

    @abstractmethod
    def changed(self, **changes: Any) -> Model:
        """Return the model with the same coefficients and these family-specific changes."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledModification(members) if members.is_complete else None


@dataclass(frozen=True)
class _PooledModification(Modification):
    members: Members[Modification]

    @override
    def changed(self, **changes: Any) -> Model:
        errors: list[UnusedAttributeError] = []

        def change_member(member: Modification, own: dict[str, Any]) -> Model:
            """Apply `own`, less the edits of any `columns` that `member` does not read."""
            try:
                return member.changed(**own)
            except UnusedAttributeError as error:
                if error.name not in (columns := own.get("columns") or {}):
                    raise
                errors.append(error)
                columns = {name: edit for name, edit in columns.items() if name != error.name}
            return change_member(member, own | {"columns": columns})

        models = self.members.map(lambda member, _: change_member(member, changes))
        for error in errors:
            if sum(other.name == error.name for other in errors) == len(models):
                raise error
        return self.members.replace_models(models)


class Discounting(Capability):
    """Enables `estimate_discount` and `Fit.profile_discount`. The discount is `tags.discount`."""

    missing_message = "has no discount to vary, or has models with different discounts."

    @abstractmethod
    def with_discount(self, discount: float) -> Model:
        """Return the same model at another discount, from 0 to 1."""

    def with_discount_feature(self, theta: Floats) -> Model | None:
        """Return the model with a further feature, "discount": the expected next value at `theta`.

        Its score is that of the discount. None, the default, selects finite differences.
        """
        return None

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        has_one_discount = members.is_complete and members.pool.tags.discount is not None
        return _PooledDiscounting(members) if has_one_discount else None


@dataclass(frozen=True)
class _PooledDiscounting(Discounting):
    members: Members[Discounting]

    @override
    def with_discount(self, discount: float) -> Model:
        models = self.members.map(lambda member, _: member.with_discount(discount))
        return self.members.replace_models(models)

    @override
    def with_discount_feature(self, theta: Floats) -> Model | None:
        models = self.members.map(
            lambda member, columns: member.with_discount_feature(theta[columns])
        )
        extended = {index: model for index, model in models.items() if model is not None}
        return self.members.replace_models(extended) if len(extended) == len(models) else None
