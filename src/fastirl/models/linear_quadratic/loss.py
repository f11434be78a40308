"""The likelihood and Min-Max losses of a linear-quadratic model.

With the whitened residual e = W_t (u - K_t y) of the soft-optimal policy, a decision's negative
log-likelihood is |e|^2 / 2 - log det W_t + (m / 2) log(2 pi), so the data enter only through
second moments. The Min-Max loss (Schlaginhaufen and Kamgarpour, arXiv 2605.14599) is the same sum,
discounted, plus the expected minus the observed value of each next state.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.loss import (
    Evaluation,
    FeasibilityCut,
    GroupScores,
    Loss,
    LossInfo,
    Method,
    RankAnalysis,
)
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups, expand_groups
from fastirl.models.linear_quadratic import initialization, riccati
from fastirl.models.linear_quadratic.controllers import GaussianController, QuadraticAdvantages
from fastirl.models.linear_quadratic.episodes import CenteredDecisions
from fastirl.models.linear_quadratic.rank_analysis import analyze_feature_rank
from fastirl.models.linear_quadratic.regression import DynamicsEstimate
from fastirl.models.linear_quadratic.scores import QuadraticScorer
from fastirl.models.linear_quadratic.sensitivity import (
    DynamicsSensitivity,
    compute_gradient_jacobian,
)
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.models.linear_quadratic.system import Gaussian, LinearSystem
from fastirl.numerics.segments import sum_segments
from fastirl.utils.arrays import Floats

# The closed loop may decay up to 2 ** this many times more slowly than the baseline's.
_MAX_EXTRA_DOUBLINGS = 14


def build_loss(spec: QuadraticSpec, episodes: Episodes, method: Method) -> QuadraticLoss:
    """Validate `episodes` against `spec`, and reduce them to the loss of `method`."""
    is_minmax = method == "minmax"
    decisions = CenteredDecisions(episodes, spec.system, spec.system.discount if is_minmax else 1)
    system, k = decisions.system, decisions.augmented_state_size
    noise_moments = decisions.compute_transition_noise_moments(spec.start) if is_minmax else None
    info = LossInfo(
        decision_count=float(decisions.moments[:, k - 1, k - 1].sum()),
        normalizer=compute_loss_normalizer(episodes, method, spec.temperature),
        is_convex=is_minmax
        and bool((episodes.first_step + episodes.lengths == system.horizon).all()),
    )
    controller = (
        None
        if system.horizon
        else riccati.build_baseline_controller(system, decisions.coordinate_scales)
    )
    start = spec.start if is_minmax else None
    return QuadraticLoss(
        decisions,
        system,
        decisions.moments,
        noise_moments,
        start,
        controller,
        info,
        spec.dynamics_estimate,
    )


@dataclass(frozen=True, eq=False)
class QuadraticLoss(Loss):
    """A linear-quadratic model bound to episodes."""

    decisions: CenteredDecisions
    system: LinearSystem
    """Centered on the origin of `decisions`, with the features in any basis."""
    moments: Floats
    """(T, p, p): the weighted sums of z z', including those of any barrier."""
    transition_noise_moments: Floats | None
    """(T, k, k): for Min-Max, the expected minus the observed state moments."""
    start: Gaussian | None
    stabilizing_controller: GaussianController | None
    base_info: LossInfo
    """`info` without the cost of the Hessian, which depends on the basis."""
    dynamics_estimate: DynamicsEstimate | None

    @cached_property
    def state_moments(self) -> Floats:
        """(T, k, k): the weighted sums of y y'."""
        k = self.system.augmented_state_size
        return self.moments[:, :k, :k]

    @cached_property
    def step_weights(self) -> Floats:
        """(T,): the total weight of the decisions at each step."""
        return self.state_moments[:, -1, -1]

    @cached_property
    def observed_feature_totals(self) -> Floats:
        """(d,): each feature's weighted total over the decisions."""
        return self.system.compute_feature_totals(self.moments)

    @cached_property
    def value_weights(self) -> Floats:
        """(T, k, k): signed state moments. The loss is their value minus the observed reward."""
        weights = self.state_moments - self.system.propagate_moments(self.moments)
        if self.transition_noise_moments is not None:
            weights += self.transition_noise_moments
        return weights

    @property
    @override
    def parameter_count(self) -> int:
        return self.system.features.shape[2]

    @cached_property
    @override
    def info(self) -> LossInfo:
        _, size, feature_count, _ = self.system.features.shape
        return self.base_info._replace(hessian_cost=0.7 + size**2 * feature_count / 7000)

    @override
    def evaluate(self, theta: Floats) -> QuadraticEvaluation:
        result = self._solve_riccati(theta)
        if isinstance(result, riccati.RiccatiFailure):
            return QuadraticEvaluation(self, None)
        if self.dynamics_estimate is None:
            return QuadraticEvaluation(self, result)
        return EstimatedQuadraticEvaluation(self, result, self.dynamics_estimate)

    @override
    def analyze_rank(self) -> RankAnalysis:
        return self._baseline[2]

    @override
    def change_basis(self, basis: Floats) -> QuadraticLoss:
        return copy.replace(self, system=self.system.change_basis(basis))

    @override
    def compute_initial_theta(self) -> Floats:
        controller, advantages, rank_analysis = self._baseline
        gram = rank_analysis.information_factor.T @ rank_analysis.information_factor
        theta = initialization.fit_theta_to_controller(
            controller, advantages, gram, self.state_moments
        )
        evaluation = self.evaluate(theta)
        if evaluation.value == np.inf:
            origin, cost_basis = initialization.compute_cost_to_theta_map(
                self.system, self.decisions.coordinate_scales
            )
            evaluation = self.evaluate(theta := origin + cost_basis.sum(axis=1))
        return theta * self._compute_optimal_scale(evaluation)

    @override
    def propose_starts(self, loss_value: float) -> list[Floats]:
        # Search only if most steps are unobserved and a regression fits the rest better.
        observed_step_count, system = int(np.count_nonzero(self.step_weights)), self.system
        if 2 * observed_step_count > len(self.step_weights):
            return []
        # The entropy of the regression's residuals estimates the loss of the expert's own policy.
        # It does not depend on the baseline's gains, which are shrunk, or replaced if unstable.
        entropies = self._baseline[0].log_normalizers + system.control_count / 2
        target_loss = float(self.step_weights @ entropies)
        if loss_value <= target_loss:
            return []
        cost_map = initialization.compute_cost_to_theta_map(
            system, self.decisions.coordinate_scales
        )
        best_loss, theta = initialization.search_log_costs(
            self.evaluate,
            *cost_map,
            lambda candidate: self._compute_optimal_scale(self.evaluate(candidate)),
            target_loss,
        )
        return [theta] if best_loss < loss_value else []

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        failure = self._solve_riccati(theta)
        assert isinstance(failure, riccati.RiccatiFailure)
        return riccati.find_feasibility_cut(
            self.system, theta, failure, self.decisions.coordinate_scales
        )

    @override
    def add_barrier(self, weight: float) -> QuadraticLoss | None:
        # Add pseudo-decisions at unobserved steps: only there can Q lose concavity at no cost.
        is_unobserved, k = self.step_weights == 0, self.system.augmented_state_size
        if not is_unobserved.any():
            return None
        coordinate_scales = self.decisions.coordinate_scales
        pseudo_moments = np.diag(
            np.where(np.arange(len(coordinate_scales)) >= k - 1, coordinate_scales**2, 0.0)
        )
        step_weight = weight * self.base_info.decision_count / len(is_unobserved)
        return copy.replace(
            self, moments=self.moments + step_weight * is_unobserved[:, None, None] * pseudo_moments
        )

    def compute_negative_log_likelihood(
        self, controller: GaussianController
    ) -> tuple[float, float]:
        """Return the negative log-likelihood, and the sum of squared whitened residuals."""
        squares = float(
            np.vdot(
                controller.whitened_residual_map @ self.moments, controller.whitened_residual_map
            )
        )
        return squares / 2 + float(self.step_weights @ controller.log_normalizers), squares

    def _compute_optimal_scale(self, evaluation: QuadraticEvaluation) -> float:
        """Return the best multiplier of theta. With no offset, it scales only the precision."""
        if evaluation.value == np.inf or self.system.scaled_reward_offset.any():
            return 1.0
        return (
            self.system.control_count
            * self.base_info.decision_count
            / max(evaluation.residual_sum_of_squares, 1e-3 * self.base_info.decision_count)
        )

    @cached_property
    def _baseline(self) -> tuple[GaussianController, QuadraticAdvantages, RankAnalysis]:
        """The regression controller, its advantages, and the rank analysis under it."""
        controller = initialization.fit_regression_controller(self.decisions, self.system)
        advantages = controller.compute_advantages(self.system.features)
        return (
            controller,
            advantages,
            analyze_feature_rank(
                controller, advantages, self.state_moments, self.decisions.coordinate_scales
            ),
        )

    def _solve_riccati(self, theta: Floats) -> riccati.RiccatiSolution | riccati.RiccatiFailure:
        """Solve at `theta`, treating a nearly unstable solution as a failure."""
        result = riccati.solve_riccati(
            self.system, self.system.compute_rewards(theta), self.stabilizing_controller
        )
        if self.stabilizing_controller is None or isinstance(result, riccati.RiccatiFailure):
            return result
        # Stop short of the stability boundary, where rounding decides whether the value is finite.
        if (
            len(result.controller.closed_loop_powers or ())
            > len(self.stabilizing_controller.closed_loop_powers or ()) + _MAX_EXTRA_DOUBLINGS
        ):
            return riccati.RiccatiFailure(result.controller.gains, 0, result.controller.gains)
        return result


