"""The negative log-likelihood as a function of d coefficients and the discount, which is last.

From Q = reward + discount * E[V(next state)], the derivative of Q in the discount solves the same
linear equation as that in the coefficient of the feature E[V(next state)]. So the model with this
feature, at a coefficient of 0, has the exact gradient, scores and information. The feature changes
with theta, so the Hessian's last row is a finite difference of that gradient.

For a model without `Discounting.with_discount_feature`, all derivatives in the discount are finite
differences.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple, Self, override

import numpy as np

from fastirl.base.loss import (
    AffineEvaluation,
    AffineLoss,
    Evaluation,
    FeasibilityCut,
    GroupScores,
    Loss,
    LossInfo,
    RankAnalysis,
)
from fastirl.base.model import Model
from fastirl.base.prediction import DISCOUNT_NAME, Discounting
from fastirl.data.episodes import Episodes
from fastirl.data.grouping import SamplingUnits, group_by_cluster
from fastirl.data.groups import Groups
from fastirl.utils.arrays import Bools, Floats
from fastirl.utils.exceptions import FitError, InputError

# A discount this far outside its range is rounding error.
_RANGE_TOLERANCE = 1e-7
# The steps for differences of gradients and of values, as fractions of `_compute_step_scale`.
_GRADIENT_STEP, _VALUE_STEP = 5e-5, 3e-4
# The coefficients can absorb a change in the discount if they leave less of its information.
_MIN_RESIDUAL_FRACTION = 1e-10


@dataclass(frozen=True)
class DiscountLoss(Loss):
    """The loss of `model` at any discount."""

    model: Model
    episodes: Episodes
    build_model_loss: Callable[[Model], Loss]
    reference_theta: Floats | None
    """(d + 1,): the start, at which the rank is analyzed; by default that of `model`."""

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.model.names) + 1

    @property
    @override
    def info(self) -> LossInfo:
        info = self._reference_loss.info
        # The optimum lies in a curved valley, which quasi-Newton updates follow slowly.
        return LossInfo(info.decision_count, info.normalizer, hessian_cost=0.5)

    @override
    def evaluate(self, theta: Floats) -> Evaluation:
        if (extension := self.evaluate_with_discount_feature(theta)) is not None:
            return _FeatureEvaluation(self, theta, *extension)
        return _DifferenceEvaluation(self, theta)

    @override
    def compute_initial_theta(self) -> Floats:
        if self.reference_theta is not None:
            return self.reference_theta
        discount = self.model.tags.discount or 0.0
        return np.append(self._reference_loss.compute_initial_theta(), discount)

    @override
    def analyze_rank(self) -> RankAnalysis:
        """Extend the model's analysis. The discount is at most a *local* null direction."""
        base, evaluation = self._reference_loss.analyze_rank(), self.evaluate(self._reference)
        slopes, residual, is_null = np.zeros(self.parameter_count - 1), 0.0, False
        if evaluation.value < np.inf:
            slopes, residual = _regress_last_column(evaluation.information, base.is_null_coordinate)
            is_null = residual <= _MIN_RESIDUAL_FRACTION * max(evaluation.information[-1, -1], 1.0)
        factor = np.pad(base.information_factor, (0, 1))
        # With the floor, a unit step of the solver spans at most the range of the discount.
        factor[:, -1] = *(base.information_factor @ slopes), np.sqrt(max(residual, 1.0))
        return RankAnalysis(
            np.pad(base.null_space, [(0, 1), (0, 0)]),
            np.pad(base.structural_null_space, [(0, 1), (0, 0)]),
            factor,
            base.local_nullity + int(is_null),
            np.append(base.get_feature_scales(self.info.decision_count), 1.0),
        )

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        loss = self.build_model_loss(self._build_model(theta[-1]))
        cut = loss.find_feasibility_cut(theta[:-1])
        return cut._replace(normal=np.append(cut.normal, 0.0))

    def evaluate_coefficients(self, theta: Floats, shift: float = 0.0) -> Evaluation | None:
        """Return the model's evaluation at the discount `theta[-1] + shift`; None if infinite."""
        try:
            model = self._build_model(theta[-1] + shift)
        except InputError:
            return None
        evaluation = self.build_model_loss(model).evaluate(theta[:-1])
        return evaluation if evaluation.value < np.inf else None

    def evaluate_with_discount_feature(self, theta: Floats) -> tuple[AffineLoss, Evaluation] | None:
        """Return the extended model's loss in the order of theta, and its own evaluation."""
        # The model may be too large to extend, or have no finite value in unvisited states.
        with suppress(InputError):
            model = self._build_model(theta[-1])
            extended = model.require_capability(Discounting).with_discount_feature(theta[:-1])
            if extended is not None:
                indices = {name: j for j, name in enumerate((*model.names, DISCOUNT_NAME))}
                basis = np.eye(len(theta))[[indices[name] for name in extended.names]]
                loss, zeros = self.build_model_loss(extended), np.zeros(len(theta))
                evaluation = loss.evaluate(basis @ np.append(theta[:-1], 0.0))
                if evaluation.value < np.inf:
                    return AffineLoss(loss, zeros, basis, zeros), evaluation
        return None

    @cached_property
    def regression_units(self) -> SamplingUnits | None:
        """The clusters, if there are enough to regress the discount's score on the others."""
        if self.episodes.is_out_of_core or self.episodes.is_population:
            return None
        units = group_by_cluster(self.episodes)
        return units if len(units.multiplicities) >= 3 * self.parameter_count else None

    @cached_property
    def _reference(self) -> Floats:
        return self.compute_initial_theta()

    @cached_property
    def _reference_loss(self) -> Loss:
        theta = self.reference_theta
        return self.build_model_loss(self.model if theta is None else self._build_model(theta[-1]))

    def _build_model(self, discount: float) -> Model:
        clipped = float(np.clip(discount, 0.0, 1.0))
        if not abs(discount - clipped) < _RANGE_TOLERANCE:
            raise InputError(f"The discount is {discount:g}. It must be from 0 to 1.")
        return self.model.require_capability(Discounting).with_discount(clipped)


