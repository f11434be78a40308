"""Route choice for one origin and destination, as a function of the current link.

A state is the current link, or None at an origin node. An action is the next link, or None to stop.
"""

from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.agent import (
    Agent,
    broadcast_pairs,
    find_label_indices,
    is_label_batch,
    select_indices,
)
from fastirl.models.network.lanes.lane_kernels import UNAVAILABLE
from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.spec import NetworkSpec
from fastirl.utils.arrays import Array, Floats, Ints
from fastirl.utils.exceptions import InputError


class RouteAgent(Agent):
    """The choices of the only trip of `policy`. The action index `link_count` is the stop."""

    horizon = None

    def __init__(self, spec: NetworkSpec, policy: BlockPolicy) -> None:
        state_graph, subnetwork, lane = spec.state_graph, policy.subnetwork, policy.starts.lanes[0]
        self._links = state_graph.tables.links
        self._actions = np.array([*self._links, None], object)
        link_states = subnetwork.state_indices[state_graph.link_states]
        self._state_indices = np.append(link_states, policy.starts.states[0])

        edges = np.flatnonzero(policy.rewards[:, lane] > UNAVAILABLE / 2)
        is_stop = policy.stops.lanes == lane
        stop_states = policy.stops.states[is_stop]
        states = np.append(subnetwork.graph.tails[edges], stop_states)
        links = state_graph.edge_links[subnetwork.parent_edges[edges]]
        actions = np.append(links, np.full(len(stop_states), len(self._links)))
        # Entry i of the tables is choice i - 1. The extra last row is for the state index -1.
        shape = subnetwork.graph.state_count + 1, len(self._actions)
        self._choices = sparse.csr_array((np.arange(len(states)) + 1, (states, actions)), shape)
        self._probabilities = np.concatenate(
            [[0.0], policy.probabilities[edges, lane], policy.stop_probabilities[is_stop]]
        )
        rewards = spec.temperature * policy.rewards[edges, lane]
        self._rewards = np.concatenate([[np.nan], rewards, np.zeros(len(stop_states))])

    @override
    def is_batch(self, states: object) -> bool:
        return is_label_batch(states)

    @override
    def select_actions(self, states: object, step: int, rng: np.random.Generator | None) -> Array:
        return self._actions[select_indices(self.compute_probabilities(states, step), rng)]

    @override
    def compute_probabilities(self, states: object, step: int) -> Floats:
        links = self._find_link_indices(states)
        probabilities = self._probabilities[self._choices[self._state_indices[links]].toarray()]
        if not (is_on_route := probabilities.any(axis=1)).all():
            raise InputError(
                f"Link {self._actions[links[is_on_route.argmin()]]!r} is on no route from the "
                "origin to the destination. Correct it, or the conditions."
            )
        return probabilities

    @override
    def compute_rewards(self, states: object, actions: object, step: int) -> Floats:
        links, next_links = broadcast_pairs(*map(self._find_link_indices, (states, actions)))
        rewards = self._rewards[self._choices[self._state_indices[links], next_links]]
        if (is_invalid := np.isnan(rewards)).any():
            link, next_link = (self._actions[each[is_invalid][0]] for each in (links, next_links))
            raise InputError(
                f"No route from the origin to the destination continues from {link!r} to "
                f"{next_link!r}, so that choice has no reward. Correct it, or the conditions."
            )
        return rewards

    def _find_link_indices(self, links: object) -> Ints:
        labels = list(links) if is_label_batch(links) else [links]
        indices = np.full(len(labels), len(self._links))
        if rows := [row for row, label in enumerate(labels) if label is not None]:
            indices[rows] = find_label_indices([labels[row] for row in rows], self._links, "link")
        return indices