class QuadraticEvaluation(Evaluation):
    """A linear-quadratic loss at one theta."""

    def __init__(self, loss: QuadraticLoss, result: riccati.RiccatiSolution | None) -> None:
        self.loss_function, self.value, self.rounding_error = loss, np.inf, 0.0
        if result is None:
            return
        self.controller = controller = result.controller
        moments = loss.moments
        self.value, self.residual_sum_of_squares = loss.compute_negative_log_likelihood(controller)
        root_moments = np.sqrt(moments.diagonal(axis1=1, axis2=2))[:, :, None]
        magnitude = ((np.abs(controller.whitened_residual_map) @ root_moments) ** 2).sum() / 10
        magnitude += loss.step_weights @ (1 + np.abs(controller.log_normalizers))
        if loss.transition_noise_moments is not None:
            self.value += float(np.vdot(loss.transition_noise_moments, result.values))
            magnitude += np.abs(loss.transition_noise_moments * result.values).sum()
        self.rounding_error = 1e-14 * float(magnitude)

    @cached_property
    def _state_moments(self) -> Floats:
        """(T, k, k): the signed state moments, which weight each step's value."""
        return self.controller.compute_state_moments(
            self.loss_function.value_weights, self.loss_function.step_weights
        )

    @override
    def compute_gradient(self) -> Floats:
        return (
            self.controller.compute_feature_totals(self._state_moments)
            - self.loss_function.observed_feature_totals
        )

    @override
    def compute_hessian(self) -> Floats:
        return self._advantages.compute_gram(self._state_moments)

    @override
    def compute_information(self) -> Floats:
        return self._advantages.compute_gram(self.loss_function.state_moments)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        return self._scorer.compute_scores(groups, with_information=with_information)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        decisions, controller = self.loss_function.decisions, self.controller
        log_densities = -controller.log_normalizers[decisions.steps]
        for step, indices in decisions.iter_step_blocks(np.arange(len(log_densities))):
            residuals = decisions.get_pairs(indices) @ controller.whitened_residual_map[step].T
            log_densities[indices] -= np.vecdot(residuals, residuals) / 2
        offsets = decisions.episodes.action_sequences.offsets
        return sum_segments(log_densities, *expand_groups(groups, offsets))

    @cached_property
    def _advantages(self) -> QuadraticAdvantages:
        return self.controller.compute_advantages(self.loss_function.system.features)

    @cached_property
    def _scorer(self) -> QuadraticScorer:
        loss = self.loss_function
        if loss.transition_noise_moments is None:
            return QuadraticScorer(loss.decisions, self.controller, self._advantages)
        advantages = self.controller.compute_advantages(loss.system.features, keep_all_steps=True)
        return QuadraticScorer(
            loss.decisions,
            self.controller,
            advantages,
            with_transition_noise=True,
            start=loss.start,
        )


