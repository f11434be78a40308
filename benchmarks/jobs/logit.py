"""Jobs for the static choice model."""

from pathlib import Path

import numpy as np
import pandas as pd

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.jobs.common import PassCosts, build_common_jobs, exclude_jobs
from benchmarks.roofline import estimate_min_seconds

_ACTIONS, _ATTRIBUTES = ["bike", "bus", "car", "train"], ["time", "cost", "wait", "walk"]
FORMULA = " + ".join(_ATTRIBUTES)


def make_choice_tables(case_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the same choices as a long and as a wide table."""
    rng, row_count = np.random.default_rng(0), case_count * len(_ACTIONS)
    values = rng.normal(size=(case_count, len(_ACTIONS), len(_ATTRIBUTES)))
    choices = (rng.gumbel(size=values.shape[:2]) - 0.5 * values.sum(axis=2)).argmax(axis=1)
    wide = pd.DataFrame(
        values.reshape(case_count, -1),
        columns=[f"{name}_{action}" for action in _ACTIONS for name in _ATTRIBUTES],
    ).assign(choice=np.take(_ACTIONS, choices))
    long = pd.DataFrame(values.reshape(row_count, -1), columns=_ATTRIBUTES).assign(
        case=np.arange(case_count).repeat(len(_ACTIONS)),
        action=_ACTIONS * case_count,
        choice=(choices[:, None] == np.arange(len(_ACTIONS))).ravel(),
    )
    return long, wide


def build_logit_jobs(case_count: int, directory: Path) -> Jobs:
    long, wide = make_choice_tables(case_count)
    row_count = len(long)
    model = fastirl.Logit.from_table(long, FORMULA)
    fit, d = fastirl.fit(model, model.demonstrations), len(model.names)
    sweep = estimate_min_seconds(8 * row_count * d, row_count * d, row_count)
    gram, data_pass = (
        estimate_min_seconds(0, row_count * d * d),
        estimate_min_seconds(8 * row_count),
    )
    costs = PassCosts(sweep, sweep, gram, data_pass, sweep, row_count, d)
    jobs = build_common_jobs(fit, costs, directory, {"columns": {"cost": {"car": "cost + 1"}}})
    return exclude_jobs(jobs, "compare", "profile_discount") | {
        "Logit": Job(2 * sweep, lambda: fastirl.Logit.from_table(long, FORMULA)),
        "Logit.from_wide_table": Job(
            2 * sweep, lambda: fastirl.Logit.from_wide_table(wide, FORMULA)
        ),
        "simulate": Job(sweep, lambda: fit.solution.simulate(seed=0)),
    }
