"""A mixture at one theta: each type's own solution, and the simulation of people."""

import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import override

import numpy as np
import pandas as pd

from fastirl.base.agent import (
    Agent,
    Conditions,
    DeployableSolution,
    build_agent,
    select_indices,
    select_member,
)
from fastirl.base.model import Model
from fastirl.base.parameters import make_unique_name
from fastirl.base.prediction import Modification
from fastirl.data.covariates import Covariates, find_covariate_groups
from fastirl.data.episodes import Episodes
from fastirl.data.people import People
from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Demonstrations
from fastirl.models.mixture.loss import compute_softmax
from fastirl.models.mixture.shares import ShareFormula, list_first_columns, read_person_columns
from fastirl.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges, make_rng
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Seed


@dataclass(frozen=True, eq=False)
class Population:
    """The people over whom predictions are averaged, if the shares depend on covariates."""

    people: People
    share_formula: ShareFormula
    share_design: Floats
    """(G, p)."""
    models: list[Model]
    """The fitted model of each type, under which the people's episodes are possible."""
    replaces_start: bool = False
    """Whether the people were given as `start`, so that they replace the models' own."""

    def draw_covariates(self, simulated: People, rng: np.random.Generator) -> Covariates:
        """Return the share covariates that the `simulated` people lack.

        Each person copies those of a random person here who has the same first state.
        """
        inputs, state_names = self.share_formula.inputs, self.share_formula.state_names
        given = list_first_columns(simulated.episodes, state_names)
        if not (missing := [name for name in inputs if name not in given]):
            return {}
        fitted = list_first_columns(self.people.episodes, state_names)
        common, count = [name for name in given if name in fitted], len(self.people)
        observed = read_person_columns(self.people, common + missing, state_names)
        drawn = read_person_columns(simulated, common, state_names)
        columns = [np.concatenate([observed[name], drawn[name]]) for name in common]
        keys = find_covariate_groups(columns, count + len(simulated))[0]
        order = np.argsort(keys[:count], kind="stable")
        cumulative = np.append(0.0, self.people.weights[order].cumsum())
        low, high = (
            cumulative[np.searchsorted(keys[order], keys[count:], side)]
            for side in ("left", "right")
        )
        is_unmatched = low == high
        low[is_unmatched], high[is_unmatched] = 0.0, cumulative[-1]
        positions = np.searchsorted(cumulative, rng.uniform(low, high), "right") - 1
        donors = np.zeros(len(simulated.episodes), np.int64)
        donors[simulated.groups.segment_episodes] = order[np.minimum(positions, count - 1)][
            simulated.segment_people
        ]
        return {name: observed[name][donors] for name in missing}


