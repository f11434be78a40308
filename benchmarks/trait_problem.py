"""The careers model with a continuous trait, given as a trait or as a state column.

The horizon is 50, and the taste for school is linear in the schooling at 16 plus noise, which
differs for each of 1,373 people. A time is the CPU time from a data frame to the estimate and its
robust errors, after one fit with 5 trait values.
"""

import time

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import (
    read_peak_memory_gib,
)

FEATURES = {
    "school": "choice == 0",
    "white": "choice == 2",
    "blue": "choice == 3",
    "military": "choice == 4",
    "stay": "choice == previous_choice",
    "college": "choice == 0 and schooling >= 12",
    "wc_educ": "(choice == 2) * (schooling - 12)",
    "ability": "(choice == 0) * ability",
}


def fit_careers(panel: pd.DataFrame, is_trait: bool) -> float:
    """Return the log-likelihood, after computing the standard errors."""
    state = ["schooling", "previous_choice"] + ["ability"] * (not is_trait)
    columns, traits = {"state": state, "action": "choice"}, ["ability"] if is_trait else None
    data = fastirl.Demonstrations.from_table(
        panel, episode="person", step="period", covariates=traits or (), **columns
    )
    model = fastirl.Tabular.from_rule(
        {"schooling": "schooling + (choice == 0)", "previous_choice": "choice"},
        FEATURES,
        actions=5,
        states=data,
        traits=traits,
        allowed="choice != 0 or schooling < 20",
        horizon=50,
        discount=0.95,
        **columns,
    )
    fit = fastirl.fit(model, data)
    assert np.isfinite(fit.se).all()
    return fit.log_likelihood


def measure_fit(value_count: int, is_trait: bool) -> tuple[float, float, float]:
    """Return the seconds, the process's peak memory in MiB and the log-likelihood."""
    panel = pd.read_csv(fastirl.datasets.folder("careers") / "person_years.csv")
    initial = panel.groupby("person")["schooling"].transform("first") - 10
    people = pd.factorize(panel["person"])[0]
    fit_careers(panel.assign(ability=initial), is_trait)
    ability = initial + 0.3 * np.random.default_rng(0).normal(size=people.max() + 1)[people]
    start_time = time.process_time()
    log_likelihood = fit_careers(panel.assign(ability=ability)[people < value_count], is_trait)
    return time.process_time() - start_time, 1024 * read_peak_memory_gib(), log_likelihood
