"""A real, misspecified expert: the clinicians' policy of ICU-Sepsis."""

from functools import cache

import numpy as np
lazy from matplotlib.figure import Figure

from fastirl.analysis.comparison import compare
from fastirl.api.cloning import clone
from fastirl.datasets import sepsis
from fastirl.demonstrations import PopulationDemonstrations
from fastirl.experiments.common import (
    ESTIMATOR_COLORS,
    METHODS,
    ExpertProblem,
    plot_means_and_limits,
    style_axes,
    summarize_mean,
)
from fastirl.experiments.experiment import Case, CaseContext, Experiment, ResultRows, ResultTables
from fastirl.theory import feature_mean, optimise


@cache
def _load_clinician_problem(admissible: bool) -> ExpertProblem:
    model, population = sepsis(admissible=admissible)
    assert isinstance(population, PopulationDemonstrations)
    return ExpertProblem(model, population.expert, radius=None)


def _format_action_set(admissible: bool) -> str:
    return "admissible" if admissible else "all"


def measure_policies(_: CaseContext, admissible: bool) -> ResultRows:
    """Yield the survival rate of the fitted policy and others, and the clinicians' KL to each."""
    problem = _load_clinician_problem(admissible)
    model, is_allowed = problem.model, problem.model.dynamics.is_allowed[0]
    policies = {
        "clinicians": problem.expert,
        "fitted": problem.population_fit.solution.policy,
        "random": is_allowed / np.maximum(is_allowed.sum(axis=1, keepdims=True), 1),
        "best for the fitted reward": optimise(
            model, problem.population_fit.theta, temperature=0
        ).policy,
        "best for survival": optimise(model, np.eye(len(model.names))[0], temperature=0).policy,
    }
    for name, policy in policies.items():
        survival, length = feature_mean(model, policy)[:2]
        yield {
            "actions": _format_action_set(admissible),
            "policy": name,
            "survival": survival,
            "decisions": length,
            "kl": compare(model, problem.expert, policy).kl,
        }


def measure_coefficients(_: CaseContext, admissible: bool) -> ResultRows:
    problem = _load_clinician_problem(admissible)
    limits = {
        f"limit, {estimator}": problem.compute_asymptotic_constant(estimator)
        for estimator in METHODS
    }
    yield {"actions": _format_action_set(admissible), **problem.population_fit.theta, **limits}


def measure_sample_fits(context: CaseContext, episode_count: int) -> ResultRows:
    """Yield the errors of the likelihood and of a cloned table, on simulated patients."""
    problem, results = _load_clinician_problem(admissible=False), []
    model, expert = problem.model, problem.expert
    for data in context.iter_samples(model, expert, episode_count, 25):
        fitted = problem.fit_estimator(data, "likelihood")
        cloned = compare(model, expert, clone(model, data, smoothing=0.1)).kl
        results.append(
            (problem.compute_excess_kl(fitted), cloned, fitted.specification.p_value < 0.05)
        )
    excess, cloned, rejected = np.transpose(results)
    yield {
        "estimator": "likelihood",
        "episodes": episode_count,
        **summarize_mean(excess),
        "limit": problem.compute_asymptotic_constant("likelihood") / episode_count,
        "fitted_kl": compare(model, expert, problem.population_fit).kl + excess.mean(),
        "cloned_kl": cloned.mean(),
        "rejected": rejected.mean(),
    }


_CASES = [
    *(Case("sepsis_policies", measure_policies, (admissible,)) for admissible in (False, True)),
    *(
        Case("sepsis_coefficients", measure_coefficients, (admissible,))
        for admissible in (False, True)
    ),
    *(
        Case("sepsis_samples", measure_sample_fits, (episode_count,))
        for episode_count in (100, 1000, 10_000)
    ),
]


def draw_figure(figure: Figure, tables: ResultTables) -> None:
    left, middle, right = figure.subplots(1, 3)
    table = tables["sepsis_samples"]
    plot_means_and_limits(left, table, "episodes")
    title = "Gap to the model's best\n(points: measured; line: theory)"
    style_axes(left, title, "patients", "excess KL", show_legend=False)
    middle.plot(
        table.episodes, table.fitted_kl, "o-", c=ESTIMATOR_COLORS["likelihood"], label="reward"
    )
    middle.plot(table.episodes, table.cloned_kl, "o-", c="#009E73", label="cloned table")
    middle.set_ylim(bottom=0)
    style_axes(middle, "Gap to the clinicians", "patients", "KL", log_axes="x")
    table = tables["sepsis_policies"].query("actions == 'all'")
    right.plot(table.survival, table.policy, "o", color="black")
    right.grid(axis="y", color="0.9")
    right.invert_yaxis()
    style_axes(
        right,
        "Outcomes in the model",
        "probability of survival",
        "",
        log_axes="",
        show_legend=False,
    )


EXPERIMENT = Experiment(_CASES, draw_figure)
