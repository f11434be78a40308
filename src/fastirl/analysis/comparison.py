"""`compare` and `identify`: properties of a model that need no data.

For two soft-optimal policies, the KL divergence of trajectories is a Bregman divergence of the soft
optimal value J* (Schlaginhaufen and Kamgarpour, arXiv 2605.14599):

    KL(a, b) = (J*(b) - J*(a) - (b - a) . grad J*(a)) / temperature.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fastirl.base.behavior import (
    apply_observed_start,
    has_theta,
    is_theta,
    resolve_policy,
    resolve_solution,
    resolve_theta,
    solve_with_derivatives,
    validate_single_model,
)
from fastirl.base.diagnostics import Identifiability, PolicyComparison
from fastirl.base.feature_basis import adopt_basis_of_theta
from fastirl.base.finite_mdp import Tabulation, format_missing_finite_mdp_message
from fastirl.base.latent_types import LatentTypes
from fastirl.base.model import Model, ModelPool
from fastirl.base.parameters import validate_theta
from fastirl.base.solution import DeterministicSolution, FitResult, SolvedModel
from fastirl.inference.identification import Identification
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`: divergences between two distributions of trajectories."""

    kl: float
    """KL(a, b) in nats per episode; infinite if `a` makes a choice that `b` never does."""
    reverse_kl: float
    """KL(b, a) in nats per episode."""
    _hellinger: float | InputError

    @property
    def hellinger(self) -> float:
        """The squared Hellinger distance, from 0 to 2. Raises `InputError` if it is unavailable."""
        if isinstance(self._hellinger, InputError):
            raise self._hellinger
        return self._hellinger

    def __repr__(self) -> str:
        is_available = not isinstance(self._hellinger, InputError)
        hellinger = f", hellinger={self._hellinger:.6g}" if is_available else ""
        return f"Comparison(kl={self.kl:.6g}, reverse_kl={self.reverse_kl:.6g}{hellinger})"


def compare(model: Model, a: object, b: object) -> Comparison:
    """Return the exact divergences between two behaviors under the model's dynamics.

    A discount is treated as the probability that an episode continues after each step.

    Parameters
    ----------
    model : Model
        If it has no `start`, episodes begin where those of the first fit among `a` and `b` do. A
        `Pooled` averages over its models: by their shares of a fit's episodes, or else equally.
    a, b : theta, Fit, solution, clone or array of probabilities
        A fit means its own policy, so it may be of another model with the same states and actions.
        To solve its reward in this model instead, pass `fit.theta`.

    Returns
    -------
    Comparison

    Notes
    -----
    An array is (S, A) or (T, S, A), and a data frame is matched by its labels. Models that are not
    tabular take only thetas, fits and solutions. A road network has no Hellinger distance, and
    takes its demand from a fit; for two thetas, pass `network.with_observed_start(trips)`.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=3, start=[1])
    >>> fastirl.compare(model, [[1, 0]], [0.0])
    Comparison(kl=2.07944, reverse_kl=inf, hellinger=1.29289)
    """
    if isinstance(model, LatentTypes):
        validate_single_model(model, "compare")
    original_model, model = model, apply_observed_start(model, a, b)
    if isinstance(model, ModelPool):
        return _compare_pooled(model, original_model, a, b)
    if comparison := model.get_capability(PolicyComparison):
        divergences = comparison.compute_divergences(
            resolve_solution(model, a, "a"), resolve_solution(model, b, "b")
        )
        return Comparison(*(value + 0.0 for value in divergences))  # turns -0.0 into 0.0
    if tabulation := model.get_capability(Tabulation):
        mdp = tabulation.process()
        policies = resolve_policy(model, mdp, a, "a"), resolve_policy(model, mdp, b, "b")
        return Comparison(*mdp.compute_divergences(*policies))
    for behavior in (a, b):
        is_own_fit = isinstance(behavior, SolvedModel) and behavior.model is original_model
        if not (is_theta(behavior, "theta") or is_own_fit):
            raise InputError(
                f"A {type(model).__name__} model compares only thetas and its own fits, because it "
                "has no single table of all states and actions. For anything else, pass its "
                "`theta`."
            )
    return _compare_soft_optima(model, a, b)


