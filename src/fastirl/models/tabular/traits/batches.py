"""Batches of trait values, each solved as one block-diagonal tabular model.

A batch has a copy of each state that people with a given value can reach, and no other. Batches
are small enough for their policies to stay in the CPU cache.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from fastirl.data.covariates import Covariates
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.mdp import reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.mdp.layout import CsrTransitions, IndexedEpisodes
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.discount_feature import compute_next_values
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.traits.spec import TraitSpec, group_traits, select_rows
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory

_BATCH_POLICY_SIZE = 1 << 18
# Without a horizon, a batch is one linear system, whose factorization must stay cheap.
_STATIONARY_BATCH_STATE_COUNT = 2000


@dataclass(frozen=True, eq=False)
class Batch:
    """A tabular model whose m states each copy a state of the template, for one group."""

    source: TraitSpec
    traits: Covariates
    """The values of the batch's groups."""
    state_lists: Sequence[Ints]
    """For each of those groups, its states in the template."""
    dynamics: Dynamics
    groups: Ints
    """(m,): ascending."""
    states: Ints
    """(m,): the state in the template; ascending within each group."""
    entries: Ints
    """With estimated transitions, the index of each stored transition among the template's."""
    start: Floats | None = None

    @property
    def group_slice(self) -> slice:
        """The batch's groups, which are consecutive."""
        return slice(int(self.groups[0]), int(self.groups[-1]) + 1)

    def build_features(self) -> Features:
        """Return the features. They are not stored, since most repeat the template's."""
        template, trait_features = self.source.template, self.source.features
        values = trait_features.get_values(self.traits, self.state_lists)
        if (matrix := template.features.sparse_matrix) is not None:
            matrix = matrix[_list_rows(self.states, template.space, matrix.shape[0])]
        features = _insert_features(
            _select_states(template.features.unpadded_dense, self.states),
            matrix,
            trait_features.indices,
            values.swapaxes(0, 1) / template.temperature,
        )
        if (theta := self.source.discount_theta) is None:
            return features
        next_values = compute_next_values(self.build_spec(features), theta)[..., None]
        last_index = np.array([len(theta) - 1])
        return _insert_features(
            features.unpadded_dense, features.sparse_matrix, last_index, next_values
        )

    def build_spec(self, features: Features | None = None) -> TabularSpec:
        """Return the batch as an ordinary spec."""
        template = self.source.template
        if (unknown := template.unknown_transitions) is not None:
            unknown = unknown._replace(mask=_select_states(unknown.mask, self.states))
        return TabularSpec(
            self.dynamics,
            features or self.build_features(),
            template.feature_offsets,
            template.names,
            self.start,
            dict.fromkeys(template.arrival_features),
            unknown_transitions=unknown,
        )

    def with_start(self, starts: sparse.csr_array, shares: Floats) -> Batch:
        """Return the batch with the start that (G, S) `starts` and (G,) `shares` give it."""
        start = starts[self.groups, self.states] * shares[self.groups]
        return replace(self, start=start / start.sum())

    def with_index_labels(self) -> Batch:
        """Return the batch with indices as its states' labels, which results can map to groups."""
        space = replace(self.dynamics.space, states=Labels(range(len(self.states))))
        return replace(self, dynamics=replace(self.dynamics, space=space))


