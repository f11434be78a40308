"""The model that the constructors of `Tabular` return when they are given `traits`."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self, override

import numpy as np

from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.coarsening import Coarsening
from fastirl.base.feature_basis import (
    FormulaFeatures,
    adopt_basis_of_theta,
    attach_basis,
    list_bases,
    merge_bases,
)
from fastirl.base.loss import Loss, Method
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import (
    DISCOUNT_NAME,
    ChoiceCounting,
    ChoiceCounts,
    Modification,
    Outcomes,
    Prediction,
)
from fastirl.data.episodes import Episodes
from fastirl.data.tables import validate_covariate_names
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.capabilities import SpecModel
from fastirl.models.tabular.options import (
    EstimationOptions,
    FeatureSource,
    LabelsLike,
    RuleOptions,
    TraitsLike,
    TransitionRule,
    TransitionTableOptions,
)
from fastirl.models.tabular.results.scaling import find_linear_features, scale_attribute
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.traits import construction
from fastirl.models.tabular.traits.construction import build_trait_spec
from fastirl.models.tabular.traits.loss import build_trait_loss
from fastirl.models.tabular.traits.solution import (
    PopulationBatches,
    TraitOutcomes,
    TraitSolution,
    count_trait_choices,
)
from fastirl.models.tabular.traits.spec import TraitSpec, check_individual_episodes, coarsen_traits
from fastirl.utils.arrays import Floats
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import TableLike, ThetaLike
lazy from fastirl.models.tabular.building.rules import build_from_rule
lazy from fastirl.models.tabular.building.transition_estimation import (
    estimate_spec,
    load_demonstrations,
)
lazy from fastirl.models.tabular.tables import build_from_tables


class TraitTabular(
    SpecModel,
    Serializable,
    Prediction,
    ChoiceCounting,
    Modification,
    Coarsening,
    AttributeScaling,
    FormulaFeatures,
):
    """A tabular model whose features depend on traits: covariates that are constant for a person.

    It is solved once for each distinct value of the traits, in the states that those people reach.
    Its tables have a column for each trait; shares and welfare are averages over its people.
    """

    def __init__(self, trait_spec: TraitSpec) -> None:
        self.trait_spec, self.spec = trait_spec, trait_spec.template
        self.names, self._people = self.spec.names, PopulationBatches(trait_spec)

    @classmethod
    def from_rule(
        cls,
        rule: TransitionRule,
        features: FeatureSource,
        actions: LabelsLike,
        traits: TraitsLike,
        options: RuleOptions,
    ) -> Self:
        """Implement `Tabular.from_rule`."""
        build = partial(build_from_rule, rule, actions=actions, options=options)
        return cls(build_trait_spec(build, features, traits, options.get("states"), options))

    @classmethod
    def from_tables(
        cls,
        transitions: TableLike,
        features: FeatureSource,
        traits: TraitsLike,
        options: TransitionTableOptions,
    ) -> Self:
        """Implement `Tabular.from_tables`."""
        build = partial(build_from_tables, transitions, options=options)
        return cls(build_trait_spec(build, features, traits, None, options))

    @classmethod
    def from_demonstrations(
        cls,
        demonstrations: Demonstrations | TableLike,
        features: FeatureSource,
        traits: TraitsLike,
        options: EstimationOptions,
    ) -> Self:
        """Implement `Tabular.from_demonstrations`."""
        if not isinstance(demonstrations, Demonstrations):
            covariates = validate_covariate_names(options.get("covariates"))
            options = options | {
                "covariates": [*covariates, *construction.list_trait_names(traits)]
            }
        episodes, increments = load_demonstrations(demonstrations, options, has_feature_table=False)
        build = partial(estimate_spec, episodes, increments, options=options)
        return cls(build_trait_spec(build, features, traits, episodes, options))

    @property
    def traits(self) -> tuple[str, ...]:
        """The names of the traits."""
        return self.trait_spec.features.trait_names

    @override
    def solve(self, theta: ThetaLike) -> TraitSolution:
        """Return the soft-optimal behavior.

        Parameters
        ----------
        theta : (d,) array, dict or Series

        Returns
        -------
        TraitSolution
            With `simulate`, and `select_traits` for one person's policy and values.
        """
        model = adopt_basis_of_theta(self, theta)
        return TraitSolution(model._people, validate_theta(theta, model.names))

    @override
    def changed(self, **changes: object) -> Self:
        """Return a modified copy of this model.

        Parameters
        ----------
        **changes
            Those of `Tabular.changed`, and `traits`: a dict from trait to a number or an
            expression. `start` may be demonstrations, whose people then replace the model's.

        Returns
        -------
        TraitTabular
        """
        return type(self)(construction.apply_trait_changes(self.trait_spec, changes))

    def __repr__(self) -> str:
        return f"Tabular({len(self.names)} features, {self.format_description()})"

    @override
    def format_description(self) -> str:
        return f"{super().format_description()}; traits: {', '.join(self.traits)}"

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> Loss:
        return build_trait_loss(self.trait_spec, episodes, method)

    @override
    def coarsen_episodes[E: Episodes](self, episodes: E) -> E | None:
        check_individual_episodes(episodes)
        coarse = coarsen_traits(episodes.require_covariates(self.traits))
        if coarse is None:
            return None
        return copy.replace(episodes, covariates=frozendict({**episodes.covariates, **coarse}))

    @override
    def with_discount_feature(self, theta: Floats) -> Self:
        spec, count = self.spec, len(self.names)
        template = replace(
            spec,
            features=spec.features.change_basis(np.eye(count, count + 1)),
            feature_offsets=np.pad(spec.feature_offsets, [(0, 0), (0, 1)]),
            names=(*self.names, DISCOUNT_NAME),
        )
        theta = np.append(theta, 0.0)
        return type(self)(replace(self.trait_spec, template=template, discount_theta=theta))

    @property
    @override
    def alternatives(self) -> Labels:
        return self.actions

    @override
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Self:
        features = self.trait_spec.features
        factors = np.ones((len(self.actions), len(features.indices)))
        factors[index, np.isin(features.indices, find_linear_features(self.names, attribute))] = (
            factor
        )
        factors *= 1.0 if features.factors is None else features.factors
        template = scale_attribute(self.spec, attribute, index, factor)
        features = replace(features, factors=factors)
        return type(self)(
            replace(self.trait_spec, template=template, features=features, has_edited_features=True)
        )

    @override
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        basis = merge_bases(list_bases(name for model in models for name in model.names))
        return [model.adopt_basis(attach_basis(model.names, basis)) for model in models]

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        return self._with_trait_spec(construction.rebase_trait_spec(self.trait_spec, names))

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        return self._with_trait_spec(self.trait_spec.with_people_of(episodes))

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        spec = super().with_start_of(fitted, episodes).trait_spec
        return self._with_trait_spec(spec.with_people_of(spec.sample).with_people_of(episodes))

    @override
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        return TraitOutcomes(self._people, theta)

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        return count_trait_choices(self.trait_spec, episodes, theta)

    @override
    def definition(self) -> dict[str, object]:
        return construction.export_trait_definition(self.trait_spec)

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, object]) -> Self:
        return cls(construction.restore_trait_spec(definition))

    @override
    def _with_spec(self, spec: TabularSpec) -> Self:
        return self._with_trait_spec(replace(self.trait_spec, template=spec))

    def _with_trait_spec(self, spec: TraitSpec) -> Self:
        return self if spec is self.trait_spec else type(self)(spec)
