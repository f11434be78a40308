"""Several models that share their coefficients."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, override

import numpy as np

from fastirl.base.agent import Agent, Conditions, DeployableSolution, build_agent, select_member
from fastirl.base.diagnostics import MAX_LISTED_MEMBERS
from fastirl.base.error_sources import FirstStage, MonteCarlo
from fastirl.base.feature_basis import FormulaFeatures, adopt_basis_of_theta, list_bases
from fastirl.base.loss import Method
from fastirl.base.model import Model, ModelPool, ModelTags, Partition, Shard, ThetaEstimator
from fastirl.base.parameters import make_unique_name, validate_theta
from fastirl.base.prediction import Discounting, Modification
from fastirl.data.episodes import Episodes
from fastirl.data.hashing import hash_episodes
from fastirl.demonstrations import PooledDemonstrations, to_demonstrations
from fastirl.losses.executors import Executor, get_serialized_size, partition_by_cost
from fastirl.losses.sum import SumLoss
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError, prefix_errors
from fastirl.utils.formatting import format_count, truncate_list
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable


class Pooled(ModelPool, Serializable):
    """Several models that share theta: maps, patients, tasks or types of agent.

    Features are matched by name. One that a model lacks is 0 there, so a name that only one model
    uses is that model's own coefficient. The models may be of different families.

    Formulas are evaluated on one basis: the levels of `C`, and the parameters of `scale`, `poly`
    and `bs`, come from the rows of all the models together. `models` holds the resulting models.

    Parameters
    ----------
    models : list, or dict from name to model
        They are fitted to a list of demonstrations in the same order, or a dict with these names.

    Notes
    -----
    Tables need models with the same columns, `profile_discount` needs a common discount, and the
    certificate is unsupported. `Continuous` models are refined together, until one exhausts its
    `budget`. These pools are rejected, because their standard errors would be wrong:

    - A model's transitions were estimated from the data set of another model. Estimate each from
      its own episodes, or pass them as known.
    - One `Sampled` model is listed twice. Merge its data sets, or draw again.
    - Population data are mixed with a sample, or frequency weights with sampling weights.
    - Some data sets have clusters, and another has frequencies above 1 but none. Give it clusters.

    Transitions from partly overlapping data sets, and two models built from the same draws, cannot
    be detected, and are treated as independent.

    Examples
    --------
    >>> import fastirl
    >>> near, far = (fastirl.Tabular([[0, 0]], {"km": [[km, 0]]}, horizon=1) for km in (1, 2))
    >>> sets = [fastirl.Demonstrations([[0], [0]], [[0], [1]], weights=[10, n]) for n in (20, 40)]
    >>> fastirl.fit(Pooled([near, far]), sets).theta.round(4).to_dict()
    {'km': -0.6931}
    """

    def __init__(self, models: Sequence[Model] | Mapping[Any, Model]) -> None:
        if not isinstance(models, Mapping | Sequence) or not len(models):
            raise InputError("models must be a list or a dict of one or more models.")
        is_named = isinstance(models, Mapping)
        self.labels = Labels.from_names(models if is_named else None, len(models), "models")
        self.models = list(models.values() if isinstance(models, Mapping) else models)
        for index, model in enumerate(self.models):
            if not isinstance(model, Model) or isinstance(model, ModelPool):
                raise InputError(
                    f"{self.format_member(index).capitalize()} is a {type(model).__name__}. List "
                    "single models, such as Tabular ones. For latent types, mix the pool."
                )
        self.models = _unify_bases(self.models)
        self.columns, self.names = _index_features(self.models)

    @classmethod
    def _from_indexed_models(
        cls, labels: Labels, models: list[Model], columns: list[Ints], names: tuple[str, ...]
    ) -> Self:
        """Return a pool of models that are already checked, on one basis, and indexed."""
        pool = cls.__new__(cls)
        pool.labels, pool.models, pool.columns, pool.names = labels, models, columns, names
        return pool

    def __repr__(self) -> str:
        return f"Pooled({format_count(len(self.names), 'feature')}, {self.format_description()})"

    @cached_property
    @override
    def tags(self) -> ModelTags:
        user_counts = np.bincount(np.concatenate(self.columns))
        partial_features = [
            f"{self.names[index]} ({user_counts[index]:,})"
            for index in np.flatnonzero(user_counts < len(self.models))
        ]
        tags = ModelTags.combine([model.tags for model in self.models])
        if not partial_features:
            return tags
        listed = ", ".join(truncate_list(partial_features, MAX_LISTED_MEMBERS))
        return tags._replace(
            feature_note=f"Only some of the {len(self.models):,} models have these features, which "
            f"are 0 in the others: {listed}."
        )

    @override
    def format_description(self) -> str:
        descriptions = [model.format_description() for model in self.models]
        prefix = f"{format_count(len(self.models), 'model')} pooled"
        if len(set(descriptions)) == 1:
            return f"{prefix}, each with {descriptions[0]}"
        listed = [f"{self.labels[index]}: {text}" for index, text in enumerate(descriptions[:3])]
        return f"{prefix}; {'; '.join(listed)}{'; ...' if len(self.models) > 3 else ''}"

    @override
    def solve(self, theta: Any) -> PooledSolution:
        """Return each model's own solution, by its index or name.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            The coefficients, in the order of `names` or by name.

        Returns
        -------
        mapping
            Each solution is computed on first use.
        """
        pool = adopt_basis_of_theta(self, theta)
        return PooledSolution(pool, validate_theta(theta, pool.names))

    def changed(self, **changes: Any) -> Model:
        """Return the pool with the same changes in every model, as for `Fit.counterfactual`.

        Parameters
        ----------
        **changes
            The arguments of each model's `changed`.

        Returns
        -------
        Pooled
        """
        return self.require_capability(Modification).changed(**changes)

    def with_discount(self, discount: float) -> Model:
        """Return the pool with every model at another discount.

        Parameters
        ----------
        discount : float
            The discount factor per step, from 0 to 1.

        Returns
        -------
        Pooled
        """
        return self.require_capability(Discounting).with_discount(discount)

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> SumLoss:
        episodes = to_demonstrations(episodes)
        shards = self.list_shards(episodes)
        _check_independence(shards)
        return SumLoss(Partition(shards), len(self.names), len(episodes), method, Executor())

    @override
    def partition_loss(self, episodes: Episodes, worker_count: int) -> Partition:
        """Distribute the models by their size in bytes, which approximates their cost."""
        shards = self.split_episodes(episodes)
        _check_independence(list(shards.values()))
        model_indices, columns, parts = list(shards), np.arange(len(self.names)), []
        costs = [get_serialized_size(shard.model) for shard in shards.values()]
        for positions in partition_by_cost(costs, worker_count):
            indices = [model_indices[position] for position in positions]
            pool = self._from_indexed_models(
                Labels([self.labels[index] for index in indices]),
                [self.models[index] for index in indices],
                [self.columns[index] for index in indices],
                self.names,
            )
            subset = PooledDemonstrations([shards[index].episodes for index in indices])
            global_indices = np.concatenate([shards[index].global_indices for index in indices])
            parts.append(Shard(pool, subset, columns, global_indices, np.arange(len(subset))))
        return Partition(parts)

    @override
    def split_episodes(self, episodes: Episodes) -> dict[int, Shard]:
        data = to_demonstrations(episodes)
        set_count = len(data.sets) if isinstance(data, PooledDemonstrations) else 1
        if not isinstance(data, PooledDemonstrations) or set_count != len(self.models):
            raise InputError(
                f"This Pooled has {format_count(len(self.models), 'model')}, and was given "
                f"{format_count(set_count, 'set')} of demonstrations. Give a list with one for "
                "each."
            )
        indices = np.arange(set_count)
        if data.labels is not None:
            indices = self.labels.require_indices(
                list(data.labels),
                lambda label: (
                    f"There are demonstrations for {label!r}, but no model has that name."
                ),
                "Use the same names for both.",
            )
        shards = {}
        for index, subset, start in zip(
            indices.tolist(), data.sets, data.set_offsets, strict=False
        ):
            if subset is not None:
                local, name = np.arange(len(subset)), self.format_member(index)
                model, columns = self.models[index], self.columns[index]
                shards[index] = Shard(model, subset, columns, start + local, local, name)
        return shards

    @override
    def with_models(self, models: list[Model]) -> Self:
        pairs = list(zip(models, self.models, strict=True))
        if all(new is old for new, old in pairs):
            return self
        if all(_are_same_features(new.names, old.names) for new, old in pairs):
            return self._from_indexed_models(self.labels, models, self.columns, self.names)
        return self._from_indexed_models(self.labels, models, *_index_features(models))

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        names = list(names)
        if {*map(id, list_bases(names))} <= {*map(id, list_bases(self.names))}:
            return self
        # Only a model whose episodes can end has the constant: the others must not acquire it.
        names = [name for name in names if name != "constant"]
        return self.with_models(self.map_models(lambda _, model: model.adopt_basis(names)))

    @override
    def prepare_episodes(self, episodes: Episodes) -> Episodes:
        shards = self.split_episodes(episodes)
        assert isinstance(episodes, PooledDemonstrations)
        sets = list(episodes.input_sets)
        for shard in shards.values():
            index = int(np.searchsorted(episodes.set_offsets, shard.global_indices[0]))
            with prefix_errors(shard.name):
                sets[index] = shard.model.prepare_episodes(sets[index])
        is_unchanged = all(map(operator.is_, sets, episodes.input_sets, strict=True))
        return episodes if is_unchanged else episodes.replace_sets(sets)

    @override
    def with_data_defaults(self, episodes: Episodes, estimate_theta: ThetaEstimator) -> Self:
        shards, models = self.split_episodes(episodes), list(self.models)
        for index, shard in shards.items():
            with prefix_errors(shard.name):
                models[index] = shard.model.with_data_defaults(shard.episodes, estimate_theta)
        if all(new is old for new, old in zip(models, self.models, strict=True)):
            return self
        return self.with_models(_unify_bases(models))

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        shards = self.split_episodes(episodes)
        return self.with_models(
            self.map_models(
                lambda index, model: (
                    model.with_observed_start(shards[index].episodes) if index in shards else model
                )
            )
        )

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        if not isinstance(fitted, ModelPool) or list(fitted.labels) != list(self.labels):
            raise InputError(
                "A Pooled can replace only another Pooled with the same number of models and the "
                "same names."
            )
        shards = fitted.split_episodes(episodes)
        return self.with_models(
            self.map_models(
                lambda index, model: (
                    model.with_start_of(fitted.models[index], shards[index].episodes)
                    if index in shards
                    else model
                )
            )
        )

    @override
    def with_step_constant(self) -> Self | None:
        extended = [model.with_step_constant() for model in self.models]
        if all(model is None for model in extended):
            return None
        return self._from_indexed_models(
            self.labels,
            [new or old for new, old in zip(extended, self.models, strict=True)],
            [
                columns if model is None else np.append(columns, len(self.names))
                for model, columns in zip(extended, self.columns, strict=True)
            ],
            (*self.names, make_unique_name("constant", self.names)),
        )

    @override
    def definition(self) -> dict[str, Any]:
        named = dict(zip(self.labels, self.models, strict=True))
        return {"models": self.models if self.labels.are_indices else named}


class PooledSolution(Mapping[Any, Any], DeployableSolution):
    """Each pooled model's solution at one theta, computed on first use."""

    def __init__(self, pool: ModelPool, theta: Floats) -> None:
        self.theta, self._pool, self._solutions = theta, pool, {}

    def __repr__(self) -> str:
        return f"<Solutions of {format_count(len(self), 'model')}>"

    def __len__(self) -> int:
        return len(self._pool.models)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._pool.labels)

    def __getitem__(self, label: object) -> Any:
        pool = self._pool
        if (index := int(pool.labels.find_indices([label])[0])) < 0:
            raise KeyError(label)
        if index not in self._solutions:
            self._solutions[index] = pool.models[index].solve(self.theta[pool.columns[index]])
        return self._solutions[index]

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        index, conditions = select_member(conditions, "model", self._pool.labels)
        model_name = type(self._pool.models[index]).__name__
        return build_agent(self[self._pool.labels[index]], conditions, model_name)


