"""Detection of episodes that were not observed from their start to their end."""

import numpy as np

from fastirl.base.finite_mdp import DecisionIndices, FiniteMdp
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Bools


def find_censored_episodes(episodes: Episodes, mdp: FiniteMdp, decisions: DecisionIndices) -> Bools:
    """Return whether each episode, (n,), begins late or ends while another decision is possible."""
    is_nonterminal = np.asarray(mdp.is_allowed.any(axis=(0, 2)))
    is_censored = ~decisions.is_from_start | (
        (episodes.lengths == 0) & is_nonterminal[decisions.initial_state]
    )
    nonempty = np.flatnonzero(episodes.lengths)
    last_decisions = episodes.action_sequences.offsets[nonempty + 1] - 1
    step, state, action, next_state = (column[last_decisions] for column in decisions[1:5])
    # The probability of another decision, times the discount; 0 at the horizon.
    indicator = np.tile(1.0 * is_nonterminal, (mdp.horizon or 1, 1))
    continuation = mdp.shape_reward(np.zeros((1, 1, 1)), indicator) + is_nonterminal[:, None]
    may_continue = (next_state < 0) | is_nonterminal[next_state]
    is_censored[nonempty] |= (continuation[step, state, action] > 0) & may_continue
    return is_censored
