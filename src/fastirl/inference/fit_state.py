"""`FitState`: an estimate, with the statistics that are computed from it on first access."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fastirl.base.fitted_basis import get_basis_errors
from fastirl.base.loss import Method
from fastirl.base.model import Model
from fastirl.base.solution import FitResult
from fastirl.demonstrations import Demonstrations, validate_model_demonstrations
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.identification import Status
from fastirl.inference.attenuation import add_attenuation_error, add_rare_transition_error
from fastirl.inference.basis_error import compute_transition_shares
from fastirl.inference.bootstrap import compute_bootstrap_covariance
from fastirl.inference.covariance import (
    CovarianceEstimate,
    compute_bhhh_covariance,
    compute_hessian_covariance,
    compute_robust_covariance,
    compute_sandwich_covariance,
)
from fastirl.inference.discount_error import DiscountError, remove_discount
from fastirl.inference.episode_likelihoods import compute_episode_log_likelihoods
from fastirl.inference.identification import Identification
from fastirl.inference.intervals import DEFAULT_LEVEL, compute_critical_value
from fastirl.inference.monte_carlo import add_monte_carlo_covariance
from fastirl.inference.profile_intervals import compute_default_profiles, compute_profile_limits
from fastirl.inference.refinement import ApproximationAssessment
from fastirl.utils.arrays import Bools, Floats, validate_option
from fastirl.utils.exceptions import InputError
from fastirl.utils.progress import track_progress
lazy from fastirl.inference.discount_intervals import (
    compute_discount_intervals,
    needs_discount_intervals,
)
lazy from fastirl.inference.dispersion_test import Dispersion, run_dispersion_test
lazy from fastirl.inference.specification_test import (
    Specification,
    maximize_likelihood,
    run_specification_test,
)

_ANALYTIC_COVARIANCE_ESTIMATORS = frozendict(
    robust=compute_robust_covariance,
    sandwich=compute_sandwich_covariance,
    hessian=compute_hessian_covariance,
    bhhh=compute_bhhh_covariance,
)
COVARIANCE_TYPES = (*_ANALYTIC_COVARIANCE_ESTIMATORS, "bootstrap")


@dataclass(frozen=True)
class CovarianceOptions:
    """The arguments `errors`, `draws`, `seed` and `progress` of `fastirl.fit`."""

    covariance_type: str = "robust"
    draw_count: int = 500
    seed: int = 0
    progress: bool | None = None

    @property
    def is_model_based(self) -> bool:
        """Whether the covariance estimator assumes a correct model, including its transitions."""
        return self.covariance_type in ("hessian", "bhhh")

    def without_bootstrap(self) -> Self:
        """Return these options with "robust" in place of "bootstrap"."""
        is_bootstrap = self.covariance_type == "bootstrap"
        return replace(self, covariance_type="robust") if is_bootstrap else self


class FitState(FitResult):
    """An estimate of d coefficients. Each statistic is computed on first access and cached."""

    model: Model
    """The fitted model, at any estimated discount."""
    demonstrations: Demonstrations
    """The fitted demonstrations."""
    joint_fit: FitState | None = None
    """The fit that estimated this one's discount, and from which its errors come."""

    def __init__(
        self,
        estimate: Estimate,
        covariance_options: CovarianceOptions,
        approximation: ApproximationAssessment | None = None,
    ) -> None:
        self.estimate = estimate
        self.covariance_options = covariance_options
        self.approximation = approximation
        self.model = estimate.reward_estimate.problem.model
        self.demonstrations = estimate.problem.demonstrations

    @property
    def names(self) -> tuple[str, ...]:
        """The names in `theta`: those of the model, and then "discount" if that is estimated."""
        return self.estimate.problem.names

    @property
    def reward_fit(self) -> Self:
        """This fit without an estimated discount in `theta`. Its errors include the discount's."""
        return self._reward_fit if self.estimate.problem.estimates_discount else self

    @property
    def method(self) -> Method:
        """The estimator: "mle" or "minmax"."""
        return self.estimate.problem.method

    @property
    def status(self) -> Status:
        """One of "converged", "boundary" (at `radius` or a bound) and "unbounded" (no minimum).

        A mixture can also be "collapsed" (two types are identical) or "empty" (nobody has a type).
        """
        is_bounded = self.estimate.status == "converged" and self.estimate.is_at_bound.any()
        return "boundary" if is_bounded else self.estimate.status

    @property
    def theta(self) -> pd.Series:
        """(d,): the coefficients; the solution of minimum norm if they are not identified."""
        return pd.Series(self.estimate.theta, self._coefficient_index, name="theta", copy=True)

    @property
    def se(self) -> pd.Series:
        """(d,): the standard errors; infinite for a coefficient that is not determined."""
        errors = np.sqrt(np.maximum(self.uncertainty.covariance.diagonal(), 0.0))
        return pd.Series(
            np.where(self._has_standard_error, errors, np.inf), self._coefficient_index, name="se"
        )

    @property
    def cov(self) -> pd.DataFrame:
        """(d, d): the covariance of theta. Where `se` is inf, it is inf or, off diagonal, NaN."""
        is_finite = self._has_standard_error
        matrix = np.where(np.outer(is_finite, is_finite), self.uncertainty.covariance, np.nan)
        matrix[~is_finite, ~is_finite] = np.inf
        return pd.DataFrame(matrix, self._coefficient_index, self._coefficient_index)

    @property
    def error_parts(self) -> pd.DataFrame:
        """(d, 2): the `sampling` and `approximation` errors, whose squares sum to that of `se`.

        For a `ModelFree` model there are three: `choices`, `transitions` and `basis`.
        """
        sampling, total = self.sampling_uncertainty, self.uncertainty
        variances = (
            sampling.covariance.diagonal(),
            (total.covariance - sampling.covariance).diagonal(),
        )
        errors = np.sqrt(np.maximum(variances, 0.0))
        if sampling.unavailable_directions is not None:
            errors[0, sampling.unavailable_directions.any(axis=1)] = np.inf
        if self.approximation and self.approximation.error_factor is None:
            errors[1] = np.inf
        errors[:, ~self.identification.determined] = np.inf
        parts = {"sampling": errors[0], "approximation": errors[1]}
        if basis_errors := get_basis_errors(self.model):
            shares = compute_transition_shares(self.estimate, basis_errors)
            shares *= not self.covariance_options.is_model_based
            is_finite = np.isfinite(errors[0])
            choices, transitions = errors[0] * np.where(is_finite, np.sqrt([1 - shares, shares]), 1)
            transitions[np.isfinite(errors[1]) & ~self._has_standard_error] = np.inf
            parts = {"choices": choices, "transitions": transitions, "basis": errors[1]}
        return pd.DataFrame(parts, self._coefficient_index)

    def conf_int(self, level: float = 0.95, method: str = "auto") -> pd.DataFrame:
        """Return the two-sided confidence interval of each coefficient.

        Parameters
        ----------
        level : float
            The confidence level, between 0 and 1.
        method : "auto", "wald" or "profile"
            "wald" is `theta` plus or minus a multiple of `se`. "profile" inverts the likelihood
            ratio, scaled to be as robust as `se`, with a few refits per limit. With robust errors
            and up to 100 coefficients, "auto" profiles each coefficient over whose 95% Wald
            interval the loss is far from quadratic; it is otherwise "wald".

        Returns
        -------
        (d, 2) DataFrame
            The columns `lower` and `upper`, indexed by feature. Both are infinite where `se` is.
            A profile limit is also infinite if the data reject no value on that side. No limit
            lies beyond the coefficient's `bounds`.
        """
        method = validate_option(method, "method", ("auto", "wald", "profile"))
        critical_value = compute_critical_value(level, self.uncertainty.degrees_of_freedom)
        errors = self.se.to_numpy()
        limits = self.estimate.theta[:, None] + np.outer(errors, [-critical_value, critical_value])
        if method == "profile":
            profile_limits = self._compute_profile_limits(errors, critical_value)
        elif method == "wald":
            profile_limits = limits
        elif level == DEFAULT_LEVEL:
            profile_limits = self.default_profiles[:, :2]
        else:
            selected_errors = np.where(np.isnan(self.default_profiles[:, 0]), np.inf, errors)
            profile_limits = self._compute_profile_limits(selected_errors, critical_value)
        limits = np.where(np.isnan(profile_limits), limits, profile_limits)
        limits = np.clip(limits, *self.estimate.problem.limits.T[..., None])
        return pd.DataFrame(limits, self._coefficient_index, ["lower", "upper"])

    @property
    def combinations(self) -> pd.DataFrame:
        """(m, 2): `estimate` and `se` of determined combinations of undetermined coefficients."""
        return tabulate_combinations(self, self.identification.combinations)

    @cached_property
    def log_likelihood(self) -> float:
        """The total log-probability of the observed actions, in nats."""
        if self.estimate.problem.estimator.is_likelihood:
            return -self.estimate.loss
        return self._compute_log_likelihood(self.demonstrations)

    @property
    def parameter_count(self) -> int:
        """The number of free parameters: the rank, less the fixed coefficients."""
        substitution = self.estimate.problem.substitution
        return self.identification.rank - int(
            substitution.is_dependent.sum() if substitution else 0
        )

    @property
    def aic(self) -> float:
        """Akaike's information criterion: `2 * parameter_count - 2 * log_likelihood`."""
        return self._penalize_log_likelihood(2.0)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the number of decisions as the sample size."""
        return self._penalize_log_likelihood(np.log(self.demonstrations.sample_size[1]))

    @cached_property
    def episode_log_likelihoods(self) -> pd.Series:
        """(n,): the log-likelihood of each episode, without its weight; NaN if that is 0."""
        return compute_episode_log_likelihoods(self.estimate.reward_estimate)

    def score(self, demonstrations: Demonstrations) -> float:
        """Return the mean log-likelihood of other demonstrations.

        Parameters
        ----------
        demonstrations : Demonstrations
            Usually held-out episodes; see `fastirl.hold_out`.

        Returns
        -------
        float
            In nats per decision.
        """
        demonstrations = validate_model_demonstrations(self.model, demonstrations)
        demonstrations = demonstrations.inherit_options(self.demonstrations)
        return self._compute_log_likelihood(demonstrations) / demonstrations.decisions

    @cached_property
    def identification(self) -> Identification:
        """The directions of theta that the data do not determine, by cause."""
        return Identification.from_estimate(self.estimate)

    @cached_property
    def solution(self) -> Any:
        """The model solved at theta, from its start or else from the observed first states."""
        theta = self.estimate.reward_estimate.theta
        return self.model.with_observed_start(self.demonstrations).solve(theta)

    @cached_property
    def specification(self) -> Specification:
        """The specification test that the summary reports, with `statistic` and `p_value`."""
        return run_specification_test(self.estimate, lambda: self._likelihood_estimate)

    @cached_property
    def dispersion(self) -> Dispersion:
        """The summary's test of whether people differ, with `statistic` and `p_value`."""
        return run_dispersion_test(self.estimate, lambda: self._likelihood_estimate)

    @cached_property
    def _likelihood_estimate(self) -> Estimate | None:
        return maximize_likelihood(self.estimate)

    @cached_property
    def uncertainty(self) -> CovarianceEstimate:
        """The covariance estimate of `se`, which is valid for every determined combination."""
        if self.joint_fit:
            return remove_discount(self.joint_fit.uncertainty, self.discount_error)
        covariance = self.sampling_uncertainty
        if self.approximation:
            covariance = self.approximation.inflate_covariance(covariance)
        return add_monte_carlo_covariance(self.estimate, covariance)

    @cached_property
    def sampling_uncertainty(self) -> CovarianceEstimate:
        """The part of `uncertainty` that is due to sampling the demonstrations."""
        if self.joint_fit:
            return remove_discount(self.joint_fit.sampling_uncertainty, self.discount_error)
        if self.demonstrations.is_population:
            zeros = np.zeros((len(self.names),) * 2)
            return CovarianceEstimate(zeros, np.inf, "0, because the data are a population")
        is_first_order = self.covariance_options.covariance_type != "bootstrap"
        covariance = add_attenuation_error(
            self.estimate, self._estimate_covariance(), is_first_order=is_first_order
        )
        if self.covariance_options.is_model_based:
            return covariance
        return add_rare_transition_error(self.estimate, covariance)

    @cached_property
    def discount_error(self) -> DiscountError | None:
        """The error of a discount that was estimated, but is not part of `theta`."""
        if (joint := self.joint_fit) is None:
            return None
        return DiscountError.from_joint(joint.estimate, joint.identification, joint.uncertainty)

    @cached_property
    def _reward_fit(self) -> Self:
        fit = type(self)(self.estimate.reward_estimate, self.covariance_options)
        fit.joint_fit = self
        return fit

    def _estimate_covariance(self) -> CovarianceEstimate:
        options = self.covariance_options
        if options.covariance_type in _ANALYTIC_COVARIANCE_ESTIMATORS:
            return _ANALYTIC_COVARIANCE_ESTIMATORS[options.covariance_type](self.estimate)
        with track_progress(options.progress, "Bootstrap", "draw", options.draw_count) as on_draw:
            return compute_bootstrap_covariance(
                self.estimate, draw_count=options.draw_count, seed=options.seed, on_draw=on_draw
            )

    @cached_property
    def default_profiles(self) -> Floats:
        """(d, 3): the 95% limits and p-value of each coefficient that "auto" profiles; else NaN."""
        options, errors = self.covariance_options, self.se.to_numpy()
        if options.covariance_type != "robust":
            return np.full((len(errors), 3), np.nan)
        degrees_of_freedom = self.uncertainty.degrees_of_freedom
        if self._has_free_discount:
            critical_value = compute_critical_value(DEFAULT_LEVEL, degrees_of_freedom)
            if not needs_discount_intervals(self.estimate, errors, critical_value):
                return np.full((len(errors), 3), np.nan)
            return self._compute_discount_intervals(errors, critical_value)
        with track_progress(options.progress, "Profiling", "coefficient") as on_update:
            return compute_default_profiles(self.estimate, errors, degrees_of_freedom, on_update)

    def _compute_profile_limits(self, errors: Floats, critical_value: float) -> Floats:
        if self._has_free_discount and np.isfinite(errors).any():
            return self._compute_discount_intervals(errors, critical_value)[:, :2]
        if self.estimate.status == "boundary" and np.isfinite(errors).any():
            raise InputError(
                "method='profile' needs an unconstrained optimum, but `radius` is active or a "
                "coefficient diverges to its bound. Fit without it, or use method='wald'."
            )
        progress = self.covariance_options.progress
        with track_progress(progress, "Profiling", "coefficient") as on_update:
            return compute_profile_limits(self.estimate, errors, critical_value, on_update)

    @property
    def _has_free_discount(self) -> bool:
        return self.estimate.problem.estimates_discount and 0 < self.se.iloc[-1] < np.inf

    def _compute_discount_intervals(self, errors: Floats, critical_value: float) -> Floats:
        """Return the limits and p-value, (d, 3), where `errors` is positive and finite."""
        options = replace(self.covariance_options.without_bootstrap(), progress=False)

        def compute_conditional(estimate: Estimate, level: float) -> tuple[Floats, Floats]:
            fit = FitState(
                estimate, options, self.approximation and self.approximation.drop_discount()
            )
            return fit.se.to_numpy(), fit.conf_int(level).to_numpy()

        results = compute_discount_intervals(
            self.estimate, self.uncertainty, critical_value, compute_conditional
        )
        return np.where(((errors > 0) & (errors < np.inf))[:, None], results, np.nan)

    @cached_property
    def _coefficient_index(self) -> pd.Index:
        return pd.Index(np.array(self.names, object), dtype=object, copy=False)

    @cached_property
    def _has_standard_error(self) -> Bools:
        is_determined = self.identification.determined
        unavailable = self.uncertainty.unavailable_directions
        return is_determined if unavailable is None else is_determined & ~unavailable.any(axis=1)

    def _penalize_log_likelihood(self, cost: float) -> float:
        if not self.estimate.problem.is_maximum_likelihood or self.demonstrations.is_population:
            raise InputError(
                "Information criteria need the maximum of a sample's likelihood: method='mle' "
                "with no `penalty` or `radius`. Compare other fits with `cross_validate`."
            )
        return float(cost * self.parameter_count - 2 * self.log_likelihood)

    def _compute_log_likelihood(self, demonstrations: Demonstrations) -> float:
        theta = self.estimate.reward_estimate.theta
        return -self.model.build_loss(demonstrations, "mle").evaluate(theta).value


def tabulate_combinations(fit: FitState, weights: Floats) -> pd.DataFrame:
    """Return the `estimate` and `se` of m linear combinations of theta, given as (m, d) weights."""
    uncertainty = fit.uncertainty
    variances = np.einsum("ij,ij->i", weights @ uncertainty.covariance, weights)
    if uncertainty.unavailable_directions is not None:
        variances[(weights @ uncertainty.unavailable_directions).any(axis=1)] = np.inf
    return pd.DataFrame(
        {"estimate": weights @ fit.estimate.theta, "se": np.sqrt(np.maximum(variances, 0.0))},
        pd.Index([fit.identification.format_combination(row) for row in weights]),
    )
