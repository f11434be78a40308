"""The sequence of solver runs that make up one fit.

The first run is matrix-free if the loss is, and dense otherwise. Restart rules then request more
runs, all through the same `minimize`. The result with the lowest objective value is kept, unless
the rule supplies its own criterion.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from fastirl.base.loss import Loss, RankAnalysis
from fastirl.estimation.checkpoint import Checkpoint
from fastirl.estimation.coordinates import (
    build_objective,
    build_subspace,
    to_solver_coordinates,
    to_whitened_result,
)
from fastirl.estimation.identification import with_diverging_directions
from fastirl.estimation.probing import find_identified_subspace
from fastirl.estimation.problem import Problem
from fastirl.optimize.feasibility import find_feasible_start
from fastirl.optimize.newton import (
    OptimizeResult,
    Termination,
    minimize,
    minimize_by_multiplier_search,
)
from fastirl.optimize.objective import Iterate, Objective, build_scaled_objective
from fastirl.optimize.step_solvers import ConjugateGradientStepSolver, DenseStepSolver
from fastirl.optimize.subspace import Subspace
from fastirl.optimize.tolerances import TOLERANCES
from fastirl.utils.arrays import Floats

# With this L2 curvature per squared nat, the solver resolves the penalty along null directions.
MIN_RESOLVED_PENALTY = 0.01


def is_improvement(result: OptimizeResult, best: OptimizeResult) -> bool:
    """Return whether `result` has the lower value. A tie goes to `best` if that converged."""
    tolerance = TOLERANCES.equal_value * best.objective.decision_count
    if best.termination is Termination.NOT_CONVERGED:
        return result.value <= best.value + tolerance
    return result.value < best.value - tolerance


@dataclass(frozen=True)
class Restart:
    """One run of the solver. Its start and its result are in the coordinates of `objective`."""

    objective: Objective
    start: Floats
    """(n,): in the coordinates of `objective`."""
    is_damped: bool = False
    """Use damped conjugate-gradient steps instead of dense ones, unless there are bounds."""
    subspace: Subspace | None = None
    """If given, the run is matrix-free and restricted to it. Otherwise `objective` is whitened."""
    max_iterations: int = TOLERANCES.max_iterations
    """For dense steps."""
    surrogate_losses: Sequence[Loss] = ()
    """Minimized first, in order, each from the solution of the one before."""
    previous_values: tuple[float, ...] = ()
    """The objective values of the run that this one continues; empty for a new start."""
    recovery_rules: Sequence[RestartRule] = ()
    """Applied to the result before it is compared with the best one."""
    should_accept: Callable[[OptimizeResult, OptimizeResult], bool] = is_improvement
    """Given the result and the best one so far, decides whether to replace the latter."""


@dataclass
class Candidate:
    """The best result so far, which the rules try to improve."""

    result: OptimizeResult
    start: Floats
    """The z that led to `result`."""
    latest_result: OptimizeResult | None = None
    """The result of the last restart, whether or not it was accepted."""


class RestartRule(Protocol):
    """A function that yields the restarts to run, given the best result so far."""

    __name__: str

    def __call__(self, search: Search, best: Candidate, /) -> Iterator[Restart]: ...


@dataclass
class Search:
    """The state that the runs of one fit share.

    Parameters
    ----------
    problem : Problem
    loss : Loss
        From `problem.build_loss()`.
    initial_theta : (d,) array or None
        A warm start, which turns off the rules that try other starts.
    on_step : callable
        Called after each iteration.
    checkpoint : Checkpoint or None
    compute_minmax_theta : callable
        Returns the (d,) Min-Max estimate, or None if there is none.
    """

    problem: Problem
    loss: Loss
    initial_theta: Floats | None
    on_step: Callable[[], object]
    checkpoint: Checkpoint | None
    compute_minmax_theta: Callable[[], Floats | None]
    restart_names: list[str] = field(default_factory=list, init=False)
    """The rule behind each restart so far."""
    _saved_theta: Floats | None = field(init=False)

    @property
    def rank_analysis(self) -> RankAnalysis:
        return self._dense_problem[0]

    @property
    def objective(self) -> Objective:
        """The objective in whitened coordinates."""
        return self._dense_problem[1]

    @property
    def is_multistart(self) -> bool:
        """Whether other starts should be tried."""
        is_non_convex = self.problem.estimator.is_likelihood and not self.loss.info.is_convex
        return is_non_convex and self.initial_theta is None

    def find_optimum(self, rules: Sequence[RestartRule]) -> OptimizeResult:
        """Run the solver and the restarts that `rules` request, and return the best result."""
        self._saved_theta = self.checkpoint.start_stage() if self.checkpoint else None
        is_matrix_free = self.loss.info.is_matrix_free and not self.problem.has_bounds
        if is_matrix_free and (best := self._run_matrix_free(self.loss)):
            return self._apply_rules(rules, best)
        run = self.build_first_run()
        return self._apply_rules(rules, Candidate(self._run_restart(run), run.start))

    def build_first_run(self) -> Restart:
        """Return the dense run from the checkpoint, the warm start or the model's own start."""
        run = self.build_restart(self._choose_start())
        if self.checkpoint and self._saved_theta is not None:
            self.checkpoint.verify_iterate(self.objective.evaluate(run.start))
        return run

    def build_restart(self, theta: Floats) -> Restart:
        """Return an undamped dense run from a (d,) theta."""
        z = to_solver_coordinates(theta, self.rank_analysis, self.objective)
        return Restart(self.objective, z, max_iterations=TOLERANCES.max_undamped_iterations)

    def get_objective(self, result: OptimizeResult) -> Objective:
        """Return the objective in the coordinates of `result`, without a multiplier's term."""
        return replace(result.objective, l2_weight=self.problem.compute_l2_weight(self.loss))

    def get_feature_scales(self, result: OptimizeResult) -> Floats:
        """Return the magnitude of each feature, (d,), with no dense analysis if matrix-free."""
        if result.subspace is not None:
            return result.subspace.feature_scales
        return self.rank_analysis.get_feature_scales(self.loss.info.decision_count)

    @cached_property
    def _dense_problem(self) -> tuple[RankAnalysis, Objective]:
        return build_objective(self.problem, self.loss)

    def _choose_start(self) -> Floats:
        if self._saved_theta is not None:
            return self._saved_theta
        return (
            self.loss.compute_initial_theta() if self.initial_theta is None else self.initial_theta
        )

    def _report_progress(self, _: Iterate) -> None:
        self.on_step()

    def _save_progress(self, iterate: Iterate) -> None:
        if self.checkpoint:
            self.checkpoint.save_iterate(iterate)
        self.on_step()

    def _apply_rules(self, rules: Sequence[RestartRule], best: Candidate) -> OptimizeResult:
        for rule in rules:
            for restart in rule(self, best):
                self.restart_names.append(rule.__name__)
                result = self._run_restart(restart)
                if restart.recovery_rules:
                    candidate = Candidate(result, restart.start)
                    result = self._apply_rules(restart.recovery_rules, candidate)
                best.latest_result = result
                if restart.should_accept(result, best.result):
                    best.result = result
                    best.start = best.start if restart.previous_values else restart.start
        return best.result

    def _run_restart(self, restart: Restart) -> OptimizeResult:
        if restart.subspace is not None:
            start = find_feasible_start(restart.objective, restart.start)
            return self._run_in_subspace(start, restart.subspace)
        is_damped = restart.is_damped and restart.objective.bounds is None
        result = self._run_damped(restart) if is_damped else self._run_dense(restart)
        if not restart.previous_values:
            return result
        return replace(result, objective_values=restart.previous_values + result.objective_values)

    def _run_dense(self, restart: Restart) -> OptimizeResult:
        objective, z = restart.objective, restart.start
        for loss in restart.surrogate_losses:
            surrogate = replace(objective, coordinates=replace(objective.coordinates, loss=loss))
            z = minimize(surrogate, z, DenseStepSolver(), self._report_progress).z
        return minimize(
            objective,
            z,
            DenseStepSolver(),
            self._save_progress,
            may_be_unbounded=self.problem.may_be_unbounded,
            max_iterations=restart.max_iterations,
        )

    def _run_damped(self, restart: Restart) -> OptimizeResult:
        objective, rank_analysis = restart.objective, self.rank_analysis
        scales = rank_analysis.get_feature_scales(objective.decision_count)
        start = find_feasible_start(
            build_scaled_objective(self.loss, scales, objective.l2_weight),
            objective.to_theta @ restart.start * scales,
        )
        subspace = build_subspace(
            rank_analysis, scales, depends_on_norm=self.problem.depends_on_norm
        )
        result = self._run_conjugate_gradient(start, subspace)
        result = to_whitened_result(result, rank_analysis, objective)
        may_diverge = not objective.l2_weight or result.is_diverging.any()
        if may_diverge and result.termination is Termination.CONVERGED:
            return with_diverging_directions(result, rank_analysis)
        return result

    def _run_matrix_free(self, loss: Loss) -> Candidate | None:
        """Return None if the problem is seen to need dense steps before the first iteration."""
        problem, scales, radius = self.problem, loss.get_feature_scales(), self.problem.radius
        objective = build_scaled_objective(loss, scales, problem.compute_l2_weight(loss))
        z = self._choose_start() * scales
        if self.checkpoint and self._saved_theta is not None:
            self.checkpoint.verify_iterate(objective.evaluate(z))
        start = find_feasible_start(objective, z)
        is_outside = radius is not None and np.linalg.norm(start.theta) > radius
        if is_outside and objective.evaluate(np.zeros(len(z))).value == np.inf:
            return None  # no theta within the radius may be feasible
        if (subspace := self._choose_subspace(loss, start)) is None:
            return None
        return Candidate(self._run_in_subspace(start, subspace), z)

    def _run_in_subspace(self, start: Iterate, subspace: Subspace) -> OptimizeResult:
        result = self._run_conjugate_gradient(start, subspace)
        if self.checkpoint:
            z = result.theta * subspace.feature_scales
            self.checkpoint.save_iterate(start.objective.evaluate(z))
        return result

    def _run_conjugate_gradient(self, start: Iterate, subspace: Subspace) -> OptimizeResult:
        objective, step_solver = start.objective, ConjugateGradientStepSolver(subspace)
        if start.z.any():
            start = objective.evaluate(subspace.project_step(start.z))
        if (radius := self.problem.radius) is not None:
            return minimize_by_multiplier_search(start, radius, step_solver, self._report_progress)
        may_be_unbounded = self.problem.may_be_unbounded
        return minimize(
            objective, start, step_solver, self._save_progress, may_be_unbounded=may_be_unbounded
        )

    def _choose_subspace(self, loss: Loss, start: Iterate) -> Subspace | None:
        scales, problem = loss.get_feature_scales(), self.problem
        is_resolved = start.objective.l2_weight >= MIN_RESOLVED_PENALTY * scales.max() ** 2
        if problem.estimator.is_likelihood and is_resolved:
            # A likelihood is constant along null directions, so the penalty alone removes them.
            empty = np.zeros((len(scales), 0))
            return Subspace(scales, np.ones(len(scales), bool), empty, empty)
        gradient = start.evaluation.gradient
        return find_identified_subspace(loss, gradient, depends_on_norm=problem.depends_on_norm)
