"""The validated, immutable definition of a sampled model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fastirl.data.episodes import Episodes
from fastirl.models.sampled.draws import Draws
from fastirl.models.sampled.inputs import TrajectoryTable
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels


@dataclass(frozen=True, eq=False)
class SampledSpec:
    """M draws from G starts. Arrays are in input order, except those of `draws`."""

    names: tuple[str, ...]
    temperature: float
    shape: tuple[int, ...]
    """The shape of the input without its feature axis: (M,) or (G, M / G)."""
    totals: Floats
    """(M, d), in the units of the input."""
    log_weights: Floats
    """(M,): the log importance weights."""
    starts: Labels
    start_indices: Ints
    """(M,): each draw's index in `starts`."""
    sort_order: Ints
    """(M,): the input row of each row of `draws`."""
    draws: Draws
    start_probabilities: Floats
    """(G,): uniform or, in a fit, the observed shares."""

    @classmethod
    def from_table(cls, table: TrajectoryTable, temperature: float) -> Self:
        """Group the rows of `table` by start, and center their totals."""
        log_weights, labels = table.validate_log_weights(), table.validate_starts()
        start_indices, unique_labels = pd.factorize(
            np.zeros(len(table.totals), int) if labels is None else labels
        )
        starts = Labels.from_names(unique_labels, len(unique_labels), "starts")
        positive_counts = np.bincount(start_indices, log_weights > -np.inf)
        if positive_counts.min() < 2:
            raise InputError(
                f"Start {starts[positive_counts.argmin()]!r} has "
                f"{format_count(positive_counts.min(), 'draw')} of positive weight, so its choice "
                "is determined. Each start needs at least 2 draws, and usually many more."
            )
        sort_order = np.argsort(start_indices, kind="stable")
        draw_counts = np.bincount(start_indices)
        offsets = compute_offsets(draw_counts)
        scaled_totals = table.totals.take(sort_order, axis=0)
        scaled_totals /= temperature
        centers = sum_segments(scaled_totals, (1 / draw_counts).repeat(draw_counts), offsets)
        scaled_totals -= centers.repeat(draw_counts, axis=0)
        scaled_log_weights = log_weights[sort_order] - np.log(draw_counts).repeat(draw_counts)
        return cls(
            names=table.names,
            temperature=temperature,
            shape=table.shape,
            totals=table.totals,
            log_weights=log_weights,
            starts=starts,
            start_indices=start_indices,
            sort_order=sort_order,
            draws=Draws(scaled_totals, centers, scaled_log_weights, offsets),
            start_probabilities=np.full(len(starts), 1 / len(starts)),
        )

    @property
    def draw_start_labels(self) -> Array:
        """(M,): the label of each draw's start."""
        return self.starts.array[self.start_indices]

    def has_same_draws(self, other: SampledSpec) -> bool:
        """Return whether `other` has the same starts and weights; its features may differ."""
        has_same_starts = np.array_equal(self.start_indices, other.start_indices)
        return has_same_starts and np.array_equal(self.log_weights, other.log_weights)

    def encode_starts(self, episodes: Episodes) -> Ints:
        """Return each episode's index in `starts`, raising `InputError` if it has none."""
        states, totals = episodes.state_sequences, episodes.action_sequences
        is_one_step = (episodes.lengths == 1).all() and states.entries.shape == (len(episodes),)
        feature_count = len(self.names)
        if not is_one_step or totals.labels is not None or totals.entries[0].size != feature_count:
            raise InputError(
                f"A Sampled model needs each trajectory as a start and {feature_count} feature "
                "totals. Build the demonstrations with `model.demonstrations(totals, starts=...)`."
            )
        if states.labels is None:
            codes, labels = pd.factorize(states.entries)
        else:
            codes, labels = states.entries, states.labels
        indices = self.starts.find_indices(labels)[codes]
        if indices.min() < 0:
            (episode,) = find_first_true(indices < 0)
            suggestion = self.starts.format_suggestion(labels[codes[episode]])
            raise InputError(
                f"In {episodes.format_episode(episode)}, the start is "
                f"{states.format_entry(episode)}, which has no draws.{suggestion} Add draws from "
                "it, or correct it."
            )
        return indices
