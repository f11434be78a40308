"""The independent units of standard errors and resampling: clusters, episodes, blocks or decisions.

For units of m_i decisions, the degrees of freedom are Kish's effective sample size less one:
(sum of m_i)^2 / (sum of m_i^2) - 1.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastirl.data.compact import expand_constant
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.data.hashing import hash_array, hash_episodes, hash_numbers
from fastirl.data.weights import WeightType
from fastirl.utils.arrays import Floats, Ints, compute_offsets

# With fewer units than this, they are split into blocks. Blocks ignore the dependence within a
# declared cluster, so they replace clusters only if no variance can be estimated from those.
_MIN_EPISODE_COUNT = 8
_MIN_CLUSTER_COUNT = 2


@dataclass(frozen=True)
class SamplingUnits:
    """G groups of decisions, each of which represents identical, independent units."""

    groups: Groups
    multiplicities: Floats
    """(G,): the number of units that each group represents."""
    kind: str
    """The plural noun for the units, in summaries."""
    block_length: int | None = None
    has_whole_episodes: bool = False
    """Whether each segment is known to be a whole episode."""

    @cached_property
    def unit_count(self) -> float:
        """The sum of the multiplicities."""
        return float(self.multiplicities.sum())

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of a variance that is estimated from these units."""
        return compute_degrees_of_freedom(self.size_moments)

    @cached_property
    def size_moments(self) -> Floats:
        """(2,): the sum of the units' decision counts, and the sum of their squares."""
        groups, multiplicities = self.groups, self.multiplicities
        lengths = np.subtract(groups.segment_stops, groups.segment_starts, dtype=float)
        sizes = self._sum_by_group(lengths)
        return np.array([multiplicities @ sizes, multiplicities @ np.square(sizes, out=sizes)])

    def compute_episode_fractions(self, episodes: Episodes) -> Floats:
        """Return the fraction of all episodes, (G,), in one unit of each group."""
        groups = self.groups
        fractions = np.ones(len(groups.segment_episodes))
        if not self.has_whole_episodes:
            lengths = episodes.lengths[groups.segment_episodes]
            segment_lengths = groups.segment_stops - groups.segment_starts
            np.divide(segment_lengths, lengths, out=fractions, where=lengths > 0)
        sizes = self._sum_by_group(fractions)
        return np.divide(sizes, sizes @ self.multiplicities, out=sizes)

    def _sum_by_group(self, segment_values: Floats) -> Floats:
        """Return each group's weighted total. Overwrites `segment_values`."""
        segment_values *= self.groups.segment_weights
        if len(segment_values) == len(self.multiplicities):
            return segment_values
        return np.add.reduceat(segment_values, self.groups.offsets[:-1])


def compute_degrees_of_freedom(moments: Floats) -> float:
    """Return the effective number of units less one, from `SamplingUnits.size_moments`, (2,)."""
    return max(round(moments[0] ** 2 / moments[1]) - 1.0, 1.0)


def group_by_cluster(episodes: Episodes) -> SamplingUnits:
    """Return one unit per declared cluster or, without clusters, per episode."""
    compact, clusters = episodes.compact, episodes.clusters
    is_included = (compact.weights > 0) & ((compact.lengths > 0) | compact.has_final_state)
    # With very many episodes, gathering all of them would take as long as computing their scores.
    selection = slice(None) if is_included.all() else np.flatnonzero(is_included)
    indices = np.arange(len(episodes))[selection]
    if clusters is not None:
        # Sorting distinct packed keys is several times faster than a stable argsort.
        bit_count = len(clusters).bit_length()
        packed = np.left_shift(clusters[selection], bit_count, dtype=np.int64) | indices
        selection = indices = np.sort(packed) & (1 << bit_count) - 1
    lengths = compact.lengths[selection] if len(compact.lengths) > 1 else compact.lengths
    groups, multiplicities = _merge_segments(
        indices,
        np.zeros(len(indices), np.int64),
        expand_constant(lengths, len(indices)),
        compact.weights[selection] if len(compact.weights) > 1 else compact.weights,
        None if clusters is None else clusters[selection],
        episodes.weight_type,
    )
    kind = f"{episodes.episode_noun}s" if clusters is None else "clusters"
    return SamplingUnits(groups, multiplicities, kind, has_whole_episodes=True)


