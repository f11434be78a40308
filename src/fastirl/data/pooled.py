"""The episodes of several pooled models, indexed as one sequence of episodes."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from fastirl.data.compact import CompactAttributes
from fastirl.data.covariates import concatenate_covariates
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.weights import compute_mean_weight
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import Labels, to_python_label

type EpisodeSets = Sequence[Episodes] | Mapping[Any, Episodes]
"""One set of episodes per model, by position or by the model's label."""


class PooledEpisodes(Episodes):
    """The implementation of `PooledDemonstrations`, which documents it."""

    def __init__(self, sets: EpisodeSets) -> None:
        self.labels = (
            Labels.from_names(sets, len(sets), "sets") if isinstance(sets, Mapping) else None
        )
        self.input_sets: list[Episodes] = list(sets.values() if isinstance(sets, Mapping) else sets)
        self._check_input_sets()
        subsets = self.input_sets
        self.is_population = subsets[0].is_population
        self.set_offsets = compute_offsets(np.array([*map(len, subsets)]))
        for name in CompactAttributes._fields:
            setattr(self, name, np.concatenate([getattr(subset, name) for subset in subsets]))
        # The sets have different state spaces, so only the lengths of the sequences are kept.
        compact = self.compact
        self.state_sequences = _make_placeholder(compact.lengths + compact.has_final_state)
        self.action_sequences = _make_placeholder(compact.lengths)
        self.sets: list[Episodes | None] = list(subsets)
        if any(subset.weight_type == "sampling" for subset in subsets):
            self.weight_type, self.weights = "sampling", self._normalize_sampling_weights()
            self.sets = self._split_weights()
        self.names, self.origin, self.is_origin_known = None, 0, True
        self.clusters, self.cluster_labels = self._merge_clusters(), None
        self.has_declared_clusters = False
        self.covariates = concatenate_covariates([subset.covariates for subset in subsets])

    def __repr__(self) -> str:
        return f"Pooled{super().__repr__()[:-1]}, in {len(self.sets):,} sets)"

    @property
    @override
    def episodes(self) -> float:
        # Population data list single decisions, and each set counts as one episode.
        return float(len(self.sets)) if self.is_population else super().episodes

    @property
    @override
    def states(self) -> list:
        return [subset.states for subset in self.input_sets]

    @property
    @override
    def actions(self) -> list:
        return [subset.actions for subset in self.input_sets]

    @override
    def reweighted(self, weights: ArrayLike | None, *, weight_type: str | None = None) -> Self:
        other = super().reweighted(weights, weight_type=weight_type)
        # The input sets carry the type and the scale, also in a saved file.
        return other._with_input_sets(
            [
                copy.replace(
                    subset,
                    weights=np.ones(1),
                    weight_type=other.weight_type,
                    weight_scale=other.weight_scale,
                )
                for subset in self.input_sets
            ]
        )

    @override
    def with_weights(self, weights: ArrayLike | None) -> Self:
        other = super().with_weights(weights)
        other.sets = other._split_weights()
        return other

    @override
    def get_decision_states(self, episodes: Ints, decisions: Ints) -> Array:
        """Return keys that sort the decisions by their set, and within it by their state."""
        set_indices = np.searchsorted(self.set_offsets, episodes, side="right") - 1
        order, keys = np.argsort(set_indices, kind="stable"), set_indices.astype(float)
        bounds = compute_offsets(np.bincount(set_indices, minlength=len(self.sets)))
        for index, subset in enumerate(self.input_sets):
            if len(rows := order[bounds[index] : bounds[index + 1]]):
                local_episodes = episodes[rows] - self.set_offsets[index]
                states = subset.get_decision_states(local_episodes, decisions[rows])
                keys[rows] += _compute_sort_fractions(states, subset.state_sequences.labels)
        return keys

    @override
    def inherit_options(self, fitted: Episodes) -> Self:
        if not isinstance(fitted, PooledEpisodes) or len(fitted.sets) != len(self.sets):
            return self
        indices = range(len(self.sets))
        if self.labels and fitted.labels:
            indices = fitted.labels.find_indices(self.labels).tolist()
        return self._with_input_sets(
            [
                subset.inherit_options(fitted.input_sets[index])
                for subset, index in zip(self.input_sets, indices, strict=True)
            ]
        )

    @override
    def format_episode(self, episode: int) -> str:
        index = int(np.searchsorted(self.set_offsets, episode, side="right")) - 1
        name = self.input_sets[index].format_episode(episode - self.set_offsets[index])
        return f"{name} of {self._format_set(index)}"

    def _format_set(self, index: int) -> str:
        return f"set {self.labels[index] if self.labels else index!r}"

    def _check_input_sets(self) -> None:
        if not self.input_sets:
            raise InputError("There are no demonstrations. Give one set for each model.")
        for index, subset in enumerate(self.input_sets):
            if not isinstance(subset, Episodes) or isinstance(subset, PooledEpisodes):
                raise InputError(
                    f"{self._format_set(index)} is a {type(subset).__name__}. Give one "
                    "Demonstrations for each model."
                )
            if subset.is_population != self.input_sets[0].is_population:
                raise InputError(
                    f"Of {self._format_set(0)} and {self._format_set(index)}, one is population "
                    "data from `from_policy`, and would outweigh any sample. Fit them separately."
                )

    def replace_sets(self, input_sets: list[Episodes]) -> Self:
        """Return the pool of other versions of the same episodes, with the same weights."""
        other = type(self)(
            dict(zip(self.labels, input_sets, strict=True)) if self.labels else input_sets
        )
        other.clusters = self.clusters
        return other.with_weights(self.weights)

    def _with_input_sets(self, input_sets: list[Episodes]) -> Self:
        other = copy.replace(self, input_sets=input_sets)
        other.sets = other._split_weights()
        return other

    def _split_weights(self) -> list[Episodes | None]:
        """Return each set with its slice of `weights`, or None if all its decisions weigh 0."""
        has_decisions = np.add.reduceat(self.weights * self.lengths, self.set_offsets[:-1]) > 0
        sets: list[Episodes | None] = []
        for subset, is_used, (start, stop) in zip(
            self.input_sets, has_decisions, pairwise(self.set_offsets), strict=True
        ):
            weighted = subset.with_weights(self.weights[start:stop]) if is_used else None
            if weighted is not None and weighted.weight_type == "sampling":
                weighted.weight_scale = self.weight_scale
            sets.append(weighted)
        return sets

    def _normalize_sampling_weights(self) -> Floats:
        """Scale the sets with sampling weights to a joint mean of 1, which keeps their ratios."""
        for index, subset in enumerate(self.input_sets):
            if subset.weight_type == "frequency" and subset.is_weighted:
                raise InputError(
                    f"Some sets have sampling weights, but {self._format_set(index)} has frequency "
                    'weights. Give all weighted sets weight_type="sampling", or all '
                    'weight_type="frequency".'
                )
        is_sampling = np.repeat(
            [subset.weight_type == "sampling" for subset in self.input_sets],
            np.diff(self.set_offsets),
        )
        weights = np.concatenate([subset.given_weights for subset in self.input_sets])
        self.weight_scale = compute_mean_weight(weights[is_sampling])
        weights[is_sampling] /= self.weight_scale
        return weights

    def _merge_clusters(self) -> Ints | None:
        """Return cluster indices across the sets, matching clusters by the text of their labels."""
        if all(subset.clusters is None for subset in self.input_sets):
            return None
        codes_by_label: dict[str, int] = {}
        codes, next_unlabeled = [], len(self)  # there are no more labeled clusters than episodes
        for index, subset in enumerate(self.input_sets):
            clusters = subset.clusters
            if clusters is None and subset.weight_type == "frequency" and subset.weights.max() > 1:
                raise InputError(
                    f"Some sets have clusters, but {self._format_set(index)} has none and has "
                    "frequency weights above 1, which may count several clusters or one. Give "
                    "it `clusters` too."
                )
            if clusters is None or subset.cluster_labels is None:
                local_codes = np.arange(len(subset)) if clusters is None else clusters
                codes.append(next_unlabeled + local_codes)
                next_unlabeled += len(subset)
            else:
                texts = [str(to_python_label(label)) for label in subset.cluster_labels.tolist()]
                mapping = [codes_by_label.setdefault(text, len(codes_by_label)) for text in texts]
                codes.append(np.array(mapping)[clusters])
        labeled_sets = (subset for subset in self.input_sets if subset.cluster_labels is not None)
        if not all(subset.has_declared_clusters for subset in labeled_sets):
            check_label_variants(codes_by_label, "clusters of the pooled sets")
        return pd.factorize(np.concatenate(codes))[0].astype(np.int64)


def _make_placeholder(lengths: Ints) -> RaggedArray:
    """Return sequences of zeros with these lengths, which use no memory."""
    offsets = compute_offsets(lengths)
    return RaggedArray(np.broadcast_to(np.int8(0), offsets[-1]), offsets)


def _compute_sort_fractions(states: Array, labels: Labels | None) -> Floats:
    """Return numbers in [0, 1) in the order of the states' labels or first coordinates."""
    if labels is not None:
        names = labels.array
        ranks = np.argsort(np.argsort([*map(str, names)] if names.dtype == object else names))
        states = ranks[states]
    values = states.reshape(len(states), -1)[:, 0].astype(float)
    values -= values.min()
    return values / (2 * values.max() or 1.0)
