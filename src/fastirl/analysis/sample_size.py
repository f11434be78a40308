"""`plan`: the sample size for a target accuracy, from the estimator's asymptotic distribution.

With n episodes, the covariance of theta is V / n + F, where F comes from Monte Carlo draws and from
first stages fitted to other data. If H is the Hessian of the excess KL, the part due to V satisfies

    n * excess KL  ->  sum_j w_j * chi_square_j / 2,   w = eigenvalues of V @ H.

Quantiles use the scaled chi-square with the same two moments (Satterthwaite's approximation).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtri

from fastirl.base.behavior import require_finite_mdp, resolve_policy
from fastirl.base.censoring import find_censored_episodes
from fastirl.base.finite_mdp import Tabulation
from fastirl.base.model import Model, ModelPool, Shard
from fastirl.base.solution import DifferentiableSolution
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations, PopulationDemonstrations
from fastirl.inference.covariance import (
    compute_first_stage_covariance,
    propagate_gradient_covariance,
)
from fastirl.inference.fit_state import FitState
from fastirl.inference.monte_carlo import compute_monte_carlo_covariance
from fastirl.utils.arrays import Floats, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels

_PILOT_HINT = (
    "Plan from a larger pilot, or from a fit to `Demonstrations.from_policy(model, guess)`."
)


@dataclass(frozen=True)
class Plan:
    """The result of `plan`: an asymptotic estimate of a sample size, not a guarantee."""

    episodes: int
    """The total number of episodes like the pilot's."""
    more: int
    """The number in addition to the pilot's."""
    goal: str
    """The target that determines the sample size."""
    weights: Floats | None
    """(d,): w, where n times the excess KL tends to sum(w * chi-square) / 2; None for `se` only."""
    unit: str = "episode"

    def __str__(self) -> str:
        return (
            f"About {format_count(self.episodes, self.unit)} ({self.more:,} more) would give "
            f"{self.goal}. This is an asymptotic estimate, not a guarantee."
        )


def plan(
    fit: FitState,
    *,
    excess_kl: float | None = None,
    se: ArrayLike | Mapping[str, float] | None = None,
    confidence: float | None = None,
) -> Plan:
    """Return the number of episodes like those of a pilot fit that reaches a target accuracy.

    Parameters
    ----------
    fit : Fit
        The pilot. Before there are any data, fit `Demonstrations.from_policy(model, guess)`.
    excess_kl : float, optional
        The target for the fit's KL from the expert, less that of the best theta, in nats per
        episode.
    se : float, list or dict, optional
        The target standard error: for all determined coefficients, for each of the d, or by name.
    confidence : float, optional
        The probability of reaching `excess_kl`. By default, it is reached in expectation.

    Returns
    -------
    Plan

    Notes
    -----
    The model's start and transitions are assumed correct. With censoring, or with discounting and
    maximum likelihood, a misspecified fit has an excess KL that persists at any sample size; the
    plan excludes it, and says so. More episodes do not reduce the error of Monte Carlo draws, or of
    transitions from other data, so a target below it is rejected.

    An unbounded fit is rejected. So is `excess_kl` with a `penalty`, whose bias does not vanish, or
    if the pilot has none of the decisions that a coefficient affects. With discounting, plan a
    maximum likelihood fit from simulated episodes, since its errors depend on their length.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=1, start=[1])
    >>> guess = fastirl.fit(model, fastirl.Demonstrations.from_policy(model, [0.0]))
    >>> fastirl.plan(guess, se=0.1).episodes
    400
    """
    if not isinstance(fit, FitState):
        raise InputError(f"fit is a {type(fit).__name__}. Give the result of `fastirl.fit`.")
    if excess_kl is None and se is None:
        raise InputError("There is no target accuracy: give `excess_kl`, `se` or both.")
    if confidence is not None and excess_kl is None:
        raise InputError("`confidence` is the probability of reaching `excess_kl`. Give that too.")
    sizes_by_goal: dict[str, float] = {}
    weights, caveat = None, ""
    if excess_kl is not None:
        target = validate_number(excess_kl, "excess_kl", minimum=0, exclusive=True)
        distribution = ExcessKlDistribution.from_fit(fit, confidence)
        weights, caveat = distribution.chi_square_weights, distribution.caveat
        criterion = "on average" if confidence is None else f"with probability {confidence}"
        margin = _compute_reducible_error(target, distribution.irreducible_kl, "an excess KL")
        goal = f"an excess KL of {target:g} {criterion}"
        sizes_by_goal[goal] = distribution.rate_constant / margin
    if se is not None:
        goal, size = _compute_size_for_errors(fit, se)
        sizes_by_goal[goal] = size
    goal, size = max(sizes_by_goal.items(), key=lambda item: item[1])
    if not math.isfinite(size):
        raise InputError(f"No number of episodes gives {goal}. Set a larger target.")
    # Rounding error must not add an episode.
    episode_count = additional_count = max(math.ceil(size * (1 - 1e-9)), 1)
    if not fit.demonstrations.is_population:
        additional_count = max(math.ceil(episode_count - compute_pilot_size(fit) - 1e-6), 0)
    unit = fit.demonstrations.episode_noun
    return Plan(episode_count, additional_count, goal + caveat, weights, unit)


