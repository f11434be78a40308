"""A demand assigned to a network at one theta: the tables of predictions and scenarios."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.prediction import Jvp, KeyColumns, Outcomes
from fastirl.data.covariates import find_covariate_groups
from fastirl.models.network.inputs.labels import (
    is_values_by_label,
    resolve_directed_links,
)
from fastirl.models.network.lanes.policy import BlockPolicy
from fastirl.models.network.results.route_choice import RouteChoice
from fastirl.models.network.results.select_link import compute_selected_flows
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Demand
from fastirl.utils.arrays import Array, Bools, Floats, Ints, concatenate_ranges, validate_numeric
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_OPTIONS = frozendict(
    flows=("by",),
    turn_flows=("by",),
    select_link_flows=("links", "by"),
    select_link_trips=("links",),
    skim=("attribute",),
    stranded=(),
    welfare=("by",),
)
_PAIR_TABLES = ("select_link_trips", "skim", "stranded")


@dataclass(eq=False)
class Assignment(Outcomes):
    """The tables in `ranges`, for `demand`. Stranded trips carry no flow."""

    route_choice: RouteChoice
    demand: Demand
    options: Mapping[str, object] = frozendict()

    ranges = frozendict.fromkeys(_OPTIONS, "positive") | {"skim": "real", "welfare": "real"}

    @override
    def with_options(self, name: str, options: Mapping[str, object]) -> Assignment:
        for option in options.keys() - set(_OPTIONS[name]):
            accepted = " and ".join(f"`{other}`" for other in _OPTIONS[name]) or "no option"
            raise InputError(f"The table {name} takes {accepted}, not `{option}`. Leave it out.")
        return copy.replace(self, options=options)

    @override
    def get_keys(self, name: str) -> KeyColumns:
        links = self.spec.state_graph.tables.links.array
        if name in _PAIR_TABLES:
            rows = self._pairs[1]
            rows = rows[self._stranded_trips > 0] if name == "stranded" else rows
            return get_pair_keys(self.spec, self.demand.select_rows(rows))
        keys = {} if name == "welfare" else {"link": links}
        if name == "turn_flows":
            from_links, edges = self._turns
            keys = {
                "from_link": links[from_links],
                "to_link": links[self.spec.state_graph.edge_links[edges]],
            }
        names, _, rows = self._groups
        row_count = len(next(iter(keys.values()), [0]))
        groups = {name: self.demand.covariates[name][rows].repeat(row_count) for name in names}
        return groups | {key: np.tile(column, len(rows)) for key, column in keys.items()}

    @override
    def compute_values(self, name: str) -> Floats:
        if name == "skim":
            return self.compute_skim(self._pairs[1])
        if name == "stranded":
            return self._stranded_trips[self._stranded_trips > 0]
        if name == "select_link_trips":
            return np.bincount(self._pairs[0], self._select_links(self.served)[0])
        _, groups, rows = self._groups
        if name == "welfare":
            counts = self.demand.trip_counts
            totals = np.bincount(groups, counts * self._compute_trip_values())
            with np.errstate(invalid="ignore"):
                return totals / np.bincount(groups, counts)
        compute_flows = {
            "flows": self._compute_flows,
            "turn_flows": self._compute_turn_flows,
            "select_link_flows": lambda demand: self._select_links(demand)[1],
        }[name]
        demands = (self.served.select_rows(groups == group) for group in range(len(rows)))
        return np.concatenate([*map(compute_flows, demands)])

    @override
    def get_jvp(self, name: str) -> Jvp | None:
        if name != "welfare" or self.options.get("by") or self.is_stranded.any():
            return None
        return lambda directions: (self._gradient @ directions)[:, None]

    @property
    def spec(self) -> NetworkSpec:
        """The network."""
        return self.route_choice.spec

    @cached_property
    def is_stranded(self) -> Bools:
        """The mask of rows that a scenario leaves without a route."""
        return self.spec.find_stranded_rows(self.demand)

    def compute_skim(self, rows: Ints) -> Floats:
        """Return the expected total of the option `attribute` in `rows`; NaN with no route."""
        state_graph, demand = self.spec.state_graph, self.demand.select_rows(rows)
        values = self._read_attribute()
        is_intrazonal = state_graph.is_intrazonal(demand)
        totals = np.where(is_intrazonal, 0.0, np.nan)
        is_served = state_graph.is_reachable(demand) & ~is_intrazonal & ~self.is_stranded[rows]
        if is_served.any():
            served, edge_values = demand.select_rows(is_served), values[state_graph.edge_links]
            totals[is_served] = self.route_choice.compute_totals(served, edge_values)
        return totals + values[demand.origins] if demand.has_link_origins else totals

    @cached_property
    def served(self) -> Demand:
        """`demand`, with no trips in the stranded rows."""
        served = copy.replace(self.demand, trip_counts=self.demand.trip_counts * ~self.is_stranded)
        self.spec.state_graph.check_reachable(served)
        return served

    @cached_property
    def _gradient(self) -> Floats:
        return self.route_choice.compute_gradient(self.served)

    @cached_property
    def _pairs(self) -> tuple[Ints, Ints]:
        """Each row's index among the distinct pairs with their covariates, and one row of each."""
        demand, covariates = self.demand, self.spec.covariate_names
        columns = [
            demand.origins,
            demand.destinations,
            *(demand.covariates[name] for name in covariates),
        ]
        return find_covariate_groups(columns, len(demand.origins))

    @cached_property
    def _stranded_trips(self) -> Floats:
        return np.bincount(self._pairs[0], self.demand.trip_counts * self.is_stranded)

    @cached_property
    def _groups(self) -> tuple[list[str], Ints, Ints]:
        """The covariates in the option `by`, each row's group, and one row of each group."""
        names, covariates = list_group_names(self.options.get("by")), self.demand.covariates
        Labels(covariates).require_indices(
            names,
            lambda name: f"`by` names {name!r}, which is not a covariate of the demand.",
            f"It has {', '.join(covariates) or 'none'}; for other groups, split the demand.",
        )
        columns = [covariates[name] for name in names]
        return names, *find_covariate_groups(columns, len(self.demand.origins))

    @cached_property
    def _turns(self) -> tuple[Ints, Ints]:
        """The link from which each turn is made, and its edge."""
        state_graph = self.spec.state_graph
        offsets, states = state_graph.graph.offsets, state_graph.link_states
        counts = np.diff(offsets)[states]
        return np.arange(len(states)).repeat(counts), concatenate_ranges(offsets[states], counts)

    def _map_policies[Result](
        self, demand: Demand, mask: Bools, function: Callable[[BlockPolicy], Result]
    ) -> Iterator[Result]:
        if len(rows := np.flatnonzero(mask & ~self.spec.state_graph.is_intrazonal(demand))):
            yield from self.route_choice.map_policies(demand, rows, function)

    def _compute_trip_values(self) -> Floats:
        """Return each row's value. A stranded row keeps the one that it had with its routes."""
        values, is_served = np.zeros(len(self.is_stranded)), self.served.trip_counts > 0
        values[is_served] = self.route_choice.compute_values(self.demand.select_rows(is_served))
        if self.is_stranded.any():
            stranded = self.spec.reindex_to_baseline(self.demand.select_rows(self.is_stranded))
            values[self.is_stranded] = self.route_choice.solve_baseline().compute_values(stranded)
        return values

    def _compute_flows(self, demand: Demand) -> Floats:
        edge_flows = self.route_choice.compute_edge_flows(demand)
        return self.spec.state_graph.aggregate_link_flows(edge_flows, demand)

    def _compute_turn_flows(self, demand: Demand) -> Floats:
        state_graph, (from_links, edges) = self.spec.state_graph, self._turns
        if state_graph.tables.has_link_states:
            return self.route_choice.compute_edge_flows(demand)[edges]

        def split_link_flows(policy: BlockPolicy) -> Floats:
            """Apply the choices at each link's end node to that link's flow, in each lane."""
            parents, counts = policy.subnetwork.parent_edges, demand.trip_counts[policy.rows]
            entries = np.ones(len(parents)), (state_graph.edge_links[parents], range(len(parents)))
            incidence = sparse.csr_array(entries, (len(state_graph.link_states), len(parents)))
            flows = incidence @ policy.compute_edge_flows(policy.starts, counts)
            if demand.has_link_origins:
                np.add.at(flows, (demand.origins[policy.rows], policy.starts.lanes), counts)
            probabilities = np.zeros((len(state_graph.edge_links), flows.shape[1]))
            probabilities[parents] = policy.probabilities
            return np.vecdot(flows[from_links], probabilities[edges])

        terms = self._map_policies(demand, demand.trip_counts > 0, split_link_flows)
        return sum(terms, np.zeros(len(edges)))

    def _select_links(self, demand: Demand) -> tuple[Floats, Floats]:
        """Return each row's trips that use any of the option `links`, and those trips' flows."""
        state_graph = self.spec.state_graph
        is_selected = np.zeros(len(state_graph.link_states), bool)
        requested = self.options.get("links", ())
        is_selected[resolve_directed_links(state_graph.tables.links, requested, "links")[1]] = True
        if not is_selected.any():
            raise InputError("Select-link analysis needs `links`. Name at least one link.")
        starts_selected = np.zeros(len(demand.origins), bool)
        if demand.has_link_origins:
            starts_selected = is_selected[demand.origins]

        def select_block(policy: BlockPolicy) -> tuple[Ints, Ints, Floats, Floats]:
            rows, edges = policy.rows, policy.subnetwork.parent_edges
            edge_mask = is_selected[state_graph.edge_links[edges]]
            counts = demand.trip_counts[rows]
            shares, flows = compute_selected_flows(policy, edge_mask, counts, starts_selected[rows])
            return rows, edges, counts * shares, flows

        trips, flows = np.zeros(len(demand.origins)), np.zeros(len(state_graph.edge_links))
        results = self._map_policies(demand, demand.trip_counts > 0, select_block)
        for rows, edges, block_trips, block_flows in results:
            trips[rows] = block_trips
            flows[edges] += block_flows
        selected = copy.replace(demand, trip_counts=trips)
        return trips, state_graph.aggregate_link_flows(flows, selected)

    def _read_attribute(self) -> Floats:
        """Return the option `attribute` for each link, (link_count,)."""
        tables, attribute = self.spec.state_graph.tables, self.options.get("attribute")
        attributes = tables.other_attributes | tables.link_attributes
        if isinstance(attribute, str) and attribute in attributes:
            values = attributes[attribute]
        elif is_values_by_label(attribute):
            rows, links = resolve_directed_links(tables.links, [*attribute.keys()], "attribute")
            values = np.full(len(tables.links), np.nan)
            numbers = validate_numeric([value for _, value in attribute.items()], "attribute")
            values[links] = numbers[rows]
        else:
            raise InputError(
                f"A skim needs `attribute`, which is {attribute!r}. Name a numeric column of the "
                f"links ({', '.join(attributes)}), or pass a Series with a number for each link."
            )
        if (is_missing := ~np.isfinite(values) & ~tables.is_closed).any():
            raise InputError(
                f"`attribute` has no finite value for link {tables.links[is_missing.argmax()]!r} "
                f"({is_missing.sum():,} links are affected). Give every open link a number."
            )
        return np.where(np.isfinite(values), values, 0.0)


def list_group_names(by: object) -> list[str]:
    """Return the column names in the option `by`, which is None, one name or several."""
    return [*map(str, by)] if isinstance(by, list | tuple) else [str(by)] if by else []


def get_pair_keys(spec: NetworkSpec, demand: Demand) -> dict[str, Array]:
    """Return the labels of each row's origin and destination, and its covariates."""
    state_graph = spec.state_graph
    return {
        "origin": state_graph.get_origin_labels(demand.has_link_origins).array[demand.origins],
        "destination": state_graph.destinations[0].array[demand.destinations],
        **{name: demand.covariates[name] for name in spec.covariate_names},
    }
