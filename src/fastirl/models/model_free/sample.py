"""Episodes validated against a model, as arrays of decisions and of transitions."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.feature_functions import format_action
from fastirl.data.horizons import check_within_horizon
from fastirl.data.vectors import format_vector, validate_vectors
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.models.model_free.survival import Survival, fit_survival
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


class Decisions(NamedTuple):
    """N decisions, episode after episode."""

    all_states: Floats
    """(entries, dim): the states of all episodes, with their final states."""
    state_indices: Ints
    """(N,): each decision's row in `all_states`."""
    actions: Ints
    episode_indices: Ints
    steps: Ints

    @property
    def states(self) -> Floats:
        """(N, dim)."""
        return self.all_states[self.state_indices]


@dataclass(frozen=True)
class Sample:
    """The N decisions of positive weight, sorted by action, and their transitions.

    Of the S states, the first N are those of the decisions, and the others are final states.
    """

    states: Floats
    """(S, dim)."""
    steps: Ints
    """(S,)."""
    features: Floats
    """(d, A, S)."""
    action_slices: list[slice]
    decision_indices: Ints
    """(N,): each decision's index in `Decisions`."""
    weights: Floats
    variance_weights: Floats
    next_indices: Ints
    """(N,): the index of each next state; arbitrary where the discount is 0."""
    discounts: Floats
    """(N,): the discount, or 0 if the transition terminates or is unobserved."""
    transition_factors: Floats
    """(N,): multiplies the weight of each transition; 0 if its outcome is unknown."""
    survival: Survival | None = None
    """If given, its probabilities multiply `discounts`, and replace the terminations."""

    def with_survival(self, survival: Survival) -> Sample:
        """Return this sample with the terminations of the modeled actions replaced."""
        factors, discounts = self.transition_factors.copy(), self.discounts * survival.probabilities
        for rows in survival.outcomes.action_slices:
            factors[rows] *= survival.outcomes.has_survived[rows]
        if self.survival:
            discounts /= self.survival.probabilities
        return replace(self, discounts=discounts, transition_factors=factors, survival=survival)

    def with_weights(self, weights: Floats) -> Sample:
        """Return this sample with other `weights`, (N,), to which any `survival` is refitted."""
        sample = replace(self, weights=weights)
        if (survival := self.survival) is None:
            return sample
        refitted = fit_survival(survival.outcomes, survival.terms, survival.design, weights)
        return sample.with_survival(refitted)

    @property
    def action_shares(self) -> Floats:
        """(A,): each action's share of the decisions."""
        return (
            np.array([self.weights[rows].sum() for rows in self.action_slices]) / self.weights.sum()
        )


def split_rows(rows: slice, size: int = 2048) -> list[slice]:
    """Return consecutive chunks of `rows`, whose arrays stay in the CPU cache."""
    return [
        slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)
    ]


def sum_outer_products(basis: Floats, weights: Floats, rows: slice) -> Floats:
    """Return the weighted Gram matrix, (K, K), of `basis`, (K, n), over the states `rows`."""
    total = np.zeros((len(basis),) * 2)
    for chunk in split_rows(rows):
        scaled = basis[:, chunk] * np.sqrt(weights[chunk])
        total += scaled @ scaled.T
    return total


def flatten_decisions(spec: ModelFreeSpec, episodes: Episodes) -> Decisions:
    """Validate `episodes`, and return their decisions."""
    if episodes.is_population:
        raise InputError("A ModelFree model needs sampled episodes, not those of `from_policy`.")
    if spec.horizon is not None:
        check_within_horizon(spec.horizon, episodes)
    indices = np.repeat(np.arange(len(episodes)), episodes.lengths)
    elapsed = np.arange(len(indices)) - episodes.action_sequences.offsets[indices]
    return Decisions(
        read_states(spec, episodes),
        episodes.state_sequences.offsets[indices] + elapsed,
        _find_action_indices(spec.actions, episodes),
        indices,
        episodes.first_step[indices] + elapsed,
    )


def read_states(spec: ModelFreeSpec, episodes: Episodes) -> Floats:
    """Return all states, (entries, dim), with named columns in the model's order."""
    states = validate_vectors(episodes.state_sequences, spec.state_dimension, "state")
    names, given_names = spec.state_names, episodes.state_names
    if names is None or given_names is None or len(given_names) == 1 or names == given_names:
        return states
    if set(names) != set(given_names):
        raise InputError(
            f"The state has the columns {list(given_names)}, but the model's are {list(names)}. "
            "Read the table with those, or rename its columns."
        )
    return states[:, [given_names.index(name) for name in names]]


