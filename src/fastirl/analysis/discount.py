"""`Fit.profile_discount`: the coefficients at other discounts, and an estimate of the discount."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, override

import numpy as np
import pandas as pd

from fastirl.base.prediction import Discounting
from fastirl.estimation.discount_search import DEFAULT_DISCOUNTS, DiscountProfiler
from fastirl.inference.fit_state import FitState
from fastirl.inference.intervals import compute_critical_value
from fastirl.inference.profile_likelihood import ProfileMaximum, find_profile_maximum
from fastirl.report.documents import build_discount_document
from fastirl.report.tables import Document, PrintableResult
from fastirl.utils.arrays import Array, validate_number
from fastirl.utils.exceptions import FitError, InputError
from fastirl.utils.progress import track_progress


@dataclass(frozen=True, repr=False, eq=False)
class DiscountProfile[F: FitState](PrintableResult):
    """The result of `Fit.profile_discount`."""

    table: pd.DataFrame
    """One row per `discount`: the `log_likelihood` and `status` of the fit there."""
    coefficients: pd.DataFrame
    """One row per `discount` and `feature`: `estimate`, `se`, `lower` and `upper`."""
    estimate: float
    """The maximum likelihood discount; NaN if the data reject none in the grid's range."""
    interval: tuple[float, float]
    """The discounts that a likelihood-ratio test does not reject, within the grid's range."""
    best: F | None
    """The `Fit` at `estimate`. Its standard errors include the uncertainty of the discount."""
    conclusion: str = field(repr=False)

    @property
    @override
    def _document(self) -> Document:
        return build_discount_document(self.table, self.coefficients, self.conclusion)


class _ProfileRows(NamedTuple):
    """The rows of `DiscountProfile.table` and `.coefficients` for one discount."""

    statistics: dict[str, float | str]
    coefficients: dict[str, Array]


def compute_discount_profile[F: FitState](
    fit: F, discounts: Iterable[float] | None, level: float
) -> DiscountProfile[F]:
    """Implement `Fit.profile_discount`. `best` has the class of `fit`."""
    fit.model.require_capability(Discounting)
    fitted_discount = fit.model.tags.discount or 0.0
    compute_critical_value(level, np.inf)  # validates `level` before any fit runs
    grid = _validate_discounts(
        (*DEFAULT_DISCOUNTS, fitted_discount) if discounts is None else discounts
    )
    options = fit.covariance_options.without_bootstrap()  # that would be thousands of fits

    with track_progress(options.progress, "Profiling the discount", "fit") as on_fit:
        profile = DiscountProfiler(fit.estimate, on_fit)

        def tabulate_discount(discount: float) -> _ProfileRows:
            refit = FitState(profile.fit_at_discount(discount), options)
            return _tabulate_fit(discount, refit, level)

        nearest_first = sorted(grid, key=lambda discount: abs(discount - fitted_discount))
        rows = {discount: tabulate_discount(discount) for discount in nearest_first}
        if discounts is None and grid[-1] < 1:
            with suppress(InputError, FitError):  # many models have no finite value there
                rows[1.0] = tabulate_discount(1.0)
                grid.append(1.0)
        maximum, estimate, best = None, np.nan, None
        if fit.estimate.problem.estimator.is_likelihood:
            maximum = find_profile_maximum(profile, grid, level, options)
        if maximum and (maximum.lower, maximum.upper) != (grid[0], grid[-1]):
            estimate = maximum.discount
            best = type(fit)(maximum.estimate, fit.covariance_options)
            best.joint_fit = FitState(maximum.joint_estimate, fit.covariance_options)

    blocks = [rows[discount].coefficients for discount in grid]
    return DiscountProfile(
        table=pd.DataFrame([rows[discount].statistics for discount in grid]),
        coefficients=pd.DataFrame(
            {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        ),
        estimate=estimate,
        interval=(maximum.lower, maximum.upper) if maximum else (grid[0], grid[-1]),
        best=best,
        conclusion=_format_conclusion(fit, maximum, grid[0], grid[-1], level),
    )


def _validate_discounts(discounts: Iterable[float]) -> list[float]:
    """Return the distinct discounts in increasing order."""
    if not isinstance(discounts, Iterable):
        raise InputError(f"discounts is {discounts!r}. Give several, such as [0.5, 0.9, 0.99].")
    grid = {validate_number(value, "Each discount", minimum=0, maximum=1) for value in discounts}
    if len(grid) < 2:
        raise InputError("Give two or more different discounts, such as [0.5, 0.9, 0.99].")
    return sorted(grid)


def _tabulate_fit(discount: float, fit: FitState, level: float) -> _ProfileRows:
    theta, errors = fit.estimate.theta, fit.se.to_numpy()
    lower, upper = fit.conf_int(level).to_numpy().T
    return _ProfileRows(
        {"discount": discount, "log_likelihood": fit.log_likelihood, "status": fit.status},
        {
            "discount": np.full(len(theta), discount),
            "feature": np.array(fit.model.names, object),
            "estimate": theta,
            "se": errors,
            "lower": lower,
            "upper": upper,
        },
    )


def _format_conclusion(
    fit: FitState, maximum: ProfileMaximum | None, grid_min: float, grid_max: float, level: float
) -> str:
    grid_range = f"from {grid_min:.6g} to {grid_max:.6g}"
    if not fit.estimate.problem.estimator.is_likelihood:
        return (
            "Min-Max losses at different discounts cannot be compared, so the discount is not "
            "estimated. To estimate it, fit with method='mle'."
        )
    if maximum is None:
        return f"The discount is not identified: every value {grid_range} fits equally well."
    if (maximum.lower, maximum.upper) == (grid_min, grid_max):
        return (
            f"The discount is not identified by these data: the {100 * level:g}% interval covers "
            f"the whole grid, {grid_range}. Set it from prior knowledge."
        )
    is_model_based = fit.covariance_options.is_model_based
    assumption = "assumes a correct model" if is_model_based else "allows for dependent decisions"
    text = (
        f"The estimated discount is {maximum.discount:.4g}, with the {100 * level:g}% interval "
        f"{maximum.lower:.4g} to {maximum.upper:.4g}, from a likelihood ratio that {assumption}."
    )
    if maximum.discount in (grid_min, grid_max):
        text += f" That is an end of the range searched, {grid_range}, not an interior maximum."
    elif maximum.lower == grid_min or maximum.upper == grid_max:
        text += f" The interval is truncated at an end of the range searched, {grid_range}."
    discount = fit.model.tags.discount or 0.0
    if grid_min <= discount <= grid_max and not maximum.lower <= discount <= maximum.upper:
        text += f" The data reject the fitted model's discount, {discount:.6g}."
    return text + " The features identify it, so other features may give another estimate."
