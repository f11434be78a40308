"""Sorting of a table's rows by episode and time."""

import numpy as np

from fastirl.utils.arrays import Array, Bools, Ints

_BLOCK_SIZE = 1 << 16


def sort_episode_rows(episodes: Array, times: Array) -> tuple[Ints | None, Bools, Array]:
    """Sort n rows by `episodes` and then `times`, both (n,) and non-negative integers.

    Returns
    -------
    order : (n,) array or None
        The row indices in sorted order; None if the rows are already sorted.
    is_new_episode : (n - 1,) array
        Whether each sorted row and its successor belong to different episodes.
    time_increments : (n - 1,) array
        The time from each sorted row to its successor, clipped to [0, 2].
    """
    row_count, order, keys = len(times), None, None
    row_bits, time_bits = row_count.bit_length(), int(times.max()).bit_length()
    # Blocks avoid large temporaries, whose allocation costs more than the arithmetic.
    blocks = [slice(start, start + _BLOCK_SIZE + 1) for start in range(0, row_count, _BLOCK_SIZE)]
    if not all(_is_sorted(episodes[block], times[block]) for block in blocks):
        if int(episodes.max()).bit_length() + time_bits + row_bits > 63:
            order = np.lexsort((times, episodes))
            episodes, times = episodes[order], times[order]
        else:
            # Sorting keys that contain the row index is several times as fast as an argsort.
            keys = np.empty(row_count, np.int64)
            for block in blocks:
                key = (episodes[block].astype(np.int64) << time_bits | times[block]) << row_bits
                keys[block] = key + np.arange(block.start, block.start + len(key))
            keys.sort()
    is_new_episode, time_increments = (
        np.empty(row_count - 1, bool),
        np.empty(row_count - 1, np.int8),
    )
    for block in blocks:
        episode, time = episodes[block], times[block]
        if keys is not None:
            time = keys[block] >> row_bits  # within an episode, its high bits cancel
            episode = time >> time_bits
        pairs = slice(block.start, block.stop - 1)
        is_new_episode[pairs], time_increments[pairs] = (
            episode[1:] != episode[:-1],
            np.diff(time).clip(0, 2),
        )
    if keys is not None:
        order = np.bitwise_and(keys, (1 << row_bits) - 1, out=keys)
    return order, is_new_episode, time_increments


def _is_sorted(episodes: Array, times: Array) -> bool:
    is_same_episode = episodes[1:] == episodes[:-1]
    return bool(
        ((episodes[1:] > episodes[:-1]) | (is_same_episode & (times[1:] >= times[:-1]))).all()
    )