def _are_same_features(names: tuple[str, ...], others: tuple[str, ...]) -> bool:
    return names is others or (names == others and not list_bases(names))


def _unify_bases(models: list[Model]) -> list[Model]:
    """Return the models with their formulas evaluated on one basis."""
    candidates = (model.get_capability(FormulaFeatures) for model in models)
    formula_features = next(filter(None, candidates), None)
    return formula_features.unify_bases(models) if formula_features else models


def _index_features(models: list[Model]) -> tuple[list[Ints], tuple[str, ...]]:
    """Return the indices of each model's features among the distinct names, and those names."""
    indices: dict[str, int] = {}
    columns = [
        np.array([indices.setdefault(name, len(indices)) for name in model.names])
        for model in models
    ]
    return columns, tuple(indices)


def _check_independence(shards: list[Shard]) -> None:
    """Reject models that share random draws or a first-stage sample, as variances would not add."""
    users: dict[Hashable, str] = {}
    for shard in shards:
        if shard.model.get_capability(MonteCarlo):
            first_user = users.setdefault(id(shard.model), shard.name)
            if first_user != shard.name:
                raise InputError(
                    f"The same draws serve {first_user} and {shard.name}, so their errors would "
                    "not average out. Put both sets of episodes in one, or take new draws for each."
                )
    samples = [
        (shard, _hash_sample(sample))
        for shard in shards
        if (first_stage := shard.model.get_capability(FirstStage))
        for sample in first_stage.first_stage_episodes
    ]
    fitted_by = {_hash_sample(shard.episodes): shard.name for shard in shards} if samples else {}
    for shard, sample in samples:
        if sample == _hash_sample(shard.episodes):
            continue
        other_user = fitted_by.get(sample) or users.setdefault(sample, shard.name)
        if other_user != shard.name:
            raise InputError(
                f"The transitions of {shard.name} were estimated from episodes that {other_user} "
                "uses too, and the errors cannot allow for that. Estimate each model's transitions "
                "from its own episodes, or give them as known to a plain Tabular."
            )


def _hash_sample(episodes: Episodes) -> tuple[int, int]:
    return len(episodes), int(hash_episodes(episodes).sum())
