"""Policies of small problems, and expectations computed by enumerating their trajectories."""

from collections import defaultdict

import numpy as np
from enumeration import (
    FINITE_HORIZON_KINDS,
    SEED_STRATEGY,
    ReferenceEpisode,
    ReferenceSample,
    generate_problems,
    get_at_step,
)
from hypothesis import strategies as st

UNDISCOUNTED_KINDS = ("horizon", "horizon terminal")


@st.composite
def generate_cases(draw, kinds=FINITE_HORIZON_KINDS):
    """Draw a problem with a start distribution, and a seeded random number generator."""
    problem = draw(generate_problems(kinds, start=True))
    return problem, np.random.default_rng(draw(SEED_STRATEGY))


def compute_action_mask(problem):
    return problem.allowed & ~problem.terminal[:, None]


def to_library_shape(problem, table):
    """Drop the leading step axis of a (T or 1, ...) array if `problem` is stationary."""
    return table if problem.horizon else table[0]


def make_random_policy(problem, rng, *, with_zeros=False):
    weights = rng.uniform(0.1, 1, problem.allowed.shape) * compute_action_mask(problem)
    if with_zeros:
        weights *= (weights > 0.35) | (weights == weights.max(-1, keepdims=True))
    return to_library_shape(problem, weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300))


def compute_soft_policy(problem, theta):
    return np.array([stage.policy for stage in problem.solve(theta)])


def compute_reward_table(problem, theta):
    return problem.features @ theta + problem.offset


def compute_discounted_totals(problem, trajectories, table):
    """Return the discounted total of a (T, S, A, ...) table along each trajectory."""
    return np.array(
        [
            sum(problem.discount**t * get_at_step(table, t)[s, a] for t, s, a in trajectory)
            for trajectory in trajectories
        ]
    )


def compute_regularized_reward(problem, policy, reward, temperature):
    """Return `reward - temperature * log density` on the support of `policy`."""
    return reward - temperature * np.log(np.where(policy > 0, policy / problem.reference, 1.0))


def compute_return_moments(problem, policy, table):
    """Return the mean and the covariance of the discounted total of `table`."""
    distribution = problem.compute_trajectory_distribution(policy)
    probabilities = np.array(list(distribution.values()))
    totals = compute_discounted_totals(problem, distribution, table)
    mean = probabilities @ totals
    return mean, (totals - mean).T * probabilities @ (totals - mean)


def compute_stopped_distribution(problem, policy):
    """Return the distribution of prefixes when each step stops with probability 1 - discount."""
    distribution, discount = defaultdict(float), problem.discount
    for trajectory, probability in problem.compute_trajectory_distribution(policy).items():
        for length in range(1, len(trajectory) + 1):
            stop_probability = 1 if length == len(trajectory) else 1 - discount
            length_probability = discount ** (length - 1) * stop_probability
            if length_probability:
                distribution[trajectory[:length]] += probability * length_probability
    return distribution


def compute_kl(p, q):
    support = p > 0
    return np.inf if (q[support] == 0).any() else p[support] @ np.log(p[support] / q[support])


def compute_divergences(problem, first_policy, second_policy):
    """Return the KL divergence, the reverse KL divergence and the squared Hellinger distance."""
    first = compute_stopped_distribution(problem, first_policy)
    second = compute_stopped_distribution(problem, second_policy)
    p, q = np.array([(first[prefix], second[prefix]) for prefix in {**first, **second}]).T
    return compute_kl(p, q), compute_kl(q, p), ((p**0.5 - q**0.5) ** 2).sum()


def enumerate_population(problem, policy):
    """Return every trajectory as an episode, weighted by its probability."""
    distribution, episodes = problem.compute_trajectory_distribution(policy), []
    for trajectory in distribution:
        _, states, actions = zip(*trajectory, strict=True)
        is_terminated = len(trajectory) < problem.horizon
        final_states = (int(problem.terminal.argmax()),) if is_terminated else ()
        episodes.append(ReferenceEpisode((*states, *final_states), actions))
    return ReferenceSample(episodes, np.array(list(distribution.values())))
