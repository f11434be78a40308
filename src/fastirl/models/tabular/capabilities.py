"""What tabular models with and without traits share: their dynamics, and what follows from them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, override

from scipy import sparse

from fastirl.base.error_sources import CountPerturbation, FirstStage, NoiseProbing
from fastirl.base.loss import Method
from fastirl.base.model import Capability, Model, ModelTags
from fastirl.base.prediction import (
    Discounting,
)
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.binding import check_start_transitions
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels
lazy from fastirl.models.tabular.first_stage import (
    iter_perturbed_specs,
    make_count_perturbation,
    reestimate_transitions,
)
lazy from fastirl.models.tabular.influence import FirstStageEvaluation
lazy from fastirl.models.tabular.noise_probes import is_noise_negligible
lazy from fastirl.models.tabular.rare_pairs import iter_alternative_specs
lazy from fastirl.models.tabular.results.modification import (
    append_step_constant,
    inherit_start,
    replace_discount,
)


class SpecModel(Model, Discounting):
    """A model whose dynamics are those of a `TabularSpec`."""

    spec: TabularSpec

    @property
    def states(self) -> Labels:
        """The labels of the S states."""
        return self.spec.space.states

    @property
    def actions(self) -> Labels:
        """The labels of the A actions."""
        return self.spec.space.actions

    @property
    def horizon(self) -> int | None:
        """The number of decisions, T; None if it is unlimited."""
        return self.spec.space.horizon

    @property
    def discount(self) -> float:
        """The discount factor, from 0 to 1."""
        return self.spec.dynamics.discount

    @property
    def temperature(self) -> float:
        """The scale of the choice noise, in units of reward."""
        return self.spec.temperature

    @property
    def start(self) -> Floats | None:
        """(S,): the distribution of the first state, or None."""
        return self.spec.start

    @property
    def estimated(self) -> bool:
        """Whether the transitions were estimated from demonstrations."""
        return self.spec.first_stage is not None

    @property
    def demonstrations(self) -> Demonstrations:
        """The episodes that `from_demonstrations` read. Other models lack this attribute."""
        if self.spec.demonstrations is None:
            raise AttributeError("Only Tabular.from_demonstrations sets `demonstrations`.")
        return self.spec.demonstrations

    @property
    def estimation_note(self) -> str:
        return "" if self.spec.first_stage is None else self.spec.first_stage.note

    @property
    @override
    def tags(self) -> ModelTags:
        has_transitions = self.spec.policy_depends_on_transitions
        return ModelTags(
            temperature=self.temperature,
            discount=self.discount,
            horizon=self.horizon,
            allows_censoring=True,
            has_start=self.start is not None,
            has_transitions=has_transitions,
            has_estimated_transitions=self.estimated and has_transitions,
            transition_note=self.estimation_note if has_transitions else "",
        )

    @override
    def format_description(self) -> str:
        states = format_count(len(self.states), "state")
        actions = format_count(len(self.actions), "action")
        horizon = "no horizon" if self.horizon is None else f"horizon {self.horizon}"
        return (
            f"{states}, {actions}, {horizon}, "
            f"discount {self.discount:.12g}, temperature {self.temperature:g}"
        )

    @override
    def get_capability[C: Capability](self, kind: type[C]) -> C | None:
        if self.spec.first_stage is not None:
            capability = _TabularFirstStage(self.spec, self.spec.first_stage, self._with_spec)
            if isinstance(capability, kind):
                return capability
        return super().get_capability(kind)

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        if not isinstance(fitted, SpecModel):
            return self
        return self._with_spec(inherit_start(self.spec, fitted.spec))

    @override
    def with_step_constant(self) -> Self | None:
        if not self.spec.dynamics.can_terminate:
            return None
        return self._with_spec(append_step_constant(self.spec))

    @override
    def with_discount(self, discount: float) -> Self:
        spec = replace_discount(self.spec, discount)
        if not self.spec.policy_depends_on_transitions:
            check_start_transitions(spec)
        return self._with_spec(spec)

    @abstractmethod
    def _with_spec(self, spec: TabularSpec) -> Self:
        """Return the model of `spec`."""


@dataclass(frozen=True, eq=False)
class _TabularFirstStage(FirstStage, CountPerturbation, NoiseProbing):
    """The capabilities of a model with estimated transitions."""

    spec: TabularSpec
    estimate: FirstStageEstimate
    build_model: Callable[[TabularSpec], Model]

    @property
    @override
    def first_stage_episodes(self) -> list[Episodes]:
        return [self.estimate.episodes]

    @override
    def reestimate_dynamics(self, episodes: Episodes) -> Model:
        return self.build_model(reestimate_transitions(self.spec, self.estimate, episodes))

    @property
    @override
    def is_noise_negligible(self) -> bool:
        return is_noise_negligible(self.spec, self.estimate)

    @override
    def iter_alternative_models(self, episodes: Episodes, theta: Floats) -> Iterator[Model]:
        specs = iter_alternative_specs(self.spec, self.estimate, episodes, theta)
        return map(self.build_model, specs)

    @override
    def iter_perturbed_models(self, probe_count: int, scale: float) -> Iterator[Model]:
        specs = iter_perturbed_specs(self.spec, self.estimate, probe_count, scale)
        return map(self.build_model, specs)

    @override
    def make_count_perturbation(self, fitted: Model) -> Callable[[Floats], Model]:
        fitted_estimate = fitted.spec.first_stage if isinstance(fitted, SpecModel) else None
        perturb_counts = make_count_perturbation(self.spec, self.estimate, fitted_estimate)
        return lambda change: self.build_model(perturb_counts(change))

    @override
    def compute_count_scores(
        self,
        episodes: Episodes,
        method: Method,
        theta: Floats,
        groups: Groups,
        multiplicities: Floats,
        shares: Floats,
    ) -> tuple[Floats, sparse.csr_array]:
        evaluation = self.build_model(self.spec).build_loss(episodes, method).evaluate(theta)
        assert isinstance(evaluation, FirstStageEvaluation)  # an estimate has a finite loss
        return evaluation.compute_count_scores(groups, multiplicities, shares)