class _FeatureEvaluation(AffineEvaluation):
    """The evaluation of the model with the discount's feature, but for the Hessian's last row."""

    def __init__(
        self, loss: DiscountLoss, theta: Floats, extended_loss: AffineLoss, extended: Evaluation
    ) -> None:
        super().__init__(extended_loss, theta, extended)
        self._loss, self._theta = loss, theta

    @override
    def compute_hessian(self) -> Floats:
        hessian, axis = super().compute_hessian(), np.eye(len(self._theta))[-1]

        def evaluate_shifted(shift: float) -> Evaluation | None:
            point = self._loss.evaluate(self._theta + shift * axis)
            return point if point.value < np.inf else None

        stencil = _Stencil.around(
            self, evaluate_shifted, _GRADIENT_STEP * _compute_step_scale(self._theta[-1])
        )
        hessian[-1] = hessian[:, -1] = stencil.differentiate(lambda point: point.gradient)
        return hessian

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats | None:
        return None


class _DifferenceEvaluation(Evaluation):
    """An evaluation with three-point finite differences in the discount.

    The information in the discount comes from the outer products of the clusters' scores. The
    Hessian estimates it only at a stationary point, so it is used only with too few clusters. The
    part that the coefficients leave is divided among the groups in proportion to their leverage.
    """

    def __init__(self, loss: DiscountLoss, theta: Floats) -> None:
        self._loss, self._theta = loss, theta
        self.value, self.rounding_error = np.inf, 0.0
        if (base := loss.evaluate_coefficients(theta)) is not None:
            self._base, self.value, self.rounding_error = base, base.value, base.rounding_error

    @override
    def compute_gradient(self) -> Floats:
        return np.append(
            self._base.gradient, self._stencil.differentiate(self._compute_value_change)
        )

    @override
    def compute_hessian(self) -> Floats:
        hessian = np.pad(self._base.hessian, (0, 1))
        hessian[-1, :-1] = hessian[:-1, -1] = self._stencil.differentiate(
            lambda point: point.gradient
        )
        hessian[-1, -1] = self._stencil.differentiate(self._compute_value_change, order=2)
        return hessian

    @override
    def compute_information(self) -> Floats:
        return self._extend_information(self._base.information)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        scores, information = self._base.compute_scores(groups, with_information=with_information)
        column = self._compute_discount_scores(groups)
        if (fixed := self._base.fix_first_stage()) is not self._base:
            influence = scores - fixed.compute_scores(groups, with_information=False)[0]
            column = column + influence @ self._regression[0][:, -1]
        extended = None if information is None else self._extend_information(information)
        return np.column_stack([scores, column]), extended

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        return self._base.compute_log_likelihoods(groups)

    @override
    def fix_first_stage(self) -> Evaluation:
        return self._map_evaluations(lambda point: point.fix_first_stage())

    @override
    def compute_first_stage_variance(self) -> Floats:
        basis = self._regression[0]
        return basis.T @ self._base.compute_first_stage_variance() @ basis

    @override
    def with_partition(self, partition: Episodes) -> Evaluation:
        return self._map_evaluations(lambda point: point.with_partition(partition))

    @cached_property
    def _stencil(self) -> _Stencil:
        step = _VALUE_STEP * _compute_step_scale(self._theta[-1])
        return _Stencil.around(
            self._base, partial(self._loss.evaluate_coefficients, self._theta), step
        )

    @cached_property
    def _regression(self) -> tuple[Floats, Floats]:
        """[I b], (d, d + 1), for the slopes b of the discount's score; the residual's weights."""
        inverse, products = _invert_scaled(self._base.information), self._estimate_information()
        slopes = _invert_scaled(products[:-1, :-1]) @ products[:-1, -1]
        residual = abs(products[-1, -1] - products[-1, :-1] @ slopes)
        # The rank, times any inflation of the products by weights or dependence within clusters.
        scale = np.vdot(inverse, products[:-1, :-1])
        residual_weights = inverse * residual / (scale if scale > 0 else 1.0)
        return np.column_stack([np.eye(len(slopes)), slopes]), residual_weights

    def _estimate_information(self) -> Floats:
        """Return a (d + 1, d + 1) matrix that is about proportional to the information."""
        if (units := self._loss.regression_units) is None:
            return self.hessian
        scores = self._base.fix_first_stage().compute_scores(units.groups, with_information=False)
        rows = np.column_stack([scores[0], self._compute_discount_scores(units.groups)])
        return rows.T @ (rows * units.multiplicities[:, None])

    def _compute_discount_scores(self, groups: Groups) -> Floats:
        return self._stencil.differentiate(lambda point: point.compute_log_likelihoods(groups))

    def _extend_information(self, information: Floats) -> Floats:
        """Map (..., d, d) information matrices to (..., d + 1, d + 1)."""
        basis, residual_weights = self._regression
        extended = basis.T @ information @ basis
        extended[..., -1, -1] += np.einsum("...ij,ij->...", information, residual_weights)
        return extended

    def _compute_value_change(self, point: Evaluation) -> float:
        return point.value - self.value

    def _map_evaluations(self, function: Callable[[Evaluation], Evaluation]) -> Self:
        regression, result = self._regression, copy.copy(self)
        result._stencil = self._stencil._replace(points=list(map(function, self._stencil.points)))
        result._base, result._regression = result._stencil.points[0], regression
        return result


