"""The data of a tabular model with traits: a template for all people, and who those people are."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
lazy import pandas as pd

from fastirl.data.covariates import Covariates, find_covariate_groups
from fastirl.data.episodes import Episodes
from fastirl.models.tabular.fitting.episodes import encode_labels, get_from_start_mask
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.traits.features import TraitFeatures
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError

_COARSE_GROUP_COUNT, _MIN_REDUCTION_FACTOR = 16, 4


@dataclass(frozen=True, eq=False)
class Population:
    """The distribution of people over G distinct values of the traits, and over first states."""

    traits: Covariates
    """(G,) arrays: the values that identify each group in tables."""
    shares: Floats
    """(G,)."""
    first_states: sparse.csr_array | None
    """(G, S): the observed distribution within each group, if there is one."""
    edited_traits: Covariates = frozendict()
    """(G,) arrays: the values that a counterfactual has replaced."""

    @classmethod
    def from_traits(cls, traits: Covariates, weights: Floats) -> Self:
        """Return the distribution of (n,) `traits`, without first states."""
        groups, distinct = group_traits(traits)
        return cls(distinct, np.bincount(groups, weights) / weights.sum(), None)

    @classmethod
    def from_episodes(cls, spec: TraitSpec, episodes: Episodes) -> Self | None:
        """Return the people who are observed from the start; None if there are none."""
        check_individual_episodes(episodes)
        dynamics = spec.template.dynamics
        traits = episodes.require_covariates(spec.features.trait_names)
        if spec.template.start is not None:
            is_used = episodes.weights > 0
            return cls.from_traits(select_rows(traits, is_used), episodes.weights[is_used])
        if not (is_used := get_from_start_mask(episodes, dynamics)).any():
            return None
        groups, distinct = group_traits(select_rows(traits, is_used))
        sequences = episodes.state_sequences
        states = encode_labels(episodes, sequences, dynamics.space.states, "state")
        states = states[sequences.offsets[:-1][is_used]]
        totals = np.bincount(groups, weights := episodes.weights[is_used])
        shape = len(totals), len(dynamics.space.states)
        first_states = sparse.csr_array((weights / totals[groups], (groups, states)), shape)
        return cls(distinct, totals / totals.sum(), first_states)

    def get_starts(self, start: Floats | None) -> sparse.csr_array:
        """Return each group's distribution of first states, (G, S): `start`, or the observed."""
        if start is not None:
            return sparse.csr_array(start[None])[np.zeros(len(self.shares), int)]
        if self.first_states is None:
            raise make_no_population_error()
        return self.first_states


@dataclass(frozen=True, eq=False)
class TraitSpec:
    """A tabular model for each value of the traits. They differ only in some features."""

    template: TabularSpec
    """The shared dynamics and features, with 0 for each feature that depends on traits."""
    features: TraitFeatures
    population: Population | None = None
    """The people for whom the model is solved."""
    sample: Episodes | None = None
    """The episodes from which the model was built: its people, unless it is fitted to others."""
    trait_edits: tuple[object, ...] = ()
    """The changes that gave `edited_traits`, which apply to any later population too."""
    has_edited_features: bool = False
    discount_theta: Floats | None = None
    """If present, the last feature is the expected next value at these coefficients."""

    def with_people_of(self, episodes: Episodes | None) -> Self:
        """Return the spec with the people of `episodes`, unless it has its own."""
        has_start = self.template.start is not None
        if episodes is None or (
            self.population and (has_start or self.population.first_states is not None)
        ):
            return self
        return replace(self, population=Population.from_episodes(self, episodes))


def make_no_population_error() -> InputError:
    return InputError(
        "This needs people's traits and first states. Use the `solution` of a fit, or "
        "`model.changed(start=demonstrations)`, or give the model a `start` and "
        "traits={name: values}."
    )


def check_individual_episodes(episodes: Episodes) -> None:
    """Raise unless the episodes are a sample in memory."""
    if episodes.is_out_of_core or episodes.is_population:
        raise InputError(
            "A model with traits needs individual episodes in memory. Read them with "
            "Demonstrations.from_table."
        )


def group_traits(traits: Covariates) -> tuple[Ints, Covariates]:
    """Return each row's group, and each group's values, in order of first appearance.

    Consecutive episodes then share a batch, so that scoring some of them solves few batches.
    """
    columns = list(traits.values())
    sorted_groups, rows = find_covariate_groups(columns, len(columns[0]))
    groups, order = pd.factorize(sorted_groups)
    return groups, select_rows(traits, rows[order])


def coarsen_traits(traits: Covariates) -> Covariates | None:
    """Return numeric traits near the means of quantile bins; None unless that saves most solves."""
    bin_count, coarse = max(round(_COARSE_GROUP_COUNT ** (1 / len(traits))), 2), dict(traits)
    for name, values in traits.items():
        if values.dtype != object and len(np.unique(values)) > bin_count:
            ordered = np.sort(values)
            bins = np.searchsorted(ordered, values) * bin_count // len(values)
            means = np.bincount(bins, values) / np.maximum(np.bincount(bins), 1)
            # An observed value is valid as a category too.
            coarse[name] = ordered[np.minimum(np.searchsorted(ordered, means), len(values) - 1)][
                bins
            ]
    coarse_count, count = (group_traits(columns)[0].max() + 1 for columns in (coarse, traits))
    return frozendict(coarse) if _MIN_REDUCTION_FACTOR * coarse_count <= count else None


def select_rows(traits: Covariates, rows: Ints | Bools | slice) -> Covariates:
    """Return some entries of each trait."""
    return frozendict({name: values[rows] for name, values in traits.items()})