def build_sample(spec: ModelFreeSpec, episodes: Episodes, decisions: Decisions) -> Sample:
    """Return the transitions from which continuation values are estimated."""
    lengths, owners = episodes.lengths, decisions.episode_indices
    last_indices = episodes.action_sequences.offsets[1:][lengths > 0] - 1
    is_terminated, is_observed = classify_last_transitions(spec, episodes)
    discounts, factors = np.full(len(owners), spec.discount), np.ones(len(owners))
    discounts[last_indices] *= (is_observed & ~is_terminated)[lengths > 0]
    factors[last_indices] = (is_observed | is_terminated)[lengths > 0]
    weights = episodes.weights[owners]
    if is_terminated.any() and not factors.all():
        # A termination is known without a final state, so it would be overrepresented.
        elapsed = decisions.steps - episodes.first_step[owners]
        ends = last_indices[is_terminated[lengths > 0]]
        observed = np.bincount(elapsed, weights * (discounts > 0))
        total = observed + np.bincount(elapsed, weights * (factors == 0))
        factors[ends] = np.divide(observed, total, np.ones(len(total)), where=total > 0)[
            elapsed[ends]
        ]
    if spec.horizon is not None:
        is_last_step = decisions.steps == spec.horizon - 1
        discounts[is_last_step] = factors[is_last_step] = 0.0

    included = np.flatnonzero(weights > 0)
    order = included[np.argsort(decisions.actions[included].astype(np.uint16), kind="stable")]
    rows = decisions.state_indices[order]
    final_decisions = last_indices[(discounts * weights)[last_indices] > 0]
    all_rows = np.append(rows, decisions.state_indices[final_decisions] + 1)
    positions = np.zeros(len(decisions.all_states) + 1, np.int64)
    positions[all_rows] = np.arange(len(all_rows))
    states = decisions.all_states[all_rows]
    steps = np.append(decisions.steps[order], decisions.steps[final_decisions] + 1)
    offsets = compute_offsets(np.bincount(decisions.actions[order], minlength=len(spec.actions)))
    sample = Sample(
        states,
        steps,
        spec.compute_features(states),
        [slice(start, stop) for start, stop in pairwise(offsets.tolist())],
        order,
        weights[order],
        episodes.variance_weights[owners[order]],
        positions[rows + 1],
        discounts[order],
        factors[order],
    )
    _check_transitions(spec, sample)
    return sample


def classify_last_transitions(spec: ModelFreeSpec, episodes: Episodes) -> tuple[Array, Array]:
    """Return whether each episode terminated, and whether its last transition is usable."""
    is_early = episodes.first_step + episodes.lengths != spec.horizon
    if episodes.default_terminated_error:
        raise InputError(episodes.default_terminated_error)
    if (flags := episodes.recorded_terminated) is not None:
        return flags & is_early, episodes.has_final_state
    if episodes.done is None:
        return np.zeros(len(episodes), bool), episodes.has_final_state
    # At the greatest length, a flag may be a termination or a time limit.
    is_longest = episodes.lengths == episodes.lengths.max()
    return episodes.done & is_early & ~is_longest, episodes.has_final_state & ~is_longest


def _check_transitions(spec: ModelFreeSpec, sample: Sample) -> None:
    """Raise `InputError` unless the transitions determine finite continuation values."""
    is_observed = sample.transition_factors > 0
    for index, rows in enumerate(sample.action_slices):
        if not is_observed[rows].any():
            cause = "is never followed by an observed state or a termination"
            raise InputError(
                f"The action {format_action(spec.actions[index])} "
                f"{cause if rows.stop > rows.start else 'is never taken'}, so its consequences "
                "cannot be estimated. Add episodes that take it, with their final states, or "
                "leave it out of `actions`."
            )
    if spec.horizon is None and spec.discount > 1 - 1e-7 and sample.discounts[is_observed].all():
        raise InputError(
            f"discount is {spec.discount:.12g} and no episode is flagged as terminated, so values "
            "have no useful bound. Give a discount of at most 0.999999, a `horizon`, or "
            "Demonstrations(..., terminated=flags)."
        )


def _find_action_indices(actions: Array, episodes: Episodes) -> Ints:
    """Return the index in `actions`, (A, k), of each observed action."""
    sequence = episodes.action_sequences
    if actions.dtype == object:
        labels = Labels(actions[:, 0])
        distinct, codes = np.unique(sequence.entries, return_inverse=True, axis=0)
        observed = distinct if sequence.labels is None else sequence.labels.array[distinct]
        indices = labels.find_indices(observed)[codes]
    else:
        indices = match_actions(actions, validate_vectors(sequence, actions.shape[1], "action"))
    if (indices < 0).any():
        position = int(np.argmax(indices < 0))
        entry = sequence.entries[position]
        text = format_vector(entry) if np.ndim(entry) else sequence.format_entry(position)
        raise InputError(
            f"In {episodes.format_location(sequence, position)}, the action {text} is not in "
            "`actions`. Add it there, or pass the value of the action, not its index. Invalid "
            f"actions: {(indices < 0).sum():,} of {len(indices):,}."
        )
    return indices


def match_actions(actions: Array, observed: Floats) -> Ints:
    """Return the index in `actions`, (A, k), of each row of `observed`, or -1 if it is absent."""
    indices, tolerances = np.full(len(observed), -1), 1e-7 * np.abs(actions).max(axis=0)
    for index, action in enumerate(actions):
        indices[(np.abs(observed - action) <= tolerances).all(axis=1)] = index
    return indices
