"""fastirl, from arrays to coefficients: nothing is cached between fits."""

import fastirl
from benchmarks.contenders import Fitter
from benchmarks.problem import BenchmarkProblem, Floats


def prepare_minmax(problem: BenchmarkProblem) -> Fitter:
    return lambda: _fit_problem(problem, method="minmax").theta


def prepare_default(problem: BenchmarkProblem) -> Fitter:
    return lambda: _fit_problem(problem).theta


def prepare_default_with_errors(problem: BenchmarkProblem) -> Fitter:
    def fit_theta() -> Floats:
        fit = _fit_problem(problem)
        _ = fit.se  # errors are computed lazily
        return fit.theta.to_numpy()

    return fit_theta


def _fit_problem(problem: BenchmarkProblem, **options: str) -> fastirl.Fit:
    mdp = problem.mdp
    model = fastirl.Tabular(
        mdp.transitions,
        mdp.features,
        horizon=mdp.horizon,
        discount=mdp.discount,
    )
    return fastirl.fit(model, fastirl.Demonstrations(problem.states, problem.actions), **options)
