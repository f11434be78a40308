"""The validated, immutable definition of a road network model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, cast

import numpy as np

from fastirl.data.covariates import CovariatesLike, validate_covariates
from fastirl.data.episodes import Episodes
from fastirl.models.network.features.tabulated_formula import TabulatedFormula
from fastirl.models.network.features.varying_factors import VaryingFactors
from fastirl.models.network.state_graph import Demand, StateGraph
from fastirl.models.network.trips.gaps import GapModel
from fastirl.models.network.trips.observed_trips import ObservedTrips, validate_trips
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

SCALE_PREFIX = "scale:"


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    """What the loss and the solution need of a `RoadNetwork`.

    Theta has a coefficient for each of `feature_names`, then one for each of `scale_attributes`,
    and then those of `gaps`, which affect no policy.
    """

    state_graph: StateGraph
    """Its features are the factors that all trips share."""
    drive_on: bool
    """If false, terminal states are absorbing."""
    temperature: float
    feature_names: tuple[str, ...]
    offset: Mapping[str, float]
    formula: TabulatedFormula | None = None
    varying_factors: VaryingFactors | None = None
    link_size_base: Mapping[str, float] | None = None
    """The coefficients at which link size is computed; None until they are given or fitted."""
    scale_attributes: Mapping[str, Floats] = frozendict()
    """(state_count,): the terms of the logarithm of the scale."""
    discount: float = 1.0
    gaps: GapModel = field(default_factory=GapModel)
    demand: Demand | None = None
    """The default demand of solutions; in a fit, the observed trips."""
    first_link_given: bool = False
    """The default for trips that do not state it; in a fit, that of the observed trips."""
    baseline: NetworkSpec | None = None
    """For a scenario, the network before its changes. Its coefficients are among these."""

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the coefficients."""
        scale_names = (SCALE_PREFIX + name for name in self.scale_attributes)
        return (*self.feature_names, *scale_names, *self.gaps.names)

    @property
    def policy_parameter_count(self) -> int:
        """The number of coefficients before those of `gaps`."""
        return len(self.feature_names) + len(self.scale_attributes)

    @property
    def is_linear(self) -> bool:
        """Whether exp(V) solves a linear system, so that values cancel along a route."""
        return self.discount == 1 and not self.scale_attributes

    @property
    def is_plain(self) -> bool:
        """Whether one numeric factorization serves every trip."""
        return self.is_linear and self.varying_factors is None

    @property
    def covariate_names(self) -> list[str]:
        """The columns that each trip and demand row must have."""
        return [] if self.varying_factors is None else self.varying_factors.covariate_names

    @property
    def uses_link_size(self) -> Bools:
        """For each feature, whether it reads link size."""
        factors = self.varying_factors
        return (
            np.zeros(len(self.feature_names), bool) if factors is None else factors.uses_link_size
        )

    @cached_property
    def link_size_rewards(self) -> tuple[Floats, Floats]:
        """The base coefficient of each feature, and the base's reward offset in nats."""
        if (base := self.link_size_base) is None:
            raise InputError(
                "Link size needs base coefficients. Use the model of a fit, or pass them, as in "
                "link_size={'travel_time': -2.5}."
            )
        others = {name: value for name, value in base.items() if name not in self.feature_names}
        offset = self.state_graph.combine_attributes({**self.offset, **others}) / self.temperature
        return np.array([base.get(name, 0.0) for name in self.feature_names]), offset

    def select_features(self, indices: Ints, constant_name: str = "") -> Self:
        """Return the model with the features at `indices`; the index d is a constant per link."""
        state_graph, factors = self.state_graph, self.varying_factors
        constant = np.full(len(state_graph.edge_links), 1 / self.temperature)
        features = np.vstack([state_graph.features, constant])[indices]
        factors = None if factors is None else factors.select_features(indices)
        is_varying = factors is not None and (factors.levels or any(factors.expressions))
        return replace(
            self,
            state_graph=replace(state_graph, features=features),
            feature_names=tuple((*self.feature_names, constant_name)[index] for index in indices),
            varying_factors=factors if is_varying else None,
        )

    def encode_trips(self, trips: Episodes) -> ObservedTrips:
        """Return `trips` as edges, raising `InputError` if one is impossible."""
        encoded = validate_trips(
            trips, self.state_graph, self.drive_on, allows_gaps=bool(self.gaps.names)
        )
        return replace(encoded, demand=self.attach_covariates(encoded.demand, trips.covariates))

    def find_stranded_rows(self, demand: Demand) -> Bools:
        """Return the rows of `demand` that have a route in `baseline`, but none here."""
        state_graph = self.state_graph
        if self.baseline is None:
            return np.zeros(len(demand.origins), bool)
        is_stranded = ~state_graph.is_reachable(demand) & ~state_graph.is_intrazonal(demand)
        if demand.has_link_origins:
            is_stranded |= state_graph.tables.is_closed[demand.origins]
        if is_stranded.any():
            rows = self.reindex_to_baseline(demand.select_rows(is_stranded))
            is_stranded[is_stranded.copy()] = self.baseline.state_graph.is_reachable(rows)
        return is_stranded

    def reindex_to_baseline(self, demand: Demand) -> Demand:
        """Return `demand` in the indices of `baseline`."""
        assert self.baseline is not None
        return self.baseline.state_graph.reindex_demand(demand, self.state_graph)

    def require_demand(self) -> Demand:
        """Return the default demand, or raise `InputError` if there is none."""
        if self.demand is None:
            raise InputError(
                "The network has no default demand. Pass a demand table of origin, destination "
                "and trips, or use the `solution` of a fit, which has the observed trips."
            )
        return self.demand

    def read_demand(
        self,
        source: TableLike,
        encoding: str | None,
        decimal: str | None,
        *,
        has_trip_counts: bool = True,
        group_names: Sequence[str] = (),
    ) -> Demand:
        """Read a demand table, with the covariates that the features read and `group_names`."""
        names = [*dict.fromkeys([*self.covariate_names, *group_names])]
        demand = self.state_graph.read_demand(
            source, encoding, decimal, names, has_trip_counts=has_trip_counts
        )
        return self.attach_covariates(demand, demand.covariates)

    def attach_covariates(self, demand: Demand, covariates: Mapping[str, object]) -> Demand:
        """Return `demand` with `covariates`, which must include those that the features read."""
        self.check_covariate_names([*covariates])
        columns = validate_covariates(
            cast(CovariatesLike, covariates), len(demand.origins), "row {}".format
        )
        if self.varying_factors is not None and columns:
            self.varying_factors.check_labels(columns)
        return replace(demand, covariates=columns)

    def check_covariate_names(self, names: list[str]) -> None:
        """Raise `InputError` unless `names` include each trip column that the formula reads."""
        for name in self.covariate_names:
            if name not in names:
                candidates = Labels(dict.fromkeys([*self.state_graph.tables.column_names, *names]))
                raise InputError(
                    f"The formula reads {name!r}, which is neither a column of the links or turns "
                    f"nor a covariate of the trips.{candidates.format_suggestion(name)} Correct "
                    f"it, or read the trips with covariates=[{name!r}]."
                )
