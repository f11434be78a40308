"""Coverage with a hidden type and an estimated discount

Buses as in Arcidiacono and Miller (2011), "Conditional choice probability estimation of dynamic
discrete choice models with unobserved heterogeneity", Econometrica 79(6): a hidden type shifts the
cost of replacement, and an observed route sets the growth of mileage, which identifies the
discount. Each sample has 2,000 buses for 30 periods, and is fitted from one start and a
discount of 0.8. A failed fit counts as not covering.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import TARGET_COLUMNS, MarkdownTable, Target, format_percent

SAMPLE_COUNT = 400
TRUTH = {"replace[0]": -2.0, "replace[1]": -4.0, "mileage": -0.4, "share[1]:constant": 0.4}
DISCOUNT = 0.9
TARGET = Target(format_percent, minimum=0.93, maximum=0.97)


def make_bus_mixture(discount: float) -> fastirl.Mixture:
    """Return two types over 10 mileages on each of a slow and a fast route."""
    route, mileage = np.divmod(np.arange(20), 10)
    transitions = np.zeros((20, 2, 20))
    for increment, probabilities in enumerate([[0.7, 0.1], [0.3, 0.4], [0.0, 0.5]]):
        for action, origin in enumerate([mileage, 0]):
            successors = 10 * route + np.minimum(origin + increment, 9)
            transitions[np.arange(20), action, successors] += np.take(probabilities, route)
    features = {"replace": np.tile([0.0, 1.0], (20, 1)), "mileage": np.outer(mileage, [1.0, 0.0])}
    model = fastirl.Tabular(transitions, features, discount=discount, start=(mileage == 0) / 2)
    return fastirl.Mixture(model, 2, vary="replace")


def check_coverage(seed: int) -> pd.Series:
    """Return whether each coefficient's 95% interval covers the truth, in one sample."""
    data = make_bus_mixture(DISCOUNT).solve(TRUTH).simulate(2000, seed=seed, steps=30)
    truth = pd.Series(TRUTH | {"discount": DISCOUNT})
    try:
        with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
            fit = fastirl.fit(make_bus_mixture(0.8), data, estimate_discount=True, starts=1)
    except fastirl.FitError:
        return truth.isna()
    limits = fit.conf_int()
    return (limits["lower"] <= truth) & (truth <= limits["upper"])


def run_suite() -> Iterator[MarkdownTable]:
    coverage = pd.DataFrame(map(check_coverage, range(SAMPLE_COUNT))).mean()
    rows = [[str(name), *TARGET.format_result(value)] for name, value in coverage.items()]
    yield MarkdownTable(["Coefficient", *TARGET_COLUMNS], rows)