@dataclass(frozen=True)
class ExcessKlDistribution:
    """The asymptotic mean or quantile of the excess KL: `irreducible_kl + rate_constant / n`."""

    rate_constant: float
    irreducible_kl: float
    chi_square_weights: Floats
    caveat: str
    """Any further assumption, as a clause that ends a sentence; usually empty."""

    @classmethod
    def from_fit(cls, fit: FitState, confidence: float | None) -> Self:
        """Return the `confidence` quantile or, if that is None, the mean."""
        covariances, hessian = _decompose_covariance(fit), _compute_excess_kl_hessian(fit)
        weights, irreducible_weights = (
            np.sort(np.maximum(np.linalg.eigvals(covariance @ hessian).real, 0.0))[::-1]
            for covariance in covariances
        )
        return cls(
            _compute_mean_or_quantile(weights, confidence),
            _compute_mean_or_quantile(irreducible_weights, confidence),
            weights,
            _format_misspecification_caveat(fit),
        )


def compute_pilot_size(fit: FitState) -> float:
    """Return the number of episodes to which the fit's standard errors correspond.

    Frequency weights below 1 rescale a sample. Only model-based errors treat it as smaller.
    """
    data = fit.demonstrations
    if data.weight_type == "sampling" or fit.covariance_options.is_model_based:
        return data.sample_size[0]
    return data.episodes / data.design_effect


def compute_significance_level(confidence: float) -> float:
    """Return 1 - confidence, or raise `InputError` unless it is strictly between 0 and 1."""
    if validate_number(confidence, "confidence", minimum=0, maximum=1, exclusive=True) == 1:
        raise InputError("confidence must be below 1, such as 0.95.")
    return 1 - confidence


def _compute_size_for_errors(fit: FitState, se: object) -> tuple[str, float]:
    """Return the standard error target that needs the most episodes, and their number."""
    covariance, irreducible_covariance = _decompose_covariance(fit)
    targets, names, sizes = _validate_target_errors(fit, se), fit.names, {}
    for j, target in targets.items():
        floor = math.sqrt(max(irreducible_covariance[j, j], 0.0))
        margin = _compute_reducible_error(target, floor, f"{names[j]} a standard error")
        sizes[j] = float(covariance[j, j]) / margin / (target + floor)
    j = max(sizes, key=sizes.__getitem__)
    return f"a standard error of {targets[j]:g} for {names[j]}, the hardest to reach", sizes[j]


def _compute_reducible_error(target: float, floor: float, quantity: str) -> float:
    """Return `target` less the irreducible error `floor`, which must be smaller."""
    if floor >= target:
        raise InputError(
            f"The model's Monte Carlo draws, or the other data behind its transitions, leave "
            f"{quantity} of {floor:.3g}, so no number of episodes reaches {target:g}. Take more "
            "draws or such data, or set a larger target."
        )
    return target - floor


def _validate_target_errors(fit: FitState, se: Any) -> dict[int, float]:
    """Return the user's target standard errors by coefficient index."""
    is_determined, names = fit.identification.determined, Labels(fit.names)
    if not hasattr(se, "keys"):
        values = list(se) if np.ndim(se) else [se] * len(names)
        if len(values) != len(names):
            raise InputError(
                f"se has {len(values)} entries. Give one for each of {len(names)} features."
            )
        se = {names[j]: value for j, value in enumerate(values) if is_determined[j]}
    if not len(se):
        raise InputError("`se` covers no determined coefficient. Name one, or give `excess_kl`.")
    targets = {}
    for (name, value), j in zip(se.items(), names.find_indices(se.keys()), strict=True):
        if j < 0:
            raise InputError(
                f"se names {name!r}, which is not a feature.{names.format_suggestion(name)}"
            )
        if not is_determined[j]:
            raise InputError(
                f"The data do not determine {name!r}, nor would more like them. Omit it from `se`."
            )
        targets[int(j)] = validate_number(value, "se", minimum=0, exclusive=True)
    return targets


def _decompose_covariance(fit: FitState) -> tuple[Floats, Floats]:
    """Return V and F, each (d, d), where the covariance of theta is V / n + F."""
    if fit.status not in ("converged", "boundary"):
        raise InputError(
            f"This fit has no finite estimate, so its errors cannot be extrapolated. {_PILOT_HINT}"
        )
    unavailable = fit.uncertainty.unavailable_directions
    if unavailable is not None and unavailable.any():
        raise InputError(
            f"This fit's standard errors are {fit.uncertainty.description}, and are missing for "
            "some coefficients. Plan from a larger pilot, or with errors='robust'."
        )
    data, monte_carlo = fit.demonstrations, compute_monte_carlo_covariance(fit.estimate)
    if isinstance(data, PopulationDemonstrations):
        return _compute_population_covariance(fit, data), monte_carlo
    is_model_based = fit.covariance_options.is_model_based
    first_stage = 0.0 if is_model_based else compute_first_stage_covariance(fit.estimate)
    sampling = fit.sampling_uncertainty.covariance - first_stage
    return compute_pilot_size(fit) * sampling, monte_carlo + first_stage