def iter_batches(
    spec: TraitSpec, traits: Covariates, sources: sparse.csr_array, *, is_single: bool = False
) -> Iterator[Batch]:
    """Yield batches for G rows of `traits`, whose people occur in the states `sources`, (G, S).

    With `is_single`, each batch has one group.
    """
    template = spec.template
    step_count, _, action_count = template.space.shape
    state_lists = _list_reachable_states(template, sources)
    offsets = compute_offsets(np.array([*map(len, state_lists)]))
    transition_count = len(template.dynamics.transitions.values) / len(template.space.states)
    check_memory(
        offsets[-1] * (24 * transition_count + 8 * action_count * template.features.width),
        f"Solving the model for {len(state_lists):,} distinct values of the traits",
        "Round the traits, so that more people share a value.",
    )
    limit = max(_BATCH_POLICY_SIZE // (step_count * action_count), 1)
    limit = _STATIONARY_BATCH_STATE_COUNT if template.space.horizon is None else limit
    indices = offsets[:-1] // (1 if is_single else limit)
    for first, stop in pairwise(np.flatnonzero(np.diff(indices, prepend=-1, append=-1)).tolist()):
        yield build_batch(
            spec, select_rows(traits, slice(first, stop)), state_lists[first:stop], first
        )


def build_batch(
    spec: TraitSpec, traits: Covariates, state_lists: Sequence[Ints], first_group: int
) -> Batch:
    """Return the batch of some rows of traits, each with states that no transition leaves."""
    template, old = spec.template, spec.template.dynamics.transitions
    dynamics, space, states = template.dynamics, template.space, np.concatenate(state_lists)
    groups = first_group + np.arange(len(state_lists)).repeat([*map(len, state_lists)])
    rows = _list_rows(states, space, len(old.offsets) - 1)
    starts = old.offsets[rows].astype(np.int64)
    lengths = old.offsets[rows + 1] - starts
    entries = concatenate_ranges(starts, lengths)
    entry_groups = groups[np.arange(len(rows)) // len(space.actions) % len(states)].repeat(lengths)
    transitions = CsrTransitions(
        compute_offsets(lengths).astype(np.uint32),
        _find_copies(groups, states, entry_groups, old.columns[entries]).astype(np.uint32),
        old.values[entries],
        len(states) * len(space.actions) if old.stride else 0,
        old.long_row_tag,
    )
    labels = Labels(())  # the template's, repeated; they name states in messages
    labels.values = space.states.array[states].tolist()
    dynamics = replace(
        dynamics,
        space=replace(space, states=labels),
        transitions=transitions,
        is_nonterminal=dynamics.is_nonterminal[states],
        scaled_reward_offset=_select_states(dynamics.scaled_reward_offset, states),
        log_reference=_select_states(dynamics.log_reference, states)
        if dynamics.log_reference.size > 1
        else dynamics.log_reference,
    )
    entries = entries if template.first_stage else entries[:0].copy()
    return Batch(spec, traits, state_lists, dynamics, groups, states, entries)


def split_episodes(
    spec: TraitSpec, episodes: Episodes, indexed: IndexedEpisodes, *, with_start: bool = False
) -> tuple[Covariates, list[tuple[Batch, Episodes, Ints]]]:
    """Return the distinct traits, and each batch with its episodes and their indices.

    Episodes without weight or decisions are left out. `with_start` gives each group a batch of its
    own, with the template's start.
    """
    traits = episodes.require_covariates(spec.features.trait_names)
    is_used, groups = (episodes.weights > 0) & (episodes.lengths > 0), np.full(len(episodes), -1)
    groups[is_used], traits = group_traits(select_rows(traits, is_used))
    start, space = spec.template.start, spec.template.space
    state_groups = groups.repeat(episodes.state_sequences.lengths)
    cells = state_groups[state_groups >= 0], indexed.states[state_groups >= 0]
    shape = int(groups.max()) + 1, len(space.states)
    sources = sparse.csr_array((np.ones(len(cells[0])), cells), shape)
    if start is not None:  # predictions need these states too, and a saved fit must hold them
        sources += sparse.csr_array(start[None])[np.zeros(shape[0], int)]
    order = np.argsort(groups, kind="stable")
    boundaries = np.searchsorted(groups[order], np.arange(shape[0] + 1))
    parts = []
    for batch in iter_batches(spec, traits, sources, is_single=with_start):
        indices = order[boundaries[batch.group_slice.start] : boundaries[batch.group_slice.stop]]
        if with_start and start is not None:
            batch = replace(batch, start=start[batch.states])
        parts.append((batch, _select_episodes(episodes, indexed, indices, groups, batch), indices))
    return traits, parts


def _select_episodes(
    episodes: Episodes, indexed: IndexedEpisodes, indices: Ints, groups: Ints, batch: Batch
) -> Episodes:
    def select_entries(sequences: RaggedArray, codes: Array) -> tuple[Array, Ints]:
        starts = sequences.offsets[indices]
        lengths = sequences.offsets[indices + 1] - starts
        return codes[concatenate_ranges(starts, lengths)], compute_offsets(lengths)

    space = batch.dynamics.space
    states, offsets = select_entries(episodes.state_sequences, indexed.states)
    states = _find_copies(
        batch.groups, batch.states, groups[indices].repeat(np.diff(offsets)), states
    )
    actions = select_entries(episodes.action_sequences, indexed.actions)
    return copy.replace(
        episodes,
        state_sequences=RaggedArray(states, offsets, space.states),
        action_sequences=RaggedArray(*actions, space.actions),
        **{name: getattr(episodes, name)[indices] for name in episodes.compact._fields},
        names=indices if episodes.names is None else episodes.names[indices],
        clusters=None,
        terminated=None,
        default_terminated=None,
        done=None,
        covariates=frozendict(),
    )


def _select_states(table: Array, states: Ints) -> Array:
    """Return a (T, S or 1, ...) table of the template at `states`."""
    return table.take(states, axis=1) if table.shape[1] > 1 else table.repeat(len(states), axis=1)


def _list_rows(states: Ints, space: MdpSpace, row_count: int) -> Ints:
    """Return the rows of `states` in a matrix with a row for each pair, at one step or at each."""
    _, state_count, action_count = space.shape
    pairs = (states[:, None] * action_count + np.arange(action_count)).ravel()
    return (np.arange(0, row_count, state_count * action_count)[:, None] + pairs).ravel()


def _find_copies(all_groups: Ints, all_states: Ints, groups: Ints, states: Array) -> Ints:
    return np.searchsorted(all_groups << 32 | all_states, groups << 32 | states)


def _list_reachable_states(template: TabularSpec, sources: sparse.csr_array) -> Sequence[Ints]:
    """Return the states that each row of `sources` can reach. Equal rows share one array."""
    transitions, (_, state_count, action_count) = (
        template.dynamics.transitions,
        template.space.shape,
    )
    lengths = np.diff(transitions.offsets[::action_count].astype(np.int64))
    origins = (np.arange(len(lengths)) % state_count).repeat(lengths)
    graph = sparse.csr_array(
        (np.ones(len(origins)), (origins, transitions.columns)), (state_count, state_count)
    )
    offsets, targets = graph.indptr.astype(np.uint32), graph.indices.astype(np.uint32)
    by_row: dict[bytes, Ints] = {}
    state_lists = []
    for first, stop in pairwise(sources.indptr.tolist()):
        seeds = sources.indices[first:stop]
        if (key := seeds.tobytes()) not in by_row:
            is_source = np.bincount(seeds, minlength=state_count) > 0
            is_reached = reachability.find_reachable_nodes(offsets, targets, is_source)[0]
            by_row[key] = np.flatnonzero(is_reached)
        state_lists.append(by_row[key])
    return state_lists


def _insert_features(
    dense: Floats, matrix: sparse.csr_array | None, indices: Ints, values: Floats
) -> Features:
    """Return the features with (T or 1, m, A, k) `values` in the columns `indices`."""
    pair_shape, count = (values.shape[1], values.shape[2]), dense.shape[3]
    if matrix is None and len(values) <= len(dense):
        table = np.broadcast_to(dense, (len(dense), *pair_shape, count))
        features = Features.from_arrays(table, None, pair_shape)
        features.dense[..., indices] = values
        return features
    # In the sparse part, they do not give every other feature an axis for the step.
    added = sparse.csr_array(values.reshape(-1, len(indices)))
    added = added @ sparse.eye_array(count).tocsr()[indices]
    terms = [added] if matrix is None else [added, matrix]
    row_count = max(term.shape[0] for term in terms)
    total = sum(sparse.vstack([term] * (row_count // term.shape[0])) for term in terms)
    return Features.from_arrays(dense, sparse.csr_array(total), pair_shape)