class EstimatedQuadraticEvaluation(QuadraticEvaluation):
    """An evaluation whose scores include the sampling error of the estimated dynamics."""

    def __init__(
        self, loss: QuadraticLoss, result: riccati.RiccatiSolution, estimate: DynamicsEstimate
    ) -> None:
        super().__init__(loss, result)
        self._solution, self._estimate = result, estimate

    @cached_property
    def sensitivity(self) -> DynamicsSensitivity:
        """The effect of the estimated dynamics on the gradient."""
        loss, decisions = self.loss_function, self.loss_function.decisions
        lookahead_moments = loss.moments
        if loss.transition_noise_moments is not None:  # Min-Max uses the observed next states
            last_indices = np.flatnonzero(~decisions.has_next_decision)
            lookahead_moments = decisions.compute_moments(last_indices)
        jacobian = compute_gradient_jacobian(
            self._estimate, decisions, self._solution, self._state_moments, lookahead_moments
        )
        return DynamicsSensitivity(self._estimate, decisions.episodes, jacobian)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        scores, information = super().compute_scores(groups, with_information=with_information)
        if self.sensitivity.is_same_sample:
            scores = scores + self.sensitivity.compute_scores(groups)
        return scores, information

    @override
    def fix_first_stage(self) -> QuadraticEvaluation:
        return QuadraticEvaluation(self.loss_function, self._solution)

    @override
    def compute_first_stage_variance(self) -> Floats:
        if self.sensitivity.is_same_sample:
            return super().compute_first_stage_variance()
        scores = self.sensitivity.compute_independent_errors()[0]
        return scores.T @ scores