def _compute_population_covariance(fit: FitState, data: PopulationDemonstrations) -> Floats:
    """Return V for episodes sampled from the known expert of `data`."""
    if isinstance(fit.model, ModelPool):
        raise InputError(
            "Population data do not specify each model's share of a Pooled's episodes. Plan from "
            "a fit to simulated episodes, in those shares."
        )
    if fit.estimate.problem.estimates_discount:
        raise InputError("To plan for an estimated discount, fit simulated episodes.")
    mdp = require_finite_mdp(fit.model, "plan", fit)
    is_likelihood = fit.estimate.problem.estimator.is_likelihood
    if is_likelihood and mdp.discount < 1:
        raise InputError(
            "With a discount, the likelihood's errors depend on how long each episode is observed. "
            "Plan from a fit to simulated episodes of that length: `fit.solution.simulate(...)`."
        )
    expected = Demonstrations.from_policy(fit.model.with_observed_start(data), data.expert)
    if len(expected) != len(data) or not np.allclose(expected.weights, data.weights, atol=1e-12):
        raise InputError(
            "These population data come from other dynamics, or another start, than the fitted "
            "model's. Plan from a fit to simulated episodes instead."
        )
    expert_policy = mdp.validate_policy(data.expert, "the expert")
    fitted_policy = resolve_policy(fit.model, mdp, fit, "fit")
    # Likelihood scores exclude the noise that the fitted policy predicts. Min-Max scores exclude
    # only that of the start, and only if they condition on the observed first states.
    action, start, transition = mdp.decompose_feature_covariance(expert_policy, fitted_policy)
    if not is_likelihood:
        _, total_start, transition = mdp.decompose_feature_covariance(expert_policy)
        start = total_start if fit.model.tags.has_start else start
    gradient_covariance = (action + start + transition) / mdp.temperature**2
    return propagate_gradient_covariance(fit.estimate, gradient_covariance)


def _compute_excess_kl_hessian(fit: FitState) -> Floats:
    """Return H, (d, d), in nats per episode."""
    identification, estimate = fit.identification, fit.estimate
    if estimate.problem.estimates_discount:
        raise InputError("The excess KL needs a known discount. Fit at one, or plan for `se`.")
    if estimate.problem.penalty:
        raise InputError(
            "The bias from a `penalty` does not shrink with more episodes, so neither does all of "
            "the excess KL. Fit without it, or plan for `se`."
        )
    if identification.sample_null_space.size:
        names = identification.format_affected_names(identification.sample_null_space)
        raise InputError(
            f"No observed decision depends on {names}, though behavior does, so the excess KL "
            f"cannot be estimated. {_PILOT_HINT}"
        )
    # An active norm constraint adds its own curvature to the Lagrangian.
    total = estimate.optimum.multiplier * np.eye(len(estimate.theta))
    for shard in fit.model.list_shards(fit.demonstrations):
        total[np.ix_(shard.columns, shard.columns)] += _compute_shard_information(fit, shard)
    return total / fit.demonstrations.episodes


def _compute_shard_information(fit: FitState, shard: Shard) -> Floats:
    """Return the information in as many complete, discounted episodes as the shard has."""
    model, data, theta = shard.model, shard.episodes, fit.estimate.theta[shard.columns]
    solution = fit.solution if model is fit.model else model.with_observed_start(data).solve(theta)
    if isinstance(solution, DifferentiableSolution):
        return solution.hessian * data.episodes / model.tags.temperature
    return model.build_loss(data, "mle").evaluate(theta).information


def _compute_mean_or_quantile(weights: Floats, confidence: float | None) -> float:
    """Return the mean, or the `confidence` quantile, of sum(weights * chi-square) / 2."""
    total = float(weights.sum())
    alpha = None if confidence is None else compute_significance_level(confidence)
    if alpha is None or not total:
        return total / 2
    scale = float(weights @ weights) / total
    return scale * float(chdtri(total / scale, alpha)) / 2


def _format_misspecification_caveat(fit: FitState) -> str:
    """Return a clause if, under misspecification, the estimator does not minimize the KL."""
    is_likelihood = fit.estimate.problem.estimator.is_likelihood
    for model, data, *_ in fit.model.list_shards(fit.demonstrations):
        if is_likelihood and model.tags.discount not in (None, 1):
            cause = "the likelihood does not discount decisions"
        elif not data.is_population and any(
            _has_censored_episodes(model, partition) for partition in data.iter_partitions()
        ):
            cause = "episodes are censored"
        else:
            continue
        return (
            ", if the expert is in the model. If not, a further excess may remain at any sample "
            f"size, because {cause}"
        )
    return ""


def _has_censored_episodes(model: Model, data: Episodes) -> bool:
    """Return whether some episodes were observed only in part."""
    if not model.tags.allows_censoring or (data.lengths == model.tags.horizon).all():
        return False
    if (tabulation := model.get_capability(Tabulation)) is None:
        return True
    mdp = tabulation.process()
    return bool(find_censored_episodes(data, mdp, mdp.index_decisions(data)).any())
