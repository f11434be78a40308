"""The effect of estimated dynamics on the gradient of a linear-quadratic loss.

Let D_t be the signed pair moments under the policy, minus the observed pairs whose next value the
loss takes in expectation. With the transition matrix F and the noise covariance S,

    d loss / d F = 2 discount sum_t V_{t+1} F D_t,
    d loss / d S = discount sum_t V_{t+1} (the total weight in D_t).

In theta_j, the derivative of V is the successor feature j. That of D follows from the change in
the policy: the advantage e' L y + e' H e shifts the whitened residual e by L y, and its covariance
by 2 H.
"""

from functools import cached_property

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.data.grouping import group_by_cluster_or_block
from fastirl.data.groups import Groups, expand_groups
from fastirl.models.linear_quadratic.episodes import CenteredDecisions
from fastirl.models.linear_quadratic.regression import DynamicsEstimate, TransitionInfluence
from fastirl.models.linear_quadratic.riccati import RiccatiSolution
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats


def compute_gradient_jacobian(
    estimate: DynamicsEstimate,
    decisions: CenteredDecisions,
    solution: RiccatiSolution,
    state_moments: Floats,
    lookahead_moments: Floats,
) -> Floats:
    """Return the derivative of the loss's gradient in the perturbation (X, E) of `estimate`.

    Parameters
    ----------
    estimate : DynamicsEstimate
    decisions : CenteredDecisions
        They define the origin of the other arguments.
    solution : RiccatiSolution
    state_moments : (T, k, k) array
        The signed state moments under the policy.
    lookahead_moments : (T, p, p) array
        The observed pairs whose next value the loss takes in expectation.

    Returns
    -------
    (n, p + n, d) array
    """
    controller, system = solution.controller, solution.controller.system
    k, transitions = system.augmented_state_size, system.transition_matrices
    pair_map, factors = controller.state_to_pair_map, controller.covariance_factors
    advantages = controller.compute_advantages(system.features, keep_all_steps=True)
    next_values = solution.values
    if system.horizon is not None:
        next_values = np.concatenate([next_values[1:], np.zeros_like(next_values[:1])])
    residual_moments = controller.compute_pair_moments(state_moments) - lookahead_moments
    translation = np.eye(len(decisions.origin))
    translation[:, k - 1] += decisions.origin - estimate.origin
    whitening, noise_factor = estimate.whitening @ translation, estimate.noise_factor

    jacobian = np.empty((k - 1, len(whitening) + k - 1, system.features.shape[2]))
    for index in range(jacobian.shape[2]):
        change = np.zeros(residual_moments.shape)
        change[:, k:] = factors @ advantages.linear_terms[:, :, index] @ state_moments @ pair_map.mT
        change[:, k:, k:] += state_moments[:, -1:, -1:] * (
            factors @ advantages.quadratic_terms[:, :, index] @ factors.mT
        )
        change = change + change.mT
        # `change` has total weight 0, so propagating it adds no noise.
        state_change = controller.propagate_moments(system.propagate_moments(change))
        change += pair_map @ state_change @ pair_map.mT
        next_features = advantages.successor_features[1:, :, index]
        by_step = (
            next_features @ transitions @ residual_moments + next_values @ transitions @ change
        )
        by_noise = np.tensordot(residual_moments[:, k - 1, k - 1], next_features[:, :-1, :-1], 1)
        jacobian[:, :, index] = noise_factor.T @ np.hstack(
            [2 * by_step.sum(axis=0)[:-1] @ whitening.T, by_noise @ noise_factor]
        )
    return system.discount * jacobian


class DynamicsSensitivity:
    """The error that `estimate` adds to the scores of `episodes`, given the gradient's `jacobian`.

    Unless `episodes` are the estimate's sample, the two are treated as independent.
    """

    def __init__(self, estimate: DynamicsEstimate, episodes: Episodes, jacobian: Floats) -> None:
        self.is_same_sample = estimate.is_same_sample(episodes)
        self._sample = episodes if self.is_same_sample else estimate.episodes
        self._jacobian, self.influence = jacobian, TransitionInfluence(estimate, self._sample)

    def compute_scores(self, groups: Groups) -> Floats:
        """Return the effect, (G, d), of `groups` in the estimate's sample on minus the gradient."""
        segments = expand_groups(groups, self._sample.action_sequences.offsets)
        return sum_segments(self._decision_scores, *segments)

    def compute_independent_errors(self) -> tuple[Floats, Floats]:
        """Return the scores, (G, d), and perturbations, (G, n * (p + n)), of the sample's units."""
        units = group_by_cluster_or_block(self._sample)
        scales = np.sqrt(units.multiplicities)[:, None]
        perturbations = scales * self.influence.sum_perturbations(units.groups)
        return -perturbations @ self._jacobian.reshape(perturbations.shape[1], -1), perturbations

    @cached_property
    def _decision_scores(self) -> Floats:
        return -self.influence.project_perturbations(self._jacobian)
