"""The frozen, validated data of a logit model. The keys of its definition are the file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, override

import numpy as np

from fastirl.base.feature_basis import Basis, attach_basis
from fastirl.data.covariates import Covariates, validate_covariates
from fastirl.data.weights import WeightType, validate_weight_type
from fastirl.models.logit.columns import AlternativeColumns
from fastirl.numerics.simd import aligned_zeros, round_up_to_lanes
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory
from fastirl.utils.serializable import Serializable
lazy from fastirl.utils.compound_labels import to_operand_array


@dataclass(frozen=True, eq=False)
class ChoiceSets:
    """N cases with R available alternatives, which are sorted by case and then by action."""

    cases: Labels
    actions: Labels
    offsets: Ints
    """(N + 1,): case i has the alternatives `offsets[i]:offsets[i + 1]`, at least one."""
    action_indices: Ints
    """(R,)."""
    action_name: str
    """The name of the action in formulas."""
    weights: Floats | None = None
    """(N,): on the scale of the input."""
    weight_type: WeightType | None = None
    clusters: Array | None = None
    """(N,): labels."""
    covariates: Covariates = frozendict()

    @cached_property
    def sizes(self) -> Ints:
        """(N,): the number of alternatives of each case."""
        return np.diff(self.offsets)

    @cached_property
    def case_indices(self) -> Ints:
        """(R,): the case of each alternative."""
        return np.arange(len(self.cases)).repeat(self.sizes)

    @cached_property
    def case_shares(self) -> Floats:
        """(N,): the weights, scaled to sum to 1."""
        weights = np.ones(len(self.cases)) if self.weights is None else self.weights
        return weights / weights.sum()

    def find_varying_rows(self, values: Array) -> Bools:
        """Return where `values`, (R,), differ from that of the case's first alternative."""
        return values != values[self.offsets[:-1]].repeat(self.sizes)

    def format_alternative(self, index: int) -> str:
        """Return the case and the action of an alternative, in the user's labels."""
        action = self.actions[self.action_indices[index]]
        return f"case {self.cases[self.case_indices[index]]!r}, {self.action_name} {action!r}"


@dataclass(frozen=True, eq=False, repr=False)
class LogitSpec(Serializable):
    """Choice sets with d features, and the observed choices."""

    sets: ChoiceSets
    chosen_rows: Ints | None
    """(N,): each case's chosen alternative; None if the table has no choices."""
    columns: AlternativeColumns
    formula: str | None
    """None in a loaded model, since a saved file is never evaluated."""
    features: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    """(R, width): the d features, padded with zeros to whole SIMD vectors."""
    names: tuple[str, ...] = ()
    basis: Basis = field(default_factory=dict)
    plain_columns: tuple[str, ...] = ()
    """The columns that are a feature, and enter no other. Editing one needs no formula."""
    exponents: Mapping[str, Floats] = frozendict()
    """For each other column that is only a factor of products, its exponent in each feature."""

    def format_location(self, index: int) -> str:
        """Return the location of an alternative in messages."""
        return self.columns.format_location(index) or self.sets.format_alternative(index)

    @override
    def definition(self) -> dict[str, object]:
        sets = self.sets
        factors = {
            name: {"values": self.columns.read(name), "exponents": exponents}
            for name, exponents in self.exponents.items()
        }
        return {
            "cases": sets.cases,
            "actions": sets.actions,
            "sizes": sets.sizes,
            "alternatives": sets.action_indices,
            "action_name": sets.action_name,
            "weights": sets.weights,
            "weight_type": sets.weight_type,
            "clusters": sets.clusters,
            "covariates": dict(sets.covariates),
            "chosen": self.chosen_rows,
            "features": self.features[:, : len(self.names)],
            "names": list(self.names),
            "basis": self.basis,
            "plain_columns": list(self.plain_columns),
        } | ({"factors": factors} if factors else {})

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, object]) -> Self:
        sets, basis = _restore_choice_sets(definition), definition["basis"]
        names, plain_columns = (
            [*map(str, np.ravel(np.array(definition[key], object)))]
            for key in ("names", "plain_columns")
        )
        values = _validate_array(definition, "features", len(sets.action_indices), len(names))
        if not isinstance(basis, dict) or not names:
            raise InputError("The saved logit model has no valid basis or feature names.")
        chosen_rows = None
        if definition["chosen"] is not None:
            chosen_rows = _validate_array(definition, "chosen", len(sets.cases)).astype(np.int64)
            if ((chosen_rows < sets.offsets[:-1]) | (chosen_rows >= sets.offsets[1:])).any():
                raise InputError("A saved choice is not among the alternatives of its case.")
        features = allocate_features(*values.shape)
        features[:, : len(names)] = values
        arrays = {name: column[sets.case_indices] for name, column in sets.covariates.items()}
        arrays[sets.action_name] = to_operand_array(sets.actions.values)[sets.action_indices]
        arrays |= {name: features[:, names.index(name)] for name in plain_columns}
        exponents, factors = {}, definition.get("factors", {})
        if not isinstance(factors, dict) or not all(isinstance(x, dict) for x in factors.values()):
            raise InputError("The saved factors are not a dict of columns.")
        for name, factor in factors.items():
            arrays[name] = _validate_array(factor, "values", len(values))
            exponents[name] = _validate_array(factor, "exponents", len(names))
        columns, names = AlternativeColumns(arrays=arrays), attach_basis(names, basis)
        return cls(
            sets,
            chosen_rows,
            columns,
            None,
            features,
            names,
            basis,
            tuple(plain_columns),
            exponents,
        )


