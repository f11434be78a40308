"""The capabilities that a mixture derives from its types by a rule other than that of a pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.diagnostics import PlotBuilders, Plotting, SummaryNotes
from fastirl.base.error_sources import CountPerturbation
from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import Method
from fastirl.base.model import Capability, Model, ModelPool
from fastirl.base.plot_specs import MultiPanelPlot, PlotSpec
from fastirl.base.prediction import ChoiceCounting, ChoiceCounts, Outcomes, Prediction
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.models.mixture.loss import MIN_POSTERIOR, MixtureEvaluation
from fastirl.models.mixture.outcomes import MixtureOutcomes
from fastirl.models.mixture.solution import MixtureSolution
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True)
class _TypeCapabilities(Prediction, ChoiceCounting, Plotting, SummaryNotes, CountPerturbation):
    """Each method applies only if every type has the capability that declares it."""

    mixture: ModelPool

    @override
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        solution = self.mixture.solve(theta)
        assert isinstance(solution, MixtureSolution)
        return MixtureOutcomes(solution)

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        """Count each person as each type, in proportion to the posteriors."""
        first, *others = parts = [
            model.require_capability(ChoiceCounting).count_choices(weighted, type_theta)
            for model, weighted, type_theta in self._split_people(episodes, theta)
        ]
        if not all(
            np.array_equal(first.keys[name], other.keys.get(name, ()))
            for other in others
            for name in first.keys
        ):
            raise InputError("The types have different choice sets. Use `score` instead.")
        return first._replace(
            observed=np.sum([part.observed for part in parts], axis=0),
            expected=np.sum([part.expected for part in parts], axis=0),
        )

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        """Return each of the types' plots, with a panel for each type."""
        parts = [
            model.require_capability(Plotting).get_plot_builders(weighted, type_theta)
            for model, weighted, type_theta in self._split_people(episodes, theta)
        ]

        def build_panels(kind: str, **options: object) -> PlotSpec:
            panels, title = [], ""
            for index, builders in enumerate(parts):
                plot, name = builders[kind](**options), self.mixture.format_member(index)
                title = plot.title
                if isinstance(plot, MultiPanelPlot):
                    panels += [replace(one, title=f"{name}: {one.title}") for one in plot.panels]
                else:
                    panels.append(replace(plot, title=name))
            return MultiPanelPlot(title, panels)

        return {
            kind: wraps(build_plot)(partial(build_panels, kind))
            for kind, build_plot in parts[0].items()
            if all(kind in builders for builders in parts)
        }

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        notes = [
            note
            for model, columns in zip(self.mixture.models, self.mixture.columns, strict=True)
            for note in model.require_capability(SummaryNotes).format_notes(
                episodes, theta[columns]
            )
        ]
        return list(dict.fromkeys(notes))

    @override
    def make_count_perturbation(self, fitted: Model) -> Callable[[Floats], Model]:
        source = fitted.models[0] if isinstance(fitted, ModelPool) else fitted
        perturbations = [
            model.require_capability(CountPerturbation).make_count_perturbation(source)
            for model in self.mixture.models
        ]
        return lambda change: self.mixture.with_models([apply(change) for apply in perturbations])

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
        """The noise terms are those of a type: independent errors, and then any groups."""
        first_type = self.mixture.models[0].require_capability(CountPerturbation)
        counts = first_type.compute_count_scores(
            episodes, method, theta[self.mixture.columns[0]], groups, multiplicities, shares
        )[1]
        evaluation = self.mixture.build_loss(episodes, method).evaluate(theta)
        assert isinstance(evaluation, MixtureEvaluation)
        scores = evaluation.compute_scores(groups, with_information=False)[0]
        scores = (scores + shares[:, None] * evaluation.gradient) * np.sqrt(multiplicities)[:, None]
        terms = np.vstack([evaluation.first_stage_errors.independent, scores])
        return terms[: counts.shape[0]], counts

    def _split_people(
        self, episodes: Episodes, theta: Floats
    ) -> list[tuple[Model, Episodes, Floats]]:
        """Return each type's model, the episodes weighted by its posteriors, and its theta."""
        types = self.mixture.require_capability(LatentTypes)
        probabilities = types.compute_type_probabilities(episodes, theta)
        weights = map(
            probabilities.people.expand_to_episodes, probabilities.posteriors + MIN_POSTERIOR
        )
        weighted = map(episodes.with_weights, weights)
        return list(zip(self.mixture.models, weighted, types.split_theta(theta)[0], strict=True))


def combine_types(mixture: ModelPool, kind: type[Capability]) -> Capability | None:
    """Return the mixture's capability `kind`; None if a type lacks it or no rule combines it."""
    is_complete = issubclass(_TypeCapabilities, kind) and all(
        model.get_capability(kind) for model in mixture.models
    )
    return _TypeCapabilities(mixture) if is_complete else None