class MixtureSolution(Mapping[Hashable, object], DeployableSolution):
    """Each type's solution, by its label, computed on first use.

    Attributes
    ----------
    shares : Series
        Each type's share of the population.
    """

    def __init__(
        self,
        theta: Floats,
        labels: Labels,
        models: list[Model],
        type_thetas: list[Floats],
        logits: Floats,
        population: Population | None,
    ) -> None:
        self.theta, self.type_thetas, self._labels = theta, type_thetas, labels
        self._logits, self.population, self._solutions = logits, population, {}
        self._given_models = self.models = models
        shares = compute_softmax(logits)[0][:, 0]
        self.type_episodes: list[Episodes] = []
        """If shares depend on covariates, the population as weighted by each type's priors."""
        if population is not None:
            people = population.people
            priors = compute_softmax(logits @ population.share_design.T)[0] + 1e-300
            shares = priors @ people.weights / people.weights.sum()
            # Each type starts from the first states of its own part of the population.
            weights = map(people.expand_to_episodes, priors / shares[:, None])
            self.type_episodes = [*map(people.episodes.with_weights, weights)]
            self.models = [*itertools.starmap(self._start_from, enumerate(self.type_episodes))]
        self.shares = pd.Series(shares, pd.Index(labels.array, name="type"), name="share")

    @property
    def has_conflicting_start(self) -> bool:
        """Whether the shares depend on the first state, but a model has a start of its own."""
        if self.population is None or self.population.replaces_start:
            return False
        formula = self.population.share_formula
        has_start = any(model.tags.has_start for model in self._given_models)
        return has_start and not formula.inputs.keys().isdisjoint(formula.state_names)

    @property
    def conflicting_covariates(self) -> list[str]:
        """The covariates of the shares that a model's own start has, but not the population's."""
        if self.population is None:
            return []
        names = self._given_models[0].tags.start_covariates
        return [name for name in names if name in self.population.share_formula.inputs]

    def __repr__(self) -> str:
        return f"<Solutions of {format_count(len(self), 'type')}>"

    def __len__(self) -> int:
        return len(self.models)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._labels)

    def __getitem__(self, label: object) -> object:
        if (index := int(self._labels.find_indices([label])[0])) < 0:
            raise KeyError(label)
        if index not in self._solutions:
            self._solutions[index] = self.models[index].solve(self.type_thetas[index])
        return self._solutions[index]

    def simulate(self, *arguments: object, seed: Seed, **options: object) -> Demonstrations:
        """Draw a type for each person, and then their episodes.

        Parameters
        ----------
        *arguments, **options
            As for the `simulate` of one type's solution, such as `episodes` and `steps`.
        seed : int, Generator or None
            The source of randomness.

        Returns
        -------
        Demonstrations
            With each person's type as the covariate `type`, and any covariates of the shares.
        """
        rng, population = make_rng(seed), self.population
        # With one seed, episode i has the same first state under every type.
        type_seed, samples = int(rng.integers(2**62)), []
        for index, model in enumerate(self.models):
            started = (
                model if population is None else self._start_from(index, population.people.episodes)
            )
            if not (simulate := getattr(started.solve(self.type_thetas[index]), "simulate", None)):
                raise InputError(
                    f"A {type(model).__name__} has no `simulate`. Simulate each of its solutions, "
                    "as in `solution[0]`."
                )
            samples.append(simulate(*arguments, seed=type_seed, **options))
        people, covariates = People.from_episodes(samples[0]), {}
        design = np.ones((len(people), 1))
        if population is not None:
            covariates = population.draw_covariates(people, rng)
            episodes = copy.replace(samples[0], covariates={**covariates, **samples[0].covariates})
            design = population.share_formula.build_design(People.from_episodes(episodes))
        types = np.zeros(len(people.episodes), np.int64)
        person_types = select_indices(compute_softmax(self._logits @ design.T)[0].T, rng)
        types[people.groups.segment_episodes] = person_types[people.segment_people]
        definition = _select_episodes([sample.definition() for sample in samples], types)
        name = make_unique_name("type", (*covariates, *samples[0].covariates))
        definition["covariates"] = {
            **samples[0].covariates,
            **covariates,
            name: self._labels.array[types],
        }
        return type(samples[0]).from_definition(definition)

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        index, conditions = select_member(conditions, "type", self._labels)
        return build_agent(self[self._labels[index]], conditions, type(self.models[index]).__name__)

    def _start_from(self, index: int, episodes: Episodes) -> Model:
        """Return a type's model, with the start of the population's reweighted `episodes`."""
        assert self.population is not None
        if self.population.replaces_start:
            return (
                self._given_models[index].require_capability(Modification).changed(start=episodes)
            )
        fitted = self.population.models[index]
        started, model = fitted.with_observed_start(episodes), self._given_models[index]
        return started if model is fitted else model.with_start_of(started, episodes)


def _select_episodes(
    definitions: Sequence[Mapping[str, object]], choices: Ints
) -> dict[str, object]:
    """Return the definition of the demonstrations whose episode i is that of `choices[i]`."""
    selected, count = dict(definitions[0]), len(choices)
    rows = choices * count + np.arange(count)
    for key, first in definitions[0].items():
        parts = [definition[key] for definition in definitions]
        if isinstance(first, np.ndarray) and first.shape == (count,):
            selected[key] = np.concatenate([*map(np.asarray, parts)])[rows]
        elif isinstance(first, RaggedArray):
            sequences = [part for part in parts if isinstance(part, RaggedArray)]
            selected[key] = _select_sequences(sequences, rows)
    return selected


def _select_sequences(parts: list[RaggedArray], rows: Ints) -> RaggedArray:
    """Return the sequences at `rows` of the concatenation of `parts`."""
    lengths = np.concatenate([part.lengths for part in parts])
    positions = concatenate_ranges(compute_offsets(lengths)[rows], lengths[rows])
    entries, labels = [part.entries for part in parts], None
    if part_labels := [part.labels for part in parts if part.labels]:
        labels = reduce(Labels.union, part_labels)
        pairs = zip(part_labels, entries, strict=True)
        entries = [labels.find_indices(own)[codes] for own, codes in pairs]
    return RaggedArray(np.concatenate(entries)[positions], compute_offsets(lengths[rows]), labels)
