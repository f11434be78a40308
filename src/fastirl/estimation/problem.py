"""An estimation problem:

minimize loss(theta) / normalizer + penalty / 2 * |theta|^2   subject to   |theta| <= radius

or to `constraints`. An estimated discount is a last entry of theta, and is not part of |theta|.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fastirl.base.error_sources import MonteCarlo, reestimate_dynamics
from fastirl.base.loss import Loss, Method
from fastirl.base.model import Model
from fastirl.base.prediction import DISCOUNT_NAME, Discounting
from fastirl.demonstrations import Demonstrations
from fastirl.estimation.constraints import Constraints
from fastirl.estimation.estimators import ESTIMATORS, Estimator
from fastirl.losses.executors import Executor
from fastirl.losses.restricted import RestrictedLoss, Substitution
from fastirl.losses.sum import build_distributed_loss
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
lazy from fastirl.losses.discount import DiscountLoss


@dataclass(frozen=True)
class AttenuationOptions:
    """The settings of `estimation.attenuation`, which refits adapt to the fit they derive from."""

    is_enabled: bool = True
    min_effect: float = 0.1
    """The correction is skipped if it is below this many standard errors."""
    probe_count: int = 64
    """A power of 2."""
    variance_multiplier: float = 1.0
    """The noise of the dynamics, relative to the variance that their counts imply."""


@dataclass(frozen=True)
class StartOptions:
    """The arguments `starts` and `seed` of `fastirl.fit`, for the search of a mixture."""

    count: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Problem:
    """A model, its data and the estimator's options, as `fastirl.fit` takes them."""

    model: Model
    demonstrations: Demonstrations
    method: Method
    radius: float | None = None
    penalty: float = 0.0
    executor: Executor = field(default_factory=Executor)
    attenuation: AttenuationOptions = AttenuationOptions()
    constraints: Constraints = field(default_factory=Constraints)
    estimates_discount: bool = False
    start_options: StartOptions = StartOptions()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the entries of theta."""
        return (*self.model.names, DISCOUNT_NAME) if self.estimates_discount else self.model.names

    @cached_property
    def substitution(self) -> Substitution | None:
        """Sets the fixed coefficients, which the loss ignores; None if there are none."""
        return self.constraints.build_substitution(self.names)

    @cached_property
    def limits(self) -> Floats:
        """(d, 2): the lower and upper bound of each coefficient."""
        return self.constraints.get_limits(self.names)

    @property
    def has_bounds(self) -> bool:
        return bool(self.constraints.bounds) and bool((abs(self.limits) < np.inf).any())

    @property
    def estimator(self) -> Estimator:
        return ESTIMATORS[self.method]

    @property
    def depends_on_norm(self) -> bool:
        """Whether |theta| enters the problem, so that the units of the features matter."""
        return self.radius is not None or self.penalty > 0

    @property
    def is_maximum_likelihood(self) -> bool:
        """Whether the objective is the negative log-likelihood, without regularization."""
        return self.estimator.is_likelihood and not self.depends_on_norm

    @property
    def monte_carlo_model(self) -> MonteCarlo | None:
        """The model, if its values are averages over random draws."""
        return self.model.get_capability(MonteCarlo)

    @property
    def may_be_unbounded(self) -> bool:
        """Whether the objective can decrease without bound, which an exact likelihood cannot."""
        is_exact_likelihood = self.estimator.is_likelihood and self.monte_carlo_model is None
        return not (is_exact_likelihood or self.depends_on_norm)

    def with_weights(self, weights: Floats) -> Self:
        """Return the problem for a resample of the episodes.

        Parameters
        ----------
        weights : (episode_count,) array
            Replace the weights of the demonstrations.

        Returns
        -------
        Problem
            Anything that the model estimated from the data is estimated again.
        """
        demonstrations = self.demonstrations.with_weights(weights)
        if demonstrations.clusters is not None:
            given = self.demonstrations.weights
            demonstrations.cluster_copies = weights / np.where(given > 0, given, 1.0)
        model = reestimate_dynamics(self.model, demonstrations)
        return replace(self, model=model, demonstrations=demonstrations)

    def without_correction(self) -> Self:
        """Return the problem whose estimate minimizes the loss, even with estimated dynamics."""
        return replace(self, attenuation=AttenuationOptions(is_enabled=False))

    def at_discount(self, discount: float) -> Self:
        """Return the problem for the other coefficients, at a known discount."""
        model = self.model.require_capability(Discounting).with_discount(discount)
        return replace(self, model=model, estimates_discount=False)

    def build_loss(self, reference_theta: Floats | None = None) -> Loss:
        """Return the total loss in nats, with centered features and without the penalty.

        With an estimated discount, the rank is analyzed at `reference_theta`, (d,).
        """
        if self.estimates_discount:
            if reference_theta is not None and self.substitution:
                reference_theta = self.substitution.apply(reference_theta)
            loss = DiscountLoss(
                self.model, self.demonstrations, self._build_model_loss, reference_theta
            )
        else:
            loss = self._build_model_loss(self.model)
        if self.substitution is None:
            return loss
        return RestrictedLoss.from_substitution(loss, self.substitution)

    def compute_l2_weight(self, loss: Loss) -> float:
        """Return `penalty` as the weight of |theta|^2 / 2 in the total `loss`."""
        return self.penalty * loss.info.normalizer

    def _build_model_loss(self, model: Model) -> Loss:
        loss = build_distributed_loss(self.executor, model, self.demonstrations, self.method)
        return loss.center_features()


def add_parameter_options(
    problem: Problem, fixed: object, bounds: object, estimate_discount: object
) -> Problem:
    """Validate these options of `fastirl.fit`, and return the problem with them."""
    if not isinstance(estimate_discount, bool | np.bool_):
        raise InputError(f"estimate_discount is {estimate_discount!r}. Give True or False.")
    problem = replace(problem, estimates_discount=bool(estimate_discount))
    constraints = Constraints.from_options(fixed, bounds, problem.names)
    problem = replace(problem, constraints=constraints)
    if estimate_discount:
        _check_discount_options(problem)
    if problem.radius is not None and (
        constraints.fixed or constraints.bounds or estimate_discount
    ):
        raise InputError(
            "`radius` cannot be combined with `fixed`, `bounds` or `estimate_discount`. Use "
            "`bounds` or `penalty` in its place."
        )
    return problem


def _check_discount_options(problem: Problem) -> None:
    problem.model.require_capability(Discounting)
    if not problem.estimator.is_likelihood:
        raise InputError(
            "Min-Max losses at different discounts cannot be compared. To estimate the discount, "
            "use method='mle'."
        )
    if DISCOUNT_NAME in problem.model.names:
        raise InputError(
            f"estimate_discount adds {DISCOUNT_NAME!r} to theta, but a feature has that name. "
            "Rename the feature."
        )
    if (value := problem.constraints.fixed.get(DISCOUNT_NAME)) is not None:
        validate_number(value, f"fixed[{DISCOUNT_NAME!r}]", minimum=0, maximum=1)
    lower, upper = problem.limits[-1]
    if not (lower == -np.inf or 0 <= lower < 1) or not (upper == np.inf or 0 < upper <= 1):
        raise InputError(
            f"bounds[{DISCOUNT_NAME!r}] is ({lower:g}, {upper:g}). Give a range within 0 to 1."
        )