def allocate_features(row_count: int, feature_count: int) -> Floats:
    """Return zeros in the shape of `LogitSpec.features`."""
    width = round_up_to_lanes(feature_count)
    check_memory(
        16 * row_count * width,
        f"Holding {feature_count:,} features of {row_count:,} alternatives",
        "Use fewer features; check that no identifier or measurement is treated as a category.",
    )
    # Freeing a block raises malloc's mmap threshold, so evaluations then reuse their pages.
    np.empty(min(8 * row_count * width, 30 << 20), np.uint8)
    return aligned_zeros(row_count, width)


def _restore_choice_sets(definition: Mapping[str, object]) -> ChoiceSets:
    """Validate saved choice sets, since kernels do not check their offsets."""
    cases, actions, clusters, covariates = (
        definition[key] for key in ("cases", "actions", "clusters", "covariates")
    )
    if not (isinstance(cases, Labels) and isinstance(actions, Labels) and len(cases)):
        raise InputError("The saved cases and actions are not lists of labels.")
    sizes = _validate_array(definition, "sizes", len(cases)).astype(np.int64)
    if sizes.min() < 1 or sizes.max() > len(actions) or not isinstance(covariates, dict):
        raise InputError("The saved choice sets have invalid sizes or covariates.")
    indices = _validate_array(definition, "alternatives", int(sizes.sum())).astype(np.int64)
    if indices.min() < 0 or indices.max() >= len(actions):
        raise InputError("A saved alternative is not one of the actions.")
    weights, weight_type = definition["weights"], definition["weight_type"]
    return ChoiceSets(
        cases,
        actions,
        compute_offsets(sizes),
        indices,
        str(definition["action_name"]),
        None if weights is None else _validate_array(definition, "weights", len(cases)),
        None if weight_type is None else validate_weight_type(weight_type),
        None if clusters is None else np.asarray(clusters).reshape(len(cases)),
        validate_covariates(covariates, len(cases), lambda index: f"case {cases[index]!r}"),
    )


def _validate_array(definition: Mapping[str, object], key: str, *shape: int) -> Array:
    values = validate_numeric(definition[key], key)
    if values.shape != shape or not np.isfinite(values).all():
        raise InputError(f"{key} must hold finite numbers in the shape {shape}.")
    return values
