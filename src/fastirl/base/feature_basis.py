"""Feature names that carry the basis on which their coefficients are defined.

`scale(x)` or `C(x)[T.2]` is a different function in each model, because a formula derives means,
knots and category levels from the model's rows. A coefficient is valid in another model only after
that model's formula is evaluated with the fitted values of those parameters.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from fastirl.base.model import Capability, Model
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

type Basis = dict[str, dict[str, Any]]
"""By the text of each transform call or categorical factor, its parameters as plain data."""


@dataclass(eq=False)
class UnrecordedBasis:
    """The basis of a model saved in format version 1, which only its feature values reveal."""

    model: Any
    """The arrays of that model, in its family's own form."""


class FeatureName(str):
    """A feature name with its formula's `basis`, which any Series or dict of theta preserves."""

    basis: Basis | UnrecordedBasis


class FormulaFeatures(Capability):
    """Features from a formula, which the models of a pool must evaluate on one basis."""

    @abstractmethod
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        """Return the models of a pool with their formulas evaluated on one basis."""


def attach_basis(names: Iterable[str], basis: Basis | UnrecordedBasis) -> tuple[str, ...]:
    """Return the names as `FeatureName`s with `basis`; as plain strings if it is empty."""
    if not basis:
        return tuple(map(str, names))
    feature_names = tuple(map(FeatureName, names))
    for name in feature_names:
        name.basis = basis
    return feature_names


def list_bases(names: Iterable[object]) -> list[Basis | UnrecordedBasis]:
    """Return the distinct basis objects that `names` carry, in order."""
    feature_names = (name for name in names if isinstance(name, FeatureName))
    return list({id(name.basis): name.basis for name in feature_names}.values())


def merge_bases(bases: Iterable[Basis | UnrecordedBasis]) -> Basis:
    """Return the entries of the recorded `bases`. For a repeated key, the first takes priority."""
    merged: Basis = {}
    for basis in bases:
        for key, entry in basis.items() if isinstance(basis, dict) else ():
            first = merged.setdefault(key, entry)
            if first is not entry and "base" in first and _are_equivalent(first, entry):
                merged[key] = first | {"levels": merge_levels(first["levels"], entry["levels"])}
    return merged


def merge_levels(levels: list[Label], others: list[Label]) -> list[Label]:
    """Return the category `levels`, followed by those of `others` that they lack."""
    return [*levels, *compress(others, Labels(levels).find_indices(others) < 0)]


def find_basis_conflict(basis: Basis, other: Basis) -> str | None:
    """Return a key whose features have different meanings in the two bases, if there is one."""
    shared = (key for key in basis if key in other)
    return next((key for key in shared if not _are_equivalent(basis[key], other[key])), None)


def _are_equivalent(entry: Mapping[str, object], other: Mapping[str, object]) -> bool:
    """Treatment contrasts depend only on their base. `repr` tells the level 1 from 1.0."""
    if "base" in entry and "base" in other:
        return repr(entry["base"]) == repr(other["base"])
    return entry is other or repr(entry) == repr(other)


def adopt_basis_of_theta[M: Model](model: M, theta: Any) -> M:
    """Return `model` on the basis of the names in `theta`; unchanged if theta is positional."""
    return model.adopt_basis(theta.keys()) if hasattr(theta, "keys") else model


def check_same_basis(names: Iterable[object], theta_names: Iterable[object]) -> None:
    """Reject coefficients whose basis differs from that of the features `names`."""
    if theta_bases := list_bases(theta_names):
        key = find_basis_conflict(merge_bases(theta_bases), merge_bases(list_bases(names)))
        if key is not None:
            raise InputError(
                f"theta was fitted with other parameters for {key} than this model derived. Use "
                "`model.adopt_basis(theta.keys())` as the model or, in a counterfactual, give all "
                "the coefficients of one fit."
            )
