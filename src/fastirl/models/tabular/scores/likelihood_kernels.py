"""The kernel that sums the log-probabilities of groups of decisions."""

import math

from fastirl.data.groups import Groups
from fastirl.mdp.layout import IndexedEpisodes, locate_episode
from fastirl.numerics.jit import kernel
from fastirl.utils.arrays import Floats

# The product of two numbers above this does not underflow.
_MIN_FACTOR = 1e-150
_MIN_PROBABILITY = 5e-324


@kernel
def accumulate_log_likelihoods(
    episodes: IndexedEpisodes, groups: Groups, policy: Floats, totals: Floats
) -> None:
    """Add each group's log-likelihood under `policy`, (T, S, A), to `totals`, (G,)."""
    _, state_count, action_count = policy.shape
    stride = episodes.time_stride * state_count
    for group in range(len(totals)):
        for segment in range(groups.offsets[group], groups.offsets[group + 1]):
            episode = groups.segment_episodes[segment]
            state_offset, action_offset, _, step = locate_episode(episodes, episode)
            states, actions = episodes.states[state_offset:], episodes.actions[action_offset:]
            # A logarithm costs many multiplications, so it is taken of running products.
            total, product = 0.0, 1.0
            for k in range(groups.segment_starts[segment], groups.segment_stops[segment]):
                state_index = (step + k) * stride + states[k]
                probability = policy.flat[state_index * action_count + actions[k]]
                if min(product, probability) > _MIN_FACTOR:
                    product *= probability
                else:
                    total += math.log(product)
                    product = max(probability, _MIN_PROBABILITY)
            totals[group] += groups.segment_weights[segment] * (total + math.log(product))
