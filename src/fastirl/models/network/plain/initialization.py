"""The initial theta of a network fit.

A weighted regression of the log-shares of the observed edges on their features gives a first
estimate. One step of Aguirregabiria and Mira's nested pseudo-likelihood can then improve it: a
conditional logit in which each edge has the features f + W(head), with the successor features W
held fixed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastirl.models.network.plain.block_solution import BlockIndices, BlockSolution
from fastirl.models.network.plain.factorization import LuFactors
from fastirl.models.network.plain.graph import DirectedGraph
from fastirl.models.network.plain.rank_analysis import compute_baseline_rewards
from fastirl.models.network.plain.solver import RouteSolver
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges

_PRIOR_VISITS = 0.3
_LOGIT_ITERATIONS = 8
# A small penalty on the step keeps it finite if some alternative is never chosen.
_L2_WEIGHT = 1e-2


def regress_on_log_shares(
    graph: DirectedGraph, features: Floats, reward_offset: Floats, edge_counts: Floats
) -> Floats:
    """Return the theta, (d,), whose rewards best fit the smoothed log-shares of the edges.

    `features` is (d, edge_count); `reward_offset` and `edge_counts` are (edge_count,).
    """
    visits = np.bincount(graph.tails, edge_counts)[graph.tails]
    shares = (edge_counts + _PRIOR_VISITS * np.exp(compute_baseline_rewards(graph))) / (
        visits + _PRIOR_VISITS
    )
    target = np.log(shares) - reward_offset
    scales = np.abs(features).max(axis=1, initial=1e-300)
    scaled = features / scales[:, None]
    weighted = scaled * (visits + 0.01)
    return np.linalg.lstsq(weighted @ scaled.T, weighted @ target, rcond=1e-10)[0] / scales


class ChoiceSample(NamedTuple):
    """Observed decisions, each with a contiguous segment of alternatives, one per outgoing edge."""

    alternative_counts: Ints
    weights: Floats
    log_odds: Floats
    """(alternative_count,): the log-odds of each alternative against the chosen one."""
    log_odds_jacobian: Floats
    """(alternative_count, d): the derivative of `log_odds` in theta."""

    @classmethod
    def from_block_solution(
        cls,
        solution: BlockSolution,
        features: Floats,
        indices: BlockIndices,
        chosen_edges: Array,
        weights: Floats,
    ) -> ChoiceSample:
        """Return the decisions at `indices`, aligned with `chosen_edges` and `weights`."""
        graph = solution.graph
        alternative_counts = np.diff(graph.offsets)[indices.states]
        edges = concatenate_ranges(graph.offsets[indices.states], alternative_counts)
        heads = graph.heads[edges]
        lanes = np.repeat(indices.lanes, alternative_counts)
        successor_features = solution.compute_successor_features(features)[:, heads, :, lanes]
        head_features = np.hstack([*successor_features.swapaxes(0, 1)])[:, : len(features)]
        jacobian = features[:, edges].T + head_features
        logits = np.log(
            np.maximum(solution.edge_weights[edges] * solution.exp_values[heads, lanes], 1e-300)
        )
        chosen_rows = np.repeat(
            np.flatnonzero(edges == np.repeat(chosen_edges, alternative_counts)), alternative_counts
        )
        return cls(
            alternative_counts,
            weights,
            logits - logits[chosen_rows],
            jacobian - jacobian[chosen_rows],
        )

    def compute_logit_step(self) -> Floats:
        """Return the step in theta, (d,), that fits a logit with `log_odds_jacobian` fixed."""
        first_rows = compute_offsets(self.alternative_counts)[:-1]
        weights = self.weights / self.weights.mean()
        decision_indices = np.repeat(np.arange(len(first_rows)), self.alternative_counts)
        scales = np.abs(self.log_odds_jacobian).max(axis=0, initial=1e-300)
        jacobian = self.log_odds_jacobian / scales
        trial = step = np.zeros(len(scales))
        best_loss = np.inf
        for _ in range(_LOGIT_ITERATIONS):
            logits = self.log_odds + jacobian @ trial
            max_logits = np.maximum.reduceat(logits, first_rows)
            odds = np.exp(logits - max_logits[decision_indices])
            sums = np.add.reduceat(odds, first_rows)
            loss = weights @ (max_logits + np.log(sums)) + _L2_WEIGHT * trial @ trial / 2
            if not loss < best_loss:
                trial = step + (trial - step) / 4
                continue
            best_loss, step = loss, trial
            weighted = jacobian * (odds / sums[decision_indices])[:, None]
            means = np.add.reduceat(weighted, first_rows)
            hessian = weighted.T * weights[decision_indices] @ jacobian - means.T * weights @ means
            gradient = weights @ means + _L2_WEIGHT * step
            trial = step - np.linalg.solve(hessian + _L2_WEIGHT * np.eye(len(step)), gradient)
        return step / scales


def apply_pseudo_likelihood_step(
    theta: Floats,
    build_solver: Callable[[Floats], RouteSolver],
    sample_choices: Callable[[RouteSolver], list[ChoiceSample]],
) -> Floats:
    """Return `theta`, (d,), after one pseudo-likelihood step on a sample of decisions.

    The step makes much more progress than a Newton step. It is shortened, or skipped, if the shared
    factors would not exist.
    """
    solver = build_solver(theta)
    if not isinstance(solver.shared_factors, LuFactors):
        return theta
    choices = ChoiceSample(*map(np.concatenate, zip(*sample_choices(solver), strict=True)))
    if not len(choices.alternative_counts):
        return theta
    step = choices.compute_logit_step()
    trials = (theta + fraction * step for fraction in (1.0, 0.7, 0.35))
    return next(
        (trial for trial in trials if isinstance(build_solver(trial).shared_factors, LuFactors)),
        theta,
    )
