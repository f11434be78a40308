"""A finite-sample bound on the excess KL of any theta, computed from the episodes alone.

A fifth of the episodes give a reference theta. The advantages of the others under its policy give a
confidence box for the expert's feature mean mu. With the population Min-Max loss of Schlaginhaufen
and Kamgarpour (arXiv 2605.14599), L(theta; mu) = (J*(theta) - theta . mu) / temperature,

    excess KL = L(theta; mu) - min over |t| <= radius of L(t; mu).

This is convex in mu, so its maximum over the box is at a corner. Bounds are in nats per episode,
and the box is in axes in which the Hessian at the reference theta is the identity.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastirl.base.diagnostics import Identifiability
from fastirl.base.finite_mdp import DecisionIndices, FiniteMdp, MarkovPolicy
from fastirl.base.loss import AffineLoss, Evaluation
from fastirl.base.model import Model
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.problem import Problem
from fastirl.inference.finite_sample import compute_betting_upper_bound
from fastirl.numerics import null_space
from fastirl.optimize.newton import minimize
from fastirl.optimize.objective import Coordinates, Iterate, Objective
from fastirl.optimize.quadratic_model import QuadraticModel
from fastirl.optimize.step_solvers import DenseStepSolver
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import FitError

# Each corner costs a solve. Up to the second rank, corners are enumerated if the closed form fails.
_MAX_RANK_ALWAYS_ENUMERATED, _MAX_RANK_ENUMERATED = 5, 10
_MAX_REFINEMENT_STEPS, _MAX_SCREENING_STEPS = 4, 3


def compute_excess_kl_bounds(
    problem: Problem, theta: Floats, box: ConfidenceBox, radius: float
) -> dict[str, float]:
    """Return the applicable bounds for `theta`, (d,), by name. They hold simultaneously."""
    rank = box.axes.shape[1]
    if not rank:
        return {"closed form": 0.0}
    worst_case = WorstCaseExcessKl(problem.model, box, theta, radius)
    closed_form = worst_case.compute_closed_form_bound()
    bounds = {} if closed_form is None else {"closed form": closed_form}
    # With many features and few episodes, a bound that needs no data can be the tighter one.
    data_free_bound = worst_case.compute_min_probability_bound()
    if rank <= (_MAX_RANK_ENUMERATED if closed_form is None else _MAX_RANK_ALWAYS_ENUMERATED):
        corners = np.array(list(itertools.product((-1, 1), repeat=rank)))
        bounds["corners"] = worst_case.compute_convex_hull_bound(corners)
    elif closed_form is None:
        vertices = rank * np.vstack([np.eye(rank), -np.eye(rank)])  # of an enclosing L1 ball
        bound = worst_case.compute_convex_hull_bound(vertices, data_free_bound)
        bounds["enclosing diamond"] = bound
    if data_free_bound < min(bounds.values()):
        bounds["rarest episode"] = data_free_bound
    return bounds


class ConfidenceBox:
    """A confidence region for the expert's mean advantage under `reference_theta`, (d,).

    Along the k columns of `axes`, (d, k), it is `center` plus or minus `half_widths`, each (k,).
    """

    def __init__(
        self,
        problem: Problem,
        mdp: FiniteMdp,
        decisions: DecisionIndices,
        *,
        confidence: float,
        seed: int,
    ) -> None:
        model, count = problem.model, len(problem.demonstrations)
        self.mdp, self.episode_count = mdp, count
        self.loss = model.build_loss(problem.demonstrations, "minmax")
        order = np.random.default_rng(seed).permutation(count)
        self.certification_indices = order[count // 5 :]
        self.reference_theta = _fit_reference_theta(problem, order[: count // 5])
        # Under the norm constraint, the complement of the null space contains the same policies.
        null_basis = model.require_capability(Identifiability).analyze_rank().null_space
        self.identified_basis = basis = null_space.orthonormalize_columns(
            null_space.compute_orthogonal_complement(null_basis)
        )
        evaluation = self.loss.evaluate(self.reference_theta)
        self.axes = basis @ _compute_whitening_matrix(basis.T @ evaluation.hessian @ basis / count)
        self.reference_gradient = evaluation.gradient @ self.axes / count

        rank = self.axes.shape[1]
        log_inverse_alpha = math.log(2 * max(rank, 1) / (1 - confidence))  # a union bound
        policy = mdp.validate_policy(model.solve(self.reference_theta), "the reference policy")
        discounts = mdp.discount**decisions.step if mdp.discount < 1 else 1.0
        _, state_count, action_count = mdp.is_allowed.shape
        cells = (decisions.step * state_count + decisions.state) * action_count + decisions.action
        limits = np.zeros((2, rank))
        for j, axis in enumerate(self.axes.T):
            advantages = _compute_advantages(mdp, policy, axis)
            returns = np.bincount(decisions.episode, discounts * advantages.take(cells), count)
            returns = returns[self.certification_indices].astype(float)
            min_returns, max_returns = mdp.compute_extreme_returns(advantages, advantages)
            limits[:, j] = (
                -compute_betting_upper_bound(-returns, -min_returns[0], log_inverse_alpha),
                compute_betting_upper_bound(returns, max_returns[0], log_inverse_alpha),
            )
        self.center, self.half_widths = limits.mean(axis=0), (limits[1] - limits[0]) / 2


@dataclass(frozen=True)
class WorstCaseExcessKl:
    """Upper bounds on the maximum excess KL of `theta` over a confidence box."""

    model: Model
    box: ConfidenceBox
    theta: Floats
    radius: float

    def compute_min_probability_bound(self) -> float:
        """Return -log of the minimum probability of an episode's actions, which bounds any KL."""
        table = self._policy.log_probabilities
        return -float(self.box.mdp.compute_extreme_returns(table, table)[0][0])

    def compute_closed_form_bound(self) -> float | None:
        """Bound the KL of the reweighted policies that attain the box's means; None if none do."""
        box, mdp, hessian = self.box, self.box.mdp, self._hessian
        # The reweighting is a policy only without a discount.
        if mdp.discount < 1 or np.linalg.eigvalsh(hessian)[0] < 1e-8:
            return None
        gradient = self._evaluation.gradient @ box.axes / box.episode_count
        offset = box.reference_gradient + box.center - gradient
        generators = np.column_stack([offset, np.diag(box.half_widths)])
        steps = np.linalg.solve(hessian, generators)
        tables = (_compute_advantages(mdp, self._policy, step) for step in (box.axes @ steps).T)
        decreases = -next(tables)
        for table in tables:
            decreases += np.abs(table)
        max_decrease = float(mdp.compute_extreme_returns(decreases, decreases)[1][0])
        if not max_decrease < 1:
            return None
        chi_square_bound = float(np.abs(generators.T @ steps).sum())
        return _compute_kl_quadratic_factor(max_decrease) * chi_square_bound

    def compute_convex_hull_bound(self, points: Ints | Floats, cutoff: float = math.inf) -> float:
        """Return a bound over the convex hull of `points`, (m, k), in half-widths from the center.

        The result is infinite as soon as the bound exceeds `cutoff`.
        """
        box, evaluation = self.box, self._evaluation
        coordinates, count = self._theta_to_axes @ self.theta, box.episode_count
        origin, identity = np.zeros(len(self.theta)), np.eye(len(coordinates))
        max_bound, scale = 0.0, math.sqrt(count)
        # Subtracting a linear term gives the population loss for each point as the mean advantage.
        linear_terms = count * (box.reference_gradient + box.center + points * box.half_widths)
        gradients = (evaluation.gradient @ box.axes - linear_terms) / scale
        inverse_hessian = np.linalg.pinv(self._hessian, 1e-8, hermitian=True)
        # Largest Newton decrement first. Later points need only be shown not to exceed the maximum.
        for k in np.argsort(-np.einsum("ij,ij->i", gradients @ inverse_hessian, gradients)):
            loss = AffineLoss(box.loss, origin, box.axes, linear_terms[k])
            objective = Objective(Coordinates(loss, box.axes, identity / scale), 0.0, self.radius)
            value = evaluation.value + evaluation.rounding_error - linear_terms[k] @ coordinates
            z, gradient, min_value, bound = coordinates * scale, gradients[k], value, math.inf
            for _ in range(_MAX_SCREENING_STEPS if max_bound else 0):
                iterate = objective.evaluate(z - inverse_hessian @ gradient)
                bound = sum(self._compute_gap_and_slack(value, iterate))
                is_feasible = np.linalg.norm(iterate.theta) < self.radius
                if bound <= max_bound or not (is_feasible and iterate.value < min_value):
                    break
                z, gradient, min_value = iterate.z, iterate.gradient, iterate.value
            if bound <= max_bound:
                continue
            try:
                iterate = minimize(objective, z, DenseStepSolver()).last_iterate
            except FitError:
                iterate = objective.evaluate(z)
            max_bound = max(max_bound, self._bound_suboptimality(value, iterate))
            if max_bound > cutoff * count:
                return math.inf
        return float(max_bound / count)

    def _bound_suboptimality(self, value: float, iterate: Iterate) -> float:
        """Bound `value` less the constrained minimum, given an iterate near the minimizer."""
        bound = math.inf
        for _ in range(_MAX_REFINEMENT_STEPS):
            gap, slack = self._compute_gap_and_slack(value, iterate)
            bound = min(bound, gap + slack)
            # A large radius, or a feature in large units, magnifies the residual gradient.
            if slack <= 1e-3 * abs(bound):
                break
            step = QuadraticModel(iterate, iterate.hessian).compute_step()
            iterate = iterate.objective.evaluate(iterate.z + step.direction)
        return float(bound)

    def _compute_gap_and_slack(self, value: float, iterate: Iterate) -> tuple[float, float]:
        """Return `value` less the iterate's, and a bound on the iterate's own suboptimality."""
        # The tangent plane lies below the convex loss, so this holds away from the minimum too.
        gradient = math.sqrt(self.box.episode_count) * iterate.gradient @ self._theta_to_axes
        slack = iterate.gradient @ iterate.z + self.radius * np.linalg.norm(gradient)
        return value - iterate.value + iterate.evaluation.rounding_error, float(slack)

    @cached_property
    def _theta_to_axes(self) -> Floats:
        """(k, d): the map from theta to the box's axes, which discards the null space."""
        basis = self.box.identified_basis
        return np.linalg.solve(basis.T @ self.box.axes, basis.T)

    @cached_property
    def _evaluation(self) -> Evaluation:
        return self.box.loss.evaluate(self.box.axes @ (self._theta_to_axes @ self.theta))

    @cached_property
    def _hessian(self) -> Floats:
        return self.box.axes.T @ self._evaluation.hessian @ self.box.axes / self.box.episode_count

    @cached_property
    def _policy(self) -> MarkovPolicy:
        return self.box.mdp.validate_policy(self.model.solve(self.theta), "the fit")


