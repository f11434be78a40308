"""`Mixture`: people of several unobserved types."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self, cast, override

import numpy as np

from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.error_sources import FirstStage, NoiseProbing, Refinement
from fastirl.base.feature_basis import (
    FeatureName,
    FormulaFeatures,
    adopt_basis_of_theta,
    attach_basis,
)
from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import Method
from fastirl.base.model import (
    Capability,
    Members,
    Model,
    ModelPool,
    ModelTags,
    Shard,
    ThetaEstimator,
)
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import Discounting, Modification
from fastirl.base.transition_check import TransitionCheck
from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.episodes import Episodes
from fastirl.data.people import People
from fastirl.demonstrations import to_demonstrations
from fastirl.models.mixture import capabilities, validation
from fastirl.models.mixture.loss import MixtureLoss, compute_softmax
from fastirl.models.mixture.shares import ShareFormula
from fastirl.models.mixture.solution import MixtureSolution, Population
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label, ThetaLike

# The capabilities that the types provide together exactly as the models of a pool do.
_POOLED_CAPABILITIES = (
    AttributeScaling,
    Discounting,
    FirstStage,
    NoiseProbing,
    Refinement,
    TransitionCheck,
)


class Mixture(ModelPool, LatentTypes, Modification, Serializable):
    """People of several unobserved types, each with its own coefficients or its own model.

    A person is a declared cluster, else an episode, and has one type for all their decisions. The
    coefficients are named as in `time[0]`, `time[1]`, `cost` and `share[1]:constant`; the last is
    the log-odds of type 1 against type 0. `fit` orders the types of one model by increasing share.

    Parameters
    ----------
    model : Model, list of models, or dict from a type's name to its model
        Any family with a likelihood. The models of a list share the coefficients that they name
        alike, as in `Pooled`.
    types : int, optional
        The number of types of a single model.
    vary : str or list of str, optional
        The coefficients that differ between types, or categorical terms such as "C(mode)". By
        default, all those of a single model.
    shares : str, optional
        A formula for the log-odds of the types, over the covariates of the demonstrations and the
        columns of each person's first state. By default everyone has the same probabilities.

    Examples
    --------
    >>> import fastirl
    >>> model, people = fastirl.datasets.careers()
    >>> fit = fastirl.fit(Mixture(model, 2, vary=["white", "blue"]), people)
    >>> fit.type_shares.round(3).tolist()
    [0.196, 0.804]
    """

    def __init__(
        self,
        model: Model | Sequence[Model] | Mapping[Label, Model],
        types: int | None = None,
        *,
        vary: str | Sequence[str] | None = None,
        shares: str | None = None,
    ) -> None:
        self.is_exchangeable = isinstance(model, Model)
        self.labels, self.models = validation.validate_types(model, types)
        if not self.is_exchangeable:
            candidates = (member.get_capability(FormulaFeatures) for member in self.models)
            if formula_features := next(filter(None, candidates), None):
                self.models = formula_features.unify_bases(self.models)
        self.vary = validation.validate_varying_names(vary, self.models, self.is_exchangeable)
        if shares is not None and not isinstance(shares, str):
            raise InputError(
                f'shares is a {type(shares).__name__}. Give a formula, such as "age + C(region)". '
                "To hold the shares constant, pass `fixed` to `fit`."
            )
        self.shares = None if shares is None or shares.strip() == "1" else shares
        self._share_formula: ShareFormula | None = None
        self._population: Population | None = None
        self._index_coefficients()

    def __repr__(self) -> str:
        return (
            f"Mixture({format_count(len(self.names), 'coefficient')}, {self.format_description()})"
        )

    @property
    @override
    def pool(self) -> ModelPool:
        return self

    @property
    def demonstrations(self) -> Episodes | None:
        """The demonstrations that the first type's model was built from, if any."""
        return getattr(self.models[0], "demonstrations", None)

    @property
    @override
    def tags(self) -> ModelTags:
        members = [model.tags for model in self.models]
        tags = members[0] if len(set(members)) == 1 else ModelTags.combine(members)
        return tags._replace(certificate_unsupported_reason="its theory has no latent types")

    @override
    def format_description(self) -> str:
        descriptions = [model.format_description() for model in self.models]
        prefix = f"A mixture of {format_count(len(self.models), 'type')}"
        prefix += f" with shares in {self.shares}" if self.shares else ""
        if len(set(descriptions)) == 1:
            return f"{prefix}; {descriptions[0]}"
        return "; ".join([prefix, *map("{}: {}".format, self.labels, descriptions, strict=True)])

    @override
    def format_member(self, index: int) -> str:
        return f"type {self.labels[index]!r}"

    @override
    def solve(self, theta: ThetaLike) -> MixtureSolution:
        """Return each type's own solution, by its label, and the types' shares.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            The coefficients, in the order of `names` or by name.

        Returns
        -------
        mapping
            It can also `simulate` people. With a formula for the shares, first give the mixture
            its population: `with_observed_start(demonstrations)`.
        """
        mixture = adopt_basis_of_theta(self, theta)
        if mixture.shares and mixture._population is None:
            raise InputError(
                f"The shares depend on {self.shares}, so the mixture needs a population. Solve "
                "`mixture.with_observed_start(demonstrations)`."
            )
        theta = validate_theta(theta, mixture.names)
        type_thetas, logits = mixture.split_theta(theta)
        return MixtureSolution(
            theta, self.labels, mixture.models, type_thetas, logits, mixture._population
        )

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> MixtureLoss:
        episodes = to_demonstrations(episodes)
        validation.check_demonstrations(self.models, episodes, method)
        losses = [model.build_loss(episodes, method) for model in self.models]
        people = People.from_episodes(episodes)
        design = self._build_share_design(people)
        return MixtureLoss(
            self.models, losses, self.columns, self.share_columns, people, design, len(self.names)
        )

    @override
    def with_data_defaults(self, episodes: Episodes, estimate_theta: ThetaEstimator) -> Self:
        distinct = {id(model): model for model in self.models}
        bound = {
            key: model.with_data_defaults(episodes, estimate_theta)
            for key, model in distinct.items()
        }
        mixture = copy.copy(self)
        mixture.models = [bound[id(model)] for model in self.models]
        if self.is_exchangeable and self.vary == self.models[0].names:
            mixture.vary = mixture.models[0].names
        mixture._index_coefficients()
        return mixture._bind_shares(episodes)

    @override
    def compute_type_probabilities(self, episodes: Episodes, theta: Floats) -> TypeProbabilities:
        evaluation = self.build_loss(episodes, "mle").center_features().evaluate(theta)
        if evaluation.value == np.inf:
            raise InputError(
                "A type's value is infinite in states that these demonstrations visit. Fit "
                "demonstrations that cover them, or give a horizon or a discount below 1."
            )
        return evaluation.probabilities

    @override
    def compute_shares(self, people: People, theta: Floats) -> Floats:
        priors = compute_softmax(self.split_theta(theta)[1] @ self._build_share_design(people).T)[0]
        return priors @ people.weights / people.weights.sum()

    @override
    def with_type_count(self, type_count: int) -> Self:
        mixture = copy.copy(self)
        mixture.labels, mixture.models = validation.validate_types(self.models[0], type_count)
        mixture._index_coefficients()
        return mixture

    @override
    def split_episodes(self, episodes: Episodes) -> dict[int, Shard]:
        indices = np.arange(len(episodes))
        return {
            index: Shard(model, episodes, self.columns[index], indices, indices)
            for index, model in enumerate(self.models)
        }

    @override
    def with_models(self, models: list[Model]) -> Self:
        if all(new is old for new, old in zip(models, self.models, strict=True)):
            return self
        mixture = copy.copy(self)
        mixture.models = models
        known = {name for model in self.models for name in model.names}
        mixture._index_coefficients({name for model in models for name in model.names} - known)
        return mixture

    @override
    def changed(self, **changes: object) -> Self:
        """Return the mixture with the same changes in every type, as for `Fit.counterfactual`.

        Parameters
        ----------
        **changes
            The arguments of each type's `changed`.

        Returns
        -------
        Mixture
        """
        members = {
            index: model.require_capability(Modification) for index, model in enumerate(self.models)
        }
        modification = cast(Modification, Modification.combine(Members(self, members)))
        mixture, start = (
            copy.copy(cast(Self, modification.changed(**changes))),
            changes.get("start"),
        )
        if self.shares and isinstance(start, Episodes):
            mixture._population = None
            mixture = mixture.with_observed_start(start)
        if mixture._population and start is not None:
            is_given = isinstance(start, Episodes)
            mixture._population = replace(mixture._population, replaces_start=is_given)
        return mixture

    def with_discount(self, discount: float) -> Model:
        """Return the mixture with every type at another discount.

        Parameters
        ----------
        discount : float
            The discount factor per step, from 0 to 1.

        Returns
        -------
        Mixture
        """
        return self.require_capability(Discounting).with_discount(discount)

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        keys = {str(name): name for name in names}

        def adopt_type_basis(index: int, model: Model) -> Model:
            suffix = f"[{self.labels[index]}]"
            own = (keys.get(self.names[column]) for column in self.columns[index])
            return model.adopt_basis(
                _rename(name, name.removesuffix(suffix) if name not in model.names else name)
                for name in own
                if isinstance(name, FeatureName)
            )

        if not any(isinstance(name, FeatureName) for name in keys.values()):
            return self
        return self.with_models(self.map_models(adopt_type_basis))

    @override
    def prepare_episodes(self, episodes: Episodes) -> Episodes:
        validation.check_demonstrations(self.models, episodes, "mle")
        validation.check_person_weights(episodes)
        episodes = self.models[0].prepare_episodes(episodes)
        return self._share_formula.attach_covariates(episodes) if self._share_formula else episodes

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        if self.shares is None:
            return self.with_models([model.with_observed_start(episodes) for model in self.models])
        if self._population is not None:
            return self
        mixture, people = copy.copy(self._bind_shares(episodes)), People.from_episodes(episodes)
        assert mixture._share_formula is not None
        design = mixture._build_share_design(people)
        mixture._population = Population(people, mixture._share_formula, design, self.models)
        return mixture

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        if not (
            isinstance(fitted, Mixture)
            and (list(fitted.labels), fitted.shares) == (list(self.labels), self.shares)
        ):
            raise InputError(
                "A Mixture can replace only another Mixture with the same types and `shares`."
            )
        if fitted._share_formula is None:
            pairs = zip(self.models, fitted.models, strict=True)
            return self.with_models([new.with_start_of(old, episodes) for new, old in pairs])
        mixture = self._with_share_formula(fitted._share_formula)
        if self.models[0] is not fitted.models[0] and not self.tags.has_transitions:
            # A static model has its own cases, and no start to inherit.
            mixture._population = None
            return mixture.with_observed_start(self.demonstrations or episodes)
        mixture._population = fitted.with_observed_start(episodes)._population
        return mixture

    @override
    def with_step_constant(self) -> Self | None:
        extended = [model.with_step_constant() for model in self.models]
        if all(model is None for model in extended):
            return None
        mixture = self.with_models(
            [new or old for new, old in zip(extended, self.models, strict=True)]
        )
        return mixture if len(mixture.names) == len(self.names) + 1 else None

    @override
    def get_capability[C: Capability](self, kind: type[C]) -> C | None:
        if kind in _POOLED_CAPABILITIES:
            return super().get_capability(kind)
        capability = self if isinstance(self, kind) else capabilities.combine_types(self, kind)
        return capability if isinstance(capability, kind) else None

    @override
    def definition(self) -> dict[str, object]:
        is_repeated = all(model is self.models[0] for model in self.models)
        return {
            "models": self.models[:1] if is_repeated else self.models,
            "labels": list(self.labels),
            "exchangeable": self.is_exchangeable,
            "vary": list(self.vary),
            "shares": self._share_formula and self._share_formula.to_definition(),
        }

    @classmethod
    @override
    def from_definition(cls, definition: Mapping[str, object]) -> Self:
        models, labels, vary = (definition[key] for key in ("models", "labels", "vary"))
        if not (isinstance(models, list) and isinstance(labels, list) and isinstance(vary, list)):
            raise InputError("The mixture's models, labels and vary must be lists.")
        models = models * len(labels) if len(models) == 1 else models
        mixture = cls(dict(zip(labels, models, strict=True)), vary=vary or None)
        mixture.is_exchangeable = bool(definition["exchangeable"])
        if not isinstance(shares := definition["shares"], dict):
            return mixture
        return mixture._with_share_formula(ShareFormula.from_definition(shares))

    def _bind_shares(self, episodes: Episodes) -> Self:
        """Return the mixture with the features of its shares, derived from `episodes` if needed."""
        if self.shares is None or self._share_formula is not None:
            return self
        validation.check_demonstrations(self.models, episodes, "mle")
        people = People.from_episodes(episodes)
        return self._with_share_formula(ShareFormula.from_people(self.shares, people))

    def _with_share_formula(self, formula: ShareFormula) -> Self:
        mixture = copy.copy(self)
        mixture.shares, mixture._share_formula = formula.text, formula
        mixture._index_coefficients()
        return mixture

    def _build_share_design(self, people: People) -> Floats:
        if self.shares is None:
            return np.ones((len(people), 1))
        if self._share_formula is None:
            raise InputError(
                f"The features of shares={self.shares!r} come from the demonstrations. Fit the "
                "mixture, or use `mixture.with_observed_start(demonstrations)`."
            )
        return self._share_formula.build_design(people)

    def _index_coefficients(self, appended: Iterable[str] = ()) -> None:
        """Set `names` and the columns. The features in `appended` follow the share coefficients."""
        type_names = [
            [
                _rename(name, f"{name}[{label}]") if name in self.vary else name
                for name in model.names
            ]
            for label, model in zip(self.labels, self.models, strict=True)
        ]
        features = self._share_formula.names if self._share_formula else ["constant"]
        share_names = [
            f"share[{label}]:{name}" for label in [*self.labels][1:] for name in features
        ]
        by_feature: dict[str, dict[str, None]] = {}
        for model, names in zip(self.models, type_names, strict=True):
            for feature, name in zip(model.names, names, strict=True):
                by_feature.setdefault(feature, {})[name] = None
        last = [name for feature in sorted(appended) for name in by_feature.pop(feature)]
        self.names = (
            *(name for names in by_feature.values() for name in names),
            *share_names,
            *last,
        )
        indices = {name: index for index, name in enumerate(self.names)}
        if len(indices) < len(self.names):
            repeated = next(name for index, name in enumerate(self.names) if indices[name] != index)
            raise InputError(f"Two coefficients would be named {repeated!r}. Rename that feature.")
        self.columns = [np.array([indices[name] for name in names]) for names in type_names]
        share_columns = np.array([indices[name] for name in share_names], np.int64)
        self.is_share_constant = np.array([name == "constant" for name in features])
        self.share_columns = share_columns.reshape(-1, len(features))


def _rename(name: str, text: str) -> str:
    """Return `text` with any formula basis of the feature `name`."""
    return attach_basis([text], name.basis)[0] if isinstance(name, FeatureName) else text
