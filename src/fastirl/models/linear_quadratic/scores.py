"""Scores and Fisher information by group of decisions."""

from functools import cached_property

import numpy as np

from fastirl.base.loss import GroupScores
from fastirl.data.groups import Groups, expand_groups
from fastirl.models.linear_quadratic import kernels
from fastirl.models.linear_quadratic.controllers import GaussianController, QuadraticAdvantages
from fastirl.models.linear_quadratic.episodes import CenteredDecisions
from fastirl.models.linear_quadratic.system import Gaussian
from fastirl.numerics.simd import LANE_COUNT, aligned_zeros, round_up_to_lanes, symmetrize_gram
from fastirl.utils.arrays import Floats

# Groups are processed in blocks of this size, so that their sums fit in the CPU cache.
_GROUP_BLOCK_SIZE = 64


class QuadraticScorer:
    """A decision's score is its advantage; for Min-Max, plus the effect of transition noise."""

    def __init__(
        self,
        decisions: CenteredDecisions,
        controller: GaussianController,
        advantages: QuadraticAdvantages,
        *,
        with_transition_noise: bool = False,
        start: Gaussian | None = None,
    ) -> None:
        self.decisions, self.start = decisions, start
        self.with_transition_noise = with_transition_noise
        step_count, m, self.feature_count, k = advantages.linear_terms.shape
        width = round_up_to_lanes(self.feature_count)
        self.tables = (
            _pad_to_lanes(controller.whitened_residual_map.mT),
            _pad_to_lanes(advantages.linear_terms.transpose(0, 3, 1, 2)).reshape(
                step_count, k, m * width
            ),
            _pad_to_lanes(advantages.quadratic_terms.mT).reshape(step_count, m * m, width),
            _pad_to_lanes(advantages.quadratic_term_grams),
        )
        shapes = (
            (round_up_to_lanes(k + m),),
            (round_up_to_lanes(m),),
            (m, width),
            (m * m,),
            (width,),
        )
        self.workspace = tuple(aligned_zeros(*shape) for shape in shapes)
        self.successor_features = advantages.successor_features

    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        """Return the scores, (G, d), and optionally the information, (G, d, d), of `groups`."""
        decisions, feature_count = self.decisions, self.feature_count
        segment_weights, offsets, indices = expand_groups(
            groups, decisions.episodes.action_sequences.offsets
        )
        weights, group_count = segment_weights * decisions.decay_factors[indices], len(offsets) - 1
        group_indices = np.arange(group_count).repeat(np.diff(offsets))

        width = round_up_to_lanes(feature_count)
        scores = aligned_zeros(group_count, width)
        grams = aligned_zeros(group_count * with_information, width, width)
        keys = (
            group_indices // _GROUP_BLOCK_SIZE * decisions.system.step_count
            + decisions.steps[indices]
        )
        order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")
        batch = indices[order], weights[order], group_indices[order]
        kernels.accumulate_scores(
            decisions.kernel_arrays,
            batch,
            decisions.origin,
            self.tables,
            self.workspace,
            scores,
            grams,
        )
        if self.with_transition_noise:
            batch = tuple(part[decisions.has_next_decision[batch[0]]] for part in batch)
            kernels.accumulate_transition_noise(
                decisions.kernel_arrays,
                batch,
                decisions.origin,
                *self._transition_noise_arrays,
                scores,
            )
        scores = scores[:, :feature_count]
        if self.start is not None:
            self._add_start_scores(self.start, groups, scores)
        return scores, symmetrize_gram(grams, feature_count) if with_information else None

    def _add_start_scores(self, start: Gaussian, groups: Groups, scores: Floats) -> None:
        """Add each feature's value at the observed first state, minus its mean under `start`."""
        decisions = self.decisions
        (initial,) = np.nonzero(
            (groups.segment_starts == 0) & decisions.is_from_start[groups.segment_episodes]
        )
        rows = decisions.episodes.state_sequences.offsets[groups.segment_episodes[initial]]
        observed = decisions.get_augmented_states(rows)
        expected = np.append(
            start.mean - decisions.origin[: decisions.augmented_state_size - 1], 1.0
        )
        values = self.successor_features[0]
        partial = np.tensordot(observed - expected, values, 1)
        start_scores = (partial @ (observed + expected)[:, :, None])[..., 0]
        start_scores -= np.einsum("ajb,ab->j", values[:-1, :, :-1], start.covariance)
        group_indices = np.searchsorted(groups.offsets, initial, side="right") - 1
        np.add.at(scores, group_indices, groups.segment_weights[initial, None] * start_scores)

    @cached_property
    def _transition_noise_arrays(self) -> tuple[tuple[Floats, ...], tuple[Floats, ...]]:
        """The tables and the workspace of `kernels.accumulate_transition_noise`."""
        system, k = self.decisions.system, self.decisions.augmented_state_size
        rows, columns = np.tril_indices(k)
        next_values = self.successor_features[bool(system.horizon) :].mT[:, rows, columns]
        next_values *= system.discount * np.where(rows == columns, 1.0, 2.0)[:, None]
        noise = np.pad(system.noise_covariances[:, rows, columns], [(0, 0), (0, LANE_COUNT)])
        lengths = k + system.control_count, k, k, len(rows) + LANE_COUNT, self.feature_count
        return (
            (
                _pad_to_lanes(system.transition_matrices.mT),
                _pad_to_lanes(noise),
                _pad_to_lanes(next_values),
            ),
            tuple(aligned_zeros(round_up_to_lanes(length)) for length in lengths),
        )


def _pad_to_lanes(array: Floats) -> Floats:
    """Return a copy of `array` whose last axis is padded to a multiple of the SIMD width."""
    padded = aligned_zeros(*array.shape[:-1], round_up_to_lanes(array.shape[-1]))
    padded[..., : array.shape[-1]] = array
    return padded
