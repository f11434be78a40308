"""Find the states that a trip may have crossed unseen, between two consecutive sightings.

Let f(x) be the probability of reaching x unseen from the first sighting, b(x) that of continuing
from x to the second, and W the probability of the gap. The expected visits to x are
f(x) b(x) / W. Forward and backward push, as in bidirectional estimators of personalized PageRank,
spread f and b until they meet. Each side has a threshold, and their product falls to tolerance * W,
so the cost depends on the length of the gap and not on the size of the network.
"""

from typing import NamedTuple

import numpy as np

from fastirl.numerics.jit import inline_kernel
from fastirl.utils.arrays import Array, Bools, Floats

_INITIAL_THRESHOLD, _MIN_PRODUCT = 0.05, 1e-300
# The largest factor by which one round lowers a threshold.
_MAX_THRESHOLD_RATIO = 100.0


class Adjacency(NamedTuple):
    """Entries `offsets[x]:offsets[x + 1]` are the edges of state x, and their other ends."""

    offsets: Array
    edges: Array
    neighbors: Array


class SearchWorkspace(NamedTuple):
    """Arrays by state, which are zero between searches. Side 0 is f, and side 1 is b."""

    masses: Floats
    """(state_count, 2): all the mass that has arrived."""
    residuals: Floats
    """(state_count, 2): the part of it that has not been pushed on."""
    is_queued: Bools
    queue: Array
    """A ring buffer whose length is a power of 2."""
    touched: Array
    """The states that have any mass, after entry 0, which holds their number."""
    seeds: Floats
    """The first step of f, aligned with `touched`; then the sort keys of the result."""

    @classmethod
    def allocate(cls, state_count: int) -> SearchWorkspace:
        """Return an empty workspace."""
        return cls(
            np.zeros((state_count, 2)),
            np.zeros((state_count, 2)),
            np.zeros(state_count, bool),
            np.empty(1 << state_count.bit_length(), np.int32),
            np.zeros(state_count + 1, np.int32),
            np.empty(state_count + 1),
        )


@inline_kernel
def add_mass(search: SearchWorkspace, state: int, side: int, mass: float) -> None:
    """Add `mass` to f or b at `state`."""
    if mass > 0:
        if search.masses[state, 0] + search.masses[state, 1] == 0:
            search.touched[0] += 1
            search.touched[search.touched[0]] = state
        search.masses[state, side] += mass
        search.residuals[state, side] += mass


@inline_kernel
def _push_masses(
    search: SearchWorkspace,
    adjacency: Adjacency,
    probabilities: Floats,
    loss_rate: float,
    side: int,
    threshold: float,
    limit: float,
) -> int:
    """Push each residual whose product with the other side's mass or `threshold` exceeds `limit`.

    Returns the number of pushes.
    """
    masses, residuals, is_queued, queue, touched, _ = search
    first, stop, mask = 0, 0, len(queue) - 1
    for index in range(1, touched[0] + 1):
        state = touched[index]
        if residuals[state, side] * max(masses[state, 1 - side], threshold) > limit:
            queue[stop], is_queued[state], stop = state, True, stop + 1
    while first < stop:
        state, first = queue[first & mask], first + 1
        mass, residuals[state, side] = loss_rate * residuals[state, side], 0.0
        is_queued[state] = False
        for entry in range(adjacency.offsets[state], adjacency.offsets[state + 1]):
            other = adjacency.neighbors[entry]
            add_mass(search, other, side, mass * probabilities[adjacency.edges[entry]])
            product = residuals[other, side] * max(masses[other, 1 - side], threshold)
            if product > limit and not is_queued[other]:
                queue[stop & mask], is_queued[other], stop = other, True, stop + 1
    return stop


@inline_kernel
def find_hidden_states(
    search: SearchWorkspace,
    adjacencies: tuple[Adjacency, Adjacency],
    probabilities: Floats,
    loss_rate: float,
    direct_probability: float,
    tolerance: float,
) -> int:
    """Write the states with over `tolerance` expected visits to `queue`, and return their number.

    `search` holds the first step of each side, and is cleared. `direct_probability` is the part of
    W in which no link is lost.
    """
    masses, residuals, _, queue, touched, seeds = search
    seed_count = touched[0]
    for index in range(1, seed_count + 1):
        seeds[index] = masses[touched[index], 0]
    forward_threshold = backward_threshold = _INITIAL_THRESHOLD
    forward_cost = backward_cost = 0
    while True:
        limit = forward_threshold * backward_threshold
        forward_cost += _push_masses(
            search, adjacencies[0], probabilities, loss_rate, 0, backward_threshold, limit
        )
        backward_cost += _push_masses(
            search, adjacencies[1], probabilities, loss_rate, 1, forward_threshold, limit
        )
        total = direct_probability  # W is the first step of f times b
        for index in range(1, seed_count + 1):
            total += seeds[index] * masses[touched[index], 1]
        if limit <= tolerance * total or limit < _MIN_PRODUCT:
            break
        factor = max(0.99 * tolerance * total / limit, 1 / _MAX_THRESHOLD_RATIO)
        if forward_cost <= backward_cost:
            forward_threshold *= factor
        else:
            backward_threshold *= factor
    _push_masses(search, adjacencies[0], probabilities, loss_rate, 0, backward_threshold, limit)
    count = 0
    for index in range(1, touched[0] + 1):
        state = touched[index]
        if masses[state, 0] * masses[state, 1] > tolerance * total:
            # Insertion by decreasing f / b approximates the order of travel, which suits sweeps.
            position, ratio = count, masses[state, 0] / masses[state, 1]
            while position > 0 and seeds[position - 1] < ratio:
                queue[position], seeds[position] = queue[position - 1], seeds[position - 1]
                position -= 1
            queue[position], seeds[position], count = state, ratio, count + 1
        for side in range(2):
            masses[state, side] = residuals[state, side] = 0.0
    touched[0] = 0
    return count
