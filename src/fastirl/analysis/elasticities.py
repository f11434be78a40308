"""`Fit.compute_elasticities`: the response of shares or flows to each alternative's attribute.

    elasticity[i, j] = d log(share of i) / d log(attribute of j),

where the attribute changes in proportion in every case or state. It is a central difference of the
model's own predictions, so in a dynamic model the agent anticipates the change.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import override

import numpy as np
import pandas as pd

from fastirl.analysis.prediction import (
    align_features,
    build_prediction_table,
    check_table_exists,
    compute_outcomes,
)
from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.model import Model
from fastirl.base.prediction import Jvp, KeyColumns, Outcomes
from fastirl.inference.fit_state import FitState
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

# In the logarithm of the attribute. The error is about its square.
_STEP = 1e-4
_MAX_DEFAULT_ALTERNATIVES = 100


def compute_elasticities(
    fit: FitState,
    attribute: str,
    changed: Label | Iterable[Label] | None,
    table: str | None,
    model: Model | None,
    level: float,
) -> pd.DataFrame:
    """Implement `Fit.compute_elasticities`."""
    if not isinstance(attribute, str):
        raise InputError(f"attribute is {attribute!r}. Give the name of one attribute.")
    model = fit.model if model is None else align_features(fit, model)
    model = model.with_observed_start(fit.demonstrations)
    scaling = model.require_capability(AttributeScaling)
    outcomes = compute_outcomes(model, fit.estimate.theta)
    name = table or ("flows" if "flows" in outcomes.ranges else "shares")
    check_table_exists(name, outcomes, model)
    if outcomes.ranges[name] == "real":
        raise InputError(f"The table {name!r} can be negative, so it has no elasticity.")
    if changed is None and scaling.scale_common_attribute(attribute, 1.0) is not None:
        frame = _tabulate_response(fit, model, attribute, None, name, level)
        frame.insert(0, "changed", "all")
        return frame
    frames, alternatives = [], scaling.alternatives
    for index in _select_alternatives(alternatives, changed):
        frame = _tabulate_response(fit, model, attribute, int(index), name, level)
        frame.insert(0, "changed", alternatives.array[np.full(len(frame), index)])
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def _select_alternatives(alternatives: Labels, changed: Label | Iterable[Label] | None) -> Ints:
    if changed is None:
        if len(alternatives) > _MAX_DEFAULT_ALTERNATIVES:
            raise InputError(
                f"There are {len(alternatives):,} alternatives, and each takes several solves. "
                f"List those whose attribute changes, as in changed=[{alternatives[0]!r}]."
            )
        return np.arange(len(alternatives))
    is_list = isinstance(changed, Iterable) and not isinstance(changed, str | tuple)
    if not (labels := list(changed) if is_list else [changed]):
        raise InputError("changed is empty. List one or more alternatives, or omit it.")
    return alternatives.require_indices(
        labels,
        lambda label: f"changed names {label!r}, which is not an alternative.",
        "Correct it.",
    )


def _tabulate_response(
    fit: FitState, model: Model, attribute: str, index: int | None, name: str, level: float
) -> pd.DataFrame:
    """Return the elasticities of the table `name` in the attribute of one alternative, or all."""

    @lru_cache(maxsize=1)
    def scale_model(model: Model) -> list[Model]:
        scaling, factors = model.require_capability(AttributeScaling), np.exp([_STEP, -_STEP])
        if index is None:
            return [scaling.scale_common_attribute(attribute, x) or model for x in factors]
        return [scaling.scale_attribute(attribute, index, x) for x in factors]

    def compute_response(model: Model, theta: Floats) -> Outcomes:
        return _Elasticities(*(compute_outcomes(one, theta) for one in scale_model(model)), name)

    return build_prediction_table(
        fit, name, "elasticity", level, intervals=True, model=model, predict=compute_response
    )


@dataclass
class _Elasticities(Outcomes):
    """The elasticities of one table; NaN where its value is 0."""

    increased: Outcomes
    decreased: Outcomes
    name: str

    def __post_init__(self) -> None:
        self.ranges = {self.name: "real"}
        self._values = [
            np.where((values := outcomes.compute_values(self.name)) > 0, values, np.nan)
            for outcomes in (self.increased, self.decreased)
        ]

    @override
    def get_keys(self, name: str) -> KeyColumns:
        return self.increased.get_keys(name)

    @override
    def compute_values(self, name: str) -> Floats:
        return np.log(self._values[0] / self._values[1]) / (2 * _STEP)

    @override
    def get_jvp(self, name: str) -> Jvp | None:
        increased_jvp, decreased_jvp = self.increased.get_jvp(name), self.decreased.get_jvp(name)
        if not (increased_jvp and decreased_jvp):
            return None
        return lambda directions: (
            (increase / self._values[0] - decrease / self._values[1]) / (2 * _STEP)
            for increase, decrease in zip(
                increased_jvp(directions), decreased_jvp(directions), strict=True
            )
        )
