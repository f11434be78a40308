"""Propagation of a fit's uncertainty to functions of theta, and the columns that report it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd

from fastirl.base.error_sources import CountPerturbation
from fastirl.base.model import Model
from fastirl.base.prediction import Discounting, Jvp, Outcomes
from fastirl.inference.covariance import CovarianceEstimate
from fastirl.inference.delta_method import (
    DeltaMethodResult,
    apply_delta_method,
    factorize_covariance,
    iter_central_differences,
)
from fastirl.inference.first_stage import JointCovarianceFactor, compute_joint_covariance_factor
from fastirl.inference.fit_state import FitState
from fastirl.utils.arrays import Floats, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory

_PERTURBATION_SIZE = 1e-3  # in standard errors
_MAX_PERTURBED_DISCOUNT = 1 - 1e-9  # many models have no finite value at 1

type ThetaCountsFunction = Callable[[Floats, Floats], Floats]
"""A function of theta, (d,), and of a change to the counts of the estimated transitions, (m,)."""


def propagate_fit_covariance(
    fit: FitState,
    function: Callable[..., Floats],
    solved_models: Sequence[tuple[Model, Outcomes]],
    *,
    values: Floats,
    jvp: Jvp | None = None,
    deviations: Iterable[Floats] | None = None,
    is_table: bool = False,
) -> DeltaMethodResult:
    """Call `apply_delta_method` for a fit, with feature scales from the models' rewards.

    If `is_table` and the fit's discount is estimated, `function` also takes a keyword `discount`.
    """
    if is_table and (error := fit.discount_error):
        if deviations is None:
            factor = factorize_covariance(_condition_on_discount(fit).covariance)
            theta = fit.estimate.theta
            deviations = jvp(factor) if jvp else iter_central_differences(function, theta, factor)
        # The difference is one-sided, toward the interior of the range of discounts.
        discount = fit.model.tags.discount or 0.0
        step = _PERTURBATION_SIZE * (-1 if discount > 0.5 else 1)
        new_values = function(
            fit.estimate.theta + step * error.theta_deviation,
            discount=discount + step * error.standard_error,
        )
        deviations = chain(deviations, [(new_values - values) / step])

    def get_feature_scale(index: int) -> float:
        scales = [0.0]
        for model, outcomes in solved_models:
            if "rewards" in outcomes.ranges and (reward_jvp := outcomes.get_jvp("rewards")):
                axis = np.array([[name == fit.names[index]] for name in model.names], float)
                (feature_values,) = reward_jvp(axis)
                scales.append(np.abs(feature_values).max() / model.tags.temperature)
        return max(scales)

    return apply_delta_method(
        fit.estimate,
        fit.identification,
        fit.uncertainty,
        function,
        values=values,
        get_feature_scale=get_feature_scale,
        jvp=jvp,
        deviations=deviations,
        is_table=is_table,
    )


def compute_first_stage_factor(fit: FitState) -> JointCovarianceFactor | None:
    """Return the joint error of theta and the transitions; None if those are treated as known."""
    if not fit.model.get_capability(CountPerturbation) or fit.covariance_options.is_model_based:
        return None
    return compute_joint_covariance_factor(fit.estimate, _condition_on_discount(fit).covariance)


def replace_estimated_discount(fit: FitState, model: Model, discount: float | None) -> Model:
    """Return `model` at `discount`, if that is given and `model` has the discount of `fit`."""
    if discount is None or model.tags.discount != fit.model.tags.discount:
        return model
    return model.require_capability(Discounting).with_discount(discount)


def adopt_estimated_discount(fit: FitState, model: Model) -> Model:
    """Return the user's `model` at the estimated discount, if it has the starting value.

    Any other discount is a change that the user requests.
    """
    joint, discount = fit.joint_fit, fit.model.tags.discount
    start = joint.estimate.problem.model.tags.discount if joint else None
    if start is None or discount is None or model.tags.discount != start:
        return model
    return model.require_capability(Discounting).with_discount(discount)


def _condition_on_discount(fit: FitState) -> CovarianceEstimate:
    """Return the uncertainty of theta, less the part that accompanies an estimated discount."""
    error = fit.discount_error
    return error.condition_covariance(fit.uncertainty) if error else fit.uncertainty


def iter_joint_deviations(
    fit: FitState, factor: JointCovarianceFactor, function: ThetaCountsFunction, values: Floats
) -> Iterator[Floats]:
    """Yield the derivative along each joint error of `function`, whose `values` are (n,)."""
    theta = fit.estimate.theta
    for theta_error, count_error in zip(factor.theta, factor.counts, strict=True):
        theta_step, count_step = _PERTURBATION_SIZE * theta_error, _PERTURBATION_SIZE * count_error
        forward = function(theta + theta_step, count_step)
        if theta_step.any():
            yield (forward - function(theta - theta_step, -count_step)) / (2 * _PERTURBATION_SIZE)
        else:  # these errors are many and small, so a forward difference is accurate enough
            yield (forward - values) / _PERTURBATION_SIZE


@dataclass(frozen=True)
class ThetaSampler:
    """Percentile intervals from draws of theta, under the t distribution of its own intervals."""

    draw_count: int
    seed: int

    @classmethod
    def from_options(cls, draws: int | None, seed: int) -> Self | None:
        """Validate the user's `draws` and `seed`; return None if `draws` is None."""
        seed = validate_integer(seed, "seed", minimum=0)
        return None if draws is None else cls(validate_integer(draws, "draws", minimum=100), seed)

    def compute_percentile_interval(
        self,
        fit: FitState,
        function: Callable[..., Floats],
        result: DeltaMethodResult,
        level: float,
        joint_factor: JointCovarianceFactor | None = None,
        *,
        is_table: bool = False,
    ) -> Floats:
        """Return the lower and upper limits, (2, n); infinite where the standard error is.

        `function` is a `ThetaFunction` or, with `joint_factor`, a `ThetaCountsFunction`.
        `is_table` is as in `propagate_fit_covariance`.
        """
        is_finite = np.isfinite(result.standard_errors)
        check_memory(16 * self.draw_count * is_finite.sum(), "Storing the draws", "Omit `draws`.")
        rng = np.random.default_rng(self.seed)
        degrees_of_freedom = fit.uncertainty.degrees_of_freedom
        error = fit.discount_error if is_table else None
        if joint_factor:
            factor = joint_factor.theta.T
        else:
            uncertainty = _condition_on_discount(fit) if error else fit.uncertainty
            factor = factorize_covariance(uncertainty.covariance)
        if error:
            factor = np.column_stack([factor, error.theta_deviation])
        noise = rng.standard_normal((self.draw_count, factor.shape[1]))
        if degrees_of_freedom < np.inf:
            chi_squares = rng.chisquare(degrees_of_freedom, (self.draw_count, 1))
            noise /= np.sqrt(chi_squares / degrees_of_freedom)
        samples = np.full((self.draw_count, is_finite.sum()), np.nan)
        for index, sample in enumerate(samples):
            draw = noise[index]
            theta = fit.estimate.theta + factor @ draw
            counts = (
                [draw[: len(joint_factor.counts)] @ joint_factor.counts] if joint_factor else []
            )
            keywords = {}
            if error:
                # A draw beyond the range of discounts is projected onto it, together with theta.
                discount = (fit.model.tags.discount or 0.0) + draw[-1] * error.standard_error
                keywords["discount"] = float(np.clip(discount, 0.0, _MAX_PERTURBED_DISCOUNT))
                if excess := discount - keywords["discount"]:
                    theta -= excess / error.standard_error * error.theta_deviation
            with suppress(ArithmeticError, ValueError):  # such as an infinite value; counted below
                sample[:] = function(theta, *counts, **keywords)[is_finite]
        if failure_count := np.isnan(samples).any(axis=1).sum():
            raise InputError(
                f"There is no value at {failure_count:,} of the {self.draw_count:,} draws of the "
                "coefficients, so the percentile interval is undefined. Omit `draws`."
            )
        limits = np.repeat([[-np.inf], [np.inf]], len(is_finite), axis=1)
        quantiles = (1 - level) / 2, (1 + level) / 2
        limits[:, is_finite] = np.quantile(samples, quantiles, axis=0, method="nearest")
        return limits


def build_result_columns(
    result: DeltaMethodResult, lower: Floats, upper: Floats
) -> dict[str, Floats]:
    """Return `estimate`, `se`, `lower` and `upper`, each (n,), with NaN where not determined."""
    columns = {
        "estimate": result.values,
        "se": result.standard_errors,
        "lower": lower,
        "upper": upper,
    }
    if not result.is_undetermined.any():
        return columns
    return {
        name: np.where(result.is_undetermined, np.nan, column) for name, column in columns.items()
    }


def format_remarks(fit: FitState, result: DeltaMethodResult) -> pd.Categorical:
    """Return why each of n values lacks an estimate or an error; larger codes are more severe."""
    names = fit.identification.format_affected_names(result.undetermined_directions)
    codes = result.is_undetermined.astype(np.int8) + (result.standard_errors == np.inf)
    codes[np.isnan(result.standard_errors) & ~result.is_undetermined] = 3
    remarks = [
        "",
        "no error available",
        f"not determined: depends on {names}",
        "not determined: depends on unknown transitions"
        if fit.model.tags.has_transitions
        else "not determined",
    ]
    return pd.Categorical.from_codes(codes, pd.Index(remarks))
