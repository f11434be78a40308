"""The model interface, the base class of optional capabilities, and pools of models.

A hook with a neutral default is a method of `Model`. A feature with no neutral default is a
`Capability`, which defines once how the members of a pool combine it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Final, NamedTuple, Self

import numpy as np

from fastirl.base.loss import Loss, Method
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError, prefix_errors
from fastirl.utils.labels import Labels

type ThetaEstimator = Callable[[Model, Episodes], Floats]
"""Returns the maximum likelihood estimate of a model's coefficients."""


class ModelTags(NamedTuple):
    """Static facts about a model, which set the units and the wording of results."""

    temperature: float = 1.0
    discount: float | None = None
    """None if the family has no discount."""
    horizon: int | None = None
    allows_censoring: bool = False
    """Whether an episode can be observed in part."""
    has_start: bool = False
    """Whether it has its own start distribution, which Min-Max uses in place of the observed."""
    start_covariates: tuple[str, ...] = ()
    """The covariates of a start that was given as a table, such as a network's demand."""
    has_transitions: bool = True
    """If so, the summary states whether the standard errors treat them as known."""
    has_estimated_transitions: bool = False
    transition_note: str = ""
    """How the transitions were estimated, for the summary."""
    feature_note: str = ""
    """A remark on the features, for the summary."""
    prediction_table: str = "policy"
    """The table that `Fit.predict` returns by default."""
    prediction_column: str = "probability"
    """The name of the values that `Fit.predict` returns."""
    domain_boundary_message: str = ""
    """The cause and remedy if the loss decreases all the way to where the value is infinite."""
    certificate_unsupported_reason: str = ""
    counterfactual_unsupported_message: str = ""
    """The cause and remedy, if the model has predictions but no counterfactuals."""

    @classmethod
    def combine(cls, members: Sequence[ModelTags]) -> Self:
        """Return the tags of a pool, given those of its members."""
        notes = [tags.transition_note for tags in members if tags.transition_note]
        prefix = "Of the models with estimated transitions, in the first: " * (len({*notes}) > 1)
        messages = (tags.domain_boundary_message for tags in members)
        return cls(
            discount=_get_common_value((tags.discount for tags in members), None),
            has_transitions=any(tags.has_transitions for tags in members),
            has_estimated_transitions=any(tags.has_estimated_transitions for tags in members),
            transition_note=prefix + next(iter(notes), ""),
            prediction_table=_get_common_value(
                (tags.prediction_table for tags in members), cls().prediction_table
            ),
            prediction_column=_get_common_value(
                (tags.prediction_column for tags in members), cls().prediction_column
            ),
            domain_boundary_message=next(filter(None, messages), ""),
            counterfactual_unsupported_message=max(
                tags.counterfactual_unsupported_message for tags in members
            ),
            certificate_unsupported_reason=(
                "it needs episodes from one model, and a Pooled has several"
            ),
        )


def _get_common_value[T](values: Iterable[T], default: T) -> T:
    first, *others = set(values)
    return default if others else first


class Shard(NamedTuple):
    """A model with a subset of the episodes: one term of a loss that is a sum."""

    model: Model
    episodes: Episodes
    columns: Ints
    """For each of its features, the index among the features of the sum."""
    global_indices: Ints
    """Its episodes' indices among all episodes."""
    local_indices: Ints
    """The same episodes' indices in `episodes`."""
    name: str = ""
    """Its name in error messages."""


class Partition(NamedTuple):
    """Shards whose losses add up to the loss of the whole model."""

    shards: list[Shard]
    initial_theta: Floats | None = None
    """The starting point of the whole model, where it differs from what the shards imply."""


class Capability(ABC):  # noqa: B024
    """An optional feature of a model. A family takes one on by inheriting from it."""

    missing_message: ClassVar[str] = "does not support this."
    """Completes "A Tabular model ..." in the error for a model that lacks the capability."""

    @classmethod
    def combine(cls, members: Members[Self]) -> Capability | None:
        """Return the capability of a pool, given its members'; None if the pool lacks it."""
        return None


