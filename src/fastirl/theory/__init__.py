"""The results of Schlaginhaufen and Kamgarpour, "Fast Rates for Inverse Reinforcement Learning".

Each is computed exactly, by dynamic programming on `model`, which has horizon T, S states,
A actions and d features. Results have a step axis only if the model has a horizon.

- A `policy` or `expert` is a theta, a fit, a solution, a clone or an array of probabilities.
- A `reward` is a theta, a fit, or an (S, A) or (T, S, A) table. The first two include the offset.
- If the model has no start, the first states of a fit among the arguments are used.
- A log density is log(action probability / reference measure).
"""

from fastirl.theory.concordance import (
    advantage_bound,
    advantage_bounds,
    chi,
    dikin_radius,
    feature_bound,
    largest_total,
    psi,
    self_concordance,
)
from fastirl.theory.curvature import (
    bregman,
    effective_dimension,
    fisher_information,
    gradient,
    hessian,
    hessian_norm,
    hessian_vector,
    objective,
    third_derivative,
)
from fastirl.theory.evaluation import (
    entropy,
    evaluate,
    feature_mean,
    occupancy,
    optimise,
    performance_difference,
    simulate,
    suboptimality,
)
from fastirl.theory.losses import (
    excess_kl,
    likelihood_loss,
    minmax_loss,
    policy_of_reward,
    population_loss,
    population_minimiser,
    residual,
    reward_of_policy,
    scores,
)
from fastirl.theory.rates import finite_sample_bounds, mean_deviation
from fastirl.theory.returns import decompose_returns, feature_covariance, return_variance
from fastirl.theory.shaping import equivalence, least_variance_reward, shape

__all__ = [
    "advantage_bound",
    "advantage_bounds",
    "bregman",
    "chi",
    "decompose_returns",
    "dikin_radius",
    "effective_dimension",
    "entropy",
    "equivalence",
    "evaluate",
    "excess_kl",
    "feature_bound",
    "feature_covariance",
    "feature_mean",
    "finite_sample_bounds",
    "fisher_information",
    "gradient",
    "hessian",
    "hessian_norm",
    "hessian_vector",
    "largest_total",
    "least_variance_reward",
    "likelihood_loss",
    "mean_deviation",
    "minmax_loss",
    "objective",
    "occupancy",
    "optimise",
    "performance_difference",
    "policy_of_reward",
    "population_loss",
    "population_minimiser",
    "psi",
    "residual",
    "return_variance",
    "reward_of_policy",
    "scores",
    "self_concordance",
    "shape",
    "simulate",
    "suboptimality",
    "third_derivative",
]
