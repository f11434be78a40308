"""`RoadNetwork`, the public class of the recursive logit family."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypedDict, Unpack, override

import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure, SubFigure

from fastirl.base.feature_basis import (
    adopt_basis_of_theta,
)
from fastirl.base.parameters import validate_theta
from fastirl.models.network import scenarios
from fastirl.models.network.assembly import (
    build_network_spec,
    validate_discount,
    validate_utility_terms,
)
from fastirl.models.network.capabilities import NetworkModel
from fastirl.models.network.inputs import readers
from fastirl.models.network.inputs.labels import (
    ValuesByLabel,
)
from fastirl.models.network.inputs.sources import TABLE_NAMES, NetworkSources, validate_column_roles
from fastirl.models.network.results import plots
from fastirl.models.network.results.route_choice import RouteChoice
from fastirl.models.network.solution import NetworkSolution
from fastirl.models.network.trips.gaps import GapModel
from fastirl.utils.arrays import validate_number
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import FilePath, Label, TableLike, ThetaLike


class NetworkOptions(TypedDict, total=False):
    """The keyword arguments that the readers pass on to `RoadNetwork`."""

    features: str | Iterable[str] | None
    formula: str | None
    link_size: ValuesByLabel | None
    scale: str | Iterable[str] | None
    discount: float
    gaps: str | None
    turns: TableLike | None
    destinations: TableLike | None
    drive_on: bool
    offset: str | Sequence[str] | Mapping[str, float] | None
    temperature: float
    bends: TableLike | None
    zones: Label | Iterable[Label] | None
    banned: TableLike | None
    closed: Label | Iterable[Label] | None
    turn_thresholds: Sequence[float]
    columns: Mapping[str, str] | None
    encoding: str | None
    decimal: str | None


class GraphOptions(NetworkOptions, total=False):
    """The options of `RoadNetwork.from_graph`."""

    nodes: TableLike | None


class RoadNetwork(NetworkModel):
    """Route choice with no choice set, also called recursive logit.

    Among all routes to a destination, cycles included, one is taken with probability proportional
    to exp(utility / temperature). Its utility is the sum of `features @ theta + offset`
    over its links and turns. Each table is a path, a data frame or a dict of columns.

    Parameters
    ----------
    links : table, optional
        `link`, `from_node`, `to_node` and attributes, which accrue on entering the link. With
        nodes a trip chooses its first link; with `turns` alone that link is given. A column
        `geometry` holds each link's line, as WKT, WKB or a Shapely object.
    features : names
        Columns of `links` or `turns`. `link_constant` and `link_size` are always available,
        `u_turn` with nodes, and `left_turn`, `right_turn` and `turn_angle` with coordinates.
    formula : str
        Instead of `features`, such as "km + km:C(highway) + km:woman". A name that is none of the
        above is a covariate of the trips and of demands.
    link_size : dict from name to coefficient, optional
        The base at which `link_size`, the expected entries of a link on one trip, is computed. An
        omitted feature has 0. By default, `fit` uses the estimate of the plain model.
    scale : names, optional
        Columns of `links`, or `out_degree`, for nested recursive logit: the noise in the choice
        after a link is scaled by exp(columns @ coefficients), which are named "scale:column".
    discount : float
        From 0 to 1: the weight, in each choice, of the value that remains after the next link.
    gaps : "outages" or "independent", optional
        Allows trips with unrecorded links, lost in runs or each on its own. The likelihood sums
        over the routes through each gap, and the coefficients "gap:..." are log-odds of loss.
    turns : table, optional
        `from_link`, `to_link` and attributes. By default, every pair of adjacent links.
    destinations : table, optional
        `destination`, `link`: where a trip to each may stop. By default a destination is a node
        or, with no nodes, a link.
    drive_on : bool
        Whether a traveler may pass the destination and return. If not, arrival ends the trip.
    offset : names, or dict from name to coefficient, optional
        Attributes whose coefficients are fixed; at 1 for a name alone.
    temperature : float
        The scale of the Gumbel noise in choices, in units of utility.
    nodes : table, optional
        `node` and either `x`, `y` or `longitude`, `latitude`.
    bends : table, optional
        `link` and coordinates: the points, in order, through which links curve.
    crs : optional
        The coordinate reference system of `nodes`, `bends` and `geometry`: any input of
        `pyproj.CRS`, or "planar". It is required where `x`, `y` could be degrees and that would
        change a turn feature.
    degrees : bool, optional
        Instead of `crs`: whether `x`, `y` are longitude and latitude.
    turn_thresholds : pair of floats
        The changes of heading, in degrees, above which a turn is left or right, and a U-turn.
    two_way : bool, column or condition, optional
        The rows of `links` that run in both directions, such as "oneway == 0". Links are then
        labeled (link, 1) and (link, -1), and a row's label stands for each of its directions.
    columns : dict, optional
        Your names for standard columns of these tables and of demands, such as {"link": "ID"}.
    zones : nodes, optional
        Nodes where trips may start or end, but that they may not cross.
    banned : table, optional
        `from_link`, `to_link`: turns that may not be made.
    closed : links, optional
        Links that may not be entered. Their attributes may be infinite or empty.
    encoding, decimal : str, optional
        A text file's encoding and decimal mark; by default they are detected.

    Notes
    -----
    GMNS names are accepted: `link_id`, `from_node_id`, `to_node_id`, `node_id`, `x_coord`,
    `y_coord`, `ib_link_id` and `ob_link_id`, and a link whose `directed` is false is two-way. An
    attribute in both `links` and `turns` counts once if its values agree, and is rejected
    otherwise. A constant attribute in `scale` is rejected, since it only rescales the coefficients.

    A U-turn returns to the previous node. With coordinates, it must also exceed 135 degrees, and
    any turn above the second of `turn_thresholds` counts. Any other turn at a link of zero length
    is straight. Without `crs`, coordinates are planar if all are integers or some are outside the
    range of degrees. Degrees under a projected `crs` are rejected if that changes a turn feature.

    A `geometry` (or `wkt`, or `geom`) is a LineString, or a MultiLineString with connected parts.
    It is reversed if that brings its ends closer to its nodes, and is rejected if it is far from
    them. Without `nodes`, it must run from `from_node` to `to_node`. `bends` overrides it.

    A plain model needs one factorization for each destination, or group of nearby ones, if
    utilities are so low that `exp` underflows, or if values are finite only because `drive_on` is
    false.

    Examples
    --------
    >>> links = {"link": [1, 2], "from_node": ["A", "A"], "to_node": ["B", "B"], "km": [1, 2]}
    >>> solution = RoadNetwork(links, features=["km"]).solve([-1.0])
    >>> solution.flows({"origin": ["A"], "destination": ["B"], "trips": [100]}).round(1).to_dict()
    {1: 73.1, 2: 26.9}
    """

    def __init__(
        self,
        links: TableLike | None = None,
        *,
        features: str | Iterable[str] | None = None,
        formula: str | None = None,
        link_size: ValuesByLabel | None = None,
        scale: str | Iterable[str] | None = None,
        discount: float = 1.0,
        gaps: str | None = None,
        turns: TableLike | None = None,
        destinations: TableLike | None = None,
        drive_on: bool = True,
        offset: str | Sequence[str] | Mapping[str, float] | None = None,
        temperature: float = 1.0,
        nodes: TableLike | None = None,
        bends: TableLike | None = None,
        crs: object = None,
        degrees: bool | None = None,
        turn_thresholds: Sequence[float] = (30, 177.6),
        two_way: bool | str | None = None,
        columns: Mapping[str, str] | None = None,
        zones: Label | Iterable[Label] | None = None,
        banned: TableLike | None = None,
        closed: Label | Iterable[Label] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> None:
        terms = validate_utility_terms(features, formula, offset, link_size, scale)
        discount, gap_model = validate_discount(discount), GapModel.from_argument(gaps)
        temperature = validate_number(temperature, "temperature", minimum=0, exclusive=True)
        table_sources = (links, turns, destinations, nodes, bends, banned)
        sources = NetworkSources(
            dict(zip(TABLE_NAMES, table_sources, strict=True)),
            zones,
            closed,
            readers.resolve_crs(crs, degrees),
            encoding,
            decimal,
            validate_column_roles(columns),
            two_way,
            turn_thresholds,
        )
        spec = build_network_spec(sources, terms, drive_on=bool(drive_on), temperature=temperature)
        self._spec = copy.replace(spec, discount=discount, gaps=gap_model)
        self.names = self._spec.names

    @classmethod
    def from_tntp(
        cls,
        net: FilePath,
        nodes: FilePath | None = None,
        *,
        degrees: bool | None = None,
        crs: object = None,
        **options: Unpack[NetworkOptions],
    ) -> Self:
        """Read a network in TNTP format.

        Parameters
        ----------
        net : path
            The network file, which may be gzipped.
        nodes : path, optional
            The node file, for coordinates.
        degrees : bool, optional
            Whether the coordinates are longitude and latitude. By default they are, if all are in
            range and `crs` is not given.
        crs : optional
            The coordinate reference system, as an alternative to `degrees`.
        **options
            `features` and the other arguments of `RoadNetwork`.

        Returns
        -------
        RoadNetwork
            Links are numbered from 1 in file order, and nodes below `<FIRST THRU NODE>` are zones.

        Notes
        -----
        The attributes are `capacity`, `length`, `free_flow_time`, `b`, `power` and any further
        columns in the header.
        """
        arguments = readers.read_tntp_arguments(net, nodes, degrees, crs, options.get("encoding"))
        arguments.update(options)
        return cls(**arguments)

    @classmethod
    def from_graph(
        cls,
        graph: object,
        *,
        crs: object = None,
        degrees: bool | None = None,
        **options: Unpack[GraphOptions],
    ) -> Self:
        """Read an OSMnx or NetworkX graph.

        Parameters
        ----------
        graph : networkx.Graph
            An undirected edge becomes one link in each direction. Coordinates come from the node
            attributes `x` and `y`, and the edge attribute `geometry`.
        crs, degrees : optional
            Either overrides the graph's coordinate reference system.
        **options
            `features` and the other arguments of `RoadNetwork`, which may name edge attributes.

        Returns
        -------
        RoadNetwork
            Its links are labeled (u, v, key).

        Notes
        -----
        An attribute that is missing or a list on any edge is rejected.
        """
        terms = validate_utility_terms(
            *(options.get(key) for key in ("features", "formula", "offset", "link_size", "scale"))
        )
        names = [*terms.required_columns, *terms.optional_columns]
        crs = readers.resolve_crs(crs, degrees)
        arguments = readers.read_graph_arguments(graph, names, crs)
        arguments.update(options)
        # Either may be an iterator, which is now exhausted.
        arguments |= {"features": terms.features or None, "scale": terms.scale_names or None}
        return cls(**arguments)

    @staticmethod
    def tntp_demand(path: FilePath, *, encoding: str | None = None) -> pd.DataFrame:
        """Read a TNTP trip file as a demand table.

        Parameters
        ----------
        path : path
            The trip file, which may be gzipped.
        encoding : str, optional
            The text encoding; by default it is detected.

        Returns
        -------
        DataFrame
            The columns `origin`, `destination` and `trips`, with one row per pair of zones.
        """
        return readers.read_tntp_demand(path, encoding=encoding)

    def __repr__(self) -> str:
        return f"RoadNetwork({', '.join(self.names)}; {self.format_description()})"

    @override
    def solve(self, theta: ThetaLike) -> NetworkSolution:
        """Return the route choice behavior at given coefficients.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            The coefficients, in the order of the features or by name.

        Returns
        -------
        NetworkSolution

        Raises
        ------
        InputError
            If cycles make the values infinite. If that depends on the origin, the destination
            or the covariates, as it does with link size or `scale`, the solution raises it instead.
        """
        network = adopt_basis_of_theta(self, theta)
        route_choice = RouteChoice(network._spec, validate_theta(theta, network.names))
        route_choice.check_finite_values()
        return NetworkSolution(route_choice)

    @override
    def changed(
        self,
        *,
        close: Label | Iterable[Label] | None = None,
        ban: TableLike | list[tuple[Label, Label]] | None = None,
        add: Mapping[str, ValuesByLabel] | None = None,
        start: TableLike | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        **unknown: object,
    ) -> Self:
        """Return a copy of the network with links closed, turns banned or attributes increased.

        Link size is recomputed on the changed network, at the same base coefficients. Trips that
        lose all their routes are stranded: they are reported, and carry no flow.

        Parameters
        ----------
        close : links
            The links to close.
        ban : table, or list of pairs of links
            `from_link`, `to_link`: the turns to ban.
        add : dict from an attribute to a dict from link to amount
            Such as `{"toll": {17: 2.5}}`. An attribute that the model does not use becomes a new
            feature, which is 0 on the other links and needs a coefficient.
        start : table, optional
            `origin`, `destination`, `trips`: the default demand of its solutions.
        encoding, decimal : str, optional
            The encoding and decimal mark of `start` and `ban`, if they are text files.

        Returns
        -------
        RoadNetwork
        """
        if unknown:
            raise InputError(
                f"A RoadNetwork has no change named {next(iter(unknown))!r}. Use close, ban or add."
            )
        network, spec, demand = self, self._spec, self.demand
        if close is not None or ban is not None or add is not None:
            definition = self.definition()
            scenarios.close_links(definition, self._tables, () if close is None else close)
            if ban is not None:
                scenarios.ban_turns(definition, self._tables, ban, encoding, decimal)
            scenarios.add_to_attributes(definition, spec, {} if add is None else add)
            network = self.from_definition(definition)._with_baseline(spec.baseline or spec)
        if start is not None:
            demand = network._spec.read_demand(start, encoding, decimal)
        return network._with_defaults(demand, spec.first_link_given)

    def map(self, values: ValuesByLabel, *, ax: Axes | None = None) -> Figure | SubFigure:
        """Draw per-link values, such as flows or their change, on a map.

        Parameters
        ----------
        values : Series or dict
            Indexed by link.
        ax : matplotlib.axes.Axes, optional
            By default, the axes of a new figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plots.plot_link_values(self._tables, values, ax)

    def to_geojson(self, path: FilePath, **columns: ValuesByLabel) -> None:
        """Write each link as a GeoJSON LineString, with its attributes.

        The coordinates are converted to WGS 84 if their CRS is known, and are otherwise unchanged.

        Parameters
        ----------
        path : path
            The output file.
        **columns : Series or dict
            Further properties, indexed by link, such as `flow=solution.flows()`.
        """
        plots.write_geojson(self._tables, path, columns)
