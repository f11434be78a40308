"""Groups of decisions, such as clusters, whose scores are summed."""

from typing import NamedTuple

from fastirl.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges


class Groups(NamedTuple):
    """G sets of decisions: group g consists of the segments `offsets[g]:offsets[g + 1]`.

    Segment k is the decisions `segment_starts[k]:segment_stops[k]` of the episode
    `segment_episodes[k]`, each with the weight `segment_weights[k]`.
    """

    offsets: Ints
    segment_episodes: Ints
    segment_starts: Ints
    segment_stops: Ints
    segment_weights: Floats

    def slice_groups(self, first: int, stop: int) -> Groups:
        """Return the groups `first:stop`."""
        offsets = self.offsets[first : stop + 1]
        return self._take_segments(offsets - offsets[0], slice(offsets[0], offsets[-1]))

    def select_groups(self, indices: Ints) -> Groups:
        """Return the groups at `indices`, (m,)."""
        counts = self.offsets[indices + 1] - self.offsets[indices]
        segments = concatenate_ranges(self.offsets[indices], counts)
        return self._take_segments(compute_offsets(counts), segments)

    def _take_segments(self, offsets: Ints, segments: Ints | slice) -> Groups:
        return Groups(
            offsets,
            self.segment_episodes[segments],
            self.segment_starts[segments],
            self.segment_stops[segments],
            self.segment_weights[segments],
        )


def expand_groups(groups: Groups, episode_offsets: Ints) -> tuple[Floats, Ints, Ints]:
    """List the m decisions of all groups.

    If `rows` has one row per decision, `sum_segments(rows, *expand_groups(groups, offsets))` is
    the weighted total of each group.

    Parameters
    ----------
    groups : Groups
    episode_offsets : (n,) or (n + 1,) array
        The row of each episode's first decision.

    Returns
    -------
    weights : (m,) array
        The weight of each listed decision.
    offsets : (G + 1,) array
        The start of each group in the list.
    row_indices : (m,) array
        The row of each listed decision.
    """
    lengths = groups.segment_stops - groups.segment_starts
    first_rows = episode_offsets[groups.segment_episodes] + groups.segment_starts
    return (
        groups.segment_weights.repeat(lengths),
        compute_offsets(lengths)[groups.offsets],
        concatenate_ranges(first_rows, lengths),
    )


def has_whole_episodes(groups: Groups, episode_offsets: Ints) -> bool:
    """Return whether each segment has all the decisions of its episode."""
    indices = groups.segment_episodes
    lengths = episode_offsets[indices + 1] - episode_offsets[indices]
    return bool((groups.segment_stops - groups.segment_starts == lengths).all())
