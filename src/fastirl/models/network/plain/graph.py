"""A directed multigraph with reachability, shortest paths and symbolic factorization."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fastirl.models.network.plain import kernels
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

_MAX_FACTOR_ENTRIES = 2**31 - 1


class FillPattern(NamedTuple):
    """The sparsity patterns of the factors of I - M, each as (offsets, indices)."""

    lower_by_rows: tuple[Array, Array]
    lower_by_columns: tuple[Array, Array]
    upper: tuple[Array, Array]
    transpose_permutation: Array
    """For each entry of `lower_by_columns`, its index in `lower_by_rows`."""


@dataclass(frozen=True)
class DirectedGraph:
    """Edge e leads from state `tails[e]` to state `heads[e]`. Edges are sorted by tail."""

    state_count: int
    tails: Array
    heads: Array

    @classmethod
    def from_edges(cls, state_count: int, tails: Array, heads: Array) -> tuple[DirectedGraph, Ints]:
        """Return the graph, and the index in `tails` and `heads` of each of its sorted edges."""
        order = np.argsort(tails, kind="stable")
        return cls(state_count, tails[order].astype(np.int32), heads[order].astype(np.int32)), order

    @cached_property
    def offsets(self) -> Array:
        """(state_count + 1,): the CSR row offsets of the edges."""
        return compute_offsets(np.bincount(self.tails, minlength=self.state_count)).astype(np.int32)

    def to_matrix(self, entries: Floats) -> sparse.csr_array:
        """Return `entries`, (edge_count,), as a matrix that keeps parallel edges separate."""
        return sparse.csr_array(
            (entries, self.heads, self.offsets), (self.state_count, self.state_count)
        )

    def sum_by_tail(self, edge_values: Floats) -> Floats:
        """Return the sums of `edge_values`, (edge_count, ...), over each state's outgoing edges."""
        return sum_segments(edge_values, np.ones(len(edge_values)), self.offsets)

    def find_reachable(self, states: Array, *, reverse: bool = False) -> Bools:
        """Return the mask of states reachable from `states` or, if `reverse`, that reach them."""
        adjacency = self.reverse_adjacency if reverse else self._adjacency
        # An added source, with an edge to each of `states`, allows a single search.
        indices = np.concatenate([adjacency.indices, states], dtype=np.int32)
        offsets = np.append(adjacency.indptr, np.int32(len(indices)))
        augmented = sparse.csr_array(
            (np.ones(len(indices)), indices, offsets), (self.state_count + 1,) * 2
        )
        is_reached = np.zeros(self.state_count + 1, bool)
        order = csgraph.breadth_first_order(augmented, self.state_count, return_predecessors=False)
        is_reached[order] = True
        return is_reached[:-1]

    def extract_subgraph(self, state_mask: Bools) -> tuple[DirectedGraph, Array, Ints]:
        """Return the subgraph induced by `state_mask`, (state_count,), and two index maps.

        They are each state's index in the subgraph (-1 if absent), and each subgraph edge's index
        in this graph.
        """
        state_indices = np.where(state_mask, np.cumsum(state_mask) - 1, -1).astype(np.int32)
        edges = np.flatnonzero(state_mask[self.tails] & state_mask[self.heads])
        tails = state_indices[self.tails[edges]]
        heads = state_indices[self.heads[edges]]
        return DirectedGraph(int(state_mask.sum()), tails, heads), state_indices, edges

    def compute_shortest_paths(self, costs: Floats, targets: Array) -> tuple[Floats, Array]:
        """Return each state's distance to the nearest of `targets`, and its successor on the path.

        `costs` is (edge_count,) and non-negative. Both results are (state_count,).
        """
        order, offsets = self._incoming_edges
        matrix = sparse.csr_array(
            (costs[order], self.tails[order], offsets), (self.state_count,) * 2
        )
        distances, successors, _ = csgraph.dijkstra(
            matrix, indices=targets, min_only=True, return_predecessors=True
        )
        return distances, successors

    def find_shortest_path(self, costs: Floats, start: int, target: int) -> list[int] | None:
        """Return the edges of a shortest path from `start` to `target`; None if there is none."""
        distances, successors = self.compute_shortest_paths(costs, np.array([target]))
        if distances[start] == np.inf:
            return None
        edges = []
        while successors[start] >= 0:
            candidates = np.arange(self.offsets[start], self.offsets[start + 1])
            start = successors[start]
            candidates = candidates[self.heads[candidates] == start]
            edges.append(int(candidates[costs[candidates].argmin()]))
        return edges

    @cached_property
    def largest_component(self) -> tuple[Bools, Bools]:
        """Masks of the states that reach, and are reachable from, the largest strong component."""
        root = np.flatnonzero(
            self._component_labels == np.bincount(self._component_labels).argmax()
        )[:1]
        return self.find_reachable(root, reverse=True), self.find_reachable(root)

    @cached_property
    def has_single_cyclic_component(self) -> bool:
        """Whether the largest strong component contains every cycle."""
        cyclic_states = self.tails[
            self._component_labels[self.tails] == self._component_labels[self.heads]
        ]
        return bool((self.largest_component[0] & self.largest_component[1])[cyclic_states].all())

    @cached_property
    def fill_pattern(self) -> FillPattern:
        """The symbolic factorization of I - M, which is independent of the rewards."""
        capacity = min(4 * (len(self.heads) + self.state_count), _MAX_FACTOR_ENTRIES)
        while True:
            lower, upper = (
                (np.zeros(self.state_count + 1, np.int32), np.empty(capacity, np.int32))
                for _ in range(2)
            )
            last_visit = np.full(self.state_count, -1, np.int32)
            if kernels.compute_fill_pattern((self.offsets, self.heads), lower, upper, last_visit):
                break
            if capacity == _MAX_FACTOR_ENTRIES:
                raise InputError(
                    f"The LU factors of the network exceed the limit of {_MAX_FACTOR_ENTRIES:,} "
                    "entries. Check that the links join nearby nodes, or use a subnetwork."
                )
            capacity = min(3 * capacity, _MAX_FACTOR_ENTRIES)
            check_memory(32 * capacity, "Factorizing this network", "Use a subnetwork.")
        lower_by_rows = self._build_index_matrix(*lower)
        lower_by_columns = lower_by_rows.tocsc()
        upper_by_rows = self._build_index_matrix(*upper)
        return FillPattern(
            (lower_by_rows.indptr, lower_by_rows.indices),
            (lower_by_columns.indptr, lower_by_columns.indices),
            (upper_by_rows.indptr, upper_by_rows.indices),
            lower_by_columns.data,
        )

    def _build_index_matrix(self, offsets: Array, states: Array) -> sparse.csr_array:
        """Return a pattern as a matrix with sorted rows, whose values are the entries' indices."""
        entry_count, shape = offsets[-1], (self.state_count, self.state_count)
        matrix = sparse.csr_array(
            (np.ones(entry_count, np.int32), states[:entry_count].copy(), offsets), shape
        )
        matrix.sort_indices()
        matrix.data = np.arange(entry_count, dtype=np.int32)
        return matrix

    @cached_property
    def _component_labels(self) -> Array:
        return csgraph.connected_components(self.reverse_adjacency, connection="strong")[1]

    @cached_property
    def _adjacency(self) -> sparse.csr_array:
        return self.to_matrix(np.ones(len(self.heads)))

    @cached_property
    def reverse_adjacency(self) -> sparse.csr_array:
        """A matrix whose row for each state has the tails of its incoming edges."""
        matrix = self._adjacency.T.tocsr()
        matrix.sum_duplicates()
        return matrix

    @cached_property
    def _incoming_edges(self) -> tuple[Ints, Array]:
        """The edge indices sorted by head, and the offsets of each head among them."""
        offsets = compute_offsets(np.bincount(self.heads, minlength=self.state_count)).astype(
            np.int32
        )
        return np.argsort(self.heads, kind="stable"), offsets
