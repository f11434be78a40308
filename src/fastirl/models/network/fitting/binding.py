"""Bind a network to trips: choose its loss, and complete the parts that depend on the data."""

from dataclasses import replace

import numpy as np

from fastirl.base.conventions import compute_loss_normalizer
from fastirl.base.feature_basis import Basis
from fastirl.base.loss import Method
from fastirl.data.covariates import find_covariate_groups
from fastirl.data.episodes import Episodes
from fastirl.models.network.features.tabulated_formula import LEVELS_PREFIX
from fastirl.models.network.fitting.likelihood import CompleteTrips, TripLikelihood
from fastirl.models.network.fitting.loss import NetworkLoss
from fastirl.models.network.fitting.policy_loss import PolicyLoss
from fastirl.models.network.lanes.batch import RouteBatch
from fastirl.models.network.spec import NetworkSpec
from fastirl.models.network.state_graph import Subnetwork
from fastirl.models.network.trips.observed_trips import ObservedTrips
from fastirl.utils.compound_labels import sort_labels
from fastirl.utils.exceptions import InputError
lazy from fastirl.formulas.label_checks import check_compared_labels
lazy from fastirl.models.network.fitting.gap_likelihood import PartialTrips


def build_network_loss(
    spec: NetworkSpec, episodes: Episodes, method: Method
) -> NetworkLoss | PolicyLoss:
    """Return the loss of `episodes`, with one factorization for all trips where that is exact."""
    trips = spec.encode_trips(episodes)
    normalizer = compute_loss_normalizer(episodes, method, spec.temperature)
    rows = np.flatnonzero(trips.demand.trip_counts)
    subnetwork = Subnetwork.from_demand(spec.state_graph, trips.demand, rows)
    likelihood = build_trip_likelihood(spec, trips, subnetwork)
    if method != "mle" and not (spec.is_linear and likelihood.is_complete):
        raise InputError(
            f"method={method!r} needs whole trips, no `scale` and a discount of 1. "
            "Use method='mle'."
        )
    if spec.is_plain and likelihood.is_complete:
        return NetworkLoss.from_trips(spec, trips, subnetwork, normalizer)
    _check_scale_attributes(spec)
    batch = RouteBatch(spec, trips.demand, rows, subnetwork, is_reused=True)
    return PolicyLoss(batch, trips, likelihood, normalizer)


def build_trip_likelihood(
    spec: NetworkSpec, trips: ObservedTrips, subnetwork: Subnetwork
) -> TripLikelihood:
    """Return the likelihood of `trips` for policies on `subnetwork`."""
    if trips.sightings is None:
        return CompleteTrips(spec, trips, subnetwork)
    return PartialTrips(spec, trips.sightings, subnetwork)


def derive_covariate_levels(spec: NetworkSpec, episodes: Episodes) -> Basis:
    """Return the basis entries of the categorical covariates whose levels the formula lacks."""
    spec.check_covariate_names([*episodes.covariates])
    if spec.formula is None:
        return {}
    covariates = {name: episodes.covariates[name] for name in spec.covariate_names}
    if ambiguous := {*spec.formula["columns"]} & episodes.covariates.keys() - covariates.keys():
        raise InputError(
            f"The formula reads {min(ambiguous)!r}, which is both a column of the network and a "
            "covariate of the trips. Rename one of them."
        )
    if (factors := spec.varying_factors) is None:
        return {}
    sources = [str(factor.source) for factors in factors.expressions for factor in factors]
    basis: Basis = {}
    for name, values in covariates.items():
        is_text_factor = values.dtype == object and f"`{name}`" in sources
        if is_text_factor or factors.levels.get(name) == []:
            levels = sort_labels(values[find_covariate_groups([values], len(values))[1]].tolist())
            basis[LEVELS_PREFIX + name] = {"levels": levels, "base": levels[0]}
    if spec.demand is None:
        text_covariates = {name: v for name, v in covariates.items() if v.dtype == object}
        for source in sources:
            check_compared_labels(source, "The formula", text_covariates)
    return basis


def remove_extensions(spec: NetworkSpec) -> NetworkSpec:
    """Return recursive logit on the features without link size, whose fit is the default base."""
    plain = spec.select_features(np.flatnonzero(~spec.uses_link_size))
    return replace(plain, scale_attributes={}, discount=1.0)


def _check_scale_attributes(spec: NetworkSpec) -> None:
    """Raise `InputError` if a combination of the scale attributes is constant."""
    states = spec.state_graph.link_states[~spec.state_graph.tables.is_closed]
    columns = [np.ones(len(states))]
    for name, values in spec.scale_attributes.items():
        columns.append(values[states] / np.abs(values).max(initial=1e-300))
        if np.linalg.matrix_rank(np.array(columns), rtol=1e-9) < len(columns):
            raise InputError(
                f"In `scale`, {name!r} is constant, or a constant plus a combination of the "
                "attributes before it. A constant scale cannot be told from the size of the other "
                "coefficients. Remove it."
            )