def group_by_decision(episodes: Episodes) -> SamplingUnits:
    """Return one group per decision, with its episode's weight as its multiplicity."""
    lengths = episodes.lengths * (episodes.weights > 0)
    indices = np.repeat(np.arange(len(episodes)), lengths)
    starts = np.arange(len(indices)) - compute_offsets(lengths)[indices]
    groups = Groups(np.arange(len(starts) + 1), indices, starts, starts + 1, np.ones(len(starts)))
    return SamplingUnits(groups, episodes.weights[indices], "decisions")


def group_by_cluster_or_block(episodes: Episodes) -> SamplingUnits:
    """Return one unit per cluster or, if there are too few, per block of consecutive decisions."""
    units = group_by_cluster(episodes)
    if has_enough_units(units.unit_count, has_clusters=episodes.clusters is not None):
        return units
    return group_by_block(episodes, compute_block_length(int(units.groups.segment_stops.sum())))


def has_enough_units(count: float, *, has_clusters: bool) -> bool:
    """Return whether `count` clusters or episodes suffice without splitting them into blocks."""
    return count >= (_MIN_CLUSTER_COUNT if has_clusters else _MIN_EPISODE_COUNT)


def compute_block_length(decision_count: int) -> int:
    """Return ceil(sqrt(decision_count)), so that blocks grow in both length and number."""
    return math.isqrt(decision_count - 1) + 1


def group_by_block(episodes: Episodes, length: int) -> SamplingUnits:
    """Split the clusters into blocks of up to `length` consecutive decisions."""
    cluster_units = group_by_cluster(episodes)
    groups = cluster_units.groups
    segment_offsets = compute_offsets(groups.segment_stops)
    clusters = np.repeat(np.arange(len(cluster_units.multiplicities)), np.diff(groups.offsets))
    # For each decision: its segment, and its block within its cluster.
    segments = np.repeat(np.arange(len(groups.segment_stops)), groups.segment_stops)
    positions = np.arange(segment_offsets[-1])
    blocks = (positions - segment_offsets[groups.offsets[clusters[segments]]]) // length
    if not blocks.any():
        return cluster_units
    blocks += clusters[segments] * (blocks.max() + 1)
    boundaries = np.flatnonzero(np.diff(blocks, prepend=-1) | np.diff(segments, prepend=-1))
    starts = boundaries - segment_offsets[segments[boundaries]]
    stops = starts + np.diff(boundaries, append=len(positions))
    keys = None if episodes.clusters is None else blocks[boundaries]
    indices = groups.segment_episodes[segments[boundaries]]
    groups, multiplicities = _merge_segments(
        indices, starts, stops, episodes.weights[indices], keys, episodes.weight_type
    )
    return SamplingUnits(groups, multiplicities, "blocks", length)


def rank_units_by_hash(units: SamplingUnits, episodes: Episodes) -> Ints:
    """Return each group's rank, (G,), in an order that depends only on the groups' content.

    Seeded draws in this order do not depend on how the episodes are listed.
    """
    groups, weights = units.groups, episodes.weights
    if episodes.weight_type == "sampling":
        weights = weights.astype(np.float32)  # the last bits depend on the scale of the input
    hashes = hash_array(hash_episodes(episodes) + hash_numbers(weights))
    group_hashes = np.add.reduceat(hashes[groups.segment_episodes], groups.offsets[:-1])
    ranks = np.empty(len(group_hashes), np.int64)
    ranks[np.argsort(group_hashes)] = np.arange(len(group_hashes))
    return ranks


def _merge_segments(
    episode_indices: Ints,
    starts: Ints,
    stops: Ints,
    weights: Floats,
    keys: Ints | None,
    weight_type: WeightType,
) -> tuple[Groups, Floats]:
    """Group consecutive segments with equal keys. Without keys, frequencies are multiplicities."""
    count = len(episode_indices)
    if keys is None and weight_type == "sampling":
        offsets, multiplicities = np.arange(count + 1), np.ones(count)
    elif keys is None:
        offsets = np.arange(count + 1)
        multiplicities = expand_constant(np.maximum(weights, 1.0), count)
        weights = np.minimum(weights, 1.0)
    else:
        offsets = np.append(np.flatnonzero(np.diff(keys, prepend=-1)), count)
        multiplicities = np.ones(len(offsets) - 1)
    groups = Groups(offsets, episode_indices, starts, stops, expand_constant(weights, count))
    return groups, multiplicities
