"""The classes that a saved fit may contain, by the names under which they are saved.

The names belong to the file format, so renaming a class must not change them. The imports are
lazy: a file loads only the model families that it contains.
"""

from collections.abc import Callable

from fastirl.utils.exceptions import InputError
from fastirl.utils.serializable import Serializable
lazy from fastirl.demonstrations import Demonstrations, PooledDemonstrations, Trips
lazy from fastirl.models.continuous.model import Continuous
lazy from fastirl.models.linear_quadratic.model import LinearQuadratic
lazy from fastirl.models.logit.cases import Cases
lazy from fastirl.models.logit.model import Logit
lazy from fastirl.models.logit.spec import LogitSpec
lazy from fastirl.models.mixture.model import Mixture
lazy from fastirl.models.model_free.model import ModelFree
lazy from fastirl.models.network.model import RoadNetwork
lazy from fastirl.models.pooled import Pooled
lazy from fastirl.models.sampled.model import Sampled
lazy from fastirl.models.tabular.model import Tabular
lazy from fastirl.models.tabular.traits.model import TraitTabular

# Saving searches in this order, which imports the families before the one that it finds.
_CLASS_GETTERS: frozendict[str, Callable[[], type[Serializable]]] = frozendict(
    {
        "Trips": lambda: Trips,
        "PooledDemonstrations": lambda: PooledDemonstrations,
        "Demonstrations": lambda: Demonstrations,
        "Tabular": lambda: Tabular,
        "Pooled": lambda: Pooled,
        "Mixture": lambda: Mixture,
        "RoadNetwork": lambda: RoadNetwork,
        "LinearQuadratic": lambda: LinearQuadratic,
        "Sampled": lambda: Sampled,
        "Continuous": lambda: Continuous,
        "ModelFree": lambda: ModelFree,
        "TabularWithTraits": lambda: TraitTabular,
        "Logit": lambda: Logit,
        "ChoiceSets": lambda: LogitSpec,
        "Cases": lambda: Cases,
    }
)


def get_saved_class(name: str) -> type[Serializable]:
    """Return the class that is saved as `name`."""
    if name not in _CLASS_GETTERS:
        raise ValueError(f"it holds a {name!r}, which this release does not know")
    return _CLASS_GETTERS[name]()


def get_saved_name(value: Serializable) -> str:
    """Return the name under which the class of `value` is saved. Users' subclasses have none."""
    cls = type(value)
    if cls.__module__.startswith("fastirl."):
        for base in cls.__mro__:
            if name := next((name for name, get in _CLASS_GETTERS.items() if get() is base), None):
                return name
    raise InputError(
        f"A {cls.__name__} cannot be saved, because loading would lose its own code. Fit one of "
        "fastirl's classes, or store `fit.theta` and `fit.cov` separately."
    )