class Model(ABC):
    """Dynamics, and d features whose coefficients theta are to be estimated."""

    names: tuple[str, ...]
    """The names of the features."""

    @abstractmethod
    def build_loss(self, episodes: Episodes, method: Method) -> Loss:
        """Check the episodes against the model, and reduce them to a loss.

        Parameters
        ----------
        episodes : Demonstrations
        method : "mle" or "minmax"

        Returns
        -------
        Loss
            The total over the episodes, in nats.

        Raises
        ------
        InputError
            If an episode is impossible under the model.
        """

    @abstractmethod
    def solve(self, theta: Any) -> Any:
        """Return the soft-optimal behavior for `theta`, (d,), in the family's own form."""

    @abstractmethod
    def format_description(self) -> str:
        """Return one line on what the model holds fixed, for the summary and checkpoints."""

    @property
    def tags(self) -> ModelTags:
        """Static facts about the model."""
        return ModelTags()

    def prepare_episodes(self, episodes: Episodes) -> Episodes:
        """Return the user's episodes in the form that `build_loss` takes, in the same order."""
        return episodes

    def with_data_defaults(self, episodes: Episodes, estimate_theta: ThetaEstimator) -> Self:
        """Return the model that `fit` estimates: this one, with the settings that need the data.

        Examples are the levels of a covariate, and coefficients from a simpler model's fit.
        """
        return self

    def with_observed_start(self, episodes: Episodes) -> Self:
        """Return this model with the episodes' first states as its start, if it has none."""
        return self

    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        """Return this model with the start of `fitted`, which was fitted to `episodes`.

        Override it if `episodes` may be impossible under this model.
        """
        return self.with_observed_start(episodes)

    def adopt_basis(self, names: Iterable[object]) -> Self:
        """Return this model with any formula evaluated on the basis that fitted `names` carry."""
        return self

    def with_step_constant(self) -> Self | None:
        """Return this model with a last feature that is 1 at every step.

        None means that actions cannot affect the length of an episode, so it would have no effect.
        """
        return None

    def partition_loss(self, episodes: Episodes, worker_count: int) -> Partition | None:
        """Split the loss into up to `worker_count` shards of similar cost; None if indivisible."""
        return None

    def list_shards(self, episodes: Episodes) -> list[Shard]:
        """Return each pooled model with its own episodes; for a single model, one shard."""
        indices = np.arange(len(episodes))
        return [Shard(self, episodes, np.arange(len(self.names)), indices, indices)]

    def get_capability[C: Capability](self, kind: type[C]) -> C | None:
        """Return the object that implements `kind` for this model, or None."""
        return self if isinstance(self, kind) else None

    def require_capability[C: Capability](self, kind: type[C]) -> C:
        """Return the object that implements `kind`, or raise `InputError` with the remedy."""
        if (capability := self.get_capability(kind)) is None:
            raise InputError(f"A {type(self).__name__} model {kind.missing_message}")
        return capability


class ModelPool(Model):
    """Models that share theta, as far as capabilities need to know them."""

    models: list[Model]
    labels: Labels
    columns: list[Ints]
    """For each model, the indices of its features among `names`."""

    @abstractmethod
    def split_episodes(self, episodes: Episodes) -> dict[int, Shard]:
        """Return the shard of each model that has any decisions, by the model's index."""

    @abstractmethod
    def with_models(self, models: list[Model]) -> Self:
        """Return a pool of other models under the same labels."""

    def format_member(self, index: int) -> str:
        """Return the name of one model in messages."""
        return f"model {self.labels[index]!r}"

    def map_models[T](self, function: Callable[[int, Model], T]) -> list[T]:
        """Return `function(index, model)` for each model, naming the model in any error."""
        results = []
        for index, model in enumerate(self.models):
            with prefix_errors(self.format_member(index)):
                results.append(function(index, model))
        return results

    def list_shards(self, episodes: Episodes) -> list[Shard]:
        return list(self.split_episodes(episodes).values())

    def get_capability[C: Capability](self, kind: type[C]) -> C | None:
        capabilities = {
            index: capability
            for index, model in enumerate(self.models)
            if (capability := model.get_capability(kind)) is not None
        }
        combined = kind.combine(Members(self, capabilities)) if capabilities else None
        return combined if isinstance(combined, kind) else None


class Members[C: Capability]:
    """The models of a pool that have one capability."""

    def __init__(self, pool: ModelPool, capabilities: Mapping[int, C]) -> None:
        self.pool = pool
        self.capabilities: Final = capabilities
        """By the model's index in the pool; never empty."""

    @property
    def is_complete(self) -> bool:
        """Whether every model of the pool has the capability."""
        return len(self.capabilities) == len(self.pool.models)

    def map[T](self, function: Callable[[C, Ints], T]) -> dict[int, T]:
        """Return `function(capability, columns)` for each member, by index."""
        results = {}
        for index, capability in self.capabilities.items():
            with prefix_errors(self.pool.format_member(index)):
                results[index] = function(capability, self.pool.columns[index])
        return results

    def map_shards[T](self, episodes: Episodes, function: Callable[[C, Shard], T]) -> dict[int, T]:
        """Return `function(capability, shard)` for each member that has decisions, by index."""
        results = {}
        for index, shard in self.pool.split_episodes(episodes).items():
            if index in self.capabilities:
                with prefix_errors(shard.name):
                    results[index] = function(self.capabilities[index], shard)
        return results

    def replace_models(self, models: dict[int, Model]) -> ModelPool:
        """Return the pool with the models at some indices replaced."""
        return self.pool.with_models(
            [models.get(index, model) for index, model in enumerate(self.pool.models)]
        )
