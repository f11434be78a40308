"""Sampling units of episodes in memory or on disk. No unit spans two partitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastirl.base.loss import Evaluation
from fastirl.data.episodes import Episodes
from fastirl.data.grouping import (
    SamplingUnits,
    compute_block_length,
    compute_degrees_of_freedom,
    group_by_block,
    group_by_cluster,
    group_by_cluster_or_block,
    has_enough_units,
)
from fastirl.utils.arrays import Floats
lazy from fastirl.data.partitions import PartitionedEpisodes

type GroupingFunction = Callable[[Episodes], SamplingUnits]
type AnySamplingUnits = SamplingUnits | PartitionedUnits


@dataclass
class PartitionedUnits:
    """The totals of out-of-core sampling units, and the function that groups one partition."""

    grouping: GroupingFunction
    unit_count: float
    kind: str
    block_length: int | None = None
    size_moments: Floats = field(default_factory=lambda: np.zeros(2))
    """(2,): the moments of the units' sizes, which `iter_partition_units` accumulates."""

    @property
    def degrees_of_freedom(self) -> float:
        """Valid only after a complete pass of `iter_partition_units`."""
        return compute_degrees_of_freedom(self.size_moments)


def build_sampling_units(grouping: GroupingFunction, episodes: Episodes) -> AnySamplingUnits:
    """Apply `grouping` to episodes in memory, or defer it for out-of-core episodes."""
    # The flag comes first, so that an in-memory fit does not import the file readers.
    if not (episodes.is_out_of_core and isinstance(episodes, PartitionedEpisodes)):
        return grouping(episodes)
    totals = episodes.totals
    unit_count = totals.cluster_count if totals.is_clustered else totals.unit_count
    kind = "clusters" if totals.is_clustered else "episodes"
    if grouping is not group_by_cluster_or_block:
        return PartitionedUnits(grouping, unit_count, kind)
    if not has_enough_units(unit_count, has_clusters=totals.is_clustered):
        block_length = compute_block_length(totals.decision_count)
        group_blocks = partial(group_by_block, length=block_length)
        block_count = sum(
            group_blocks(partition).unit_count for partition in episodes.iter_partitions()
        )
        if block_count > unit_count:
            return PartitionedUnits(group_blocks, block_count, "blocks", block_length)
    return PartitionedUnits(group_by_cluster, unit_count, kind)


def iter_partition_units(
    units: AnySamplingUnits, evaluation: Evaluation, episodes: Episodes
) -> Iterator[tuple[Evaluation, SamplingUnits, Floats]]:
    """Yield each partition's evaluation, its G units, and their fractions of all episodes, (G,)."""
    if isinstance(units, SamplingUnits):
        yield evaluation, units, units.compute_episode_fractions(episodes)
        return
    units.size_moments = np.zeros(2)
    for partition in episodes.iter_partitions():
        local_units = units.grouping(partition)
        units.size_moments += local_units.size_moments
        partition_share = partition.episodes / episodes.episodes
        shares = local_units.compute_episode_fractions(partition) * partition_share
        yield evaluation.with_partition(partition), local_units, shares
