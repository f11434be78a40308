"""Jobs for a tabular model with a continuous trait."""

from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs import tabular
from benchmarks.jobs.common import PassCosts, build_common_jobs, exclude_jobs
from benchmarks.shapes import make_case

FORMULA = "C(action) + I(state / 32) + action:ability"


def build_trait_jobs(person_count: int, directory: Path) -> Jobs:
    """Each person has one episode, and a distinct value of the trait."""
    case = make_case(32, episode_count=person_count, step_count=10)
    ability = np.random.default_rng(0).normal(size=person_count)
    people = fastirl.Demonstrations(case.states, case.actions, covariates={"ability": ability})
    transitions = tabular.build_tables(case)["transitions"]
    build_model = partial(
        fastirl.Tabular.from_tables, transitions, FORMULA, horizon=10, traits=people
    )
    fit, one = fastirl.fit(build_model(), people), tabular.estimate_costs(case)
    sweeps = (person_count * seconds for seconds in astuple(one)[:3])
    costs = PassCosts(
        *sweeps, one.data_pass, one.score_pass, person_count * one.row_count, len(fit.theta)
    )
    jobs = build_common_jobs(fit, costs, directory, {"traits": {"ability": "ability + 1"}})
    return exclude_jobs(jobs, "compare", "identify") | {
        "Tabular.from_tables": Job(costs.data_pass, build_model),
        "simulate": Job(costs.sweep, lambda: fit.solution.simulate(person_count, seed=0)),
    }
