"""The SciPy baseline, in its faster, action-major layout."""

from benchmarks import scipy_baseline
from benchmarks.contenders import Fitter
from benchmarks.problem import BenchmarkProblem


def prepare_minmax(problem: BenchmarkProblem) -> Fitter:
    mdp = problem.mdp
    solver = scipy_baseline.BaselineSolver(mdp.transitions, mdp.horizon, axis=0)
    return lambda: scipy_baseline.fit_minmax(
        solver, mdp.features, problem.state_sequences, problem.actions
    )
