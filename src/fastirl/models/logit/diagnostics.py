"""Observed against predicted choices of a logit model, as counts and as a calibration plot."""

import numpy as np

from fastirl.base.plot_specs import ScatterPlot
from fastirl.base.prediction import ChoiceCounts
from fastirl.data.episodes import Episodes
from fastirl.models.logit.cases import locate_choices
from fastirl.models.logit.solution import LogitSolution
from fastirl.models.logit.spec import ChoiceSets, LogitSpec
from fastirl.utils.arrays import Floats

_BIN_COUNT = 20


def count_choices(spec: LogitSpec, episodes: Episodes, theta: Floats) -> ChoiceCounts:
    """Return the counts of each alternative, with its case's covariates and size as context."""
    sets, probabilities, observed, totals = _tabulate_choices(spec, episodes, theta)
    rows = np.flatnonzero(totals)
    cases = sets.case_indices[rows]
    keys = {name: values[cases] for name, values in sets.covariates.items()}
    keys.pop("action", None)  # the choice must be the last column
    keys |= {"case": sets.cases.array[cases], "alternatives": sets.sizes[cases]}
    keys["action"] = sets.actions.array[sets.action_indices[rows]]
    return ChoiceCounts(keys, observed[rows], (probabilities * totals)[rows])


def build_calibration_plot(spec: LogitSpec, episodes: Episodes, theta: Floats) -> ScatterPlot:
    """Return how often alternatives were chosen, in bins of their predicted probability."""
    _, probabilities, observed, totals = _tabulate_choices(spec, episodes, theta)
    bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    sums = np.array([np.bincount(bins, x) for x in (probabilities * totals, observed, totals)])
    expected, observed, totals = sums[:, sums[2] > 0]
    title = "Share chosen, by predicted probability"
    return ScatterPlot(title, "predicted", "observed", expected / totals, observed / totals, totals)


def _tabulate_choices(
    spec: LogitSpec, episodes: Episodes, theta: Floats
) -> tuple[ChoiceSets, Floats, Floats, Floats]:
    """Return the sets, and each alternative's probability, choice count and decision count."""
    spec, cases, rows = locate_choices(spec, episodes)
    sets, weights = spec.sets, episodes.weights.repeat(episodes.lengths)
    totals = np.bincount(cases, weights, len(sets.cases)).repeat(sets.sizes)
    observed = np.bincount(rows, weights, len(totals)).astype(float)
    return sets, LogitSolution(spec, theta).probabilities, observed, totals
