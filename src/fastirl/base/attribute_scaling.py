"""The capability from which elasticities are computed, with its rule for pools."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self, override

from fastirl.base.model import Capability, Members, Model
from fastirl.utils.exceptions import UnusedAttributeError
from fastirl.utils.labels import Labels


class AttributeScaling(Capability):
    """Enables `Fit.compute_elasticities`, together with `Prediction`."""

    missing_message = "has no attributes by alternative. Use `counterfactual` or `derived`."

    @property
    @abstractmethod
    def alternatives(self) -> Labels:
        """The actions or links, each of which has its own value of an attribute."""

    @abstractmethod
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Model:
        """Return the model with `attribute` times `factor` for the alternative at `index`."""

    def scale_common_attribute(self, attribute: str, factor: float) -> Model | None:
        """Return the model with `attribute` times `factor`, if all alternatives share its value."""
        return None

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledAttributeScaling(members) if members.is_complete else None


@dataclass(frozen=True)
class _PooledAttributeScaling(AttributeScaling):
    """Scales an alternative in each model that has it and reads the attribute."""

    members: Members[AttributeScaling]

    @property
    @override
    def alternatives(self) -> Labels:
        members = self.members.capabilities.values()
        return Labels([*dict.fromkeys(label for one in members for label in one.alternatives)])

    @override
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Model:
        label = self.alternatives[index]
        scalings = {
            key: partial(member.scale_attribute, attribute, local_index, factor)
            for key, member in self.members.capabilities.items()
            if (local_index := int(member.alternatives.find_indices([label])[0])) >= 0
        }
        return self.members.replace_models(_apply_where_used(scalings))

    @override
    def scale_common_attribute(self, attribute: str, factor: float) -> Model | None:
        scalings = {
            key: partial(member.scale_common_attribute, attribute, factor)
            for key, member in self.members.capabilities.items()
        }
        results = _apply_where_used(scalings)
        models = {key: model for key, model in results.items() if model is not None}
        return self.members.replace_models(models) if len(models) == len(results) else None


def _apply_where_used[T](scalings: Mapping[int, Callable[[], T]]) -> dict[int, T]:
    """Return the result of each model that reads the attribute; raise if none does."""
    results, errors = {}, []
    for key, scale in scalings.items():
        try:
            results[key] = scale()
        except UnusedAttributeError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return results
