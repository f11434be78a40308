"""Predictions before and after a change, at coefficients that come from elsewhere."""

from collections.abc import Mapping
from functools import cached_property
from typing import override

import numpy as np
import pandas as pd

from fastirl.analysis.counterfactual import apply_changes, format_stranded_notes, join_keys
from fastirl.analysis.prediction import check_table_exists, compute_outcomes
from fastirl.base.behavior import check_model
from fastirl.base.feature_basis import adopt_basis_of_theta
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.base.solution import SolvedModel
from fastirl.report.tables import Document, PrintableResult, TextTable
from fastirl.utils.typing import ThetaLike


class Scenario(PrintableResult, SolvedModel):
    """The result of `run_scenario`.

    Attributes
    ----------
    model : Model
        The changed model.
    """

    def __init__(self, before: Model, after: Model, theta: ThetaLike) -> None:
        self.model: Model = after
        self._theta = validate_theta(theta, after.names)
        old_theta = self._theta[[*map(after.names.index, before.names)]]
        self._outcomes = compute_outcomes(before, old_theta), compute_outcomes(after, self._theta)

    @cached_property
    def solution(self) -> object:
        """The changed model, solved."""
        return self.model.solve(self._theta)

    @property
    def welfare(self) -> pd.DataFrame:
        """The soft value of an episode, in units of reward: rows `before`, `after` and `change`."""
        return self.table("welfare")

    def table(self, name: str, **options: object) -> pd.DataFrame:
        """Return one of the model's tables, before and after the change.

        Parameters
        ----------
        name : str
        **options
            Both as in `Counterfactual.table`.

        Returns
        -------
        DataFrame
            The labels, `before`, `after` and `change`. A scalar has the three as rows.
        """
        for outcomes in self._outcomes:
            check_table_exists(name, outcomes, self.model)
        before, after = (outcomes.with_options(name, options) for outcomes in self._outcomes)
        value_range = after.ranges[name]
        keys, old_rows, new_rows = join_keys(
            before.get_keys(name), after.get_keys(name), value_range
        )
        absent = np.nan if value_range == "real" else 0.0  # row -1 selects it
        old = np.append(before.compute_values(name), absent)[old_rows]
        new = np.append(after.compute_values(name), absent)[new_rows]
        table = pd.DataFrame({**keys, "before": old, "after": new, "change": new - old})
        return table if keys else table.T.set_axis(["estimate"], axis=1)

    @property
    @override
    def _document(self) -> Document:
        before, after = self._outcomes
        names = [name for name in after.ranges if name in before.ranges]
        blocks: list[str | TextTable] = [f"Scenario: {self.model.format_description()}"]
        if "welfare" in names and "estimate" in (welfare := self.welfare):
            cells = [f"{number:.5g}" for number in welfare["estimate"]]
            blocks.append(TextTable(["", *welfare.index], [["welfare", *cells]]))
        note = f"The coefficients are given, so there are no intervals. Tables: {', '.join(names)}."
        return Document([*blocks, *format_stranded_notes(after), note])


def run_scenario(
    model: Model, theta: ThetaLike, *, start: object = None, **changes: object
) -> Scenario:
    """Predict the effect of a change from borrowed coefficients, with no data and no intervals.

    Parameters
    ----------
    model : Model
    theta : dict, Series or array
        The coefficients, such as those of a published study, with any that `changes` add.
    start : optional
        The start distribution or, for a road network, the demand.
    **changes
        As in `Fit.counterfactual`.

    Returns
    -------
    Scenario

    Examples
    --------
    >>> import fastirl
    >>> links = {"link": [1, 2], "from_node": ["A", "A"], "to_node": ["B", "B"], "km": [1, 2]}
    >>> demand = {"origin": ["A"], "destination": ["B"], "trips": [100]}
    >>> network = fastirl.RoadNetwork(links, features=["km"])
    >>> run_scenario(network, {"km": -1}, start=demand, close=[1]).table("flows").round(1)
       link  before  after  change
    0     1    73.1    0.0   -73.1
    1     2    26.9  100.0    73.1
    """
    check_model(model)
    if isinstance(theta, Mapping | pd.Series):
        model = adopt_basis_of_theta(model, theta)
    return Scenario(*apply_changes(model, model, changes, start), theta)
