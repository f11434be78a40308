"""Observed routes through a road network, and their table reader."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self, TypedDict, Unpack, override

import numpy as np
lazy import pandas as pd

from fastirl.data.episodes import EpisodeOptions, Episodes
from fastirl.data.ragged import RaggedArray, SequencesLike
from fastirl.data.weight_columns import resolve_weight_column
from fastirl.utils.arrays import Array, Ints, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label
from fastirl.utils.typing import Label, TableLike
lazy from fastirl.data.tables import (
    EpisodeRows,
    set_cluster_labels,
    validate_covariate_names,
)
lazy from fastirl.io.columns import LabelColumn
lazy from fastirl.io.derived_columns import define_compound_column
lazy from fastirl.io.headers import find_column_name
lazy from fastirl.io.readers import read_table
lazy from fastirl.io.table import OptionalColumnName, Table
lazy from fastirl.io.time_steps import TimeSteps
lazy from fastirl.utils.compound_labels import validate_column_names

FIRST_LINK_GIVEN_COLUMN = "first_link_given"
_ROUTE_COLUMNS = ("link", "node", "link_id", "node_id")
_FLAG_VALUES = frozendict({"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0})


class TripTableOptions(TypedDict, total=False):
    """The options of `Trips.read`."""

    trip: str
    step: OptionalColumnName
    link: str | Sequence[str]
    node: str | None
    destination: OptionalColumnName
    weight: OptionalColumnName
    weight_type: str | None
    cluster: OptionalColumnName
    covariates: str | Sequence[str]
    first_link_given: bool | None
    encoding: str | None
    decimal: str | None


class TripEpisodes(Episodes):
    """The implementation of `Trips`, which documents it."""

    episode_noun = "trip"

    def __init__(
        self,
        routes: SequencesLike,
        *,
        destinations: Iterable[Label] | RaggedArray | None = None,
        by_node: bool = False,
        first_link_given: bool | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> None:
        states = RaggedArray.from_sequences(_wrap_tuple_labels(routes), "routes")
        self.by_node = bool(by_node)
        self.first_link_given = None if first_link_given is None else bool(first_link_given)
        if states.entries.ndim > 1:
            raise InputError("routes must hold labels. Give each link as a tuple, in a list.")
        is_empty = states.lengths <= self.by_node
        if is_empty.any():
            (trip,), names = find_first_true(is_empty), options.get("names")
            label = to_python_label(trip if names is None else np.asarray(names, object)[trip])
            raise InputError(
                f"Trip {label!r} has no links ({is_empty.sum():,} of {len(is_empty):,} trips are "
                "like this). Leave such trips out."
            )
        super().__init__(states, self._list_decisions(states), **options)
        self.is_resumed = np.zeros(len(self), bool)  # a trip is complete, whatever its first step
        self.destinations = (
            None if destinations is None else self._validate_destinations(destinations)
        )

    @classmethod
    def read(
        cls,
        table: TableLike,
        *,
        trip: str = "trip",
        step: OptionalColumnName = "step",
        link: str | Sequence[str] = "link",
        node: str | None = None,
        destination: OptionalColumnName = "destination",
        weight: OptionalColumnName = None,
        weight_type: str | None = None,
        cluster: OptionalColumnName = None,
        covariates: str | Sequence[str] = (),
        first_link_given: bool | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> Self:
        """Read a table with one row for each link, or node, of each trip.

        Parameters
        ----------
        table : path or data frame
            In any format of `Demonstrations.from_table`.
        trip, link : str
            Column names; `trip_id` and `link_id` are accepted for the defaults. `link` may list
            columns, such as ["u", "v", "key"], whose values form a tuple.
        step : str or False
            The column of numbers or dates that orders each trip's rows. With False, or if there
            is no column "step", the rows are in order of travel.
        node : str, optional
            The column of nodes, if routes list nodes. It is "node" if there is no "link".
        destination, cluster : str or False, optional
            Further columns. By default each is used if a column has exactly that name; False
            ignores it, as does `destination=None`.
        covariates : list of str, optional
            Columns that describe the traveler or the trip, for the network's formula.
        weight, weight_type, encoding, decimal : optional
            As in `Demonstrations.from_table`.
        first_link_given : bool, optional
            As in the constructor; by default the value in a column of that name, if there is one.

        Returns
        -------
        Trips

        Notes
        -----
        Repeats of a node or a link count once, unless every repeat in the data can be a self-loop.
        `to_table` writes `first_link_given` as a column, which this reads. If the network has
        `destinations` and the trips state none, each last link must belong to exactly one.
        """
        trip_names = (trip, "trip_id") if trip == "trip" else trip
        route_names = validate_column_names(link if node is None else node)
        is_default_route = node is None and route_names == ("link",)
        required = [trip_names, *([_ROUTE_COLUMNS] if is_default_route else route_names)]
        step = None if step == "step" else step or False
        required += [step] if step else []
        rows = read_table(
            table,
            "trips",
            required,
            encoding=encoding,
            decimal=decimal,
            column_options=("trip", "step", "link"),
        )
        by_node = node is not None
        if is_default_route:
            route_names = (find_column_name(_ROUTE_COLUMNS, rows.column_names) or "link",)
            by_node = route_names[0].startswith("node")
        trip, route = rows.resolve_name(trip_names), define_compound_column(rows, route_names)
        step_column = rows.resolve_optional_name(step, "step")
        covariate_columns = validate_covariate_names(covariates)
        weight_column, weight_type = resolve_weight_column(
            rows.source,
            rows.column_names,
            weight,
            weight_type,
            used_columns=[trip, step_column, route, cluster, *covariate_columns],
        )
        if step_column is None:
            step_column, step_ranks = "step", _define_row_steps(rows, trip)
        else:
            step_ranks = _rank_fractional_steps(rows, step_column)
        trip_rows = EpisodeRows(rows, trip, step_column, None, cls.episode_noun, steps=step_ranks)
        starts = np.flatnonzero(trip_rows.is_episode_start)
        offsets, first_rows = np.append(starts, len(rows)), trip_rows.get_table_rows(starts)

        def read_per_trip(name: str, option: str) -> Array:
            values = rows.read_numbers(name) if option == "weight" else rows.read_labels(name).codes
            return trip_rows.validate_constant_column(
                trip_rows.reorder_values(values), np.array(True), name, option
            )

        requested = None if destination == "destination" else destination or False
        destination_column = rows.resolve_optional_name(requested, "destination")
        route_labels = rows.read_labels(route)
        if first_link_given is None:
            first_link_given = _read_first_link_given(rows)
        route_codes = trip_rows.reorder_values(route_labels.codes).astype(np.int64)
        destinations = None
        if destination_column:
            codes = read_per_trip(destination_column, "destination")
            labels = rows.read_labels(destination_column).labels
            destinations = RaggedArray(codes, offsets[:0], labels)
        weights = None if weight_column is None else read_per_trip(weight_column, "weight")
        cluster_column = rows.resolve_optional_name(cluster, "cluster")
        trips = cls(
            RaggedArray(route_codes, offsets, route_labels.labels),
            destinations=destinations,
            by_node=by_node,
            first_link_given=first_link_given,
            weights=weights,
            weight_type=weight_type,
            clusters=None if cluster_column is None else read_per_trip(cluster_column, "cluster"),
            first_step=None if step_ranks else trip_rows.steps.times[first_rows],
            names=trip_rows.episode_labels.values[trip_rows.episode_labels.codes[first_rows]],
        )
        trips.origin = trip_rows.steps.origin
        trips.covariates = trip_rows.read_covariates(covariate_columns)
        set_cluster_labels(trips, rows, cluster_column)
        return trips

    def __repr__(self) -> str:
        return f"Trips({self.action_sequences.entry_count:,} links in {len(self):,} trips)"

    @property
    def routes(self) -> list[list[Label]]:
        """Each trip's links, or nodes."""
        return [route.tolist() for route in self.state_sequences.to_sequences()]

    def with_routes(self, routes: RaggedArray) -> Self:
        """Return the same trips with other `routes`, none of which may be empty."""
        actions = self._list_decisions(routes)
        return copy.replace(
            self, state_sequences=routes, action_sequences=actions, lengths=actions.lengths
        )

    def fill_first_link_given(self, default: bool) -> Self:
        """Return these trips with `first_link_given=default`, unless it is already set."""
        if self.first_link_given is not None:
            return self
        return copy.replace(self, first_link_given=default)

    @override
    def inherit_options(self, fitted: Episodes) -> Self:
        default = isinstance(fitted, TripEpisodes) and bool(fitted.first_link_given)
        return self.fill_first_link_given(default)

    @override
    def get_decision_states(self, episodes: Ints, decisions: Ints) -> Array:
        if self.by_node:
            return super().get_decision_states(episodes, decisions)
        # A link may be the choice itself, so only the previous link is known. All first
        # decisions, which have none, share one arbitrary state.
        previous_links = super().get_decision_states(episodes, decisions - 1)
        return np.where(decisions > 0, previous_links, self.state_sequences.entries[0])

    def _list_decisions(self, routes: RaggedArray) -> RaggedArray:
        """Return each trip's links or, with `by_node`, its nodes after the first."""
        if not self.by_node:
            return routes
        offsets = routes.offsets - np.arange(len(routes.offsets))
        return RaggedArray(np.delete(routes.entries, routes.offsets[:-1]), offsets, routes.labels)

    def _validate_destinations(self, destinations: Iterable[Label] | RaggedArray) -> RaggedArray:
        """Return one sequence of length 1 per trip."""
        nodes = destinations if isinstance(destinations, RaggedArray) else [list(destinations)]
        nodes = RaggedArray.from_sequences(_wrap_tuple_labels(nodes), "destinations")
        entries = self._validate_per_episode(nodes.entries, "destinations")
        if nodes.labels is not None and entries.min() < 0:
            raise InputError(
                f"{self.format_episode(int(entries.argmin()))} has no destination. Give it one."
            )
        return RaggedArray(entries, np.arange(len(self) + 1), nodes.labels)


