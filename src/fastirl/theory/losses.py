"""The two losses, on a sample and in the population (Section 3 of the paper).

    Min-Max loss    = J*(reward) - mean total reward of the episodes    (units of reward)
    likelihood loss = -mean total log density of the actions            (nats)

Without a discount, temperature * likelihood loss = Min-Max loss + residual (Eq. 6).
"""

from collections.abc import Mapping

import numpy as np

from fastirl.api.fitting import fit
from fastirl.api.result import Fit
from fastirl.base.behavior import (
    apply_observed_start,
    is_theta,
    require_finite_mdp,
    resolve_theta,
    validate_single_model,
)
from fastirl.base.finite_mdp import FiniteMdp, Tabulation
from fastirl.base.loss import Evaluation, Method
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.base.solution import SolvedModel
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.demonstrations import (
    Demonstrations,
    validate_demonstrations,
    validate_model_demonstrations,
)
from fastirl.theory.context import (
    CoefficientsLike,
    PolicyLike,
    RewardLike,
    TheoryContext,
    validate_sample,
)
from fastirl.theory.evaluation import optimise
from fastirl.utils.arrays import Floats, find_first_true
from fastirl.utils.exceptions import InputError


def minmax_loss(model: Model, demonstrations: Demonstrations, reward: RewardLike) -> float:
    """Return J*(reward) minus the mean discounted reward of the episodes.

    Parameters
    ----------
    model : Model
    demonstrations : Demonstrations
        A censored episode is completed by its expected value. For the population loss, pass
        `Demonstrations.from_policy(model, expert)`.
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).

    Returns
    -------
    float
        In units of reward per episode.
    """
    validate_single_model(model, "minmax_loss")
    if not isinstance(reward, SolvedModel | Mapping) and not is_theta(
        resolve_theta(reward), "reward"
    ):
        model, reward = TheoryContext(model, "minmax_loss").mdp.replace_reward(reward), [1.0]
    total = _evaluate_loss(model, demonstrations, "minmax", reward).value
    total += _sum_log_reference(model, demonstrations, discounted=True)
    return model.tags.temperature * total / demonstrations.episodes


def likelihood_loss(model: Model, demonstrations: Demonstrations, policy: PolicyLike) -> float:
    """Return minus the mean total log density of the actions.

    A density is a probability divided by the reference measure.

    Parameters
    ----------
    model : Model
    demonstrations : Demonstrations
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    float
        In nats per episode.
    """
    demonstrations = validate_model_demonstrations(model, demonstrations)
    # A fit of another model is evaluated by its own policy table, if `model` is a finite MDP.
    use_theta = isinstance(policy, SolvedModel) and (
        policy.model is model or model.get_capability(Tabulation) is None
    )
    if use_theta or is_theta(policy, "policy"):
        total = _evaluate_loss(model, demonstrations, "mle", policy).value
    else:
        context = TheoryContext(model, "likelihood_loss")
        table = context.validate_policy(policy).log_probabilities
        total = -_sum_over_decisions(context.mdp, demonstrations, table, discounted=False)
    for shard in model.list_shards(demonstrations):
        total += _sum_log_reference(shard.model, shard.episodes, discounted=False)
    return total / demonstrations.episodes


def residual(model: Model, demonstrations: Demonstrations, theta: CoefficientsLike) -> float:
    """Return R of Eq. 6: temperature * likelihood loss - Min-Max loss.

    Parameters
    ----------
    model : Model
        Without a discount.
    demonstrations : Demonstrations
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    float
        The mean transition noise in the episodes' returns, in units of reward.
    """
    if validate_single_model(model, "residual").tags.discount not in (None, 1):
        raise InputError(
            "With a discount the two losses weight decisions differently, so Eq. 6 does not hold. "
            "The `dynamics` column of `decompose_returns` is each episode's discounted "
            "transition noise."
        )
    mle, minmax = (
        _evaluate_loss(model, demonstrations, method, theta).value for method in ("mle", "minmax")
    )
    return model.tags.temperature * (mle - minmax) / demonstrations.episodes


def scores(model: Model, demonstrations: Demonstrations, theta: CoefficientsLike) -> Floats:
    """Return each episode's log-likelihood gradient: Z / temperature (Lemma A.12).

    Parameters
    ----------
    model : Model
    demonstrations : Demonstrations
        n episodes. Their weights are ignored.
    theta : (d,) array, dict, Series or fit

    Returns
    -------
    (n, d) array
    """
    demonstrations = validate_model_demonstrations(model, demonstrations)
    episode_count = len(validate_sample(demonstrations))
    evaluation = _evaluate_loss(model, demonstrations.with_weights(None), "mle", theta)
    if evaluation.value == np.inf:
        raise InputError("The value is infinite at this theta. Lower the reward per step.")
    episodes, lengths = np.arange(episode_count), demonstrations.lengths
    groups = Groups(
        np.arange(episode_count + 1), episodes, 0 * episodes, lengths, np.ones(episode_count)
    )
    return evaluation.compute_scores(groups, with_information=False)[0]