def identify(model: Model) -> Identification:
    """Return the directions of theta that change no behavior, so that no data identify them.

    Parameters
    ----------
    model : Model
        Only the states that are reachable from its `start` count; without one, all states do.

    Returns
    -------
    Identification
        It has `rank` and `null`, a (d, d - rank) orthonormal basis, and prints as a description.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"tea": [[1, 0]], "coffee": [[0, 1]]}, horizon=1)
    >>> fastirl.identify(model).rank
    1
    """
    analysis = apply_observed_start(model).require_capability(Identifiability).analyze_rank()
    empty = analysis.null_space[:, :0]
    return Identification(model.names, analysis.null_space, empty, empty)


def _compare_soft_optima(model: Model, a: object, b: object) -> Comparison:
    """Compare two thetas, or fits of `model`, through J* and its gradient."""
    solution_a, solution_b = (solve_with_derivatives(model, theta, "compare") for theta in (a, b))
    solution_a.check_exponential_family()
    theta_a, theta_b = (validate_theta(resolve_theta(theta), model.names) for theta in (a, b))
    step, increase = theta_b - theta_a, solution_b.objective - solution_a.objective
    gaps = increase - step @ solution_a.gradient, step @ solution_b.gradient - increase
    kl, reverse_kl = (max(float(gap), 0.0) / model.tags.temperature for gap in gaps)
    if not (
        isinstance(solution_a, DeterministicSolution)
        and isinstance(solution_b, DeterministicSolution)
    ):
        reason = format_missing_finite_mdp_message("hellinger")
        return Comparison(kl, reverse_kl, InputError(f"A {type(model).__name__} model {reason}"))
    # With deterministic transitions, the geometric mean of the two distributions is proportional
    # to the distribution of the mean theta.
    probabilities, values_a = solution_a.compute_start_values()
    _, values_b = solution_b.compute_start_values()
    _, midpoint_values = model.solve((theta_a + theta_b) / 2).compute_start_values()
    value_gaps = np.minimum(midpoint_values - (values_a + values_b) / 2, 0.0)
    log_affinities = value_gaps / model.tags.temperature
    return Comparison(kl, reverse_kl, 2 * abs(float(probabilities @ np.expm1(log_affinities))))


def _compare_pooled(pool: ModelPool, original_pool: Model, a: object, b: object) -> Comparison:
    """Average the divergences of a pool's models, weighted by their numbers of episodes."""
    weights = dict.fromkeys(range(len(pool.models)), 1.0)
    if fits := [behavior for behavior in (a, b) if isinstance(behavior, FitResult)]:
        shards = pool.split_episodes(fits[0].demonstrations)
        weights = {index: shard.episodes.episodes for index, shard in shards.items()}

    def select_member(behavior: object, index: int) -> object:
        if isinstance(behavior, SolvedModel) and behavior.model is not original_pool:
            behavior = behavior.solution
        if isinstance(behavior, Mapping) and has_theta(behavior):  # a pool's solution
            if list(behavior) != list(pool.labels):
                raise InputError("That fit's pool has other models. Pass its `theta`.")
            return behavior[pool.labels[index]]
        theta = resolve_theta(behavior)
        if adopt_basis_of_theta(pool, theta) is not pool:
            return pool.solve(theta)[pool.labels[index]]
        return validate_theta(theta, pool.names)[pool.columns[index]]

    results = [compare(pool.models[i], select_member(a, i), select_member(b, i)) for i in weights]
    divergences = [[result.kl, result.reverse_kl, result.hellinger] for result in results]
    return Comparison(*np.average(divergences, axis=0, weights=[*weights.values()]).tolist())
