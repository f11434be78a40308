"""Route choice at one theta: values, probabilities, flows and simulation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import override

import numpy as np
import pandas as pd

from fastirl.base.agent import Conditions, DeployableSolution, check_conditions
from fastirl.base.solution import DeterministicSolution, DifferentiableSolution
from fastirl.demonstrations import Trips
from fastirl.models.network.inputs.labels import (
    ValuesByLabel,
    build_label_index,
    is_values_by_label,
    resolve_label_indices,
)
from fastirl.models.network.lanes.policy import find_most_likely_route
from fastirl.models.network.results.agent import RouteAgent
from fastirl.models.network.results.assignment import Assignment, list_group_names
from fastirl.models.network.results.planning import DemandQueries, warn_of_stranded_trips
from fastirl.models.network.results.route_choice import RouteChoice
from fastirl.models.network.state_graph import Demand
from fastirl.models.network.trips.gaps import GapModel
from fastirl.models.network.trips.trip_cleaning import clean_trips
from fastirl.utils.arrays import Floats, make_rng, validate_integer, validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Label, Seed, TableLike

_MAX_BATCH_PAIRS = 1 << 21

type CovariateValues = Mapping[str, Label]


class NetworkSolution(
    DemandQueries, DifferentiableSolution, DeterministicSolution, DeployableSolution
):
    """The values, route probabilities and link flows of a `RoadNetwork`, computed on request.

    An origin is a node or, in a network with no nodes, the first link of a trip. A demand is a
    table of `origin`, `destination`, `trips` and any covariates that the formula reads; the
    solution of a fit has the observed trips as its default demand. In a demand table, trips from a
    node to itself use no link and have value 0.

    Attributes
    ----------
    theta : (d,) array
        The coefficients.
    """

    def __init__(self, route_choice: RouteChoice) -> None:
        self.theta, self._route_choice = route_choice.theta, route_choice
        self._spec, self._state_graph = route_choice.spec, route_choice.spec.state_graph

    def value(
        self, origin: Label, destination: Label, covariates: CovariateValues | None = None
    ) -> float:
        """Return the expected maximum utility of a trip: the logsum over all its routes.

        Parameters
        ----------
        origin, destination : label
        covariates : dict, optional
            The value of each covariate that the formula reads.

        Returns
        -------
        float
            In units of utility.
        """
        return float(
            self._route_choice.compute_values(
                self._build_pair_demand(origin, destination, covariates)
            )[0]
        )

    def values(
        self, pairs: TableLike, *, encoding: str | None = None, decimal: str | None = None
    ) -> pd.Series:
        """Return `value` for many origin-destination pairs at once.

        Parameters
        ----------
        pairs : table
            The columns `origin` and `destination`.
        encoding, decimal : str, optional
            The encoding and decimal mark of a text file; by default they are detected.

        Returns
        -------
        Series
            Indexed by origin and destination, in units of utility; -inf if there is no route.
        """
        state_graph = self._state_graph
        demand = self._spec.read_demand(pairs, encoding, decimal, has_trip_counts=False)
        origins = state_graph.get_origin_labels(demand.has_link_origins).array[demand.origins]
        destinations = state_graph.destinations[0].array[demand.destinations]
        levels = {"origin": origins, "destination": destinations, **demand.covariates}
        index = pd.MultiIndex.from_arrays([*levels.values()], names=[*levels])
        return pd.Series(self._route_choice.compute_values(demand), index, name="value")

    def accessibility(
        self,
        opportunities: ValuesByLabel,
        origins: Label | Iterable[Label] | None = None,
        covariates: CovariateValues | None = None,
    ) -> pd.Series:
        """Return each origin's logsum over destinations, weighted by their sizes.

        Parameters
        ----------
        opportunities : dict or Series
            The non-negative size of each destination, such as its number of jobs.
        origins : labels, optional
            By default the zones or, if there are none, all origins.
        covariates : dict, optional
            The value of each covariate that the formula reads.

        Returns
        -------
        Series
            Indexed by origin: temperature * log(sum of size * exp(value / temperature)).
        """
        state_graph, tables = self._state_graph, self._state_graph.tables
        temperature, has_link_origins = self._spec.temperature, tables.nodes is None
        labels = state_graph.get_origin_labels(has_link_origins)
        if not is_values_by_label(opportunities) or not len(opportunities):
            raise InputError(
                "`opportunities` must be a non-empty dict or Series from destination to size."
            )
        destinations = resolve_label_indices(
            state_graph.destinations[0], list(opportunities.keys()), "destination", "opportunities"
        )
        sizes = np.array(
            [
                validate_number(size, "An opportunity", minimum=0)
                for _, size in opportunities.items()
            ]
        )
        destinations, log_sizes = destinations[sizes > 0], np.log(sizes[sizes > 0])
        if origins is not None:
            origin_indices = resolve_label_indices(labels, origins, "origin", "origins")
        elif tables.is_zone.any():
            origin_indices = np.flatnonzero(tables.is_zone)
        else:
            origin_indices = np.arange(len(labels))
        logsums = np.full(len(origin_indices), -np.inf)
        batch_size = max(_MAX_BATCH_PAIRS // max(len(origin_indices), 1), 16)
        for first in range(0, len(destinations), batch_size):
            batch = destinations[first : first + batch_size]
            pairs = np.tile(origin_indices, len(batch)), np.repeat(batch, len(origin_indices))
            demand = Demand(*pairs, np.ones(len(pairs[0])), has_link_origins)
            demand = self._attach_covariates(demand, covariates)
            values = self._route_choice.compute_values(demand).reshape(len(batch), -1)
            for log_size, row in zip(log_sizes[first:], values, strict=False):
                logsums = np.logaddexp(logsums, log_size + row / temperature)
        index = build_label_index(labels, "origin")[origin_indices]
        return pd.Series(temperature * logsums, index, name="accessibility")

    def log_probabilities(self, trips: Trips | Sequence[Sequence[Label]]) -> pd.Series:
        """Return the log-probability of each route, given its origin and destination.

        Parameters
        ----------
        trips : Trips or list of lists
            Each route's links, in order. Unless the trips state `first_link_given`, it is as in
            the fit. With `gaps`, lists are whole routes, and `Trips` may have gaps.

        Returns
        -------
        Series
            Indexed by trip, in nats.
        """
        spec = self._spec
        if not isinstance(trips, Trips):
            trips, spec = Trips(trips), replace(spec, gaps=GapModel())
        trips = clean_trips(trips, self._state_graph.tables)
        trips = trips.fill_first_link_given(self._spec.first_link_given)
        observed_trips = spec.encode_trips(trips)
        log_probabilities = self._route_choice.compute_log_likelihoods(observed_trips)
        index = pd.Index(range(len(trips)) if trips.names is None else trips.names, name="trip")
        return pd.Series(log_probabilities, index, name="log_probability")

    def probabilities(self, trips: Trips | Sequence[Sequence[Label]]) -> pd.Series:
        """Return the probability of each route, given its origin and destination.

        Parameters
        ----------
        trips : Trips or list of lists
            Each route's links, in order. Unless the trips state `first_link_given`, it is as in
            the fit.

        Returns
        -------
        Series
            Indexed by trip. Long routes can underflow to 0; use `log_probabilities` for those.
        """
        log_probabilities = self.log_probabilities(trips)
        return pd.Series(
            np.exp(log_probabilities.to_numpy()), log_probabilities.index, name="probability"
        )

    def most_likely_route(
        self, origin: Label, destination: Label, covariates: CovariateValues | None = None
    ) -> list[Label]:
        """Return the route with the highest probability.

        Parameters
        ----------
        origin, destination : label
        covariates : dict, optional
            The value of each covariate that the formula reads.

        Returns
        -------
        list
            The link labels, in order.
        """
        state_graph = self._state_graph
        demand = self._build_pair_demand(origin, destination, covariates)
        links = demand.origins.tolist() if demand.has_link_origins else []
        if not state_graph.is_intrazonal(demand).any():
            edges = self._route_choice.apply_to_policy(demand, find_most_likely_route)
            links += state_graph.edge_links[edges].tolist()
        return [state_graph.tables.links[link] for link in links]

    def simulate(
        self,
        demand: TableLike | int,
        *,
        seed: Seed,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> Trips:
        """Sample trips from the route choice probabilities.

        Parameters
        ----------
        demand : table or int
            The columns `origin`, `destination` and `trips`, or the number of trips to sample from
            the pairs of the default demand.
        seed : int, Generator or None
            The source of randomness.
        encoding, decimal : str, optional
            The encoding and decimal mark of a text file; by default they are detected.

        Returns
        -------
        Trips
            In the order of the demand's rows.
        """
        state_graph, rng = self._state_graph, make_rng(seed)
        if isinstance(demand, int | Real):
            total_count = validate_integer(demand, "The number of trips", minimum=1)
            pairs = self._resolve_demand(None)
            trip_counts = rng.multinomial(total_count, pairs.trip_counts / pairs.trip_counts.sum())
        else:
            pairs = self._resolve_demand(demand, encoding, decimal)
            trip_counts = pairs.trip_counts
        is_invalid = (trip_counts != np.floor(trip_counts)) | (
            state_graph.is_intrazonal(pairs) & (trip_counts > 0)
        )
        if is_invalid.any():
            raise InputError(
                f"Row {is_invalid.argmax()} of the demand (counting from 0) cannot be simulated. "
                "Each row needs an integer number of trips and a destination other than its origin."
            )
        check_memory(
            200 * float(trip_counts.sum()),
            f"Simulating {trip_counts.sum():,.0f} trips",
            "Request fewer trips.",
        )
        rows = np.repeat(np.arange(len(trip_counts)), trip_counts.astype(np.int64))
        return self._route_choice.sample_trips(pairs.select_rows(rows), rng)

    @override
    def build_agent(self, conditions: Conditions) -> RouteAgent:
        names = self._spec.covariate_names
        check_conditions(conditions, ["origin", "destination", *names])
        covariates = {name: conditions[name] for name in names}
        demand = self._build_pair_demand(
            conditions["origin"], conditions["destination"], covariates
        )
        if self._state_graph.is_intrazonal(demand).any():
            raise InputError("The origin is the destination, so there is no choice. Correct one.")
        return self._route_choice.apply_to_policy(demand, partial(RouteAgent, self._spec))

    @cached_property
    def objective(self) -> float:
        """J*: the mean value of a trip of the default demand, in units of utility."""
        return float(np.dot(*self.compute_start_values()))

    @override
    def compute_start_values(self) -> tuple[Floats, Floats]:
        demand = self._resolve_demand(None)
        demand = demand.select_rows(demand.trip_counts > 0)
        return demand.trip_counts / demand.trip_counts.sum(), self._route_choice.compute_values(
            demand
        )

    @override
    def check_exponential_family(self) -> None:
        if not self._spec.is_linear:
            raise InputError(
                "Divergences are not available for a network with `scale` or a discount. Compare "
                "the log-likelihoods of fits, or the flows of their solutions."
            )

    @cached_property
    def gradient(self) -> Floats:
        """(d,): the gradient of `objective`, which is the expected feature totals of a trip."""
        return self._route_choice.compute_gradient(self._resolve_demand(None))

    @cached_property
    def hessian(self) -> Floats:
        """(d, d): the Hessian of `objective` in theta."""
        return self._route_choice.compute_hessian(self._resolve_demand(None))

    def _build_pair_demand(
        self, origin: Label, destination: Label, covariates: CovariateValues | None
    ) -> Demand:
        demand = self._state_graph.read_demand(
            {"origin": [origin], "destination": [destination], "trips": [1]}, None, None
        )
        self._state_graph.check_reachable(demand)
        return self._attach_covariates(demand, covariates)

    def _attach_covariates(self, demand: Demand, covariates: CovariateValues | None) -> Demand:
        """Return `demand` with the same `covariates` in each row."""
        names = self._spec.covariate_names
        if {*(covariates or ())} != {*names}:
            raise InputError(
                f"`covariates` has {list(covariates or ())}, but the model reads {names}. Pass a "
                "dict with a value for each of those."
            )
        return self._spec.attach_covariates(demand, dict(covariates or {}))

    @override
    def _assign(
        self,
        table: TableLike | None,
        encoding: str | None = None,
        decimal: str | None = None,
        *,
        has_trip_counts: bool = True,
        by: str | Sequence[str] | None = None,
    ) -> Assignment:
        if table is None:
            return Assignment(self._route_choice, self._spec.require_demand())
        group_names = list_group_names(by)
        demand = self._spec.read_demand(
            table, encoding, decimal, has_trip_counts=has_trip_counts, group_names=group_names
        )
        return Assignment(self._route_choice, demand)

    def _resolve_demand(
        self, table: TableLike | None, encoding: str | None = None, decimal: str | None = None
    ) -> Demand:
        """Return `table` or the default demand, with only the trips that have a route."""
        assignment = self._assign(table, encoding, decimal)
        if not assignment.served.trip_counts.any():
            raise InputError("The scenario leaves no trip with a route. Close fewer links.")
        warn_of_stranded_trips(assignment)
        return assignment.served
