"""Observed episodes as read-only arrays: n sequences of states and actions, with weights."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from fastirl.data.compact import (
    CompactAttributes,
    EpisodeAttribute,
    compress_constant,
    sum_over_episodes,
)
from fastirl.data.covariates import (
    CATEGORICAL_DTYPES,
    Covariates,
    CovariatesLike,
    validate_covariates,
)
from fastirl.data.ragged import RaggedArray, SequencesLike, factorize_labels
from fastirl.data.terminations import validate_terminated
from fastirl.data.weights import (
    WeightType,
    compute_mean_weight,
    infer_weight_type,
    validate_weight_type,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints, find_first_true, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.label_variants import check_label_variants
from fastirl.utils.labels import to_python_label
from fastirl.utils.typing import Label

ZERO_WEIGHTS_MESSAGE = "Every decision has weight 0. Give at least one a positive weight."

type LabelsLike = ArrayLike | Sequence[Label]


class EpisodeOptions(TypedDict, total=False):
    """The keyword arguments of `Episodes`."""

    weights: ArrayLike | None
    weight_type: str | None
    first_step: ArrayLike | None
    clusters: LabelsLike | None
    names: LabelsLike | None
    covariates: CovariatesLike | None
    terminated: ArrayLike | None


class Episodes:
    """The part of `Demonstrations` that losses use. That class documents the parameters."""

    episode_noun = "episode"
    """The word for one episode in summaries and messages."""
    is_population = False
    """Whether these are the whole population, as `from_policy` returns, and not a sample."""
    is_out_of_core = False
    """Whether the data stay on disk, so that only totals and `iter_partitions` are available."""
    partition_name = ""
    """For one partition of out-of-core episodes, its name in messages."""
    discount_factors: Floats | float = 1.0
    """For population data, the factor by which Min-Max multiplies each weight."""
    weight_type: WeightType = "frequency"
    """Whether `weights` count independent copies, or are sampling weights."""
    weight_scale = 1.0
    """The divisor of the input weights: for sampling weights, their mean."""
    terminated: Bools | None = None
    """(n,): whether the environment reported termination; None if not recorded."""
    default_terminated: Bools | None = None
    """(n,): a column `terminated` that no option named. Only `ModelFree` models use it."""
    default_terminated_error = ""
    """Why such a column could not be read."""
    done: Bools | None = None
    """(n,): whether an episode terminated or was truncated, if the source does not say which."""
    covariates: Covariates = frozendict()
    """(n,) arrays by name: numbers or labels that are constant within each episode."""
    state_names: tuple[str, ...] | None = None
    """The columns of the state, if it was read from a table."""
    cluster_copies: Floats | None = None
    """(n,): in a resample, how many independent copies of its cluster each weight includes."""
    has_declared_clusters = False
    """Whether the cluster labels were categorical, so that similar spellings are distinct."""
    lengths = EpisodeAttribute[Ints]()
    """(n,): the number of decisions in each episode."""
    first_step = EpisodeAttribute[Ints]()
    """(n,): the time of each episode's first decision."""
    weights = EpisodeAttribute[Floats]()
    """(n,): frequencies, or sampling weights with mean 1."""
    is_resumed = EpisodeAttribute[Bools]()
    """(n,): whether the first state is known not to be a draw from the model's start."""
    has_final_state = EpisodeAttribute[Bools]()
    """(n,): whether the state after the last decision was observed."""

    def __init__(
        self,
        states: SequencesLike,
        actions: SequencesLike,
        *,
        weights: ArrayLike | None = None,
        weight_type: str | None = None,
        first_step: ArrayLike | None = None,
        clusters: LabelsLike | None = None,
        names: LabelsLike | None = None,
        covariates: CovariatesLike | None = None,
        terminated: ArrayLike | None = None,
    ) -> None:
        self.state_sequences = RaggedArray.from_sequences(states, "states")
        self.action_sequences = RaggedArray.from_sequences(actions, "actions")
        if self.state_sequences.sequence_count != self.action_sequences.sequence_count:
            raise InputError(
                f"states has {self.state_sequences.sequence_count} episodes but actions has "
                f"{self.action_sequences.sequence_count}. Give both for every episode."
            )
        if not self.action_sequences.entry_count:
            raise InputError("The demonstrations hold no decisions. Give at least one action.")
        self.lengths = lengths = self.action_sequences.compact_lengths.copy()
        self.names = (
            None if names is None else self._validate_per_episode(np.asarray(names), "names")
        )
        self.first_step = first_steps = self._validate_first_step(first_step)
        # A table's steps may be ages or years: messages add `origin` back, and a horizon needs it.
        self.origin = 0
        self.is_origin_known = True
        self.is_resumed = first_steps > 0
        self.has_final_state = self._validate_final_states(lengths)
        self.weights, self.weight_type, self.weight_scale = self._normalize_weights(
            weights, weight_type
        )
        # The user's label for each cluster index, which matches clusters across pooled sets.
        self.cluster_labels: Array | None = None
        self.has_declared_clusters = False
        self.clusters = None if clusters is None else self._validate_clusters(clusters)
        if terminated is not None:
            self.terminated = validate_terminated(terminated, len(self))
        if covariates is not None:
            self.covariates = validate_covariates(covariates, len(self), self.format_episode)
        self._check_no_missing_entries(self.state_sequences, "state")
        self._check_no_missing_entries(self.action_sequences, "action")

    def __len__(self) -> int:
        return self.action_sequences.sequence_count

    def __repr__(self) -> str:
        decision_count = self.action_sequences.entry_count
        return f"Demonstrations({decision_count:,} decisions in {len(self):,} episodes)"

    def __replace__(self, /, **changes: object) -> Self:
        """Implement `copy.replace`. The copy shares the arrays, and is not validated again."""
        other = copy.copy(self)
        for name, value in changes.items():
            if name not in self.__dict__ and not hasattr(type(self), name):
                raise TypeError(f"{type(self).__name__} has no attribute {name!r} to replace.")
            setattr(other, name, value)
        return other

    @property
    def states(self) -> Array | list:
        """Each episode's states, with any final state: (n, T, ...), or a list if lengths differ."""
        return self.state_sequences.to_sequences()

    @property
    def actions(self) -> Array | list:
        """Each episode's actions: (n, T, ...), or a list if the lengths differ."""
        return self.action_sequences.to_sequences()

    @property
    def compact(self) -> CompactAttributes:
        """The per-episode attributes, with shape (1,) where they are stored as a constant."""
        stored = self.__dict__  # attribute access would expand them
        return CompactAttributes._make(stored[name] for name in CompactAttributes._fields)

    @property
    def episodes(self) -> float:
        """The weighted number of episodes."""
        return sum_over_episodes(self.compact.weights, len(self))

    @property
    def decisions(self) -> float:
        """The weighted number of decisions."""
        compact = self.compact
        return sum_over_episodes(compact.weights * compact.lengths, len(self))

    @property
    def labeled_clusters(self) -> Array | None:
        """(n,): each episode's cluster, by the user's label if there is one."""
        labels = self.cluster_labels
        return self.clusters if labels is None else labels[self.clusters]

    @property
    def recorded_terminated(self) -> Bools | None:
        """(n,): `terminated` or, without it, `default_terminated`."""
        return self.default_terminated if self.terminated is None else self.terminated

    @property
    def squared_weight_sum(self) -> float:
        """The sum of the squared weights."""
        return sum_over_episodes(self.compact.weights**2, len(self))

    @property
    def is_weighted(self) -> bool:
        """Whether there are sampling weights, or frequencies other than 0 and 1."""
        weights = self.compact.weights
        return self.weight_type == "sampling" or bool(((weights != 0) & (weights != 1)).any())

    @property
    def given_weights(self) -> Floats:
        """(n,): each episode's weight, on the scale of the input."""
        return self.weights * self.weight_scale

    @property
    def variance_weights(self) -> Floats:
        """(n,): each episode's multiplier in the variance of a weighted sum."""
        return self.weights**2 if self.weight_type == "sampling" else self.weights

    @property
    def design_effect(self) -> float:
        """The variance of a weighted sum, relative to that of `episodes` unweighted episodes."""
        ratio = self.squared_weight_sum / self.episodes
        # A frequency above 1 represents copies, each of which has weight 1.
        return ratio if self.weight_type == "sampling" else min(ratio, 1.0)

    @property
    def sample_size(self) -> tuple[float, float]:
        """The numbers of observed episodes and decisions. Sampling weights do not change them."""
        if self.weight_type == "frequency":
            return self.episodes, self.decisions
        is_included = self.weights > 0
        return float(is_included.sum()), float(self.lengths[is_included].sum())

    def reweighted(self, weights: ArrayLike | None, *, weight_type: str | None = None) -> Self:
        """Return the same episodes with other weights. A weight of 0 excludes an episode.

        Parameters
        ----------
        weights : (n,) array or None
            Frequencies if all are whole numbers, and otherwise sampling weights, as in the
            constructor. None gives every episode weight 1.
        weight_type : "frequency" or "sampling", optional
            Overrides that rule. The weights of `from_policy` stay frequencies by default.

        Returns
        -------
        Demonstrations
            Of the same class, with the same clusters, names and times.
        """
        if self.is_population and weight_type is None and weights is not None:
            weight_type = "frequency"  # expected counts, whose scale matters
        values, resolved_type, scale = self._normalize_weights(weights, weight_type)
        return copy.replace(self, weights=values, weight_type=resolved_type, weight_scale=scale)

    def with_weights(self, weights: ArrayLike | None) -> Self:
        """Return the same episodes with `weights`, (n,), stored unscaled, as resampling needs.

        Unlike `reweighted`, this keeps `weight_type` and `weight_scale`.
        """
        return copy.replace(self, weights=self._validate_weights(weights))

    def list_covariate_names(self) -> list[str]:
        """Return the names that `require_covariates` may find."""
        return list(self.covariates)

    def require_covariates(self, names: Sequence[str]) -> Covariates:
        """Return the covariates with these names, which a model uses."""
        if missing := [name for name in names if name not in self.covariates]:
            raise InputError(
                f"The model uses the covariate {missing[0]!r}, but the {self.episode_noun}s have "
                f"{', '.join(self.covariates) or 'none'}. Read them with covariates={[*names]}."
            )
        return frozendict({name: self.covariates[name] for name in names})

    def iter_partitions(self) -> Iterator[Episodes]:
        """Yield the episodes in partitions that fit in memory."""
        yield self

    def get_decision_states(self, episodes: Ints, decisions: Ints) -> Array:
        """Return the state entry that was known before each decision.

        `episodes` and `decisions`, both (m,), are episode indices and indices within the episode.
        """
        return self.state_sequences.entries[self.state_sequences.offsets[episodes] + decisions]

    def inherit_options(self, fitted: Episodes) -> Self:
        """Return these episodes with any unset reader option taken from `fitted`."""
        return self

    def format_episode(self, episode: int) -> str:
        """Return the name in messages of the episode with this index."""
        label = to_python_label(episode if self.names is None else self.names[episode])
        return f"{self.episode_noun} {label!r}"

    def format_location(self, sequence: RaggedArray, position: int) -> str:
        """Return the episode and step of `sequence.entries[position]`, in the user's labels."""
        episode = int(np.searchsorted(sequence.offsets, position, side="right")) - 1
        step = position - sequence.offsets[episode] + self.first_step[episode] + self.origin
        return f"{self.format_episode(episode)}, step {step}"

    def _validate_per_episode(self, values: Array, name: str) -> Array:
        if values.shape != (len(self),):
            raise InputError(
                f"{name} has shape {values.shape}. Give one entry for each of the "
                f"{len(self)} episodes."
            )
        return values.copy()

    def _check_episodes(self, is_invalid: Bools, values: Array, name: str, remedy: str) -> None:
        if is_invalid.any():
            (episode,) = find_first_true(is_invalid)
            raise InputError(
                f"In {self.format_episode(episode)}, {name} is {values[episode]}. {remedy}"
            )

    def _validate_first_step(self, first_step: ArrayLike | None) -> Ints:
        if first_step is None:
            return np.zeros(1, np.int64)
        steps = validate_numeric(first_step, "first_step")
        steps = steps[None] if steps.ndim == 0 else self._validate_per_episode(steps, "first_step")
        is_valid = (steps >= 0) & (steps < 2.0**62) & (steps == np.floor(steps))
        self._check_episodes(
            ~is_valid, steps, "first_step", "It must be a whole number, 0 or more."
        )
        return compress_constant(steps).astype(np.int64)

    def _validate_final_states(self, lengths: Ints) -> Bools:
        """Return whether each episode has one more state than actions."""
        extra_counts = self.state_sequences.compact_lengths - lengths
        is_invalid = (extra_counts < 0) | (extra_counts > 1)
        if is_invalid.any():
            (episode,) = find_first_true(is_invalid)
            raise InputError(
                f"In {self.format_episode(episode)}, there are "
                f"{self.state_sequences.lengths[episode]} states and {self.lengths[episode]} "
                "actions. Give one state for each action and, optionally, the final state."
            )
        return extra_counts == 1

    def _normalize_weights(
        self, weights: ArrayLike | None, weight_type: str | None
    ) -> tuple[Floats, WeightType, float]:
        """Return `weights`, `weight_type` and `weight_scale` for the user's arguments."""
        values = self._validate_weights(weights)
        if weight_type is None:
            resolved_type = infer_weight_type(values)
        else:
            resolved_type = validate_weight_type(weight_type)
            if weights is None:
                raise InputError(
                    f"weight_type={weight_type!r} is given without weights. Give `weights`, or "
                    "omit `weight_type`."
                )
        scale = 1.0
        if resolved_type == "sampling":
            scale = compute_mean_weight(values)
            values /= scale
        return values, resolved_type, scale

    def _validate_weights(self, weights: ArrayLike | None) -> Floats:
        if weights is None:
            return np.ones(1)
        values = self._validate_per_episode(validate_numeric(weights, "weights"), "weights")
        values = values.astype(float, copy=False)
        is_valid = np.isfinite(values) & (values >= 0)
        self._check_episodes(~is_valid, values, "the weight", "It must be finite and not negative.")
        if not ((values > 0) & (self.action_sequences.compact_lengths > 0)).any():
            raise InputError(ZERO_WEIGHTS_MESSAGE)
        return values

    def _validate_clusters(self, clusters: LabelsLike) -> Ints:
        """Return the cluster indices, and set `cluster_labels` and `has_declared_clusters`."""
        values = self._validate_per_episode(np.asarray(clusters), "clusters")
        codes, labels = factorize_labels(values)
        dtype_name = str(getattr(clusters, "dtype", ""))
        self.has_declared_clusters = dtype_name.startswith(CATEGORICAL_DTYPES)
        if values.dtype.kind in "OUT" and not self.has_declared_clusters:
            check_label_variants(labels, "clusters")
        self.cluster_labels = labels.array
        self._check_episodes(codes < 0, values, "the cluster", "Give every episode a cluster.")
        return codes

    def _check_no_missing_entries(self, sequence: RaggedArray, kind: str) -> None:
        if sequence.labels is None and sequence.dtype.kind != "f":
            return
        entries = sequence.entries
        is_missing = ~np.isfinite(entries) if sequence.labels is None else entries < 0
        if is_missing.any():
            position = find_first_true(is_missing)[0]
            value = entries[position] if sequence.labels is None else "missing"
            raise InputError(
                f"In {self.format_location(sequence, position)}, the {kind} is {value}. Correct "
                "it; if it is padding, pass a list of episodes of different lengths instead."
            )
