"""Operations on a spec whose transitions are relative frequencies in a sample of episodes.

If the model is fitted to that sample, in any order or with some episodes held out, each episode's
score includes its influence through the frequencies. If it is fitted to other episodes, the
frequencies are treated as an independent sample.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fastirl.base.loss import Method
from fastirl.data.episodes import Episodes
from fastirl.data.hashing import hash_episodes
from fastirl.demonstrations import Demonstrations
from fastirl.mdp.features import Features
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.influence import EstimatedTabularLoss
from fastirl.models.tabular.noise_probes import iter_perturbed_frequencies
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec
from fastirl.utils.arrays import Floats, concatenate_ranges


def attach_first_stage(spec: TabularSpec, estimate: FirstStageEstimate) -> TabularSpec:
    """Return the spec with its transitions marked as estimated, so unobserved ones are possible."""
    return replace(
        spec,
        dynamics=replace(spec.dynamics, has_empirical_transitions=True),
        first_stage=estimate,
        demonstrations=estimate.episodes,
    )


def build_estimated_loss(
    spec: TabularSpec, estimate: FirstStageEstimate, episodes: Episodes, method: Method
) -> EstimatedTabularLoss:
    """Return the loss of `episodes`, with the sampling error of the frequencies included."""
    aligned = _align_episodes(estimate, episodes)
    frequencies, sample = aligned or (estimate.frequencies, estimate.episodes)
    # The same sampling weights in another order or scale differ by rounding error.
    is_subset = aligned is not None and (episodes.weights <= sample.weights * (1 + 1e-12)).all()
    return EstimatedTabularLoss(
        spec.dynamics,
        spec.features,
        spec.feature_offsets,
        spec.start,
        episodes,
        method,
        frequencies=frequencies,
        first_stage_episodes=sample,
        overlapping_episodes=episodes if is_subset else None,
    )


def reestimate_transitions(
    spec: TabularSpec, estimate: FirstStageEstimate, episodes: Episodes
) -> TabularSpec:
    """Return the spec for its own sample under the weights of `episodes`; for others, itself."""
    if not isinstance(episodes, Demonstrations):
        return spec
    if (aligned := _align_episodes(estimate, episodes)) is None:
        return spec
    updated = FirstStageEstimate(episodes, aligned[0].with_weights_of(episodes), estimate.note)
    return _replace_estimate(spec, estimate.frequencies, updated)


def make_count_perturbation(
    spec: TabularSpec, estimate: FirstStageEstimate, fitted: FirstStageEstimate | None
) -> Callable[[Floats], TabularSpec]:
    """Return a map from a change in the outcome counts of `fitted` to the spec after it.

    The map is constant unless `estimate` and `fitted` count the same observations.
    """
    frequencies = estimate.frequencies
    if fitted is None or not np.array_equal(
        frequencies.observed_outcomes, fitted.frequencies.observed_outcomes
    ):
        return lambda _: spec
    counts = frequencies.count_outcomes(estimate.episodes)

    def perturb_counts(change: Floats) -> TabularSpec:
        # Scaling a whole multinomial has no effect, and observed transitions must stay possible.
        scaling = frequencies.proportions * frequencies.sum_by_multinomial(change)
        perturbed = frequencies.with_counts(np.maximum(counts + change - scaling, counts / 100))
        return _replace_estimate(spec, frequencies, estimate._replace(frequencies=perturbed))

    return perturb_counts


def iter_perturbed_specs(
    spec: TabularSpec, estimate: FirstStageEstimate, probe_count: int, scale: float
) -> Iterator[TabularSpec]:
    """Implement `NoiseProbing.iter_perturbed_models`. The specs have no first stage."""
    for frequencies in iter_perturbed_frequencies(spec, estimate, probe_count, scale):
        perturbed = estimate._replace(frequencies=frequencies)
        perturbed_spec = _replace_estimate(spec, estimate.frequencies, perturbed)
        yield replace(perturbed_spec, first_stage=None, unknown_transitions=None)


def _align_episodes(
    estimate: FirstStageEstimate, episodes: Episodes
) -> tuple[TransitionFrequencies, Episodes] | None:
    """Return the frequencies and their sample in the order of `episodes`, if that permutes it."""
    sample, frequencies = estimate.episodes, estimate.frequencies
    if _have_same_sequences(episodes, sample):
        return frequencies, sample
    states, sample_states = episodes.state_sequences, sample.state_sequences
    if len(episodes) != len(sample) or len(states.entries) != len(sample_states.entries):
        return None
    sample_hashes, hashes = hash_episodes(sample), hash_episodes(episodes)
    sample_order = np.lexsort((sample.weights, sample_hashes))
    order = np.lexsort((episodes.weights, hashes))
    if not np.array_equal(sample_hashes[sample_order], hashes[order]):
        return None
    matches = sample_order[np.argsort(order)]
    state_indices = concatenate_ranges(sample_states.offsets[matches], states.lengths)
    return (
        replace(frequencies, observed_outcomes=frequencies.observed_outcomes[state_indices]),
        episodes.with_weights(sample.weights[matches]),
    )


def _replace_estimate(
    spec: TabularSpec, old: TransitionFrequencies, estimate: FirstStageEstimate
) -> TabularSpec:
    """Return the spec with the transitions and arrival features that `estimate` implies."""
    new, transitions, features = estimate.frequencies, spec.dynamics.transitions, spec.features
    values = np.bincount(new.data_indices, new.term_probabilities, len(transitions.values))
    dynamics = replace(spec.dynamics, transitions=transitions._replace(values=values.astype(float)))
    if len(new.arrival_feature_indices):
        pair_shape, feature_count = features.state_action_shape, features.feature_count
        rows = np.searchsorted(transitions.offsets, new.data_indices, side="right") - 1
        change = np.zeros((len(transitions.offsets) - 1, feature_count))
        np.add.at(
            change,
            (rows[:, None], new.arrival_feature_indices),
            (new.term_probabilities - old.term_probabilities)[:, None] * new.arrival_feature_values,
        )
        table = features.unpadded_dense + change.reshape(-1, *pair_shape, feature_count)
        features = Features.from_arrays(table, features.sparse_matrix, pair_shape)
    return replace(
        spec,
        dynamics=dynamics,
        features=features,
        first_stage=estimate,
        demonstrations=estimate.episodes,
    )


def _have_same_sequences(first: Episodes, second: Episodes) -> bool:
    """Return whether two samples have the same episodes in the same order, whatever the weights."""
    return np.array_equal(first.first_step, second.first_step) and all(
        left is right
        or (
            np.array_equal(left.offsets, right.offsets)
            and np.array_equal(left.labeled_entries, right.labeled_entries)
        )
        for left, right in (
            (first.state_sequences, second.state_sequences),
            (first.action_sequences, second.action_sequences),
        )
    )
