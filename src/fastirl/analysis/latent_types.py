"""The tables, summary notes and plot of a fit with latent types."""

import numpy as np
import pandas as pd

from fastirl.analysis.derived import compute_derived_quantities
from fastirl.base.latent_types import LatentTypes
from fastirl.base.plot_specs import Curve, CurvePlot
from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.people import People
from fastirl.demonstrations import Demonstrations, validate_model_demonstrations
from fastirl.inference.fit_state import FitState
from fastirl.report.summary import NoteTable, format_estimate
from fastirl.utils.formatting import format_count

_MAX_PLOT_POINTS = 500


def compute_type_shares(fit: FitState) -> pd.Series:
    """Implement `Fit.type_shares`."""
    types = fit.model.require_capability(LatentTypes)
    shares = types.compute_shares(People.from_episodes(fit.demonstrations), fit.estimate.theta)
    return pd.Series(shares, pd.Index(types.pool.labels.array, name="type"), name="share")


def build_posterior_table(fit: FitState, demonstrations: Demonstrations | None) -> pd.DataFrame:
    """Implement `Fit.predict_types`."""
    labels = fit.model.require_capability(LatentTypes).pool.labels
    probabilities = compute_type_probabilities(fit, demonstrations)
    data = probabilities.people.episodes
    name = data.episode_noun if data.clusters is None else "cluster"
    return pd.DataFrame(
        probabilities.posteriors.T,
        pd.Index(probabilities.people.labels, name=name, tupleize_cols=False),
        pd.Index(labels.array, name="type"),
    )


def compute_type_probabilities(
    fit: FitState, demonstrations: Demonstrations | None = None
) -> TypeProbabilities:
    """Return those of the people in `demonstrations`, by default the fitted ones."""
    types, data = fit.model.require_capability(LatentTypes), fit.demonstrations
    if demonstrations is not None:
        data = validate_model_demonstrations(fit.model, demonstrations).inherit_options(data)
    return types.compute_type_probabilities(data, fit.estimate.theta[: len(fit.model.names)])


def build_optimum_table(fit: FitState) -> pd.DataFrame:
    """Implement `Fit.local_optima`."""
    fit.model.require_capability(LatentTypes)
    rows = [
        [-optimum.loss, optimum.status, optimum.start_count, *optimum.theta]
        for optimum in fit.estimate.local_optima
    ]
    rows = rows or [[fit.log_likelihood, fit.status, 1, *fit.estimate.theta]]
    columns = pd.Index(["log_likelihood", "status", "starts", *fit.theta.index], dtype=object)
    return pd.DataFrame(rows, columns=columns).rename_axis("optimum")


def format_degeneracy_note(fit: FitState) -> str:
    """Return which types are empty or identical, and the remedy."""
    pool = fit.model.require_capability(LatentTypes).pool
    degeneracy = compute_type_probabilities(fit).find_degeneracy()
    names = " and ".join(map(pool.format_member, degeneracy.types if degeneracy else []))
    supported = format_count(len(pool.models) - 1, "such type")
    cause = (
        f"The mixture has an empty type: nobody is assigned to {names}"
        if fit.status == "empty"
        else f"The mixture has collapsed: {names} behave identically"
    )
    return (
        f"{cause}. The data support no more than {supported}, "
        "and do not determine the rest. Use fewer types, or let other coefficients vary."
    )


def build_type_notes(fit: FitState) -> list[str | NoteTable]:
    """Return the summary's table of shares, and its account of the search."""
    types = fit.model.require_capability(LatentTypes)
    probabilities = compute_type_probabilities(fit)
    people, posteriors = probabilities.people, probabilities.posteriors
    shares = compute_derived_quantities(
        fit, lambda theta: [*types.compute_shares(people, theta.to_numpy())], 0.95, None, 0
    )
    assigned = (posteriors.argmax(axis=0) == np.arange(len(posteriors))[:, None]) * people.weights
    rows = [
        [
            str(label),
            format_estimate(share, 1.0),
            format_estimate(error, error) if np.isfinite(error) else "inf",
            f"{weights.sum():,.0f}",
            f"{weights @ row / weights.sum():.2f}" if weights.any() else "-",
        ]
        for label, share, error, weights, row in zip(
            types.pool.labels, probabilities.shares, shares["se"], assigned, posteriors, strict=True
        )
    ]
    header = ["type", "share", "std. error", "people assigned", "their mean probability"]
    return [NoteTable(header, rows), _format_search_note(fit)]


def build_type_plot(fit: FitState) -> CurvePlot:
    """Return each type's posterior probabilities, sorted. A steep curve separates people well."""
    probabilities = compute_type_probabilities(fit)
    fractions, weights = np.linspace(0, 1, _MAX_PLOT_POINTS), probabilities.people.weights
    pool = fit.model.require_capability(LatentTypes).pool
    curves = [
        Curve(
            pool.format_member(index),
            fractions,
            np.quantile(row, 1 - fractions, weights=weights, method="inverted_cdf"),
        )
        for index, row in enumerate(probabilities.posteriors)
    ]
    return CurvePlot("Posterior types", "fraction of people", "probability of the type", curves)


def _format_search_note(fit: FitState) -> str:
    if not (optima := fit.estimate.local_optima):
        return ""
    best, *others = optima
    rest = "no other was found"
    if others:
        rest = f"the next in `fit.local_optima` has log-likelihood {-others[0].loss:.3f}"
    return (
        f"{format_count(best.start_count, 'start')} led to this optimum, and {rest}. A larger "
        "`starts` searches further."
    )
