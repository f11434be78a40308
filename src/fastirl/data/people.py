"""People: the sets of episodes that share a latent type. A person is a cluster, else an episode."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.grouping import group_by_cluster
from fastirl.data.groups import Groups
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True, eq=False)
class People:
    """The G people of n episodes, without those of weight 0.

    An episode's weight is the product of its person's weight and its number of repeats.
    """

    episodes: Episodes
    groups: Groups
    """One group for each person. The segment weights are the repeats."""
    weights: Floats
    """(G,): each person's frequency or sampling weight."""

    @classmethod
    def from_episodes(cls, episodes: Episodes) -> Self:
        """Raise `InputError` if a sampling weight differs between the episodes of one person."""
        groups = group_by_cluster(episodes).groups
        indices, first_segments = groups.segment_episodes, groups.offsets[:-1]
        person_weights = episode_weights = episodes.weights[indices]
        if episodes.clusters is not None and episodes.weight_type == "frequency":
            copies = episodes.cluster_copies
            person_weights = np.ones(len(indices)) if copies is None else copies[indices]
        weights = person_weights[first_segments]
        is_different = ~np.isclose(person_weights, weights.repeat(np.diff(groups.offsets)), 1e-9, 0)
        if is_different.any():
            raise InputError(
                f"The sampling weight of {episodes.format_episode(indices[is_different][0])} "
                "differs from that of the first episode in its cluster. A cluster is one person "
                "with one type, so give all its episodes the same weight."
            )
        repeats = episode_weights / person_weights
        return cls(episodes, groups._replace(segment_weights=repeats), weights)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def count(self) -> float:
        """The number of independent people. Sampling weights do not change it."""
        is_sampled = self.episodes.weight_type == "sampling"
        return float(len(self) if is_sampled else self.weights.sum())

    @cached_property
    def segment_people(self) -> Ints:
        """For each segment of `groups`, its person."""
        return np.arange(len(self)).repeat(np.diff(self.groups.offsets))

    @cached_property
    def first_episodes(self) -> Ints:
        """(G,): each person's earliest episode."""
        indices = self.groups.segment_episodes
        order = np.lexsort((self.episodes.first_step[indices], self.segment_people))
        return indices[order[self.groups.offsets[:-1]]]

    @property
    def labels(self) -> Array:
        """(G,): each person's cluster or, without clusters, the name or index of the episode."""
        episodes = self.episodes
        labels = episodes.names if episodes.clusters is None else episodes.labeled_clusters
        return self.first_episodes if labels is None else labels[self.first_episodes]

    def expand_to_episodes(self, values: Floats | float) -> Floats:
        """Return each episode's weight times its person's entry of `values`, (G,), as (n,)."""
        weights = np.zeros(len(self.episodes))
        weights[self.groups.segment_episodes] = (
            self.groups.segment_weights * (self.weights * values)[self.segment_people]
        )
        return weights
