"""Episodes validated against a linear-quadratic model, and reduced to second moments."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.horizons import check_within_horizon, is_observed_from_start
from fastirl.data.vectors import format_vector, validate_vectors
from fastirl.models.linear_quadratic import kernels
from fastirl.models.linear_quadratic.system import Gaussian, LinearSystem, compute_psd_factor
from fastirl.numerics.simd import aligned_zeros, round_up_to_lanes, symmetrize_gram
from fastirl.utils.arrays import Bools, Floats, Ints, find_first_true
from fastirl.utils.exceptions import InputError

# Rows are processed in blocks that fit in the CPU cache.
_BLOCK_SIZE = 2048
# Rows buffered per step. With a power of two, the steps would compete for the same cache sets.
_MAX_BUFFERED_ROWS = 63
# A residual below this fraction of a coordinate's scale is attributed to rounding in the data.
_ROUNDING_TOLERANCE = 1e-4


class CenteredDecisions:
    """N decisions, in the order of `action_sequences.entries`, relative to an origin near them.

    Moments about a distant origin would lose precision. A decision's weight is its episode's weight
    times `decay` to the power of the steps since the episode's first observation.
    """

    def __init__(self, episodes: Episodes, system: LinearSystem, decay: float) -> None:
        self.episodes, self.augmented_state_size = episodes, system.augmented_state_size
        self.states = validate_vectors(
            episodes.state_sequences, system.augmented_state_size - 1, "state"
        )
        self.actions = validate_vectors(episodes.action_sequences, system.control_count, "action")
        if system.horizon is not None:
            check_within_horizon(system.horizon, episodes)
        self.is_from_start = is_observed_from_start(episodes, system.horizon)
        lengths = episodes.lengths
        elapsed_steps = np.arange(len(self.actions)) - episodes.action_sequences.offsets[
            :-1
        ].repeat(lengths)
        self.state_indices = elapsed_steps + episodes.state_sequences.offsets[:-1].repeat(lengths)
        self.steps = (elapsed_steps + episodes.first_step.repeat(lengths)) * bool(system.horizon)
        self.decay_factors = (decay ** np.arange(lengths.max()))[elapsed_steps]
        self.weights = episodes.weights.repeat(lengths) * self.decay_factors
        self.positive_weight_indices = np.flatnonzero(self.weights > 0)
        self.kernel_arrays = self.states, self.actions, self.state_indices, self.steps, self.weights

        sample = self.positive_weight_indices[
            np.linspace(0, len(self.positive_weight_indices) - 1, 257).astype(int)
        ]
        means = (
            self.states[self.state_indices[sample]].mean(axis=0),
            self.actions[sample].mean(axis=0),
        )
        self.origin = np.concatenate([means[0], [0.0], means[1]])
        self.system = system.shift_origin(self.origin)

    def get_pairs(self, indices: Ints) -> Floats:
        """Return z, (len(indices), p), for the decisions at `indices`."""
        pairs = np.empty((len(indices), len(self.origin)))
        pairs[:, : self.augmented_state_size - 1] = self.states.take(
            self.state_indices[indices], axis=0
        )
        pairs[:, self.augmented_state_size - 1] = 1.0
        pairs[:, self.augmented_state_size :] = self.actions.take(indices, axis=0)
        pairs -= self.origin
        return pairs

    def get_augmented_states(self, rows: Ints) -> Floats:
        """Return y, (len(rows), k), for `rows` of `states`."""
        states = np.ones((len(rows), self.augmented_state_size))
        states[:, :-1] = (
            self.states.take(rows, axis=0) - self.origin[: self.augmented_state_size - 1]
        )
        return states

    def iter_step_blocks(self, indices: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield a step, and the positions in `indices` of a block of decisions at that step."""
        steps = self.steps[indices].astype(np.min_scalar_type(self.system.step_count))
        order, end = np.argsort(steps, kind="stable"), 0
        for step, count in enumerate(np.bincount(steps).tolist()):
            begin, end = end, end + count
            for first in range(begin, end, _BLOCK_SIZE):
                yield step, order[first : min(first + _BLOCK_SIZE, end)]

    def compute_moments(self, indices: Ints) -> Floats:
        """Return the weighted sums of z z' by step, (T, p, p), over the decisions at `indices`."""
        step_count, size = self.system.step_count, len(self.origin)
        buffer_length = min(1 + len(indices) // step_count, _MAX_BUFFERED_ROWS)
        moments = aligned_zeros(step_count, round_up_to_lanes(size), round_up_to_lanes(size))
        pairs = aligned_zeros(step_count, buffer_length, round_up_to_lanes(size))
        buffers = pairs, np.zeros((step_count, buffer_length)), np.zeros(step_count, np.int64)
        kernels.accumulate_moments(self.kernel_arrays, indices, self.origin, buffers, moments)
        return np.ascontiguousarray(symmetrize_gram(moments, size))

    @cached_property
    def moments(self) -> Floats:
        """(T, p, p): the weighted sums of z z' over all decisions."""
        moments = self.compute_moments(self.positive_weight_indices)
        if not np.abs(moments).max() < 1e150:
            raise InputError("The states or actions are so large that they overflow. Rescale them.")
        return moments

    @cached_property
    def coordinate_scales(self) -> Floats:
        """(p,): each coordinate's RMS distance from the origin or, if constant, its magnitude."""
        squares = np.einsum("taa->a", self.moments)
        scales, origin_magnitudes = (
            np.sqrt(squares / squares[self.augmented_state_size - 1]),
            np.abs(self.origin),
        )
        return np.where(
            scales > 1e-13 * origin_magnitudes,
            scales,
            np.where(origin_magnitudes > 0, origin_magnitudes, 1.0),
        )

    @cached_property
    def has_next_decision(self) -> Bools:
        """(N,): whether each decision is followed by another."""
        has_next = np.ones(len(self.actions), bool)
        has_next[self.episodes.action_sequences.offsets[1:] - 1] = False
        return has_next

    @property
    def transition_indices(self) -> Ints:
        """The decisions of positive weight that are followed by another."""
        return self.positive_weight_indices[self.has_next_decision[self.positive_weight_indices]]

    def compute_transition_noise_moments(self, start: Gaussian | None) -> Floats:
        """Return the expected minus the observed state moments, (T, k, k)."""
        system, k = self.system, self.augmented_state_size
        offsets = self.episodes.action_sequences.offsets
        self._check_transition_support()
        is_nonempty = self.episodes.lengths > 0
        continuing_moments = self.moments - self.compute_moments(offsets[1:][is_nonempty] - 1)
        observed = self.moments - self.compute_moments(offsets[:-1][is_nonempty])
        noise_moments = system.propagate_moments(continuing_moments) - observed[:, :k, :k]
        if start is not None:
            start = Gaussian(start.mean - self.origin[: k - 1], start.covariance)
            rows = self.episodes.state_sequences.offsets[:-1][self.is_from_start]
            weights = self.episodes.weights[self.is_from_start]
            expected = np.broadcast_to(start.second_moments[-1], (len(rows), k))
            projection = self._compute_off_support_projection(np.pad(start.covariance, (0, 1)))
            observed = self._validate_state_support(rows, expected, projection, "start")
            noise_moments[0] += (
                weights.sum() * start.second_moments - (observed.T * weights) @ observed
            )
        noise_moments[:, -1, -1] = 0.0
        return (noise_moments + noise_moments.mT) / 2

    def iter_expected_transitions(self) -> Iterator[tuple[int, Ints, Floats]]:
        """Yield a step, a block of its `transition_indices`, and their expected next y."""
        transition_indices = self.transition_indices
        transitions = self.system.broadcast_to_steps(self.system.transition_matrices)
        for step, block in self.iter_step_blocks(transition_indices):
            yield (
                step,
                transition_indices[block],
                self.get_pairs(transition_indices[block]) @ transitions[step].T,
            )

    def _check_transition_support(self) -> None:
        """Raise `InputError` if a transition lies outside the support of singular noise."""
        projection = self._compute_off_support_projection(self.system.noise_covariances)
        state_scales = self.coordinate_scales[: self.augmented_state_size - 1]
        if np.abs(projection[:, :, :-1] * state_scales).max() > 1e-6:
            projection = self.system.broadcast_to_steps(projection)
            for step, indices, expected in self.iter_expected_transitions():
                self._validate_state_support(
                    self.state_indices[indices] + 1, expected, projection[step], "noise"
                )

    def _compute_off_support_projection(self, covariance: Floats) -> Floats:
        """Return the map from a residual to its scaled part outside the range of `covariance`."""
        scales = self.coordinate_scales[: self.augmented_state_size]
        factor = compute_psd_factor(covariance) / scales[:, None]
        return (np.eye(self.augmented_state_size) - factor @ np.linalg.pinv(factor)) / scales

    def _validate_state_support(
        self, rows: Ints, expected: Floats, projection: Floats, source: str
    ) -> Floats:
        """Return y at `rows`, or raise `InputError` if the argument `source` cannot produce it."""
        observed = self.get_augmented_states(rows)
        is_impossible = np.abs((observed - expected) @ projection.T) > _ROUNDING_TOLERANCE
        if not is_impossible.any():
            return observed
        index, episodes = find_first_true(is_impossible)[0], self.episodes
        mean = (expected[index] + self.origin[: self.augmented_state_size])[:-1]
        context = ""
        if source == "noise":
            action = self.actions[np.searchsorted(self.state_indices, rows[index] - 1)]
            state = self.states[rows[index] - 1]
            context = f" after state {format_vector(state)} and action {format_vector(action)}"
        raise InputError(
            f"In {episodes.format_location(episodes.state_sequences, rows[index])}, the state is "
            f"{format_vector(self.states[rows[index]])}, but{context} the model expects "
            f"{format_vector(mean)}, and its `{source}` cannot explain the difference. Min-Max "
            "depends on that distribution: correct it, or use method='mle', which does not."
            + " LinearQuadratic.from_demonstrations estimates `noise`."
            * (source == "noise")
        )
