"""Select-link analysis: the trips that use any of some links, and the flows of those trips.

Let Q be the turn probabilities P without the selected edges. From each state, a trip uses a
selected edge with probability g = (I - Q)^-1 (P - Q) 1, and before it does so its visits are
y = (I - Q)^-T starts. Its flows are y Q g before the first selected edge and y (P - Q) on it, and
those of an ordinary trip from there on. So a trip counts once, however many selected links it uses.
"""

import copy

import numpy as np

from fastirl.models.network.lanes import lane_kernels
from fastirl.models.network.lanes.policy import BlockPolicy, allocate_lane_factors, factorize_lanes
from fastirl.models.network.plain.block_solution import BlockIndices
from fastirl.numerics.simd import aligned_empty, aligned_zeros
from fastirl.utils.arrays import Bools, Floats


def compute_selected_flows(
    policy: BlockPolicy, is_selected: Bools, trip_counts: Floats, starts_selected: Bools
) -> tuple[Floats, Floats]:
    """Return the probability that each row uses a selected edge, and those trips' edge flows.

    `is_selected` is by edge of the subnetwork. `trip_counts`, and the mask of rows whose given
    first link is selected, are aligned with `policy.rows`.
    """
    graph, starts = policy.subnetwork.graph, policy.starts
    remaining = aligned_empty(*policy.probabilities.shape)
    np.multiply(policy.probabilities, ~is_selected[:, None], out=remaining)
    factors = allocate_lane_factors(graph)
    factorize_lanes(graph, remaining, 1.0, factors)
    avoiding = copy.replace(policy, probabilities=remaining, factors=factors, discount=1.0)
    edges = np.flatnonzero(is_selected)
    selected, shares = policy.probabilities[edges], aligned_zeros(*policy.values.shape)
    np.add.at(shares, graph.tails[edges], selected)
    lane_kernels.solve(factors, shares, 1)
    visits = avoiding.compute_visits(starts, trip_counts * ~starts_selected)
    first_uses = visits[graph.tails[edges]] * selected
    restarts = np.zeros(shares.shape)
    np.add.at(restarts, graph.heads[edges], first_uses)
    np.add.at(restarts, starts, trip_counts * starts_selected)
    indices = BlockIndices(*np.nonzero(restarts))
    later_visits = policy.compute_visits(indices, restarts[indices])
    flows = np.einsum("el,el->e", later_visits[graph.tails], policy.probabilities)
    flows += np.einsum("el,el,el->e", visits[graph.tails], remaining, shares[graph.heads])
    flows[edges] += first_uses.sum(axis=1)
    return np.where(starts_selected, 1.0, shares[starts]), flows
