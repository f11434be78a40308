"""The behavior of a population with traits at one theta, and its tables of predictions."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.agent import Agent, Conditions, DeployableSolution, check_conditions
from fastirl.base.prediction import ChoiceCounts, Jvp, KeyColumns, Outcomes
from fastirl.data.covariates import Covariates, validate_covariates
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.demonstrations import Demonstrations
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.binding import build_loss
from fastirl.models.tabular.results.prediction import (
    TabularOutcomes,
    count_choices,
    list_table_ranges,
)
from fastirl.models.tabular.simulation import build_sequences
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.traits.batches import Batch, build_batch, iter_batches, split_episodes
from fastirl.models.tabular.traits.spec import (
    Population,
    TraitSpec,
    make_no_population_error,
    select_rows,
)
from fastirl.utils.arrays import (
    Floats,
    Ints,
    compute_offsets,
    concatenate_ranges,
    make_rng,
    validate_integer,
)
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Label, Seed

_AVERAGED_TABLES = ("welfare", "shares", "long_run_shares")
_LARGE_TABLE_REMEDY = "Use `solution.select_traits(...)` for one person at a time."


class PopulationBatches:
    """The batches of a model's population, built on first use and shared by all its solutions."""

    def __init__(self, spec: TraitSpec) -> None:
        self.spec = spec

    @cached_property
    def population(self) -> Population:
        if (population := self.spec.with_people_of(self.spec.sample).population) is None:
            raise make_no_population_error()
        return population

    @cached_property
    def batches(self) -> list[tuple[Batch, float]]:
        """Each batch with its start, and its share of the population."""
        population, batches = self.population, []
        starts = population.get_starts(self.spec.template.start)
        for batch in iter_batches(
            self.spec, {**population.traits, **population.edited_traits}, starts
        ):
            share = population.shares[batch.group_slice].sum()
            batches.append((batch.with_start(starts, population.shares).with_index_labels(), share))
        return batches


class TraitSolution(DeployableSolution):
    """The soft-optimal behavior at `theta`, for every value of the traits."""

    def __init__(self, people: PopulationBatches, theta: Floats) -> None:
        self.theta, self._people, self._spec = theta, people, people.spec

    def select_traits(self, **traits: Label) -> Solution:
        """Return the values and the policy of a person with these traits.

        Parameters
        ----------
        **traits
            A value for each trait.

        Returns
        -------
        Solution
            Over all the model's states; if the model was loaded, over those saved for the traits.
        """
        features, template = self._spec.features, self._spec.template
        check_conditions(traits, features.trait_names)
        values = validate_covariates(
            {name: [x] for name, x in traits.items()}, 1, lambda _: "the given traits"
        )
        states = np.arange(len(template.space.states))
        (key,) = features.list_keys(values)
        if features.source is None and key in features.blocks:
            states = features.blocks[key].states
        spec = build_batch(self._spec, values, [states], 0).build_spec()
        if len(states) == len(template.space.states):
            spec = replace(spec, dynamics=template.dynamics)
        start = None if template.start is None else template.start[states]
        return Solution(replace(spec, start=start, first_stage=template.first_stage), self.theta)

    @property
    def objective(self) -> float:
        """The population's mean soft value of the start, in units of reward."""
        return float(TraitOutcomes(self._people, self.theta).compute_values("welfare")[0])

    def simulate(self, episodes: int, *, seed: Seed, steps: int | None = None) -> Demonstrations:
        """Draw people, with their traits and first states, and then their episodes.

        Parameters
        ----------
        episodes, seed, steps
            As for the solution of a `Tabular` model without traits.

        Returns
        -------
        Demonstrations
            With the traits as covariates.
        """
        rng, batches, space = make_rng(seed), self._people.batches, self._spec.template.space
        count = validate_integer(episodes, "episodes", minimum=1)
        shares = np.array([share for _, share in batches])
        counts = rng.multinomial(count, shares / shares.sum())
        # Drawn first, so that one seed gives the same people at any theta.
        order, seeds = rng.permutation(count), rng.integers(2**63, size=len(batches)).tolist()
        groups, states, actions = [], [], []
        for (batch, _), batch_count, batch_seed in zip(
            batches, counts.tolist(), seeds, strict=True
        ):
            if batch_count:
                sample = Solution(batch.build_spec(), self.theta).simulate(
                    batch_count, seed=batch_seed, steps=steps
                )
                copies, choices = sample.state_sequences, sample.action_sequences
                groups.append(batch.groups[copies.entries[copies.offsets[:-1]]])
                states.append((batch.states[copies.entries], copies.lengths))
                actions.append((choices.entries, choices.lengths))
        population = self._people.population
        traits = {**population.traits, **population.edited_traits}
        return Demonstrations(
            _join_sequences(states, order, space.states),
            _join_sequences(actions, order, space.actions),
            covariates=select_rows(traits, np.concatenate(groups)[order]),
        )

    @override
    def build_agent(self, conditions: Conditions) -> Agent:
        return self.select_traits(**conditions).build_agent({})


def _join_sequences(parts: list[tuple[Ints, Ints]], order: Ints, labels: Labels) -> RaggedArray:
    """Concatenate pairs of entries and lengths, and put the sequences in `order`."""
    entries, lengths = map(np.concatenate, zip(*parts, strict=True))
    positions = concatenate_ranges(compute_offsets(lengths)[order], lengths[order])
    return build_sequences(entries[positions], lengths[order], labels)