def _compute_advantages(mdp: FiniteMdp, policy: MarkovPolicy, direction: Floats) -> Floats:
    """Return the advantages, (T, S, A), of the reward features @ direction, in nats."""
    return mdp.evaluate_policy(policy, mdp.combine_features(direction / mdp.temperature))[1]


def _fit_reference_theta(problem: Problem, episode_indices: Ints) -> Floats:
    """Return a finite theta that depends only on these episodes, and so not on the fit."""
    weights = np.bincount(episode_indices, minlength=len(problem.demonstrations))
    if len(episode_indices):
        subproblem = Problem(problem.model, problem.demonstrations.with_weights(weights), "mle")
        for penalty in (0.0, 1 / len(episode_indices)):
            with suppress(FitError):
                estimate = estimate_parameters(replace(subproblem, penalty=penalty))
                if estimate.status == "converged":
                    return estimate.theta
    return np.zeros(len(problem.model.names))


def _compute_whitening_matrix(hessian: Floats) -> Floats:
    """Return scale-invariant axes in which `hessian` is the identity. Any axes give a valid box."""
    scales = np.sqrt(np.maximum(hessian.diagonal(), 1e-200))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(scales, scales))
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-14)) @ eigenvectors.T / scales[:, None]


def _compute_kl_quadratic_factor(u: float) -> float:
    """Return the maximum of ((1 + x) log(1 + x) - x) / x^2 for x >= -u; near 0, an upper bound."""
    return 0.5 + u / 2 if u < 1e-4 else (u + (1 - u) * math.log1p(-u)) / u**2
