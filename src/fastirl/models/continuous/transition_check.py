"""The effect on the loss's gradient of a difference between `step` and the observed transitions.

Let f(s) be the successor features, and e_t = f(observed next state) - E f(simulated next state).
The true dynamics act like `step` with the additional reward theta . e_t. By the policy gradient
theorem, that changes the gradient of either loss by

    sum_t (sum_{i <= t} A_i) theta . e_t  -  sum_t (the advantage of the feature e at decision t),

where A_i is the features' advantage at decision i. The second sum comes from a regression of e on
the action; it detects a `step` that moves theta to 0. Min-Max's gradient also changes by sum_t e_t.
A second statistic keeps only i = t, so that its variance does not grow with the horizon.

Observed and simulated states are interpolated alike, so under a correct `step` each term has mean
0 on any mesh. States are compared only through f, so a difference that changes no value, such as
a full turn of an angle, has no effect.
"""

import numpy as np

from fastirl.base.transition_check import TransitionMismatch
from fastirl.data.episodes import Episodes
from fastirl.models.continuous.episodes import accumulate_discounted, create_unit_summation
from fastirl.models.continuous.loss import ContinuousEvaluation
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import Floats, Ints

# These draws add 1 / 8 to the variance of a statistic.
_DRAW_COUNT = 8
# Unusual, so that the draws are independent of episodes that were simulated with a small seed.
_SEED = 0x5EED_CAFE
_CAUSE = "The transitions in the demonstrations contradict `step`."
_REMEDY = (
    "Correct `step`. If the agent believes in this simulator although it is wrong, pass "
    "subjective_dynamics=True to Continuous, and fit with method='mle'."
)
_SUBJECTIVE_REMEDY = (
    "Min-Max needs the true dynamics, even with subjective_dynamics=True. Use method='mle'."
)


def estimate_transition_mismatches(
    spec: ContinuousSpec, episodes: Episodes, evaluation: ContinuousEvaluation, theta: Floats
) -> list[TransitionMismatch]:
    """Return the statistics of the module docstring.

    Parameters
    ----------
    spec : ContinuousSpec
        With a mesh.
    episodes : Episodes
    evaluation : ContinuousEvaluation
        Their loss at `theta`, (d,).

    Returns
    -------
    list of TransitionMismatch
    """
    decisions = evaluation.reward_loss.observed_decisions
    (indices,) = np.nonzero(
        ~np.isnan(decisions.next_states[:, 0])
        & decisions.has_future
        & (decisions.is_outcome_known | (not spec.simulator.can_terminate))
        & (decisions.weights > 0)
    )
    if not len(indices):
        return []
    next_features = _compute_next_features(spec, evaluation, indices)
    next_values = (next_features @ theta)[..., None]
    is_minmax = evaluation.reward_loss.use_observed_next_state
    direct_terms = next_features * (is_minmax & ~decisions.is_last[indices, None, None])

    sum_by_unit = create_unit_summation(episodes, evaluation.reward_loss.decay)

    def build_mismatch(terms: Floats, remedy: str, is_precise: bool) -> TransitionMismatch:
        rows = np.zeros((len(decisions.steps), *terms.shape[1:]))
        rows[indices] = terms
        totals = sum_by_unit(rows)
        simulated_means = totals[:, 1:].mean(axis=1)
        changes = totals[:, 0] - simulated_means
        # The episodes alone understate the variance if they lack a rare outcome of `step`.
        deviations = (totals[:, 1:] - simulated_means[:, None]).reshape(-1, len(theta))
        scale = (1 + 1 / _DRAW_COUNT) / (_DRAW_COUNT - 1)
        centered = changes - changes.mean(axis=0)
        covariances = np.array([centered.T @ centered, scale * deviations.T @ deviations])
        return TransitionMismatch(
            changes.sum(axis=0), covariances, len(changes), _CAUSE, remedy, is_precise
        )

    if spec.has_subjective_dynamics:
        return [build_mismatch(direct_terms, _SUBJECTIVE_REMEDY, True)]
    direct_terms -= _compute_advantage_weights(evaluation, indices)[:, None, None] * next_features
    advantages = evaluation.observed_advantages[: len(decisions.steps)]
    # Min-Max already discounts each term from the start of its episode.
    discount = 1.0 if is_minmax else spec.discount
    cumulative_advantages = accumulate_discounted(advantages, decisions.is_first, discount)
    return [
        build_mismatch(
            factors[indices, None] * next_values + direct_terms, _REMEDY, factors is advantages
        )
        for factors in (cumulative_advantages, advantages)
    ]


def _compute_advantage_weights(evaluation: ContinuousEvaluation, indices: Ints) -> Floats:
    """Return c, (m,), such that the weighted sum of c e estimates the total advantage of e.

    The regressors are y = (1, state), and y times the action's deviation from the policy's mean.
    """
    reward_loss = evaluation.reward_loss
    decisions, probabilities = reward_loss.observed_decisions, evaluation.query_policy.probabilities
    means = np.einsum("ib,ibk->ik", probabilities, reward_loss.query_points.actions)[indices]
    states, weights = decisions.states[indices], decisions.weights[indices]
    states = np.column_stack([np.ones(len(states)), states - states[0]])
    products = (decisions.actions[indices] - means)[:, :, None] * states[:, None]
    regressors = np.hstack([states, products.reshape(len(states), -1)])
    scales = np.abs(regressors).max(axis=0)
    regressors /= np.where(scales > 0, scales, 1.0)
    totals = weights @ regressors
    totals[: states.shape[1]] = 0.0
    return regressors @ np.linalg.lstsq((regressors.T * weights) @ regressors, totals, 1e-10)[0]


def _compute_next_features(
    spec: ContinuousSpec, evaluation: ContinuousEvaluation, indices: Ints
) -> Floats:
    """Return the discounted f, (m, 1 + draws, d), after observed and then simulated transitions."""
    decisions, node_features = (
        evaluation.reward_loss.observed_decisions,
        evaluation.features.node_features,
    )
    table = evaluation.policy_solution.compute_successor_features(node_features)
    table = spec.discount * table[..., : node_features.feature_count]
    steps, rng = spec.chain.get_next_steps(decisions.steps[indices]), np.random.default_rng(_SEED)
    pairs = decisions.states[indices], decisions.actions[indices]
    transitions = [(decisions.next_states[indices], decisions.is_terminated[indices])]
    transitions += [spec.simulator.simulate_step(*pairs, rng) for _ in range(_DRAW_COUNT)]
    return np.stack(
        [
            spec.chain.interpolate(table, states, steps) * ~is_terminated[:, None]
            for states, is_terminated in transitions
        ],
        axis=1,
    )