class TraitOutcomes(Outcomes):
    """The tables of a tabular model: by trait value, or averaged over the population."""

    def __init__(self, people: PopulationBatches, theta: Floats) -> None:
        self._people, self._theta, template = people, theta, people.spec.template
        self.ranges = list_table_ranges(template.dynamics)
        self._totals: dict[str, Floats] = {}

    @override
    def get_keys(self, name: str) -> KeyColumns:
        space = self._people.spec.template.space
        if name in _AVERAGED_TABLES:
            return {} if name == "welfare" else {"action": space.actions.array}
        parts = [(batch, outcomes.get_keys(name)) for batch, _, outcomes in self._iter_outcomes()]
        return _label_rows(parts, self._people.population.traits, space)

    @override
    def compute_values(self, name: str) -> Floats:
        if name in _AVERAGED_TABLES:
            total = self._compute_total(name)
            return total / (total.sum() or 1.0) if name == "shares" else total
        sizes = (math.prod(batch.dynamics.space.shape) for batch, _ in self._people.batches)
        check_memory(
            100 * sum(sizes) * (name != "rewards"), f"The table of {name}", _LARGE_TABLE_REMEDY
        )
        return np.concatenate(
            [
                outcomes.compute_values(name) * (share if name == "occupancy" else 1.0)
                for _, share, outcomes in self._iter_outcomes()
            ]
        )

    @override
    def compute_subgroup_values(
        self, name: str, episodes: Episodes, population: Episodes
    ) -> Floats:
        """A row for one value of the traits is weighted by the subgroup's prevalence there."""
        values, traits = self.compute_values(name), self._people.population.traits
        if name in (*_AVERAGED_TABLES, "occupancy"):
            return values
        subgroup, everyone = (
            Population.from_episodes(self._people.spec, data) for data in (episodes, population)
        )
        if (
            subgroup is None
            or everyone is None
            or not all(
                np.array_equal(people.traits[key], traits[key])
                for people in (subgroup, everyone)
                for key in traits
            )
        ):
            return values  # the model has other people
        groups = [
            batch.groups[np.asarray(outcomes.get_keys(name)["state"])]
            for batch, _, outcomes in self._iter_outcomes()
        ]
        return values * (subgroup.shares / everyone.shares)[np.concatenate(groups)]

    @override
    def get_jvp(self, name: str) -> Jvp:
        def compute_table_jvp(directions: Floats) -> Iterator[Floats]:
            for direction in directions.T:  # one at a time, since each table may be large
                yield np.concatenate(
                    [
                        next(outcomes.compute_jvp(name, direction[:, None]))
                        * (share if name == "occupancy" else 1.0)
                        for _, share, outcomes in self._iter_outcomes()
                    ]
                )

        def compute_average_jvp(directions: Floats) -> Iterator[Floats]:
            if not directions.size:
                return
            total = self._compute_total(name)
            jvps = np.zeros((directions.shape[1], len(total)))
            for _, share, outcomes in self._iter_outcomes():
                if name == "shares":
                    jvps += share * outcomes.compute_action_occupancy_jvp(directions)
                else:
                    jvps += share * np.array([*outcomes.compute_jvp(name, directions)])
            if name == "shares":
                size = total.sum() or 1.0
                jvps = (jvps - np.outer(jvps.sum(axis=1) / size, total)) / size
            yield from jvps

        return compute_average_jvp if name in _AVERAGED_TABLES else compute_table_jvp

    def _compute_total(self, name: str) -> Floats:
        """Return a table's mean over the population; for "shares", that of the action counts."""
        if name not in self._totals:
            parts = [
                share
                * (outcomes.action_occupancy if name == "shares" else outcomes.compute_values(name))
                for _, share, outcomes in self._iter_outcomes()
            ]
            self._totals[name] = np.sum(parts, axis=0)
        return self._totals[name]

    def _iter_outcomes(self) -> Iterator[tuple[Batch, float, TabularOutcomes]]:
        for batch, share in self._people.batches:
            spec = batch.build_spec()
            yield batch, share, TabularOutcomes(spec, Solution(spec, self._theta))


def count_trait_choices(spec: TraitSpec, episodes: Episodes, theta: Floats) -> ChoiceCounts:
    """Return the observed and expected counts, by traits, step, state and action."""
    indexed = build_loss(spec.template, episodes, "mle").episodes
    traits, batches = split_episodes(spec, episodes, indexed)
    parts = []
    for batch, subset, _ in batches:
        states = subset.state_sequences
        subset = copy.replace(subset, state_sequences=RaggedArray(states.entries, states.offsets))
        parts.append((batch, count_choices(batch.with_index_labels().build_spec(), subset, theta)))
    return ChoiceCounts(
        _label_rows([(batch, part.keys) for batch, part in parts], traits, spec.template.space),
        np.concatenate([part.observed for _, part in parts]),
        np.concatenate([part.expected for _, part in parts]),
    )


def _label_rows(
    parts: list[tuple[Batch, KeyColumns]], traits: Covariates, space: MdpSpace
) -> KeyColumns:
    """Concatenate the batches' keys, whose states are indices, and put the traits first."""
    keys = {name: np.concatenate([part[name] for _, part in parts]) for name in parts[0][1]}
    groups = np.concatenate([batch.groups[np.asarray(part["state"])] for batch, part in parts])
    states = np.concatenate([batch.states[np.asarray(part["state"])] for batch, part in parts])
    return {**select_rows(traits, groups), **keys, "state": space.states.array[states]}
