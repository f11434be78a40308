"""Jobs for latent types."""

from pathlib import Path

import numpy as np

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.roofline import estimate_min_seconds


def build_mixture_jobs(person_count: int, _directory: Path) -> Jobs:
    model, buses = fastirl.datasets.bus(discount=0.99)
    mixture = fastirl.Mixture(model.with_observed_start(buses), 2, vary="RC")
    solution = mixture.solve(np.array([4.0, 10.0, 5.0, 0.5]))
    data = solution.simulate(person_count, seed=0, steps=100)
    fit, data_pass = fastirl.fit(mixture, data), estimate_min_seconds(16 * data.decisions)
    return {
        "fit, Fit": Job(100 * data_pass, lambda: fastirl.fit(mixture, data)),
        "Mixture": Job(estimate_min_seconds(64), lambda: fastirl.Mixture(model, 2, vary="RC")),
        "type_shares, local_optima": Job(
            estimate_min_seconds(8 * person_count), lambda: (fit.type_shares, fit.local_optima)
        ),
        "predict_types": Job(data_pass, fit.predict_types),
        "predict: by type": Job(
            estimate_min_seconds(8 * 4 * 360), lambda: fit.predict(by_type=True)
        ),
        "Solution.simulate": Job(
            data_pass, lambda: solution.simulate(person_count, seed=0, steps=100)
        ),
        "compare_type_counts": Job(
            100 * data_pass, lambda: fastirl.compare_type_counts(model, data, 2, vary="RC")
        ),
    }