class _Stencil(NamedTuple):
    """Evaluations at three discounts, for derivatives at the first."""

    points: list[Evaluation]
    weights: Floats
    """(3, 3): row k gives derivative k."""

    @classmethod
    def around(
        cls, center: Evaluation, evaluate_shifted: Callable[[float], Evaluation | None], step: float
    ) -> _Stencil:
        """Return a central stencil or, at an end of the discount's domain, a one-sided one."""
        evaluate_shifted = cache(evaluate_shifted)
        for multiples in ((1, -1), (-1, -2), (1, 2)):
            points = [evaluate_shifted(step * multiple) for multiple in multiples]
            if None not in points:
                terms = np.vander([0, *multiples], 3, increasing=True) / [1, 1, 2]
                weights = np.linalg.inv(terms) / step ** np.arange(3)[:, None]
                return cls([center, *filter(None, points)], weights)
        raise FitError("The value is infinite on both sides of the discount. Give it `bounds`.")

    def differentiate(
        self, function: Callable[[Evaluation], Floats | float], order: int = 1
    ) -> Floats:
        return self.weights[order] @ np.array([function(point) for point in self.points])


def _compute_step_scale(discount: float) -> float:
    """Return about the change in the discount over which the loss is linear."""
    return 1.02 - discount


def _invert_scaled(matrix: Floats) -> Floats:
    """Return a generalized inverse of a symmetric matrix, independently of the units."""
    norms = np.sqrt(np.abs(matrix.diagonal()))
    scales = np.outer(*[np.where(norms > 0, norms, 1.0)] * 2)
    return np.linalg.pinv(matrix / scales, 1e-12, hermitian=True) / scales


def _regress_last_column(information: Floats, is_null: Bools) -> tuple[Floats, float]:
    """Return the slopes of the last score on the others, and the information that they leave."""
    is_used = ~is_null
    slopes = (
        _invert_scaled(information[:-1, :-1] * np.outer(is_used, is_used)) @ information[:-1, -1]
    )
    return slopes, float(information[-1, -1] - information[-1, :-1] @ slopes)