def population_loss(model: Model, expert: PolicyLike, reward: RewardLike) -> float:
    """Return L = J*(reward) minus the expert's expected reward.

    Parameters
    ----------
    model : Tabular
    expert : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).

    Returns
    -------
    float
        In units of reward. Equals temperature * (KL + the expert's entropy).
    """
    context = TheoryContext(model, "population_loss", expert, reward)
    mdp, table = context.mdp, context.validate_reward(reward)
    optimal_values = mdp.solve_optimal(table, mdp.temperature)[1]
    expert_values = mdp.evaluate_policy(context.validate_policy(expert, "expert"), table)[0]
    return float(mdp.start @ (optimal_values[0] - expert_values[0]))


def population_minimiser(model: Model, expert: PolicyLike, *, radius: float | None = None) -> Fit:
    """Return the fit whose theta* minimizes the population loss.

    Parameters
    ----------
    model : Tabular
    expert : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    radius : float, optional
        The constraint |theta| <= radius.

    Returns
    -------
    Fit
        Without a discount, both estimators converge to its `theta`.
    """
    require_finite_mdp(model, "population_minimiser")
    population = Demonstrations.from_policy(model, expert)
    return fit(apply_observed_start(model, expert), population, method="minmax", radius=radius)


def excess_kl(
    model: Model,
    expert: PolicyLike,
    theta: CoefficientsLike,
    *,
    radius: float | None = None,
    best: Fit | None = None,
) -> float:
    """Return KL(expert || policy of `theta`) minus its minimum over theta.

    Parameters
    ----------
    model : Tabular
    expert : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).
    theta : (d,) array, dict, Series or fit
    radius : float, optional
        Take the minimum over |theta| <= radius.
    best : Fit, optional
        The result of `population_minimiser`, to reuse it for many thetas.

    Returns
    -------
    float
        In nats per episode.
    """
    if best is None:
        best = population_minimiser(
            apply_observed_start(model, expert, theta), expert, radius=radius
        )
    context = TheoryContext(model, "excess_kl", best)
    mdp, expert_policy = context.mdp, context.validate_policy(expert, "expert")
    fitted_policy = context.validate_policy(resolve_theta(theta), "theta")
    best_policy = context.validate_policy(best, "best")
    return mdp.compute_kl(expert_policy, fitted_policy) - mdp.compute_kl(expert_policy, best_policy)


def policy_of_reward(model: Model, reward: RewardLike) -> Floats:
    """Return a reward's soft optimum: the map from Min-Max to likelihood (Theorem 3.1(1)).

    Parameters
    ----------
    model : Tabular
    reward : theta, fit or array
        An array holds rewards, (S, A) or (T, S, A).

    Returns
    -------
    (T, S, A) or (S, A) array
        Action probabilities.
    """
    return optimise(model, reward).policy


def reward_of_policy(model: Model, policy: PolicyLike) -> Floats:
    """Return temperature * log density: the map from likelihood to Min-Max (Theorem 3.1(2)).

    Parameters
    ----------
    model : Tabular
    policy : theta, fit, solution, clone or array
        An array holds action probabilities, (S, A) or (T, S, A).

    Returns
    -------
    (T, S, A) or (S, A) array
        A reward with soft value 0, whose soft optimum is `policy`.
    """
    context = TheoryContext(model, "reward_of_policy")
    log_density = context.compute_log_density(context.validate_policy(policy))
    if log_density.min() == -np.inf:
        location = context.mdp.format_location(find_first_true(np.isinf(log_density)))
        raise InputError(
            f"The policy gives probability 0 to {location}, which no finite reward does. Give it "
            "a positive probability, or exclude it with `allowed`."
        )
    return context.to_solution_shape(model.tags.temperature * log_density)


def _evaluate_loss(
    model: Model, demonstrations: Demonstrations, method: Method, theta: PolicyLike
) -> Evaluation:
    loss = apply_observed_start(model).build_loss(validate_demonstrations(demonstrations), method)
    return loss.evaluate(validate_theta(resolve_theta(theta), model.names))


def _sum_log_reference(model: Model, demonstrations: Episodes, *, discounted: bool) -> float:
    """Return the term that converts a total loss from probabilities to densities."""
    tabulation = model.get_capability(Tabulation)
    mdp = None if tabulation is None else tabulation.process()
    if mdp is None or not mdp.log_reference.any():
        return 0.0
    return _sum_over_decisions(mdp, demonstrations, mdp.log_reference, discounted=discounted)


def _sum_over_decisions(
    mdp: FiniteMdp, demonstrations: Episodes, table: Floats, *, discounted: bool
) -> float:
    """Return the weighted sum of a (T, S, A) table over the observed decisions."""
    decisions = mdp.index_decisions(demonstrations)
    weights = demonstrations.weights[decisions.episode]
    if discounted:
        weights = weights * demonstrations.discount_factors * mdp.discount**decisions.elapsed_steps
    shape = (mdp.horizon or 1, *mdp.is_allowed.shape[1:])
    terms = np.broadcast_to(table, shape)[decisions.step, decisions.state, decisions.action]
    return float(weights @ np.where(weights > 0, terms, 0.0))