def _define_row_steps(table: Table, trip: str) -> TimeSteps:
    """Add a column "step" with each row's index within its trip, and return it."""
    codes = table.read_labels(trip).codes
    steps = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    table.define_column("step", LabelColumn(steps, np.arange(steps.max() + 1)))
    return TimeSteps(steps, 0, True)


def _rank_fractional_steps(table: Table, name: str) -> TimeSteps | None:
    """Return each row's rank among the steps; None if they are integers, dates or ordinal."""
    if table.read_dates(name) is not None or table.read_labels(name).values.dtype.kind == "i":
        return None
    has_text = np.isnan(table.read_numbers(name, required=False)).any()
    if has_text and table.get_ordinal_codes(name) is not None:
        return None
    values = table.read_numbers(
        name, hint=" Dates and times are accepted too, as 2024-01-31 08:15:00."
    )
    if (values == np.floor(values)).all():
        return None
    return TimeSteps(np.unique(values, return_inverse=True)[1], 0, True)


def _read_first_link_given(table: Table) -> bool | None:
    """Return the constant value of the column that `Trips.to_table` writes; None if absent."""
    name = table.resolve_optional_name(None, FIRST_LINK_GIVEN_COLUMN)
    if name is None:
        return None
    column = table.read_labels(name)
    flags = np.array([_FLAG_VALUES.get(str(label).casefold(), -1) for label in column.labels])
    flags = flags[column.codes]
    table.check_rows(
        (flags < 0) | (flags != flags[0]),
        lambda row: (
            f"{name} is {column[row]!r}. Write true in every row or false in every row, or pass "
            "first_link_given=True to override the column."
        ),
    )
    return bool(flags[0])


def _wrap_tuple_labels(routes: SequencesLike) -> SequencesLike:
    """Prevent NumPy from reading tuples, such as a graph's (u, v, key), as a further axis."""
    if not isinstance(routes, list | tuple):
        return routes
    return [
        np.fromiter(route, object, len(route))
        if isinstance(route, list) and route and isinstance(route[0], tuple)
        else route
        for route in routes
    ]
