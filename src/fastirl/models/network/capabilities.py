"""The hooks through which estimators, analyses and saved files reach a road network."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, override

import numpy as np

from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.diagnostics import Identifiability, PlotBuilders, Plotting, SummaryNotes
from fastirl.base.feature_basis import (
    Basis,
    FormulaFeatures,
    list_bases,
    merge_bases,
)
from fastirl.base.loss import Loss, Method, RankAnalysis
from fastirl.base.model import Model, ModelTags, Partition, ThetaEstimator
from fastirl.base.prediction import Discounting, Modification, Prediction
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Trips
from fastirl.losses.executors import Executor
from fastirl.losses.sum import SumLoss
from fastirl.models.network import scenarios
from fastirl.models.network.assembly import (
    check_link_size_base,
    describe_utility_terms,
    validate_discount,
)
from fastirl.models.network.features.tabulated_formula import TrustedFormula
from fastirl.models.network.fitting.binding import (
    build_network_loss,
    derive_covariate_levels,
    remove_extensions,
)
from fastirl.models.network.fitting.partition import (
    partition_by_covariates,
    partition_by_destination,
)
from fastirl.models.network.inputs.crs import PLANAR_CRS
from fastirl.models.network.inputs.labels import (
    DeclaredTable,
)
from fastirl.models.network.inputs.sources import TABLE_NAMES
from fastirl.models.network.inputs.tables import NetworkTables
from fastirl.models.network.plain.rank_analysis import analyze_network_rank
from fastirl.models.network.results import plots
from fastirl.models.network.results.assignment import Assignment
from fastirl.models.network.results.notes import format_endpoint_note
from fastirl.models.network.results.route_choice import RouteChoice
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Demand
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.models.network.trips.trip_cleaning import clean_trips
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable, check_tables_inline


class NetworkModel(
    Model,
    Serializable,
    Prediction,
    Modification,
    AttributeScaling,
    Plotting,
    SummaryNotes,
    Identifiability,
    Discounting,
    FormulaFeatures,
):
    """The base of `RoadNetwork`, which adds the constructor and the methods for users."""

    _spec: NetworkSpec

    @property
    def links(self) -> Labels:
        """(link_count,): the link labels."""
        return self._tables.links

    @property
    def offset(self) -> dict[str, float]:
        """The fixed coefficients, by attribute."""
        return dict(self._spec.offset)

    @property
    def link_size(self) -> dict[str, float] | None:
        """The base coefficients of link size; None until they are given or fitted."""
        return None if (base := self._spec.link_size_base) is None else dict(base)

    @property
    def discount(self) -> float:
        """The weight of the value that remains after the next link."""
        return self._spec.discount

    @property
    def drive_on(self) -> bool:
        """Whether a traveler may pass the destination and return."""
        return self._spec.drive_on

    @property
    def temperature(self) -> float:
        """The scale of the noise in choices, in units of utility."""
        return self._spec.temperature

    @property
    def demand(self) -> Demand | None:
        return self._spec.demand

    @property
    @override
    def tags(self) -> ModelTags:
        demand = self._spec.demand
        return ModelTags(
            self.temperature,
            self.discount,
            start_covariates=() if demand is None or demand.is_observed else (*demand.covariates,),
            has_transitions=False,
            prediction_table="flows",
        )

    @override
    def format_description(self) -> str:
        tables = self._tables
        parts = [format_count(len(self.links), "link")]
        if tables.is_closed.any():
            parts[0] += f" ({tables.is_closed.sum():,} closed)"
        if tables.nodes:
            parts.append(format_count(len(tables.nodes), "node"))
        if tables.has_link_states:
            parts.append(format_count(len(tables.from_links), "turn"))
        parts += [
            "trips may pass their destination" if self.drive_on else "trips end on arrival",
            *(f"{name} fixed at {coefficient:g}" for name, coefficient in self.offset.items()),
            *[f"discount {self.discount:g}"] * (self.discount < 1),
            f"temperature {self.temperature:g}",
        ]
        if base := self.link_size:
            coefficients = (f"{name} = {value:.6g}" for name, value in base.items())
            verb = "recomputed " if self._spec.baseline else ""
            parts.append(f"link size {verb}at ({', '.join(coefficients)})")
        return ", ".join(parts)

    @override
    def prepare_episodes(self, episodes: Episodes) -> Episodes:
        return clean_trips(episodes, self._tables) if isinstance(episodes, Trips) else episodes

    @override
    def with_data_defaults(self, episodes: Episodes, estimate_theta: ThetaEstimator) -> Self:
        if not isinstance(episodes, Trips):
            return self
        network = self._with_basis(derive_covariate_levels(self._spec, episodes))
        if network.link_size is not None or not network._spec.uses_link_size.any():
            return network
        plain = network._with_spec(remove_extensions(network._spec))
        theta = estimate_theta(plain, episodes).tolist() if plain.names else []
        names = map(str, plain._spec.feature_names)
        return network._with_link_size(dict(zip(names, theta, strict=False)))

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        return self._with_basis(merge_bases(list_bases(names)))

    @override
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        names = [name for model in models for name in model.names]
        return [model.adopt_basis(names) for model in models]

    @override
    def with_discount(self, discount: float) -> Self:
        return self._with_spec(copy.replace(self._spec, discount=validate_discount(discount)))

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> Loss:
        if shards := partition_by_covariates(self._spec, episodes, self._with_spec):
            return SumLoss(Partition(shards), len(self.names), len(episodes), method, Executor())
        return build_network_loss(self._spec, episodes, method)

    @override
    def partition_loss(self, episodes: Episodes, worker_count: int) -> Partition:
        loss = self.build_loss(episodes, "mle")
        return partition_by_destination(self, self._spec, loss, episodes, worker_count)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        demand = self.demand or self._encode_with_given_weights(episodes).demand
        first_link_given = isinstance(episodes, Trips) and bool(episodes.first_link_given)
        return self._with_defaults(demand, first_link_given)

    @override
    def with_start_of(self, fitted: Model, episodes: Episodes) -> Self:
        if not isinstance(fitted, NetworkModel) or fitted.demand is None:
            raise InputError(
                f"`model` is a RoadNetwork, but the fitted model is a {type(fitted).__name__}. "
                "Pass a model of the same family."
            )
        demand = self.demand or self._spec.state_graph.reindex_demand(
            fitted.demand, fitted._spec.state_graph
        )
        self._spec.check_covariate_names([*demand.covariates])
        network = self._with_defaults(demand, fitted._spec.first_link_given)
        if self._spec.baseline is None and {*fitted.names} <= {*self.names}:
            network = network._with_baseline(fitted._spec)
        return network._with_link_size(self.link_size or fitted.link_size)

    @override
    def with_step_constant(self) -> Self | None:
        spec = self._spec
        if "link_constant" in (*self.names, *self.offset) or self.names != spec.feature_names:
            return None
        return self._with_spec(
            spec.select_features(np.arange(len(self.names) + 1), "link_constant")
        )

    @override
    def analyze_rank(self) -> RankAnalysis:
        if not self._spec.is_plain or self._spec.gaps.names:
            raise InputError(
                "With covariates, link size, `scale`, `gaps` or a discount, identification depends "
                "on the trips. Use the `identification` of a fit."
            )
        state_graph = self._spec.state_graph
        blocks = state_graph.build_all_blocks()
        return analyze_network_rank(
            state_graph.graph, state_graph.features, self.drive_on, blocks, None
        )

    @property
    @override
    def alternatives(self) -> Labels:
        return self.links

    @override
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Model:
        value = scenarios.get_numeric_attribute(self._tables, attribute)[index]
        return self.changed(add={attribute: {self.links[index]: (factor - 1) * value}})

    @override
    def compute_outcomes(self, theta: Floats) -> Assignment:
        return Assignment(RouteChoice(self._spec, theta), self._spec.require_demand())

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        first_link_given = isinstance(episodes, Trips) and bool(episodes.first_link_given)
        notes = [format_endpoint_note(self._spec, first_link_given=first_link_given)]
        gaps = self._spec.gaps
        return [*notes, gaps.format_note(theta[-len(gaps.names) :])] if gaps.names else notes

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        def compute_flows() -> tuple[Floats, Floats]:
            """Return the predicted and the observed flows, each (link_count,)."""
            state_graph, trips = self._spec.state_graph, self._encode_with_given_weights(episodes)
            assignment = Assignment(RouteChoice(self._spec, theta), trips.demand)
            observed = state_graph.aggregate_link_flows(
                trips.count_edges(state_graph), trips.demand
            )
            return assignment.compute_values("flows"), observed

        builders = {"flows": lambda: plots.build_flow_scatter(*compute_flows())}
        if geometry := self._tables.geometry:
            return builders | {"map": lambda: plots.build_flow_map(geometry, compute_flows()[0])}
        return builders

    @override
    def definition(self) -> dict[str, Any]:
        tables = self._tables
        return {
            **tables.source_tables,
            "crs": tables.coordinates.crs.definition,
            **describe_utility_terms(self._spec),
            "offset": self.offset,
            "drive_on": self.drive_on,
            "temperature": self.temperature,
            "closed": self.links.array[tables.is_closed].tolist(),
        }

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        check_tables_inline(definition, *TABLE_NAMES)
        if isinstance(definition.get("formula"), str):
            raise InputError("The saved formula is text, which is never evaluated.")
        tables = {
            name: DeclaredTable(definition[name]) for name in TABLE_NAMES if name in definition
        }
        # Format version 1 has no `crs`: its x and y are planar.
        default_crs = PLANAR_CRS.definition if "x" in tables.get("nodes", ()) else None
        arguments: dict[str, Any] = {"crs": default_crs, **definition, **tables}
        return cls(**arguments)

    @property
    def _tables(self) -> NetworkTables:
        return self._spec.state_graph.tables

    def _encode_with_given_weights(self, episodes: Episodes) -> ObservedTrips:
        """Return the trips with their input weights, so that flows have the user's scale."""
        trips = self._spec.encode_trips(episodes)
        demand = copy.replace(trips.demand, trip_counts=episodes.given_weights)
        return copy.replace(trips, demand=demand)

    def _with_defaults(self, demand: Demand | None, first_link_given: bool) -> Self:
        """Return this network with other defaults for its solutions."""
        spec = copy.replace(self._spec, demand=demand, first_link_given=first_link_given)
        return self._with_spec(spec)

    def _with_baseline(self, baseline: NetworkSpec) -> Self:
        return self._with_spec(copy.replace(self._spec, baseline=baseline))

    def _with_link_size(self, base: Mapping[str, float] | None) -> Self:
        """Return this network with `base`, if it has link size."""
        if not self._spec.uses_link_size.any():
            return self
        spec = copy.replace(self._spec, link_size_base=base)
        check_link_size_base(spec)
        return self._with_spec(spec)

    def _with_basis(self, basis: Basis) -> Self:
        """Return this network with its formula evaluated on `basis`, unless it is a saved one."""
        spec, formula = self._spec, self._spec.formula
        if not isinstance(formula, TrustedFormula) or formula["basis"] | basis == formula["basis"]:
            return self
        formula = TrustedFormula(formula, basis=formula["basis"] | basis)
        network = self.from_definition(self.definition() | {"formula": formula})
        return network._with_defaults(spec.demand, spec.first_link_given)

    def _with_spec(self, spec: NetworkSpec) -> Self:
        """Return a copy with `spec`, bypassing the constructor, which would reread the tables."""
        network = copy.copy(self)
        network._spec, network.names = spec, spec.names
        return network
