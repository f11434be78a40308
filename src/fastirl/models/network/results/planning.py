"""The methods of `NetworkSolution` that assign a demand to the network."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fastirl.models.network.inputs.labels import ValuesByLabel
from fastirl.models.network.results.assignment import Assignment, get_pair_keys
from fastirl.utils.exceptions import FitWarning
from fastirl.utils.typing import Label, TableLike


class DemandQueries(ABC):
    """Flows, skims and select-link analysis, as Series with no intervals."""

    def flows(
        self,
        demand: TableLike | None = None,
        *,
        by: str | Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the expected number of traversals of each link.

        Parameters
        ----------
        demand : table, optional
            The columns `origin`, `destination` and `trips`, and the network's covariates; by
            default, the observed trips.
        by : str or list of str, optional
            Covariates, or columns of `demand`, whose groups are reported separately.
        encoding, decimal : str, optional
            The encoding and decimal mark of a text file; by default they are detected.

        Returns
        -------
        Series
            Indexed by any groups and by link, in trips.
        """
        return _tabulate(self._assign(demand, encoding, decimal, by=by), "flows", "flow", by=by)

    def compute_turn_flows(
        self,
        demand: TableLike | None = None,
        *,
        by: str | Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the expected number of times that each allowed turn is made.

        Parameters
        ----------
        demand, by, encoding, decimal : optional
            As in `flows`.

        Returns
        -------
        Series
            Indexed by any groups, `from_link` and `to_link`, in trips.
        """
        assignment = self._assign(demand, encoding, decimal, by=by)
        return _tabulate(assignment, "turn_flows", "flow", by=by)

    def compute_select_link_flows(
        self,
        links: Label | Iterable[Label],
        demand: TableLike | None = None,
        *,
        by: str | Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the flows of the trips that use any of `links`. Each such trip counts once.

        Parameters
        ----------
        links : label or list of labels
        demand, by, encoding, decimal : optional
            As in `flows`.

        Returns
        -------
        Series
            Indexed as in `flows`, in trips.
        """
        assignment = self._assign(demand, encoding, decimal, by=by)
        return _tabulate(assignment, "select_link_flows", "flow", links=links, by=by)

    def compute_select_link_trips(
        self,
        links: Label | Iterable[Label],
        demand: TableLike | None = None,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the expected number of each pair's trips that use any of `links`.

        Parameters
        ----------
        links : label or list of labels
        demand, encoding, decimal : optional
            As in `flows`.

        Returns
        -------
        Series
            Indexed by origin, destination and the network's covariates.
        """
        assignment = self._assign(demand, encoding, decimal)
        return _tabulate(assignment, "select_link_trips", "trips", links=links)

    def compute_skim(
        self,
        attribute: str | ValuesByLabel,
        pairs: TableLike | None = None,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the expected total of a link attribute, such as time, on a trip of each pair.

        Parameters
        ----------
        attribute : str or Series
            A numeric column of the links, which need not be a feature, or a number for each link.
        pairs : table, optional
            The columns `origin` and `destination`, and the network's covariates; by default, the
            distinct pairs of the observed trips.
        encoding, decimal : str, optional
            As in `flows`.

        Returns
        -------
        Series
            Indexed by origin, destination and the covariates; NaN if there is no route.
        """
        assignment = self._assign(pairs, encoding, decimal, has_trip_counts=False)
        name = attribute if isinstance(attribute, str) else "skim"
        assignment = assignment.with_options("skim", {"attribute": attribute})
        if pairs is None:
            keys, values = assignment.get_keys("skim"), assignment.compute_values("skim")
        else:
            keys = get_pair_keys(assignment.spec, assignment.demand)
            values = assignment.compute_skim(np.arange(len(assignment.demand.origins)))
        return pd.Series(values, pd.MultiIndex.from_frame(pd.DataFrame(keys)), name=name)

    def find_stranded_trips(
        self,
        demand: TableLike | None = None,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> pd.Series:
        """Return the trips that the closures and bans of `changed` leave without a route.

        Parameters
        ----------
        demand, encoding, decimal : optional
            As in `flows`.

        Returns
        -------
        Series
            Indexed by origin, destination and the network's covariates; empty if there are none.
        """
        return _tabulate(self._assign(demand, encoding, decimal), "stranded", "trips")

    @abstractmethod
    def _assign(
        self,
        table: TableLike | None,
        encoding: str | None = None,
        decimal: str | None = None,
        *,
        has_trip_counts: bool = True,
        by: str | Sequence[str] | None = None,
    ) -> Assignment:
        """Return the assignment of `table`, with its columns `by`, or of the default demand."""


def warn_of_stranded_trips(assignment: Assignment) -> None:
    """Warn the caller of a solution's method that its result omits the stranded trips."""
    counts = assignment.demand.trip_counts
    if stranded_count := counts @ assignment.is_stranded:
        warnings.warn(
            f"The scenario leaves {stranded_count:,.6g} of {counts.sum():,.6g} trips without a "
            "route, and they carry no flow. `find_stranded_trips` lists them.",
            FitWarning,
            stacklevel=4,
        )


def _tabulate(assignment: Assignment, name: str, column: str, **options: object) -> pd.Series:
    assignment = assignment.with_options(name, options)
    values, keys = assignment.compute_values(name), assignment.get_keys(name)
    if name != "stranded":
        warn_of_stranded_trips(assignment)
    if list(keys) == ["link"]:
        return pd.Series(values, assignment.spec.state_graph.tables.link_index.copy(), name=column)
    return pd.Series(values, pd.MultiIndex.from_frame(pd.DataFrame(keys)), name=column)
